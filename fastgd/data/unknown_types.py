"""Infer the type of each column of a stream whose first chunks contained only missing values.

Until then the column is a `Numbers` term of kind "unknown", with two features: a value that is
always 0, and the missing-value indicator. A feature that was always 0 has no state in the learner,
so a new feature can reuse its column index.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fastgd.data.hashing import Hashed
from fastgd.data.levels import Levels
from fastgd.data.schema import Schema
from fastgd.data.series import Column
from fastgd.data.tables import convert_to_table, is_table
from fastgd.data.terms import Categories, Cross, Numbers, SingleColumnTerm, Term
from fastgd.data.vocabulary import Vocabulary


def resolve_unknown_types(
    vocabulary: Vocabulary, X: Any, row_weights: np.ndarray, hash_bits: int | None
) -> Vocabulary:
    """Return `vocabulary` with the types of its "unknown" columns inferred from the chunk `X`.

    If `X` determines no type, `vocabulary` itself is returned. Rows with `row_weights` of 0 are
    ignored. `hash_bits` is the bit count of feature hashing, or None without hashing.
    """
    unknown_terms = vocabulary.initial_schema.unknown_terms
    if not (unknown_terms and is_table(X)):
        return vocabulary
    table = convert_to_table(X)
    resolved_terms = {
        term.name: typed_term
        for term in unknown_terms
        if term.name in table and (typed_term := _infer_term(term, table[term.name], row_weights))
    }
    if not resolved_terms:
        return vocabulary
    schema, column_indices = vocabulary.get_sorted_schema()
    if hash_bits:
        return Vocabulary(
            Schema(_retype_hashed_terms(schema, resolved_terms, hash_bits), schema.offset)
        )
    retyped_schema = Schema(
        [_retype_term(term, resolved_terms) for term in schema.terms], schema.offset
    )
    if not retyped_schema.has_levels:
        return Vocabulary(retyped_schema)
    if column_indices is None:
        column_indices = np.arange(schema.feature_count)
    term_stop_indices = np.array(
        [feature_slice.stop for _, feature_slice in schema.get_term_slices()]
    )
    added_feature_counts = [
        new_term.feature_count - old_term.feature_count
        for new_term, old_term in zip(retyped_schema.terms, schema.terms, strict=True)
    ]
    added_indices = np.arange(schema.feature_count, retyped_schema.feature_count)
    return Vocabulary(
        retyped_schema,
        np.insert(column_indices, term_stop_indices.repeat(added_feature_counts), added_indices),
    )


def _infer_term(term: Numbers, column: Column, row_weights: np.ndarray) -> SingleColumnTerm | None:
    """Return a typed term with as many features as `term`, or None if `column` has no values."""
    has_value = ~column.find_missing() & (row_weights > 0 if len(row_weights) else True)
    if not has_value.any():
        return None
    if column.kind != "categories":
        return replace(term, kind=column.kind)
    levels = Levels.from_column(column, row_weights)
    return Categories(term.name, Levels(levels.values[:1], True, levels.order), nullable=True)


def _retype_term(term: Term, resolved_terms: Mapping[str, SingleColumnTerm]) -> Term:
    """Rebuild `term` from `resolved_terms`, with at least `term.feature_count` features."""
    if resolved_terms.keys().isdisjoint(term.column_names):
        return term
    if not isinstance(term, Cross):
        return resolved_terms[term.column_names[0]]
    left, right = (resolved_terms.get(operand.name, operand) for operand in (term.left, term.right))
    if len(Cross(left, right).categorical_terms) < 2:
        return Cross(left, right)
    # In a newly typed column, only the missing-value level (the last level) has occurred.
    left_codes, right_codes = (
        np.arange(operand.feature_count)[-1 if operand.name in resolved_terms else 0 :]
        for operand in (left, right)
    )
    return Cross(
        left, right, Levels(np.add.outer(left_codes * right.feature_count, right_codes).ravel())
    )


def _retype_hashed_terms(
    schema: Schema, resolved_terms: Mapping[str, SingleColumnTerm], hash_bits: int
) -> list[Term]:
    """Return the terms of the hashed `schema`, rebuilt from `resolved_terms`.

    A newly categorical column retains its two features, and is added to the `Hashed` term. If
    `schema` has no `Hashed` term, one with `hash_bits` bits is created.
    """
    numeric_terms = {
        name: term for name, term in resolved_terms.items() if isinstance(term, Numbers)
    }
    categorical_names = resolved_terms.keys() - numeric_terms.keys()
    terms = [
        _retype_term(term, numeric_terms) for term in schema.terms if not isinstance(term, Hashed)
    ]
    hashed_term = schema.terms[-1]
    if not isinstance(hashed_term, Hashed):
        hashed_term = Hashed(hash_bits, (), nullable=True, by_value=True)
    components = [
        ((*column_names, numeric_operand.name), None)
        if numeric_operand and numeric_operand.name in categorical_names
        else (
            column_names,
            numeric_operand and numeric_terms.get(numeric_operand.name, numeric_operand),
        )
        for column_names, numeric_operand in hashed_term.parts
    ]
    hashed_names = {name for column_names, _ in hashed_term.parts for name in column_names}
    for term in terms:
        column_names = tuple(name for name in term.column_names if name in categorical_names)
        if column_names and hashed_names.isdisjoint(term.column_names):
            operands = (term.left, term.right) if isinstance(term, Cross) else ()
            numeric_operands = (
                numeric_operand
                for numeric_operand in operands
                if isinstance(numeric_operand, Numbers) and numeric_operand.name not in column_names
            )
            components.append((column_names, next(numeric_operands, None)))
    return [*terms, replace(hashed_term, parts=tuple(components))] if components else terms
