"""Select the terms that a summary absorbs as fixed effects, and name those that it lists."""

from typing import Any, NamedTuple

import numpy as np

from fastgd.data.schema import Schema, convert_to_names
from fastgd.data.table_encoding import has_codes
from fastgd.data.terms import Categories
from fastgd.inference.factors import get_term_name
from fastgd.inference.options import MAX_COEFFICIENTS

# By default, every level is listed unless a term has more than `_MAX_LISTED_LEVELS`. All terms with
# `_MIN_ABSORBED_LEVELS` are then absorbed.
_MAX_LISTED_LEVELS = 399
_MIN_ABSORBED_LEVELS = 200


class Listing(NamedTuple):
    """The coefficients that a summary lists."""

    parameter_indices: np.ndarray  # Their indices among the features and the intercept.
    names: list[str]
    terms: dict[str, np.ndarray]  # The indices in `names` of each column and interaction.
    absorbed_names: list[str]


def make_listing(result: Any, has_intercept: bool, absorb: Any) -> Listing:
    """Return the listed coefficients of `result`, for the argument `absorb` of `summary`.

    Fixed effects also absorb the intercept, which is otherwise listed last if `has_intercept`.
    """
    schema = result.schema
    output_count = 1 if result.coef.ndim == 1 else result.coef.shape[1]
    absorbed_names = _select_absorbed_terms(schema, absorb, output_count)
    feature_count = len(result.coef)
    if schema is None:
        _check_coefficient_count(feature_count, output_count)
        names = [f"x{feature_index}" for feature_index in range(feature_count)]
        terms = dict(zip(names, np.arange(feature_count)[:, None], strict=True))
        names += ["intercept"] * has_intercept
        return Listing(np.arange(len(names)), names, terms, [])
    term_slices = [
        (term, feature_slice)
        for term, feature_slice in schema.get_term_slices()
        if get_term_name(term) not in absorbed_names
    ]
    _check_coefficient_count(sum(term.feature_count for term, _ in term_slices), output_count)
    names = []
    terms = {}
    parameter_indices: list[int] = []
    for term, feature_slice in term_slices:
        terms[get_term_name(term)] = np.arange(len(names), len(names) + term.feature_count)
        names += term.get_feature_names()
        parameter_indices += range(feature_slice.start, feature_slice.stop)
    if has_intercept and not absorbed_names:
        names.append("intercept")
        parameter_indices.append(feature_count)
    return Listing(np.array(parameter_indices, np.intp), names, terms, absorbed_names)


def _select_absorbed_terms(schema: Schema | None, absorb: Any, output_count: int) -> list[str]:
    """Return the names of the terms of `schema` that `absorb` selects, in the model's order."""
    all_terms = schema.terms if schema else ()
    coded_terms = {get_term_name(term): term for term in all_terms if has_codes(term)}
    if absorb is None or absorb is True:
        level_counts = {name: term.feature_count for name, term in coded_terms.items()}
        if output_count > 1 or max(level_counts.values(), default=0) <= _MAX_LISTED_LEVELS:
            return []
        return [name for name, count in level_counts.items() if count >= _MIN_ABSORBED_LEVELS]
    requested_names = [] if absorb is False else convert_to_names(absorb)
    if requested_names and output_count > 1:
        raise ValueError("absorb requires at most two classes: the softmax lists every level")
    categorical_names = [name for name, term in coded_terms.items() if isinstance(term, Categories)]
    for name in requested_names:
        if name not in categorical_names:
            raise ValueError(
                f"absorb names {name!r}, but the model's categorical columns are "
                f"{categorical_names}"
            )
    return [
        name for name, term in coded_terms.items() if set(term.column_names) & set(requested_names)
    ]


def _check_coefficient_count(feature_count: int, output_count: int) -> None:
    """Raise ValueError if the covariance matrix of `feature_count` features is too large."""
    coefficient_count = feature_count * max(output_count - 1, 1)
    if coefficient_count > MAX_COEFFICIENTS:
        absorb_hint = (
            ". Fit a table with categorical columns instead of one-hot columns, and name them in "
            "absorb"
        )
        raise ValueError(
            f"summary() would list {coefficient_count:,} coefficients, but the limit is "
            f"{MAX_COEFFICIENTS:,}" + (absorb_hint if output_count == 1 else "")
        )
