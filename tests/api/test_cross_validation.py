"""The cross-validation that `search`, `fit_path` and the estimators share."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats
from sklearn import metrics
from sklearn.model_selection import (
    GridSearchCV,
    KFold,
    LeaveOneGroupOut,
    LeaveOneOut,
    cross_val_predict,
    cross_val_score,
)

import fastgd as fg
from fastgd.api.log_likelihood import _compute_tweedie_saturated_log_density
from fastgd.estimators import GDClassifier, GDClassifierCV, GDRegressor, GDRegressorCV
from fastgd.losses import NegativeBinomial, Tweedie
from fastgd.objective.problem import compute_loss_terms

pytestmark = pytest.mark.filterwarnings("ignore:the best alpha")
ALPHAS = [3.0, 0.3, 0.03]


def make_regression(row_count, seed=11):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 4))
    return X, X @ [2, -1, 0.5, 0] + rng.normal(size=row_count)


def get_search_scores(X, y, **keywords):
    table = fg.search(X, y, {"l2": ALPHAS}, **keywords).table
    return [row["score"] for row in sorted(table, key=lambda row: -row["l2"])]


def assert_scores_equal(expected, X, y, **keywords):
    """Check `search` and `fit_path` over the ridge penalties in `ALPHAS`."""
    assert_allclose(get_search_scores(X, y, **keywords), expected, rtol=1e-3)
    path = fg.fit_path(X, y, alphas=ALPHAS, l1_ratio=0, **keywords)
    assert_allclose(path.scores, expected, rtol=1e-3)
    return path


@pytest.mark.parametrize("cv", [LeaveOneOut(), KFold(8)], ids=["one row", "three rows"])
@pytest.mark.parametrize(
    ("scoring", "metric"),
    [
        ("r2", metrics.r2_score),
        ("explained_variance", metrics.explained_variance_score),
        (lambda y, predicted: 1 - metrics.r2_score(y, predicted),) * 2,
    ],
)
def test_small_folds_are_scored_on_pooled_predictions(scoring, metric, cv):
    X, y = make_regression(24)
    expected = [metric(y, cross_val_predict(GDRegressor(alpha=a), X, y, cv=cv)) for a in ALPHAS]
    path = assert_scores_equal(expected, X, y, cv=cv, scoring=scoring)
    assert path.best_index == 2
    assert 0.01 < path.std_errors[2] < 0.3
    assert path.fold_scores.shape == (cv.get_n_splits(X), 3)


@pytest.mark.parametrize("scoring", ["roc_auc", "f1", "neg_log_loss"])
def test_leave_one_out_classifier_scores_are_pooled(scoring):
    X, y = make_regression(24)
    labels = y > 0
    expected = []
    for alpha in ALPHAS:
        p = cross_val_predict(
            GDClassifier(alpha=alpha), X, labels, cv=LeaveOneOut(), method="predict_proba"
        )[:, 1]
        scores = {
            "roc_auc": metrics.roc_auc_score(labels, p),
            "f1": metrics.f1_score(labels, p > 0.5),
            "neg_log_loss": -metrics.log_loss(labels, p),
        }
        expected.append(scores[scoring])
    assert_scores_equal(expected, X, labels, loss="logistic", cv=LeaveOneOut(), scoring=scoring)


def test_r2_is_pooled_if_the_target_is_constant_within_groups():
    X, y = make_regression(8)
    groups = np.repeat(np.arange(8), 12)
    keywords = {"cv": LeaveOneGroupOut(), "groups": groups}
    X = X[groups, :2]
    y = y[groups]
    expected = [
        metrics.r2_score(y, cross_val_predict(GDRegressor(alpha=alpha), X, y, **keywords))
        for alpha in ALPHAS
    ]
    assert_scores_equal(expected, X, y, scoring="r2", **keywords)


def test_r2_of_a_single_validation_row_is_rejected():
    X, y = make_regression(30)
    with pytest.raises(ValueError, match="R² is not finite"):
        get_search_scores(X, y, validation=(X[:1], y[:1]), scoring="r2")


def test_a_row_mean_keeps_its_standard_error_on_small_folds():
    X, y = make_regression(30)
    path = fg.fit_path(X, y, alphas=ALPHAS, cv=LeaveOneOut(), scoring="neg_mean_squared_error")
    assert_allclose(path.std_errors, stats.sem(path.fold_scores))


def test_negative_binomial_thetas_are_ranked_by_log_likelihood():
    X, _ = make_regression(3000)
    rng = np.random.default_rng(5)
    offset = rng.normal(0, 0.5, len(X))
    weight = rng.integers(0, 3, len(X))
    y = rng.negative_binomial(4, 4 / (4 + np.exp(1.5 + X[:, 0] / 3 + offset)))
    train, test = np.split(np.arange(len(X)), 2)
    grid = {"loss": ["poisson", *map(NegativeBinomial, (0.1, 1, 4, 30))]}
    search = fg.search(X, y, grid, cv=[(train, test)], offset=offset, sample_weight=weight)
    assert search.metric == "held-out log-likelihood"
    assert search.best_params == {"loss": NegativeBinomial(4)}
    for row in search.table:
        row_arguments = {"offset": offset[train], "sample_weight": weight[train]}
        means = fg.fit(X[train], y[train], row["loss"], **row_arguments).predict(
            X[test], offset[test]
        )
        theta = getattr(row["loss"], "theta", 1e8)
        log_pmf = stats.nbinom.logpmf(y[test], theta, theta / (theta + means))
        assert row["score"] == pytest.approx(np.average(log_pmf, weights=weight[test]), rel=1e-4)


@pytest.mark.parametrize("unit", [1, 1e4])
@pytest.mark.parametrize("power", [1.2, 1.6, 2, 3])
def test_tweedie_powers_are_ranked_by_log_likelihood(power, unit):
    X, _ = make_regression(2000)
    rng = np.random.default_rng(6)
    means = np.exp(X[:, 0] * 0.7)
    if power < 2:
        counts = rng.poisson(means ** (2 - power) / (2 - power))
        y = rng.gamma(counts * (2 - power) / (power - 1), (power - 1) * means ** (power - 1))
    else:
        y = rng.gamma(2, means / 2) if power == 2 else rng.wald(means, 2)
    powers = [1, 1.2, 1.6, 1.9] if power < 2 else [1, 1.6, 2, 2.5, 3, 3.5]
    search = fg.search(X, unit * y, {"loss": list(map(Tweedie, powers))}, cv=2)
    assert search.best_params["loss"].power == power


def test_poisson_outranks_tweedie_on_poisson_counts():
    X, _ = make_regression(2000)
    y = np.random.default_rng(7).poisson(np.exp(X[:, 0] * 0.7))
    search = fg.search(X, y, {"loss": [Tweedie(1.8), Tweedie(1.3), "poisson"]}, cv=2)
    assert search.best_params == {"loss": "poisson"}


@pytest.mark.parametrize("power", [2.2, 2.5, 3, 4])
@pytest.mark.parametrize("dispersion", [0.05, 2])
def test_tweedie_density_above_power_2_integrates_to_1(power, dispersion):
    y = np.geomspace(1e-7, 1e3, 4000)
    loss = Tweedie(power)
    half_deviances = compute_loss_terms(loss, np.zeros_like(y), y)[0]
    density = np.exp(
        _compute_tweedie_saturated_log_density(loss, y, dispersion) - half_deviances / dispersion
    )
    assert integrate.trapezoid(density * y, np.log(y)) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("l1_ratio", [0, 0.1, 0.9, 1])
@pytest.mark.parametrize("y_unit", [1e-6, 1, 1e7])
@pytest.mark.parametrize("x_units", [1, 1e-5, 1e5, [1e-4, 1, 1e3, 1]])
def test_automatic_grid_ends_near_the_unpenalized_fit(x_units, y_unit, l1_ratio):
    X, y = make_regression(90)
    X = X * x_units
    y = y * y_unit
    path = fg.fit_path(X, y, alphas=12, l1_ratio=l1_ratio)
    assert path[0].score(X, y) < 0.2
    assert_allclose(path[-1].predict(X), fg.fit(X, y).predict(X), atol=0.03 * y.std())


@pytest.mark.parametrize("loss", ["huber", "poisson"])
def test_automatic_grid_follows_the_curvature_of_the_loss(loss):
    X, y = make_regression(90)
    y = 1e4 * (y if loss == "huber" else np.exp(y / 3))
    for l1_ratio in 0, 0.5:
        path = fg.fit_path(X / 100, y, loss, alphas=6, l1_ratio=l1_ratio)
        assert path[-1].score(X / 100, y) > fg.fit(X, y, loss).score(X, y) - 0.01


def test_automatic_grid_keeps_the_default_range_in_ordinary_units():
    X, y = make_regression(400)
    X[:, 3] = np.arange(400) == 0
    for keywords in {}, {"l1_ratio": 0.7}, {"penalty_scale": "std"}:
        alphas = fg.fit_path(X, y, alphas=2, **keywords).alphas
        assert alphas[1] / alphas[0] == pytest.approx(1e-4)


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("constant", [0, 7.5])
@pytest.mark.parametrize("first_value", [0, 3])
def test_constant_target(first_value, constant, l1_ratio):
    X, _ = make_regression(60)
    y = constant + first_value * (np.arange(60) == 0)
    path = fg.fit_path(X, y, alphas=4, l1_ratio=l1_ratio, cv=3)
    search = fg.search(X, y, {"l1": ALPHAS}, cv=3, scoring="r2")
    assert np.isfinite([*path.scores, search.best_score]).all()
    assert_allclose(path.best.predict(X), y.mean(), atol=0.1 * first_value + 1e-9)


@pytest.mark.filterwarnings("ignore:The scoring")
@pytest.mark.parametrize(
    "scoring", ["neg_max_error", lambda model, X, y: -abs(model.predict(X) - y).max()]
)
def test_scorer_without_sample_weight_is_unweighted(scoring):
    X, y = make_regression(80)
    weight = np.random.default_rng(1).uniform(0.1, 5, 80)
    peer = GridSearchCV(GDRegressor(), {"alpha": ALPHAS}, scoring=scoring, cv=KFold(4))
    expected = peer.fit(X, y, sample_weight=weight).cv_results_["mean_test_score"]
    with pytest.warns(UserWarning, match="does not accept sample_weight") as warning_list:
        assert_scores_equal(expected, X, y, cv=KFold(4), scoring=scoring, sample_weight=weight)
    assert {warning.filename for warning in warning_list} == {__file__}


@pytest.mark.parametrize("scoring", ["accuracy", "f1_macro", "neg_log_loss"])
@pytest.mark.parametrize(
    ("edges", "class_weight"),
    [([2], "balanced"), ([2], {1: 6}), ([-1, 3], "balanced"), ([-1, 1, 3], {3: 0})],
)
def test_scorers_do_not_receive_class_weights(edges, class_weight, scoring):
    X, y = make_regression(120)
    labels = np.digitize(y, edges)
    if class_weight == {3: 0} and scoring == "neg_log_loss":
        scoring = "neg_brier_score"  # The log loss of a class that is never predicted is infinite.
    keywords = {"cv": KFold(3), "scoring": scoring}
    expected = [
        cross_val_score(
            GDClassifier(alpha=alpha, class_weight=class_weight), X, labels, **keywords
        ).mean()
        for alpha in ALPHAS
    ]
    assert_scores_equal(expected, X, labels, loss="logistic", class_weight=class_weight, **keywords)


def test_validation_scores_ignore_class_weights():
    X, y = make_regression(160)
    labels = y > 2
    settings = {"loss": "logistic", "class_weight": "balanced"}
    validation = X[100:], labels[100:]
    expected = [fg.fit(X[:100], labels[:100], l2=a, **settings).score(*validation) for a in ALPHAS]
    assert_scores_equal(
        expected, X[:100], labels[:100], validation=validation, scoring="accuracy", **settings
    )


def test_groups_with_a_permuted_index_are_rejected():
    X, y = make_regression(40)
    frame = pd.DataFrame(X, columns=list("abcd"))
    groups = pd.Series(np.arange(40) // 4)[::-1]
    calls = [
        lambda: fg.search(frame, y, {"l2": ALPHAS}, groups=groups),
        lambda: fg.fit_path(X, pd.Series(y), cv=3, groups=groups),
        lambda: GDRegressorCV().fit(frame, y, groups=groups),
        lambda: GDClassifierCV().fit(frame, y > 0, groups=groups),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="groups have the same pandas index"):
            call()


def test_iterator_settings_are_read_once():
    X, y = make_regression(60)
    frame = pd.DataFrame(X[:, :3], columns=list("abc"))
    expected = ["a", "b", "c", "a:b", "a:c", "b:c"]
    search = fg.search(frame, y, {"l2": iter(ALPHAS)}, crosses=itertools.combinations("abc", 2))
    assert search.best.features == expected
    path = fg.fit_path(frame, y, alphas=3, cv=3, crosses=itertools.combinations("abc", 2))
    assert path.best.features == expected
    model = GDRegressorCV(alphas=3, cv=KFold(3).split(X), crosses=itertools.combinations("abc", 2))
    assert model.fit(frame, y).fit(frame, y).result_.features == expected


@pytest.mark.parametrize("container", [iter, set])
def test_alphas_accept_an_iterator_or_a_set(container):
    X, y = make_regression(60)
    path = fg.fit_path(X, y, alphas=container([0.02, 0.5, 0.1]))
    assert path.alphas.tolist() == [0.5, 0.1, 0.02]
