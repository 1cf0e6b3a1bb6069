"""Scores of selected rows for several parameter vectors at once."""

import numpy as np

from fastgd.data.matrix import CodedMatrix, DesignMatrix
from fastgd.jit.simd import LANES
from fastgd.kernels.passes.groups import write_scaled_scores


def compute_padded_scores(
    design: DesignMatrix, row_selector: slice | np.ndarray, V: np.ndarray, row_factors: np.ndarray
) -> np.ndarray:
    """Return `row_factors[:, None] * (design[row_selector] @ V)`.

    Columns of zeros extend the result's width to a multiple of `LANES`.
    """
    scores = np.empty((len(row_factors), V.shape[1] + -V.shape[1] % LANES))
    if isinstance(design, CodedMatrix):
        write_scaled_scores(
            design.make_kernel_rows(),
            design.row_indices[row_selector],
            design.to_kernel_parameters(V),
            row_factors,
            scores,
        )
    else:
        scores[:, : V.shape[1]] = design.select_rows(row_selector).matvec(V) * row_factors[:, None]
        scores[:, V.shape[1] :] = 0
    return scores
