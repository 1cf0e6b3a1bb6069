"""Evaluate the loss on a tile of scores, with its targets, weights, offsets and softmax."""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import dispatch_by_class, inline
from fastgd.jit.functions import exp, log, maximum
from fastgd.jit.memory import get_clamped_element, prefetch
from fastgd.kernels.passes.loss_terms import apply_weight
from fastgd.kernels.passes.rows import Tile, compute_scores, get_output_count
from fastgd.losses import Softmax, derivative

_PREFETCH_DISTANCE = 32  # The number of rows by which targets, weights and offsets are prefetched.


class Samples(NamedTuple):
    """The training data as kernels read it. Every field is indexed by row."""

    X: Any  # Dense, Csr or Coded
    y: np.ndarray  # (n, targets), or (n, 1) labels: -1 and 1, or class indices for many classes.
    weight: np.ndarray  # (n,), or empty.
    offset: np.ndarray  # (n, 1), (n, outputs), or empty.


@inline
def fill_tile(
    samples: Samples,
    row_order: np.ndarray,
    start: int,
    row_count: int,
    w: np.ndarray,
    parameter_scale: float,
    loss: Any,
    tile: Tile,
) -> int:
    """Write the scores at `parameter_scale * w`, the targets and the weights to `tile`.

    The rows are `row_order[start : start + row_count]`. Return the number of scores.
    """
    compute_scores(samples.X, row_order, start, row_count, w, tile)
    return complete_tile(samples, row_order, start, row_count, w, parameter_scale, loss, tile)


@inline
def complete_tile(
    samples: Samples,
    row_order: np.ndarray,
    start: int,
    row_count: int,
    w: np.ndarray,
    parameter_scale: float,
    loss: Any,
    tile: Tile,
) -> int:
    """Scale and offset the scores in `tile`, and write the targets and weights to `tile`.

    `tile.scores` must contain `X @ w`, and is multiplied by `parameter_scale`. The rows are
    `row_order[start : start + row_count]`. Return the number of scores.
    """
    output_count = get_output_count(w)
    if parameter_scale != 1:
        for index in range(row_count * output_count):
            tile.z[index] *= parameter_scale
    has_class_indices = w.ndim > 1 and samples.y.shape[1] == 1
    for t in range(row_count):
        i = get_clamped_element(row_order, start + t)
        prefetch(samples.y, (get_clamped_element(row_order, start + t + _PREFETCH_DISTANCE), 0))
        for output_index in range(output_count):
            y = samples.y[i, 0 if has_class_indices else output_index]
            target = (1.0 if y == output_index else -1.0) if has_class_indices else y
            tile.y[np.uintp(t * output_count + output_index)] = target
    if len(samples.weight):
        for t in range(row_count):
            prefetch(samples.weight, get_clamped_element(row_order, start + t + _PREFETCH_DISTANCE))
            for output_index in range(output_count):
                row_weight = samples.weight[get_clamped_element(row_order, start + t)]
                tile.weight[np.uintp(t * output_count + output_index)] = row_weight
    else:
        for index in range(row_count * output_count):
            tile.weight[index] = 1.0
    if len(samples.offset):
        for t in range(row_count):
            prefetch(
                samples.offset, (get_clamped_element(row_order, start + t + _PREFETCH_DISTANCE), 0)
            )
            for output_index in range(output_count):
                offset_column = min(output_index, samples.offset.shape[1] - 1)
                tile.z[np.uintp(t * output_count + output_index)] += samples.offset[
                    get_clamped_element(row_order, start + t), offset_column
                ]
    _normalize_scores(loss, tile, row_count)
    return row_count * output_count


@inline
def compute_row_derivative(
    samples: Samples,
    row_order: np.ndarray,
    order_index: int,
    loss: Any,
    z: float,
    unit_weight: float,
) -> float:
    """Return the weighted loss derivative of the row `row_order[order_index]`, for a single output.

    `z` is the row's score without the offset. `unit_weight` multiplies the row's sample weight.
    """
    i = get_clamped_element(row_order, order_index)
    prefetch_index = get_clamped_element(row_order, order_index + _PREFETCH_DISTANCE)
    prefetch(samples.y, (prefetch_index, 0))
    if len(samples.offset):
        prefetch(samples.offset, (prefetch_index, 0))
        z += samples.offset[i, 0]
    dz = derivative(loss, z, samples.y[i, 0])
    if len(samples.weight):
        prefetch(samples.weight, prefetch_index)
        return apply_weight(unit_weight * samples.weight[i], dz)
    return dz


def _apply_log_softmax(loss: Any, tile: Tile, row_count: int) -> None:
    """Replace each row's scores by log-probabilities, with `tile.dz` as scratch space."""
    output_count = tile.scores.shape[1]
    for t in range(row_count):
        max_score = -np.inf
        for output_index in range(output_count):
            max_score = maximum(tile.scores[t, output_index], max_score)
        for output_index in range(output_count):
            tile.scores[t, output_index] -= max_score
    for index in range(row_count * output_count):
        tile.dz[index] = exp(tile.z[index])
    for t in range(row_count):
        exp_sum = 0.0
        for output_index in range(output_count):
            exp_sum += tile.derivatives[t, output_index]
        tile.dz[t] = exp_sum  # This overwrites only rows that have already been summed.
    for t in range(row_count):
        tile.dz[t] = log(tile.dz[t])
    for t in range(row_count):
        for output_index in range(output_count):
            tile.scores[t, output_index] -= tile.dz[t]


_normalize_scores = dispatch_by_class(
    Softmax.Packed, _apply_log_softmax, lambda loss, tile, row_count: None
)
