"""The compiled parts of sparse table updates: the scalar updates on wide vectors, and penalties."""

from typing import Any

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.memory import emit_flush_to_zero
from fastgd.jit.wide_vectors import define_lane_function, define_operation
from fastgd.kernels.stochastic.pending_penalty import compute_penalized_parameter
from fastgd.kernels.stochastic.state import KernelState
from fastgd.kernels.stochastic.update import add_l2_gradient, take_gradient_step, update_parameter

_UNIT_SCALES = 1.0, 1.0


@inline
def _step_parameter(
    optimizer: Any, learning_rate: float, t: float, w: float, g: float, *slots: float
) -> tuple[float, ...]:
    """Return `w` and its `slots` after update number `t`, without penalties."""
    new_w, new_slots = take_gradient_step(optimizer, w, g, slots, _UNIT_SCALES, learning_rate, t)
    return (new_w, *new_slots)


@inline
def _step_penalized_parameter(
    optimizer: Any,
    learning_rate: float,
    t: float,
    missed_count: float,
    weight_decay: float,
    missed_decay_factor: float,
    l2: float,
    lower_bound: float,
    upper_bound: float,
    w: float,
    g: float,
    *slots: float,
) -> tuple[float, ...]:
    """Return `w` and its `slots` after update number `t`, by the rules of `lazy_steps`.

    `missed_decay_factor` is the effect of `weight_decay` during the `missed_count` updates.
    """
    new_w, new_slots = update_parameter(
        optimizer,
        missed_decay_factor * w,
        add_l2_gradient(optimizer, w, g, l2),
        slots,
        _UNIT_SCALES,
        (0.0, l2, weight_decay, lower_bound, upper_bound),
        learning_rate,
        t,
        missed_count,
    )
    return (new_w, *new_slots)


step_parameters = define_lane_function(_step_parameter, is_vectorizable=True)
step_penalized_parameters = define_lane_function(_step_penalized_parameter, is_vectorizable=True)
flush_to_zero = define_operation(emit_flush_to_zero)


@inline
def register_table_row(
    positions: Any, batch_rows: Any, batch_row_count: int, table_row_index: int
) -> tuple[int, int]:
    """Add `table_row_index` to the batch's distinct rows, without an unpredictable branch.

    Args:
        positions: For each row of the table, 1 plus its index in `batch_rows`, or 0 if absent.
        batch_rows: The distinct row indices, with capacity for one more.
        batch_row_count: The number of valid entries in `batch_rows`.
        table_row_index: The row to add.

    Returns:
        The index of the row in `batch_rows`, and the new `batch_row_count`.
    """
    is_new = positions[table_row_index] == 0
    position = positions[table_row_index] + is_new * (batch_row_count + 1)
    positions[table_row_index] = position
    batch_rows[batch_row_count] = table_row_index
    return position - 1, batch_row_count + is_new


@kernel
def apply_pending_row_penalties(
    state: KernelState,
    last_update: np.ndarray,
    mean_rates: np.ndarray,
    model: np.ndarray,
    start: int,
    stop: int,
    row_size: int,
) -> None:
    """Like `apply_pending_penalties`, for the table rows of `row_size` in `model[start:stop]`.

    `last_update` holds a row's last update number at the index of its first entry.
    """
    update_count = state.counters[0].update_count
    for row_start in range(start, stop, row_size):
        update_number = last_update[row_start]
        missed_count = update_count - update_number
        if missed_count <= 0:
            continue
        learning_rate = mean_rates[int(update_number * len(mean_rates) / update_count)]
        for parameter_index in range(row_start, row_start + row_size):
            if model[parameter_index]:
                model[parameter_index] = compute_penalized_parameter(
                    state, parameter_index, learning_rate, missed_count, update_number == 0
                )
