"""Build the terms of a warm-started stream from `init` and the stream's encoding settings."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from fastgd.data.hashing import Hashed
from fastgd.data.levels import Levels
from fastgd.data.schema import Encoding, Schema
from fastgd.data.tables import convert_to_table, is_table
from fastgd.data.terms import Categories, Cross, Numbers, SingleColumnTerm, Term

_NO_LEVELS = Levels(np.empty(0, np.int64))


def extend_terms(
    initial_schema: Schema,
    encoding: Encoding,
    should_keep_crosses: bool,
    X: Any,
    row_weights: np.ndarray,
) -> list[Term]:
    """Apply `encoding` to the terms of `initial_schema`, preserving levels and fill values.

    Args:
        initial_schema: The schema of `init`. Hashed terms are returned unhashed, without levels.
        encoding: The stream's `categorical`, `missing` and `crosses` settings.
        should_keep_crosses: Whether to use the crosses of `initial_schema`, not `encoding.crosses`.
        X: The first chunk, from which new or modified single-column terms are inferred.
        row_weights: The weight of each row of `X`, or an empty array for equal weights.
    """
    terms_by_name, crosses = _expand_terms(initial_schema)
    for column_name, chunk_term in _infer_changed_terms(
        terms_by_name, encoding, X, row_weights
    ).items():
        terms_by_name[column_name] = _merge_terms(
            terms_by_name.get(column_name), chunk_term, encoding
        )
    if encoding.missing:
        for column_name, term in terms_by_name.items():
            if isinstance(term, Categories):
                levels = replace(term.levels, missing=True)
                terms_by_name[column_name] = replace(term, levels=levels, nullable=True)
    if not should_keep_crosses:
        cross_by_pair = {frozenset(cross.column_names): cross for cross in crosses}
        crosses = [
            cross_by_pair.get(
                frozenset((left_name, right_name)),
                Cross(terms_by_name[left_name], terms_by_name[right_name]),
            )
            for left_name, right_name in encoding.crosses
        ]
    rebuilt_crosses = (_rebuild_cross(cross, terms_by_name) for cross in crosses)
    return [*terms_by_name.values(), *filter(None, rebuilt_crosses)]


def _expand_terms(schema: Schema) -> tuple[dict[str, SingleColumnTerm], list[Cross]]:
    """Return the single-column terms and the crosses of `schema`, including hashed components."""
    terms_by_name = dict(schema.single_column_terms)
    crosses = list(schema.crosses)
    for hashed_term in (term for term in schema.terms if isinstance(term, Hashed)):
        for column_names, numeric_operand in hashed_term.parts:
            operands: list[SingleColumnTerm] = [
                Categories(column_name, _NO_LEVELS, hashed_term.nullable)
                for column_name in column_names
            ]
            if numeric_operand:
                operands.append(numeric_operand)
            if len(operands) == 1:
                terms_by_name[column_names[0]] = operands[0]
            else:
                crosses.append(Cross(operands[0], operands[1]))
    return terms_by_name, crosses


def _infer_changed_terms(
    terms_by_name: dict[str, SingleColumnTerm], encoding: Encoding, X: Any, row_weights: np.ndarray
) -> dict[str, SingleColumnTerm]:
    """Infer from the chunk `X` the terms of the columns that `encoding` adds or may change.

    `terms_by_name` contains the initial model's single-column terms. `row_weights` has the weight
    of each row of `X`.
    """
    is_nullable = any(
        term.nullable if isinstance(term, Categories) else term.fill is not None
        for term in terms_by_name.values()
    )
    changed_names = (
        set(itertools.chain(encoding.categorical, *encoding.crosses)) - terms_by_name.keys()
    )
    for column_name, term in terms_by_name.items():
        if isinstance(term, Numbers) and (encoding.missing or column_name in encoding.categorical):
            changed_names.add(column_name)
    if not is_table(X):
        raise ValueError("categorical, crosses and missing need X to be a table, also with init")
    table = convert_to_table(X)
    encoding.check_columns(table)
    chunk_encoding = Encoding(
        categorical=tuple(changed_names.intersection(encoding.categorical)),
        missing="indicator" if is_nullable else encoding.missing,
    )
    changed_table = table.drop_columns(set(table.columns) - changed_names)
    schema = Schema.from_table(changed_table, chunk_encoding, row_weights, is_stream=True)
    return schema.single_column_terms if schema else {}


def _merge_terms(
    initial_term: SingleColumnTerm | None, chunk_term: SingleColumnTerm, encoding: Encoding
) -> SingleColumnTerm:
    """Return `initial_term` with a fill value and a missing-value indicator, or `chunk_term`.

    `chunk_term` is returned if `initial_term` is not numeric or is in `encoding.categorical`.
    """
    if not isinstance(initial_term, Numbers) or initial_term.name in encoding.categorical:
        return chunk_term
    fill_value = (
        getattr(chunk_term, "fill", 0.0) if initial_term.fill is None else initial_term.fill
    )
    return replace(initial_term, fill=fill_value, indicator=True)


def _rebuild_cross(cross: Cross, terms_by_name: dict[str, SingleColumnTerm]) -> Cross | None:
    """Return `cross` with its operands replaced by the same-named terms in `terms_by_name`.

    Return None for the cross of a categorical column with itself. New level pairs are added later,
    when chunks are encoded.
    """
    left_term, right_term = (terms_by_name[column_name] for column_name in cross.column_names)
    if isinstance(left_term, Numbers) or isinstance(right_term, Numbers):
        return Cross(left_term, right_term)
    if left_term is right_term:  # A categorical column's cross with itself adds no feature.
        return None
    if cross.pairs is None:
        return Cross(left_term, right_term, _NO_LEVELS)
    return Cross.from_union([cross], left_term, right_term)
