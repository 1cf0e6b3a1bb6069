"""`Source`: the interface between solvers and storage, which sums a task over blocks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastgd.data.block import Block, concatenate_blocks
from fastgd.data.deferred_sum import evaluate_deferred_sums
from fastgd.kernels.orders import GOLDEN_RATIO
from fastgd.runtime.thread_pool import ThreadCount, check_cancelled, map_reduce_ordered


class Source:
    """The base class of row storage that is accessed in blocks."""

    is_remote = False  # Whether the blocks stay on workers, so that `iter_blocks` is unavailable.

    def map_reduce[Sum](self, task: Callable[..., Sum], *args: Any) -> Sum:
        """Return the sum of `task(block, *args)` over non-empty blocks, in a deterministic order.

        `task` may run in another process, so it must be a module-level function that does not
        mutate its arguments. It returns a value that supports `+`, or a tuple of such values.
        A `DeferredSum` is replaced by its value.
        """
        raise NotImplementedError

    def iter_blocks(self, rng: np.random.Generator | None, batch_size: int) -> Iterator[Block]:
        """Yield out-of-core blocks for an optimizer, in multiples of `batch_size` rows.

        `rng` randomizes the order of the chunks. None preserves their order.
        """
        raise NotImplementedError

    def sample_rows(self, fraction: float) -> Block:
        """Return a deterministic, evenly spaced sample of about `fraction` of the rows."""
        return concatenate_blocks(self.map_reduce(copy_sample, fraction))

    def drop_empty_columns(self, column_indices: np.ndarray) -> Source:
        """Restrict a sparse source to `column_indices`, which must cover all stored entries."""
        raise NotImplementedError

    def run_first_pass[Sum](self, task: Callable[[Block], Sum]) -> Sum:
        """Return `map_reduce(task)`. A subclass may also fill its caches during this pass."""
        return self.map_reduce(task)


class InMemorySource(Source):
    """One block in memory, whose shards are processed by `threads` threads."""

    def __init__(self, block: Block, output_count: int, threads: ThreadCount) -> None:
        self.block = block
        self.threads = threads
        self.shards = block.split_into_shards(output_count)

    def map_reduce[Sum](self, task: Callable[..., Sum], *args: Any) -> Sum:
        check_cancelled()
        if len(self.shards) == 1:
            task_sum = task(self.block, *args)
        else:
            task_sum = map_reduce_ordered(
                lambda shard: task(shard, *args), self.shards, self.threads
            )
        return evaluate_deferred_sums(task_sum, self.threads)

    def sample_rows(self, fraction: float) -> Block:
        return select_sample(self.block, fraction)


def run_task(
    task: Callable[..., Any],
    args: tuple[Any, ...],
    output_count: int,
    thread_count: int,
    block: Block | None,
) -> Any:
    """Return the sum of `task(shard, *args)` over the shards of `block`, or None without a block.

    `output_count` determines the shard size, and `thread_count` the number of threads. This
    function may be called in any thread or process.
    """
    with np.errstate(all="ignore"):  # The solver's thread has the same error state.
        return block and InMemorySource(block, output_count, thread_count).map_reduce(task, *args)


def select_sample(block: Block, fraction: float) -> Block:
    """Return a view of about `fraction` of the rows of `block`, one per equal-length interval.

    The row offset in each interval is quasi-random, to avoid aliasing with periodic data.
    """
    if fraction >= 1:
        return block
    row_count = len(block.row_indices)
    interval_indices = np.arange(int(row_count * fraction) + 1)
    fractional_indices = interval_indices + interval_indices * interval_indices * GOLDEN_RATIO % 1
    return block.select_rows(
        (fractional_indices * (row_count / len(interval_indices))).astype(np.intp)
    )


def copy_sample(block: Block, fraction: float) -> list[Block]:
    """Return a copy of `select_sample(block, fraction)` in a list, which `map_reduce` can add."""
    return [select_sample(block, fraction).copy()]
