"""Evaluate a loss at stored scores, interpolated linearly toward the constant model's scores."""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import inline
from fastgd.jit.memory import flatten
from fastgd.kernels.passes.rows import Tile, get_output_count
from fastgd.kernels.passes.tiles import Samples, fill_tile

BUFFER_COUNT = 4  # The rows of `ScoreInterpolation.buffers`.


class Targets(NamedTuple):
    """The fields of `Samples` except for X, and the exposures. Every field is indexed by row."""

    y: np.ndarray
    weight: np.ndarray
    offset: np.ndarray
    exposures: np.ndarray  # Each row's weight in the running sums, or empty if all are 1.


class ScoreInterpolation(NamedTuple):
    """A substitute for `Samples.X` that supplies stored scores, so that no row is read again."""

    scores: np.ndarray  # (rows, outputs), indexed like the row order.
    constant_scores: np.ndarray  # The constant model's score for each output.
    mixing_weights: np.ndarray  # One per tile row: 0 selects `constant_scores`, 1 selects `scores`.
    buffers: np.ndarray  # (BUFFER_COUNT, the score count of a tile)

    def compute_scores(
        self, row_order: np.ndarray, start: int, row_count: int, w: np.ndarray, tile: Tile
    ) -> None:
        """Write the interpolated scores of `row_count` rows from index `start` to `tile.z`."""
        output_count = get_output_count(w)
        for i in range(row_count):
            for output_index in range(output_count):
                mixing_weight = self.mixing_weights[i]
                score = self.scores[np.uintp(start + i), output_index]
                tile.z[i * output_count + output_index] = (
                    mixing_weight * score + (1 - mixing_weight) * self.constant_scores[output_index]
                )


@inline
def get_exposure(targets: Targets, row_index: Any) -> float:
    """Return the exposure of row `row_index` of `targets`."""
    return targets.exposures[row_index] if len(targets.exposures) else 1.0


@inline
def fill_interpolated_tile(
    interpolation: ScoreInterpolation,
    targets: Targets,
    row_order: np.ndarray,
    start: int,
    row_count: int,
    loss: Any,
    tile: Tile,
) -> int:
    """Call `fill_tile` with the scores of `interpolation`, and return the number of scores."""
    scored_samples = Samples(interpolation, targets.y, targets.weight, targets.offset)
    return fill_tile(scored_samples, row_order, start, row_count, tile.scores, 1.0, loss, tile)


@inline
def store_scores(
    tile: Tile, start: int, row_count: int, multiplier: float, scores: np.ndarray
) -> None:
    """Write `multiplier * tile.z` to `row_count` rows of `scores`, from row `start`."""
    output_count = get_output_count(tile.scores)
    for score_index in range(row_count * output_count):
        flatten(scores)[np.uintp(start * output_count + score_index)] = (
            multiplier * tile.z[score_index]
        )
