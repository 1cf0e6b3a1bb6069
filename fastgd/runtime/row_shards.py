"""Apply NumPy operations, which release the GIL, to shards of rows on several threads.

The shards depend only on the shape of the data, so results are independent of the thread count.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from fastgd.runtime.thread_pool import ThreadCount, map_reduce_ordered

SHARD_ELEMENT_COUNT = 262_144  # A shard of this many float64 values fits in the CPU cache.
# On shorter columns, a NumPy call is too brief to amortize handing the GIL to another thread.
MIN_PARALLEL_COLUMN_LENGTH = 32_768


def split_rows(row_count: int, row_size: float = 1, min_row_count: int = 1) -> list[slice]:
    """Return at least one slice; together they partition `range(row_count)` into shards.

    Args:
        row_count: The number of rows.
        row_size: The mean number of elements that are read or written per row.
        min_row_count: The minimum length of each slice but the last.
    """
    if row_count * row_size <= SHARD_ELEMENT_COUNT:
        return [slice(0, row_count)]
    shard_length = max(int(SHARD_ELEMENT_COUNT / row_size), min_row_count)
    return [
        slice(start_index, min(start_index + shard_length, row_count))
        for start_index in range(0, row_count, shard_length)
    ]


def map_row_shards(
    compute_rows: Callable[[slice], np.ndarray],
    row_slices: Sequence[slice],
    threads: ThreadCount = None,
) -> np.ndarray:
    """Return the concatenation of `compute_rows(row_slice)` for `row_slices` from `split_rows`.

    The first shard determines the dtype and the memory order.
    """
    first_rows = compute_rows(row_slices[0])
    if len(row_slices) == 1:
        return first_rows
    output = np.empty_like(first_rows, shape=(row_slices[-1].stop, *first_rows.shape[1:]))
    output[row_slices[0]] = first_rows

    def store_rows(row_slice: slice) -> None:
        output[row_slice] = compute_rows(row_slice)

    map_reduce_ordered(store_rows, row_slices[1:], threads)
    return output


def concatenate_rows(
    arrays: Sequence[np.ndarray], memory_order: Literal["C", "F"], threads: ThreadCount
) -> np.ndarray:
    """Return a copy of the rows of the 2-D `arrays`, as one array in `memory_order`."""
    shape = sum(map(len, arrays)), arrays[0].shape[1]
    output = np.empty(shape, np.result_type(*arrays), memory_order)
    if output.size <= SHARD_ELEMENT_COUNT:
        return np.concatenate(arrays, out=output)
    copies = []
    remaining_output = output
    for array in arrays:
        row_slices = split_rows(*array.shape)
        copies += [(remaining_output[row_slice], array[row_slice]) for row_slice in row_slices]
        remaining_output = remaining_output[len(array) :]
    map_reduce_ordered(lambda copy: np.copyto(*copy), copies, threads)
    return output
