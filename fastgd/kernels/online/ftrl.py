"""FTRL-Proximal on sparse rows, one at a time. `solvers.online.ftrl` has the equations."""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.functions import clip, maximum, soft_threshold, sqrt
from fastgd.jit.memory import disable_loop_unrolling, flatten, get_clamped_element, prefetch
from fastgd.kernels.online.interpolation import ScoreInterpolation, Targets, fill_interpolated_tile
from fastgd.kernels.online.running_sums import (
    DERIVATIVE_SCALE_ROW,
    FIRST_CROSS_FIELD,
    MAX_FIELD,
    MIN_FIELD,
    SCORE_SCALE_ROW,
)
from fastgd.kernels.online.stream_loss import DERIVATIVE_TERM, evaluate_loss
from fastgd.kernels.passes.loss_terms import apply_weight
from fastgd.kernels.passes.rows import Csr, Tile, get_entry_range, get_output_count, prefetch_row
from fastgd.kernels.stochastic.state import L1_ROW, L2_ROW, LOWER_BOUND_ROW, UPPER_BOUND_ROW

# Fields of a parameter in `FtrlState.parameters`.
Z_FIELD = 0  # The linear term `z`. While sigma is 0, it holds the parameter's initial value.
N_FIELD = 1  # The sum of squared gradients.
SIGMA_FIELD = 2  # The quadratic term `sigma`, divided by the column's maximum magnitude.
FIELD_COUNT = 3

# Saved trainers hold these fields in this order. The sums are weighted, over scaled rows.
FTRL_COUNTERS = np.dtype(
    [("step_count", float), ("squared_norm_sum", float), ("entry_count_sum", float)]
)

_INDICATOR_ALPHA = 0.25  # The learning rate on indicator columns, for a loss of curvature 1.
_MAX_ALPHA = 0.6
_BETA = 0.5  # Limits the step for a small first gradient.
# The limit is in units of the derivative scale. A larger derivative would reduce the later steps of
# the row's columns to nearly 0.
_MAX_DERIVATIVE = 1e3
_PREFETCH_DISTANCE = 2  # The number of rows to prefetch ahead.


class FtrlState(NamedTuple):
    """The arrays and settings of FTRL-Proximal."""

    parameters: np.ndarray  # (columns + 1, outputs, FIELD_COUNT). The intercept is last.
    counters: np.ndarray  # One record of dtype `FTRL_COUNTERS`.
    column_table: np.ndarray  # The same array as `RunningSums.column_table`.
    target_table: np.ndarray  # The same array as `RunningSums.target_table`.
    penalties: np.ndarray  # (4, columns), or (4, 1) if all columns have the same penalty.
    lipschitz: float
    has_intercept: bool
    is_penalized: bool  # Whether `penalties` can contain a penalty or a finite bound.


@kernel
def run_ftrl_steps(
    state: FtrlState,
    X: Csr,
    targets: Targets,
    row_order: np.ndarray,
    loss: Any,
    tile: Tile,
    interpolation: ScoreInterpolation,
    weight_scale: float,
    row_coefficients: np.ndarray,
) -> float:
    """Take one FTRL step for each row in `row_order`. Return 0, or NaN on overflow.

    Each row's scores before its step are stored in `interpolation.scores`. `weight_scale` is the
    reciprocal of the mean sample weight. `row_coefficients` is a buffer with a row for each output,
    and a column for each stored entry of the longest row of `X`.
    """
    counters = state.counters[0]
    output_count = get_output_count(tile.scores)
    intercept_index = len(state.parameters) - 1
    intercepts = interpolation.buffers[0]
    interpolation.mixing_weights[0] = 1.0
    overflow_sentinel = 0.0
    for order_index in range(len(row_order)):
        row_index = row_order[order_index]
        scores = interpolation.scores[order_index]
        prefetch_row(X, row_order, order_index + _PREFETCH_DISTANCE)
        _prefetch_parameters(
            state, X, get_clamped_element(row_order, order_index + _PREFETCH_DISTANCE)
        )
        squared_norm = 0.0
        entry_count = 0.0
        for output_index in range(output_count):
            score = _compute_intercept(state, output_index)
            intercepts[output_index] = score
            squared_norm = X.intercept_entry
            entry_count = X.intercept_entry
            k = np.uintp(0)
            for entry_index in get_entry_range(X, row_index):
                j = X.indices[entry_index]
                x = np.float64(X.data[entry_index])
                max_magnitude = _get_max_magnitude(state, j)
                if x and abs(x) == max_magnitude:  # An indicator needs no division.
                    squared_norm += 1
                    entry_count += 1
                elif x:
                    scaled_x = x / max_magnitude if max_magnitude else 0.0
                    squared_norm += scaled_x * scaled_x
                    entry_count += 1
                w = _compute_coefficient(state, j, output_index, output_count, max_magnitude)
                row_coefficients[output_index, k] = w
                score += x * w
                k += np.uintp(1)
                disable_loop_unrolling()
            scores[output_index] = score

        score_count = fill_interpolated_tile(
            interpolation, targets, row_order, order_index, 1, loss, tile
        )
        evaluate_loss(loss, DERIVATIVE_TERM, tile.z[:score_count], tile.y, tile.dz)
        counters.step_count += 1
        counters.squared_norm_sum += weight_scale * tile.weight[0] * squared_norm
        counters.entry_count_sum += weight_scale * tile.weight[0] * entry_count
        inverse_learning_rate = _compute_inverse_learning_rate(state)
        for output_index in range(output_count):
            derivative_scale = state.target_table[DERIVATIVE_SCALE_ROW, output_index]
            max_derivative = _MAX_DERIVATIVE * derivative_scale
            clipped_derivative = clip(tile.dz[output_index], -max_derivative, max_derivative)
            g = apply_weight(weight_scale * tile.weight[0], clipped_derivative)
            output_inverse_learning_rate = (
                inverse_learning_rate / state.target_table[SCORE_SCALE_ROW, output_index]
            )
            beta = _BETA * derivative_scale
            overflow_sentinel += 0.0 * (scores[output_index] + g)
            if g and state.has_intercept:
                w = intercepts[output_index]
                _update_parameter(
                    state,
                    intercept_index,
                    _get_first_field(output_index, output_count),
                    1.0,
                    w,
                    g,
                    output_inverse_learning_rate,
                    beta,
                )
            k = np.uintp(0)
            for entry_index in get_entry_range(X, row_index):
                j = X.indices[entry_index]
                w = row_coefficients[output_index, k]
                k += np.uintp(1)
                gradient = g * X.data[entry_index]
                if gradient:
                    max_magnitude = _get_max_magnitude(state, j)
                    _update_parameter(
                        state,
                        j,
                        _get_first_field(output_index, output_count),
                        max_magnitude,
                        w,
                        gradient,
                        output_inverse_learning_rate,
                        beta,
                    )
    return overflow_sentinel


@kernel
def write_parameters(state: FtrlState, column_indices: np.ndarray, w: np.ndarray) -> None:
    """Write the coefficients of `column_indices`, and then the intercepts, from `state` to `w`."""
    column_count = len(column_indices)
    output_count = get_output_count(w)
    for k in range(column_count):
        j = np.uintp(column_indices[k])
        for output_index in range(output_count):
            flatten(w)[k * output_count + output_index] = _compute_coefficient(
                state, j, output_index, output_count, _get_max_magnitude(state, j)
            )
    for output_index in range(output_count):
        flatten(w)[column_count * output_count + output_index] = _compute_intercept(
            state, output_index
        )


@inline
def _compute_inverse_learning_rate(state: FtrlState) -> float:
    """Return the reciprocal of the learning rate, computed from `state.counters`.

    The learning rate is larger if most entries are much smaller than their column's maximum
    magnitude, as in text features.
    """
    counters = state.counters[0]
    squared_norm_sum = counters.squared_norm_sum
    alpha = _INDICATOR_ALPHA
    if squared_norm_sum:
        alpha = min(alpha * sqrt(counters.entry_count_sum / squared_norm_sum), _MAX_ALPHA)
    return sqrt(state.lipschitz * maximum(squared_norm_sum / counters.step_count, 1.0)) / alpha


@inline
def _get_max_magnitude(state: FtrlState, column_index: Any) -> float:
    return maximum(
        state.column_table[column_index, MAX_FIELD], -state.column_table[column_index, MIN_FIELD]
    )


@inline
def _get_first_field(output_index: int, output_count: int) -> int:
    """Return the field of `column_table` at which `parameters[:, output_index]` starts.

    Unlike the strides of `parameters`, it is a compile-time constant if `output_count` is 1.
    """
    return FIRST_CROSS_FIELD + output_count + output_index * FIELD_COUNT


@inline
def _compute_coefficient(
    state: FtrlState, column_index: Any, output_index: int, output_count: int, max_magnitude: float
) -> float:
    """Return the FTRL solution for the coefficient at `column_index` and `output_index`.

    `max_magnitude` is the column's maximum absolute value. The result is clipped to its bounds.
    """
    table = state.column_table
    start = _get_first_field(output_index, output_count)
    z = table[column_index, start + Z_FIELD]
    sigma = max_magnitude * table[column_index, start + SIGMA_FIELD]
    if not state.is_penalized:
        return z / (sigma + (sigma == 0))
    penalties = state.penalties
    step_count = state.counters[0].step_count
    j = np.uintp(column_index if penalties.shape[1] > 1 else 0)
    minimizer = soft_threshold(z, step_count * penalties[L1_ROW, j]) / (
        sigma + step_count * penalties[L2_ROW, j]
    )
    return clip(
        minimizer if sigma else z, penalties[LOWER_BOUND_ROW, j], penalties[UPPER_BOUND_ROW, j]
    )


@inline
def _compute_intercept(state: FtrlState, output_index: int) -> float:
    intercept_fields = state.parameters[-1, output_index]
    return (
        intercept_fields[Z_FIELD] / intercept_fields[SIGMA_FIELD]
        if intercept_fields[SIGMA_FIELD]
        else intercept_fields[Z_FIELD]
    )


@inline
def _update_parameter(
    state: FtrlState,
    column_index: Any,
    first_field: int,
    max_magnitude: float,
    w: float,
    g: float,
    inverse_learning_rate: float,
    beta: float,
) -> None:
    """Update the parameter at `column_index` and `first_field` for the gradient `g`.

    `w` is the parameter's current value, and `max_magnitude` is the column's maximum absolute
    value. `beta` limits the step for a small first gradient.
    """
    table = state.column_table
    old_sigma = table[column_index, first_field + SIGMA_FIELD]
    n = table[column_index, first_field + N_FIELD] + g * g
    sigma = maximum((beta * max_magnitude + sqrt(n)) * inverse_learning_rate, old_sigma)
    z = table[column_index, first_field + Z_FIELD] * (old_sigma != 0)
    table[column_index, first_field + Z_FIELD] = z + max_magnitude * (sigma - old_sigma) * w - g
    table[column_index, first_field + N_FIELD] = n
    table[column_index, first_field + SIGMA_FIELD] = sigma


@inline
def _prefetch_parameters(state: FtrlState, X: Csr, row_index: Any) -> None:
    for entry_index in get_entry_range(X, row_index):
        prefetch(state.column_table, (X.indices[entry_index], FIRST_CROSS_FIELD))
