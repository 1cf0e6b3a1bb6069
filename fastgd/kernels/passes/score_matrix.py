"""Evaluate the loss on a float32 or float64 matrix of scores, with a column for each output.

    apply_loss(loss, samples, row_indices, scores, tile, should_write_derivatives)

returns the weighted sum of the losses of `row_indices`. If `should_write_derivatives`, the weighted
loss derivatives overwrite `scores`. The rows of `scores` may be padded beyond the outputs of
`tile`.
"""

from typing import Any

import numpy as np

from fastgd.jit import dispatch_by_class, inline
from fastgd.jit.functions import exp_nonpositive, log, maximum
from fastgd.jit.memory import load_clipped
from fastgd.jit.simd import LANES, find_max_lane
from fastgd.kernels.passes.loss_terms import apply_weight, fill_derivatives, sum_tile_losses
from fastgd.kernels.passes.rows import Tile
from fastgd.kernels.passes.tiles import Samples, complete_tile
from fastgd.losses import Softmax


@inline
def copy_values(source_vector: np.ndarray, out: np.ndarray) -> None:
    """Copy the vector `source_vector` to the start of `out`, converting the dtype."""
    for index in range(len(source_vector)):
        out[index] = source_vector[index]


def _apply_generic_loss(
    loss: Any,
    samples: Samples,
    row_indices: np.ndarray,
    scores: np.ndarray,
    tile: Tile,
    should_write_derivatives: bool,
) -> float:
    """Implement `apply_loss` for any loss, by copying the scores to `tile`."""
    output_count = tile.scores.shape[1]
    loss_sum = 0.0
    for start in range(0, len(row_indices), len(tile.scores)):
        row_count = min(len(tile.scores), len(row_indices) - start)
        for t in range(row_count):
            copy_values(scores[start + t][:output_count], tile.scores[t])
        score_count = complete_tile(
            samples, row_indices, start, row_count, tile.scores, 1.0, loss, tile
        )
        loss_sum += sum_tile_losses(loss, tile, score_count)
        if should_write_derivatives:
            fill_derivatives(loss, tile, score_count)
            for t in range(row_count):
                copy_values(tile.derivatives[t], scores[start + t])
    return loss_sum


def _apply_softmax(
    loss: Any,
    samples: Samples,
    row_indices: np.ndarray,
    scores: np.ndarray,
    tile: Tile,
    should_write_derivatives: bool,
) -> float:
    """Implement `apply_loss` for the softmax, with one `exp` per score in the dtype of `scores`."""
    output_count = tile.scores.shape[1]
    score_type = scores.dtype.type
    loss_sum = 0.0
    for t in range(len(row_indices)):
        z = scores[t]
        row_index = row_indices[t]
        class_index = int(samples.y[row_index, 0])
        row_weight = samples.weight[row_index] if len(samples.weight) else 1.0
        # An offset that is the same for all classes does not change the softmax.
        if len(samples.offset) and samples.offset.shape[1] > 1:
            for output_index in range(output_count):
                z[output_index] += samples.offset[row_index, output_index]
        for output_index in range(output_count, len(z)):
            z[output_index] = -np.inf
        max_score = score_type(_find_maximum(z))
        class_score = np.float64(z[class_index])
        exp_sum = score_type(0)
        for output_index in range(len(z)):
            z[output_index] = exp_nonpositive(z[output_index] - max_score)
            exp_sum += z[output_index]
        loss_sum += apply_weight(row_weight, log(np.float64(exp_sum)) + (max_score - class_score))
        if should_write_derivatives:
            z[class_index] -= exp_sum
            derivative_scale = score_type(row_weight / exp_sum)
            for output_index in range(len(z)):
                z[output_index] *= derivative_scale
    return loss_sum


@inline
def _find_maximum(scores: np.ndarray) -> float:
    """Return the maximum of the vector `scores`, which must have at least `LANES` entries."""
    lane_maxima = load_clipped(scores, len(scores) - LANES)
    for index in range(0, len(scores) - LANES, LANES):
        lane_maxima = maximum(lane_maxima, load_clipped(scores, index))
    return find_max_lane(lane_maxima)


apply_loss = dispatch_by_class(Softmax.Packed, _apply_softmax, _apply_generic_loss)
