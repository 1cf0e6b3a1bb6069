"""Kernels for standard errors: the terms of each row, and their sums in total and by cluster."""

from typing import NamedTuple

import numpy as np

from fastgd.jit import kernel
from fastgd.jit.functions import exp, maximum
from fastgd.kernels.passes.loss_terms import (
    IndirectLoss,
    fill_derivatives,
    sum_tile_losses,
    write_curvatures,
)

# The rows of the output of `write_row_terms`.
DERIVATIVE_ROW = 0
CURVATURE_ROW = 1
EXPECTED_CURVATURE_ROW = 2


class _ScoredRows(NamedTuple):
    """The fields of a `Tile` that the functions of `loss_terms` read."""

    z: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    dz: np.ndarray


@kernel
def write_row_terms(
    loss: IndirectLoss,
    has_log_link: bool,
    scores: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> tuple[float, float, float, float, float, float]:
    """Fill the three rows of `out` with weighted terms of `loss`, and return sums over the rows.

    The sums are the fields of `Totals` from `weight` to `curvature_bound`. The expected
    curvature is the curvature for a target that equals its prediction.
    """
    row_count = len(scores)
    derivatives = out[DERIVATIVE_ROW]
    curvatures = out[CURVATURE_ROW]
    expected_curvatures = out[EXPECTED_CURVATURE_ROW]
    rows = _ScoredRows(scores, y, weights, derivatives)
    write_curvatures(loss, rows, row_count, curvatures)
    if has_log_link:
        predictions = derivatives
        for i in range(row_count):
            predictions[i] = exp(scores[i])
        predicted_rows = _ScoredRows(scores, predictions, weights, derivatives)
        write_curvatures(loss, predicted_rows, row_count, expected_curvatures)
    else:
        for i in range(row_count):
            expected_curvatures[i] = curvatures[i]
    fill_derivatives(loss, rows, row_count)
    weight_sum = 0.0
    pearson_sum = 0.0
    rounding_scale = 0.0
    inverse_residual_sum = 0.0
    max_curvature = 0.0
    for i in range(row_count):
        derivative = derivatives[i]
        variance = expected_curvatures[i]
        weight_sum += weights[i]
        pearson_sum += derivative / variance * derivative if variance > 0 else 0.0
        rounding_scale += curvatures[i] * (1 + scores[i] * scores[i])
        inverse_residual_sum += curvatures[i] / derivative**2 if curvatures[i] > 0 else 0.0
        max_curvature = maximum(max_curvature, curvatures[i])
    loss_sum = sum_tile_losses(loss, rows, row_count)
    return weight_sum, loss_sum, pearson_sum, rounding_scale, inverse_residual_sum, max_curvature


@kernel
def sum_loss_terms(
    loss: IndirectLoss, scores: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[float, float, float]:
    """Return the weighted sums of the value, derivative and curvature of `loss` at `scores[0]`.

    `scores[1]` is scratch space.
    """
    row_count = len(y)
    row_values = scores[1]
    rows = _ScoredRows(scores[0], y, weights, row_values)
    derivative_sum = 0.0
    curvature_sum = 0.0
    fill_derivatives(loss, rows, row_count)
    for i in range(row_count):
        derivative_sum += row_values[i]
    write_curvatures(loss, rows, row_count, row_values)
    for i in range(row_count):
        curvature_sum += row_values[i]
    return sum_tile_losses(loss, rows, row_count), derivative_sum, curvature_sum


@kernel
def add_cluster_sums(
    X: np.ndarray,
    row_indices: np.ndarray,
    row_factors: np.ndarray,
    cluster_codes: np.ndarray,
    first_code: int,
    sums: np.ndarray,
    has_rows: np.ndarray,
) -> None:
    """Add `row_factors[i] * [*X[i], 1]` to the sum of its cluster, for each `i` in `row_indices`.

    The rows of `sums` and the elements of `has_rows` belong to consecutive `cluster_codes`,
    starting at `first_code`. The rows of other clusters are skipped.
    """
    column_count = X.shape[1]
    for i in row_indices:
        sum_index = cluster_codes[i] - first_code
        if 0 <= sum_index < len(sums):
            row_factor = row_factors[i]
            cluster_sum = sums[sum_index]
            for j in range(column_count):
                cluster_sum[j] += row_factor * X[i, j]
            cluster_sum[column_count] += row_factor
            has_rows[sum_index] = True
