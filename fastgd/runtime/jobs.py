"""Run independent jobs, such as folds or table columns, that share a number of threads."""

from collections.abc import Callable, Sequence

from fastgd.runtime.thread_pool import (
    ThreadCount,
    get_thread_count,
    map_reduce_ordered,
    use_thread_count,
)


def map_jobs[Item, Output](
    run_job: Callable[[Item], Output], items: Sequence[Item], threads: ThreadCount = None
) -> list[Output]:
    """Return `run_job(item)` for each of `items`, computed concurrently.

    Within a job, `get_thread_count()` returns the job's own thread count, and the counts of
    concurrent jobs sum to at most `threads`. Jobs run on one thread each, which needs the least
    synchronization. The last `len(items) % threads` jobs then divide all threads among them.

    If several jobs raise, the exception of the first in `items` propagates, as in a serial loop.
    """
    thread_count = get_thread_count(threads)
    remainder_count = len(items) % thread_count
    single_thread_job_count = len(items) - remainder_count
    remainder_thread_counts = [
        (thread_count + job_index) // remainder_count for job_index in range(remainder_count)
    ]
    single_thread_jobs = [(item, 1) for item in items[:single_thread_job_count]]
    remainder_jobs = list(
        zip(items[single_thread_job_count:], remainder_thread_counts, strict=True)
    )
    outputs = _run_jobs(run_job, single_thread_jobs, thread_count)
    return outputs + _run_jobs(run_job, remainder_jobs, thread_count)


def _run_jobs[Item, Output](
    run_job: Callable[[Item], Output], jobs: list[tuple[Item, int]], worker_count: int
) -> list[Output]:
    """Return the outputs of `jobs`, which are (item, thread count), on `worker_count` workers."""
    errors_by_index: dict[int, Exception] = {}

    def run_indexed_job(job_index: int) -> list[Output]:
        if min(errors_by_index.copy(), default=job_index) < job_index:
            return []
        item, job_thread_count = jobs[job_index]
        try:
            with use_thread_count(job_thread_count):
                return [run_job(item)]
        except Exception as error:
            errors_by_index[job_index] = error
            return []

    outputs = map_reduce_ordered(run_indexed_job, range(len(jobs)), worker_count) if jobs else []
    if errors_by_index:
        raise errors_by_index[min(errors_by_index)]
    return outputs
