"""Detect one-hot encoded column ranges in a user's sparse matrix, and convert them to codes."""

import itertools

import numpy as np

from fastgd.data.block import Block
from fastgd.data.coded import CodedArray
from fastgd.kernels.passes.levels import find_column_predecessors, scatter_entries

_MIN_FILL_FRACTION = 0.5  # The minimum ratio of the mean entries per row to the number of ranges.
_SAMPLE_ROW_COUNT = 1000  # Rows checked first, to reject most non-one-hot matrices early.


def find_exclusive_column_ranges(block: Block) -> list[range] | None:
    """Partition the columns of a CSR `block` into ranges that have at most one entry per row.

    Return None if a row's indices are unsorted, or if the mean number of entries per row and range
    would be below `_MIN_FILL_FRACTION`.
    """
    row_count, column_count = block.X.shape
    center = np.zeros(column_count + 1)
    max_range_count = block.X.nnz / row_count / _MIN_FILL_FRACTION
    # For each column, the last preceding column that has an entry in a common row.
    previous_neighbors = np.full(column_count, -1)
    for row_indices in np.split(np.arange(row_count), [_SAMPLE_ROW_COUNT]):
        kernel_rows = block.make_design_matrix(center).make_kernel_rows()
        if not find_column_predecessors(kernel_rows, row_indices, previous_neighbors):
            return None
        max_neighbors = np.maximum.accumulate(previous_neighbors)
        boundaries = [0]
        while boundaries[-1] < column_count:
            if len(boundaries) > max_range_count:
                return None
            boundaries.append(int(max_neighbors.searchsorted(boundaries[-1])))
    return list(itertools.starmap(range, itertools.pairwise(boundaries)))


def convert_to_coded_array(block: Block) -> CodedArray:
    """Convert `block.X` to a `CodedArray`. `find_exclusive_column_ranges` must succeed for it.

    A range of one column becomes a numeric column, and a longer range a categorical term. If a
    term's entries are not all 1, they are appended to the numeric columns as its multiplier.
    """
    row_count, column_count = block.X.shape
    column_ranges = find_exclusive_column_ranges(block)
    assert column_ranges is not None
    range_lengths = np.array([len(column_range) for column_range in column_ranges])
    codes = np.empty((len(column_ranges), row_count), np.uint32)
    codes[:] = [[column_range.start] for column_range in column_ranges]
    entry_values = np.zeros(codes.shape)
    kernel_rows = block.make_design_matrix(np.zeros(column_count + 1)).make_kernel_rows()
    range_index_by_column = np.arange(len(column_ranges), dtype=np.uint32).repeat(range_lengths)
    scatter_entries(kernel_rows, range_index_by_column, codes, entry_values)
    numeric_indices = np.flatnonzero(range_lengths == 1)
    categorical_indices = np.flatnonzero(range_lengths > 1)
    has_factor = (entry_values != 1).any(axis=1)[categorical_indices]
    return CodedArray(
        numbers=entry_values[np.append(numeric_indices, categorical_indices[has_factor])].T,
        numeric_column_indices=codes[numeric_indices, 0],
        codes=codes[categorical_indices].T,
        factor_indices=np.where(has_factor, len(numeric_indices) + has_factor.cumsum() - 1, -1),
        column_ranges=tuple(column_ranges[i] for i in categorical_indices),
        is_row_major=False,
    )
