"""Cholesky factorization and Newton steps for small dense Hessians."""

import numpy as np

from fastgd.jit import inline
from fastgd.jit.functions import minimum, sqrt

# A pivot is the fraction of a column's curvature that the preceding columns do not explain.
MIN_WELL_CONDITIONED_PIVOT = 1e-6  # A Hessian with no smaller pivot is well-conditioned.
MAX_NULL_PIVOT = 1e-23  # A smaller pivot is below the rounding error of X.


@inline
def dot(a: np.ndarray, b: np.ndarray, length: int) -> float:
    """Return the dot product of the first `length` entries of `a` and `b`."""
    dot_product = 0.0
    for j in range(length):
        dot_product += a[j] * b[j]
    return dot_product


@inline
def factorize_cholesky(matrix: np.ndarray, dimension: int) -> float:
    """Overwrite the lower triangle of `matrix[:dimension, :dimension]` with its Cholesky factor.

    The diagonal stores reciprocals, and 0 for a direction of zero curvature. Returns the minimum
    pivot, relative to the diagonal of `matrix`.
    """
    min_pivot = 1.0
    for i in range(dimension):
        matrix_row = matrix[i]
        for j in range(i):
            matrix_row[j] = (matrix_row[j] - dot(matrix_row, matrix[j], j)) * matrix[j, j]
        pivot = matrix_row[i] - dot(matrix_row, matrix_row, i)
        min_pivot = minimum(pivot / matrix_row[i], min_pivot)
        matrix_row[i] = 1 / sqrt(pivot) if pivot > 0 else 0.0
    return min_pivot


@inline
def solve_newton_system(
    cholesky_factor: np.ndarray, dimension: int, gradient: np.ndarray, step: np.ndarray
) -> None:
    """Solve `H step = -gradient`, given the `cholesky_factor` of `H` from `factorize_cholesky`."""
    for i in range(dimension):
        step[i] = -(gradient[i] + dot(cholesky_factor[i], step, i)) * cholesky_factor[i, i]
    for i in range(dimension - 1, -1, -1):
        step_component = step[i] * cholesky_factor[i, i]
        step[i] = step_component
        for j in range(i):
            step[j] -= cholesky_factor[i, j] * step_component
