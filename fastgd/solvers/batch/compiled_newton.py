"""Newton's method for a small smooth problem. See `compiled`."""

import math
from typing import NamedTuple

import numpy as np

from fastgd.jit.dispatch import CachedKernel
from fastgd.kernels.passes.loss_terms import pack_for_tiles
from fastgd.kernels.quadratic import active_set
from fastgd.kernels.quadratic import compiled_newton as kernels
from fastgd.kernels.quadratic.cholesky import MIN_WELL_CONDITIONED_PIVOT
from fastgd.kernels.quadratic.softmax_rows import SoftmaxRows
from fastgd.objective.problem import Problem
from fastgd.penalties import has_nonzero
from fastgd.solvers.batch.newton import Newton
from fastgd.solvers.batch.newton_refinement import MAX_ILL_CONDITIONED_PIVOT, MIN_RELATIVE_DECREASE
from fastgd.solvers.batch.small_problem import CompletedSolver, SmallRows, copy_rows
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates, Status

_NEWTON_KERNEL = CachedKernel(kernels.run_newton_iterations)
_LINEAR_SOLVER = kernels.LinearSolver()


class _NewtonRun(NamedTuple):
    """The iterates of one kernel call."""

    points: np.ndarray  # It also has the end of `step`, after the last iterate.
    objectives: list[float]  # It is empty if the kernel failed.
    decreases: list[float]
    step: np.ndarray  # The full Newton step from the last iterate.
    pass_count: int

    def get_final_point(self) -> np.ndarray:
        """Return the last iterate, after `step` if that cannot change its rounded objective."""
        should_take_step = self.decreases[-1] <= MIN_RELATIVE_DECREASE * self.objectives[-1]
        return self.points[len(self.objectives) - 1 + should_take_step]


def solve_by_newton(
    problem: Problem, initial_w: np.ndarray, certificate: Certificate
) -> CompletedSolver | None:
    """Solve `problem` from `initial_w`. Return None if the solution is not certified."""
    rows = copy_rows(problem)
    if problem.loss.couples_outputs:
        # The steps preserve the mean over the classes, which is 0 at the optimum under a penalty.
        is_penalized = problem.broadcast_to_parameters(problem.penalty.l2)[:, None] > 0
        initial_w = initial_w - is_penalized * initial_w.mean(axis=1, keepdims=True)
        newton_run = _run_kernel(problem, _make_softmax_rows(problem, rows), initial_w, certificate)
    elif initial_w.ndim > 1:
        return _solve_least_squares_outputs(problem, rows, initial_w, certificate)
    else:
        newton_run = _run_kernel(
            problem, _make_output_rows(problem, rows, 0), initial_w, certificate
        )
    problem.cost.record_passes(newton_run.pass_count)
    points, objectives, decreases, step, _ = newton_run
    if not objectives:
        return None
    last_index = len(objectives) - 1
    objective = objectives[last_index]
    gap = certificate.compute_decrement_gap(points[last_index], objective, step, 2 * decreases[-1])
    # At an objective of 0, the gap does not distinguish an exact fit from separation.
    may_be_separated = problem.loss.link != "identity" and certificate.is_negligible(objective)
    if gap > certificate.tol or may_be_separated:
        return None

    # The steps from the first point within the tolerance are refinement, and add no epochs.
    epoch_count = 1
    while epoch_count < last_index and (
        2 * decreases[epoch_count] > certificate.get_absolute_tol(objectives[epoch_count])
    ):
        epoch_count += 1
    iterates = Iterates(
        [*objectives[1:epoch_count], objective],
        [*points[1:epoch_count], newton_run.get_final_point()],
        Status.CONVERGED,
        gap,
    )
    return CompletedSolver(Newton.name, iterates, objectives[0])


def _solve_least_squares_outputs(
    problem: Problem, rows: SmallRows, initial_w: np.ndarray, certificate: Certificate
) -> CompletedSolver | None:
    """Solve each output of a smooth least-squares `problem`, and report them as one epoch."""
    w = np.empty(initial_w.shape)
    initial_objective = 0.0
    objective = 0.0
    decrease = 0.0
    for output_index in range(w.shape[1]):
        output_rows = _make_output_rows(problem, rows, output_index)
        newton_run = _run_kernel(problem, output_rows, initial_w[:, output_index], certificate)
        problem.cost.record_passes(newton_run.pass_count)
        if not newton_run.objectives:
            return None
        w[:, output_index] = newton_run.get_final_point()
        initial_objective += newton_run.objectives[0]
        objective += newton_run.objectives[-1]
        decrease += newton_run.decreases[-1]
    gap = certificate.to_relative_gap(2 * decrease, objective)
    if gap > certificate.tol:
        return None
    iterates = Iterates([objective], [w], Status.CONVERGED, gap)
    return CompletedSolver(Newton.name, iterates, initial_objective)


def _make_output_rows(problem: Problem, rows: SmallRows, output_index: int) -> kernels.Rows:
    """Return the loss of `problem` on the output `output_index` of `rows`, in kernel format."""
    row_count = len(rows.weights)
    return kernels.Rows(
        pack_for_tiles(problem.loss),
        rows.columns,
        rows.targets[output_index],
        rows.weights,
        rows.offsets[output_index % len(rows.offsets)],
        np.empty(row_count),
        np.empty(row_count),
        np.empty(row_count),
    )


def _make_softmax_rows(problem: Problem, rows: SmallRows) -> SoftmaxRows:
    """Return the `rows` of a softmax `problem` in kernel format."""
    column_count, row_count = rows.columns.shape
    return SoftmaxRows(
        columns=rows.columns,
        labels=rows.targets[0],
        weight=rows.weights,
        offsets=rows.offsets,
        probabilities=np.empty((problem.data.output_count, row_count)),
        class_w=np.empty(column_count),
        row_values=np.empty(row_count),
        weighted_column=np.empty(row_count),
        gram=np.empty((column_count, column_count)),
    )


def _run_kernel(
    problem: Problem,
    rows: kernels.Rows | SoftmaxRows,
    initial_w: np.ndarray,
    certificate: Certificate,
) -> _NewtonRun:
    """Minimize the loss of `rows` plus the penalty of `problem`, starting from `initial_w`."""
    penalty = problem.penalty
    class_count = initial_w.size // len(initial_w)
    order = len(rows.columns) * class_count
    step = np.zeros(initial_w.shape)
    model = kernels.Model(
        problem.broadcast_to_parameters(penalty.l1).repeat(class_count),
        problem.broadcast_to_parameters(penalty.l2).repeat(class_count),
        np.empty(order),
        step.ravel()[:order],
        np.empty((order, order)),
        np.empty((order, order)),
    )
    max_point_count = kernels.MAX_PASS_COUNT + 1
    points = np.zeros((max_point_count, *initial_w.shape))
    points[0] = initial_w
    trajectory = kernels.Trajectory(
        points.reshape(max_point_count, -1), np.empty(max_point_count), np.empty(max_point_count)
    )
    point_count, pass_count = _NEWTON_KERNEL.call(
        (problem.loss.couples_outputs, penalty.smooth),
        rows,
        bool(problem.loss.quadratic),
        model,
        _LINEAR_SOLVER if penalty.smooth else _make_active_set_solver(problem, model),
        _select_stopping_thresholds(problem, certificate),
        trajectory,
    )
    objectives = trajectory.objectives[:point_count].tolist()
    decreases = trajectory.decreases[:point_count].tolist()
    return _NewtonRun(points, objectives, decreases, step, pass_count)


def _select_stopping_thresholds(
    problem: Problem, certificate: Certificate
) -> kernels.StoppingThresholds:
    """Return the thresholds that end the iteration for `problem`."""
    penalty = problem.penalty
    # `Newton` refines an ill-conditioned least-squares solution in extended precision.
    is_least_squares = problem.loss.quadratic and penalty.smooth and not has_nonzero(penalty.l2)
    return kernels.StoppingThresholds(
        MAX_ILL_CONDITIONED_PIVOT if is_least_squares else MIN_WELL_CONDITIONED_PIVOT,
        float(min(MIN_RELATIVE_DECREASE, certificate.tol / 2)),
        float(certificate.get_absolute_tol(0.0)),
    )


def _make_active_set_solver(problem: Problem, model: kernels.Model) -> kernels.ActiveSetSolver:
    """Allocate the state that minimizes `model` under the bounds of `problem`."""
    order = len(model.hessian)
    state = active_set.ActiveSetState(
        H=model.hessian,
        ridge=np.zeros(order),
        R=np.empty((order, order)),
        active_indices=np.zeros(order, np.intp),
        signs=np.empty(order),
        x=np.empty(order),
        low=problem.broadcast_to_parameters(problem.penalty.low, -math.inf),
        high=problem.broadcast_to_parameters(problem.penalty.high, math.inf),
        scratch=np.zeros((active_set.SCRATCH_ROW_COUNT, order)),
    )
    return kernels.ActiveSetSolver(state, np.empty(order))
