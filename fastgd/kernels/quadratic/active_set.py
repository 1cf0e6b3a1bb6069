"""The primal active-set method for a quadratic with an L1 penalty and bounds.

The breakpoints of a variable are its bounds, and 0 if it has an L1 penalty. A variable is active
while it lies strictly between two breakpoints, and is otherwise fixed at one. `R` is the upper
Cholesky factor of the active variables' Hessian, and is updated as variables enter and leave
(Nocedal and Wright, 2006, section 16.5; Osborne et al., 2000).
"""

import math
from typing import NamedTuple

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.kernels.quadratic.cholesky import dot

MAX_ENTERING_COUNT = 16  # The maximum number of variables that become active in one iteration.
KKT_TOLERANCE = 1e-10  # A gradient that exceeds `l1` by a smaller fraction is rounding error.
ITERATIONS_PER_CALL = 8  # Bounds the time of a kernel call, which cannot be interrupted.

# Rows of `ActiveSetState.scratch`. The first `MAX_ENTERING_COUNT` store new columns of `R`.
_TEMPORARY_ROW = 0  # This row is a temporary vector while no new columns are stored.
_RESIDUAL_ROW = MAX_ENTERING_COUNT
_DISPLACEMENT_ROW = MAX_ENTERING_COUNT + 1
_STEP_ROW = MAX_ENTERING_COUNT + 2
SCRATCH_ROW_COUNT = MAX_ENTERING_COUNT + 3


class ActiveSetState(NamedTuple):
    """The iterate `x` and its active set, for the Hessian `H + diag(ridge)`."""

    H: np.ndarray
    ridge: np.ndarray
    R: np.ndarray
    active_indices: np.ndarray  # The index of the variable of each row of `R`.
    signs: np.ndarray  # The sign of each active variable's interval, and 0 for the others.
    x: np.ndarray
    low: np.ndarray
    high: np.ndarray
    scratch: np.ndarray  # `SCRATCH_ROW_COUNT` vectors of the length of `x`.


@kernel
def copy_active_hessian(state: ActiveSetState, active_count: int) -> None:
    """Copy the upper triangle of the active variables' Hessian to `R`, to be factored in place."""
    for row_index in range(active_count):
        j = state.active_indices[row_index]
        for column_index in range(row_index, active_count):
            state.R[row_index, column_index] = state.H[
                j, np.uintp(state.active_indices[column_index])
            ]
        state.R[row_index, row_index] += state.ridge[j]


@inline
def iterate_active_set(
    state: ActiveSetState, active_count: int, l1: np.ndarray, gradient: np.ndarray
) -> tuple[int, bool]:
    """Update `state.x` toward the minimum, and `gradient` to the gradient at the new `state.x`.

    Returns the new `active_count`, and whether the minimum was reached.
    """
    residual = state.scratch[_RESIDUAL_ROW]
    displacement = state.scratch[_DISPLACEMENT_ROW]
    for active_set_index in range(active_count):
        j = state.active_indices[active_set_index]
        residual[active_set_index] = gradient[j] + state.signs[j] * l1[j]
    for iteration_index in range(ITERATIONS_PER_CALL):
        displacement[:] = 0.0
        active_count = _take_newton_steps(state, active_count, l1, residual, displacement)
        if iteration_index and dot(displacement, displacement, len(displacement)) == 0:
            # A zero step means that the entering variables' subgradients were rounding error.
            return active_count, True
        _update_gradient(state, active_count, l1, displacement, gradient)
        residual[:] = 0.0
        entering_count = _select_entering_variables(state, active_count, l1, gradient, residual)
        if not entering_count:
            return active_count, True
        _extend_factor(state, active_count, entering_count)
        active_count += entering_count
    return active_count, False


run_iterations = kernel(iterate_active_set)


@inline
def _take_newton_steps(
    state: ActiveSetState,
    active_count: int,
    l1: np.ndarray,
    residual: np.ndarray,
    displacement: np.ndarray,
) -> int:
    """Take Newton steps on the active set, until a step reaches no breakpoint.

    A variable that reaches a breakpoint is deactivated. `residual` contains the active variables'
    penalized gradient. Adds the steps to `displacement`, and returns the new `active_count`.
    """
    x = state.x
    step = state.scratch[_STEP_ROW]
    while True:
        for active_set_index in range(active_count):
            step[active_set_index] = -residual[active_set_index]
        _solve_factored_system(state.R, step[:active_count])
        step_length = 1.0
        for active_set_index in range(active_count):
            j = state.active_indices[active_set_index]
            if step[active_set_index] != 0:
                breakpoint_distance = (
                    get_next_breakpoint(state, l1, j, step[active_set_index]) - x[j]
                )
                step_length = min(step_length, breakpoint_distance / step[active_set_index])
        previous_active_count = active_count
        for active_set_index in range(previous_active_count - 1, -1, -1):
            j = state.active_indices[active_set_index]
            next_breakpoint = get_next_breakpoint(state, l1, j, step[active_set_index])
            is_blocking = (
                step[active_set_index] != 0
                and (next_breakpoint - x[j]) / step[active_set_index] <= step_length
            )
            new_coordinate = (
                next_breakpoint if is_blocking else x[j] + step_length * step[active_set_index]
            )
            displacement[j] += new_coordinate - x[j]
            x[j] = new_coordinate
            residual[active_set_index] *= 1 - step_length
            if is_blocking:
                _deactivate_variable(state, active_count, active_set_index, residual)
                active_count -= 1
        if active_count == previous_active_count:
            return active_count


@inline
def _update_gradient(
    state: ActiveSetState,
    active_count: int,
    l1: np.ndarray,
    displacement: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Add the Hessian times `displacement` to `gradient`.

    Reads the rows of `H` of the active or of the inactive variables, whichever are fewer.
    """
    is_active_set_small = 2 * active_count < len(displacement)
    if is_active_set_small:
        accumulate_rows(state.H, displacement, gradient)
    for j in range(len(displacement)):
        if state.signs[j] != 0:
            gradient[j] = -state.signs[j] * l1[j]
        else:
            gradient_change = (
                0.0 if is_active_set_small else dot(state.H[j], displacement, len(displacement))
            )
            gradient[j] += state.ridge[j] * displacement[j] + gradient_change


@inline
def get_next_breakpoint(state: ActiveSetState, l1: np.ndarray, j: int, direction: float) -> float:
    """Return the next bound or L1 breakpoint of active variable `j` along `direction`."""
    is_approaching_zero = l1[j] > 0 and direction * state.signs[j] < 0
    if direction > 0:
        return min(state.high[j], 0.0) if is_approaching_zero else state.high[j]
    return max(state.low[j], 0.0) if is_approaching_zero else state.low[j]


@inline
def get_entering_sign(state: ActiveSetState, j: int, subgradient: float) -> float:
    """Return the sign of the interval that inactive variable `j` enters along `-subgradient`."""
    return math.copysign(1.0, state.x[j] if state.x[j] != 0 else -subgradient)


@inline
def _select_entering_variables(
    state: ActiveSetState,
    active_count: int,
    l1: np.ndarray,
    gradient: np.ndarray,
    residual: np.ndarray,
) -> int:
    """Append the variables with the largest objective decrease to `state.active_indices`.

    Writes their subgradients to `residual`, and returns the number of appended variables.
    """
    objective_decreases = state.scratch[_TEMPORARY_ROW]
    for j in range(len(objective_decreases)):
        objective_decreases[j] = 0.0
        if state.signs[j] == 0:
            subgradient = compute_min_norm_subgradient(state, l1, gradient, j)
            if abs(subgradient) > KKT_TOLERANCE * l1[j]:
                objective_decreases[j] = (
                    subgradient * subgradient / (state.H[j, j] + state.ridge[j])
                )
    for entering_count in range(MAX_ENTERING_COUNT):
        j = objective_decreases.argmax()
        if not objective_decreases[j] > 0:
            return entering_count
        subgradient = compute_min_norm_subgradient(state, l1, gradient, j)
        state.signs[j] = get_entering_sign(state, j, subgradient)
        state.active_indices[active_count + entering_count] = j
        residual[active_count + entering_count] = subgradient
        objective_decreases[j] = 0.0
    return MAX_ENTERING_COUNT


@inline
def compute_min_norm_subgradient(
    state: ActiveSetState, l1: np.ndarray, gradient: np.ndarray, j: int
) -> float:
    """Return the objective's subgradient of minimum magnitude in variable `j`, given its bounds."""
    x = state.x[j]
    right_derivative = gradient[j] + (l1[j] if x >= 0 else -l1[j])
    left_derivative = gradient[j] + (l1[j] if x > 0 else -l1[j])
    if right_derivative < 0 and x < state.high[j]:
        return right_derivative
    return left_derivative if left_derivative > 0 and x > state.low[j] else 0.0


@inline
def _extend_factor(state: ActiveSetState, active_count: int, entering_count: int) -> None:
    """Append the columns of the `entering_count` new variables to `R`, in one pass over `R`."""
    R = state.R
    new_columns = state.scratch
    for k in range(entering_count):
        j = state.active_indices[active_count + k]
        for row_index in range(active_count + k + 1):
            new_columns[k, row_index] = state.H[j, state.active_indices[row_index]]
        new_columns[k, active_count + k] += state.ridge[j]
    for row_index in range(active_count + entering_count):
        if row_index >= active_count:
            pivot = new_columns[row_index - active_count, row_index]
            R[row_index, row_index] = math.sqrt(
                max(pivot, state.ridge[state.active_indices[row_index]])
            )
        for k in range(max(row_index - active_count + 1, 0), entering_count):
            stop_index = active_count + k + 1
            R[row_index, stop_index - 1] = new_columns[k, row_index] / R[row_index, row_index]
            axpy(
                -R[row_index, stop_index - 1],
                R[row_index, row_index + 1 : stop_index],
                new_columns[k, row_index + 1 : stop_index],
            )


@inline
def _deactivate_variable(
    state: ActiveSetState, active_count: int, active_set_index: int, residual: np.ndarray
) -> None:
    """Delete column `active_set_index` of `R`, and retriangularize `R` by Givens rotations."""
    R = state.R
    removed_row = state.scratch[_TEMPORARY_ROW]
    state.signs[state.active_indices[active_set_index]] = 0
    _remove_first_entry(state.active_indices[active_set_index:active_count])
    _remove_first_entry(residual[active_set_index:active_count])
    for row_index in range(active_set_index):
        _remove_first_entry(R[row_index, active_set_index:active_count])
    for column_index in range(active_set_index, active_count):
        removed_row[column_index] = R[active_set_index, column_index]
    for row_index in range(active_set_index + 1, active_count):
        upper_row = removed_row[row_index:active_count]
        lower_row = R[row_index, row_index:active_count]
        rotated_row = R[row_index - 1, row_index - 1 : active_count]
        rotation_norm = math.sqrt(upper_row[0] * upper_row[0] + lower_row[0] * lower_row[0])
        cos = upper_row[0] / rotation_norm
        sin = lower_row[0] / rotation_norm
        for i in range(len(upper_row)):
            rotated_row[i] = cos * upper_row[i] + sin * lower_row[i]
            upper_row[i] = cos * lower_row[i] - sin * upper_row[i]


@inline
def _solve_factored_system(R: np.ndarray, v: np.ndarray) -> None:
    """Overwrite `v` with the solution `u` of `R'R u = v`."""
    variable_count = len(v)
    for i in range(variable_count):
        if v[i] != 0:
            v[i] /= R[i, i]
            axpy(-v[i], R[i, i + 1 : variable_count], v[i + 1 :])
    for i in range(variable_count - 1, -1, -1):
        v[i] = (v[i] - dot(R[i, i + 1 : variable_count], v[i + 1 :], variable_count - i - 1)) / R[
            i, i
        ]


@inline
def accumulate_rows(matrix: np.ndarray, v: np.ndarray, out: np.ndarray) -> None:
    """Compute `out += v @ matrix`, skipping the zeros of `v`."""
    for j in range(len(matrix)):
        if v[j] != 0:
            axpy(v[j], matrix[j], out)


add_hessian_product = kernel(accumulate_rows)


@inline
def axpy(alpha: float, x: np.ndarray, out: np.ndarray) -> None:
    """Compute `out += alpha * x`, as the BLAS routine of this name does."""
    for i in range(len(x)):
        out[i] += alpha * x[i]


@inline
def _remove_first_entry(vector: np.ndarray) -> None:
    """Shift the entries of `vector` left by one index, overwriting `vector[0]`."""
    for i in range(len(vector) - 1):
        vector[i] = vector[i + 1]
