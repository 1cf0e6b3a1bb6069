"""Detect rows that are sorted or grouped, which an optimizer cannot process block by block.

For a statistic `a` of a row, such as a feature, a target or their product, the intraclass
correlation over runs of `m` consecutive rows (Fisher, 1925, ch. 7) is

    (m * variance of the runs' means of a / variance of a  -  1) / (m - 1)

It is about 0 for rows in random order, and 1 for rows sorted by `a`.
"""

from typing import Any

import numpy as np
import scipy

from fastgd.data.block import Block
from fastgd.data.dataset import Dataset

_MAX_SAMPLE_ROW_COUNT = 16_384
_MAX_SAMPLE_COST = 1_000_000  # In dense values read.
_MIN_SAMPLE_ROW_COUNT = 1024
_MAX_RUN_LENGTH = 256
_MIN_RUN_COUNT = 16
# In random order, the variance ratio is about 1. For a sparse column whose k nonzero entries are
# all in one run, it is about k.
_MAX_VARIANCE_RATIO = 6.0
_ROUNDING_TOLERANCE = 1e-9  # Relative to a column's mean square.


def has_ordered_rows(dataset: Dataset) -> bool:
    """Return whether a sample of `dataset` has correlation between adjacent rows."""
    sample_row_count = np.clip(
        _MAX_SAMPLE_COST / dataset.row_cost, _MIN_SAMPLE_ROW_COUNT, _MAX_SAMPLE_ROW_COUNT
    )
    sample_block = dataset.source.sample_rows(sample_row_count / dataset.row_count)
    run_length = min(len(sample_block.row_indices) // _MIN_RUN_COUNT, _MAX_RUN_LENGTH)
    if run_length <= _MAX_VARIANCE_RATIO:
        return True  # Too few rows for the test, and shuffling them is inexpensive.
    sample_block = sample_block.select_rows(
        slice(len(sample_block.row_indices) // run_length * run_length)
    ).copy()
    statistic_matrices = _compute_row_statistics(sample_block)
    return any(
        _has_between_run_variance(statistic_matrix, run_length)
        for statistic_matrix in statistic_matrices
    )


def _compute_row_statistics(sample_block: Block) -> list[Any]:
    """Return matrices with a row for each row of `sample_block` and a column for each statistic."""
    X = (
        sample_block.X.tocsr().astype(float)
        if sample_block.is_sparse
        else sample_block.X - sample_block.X.mean(0, float)
    )
    targets = np.column_stack([sample_block.y, sample_block.weights])
    targets -= targets.mean(axis=0)
    return [targets, X, X * np.sign(targets[:, :1])]


def _has_between_run_variance(row_statistics: Any, run_length: int) -> bool:
    """Return whether a column of `row_statistics` has a variance ratio above the threshold.

    The ratio is `run_length` times the variance of the run means, divided by the total variance.
    The threshold is `_MAX_VARIANCE_RATIO`.
    """
    row_count = row_statistics.shape[0]
    run_start_indices = np.arange(0, row_count + 1, run_length)
    averaging_matrix = scipy.sparse.csr_array(
        (np.full(row_count, 1 / run_length), np.arange(row_count), run_start_indices)
    )
    run_means = averaging_matrix @ row_statistics
    squared_mean = row_statistics.mean(axis=0) ** 2
    mean_square = (row_statistics * row_statistics).mean(axis=0)
    between_variance = (run_means * run_means).mean(axis=0) - squared_mean
    # The tolerance prevents rounding error in a constant column from exceeding the threshold.
    total_variance = mean_square - squared_mean + _ROUNDING_TOLERANCE * mean_square
    return bool((run_length * between_variance > _MAX_VARIANCE_RATIO * total_variance).any())
