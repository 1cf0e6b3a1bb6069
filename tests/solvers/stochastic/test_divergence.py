"""An unstable learning rate raises an error that suggests a stable one. A stable rate does not."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import fastgd as fg
from fastgd.stopping import NoImprovement


def capture_divergence_error(*args, **settings):
    """Return the `DivergenceError` that `fit` must raise for these arguments."""
    with pytest.raises(fg.DivergenceError) as exception_info:
        fg.fit(*args, **settings)
    return exception_info.value


@pytest.mark.parametrize("batch_size", [1, 32, None])
@pytest.mark.parametrize("optimizer_class", [fg.SGD, fg.Momentum, fg.Adam])
@pytest.mark.parametrize("column_scale", [1e3, 1e100])
def test_suggested_rate_converges(X, y, optimizer_class, batch_size, column_scale):
    error = capture_divergence_error(
        X * column_scale, y, optimizer=optimizer_class(10), batch_size=batch_size
    )
    assert "unscaled columns" in str(error)
    assert f"learning_rate={error.suggested_rate:g}" in str(error)
    settings = {
        "optimizer": optimizer_class(error.suggested_rate),
        "batch_size": batch_size,
        "epochs": 200,
    }
    assert fg.fit(X * column_scale, y, **settings).score(X * column_scale, y) > 0.9


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_suggested_rate_is_stable_for_uncentered_column(X, y, storage):
    X = storage(X + np.array([2020, 0, 0]))
    rate = capture_divergence_error(X, y, optimizer=fg.SGD(0.01)).suggested_rate
    assert fg.fit(X, y, optimizer=fg.SGD(rate)).objective < 1.1 * np.mean(y**2) / 2


@pytest.mark.parametrize("settings", [{"standardize": True}, {"init": ([0, 0, 0], 1e5)}])
def test_divergence_is_detected_with_large_target_mean(X, y, settings):
    capture_divergence_error(X, y + 1e5, optimizer=fg.SGD(2.2), batch_size=None, **settings)


def test_oscillation_around_constant_target_is_not_divergence(X):
    result = fg.fit(X, np.full(200, 7.1), optimizer=fg.Adam(0.01), init=([0, 0, 0], 7.1 + 1e-9))
    assert 0 < result.objective < 1e-3


def test_divergence_is_detected_for_loss_with_bounded_derivative(X, c):
    rate = capture_divergence_error(X * 1000, c, "logistic", optimizer=fg.SGD(0.1)).suggested_rate
    assert fg.fit(X * 1000, c, "logistic", optimizer=fg.SGD(rate)).score(X * 1000, c) > 0.75


def test_error_reports_l2_as_cause(X, y):
    assert "for l2=100" in str(capture_divergence_error(X, y, optimizer=fg.SGD(0.1), l2=100))


def test_slow_growth_is_detected_just_above_stability_limit(X, y):
    max_stable_rate = 2 / np.linalg.norm(np.c_[X, np.ones(200)], 2) ** 2 * 200
    settings = {"batch_size": None, "epochs": 200}
    history = capture_divergence_error(
        X, y, optimizer=fg.SGD(1.005 * max_stable_rate), **settings
    ).result.history
    assert history[-1] < 100 * history[0]
    assert fg.fit(X, y, optimizer=fg.SGD(0.98 * max_stable_rate), **settings).score(X, y) > 0.99


@pytest.mark.parametrize("fit", [fg.fit, fg.reference.fit])
def test_error_contains_partial_result(fit, X, y):
    with pytest.raises(fg.DivergenceError) as exception_info:
        fit(X, y, optimizer=fg.SGD(5), batch_size=None, epochs=1000, keep_path=True)
    result = pickle.loads(pickle.dumps(exception_info.value)).result
    assert result.stop_reason == "diverged" and len(result.path) == result.epochs + 1 < 20
    assert (np.diff(result.history) > 0).all()


def test_divergence_takes_precedence_over_stopping_criterion(X, y):
    capture_divergence_error(
        X * 1000, y, optimizer=fg.SGD(1), batch_size=1, stop=lambda epoch: True
    )
    capture_divergence_error(
        X * 1000, y, optimizer=fg.SGD(1), validation=0.2, stop=NoImprovement(1)
    )


def test_schedule_is_evaluated_only_for_completed_updates(X, y):
    rates = [5.0] * 4
    error = capture_divergence_error(
        X, y, optimizer=fg.SGD(rates.__getitem__), batch_size=None, epochs=4
    )
    assert "rate of 5 " in str(error)


def test_transient_objective_increase_is_not_divergence(X, y):
    optimizer = fg.SGD(lambda t: 5.0 if t < 4 else 0.5)
    result = fg.fit(X, y, optimizer=optimizer, batch_size=None, epochs=60)
    assert result.history.max() > 1e4 and result.score(X, y) > 0.99


def test_oscillation_around_optimal_init_is_not_divergence(X):
    y = X @ [1, -2, 0.5]
    init = [1, -2, 0.5], 1e-9
    assert 0 < fg.fit(X, y, optimizer=fg.Adam(0.05), init=init).objective < 0.1


def test_slow_momentum_oscillation_is_not_divergence(X, y):
    result = fg.fit(X, y, optimizer=fg.Momentum(0.002, beta=0.99), batch_size=None, epochs=65)
    assert (np.diff(result.history[-20:]) > 0).all()
