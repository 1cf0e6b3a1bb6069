"""Add weighted outer products of a tile's rows to the upper triangle of a matrix."""

from typing import NamedTuple

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.memory import disable_loop_unrolling, load, store
from fastgd.jit.simd import LANES
from fastgd.kernels.passes.product import add_product

# With this many values per nonzero value, scalar updates cost less than a dense product.
_MIN_SPARSITY_RATIO = 5


class ProductBuffers(NamedTuple):
    """The scratch arrays of `add_outer_products`."""

    scaled_rows: np.ndarray  # Shaped like the tile's rows.
    column_indices: np.ndarray  # An unsigned integer for each column of the tile.


@inline
def add_outer_products(
    matrix: np.ndarray, x: np.ndarray, row_factors: np.ndarray, buffers: ProductBuffers
) -> float:
    """Add `row_factors[i] * outer(x[i], x[i])` to `matrix`, for each index `i` of `row_factors`.

    If `x[0]` is sparse, as in a one-hot encoding, only the nonzero values are multiplied. Return 0,
    or NaN if the diagonal has overflowed.
    """
    scaled_rows, column_indices = buffers
    overflow_sentinel = 0.0
    if _find_nonzero_columns(x[0], column_indices) * _MIN_SPARSITY_RATIO > len(matrix):
        for i in range(len(row_factors)):
            for j in range(0, len(matrix), LANES):
                store(scaled_rows, (i, j), row_factors[i] * load(x, (i, j)))
        add_product(matrix, x.T, scaled_rows, len(matrix), len(row_factors), 1.0, True)
        for j in range(len(matrix)):
            overflow_sentinel += 0.0 * matrix[j, j]
        return overflow_sentinel
    for i in range(len(row_factors)):
        nonzero_count = _find_nonzero_columns(x[i], column_indices)
        for first_index in range(nonzero_count):
            j = column_indices[first_index]
            scaled_value = row_factors[i] * x[i, j]
            for second_index in range(first_index, nonzero_count):
                k = column_indices[np.uintp(second_index)]
                matrix[j, k] += scaled_value * x[i, k]
                disable_loop_unrolling()
            overflow_sentinel += 0.0 * matrix[j, j]
    return overflow_sentinel


@inline
def _find_nonzero_columns(row_values: np.ndarray, out: np.ndarray) -> int:
    """Write the indices of the nonzero `row_values` to `out`, and return their count."""
    nonzero_count = 0
    for j in range(len(row_values)):
        out[np.uintp(nonzero_count)] = j  # The index of a zero is overwritten, without a branch.
        nonzero_count += row_values[j] != 0
    return nonzero_count


find_nonzero_columns = kernel(_find_nonzero_columns)  # The entry point for Python.
