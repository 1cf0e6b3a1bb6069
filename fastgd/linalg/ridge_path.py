"""Solve a symmetric linear system under many multiples of one ridge penalty.

    (A + shift * I) U = C

Up to `_MAX_CHOLESKY_COUNT` shifts each have a Cholesky factorization. More shifts share one
factorization of `A`.

For few right-hand sides that is the tridiagonalization `A = Q T Q'` (Eldén, 1977), which takes
a third of the time of an eigendecomposition. For many it is the eigendecomposition, in which the
shifts only change the filter factors `1 / (eigenvalue + shift)` (Hansen, 1998).
"""

from typing import NamedTuple

import numpy as np
import scipy

from fastgd.jit.native import call_lapack

RELATIVE_MATRIX_ERROR = 1e-15  # The error of forming and factorizing a matrix, per unit of trace.
_LAPACK_BLOCK_SIZE = 64  # Workspace entries per row or column, for the blocked algorithms.
_MIN_EXPLICIT_ORDER = 32  # A smaller eigendecomposition costs less than the other methods' calls.
_MAX_CHOLESKY_COUNT = 6  # More factorizations cost more than one tridiagonalization.
_VALUE_ERROR_ULPS = 4  # The rounding error of a quadratic function, in ULPs of its largest terms.


class FactoredMatrices(NamedTuple):
    """The matrices `U[i] = basis @ diag(filters[i]) @ coordinates`, which are not formed."""

    basis: np.ndarray
    filters: np.ndarray
    coordinates: np.ndarray

    def add_constant(self, row_indices: np.ndarray, constant_rows: np.ndarray) -> FactoredMatrices:
        """Return the matrices with `constant_rows` added to the rows `row_indices` of each."""
        unit_vectors = np.arange(len(self.basis))[:, None] == row_indices
        return FactoredMatrices(
            np.hstack([self.basis, unit_vectors]),
            np.hstack([self.filters, np.ones((len(self.filters), len(row_indices)))]),
            np.vstack([self.coordinates, constant_rows]),
        )

    def compute_inner_products(self, matrix: np.ndarray) -> np.ndarray:
        """Return `sum(matrix * U[i])` for each `i`."""
        return self.filters @ np.vecdot(self.basis.T @ matrix, self.coordinates)

    def compute_quadratic_forms(self, basis_products: np.ndarray) -> np.ndarray:
        """Return `trace(U[i]' H U[i])` for each `i`, from `basis_products = basis' H basis`."""
        products = basis_products * (self.coordinates @ self.coordinates.T)
        return np.vecdot(self.filters @ products, self.filters)

    def sum_term_squares(self, basis_norms: np.ndarray) -> np.ndarray:
        """Return for each `i` the sum of the squared norms of the rank-one terms of `U[i]`.

        `basis_norms` contains the norm of each column of `basis`.
        """
        term_squares = basis_norms * basis_norms * np.vecdot(self.coordinates, self.coordinates)
        return (self.filters * self.filters) @ term_squares

    def evaluate_quadratic(
        self,
        value: float,
        gradient: np.ndarray,
        basis_products: np.ndarray,
        basis_magnitudes: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `value + sum(gradient * U[i]) + trace(U[i]' H U[i]) / 2`, and its rounding error.

        `basis_products` is `basis' H basis`. The rounding error of its entries is proportional to
        the products of `basis_magnitudes`.
        """
        values = (
            value
            + self.compute_inner_products(gradient)
            + self.compute_quadratic_forms(basis_products) / 2
        )
        term_magnitudes = value + self.sum_term_squares(basis_magnitudes)
        return values.clip(0), _VALUE_ERROR_ULPS * np.spacing(term_magnitudes)


class ShiftedSolutions(NamedTuple):
    """The solutions of the shifted systems."""

    solutions: FactoredMatrices
    squared_norms: np.ndarray  # The squared Frobenius norm of each solution.
    min_eigenvalue: float  # The minimum eigenvalue of `A`, or 0 if it was not computed.


def solve_shifted_systems(A: np.ndarray, C: np.ndarray, shifts: np.ndarray) -> ShiftedSolutions:
    """Return `(A + shift * I)^-1 C` for each of `shifts`. This may overwrite the finite `A`."""
    order, rhs_count = C.shape
    # With more solution vectors than `order`, the eigenvectors are a smaller basis.
    if order < max(_MIN_EXPLICIT_ORDER, rhs_count * len(shifts)):
        eigenvalues, eigenvectors = np.linalg.eigh(A)
        filters = 1 / (eigenvalues + shifts[:, None])
        solutions = FactoredMatrices(eigenvectors, filters, eigenvectors.T @ C)
        min_eigenvalue = eigenvalues[0]
    else:
        has_few_shifts = len(shifts) <= _MAX_CHOLESKY_COUNT and shifts.all()
        solve_systems = _solve_by_cholesky if has_few_shifts else _solve_by_tridiagonalization
        vectors, min_eigenvalue = solve_systems(A, C, shifts)
        solutions = FactoredMatrices(
            vectors.reshape(-1, order).T,
            np.tile(np.eye(len(shifts)), rhs_count),
            np.eye(rhs_count).repeat(len(shifts), axis=0),
        )
    # In both forms, the rank-one terms of a solution are orthogonal.
    squared_norms = solutions.sum_term_squares(np.linalg.norm(solutions.basis, axis=0))
    return ShiftedSolutions(solutions, squared_norms, float(min_eigenvalue))


def _solve_by_cholesky(
    A: np.ndarray, C: np.ndarray, shifts: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the solutions, shaped (columns of `C`, shifts, rows), and the eigenvalue bound 0."""
    n, rhs_count = C.shape
    vectors = np.empty((rhs_count, len(shifts), n))
    vectors[:] = C.T[:, None]
    for shift_index, shift in enumerate(shifts):
        matrix = A.copy()
        matrix.ravel()[:: n + 1] += shift
        shift_vectors = vectors[:, shift_index]
        if call_lapack("dposv", b"L", n, rhs_count, matrix, n, shift_vectors, len(shifts) * n):
            shift_vectors[:] = np.nan
    return vectors, 0.0


def _solve_by_tridiagonalization(
    A: np.ndarray, C: np.ndarray, shifts: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the solutions, shaped as in `_solve_by_cholesky`, and the minimum eigenvalue."""
    n, rhs_count = C.shape
    shift_count = len(shifts)
    workspace = np.empty(_LAPACK_BLOCK_SIZE * max(n, shift_count * rhs_count))
    diagonal, off_diagonal, tau = np.zeros((3, n))
    call_lapack("dsytrd", b"L", n, A, n, diagonal, off_diagonal, tau, workspace, len(workspace))

    def apply_reflectors(vectors: np.ndarray, transpose_flag: bytes) -> np.ndarray:
        """Multiply each row of `vectors` in place by `Q`, transposed if `transpose_flag` is T."""
        lapack_arguments = (n, len(vectors), A, n, tau, vectors, n, workspace, len(workspace))
        call_lapack("dormtr", b"L", b"L", transpose_flag, *lapack_arguments)
        return vectors

    # The shifted systems form one block-diagonal system, because `off_diagonal` ends with 0.
    *_, stacked_solutions, error_code = scipy.linalg.lapack.dptsv(
        (diagonal + shifts[:, None]).ravel(),
        np.tile(off_diagonal, shift_count)[:-1],
        np.tile(apply_reflectors(C.T.copy(), b"T"), shift_count).T,
    )
    if error_code:
        stacked_solutions[:] = np.nan
    vectors = apply_reflectors(stacked_solutions.T.reshape(-1, n), b"N")
    [min_eigenvalue] = scipy.linalg.eigvalsh_tridiagonal(
        diagonal, off_diagonal[:-1], select="i", select_range=(0, 0), check_finite=False
    )
    return vectors.reshape(rhs_count, shift_count, n), min_eigenvalue
