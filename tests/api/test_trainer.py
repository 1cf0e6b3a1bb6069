"""`Trainer`: chunks of any size and storage, and rollback after a failed chunk."""

import threading

import numpy as np
import pytest
import scipy.sparse as sp

import fastgd as fg
from tests.streams import fit_in_chunks, get_parameters, make_sparse, make_wide_sparse


@pytest.mark.parametrize(
    ("storage", "settings"),
    [
        (np.array, {"optimizer": fg.SGD(0.05), "l1": 0.6}),
        (np.array, {"optimizer": fg.SGD(0.05), "batch_size": 1, "average": 7}),
        (np.array, {"optimizer": fg.SGD(lambda t: 1 / (t + 10)), "l2": 0.1}),
        (np.array, {"optimizer": fg.Adam(fg.schedules.InverseTime(1, 10)), "average": True}),
        (np.array, {"optimizer": fg.Momentum(0.01, nesterov=True)}),
        (np.array, {"optimizer": fg.SGD(0.05), "clip_norm": 0.5, "l2": 0.1}),
        (np.array, {"optimizer": fg.SGD(0.05), "l1": 0.1, "penalty_scale": [0, 1, 5]}),
        (make_sparse, {"optimizer": fg.RMSProp(0.01)}),
        (make_sparse, {"optimizer": fg.SGD(0.1), "l1": 0.05, "l2": 3.0}),
        (make_sparse, {"optimizer": fg.Adam(0.05), "l2": 0.1, "batch_size": 1}),
    ],
)
def test_chunked_updates_match_one_epoch_of_fit(X, y, storage, settings):
    X = storage(X)
    settings = {"order": "sequential", "batch_size": 5} | settings
    expected = fg.reference.fit(X, y, epochs=1, **settings)
    chunked = fit_in_chunks(fg.Trainer(**settings), X, y, 5).result
    np.testing.assert_allclose(get_parameters(chunked), get_parameters(expected), atol=1e-10)
    np.testing.assert_array_equal(chunked.coef == 0, expected.coef == 0)


@pytest.mark.parametrize("batch_size", [7, None])
def test_each_call_on_all_rows_matches_one_epoch_of_fit(X, y, batch_size):
    weight = np.random.default_rng(0).integers(0, 4, len(y))
    settings = {"optimizer": fg.SGD(0.05), "batch_size": batch_size, "seed": 3, "l2": 0.1}
    row_values = {"sample_weight": weight, "offset": X[:, 0] ** 2}
    trainer = fg.Trainer(init=([1, 1, 1], 2), **settings)
    for _ in range(3):
        trainer.partial_fit(X, y, **row_values)
    expected = fg.reference.fit(X, y, epochs=3, init=([1, 1, 1], 2), **settings, **row_values)
    np.testing.assert_allclose(get_parameters(trainer.result), get_parameters(expected), atol=1e-10)
    assert (trainer.rows, trainer.result.epochs) == (600, 3)


@pytest.mark.parametrize("optimizer", ["auto", fg.SGD(0.05)])
def test_storage_may_change_between_chunks(X, y, optimizer):
    X = X.astype(np.float32).astype(float)
    mixed_trainer = fg.Trainer(optimizer=optimizer)
    for k, convert in enumerate([np.float32, np.array, sp.coo_matrix, np.ndarray.tolist]):
        mixed_trainer.partial_fit(convert(X[50 * k : 50 * k + 50]), y[50 * k : 50 * k + 50])
    dense_trainer = fit_in_chunks(fg.Trainer(optimizer=optimizer), X, y, 50)
    np.testing.assert_allclose(
        get_parameters(mixed_trainer.result), get_parameters(dense_trainer.result), rtol=1e-12
    )


def inject_value(X, value):
    """Return a copy of `X` with `value` as its entry at flat index 4."""
    X = X.copy()
    (X.data if sp.issparse(X) else X.reshape(-1))[4] = value
    return X


@pytest.mark.parametrize(
    ("storage", "optimizer"),
    [
        (np.array, "auto"),
        (np.array, fg.Adam()),
        (make_wide_sparse, "auto"),
        (make_wide_sparse, fg.SGD(0.05)),
    ],
)
def test_failed_or_empty_chunk_leaves_state_unchanged(X, y, storage, optimizer):
    X = storage(X)
    reference_trainer = fit_in_chunks(fg.Trainer(optimizer=optimizer, l2=0.01), X, y, 20)
    trainer = fg.Trainer(optimizer=optimizer, l2=0.01)
    for start in range(0, 200, 20):
        X_chunk = X[start : start + 20].copy()
        y_chunk = y[start : start + 20].copy()
        for value, message in [(np.nan, "X holds NaN at row"), (1e300, "X holds 1e.300")]:
            with pytest.raises(ValueError, match=message):
                trainer.partial_fit(inject_value(X_chunk, value), y_chunk)
        with pytest.raises(ValueError, match="y holds infinity at row 4"):
            trainer.partial_fit(X_chunk, inject_value(y_chunk, np.inf))
        with pytest.raises((ValueError, fg.DivergenceError), match="was not learned"):
            trainer.partial_fit(X_chunk, y_chunk * 1e149, sample_weight=np.full(20, 1e149))
        trainer.partial_fit(X_chunk[:0], y_chunk[:0])
        trainer.partial_fit(X_chunk, y_chunk, sample_weight=np.zeros(20))
        trainer.partial_fit(X_chunk, y_chunk)
        # Neither overwriting the chunk's arrays nor reading `result` may affect later updates.
        X_chunk *= 0
        y_chunk *= 0
        assert trainer.result.epochs == start // 20 + 1
    np.testing.assert_array_equal(
        get_parameters(trainer.result), get_parameters(reference_trainer.result)
    )
    assert trainer.rows == 200


def test_interrupted_chunk_is_rolled_back(X, y):
    interrupt_step = 30_000

    def get_rate_or_interrupt(t):
        if t >= interrupt_step:
            raise KeyboardInterrupt
        return 0.01

    interrupted = fg.Trainer(optimizer=fg.SGD(get_rate_or_interrupt), batch_size=1)
    reference_trainer = fg.Trainer(optimizer=fg.SGD(get_rate_or_interrupt), batch_size=1)
    interrupted.partial_fit(X, y)
    with pytest.raises(KeyboardInterrupt):
        interrupted.partial_fit(np.tile(X, (200, 1)), np.tile(-y, 200))
    interrupted.partial_fit(X, y)
    reference_trainer.partial_fit(X, y).partial_fit(X, y)
    np.testing.assert_array_equal(
        get_parameters(interrupted.result), get_parameters(reference_trainer.result)
    )


def test_divergence_error_suggests_stable_learning_rate(X, y):
    with pytest.raises(fg.DivergenceError, match="learning_rate=") as exception_info:
        fit_in_chunks(fg.Trainer(optimizer=fg.SGD(0.1), batch_size=4), 1000 * X, y, 50)
    trainer = fg.Trainer(optimizer=fg.SGD(exception_info.value.suggested_rate), batch_size=4)
    assert fit_in_chunks(trainer, 1000 * X, y, 50).result.score(1000 * X, y) > 0.95


def test_chunk_may_omit_classes_but_undeclared_label_is_rejected(X, c):
    labels = np.array(["no", "yes"])[c]
    trainer = fg.Trainer("logistic", classes=["yes", "no"])
    fit_in_chunks(trainer.partial_fit(X[c == 1][:2], labels[c == 1][:2]), X, labels, 10)
    assert trainer.result.classes.tolist() == ["no", "yes"]
    assert trainer.result.score(X, labels) > 0.75
    with pytest.raises(ValueError, match="label 'maybe' at row 1"):
        trainer.partial_fit(X[:2], np.array(["no", "maybe"]))


def test_classes_default_to_those_of_the_first_chunk(X, c):
    trainer = fg.Trainer("logistic")
    with pytest.raises(ValueError, match=r"only one class, \[1\].*classes="):
        trainer.partial_fit(X[c == 1], c[c == 1])
    assert trainer.partial_fit(X, c).classes.tolist() == [0, 1]


def test_class_weight_is_equivalent_to_sample_weight(X, c):
    class_weighted = fit_in_chunks(fg.Trainer("logistic", [0, 1], class_weight={1: 5}), X, c, 20)
    row_weighted = fit_in_chunks(
        fg.Trainer("logistic", [0, 1]), X, c, 20, sample_weight=1e-6 * (1 + 4 * c)
    )
    np.testing.assert_allclose(
        get_parameters(class_weighted.result), get_parameters(row_weighted.result)
    )


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"epochs": 3}, TypeError, "takes no epochs"),
        ({"batch_size": 8}, ValueError, "batch_size is for an optimizer"),
        ({"classes": [0, 1]}, ValueError, "needs a classification loss"),
        ({"loss": "hinge", "classes": [1, 1]}, ValueError, "at least two labels"),
        ({"loss": "hinge", "class_weight": "balanced"}, ValueError, "give class_weight a dict"),
        ({"penalty_scale": "std"}, ValueError, 'penalty_scale="std" needs all rows'),
        ({"hash_bits": 40}, ValueError, "hash_bits must be from 1 to 26"),
    ],
)
def test_unsupported_settings_are_rejected(settings, error, message):
    with pytest.raises(error, match=message):
        fg.Trainer(**settings)


def test_first_chunk_determines_column_and_output_counts(X, y):
    trainer = fg.Trainer()
    with pytest.raises(ValueError, match="no model yet"):
        _ = trainer.result
    trainer.partial_fit(X, y)
    with pytest.raises(ValueError, match="has 2 columns and 1 outputs, but the model has 3 and 1"):
        trainer.partial_fit(X[:, :2], y)
    with pytest.raises(ValueError, match="has 3 columns and 3 outputs"):
        trainer.partial_fit(X, X)


def test_history_is_truncated_to_most_recent_chunks(X, y, monkeypatch):
    monkeypatch.setattr("fastgd.api.trainer.MAX_HISTORY_LENGTH", 8)
    result = fit_in_chunks(fg.Trainer(), X, y, 4).result
    assert len(result.history) == len(result.times) == 8
    assert result.history.max() < 0.05


def test_history_records_loss_before_each_update(X, y):
    weight = np.arange(200) % 3
    trainer = fg.Trainer(optimizer=fg.SGD(0.05), batch_size=None)
    expected = []
    assert np.isnan(trainer.progressive_loss)
    for row_indices in np.arange(200).reshape(-1, 20):
        predictions = trainer.predict(X[row_indices]) if trainer.rows else 0
        expected.append((predictions - y[row_indices]) ** 2 / 2)
        trainer.partial_fit(X[row_indices], y[row_indices], weight[row_indices])
    chunk_losses = np.average(expected, axis=1, weights=weight.reshape(-1, 20))
    np.testing.assert_allclose(trainer.result.history, chunk_losses)
    assert trainer.progressive_loss == pytest.approx(np.average(np.ravel(expected), weights=weight))
    assert trainer.result.solver == "SGD"


def test_concurrent_reads_are_consistent_and_have_no_side_effects(X, y):
    X = np.tile(X, (200, 1))
    y = np.tile(y, 200)
    stop_event = threading.Event()
    observed_remainders = set()
    trainer = fg.Trainer().partial_fit(X[:2000], y[:2000])

    def poll_trainer():
        while not stop_event.wait(1e-4):
            observed_remainders.update([trainer.rows % 2000, trainer.result.passes - 1])

    reader = threading.Thread(target=poll_trainer)
    reader.start()
    try:
        fit_in_chunks(trainer, X[2000:], y[2000:], 2000)
    finally:
        stop_event.set()
        reader.join()
    assert observed_remainders <= {0} and trainer.rows == len(y)
    single_threaded = fit_in_chunks(fg.Trainer(), X, y, 2000)
    np.testing.assert_array_equal(
        get_parameters(trainer.result), get_parameters(single_threaded.result)
    )


def test_stop_reason_names_a_fallback_model():
    rng = np.random.default_rng(3)
    X = rng.normal(size=(4000, 3))
    labels = X[:, 1] + rng.logistic(size=4000) > 0
    for order, is_fallback in (np.arange(4000), False), (labels.argsort(), True):
        trainer = fg.Trainer("logistic", [False, True])
        for row_indices in np.split(order, 20):
            trainer.partial_fit(X[row_indices], labels[row_indices])
        assert ("fallback" in trainer.result.stop_reason) == is_fallback
