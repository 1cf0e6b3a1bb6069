"""Hinge, quantile and epsilon-insensitive losses, and Huber's loss with a small `delta`."""

import numpy as np
import pytest
from sklearn.svm import SVC, SVR

import fastgd as fg
from fastgd.losses import EpsilonInsensitive, Huber, Quantile
from tests.optima import (
    assert_optimal,
    compute_objective,
    generate_one_hot_data,
    generate_target,
    generate_unscaled_data,
    solve_linear_program,
)

SHAPES = [(1500, 4), (200, 30)]  # The first selects smoothing, and the second interior-point.


@pytest.fixture(autouse=True)
def disable_interior_point_for_small_data(monkeypatch, disable_compiled_solvers):
    monkeypatch.setattr("fastgd.solvers.selection.MAX_INTERIOR_STEP_COST", 0)


@pytest.mark.parametrize("l1", [0, 0.05])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("q", [0.5, 0.95])
def test_quantile_fit_matches_linear_program(q, shape, l1):
    X, z = generate_unscaled_data(*shape)
    y = generate_target("quantile", z).round(1)
    assert_optimal(X, y, Quantile(q), solve_linear_program(X, y, q, 1 - q, l1=l1), 1e-5, l1=l1)


@pytest.mark.parametrize("shape", SHAPES)
def test_epsilon_insensitive_fit_matches_linear_program(shape):
    X, z = generate_unscaled_data(*shape)
    y = generate_target("squared", z)
    assert_optimal(X, y, EpsilonInsensitive(0.5), solve_linear_program(X, y, 1, 1, 0.5), 1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_hinge_with_l1_has_exact_zeros(shape):
    X = np.random.default_rng(0).normal(size=shape)
    y = generate_target("hinge", 3 * X[:, 0])
    expected_objective = solve_linear_program(X, 2.0 * y - 1, y, 1 - y, l1=0.05)
    coef = assert_optimal(X, y, "hinge", expected_objective, 1e-5, l1=0.05).coef
    assert coef[0] > 0
    assert (coef == 0).mean() >= 0.5


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("loss", ["hinge", "epsilon_insensitive"])
def test_support_vector_machine_matches_sklearn(loss, is_sparse):
    X, z = generate_one_hot_data(400, 40)
    X = X if is_sparse else X.toarray()
    y = generate_target(loss, z)
    result = fg.fit(X, y, loss, l2=0.01)
    recomputed_objective = compute_objective(result, X, y, l2=0.01)
    sklearn_model = (SVC if loss == "hinge" else SVR)(kernel="linear", C=1 / 4, tol=1e-9).fit(X, y)
    result.coef = (sklearn_model.coef_.toarray() if is_sparse else sklearn_model.coef_).ravel()
    result.intercept = sklearn_model.intercept_
    assert result.converged
    expected_objective = compute_objective(result, X, y, l2=0.01)
    np.testing.assert_allclose([recomputed_objective, result.objective], expected_objective, 1e-5)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_multiclass_hinge_objective_is_sum_of_one_vs_rest_objectives(is_sparse):
    X, z = generate_one_hot_data(300, 20)
    X = X if is_sparse else X.toarray()
    y = generate_target("hinge", z, output_count=3)
    expected_objective = sum(
        fg.fit(X, y == label, "hinge", l2=0.01, tol=1e-7).objective for label in range(3)
    )
    assert_optimal(X, y, "hinge", expected_objective, 1e-5, l2=0.01)


def test_huber_with_small_delta_matches_least_absolute_deviations():
    X, z = generate_unscaled_data(1500, 4)
    y = 1e6 * generate_target("squared", z)
    assert_optimal(X, y, Huber(1.0), solve_linear_program(X, y, 1, 1), 1e-6)


def test_quantile_fit_converges_on_noiseless_targets(X):
    result = fg.fit(X, X @ [1, -2, 0.5] + 3, "quantile")
    assert result.converged
    np.testing.assert_allclose([*result.coef, result.intercept], [1, -2, 0.5, 3], 1e-9)


def test_hinge_loss_is_zero_for_separable_classes(X):
    result = fg.fit(X, X[:, 0] > 0, "hinge")
    assert result.converged
    assert result.objective < 1e-9


def test_streamed_quantile_fit_matches_linear_program(disable_chunk_cache):
    X, z = generate_unscaled_data(1500, 4)
    y = generate_target("quantile", z)
    result = fg.fit([(X[:700], y[:700]), (X[700:], y[700:])], loss="quantile")
    assert result.converged
    np.testing.assert_allclose(result.objective, solve_linear_program(X, y, 0.5, 0.5), 1e-5)


def test_custom_nonsmooth_loss_requires_optimizer(X, y):
    class AbsoluteLoss(fg.losses.Loss):
        kinked = True

        def value(self, z, y):
            return abs(z - y)

        def derivative(self, z, y):
            return 1.0 if z > y else -1.0

    with pytest.raises(ValueError, match="needs an optimizer"):
        fg.fit(X, y, AbsoluteLoss())


def test_hard_margin_constraints_hold_after_rounding():
    rng = np.random.default_rng(0)
    X = 1e8 + rng.standard_normal((60, 5))
    signs = np.sign(X[:, 0] - 1e8)
    result = fg.fit(X, signs, "hinge", l2=1e-12, solver="interior-point")
    assert result.converged and (signs * (X @ result.coef + result.intercept)).min() >= 1
