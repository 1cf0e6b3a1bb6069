"""A t-digest (Dunning and Ertl, 2019) of a stream's targets, for their quantiles.

A digest is two arrays of length `CENTROID_COUNT`: sorted centroid values, and their weights.
An unused centroid has the value infinity and the weight 0.
"""

from typing import Any

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.functions import sqrt
from fastgd.kernels.online.stream_loss import DERIVATIVE_TERM, evaluate_loss
from fastgd.kernels.quadratic.cholesky import dot

CENTROID_COUNT = 128
# Rows of one output's digest.
VALUES_ROW = 0
WEIGHTS_ROW = 1

_CENTROID_SIZE_FACTOR = 8  # Scales the maximum weight of a merged centroid.
_BISECTION_STEP_COUNT = 100


@inline
def insert_target(
    centroid_values: np.ndarray, centroid_weights: np.ndarray, y: float, row_weight: float
) -> None:
    """Insert the target `y` as a centroid with `row_weight`, and compress the digest if full."""
    insertion_index = 0
    for k in range(CENTROID_COUNT):
        insertion_index += centroid_values[k] < y
    for k in range(CENTROID_COUNT - 1, insertion_index, -1):
        centroid_values[k] = centroid_values[k - 1]
        centroid_weights[k] = centroid_weights[k - 1]
    centroid_values[insertion_index] = y
    centroid_weights[insertion_index] = row_weight
    if centroid_weights[CENTROID_COUNT - 1]:
        _merge_centroids(centroid_values, centroid_weights)


@inline
def _merge_centroids(centroid_values: np.ndarray, centroid_weights: np.ndarray) -> None:
    """Merge adjacent entries of `centroid_values` and `centroid_weights` in place.

    The weight limit of a centroid is lower in the tails, to estimate extreme quantiles accurately.
    At least one centroid is unused afterwards.
    """
    total_weight = 0.0
    cumulative_weight = 0.0  # The total weight of the centroids before `last_index`.
    last_index = 0
    for k in range(CENTROID_COUNT):
        total_weight += centroid_weights[k]
    for k in range(1, CENTROID_COUNT):
        next_value = centroid_values[k]
        next_weight = centroid_weights[k]
        centroid_values[k] = np.inf
        centroid_weights[k] = 0.0
        merged_weight = centroid_weights[last_index] + next_weight
        quantile = (cumulative_weight + merged_weight / 2) / total_weight
        if next_value == centroid_values[last_index] or merged_weight <= (
            total_weight * sqrt(quantile * (1 - quantile)) * _CENTROID_SIZE_FACTOR / CENTROID_COUNT
        ):
            centroid_values[last_index] += (
                (next_value - centroid_values[last_index]) * next_weight / merged_weight
            )
            centroid_weights[last_index] = merged_weight
        else:
            cumulative_weight += centroid_weights[last_index]
            last_index += 1
            centroid_values[last_index] = next_value
            centroid_weights[last_index] = next_weight
    # The digest is still full only if the weights differ by many orders of magnitude.
    if last_index == CENTROID_COUNT - 1:
        centroid_weights[last_index - 1] += centroid_weights[last_index]
        centroid_values[last_index] = np.inf
        centroid_weights[last_index] = 0.0


@kernel
def find_constant_score(
    loss: Any, targets: np.ndarray, target_weights: np.ndarray, buffers: np.ndarray
) -> float:
    """Return the score that minimizes `loss` on the sorted, weighted `targets`, by bisection.

    `buffers` has two rows of the length of `targets`.
    """
    lower_bound = targets[0]
    upper_bound = targets[-1]
    for _ in range(_BISECTION_STEP_COUNT):
        midpoint = (lower_bound + upper_bound) / 2
        for k in range(len(targets)):
            buffers[0, k] = midpoint
        evaluate_loss(loss, DERIVATIVE_TERM, buffers[0], targets, buffers[1])
        if dot(target_weights, buffers[1], len(targets)) < 0:
            lower_bound = midpoint
        else:
            upper_bound = midpoint
    return upper_bound
