"""`converged` is reliable for outliers, heavy tails and collinearity, in memory and streamed."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import fastgd as fg
from fastgd.data.block import Block
from fastgd.data.dataset import Dataset
from fastgd.formulas.loss_terms import compute_loss_derivatives, compute_loss_values
from fastgd.objective.problem import Problem
from fastgd.solvers.certificate import Certificate
from tests.optima import compute_objective, generate_one_hot_data, generate_target


def fit_from_source(source, X, y, loss, **penalty):
    if source == "chunks":
        split_index = len(y) // 2
        return fg.fit(
            [(X[:split_index], y[:split_index]), (X[split_index:], y[split_index:])],
            None,
            loss,
            cache_bytes=0,
            **penalty,
        )
    return fg.fit(X, y, loss, **penalty)


def assert_objective_at_most(result, X, y, coef, intercept, tol=1e-7, **penalty):
    """Assert that `result` converged to at most the objective of (`coef`, `intercept`)."""
    X = X.astype(np.longdouble)
    actual_objective = compute_objective(result, X, y, **penalty)
    assert result.converged and result.gap <= tol
    assert_allclose(result.objective, actual_objective, 10 * tol)
    result.coef = np.asarray(coef)
    result.intercept = intercept
    assert actual_objective <= compute_objective(result, X, y, **penalty) * (1 + 2 * tol)


def make_timestamp_data(row_count, extra_column_count=2, seed=0):
    """Return X with start and end times, X with start times and durations, and the scores.

    The times are in milliseconds, and span a year.
    """
    rng = np.random.default_rng(seed)
    start = np.round(1.7e12 + rng.uniform(0, 3e10, row_count))
    duration = rng.poisson(50, row_count)
    Z = rng.normal(size=(row_count, extra_column_count))
    return (
        np.c_[start, start + duration, Z],
        np.c_[start, duration, Z],
        (duration - 50) / 7 + Z[:, 0],
    )


@pytest.mark.parametrize("source", ["memory", "chunks"])
@pytest.mark.parametrize("penalty", [{"l2": 0}, {"l2": 1e-4}, {"l1": 1e-3}], ids=str)
@pytest.mark.parametrize("loss", ["squared", "logistic", "quantile"])
def test_fit_converges_with_collinear_start_and_end_times(loss, penalty, source):
    X, decorrelated_X, z = make_timestamp_data(1000)
    y = generate_target(loss, z)
    tol = 1e-5 if loss == "quantile" else 1e-7
    decorrelated_result = fg.fit(decorrelated_X, y, loss, **penalty)
    result = fit_from_source(source, X, y, loss, **penalty)
    coef = np.r_[
        decorrelated_result.coef[0] - decorrelated_result.coef[1], decorrelated_result.coef[1:]
    ]
    assert_objective_at_most(result, X, y, coef, decorrelated_result.intercept, tol, **penalty)
    assert loss == "quantile" or result.passes <= 25


@pytest.mark.filterwarnings("ignore::fastgd.ConvergenceWarning")
def test_gradient_of_zero_curvature_rows_is_not_treated_as_rounding_error():
    rng = np.random.default_rng(8)
    start = 1.6e18 + rng.uniform(0, 3e17, 200)
    duration = rng.exponential(1e10, 200)
    Z = rng.normal(size=(200, 40))
    y = np.r_[1, 300, 900, 2000, np.zeros(196)]
    decorrelated_result = fg.fit(np.c_[start, duration, Z], y, "tweedie", l2=1e-10)
    result = fg.fit(np.c_[start, start + duration, Z], y, "tweedie", l2=1e-10)
    assert decorrelated_result.converged
    assert result.converged == (result.objective <= 1.01 * decorrelated_result.objective)


@pytest.mark.parametrize("make_matrix", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("class_count", [4, 5])
def test_l1_softmax_converges_with_timestamps_and_id_columns(make_matrix, class_count):
    times, decorrelated_times, z = make_timestamp_data(300)
    ids, effects = generate_one_hot_data(300, 20)
    X, decorrelated_X = (
        np.c_[numeric_columns, ids.toarray()] for numeric_columns in (times, decorrelated_times)
    )
    y = generate_target("logistic", z + effects, class_count)
    decorrelated_result = fg.fit(decorrelated_X, y, "logistic", l1=1e-3)
    result = fg.fit(make_matrix(X), y, "logistic", l1=1e-3)
    coef = np.r_[
        decorrelated_result.coef[:1] - decorrelated_result.coef[1], decorrelated_result.coef[1:]
    ]
    assert_objective_at_most(result, X, y, coef, decorrelated_result.intercept, l1=1e-3)
    assert result.epochs <= 20


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="Requires 80-bit long double.")
@pytest.mark.usefixtures("toggle_compiled_solvers")
def test_intercept_is_accurate_when_large_terms_cancel():
    X = np.array([[1.7e12, 1.7e12 + 3], [1.8e12, 1.8e12 + 5]])
    data = Dataset.from_block(Block.from_arrays(X, np.ones((2, 1))), None, threads=1)
    problem = Problem.from_data(
        data, fg.losses.Squared(), fg.penalties.ElasticNet(), True
    ).with_shifted_columns()
    w = np.zeros(problem.shape)
    w[:2] = -0.1, 0.1
    assert_allclose(problem.to_user_parameters(w)[-1], -0.3, 1e-6)


def test_collinear_unpenalized_columns_replace_penalized_columns():
    rng = np.random.default_rng(0)
    unpenalized_columns = rng.normal(size=(8, 1)) + 1e-8 * rng.normal(size=(8, 10))
    X = np.c_[unpenalized_columns, rng.normal(size=(8, 10))]
    y = rng.normal(size=8)
    result = fg.fit(X, y, l1=1e-8, penalty_scale=np.repeat([0, 1], 10), solver="newton")
    # The unpenalized columns alone fit the targets exactly.
    assert result.converged and result.objective < 1e-13


def test_short_step_check_detects_steps_below_score_rounding_error():
    X = np.array([[0.0], [1.0], [2.0]])
    y = np.array([[-1.0], [-1.0], [1.0]])
    data = Dataset.from_block(Block.from_arrays(X, y), np.array([0, 1]), threads=1)
    problem = Problem.from_data(data, fg.losses.SquaredHinge(), fg.penalties.ElasticNet(), True)
    start, outward_step = np.zeros((2, *problem.shape))
    start[1] = -1.0  # Both rows of the first class are on the margin.
    outward_step[:2] = (-1e-20, 0.0)
    block = data.block.select_rows([0, 1])
    certificate = Certificate(problem.with_data(data.with_block(block)))
    assert certificate.is_short_step(start, -outward_step)
    assert not certificate.is_short_step(start, outward_step)


@pytest.mark.parametrize("source", ["memory", "chunks"])
@pytest.mark.parametrize("penalty", [{}, {"l2": 1e-4}, {"l1": 1e-4}], ids=str)
def test_correctly_classified_outlier_does_not_change_coefficients(X, c, penalty, source):
    outlier_index = c.argmax()
    inlier_result = fg.fit(
        np.delete(X, outlier_index, 0), np.delete(c, outlier_index), "logistic", **penalty
    )
    X[outlier_index, 0] = 99999999
    result = fit_from_source(source, X, c, "logistic", **penalty)
    assert_allclose(result.coef, inlier_result.coef, 1e-3)
    assert result.converged and result.epochs <= 25


@pytest.mark.parametrize("loss", ["quantile", "huber"])
@pytest.mark.usefixtures("toggle_compiled_solvers")
def test_robust_fit_is_independent_of_outlier_magnitude(X, y, loss):
    y[3] = 100
    expected = fg.fit(X, y, loss)
    for outlier_value in 1e9, 1e15:
        y[3] = outlier_value
        result = fg.fit(X, y, loss)
        assert result.converged
        assert_allclose(result.coef, expected.coef, atol=3e-3)


@pytest.mark.usefixtures("toggle_compiled_solvers")
def test_huber_path_is_optimal_with_few_rows_on_the_quadratic_segment():
    rng = np.random.default_rng(8)
    X = rng.standard_t(2, (300, 5))
    y = 1e4 * (X @ rng.normal(size=5) + 3 * rng.standard_t(2, 300))
    weights = rng.random(300)
    path = fg.fit_path(X, y, "huber", alphas=30, l1_ratio=0.5, sample_weight=weights)
    for result in path[9:14]:
        settings = {"l1": result.l1, "l2": result.l2, "sample_weight": weights}
        expected = fg.fit(X, y, "huber", solver="interior-point", tol=1e-10, **settings)
        assert result.converged and result.objective <= expected.objective * (1 + 1e-7)


def test_tweedie_fit_ignores_zero_target_with_very_negative_score():
    rng = np.random.default_rng(0)
    X = rng.lognormal(0, 1, (500, 1))
    y = rng.poisson(np.exp(1 - X[:, 0])) * rng.gamma(2, 0.5, 500)
    inlier_result = fg.fit(X[1:], y[1:], "tweedie")
    X[0] = 5000
    y[0] = 0
    result = fg.fit(X, y, "tweedie")
    assert result.converged
    assert_allclose(result.coef, inlier_result.coef, 1e-3)


def test_wide_hinge_fit_from_chunks_matches_in_memory_fit():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 60))
    y = rng.random(40) < 0.5
    penalty = {"l2": 1e-4, "l1": 1e-6}
    in_memory_result = fg.fit(X, y, "hinge", **penalty)
    result = fit_from_source("chunks", X, y, "hinge", **penalty)
    assert_objective_at_most(
        result, X, y, in_memory_result.coef, in_memory_result.intercept, 1e-5, **penalty
    )


@pytest.mark.usefixtures("toggle_compiled_solvers")
def test_hinge_fit_converges_with_weights_spanning_ten_orders_of_magnitude():
    rng = np.random.default_rng(0)
    X = rng.lognormal(3, 1, (200, 40))
    y = X[:, 0] - X[:, 1] + 30 * rng.logistic(size=200) > 0
    weights = 10 ** rng.uniform(0, 10, 200)
    result = fg.fit(X, y, "hinge", l2=1e-4, sample_weight=weights)
    assert result.converged and result.epochs < 80


def test_epoch_limit_bounds_pass_count():
    X, z = generate_one_hot_data(2000, 100)
    with pytest.warns(fg.ConvergenceWarning, match="raise epochs"):
        result = fit_from_source(
            "chunks", X, generate_target("hinge", z), "hinge", l1=1e-4, epochs=5
        )
    assert result.passes <= 60 and result.gap > 1e-5


def test_sparse_matrix_without_zeros_matches_dense_objective():
    year = np.random.default_rng(0).uniform(1990, 2025, 500)
    X = year[:, None] ** np.arange(1, 5)
    y = np.sin(year / 6)
    dense_result = fg.fit(X, y)
    sparse_result = fg.fit(sp.csr_array(X), y)
    # The terms of a score cancel, so a float64 objective has a rounding error of about 1e-7.
    assert_objective_at_most(sparse_result, X, y, dense_result.coef, dense_result.intercept)


def compute_reference_objective(X, y, loss, l2):
    """Return the minimum objective from SciPy's BFGS, on columns whitened by an SVD."""
    row_count = len(y)
    loss = fg.losses.resolve_loss(loss)
    X = X - X.mean(axis=0)
    encoded_y = (2.0 * y - 1 if loss.classifies else y)[:, None]
    column_std = X.std(axis=0)
    _, s, vt = np.linalg.svd(
        np.r_[X / column_std / row_count**0.5, np.diag(l2**0.5 / column_std)], full_matrices=False
    )
    basis = vt.T / s / column_std[:, None]
    Z = np.c_[X @ basis, np.ones(row_count)]

    def compute_objective_and_gradient(u):
        z = Z @ u[:, None]
        coef = basis @ u[:-1]
        gradient = (
            Z.T @ compute_loss_derivatives(loss, z, encoded_y)[:, 0] / row_count
            + np.r_[l2 * coef @ basis, 0]
        )
        return compute_loss_values(loss, z, encoded_y).mean() + l2 / 2 * coef @ coef, gradient

    with np.errstate(all="ignore"):
        return minimize(
            compute_objective_and_gradient, np.zeros(Z.shape[1]), jac=True, tol=1e-12
        ).fun


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 10**6),
    loss=st.sampled_from(["squared", "logistic", "poisson", "huber"]),
    degrees_of_freedom=st.sampled_from([0.7, 1.5, 30]),
    column_distance=st.sampled_from([1, 1e-4, 1e-8]),
    l2=st.sampled_from([1e-10, 1e-4, 1.0]),
    source=st.sampled_from(["memory", "chunks"]),
)
def test_converged_objective_is_within_tol_of_independent_solver(
    seed, loss, degrees_of_freedom, column_distance, l2, source
):
    rng = np.random.default_rng(seed)
    X = rng.standard_t(degrees_of_freedom, (150, 4))
    latent_feature = rng.normal(size=150)
    y = generate_target(loss, np.tanh(X[:, 2]) + latent_feature)
    X[:, 1] = X[:, 0] + column_distance * X[:, 0].std() * latent_feature
    X = (X + rng.choice([0, 100], 4)) * 10 ** rng.uniform(-3, 5, 4)
    result = fit_from_source(source, X, y, loss, l2=l2)
    assert result.converged
    actual_objective = compute_objective(result, X.astype(np.longdouble), y, l2=l2)
    assert actual_objective <= compute_reference_objective(X, y, loss, l2) * (1 + 2e-7)


@pytest.mark.parametrize("loss", ["squared", "huber", "quantile"])
@pytest.mark.parametrize("row_count", [2, 200])
def test_fit_converges_when_all_targets_are_zero(X, loss, row_count):
    result = fg.fit(X[:row_count], np.zeros(row_count), loss)
    assert result.converged and not result.coef.any()
    offset_result = fg.fit(X[:row_count], np.zeros(row_count), loss, offset=X[:row_count, 0])
    assert offset_result.converged and offset_result.objective < 1e-9
