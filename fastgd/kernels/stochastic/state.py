"""The optimizer state in the form that kernels receive, and its conversion to a model."""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload
from numba.np.unsafe.ndarray import to_fixed_tuple

from fastgd.jit import inline, kernel
from fastgd.jit.dispatch import INLINE_OPTIONS, dispatch_by_trait, get_formula_attribute
from fastgd.jit.memory import flatten, load, load_rows, store
from fastgd.jit.simd import (
    LANES,
    broadcast_to_vector,
    fill_first_lanes,
    maximum,
    minimum,
    vectorize_over_lanes,
)
from fastgd.kernels.stochastic.update import evaluate_parameter, get_initial_slots

# The parameters are `multiplier * w`, before any `deferred_l1`, and the sum of the averaged
# iterates is `sum_factor * w + sum_offset`. Saved trainers hold these fields in this order.
COUNTERS = np.dtype(
    [("update_count", float), ("sum_factor", float), ("multiplier", float), ("deferred_l1", float)]
)

# Rows of `OptimizerState.table`, of which `w`, `gradient` and `slots` are views.
W_ROW = 0
GRADIENT_ROW = 1
FIRST_SLOT_ROW = 2
# Rows of `KernelState.scales`.
GRADIENT_SCALE_ROW = 0
STEP_SCALE_ROW = 1
# Rows of a table of penalties, such as `KernelState.penalties`.
L1_ROW = 0
L2_ROW = 1
LOWER_BOUND_ROW = 2
UPPER_BOUND_ROW = 3


class KernelState(NamedTuple):
    """An optimizer's settings and mutable arrays. Each table has a column for each parameter."""

    optimizer: Any
    w: np.ndarray
    gradient: np.ndarray  # A buffer shaped like `w`. Steppers expect it to be 0 between steps.
    slots: np.ndarray  # A row for each name in the optimizer's `state`.
    sum_offset: np.ndarray  # Shaped like `w`, or empty without averaging.
    counters: np.ndarray  # One record: the fields of `COUNTERS`, then any "global_state".
    scales: np.ndarray  # The gradient scales and step scales, or empty for unscaled steps.
    penalties: np.ndarray  # Empty if every coefficient has `l1`, `l2` and no bounds.
    l1: float
    l2: float
    weight_decay: float
    coefficient_count: int  # Entries of `w` that precede the intercepts.
    parameter_count: int  # Entries in use: the coefficients, and the intercepts if fitted.
    clip_norm: float  # Infinity disables clipping.
    average_from: float  # The update count before averaging starts. Infinity disables averaging.


@kernel
def copy_model(state: KernelState, out: np.ndarray) -> None:
    """Write the model of `state` to `out`. This is the Python entry point of `write_model`."""
    write_model(state, out)


@inline
def count_update(state: KernelState, multiplier: float) -> None:
    """Increment the update count, and add the iterate `multiplier * w` to the average."""
    counters = state.counters[0]
    counters.update_count += 1
    if counters.update_count > state.average_from:
        counters.sum_factor += multiplier


def load_global_state(state: KernelState) -> KernelState:
    """Return `state` with the current global variables in the last fields of its `optimizer`.

    Requires a compiled caller.
    """
    raise NotImplementedError


@overload(load_global_state, jit_options=INLINE_OPTIONS, strict=False)
def _select_global_state_loader(state: Any) -> Any:
    packed_class = state[0].instance_class
    variable_count = len(get_formula_attribute(state, "global_state"))
    setting_count = len(packed_class._fields) - variable_count

    def replace_optimizer(state: Any) -> Any:
        variables = to_fixed_tuple(state.counters[0].global_state, variable_count)
        optimizer = packed_class(*(state.optimizer[:setting_count] + variables))
        return KernelState(*((optimizer, *state[1:])))

    return replace_optimizer if variable_count else lambda state: state


@inline
def _write_iterate(state: KernelState, out: np.ndarray) -> None:
    """Write the flat parameters to `out`, or their average once averaging has started."""
    counters = state.counters[0]
    averaged_count = counters.update_count - state.average_from
    for j in range(0, len(out), LANES):
        w = load(flatten(state.w), j)
        if averaged_count > 0:
            w = (counters.sum_factor * w + load(flatten(state.sum_offset), j)) / averaged_count
        store(out, j, w)


_evaluate_lanes = vectorize_over_lanes(evaluate_parameter)


def _write_evaluation_point(state: KernelState, out: np.ndarray) -> None:
    """Write the evaluation point to `out`, or the average once averaging has started."""
    if state.counters[0].update_count > state.average_from:
        _write_iterate(state, out)
        return
    optimizer = load_global_state(state).optimizer
    for j in range(0, len(out), LANES):
        slots = load_rows(state.slots, j, get_initial_slots(optimizer))
        step_scale = load_scales(state, j)[STEP_SCALE_ROW]
        w = _evaluate_lanes(optimizer, load(flatten(state.w), j), slots, step_scale)
        _, _, _, lower_bound, upper_bound = load_penalty(state, j)
        store(out, j, minimum(maximum(w, lower_bound), upper_bound))


# `write_model(state, out)` writes the flat parameters that a result holds to `out`.
write_model = dispatch_by_trait("has_evaluation_point", _write_evaluation_point, _write_iterate)


@inline
def load_scales(state: KernelState, j: int) -> tuple[Any, Any]:
    """Return vectors of the `Scales` of the parameters from index `j`."""
    if state.scales.shape[1]:
        return load(state.scales, (GRADIENT_SCALE_ROW, j)), load(state.scales, (STEP_SCALE_ROW, j))
    return broadcast_to_vector(1.0), fill_first_lanes(state.parameter_count - j, 1.0)


@inline
def load_penalty(state: KernelState, j: int) -> tuple[Any, ...]:
    """Return vectors of the `PenaltyTerms` of the parameters from index `j`."""
    penalty_table = state.penalties
    coefficient_mask = fill_first_lanes(state.coefficient_count - j, 1.0)
    weight_decay = state.weight_decay * coefficient_mask
    if penalty_table.shape[1]:
        return (
            load(penalty_table, (L1_ROW, j)),
            load(penalty_table, (L2_ROW, j)),
            weight_decay,
            load(penalty_table, (LOWER_BOUND_ROW, j)),
            load(penalty_table, (UPPER_BOUND_ROW, j)),
        )
    return (
        state.l1 * coefficient_mask,
        state.l2 * coefficient_mask,
        weight_decay,
        broadcast_to_vector(-np.inf),
        broadcast_to_vector(np.inf),
    )
