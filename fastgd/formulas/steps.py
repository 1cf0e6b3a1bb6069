"""One step of an optimizer, with clipping, scaling, penalties, weight decay and bounds."""

import math
from typing import Any, NamedTuple

from fastgd.device.namespace import Array, get_namespace
from fastgd.formulas.global_updates import update_global_state
from fastgd.formulas.updates import compute_evaluation_point, compute_update, soft_threshold
from fastgd.optimizers import Optimizer


class StepTerms(NamedTuple):
    """Arrays that broadcast against the parameters. A term that is None is skipped."""

    l1: Array | None = None
    l2: Array | None = None
    weight_decay: Array | None = None
    lower_bounds: Array | None = None  # None if and only if `upper_bounds` is None.
    upper_bounds: Array | None = None
    gradient_scale: Array | None = None  # Multiplies the gradient that the optimizer receives.
    step_scale: Array | None = None  # Multiplies the optimizer's step. 0 fixes a parameter.


def compute_next_parameters(
    optimizer: Optimizer,
    terms: StepTerms,
    w: Array,
    g: Array,
    learning_rate: float,
    t: int,
    state: dict[str, Array],
    clip_norm: float = math.inf,
    skipped_update_counts: Array | None = None,
    loss: Any = 0.0,
) -> Array:
    """Return the parameters `w` after update `t`, and replace the arrays in `state`.

    The gradient `g` excludes the penalty, and is clipped to the norm `clip_norm` with the L2 term.
    `skipped_update_counts` is the number of updates that each parameter has skipped since its
    previous one. This update also applies their penalties. `loss` is the batch's mean loss without
    the penalty, which is read only if `optimizer.uses_loss`.
    """
    xp = get_namespace(w)
    l1 = terms.l1
    if terms.l2 is not None and not optimizer.dual_averaging:
        g = g + terms.l2 * w
    clip_factor = 1.0
    if clip_norm < math.inf:
        clip_factor = _compute_clipping_factor(_multiply(g, terms.gradient_scale), clip_norm)
        g = g * clip_factor
    if skipped_update_counts is not None and l1 is not None and not optimizer.dual_averaging:
        l1 = l1 * (1 + skipped_update_counts)
    terms = terms._replace(l1=l1)
    if not optimizer.is_elementwise:
        full_g = _add_subgradient(optimizer, terms, w, g, learning_rate, skipped_update_counts)
        if optimizer.uses_loss:  # Clipping scales the loss with its gradient.
            loss = clip_factor * _compute_scaled_loss(optimizer, terms, w, full_g, loss)
        learning_rate = _run_reductions(optimizer, terms, w, full_g, learning_rate, t, state, loss)
    if skipped_update_counts is not None and terms.weight_decay is not None:
        w = w * (1 - learning_rate * terms.weight_decay) ** skipped_update_counts
    g = _add_subgradient(optimizer, terms, w, g, learning_rate, skipped_update_counts)
    stepped_w, step_size = _apply_scaled_update(optimizer, terms, w, g, learning_rate, t, state)
    base_w = stepped_w
    if optimizer.has_base_iterate:
        base_w = stepped_w + _multiply(state["offset"], terms.step_scale)
    new_w = base_w
    if terms.weight_decay is not None:
        new_w = new_w - learning_rate * terms.weight_decay * w
    if step_size is not None:
        new_w = _apply_proximal_step(optimizer, terms, new_w, step_size, skipped_update_counts)
    elif l1 is not None:  # Without a proximal step, L1 truncates a sign change at 0.
        new_w = xp.where((l1 > 0) & (new_w * xp.where(w != 0, w, -g) <= 0), 0.0, new_w)
    new_w = _project_to_bounds(terms, new_w)
    if not optimizer.has_base_iterate or new_w is base_w:
        return new_w
    base_shift = new_w - base_w
    w_shift = optimizer.get_base_weight(*(state[name] for name in optimizer.state)) * base_shift
    state["offset"] = state["offset"] + _divide_by_step_scale(terms, base_shift - w_shift)
    return _project_to_bounds(terms, stepped_w + w_shift)


def compute_model(optimizer: Optimizer, terms: StepTerms, w: Array, state: dict[str, Any]) -> Array:
    """Return the parameters that a result holds: the evaluation point for `w` and `state`."""
    if not optimizer.has_evaluation_point:
        return w
    scaled_w = _divide_by_step_scale(terms, w)
    scaled_change = compute_evaluation_point(optimizer, scaled_w, state) - scaled_w
    return _project_to_bounds(terms, _add_scaled_change(terms, w, scaled_change))


def _project_to_bounds(terms: StepTerms, w: Array) -> Array:
    """Return `w` limited to the bounds of `terms`."""
    if terms.lower_bounds is None:
        return w
    xp = get_namespace(w)
    return xp.minimum(xp.maximum(w, terms.lower_bounds), terms.upper_bounds)


def _divide_by_step_scale(terms: StepTerms, values: Array) -> Array:
    """Return `values / terms.step_scale`, with 0 for the parameters that are not fitted."""
    step_scale = terms.step_scale
    if step_scale is None:
        return values
    return values / get_namespace(values).where(step_scale != 0, step_scale, math.inf)


def _add_scaled_change(terms: StepTerms, w: Array, scaled_change: Array) -> Array:
    """Return `w + terms.step_scale * scaled_change`, or `w` where the step scale is 0."""
    step_scale = terms.step_scale
    if step_scale is None:
        return w + scaled_change
    return get_namespace(w).where(step_scale != 0, w + step_scale * scaled_change, w)


def _compute_scaled_loss(
    optimizer: Optimizer, terms: StepTerms, w: Array, g: Array, batch_loss: Any
) -> Any:
    """Return `batch_loss` plus L2 minus the optimizer's minimum, in the scale of the scaled `g`."""
    xp = get_namespace(w)
    loss = batch_loss - optimizer.get_min_loss()
    if terms.l2 is not None:
        loss = loss + xp.sum(xp.where(_find_fitted_entries(terms, w), terms.l2 / 2 * w**2, 0.0))
    if terms.gradient_scale is None:
        return loss
    scaled_g = g * terms.gradient_scale
    decrease = xp.sum(_multiply(scaled_g * g, terms.step_scale))
    return loss * xp.where(decrease > 0, xp.sum(scaled_g**2) / decrease, 1.0)


def _find_fitted_entries(terms: StepTerms, w: Array) -> Array:
    """Return a mask of the entries of `w` whose step scale is not 0."""
    xp = get_namespace(w)
    return xp.ones_like(w, dtype=xp.bool) if terms.step_scale is None else terms.step_scale != 0


def _run_reductions(
    optimizer: Optimizer,
    terms: StepTerms,
    w: Array,
    g: Array,
    learning_rate: float,
    t: int,
    state: dict[str, Array],
    loss: Any,
) -> Any:
    """Call `update_global_state` on scaled parameters, and return its learning rate."""
    is_fitted = _find_fitted_entries(terms, w)
    scaled_g = _multiply(g, terms.gradient_scale)
    scaled_w = _divide_by_step_scale(terms, w)
    return update_global_state(
        optimizer, scaled_w, scaled_g, learning_rate, t, state, loss, is_fitted
    )


def _multiply(values: Array, factors: Array | None) -> Array:
    """Return `values * factors`, or `values` if `factors` is None."""
    return values if factors is None else values * factors


def _compute_clipping_factor(g: Array, clip_norm: float) -> Array:
    """Return `min(clip_norm / |g|, 1)`. The norm is computed without overflow."""
    xp = get_namespace(g)
    max_magnitude = xp.max(abs(g))
    divisor = xp.where(max_magnitude > 0, max_magnitude, 1.0)
    norm = divisor * xp.sqrt(xp.sum((g / divisor) ** 2))
    return clip_norm / xp.where(norm < clip_norm, clip_norm, norm)


def _add_subgradient(
    optimizer: Optimizer,
    terms: StepTerms,
    w: Array,
    g: Array,
    learning_rate: float,
    skipped_update_counts: Array | None,
) -> Array:
    """Return `g` plus the L1 and skipped L2 gradients, unless `optimizer` is proximal."""
    if optimizer.proximal:
        return g
    if terms.l2 is not None and skipped_update_counts is not None:
        skipped_l2 = terms.l2 * skipped_update_counts
        step_size = _multiply(_multiply(learning_rate, terms.gradient_scale), terms.step_scale)
        g = g + skipped_l2 * w / (1 + step_size * skipped_l2)
    if terms.l1 is None:
        return g
    xp = get_namespace(w)
    return xp.where(w != 0, g + terms.l1 * xp.sign(w), soft_threshold(g, terms.l1))


def _apply_scaled_update(
    optimizer: Optimizer,
    terms: StepTerms,
    w: Array,
    g: Array,
    learning_rate: float,
    t: int,
    state: dict[str, Array],
) -> tuple[Array, Array | None]:
    """Return `w` after `compute_update` on scaled parameters, and the scaled step size."""
    scaled_w = _divide_by_step_scale(terms, w)
    scaled_g = _multiply(g, terms.gradient_scale)
    change, step_size = compute_update(optimizer, scaled_w, scaled_g, learning_rate, t, state)
    return _add_scaled_change(terms, w, change), step_size


def _apply_proximal_step(
    optimizer: Optimizer,
    terms: StepTerms,
    w: Array,
    scaled_step_size: Array,
    skipped_update_counts: Array | None,
) -> Array:
    """Return `w` after the proximal step of L1, and of the L2 terms that the gradient omits."""
    l1 = terms.l1
    l2 = terms.l2
    if not optimizer.dual_averaging:
        l2 = None if skipped_update_counts is None or l2 is None else l2 * skipped_update_counts
    if l1 is None and l2 is None:
        return w
    step_size = _multiply(_multiply(scaled_step_size, terms.gradient_scale), terms.step_scale)
    if l1 is not None:
        w = soft_threshold(w, step_size * l1)
    return w if l2 is None else w / (1 + step_size * l2)
