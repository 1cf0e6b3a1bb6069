"""Limit BLAS to one thread while a fit runs.

Idle BLAS threads busy-wait on the cores that fastgd's threads need, and BLAS sums depend on the
thread count. MKL and OpenMP builds have a per-thread limit; other builds have a process-wide limit.
"""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

lazy from threadpoolctl import OpenBLASController, ThreadpoolController

# BLAS controllers, each with a thread count.
type ThreadLimits = list[tuple[Any, int]]

_is_blas_limited = contextvars.ContextVar("is_blas_limited", default=False)


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, in the calling thread and in the workers that it starts."""
    if _is_blas_limited.get():
        yield
        return
    token = _is_blas_limited.set(True)
    try:
        with _get_process_limit(os.getpid()), _limit_current_thread():
            yield
    finally:
        _is_blas_limited.reset(token)


def call_with_blas_limit[Value](function: Callable[..., Value], *args: Any) -> Value:
    """Call `function(*args)` in a worker, with one BLAS thread if `_is_blas_limited` is set."""
    if not _is_blas_limited.get():
        return function(*args)
    with _limit_current_thread():
        return function(*args)


class _ProcessLimit(contextlib.AbstractContextManager[None]):
    """Reference-counts the process-wide limit, so that the last of overlapping fits restores it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.reference_count = 0
        self.previous_limits: ThreadLimits = []

    def __enter__(self) -> None:
        with self.lock:
            if not self.reference_count:
                self.previous_limits = _limit_to_one_thread(_find_libraries(is_per_thread=False))
            self.reference_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self.lock:
            self.reference_count -= 1
            if not self.reference_count:
                _set_thread_limits(self.previous_limits)


@functools.cache
def _get_process_limit(process_id: int) -> _ProcessLimit:
    """Return the `_ProcessLimit` for `process_id`, so that a forked process has a new lock."""
    return _ProcessLimit()


@contextlib.contextmanager
def _limit_current_thread() -> Iterator[None]:
    """Set each per-thread BLAS limit to 1, and restore the previous limits on exit."""
    previous_limits = _limit_to_one_thread(_find_libraries(is_per_thread=True))
    try:
        yield
    finally:
        _set_thread_limits(previous_limits)


def _limit_to_one_thread(libraries: list[Any]) -> ThreadLimits:
    """Set the thread count of each of `libraries` to 1, and return the previous limits."""
    previous_limits = [(library, library.get_num_threads()) for library in libraries]
    _set_thread_limits([(library, 1) for library in libraries])
    return previous_limits


def _set_thread_limits(thread_limits: ThreadLimits) -> None:
    """Set the thread count of each BLAS library in `thread_limits`."""
    for library, thread_count in thread_limits:
        library.set_num_threads(thread_count)
        # Otherwise threadpoolctl ignores later changes from any other thread.
        OpenBLASController.clear_controlling_thread()


@functools.cache
def _find_libraries(is_per_thread: bool) -> list[Any]:
    """Return the BLAS libraries with a per-thread limit if `is_per_thread`, or else the others."""
    return [
        library
        for library in _find_all_libraries()
        if _has_per_thread_limit(library) == is_per_thread
    ]


@functools.cache
def _find_all_libraries() -> list[Any]:
    """Return the threadpoolctl controllers of the loaded BLAS libraries."""
    import scipy.linalg  # noqa: F401  The import loads the BLAS library of SciPy.

    return ThreadpoolController().select(user_api="blas").lib_controllers


def _has_per_thread_limit(library: Any) -> bool:
    """Return whether the thread count of `library` is thread-local, as in MKL and OpenMP."""
    return library.internal_api == "mkl" or getattr(library, "threading_layer", None) == "openmp"
