"""Schedules that depend on a run: those without `steps`, and `ReduceOnPlateau`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd as fg
from fastgd.schedules import Cosine, Linear, ReduceOnPlateau


@pytest.mark.parametrize("schedule_class", [Linear, Cosine])
@pytest.mark.parametrize(
    ("settings", "step_count"),
    [({}, 140), ({"epochs": 3, "validation": 0.25}, 15), ({"batch_size": None}, 20)],
    ids=repr,
)
def test_schedule_without_steps_spans_run(X, y, schedule_class, settings, step_count):
    result = fg.fit(X, y, optimizer=fg.Adam(schedule_class(0.1, warmup=0.2)), **settings)
    explicit_schedule = schedule_class(0.1, step_count, warmup=step_count // 5)
    expected = fg.fit(X, y, optimizer=fg.Adam(explicit_schedule), **settings)
    assert_array_equal(result.coef, expected.coef)
    assert result.learning_rate == 0.1


def test_warmup_must_be_shorter_than_run(X, y):
    with pytest.raises(ValueError, match="warmup=7 must be less than the run's 7 updates"):
        fg.fit(X, y, optimizer=fg.Adam(Cosine(0.1, warmup=7)), epochs=1)


@pytest.mark.parametrize("schedule", [Cosine(0.1), ReduceOnPlateau(0.1)], ids=repr)
def test_stream_rejects_schedule_that_needs_epochs(schedule):
    with pytest.raises(ValueError, match="a stream has none"):
        fg.Trainer(optimizer=fg.Adam(schedule))
    with pytest.raises(ValueError, match="outside a run"):
        schedule(0)


@pytest.mark.parametrize("fit", [fg.fit, fg.reference.fit])
def test_plateau_reduces_rate_after_epochs_without_improvement(X, y, fit):
    metric_values = [5, 4, 4, 3.95, 3, 3, 3, 3, 3, 3, 3]
    expected_rates = [0.08] * 4 + [0.04] * 3 + [0.02] * 2 + [0.015] * 2
    remaining_values = iter(metric_values)
    schedule = ReduceOnPlateau(0.08, min_delta=0.1, min_rate=0.015, metric="scripted", mode="min")
    settings = {"validation": (X, y), "epochs": len(metric_values)}
    epochs = []
    result = fit(
        X,
        y,
        optimizer=fg.Adam(schedule),
        metrics={"scripted": lambda y_true, predictions: next(remaining_values)},
        callback=epochs.append,
        **settings,
    )
    assert [epoch.learning_rate for epoch in epochs] == expected_rates
    assert result.learning_rate == 0.015
    expected = fit(X, y, optimizer=fg.Adam(lambda t: expected_rates[t // 7]), **settings)
    assert_array_equal(result.coef, expected.coef)


@pytest.mark.parametrize("storage", ["array", "chunks"])
def test_plateau_on_objective_converges_where_constant_rate_does_not(X, y, storage):
    data = (X, y) if storage == "array" else ([(X[:96], y[:96]), (X[96:], y[96:])],)
    settings = {"epochs": 60, "order": "sequential", "cache_bytes": 0}
    optimizer = fg.SGD(ReduceOnPlateau(0.9, min_delta=1e-6))
    result = fg.fit(*data, optimizer=optimizer, **settings)
    assert_allclose(result.coef, fg.reference.fit(X, y, optimizer=optimizer, **settings).coef)
    objectives = np.array(
        [result.objective, fg.fit(X, y, optimizer=fg.SGD(0.9), **settings).objective]
    )
    reduced_gap, constant_gap = objectives - fg.fit(X, y).objective
    assert reduced_gap < constant_gap / 5


@pytest.mark.parametrize(
    "arguments",
    [{"factor": 1}, {"patience": 0}, {"min_rate": 2}, {"mode": "max"}, {"metric": len}],
    ids=str,
)
def test_invalid_plateau_setting_is_named(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        ReduceOnPlateau(1.0, **arguments)
