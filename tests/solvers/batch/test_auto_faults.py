"""The default fit handles degenerate data and extreme magnitudes."""

from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse as sp

import fastgd as fg
from tests.optima import assert_optimal

pytestmark = pytest.mark.usefixtures("toggle_compiled_solvers")


def solve_least_squares(X, y):
    return np.linalg.lstsq(np.c_[X, np.ones(len(X))], y)[0]


@pytest.mark.parametrize("y_scale", [1e-120, 1, 1e120])
@pytest.mark.parametrize("x_scale", [1e-140, 1000, 1e140])
def test_fit_is_accurate_at_extreme_scales(X, y, x_scale, y_scale):
    result = fg.fit(X * x_scale, y * y_scale)
    assert result.converged
    np.testing.assert_allclose(result.coef * x_scale / y_scale, solve_least_squares(X, y)[:3], 1e-9)


def test_row_of_zero_weight_may_have_any_finite_value(X, y):
    weights = np.arange(len(y)) > 0
    X[0, 1] = 1e200
    result = fg.fit(X, y, sample_weight=weights)
    np.testing.assert_allclose(result.coef, solve_least_squares(X[1:], y[1:])[:3], 1e-9)
    X[0, 1] = np.nan
    with pytest.raises(ValueError, match="NaN at row 0, column 1"):
        fg.fit(X, y, sample_weight=weights)


def test_quantile_fit_without_columns_returns_the_median(y):
    result = fg.fit(np.empty((199, 0)), y[1:], "quantile")
    assert result.converged
    np.testing.assert_allclose(result.intercept, np.median(y[1:]), 1e-6)


def test_fit_rejects_target_whose_square_underflows(X, y):
    with pytest.raises(ValueError, match="scale it"):
        fg.fit(X, y * 1e-200)


@pytest.mark.parametrize("make_matrix", [np.asarray, sp.csr_array])
def test_fit_is_accurate_with_shifted_columns_and_target(X, y, make_matrix):
    shifted_X = np.add(X, [1.7e9, 2020, 0])
    result = fg.fit(make_matrix(shifted_X), y + 100)
    assert result.converged
    np.testing.assert_allclose(result.coef, solve_least_squares(X, y)[:3], 1e-5)


def test_duplicate_sparse_entries_are_summed(X, y):
    entry_values = np.c_[X + 1e3, X - 1e3].ravel() / 2
    X_with_duplicates = sp.csr_array(
        (entry_values, np.tile([0, 1, 2], 400), np.arange(201) * 6), X.shape
    )
    np.testing.assert_allclose(
        fg.fit(X_with_duplicates, y).coef, solve_least_squares(X, y)[:3], 1e-8
    )


def test_constant_column_gets_zero_and_duplicate_columns_get_equal_coefficients(X, y):
    result = fg.fit(np.c_[X, X[:, 0], np.full(200, 7.0)], y)
    w0, w1, w2, _ = solve_least_squares(X, y)
    assert result.converged
    assert result.coef[4] == 0
    np.testing.assert_allclose(result.coef[:4], [w0 / 2, w1, w2, w0 / 2], 1e-5)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_fit_reaches_optimum_with_full_one_hot_encoding_and_intercept(X, c, loss):
    assert_optimal(np.c_[X, np.eye(4)[np.arange(200) % 4]], c.astype(float), loss)


def compute_exact_objective(X, y):
    """Return the minimum objective, by Gram-Schmidt in exact rational arithmetic."""
    columns = [np.array(list(map(Fraction, column))) for column in (np.ones(len(y)), *X.T, y)]
    for i, column in enumerate(columns[:-1]):
        for later_column in columns[i + 1 :]:
            later_column -= column * (later_column @ column / (column @ column))
    return float(columns[-1] @ columns[-1] / len(y) / 2)


@pytest.mark.parametrize("degree", [5, 8, 10])
def test_polynomial_fit_matches_exact_objective(degree):
    x = np.linspace(-9, -3, 40).round(2)
    X = x[:, None] ** np.arange(1, degree + 1)
    y = np.sin(2 * x).round(2)
    result = fg.fit(X, y)
    assert result.converged
    np.testing.assert_allclose(result.objective, compute_exact_objective(X, y), 1e-6)


def test_streamed_polynomial_fit_matches_exact_objective():
    x = np.linspace(-9, -3, 40).round(2)
    X = x[:, None] ** np.arange(1, 11)
    y = np.sin(5 * x).round(2)
    result = fg.fit([(X[:25], y[:25]), (X[25:], y[25:])], cache_bytes=0)
    assert result.converged
    np.testing.assert_allclose(result.objective, compute_exact_objective(X, y), 1e-6)


def test_coefficients_are_accurate_with_large_residuals():
    x = np.arange(21.0)
    X = x[:, None] ** np.arange(1, 6)
    noise = np.zeros(21)
    noise[3:10] = 1e6 * np.array([1, -6, 15, -20, 15, -6, 1])  # Orthogonal to every column.
    result = fg.fit(X, 1 + X.sum(axis=1) + noise)
    np.testing.assert_allclose([*result.coef, result.intercept], 1, 1e-4)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
@pytest.mark.parametrize("row_count", [1, 2, 4, 200])
def test_fit_converges_when_residuals_are_zero(X, row_count, loss):
    y = fg.losses.resolve_loss(loss).predict(X[:row_count] @ [1, -2, 0.5] + 1)
    result = fg.fit(X[:row_count], y, loss)
    assert result.converged
    np.testing.assert_allclose(result.predict(X[:row_count]), y, 1e-5)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_fit_predicts_zero_for_zero_targets(X, loss):
    result = fg.fit(X, np.zeros(200), loss)
    assert result.converged
    assert abs(result.predict(X)).max() < 1e-9


@pytest.mark.parametrize(
    ("loss", "initial_intercept"), [("logistic", 1e4), ("poisson", 50), ("poisson", -1e4)]
)
def test_distant_initial_point_reaches_same_optimum(X, c, loss, initial_intercept):
    result = fg.fit(
        X, c, loss, init=(np.full(3, min(abs(initial_intercept), 50.0)), initial_intercept)
    )
    assert result.converged
    np.testing.assert_allclose(result.objective, fg.fit(X, c, loss).objective, 1e-7)


@pytest.mark.parametrize("loss", ["logistic", "poisson"])
def test_offset_is_equivalent_to_column_with_fixed_coefficient(X, c, loss):
    full_result = fg.fit(X, c, loss)
    offset_result = fg.fit(X[:, 1:], c, loss, offset=full_result.coef[0] * X[:, 0] + 300)
    np.testing.assert_allclose(
        [*offset_result.coef, offset_result.intercept + 300],
        [*full_result.coef[1:], full_result.intercept],
        1e-6,
    )


def test_fit_warns_when_epoch_limit_prevents_convergence(X, c):
    with pytest.warns(fg.ConvergenceWarning, match="raise epochs"):
        result = fg.fit(X, c, "logistic", epochs=2)
    assert (result.converged, result.epochs) == (False, 2)


def test_fit_initialized_at_optimum_takes_one_epoch(X, c):
    assert fg.fit(X, c, "logistic", init=fg.fit(X, c, "logistic")).epochs == 1


def test_stop_callback_truncates_history_and_path(X, c):
    result = fg.fit(X, c, "logistic", keep_path=True, stop=lambda epoch: epoch.number == 2)
    assert (result.converged, len(result.path)) == (False, 3)
    assert np.log(2) > result.history[0] > result.history[1] == result.objective
