"""Only data with no finite optimum gets the weak penalty, or with `l2=0` stops early."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris

import fastgd as fg


def make_separated_cases():
    """Return `(X, y, loss)` for each type of separation, by name."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3))
    counts = rng.poisson(3, 200)
    labels = X[:, 0] + rng.logistic(size=200) > 0
    is_rare = np.arange(200) < 6
    X_with_difference = np.c_[X[:, :2], X[:, 1] + 3 * is_rare]
    return {
        "complete": (X, X[:, 0] > X[:, 1], "logistic"),
        "one class of three": (*load_iris(return_X_y=True), "logistic"),
        "a level of one label": (np.c_[X, is_rare], labels | is_rare, "logistic"),
        "a difference of columns": (X_with_difference, labels | is_rare, "logistic"),
        "no events in a difference": (X_with_difference, counts * ~is_rare, "poisson"),
        "no events in a base level": (np.c_[X, ~is_rare], counts * ~is_rare, "poisson"),
        "wide": (rng.normal(size=(30, 200)), labels[:30], "logistic"),
    }


CASES = make_separated_cases()


@pytest.mark.parametrize("name", CASES)
def test_default_weak_penalty_is_invariant_to_column_scale_and_shift(name):
    X, y, loss = CASES[name]
    rescaled_X = X * np.geomspace(1e-3, 1e4, X.shape[1]) + 7
    with pytest.warns(fg.ConvergenceWarning, match="no finite optimum.*column"):
        result = fg.fit(X, y, loss)
    with pytest.warns(fg.ConvergenceWarning, match="no finite optimum"):
        rescaled_result = fg.fit(rescaled_X, y, loss)
    assert result.converged == (result.separated is None) and result.gap <= 1e-7
    assert result.l2 > 0 and result.passes < 60
    assert abs(result.decision_function(X)).max() < 30
    assert_allclose(
        rescaled_result.decision_function(rescaled_X), result.decision_function(X), atol=1e-3
    )
    refitted = fg.fit(X, y, loss, l2=result.l2, penalty_scale=result.penalty_scale)
    # Separated coefficients are optimal only given the others.
    assert_allclose(
        refitted.objective, result.objective, 1e-7 if result.separated is None else 1e-2
    )


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_zero_l2_stops_within_few_epochs(name, is_streamed):
    X, y, loss = CASES[name]
    inputs = ([(X, y)], None) if is_streamed else (X, y)
    with pytest.warns(fg.ConvergenceWarning, match="no finite optimum.*l2"):
        result = fg.fit(*inputs, loss, l2=0, cache_bytes=0)
    assert not result.converged and "no finite optimum" in result.stop_reason
    assert result.epochs <= 20 and np.isfinite(result.coef).all()


def test_warning_names_separated_level():
    table = pd.DataFrame({"size": [1.0, 2, 3, 1, 2, 3, 1, 2], "region": list("aaabbbcc")})
    with pytest.warns(fg.ConvergenceWarning, match="the column 'region=c'"):
        result = fg.fit(table, [2, 3, 4, 3, 4, 5, 0, 0], "poisson")
    assert 0 < result.predict(table)[-1] < 1


@pytest.mark.parametrize("overlap", [1e-2, 1e-6])
def test_nearly_separated_data_is_not_penalized(overlap):
    x = np.r_[np.linspace(-3, -0.1, 50), overlap, -overlap, np.linspace(0.1, 3, 50)]
    result = fg.fit(x[:, None], np.arange(102) > 50, "logistic")
    assert (result.converged, result.l2) == (True, 0)


def test_weak_penalty_scores_near_tuned_penalty_on_word_counts():
    rng = np.random.default_rng(0)
    word_indices = (3000 ** rng.random(4000 * 30)).astype(int)
    X = sp.csr_array(
        (np.ones(len(word_indices)), (np.arange(len(word_indices)) // 30, word_indices)),
        (4000, 3000),
    )
    z = X @ rng.normal(size=3000)
    y = 3 * (z - z.mean()) / z.std() + rng.logistic(size=4000) > 0
    with pytest.warns(fg.ConvergenceWarning, match="no finite optimum"):
        result = fg.fit(X[:2000], y[:2000], "logistic")
    tuned_score = max(
        fg.fit(X[:2000], y[:2000], "logistic", l2=l2).score(X[2000:], y[2000:])
        for l2 in (1e-3, 1e-2)
    )
    assert result.score(X[2000:], y[2000:]) > tuned_score - 0.015 and result.passes < 100


@pytest.mark.parametrize("name", CASES)
def test_separation_is_detected_with_bounds_on_unrelated_column(name):
    X, y, loss = CASES[name]
    X = np.c_[np.cos(np.arange(len(X))), X]
    low, high = np.full((2, X.shape[1]), [[-np.inf], [np.inf]])
    low[0] = 0.5
    high[0] = 1
    with pytest.warns(fg.ConvergenceWarning, match="no finite optimum"):
        result = fg.fit(X, y, loss, bounds=(low, high))
    assert result.converged == (result.separated is None) and result.gap <= 1e-7
    assert result.l2 > 0 and result.coef[0].min() >= 0.5


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("loss", ["logistic", "poisson"])
def test_optimum_exists_only_if_bound_blocks_recession_direction(loss, sign):
    X = sign * np.array([[0.0], [0], [0], [1], [1]])
    y = [0, 1, 1, 0, 0]
    blocking_bounds, nonblocking_bounds = [(-2, None), (None, 2)][::sign]
    result = fg.fit(X, y, loss, bounds=blocking_bounds)
    assert (result.converged, result.l2, result.coef[0]) == (True, 0, -2 * sign)
    with pytest.warns(fg.ConvergenceWarning, match="no finite optimum"):
        assert fg.fit(X, y, loss, bounds=nonblocking_bounds).l2 > 0


@pytest.mark.parametrize("name", ["complete", "one class of three"])
def test_compare_applies_weak_penalty_to_reference(name):
    with pytest.warns(fg.ConvergenceWarning, match="no finite optimum"):
        comparison = fg.compare(*CASES[name])
    assert comparison.max_difference < 1e-5
    assert_allclose(comparison.reference.penalty_scale, comparison.compiled.penalty_scale)


@pytest.mark.filterwarnings("ignore:no finite optimum")
@pytest.mark.parametrize("weight_scale", [1, 0.01])
def test_weak_penalty_ignores_rows_of_zero_weight(weight_scale):
    X, y, loss = CASES["complete"]
    weight = weight_scale * (np.arange(200) < 80)
    streamed_result = fg.fit([(X, y, weight)], None, loss, cache_bytes=0)
    in_memory_result = fg.fit(X, y, loss, sample_weight=weight)
    assert_allclose([streamed_result.l2, in_memory_result.l2], fg.fit(X[:80], y[:80], loss).l2)


@pytest.mark.parametrize("penalty", [{"l1": 0.01}, {"l2": 0.01}], ids=str)
@pytest.mark.parametrize("unpenalized_indices", [[0, 1], [3]], ids=["plane", "level"])
def test_separation_by_unpenalized_columns_is_detected(X, unpenalized_indices, penalty):
    y = (X[:, 0] + X[:, 1] > 0).astype(int)
    X = np.c_[X, (y == 1) & (X[:, 2] > 1)]
    scale = np.ones(4)
    scale[unpenalized_indices] = 0
    with pytest.warns(fg.ConvergenceWarning, match="no finite optimum"):
        result = fg.fit(X, y, "logistic", penalty_scale=scale, **penalty)
        path = fg.fit_path(X, y, "logistic", alphas=[0.1, 0.01], penalty_scale=scale)
    assert not (result.converged or path[0].converged or path[1].converged)
    assert fg.fit(X, y, "logistic", penalty_scale=[0, 1, 0, 1], **penalty).converged


@pytest.mark.parametrize("seed", range(6))
def test_separation_is_detected_with_one_sided_bound_on_separating_column(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(300, 5))
    y = rng.integers(2, size=300)
    X[:, 1:3] = X[:, :1]
    X[:6, 1] += (2 * y[:6] - 1) * rng.random(6)  # The first two columns separate six rows.
    X[:6, 2] += rng.normal(size=6)
    with pytest.warns(fg.ConvergenceWarning, match="no finite optimum"):
        fg.fit(X, y, "logistic", l2=0, bounds=([-np.inf, 0, 0, 0, 0], [np.inf, np.inf, 1, 1, 1]))
