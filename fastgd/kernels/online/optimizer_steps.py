"""An optimizer's steps through a stream, with column scales and a learning rate that adapt."""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import dispatch_by_class, inline, kernel
from fastgd.jit.functions import maximum, sqrt
from fastgd.jit.memory import flatten, get_clamped_element
from fastgd.kernels.online.interpolation import (
    ScoreInterpolation,
    Targets,
    fill_interpolated_tile,
    store_scores,
)
from fastgd.kernels.online.running_sums import MAX_FIELD, MIN_FIELD, write_safe_curvatures
from fastgd.kernels.passes.loss_terms import apply_weight, sum_tile_losses
from fastgd.kernels.passes.rows import (
    Csr,
    Dense,
    Tile,
    compute_row_norms,
    get_entry_range,
    get_output_count,
)
from fastgd.kernels.passes.tiles import Samples, fill_tile
from fastgd.kernels.stochastic.batch_loop import StepInputs, run_batches
from fastgd.kernels.stochastic.state import GRADIENT_SCALE_ROW, STEP_SCALE_ROW, KernelState

# Values of `StreamScaling.rate_rule`, which selects the adjustment of the scheduled learning rate.
EXPLICIT_RATE = 0  # No adjustment.
ADAPTIVE = 1  # Divide by the square root of the rows' mean squared norm.
BOUNDED_CURVATURE = 2  # Divide by the rows' mean squared norm.
LOCAL_CURVATURE = 3  # Divide by the mean of each row's squared norm times its loss curvature.

# Saved trainers hold these fields in this order.
TRACE_SUMS = np.dtype([("row_count", float), ("trace", float)])

_MAX_SCALED_DENSE_VALUE = 10.0
_MAX_SCALED_SPARSE_VALUE = 1.0
_MAX_TRACE = 1e30  # A batch with a larger trace, as under a log link, is skipped.
_MAX_TRACE_RATIO = 100  # Clips a batch's mean trace at this multiple of the running mean.
_DIVERGENCE_CHECK_ROW_COUNT = 4  # The number of final rows of a call whose loss is checked.


class StreamScaling(NamedTuple):
    """The coordinates of an optimizer on a stream. A column's scale never increases."""

    column_scales: np.ndarray  # 0 until a column varies. Empty for unscaled steps.
    min_divisors: np.ndarray  # Lower bounds on `1 / column_scales`. Sparse columns share one.
    score_scales: np.ndarray  # One scale per output.
    derivative_scales: np.ndarray
    trace_sums: np.ndarray  # One record of dtype `TRACE_SUMS`.
    column_table: np.ndarray  # The column statistics of `RunningSums`.
    target_coding: int  # Equal to `RunningSums.target_coding`.
    rate_rule: int
    initial_rate: float
    momentum_row: int  # Equal to `Optimizer.momentum_index`.


class StreamObserver(NamedTuple):
    """Records each row's score before its step, and derives a stable rate from the rows' norms."""

    scaling: StreamScaling
    interpolation: ScoreInterpolation
    tile: Tile
    loss: Any  # The first argument of `evaluate_loss`.

    def observe_scores(
        self,
        inputs: StepInputs,
        row_order: np.ndarray,
        start: int,
        row_count: int,
        multiplier: float,
    ) -> float:
        """Store `multiplier * inputs.tile.z` as the rows' scores, and return their Hessian trace.

        The rows are `row_order[start : start + row_count]`.
        """
        store_scores(inputs.tile, start, row_count, multiplier, self.interpolation.scores)
        trace = 0.0
        if self.scaling.rate_rule != EXPLICIT_RATE:
            # Only in sparse steps is `inputs.tile` larger than `self.tile`, and sparse row norms
            # do not read `inputs.tile`.
            for tile_start in range(start, start + row_count, len(self.tile.scores)):
                tile_row_count = min(len(self.tile.scores), start + row_count - tile_start)
                trace += _compute_trace(self, inputs, row_order, tile_start, tile_row_count)
        return trace

    def adjust_learning_rate(
        self, learning_rate: float, trace: float, row_count: int
    ) -> tuple[float, bool]:
        """Convert `learning_rate` from score space to parameter space.

        `trace` is the Hessian trace of a batch of `row_count` rows. It bounds the maximum
        eigenvalue, so a learning rate below its reciprocal cannot overshoot. Return the converted
        learning rate, and whether to take the step.
        """
        scaling = self.scaling
        if scaling.rate_rule == EXPLICIT_RATE:
            return learning_rate, True
        if not trace < _MAX_TRACE:
            return 0.0, False
        trace_sums = scaling.trace_sums[0]
        batch_mean_trace = trace / row_count
        previous_mean_trace = (
            trace_sums.trace / trace_sums.row_count if trace_sums.trace else np.inf
        )
        trace_sums.row_count += row_count
        trace_sums.trace += row_count * min(
            batch_mean_trace, _MAX_TRACE_RATIO * previous_mean_trace
        )
        running_mean_trace = trace_sums.trace / trace_sums.row_count
        if scaling.rate_rule == ADAPTIVE:
            learning_rate /= sqrt(maximum(running_mean_trace, 1.0))
        else:
            learning_rate = (
                min(learning_rate / running_mean_trace, scaling.initial_rate / batch_mean_trace)
                if running_mean_trace
                else 0.0
            )
        return learning_rate, learning_rate != 0


@kernel
def run_stream_steps(
    stepper: Any,
    loss: Any,
    step_tile: Tile,
    observer: StreamObserver,
    samples: Samples,
    row_order: np.ndarray,
    learning_rates: np.ndarray,
) -> float:
    """Run `stepper` over the row indices `row_order`, with the scheduled `learning_rates`.

    Return the mean loss of the last `_DIVERGENCE_CHECK_ROW_COUNT` rows after the steps, or NaN on
    overflow.
    """
    inputs = StepInputs(samples, loss, step_tile, observer)
    state = stepper.state
    for i in range(len(observer.interpolation.mixing_weights)):
        observer.interpolation.mixing_weights[i] = 1.0
    if len(observer.scaling.column_scales):
        _refresh_scales(samples.X, row_order, observer.scaling, state)
    run_batches(stepper, inputs, row_order, learning_rates, 0)

    last_row_indices = row_order[-_DIVERGENCE_CHECK_ROW_COUNT:]
    tile = observer.tile
    multiplier = state.counters[0].multiplier
    score_count = fill_tile(
        samples, last_row_indices, 0, len(last_row_indices), state.w, multiplier, loss, tile
    )
    for score_index in range(score_count):
        if not abs(tile.z[score_index]) < np.inf:
            return np.nan
    return stepper.unit_weight * sum_tile_losses(loss, tile, score_count) / len(last_row_indices)


@inline
def _compute_trace(
    observer: StreamObserver, inputs: StepInputs, row_order: np.ndarray, start: int, row_count: int
) -> float:
    """Return the Hessian trace of `row_count` rows of `row_order`, from index `start`.

    The trace is the weighted sum of the scaled rows' squared norms. If `rate_rule` is
    `LOCAL_CURVATURE`, each norm is multiplied by the row's maximum loss curvature.
    """
    scaling, interpolation, tile, loss = observer
    X, y, weight, offset = inputs.samples
    output_count = get_output_count(tile.scores)
    uses_curvature = scaling.rate_rule == LOCAL_CURVATURE
    if uses_curvature:
        targets = Targets(y, weight, offset, weight)
        score_count = fill_interpolated_tile(
            interpolation, targets, row_order, start, row_count, loss, tile
        )
        z = tile.z[:score_count]
        write_safe_curvatures(scaling.target_coding, loss, z, tile.y, interpolation.buffers)
    curvatures = interpolation.buffers[0]
    squared_norms = interpolation.buffers[1]
    compute_row_norms(
        X, row_order, start, row_count, inputs.tile, scaling.column_scales, squared_norms
    )
    trace = 0.0
    for tile_row_index in range(row_count):
        max_curvature = 0.0 if uses_curvature else 1.0
        for output_index in range(output_count if uses_curvature else 0):
            curvature = curvatures[tile_row_index * output_count + output_index]
            scale_ratio = (
                scaling.score_scales[output_index] / scaling.derivative_scales[output_index]
            )
            max_curvature = maximum(scale_ratio * curvature, max_curvature)
        row_weight = weight[row_order[start + tile_row_index]] if len(weight) else 1.0
        trace += apply_weight(row_weight, max_curvature * squared_norms[tile_row_index])
    return trace


@kernel
def refresh_dense_scales(scaling: StreamScaling, state: KernelState, column_count: int) -> None:
    """Update the scales of the first `column_count` dense columns in `scaling` and `state`."""
    _refresh_all_column_scales(scaling, state, column_count)


@inline
def _refresh_all_column_scales(
    scaling: StreamScaling, state: KernelState, column_count: int
) -> None:
    """Refresh the scales of `column_count` dense columns from their minima and maxima."""
    column_table = scaling.column_table
    for column_index in range(column_count):
        max_magnitude = maximum(
            column_table[MAX_FIELD, column_index], -column_table[MIN_FIELD, column_index]
        )
        _refresh_column_scale(scaling, state, column_index, max_magnitude, _MAX_SCALED_DENSE_VALUE)


def _refresh_dense_scales(
    X: Dense, row_order: np.ndarray, scaling: StreamScaling, state: KernelState
) -> None:
    _refresh_all_column_scales(scaling, state, X.values.shape[1])


def _refresh_sparse_scales(
    X: Csr, row_order: np.ndarray, scaling: StreamScaling, state: KernelState
) -> None:
    column_table = scaling.column_table
    for row_index in row_order:
        for entry_index in get_entry_range(X, row_index):
            column_index = np.intp(X.indices[entry_index])
            max_magnitude = maximum(
                column_table[column_index, MAX_FIELD], -column_table[column_index, MIN_FIELD]
            )
            _refresh_column_scale(
                scaling, state, column_index, max_magnitude, _MAX_SCALED_SPARSE_VALUE
            )


_refresh_scales = dispatch_by_class(Dense, _refresh_dense_scales, _refresh_sparse_scales)


@inline
def _refresh_column_scale(
    scaling: StreamScaling,
    state: KernelState,
    column_index: Any,
    max_magnitude: float,
    max_scaled_value: float,
) -> None:
    """Update the scale of `column_index` in `scaling.column_scales` and `state.scales`.

    `max_magnitude` is the column's maximum absolute value. After scaling, it is at most
    `max_scaled_value`.
    """
    old_scale = scaling.column_scales[column_index]
    w = flatten(state.w)
    output_count = get_output_count(state.w)
    new_scale = old_scale
    if max_magnitude:
        new_scale = 1 / maximum(
            max_magnitude / max_scaled_value,
            get_clamped_element(scaling.min_divisors, column_index),
        )
        new_scale = old_scale if 0 < old_scale < new_scale else new_scale
    scaling.column_scales[column_index] = new_scale
    for output_index in range(output_count):
        parameter_index = column_index * output_count + output_index
        score_scale = scaling.score_scales[output_index]
        state.scales[GRADIENT_SCALE_ROW, parameter_index] = (
            new_scale / scaling.derivative_scales[output_index]
        )
        state.scales[STEP_SCALE_ROW, parameter_index] = new_scale * score_scale
        # Shrink a large coefficient, which the reduced step size would be too slow to correct.
        if (
            new_scale < old_scale
            and abs(w[parameter_index]) * max_magnitude > max_scaled_value * score_scale
        ):
            shrink_factor = (
                max_scaled_value * score_scale / (abs(w[parameter_index]) * max_magnitude)
            )
            shrink_factor = maximum(new_scale / old_scale, shrink_factor)
            w[parameter_index] *= shrink_factor
            if scaling.momentum_row >= 0:
                state.slots[scaling.momentum_row, parameter_index] *= shrink_factor
