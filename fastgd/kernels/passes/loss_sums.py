"""Single passes over the rows: the loss with its gradient, and the terms of each row."""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import dispatch_method, inline, kernel
from fastgd.jit.simd import minimum
from fastgd.kernels.orders import GOLDEN_RATIO
from fastgd.kernels.passes.loss_terms import (
    fill_derivatives,
    sum_tile_losses,
    write_curvatures,
)
from fastgd.kernels.passes.rows import (
    Tile,
    accumulate,
    accumulate_squares,
    compute_row_norms,
)
from fastgd.kernels.passes.tiles import Samples, fill_tile
from fastgd.losses import curvature, derivative, value

observe_rows = dispatch_method("observe_rows")

# The rows of the output of `write_loss_terms`.
_VALUE_ROW = 0
_DERIVATIVE_ROW = 1
_CURVATURE_ROW = 2


class RowRecord(NamedTuple):
    """An observer that records values of each row, in flat arrays indexed like `row_order`.

    A field that is empty is not computed.
    """

    curvature: np.ndarray  # The loss curvatures, multiplied by the row weights.
    scores: np.ndarray  # The scores, which are log-probabilities for the softmax.
    squared_norms: np.ndarray  # The squared norms of the rows of `X * scale`.
    hessian_diagonal: np.ndarray  # The Hessian's diagonal for `X * scale`, with the shape of `w`.
    scale: np.ndarray
    # The single element of this array is the sum of the absolute weighted derivatives.
    absolute_derivative_sum: np.ndarray

    def observe_rows(
        self, X: Any, row_order: np.ndarray, start: int, row_count: int, loss: Any, tile: Tile
    ) -> None:
        """Record the rows `row_order[start : start + row_count]`. This may overwrite `tile`."""
        output_count = len(tile.z) // len(tile.scores)
        if len(self.curvature):
            out = self.curvature[start * output_count :]
            write_curvatures(loss, tile, row_count * output_count, out)
            absolute_sum = 0.0
            for k in range(row_count * output_count):
                absolute_sum += abs(tile.dz[k])
            self.absolute_derivative_sum[0] += absolute_sum
        if len(self.scores):
            out = self.scores[start * output_count :]
            for k in range(row_count * output_count):
                out[k] = tile.z[k]
        if len(self.squared_norms):
            compute_row_norms(
                X, row_order, start, row_count, tile, self.scale, self.squared_norms[start:]
            )
        if len(self.hessian_diagonal):
            out = self.curvature[start * output_count :]
            for k in range(row_count * output_count):
                tile.dz[k] = out[k]
            accumulate_squares(
                X, row_order, start, row_count, tile, self.scale, self.hessian_diagonal
            )


@inline
def accumulate_loss_and_gradient(
    samples: Samples,
    row_order: np.ndarray,
    loss: Any,
    w: np.ndarray,
    tile: Tile,
    gradient: np.ndarray,
    observer: Any,
) -> float:
    """Return the weighted sum of the losses at `w`, and add its gradient to `gradient`.

    `observer.observe_rows` is called last for each tile, and may overwrite `tile`.
    """
    loss_sum = 0.0
    for start in range(0, len(row_order), len(tile.scores)):
        row_count = min(len(tile.scores), len(row_order) - start)
        score_count = fill_tile(samples, row_order, start, row_count, w, 1.0, loss, tile)
        loss_sum += sum_tile_losses(loss, tile, score_count)
        fill_derivatives(loss, tile, score_count)
        accumulate(samples.X, row_order, start, row_count, tile, 1.0, gradient)
        observe_rows(observer, samples.X, row_order, start, row_count, loss, tile)
    return loss_sum


compute_loss_and_gradient = kernel(accumulate_loss_and_gradient)


@kernel
def add_losses(
    samples: Samples,
    row_order: np.ndarray,
    loss: Any,
    parameter_sets: np.ndarray,
    tile: Tile,
    out: np.ndarray,
) -> None:
    """Add the weighted sum of the losses at the parameters `parameter_sets[k]` to each `out[k]`."""
    for start in range(0, len(row_order), len(tile.scores)):
        row_count = min(len(tile.scores), len(row_order) - start)
        for k in range(len(parameter_sets)):
            score_count = fill_tile(
                samples, row_order, start, row_count, parameter_sets[k], 1.0, loss, tile
            )
            out[k] += sum_tile_losses(loss, tile, score_count)


@kernel
def write_loss_terms(loss: Any, z: np.ndarray, y: np.ndarray, out: np.ndarray) -> None:
    """Fill the three rows of `out` with the value, derivative and curvature of `loss` at `z`."""
    for i in range(len(z)):
        out[_VALUE_ROW, i] = value(loss, z[i], y[i])
        out[_DERIVATIVE_ROW, i] = derivative(loss, z[i], y[i])
        out[_CURVATURE_ROW, i] = curvature(loss, z[i], y[i])


@kernel
def draw_by_importance(
    curvatures: np.ndarray,
    row_norms: np.ndarray,
    expected_sample_count: float,
    sampled_indices: np.ndarray,
    probabilities: np.ndarray,
) -> int:
    """Sample about `expected_sample_count` rows, and return the number of sampled rows.

    Inclusion probabilities are proportional to `curvatures * (row_norms + mean_norm)`. The sampled
    rows' indices are written to `sampled_indices`, and their inclusion probabilities to
    `probabilities`. Adding `mean_norm` prevents a few rows of large norm from dominating the
    sample. Sampling is systematic (Madow, 1949), with a golden-ratio jitter that avoids aliasing
    with periodic rows.
    """
    curvature_sum = weighted_norm_sum = 0.0
    for i in range(len(row_norms)):
        curvature_sum += curvatures[i]
        weighted_norm_sum += curvatures[i] * row_norms[i]
    mean_norm = weighted_norm_sum / curvature_sum
    sampling_rate = expected_sample_count / (2 * weighted_norm_sum)
    sample_count = 0
    cumulative_probability = 0.0
    next_threshold = 0.5
    for i in range(len(row_norms)):
        probability = sampling_rate * curvatures[i] * (row_norms[i] + mean_norm)
        cumulative_probability += probability if probability < 1 else 0.0
        if probability >= 1 or (cumulative_probability > next_threshold and probability > 0):
            sampled_indices[sample_count] = i
            probabilities[sample_count] = minimum(probability, 1.0)
            sample_count += 1
            if probability < 1:
                next_threshold = (
                    np.floor(next_threshold) + 1 + sample_count * sample_count * GOLDEN_RATIO % 1
                )
    return sample_count
