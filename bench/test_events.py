"""`Trainer`: the latency of single events, and the cost of a chunk as the levels accumulate."""

import time

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import fastgd as fg
from bench.harness import format_id, select_size

EVENT_COUNT = 500
FIRST_CHUNK_SIZE = 20_000
CHUNK_SIZE = 1000
TIMED_CHUNK_COUNT = 15
EVENT_SETTINGS = {
    "levels": {},
    "20 bits": {"hash_bits": 20},
    "6 bits": {"hash_bits": 6},
    "9 bits": {"hash_bits": 9},
    "AdaGrad": {"hash_bits": 20, "optimizer": fg.AdaGrad()},
    "Adam with L2": {"hash_bits": 20, "optimizer": fg.Adam(), "l2": 1e-5},
}
GROWTH_SETTINGS = {
    "penalty_scale": {"l2": 1e-6, "penalty_scale": {"user": 3}},
    "bounds": {"bounds": {"price": (0, None), "item": (-1, 1)}},
    "predict": {},
}


def generate_events(row_count, user_count, signal=1.0):
    """Return a table of text ids and numbers, and labels whose log-odds scale with `signal`."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"price": rng.normal(size=row_count), "hour": np.arange(row_count) % 24})
    for name, level_count in {"user": user_count, "item": 500, "country": 30}.items():
        table[name] = name + pd.Series(rng.integers(0, level_count, row_count)).astype(str)
    y = signal * table["price"].to_numpy() + rng.logistic(size=row_count) > 0
    return table, y.astype(int)


@pytest.mark.parametrize("signal", [1.0, 0.0], ids=["signal", "noise"])
@pytest.mark.parametrize("name", EVENT_SETTINGS)
def test_single_events(comparison, name, signal):
    """500 events as dicts: predict_proba and partial_fit, against predict_proba alone"""
    table, y = generate_events(FIRST_CHUNK_SIZE + EVENT_COUNT, 50_000, signal)
    compare_events(comparison, table, y, EVENT_SETTINGS[name])


@pytest.mark.parametrize("level_count", [10, 100, 500])
def test_events_with_few_levels(comparison, level_count):
    """500 events as dicts, with one text column and the Newton learner"""
    table, y = generate_events(FIRST_CHUNK_SIZE + EVENT_COUNT, level_count)
    compare_events(comparison, table.drop(columns=["item", "country"]), y, {})


def compare_events(comparison, table, y, settings):
    """Time the events after the first chunk of `table` and `y`, for a trainer with `settings`."""
    trainer = fg.Trainer("logistic", [0, 1], **settings)
    trainer.partial_fit(table[:FIRST_CHUNK_SIZE], y[:FIRST_CHUNK_SIZE])
    rows = table[FIRST_CHUNK_SIZE:].to_dict("records")
    labels = y[FIRST_CHUNK_SIZE:].tolist()
    numeric_rows = table[["price", "hour"]].to_numpy()[:EVENT_COUNT]
    peer = LogisticRegression().fit(numeric_rows, y[:EVENT_COUNT])

    def process_events():
        for row, label in zip(rows, labels, strict=True):
            trainer.predict_proba(row)
            trainer.partial_fit(row, label)

    comparison.time_fastgd(process_events)
    comparison.time_peer(
        "scikit-learn", lambda: [peer.predict_proba(row[None]) for row in numeric_rows]
    )
    comparison.record_metrics(microseconds_per_event=comparison.seconds / EVENT_COUNT * 1e6)
    expected = trainer.result.predict_proba(rows[0])
    np.testing.assert_allclose(trainer.predict_proba(rows[0]), expected)


@pytest.mark.parametrize("level_count", select_size([200_000], [1_000_000]), ids=format_id)
@pytest.mark.parametrize("name", GROWTH_SETTINGS)
def test_growing_vocabulary(comparison, name, level_count):
    """Chunks of 1,000 new ids, and their slowdown at ten times the levels"""

    def time_chunks(first_chunk_size):
        table, y = generate_events(first_chunk_size + TIMED_CHUNK_COUNT * CHUNK_SIZE, 10**9)
        trainer = fg.Trainer("logistic", [0, 1], **GROWTH_SETTINGS[name])
        trainer.partial_fit(table[:first_chunk_size], y[:first_chunk_size])
        chunk_seconds = []
        for start in range(first_chunk_size, len(y), CHUNK_SIZE):
            chunk = table[start : start + CHUNK_SIZE]
            start_time = time.perf_counter()
            if name == "predict":
                trainer.predict(chunk.assign(user=table["user"].array[:CHUNK_SIZE]))
            trainer.partial_fit(chunk, y[start : start + CHUNK_SIZE])
            chunk_seconds.append(time.perf_counter() - start_time)
        return np.median(chunk_seconds)

    chunk_seconds = comparison.time_fastgd(lambda: time_chunks(level_count))
    comparison.record_metrics(
        milliseconds_per_chunk=chunk_seconds * 1e3,
        slowdown=chunk_seconds / time_chunks(level_count // 10),
    )
