"""The first pass of an optimizer with global state: its reductions and its new global variables.

A stepper starts from `get_initial_totals`, calls `accumulate_parameter` for each parameter, and
passes the totals to `finish_reductions`. It then updates the parameters as for any optimizer.
"""

from typing import Any

from numba.extending import overload

from fastgd.jit import inline
from fastgd.jit.dispatch import (
    INLINE_OPTIONS,
    dispatch_by_trait,
    dispatch_trait,
    get_formula_attribute,
)
from fastgd.jit.simd import find_max_lane, maximum, sum_lanes
from fastgd.jit.tuples import convert_to_floats, map_over_tuples
from fastgd.kernels.stochastic.state import KernelState, load_global_state
from fastgd.kernels.stochastic.update import (
    L2_TERM,
    PenaltyTerms,
    Scales,
    Slots,
    add_subgradient,
    is_proximal,
)
from fastgd.optimizer_base import (
    RATE_FACTOR_NAME,
    Optimizer,
    get_min_loss,
    prepare_update,
    update_global_state,
)

# The three sums that `_append_scaled_loss` requires, followed by the optimizer's `reductions`.
type Totals = tuple[float, ...]

_get_reduction_identities = dispatch_trait("reduction_identities")


@inline
def _combine_term(identity: float, total: float, term: float) -> float:
    """Return `total` combined with `term`, by the reduction that has this `identity`."""
    return total + term if identity == 0 else maximum(term, total)


@inline
def _combine_lanes(identity: float, totals: Any) -> float:
    """Return the reduction that has this `identity`, over the lanes of the vector `totals`."""
    return sum_lanes(totals) if identity == 0 else find_max_lane(totals)


_combine_terms = map_over_tuples(_combine_term)
combine_lanes = map_over_tuples(_combine_lanes)


@inline
def get_initial_totals(optimizer: Any) -> Totals:
    """Return the `Totals` of no parameters."""
    return (0.0, 0.0, 0.0, *_get_reduction_identities(optimizer))


def _prepare_parameter(
    optimizer: Any, w: float, g: float, learning_rate: float, t: float, slots: Slots
) -> tuple[tuple[float, ...], Slots]:
    """Return the terms and the slots from `prepare_update`. Requires a compiled caller."""
    raise NotImplementedError


@overload(_prepare_parameter, jit_options=INLINE_OPTIONS, strict=False)
def _select_preparation(
    optimizer: Any, w: Any, g: Any, learning_rate: Any, t: Any, slots: Any
) -> Any:
    term_count = len(get_formula_attribute(optimizer, "reductions"))

    def split_outputs(
        optimizer: Any, w: Any, g: Any, learning_rate: Any, t: Any, slots: Any
    ) -> Any:
        outputs = convert_to_floats(prepare_update(optimizer, w, g, learning_rate, t, *slots))
        return outputs[:term_count], outputs[term_count:]

    is_defined = get_formula_attribute(optimizer, "prepare_update") is not Optimizer.prepare_update
    return (
        split_outputs
        if is_defined
        else lambda optimizer, w, g, learning_rate, t, slots: ((), slots)
    )


@inline
def accumulate_parameter(
    optimizer: Any,
    totals: Totals,
    w: float,
    scaled_w: float,
    g: float,
    slots: Slots,
    scales: Scales,
    penalty: PenaltyTerms,
    learning_rate: float,
    t: float,
    missed_count: float,
) -> tuple[Totals, Slots]:
    """Return `totals` with one more parameter's terms, and that parameter's new slots.

    `scaled_w` is `w` divided by its step scale. The other arguments are those of
    `update_parameter`.
    """
    gradient_scale, step_scale = scales
    if not is_proximal(optimizer):
        g = add_subgradient(w, g, scales, penalty, learning_rate, missed_count)
    scaled_g = gradient_scale * g
    terms, new_slots = _prepare_parameter(optimizer, scaled_w, scaled_g, learning_rate, t, slots)
    loss_terms = penalty[L2_TERM] * w * w, scaled_g * scaled_g, scaled_g * step_scale * g
    new_totals = _combine_terms(get_initial_totals(optimizer), totals, loss_terms + terms)
    if step_scale == 0:  # The entry is padding, or a parameter that is not fitted.
        return totals, slots
    return new_totals, new_slots


@inline
def finish_reductions(
    state: KernelState, totals: Totals, learning_rate: float, batch_loss: float, clip_factor: float
) -> tuple[KernelState, float]:
    """Update the global variables in `state.counters`, given the `totals` of all parameters.

    `state` is from `load_global_state`, `batch_loss` is the batch's mean loss, and `clip_factor`
    has multiplied its gradient. Return the state and the learning rate with which to update the
    parameters.
    """
    counters = state.counters[0]
    inputs = _get_global_inputs(state, totals, batch_loss, clip_factor)
    t = counters.update_count + 1
    variables = convert_to_floats(update_global_state(state.optimizer, learning_rate, t, *inputs))
    for variable_index in range(len(variables)):
        counters.global_state[variable_index] = variables[variable_index]
    new_state = load_global_state(state)
    return new_state, apply_rate_factor(new_state.optimizer, learning_rate)


def _append_scaled_loss(
    state: KernelState, totals: Totals, batch_loss: float, clip_factor: float
) -> Totals:
    """Return the optimizer's reductions, followed by the loss whose gradient it receives.

    The loss is multiplied by `clip_factor`. In scaled coordinates, it is also multiplied by the
    ratio of the decrease that the scaled gradient predicts for a step along it to the decrease of
    the unscaled loss.
    """
    doubled_penalty, scaled_decrease, unscaled_decrease = totals[:3]
    loss = clip_factor * (batch_loss + doubled_penalty / 2 - get_min_loss(state.optimizer))
    if state.scales.shape[1] and unscaled_decrease > 0:
        loss *= scaled_decrease / unscaled_decrease
    return (*totals[3:], loss)


_get_global_inputs = dispatch_by_trait(
    "uses_loss", _append_scaled_loss, lambda state, totals, batch_loss, clip_factor: totals[3:]
)


def apply_rate_factor(optimizer: Any, learning_rate: float) -> float:
    """Return `learning_rate` times any `optimizer.rate_factor`. Requires a compiled caller."""
    raise NotImplementedError


@overload(apply_rate_factor, jit_options=INLINE_OPTIONS, strict=False)
def _select_rate_factor(optimizer: Any, learning_rate: Any) -> Any:
    if RATE_FACTOR_NAME in get_formula_attribute(optimizer, "global_state"):
        return lambda optimizer, learning_rate: optimizer.rate_factor * learning_rate
    return lambda optimizer, learning_rate: learning_rate
