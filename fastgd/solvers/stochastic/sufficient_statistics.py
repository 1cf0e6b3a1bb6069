"""Compress tall least-squares data to a few synthetic rows with the same objective function.

The objective depends only on the means and covariances of the data. Full-batch gradient descent on
the synthetic rows takes the same steps in the same kernel, at a cost independent of the row count.
"""

from dataclasses import replace

import numpy as np
lazy from scipy.linalg import helmert

from fastgd.data.block import Block
from fastgd.data.dataset import Dataset
from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.problem import Problem
from fastgd.runtime.thread_pool import limit_blas_threads

_MIN_TOTAL_COST = 4e6  # The minimum `pass_cost` for compression, summed over all epochs.
_MIN_ROWS_PER_COLUMN = 8  # The minimum ratio of rows to columns, including the targets.
_BASE_PASS_COUNT = 11  # Compression has about this base cost, in data passes.
_COLUMNS_PER_EXTRA_PASS = 12  # Each group of this many columns adds the cost of one pass.
_SAMPLED_ROWS_PER_PARAMETER = 4  # The sample size of the approximate fit.
_SINGULAR_VALUE_CUTOFF = 1e-4  # The relative cutoff of the approximate fit.


def should_compress_rows(problem: Problem, epoch_count: int) -> bool:
    """Return whether `compress_rows` supports `problem` and is faster for `epoch_count` epochs."""
    data = problem.data
    total_column_count = data.column_count + data.output_count
    return (
        data.row_count > _MIN_ROWS_PER_COLUMN * total_column_count
        and epoch_count * data.pass_cost > _MIN_TOTAL_COST
        and problem.loss.quadratic
        and not data.is_sparse
        and epoch_count > _BASE_PASS_COUNT + total_column_count / _COLUMNS_PER_EXTRA_PASS
    )


def compress_rows(problem: Problem) -> Dataset:
    """Return a small data set with the weighted means and covariances of `problem.data`."""
    data = problem.data
    column_count = data.column_count
    column_moments = data.get_statistics()[0]
    column_means = column_moments.mean
    column_stds = column_moments.compute_rms(column_means)
    center = np.zeros(len(problem.center))
    column_scales = np.zeros(len(problem.center))
    center[:column_count] = column_means
    column_scales[:column_count] = 1 / np.where(column_stds > 0, column_stds, 1)
    center[column_count] = -1  # The intercept's column is then 1.
    column_scales[column_count] = 1
    centered_problem = replace(problem, center=center)
    with limit_blas_threads():
        # Residuals of an approximate fit replace the targets, which avoids cancellation in an
        # objective near 0.
        sample_fraction = min(_SAMPLED_ROWS_PER_PARAMETER * len(center) / data.row_count, 1)
        sample = centered_problem.sample_block(sample_fraction)
        sample_design_matrix, sample_y = _make_weighted_rows(sample, column_scales)
        approximate_w = np.linalg.lstsq(sample_design_matrix, sample_y, _SINGULAR_VALUE_CUTOFF)[0]
        gram_matrix = centered_problem.map_reduce_large(
            len(center) ** 2, _compute_augmented_gram, column_scales, approximate_w
        )
        second_moments = gram_matrix / data.total_weight
        means = second_moments[column_count]  # The products with the intercept's column.
        synthetic_rows = _make_simplex_rows(means, second_moments - np.outer(means, means))
        design_matrix, residuals = np.hsplit(synthetic_rows, [column_count + 1])
        y = design_matrix @ approximate_w + residuals
    X = column_means + design_matrix[:, :column_count] / column_scales[:column_count]
    return data.with_block(Block.from_arrays(X, y))


def _make_weighted_rows(
    block: BlockOperations, column_scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the design matrix and `y - offset` of `block`, each row times `sqrt(weight)`.

    The columns of the design matrix are multiplied by `column_scales`.
    """
    design_matrix = block.to_dense(column_scales)
    y = block.targets
    if (offsets := block.offsets) is not None:
        y = y - offsets
    if not block.is_weighted:
        return design_matrix, y
    sqrt_weights = np.sqrt(block.weights)[:, None]
    return sqrt_weights * design_matrix, sqrt_weights * y


def _compute_augmented_gram(
    block: BlockOperations, column_scales: np.ndarray, approximate_w: np.ndarray
) -> np.ndarray:
    """Return the weighted Gram matrix of `[design_matrix, residuals]` for `block`.

    The design matrix is scaled by `column_scales`, and the residuals are those of `approximate_w`.
    """
    design_gram = 0.0
    cross_products = 0.0
    residual_gram = 0.0
    for row_slice in block.make_row_slices(len(column_scales)):
        design_matrix, y = _make_weighted_rows(block.select_rows(row_slice), column_scales)
        residuals = y - design_matrix @ approximate_w
        design_gram += design_matrix.T @ design_matrix
        cross_products += design_matrix.T @ residuals
        residual_gram += residuals.T @ residuals
    return np.block([[design_gram, cross_products], [np.transpose(cross_products), residual_gram]])


def _make_simplex_rows(mean: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return the `len(mean) + 1` vertices of a simplex that have this `mean` and `covariance`."""
    standard_deviations = np.sqrt(covariance.diagonal().clip(0))
    divisors = np.where(standard_deviations > 0, standard_deviations, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(divisors, divisors))
    row_count = len(mean) + 1
    correlation_factor = eigenvectors * np.sqrt(eigenvalues.clip(0) * row_count)
    return mean + helmert(row_count).T @ correlation_factor.T * standard_deviations
