"""L-BFGS under an L1 penalty, on a copy of the sparse columns that are likely to be nonzero.

The other coefficients are fixed at 0. The full gradient is checked a few times as the iteration
converges, and the columns are selected again if it violates `|g_j| <= l1_j` in another column.
"""

import functools
import math

import numpy as np

from fastgd.data.block import estimate_row_cost
from fastgd.objective.problem import Problem
from fastgd.objective.restriction import (
    estimate_entry_counts,
    expand_parameters,
    restrict_parameters,
    restrict_problem,
)
from fastgd.solvers.batch import base
from fastgd.solvers.batch.coordinate_descent import CoordinateDescent
from fastgd.solvers.batch.lbfgs import LBFGS
from fastgd.solvers.batch.working_set import compute_priorities
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates

_MIN_SELECTED_PRIORITY = 0.85  # A column is selected if its `|gradient| / l1` exceeds this.
_RESTART_PASS_COUNT = 7  # The cost of copying columns, of restarting and of the later checks.
_SAMPLE_ROW_COUNT = 300  # The rows from which the entries of the selected columns are estimated.
_PARAMETER_COST = 80  # The cost of a step for each parameter, in the units of `Dataset.pass_cost`.
_FIRST_CHECK_DECREASE = 1e-3  # The relative decrease per step at which the first check occurs.
_CHECK_DECREASE_FACTOR = 1e-4  # The next threshold, relative to the decrease at a check.
_MAX_RESTART_COUNT = 5  # After this many restarts, a violation selects all columns.


class ScreenedLBFGS(base.BatchSolver):
    """Runs `LBFGS` on a subset of the columns of a CSR array in memory, and checks the others."""

    name = LBFGS.name

    @staticmethod
    def get_unsupported_reason(problem: Problem) -> str | None:
        """Return the first requirement of this solver that `problem` fails, or None."""
        return CoordinateDescent.get_unsupported_reason(problem) or base.find_failed_requirement(
            (not problem.data.is_coded, "a CSR array")
        )

    def __init__(self, problem: Problem, initial_w: np.ndarray, certificate: Certificate) -> None:
        super().__init__(problem, initial_w, certificate)
        self.inner_solver = LBFGS(problem, initial_w, certificate)
        self.initial_objective = self.inner_solver.initial_objective
        self.column_indices = np.arange(problem.data.column_count)
        self.restart_count = 0
        self.step_count = 0
        self.recorded_pass_count = 0  # The passes of a restricted `inner_solver` in `problem.cost`.
        self.check_threshold = _FIRST_CHECK_DECREASE

    def step(self) -> Iterates:
        """Run one step of `inner_solver`, and check all columns if it has made enough progress."""
        problem = self.problem
        iterates = self.inner_solver.step()
        self.step_count += 1
        is_finished = iterates.gap <= self.certificate.tol or iterates.status is not None
        relative_decrease = self.inner_solver.expected_decrease / (iterates.objectives[-1] or 1)
        should_check = relative_decrease < self.check_threshold
        if should_check:
            self.check_threshold = relative_decrease * _CHECK_DECREASE_FACTOR
        w = iterates.points[-1]
        if len(self.column_indices) == problem.data.column_count:
            if should_check and not is_finished:
                self._update_columns(w, self.inner_solver.point.gradient, relative_decrease)
            return iterates
        self._record_inner_cost()
        w = expand_parameters(problem, w, self.column_indices)
        if not (is_finished or should_check):
            return iterates._replace(points=[w], gap=math.inf)
        point = problem.evaluate(w)
        gap = self.certificate.compute_duality_gap(
            point, self.inner_solver.preconditioner.mean_curvature
        )
        if gap > self.certificate.tol and self._update_columns(
            w, point.gradient, relative_decrease
        ):
            return base.make_iterates(w, point.value, gap)
        return iterates._replace(points=[w], gap=gap)

    def _update_columns(
        self, w: np.ndarray, gradient: np.ndarray, relative_decrease: float
    ) -> bool:
        """Restart at `w` and return True, if other columns are needed or fewer columns save time.

        `gradient` is the loss's full gradient at `w`, and `relative_decrease` is the last step's.
        """
        problem = self.problem
        priorities = compute_priorities(problem.get_coefficients(gradient), problem.penalty)
        is_selected = (w[: len(priorities)] != 0) | ~(priorities <= _MIN_SELECTED_PRIORITY)
        is_selected[0] = True  # A problem needs at least one column.
        if np.delete(priorities, self.column_indices).max(initial=0) > 1:
            is_selected |= self.restart_count >= _MAX_RESTART_COUNT
        elif not self._is_restart_faster(is_selected, relative_decrease):
            return False
        self.column_indices = is_selected.nonzero()[0]
        restricted_problem = restrict_problem(problem, self.column_indices)
        self.inner_solver = LBFGS(
            restricted_problem,
            restrict_parameters(problem, w, self.column_indices),
            self.certificate.copy_with_tighter_tol(restricted_problem, 1),
        )
        problem.cost.record_passes()
        self.recorded_pass_count = 0
        self.restart_count += 1
        return True

    def _is_restart_faster(self, is_selected: np.ndarray, relative_decrease: float) -> bool:
        """Return whether the remaining steps save more on the columns `is_selected` than a restart.

        They are estimated for linear convergence from `relative_decrease` to the square of `tol`.
        """
        if not (relative_decrease > 0 and self.restart_count < _MAX_RESTART_COUNT):
            return False
        total_step_ratio = 2 * math.log(self.certificate.tol) / math.log(relative_decrease)
        remaining_step_count = self.step_count * max(total_step_ratio - 1, 0)
        column_costs = self._column_costs
        saved_cost = column_costs[self.column_indices].sum() - column_costs[is_selected].sum()
        return remaining_step_count * saved_cost > _RESTART_PASS_COUNT * self.problem.data.pass_cost

    @functools.cached_property
    def _column_costs(self) -> np.ndarray:
        """The estimated cost of each column in one step, in the units of `Dataset.pass_cost`."""
        entry_cost = estimate_row_cost(1, True, 1) - estimate_row_cost(0, True, 1)
        entries_per_row = estimate_entry_counts(self.problem, _SAMPLE_ROW_COUNT)
        return entry_cost * self.problem.data.row_count * entries_per_row + _PARAMETER_COST

    def _record_inner_cost(self) -> None:
        """Add the passes of a restricted `inner_solver` since the last call to `problem.cost`."""
        inner_problem = self.inner_solver.problem
        pass_count = inner_problem.cost.passes - self.recorded_pass_count
        relative_cost = inner_problem.data.pass_cost / self.problem.data.pass_cost
        self.problem.cost.record_arithmetic(relative_cost * pass_count)
        self.recorded_pass_count += pass_count
