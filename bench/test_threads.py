"""The main kinds of job on one thread and on more, up to all cores."""

import numpy as np
import pandas as pd
import pytest

import fastgd as fg
from bench import data
from bench.harness import select_size
from fastgd.runtime.thread_pool import use_thread_count

SIZE_FACTOR = select_size(1, 4)  # Multiplies every row count.
L2 = 1e-5
FOLD_COUNT = 5
EPOCH_COUNT = 3
LEVEL_COUNTS = (5, 50, 2000)


def generate_dense(row_count, column_count, loss, **options):
    return data.generate_dense(SIZE_FACTOR * row_count, column_count, loss, is_raw=False, **options)


def generate_sparse():
    X, y = data.generate_sparse(SIZE_FACTOR * 100_000, 50_000)
    return X, y, X.data.nbytes + X.indices.nbytes


def generate_table():
    """Return a table of 8 numeric columns, 3 text columns and the counts "y"."""
    X, y = generate_dense(1_000_000, 8, "poisson")
    rng = np.random.default_rng(0)
    table = pd.DataFrame(X).add_prefix("x").assign(y=y)
    for level_count in LEVEL_COUNTS:
        levels = pd.array([f"v{index}" for index in range(level_count)], "str")
        table[f"id{level_count}"] = levels.take(rng.integers(level_count, size=len(y)))
    return table


def make_fit_job(X, y, loss, pass_bytes, **settings):
    """Return a job that fits `X` and `y`, of which one pass reads `pass_bytes`."""

    def run_fit(thread_count):
        result = fg.fit(X, y, loss, l2=L2, threads=thread_count, **settings)
        # An optimizer can compute its history during its epochs, so those passes are optional.
        pass_count = result.epochs if "optimizer" in settings else result.passes
        return result.coef, pass_count * pass_bytes

    return run_fit


def make_dense_job(row_count, column_count, loss, dtype=np.float64, output_count=1, **settings):
    X, y = generate_dense(row_count, column_count, loss, dtype=dtype, output_count=output_count)
    return make_fit_job(X, y, loss, X.nbytes, **settings)


def make_optimizer_job(row_count, column_count, optimizer, batch_size, output_count=1):
    settings = {"optimizer": optimizer, "batch_size": batch_size, "epochs": EPOCH_COUNT}
    return make_dense_job(row_count, column_count, "logistic", np.float32, output_count, **settings)


def make_sparse_job(_):
    X, y, pass_bytes = generate_sparse()
    return make_fit_job(X, y, "logistic", pass_bytes)


def make_table_job(_):
    table = generate_table()
    row_bytes = 8 * (table.shape[1] - len(LEVEL_COUNTS)) + 4 * len(LEVEL_COUNTS)
    return make_fit_job(table, "y", "poisson", row_bytes * len(table))


def make_parquet_job(directory):
    X, y = generate_dense(500_000, 40, "squared")
    table = pd.DataFrame(X).add_prefix("x").assign(y=y)
    table.to_parquet(directory / "rows.parquet", use_dictionary=False, row_group_size=len(y))
    return make_fit_job(fg.from_parquet(directory, "y"), None, "squared", X.nbytes, cache_bytes=0)


def make_prediction_job(_):
    X, y = generate_dense(1_000_000, 20, "logistic", output_count=10)
    result = fg.fit(X[:5000], y[:5000], "logistic", l2=L2)

    def run_prediction(thread_count):
        with use_thread_count(thread_count):  # As the estimators do for `n_jobs`.
            return result.predict_proba(X), X.nbytes

    return run_prediction


def make_search_job(_):
    X, y = generate_dense(100_000, 50, "logistic")
    learning_rates = [1e-4, 3e-4, 1e-3, 3e-3]
    grid = {"learning_rate": learning_rates}
    settings = {"loss": "logistic", "optimizer": fg.Adam(), "epochs": EPOCH_COUNT, "cv": FOLD_COUNT}
    pass_count = EPOCH_COUNT * (len(learning_rates) * (FOLD_COUNT - 1) + 1)

    def run_search(thread_count):
        search = fg.search(X, y, grid, threads=thread_count, **settings)
        return search.best.coef, pass_count * X.nbytes

    return run_search


def make_path_job(_):
    X, y = generate_dense(50_000, 50, "logistic")

    def run_path(thread_count):
        path = fg.fit_path(X, y, "logistic", alphas=20, cv=FOLD_COUNT, threads=thread_count)
        # The folds' training sets together have `FOLD_COUNT - 1` times the rows.
        return path.fold_scores, FOLD_COUNT * path[-1].passes * X.nbytes

    return run_path


# Each value maps a temporary directory to a job. A job maps a thread count to an array of results
# and the number of bytes that it must read.
JOB_FACTORIES = {
    "least squares": lambda _: make_dense_job(500_000, 100, "squared"),
    "logistic": lambda _: make_dense_job(500_000, 100, "logistic"),
    "softmax": lambda _: make_dense_job(50_000, 100, "logistic", output_count=10),
    "sparse logistic": make_sparse_job,
    "per-sample SGD": lambda _: make_optimizer_job(500_000, 100, fg.SGD(1e-4), 1),
    "mini-batch Adam": lambda _: make_optimizer_job(500_000, 100, fg.Adam(1e-3), 1024),
    "softmax by Adam": lambda _: make_optimizer_job(20_000, 768, fg.Adam(1e-3), 256, 100),
    "table with text": make_table_job,
    "Parquet, one row group": make_parquet_job,
    "predict_proba": make_prediction_job,
    "search": make_search_job,
    "cross-validated path": make_path_job,
}


@pytest.mark.filterwarnings("ignore:the best alpha")
@pytest.mark.parametrize("job_name", JOB_FACTORIES)
def test_thread_counts(comparison, tmp_path, job_name):
    """Time by thread count"""
    outputs = comparison.time_thread_counts(JOB_FACTORIES[job_name](tmp_path))
    expected, bytes_read = outputs[0]
    comparison.record_read_limits(bytes_read)
    for actual, _ in outputs:
        np.testing.assert_array_equal(actual, expected)
