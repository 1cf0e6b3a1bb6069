"""`DesignMatrix`: the matrix operations that solvers need, for dense, CSR and coded storage.

Its columns are those of X minus `center`, then the intercept's column, then zero padding up to a
multiple of eight. This is the layout of the parameters in `fastgd.kernels`.
"""

import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy

from fastgd.data.coded import CodedArray
from fastgd.data.sparse_structure import view_as_unsigned
from fastgd.jit.memory import allocate_aligned_zeros, round_up_to_padding
from fastgd.kernels.passes import matrix as kernels
from fastgd.kernels.passes.direct_rows import DirectDense
from fastgd.kernels.passes.rows import Coded, Csr, Dense, Tile
from fastgd.runtime.thread_pool import ThreadCount, map_reduce_ordered

_MAX_VALUES_PER_SLICE = 32_768  # Values per BLAS call, so that they fit in the CPU cache.
_MIN_SLICE_ROWS = 256  # BLAS needs this many rows to reach its full throughput.
_CONTINGENCY_BATCH_ROW_COUNT = 16_384  # Rows per batch, to amortize loading a contingency table.
_MAX_PAIRS_PER_COLUMN = 2  # With more Gram matrices per column, outer products are reused.
_GRAM_PADDING_ROWS = 4  # Rows that `add_pair_grams` may write past the end of a matrix.
_VALUES_PER_COPY_SHARD = 400_000  # Values that one thread copies per task.
_PREFETCH_DISTANCE_BYTES = 12_288  # The prefetch distance in a row-major array.
# Rows are prefetched as consecutive if their index range is below this multiple of their number.
_MAX_CONSECUTIVE_SPAN_RATIO = 1.3
_MIN_PREFETCH_ROWS = 4
_MAX_PREFETCH_ROWS = 48
_COLUMN_MAJOR_PREFETCH_ROWS = 32
_MIN_COLUMN_MAJOR_TILE_ROWS = 32  # Several cache lines of each column.
_SPARSE_TILE_ROWS = 64
_COLUMN_MAJOR_CODED_TILE_ROWS = 512  # Each column is read in long contiguous segments.
_NO_ROWS = np.empty((0, 1))
_ALL_COLUMNS = np.empty(0, np.intp)  # The kernels' equivalent of `column_indices=None`.


class DesignMatrix:
    """A view of the rows `row_indices` of `values`, minus `center`. It copies no data."""

    def __init__(self, values: Any, row_indices: np.ndarray, center: np.ndarray) -> None:
        self.values = values
        self.row_indices = row_indices
        self.center = center
        self.column_count: int = values.shape[1]

    @staticmethod
    def from_values(values: Any, row_indices: np.ndarray, center: np.ndarray) -> DesignMatrix:
        """Return an instance of the subclass for the storage format of `values`."""
        if isinstance(values, np.ndarray):
            return DenseMatrix(values, row_indices, center)
        matrix_class = CodedMatrix if isinstance(values, CodedArray) else SparseMatrix
        return matrix_class(values, row_indices, center)

    def make_kernel_rows(self) -> Any:
        """Return X in kernel format.

        Convert a kernel's parameters with `to_kernel_parameters`, and its sums with `center_sums`.
        """
        raise NotImplementedError

    def make_pass_rows(self, w: np.ndarray, stage_count: int) -> Any:
        """Return X in the fastest kernel format for a pass with parameters shaped like `w`.

        `stage_count` is the number of products with each row: 1, or 2 for scores and a gradient.
        """
        return self.make_kernel_rows()

    def get_tile(self, w: np.ndarray) -> Tile:
        """Return the current thread's scratch buffers for computing scores with `w`."""
        raise NotImplementedError

    def gram(
        self, weights: np.ndarray, scale: np.ndarray, column_indices: np.ndarray | None = None
    ) -> np.ndarray:
        """Return `Z' diag(weights) Z` for `Z = to_dense(scale, column_indices)`, `weights > 0`."""
        raise NotImplementedError

    def compute_pair_grams(
        self, weight_factors: np.ndarray, scale: np.ndarray, should_allow_sampling: bool
    ) -> np.ndarray:
        """Return one Gram matrix for each column pair `a > b`, stacked along the last axis.

        Each matrix is `gram(weight_factors[:, a] * weight_factors[:, b], scale)`.

        If `should_allow_sampling` is true, rows of small weight may be subsampled and reweighted.
        """
        raise NotImplementedError

    def to_dense(self, scale: np.ndarray, column_indices: np.ndarray | None = None) -> np.ndarray:
        """Return a float64 copy with each column multiplied by its `scale`.

        `column_indices` must be increasing and end with the intercept's index. None selects all.
        """
        raise NotImplementedError

    def copy_transposed(self) -> np.ndarray:
        """Return a C-ordered float64 copy with one row per column, and one for the intercept.

        It calls no kernel, so it has less overhead on a small matrix.
        """
        column_count = self.column_count
        columns = np.empty((column_count + 1, len(self.row_indices)))
        np.subtract(self._copy_rows().T, self.center[:column_count, None], columns[:column_count])
        columns[column_count] = -self.center[column_count]
        return columns

    def _copy_rows(self) -> np.ndarray:
        """Return `values[row_indices]` as a dense array."""
        raise NotImplementedError

    def take_columns(self, column_indices: np.ndarray, threads: ThreadCount = 1) -> Any:
        """Return a copy of `values[row_indices][:, column_indices]`.

        `column_indices` must be sorted ascending.
        """
        raise NotImplementedError

    def transpose(self) -> Csr:
        """Return an uncentered, transposed copy of sparse rows, in kernel format."""
        raise NotImplementedError

    def _add_stacked_product(self, V: np.ndarray, sums: np.ndarray) -> None:
        """Add the uncentered `X' V` to `sums`."""
        raise NotImplementedError

    def to_kernel_parameters(self, w: np.ndarray) -> np.ndarray:
        """Return `w` in the form from which a kernel computes the scores `matvec(w)`."""
        return w

    def center_sums(self, sums: np.ndarray) -> np.ndarray:
        """Convert a kernel's `sums` of `X' v` to `rmatvec(v)` in place, and return them."""
        return sums

    def select_rows(self, row_selector: slice | np.ndarray) -> DesignMatrix:
        """Return a view of the rows `row_indices[row_selector]`."""
        return type(self)(self.values, self.row_indices[row_selector], self.center)

    def make_row_slices(self, values_per_row: int) -> Iterator[slice]:
        """Return slices of `row_indices` for which `values_per_row` values per row fit in cache."""
        rows_per_slice = max(_MAX_VALUES_PER_SLICE // values_per_row, _MIN_SLICE_ROWS)
        return (
            slice(start_index, start_index + rows_per_slice)
            for start_index in range(0, len(self.row_indices), rows_per_slice)
        )

    def matvec(self, w: np.ndarray) -> np.ndarray:
        """Return `X w`: one score per row and per column of `w`."""
        scores = np.empty((len(self.row_indices), *w.shape[1:]))
        w = self.to_kernel_parameters(w)
        kernels.write_scores(
            self.make_pass_rows(w, 1), self.row_indices, w, self.get_tile(w), scores.reshape(-1)
        )
        return scores

    def rmatvec(self, v: np.ndarray) -> np.ndarray:
        """Return `X' v`, in the shape of the parameters."""
        sums = allocate_aligned_zeros(len(self.center), *v.shape[1:])
        flat_v = np.ascontiguousarray(v).ravel()
        kernels.add_transposed_product(
            self.make_pass_rows(sums, 1), self.row_indices, flat_v, self.get_tile(sums), sums
        )
        return self.center_sums(sums)

    def rmatvec_stacked(self, V: np.ndarray) -> np.ndarray:
        """Return `X' V` in one pass over the rows, for a multiple of `STACK_MULTIPLE` vectors.

        Centering is applied to the sums, not to the rows.
        """
        sums = allocate_aligned_zeros(len(self.center), V.shape[1])
        self._add_stacked_product(V, sums)
        sums[self.column_count :] = 0
        return scipy.linalg.blas.dger(-1, V.sum(axis=0), self.center, a=sums.T, overwrite_a=True).T

    def compute_squared_norms(self, scale: np.ndarray) -> np.ndarray:
        """Return the squared norm of each row, with each column multiplied by its `scale`."""
        squared_norms = np.empty(len(self.row_indices))
        kernels.write_norms(
            self.make_kernel_rows(), self.row_indices, scale, self.get_tile(scale), squared_norms
        )
        return squared_norms


class DenseMatrix(DesignMatrix):
    """An array of any real dtype and memory layout. Kernels center each row as they read it."""

    def make_kernel_rows(self) -> Dense:
        if kernels.is_column_major(self.values):
            return Dense(self.values, self.center, _COLUMN_MAJOR_PREFETCH_ROWS, 1)
        return Dense(self.values, self.center, self._count_prefetch_rows(), 0)

    def make_pass_rows(self, w: np.ndarray, stage_count: int) -> Dense | DirectDense:
        values = self.values
        # Other dtypes are converted to float64 once, in the tile.
        if w.ndim > 1 or values.dtype != np.float64 or not values.flags.c_contiguous:
            return self.make_kernel_rows()
        stage_count *= self.has_consecutive_rows()
        return DirectDense(values, self.center, self._count_prefetch_rows(), stage_count)

    def has_consecutive_rows(self) -> bool:
        """Return whether most rows of `row_indices` are followed in memory by the next one."""
        row_indices = self.row_indices
        if not (len(row_indices) and self.values.flags.c_contiguous):
            return False
        row_span = int(row_indices[-1]) - int(row_indices[0])
        return 0 < row_span < _MAX_CONSECUTIVE_SPAN_RATIO * len(row_indices)

    def _count_prefetch_rows(self) -> int:
        """Return the prefetch distance of a row-major matrix, in rows."""
        row_count = _PREFETCH_DISTANCE_BYTES // (self.column_count * self.values.itemsize + 1)
        return min(max(row_count, _MIN_PREFETCH_ROWS), _MAX_PREFETCH_ROWS)

    def get_tile(self, w: np.ndarray) -> Tile:
        tile_width = len(w)
        # A wider tile has fewer rows, so that it fits in the L1 cache.
        row_count = 64 if tile_width <= 32 else 32 if w.ndim > 1 else 16 if tile_width <= 256 else 4
        if kernels.is_column_major(self.values):
            row_count = max(row_count, _MIN_COLUMN_MAJOR_TILE_ROWS)
        return _get_cached_tile(threading.get_ident(), row_count, tile_width, w.shape[1:])

    def gram(
        self, weights: np.ndarray, scale: np.ndarray, column_indices: np.ndarray | None = None
    ) -> np.ndarray:
        no_residuals = kernels.Residuals(scale, _NO_ROWS, _NO_ROWS)
        return self.compute_augmented_gram(weights, scale, no_residuals, column_indices)

    def compute_augmented_gram(
        self,
        weights: np.ndarray,
        scale: np.ndarray,
        residuals: kernels.Residuals,
        column_indices: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the matrix of `gram`, with any `residuals` as an additional last column of `Z`.

        With `residuals`, `column_indices` must be None. Empty `weights` are 1.
        """
        gram_size = self.column_count + 1 if column_indices is None else len(column_indices)
        gram_size += len(residuals.y) > 0
        padded_size = _round_up_to_panel_width(gram_size)
        buffer_width = max(_round_up_to_panel_width(len(self.center)), padded_size)
        row_buffer = allocate_aligned_zeros(kernels.GRAM_PANEL_ROW_COUNT, buffer_width)
        upper_triangle = allocate_aligned_zeros(padded_size, padded_size)
        gram = np.empty((gram_size, gram_size))
        kernels.write_dense_gram(
            self.make_kernel_rows(),
            self.row_indices,
            np.ascontiguousarray(weights),
            scale,
            _ALL_COLUMNS if column_indices is None else column_indices,
            residuals,
            row_buffer,
            upper_triangle,
            gram,
        )
        return gram

    def compute_pair_grams(
        self, weight_factors: np.ndarray, scale: np.ndarray, should_allow_sampling: bool
    ) -> np.ndarray:
        gram_size = self.column_count + 1
        pair_count = math.comb(weight_factors.shape[1], 2)
        if pair_count > _MAX_PAIRS_PER_COLUMN * gram_size:
            return self._compute_blas_pair_grams(weight_factors, scale)
        padded_size = _round_up_to_panel_width(gram_size)
        row_buffer = allocate_aligned_zeros(kernels.GRAM_PANEL_ROW_COUNT, padded_size)
        upper_triangles = allocate_aligned_zeros(
            pair_count, gram_size + _GRAM_PADDING_ROWS, padded_size
        )
        for row_slice in self.make_row_slices(gram_size // 4 + 1):
            Z = np.ascontiguousarray(self.select_rows(row_slice).to_dense(scale))
            slice_factors = weight_factors[row_slice].T.copy()
            kernels.add_pair_grams(
                Z, slice_factors, should_allow_sampling, row_buffer, upper_triangles
            )
        grams = np.empty((pair_count, gram_size, gram_size))
        for upper_triangle, gram in zip(upper_triangles, grams, strict=True):
            kernels.mirror_upper_triangle(upper_triangle, gram)
        return grams.T

    def _compute_blas_pair_grams(self, weight_factors: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Return the result of `compute_pair_grams` for `weight_factors` and `scale`, using BLAS.

        Each row's outer product is computed once and reused for all column pairs.
        """
        gram_size = self.column_count + 1
        pair_count = math.comb(weight_factors.shape[1], 2)
        i, j = np.tril_indices(gram_size)
        lower_triangle_sums = 0.0
        for row_slice in self.make_row_slices(pair_count):
            Z = self.select_rows(row_slice).to_dense(scale).T.copy()
            lower_triangle_sums += (Z[i] * Z[j]) @ _multiply_column_pairs(
                weight_factors[row_slice]
            ).T
        grams = np.empty((gram_size, gram_size, pair_count))
        grams[i, j] = lower_triangle_sums
        grams[j, i] = lower_triangle_sums
        return grams

    def take_columns(self, column_indices: np.ndarray, threads: ThreadCount = 1) -> np.ndarray:
        output_array = np.empty((len(self.row_indices), len(column_indices)), self.values.dtype)
        unsigned_indices = column_indices.astype(np.uintp)

        def copy_shard(shard: slice) -> None:
            row_indices = self.row_indices[shard]
            kernels.take_dense_columns(
                self.values, row_indices, unsigned_indices, output_array[shard]
            )

        map_reduce_ordered(
            copy_shard, _make_copy_shards(len(output_array), output_array.size), threads
        )
        return output_array

    def _copy_rows(self) -> np.ndarray:
        return copy_dense_rows(self.values, self.row_indices)

    def _add_stacked_product(self, V: np.ndarray, sums: np.ndarray) -> None:
        kernels.add_dense_stacked_product(self.values, self.row_indices, V, sums)

    def to_dense(self, scale: np.ndarray, column_indices: np.ndarray | None = None) -> np.ndarray:
        padded_rows = self.gather_rows(self.row_indices, np.ones(len(self.row_indices)), scale)
        if column_indices is None:
            return padded_rows[:, : self.column_count + 1]
        return padded_rows.take(column_indices, axis=1)

    def gather_rows(
        self, row_indices: np.ndarray, row_factors: np.ndarray, scale: np.ndarray
    ) -> np.ndarray:
        """Return the rows `row_indices`, centered, padded and scaled.

        Element `(i, j)` is multiplied by `row_factors[i] * scale[j]`.
        """
        output_array = np.empty((len(row_indices), len(self.center)))
        kernels.copy_rows(self.make_kernel_rows(), row_indices, row_factors, scale, output_array)
        return output_array


class SparseMatrix(DesignMatrix):
    """A CSR array. Kernels read it uncentered, and `center` is folded into the intercept.

    `gram` and `to_dense` center only stored entries: every row must store each column whose
    `center` is not 0. `compute_squared_norms` does not center X.
    """

    def make_kernel_rows(self) -> Any:
        intercept_value = -float(self.center[self.column_count])
        return _make_csr(self.values, self.column_count, intercept_value)

    def get_tile(self, w: np.ndarray) -> Tile:
        return _get_cached_tile(threading.get_ident(), _SPARSE_TILE_ROWS, 0, w.shape[1:])

    def to_kernel_parameters(self, w: np.ndarray) -> np.ndarray:
        return uncenter_parameters(w, self.center, self.column_count) if self._is_centered else w

    def center_sums(self, sums: np.ndarray) -> np.ndarray:
        if self._is_centered:
            column_count = self.column_count
            sums[:column_count] -= np.multiply.outer(self.center[:column_count], sums[column_count])
        return sums

    def gram(
        self, weights: np.ndarray, scale: np.ndarray, column_indices: np.ndarray | None = None
    ) -> np.ndarray:
        index_map, gram_size = self._make_index_map(column_indices)
        half_gram = np.zeros((gram_size, gram_size))
        X = self.make_kernel_rows()
        buffers = _allocate_sparse_row_buffers(gram_size)
        kernels.add_sparse_gram(
            X, self.row_indices, weights, index_map, self.center, scale, *buffers, half_gram
        )
        return half_gram + half_gram.T

    def compute_pair_grams(
        self, weight_factors: np.ndarray, scale: np.ndarray, should_allow_sampling: bool
    ) -> np.ndarray:
        index_map, gram_size = self._make_index_map(None)
        pair_count = math.comb(weight_factors.shape[1], 2)
        half_grams = np.zeros((gram_size, gram_size, pair_count))
        X = self.make_kernel_rows()
        buffers = _allocate_sparse_row_buffers(gram_size)
        for row_slice in self.make_row_slices(pair_count):
            row_indices = self.row_indices[row_slice]
            pair_weights = _multiply_column_pairs(weight_factors[row_slice]).T.copy()
            kernels.add_sparse_grams(
                X, row_indices, pair_weights, index_map, self.center, scale, *buffers, half_grams
            )
        return half_grams + half_grams.swapaxes(0, 1)

    def to_dense(self, scale: np.ndarray, column_indices: np.ndarray | None = None) -> np.ndarray:
        if column_indices is None:
            column_indices = np.arange(self.column_count + 1)
        submatrix = self.values[self.row_indices].tocsr()[:, column_indices[:-1]]
        padded_rows = np.pad(submatrix.astype(np.float64).toarray(), [(0, 0), (0, 1)])
        return (padded_rows - self.center[column_indices]) * scale[column_indices]

    def take_columns(self, column_indices: np.ndarray, threads: ThreadCount = 1) -> Any:
        row_count = len(self.row_indices)
        column_count = len(column_indices)
        source_csr = self.make_kernel_rows()
        index_map = np.full(self.column_count, -1, np.int32)
        index_map[column_indices] = np.arange(column_count)
        index_dtype = np.int32 if self.values.nnz < 2**31 else np.int64
        indptr = np.zeros(row_count + 1, index_dtype)
        entry_counts = indptr[1:]
        shards = _make_copy_shards(row_count, self.values.nnz)

        def count_entries(shard: slice) -> None:
            kernels.count_sparse_entries(
                source_csr, self.row_indices[shard], index_map, entry_counts[shard]
            )

        def copy_entries(shard: slice) -> None:
            shard_destination = destination_csr._replace(
                indptr=destination_csr.indptr[shard.start :]
            )
            kernels.take_sparse_columns(
                source_csr, self.row_indices[shard], index_map, shard_destination
            )

        map_reduce_ordered(count_entries, shards, threads)
        indptr[:] = indptr.cumsum()
        data = np.empty(indptr[-1], self.values.dtype)
        indices = np.empty(indptr[-1], index_dtype)
        destination_csr = Csr(
            data, view_as_unsigned(indices), view_as_unsigned(indptr), column_count, 0.0
        )
        map_reduce_ordered(copy_entries, shards, threads)
        return scipy.sparse.csr_array((data, indices, indptr), (row_count, column_count))

    def transpose(self) -> Csr:
        if np.array_equal(self.row_indices, np.arange(self.values.shape[0])):
            X = self.values.tocsr().tocsc()
        else:
            X = self.take_columns(np.arange(self.column_count)).tocsc()
        X.data = X.data.astype(np.float64, copy=False)  # Sums of small integer types overflow.
        X.sum_duplicates()
        return _make_csr(X, len(self.row_indices), 0.0)

    def _copy_rows(self) -> np.ndarray:
        X = self.values
        row_indices = self.row_indices
        if X.shape[0] > len(row_indices):  # SciPy's indexing is slow, so it is used only for folds.
            X = X[row_indices]
            row_indices = np.arange(len(row_indices))
        if X.dtype != np.float64:  # Sums of duplicate entries would overflow a small integer type.
            X = X.tocsr().astype(np.float64)
        return X.toarray().take(row_indices, axis=0)

    def _add_stacked_product(self, V: np.ndarray, sums: np.ndarray) -> None:
        kernels.add_sparse_stacked_product(self.make_kernel_rows(), self.row_indices, V, sums)

    @functools.cached_property
    def _is_centered(self) -> bool:
        return bool(self.center[: self.column_count].any())

    def _make_index_map(self, column_indices: np.ndarray | None) -> tuple[np.ndarray, int]:
        """Return `(index_map, selected_count)` for `column_indices`, where None selects all.

        `index_map[j]` is the index of column `j` in `column_indices`, or -1 if absent.
        """
        if column_indices is None:
            return np.arange(self.column_count + 1), self.column_count + 1
        index_map = np.full(self.column_count + 1, -1)
        index_map[column_indices] = np.arange(len(column_indices))
        return index_map, len(column_indices)


class CodedMatrix(SparseMatrix):
    """A `CodedArray`, which solvers may treat as a sparse matrix."""

    def make_kernel_rows(self) -> Coded:
        X = self.values
        intercept_value = -float(self.center[self.column_count])
        return Coded(
            X.numbers.T,
            X.numeric_column_indices,
            X.codes.T,
            X.factor_indices,
            X.is_row_major,
            self.column_count,
            intercept_value,
        )

    def get_tile(self, w: np.ndarray) -> Tile:
        should_read_columns = w.ndim == 1 and not self.values.is_row_major
        row_count = _COLUMN_MAJOR_CODED_TILE_ROWS if should_read_columns else _SPARSE_TILE_ROWS
        return _get_cached_tile(threading.get_ident(), row_count, 0, w.shape[1:])

    def gram(
        self, weights: np.ndarray, scale: np.ndarray, column_indices: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the Gram matrix of `DesignMatrix.gram`, computed block by block.

        The numeric block uses BLAS, the categorical block uses contingency tables, and the
        off-diagonal block sums the numeric columns by level. `weights` multiplies the rows, `scale`
        multiplies the columns, and `column_indices` selects the columns.
        """
        index_map, gram_size = self._make_index_map(column_indices)
        X = self.make_kernel_rows()
        row_count = len(self.row_indices)
        sqrt_weights = np.sqrt(weights)

        # The intercept is treated as the last numeric column.
        numeric_column_indices = np.append(X.numeric_column_indices, self.column_count)
        numeric_width = round_up_to_padding(len(numeric_column_indices))
        numeric_center, numeric_scale = np.zeros((2, numeric_width))
        numeric_center[: len(numeric_column_indices)] = self.center[numeric_column_indices]
        numeric_scale[: len(numeric_column_indices)] = scale[numeric_column_indices]
        numeric_matrix = DenseMatrix(self.values.numbers, self.row_indices, numeric_center)

        # An excluded column maps to index 0 with scale 0, so that it contributes nothing.
        level_index_map = np.maximum(index_map, 0)
        level_scale = scale[: len(index_map)] * (index_map >= 0)
        buffer_shape = len(X.codes), min(_CONTINGENCY_BATCH_ROW_COUNT, row_count)
        level_indices = np.empty(buffer_shape, np.uint32)
        level_values = np.empty(buffer_shape)

        gram = np.zeros((gram_size, gram_size))
        off_diagonal_block = allocate_aligned_zeros(gram_size, numeric_width)
        numeric_gram = np.zeros((numeric_width, numeric_width))
        for start_index in range(0, row_count, _CONTINGENCY_BATCH_ROW_COUNT):
            batch_slice = slice(start_index, start_index + _CONTINGENCY_BATCH_ROW_COUNT)
            row_indices = self.row_indices[batch_slice]
            batch_sqrt_weights = sqrt_weights[batch_slice]
            kernels.copy_codes(
                X,
                row_indices,
                batch_sqrt_weights,
                level_index_map,
                self.center,
                level_scale,
                level_indices,
                level_values,
            )
            kernels.add_pair_sums(level_indices, level_values, len(row_indices), gram)
            for row_slice in numeric_matrix.select_rows(batch_slice).make_row_slices(numeric_width):
                Z = numeric_matrix.gather_rows(
                    row_indices[row_slice], batch_sqrt_weights[row_slice], numeric_scale
                )
                numeric_gram += Z.T @ Z
                kernels.add_level_sums(
                    level_indices, level_values, row_slice.start, Z, off_diagonal_block
                )
        kernels.mirror_upper_triangle(gram, gram)

        selected_indices = np.flatnonzero(index_map[numeric_column_indices] >= 0)
        gram_indices = index_map[numeric_column_indices[selected_indices]]
        off_diagonal_block[gram_indices] = numeric_gram[selected_indices]
        gram[:, gram_indices] = off_diagonal_block[:, selected_indices]
        gram[gram_indices] = off_diagonal_block[:, selected_indices].T
        return gram


def copy_dense_rows(X: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    """Return `X[row_indices]`. `take` is faster, but would copy all of a strided `X`."""
    return X.take(row_indices, axis=0) if X.flags.c_contiguous else X[row_indices]


def _round_up_to_panel_width(column_count: int) -> int:
    """Round `column_count` up to a multiple of `GRAM_PANEL_WIDTH`."""
    return column_count + -column_count % kernels.GRAM_PANEL_WIDTH


def _make_csr(X: Any, column_count: int, intercept_value: float) -> Csr:
    """Return a kernel-format view of the arrays of the compressed sparse matrix `X`."""
    indices = view_as_unsigned(X.indices)
    return Csr(X.data, indices, view_as_unsigned(X.indptr), column_count, intercept_value)


def _allocate_sparse_row_buffers(gram_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the buffers in which the sparse Gram kernels gather one row's values and indices."""
    return np.zeros(gram_size), np.zeros((2, gram_size), np.intp)


def _multiply_column_pairs(weight_factors: np.ndarray) -> np.ndarray:
    """Return a matrix with the row `weight_factors[:, a] * weight_factors[:, b]` per `a > b`."""
    a, b = np.tril_indices(weight_factors.shape[1], -1)
    transposed_factors = weight_factors.T.copy()
    return transposed_factors[a] * transposed_factors[b]


def _make_copy_shards(row_count: int, value_count: int) -> list[slice]:
    """Split `row_count` rows with `value_count` values in total into slices for copy tasks."""
    rows_per_slice = max(row_count * _VALUES_PER_COPY_SHARD // max(value_count, 1), 1)
    return [
        slice(start_index, start_index + rows_per_slice)
        for start_index in range(0, row_count, rows_per_slice)
    ]


def uncenter_parameters(w: np.ndarray, center: np.ndarray, column_count: int) -> np.ndarray:
    """Return a copy of `w` with the intercept adjusted for uncentered columns.

    The dot product of `center` and the coefficients is subtracted from `w[column_count]`.
    """
    w = w.copy()
    w[column_count] -= np.einsum("i,i...", center[:column_count], w[:column_count])
    return w


def allocate_tile(row_count: int, tile_width: int, output_shape: tuple[int, ...]) -> Tile:
    """Return scratch buffers for `row_count` rows of `tile_width` values, and for their scores."""
    scores = allocate_aligned_zeros(row_count, *output_shape)
    derivatives = allocate_aligned_zeros(row_count, *output_shape)
    y = allocate_aligned_zeros(scores.size)
    row_weights = allocate_aligned_zeros(scores.size)
    row_buffer = allocate_aligned_zeros(row_count, tile_width)
    return Tile(
        row_buffer, scores, derivatives, scores.ravel(), derivatives.ravel(), y, row_weights
    )


@functools.lru_cache(maxsize=128)
def _get_cached_tile(
    thread_id: int, row_count: int, tile_width: int, output_shape: tuple[int, ...]
) -> Tile:
    """Return a cached tile. `thread_id` is in the cache key, so threads never share a tile."""
    return allocate_tile(row_count, tile_width, output_shape)
