"""Gram matrices `Z' diag(weights) Z` on several threads, and their costs.

Small and sparse Gram matrices are sums over row shards. A large dense one is also partitioned into
square tiles, so that a thread's memory does not grow with the order of the matrix. The unit of
cost is the time to read one dense value, as in `fastgd.data.block`.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np

from fastgd.data.block import MIN_PARALLEL_COST, count_stored_entries, partition_rows
from fastgd.data.matrix import DenseMatrix, DesignMatrix
from fastgd.kernels.passes.matrix import Residuals, copy_columns
from fastgd.kernels.passes.narrow_gram import add_narrow_gram
from fastgd.runtime.partitioning import MAX_SHARD_COUNT, compute_shard_slices, split_range
from fastgd.runtime.reduction_tree import ReductionTree
from fastgd.runtime.thread_pool import (
    ThreadCount,
    check_cancelled,
    get_thread_count,
    map_reduce_ordered,
)

_DENSE_PRODUCT_COST = 1 / 28  # The cost per entry of a dense row's outer product.
_SPARSE_PRODUCT_COST = 2  # The cost per entry of a sparse row's outer product.
# Added to `_SPARSE_PRODUCT_COST` for each pair of softmax classes.
_CLASS_PAIR_PRODUCT_COST = 1 / 8
_CLASS_PAIR_ROW_COST = 8  # The cost per sparse row and pair of classes.
_SPARSE_ENTRY_COST = 30  # The cost of gathering one entry of a sparse row.
_SPARSE_ROW_COST = 92  # The cost of gathering one sparse row.
_DENSE_ROW_COST = 20  # The cost of gathering one dense row.

_MAX_UNTILED_ORDER = 640  # Above this order, BLAS products of tiles are faster than the kernel.
# The limits on the shape of X for `add_narrow_gram`.
_MAX_NARROW_COLUMN_COUNT = 4
_MIN_NARROW_ROW_COUNT = 20_000
_NARROW_TILE_ROW_COUNT = 480  # A tile of narrow rows fits in the L1 cache.
_MAX_TILE_ORDER = 384
_ROWS_PER_PRODUCT = 256  # The number of rows in one BLAS product.

# Fewer threads run if their buffers would exceed both this fraction of X and this many bytes.
_MAX_BUFFER_FRACTION = 1 / 12
_MIN_BUFFER_LIMIT_BYTES = 32e6
_BUFFER_BYTES_PER_ELEMENT = 24  # A thread has up to three float64 arrays of its result's size.


def estimate_gram_row_cost(entry_count: float, is_sparse: bool, class_count: int = 1) -> float:
    """Return the cost of adding a row of `entry_count` entries to a Hessian.

    `class_count` is the number of softmax classes, or 1 for other losses.
    """
    # About half of the pairs of classes contribute.
    class_pair_count = max(class_count * (class_count - 1) / 4, 1)
    if not is_sparse:
        return class_pair_count * (
            _DENSE_PRODUCT_COST * entry_count**2 + 2 * entry_count + _DENSE_ROW_COST
        )
    product_cost = (
        _SPARSE_PRODUCT_COST + (class_count > 1) * _CLASS_PAIR_PRODUCT_COST * class_count**2
    )
    return (
        product_cost * entry_count**2
        + _SPARSE_ENTRY_COST * entry_count
        + _SPARSE_ROW_COST
        + _CLASS_PAIR_ROW_COST * class_pair_count
    )


def compute_gram(
    design_matrix: DesignMatrix,
    weights: np.ndarray,
    scale: np.ndarray,
    column_indices: np.ndarray | None,
    threads: ThreadCount,
) -> np.ndarray:
    """Return `design_matrix.gram(weights, scale, column_indices)`, computed by `threads`."""
    order = design_matrix.column_count + 1 if column_indices is None else len(column_indices)
    if order > _MAX_UNTILED_ORDER and isinstance(design_matrix, DenseMatrix):
        if column_indices is None:
            column_indices = np.arange(order)
        return _TiledGram(design_matrix, weights, scale, column_indices).compute(threads)
    return _sum_row_shards(
        design_matrix,
        lambda shard, row_slice: shard.gram(weights[row_slice], scale, column_indices),
        order,
        1,
        threads,
    )


def compute_residual_gram(
    design_matrix: DenseMatrix, weights: np.ndarray, scale: np.ndarray, residuals: Residuals
) -> np.ndarray:
    """Return `design_matrix.compute_augmented_gram(weights, scale, residuals)`.

    That method pads each row to a panel, so a few columns of many rows use another kernel.
    """
    column_count = design_matrix.column_count
    row_indices = design_matrix.row_indices
    if column_count > _MAX_NARROW_COLUMN_COUNT or len(row_indices) < _MIN_NARROW_ROW_COUNT:
        return design_matrix.compute_augmented_gram(weights, scale, residuals)
    order = column_count + 2
    columns = np.empty((order, _NARROW_TILE_ROW_COUNT))
    gram = np.zeros((order, order))
    X = design_matrix.values
    add_narrow_gram(X, row_indices, weights, design_matrix.center, scale, residuals, columns, gram)
    return gram


def compute_pair_grams(
    design_matrix: DesignMatrix,
    weight_factors: np.ndarray,
    scale: np.ndarray,
    should_allow_sampling: bool,
    threads: ThreadCount,
) -> np.ndarray:
    """Return the result of `DesignMatrix.compute_pair_grams`, computed by `threads`."""
    return _sum_row_shards(
        design_matrix,
        lambda shard, row_slice: shard.compute_pair_grams(
            weight_factors[row_slice], scale, should_allow_sampling
        ),
        design_matrix.column_count + 1,
        weight_factors.shape[1],
        threads,
    )


def _sum_row_shards(
    design_matrix: DesignMatrix,
    task: Callable[[DesignMatrix, slice], np.ndarray],
    order: int,
    class_count: int,
    threads: ThreadCount,
) -> np.ndarray:
    """Return the sum of `task(shard, row_slice)` over the row shards of `design_matrix`.

    `task` returns a matrix of `order` for each pair of the `class_count` classes, or only one.
    """
    is_sparse = not isinstance(design_matrix, DenseMatrix)
    entry_count = min(count_stored_entries(design_matrix.values) + 1, order)
    result_size = order**2 * max(math.comb(class_count, 2), 1)
    row_slices = partition_rows(
        len(design_matrix.row_indices),
        estimate_gram_row_cost(entry_count, is_sparse, class_count),
        result_size,
    )
    if len(row_slices) == 1:
        return task(design_matrix, row_slices[0])
    return map_reduce_ordered(
        lambda row_slice: task(design_matrix.select_rows(row_slice), row_slice),
        row_slices,
        _limit_thread_count(design_matrix, result_size, threads),
    )


def _limit_thread_count(design_matrix: DesignMatrix, result_size: int, threads: ThreadCount) -> int:
    """Return how many of `threads` may each compute `result_size` elements within the memory limit.

    The limit is relative to the size of all rows of `design_matrix.values`, and allows two threads.
    """
    X = design_matrix.values
    element_bytes = X.itemsize if isinstance(X, np.ndarray) else np.float64().itemsize
    data_bytes = X.shape[0] * count_stored_entries(X) * element_bytes
    max_bytes = max(_MAX_BUFFER_FRACTION * data_bytes, _MIN_BUFFER_LIMIT_BYTES)
    max_thread_count = int(max_bytes / (_BUFFER_BYTES_PER_ELEMENT * result_size))
    return min(get_thread_count(threads), max(max_thread_count, 2))


class _TiledGram:
    """Computes the Gram matrix of a dense matrix with one task per tile and row shard."""

    def __init__(
        self,
        design_matrix: DenseMatrix,
        weights: np.ndarray,
        scale: np.ndarray,
        column_indices: np.ndarray,
    ) -> None:
        self.design_matrix = design_matrix
        self.sqrt_weights = np.sqrt(weights)
        self.scale = scale
        self.column_indices = column_indices.astype(np.uintp)

    def compute(self, threads: ThreadCount) -> np.ndarray:
        """Return the Gram matrix, computed by `threads`."""
        order = len(self.column_indices)
        column_slices = split_range(order, -(-order // _MAX_TILE_ORDER))
        # The off-diagonal tiles are first, since they cost twice as much as the diagonal tiles.
        tiles = [
            *itertools.combinations(column_slices, 2),
            *zip(column_slices, column_slices, strict=True),
        ]
        row_cost = estimate_gram_row_cost(order / len(column_slices), is_sparse=False)
        row_slices = compute_shard_slices(
            len(self.sqrt_weights),
            row_cost,
            shard_overhead=MIN_PARALLEL_COST + _ROWS_PER_PRODUCT * row_cost,
            max_shard_cost=math.inf,
            max_shard_count=2 * -(-MAX_SHARD_COUNT // len(tiles)),
        )
        gram = np.empty((order, order))
        reduction_trees = [ReductionTree(len(row_slices)) for _ in tiles]

        def add_shard(task_index: int) -> None:
            tile_index, shard_index = divmod(task_index, len(row_slices))
            left_slice, right_slice = tiles[tile_index]
            product = self._multiply_columns(left_slice, right_slice, row_slices[shard_index])
            if reduction_trees[tile_index].add_leaf(shard_index, product):
                tile = reduction_trees[tile_index].pop_total()
                gram[left_slice, right_slice] = tile
                gram[right_slice, left_slice] = tile.T

        thread_count = _limit_thread_count(self.design_matrix, _MAX_TILE_ORDER**2, threads)
        map_reduce_ordered(add_shard, range(len(tiles) * len(row_slices)), thread_count)
        return gram

    def _multiply_columns(
        self, left_slice: slice, right_slice: slice, row_slice: slice
    ) -> np.ndarray:
        """Return the tile `[left_slice, right_slice]` of the Gram matrix of `row_slice`."""
        tile = np.zeros((left_slice.stop - left_slice.start, right_slice.stop - right_slice.start))
        for start in range(row_slice.start, row_slice.stop, _ROWS_PER_PRODUCT):
            check_cancelled()
            product_slice = slice(start, min(start + _ROWS_PER_PRODUCT, row_slice.stop))
            left_columns = self._copy_columns(product_slice, left_slice)
            if right_slice == left_slice:  # NumPy computes half of this symmetric product.
                tile += left_columns.T @ left_columns
            else:
                tile += left_columns.T @ self._copy_columns(product_slice, right_slice)
        return tile

    def _copy_columns(self, row_slice: slice, column_slice: slice) -> np.ndarray:
        """Return the block `[row_slice, column_slice]` of the centered, scaled, weighted matrix."""
        row_indices = self.design_matrix.row_indices[row_slice]
        column_indices = self.column_indices[column_slice]
        columns = np.empty((len(row_indices), len(column_indices)))
        copy_columns(
            self.design_matrix.values,
            row_indices,
            self.sqrt_weights[row_slice],
            column_indices,
            self.design_matrix.center[column_indices],
            self.scale[column_indices],
            columns,
        )
        return columns
