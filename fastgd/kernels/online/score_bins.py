"""Sums of a stream's dense rows under a log link, binned by each row's score before its update."""

import math

import numpy as np

from fastgd.jit import kernel
from fastgd.jit.functions import clip, exp
from fastgd.kernels.online.interpolation import ScoreInterpolation, Targets, get_exposure
from fastgd.kernels.passes.rows import Dense, Tile, get_output_count, load_tile

# Indices of the two sums of each bin.
EXPOSURE_WEIGHTED = 0
EVENT_WEIGHTED = 1  # Each row's weight is its exposure times its observed event rate.
BIN_COUNT = 41
# The number of bins per unit of `asinh(score - constant_score)`. The outermost bins begin at a
# score distance of 65.
_BINS_PER_UNIT = 4


@kernel
def add_binned_rows(
    row_sums: np.ndarray,
    bin_weights: np.ndarray,
    X: Dense,
    targets: Targets,
    row_order: np.ndarray,
    tile: Tile,
    interpolation: ScoreInterpolation,
) -> None:
    """Add the rows in `row_order` to the bins of their `interpolation.scores`.

    `bin_weights` receives each bin's total weight, and has the shape (outputs, 2, BIN_COUNT).
    `row_sums` receives each bin's weighted sum of rows, and has an additional column axis.
    """
    middle_bin_index = BIN_COUNT // 2
    for start in range(0, len(row_order), len(tile.scores)):
        row_count = min(len(tile.scores), len(row_order) - start)
        load_tile(X, row_order, start, row_count, tile)
        for i in range(row_count):
            row_index = row_order[start + i]
            exposure = get_exposure(targets, row_index)
            for output_index in range(get_output_count(tile.scores)):
                score = interpolation.scores[start + i, output_index]
                score_distance = score - interpolation.constant_scores[output_index]
                if not exposure or math.isnan(score_distance):
                    continue
                bin_offset = clip(
                    _BINS_PER_UNIT * math.asinh(score_distance), -middle_bin_index, middle_bin_index
                )
                bin_index = int(bin_offset + middle_bin_index + 0.5)
                event_weight = exposure * targets.y[row_index, output_index]
                if len(targets.offset):
                    offset = targets.offset[
                        row_index, min(output_index, targets.offset.shape[1] - 1)
                    ]
                    event_weight *= exp(-offset)
                bin_weights[output_index, EXPOSURE_WEIGHTED, bin_index] += exposure
                bin_weights[output_index, EVENT_WEIGHTED, bin_index] += event_weight
                for j in range(row_sums.shape[3]):
                    row_sums[output_index, EXPOSURE_WEIGHTED, bin_index, j] += (
                        exposure * tile.x[i, j]
                    )
                    row_sums[output_index, EVENT_WEIGHTED, bin_index, j] += (
                        event_weight * tile.x[i, j]
                    )
