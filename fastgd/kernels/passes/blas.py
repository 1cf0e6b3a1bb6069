"""The loss and gradient of dense rows with many outputs, with BLAS for the matrix products."""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.native import call_gemm
from fastgd.kernels.passes.loss_terms import apply_weight
from fastgd.kernels.passes.panels import copy_centered_rows
from fastgd.kernels.passes.rows import Tile
from fastgd.kernels.passes.score_matrix import apply_loss, copy_values
from fastgd.kernels.passes.tiles import Samples


class BlasBuffers(NamedTuple):
    """The scratch buffers of one thread."""

    x: np.ndarray  # Centered rows.
    z: np.ndarray  # The scores of the rows in `x`, later overwritten by the loss derivatives.
    tile: Tile
    gemm_address: int


@kernel
def write_gradient(
    samples: Samples,
    row_indices: np.ndarray,
    loss: Any,
    is_squared_loss: bool,
    w: np.ndarray,
    scratch: BlasBuffers,
    out: np.ndarray,
) -> float:
    """Return the weighted loss sum of `row_indices` at `w`, and write its gradient to `out`.

    If `w` has a single row, it contains only the intercepts.
    """
    x = scratch.x[: len(row_indices)]
    z = scratch.z[: len(row_indices)]
    copy_centered_rows(samples, row_indices, len(row_indices), samples.X.center, x)
    if len(w) == 1:
        for batch_row_index in range(len(z)):
            copy_values(w[0], z[batch_row_index])
    else:
        call_gemm(scratch.gemm_address, x, w, z)
    if is_squared_loss:
        loss_sum = _apply_squared_loss(samples, row_indices, z)
    else:
        loss_sum = apply_loss(loss, samples, row_indices, z, scratch.tile, True)
    call_gemm(scratch.gemm_address, x.T, z, out)
    return loss_sum


@inline
def _apply_squared_loss(samples: Samples, row_indices: np.ndarray, z: np.ndarray) -> float:
    """Return the weighted loss sum of the scores `z`, and replace them by its derivatives.

    For the squared loss, the copies of `apply_loss` would take as long as a matrix product.
    """
    loss_sum = 0.0
    for t in range(len(row_indices)):
        i = row_indices[t]
        row_weight = samples.weight[i] if len(samples.weight) else 1.0
        if len(samples.offset):
            for k in range(z.shape[1]):
                z[t, k] += samples.offset[i, min(k, samples.offset.shape[1] - 1)]
        square_sum = 0.0
        for k in range(z.shape[1]):
            residual = z[t, k] - samples.y[i, k]
            square_sum += residual * residual
            z[t, k] = apply_weight(row_weight, residual)
        loss_sum += apply_weight(row_weight, square_sum / 2)
    return loss_sum
