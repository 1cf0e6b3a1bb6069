"""Small problems are solved by one kernel call, or else passed to the selected solvers."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import fastgd as fg
from fastgd.solvers.batch import sequence
from tests.optima import generate_target, generate_unscaled_data

ROW_COUNT = 90
_rng = np.random.default_rng(0)
SETTINGS = {
    "default": {},
    "ridge": {"l2": 0.1, "intercept": False},
    "lasso": {"l1": 0.05, "penalty_scale": [1, 0, 2, 1, 1, 1]},
    "bounds": {"bounds": (-0.02, [0.3, 0.1, np.inf, 0.0, 0.2, 0.2]), "l1": 0.01},
    "rows": {"sample_weight": _rng.integers(0, 3, ROW_COUNT), "offset": _rng.random(ROW_COUNT)},
}


def generate_data(loss):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(ROW_COUNT, 6)) + rng.normal(size=(ROW_COUNT, 1)) + [0, 0, 9, 0, 0, 0]
    return X, generate_target(loss, X[:, 0] - X[:, 1] / 2)


def fit_without_fallback(*args, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(sequence, "DecorrelatedSolver")
        return fg.fit(*args, **settings)


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("loss", ["squared", "logistic", "gamma"])
def test_small_fit_matches_general_newton_solver(loss, settings):
    X, y = generate_data(loss)
    actual = fit_without_fallback(X, y, loss, **settings)
    expected = fg.fit(X, y, loss, solver="newton", **settings)
    assert actual.converged and actual.solver == "newton" and actual.gap <= 1e-12
    assert_allclose(actual.coef, expected.coef, atol=1e-6)
    assert_allclose(actual.objective, expected.objective, 1e-11)
    assert_array_equal(actual.coef == 0, expected.coef == 0)
    assert_array_equal(actual.at_bounds, expected.at_bounds)


@pytest.mark.parametrize(
    "convert_matrix", [np.asfortranarray, lambda X: X.astype(np.int8), sp.csr_array]
)
def test_result_does_not_depend_on_storage(convert_matrix):
    X, y = generate_data("logistic")
    X = np.round(X) * (abs(X) > 1.5)
    settings = {"validation": 0.2, "l2": 0.01}
    actual = fit_without_fallback(convert_matrix(X), y, "logistic", **settings)
    assert_allclose(actual.coef, fg.fit(X, y, "logistic", **settings).coef, 1e-12)


def test_epoch_limit_returns_that_iterate_with_a_valid_gap():
    X, y = generate_data("logistic")
    optimum = fit_without_fallback(X, y, "logistic", keep_path=True)
    with pytest.warns(fg.ConvergenceWarning, match="raise epochs"):
        result = fit_without_fallback(X, y, "logistic", epochs=1)
    assert not result.converged
    assert_array_equal(result.coef, optimum.path[1, :-1])
    assert result.gap >= 1 - optimum.objective / result.objective > 1e-4


def test_step_is_shortened_after_overshooting():
    X, z = generate_unscaled_data(200, 3)
    y = np.random.default_rng(0).poisson(np.exp(3 * z))
    result = fit_without_fallback(X, y, "poisson")
    assert result.passes > result.epochs + 3 and (np.diff(result.history) < 0).all()
    assert_allclose(result.coef, fg.reference.fit(X, y, "poisson").coef, 1e-6)


@pytest.mark.parametrize("factor", [0.0, 1.0, 1e-170])
def test_singular_or_underflowing_hessian_falls_back(factor):
    X, y = generate_data("squared")
    X[:, 0] = factor * (X[:, 1] if factor == 1 else X[:, 0])
    assert_array_equal(fg.fit(X, y).coef, fg.fit(X, y, solver="newton").coef)


@pytest.mark.parametrize("settings_name", ["default", "ridge", "rows"])
@pytest.mark.parametrize("loss", ["hinge", fg.losses.Quantile(0.8), "epsilon_insensitive"], ids=str)
def test_small_nonsmooth_fit_matches_general_interior_point(loss, settings_name):
    X, y = generate_data(loss)
    settings = SETTINGS[settings_name]
    actual = fit_without_fallback(X, y, loss, **settings)
    expected = fg.fit(X, y, loss, solver="interior-point", tol=1e-9, **settings)
    assert actual.converged and actual.solver == "interior-point"
    assert (np.diff(actual.history) <= 0).all()
    assert -1e-8 <= actual.objective / expected.objective - 1 <= actual.gap + 1e-12 <= 1e-6


def test_least_squares_outputs_match_separate_fits():
    X, y = generate_data("squared")
    Y = np.column_stack([y, 1e4 * X[:, 3] ** 2, np.full(ROW_COUNT, 3.0)])
    offsets = np.random.default_rng(3).normal(size=Y.shape)
    actual = fit_without_fallback(X, Y, l2=0.1, offset=offsets)
    expected = [fg.fit(X, Y[:, k], l2=0.1, offset=offsets[:, k]) for k in range(3)]
    assert_allclose(actual.coef.T, [result.coef for result in expected], 1e-10)
    assert_allclose(actual.objective, sum(result.objective for result in expected), 1e-12)


@pytest.mark.parametrize("settings_name", ["default", "ridge", "rows"])
def test_small_softmax_matches_general_newton_solver(settings_name):
    X, _ = generate_data("squared")
    y = generate_target("logistic", X[:, 0] / 2, output_count=3)
    settings = SETTINGS[settings_name]
    actual = fit_without_fallback(X, y, "logistic", **settings)
    expected = fg.fit(X, y, "logistic", solver="newton", **settings)
    assert_allclose(actual.coef, expected.coef, atol=1e-6)
    assert_allclose(actual.objective, expected.objective, 1e-11)


def test_softmax_removes_a_penalized_shift_of_init():
    X, _ = generate_data("squared")
    y = generate_target("logistic", X[:, 0], output_count=3)
    expected = fg.fit(X, y, "logistic", l2=1e-3)
    init = expected.coef + 0.01, expected.intercept
    actual = fit_without_fallback(X, y, "logistic", l2=1e-3, init=init)
    assert_allclose(actual.coef, expected.coef, atol=1e-7)
