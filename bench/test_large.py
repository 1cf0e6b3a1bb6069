"""Out-of-core data: Parquet files, memory maps, and Dask on a local cluster."""

import subprocess
import sys

import numpy as np
import pytest

import fastgd as fg
from bench import data
from bench.harness import format_id, select_size
from fastgd.api.fit import load_data
from fastgd.objective.problem import Problem
from fastgd.penalties import ElasticNet
from fastgd.settings import Settings

L2 = 1e-4

# Prints the peak resident memory of a fit. Mapped pages belong to the page cache, and are excluded.
MEMORY_SCRIPT = """
import sys, threading, time
import numpy as np, psutil, fastgd as fg

def sample_memory():
    while True:
        memory = psutil.Process().memory_info()
        samples.append(memory.rss - getattr(memory, "shared", 0))
        time.sleep(0.01)

samples = []
storage, directory = sys.argv[1:]
threading.Thread(target=sample_memory, daemon=True).start()
if storage == "parquet":
    inputs = [fg.from_parquet(directory, "y")]
else:
    inputs = [np.load(f"{directory}/{name}.npy", mmap_mode="r") for name in "Xy"]
result = fg.fit(*inputs, loss="logistic", l2=1e-4)
print(max(samples), result.epochs, int(result.converged))
"""


def write_parquet(path, X, y, extra_columns=None, **options):
    pa = pytest.importorskip("pyarrow")
    pq = pytest.importorskip("pyarrow.parquet")
    columns = {f"x{j}": column for j, column in enumerate(np.asfortranarray(X).T)}
    pq.write_table(pa.table({**columns, **(extra_columns or {}), "y": y}), path, **options)


def create_gradient_pass(X, y=None):
    """Return a call that computes the logistic loss and its gradient in one pass over `X`.

    No public call makes exactly one such pass, so this uses private
    modules.
    """
    settings = Settings(loss="logistic")
    arguments = (load_data(X, y, settings)[0], settings.loss, ElasticNet())
    problem = Problem.from_data(*arguments, has_intercept=True)
    return lambda: problem.compute_loss_and_gradient(np.zeros(problem.shape))


@pytest.mark.parametrize("encoding", ["random-snappy", "rounded-snappy", "rounded-zstd"])
def test_parquet_pass(comparison, tmp_path, encoding):
    """One gradient pass over 1M x 50 cached Parquet, against reading the file"""
    X, y = data.generate_dense(1_000_000, 50, "logistic")
    precision, compression = encoding.split("-")
    path = tmp_path / "rows.parquet"
    X = X if precision == "random" else X.round(2)
    write_parquet(path, X, y, compression=compression, row_group_size=250_000)
    comparison.time_fastgd(create_gradient_pass(fg.from_parquet(path, "y")))
    import pyarrow.parquet as pq

    comparison.time_peer(
        "reading the file with pyarrow", lambda: sum(map(len, pq.ParquetFile(path).iter_batches()))
    )
    path.unlink()


@pytest.mark.parametrize("level_count", select_size([50], [8, 50, 1000]), ids="{} levels".format)
def test_parquet_with_text(comparison, tmp_path, level_count):
    """A logistic fit on 1M x 40 Parquet plus one text column, against the numeric columns only"""
    X, y = data.generate_dense(1_000_000, 40, "logistic")
    levels = np.array([f"name {code}" for code in range(level_count)], object)
    text = levels[np.random.default_rng(0).integers(level_count, size=len(y))]
    path = tmp_path / "rows.parquet"
    write_parquet(path, X, y, {"text": text}, row_group_size=250_000)

    def fit_columns(column_names):
        return fg.fit(fg.from_parquet(path, "y", column_names), loss="logistic", l2=L2)

    result = comparison.time_fastgd(lambda: fit_columns(None))
    numeric_names = [f"x{j}" for j in range(40)]
    baseline = comparison.time_peer(
        "fastgd on the numeric columns", lambda: fit_columns(numeric_names)
    )
    comparison.record_metrics(passes=result.passes, passes_without_text=baseline.passes)
    assert result.converged
    path.unlink()


@pytest.mark.parametrize("gigabytes", [select_size(1.2, 10)], ids="{} GB".format)
@pytest.mark.parametrize("storage", ["parquet", "memory map"])
def test_out_of_core(comparison, tmp_path, storage, gigabytes):
    """A logistic fit from disk in a new process"""
    pytest.importorskip("psutil")
    X, y = data.generate_dense(250_000, 100, "logistic")
    copy_count = round(gigabytes * 1e9 / X.nbytes)
    if storage == "parquet":
        # The rows are rotated, because identical files would contribute duplicates to a sample.
        for shift in range(copy_count):
            write_parquet(tmp_path / f"{shift}.parquet", np.roll(X, shift, 0), np.roll(y, shift))
    else:
        np.save(tmp_path / "y.npy", np.tile(y, copy_count))
        shape = (copy_count * len(y), X.shape[1])
        X_mapped = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", float, shape)
        X_mapped.reshape(copy_count, *X.shape)[:] = X
    # Compile for both memory layouts. A fit of a few rows would not call all the kernels.
    for X_in_memory in X, np.asfortranarray(X):
        fg.fit(X_in_memory, y, "logistic", l2=L2)
    command = [sys.executable, "-c", MEMORY_SCRIPT, storage, tmp_path]
    try:
        output = comparison.time_fastgd(lambda: subprocess.check_output(command), run_once=True)
    finally:
        for path in tmp_path.iterdir():
            path.unlink()
    peak_bytes, epoch_count, has_converged = map(int, output.split())
    comparison.record_metrics(peak_MB=peak_bytes / 1e6, passes=epoch_count + 1)
    assert has_converged


@pytest.fixture(scope="module")
def client():
    """Yield the client of a local Dask cluster with two single-threaded workers."""
    distributed = pytest.importorskip("distributed")
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, **settings) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def scatter_array(client, array, block_count):
    """Return `array` as a Dask array of `block_count` row blocks, persisted on the workers."""
    import dask.array as da

    blocks = np.array_split(array, block_count)
    dask_blocks = [
        da.from_delayed(future, block.shape, array.dtype)
        for future, block in zip(client.scatter(blocks), blocks, strict=True)
    ]
    return da.concatenate(dask_blocks).persist()


@pytest.mark.parametrize("shape", [select_size((1_000_000, 50), (4_000_000, 50))], ids=format_id)
def test_dask(comparison, client, shape):
    """Logistic regression on two Dask workers, to a gap of 1e-6"""
    X, y = data.generate_dense(*shape, "logistic")
    optimum = fg.fit(X, y, "logistic", tol=1e-10).objective
    X_dask = scatter_array(client, X, block_count=8)
    y_dask = scatter_array(client, y, block_count=8)
    result = comparison.time_fastgd(lambda: fg.fit(X_dask, y_dask, "logistic"))
    assert result.objective / optimum - 1 < 1e-6

    def compute_gap(model):
        z = X @ model.coef_ + model.intercept_
        return np.logaddexp(0, np.where(y, -z, z)).mean() / optimum - 1

    def fit_dask_ml(max_iter):
        from dask_ml.linear_model import LogisticRegression

        # dask-ml has no unpenalized model, so C=1e12 makes the penalty negligible.
        model = LogisticRegression(C=1e12, solver="newton", max_iter=max_iter, tol=1e-12)
        return model.fit(X_dask, y_dask)

    # dask-ml's L-BFGS is omitted: it passes an argument that SciPy has removed.
    comparison.time_peer_to_gap("dask-ml newton", fit_dask_ml, range(2, 12), compute_gap)


@pytest.mark.parametrize("block_count", [2, 20, 200], ids="{} blocks".format)
def test_dask_round(comparison, client, block_count):
    """Scheduling overhead of one pass on two Dask workers, with 20 rows per block"""
    X, y = data.generate_dense(20 * block_count, 100, "logistic")
    X_dask = scatter_array(client, X, block_count)
    y_dask = scatter_array(client, y, block_count)
    comparison.time_fastgd(create_gradient_pass(X_dask, y_dask))
    comparison.record_metrics(ms_per_block=1000 * comparison.seconds / block_count)
