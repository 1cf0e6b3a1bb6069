"""Hash the values of a column as text, independent of its dtype and its library.

Strings and integers are hashed from their buffers. Other values are first converted to levels.
"""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastgd.data.column_types import EXACT_INTEGER_LIMIT, get_library_name
from fastgd.data.level_aliases import (
    MIDNIGHT_SUFFIX,
    find_shortest_decimal,
    normalize_timestamp,
    round_to_float32,
)
from fastgd.data.series import Column, convert_durations_to_integers
from fastgd.data.tables import Table
from fastgd.data.terms import reject_missing_values
from fastgd.jit.dispatch import CachedKernel
from fastgd.kernels import hashing as kernels

_OFFSET_DTYPE_BY_ARROW_TYPE = {"string": np.int32, "large_string": np.int64}
_POLARS_TEXT_TYPES = ("String", "Categorical", "Enum")
_hash_string_buffer = CachedKernel(kernels.hash_strings)
_hash_integer_buffer = CachedKernel(kernels.hash_integers)


def hash_table_columns(
    table: Table, names: Sequence[str], is_nullable: bool, should_hash_by_value: bool
) -> dict[str, np.ndarray]:
    """Return the result of `hash_column` for each of the columns `names` of `table`."""
    arrays = _get_native_arrays(table, names)
    hashes_by_name = {}
    for name in names:
        hashes = _hash_buffers(arrays[name], is_nullable) if name in arrays else None
        if hashes is None:
            hashes = hash_column(table[name], is_nullable, should_hash_by_value)
        hashes_by_name[name] = hashes
    return hashes_by_name


def hash_column(column: Column, is_nullable: bool, should_hash_by_value: bool = True) -> np.ndarray:
    """Return the hash of each value of `column` as text, independent of dtype and library.

    Args:
        column: The values to hash.
        is_nullable: Whether missing values are allowed.
        should_hash_by_value: If false, timestamps are hashed in their local time zone, and all
            floats as float32, as in release 0.2.
    """
    if not should_hash_by_value:
        column = convert_durations_to_integers(column)
    if (hashes := _hash_buffers(column.native, is_nullable)) is not None:
        return hashes
    if not is_nullable:
        reject_missing_values(column)
    codes, levels = (
        column.categories
        if should_hash_by_value
        else column.read_categories(should_convert_to_utc=False)
    )
    if levels.dtype == np.int64:
        level_hashes = _hash_integers(levels)
    else:
        is_temporal = column.has_timestamps if should_hash_by_value else column.kind == "dates"
        labels = levels.tolist()
        if is_temporal or not set(map(type, labels)) <= {str}:
            labels = [_format_level(level, should_hash_by_value) for level in labels]
        level_hashes = hash_strings(labels)
    return np.append(level_hashes, kernels.MISSING_VALUE_HASH)[codes]


def hash_strings(strings: list[str]) -> np.ndarray:
    """Return the hash of each of `strings`."""
    # One call encodes all strings. The NULs between them give the offsets, unless a string has one.
    utf8_bytes = np.frombuffer(b"\0%b\0" % "\0".join(strings).encode(), np.uint8)
    (offsets,) = (utf8_bytes == 0).nonzero()
    if len(offsets) != len(strings) + 1:
        offsets = np.cumsum([0, *(len(string.encode()) + 1 for string in strings)])
    hashes = np.empty(len(strings), np.uint64)
    _hash_string_buffer.call(np.int64, offsets.astype(np.int64, copy=False), utf8_bytes, 1, hashes)
    return hashes


def _get_native_arrays(table: Table, names: Sequence[str]) -> dict[str, Any]:
    """Return columns of `table` by name, if they are faster to get than a `Column`."""
    frame = table.native
    if table.library != "pandas":
        return {name: frame[name] for name in names} if table.library else {}
    # A public method would create a `Series`, which takes as long as hashing 5,000 values.
    arrays = list(getattr(frame, "_iter_column_arrays", tuple)())
    has_all_columns = len(table.columns) == len(arrays)
    native_names = table.columns if has_all_columns else map(str, frame.columns.tolist())
    return dict(zip(native_names, arrays, strict=False))


def _hash_buffers(values: Any, is_nullable: bool) -> np.ndarray | None:
    """Hash the series or array `values`. Return None unless it has only strings or integers.

    If `is_nullable`, Arrow strings may also be null.
    """
    match get_library_name(values.__class__):
        case "pandas":
            return _hash_pandas_array(getattr(values, "array", values), is_nullable)
        case "polars":
            return _hash_polars_series(values, is_nullable)
        case "pyarrow":
            chunks = getattr(values, "chunks", [values])
            chunk_hashes: list[Any] = [_hash_arrow_array(chunk, is_nullable) for chunk in chunks]
            if not chunks or any(hashes is None for hashes in chunk_hashes):
                return None
            return chunk_hashes[0] if len(chunks) == 1 else np.concatenate(chunk_hashes)
    if type(values) is not np.ndarray:
        return None
    if values.dtype.kind in "iu":
        return _hash_integers(values) if np.can_cast(values.dtype, np.int64) else None
    if values.dtype.kind in "OU" and len(values) and isinstance(values[0], str):
        with contextlib.suppress(TypeError):  # Another value is not a string.
            return hash_strings(values.tolist())
    return None


def _hash_pandas_array(array: Any, is_nullable: bool) -> np.ndarray | None:
    """Implement `_hash_buffers` for the extension array `array`."""
    storage = getattr(array.dtype, "storage", None)
    if storage == "pyarrow":
        return _hash_buffers(array.__arrow_array__(), is_nullable)
    if storage == "python" or type(array).__name__ == "NumpyExtensionArray":
        return _hash_buffers(np.asarray(array), is_nullable)
    if type(array).__name__ == "Categorical" and array.codes.min(initial=0) >= 0:
        return _hash_dictionary(array.categories.array, array.codes)
    return None


def _hash_polars_series(series: Any, is_nullable: bool) -> np.ndarray | None:
    """Implement `_hash_buffers` for a Polars `series`."""
    type_name = type(series.dtype).__name__
    if type_name in _POLARS_TEXT_TYPES:
        strings = series if type_name == "String" else series.cast(str)
        if "pyarrow" in sys.modules:
            return _hash_buffers(strings.to_arrow(), is_nullable)
        return None if strings.null_count() else hash_strings(strings.to_list())
    if series.dtype.is_integer() and "128" not in type_name and not series.null_count():
        return _hash_buffers(series.to_numpy(), is_nullable)
    return None


def _hash_arrow_array(array: Any, is_nullable: bool) -> np.ndarray | None:
    """Implement `_hash_buffers` for an Arrow `array` of one chunk."""
    offset_dtype = _OFFSET_DTYPE_BY_ARROW_TYPE.get(str(array.type))
    if not len(array) or (array.null_count and not (is_nullable and offset_dtype)):
        return None
    if offset_dtype is None:
        arrow_types = sys.modules["pyarrow"].types
        # Arrow cannot `take` from string views.
        if arrow_types.is_dictionary(array.type) and "view" not in str(array.type.value_type):
            return _hash_dictionary(array.dictionary, array.indices.to_numpy())
        return (
            _hash_buffers(array.to_numpy(), False) if arrow_types.is_integer(array.type) else None
        )
    _, offset_buffer, data_buffer = array.buffers()
    offsets = np.frombuffer(offset_buffer, offset_dtype, array.offset + len(array) + 1)
    utf8_bytes = np.frombuffer(data_buffer or b"", np.uint8)
    hashes = np.empty(len(array), np.uint64)
    _hash_string_buffer.call(offset_dtype, offsets[array.offset :], utf8_bytes, 0, hashes)
    if array.null_count:
        hashes[array.is_null().to_numpy(zero_copy_only=False)] = kernels.MISSING_VALUE_HASH
    return hashes


def _hash_dictionary(levels: Any, codes: np.ndarray) -> np.ndarray | None:
    """Hash `levels.take(codes)`, at a cost that does not grow with unused `levels`."""
    if len(levels) > len(codes):
        return _hash_buffers(levels.take(codes), is_nullable=False)
    level_hashes = _hash_buffers(levels, is_nullable=False)
    return None if level_hashes is None else level_hashes.take(codes)


def _hash_integers(integers: np.ndarray) -> np.ndarray:
    """Return the hash of the decimal representation of each of `integers`."""
    hashes = np.empty(len(integers), np.uint64)
    _hash_integer_buffer.call(None, np.ascontiguousarray(integers, np.int64), hashes)
    return hashes


def _format_level(level: Any, should_hash_by_value: bool) -> str:
    """Format `level` for hashing: an integral float as an integer, and midnight as a date.

    A float32 and its shortest decimal representation, such as 0.1, produce the same string.
    """
    if isinstance(level, str):
        return (
            normalize_timestamp(level)
            if should_hash_by_value
            else level.removesuffix(MIDNIGHT_SUFFIX)
        )
    if isinstance(level, int) or (level % 1 == 0 and abs(level) <= EXACT_INTEGER_LIMIT):
        return str(int(level))
    rounded_level = round_to_float32(level)
    should_use_float64 = (
        should_hash_by_value
        and level != rounded_level
        and level != find_shortest_decimal(rounded_level)
    )
    return (level if should_use_float64 else rounded_level).hex()
