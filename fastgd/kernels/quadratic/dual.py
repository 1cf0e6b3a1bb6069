"""Fenchel gaps of piecewise losses, and dual coordinate ascent on sparse rows."""

from typing import Any

import numpy as np

from fastgd.jit import dispatch_by_class, inline, kernel
from fastgd.jit.memory import get_clamped_element, prefetch
from fastgd.kernels.passes.rows import Tile, accumulate, compute_scores
from fastgd.losses import Piecewise, compute_smoothed_derivative, derivative, value

# Columns of the table `row_state`, which has a row for each row of X.
DUAL_COLUMN = 0  # The row's dual variable.
TARGET_COLUMN = 1
OFFSET_COLUMN = 2
STEP_COLUMN = 3  # The multiple of the row that a unit decrease of the dual variable adds to `w`.
DIAGONAL_COLUMN = 4  # The resulting change in the row's score, divided by any relaxation factor.
# The score change needed to alter the dual variable; negative if the dual variable is not optimal.
MARGIN_COLUMN = 5
ROW_STATE_WIDTH = 8  # Pads each row to one cache line.

_PREFETCH_DISTANCE = 20  # The distance is a number of rows.


@kernel
def ascend_dual(
    X: Any,
    row_orders: np.ndarray,
    loss: Any,
    row_state: np.ndarray,
    w: np.ndarray,
    tile: Tile,
    constraint_violation: np.ndarray,
) -> None:
    """Update the parameters `w` and the dual variable of each row in each of `row_orders`.

    The dual variables must sum to 0, and the intercept is the Lagrange multiplier of that
    constraint. `constraint_violation[0]` is the sum of the dual variables, weighted by
    `-row_state[:, STEP_COLUMN]`, and is added to the intercept after each sweep.
    """
    for sweep_index in range(len(row_orders)):
        row_order = row_orders[sweep_index]
        for order_index in range(len(row_order)):
            i = get_clamped_element(row_order, order_index)
            prefetch(
                row_state, (get_clamped_element(row_order, order_index + _PREFETCH_DISTANCE), 0)
            )
            compute_scores(X, row_order, order_index, 1, w, tile)
            previous_dual = row_state[i, DUAL_COLUMN]
            z = tile.scores[0] + row_state[i, OFFSET_COLUMN]
            new_dual = _maximize_dual_coordinate(loss, row_state, i, z)
            if new_dual != previous_dual:
                row_multiplier = (previous_dual - new_dual) * row_state[i, STEP_COLUMN]
                row_state[i, DUAL_COLUMN] = new_dual
                tile.derivatives[0] = row_multiplier
                accumulate(X, row_order, order_index, 1, tile, 1.0, w)
                constraint_violation[0] += tile.derivatives[0]
        w[X.column_count] += X.intercept_entry * constraint_violation[0]


@kernel
def update_margins(
    X: Any, row_order: np.ndarray, loss: Any, row_state: np.ndarray, w: np.ndarray, tile: Tile
) -> tuple[float, float]:
    """Write `row_state[i, MARGIN_COLUMN]` at the parameters `w`, for each `i` in `row_order`.

    Returns the sums of the rows' losses and Fenchel gaps, weighted by `row_state[:, STEP_COLUMN]`.
    """
    loss_sum = 0.0
    gap_sum = 0.0
    for start in range(0, len(row_order), len(tile.scores)):
        row_count = min(len(tile.scores), len(row_order) - start)
        compute_scores(X, row_order, start, row_count, w, tile)
        for tile_index in range(row_count):
            i = get_clamped_element(row_order, start + tile_index)
            z = tile.scores[tile_index] + row_state[i, OFFSET_COLUMN]
            y = row_state[i, TARGET_COLUMN]
            dual_variable = row_state[i, DUAL_COLUMN]
            loss_sum += row_state[i, STEP_COLUMN] * value(loss, z, y)
            gap_sum += row_state[i, STEP_COLUMN] * _compute_fenchel_gap(loss, z, y, dual_variable)
            margin_magnitude = abs(abs(z - y - loss.width * dual_variable) - loss.epsilon)
            is_optimal = _maximize_dual_coordinate(loss, row_state, i, z) == dual_variable
            row_state[i, MARGIN_COLUMN] = margin_magnitude if is_optimal else -margin_magnitude
    return loss_sum, gap_sum


@kernel
def sum_fenchel_gaps(
    loss: Any,
    z: np.ndarray,
    y: np.ndarray,
    row_weights: np.ndarray,
    dual_variables: np.ndarray,
    smoothing_width: float,
) -> tuple[float, float]:
    """Return the sums of the losses and Fenchel gaps at the scores `z`, weighted by `row_weights`.

    If `dual_variables` is empty, the derivatives of `loss` smoothed to `smoothing_width` are used.
    """
    loss_sum = 0.0
    gap_sum = 0.0
    for i in range(len(z)):
        dual_variable = (
            dual_variables[i]
            if len(dual_variables)
            else compute_smoothed_derivative(loss, z[i], y[i], smoothing_width)
        )
        loss_sum += row_weights[i] * value(loss, z[i], y[i])
        gap_sum += row_weights[i] * _compute_fenchel_gap(loss, z[i], y[i], dual_variable)
    return loss_sum, gap_sum


@inline
def _compute_fenchel_gap(loss: Any, z: float, y: float, dual_variable: float) -> float:
    """Return `loss` at `z` minus its tangent of slope `dual_variable`, avoiding cancellation."""
    loss_derivative = derivative(loss, z, y)
    fenchel_gap = (loss_derivative - dual_variable) * (
        z - y - loss.width * (loss_derivative + dual_variable) / 2
    )
    fenchel_gap += loss.epsilon * (abs(dual_variable) - abs(loss_derivative))
    return 0.0 if fenchel_gap < 0 else fenchel_gap


def _maximize_piecewise_dual(loss: Any, row_state: np.ndarray, i: int, z: float) -> float:
    """Return the dual variable of row `i`, with score `z`, that maximizes the dual objective."""
    diagonal_entry = row_state[i, DIAGONAL_COLUMN]
    return compute_smoothed_derivative(
        loss,
        z + diagonal_entry * row_state[i, DUAL_COLUMN],
        row_state[i, TARGET_COLUMN],
        loss.width + diagonal_entry,
    )


def _maximize_dual_minorant(loss: Any, row_state: np.ndarray, i: int, z: float) -> float:
    """Return the dual variable of row `i` that maximizes a quadratic minorant of the dual.

    `DIAGONAL_COLUMN` must have been multiplied by the maximum curvature of the smooth `loss`.
    """
    dual_variable = row_state[i, DUAL_COLUMN]
    residual = derivative(loss, z, row_state[i, TARGET_COLUMN]) - dual_variable
    return dual_variable + residual / (1 + row_state[i, DIAGONAL_COLUMN])


_maximize_dual_coordinate = dispatch_by_class(
    Piecewise.Packed, _maximize_piecewise_dual, _maximize_dual_minorant
)
