"""A lower bound on any model's loss over all rows of a stream, under a log link.

Such a loss is `f(z) + y g(z)` plus a term in `y` alone, with `f` and `g` convex. For any partition
of the rows into bins, Jensen's inequality gives

    sum over a bin of a_i (f(z_i) + y_i g(z_i))  >=  A f(mean_a(x)'w) + Y g(mean_ay(x)'w)

where `a_i` is a row's exposure, `A = sum(a_i)`, `Y = sum(a_i y_i)`, and the means are weighted by
`a_i` and `a_i y_i`. The bins are ranges of a row's score before its update, so the bound is tight
in the tails, which dominate an exponential loss. That holds in any direction, such as a
heavy-tailed difference of two timestamps that the range of neither column reveals.
"""

import numpy as np

from fastgd.jit.dispatch import CachedKernel
from fastgd.kernels.online.interpolation import ScoreInterpolation
from fastgd.kernels.online.score_bins import (
    BIN_COUNT,
    EVENT_WEIGHTED,
    EXPOSURE_WEIGHTED,
    add_binned_rows,
)
from fastgd.kernels.passes.rows import Tile
from fastgd.objective.parameter_space import ParameterSpace
from fastgd.objective.problem import compute_loss_terms
from fastgd.solvers.online.kernel_inputs import KernelInputs


class ScoreBins:
    """The weighted sums of each bin's rows, relative to `space.center`."""

    def __init__(self, space: ParameterSpace) -> None:
        self.space = space
        self.weights = np.zeros((space.data.output_count, 2, BIN_COUNT))
        self.row_sums = np.zeros((*self.weights.shape, len(space.center)))
        self._add_binned_rows = CachedKernel(add_binned_rows)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The mutable arrays, by their keys in a saved trainer."""
        return {"bin_weights": self.weights, "bin_row_sums": self.row_sums}

    @property
    def total_exposure(self) -> float:
        """The sum of the exposures of all binned rows."""
        return self.weights[0, EXPOSURE_WEIGHTED].sum()

    def add_rows(
        self,
        inputs: KernelInputs,
        row_order: np.ndarray,
        tile: Tile,
        interpolation: ScoreInterpolation,
    ) -> None:
        """Add the rows `row_order` of `inputs` to the bins of their `interpolation.scores`."""
        samples, targets, storage_key = inputs
        self._add_binned_rows.call(
            storage_key,
            self.row_sums,
            self.weights,
            samples.X,
            targets,
            row_order,
            tile,
            interpolation,
        )

    def shift_center(self, center_shift: np.ndarray) -> None:
        """Update `row_sums` after `center_shift` has been added to the center."""
        self.row_sums[..., : len(center_shift)] -= self.weights[..., None] * center_shift

    def compute_loss_bound(self, w: np.ndarray) -> float:
        """Return a lower bound on the sum of losses at the parameters `w`, up to a constant."""
        is_used = self.weights > 0
        score_sums = np.einsum("ckbj,jc->ckb", self.row_sums, w.reshape(len(w), -1))
        scores = np.divide(score_sums, self.weights, out=np.zeros(is_used.shape), where=is_used)
        # Not every loss is defined at y = 0, so `f` and `g` are derived from y = 1 and y = 2.
        losses_at_one, losses_at_two = (
            compute_loss_terms(self.space.loss, scores, np.full(scores.shape, y))[0]
            for y in (1.0, 2.0)
        )
        f = (2 * losses_at_one - losses_at_two)[:, EXPOSURE_WEIGHTED]
        g = (losses_at_two - losses_at_one)[:, EVENT_WEIGHTED]
        loss_bound = (
            self.weights[:, EXPOSURE_WEIGHTED] * f + self.weights[:, EVENT_WEIGHTED] * g
        ).sum()
        return float(loss_bound) if np.isfinite(loss_bound) else np.inf
