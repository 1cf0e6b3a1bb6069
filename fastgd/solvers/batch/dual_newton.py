"""Newton's method on the dual of least squares with a ridge penalty, for more columns than rows.

In the notation of `fastgd.linalg.row_system`, the dual variables `a` determine the coefficients,
and the gradient `g` of the dual objective determines their duality gap:

    coef = clip(soft_threshold(X' (q * a), l1) / l2, low, high)
    g = P (q * (y - X coef)) - a,    gap = |g|^2 / 2

The Hessian is the matrix of the dual ridge system for the free columns, which are neither clipped
nor thresholded (Li, Sun and Toh, 2018). Without L1 or bounds one step solves the problem, and
further steps are iterative refinement, which allows a Hessian from float32 products.
"""

import functools
import math

import numpy as np

from fastgd.linalg.row_system import RowProjection
from fastgd.linalg.tiled_cholesky import factorize_upper, solve_factorized
from fastgd.objective.dual_problem import DualProblem
from fastgd.objective.problem import Problem
from fastgd.penalties import has_zero, soft_threshold
from fastgd.solvers.batch import base
from fastgd.solvers.batch.costs import MAX_HESSIAN_ORDER
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates

# From both of these row counts, float32 products save more than their refinement costs.
_MIN_FLOAT32_ROW_COUNT = 400
_MIN_FLOAT32_ROWS_PER_OUTPUT = 40
_MAX_PREDICTED_GAP = 1e-10  # Up to this bound on the gap, a solution's scores are not computed.
_MAX_REFINED_GAP = 1e-18  # Refinement ends at this relative gap.
_MIN_REFINEMENT_FACTOR = 100  # Each refinement step must divide the gap by more than this.
_MAX_STEP_COUNT = 60
_MAX_LINE_SEARCH_STEPS = 30
_SLOPE_TOLERANCE = 1e-3  # The line search ends below this fraction of the initial slope.


class DualNewton(base.BatchSolver):
    """Takes semismooth Newton steps on the dual problem, from dual variables of 0."""

    name = "dual-newton"
    gradient: np.ndarray  # The gradient of the dual objective at `dual_variables`.

    @staticmethod
    def get_unsupported_reason(problem: Problem) -> str | None:
        """Return the first requirement of this solver that `problem` fails, or None."""
        data = problem.data
        return base.find_failed_requirement(
            base.require_in_memory(problem),
            base.require_host_storage(problem),
            (problem.loss.quadratic, "the squared loss"),
            (data.row_count < data.column_count, "more columns than rows"),
            (data.row_count < MAX_HESSIAN_ORDER, f"fewer than {MAX_HESSIAN_ORDER:,} rows"),
            base.require_elastic_net(problem),
            (not has_zero(problem.penalty.l2), "l2 > 0 on all columns"),
        )

    def __init__(self, problem: Problem, initial_w: np.ndarray, certificate: Certificate) -> None:
        super().__init__(problem, initial_w, certificate)
        self.initial_w = initial_w
        self.dual_problem = DualProblem(problem)
        self.matrix = self.dual_problem.matrix
        self.projection = RowProjection(self.dual_problem.row_weights, problem.has_intercept)
        self.inverse_l2 = self.dual_problem.invert_l2(problem.penalty.l2)
        self.dual_variables = np.zeros(self.dual_problem.targets.shape)
        self.step_count = 0
        if not problem.penalty.smooth:
            self.correlations = np.zeros((len(initial_w), 1))  # `X' (q * dual_variables)`
            self.is_free = np.zeros(len(initial_w), bool)  # The columns that are in `row_gram`.
            self.row_gram = np.zeros((problem.data.row_count, problem.data.row_count))
            self._evaluate_point(self._compute_coefficients(self.correlations)[0])

    def step(self) -> Iterates:
        """Solve a smooth problem, or take one Newton step under L1 or bounds."""
        if not self.problem.penalty.smooth:
            return self._take_semismooth_step()
        data = self.problem.data
        min_row_count = max(
            _MIN_FLOAT32_ROW_COUNT, _MIN_FLOAT32_ROWS_PER_OUTPUT * data.output_count
        )
        if data.row_count >= min_row_count and not data.is_sparse:
            iterates = self._solve_ridge_system(np.float32)
            if iterates.gap <= min(self.certificate.tol, _MAX_REFINED_GAP):
                return iterates
        return self._solve_ridge_system(np.float64)

    def _solve_ridge_system(self, dtype: type) -> Iterates:
        """Return the refined solution, for a Hessian whose products are computed in `dtype`."""
        factor, matrix_error = self._factorize_hessian(self._compute_row_gram(True, dtype))
        if factor is None:
            return self._report_initial_point(is_stalled=True)
        self.gradient = self.projection.to_dual(self.dual_problem.targets)
        self.dual_variables, w = self._compute_direction(factor)
        w *= self.inverse_l2[:, None]
        if dtype is np.float64:
            objective = float(np.vdot(self.gradient, self.dual_variables)) / 2
            squared_norm = float(np.vdot(self.dual_variables, self.dual_variables))
            # The two terms bound the error of `objective`, and the gap.
            error_bound = (matrix_error + matrix_error * matrix_error) * squared_norm / 2
            max_gap = min(self.certificate.tol, _MAX_PREDICTED_GAP)
            if error_bound <= self.certificate.to_absolute_gap(max_gap, objective):
                gap = self.certificate.to_relative_gap(error_bound, objective)
                return self._report_point(w, objective, gap, is_stalled=True)
        previous_gap = math.inf
        objective, gap = self._evaluate_point(w)
        while _MAX_REFINED_GAP < gap < previous_gap / _MIN_REFINEMENT_FACTOR:
            previous_gap = gap
            direction, correlation_step = self._compute_direction(factor)
            self.dual_variables += direction
            w += self.inverse_l2[:, None] * correlation_step
            objective, gap = self._evaluate_point(w)
        return self._report_point(w, objective, gap, is_stalled=True)

    def _take_semismooth_step(self) -> Iterates:
        """Take a step under the Hessian of the free columns, with an exact line search."""
        self.step_count += 1
        self._update_row_gram(self._compute_coefficients(self.correlations)[1])
        factor, _ = self._factorize_hessian(self.row_gram)
        if factor is None:
            return self._report_initial_point(is_stalled=True)
        direction, correlation_step = self._compute_direction(factor)
        step_length = self._search_step_length(direction, correlation_step)
        self.dual_variables += step_length * direction
        self.correlations += step_length * correlation_step
        w, _ = self._compute_coefficients(self.correlations)
        objective, gap = self._evaluate_point(w)
        return self._report_point(w, objective, gap, self.step_count >= _MAX_STEP_COUNT)

    def _compute_row_gram(self, is_selected: np.ndarray | bool, dtype: type) -> np.ndarray:
        """Return `X diag(1 / l2) X'` for the columns `is_selected`, with products in `dtype`."""
        self.problem.cost.record_passes()
        return self.matrix.compute_row_gram(np.sqrt(self.inverse_l2) * is_selected, dtype)

    def _update_row_gram(self, is_free: np.ndarray) -> None:
        """Update `row_gram` to the columns `is_free`, incrementally if few columns changed."""
        is_changed = is_free != self.is_free
        if np.count_nonzero(is_changed) >= np.count_nonzero(is_free) / 2:
            self.row_gram = self._compute_row_gram(is_free, np.float64)
        else:
            self.row_gram += self._compute_row_gram(is_changed & is_free, np.float64)
            self.row_gram -= self._compute_row_gram(is_changed & ~is_free, np.float64)
        self.is_free = is_free

    def _factorize_hessian(self, row_gram: np.ndarray) -> tuple[np.ndarray | None, float]:
        """Return the Hessian's Cholesky factor or None, and the norm of its rounding error."""
        hessian, matrix_error = self.projection.project_gram(row_gram)
        hessian.ravel()[:: len(hessian) + 1] += 1
        factor = factorize_upper(hessian, np.ones(len(hessian)), self.problem.data.threads)
        return factor, matrix_error

    def _compute_direction(self, factor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the Newton step `d` for the Cholesky `factor`, and `X' (q * d)`."""
        self.problem.cost.record_passes()
        direction = solve_factorized(factor, self.gradient, self.problem.data.threads)
        row_coefficients = self.projection.to_row_coefficients(direction)
        return direction, self.matrix.multiply_transposed(row_coefficients)

    def _compute_coefficients(self, correlations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the padded coefficients for `correlations`, and a mask of the free columns."""
        problem = self.problem
        penalty = problem.penalty
        column_count = problem.data.column_count
        column_correlations = correlations[:column_count]
        coef = (
            soft_threshold(column_correlations, penalty.l1) * self.inverse_l2[:column_count, None]
        )
        w = np.zeros(correlations.shape)
        w[:column_count] = coef.clip(penalty.low, penalty.high)
        is_free = np.zeros(len(w), bool)
        is_free[:column_count, None] = (
            (penalty.low < coef) & (coef < penalty.high) & (abs(column_correlations) >= penalty.l1)
        )
        return w, is_free

    def _search_step_length(self, direction: np.ndarray, correlation_step: np.ndarray) -> float:
        """Return the length, at most 1, at which `direction` maximizes the dual objective.

        `correlation_step` is `X' (q * direction)`. The slope is piecewise linear in the length, and
        its root is found by Newton's method, safeguarded by bisection.
        """
        initial_w, _ = self._compute_coefficients(self.correlations)
        initial_slope = np.vdot(direction, self.gradient)
        squared_norm = np.vdot(direction, direction)
        column_curvatures = correlation_step[:, 0] ** 2 * self.inverse_l2
        min_length = 0.0
        max_length = 1.0
        step_length = 1.0
        for _ in range(_MAX_LINE_SEARCH_STEPS):
            w, is_free = self._compute_coefficients(
                self.correlations + step_length * correlation_step
            )
            slope = (
                initial_slope
                - step_length * squared_norm
                - np.vdot(correlation_step, w - initial_w)
            )
            if slope >= 0:
                min_length = step_length
            else:
                max_length = step_length
            if abs(slope) <= _SLOPE_TOLERANCE * initial_slope or min_length == max_length:
                break
            step_length += slope / (squared_norm + column_curvatures @ is_free)
            if not min_length < step_length < max_length:
                step_length = (min_length + max_length) / 2
        return float(step_length)

    def _evaluate_point(self, w: np.ndarray) -> tuple[float, float]:
        """Update `gradient` for the coefficients in `w`; return their objective and gap."""
        self.problem.cost.record_passes()
        residuals = self.projection.to_dual(self.dual_problem.targets - self.matrix.multiply(w))
        self.gradient = residuals - self.dual_variables
        objective = float(np.vdot(residuals, residuals)) / 2 + self.problem.compute_penalty(w)
        gap = float(np.vdot(self.gradient, self.gradient)) / 2
        return objective, self.certificate.to_relative_gap(gap, objective)

    def _report_point(
        self, w: np.ndarray, objective: float, gap: float, is_stalled: bool
    ) -> Iterates:
        """Return the iterates for `w` with its optimal intercepts, unless `initial_w` is better."""
        if not (gap <= self.certificate.tol or objective < self._initial_value):
            return self._report_initial_point(is_stalled)
        dual_problem = self.dual_problem
        dual_problem.set_intercepts(w, self.projection.compute_means(dual_problem.targets))
        return base.make_iterates(w.reshape(self.problem.shape), objective, gap, is_stalled)

    def _report_initial_point(self, is_stalled: bool) -> Iterates:
        return base.make_iterates(self.initial_w, self._initial_value, is_stalled=is_stalled)

    @functools.cached_property
    def _initial_value(self) -> float:
        """The objective at `initial_w`, which a certified first step does not need."""
        return float(self.problem.compute_objectives(self.initial_w[None])[0])
