"""A register-blocked matrix product, for tiles with several outputs."""

import numpy as np

from fastgd.jit import inline
from fastgd.jit.memory import load_clipped, store_clipped
from fastgd.jit.simd import LANES, broadcast_to_vector

_UNROLL_COUNT = 8  # The number of rows of the product whose sums are in registers together.


@inline
def add_product(
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    row_count: int,
    inner_dimension: int,
    multiplier: float,
    is_upper_only: bool,
) -> None:
    """Add `multiplier * a @ b` to the first `row_count` rows of `out`.

    Only the first `inner_dimension` columns of `a` and rows of `b` are used. `row_count` is rounded
    up to a multiple of `_UNROLL_COUNT`. If `is_upper_only`, the blocks below the diagonal are
    skipped.
    """
    for i in range(0, row_count, _UNROLL_COUNT):
        for j in range(i if is_upper_only else 0, b.shape[1], LANES):
            sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = sum6 = sum7 = broadcast_to_vector(0.0)
            for k in range(inner_dimension):
                b_vector = load_clipped(b, (k, j))
                sum0 += a[i, k] * b_vector
                sum1 += a[i + 1, k] * b_vector
                sum2 += a[i + 2, k] * b_vector
                sum3 += a[i + 3, k] * b_vector
                sum4 += a[i + 4, k] * b_vector
                sum5 += a[i + 5, k] * b_vector
                sum6 += a[i + 6, k] * b_vector
                sum7 += a[i + 7, k] * b_vector
            # All loads precede all stores, because a masked store stalls the load of the next row.
            output_vectors = (
                load_clipped(out, (i, j)) + multiplier * sum0,
                load_clipped(out, (i + 1, j)) + multiplier * sum1,
                load_clipped(out, (i + 2, j)) + multiplier * sum2,
                load_clipped(out, (i + 3, j)) + multiplier * sum3,
                load_clipped(out, (i + 4, j)) + multiplier * sum4,
                load_clipped(out, (i + 5, j)) + multiplier * sum5,
                load_clipped(out, (i + 6, j)) + multiplier * sum6,
                load_clipped(out, (i + 7, j)) + multiplier * sum7,
            )
            for row_index, output_vector in enumerate(output_vectors, i):
                store_clipped(out, (row_index, j), output_vector)
