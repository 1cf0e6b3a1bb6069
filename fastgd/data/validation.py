"""Validate user arrays, and copy them only if kernels cannot read their dtype or layout.

This module uses no kernels, so that prediction compiles nothing. In each function,
`argument_name` is the name that error messages use for the validated argument.
"""

import contextlib
import numbers
import os
import sys
from typing import Any

import numpy as np
import scipy

from fastgd.data.column_types import (
    convert_to_numpy,
    get_library_name,
    normalize_column,
    replace_missing,
)
from fastgd.data.sparse_structure import check_sparse_structure
from fastgd.device.errors import reject_device_array
from fastgd.device.transfer import copy_to_host, is_foreign_array
from fastgd.runtime.row_shards import SHARD_ELEMENT_COUNT, split_rows
from fastgd.runtime.thread_pool import map_reduce_ordered

MAX_MAGNITUDE = 1e150  # The maximum absolute input value, so that squares do not overflow.
# On larger arrays, `min` and `max` are faster than `argmin` and `argmax`.
_MAX_ARGMIN_SIZE = 4096
# These arguments have the size of the model, and are copied from any device.
_MODEL_ARGUMENT_NAMES = ("alphas", "bounds", "init", "penalty_scale")


def is_sparse(X: object) -> bool:
    """Return whether `X` is a SciPy sparse array or matrix, without importing `scipy.sparse`."""
    sparse_module = sys.modules.get("scipy.sparse")
    return sparse_module is not None and sparse_module.issparse(X)


def is_dask(X: object) -> bool:
    """Return whether `X` is a Dask collection, without importing Dask."""
    return hasattr(type(X), "to_delayed")


def convert_to_matrix(X: Any, argument_name: str = "X", should_check_finite: bool = True) -> Any:
    """Return `X` as a 2-D numeric array, or as a well-formed CSR array.

    A vector is converted to one column. If `should_check_finite` is true, `check_finite` is applied
    to a sparse `X`. The values of a dense `X` are never checked here.
    """
    if not is_sparse(X):
        reject_string_input(X)
        X = convert_to_numbers(X, argument_name)
        X = X[:, None] if X.ndim == 1 else X
    if X.ndim != 2:
        raise ValueError(
            f"{argument_name} must be 2-D (rows by columns), not of shape {X.shape}. "
            f"Reshape your data with {argument_name}.reshape(-1, 1) for one column, "
            f"or {argument_name}.reshape(1, -1) for one row"
        )
    if not isinstance(X, np.ndarray):
        X = _convert_to_csr(X, argument_name)
        if should_check_finite:
            check_finite(X, argument_name)
    return X


def reject_string_input(X: object) -> None:
    """Raise TypeError, with the correct usage, if `X` is a file path or a model formula."""
    if type(X) is np.ndarray or not isinstance(X, str | os.PathLike):
        return
    if "~" in str(X)[1:]:
        raise make_formula_error(str(X))
    raise TypeError(
        f"X is {str(X)!r}, not data. For Parquet, pass fastgd.from_parquet(path, target=...); "
        "read other files first, as with pandas.read_csv(path). Pass a table as X and the name of "
        'its target column as y: fit(table, "price")'
    )


def make_formula_error(formula: str) -> TypeError:
    """Return the error for an R-style `formula`, which shows the equivalent arguments."""
    return TypeError(
        f"fastgd accepts no formula such as {formula!r}. For y ~ a + C(b) + a:b, write "
        'fit(table[["y", "a", "b"]], "y", categorical=["b"], crosses=[("a", "b")])'
    )


def convert_to_array(array_like: Any, argument_name: str) -> np.ndarray:
    """Return `array_like` as a dense array of any dtype except StringDType.

    Raise ValueError if `array_like` contains masked values.
    """
    if type(array_like) is np.ndarray and array_like.dtype.kind != "T":
        return array_like
    if is_sparse(array_like):
        return _convert_to_dense(array_like, argument_name)
    if is_foreign_array(array_like):
        if not argument_name.startswith(_MODEL_ARGUMENT_NAMES):
            feature_name = f"{argument_name} in Trainer, minimize, summary, plots or chunks"
            reject_device_array(array_like, feature_name, argument_name)
        return copy_to_host(array_like)
    if hasattr(array_like, "filled") and np.ma.is_masked(array_like):
        location = _format_location(np.ma.getmaskarray(array_like))
        raise ValueError(f"{argument_name} has a masked value at {location}")
    if columns := _split_table(array_like):
        return np.column_stack([convert_to_array(column, argument_name) for column in columns])
    if isinstance(array_like, np.ndarray) or _is_library_column(array_like):
        return convert_to_numpy(normalize_column(array_like, argument_name))
    try:
        array = np.asarray(array_like)
    except ValueError as error:
        raise ValueError(f"{argument_name} is not a rectangular array: {error}") from None
    if array.dtype.kind == "U" and isinstance(array_like, list | tuple):
        # NumPy converts a NaN or a number to a string if the list also contains strings.
        object_array = np.array(array_like, object)
        if not all(
            issubclass(element_type, str) for element_type in set(map(type, object_array.flat))
        ):
            return object_array
    return array


def _convert_to_dense(sparse_array: Any, argument_name: str) -> np.ndarray:
    """Validate the structure of the 1-D or 2-D `sparse_array`, and return it as a dense array."""
    if sparse_array.ndim > 2:
        raise ValueError(f"{argument_name} must be 1-D or 2-D, not of shape {sparse_array.shape}")
    if sparse_array.ndim == 2:
        return _convert_to_csr(sparse_array, argument_name).toarray()
    if sparse_array.format == "csr":  # `csr_array.reshape` does not check the indices.
        row_matrix = scipy.sparse.csr_array(
            (sparse_array.data, sparse_array.indices, sparse_array.indptr), (1, *sparse_array.shape)
        )
    else:
        row_matrix = sparse_array.reshape((1, *sparse_array.shape))
    return _convert_to_dense(row_matrix, argument_name)[0]


def _split_table(array_like: Any) -> list[Any]:
    """Return the columns of `array_like` if it is a Polars or Arrow-backed table, else `[]`.

    NumPy cannot convert every such table directly.
    """
    if not hasattr(array_like.__class__, "columns"):
        return []
    match get_library_name(array_like.__class__):
        case "pyarrow":
            return array_like.columns
        case "polars":
            return array_like.get_columns()
        case "pandas" if any(hasattr(dtype, "pyarrow_dtype") for dtype in array_like.dtypes):
            return [column for _, column in array_like.items()]
    return []


def _is_library_column(array_like: Any) -> bool:
    """Return whether `array_like` is a single pandas, Polars or Arrow column."""
    is_table = hasattr(array_like.__class__, "columns")
    return (
        bool(get_library_name(array_like.__class__))
        and hasattr(array_like, "__len__")
        and not is_table
    )


def convert_to_numbers(array_like: Any, argument_name: str) -> np.ndarray:
    """Return `array_like` as an aligned, native-endian array of integers, float32 or float64."""
    array = convert_to_array(array_like, argument_name)
    dtype_kind = array.dtype.kind
    itemsize = array.dtype.itemsize
    if dtype_kind == "b":
        return array.view(np.uint8)
    if dtype_kind in "iu" or (dtype_kind == "f" and itemsize in (4, 8)):
        is_readable = array.dtype.isnative and array.flags.aligned
        return array if is_readable else array.astype(array.dtype.newbyteorder("="))
    if dtype_kind == "f":
        return array.astype(np.float32 if itemsize == 2 else np.float64)
    if dtype_kind == "c":
        raise ValueError(f"Complex data not supported: {argument_name} must hold real numbers")
    if dtype_kind in "SU" or getattr(getattr(array_like, "dtype", None), "kind", None) == "T":
        hint = ". Text is encoded as categories only in a table, such as pandas.DataFrame(X)"
        raise ValueError(
            f"{argument_name} must hold numbers, not text{hint if argument_name == 'X' else ''}"
        )
    if dtype_kind != "O":
        raise ValueError(f"{argument_name} must hold numbers, not {array.dtype}")
    try:
        with contextlib.suppress(TypeError):
            return array.astype(np.float64)
        return replace_missing(array).astype(np.float64)  # pandas' NA has no float value.
    except (ValueError, TypeError) as error:
        raise type(error)(f"{argument_name} must hold numbers: {error}") from None


def convert_to_floats(array_like: Any, argument_name: str, row_count: int) -> np.ndarray:
    """Return `array_like` as a finite, C-ordered, 2-D float64 array with `row_count` rows."""
    array = convert_to_numbers(array_like, argument_name)
    check_length(array, argument_name, row_count)
    check_finite(array, argument_name)
    return np.ascontiguousarray(array[:, None] if array.ndim == 1 else array, dtype=np.float64)


def convert_to_weights(
    raw_weights: Any, row_count: int, argument_name: str = "sample_weight"
) -> np.ndarray:
    """Return the scalar or vector `raw_weights` as `row_count` finite, nonnegative floats."""
    weights = convert_to_floats(_broadcast_scalar(raw_weights, row_count), argument_name, row_count)
    if weights.shape[1] != 1:
        raise ValueError(f"{argument_name} must have one value per row, not shape {weights.shape}")
    if weights.min(initial=0) < 0:
        raise ValueError(f"{argument_name} is negative at {_format_location(weights[:, 0] < 0)}")
    return weights[:, 0]


def convert_to_offsets(raw_offsets: Any, row_count: int) -> np.ndarray:
    """Return the scalar or array `raw_offsets` as a float64 matrix with `row_count` rows."""
    return convert_to_floats(_broadcast_scalar(raw_offsets, row_count), "offset", row_count)


def _broadcast_scalar(scalar_or_array: Any, row_count: int) -> Any:
    """Return `scalar_or_array` repeated `row_count` times if it is a scalar, else unchanged."""
    if type(scalar_or_array) is np.ndarray or not isinstance(scalar_or_array, numbers.Real):
        return scalar_or_array
    return np.full(row_count, scalar_or_array, float)


def count_rows(X: Any) -> int:
    """Return the row count of `X`: an array, a sparse matrix, a sequence or a table."""
    return X.shape[0] if is_sparse(X) or is_foreign_array(X) else len(X)


def check_length(array: np.ndarray, argument_name: str, row_count: int) -> None:
    """Raise ValueError unless `array` is 1-D or 2-D, with `row_count` rows that are not empty."""
    if array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise ValueError(
            f"{argument_name} must be 1-D or 2-D with {row_count} rows, not of shape {array.shape}"
        )
    if len(array) != row_count:
        raise ValueError(f"X has {row_count} rows, but {argument_name} has {len(array)}")


def check_finite(X: Any, argument_name: str) -> None:
    """Raise ValueError at the first NaN or magnitude above `MAX_MAGNITUDE` in dense or CSR `X`."""
    stored_values = X if isinstance(X, np.ndarray) else X.data
    if has_valid_values(stored_values):
        return
    is_invalid = ~(np.abs(stored_values) <= np.float64(MAX_MAGNITUDE))
    invalid_value = stored_values[is_invalid][0]
    if stored_values is X:
        location = _format_location(is_invalid)
    else:
        entry_index = is_invalid.argmax()
        row_index = np.searchsorted(X.indptr, entry_index, "right") - 1
        location = f"row {row_index}, column {X.indices[entry_index]}"
    if np.isfinite(invalid_value):
        raise ValueError(
            f"{argument_name} holds {invalid_value:g} at {location}; the limit is {MAX_MAGNITUDE:g}"
        )
    raise ValueError(
        f"{argument_name} holds {'NaN' if np.isnan(invalid_value) else 'infinity'} at {location}"
    )


def has_valid_values(array: np.ndarray) -> bool:
    """Return `is_within_max_magnitude(array)`, computed on contiguous shards by all threads."""
    if array.size <= SHARD_ELEMENT_COUNT:
        return is_within_max_magnitude(array)
    rows = array.T if array.flags.f_contiguous else array
    return not map_reduce_ordered(
        lambda row_slice: not is_within_max_magnitude(rows[row_slice]),
        split_rows(len(rows), rows.size / len(rows)),
        None,
    )


def is_within_max_magnitude(values: np.ndarray) -> bool:
    """Return whether `values` contains no NaN and no float of magnitude above `MAX_MAGNITUDE`."""
    if values.dtype.kind != "f":
        return True
    if 0 < values.size <= _MAX_ARGMIN_SIZE:  # These methods find a NaN too, with less overhead.
        return (
            values.item(values.argmin()) >= -MAX_MAGNITUDE
            and values.item(values.argmax()) <= MAX_MAGNITUDE
        )
    return (
        float(values.min(initial=0)) >= -MAX_MAGNITUDE
        and float(values.max(initial=0)) <= MAX_MAGNITUDE
    )


def _format_location(mask: np.ndarray) -> str:
    """Return "row i" or "row i, column j" for the first true element of `mask`."""
    element_index = np.unravel_index(mask.argmax(), mask.shape)
    return ", ".join(
        f"{axis_name} {i}" for axis_name, i in zip(("row", "column"), element_index, strict=False)
    )


def _convert_to_csr(X: Any, argument_name: str) -> Any:
    """Return sparse `X` as a validated, contiguous CSR array, reusing its buffers if possible."""
    check_sparse_structure(X, argument_name)
    if X.format != "csr":
        X = X.tocsr()
        check_sparse_structure(X, argument_name)
    entry_count = X.indptr[-1]
    is_compact = len(X.data) == len(X.indices) == entry_count and all(
        array.flags.carray for array in (X.data, X.indices, X.indptr)
    )
    if is_compact and type(X) is scipy.sparse.csr_array and X.dtype == np.float64:
        return X
    csr_matrix = scipy.sparse.csr_array(X.shape)
    csr_matrix.data = np.ascontiguousarray(convert_to_numbers(X.data[:entry_count], argument_name))
    csr_matrix.indices = np.ascontiguousarray(X.indices[:entry_count])
    csr_matrix.indptr = np.ascontiguousarray(X.indptr)
    return csr_matrix
