"""Optimizers on sorted rows that are not in memory reach the objective of a fit in memory."""

import errno
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from dask.distributed import Client

import fastgd as fg
from fastgd.api.fit import load_data
from fastgd.data.order_detection import has_ordered_rows
from fastgd.data.sources import chunks
from fastgd.settings import Settings

SETTINGS = {"loss": "logistic", "l2": 1e-4, "optimizer": fg.Adam(), "epochs": 5}


def make_rows(row_count=12_000):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 5))
    return X, 1 * (rng.logistic(size=row_count) < X @ [2, -1, 1, 0, 0])


def make_sorted_rows():
    X, y = make_rows()
    return X[y.argsort()], np.sort(y)


@pytest.fixture
def sorted_parquet(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "SHUFFLE_BUFFER_BYTES", 100_000)
    X, y = make_sorted_rows()
    pd.DataFrame(X, columns=list("abcde")).assign(y=y).to_parquet(tmp_path / "rows.parquet")
    return fg.from_parquet(tmp_path / "rows.parquet", "y")


def assert_near_fit_in_memory(result):
    assert result.objective < 1.01 * fg.fit(*make_sorted_rows(), **SETTINGS).objective


def test_optimizer_converges_on_single_sorted_row_group(sorted_parquet):
    assert_near_fit_in_memory(fg.fit(sorted_parquet, cache_bytes=0, **SETTINGS))


def test_optimizer_converges_on_sorted_blocks_on_local_scheduler():
    X, y = make_sorted_rows()
    assert_near_fit_in_memory(fg.fit(da.from_array(X, (500, -1)), y, **SETTINGS))


@pytest.mark.parametrize("batch_size", [8, 32])
def test_optimizer_converges_on_sorted_blocks_on_cluster(batch_size):
    X, y = make_sorted_rows()
    with Client(processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None):
        result = fg.fit(da.from_array(X, (300, -1)), y, batch_size=batch_size, **SETTINGS)
    assert_near_fit_in_memory(result)


def test_disk_full_error_names_the_temporary_directory(sorted_parquet, monkeypatch):
    def raise_disk_full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    fg.fit(sorted_parquet, cache_bytes=0, **SETTINGS)  # Compile first: the cache pickles too.
    monkeypatch.setattr(pickle, "dump", raise_disk_full)
    with pytest.raises(OSError, match=r"No space left.*TMPDIR"):
        fg.fit(sorted_parquet, cache_bytes=0, **SETTINGS)


@pytest.mark.parametrize("convert_matrix", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("order", ["random", "label", "feature", "slope"])
def test_row_order_is_detected(order, convert_matrix):
    X, y = make_rows()
    X[:, 4] = 7.1
    if order == "slope":
        X[6000:] *= [-1, -1, -1, 1, 1]
    sort_key = {"label": y, "feature": X[:, 3]}.get(order, np.arange(len(y)))
    data, _ = load_data(
        convert_matrix(X[sort_key.argsort()]), y[sort_key.argsort()], Settings(loss="logistic")
    )
    assert has_ordered_rows(data) == (order != "random")
