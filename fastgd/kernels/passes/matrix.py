"""The kernels of `DesignMatrix`: products, Gram matrices and column selection.

In docstrings, `X` denotes `X[row_order]`. Arrays with values for each row are flat, and are indexed
like `row_order`. `column_map[j]` is the output index of column `j`, or negative if `j` is excluded.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.functions import sqrt
from fastgd.jit.memory import get_clamped_element, load, load_clipped, prefetch, store
from fastgd.jit.simd import LANES, broadcast_to_vector, sum_lanes
from fastgd.kernels.passes.rows import (
    Coded,
    Csr,
    Dense,
    Tile,
    accumulate,
    compute_row_norms,
    compute_scores,
    copy_and_score_row,
    get_entry,
    get_entry_range,
    load_tile,
)

STACK_MULTIPLE = 2 * LANES  # The number of vectors in a stacked product is a multiple of this.
GRAM_PANEL_WIDTH = 3 * LANES  # The number of columns in a panel of a Gram matrix.
GRAM_PANEL_ROW_COUNT = 96  # A panel of this many rows fits in the L1 cache.
_UNROLL_COUNT = 4  # The number of rows of a product whose sums are in registers together.
_MIRROR_BLOCK_SIZE = 8  # The number of float64 values in a cache line.
_COLUMN_MAJOR_BLOCK_SIZE = 512  # The number of rows that are read together in F order.
_ROW_MAJOR_BLOCK_SIZE = 32  # The number of rows that are read together in C order.
_COLUMN_MAJOR_PREFETCH_DISTANCE = 4  # The distance is a number of columns.
_ROW_MAJOR_PREFETCH_DISTANCE = 64  # The distance is a number of columns.
# The rows of the `index_buffers` argument of `_gather_entries`.
_COLUMN_INDICES_ROW = 0
_ENTRY_INDICES_ROW = 1


@kernel
def write_scores(X: Any, row_order: np.ndarray, w: np.ndarray, tile: Tile, out: np.ndarray) -> None:
    """Compute `out[:] = X @ w`."""
    output_count = len(tile.z) // len(tile.scores)
    for start in range(0, len(row_order), len(tile.scores)):
        row_count = min(len(tile.scores), len(row_order) - start)
        compute_scores(X, row_order, start, row_count, w, tile)
        for score_index in range(row_count * output_count):
            out[np.uintp(start * output_count + score_index)] = tile.z[score_index]


@kernel
def add_transposed_product(
    X: Any, row_order: np.ndarray, v: np.ndarray, tile: Tile, out: np.ndarray
) -> None:
    """Compute `out += X.T @ v`."""
    output_count = len(tile.z) // len(tile.scores)
    for start in range(0, len(row_order), len(tile.scores)):
        row_count = min(len(tile.scores), len(row_order) - start)
        load_tile(X, row_order, start, row_count, tile)
        for score_index in range(row_count * output_count):
            tile.dz[score_index] = v[np.uintp(start * output_count + score_index)]
        accumulate(X, row_order, start, row_count, tile, 1.0, out)


@kernel
def write_norms(
    X: Any, row_order: np.ndarray, scale: np.ndarray, tile: Tile, out: np.ndarray
) -> None:
    """Write the squared norm of each row of `X * scale` to `out`."""
    for start in range(0, len(row_order), len(tile.scores)):
        row_count = min(len(tile.scores), len(row_order) - start)
        load_tile(X, row_order, start, row_count, tile)
        compute_row_norms(X, row_order, start, row_count, tile, scale, out[start:])


@kernel
def copy_rows(
    X: Dense, row_order: np.ndarray, row_factors: np.ndarray, scale: np.ndarray, out: np.ndarray
) -> None:
    """Compute `out[:] = row_factors[:, None] * scale * (X - X.center)`."""
    for t in range(len(row_order)):
        copy_and_score_row(X, row_order, t, out, t, None)
        for j in range(0, len(scale), LANES):
            store(out, (t, j), row_factors[t] * load(scale, j) * load(out, (t, j)))


@kernel
def copy_columns(
    X: np.ndarray,
    row_order: np.ndarray,
    row_factors: np.ndarray,
    column_indices: np.ndarray,
    center: np.ndarray,
    scale: np.ndarray,
    out: np.ndarray,
) -> None:
    """Compute `out[:] = row_factors[:, None] * scale * (X[:, column_indices] - center)`.

    `column_indices` is increasing, and may end with the intercept's index, whose column is 0.
    """
    stored_count = len(column_indices) - (column_indices[-1] == X.shape[1])
    first_index = column_indices[0]
    is_consecutive = column_indices[-1] - first_index == len(column_indices) - 1
    for t in range(len(row_order)):
        source = X[row_order[t]]
        if is_consecutive:  # This loop is vectorized.
            for k in range(stored_count):
                out[t, k] = (
                    row_factors[t] * scale[k] * (source[first_index + np.uintp(k)] - center[k])
                )
        else:
            for k in range(stored_count):
                out[t, k] = row_factors[t] * scale[k] * (source[column_indices[k]] - center[k])
        for k in range(stored_count, len(column_indices)):
            out[t, k] = -row_factors[t] * scale[k] * center[k]


@kernel
def add_sparse_gram(
    X: Csr,
    row_order: np.ndarray,
    row_weights: np.ndarray,
    column_map: np.ndarray,
    center: np.ndarray,
    scale: np.ndarray,
    row_values: np.ndarray,
    index_buffers: np.ndarray,
    half_gram: np.ndarray,
) -> None:
    """Add the weighted Gram matrix of the mapped columns to `half_gram + half_gram.T`.

    `column_map` selects the columns, whose stored entries become `(x - center) * scale`.
    `row_values` and `index_buffers` are the scratch arrays of `_gather_entries`.
    """
    column_indices = index_buffers[_COLUMN_INDICES_ROW]
    for order_index in range(len(row_order)):
        entry_count = _gather_entries(
            X, row_order[order_index], column_map, center, scale, row_values, index_buffers
        )
        for j in range(entry_count):
            gram_row = half_gram[np.uintp(column_indices[j])]
            weighted_value = row_weights[order_index] * row_values[j]
            gram_row[np.uintp(column_indices[j])] += 0.5 * weighted_value * row_values[j]
            for k in range(np.uintp(j + 1), np.uintp(entry_count)):
                gram_row[np.uintp(column_indices[k])] += weighted_value * row_values[k]


@kernel
def add_sparse_grams(
    X: Any,
    row_order: np.ndarray,
    gram_weights: np.ndarray,
    column_map: np.ndarray,
    center: np.ndarray,
    scale: np.ndarray,
    row_values: np.ndarray,
    index_buffers: np.ndarray,
    half_grams: np.ndarray,
) -> None:
    """Run `add_sparse_gram` for each index of the last axis of `gram_weights` and `half_grams`."""
    column_indices = index_buffers[_COLUMN_INDICES_ROW]
    for order_index in range(len(row_order)):
        entry_count = _gather_entries(
            X, row_order[order_index], column_map, center, scale, row_values, index_buffers
        )
        row_weights = gram_weights[order_index]
        for j in range(entry_count):
            for k in range(j, entry_count):
                product = row_values[j] * row_values[k] * (0.5 if j == k else 1.0)
                gram_entries = half_grams[column_indices[j], column_indices[k]]
                for gram_index in range(len(row_weights)):
                    gram_entries[gram_index] += product * row_weights[gram_index]


@inline
def _gather_entries(
    X: Any,
    i: int,
    column_map: np.ndarray,
    center: np.ndarray,
    scale: np.ndarray,
    row_values: np.ndarray,
    index_buffers: np.ndarray,
) -> int:
    """Gather the mapped entries of row `i`, then the intercept's entry. Return the entry count.

    The centered and scaled values are written to `row_values`, and the mapped column indices to
    `index_buffers[_COLUMN_INDICES_ROW]`. `index_buffers[_ENTRY_INDICES_ROW]` must be zeroed. It
    temporarily stores 1 plus each column's index in `row_values`, so that duplicates are summed.
    """
    column_indices = index_buffers[_COLUMN_INDICES_ROW]
    entry_indices = index_buffers[_ENTRY_INDICES_ROW]
    entry_count = 0
    for entry_index in get_entry_range(X, i):
        j, x = get_entry(X, i, entry_index)
        if column_map[j] >= 0:
            mapped_index = np.uintp(column_map[j])
            if entry_indices[mapped_index]:
                row_values[entry_indices[mapped_index] - 1] += x * scale[j]
            else:
                scaled_value = (x - center[j]) * scale[j]
                column_indices[np.uintp(entry_count)] = mapped_index
                row_values[np.uintp(entry_count)] = scaled_value
                entry_count += 1
                entry_indices[mapped_index] = entry_count
    for k in range(entry_count):
        entry_indices[np.uintp(column_indices[k])] = 0
    column_indices[entry_count] = len(row_values) - 1
    row_values[entry_count] = X.intercept_entry
    return entry_count + 1


class Residuals(NamedTuple):
    """Defines the column `X @ w + offset - y`. `y` and `offset` are those of `Samples`."""

    w: np.ndarray
    y: np.ndarray  # Empty if there is no such column.
    offset: np.ndarray


@kernel
def write_dense_gram(
    X: Dense,
    row_order: np.ndarray,
    row_weights: np.ndarray,
    scale: np.ndarray,
    column_indices: np.ndarray,
    residuals: Residuals,
    row_buffer: np.ndarray,
    upper_triangle: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the weighted Gram matrix of `X * scale` to `out`, without a copy of all of `X`.

    `column_indices` is sorted ascending, or empty to select all columns. Any `residuals` are the
    last column, and empty `row_weights` are 1. `row_buffer` and `upper_triangle` are zeroed scratch
    arrays, whose widths are multiples of `GRAM_PANEL_WIDTH`.
    """
    for start in range(0, len(row_order), len(row_buffer)):
        row_count = min(len(row_buffer), len(row_order) - start)
        for t in range(row_count):
            i = get_clamped_element(row_order, start + t)
            prefetch_index = get_clamped_element(row_order, start + t + X.prefetch_distance)
            prefetch(X.values, (prefetch_index, len(scale) - 1))
            sqrt_weight = sqrt(row_weights[np.uintp(start + t)]) if len(row_weights) else 1.0
            score_terms = broadcast_to_vector(0.0)
            for j in range(0, X.values.shape[1] + 1, LANES):
                prefetch(X.values, (prefetch_index, j + t % LANES * X.skew))
                x = load_clipped(X.values, (i, j)) - load(X.center, j)
                score_terms += x * load(residuals.w, j)
                store(row_buffer, (t, j), sqrt_weight * load(scale, j) * x)
            if len(residuals.y):
                z = sum_lanes(score_terms) + (
                    residuals.offset[i, 0] if len(residuals.offset) else 0.0
                )
                row_buffer[t, np.uintp(len(out) - 1)] = sqrt_weight * (z - residuals.y[i, 0])
            # The indices increase, so no value is overwritten before it is read.
            for k in range(len(column_indices)):
                row_buffer[t, k] = row_buffer[t, np.uintp(column_indices[k])]
        _add_upper_triangle(row_buffer[:row_count], len(out), upper_triangle)
    _mirror_upper_triangle(upper_triangle, out)


@kernel
def add_pair_grams(
    Z: np.ndarray,
    class_factors: np.ndarray,
    should_subsample: bool,
    row_buffer: np.ndarray,
    upper_triangles: np.ndarray,
) -> None:
    """Add the weighted Gram matrix of `Z` for each pair of classes to `upper_triangles`.

    In the pair `(a, b)`, row `i` has the weight `class_factors[a, i] * class_factors[b, i]`. If
    `should_subsample`, rows below the pair's mean weight are sampled systematically: a row is
    included, with the mean weight, whenever the sum of the skipped weights reaches the mean.
    `row_buffer` is a scratch array for the weighted rows.
    """
    for a in range(len(class_factors)):
        for b in range(a):
            row_count = 0
            upper_triangle = upper_triangles[a * (a - 1) // 2 + b]
            min_weight = skipped_weight = 0.0
            for i in range(len(Z) * should_subsample):
                min_weight += class_factors[a, i] * class_factors[b, i] / len(Z)
            for i in range(len(Z)):
                pair_weight = class_factors[a, i] * class_factors[b, i]
                if pair_weight < min_weight:
                    skipped_weight += pair_weight
                    pair_weight = min_weight if skipped_weight >= min_weight else 0.0
                    skipped_weight -= pair_weight
                if pair_weight > 0:
                    for j in range(0, row_buffer.shape[1], LANES):
                        store(
                            row_buffer, (row_count, j), sqrt(pair_weight) * load_clipped(Z, (i, j))
                        )
                    row_count += 1
                if row_count == len(row_buffer) or i + 1 == len(Z):
                    _add_upper_triangle(row_buffer[:row_count], Z.shape[1], upper_triangle)
                    row_count = 0


@kernel
def add_softmax_gram(pair_grams: np.ndarray, out: np.ndarray) -> None:
    """Add `gram * (e_a - e_b)(e_a - e_b)'` to `out` for each Gram matrix in `pair_grams`.

    The last axis of `pair_grams` indexes the class pairs `(a, b)`. This form avoids the
    cancellation in `p - p^2`. `out` has the shape (columns, classes, columns, classes).
    """
    for i in range(len(out)):
        for a in range(out.shape[1]):
            for j in range(len(out)):
                for b in range(a):
                    product = pair_grams[i, j, a * (a - 1) // 2 + b]
                    out[i, a, j, a] += product
                    out[i, b, j, b] += product
                    out[i, a, j, b] -= product
                    out[i, b, j, a] -= product


@inline
def _add_upper_triangle(Z: np.ndarray, column_count: int, out: np.ndarray) -> None:
    """Add the upper triangle of `Z.T @ Z` to `out`, for the first `column_count` columns.

    The inner loop uses all 16 AVX2 registers: 12 accumulators, 3 panel vectors and 1 multiplier.
    """
    # The partial panel is the first, because that has the fewest rows in the triangle.
    padded_count = column_count + -column_count % LANES
    first_width = (padded_count - 1) % GRAM_PANEL_WIDTH + 1
    for panel_stop in range(first_width, padded_count + 1, GRAM_PANEL_WIDTH):
        k = max(panel_stop - GRAM_PANEL_WIDTH, 0)
        for j in range(0, min(panel_stop, column_count), _UNROLL_COUNT):
            sums0 = _load_panel(out, j, k)
            sums1 = _load_panel(out, j + 1, k)
            sums2 = _load_panel(out, j + 2, k)
            sums3 = _load_panel(out, j + 3, k)
            j0 = np.uintp(j)
            j1 = np.uintp(j + 1)
            j2 = np.uintp(j + 2)
            j3 = np.uintp(j + 3)
            for t in range(len(Z)):
                panel = _load_panel(Z, t, k)
                sums0 = _add_scaled_panel(sums0, Z[t, j0], panel)
                sums1 = _add_scaled_panel(sums1, Z[t, j1], panel)
                sums2 = _add_scaled_panel(sums2, Z[t, j2], panel)
                sums3 = _add_scaled_panel(sums3, Z[t, j3], panel)
            for row_index, sums in enumerate((sums0, sums1, sums2, sums3), j):
                for vector_index, vector in enumerate(sums):
                    if k + vector_index * LANES < panel_stop:
                        store(out, (row_index, k + vector_index * LANES), vector)


@inline
def _load_panel(matrix: np.ndarray, i: int, j: int) -> Any:
    """Return `matrix[i, j : j + GRAM_PANEL_WIDTH]` as three vectors."""
    return load(matrix, (i, j)), load(matrix, (i, j + LANES)), load(matrix, (i, j + 2 * LANES))


@inline
def _add_scaled_panel(sums: Any, x: float, panel: Any) -> Any:
    """Return `sums + x * panel`, for tuples of three vectors."""
    return sums[0] + x * panel[0], sums[1] + x * panel[1], sums[2] + x * panel[2]


@inline
def _mirror_upper_triangle(upper_triangle: np.ndarray, out: np.ndarray) -> None:
    """Fill the symmetric matrix `out` from `upper_triangle`."""
    for start in range(0, len(out), _MIRROR_BLOCK_SIZE):
        for j in range(start, len(out)):
            for i in range(start, min(start + _MIRROR_BLOCK_SIZE, j + 1)):
                out[i, j] = out[j, i] = upper_triangle[i, j]


mirror_upper_triangle = kernel(_mirror_upper_triangle)


@kernel
def add_dense_stacked_product(
    X: np.ndarray, row_order: np.ndarray, V: np.ndarray, out: np.ndarray
) -> None:
    """Compute `out += X.T @ V`. Up to three padding rows of `out` receive undefined values."""
    if is_column_major(X):
        block_size = _COLUMN_MAJOR_BLOCK_SIZE
        prefetch_distance = _COLUMN_MAJOR_PREFETCH_DISTANCE
    else:
        block_size = _ROW_MAJOR_BLOCK_SIZE
        prefetch_distance = _ROW_MAJOR_PREFETCH_DISTANCE
    last_column_index = X.shape[1] - 1
    for start in range(0, len(row_order), block_size):
        for j in range(0, last_column_index + 1, _UNROLL_COUNT):
            j0 = np.uintp(j)
            j1 = np.uintp(min(j + 1, last_column_index))
            j2 = np.uintp(min(j + 2, last_column_index))
            j3 = np.uintp(min(j + 3, last_column_index))
            for k in range(0, V.shape[1], STACK_MULTIPLE):
                sums0 = _load_four_rows(out, j, k)
                sums1 = _load_four_rows(out, j, k + LANES)
                for t in range(start, min(start + block_size, len(row_order))):
                    i = row_order[np.uintp(t)]
                    prefetch(X, (i, j + prefetch_distance + (t & (_UNROLL_COUNT - 1))))
                    x = X[i, j0], X[i, j1], X[i, j2], X[i, j3]
                    sums0 = _add_outer_product(sums0, x, load(V, (t, k)))
                    sums1 = _add_outer_product(sums1, x, load(V, (t, k + LANES)))
                _store_four_rows(out, j, k, sums0)
                _store_four_rows(out, j, k + LANES, sums1)


@inline
def _load_four_rows(out: np.ndarray, j: int, k: int) -> Any:
    """Return `out[j : j + 4, k : k + LANES]` as four vectors."""
    return load(out, (j, k)), load(out, (j + 1, k)), load(out, (j + 2, k)), load(out, (j + 3, k))


@inline
def _add_outer_product(sums: Any, x: Any, v: Any) -> Any:
    """Return the four vectors `sums`, plus the products of the four scalars `x` with `v`."""
    return sums[0] + x[0] * v, sums[1] + x[1] * v, sums[2] + x[2] * v, sums[3] + x[3] * v


@inline
def _store_four_rows(out: np.ndarray, j: int, k: int, sums: Any) -> None:
    """Write the four vectors `sums` to `out[j : j + 4, k : k + LANES]`."""
    for row_index, vector in enumerate(sums, j):
        store(out, (row_index, k), vector)


@kernel
def add_sparse_stacked_product(
    X: Any, row_order: np.ndarray, V: np.ndarray, out: np.ndarray
) -> None:
    """Compute `out += X.T @ V`."""
    for t in range(len(row_order)):
        for k in range(0, V.shape[1], STACK_MULTIPLE):
            v0 = load(V, (t, k))
            v1 = load(V, (t, k + LANES))
            for entry_index in get_entry_range(X, row_order[t]):
                j, x = get_entry(X, row_order[t], entry_index)
                store(out, (j, k), load(out, (j, k)) + x * v0)
                store(out, (j, k + LANES), load(out, (j, k + LANES)) + x * v1)


@kernel
def take_dense_columns(
    X: np.ndarray, row_order: np.ndarray, column_indices: np.ndarray, out: np.ndarray
) -> None:
    """Compute `out[:] = X[:, column_indices]`."""
    block_width = LANES if is_column_major(X) else len(column_indices)
    for row_start in range(0, len(row_order), _COLUMN_MAJOR_BLOCK_SIZE):
        for column_start in range(0, len(column_indices), block_width):
            block_column_indices = column_indices[column_start : column_start + block_width]
            for t in range(row_start, min(row_start + _COLUMN_MAJOR_BLOCK_SIZE, len(row_order))):
                source = X[row_order[t]]
                destination = out[t, column_start:]
                for k in range(len(block_column_indices)):
                    destination[k] = source[block_column_indices[k]]


@kernel
def count_sparse_entries(
    X: Any, row_order: np.ndarray, column_map: np.ndarray, out: np.ndarray
) -> None:
    """Write to `out` each row's number of entries in columns `j` with `column_map[j] >= 0`."""
    for t in range(len(row_order)):
        entry_count = 0
        for entry_index in get_entry_range(X, row_order[t]):
            entry_count += column_map[get_entry(X, row_order[t], entry_index)[0]] >= 0
        out[t] = entry_count


@kernel
def take_sparse_columns(X: Any, row_order: np.ndarray, column_map: np.ndarray, out: Csr) -> None:
    """Copy the entries in the mapped columns to `out`, whose `indptr` is already filled.

    To avoid a branch, an excluded entry is also written, and then overwritten by the next entry.
    """
    for t in range(len(row_order)):
        write_index = np.uintp(out.indptr[t])
        for entry_index in get_entry_range(X, row_order[t]):
            if write_index == out.indptr[t + 1]:
                break
            j, x = get_entry(X, row_order[t], entry_index)
            mapped_index = column_map[j]
            out.data[write_index] = x
            out.indices[write_index] = mapped_index
            write_index += np.uintp(column_map[j] >= 0)


@inline
def is_column_major(X: np.ndarray) -> bool:
    """Return whether the row stride of `X` is less than its column stride."""
    return abs(X.strides[0]) < abs(X.strides[1])


@kernel
def copy_codes(
    X: Coded,
    row_order: np.ndarray,
    row_factors: np.ndarray,
    column_map: np.ndarray,
    center: np.ndarray,
    scale: np.ndarray,
    level_indices: np.ndarray,
    entry_values: np.ndarray,
) -> None:
    """Write the column index and the value of the entry of each categorical variable in each row.

    For an entry `x` in column `j`, `level_indices` receives `column_map[j]`, and `entry_values`
    receives `row_factors * scale[j] * (x - center[j])`.
    """
    for category_index in range(len(X.codes)):
        factor_index = X.factor_indices[category_index]
        for t in range(len(row_order)):
            j = X.codes[category_index, row_order[t]]
            x = 1.0 if factor_index < 0 else X.numbers[factor_index, row_order[t]]
            mapped_index = column_map[j]
            scaled_value = row_factors[t] * scale[j] * (x - center[j])
            level_indices[category_index, t] = mapped_index
            entry_values[category_index, t] = scaled_value


@kernel
def add_pair_sums(
    level_indices: np.ndarray, entry_values: np.ndarray, row_count: int, out: np.ndarray
) -> None:
    """Add the pairwise products of `entry_values` to the upper triangle of `out`.

    `copy_codes` fills `level_indices` and `entry_values`, for `row_count` rows.
    """
    for a in range(len(level_indices)):
        for b in range(a, len(level_indices)):
            for t in range(row_count):
                out[level_indices[a, t], level_indices[b, t]] += (
                    entry_values[a, t] * entry_values[b, t]
                )


@kernel
def add_level_sums(
    level_indices: np.ndarray,
    entry_values: np.ndarray,
    start: int,
    padded_rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add `entry_values[c, start + t] * padded_rows[t]` to `out[level_indices[c, start + t]]`.

    `c` ranges over the categorical variables, and `t` over the rows of `padded_rows`.
    """
    for category_index in range(len(level_indices)):
        for t in range(len(padded_rows)):
            level_index = level_indices[category_index, np.uintp(start + t)]
            x = entry_values[category_index, np.uintp(start + t)]
            for j in range(0, padded_rows.shape[1], LANES):
                store(
                    out,
                    (level_index, j),
                    load(out, (level_index, j)) + x * load(padded_rows, (t, j)),
                )
