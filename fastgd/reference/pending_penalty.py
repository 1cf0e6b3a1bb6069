"""The penalties that lazy steps have not yet applied, in NumPy."""

from typing import cast

import numpy as np

from fastgd.device.namespace import Array
from fastgd.formulas.global_updates import apply_rate_factor
from fastgd.formulas.steps import StepTerms
from fastgd.formulas.updates import compute_update, soft_threshold
from fastgd.kernels.stochastic.pending_penalty import AVERAGING_NODES
from fastgd.optimizers import Optimizer
from fastgd.reference.objective import Objective
from fastgd.reference.steps import select_state
from fastgd.solvers.stochastic.plan import Plan
from fastgd.solvers.stochastic.rate_policy import RatePolicy


def compute_pending_change(
    objective: Objective,
    plan: Plan,
    w: Array,
    state: dict[str, Array],
    last_update_numbers: Array,
    t: int,
) -> Array:
    """Return the change in the parameters `w` from the penalties pending after update `t`.

    `state` contains the optimizer's state arrays, and `last_update_numbers` contains the number of
    each coefficient's most recent update.
    """
    parameter_change = np.zeros_like(w)
    mean_learning_rates = RatePolicy(plan.schedule).compute_suffix_mean_rates(t)
    is_pending = (last_update_numbers[:, 0] < t) & w.any(axis=1)
    averaged_iterate_count = t - plan.average_from
    for update_number in np.unique(last_update_numbers[is_pending, 0]):
        column_indices = np.flatnonzero(is_pending & (last_update_numbers[:, 0] == update_number))
        learning_rate = mean_learning_rates[int(update_number * len(mean_learning_rates) / t)]
        skipped_update_counts = np.array([t - update_number])
        quadrature_weight = 1.0
        if averaged_iterate_count > 0:
            window_length = min(t - update_number, averaged_iterate_count)
            skipped_update_counts = (
                skipped_update_counts
                - (window_length - 1) * (np.arange(AVERAGING_NODES) + 0.5) / AVERAGING_NODES
            )
            quadrature_weight = window_length / (AVERAGING_NODES * averaged_iterate_count)
        for skipped_update_count in skipped_update_counts:
            selected_state = select_state(plan.optimizer, state, column_indices)
            step_count = 1.0 if update_number else skipped_update_count
            penalized_w = apply_skipped_penalties(
                plan.optimizer,
                _select_terms(objective, plan, column_indices),
                w[column_indices],
                selected_state,
                learning_rate,
                t,
                skipped_update_count,
                step_count,
            )
            parameter_change[column_indices] += quadrature_weight * (
                penalized_w - w[column_indices]
            )
    return np.where(w, parameter_change, 0)


def _select_terms(objective: Objective, plan: Plan, column_indices: Array) -> StepTerms:
    """Return the penalties, bounds and scales of the columns `column_indices`."""
    gradient_scale: Array | float = 1
    step_scale: Array | float = 1
    if plan.scaling:
        gradient_scale = objective.remove_padding(plan.scaling.gradient_scale)[column_indices]
        step_scale = objective.remove_padding(plan.scaling.step_scale)[column_indices]
    return StepTerms(
        l1=objective.l1[column_indices],
        l2=objective.l2[column_indices],
        lower_bounds=objective.lower_bounds[column_indices],
        upper_bounds=objective.upper_bounds[column_indices],
        gradient_scale=gradient_scale,
        step_scale=step_scale,
    )


def apply_skipped_penalties(
    optimizer: Optimizer,
    terms: StepTerms,
    w: Array,
    selected_state: dict[str, Array],
    learning_rate: float,
    t: int,
    skipped_update_count: float,
    step_count: float,
) -> Array:
    """Return the coefficients `w` after `skipped_update_count` updates with no loss gradient.

    An optimizer without a proximal step receives the total penalty gradient of those updates in
    `step_count` equal steps. `terms` and `selected_state` are restricted to the entries in `w`, and
    `t` is the current update number. The weight decay is that of `optimizer`.
    """
    learning_rate = apply_rate_factor(optimizer, learning_rate, selected_state)
    l1, l2, _, lower_bounds, upper_bounds, gradient_scale, step_scale = cast(
        tuple[Array, ...], terms
    )
    w = w * max(1 - learning_rate * optimizer.get_weight_decay(), 0) ** skipped_update_count
    g = (np.sign(w) * l1 + l2 * w) * skipped_update_count / step_count * (not optimizer.proximal)
    scaled_w = w / np.where(step_scale, step_scale, np.inf)
    parameter_change, step_size = compute_update(
        optimizer, scaled_w, gradient_scale * g, learning_rate, t, selected_state
    )
    parameter_change = np.where(step_scale, step_scale * parameter_change, 0)
    if step_size is None:
        penalized_w = soft_threshold(w, step_count * abs(parameter_change))
    elif optimizer.dual_averaging:
        step_size = step_size * gradient_scale * step_scale
        penalized_w = soft_threshold(w + parameter_change, step_size * l1) / (1 + step_size * l2)
    else:
        step_size = step_size * gradient_scale * step_scale
        penalized_w = (
            soft_threshold(w, skipped_update_count * step_size * l1)
            * (1 + step_size * l2) ** -skipped_update_count
        )
    return np.where(l1 + l2, penalized_w, w).clip(lower_bounds, upper_bounds)
