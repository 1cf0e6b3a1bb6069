"""The reductions and the global variables of optimizers, for arrays of parameters."""

import math
from typing import Any

import numpy as np

from fastgd import optimizers
from fastgd.device.namespace import Array, get_namespace
from fastgd.formulas.updates import has_custom_method, vectorize_method
from fastgd.optimizer_base import RATE_FACTOR_NAME


def update_global_state(
    optimizer: optimizers.Optimizer,
    w: Array,
    g: Array,
    learning_rate: float,
    t: int,
    state: dict[str, Any],
    loss: Any,
    is_fitted: Array,
) -> Any:
    """Replace the arrays in `state` by their values before `compute_update` of update `t`.

    `loss` is the function whose gradient is `g`, minus `optimizer.get_min_loss()`. Reductions
    include only the parameters where `is_fitted` is true. Return the learning rate of the update.
    """
    xp = get_namespace(w)
    if has_custom_method(optimizer, "prepare_update"):
        terms = _compute_custom_terms(optimizer, w, g, learning_rate, t, state)
    elif isinstance(optimizer, optimizers.Prodigy):
        terms = _compute_prodigy_terms(optimizer, w, g, learning_rate, t, state)
    else:
        terms = [g**2] if isinstance(optimizer, optimizers.Polyak) else []
    totals = [
        xp.sum(xp.where(is_fitted, term, 0.0))
        if reduction == "sum"
        else xp.max(xp.where(is_fitted, term, -math.inf))
        for term, reduction in zip(terms, optimizer.reductions.values(), strict=True)
    ]
    if has_custom_method(optimizer, "update_global_state"):
        method = vectorize_method(
            optimizer, "update_global_state", state, len(optimizer.global_state)
        )
        new_values = method(learning_rate, float(t), *totals, *[loss] * optimizer.uses_loss)
        state.update(zip(optimizer.global_state, np.atleast_1d(new_values), strict=True))
    elif isinstance(optimizer, optimizers.Prodigy):
        _update_prodigy_distance(optimizer, totals, learning_rate, t, state)
    else:  # Polyak's step size is `rate_factor * learning_rate`.
        max_decrease = learning_rate * totals[0]
        gap = xp.where(loss < 0, 0.0, loss)
        state[RATE_FACTOR_NAME] = xp.where(gap >= max_decrease, 1.0, gap / max_decrease)
    return apply_rate_factor(optimizer, learning_rate, state)


def apply_rate_factor(
    optimizer: optimizers.Optimizer, learning_rate: float, state: dict[str, Any]
) -> Any:
    """Return `learning_rate` times the global variable "rate_factor" of `state`, if it exists."""
    if RATE_FACTOR_NAME in optimizer.global_state:
        return learning_rate * state[RATE_FACTOR_NAME]
    return learning_rate


def _compute_custom_terms(
    optimizer: optimizers.Optimizer,
    w: Array,
    g: Array,
    learning_rate: float,
    t: int,
    state: dict[str, Any],
) -> list[Array]:
    """Return the terms from `optimizer.prepare_update`, and replace the arrays in `state`."""
    term_count = len(optimizer.reductions)
    output_count = term_count + len(optimizer.state)
    outputs = vectorize_method(optimizer, "prepare_update", state, output_count)(
        w, g, learning_rate, float(t), *(state[state_name] for state_name in optimizer.state)
    )
    output_arrays = [outputs] if output_count == 1 else list(outputs)
    state.update(zip(optimizer.state, output_arrays[term_count:], strict=True))
    return output_arrays[:term_count]


def _get_prodigy_scales(
    optimizer: optimizers.Prodigy, t: int, state: dict[str, Any]
) -> tuple[Array, Array]:
    """Return `d` before update `t`, and that update's step size per unit of learning rate."""
    d = get_namespace(state["d"]).where(state["d"] > optimizer.d0, state["d"], optimizer.d0)
    return d, d * math.sqrt(1 - optimizer.beta2**t) / (1 - optimizer.beta1**t)


def _compute_prodigy_terms(
    optimizer: optimizers.Prodigy,
    w: Array,
    g: Array,
    learning_rate: float,
    t: int,
    state: dict[str, Any],
) -> list[Array]:
    """Return the terms of Prodigy's reductions, and replace its moving averages in `state`."""
    d, rate_factor = _get_prodigy_scales(optimizer, t, state)
    is_first_update = (state["v"] == 0) & (state["w0"] == 0)
    state["w0"] = get_namespace(w).where(is_first_update, w, state["w0"])
    state["m"] = optimizer.beta1 * state["m"] + (1 - optimizer.beta1) * d * g
    state["v"] = optimizer.beta2 * state["v"] + (1 - optimizer.beta2) * (d * g) ** 2
    previous_s = state["s"]
    gradient_weight = d if optimizer.safeguard_warmup else learning_rate * rate_factor
    state["s"] = math.sqrt(optimizer.beta2) * previous_s + gradient_weight * d * g
    return [g * (state["w0"] - w), abs(previous_s), abs(state["s"])]


def _update_prodigy_distance(
    optimizer: optimizers.Prodigy,
    totals: list[Array],
    learning_rate: float,
    t: int,
    state: dict[str, Any],
) -> None:
    """Replace Prodigy's global variables in `state`, given the `totals` of its reductions."""
    correlation, previous_s_norm, s_norm = totals
    xp = get_namespace(s_norm)
    d, rate_factor = _get_prodigy_scales(optimizer, t, state)
    state[RATE_FACTOR_NAME] = rate_factor
    state["unit_response"] = optimizer.beta1 * state["unit_response"] + (1 - optimizer.beta1) * d
    step = learning_rate * rate_factor
    state["r"] = math.sqrt(optimizer.beta2) * state["r"] + step * d * correlation
    omitted_norm = state["s_norm"] - previous_s_norm  # It is positive only after a lazy update.
    state["s_norm"] = s_norm + xp.where(omitted_norm > 0, omitted_norm, 0.0)
    distance = (
        optimizer.d_coef * state["r"] / xp.where(state["s_norm"] > 0, state["s_norm"], math.inf)
    )
    state["d"] = xp.maximum(d, distance)
