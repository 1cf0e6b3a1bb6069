"""The Newton-CG step under L1 or bounds, by projection (Moré and Toraldo, 1991).

    d = argmin  v' d + d' (H + diag(mu)) d / 2,    subject to  min_step <= d <= max_step

`v` is the minimum-norm subgradient. The limits keep each coefficient within its bounds and its
orthant, where the L1 term is linear. Conjugate gradients solve for the free parameters. Those that
exceed a limit are fixed at it, and the others are solved for again.

Levels are linearly dependent, and the L1 term has a slope along those dependencies. The damping
`mu = strength * l1 / |w|` bounds such steps. It is 0 for the step that certifies the optimum.
"""

import math
from collections.abc import Callable

import numpy as np

from fastgd.linalg.conjugate_gradient import ImplicitHessian, InexactStep
from fastgd.objective.problem import Point, Problem

_MAX_PROJECTION_COUNT = 6  # The maximum number of solves per step.
# The solve for an infeasible step stops at this ratio of squared residual norm to decrease.
_INFEASIBLE_FORCING_TERM = 1e-2
_DAMPED_FORCING_TERM = 1e-3  # The same ratio for a feasible step under L1.
# A projected step is accepted if it retains this fraction of the decrease before projection.
_MIN_DECREASE_FRACTION = 0.5
_DAMPING_FACTOR = 4  # The factor by which `damping_strength` changes after a step.
_BACKTRACKING_FACTOR = 4
_MAX_BACKTRACKING_COUNT = 6
_ROUNDING = (
    1e-15  # A step exceeds a limit by this fraction, so that its projection equals the limit.
)


class ProjectedStepSolver:
    """Computes feasible Newton steps for `problem`, which has one output, with `hessian`."""

    def __init__(self, problem: Problem, hessian: ImplicitHessian) -> None:
        self.problem = problem
        self.hessian = hessian
        self.l1 = problem.broadcast_to_parameters(problem.penalty.l1)
        self.l2 = hessian.l2
        self.lower_bounds = problem.broadcast_to_parameters(problem.penalty.low, -math.inf)
        self.upper_bounds = problem.broadcast_to_parameters(problem.penalty.high, math.inf)
        self.damping_strength = 1.0

    def compute_step(
        self, point: Point, is_accurate: Callable[[InexactStep], bool], absolute_tol: float
    ) -> tuple[InexactStep, InexactStep | None]:
        """Return a feasible descent step from `point`, and a step for the certificate or None.

        `is_accurate` stops the solves. The second step is computed only if the squared Newton
        decrement is within `absolute_tol`.
        """
        subgradient = self.problem.compute_subgradient(point)
        self.min_step, self.max_step = self._compute_step_limits(point.w, subgradient)
        is_at_limit = (self.min_step == 0) | (self.max_step == 0)
        is_fixed = (is_at_limit & (subgradient == 0)) | (self.problem.scale == 0)
        damping = self._compute_damping(point.w, subgradient)
        self.hessian.restrict_parameters(is_fixed, self.l2 + damping)
        step = self._solve_until_infeasible(-subgradient, np.zeros(len(point.w)), is_accurate)
        feasible_step = self._project_step(step, subgradient, is_fixed, is_accurate)
        if 2 * step.decrease > absolute_tol:
            return feasible_step, None
        self.hessian.restrict_parameters(is_fixed, self.l2)
        if damping.any() or not is_accurate(step):
            step = self.hessian.solve(-subgradient, is_accurate)
        return feasible_step, self._release_parameters(
            point, step, subgradient, is_fixed, is_accurate
        )

    def _compute_step_limits(
        self, w: np.ndarray, subgradient: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the minimum and maximum steps from `w` within the bounds and the orthant."""
        signs = np.where(w == 0, -np.sign(subgradient), np.sign(w))
        has_l1 = self.l1 > 0
        min_step = np.maximum(self.lower_bounds, np.where(has_l1 & (signs >= 0), 0, -math.inf)) - w
        max_step = np.minimum(self.upper_bounds, np.where(has_l1 & (signs <= 0), 0, math.inf)) - w
        return min_step, max_step

    def _compute_damping(self, w: np.ndarray, subgradient: np.ndarray) -> np.ndarray:
        """Return `mu`. A gradient step is added to `|w|`, so that a coefficient of 0 can change."""
        magnitudes = abs(w) + abs(subgradient) * self.problem.scale**2
        return self.damping_strength * self.l1 / np.where(magnitudes > 0, magnitudes, math.inf)

    def _solve_until_infeasible(
        self, rhs: np.ndarray, start_step: np.ndarray, is_accurate: Callable[[InexactStep], bool]
    ) -> InexactStep:
        """Solve `H d = rhs`, loosely if it is damped or if `start_step + d` exceeds a limit."""
        is_damped = self.l1.any()

        def should_stop(step: InexactStep) -> bool:
            if step.squared_residual_norm > _INFEASIBLE_FORCING_TERM * step.decrease:
                return is_accurate(step)
            if is_damped and step.squared_residual_norm <= _DAMPED_FORCING_TERM * step.decrease:
                return True
            total_step = start_step + step.direction
            is_infeasible = (total_step < self.min_step) | (total_step > self.max_step)
            return bool(is_infeasible.any()) or is_accurate(step)

        return self.hessian.solve(rhs, should_stop)

    def _project_step(
        self,
        step: InexactStep,
        subgradient: np.ndarray,
        is_fixed: np.ndarray,
        is_accurate: Callable[[InexactStep], bool],
    ) -> InexactStep:
        """Return a feasible step that decreases the model, and adapt `damping_strength`.

        `step` minimizes the model over the parameters that are not in the mask `is_fixed`.
        """
        direction = step.direction
        best_direction = None
        best_decrease = 0.0
        for projection_index in range(_MAX_PROJECTION_COUNT):
            projection = direction.clip(self.min_step, self.max_step)
            is_clipped = projection != direction
            if not (projection_index or is_clipped.any()):
                self.damping_strength /= _DAMPING_FACTOR**2
                return step
            decrease, residual = self._evaluate_model(projection, subgradient)
            if decrease > best_decrease:
                best_direction = projection
                best_decrease = decrease
            if decrease >= _MIN_DECREASE_FRACTION * step.decrease or not is_clipped.any():
                break
            is_fixed = is_fixed | is_clipped
            self.hessian.restrict_parameters(is_fixed, self.hessian.l2)
            correction = self._solve_until_infeasible(residual, projection, is_accurate)
            direction = projection + correction.direction
        if best_direction is None:
            self.damping_strength *= _DAMPING_FACTOR
            return self._backtrack_step(step, subgradient)
        # The damping decreases after a single projection, and increases after three or more.
        self.damping_strength *= _DAMPING_FACTOR ** (min(projection_index, 2) - 1)
        return step._replace(direction=best_direction, decrease=best_decrease)

    def _backtrack_step(self, step: InexactStep, subgradient: np.ndarray) -> InexactStep:
        """Shorten `step` until its projection decreases the model, and return the projection.

        The shortest trial ends on the first limit that `step` reaches, which the next step fixes.
        """
        direction = step.direction
        projection = direction.clip(self.min_step, self.max_step)
        is_crossing = (projection != direction) & (projection != 0)
        min_length = (projection[is_crossing] / direction[is_crossing]).min(initial=1)
        step_lengths = _BACKTRACKING_FACTOR ** -np.arange(1.0, _MAX_BACKTRACKING_COUNT)
        for step_length in *step_lengths[step_lengths > min_length], min_length * (1 + _ROUNDING):
            projection = (step_length * direction).clip(self.min_step, self.max_step)
            decrease, _ = self._evaluate_model(projection, subgradient)
            if decrease > 0:
                break
        return step._replace(direction=projection, decrease=max(decrease, 0.0))

    def _evaluate_model(
        self, direction: np.ndarray, subgradient: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Return the model's decrease and its negative gradient at the step `direction`."""
        hessian_product, quadratic_form = self.hessian.multiply_vector(direction)
        return -(subgradient @ direction) - quadratic_form / 2, -subgradient - hessian_product

    def _release_parameters(
        self,
        point: Point,
        step: InexactStep,
        subgradient: np.ndarray,
        is_fixed: np.ndarray,
        is_accurate: Callable[[InexactStep], bool],
    ) -> InexactStep | None:
        """Return an undamped step after which all fixed parameters satisfy the KKT conditions.

        The predicted derivatives after such a step are a dual point, even if it is infeasible.
        Parameters that violate the conditions after `step` are freed, and the system is solved
        again. Return None if violations remain after `_MAX_PROJECTION_COUNT` solves.
        """
        is_variable = self.problem.scale > 0
        for _ in range(_MAX_PROJECTION_COUNT):
            if not (is_fixed & is_variable).any():
                return step
            gradient_change, _ = self.hessian.multiply_vector(step.direction)
            next_point = point._replace(gradient=point.gradient + gradient_change)
            violations = self.problem.compute_subgradient(next_point) * (is_fixed & is_variable)
            is_violated = violations != 0
            if not is_violated.any():
                return step
            subgradient = np.where(is_violated, violations - gradient_change, subgradient)
            is_fixed = is_fixed & ~is_violated
            self.hessian.restrict_parameters(is_fixed, self.l2)
            step = self.hessian.solve(-subgradient, is_accurate)
        return None
