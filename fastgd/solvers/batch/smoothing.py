"""Nonsmooth losses, by a sequence of approximations with less smoothing (Madsen and Nielsen, 1993).

Each round minimizes the Moreau envelope, which joins the linear segments of the loss by a quadratic
segment of some width:

    loss_width(r) = max over a of  a*r - width*a^2/2,    a between the loss's two slopes

The derivatives at its optimum are a dual point of the true problem, and so bound the gap. Huber's
loss is itself such an envelope, so its last round uses the width of the loss.
"""

import math
from dataclasses import replace

import numpy as np

from fastgd.linalg.conjugate_gradient import has_categories
from fastgd.losses import Loss
from fastgd.objective.problem import Problem
from fastgd.solvers.batch import base
from fastgd.solvers.batch.costs import Costs
from fastgd.solvers.batch.lbfgs import LBFGS
from fastgd.solvers.batch.newton import Newton
from fastgd.solvers.batch.newton_cg import NewtonCG
from fastgd.solvers.certificate import Certificate, compute_fenchel_gaps
from fastgd.solvers.driver import Iterates

_WIDTH_DIVISOR = 6  # The ratio of the widths of consecutive rounds.
_PASSES_PER_EPOCH = 4
_INNER_TOL_DIVISOR = 50  # Each round is solved to `tol` divided by this.
# An early round ends once its expected decrease is below its smoothing gap divided by this.
_EARLY_ROUND_GAP_DIVISOR = 2000
_MIN_RELATIVE_WIDTH = 1e-14  # The solver stalls below this ratio of width to objective.
_MAX_HESSIAN_PASSES = 8  # If a Hessian costs more, rounds use Newton-CG or L-BFGS.


class Smoothing(base.BatchSolver):
    """Runs a solver for smooth losses on Moreau envelopes of decreasing `smoothing_width`."""

    name = "smoothing"

    @staticmethod
    def get_unsupported_reason(problem: Problem) -> str | None:
        """Return the first requirement of this solver that `problem` fails, or None."""
        return base.find_failed_requirement(
            base.require_piecewise_loss(problem), base.require_elastic_net(problem)
        )

    def __init__(self, problem: Problem, initial_w: np.ndarray, certificate: Certificate) -> None:
        super().__init__(problem, initial_w, certificate)
        loss = problem.loss.convert_to_piecewise()
        assert loss is not None
        self.loss = loss
        self.smoothing_width = math.inf
        self.solver_class = _select_inner_solver(problem)
        self.w = initial_w
        self.objective = self._compute_objective_and_gap(initial_w, loss)[0]
        self.smoothing_gap = certificate.get_gap_scale(self.objective)
        self.last_optimum: np.ndarray | None = None
        self.inner: base.BatchSolver | None = None
        self.next_initial_w = initial_w
        self.initial_objective = self.objective

    def step(self) -> Iterates:
        """Run the current round until it is solved, or for `_PASSES_PER_EPOCH` passes."""
        certificate = self.certificate
        cost = self.problem.cost
        if (gap := certificate.to_relative_gap(math.inf, self.objective)) <= certificate.tol:
            return base.make_iterates(self.w, self.objective, gap)
        inner_solver = self.inner or self._begin_round()
        max_passes = cost.passes + _PASSES_PER_EPOCH
        while True:
            iterates = inner_solver.step()
            is_solved = (
                iterates.gap <= inner_solver.certificate.tol
                or self._should_end_round_early(inner_solver)
            )
            if is_solved or iterates.status or cost.passes >= max_passes:
                break
        if self.smoothing_width == self.loss.width:
            return iterates
        w = iterates.points[-1]
        objective, smoothing_gap = self._compute_objective_and_gap(w, inner_solver.problem.loss)
        if objective <= self.objective:
            self.w = w
            self.objective = objective
        if not is_solved:
            return base.make_iterates(self.w, self.objective, math.inf, iterates.status is not None)
        inner_gap = inner_solver.certificate.to_absolute_gap(iterates.gap, iterates.objectives[-1])
        gap = certificate.compute_smoothed_gap(objective, smoothing_gap, inner_gap)
        self._end_round(w, smoothing_gap)
        is_stalled = self.smoothing_width < _MIN_RELATIVE_WIDTH * self.objective
        return base.make_iterates(self.w, self.objective, gap, is_stalled)

    def _begin_round(self) -> base.BatchSolver:
        """Set `inner` to a solver for the loss smoothed by `smoothing_width`, and return it."""
        # At the initial `smoothing_width`, a typical residual is on the quadratic segment.
        mean_slope = (self.loss.below + self.loss.above) / 2
        max_width = 2 * self.certificate.get_gap_scale(self.objective) / mean_slope**2
        self.smoothing_width = min(self.smoothing_width, max_width)
        if self.smoothing_width < 2 * self.loss.width:
            self.smoothing_width = self.loss.width
        smoothed_problem = replace(
            self.problem, loss=replace(self.loss, width=self.smoothing_width)
        )
        certificate = self.certificate
        if self.smoothing_width != self.loss.width:
            certificate = certificate.copy_with_tighter_tol(smoothed_problem, _INNER_TOL_DIVISOR)
        self.inner = self.solver_class(smoothed_problem, self.next_initial_w, certificate)
        return self.inner

    def _should_end_round_early(self, inner_solver: base.BatchSolver) -> bool:
        """Return whether to end a non-final round before `inner_solver` has converged.

        The round ends if `inner_solver.expected_decrease` is at most `smoothing_gap` divided by
        `_EARLY_ROUND_GAP_DIVISOR`.
        """
        absolute_tol = self.certificate.get_absolute_tol(self.objective)
        is_last_round = self.smoothing_gap <= _WIDTH_DIVISOR**2 * absolute_tol / 2
        if is_last_round or self.smoothing_width == self.loss.width:
            return False
        return inner_solver.expected_decrease <= self.smoothing_gap / _EARLY_ROUND_GAP_DIVISOR

    def _end_round(self, optimum: np.ndarray, smoothing_gap: float) -> None:
        """Store `optimum` as the next initial point, and reduce `smoothing_width` if necessary.

        `smoothing_gap` is the term of the gap at `optimum` that smoothing causes. If the width is
        reduced, `next_initial_w` is extrapolated from `last_optimum` and `optimum`.
        """
        self.smoothing_gap = smoothing_gap
        self.expected_decrease = smoothing_gap
        self.inner = None
        self.next_initial_w = optimum
        absolute_tol = self.certificate.get_absolute_tol(self.objective)
        if smoothing_gap <= absolute_tol / 2 and not self.loss.width:
            return
        # The optimum is linear in `smoothing_width` while the same rows are on the quadratic
        # segment.
        if self.last_optimum is not None:
            extrapolated_w = optimum + (optimum - self.last_optimum) / _WIDTH_DIVISOR
            self.next_initial_w = self.problem.project_to_bounds(extrapolated_w)
        self.smoothing_width /= _WIDTH_DIVISOR
        self.last_optimum = optimum

    def _compute_objective_and_gap(self, w: np.ndarray, smoothed_loss: Loss) -> tuple[float, float]:
        """Return the unsmoothed objective at `w`, and the gap that `smoothed_loss` causes."""
        problem = self.problem
        data = problem.data
        loss_sum, gap_sum = problem.map_reduce(compute_fenchel_gaps, self.loss, w, smoothed_loss)
        objective = loss_sum / data.total_weight + problem.compute_penalty(w)
        return objective, gap_sum / data.total_weight


def _select_inner_solver(problem: Problem) -> type[base.BatchSolver]:
    """Return the solver class for the smoothed approximations of `problem`."""
    costs = Costs(problem)
    if costs.estimate_hessian_cost(costs.min_row_fraction) <= _MAX_HESSIAN_PASSES:
        return Newton
    if has_categories(problem.data):
        return NewtonCG
    return Newton if problem.penalty.bounded and math.isfinite(costs.factorization_cost) else LBFGS
