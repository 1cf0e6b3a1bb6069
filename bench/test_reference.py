"""Every optimizer against the NumPy reference, which takes the same steps.

The reference needs minutes for a million per-sample steps. By default it therefore runs on at most
1,000 batches of the first rows, and its time is multiplied by the ratio of the row counts; the
difference is measured on those rows too. With FULL=1 it runs on all rows, which takes hours.
"""

import functools

import numpy as np
import pytest

import fastgd as fg
from bench import data
from bench.harness import IS_FULL_RUN, ReferenceTiming, format_id, measure_min_seconds, time_call

ROW_COUNTS = (1000, 10_000, 100_000, 1_000_000)
SETTINGS_BY_MODE = {
    "per-sample": {"batch_size": 1, "epochs": 1},
    "mini-batch": {"batch_size": 32, "epochs": 1},
    "batch": {"batch_size": None, "epochs": 3},
}
DENSE_COLUMN_COUNT = 20
SPARSE_COLUMN_COUNT = 1000
NONZEROS_PER_ROW = 10
MAX_REFERENCE_BATCH_COUNT = 1000
LEARNING_RATE = 1e-3
L2 = 1e-4
MAX_DIFFERENCE = 1e-6
TIME_BUDGET = 0.03  # Seconds for the repetitions of one timing.
OPTIMIZER_CLASSES = [
    value
    for value in (getattr(fg, name) for name in fg.__all__)
    if isinstance(value, type) and issubclass(value, fg.Optimizer) and value is not fg.Optimizer
]


@functools.cache
def generate_rows(storage, row_count):
    """Return the first `row_count` rows of the largest X and y in `storage`."""
    if row_count < ROW_COUNTS[-1]:
        X, y = generate_rows(storage, ROW_COUNTS[-1])
        return X[:row_count], y[:row_count]
    if storage == "sparse":
        return data.generate_sparse(row_count, SPARSE_COLUMN_COUNT, NONZEROS_PER_ROW)
    return data.generate_dense(row_count, DENSE_COLUMN_COUNT, "logistic", is_raw=False)


@pytest.fixture(scope="module", autouse=True)
def release_rows():
    yield
    generate_rows.cache_clear()


def bind_fit(fit, optimizer_class, mode, storage, row_count):
    """Return a call of `fit`, which is `fg.fit` or `fg.reference.fit`, on one case."""
    optimizer = optimizer_class(optimizer_class().learning_rate or LEARNING_RATE)
    X, y = generate_rows(storage, row_count)
    settings = {"optimizer": optimizer, "l2": L2, **SETTINGS_BY_MODE[mode]}
    return functools.partial(fit, X, y, "logistic", **settings)


@functools.cache
def measure_reference(*case):
    """Return the reference's seconds on `case`, and its relative difference from fastgd."""
    fit_reference = bind_fit(fg.reference.fit, *case)
    expected, seconds = time_call(fit_reference)
    seconds = measure_min_seconds(fit_reference, seconds, TIME_BUDGET)
    actual = bind_fit(fg.fit, *case)()
    expected_parameters = np.append(expected.coef, expected.intercept)
    differences = np.append(actual.coef, actual.intercept) - expected_parameters
    return seconds, float(abs(differences).max() / abs(expected_parameters).max())


@pytest.mark.parametrize("row_count", ROW_COUNTS, ids=format_id)
@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES, ids=format_id)
@pytest.mark.parametrize("mode", SETTINGS_BY_MODE)
@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_reference(comparison, storage, mode, optimizer_class, row_count):
    """Logistic regression on 20 dense columns, or on 1,000 sparse ones with 10 nonzeros per row"""
    case = optimizer_class, mode, storage
    comparison.time_fastgd(bind_fit(fg.fit, *case, row_count), time_budget=TIME_BUDGET)
    batch_size = SETTINGS_BY_MODE[mode]["batch_size"]
    timed_row_count = row_count
    if batch_size and not IS_FULL_RUN:
        timed_row_count = min(row_count, MAX_REFERENCE_BATCH_COUNT * batch_size)
    seconds, difference = measure_reference(*case, timed_row_count)
    timing = ReferenceTiming(
        optimizer=optimizer_class.__name__,
        mode=mode,
        storage=storage,
        row_count=row_count,
        seconds=seconds * row_count / timed_row_count,
        is_extrapolated=timed_row_count < row_count,
        difference=difference,
    )
    comparison.record_reference(timing)
    assert difference <= MAX_DIFFERENCE
