"""The weighted sums, sums of squares and ranges of the columns of dense, CSR and coded rows."""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.memory import get_clamped_element, load, load_clipped, prefetch, store
from fastgd.jit.simd import LANES, maximum, minimum
from fastgd.kernels.passes.rows import Coded, Csr, Dense, get_entry_range

# The fields in a table of column moments.
SUM_FIELD = 0
SQUARE_SUM_FIELD = 1
MIN_FIELD = 2
MAX_FIELD = 3
DENSE_FIELD_COUNT = 4
# The additional fields for sparse matrices.
WEIGHT_SUM_FIELD = 4  # The total weight of the rows that store the column.
ENTRY_COUNT_FIELD = 5
LAST_ORDER_INDEX_FIELD = 6  # 1 plus the `row_order` index of the last row with an entry.
CENTER_FIELD = 7
SPARSE_FIELD_COUNT = 8  # One cache line per column.

_GROUP_SIZE = 4  # The number of dense rows that are summed in registers between stores.
_ENTRY_PREFETCH_DISTANCE = 16


class ColumnShard(NamedTuple):
    """The columns `first_index + (k << stride_log2)`, with buffers for a batch of their entries."""

    first_index: int
    stride_log2: int
    entry_indices: np.ndarray
    order_indices: np.ndarray  # The `row_order` index of each of `entry_indices`.


@kernel
def add_dense_moments(
    X: Dense, row_order: np.ndarray, row_weights: np.ndarray, is_consecutive: bool, out: np.ndarray
) -> None:
    """Update the weighted sum, sum of squares, minimum and maximum of each centered column.

    The statistics are in the rows `SUM_FIELD` to `MAX_FIELD` of `out`. If `is_consecutive`, the
    rows are adjacent in memory, and are prefetched in address order.
    """
    for start in range(0, len(row_order), _GROUP_SIZE):
        row0 = _get_weighted_row(X, row_order, row_weights, start)
        row1 = _get_weighted_row(X, row_order, row_weights, start + 1)
        row2 = _get_weighted_row(X, row_order, row_weights, start + 2)
        row3 = _get_weighted_row(X, row_order, row_weights, start + 3)
        for j in range(0, len(X.center), LANES):
            if is_consecutive:
                prefetch(X.values, (row0[-1], _GROUP_SIZE * j))
                prefetch(X.values, (row0[-1], _GROUP_SIZE * j + 2 * LANES))
                if LANES > _GROUP_SIZE:  # With AVX-512, each vector is a cache line.
                    prefetch(X.values, (row0[-1], _GROUP_SIZE * j + LANES))
                    prefetch(X.values, (row0[-1], _GROUP_SIZE * j + 3 * LANES))
            else:
                column_index = j + start % LANES * X.skew
                prefetch(X.values, (row0[-1], column_index))
                prefetch(X.values, (row1[-1], column_index + X.skew))
                prefetch(X.values, (row2[-1], column_index + 2 * X.skew))
                prefetch(X.values, (row3[-1], column_index + 3 * X.skew))
            moments = (
                load(out, (SUM_FIELD, j)),
                load(out, (SQUARE_SUM_FIELD, j)),
                load(out, (MIN_FIELD, j)),
                load(out, (MAX_FIELD, j)),
            )
            moments = _add_row_vector(moments, X, row0, j)
            moments = _add_row_vector(moments, X, row1, j)
            moments = _add_row_vector(moments, X, row2, j)
            column_sums, square_sums, minima, maxima = _add_row_vector(moments, X, row3, j)
            store(out, (SUM_FIELD, j), column_sums)
            store(out, (SQUARE_SUM_FIELD, j), square_sums)
            store(out, (MIN_FIELD, j), minima)
            store(out, (MAX_FIELD, j), maxima)


@inline
def _get_weighted_row(
    X: Dense, row_order: np.ndarray, row_weights: np.ndarray, order_index: int
) -> Any:
    """Return `(i, row_weight, mask, prefetch_index)` for the row `i = row_order[order_index]`.

    `mask` is 1 if `row_weight` is positive, and otherwise 0. Past the last row, both are 0.
    """
    i = get_clamped_element(row_order, order_index)
    row_weight = row_weights[i] if len(row_weights) else 1.0
    row_weight = row_weight if order_index < len(row_order) else 0.0
    prefetch_index = get_clamped_element(row_order, order_index + X.prefetch_distance)
    return i, row_weight, 1.0 if row_weight > 0 else 0.0, prefetch_index


@inline
def _add_row_vector(moments: Any, X: Dense, weighted_row: Any, j: int) -> Any:
    """Return the four vectors `moments`, updated by the vector at column `j` of `weighted_row`."""
    i, row_weight, mask, _ = weighted_row
    column_sums, square_sums, minima, maxima = moments
    # Multiplying by `mask` propagates a NaN to the sums even if `row_weight` is 0.
    x = mask * (load_clipped(X.values, (i, j)) - load(X.center, j))
    weighted_x = row_weight * x
    return (
        column_sums + weighted_x,
        square_sums + weighted_x * x,
        minimum(minima, x),
        maximum(maxima, x),
    )


@kernel
def add_sparse_moments(
    X: Csr, row_order: np.ndarray, row_weights: np.ndarray, shard: ColumnShard, out: np.ndarray
) -> bool:
    """Update `out[k]` with the stored entries of column `k` of `shard`, minus their `CENTER_FIELD`.

    Each column's entries are added in the order of the rows, so its sums do not depend on `shard`.
    Return False, with incomplete results, if a row has a duplicate column index.
    """
    index_mask = (1 << shard.stride_log2) - 1
    entry_count = 0
    for order_index in range(len(row_order)):
        if len(row_weights) and row_weights[row_order[order_index]] == 0:
            continue
        for entry_index in get_entry_range(X, row_order[order_index]):
            # To avoid a branch, an entry of another shard is written and then overwritten.
            shard.entry_indices[np.uintp(entry_count)] = entry_index
            shard.order_indices[np.uintp(entry_count)] = order_index
            entry_count += np.intp(X.indices[entry_index]) & index_mask == shard.first_index
            if entry_count == len(shard.entry_indices):
                if not _add_entry_batch(X, row_order, row_weights, shard, entry_count, out):
                    return False
                entry_count = 0
    return _add_entry_batch(X, row_order, row_weights, shard, entry_count, out)


@inline
def _add_entry_batch(
    X: Csr,
    row_order: np.ndarray,
    row_weights: np.ndarray,
    shard: ColumnShard,
    entry_count: int,
    out: np.ndarray,
) -> bool:
    """Add the first `entry_count` buffered entries of `shard` to `out`; False for a duplicate."""
    entry_indices = shard.entry_indices[:entry_count]
    for batch_index in range(entry_count):
        prefetch_index = get_clamped_element(entry_indices, batch_index + _ENTRY_PREFETCH_DISTANCE)
        prefetch(out, (np.intp(X.indices[prefetch_index]) >> shard.stride_log2, 0))
        entry_index = entry_indices[batch_index]
        order_index = shard.order_indices[batch_index]
        k = np.uintp(np.intp(X.indices[entry_index]) >> shard.stride_log2)
        if out[k, LAST_ORDER_INDEX_FIELD] == order_index + 1.0:
            return False
        row_weight = row_weights[row_order[order_index]] if len(row_weights) else 1.0
        x = X.data[entry_index] - out[k, CENTER_FIELD]
        _add_value(out, k, x, row_weight)
        out[k, WEIGHT_SUM_FIELD] += row_weight
        out[k, ENTRY_COUNT_FIELD] += 1
        out[k, LAST_ORDER_INDEX_FIELD] = order_index + 1.0
    return True


@inline
def _add_value(moments: np.ndarray, j: Any, x: float, row_weight: float) -> None:
    """Update the fields `SUM_FIELD` to `MAX_FIELD` of `moments[j]` with the value `x`."""
    moments[j, SUM_FIELD] += row_weight * x
    moments[j, SQUARE_SUM_FIELD] += row_weight * x * x
    moments[j, MIN_FIELD] = minimum(moments[j, MIN_FIELD], x)
    moments[j, MAX_FIELD] = maximum(moments[j, MAX_FIELD], x)


@kernel
def add_level_moments(
    X: Coded,
    row_order: np.ndarray,
    row_weights: np.ndarray,
    weight_sums: np.ndarray,
    moments: np.ndarray,
) -> None:
    """Add the `row_weights` of the rows that have level `j` to `weight_sums[j]`, for each `j`.

    If the categorical variable is multiplied by a numeric column, also update the weighted sum, sum
    of squares, minimum and maximum of that column's values in `moments[j]`.
    """
    for category_index in range(len(X.codes)):
        factor_index = X.factor_indices[category_index]
        for i in row_order:
            j = X.codes[category_index, i]
            row_weight = row_weights[i] if len(row_weights) else 1.0
            weight_sums[j] += row_weight
            if factor_index >= 0 and row_weight > 0:
                _add_value(moments, j, np.float64(X.numbers[factor_index, i]), row_weight)
