"""Report the values of a categorical column that are not among a model's levels."""

import os
import warnings
from collections.abc import Callable
from typing import Protocol

import numpy as np

from fastgd.data.series import Column, find_value_kinds
from fastgd.data.terms import MISSING_LABEL, Categories

_MIN_WARNING_ROW_COUNT = 10  # Fewer rows may all have unseen levels by chance.
_MAX_LISTED_VALUES = 5
# Stack frames under these paths are skipped, so that a warning points to the user's code.
PACKAGE_PREFIXES = (os.path.dirname(os.path.dirname(__file__)) + os.sep,)

# A callback with the parameters `term`, `feature_slice`, `column` and `codes`.
type UnseenLevelHandler = Callable[[Categories, slice, Column, np.ndarray], None]


class FittedModel(Protocol):
    """The fields of `Result` that determine how an unseen level is predicted."""

    base: np.ndarray | None
    has_intercept: bool | None
    l1: float | None
    l2: float | None


def ignore_unseen_levels(
    term: Categories, feature_slice: slice, column: Column, codes: np.ndarray
) -> None:
    """Do nothing. This is the handler for rows of weight 0, which add no levels to a model."""


def report_unseen_levels(
    term: Categories,
    feature_slice: slice,
    column: Column,
    codes: np.ndarray,
    model: FittedModel | None = None,
) -> None:
    """Warn of unseen levels if `model` does not penalize `term`, or if no value is a known level.

    Args:
        term: The model's term for `column`.
        feature_slice: The indices of the term's features.
        column: The values to predict.
        codes: Each row's index among the term's levels. At least one is -1, for an unseen level.
        model: The fitted model, or None during a fit.

    Raises:
        ValueError: `column` contains numbers where the levels are text, or the reverse.
    """
    levels = term.levels.values
    prediction_description = (
        None if model is None else _describe_prediction(term, feature_slice, model)
    )
    has_known_value = ((codes >= 0) & (codes < len(levels))).any()
    if has_known_value and not prediction_description:
        return
    value_codes, unique_values = column.categories
    unseen_codes = np.unique(value_codes[codes < 0])
    unseen_values = unique_values[unseen_codes[unseen_codes >= 0]]
    message = None
    if not has_known_value and len(unseen_values) and len(levels):
        mismatch_message = (
            f"{column.display_name} holds values such as {unseen_values[:1].tolist()[0]!r}, "
            f"but the model's levels are like {levels[:1].tolist()[0]!r}"
        )
        if not find_value_kinds(unseen_values) & find_value_kinds(levels):
            raise ValueError(mismatch_message)
        if len(codes) >= _MIN_WARNING_ROW_COUNT and len(unseen_values) > 1:
            message = f"{mismatch_message}: none of its values is a known level"
    if prediction_description:
        labels = [MISSING_LABEL] * int(unseen_codes[0] < 0)
        labels += map(repr, unseen_values[:_MAX_LISTED_VALUES].tolist())
        if (unlisted_count := len(unseen_values) - _MAX_LISTED_VALUES) > 0:
            labels.append(f"and {unlisted_count:,} more")
        suffix = ", and none of its values is a known level" if message else ""
        message = (
            f"{column.display_name} has unseen levels ({', '.join(labels)}){suffix}: "
            f"{prediction_description}"
        )
    if message:
        warnings.warn(message, skip_file_prefixes=PACKAGE_PREFIXES)


def _describe_prediction(term: Categories, feature_slice: slice, model: FittedModel) -> str | None:
    """Describe how `model` predicts an unseen level of `term`, or return None if it is penalized.

    `feature_slice` contains the indices of the term's features.
    """
    if model.base is not None:
        reference_indices = model.base[
            (model.base >= feature_slice.start) & (model.base < feature_slice.stop)
        ]
        if len(reference_indices):
            level_index = reference_indices[0] - feature_slice.start
            levels = term.levels.values
            label = repr(levels.item(level_index)) if level_index < len(levels) else MISSING_LABEL
            return f"they are encoded as the base level {label}"
    if model.has_intercept is False and not (model.l1 or model.l2):
        return "predictions use a coefficient of 0 for them"
    return None
