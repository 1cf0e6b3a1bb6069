"""Read one pandas, Polars, Arrow or NumPy column as numbers or as categorical codes.

The subclasses call their library's native methods, which is several times faster than converting
the column to NumPy first.
"""

import datetime
import decimal
import functools
import itertools
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from fastgd.data.column_types import (
    EXACT_INTEGER_LIMIT,
    convert_to_numpy,
    decode_dictionary,
    get_library_name,
    is_arrow_extension,
    is_arrow_number,
    is_missing,
    is_sparse_type,
    make_type_error,
    normalize_column,
    replace_missing,
)
from fastgd.data.dictionary_encoding import MIN_SHARDED_ROW_COUNT, encode_dictionaries
from fastgd.data.level_values import convert_to_levels, convert_to_naive_utc, normalize_scalar

MAX_LEVELS = 10_000_000  # The maximum number of levels in one column.

# (codes, unique_values): row i has the value `unique_values[codes[i]]`, or is missing if that code
# is -1.
type Factorization = tuple[np.ndarray, np.ndarray]
ColumnKind = Literal["numbers", "dates", "durations", "categories"]
# Up to this row count, factorizing text with a dict costs less than the overhead of a Polars query.
_MAX_DICT_FACTORIZATION_ROWS = 2000
_KIND_BY_DTYPE_KIND: dict[str, ColumnKind] = {
    "M": "dates",
    "m": "durations",
    **dict.fromkeys("biuf", "numbers"),
}


def convert_to_column(values: Any, display_name: str) -> Column:
    """Wrap `values` (a series, an array or a list) in a `Column` named `display_name`."""
    native_column = normalize_column(values, display_name)
    if isinstance(native_column, np.ndarray) and native_column.ndim != 1:
        raise ValueError(f"{display_name} must be 1-D, not of shape {native_column.shape}")
    return _COLUMN_CLASS_BY_LIBRARY[get_library_name(native_column.__class__)](
        native_column, display_name
    )


def convert_durations_to_integers(column: Column) -> Column:
    """Return `column` as int64 nanoseconds if its dtype is timedelta64[ns], or else unchanged.

    This reproduces the encoding of release 0.2.
    """
    values = column.native
    if not (isinstance(values, np.ndarray) and values.dtype == "m8[ns]"):
        return column
    nanoseconds = np.ma.masked_array(values.view(np.int64), np.isnat(values))
    return convert_to_column(nanoseconds, column.display_name)


class Column:
    """A column stored in a NumPy array. A subclass for each library reads that library's series."""

    def __init__(self, native: Any, display_name: str) -> None:
        self.native = native
        self.display_name = display_name

    @functools.cached_property
    def kind(self) -> ColumnKind:
        """The `ColumnKind`, inferred from the dtype or from the first non-missing object."""
        values = self._to_array()
        if values.dtype.kind in _KIND_BY_DTYPE_KIND:
            return _KIND_BY_DTYPE_KIND[values.dtype.kind]
        first_value = next(itertools.filterfalse(is_missing, values), 0)
        if isinstance(first_value, datetime.date | np.datetime64):
            return "dates"
        if isinstance(first_value, datetime.timedelta | np.timedelta64):
            return "durations"
        if isinstance(first_value, numbers.Real | decimal.Decimal | np.bool_):
            return "numbers"
        type_name = type(first_value).__name__
        if isinstance(first_value, str) or type_name in ("Interval", "Period", "UUID"):
            return "categories"
        raise make_type_error(self.display_name, f"values such as {first_value!r}")

    @property
    def declared_levels(self) -> np.ndarray | None:
        """The levels that a categorical dtype declares, including unused ones, or None."""
        return None

    @property
    def is_ordered(self) -> bool:
        """Whether the dtype is an ordered categorical."""
        return False

    @property
    def has_timestamps(self) -> bool:
        """Whether the values, or the levels of a categorical dtype, are dates or timestamps."""
        declared_levels = self.declared_levels
        if declared_levels is None or not len(declared_levels):
            return self.kind == "dates"
        return isinstance(declared_levels[0], datetime.date)

    @property
    def sparse_entries(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The row indices and values of a sparse column whose fill value is 0, or None."""
        return None

    def find_missing(self) -> np.ndarray:
        """Return a boolean mask of the rows whose value is missing."""
        return self.categories[0] < 0 if self.kind == "categories" else np.isnan(self.to_numbers())

    def to_numbers(self) -> np.ndarray:
        """Return the values, with NaN where missing. The unit of dates and durations is one day."""
        values = self._to_array()
        if values.dtype.kind not in _KIND_BY_DTYPE_KIND:
            values = self._convert_objects(values)
        if values.dtype.kind == "M":
            values = values - np.datetime64(0, "D")
        if values.dtype.kind != "m":
            return values
        if np.datetime_data(values.dtype)[0] in ("Y", "M"):
            raise make_type_error(
                self.display_name, "durations in years or months, which cannot be converted to days"
            )
        return values / np.timedelta64(1, "D")

    @functools.cached_property
    def categories(self) -> Factorization:
        """The code of each row (-1 if missing), and the levels, which may include unused ones."""
        return self.read_categories(should_convert_to_utc=True)

    def read_categories(self, should_convert_to_utc: bool) -> Factorization:
        """Return the uncached `(codes, levels)` of the column.

        If `should_convert_to_utc` is true, timezone-aware timestamps are converted to UTC.
        """
        try:
            codes, unique_values = self._factorize_integers() or self._factorize_values()
        except TypeError as error:
            raise self._make_mixed_types_error(error) from None
        check_level_count(self.display_name, len(unique_values))
        if (
            unique_values.dtype.kind == "f"
            and self.kind == "numbers"
            and _is_integer_valued(unique_values)
        ):
            # pandas stores integers with missing values as floats.
            unique_values = unique_values.astype(np.int64)
        elif unique_values.dtype == object and self.kind != "categories":
            unique_values = np.fromiter(
                map(normalize_scalar, unique_values), object, len(unique_values)
            )
        levels = convert_to_levels(unique_values, should_convert_to_utc)
        if len(find_value_kinds(unique_values)) > 1 and self.declared_levels is None:
            raise self._make_mixed_types_error("it has both numbers and text")
        if unique_values.dtype == object and self.kind != "categories":
            # Distinct decimals, or timestamps that differ by nanoseconds, may have become equal.
            level_indices, levels = _factorize_objects(levels.tolist())
            codes = np.append(level_indices, -1)[codes]
            levels = convert_to_levels(levels)
        return codes.astype(np.min_scalar_type(-len(unique_values) - 1), copy=False), levels

    def _to_array(self) -> np.ndarray:
        return np.asarray(self.native)

    def _factorize_values(self) -> Factorization:
        """Return the code of each row, and the unique values, not yet converted to levels."""
        array = self._to_array()
        if array.dtype.kind in "mM":  # `tolist` returns integers if the unit is nanoseconds.
            array = array.astype(f"{array.dtype.kind}8[us]")
        try:
            return _factorize_objects(array.tolist())
        except TypeError:  # NumPy's masked constant is unhashable.
            return _factorize_objects(replace_missing(array).tolist())

    def _factorize_integers(self) -> Factorization | None:
        """Factorize integers in a small range by subtracting their minimum, or else return None."""
        if self.kind != "numbers" or (values := self._to_array()).dtype.kind not in "iu":
            return None
        min_value = int(values.min()) if len(values) else 0
        max_value = int(values.max()) if len(values) else 0
        value_range = max_value - min_value
        if value_range >= min(len(values), MAX_LEVELS, np.iinfo(values.dtype).max):
            return None
        return values - min_value, np.arange(value_range + 1, dtype=values.dtype) + min_value

    def _convert_objects(self, values: np.ndarray) -> np.ndarray:
        """Convert the object array `values` to float64, datetime64 or timedelta64.

        Decimals, Python numbers and dates, and nullable booleans are all stored as objects.
        """
        first_value = next(itertools.filterfalse(is_missing, values), None)
        if isinstance(first_value, str):
            raise ValueError(f"{self.display_name} holds text, but must be numeric")
        try:
            if self.kind not in ("dates", "durations"):
                return self._replace_missing(values).astype(np.float64)
            codes, unique_values = self._factorize_values()
            dtype = "M8[us]" if self.kind == "dates" else "m8[us]"
            return np.array([*map(convert_to_naive_utc, unique_values), None], dtype)[codes]
        except (ValueError, TypeError) as error:
            raise self._make_mixed_types_error(error) from None

    def _replace_missing(self, values: np.ndarray) -> np.ndarray:
        """Return a copy of the object array `values` with None for every missing element."""
        return replace_missing(values)

    def _make_mixed_types_error(self, cause: Exception | str) -> ValueError:
        return ValueError(
            f"{self.display_name} must hold only numbers, only dates or only text: {cause}"
        )


class _PandasColumn(Column):
    """A column stored in a pandas Series."""

    @functools.cached_property
    def kind(self) -> ColumnKind:
        dtype = self.native.dtype
        # A NumPy dtype computes its name in Python, which is slow.
        is_number = dtype.kind in "biuf"
        if not is_number and dtype.name.startswith(("category", "str", "interval", "period")):
            return "categories"
        return _KIND_BY_DTYPE_KIND.get(dtype.kind) or super().kind

    @property
    def declared_levels(self) -> np.ndarray | None:
        categories = getattr(self.native.dtype, "categories", None)
        return None if categories is None else _convert_pandas_index(categories)

    @property
    def is_ordered(self) -> bool:
        return bool(getattr(self.native.dtype, "ordered", False))

    @property
    def sparse_entries(self) -> tuple[np.ndarray, np.ndarray] | None:
        if not is_sparse_type(self.native.dtype):
            return None
        return self.native.array.sp_index.to_int_index().indices, self.native.array.sp_values

    def _to_array(self) -> np.ndarray:
        if getattr(self.native.dtype, "tz", None):
            return self.native.dt.tz_convert(None).to_numpy()  # Converts to UTC.
        return self.native.to_numpy()

    def _replace_missing(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.native.isna(), np.array(None), values)

    def _factorize_values(self) -> Factorization:
        declared_levels = self.declared_levels
        if declared_levels is not None and len(declared_levels) <= len(self.native):
            return self.native.array.codes, declared_levels
        dtype = self.native.dtype
        is_arrow_text = dtype.name in ("str", "string") and dtype.storage == "pyarrow"
        if is_arrow_text and len(self.native) >= MIN_SHARDED_ROW_COUNT:
            arrow_column = _ArrowColumn(self.native.array.__arrow_array__(), self.display_name)
            return arrow_column._factorize_values()
        codes, unique_values = self.native.factorize()
        return codes, _convert_pandas_index(unique_values)


class _PolarsColumn(Column):
    """A column stored in a Polars Series."""

    @functools.cached_property
    def kind(self) -> ColumnKind:
        return "categories" if self._is_text else super().kind

    @property
    def _is_text(self) -> bool:
        return type(self.native.dtype).__name__ in ("String", "Categorical", "Enum")

    @property
    def declared_levels(self) -> np.ndarray | None:
        return self.native.dtype.categories.to_numpy() if self.is_ordered else None

    @property
    def is_ordered(self) -> bool:
        return type(self.native.dtype).__name__ == "Enum"

    def _to_array(self) -> np.ndarray:
        if self.native.dtype.is_nested():
            return np.fromiter(self.native.to_list(), object)
        return self.native.to_numpy()

    def _factorize_values(self) -> Factorization:
        polars = sys.modules["polars"]
        series = self.native
        if self._is_text and series.null_count() < len(series) <= _MAX_DICT_FACTORIZATION_ROWS:
            return _factorize_objects(series.to_list())
        if series.dtype.is_float():
            series = series.fill_nan(None)
        unique_values = series.unique().drop_nulls()
        check_level_count(self.display_name, len(unique_values))
        if not len(unique_values):
            return np.full(len(series), -1), np.empty(0, np.int64)
        if self._is_text:
            codes = series.cast(polars.Enum(unique_values.cast(polars.String))).to_physical()
        else:
            codes = series.replace_strict(
                unique_values, np.arange(len(unique_values)), default=None
            )
        is_temporal = unique_values.dtype.is_temporal()
        unique_array = (
            np.fromiter(unique_values, object) if is_temporal else unique_values.to_numpy()
        )
        return codes.cast(polars.Int32).fill_null(-1).to_numpy(), unique_array


class _ArrowColumn(Column):
    """A column stored in an Arrow ChunkedArray."""

    @functools.cached_property
    def kind(self) -> ColumnKind:
        if str(self.native.type).startswith(("dictionary", "string", "large_string")):
            return "categories"
        return "numbers" if is_arrow_number(self.native.type) else super().kind

    @property
    def declared_levels(self) -> np.ndarray | None:
        return self._dictionary_encoding[1] if hasattr(self.native.type, "index_type") else None

    @property
    def is_ordered(self) -> bool:
        return bool(getattr(self.native.type, "ordered", False))

    def _to_array(self) -> np.ndarray:
        if sys.modules["pyarrow"].types.is_time(self.native.type):
            raise make_type_error(self.display_name, "times of day")
        return convert_to_numpy(self.native)

    def _factorize_values(self) -> Factorization:
        if is_arrow_extension(self.native.type):
            return super()._factorize_values()
        chunks = self.native.chunks
        if chunks and len(getattr(chunks[0], "dictionary", ())) > len(self.native):
            # The column is a slice with fewer rows than its dictionary has values.
            decoded_column = decode_dictionary(self.native)
            return _ArrowColumn(decoded_column, self.display_name)._factorize_values()
        return self._dictionary_encoding

    @functools.cached_property
    def _dictionary_encoding(self) -> Factorization:
        """The dictionary indices of all chunks, and their common dictionary without nulls."""
        pyarrow = sys.modules["pyarrow"]
        chunks = self._unify_dictionaries()
        if not chunks:
            return np.full(len(self.native), -1), np.empty(0, np.int64)
        indices = pyarrow.chunked_array([chunk.indices for chunk in chunks])
        if indices.null_count:
            indices = indices.cast(pyarrow.int32()).fill_null(-1)
        codes = indices.to_numpy()
        dictionary = chunks[0].dictionary
        is_valid = ~dictionary.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        if not is_valid.all():  # The dictionary itself contains a null.
            codes = np.append(np.where(is_valid, is_valid.cumsum() - 1, -1), -1)[codes]
            dictionary = dictionary.filter(is_valid)
        if pyarrow.types.is_temporal(dictionary.type):
            return codes, np.fromiter(dictionary.to_pylist(), object)
        return codes, convert_to_column(dictionary, self.display_name)._to_array()

    def _unify_dictionaries(self) -> list[Any]:
        """Return the chunks as arrays with one dictionary, or [] if the column's type is null."""
        pyarrow = sys.modules["pyarrow"]
        if self.native.type == pyarrow.null():
            return []
        encoded_column = encode_dictionaries(self.native)
        dictionaries = [chunk.dictionary for chunk in encoded_column.chunks]
        if all(dictionary.equals(dictionaries[0]) for dictionary in dictionaries[1:]):
            return encoded_column.chunks
        if any(dictionary.null_count for dictionary in dictionaries):
            # Arrow cannot unify dictionaries that contain nulls.
            return decode_dictionary(encoded_column).dictionary_encode().chunks
        # The unified dictionary may overflow a smaller index type.
        int32_encoded_column = encoded_column.cast(
            pyarrow.dictionary("int32", encoded_column.type.value_type)
        )
        return int32_encoded_column.unify_dictionaries().chunks


_COLUMN_CLASS_BY_LIBRARY = {
    "": Column,
    "pandas": _PandasColumn,
    "polars": _PolarsColumn,
    "pyarrow": _ArrowColumn,
}


def _factorize_objects(values: list[Any]) -> Factorization:
    """Factorize the hashable objects in `values`, in order of first occurrence."""
    unique_values = list(itertools.filterfalse(is_missing, dict.fromkeys(values)))
    index_by_value = dict(zip(unique_values, itertools.count()))
    return look_up_indices(index_by_value, values), np.fromiter(
        unique_values, object, len(unique_values)
    )


def _convert_pandas_index(index: Any) -> np.ndarray:
    """Convert the pandas `index` to an array, with timestamps and durations as objects."""
    return index.to_numpy(object) if index.dtype.kind in "mM" else index.to_numpy()


def _is_integer_valued(values: np.ndarray) -> bool:
    """Return whether every float in `values` is an exactly represented integer."""
    return bool(np.all((np.abs(values) < EXACT_INTEGER_LIMIT) & (np.floor(values) == values)))


def find_value_kinds(levels: np.ndarray) -> set[str]:
    """Return the subset of {"text", "numbers"} that occurs in `levels`."""
    value_types = set(map(type, levels if levels.dtype == object else levels[:1]))
    return {"text" if issubclass(value_type, str) else "numbers" for value_type in value_types}


def look_up_indices(index_by_value: Mapping[Any, int], values: Sequence[Any]) -> np.ndarray:
    """Return the int32 index of each of `values`, or -1 if absent, without a Python-level loop."""
    indices = map(index_by_value.get, values, itertools.repeat(-1))
    return np.fromiter(indices, np.int32, len(values))


def make_missing_value_error(
    display_name: str, row_index: int | np.integer, hint: str = "fill or drop it"
) -> ValueError:
    """Return the error for a missing value at `row_index` of the column `display_name`."""
    return ValueError(
        f"{display_name} has a missing value (null or NaN) at row {row_index}: {hint}"
    )


def check_level_count(display_name: str, level_count: int) -> None:
    """Raise ValueError if `level_count` exceeds `MAX_LEVELS`."""
    if level_count > MAX_LEVELS:
        raise ValueError(
            f"{display_name} has more than {MAX_LEVELS:,} levels, which is the limit. "
            "If it is a row identifier, drop the column"
        )
