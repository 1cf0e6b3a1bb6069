"""The estimators inside scikit-learn's meta-estimators: offsets and feature selection."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.feature_selection import SelectFromModel
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score

from fastgd.estimators import GDClassifier, GDClassifierCV, GDRegressor, GDRegressorCV

pytestmark = pytest.mark.filterwarnings("ignore:the best alpha")
POISSON_MODELS = [GDRegressor("poisson"), GDRegressorCV("poisson", alphas=3, cv=2)]


@pytest.fixture
def counts():
    rng = np.random.default_rng(8)
    X = rng.normal(size=(150, 2))
    offset = rng.normal(1.5, 0.7, 150)
    return X, rng.poisson(np.exp(0.4 * X[:, 1] + offset)), offset


@pytest.fixture
def frame():
    rng = np.random.default_rng(9)
    columns = {
        "noise": rng.normal(size=300),
        "plan": rng.choice(list("ABC"), 300),
        "large": rng.normal(size=300),
        "color": rng.choice(["red", "blue"], 300),
        "small": rng.normal(size=300),
    }
    return pd.DataFrame(columns).eval("y = 20 * large + small + 3 * (plan == 'B')")


@pytest.mark.parametrize("model", POISSON_MODELS)
def test_a_model_fitted_with_an_offset_requires_one(counts, model):
    X, y, offset = counts
    model = clone(model).fit(X, y, offset=offset)
    for call in lambda: model.predict(X), lambda: model.score(X, y):
        with pytest.raises(ValueError, match="offset"):
            call()
    assert_allclose(model.predict(X, offset), model.predict(X, 0) * np.exp(offset))
    assert model.fit(X, y).score(X, y) > 0


def test_partial_fit_keeps_requiring_the_offset(counts):
    X, y, offset = counts
    for fit in GDRegressor.fit, GDRegressor.partial_fit:
        model = fit(GDRegressor(), X, y, offset=offset)
        with pytest.raises(ValueError, match="offset"):
            model.partial_fit(X, y)
        with pytest.raises(ValueError, match="offset"):
            model.partial_fit(X, y, offset=offset).predict(X)


@pytest.mark.parametrize("model", POISSON_MODELS)
def test_cross_validation_never_scores_without_the_offset(counts, model):
    X, y, offset = counts
    expected = [
        clone(model)
        .fit(X[train], y[train], offset=offset[train])
        .score(X[test], y[test], offset=offset[test])
        for train, test in KFold(3).split(X)
    ]
    keywords = {"cv": 3, "params": {"offset": offset}, "error_score": "raise"}
    with pytest.raises(ValueError, match="offset"):
        cross_val_score(model, X, y, **keywords)
    with sklearn.config_context(enable_metadata_routing=True):
        routed = clone(model).set_fit_request(offset=True).set_score_request(offset=True)
        assert_allclose(cross_val_score(routed, X, y, **keywords), expected)
        search = GridSearchCV(routed, {"fit_intercept": [True]}, cv=3).fit(X, y, offset=offset)
        assert search.best_score_ == pytest.approx(np.mean(expected))
        with pytest.raises(ValueError, match="offset"):
            cross_val_score(routed, X, y, scoring="neg_mean_poisson_deviance", **keywords)
    table = pd.DataFrame(X, columns=["a", "b"]).assign(log_exposure=offset)
    scores = cross_val_score(model, table, y, cv=3, params={"offset": "log_exposure"})
    assert_allclose(scores, expected, rtol=1e-4)


@pytest.mark.parametrize(
    "model",
    [
        GDRegressor(alpha=0.1, l1_ratio=1),
        GDRegressor(alpha=0.1, l1_ratio=1.0, penalty="elasticnet"),
        GDRegressor(alpha=0.1, penalty="l1"),
        GDRegressorCV(alphas=[0.2, 0.1]),
    ],
)
def test_select_from_model_keeps_the_columns_with_nonzero_coefficients(frame, model):
    X = frame.drop(columns="y")
    selector = SelectFromModel(model).set_output(transform="pandas").fit(X, frame.y)
    assert selector.transform(X).equals(X[["plan", "large", "small"]])
    assert selector.threshold_ == 1e-5
    assert selector.estimator_.coef_.shape == (8,)
    numeric = X.select_dtypes("number").to_numpy()
    assert SelectFromModel(model).fit_transform(numeric, frame.y).shape == (300, 2)


@pytest.mark.parametrize(
    "model", [GDClassifier(alpha=0.08, l1_ratio=1), GDClassifierCV(alphas=[0.08])]
)
def test_select_from_model_with_many_classes(frame, model):
    labels = np.where(frame.plan == "B", 2, frame.large > 0)
    X = frame.drop(columns="y")
    selector = SelectFromModel(model).fit(X, labels)
    assert selector.get_feature_names_out().tolist() == ["plan", "large"]
    assert selector.transform(X).shape == (300, 2)


def test_penalty_parameter_is_returned_as_set():
    model = pickle.loads(pickle.dumps(clone(GDRegressor(l1_ratio=1))))
    assert model.penalty == "l1"
    assert model.get_params()["penalty"] == "auto"
    assert model.set_params(l1_ratio=0.5).penalty == "auto"


def test_feature_names_in_requires_string_labels(X, y):
    for fit in GDRegressor.fit, GDRegressor.partial_fit:
        assert not hasattr(fit(GDRegressor(), pd.DataFrame(X), y), "feature_names_in_")
    model = GDRegressor().fit(pd.DataFrame(X), y).fit(pd.DataFrame(X, columns=list("012")), y)
    assert model.feature_names_in_.tolist() == ["0", "1", "2"]
