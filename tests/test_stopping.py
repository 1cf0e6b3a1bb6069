"""Stopping criteria, validation data and learning-rate schedules."""

import numpy as np
import pytest

import fastgd as fg
from fastgd import schedules
from fastgd.stopping import GradientNorm, NoImprovement, ParameterChange

FULL_BATCH_SETTINGS = {"optimizer": fg.SGD(0.1), "batch_size": None, "epochs": 1000}


def test_parameter_change_stops_at_first_step_below_tolerance(assert_matches_reference, X, y):
    result = assert_matches_reference(
        X, y, stop=ParameterChange(1e-4), keep_path=True, **FULL_BATCH_SETTINGS
    )
    step_norms = np.linalg.norm(np.diff(result.path, axis=0), axis=1)
    assert step_norms[-1] <= 1e-4 < step_norms[:-1].min()
    assert "ParameterChange" in result.stop_reason and not result.converged


@pytest.mark.parametrize("standardize", [False, True])
def test_gradient_norm_uses_unscaled_coordinates(X, y, standardize):
    X = X * [1, 2, 1] + 0.5
    settings = {"l2": 0.1, "standardize": standardize, "keep_path": True}
    result = fg.fit(X, y, stop=GradientNorm(1e-5), **settings, **FULL_BATCH_SETTINGS)
    design = np.c_[X, np.ones(200)]
    w = result.path[-2:]
    gradients = (w @ design.T - y) @ design / 200 + w * [0.1, 0.1, 0.1, 0]
    previous_norm, final_norm = np.linalg.norm(gradients, axis=1)
    assert result.converged and final_norm <= 1e-5 < previous_norm


def test_gradient_norm_uses_subgradient_with_l1(X, y):
    result = fg.fit(X, y, l1=0.7, stop=GradientNorm(1e-8), **FULL_BATCH_SETTINGS)
    assert result.converged and result.coef[2] == 0


def test_callable_criterion_receives_every_epoch(X, y):
    recorded_epochs = []

    def is_third_epoch(epoch):
        recorded_epochs.append(epoch)
        return epoch.number == 3

    result = fg.fit(X, y, stop=[GradientNorm(0), is_third_epoch], **FULL_BATCH_SETTINGS)
    assert [epoch.objective for epoch in recorded_epochs] == list(result.history)
    assert (result.epochs, result.stop_reason) == (3, "stopped by is_third_epoch")
    np.testing.assert_array_equal(recorded_epochs[-1].coef, result.coef)
    np.testing.assert_array_equal(recorded_epochs[-1].previous, recorded_epochs[-2].parameters)


@pytest.mark.parametrize("epochs", [9, 1000])
def test_no_improvement_restores_best_coefficients(X, y, epochs):
    settings = FULL_BATCH_SETTINGS | {"epochs": epochs, "validation": (X, y / 2), "keep_path": True}
    result = fg.fit(X, y, stop=NoImprovement(patience=4), **settings)
    best_index = result.validation_history.argmin()
    assert best_index + 1 < result.epochs == min(best_index + 5, epochs)
    np.testing.assert_array_equal(result.coef, result.path[best_index + 1, :3])
    assert result.objective == result.history[best_index]
    loss = np.mean((result.predict(X) - y / 2) ** 2) / 2
    assert result.validation_history[best_index] == pytest.approx(loss)


def test_min_delta_ignores_small_improvements(X, y):
    result = fg.fit(
        X, y, validation=(X, y), stop=NoImprovement(1, min_delta=0.01), **FULL_BATCH_SETTINGS
    )
    improvements = -np.diff(result.validation_history)
    assert 0 < improvements[-1] <= 0.01 < improvements[:-1].min()


def test_validation_without_stopping_criterion_does_not_change_fit(assert_same, X, y):
    validated_result = fg.fit(X, y, validation=(X, -y), **FULL_BATCH_SETTINGS)
    assert_same(validated_result, fg.fit(X, y, **FULL_BATCH_SETTINGS), 0)
    assert len(validated_result.validation_history) == 1000


def test_validation_fraction_is_excluded_from_training(assert_matches_reference):
    result = assert_matches_reference(
        np.eye(20), np.ones(20), validation=0.25, intercept=False, **FULL_BATCH_SETTINGS
    )
    assert np.count_nonzero(result.coef) == 15
    np.testing.assert_allclose(result.validation_history, 0.5)


def test_validation_fraction_handles_few_weighted_rows_and_singleton_class(X, y, c):
    few_rows_result = fg.fit(
        X, y, sample_weight=np.arange(200) < 3, validation=0.1, **FULL_BATCH_SETTINGS
    )
    c[0] = 2
    singleton_class_result = fg.fit(X, c, "logistic", validation=0.5, optimizer=fg.SGD(0.1))
    assert np.isfinite(
        np.r_[few_rows_result.validation_history, singleton_class_result.validation_history]
    ).all()
    with pytest.raises(ValueError, match="too few to split"):
        fg.fit(X, y, sample_weight=np.arange(200) < 1, validation=0.1, **FULL_BATCH_SETTINGS)


SCHEDULES = [
    (schedules.InverseTime(1, 10), {0: 0.1, 10: 0.05}),
    (schedules.InversePower(0.1, power=0.5, steps=2), {0: 0.1, 6: 0.05}),
    (schedules.Exponential(0.1, decay=0.25, steps=10), {0: 0.1, 5: 0.05, 10: 0.025}),
    (schedules.Step(0.1, decay=0.5, steps=10), {0: 0.1, 9: 0.1, 10: 0.05, 29: 0.025}),
    (schedules.Linear(0.1, steps=10, final=0.02), {0: 0.1, 5: 0.06, 10: 0.02, 25: 0.02}),
    (schedules.Cosine(0.1, steps=16, warmup=4), {0: 0.025, 3: 0.1, 8: 0.075, 10: 0.05, 20: 0}),
    (lambda t: [0.1, 0.0, 0.05][t % 3], {0: 0.1, 1: 0, 5: 0.05}),
]


@pytest.mark.parametrize(("schedule", "expected"), SCHEDULES)
def test_schedule_sets_learning_rate_of_each_update(schedule, expected):
    result = fg.fit([[0.0]], [1.0], optimizer=fg.SGD(schedule), epochs=30, keep_path=True)
    residuals = 1 - result.path[:, 1]
    rates = 1 - residuals[1:] / residuals[:-1]
    assert {t: rates[t] for t in expected} == pytest.approx(expected)


@pytest.mark.parametrize("schedule", [schedule for schedule, _ in SCHEDULES])
@pytest.mark.parametrize("batch_size", [1, 32])
def test_schedules_count_updates_across_epochs(
    assert_matches_reference, X, y, schedule, batch_size
):
    assert_matches_reference(
        X, y, optimizer=fg.SGD(schedule), batch_size=batch_size, epochs=3, l2=0.1
    )


def test_gap_describes_restored_model(X, c):
    stop = NoImprovement(50)
    flipped_label_data = X, c != c[0]
    result = fg.fit(X, c == c[0], "logistic", l2=1e-3, validation=flipped_label_data, stop=stop)
    min_objective = fg.fit(X, c == c[0], "logistic", l2=1e-3).objective
    assert not result.converged
    assert result.gap == pytest.approx(1 - min_objective / result.objective, abs=1e-6)
