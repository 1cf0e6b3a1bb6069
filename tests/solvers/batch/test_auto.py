"""The default fit reaches the optimum of every smooth loss, for tall, wide and sparse data."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.linear_model import ElasticNet, LogisticRegression, Ridge

import fastgd as fg
from tests.optima import (
    assert_optimal,
    compute_objective,
    generate_one_hot_data,
    generate_target,
    generate_unscaled_data,
)

SMOOTH_LOSSES = [
    "squared",
    "logistic",
    "huber",
    "squared_hinge",
    "modified_huber",
    "poisson",
    "gamma",
]


@pytest.mark.parametrize("l2", [0, 1e-3])
@pytest.mark.parametrize(
    "loss", [*SMOOTH_LOSSES, fg.losses.Tweedie(1.5), fg.losses.Tweedie(3)], ids=str
)
@pytest.mark.usefixtures("toggle_compiled_solvers")
def test_fit_reaches_optimum_of_each_smooth_loss(loss, l2):
    X, z = generate_unscaled_data(600, 45)
    assert_optimal(X, generate_target(loss, z), loss, l2=l2)


@pytest.mark.parametrize("loss", ["squared", "logistic", "gamma"])
@pytest.mark.usefixtures("toggle_compiled_solvers")
def test_small_fit_is_refined_to_full_precision(loss):
    X, z = generate_unscaled_data(300, 5)
    result = assert_optimal(X, generate_target(loss, z), loss)
    reference = fg.reference.fit(X, generate_target(loss, z), loss)
    np.testing.assert_allclose(result.coef, reference.coef, 1e-7)


@pytest.mark.parametrize("penalty", [{}, {"l2": 0.01}, {"l1": 0.01}], ids=str)
@pytest.mark.parametrize("loss", ["squared", "logistic", "squared_hinge"])
@pytest.mark.usefixtures("toggle_compiled_solvers")
def test_fit_reaches_optimum_with_multiple_outputs(loss, penalty):
    X = np.random.default_rng(0).normal(size=(400, 6)) * [1, 2, 3, 4, 50, 600]
    result = assert_optimal(X, generate_target(loss, X[:, 0], output_count=3), loss, **penalty)
    assert result.coef.shape == (6, 3)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_tall_fit_with_rare_column_converges_in_few_epochs(loss):
    X, z = generate_unscaled_data(60_000, 60)
    X[:, 0] = np.arange(len(X)) % 12_000 == 7
    y = generate_target(loss, z)
    y[X[:, 0] == 1] = [0, 1, 1, 1, 1]
    assert assert_optimal(X, y, loss).epochs <= 8


def test_fit_converges_when_warm_start_sample_excludes_outliers():
    X = np.random.default_rng(5).standard_t(1, (60_000, 20))
    y = np.random.default_rng(1).poisson(np.exp(np.tanh(X[:, :5].sum(axis=1)))).astype(float)
    assert assert_optimal(X, y, "poisson").epochs < 40


def test_softmax_with_60_classes_matches_sklearn():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 40))
    y = (X @ rng.normal(size=(40, 60)) / 3 + rng.gumbel(size=(3000, 60))).argmax(axis=1)
    sklearn_model = LogisticRegression(alpha=3, tol=1e-10, max_iter=5000).fit(X, y)
    result = fg.fit(X, y, "logistic", l2=1e-3)
    np.testing.assert_allclose(result.predict_proba(X), sklearn_model.predict_proba(X), atol=2e-3)
    assert result.converged


@pytest.mark.parametrize("has_timestamp", [False, True])
@pytest.mark.parametrize("make_matrix", [np.asarray, sp.csr_array])
def test_ridge_matches_sklearn_with_more_columns_than_rows(make_matrix, has_timestamp):
    X, z = generate_unscaled_data(40, 900)
    X[:, 0] *= 1e7 if has_timestamp else 1
    sklearn_model = Ridge(alpha=40 * 100.0, solver="svd").fit(X, z)
    expected_objective = ((sklearn_model.predict(X) - z) ** 2).mean() / 2 + 50 * (
        sklearn_model.coef_**2
    ).sum()
    assert_optimal(make_matrix(X), z, expected_objective=expected_objective, l2=100.0)


def test_ridge_matches_sklearn_with_2000_columns():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 2000))
    coef = rng.normal(size=2000)
    result = fg.fit(X, X @ coef, l2=0.5)
    np.testing.assert_allclose(result.coef, Ridge(1500).fit(X, X @ coef).coef_, atol=2e-3)
    assert result.converged


@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson", "squared_hinge"])
def test_fit_reaches_optimum_on_sparse_data(loss):
    X, z = generate_one_hot_data(2000, 60)
    assert_optimal(X, generate_target(loss, z), loss, l2=1e-4)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("l2", [1e-5, 1e-2])
def test_fit_matches_sklearn_on_high_cardinality_one_hot_columns(loss, l2):
    X, z = generate_one_hot_data(30_000, 4000)
    y = generate_target(loss, z)
    result = fg.fit(X, y, loss, l2=l2)
    if loss == "squared":
        sklearn_model = Ridge(l2 * len(y), solver="lsqr", tol=1e-13).fit(X, y)
    else:
        sklearn_model = LogisticRegression(alpha=l2 * len(y), solver="newton-cg", tol=1e-11).fit(
            X, y
        )
    actual_objective = compute_objective(result, X, y, l2=l2)
    result.coef = sklearn_model.coef_.ravel()
    result.intercept = sklearn_model.intercept_
    assert result.converged
    np.testing.assert_allclose(
        [actual_objective, result.objective], compute_objective(result, X, y, l2=l2), 1e-7
    )


@pytest.mark.parametrize("make_matrix", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("l2", [0, 1e-6])
def test_fit_resolves_two_collinear_columns_among_300(make_matrix, l2):
    rng = np.random.default_rng(0)
    sparse_columns = rng.normal(size=(3000, 300)) * (rng.random((3000, 300)) < 0.2)
    start = rng.uniform(1.7e9, 1.73e9, 3000)
    duration = rng.exponential(5, 3000)
    y = sparse_columns @ rng.normal(size=300) + duration + rng.normal(size=3000)
    result = fg.fit(make_matrix(np.c_[sparse_columns, start, start + duration]), y, l2=l2)
    decorrelated_result = fg.fit(np.c_[sparse_columns, start, duration], y, l2=l2)
    assert result.converged
    assert result.objective == pytest.approx(decorrelated_result.objective + l2 / 2, rel=2e-7)


def test_softmax_reaches_optimum_on_sparse_data():
    X, z = generate_one_hot_data(1000, 20)
    assert_optimal(X, generate_target("logistic", z, output_count=3), "logistic", l2=1e-3)


def test_fit_reaches_optimum_with_one_million_columns():
    X, z = generate_one_hot_data(500, 30)
    wide_X = sp.csr_array((X.data, X.indices * 14_000, X.indptr), (500, 1_000_000))
    assert_optimal(wide_X, z, expected_objective=fg.reference.fit(X, z, l2=1e-3).objective, l2=1e-3)


@pytest.mark.parametrize("l2", [0, 0.05])
@pytest.mark.parametrize(
    ("shape", "make_matrix"),
    [((300, 20), np.asarray), ((60, 600), np.asarray), ((900, 700), sp.csr_array)],
)
def test_lasso_zeros_match_sklearn(shape, make_matrix, l2):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape) * (rng.random(shape) < 0.3)
    y = X[:, :5] @ [3, -2, 1, 1, 4] + rng.normal(size=len(X))
    sklearn_model = ElasticNet(
        0.05 + l2, l1_ratio=0.05 / (0.05 + l2), tol=1e-14, max_iter=10**5
    ).fit(X, y)
    result = fg.fit(make_matrix(X), y, l1=0.05, l2=l2)
    assert result.converged
    np.testing.assert_array_equal(result.coef == 0, sklearn_model.coef_ == 0)
    np.testing.assert_allclose(result.coef, sklearn_model.coef_, atol=1e-4)


def test_lasso_meets_optimality_conditions_on_collinear_columns():
    x = np.linspace(1, 3, 500)
    X = x[:, None] ** np.arange(1, 7)
    y = np.sin(3 * x)
    result = fg.fit(X, y, l1=1e-5)
    correlation = X.T @ (y - result.predict(X)) / len(y)
    assert 0 < np.count_nonzero(result.coef) < 6
    assert abs(correlation).max() <= 1.001e-5
    np.testing.assert_allclose(
        correlation[result.coef != 0], 1e-5 * np.sign(result.coef[result.coef != 0]), 1e-3
    )


@pytest.mark.usefixtures("toggle_compiled_solvers")
def test_fit_reaches_optimum_of_custom_loss(X, y):
    class Quartic(fg.losses.Loss):
        ridge: float = 0.5

        def value(self, z, y):
            return (z - y) ** 4 / 4 + self.ridge * (z - y) ** 2 / 2

        def derivative(self, z, y):
            return (z - y) ** 3 + self.ridge * (z - y)

    assert_optimal(X, y, Quartic(0.1), l2=0.01)


def test_result_is_independent_of_thread_count():
    X, z = generate_unscaled_data(60_000, 60)
    serial_result, parallel_result = (
        fg.fit(X, generate_target("logistic", z), "logistic", threads=thread_count)
        for thread_count in (1, 5)
    )
    np.testing.assert_array_equal(serial_result.coef, parallel_result.coef)
    np.testing.assert_array_equal(serial_result.history, parallel_result.history)


def test_fit_resolves_two_collinear_columns_with_one_hot_columns():
    X, z = generate_one_hot_data(30_000, 4000)
    rng = np.random.default_rng(1)
    start = rng.uniform(1.7e9, 1.73e9, len(z))
    duration = rng.exponential(5, len(z))
    y = generate_target("squared", z) + duration
    result, decorrelated_result = (
        fg.fit(sp.hstack([X, np.c_[start, end_or_duration]], "csr"), y, l2=1e-6)
        for end_or_duration in (start + duration, duration)
    )
    assert result.converged
    assert result.objective == pytest.approx(decorrelated_result.objective + 1e-6 / 2, rel=2e-7)
