"""The levels of a categorical column: their extraction, their union, and the lookup of values."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastgd.data.level_aliases import AliasIndex, may_have_aliases
from fastgd.data.level_values import convert_to_levels
from fastgd.data.series import (
    Column,
    check_level_count,
    convert_durations_to_integers,
    find_value_kinds,
    look_up_indices,
)
from fastgd.runtime.row_shards import map_row_shards, split_rows
from fastgd.runtime.thread_pool import map_reduce_ordered


@dataclass(frozen=True, eq=False)
class Levels:
    """The unique values of a column. A value of any dtype matches the level that it equals."""

    values: np.ndarray  # The levels, as returned by `convert_to_levels`.
    missing: bool = False  # Whether an additional last level represents missing values.
    order: np.ndarray | None = None  # All declared levels of an ordered categorical.

    @classmethod
    def from_column(
        cls, column: Column, row_weights: np.ndarray, should_include_declared: bool = False
    ) -> Levels:
        """Return the levels that occur in the rows of `column` where `row_weights` is positive.

        An empty `row_weights` selects all rows. If `should_include_declared` is true, the unused
        levels of a categorical dtype are added.
        """
        display_name = column.display_name
        codes, unique_values = column.categories
        is_observed = _find_observed_codes(codes, len(unique_values), row_weights)
        declared_levels = (
            column.declared_levels if should_include_declared or column.is_ordered else None
        )
        declared_levels = None if declared_levels is None else convert_to_levels(declared_levels)
        declared_order = declared_levels if column.is_ordered else None
        observed_values = _sort_levels(
            unique_values[is_observed[:-1]], declared_order, display_name
        )
        observed_levels = cls(observed_values, bool(is_observed[-1]), declared_order)
        if not should_include_declared or declared_levels is None:
            return observed_levels
        return cls.from_union(
            [observed_levels, cls(_sort_levels(declared_levels, declared_order, display_name))],
            display_name,
        )

    @classmethod
    def from_union(cls, level_sets: Sequence[Levels], display_name: str) -> Levels:
        """Return the sorted union of `level_sets`, which belong to the column `display_name`."""
        largest_set = max(level_sets, key=len)
        other_values = [levels.values for levels in level_sets if levels is not largest_set]
        new_value_arrays = [
            values[largest_set.find_indices(values, is_strict=True) < 0] for values in other_values
        ]
        new_value_arrays = [new_values for new_values in new_value_arrays if len(new_values)]
        declared_order = next(
            (levels.order for levels in level_sets if levels.order is not None), None
        )
        values = largest_set.values
        if new_value_arrays:
            value_kinds = [
                find_value_kinds(array) for array in (values, *new_value_arrays) if len(array)
            ]
            if not set.intersection(*value_kinds):
                raise ValueError(f"{display_name} holds numbers in some chunks, and text in others")
            values = np.concatenate([values, _merge_unique_values(new_value_arrays)])
            values = _sort_levels(values, declared_order, display_name)
            check_level_count(display_name, len(values))
        elif largest_set is not level_sets[0]:
            # The levels that a stream adds are in insertion order.
            values = _sort_levels(values, declared_order, display_name)
        return cls(values, any(levels.missing for levels in level_sets), declared_order)

    def __len__(self) -> int:
        return len(self.values) + self.missing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Levels) and self.tolist() == other.tolist()

    def __reduce__(self) -> tuple[Any, ...]:
        return Levels, (self.values, self.missing, self.order)  # Omits the cached properties.

    def tolist(self) -> list[Any]:
        """Return the levels as a list, in which None is the level of missing values."""
        return self.values.tolist() + [None] * self.missing

    @classmethod
    def from_list(cls, levels: object) -> Levels:
        """Parse the output of `tolist`. Raise ValueError if `levels` has any other form."""
        if not isinstance(levels, list | tuple):
            raise ValueError(f"a schema's levels must be a list, not {type(levels).__name__}")
        has_missing = bool(levels) and levels[-1] is None
        values = levels[: len(levels) - has_missing]
        has_only_scalars = all(
            issubclass(value_type, str | int | float) for value_type in set(map(type, values))
        )
        if not (has_only_scalars and levels and len(set(values)) == len(values)):
            raise ValueError(
                "a schema's levels must be a non-empty list of unique numbers or strings"
            )
        return cls(convert_to_levels(np.fromiter(values, object, len(values))), has_missing)

    def adapt_column(self, column: Column) -> Column:
        """Return `column`, with nanosecond durations as integers if the levels are integers.

        Release 0.2 saved the levels of such a column as integers.
        """
        has_integer_levels = self.values.dtype == np.int64 and len(self.values)
        return convert_durations_to_integers(column) if has_integer_levels else column

    def encode(self, column: Column) -> np.ndarray:
        """Return the level index of each row of `column`, or -1 if its value is not a level."""
        codes, unique_values = self.adapt_column(column).categories
        missing_level_index = len(self.values) if self.missing else -1
        level_indices = np.append(self.find_indices(unique_values), np.int32(missing_level_index))
        return map_row_shards(
            lambda row_slice: level_indices.take(codes[row_slice]), split_rows(len(codes))
        )

    def find_indices(self, values: np.ndarray, is_strict: bool = False) -> np.ndarray:
        """Return the level index of each element of `values`, or -1 if it matches no level.

        If `is_strict` is true, floats use the strict matching rule of `AliasIndex`.
        """
        if values.dtype == self.values.dtype == np.int64 and len(self.values):
            insertion_indices = np.searchsorted(self.values, values, sorter=self._sort_order)
            level_indices = self._sort_order.take(insertion_indices, mode="clip")
            return np.where(self.values[level_indices] == values, level_indices, -1).astype(
                np.int32
            )
        level_indices = look_up_indices(self.index_by_value, values.tolist())
        if level_indices.min(initial=0) < 0:
            (self._strict_aliases if is_strict else self._aliases).fill_unknown_indices(
                values, level_indices
            )
        return level_indices

    @functools.cached_property
    def index_by_value(self) -> dict[Any, int]:
        """A mapping from each element of `values` to its index."""
        return dict(zip(self.values.tolist(), itertools.count()))

    @functools.cached_property
    def _sort_order(self) -> np.ndarray:
        return self.values.argsort(kind="stable")

    @functools.cached_property
    def _aliases(self) -> AliasIndex:
        return self._build_alias_index(is_strict=False)

    @functools.cached_property
    def _strict_aliases(self) -> AliasIndex:
        return self._build_alias_index(is_strict=True)

    def _build_alias_index(self, is_strict: bool) -> AliasIndex:
        alias_index = AliasIndex(is_strict)
        alias_index.add_levels(self.values, range(len(self.values)))
        return alias_index


def _find_observed_codes(codes: np.ndarray, code_count: int, row_weights: np.ndarray) -> np.ndarray:
    """Return a mask of the `codes` in rows of positive `row_weights` (empty: in all rows).

    Its length is `code_count + 1`, and its last element is for the code -1.
    """

    def mark_codes(row_slice: slice) -> np.ndarray:
        shard_codes = codes[row_slice]
        if len(row_weights):
            shard_codes = shard_codes[row_weights[row_slice] > 0]
        is_observed = np.zeros(code_count + 1, bool)
        is_observed[shard_codes.astype(np.intp, copy=False)] = True
        return is_observed

    # The sum of boolean arrays is their union.
    return map_reduce_ordered(mark_codes, split_rows(len(codes), 1, code_count), None)


def _merge_unique_values(value_arrays: list[np.ndarray]) -> np.ndarray:
    """Return the unique values of `value_arrays`, omitting aliases of earlier arrays' values."""
    if len(value_arrays) > 1 and any(map(may_have_aliases, value_arrays)):
        alias_index = AliasIndex(is_strict=True)
        filtered_arrays = []
        for array in value_arrays:
            level_indices = np.full(len(array), -1)
            alias_index.fill_unknown_indices(array, level_indices)
            new_values = array[level_indices < 0]
            filtered_arrays.append(new_values)
            alias_index.add_levels(new_values, range(len(new_values)))
        value_arrays = filtered_arrays
    values = np.concatenate(value_arrays)
    if values.dtype != object:
        return np.unique(values)
    return np.fromiter(dict.fromkeys(values.tolist()), object)


def _sort_levels(
    values: np.ndarray, declared_order: np.ndarray | None, display_name: str
) -> np.ndarray:
    """Sort the unique `values` by their indices in `declared_order`.

    If `declared_order` is None or lacks a value, sort ascending, with numbers before strings.
    """
    if (
        declared_order is not None
        and (declared_indices := Levels(declared_order).find_indices(values)).min(initial=0) >= 0
    ):
        return values[declared_indices.argsort()]
    if values.dtype != object:
        return np.sort(values)
    if len(find_value_kinds(values)) < 2:
        return np.fromiter(sorted(values.tolist()), object, len(values))
    string_levels = {value for value in values if isinstance(value, str)}
    numeric_levels = set(values) - string_levels
    if ambiguous_levels := string_levels.intersection(map(str, numeric_levels)):
        raise ValueError(
            f"{display_name} contains {min(ambiguous_levels)} both as a number and as text"
        )
    return np.fromiter([*sorted(numeric_levels), *sorted(string_levels)], object, len(values))
