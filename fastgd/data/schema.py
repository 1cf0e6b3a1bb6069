"""The schema of a tabular model: its terms, which map a table's columns to a design matrix."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastgd.data.assembly import assemble_matrix, should_use_sparse
from fastgd.data.block import NO_WEIGHT
from fastgd.data.coded import CodedArray
from fastgd.data.hashing import Hashed
from fastgd.data.levels import Levels
from fastgd.data.series import look_up_indices
from fastgd.data.tables import Table, convert_to_table, is_table
from fastgd.data.term_inference import infer_column_term, is_redundant_cross, merge_column_terms
from fastgd.data.terms import Categories, Cross, Numbers, SingleColumnTerm, Term
from fastgd.data.unseen_levels import UnseenLevelHandler, report_unseen_levels
from fastgd.data.validation import convert_to_matrix, has_valid_values
from fastgd.device.matrix import DeviceMatrix
lazy from fastgd.data.table_encoding import (
    BUILTIN_NUMBER_TYPES,
    TermSlices,
    build_coded_array,
    collect_entries,
    encode_single_row,
    has_codes,
)

# The tags are part of the file format.
_TERM_CLASS_BY_TAG: dict[str, type[Term]] = {
    "numbers": Numbers,
    "categories": Categories,
    "cross": Cross,
    "hashed": Hashed,
}
_MAX_DENSE_ELEMENTS = 1_000_000  # The maximum size at which dense encoding is faster than codes.
_DENSE_ROW_FEATURE_LIMIT = 100_000  # A single row with fewer features is encoded as a dense array.


@dataclass(frozen=True)
class Encoding:
    """The settings that map a table's columns to features. `fit` documents them."""

    categorical: tuple[str, ...] = ()
    crosses: tuple[tuple[str, str], ...] = ()
    missing: str | None = None
    is_row_major: bool = field(default=False, compare=False)  # The `CodedArray` memory layout.

    @classmethod
    def from_settings(cls, categorical: Any, crosses: Any, missing: Any) -> Encoding:
        """Validate and normalize the `fit` keywords `categorical`, `crosses` and `missing`."""
        if missing not in (None, "indicator"):
            raise ValueError(f"missing must be None or 'indicator', not {missing!r}")
        column_pairs = [
            tuple(convert_to_names(pair)) for pair in (() if crosses is None else crosses)
        ]
        if any(len(pair) != 2 for pair in column_pairs):
            raise ValueError(
                f"crosses must list pairs of columns, as in [('a', 'b')], not {crosses!r}"
            )
        if len(set(map(frozenset, column_pairs))) < len(column_pairs):
            raise ValueError(f"crosses lists a pair twice: {crosses!r}")
        name_pairs = tuple((left_name, right_name) for left_name, right_name in column_pairs)
        return cls(tuple(convert_to_names(categorical)), name_pairs, missing)

    def check_columns(self, table: Table) -> None:
        """Raise ValueError if `categorical` or `crosses` names a column that is not in `table`."""
        crossed_names = itertools.chain.from_iterable(self.crosses)
        for setting_name, names in ("categorical", self.categorical), ("crosses", crossed_names):
            if unknown_names := [name for name in names if name not in table]:
                raise ValueError(
                    f"{setting_name} names {unknown_names[0]!r}, "
                    f"but X's features are {table.columns}"
                )


DEFAULT_ENCODING = Encoding()


def convert_to_names(names: object) -> list[str]:
    """Convert `names` (None, a single name or an iterable of names) to a list of strings."""
    if names is None:
        return []
    if isinstance(names, Iterable) and not isinstance(names, str):
        return list(map(str, names))
    return [str(names)]


class Schema:
    """The mapping from the columns of a table to the features of a model.

    Args:
        terms: The terms, in the order of the coefficients. Legacy pickles pass a mapping from
            each column name to its levels, or to None for a numeric column.
        offset: The names of the columns that contain the offset.
    """

    def __init__(
        self, terms: Iterable[Term] | Mapping[str, Any], offset: Sequence[str] = ()
    ) -> None:
        if isinstance(terms, Mapping):
            terms = [
                Numbers(name) if levels is None else Categories(name, Levels.from_list(levels))
                for name, levels in terms.items()
            ]
        self.terms = tuple(terms)
        self.offset = tuple(offset)

    @classmethod
    def from_table(
        cls,
        X: Any,
        encoding: Encoding = DEFAULT_ENCODING,
        row_weights: np.ndarray = NO_WEIGHT,
        offset: Sequence[str] = (),
        is_stream: bool = False,
        is_hashed: bool = False,
    ) -> Schema | None:
        """Infer the schema of `X`, or return None if `X` is not a table.

        Args:
            X: The feature columns.
            encoding: The settings `categorical`, `crosses` and `missing`.
            row_weights: The weight of each row. Rows of weight 0 contribute no levels.
            offset: The names of the columns that contain the offset.
            is_stream: Whether `X` is the first chunk of a stream. The schema then includes the
                declared levels of categoricals, and with `missing`, an indicator for every column.
            is_hashed: Whether to omit all levels, because the terms are for `make_hashed_terms`.
        """
        if not is_table(X):
            if encoding != DEFAULT_ENCODING:
                raise ValueError(
                    "categorical, crosses and missing need X to be a table, "
                    "such as pandas.DataFrame(X)"
                )
            return None
        table = convert_to_table(X)
        if not len(table):
            raise ValueError("X has no rows")
        encoding.check_columns(table)

        def infer_term(name: str) -> SingleColumnTerm:
            return infer_column_term(
                table,
                name,
                row_weights,
                is_categorical=name in encoding.categorical,
                is_nullable=encoding.missing is not None,
                is_stream=is_stream,
                is_hashed=is_hashed,
            )

        # The term of any other column follows from its dtype, so it needs no thread.
        scanned_names = [
            name
            for name in table.columns
            if name not in table.numeric_dtypes or name in encoding.categorical or encoding.missing
        ]
        scanned_terms = table.map_column_jobs(infer_term, scanned_names, scanned_names)
        scanned_by_name = dict(zip(scanned_names, scanned_terms, strict=True))
        terms_by_name = {
            name: scanned_by_name.get(name) or infer_term(name) for name in table.columns
        }
        crosses = [
            Cross(terms_by_name[left_name], terms_by_name[right_name])
            if is_hashed
            else Cross.from_table(
                terms_by_name[left_name], terms_by_name[right_name], table, row_weights
            )
            for left_name, right_name in encoding.crosses
            if not is_redundant_cross((left_name, right_name), terms_by_name, is_final=is_stream)
        ]
        return cls([*terms_by_name.values(), *crosses], offset)

    @classmethod
    def from_union(cls, schemas: Sequence[Schema]) -> Schema:
        """Merge the `schemas` of several chunks into the schema of their concatenation."""
        column_names = schemas[0].single_column_terms.keys()
        for schema in schemas:
            if mismatched_names := schema.single_column_terms.keys() ^ column_names:
                raise ValueError(f"column {min(mismatched_names)!r} is missing from some chunks")
        terms_by_name = {
            name: merge_column_terms([schema.single_column_terms[name] for schema in schemas])
            for name in column_names
        }
        chunk_crosses = [
            {cross.column_names: cross for cross in schema.crosses} for schema in schemas
        ]
        crosses = [
            Cross.from_union(
                [cross_by_pair[left_name, right_name] for cross_by_pair in chunk_crosses],
                terms_by_name[left_name],
                terms_by_name[right_name],
            )
            for left_name, right_name in chunk_crosses[0]
            if not is_redundant_cross((left_name, right_name), terms_by_name)
        ]
        return cls([*terms_by_name.values(), *crosses], schemas[0].offset)

    @functools.cached_property
    def column_names(self) -> list[str]:
        """The names of the columns that the terms read."""
        return list(dict.fromkeys(name for term in self.terms for name in term.column_names))

    @functools.cached_property
    def single_column_terms(self) -> dict[str, SingleColumnTerm]:
        """The `Numbers` and `Categories` terms, by column name."""
        return {term.name: term for term in self.terms if isinstance(term, SingleColumnTerm)}

    @functools.cached_property
    def unknown_terms(self) -> list[Numbers]:
        """The terms of a stream's columns that have contained only missing values."""
        hashed_terms = (term for term in self.terms if isinstance(term, Hashed))
        hashed_names = {name for term in hashed_terms for names, _ in term.parts for name in names}
        terms = (term for term in self.terms if isinstance(term, Numbers))
        return [term for term in terms if term.kind == "unknown" and term.name not in hashed_names]

    @property
    def has_levels(self) -> bool:
        """Whether any column is one-hot encoded."""
        return any(isinstance(term, Categories) for term in self.terms)

    @property
    def crosses(self) -> list[Cross]:
        """The interaction terms."""
        return [term for term in self.terms if isinstance(term, Cross)]

    @property
    def features(self) -> list[str]:
        """The name of each coefficient, such as "distance" or "carrier=UA"."""
        return list(itertools.chain.from_iterable(term.get_feature_names() for term in self.terms))

    @functools.cached_property
    def feature_count(self) -> int:
        """The number of features."""
        return sum(term.feature_count for term in self.terms)

    @property
    def is_sparse(self) -> bool:
        """Whether there are enough features per term for `encode` to return a CSR array."""
        return should_use_sparse(self.feature_count, len(self.terms))

    @property
    def coded_shape(self) -> tuple[int, int]:
        """The column counts of `numbers` and of `codes` in the result of `encode_codes`."""
        numeric_column_count = sum(term.feature_count for term in self.terms if not has_codes(term))
        return numeric_column_count, sum(map(has_codes, self.terms))

    def should_use_codes(self, row_count: int, is_row_major: bool) -> bool:
        """Return whether a fit should use `encode_codes` instead of `encode`.

        `is_row_major` is true for stochastic optimizers. Their updates differ between sparse and
        dense rows, so in that case the result is independent of `row_count`.
        """
        is_large = row_count * self.feature_count > _MAX_DENSE_ELEMENTS and not is_row_major
        return self.has_levels and (self.is_sparse or is_large)

    def get_term_slices(self) -> TermSlices:
        """Return each term with the slice of its features."""
        return self._term_slices

    @functools.cached_property
    def _term_slices(self) -> TermSlices:
        boundaries = itertools.accumulate((term.feature_count for term in self.terms), initial=0)
        slices = itertools.starmap(slice, itertools.pairwise(boundaries))
        return list(zip(self.terms, slices, strict=True))

    def encode(
        self,
        X: Any,
        should_check_values: bool = True,
        on_unseen: UnseenLevelHandler = report_unseen_levels,
    ) -> Any:
        """Return the design matrix of a table, as an ndarray or a CSR array.

        Args:
            X: A table. Its columns are matched by name.
            should_check_values: Whether to validate numeric values. If false, NaN is preserved.
            on_unseen: Called for each categorical column that has a value which is not a level.

        Raises:
            ValueError: `X` lacks a column, or has a value that its term cannot encode.
        """
        table = self._validate_table(X)
        if (
            len(table) == 1
            and not should_check_values
            and (encoded_row := self._encode_row(table)) is not None
        ):
            return encoded_row
        if self._is_identity and table.columns == self.column_names:
            array = table.to_homogeneous_array()
            if array is not None and (not should_check_values or has_valid_values(array)):
                return convert_to_matrix(array)
        entries = collect_entries(self._term_slices, table, should_check_values, on_unseen)
        return assemble_matrix(entries, (len(table), self.feature_count), self.is_sparse)

    def encode_codes(
        self,
        X: Any,
        is_row_major: bool,
        should_check_values: bool = True,
        row_weights: np.ndarray = NO_WEIGHT,
    ) -> Any:
        """Return the design matrix of the table `X` as a `CodedArray`.

        `is_row_major` selects the memory order, and `should_check_values` enables the validation of
        numeric values. Fall back to `encode` if `X` has a sparse column, or an unseen level in a
        row of positive `row_weights`.
        """
        table = self._validate_table(X)
        coded_array = build_coded_array(
            self._term_slices, table, is_row_major, should_check_values, row_weights
        )
        return self.encode(table, should_check_values) if coded_array is None else coded_array

    def align_coefficients(self, coef: np.ndarray, source_schema: Schema) -> np.ndarray:
        """Reorder `coef` from `source_schema` to this schema, with 0 for new features."""
        index_by_key = dict(zip(source_schema._get_feature_keys(), itertools.count()))
        padded_coef = np.concatenate([coef, np.zeros_like(coef[:1])])  # Index -1 selects a 0.
        return padded_coef[look_up_indices(index_by_key, self._get_feature_keys())]

    def to_json(self) -> dict[str, Any]:
        """Return the terms and the offset's column names as JSON-serializable values."""
        tag_by_class = {term_class: tag for tag, term_class in _TERM_CLASS_BY_TAG.items()}
        terms = [[tag_by_class[type(term)], term.to_json()] for term in self.terms]
        return {"terms": terms, "offset": list(self.offset)}

    @classmethod
    def from_json(cls, document: Any) -> Schema:
        """Parse `document`, the output of `to_json` or a legacy list of columns.

        Raise ValueError if `document` is malformed.
        """
        try:
            if isinstance(document, list):
                schema = cls({column["name"]: column["levels"] for column in document})
                term_count = len(document)
            else:
                schema = cls(_parse_terms(document["terms"]), document["offset"])
                term_count = len(schema.terms)
            term_keys = {(isinstance(term, Hashed), term.column_names) for term in schema.terms}
        except (TypeError, LookupError) as error:
            raise ValueError(f"a schema must list its terms: {error!r}") from None
        has_string_names = all(
            isinstance(name, str) for name in (*schema.column_names, *schema.offset)
        )
        if len(term_keys) != term_count or not has_string_names:
            raise ValueError("a schema's column names must be unique strings")
        return schema

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self.__reduce__() == other.__reduce__()

    def __repr__(self) -> str:
        return f"Schema({len(self.column_names)} columns, {self.feature_count} features)"

    def __reduce__(self) -> tuple[Any, ...]:
        return Schema, (self.terms, self.offset)  # Omits the cached properties.

    def _validate_table(self, X: Any) -> Table:
        """Return `X` as a `Table`, or raise ValueError if it lacks a column that a term reads."""
        table = convert_to_table(X)
        if absent_names := table.find_absent_columns(self.column_names):
            raise ValueError(f"X lacks columns that the model uses: {absent_names}")
        return table

    def _get_feature_keys(self) -> list[Any]:
        return list(itertools.chain.from_iterable(term.get_feature_keys() for term in self.terms))

    @functools.cached_property
    def _is_identity(self) -> bool:
        """Whether every feature is an unmodified numeric column."""
        return all(
            isinstance(term, Numbers) and term.kind == "numbers" and term.fill is None
            for term in self.terms
        )

    def _encode_row(self, table: Table) -> np.ndarray | None:
        """Encode a one-row `table` as a dense array, or return None if it is unsupported."""
        if self.feature_count >= _DENSE_ROW_FEATURE_LIMIT or not (
            value_by_name := table.read_single_row()
        ):
            return None
        if not self._is_identity:
            return encode_single_row(self._term_slices, value_by_name, self.feature_count)
        feature_values = [value_by_name[name] for name in self.column_names]
        is_numeric = BUILTIN_NUMBER_TYPES.issuperset(map(type, feature_values))
        return np.array([feature_values], float) if is_numeric else None


def convert_to_features(
    X: Any,
    schema: Schema | None,
    should_check_finite: bool = True,
    on_unseen: UnseenLevelHandler = report_unseen_levels,
) -> Any:
    """Return `X` as a design matrix, and validate its values if `should_check_finite`.

    Columns are matched by name if `X` is a table and `schema` is not None, or else by index.
    `on_unseen` is called for each categorical column that has an unseen level.
    """
    if isinstance(X, CodedArray | DeviceMatrix):
        return X
    if not is_table(X):
        return convert_to_matrix(X, should_check_finite=should_check_finite)
    table = convert_to_table(X)
    if schema is None and not table.library:
        raise ValueError("X is a dict, but the model was fitted on an array without column names")
    return (schema or Schema(map(Numbers, table.columns))).encode(
        table, should_check_finite, on_unseen
    )


def _parse_terms(tagged_fields: Iterable[tuple[str, dict[str, Any]]]) -> list[Term]:
    """Parse the (tag, fields) pairs that `Schema.to_json` stores under "terms"."""
    terms = []
    terms_by_name: dict[str, Term] = {}
    for tag, fields in tagged_fields:
        term = _TERM_CLASS_BY_TAG[tag].from_json(fields, terms_by_name)
        terms.append(term)
        terms_by_name.setdefault(term.column_names[0], term)
    return terms
