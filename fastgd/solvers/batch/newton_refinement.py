"""Refine a certified Newton solution beyond its tolerance, if that takes a few milliseconds."""

import math

import numpy as np

from fastgd.kernels.quadratic.compiled_newton import MAX_RELATIVE_INCREASE, MIN_CONTRACTION_FACTOR
from fastgd.objective.problem import Point, Problem
lazy from fastgd.objective.hessian import Hessian, HessianEvaluation
lazy from fastgd.solvers.batch.costs import Costs
lazy from fastgd.solvers.batch.newton_step import NewtonStep, compute_newton_step

_MAX_REFINEMENT_COST = 10_000_000  # In the units of `Costs.total_pass_cost`.
MIN_RELATIVE_DECREASE = 1e-14  # Refinement ends below this relative decrease of the objective.
_MAX_EXTENDED_PRECISION_SIZE = 200_000  # The maximum of `row_count * w.size`.
MAX_ILL_CONDITIONED_PIVOT = 4e-4  # Extended precision is used only if a pivot is at most this.


def refine_solution(
    problem: Problem, point: Point, evaluation: HessianEvaluation, step: NewtonStep, gap: float
) -> tuple[Point, float]:
    """Take `step` from a certified `point`, then further Newton steps while they converge.

    All steps use the Hessian in `evaluation`. `gap` is the relative gap of `point`. Return the
    refined point and its gap, which is at most `gap`.
    """
    remaining_passes = _MAX_REFINEMENT_COST // Costs(problem).total_pass_cost
    while step.decrease > MIN_RELATIVE_DECREASE * point.value:
        if remaining_passes < 1 or not step.is_complete:
            return point, gap
        remaining_passes -= 1
        trial_point = problem.evaluate(problem.project_to_bounds(point.w + step.direction))
        if not trial_point.value <= point.value * (1 + MAX_RELATIVE_INCREASE):
            return point, gap
        next_step = compute_newton_step(problem, trial_point, evaluation)
        if not next_step.decrease < step.decrease / MIN_CONTRACTION_FACTOR:
            return point, gap
        gap = gap * next_step.decrease / step.decrease
        point = trial_point
        step = next_step
    # This step changes the objective by at most `MIN_RELATIVE_DECREASE`, so it is not evaluated.
    w = problem.project_to_bounds(point.w + step.direction)
    return point._replace(w=refine_least_squares(problem, evaluation.hessian, w)), gap


def refine_least_squares(problem: Problem, hessian: Hessian, w: np.ndarray) -> np.ndarray:
    """Return `w` after one step of iterative refinement, for small ill-conditioned least squares.

    The Hessian's condition number amplifies the gradient's rounding errors, so the gradient is
    computed in extended precision, on processors that support it.
    """
    data = problem.data
    is_in_host_memory = data.is_in_memory and data.is_on_host
    if not (problem.loss.quadratic and problem.penalty.smooth and is_in_host_memory):
        return w
    min_pivot = (hessian.cholesky_factor.upper.diagonal() ** 2).min(initial=1)
    if (
        data.row_count * w.size > _MAX_EXTENDED_PRECISION_SIZE
        or min_pivot > MAX_ILL_CONDITIONED_PIVOT
    ):
        return w
    block = problem.get_block()
    X = block.to_dense(np.ones(len(w))).astype(np.longdouble)
    residuals = X @ hessian.get_unpadded_view(w) - block.targets
    if (offsets := block.offsets) is not None:
        residuals += offsets
    weighted_residuals = block.weights[:, None] / data.total_weight * residuals
    gradient = np.zeros(w.shape)
    hessian.get_unpadded_view(gradient)[:] = X.T @ weighted_residuals
    return w - hessian.solve(problem.compute_subgradient(Point(w, math.nan, gradient)))
