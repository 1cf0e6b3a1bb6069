"""Regularization paths: the solutions for `alpha * problem.penalty`, for decreasing `alpha`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from fastgd.data.block import estimate_sparse_entries
from fastgd.data.dataset import Dataset
from fastgd.linalg.conjugate_gradient import has_categories
from fastgd.losses import Loss
from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.constant_model import fit_constant_model
from fastgd.objective.decorrelation import (
    find_basis_for_unpenalized_columns,
    find_lower_penalty_point,
    find_unresolved_l1_weights,
)
from fastgd.objective.problem import Point, Problem, compute_loss_terms
from fastgd.objective.restriction import expand_parameters, restrict_parameters, restrict_problem
from fastgd.objective.stacked_gradients import evaluate_sparse_point
from fastgd.penalties import ElasticNet
from fastgd.settings import Settings
from fastgd.solvers.batch.base import BatchSolver
from fastgd.solvers.batch.coordinate_descent import CoordinateDescent
from fastgd.solvers.batch.fitting import make_solver
from fastgd.solvers.batch.reused_newton import Expansion, ReusedNewton
from fastgd.solvers.batch.row_space import RowSpace
from fastgd.solvers.batch.solutions import Solutions, scale_penalty
from fastgd.solvers.batch.working_set import (
    WorkingSet,
    compute_priorities,
    get_max_working_set_size,
)
from fastgd.solvers.certificate import SMOOTH_TOL, Certificate
from fastgd.solvers.sparse_path import solve_sparse_path

# A smaller fraction of the intercept-only model's maximum scaled gradient counts as 0.
_RELATIVE_GRADIENT_NOISE = 1e-11
_NULL_MODEL_TOL = 1e-12
_MAX_NULL_MODEL_STEPS = 100  # The step limit of `_fit_null_model`, per output.
# Relative margins that are added to the maximum alpha.
_ROUNDING_MARGIN = 1e-12
_NULL_MODEL_MARGIN = 1e-4  # Covers the gradient error that `_NULL_MODEL_TOL` allows.
_MAX_BUFFERED_SCORE_COUNT = 25_000  # The number of scores per batch in `_sum_path_losses`.
_RESTORE_BATCH_SIZE = 32  # The number of row-space solutions that one pass over X restores.
# A Gram matrix of up to this many columns costs less than the interpreter's overhead per alpha.
_MAX_SMALL_GRAM_COLUMN_COUNT = 400
# Sparser columns are nearly orthogonal unless one-hot, so coordinate descent converges quickly.
_MAX_ORTHOGONAL_DENSITY = 0.02
# Up to this many columns, a lasso path is faster from one Gram matrix than from working sets.
_MAX_LASSO_GRAM_COLUMN_COUNT = 600


def solve_path(
    problem: Problem,
    alphas: np.ndarray,
    initial_w: np.ndarray,
    tol: float | None,
    gram_expansion: Expansion | None,
) -> Iterator[Solutions]:
    """Yield batches of certified solutions for `alphas`, up to the first that cannot be certified.

    Args:
        problem: The problem, whose penalty corresponds to `alpha=1`.
        alphas: Multipliers of the penalty, in decreasing order.
        initial_w: The initial parameters.
        tol: The maximum relative duality gap, or None for the default.
        gram_expansion: The quadratic expansion of `problem` if `should_use_gram(problem)`, and
            otherwise None.
    """
    tol = tol or SMOOTH_TOL
    if not problem.loss.quadratic:
        alphas = alphas[alphas > 0]  # With no penalty, there may be no finite optimum.
    if WorkingSet.get_unsupported_reason(problem) or not len(alphas):
        return
    should_check_penalty = None
    for solutions in _solve_decorrelated_path(problem, alphas, initial_w, tol, gram_expansion):
        if not solutions.gaps:
            continue
        # One check, with the first objective and `alphas[-1]`, is valid for all `alphas`.
        if should_check_penalty is None:
            last_problem = replace(problem, penalty=scale_penalty(problem.penalty, alphas[-1]))
            first_objective = solutions.objectives[0]
            should_check_penalty = find_unresolved_l1_weights(last_problem, first_objective).any()
        if should_check_penalty:
            minimal_count = _count_minimal_penalty_solutions(problem, alphas, solutions, tol)
            if minimal_count < len(solutions.w):
                if minimal_count:
                    yield solutions.select(slice(minimal_count))
                return
        yield solutions
        alphas = alphas[len(solutions.w) :]


def _count_minimal_penalty_solutions(
    problem: Problem, alphas: np.ndarray, solutions: Solutions, tol: float
) -> int:
    """Return the number of leading `solutions` for `alphas` with no `find_lower_penalty_point`."""
    for index, (w, objective) in enumerate(zip(solutions.w, solutions.objectives, strict=True)):
        alpha_problem = replace(problem, penalty=scale_penalty(problem.penalty, alphas[index]))
        if find_lower_penalty_point(alpha_problem, w, objective, tol * objective) is not None:
            return index
    return len(solutions.w)


def _solve_decorrelated_path(
    problem: Problem,
    alphas: np.ndarray,
    initial_w: np.ndarray,
    tol: float,
    gram_expansion: Expansion | None,
) -> Iterator[Solutions]:
    """Yield the solution of `problem` for each of `alphas`, decorrelating columns if necessary."""
    basis = find_basis_for_unpenalized_columns(problem)
    if basis is None:
        yield from _dispatch_path_solver(problem, alphas, initial_w, tol, gram_expansion)
        return
    problem = basis.transform_problem(problem)
    initial_w = basis.transform_parameters(initial_w)
    gram_expansion = gram_expansion and Expansion.from_problem(problem, initial_w)
    for solutions in _dispatch_path_solver(problem, alphas, initial_w, tol, gram_expansion):
        yield solutions._replace(w=np.array([basis.restore_parameters(w) for w in solutions.w]))


def _dispatch_path_solver(
    problem: Problem,
    alphas: np.ndarray,
    initial_w: np.ndarray,
    tol: float,
    gram_expansion: Expansion | None,
) -> Iterator[Solutions]:
    """Select the path algorithm for `problem`, and yield its solution for each of `alphas`."""
    if gram_expansion is None and RowSpace.get_unsupported_reason(problem) is None:
        yield from _solve_row_space_path(problem, alphas, tol)
    elif gram_expansion is None:
        yield from _solve_working_set_path(problem, alphas, initial_w, tol)
    else:
        solver = ReusedNewton(problem, gram_expansion, Certificate(problem, tol))
        yield solver.solve_path(problem.penalty, alphas, tol)


def compute_max_alpha(problem: Problem) -> float:
    """Return the smallest alpha at which every coefficient with an L1 penalty is 0."""
    if basis := find_basis_for_unpenalized_columns(problem):
        problem = basis.transform_problem(problem)
    point = evaluate_sparse_point(problem, problem.project_to_bounds(fit_constant_model(problem)))
    alpha_margin = _ROUNDING_MARGIN
    if not _is_null_model(problem, point):
        gradient_noise = _RELATIVE_GRADIENT_NOISE * abs(point.gradient.T * problem.scale).max()
        point = evaluate_sparse_point(problem, _fit_null_model(problem, point.w))
        # The gradient of a column in the span of the unpenalized ones is rounding error.
        scaled_gradient = (point.gradient.T * problem.scale).T
        point.gradient[abs(scaled_gradient) < gradient_noise] = 0
        alpha_margin = _NULL_MODEL_MARGIN
    gradient_ratios = compute_priorities(problem.get_coefficients(point.gradient), problem.penalty)
    has_l1 = np.ravel(problem.penalty.l1) > 0
    return (1 + alpha_margin) * float(gradient_ratios.max(where=has_l1, initial=0)) or 1.0


def _is_null_model(problem: Problem, intercept_only_point: Point) -> bool:
    """Return whether `intercept_only_point` is optimal for a large alpha, up to rounding error."""
    scaled_gradient = abs(intercept_only_point.gradient.T * problem.scale).T
    intercept_gradient = scaled_gradient[problem.data.column_count].max()
    is_intercept_optimal = intercept_gradient <= _NULL_MODEL_TOL * scaled_gradient.max()
    return bool(is_intercept_optimal and np.all(problem.penalty.l1))


def _fit_null_model(problem: Problem, initial_w: np.ndarray) -> np.ndarray:
    """Return the optimum of `problem` for an infinite L1 penalty, starting from `initial_w`.

    Each L1-penalized coefficient is fixed at the feasible value nearest to 0.
    """
    penalty = problem.penalty
    has_l1 = np.broadcast_to(penalty.l1, (problem.data.column_count, 1)) > 0
    fixed_values = np.clip(0.0, penalty.low, penalty.high)
    lower_bounds = np.where(has_l1, fixed_values, penalty.low)
    upper_bounds = np.where(has_l1, fixed_values, penalty.high)
    column_indices = np.union1d([0], ((lower_bounds != 0) | (upper_bounds != 0)).nonzero()[0])
    bounded_problem = replace(problem, penalty=ElasticNet(0.0, 0.0, lower_bounds, upper_bounds))
    solver = make_solver(
        restrict_problem(bounded_problem, column_indices),
        restrict_parameters(problem, initial_w, column_indices),
        Settings(tol=_NULL_MODEL_TOL),
    )
    for _ in range(_MAX_NULL_MODEL_STEPS * problem.data.output_count):
        if (iterates := solver.step()).status:
            break
    return expand_parameters(problem, iterates.points[-1], column_indices)


def compute_path_losses(data: Dataset, loss: Loss, coef: Any, intercept: np.ndarray) -> np.ndarray:
    """Return the mean `loss` on `data` of each single-output model.

    Model `i` has the coefficients in row `i` of the CSR array `coef`, and `intercept[i]`.
    """
    if not data.is_on_host:
        problem = Problem.from_data(data, loss, ElasticNet(), has_intercept=True)
        models = np.zeros((len(intercept), *problem.shape))
        models[:, : data.column_count + 1] = np.column_stack([coef.toarray(), intercept])
        return problem.compute_mean_losses(models)
    is_used = np.arange(data.column_count) == 0
    is_used[coef.indices] = True
    column_indices = is_used.nonzero()[0]
    compressed_arrays = coef.data, (is_used.cumsum() - 1)[coef.indices], coef.indptr
    dense_shape = len(column_indices), len(intercept)
    dense_coef = scipy.sparse.csc_array(compressed_arrays, dense_shape).toarray()
    problem = Problem.from_data(data, loss, ElasticNet(), has_intercept=False)
    loss_sums = problem.map_reduce(_sum_path_losses, loss, column_indices, dense_coef, intercept)
    return loss_sums / data.total_weight


def _sum_path_losses(
    block: BlockOperations,
    loss: Loss,
    column_indices: np.ndarray,
    coef: np.ndarray,
    intercept: np.ndarray,
) -> np.ndarray:
    """Return the weighted loss of `block` for each column of `coef` and entry of `intercept`."""
    model_count = len(intercept)
    loss_sums = np.zeros(model_count)
    batch_size = max(_MAX_BUFFERED_SCORE_COUNT // model_count, 1)
    for start_index in range(0, block.row_count, batch_size):
        batch = block.select_rows(slice(start_index, start_index + batch_size))
        offsets = batch.offsets
        row_weights = batch.weights
        z = batch.multiply_columns(column_indices, coef)
        z += intercept if offsets is None else intercept + offsets
        losses = compute_loss_terms(loss, z, batch.targets.repeat(model_count, axis=1))[0]
        losses[row_weights == 0] = 0
        loss_sums += row_weights @ losses
    return loss_sums


def should_use_gram(problem: Problem, fold_count: int = 0) -> bool:
    """Return whether to compute the path of `problem` from the full Gram matrix.

    `fold_count` is the number of cross-validation folds that reuse the matrix.
    """
    data = problem.data
    if (
        not problem.loss.quadratic
        or WorkingSet.get_unsupported_reason(problem)
        or not RowSpace.get_unsupported_reason(problem)
    ):
        return False
    max_column_count = get_max_working_set_size(problem)
    if problem.penalty.smooth or not data.is_in_memory:
        return data.column_count <= max_column_count
    max_lasso_column_count = _MAX_LASSO_GRAM_COLUMN_COUNT * (1 + fold_count / 2)
    return data.column_count <= min(max_lasso_column_count, data.row_count, max_column_count)


def _solve_working_set_path(
    problem: Problem, alphas: np.ndarray, initial_w: np.ndarray, tol: float
) -> Iterator[Solutions]:
    """Yield the `WorkingSet` solution of `problem` for each of `alphas`, from `initial_w`.

    On a sparse X, this switches to coordinate descent once enough columns are active.
    It switches back if that solver stalls.
    """
    max_active_count = _get_max_factorized_count(problem)
    first_problem = replace(problem, penalty=scale_penalty(problem.penalty, alphas[0]))
    solver = WorkingSet(first_problem, initial_w, Certificate(first_problem, tol))
    while len(alphas):
        if np.count_nonzero(problem.get_coefficients(solver.w)) > max_active_count:
            for sparse_solutions in solve_sparse_path(problem, alphas, solver.w, tol):
                yield sparse_solutions
                alphas = alphas[len(sparse_solutions.w) :]
                solver.w = sparse_solutions.w[-1].copy()
            max_active_count = math.inf
            continue
        solutions = solver.solve_next_penalties(problem.penalty, alphas)
        if solutions is None:
            return
        yield solutions
        alphas = alphas[len(solutions.w) :]


def _get_max_factorized_count(problem: Problem) -> float:
    """Return the number of active columns above which coordinate descent is faster."""
    data = problem.data
    if CoordinateDescent.get_unsupported_reason(problem):
        return math.inf
    density = estimate_sparse_entries(data.row_cost, 1) / data.column_count
    is_wide = data.column_count > _MAX_SMALL_GRAM_COLUMN_COUNT
    if is_wide and density < _MAX_ORTHOGONAL_DENSITY and not has_categories(data):
        return 0
    return max(math.sqrt(data.pass_cost / 2), _MAX_SMALL_GRAM_COLUMN_COUNT)


def _solve_row_space_path(problem: Problem, alphas: np.ndarray, tol: float) -> Iterator[Solutions]:
    """Yield ridge solutions for wide data, from one reduced problem for all `alphas`."""
    row_space = RowSpace(problem, np.zeros(problem.shape), Certificate(problem, tol), BatchSolver)
    reduced_problem = row_space.inner.problem
    initial_w = fit_constant_model(reduced_problem)
    gram_expansion = (
        Expansion.from_problem(reduced_problem, initial_w)
        if should_use_gram(reduced_problem)
        else None
    )
    for solutions in solve_path(reduced_problem, alphas, initial_w, tol, gram_expansion):
        for start_index in range(0, len(solutions.w), _RESTORE_BATCH_SIZE):
            selected = solutions.select(slice(start_index, start_index + _RESTORE_BATCH_SIZE))
            yield selected._replace(w=row_space.restore_parameters(selected.w.T.copy()).T)
