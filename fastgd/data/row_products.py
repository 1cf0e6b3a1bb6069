"""Multiply the rows of a design matrix by coefficients, without a compiled kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from fastgd.runtime.blas_threads import limit_blas_threads
from fastgd.runtime.row_shards import SHARD_ELEMENT_COUNT, map_row_shards, split_rows
from fastgd.runtime.thread_pool import get_thread_count

# Maps the float64 products of some rows, which it may overwrite, and their slice to an output.
type ProductTransform = Callable[[np.ndarray, slice], np.ndarray]

_ALL_ROWS = slice(None)
_MIN_SPARSE_SHARD_COUNT = 4  # Fewer shards do not amortize slicing sparse rows.
_GEMM_ROW_COUNT = 256  # This many rows amortize BLAS's packing of a coefficient matrix.
# Each thread casts one shard to float64 at a time. These limit the total size of those copies.
_MIN_CAST_THREADS = 4
_SHARDS_PER_CAST_THREAD = 20


def map_row_products(X: Any, coef: np.ndarray, transform: ProductTransform) -> np.ndarray:
    """Return `transform(X @ coef, row_slice)`, evaluated on shards of rows if `X` is large.

    `X` is an ndarray, a CSR array or a `CodedArray`. The product is computed in float64.
    """
    row_count = X.shape[0]
    output_count = coef.shape[1] if coef.ndim == 2 else 1
    element_count = X.size + row_count * output_count
    min_shard_count = 1 if isinstance(X, np.ndarray) else _MIN_SPARSE_SHARD_COUNT
    if element_count <= min_shard_count * SHARD_ELEMENT_COUNT or not row_count:
        with np.errstate(invalid="ignore", over="ignore"):
            products = X.dot(coef) if isinstance(X, np.ndarray) else X @ coef
        return transform(products, _ALL_ROWS)
    contiguous_coef = np.ascontiguousarray(coef)  # Otherwise SciPy copies it for each shard.

    def compute_rows(row_slice: slice) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            products = _multiply_coefficients(_slice_rows(X, row_slice), contiguous_coef)
        return transform(products, row_slice)

    min_row_count = min(output_count, _GEMM_ROW_COUNT)
    row_slices = split_rows(row_count, element_count / row_count, min_row_count)
    thread_count = get_thread_count()
    if X.dtype != np.float64:
        max_thread_count = max(len(row_slices) // _SHARDS_PER_CAST_THREAD, _MIN_CAST_THREADS)
        thread_count = min(thread_count, max_thread_count)
    with limit_blas_threads():
        return map_row_shards(compute_rows, row_slices, thread_count)


def _multiply_coefficients(X: Any, coef: np.ndarray) -> np.ndarray:
    """Return `X @ coef`. `matmul` is slow on one column, and `dot` copies a strided array."""
    return X.dot(coef) if isinstance(X, np.ndarray) and X.shape[1] == 1 else X @ coef


def _slice_rows(X: Any, row_slice: slice) -> Any:
    """Return the rows `row_slice` of `X`, in float64 if `X` is dense."""
    if isinstance(X, np.ndarray):
        return X[row_slice].astype(np.float64, copy=False)
    if not scipy.sparse.issparse(X):
        return X[row_slice]
    indptr = X.indptr[row_slice.start : row_slice.stop + 1]
    entry_slice = slice(indptr[0], indptr[-1])
    # Both indexing and the constructor would copy the entries.
    rows = scipy.sparse.csr_array((len(indptr) - 1, X.shape[1]), dtype=X.dtype)
    rows.indptr = indptr - indptr[0]
    rows.indices = X.indices[entry_slice]
    rows.data = X.data[entry_slice]
    return rows
