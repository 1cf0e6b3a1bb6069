"""Infer the term of each column of a table, and merge the terms of several chunks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fastgd.data.levels import Levels
from fastgd.data.tables import Table
from fastgd.data.terms import Categories, Numbers, SingleColumnTerm


def infer_column_term(
    table: Table,
    column_name: str,
    row_weights: np.ndarray,
    *,
    is_categorical: bool,
    is_nullable: bool,
    is_stream: bool,
    is_hashed: bool = False,
) -> SingleColumnTerm:
    """Return the term for the column `column_name` of `table`.

    Args:
        table: The training rows.
        column_name: The name of the column.
        row_weights: The weight of each row, or an empty array for equal weights.
        is_categorical: Whether to encode the column as categorical regardless of its dtype.
        is_nullable: Whether missing values are allowed.
        is_stream: Whether later chunks may contain missing values and other declared levels.
        is_hashed: Whether levels are hashed, so that a categorical term needs none.
    """
    column_kind = "numbers" if column_name in table.numeric_dtypes else table[column_name].kind
    if column_kind == "categories" or is_categorical:
        if is_hashed:
            return Categories(column_name, Levels(np.empty(0, np.int64)), is_nullable)
        term = Categories.from_column(
            column_name,
            table[column_name],
            row_weights,
            is_nullable,
            should_include_declared=is_stream,
        )
        if is_stream and is_nullable:
            return replace(term, levels=replace(term.levels, missing=True))
        return term
    if not is_nullable:
        return Numbers(column_name, column_kind)
    numeric_term = Numbers.from_nullable_column(column_name, table[column_name], row_weights)
    if is_stream:
        # Readers often parse an empty text column as NaN.
        is_unknown = column_kind == "numbers" and not numeric_term.weight
        return replace(numeric_term, kind="unknown" if is_unknown else column_kind, indicator=True)
    if numeric_term.weight:
        return numeric_term
    # All values are missing, so `merge_column_terms` takes the type from the other chunks.
    return Categories(column_name, Levels(np.empty(0, np.int64), missing=True), nullable=True)


def merge_column_terms(terms: list[SingleColumnTerm]) -> SingleColumnTerm:
    """Merge one column's `terms` from several chunks. Raise ValueError if their kinds differ."""
    numeric_terms = [term for term in terms if isinstance(term, Numbers)]
    categorical_terms = [term for term in terms if isinstance(term, Categories)]
    if not numeric_terms:
        return Categories.from_union(categorical_terms)
    column_kinds: set[str] = {term.kind for term in numeric_terms}
    if any(len(term.levels.values) for term in categorical_terms):
        column_kinds.add("text")
    if len(column_kinds) > 1:
        first_kind, second_kind, *_ = sorted(column_kinds)
        raise ValueError(
            f"column {terms[0].name!r} holds {first_kind} in some chunks, "
            f"and {second_kind} in others"
        )
    merged_term = Numbers.from_union(numeric_terms)
    return replace(merged_term, indicator=True) if categorical_terms else merged_term


def is_redundant_cross(
    column_pair: Sequence[str],
    terms_by_name: Mapping[str, SingleColumnTerm],
    is_final: bool = False,
) -> bool:
    """Return whether `column_pair` crosses a categorical column with itself, adding no features.

    `terms_by_name` maps column names to terms. If `is_final` is false, a term without levels does
    not count as categorical, because its column may be numeric in other chunks.
    """
    term = terms_by_name[column_pair[0]]
    is_categorical = isinstance(term, Categories) and (is_final or len(term.levels.values) > 0)
    return column_pair[0] == column_pair[1] and is_categorical
