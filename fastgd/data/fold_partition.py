"""Partition the rows of a dataset by the test sets of its folds."""

from collections.abc import Sequence

import numpy as np

from fastgd.data.dataset import Dataset
from fastgd.data.splits import Split


def partition_rows(data: Dataset, folds: Sequence[Split]) -> list[Dataset] | None:
    """Return the test set of each of `folds`, then any rows of `data` that are in no test set.

    Return None if the test sets of `folds` overlap, or a training set is not the complement of the
    corresponding test set.
    """
    block = data.block
    assert block is not None
    row_count = len(block.y)
    total_row_counts = np.bincount(block.row_indices[block.weights > 0], minlength=row_count)
    remaining_row_counts = total_row_counts.copy()
    partitions = []
    for make_split in folds:
        train_data, test_data = make_split()
        assert train_data.block is not None and test_data.block is not None
        test_row_counts = np.bincount(test_data.block.row_indices, minlength=row_count)
        train_row_counts = np.bincount(train_data.block.row_indices, minlength=row_count)
        remaining_row_counts -= test_row_counts
        if (
            remaining_row_counts.min() < 0
            or (train_row_counts + test_row_counts != total_row_counts).any()
        ):
            return None
        partitions.append(test_data)
    if remaining_row_counts.any():
        remaining_row_indices = remaining_row_counts.nonzero()[0].astype(block.row_indices.dtype)
        partitions.append(data.with_block(block._replace(row_indices=remaining_row_indices)))
    return partitions


def select_subset_rows(data: Dataset, subset: Dataset) -> Dataset:
    """Return the rows of `data` that are in `subset`, which may have other columns or storage."""
    assert data.block is not None and subset.block is not None
    return subset.with_block(data.block._replace(row_indices=subset.block.row_indices))
