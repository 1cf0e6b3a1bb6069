"""The levels of a stream of tables, and the column index that each level was assigned."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from fastgd.data.assembly import PositionedEntries, assemble_matrix, should_use_sparse
from fastgd.data.block import NO_WEIGHT
from fastgd.data.column_hashes import hash_column
from fastgd.data.level_lookup import PAIR_RADIX, LevelLookup
from fastgd.data.levels import Levels
from fastgd.data.schema import Schema
from fastgd.data.series import (
    Column,
    check_level_count,
    convert_to_column,
    find_value_kinds,
    look_up_indices,
)
from fastgd.data.tables import Table, convert_to_table, is_table
from fastgd.data.terms import Categories, Cross, Entries, Term, reject_missing_values
from fastgd.data.unseen_levels import report_unseen_levels
from fastgd.data.validation import convert_to_matrix

type _TermKey = tuple[str, ...]  # The `column_names` of a term.


class Vocabulary:
    """Assigns new levels the next column indices, so a chunk's cost is independent of model size.

    Args:
        schema: The initial terms.
        column_indices: The column index of each feature of `schema`. The default is the identity.
    """

    def __init__(self, schema: Schema, column_indices: np.ndarray | None = None) -> None:
        self.initial_schema = schema
        self.column_count = schema.feature_count
        if column_indices is None and schema.has_levels:
            column_indices = np.arange(schema.feature_count)
        self._initial_layout = schema, column_indices
        self._sorted_layout: tuple[Schema, Any] = self._initial_layout  # Of `get_sorted_schema`.
        self._initial_column_indices: dict[_TermKey, np.ndarray] = {}
        if column_indices is not None:
            for term, feature_slice in schema.get_term_slices():
                self._initial_column_indices[term.column_names] = column_indices[feature_slice]

    @functools.cached_property
    def level_lookups(self) -> dict[_TermKey, LevelLookup]:
        """The `LevelLookup` of each term that reads a categorical column."""
        level_lookups = {}
        for term in self.initial_schema.terms:
            if isinstance(term, Categories):
                levels = term.levels
            elif isinstance(term, Cross) and term.categorical_terms:
                levels = Levels(_compute_pair_keys(term, self._initial_column_indices))
            else:
                continue
            column_indices = self._initial_column_indices[term.column_names]
            level_lookups[term.column_names] = LevelLookup(
                levels, column_indices, isinstance(term, Cross)
            )
        return level_lookups

    @property
    def is_sparse(self) -> bool:
        """Whether `encode` returns a CSR array."""
        return should_use_sparse(self.column_count, len(self.initial_schema.terms))

    def encode(self, X: Any, row_weights: np.ndarray, get_capacity: Callable[[], int]) -> Any:
        """Add the new levels in the rows of positive `row_weights`, and return the design matrix.

        Args:
            X: A table, or a matrix whose columns are the features of `get_sorted_schema`.
            row_weights: The weight of each row, or an empty array for equal weights.
            get_capacity: Returns the matrix's column count. It is called after levels are added.
        """
        if is_table(X):
            entries = self._encode_table(convert_to_table(X), row_weights)
            return assemble_matrix(entries, (len(X), get_capacity()), self.is_sparse)
        X = scipy.sparse.csr_array(convert_to_matrix(X))
        if X.shape[1] != self.column_count:
            raise ValueError(f"X has {X.shape[1]} columns, but the model has {self.column_count}")
        _, column_indices = self.get_sorted_schema()
        X = scipy.sparse.csr_array(
            (X.data, column_indices[X.indices], X.indptr), (X.shape[0], get_capacity())
        )
        return X if self.is_sparse else X.toarray()

    def encode_known_levels(self, table: Table, capacity: int) -> Any:
        """Return `table` as a CSR array of `capacity` columns, in which unseen levels store a 0.

        Raises:
            ValueError: `table` is invalid, or has an unseen value that may be an alias of a level.
        """
        entries = self._encode_table(table, NO_WEIGHT, should_add_levels=False)
        return assemble_matrix(entries, (len(table), capacity), is_sparse=True)

    def add_row_levels(self, new_levels: list[tuple[LevelLookup, Any]]) -> None:
        """Assign the next column indices to `new_levels`, which come from a `RowEncoder`."""
        for level_lookup, level in new_levels:
            level_lookup.add_level(level, self.column_count)
            self.column_count += 1

    def get_initial_indices(self, term: Term, feature_slice: slice) -> np.ndarray:
        """Return the column indices of `term`, which has `feature_slice` in `initial_schema`."""
        if not self._initial_column_indices:
            return np.arange(feature_slice.start, feature_slice.stop)
        return self._initial_column_indices[term.column_names]

    def truncate_columns(self, column_count: int) -> None:
        """Remove the levels whose column index is `column_count` or greater."""
        if self._sorted_layout[0].feature_count > column_count:
            self._sorted_layout = self._initial_layout  # Other levels may reuse the column indices.
        for level_lookup in self.level_lookups.values():
            level_lookup.truncate_columns(column_count)
        self.column_count = column_count

    def get_sorted_schema(self) -> tuple[Schema, Any]:
        """Return a schema of all levels in sorted order, and the column index of each feature.

        The indices are None if the schema has no levels, which means the identity.
        """
        if self._sorted_layout[0].feature_count != self.column_count:
            terms: dict[_TermKey, Term] = {}
            column_indices = dict(self._initial_column_indices)
            for term in self.initial_schema.terms:
                terms[term.column_names] = self._extend_term(term, terms, column_indices)
            schema = Schema(terms.values(), self.initial_schema.offset)
            self._sorted_layout = schema, np.concatenate(list(column_indices.values()))
        return self._sorted_layout

    def _encode_table(
        self, table: Table, row_weights: np.ndarray, should_add_levels: bool = True
    ) -> PositionedEntries:
        """Return the entries of all terms for `table`, with code -1 where `row_weights` is 0.

        Unless `should_add_levels`, unseen levels also have code -1.
        """
        if absent_column_names := table.find_absent_columns(self.initial_schema.column_names):
            raise ValueError(f"X lacks columns that the model uses: {absent_column_names}")
        active_row_indices = (
            row_weights.nonzero()[0] if len(row_weights) and not row_weights.all() else None
        )
        indexed_entries: PositionedEntries = []
        # For each categorical column of the table, the column index of each active row's level.
        codes_by_name: dict[str, np.ndarray] = {}
        for term in self.initial_schema.terms:
            if isinstance(term, Categories):
                codes_by_name[term.name] = (
                    self._encode_levels(term, table[term.name], active_row_indices)
                    if should_add_levels
                    else self._look_up_levels(term, table[term.name])
                )
                entries = Entries(codes_by_name[term.name], None)
            elif isinstance(term, Cross) and term.categorical_terms:
                entries = self._encode_cross(term, table, codes_by_name, should_add_levels)
            else:
                column_indices = self._initial_column_indices[term.column_names].tolist()
                indexed_entries += zip(column_indices, term.compute_entries(table), strict=True)
                continue
            if active_row_indices is not None:
                codes = np.full(len(table), -1)
                codes[active_row_indices] = entries.codes
                entries = entries._replace(codes=codes)
            indexed_entries.append((0, entries))
        return indexed_entries

    def _encode_levels(
        self, term: Categories, column: Column, active_row_indices: np.ndarray | None
    ) -> np.ndarray:
        """Return the column index of the level of `column` in each of `active_row_indices`.

        `active_row_indices` contains row indices, or is None for all rows. New levels of `term`
        are assigned the next column indices.
        """
        column = term.levels.adapt_column(column)
        level_lookup = self.level_lookups[term.column_names]
        keys = hash_column(column, term.nullable).view(np.int64)

        def resolve_new_keys(key_indices: np.ndarray) -> np.ndarray:
            row_indices = (
                key_indices if active_row_indices is None else active_row_indices[key_indices]
            )
            codes, distinct_values = _select_rows(column, row_indices).categories
            column_indices = np.full(len(key_indices), level_lookup.missing_column_index)
            new_values = distinct_values[codes[codes >= 0]]
            _check_level_types(column, level_lookup.known_values, new_values)
            check_level_count(column.display_name, level_lookup.key_count)
            column_indices[codes >= 0] = self._assign_column_indices(level_lookup, new_values)
            return column_indices

        active_keys = keys if active_row_indices is None else keys[active_row_indices]
        return level_lookup.look_up_column_indices(active_keys, resolve_new_keys)

    def _look_up_levels(self, term: Categories, column: Column) -> np.ndarray:
        """Return the column index of each row's level of `term` in `column`, or -1 if unseen."""
        if not term.nullable:
            reject_missing_values(column)
        column = term.levels.adapt_column(column)
        level_lookup = self.level_lookups[term.column_names]
        codes, distinct_values = column.categories
        column_indices = look_up_indices(level_lookup.index_by_level, distinct_values.tolist())
        is_unseen = column_indices < 0
        has_same_dtype = distinct_values.dtype == level_lookup.known_values.dtype
        unseen_values = distinct_values[is_unseen].tolist()
        if not (has_same_dtype and all(map(level_lookup.can_add_level, unseen_values))):
            raise ValueError(f"{column.display_name} has values that may be aliases of levels")
        if unseen_values:
            level_codes = np.append(np.where(is_unseen, -1, 0), -1)[codes]
            report_unseen_levels(term, slice(None), column, level_codes)
        return np.append(column_indices, level_lookup.missing_column_index)[codes]

    def _encode_cross(
        self,
        cross: Cross,
        table: Table,
        codes_by_name: dict[str, np.ndarray],
        should_add_levels: bool,
    ) -> Entries:
        """Return the entries of `cross` for the rows of `table`.

        `codes_by_name` maps a categorical column's name to the column index of each row's level.
        Unless `should_add_levels`, unseen pairs have code -1.
        """
        level_lookup = self.level_lookups[cross.column_names]
        numeric_values = None
        keys = np.zeros(1, np.int64)
        for operand in cross.left, cross.right:
            if isinstance(operand, Categories):
                keys = keys * PAIR_RADIX + codes_by_name[operand.name]
            else:
                numeric_values = operand.read_values(table[operand.name], should_check_values=True)
        if not should_add_levels:
            return Entries(
                look_up_indices(level_lookup.index_by_level, keys.tolist()), numeric_values
            )
        column_indices = level_lookup.look_up_column_indices(
            keys, lambda key_indices: self._assign_column_indices(level_lookup, keys[key_indices])
        )
        return Entries(column_indices, numeric_values)

    def _assign_column_indices(self, level_lookup: LevelLookup, levels: np.ndarray) -> np.ndarray:
        """Return the column indices of `levels`, which are unique and not yet in the hash table.

        An initial level of `level_lookup`, or an alias of an existing level, maps to its existing
        column index. The other levels are assigned consecutive indices from `self.column_count`.
        """
        initial_indices = level_lookup.initial_levels.find_indices(levels, is_strict=True)
        column_indices = level_lookup.initial_column_indices[initial_indices]
        level_lookup.added_aliases.fill_unknown_indices(levels, column_indices)
        is_new = column_indices < 0
        if new_level_count := int(np.count_nonzero(is_new)):
            new_column_count = self.column_count + new_level_count
            column_indices[is_new] = np.arange(self.column_count, new_column_count)
            level_lookup.add_levels(levels[is_new], column_indices[is_new])
            self.column_count = new_column_count
        return column_indices

    def _extend_term(
        self,
        term: Term,
        extended_terms: dict[_TermKey, Any],
        indices_by_term: dict[_TermKey, np.ndarray],
    ) -> Term:
        """Return `term` with all its levels, and store their column indices in `indices_by_term`.

        If `term` is a cross, `extended_terms` must contain its extended operands.
        """
        if not (level_lookup := self.level_lookups.get(term.column_names)):
            return term
        level_lookup.flush_pending_additions()
        initial_values = level_lookup.initial_levels.values
        initial_indices = level_lookup.initial_column_indices
        level_batches = [
            (initial_values, initial_indices[: len(initial_values)]),
            *level_lookup.additions,
        ]
        level_batches = [
            level_batch for level_batch in level_batches if len(level_batch[0])
        ] or level_batches
        level_values, column_indices = map(np.concatenate, zip(*level_batches, strict=True))
        if isinstance(term, Categories):
            added_levels = Levels(level_values[len(term.levels.values) :])
            levels = Levels.from_union([term.levels, added_levels], term.name)
            sorted_indices = column_indices[levels.find_indices(level_values).argsort()]
            # This slice is empty if `term` has no missing-value level.
            missing_level_indices = initial_indices[len(initial_values) : -1]
            indices_by_term[term.column_names] = np.append(sorted_indices, missing_level_indices)
            return replace(term, levels=levels)
        cross = Cross(*(extended_terms[name,] for name in term.column_names))
        code_by_column = np.empty(self.column_count, np.int64)  # The level's index within its term.
        for operand in cross.categorical_terms:
            code_by_column[indices_by_term[operand.column_names]] = np.arange(operand.feature_count)
        codes = code_by_column[level_values % PAIR_RADIX]
        if len(cross.categorical_terms) == 2:
            codes += code_by_column[level_values // PAIR_RADIX] * cross.right.feature_count
            cross = replace(cross, pairs=Levels(np.sort(codes)))
        indices_by_term[term.column_names] = column_indices[codes.argsort()]
        return cross


def _compute_pair_keys(cross: Cross, indices_by_term: dict[_TermKey, np.ndarray]) -> np.ndarray:
    """Return the key of each feature of `cross`.

    `indices_by_term` maps each operand's `column_names` to the column indices of its levels.
    """
    keys = np.zeros(cross.feature_count, np.int64)
    for operand, codes in zip((cross.left, cross.right), cross.get_operand_codes(), strict=True):
        if isinstance(operand, Categories):
            keys = keys * PAIR_RADIX + indices_by_term[operand.column_names][codes]
    return keys


def _select_rows(column: Column, row_indices: np.ndarray) -> Column:
    """Return a column that contains the values of `column` at `row_indices`."""
    native_column = column.native
    selected_values = (
        native_column.take(row_indices)
        if hasattr(native_column, "take")
        else native_column[row_indices]
    )
    return convert_to_column(selected_values, column.display_name)


def _check_level_types(column: Column, known_values: np.ndarray, new_values: np.ndarray) -> None:
    """Raise ValueError if `new_values` are numbers and `known_values` are text, or the reverse."""
    if not (len(known_values) and len(new_values)):
        return
    if not find_value_kinds(known_values[[0, -1]]) & find_value_kinds(new_values[:1]):
        raise ValueError(
            f"{column.display_name} holds values such as {new_values[:1].tolist()[0]!r}, "
            f"but the model's levels are like {known_values[:1].tolist()[0]!r}"
        )
