"""A rank-revealing Cholesky factor `R' R = H` that is as accurate as a QR factor of the data.

Forming `H = X' D X` does not resolve directions whose curvature is below 1e-16 of a column's
curvature, such as the difference between start and end times. Pivoting finds the nearly dependent
columns, and the combinations `V` of columns that nearly cancel. `X V` is then formed row by row,
which preserves its precision, and determines the remaining rows of the factor. This is CholeskyQR2
(Fukaya and others, 2014), applied only to the nearly dependent columns.
"""

import functools
from collections.abc import Callable

import numpy as np
import scipy

from fastgd.kernels.quadratic.cholesky import MAX_NULL_PIVOT, MIN_WELL_CONDITIONED_PIVOT
from fastgd.kernels.quadratic.inverse_factor import write_factor_and_inverse
from fastgd.linalg.tiled_cholesky import equilibrate_matrix, factorize_upper, solve_factorized
from fastgd.runtime.thread_pool import ThreadCount

# Maps a matrix V, whose columns are directions, to H V and V' H V, computed from the rows of X.
type Products = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_MIN_RESOLVED_PIVOT = 1e-11  # A smaller pivot is below the rounding error of H.
_MAX_RECOMPUTED_PIVOT = 1e-7  # If any pivot is unresolved, pivots up to this are recomputed.
_SCHUR_RELATIVE_ERROR = 1e-15  # A Schur complement's rounding error, relative to its diagonal.
_MAX_INVERTED_ORDER = 48  # Up to this order, a kernel factorizes and inverts a matrix.
_MIN_RELATIVE_COMPONENT = 1e-9  # A smaller fraction of the maximum component is rounding error.


class Cholesky:
    """A pivoted Cholesky factor of an equilibrated positive semidefinite matrix `H`.

    Attributes:
        upper: The `rank` rows of the factor of `(H / norms / norms.T)[order][:, order]`.
        norms: A column vector of the square roots of the diagonal of `H`, with 1 in place of 0.
        order: The permutation of the columns.
        is_well_conditioned: Whether no pivoting was needed, so that `column_order` was None.
        threads: The thread count for systems with many right-hand sides.
        inverse_upper: The inverse of `upper` if it is small and well-conditioned, or None. It
            avoids importing SciPy's solver, which takes longer than a small fit.
    """

    def __init__(
        self,
        upper_factor: np.ndarray,
        column_order: np.ndarray | None,
        column_norms: np.ndarray,
        threads: ThreadCount = 1,
        inverse_upper: np.ndarray | None = None,
    ) -> None:
        self.threads = threads
        self.inverse_upper = inverse_upper
        self.upper = upper_factor
        self.norms = column_norms[:, None]
        self.rank = len(upper_factor)
        self.order = np.arange(len(column_norms)) if column_order is None else column_order
        self.is_singular = self.rank < len(column_norms)
        self.is_well_conditioned = column_order is None

    @classmethod
    def from_matrix(
        cls, matrix: np.ndarray, compute_products: Products | None = None, threads: ThreadCount = 1
    ) -> Cholesky:
        """Return the Cholesky factorization of `matrix`.

        If `compute_products` is None, directions whose curvature is below the rounding error of
        `matrix` are treated as null. The factor does not depend on `threads`.
        """
        column_norms = np.sqrt(matrix.diagonal())
        column_norms[~(column_norms > 0)] = 1
        if len(matrix) <= _MAX_INVERTED_ORDER:
            matrix = np.ascontiguousarray(matrix)
            lower_factor = np.zeros(matrix.shape)
            inverse_upper = np.zeros(matrix.shape)
            if write_factor_and_inverse(matrix, column_norms, lower_factor, inverse_upper):
                return cls(lower_factor.T, None, column_norms, threads, inverse_upper)
        elif (upper_factor := _factorize_unpivoted(matrix, column_norms, threads)) is not None:
            return cls(upper_factor, None, column_norms, threads)
        equilibrated_matrix = equilibrate_matrix(matrix, column_norms, column_norms)
        upper_factor, column_order = _factorize_pivoted(equilibrated_matrix, _MIN_RESOLVED_PIVOT)
        if len(upper_factor) == len(matrix) or compute_products is None:
            return cls(upper_factor, column_order, column_norms, threads)
        leading_factor = cls(
            upper_factor[upper_factor.diagonal() ** 2 > _MAX_RECOMPUTED_PIVOT],
            column_order,
            column_norms,
        )
        return leading_factor._complete_factor(compute_products)

    @functools.cached_property
    def root(self) -> np.ndarray:
        """The matrix `R` with `R' R = H`, in the column order and scale of `H`."""
        return self.upper[:, self.order.argsort()] * self.norms.T

    @functools.cached_property
    def null_space(self) -> np.ndarray:
        """Orthonormal columns that span the directions of zero curvature."""
        if not self.is_singular:
            return np.empty((self.rank, 0))
        return np.linalg.qr(self._compute_null_directions())[0]

    def count_pivots(self, min_pivot: float) -> int:
        """Return the number of pivots above `min_pivot`."""
        return int(np.count_nonzero(self.upper.diagonal() ** 2 > min_pivot))

    def find_dependent_columns(self, max_pivot: float) -> np.ndarray:
        """Return the indices of the columns in combinations with a pivot of at most `max_pivot`."""
        rank = len(self.order) if self.is_well_conditioned else self.count_pivots(max_pivot)
        if rank == len(self.order):
            return self.order[:0]
        leading_factor = Cholesky(self.upper[:rank], self.order, self.norms[:, 0])
        magnitudes = abs(leading_factor._compute_null_directions() * self.norms)
        return np.flatnonzero(
            (magnitudes > _MIN_RELATIVE_COMPONENT * magnitudes.max(axis=0)).any(axis=1)
        )

    def estimate_condition_number(self) -> float:
        """Return an estimate of the condition number of the equilibrated matrix."""
        if self.is_singular:
            return np.inf
        if self.inverse_upper is not None:
            return self.rank * float(np.vdot(self.inverse_upper, self.inverse_upper))
        return 1 / max(scipy.linalg.lapack.dpocon(self._triangular_factor, self.rank)[0], 1e-300)

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        """Return the minimum-norm `x` with `H x = rhs`, ignoring any null component of `rhs`."""
        rhs_columns = rhs.reshape(len(rhs), -1)
        if self.is_well_conditioned:  # The columns are independent, and in their original order.
            solution = self._solve_independent_block(rhs_columns / self.norms)
            return np.divide(solution, self.norms, order="C").reshape(rhs.shape)
        independent_indices = self.order[: self.rank]
        solution = np.zeros(rhs_columns.shape)
        if self.rank:
            scaled_rhs = (rhs_columns / self.norms)[independent_indices]
            solution[independent_indices] = self._solve_independent_block(scaled_rhs)
            solution /= self.norms
        if self.is_singular:
            solution -= self.null_space @ (self.null_space.T @ solution)
        return solution.reshape(rhs.shape)

    def _solve_independent_block(self, rhs: np.ndarray) -> np.ndarray:
        """Return the solution for `rhs` of the equilibrated system on the independent columns."""
        if self.inverse_upper is None:
            return solve_factorized(self._triangular_factor, rhs, self.threads)
        return self.inverse_upper.dot(self.inverse_upper.T.dot(rhs))

    @functools.cached_property
    def _triangular_factor(self) -> np.ndarray:
        """The leading square block of `upper`, in Fortran order."""
        return np.asfortranarray(self.upper[:, : self.rank])

    def _solve_triangular_system(
        self, rhs: np.ndarray, should_transpose: bool = False
    ) -> np.ndarray:
        """Return `U^-1 rhs` for `U = _triangular_factor`, or `U'^-1 rhs` if `should_transpose`."""
        if not self.rank:
            return rhs
        return scipy.linalg.lapack.dtrtrs(self._triangular_factor, rhs, trans=should_transpose)[0]

    def _compute_null_directions(self) -> np.ndarray:
        """Return `V`: each dependent column minus its regression on the independent columns."""
        directions = np.empty((len(self.order), len(self.order) - self.rank))
        coefficients = self._solve_triangular_system(self.upper[:, self.rank :])
        directions[self.order[: self.rank]] = -coefficients
        directions[self.order[self.rank :]] = np.eye(directions.shape[1])
        return directions / self.norms

    def _complete_factor(self, compute_products: Products) -> Cholesky:
        """Return the factor extended to the nearly dependent columns, using `compute_products`."""
        directions = self._compute_null_directions()
        rank = self.rank
        direction_count = directions.shape[1]
        # Most dependencies are exact, which one random direction detects at a much lower cost.
        if direction_count > 1:
            random_direction = directions @ np.random.default_rng(0).normal(
                size=(direction_count, 1)
            )
            curvature = self._compute_schur_complement(random_direction, compute_products)[1].item()
            if curvature <= MAX_NULL_PIVOT * direction_count:
                return self
        correction, schur_complement = self._compute_schur_complement(directions, compute_products)
        min_pivot = max(MAX_NULL_PIVOT, _SCHUR_RELATIVE_ERROR * schur_complement.diagonal().max())
        lower_right_block, column_order = _factorize_pivoted(schur_complement, min_pivot)
        upper_right_block = (self.upper[:, rank:] + correction)[:, column_order]
        zero_block = np.zeros((len(lower_right_block), rank))
        upper_factor = np.block(
            [[self.upper[:, :rank], upper_right_block], [zero_block, lower_right_block]]
        )
        column_order = np.append(self.order[:rank], self.order[rank:][column_order])
        return Cholesky(upper_factor, column_order, self.norms[:, 0])

    def _compute_schur_complement(
        self, directions: np.ndarray, compute_products: Products
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the projection of `directions` on the independent columns, and a Schur complement.

        The Schur complement is `V' H V` minus the Gram matrix of that projection, where `V` is
        `directions`. `compute_products` returns `H V` and `V' H V`.
        """
        hessian_product, quadratic_form = compute_products(directions)
        scaled_product = (hessian_product / self.norms)[self.order[: self.rank]]
        projection = self._solve_triangular_system(scaled_product, should_transpose=True)
        return projection, quadratic_form - projection.T @ projection


def _factorize_unpivoted(
    matrix: np.ndarray, column_norms: np.ndarray, threads: ThreadCount
) -> np.ndarray | None:
    """Return the upper factor of `matrix` equilibrated by `column_norms`.

    Return None if pivoting is needed.
    """
    upper_factor = factorize_upper(matrix, column_norms, threads)
    if upper_factor is None:
        return None
    if upper_factor.diagonal().min() ** 2 > MIN_WELL_CONDITIONED_PIVOT:
        return upper_factor
    estimated_min_eigenvalue = scipy.linalg.lapack.dpocon(upper_factor, 1.0)[0]
    return upper_factor if estimated_min_eigenvalue > _MIN_RESOLVED_PIVOT else None


def _factorize_pivoted(matrix: np.ndarray, min_pivot: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the pivoted factor with pivots above `min_pivot`, and its column order."""
    if not matrix.diagonal().max() > min_pivot:
        return matrix[:0], np.arange(len(matrix))
    upper_factor, column_order, rank, _ = scipy.linalg.lapack.dpstrf(matrix, min_pivot)
    return np.triu(upper_factor[:rank]), column_order - 1
