"""Dask arrays and data frames, on the local scheduler and on a cluster of processes."""

import os
import signal

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from distributed import Client, LocalCluster, wait
from numpy.testing import assert_allclose, assert_array_equal

import fastgd as fg

CHUNK_SIZES = (60, 0, 1, 139)


@pytest.fixture(scope="module")
def cluster():
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    # Compilation looks like a slow task, so the scheduler would move tasks to other workers.
    config = dask.config.set({"distributed.scheduler.work-stealing": False})
    with config, LocalCluster(n_workers=2, processes=True, **settings) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture
def table(X, c):
    city = np.random.default_rng(5).choice(["Oslo", "Bern"], 200)
    table = pd.DataFrame({"a": X[:, 0], "city": city, "b": X[:, 1], "label": c})
    table.loc[190:, "city"] = "Lima"
    return table


def test_inputs_with_different_chunk_boundaries_are_aligned(X, c):
    weight = np.arange(200) // 70
    settings = {"loss": "logistic", "class_weight": "balanced", "offset": X[:, 0] ** 2}
    sort_order = c.argsort()
    X = X[sort_order]
    labels = c[sort_order]
    result = fg.fit(
        da.from_array(X, (CHUNK_SIZES, (2, 1))),
        da.from_array(labels, 33),
        sample_weight=da.from_array(weight, ((0, 200),)),
        **settings,
    )
    expected = fg.fit(X, labels, sample_weight=weight, **settings)
    assert result.converged
    assert result.objective == pytest.approx(expected.objective, rel=1e-7)
    assert_allclose(result.coef, expected.coef, atol=1e-2)


def test_many_sparse_blocks_match_in_memory_fit(X, y):
    result = fg.fit(da.from_array(X, (5, 3)).map_blocks(sp.csr_matrix), y)
    assert result.objective == pytest.approx(fg.fit(X, y).objective, rel=1e-7)


def test_unknown_chunk_sizes_are_computed(X, y):
    dask_X = da.from_array(X, (50, 3))
    dask_y = da.from_array(y, 50)
    result = fg.fit(dask_X[dask_y > 0], dask_y[dask_y > 0])
    assert result.objective == pytest.approx(fg.fit(X[y > 0], y[y > 0]).objective, rel=1e-7)
    with pytest.raises(ValueError, match=f"X has {(y > 0).sum()} rows, but y has 200"):
        fg.fit(dask_X[dask_y > 0], dask_y)


def test_labels_stay_aligned_with_rows_of_shuffled_frame(table):
    dask_frame = dd.from_pandas(table, 6).shuffle("city")  # Some partitions become empty.
    result = fg.fit(dask_frame[["a", "city", "b"]], dask_frame.label, "logistic", l2=0.01)
    expected = fg.fit(table[["a", "city", "b"]], table.label, "logistic", l2=0.01)
    assert result.features == expected.features
    assert result.objective == pytest.approx(expected.objective, rel=1e-7)
    assert result.score(dask_frame, dask_frame.label) == result.score(table, table.label)


def test_full_batch_history_matches_in_memory_fit(X, y):
    settings = {"optimizer": fg.Adam(0.1), "batch_size": None, "epochs": 5}
    result = fg.fit(da.from_array(X, (CHUNK_SIZES, 3)), y, **settings)
    assert_allclose(result.history, fg.fit(X, y, **settings).history, rtol=1e-10)


def test_stochastic_optimizer_averages_per_block_models(X, y):
    settings = {"optimizer": fg.SGD(0.05), "order": "sequential", "epochs": 1}
    result = fg.fit(da.from_array(X, ((50, 150), 3)), y, **settings)
    block_coefficients = [
        fg.fit(X[row_slice], y[row_slice], **settings).coef
        for row_slice in (slice(50), slice(50, None))
    ]
    assert_allclose(result.coef, np.average(block_coefficients, 0, [50, 150]))


@pytest.mark.parametrize("learning_rate", [None, lambda t: 0.1 / (1 + t)])
def test_optimizer_on_single_block_matches_in_memory_fit(X, y, learning_rate):
    settings = {"optimizer": fg.Adam(learning_rate), "epochs": 4}
    assert_allclose(fg.fit(da.from_array(X), y, **settings).coef, fg.fit(X, y, **settings).coef)


@pytest.mark.parametrize("average", [False, 1500])
def test_automatic_learning_rate_approaches_optimum(average):
    rng = np.random.default_rng(0)
    X = rng.normal(5, [1, 100, 0.1], (8000, 3))
    y = X @ [1, 0.01, 10] + rng.normal(size=8000)
    result = fg.fit(da.from_array(X, 2500), y, optimizer=fg.Adam(), epochs=10, average=average)
    assert result.objective < 1.002 * fg.fit(X, y).objective


def test_prediction_is_lazy(X, c, table):
    def raise_on_compute(*args, **kwargs):
        raise AssertionError("prediction computed the Dask graph")

    cases = [(X, da.from_array(X, (CHUNK_SIZES, 2))), (table, dd.from_pandas(table, 3))]
    for memory_X, dask_X in cases:
        result = fg.fit(memory_X, np.array(["no", "yes"])[c], "logistic", l2=0.1)
        with dask.config.set(scheduler=raise_on_compute):
            labels = result.predict(dask_X)
            probabilities = result.predict_proba(dask_X)
        assert_array_equal(labels.compute(), result.predict(memory_X))
        assert_allclose(probabilities.compute(), result.predict_proba(memory_X))
        assert_allclose(result.decision_function(dask_X, c), result.decision_function(memory_X, c))


def test_error_message_includes_block_index(X, y):
    X[70, 2] = np.nan
    with pytest.raises(ValueError, match=r"NaN at row 9, column 2 \(in block 3\)"):
        fg.fit(da.from_array(X, (CHUNK_SIZES, 3)), y)


@pytest.mark.slow
def test_cluster_matches_local_scheduler_on_data_frame(client, table):
    dask_frame = dd.from_pandas(table, 4)
    for solver_settings in {}, {"optimizer": fg.Adam(), "order": "sequential"}:
        settings = {"loss": "logistic", "l2": 0.01, "epochs": 30, **solver_settings}
        result = fg.fit(dask_frame.drop(columns="label"), dask_frame.label, **settings)
        with dask.config.set(scheduler="sync"):
            expected = fg.fit(dask_frame.drop(columns="label"), dask_frame.label, **settings)
        assert_allclose(result.coef, expected.coef, rtol=1e-9)


@pytest.mark.slow
def test_blocks_are_not_transferred_between_workers(client):
    X = da.random.default_rng(0).normal(size=(400_000, 10), chunks=(100_000, 10)).persist()
    y = (X[:, 0] + da.random.default_rng(1).logistic(size=400_000, chunks=70_000) > 0).persist()

    def count_transferred_bytes():
        logs = client.run(lambda dask_worker: list(dask_worker.transfer_outgoing_log))
        return sum(entry["total"] for log in logs.values() for entry in log)

    wait([X, y])
    initial_bytes = count_transferred_bytes()
    assert fg.fit(X, y, "logistic").converged
    assert count_transferred_bytes() - initial_bytes < X.nbytes / 8


@pytest.mark.slow
def test_lazy_prediction_retains_references_to_input_futures(client, X, y):
    result = fg.fit(X, y)
    predictions = result.predict(da.from_array(X, 50).persist(), da.from_array(y, 70).persist())
    assert_allclose(predictions.compute(), result.predict(X, y))


@pytest.mark.slow
def test_result_is_identical_if_worker_is_killed_during_fit(client, X, c):
    dask_X = da.from_array(X, (25, 3)) * 2
    dask_y = da.from_array(c, 40)
    killed_pids = []

    def kill_one_worker(epoch):
        if not killed_pids:
            keys_by_worker = client.has_what()
            address = max(keys_by_worker, key=lambda worker: len(keys_by_worker[worker]))
            killed_pids.append(client.run(os.getpid, workers=[address])[address])
            os.kill(killed_pids[0], signal.SIGKILL)

    expected = fg.fit(dask_X, dask_y, "logistic", stop=lambda epoch: False)
    result = fg.fit(dask_X, dask_y, "logistic", stop=kill_one_worker)
    assert killed_pids and result.epochs > 1
    assert_array_equal(result.coef, expected.coef)
