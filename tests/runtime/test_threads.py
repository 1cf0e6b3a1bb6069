"""The thread pool, forks, BLAS thread limits, cancellation, and native routines."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
from threadpoolctl import ThreadpoolController

import fastgd as fg
from fastgd.jit import native
from fastgd.runtime import blas_threads, thread_pool


def get_blas_thread_counts():
    return [library["num_threads"] for library in ThreadpoolController().info()]


def test_blas_limit_is_restored_when_another_thread_finishes_last():
    expected = get_blas_thread_counts()
    with ThreadPoolExecutor(1) as pool:
        worker_limit = blas_threads._get_process_limit(os.getpid())
        with blas_threads.limit_blas_threads():
            pool.submit(worker_limit.__enter__).result()
        assert all(library.num_threads == 1 for library in blas_threads._find_all_libraries())
        pool.submit(worker_limit.__exit__).result()
    assert get_blas_thread_counts() == expected


def test_per_thread_blas_limit_reaches_workers(monkeypatch):
    thread_state = threading.local()
    library = SimpleNamespace(
        get_num_threads=lambda: getattr(thread_state, "count", 4),
        set_num_threads=lambda count: setattr(thread_state, "count", count),
    )
    monkeypatch.setattr(
        blas_threads, "_find_libraries", lambda is_per_thread: [library] * is_per_thread
    )
    with blas_threads.limit_blas_threads():
        assert library.get_num_threads() == 1
        assert thread_pool.run_in_background(library.get_num_threads).result() == 1
    assert library.get_num_threads() == 4
    assert thread_pool.run_in_background(library.get_num_threads).result() == 4


def test_workers_stop_after_an_interrupt():
    started = threading.Event()
    cancelled = threading.Event()
    calling_thread = threading.current_thread()

    def run_until_interrupted(item):
        if threading.current_thread() is calling_thread:
            started.wait(30)
            raise KeyboardInterrupt
        started.set()
        try:
            for _ in range(3000):
                thread_pool.check_cancelled()
                time.sleep(0.01)
        except CancelledError:
            cancelled.set()

    with pytest.raises(KeyboardInterrupt):
        thread_pool.map_reduce_ordered(run_until_interrupted, range(2), 2)
    assert cancelled.wait(30)
    thread_pool.check_cancelled()


def test_ilp64_routine_is_rejected(monkeypatch):
    blas_config = scipy.show_config("dicts")["Build Dependencies"]["blas"]
    monkeypatch.setitem(blas_config, "cython blas ilp64", True)
    with pytest.raises(RuntimeError, match=r"zgemm takes 64-bit integers \(ILP64\)"):
        native._find_routine("scipy.linalg.cython_blas", "zgemm")


def fit_with_two_threads(seed):
    """Return the coefficients of a fit that is large enough to use the thread pool."""
    X = np.random.default_rng(0).standard_normal((50_000, 20))
    batch_size = [1, 32, None][seed % 3]
    settings = {"batch_size": batch_size, "epochs": 3, "seed": seed, "threads": 2}
    return fg.fit(X, X[:, 0] ** 3, optimizer=fg.SGD(0.01), **settings).coef


def test_concurrent_fits_equal_sequential_fits():
    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(fit_with_two_threads, range(8)))
    np.testing.assert_array_equal(actual, list(map(fit_with_two_threads, range(8))))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_fits_in_forked_child_equal_fits_in_parent():
    expected = list(map(fit_with_two_threads, range(3)))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        actual = pool.map_async(fit_with_two_threads, range(3)).get(60)
    np.testing.assert_array_equal(actual, expected)


def test_fit_succeeds_without_stderr_after_main_thread_exits():
    script = """
import sys, threading, numpy as np, fastgd as fg
def fit_after_main_thread():
    threading.main_thread().join()
    X = np.random.default_rng(0).random((200_000, 20))
    print(fg.runtime.thread_pool.get_thread_count() > 0, flush=True)
    sys.stderr = None
    print(fg.fit(X, X[:, 0], threads=2, progress=True).coef[0].round(6), flush=True)
threading.Thread(target=fit_after_main_thread).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n1.0\n"


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, 8),
        ({"OMP_NUM_THREADS": "3,2"}, 3),
        ({"OMP_NUM_THREADS": "3", "NUMBA_NUM_THREADS": "2"}, 2),
        ({"OMP_NUM_THREADS": "", "NUMBA_NUM_THREADS": "64"}, 8),
    ],
)
def test_environment_variables_limit_thread_count(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(thread_pool, "_count_cpus", lambda process_id: 8)
    assert thread_pool.get_thread_count() == expected


def test_map_reduce_processes_each_item_once_and_propagates_errors():
    assert thread_pool.map_reduce_ordered(lambda item: [item], range(5000), 8) == list(range(5000))
    with pytest.raises(ZeroDivisionError):
        thread_pool.map_reduce_ordered(lambda item: 1 / item, range(-50, 50), 8)
