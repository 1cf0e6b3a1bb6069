"""All predictor-corrector steps for a small piecewise linear problem, in one kernel call.

`solvers.batch.interior_point` describes the method (Mehrotra, 1992). These steps are not extended,
and the parameters `u` are not scaled.
"""

from typing import NamedTuple

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.functions import maximum, minimum
from fastgd.kernels.quadratic.cholesky import MIN_WELL_CONDITIONED_PIVOT, dot, solve_newton_system
from fastgd.kernels.quadratic.interior_point import (
    BOUNDARY_FRACTION,
    PrimalDual,
    find_max_step_length,
    write_projected_step,
)
from fastgd.kernels.quadratic.transposed import add_scores, factorize_hessian, write_gram

MAX_STEP_COUNT = 40  # After this many steps, the kernel reports failure.
_CORRECTION_COUNT = 3  # The number of steps that restore dual feasibility.


class Terms(NamedTuple):
    """The objective `weights' max(low * r, high * r) + l2' u^2 / 2`, for `r = X u - targets`."""

    columns: np.ndarray  # The transposed X, with a column for each term.
    targets: np.ndarray
    low: np.ndarray
    high: np.ndarray
    weights: np.ndarray
    l2: np.ndarray


class Workspace(NamedTuple):
    """The buffers of `run_interior_steps`. Each vector but `gradient` has an entry per term."""

    dual: np.ndarray  # The dual variables, which are the kernel's output.
    curvature: np.ndarray  # Multiplied by the terms' weights.
    infeasibility: np.ndarray
    weighted_values: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    factor: np.ndarray
    iterate: PrimalDual
    step: PrimalDual
    trial: PrimalDual


@kernel
def run_interior_steps(
    terms: Terms,
    relative_tol: float,
    max_gap_scale: float,
    workspace: Workspace,
    points: np.ndarray,
    objectives: np.ndarray,
) -> int:
    """Step from `workspace.iterate.u`, record the iterates, and return their count.

    The steps end at a complementarity of `relative_tol * min(objective, max_gap_scale)`. The count
    is 0 if the columns are nearly dependent, or after `MAX_STEP_COUNT` steps.
    """
    iterate = workspace.iterate
    complementarity = 0.0
    for step_index in range(MAX_STEP_COUNT):
        objective = _evaluate_objective(terms, iterate)
        objectives[step_index] = objective
        for j in range(len(iterate.u)):
            points[step_index, j] = iterate.u[j]
        if not step_index:
            complementarity = _center_iterate(terms, iterate)
        min_pivot = _factorize_system(terms, workspace)
        if np.isnan(min_pivot) or not (step_index or min_pivot > MIN_WELL_CONDITIONED_PIVOT):
            break
        if complementarity <= relative_tol * minimum(objective, max_gap_scale):
            _restore_dual_feasibility(terms, workspace)
            return step_index + 1
        complementarity = _take_step(terms, workspace, complementarity)
    return 0


@inline
def _evaluate_objective(terms: Terms, iterate: PrimalDual) -> float:
    """Compute `iterate.residual` from `iterate.u`, and return the objective."""
    residual = iterate.residual
    for i in range(len(residual)):
        residual[i] = -terms.targets[i]
    add_scores(terms.columns, iterate.u, residual)
    objective = 0.0
    for i in range(len(residual)):
        slope = terms.high[i] if residual[i] > 0 else terms.low[i]
        objective += terms.weights[i] * slope * residual[i]
    for j in range(len(iterate.u)):
        objective += terms.l2[j] * iterate.u[j] * iterate.u[j] / 2
    return objective


@inline
def _center_iterate(terms: Terms, iterate: PrimalDual) -> float:
    """Set equal weighted products of slack and multiplier, and return their sum."""
    term_count = len(terms.weights)
    complementarity = 0.0
    for i in range(term_count):
        dual_range = terms.high[i] - terms.low[i]
        complementarity += terms.weights[i] * dual_range * abs(iterate.residual[i])
    for i in range(term_count):
        dual_range = terms.high[i] - terms.low[i]
        # The dual variable is the nearest to 0 in the middle half of its range.
        lower_slack = minimum(maximum(-terms.low[i], dual_range / 4), 3 * dual_range / 4)
        target_product = complementarity / (2 * term_count * terms.weights[i])
        iterate.lower_slack[i] = lower_slack
        iterate.upper_slack[i] = dual_range - lower_slack
        iterate.lower_multiplier[i] = target_product / lower_slack
        iterate.upper_multiplier[i] = target_product / (dual_range - lower_slack)
    return complementarity


@inline
def _factorize_system(terms: Terms, workspace: Workspace) -> float:
    """Compute `dual`, `curvature` and `factor` at the iterate, and return the minimum pivot."""
    iterate = workspace.iterate
    for i in range(len(terms.weights)):
        lower_slack = iterate.lower_slack[i]
        upper_slack = iterate.upper_slack[i]
        workspace.dual[i] = (
            terms.low[i] + lower_slack if lower_slack < upper_slack else terms.high[i] - upper_slack
        )
        workspace.curvature[i] = terms.weights[i] / (
            iterate.upper_multiplier[i] / upper_slack + iterate.lower_multiplier[i] / lower_slack
        )
    write_gram(terms.columns, workspace.curvature, workspace.weighted_values, workspace.hessian)
    return factorize_hessian(workspace.hessian, terms.l2, workspace.factor)


@inline
def _solve_for_step(terms: Terms, workspace: Workspace) -> None:
    """Write the steps of `u`, the residuals and the slacks that remove `infeasibility`."""
    step = workspace.step
    term_count = len(terms.weights)
    weighted_duals = workspace.weighted_values
    for i in range(term_count):
        dual_change = workspace.curvature[i] * workspace.infeasibility[i]
        weighted_duals[i] = terms.weights[i] * workspace.dual[i] + dual_change
        step.residual[i] = 0.0
    for j in range(len(step.u)):
        ridge_term = terms.l2[j] * workspace.iterate.u[j]
        workspace.gradient[j] = dot(terms.columns[j], weighted_duals, term_count) + ridge_term
    solve_newton_system(workspace.factor, len(step.u), workspace.gradient, step.u)
    add_scores(terms.columns, step.u, step.residual)
    for i in range(term_count):
        curvature = workspace.curvature[i] / terms.weights[i]
        step.lower_slack[i] = curvature * (step.residual[i] + workspace.infeasibility[i])
        step.upper_slack[i] = -step.lower_slack[i]


@inline
def _take_step(terms: Terms, workspace: Workspace, complementarity: float) -> float:
    """Compute the predictor and the corrector, apply the latter, and return its complementarity."""
    iterate = workspace.iterate
    step = workspace.step
    target_sum = 0.0
    for is_corrector in range(2):
        # The steps of the multipliers first store their target products, divided by the slacks.
        for i in range(len(terms.weights)):
            upper_target = 0.0
            lower_target = 0.0
            if is_corrector:
                target_product = target_sum / (2 * len(terms.weights) * terms.weights[i])
                upper_target = target_product - step.upper_slack[i] * step.upper_multiplier[i]
                lower_target = target_product - step.lower_slack[i] * step.lower_multiplier[i]
            step.upper_multiplier[i] = upper_target / iterate.upper_slack[i]
            step.lower_multiplier[i] = lower_target / iterate.lower_slack[i]
            target_difference = step.upper_multiplier[i] - step.lower_multiplier[i]
            workspace.infeasibility[i] = iterate.residual[i] - target_difference
        _solve_for_step(terms, workspace)
        for i in range(len(terms.weights)):
            upper_factor = 1 + step.upper_slack[i] / iterate.upper_slack[i]
            lower_factor = 1 + step.lower_slack[i] / iterate.lower_slack[i]
            step.upper_multiplier[i] -= upper_factor * iterate.upper_multiplier[i]
            step.lower_multiplier[i] -= lower_factor * iterate.lower_multiplier[i]
        step_length = minimum(BOUNDARY_FRACTION * find_max_step_length(iterate, step), 1.0)
        destination = iterate if is_corrector else workspace.trial
        next_complementarity = write_projected_step(
            iterate, step, step_length, 0.0, terms.weights, destination
        )
        reduction_ratio = next_complementarity / complementarity
        # Mehrotra's centering parameter is the cube of the predictor's reduction ratio.
        centering_parameter = minimum(reduction_ratio * reduction_ratio * reduction_ratio, 1.0)
        target_sum = centering_parameter * complementarity
    return next_complementarity


@inline
def _restore_dual_feasibility(terms: Terms, workspace: Workspace) -> None:
    """Correct `workspace.dual`, so that the gradient of the Lagrangian is 0."""
    for i in range(len(terms.weights)):
        workspace.infeasibility[i] = 0.0
    for _ in range(_CORRECTION_COUNT):
        _solve_for_step(terms, workspace)
        for j in range(len(workspace.step.u)):
            workspace.iterate.u[j] += workspace.step.u[j]
        for i in range(len(terms.weights)):
            workspace.dual[i] += workspace.step.lower_slack[i]
