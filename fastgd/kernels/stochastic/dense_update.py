"""Update a contiguous range of parameters with SIMD vectors, given their gradient."""

from typing import Any

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.indirect import call_indirectly
from fastgd.jit.memory import flatten, load, load_rows, store, store_rows
from fastgd.jit.simd import (
    LANES,
    broadcast_to_vector,
    fill_first_lanes,
    sum_lanes,
    vectorize_over_lanes,
)
from fastgd.jit.tuples import map_over_tuples
from fastgd.kernels.stochastic.clipping import make_clip_factor
from fastgd.kernels.stochastic.global_update import (
    accumulate_parameter,
    combine_lanes,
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
    STEP_SCALE_ROW,
    KernelState,
    count_update,
    load_global_state,
    load_penalty,
    load_scales,
    write_model,
)
from fastgd.kernels.stochastic.update import (
    L2_TERM,
    add_l2_gradient,
    get_initial_slots,
    is_dual_averaging,
    take_gradient_step,
    update_parameter,
)

_step_lanes = vectorize_over_lanes(take_gradient_step)
_update_lanes = vectorize_over_lanes(update_parameter)
_accumulate_lanes = vectorize_over_lanes(accumulate_parameter)
_broadcast_totals = map_over_tuples(broadcast_to_vector)


@kernel
def apply_gradient(
    state: KernelState, gradient: np.ndarray, learning_rate: float, loss: float, out: np.ndarray
) -> None:
    """Take one step for the mean `loss` and its flat `gradient`, and write the model to `out`."""
    update_all_parameters(state, gradient, 1.0, learning_rate, loss)
    write_model(state, out)


@inline
def update_all_parameters(
    state: KernelState,
    gradient: np.ndarray,
    gradient_factor: float,
    learning_rate: float,
    batch_loss: float = 0.0,
) -> None:
    """Call `update_range` for all parameters, and count the step."""
    update_range(state, gradient, gradient_factor, learning_rate, 0, state.w.size, batch_loss)
    count_update(state, 1.0)


def _update_with_global_state(
    stale_state: KernelState,
    gradient: np.ndarray,
    gradient_factor: float,
    learning_rate: float,
    start: int,
    stop: int,
    batch_loss: float = 0.0,
) -> None:
    """Implement `update_range` in two passes, the first of which computes reductions."""
    state = load_global_state(stale_state)
    optimizer = state.optimizer
    w = flatten(state.w)
    t = state.counters[0].update_count + 1
    clip_factor = 1.0
    if state.clip_norm < np.inf:
        clip_factor = _compute_clip_factor(state.clip_norm, state, gradient, gradient_factor)
    initial_totals = get_initial_totals(optimizer)
    lane_totals = _broadcast_totals(initial_totals)
    for j in range(start, stop, LANES):
        old_w = load(w, j)
        scales = load_scales(state, j)
        scaled_w = old_w / scales[STEP_SCALE_ROW] if state.scales.shape[1] else old_w
        penalty = load_penalty(state, j)
        loss_gradient = gradient_factor * load(gradient, j)
        g = clip_factor * add_l2_gradient(optimizer, old_w, loss_gradient, penalty[L2_TERM])
        slots = load_rows(state.slots, j, get_initial_slots(optimizer))
        lane_totals, slots = _accumulate_lanes(
            optimizer,
            lane_totals,
            old_w,
            scaled_w,
            g,
            slots,
            scales,
            penalty,
            learning_rate,
            t,
            0.0,
        )
        store_rows(state.slots, j, slots)
    totals = combine_lanes(initial_totals, lane_totals)
    new_state, learning_rate = finish_reductions(
        state, totals, learning_rate, batch_loss, clip_factor
    )
    _update_elementwise(new_state, gradient, gradient_factor, learning_rate, start, stop)


@inline
def _update_elementwise(
    state: KernelState,
    gradient: np.ndarray,
    gradient_factor: float,
    learning_rate: float,
    start: int,
    stop: int,
    batch_loss: float = 0.0,
) -> None:
    """Implement `update_range` for the global variables that `state.optimizer` contains."""
    should_apply_all_terms = _has_other_terms(state) or state.counters[0].sum_factor != 0
    if should_apply_all_terms or is_dual_averaging(state.optimizer):
        _update_range_with_all_terms(state, gradient, gradient_factor, learning_rate, start, stop)
    else:
        _update_range_with_l2_only(state, gradient, gradient_factor, learning_rate, start, stop)


@inline
def _has_other_terms(state: KernelState) -> bool:
    """Return whether `state` has clipping, bounds, or any penalty but a uniform L2."""
    has_other_penalty = state.l1 != 0 or state.weight_decay != 0 or state.penalties.shape[1] > 0
    return has_other_penalty or state.clip_norm < np.inf


def _call_update(
    state: KernelState,
    gradient: np.ndarray,
    gradient_factor: float,
    learning_rate: float,
    start: int,
    stop: int,
    batch_loss: float = 0.0,
) -> None:
    """Implement `update_range` for a state from `make_indirect_dense_state`."""
    arguments = state, gradient, gradient_factor, learning_rate, np.intp(start), np.intp(stop)
    call_indirectly(state.optimizer.address, state.optimizer.settings, arguments)


# `update_range(state, gradient, gradient_factor, learning_rate, start, stop, batch_loss)` updates
# the flat parameters `state.w[start:stop]`. The range must include all parameters under clipping,
# and unless the optimizer `is_elementwise`. The loss gradient is `gradient_factor * gradient`,
# where `gradient[0]` corresponds to `state.w[start]`. `batch_loss` is the batch's mean loss, which
# is read only if the optimizer `uses_loss`.
update_range = dispatch_update(_call_update, _update_elementwise, _update_with_global_state)


def make_indirect_dense_state(state: KernelState) -> KernelState:
    """Return `state` for kernels that all optimizers share, with only the update that it needs."""
    is_averaged = state.average_from < np.inf
    needs_all_terms = (
        _has_other_terms(state) or is_averaged or state.optimizer.formula_class.dual_averaging
    )
    function = _apply_all_terms if needs_all_terms else _apply_l2_only
    return make_indirect_state(state, function, (np.empty(0), 0.0, 0.0, 0, 0))


def _apply_l2_only(
    reference: Any,
    state: KernelState,
    gradient: np.ndarray,
    gradient_factor: float,
    learning_rate: float,
    start: int,
    stop: int,
) -> float:
    """Call `_update_range_with_l2_only` for the optimizer `reference.formula`."""
    _update_range_with_l2_only(
        restore_optimizer(reference, state), gradient, gradient_factor, learning_rate, start, stop
    )
    return 0.0


def _apply_all_terms(
    reference: Any,
    state: KernelState,
    gradient: np.ndarray,
    gradient_factor: float,
    learning_rate: float,
    start: int,
    stop: int,
) -> float:
    """Call `_update_range_with_all_terms` for the optimizer `reference.formula`."""
    _update_range_with_all_terms(
        restore_optimizer(reference, state), gradient, gradient_factor, learning_rate, start, stop
    )
    return 0.0


@inline
def _update_range_with_l2_only(
    state: KernelState,
    gradient: np.ndarray,
    gradient_factor: float,
    learning_rate: float,
    start: int,
    stop: int,
) -> None:
    """Implement `update_range` for a uniform L2 penalty, without clipping or averaging."""
    optimizer = state.optimizer
    w = flatten(state.w)
    t = state.counters[0].update_count + 1
    for j in range(start, stop, LANES):
        old_w = load(w, j)
        slots = load_rows(state.slots, j, get_initial_slots(optimizer))
        l2 = fill_first_lanes(state.coefficient_count - j, state.l2)
        g = gradient_factor * load(gradient, j - start) + l2 * old_w
        new_w, slots = _step_lanes(
            optimizer, old_w, g, slots, load_scales(state, j), learning_rate, t
        )
        store_rows(state.slots, j, slots)
        store(w, j, new_w)


@inline
def _update_range_with_all_terms(
    state: KernelState,
    gradient: np.ndarray,
    gradient_factor: float,
    learning_rate: float,
    start: int,
    stop: int,
) -> None:
    """Implement `update_range` for any penalty, with optional clipping and averaging."""
    optimizer = state.optimizer
    w = flatten(state.w)
    sum_offset = flatten(state.sum_offset)
    t = state.counters[0].update_count + 1
    sum_factor = state.counters[0].sum_factor
    clip_factor = 1.0
    if state.clip_norm < np.inf:
        clip_factor = _compute_clip_factor(state.clip_norm, state, gradient, gradient_factor)
    for j in range(start, stop, LANES):
        old_w = load(w, j)
        scales = load_scales(state, j)
        penalty = load_penalty(state, j)
        loss_gradient = gradient_factor * load(gradient, j - start)
        g = clip_factor * add_l2_gradient(optimizer, old_w, loss_gradient, penalty[L2_TERM])
        slots = load_rows(state.slots, j, get_initial_slots(optimizer))
        new_w, slots = _update_lanes(
            optimizer, old_w, g, slots, scales, penalty, learning_rate, t, 0.0
        )
        store_rows(state.slots, j, slots)
        store(w, j, new_w)
        if sum_factor:
            store(sum_offset, j, load(sum_offset, j) - sum_factor * (new_w - old_w))


@inline
def _sum_squares(
    divisor: float, state: KernelState, gradient: np.ndarray, gradient_factor: float
) -> float:
    """Return the sum of `(g / divisor) ** 2` over the entries of the optimizer's gradient `g`.

    `g` is the scaled sum of `gradient_factor * gradient` and the L2 gradient.
    """
    w = flatten(state.w)
    squared_sums = broadcast_to_vector(0.0)
    for j in range(0, len(w), LANES):
        l2 = load_penalty(state, j)[L2_TERM]
        g = add_l2_gradient(state.optimizer, load(w, j), gradient_factor * load(gradient, j), l2)
        g = g * load_scales(state, j)[GRADIENT_SCALE_ROW] / divisor
        squared_sums += g * g
    return sum_lanes(squared_sums)


_compute_clip_factor = make_clip_factor(_sum_squares)
