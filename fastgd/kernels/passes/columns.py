"""Passes over a column-major float64 copy of the design matrix, which skip zero coefficients."""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.indirect import call_indirectly, get_function_pointer
from fastgd.jit.memory import load, store
from fastgd.jit.simd import LANES, broadcast_to_vector, find_max_lane, maximum, sum_lanes
from fastgd.kernels.passes.loss_terms import apply_weight
from fastgd.kernels.passes.matrix import is_column_major
from fastgd.losses import Loss, derivative, value

_TILE_ROW_COUNT = 512  # The rows whose scores are computed before their gradient.
_UNROLL_COUNT = 4  # The number of columns that one loop over a tile reads.
# The number of rows that are copied together, for each memory layout of the source.
_ROW_MAJOR_COPY_ROW_COUNT = 32
_COLUMN_MAJOR_COPY_ROW_COUNT = 4096


class Columns(NamedTuple):
    """The rows and the loss. Rows of weight 0 pad the row count to a multiple of `LANES`."""

    XT: np.ndarray  # A row for each centered column, and then one for the intercept.
    y: np.ndarray
    weights: np.ndarray  # They sum to 1.
    offsets: np.ndarray
    reference_scores: np.ndarray  # The scores at which the current Hessian was computed.
    scores: np.ndarray  # A buffer for the scores, and then for the weighted derivatives.
    loss_address: int  # The address and the settings are those of `get_loss_pointer`.
    loss_settings: np.ndarray


def get_loss_pointer(loss: Loss) -> tuple[int, np.ndarray]:
    """Return `Columns.loss_address` and `Columns.loss_settings` for `loss`."""
    return get_function_pointer(_differentiate_scores, loss.pack(), (np.empty(0),) * 3)


def _differentiate_scores(
    reference: Any, scores: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> float:
    """Return the weighted loss sum, and overwrite `scores` with the weighted derivatives."""
    loss_sum = 0.0
    for i in range(len(scores)):
        loss_sum += apply_weight(weights[i], value(reference.formula, scores[i], y[i]))
        scores[i] = apply_weight(weights[i], derivative(reference.formula, scores[i], y[i]))
    return loss_sum


@inline
def accumulate_loss_and_gradient(
    columns: Columns, start: int, stop: int, w: np.ndarray, gradient: np.ndarray
) -> tuple[float, float]:
    """Add the gradient at `w` of the rows `start:stop`, which are multiples of `LANES`.

    Returns:
        The rows' weighted loss, and the maximum distance of a score from its reference score.
    """
    loss_sum = 0.0
    max_changes = broadcast_to_vector(0.0)
    for tile_start in range(start, stop, _TILE_ROW_COUNT):
        tile_stop = min(tile_start + _TILE_ROW_COUNT, stop)
        _write_scores(columns, tile_start, tile_stop, w)
        for i in range(tile_start, tile_stop, LANES):
            score_changes = load(columns.scores, i) - load(columns.reference_scores, i)
            max_changes = maximum(max_changes, maximum(score_changes, -score_changes))
        arguments = (
            columns.scores[tile_start:tile_stop],
            columns.y[tile_start:tile_stop],
            columns.weights[tile_start:tile_stop],
        )
        loss_sum += call_indirectly(columns.loss_address, columns.loss_settings, arguments)
        _add_gradient(columns, tile_start, tile_stop, gradient)
    return loss_sum, find_max_lane(max_changes)


compute_loss_and_gradient = kernel(accumulate_loss_and_gradient)


@inline
def _write_scores(columns: Columns, start: int, stop: int, w: np.ndarray) -> None:
    """Write the scores of the rows `start:stop` at `w` to `columns.scores`."""
    XT = columns.XT
    scores = columns.scores
    for i in range(start, stop, LANES):
        store(scores, i, load(columns.offsets, i))
    last_index = len(XT) - 1
    j0 = _find_next_nonzero(w, 0, len(XT))
    while j0 < len(XT):
        j1 = _find_next_nonzero(w, j0 + 1, len(XT))
        j2 = _find_next_nonzero(w, j1 + 1, len(XT))
        j3 = _find_next_nonzero(w, j2 + 1, len(XT))
        w0 = w[j0]
        w1 = w[j1] if j1 <= last_index else 0.0
        w2 = w[j2] if j2 <= last_index else 0.0
        w3 = w[j3] if j3 <= last_index else 0.0
        for i in range(start, stop, LANES):
            first_sum = w0 * load(XT, (j0, i)) + w1 * load(XT, (min(j1, last_index), i))
            second_sum = w2 * load(XT, (min(j2, last_index), i)) + load(scores, i)
            store(scores, i, first_sum + second_sum + w3 * load(XT, (min(j3, last_index), i)))
        j0 = _find_next_nonzero(w, j3 + 1, len(XT))


@inline
def _find_next_nonzero(w: np.ndarray, start: int, stop: int) -> int:
    """Return the index of the first nonzero in `w[start:stop]`, or else at least `stop`."""
    index = start
    while index < stop and w[index] == 0:
        index += 1
    return index


@inline
def _add_gradient(columns: Columns, start: int, stop: int, gradient: np.ndarray) -> None:
    """Add the products of the columns with the derivatives of the rows `start:stop`."""
    XT = columns.XT
    for j in range(0, len(XT), _UNROLL_COUNT):
        j1 = min(j + 1, len(XT) - 1)
        j2 = min(j + 2, len(XT) - 1)
        j3 = min(j + 3, len(XT) - 1)
        sum0 = broadcast_to_vector(0.0)
        sum1 = broadcast_to_vector(0.0)
        sum2 = broadcast_to_vector(0.0)
        sum3 = broadcast_to_vector(0.0)
        for i in range(start, stop, LANES):
            derivatives = load(columns.scores, i)
            sum0 += derivatives * load(XT, (j, i))
            sum1 += derivatives * load(XT, (j1, i))
            sum2 += derivatives * load(XT, (j2, i))
            sum3 += derivatives * load(XT, (j3, i))
        for column_index, lane_sums in enumerate((sum0, sum1, sum2, sum3), j):
            if column_index < len(XT):
                gradient[column_index] += sum_lanes(lane_sums)


@kernel
def copy_transposed(
    X: np.ndarray,
    row_indices: np.ndarray,
    column_indices: np.ndarray,
    center: np.ndarray,
    slot_indices: np.ndarray,
    start: int,
    stop: int,
    XT: np.ndarray,
) -> None:
    """Write `(X - center)[row_indices[start:stop]][:, column_indices].T` to `XT[:, start:stop]`.

    Column `column_indices[k]` is written to the row `slot_indices[k]` of `XT`.
    """
    tile_row_count = (
        _COLUMN_MAJOR_COPY_ROW_COUNT if is_column_major(X) else _ROW_MAJOR_COPY_ROW_COUNT
    )
    for tile_start in range(start, stop, tile_row_count):
        tile_indices = row_indices[tile_start : min(tile_start + tile_row_count, stop)]
        for k in range(len(column_indices)):
            j = np.uintp(column_indices[k])
            column_center = center[j]
            destination = XT[slot_indices[k], tile_start:]
            for t in range(len(tile_indices)):
                destination[t] = X[tile_indices[t], j] - column_center
