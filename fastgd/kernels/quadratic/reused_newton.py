"""The iteration of `solvers.batch.reused_newton`, for a sequence of penalties.

It is a state machine with reverse communication: a kernel returns when `phase` is a request, which
the caller completes before it calls the kernel again. The same iteration therefore runs on rows in
any storage, and without the interpreter on a quadratic loss or on `Columns`.
"""

import math

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.kernels.passes.columns import Columns, accumulate_loss_and_gradient
from fastgd.kernels.quadratic.active_set import (
    ActiveSetState,
    accumulate_rows,
    compute_min_norm_subgradient,
    iterate_active_set,
)
from fastgd.kernels.quadratic.newton_corrections import (
    can_extrapolate,
    compute_anderson_correction,
    extrapolate_correction,
    record_step,
)
from fastgd.kernels.quadratic.newton_state import NewtonState, PenaltySequence, QuadraticLoss

# Phases that the kernels run.
START_PENALTY = 0
START_STEP = 1
_MINIMIZE_MODEL = 2
CHECK_TRIAL = 3
# Requests to the caller.
EVALUATE_TRIAL = 4  # Write `trial_loss` and `trial_gradient`, and continue with `CHECK_TRIAL`.
FACTORIZE = 5  # Factorize the active Hessian for the new `l2`, and continue with `START_STEP`.
UPDATE_HESSIAN = 6  # Compute and factorize the Hessian at `w`, and continue with `START_STEP`.
FINISHED = 7

MAX_STEPS = 200  # The maximum number of steps per penalty.
MAX_STALLED_STEPS = 10  # Consecutive steps that do not decrease the gap.
OBJECTIVE_ROUNDING = 1e-13  # A smaller relative increase of the objective is rounding error.
_MAX_HALVINGS = 30
_EXPECTED_STEP_COUNT = 4  # Further steps for one penalty are attributed to a stale Hessian.
_INTERCEPT_CURVATURE_FRACTION = 0.05  # Below the fraction that the certificate assumes.
# A final step is more accurate than its certificate requires. These multiples of the tolerance
# limit the estimates of `_estimate_gap` after the step, and of the error of its objective.
_MAX_FINAL_GAP_RATIO = 25
_MAX_OBJECTIVE_ERROR_RATIO = 0.001
_MAX_LOSS_GAP_RATIO = 0.5  # The fraction of the tolerance that a final step's loss gap may use.
_TYPICAL_SCORE_CHANGE_FRACTION = 0.2  # The ratio of a typical to the maximum change of a score.
# The bound on the loss gap requires that a final step changes no log curvature by more than this,
# divided by the maximum curvature ratio.
_MAX_FINAL_CURVATURE_CHANGE = 0.25
_MAX_ACTIVE_MONITORED_COUNT = 2  # With more nonzero monitored variables, the sequence ends.


@kernel
def run_phases(
    state: NewtonState,
    active_set: ActiveSetState,
    sequence: PenaltySequence,
    max_phase_count: int,
    quadratic_loss: QuadraticLoss,
    columns: Columns,
) -> None:
    """Run up to `max_phase_count` phases, or until the next request to the caller.

    `EVALUATE_TRIAL` is not a request unless both `quadratic_loss` and `columns` are empty.
    """
    status = state.status[0]
    is_quadratic = len(quadratic_loss.w) > 0
    for _ in range(max_phase_count):
        if status.phase == EVALUATE_TRIAL and is_quadratic:
            _evaluate_quadratic_loss(state, active_set.H, quadratic_loss)
        elif status.phase == EVALUATE_TRIAL and len(columns.y):
            _evaluate_columns(state, columns)
        if status.phase >= EVALUATE_TRIAL:
            return
        _run_phase(state, active_set, sequence, is_quadratic)


@inline
def _run_phase(
    state: NewtonState, active_set: ActiveSetState, sequence: PenaltySequence, is_quadratic: bool
) -> None:
    """Run the current phase, and set the next one."""
    status = state.status[0]
    if status.phase == START_PENALTY:
        _start_penalty(state, sequence)
    elif status.phase == START_STEP:
        _start_step(state, active_set, sequence, is_quadratic)
    elif status.phase == _MINIMIZE_MODEL:
        _minimize_model(state, active_set, sequence)
    else:
        _check_trial(state, active_set, sequence, is_quadratic)


@inline
def _start_penalty(state: NewtonState, sequence: PenaltySequence) -> None:
    """Set `state.l1` and `state.l2` to the next penalty of `sequence`."""
    status = state.status[0]
    alpha = sequence.alphas[status.solution_count]
    status.phase = START_STEP if status.active_count >= 0 else FACTORIZE
    status.step_count = 0
    status.stalled_step_count = 0
    status.min_gap = math.inf
    status.is_final_step = False
    for j in range(len(state.w)):
        if state.l2[j] != alpha * sequence.l2[j]:
            status.phase = FACTORIZE
        state.l1[j] = alpha * sequence.l1[j]
        state.l2[j] = alpha * sequence.l2[j]


@inline
def _start_step(
    state: NewtonState, active_set: ActiveSetState, sequence: PenaltySequence, is_quadratic: bool
) -> None:
    """Set `state.model_gradient` for the quadratic model at `state.w`, including the L2 term."""
    status = state.status[0]
    is_first_step = status.step_count == 0 and not status.is_hessian_current
    if status.is_final_step:
        state.correction[:] = 0.0
    elif is_first_step and not is_quadratic and can_extrapolate(sequence, status.solution_count):
        extrapolate_correction(state, active_set.H, sequence)
    else:
        compute_anderson_correction(state, active_set.signs)
    for j in range(len(active_set.x)):
        state.temporary[j] = active_set.x[j] - state.w[j]
        ridge_gradient = state.l2[j] * active_set.x[j]
        state.model_gradient[j] = state.gradient[j] + state.correction[j] + ridge_gradient
    accumulate_rows(active_set.H, state.temporary, state.model_gradient)
    status.model_call_count = 0
    status.halving_count = 0
    status.phase = _MINIMIZE_MODEL


@inline
def _minimize_model(
    state: NewtonState, active_set: ActiveSetState, sequence: PenaltySequence
) -> None:
    """Run active-set iterations. At the minimum, request its evaluation as `state.trial_w`."""
    status = state.status[0]
    x = active_set.x
    active_count, is_solved = iterate_active_set(
        active_set, status.active_count, state.l1, state.model_gradient
    )
    status.active_count = active_count
    status.model_call_count += 1
    if is_solved or status.model_call_count >= len(x):  # Only cycling can reach this limit.
        _copy_vector(x, state.trial_w)
        status.phase = EVALUATE_TRIAL
        if status.is_final_step:
            _try_final_step(state, active_set.H, sequence)


@inline
def _try_final_step(state: NewtonState, H: np.ndarray, sequence: PenaltySequence) -> None:
    """Store `state.trial_w` as a solution if it is certified and accurate, or else evaluate it."""
    status = state.status[0]
    status.is_final_step = False
    _evaluate_quadratic_loss(state, H, QuadraticLoss(state.w, status.mean_loss, state.gradient))
    decrement = 0.0
    for j in range(len(H)):
        decrement += (state.trial_w[j] - state.w[j]) * (state.trial_gradient[j] - state.gradient[j])
    decrement = abs(decrement)
    loss_gap = _bound_loss_gap(state, sequence, decrement)
    objective = status.trial_loss + _compute_penalty(state, state.trial_w)
    max_gap = sequence.tol * min(objective, sequence.max_gap_scale)
    hessian_error = _estimate_hessian_error(state, sequence)
    gradient_error = hessian_error * _estimate_gradient_change(state, H, decrement)
    if (
        loss_gap <= _MAX_LOSS_GAP_RATIO * max_gap
        and gradient_error <= _MAX_FINAL_GAP_RATIO * sequence.tol
        and hessian_error * decrement / 2 <= _MAX_OBJECTIVE_ERROR_RATIO * max_gap
    ):
        status.has_stalled = False
        sequence.loss_gaps[status.solution_count] = loss_gap
        _store_solution(state, sequence, state.trial_w, state.trial_gradient, objective)
    else:
        status.phase = EVALUATE_TRIAL


@inline
def _bound_loss_gap(state: NewtonState, sequence: PenaltySequence, decrement: float) -> float:
    """Return a bound on the loss gap at `state.trial_w`, where `decrement` is `d' H d`."""
    max_step_change = 0.0
    for j in range(len(sequence.max_entries)):
        max_step_change += abs(state.trial_w[j] - state.w[j]) * sequence.max_entries[j]
    max_score_change = state.status[0].max_score_change + max_step_change
    max_ratio = math.exp(sequence.self_concordance * max_score_change)
    is_short = (
        sequence.self_concordance * max_step_change * max_ratio <= _MAX_FINAL_CURVATURE_CHANGE
    )
    return max_ratio * decrement if is_short else math.inf


@inline
def _estimate_gradient_change(state: NewtonState, H: np.ndarray, decrement: float) -> float:
    """Return the maximum `|H d| / l1` if the active variables contribute equally to `decrement`."""
    max_sensitivity = 0.0
    for j in range(len(H)):
        if state.trial_w[j] != state.w[j] and state.l1[j] > 0:
            max_sensitivity = max(max_sensitivity, H[j, j] / (state.l1[j] * state.l1[j]))
    return math.sqrt(decrement * max_sensitivity / max(state.status[0].active_count, 1))


@inline
def _estimate_hessian_error(state: NewtonState, sequence: PenaltySequence) -> float:
    """Return an estimate of the relative error of the Hessian at `state.w`."""
    max_change = sequence.self_concordance * state.status[0].max_score_change
    return _TYPICAL_SCORE_CHANGE_FRACTION * max_change


@inline
def _evaluate_quadratic_loss(
    state: NewtonState, H: np.ndarray, quadratic_loss: QuadraticLoss
) -> None:
    """Complete an `EVALUATE_TRIAL` request for `quadratic_loss`, whose Hessian is `H`."""
    status = state.status[0]
    displacement = state.temporary
    for j in range(len(H)):
        displacement[j] = state.trial_w[j] - quadratic_loss.w[j]
        state.trial_gradient[j] = quadratic_loss.gradient[j]
    accumulate_rows(H, displacement, state.trial_gradient)
    loss_change = 0.0
    for j in range(len(H)):
        loss_change += displacement[j] * (quadratic_loss.gradient[j] + state.trial_gradient[j]) / 2
    status.trial_loss = quadratic_loss.mean_loss + loss_change
    status.phase = CHECK_TRIAL


@inline
def _evaluate_columns(state: NewtonState, columns: Columns) -> None:
    """Complete an `EVALUATE_TRIAL` request with the mean loss of `columns`."""
    status = state.status[0]
    state.trial_gradient[:] = 0.0
    status.trial_loss, status.max_score_change = accumulate_loss_and_gradient(
        columns, 0, len(columns.y), state.trial_w, state.trial_gradient
    )
    status.evaluation_count += 1
    status.phase = CHECK_TRIAL


@inline
def _check_trial(
    state: NewtonState, active_set: ActiveSetState, sequence: PenaltySequence, is_quadratic: bool
) -> None:
    """Accept `state.trial_w` unless it increases the objective, and test it for convergence."""
    status = state.status[0]
    objective = status.mean_loss + _compute_penalty(state, state.w)
    trial_objective = status.trial_loss + _compute_penalty(state, state.trial_w)
    max_objective = math.inf if is_quadratic else objective * (1 + OBJECTIVE_ROUNDING)
    if trial_objective <= max_objective and trial_objective < math.inf:
        if not is_quadratic and status.halving_count == 0:
            record_step(state, active_set.x)
        _copy_vector(state.trial_w, state.w)
        _copy_vector(state.trial_gradient, state.gradient)
        status.mean_loss = status.trial_loss
        status.is_hessian_current = False
        objective = trial_objective
        is_finished = _test_convergence(state, active_set, sequence, objective)
    else:
        is_finished = is_quadratic or not _shorten_step(state)
        status.has_stalled = True
    if is_finished:
        _store_solution(state, sequence, state.w, state.gradient, objective)


@inline
def _shorten_step(state: NewtonState) -> bool:
    """Request a current Hessian, or else halve the step. Return False after `_MAX_HALVINGS`."""
    status = state.status[0]
    if not status.is_hessian_current:
        status.phase = UPDATE_HESSIAN
        return True
    for j in range(len(state.w)):
        state.trial_w[j] = (state.w[j] + state.trial_w[j]) / 2
    status.extra_step_count += 1
    status.halving_count += 1
    status.phase = EVALUATE_TRIAL
    return status.halving_count < _MAX_HALVINGS


@inline
def _test_convergence(
    state: NewtonState, active_set: ActiveSetState, sequence: PenaltySequence, objective: float
) -> bool:
    """Count a step, and return whether the estimated gap meets `sequence.tol` or has stalled."""
    status = state.status[0]
    gap = _estimate_gap(state, active_set, sequence.mean_shifts, objective)
    status.step_count += 1
    max_gap = sequence.tol * min(objective, sequence.max_gap_scale)
    status.has_stalled = not gap <= max_gap
    if not status.has_stalled:
        return True
    status.stalled_step_count = 0 if gap < status.min_gap else status.stalled_step_count + 1
    status.min_gap = min(status.min_gap, gap)
    status.extra_step_count += status.step_count >= _EXPECTED_STEP_COUNT
    is_hessian_stale = status.extra_step_count > sequence.max_extra_step_count
    is_near_solution = (
        gap * _estimate_hessian_error(state, sequence) <= _MAX_FINAL_GAP_RATIO * max_gap
    )
    status.is_final_step = (
        is_near_solution and len(sequence.max_entries) > 0 and not is_hessian_stale
    )
    status.phase = UPDATE_HESSIAN if is_hessian_stale else START_STEP
    return status.stalled_step_count > MAX_STALLED_STEPS or status.step_count >= MAX_STEPS


@inline
def _estimate_gap(
    state: NewtonState, active_set: ActiveSetState, mean_shifts: np.ndarray, objective: float
) -> float:
    """Return the dominant terms of the absolute duality gap, as a test before the certificate.

    With the minimum-norm subgradient `r`, they are `r_j^2 / (2 l2_j)` for each column with an L2
    penalty, and `|r_j w_j|` and `objective * max(|r_j| / l1_j)` for those with only L1.
    """
    intercept_index = len(active_set.x) - 1
    intercept_gradient = state.gradient[intercept_index]
    gradient = state.temporary
    gap = 0.0
    max_relative_residual = 0.0
    for j in range(intercept_index):
        centered_gradient = state.gradient[j] - mean_shifts[j] * intercept_gradient
        gradient[j] = centered_gradient + state.l2[j] * state.w[j]
        residual = abs(compute_min_norm_subgradient(active_set, state.l1, gradient, j))
        if state.l2[j] > 0:
            gap += residual * residual / (2 * state.l2[j])
        elif state.l1[j] > 0:
            gap += residual * abs(state.w[j])
            max_relative_residual = max(max_relative_residual, residual / state.l1[j])
    if intercept_gradient != 0:
        intercept_curvature = _INTERCEPT_CURVATURE_FRACTION * active_set.H[-1, -1]
        gap += intercept_gradient * intercept_gradient / (2 * intercept_curvature)
    return gap + max_relative_residual * objective


@inline
def _store_solution(
    state: NewtonState,
    sequence: PenaltySequence,
    w: np.ndarray,
    gradient: np.ndarray,
    objective: float,
) -> None:
    """Append a solution to the output of `sequence`, and continue with the next penalty, if any."""
    status = state.status[0]
    _copy_vector(w, sequence.solutions[status.solution_count])
    _copy_vector(gradient, sequence.gradients[status.solution_count])
    sequence.objectives[status.solution_count] = objective
    status.solution_count += 1
    active_monitored_count = 0
    for j in sequence.monitored_indices:
        active_monitored_count += w[j] != 0
    status.has_active_monitored = active_monitored_count > _MAX_ACTIVE_MONITORED_COUNT
    is_finished = status.has_active_monitored or status.solution_count == len(sequence.alphas)
    status.phase = FINISHED if is_finished or status.has_stalled else START_PENALTY


@inline
def _compute_penalty(state: NewtonState, w: np.ndarray) -> float:
    """Return the current penalty of the parameters `w`."""
    penalty = 0.0
    for j in range(len(w)):
        penalty += state.l1[j] * abs(w[j]) + state.l2[j] * w[j] * w[j] / 2
    return penalty


@inline
def _copy_vector(source: np.ndarray, destination: np.ndarray) -> None:
    """Copy `source` to the start of `destination`. Slice assignment would need an allocation."""
    for j in range(len(source)):
        destination[j] = source[j]
