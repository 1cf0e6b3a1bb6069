"""The row interface for passes over a row-major dense matrix with one output.

With one output, each value takes part in only two products, so a copy to the tile would cost as
much as the arithmetic. These methods read the matrix directly: from memory for the scores, then
from the L1 cache for the gradient. Both stages prefetch, so that the memory bus is never idle.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import inline
from fastgd.jit.memory import (
    PADDING_MULTIPLE,
    disable_loop_unrolling,
    get_clamped_element,
    load,
    load_clipped,
    prefetch,
    store,
)
from fastgd.jit.simd import LANES, broadcast_to_vector, sum_lanes
from fastgd.kernels.passes.rows import Tile

_GROUP_SIZE = 4  # The number of rows that are processed together.


class DirectDense(NamedTuple):
    """A C-ordered matrix of float64 values, which is centered each time that it is read."""

    values: np.ndarray
    center: np.ndarray  # As in `Dense`.
    prefetch_distance: int  # The prefetch distance, in rows.
    # The number of calls to `compute_scores` and `accumulate` per tile, which prefetch equal parts
    # of a tile. It is 0 if the rows are not consecutive, so that each group prefetches four rows.
    stage_count: int

    def compute_scores(
        self, row_order: np.ndarray, start: int, row_count: int, w: np.ndarray, tile: Tile
    ) -> None:
        """Write `X @ w` to `tile.scores`."""
        for t in range(0, row_count, _GROUP_SIZE):
            row_indices = _get_row_indices(row_order, start + t)
            prefetch_indices = _get_prefetch_indices(self, row_order, start, t)
            sum0 = sum1 = sum2 = sum3 = broadcast_to_vector(0.0)
            for j in range(0, len(w), LANES):
                _prefetch_rows(self, prefetch_indices, j)
                x0, x1, x2, x3 = _load_centered_rows(self, row_indices, j)
                coefficients = load(w, j)
                sum0 += x0 * coefficients
                sum1 += x1 * coefficients
                sum2 += x2 * coefficients
                sum3 += x3 * coefficients
            _store_row_sums(tile.scores, t, (sum0, sum1, sum2, sum3))

    def load_tile(self, row_order: np.ndarray, start: int, row_count: int, tile: Tile) -> None:
        """Do nothing, since the rows are never copied to the tile."""

    def accumulate(
        self,
        row_order: np.ndarray,
        start: int,
        row_count: int,
        tile: Tile,
        multiplier: float,
        out: np.ndarray,
    ) -> None:
        """Add `multiplier * X.T @ tile.derivatives` to `out`."""
        stage_offset = row_count if self.stage_count == 2 else 0
        for t in range(0, row_count, _GROUP_SIZE):
            row_indices = _get_row_indices(row_order, start + t)
            prefetch_indices = _get_prefetch_indices(self, row_order, start, stage_offset + t)
            dz0, dz1, dz2, dz3 = _get_derivatives(tile, t, row_count, multiplier)
            for j in range(0, len(out), LANES):
                _prefetch_rows(self, prefetch_indices, j)
                x0, x1, x2, x3 = _load_centered_rows(self, row_indices, j)
                store(out, j, load(out, j) + dz0 * x0 + dz1 * x1 + dz2 * x2 + dz3 * x3)

    def accumulate_squares(
        self,
        row_order: np.ndarray,
        start: int,
        row_count: int,
        tile: Tile,
        scale: np.ndarray,
        out: np.ndarray,
    ) -> None:
        """Add `((X * scale)**2).T @ tile.derivatives` to `out`."""
        for t in range(0, row_count, _GROUP_SIZE):
            row_indices = _get_row_indices(row_order, start + t)
            dz0, dz1, dz2, dz3 = _get_derivatives(tile, t, row_count, 1.0)
            for j in range(0, len(out), LANES):
                x0, x1, x2, x3 = _load_scaled_squares(self, row_indices, j, scale)
                store(out, j, load(out, j) + dz0 * x0 + dz1 * x1 + dz2 * x2 + dz3 * x3)

    def compute_row_norms(
        self,
        row_order: np.ndarray,
        start: int,
        row_count: int,
        tile: Tile,
        scale: np.ndarray,
        out: np.ndarray,
    ) -> None:
        """Write the squared norm of each row of `X * scale` to `out`. This overwrites `tile.z`."""
        for t in range(0, row_count, _GROUP_SIZE):
            row_indices = _get_row_indices(row_order, start + t)
            sum0 = sum1 = sum2 = sum3 = broadcast_to_vector(0.0)
            for j in range(0, len(scale), LANES):
                x0, x1, x2, x3 = _load_scaled_squares(self, row_indices, j, scale)
                sum0 += x0
                sum1 += x1
                sum2 += x2
                sum3 += x3
                disable_loop_unrolling()
            _store_row_sums(tile.z, t, (sum0, sum1, sum2, sum3))
        for t in range(row_count):
            out[t] = tile.z[t]


@inline
def _get_row_indices(row_order: np.ndarray, order_index: int) -> Any:
    """Return four elements from `row_order[order_index]`, repeating the last one at the end."""
    return (
        get_clamped_element(row_order, order_index),
        get_clamped_element(row_order, order_index + 1),
        get_clamped_element(row_order, order_index + 2),
        get_clamped_element(row_order, order_index + 3),
    )


@inline
def _get_derivatives(tile: Tile, t: int, row_count: int, multiplier: float) -> Any:
    """Return `multiplier * tile.dz[t : t + 4]`, with 0 from index `row_count` on."""
    return (
        multiplier * get_clamped_element(tile.dz, t),
        multiplier * get_clamped_element(tile.dz, t + 1) if t + 1 < row_count else 0.0,
        multiplier * get_clamped_element(tile.dz, t + 2) if t + 2 < row_count else 0.0,
        multiplier * get_clamped_element(tile.dz, t + 3) if t + 3 < row_count else 0.0,
    )


@inline
def _get_prefetch_indices(X: DirectDense, row_order: np.ndarray, start: int, t: int) -> Any:
    """Return the rows to prefetch after `t` rows of all stages of the tile at `start`."""
    tile_offset = t // 2 if X.stage_count == 2 else t
    return _get_row_indices(row_order, start + X.prefetch_distance + tile_offset)


@inline
def _prefetch_rows(X: DirectDense, row_indices: Any, j: int) -> None:
    """Prefetch the part of the rows `row_indices` that corresponds to the vector at column `j`.

    Consecutive rows are prefetched in address order, by indexing past the end of the first row.
    That is about 1.5 times as fast as alternating between the rows.
    """
    if X.stage_count == 2:
        _prefetch_two_vectors(X, row_indices[0], 2 * j)
    elif X.stage_count == 1:
        _prefetch_two_vectors(X, row_indices[0], _GROUP_SIZE * j)
        _prefetch_two_vectors(X, row_indices[0], _GROUP_SIZE * j + 2 * LANES)
    else:
        prefetch(X.values, (row_indices[0], j))
        prefetch(X.values, (row_indices[1], j))
        prefetch(X.values, (row_indices[2], j))
        prefetch(X.values, (row_indices[3], j))


@inline
def _prefetch_two_vectors(X: DirectDense, i: int, j: int) -> None:
    """Prefetch `2 * LANES` values from `X.values[i, j]`: one cache line, or two with AVX-512."""
    prefetch(X.values, (i, j))
    if 2 * LANES > PADDING_MULTIPLE:
        prefetch(X.values, (i, j + PADDING_MULTIPLE))


@inline
def _load_scaled_squares(X: DirectDense, row_indices: Any, j: int, scale: np.ndarray) -> Any:
    """Return the squares of `scale` times the vectors of `_load_centered_rows`."""
    x0, x1, x2, x3 = _load_centered_rows(X, row_indices, j)
    column_scale = load(scale, j)
    x0 *= column_scale
    x1 *= column_scale
    x2 *= column_scale
    x3 *= column_scale
    return x0 * x0, x1 * x1, x2 * x2, x3 * x3


@inline
def _load_centered_rows(X: DirectDense, row_indices: Any, j: int) -> Any:
    """Return the centered vector at column `j` of each of the four rows `row_indices`."""
    center = load(X.center, j)
    return (
        load_clipped(X.values, (row_indices[0], j)) - center,
        load_clipped(X.values, (row_indices[1], j)) - center,
        load_clipped(X.values, (row_indices[2], j)) - center,
        load_clipped(X.values, (row_indices[3], j)) - center,
    )


@inline
def _store_row_sums(out: np.ndarray, t: int, vectors: Any) -> None:
    """Write the sum of the lanes of each of the four `vectors` to `out[t : t + 4]`."""
    index = np.uint32(t)  # Unsigned, so that Numba emits no test for negative indices.
    out[index] = sum_lanes(vectors[0])
    out[index + 1] = sum_lanes(vectors[1])
    out[index + 2] = sum_lanes(vectors[2])
    out[index + 3] = sum_lanes(vectors[3])
