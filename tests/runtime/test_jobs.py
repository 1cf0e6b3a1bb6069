"""Jobs that share threads, and NumPy operations on shards of rows."""

import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastgd.runtime.jobs import map_jobs
from fastgd.runtime.row_shards import SHARD_ELEMENT_COUNT, concatenate_rows, split_rows
from fastgd.runtime.thread_pool import get_thread_count


@pytest.mark.parametrize(
    ("job_count", "thread_count", "expected"),
    [(0, 2, []), (1, 3, [3]), (5, 2, [1, 1, 1, 1, 2]), (6, 64, [10, 10, 11, 11, 11, 11])],
)
def test_last_jobs_divide_all_threads(job_count, thread_count, expected):
    assert map_jobs(lambda _: get_thread_count(), range(job_count), thread_count) == expected


def test_nested_jobs_never_exceed_thread_count():
    lock = threading.Lock()
    active_counts = [0]

    def occupy_thread(seconds):
        for change, delay in (1, seconds), (-1, 0):
            with lock:
                active_counts.append(active_counts[-1] + change)
            time.sleep(delay)

    durations = [0.02, 0, 0.02, 0.02, 0.01]
    map_jobs(lambda seconds: map_jobs(occupy_thread, [seconds] * 4), durations, 4)
    assert 1 < max(active_counts) <= 4


def test_first_failing_job_determines_exception_and_later_jobs_are_skipped():
    second_job_has_failed = threading.Event()
    started_indices = []

    def raise_error(job_index):
        started_indices.append(job_index)
        if job_index == 0:
            second_job_has_failed.wait(30)
            time.sleep(0.01)
        second_job_has_failed.set()
        raise ValueError(f"job {job_index}")

    with pytest.raises(ValueError, match="job 0"):
        map_jobs(raise_error, range(9), 2)
    assert sorted(started_indices) == [0, 1]


def test_large_array_has_shards_for_many_cores():
    row_slices = split_rows(1_000_000, 20)
    assert len(row_slices) >= 64
    assert_array_equal(np.r_[*row_slices], np.arange(1_000_000))


@pytest.mark.parametrize("memory_order", "CF")
def test_concatenation_equals_numpy(memory_order):
    rng = np.random.default_rng(0)
    arrays = [rng.random((3, SHARD_ELEMENT_COUNT)).T, np.empty((0, 3)), rng.random((5, 3), "f4")]
    actual = concatenate_rows(arrays, memory_order, 3)
    assert actual.flags[memory_order]
    assert_array_equal(actual, np.concatenate(arrays))
