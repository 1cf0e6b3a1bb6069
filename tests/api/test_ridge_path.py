"""Ridge paths of least squares, against the normal equations."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import KFold, ShuffleSplit

import fastgd as fg

pytestmark = pytest.mark.filterwarnings("ignore:the best alpha")
ALPHAS = np.geomspace(10, 1e-3, 5)
TALL_SHAPE = (150, 40)
WIDE_SHAPE = (60, 150)


def generate_data(shape, target_count):
    rng = np.random.default_rng(0)
    X = rng.normal(2, 1, size=shape) * (rng.random(shape) < 0.4)
    Y = X[:, :5] @ rng.normal(size=(5, target_count)) + rng.normal(3, 1, (shape[0], target_count))
    return X, Y, rng.integers(4, size=shape[0]).astype(float)


def solve_ridge(X, Y, weights, alpha, intercept=True, penalty_scale=None):
    """Return the coefficients, the intercepts and the penalty."""
    weights = weights / weights.sum()
    column_means = intercept * (weights @ X)
    Z = X - column_means
    l2 = alpha * (weights @ Z**2 if penalty_scale == "std" else np.ones(X.shape[1]))
    coef = np.linalg.solve(Z.T * weights @ Z + np.diag(l2), Z.T * weights @ Y)
    return coef, intercept * (weights @ Y) - column_means @ coef, (l2 @ coef**2).sum() / 2


def compute_mean_loss(X, Y, weights, coef, intercepts):
    return (weights @ (X @ coef + intercepts - Y) ** 2).sum() / 2 / weights.sum()


@pytest.mark.parametrize(
    ("shape", "target_count", "convert", "cv", "settings"),
    [
        (TALL_SHAPE, 1, np.asarray, KFold(4), {}),
        (TALL_SHAPE, 20, np.asarray, KFold(2), {"penalty_scale": "std"}),
        (TALL_SHAPE, 1, sp.csr_array, ShuffleSplit(2, random_state=0), {"intercept": False}),
        (WIDE_SHAPE, 1, np.asarray, KFold(4), {"penalty_scale": "std"}),
        (WIDE_SHAPE, 3, np.asarray, ShuffleSplit(2, random_state=0), {"intercept": False}),
        ((44, 40), 1, np.asarray, KFold(4), {}),
        (WIDE_SHAPE, 30, np.asarray, KFold(3), {}),
        (WIDE_SHAPE, 1, sp.csr_array, KFold(3), {}),
    ],
)
@pytest.mark.parametrize("alphas", [ALPHAS, np.geomspace(10, 1e-3, 8)], ids=len)
def test_path_and_fold_scores_match_normal_equations(
    shape, target_count, convert, cv, settings, alphas
):
    X, Y, weights = generate_data(shape, target_count)
    offset = np.linspace(-1, 1, len(X))
    y = (Y + offset[:, None]).squeeze()
    keywords = {"sample_weight": weights, "offset": offset, **settings}
    path = fg.fit_path(convert(X), y, alphas=alphas, l1_ratio=0, cv=cv, **keywords)
    assert path[0].passes <= 4  # The number of passes does not depend on the number of alphas.
    for alpha, result, fold_scores in zip(alphas, path, path.fold_scores.T, strict=True):
        coef, intercepts, penalty = solve_ridge(X, Y, weights, alpha, **settings)
        assert (result.converged, result.l2) == (True, alpha)
        assert_allclose(result.coef, coef.squeeze(), atol=1e-10)
        assert_allclose(result.intercept, intercepts.squeeze(), atol=1e-10)
        assert_allclose(
            result.objective, compute_mean_loss(X, Y, weights, coef, intercepts) + penalty
        )
        for score, (train, test) in zip(fold_scores, cv.split(X), strict=True):
            *model, _ = solve_ridge(X[train], Y[train], weights[train], alpha, **settings)
            assert_allclose(score, compute_mean_loss(X[test], Y[test], weights[test], *model))


@pytest.mark.parametrize("target_count", [1, 30])
def test_attributes_match_results_after_pickling_and_modification_of_inputs(target_count):
    X, Y, _ = generate_data(WIDE_SHAPE, target_count)
    X[:, 7] = 1
    path = fg.fit_path(X, Y.squeeze(), alphas=ALPHAS, l1_ratio=0)
    results = path[:]
    X[:] = 0
    for copy in path, pickle.loads(pickle.dumps(path)):
        assert_array_equal(copy.coef.toarray(), [result.coef.ravel() for result in results])
        assert_array_equal(copy.intercept, [result.intercept for result in results])
        assert_array_equal(copy.nonzeros, 149 * target_count)


def test_unpenalized_levels_have_a_reference_level():
    X, Y, _ = generate_data((80, 5), 1)
    table = pd.DataFrame(X, columns=list("abcde")).assign(group=list("uvww") * 20)
    settings = {"penalty_scale": {"group": 0}, "base": {"group": "v"}}
    path = fg.fit_path(table, Y[:, 0], alphas=ALPHAS, l1_ratio=0, **settings)
    expected = fg.fit(table, Y[:, 0], l2=ALPHAS[2], **settings)
    assert_allclose(path[2].coef, expected.coef, atol=1e-10)
    assert_allclose(path[2].intercept, expected.intercept)
    assert_array_equal(path[2].base, expected.base)


@pytest.mark.parametrize("shape", [TALL_SHAPE, WIDE_SHAPE])
def test_path_is_optimal_if_one_factorization_is_inaccurate(shape):
    X, Y, _ = generate_data(shape, 1)
    X[:, 1] *= 1e9
    path = fg.fit_path(X, Y[:, 0], alphas=ALPHAS, l1_ratio=0, cv=2)
    assert_allclose(path[-1].objective, fg.fit(X, Y[:, 0], l2=ALPHAS[-1]).objective, 1e-6)


def test_intercepts_of_many_targets_on_shifted_columns():
    X, Y, _ = generate_data((20, 400), 60)
    result = fg.fit(X + 1000, Y, l2=0.1)
    assert_allclose(result.intercept, solve_ridge(X + 1000, Y, np.ones(20), 0.1)[1], atol=1e-6)


def test_threads_change_no_bit():
    X, Y, _ = generate_data((120, 700), 30)
    paths = [fg.fit_path(X, Y, alphas=20, l1_ratio=0, cv=3, threads=count) for count in (1, 3)]
    assert_array_equal(paths[0].fold_scores, paths[1].fold_scores)
    assert_array_equal(paths[0].best.coef, paths[1].best.coef)


@pytest.mark.parametrize("intercept", [True, False])
def test_many_narrow_rows_with_offsets_match_normal_equations(intercept):
    X, Y, weights = generate_data((29_000, 5), 1)
    X = X[:, :2] + 3
    offset = np.linspace(-1, 1, len(X))
    keywords = {"sample_weight": weights, "offset": offset, "intercept": intercept}
    result = fg.fit(X, Y[:, 0] + offset, l2=0.1, init=([0.1, 0.1], 2), **keywords)
    coef, intercepts, penalty = solve_ridge(X, Y, weights, 0.1, intercept)
    assert_allclose(result.coef, coef[:, 0], atol=1e-10)
    assert_allclose(result.objective, compute_mean_loss(X, Y, weights, coef, intercepts) + penalty)


def test_many_weighted_targets_with_offsets_match_normal_equations():
    X, Y, weights = generate_data((700, 110), 50)  # These sizes select the BLAS pass.
    offset = np.linspace(-1, 1, Y.size).reshape(Y.shape)
    result = fg.fit(X, Y + offset, l2=0.1, sample_weight=weights, offset=offset)
    coef, intercepts, penalty = solve_ridge(X, Y, weights, 0.1)
    assert_allclose(result.coef, coef, atol=1e-10)
    assert_allclose(result.objective, compute_mean_loss(X, Y, weights, coef, intercepts) + penalty)
