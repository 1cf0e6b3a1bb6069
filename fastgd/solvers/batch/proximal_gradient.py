"""Accelerated proximal gradient descent, for any penalty (FISTA; Beck and Teboulle, 2009).

    w <- prox(v - g(v) / L, 1 / L),    v <- w + momentum * (w - previous w)

The Lipschitz estimate `L` comes from backtracking, and the momentum restarts when it opposes the
gradient step (O'Donoghue and Candes, 2015). The columns are centered but not scaled, so convergence
is slow if their scales differ.
"""

import math

import numpy as np

from fastgd.data.matrix import uncenter_parameters
from fastgd.losses import Loss
from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.problem import Point, Problem
from fastgd.solvers.batch import base
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates

_MAX_STALLED_STEPS = 200
_MAX_BACKTRACKS = 6  # The maximum number of trial steps per epoch.
_BACKTRACKING_FACTOR = 3  # Multiplies `L` after a rejected trial.
_MIN_MEAN_CURVATURE = 1e-6


class ProximalGradient(base.BatchSolver):
    """FISTA with backtracking and adaptive restart, on centered columns."""

    name = "proximal-gradient"

    @staticmethod
    def get_unsupported_reason(problem: Problem) -> str | None:
        """Return the first requirement of this solver that `problem` fails, or None."""
        return base.find_failed_requirement(base.require_smooth_loss(problem))

    def __init__(self, problem: Problem, initial_w: np.ndarray, certificate: Certificate) -> None:
        super().__init__(problem, initial_w, certificate)
        data = problem.data
        column_count = data.column_count
        self.centered_problem = problem.with_centered_columns()
        self.center_shift = self.centered_problem.center - problem.center
        curvature_sum = problem.map_reduce(_sum_curvature, problem.loss, initial_w)
        self.mean_curvature = max(curvature_sum / data.total_weight, _MIN_MEAN_CURVATURE)
        column_rms = data.get_statistics()[0].compute_rms(
            self.centered_problem.center[:column_count]
        )
        # The intercept is updated like the coefficient of a column with the maximum variance.
        self.intercept_variance = column_rms.max() ** 2 or 1.0
        self.lipschitz_estimate = self.mean_curvature * self.intercept_variance
        self.steps_since_restart = 0
        centered_initial_w = uncenter_parameters(initial_w, -self.center_shift, column_count)
        self.point = self.centered_problem.evaluate(centered_initial_w)
        self.extrapolated_point = self.point
        self.stagnation = base.Stagnation(_MAX_STALLED_STEPS)

    def step(self) -> Iterates:
        """Take a proximal step from `extrapolated_point`, extrapolate, and compute the gap."""
        previous_point = self.point
        point = self._take_proximal_step(self.extrapolated_point) or previous_point
        self.point = point
        displacement = point.w - previous_point.w
        should_restart = np.vdot(self.extrapolated_point.w - point.w, displacement) > 0
        self.steps_since_restart = 0 if should_restart else self.steps_since_restart + 1
        momentum = max(self.steps_since_restart - 1, 0) / (self.steps_since_restart + 2)
        self.extrapolated_point = (
            self.centered_problem.evaluate(point.w + momentum * displacement) if momentum else point
        )

        column_count = self.problem.data.column_count
        w = uncenter_parameters(point.w, self.center_shift, column_count)
        gradient = point.gradient.copy()
        gradient[:column_count] += np.multiply.outer(
            self.center_shift[:column_count], gradient[column_count]
        )
        uncentered_point = Point(w, point.value, gradient)
        gap = self.certificate.compute_duality_gap(uncentered_point, self.mean_curvature)
        return base.make_iterates(w, point.value, gap, self.stagnation(point.value, gap))

    def _take_proximal_step(self, start_point: Point) -> Point | None:
        """Return the proximal gradient step from `start_point`, or None if backtracking fails."""
        problem = self.centered_problem
        column_count = problem.data.column_count
        for _ in range(_MAX_BACKTRACKS):
            L = self.lipschitz_estimate
            w = start_point.w - start_point.gradient / L
            w[column_count] = (
                start_point.w[column_count]
                - self.intercept_variance * start_point.gradient[column_count] / L
            )
            coef = problem.get_coefficients(w)
            coef[:] = problem.penalty.prox(coef, 1 / L)
            point = problem.evaluate(w)
            step = w - start_point.w
            squared_norm = (
                np.vdot(step[:column_count], step[:column_count])
                + np.vdot(step[column_count], step[column_count]) / self.intercept_variance
            )
            slope_increase = np.vdot(point.gradient - start_point.gradient, step)
            if math.isfinite(point.value) and slope_increase <= L * squared_norm:
                return point
            self.lipschitz_estimate *= _BACKTRACKING_FACTOR
        return None


def _sum_curvature(block: BlockOperations, loss: Loss, w: np.ndarray) -> float:
    """Return the sum of the weighted row curvatures of `block`, averaged over the outputs."""
    return float(block.compute_row_terms(loss, w).curvature.mean(axis=1).sum())
