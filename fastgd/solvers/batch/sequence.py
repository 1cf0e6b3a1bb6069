"""Composite solvers: a sequence of solvers for one problem, and one for each independent output."""

import functools
import math
from collections.abc import Sequence
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.matrix import uncenter_parameters
from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.problem import Problem
from fastgd.penalties import ElasticNet
from fastgd.solvers.batch.base import BatchSolver, is_warm_start
from fastgd.solvers.batch.compiled import try_compiled_solver
from fastgd.solvers.batch.small_problem import CompletedSolver
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates, Status
lazy from fastgd.solvers.batch.decorrelated import DecorrelatedSolver
lazy from fastgd.solvers.batch.row_space import RowSpace
lazy from fastgd.solvers.selection import SOLVERS, Stage, select_solvers


class SolverSequence(BatchSolver):
    """Runs the stages of `select_solvers` in order, or only the solver named `solver_name`.

    This is the only `BatchSolver` that sets `Status.CONVERGED`.
    """

    solver: BatchSolver  # The solver of the current stage.
    is_stage_finished: bool

    def __init__(
        self,
        problem: Problem,
        initial_w: np.ndarray,
        certificate: Certificate,
        solver_name: str | None = None,
    ) -> None:
        super().__init__(problem, initial_w, certificate)
        if solver_name is None:
            self.stages = select_solvers(problem, is_warm_start(problem, initial_w))
        else:
            self.stages = [_make_named_stage(problem, solver_name)]
        if not self.stages and not isinstance(problem.penalty, ElasticNet):
            raise ValueError(f"a custom penalty needs a smooth loss, not loss={problem.loss}")
        if not self.stages:
            raise ValueError(
                f"no solver of optimizer='auto' supports loss={problem.loss} with this penalty: "
                "it needs an optimizer such as fastgd.Adam()"
            )
        self.best_objective = math.inf
        self.best_w = initial_w
        self.gap = math.inf
        self._start_next_stage()
        self.initial_objective = self.solver.initial_objective

    @property
    def name(self) -> str:  # type: ignore[override]
        """The name of the current solver."""
        return self.solver.name

    @property
    def recession_direction(self) -> np.ndarray | None:
        """The recession direction that the current solver has found, or None."""
        return self.solver.recession_direction

    def find_unresolved_columns(self) -> np.ndarray:
        """Return the indices of the columns that the current solver found nearly dependent."""
        return self.solver.find_unresolved_columns()

    def step(self) -> Iterates:
        """Take a step of `solver`. The stage ends if it stalls or reaches `max_total_cost`."""
        if self.is_stage_finished:
            self._start_next_stage()
        iterates = self.solver.step()
        objective = iterates.objectives[-1]
        self.gap = iterates.gap
        if iterates.status is not Status.UNBOUNDED and iterates.gap <= self.certificate.tol:
            return iterates._replace(status=Status.CONVERGED)
        if objective > self.best_objective:  # The solver of a later stage may ignore `best_w`.
            iterates = iterates._replace(objectives=[self.best_objective], points=[self.best_w])
        else:
            self.best_objective = objective
            self.best_w = iterates.points[-1]
        is_over_budget = self.problem.cost.total >= self.max_total_cost
        is_stalled = iterates.status is Status.STALLED
        self.is_stage_finished = bool(self.stages) and (is_stalled or is_over_budget)
        return iterates._replace(status=None) if self.is_stage_finished else iterates

    def _start_next_stage(self) -> None:
        """Remove the first of `stages`, and construct its solver at `best_w`."""
        solver_class, pass_budget = self.stages.pop(0)
        self.max_total_cost = self.problem.cost.total + pass_budget
        self.is_stage_finished = False
        extra_arguments = (SolverSequence,) if solver_class is RowSpace else ()
        self.solver = solver_class(self.problem, self.best_w, self.certificate, *extra_arguments)


def _make_named_stage(problem: Problem, solver_name: str) -> Stage:
    """Return the stage for `solver=solver_name`. Raise ValueError if it cannot solve `problem`."""
    if solver_name not in SOLVERS:
        raise ValueError(f"solver must be one of {list(SOLVERS)}, not {solver_name!r}")
    if failed_requirement := SOLVERS[solver_name].get_unsupported_reason(problem):
        raise ValueError(
            f"solver={solver_name!r} does not support this problem: it needs {failed_requirement}"
        )
    return Stage(SOLVERS[solver_name])


class Subproblem(NamedTuple):
    """A problem with one output or a softmax. After `step_limit` steps it counts as unbounded."""

    problem: Problem
    step_limit: float = math.inf


class StepLimitedSolver:
    """Runs `solver`, and reports `Status.UNBOUNDED` if unfinished after `step_limit` steps."""

    def __init__(self, solver: DecorrelatedSolver, step_limit: float) -> None:
        self.solver = solver
        self.remaining_steps = step_limit
        self.recession_direction: np.ndarray | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.solver, name)

    def step(self) -> Iterates:
        """Return the iterates of `solver.step`, with `UNBOUNDED` once `remaining_steps` is 0.

        In that case, set `recession_direction` to the last point.
        """
        iterates = self.solver.step()
        self.remaining_steps -= 1
        if iterates.status is Status.UNBOUNDED:
            self.recession_direction = self.solver.recession_direction
        elif iterates.status is None and self.remaining_steps <= 0:
            self.recession_direction = iterates.points[-1]
            return iterates._replace(status=Status.UNBOUNDED)
        return iterates


type SubproblemSolver = CompletedSolver | DecorrelatedSolver | StepLimitedSolver


def make_subproblem_solver(
    subproblem: Subproblem, initial_w: np.ndarray, tol: float | None, solver_name: str | None
) -> SubproblemSolver:
    """Return a `SolverSequence` for `subproblem` that decorrelates columns where necessary.

    Without `solver_name`, a small problem is first passed to `try_compiled_solver`.
    """
    problem, step_limit = subproblem
    certificate = Certificate(problem, tol)
    if solver_name is None and (solution := try_compiled_solver(problem, initial_w, certificate)):
        return solution
    make_sequence = functools.partial(SolverSequence, solver_name=solver_name)
    solver = DecorrelatedSolver(problem, initial_w, certificate, make_sequence)
    return solver if step_limit == math.inf else StepLimitedSolver(solver, step_limit)


def has_independent_outputs(problem: Problem) -> bool:
    """Return whether `problem` has several outputs with no common loss, penalty or Hessian."""
    loss = problem.loss
    is_joint = loss.couples_outputs or (loss.quadratic and problem.penalty.smooth)
    is_elastic_net = isinstance(problem.penalty, ElasticNet)
    return problem.data.output_count > 1 and is_elastic_net and not is_joint


class PerOutputSolver:
    """Solves independent outputs separately, up to `max_running_count` at a time.

    `subproblems`, if given, has one problem per output, whose center may differ from
    `problem.center`. Each nonzero column of `recession_direction` is one output's recession
    direction, in the parameters of that output's subproblem.
    """

    def __init__(
        self,
        problem: Problem,
        initial_w: np.ndarray,
        tol: float | None,
        solver_name: str | None,
        max_running_count: int,
        subproblems: Sequence[Subproblem] = (),
    ) -> None:
        self.problem = problem
        self.w = initial_w.copy()
        self.tol = tol
        self.solver_name = solver_name
        self.max_running_count = max_running_count
        output_indices = range(problem.data.output_count)
        self.pending_indices = list(output_indices)
        self.running_solvers: dict[int, SubproblemSolver] = {}
        self.subproblems = subproblems or [
            Subproblem(make_output_problem(problem, i)) for i in output_indices
        ]
        self.objectives = np.array(
            [
                self.subproblems[i].problem.compute_objectives(
                    self._get_output_parameters(i)[None]
                )[0]
                for i in output_indices
            ]
        )
        self.initial_objective = float(self.objectives.sum())
        self.gaps = np.full(len(output_indices), math.inf)
        self.status = Status.CONVERGED
        self.recession_direction: np.ndarray | None = None

    @property
    def gap(self) -> float:
        """The maximum relative gap of the outputs."""
        return float(self.gaps.max())

    def step(self) -> Iterates:
        """Start pending outputs up to `max_running_count`, and step every running solver."""
        while self.pending_indices and len(self.running_solvers) < self.max_running_count:
            output_index = self.pending_indices.pop(0)
            self.running_solvers[output_index] = make_subproblem_solver(
                self.subproblems[output_index],
                self._get_output_parameters(output_index),
                self.tol,
                self.solver_name,
            )
        for output_index, solver in list(self.running_solvers.items()):
            self._step_output(output_index, solver)
        status = None if self.pending_indices or self.running_solvers else self.status
        return Iterates([float(self.objectives.sum())], [self.w.copy()], status, self.gap)

    def _get_output_parameters(self, output_index: int) -> np.ndarray:
        """Return a copy of `w[:, output_index]`, converted to the center of its subproblem."""
        center_shift = self.problem.center - self.subproblems[output_index].problem.center
        return uncenter_parameters(
            self.w[:, output_index], center_shift, self.problem.data.column_count
        )

    def _step_output(self, output_index: int, solver: SubproblemSolver) -> None:
        """Take a step of `solver`, and record its results for output `output_index`."""
        iterates = solver.step()
        output_problem = self.subproblems[output_index].problem
        center_shift = output_problem.center - self.problem.center
        column_count = output_problem.data.column_count
        self.w[:, output_index] = uncenter_parameters(
            iterates.points[-1], center_shift, column_count
        )
        self.objectives[output_index] = iterates.objectives[-1]
        self.name = solver.name
        self.gaps[output_index] = iterates.gap
        if iterates.status is Status.UNBOUNDED:
            if self.recession_direction is None:
                self.recession_direction = np.zeros(self.w.shape)
            self.recession_direction[:, output_index] = solver.recession_direction
        if iterates.status:
            self.problem.cost.add_subproblem_cost(output_problem.cost)
            del self.running_solvers[output_index]
            if iterates.status is not Status.CONVERGED and self.status is not Status.UNBOUNDED:
                self.status = iterates.status


def make_output_problem(problem: Problem, output_index: int) -> Problem:
    """Return `problem` restricted to target `output_index`, or to that class one-vs-rest."""
    full_data = problem.data
    data = problem.map_blocks(functools.partial(_select_output, output_index), 1)
    data.row_cost /= full_data.output_count**0.5
    if full_data.classes is not None:
        data.classes = np.array([False, True])
    output_problem = problem.with_data(data)
    y_moments, offset_moments = output_problem.map_reduce(methodcaller("compute_target_moments"))
    data.cached_statistics = full_data.get_statistics()[0], y_moments, offset_moments
    return output_problem


def _select_output(output_index: int, block: BlockOperations) -> BlockOperations:
    """Return `block` with only output `output_index`. Class indices become labels of 1 and -1."""
    y = block.targets
    y = np.where(y == output_index, 1.0, -1.0) if y.shape[1] == 1 else y[:, [output_index]]
    offsets = block.offsets
    if offsets is not None and offsets.shape[1] > 1:
        block = block.with_offsets(offsets[:, [output_index]])
    return block.with_targets(y)
