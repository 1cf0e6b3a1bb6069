"""Scores and losses of dense rows with many outputs, by a register-blocked matrix product.

A matrix is packed into panels, which are one cache line wide and contiguous (Goto and van de Geijn,
2008). Each entry of a product is summed in one fixed order, whichever thread computes it. The
products have the dtype of the panels.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.cache_lines import (
    get_line_length,
    load_clipped_line,
    load_line,
    make_zero_line,
)
from fastgd.jit.memory import CACHE_LINE_BYTES, get_clamped_element, prefetch, store
from fastgd.kernels.passes.rows import Tile
from fastgd.kernels.passes.score_matrix import apply_loss
from fastgd.kernels.passes.tiles import Samples

GROUP_SIZE = 6  # The number of rows of a product whose sums are in registers together.


class PackedModel(NamedTuple):
    """Parameters with a column for each output, as panels."""

    panels: np.ndarray  # (panels, padded columns of X, line length)
    first_column_index: int  # The coefficients of all earlier columns of X are 0.


class ScoreBuffers(NamedTuple):
    """The scratch buffers of one thread."""

    scores: np.ndarray  # A multiple of `GROUP_SIZE` rows, padded to whole cache lines.
    tile: Tile


@kernel
def sum_panel_losses(
    samples: Samples,
    row_order: np.ndarray,
    loss: Any,
    center: np.ndarray,
    model: PackedModel,
    x: np.ndarray,
    buffers: ScoreBuffers,
) -> float:
    """Return the weighted loss sum of `row_order` at `model`. `x` is a buffer for centered rows."""
    loss_sum = 0.0
    for start in range(0, len(row_order), len(x)):
        row_indices = row_order[start : start + len(x)]
        copy_centered_rows(samples, row_order[start:], len(row_indices), center, x)
        write_panel_scores(x, len(row_indices), model, buffers.scores)
        loss_sum += apply_loss(loss, samples, row_indices, buffers.scores, buffers.tile, False)
    return loss_sum


@inline
def copy_centered_rows(
    samples: Samples, row_order: np.ndarray, row_count: int, center: np.ndarray, out: np.ndarray
) -> None:
    """Write the rows `row_order[:row_count]`, minus `center`, to `out`. Prefetch their targets.

    The intercept's column follows those of X. Any further columns of `out` are not written.
    """
    X = samples.X
    column_count = X.values.shape[1]
    line_length = CACHE_LINE_BYTES // X.values.itemsize
    for t in range(row_count):
        i = get_clamped_element(row_order, t)
        prefetch_index = get_clamped_element(row_order, t + X.prefetch_distance)
        prefetch(samples.y, (i, 0))
        for j in range(t % line_length * X.skew, column_count + line_length - 1, line_length):
            prefetch(X.values, (prefetch_index, j))
        for j in range(column_count):
            out[t, j] = X.values[i, j] - center[j]
        out[t, column_count] = -center[column_count]


@inline
def write_panel_scores(x: np.ndarray, row_count: int, model: PackedModel, out: np.ndarray) -> None:
    """Write the product of `x[:row_count]` and `model` to `out`, in whole groups of rows."""
    for panel_index in range(len(model.panels)):
        panel = model.panels[panel_index]
        output_index = panel_index * get_line_length(out)
        for t in range(0, row_count, GROUP_SIZE):
            sums = multiply_group(x, t, panel, model.first_column_index, len(panel))
            for row_offset in range(GROUP_SIZE):
                store(out, (t + row_offset, output_index), sums[row_offset])


@inline
def multiply_group(
    a: np.ndarray, first_row_index: int, panel: np.ndarray, start: int, stop: int
) -> tuple[Any, ...]:
    """Return `a[i, start:stop] @ panel[start:stop]` for a group of rows from `first_row_index`."""
    i = np.uint32(first_row_index)  # Unsigned, so that Numba emits no test for negative indices.
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = make_zero_line(panel)
    for k in range(np.uint64(start), np.uint64(stop)):
        line = load_line(panel, (k, 0))
        sum0 += a[i, k] * line
        sum1 += a[i + 1, k] * line
        sum2 += a[i + 2, k] * line
        sum3 += a[i + 3, k] * line
        sum4 += a[i + 4, k] * line
        sum5 += a[i + 5, k] * line
    return sum0, sum1, sum2, sum3, sum4, sum5


@inline
def pack_rows(matrix: np.ndarray, panels: np.ndarray, first_row_index: int) -> None:
    """Write the rows of `matrix` to `panels`, starting at the row `first_row_index`."""
    for panel_index in range(len(panels)):
        column_index = panel_index * get_line_length(panels)
        for t in range(len(matrix)):
            line = load_clipped_line(matrix, (t, column_index), panels)
            store(panels, (panel_index, first_row_index + t, 0), line)


write_panels = kernel(pack_rows)
