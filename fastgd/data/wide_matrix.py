"""`WideMatrix`: the products of a design matrix with more columns than rows, on several threads."""

import math

import numpy as np
from numpy.typing import DTypeLike

from fastgd.data.block import convert_to_csr, count_stored_entries
from fastgd.data.gram import compute_gram
from fastgd.data.matrix import DenseMatrix, DesignMatrix, SparseMatrix
from fastgd.kernels.passes.matrix import copy_columns
from fastgd.runtime.partitioning import split_range
from fastgd.runtime.row_shards import split_rows
from fastgd.runtime.thread_pool import ThreadCount, map_reduce_ordered

_MIN_SLICE_COLUMN_COUNT = 1280  # A slice of this many columns amortizes adding its product.
_MIN_PARALLEL_PRODUCT_COUNT = 4_000_000  # Fewer multiplications do not amortize a second thread.
_MIN_SHARD_ROW_COUNT = 128  # A shard of this many rows amortizes a vector of all columns.


class WideMatrix:
    """Multiplies `design_matrix` by its transpose or by vectors, without copying all of it.

    A dense matrix is copied in slices of columns, which `threads` multiply with BLAS.
    """

    def __init__(self, design_matrix: DesignMatrix, threads: ThreadCount) -> None:
        self.design_matrix = design_matrix
        self.threads = threads
        self.row_count = len(design_matrix.row_indices)
        self.is_dense = isinstance(design_matrix, DenseMatrix)
        entry_count = count_stored_entries(design_matrix.values)
        self.row_slices = split_rows(self.row_count, entry_count / 2, _MIN_SHARD_ROW_COUNT)

    def compute_row_gram(self, scale: np.ndarray, dtype: DTypeLike = np.float64) -> np.ndarray:
        """Return the float64 matrix `X diag(scale^2) X'`, for a `scale` shaped like the parameters.

        Columns whose `scale` is 0 are not read. Dense columns are multiplied in `dtype`. A sparse
        matrix must not be centered.
        """
        column_indices = np.flatnonzero(scale)
        if not len(column_indices):
            return np.zeros((self.row_count, self.row_count))
        if not self.is_dense:
            return self._compute_sparse_row_gram(scale, column_indices)

        def multiply_slice(index_slice: slice) -> np.ndarray:
            columns = self._copy_columns(column_indices[index_slice], scale, dtype)
            return columns @ columns.T

        index_slices = self._split_columns(len(column_indices), self.row_count // 2)
        row_gram = map_reduce_ordered(multiply_slice, index_slices, self.threads)
        return row_gram.astype(np.float64, copy=False)

    def multiply(self, w: np.ndarray) -> np.ndarray:
        """Return `X w`, for a matrix `w` of padded parameters."""
        design_matrix = self.design_matrix
        if self._should_use_blas(w):
            return map_reduce_ordered(
                lambda column_slice: self._copy_slice(column_slice) @ w[column_slice],
                self._split_columns(design_matrix.column_count + 1, w.shape[1]),
                self.threads,
            )
        scores = np.empty((self.row_count, w.shape[1]))
        kernel_w = _to_kernel_shape(w)

        def write_scores(row_slice: slice) -> None:
            _to_kernel_shape(scores)[row_slice] = design_matrix.select_rows(row_slice).matvec(
                kernel_w
            )

        map_reduce_ordered(write_scores, self.row_slices, self.threads)
        return scores

    def multiply_transposed(self, V: np.ndarray) -> np.ndarray:
        """Return `X' V`, with a row for each padded parameter, for a matrix `V`."""
        design_matrix = self.design_matrix
        if not self._should_use_blas(V):
            kernel_V = _to_kernel_shape(V)
            return map_reduce_ordered(
                lambda row_slice: design_matrix.select_rows(row_slice).rmatvec(kernel_V[row_slice]),
                self.row_slices,
                self.threads,
            ).reshape(-1, V.shape[1])
        products = np.zeros((len(design_matrix.center), V.shape[1]))

        def write_products(column_slice: slice) -> None:
            np.matmul(self._copy_slice(column_slice).T, V, products[column_slice])

        column_slices = self._split_columns(design_matrix.column_count + 1, V.shape[1])
        map_reduce_ordered(write_products, column_slices, self.threads)
        return products

    def _should_use_blas(self, vectors: np.ndarray) -> bool:
        """Return whether BLAS on copied slices multiplies `vectors` faster than a kernel."""
        return self.is_dense and vectors.shape[1] > 1

    def _split_columns(self, column_count: int, products_per_value: int) -> list[slice]:
        """Return slices of `column_count` columns: an even number, unless the product is small."""
        if column_count * self.row_count * products_per_value < _MIN_PARALLEL_PRODUCT_COUNT:
            return [slice(0, column_count)]
        max_width = max(_MIN_SLICE_COLUMN_COUNT, self.row_count)
        return split_range(
            column_count, min(2 * math.ceil(column_count / max_width / 2), column_count)
        )

    def _copy_slice(self, column_slice: slice) -> np.ndarray:
        """Return the centered columns `column_slice`."""
        column_indices = np.arange(column_slice.start, column_slice.stop)
        return self._copy_columns(column_indices, np.ones(column_slice.stop), np.float64)

    def _copy_columns(
        self, column_indices: np.ndarray, scale: np.ndarray, dtype: DTypeLike
    ) -> np.ndarray:
        """Return the centered columns `column_indices` in `dtype`, multiplied by their `scale`."""
        design_matrix = self.design_matrix
        columns = np.empty((self.row_count, len(column_indices)), dtype)
        copy_columns(
            design_matrix.values,
            design_matrix.row_indices,
            np.ones(self.row_count),
            column_indices.astype(np.uintp),
            design_matrix.center[column_indices],
            scale[column_indices],
            columns,
        )
        return columns

    def _compute_sparse_row_gram(self, scale: np.ndarray, column_indices: np.ndarray) -> np.ndarray:
        """Return `compute_row_gram(scale)`, as the weighted Gram matrix of the transposed rows."""
        design_matrix = self.design_matrix
        row_indices = design_matrix.row_indices
        stored_indices = column_indices[column_indices < design_matrix.column_count]
        transposed_matrix = SparseMatrix(
            convert_to_csr(design_matrix.values)[row_indices].T.tocsr(),
            stored_indices.astype(row_indices.dtype),
            np.zeros(self.row_count + 1),
        )
        weights = scale[stored_indices] ** 2
        gram = compute_gram(
            transposed_matrix, weights, np.ones(self.row_count + 1), None, self.threads
        )
        return gram[:-1, :-1] + scale[design_matrix.column_count] ** 2


def _to_kernel_shape(vectors: np.ndarray) -> np.ndarray:
    """Return a view of the matrix `vectors`, which is 1-D if it has one column."""
    return vectors[:, 0] if vectors.shape[1] == 1 else vectors
