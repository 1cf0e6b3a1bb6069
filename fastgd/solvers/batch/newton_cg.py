"""An inexact Newton method for tables with many levels (Dembo, Eisenstat and Steihaug, 1982).

    w <- w + t * d,    H d = -g

`d` comes from conjugate gradients, whose tolerance tightens as the optimum is approached. `t` comes
from a line search, and `H` is damped after a step that the line search shortened. Under L1 or
bounds, `newton_cg_projection` computes `d`.
"""

import functools
import math

import numpy as np

from fastgd.linalg.conjugate_gradient import ImplicitHessian, InexactStep, has_categories
from fastgd.losses import Loss
from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.hessian import Damping, compute_damped_curvature
from fastgd.objective.host_block import HostBlock
from fastgd.objective.problem import Point, Problem
from fastgd.solvers.batch import base, separation
from fastgd.solvers.batch.line_search import compute_mean_slope
from fastgd.solvers.batch.newton_cg_projection import ProjectedStepSolver
from fastgd.solvers.batch.newton_loop import NewtonLoop, SearchDirection
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates

_FORCING_TERM = 1e-2  # The maximum ratio of a solve's remaining decrease to its achieved decrease.
_FORCING_SLOPE = 10  # The forcing term shrinks by this times `sqrt(decrease / objective)`, if < 1.
_SOLVE_TOL_DIVISOR = 4  # The solves' error must be within the absolute tolerance divided by this.
_RESIDUAL_NOISE = 1e-21  # A residual below this fraction of the objective may be rounding error.
# If the log curvature changes by less than this value, the final step needs no data pass.
_MAX_UNCHECKED_CURVATURE_CHANGE = 0.5
_MAX_SUPERLINEAR_RATIO = 0.2  # A larger ratio of successive decreases is linear convergence.
_RECESSION_CHECK_INTERVAL = (
    3  # The number of slow steps between searches for a recession direction.
)
# Recession checks start once the decrease is below this fraction of the initial objective.
_SMALL_DECREASE_FRACTION = 1e-3
# Below this fraction of the initial objective, `w` may separate the rows.
_NEARLY_SEPARATED_FRACTION = 0.05
_MAX_NULL_SPACE_PROJECTIONS = 4  # Each one fixes the components that approach a bound.


class NewtonCG(NewtonLoop):
    """Computes each direction by preconditioned conjugate gradients, without forming a Hessian."""

    name = "newton-cg"
    max_stalled_steps = 30  # With a small smoothing width, many consecutive steps may backtrack.
    newton_step: InexactStep  # The step from the start of the current iteration.

    @staticmethod
    def get_unsupported_reason(problem: Problem) -> str | None:
        """Return the first requirement of this solver that `problem` fails, or None."""
        return base.find_failed_requirement(
            base.require_smooth_loss(problem),
            base.require_elastic_net(problem),
            (not problem.loss.couples_outputs, "at most two classes"),
            base.require_host_storage(problem),
        ) or base.find_failed_requirement(
            (has_categories(problem.data), "categorical or one-hot columns")
        )

    def __init__(self, problem: Problem, initial_w: np.ndarray, certificate: Certificate) -> None:
        super().__init__(problem, initial_w, certificate)
        self.hessian = ImplicitHessian(problem)
        self.projected_solver = (
            None if problem.penalty.smooth else ProjectedStepSolver(problem, self.hessian)
        )
        self.slow_step_count = 0
        self.is_damped = False  # Whether the curvature in `hessian` includes damping.
        self.curvature_w = initial_w  # The parameters at which that curvature was evaluated.
        self.point = self.evaluate_with_curvature(initial_w)
        self.initial_objective = self.point.value

    def certify_start_point(self) -> float:
        """Solve for `newton_step`, check for separation, and return the gap from the decrement."""
        step, certifying_step = self._compute_steps()
        self.newton_step = step
        self.slow_step_count += step.decrease > _MAX_SUPERLINEAR_RATIO * self.expected_decrease
        self.expected_decrease = step.decrease
        gap = math.inf
        if certifying_step and not self.is_damped:
            gap = self.certificate.compute_inexact_newton_gap(self.point, certifying_step)
        if separation.may_be_unbounded(self.problem):
            self.recession_direction = self._find_recession_direction(step)
        return gap

    def try_final_step(self, gap: float) -> Iterates | None:
        """Return the full `newton_step` with its predicted objective, or None.

        The step is returned if `gap` is within the tolerance, and the change in log curvature is
        below `_MAX_UNCHECKED_CURVATURE_CHANGE`.
        """
        step = self.newton_step
        w = self.problem.project_to_bounds(self.point.w + step.direction)
        is_converged = gap <= self.certificate.tol
        if is_converged and self._bound_curvature_change(w) < _MAX_UNCHECKED_CURVATURE_CHANGE:
            return base.make_iterates(w, max(self.point.value - step.decrease, 0), gap)
        return None

    def compute_direction(self) -> SearchDirection:
        """Return `newton_step`, and disable the damping if its decrement meets the tolerance."""
        step = self.newton_step
        if 2 * step.decrease <= self.certificate.get_absolute_tol(self.point.value):
            self.damping.disable_damping()
        if self.projected_solver:
            slope = compute_mean_slope(self.problem, self.point, step.direction)
            return SearchDirection(step.direction, slope)
        return SearchDirection(step.direction, -2 * step.decrease)

    def evaluate_with_curvature(self, w: np.ndarray) -> Point:
        """Evaluate `w`, and store the damped row curvatures at `w` in `hessian`."""
        problem = self.problem
        if problem.loss.quadratic:
            return problem.evaluate(w)
        data = problem.data
        damping = self.damping.current_damping
        has_damping = self.is_damped or damping.strength
        curvature_change = math.inf if has_damping else self._bound_curvature_change(w)
        self.curvature_w = w
        self.is_damped = damping.strength > 0
        task_arguments = (problem.loss, w, damping)
        self.hessian.mark_stale(curvature_change)
        if not data.is_in_memory:  # Each pass over streamed data recomputes the curvature.
            reweight_block = functools.partial(_reweight_block, *task_arguments)
            self.hessian.weighted_data = problem.map_blocks(reweight_block, 1)
            return problem.evaluate(w)
        loss_sum, gradient_sum = problem.map_reduce(
            _record_curvature, *task_arguments, self.hessian.curvature
        )
        objective = loss_sum / data.total_weight + problem.compute_penalty(w)
        return Point(w, objective, gradient_sum / data.total_weight)

    def should_update_curvature(self, next_point: Point) -> bool:
        """Return whether `curvature_w` differs from `next_point.w`, or `has_model_failed`."""
        if self.problem.loss.quadratic:
            return False
        return self.curvature_w is not next_point.w or self.has_model_failed

    def _bound_curvature_change(self, w: np.ndarray) -> float:
        """Return a bound on the change in log curvature from `curvature_w` to `w`."""
        one_hot_column_ranges = self.hessian.layout.column_ranges
        return self.certificate.bound_curvature_change(w - self.curvature_w, one_hot_column_ranges)

    def _compute_steps(self) -> tuple[InexactStep, InexactStep | None]:
        """Return the step from `point`, and the step whose decrement bounds the gap, or None."""
        if self.projected_solver:
            absolute_tol = self.certificate.get_absolute_tol(self.point.value)
            return self.projected_solver.compute_step(
                self.point, self._is_step_accurate, absolute_tol
            )
        step = self._solve_newton_system()
        return step, step

    def _solve_newton_system(self) -> InexactStep:
        """Return the step from `point`, solving for one output at a time with the same Hessian."""
        gradient = self.problem.compute_subgradient(self.point)
        output_steps = [
            self.hessian.solve(-output_gradient, self._is_step_accurate)
            for output_gradient in gradient.reshape(len(gradient), -1).T
        ]
        directions, *scalar_fields = zip(*output_steps, strict=True)
        direction = np.stack(directions, axis=1).reshape(gradient.shape)
        return InexactStep(direction, *(float(sum(field)) for field in scalar_fields))

    def _is_step_accurate(self, step: InexactStep) -> bool:
        """Return whether the residual of `step` is small enough to stop conjugate gradients.

        The threshold depends on the tolerance of `certificate` and on the forcing term.
        """
        objective = self.point.value
        absolute_tol = self.certificate.get_absolute_tol(objective)
        max_error = absolute_tol / self.problem.data.output_count / _SOLVE_TOL_DIVISOR
        if step.squared_residual_norm <= _RESIDUAL_NOISE * objective:
            return True
        if self.certificate.estimate_remaining_decrement(step) <= max_error:
            # A quadratic objective is within the tolerance, and its next step is the last.
            is_last_step = self.problem.loss.quadratic and step.decrease <= max_error
            return is_last_step or step.squared_residual_norm <= _FORCING_TERM * step.decrease
        if self.problem.loss.quadratic or step.decrease <= max_error:
            return False
        forcing_term = _FORCING_TERM * min(1, _FORCING_SLOPE * math.sqrt(step.decrease / objective))
        return step.squared_residual_norm <= forcing_term * step.decrease

    def _find_recession_direction(self, step: InexactStep) -> np.ndarray | None:
        """Return a direction along which the objective decreases without a minimum, or None.

        The candidates are the parameters themselves and, once `slow_step_count` reaches
        `_RECESSION_CHECK_INTERVAL`, the component of `step` that changes the scores of saturating
        rows only.
        """
        problem = self.problem
        point = self.point
        is_nearly_separated = point.value < _NEARLY_SEPARATED_FRACTION * self.initial_objective
        if is_nearly_separated and separation.is_fully_separated(problem, point):
            return separation.remove_bounded_components(problem, point.w)
        if (
            self.slow_step_count < _RECESSION_CHECK_INTERVAL
            or step.decrease > _SMALL_DECREASE_FRACTION * self.initial_objective
        ):
            return None
        self.slow_step_count = 0
        relaxed_problem = separation.make_relaxed_problem(problem, point.w, step.direction)
        relaxed_solver = NewtonCG(relaxed_problem, point.w, self.certificate)
        direction = relaxed_solver._project_to_null_space(step)
        problem.cost.add_subproblem_cost(relaxed_problem.cost)
        is_recession_direction = separation.is_recession_direction(
            problem, point, direction, relaxed_solver.initial_objective
        )
        return direction if is_recession_direction else None

    def _project_to_null_space(self, step: InexactStep) -> np.ndarray:
        """Return the component of `step` in the null space of `hessian` that no bound limits."""
        hessian = self.hessian
        max_squared_norm = _RESIDUAL_NOISE * step.decrease
        direction = separation.remove_bounded_components(self.problem, step.direction)
        is_limited = direction != step.direction
        for _ in range(_MAX_NULL_SPACE_PROJECTIONS):
            hessian.restrict_parameters(hessian.is_fixed | is_limited, hessian.l2)
            range_component = hessian.solve(
                hessian.multiply_vector(direction)[0],
                lambda solution: solution.squared_residual_norm <= max_squared_norm,
            )
            projection = direction - range_component.direction
            direction = separation.remove_bounded_components(self.problem, projection)
            is_limited = direction != projection
            if not is_limited.any():
                break
        return direction


def _record_curvature(
    block: HostBlock, loss: Loss, w: np.ndarray, damping: Damping, curvature_buffer: np.ndarray
) -> tuple[float, np.ndarray]:
    """Write the damped row curvatures of `block` at `w` to `curvature_buffer`.

    Return the loss sum and the gradient of `block`.
    """
    row_terms = block.compute_row_terms(loss, w, should_return_scores=damping.strength > 0)
    curvature_buffer[block.storage.row_indices] = compute_damped_curvature(
        block, loss, row_terms, damping
    )[:, 0]
    return row_terms.loss_sum, row_terms.gradient


def _reweight_block(
    loss: Loss, w: np.ndarray, damping: Damping, block: BlockOperations
) -> BlockOperations:
    """Return `block` with its row curvatures at `w` as the row weights."""
    row_terms = block.compute_row_terms(loss, w, should_return_scores=damping.strength > 0)
    return block.with_weights(compute_damped_curvature(block, loss, row_terms, damping)[:, 0])
