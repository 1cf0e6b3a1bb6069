"""Products with a small design matrix, which is stored as `columns`: one row per parameter."""

import numpy as np

from fastgd.jit import inline
from fastgd.kernels.quadratic.cholesky import dot, factorize_cholesky

_MIN_DIAGONAL_ENTRY = 1e-200  # The terms of a smaller entry of a Hessian may have underflowed.


@inline
def add_scores(columns: np.ndarray, w: np.ndarray, z: np.ndarray) -> None:
    """Compute `z += X @ w`."""
    for j in range(len(columns)):
        coefficient = w[j]
        for i in range(len(z)):
            z[i] += coefficient * columns[j, i]


@inline
def write_gram(
    columns: np.ndarray, curvature: np.ndarray, weighted_column: np.ndarray, gram: np.ndarray
) -> None:
    """Write `X' diag(curvature) X` to `gram`. `weighted_column` is a scratch array."""
    for j in range(len(columns)):
        for i in range(len(curvature)):
            weighted_column[i] = curvature[i] * columns[j, i]
        for k in range(j + 1):
            entry = dot(weighted_column, columns[k], len(curvature))
            gram[j, k] = entry
            gram[k, j] = entry


@inline
def factorize_hessian(hessian: np.ndarray, l2: np.ndarray, factor: np.ndarray) -> float:
    """Add `l2` to the diagonal of `hessian`, and write its `factorize_cholesky` to `factor`.

    Return the minimum pivot, or NaN if a diagonal entry has underflowed or overflowed.
    """
    for j in range(len(hessian)):
        hessian[j, j] += l2[j]
        if not _MIN_DIAGONAL_ENTRY < hessian[j, j] < np.inf:
            return np.nan
        for k in range(j + 1):
            factor[j, k] = hessian[j, k]
    return factorize_cholesky(factor, len(hessian))
