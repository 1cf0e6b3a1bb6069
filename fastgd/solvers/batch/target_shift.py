"""Nonsmooth losses on targets whose magnitude is large relative to their range.

Where the loss is nondifferentiable, the rounding error of a score enters the objective in first
order, and can exceed `tol` in a nearly exact fit. The solver therefore fits `y - shift`. Adding
`shift` to the intercept rounds it, so the coefficients are then refitted with the intercept fixed
at that float64 value.
"""

import functools
from dataclasses import replace

import numpy as np

from fastgd.data.statistics import Moments
from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.problem import Problem
from fastgd.solvers.batch import base
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates, Status

_MIN_SHIFT_RATIO = 100  # The minimum ratio of the smallest absolute target to the targets' range.
_MAX_REFIT_STEP_COUNT = 100


def should_shift_targets(problem: Problem) -> bool:
    """Return whether `problem` is a nonsmooth regression with a large common target offset."""
    if not (problem.loss.kinked and problem.has_intercept) or problem.loss.classifies:
        return False
    y_statistics = problem.data.get_statistics()[1]
    target_ranges = zip(y_statistics.low.tolist(), y_statistics.high.tolist(), strict=True)
    return all(max(low, -high) > _MIN_SHIFT_RATIO * (high - low) for low, high in target_ranges)


class ShiftedTargetSolver(base.DelegatingSolver):
    """Wraps the solver from `make_solver`, and reports its points for the original targets."""

    def __init__(
        self,
        problem: Problem,
        initial_w: np.ndarray,
        certificate: Certificate,
        make_solver: base.SolverFactory,
    ) -> None:
        super().__init__(problem, initial_w, certificate)
        self.make_solver = make_solver
        self.shift = problem.data.get_statistics()[1].find_values_nearest_zero().item()
        shifted_problem = _shift_targets(problem, self.shift)
        initial_w = initial_w.copy()
        initial_w[problem.data.column_count] -= self.shift
        self.inner = make_solver(
            shifted_problem, initial_w, certificate.copy_for_problem(shifted_problem)
        )
        self.initial_objective = self.inner.initial_objective

    def step(self) -> Iterates:
        """Take a step of `inner`, and refit the coefficients once it has converged."""
        iterates = self.inner.step()
        self.record_inner_passes()
        w = iterates.points[-1].copy()
        w[self.problem.data.column_count] += self.shift
        objective = iterates.objectives[-1]
        if iterates.status is Status.CONVERGED:
            w, objective = self._refit_coefficients(w, objective)
        return iterates._replace(objectives=[objective], points=[w])

    def _refit_coefficients(
        self, w: np.ndarray, unrounded_objective: float
    ) -> tuple[np.ndarray, float]:
        """Return `w` with its coefficients refitted for its rounded intercept, and the objective.

        `unrounded_objective` is the objective before the intercept was rounded. The refit is
        skipped if rounding increased the objective by at most `certificate.tol` (relative).
        """
        problem = self.problem
        column_count = problem.data.column_count
        intercept = problem.to_user_parameters(w)[-1]
        fixed_intercept_problem = replace(
            _shift_targets(problem, intercept), center=np.zeros(len(w))
        )
        coefficients = np.where(np.arange(len(w)) < column_count, w, 0.0)
        best_objective = float(fixed_intercept_problem.compute_objectives(coefficients[None])[0])
        if best_objective > unrounded_objective * (1 + self.certificate.tol):
            solver = self.make_solver(
                fixed_intercept_problem,
                coefficients,
                self.certificate.copy_for_problem(fixed_intercept_problem),
            )
            for _ in range(_MAX_REFIT_STEP_COUNT):
                if (iterates := solver.step()).status:
                    break
            if iterates.objectives[-1] < best_objective:
                best_objective = iterates.objectives[-1]
                w = iterates.points[-1].copy()
                w[column_count] = intercept + problem.center[:column_count] @ w[:column_count]
        problem.cost.add_subproblem_cost(fixed_intercept_problem.cost)
        return w, best_objective


def _shift_targets(problem: Problem, target_shift: float) -> Problem:
    x_statistics, y_statistics, offset_statistics = problem.data.get_statistics()
    data = problem.map_blocks(functools.partial(_shift_block, target_shift), 1)
    shifted_y_statistics = Moments(
        y_statistics.weight,
        y_statistics.mean - target_shift,
        y_statistics.variance,
        y_statistics.low - target_shift,
        y_statistics.high - target_shift,
    )
    data.cached_statistics = x_statistics, shifted_y_statistics, offset_statistics
    return problem.with_data(data)


def _shift_block(target_shift: float, block: BlockOperations) -> BlockOperations:
    return block.with_targets(block.targets - target_shift)
