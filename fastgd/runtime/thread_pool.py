"""Run tasks in a thread pool, with a sum of results that is independent of the thread count.

Kernels release the GIL. Numba's thread pools are unsafe under Dask, joblib and `fork`.
"""

# joblib needs this module, which cannot be imported after the main thread has exited.
import concurrent.futures.process  # noqa: F401
import contextlib
import contextvars
import functools
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any

lazy import joblib

from fastgd.runtime.blas_threads import call_with_blas_limit
from fastgd.runtime.blas_threads import limit_blas_threads as limit_blas_threads
from fastgd.runtime.reduction_tree import ReductionTree
from fastgd.runtime.reduction_tree import add_results as add_results

# A thread count, or None for all cores. Counting cores is slow, so it is deferred until needed.
type ThreadCount = int | None

_THREAD_LIMIT_VARIABLE_NAMES = ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS")
_default_thread_count: contextvars.ContextVar[int | None] = contextvars.ContextVar(
    "default_thread_count", default=None
)
# A worker has one event per enclosing `map_reduce_ordered` call, which is set if that call raises.
_cancellation_events: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar(
    "cancellation_events", default=()
)


def check_cancelled() -> None:
    """Raise `CancelledError` in a worker whose caller was interrupted or has failed."""
    for event in _cancellation_events.get():
        if event.is_set():
            raise CancelledError


def get_thread_count(requested_count: ThreadCount = None) -> int:
    """Return `requested_count`, or else the default thread count.

    Unless `use_thread_count` has set the default, it is the number of cores that the process's
    affinity, CPU quota and environment variables allow.
    """
    if requested_count:
        return requested_count
    # OMP_NUM_THREADS may be a list, with a count for each level of nesting.
    variable_values = [
        os.environ.get(variable_name, "").partition(",")[0].strip()
        for variable_name in _THREAD_LIMIT_VARIABLE_NAMES
    ]
    thread_limits = [
        int(variable_value)
        for variable_value in variable_values
        if variable_value.isdecimal() and int(variable_value)
    ]
    return _default_thread_count.get() or min([_count_cpus(os.getpid()), *thread_limits])


def count_concurrent_threads(requested_count: ThreadCount) -> int:
    """Return `get_thread_count(requested_count)`, limited to the number of available cores."""
    return min(get_thread_count(requested_count), _count_cpus(os.getpid()))


@contextlib.contextmanager
def use_thread_count(thread_count: int) -> Iterator[None]:
    """Make `thread_count` the default for calls without a `threads` setting, such as `predict`."""
    token = _default_thread_count.set(thread_count)
    try:
        yield
    finally:
        _default_thread_count.reset(token)


@functools.cache
def _count_cpus(process_id: int) -> int:
    """Return the number of available cores. `process_id` is only the cache key."""
    return joblib.cpu_count()


class _ThreadPool:
    """An unbounded pool of daemon threads.

    The standard executors reject tasks after the main thread has exited.
    """

    def __init__(self) -> None:
        self.task_queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.idle_workers = threading.Semaphore(0)

    def submit_task[Value](self, task: Callable[[], Value]) -> Future[Value]:
        """Queue `task`, and start a new worker thread if none is idle."""
        if not self.idle_workers.acquire(blocking=False):
            threading.Thread(target=self._run_worker, name="fastgd", daemon=True).start()
        future: Future[Value] = Future()
        self.task_queue.put((future, task))
        return future

    def _run_worker(self) -> None:
        """Run tasks from `task_queue` in an infinite loop."""
        while True:
            self._run_task(*self.task_queue.get())
            self.idle_workers.release()

    @staticmethod
    def _run_task[Value](future: Future[Value], task: Callable[[], Value]) -> None:
        """Store the result or exception of `task` in `future`, unless `future` was cancelled."""
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)


@functools.cache
def _get_thread_pool(process_id: int) -> _ThreadPool:
    """Return the cached pool for `process_id`. A forked process inherits no threads."""
    return _ThreadPool()


def run_in_background[Value](function: Callable[..., Value], *args: Any) -> Future[Value]:
    """Start `function(*args)` in a worker thread, with a copy of the caller's context variables."""
    task = functools.partial(contextvars.copy_context().run, call_with_blas_limit, function, *args)
    return _get_thread_pool(os.getpid()).submit_task(task)


def map_overlapped[Item, Value](
    function: Callable[[Item], Value], items: Iterable[Item]
) -> Iterator[Value]:
    """Yield `function(item)` for each of `items`.

    Each result is computed in a worker thread while `items` produces its next item.
    """
    future = None
    for item in items:
        if future:
            yield future.result()
        future = run_in_background(function, item)
    if future:
        yield future.result()


def map_reduce_ordered[Item, Value](
    function: Callable[[Item], Value], items: Sequence[Item], thread_count: ThreadCount
) -> Value:
    """Return the sum of `function(item)` over `items`, added by a `ReductionTree`.

    The calls start in the order of `items`, on at most `thread_count` threads. None selects the
    default thread count. The sum does not depend on `thread_count`.
    """
    if len(items) == 1:
        return function(items[0])
    reduction = _ParallelReduction(function, items)
    reduction.run(min(get_thread_count(thread_count), len(items)))
    return reduction.tree.pop_total()


class _ParallelReduction:
    """Assigns `items` to threads, which add the results of `function` to `tree`."""

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self.function = function
        self.items = items
        self.tree = ReductionTree(len(items))
        self.lock = threading.Lock()
        self.claimed_count = 0

    def run(self, worker_count: int) -> None:
        """Process all items, on the calling thread and at most `worker_count - 1` other threads."""
        if worker_count <= 1:
            self._process_items()
            return
        cancellation_event = threading.Event()

        def run_worker() -> None:
            _cancellation_events.set((*_cancellation_events.get(), cancellation_event))
            self._process_items()

        try:
            futures = [
                run_in_background(run_worker)
                for _ in range(worker_count - 1)
                if self.claimed_count < len(self.items)
            ]
            self._process_items()
            for future in futures:
                if not future.cancel():
                    future.result()
        except BaseException:
            cancellation_event.set()
            raise

    def _process_items(self) -> None:
        """Claim and process items in the calling thread until none remain."""
        try:
            while (item_index := self._claim_item_index()) < len(self.items):
                check_cancelled()
                self.tree.add_leaf(item_index, self.function(self.items[item_index]))
        finally:
            with self.lock:  # After an exception, the other threads must claim no more items.
                self.claimed_count = len(self.items)

    def _claim_item_index(self) -> int:
        """Atomically increment `claimed_count`, and return the next unprocessed item index."""
        with self.lock:
            self.claimed_count += 1
            return self.claimed_count - 1
