"""Eigenvalue estimates of the scaled Hessian, which bound an optimizer's stable learning rate."""

from typing import NamedTuple

import numpy as np

from fastgd.losses import Loss
from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.problem import Problem, compute_loss_terms
from fastgd.solvers.stochastic.scaling import Scaling, compute_log_link_curvature

_POWER_ITERATION_COUNT = 6  # The iteration count of the maximum eigenvalue estimate.
_SAMPLE_ROW_COUNT = 4096  # The sample size of the power iteration, for mini-batches.


class CurvatureBound(NamedTuple):
    """A bound on each row's loss curvature between the initial `intercepts` and a fitted model."""

    loss: Loss
    scaling: Scaling
    intercepts: np.ndarray | None  # None selects the global bound, `scaling.lipschitz`.

    def compute_row_weights(self, block: BlockOperations) -> np.ndarray:
        """Return the scaled curvature bound times the sample weight, for each row of `block`."""
        loss = self.loss
        sample_weights = block.weights
        if self.intercepts is None or loss.link == "identity" or loss.couples_outputs:
            return sample_weights * self.scaling.lipschitz
        y = block.targets
        offsets = block.offsets
        z = self.intercepts + (0 * y if offsets is None else offsets)
        if loss.link == "log":
            curvature = compute_log_link_curvature(loss, z, y) / self.scaling.derivative_scales
        else:  # Rows of a frequent class start at a large margin, where the curvature is low.
            curvature = np.minimum(2 * abs(compute_loss_terms(loss, z, y)[1]), loss.lipschitz)
        return np.where(sample_weights > 0, sample_weights * curvature.max(axis=1), 0)


def estimate_max_eigenvalue(
    problem: Problem, curvature_bound: CurvatureBound, batch_size: int
) -> float:
    """Return the maximum eigenvalue of the scaled mean Hessian of `problem`, by power iteration.

    `curvature_bound` provides the row weights. A sample of the rows is used if `batch_size` is less
    than the row count.
    """
    data = problem.data
    column_scales = curvature_bound.scaling.column_scales
    if batch_size < data.row_count and (sample := data.sample_rows(_SAMPLE_ROW_COUNT)).total_weight:
        # `estimate_row_eigenvalue` accounts for large-norm rows outside the sample.
        problem = problem.with_data(sample)
        data = sample
    direction = np.random.default_rng(0).uniform(0.5, 1.5, len(column_scales))
    direction *= np.sign(column_scales)
    direction[::3] *= -1  # Mixed signs add a component along differences between columns.
    for _ in range(_POWER_ITERATION_COUNT):
        direction /= compute_norm(direction) or 1.0
        hessian_product, intercept_curvature = problem.map_reduce(
            _multiply_hessian, curvature_bound, column_scales * direction
        )
        direction = column_scales * hessian_product / data.total_weight
    intercept_eigenvalue = problem.has_intercept * intercept_curvature / data.total_weight
    return max(compute_norm(direction), intercept_eigenvalue) or 1.0


def estimate_row_eigenvalue(
    problem: Problem, curvature_bound: CurvatureBound, max_overshoot_ratio: float
) -> float:
    """Return the effective eigenvalue of the scaled per-row Hessians of `problem`.

    Let `e` be the per-row eigenvalues under `curvature_bound`, normalized to a mean sample weight
    of 1. The result is `E[e^2] / E[e]`, which determines the mean-square stability of SGD, but at
    least `max(e) / max_overshoot_ratio`, which limits any row's step relative to its optimal step.
    """
    data = problem.data
    block_summaries = np.array(problem.map_reduce(_summarize_row_eigenvalues, curvature_bound))
    block_maxima, block_sums, block_square_sums = block_summaries.T
    max_eigenvalue = block_maxima.max() or 1.0
    relative_maxima = block_maxima / max_eigenvalue
    moment_ratio = relative_maxima**2 @ block_square_sums / (relative_maxima @ block_sums or 1.0)
    eigenvalue = max_eigenvalue * max(moment_ratio, 1 / max_overshoot_ratio)
    return eigenvalue * data.row_count / data.total_weight


def compute_norm(vector: np.ndarray) -> float:
    """Return the Euclidean norm of `vector`, with scaling to prevent overflow."""
    max_magnitude = float(abs(vector).max(initial=0)) or 1.0
    return max_magnitude * float(np.square(vector / max_magnitude).sum()) ** 0.5


def _multiply_hessian(
    block: BlockOperations, curvature_bound: CurvatureBound, vector: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the Hessian of `block` times `vector`, and the intercept's diagonal entry."""
    row_weights = curvature_bound.compute_row_weights(block)
    weighted_scores = np.where(row_weights > 0, row_weights * block.matvec(vector), 0)
    return block.rmatvec(weighted_scores), row_weights.sum()


def _summarize_row_eigenvalues(
    block: BlockOperations, curvature_bound: CurvatureBound
) -> list[tuple[float, float, float]]:
    """Return the maximum `m` of the rows' eigenvalues `e`, `sum(e / m)` and `sum((e / m)^2)`.

    The result is a list of one tuple, so that `map_reduce` concatenates the blocks' results.
    """
    block = block.sum_duplicate_entries()
    squared_norms = block.compute_squared_norms(curvature_bound.scaling.column_scales)
    row_weights = curvature_bound.compute_row_weights(block)
    eigenvalues = np.where(row_weights > 0, squared_norms * row_weights, 0)
    max_eigenvalue = eigenvalues.max()
    eigenvalues /= max_eigenvalue or 1.0
    return [(max_eigenvalue, eigenvalues.sum(), np.square(eigenvalues).sum())]
