"""Accumulate the online Newton method's sum of quadratic approximations, one for each row.

Saved trainers hold the arrays of `QuadraticModel`, so their layouts are part of the file format.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.functions import exp, log, maximum, minimum
from fastgd.jit.memory import flatten
from fastgd.kernels.online.interpolation import (
    ScoreInterpolation,
    Targets,
    fill_interpolated_tile,
    get_exposure,
    store_scores,
)
from fastgd.kernels.online.outer_products import ProductBuffers, add_outer_products
from fastgd.kernels.online.running_sums import (
    LABEL_TARGETS,
    RATE_TARGETS,
    SCORE_SCALE_ROW,
    WEIGHT_ROW,
    write_safe_curvatures,
)
from fastgd.kernels.online.stream_loss import (
    CURVATURE_TERM,
    DERIVATIVE_TERM,
    VALUE_TERM,
    evaluate_loss,
)
from fastgd.kernels.orders import compute_splitmix64
from fastgd.kernels.passes.rows import Dense, Tile, accumulate, compute_scores, get_output_count

# Values of `QuadraticModel.loss_family`, which selects the formula for a row's curvature.
SMOOTH = 0
NONSMOOTH = 1
SELF_CONCORDANT = 2
SOFTMAX = 3

# Rows of `QuadraticModel.residual_table`. All except `BANDWIDTH_ROW` are decayed weighted sums.
LOSS_ROW = 0
ABSOLUTE_DERIVATIVE_ROW = 1
SQUARED_DERIVATIVE_ROW = 2
CURVATURE_ROW = 3
BANDWIDTH_ROW = 4  # The half-width of the score interval over which a loss is smoothed.
RESIDUAL_TABLE_ROW_COUNT = 5

NEWTON_COUNTERS = np.dtype(
    [("row_count", float), ("next_solve_row", float), ("decayed_weight", float)]
)

# After this many rows per column, the Gram matrix is updated from a random sample of the tiles.
EXACT_GRAM_ROWS_PER_COLUMN = 64
# A column's exact sum of squares replaces a sampled one that it exceeds by more than this factor.
MAX_GRAM_DIAGONAL_RATIO = 2
_GRAM_SAMPLING_INTERVAL = 8  # The reciprocal of the probability that a tile is sampled.
_PRIOR_PRECISION = 3.0  # The precision for a score of magnitude 1, before any events.
_MIN_SUM = math.ulp(0)  # Avoids 0 / 0.
_MAX_SOFTMAX_MARGIN = 36.0  # About -log(eps), the largest margin that float64 can resolve.
_MAX_RESIDUAL_TO_BANDWIDTH_RATIO = 8  # Clipping makes the bandwidth robust to outliers.
_MAX_OVERSHOOT_TO_BANDWIDTH_RATIO = 4  # Bounds a step beyond the root of the loss's tangent.

# The passes of `_fill_expansion_points` over a tile.
_CONSTANT_MODEL_PASS = 0
_FINAL_PASS = 2  # It follows a pass for the learned model.


class QuadraticModel(NamedTuple):
    """The sum of the rows' quadratic approximations about `w`, without terms across outputs."""

    w: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray  # (outputs, parameters, parameters). Only the upper triangles are valid.
    gram: np.ndarray  # (1, parameters, parameters), without decay. Empty for least squares.
    residual_table: np.ndarray  # (RESIDUAL_TABLE_ROW_COUNT, outputs)
    counters: np.ndarray  # One record of dtype `NEWTON_COUNTERS`.
    loss_family: int
    target_coding: int  # Equal to `RunningSums.target_coding`.


@kernel
def add_quadratic_terms(
    model: QuadraticModel,
    X: Dense,
    targets: Targets,
    row_order: np.ndarray,
    loss: Any,
    tile: Tile,
    interpolation: ScoreInterpolation,
    product_buffers: ProductBuffers,
    outlier_threshold: float,
) -> float:
    """Store the rows' scores in `interpolation`, and add their quadratic terms to `model`.

    A score is an outlier if it differs from the constant model's score by more than
    `outlier_threshold`. Return 0, or NaN on overflow.
    """
    output_count = get_output_count(model.w)
    padded_column_count = len(model.w)
    counters = model.counters[0]
    curvatures = interpolation.buffers[0]
    overflow_sentinel = 0.0
    for start in range(0, len(row_order), len(tile.scores)):
        row_count = min(len(tile.scores), len(row_order) - start)
        compute_scores(X, row_order, start, row_count, model.w, tile)
        store_scores(tile, start, row_count, 1.0, interpolation.scores)
        _fill_expansion_points(
            model,
            targets,
            row_order,
            start,
            row_count,
            loss,
            tile,
            interpolation,
            outlier_threshold,
        )
        _fill_derivatives_and_curvatures(
            model, row_count, loss, tile, outlier_threshold, interpolation.buffers
        )
        for output_index in range(output_count):
            for i in range(row_count):
                score_index = i * output_count + output_index
                score = interpolation.scores[np.uintp(start + i), output_index]
                score_distance = score - interpolation.constant_scores[output_index]
                curvatures[score_index] *= tile.weight[score_index]
                tile.dz[score_index] *= tile.weight[score_index]
                # An expansion about the constant model is translated to the row's score.
                tile.dz[score_index] += (
                    0.0
                    if interpolation.mixing_weights[i]
                    else curvatures[score_index] * score_distance
                )
        accumulate(X, row_order, start, row_count, tile, 1.0, model.gradient)

        is_gram_exact = counters.row_count < EXACT_GRAM_ROWS_PER_COLUMN * padded_column_count
        sampling_interval = 1 if is_gram_exact else _GRAM_SAMPLING_INTERVAL
        random_bits = compute_splitmix64(np.uint64(0), int(counters.row_count))
        gram_count = 0 if random_bits % np.uint64(sampling_interval) else len(model.gram)
        row_factors = interpolation.buffers[1]
        for matrix_index in range(output_count + gram_count):  # The Gram matrix is last.
            is_gram = matrix_index == output_count
            for i in range(row_count):
                row_factors[i] = (
                    sampling_interval * get_exposure(targets, row_order[start + i])
                    if is_gram
                    else curvatures[i * output_count + matrix_index]
                )
            matrix = model.gram[0] if is_gram else model.hessian[matrix_index]
            overflow_sentinel += add_outer_products(
                matrix, tile.x, row_factors[:row_count], product_buffers
            )
        counters.row_count += row_count
        for i in range(row_count):
            counters.decayed_weight += tile.weight[i * output_count]

    for gradient in flatten(model.gradient):
        overflow_sentinel += 0.0 * gradient
    return overflow_sentinel


@kernel
def write_prior_precisions(
    residual_table: np.ndarray,
    counters: np.ndarray,
    target_table: np.ndarray,
    column_count: int,
    out: np.ndarray,
) -> None:
    """Write each output's prior precision to `out`, or 0 if it is not finite.

    `residual_table` and `counters` are those of a `QuadraticModel` with `column_count` columns, and
    `target_table` is that of its `RunningSums`.
    """
    mean_weight = counters[0].decayed_weight / counters[0].row_count
    for output_index in range(len(out)):
        curvature_sum = residual_table[CURVATURE_ROW, output_index] + _MIN_SUM
        squared_derivative_sum = residual_table[SQUARED_DERIVATIVE_ROW, output_index] + _MIN_SUM
        score_scale = target_table[SCORE_SCALE_ROW, output_index]
        dispersion = squared_derivative_sum / curvature_sum / (score_scale * score_scale)
        decay_divisor = 1 + curvature_sum / mean_weight / dispersion / column_count
        precision = _PRIOR_PRECISION * mean_weight * dispersion / (decay_divisor * decay_divisor)
        precision /= target_table[WEIGHT_ROW, 0]
        out[output_index] = precision if precision < np.inf else 0.0


@inline
def _fill_expansion_points(
    model: QuadraticModel,
    targets: Targets,
    row_order: np.ndarray,
    start: int,
    row_count: int,
    loss: Any,
    tile: Tile,
    interpolation: ScoreInterpolation,
    outlier_threshold: float,
) -> None:
    """Write to `tile.z` the score about which each row's loss is expanded.

    The expansion point is the row's score, unless that score exceeds `outlier_threshold` in
    distance from the intercept-only model's score and has the larger loss. Such a point would bias
    all later solutions, so the intercept-only model's score is used, and
    `interpolation.mixing_weights` is 0 for the row.
    """
    output_count = get_output_count(model.w)
    mixing_weights = interpolation.mixing_weights
    max_losses = interpolation.buffers[0]
    losses = interpolation.buffers[1]
    has_outliers = False
    for i in range(row_count):
        score_distance = 0.0
        for output_index in range(output_count):
            score = interpolation.scores[np.uintp(start + i), output_index]
            score_distance = maximum(
                abs(score - interpolation.constant_scores[output_index]), score_distance
            )
        mixing_weights[i] = 0.0 if score_distance > outlier_threshold else 1.0
        max_losses[i] = 0.0
        has_outliers |= score_distance > outlier_threshold
    for pass_index in range(_CONSTANT_MODEL_PASS if has_outliers else _FINAL_PASS, _FINAL_PASS + 1):
        score_count = fill_interpolated_tile(
            interpolation, targets, row_order, start, row_count, loss, tile
        )
        if pass_index == _FINAL_PASS:
            break
        evaluate_loss(loss, VALUE_TERM, tile.z[:score_count], tile.y, losses)
        for i in range(row_count):
            row_loss = 0.0
            for score_index in range(i * output_count, (i + 1) * output_count):
                row_loss += losses[score_index]
            if pass_index == _CONSTANT_MODEL_PASS:
                tolerance = outlier_threshold if model.target_coding == LABEL_TARGETS else 0.0
                max_losses[i] = np.inf if mixing_weights[i] else row_loss + tolerance
                mixing_weights[i] = 1.0
            else:
                mixing_weights[i] = row_loss <= max_losses[i]


@inline
def _fill_derivatives_and_curvatures(
    model: QuadraticModel,
    row_count: int,
    loss: Any,
    tile: Tile,
    outlier_threshold: float,
    buffers: np.ndarray,
) -> None:
    """Write each score's derivative to `tile.dz`, and its effective curvature to `buffers[0]`."""
    output_count = get_output_count(model.w)
    score_count = row_count * output_count
    z = tile.z[:score_count]
    curvatures = buffers[0]
    evaluate_loss(loss, DERIVATIVE_TERM, z, tile.y, tile.dz)
    if model.loss_family == SOFTMAX:
        # A misclassified row changes the scores of two classes, so the step is halved for each.
        for score_index in range(score_count):
            probability = exp(tile.z[score_index])
            absolute_error = abs(tile.dz[score_index])
            margin = minimum(-log(1 - absolute_error), _MAX_SOFTMAX_MARGIN)
            curvatures[score_index] = maximum(
                probability * (1 - probability), absolute_error / (1 + margin / 2)
            )
    elif model.loss_family == SELF_CONCORDANT:
        write_safe_curvatures(model.target_coding, loss, z, tile.y, buffers)
        # The step size is increased if `y` greatly exceeds its prediction, to avoid downward bias.
        for score_index in range(score_count if model.target_coding == RATE_TARGETS else 0):
            log_ratio = log(tile.y[score_index]) - z[score_index]
            curvatures[score_index] /= 1 + maximum(log_ratio - outlier_threshold / 2, 0.0) / 2
    elif not len(model.gram):  # Least squares.
        for score_index in range(score_count):
            curvatures[score_index] = 1.0
        return
    else:
        _write_smoothed_curvatures(model, loss, z, tile, buffers)
    for output_index in range(output_count):
        squared_derivative_sum = 0.0
        curvature_sum = 0.0
        for score_index in range(output_index, score_count, output_count):
            squared_derivative_sum += tile.weight[score_index] * tile.dz[score_index] ** 2
            curvature_sum += tile.weight[score_index] * curvatures[score_index]
        model.residual_table[SQUARED_DERIVATIVE_ROW, output_index] += squared_derivative_sum
        model.residual_table[CURVATURE_ROW, output_index] += curvature_sum


@inline
def _write_smoothed_curvatures(
    model: QuadraticModel, loss: Any, z: np.ndarray, tile: Tile, buffers: np.ndarray
) -> None:
    """Write the smoothed curvature of `loss` at the scores `z` of `tile` to `buffers[0]`.

    Also add the residuals of those scores to `model.residual_table`.
    """
    output_count = get_output_count(model.w)
    residual_table = model.residual_table
    is_nonsmooth = model.loss_family == NONSMOOTH
    if is_nonsmooth:
        # Row 0 receives the derivatives at `z + bandwidth`, and row 1 those at `z - bandwidth`.
        for buffer_index in range(2):
            for k in range(len(z)):
                bandwidth = residual_table[BANDWIDTH_ROW, k % output_count]
                buffers[2, k] = z[k] + (-bandwidth if buffer_index else bandwidth)
            shifted_scores = buffers[2][: len(z)]
            evaluate_loss(loss, DERIVATIVE_TERM, shifted_scores, tile.y, buffers[buffer_index])
    else:
        evaluate_loss(loss, CURVATURE_TERM, z, tile.y, buffers[0])
    losses = buffers[2]
    evaluate_loss(loss, VALUE_TERM, z, tile.y, losses)
    for k in range(len(z)):
        output_index = k % output_count
        absolute_derivative = abs(tile.dz[k])
        bandwidth = residual_table[BANDWIDTH_ROW, output_index]
        # Losses are nonnegative, so `loss / |derivative|` estimates the distance to the minimizer.
        residual = maximum(losses[k], 0.0) / absolute_derivative if absolute_derivative else 0.0
        clipped_residual = minimum(residual, _MAX_RESIDUAL_TO_BANDWIDTH_RATIO * bandwidth)
        weighted_derivative = tile.weight[k] * absolute_derivative
        residual_table[LOSS_ROW, output_index] += weighted_derivative * clipped_residual
        residual_table[ABSOLUTE_DERIVATIVE_ROW, output_index] += weighted_derivative
        local_curvature = buffers[0, k]
        overshoot = residual
        if is_nonsmooth:
            local_curvature = (buffers[0, k] - buffers[1, k]) / (2 * bandwidth)
            overshoot = minimum(residual, _MAX_OVERSHOOT_TO_BANDWIDTH_RATIO * bandwidth)
        max_step = residual + overshoot + bandwidth
        buffers[0, k] = maximum(local_curvature, absolute_derivative / max_step)
