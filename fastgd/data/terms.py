"""The terms of a tabular model. A term encodes one column, or a pair of columns, as features."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from fastgd.data.column_types import EXACT_INTEGER_LIMIT
from fastgd.data.levels import Levels
from fastgd.data.series import Column, ColumnKind, convert_to_column, make_missing_value_error
from fastgd.data.tables import Table
from fastgd.data.validation import MAX_MAGNITUDE, is_within_max_magnitude

MISSING_LABEL = "(missing)"  # Represents missing values in feature names.
_MISSING_VALUE_HINT = 'fill it, drop the row, or fit with missing="indicator"'


class Entries(NamedTuple):
    """At most one entry of the design matrix for each row."""

    # Each row's feature index within the term, or -1 for no entry. If None, the term's k-th
    # `Entries` is its k-th feature.
    codes: np.ndarray | None
    values: np.ndarray | None  # None if all values are 1.
    row_indices: np.ndarray | None = None  # For a sparse column, the row of each of `values`.


class Term:
    """A contiguous range of features, computed from one or more columns of a table."""

    @property
    def column_names(self) -> tuple[str, ...]:
        """The names of the columns that the term reads."""
        raise NotImplementedError

    @property
    def feature_count(self) -> int:
        """The number of features."""
        raise NotImplementedError

    def get_feature_names(self) -> list[str]:
        """Return the name of each feature, such as "distance" or "carrier=UA"."""
        raise NotImplementedError

    def get_feature_keys(self) -> Sequence[Hashable]:
        """Return a key for each feature, which is equal for the same feature in any schema."""
        return self.get_feature_names()

    def compute_entries(self, table: Table, should_check_values: bool = True) -> list[Entries]:
        """Return the design matrix entries for the rows of `table`.

        If `should_check_values` is false, a missing number that has no fill value remains NaN.
        """
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        """Return the term's fields as JSON-serializable values."""
        raise NotImplementedError

    @classmethod
    def from_json(cls, fields: dict[str, Any], terms_by_name: Mapping[str, Any]) -> Term:
        """Construct a term from `fields`, the output of `to_json`.

        `terms_by_name` maps column names to the single-column terms that precede this term.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Numbers(Term):
    """A numeric column as one feature, optionally followed by a missing-value indicator."""

    name: str
    # "unknown" if a stream has contained only missing values in this column.
    kind: ColumnKind | Literal["unknown"] = "numbers"
    fill: float | None = None  # Replaces missing values. None if they are not allowed.
    indicator: bool = False  # Whether the term has the indicator feature.
    weight: float = field(default=0.0, compare=False)  # The total row weight of the mean `fill`.

    @classmethod
    def from_nullable_column(cls, name: str, column: Column, row_weights: np.ndarray) -> Numbers:
        """Return a term that imputes missing values with the weighted mean of `column`."""
        values = column.to_numbers()
        is_missing = np.isnan(values)
        row_weights = row_weights if len(row_weights) else np.ones(len(values))
        values = _validate_numbers(np.where(is_missing, 0, values), column)
        total_weight = float(row_weights.sum(where=~is_missing))
        mean = float((row_weights * values).sum()) / total_weight if total_weight else 0.0
        return cls(name, column.kind, mean, bool(row_weights[is_missing].any()), total_weight)

    @classmethod
    def from_union(cls, terms: Sequence[Numbers]) -> Numbers:
        """Merge one column's `terms` from several chunks, averaging their fill values by weight."""
        total_weight = sum(term.weight for term in terms)
        if not total_weight:
            return terms[0]
        mean = sum(term.weight / total_weight * (term.fill or 0) for term in terms)
        has_indicator = any(term.indicator for term in terms)
        return replace(terms[0], fill=mean, indicator=has_indicator, weight=total_weight)

    @property
    def column_names(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def feature_count(self) -> int:
        return 1 + self.indicator

    def get_feature_names(self) -> list[str]:
        return [self.name, f"{self.name}={MISSING_LABEL}"][: self.feature_count]

    def compute_entries(self, table: Table, should_check_values: bool = True) -> list[Entries]:
        column = table[self.name]
        if sparse_entries := column.sparse_entries:
            row_indices, values = sparse_entries
            if is_within_max_magnitude(values) and not self.indicator:
                return [Entries(None, values, row_indices)]
        value_entries = Entries(None, self.read_values(column, should_check_values))
        if self.indicator:
            return [value_entries, Entries(None, column.find_missing())]
        return [value_entries]

    def read_values(self, column: Column, should_check_values: bool) -> np.ndarray:
        """Return `column` as numbers, with missing values replaced by `self.fill` if it is set.

        If `should_check_values`, a NaN or a magnitude above `MAX_MAGNITUDE` raises ValueError.
        """
        if self.kind == "unknown":
            return np.zeros(len(column.native))
        values = column.to_numbers()
        column_kind = "numbers" if column.kind == "categories" else column.kind
        if column_kind != self.kind and not np.isnan(values).all():
            raise ValueError(
                f"{column.display_name} holds {column_kind}, but the model was given {self.kind}"
            )
        if self.fill is not None and values.dtype.kind == "f":
            values = np.where(np.isnan(values), self.fill, values)
        return _validate_numbers(values, column) if should_check_values else values

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "fill": self.fill,
            "indicator": self.indicator,
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any], terms_by_name: Mapping[str, Any]) -> Numbers:
        term = cls(**fields)
        has_valid_kind = term.kind in ("numbers", "dates", "durations", "unknown")
        if term.fill is None:
            has_valid_fill = not term.indicator
        else:
            has_valid_fill = isinstance(term.fill, float) and math.isfinite(term.fill)
        if not (has_valid_kind and has_valid_fill and isinstance(term.indicator, bool)):
            raise ValueError(f"a schema's numbers term has invalid fields: {fields}")
        return term


def _validate_numbers(values: np.ndarray, column: Column) -> np.ndarray:
    """Return `values`, or raise ValueError if an element is NaN or exceeds `MAX_MAGNITUDE`.

    `column` is the source of `values`, and is named in the error message.
    """
    if is_within_max_magnitude(values):
        return values
    row_index = (np.abs(values) <= np.float64(MAX_MAGNITUDE)).argmin()
    if np.isnan(values[row_index]):
        raise make_missing_value_error(column.display_name, row_index, _MISSING_VALUE_HINT)
    raise ValueError(
        f"{column.display_name} holds {values[row_index]:g} at row {row_index}; "
        f"the limit is {MAX_MAGNITUDE:g}"
    )


@dataclass(frozen=True)
class Categories(Term):
    """A one-hot encoded categorical column, with one feature for each level."""

    name: str
    levels: Levels
    nullable: bool = False  # Whether missing values are allowed.

    @classmethod
    def from_column(
        cls,
        name: str,
        column: Column,
        row_weights: np.ndarray,
        is_nullable: bool,
        should_include_declared: bool,
    ) -> Categories:
        """Return the term `name`, with the levels of `column` in rows of positive `row_weights`.

        If `is_nullable` is false, a missing value raises ValueError. If `should_include_declared`
        is true, the unused levels of a categorical dtype are included.
        """
        if not is_nullable:
            reject_missing_values(column)
        return cls(
            name, Levels.from_column(column, row_weights, should_include_declared), is_nullable
        )

    @classmethod
    def from_union(cls, terms: Sequence[Categories]) -> Categories:
        """Merge one column's `terms` from several chunks into a term with all their levels."""
        levels = Levels.from_union([term.levels for term in terms], f"column {terms[0].name!r}")
        return replace(terms[0], levels=levels)

    @property
    def column_names(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def feature_count(self) -> int:
        return len(self.levels)

    def get_feature_names(self) -> list[str]:
        labels = self.levels.values.tolist() + [MISSING_LABEL] * self.levels.missing
        return list(map(f"{self.name}=".__add__, map(str, labels)))

    def get_feature_keys(self) -> Sequence[Hashable]:
        return list(zip(itertools.repeat(self.name), self.levels.tolist()))

    def compute_entries(self, table: Table, should_check_values: bool = True) -> list[Entries]:
        column = table[self.name]
        if not self.nullable:
            reject_missing_values(column)
        codes = self.levels.encode(column)
        if column.categories[1].dtype == object and self.levels.values.dtype == np.int64:
            _reject_inexact_floats(column)
        return [Entries(codes, None)]

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "levels": self.levels.tolist(), "nullable": self.nullable}

    @classmethod
    def from_json(cls, fields: dict[str, Any], terms_by_name: Mapping[str, Any]) -> Categories:
        return cls(fields["name"], Levels.from_list(fields["levels"]), bool(fields["nullable"]))


def reject_missing_values(column: Column) -> None:
    """Raise ValueError if the categorical `column` has a missing value."""
    codes = column.categories[0]
    if codes.min(initial=0) < 0:
        raise make_missing_value_error(column.display_name, codes.argmin(), _MISSING_VALUE_HINT)


def _reject_inexact_floats(column: Column) -> None:
    """Raise ValueError if `column` has floats that may be rounded integer levels."""
    values = column.categories[1]
    has_floats = len(values) and isinstance(values[0], float)
    if has_floats and np.abs(values).max() >= EXACT_INTEGER_LIMIT:
        raise ValueError(
            f"{column.display_name} contains floats too large to represent "
            "the model's integer levels exactly: use an integer dtype"
        )


SingleColumnTerm = Numbers | Categories


@dataclass(frozen=True)
class Cross(Term):
    """The interaction of two columns.

    Two categorical columns have a feature for each pair of levels, a categorical and a numeric
    column have a slope for each level, and two numeric columns have one feature, their product.
    """

    left: SingleColumnTerm
    right: SingleColumnTerm
    # The observed pairs of levels if both columns are categorical, each encoded as
    # `left_code * right.feature_count + right_code`.
    pairs: Levels | None = None

    @classmethod
    def from_table(
        cls, left: SingleColumnTerm, right: SingleColumnTerm, table: Table, row_weights: np.ndarray
    ) -> Cross:
        """Return the cross of `left` and `right`.

        If both are categorical, `pairs` contains the pairs of levels that occur in the rows of
        `table` with positive `row_weights`.
        """
        cross = cls(left, right)
        if len(cross.categorical_terms) < 2:
            return cross
        pair_keys = Levels.from_column(cross._compute_pair_keys(table), row_weights).values
        return cls(left, right, Levels(pair_keys[pair_keys >= 0]))

    @classmethod
    def from_union(
        cls, crosses: Sequence[Cross], left: SingleColumnTerm, right: SingleColumnTerm
    ) -> Cross:
        """Merge `crosses` from several chunks. `left` and `right` are their merged operands."""
        if not (isinstance(left, Categories) and isinstance(right, Categories)):
            return cls(left, right)
        pair_keys = []
        for cross in crosses:
            left_codes, right_codes = cross.get_operand_codes()
            chunk_left_term, chunk_right_term = cross.categorical_terms
            left_codes = _map_level_indices(chunk_left_term, left)[left_codes]
            right_codes = _map_level_indices(chunk_right_term, right)[right_codes]
            pair_keys.append(left_codes * right.feature_count + right_codes)
        return cls(left, right, Levels(np.unique(np.concatenate(pair_keys))))

    @property
    def categorical_terms(self) -> list[Categories]:
        """The operands, among `left` and `right`, that are categorical."""
        return [term for term in (self.left, self.right) if isinstance(term, Categories)]

    @property
    def column_names(self) -> tuple[str, ...]:
        return self.left.name, self.right.name

    @property
    def feature_count(self) -> int:
        if self.pairs is not None:
            return len(self.pairs)
        return self.categorical_terms[0].feature_count if self.categorical_terms else 1

    def get_operand_codes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each feature, the indices of its operand features in `left` and `right`."""
        if self.pairs is not None:
            return np.divmod(self.pairs.values, self.right.feature_count)
        level_codes = np.arange(self.feature_count)
        numeric_codes = np.zeros(self.feature_count, np.intp)
        if isinstance(self.left, Categories):
            return level_codes, numeric_codes
        return numeric_codes, level_codes

    def get_feature_names(self) -> list[str]:
        name_pairs = self._get_label_pairs(
            self.left.get_feature_names(), self.right.get_feature_names()
        )
        return list(map(":".join, name_pairs))

    def get_feature_keys(self) -> Sequence[Hashable]:
        return self._get_label_pairs(self.left.get_feature_keys(), self.right.get_feature_keys())

    def _get_label_pairs[T](
        self, left_labels: Sequence[T], right_labels: Sequence[T]
    ) -> list[tuple[T, T]]:
        """Return each feature's pair of operand labels, from `left_labels` and `right_labels`."""
        left_codes, right_codes = self.get_operand_codes()
        selected_left_labels = map(left_labels.__getitem__, left_codes.tolist())
        selected_right_labels = map(right_labels.__getitem__, right_codes.tolist())
        return list(zip(selected_left_labels, selected_right_labels, strict=True))

    def compute_entries(self, table: Table, should_check_values: bool = True) -> list[Entries]:
        if self.pairs is not None:
            return [Entries(self.pairs.encode(self._compute_pair_keys(table)), None)]
        codes = None
        values = np.ones(1)
        for term in self.left, self.right:
            if isinstance(term, Categories):
                codes = term.levels.encode(table[term.name])
            else:
                values = values * term.read_values(table[term.name], should_check_values)
        return [Entries(codes, values)]

    def _compute_pair_keys(self, table: Table) -> Column:
        """Return the pair key of each row of `table`, or -1 if either of its levels is unseen.

        The key is `left_code * right.feature_count + right_code`.
        """
        left_codes, right_codes = (
            term.levels.encode(table[term.name]) for term in self.categorical_terms
        )
        is_unseen = (left_codes < 0) | (right_codes < 0)
        pair_keys = np.where(
            is_unseen, -1, left_codes * np.int64(self.right.feature_count) + right_codes
        )
        return convert_to_column(
            pair_keys, f"the cross of {self.left.name!r} and {self.right.name!r}"
        )

    def to_json(self) -> dict[str, Any]:
        return {"columns": list(self.column_names), "pairs": self.pairs and self.pairs.tolist()}

    @classmethod
    def from_json(cls, fields: dict[str, Any], terms_by_name: Mapping[str, Any]) -> Cross:
        left, right = (terms_by_name[name] for name in fields["columns"])
        if len(cls(left, right).categorical_terms) < 2:
            return cls(left, right)
        pairs = Levels.from_list(fields["pairs"])
        pair_keys = pairs.values
        possible_pair_count = left.feature_count * right.feature_count
        if (
            pair_keys.dtype != np.int64
            or pairs.missing
            or pair_keys.min() < 0
            or pair_keys.max() >= possible_pair_count
        ):
            raise ValueError(f"a schema's pairs must be integers in range({possible_pair_count})")
        return cls(left, right, pairs)


def _map_level_indices(old_term: Categories, new_term: Categories) -> np.ndarray:
    """Return the index in `new_term` of each level of `old_term`.

    The last element is the index of the missing-value level in `new_term`.
    """
    new_levels = new_term.levels
    return np.append(new_levels.find_indices(old_term.levels.values), len(new_levels.values))
