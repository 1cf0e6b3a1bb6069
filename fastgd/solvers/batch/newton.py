"""Newton's method, with subsampled Hessians for many rows and proximal steps under L1 or bounds.

    w <- w + t * d,    d = argmin  g' d + d' H d / 2 + l1' |w + d|

`t` comes from a line search (Lee, Sun and Saunders, 2014). `H` is recomputed when it is stale, from
a sample that grows during the fit (Roosta-Khorasani and Mahoney, 2019), and L-BFGS corrects it
between those updates. After a step that the line search shortened, `H` is damped as in the
Levenberg-Marquardt method.
"""

import math

import numpy as np

from fastgd.objective.problem import Point, Problem
from fastgd.penalties import has_zero
from fastgd.solvers.batch import base
from fastgd.solvers.batch.lbfgs_history import LbfgsHistory
from fastgd.solvers.batch.newton_loop import NewtonLoop, SearchDirection
from fastgd.solvers.batch.newton_refinement import refine_least_squares, refine_solution
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates
lazy from fastgd.objective.hessian import HessianEvaluation
lazy from fastgd.solvers.batch.central_path import CentralPathTrigger, PrimalDualMethod
lazy from fastgd.solvers.batch.costs import MAX_HESSIAN_ORDER, Costs
lazy from fastgd.solvers.batch.hessian_schedule import HessianSchedule
lazy from fastgd.solvers.batch.line_search import compute_mean_slope
lazy from fastgd.solvers.batch.newton_step import NewtonStep, compute_newton_step
lazy from fastgd.solvers.batch.separation import Saturation, may_be_unbounded

# The objective that the model predicts for least squares is reported without a pass if it is above
# this fraction of the initial objective, so that cancellation is limited, and if its gap is small.
_MIN_PREDICTED_FRACTION = 1e-4
_MAX_PREDICTED_GAP = 1e-10
_MAX_UNREFINED_GAP = 1e-12  # Above this gap, rounding errors affect the coefficients' sixth digit.

# Rows may be saturating if the ratio of successive decrements exceeds `_LINEAR_CONVERGENCE_RATIO`,
# and either the expected decrease or the objective is small.
_LINEAR_CONVERGENCE_RATIO = 0.2
# The threshold on `expected_decrease`, as a fraction of the current objective.
_SMALL_DECREASE_FRACTION = 1e-3
# The threshold on the objective, as a fraction of the initial objective.
_NEARLY_SEPARATED_FRACTION = 0.02
_SATURATION_CHECK_INTERVAL = 3  # The number of steps between saturation checks.
# The minimum ratio of the saturated problem's decrease to `expected_decrease`.
_MIN_SATURATION_STEP_FACTOR = 2

_MAX_UNRESOLVED_PIVOT = (
    1e-17  # With a smaller pivot, rounding errors in the gradient distort the step.
)
_MAX_UNRESOLVED_SOFTMAX_PIVOT = 1e-11  # A smaller pivot requires Hessian products for each class.


class Newton(NewtonLoop):
    """Computes each direction from a dense Hessian, which may be sampled and reused."""

    name = "newton"
    max_stalled_steps = 10
    evaluation: HessianEvaluation  # The most recent Hessian.
    newton_step: NewtonStep  # The step from `point` under that Hessian.

    @staticmethod
    def get_unsupported_reason(problem: Problem) -> str | None:
        """Return the first requirement of this solver that `problem` fails, or None."""
        return base.find_failed_requirement(
            base.require_smooth_loss(problem),
            base.require_elastic_net(problem),
            (
                Costs(problem).hessian_order <= MAX_HESSIAN_ORDER,
                f"at most {MAX_HESSIAN_ORDER:,} parameters",
            ),
        )

    def __init__(self, problem: Problem, initial_w: np.ndarray, certificate: Certificate) -> None:
        super().__init__(problem, initial_w, certificate)
        self.schedule = HessianSchedule(problem, certificate, self.damping)
        self.history = LbfgsHistory(problem)
        self.step_count = 0
        self.next_saturation_check_step = 0  # The minimum `step_count` of the next check.
        self.convergence_ratio = 0.0  # The ratio of the last two decrements, capped at 1.
        self.needs_new_hessian = False  # Whether the current step must end with a new Hessian.
        self.is_hessian_at_first_trial = False  # Whether the first trial computes that Hessian.
        self.central_path_trigger = CentralPathTrigger(problem)
        self.central_path: PrimalDualMethod | None = None
        self.set_point(self.evaluate_with_curvature(initial_w))
        self.initial_objective = self.point.value

    def try_alternative_step(self) -> Iterates | None:
        """Return the result of a direct least-squares solve or an interior-point step, or None."""
        if not self.step_count and (iterates := self._solve_least_squares()):
            return iterates
        if self._try_central_path_step():
            return base.make_iterates(self.point.w, self.point.value)
        return None

    def certify_start_point(self) -> float:
        """Return the gap of `point` if `step_count` is 0, or else infinity.

        After the first step, `certify_end_point` has already computed the gap of `point`.
        """
        return math.inf if self.step_count else self._certify_point()

    def try_final_step(self, gap: float) -> Iterates | None:
        """Return the iterates for `point` if `gap` is at most `certificate.tol`, or else None."""
        return None if gap > self.certificate.tol else self.report_point(gap)

    def compute_direction(self) -> SearchDirection:
        """Return the Newton step with its L-BFGS correction, and set `needs_new_hessian`."""
        problem = self.problem
        start_point = self.point
        evaluation = self.evaluation
        self.step_count += 1
        direction = self.newton_step.direction
        if self.history.pair_count:
            direction = -self.history.apply_inverse_hessian(
                problem.compute_subgradient(start_point), evaluation.hessian.solve
            )
        if not self.newton_step.is_complete:
            self.schedule.record_missing_curvature(evaluation, start_point.value)
        self.needs_new_hessian = self.schedule.should_update_hessian(
            evaluation, start_point, direction, self.expected_decrease, self.convergence_ratio
        )
        # A Hessian at a rejected trial is wasted, and rejection is likely after a shortened step.
        self.is_hessian_at_first_trial = self.needs_new_hessian and self.step_length >= 1
        slope = compute_mean_slope(problem, start_point, direction)
        return SearchDirection(direction, slope, self.is_hessian_at_first_trial)

    def evaluate_with_curvature(self, w: np.ndarray) -> Point:
        """Evaluate `w`, compute a new Hessian there, and discard the L-BFGS corrections."""
        point, self.evaluation = self.schedule.evaluate_with_hessian(w)
        self.history.clear()
        return point

    def record_step_length(self) -> None:
        """Pass `step_length` to `central_path_trigger`.

        If `has_model_failed`, also increase the sample size of the next Hessian.
        """
        self.central_path_trigger.record_step(self.step_length)
        if self.has_model_failed:
            self.schedule.enlarge_sample()

    def compute_max_initial_damping(self) -> float:
        """Return the upper limit on the initial damping strength, relative to the objective.

        At this strength, the damping term of one row offsets the step's objective decrease.
        """
        gap_scale = self.certificate.get_gap_scale(self.point.value)
        if not (self.step_length and gap_scale):
            return 1
        return self.problem.data.row_count * self.step_length * self.expected_decrease / gap_scale

    def should_update_curvature(self, next_point: Point) -> bool:
        """Return whether a new Hessian must be computed at `next_point`.

        It must if `has_model_failed`, or if `needs_new_hessian` is set and no line-search trial has
        computed it.
        """
        is_quadratic = self.problem.loss.quadratic
        if self.has_model_failed and not (is_quadratic and self.evaluation.hessian.is_exact):
            return True
        is_hessian_updated = self.is_hessian_at_first_trial and (
            is_quadratic or self.evaluation.w is next_point.w
        )
        return self.needs_new_hessian and not is_hessian_updated

    def record_secant_pair(self, next_point: Point) -> None:
        """Add the step to `next_point` to `history`, if a smooth problem's Hessian is reused."""
        problem = self.problem
        if not self.needs_new_hessian and problem.penalty.smooth and not self.schedule.is_low_cost:
            start_gradient = problem.compute_subgradient(self.point)
            gradient_change = problem.compute_subgradient(next_point) - start_gradient
            self.history.add_pair(next_point.w - self.point.w, gradient_change)

    def set_point(self, point: Point) -> None:
        """Make `point` the current iterate, and compute its Newton step."""
        self.point = point
        if math.isfinite(point.value):
            self.newton_step = compute_newton_step(self.problem, point, self.evaluation)
            decrease = self.newton_step.decrease
            self.convergence_ratio = min(decrease / (self.expected_decrease or math.inf), 1.0)
            self.expected_decrease = decrease

    def certify_end_point(self, start_gap: float) -> float:
        """Return the gap of `point` from its Newton decrement. `start_gap` is not used."""
        return self._certify_point()

    def find_unresolved_columns(self) -> np.ndarray:
        """Return the indices of the columns that are nearly dependent in an exact Hessian."""
        hessian = self.evaluation.hessian
        if not hessian.is_exact or not has_zero(self.problem.penalty.l1):
            return super().find_unresolved_columns()
        max_pivot = (
            _MAX_UNRESOLVED_SOFTMAX_PIVOT if hessian.class_count > 1 else _MAX_UNRESOLVED_PIVOT
        )
        return hessian.cholesky_factor.find_dependent_columns(max_pivot) // hessian.class_count

    def _restart_from_parameters(self, w: np.ndarray) -> None:
        """Set `point` to `w` with a new Hessian, and reset `expected_decrease` to infinity."""
        self.expected_decrease = math.inf
        self.set_point(self.evaluate_with_curvature(w))

    def _try_central_path_step(self) -> bool:
        """Take a `central_path` step if it is triggered, and return whether a step was taken.

        When `central_path` terminates, Newton's method resumes from `central_path.w` if its
        objective is below `point.value`.
        """
        if self.central_path is None and self.evaluation.hessian.is_exact:
            self.central_path = self.central_path_trigger.start_method_if_triggered()
        if self.central_path is None:
            return False
        if self.central_path.take_step():
            return True
        w = self.central_path.w
        self.central_path = None
        if self.problem.compute_objectives(w[None])[0] < self.point.value:
            self.damping.reset_damping()
            self._restart_from_parameters(w)
        return False

    def _solve_least_squares(self) -> Iterates | None:
        """Return the least-squares optimum after one exact Newton step, or None.

        The objective is predicted without a data pass, so its gap must be within `max_gap`.
        """
        problem = self.problem
        step = self.newton_step
        is_smooth = problem.penalty.smooth
        is_exact_step = is_smooth or (step.is_complete and not problem.penalty.bounded)
        if not (problem.loss.quadratic and is_exact_step and self.evaluation.hessian.is_exact):
            return None
        objective = self.point.value - self.expected_decrease
        gap = self.certificate.compute_least_squares_gap(objective, self.evaluation, step)
        max_gap = min(self.certificate.tol, _MAX_PREDICTED_GAP)
        if objective <= _MIN_PREDICTED_FRACTION * self.point.value or gap > max_gap:
            return None
        w = self.point.w + step.direction
        if is_smooth and gap > _MAX_UNREFINED_GAP and self.certificate.has_default_tol:
            w = refine_least_squares(problem, self.evaluation.hessian, w)
        self.point = self.point._replace(w=w, value=objective)
        return base.make_iterates(self.point.w, objective, gap)

    def _certify_point(self) -> float:
        """Return the relative gap of `point`.

        If the gap is within the default tolerance, refine `point`. Otherwise check for separation.
        """
        problem = self.problem
        certificate = self.certificate
        point = self.point
        evaluation = self.evaluation
        step = self.newton_step
        is_near_optimum = certificate.is_decrement_within_tol(point, evaluation, step)
        if is_near_optimum and (
            evaluation.is_damped or self.schedule.may_be_stale(evaluation, point.w)
        ):
            self.damping.disable_damping()
            return math.inf
        gap = certificate.compute_newton_gap(point, evaluation, step)
        # At an objective of 0, only `_check_saturation` distinguishes exact fits from separation.
        is_objective_zero = certificate.is_negligible(point.value)
        if gap <= certificate.tol and not (is_objective_zero and may_be_unbounded(problem)):
            if certificate.has_default_tol:
                self.point, gap = refine_solution(problem, point, evaluation, step, gap)
            return gap
        if problem.loss.link != "identity" and (is_near_optimum or self._should_check_saturation()):
            return min(gap, self._check_saturation(is_near_optimum))
        return gap

    def _should_check_saturation(self) -> bool:
        """Return whether to call `_check_saturation` at this step.

        This requires `step_count >= next_saturation_check_step`, a `step_length` of 1, linear
        convergence, and a relative decrease or relative objective below its threshold.
        """
        objective = self.point.value
        is_below_check_threshold = (
            self.expected_decrease < _SMALL_DECREASE_FRACTION * objective
            or objective < _NEARLY_SEPARATED_FRACTION * self.initial_objective
        )
        is_convergence_linear = (
            self.convergence_ratio > _LINEAR_CONVERGENCE_RATIO and self.step_length == 1
        )
        return (
            is_below_check_threshold
            and is_convergence_linear
            and self.step_count >= self.next_saturation_check_step
        )

    def _check_saturation(self, is_near_optimum: bool) -> float:
        """Return the gap from the limit problem, in which saturating rows have infinite scores.

        If the limit problem proves that no optimum exists, set `recession_direction`. If its step
        decreases the objective by over `_MIN_SATURATION_STEP_FACTOR * expected_decrease`, take that
        step. `is_near_optimum` is whether the Newton decrement is within the tolerance.
        """
        problem = self.problem
        point = self.point
        evaluation = self.evaluation
        if evaluation.is_damped or evaluation.w is not point.w:
            return math.inf
        if not evaluation.hessian.is_exact:
            if is_near_optimum or may_be_unbounded(problem):
                self.schedule.enlarge_sample()
            return math.inf
        self.next_saturation_check_step = self.step_count + _SATURATION_CHECK_INTERVAL
        saturation = Saturation(problem, point, self.newton_step.direction)
        self.recession_direction = saturation.find_recession_direction()
        gap = saturation.compute_gap(self.certificate)
        min_decrease = _MIN_SATURATION_STEP_FACTOR * self.expected_decrease
        if gap > self.certificate.tol and saturation.step.decrease > 2 * min_decrease:
            trial_point = problem.evaluate(
                problem.project_to_bounds(point.w + saturation.step.direction)
            )
            if trial_point.value < point.value - min_decrease:
                self._restart_from_parameters(trial_point.w)
        return gap
