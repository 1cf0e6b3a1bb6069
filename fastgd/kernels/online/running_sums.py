"""Running sums over the columns and targets of all rows of a stream.

Saved trainers hold the arrays of `RunningSums`, so their layouts are part of the file format.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import dispatch_by_class, inline, kernel
from fastgd.jit.functions import exp, maximum, minimum
from fastgd.jit.memory import get_clamped_element, load, load_clipped, load_rows, prefetch, store
from fastgd.jit.simd import LANES, broadcast_to_vector, sum_lanes
from fastgd.kernels.online.digest import VALUES_ROW, WEIGHTS_ROW, insert_target
from fastgd.kernels.online.interpolation import Targets, get_exposure
from fastgd.kernels.online.stream_loss import DERIVATIVE_TERM, evaluate_loss
from fastgd.kernels.passes.loss_terms import apply_weight
from fastgd.kernels.passes.rows import (
    Csr,
    Dense,
    Tile,
    get_entry_range,
    get_output_count,
    prefetch_row,
)

# Fields of a column in `RunningSums.column_table`.
SUM_FIELD = 0  # The weighted sum of x.
SQUARE_SUM_FIELD = 1  # The weighted sum of x^2.
MIN_FIELD = 2
MAX_FIELD = 3
FIRST_CROSS_FIELD = 4  # The weighted sum of x * y, in one field for each output.

# Rows of `RunningSums.target_table`. The first four contain the statistics of y.
WEIGHT_ROW = 0  # The sum of the rows' exposures.
MEAN_ROW = 1
SCATTER_ROW = 2  # The weighted sum of squared deviations from the mean.
MAX_TARGET_ROW = 3
# The values that the last checkpoint derived from those moments.
CONSTANT_SCORE_ROW = 4  # The intercept of the constant model.
SCORE_SCALE_ROW = 5  # The typical magnitude of a score's deviation from the constant model.
DERIVATIVE_SCALE_ROW = 6  # The typical magnitude of the loss's derivative.
VARIANCE_ROW = 7
# The sums that progressive validation updates.
SCORE_SUM_ROW = 8  # The sum of each row's score before the update on that row.
RECENT_GRADIENT_ROW = 9  # The decayed sum of the constant model's derivatives.
RECENT_SQUARED_GRADIENT_ROW = 10  # The decayed sum of the constant model's squared derivatives.
TARGET_TABLE_ROW_COUNT = 11

# Values of `RunningSums.target_coding`: the function of y, free of offsets, that the sums use.
REAL_TARGETS = 0  # `y - offset`
LABEL_TARGETS = 1  # 0 or 1
RATE_TARGETS = 2  # `y / exp(offset)`

# The mixing weights that validation compares: 0 is the constant model, and 1 is the learned model.
MIXING_WEIGHTS = (0.0, 0.25, 0.5, 1.0)

TOTALS = np.dtype(
    [
        ("row_count", float),
        ("sample_weight", float),  # The sum of the rows' weights, or NaN after an overflow.
        ("next_checkpoint_row", float),  # 0 before the first checkpoint.
        ("validated_row_count", float),
        ("decayed_weight", float),  # The total weight of the rows in `decayed_losses`.
        ("decayed_losses", float, (len(MIXING_WEIGHTS),)),
    ]
)

_MAX_VARIANCE_GROWTH = 4  # A checkpoint runs if the target variance grows by a larger factor.
_PREFETCH_DISTANCE = 4  # The number of rows to prefetch ahead.
_FIELD_TEMPLATE = (0.0,) * (FIRST_CROSS_FIELD + 1)  # `load_rows` loads this many fields.


class RunningSums(NamedTuple):
    """The statistics of a stream, which kernels update in place."""

    # (fields, width) for dense rows and (width, fields) for sparse rows, or empty.
    column_table: np.ndarray
    target_table: np.ndarray  # (TARGET_TABLE_ROW_COUNT, outputs)
    digests: np.ndarray  # (outputs, 2, CENTROID_COUNT), or empty if no quantiles are needed.
    totals: np.ndarray  # One record of dtype `TOTALS`.
    target_coding: int
    should_validate: bool  # Whether to accumulate losses for all `MIXING_WEIGHTS`.


@inline
def write_safe_curvatures(
    target_coding: int, loss: Any, z: np.ndarray, y: np.ndarray, buffers: np.ndarray
) -> None:
    """Write to `buffers[0]` curvatures that limit a Newton step to 2, under a logit or log link.

    The derivative at a score in `z` is `a - b`, where `a > 0` depends on the prediction and `b` on
    the target in `y`. The result is `(a + b) / 2`, whose expectation is the true curvature if the
    model is correct. `buffers[1:4]` is overwritten.
    """
    is_rate = target_coding == RATE_TARGETS
    for k in range(len(z)):
        buffers[2, k] = 0.0 if is_rate else -1.0
        buffers[3, k] = y[k] if is_rate else 1.0
    evaluate_loss(loss, DERIVATIVE_TERM, z, buffers[2], buffers[0])
    evaluate_loss(loss, DERIVATIVE_TERM, z, buffers[3], buffers[1])
    for k in range(len(z)):
        first_factor = 1.0 if is_rate else (1 - y[k]) / 4
        second_factor = 0.5 if is_rate else (1 + y[k]) / 4
        buffers[0, k] = first_factor * buffers[0, k] - second_factor * buffers[1, k]


@kernel
def add_rows(
    running_sums: RunningSums, X: Any, targets: Targets, row_order: np.ndarray, tile: Tile
) -> bool:
    """Add the rows in `row_order` to `running_sums`. Return whether a checkpoint is required.

    If a sum overflows, the total `sample_weight` is set to NaN.
    """
    target_table = running_sums.target_table
    totals = running_sums.totals[0]
    output_count = get_output_count(tile.scores)
    overflow_sentinel = 0.0  # Not finite if any sum has overflowed.
    for start in range(0, len(row_order), len(tile.scores)):
        row_count = min(len(tile.scores), len(row_order) - start)
        for i in range(row_count):
            row_index = row_order[start + i]
            prefetch(targets.y, (get_clamped_element(row_order, start + i + row_count), 0))
            tile.weight[i] = get_exposure(targets, row_index)
            totals.sample_weight += targets.weight[row_index] if len(targets.weight) else 1.0
            for output_index in range(output_count):
                tile.y[i * output_count + output_index] = _encode_target(
                    running_sums.target_coding, targets, row_index, output_index, output_count
                )
        for output_index in range(output_count):
            _add_targets(running_sums, output_index, row_count, tile)
        if running_sums.column_table.size:
            overflow_sentinel += _add_columns(
                X, row_order[start:], row_count, tile, running_sums.column_table
            )

    totals.row_count += len(row_order)
    needs_checkpoint = totals.row_count >= totals.next_checkpoint_row
    for output_index in range(output_count):
        squared_deviation_sum = target_table[SCATTER_ROW, output_index]
        total_weight = target_table[WEIGHT_ROW, output_index]
        overflow_sentinel += (
            squared_deviation_sum + target_table[MEAN_ROW, output_index] ** 2 * total_weight
        )
        needs_checkpoint |= (
            squared_deviation_sum
            > _MAX_VARIANCE_GROWTH * target_table[VARIANCE_ROW, output_index] * total_weight
        )
    totals.sample_weight += 0.0 * overflow_sentinel
    return needs_checkpoint


@inline
def _encode_target(
    target_coding: int, targets: Targets, row_index: int, output_index: int, output_count: int
) -> float:
    """Return the target at `row_index` and `output_index`, transformed by `target_coding`."""
    if targets.y.shape[1] < output_count:  # A class index, which is one-hot encoded.
        return 1.0 if targets.y[row_index, 0] == output_index else 0.0
    y = targets.y[row_index, output_index]
    if target_coding == LABEL_TARGETS:
        return (1 + y) / 2
    if not len(targets.offset):
        return y
    offset = targets.offset[row_index, min(output_index, targets.offset.shape[1] - 1)]
    return y * exp(-offset) if target_coding == RATE_TARGETS else y - offset


@inline
def _add_targets(running_sums: RunningSums, output_index: int, row_count: int, tile: Tile) -> None:
    """Merge the moments of `tile.y` for `output_index` into `running_sums`.

    This is the pairwise update of Chan, Golub and LeVeque (1983), for `row_count` rows.
    """
    target_table = running_sums.target_table
    output_count = get_output_count(tile.scores)
    tile_weight = 0.0
    tile_mean = 0.0
    for i in range(row_count):
        tile_weight += tile.weight[i]
        tile_mean += apply_weight(tile.weight[i], tile.y[i * output_count + output_index])
    if not tile_weight:
        return
    tile_mean /= tile_weight
    squared_deviation_sum = 0.0
    max_target = 0.0
    for i in range(row_count):
        y = tile.y[i * output_count + output_index] if tile.weight[i] else tile_mean
        squared_deviation_sum += tile.weight[i] * (y - tile_mean) ** 2
        max_target = maximum(y, max_target)
    mean_difference = tile_mean - target_table[MEAN_ROW, output_index]
    weight_fraction = tile_weight / (tile_weight + target_table[WEIGHT_ROW, output_index])
    target_table[SCATTER_ROW, output_index] += (
        squared_deviation_sum
        + mean_difference
        * mean_difference
        * weight_fraction
        * target_table[WEIGHT_ROW, output_index]
    )
    target_table[MEAN_ROW, output_index] += mean_difference * weight_fraction
    target_table[WEIGHT_ROW, output_index] += tile_weight
    target_table[MAX_TARGET_ROW, output_index] = maximum(
        max_target, target_table[MAX_TARGET_ROW, output_index]
    )
    for i in range(row_count if len(running_sums.digests) else 0):
        if tile.weight[i]:
            insert_target(
                running_sums.digests[output_index, VALUES_ROW],
                running_sums.digests[output_index, WEIGHTS_ROW],
                tile.y[i * output_count + output_index],
                tile.weight[i],
            )


def _add_dense_columns(
    X: Dense, row_indices: np.ndarray, row_count: int, tile: Tile, column_table: np.ndarray
) -> float:
    """Add `row_indices[:row_count]` of `X` to `column_table`, four rows at a time.

    The rows are read in place, so that the arithmetic overlaps with their transfer from memory. The
    result is not finite if a sum has overflowed.
    """
    output_count = get_output_count(tile.scores)
    width = column_table.shape[1]
    overflow_sentinel = broadcast_to_vector(0.0)
    for start in range(0, row_count, 4):
        row0 = _get_dense_row(X, row_indices, start, row_count, tile)
        row1 = _get_dense_row(X, row_indices, start + 1, row_count, tile)
        row2 = _get_dense_row(X, row_indices, start + 2, row_count, tile)
        row3 = _get_dense_row(X, row_indices, start + 3, row_count, tile)
        for j in range(0, width, LANES):
            fields = load_rows(column_table, j, _FIELD_TEMPLATE)
            center = load(X.center, j)
            fields = _add_dense_values(fields, X, row0, j, center)
            fields = _add_dense_values(fields, X, row1, j, center)
            fields = _add_dense_values(fields, X, row2, j, center)
            fields = _add_dense_values(fields, X, row3, j, center)
            store(column_table, (SUM_FIELD, j), fields[SUM_FIELD])
            store(column_table, (SQUARE_SUM_FIELD, j), fields[SQUARE_SUM_FIELD])
            store(column_table, (MIN_FIELD, j), fields[MIN_FIELD])
            store(column_table, (MAX_FIELD, j), fields[MAX_FIELD])
            store(column_table, (FIRST_CROSS_FIELD, j), fields[FIRST_CROSS_FIELD])
            overflow_sentinel += fields[SQUARE_SUM_FIELD]
    for i in range(row_count):
        for output_index in range(1, output_count):
            y = apply_weight(tile.weight[i], tile.y[i * output_count + output_index])
            field_index = FIRST_CROSS_FIELD + output_index
            for j in range(0, width if y else 0, LANES):
                x = load_clipped(X.values, (row_indices[i], j)) - load(X.center, j)
                store(column_table, (field_index, j), load(column_table, (field_index, j)) + y * x)
    return sum_lanes(overflow_sentinel)


@inline
def _get_dense_row(X: Dense, row_indices: np.ndarray, i: int, row_count: int, tile: Tile) -> Any:
    """Return the index, weight and first target of row `i` of `tile`, and its prefetch indices.

    From `row_count` on, the weight is 0.
    """
    row_weight = tile.weight[np.uintp(i)] if i < row_count else 0.0
    y = tile.y[np.uintp(i * get_output_count(tile.scores))] if row_weight else 0.0
    prefetch_index = get_clamped_element(row_indices, i + X.prefetch_distance)
    return get_clamped_element(row_indices, i), row_weight, y, prefetch_index, i % LANES * X.skew


@inline
def _add_dense_values(fields: Any, X: Dense, row: Any, j: int, center: Any) -> Any:
    """Return the vectors `fields` of the columns from `j`, after `row` from `_get_dense_row`."""
    row_index, row_weight, y, prefetch_index, prefetch_offset = row
    if not row_weight:
        return fields
    prefetch(X.values, (prefetch_index, j + prefetch_offset))
    x = load_clipped(X.values, (row_index, j)) - center
    weighted_x = row_weight * x
    return (
        fields[SUM_FIELD] + weighted_x,
        fields[SQUARE_SUM_FIELD] + weighted_x * x,
        minimum(x, fields[MIN_FIELD]),
        maximum(x, fields[MAX_FIELD]),
        fields[FIRST_CROSS_FIELD] + y * weighted_x,
    )


def _add_sparse_columns(
    X: Csr, row_indices: np.ndarray, row_count: int, tile: Tile, column_table: np.ndarray
) -> float:
    """Add `row_indices[:row_count]` of `X` to `column_table`, and prefetch the following rows.

    The result is not finite if a sum has overflowed. Each square is multiplied by its row's entry
    count, for `safeguard.compute_diagonal_step`.
    """
    output_count = get_output_count(tile.scores)
    overflow_sentinel = 0.0
    for i in range(row_count):
        row_index = row_indices[i]
        prefetch_row(X, row_indices, i + _PREFETCH_DISTANCE)
        row_weight = tile.weight[i]
        entry_count = X.indptr[np.intp(row_index) + 1] - X.indptr[row_index]
        for entry_index in get_entry_range(
            X, get_clamped_element(row_indices, i + _PREFETCH_DISTANCE)
        ):
            prefetch(column_table, (X.indices[entry_index], 0))
        if not row_weight:
            continue
        for entry_index in get_entry_range(X, row_index):
            j = X.indices[entry_index]
            x = np.float64(X.data[entry_index])
            column_table[j, SUM_FIELD] += row_weight * x
            column_table[j, SQUARE_SUM_FIELD] += row_weight * x * x * entry_count
            column_table[j, MIN_FIELD] = minimum(x, column_table[j, MIN_FIELD])
            column_table[j, MAX_FIELD] = maximum(x, column_table[j, MAX_FIELD])
            for output_index in range(output_count):
                y = tile.y[i * output_count + output_index]
                column_table[j, FIRST_CROSS_FIELD + output_index] += row_weight * x * y
            overflow_sentinel += column_table[j, SQUARE_SUM_FIELD]
    return overflow_sentinel


_add_columns = dispatch_by_class(Dense, _add_dense_columns, _add_sparse_columns)
