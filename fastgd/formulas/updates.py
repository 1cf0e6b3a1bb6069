"""The update of every built-in optimizer, for arrays of parameters."""

import copy
import math
from typing import Any

import numpy as np

from fastgd import optimizers
from fastgd.device.namespace import Array, get_namespace


def make_initial_state(optimizer: optimizers.Optimizer, w: Array) -> dict[str, Array]:
    """Return the initial state arrays of `optimizer`, with the dtype of `w`.

    A global variable is 0-dimensional, and the other arrays have the shape of `w`.
    """
    xp = get_namespace(w)
    return {
        state_name: xp.full_like(w, float(initial_value))
        for state_name, initial_value in optimizer.initial_state.items()
    } | {
        variable_name: xp.full_like(xp.sum(w), float(initial_value))
        for variable_name, initial_value in optimizer.global_state.items()
    }


def compute_update(
    optimizer: optimizers.Optimizer,
    w: Array,
    g: Array,
    learning_rate: float,
    t: int,
    state: dict[str, Any],
) -> tuple[Array, Any]:
    """Compute update number `t`, counted from 1, and replace the arrays in `state`.

    An optimizer with global state first requires `global_updates.update_global_state`.

    Returns:
        The change in the parameters `w` for the gradient `g`, and the step size of the proximal L1
        step. The step size is None if `optimizer` has no proximal step.
    """
    if has_custom_method(optimizer, "update"):
        return _compute_custom_update(optimizer, w, g, learning_rate, t, state)
    xp = get_namespace(g)

    def update_moving_average(state_name: str, beta: float, sample: Array) -> Array:
        """Return `state[state_name]` after adding `sample` with the decay factor `beta`."""
        state[state_name] = beta * state[state_name] + (1 - beta) * sample
        return state[state_name]

    match optimizer:
        case optimizers.SGD():
            return -learning_rate * g, learning_rate
        case optimizers.Momentum(beta=beta, ema=True):
            return -learning_rate * update_moving_average(
                "m", beta, g
            ), learning_rate * update_moving_average("unit", beta, xp.ones_like(g))
        case optimizers.Momentum(beta=beta, nesterov=is_nesterov):
            state["m"] = beta * state["m"] - learning_rate * g
            # `state["unit"]` is the step for a constant gradient of 1.
            state["unit"] = beta * state["unit"] + learning_rate
            if is_nesterov:
                return beta * state["m"] - learning_rate * g, beta * state["unit"] + learning_rate
            return state["m"], state["unit"]
        case optimizers.FTRL(eps=eps):
            state["v"] = state["v"] + g**2
            previous_s = state["s"]
            s = learning_rate / (xp.sqrt(state["v"]) + eps)
            curvature = 1 / xp.where(previous_s > 0, previous_s, math.inf)
            z = -state["free"] * curvature + g + curvature * w  # Excludes the term -w / s.
            state["s"] = s
            state["free"] = w - s * z
            return -s * z, t * s
        case optimizers.AdaGrad(eps=eps):
            state["v"] = state["v"] + g**2
            step_size = learning_rate / (xp.sqrt(state["v"]) + eps)
            return -step_size * g, step_size
        case optimizers.RMSProp(beta=beta, eps=eps, centered=is_centered, momentum=momentum):
            v = update_moving_average("v", beta, g**2) - (
                update_moving_average("mean", beta, g) ** 2 if is_centered else 0
            )
            denominator = xp.sqrt(xp.where(v < 0, 0.0, v)) + eps
            if not momentum:
                return -learning_rate * g / denominator, learning_rate / denominator
            state["m"] = momentum * state["m"] + g / denominator
            return -learning_rate * state["m"], learning_rate / denominator / (1 - momentum)
        case optimizers.Adadelta(beta=beta, eps=eps):
            d = (
                g
                * xp.sqrt(state["u"] + eps)
                / xp.sqrt(update_moving_average("v", beta, g**2) + eps)
            )
            update_moving_average("u", beta, d**2)
            return -learning_rate * d, None
        case optimizers.Adam(beta1=beta1, beta2=beta2, eps=eps, amsgrad=is_amsgrad):
            v = update_moving_average("v", beta2, g**2)
            if is_amsgrad:
                v = xp.maximum(state["peak"], v)
                state["peak"] = v
            step_size = learning_rate / (xp.sqrt(v / (1 - beta2**t)) + eps)
            return -step_size * update_moving_average("m", beta1, g) / (1 - beta1**t), step_size
        case optimizers.Adamax(beta1=beta1, beta2=beta2, eps=eps):
            state["v"] = xp.maximum(beta2 * state["v"], abs(g) + eps)
            step_size = learning_rate / state["v"]
            return -step_size * update_moving_average("m", beta1, g) / (1 - beta1**t), step_size
        case optimizers.NAdam(beta1=beta1, beta2=beta2, eps=eps, momentum_decay=psi):
            mu = beta1 * (1 - 0.96 ** (t * psi) / 2)
            next_mu = beta1 * (1 - 0.96 ** ((t + 1) * psi) / 2)
            mu_product = state["product"] * mu
            state["product"] = mu_product
            m = next_mu * update_moving_average("m", beta1, g) / (1 - mu_product * next_mu)
            step_size = learning_rate / (
                xp.sqrt(update_moving_average("v", beta2, g**2) / (1 - beta2**t)) + eps
            )
            return -step_size * (m + (1 - mu) * g / (1 - mu_product)), step_size
        case optimizers.RAdam(beta1=beta1, beta2=beta2, eps=eps):
            v = update_moving_average("v", beta2, g**2)
            max_rho = 2 / (1 - beta2) - 1
            rho = max_rho - 2 * t * beta2**t / (1 - beta2**t)
            step_size = learning_rate
            if rho > 5:  # The variance of the adaptive learning rate is tractable.
                rectification_factor = (
                    (rho - 4) * (rho - 2) * max_rho / ((max_rho - 4) * (max_rho - 2) * rho)
                )
                step_size = (
                    learning_rate
                    * math.sqrt(rectification_factor * (1 - beta2**t))
                    / (xp.sqrt(v) + eps)
                )
            return -step_size * update_moving_average("m", beta1, g) / (1 - beta1**t), step_size
        case optimizers.Lion(beta1=beta1, beta2=beta2):
            direction = xp.sign(beta1 * state["m"] + (1 - beta1) * g)
            update_moving_average("m", beta2, g)
            return -learning_rate * direction, None
        case optimizers.Prodigy(eps=eps):
            step_per_unit = learning_rate / (xp.sqrt(state["v"]) + state["d"] * eps)
            return -step_per_unit * state["m"], step_per_unit * state["unit_response"]
        case optimizers.ScheduleFree(beta2=beta2, eps=eps):
            v = update_moving_average("v", beta2, g**2)
            step_size = learning_rate / (xp.sqrt(v / (1 - beta2**t)) + eps)
            return _average_base_step(optimizer, -step_size * g, learning_rate, state), step_size
    raise TypeError(f"optimizer={optimizer} has no array formula")


def _average_base_step(
    optimizer: optimizers.ScheduleFree, z_change: Array, learning_rate: float, state: dict[str, Any]
) -> Array:
    """Return the change in `w` when the base iterate `z` changes by `z_change`.

    `x` and `z` are relative to the current `w`.
    """
    xp = get_namespace(z_change)
    beta1 = optimizer.beta1
    previous_weight_sum = state["weight"] / state["c"]
    step_weight = xp.full_like(z_change, learning_rate**optimizer.weight_power)
    state["weight"] = xp.maximum(state["weight"], step_weight)
    weight_sum = previous_weight_sum + state["weight"]
    state["c"] = xp.where(weight_sum > 0, state["weight"] / weight_sum, 1.0)
    x = -(1 - beta1) / beta1 * state["offset"]
    z = state["offset"] + z_change
    x = (1 - state["c"]) * x + state["c"] * z
    w_change = beta1 * x + (1 - beta1) * z
    state["offset"] = z - w_change
    return w_change


def compute_evaluation_point(
    optimizer: optimizers.Optimizer, w: Array, state: dict[str, Any]
) -> Array:
    """Return the model of `optimizer` for the parameters `w`, at which it computes gradients."""
    if has_custom_method(optimizer, "compute_evaluation_point"):
        state_arrays = [state[state_name] for state_name in optimizer.state]
        return vectorize_method(optimizer, "compute_evaluation_point", state, 1)(w, *state_arrays)
    if isinstance(optimizer, optimizers.ScheduleFree):
        return w - (1 - optimizer.beta1) / optimizer.beta1 * state["offset"]
    return w


def _compute_custom_update(
    optimizer: optimizers.Optimizer,
    w: Array,
    g: Array,
    learning_rate: float,
    t: int,
    state: dict[str, Any],
) -> tuple[Array, Any]:
    """Return the result of `compute_update` for a custom `optimizer`.

    Its `update` and `step_size` methods are called in Python, once per element of `w`.
    """
    state_names = list(optimizer.state)
    update_outputs = vectorize_method(optimizer, "update", state, 1 + len(state_names))(
        w, g, learning_rate, float(t), *(state[state_name] for state_name in state_names)
    )
    parameter_change, *new_state = update_outputs if state_names else [update_outputs]
    state.update(zip(state_names, new_state, strict=True))
    if not optimizer.proximal:
        return parameter_change, None
    return parameter_change, vectorize_method(optimizer, "step_size", state, 1)(
        learning_rate, float(t), *new_state
    )


def has_custom_method(optimizer: optimizers.Optimizer, method_name: str) -> bool:
    """Return whether a user's class defines the method `method_name` of `optimizer`."""
    return not getattr(type(optimizer), method_name).__module__.startswith("fastgd.")


def vectorize_method(
    optimizer: optimizers.Optimizer, method_name: str, state: dict[str, Any], output_count: int
) -> np.vectorize:
    """Return the vectorized method `method_name` of `optimizer`, with `output_count` outputs.

    The method reads the global variables in `state`. They and the arguments are converted to
    `np.float64`, so that division by 0 does not raise an exception, as in compiled code.
    """
    instance = copy.copy(optimizer)
    vars(instance).update({name: np.float64(state[name]) for name in optimizer.global_state})
    method = getattr(instance, method_name)

    def call_method(*arguments: float) -> Any:
        outputs = method(*map(np.float64, arguments))
        return outputs[0] if output_count == 1 and isinstance(outputs, tuple) else outputs

    return np.vectorize(call_method, [float] * output_count)


def soft_threshold(w: Array, threshold: Array | float) -> Array:
    """Return the proximal operator of `threshold * |w|` at `w`."""
    xp = get_namespace(w)
    return w - xp.minimum(xp.maximum(w, -threshold), threshold)
