"""The barrier of a team: threads that run the same steps in one kernel call each.

Thread 0 is the leader. If it spends too much of its time waiting, because the other threads have no
free cores, it ends the call early. `solvers/stochastic/team.py` then continues with fewer threads.
"""

from typing import NamedTuple

import numpy as np

from fastgd.jit import inline
from fastgd.jit.atomics import (
    COUNTER_STRIDE,
    is_cancelled,
    read_clock,
    read_counter,
    wait_until,
    write_counter,
)

# Indices in `TeamMember.counters`.
STEP_LIMIT_INDEX = 1  # The number of steps of the call.
START_TIME_INDEX = COUNTER_STRIDE
_WAIT_TIME_INDEX = COUNTER_STRIDE + 1
IS_STALLED_INDEX = COUNTER_STRIDE + 2
FIRST_FREE_INDEX = 2 * COUNTER_STRIDE  # The start of the counters whose use a kernel defines.

# A team is stalled if the leader has waited for this time, plus this fraction of the elapsed time.
_STARTUP_NANOSECONDS = 1_000_000
_MAX_WAIT_FRACTION = 0.4


class TeamMember(NamedTuple):
    """One thread's view of its team."""

    thread_index: int
    thread_count: int
    counters: np.ndarray  # Shared by all threads.


@inline
def wait_at_barrier(member: TeamMember) -> None:
    """Wait until every thread has called this function as often as the calling thread."""
    counters = member.counters
    arrival_index = FIRST_FREE_INDEX + member.thread_index * COUNTER_STRIDE
    arrival_count = counters[arrival_index] + 1
    write_counter(counters, arrival_index, arrival_count)
    wait_time = 0
    for thread_index in range(member.thread_count):
        counter_index = FIRST_FREE_INDEX + thread_index * COUNTER_STRIDE
        wait_time += wait_until(counters, counter_index, arrival_count)
    if wait_time and member.thread_index == 0:
        record_wait_time(counters, wait_time)


@inline
def record_wait_time(counters: np.ndarray, wait_time: int) -> None:
    """Add `wait_time` nanoseconds to the leader's total, and flag the team if it is stalled."""
    counters[_WAIT_TIME_INDEX] += wait_time
    elapsed_time = read_clock() - counters[START_TIME_INDEX]
    if counters[_WAIT_TIME_INDEX] > _STARTUP_NANOSECONDS + _MAX_WAIT_FRACTION * elapsed_time:
        counters[IS_STALLED_INDEX] = 1


@inline
def should_run_step(member: TeamMember, step_index: int) -> bool:
    """Return whether the call includes `step_index`, with the same answer in every thread.

    Each step must contain a barrier, which publishes a reduced step limit before it applies.
    """
    counters = member.counters
    if step_index >= read_counter(counters, STEP_LIMIT_INDEX) or is_cancelled(counters):
        return False
    if member.thread_index == 0 and counters[IS_STALLED_INDEX]:
        write_counter(counters, STEP_LIMIT_INDEX, step_index + 1)
    return True


@inline
def get_task_range(member: TeamMember, task_count: int) -> tuple[int, int]:
    """Return the start and stop of this thread's tasks. No thread has more than the leader."""
    start = -(-task_count * member.thread_index // member.thread_count)
    stop = -(-task_count * (member.thread_index + 1) // member.thread_count)
    return start, stop
