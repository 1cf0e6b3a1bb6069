"""Specialized kernels for per-sample SGD on unscaled rows, with one output and at most L2.

The kernels take the arguments of `batch_loop.run_orders`, and support no observer.
"""

from typing import Any

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.cache_lines import (
    get_last_loaded_index,
    get_line_length,
    load_clipped_line,
    load_line,
    make_zero_line,
)
from fastgd.jit.memory import (
    disable_loop_unrolling,
    get_clamped_element,
    load,
    prefetch,
    store,
)
from fastgd.jit.simd import LANES, sum_lanes
from fastgd.kernels.passes.rows import get_entry, get_entry_range, prefetch_row
from fastgd.kernels.passes.tiles import compute_row_derivative
from fastgd.kernels.stochastic.batch_loop import StepInputs
from fastgd.kernels.stochastic.deferred_steps import MIN_MULTIPLIER, DeferredStepper
from fastgd.kernels.stochastic.dense_steps import SampleStepper
from fastgd.kernels.stochastic.state import write_model

_UNROLL_COUNT = np.uint64(4)


@kernel
def run_dense_sgd(
    stepper: SampleStepper,
    inputs: StepInputs,
    row_orders: np.ndarray,
    learning_rates: np.ndarray,
    models: np.ndarray,
) -> None:
    """Run SGD on dense rows as a software pipeline, at twice the speed of `run_orders`.

    Each step depends on the last, so an unpipelined loop is latency-bound. The next score is

        x[p+1] @ w[p+1]  =  decay_factor * (x[p+1] @ w[p])  -  step * (x[p+1] @ x[p])

    and neither product depends on `step`. Both products are computed concurrently with the loss
    derivative, in the loop over columns that applies the previous update.
    """
    samples = inputs.samples
    X = samples.X.values
    w = stepper.state.w
    row_count = row_orders.shape[1]
    column_count = X.shape[1]
    intercept_feature = -samples.X.center[column_count]
    intercept = w[column_count]
    for order_index in range(len(row_orders)):
        row_order = row_orders[order_index]
        z = 0.0
        step = 0.0
        decay_factor = 1.0
        for step_index in range(-1, row_count + 1):  # Includes the prologue and the epilogue.
            previous_row = get_clamped_element(row_order, step_index - 1)
            current_row = get_clamped_element(row_order, step_index)
            next_row = get_clamped_element(row_order, step_index + 1)
            prefetched_row = get_clamped_element(
                row_order, step_index + 1 + samples.X.prefetch_distance
            )
            # The derivative has a long latency, so it must start before the loop over columns.
            previous_step = step
            previous_decay_factor = decay_factor
            step = 0.0
            decay_factor = 1.0
            if 0 <= step_index < row_count:
                learning_rate = get_clamped_element(
                    learning_rates, order_index * row_count + step_index
                )
                step = learning_rate * compute_row_derivative(
                    samples, row_order, step_index, inputs.loss, z, stepper.unit_weight
                )
                decay_factor = 1 - learning_rate * stepper.state.l2
            prefetch_offset = (step_index & (get_line_length(w) - 1)) * samples.X.skew
            prefetch(X, (prefetched_row, get_last_loaded_index(X, w)))
            dot_with_w = make_zero_line(w)
            dot_with_current = make_zero_line(w)
            for j in range(0, column_count, get_line_length(w)):
                prefetch(X, (prefetched_row, j + prefetch_offset))
                previous_x = load_clipped_line(X, (previous_row, j), w)
                current_x = load_clipped_line(X, (current_row, j), w)
                next_x = load_clipped_line(X, (next_row, j), w)
                new_w = previous_decay_factor * load_line(w, j) - previous_step * previous_x
                store(w, j, new_w)
                dot_with_w += next_x * new_w
                dot_with_current += next_x * current_x
            z = (
                decay_factor * sum_lanes(dot_with_w)
                + intercept
                - step * (sum_lanes(dot_with_current) + intercept_feature)
            )
            intercept -= step * intercept_feature
        w[column_count] = intercept
        stepper.state.counters[0].update_count += row_count
        if order_index < len(models):
            write_model(stepper.state, models[order_index])


@kernel
def run_sparse_sgd(
    stepper: DeferredStepper,
    inputs: StepInputs,
    row_orders: np.ndarray,
    learning_rates: np.ndarray,
    models: np.ndarray,
) -> None:
    """Run SGD on sparse rows, with the multiplier and the intercept held in registers."""
    samples = inputs.samples
    X = samples.X
    state = stepper.state
    w = state.w
    row_count = row_orders.shape[1]
    multiplier = state.counters[0].multiplier
    intercept = multiplier * w[X.column_count]
    for order_index in range(len(row_orders)):
        row_order = row_orders[order_index]
        for step_index in range(row_count):
            row_index = row_order[step_index]
            learning_rate = get_clamped_element(
                learning_rates, order_index * row_count + step_index
            )
            z = multiplier * _compute_row_product(X, row_index, w) + X.intercept_entry * intercept
            step = learning_rate * compute_row_derivative(
                samples, row_order, step_index, inputs.loss, z, stepper.unit_weight
            )
            prefetch_row(X, row_order, step_index)
            multiplier *= 1 - learning_rate * state.l2
            if multiplier < MIN_MULTIPLIER:
                multiplier = _fold_multiplier(multiplier, w)
            _add_row(X, row_index, step * (-1 / multiplier), w)
            intercept -= step * X.intercept_entry
        state.counters[0].update_count += row_count
        if order_index < len(models):
            multiplier = _fold_multiplier(multiplier, w)
            w[X.column_count] = intercept
            write_model(state, models[order_index])
    state.counters[0].multiplier = multiplier
    w[X.column_count] = intercept / multiplier


@inline
def _fold_multiplier(multiplier: float, w: np.ndarray) -> float:
    """Multiply `w` by `multiplier` in place, and return the new multiplier, 1."""
    for j in range(0, len(w), LANES):
        store(w, j, multiplier * load(w, j))
    return 1.0


@inline
def _compute_row_product(X: Any, row_index: int, w: np.ndarray) -> float:
    """Return `X[row_index] @ w` by 4 scalar sums, which are faster than LLVM's vector gather."""
    start, unrolled_stop, stop = _get_unrolled_range(X, row_index)
    z0 = z1 = z2 = z3 = 0.0
    for entry_index in range(start, unrolled_stop, _UNROLL_COUNT):
        (j0, x0), (j1, x1), (j2, x2), (j3, x3) = _get_four_entries(X, row_index, entry_index)
        z0 += x0 * w[j0]
        z1 += x1 * w[j1]
        z2 += x2 * w[j2]
        z3 += x3 * w[j3]
        disable_loop_unrolling()
    for entry_index in range(unrolled_stop, stop):
        j, x = get_entry(X, row_index, entry_index)
        z0 += x * w[j]
        disable_loop_unrolling()
    return z0 + z1 + z2 + z3


@inline
def _add_row(X: Any, row_index: int, step_factor: float, w: np.ndarray) -> None:
    """Compute `w += step_factor * X[row_index]`."""
    if step_factor == 0:
        return
    start, unrolled_stop, stop = _get_unrolled_range(X, row_index)
    for entry_index in range(start, unrolled_stop, _UNROLL_COUNT):
        (j0, x0), (j1, x1), (j2, x2), (j3, x3) = _get_four_entries(X, row_index, entry_index)
        w[j0] += step_factor * x0
        w[j1] += step_factor * x1
        w[j2] += step_factor * x2
        w[j3] += step_factor * x3
        disable_loop_unrolling()
    for entry_index in range(unrolled_stop, stop):
        j, x = get_entry(X, row_index, entry_index)
        w[j] += step_factor * x
        disable_loop_unrolling()


@inline
def _get_unrolled_range(X: Any, row_index: int) -> tuple[Any, Any, Any]:
    """Return `(start, unrolled_stop, stop)`: `unrolled_stop` ends the last group of 4 entries."""
    entry_range: Any = get_entry_range(X, row_index)
    start = np.uint64(entry_range.start)
    stop = np.uint64(entry_range.stop)
    return start, stop - (stop - start) % _UNROLL_COUNT, stop


@inline
def _get_four_entries(X: Any, row_index: int, entry_index: Any) -> tuple[Any, ...]:
    """Return the (column, value) pairs of four consecutive entries from `entry_index`."""
    return (
        get_entry(X, row_index, entry_index),
        get_entry(X, row_index, entry_index + np.uint64(1)),
        get_entry(X, row_index, entry_index + np.uint64(2)),
        get_entry(X, row_index, entry_index + np.uint64(3)),
    )
