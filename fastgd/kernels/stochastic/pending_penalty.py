"""The penalties that lazy steps on sparse rows have not yet applied to absent columns.

A column that missed the last `n` updates, at a mean learning rate `rate`, is reported as

    shrink(w * (1 - rate*decay)^n, n*step*l1) / (1 + step*l2)^n

where `step` is the optimizer's step size (Langford, Li and Zhang, 2009). The optimizer's state
does not change, so reading a model does not affect later steps.
"""

import math
from typing import Any

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.functions import clip, exp, log1p, soft_threshold
from fastgd.jit.memory import flatten, read_rows
from fastgd.kernels.passes.rows import get_output_count
from fastgd.kernels.stochastic.global_update import apply_rate_factor
from fastgd.kernels.stochastic.lazy_steps import get_penalty, get_scales
from fastgd.kernels.stochastic.state import KernelState, load_global_state
from fastgd.kernels.stochastic.update import (
    get_initial_slots,
    is_dual_averaging,
    is_proximal,
    take_gradient_step,
)
from fastgd.optimizer_base import step_size

AVERAGING_NODES = 8  # The node count of the midpoint rule that averages over missed updates.


@kernel
def apply_pending_penalties(
    state: KernelState, last_update: np.ndarray, mean_rates: np.ndarray, model: np.ndarray
) -> None:
    """Apply each column's pending penalties to the flat `model`, which `write_model` wrote.

    `mean_rates[k]` is the mean learning rate over the updates after the fraction
    `k / len(mean_rates)` of all updates so far.
    """
    w = flatten(state.w)
    output_count = get_output_count(state.w)
    update_count = state.counters[0].update_count
    averaged_count = update_count - state.average_from
    for column in range(len(last_update) - 1):
        missed_count = update_count - last_update[column]
        if missed_count <= 0:
            continue
        learning_rate = mean_rates[int(last_update[column] * len(mean_rates) / update_count)]
        is_unseen_column = last_update[column] == 0
        for parameter_index in range(column * output_count, (column + 1) * output_count):
            if w[parameter_index] == 0:
                continue
            if averaged_count <= 0:
                model[parameter_index] = compute_penalized_parameter(
                    state, parameter_index, learning_rate, missed_count, is_unseen_column
                )
                continue
            window_size = min(missed_count, averaged_count)
            for node_index in range(AVERAGING_NODES):
                node_missed_count = (
                    missed_count - (window_size - 1) * (node_index + 0.5) / AVERAGING_NODES
                )
                parameter_change = (
                    compute_penalized_parameter(
                        state, parameter_index, learning_rate, node_missed_count, is_unseen_column
                    )
                    - w[parameter_index]
                )
                model[parameter_index] += (
                    parameter_change * window_size / (AVERAGING_NODES * averaged_count)
                )


@inline
def compute_penalized_parameter(
    state: KernelState,
    parameter_index: Any,
    learning_rate: float,
    missed_count: float,
    is_unseen_column: bool,
) -> float:
    """Return entry `parameter_index` after `missed_count` updates without a loss gradient."""
    optimizer = load_global_state(state).optimizer
    learning_rate = apply_rate_factor(optimizer, learning_rate)
    t = state.counters[0].update_count
    l1, l2, weight_decay, lower_bound, upper_bound = get_penalty(state, parameter_index)
    scales = get_scales(state, parameter_index)
    slots = read_rows(state.slots, parameter_index, get_initial_slots(optimizer))
    w = flatten(state.w)[parameter_index]
    if weight_decay:
        w *= max(1 - learning_rate * weight_decay, 0.0) ** missed_count
    if not (l1 or l2):
        return clip(w, lower_bound, upper_bound)
    if not is_proximal(optimizer):
        # Without a step size, the summed subgradients form one update. If `is_unseen_column`, the
        # column has never had a loss gradient, and takes one step per missed update.
        step_count = missed_count if is_unseen_column else 1.0
        g = (math.copysign(l1, w) + l2 * w) * missed_count / step_count
        stepped_w = take_gradient_step(optimizer, w, g, slots, scales, learning_rate, t)[0]
        return clip(soft_threshold(w, step_count * abs(stepped_w - w)), lower_bound, upper_bound)
    stepped_w, slots = take_gradient_step(optimizer, w, 0.0, slots, scales, learning_rate, t)
    prox_step = scales[0] * scales[1] * step_size(optimizer, learning_rate, t, *slots)
    if is_dual_averaging(optimizer):
        return clip(
            soft_threshold(stepped_w, prox_step * l1) / (1 + prox_step * l2),
            lower_bound,
            upper_bound,
        )
    l2_factor = exp(-missed_count * log1p(prox_step * l2))  # Several times faster than `**`.
    return clip(
        soft_threshold(w, missed_count * prox_step * l1) * l2_factor,
        lower_bound,
        upper_bound,
    )
