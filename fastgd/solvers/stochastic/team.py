"""Start teams of threads that synchronize inside kernels, and shrink them under contention.

A team is slower than one thread if its threads do not all have a core. After a team has stalled,
teams in this process use half as many threads, for a period that grows with each consecutive stall.
No result depends on the size of a team.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait

import numpy as np

from fastgd.jit.atomics import CANCELLED_INDEX, COUNTER_STRIDE
from fastgd.kernels.stochastic.team import (
    FIRST_FREE_INDEX,
    IS_STALLED_INDEX,
    START_TIME_INDEX,
    STEP_LIMIT_INDEX,
    TeamMember,
)
from fastgd.runtime.thread_pool import ThreadCount, get_thread_count, run_in_background

_BACKOFF_SECONDS = (0.0, 0.005, 0.02, 0.08, 0.3, 1.0)  # The period after each consecutive stall.
_MIN_CONCLUSIVE_SECONDS = 0.002  # A shorter call may end before it detects a stall.


class _Backoff:
    """The temporary limit on the size of teams."""

    def __init__(self) -> None:
        self.stall_count = 0
        self.max_thread_count = 1
        self.expiry_time = -math.inf

    def limit_thread_count(self, thread_count: int) -> int:
        """Return `thread_count`, reduced if a team has stalled recently."""
        is_limited = time.monotonic() < self.expiry_time
        return min(thread_count, self.max_thread_count) if is_limited else thread_count

    def record_call(self, thread_count: int, counters: np.ndarray) -> None:
        """Update the limit after a team of `thread_count` threads has used `counters`."""
        current_time = time.monotonic()
        elapsed_seconds = current_time - counters[START_TIME_INDEX] / 1e9
        if counters[IS_STALLED_INDEX]:
            period_index = min(self.stall_count, len(_BACKOFF_SECONDS) - 1)
            self.expiry_time = current_time + _BACKOFF_SECONDS[period_index]
            self.max_thread_count = thread_count // 2
            self.stall_count += 1
        elif current_time > self.expiry_time and elapsed_seconds > _MIN_CONCLUSIVE_SECONDS:
            self.stall_count = 0


_backoff = _Backoff()


def select_team_size(task_count: int, threads: ThreadCount) -> int:
    """Return the smallest thread count that runs `task_count` tasks in the fewest rounds."""
    max_thread_count = _backoff.limit_thread_count(get_thread_count(threads))
    return math.ceil(task_count / math.ceil(task_count / max_thread_count))


@contextlib.contextmanager
def start_team(
    run_member: Callable[[TeamMember], object],
    thread_count: int,
    step_count: int,
    counter_count: int,
) -> Iterator[TeamMember]:
    """Call `run_member` on `thread_count - 1` worker threads, and yield the leader's `TeamMember`.

    Args:
        run_member: Calls the kernel of one thread. The kernel must already be compiled.
        thread_count: The size of the team, including the calling thread.
        step_count: The initial step limit.
        counter_count: The number of counters from `FIRST_FREE_INDEX`, each `COUNTER_STRIDE` apart.
    """
    counters = np.zeros(FIRST_FREE_INDEX + counter_count * COUNTER_STRIDE, np.int64)
    counters[STEP_LIMIT_INDEX] = step_count
    counters[START_TIME_INDEX] = time.monotonic_ns()

    def run_worker(thread_index: int) -> None:
        try:
            run_member(TeamMember(thread_index, thread_count, counters))
        except BaseException:
            counters[CANCELLED_INDEX] = 1
            raise

    futures = []
    try:
        for thread_index in range(1, thread_count):
            futures.append(run_in_background(run_worker, thread_index))
        yield TeamMember(0, thread_count, counters)
    finally:
        counters[CANCELLED_INDEX] = 1
        wait(futures)
    for future in futures:
        future.result()
    if futures:
        _backoff.record_call(thread_count, counters)
