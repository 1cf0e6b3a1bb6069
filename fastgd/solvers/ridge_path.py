"""Least squares under many multiples of a ridge penalty, without a data pass for each.

Tall data is solved from the Gram matrix of its columns, and wide data from that of its rows. The
folds of a cross-validation share these products, which also give their test losses: the cost of an
alpha depends on neither the size of X nor the number of targets.

A solution is certified by the backward error `E` of the factorization. The residual of
`(A + alpha I) u = c` is `E u`, whose squared norm bounds the duality gap.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastgd.data.dataset import Dataset
from fastgd.data.fold_partition import select_subset_rows
from fastgd.data.splits import Split
from fastgd.linalg.cholesky import Cholesky
from fastgd.linalg.ridge_path import RELATIVE_MATRIX_ERROR, FactoredMatrices, solve_shifted_systems
from fastgd.linalg.row_system import RowProjection
from fastgd.objective.constant_model import fit_constant_model
from fastgd.objective.decorrelation import find_basis_for_unpenalized_columns
from fastgd.objective.dual_problem import DualProblem
from fastgd.objective.problem import Problem
from fastgd.penalties import has_zero
from fastgd.solvers.batch.dual_newton import DualNewton
from fastgd.solvers.batch.reused_newton import Expansion
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.fold_grams import compute_fold_grams

_MAX_ORDER = 4000  # A matrix of this order takes 128 MB.
_MAX_LOW_COST_ORDER = 1500  # Up to this order, a matrix is factorized even if X is smaller.
_FACTORIZATION_COST = 1 / 8  # Multiplied by the cube of the order. The unit is that of `pass_cost`.
_PASSES_PER_ITERATIVE_FIT = 30  # The estimated cost of one alpha under an iterative solver.
_MAX_FOLD_ROW_RATIO = 1.25  # Below this many rows per column, the training rows of a fold are wide.


class RidgeSolutions(NamedTuple):
    """The parameters for each alpha, as matrices with a column for each output."""

    w: FactoredMatrices
    objectives: list[float]
    gaps: list[float]


type RidgeSolver = PrimalRidgeSolver | DualRidgeSolver


def make_ridge_solver(
    problem: Problem,
    alphas: np.ndarray,
    tol: float | None,
    folds: Sequence[Split] = (),
    expansion: Expansion | None = None,
) -> RidgeSolver | None:
    """Return the solver for `alphas` times the penalty of `problem`, or None if none is suitable.

    `problem` must be least squares with a smooth penalty. `tol` is the maximum relative gap, and
    `folds` are the folds whose test losses will be requested. `expansion` is the expansion of
    `problem` at coefficients of 0, if it has been computed.
    """
    data = problem.data
    is_wide = data.row_count < data.column_count * (_MAX_FOLD_ROW_RATIO if folds else 1)
    has_ridge_penalty = alphas.all() and not has_zero(problem.penalty.l2)
    is_dual = is_wide and has_ridge_penalty and data.is_in_memory and data.is_on_host
    order = data.row_count if is_dual else data.column_count
    iterative_cost = _PASSES_PER_ITERATIVE_FIT * len(alphas) * data.pass_cost
    is_amortized = order**2 <= data.pass_cost or _FACTORIZATION_COST * order**3 <= iterative_cost
    if order > (_MAX_ORDER if is_amortized else _MAX_LOW_COST_ORDER):
        return None
    if is_dual:
        return DualRidgeSolver(problem, alphas, tol)
    if find_basis_for_unpenalized_columns(problem):
        return None
    return PrimalRidgeSolver(problem, alphas, tol, folds, expansion)


class PrimalRidgeSolver:
    """Solves the normal equations, for the displacement from the intercept-only model."""

    name = "newton"

    def __init__(
        self,
        problem: Problem,
        alphas: np.ndarray,
        tol: float | None,
        folds: Sequence[Split],
        expansion: Expansion | None,
    ) -> None:
        self.problem = problem
        self.alphas = alphas
        self.certificate = Certificate(problem, tol)
        self.initial_w = expansion.w if expansion else fit_constant_model(problem)
        self.fold_grams = compute_fold_grams(problem, folds, self.initial_w) if folds else None
        self.expansion = self.fold_grams.total if self.fold_grams else expansion

    def solve(self) -> RidgeSolutions | None:
        """Return the solutions on all rows, or None if any is not certified."""
        problem = self.problem
        expansion = self.expansion or Expansion.from_problem(problem, self.initial_w)
        solutions = self._solve_expansion(expansion, problem.penalty.l2)
        if solutions is None:
            return None
        intercept_indices = np.array([problem.data.column_count])
        initial_intercepts = self.initial_w[intercept_indices].reshape(1, -1)
        return solutions._replace(w=solutions.w.add_constant(intercept_indices, initial_intercepts))

    def compute_test_losses(
        self, fold_index: int, train_data: Dataset, test_data: Dataset, l2: np.ndarray | float
    ) -> np.ndarray | None:
        """Return the mean loss on `test_data` of each fit to `train_data`, or None if inaccurate.

        Both datasets belong to the fold `fold_index`, whose penalty at alpha = 1 is `l2`.
        """
        if self.fold_grams:
            train_expansion = self.fold_grams.training[fold_index]
            test_expansion = self.fold_grams.test[fold_index]
        else:
            train_expansion = self._expand_loss(train_data)
            test_expansion = self._expand_loss(test_data)
        solutions = self._solve_expansion(train_expansion, l2)
        if solutions is None:
            return None
        losses, errors = _evaluate_expansion(test_expansion, solutions.w)
        return _certify_losses(self.certificate, losses, errors)

    def _expand_loss(self, subset: Dataset) -> Expansion:
        """Return the expansion of `problem` on the rows of `subset`."""
        data = select_subset_rows(self.problem.data, subset)
        return Expansion.from_problem(self.problem.with_data(data), self.initial_w)

    def _solve_expansion(
        self, expansion: Expansion, l2: np.ndarray | float
    ) -> RidgeSolutions | None:
        """Return the displacements that minimize `expansion` plus each multiple of `l2`, or None.

        The unpenalized parameters are eliminated, and the others are scaled to a penalty of 1.
        """
        H = expansion.hessian
        rhs = -_get_gradient_matrix(expansion)
        parameter_l2 = self.problem.broadcast_to_parameters(l2)
        is_varying = self.problem.scale > 0
        penalized_indices = np.flatnonzero(is_varying & (parameter_l2 > 0))
        unpenalized_indices = np.flatnonzero(is_varying & (parameter_l2 == 0))
        scale = parameter_l2[penalized_indices, None] ** -0.5
        A = H.take(penalized_indices, axis=0).take(penalized_indices, axis=1)
        A *= scale
        A *= scale.T
        matrix_error = RELATIVE_MATRIX_ERROR * A.trace()
        if not 0 < matrix_error < math.inf:
            return None
        cross_hessian = H[np.ix_(unpenalized_indices, penalized_indices)] * scale.T
        unpenalized_hessian = H[np.ix_(unpenalized_indices, unpenalized_indices)]
        regression_coef, constant_terms = np.hsplit(
            _solve_semidefinite_system(
                unpenalized_hessian, np.hstack([cross_hessian, rhs[unpenalized_indices]])
            ),
            [len(A)],
        )
        A -= cross_hessian.T @ regression_coef
        C = scale * rhs[penalized_indices] - cross_hessian.T @ constant_terms
        u, squared_norms, min_eigenvalue = solve_shifted_systems(A, C, self.alphas)

        basis = np.zeros((len(H), u.basis.shape[1]))
        basis[penalized_indices] = scale * u.basis
        basis[unpenalized_indices] = -regression_coef @ u.basis
        w = u._replace(basis=basis).add_constant(unpenalized_indices, constant_terms)
        losses, rounding_errors = _evaluate_expansion(expansion, w)
        min_curvatures = self.alphas + max(min_eigenvalue - matrix_error, 0)
        gaps = matrix_error * matrix_error * squared_norms / (2 * min_curvatures)
        objectives = losses + self.alphas * squared_norms / 2
        return _certify_solutions(self.certificate, w, objectives, gaps + rounding_errors)


class DualRidgeSolver:
    """Solves the dual system of `fastgd.linalg.row_system`, whose matrix is shifted by alpha."""

    name = DualNewton.name

    def __init__(self, problem: Problem, alphas: np.ndarray, tol: float | None) -> None:
        self.problem = problem
        self.alphas = alphas
        self.certificate = Certificate(problem, tol)
        self.dual_problem = DualProblem(problem)
        self.inverse_l2 = self.dual_problem.invert_l2(problem.penalty.l2)
        self.row_gram = self.dual_problem.matrix.compute_row_gram(np.sqrt(self.inverse_l2))
        problem.cost.record_passes()

    def solve(self) -> RidgeSolutions | None:
        """Return the solutions on all rows, or None if any is not certified."""
        dual_problem = self.dual_problem
        projection = RowProjection(dual_problem.row_weights, self.problem.has_intercept)
        solutions = self._solve_rows(projection, self.row_gram, dual_problem.targets)
        if solutions is None:
            return None
        basis = dual_problem.matrix.multiply_transposed(solutions.w.basis)
        self.problem.cost.record_passes()
        basis *= self.inverse_l2[:, None]
        dual_problem.set_intercepts(basis, 0.0)
        intercept_indices = np.array([self.problem.data.column_count])
        mean_targets = projection.compute_means(dual_problem.targets)[None]
        w = solutions.w._replace(basis=basis).add_constant(intercept_indices, mean_targets)
        return solutions._replace(w=w)

    def compute_test_losses(
        self, fold_index: int, train_data: Dataset, test_data: Dataset, l2: np.ndarray | float
    ) -> np.ndarray | None:
        """Return the mean loss on `test_data` of each fit to `train_data`, or None if inaccurate.

        Both datasets belong to the fold `fold_index`, whose penalty at alpha = 1 is `l2`.
        """
        dual_problem = self.dual_problem
        row_gram = self.row_gram
        if has_zero(l2):
            return None
        if not np.array_equal(l2, self.problem.penalty.l2):
            row_gram = dual_problem.matrix.compute_row_gram(np.sqrt(dual_problem.invert_l2(l2)))
        train_indices = dual_problem.find_row_indices(train_data)
        test_indices = dual_problem.find_row_indices(test_data)
        train_columns = row_gram.take(train_indices, axis=1)
        train_gram = train_columns[train_indices]
        train_targets = dual_problem.targets[train_indices]
        projection = RowProjection(
            dual_problem.row_weights[train_indices], self.problem.has_intercept
        )
        solutions = self._solve_rows(projection, train_gram, train_targets)
        if solutions is None:
            return None

        test_weights = dual_problem.row_weights[test_indices, None]
        sqrt_weights = np.sqrt(test_weights / test_weights.sum())
        test_gram = train_columns[test_indices] - projection.compute_means(train_gram)
        test_targets = dual_problem.targets[test_indices] - projection.compute_means(train_targets)
        test_targets *= sqrt_weights
        scores = solutions.w._replace(basis=sqrt_weights * (test_gram @ solutions.w.basis))
        losses, errors = scores.evaluate_quadratic(
            np.vdot(test_targets, test_targets) / 2,
            -test_targets,
            scores.basis.T @ scores.basis,
            np.linalg.norm(scores.basis, axis=0),
        )
        return _certify_losses(self.certificate, losses, errors)

    def _solve_rows(
        self, projection: RowProjection, row_gram: np.ndarray, targets: np.ndarray
    ) -> RidgeSolutions | None:
        """Return solutions that contain the row coefficients for `targets`, or None."""
        A, matrix_error = projection.project_gram(row_gram)
        if not 0 < matrix_error < math.inf:
            return None
        C = projection.to_dual(targets)
        u, squared_norms, _ = solve_shifted_systems(A, C, self.alphas)
        return _certify_solutions(
            self.certificate,
            u._replace(basis=projection.to_row_coefficients(u.basis)),
            objectives=self.alphas * u.compute_inner_products(C) / 2,
            # The two terms bound the gap, and the error of the objective.
            errors=(matrix_error + self.alphas) * matrix_error * squared_norms / 2,
        )


def _get_gradient_matrix(expansion: Expansion) -> np.ndarray:
    """Return the gradient of `expansion` without padding, with a column for each output."""
    return expansion.gradient.reshape(len(expansion.w), -1)[: len(expansion.hessian)]


def _solve_semidefinite_system(matrix: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """Return the minimum-norm solution of `matrix @ x = rhs`. `matrix` may have no rows."""
    return Cholesky.from_matrix(matrix).solve(rhs) if len(matrix) else rhs


def _evaluate_expansion(
    expansion: Expansion, displacements: FactoredMatrices
) -> tuple[np.ndarray, np.ndarray]:
    """Return the value of `expansion` at each of `displacements`, and its rounding error."""
    basis = displacements.basis
    return displacements.evaluate_quadratic(
        expansion.value,
        _get_gradient_matrix(expansion),
        basis.T @ (expansion.hessian @ basis),
        np.sqrt(expansion.hessian.diagonal()) @ abs(basis),
    )


def _compute_relative_errors(
    certificate: Certificate, errors: np.ndarray, values: np.ndarray
) -> np.ndarray | None:
    """Return the `errors` of least-squares `values` as relative gaps, or None if above `tol`."""
    absolute_tols = certificate.tol * values + certificate.get_absolute_tol(0.0)
    if not (errors <= absolute_tols).all():
        return None
    return certificate.tol * errors / np.where(errors, absolute_tols, 1)


def _certify_losses(
    certificate: Certificate, losses: np.ndarray, errors: np.ndarray
) -> np.ndarray | None:
    """Return `losses`, or None if their `errors` exceed `tol`."""
    return None if _compute_relative_errors(certificate, errors, losses) is None else losses


def _certify_solutions(
    certificate: Certificate, w: FactoredMatrices, objectives: np.ndarray, errors: np.ndarray
) -> RidgeSolutions | None:
    """Return the solutions `w`, or None if the `errors` of their `objectives` exceed `tol`."""
    gaps = _compute_relative_errors(certificate, errors, objectives)
    return None if gaps is None else RidgeSolutions(w, objectives.tolist(), gaps.tolist())
