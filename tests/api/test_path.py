"""Regularization paths satisfy the optimality conditions, and match separate fits."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

import fastgd as fg
from fastgd.formulas.loss_terms import compute_loss_derivatives, compute_loss_values

TALL_SHAPE = (300, 12)
WIDE_SHAPE = (50, 700)
pytestmark = pytest.mark.filterwarnings("error::fastgd.ConvergenceWarning")


def make_problem(shape, loss="squared"):
    """Return correlated, uncentered columns of different scales, of which four determine y."""
    rng = np.random.default_rng(0)
    X = (rng.normal(size=shape) + rng.normal(size=(shape[0], 1))) * (rng.random(shape) < 0.45)
    z = X[:, :4] @ [1.5, -1, 0.7, -0.5] + rng.normal(size=shape[0])
    X[:, 1] += 1000
    y = {"logistic": z > 0, "poisson": rng.poisson(np.exp(z / 3))}.get(loss, z)
    return X * rng.uniform(0.5, 3, shape[1]), y.astype(float)


def assert_optimal(result, X, y, weight=None, offset=0, low=-np.inf, high=np.inf, intercept=True):
    """Assert the KKT conditions, and that `result.objective` equals the recomputed objective."""
    y = (2 * y - 1 if result.loss.classifies else y)[:, None]
    weight = np.ones(len(y)) / len(y) if weight is None else weight / weight.sum()
    scale = 1 if result.penalty_scale is None else result.penalty_scale
    w = result.coef
    l1 = result.l1 * scale
    l2 = result.l2 * scale**2
    z = X @ w + result.intercept + offset
    loss = weight @ compute_loss_values(result.loss, z[:, None], y).ravel()
    assert result.objective == pytest.approx(loss + (l1 * abs(w) + l2 * w * w / 2).sum(), 1e-9)
    derivatives = weight * compute_loss_derivatives(result.loss, z[:, None], y)[:, 0]
    gradient = (X - intercept * X.mean(axis=0)).T @ derivatives + l2 * w
    right_derivative = gradient + np.where(w < 0, -l1, l1)
    left_derivative = gradient + np.where(w > 0, l1, -l1)
    tolerance = 1e-7 + 1e-5 * l1 + 1e-3 * np.sqrt(l2 * result.objective)
    assert ((right_derivative > -tolerance) | (w == high)).all() and (
        (left_derivative < tolerance) | (w == low)
    ).all()
    assert abs(derivatives.sum()) < 1e-3 if intercept else result.intercept == 0
    assert result.converged and result.gap <= 1e-7 and ((low <= w) & (w <= high)).all()


@pytest.mark.parametrize("shape", [TALL_SHAPE, WIDE_SHAPE])
@pytest.mark.parametrize("l1_ratio", [1, 0.5, 0])
@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson", "huber"])
def test_every_point_is_optimal(loss, l1_ratio, shape):
    X, y = make_problem(shape, loss)
    path = fg.fit_path(X, y, loss, alphas=20 if l1_ratio else 5, l1_ratio=l1_ratio)
    for alpha, result in zip(path.alphas, path, strict=True):
        assert (result.l1, result.l2) == (alpha * l1_ratio, alpha * (1 - l1_ratio))
        assert_optimal(result, X, y)
        is_ridge_least_squares = (loss, l1_ratio) == ("squared", 0)
        assert result.solver == "working-set" or loss == "huber" or is_ridge_least_squares
    if l1_ratio:
        smaller_alpha_path = fg.fit_path(
            X, y, loss, alphas=[0.999 * path.alphas[0]], l1_ratio=l1_ratio
        )
        assert (path.nonzeros[0], smaller_alpha_path.nonzeros[0]) == (0, 1)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("storage", [np.asfortranarray, sp.csr_array, "chunks"])
def test_path_is_independent_of_storage_format(storage, loss):
    X, y = make_problem((60, 2200), loss)
    expected = fg.fit_path(X, y, loss, alphas=8)
    arguments = (
        ([(X[:25], y[:25]), (X[25:], y[25:])], None) if storage == "chunks" else (storage(X), y)
    )
    path = fg.fit_path(*arguments, loss, alphas=8, cache_bytes=0)
    assert_allclose(path.alphas, expected.alphas)
    assert_allclose(path.coef.toarray(), expected.coef.toarray(), atol=1e-5)
    assert {result.solver for result in path} == {"working-set"}


@pytest.mark.parametrize("shape", [TALL_SHAPE, WIDE_SHAPE])
@pytest.mark.parametrize("loss", ["squared", "poisson"])
@pytest.mark.parametrize("intercept", [True, False])
def test_path_is_optimal_with_weights_offsets_scales_and_bounds(intercept, loss, shape):
    X, y = make_problem(shape, loss)
    rng = np.random.default_rng(1)
    weight = rng.integers(0, 3, len(y))
    offset = rng.normal(0, 0.3, len(y))
    scale = rng.uniform(0.5, 2, shape[1])
    low = np.full(shape[1], -np.inf)
    high = np.full(shape[1], 0.2)
    scale[2] = 0
    low[5:] = 0
    low[4] = 0.1
    arguments = {"sample_weight": weight, "offset": offset, "intercept": intercept}
    path = fg.fit_path(X, y, loss, alphas=10, penalty_scale=scale, bounds=(low, high), **arguments)
    for result in path:
        assert_optimal(result, X, y, weight, offset, low, high, intercept)
    assert path[0].coef.nonzero()[0].tolist() == [2, 4]


def test_path_is_optimal_with_duplicate_and_constant_columns():
    X, y = make_problem(WIDE_SHAPE)
    X[:, 10:20] = X[:, :10]
    X[:, 20:30] = 3
    for result in fg.fit_path(X, y, alphas=np.geomspace(1, 1e-5, 6)):
        assert_optimal(result, X, y)
        assert not result.coef[20:30].any()


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_path_is_optimal_for_irregular_and_repeated_alphas(loss):
    X, y = make_problem(TALL_SHAPE, loss)
    alphas = [0.2, 0.19, 0.18, 0.18, 0.18, 0.17, 0.1699, 0.1698, 0.01, 0.009, 0.008, 0.007, 1e-5]
    for result in fg.fit_path(X, y, loss, alphas=alphas):
        assert_optimal(result, X, y)
        assert result.solver == "working-set"


def test_rows_of_zero_weight_do_not_affect_a_small_path():
    X, y = make_problem(TALL_SHAPE, "poisson")
    weight = (np.arange(len(y)) >= 10).astype(float)
    expected = fg.fit_path(X[10:], y[10:], "poisson", alphas=10)
    X[:10, 0] = 1e5  # The loss of these rows overflows.
    path = fg.fit_path(X, y, "poisson", alphas=expected.alphas, sample_weight=weight)
    assert_allclose(path.coef.toarray(), expected.coef.toarray(), atol=1e-6)
    assert {result.solver for result in path} == {"working-set"}


def test_tall_column_major_path_is_optimal_in_few_passes():
    X, y = make_problem((20_000, 8), "logistic")
    path = fg.fit_path(np.asfortranarray(X), y, "logistic", alphas=np.geomspace(0.1, 0.01, 60))
    for result in path[::10]:
        assert_optimal(result, X, y)
    assert 60 < path[-1].passes < 4 * 60


def test_sparse_path_is_optimal_after_switching_to_coordinate_descent():
    rng = np.random.default_rng(0)
    X = sp.random_array((900, 1200), density=0.01, format="csr", rng=rng)
    y = X @ rng.normal(size=1200) + rng.normal(size=900)
    path = fg.fit_path(X, y, alphas=np.geomspace(2e-3, 5e-5, 50), bounds=(-1, np.inf))
    assert [result.solver for result in path[-4:]] == ["coordinate-descent"] * 4
    for result in path[-4:]:
        assert_optimal(result, X.toarray(), y, low=-1)


@pytest.mark.parametrize("intercept", [True, False])
def test_long_wide_ridge_path_matches_separate_fits(intercept):
    X, y = make_problem(WIDE_SHAPE)
    path = fg.fit_path(X, y, alphas=np.geomspace(10, 0.1, 40), l1_ratio=0, intercept=intercept)
    for result in path[::13]:
        expected = fg.fit(X, y, l2=result.l2, intercept=intercept)
        assert_allclose(result.coef, expected.coef, atol=1e-8)
        assert result.intercept == pytest.approx(expected.intercept, abs=1e-6)


def test_stalled_alpha_falls_back_to_other_solvers():
    X, y = make_problem(TALL_SHAPE)
    X[:, 5] = X[:, 0] + 1e-8 * y
    path = fg.fit_path(X, y, alphas=[0.1, 0])
    assert path[1].converged and path[1].objective < 1e-6 < path[0].objective


def test_separable_data_does_not_converge_at_zero_alpha():
    X, _ = make_problem(TALL_SHAPE)
    with pytest.warns(fg.ConvergenceWarning, match="no finite optimum"):
        path = fg.fit_path(X, X[:, 0] + X[:, 2] > 0.1, "logistic", alphas=[0.01, 0])
    assert [result.converged for result in path] == [True, False]


def test_path_supports_multiclass_and_multiple_targets():
    X, z = make_problem(TALL_SHAPE)
    for y, loss in (np.digitize(z, [-1, 1]), "logistic"), (np.c_[z, z**2], "squared"):
        path = fg.fit_path(X, y, loss, alphas=4)
        assert path.nonzeros[0] == 0 < path.nonzeros[1]
        assert fg.fit(X, y, loss, l1=0.99 * path.alphas[0]).coef.any()
        single_fit = fg.fit(X, y, loss, l1=path.alphas[2])
        assert path[2].objective == pytest.approx(single_fit.objective, 1e-6)
        assert_allclose(path[2].predict(X), single_fit.predict(X), atol=0.01)


@pytest.mark.filterwarnings("ignore:the best alpha")
@pytest.mark.parametrize(
    ("shape", "loss", "l1_ratio", "cv"),
    [
        (TALL_SHAPE, "squared", 1, KFold(3)),
        (TALL_SHAPE, "squared", 0, KFold(3)),
        (TALL_SHAPE, "squared", 0.5, TimeSeriesSplit(3)),
        (WIDE_SHAPE, "logistic", 1, GroupKFold(3)),
    ],
)
def test_fold_scores_match_separate_fits(shape, loss, l1_ratio, cv):
    X, y = make_problem(shape, loss)
    alphas = np.array([0.3, 0.1, 0.01])
    groups = np.arange(len(y)) // 5 if isinstance(cv, GroupKFold) else None
    path_keywords = {"alphas": alphas, "l1_ratio": l1_ratio, "penalty_scale": "std"}
    path = fg.fit_path(X, y, loss, cv=cv, groups=groups, **path_keywords)
    scores = np.zeros((3, 3))
    test_sizes = []
    for fold_index, (train, test) in enumerate(cv.split(X, y, groups)):
        test_sizes.append(len(test))
        for alpha_index, alpha in enumerate(alphas):
            penalties = {"l1": alpha * l1_ratio, "l2": alpha * (1 - l1_ratio), "tol": 1e-12}
            single_fit = fg.fit(
                X[train], y[train], loss, penalty_scale=X[train].std(0), **penalties
            )
            z = single_fit.decision_function(X[test])
            encoded_y = 2 * y - 1 if loss == "logistic" else y
            scores[fold_index, alpha_index] = compute_loss_values(
                single_fit.loss, z[:, None], encoded_y[test, None]
            ).mean()
    assert_allclose(path.fold_scores, scores, 1e-4)
    assert_allclose(path.scores, np.average(scores, 0, test_sizes), 1e-4)
    if len(set(test_sizes)) == 1:
        assert_allclose(path.std_errors, scores.std(axis=0, ddof=1) / 3**0.5, 1e-3)
    assert_optimal(path.best, X, y)


def test_best_and_best_1se_follow_the_metric():
    X, y = make_problem((300, 60), "logistic")
    path = fg.fit_path(X, y, "logistic", alphas=20, cv=4, scoring=roc_auc_score)
    best_index = path.scores.argmax()
    best_1se_index = np.flatnonzero(
        path.scores >= path.scores[best_index] - path.std_errors[best_index]
    )[0]
    assert path.best.l1 == path.alphas[best_index] < path.best_1se.l1 == path.alphas[best_1se_index]
    assert "best_1se" in repr(path)
    serial = fg.fit_path(X, y, "logistic", alphas=20, cv=4, scoring=roc_auc_score, threads=1)
    assert np.array_equal(serial.scores, path.scores) and not (serial.coef != path.coef).nnz


def test_best_alpha_at_grid_boundary_warns():
    X, y = make_problem(TALL_SHAPE)
    with pytest.warns(UserWarning, match="edge of the grid: try smaller") as warning_records:
        path = fg.fit_path(X[:200], y[:200], alphas=[0.5, 1], validation=(X[200:], y[200:]))
    assert warning_records[0].filename == __file__
    assert path.scores[1] == pytest.approx(np.mean((path[1].predict(X[200:]) - y[200:]) ** 2) / 2)


def test_path_result_of_table_can_be_saved_and_loaded(tmp_path):
    X, y = make_problem(TALL_SHAPE)
    table = pd.DataFrame({"x": X[:, 0], "y": y, "plan": np.array(list("ABC"))[np.arange(300) % 3]})
    table["id"] = [f"u{row % 70}" for row in range(300)]
    path = fg.fit_path(table, "y", alphas=6, penalty_scale={"plan": 0}, base={"plan": "B"})
    path = pickle.loads(pickle.dumps(path))
    path[2].save(tmp_path / "model")
    loaded = fg.load(tmp_path / "model")
    single_fit = fg.fit(table, "y", l1=loaded.l1, penalty_scale={"plan": 0}, tol=1e-12)
    assert_allclose(loaded.predict(table), single_fit.predict(table), atol=1e-4)
    assert loaded.coef[loaded.features.index("plan=B")] == 0


@pytest.mark.parametrize("order", "CF")
def test_wide_path_needs_few_passes_and_no_copy_of_x(order):
    X, y = make_problem((300, 10_000))
    X = np.asarray(X, order=order)
    fg.fit_path(X, y, alphas=2)
    tracemalloc.start()
    path = fg.fit_path(X, y, threads=1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < X.nbytes * 0.6 and path[-1].passes < 35
    single_fit = fg.fit(X, y, l1=path.alphas[-1])
    assert single_fit.solver == "working-set" and single_fit.passes <= path[-1].passes
    assert_optimal(single_fit, X, y)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"alphas": 0}, "alphas must be at least 1"),
        ({"alphas": 0.1}, "a count, or a list"),
        ({"alphas": [1, -1]}, "from 0 up"),
        ({"l1_ratio": 2}, "l1_ratio must be in"),
        ({"l1": 0.1}, "takes no l1"),
        ({"groups": np.arange(300)}, "groups needs folds"),
        ({"scoring": "r2"}, "scoring needs rows"),
        ({"cv": 3, "validation": 0.2}, "only one of the two"),
        ({"loss": "quantile"}, "alphas must be an array"),
    ],
)
def test_invalid_settings_raise_descriptive_errors(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fg.fit_path(*make_problem(TALL_SHAPE), **keywords)
