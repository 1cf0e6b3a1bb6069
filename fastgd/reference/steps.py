"""An optimizer's update of all parameters, or lazily of a subset, in NumPy."""

import math

from fastgd.device.namespace import Array
from fastgd.formulas.steps import StepTerms, compute_next_parameters
from fastgd.optimizers import Optimizer
from fastgd.reference.objective import Selection


def select_state(
    optimizer: Optimizer, state: dict[str, Array], indices: Selection
) -> dict[str, Array]:
    """Return the entries `indices` of the arrays in `state`, and its global variables."""
    return {
        state_name: state_array if state_name in optimizer.global_state else state_array[indices]
        for state_name, state_array in state.items()
    }


def apply_update(
    optimizer: Optimizer,
    terms: StepTerms,
    w: Array,
    gradient: Array,
    learning_rate: float,
    t: int,
    state: dict[str, Array],
    indices: Selection,
    *,
    clip_norm: float = math.inf,
    skipped_update_counts: Array | None = None,
    loss: float = 0.0,
) -> None:
    """Apply `compute_next_parameters` in place to the entries `indices` of `w` and `state`.

    The arrays of `terms` have the length of `w`, and `skipped_update_counts` that of `indices`.
    """
    selected_terms = StepTerms(*(term if term is None else term[indices] for term in terms))
    selected_state = select_state(optimizer, state, indices)
    w[indices] = compute_next_parameters(
        optimizer,
        selected_terms,
        w[indices],
        gradient[indices],
        learning_rate,
        t,
        selected_state,
        clip_norm,
        skipped_update_counts,
        loss,
    )
    for state_name, state_array in selected_state.items():
        if state_name in optimizer.global_state:
            state[state_name] = state_array
        else:
            state[state_name][indices] = state_array
