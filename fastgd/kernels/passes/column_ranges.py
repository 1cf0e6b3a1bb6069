"""The gradient of CSR rows in two stages, which threads can divide by rows and then by columns.

Every sum has the order of `loss_sums.accumulate_loss_and_gradient`, and therefore its result.
"""

from typing import Any

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.kernels.passes.loss_terms import fill_derivatives, sum_tile_losses
from fastgd.kernels.passes.rows import Csr, Tile
from fastgd.kernels.passes.score_matrix import copy_values
from fastgd.kernels.passes.tiles import Samples, fill_tile


@kernel
def write_row_derivatives(
    samples: Samples,
    row_order: np.ndarray,
    loss: Any,
    w: np.ndarray,
    tile: Tile,
    derivatives: np.ndarray,
    tile_losses: np.ndarray,
) -> None:
    """Write the weighted loss derivatives of `row_order` at `w`, and each tile's loss sum."""
    output_count = derivatives.shape[1]
    for start in range(0, len(row_order), len(tile.scores)):
        row_count = min(len(tile.scores), len(row_order) - start)
        score_count = fill_tile(samples, row_order, start, row_count, w, 1.0, loss, tile)
        tile_losses[start // len(tile.scores)] = sum_tile_losses(loss, tile, score_count)
        fill_derivatives(loss, tile, score_count)
        for t in range(row_count):
            copy_values(tile.dz[t * output_count : (t + 1) * output_count], derivatives[start + t])


@kernel
def add_column_range(
    X: Csr, row_order: np.ndarray, derivatives: np.ndarray, start: int, stop: int, out: np.ndarray
) -> None:
    """Add rows `start:stop` of `X[row_order].T @ derivatives` to those of `out`.

    The column indices of each row must be sorted. The intercept's index is `X.column_count`.
    """
    for t in range(len(row_order)):
        i = np.intp(row_order[t])
        entry_stop = np.intp(X.indptr[i + 1])
        entry_index = _find_first_entry(X, np.intp(X.indptr[i]), entry_stop, start)
        while entry_index < entry_stop and np.intp(X.indices[entry_index]) < stop:
            _add_entry(X.data[entry_index], derivatives[t], out[X.indices[entry_index]])
            entry_index += 1
        if stop > X.column_count:
            _add_entry(X.intercept_entry, derivatives[t], out[X.column_count])


@inline
def _find_first_entry(X: Csr, entry_start: Any, entry_stop: Any, min_column_index: int) -> int:
    """Return the first of `entry_start:entry_stop` whose column is `min_column_index` or later."""
    while entry_start < entry_stop:
        middle_index = (entry_start + entry_stop) >> 1
        if np.intp(X.indices[middle_index]) < min_column_index:
            entry_start = middle_index + 1
        else:
            entry_stop = middle_index
    return entry_start


@inline
def _add_entry(x: float, row_derivatives: np.ndarray, out: np.ndarray) -> None:
    for output_index in range(len(out)):
        out[output_index] += x * row_derivatives[output_index]
