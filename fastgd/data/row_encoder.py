"""Encode one dict row of a stream with scalar operations, which is faster than a call per column.

The encoder only accepts values that need no conversion and no error message. The column-wise
encoding in `Schema` and `Vocabulary` handles every other row, and yields the same entries.
"""

import math
import struct
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.column_types import EXACT_INTEGER_LIMIT
from fastgd.data.hashing import Hashed, RowHasher
from fastgd.data.level_lookup import PAIR_RADIX, LevelLookup
from fastgd.data.terms import Categories, Cross, Numbers
from fastgd.data.vocabulary import Vocabulary

_NUMBER_TYPES = frozenset({float, int, bool})
_LEVEL_TYPES = frozenset({str, int})
_BUILTIN_TYPES = _NUMBER_TYPES | _LEVEL_TYPES | {type(None)}
_NUMPY_TYPES = frozenset({np.float64, np.float32, np.int64, np.int32, np.bool_, np.str_})


class _Product(NamedTuple):
    """An entry whose value is the product of the values of earlier entries."""

    entry_index: int
    factor_entry_indices: list[int]


class _Pair(NamedTuple):
    """An entry of a cross, whose column depends on the columns of one or two earlier entries."""

    entry_index: int
    level_entry_indices: list[int]
    level_lookup: LevelLookup


def read_row(X: Any) -> dict[Any, Any] | None:
    """Return `X` as a dict of built-in scalars if it is one row, or a list of one row."""
    row = X[0] if type(X) is list and len(X) == 1 else X
    if type(row) is not dict:
        return None
    if _BUILTIN_TYPES.issuperset(map(type, row.values())):
        return row
    row = {
        name: value.item() if type(value) in _NUMPY_TYPES else value for name, value in row.items()
    }
    return row if _BUILTIN_TYPES.issuperset(map(type, row.values())) else None


class RowEncoder:
    """Writes the entries of one row to `column_indices` and `values`, which it reuses.

    Args:
        vocabulary: The stream's terms and levels. `supports_vocabulary` must be true for it.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        # The (level_lookup, level) pairs of the last row that `vocabulary` lacks.
        self.new_levels: list[tuple[LevelLookup, Any]] = []
        self._vocabulary = vocabulary
        self._numbers: list[tuple[str, int, Numbers]] = []
        self._levels: list[tuple[str, int, LevelLookup]] = []
        self._pairs: list[_Pair] = []
        self._products: list[_Product] = []
        self._hashed_slices: list[tuple[RowHasher, slice]] = []
        self._entry_index_by_name: dict[str, int] = {}
        self._initial_indices: list[int] = []
        for term, feature_slice in vocabulary.initial_schema.get_term_slices():
            if isinstance(term, Hashed):
                self._add_hashed_term(term, feature_slice.start)
            else:
                self._add_term(term, vocabulary.get_initial_indices(term, feature_slice))
        self.column_indices = np.array(self._initial_indices, np.int32)
        self._initial_values = [1.0] * len(self._initial_indices)
        self.row_with_intercept = np.array([[*self._initial_values, 1.0]])
        self.values = self.row_with_intercept[0, :-1]
        self._encoded_row: dict[Any, Any] | None = None  # The last row, if it had no new levels.
        # These write a short list faster than an assignment to a slice.
        self._index_struct = struct.Struct(f"{len(self.values)}i")
        self._value_struct = struct.Struct(f"{len(self.values)}d")
        self._hashers = [
            (hasher, self.column_indices[entry_slice])
            for hasher, entry_slice in self._hashed_slices
        ]

    @staticmethod
    def supports_vocabulary(vocabulary: Vocabulary) -> bool:
        """Return whether all numeric terms of `vocabulary` contain numbers, rather than dates."""
        terms = vocabulary.initial_schema.terms
        return all(term.kind == "numbers" for term in terms if isinstance(term, Numbers))

    def encode_row(self, row: dict[Any, Any], should_index_new_levels: bool) -> bool:
        """Encode the result `row` of `read_row`. Return False if it needs column-wise encoding.

        If `should_index_new_levels`, the entries of `new_levels` have the column indices that
        `Vocabulary.add_row_levels` assigns. Otherwise their values are 0.
        """
        if row == self._encoded_row:  # A row is often predicted and then learned.
            return True
        self._encoded_row = None
        values = self._initial_values.copy()
        self.new_levels = []
        try:
            if not self._read_numbers(row, values):
                return False
            if self._levels and not self._read_levels(row, values, should_index_new_levels):
                return False
            for hasher, bucket_indices in self._hashers:
                if not hasher.hash_row(row, bucket_indices):
                    return False
        except KeyError:  # The row lacks a column.
            return False
        for entry_index, factor_entry_indices in self._products:
            for factor_entry_index in factor_entry_indices:
                values[entry_index] *= values[factor_entry_index]
        self._value_struct.pack_into(self.values, 0, *values)
        if not self.new_levels:
            self._encoded_row = row.copy()
        return True

    def _read_numbers(self, row: dict[Any, Any], values: list[float]) -> bool:
        """Write the numeric terms of `row` to `values`. Return False for an unsupported value."""
        for name, entry_index, term in self._numbers:
            value = row[name]
            if type(value) in _NUMBER_TYPES and abs(value) < EXACT_INTEGER_LIMIT:
                values[entry_index] = float(value)
                if term.indicator:
                    values[entry_index + 1] = 0.0
            elif term.fill is not None and _is_missing(value):
                values[entry_index] = term.fill
            else:
                return False
        return True

    def _read_levels(
        self, row: dict[Any, Any], values: list[float], should_index_new_levels: bool
    ) -> bool:
        """Write the columns of the levels and pairs of `row` to `column_indices`.

        Return False for an unsupported value. `encode_row` describes the effect on `values`.
        """
        column_indices = self._initial_indices.copy()
        new_entry_indices = []
        for name, entry_index, level_lookup in self._levels:
            value = row[name]
            if type(value) in _LEVEL_TYPES:
                column_index = level_lookup.index_by_level.get(value, -1)
            else:
                column_index = level_lookup.missing_column_index if _is_missing(value) else -1
            if column_index < 0:
                if not level_lookup.can_add_level(value):
                    return False
                column_index = self._reserve_column(level_lookup, value)
                new_entry_indices.append(entry_index)
            column_indices[entry_index] = column_index
        for entry_index, level_entry_indices, level_lookup in self._pairs:
            pair_key = 0
            for level_entry_index in level_entry_indices:
                pair_key = pair_key * PAIR_RADIX + column_indices[level_entry_index]
            column_index = level_lookup.index_by_level.get(pair_key, -1)
            if column_index < 0:
                column_index = self._reserve_column(level_lookup, pair_key)
                new_entry_indices.append(entry_index)
            column_indices[entry_index] = column_index
        for entry_index in () if should_index_new_levels else new_entry_indices:
            column_indices[entry_index] = 0
            values[entry_index] = 0.0
        self._index_struct.pack_into(self.column_indices, 0, *column_indices)
        return True

    def _reserve_column(self, level_lookup: LevelLookup, level: Any) -> int:
        """Append `level_lookup` and `level` to `new_levels`, and return their column index."""
        self.new_levels.append((level_lookup, level))
        return self._vocabulary.column_count + len(self.new_levels) - 1

    def _add_term(self, term: Any, column_indices: np.ndarray) -> None:
        """Allocate the entries of `term`, whose initial features have `column_indices`."""
        entry_index = len(self._initial_indices)
        level_lookup = self._vocabulary.level_lookups.get(term.column_names)
        self._initial_indices += [0] if level_lookup else column_indices.tolist()
        if isinstance(term, Cross):
            level_entry_indices = self._get_operand_entries(term, Categories)
            self._products.append(_Product(entry_index, self._get_operand_entries(term, Numbers)))
            if level_lookup:
                self._pairs.append(_Pair(entry_index, level_entry_indices, level_lookup))
            return
        self._entry_index_by_name[term.name] = entry_index
        if level_lookup:
            self._levels.append((term.name, entry_index, level_lookup))
        else:
            self._numbers.append((term.name, entry_index, term))

    def _add_hashed_term(self, term: Hashed, start_column_index: int) -> None:
        """Allocate the entries of `term`, whose first feature is `start_column_index`."""
        start = len(self._initial_indices)
        self._initial_indices += [0] * len(term.parts)
        entry_slice = slice(start, len(self._initial_indices))
        self._hashed_slices.append((RowHasher(term, start_column_index), entry_slice))
        for entry_index, (_, numeric_term) in enumerate(term.parts, start):
            if numeric_term:
                factor_entry_index = self._entry_index_by_name[numeric_term.name]
                self._products.append(_Product(entry_index, [factor_entry_index]))

    def _get_operand_entries(self, cross: Cross, term_class: type) -> list[int]:
        """Return the entry indices of the operands of `cross` that are of `term_class`."""
        return [
            self._entry_index_by_name[operand.name]
            for operand in (cross.left, cross.right)
            if isinstance(operand, term_class)
        ]


def _is_missing(value: Any) -> bool:
    return value is None or (type(value) is float and math.isnan(value))
