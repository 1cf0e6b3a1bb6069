"""Run solvers on decorrelated columns, if the original columns are numerically rank-deficient."""

import functools
import math
from typing import Any

import numpy as np

from fastgd.objective.decorrelation import (
    Basis,
    find_basis,
    find_basis_for_unpenalized_columns,
    find_centering_basis,
    find_lower_penalty_point,
)
from fastgd.objective.problem import Problem
from fastgd.solvers.batch import base
from fastgd.solvers.batch.target_shift import ShiftedTargetSolver, should_shift_targets
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates, Status

_MAX_NULL_SPACE_RESTARTS = 10
_NULL_SPACE_CHECK_INTERVAL = 100  # The number of steps between null-space checks.


class DecorrelatedSolver(base.DelegatingSolver):
    """Wraps the solver from `make_solver`, and reports its points in the original basis.

    The basis changes at the start if columns nearly depend on unpenalized ones. Otherwise it
    changes only if that solver has a Hessian with nearly dependent columns, or terminates with
    coefficients whose terms cancel in sparse rows.
    """

    def __init__(
        self,
        problem: Problem,
        initial_w: np.ndarray,
        certificate: Certificate,
        make_solver: base.SolverFactory,
    ) -> None:
        super().__init__(problem, initial_w, certificate)
        if should_shift_targets(problem):
            make_solver = functools.partial(ShiftedTargetSolver, make_solver=make_solver)
        self.make_solver = make_solver
        self.gap = math.inf
        self.step_count = 0
        self.restart_count = 0
        self.examined_column_indices = set[int]()
        self._start_inner_solver(initial_w, find_basis_for_unpenalized_columns(problem))
        self.initial_objective = self.inner.initial_objective

    @property
    def recession_direction(self) -> Any:
        """The recession direction of `inner` in the original basis, or None."""
        direction = self.inner.recession_direction
        if self.basis is None or direction is None:
            return direction
        return self.basis.restore_parameters(direction)

    def step(self) -> Iterates:
        """Run one step of `inner`, and return its iterates in the original basis.

        `inner` is restarted if `_find_decorrelating_basis` returns a basis.
        """
        iterates = self.inner.step()
        self.step_count += 1
        if self.basis is not None:
            self.record_inner_passes()
            points = [self.basis.restore_parameters(point) for point in iterates.points]
            iterates = iterates._replace(points=points)
        elif basis := self._find_decorrelating_basis(iterates):
            self._start_inner_solver(iterates.points[-1], basis)
            iterates = iterates._replace(status=None, gap=math.inf)
        is_check_scheduled = (
            iterates.status is None and self.step_count % _NULL_SPACE_CHECK_INTERVAL == 0
        )
        if is_check_scheduled or iterates.status in (Status.CONVERGED, Status.STALLED):
            iterates = self._restart_if_penalty_reducible(iterates)
        self.gap = iterates.gap
        return iterates

    def _restart_if_penalty_reducible(self, iterates: Iterates) -> Iterates:
        """Restart `inner` if a point with the same scores as `iterates` has a lower penalty.

        This applies even after convergence. Return `iterates`, with its status and gap reset after
        a restart.
        """
        objective = iterates.objectives[-1]
        absolute_tol = self.certificate.get_absolute_tol(objective)
        restart_w = find_lower_penalty_point(
            self.problem, iterates.points[-1], objective, absolute_tol
        )
        if restart_w is None:
            return iterates
        self.restart_count += 1
        if self.restart_count > _MAX_NULL_SPACE_RESTARTS:
            return iterates._replace(status=iterates.status and Status.STALLED, gap=math.inf)
        self._start_inner_solver(restart_w, self.basis)
        return iterates._replace(status=None, gap=math.inf)

    def _find_decorrelating_basis(self, iterates: Iterates) -> Basis | None:
        """Return a `Basis` that decorrelates or centers columns, or None.

        The search runs only if `step_count` is 2, 4, 8, ..., or if `iterates.status` is `CONVERGED`
        or `STALLED`.
        """
        has_terminated = iterates.status in (Status.CONVERGED, Status.STALLED)
        is_scheduled = (
            iterates.status is None and self.step_count > 1 and self.step_count.bit_count() == 1
        )
        if not (has_terminated or is_scheduled):
            return None
        column_indices = self.inner.find_unresolved_columns()
        if not self.examined_column_indices.issuperset(column_indices.tolist()):
            self.examined_column_indices.update(column_indices.tolist())
            if basis := find_basis(self.problem, column_indices):
                return basis
        return find_centering_basis(self.problem, iterates.points[-1]) if has_terminated else None

    def _start_inner_solver(self, initial_w: np.ndarray, basis: Basis | None) -> None:
        """Create `inner` at `initial_w`, on the problem transformed to `basis` if not None."""
        self.basis = basis
        if basis is None:
            self.inner = self.make_solver(self.problem, initial_w, self.certificate)
            return
        problem = basis.transform_problem(self.problem)
        certificate = self.certificate.copy_for_problem(problem)
        self.inner = self.make_solver(problem, basis.transform_parameters(initial_w), certificate)
