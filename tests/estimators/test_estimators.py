"""The estimators satisfy scikit-learn's API contract, and match the documented equivalents."""

import pickle
import re
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingClassifier
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastgd as fg
from fastgd.estimators import GDClassifier, GDClassifierCV, GDRegressor, GDRegressorCV

MANUAL_TEXT = (Path(__file__).parents[2] / "docs/scikit-learn.md").read_text(encoding="utf-8")
MAPPING = re.findall(
    r"^\| `(\w+\(.*\))` \| `(GD\w+\(.*\))` \| `(.*)` \|$", MANUAL_TEXT, re.MULTILINE
)


@pytest.mark.filterwarnings("ignore:.*edge of the grid")
@parametrize_with_checks(
    [GDRegressor(), GDClassifier(), GDRegressorCV(alphas=3, cv=2), GDClassifierCV(alphas=3, cv=2)]
)
def test_estimator_passes_scikit_learn_checks(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # One check is skipped without it.
    if "'torch'" in repr(getattr(check, "keywords", {})):
        pytest.skip("the tests use array-api-strict instead of PyTorch, which may need a GPU")
    check(estimator)


def compute_objective(result, X, y, coef, intercept, l1=0.0, l2=0.0, **_):
    y = y if result.classes is None else 2 * y - 1
    mean_loss = np.mean(list(map(result.loss.value, X @ coef + intercept, y, strict=True)))
    return mean_loss + l2 / 2 * coef @ coef + l1 * abs(coef).sum()


def test_all_rows_of_documented_mapping_are_parsed():
    assert len(MAPPING) == len(re.findall(r"^\| `[A-Z]\w+\(", MANUAL_TEXT, re.MULTILINE)) > 6


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("peer_code", "estimator_code", "keywords"), MAPPING, ids=[line[0] for line in MAPPING]
)
def test_documented_mapping_matches_scikit_learn_objective(
    X, y, c, peer_code, estimator_code, keywords
):
    values = {"a": 0.2, "r": 0.3, "e": 0.4, "n": len(X)}
    namespace = vars(linear_model) | values | {"fg": fg, **vars(fg.estimators)}
    peer, estimator, settings = (
        eval(code, namespace) for code in (peer_code, estimator_code, f"dict({keywords})")
    )
    y = (
        c
        if "Classifier" in estimator_code
        else np.exp(y / 2).round()
        if "Poisson" in peer_code
        else y
    )
    if "SGD" in peer_code:
        rates = {"learning_rate": "invscaling", "eta0": 0.05, "power_t": 0.5}
        peer.set_params(max_iter=3000, tol=None, random_state=0, **rates)
    else:
        peer.set_params(tol=1e-10)
    result = fg.fit(X, y, **settings)
    np.testing.assert_allclose(estimator.fit(X, y).coef_.ravel(), result.coef, atol=1e-9)
    peer.fit(X, y)
    peer_objective = compute_objective(
        result, X, y, peer.coef_.ravel(), peer.intercept_, **settings
    )
    assert result.objective == pytest.approx(
        peer_objective, rel=2e-5 if "SGD" in peer_code else 1e-7
    )


def test_fitted_attributes_have_scikit_learn_shapes(X, y, c):
    binary = GDClassifier().fit(X, c)
    regressor = GDRegressor().fit(X, y)
    assert (binary.coef_.shape, binary.intercept_.shape) == ((1, 3), (1,))
    assert (regressor.coef_.shape, regressor.intercept_.shape) == ((3,), (1,))
    assert GDRegressor().fit(X, np.c_[y, -y]).coef_.shape == (2, 3)
    adam_model = GDRegressor(optimizer=fg.Adam(), max_iter=7).fit(X, y)
    assert adam_model.n_iter_ == len(adam_model.loss_curve_) == 7
    assert not hasattr(GDClassifier(loss="hinge"), "predict_proba")


def test_grid_search_sets_optimizer_learning_rate_in_pipeline(X, y):
    optimizer = fg.SGD(1.0)
    pipeline = make_pipeline(StandardScaler(), GDRegressor(optimizer=optimizer))
    grid = {"gdregressor__optimizer__learning_rate": [1e-5, 0.1], "gdregressor__alpha": [0, 1]}
    search = GridSearchCV(pipeline, grid, cv=2).fit(X, y)
    assert search.best_estimator_[-1].optimizer == fg.SGD(0.1)
    assert search.best_score_ > 0.99
    assert clone(pipeline)[-1].optimizer == optimizer == fg.SGD(1.0)
    with pytest.raises(ValueError, match="Invalid parameter 'optimizer__beta'"):
        pipeline[-1].set_params(optimizer__beta=0.5)


def test_classifier_supports_calibration_and_parallel_jobs(X, c):
    calibrated = CalibratedClassifierCV(GDClassifier(loss="hinge", alpha=0.01), cv=2).fit(X, c)
    exact = GDClassifier().fit(X, c).predict_proba(X)
    assert abs(calibrated.predict_proba(X) - exact).mean() < 0.05
    serial, parallel = (cross_val_score(GDClassifier(), X, c, cv=2, n_jobs=n) for n in (1, 2))
    np.testing.assert_array_equal(serial, parallel)


def test_data_frames_retain_feature_names_and_text_columns(X, y):
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "sign": np.where(X[:, 2] > 0, "+", "-")})
    for model in (GDRegressor().fit(frame, pd.Series(y)), GDRegressor().partial_fit(frame, y)):
        assert model.feature_names_in_.tolist() == ["a", "b", "sign"]
        assert (model.n_features_in_, model.coef_.shape) == (3, (4,))
        assert model.score(frame[["sign", "b", "a"]], y) > 0.97
        with pytest.raises(ValueError, match=r"lacks columns.*'b'"):
            model.predict(frame[["a", "sign"]])
    assert not hasattr(model.fit(X, y), "feature_names_in_")


def test_warm_start_continues_from_previous_fit(X, y):
    settings = {"optimizer": fg.SGD(0.01), "shuffle": False}
    warm_started = GDRegressor(max_iter=2, warm_start=True, **settings).fit(X, y).fit(X, y)
    np.testing.assert_allclose(
        warm_started.coef_, GDRegressor(max_iter=4, **settings).fit(X, y).coef_
    )


def test_early_stopping_ends_before_max_iter(X, y):
    model = GDRegressor(optimizer=fg.SGD(0.1), max_iter=500, early_stopping=True).fit(X, y)
    assert model.n_iter_ < 100
    assert model.score(X, y) > 0.99


def test_partial_fit_continues_from_model_of_fit(X, y):
    y = y + np.random.default_rng(3).normal(size=200)
    model = GDRegressor().fit(X[:190], y[:190]).partial_fit(X[190:], y[190:] + 5)
    batch_model = GDRegressor().fit(X, np.r_[y[:190], y[190:] + 5])
    np.testing.assert_allclose(model.coef_, batch_model.coef_, atol=0.2)
    np.testing.assert_allclose(model.intercept_, batch_model.intercept_, atol=0.1)


def test_partial_fit_applies_updated_parameters(X, y):
    model = GDRegressor(optimizer=fg.SGD(0.1)).partial_fit(X, y)
    previous = model.coef_
    model.set_params(optimizer__learning_rate=1e-12).partial_fit(X, -y)
    np.testing.assert_allclose(model.coef_, previous)


def test_failed_fit_preserves_previous_model(X, y):
    model = GDRegressor().fit(X, y)
    previous = model.predict(X)
    for method in (model.fit, model.partial_fit):
        with pytest.raises(ValueError, match="NaN"):
            method(X * np.nan, y)
    np.testing.assert_array_equal(model.predict(X), previous)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (GDRegressor(loss="hinge"), "GDRegressor cannot use the loss 'hinge'"),
        (GDClassifier(loss="squared"), "GDClassifier cannot use the loss 'squared'"),
        (GDClassifier(alpha=-1), "alpha must be in"),
        (GDClassifier(l1_ratio=2), "l1_ratio must be in"),
        (GDClassifier(penalty="l3"), "penalty must be one of"),
    ],
)
def test_invalid_parameters_raise_descriptive_errors(X, c, model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, c)


def test_dask_labels_stay_aligned_and_data_is_not_retained(X, c):
    table = pd.DataFrame(X, columns=list("abc")).assign(y=c, key=np.arange(200) % 7)
    dask_frame = dd.from_pandas(table, 4).shuffle("key")
    model = GDClassifier().fit(dask_frame[list("abc")], dask_frame.y)
    expected = GDClassifier().fit(table[list("abc")], c)
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-3)
    assert model.score(dask_frame[list("abc")], dask_frame.y) == expected.score(
        table[list("abc")], c
    )
    assert b"dask" not in pickle.dumps(model) and len(pickle.dumps(model)) < X.nbytes
    assert model.partial_fit(table[list("abc")], c).score(table[list("abc")], c) > 0.75


@pytest.mark.parametrize("loss", ["log_loss", "modified_huber"])
@pytest.mark.parametrize("weighted_classes", [[0, 2, 3], [1, 3], [2]])
def test_zero_weight_class_is_listed_but_never_predicted(X, y, loss, weighted_classes):
    labels = np.digitize(y + X[::-1, 0], [-1, 0, 1])
    has_weight = np.isin(labels, weighted_classes)
    model = GDClassifier(loss, alpha=0.01, warm_start=True)
    expected = np.zeros((200, 4))
    expected[:, weighted_classes] = (
        clone(model).fit(X[has_weight], labels[has_weight]).predict_proba(X)
        if len(weighted_classes) > 1
        else 1
    )
    for _ in range(2):
        probabilities = model.fit(X, labels, sample_weight=has_weight * 1.0).predict_proba(X)
        is_nonuniform = (
            np.ptp(probabilities, axis=1) > 0
        )  # Modified Huber may give every class 0, and then 1/4.
        np.testing.assert_allclose(probabilities[is_nonuniform], expected[is_nonuniform], atol=1e-3)
        assert model.classes_.tolist() == [0, 1, 2, 3] and set(model.predict(X)) == set(
            weighted_classes
        )
    assert model.fit(X, labels).score(X, labels) == pytest.approx(
        clone(model).fit(X, labels).score(X, labels), abs=0.011
    )


def test_bagging_supports_class_absent_from_bootstrap_sample(X, c):
    for labels in (np.r_[2, c[1:]], np.arange(200) == 0):
        bagged = BaggingClassifier(GDClassifier(alpha=0.01), 8, random_state=0).fit(X, labels)
        np.testing.assert_allclose(bagged.predict_proba(X).sum(axis=1), 1)
        assert bagged.score(X, labels) > 0.75


def test_shuffle_does_not_affect_automatic_solver(X, y):
    for method in (GDRegressor.fit, GDRegressor.partial_fit):
        shuffled, unshuffled = (
            method(GDRegressor(shuffle=shuffle), X, y) for shuffle in (True, False)
        )
        np.testing.assert_array_equal(unshuffled.coef_, shuffled.coef_)


def test_a_poisson_regressor_scores_by_deviance(X, y):
    counts = np.exp(y / 2).round()
    weight = 1 + np.arange(200) % 3
    fastgd_model = GDRegressor("poisson", alpha=1)
    sklearn_model = linear_model.PoissonRegressor(tol=1e-9)
    score, expected = (
        model.fit(X, counts).score(X, counts, weight) for model in (fastgd_model, sklearn_model)
    )
    assert score == pytest.approx(expected, rel=1e-4)


def test_predictions_use_n_jobs_threads(X, y, monkeypatch):
    thread_counts = []
    estimators = [GDRegressor(n_jobs=n_jobs).fit(X, y) for n_jobs in (1, 3)]
    monkeypatch.setattr(
        "fastgd.runtime.row_shards.map_reduce_ordered",
        lambda task, items, thread_count: thread_counts.append(thread_count) or [*map(task, items)],
    )
    for estimator in estimators:
        estimator.predict(np.zeros((500_000, 3), np.float32))
    assert thread_counts == [1, 3]


@pytest.fixture
def table(X, y):
    columns = {"a": np.where(X[:, 0] > 2, np.nan, X[:, 0]), "zip": np.digitize(X[:, 1], [-1, 0, 1])}
    return pd.DataFrame(
        columns | {"b": X[:, 2], "years": X[::-1, 0] / 4, "n": np.exp(y / 3).round()}
    )


ENCODING = {"categorical": ["zip"], "crosses": [("zip", "b")], "missing": "indicator"}


@pytest.mark.parametrize(
    "settings",
    [
        {"base": {"zip": 0}, "penalty_scale": {"zip": 0}, "bounds": {"a": (None, 0.1)}},
        {"optimizer": fg.SGD(0.1), "clip_norm": 0.5},
    ],
)
def test_parameters_are_forwarded_to_fit(table, settings):
    expected = fg.fit(table, "n", "poisson", offset="years", l2=1e-4, **ENCODING, **settings)
    model = clone(GDRegressor("poisson", **ENCODING, **settings))
    model.fit(table.drop(columns="n"), table.n, offset="years")
    np.testing.assert_array_equal(model.coef_, expected.coef)
    np.testing.assert_array_equal(model.predict(table), expected.predict(table))
    assert model.feature_names_in_.tolist() == ["a", "zip", "b"] and model.score(table, "n") > 0.3


def test_offset_and_solver_are_forwarded(X, y):
    offset = X[:, 0] ** 2
    solver = fg.fit(X, y, l1=0.1).solver
    model = GDRegressor(solver=solver).fit(X, y + offset, offset=offset)
    np.testing.assert_allclose(model.predict(X, offset), y + offset, atol=0.5)
    assert model.result_.solver == solver and model.score(X, y + offset, offset=offset) > 0.99
    streamed = GDRegressor().partial_fit(X, y + offset, offset=offset)
    np.testing.assert_allclose(streamed.coef_, model.coef_, atol=0.01)


def test_hash_bits_is_accepted_only_by_partial_fit(table):
    X = table.drop(columns="n")
    model = GDRegressor(hash_bits=8, **ENCODING)
    expected = fg.Trainer(hash_bits=8, l2=1e-4, **ENCODING).partial_fit(X, table.n).result
    np.testing.assert_array_equal(model.partial_fit(X, table.n).coef_, expected.coef)
    with pytest.raises(ValueError, match="hash_bits is for partial_fit"):
        model.fit(X, table.n)


def test_automatic_penalty_requires_alpha_none(X):
    with pytest.warns(Warning, match="no finite optimum"):
        assert GDClassifier(alpha=None).fit(X, X[:, 0] > 0).result_.l2 > 0
    with pytest.warns(fg.ConvergenceWarning):
        assert not GDClassifier(alpha=0).fit(X, X[:, 0] > 0).result_.l2


def test_multilabel_classifier_matches_one_vs_rest(X, c):
    labels = np.c_[c, c[::-1], X[:, 0] + X[::-1, 1] > 0]
    fastgd_model = GDClassifier(alpha=0.1)
    sklearn_model = OneVsRestClassifier(GDClassifier(alpha=0.1))
    for scoring in ("roc_auc", "f1_micro", None):
        scores = [
            cross_val_score(model, X, labels, cv=2, scoring=scoring)
            for model in (fastgd_model, sklearn_model)
        ]
        np.testing.assert_allclose(*scores, atol=1e-3)
    assert fastgd_model.partial_fit(X, labels, classes=[0, 1, 2]).predict_proba(X).shape == (200, 3)


def test_ordered_labels_are_sorted_as_scorers_expect(X, c):
    labels = pd.Series(pd.Categorical.from_codes(c, ["low", "high"], ordered=True))
    assert GDClassifier().fit(X, labels).classes_.tolist() == ["high", "low"]
    assert cross_val_score(GDClassifier(), X, labels, cv=2, scoring="roc_auc").min() > 0.8
    assert fg.search(X, labels, {"l2": [0.1]}, loss="logistic", scoring="roc_auc").best_score > 0.8


def test_selected_alpha_matches_elastic_net_cv(X, y):
    X = np.c_[X, X[::-1] ** 2]
    y = y + np.random.default_rng(3).normal(size=200)
    alphas = np.geomspace(1, 1e-3, 12)
    groups = np.arange(200) // 10
    fastgd_model = GDRegressorCV(alphas=alphas, l1_ratio=0.7, cv=GroupKFold(4)).fit(
        X, y, groups=groups
    )
    folds = list(GroupKFold(4).split(X, y, groups))
    sklearn_model = linear_model.ElasticNetCV(alphas=alphas, l1_ratio=0.7, cv=folds, tol=1e-9).fit(
        X, y
    )
    assert fastgd_model.alpha_ == sklearn_model.alpha_
    np.testing.assert_allclose(fastgd_model.coef_, sklearn_model.coef_, atol=1e-4)
    np.testing.assert_allclose(
        2 * fastgd_model.path_.fold_scores, sklearn_model.mse_path_.T, rtol=1e-4
    )
    one_se_model = clone(fastgd_model).set_params(one_standard_error=True).fit(X, y, groups=groups)
    assert one_se_model.alpha_ > fastgd_model.alpha_
    np.testing.assert_array_equal(one_se_model.coef_, fastgd_model.path_.best_1se.coef)
