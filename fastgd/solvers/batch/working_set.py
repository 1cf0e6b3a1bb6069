"""A working-set method for L1 penalties and bounds, under which most coefficients are 0.

Each round

1. selects the active columns, which have nonzero coefficients, and the inactive columns whose
   gradient `g` is nearest to violating the optimality condition `|g_j| <= l1_j`;
2. solves the problem restricted to those columns, for one penalty or for the next few of a path;
3. computes the full gradients of all those solutions in one pass. A solution that satisfies the
   condition in every other column has the same dual point, and so the same gap, on all columns.

See Johnson and Guestrin (2015), "Blitz", and Massias, Gramfort and Salmon (2018), "Celer".
"""

import functools
import math
from typing import Any

import numpy as np

from fastgd.kernels.quadratic.active_set import KKT_TOLERANCE
from fastgd.objective.column_cache import ColumnCache, is_in_host_memory
from fastgd.objective.problem import Point, Problem
from fastgd.objective.restriction import (
    expand_parameters,
    restrict_metadata,
    restrict_parameters,
    restrict_problem,
)
from fastgd.objective.stacked_gradients import compute_stacked_gradients, evaluate_sparse_point
from fastgd.penalties import ElasticNet
from fastgd.solvers.batch import base
from fastgd.solvers.batch.reused_newton import Expansion, ReusedNewton, has_low_pass_cost
from fastgd.solvers.batch.separation import may_be_unbounded
from fastgd.solvers.batch.solutions import Solutions, scale_penalty
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates

_MAX_SET_SIZE = 4000  # The Gram matrix of this many columns takes 128 MB.
_MAX_RIDGE_SET_SIZE = 1500  # Under ridge, a larger set needs a Gram matrix no larger than X.
_MAX_ROUND_ALPHA_COUNT = 16  # The maximum number of solutions that one pass over X checks.
_MAX_ROUNDS = 40  # The maximum number of rounds per penalty.
_MAX_ACTIVE_FRACTION = 0.9  # The solver stalls once this fraction of the maximum size is active.
_MAX_SELECTED_FRACTION = 0.75  # If a set would have a larger fraction of the columns, it has all.
_MAX_FULL_COPY_VALUE_COUNT = 32_000_000  # A set of all columns is not copied if X is larger.
# Up to both sizes, a path uses all columns, since they cost less than the interpreter's rounds.
_MAX_SMALL_VALUE_COUNT = 60_000
_MAX_SMALL_COLUMN_COUNT = 400

# The number of extra columns: the inactive columns of a working set.
_EXTRA_COLUMN_FRACTION = 0.3  # The number of extra columns per active column.
_MIN_EXTRA_COLUMN_COUNT = 4
_NONQUADRATIC_PASS_COUNT = 256  # The assumed number of passes over each extra column.
# These two constants limit the number of extra columns when solving for a single penalty.
_EXTRA_COLUMNS_PER_VIOLATION = 3
_BASE_EXTRA_COLUMN_COUNT = 16

# This fraction of the extra columns, with the lowest priorities, is monitored. A path round ends
# once several of them are active, as excluded columns then may be too.
_MONITORED_FRACTION = 0.25

_PRIORITY_EXTRAPOLATION = 0.5  # The fraction of a round's change in priority that is added again.
_VIOLATION_PRIORITY_FACTOR = 1e20  # Ranks a column that failed the check above the others.
_MIN_UNPENALIZED_PRIORITY = 1e50  # Only a column without `l1` has a higher priority.
_L1_EPSILON = 1e-100  # Avoids a division by 0 in the priority of a column without `l1`.

# While violating columns are excluded, a tighter tolerance than this would be wasted.
_INITIAL_INNER_TOL = 0.01
_INNER_TOL_DIVISOR = 100  # `inner_tol` is reduced to the squared gap divided by this.


def get_max_working_set_size(problem: Problem) -> int:
    """Return the maximum number of columns in a working set of `problem`."""
    if not problem.penalty.smooth:
        return _MAX_SET_SIZE
    return min(max(math.isqrt(int(problem.data.pass_cost)), _MAX_RIDGE_SET_SIZE), _MAX_SET_SIZE)


class WorkingSet(base.BatchSolver):
    """Runs `ReusedNewton` on a subset of the columns, which each round selects again."""

    name = "working-set"

    @staticmethod
    def get_unsupported_reason(problem: Problem) -> str | None:
        """Return the first requirement of this solver that `problem` fails, or None."""
        return base.find_failed_requirement(
            base.require_smooth_loss(problem),
            base.require_elastic_net(problem),
            (problem.data.output_count == 1, "outputs that are fitted one at a time"),
            (not may_be_unbounded(problem), "a penalty under this loss"),
        )

    def __init__(self, problem: Problem, initial_w: np.ndarray, certificate: Certificate) -> None:
        super().__init__(problem, initial_w, certificate)
        self._set_point(evaluate_sparse_point(problem, initial_w))
        self.initial_objective = self.point.value
        self.round_count = 0  # The number of rounds run for the current penalty.
        self.inner_tol = _INITIAL_INNER_TOL
        self.cache: ColumnCache | None = None  # The columns of the last round, if X is dense.
        self.extra_step_count = 0  # The steps that are attributed to the Hessian of `cache`.

    def step(self) -> Iterates:
        """Select a working set, solve `problem` restricted to it, and return the iterates."""
        problem = self.problem
        column_indices = self._select_columns(is_path=False)
        if column_indices is None:
            return base.make_iterates(self.w, self.point.value, math.inf, True)
        column_indices, newton_solver = self._make_restricted_solver(column_indices, is_path=False)
        has_all_columns = len(column_indices) == problem.data.column_count
        tol = max(self.certificate.tol, 0 if has_all_columns else self.inner_tol)
        solution, inner_gap = newton_solver.solve(problem.penalty.take_columns(column_indices), tol)
        self._record_solver_cost(newton_solver)
        w = expand_parameters(problem, solution.w, column_indices)
        self._set_point(evaluate_sparse_point(problem, w, self.cache))
        gap = self.certificate.compute_duality_gap(self.point, newton_solver.expansion.curvature)
        has_violations = np.delete(self.priorities, column_indices).max(initial=0) > 1
        self.inner_tol = (
            min(self.inner_tol, gap * gap / _INNER_TOL_DIVISOR) if has_violations else 0
        )
        return base.make_iterates(self.w, self.point.value, gap, inner_gap > tol)

    def solve_next_penalties(self, penalty: ElasticNet, alphas: np.ndarray) -> Solutions | None:
        """Select one working set, and solve `alpha * penalty` on it for the leading `alphas`.

        Return the solutions for a possibly empty prefix of `alphas`, or None if the solver stalls.
        """
        problem = self.problem
        column_indices = self._select_columns(is_path=True)
        if column_indices is None:
            return None
        column_indices, newton_solver = self._make_restricted_solver(column_indices, is_path=True)
        has_all_columns = len(column_indices) == problem.data.column_count
        solutions = newton_solver.solve_path(
            penalty.take_columns(column_indices),
            alphas if has_all_columns else alphas[:_MAX_ROUND_ALPHA_COUNT],
            self.certificate.tol,
            column_indices[:0] if has_all_columns else self._find_monitored_indices(column_indices),
        )
        self._record_solver_cost(newton_solver)
        solution_count = len(solutions.w)
        if not solution_count:
            return None
        optimal_solution_count = solution_count
        if not has_all_columns:
            stacked_penalty = scale_penalty(penalty, alphas[:solution_count])
            optimal_solution_count = self._count_optimal_solutions(
                column_indices, newton_solver.problem, solutions, stacked_penalty
            )
        w_stack = np.zeros((min(optimal_solution_count + 1, solution_count), *problem.shape))
        parameter_indices = np.append(column_indices, problem.data.column_count)
        w_stack[:, parameter_indices] = solutions.w[: len(w_stack), : len(parameter_indices)]
        self.w = w_stack[-1].copy()
        if optimal_solution_count:
            self.round_count = 0
        return solutions._replace(w=w_stack).select(slice(optimal_solution_count))

    def _set_point(self, point: Point) -> None:
        self.w = point.w
        self.point = point
        gradient = self.problem.get_coefficients(point.gradient)
        self.priorities = compute_priorities(gradient, self.problem.penalty)

    def _select_columns(self, is_path: bool) -> np.ndarray | None:
        """Return the sorted indices of the next working set, or None if the solver has stalled.

        If `is_path` is true, the set includes inactive columns for subsequent penalties of the
        path.
        """
        column_count = self.problem.data.column_count
        max_set_size = get_max_working_set_size(self.problem)
        is_required = (self.w[:column_count] != 0) | (self.priorities > _MIN_UNPENALIZED_PRIORITY)
        required_count = int(is_required.sum())
        violation_count = int((self.priorities[~is_required] > 1).sum())
        extra_column_count = int(
            _EXTRA_COLUMN_FRACTION * required_count + self._count_low_cost_columns()
        )
        if not is_path:
            max_extra_count = (
                _EXTRA_COLUMNS_PER_VIOLATION * violation_count + _BASE_EXTRA_COLUMN_COUNT
            )
            extra_column_count = min(extra_column_count, max_extra_count)
        working_set_size = required_count + min(
            max(violation_count, extra_column_count), 2 * extra_column_count
        )
        self.round_count += 1
        is_at_capacity = (
            column_count > max_set_size and required_count > _MAX_ACTIVE_FRACTION * max_set_size
        )
        if is_at_capacity or self.round_count > _MAX_ROUNDS:
            return None
        has_most_columns = working_set_size > _MAX_SELECTED_FRACTION * column_count
        is_small_path = is_path and _is_small_problem(self.problem)
        if (has_most_columns or is_small_path) and column_count <= max_set_size:
            return np.arange(column_count)
        working_set_size = min(working_set_size, max_set_size)
        sort_keys = np.where(is_required, -np.inf, -self.priorities)
        return np.sort(np.argpartition(sort_keys, working_set_size)[:working_set_size])

    def _count_low_cost_columns(self) -> float:
        """Return a number of columns whose cost is small compared with a pass over X."""
        data = self.problem.data
        if self.problem.loss.quadratic:  # Least squares reads the working set only once.
            low_cost_count = math.sqrt(data.row_cost)
        else:
            low_cost_count = data.row_cost / _NONQUADRATIC_PASS_COUNT
        return low_cost_count + math.sqrt(data.column_count) / 2 + _MIN_EXTRA_COLUMN_COUNT

    def _find_monitored_indices(self, column_indices: np.ndarray) -> np.ndarray:
        """Return indices into `column_indices` of the inactive columns of lowest priority."""
        inactive_indices = (self.w[column_indices] == 0).nonzero()[0]
        indices_by_priority = self.priorities[column_indices[inactive_indices]].argsort()
        return inactive_indices[
            indices_by_priority[: int(_MONITORED_FRACTION * len(inactive_indices))]
        ]

    def _make_restricted_solver(
        self, column_indices: np.ndarray, is_path: bool
    ) -> tuple[np.ndarray, ReusedNewton]:
        """Return a superset of `column_indices` in any order, and a solver for those columns.

        If `is_path` is true, the solution is near the last one, whose Hessian may be reused.
        """
        if not _should_cache_columns(self.problem, len(column_indices)):
            self.cache = None
            return column_indices, self._make_uncached_solver(column_indices)
        cache = self.cache or ColumnCache(self.problem)
        self.cache = cache
        cache.select_columns(column_indices)
        w = restrict_parameters(self.problem, self.w, cache.column_indices)
        is_hessian_reused = cache.curvature is not None and (is_path or self.problem.loss.quadratic)
        if not is_hessian_reused:
            cache.update_curvature(w)
        problem = restrict_metadata(self.problem, cache.column_indices)
        solver = ReusedNewton(
            problem, Expansion.from_cache(problem, cache, w), self.certificate, cache
        )
        if is_hessian_reused:
            solver.mark_hessian_as_stale(self.extra_step_count)
        return cache.column_indices, solver

    def _make_uncached_solver(self, column_indices: np.ndarray) -> ReusedNewton:
        """Return a solver for `column_indices` that reuses nothing from the last round."""
        problem = restrict_problem(self.problem, column_indices)
        w = restrict_parameters(self.problem, self.w, column_indices)
        expansion = Expansion.from_problem(problem, w)
        if problem.loss.quadratic or not (
            is_in_host_memory(problem) and has_low_pass_cost(problem)
        ):
            return ReusedNewton(problem, expansion, self.certificate)
        dense_copy = ColumnCache(problem)
        dense_copy.select_columns(np.arange(len(column_indices)))
        return ReusedNewton(problem, expansion, self.certificate, dense_copy)

    def _count_optimal_solutions(
        self,
        column_indices: np.ndarray,
        restricted_problem: Problem,
        solutions: Solutions,
        stacked_penalty: ElasticNet,
    ) -> int:
        """Update `priorities`, and return how many leading `solutions` are optimal on all columns.

        `solutions` are those of `restricted_problem`, which has the columns `column_indices`, for
        the entries in the last axis of `stacked_penalty.l1`.
        """
        problem = self.problem
        column_count = problem.data.column_count
        solution_count = len(solutions.w)
        _, gradients, max_curvature = compute_stacked_gradients(
            problem, column_indices, solutions.w, self.cache, restricted_problem
        )
        gradient_errors: Any = 0.0
        if solutions.loss_gaps is not None and solutions.loss_gaps.any():
            # The dual points differ from the derivatives by at most these root mean squares.
            dual_errors = np.sqrt(2 * max_curvature * solutions.loss_gaps)
            gradient_errors = np.multiply.outer(self._column_rms, dual_errors)
        gradient_ratios = compute_gradient_ratios(
            gradients[:column_count, :solution_count], stacked_penalty, gradient_errors
        )
        priority_increase = np.maximum(gradient_ratios[:, -1] - gradient_ratios[:, 0], 0)
        self.priorities = gradient_ratios[:, -1] + _PRIORITY_EXTRAPOLATION * priority_increase
        gradient_ratios[column_indices] = 0
        solution_indices = np.flatnonzero(~(gradient_ratios <= 1 + KKT_TOLERANCE)) % solution_count
        if not len(solution_indices):
            return solution_count
        priorities = gradient_ratios[:, solution_indices.min()]
        is_violated = ~(priorities <= 1 + KKT_TOLERANCE)
        self.priorities[is_violated] = _VIOLATION_PRIORITY_FACTOR * priorities[is_violated]
        self.priorities[column_indices[solutions.w[-1, : len(column_indices)] != 0]] += 1
        return int(solution_indices.min())

    @functools.cached_property
    def _column_rms(self) -> np.ndarray:
        """The root mean square of each centered column."""
        data = self.problem.data
        return data.get_statistics()[0].compute_rms(self.problem.center[: data.column_count])

    def _record_solver_cost(self, newton_solver: ReusedNewton) -> None:
        """Add the cost of `newton_solver` and of copying its columns to `problem.cost`."""
        self.extra_step_count = int(newton_solver.status["extra_step_count"])
        full_data = self.problem.data
        restricted_data = newton_solver.problem.data
        if restricted_data is not full_data:
            relative_cost = restricted_data.pass_cost / full_data.pass_cost
            self.problem.cost.add_subproblem_cost(newton_solver.problem.cost, relative_cost)
            if restricted_data.is_in_memory:
                self.problem.cost.record_passes()


def _should_cache_columns(problem: Problem, working_set_size: int) -> bool:
    """Return whether a working set of `working_set_size` columns is copied to a `ColumnCache`."""
    data = problem.data
    is_large_copy = (
        working_set_size == data.column_count
        and data.row_count * working_set_size > _MAX_FULL_COPY_VALUE_COUNT
        and (problem.loss.quadratic or not data.has_strided_rows)
    )
    return is_in_host_memory(problem) and not (data.is_sparse or is_large_copy)


def _is_small_problem(problem: Problem) -> bool:
    """Return whether a path of `problem` is faster on all columns than on working sets."""
    data = problem.data
    value_count = data.row_count * data.column_count
    return value_count <= _MAX_SMALL_VALUE_COUNT and data.column_count <= _MAX_SMALL_COLUMN_COUNT


def compute_gradient_ratios(
    gradient: np.ndarray, penalty: ElasticNet, gradient_error: Any = 0.0
) -> np.ndarray:
    """Return the maximum rate of descent from 0 within the bounds, divided by `penalty.l1`.

    The result is an upper bound for any gradient within `gradient_error` of `gradient`.
    """
    if penalty.bounded:
        gradient_ratios = np.maximum(
            (gradient_error + gradient) * (penalty.low < 0),
            (gradient_error - gradient) * (penalty.high > 0),
        ).clip(0)
    else:
        gradient_ratios = abs(gradient)
        gradient_ratios += gradient_error
    gradient_ratios /= penalty.l1 + _L1_EPSILON
    return gradient_ratios


def compute_priorities(gradient: np.ndarray, penalty: ElasticNet) -> np.ndarray:
    """Return each column's maximum `compute_gradient_ratios` over the outputs."""
    gradient_ratios = compute_gradient_ratios(gradient, penalty)
    return gradient_ratios.max(axis=1) if gradient_ratios.shape[1] > 1 else gradient_ratios[:, 0]
