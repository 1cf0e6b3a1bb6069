"""An optimizer's steps on a function that the caller evaluates.

The caller may be Python, where each argument adds to the cost of a call. These kernels therefore
take three arrays of `OptimizerState` and one `CONTROL` record, and build the `KernelState`.
"""

import math
from typing import Any

import numpy as np

from fastgd.jit import inline
from fastgd.jit.memory import get_clamped_element
from fastgd.kernels.stochastic.dense_update import update_all_parameters
from fastgd.kernels.stochastic.state import (
    FIRST_SLOT_ROW,
    GRADIENT_ROW,
    L2_ROW,
    LOWER_BOUND_ROW,
    UPPER_BOUND_ROW,
    W_ROW,
    KernelState,
)

CONTROL = np.dtype(
    [
        ("size", int),  # The number of parameters, without padding.
        ("sign", float),  # -1 to maximize. It is applied to stored values, but not to gradients.
        ("weight_decay", float),
        ("l2", float),  # The L2 strength, if the table of penalties is empty.
        ("clip_norm", float),
        # The remaining fields are for `advance_full_batch` alone.
        ("value", float),  # The objective at the last accepted point.
        ("loss", float),  # The objective there without the penalty.
        ("step_count", int),  # The number of steps accepted in the current call of the loop.
        ("has_trial", int),  # Whether a trial point has not been evaluated yet.
        # The automatic learning rate, or NaN if the optimizer specifies one.
        ("automatic_rate", float),
        ("backtrack_count", int),  # Rejected trials since the objective last decreased.
        ("momentum_row", int),
        ("divergence_threshold", float),
        ("step_norm", float),  # The norm of the last accepted step.
        ("gradient_norm", float),  # The projected gradient's norm at the accepted point.
        ("step_tol", float),
        ("gradient_tol", float),
    ]
)

# Columns of the log of `advance_full_batch`, which has a row for each step. The point is optional.
RATE_COLUMN = 0
VALUE_COLUMN = 1
FIRST_POINT_COLUMN = 2

# An automatic rate is multiplied by these after an accepted and a rejected step.
RATE_GROWTH = 1.1
RATE_BACKTRACKING = 0.5
MAX_RATE = 1e300
# A run stalls after this many backtracks without a decrease, or at a zero gradient.
MAX_BACKTRACKS = 4
MIN_VALUE = -1e150  # A function that falls below this is treated as unbounded.


@inline
def apply_batch_gradient(
    optimizer: Any,
    table: np.ndarray,
    counters: np.ndarray,
    penalties: np.ndarray,
    control: np.ndarray,
    learning_rates: np.ndarray,
    models: np.ndarray,
    step_index: int,
    batch_value: float,
) -> None:
    """Take step `step_index` for `batch_value` and its gradient `table[GRADIENT_ROW]`.

    Write the new point to `models[step_index]` if `models` has that row.
    """
    learning_rate = get_clamped_element(learning_rates, step_index)
    _update_point(
        optimizer,
        table,
        counters,
        penalties,
        control,
        table[GRADIENT_ROW],
        learning_rate,
        control[0].sign * batch_value,
    )
    if step_index < len(models):
        for j in range(models.shape[1]):
            models[step_index, j] = table[W_ROW, j]


@inline
def advance_full_batch(
    optimizer: Any,
    table: np.ndarray,
    counters: np.ndarray,
    penalties: np.ndarray,
    control: np.ndarray,
    accepted_table: np.ndarray,
    step_log: np.ndarray,
    function_value: float,
) -> bool:
    """Accept or reject the current trial point, and write the next. Return False to end the loop.

    `table` holds the trial point and its gradient, and `function_value` is the value at that point.
    `accepted_table` holds the last accepted point and its gradient. `step_log` has a row for each
    step.
    """
    control_record = control[0]
    has_automatic_rate = not math.isnan(control_record.automatic_rate)
    if control_record.has_trial:
        loss = control_record.sign * function_value
        objective = loss + _compute_penalty(table, penalties, control_record)
        if has_automatic_rate and _should_reject_trial(
            table, accepted_table, control_record, objective
        ):
            counters[0].update_count -= 1
            _reject_trial(table, accepted_table, control_record)
        else:
            control_record.loss = loss
            _accept_trial(table, accepted_table, penalties, control_record, step_log, objective)
            if control_record.step_count == len(step_log) or _should_stop_run(control_record):
                control_record.has_trial = False
                return False
    learning_rate = (
        control_record.automatic_rate
        if has_automatic_rate
        else step_log[control_record.step_count, RATE_COLUMN]
    )
    _update_point(
        optimizer,
        table,
        counters,
        penalties,
        control,
        accepted_table[GRADIENT_ROW],
        learning_rate,
        control_record.loss,
    )
    control_record.has_trial = True
    return True


@inline
def _update_point(
    optimizer: Any,
    table: np.ndarray,
    counters: np.ndarray,
    penalties: np.ndarray,
    control: np.ndarray,
    gradient: np.ndarray,
    learning_rate: float,
    loss: float,
) -> None:
    """Update `table[W_ROW]` and the optimizer's state for the signed `loss`, and count the step."""
    control_record = control[0]
    empty_table = table[:0, :0]
    state = KernelState(
        optimizer=optimizer,
        w=table[W_ROW],
        gradient=gradient,
        slots=table[FIRST_SLOT_ROW:],
        sum_offset=gradient[:0],
        counters=counters,
        scales=empty_table,
        penalties=penalties,
        l1=0.0,
        l2=control_record.l2,
        weight_decay=control_record.weight_decay,
        coefficient_count=control_record.size,
        parameter_count=control_record.size,
        clip_norm=control_record.clip_norm,
        average_from=math.inf,
    )
    update_all_parameters(state, gradient, control_record.sign, learning_rate, loss)


@inline
def _get_l2(penalties: np.ndarray, control_record: Any, j: int) -> float:
    """Return the L2 strength of parameter `j`."""
    return penalties[L2_ROW, j] if penalties.shape[1] else control_record.l2


@inline
def _compute_penalty(table: np.ndarray, penalties: np.ndarray, control_record: Any) -> float:
    """Return the L2 term of the objective at the point in `table`."""
    weighted_sum = 0.0
    if penalties.shape[1] or control_record.l2:
        for j in range(control_record.size):
            weighted_sum += (
                _get_l2(penalties, control_record, j) * table[W_ROW, j] * table[W_ROW, j]
            )
    return weighted_sum / 2


@inline
def _compute_gradient_norm(table: np.ndarray, penalties: np.ndarray, control_record: Any) -> float:
    """Return the norm of the objective's gradient in `table`, projected onto the bounds."""
    sum_of_squares = 0.0
    for j in range(control_record.size):
        w = table[W_ROW, j]
        g = control_record.sign * table[GRADIENT_ROW, j] + _get_l2(penalties, control_record, j) * w
        is_blocked = penalties.shape[1] > 0 and (
            (g > 0 and w <= penalties[LOWER_BOUND_ROW, j])
            or (g < 0 and w >= penalties[UPPER_BOUND_ROW, j])
        )
        if not is_blocked:
            sum_of_squares += g * g
    return math.sqrt(sum_of_squares)


@inline
def _should_reject_trial(
    table: np.ndarray, accepted_table: np.ndarray, control_record: Any, objective: float
) -> bool:
    """Return whether to reject the trial point in `table` and retry with a shorter step.

    A trial is unacceptable if `objective` is NaN or exceeds `control_record.value`, or if its
    gradient is not finite.
    """
    is_acceptable = objective <= control_record.value
    has_moved = False
    for j in range(control_record.size):
        is_acceptable &= math.isfinite(table[GRADIENT_ROW, j])
        has_moved |= table[W_ROW, j] != accepted_table[W_ROW, j]
    return (
        not is_acceptable
        and has_moved
        and control_record.automatic_rate > 0
        and objective != -math.inf
    )


@inline
def _reject_trial(table: np.ndarray, accepted_table: np.ndarray, control_record: Any) -> None:
    """Restore `table` from `accepted_table`, reduce `automatic_rate`, and reset the momentum."""
    control_record.automatic_rate *= RATE_BACKTRACKING
    control_record.backtrack_count += 1
    for j in range(control_record.size):
        table[W_ROW, j] = accepted_table[W_ROW, j]
    if control_record.momentum_row >= 0:
        for j in range(table.shape[1]):
            table[FIRST_SLOT_ROW + control_record.momentum_row, j] = 0.0


@inline
def _accept_trial(
    table: np.ndarray,
    accepted_table: np.ndarray,
    penalties: np.ndarray,
    control_record: Any,
    step_log: np.ndarray,
    objective: float,
) -> None:
    """Copy the trial point to `accepted_table` and `step_log`, and increase `automatic_rate`."""
    squared_step_norm = 0.0
    for j in range(control_record.size):
        squared_step_norm += (table[W_ROW, j] - accepted_table[W_ROW, j]) ** 2
        accepted_table[W_ROW, j] = table[W_ROW, j]
        accepted_table[GRADIENT_ROW, j] = table[GRADIENT_ROW, j]
    control_record.step_norm = math.sqrt(squared_step_norm)
    control_record.gradient_norm = _compute_gradient_norm(table, penalties, control_record)
    if not math.isnan(control_record.automatic_rate):
        control_record.automatic_rate = min(RATE_GROWTH * control_record.automatic_rate, MAX_RATE)
        if objective < control_record.value:
            control_record.backtrack_count = 0
        elif control_record.gradient_norm == 0:
            control_record.backtrack_count = MAX_BACKTRACKS
    control_record.value = objective
    step_log[control_record.step_count, VALUE_COLUMN] = objective
    for j in range(step_log.shape[1] - FIRST_POINT_COLUMN):
        step_log[control_record.step_count, FIRST_POINT_COLUMN + j] = accepted_table[W_ROW, j]
    control_record.step_count += 1


@inline
def _should_stop_run(control_record: Any) -> bool:
    """Return whether the run has diverged, met a tolerance or stalled."""
    return not (
        MIN_VALUE < control_record.value <= control_record.divergence_threshold
        and control_record.step_tol < control_record.step_norm
        and control_record.gradient_tol < control_record.gradient_norm < math.inf
        and control_record.backtrack_count < MAX_BACKTRACKS
    )
