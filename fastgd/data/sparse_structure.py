"""Validate the index arrays of SciPy sparse matrices.

Neither the kernels nor SciPy's format conversions check bounds. Each `_find_*_error` function
returns a description of the first inconsistency, or None.
"""

from typing import Any

import numpy as np

from fastgd.runtime.row_shards import split_rows
from fastgd.runtime.thread_pool import map_reduce_ordered

_INDEX_READ_COST = 1 / 4  # Relative to an elementwise operation on a float64 value.
_INDEX_DTYPES = (np.int32, np.int64)
_DATA_NDIM_BY_FORMAT = {"bsr": 3, "dia": 2}  # The other formats have 1-D `data`.
_MIN_DIAGONAL_OFFSET_LIMIT = 2**30  # Offsets up to this magnitude convert without overflow.


def check_sparse_structure(X: Any, argument_name: str) -> None:
    """Raise ValueError, naming `argument_name`, if the sparse `X` has inconsistent arrays."""
    if error_message := _find_structure_error(X):
        raise ValueError(f"{argument_name} is a damaged {X.format.upper()} matrix: {error_message}")


def view_as_unsigned(indices: np.ndarray) -> np.ndarray:
    """Return a view of the signed `indices` as unsigned integers of the same size."""
    return indices.view(f"u{indices.itemsize}")


def _find_structure_error(X: Any) -> str | None:
    row_count, column_count = X.shape
    if X.format != "dok" and X.data.ndim != _DATA_NDIM_BY_FORMAT.get(X.format, 1):
        return f"data has the invalid shape {X.data.shape}"
    match X.format:
        case "csr":
            return _find_compressed_error(X, row_count, column_count)
        case "csc":
            return _find_compressed_error(X, column_count, row_count)
        case "coo":
            row_error = _find_index_error(X.row, row_count, len(X.data))
            return row_error or _find_index_error(X.col, column_count, len(X.data))
        case "bsr":
            block_height, block_width = X.blocksize
            return _find_compressed_error(X, row_count // block_height, column_count // block_width)
        case "lil":
            return _find_lil_error(X, row_count, column_count)
        case "dia":
            return _find_dia_error(X, max(row_count, column_count, _MIN_DIAGONAL_OFFSET_LIMIT))
    return None


def _find_compressed_error(X: Any, major_size: int, minor_size: int) -> str | None:
    """Describe an inconsistency in the CSR, CSC or BSR matrix `X`, or return None.

    `major_size` is the length of the axis that `X.indptr` spans, and `minor_size` is the exclusive
    upper bound of `X.indices`.
    """
    indptr = X.indptr
    if indptr.dtype not in _INDEX_DTYPES or indptr.shape != (major_size + 1,):
        return f"indptr must be {major_size + 1} int32 or int64 values"
    if X.indices.ndim != 1:
        return f"indices must be 1-D, not of shape {X.indices.shape}"
    entry_count = indptr[-1]
    if indptr[0] != 0 or entry_count > len(X.data) or (indptr[1:] < indptr[:-1]).any():
        return "indptr must be nondecreasing from 0 to the number of entries"
    return _find_index_error(X.indices[:entry_count], minor_size, entry_count)


def _find_lil_error(X: Any, row_count: int, column_count: int) -> str | None:
    if X.rows.shape != (row_count,) or list(map(len, X.rows)) != list(map(len, X.data)):
        return "X.rows and X.data must have equal lengths"
    column_indices = np.array(
        [column_index for row_column_indices in X.rows for column_index in row_column_indices],
        np.int64,
    )
    return _find_index_error(column_indices, column_count, len(column_indices))


def _find_dia_error(X: Any, max_offset: int) -> str | None:
    offsets = X.offsets
    if offsets.dtype not in _INDEX_DTYPES or offsets.shape != X.data.shape[:1]:
        return "offsets must have one int32 or int64 value for each diagonal"
    if ((offsets > max_offset) | (offsets < -max_offset)).any() or not X.data.dtype.isnative:
        return f"offsets must not exceed {max_offset}, and data must have native byte order"
    return None


def _find_index_error(indices: np.ndarray, axis_size: int, entry_count: int) -> str | None:
    """Return an error message unless `indices` has `entry_count` integers in `range(axis_size)`."""
    if indices.dtype not in _INDEX_DTYPES or indices.shape != (entry_count,):
        return f"expected {entry_count} int32 or int64 indices"
    unsigned_indices = view_as_unsigned(indices)  # A negative index exceeds every valid index.
    index_limit = min(axis_size, np.iinfo(indices.dtype).max + 1)
    if entry_count and map_reduce_ordered(
        lambda entry_slice: unsigned_indices[entry_slice].max() >= index_limit,
        split_rows(entry_count, _INDEX_READ_COST),
        None,
    ):
        return f"index {indices[unsigned_indices.argmax()]} is outside 0 to {axis_size - 1}"
    return None
