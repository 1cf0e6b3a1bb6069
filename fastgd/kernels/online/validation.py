"""Progressive validation: the loss of each row at the score that it had before its update."""

from typing import Any

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.functions import maximum
from fastgd.kernels.online.interpolation import (
    ScoreInterpolation,
    Targets,
    fill_interpolated_tile,
    get_exposure,
)
from fastgd.kernels.online.running_sums import (
    DERIVATIVE_SCALE_ROW,
    MIXING_WEIGHTS,
    RECENT_GRADIENT_ROW,
    RECENT_SQUARED_GRADIENT_ROW,
    SCORE_SCALE_ROW,
    SCORE_SUM_ROW,
    RunningSums,
)
from fastgd.kernels.online.stream_loss import DERIVATIVE_TERM, VALUE_TERM, evaluate_loss
from fastgd.kernels.passes.loss_terms import apply_weight
from fastgd.kernels.passes.rows import Tile, get_output_count

# A row's loss is clipped at the constant model's loss plus this multiple of its mean loss.
_MAX_EXCESS_LOSS_RATIO = 20.0


@kernel
def accumulate_validation_losses(
    running_sums: RunningSums,
    targets: Targets,
    row_order: np.ndarray,
    loss: Any,
    tile: Tile,
    interpolation: ScoreInterpolation,
) -> float:
    """Return the weighted sum of the losses at `interpolation.scores`.

    If `running_sums.should_validate`, also accumulate the clipped losses for all `MIXING_WEIGHTS`.
    """
    decayed_losses = running_sums.totals[0].decayed_losses
    loss_clip_thresholds = interpolation.buffers[0]
    losses = interpolation.buffers[1]
    loss_sum = 0.0
    for start in range(0, len(row_order), len(tile.scores)):
        row_count = min(len(tile.scores), len(row_order) - start)
        tile_loss = 0.0
        for k in range(
            0 if running_sums.should_validate else len(MIXING_WEIGHTS) - 1, len(MIXING_WEIGHTS)
        ):
            for i in range(row_count):
                interpolation.mixing_weights[i] = MIXING_WEIGHTS[k]
            score_count = fill_interpolated_tile(
                interpolation, targets, row_order, start, row_count, loss, tile
            )
            z = tile.z[:score_count]
            evaluate_loss(loss, VALUE_TERM, z, tile.y, losses if k else loss_clip_thresholds)
            if k == 0:
                evaluate_loss(loss, DERIVATIVE_TERM, z, tile.y, tile.dz)
                _add_constant_model_losses(running_sums, row_count, tile, loss_clip_thresholds)
                _add_scores(
                    running_sums, targets, row_order, start, row_count, interpolation.scores
                )
                continue
            tile_loss = 0.0
            clipped_tile_loss = 0.0
            for score_index in range(score_count):
                row_loss = losses[score_index]
                tile_loss += apply_weight(tile.weight[score_index], row_loss)
                clipped_loss = (
                    row_loss
                    if row_loss < loss_clip_thresholds[score_index]
                    else loss_clip_thresholds[score_index]
                )
                clipped_tile_loss += apply_weight(tile.weight[score_index], clipped_loss)
            decayed_losses[k] += clipped_tile_loss
        loss_sum += tile_loss  # The last mixing weight is 1, which selects the learner's scores.
    return loss_sum


@inline
def _add_constant_model_losses(
    running_sums: RunningSums,
    row_count: int,
    tile: Tile,
    loss_clip_thresholds: np.ndarray,
) -> None:
    """Decay the validation sums in `running_sums`, and add the intercept-only model's terms.

    For the first `row_count` rows of `tile`, `tile.dz` contains that model's derivatives, and
    `loss_clip_thresholds` contains its losses, which are replaced by the clipping thresholds.
    """
    target_table = running_sums.target_table
    totals = running_sums.totals[0]
    decayed_losses = totals.decayed_losses
    output_count = get_output_count(tile.scores)
    # With this decay factor, the weight of row i is proportional to i^2.
    decay_factor = (totals.validated_row_count / (totals.validated_row_count + row_count)) ** 2
    totals.validated_row_count += row_count
    totals.decayed_weight *= decay_factor
    for k in range(len(MIXING_WEIGHTS)):
        decayed_losses[k] *= decay_factor
    loss_sum = 0.0
    for score_index in range(row_count * output_count):
        tile.dz[score_index] = apply_weight(tile.weight[score_index], tile.dz[score_index])
        loss_sum += apply_weight(tile.weight[score_index], loss_clip_thresholds[score_index])
    decayed_losses[0] += loss_sum

    loss_scale = 0.0
    for output_index in range(output_count):
        tile_weight = 0.0
        gradient_sum = 0.0
        squared_gradient_sum = 0.0
        for i in range(row_count):
            score_index = i * output_count + output_index
            tile_weight += tile.weight[score_index]
            gradient_sum += tile.dz[score_index]
            squared_gradient_sum += tile.dz[score_index] ** 2
        totals.decayed_weight += tile_weight / output_count
        target_table[RECENT_GRADIENT_ROW, output_index] = (
            decay_factor * target_table[RECENT_GRADIENT_ROW, output_index] + gradient_sum
        )
        target_table[RECENT_SQUARED_GRADIENT_ROW, output_index] = (
            decay_factor**2 * target_table[RECENT_SQUARED_GRADIENT_ROW, output_index]
            + squared_gradient_sum
        )
        loss_scale = maximum(
            target_table[SCORE_SCALE_ROW, output_index]
            * target_table[DERIVATIVE_SCALE_ROW, output_index],
            loss_scale,
        )
    reference_loss = loss_scale
    if totals.decayed_weight:
        reference_loss = maximum(decayed_losses[0] / totals.decayed_weight, loss_scale)
    for score_index in range(row_count * output_count):
        loss_clip_thresholds[score_index] += _MAX_EXCESS_LOSS_RATIO * reference_loss


@inline
def _add_scores(
    running_sums: RunningSums,
    targets: Targets,
    row_order: np.ndarray,
    start: int,
    row_count: int,
    scores: np.ndarray,
) -> None:
    """Add the exposure-weighted `scores` of `row_count` rows to `SCORE_SUM_ROW`."""
    for order_index in range(start, start + row_count):
        exposure = get_exposure(targets, row_order[order_index])
        for output_index in range(scores.shape[1]):
            weighted_score = apply_weight(exposure, scores[order_index, output_index])
            running_sums.target_table[SCORE_SUM_ROW, output_index] += weighted_score
