"""The estimators' metrics, and their support for scikit-learn's callbacks."""

import pickle

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.callback import FitCallback, ScoringMonitor

import fastgd as fg
from fastgd.estimators import GDClassifier, GDRegressor, GDRegressorCV
from fastgd.stopping import NoImprovement


class Recorder(FitCallback):
    """Records its hooks and the fitted estimators, and requests a stop after `max_epochs`."""

    def __init__(self, max_epochs=None):
        self.max_epochs = max_epochs
        self.events = []
        self.estimators = []

    def setup(self, estimator, context):
        self.events.append("setup")

    def teardown(self, estimator, context):
        self.events.append("teardown")

    def on_fit_task_begin(self, estimator, context):
        self.events.append(f"begin {context.task_name}")

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        self.events.append(f"end {context.task_name}")
        self.estimators.append(fitted_estimator)
        return len(self.estimators) == self.max_epochs


@pytest.mark.parametrize("optimizer", ["auto", fg.Adam(0.05)], ids=repr)
def test_each_epoch_is_task_that_can_stop_fit(X, c, optimizer):
    labels = np.array(["yes", "no"])[c]
    recorder = Recorder(max_epochs=2)
    model = GDClassifier(optimizer=optimizer).set_callbacks(recorder).fit(X, labels)
    epoch_events = ["begin epoch", "end epoch"] * 2
    assert recorder.events == ["setup", "begin fit", *epoch_events, "end fit", "teardown"]
    assert [estimator.n_iter_ for estimator in recorder.estimators] == [1, 2, 2]
    assert_array_equal(recorder.estimators[1].predict_proba(X), model.predict_proba(X))
    assert model.result_.stop_reason == "stopped by a scikit-learn callback"
    assert pickle.loads(pickle.dumps(model.set_callbacks())).score(X, labels) > 0.7


@pytest.mark.filterwarnings("ignore:the best alpha")
def test_partial_fit_and_cross_validation_are_single_tasks(X, y):
    recorder = Recorder()
    GDRegressor().set_callbacks(recorder).partial_fit(X, y)
    GDRegressorCV(alphas=3, cv=2).set_callbacks(recorder).fit(X, y)
    task_events = [event for event in recorder.events if " " in event]
    assert task_events == ["begin partial_fit", "end partial_fit", "begin fit", "end fit"]
    assert all(estimator.score(X, y) > 0.9 for estimator in recorder.estimators)


def test_callbacks_are_torn_down_after_divergence(X, y):
    recorder = Recorder()
    with pytest.raises(fg.DivergenceError):
        GDRegressor(optimizer=fg.SGD(1e200)).set_callbacks(recorder).fit(X, y)
    assert recorder.events == ["setup", "begin fit", "teardown"]


def test_scoring_monitor_receives_routed_validation_data(X, y):
    model = GDRegressor(optimizer=fg.Adam(0.05), max_iter=3)
    with pytest.raises(TypeError, match="fit takes no X_val"):
        model.fit(X, y, X_val=X, y_val=y)
    with sklearn.config_context(enable_metadata_routing=True):
        monitor = ScoringMonitor(scoring_val="r2")
        monitor.set_on_fit_task_end_request(X_val=True, y_val=True)
        model.set_callbacks(monitor).fit(X[:150], y[:150], X_val=X[150:], y_val=y[150:])
    scores = [row["r2"] for row in monitor.get_logs().val_scores]
    assert len(scores) == 4
    assert_allclose(max(scores), model.score(X[150:], y[150:]))


def test_early_stopping_on_scoring_equals_fit(X, c):
    epochs = []
    model = GDClassifier(
        optimizer=fg.Adam(),
        early_stopping=True,
        scoring="roc_auc",
        n_iter_no_change=2,
        metrics=["accuracy"],
        callback=epochs.append,
    ).fit(X, c)
    expected = fg.fit(
        X,
        c,
        "logistic",
        optimizer=fg.Adam(),
        l2=1e-4,
        validation=0.1,
        metrics=["accuracy"],
        stop=NoImprovement(2, metric="roc_auc"),
    )
    np.testing.assert_equal(model.metric_history_, expected.metric_history)
    assert model.best_epoch_ == expected.best_epoch == len(epochs) - 2
    assert model.learning_rate_ == expected.learning_rate
    assert_array_equal(model.coef_[0], expected.coef)
    with pytest.raises(ValueError, match="requires early_stopping=True"):
        GDClassifier(scoring="roc_auc").fit(X, c)
