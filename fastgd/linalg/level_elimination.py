"""Eliminate the largest category from `H = X' W X + diag(l2)`, in one pass for each product.

    H = [A  C]        S = B - C' A^-1 C
        [C' B]

`A` is diagonal, because a row has one level. Conjugate gradients need about half as many iterations
for `S` as for `H` (Reid, 1972), and their vectors omit most levels. If the rows are sorted by
level, a product with `S` subtracts each level's mean score while its rows are in the CPU cache.
"""

import itertools
from typing import NamedTuple

import numpy as np

from fastgd.data.block import NO_WEIGHT, Block, partition_rows
from fastgd.data.matrix import CodedMatrix
from fastgd.jit.memory import allocate_aligned_zeros
from fastgd.kernels.passes import level_products as kernels
from fastgd.linalg.schwarz import floor_diagonal, sort_categories
from fastgd.objective.problem import Problem
from fastgd.runtime.thread_pool import ThreadCount, map_reduce_ordered

# Sorting more numeric columns costs more than the elimination saves.
_MAX_SORTED_NUMERIC_COLUMNS = 12


class SortedRows(NamedTuple):
    """Rows in the order of their levels in the largest category."""

    level_slice: slice  # The columns of that category.
    row_order: np.ndarray | None  # The indices of the rows, or None if they were already sorted.
    start_indices: np.ndarray  # The first row of each level, and then the row count.
    level_values: np.ndarray  # Each row's entry in its level's column, or empty for ones.
    design: CodedMatrix  # The other columns, renumbered. It has no `row_indices`.
    shard_slices: list[slice]  # Ranges of levels, which do not depend on the thread count.
    pair_counts: dict[int, int]  # For each other category, its nonzero entries in `C`.


def find_level_order(block: Block, category_index: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Sort the `row_indices` of the coded `block` by their levels in one category.

    Return the index of each level's first row followed by the row count, and the sorted indices.
    Those are None if `block` is complete and already sorted.
    """
    level_range = block.X.column_ranges[category_index]
    start_indices = np.zeros(level_range.stop + 2, np.intp)
    row_order = np.empty(len(block.row_indices), np.intp)
    level_codes = np.ascontiguousarray(block.X.codes[:, category_index])
    is_sorted = kernels.sort_rows_by_level(level_codes, block.row_indices, start_indices, row_order)
    return start_indices[level_range.start : level_range.stop + 1], None if is_sorted else row_order


def sort_rows(block: Block, center: np.ndarray, threads: ThreadCount) -> SortedRows | None:
    """Return the rows of the coded `block`, or None if its largest category is not eliminated.

    `center` is subtracted from each row, and up to `threads` threads copy unsorted rows.
    """
    X = block.X
    largest_index, *other_indices = sort_categories(X)
    level_range = X.column_ranges[largest_index]
    level_slice = slice(level_range.start, level_range.stop)
    if center[level_slice].any():
        return None
    start_indices, row_order = find_level_order(block, largest_index)
    if row_order is not None and len(X.numeric_column_indices) > _MAX_SORTED_NUMERIC_COLUMNS:
        return None
    other_X = X.drop_category(largest_index)
    if row_order is not None:
        other_X = other_X.select_rows(row_order, threads)
    level_values = NO_WEIGHT
    if (value_index := X.factor_indices[largest_index]) >= 0:
        level_values = other_X.numbers[:, value_index].astype(float)
    row_slices = partition_rows(len(other_X), block.estimate_row_cost(1), other_X.shape[1])
    boundaries = start_indices.searchsorted([row_slice.start for row_slice in row_slices]).tolist()
    return SortedRows(
        level_slice=level_slice,
        row_order=row_order,
        start_indices=start_indices,
        level_values=level_values,
        design=CodedMatrix(other_X, np.empty(0, np.intp), np.delete(center, level_slice)),
        shard_slices=[slice(*pair) for pair in itertools.pairwise([*boundaries, len(level_range)])],
        pair_counts={
            index: kernels.count_level_pairs(start_indices, codes, np.full(other_X.shape[1], -1))
            for index, codes in zip(sorted(other_indices), other_X.codes.T, strict=True)
        },
    )


class SchurComplement:
    """The operator `S`. Operands are one vector, or a matrix with `LANES` columns."""

    def __init__(
        self,
        problem: Problem,
        rows: SortedRows,
        row_weights: np.ndarray,
        l2: np.ndarray,
        is_fixed: np.ndarray,
    ) -> None:
        """Compute `A^-1`.

        Args:
            problem: The problem that defines the columns' scale and the total weight.
            rows: The sorted rows of `problem`.
            row_weights: The diagonal of `W` before sorting, or an empty array for ones.
            l2: The ridge penalty of each parameter.
            is_fixed: A mask of the parameters whose step is 0.
        """
        self.problem = problem
        self.rows = rows
        if len(row_weights) and rows.row_order is not None:
            row_weights = row_weights.take(rows.row_order)
        self.level_l2 = l2[rows.level_slice]
        self.other_l2 = np.delete(l2, rows.level_slice)
        row_counts = np.diff(rows.start_indices)
        self.buffer_length = max(kernels.TILE_ROW_COUNT, row_counts.max())
        scale = problem.scale[rows.level_slice]
        total_weight = problem.data.total_weight
        diagonal = _sum_level_squares(rows, row_weights, row_counts) + total_weight * self.level_l2
        is_free = ~is_fixed[rows.level_slice] & (scale > 0)
        inverse_diagonal = is_free / floor_diagonal(diagonal, scale)
        self.levels = kernels.Levels(
            rows.start_indices, rows.level_values, row_weights, inverse_diagonal
        )

    def multiply_vectors(
        self, v: np.ndarray, level_rhs: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `B v + C' u`, the quadratic form of `H` at `(u, v)`, and `u = A^-1 (b - C v)`.

        `b` is `level_rhs`. For None it is 0, and the first two results are `S v` and `v' S v`.
        """
        design = self.rows.design
        total_weight = self.problem.data.total_weight
        lane_shape = v.shape[1:]
        if level_rhs is None:
            u = np.zeros((len(self.level_l2), *lane_shape))
        else:
            u = total_weight * level_rhs
        X = design.make_kernel_rows()
        kernel_v = design.to_kernel_parameters(v)

        def multiply_shard(level_slice: slice) -> tuple[np.ndarray, np.ndarray]:
            levels = self.levels._replace(
                start_indices=self.levels.start_indices[level_slice.start : level_slice.stop + 1],
                inverse_diagonal=self.levels.inverse_diagonal[level_slice],
            )
            scores = allocate_aligned_zeros(self.buffer_length, *lane_shape)
            sums = allocate_aligned_zeros(*v.shape)
            squared_norm = np.zeros((1, *lane_shape))
            kernels.add_schur_product(
                X, levels, kernel_v, scores, u[level_slice], sums, squared_norm
            )
            return sums, squared_norm[0]

        self.problem.cost.record_passes()
        product, quadratic_form = map_reduce_ordered(
            multiply_shard, self.rows.shard_slices, self.problem.data.threads
        )
        product = design.center_sums(product) / total_weight
        quadratic_form /= total_weight
        if self.other_l2.any():
            product += (self.other_l2 * v.T).T
            quadratic_form += self.other_l2 @ v**2
        if self.level_l2.any():
            quadratic_form += self.level_l2 @ u**2
        return product, quadratic_form, u


def _sum_level_squares(
    rows: SortedRows, row_weights: np.ndarray, row_counts: np.ndarray
) -> np.ndarray:
    """Return the sum of squares of each level's column, for the sorted `row_weights`."""
    summands = row_weights
    if len(rows.level_values):
        summands = rows.level_values**2 * (row_weights if len(row_weights) else 1)
    if not len(summands):
        return row_counts
    sums = np.zeros(len(row_counts))
    has_rows = row_counts > 0
    sums[has_rows] = np.add.reduceat(summands, rows.start_indices[:-1][has_rows])
    return sums
