"""Access the columns of pandas, Polars and Arrow tables, and of dicts, without converting them."""

import collections
import copy
import functools
import itertools
import sys
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
lazy import narwhals.stable.v2 as nw

from fastgd.data.column_types import get_library_name, is_arrow_number, is_sparse_type
from fastgd.data.series import Column, convert_to_column
from fastgd.data.validation import is_sparse
from fastgd.device.errors import make_unsupported_error
from fastgd.device.transfer import is_device_array
from fastgd.runtime.jobs import map_jobs
from fastgd.runtime.row_shards import MIN_PARALLEL_COLUMN_LENGTH

_FLOAT_TYPE_NAMES = ("float32", "float64", "float", "double")  # The last two are Arrow's.


def is_table(X: Any) -> bool:
    """Return whether `X` has named columns: a data frame, a dict, or a list of dicts."""
    if type(X) is np.ndarray:
        return False
    mapping_candidate = X[0] if isinstance(X, list | tuple) and X else X
    if isinstance(mapping_candidate, Mapping):
        return not is_sparse(mapping_candidate)  # A DOK matrix is a dict.
    # A proxy object reports the data frame's class through `__class__`, but not through `type`.
    return hasattr(X.__class__, "columns")


def convert_to_table(X: Any) -> Table:
    """Wrap `X` in a `Table`, unless it already is one."""
    return X if isinstance(X, Table) else Table(X)


class Table:
    """A table indexed by column name, which is `str(label)`. It caches the `Column` objects."""

    def __init__(self, X: Any) -> None:
        X = _normalize_table(X)
        self.native = X
        self.library = get_library_name(X.__class__)
        if self.library == "pandas":
            labels = X.columns.tolist()
        elif self.library:
            labels = X.column_names if self.library == "pyarrow" else X.columns
        else:
            labels = list(X)
        self._label_by_name = dict(zip(map(str, labels), labels, strict=True))
        self._column_cache: dict[str, Column] = {}
        self._native_names = list(self._label_by_name)  # Includes dropped columns.
        if len(self._label_by_name) < len(labels):
            duplicate_name = collections.Counter(map(str, labels)).most_common(1)[0][0]
            raise ValueError(f"X has more than one column named {duplicate_name!r}")

    @property
    def columns(self) -> list[str]:
        """The column names, in order."""
        return list(self._label_by_name)

    def __len__(self) -> int:
        return len(self.native if self.library else next(iter(self.native.values()), ()))

    def __contains__(self, name: str) -> bool:
        return name in self._label_by_name

    def __getitem__(self, name: str) -> Column:
        if name not in self._column_cache:
            values = self.native[self._label_by_name[name]]
            self._column_cache[name] = convert_to_column(values, f"column {name!r}")
        return self._column_cache[name]

    def map_column_jobs[Item, Output](
        self, run_job: Callable[[Item], Output], items: Sequence[Item], names: Iterable[str]
    ) -> list[Output]:
        """Return `run_job(item)` for each of `items`, computed concurrently if the table is long.

        The jobs may read the columns in `names`.
        """
        if len(self) < MIN_PARALLEL_COLUMN_LENGTH:
            return list(map(run_job, items))
        for name in names:  # Fill the cache, because indexing a pandas table is not thread-safe.
            self[name]
        return map_jobs(run_job, items)

    def find_absent_columns(self, names: Sequence[str]) -> list[str]:
        """Return the elements of `names` that are not columns of this table."""
        return [name for name in names if name not in self._label_by_name]

    def drop_columns(self, names: Container[str]) -> Table:
        """Return a view of the native table without the columns in `names`."""
        table = copy.copy(self)
        table._label_by_name = {
            name: label for name, label in self._label_by_name.items() if name not in names
        }
        return table

    @functools.cached_property
    def numeric_dtypes(self) -> dict[str, Any]:
        """The dtype of each numeric column by name, read from the table's metadata only."""
        native_table = self.native
        if self.library == "pandas":
            named_dtypes = zip(self._native_names, native_table.dtypes.tolist(), strict=True)
            return {name: dtype for name, dtype in named_dtypes if dtype.kind in "biuf"}
        if self.library == "polars":
            return {
                name: dtype for name, dtype in native_table.schema.items() if dtype.is_numeric()
            }
        if self.library == "pyarrow":
            return {
                field.name: field.type
                for field in native_table.schema
                if is_arrow_number(field.type)
            }
        return {}

    @property
    def sparse_entry_count(self) -> int | None:
        """The number of stored values in all columns, or None if no column is sparse."""
        sparse_names = [
            name
            for name, dtype in self.numeric_dtypes.items()
            if name in self and is_sparse_type(dtype)
        ]
        if not sparse_names:
            return None
        stored_count = sum(self[name].native.array.npoints for name in sparse_names)
        return stored_count + len(self) * (len(self._label_by_name) - len(sparse_names))

    def to_homogeneous_array(self) -> np.ndarray | None:
        """Return the table as a 2-D array if all columns have one numeric dtype, or else None.

        A complete pandas table is not copied. The result is None if the library would copy long
        float columns, which it does on one thread, or if columns were dropped from other dtypes.
        """
        dtypes = set(map(self.numeric_dtypes.get, self._label_by_name))
        if len(dtypes) != 1 or not len(self):
            return None
        dtype = dtypes.pop()
        if dtype is None or is_sparse_type(dtype):
            return None
        # Formatting a NumPy dtype is slow.
        type_name = dtype.type.__name__ if isinstance(dtype, np.dtype) else str(dtype).lower()
        is_float = type_name in _FLOAT_TYPE_NAMES
        is_long = len(self) >= MIN_PARALLEL_COLUMN_LENGTH
        native_table = self.native
        if len(self._label_by_name) < len(self._native_names):
            if is_long or not is_float:
                return None
            native_table = self._select_native_columns()
        if self.library == "pyarrow":
            if is_float and is_long:
                return None
            chunks = [chunk for column in native_table.columns for chunk in column.chunks]
            array = sys.modules["pyarrow"].concat_arrays(chunks).to_numpy(zero_copy_only=False)
            array = array.reshape(-1, len(native_table)).T
        elif self.library == "polars" and "Int128" in str(native_table.dtypes[0]):
            return None  # NumPy has no 128-bit integers.
        else:
            array = native_table.to_numpy()
        return array if array.dtype.kind in "biuf" else None

    def _select_native_columns(self) -> Any:
        """Return the pandas, Polars or Arrow table of the columns that were not dropped."""
        if self.library == "pandas":
            column_indices = [j for j, name in enumerate(self._native_names) if name in self]
            return self.native.take(column_indices, 1)
        if self.library == "polars":  # `select` would interpret a name such as "^a$" as a pattern.
            return type(self.native)(list(map(self.native.get_column, self._label_by_name)))
        return self.native.select(self.columns)

    def read_single_row(self) -> dict[str, Any]:
        """Return the values of a one-row table by column name.

        Return an empty dict if columns were dropped, or if a value has no Python equivalent.
        """
        if len(self._label_by_name) < len(self._native_names):
            return {}
        try:
            return dict(zip(self._label_by_name, self._read_first_row(), strict=True))
        except NotImplementedError, OverflowError, ValueError:  # Some Arrow types do not convert.
            return {}

    def _read_first_row(self) -> Sequence[Any]:
        if self.library == "pandas":
            row = self.native.to_numpy()[0]
            return row.tolist() if row.dtype.kind in "biufO" else [None] * len(row)
        if self.library == "pyarrow":
            return [column[0].as_py() for column in self.native.columns]
        if self.library == "polars":
            return self.native.row(0)
        return [next(iter(column)) for column in self.native.values()]


def _normalize_table(X: Any) -> Any:
    """Return `X` as a pandas, Polars or Arrow table, or as a dict of columns of equal length."""
    if isinstance(X, Mapping):
        for name, values in X.items():
            if is_device_array(values):
                raise make_unsupported_error("a table", values, f"X[{name!r}]")
        column_lengths = {len(values) if _is_sequence(values) else None for values in X.values()}
        if len(column_lengths) > 1:
            raise ValueError(
                "X is a dict, so its values must all be scalars, or all be lists of equal length"
            )
        return {name: [value] for name, value in X.items()} if None in column_lengths else dict(X)
    if isinstance(X, list | tuple):
        if not all(issubclass(row_type, Mapping) for row_type in set(map(type, X))):
            raise TypeError("X mixes dicts with rows of other types")
        column_names = dict.fromkeys(itertools.chain.from_iterable(X))
        return {name: [row.get(name) for row in X] for name in column_names}
    if type(X).__name__ in ("LazyFrame", "DuckDBPyRelation"):
        raise TypeError("X is a lazy frame: collect it, or use fastgd.from_parquet")
    if type(X).__name__ == "RecordBatch":
        return sys.modules["pyarrow"].table(X)
    if get_library_name(X.__class__):
        return X
    return nw.from_native(X, eager_only=True).to_arrow()


def _is_sequence(value: Any) -> bool:
    """Return whether `value` has a length, and is neither a string nor a 0-D array."""
    is_sized = hasattr(value, "__len__") and not isinstance(value, str | bytes)
    return is_sized and getattr(value, "ndim", None) != 0
