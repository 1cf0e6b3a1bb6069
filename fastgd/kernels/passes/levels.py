"""Hessian products and preconditioner blocks for categories with many levels.

`W` is the diagonal matrix of `row_weights`, or the identity if `row_weights` is empty.
"""

from typing import Any

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.memory import load, store
from fastgd.jit.simd import LANES
from fastgd.kernels.orders import GOLDEN_RATIO_BITS
from fastgd.kernels.passes.product import add_product
from fastgd.kernels.passes.rows import Coded, Csr, Tile, accumulate, compute_scores, get_entry_range

_HALF_KEY_BITS = np.uint64(32)
# The rows of the `scaling` argument of `add_border_sums`.
_CENTER_ROW = 0
_SCALE_ROW = 1


@kernel
def add_gram_product(
    X: Any,
    row_order: np.ndarray,
    row_weights: np.ndarray,
    v: np.ndarray,
    tile: Tile,
    out: np.ndarray,
) -> float:
    """Add `X' W X v` to `out`, and return `v' X' W X v`, computed as a sum of squares."""
    quadratic_form = 0.0
    for start in range(0, len(row_order), len(tile.z)):
        row_count = min(len(tile.z), len(row_order) - start)
        compute_scores(X, row_order, start, row_count, v, tile)
        row_indices = row_order[start:]
        for t in range(row_count):
            tile.dz[t] = tile.z[t] * (row_weights[row_indices[t]] if len(row_weights) else 1.0)
            quadratic_form += tile.dz[t] * tile.z[t]
        accumulate(X, row_order, start, row_count, tile, 1.0, out)
    return quadratic_form


@inline
def _get_level_entry(
    X: Coded, category_index: int, i: Any, center: np.ndarray
) -> tuple[Any, float]:
    """Return the column index and centered value of the entry of row `i` for `category_index`."""
    j = X.codes[category_index, i]
    factor_index = X.factor_indices[category_index]
    x = 1.0 if factor_index < 0 else X.numbers[np.uintp(factor_index), i]
    return j, x - (center[j] if len(center) else 0.0)


@kernel
def add_border_sums(
    X: Coded,
    row_order: np.ndarray,
    row_weights: np.ndarray,
    center: np.ndarray,
    scaling: np.ndarray,
    tile: Tile,
    gram: np.ndarray,
    border_block: np.ndarray,
    diagonal: np.ndarray,
) -> None:
    """Add three blocks of `X' W X` to `gram`, `border_block` and `diagonal`.

    Args:
        X: The coded design matrix.
        row_order: The indices of the rows to sum.
        row_weights: The diagonal of `W`, or an empty array for unit weights.
        center: The center of each column, or an empty array if the levels are not centered.
        scaling: The centers and scales of the numeric columns, which are followed by the
            intercept's column and by padding.
        tile: Scratch arrays.
        gram: Receives the upper triangle of the numeric columns' Gram matrix.
        border_block: Receives the weighted products of the levels with the numeric columns. Its
            width is a multiple of `LANES`.
        diagonal: Receives each level's weighted sum of squares.
    """
    numeric_column_count = len(X.numeric_column_indices)
    sqrt_weights = tile.weight
    scaled_rows = tile.x
    for start in range(0, len(row_order), len(sqrt_weights)):
        row_indices = row_order[start : start + len(sqrt_weights)]
        for t in range(len(row_indices)):
            sqrt_weights[t] = np.sqrt(row_weights[row_indices[t]]) if len(row_weights) else 1.0
            scaled_rows[t, numeric_column_count] = sqrt_weights[t] * X.intercept_entry
        for k in range(numeric_column_count):
            column_center = scaling[_CENTER_ROW, k]
            column_scale = scaling[_SCALE_ROW, k]
            for t in range(len(row_indices)):
                scaled_rows[t, k] = (
                    (X.numbers[k, row_indices[t]] - column_center) * column_scale * sqrt_weights[t]
                )
        add_product(gram, scaled_rows.T, scaled_rows, len(gram), len(row_indices), 1.0, True)
        for category_index in range(len(X.codes)):
            for t in range(len(row_indices)):
                j, x = _get_level_entry(X, category_index, row_indices[t], center)
                x *= sqrt_weights[t]
                diagonal[j] += x * x
                for k in range(0, border_block.shape[1], LANES):
                    border_sums = load(border_block, (j, k)) + x * load(scaled_rows, (t, k))
                    store(border_block, (j, k), border_sums)


@kernel
def sum_level_pairs(
    X: Coded,
    row_order: np.ndarray,
    row_weights: np.ndarray,
    center: np.ndarray,
    first_category_index: int,
    second_category_index: int,
    hash_table: np.ndarray,
    pair_keys: np.ndarray,
    pair_sums: np.ndarray,
) -> int:
    """Find the co-occurring levels of `first_category_index` and `second_category_index`.

    Each pair's key is written to `pair_keys`, and its entry of `X' W X` to `pair_sums`, starting at
    index 1. A key contains the first column index in its upper 32 bits, and the second column index
    in its lower 32 bits. `hash_table` maps each key to its index in `pair_keys`, and must be zeroed
    and longer than `pair_keys`.

    Return the number of pairs, or -1 if `pair_keys` is too short.
    """
    pair_count = 0
    slot_count = np.uint64(len(hash_table))
    for i in row_order:
        j, first_value = _get_level_entry(X, first_category_index, i, center)
        k, second_value = _get_level_entry(X, second_category_index, i, center)
        key = np.uint64(j) << _HALF_KEY_BITS | np.uint64(k)
        # Fibonacci hashing, with linear probing towards lower slots.
        slot_index = (key * GOLDEN_RATIO_BITS >> _HALF_KEY_BITS) * slot_count >> _HALF_KEY_BITS
        while hash_table[slot_index] != 0 and pair_keys[hash_table[slot_index]] != key:
            slot_index = (slot_index if slot_index else slot_count) - np.uint64(1)
        if hash_table[slot_index] == 0:
            pair_count += 1
            if pair_count == len(pair_keys):
                return -1
            hash_table[slot_index] = pair_count
            pair_keys[pair_count] = key
            pair_sums[pair_count] = 0.0
        pair_sums[hash_table[slot_index]] += (
            first_value * second_value * (row_weights[i] if len(row_weights) else 1.0)
        )
    return pair_count


@inline
def _find_root(parent_indices: np.ndarray, node_index: Any) -> Any:
    """Return the root of `node_index` in the union-find forest `parent_indices`.

    The search applies path halving to `parent_indices`.
    """
    while parent_indices[node_index] != node_index:
        parent_indices[node_index] = parent_indices[parent_indices[node_index]]
        node_index = parent_indices[node_index]
    return node_index


@kernel
def select_spanning_forest(
    source_indices: np.ndarray,
    target_indices: np.ndarray,
    parent_indices: np.ndarray,
    is_selected: np.ndarray,
) -> None:
    """Set `is_selected` for each edge that creates no cycle (Kruskal's algorithm).

    `source_indices` and `target_indices` contain the node indices of the edges' endpoints. The
    union-find forest `parent_indices` must be initialized to `arange(node_count)`.
    """
    for edge_index in range(len(source_indices)):
        source_root_index = _find_root(parent_indices, np.intp(source_indices[edge_index]))
        target_root_index = _find_root(parent_indices, np.intp(target_indices[edge_index]))
        parent_indices[source_root_index] = target_root_index
        is_selected[edge_index] = source_root_index != target_root_index


@kernel
def find_column_predecessors(
    X: Csr, row_order: np.ndarray, predecessor_indices: np.ndarray
) -> bool:
    """Find the nearest preceding column that has a stored entry in the same row as each column.

    `predecessor_indices[j]` receives the maximum such column index below `j`, over the rows of `X`
    in `row_order`. Return False, with incomplete results, unless each row's column indices strictly
    increase.
    """
    for i in row_order:
        previous_column_index = np.intp(-1)
        for entry_index in get_entry_range(X, i):
            j = X.indices[entry_index]
            if np.intp(j) <= previous_column_index:
                return False
            predecessor_indices[j] = max(predecessor_indices[j], previous_column_index)
            previous_column_index = np.intp(j)
    return True


@kernel
def scatter_entries(
    X: Csr, group_indices: np.ndarray, codes: np.ndarray, entry_values: np.ndarray
) -> None:
    """Write each entry `X[i, j]` to `entry_values[group_indices[j], i]`.

    The column index `j` is written to `codes[group_indices[j], i]`.
    """
    for i in range(codes.shape[1]):
        for entry_index in get_entry_range(X, i):
            j = X.indices[entry_index]
            x = X.data[entry_index]
            codes[group_indices[j], i] = j
            entry_values[group_indices[j], i] = x
