"""`minimize` without an optimizer, and finite differences in float32 and at extreme scales."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import least_squares, rosen, rosen_der

import fastgd as fg
from fastgd.stopping import GradientNorm, NoImprovement, ParameterChange

TIMES = np.linspace(1, 400, 150)
CURVES = {
    "seconds": (lambda p: p[0] * np.exp(-p[1] * 1e4 * TIMES) + p[2], [3e-3, 1e-6, 2e-4], [1, 0, 0]),
    "nanoseconds": (lambda p: p[0] * np.exp(-1e-11 * TIMES / p[1]), [4e6, 9e-10], [1e6, 3e-9]),
    "saturation": (lambda p: p[0] * TIMES / (1e6 * p[1] + TIMES), [700, 5e-5], [100, 1e-3]),
    "power law": (lambda p: p[0] * TIMES ** p[1], [3e-3, 2.4], [1, 1]),
    "polynomial": (lambda p: np.polyval(p, TIMES), [2e-7, -1e-4, 0.03, 1, 4], [0] * 5),
    "timestamp": (
        lambda p: p[0] * np.exp(-(((1.7e9 + TIMES - p[1]) / p[2]) ** 2)),
        [40, 1.7e9 + 210, 35],
        [20, 1.7e9 + 180, 50],
    ),
}


@pytest.mark.parametrize("name", CURVES)
def test_badly_scaled_curve_reaches_least_squares_optimum(name):
    predict, true_parameters, x0 = CURVES[name]
    signal = predict(np.array(true_parameters))
    noise_scale = 0.02 * signal.std()
    y = signal + np.random.default_rng(3).normal(0, noise_scale, len(TIMES))
    scipy_result = least_squares(
        lambda ratio: (predict(ratio * true_parameters) - y) / noise_scale, [1] * len(x0)
    )
    result = fg.minimize(lambda p: np.sum((predict(p) - y) ** 2) / 2, x0)
    assert result.success
    assert result.fun <= scipy_result.cost * noise_scale**2 * (1 + 1e-9)


def test_many_badly_scaled_parameters_reach_optimum():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 130)) * np.logspace(-3, 3, 130)
    y = rng.normal(size=400)
    result = fg.minimize(
        lambda w, X, y: (np.mean((X @ w - y) ** 2), 2 * (X @ w - y) @ X / len(y)),
        np.zeros(130),
        True,
        data=(X, y),
        batch_size=None,
    )
    assert result.success and result.epochs == result.nit < 300
    assert result.fun == pytest.approx(np.linalg.lstsq(X, y)[1][0] / 400, rel=1e-10)


@pytest.mark.parametrize("minimize", [fg.minimize, fg.reference.minimize])
def test_history_path_and_structure_follow_each_step(minimize):
    def compute_value(p):
        return -rosen([p["a"], *p["b"]])

    result = minimize(compute_value, {"a": -1.0, "b": np.zeros(2)}, maximize=True, keep_path=True)
    assert result.success and result.path.shape == (result.nit + 1, 3)
    assert_allclose([result.x["a"], *result.x["b"]], 1, atol=1e-7)
    assert_array_equal(result.history, [-rosen(point) for point in result.path[1:]])
    assert (np.diff(result.history) > 0).all() and result.times.shape == (result.nit,)


@pytest.mark.parametrize(
    ("settings", "expected_success"),
    [
        ({"steps": 7}, False),
        ({"stop": lambda epoch: epoch.number == 7}, False),
        ({"stop": GradientNorm(1e-2)}, True),
        ({"stop": ParameterChange(1e-3)}, True),
    ],
)
def test_step_limit_and_stopping_criteria_end_run_early(settings, expected_success):
    complete_run = fg.minimize(rosen, [-1.2, 1], rosen_der)
    result = fg.minimize(rosen, [-1.2, 1], rosen_der, **settings)
    assert result.success == expected_success
    assert (result.nit < complete_run.nit) if expected_success else (result.nit == 7)
    assert_array_equal(result.history, complete_run.history[: result.nit])
    assert_allclose(fg.minimize(rosen, result.x, resume=result).x, 1, atol=1e-7)


def test_validation_restores_best_step():
    def compute_loss(x, targets):
        return np.mean(np.cosh(x - targets))

    settings = {"data": np.full(5, 9.0), "validation": np.full(5, 4.0), "batch_size": None}
    result = fg.minimize(compute_loss, 0.0, stop=NoImprovement(2), keep_path=True, **settings)
    best_index = result.validation_history.argmin()
    assert (result.x, result.nit) == (result.path[best_index + 1], best_index + 3)
    assert not result.success


@pytest.mark.parametrize("log", [math.log, np.log])
def test_line_search_stays_in_domain(log):
    result = fg.minimize(lambda x: x - 1e-7 * log(x), 5.0)
    assert result.success and result.x == pytest.approx(1e-7, rel=1e-6)


@pytest.mark.parametrize("optimizer", [None, fg.Adam()])
@pytest.mark.parametrize("convert", [np.float32, float, lambda value: float(value) / 3])
@pytest.mark.parametrize("target", [0.7, 4e3, 2e9])
def test_float32_function_is_minimized(optimizer, convert, target):
    result = fg.minimize(lambda x: convert(np.float32(x - target) ** 2), 0, optimizer=optimizer)
    assert result.success and result.x == pytest.approx(target, rel=1e-4)


def test_float32_loss_with_float64_penalty_is_minimized(X, y):
    def compute_loss(w):
        residuals = X.astype("f") @ w.astype("f") - y.astype("f")
        return float(np.mean(residuals**2)) + 1e-3 * w @ w

    expected = np.linalg.solve(X.T @ X / len(y) + 1e-3 * np.eye(3), X.T @ y / len(y))
    assert_allclose(fg.minimize(compute_loss, np.ones(3)).x, expected, atol=2e-3)


def test_success_is_false_for_small_gradient_in_flat_direction():
    def compute_value(p):
        return 1e6 * (p[0] - 1) ** 2 + 1e-9 * (p[1] - 500) ** 2

    result = fg.minimize(compute_value, [0, 0], optimizer=fg.SGD(1e-7), steps=80)
    assert result.x[0] == pytest.approx(1) and not result.success


def test_clip_norm_selects_an_optimizer_that_applies_it():
    default_result, adam_result = (
        fg.minimize(rosen, [0, 0], clip_norm=1, steps=5, optimizer=optimizer)
        for optimizer in (None, fg.Adam())
    )
    assert_array_equal(default_result.x, adam_result.x)
