"""Metrics, callbacks and early stopping on a metric, in `fit` and in the functions that call it."""

import gc
import weakref

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import accuracy_score, f1_score, log_loss, make_scorer, roc_auc_score

import fastgd as fg
from fastgd import plot
from fastgd.api.fit import fit_dataset, load_data
from fastgd.settings import Settings
from fastgd.stopping import NoImprovement

ADAM = fg.Adam(0.05)


def compute_mean_error(y_true, predictions):
    return abs(y_true - predictions).mean()


@pytest.mark.parametrize("fit", [fg.fit, fg.reference.fit])
@pytest.mark.parametrize("optimizer", ["auto", ADAM], ids=repr)
def test_metrics_equal_those_of_each_epochs_model(X, c, fit, optimizer):
    X_test = X[150:]
    c_test = c[150:]
    epochs = []
    result = fit(
        X[:150],
        c[:150],
        "logistic",
        optimizer=optimizer,
        class_weight={1: 5},
        validation=(X_test, c_test),
        metrics=["accuracy", "neg_log_loss", "loss", make_scorer(f1_score), roc_auc_score],
        callback=epochs.append,
    )
    assert [epoch.number for epoch in epochs] == list(range(1, result.epochs + 1))
    for epoch in epochs:
        expected = {
            "accuracy": accuracy_score(c_test, epoch.predict(X_test)),
            "neg_log_loss": -log_loss(c_test, epoch.predict_proba(X_test)),
            "loss": result.validation_history[epoch.number - 1],
            "f1_score": f1_score(c_test, epoch.predict(X_test)),
            "roc_auc_score": roc_auc_score(c_test, epoch.decision_function(X_test)),
        }
        assert epoch.metrics == pytest.approx(expected)
        assert epoch.score(X_test, c_test) == expected["accuracy"]
    assert_array_equal(result.metric_history["accuracy"], [e.metrics["accuracy"] for e in epochs])
    assert_array_equal(epochs[-1].model.coef, result.coef)
    assert result.best_epoch == result.validation_history.argmin() + 1


@pytest.mark.parametrize("optimizer", ["auto", fg.Adam()], ids=repr)
def test_observation_changes_no_bit_and_return_value_is_ignored(X, y, optimizer):
    expected = fg.fit(X, y, optimizer=optimizer, validation=0.2)
    result = fg.fit(X, y, optimizer=optimizer, validation=0.2, metrics="r2", callback=lambda _: 1)
    assert_array_equal(result.coef, expected.coef)
    assert_array_equal(result.history, expected.history)
    assert expected.metric_history == {}


def test_epoch_predicts_tables_with_labels(X, c):
    table = pd.DataFrame({"a": X[:, 1], "city": ["Oslo", "Bern"] * 100, "label": c.astype(str)})
    epochs = []
    result = fg.fit(table, "label", "logistic", callback=[epochs.append])
    assert_array_equal(epochs[-1].predict(table), result.predict(table))
    assert_array_equal(epochs[-1].model.base, result.base)


@pytest.mark.parametrize(
    ("criterion", "find_best_index"),
    [
        (NoImprovement(3, metric="r2"), np.argmax),
        (NoImprovement(3, metric="error"), np.argmin),
        (NoImprovement(3, metric="error", mode="max"), np.argmax),
    ],
    ids=["name", "inferred direction", "explicit direction"],
)
def test_early_stopping_restores_epoch_with_best_metric(X, y, criterion, find_best_index):
    result = fg.fit(
        X,
        y,
        optimizer=fg.Adam(0.5),
        epochs=200,
        validation=0.2,
        metrics={"error": compute_mean_error},
        stop=criterion,
        keep_path=True,
    )
    assert result.best_epoch == find_best_index(result.metric_history[criterion.metric]) + 1
    assert result.epochs == result.best_epoch + 3
    assert_array_equal(result.coef, result.path[result.best_epoch, :-1])


def test_nan_metric_is_no_improvement(X, y):
    metric_values = iter([np.nan, 1, np.nan, np.nan])
    result = fg.fit(
        X,
        y,
        optimizer=ADAM,
        validation=0.2,
        metrics={"scripted": lambda y_true, predictions: next(metric_values)},
        stop=NoImprovement(2, metric="scripted", mode="min"),
    )
    assert (result.best_epoch, result.epochs) == (2, 4)


def test_functions_of_one_name_get_suffixes(X, y):
    result = fg.fit(X, y, validation=0.2, metrics=[lambda y, z: 1, lambda y, z: 2, "r2", "r2"])
    assert list(result.metric_history) == ["<lambda>", "<lambda>_2", "r2"]


def test_divergence_is_reported_instead_of_failing_metric(X, y):
    with pytest.raises(fg.DivergenceError) as error:
        fg.fit(X, y, optimizer=fg.SGD(1e200), validation=0.2, metrics="neg_mean_squared_error")
    assert np.isnan(error.value.result.metric_history["neg_mean_squared_error"]).all()


def test_reported_learning_rate_is_the_one_used(X, y):
    assert fg.fit(X, y).learning_rate is None
    assert fg.fit(X, y, optimizer=ADAM).learning_rate == 0.05
    epochs = []
    result = fg.fit(X, y, optimizer=fg.SGD(), batch_size=None, callback=epochs.append)
    assert result.learning_rate == max(epoch.learning_rate for epoch in epochs) > 0


@pytest.mark.parametrize(
    ("settings", "error_type", "message"),
    [
        ({"metrics": "r2"}, ValueError, "need validation="),
        ({"metrics": "accuracy", "validation": 0.2}, ValueError, "metrics must be 'loss', 'r2'"),
        ({"metrics": "rmsle", "validation": 0.2}, ValueError, "'rmsle' is not a valid"),
        ({"metrics": [3], "validation": 0.2}, TypeError, "metrics must be names"),
        ({"callback": "print"}, TypeError, "callback must be a function"),
        ({"checkpoint": True}, TypeError, "checkpoint must be the path"),
    ],
)
def test_invalid_setting_is_named(X, y, settings, error_type, message):
    with pytest.raises(error_type, match=message):
        fg.fit(X, y, **settings)


def test_monitored_fit_frees_its_data_without_garbage_collection(X, y, tmp_path):
    settings = Settings(
        optimizer=ADAM, validation=0.2, metrics="r2", callback=id, checkpoint=tmp_path / "run"
    )
    fit_dataset(*load_data(X, y, settings), settings, 0.0)  # Compilation creates cycles.
    data, validation = load_data(X, y, settings)
    data_reference = weakref.ref(data)
    gc.disable()
    try:
        fit_dataset(data, validation, settings, 0.0)
        del data, validation
        assert data_reference() is None
    finally:
        gc.enable()


def test_search_monitors_trials_and_checkpoints_only_the_refit(X, y, tmp_path):
    epoch_numbers = set()
    path = tmp_path / "run.fastgd"
    search = fg.search(
        X,
        y,
        {"learning_rate": [0.001, 0.05]},
        optimizer=ADAM,
        epochs=4,
        validation=0.2,
        metrics="r2",
        callback=lambda epoch: epoch_numbers.add((epoch.number, epoch.metrics["r2"])),
        checkpoint=path,
    )
    assert len(epoch_numbers) == 8
    assert_array_equal(fg.load(path).metric_history["r2"], search.best.metric_history["r2"])
    with pytest.raises(TypeError, match="search takes no resume"):
        fg.search(X, y, {"l2": [0.1]}, resume=search.best)


def test_progress_bar_displays_validation_metrics(X, y, capsys):
    result = fg.fit(X, y, optimizer=ADAM, validation=0.2, metrics="r2", progress=True)
    expected = (
        f"validation={result.validation_history[-1]:.4g}, r2={result.metric_history['r2'][-1]:.4g}"
    )
    assert expected in capsys.readouterr().err


def test_convergence_plot_draws_metrics_on_one_second_axis(X, y):
    plt.switch_backend("agg")
    result = fg.fit(X, y, optimizer=ADAM, validation=0.2, metrics=["r2", compute_mean_error])
    ax = plot.convergence(result)
    plot.convergence({"again": result}, metrics="r2", ax=ax)
    _, metric_ax = ax.figure.axes
    plt.close(ax.figure)
    labels = [line.get_label() for line in metric_ax.lines]
    assert labels == ["r2", "compute_mean_error", "again, r2"]
    assert_allclose(metric_ax.lines[0].get_ydata(), result.metric_history["r2"])
    assert set(labels) < {text.get_text() for text in ax.get_legend().get_texts()}
    with pytest.raises(ValueError, match="metrics must be among"):
        plot.convergence(result, metrics="accuracy")
