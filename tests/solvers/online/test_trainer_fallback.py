"""A `Trainer` under a log link stays below the constant model's loss, and names its fallbacks."""

import copy

import numpy as np
import pytest

import fastgd as fg
from tests.streams import compute_constant_loss, compute_mean_loss, fit_in_chunks


def generate_trips(seed, row_count=4000):
    """Return start and end times whose difference is heavy-tailed, and a dependent target."""
    rng = np.random.default_rng(seed)
    start = rng.uniform(1e9, 1.1e9, row_count)
    log_duration = rng.normal(size=row_count)
    X = np.c_[start, start + 600 * np.exp(1.3 * log_duration), rng.normal(size=(row_count, 3))]
    return X, rng.gamma(5, np.exp(X[:, 2] / 3 - 1.5 * log_duration))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("order", ["random", "column", "target"])
def test_heavy_tailed_difference_stays_below_constant_model(seed, order):
    X, y = generate_trips(seed)
    indices = {"random": np.arange(len(y)), "column": X[:, 0], "target": y}[order].argsort()
    result = fit_in_chunks(fg.Trainer("gamma"), X[indices], y[indices], 200).result
    assert compute_mean_loss(result, X, y) < compute_constant_loss("gamma", y) * (1 + 1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_products_sorted_by_a_factor_stay_below_constant_model(seed):
    rng = np.random.default_rng(seed)
    factors = rng.lognormal(0, 0.7, (4000, 8))
    factors = factors[factors[:, 0].argsort()]
    left_indices, right_indices = np.triu_indices(8)
    X = np.c_[factors, factors[:, left_indices] * factors[:, right_indices]]
    y = rng.gamma(5, factors[:, 0] / factors[:, 1:4].prod(axis=1))
    result = fit_in_chunks(fg.Trainer("gamma"), X, y, 200).result
    assert compute_mean_loss(result, X, y) < compute_constant_loss("gamma", y) * (1 + 1e-12)


def test_score_bins_are_restored_from_saved_state():
    X, y = generate_trips(0)
    trainer = fit_in_chunks(fg.Trainer("gamma"), X[:3000], y[:3000], 200)
    resumed = fit_in_chunks(copy.deepcopy(trainer), X[3000:], y[3000:], 200)
    expected = fit_in_chunks(trainer, X[3000:], y[3000:], 200).result.coef
    np.testing.assert_array_equal(resumed.result.coef, expected)


def test_state_without_score_bins_continues():
    X, y = generate_trips(0)
    state = fit_in_chunks(fg.Trainer("gamma"), X, y, 200).__getstate__()
    state["memory"] = {key: array for key, array in state["memory"].items() if "bin_" not in key}
    trainer = fg.Trainer.__new__(fg.Trainer)
    trainer.__setstate__(state)
    assert trainer.partial_fit(X[:10], y[:10]).result.coef.any()


def test_stop_reason_names_a_fallback():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 3))
    y = X[:, 0] + rng.logistic(size=4000) > 0
    shuffled_trainer = fit_in_chunks(fg.Trainer("logistic", [False, True]), X, y, 200)
    sorted_trainer = fit_in_chunks(
        fg.Trainer("logistic", [False, True]), X[y.argsort()], np.sort(y), 200
    )
    assert "fallback" not in shuffled_trainer.result.stop_reason
    assert "fallback" in sorted_trainer.result.stop_reason
    assert "sorted stream" in sorted_trainer.result.stop_reason


@pytest.mark.parametrize("hash_bits", [None, 12], ids=["newton", "ftrl"])
def test_fallback_without_signal_predicts_like_the_constant_model(hash_bits):
    rng = np.random.default_rng(0)
    levels = rng.integers(0, 200, 400).astype(str)
    trainer = fg.Trainer("logistic", hash_bits=hash_bits)
    trainer.partial_fit({"user": levels}, rng.integers(0, 2, 400))
    probabilities = trainer.predict_proba({"user": levels})
    np.testing.assert_allclose(probabilities, trainer.result.predict_proba({"user": levels}))
    assert "fallback" in trainer.result.stop_reason
    expected_loss = -np.log(probabilities).mean()  # Both labels have probability 1/2.
    assert expected_loss < 1.02 * np.log(2)
