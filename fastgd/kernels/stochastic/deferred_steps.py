"""Exact SGD on sparse rows, at a cost proportional to the batch's non-zeros.

The coefficients are stored as `multiplier * w`, so L2 only scales `multiplier`. L1 accumulates in
`deferred_l1`, and a column is soft-thresholded when it is next read (Bottou, 2012, "Stochastic
gradient descent tricks"). Averaging under L1 is not supported. The tile must hold a whole batch.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import inline
from fastgd.jit.functions import soft_threshold
from fastgd.jit.memory import flatten
from fastgd.kernels.passes.rows import accumulate, get_entry, get_entry_range, get_output_count
from fastgd.kernels.stochastic.batch_loop import (
    StepInputs,
    adjust_learning_rate,
    differentiate_tile,
)
from fastgd.kernels.stochastic.state import KernelState, count_update

# A smaller multiplier is folded into `w`, before it underflows or the average loses precision.
MIN_MULTIPLIER = 1e-100
_MIN_AVERAGED_MULTIPLIER = 1e-4


class DeferredStepper(NamedTuple):
    """Takes the steps of dense SGD while accessing only the batch's columns."""

    state: KernelState
    batch_size: int
    unit_weight: float
    applied_l1: np.ndarray  # The amount of `deferred_l1` already applied to each column.

    def take_step(
        self,
        inputs: StepInputs,
        row_order: np.ndarray,
        start: int,
        row_count: int,
        learning_rate: float,
    ) -> None:
        """Take one step for the rows `row_order[start : start + row_count]`."""
        state = self.state
        X = inputs.samples.X
        counters = state.counters[0]
        if state.l1:
            for order_index in range(start, start + row_count):
                for entry_index in get_entry_range(X, row_order[order_index]):
                    column_index = np.intp(get_entry(X, row_order[order_index], entry_index)[0])
                    _apply_deferred_l1(self, column_index)
        score_statistic = differentiate_tile(
            inputs, row_order, start, row_count, state.w, counters.multiplier
        )
        learning_rate, should_step = adjust_learning_rate(
            inputs.observer, learning_rate, self.unit_weight * score_statistic, row_count
        )
        if not should_step:
            return
        _scale_coefficients(self, 1 - learning_rate * state.l2)
        step_factor = -learning_rate * self.unit_weight / (row_count * counters.multiplier)
        accumulate(X, row_order, start, row_count, inputs.tile, step_factor, state.w)
        if counters.sum_factor:
            step_factor *= -counters.sum_factor
            accumulate(X, row_order, start, row_count, inputs.tile, step_factor, state.sum_offset)
        counters.deferred_l1 += learning_rate * state.l1 / counters.multiplier
        count_update(state, counters.multiplier)

    def flush(self) -> None:
        """Apply the multiplier and the deferred L1 to every parameter."""
        _fold_multiplier(self, 1.0)


@inline
def _apply_deferred_l1(stepper: DeferredStepper, column_index: Any) -> None:
    """Soft-threshold the coefficients of `column_index` by the unapplied part of `deferred_l1`."""
    state = stepper.state
    w = flatten(state.w)
    output_count = get_output_count(state.w)
    deferred_l1 = state.counters[0].deferred_l1
    for index in range(column_index * output_count, (column_index + 1) * output_count):
        w[index] = soft_threshold(w[index], deferred_l1 - stepper.applied_l1[column_index])
    stepper.applied_l1[column_index] = deferred_l1


@inline
def _scale_coefficients(stepper: DeferredStepper, decay_factor: float) -> None:
    """Multiply the coefficients, but not the intercepts, by `decay_factor`."""
    state = stepper.state
    counters = state.counters[0]
    min_multiplier = _MIN_AVERAGED_MULTIPLIER if counters.sum_factor else MIN_MULTIPLIER
    if counters.multiplier * decay_factor < min_multiplier:
        _fold_multiplier(stepper, decay_factor)
        return
    counters.multiplier *= decay_factor
    w = flatten(state.w)
    intercept_start = state.coefficient_count
    for index in range(intercept_start, intercept_start + get_output_count(state.w)):
        intercept_change = w[index] / decay_factor - w[index]
        w[index] += intercept_change
        if counters.sum_factor:
            flatten(state.sum_offset)[index] -= counters.sum_factor * intercept_change


@inline
def _fold_multiplier(stepper: DeferredStepper, decay_factor: float) -> None:
    """Apply all deferred terms to `w`, and multiply the coefficients by `decay_factor`."""
    state = stepper.state
    counters = state.counters[0]
    if state.l1:
        for column_index in range(len(stepper.applied_l1) - 1):
            _apply_deferred_l1(stepper, column_index)
            stepper.applied_l1[column_index] = 0.0
    w = flatten(state.w)
    sum_offset = flatten(state.sum_offset)
    for index in range(len(w)):
        if counters.sum_factor:
            sum_offset[index] += counters.sum_factor * w[index]
        w[index] *= counters.multiplier * (decay_factor if index < state.coefficient_count else 1.0)
    counters.sum_factor = 0.0
    counters.multiplier = 1.0
    counters.deferred_l1 = 0.0
