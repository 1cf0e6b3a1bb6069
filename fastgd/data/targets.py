"""Validate targets, and find, encode and weight the classes of a classifier.

A classifier's targets are labels, or proportions of class 1 for the classes 0 and 1. A matrix of
proportions has one independent output per column. Empty `row_weights` mean unweighted rows.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastgd.data.block import NO_WEIGHT
from fastgd.data.column_types import find_missing, get_library_name
from fastgd.data.series import convert_to_column, look_up_indices, make_missing_value_error
from fastgd.data.validation import check_finite, check_length, convert_to_array, convert_to_floats
from fastgd.errors import check_number
from fastgd.losses import Loss

MAX_CLASSES = 2_000  # More distinct labels than this suggest a continuous target.

ClassWeight = Mapping[Any, float] | str | None


def convert_to_regression_targets(y: Any, row_count: int, loss: Loss) -> np.ndarray:
    """Return `y` as finite floats of shape (row_count, target_count)."""
    y = convert_to_array(y, "y")
    if y.size and isinstance(first_value := y.flat[0], str):
        raise ValueError(
            f"y must hold numbers for the loss {loss}, not text such as {str(first_value)!r}. "
            'For labels, pass loss="logistic"'
        )
    return convert_to_floats(y, "y", row_count)


def convert_to_labels(y: Any, row_count: int) -> np.ndarray:
    """Return `y` as labels without NaN or NaT: 1-D, or 2-D for multilabel targets."""
    labels = convert_to_array(y, "y")
    check_length(labels, "y", row_count)
    if labels.dtype.kind == "c":
        raise ValueError("Complex data not supported: y must hold sortable labels")
    if labels.dtype.kind in "mM" and np.isnat(labels).any():
        raise ValueError(f"y has a missing label at row {np.isnat(labels).nonzero()[0][0]}")
    is_multilabel = labels.ndim == 2 and labels.shape[1] > 1
    has_objects = labels.dtype == object and labels.size
    if has_objects and (is_multilabel or isinstance(labels.flat[0], float)):
        labels = _convert_numeric_objects(labels)
    check_finite(labels, "y")
    return labels if is_multilabel else labels.reshape(row_count)


def convert_to_group_codes(values: Any, argument_name: str, row_count: int) -> np.ndarray:
    """Return each row's index among the sorted distinct labels in `values`.

    `argument_name` identifies the argument in error messages, such as "groups" or "cluster".
    """
    labels = convert_to_array(values, argument_name)
    check_length(labels, argument_name, row_count)
    if labels.size != row_count:
        raise ValueError(f"{argument_name} must hold one label per row, not shape {labels.shape}")
    labels = labels.reshape(row_count)
    if (is_missing := find_missing(labels)).any():
        raise make_missing_value_error(argument_name, is_missing.argmax())
    if labels.dtype != object:
        return np.unique(labels, return_inverse=True)[1]
    try:
        indices_by_label = dict(zip(sorted(set(labels)), itertools.count()))
    except TypeError as error:
        raise ValueError(
            f"{argument_name} must hold labels of one sortable type: {error}"
        ) from None
    return look_up_indices(indices_by_label, labels.tolist()).astype(np.intp)


def _convert_numeric_objects(labels: np.ndarray) -> np.ndarray:
    """Cast the object array `labels` to float if all its elements are numbers."""
    is_numeric = set(map(type, labels.flat)) <= {bool, int, float, np.float64}
    return labels.astype(float) if is_numeric else labels


def are_proportions(labels: np.ndarray) -> bool:
    """Return whether `labels` are 2-D or non-integer, and thus are proportions of class 1."""
    return labels.ndim == 2 or (
        labels.dtype.kind == "f" and bool(np.count_nonzero(np.floor(labels) < labels))
    )


def check_proportions(labels: np.ndarray, loss: Loss) -> None:
    """Raise ValueError if `labels` are outside [0, 1], or fractional without a logit link."""
    if labels.dtype.kind not in "biuf" or labels.min(initial=0) < 0 or labels.max(initial=0) > 1:
        if labels.ndim == 2:
            raise ValueError(
                "y must hold one label per row, or a 0 or 1 for each of several labels, "
                f"not other values of shape {labels.shape}"
            )
        raise _make_continuous_target_error()
    if loss.link != "logit" and are_proportions(labels.ravel()):
        raise ValueError(f"y is continuous: proportions need the loss 'logistic', not {loss}")


def _make_continuous_target_error() -> ValueError:
    return ValueError(
        "y is continuous, but a classifier requires labels, or proportions from 0 to 1. "
        "Use a regression loss such as 'squared', or convert labels to text"
    )


@dataclass(frozen=True)
class ClassCounts:
    """The classes that occur in rows of positive weight, and the total weight of each."""

    classes: np.ndarray
    class_totals: np.ndarray
    has_proportions: bool = False
    declared_order: Sequence[Any] = ()  # The categories of an ordered categorical y.

    @classmethod
    def from_labels(
        cls, labels: np.ndarray, loss: Loss, row_weights: np.ndarray, declared_order: Sequence[Any]
    ) -> ClassCounts:
        """Return the sum of `row_weights` for each class in `labels`, in `declared_order`."""
        classes = find_classes(labels, loss, row_weights, declared_order)
        if are_proportions(labels):
            return cls(classes, _sum_proportion_weights(labels, row_weights), has_proportions=True)
        class_indices = find_class_indices(labels, classes, row_weights)
        class_totals = sum_class_weights(class_indices, row_weights, len(classes))
        return cls(classes, class_totals, declared_order=declared_order)

    def __add__(self, other: ClassCounts) -> ClassCounts:
        """Return the counts of the union of two row sets."""
        class_arrays = [self.classes, other.classes]
        if len({array.dtype.kind in "biuf" for array in class_arrays}) > 1:
            # NumPy would convert the numbers to strings.
            class_arrays = [array.astype(object) for array in class_arrays]
        declared_order = self.declared_order or other.declared_order
        has_proportions = self.has_proportions or other.has_proportions
        classes = _order_classes(find_unique_labels(np.concatenate(class_arrays)), declared_order)
        if has_proportions and len(classes) > 2:
            raise _make_continuous_target_error()
        class_totals = self.get_class_totals(classes) + other.get_class_totals(classes)
        return ClassCounts(classes, class_totals, has_proportions, declared_order)

    def get_class_totals(self, classes: np.ndarray) -> np.ndarray:
        """Return the total weight of each of `classes`, which must include `self.classes`."""
        class_indices = find_class_indices(self.classes, classes, self.class_totals)
        return sum_class_weights(class_indices, self.class_totals, len(classes))


def find_classes(
    labels: np.ndarray,
    loss: Loss,
    row_weights: np.ndarray = NO_WEIGHT,
    order: Sequence[Any] = (),
) -> np.ndarray:
    """Return the classes of `labels` in the rows of positive `row_weights`.

    The classes follow `order`, the categories of an ordered categorical, or are sorted if
    it is empty. If `labels` are proportions, they are validated for `loss`.
    """
    if are_proportions(labels):
        check_proportions(labels, loss)
        return np.arange(2)
    try:
        classes = find_unique_labels(labels[row_weights > 0] if len(row_weights) else labels)
    except ValueError:
        is_missing = find_missing(labels) & (row_weights > 0 if len(row_weights) else True)
        if is_missing.any():
            raise ValueError(f"y has missing labels, first at row {is_missing.argmax()}") from None
        raise
    return _order_classes(classes, order)


def find_unique_labels(labels: np.ndarray) -> np.ndarray:
    """Return the distinct `labels`, sorted. Raise ValueError if they are missing or unsortable.

    `np.unique` is only the fallback, since sorting all rows can take longer than the fit.
    """
    try:
        if labels.dtype.kind == "O":
            return _sort_objects(set(labels))
        if labels.dtype.kind in "biuf" and len(labels):
            extreme_labels = labels[[labels.argmin(), labels.argmax()]]
            min_count = np.count_nonzero(labels == extreme_labels[0])
            if min_count + np.count_nonzero(labels == extreme_labels[1]) == len(labels):
                return extreme_labels
        return np.unique(labels)
    except TypeError as error:
        raise ValueError(f"y has missing labels, or labels of mixed types: {error}") from None


def _sort_objects(labels: set[Any]) -> np.ndarray:
    """Return `labels` as a sorted object array. Raise TypeError for None, NaN or mixed types."""
    if any(label is None or label != label for label in labels):
        raise TypeError("found None or NaN")
    return np.fromiter(sorted(labels), object, len(labels))


def get_declared_order(y: Any) -> list[Any]:
    """Return the categories of `y` if it is an ordered categorical, and otherwise an empty list."""
    if type(y) is np.ndarray or not get_library_name(y.__class__) or hasattr(y, "columns"):
        return []
    column = convert_to_column(y, "y")
    return (
        column.declared_levels.tolist()
        if column.is_ordered and column.declared_levels is not None
        else []
    )


def _order_classes(classes: np.ndarray, declared_order: Sequence[Any]) -> np.ndarray:
    """Return `classes` sorted by `declared_order`, or unchanged if `declared_order` is empty.

    Raises:
        ValueError: `len(classes)` exceeds `MAX_CLASSES`.
    """
    _check_class_limit(classes)
    if not declared_order:
        return classes
    declared_indices = look_up_indices(
        dict(zip(declared_order, itertools.count())), classes.tolist()
    )
    return classes[declared_indices.argsort(kind="stable")]


def check_classes(classes: np.ndarray, loss: Loss) -> None:
    """Raise ValueError unless `loss` supports the number of `classes`."""
    if len(classes) < 2:
        raise ValueError(f"y has only one class, {classes.tolist()}; a classifier needs two")
    _check_class_limit(classes)
    if len(classes) > 2 and loss.link == "logit" and not loss.get_multiclass_loss().couples_outputs:
        raise ValueError(
            f"y has {len(classes)} classes, but {type(loss).__name__}'s own formulas are for two. "
            "Use 'logistic' for softmax, or pass y as a 0/1 matrix for one output per class"
        )


def _check_class_limit(classes: np.ndarray) -> None:
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"y has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. "
            "If it is continuous, use a regression loss such as 'squared'"
        )


def encode_classes(
    labels: np.ndarray,
    row_weights: np.ndarray,
    classes: np.ndarray,
    class_weight: ClassWeight,
    loss: Loss,
) -> tuple[np.ndarray, np.ndarray]:
    """Return `labels` as kernel targets, and `row_weights` multiplied by `class_weight`."""
    if are_proportions(labels) and (labels.ndim == 2 or classes.tolist() == [0, 1]):
        check_proportions(labels, loss)
        if classes.tolist() != [0, 1]:
            raise ValueError(
                f"y must hold one of {classes.tolist()} per row, not shape {labels.shape}"
            )
        return _encode_proportions(labels, row_weights, class_weight)
    class_indices = find_class_indices(labels, classes, row_weights)
    if class_weight is not None:
        class_totals = sum_class_weights(class_indices, row_weights, len(classes))
        row_class_weights = compute_class_weights(class_weight, classes, class_totals)[
            class_indices
        ]
        row_weights = row_class_weights * row_weights if len(row_weights) else row_class_weights
    return encode_class_indices(class_indices, len(classes)), row_weights


def _encode_proportions(
    labels: np.ndarray, row_weights: np.ndarray, class_weight: ClassWeight
) -> tuple[np.ndarray, np.ndarray]:
    """Return the targets `2 p - 1` for the proportions `p` in `labels`, and the row weights.

    A row is equivalent to a row of class 1 with weight `p` and a row of class 0 with weight
    `1 - p`. `class_weight` rescales these two weights, which changes both `p` and `row_weights`.
    """
    proportions = labels.astype(np.float64, order="C")
    if class_weight is not None:
        if proportions.ndim == 2:
            raise ValueError("class_weight requires a 1-D y: use sample_weight")
        negative_weight, positive_weight = compute_class_weights(
            class_weight, np.arange(2), _sum_proportion_weights(proportions, row_weights)
        )
        row_class_weights = positive_weight * proportions + negative_weight * (1 - proportions)
        proportions = (
            positive_weight * proportions / np.where(row_class_weights > 0, row_class_weights, 1)
        )
        row_weights = row_class_weights * row_weights if len(row_weights) else row_class_weights
    return 2 * proportions.reshape(len(proportions), -1) - 1, row_weights


def _sum_proportion_weights(labels: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """Return the total weights of the classes 0 and 1, for `labels` that are proportions."""
    proportions = labels.reshape(len(labels), -1).mean(axis=1, dtype=float)
    row_weights = row_weights if len(row_weights) else np.ones(len(proportions))
    return np.array([(row_weights * (1 - proportions)).sum(), (row_weights * proportions).sum()])


def find_class_indices(
    labels: np.ndarray, classes: np.ndarray, row_weights: np.ndarray
) -> np.ndarray:
    """Return the index in `classes` of each of `labels`.

    Raises:
        ValueError: A row of positive `row_weights` has a label that is not in `classes`.
    """
    if len(classes) == 2 and labels.dtype != object:
        class_indices = (labels == classes[1]).view(np.uint8)
        is_unknown = (labels != classes[0]) > class_indices
    elif labels.dtype == object or classes.dtype == object:
        class_indices = look_up_indices(
            dict(zip(classes.tolist(), itertools.count())), labels.tolist()
        )
        is_unknown = class_indices < 0
        class_indices[is_unknown] = 0
    else:
        sort_order = classes.argsort()
        class_indices = sort_order[np.searchsorted(classes[sort_order[:-1]], labels)]
        is_unknown = labels != classes[class_indices]
    if len(row_weights):
        is_unknown &= row_weights > 0
    if np.count_nonzero(is_unknown):
        row_index = is_unknown.argmax()
        label = labels[row_index : row_index + 1].tolist()[0]
        raise ValueError(
            f"y has the label {label!r} at row {row_index}, not one of {classes.tolist()}"
        )
    return class_indices


def encode_class_indices(class_indices: np.ndarray, class_count: int) -> np.ndarray:
    """Return `class_indices` as kernel targets: a float64 column, with -1 and 1 for two classes."""
    targets = class_indices.astype(np.float64)[:, None]
    if class_count == 2:
        targets *= 2.0
        targets -= 1.0
    return targets


def sum_class_weights(
    class_indices: np.ndarray, row_weights: np.ndarray, class_count: int
) -> np.ndarray:
    """Return the sum of `row_weights` by `class_indices`, for each of `class_count` classes."""
    return np.bincount(class_indices, row_weights if len(row_weights) else None, class_count)


def compute_class_weights(
    class_weight: ClassWeight, classes: np.ndarray, class_totals: np.ndarray
) -> np.ndarray:
    """Return the weight multiplier of each of `classes`, whose total weights are `class_totals`.

    A dict `class_weight` may contain a label that is not in `classes`, as happens in a fold. If it
    also omits one of `classes`, the label is probably misspelled, and ValueError is raised.
    """
    if isinstance(class_weight, str) and class_weight == "balanced":
        return class_totals.sum() / len(classes) / np.where(class_totals > 0, class_totals, np.inf)
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be 'balanced' or a dict, not {class_weight!r}")
    labels = classes.tolist()
    has_all_classes = all(label in class_weight for label in labels)
    for label, label_weight in class_weight.items():
        check_number(f"class_weight[{label!r}]", label_weight)
        if not has_all_classes and label not in labels:
            raise ValueError(f"class_weight has the label {label!r}, which is not one of {labels}")
    return np.array([class_weight.get(label, 1.0) for label in labels], dtype=float)


def compute_row_accuracies(predicted_labels: np.ndarray, y: Any, classes: np.ndarray) -> np.ndarray:
    """Return the accuracy of each row of `predicted_labels` against the true labels `y`.

    If `y` contains proportions, a row's accuracy is the product, over the outputs, of the
    proportion of the predicted class.
    """
    labels = convert_to_labels(y, len(predicted_labels))
    if labels.shape != predicted_labels.shape:
        raise ValueError(
            f"y has the shape {labels.shape}, but the model predicts {predicted_labels.shape}"
        )
    if are_proportions(labels) and classes.tolist() == [0, 1]:
        if labels.dtype.kind not in "biuf" or ((labels < 0) | (labels > 1)).any():
            raise _make_continuous_target_error()
        return (
            np.where(predicted_labels, labels, 1.0 - labels).reshape(len(labels), -1).prod(axis=1)
        )
    unique_labels = find_unique_labels(labels)  # Raises ValueError for missing labels.
    if len(unique_labels) and isinstance(unique_labels[0], str) != isinstance(classes[0], str):
        raise ValueError(f"y has labels such as {unique_labels[:1]}, but the classes are {classes}")
    return predicted_labels == labels
