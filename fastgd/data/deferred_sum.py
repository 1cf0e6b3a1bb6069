"""`DeferredSum`: a sum over rows that needs a different partition than the pass that requests it.

A pass has up to 64 shards, which suits a result of the size of a gradient. A larger result, such as
a Gram matrix, would cost more to allocate and add for each of those shards than to compute. Its
task therefore returns a `DeferredSum`, which only collects the rows. `InMemorySource.map_reduce`
then computes it for all rows at once, with all threads.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.block import Block
from fastgd.runtime.thread_pool import ThreadCount, map_reduce_ordered

_NO_ROW_VALUES = np.empty(0)

# Returns the sum for a block, the values of its rows and a thread count.
type SumFunction = Callable[[Block, np.ndarray, ThreadCount], Any]


class _Rows(NamedTuple):
    """A block, and an array that is empty or has an element for each of its rows."""

    block: Block
    row_values: np.ndarray

    def get_storage_key(self) -> tuple[int, ...]:
        """Return a key that is equal for blocks that differ only in `row_indices`."""
        block = self.block
        return id(block.X), id(block.y), id(block.weight), id(block.offset)


@dataclass
class DeferredSum:
    """The sum of `function` over `shards`, which is computed by `evaluate`."""

    function: SumFunction
    shards: list[_Rows]

    @classmethod
    def from_block(
        cls, function: SumFunction, block: Block, row_values: np.ndarray = _NO_ROW_VALUES
    ) -> DeferredSum:
        """Return the deferred call `function(block, row_values, threads)`."""
        return cls(function, [_Rows(block, row_values)])

    def __add__(self, other: DeferredSum) -> DeferredSum:
        return DeferredSum(self.function, self.shards + other.shards)

    def evaluate(self, threads: ThreadCount) -> Any:
        """Return the sum, with one call of `function` for all shards that share their arrays."""
        if len(self.shards) == 1:
            return self.function(*self.shards[0], threads)
        merged_shards = [
            _merge_shards(list(shards))
            for _, shards in itertools.groupby(self.shards, _Rows.get_storage_key)
        ]
        threads_per_call = threads if len(merged_shards) == 1 else 1
        return map_reduce_ordered(
            lambda rows: self.function(*rows, threads_per_call), merged_shards, threads
        )


def _merge_shards(shards: list[_Rows]) -> _Rows:
    """Return the concatenation of `shards`, which must have the same storage key."""
    row_indices = np.concatenate([shard.block.row_indices for shard in shards])
    row_values = np.concatenate([shard.row_values for shard in shards])
    return _Rows(shards[0].block._replace(row_indices=row_indices), row_values)


def evaluate_deferred_sums(task_result: Any, threads: ThreadCount) -> Any:
    """Return `task_result` with each `DeferredSum`, also in plain tuples, replaced by its value."""
    if type(task_result) is tuple:
        return tuple([evaluate_deferred_sums(element, threads) for element in task_result])
    return task_result.evaluate(threads) if type(task_result) is DeferredSum else task_result


def defer_large_task(
    block: Block, result_size: float, task: Callable[..., Any], *args: Any
) -> DeferredSum:
    """Run `task(shard, *args)` on shards that amortize a result of `result_size` elements.

    Use it as a task: `source.map_reduce(defer_large_task, result_size, task, *args)`.
    """
    return DeferredSum.from_block(
        functools.partial(_sum_large_task, result_size, task, args), block
    )


def _sum_large_task(
    result_size: float,
    task: Callable[..., Any],
    args: tuple[Any, ...],
    block: Block,
    _: np.ndarray,
    threads: ThreadCount,
) -> Any:
    """Return the sum of `task(shard, *args)` over the shards of `block` for `result_size`."""
    shards = block.split_into_shards(1, result_size)
    return map_reduce_ordered(lambda shard: task(shard, *args), shards, threads)
