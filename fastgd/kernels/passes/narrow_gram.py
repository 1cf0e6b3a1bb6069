"""The Gram matrix of a few dense columns, with SIMD vectors along the rows."""

import numpy as np

from fastgd.jit import kernel
from fastgd.jit.functions import sqrt
from fastgd.kernels.passes.matrix import Residuals


@kernel
def add_narrow_gram(
    X: np.ndarray,
    row_order: np.ndarray,
    row_weights: np.ndarray,
    center: np.ndarray,
    scale: np.ndarray,
    residuals: Residuals,
    columns: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the weighted Gram matrix of `(X - center) * scale`, the intercept and `residuals`.

    Empty `row_weights` are 1. `columns` is a scratch array for a transposed tile of that matrix.
    """
    intercept_index = X.shape[1]
    residual_column = columns[intercept_index + 1]
    for start in range(0, len(row_order), columns.shape[1]):
        row_indices = row_order[start : start + columns.shape[1]]
        row_count = len(row_indices)
        intercept_score = -center[intercept_index] * residuals.w[intercept_index]
        intercept_entry = -center[intercept_index] * scale[intercept_index]
        for t in range(row_count):
            columns[intercept_index, t] = intercept_entry
            residual_column[t] = intercept_score - residuals.y[row_indices[t], 0]
        for t in range(row_count if len(residuals.offset) else 0):
            residual_column[t] += residuals.offset[row_indices[t], 0]
        for j in range(intercept_index):
            column_center = center[j]
            column_scale = scale[j]
            coefficient = residuals.w[j]
            for t in range(row_count):
                x = X[row_indices[t], j] - column_center
                columns[j, t] = column_scale * x
                residual_column[t] += coefficient * x
        for t in range(row_count if len(row_weights) else 0):
            sqrt_weight = sqrt(row_weights[np.uintp(start + t)])
            for j in range(len(columns)):
                columns[j, t] *= sqrt_weight
        for j in range(len(columns)):
            for k in range(j + 1):
                product = 0.0
                for t in range(row_count):
                    product += columns[j, t] * columns[k, t]
                out[j, k] += product
                out[k, j] = out[j, k]
