"""The active-set method on a square root of the Hessian, for nearly dependent columns.

`state.R` is any matrix with `R'R = H`, and has one more column: `R` times the displacement of `x`
from its initial value. Givens rotations keep the active columns triangular, so `R` is as accurate
as a QR factor (Lawson and Hanson, 1974, chapter 23). The active columns stay independent: a
linearly dependent variable enters by an exchange, as in the simplex method.
"""

import math

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.kernels.quadratic.active_set import (
    ITERATIONS_PER_CALL,
    ActiveSetState,
    axpy,
    compute_min_norm_subgradient,
    get_entering_sign,
    get_next_breakpoint,
)
from fastgd.kernels.quadratic.cholesky import MAX_NULL_PIVOT, MIN_WELL_CONDITIONED_PIVOT, dot

# Rows of `state.scratch`.
_GRADIENT_ROW = 0
_DIRECTION_ROW = 1
_PRODUCT_ROW = 2  # `R` times the direction.

# Multiplies the tolerance of a variable whose subgradient is probably rounding error.
_TOLERANCE_GROWTH_FACTOR = 4


@kernel
def initialize_active_set(state: ActiveSetState, candidate_indices: np.ndarray) -> int:
    """Activate a linearly independent subset of `candidate_indices`, and return its size."""
    active_count = 0
    state.signs[:] = 0.0
    for j in candidate_indices:
        if _append_independent_column(state, active_count, j):
            state.signs[j] = math.copysign(1.0, state.x[j])
            active_count += 1
    return active_count


@kernel
def run_iterations(
    state: ActiveSetState,
    active_count: int,
    l1: np.ndarray,
    initial_gradient: np.ndarray,
    tolerances: np.ndarray,
    gradient_noise: float,
    max_step_ratio: float,
) -> tuple[int, bool]:
    """Update `state.x` toward the minimum.

    Variable `j` enters once its subgradient exceeds `tolerances[j]`. `tolerances[j]` is set to
    infinity if the objective is unbounded along the variable, with a slope above `gradient_noise`.
    An exchange whose step exceeds `max_step_ratio` times the norm of `state.x` counts as unbounded.

    Returns the new `active_count`, and whether the minimum was reached.
    """
    gradient = state.scratch[_GRADIENT_ROW]
    for _ in range(ITERATIONS_PER_CALL):
        _compute_newton_direction(state, active_count, l1, initial_gradient)
        step_length, blocking_index = _run_ratio_test(state, active_count, l1)
        _take_step(state, active_count, min(step_length, 1.0))
        if step_length <= 1:
            _prevent_cycling(tolerances, state.active_indices[blocking_index], step_length)
            active_count = _deactivate_variable(state, active_count, blocking_index, l1)
            continue
        while True:
            j, subgradient = _select_entering_variable(state, l1, gradient, tolerances)
            if j < 0:
                return active_count, True
            state.signs[j] = get_entering_sign(state, j, subgradient)
            if _append_independent_column(state, active_count, j):
                active_count += 1
                break
            if _exchange_variables(
                state, active_count, l1, subgradient, tolerances, gradient_noise, max_step_ratio
            ):
                break
    return active_count, False


@inline
def _compute_newton_direction(
    state: ActiveSetState, active_count: int, l1: np.ndarray, initial_gradient: np.ndarray
) -> None:
    """Write the active set's Newton direction to `state.scratch[_DIRECTION_ROW]`.

    `_PRODUCT_ROW` receives `R @ direction`, and `_GRADIENT_ROW` the gradient after a full step.
    """
    R = state.R
    variable_count = len(state.x)
    gradient = state.scratch[_GRADIENT_ROW]
    root_product = state.scratch[_PRODUCT_ROW]
    for j in range(variable_count):
        gradient[j] = initial_gradient[j]
    for row_index in range(len(R)):
        axpy(R[row_index, variable_count], R[row_index, :variable_count], gradient)
    for row_index in range(active_count):
        j = state.active_indices[row_index]
        root_product[row_index] = -(gradient[j] + state.signs[j] * l1[j]) / R[row_index, j]
        axpy(root_product[row_index], R[row_index, :variable_count], gradient)
    state.scratch[_DIRECTION_ROW][:] = 0.0
    _run_back_substitution(state, active_count)


@inline
def _run_back_substitution(state: ActiveSetState, active_count: int) -> None:
    """Solve `R @ direction = root_product` for the `active_count` active entries of `direction`.

    Both vectors are rows of `state.scratch`.
    """
    direction = state.scratch[_DIRECTION_ROW]
    root_product = state.scratch[_PRODUCT_ROW]
    for row_index in range(active_count - 1, -1, -1):
        j = state.active_indices[row_index]
        remainder = root_product[row_index] - dot(state.R[row_index], direction, len(direction))
        direction[j] = remainder / state.R[row_index, j]


@inline
def _run_ratio_test(state: ActiveSetState, active_count: int, l1: np.ndarray) -> tuple[float, int]:
    """Return the step length at which an active variable first reaches a breakpoint.

    The second return value is that variable's index in `state.active_indices`.
    """
    direction = state.scratch[_DIRECTION_ROW]
    step_length = math.inf
    blocking_index = 0
    for active_set_index in range(active_count):
        j = state.active_indices[active_set_index]
        if direction[j] != 0:
            breakpoint_step_length = (
                get_next_breakpoint(state, l1, j, direction[j]) - state.x[j]
            ) / direction[j]
            if breakpoint_step_length < step_length:
                step_length = max(breakpoint_step_length, 0.0)
                blocking_index = active_set_index
    return step_length, blocking_index


@inline
def _take_step(state: ActiveSetState, active_count: int, step_length: float) -> None:
    """Add `step_length * state.scratch[_DIRECTION_ROW]` to `state.x`.

    The last column of `state.R` is updated in its first `active_count` rows.
    """
    axpy(step_length, state.scratch[_DIRECTION_ROW], state.x)
    for row_index in range(active_count):
        state.R[row_index, len(state.x)] += step_length * state.scratch[_PRODUCT_ROW, row_index]


@inline
def _select_entering_variable(
    state: ActiveSetState, l1: np.ndarray, gradient: np.ndarray, tolerances: np.ndarray
) -> tuple[int, float]:
    """Return the index and subgradient of the inactive variable with the largest subgradient.

    Only magnitudes above `tolerances` are considered. The index is -1 if no variable qualifies.
    """
    entering_index = -1
    entering_subgradient = 0.0
    for j in range(len(gradient)):
        if state.signs[j] == 0:
            subgradient = compute_min_norm_subgradient(state, l1, gradient, j)
            if abs(subgradient) > max(tolerances[j], abs(entering_subgradient)):
                entering_index = j
                entering_subgradient = subgradient
    return entering_index, entering_subgradient


@inline
def _append_independent_column(state: ActiveSetState, active_count: int, j: int) -> bool:
    """Append `j` to `state.active_indices`, and return whether the columns are independent.

    If column `j` depends on the active columns, `state.scratch[_DIRECTION_ROW]` receives a null
    vector of all these columns, whose entry `j` is 1.
    """
    R = state.R
    direction = state.scratch[_DIRECTION_ROW]
    state.active_indices[active_count] = j
    for row_index in range(len(R) - 2, active_count - 1, -1):
        _rotate_rows(R, row_index, j)
    pivot = R[active_count, j] * R[active_count, j] if active_count < len(R) else 0.0
    if pivot > MIN_WELL_CONDITIONED_PIVOT * state.H[j, j]:
        return True
    direction[:] = 0.0
    state.scratch[_PRODUCT_ROW][:] = 0.0
    direction[j] = 1.0
    canceled_curvature = 0.0
    _run_back_substitution(state, active_count)
    for i in range(len(direction)):
        canceled_curvature += state.H[i, i] * direction[i] * direction[i]
    return pivot > MAX_NULL_PIVOT * canceled_curvature


@inline
def _exchange_variables(
    state: ActiveSetState,
    active_count: int,
    l1: np.ndarray,
    subgradient: float,
    tolerances: np.ndarray,
    gradient_noise: float,
    max_step_ratio: float,
) -> bool:
    """Step along the null vector of a dependent entering variable until a variable leaves.

    Returns whether a variable left the active set. Otherwise the entering variable is rejected, and
    its entry of `tolerances` is increased. `subgradient` is the entering variable's, and
    `run_iterations` describes `gradient_noise` and `max_step_ratio`.
    """
    direction = state.scratch[_DIRECTION_ROW]
    j = state.active_indices[active_count]
    for i in range(len(direction)):
        direction[i] *= -np.sign(subgradient)
    direction_norm = math.sqrt(dot(direction, direction, len(direction)))
    step_length, blocking_index = _run_ratio_test(state, active_count + 1, l1)
    is_above_noise = abs(subgradient) > gradient_noise * direction_norm
    x_norm = math.sqrt(dot(state.x, state.x, len(direction)))
    max_step_norm = x_norm * (max_step_ratio if is_above_noise else 1.0)
    is_bounded = step_length * direction_norm <= max_step_norm
    if is_bounded and abs(subgradient) > tolerances[j] * direction_norm:
        _take_step(state, active_count, step_length)
        _prevent_cycling(tolerances, state.active_indices[blocking_index], step_length)
        _deactivate_variable(state, active_count + 1, blocking_index, l1)
        return True
    state.signs[j] = 0
    is_unbounded = is_above_noise and not is_bounded
    tolerances[j] = math.inf if is_unbounded else _TOLERANCE_GROWTH_FACTOR * abs(subgradient)
    return False


@inline
def _prevent_cycling(tolerances: np.ndarray, leaving_index: int, step_length: float) -> None:
    """Increase `tolerances[leaving_index]` if `step_length` is 0."""
    if not step_length:
        tolerances[leaving_index] *= _TOLERANCE_GROWTH_FACTOR


@inline
def _deactivate_variable(
    state: ActiveSetState, active_count: int, active_set_index: int, l1: np.ndarray
) -> int:
    """Fix the variable at `active_set_index` at its breakpoint. Return the new `active_count`."""
    j = state.active_indices[active_set_index]
    state.x[j] = get_next_breakpoint(state, l1, j, state.scratch[_DIRECTION_ROW, j])
    state.signs[j] = 0
    for row_index in range(active_set_index, active_count - 1):
        state.active_indices[row_index] = state.active_indices[row_index + 1]
        if row_index + 1 < len(state.R):
            _rotate_rows(state.R, row_index, state.active_indices[row_index])
    return active_count - 1


@inline
def _rotate_rows(R: np.ndarray, row_index: int, column_index: int) -> None:
    """Zero `R[row_index + 1, column_index]` by a Givens rotation with row `row_index`."""
    upper_row = R[row_index]
    lower_row = R[row_index + 1]
    if lower_row[column_index] != 0:
        rotation_norm = math.hypot(upper_row[column_index], lower_row[column_index])
        cos = upper_row[column_index] / rotation_norm
        sin = lower_row[column_index] / rotation_norm
        for i in range(len(upper_row)):
            new_upper_entry = cos * upper_row[i] + sin * lower_row[i]
            new_lower_entry = cos * lower_row[i] - sin * upper_row[i]
            upper_row[i] = new_upper_entry
            lower_row[i] = new_lower_entry
        lower_row[column_index] = 0.0
