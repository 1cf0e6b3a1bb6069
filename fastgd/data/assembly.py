"""Assemble the entries of a table's terms into a dense or sparse design matrix."""

import functools
import itertools
from typing import Any

import numpy as np
import scipy

from fastgd.data.coded import get_memory_order
from fastgd.data.terms import Entries
from fastgd.runtime.row_shards import MIN_PARALLEL_COLUMN_LENGTH, split_rows
from fastgd.runtime.thread_pool import map_reduce_ordered

# (start_column_index, entries): an entry's column index is `start_column_index` plus any code.
type PositionedEntries = list[tuple[int, Entries]]

_MIN_SHARD_ROW_COUNT = 4096  # Amortizes the overhead of one NumPy call per column and shard.
_MAX_DENSE_FEATURES_PER_TERM = 4
_DENSE_FEATURE_ALLOWANCE = 32  # Dense features allowed in addition to the per-term limit.


def should_use_sparse(feature_count: int, term_count: int) -> bool:
    """Return whether to use CSR storage for `feature_count` columns.

    Each row has about `term_count` nonzero entries.
    """
    return feature_count > _MAX_DENSE_FEATURES_PER_TERM * term_count + _DENSE_FEATURE_ALLOWANCE


def assemble_matrix(
    indexed_entries: PositionedEntries, shape: tuple[int, int], is_sparse: bool
) -> Any:
    """Return `indexed_entries` as a matrix of `shape`.

    The matrix is a CSR array if `is_sparse` or any column is sparse, and otherwise a dense array.
    """
    dtype = _select_float_dtype(
        [entries.values for _, entries in indexed_entries if entries.values is not None]
    )
    if any(entries.row_indices is not None for _, entries in indexed_entries):
        return _assemble_sparse_columns(indexed_entries, shape, dtype)
    return (_assemble_csr_matrix if is_sparse else _assemble_dense_matrix)(
        indexed_entries, shape, dtype
    )


def replace_csr_arrays(
    template: scipy.sparse.csr_array, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray
) -> scipy.sparse.csr_array:
    """Return a CSR array like `template` that shares the valid `data`, `indices` and `indptr`.

    SciPy's constructor may copy them, and its checks take as long as assembling 20,000 entries.
    """
    X = object.__new__(type(template))
    vars(X).update(vars(template), data=data, indices=indices, indptr=indptr)
    return X


@functools.lru_cache(maxsize=4)
def _make_csr_template(shape: tuple[int, int]) -> scipy.sparse.csr_array:
    """Return a template of `shape` for `replace_csr_arrays`, whose own arrays are empty."""
    X = scipy.sparse.csr_array(shape)
    return replace_csr_arrays(X, X.data, X.indices, X.indices)


def stack_columns(columns: list[Any], row_count: int, is_row_major: bool) -> np.ndarray:
    """Return the numeric `columns` as a float array of shape `(row_count, len(columns))`."""
    shape = (row_count, len(columns))
    stacked_columns = np.empty(shape, _select_float_dtype(columns), get_memory_order(is_row_major))
    if not is_row_major:
        _copy_columns(stacked_columns.T, list(enumerate(columns)))
        return stacked_columns

    def copy_rows(row_slice: slice) -> None:
        for j, column_values in enumerate(columns):
            stacked_columns[row_slice, j] = column_values[row_slice]

    map_reduce_ordered(copy_rows, split_rows(*shape, _MIN_SHARD_ROW_COUNT), None)
    return stacked_columns


def _copy_columns(transposed_matrix: np.ndarray, indexed_columns: list[tuple[int, Any]]) -> None:
    """Set `transposed_matrix[j] = values` for each `(j, values)` in `indexed_columns`."""
    row_count = transposed_matrix.shape[1]
    if row_count < MIN_PARALLEL_COLUMN_LENGTH or not indexed_columns:
        for j, values in indexed_columns:
            transposed_matrix[j] = values
        return

    def copy_tile(tile: tuple[tuple[int, Any], slice]) -> None:
        (j, values), row_slice = tile
        transposed_matrix[j, row_slice] = values[row_slice]

    tiles = list(itertools.product(indexed_columns, split_rows(row_count)))
    map_reduce_ordered(copy_tile, tiles, None)


def _select_float_dtype(columns: list[np.ndarray]) -> type[np.floating]:
    """Return float32 if one of `columns` has that dtype and all promote to it, or else float64."""
    dtypes = {column.dtype for column in columns}
    is_float32 = np.dtype(np.float32) in dtypes and np.result_type(*dtypes) == np.float32
    return np.float32 if is_float32 else np.float64


def _assemble_dense_matrix(
    indexed_entries: PositionedEntries, shape: tuple[int, int], dtype: type[np.floating]
) -> np.ndarray:
    """Return `indexed_entries` as a column-major array."""
    numeric_columns = [(j, values) for j, (codes, values, _) in indexed_entries if codes is None]
    coded_entries = [pair for pair in indexed_entries if pair[1].codes is not None]
    transposed_matrix = (np.zeros if coded_entries else np.empty)(shape[::-1], dtype)
    _copy_columns(transposed_matrix, numeric_columns)

    def add_coded_entries(row_slice: slice) -> None:
        transposed_rows = transposed_matrix[:, row_slice]
        for start_column_index, entries in coded_entries:
            codes, values = _slice_entries(entries, row_slice)
            row_indices = (codes >= 0).nonzero()[0]
            column_indices = start_column_index + codes[row_indices]
            transposed_rows[column_indices, row_indices] += (
                1 if values is None else values[row_indices]
            )

    if coded_entries:
        map_reduce_ordered(add_coded_entries, split_rows(*shape, _MIN_SHARD_ROW_COUNT), None)
    return transposed_matrix.T


def _slice_entries(entries: Entries, row_slice: slice) -> tuple[Any, Any]:
    """Return the codes and the values of `entries` in `row_slice`. Either may be None."""
    codes, values, _ = entries
    return (
        None if codes is None else codes[row_slice],
        None if values is None else values[row_slice],
    )


def _assemble_csr_matrix(
    indexed_entries: PositionedEntries, shape: tuple[int, int], dtype: type[np.floating]
) -> scipy.sparse.csr_array:
    """Return `indexed_entries` as a CSR array of `shape` and `dtype`.

    Each row stores `len(indexed_entries)` entries. A negative code (an unknown level) stores a 0.
    """
    row_count, column_count = shape
    entry_count = row_count * len(indexed_entries)
    index_dtype = np.int32 if max(entry_count, column_count) < 2**31 else np.int64
    data = np.empty((row_count, len(indexed_entries)), dtype)
    indices = np.empty(data.shape, index_dtype)
    start_column_indices = np.array([[start] for start, _ in indexed_entries], index_dtype)
    has_values = any(entries.values is not None for _, entries in indexed_entries)

    def fill_rows(row_slice: slice) -> None:
        # Contiguous writes and one transposition are faster than strided writes.
        transposed_indices = np.empty(indices[row_slice].shape[::-1], index_dtype)
        for j, (_, entries) in enumerate(indexed_entries):
            transposed_indices[j] = 0 if entries.codes is None else entries.codes[row_slice]
        is_known = transposed_indices >= 0 if transposed_indices.min(initial=0) < 0 else None
        if is_known is not None:
            transposed_indices *= is_known
        transposed_indices += start_column_indices
        indices[row_slice] = transposed_indices.T
        if is_known is None and not has_values:
            data[row_slice] = 1
            return
        transposed_data = np.empty(transposed_indices.shape, dtype)
        for j, (_, entries) in enumerate(indexed_entries):
            transposed_data[j] = 1 if entries.values is None else entries.values[row_slice]
        if is_known is not None:
            transposed_data *= is_known
        data[row_slice] = transposed_data.T

    row_slices = split_rows(row_count, len(indexed_entries), _MIN_SHARD_ROW_COUNT)
    map_reduce_ordered(fill_rows, row_slices, None)
    indptr = np.arange(0, entry_count + 1, len(indexed_entries), dtype=index_dtype)
    return replace_csr_arrays(_make_csr_template(shape), data.ravel(), indices.ravel(), indptr)


def _assemble_sparse_columns(
    indexed_entries: PositionedEntries, shape: tuple[int, int], dtype: type[np.floating]
) -> scipy.sparse.csr_array:
    """Return `indexed_entries`, which include sparse columns, as a CSR array of `shape`."""
    triplets = []
    for start_column_index, (codes, values, row_indices) in indexed_entries:
        if row_indices is None:
            row_indices = np.flatnonzero(np.asarray(values) if codes is None else codes >= 0)
            values = np.ones(len(row_indices)) if values is None else values[row_indices]
        if codes is None:
            column_indices = np.full(len(row_indices), start_column_index)
        else:
            column_indices = start_column_index + codes[row_indices]
        triplets.append((values, row_indices, column_indices))
    values, row_indices, column_indices = map(np.concatenate, zip(*triplets, strict=True))
    return scipy.sparse.csr_array((values.astype(dtype), (row_indices, column_indices)), shape)
