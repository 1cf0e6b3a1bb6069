"""Initialize a new learner from a smaller learner, or from the arrays of a saved trainer."""

import numpy as np

from fastgd.solvers.online.learner import Learner

# Files of format version 2 lack these arrays, which then keep their initial values.
_OPTIONAL_ARRAYS = frozenset({"bin_weights", "bin_row_sums", "rate_factor"})


def resume_from_learner(learner: Learner, previous_learner: Learner) -> None:
    """Initialize `learner` from `previous_learner`, whose columns are a prefix of its own.

    If `previous_learner` has a different class or storage format, only its model is used, as a
    warm start.
    """
    previous_learner.roll_back_failed_chunk()
    if type(learner) is type(previous_learner) and learner.is_sparse == previous_learner.is_sparse:
        learner.copy_state_from(previous_learner)
        return
    statistics = previous_learner.statistics
    was_after_single_row = statistics.is_after_single_row
    statistics.is_after_single_row = False  # As in a loaded trainer.
    try:
        model = previous_learner.space.to_user_parameters(previous_learner.compute_model()[0])
    finally:
        statistics.is_after_single_row = was_after_single_row
    learner.set_initial_model((pad_coefficients(model[:-1], learner.column_count), model[-1]))
    learner.state_arrays["counts"][:] = previous_learner.state_arrays["counts"]
    learner.counts["warm_start_rows"] += previous_learner.counts["row_count"]


def restore_arrays(learner: Learner, saved_arrays: dict[str, np.ndarray]) -> None:
    """Copy `saved_arrays`, from a learner of the same shape, into `learner.state_arrays`."""
    for name, array in learner.state_arrays.items():
        if name in _OPTIONAL_ARRAYS and name not in saved_arrays:
            continue
        saved_array = saved_arrays[name]
        if saved_array.shape != array.shape:
            raise ValueError(
                f"saved array {name!r} must have shape {array.shape}, not {saved_array.shape}"
            )
        if np.isnan(saved_array).any():
            raise ValueError(f"saved array {name!r} contains NaN")
        array[...] = saved_array


def pad_coefficients(coef: np.ndarray, column_count: int) -> np.ndarray:
    """Return `coef` with zeros appended along its first axis, to the length `column_count`."""
    return np.concatenate([coef, np.zeros((column_count - len(coef), *coef.shape[1:]))])
