"""Split a dataset into training and test rows for validation, without copying them."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from fastgd.data.block import Block
from fastgd.data.dataset import Dataset
from fastgd.data.targets import convert_to_group_codes, encode_class_indices
from fastgd.data.validation import check_length, convert_to_array
from fastgd.device.transfer import copy_to_host
from fastgd.errors import check_count

# Builds a (training, test) pair on demand, so that memory does not grow with the number of folds.
type Split = Callable[[], tuple[Dataset, Dataset]]


def split_validation(
    dataset: Dataset, validation_fraction: float, seed: int
) -> tuple[Dataset, Dataset]:
    """Split `dataset` into training rows and a stratified `validation_fraction` for validation.

    At least one row of each class remains in the training data. `seed` seeds the shuffle.
    """
    block = _select_weighted_rows(dataset)
    stratified_indices, is_repeated_class = _make_stratified_order(dataset, block, seed)
    candidate_indices = stratified_indices[is_repeated_class]
    if not len(candidate_indices):
        raise ValueError(
            f"{len(stratified_indices)} rows of positive weight are too few to split for validation"
        )
    test_row_count = min(
        max(round(validation_fraction * len(stratified_indices)), 1), len(candidate_indices)
    )
    sample_indices = (np.arange(test_row_count) + 0.5) * len(candidate_indices) / test_row_count
    return _split_rows(dataset, block, candidate_indices[sample_indices.astype(np.intp)])


def make_folds(dataset: Dataset, cv: Any, groups: Any = None, seed: int = 0) -> list[Split]:
    """Return the cross-validation folds of `dataset`.

    A fold whose training rows have only one class is omitted.

    Args:
        dataset: An in-memory dataset.
        cv: A number of folds, a scikit-learn splitter, or pairs of (training, test) row indices.
        groups: A label for each row. Rows with the same label are in the same fold.
        seed: The seed of the shuffle, if `cv` is a number.
    """
    block = _select_weighted_rows(dataset)
    groups = copy_to_host(groups)
    if hasattr(cv, "split") and not isinstance(cv, str):
        if groups is not None:  # A splitter may interpret the labels, so they are not encoded.
            groups = convert_to_array(groups, "groups")
            check_length(groups, "groups", len(block.y))
        y = block.y[:, 0] if block.y.shape[1] == 1 else block.y
        X = block.X if dataset.is_on_host else block.X.values
        folds = _make_explicit_folds(dataset, block, list(cv.split(X, y, groups)))
    elif isinstance(cv, Iterable) and not isinstance(cv, str):
        if groups is not None:
            raise ValueError("groups needs cv to be a number of folds or a splitter")
        folds = _make_explicit_folds(dataset, block, list(cv))
    else:
        check_count("cv", cv, 2)
        if groups is None:
            return _make_stratified_folds(dataset, block, cv, seed)
        folds = _make_group_folds(dataset, block, cv, groups, seed)
    if dataset.classes is not None:
        folds = [split for split in folds if len(find_present_classes(split()[0])) > 1]
    if not folds:
        raise ValueError("every training set of cv has only one class")
    return folds


def find_present_classes(dataset: Dataset) -> Any:
    """Return the `dataset.classes` that have rows of positive weight, or None for regression."""
    if dataset.classes is None or dataset.block is None:
        return dataset.classes
    y = dataset.block.y[_select_weighted_rows(dataset).row_indices]
    if len(dataset.classes) == 2:
        return dataset.classes[[y.min() < 1, y.max() > -1]]
    return dataset.classes[np.bincount(y[:, 0].astype(np.intp), minlength=len(dataset.classes)) > 0]


def select_classes(dataset: Dataset, classes: Any) -> Dataset | None:
    """Return `dataset` restricted to the rows of `classes`, or None if there are no such rows.

    `classes` contains at least two labels. The targets and offsets are re-encoded for `classes`.
    """
    if dataset.classes is None or len(classes) == len(dataset.classes):
        return dataset
    block = _select_weighted_rows(dataset)
    is_selected = np.isin(dataset.classes, classes)
    class_indices = block.y[:, 0].astype(np.intp)
    block = block.select_rows(is_selected[class_indices[block.row_indices]])
    offset = block.offset[:, is_selected] if block.offset.shape[1] > 1 else block.offset
    if len(classes) == 2 and offset.shape[1] == 2:
        offset = np.diff(offset)
    index_map = (is_selected.cumsum() - 1).clip(0)
    y = encode_class_indices(index_map[class_indices], len(classes))
    block = block._replace(y=y, offset=np.ascontiguousarray(offset))
    return replace(dataset, classes=classes).with_block(block) if len(block.row_indices) else None


def _select_weighted_rows(dataset: Dataset) -> Block:
    """Return a view of `dataset.block` with the rows of positive weight.

    Raises:
        ValueError: `dataset` is not in memory.
    """
    if dataset.block is None:
        raise ValueError("rows can be held out only from data in memory: pass validation=(X, y)")
    return dataset.block.select_rows(dataset.block.weights > 0)


def _make_stratified_order(
    dataset: Dataset, block: Block, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `(stratified_indices, is_repeated_class)` for the rows of `block`.

    `stratified_indices` indexes `block.row_indices`. It is shuffled using `seed` and stably sorted
    by class, so evenly spaced elements form a stratified sample. `is_repeated_class[i]` is true if
    elements `i` and `i - 1` have the same class.
    """
    permutation = np.random.default_rng(seed).permutation(len(block.row_indices))
    if dataset.classes is None:
        return permutation, np.arange(len(permutation)) > 0
    class_codes = block.y[block.row_indices, 0].astype(np.int16)[permutation]
    sort_order = class_codes.argsort(kind="stable")
    return permutation[sort_order], np.append(False, np.diff(class_codes[sort_order]) == 0)


def _split_rows(
    dataset: Dataset, block: Block, test_indices: np.ndarray
) -> tuple[Dataset, Dataset]:
    """Split `block` into (training, test) datasets, with the test rows at `test_indices`."""
    is_test = np.zeros(len(block.row_indices), bool)
    is_test[test_indices] = True
    return dataset.with_block(block.select_rows(~is_test)), dataset.with_block(
        block.select_rows(is_test)
    )


def _make_stratified_folds(
    dataset: Dataset, block: Block, fold_count: int, seed: int
) -> list[Split]:
    """Return `fold_count` stratified folds of `block`, shuffled using `seed`.

    A class that has only one row is in every training set.
    """
    stratified_indices, is_repeated_class = _make_stratified_order(dataset, block, seed)
    candidate_indices = stratified_indices[is_repeated_class | np.roll(is_repeated_class, -1)]
    if len(candidate_indices) < fold_count:
        raise ValueError(
            f"{len(stratified_indices)} samples, of which {len(candidate_indices)} can be held "
            f"out, are too few for {fold_count} folds"
        )
    return [
        functools.partial(_split_rows, dataset, block, candidate_indices[fold_index::fold_count])
        for fold_index in range(fold_count)
    ]


def _make_group_folds(
    dataset: Dataset, block: Block, fold_count: int, groups: Any, seed: int
) -> list[Split]:
    """Return `fold_count` folds, in which rows with equal labels in `groups` share a fold.

    The groups are sorted by class, then by size, then randomly, and assigned round-robin.
    """
    group_codes = convert_to_group_codes(groups, "groups", len(block.y))[block.row_indices]
    _, first_row_indices, group_indices, group_sizes = np.unique(
        group_codes, return_index=True, return_inverse=True, return_counts=True
    )
    group_count = len(group_sizes)
    if group_count < fold_count:
        raise ValueError(f"{group_count} groups are too few for {fold_count} folds")
    tie_breakers = np.random.default_rng(seed).permutation(group_count)
    if dataset.classes is None:
        group_classes = np.zeros(group_count)
    else:
        group_classes = block.y[block.row_indices[first_row_indices], 0]
    group_ranks = np.lexsort((tie_breakers, group_sizes, group_classes)).argsort()
    row_fold_indices = group_ranks[group_indices] % fold_count
    return [
        functools.partial(
            _split_rows, dataset, block, np.flatnonzero(row_fold_indices == fold_index)
        )
        for fold_index in range(fold_count)
    ]


def _make_explicit_folds(dataset: Dataset, block: Block, index_pairs: list[Any]) -> list[Split]:
    """Return a fold for each (training, test) pair in `index_pairs`, omitting rows of weight 0."""
    are_pairs = all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in index_pairs)
    if not (index_pairs and are_pairs):
        raise ValueError(
            "cv must be a number of folds, a splitter, or pairs of (training, test) row indices"
        )
    row_count = len(block.y)
    has_positive_weight = np.zeros(row_count, bool)
    has_positive_weight[block.row_indices] = True

    def select_subset(indices: Any) -> Block:
        row_indices = np.asarray(copy_to_host(indices))
        if (
            row_indices.ndim != 1
            or row_indices.dtype.kind not in "iu"
            or not np.all((row_indices >= 0) & (row_indices < row_count))
        ):
            raise ValueError(f"cv must contain row numbers from 0 to {row_count - 1}")
        row_indices = row_indices[has_positive_weight[row_indices]]
        if not len(row_indices):
            raise ValueError("cv has a training or test set with no rows of positive weight")
        return block._replace(row_indices=row_indices.astype(block.row_indices.dtype))

    def make_datasets(training_block: Block, test_block: Block) -> tuple[Dataset, Dataset]:
        return dataset.with_block(training_block), dataset.with_block(test_block)

    return [
        functools.partial(
            make_datasets, select_subset(training_indices), select_subset(test_indices)
        )
        for training_indices, test_indices in index_pairs
    ]
