"""Ridge penalties on more columns than rows, solved in the span of the rows.

With `X X' = L L'`, the square matrix `L` has the same scores and the same penalty as X (the
representer theorem; Hastie and Tibshirani, 2004). Any solver can then solve the reduced problem.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from fastgd.data.matrix import DesignMatrix
from fastgd.data.wide_matrix import WideMatrix
from fastgd.linalg.tiled_cholesky import factorize_upper
from fastgd.objective.problem import Problem
from fastgd.penalties import ElasticNet, has_nonzero, has_zero
from fastgd.solvers.batch import base
from fastgd.solvers.batch.costs import MAX_HESSIAN_ORDER
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates

_MIN_RELATIVE_PIVOT = 1e-7  # With a smaller pivot, forming X X' has lost too much precision.
_ROUNDING_TOLERANCE = 1e-14  # A coordinate with a smaller relative norm is rounding error.
# The cost of an epoch on the reduced problem, in passes over X. `restore_parameters` costs one
# pass.
_PASSES_PER_EPOCH = 8
_MAX_VALUE_COUNT = 250_000_000  # The maximum number of entries in a dense copy of X.


class RowSpace(base.BatchSolver):
    """Runs the solver from `make_solver` on the coordinates of the rows in their span."""

    name = "row-space"

    @staticmethod
    def get_unsupported_reason(problem: Problem) -> str | None:
        """Return the first requirement of this solver that `problem` fails, or None."""
        data = problem.data
        penalty = problem.penalty
        is_dense_and_wide = not data.is_sparse and data.row_count < data.column_count
        value_count = data.row_count * data.column_count
        is_supported_penalty = penalty.smooth and not (
            has_zero(penalty.l2) and has_nonzero(penalty.l2)
        )
        return base.find_failed_requirement(
            base.require_in_memory(problem),
            base.require_host_storage(problem),
            (is_dense_and_wide, "a dense X with more columns than rows"),
            (data.row_count < MAX_HESSIAN_ORDER, f"fewer than {MAX_HESSIAN_ORDER:,} rows"),
            (value_count <= _MAX_VALUE_COUNT, f"at most {_MAX_VALUE_COUNT:,} values in X"),
            (is_supported_penalty, "l2 > 0 on all columns or on none, and no other penalty"),
        )

    def __init__(
        self,
        problem: Problem,
        initial_w: np.ndarray,
        certificate: Certificate,
        make_solver: base.SolverFactory,
    ) -> None:
        super().__init__(problem, initial_w, certificate)
        data = problem.data
        host_block = problem.get_host_block()
        storage_block = host_block.storage
        l2 = np.ravel(problem.penalty.l2)
        self.scale = _compute_uniform_penalty_scale(problem, l2)
        design_matrix = host_block.design
        cholesky_basis = _compute_cholesky_basis(
            WideMatrix(design_matrix, data.threads), self.scale
        )
        self.basis = cholesky_basis or _compute_qr_basis(design_matrix, self.scale)
        problem.cost.record_passes()
        target_block = storage_block._replace(X=np.empty((len(storage_block.y), 0))).copy()
        reduced_data = data.with_block(target_block._replace(X=self.basis.coordinates))
        reduced_problem = Problem.from_data(
            reduced_data, problem.loss, ElasticNet(l2=l2.max()), problem.has_intercept
        )
        is_intercept_only = not problem.get_coefficients(initial_w).any()
        reduced_initial_w = np.zeros(reduced_problem.shape)
        reduced_initial_w[reduced_data.column_count] = (
            initial_w[data.column_count] * is_intercept_only
        )
        reduced_certificate = certificate.copy_for_problem(reduced_problem)
        self.inner = make_solver(reduced_problem, reduced_initial_w, reduced_certificate)

    @property
    def recession_direction(self) -> np.ndarray:
        """The recession direction of `inner`, in the parameters of `problem`."""
        return self.restore_parameters(self.inner.recession_direction)

    def step(self) -> Iterates:
        """Call `inner.step` until it terminates or costs `_PASSES_PER_EPOCH` passes over X."""
        reduced_data = self.inner.problem.data
        reduced_cost = self.inner.problem.cost
        tol = self.inner.certificate.tol
        pass_budget = _PASSES_PER_EPOCH * self.problem.data.pass_cost / reduced_data.pass_cost
        max_total_cost = reduced_cost.total + pass_budget
        iterates = self.inner.step()
        while reduced_cost.total < max_total_cost and iterates.gap > tol and not iterates.status:
            iterates = self.inner.step()
        return iterates._replace(points=[self.restore_parameters(w) for w in iterates.points])

    def restore_parameters(self, reduced_w: np.ndarray) -> np.ndarray:
        """Return the parameters of `problem` that correspond to `reduced_w`, in one pass."""
        rank = self.basis.coordinates.shape[1]
        w = np.ascontiguousarray(
            (self.scale * self.basis.restore_coefficients(reduced_w[:rank]).T).T
        )
        w[self.problem.data.column_count] += reduced_w[rank]
        self.problem.cost.record_passes()
        return w


def _compute_uniform_penalty_scale(problem: Problem, l2: np.ndarray) -> np.ndarray:
    """Return a scale for each parameter under which all columns have the penalty `l2.max()`."""
    column_count = problem.data.column_count
    scale = problem.scale.copy()
    if l2.any():
        is_nonconstant = scale[:column_count] > 0
        scale[:column_count] = is_nonconstant * np.sqrt(l2.max() / l2)
    # A penalized copy of the intercept's column makes the centered rows linearly independent. Its
    # optimal coefficient is 0.
    column_rms = problem.data.get_statistics()[0].compute_rms(problem.center[:column_count])
    scale[column_count] = problem.has_intercept * (scale[:column_count] * column_rms).max()
    return scale


@dataclass
class _RowBasis:
    """An orthonormal basis of the span of the scaled rows."""

    coordinates: np.ndarray  # The coordinates of each scaled row of X in the basis.
    # Maps coefficients in the basis to scaled parameters.
    restore_coefficients: Callable[[np.ndarray], np.ndarray]


def _compute_cholesky_basis(matrix: WideMatrix, scale: np.ndarray) -> _RowBasis | None:
    """Return a row basis from the Cholesky factor of `X X'`, without copying X.

    X is `matrix` with its columns multiplied by `scale`. Return None if the rows are nearly
    linearly dependent.
    """
    row_gram = matrix.compute_row_gram(scale)
    upper_factor = factorize_upper(row_gram, np.ones(len(row_gram)), matrix.threads)
    min_pivot = _MIN_RELATIVE_PIVOT * row_gram.diagonal().max()
    if upper_factor is None or upper_factor.diagonal().min() ** 2 < min_pivot:
        return None

    def restore_coefficients(coef: np.ndarray) -> np.ndarray:
        row_coefficients = scipy.linalg.solve_triangular(upper_factor, coef, check_finite=False)
        scaled_w = matrix.multiply_transposed(row_coefficients.reshape(len(coef), -1))
        scaled_w *= scale[:, None]
        return scaled_w.reshape(-1, *coef.shape[1:])

    return _RowBasis(upper_factor.T, restore_coefficients)


def _compute_qr_basis(design_matrix: DesignMatrix, scale: np.ndarray) -> _RowBasis:
    """Return a row basis of `design_matrix`, scaled by `scale`, by pivoted QR factorization.

    Sorting the columns by norm preserves the precision of columns with a small norm.
    """
    X = design_matrix.to_dense(scale)
    column_norms = np.linalg.norm(X, axis=0)
    sorted_column_indices = np.argsort(-column_norms)
    Q = np.zeros((len(scale), len(X)))
    Q[sorted_column_indices] = scipy.linalg.qr(
        X.T[sorted_column_indices], mode="economic", pivoting=True
    )[0]
    coordinates = X @ Q[: len(column_norms)]
    rounding_errors = _ROUNDING_TOLERANCE * (column_norms @ abs(Q[: len(column_norms)]))
    is_significant = np.linalg.norm(coordinates, axis=0) > rounding_errors
    is_significant[0] = True
    restore_coefficients = functools.partial(np.matmul, Q[:, is_significant])
    return _RowBasis(coordinates[:, is_significant].copy(), restore_coefficients)
