"""Convert each library's column types to the canonical ones that `series` and `validation` read.

Library  Converted                                        To
NumPy    masked arrays, StringDType                       NaN, NaT or None where missing
pandas   Index, extension arrays; ArrowDtype              Series; Arrow
Polars   128-bit integers; extension types                Int64 or Python integers; Arrow
Arrow    views, run-end encoding, decimal32 and 64,       their basic equivalents, also
         extension types except `_OBJECT_EXTENSIONS`      inside a dictionary
all      float16                                          float32
"""

import functools
import sys
from typing import Any

import numpy as np

EXACT_INTEGER_LIMIT = 2**53  # float64 represents every integer of smaller magnitude.

# Arrow extension types whose values are Python objects. Any other is read as its storage.
_OBJECT_EXTENSIONS = ("arrow.uuid", "pandas.interval", "pandas.period")


@functools.cache
def get_library_name(cls: type) -> str:
    """Return the data frame library that defines `cls` or a base class of `cls`.

    The result is "pandas", "polars", "pyarrow", or "" for any other class.
    """
    package_names = (base_class.__module__.partition(".")[0] for base_class in cls.__mro__)
    return next((name for name in package_names if name in ("pandas", "polars", "pyarrow")), "")


def is_arrow_number(arrow_type: Any) -> bool:
    """Return whether `arrow_type` is a floating-point, integer or boolean type."""
    arrow_types = sys.modules["pyarrow"].types
    return (
        arrow_types.is_floating(arrow_type)
        or arrow_types.is_integer(arrow_type)
        or arrow_types.is_boolean(arrow_type)
    )


def is_arrow_extension(arrow_type: Any) -> bool:
    """Return whether `arrow_type` is an extension type, such as that of pandas intervals."""
    return hasattr(arrow_type, "extension_name")


def is_sparse_type(dtype: Any) -> bool:
    """Return whether `dtype` is a pandas sparse dtype of numbers whose fill value is 0."""
    if type(dtype).__name__ != "SparseDtype" or dtype.kind not in "biuf":
        return False
    return not is_missing(dtype.fill_value) and dtype.fill_value == 0


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, pandas' NA, NumPy's masked constant, NaN or NaT."""
    if value is None or type(value).__name__ in ("NAType", "MaskedConstant"):
        return True
    return not isinstance(value, np.ndarray) and value != value


def find_missing(values: np.ndarray) -> np.ndarray:
    """Return a boolean mask of the missing elements of `values`, a 1-D array of any dtype."""
    if values.dtype == object:
        return np.fromiter(map(is_missing, values), bool, len(values))
    return values != values


def replace_missing(values: np.ndarray) -> np.ndarray:
    """Return a copy of the object array `values` with None for every missing element."""
    return np.where(find_missing(values.ravel()).reshape(values.shape), np.array(None), values)


def normalize_column(values: Any, display_name: str) -> Any:
    """Return `values` as an ndarray, a Series or an Arrow ChunkedArray of a canonical type.

    A column of a canonical type is not copied. `display_name` identifies the column in errors.
    """
    match get_library_name(values.__class__):
        case "pandas":
            return _normalize_pandas_column(values, display_name)
        case "polars":
            return _normalize_polars_column(values, display_name)
        case "pyarrow":
            return _normalize_arrow_column(values, display_name)
    if not hasattr(values, "__array__"):
        return np.fromiter(values, object, len(values))
    return _normalize_numpy_array(np.asanyarray(values))


def convert_to_numpy(column: Any) -> np.ndarray:
    """Convert `column`, a result of `normalize_column`, to an ndarray."""
    if get_library_name(column.__class__) != "pyarrow":
        return np.asarray(column)
    column = decode_dictionary(column)
    if not is_arrow_extension(column.type):
        return column.to_numpy()
    if column.type.extension_name == "arrow.uuid":
        return np.fromiter(column.to_pylist(), object, len(column))
    return column.to_pandas().to_numpy(object, na_value=None)


def decode_dictionary(column: Any) -> Any:
    """Decode the ChunkedArray `column` if it is dictionary-encoded.

    Converting a dictionary-encoded array directly to NumPy would read its nulls as values.
    """
    arrow = sys.modules["pyarrow"]
    if not arrow.types.is_dictionary(column.type):
        return column
    chunks = [chunk.dictionary_decode() for chunk in column.chunks]
    return arrow.chunked_array(chunks, column.type.value_type)


def make_type_error(display_name: str, description: str) -> ValueError:
    """Return the error for the column `display_name`, whose unsupported type is `description`."""
    return ValueError(
        f"{display_name} holds {description}: convert it to numbers or text, or drop the column"
    )


def _normalize_numpy_array(values: np.ndarray) -> np.ndarray:
    """Return `values` as an unmasked ndarray of a canonical dtype in native byte order."""
    array = np.asarray(values)
    dtype = array.dtype
    if dtype.kind == "T":
        array = array.astype(object)
        na_object = getattr(dtype, "na_object", "")
        if not isinstance(na_object, str):  # NumPy treats a string `na_object` as text.
            is_na_object = np.fromiter((value is na_object for value in array.flat), bool)
            array[is_na_object.reshape(array.shape)] = None
    elif dtype.kind == "f" and dtype.itemsize not in (4, 8):
        array = array.astype(np.float32 if dtype.itemsize == 2 else np.float64)
    elif not dtype.isnative:
        array = array.astype(dtype.newbyteorder("="))
    if hasattr(values, "filled") and dtype.kind != "V" and np.ma.is_masked(values):
        return _fill_masked_elements(array, np.ma.getmaskarray(values))
    return array


def _fill_masked_elements(array: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return a copy of `array` with NaN, NaT or None where `mask` is true."""
    dtype_kind = array.dtype.kind
    if dtype_kind in "iu" and np.all(
        mask | ((array > -EXACT_INTEGER_LIMIT) & (array < EXACT_INTEGER_LIMIT))
    ):
        return np.where(mask, np.nan, array.astype(np.float64))
    filled_array = array.astype(array.dtype if dtype_kind in "fcmM" else object)
    filled_array[mask] = None
    return filled_array


def _normalize_pandas_column(column: Any, display_name: str) -> Any:
    if not hasattr(column, "iloc"):
        column = column.to_flat_index() if hasattr(column, "to_flat_index") else column
        column = sys.modules["pandas"].Series(column, copy=False)
    dtype = column.dtype
    if isinstance(dtype, np.dtype):
        is_canonical = dtype.isnative and (dtype.kind != "f" or dtype.itemsize in (4, 8))
        return column if is_canonical else _normalize_numpy_array(column.to_numpy())
    if type(dtype).__name__ == "ArrowDtype":
        return _normalize_arrow_column(sys.modules["pyarrow"].array(column.array), display_name)
    if type(dtype).__name__ == "SparseDtype" and not is_sparse_type(dtype):
        return _normalize_numpy_array(np.asarray(column))
    return column


def _normalize_polars_column(series: Any, display_name: str) -> Any:
    polars = sys.modules["polars"]
    match type(series.dtype).__name__:
        case "Float16":
            return series.cast(polars.Float32)
        case "Int128" | "UInt128":
            int64_series = series.cast(polars.Int64, strict=False)
            if int64_series.null_count() == series.null_count():
                return int64_series
            return np.fromiter(series, object, len(series))
        case "Object":
            return series.to_numpy()
    if isinstance(series.dtype, polars.BaseExtension):
        return _normalize_arrow_column(series.to_frame().to_arrow().column(0), display_name)
    return series


def _normalize_arrow_column(column: Any, display_name: str) -> Any:
    arrow = sys.modules["pyarrow"]
    if not isinstance(column, arrow.ChunkedArray):
        column = arrow.chunked_array([column])
    if is_arrow_number(column.type) and column.type != arrow.float16():
        return column
    chunks = column.chunks or [arrow.nulls(0, column.type)]
    return arrow.chunked_array([_normalize_arrow_array(chunk, display_name) for chunk in chunks])


def _normalize_arrow_array(array: Any, display_name: str) -> Any:
    """Cast the Arrow `array` to a canonical type. Raise ValueError if its type is unsupported."""
    arrow = sys.modules["pyarrow"]
    arrow_types = arrow.types
    arrow_type = array.type
    if arrow_types.is_dictionary(arrow_type):
        dictionary = _normalize_arrow_array(array.dictionary, display_name)
        if dictionary.type == arrow_type.value_type:
            return array
        return arrow.DictionaryArray.from_arrays(
            array.indices, dictionary, ordered=arrow_type.ordered, safe=False
        )
    if arrow_types.is_run_end_encoded(
        arrow_type
    ):  # Arrow's run_end_decode lacks several value types.
        row_indices = np.arange(array.offset, array.offset + len(array))
        run_indices = np.searchsorted(array.run_ends.to_numpy(), row_indices, "right")
        return _normalize_arrow_array(array.values, display_name).take(run_indices)
    if is_arrow_extension(arrow_type):
        if arrow_type.extension_name in _OBJECT_EXTENSIONS:
            return array
        if arrow_type.extension_name == "arrow.bool8":
            return array.storage.cast(arrow.bool_())
        return _normalize_arrow_array(array.storage, display_name)
    if arrow_types.is_nested(arrow_type) or arrow_types.is_interval(arrow_type):
        raise make_type_error(display_name, f"values of type {arrow_type}")
    if arrow_types.is_decimal(arrow_type) and arrow_type.bit_width < 128:
        return array.cast(arrow.decimal128(arrow_type.precision, arrow_type.scale))
    if arrow_types.is_float16(arrow_type):
        return array.cast(arrow.float32())
    if arrow_types.is_string_view(arrow_type):
        return array.cast(arrow.large_string())
    return array.cast(arrow.large_binary()) if arrow_types.is_binary_view(arrow_type) else array
