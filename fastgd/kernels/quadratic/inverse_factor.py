"""The Cholesky factor of a small matrix and its inverse, with less overhead than NumPy's calls."""

import numpy as np

from fastgd.jit import kernel
from fastgd.kernels.quadratic.cholesky import MIN_WELL_CONDITIONED_PIVOT, dot, factorize_cholesky


@kernel
def write_factor_and_inverse(
    matrix: np.ndarray,
    column_norms: np.ndarray,
    lower_factor: np.ndarray,
    inverse_upper: np.ndarray,
) -> bool:
    """Write `L` with `L L' = matrix / outer(column_norms, column_norms)`, and the inverse of `L'`.

    `lower_factor` and `inverse_upper` must be zeroed. Return False, with incomplete results, if a
    pivot is at most `MIN_WELL_CONDITIONED_PIVOT`.
    """
    for i in range(len(matrix)):
        for j in range(i + 1):
            lower_factor[i, j] = matrix[i, j] / column_norms[j] / column_norms[i]
    factorize_cholesky(lower_factor, len(matrix))
    for i in range(len(matrix)):
        inverse_diagonal = lower_factor[i, i]
        if not 0 < inverse_diagonal * inverse_diagonal < 1 / MIN_WELL_CONDITIONED_PIVOT:
            return False
        lower_factor[i, i] = 1 / inverse_diagonal
        inverse_upper[i, i] = inverse_diagonal
        for j in range(i):
            inverse_upper[j, i] = -inverse_diagonal * dot(lower_factor[i], inverse_upper[j], i)
    return True
