"""`minimize`: known minima, agreement with `fit` and the reference, mini-batches and errors."""

import collections
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numba import njit
from numba.core.event import install_recorder

import fastgd as fg
from fastgd.schedules import Cosine, InverseTime
from fastgd.stopping import GradientNorm, NoImprovement, ParameterChange


def compute_quadratic(x):
    return x**2 + 5 * x + 10


def compute_quadratic_2d(p):
    return p[0] ** 2 + p[1] ** 2 + 5 * p[0] + 2 * p[1] + 10


def compute_quadratic_2d_gradient(p):
    return 2 * p[0] + 5, 2 * p[1] + 2


def compute_rosenbrock(p):
    return (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2


def compute_rosenbrock_gradient(p):
    return np.array([-2 * (1 - p[0]) - 400 * p[0] * (p[1] - p[0] ** 2), 200 * (p[1] - p[0] ** 2)])


jitted_rosenbrock = njit(compute_rosenbrock)
jitted_gradient = njit(compute_rosenbrock_gradient)


class Signum(fg.Optimizer):
    beta: float = 0.9
    state = {"m": 0.0}  # noqa: RUF012

    def update(self, w, g, rate, t, m):
        m = self.beta * m + (1 - self.beta) * g
        return -rate * np.sign(m), m


EXPLICIT_RATE_OPTIMIZERS = [
    fg.SGD(InverseTime(0.1, 100)),
    fg.SGD(lambda t: [1e-3, 5e-4][t // 50]),
    fg.Momentum(2e-4, nesterov=True),
    fg.RMSProp(1e-3),
    fg.Adam(Cosine(0.05, 100, warmup=10), weight_decay=0.1),
    Signum(0.01),
]
AUTOMATIC_RATE_OPTIMIZERS = [fg.SGD(), fg.Momentum(), fg.RMSProp(), fg.Adam(), fg.FTRL(), fg.Lion()]


@pytest.mark.parametrize(
    ("f", "x0", "expected_x", "expected_value"),
    [
        (compute_quadratic, 0, -2.5, 3.75),
        (compute_quadratic, -2.5, -2.5, 3.75),
        (compute_quadratic, [7.0], [-2.5], 3.75),
        (compute_quadratic_2d, (3, 4), [-2.5, -1], 2.75),
        (compute_rosenbrock, [-1.2, 1], [1, 1], 0),
        (lambda x: (x - 1e6) ** 2, 0, 1e6, 0),
        (lambda x: 1e-14 * (x - 3) ** 2, 0, 3, 0),
        (lambda x: 1e14 * (x - 1 / 3) ** 2, 0, 1 / 3, 0),
        (lambda x: math.exp(x) - 2 * x, 50, math.log(2), 2 - 2 * math.log(2)),
        (lambda x: x - np.log(x), 300, 1, 1),
        (lambda p: 1e6 * (p[0] - 1) ** 2 + 0.01 * (p[1] - 2) ** 2, [0, 0], [1, 2], 0),
        (lambda p: ((p - np.arange(30)) ** 2).sum(), np.zeros(30, np.float32), np.arange(30), 0),
    ],
)
def test_default_solver_finds_known_minimum(f, x0, expected_x, expected_value):
    result = fg.minimize(f, x0)
    assert result.success
    assert np.shape(result.x) == np.shape(result.jac) == np.shape(x0)
    np.testing.assert_allclose(result.x, expected_x, atol=1e-6)
    assert result.fun == pytest.approx(expected_value, abs=1e-9)


def test_constant_learning_rate_gives_closed_form_iterates():
    result = fg.minimize(
        compute_quadratic, 10, lambda x: 2 * x + 5, optimizer=fg.SGD(0.3), steps=100, keep_path=True
    )
    expected_path = -2.5 + 12.5 * 0.4 ** np.arange(101)
    np.testing.assert_allclose(result.path, expected_path, atol=1e-12)
    np.testing.assert_allclose(result.history, compute_quadratic(expected_path[1:]))
    assert (result.nit, result.success, type(result.x)) == (100, True, float)
    assert result.times.shape == (100,) and (np.diff(result.times) >= 0).all()
    assert pickle.loads(pickle.dumps(result)).x == result.x


@pytest.mark.parametrize(
    "optimizer",
    EXPLICIT_RATE_OPTIMIZERS + AUTOMATIC_RATE_OPTIMIZERS,
    ids=lambda optimizer: type(optimizer).__name__,
)
def test_optimizer_matches_reference(optimizer):
    problem = compute_rosenbrock, [-1.2, 1], compute_rosenbrock_gradient
    actual, expected = (
        module.minimize(*problem, optimizer=optimizer, steps=55, keep_path=True)
        for module in (fg, fg.reference)
    )
    np.testing.assert_allclose(actual.path, expected.path, atol=1e-9)
    np.testing.assert_allclose(actual.history, expected.history, rtol=1e-8)


def test_full_batch_iterates_match_fit(X, y):
    def compute_gradient(w):
        return X.T @ (X @ w - y) / len(y)

    settings = {"optimizer": fg.Adam(0.1), "keep_path": True}
    fit_result = fg.fit(X, y, intercept=False, batch_size=None, epochs=30, **settings)
    result = fg.minimize(
        lambda w: np.mean((X @ w - y) ** 2) / 2, np.zeros(3), compute_gradient, steps=30, **settings
    )
    np.testing.assert_allclose(result.path, fit_result.path[:, :3], atol=1e-9)


@pytest.mark.parametrize(
    ("f", "x0", "gradient"),
    [
        (jitted_rosenbrock, [-1.2, 1], jitted_gradient),
        (jitted_rosenbrock, [-1.2, 1], None),
        (jitted_rosenbrock, [-1.2, 1], compute_rosenbrock_gradient),
        (njit(lambda p: p[0] ** 2 + p[1]), [1, 1], njit(lambda p: (2 * p[0], 1))),
        (njit(compute_quadratic), 1, njit(lambda x: 2 * x + 5)),
    ],
)
@pytest.mark.parametrize("optimizer", [fg.Adam(0.01), fg.Adam()], ids=["rate", "automatic rate"])
def test_jitted_function_matches_reference(f, x0, gradient, optimizer):
    actual, expected = (
        module.minimize(f, x0, gradient, optimizer=optimizer, steps=40, keep_path=True)
        for module in (fg, fg.reference)
    )
    np.testing.assert_allclose(actual.path, expected.path, atol=1e-7)


def test_new_x0_learning_rate_and_args_do_not_recompile():
    f = njit(lambda x, target: (x - target) ** 2)
    assert fg.minimize(f, 0, args=(1.0,), optimizer=fg.Adam()).x == pytest.approx(1)
    with install_recorder("numba:compile") as recorder:
        result = fg.minimize(f, 5, args=(2.0,), optimizer=fg.Adam(0.1), keep_path=True)
    assert result.x == pytest.approx(2)
    assert not recorder.buffer


@pytest.mark.parametrize(
    "optimizer", AUTOMATIC_RATE_OPTIMIZERS, ids=lambda optimizer: type(optimizer).__name__
)
def test_automatic_rate_is_monotone_and_terminates(optimizer):
    result = fg.minimize(
        compute_quadratic_2d, [300, -40], compute_quadratic_2d_gradient, optimizer=optimizer
    )
    np.testing.assert_allclose(result.x, [-2.5, -1], atol=1e-6)
    assert (np.diff(result.history) <= 0).all() and result.nit < 500


@pytest.mark.parametrize("minimize", [fg.minimize, fg.reference.minimize])
@pytest.mark.parametrize("gradient", [None, lambda x: -2 * x - 5])
@pytest.mark.parametrize("optimizer", [fg.SGD(0.1), fg.Adam()])
def test_maximize_reports_unsigned_values(minimize, gradient, optimizer):
    result = minimize(
        lambda x: -compute_quadratic(x), 3, gradient, optimizer=optimizer, maximize=True
    )
    assert (result.x, result.fun) == pytest.approx((-2.5, -3.75))
    assert result.success and result.history[0] < result.history[-1] == result.fun


@pytest.mark.parametrize(
    ("stop", "expected_steps", "expected_success"),
    [  # From 10 at a rate of 0.25, step t has the gradient 25 / 2^t and length 12.5 / 2^t.
        (GradientNorm(1e-3), 15, True),
        (ParameterChange(1e-3), 14, True),
        ([GradientNorm(1e-3), ParameterChange(0.1)], 7, True),
        (lambda step: step.objective < 4, 5, False),
        (lambda step: step.number == 3, 3, False),
    ],
)
def test_stopping_criterion_ends_run_at_first_qualifying_step(
    stop, expected_steps, expected_success
):
    evaluated_points = []

    def record_call(x):
        evaluated_points.append(x)
        return compute_quadratic(x)

    result = fg.minimize(record_call, 10, lambda x: 2 * x + 5, optimizer=fg.SGD(0.25), stop=stop)
    assert (result.nit, result.success) == (expected_steps, expected_success)
    assert len(evaluated_points) <= expected_steps + 9  # Includes the two gradient checks.
    assert result.message.startswith("stopped by")


def test_no_improvement_restores_best_point():
    result = fg.minimize(
        compute_quadratic, 10, optimizer=fg.Momentum(0.1), stop=NoImprovement(3), keep_path=True
    )
    best_index = result.history.argmin()
    assert result.nit == best_index + 4
    assert (result.x, result.fun) == (result.path[best_index + 1], result.history[best_index])


@pytest.mark.parametrize(
    ("f", "settings"),
    [
        (compute_quadratic, {"optimizer": fg.SGD(0.01), "steps": 10}),
        (compute_quadratic, {"optimizer": fg.SGD(1.0)}),
        (compute_quadratic, {"optimizer": fg.SGD(1e-9), "stop": ParameterChange()}),
        (lambda x: 1e-12 * compute_quadratic(x), {"optimizer": fg.SGD(0.1)}),
    ],
)
def test_success_is_false_before_convergence(f, settings):
    assert not fg.minimize(f, 10, **settings).success


@pytest.mark.parametrize("minimize", [fg.minimize, fg.reference.minimize])
@pytest.mark.parametrize(
    ("f", "rate"),
    [
        (compute_quadratic, 1.01),
        (compute_quadratic, 1e6),
        (math.cosh, 1),
        (lambda x: x - np.log(x), 9),
    ],
)
def test_divergence_error_suggests_stable_rate(minimize, f, rate):
    with pytest.raises(fg.DivergenceError, match="too large") as exception_info:
        minimize(f, 5, optimizer=fg.SGD(rate), steps=100, keep_path=True)
    result = exception_info.value.result
    assert not result.success and len(result.path) == len(result.history) + 1
    assert minimize(f, 5, optimizer=fg.SGD(exception_info.value.suggested_rate), steps=100).fun < f(
        5
    )


def test_error_identifies_unbounded_function_or_incorrect_gradient():
    with pytest.raises(fg.DivergenceError, match="no minimum"):
        fg.minimize(lambda x: x**3, -1)
    with pytest.raises(fg.DivergenceError, match="no maximum"):
        fg.minimize(compute_quadratic, 1, optimizer=fg.SGD(0.5), maximize=True)
    with pytest.raises(ValueError, match="the gradient does not match f"):
        fg.minimize(compute_quadratic, 1, lambda x: -2 * x - 5, optimizer=fg.SGD(0.1))


@pytest.mark.parametrize("decorator", [lambda f: f, njit], ids=["python", "jitted"])
def test_function_may_mutate_its_argument(decorator):
    def mutate_and_evaluate(p):
        p -= 1
        return p[0] ** 2 + p[1] ** 2

    x0 = np.array([3.0, 4.0])
    np.testing.assert_allclose(fg.minimize(decorator(mutate_and_evaluate), x0).x, [1, 1], atol=1e-6)
    assert x0.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("arguments", "error_type", "message_pattern"),
    [
        ({"f": 3}, TypeError, "f must be a function"),
        ({"f": lambda p: None}, TypeError, "f returned None"),
        ({"f": lambda p: p}, ValueError, "f must return one number"),
        ({"f": lambda p: np.log(-p[0])}, ValueError, "f must be finite at x0"),
        ({"x0": [1, np.nan]}, ValueError, "x0 holds NaN"),
        ({"x0": []}, ValueError, "x0 must contain at least one number"),
        ({"x0": "1"}, ValueError, "x0 must hold numbers"),
        ({"gradient": 3}, TypeError, "gradient must be a function"),
        ({"gradient": True}, TypeError, "must return a pair"),
        ({"gradient": lambda p: 1.0}, ValueError, "gradient must return 2 numbers"),
        ({"gradient": lambda p: p / 0}, ValueError, "gradient must be finite"),
        ({"optimizer": "adam"}, TypeError, "optimizer must be an Optimizer"),
        ({"optimizer": fg.Adam(weight_decay=0.1)}, ValueError, "needs a learning_rate"),
        ({"args": 1.0}, TypeError, "args must be a tuple"),
        ({"steps": 0}, ValueError, "steps must be at least 1"),
        ({"epochs": 5}, TypeError, "epochs needs data"),
        ({"data": ([1], [1]), "steps": 5}, TypeError, "epochs, not steps"),
        ({"data": ([1, 2], [1])}, ValueError, r"same rows.*\[2, 1\]"),
        ({"data": (pd.Series([1, 2]), pd.Series([1, 2])[::-1])}, ValueError, "another order"),
        ({"data": ([1],), "validation": 0.5}, ValueError, "too few to split"),
        ({"data": ([1],), "validation": ([[1, 2]],)}, ValueError, "rows of shapes"),
        ({"f": lambda p: (1.0, p)}, TypeError, "pass gradient=True"),
        ({"f": np.sum, "x0": np.ones((2, 3)), "gradient": np.transpose}, ValueError, r"\(2, 3\)"),
        ({"f": len, "x0": {"a": 1, "b": 2}, "gradient": lambda p: {"a": 1}}, ValueError, "'b'"),
        ({"clip_norm": 0}, ValueError, "clip_norm must be in"),
        ({"resume": 3}, TypeError, "resume must be a result"),
    ],
)
def test_invalid_argument_raises_descriptive_error(arguments, error_type, message_pattern):
    with pytest.raises(error_type, match=message_pattern):
        fg.minimize(**{"f": compute_quadratic_2d, "x0": [1, 2]} | arguments)


def evaluate_least_squares(p, X, y):
    """Return half the mean squared error of the linear model `p`, and its gradient."""
    w, b = p
    residuals = X @ w + b - y
    return (residuals * residuals).mean() / 2, (
        X.T @ residuals / X.dtype.type(len(y)),
        residuals.mean(),
    )


def evaluate_network(p, X, y):
    """Return the same loss and gradient for a network with one hidden tanh layer."""
    hidden = np.tanh(X @ p[0] + p[1])
    output_gradient = (hidden @ p[2] - y) / len(y)
    hidden_gradient = np.outer(output_gradient, p[2]) * (1 - hidden * hidden)
    gradient = X.T @ hidden_gradient, hidden_gradient.sum(0), hidden.T @ output_gradient
    return len(y) * output_gradient @ output_gradient / 2, gradient


jitted_least_squares = njit(evaluate_least_squares)
LINEAR_X0 = np.zeros(3), 0.0
NETWORK_X0 = tuple(np.random.default_rng(0).normal(0, 0.5, shape) for shape in [(3, 8), 8, 8])


def assert_same_parameters(actual, expected, tolerance=0.0):
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "f", [evaluate_least_squares, jitted_least_squares], ids=["python", "jitted"]
)
@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 32, "seed": 3},
        {"batch_size": 1, "order": "replacement"},
        {"batch_size": 999, "order": "sequential"},
        {"batch_size": None},
    ],
    ids=str,
)
def test_mini_batch_iterates_match_fit(X, y, f, settings):
    settings = settings | {"optimizer": fg.Adam(Cosine(0.1, 600)), "epochs": 3, "keep_path": True}
    fit_result = fg.fit(X, y, **settings)
    result = fg.minimize(f, LINEAR_X0, True, data=(np.asfortranarray(X), y), **settings)
    np.testing.assert_allclose(result.path, fit_result.path, atol=1e-9)
    assert (result.epochs, result.nit) == (3, 3 * math.ceil(200 / (settings["batch_size"] or 200)))
    value, gradient = evaluate_least_squares(result.x, X, y)
    assert (result.fun, result.start_objective) == pytest.approx((value, np.mean(y**2) / 2))
    assert_same_parameters(result.jac, gradient, 1e-12)


@pytest.mark.parametrize("optimizer", [fg.Adam(0.05, weight_decay=0.1), Signum(0.01), fg.SGD()])
def test_neural_network_matches_reference(X, y, optimizer):
    settings = {"data": (X, y), "epochs": 3, "clip_norm": 1.5, "keep_path": "updates"}
    actual, expected = (
        module.minimize(evaluate_network, NETWORK_X0, True, optimizer=optimizer, **settings)
        for module in (fg, fg.reference)
    )
    assert actual.path.shape == (1 + 3 * 7, 40)
    np.testing.assert_allclose(actual.path, expected.path, atol=1e-9)
    np.testing.assert_allclose(actual.history, expected.history, rtol=1e-9)


def test_epoch_visits_each_row_once_and_reports_mean_batch_value():
    batches = []
    row_indices = np.arange(20_000)

    def record_batch(x, batch_indices, sparse_rows, factor):
        batches.append(batch_indices.copy())
        assert (sparse_rows.toarray()[:, 0] == batch_indices).all()
        return factor * batch_indices.mean(), 0.0

    data = row_indices, sp.coo_array(row_indices[:, None])
    settings = {"batch_size": 3000, "epochs": 1, "optimizer": fg.SGD(1), "args": (2,)}
    result = fg.minimize(
        record_batch, 0, True, data=data, stop=lambda _: batches.append(None), **settings
    )
    epoch_end = [batch is None for batch in batches].index(True)
    epoch_order = np.concatenate(batches[epoch_end - 7 : epoch_end])
    assert sorted(epoch_order) == row_indices.tolist() != epoch_order.tolist()
    assert (result.fun, *result.history) == pytest.approx((19_999, 19_999))


def test_clip_norm_rescales_entire_gradient():
    result = fg.minimize(lambda p: p @ [3, 4], [0, 0], optimizer=fg.SGD(1), steps=1, clip_norm=0.5)
    np.testing.assert_allclose(result.x, [-0.3, -0.4])


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize("gradient", [None, lambda p: p])
def test_result_preserves_structure_of_x0(gradient):
    def compute_value(p):
        return ((p["w"] ** 2).sum() + p[7][0].first ** 2 + p[7][0].second[0] ** 2) / 2

    x0 = {"w": np.ones((2, 1, 3)), 7: [Pair(4, (8.0,))]}
    result = fg.minimize(compute_value, x0, gradient, optimizer=fg.SGD(0.5), steps=2)
    for parameters in (result.x, result.jac):
        np.testing.assert_allclose(parameters["w"], x0["w"] / 4, strict=True)
        assert type(parameters[7]) is list and parameters[7][0].first == pytest.approx(1)
        assert parameters[7][0].second == pytest.approx([2])
    matrix_result = fg.minimize(lambda x: (x**2).sum() / 2, np.eye(2), gradient, keep_path=True)
    assert matrix_result.x.shape == matrix_result.path.shape[1:] == (2, 2) and matrix_result.success


def test_jitted_function_accepts_dict_parameters():
    @njit
    def evaluate_loss(p, y):
        return (p["a"] - y[0]) ** 2 + p["b"][0, 1] ** 2, {"b": 2 * p["b"], "a": 2 * (p["a"] - y[0])}

    x0 = {"a": 0, "b": np.ones((1, 2))}
    settings = {"optimizer": fg.SGD(0.25), "epochs": 2}
    result = fg.minimize(evaluate_loss, x0, True, data=np.full(32, 4.0), **settings)
    assert result.x["a"] == 3 and result.x["b"].tolist() == [[0.25, 0.25]]


def test_float32_model_keeps_dtype_and_resumes_exactly(X, y):
    def evaluate_loss(w, X, y):
        assert w.dtype == X.dtype == np.float32
        return np.mean((X @ w - y) ** 2) / 2, X.T @ (X @ w - y) / len(y)

    x0 = np.zeros(3, "f")
    settings = {"data": (X.astype("f"), y), "optimizer": fg.Adam(0.1)}
    first_run = fg.minimize(evaluate_loss, x0, True, epochs=1, **settings)
    resumed = fg.minimize(evaluate_loss, first_run.x, True, epochs=1, resume=first_run, **settings)
    uninterrupted = fg.minimize(evaluate_loss, x0, True, epochs=2, **settings)
    np.testing.assert_array_equal(resumed.x, uninterrupted.x, strict=True)
    assert uninterrupted.x.dtype == np.float32


@pytest.mark.parametrize("optimizer", [fg.Adam(lambda t: 0.1 / (1 + t)), fg.Adam()])
@pytest.mark.parametrize("batch_size", [32, None])
def test_resumed_run_equals_uninterrupted_run(X, y, optimizer, batch_size):
    settings = {"gradient": True, "data": (X, y), "optimizer": optimizer, "batch_size": batch_size}
    uninterrupted = fg.minimize(evaluate_network, NETWORK_X0, epochs=5, seed=4, **settings)
    first_run = pickle.loads(
        pickle.dumps(fg.minimize(evaluate_network, NETWORK_X0, epochs=2, seed=4, **settings))
    )
    for _ in range(2):
        resumed = fg.minimize(evaluate_network, first_run.x, epochs=3, resume=first_run, **settings)
        assert_same_parameters(resumed.x, uninterrupted.x)
    np.testing.assert_array_equal([*first_run.history, *resumed.history], uninterrupted.history)
    with pytest.raises(ValueError, match="resume has Adam's state"):
        fg.minimize(
            evaluate_network, first_run.x, resume=first_run, **settings | {"optimizer": fg.SGD(0.1)}
        )


@pytest.mark.parametrize("batch_size", [8, None])
def test_early_stopping_restores_best_validation_epoch(X, y, batch_size):
    validation = X[100:], y[100:] / 2
    stop = NoImprovement(3)
    settings = {"optimizer": fg.SGD(0.01), "epochs": 500, "batch_size": batch_size, "stop": stop}
    result = fg.minimize(
        evaluate_least_squares, LINEAR_X0, True, data=(X, y), validation=validation, **settings
    )
    best_index = result.validation_history.argmin()
    assert result.epochs == best_index + 4 and result.message.startswith("stopped by NoImprovement")
    assert evaluate_least_squares(result.x, *validation)[0] == pytest.approx(
        result.validation_history[best_index]
    )
    assert evaluate_least_squares(result.x, X, y)[0] == pytest.approx(result.fun)


def test_validation_fraction_is_excluded_from_training():
    result = fg.minimize(
        lambda x, rows: ((x - 1) ** 2 @ rows.mean(0), 2 * (x - 1) * rows.mean(0)),
        np.zeros(40),
        True,
        data=np.eye(40),
        validation=0.25,
    )
    assert (result.x == 0).sum() == 10 and (result.validation_history == 1).all()


@pytest.mark.parametrize(
    "optimizer", AUTOMATIC_RATE_OPTIMIZERS, ids=lambda optimizer: type(optimizer).__name__
)
@pytest.mark.parametrize("scale", [1e-3, 1e4])
def test_automatic_mini_batch_rate_is_monotone_at_any_target_scale(X, y, optimizer, scale):
    result = fg.minimize(
        evaluate_least_squares, LINEAR_X0, True, data=(X, scale * y), optimizer=optimizer
    )
    assert (np.diff([result.start_objective, *result.history]) <= 0).all()
    assert result.fun < 2 * fg.fit(X, scale * y).objective


def test_maximize_converges_with_mini_batches(X, y):
    def compute_negative_loss(w, X, y):
        return -np.mean((X @ w - y) ** 2)

    for optimizer in (fg.SGD(0.1), fg.SGD()):
        settings = {"data": (X, y), "validation": 0.2, "optimizer": optimizer, "epochs": 9}
        result = fg.minimize(compute_negative_loss, np.zeros(3), maximize=True, **settings)
        assert -0.02 < min(result.fun, result.history[-1], result.validation_history[-1]) < 0


@pytest.mark.parametrize(
    "f", [evaluate_least_squares, jitted_least_squares], ids=["python", "jitted"]
)
def test_mini_batch_divergence_error_suggests_stable_rate(X, y, f):
    with pytest.raises(fg.DivergenceError, match="too large") as exception_info:
        fg.minimize(f, LINEAR_X0, True, data=(X, y), optimizer=fg.Adam(1e8))
    rate = exception_info.value.suggested_rate
    assert fg.minimize(f, LINEAR_X0, True, data=(X, y), optimizer=fg.Adam(rate)).fun < 2


def test_jax_model_matches_numpy_model(X, y):
    jax = pytest.importorskip("jax")

    @jax.jit
    @jax.value_and_grad
    def evaluate_loss(p, X, y):
        return ((X @ p["w"] + p["b"] - y) ** 2).mean() / 2

    settings = {"data": (jax.numpy.asarray(X), y), "optimizer": fg.Adam(0.1), "epochs": 2}
    result = fg.minimize(evaluate_loss, {"w": jax.numpy.zeros(3), "b": 0.0}, True, **settings)
    expected = fg.minimize(evaluate_least_squares, LINEAR_X0, True, **settings)
    assert_same_parameters(result.x.values(), expected.x, 1e-4)


def test_compiled_loop_reports_uncompilable_optimizer_method():
    class Uncompilable(fg.Optimizer):
        def update(self, w, g, rate, t):
            return -rate * compute_quadratic(g)

    with pytest.raises(TypeError, match=r"Uncompilable\.update cannot be compiled"):
        fg.minimize(jitted_rosenbrock, [0, 0], optimizer=Uncompilable(0.1))


@pytest.mark.parametrize("sign", [1, -1])
def test_final_value_is_compared_with_initial_value_on_all_rows(sign):
    noise = sign * np.random.default_rng(0).normal(size=20_000)
    settings = {"data": noise, "optimizer": fg.SGD(1e-12), "batch_size": 1000, "epochs": 1}
    result = fg.minimize(lambda x, noise: (1e3 * x + noise.mean(), 1e3), 0, True, **settings)
    assert result.message == "ran all its epochs"
