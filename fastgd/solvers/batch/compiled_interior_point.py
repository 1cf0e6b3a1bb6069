"""The interior-point method for a small piecewise linear problem. See `compiled`."""

import math

import numpy as np

from fastgd.jit.dispatch import CachedKernel
from fastgd.kernels.quadratic import compiled_interior_point as kernels
from fastgd.kernels.quadratic.interior_point import PrimalDual
from fastgd.objective.piecewise_rows import make_breakpoint_terms
from fastgd.objective.problem import Problem
from fastgd.solvers.batch.interior_point import InteriorPoint
from fastgd.solvers.batch.small_problem import CompletedSolver, copy_rows
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates, Status

_TOL_FRACTION = 0.01  # The final complementarity, as a fraction of the tolerance.
_PASSES_PER_STEP = 6  # The data passes that `problem.cost` records for each step.
_INTERIOR_KERNEL = CachedKernel(kernels.run_interior_steps)


def solve_by_interior_point(
    problem: Problem, initial_w: np.ndarray, certificate: Certificate
) -> CompletedSolver | None:
    """Solve `problem`, which has no L1 or bounds. Return None if the solution is not certified."""
    terms = _make_terms(problem)
    workspace = _allocate_workspace(*terms.columns.shape)
    workspace.iterate.u[:] = initial_w[: len(terms.columns)]
    points = np.zeros((kernels.MAX_STEP_COUNT, len(initial_w)))
    objectives = np.empty(kernels.MAX_STEP_COUNT)
    relative_tol = float(_TOL_FRACTION * certificate.tol)
    max_gap_scale = float(certificate.get_gap_scale(math.inf))
    point_count = _INTERIOR_KERNEL.call(
        None, terms, relative_tol, max_gap_scale, workspace, points, objectives
    )
    problem.cost.record_passes(_PASSES_PER_STEP * point_count or 1)
    if point_count < 2:
        return None

    # The iterates do not decrease the objective monotonically, so each epoch reports the best one.
    objective_list = objectives[:point_count].tolist()
    best_indices = [0]
    for point_index in range(1, point_count):
        best_indices.append(min(point_index, best_indices[-1], key=objective_list.__getitem__))
    objective = objective_list[best_indices[-1]]
    # At an objective of 0, `InteriorPoint` also corrects the rounding errors of the margins.
    if certificate.is_negligible(objective):
        return None
    row_duals = workspace.dual.reshape(-1, problem.data.row_count).sum(axis=0)
    gap = certificate.compute_dual_point_gap(points[best_indices[-1]], objective, row_duals)
    if gap > certificate.tol:
        return None
    iterates = Iterates(
        [objective_list[point_index] for point_index in best_indices[1:]],
        [points[point_index] for point_index in best_indices[1:]],
        Status.CONVERGED,
        gap,
    )
    return CompletedSolver(InteriorPoint.name, iterates, objective_list[0])


def _make_terms(problem: Problem) -> kernels.Terms:
    """Return the objective of `problem` in kernel format."""
    loss = problem.loss.convert_to_piecewise()
    assert loss is not None
    rows = copy_rows(problem)
    low, high, targets, weights = make_breakpoint_terms(
        loss, rows.targets[0], rows.offsets[0], rows.weights
    )
    columns = np.concatenate([rows.columns] * 2, axis=1) if loss.epsilon else rows.columns
    l2 = problem.broadcast_to_parameters(problem.penalty.l2)
    return kernels.Terms(columns, targets, low, high, weights, l2)


def _allocate_workspace(order: int, term_count: int) -> kernels.Workspace:
    """Return uninitialized buffers for `order` parameters and `term_count` terms."""

    def allocate_primal_dual() -> PrimalDual:
        term_arrays = [np.empty(term_count) for _ in PrimalDual._fields[1:]]
        return PrimalDual(np.empty(order), *term_arrays)

    return kernels.Workspace(
        dual=np.empty(term_count),
        curvature=np.empty(term_count),
        infeasibility=np.empty(term_count),
        weighted_values=np.empty(term_count),
        gradient=np.empty(order),
        hessian=np.empty((order, order)),
        factor=np.empty((order, order)),
        iterate=allocate_primal_dual(),
        step=allocate_primal_dual(),
        trial=allocate_primal_dual(),
    )
