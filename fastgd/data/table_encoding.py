"""Encode a table by a schema's terms: as matrix entries, as a `CodedArray`, or as a single row."""

from typing import Any

import numpy as np

from fastgd.data.assembly import PositionedEntries, stack_columns
from fastgd.data.coded import CodedArray, get_memory_order
from fastgd.data.column_types import EXACT_INTEGER_LIMIT
from fastgd.data.tables import Table
from fastgd.data.terms import Categories, Cross, Entries, Numbers, Term
from fastgd.data.unseen_levels import UnseenLevelHandler, report_unseen_levels
from fastgd.runtime.row_shards import MIN_PARALLEL_COLUMN_LENGTH, split_rows
from fastgd.runtime.thread_pool import map_reduce_ordered

type TermSlices = list[tuple[Term, slice]]  # Terms, each with the slice of its features.

BUILTIN_NUMBER_TYPES = {bool, int, float}


def has_codes(term: Term) -> bool:
    """Return whether a `CodedArray` stores `term` as codes, rather than as numbers."""
    return isinstance(term, Categories) or (
        isinstance(term, Cross) and bool(term.categorical_terms)
    )


def collect_entries(
    term_slices: TermSlices,
    table: Table,
    should_check_values: bool,
    on_unseen: UnseenLevelHandler = report_unseen_levels,
) -> PositionedEntries:
    """Return the design matrix entries of each term in `term_slices`, for the rows of `table`.

    If `should_check_values` is true, numeric values are validated. `on_unseen` is called for
    each categorical term whose column contains an unseen level.
    """
    indexed_entries = []
    entries_by_term = _compute_term_entries(term_slices, table, should_check_values)
    for (term, feature_slice), term_entries in zip(term_slices, entries_by_term, strict=True):
        for entries_index, entries in enumerate(term_entries):
            codes = entries.codes
            indexed_entries.append(
                (feature_slice.start + (entries_index if codes is None else 0), entries)
            )
            if isinstance(term, Categories) and codes is not None and codes.min(initial=0) < 0:
                on_unseen(term, feature_slice, term.levels.adapt_column(table[term.name]), codes)
    return indexed_entries


def _compute_term_entries(
    term_slices: TermSlices, table: Table, should_check_values: bool
) -> list[list[Entries]]:
    """Return the result of `compute_entries` on `table` for each term in `term_slices`."""
    return table.map_column_jobs(
        lambda term_slice: term_slice[0].compute_entries(table, should_check_values),
        term_slices,
        (name for term, _ in term_slices for name in term.column_names),
    )


def _stack_codes(
    coded_slices: TermSlices,
    table: Table,
    is_row_major: bool,
    should_check_values: bool,
    row_weights: np.ndarray,
) -> np.ndarray | None:
    """Return the feature index of each row of `table` in each term of `coded_slices`.

    Return None if a row of positive `row_weights` has an unseen level. The other arguments are
    those of `build_coded_array`.
    """
    codes = np.empty((len(table), len(coded_slices)), np.uint32, get_memory_order(is_row_major))
    entries_by_term: Any = _compute_term_entries(coded_slices, table, should_check_values)

    def fill_rows(row_slice: slice) -> bool:
        """Fill `codes[row_slice]`, or return True at the first unseen level of positive weight."""
        for j, (_, feature_slice) in enumerate(coded_slices):
            term_codes = entries_by_term[j][0].codes[row_slice]
            if term_codes.min() < 0:
                if not len(row_weights) or row_weights[row_slice][term_codes < 0].any():
                    return True
                term_codes = term_codes.clip(min=0)
            np.add(term_codes, feature_slice.start, out=codes[row_slice, j], casting="unsafe")
        return False

    row_slices = split_rows(*codes.shape, MIN_PARALLEL_COLUMN_LENGTH)
    return None if map_reduce_ordered(fill_rows, row_slices, None) else codes


def build_coded_array(
    term_slices: TermSlices,
    table: Table,
    is_row_major: bool,
    should_check_values: bool,
    row_weights: np.ndarray,
) -> CodedArray | None:
    """Return the features of `table`, or None if a `CodedArray` cannot represent them.

    A `CodedArray` cannot represent a sparse column, a hashed term, or an unseen level in a row of
    positive `row_weights`. `is_row_major` selects the memory order. If `should_check_values` is
    true, numeric values are validated.
    """
    numeric_slices = [pair for pair in term_slices if not has_codes(pair[0])]
    numeric_entries = collect_entries(numeric_slices, table, should_check_values)
    for _, entries in numeric_entries:
        if entries.row_indices is not None or entries.codes is not None:
            return None
    coded_slices = [pair for pair in term_slices if has_codes(pair[0])]
    codes = _stack_codes(coded_slices, table, is_row_major, should_check_values, row_weights)
    if codes is None:
        return None
    numeric_column_indices = [column_index for column_index, _ in numeric_entries]
    numeric_values = [entries.values for _, entries in numeric_entries]
    factor_indices = [
        _find_factor_index(term, term_slices, numeric_column_indices) for term, _ in coded_slices
    ]
    return CodedArray(
        numbers=stack_columns(numeric_values, len(table), is_row_major),
        numeric_column_indices=np.array(numeric_column_indices, np.uint32),
        codes=codes,
        factor_indices=np.array(factor_indices),
        column_ranges=tuple(
            range(term_slice.start, term_slice.stop) for _, term_slice in coded_slices
        ),
        is_row_major=is_row_major,
    )


def encode_single_row(
    term_slices: TermSlices, row: dict[str, Any], feature_count: int
) -> np.ndarray | None:
    """Return the features of `row`, as an array of shape (1, `feature_count`).

    Return None unless every value in `row` is a built-in number or a known level.
    """
    features = np.zeros((1, feature_count))
    for term, feature_slice in term_slices:
        cell_value = row[term.column_names[0]]
        # pandas converts a row of integers and floats to floats, which rounds large integers.
        is_exact_number = (
            type(cell_value) in BUILTIN_NUMBER_TYPES and abs(cell_value) < EXACT_INTEGER_LIMIT
        )
        if isinstance(term, Numbers) and is_exact_number and term.kind == "numbers":
            features[0, feature_slice.start] = cell_value
            continue
        if not (isinstance(term, Categories) and (is_exact_number or type(cell_value) is str)):
            return None
        if cell_value not in term.levels.index_by_value:
            return None
        features[0, feature_slice.start + term.levels.index_by_value[cell_value]] = 1
    return features


def _find_factor_index(
    term: Term, term_slices: TermSlices, numeric_column_indices: list[int]
) -> int:
    """Return the index in `numeric_column_indices` of the numeric operand of `term`, or -1."""
    if not isinstance(term, Cross) or term.pairs is not None:
        return -1
    numeric_operand = term.left if isinstance(term.left, Numbers) else term.right
    return numeric_column_indices.index(
        next(
            feature_slice.start
            for other_term, feature_slice in term_slices
            if other_term == numeric_operand
        )
    )
