"""`Trainer`: the latency of small chunks, the cost of text ids, and the gap after one pass."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.linear_model import SGDClassifier, SGDRegressor

import fastgd as fg
from bench import data
from bench.external_peers import (
    run_vowpal_wabbit,
)
from bench.harness import format_id, select_size

CALL_COUNT = 300
SMALL_CHUNK_SIZE = 32
OPTIMIZERS = {"default": "auto", "SGD": fg.SGD(1e-3), "Adam": fg.Adam()}
REAL_CASES = {
    name: case for name, case in data.find_real_cases().items() if "parameter" not in case
}
ID_LEVEL_COUNTS = (5, 7, 12, 20, 50, 100, 1000, 2000, 10_000, 30_000, 100_000, 300_000)
# Each case has `hash_bits`, the chunk size, and a function that converts the pandas table.
TEXT_ID_CASES = {
    "hashed": (22, 10_000, pd.DataFrame),
    "exact": (None, 10_000, pd.DataFrame),
    "hashed Polars": (18, 50_000, pl.from_pandas),
    "hashed chunks of 1,000": (20, 1000, pd.DataFrame),
}


def split_rows(X, y, chunk_size):
    return [(X[i : i + chunk_size], y[i : i + chunk_size]) for i in range(0, len(y), chunk_size)]


def fit_chunks(model, chunks):
    for X, y in chunks:
        model.partial_fit(X, y)
    return model


def compare_small_chunks(comparison, X, y, loss, optimizer_name):
    """Time `partial_fit` in the steady state: the warm-up passes every chunk to both models."""
    chunks = split_rows(X, y, SMALL_CHUNK_SIZE)
    class_settings = {"classes": [0, 1]} if loss == "logistic" else {}
    trainer = fg.Trainer(loss, optimizer=OPTIMIZERS[optimizer_name], l2=1e-4, **class_settings)
    peer = SGDClassifier("log_loss") if class_settings else SGDRegressor()
    peer.partial_fit(*chunks[0], **class_settings)
    comparison.time_fastgd(lambda: fit_chunks(trainer, chunks))
    comparison.time_peer("scikit-learn", lambda: fit_chunks(peer, chunks))
    comparison.record_metrics(microseconds_per_call=comparison.seconds / CALL_COUNT * 1e6)
    assert trainer.result.score(X, y) > (0.7 if class_settings else 0.3)


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("column_count", select_size([20], [20, 100]))
def test_small_chunks(comparison, column_count, loss, optimizer_name):
    """300 calls of partial_fit on 32 dense rows"""
    X, y = data.generate_dense(SMALL_CHUNK_SIZE * CALL_COUNT, column_count, loss, is_raw=False)
    compare_small_chunks(comparison, X, y, loss, optimizer_name)


@pytest.mark.parametrize("column_count", select_size([50_000], [50_000, 1_000_000]), ids=format_id)
def test_small_sparse_chunks(comparison, column_count):
    """300 calls of partial_fit on 32 sparse rows"""
    X, y = data.generate_sparse(SMALL_CHUNK_SIZE * CALL_COUNT, column_count)
    compare_small_chunks(comparison, X, y, "logistic", "default")


@pytest.mark.parametrize("name", ["generated", *REAL_CASES])
def test_one_pass(comparison, name):
    """One pass of the default Trainer over raw rows, in chunks of 500"""
    is_real = name in REAL_CASES
    case = REAL_CASES.get(name, {"loss": "logistic", "l2": 1e-4})
    X, y = data.load_case(case) if is_real else data.generate_dense(100_000, 50, "logistic")
    settings = {key: case[key] for key in ("loss", "l1", "l2") if key in case}
    optimum = fg.fit(X, y, **settings)
    permutation = np.random.default_rng(0).permutation(len(y))
    chunks = split_rows(X[permutation], y[permutation], 500)
    result = comparison.time_fastgd(
        lambda: fit_chunks(fg.Trainer(classes=optimum.classes, **settings), chunks).result
    )
    # A negligible learning rate leaves `init` unchanged, so this evaluates its exact objective.
    objective = fg.fit(X, y, **settings, init=result, optimizer=fg.SGD(1e-300), epochs=1).objective
    comparison.record_metrics(percent_above_optimum=100 * (objective / optimum.objective - 1))
    assert is_real or objective < 1.02 * optimum.objective


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    """Return Zipf-distributed text ids, their labels, and a Vowpal Wabbit file of both."""
    rng = np.random.default_rng(0)
    row_count = select_size(450_000, 900_000)
    table = pd.DataFrame()
    scores = -2.0
    for j, level_count in enumerate(ID_LEVEL_COUNTS):
        codes = (level_count ** rng.random(row_count)).astype(int) - 1
        table[f"c{j}"] = "v" + pd.Series(codes).astype(str)
        scores += rng.normal(0, 0.35, level_count)[codes]
    y = (scores + rng.logistic(size=row_count) > 0).astype(int)
    lines = pd.Series(np.where(y, "1", "-1"))
    for name in table:
        lines += f" |{name} " + table[name]
    path = tmp_path_factory.mktemp("clicks") / "rows.vw"
    path.write_text("\n".join(lines) + "\n")
    return table, y, path


@pytest.mark.parametrize("name", TEXT_ID_CASES)
def test_text_ids(comparison, clicks, name):
    """One pass over 12 columns of text ids"""
    table, y, path = clicks
    hash_bits, chunk_size, convert_table = TEXT_ID_CASES[name]
    chunks = split_rows(convert_table(table), y, chunk_size)
    command_line = f"-d {path} --loss_function logistic -b {hash_bits or 22} --quiet"

    def run_trainer():
        trainer = fg.Trainer("logistic", [0, 1], hash_bits=hash_bits)
        return fit_chunks(trainer, chunks).progressive_loss

    progressive_loss = comparison.time_fastgd(run_trainer)
    comparison.record_metrics(progressive_loss=progressive_loss)
    peer_total_loss = comparison.time_peer("Vowpal Wabbit", lambda: run_vowpal_wabbit(command_line))
    if peer_total_loss:
        comparison.record_metrics(peer_progressive_loss=peer_total_loss / len(y))
        assert progressive_loss < 1.002 * peer_total_loss / len(y)
