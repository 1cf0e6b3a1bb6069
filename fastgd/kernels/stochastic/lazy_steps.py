"""Lazy steps: any optimizer on sparse rows, at a cost proportional to the batch's non-zeros.

Only the batch's columns are updated. Each updated column also receives the penalties of its missed
updates (Langford, Li and Zhang, 2009). The tile's capacity must be at least `batch_size`.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import inline
from fastgd.jit.indirect import call_indirectly
from fastgd.jit.memory import flatten, read_rows, write_rows
from fastgd.kernels.passes.rows import (
    accumulate,
    get_entry,
    get_entry_range,
    get_output_count,
    prefetch_row,
)
from fastgd.kernels.passes.rows.sparse import MAX_CACHED_ROW_COUNT
from fastgd.kernels.stochastic.batch_loop import (
    StepInputs,
    adjust_learning_rate,
    differentiate_tile,
    sum_required_losses,
)
from fastgd.kernels.stochastic.clipping import make_clip_factor
from fastgd.kernels.stochastic.global_update import (
    accumulate_parameter,
    finish_reductions,
    get_initial_totals,
)
from fastgd.kernels.stochastic.indirect_optimizer import (
    dispatch_update,
    make_indirect_state,
    restore_optimizer,
)
from fastgd.kernels.stochastic.state import (
    GRADIENT_SCALE_ROW,
    L1_ROW,
    L2_ROW,
    LOWER_BOUND_ROW,
    STEP_SCALE_ROW,
    UPPER_BOUND_ROW,
    KernelState,
    count_update,
    load_global_state,
)
from fastgd.kernels.stochastic.update import (
    L2_TERM,
    WEIGHT_DECAY_TERM,
    PenaltyTerms,
    Scales,
    add_l2_gradient,
    get_initial_slots,
    update_parameter,
)


class LazyStepper(NamedTuple):
    """Updates the columns that occur in a batch, and the intercept."""

    state: KernelState
    batch_size: int
    unit_weight: float
    last_update: np.ndarray  # The last update number of each column and of the intercept.
    batch_columns: np.ndarray  # A buffer for the distinct columns of a batch.
    missed_counts: np.ndarray  # The missed update count of each of `batch_columns`.

    def take_step(
        self,
        inputs: StepInputs,
        order: np.ndarray,
        start: int,
        row_count: int,
        learning_rate: float,
    ) -> None:
        """Take one step for the rows `order[start : start + row_count]`."""
        state = self.state
        X = inputs.samples.X
        batch_statistic = differentiate_tile(inputs, order, start, row_count, state.w, 1.0)
        learning_rate, is_taken = adjust_learning_rate(
            inputs.observer, learning_rate, self.unit_weight * batch_statistic, row_count
        )
        if not is_taken:
            return
        gradient_factor = self.unit_weight / row_count
        accumulate(X, order, start, row_count, inputs.tile, gradient_factor, state.gradient)
        t = state.counters[0].update_count + 1
        is_large_batch = row_count > MAX_CACHED_ROW_COUNT
        column_count = 0
        for order_index in range(start, start + row_count):
            if is_large_batch:
                prefetch_row(X, order, order_index)
            for entry_index in get_entry_range(X, order[order_index]):
                column = get_entry(X, order[order_index], entry_index)[0]
                if is_large_batch and self.last_update[column] == t:
                    continue
                # In a small batch that branch is unpredictable: a repeated column is overwritten.
                self.batch_columns[column_count] = column
                self.missed_counts[column_count] = t - 1 - self.last_update[column]
                column_count += self.last_update[column] < t
                self.last_update[column] = t
        self.batch_columns[column_count] = X.column_count
        self.missed_counts[column_count] = 0.0
        batch_loss = gradient_factor * sum_required_losses(
            state, inputs.loss, inputs.tile, row_count
        )
        column_indices = self.batch_columns[: column_count + 1]
        update_columns(state, column_indices, self.missed_counts, learning_rate, t, batch_loss)
        count_update(state, 1.0)

    def flush(self) -> None:
        """Do nothing: `pending_penalty` corrects the reported model without changing the state."""


@inline
def _update_elementwise(
    state: KernelState,
    column_indices: np.ndarray,
    missed_counts: np.ndarray,
    learning_rate: float,
    t: float,
    batch_loss: float,
) -> None:
    """Implement `update_columns` for an optimizer without global state."""
    optimizer = state.optimizer
    output_count = get_output_count(state.w)
    sum_factor = state.counters[0].sum_factor
    w = flatten(state.w)
    gradient = flatten(state.gradient)
    sum_offset = flatten(state.sum_offset)
    clip_factor = 1.0
    if state.clip_norm < np.inf:
        clip_factor = _compute_clip_factor(state.clip_norm, state, column_indices)
    for batch_column_index in range(len(column_indices)):
        missed_count = missed_counts[batch_column_index]
        for output_index in range(output_count):
            parameter_index = np.uintp(
                column_indices[batch_column_index] * output_count + output_index
            )
            old_w = w[parameter_index]
            scales = get_scales(state, parameter_index)
            penalty = get_penalty(state, parameter_index)
            g = clip_factor * add_l2_gradient(
                optimizer, old_w, gradient[parameter_index], penalty[L2_TERM]
            )
            slots = read_rows(state.slots, parameter_index, get_initial_slots(optimizer))
            decayed_w = old_w
            if state.weight_decay:
                decayed_w *= (1 - learning_rate * penalty[WEIGHT_DECAY_TERM]) ** missed_count
            new_w, slots = update_parameter(
                optimizer, decayed_w, g, slots, scales, penalty, learning_rate, t, missed_count
            )
            write_rows(state.slots, parameter_index, slots)
            w[parameter_index] = new_w
            gradient[parameter_index] = 0.0
            if sum_factor:
                sum_offset[parameter_index] -= sum_factor * (new_w - old_w)


def _update_with_global_state(
    stale_state: KernelState,
    column_indices: np.ndarray,
    missed_counts: np.ndarray,
    learning_rate: float,
    t: float,
    batch_loss: float,
) -> None:
    """Implement `update_columns` in two passes, the first of which computes reductions."""
    state = load_global_state(stale_state)
    optimizer = state.optimizer
    output_count = get_output_count(state.w)
    clip_factor = 1.0
    if state.clip_norm < np.inf:
        clip_factor = _compute_clip_factor(state.clip_norm, state, column_indices)
    totals = get_initial_totals(optimizer)
    for batch_column_index in range(len(column_indices)):
        for output_index in range(output_count):
            parameter_index = np.uintp(
                column_indices[batch_column_index] * output_count + output_index
            )
            w = flatten(state.w)[parameter_index]
            scales = get_scales(state, parameter_index)
            penalty = get_penalty(state, parameter_index)
            loss_gradient = flatten(state.gradient)[parameter_index]
            totals, slots = accumulate_parameter(
                optimizer,
                totals,
                w,
                w / scales[STEP_SCALE_ROW],
                clip_factor * add_l2_gradient(optimizer, w, loss_gradient, penalty[L2_TERM]),
                read_rows(state.slots, parameter_index, get_initial_slots(optimizer)),
                scales,
                penalty,
                learning_rate,
                t,
                missed_counts[batch_column_index],
            )
            write_rows(state.slots, parameter_index, slots)
    new_state, learning_rate = finish_reductions(
        state, totals, learning_rate, batch_loss, clip_factor
    )
    _update_elementwise(new_state, column_indices, missed_counts, learning_rate, t, batch_loss)


def _call_update(
    state: KernelState,
    column_indices: np.ndarray,
    missed_counts: np.ndarray,
    learning_rate: float,
    t: float,
    batch_loss: float,
) -> None:
    """Implement `update_columns` for a state from `make_indirect_lazy_state`."""
    arguments = state, column_indices, missed_counts, learning_rate, t
    call_indirectly(state.optimizer.address, state.optimizer.settings, arguments)


def _apply_lazy_update(
    reference: Any,
    state: KernelState,
    column_indices: np.ndarray,
    missed_counts: np.ndarray,
    learning_rate: float,
    t: float,
) -> float:
    """Call `_update_elementwise` for the optimizer `reference.formula`."""
    restored_state = restore_optimizer(reference, state)
    _update_elementwise(restored_state, column_indices, missed_counts, learning_rate, t, 0.0)
    return 0.0


def make_indirect_lazy_state(state: KernelState) -> KernelState:
    """Return `state` for the kernel of `LazyStepper` that all optimizers share."""
    example_args = np.empty(0, np.intp), np.empty(0), 0.0, 0.0
    return make_indirect_state(state, _apply_lazy_update, example_args)


# `update_columns(state, column_indices, missed_counts, learning_rate, t, batch_loss)` applies
# update number `t` to every output of the distinct `column_indices`, and zeroes their gradient.
update_columns = dispatch_update(_call_update, _update_elementwise, _update_with_global_state)


@inline
def _sum_squares(divisor: float, state: KernelState, column_indices: np.ndarray) -> float:
    """Return the squared norm of `gradient / divisor`, restricted to `column_indices`."""
    w = flatten(state.w)
    gradient = flatten(state.gradient)
    output_count = get_output_count(state.w)
    sum_of_squares = 0.0
    for column in column_indices:
        for parameter_index in range(column * output_count, (column + 1) * output_count):
            l2 = get_penalty(state, parameter_index)[L2_TERM]
            g = add_l2_gradient(state.optimizer, w[parameter_index], gradient[parameter_index], l2)
            sum_of_squares += (
                get_scales(state, parameter_index)[GRADIENT_SCALE_ROW] * g / divisor
            ) ** 2
    return sum_of_squares


_compute_clip_factor = make_clip_factor(_sum_squares)


@inline
def get_scales(state: KernelState, parameter_index: Any) -> Scales:
    """Return the gradient scale and the step scale of the flat parameter `parameter_index`."""
    if state.scales.shape[1]:
        return state.scales[GRADIENT_SCALE_ROW, parameter_index], state.scales[
            STEP_SCALE_ROW, parameter_index
        ]
    return 1.0, 1.0 if np.intp(parameter_index) < state.parameter_count else 0.0


@inline
def get_penalty(state: KernelState, parameter_index: Any) -> PenaltyTerms:
    """Return the penalties and bounds of the flat parameter `parameter_index`."""
    penalty_table = state.penalties
    if np.intp(parameter_index) >= state.coefficient_count:
        return 0.0, 0.0, 0.0, -np.inf, np.inf
    if penalty_table.shape[1]:
        return (
            penalty_table[L1_ROW, parameter_index],
            penalty_table[L2_ROW, parameter_index],
            state.weight_decay,
            penalty_table[LOWER_BOUND_ROW, parameter_index],
            penalty_table[UPPER_BOUND_ROW, parameter_index],
        )
    return state.l1, state.l2, state.weight_decay, -np.inf, np.inf
