"""One parameter's update: the optimizer's formula in scaled coordinates, then the penalties.

The optimizer receives the gradient `gradient_scale * g` and the parameter `w / step_scale`. The
change that it returns is multiplied by `step_scale`.
"""

from typing import Any

from numba.extending import overload

from fastgd.jit import inline
from fastgd.jit.dispatch import INLINE_OPTIONS, dispatch_by_trait, dispatch_trait
from fastgd.jit.functions import clip, soft_threshold
from fastgd.optimizer_base import compute_evaluation_point, get_base_weight, step_size, update

# One parameter's values of the optimizer's `state`.
type Slots = tuple[float, ...]
# `gradient_scale` and `step_scale`.
type Scales = tuple[float, float]
# `l1`, `l2`, the weight decay, the lower bound and the upper bound.
type PenaltyTerms = tuple[float, float, float, float, float]

L1_TERM = 0
L2_TERM = 1
WEIGHT_DECAY_TERM = 2

get_initial_slots = dispatch_trait("state_values")
is_proximal = dispatch_trait("proximal")
is_dual_averaging = dispatch_trait("dual_averaging")
is_elementwise = dispatch_trait("is_elementwise")
uses_loss = dispatch_trait("uses_loss")
has_evaluation_point = dispatch_trait("has_evaluation_point")
has_base_iterate = dispatch_trait("has_base_iterate")


def apply_optimizer(
    optimizer: Any, w: float, g: float, learning_rate: float, t: float, slots: Slots
) -> tuple[float, Slots]:
    """Return the optimizer's change in `w` and its new slots. Requires a compiled caller."""
    raise NotImplementedError


@overload(apply_optimizer, jit_options=INLINE_OPTIONS, strict=False)
def _select_apply_optimizer(
    optimizer: Any, w: Any, g: Any, learning_rate: Any, t: Any, slots: Any
) -> Any:
    def apply_stateless_update(
        optimizer: Any, w: Any, g: Any, learning_rate: Any, t: Any, slots: Any
    ) -> Any:
        return update(optimizer, w, g, learning_rate, t), slots

    def apply_stateful_update(
        optimizer: Any, w: Any, g: Any, learning_rate: Any, t: Any, slots: Any
    ) -> Any:
        change_and_slots = update(optimizer, w, g, learning_rate, t, *slots)
        return change_and_slots[0], change_and_slots[1:]

    return apply_stateful_update if len(slots) else apply_stateless_update


@inline
def add_l2_gradient(optimizer: Any, w: Any, g: Any, l2: Any) -> Any:
    """Return `g + l2 * w`, or `g` under dual averaging, whose proximal step applies `l2`."""
    return g if is_dual_averaging(optimizer) else g + l2 * w


@inline
def take_gradient_step(
    optimizer: Any, w: float, g: float, slots: Slots, scales: Scales, learning_rate: float, t: float
) -> tuple[float, Slots]:
    """Return the parameter and its slots after the optimizer's update number `t`."""
    gradient_scale, step_scale = scales
    scaled_change, new_slots = apply_optimizer(
        optimizer, w / step_scale, gradient_scale * g, learning_rate, t, slots
    )
    if step_scale == 0:  # In padding entries, the optimizer's formula may divide 0 by 0.
        return w, slots
    return w + step_scale * scaled_change, new_slots


@inline
def evaluate_parameter(optimizer: Any, w: float, slots: Slots, step_scale: float) -> float:
    """Return the optimizer's evaluation point for the parameter `w`."""
    scaled_w = w / step_scale
    scaled_change = compute_evaluation_point(optimizer, scaled_w, *slots) - scaled_w
    return w + step_scale * scaled_change if step_scale else w


@inline
def add_subgradient(
    w: float,
    g: float,
    scales: Scales,
    penalty: PenaltyTerms,
    learning_rate: float,
    missed_count: float,
) -> float:
    """Return `g` plus the penalty gradients of an optimizer without a proximal step.

    They are the minimum-norm L1 subgradient (Andrew and Gao, 2007), and the L1 and L2 gradients of
    `missed_count` earlier updates.
    """
    l1 = penalty[L1_TERM] * (1 + missed_count)
    l2 = penalty[L2_TERM]
    if missed_count:
        scale_product = scales[0] * scales[1]
        g += l2 * w * missed_count / (1 + learning_rate * scale_product * l2 * missed_count)
    return g + l1 if w > 0 else g - l1 if w < 0 else soft_threshold(g, l1)


def _update_iterate(
    optimizer: Any,
    w: float,
    g: float,
    slots: Slots,
    scales: Scales,
    penalty: PenaltyTerms,
    learning_rate: float,
    t: float,
    missed_count: float,
) -> tuple[float, Slots]:
    """Take a gradient step for a `g` from `add_l2_gradient`, then apply the other penalties.

    The L1 and L2 penalties of `missed_count` earlier updates are applied implicitly, so that they
    cannot move `w` across 0.
    """
    l1, l2, weight_decay, lower_bound, upper_bound = penalty
    scale_product = scales[0] * scales[1]
    orthant_sign = 0.0
    if not is_proximal(optimizer):  # An orthant-wise step.
        g = add_subgradient(w, g, scales, penalty, learning_rate, missed_count)
        orthant_sign = w if w else -g
    stepped_w, slots = take_gradient_step(optimizer, w, g, slots, scales, learning_rate, t)
    w = stepped_w - learning_rate * weight_decay * w

    prox_step = 0.0
    if is_proximal(optimizer) and scale_product:
        prox_step = scale_product * step_size(optimizer, learning_rate, t, *slots)
    if is_dual_averaging(optimizer):
        w = soft_threshold(w, prox_step * l1) / (1 + prox_step * l2)
    elif is_proximal(optimizer):
        w = soft_threshold(w, prox_step * l1 * (1 + missed_count))
    elif l1 > 0 and w * orthant_sign <= 0:
        w = 0.0
    if missed_count and not is_dual_averaging(optimizer):
        w /= 1 + prox_step * l2 * missed_count
    return clip(w, lower_bound, upper_bound), slots


def _update_base_iterate(
    optimizer: Any,
    w: float,
    g: float,
    slots: Slots,
    scales: Scales,
    penalty: PenaltyTerms,
    learning_rate: float,
    t: float,
    missed_count: float,
) -> tuple[float, Slots]:
    """Like `_update_iterate`, but apply the penalties to the base iterate `w + slots[0]`."""
    l1, l2, weight_decay, lower_bound, upper_bound = penalty
    gradient_scale, step_scale = scales
    stepped_w, slots = take_gradient_step(optimizer, w, g, slots, scales, learning_rate, t)
    base_w = stepped_w + step_scale * slots[0]
    prox_step = gradient_scale * step_scale * step_size(optimizer, learning_rate, t, *slots)
    penalized_w = soft_threshold(
        base_w - learning_rate * weight_decay * w, prox_step * l1 * (1 + missed_count)
    )
    if missed_count:
        penalized_w /= 1 + prox_step * l2 * missed_count
    base_shift = clip(penalized_w, lower_bound, upper_bound) - base_w
    w_shift = get_base_weight(optimizer, *slots) * base_shift
    offset = slots[0] + ((base_shift - w_shift) / step_scale if step_scale else 0.0)
    return clip(stepped_w + w_shift, lower_bound, upper_bound), (offset, *slots[1:])


update_parameter = dispatch_by_trait("has_base_iterate", _update_base_iterate, _update_iterate)
