"""The hashing trick (Weinberger and others, 2009): any number of levels in bounded memory."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastgd.data.column_types import is_missing
from fastgd.data.tables import Table
from fastgd.data.terms import Categories, Cross, Entries, Numbers, Term
from fastgd.errors import check_count
from fastgd.jit.dispatch import CachedKernel
from fastgd.kernels import hashing as kernels
lazy from fastgd.data.column_hashes import hash_strings, hash_table_columns

MAX_HASH_BITS = 26  # More bits would exceed the limit on the number of coefficients.
_TERMINATOR = bytes([kernels.TERMINATOR_BYTE])
_MISSING_VALUE_BYTES = bytes([kernels.MISSING_BYTE])
_NO_HASHES = np.empty(0, np.uint64)
_compute_buckets = CachedKernel(kernels.compute_buckets)


@dataclass(frozen=True)
class Hashed(Term):
    """`2**bits` hash buckets for the levels of all categorical columns and their crosses."""

    bits: int
    # For each hashed term: the names of its categorical columns, and its numeric factor or None.
    parts: tuple[tuple[tuple[str, ...], Numbers | None], ...]
    nullable: bool = False  # Whether missing values are allowed.
    by_value: bool = False  # Passed to `hash_column`. False in models saved by release 0.2.

    @property
    def column_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for names in self._component_columns for name in names))

    @property
    def feature_count(self) -> int:
        return 2**self.bits

    def get_feature_names(self) -> list[str]:
        return list(map("hash={}".format, range(self.feature_count)))

    def get_feature_keys(self) -> Sequence[Hashable]:
        # The key ranges of different values of `bits` are disjoint.
        return range(self.feature_count, 2 * self.feature_count)

    def compute_entries(self, table: Table, should_check_values: bool = True) -> list[Entries]:
        hashes_by_name = hash_table_columns(table, self._level_names, self.nullable, self.by_value)
        entries = []
        for seed, (column_names, numeric_term) in zip(
            self._component_seeds, self.parts, strict=True
        ):
            left_hashes = hashes_by_name[column_names[0]]
            right_hashes = hashes_by_name[column_names[1]] if len(column_names) > 1 else _NO_HASHES
            bucket_indices = np.empty(len(table), np.int32)
            _compute_buckets.call(None, seed, left_hashes, right_hashes, self.bits, bucket_indices)
            factor_values = (
                numeric_term.read_values(table[numeric_term.name], should_check_values)
                if numeric_term
                else None
            )
            entries.append(Entries(bucket_indices, factor_values))
        return entries

    @functools.cached_property
    def _level_names(self) -> list[str]:
        """The distinct names of the categorical columns."""
        return list(dict.fromkeys(name for names, _ in self.parts for name in names))

    @property
    def _component_columns(self) -> list[tuple[str, ...]]:
        """The column names of each element of `parts`, with its numeric factor last."""
        return [
            (*names, numeric_term.name) if numeric_term else names
            for names, numeric_term in self.parts
        ]

    @functools.cached_property
    def _component_seeds(self) -> np.ndarray:
        """The hash seed of each element of `parts`, which is the hash of its column names."""
        return hash_strings(list(map(":".join, self._component_columns)))

    def to_json(self) -> dict[str, Any]:
        return {
            "bits": self.bits,
            "parts": [
                [list(names), numeric_term and numeric_term.to_json()]
                for names, numeric_term in self.parts
            ],
            "nullable": self.nullable,
            "by_value": self.by_value,
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any], terms_by_name: Mapping[str, Any]) -> Hashed:
        check_hash_bits(fields["bits"])
        components = tuple(
            (
                tuple(column_names),
                None if numeric_term is None else Numbers.from_json(numeric_term, terms_by_name),
            )
            for column_names, numeric_term in fields["parts"]
        )
        if not all(len(column_names) in (1, 2) for column_names, _ in components):
            raise ValueError("each element of a schema's field 'parts' must name 1 or 2 columns")
        is_nullable = bool(fields["nullable"])
        return cls(fields["bits"], components, is_nullable, bool(fields.get("by_value")))


class RowHasher:
    """Computes the column indices of `term`, from `start_column_index`, for one row at a time."""

    def __init__(self, term: Hashed, start_column_index: int) -> None:
        self._operand_names = [name for names, _ in term.parts for name in names]
        self._is_nullable = term.nullable
        operand_counts = np.array([len(names) for names, _ in term.parts])
        self._arguments = term._component_seeds, operand_counts, term.bits, start_column_index
        self._compute_buckets = CachedKernel(kernels.compute_row_buckets)

    def hash_row(self, row: dict[str, Any], out: np.ndarray) -> bool:
        """Write the column index of each component for `row` to the int32 array `out`.

        Return False if a value is not a string, an integer or a permitted missing value.
        """
        encoded_values = []
        for name in self._operand_names:
            value = row[name]
            if type(value) is str:
                encoded_values.append(value.encode())
            elif type(value) is int:
                encoded_values.append(b"%d" % value)
            elif self._is_nullable and is_missing(value):
                encoded_values.append(_MISSING_VALUE_BYTES)
            else:
                return False
        utf8_bytes = np.frombuffer(_TERMINATOR.join(encoded_values) + _TERMINATOR, np.uint8)
        self._compute_buckets.call(None, utf8_bytes, *self._arguments, out)
        return True


def check_hash_bits(hash_bits: Any) -> None:
    """Raise an error unless `hash_bits` is an integer from 1 to `MAX_HASH_BITS`."""
    check_count("hash_bits", hash_bits)
    if isinstance(hash_bits, bool) or hash_bits > MAX_HASH_BITS:
        raise ValueError(f"hash_bits must be from 1 to {MAX_HASH_BITS}, not {hash_bits!r}")


def make_hashed_terms(
    terms: Sequence[Term], hash_bits: int, should_hash_by_value: bool = True
) -> list[Term]:
    """Return the purely numeric `terms`, followed by one `Hashed` that replaces all others."""
    numeric_terms = []
    components = []
    is_nullable = False
    for term in terms:
        operands: list[Term] = [term.left, term.right] if isinstance(term, Cross) else [term]
        categorical_terms = [operand for operand in operands if isinstance(operand, Categories)]
        if categorical_terms:
            numeric_term = next(
                (operand for operand in operands if isinstance(operand, Numbers)), None
            )
            components.append((tuple(operand.name for operand in categorical_terms), numeric_term))
            is_nullable = categorical_terms[0].nullable
        else:
            numeric_terms.append(term)
    if not components:
        return numeric_terms
    return [
        *numeric_terms,
        Hashed(int(hash_bits), tuple(components), is_nullable, should_hash_by_value),
    ]
