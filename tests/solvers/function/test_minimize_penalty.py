"""`minimize` with `l2` and `bounds`."""

import collections
import math

import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import lsq_linear, rosen, rosen_der

import fastgd as fg
from fastgd.stopping import GradientNorm

TARGET = np.array([-1.0, 2.0, 5.0])
Pair = collections.namedtuple("Pair", "first second")


def evaluate_least_squares(w, X, y):
    residuals = X @ w - y
    return np.mean(residuals**2) / 2, residuals @ X / len(y)


def compute_distance(x):
    return ((x - TARGET) ** 2).sum() / 2


@pytest.mark.parametrize(
    "optimizer", [fg.SGD(0.05), fg.Adam(0.05), fg.FTRL(0.5)], ids=lambda o: type(o).__name__
)
@pytest.mark.parametrize("batch_size", [32, None])
@pytest.mark.parametrize("bounds", [None, (-0.5, 0.8)])
def test_penalized_steps_match_fit_and_reference(X, y, optimizer, batch_size, bounds):
    settings = {"optimizer": optimizer, "batch_size": batch_size, "epochs": 4, "keep_path": True}
    settings |= {"l2": 0.3, "bounds": bounds}
    expected = fg.reference.fit(X, y, intercept=False, **settings)
    for minimize in fg.minimize, fg.reference.minimize:
        result = minimize(evaluate_least_squares, np.zeros(3), True, data=(X, y), **settings)
        assert_allclose(result.path, expected.path[:, :3], atol=1e-9)
        assert result.fun == pytest.approx(expected.objective)
        assert_allclose(result.jac, evaluate_least_squares(result.x, X, y)[1] + 0.3 * result.x)


@pytest.mark.parametrize("optimizer", [None, fg.Adam(), fg.SGD(0.3)])
@pytest.mark.parametrize("maximize", [False, True])
def test_function_is_called_only_within_bounds(optimizer, maximize):
    sign = -1 if maximize else 1

    def compute_value(x):
        assert (x >= 0).all() and (x <= 2).all()
        return sign * compute_distance(x)

    settings = {"optimizer": optimizer, "maximize": maximize, "bounds": (0, 2), "l2": 1.0}
    result = fg.minimize(compute_value, [9, -9, 1], **settings)
    assert result.success and result.x[0] == 0 and result.x[2] == 2
    assert result.x[1] == pytest.approx(1, abs=1e-6)
    assert result.fun == pytest.approx(sign * 8) == result.history[-1]
    assert_allclose(sign * result.jac, [1, 0, -1], atol=1e-5)


@pytest.mark.parametrize(("column_count", "max_scale"), [(8, 1e4), (40, 1e2), (130, 1e2)])
def test_default_solver_matches_bounded_least_squares(column_count, max_scale):
    rng = np.random.default_rng(column_count)
    scales = np.geomspace(1 / max_scale, max_scale, column_count)
    X = (rng.normal(size=(300, column_count)) + 3 * rng.normal(size=(300, 1))) * scales
    y = X @ (rng.normal(size=column_count) / scales) + rng.normal(size=300)
    expected = lsq_linear(X / scales, y, (0, 1), "bvls", tol=1e-14)
    settings = {"args": (X, y), "bounds": (0, 1 / scales)}
    result = fg.minimize(evaluate_least_squares, np.zeros(column_count), True, **settings)
    assert result.success and result.fun == pytest.approx(expected.cost / 300, rel=1e-9)
    assert_array_equal(result.x == 0, expected.active_mask == -1)


def test_compiled_differences_are_one_sided_at_bounds():
    f = njit(lambda x: x[0] * math.sqrt(x[0]) ** 4 + x[0] + (x[1] - 3) ** 2)
    result = fg.minimize(f, [1, 1], optimizer=fg.Adam(), bounds=[(0, None), (None, 2)])
    assert result.success and result.x.tolist() == [0, 2]
    assert_allclose(result.jac, [1, -2], atol=1e-7)


@pytest.mark.parametrize("optimizer", [None, fg.SGD(0.3), fg.Adam()])
@pytest.mark.parametrize("has_callback", [False, True])
def test_gradient_norm_is_projected(optimizer, has_callback):
    settings = {"bounds": (0, 3), "stop": GradientNorm(1e-3), "optimizer": optimizer}
    callback = (lambda epoch: None) if has_callback else None
    result = fg.minimize(compute_distance, [1, 1, 1], callback=callback, **settings)
    assert result.success and result.message.startswith("stopped by GradientNorm")
    assert_allclose(result.x, [0, 2, 3], atol=1e-3)


def test_success_is_false_at_bound_that_does_not_block_descent():
    assert not fg.minimize(
        compute_distance, [0, 0, 0], bounds=(0, 3), optimizer=fg.SGD(1e-12)
    ).success


@pytest.mark.parametrize("gradient", [None, rosen_der])
def test_equal_bounds_fix_a_parameter(gradient):
    result = fg.minimize(rosen, [0, 0], gradient, bounds={0: (0.5, 0.5)})
    assert result.success and result.x[0] == 0.5 and result.x[1] == pytest.approx(0.25)


def test_optimum_near_singular_bound_is_found():
    result = fg.minimize(lambda x: x - 1e-7 * math.log(x), 5.0, bounds=(0, None))
    assert result.success and result.x == pytest.approx(1e-7, rel=1e-6)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"bounds": {"w": (0, None)}}, [0, 2, 5, -1, 2]),
        ({"bounds": {"pair": {"second": (None, 1)}, "w": {2: (0, 3)}}}, [-1, 2, 3, -1, 1]),
        ({"bounds": ({"w": [None, 3, 0]}, {"pair": (-2, None), "w": 4})}, [-1, 3, 4, -2, 2]),
        ({"bounds": {"pair": [(0, 1), None]}}, [-1, 2, 5, 0, 2]),
        ({"l2": {"w": [0, 1, 4]}}, [-1, 1, 1, -1, 2]),
        ({"l2": {"pair": 1}}, [-1, 2, 5, -0.5, 1]),
    ],
)
def test_settings_follow_structure_of_x0(settings, expected):
    def compute_value(p):
        return compute_distance(p["w"]) + compute_distance(np.array([*p["pair"], 5]))

    result = fg.minimize(compute_value, {"w": np.ones(3), "pair": Pair(0.0, 0.0)}, **settings)
    assert_allclose([*result.x["w"], *result.x["pair"]], expected, atol=1e-7)


@pytest.mark.parametrize(
    ("settings", "error_type", "message_pattern"),
    [
        ({"bounds": (1, 0)}, ValueError, r"no value for x\[0\]: low is 1"),
        ({"bounds": (np.nan, 0)}, ValueError, "no value for"),
        ({"bounds": 0}, TypeError, r"must be \(low, high\)"),
        ({"bounds": ((0, None), (0, None))}, ValueError, "ambiguous"),
        ({"bounds": [(0, 1)]}, ValueError, "1 entries, but that part of x0 has 2"),
        ({"bounds": {"theta": (0, 1)}}, ValueError, "the key 'theta'"),
        ({"bounds": ([0, 0, 0], None)}, ValueError, r"bounds\[0\].*shape \(2,\)"),
        ({"l2": -1}, ValueError, "l2 must be in"),
        ({"l2": [1, np.inf]}, ValueError, r"l2 must be finite.*x\[1\]"),
    ],
)
def test_invalid_penalty_raises_descriptive_error(settings, error_type, message_pattern):
    with pytest.raises(error_type, match=message_pattern):
        fg.minimize(rosen, [0, 0], **settings)


def test_validation_value_excludes_penalty(X, y):
    settings = {"data": (X, y), "validation": (X[:9], y[:9]), "l2": 1.0, "epochs": 1}
    result = fg.minimize(evaluate_least_squares, np.ones(3), True, **settings)
    expected = evaluate_least_squares(result.x, X[:9], y[:9])[0]
    assert result.validation_history[-1] == pytest.approx(expected)
