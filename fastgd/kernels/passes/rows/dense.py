"""The row interface for dense matrices."""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from fastgd.jit import inline
from fastgd.jit.dispatch import INLINE_OPTIONS
from fastgd.jit.memory import (
    get_clamped_element,
    load,
    load_clipped,
    prefetch,
    store,
    transpose_square,
)
from fastgd.jit.simd import LANES, broadcast_to_vector, sum_lanes
from fastgd.kernels.passes.product import add_product
from fastgd.kernels.passes.rows.interface import Tile, accumulate

_UNROLL_COUNT = 4  # The number of rows in each iteration of the unrolled loops.


class Dense(NamedTuple):
    """A matrix of any real dtype and layout, whose centered rows are copied to `tile.x`."""

    values: np.ndarray
    center: np.ndarray  # Padded column centers. A -1 after the last yields the intercept's ones.
    prefetch_distance: int  # The prefetch distance, in rows.
    skew: int  # 1 in F order, so that consecutive rows prefetch different columns; otherwise 0.

    def compute_scores(
        self, row_order: np.ndarray, start: int, row_count: int, w: np.ndarray, tile: Tile
    ) -> None:
        """Copy the centered rows to `tile.x`, and write `X @ w` to `tile.scores`."""
        copied_count = _copy_column_major_rows(
            self.values, self, row_order, start, row_count, w, tile
        )
        for t in range(copied_count, row_count, _UNROLL_COUNT):
            if w.ndim == 1:
                _copy_four_rows(self, row_order, start + t, tile.x, t, w, tile.scores)
            else:
                _copy_four_rows(self, row_order, start + t, tile.x, t, None, tile.z)
        if w.ndim > 1:
            for index in range(row_count * w.shape[1]):
                tile.z[index] = 0.0
            add_product(tile.scores, tile.x, w, row_count, len(w), 1.0, False)

    def load_tile(self, row_order: np.ndarray, start: int, row_count: int, tile: Tile) -> None:
        """Copy the centered rows to `tile.x`. This may overwrite `tile.scores`."""
        copied_count = _copy_column_major_rows(
            self.values, self, row_order, start, row_count, self.center, tile
        )
        for t in range(copied_count, row_count, _UNROLL_COUNT):
            _copy_four_rows(self, row_order, start + t, tile.x, t, None, tile.z)

    def accumulate(
        self,
        row_order: np.ndarray,
        start: int,
        row_count: int,
        tile: Tile,
        multiplier: float,
        out: np.ndarray,
    ) -> None:
        """Add `multiplier * tile.x.T @ tile.derivatives` to `out`."""
        if out.ndim == 1:
            x = tile.x
            for t in range(0, row_count, _UNROLL_COUNT):
                dz0 = multiplier * get_clamped_element(tile.derivatives, t)
                dz1 = (
                    multiplier * get_clamped_element(tile.derivatives, t + 1)
                    if t + 1 < row_count
                    else 0.0
                )
                dz2 = (
                    multiplier * get_clamped_element(tile.derivatives, t + 2)
                    if t + 2 < row_count
                    else 0.0
                )
                dz3 = (
                    multiplier * get_clamped_element(tile.derivatives, t + 3)
                    if t + 3 < row_count
                    else 0.0
                )
                for j in range(0, len(out), LANES):
                    sums = dz0 * load(x, (t, j)) + dz1 * load(x, (t + 1, j))
                    sums += dz2 * load(x, (t + 2, j)) + dz3 * load(x, (t + 3, j))
                    store(out, j, load(out, j) + sums)
        else:
            add_product(out, tile.x.T, tile.derivatives, len(out), row_count, multiplier, False)

    def accumulate_squares(
        self,
        row_order: np.ndarray,
        start: int,
        row_count: int,
        tile: Tile,
        scale: np.ndarray,
        out: np.ndarray,
    ) -> None:
        """Replace `tile.x` by `(tile.x * scale)**2`, and add `tile.x.T @ tile.dz` to `out`."""
        for t in range(row_count):
            for j in range(0, len(scale), LANES):
                x = load(tile.x, (t, j)) * load(scale, j)
                store(tile.x, (t, j), x * x)
        accumulate(self, row_order, start, row_count, tile, 1.0, out)

    def compute_row_norms(
        self,
        row_order: np.ndarray,
        start: int,
        row_count: int,
        tile: Tile,
        scale: np.ndarray,
        out: np.ndarray,
    ) -> None:
        """Write the squared norm of each row of `tile.x * scale` to `out`."""
        for t in range(row_count):
            sums = broadcast_to_vector(0.0)
            for j in range(0, len(scale), LANES):
                x = load(tile.x, (t, j)) * load(scale, j)
                sums += x * x
            out[t] = sum_lanes(sums)


@inline
def copy_and_score_row(
    X: Dense, row_order: np.ndarray, order_index: int, out: np.ndarray, t: int, w: np.ndarray | None
) -> float:
    """Write the centered row `row_order[order_index]` to `out[t]`.

    Return the dot product of that row with `w`, or 0 if `w` is None.
    """
    i = get_clamped_element(row_order, order_index)
    prefetch_index = get_clamped_element(row_order, order_index + X.prefetch_distance)
    prefetch(X.values, (prefetch_index, len(X.center) - 1))
    sums = broadcast_to_vector(0.0)
    for j in range(0, len(X.center), LANES):
        prefetch(X.values, (prefetch_index, j + order_index % LANES * X.skew))
        x = load_clipped(X.values, (i, j)) - load(X.center, j)
        store(out, (t, j), x)
        if w is not None:
            sums += x * load(w, j)
    return sum_lanes(sums)


@inline
def _copy_four_rows(
    X: Dense,
    row_order: np.ndarray,
    order_index: int,
    out: np.ndarray,
    t: int,
    w: np.ndarray | None,
    scores: np.ndarray,
) -> None:
    """Write the centered rows `row_order[order_index : order_index + 4]` to `out[t : t + 4]`.

    Unless `w` is None, the rows' dot products with `w` are written to `scores[t : t + 4]`. This
    takes less than half the time of copying each row separately.
    """
    values = X.values
    prefetch_order_index = order_index + X.prefetch_distance
    skew = X.skew
    i0 = get_clamped_element(row_order, order_index)
    i1 = get_clamped_element(row_order, order_index + 1)
    i2 = get_clamped_element(row_order, order_index + 2)
    i3 = get_clamped_element(row_order, order_index + 3)
    prefetch_index0 = get_clamped_element(row_order, prefetch_order_index)
    prefetch_index1 = get_clamped_element(row_order, prefetch_order_index + 1)
    prefetch_index2 = get_clamped_element(row_order, prefetch_order_index + 2)
    prefetch_index3 = get_clamped_element(row_order, prefetch_order_index + 3)
    for prefetch_index in (prefetch_index0, prefetch_index1, prefetch_index2, prefetch_index3):
        prefetch(values, (prefetch_index, len(X.center) - 1))
    sum0 = sum1 = sum2 = sum3 = broadcast_to_vector(0.0)
    for j in range(0, len(X.center), LANES):
        center = load(X.center, j)
        prefetch_column = j + t % LANES * skew
        prefetch(values, (prefetch_index0, prefetch_column))
        prefetch(values, (prefetch_index1, prefetch_column + skew))
        prefetch(values, (prefetch_index2, prefetch_column + 2 * skew))
        prefetch(values, (prefetch_index3, prefetch_column + 3 * skew))
        x0 = load_clipped(values, (i0, j)) - center
        x1 = load_clipped(values, (i1, j)) - center
        x2 = load_clipped(values, (i2, j)) - center
        x3 = load_clipped(values, (i3, j)) - center
        store(out, (t, j), x0)
        store(out, (t + 1, j), x1)
        store(out, (t + 2, j), x2)
        store(out, (t + 3, j), x3)
        if w is not None:
            coefficients = load(w, j)
            sum0 += x0 * coefficients
            sum1 += x1 * coefficients
            sum2 += x2 * coefficients
            sum3 += x3 * coefficients
    if w is not None:
        index = np.uint32(t)  # Unsigned, so that Numba emits no test for negative indices.
        scores[index] = sum_lanes(sum0)
        scores[index + 1] = sum_lanes(sum1)
        scores[index + 2] = sum_lanes(sum2)
        scores[index + 3] = sum_lanes(sum3)


def _copy_column_major_rows(
    values: np.ndarray,
    X: Dense,
    row_order: np.ndarray,
    start: int,
    row_count: int,
    w: np.ndarray,
    tile: Tile,
) -> int:
    """Copy and score consecutive rows of an F-ordered matrix, by loading vectors from its columns.

    Return the number of rows that were copied: a multiple of `LANES`, or 0 if the rows are not
    consecutive. `values` is `X.values`, whose layout selects the implementation.
    """
    i = np.intp(get_clamped_element(row_order, start))
    copied_count = X.skew * (row_count - row_count % LANES)
    transposed_values = values.T
    for t in range(copied_count):
        if row_order[start + t] != i + t:
            return 0
    for t in range(0, copied_count, LANES):
        store(tile.z, t, broadcast_to_vector(0.0))
    for j in range(0, len(X.center), LANES):
        for t in range(0, copied_count, LANES):
            sums = load(tile.z, t)
            for column_index in range(j, j + LANES):
                x = broadcast_to_vector(-get_clamped_element(X.center, column_index))
                if column_index < len(transposed_values):
                    prefetch(transposed_values, (column_index, i + t + 2 * copied_count))
                    x += load_clipped(transposed_values, (column_index, i + t))
                store(tile.x, (t + column_index - j, j), x)
                if w.ndim == 1:
                    sums += x * get_clamped_element(w, column_index)
            transpose_square(tile.x, (t, j))
            store(tile.z, t, sums)
    return copied_count


@overload(_copy_column_major_rows, jit_options=INLINE_OPTIONS, strict=False)
def _select_column_copy(
    values: Any, X: Any, row_order: Any, start: Any, row_count: Any, w: Any, tile: Any
) -> Any:
    """Compile `_copy_column_major_rows` to a no-op for C-ordered `values`."""
    if values.layout == "C":
        return lambda values, X, row_order, start, row_count, w, tile: 0
    return _copy_column_major_rows
