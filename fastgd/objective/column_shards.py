"""Divide elementwise work on the coefficients of a wide problem among threads.

With many columns, this work takes as long as a pass over sparse rows. A shard's temporary arrays
also fit in the CPU cache. The shards depend only on the shape of the coefficients.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from fastgd.objective.parameter_space import ParameterSpace
from fastgd.penalties import ElasticNet
from fastgd.runtime.row_shards import SHARD_ELEMENT_COUNT, split_rows
from fastgd.runtime.thread_pool import map_reduce_ordered

_OPERAND_COUNT = 8  # The typical number of arrays that a task reads or writes.


class ColumnShard(NamedTuple):
    """A range of the columns, and the penalty of their coefficients."""

    column_slice: slice
    penalty: Any


def split_columns(column_count: int, output_count: int) -> list[slice]:
    """Return the slices that partition `column_count` columns of `output_count` coefficients."""
    return split_rows(column_count, _OPERAND_COUNT * output_count)


def make_column_shards(problem: ParameterSpace) -> list[ColumnShard]:
    """Return the column shards of `problem`. Only an `ElasticNet` penalty can be divided."""
    column_count = problem.data.column_count
    penalty = problem.penalty
    column_slices = split_columns(column_count, problem.data.output_count)
    if len(column_slices) == 1 or type(penalty) is not ElasticNet:
        return [ColumnShard(slice(column_count), penalty)]
    return [
        ColumnShard(
            column_slice, penalty if penalty.uniform else penalty.take_columns(column_slice)
        )
        for column_slice in column_slices
    ]


def sum_column_shards[Sum](problem: Any, task: Callable[[slice, Any], Sum]) -> Sum:
    """Return the sum of `task(column_slice, penalty)` over the column shards of `problem`."""
    data = problem.data
    if _OPERAND_COUNT * data.column_count * data.output_count <= SHARD_ELEMENT_COUNT:
        return task(slice(data.column_count), problem.penalty)
    shards = make_column_shards(problem)
    return map_reduce_ordered(lambda shard: task(*shard), shards, data.threads)
