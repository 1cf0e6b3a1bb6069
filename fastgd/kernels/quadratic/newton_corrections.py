"""Corrections of the gradient of a quadratic model whose Hessian is stale, for `reused_newton`."""

import math

import numpy as np

from fastgd.jit import inline
from fastgd.kernels.quadratic.active_set import accumulate_rows, axpy
from fastgd.kernels.quadratic.newton_state import NewtonState, PenaltySequence

# The indices in the first axis of `NewtonState.history`.
_STEP_BUFFER = 0
_GRADIENT_CHANGE_BUFFER = 1
_PREDICTION_ERROR_BUFFER = 2
_HISTORY_DAMPING = 1e-4  # Added to the diagonal of the Anderson system.
_EXTRAPOLATION_POINT_COUNT = 3  # The number of solutions that predict the next one.
_MAX_SPACING_RATIO = 1.5  # Extrapolation needs each spacing of `alphas` below this times the last.


@inline
def record_step(state: NewtonState, x: np.ndarray) -> None:
    """Store the step from `state.w` to `x` in `state.history`, if its curvature is positive."""
    status = state.status[0]
    curvature = 0.0
    for j in range(len(x)):
        curvature += (x[j] - state.w[j]) * (state.trial_gradient[j] - state.gradient[j])
    if not curvature > 0:
        return
    scale = 1 / math.sqrt(curvature)
    slot_index = status.recorded_step_count % len(state.anderson_system)
    status.recorded_step_count += 1
    for j in range(len(x)):
        predicted_gradient = state.model_gradient[j] - state.l2[j] * x[j] - state.correction[j]
        state.history[_STEP_BUFFER, slot_index, j] = scale * (x[j] - state.w[j])
        gradient_change = state.trial_gradient[j] - state.gradient[j]
        state.history[_GRADIENT_CHANGE_BUFFER, slot_index, j] = scale * gradient_change
        prediction_error = state.trial_gradient[j] - predicted_gradient
        state.history[_PREDICTION_ERROR_BUFFER, slot_index, j] = scale * prediction_error


@inline
def can_extrapolate(sequence: PenaltySequence, solution_count: int) -> bool:
    """Return whether the alphas up to index `solution_count` are distinct and regularly spaced."""
    if solution_count < _EXTRAPOLATION_POINT_COUNT:
        return False
    alphas = sequence.alphas
    for i in range(solution_count - _EXTRAPOLATION_POINT_COUNT + 1, solution_count):
        spacing = math.log(alphas[i] / alphas[i + 1])
        if not 0 < spacing < _MAX_SPACING_RATIO * math.log(alphas[i - 1] / alphas[i]):
            return False
    return True


@inline
def extrapolate_correction(state: NewtonState, H: np.ndarray, sequence: PenaltySequence) -> None:
    """Set `state.correction` to `y - H s` for the next penalty, by polynomial extrapolation.

    The step `s` and gradient change `y` are Lagrange polynomials in the logarithm of alpha.
    """
    next_index = state.status[0].solution_count
    first_index = next_index - _EXTRAPOLATION_POINT_COUNT
    alphas = sequence.alphas
    negative_step = state.temporary
    negative_step[:] = 0.0
    state.correction[:] = 0.0
    for solution_index in range(first_index, next_index - 1):
        lagrange_weight = 1.0
        for other_index in range(first_index, next_index):
            if other_index != solution_index:
                log_spacing = math.log(alphas[solution_index] / alphas[other_index])
                lagrange_weight *= math.log(alphas[next_index] / alphas[other_index]) / log_spacing
        for j in range(len(H)):
            negative_step[j] += lagrange_weight * (
                state.w[j] - sequence.solutions[solution_index, j]
            )
            state.correction[j] += lagrange_weight * (
                sequence.gradients[solution_index, j] - state.gradient[j]
            )
    accumulate_rows(H, negative_step, state.correction)


@inline
def compute_anderson_correction(state: NewtonState, signs: np.ndarray) -> None:
    """Set `state.correction` to the next step's prediction error in the span of recent steps.

        correction = -(Y - H S) (S' (Y + l2 S))^-1 S' g

    The columns of `S` and `Y` are the recent steps and their gradient changes, and `g` is the
    objective's gradient (Anderson, 1965). `signs` is nonzero for the active variables, to which the
    products with `S'` are restricted.
    """
    system = state.anderson_system
    step_count = min(state.status[0].recorded_step_count, len(system))
    steps = state.history[_STEP_BUFFER]
    gradient_changes = state.history[_GRADIENT_CHANGE_BUFFER]
    for step_index in range(step_count):
        slope = 0.0
        for j in range(len(signs)):
            active_gradient = state.gradient[j] + state.l2[j] * state.w[j] + state.l1[j] * signs[j]
            slope += abs(signs[j]) * steps[step_index, j] * active_gradient
        system[step_index, -1] = slope
        for other_index in range(step_count):
            curvature = 0.0
            for j in range(len(signs)):
                gradient_change = (
                    gradient_changes[other_index, j] + state.l2[j] * steps[other_index, j]
                )
                curvature += abs(signs[j]) * steps[step_index, j] * gradient_change
            system[step_index, other_index] = curvature
        system[step_index, step_index] += _HISTORY_DAMPING
    _diagonalize_system(system, step_count)
    state.correction[:] = 0.0
    for step_index in range(step_count):
        step_weight = -system[step_index, -1] / system[step_index, step_index]
        axpy(step_weight, state.history[_PREDICTION_ERROR_BUFFER, step_index], state.correction)


@inline
def _diagonalize_system(system: np.ndarray, row_count: int) -> None:
    """Apply Gauss-Jordan elimination, without pivoting, to the first `row_count` rows."""
    for pivot_index in range(row_count):
        pivot_row = system[pivot_index]
        for row_index in range(row_count):
            if row_index != pivot_index:
                factor = system[row_index, pivot_index] / pivot_row[pivot_index]
                axpy(-factor, pivot_row, system[row_index])
