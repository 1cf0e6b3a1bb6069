"""The loss and gradient by BLAS matrix products, for dense rows with many outputs."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastgd.data.block import Block
from fastgd.data.dataset import Dataset
from fastgd.data.matrix import allocate_tile
from fastgd.jit.native import get_gemm_address
from fastgd.kernels.passes.blas import BlasBuffers, write_gradient
from fastgd.kernels.passes.loss_terms import pack_for_tiles
from fastgd.losses import Loss

# Below either of these sizes, the tiled kernels are as fast as BLAS.
_MIN_BLAS_OUTPUT_COUNT = 24
_MIN_BLAS_PARAMETER_COUNT = 5000
_ROWS_PER_PRODUCT = 512  # The results of successive products are accumulated in float64.
_SCORES_PER_TILE = 512
# Float32 products require magnitudes between this limit and its reciprocal.
_MAX_FLOAT32_MAGNITUDE = 1e12


def should_use_blas(is_sparse: bool, parameter_shape: tuple[int, ...]) -> bool:
    """Return whether BLAS is faster than the tiled kernels for `parameter_shape`."""
    if is_sparse or len(parameter_shape) == 1:
        return False
    output_count = parameter_shape[1]
    return (
        output_count >= _MIN_BLAS_OUTPUT_COUNT
        and math.prod(parameter_shape) >= _MIN_BLAS_PARAMETER_COUNT
    )


def is_within_float32_range(data: Dataset, max_magnitude: float = _MAX_FLOAT32_MAGNITUDE) -> bool:
    """Return whether each column's magnitude is between `1 / max_magnitude` and `max_magnitude`.

    By default, float32 products of the values in `data` then neither underflow nor overflow.
    """
    x_statistics, y_statistics, _ = data.get_statistics()
    magnitudes = np.r_[
        x_statistics.compute_max_deviation(0),
        y_statistics.compute_max_deviation(0),
        data.total_weight / data.row_count,
    ]
    return bool((abs(np.log(magnitudes[magnitudes > 0])) < math.log(max_magnitude)).all())


def allocate_scratch(
    row_count: int, parameter_shape: tuple[int, ...], dtype: DTypeLike
) -> BlasBuffers:
    """Allocate one thread's buffers for matrix products of up to `row_count` rows."""
    padded_width, output_count = parameter_shape
    row_buffer = np.zeros((row_count, padded_width), dtype)
    score_buffer = np.empty((row_count, output_count), dtype)
    tile = allocate_tile(_SCORES_PER_TILE // output_count + 1, 0, (output_count,))
    return BlasBuffers(row_buffer, score_buffer, tile, get_gemm_address(dtype))


def sum_loss_and_gradient_with_blas(
    block: Block, loss: Loss, center: np.ndarray, w: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the weighted loss sum of `block` and its gradient, multiplying in the dtype of `w`."""
    samples = block.make_samples(center)
    column_count = block.X.shape[1]
    row_count = len(block.row_indices)
    blas_buffers = allocate_scratch(min(_ROWS_PER_PRODUCT, row_count), w.shape, w.dtype)
    partial_gradient = np.empty_like(w)
    # If all coefficients are 0, the scores are the intercepts, and need no matrix product.
    kernel_parameters = (
        w
        if w[:column_count].any()
        else w[column_count : column_count + 1] * w.dtype.type(-center[column_count])
    )
    loss_sum = 0.0
    gradient: Any = None
    for start in range(0, row_count, _ROWS_PER_PRODUCT):
        loss_sum += write_gradient(
            samples,
            block.row_indices[start : start + _ROWS_PER_PRODUCT],
            pack_for_tiles(loss),
            loss.quadratic,
            kernel_parameters,
            blas_buffers,
            partial_gradient,
        )
        if start:
            gradient += partial_gradient
        else:
            gradient = partial_gradient.astype(np.float64, copy=row_count > _ROWS_PER_PRODUCT)
    return loss_sum, gradient if row_count else np.zeros(w.shape)
