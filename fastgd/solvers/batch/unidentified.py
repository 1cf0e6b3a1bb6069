"""Fit the parameters that only separated rows depend on, given all the others.

    minimize over u:  loss of the separated rows at (w + B u)  +  weak penalty of (w + B u)

`w` is the optimum of the other rows, and the columns of `B` change none of their scores.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy

from fastgd.data.block import Block, concatenate_blocks
from fastgd.data.dataset import Dataset
from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.hessian import evaluate_with_hessian
from fastgd.objective.problem import Problem
from fastgd.solvers.batch import separation
from fastgd.solvers.batch.separated_rows import SeparatedRows

MAX_DENSE_PARAMETERS = 2000  # Up to this count, null spaces are computed from Hessians.
_ZERO_TOLERANCE = 1e-7  # A smaller entry of a unit vector of scaled parameters is rounding error.
# Streamed separated rows up to this pass cost are copied into memory.
_MAX_COPIED_PASS_COST = 20_000_000
_TYPICAL_CURVATURE = 0.1  # The preconditioner's assumed loss curvature for a separated row.
_MAX_INITIAL_LOSS = 1e4  # Mean loss above which a log link is approached by continuation.
_MAX_HALVINGS = 200
_MAX_ITERATIONS = 500


class Basis(NamedTuple):
    """The basis `matrix`, with a row per flattened parameter. `matrix[pivots]` is the identity."""

    matrix: Any
    pivots: np.ndarray

    def find_affected_columns(self, problem: Problem) -> np.ndarray:
        """Return a mask of the columns of `problem` whose coefficients `matrix` changes."""
        is_changed = (np.diff(self.matrix.indptr) > 0).reshape(problem.shape)
        return problem.get_coefficients(is_changed).any(axis=1)


def find_basis(
    separated_rows: SeparatedRows, directions: list[np.ndarray], is_reference: np.ndarray
) -> Basis:
    """Return a basis of the parameter changes that affect only `separated_rows`.

    Args:
        separated_rows: The problem and its separated rows.
        directions: Recession directions that combine columns and are 0 at the reference levels.
        is_reference: A mask of the reference-level columns, whose coefficients must remain 0.
    """
    problem = separated_rows.problem
    is_unconstrained = np.zeros(problem.shape, bool)
    problem.get_coefficients(is_unconstrained)[:] = separated_rows.unconstrained
    unit_vector_indices = np.flatnonzero(is_unconstrained)
    scale = problem.scale.repeat(problem.data.output_count)
    basis_vectors = np.zeros((len(scale), 0))
    if directions and len(scale) <= MAX_DENSE_PARAMETERS:
        basis_vectors = _find_null_space(separated_rows, is_reference)
        unit_vector_indices = unit_vector_indices[:0]
    elif directions:
        basis_vectors = np.column_stack([direction.ravel() for direction in directions])
        basis_vectors[unit_vector_indices] = 0
        basis_vectors = np.divide(
            basis_vectors.T, scale, np.zeros(basis_vectors.T.shape), where=scale > 0
        ).T
        vector_norms = np.linalg.norm(basis_vectors, axis=0)
        basis_vectors = scipy.linalg.orth(
            basis_vectors[:, vector_norms > 0] / vector_norms[vector_norms > 0], _ZERO_TOLERANCE
        )

    # Bounded coefficients are pivots where possible, so that their bounds are bounds on `u`.
    lower_bounds, upper_bounds = _get_bounds(problem)
    pivot_priorities = np.where(np.isfinite(lower_bounds) | np.isfinite(upper_bounds), 1e4, 1.0)
    pivot_indices = _choose_pivots(basis_vectors, pivot_priorities)
    basis_vectors = np.linalg.solve(basis_vectors[pivot_indices].T, basis_vectors.T).T
    basis_vectors[abs(basis_vectors) < _ZERO_TOLERANCE] = 0
    basis_vectors *= scale[:, None] / scale[pivot_indices]
    unit_vectors = scipy.sparse.eye_array(len(scale), format="csc")[:, unit_vector_indices]
    basis_matrix = scipy.sparse.hstack([unit_vectors, scipy.sparse.csc_array(basis_vectors)], "csr")
    return Basis(basis_matrix, np.append(unit_vector_indices, pivot_indices))


def _find_null_space(separated_rows: SeparatedRows, is_reference: np.ndarray) -> np.ndarray:
    """Return orthonormal scaled directions that change the scores of only `separated_rows`.

    The directions are 0 in the reference-level columns, which the mask `is_reference` selects.
    """
    problem = separated_rows.problem
    output_count = problem.data.output_count

    def compute_null_space(subproblem: Problem) -> np.ndarray:
        hessian = evaluate_with_hessian(subproblem, np.zeros(problem.shape))[1].hessian
        null_space = hessian.cholesky_factor.null_space
        null_space = np.pad(
            null_space, [(0, len(problem.center) * output_count - len(null_space)), (0, 0)]
        )
        return _find_zero_constrained_basis(
            null_space, np.flatnonzero(is_reference.repeat(output_count))
        )

    # With the statistics of all rows, a column that is constant in the unseparated rows is a null
    # direction.
    remaining_data = replace(
        separated_rows.reduced.data, cached_statistics=problem.data.get_statistics()
    )
    remaining_problem = problem.with_data(remaining_data)
    null_space = compute_null_space(remaining_problem)
    problem.cost.add_subproblem_cost(remaining_problem.cost)
    # Columns that are collinear in all rows are not separated: fix the densest of each such set.
    collinear_directions = compute_null_space(problem)
    column_means = problem.data.get_statistics()[0].mean
    column_densities = (
        problem.broadcast_to_parameters(abs(column_means)[:, None], 0.0) * problem.scale
    )
    fixed_indices = _choose_pivots(
        collinear_directions, (column_densities.clip(max=1) ** 4 + 1e-12).repeat(output_count)
    )
    return _find_zero_constrained_basis(null_space, fixed_indices)


def _find_zero_constrained_basis(basis_vectors: np.ndarray, zero_indices: np.ndarray) -> np.ndarray:
    """Return a basis of the vectors in the span of `basis_vectors` that are 0 at `zero_indices`.

    The columns of `basis_vectors` must be orthonormal.
    """
    if not (len(zero_indices) and basis_vectors.shape[1]):
        return basis_vectors
    _, singular_values, right_vectors = np.linalg.svd(basis_vectors[zero_indices])
    return basis_vectors @ right_vectors[np.count_nonzero(singular_values > _ZERO_TOLERANCE) :].T


def _choose_pivots(vectors: np.ndarray, row_priorities: np.ndarray) -> np.ndarray:
    """Return the indices of linearly independent rows of `vectors`.

    Rows with higher `row_priorities` are selected first.
    """
    if not vectors.shape[1]:
        return np.empty(0, np.intp)
    weighted_vectors = np.where(abs(vectors) < _ZERO_TOLERANCE, 0, vectors).T * row_priorities
    return scipy.linalg.qr(weighted_vectors, mode="r", pivoting=True)[1][: vectors.shape[1]]


def _get_bounds(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds of the parameters of `problem`, as 1-D arrays."""
    lower_bounds = problem.broadcast_to_parameters(problem.penalty.low, -np.inf)
    upper_bounds = problem.broadcast_to_parameters(problem.penalty.high, np.inf)
    return lower_bounds.repeat(problem.data.output_count), upper_bounds.repeat(
        problem.data.output_count
    )


def fit_unidentified_parameters(
    separated_rows: SeparatedRows, w: np.ndarray, basis: Basis, l2: np.ndarray
) -> np.ndarray:
    """Return the change `B u` of `w` that minimizes the objective with a ridge `l2` per column."""
    problem = separated_rows.problem
    if not len(basis.pivots):
        return np.zeros(problem.shape)
    separated_problem = problem.with_data(_load_separated_data(separated_rows))
    weight_fraction = separated_problem.data.total_weight / problem.data.total_weight
    ridge_diagonal = (
        problem.broadcast_to_parameters(l2[:, None]).repeat(problem.data.output_count)
        / weight_fraction
    )
    # The softmax is invariant to a shift of all classes, so optimal coefficients have a mean of 0.
    is_shift_invariant = problem.loss.couples_outputs and not problem.penalty.bounded
    column_rms = separated_problem.data.get_statistics()[0].compute_rms(
        problem.center[: problem.data.column_count]
    )
    curvature = _TYPICAL_CURVATURE * problem.broadcast_to_parameters(column_rms[:, None] ** 2, 1.0)
    squared_basis = basis.matrix.power(2)
    u_scale = (
        squared_basis.T @ (curvature.repeat(problem.data.output_count) + ridge_diagonal)
    ) ** -0.5
    scaled_basis = basis.matrix * u_scale
    lower_bounds, upper_bounds = _get_bounds(problem)
    initial_w = w.ravel()

    def center_classes(parameters: np.ndarray) -> np.ndarray:
        if not is_shift_invariant:
            return parameters
        parameters_by_column = parameters.reshape(problem.shape)
        return (parameters_by_column - parameters_by_column.mean(axis=1, keepdims=True)).ravel()

    def compute_objective_and_gradient(
        u: np.ndarray, origin_w: np.ndarray
    ) -> tuple[float, np.ndarray]:
        parameters = origin_w + scaled_basis @ u
        objective, gradient = separated_problem.compute_loss_and_gradient(
            parameters.reshape(problem.shape)
        )
        if not objective < _MAX_INITIAL_LOSS**4:  # L-BFGS-B cannot backtrack from an overflow.
            return _MAX_INITIAL_LOSS**4, np.zeros(len(u))
        centered_parameters = center_classes(parameters)
        penalty_gradient = ridge_diagonal * centered_parameters
        objective += penalty_gradient @ centered_parameters / 2
        return objective, scaled_basis.T @ (gradient.ravel() + penalty_gradient)

    u = np.zeros(len(u_scale))
    bounds = scipy.optimize.Bounds(
        *((bound - initial_w)[basis.pivots] / u_scale for bound in (lower_bounds, upper_bounds))
    )
    lbfgs_options = {"maxiter": _MAX_ITERATIONS, "ftol": 1e-14, "gtol": 1e-10}
    for halving_count in range(_count_halvings(separated_problem, w), -1, -1):
        objective_arguments = (initial_w / 2.0**halving_count,)
        u = scipy.optimize.minimize(
            compute_objective_and_gradient,
            2 * u,
            objective_arguments,
            "L-BFGS-B",
            True,
            bounds=bounds,
            options=lbfgs_options,
        ).x
    if not separated_problem.data.is_in_memory:
        problem.cost.add_subproblem_cost(separated_problem.cost)

    parameter_change = scaled_basis @ u
    slack = np.where(parameter_change > 0, upper_bounds, lower_bounds) - initial_w
    slack[basis.pivots] = parameter_change[basis.pivots]
    parameter_change *= (
        np.divide(
            slack, parameter_change, np.ones(len(parameter_change)), where=parameter_change != 0
        )
        .min()
        .clip(0, 1)
    )
    parameter_change = np.where(
        ridge_diagonal > 0,
        center_classes(initial_w + parameter_change) - initial_w,
        parameter_change,
    )
    return parameter_change.reshape(problem.shape)


def _count_halvings(separated_problem: Problem, w: np.ndarray) -> int:
    """Return the count of halvings of `w` that reduce the mean loss below `_MAX_INITIAL_LOSS`.

    The result is 0 unless `separated_problem` has a log link, where an outlier can overflow `exp`.
    """
    if separated_problem.loss.link == "log":
        for halving_count in range(_MAX_HALVINGS):
            if (
                separated_problem.compute_mean_losses(w[None] / 2.0**halving_count)[0]
                < _MAX_INITIAL_LOSS
            ):
                return halving_count
    return 0


def _load_separated_data(separated_rows: SeparatedRows) -> Dataset:
    """Return the separated rows. Streamed rows are copied only up to `_MAX_COPIED_PASS_COST`."""
    data = separated_rows.select_separated_data()
    if data.is_in_memory:
        return data.drop_zero_weight_rows()
    separated_rows.problem.cost.record_passes(2)  # One pass counts the rows, and one reads them.
    masked_problem = separated_rows.problem.with_data(data)
    if (
        masked_problem.map_reduce(separation.count_weighted_rows) * data.row_cost
        <= _MAX_COPIED_PASS_COST
    ):
        return data.with_block(concatenate_blocks(masked_problem.map_reduce(_copy_weighted_rows)))
    data = replace(data, cached_statistics=None)
    return replace(data, total_weight=data.get_statistics()[0].weight)


def _copy_weighted_rows(block: BlockOperations) -> list[Block]:
    """Return a host copy of the rows of `block` with positive weight, in a list (or `[]`)."""
    weighted_block = block.select_rows(block.weights > 0)
    return [weighted_block.copy_to_host()] if weighted_block.row_count else []
