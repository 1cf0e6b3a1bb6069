"""An additive Schwarz preconditioner for tables of numeric and categorical columns.

The Hessian has a sparse block `G` for the levels, and a dense border for the numeric columns and
the intercept:

    H = [G  E]        M^-1 = Q + (I - Q H) (sum over groups of H_group^-1) (I - H Q)
        [E' N]

`Q` inverts only `N` (Mandel, 1993, "Balancing domain decomposition"). `H_group` has the border and
the levels of categories in which few pairs of levels occur: nested ids, a level and its slope, or
workers who seldom change firms. Such categories make `H` ill-conditioned, and are inexpensive to
factorize. Categories that are crossed at random are nearly orthogonal, so their diagonals suffice.

Where a few rows have nearly all the weight, as late in an interior-point method, a last group has
all categories and a spanning forest of those rows (Resende and Veiga, 1993).

If the solver eliminates a category, vectors omit its levels. The remaining block of `M^-1` then
preconditions the Schur complement, and `r' M^-1 r` is unchanged, as `r` is 0 at those levels.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy

from fastgd.data.block import Block
from fastgd.data.coded import CodedArray
from fastgd.data.deferred_sum import defer_large_task
from fastgd.data.matrix import DenseMatrix, allocate_tile
from fastgd.jit.memory import allocate_aligned_zeros, round_up_to_padding
from fastgd.jit.simd import LANES
from fastgd.kernels.passes.levels import add_border_sums, select_spanning_forest, sum_level_pairs
from fastgd.linalg.cholesky import Cholesky
from fastgd.linalg.group_inverse import DIAGONAL_SHIFT, GroupInverse
from fastgd.objective.host_block import compute_gram_products
from fastgd.objective.problem import Problem

# Returns the sum of `task(block, *args)` over the blocks, whose row weights are `W`.
type MapReduce = Callable[..., Any]
type Group = list[int]  # Indices of categories, in decreasing order of level count.

_MAX_FACTORIZATION_PASSES = 8  # The cost limit of a group, in passes per unit `density`.
_MIN_SCALED_CURVATURE = 1e-200  # The reciprocal of a smaller value might overflow.
_TILE_ROW_COUNT = 256
_ZERO_CENTER = np.empty(0)  # Replaces a `center` that is 0 for all levels.
_FOREST_CANDIDATES_PER_LEVEL = 2  # The number of highest-weight rows that are considered.
_PAIR_ELEMENT_COUNT = 4  # A level pair costs as much to merge as this many gradient elements.
_FOREST_DENSITY = 2  # The `density` of the spanning forest's group.

# Rows of `center_and_scale`, which has an entry for each numeric column and the intercept.
_CENTER_ROW = 0
_SCALE_ROW = 1


class _GroupBlock(NamedTuple):
    """The inputs of a group's factorization that do not depend on the penalty."""

    column_indices: np.ndarray
    off_diagonal_entries: Any  # From `_sum_group_entries`, or None for a single category.
    has_border: bool
    max_factorization_cost: float


class SchwarzPreconditioner:
    """The preconditioner `M`, initially with no groups."""

    def __init__(
        self,
        problem: Problem,
        l2: np.ndarray,
        is_fixed: np.ndarray,
        sample_X: CodedArray,
        eliminated_slice: slice,
        map_reduce: MapReduce,
    ) -> None:
        """Compute the border and the diagonal of the Hessian.

        Args:
            problem: The problem that defines the center and scale of the columns.
            l2: The ridge penalty of each parameter.
            is_fixed: A mask of the parameters whose step is 0.
            sample_X: Any rows of X, which identify its numeric columns and categories.
            eliminated_slice: The levels that the vectors of `solve` omit.
            map_reduce: Runs a task on the weighted rows.
        """
        self.data = problem.data
        self.layout = sample_X
        self.map_reduce = map_reduce
        self.dense_indices = np.append(sample_X.numeric_column_indices, self.data.column_count)
        self.scale = problem.scale
        self.is_level = np.arange(len(l2)) < self.data.column_count
        self.is_level[self.dense_indices] = False
        self.eliminated_slice = eliminated_slice
        # The index of each parameter in the vectors of `solve`, or -1 if it is eliminated.
        self.reduced_indices = np.arange(len(l2))
        self.reduced_indices[eliminated_slice.stop :] -= (
            eliminated_slice.stop - eliminated_slice.start
        )
        self.reduced_indices[eliminated_slice] = -1
        self.center = problem.center if problem.center[self.is_level].any() else _ZERO_CENTER
        dense_column_count = len(self.dense_indices)
        center_and_scale = np.zeros((2, round_up_to_padding(dense_column_count)))
        center_and_scale[_CENTER_ROW, :dense_column_count] = problem.center[self.dense_indices]
        center_and_scale[_SCALE_ROW, :dense_column_count] = problem.scale[self.dense_indices]
        self.center_and_scale = center_and_scale
        self.border_sums = map_reduce(
            defer_large_task,
            len(l2) * center_and_scale.shape[1],
            _compute_border_sums,
            self.center,
            center_and_scale,
            problem.has_intercept,
        )
        self.group_blocks: list[_GroupBlock] = []
        self.factorize_blocks(l2, is_fixed)

    def factorize_blocks(self, l2: np.ndarray, is_fixed: np.ndarray) -> None:
        """Factorize the stored blocks with the ridge `l2`, without the parameters in `is_fixed`."""
        gram, border, diagonal = self.border_sums
        total_weight = self.data.total_weight
        self.is_fixed = is_fixed | (self.scale == 0)
        is_free_dense = ~is_fixed[self.dense_indices]
        dense_column_count = len(self.dense_indices)
        center_and_scale = self.center_and_scale.copy()
        center_and_scale[_SCALE_ROW, :dense_column_count] *= is_free_dense
        self.basis = _compute_whitening_basis(
            gram[:dense_column_count, :dense_column_count] * np.outer(is_free_dense, is_free_dense),
            l2[self.dense_indices],
            center_and_scale,
            self.map_reduce,
            total_weight,
        )
        self.basis *= is_free_dense[:, None]
        self.border = (self.basis.T / total_weight) @ border[:, :dense_column_count].T
        self.border[:, is_fixed] = 0
        self.basis *= self.scale[self.dense_indices, None]
        self.diagonal = (1 + DIAGONAL_SHIFT) * floor_diagonal(
            diagonal / total_weight + l2, self.scale
        )
        self._prepare_ridge_bound(l2, self.is_level & ~is_fixed)
        self.groups = [self._factorize_group(group_block) for group_block in self.group_blocks]

    def _prepare_ridge_bound(self, l2: np.ndarray, is_free_level: np.ndarray) -> None:
        """Compute the arrays of `compute_ridge_bound`, for the levels where `is_free_level`."""
        self.inverse_l2 = None
        if not l2[is_free_level].all():  # The Hessian has no positive lower bound.
            return
        eliminated_slice = self.eliminated_slice
        inverse_l2 = is_free_level / np.where(is_free_level, l2, 1)
        self.inverse_l2 = np.delete(inverse_l2, eliminated_slice)
        self.reduced_border = np.delete(self.border, eliminated_slice, axis=1)
        eliminated_border = self.border[:, eliminated_slice]
        self.dense_bound = (eliminated_border * inverse_l2[eliminated_slice]) @ eliminated_border.T
        self.dense_bound += np.eye(len(self.border))

    def add_groups(self, groups: list[Group], density: float) -> None:
        """Factorize the Hessian block of each of `groups`, and append it to `self.groups`.

        `density` is the limit on level pairs per level that was passed to `find_groups`.
        """
        entries_by_group = [0] * len(groups)
        if max(map(len, groups)) > 1:
            entries_by_group = self.map_reduce(
                defer_large_task,
                _estimate_pair_table_size(self.layout, density),
                _sum_group_entries,
                self.center,
                groups,
                density,
            )
        for group, off_diagonal_entries in zip(groups, entries_by_group, strict=True):
            self._add_group(group, off_diagonal_entries, has_border=True, density=density)

    def add_forest(self, block: Block) -> None:
        """Add a group for a maximum spanning forest of `block`, which must contain all rows.

        The rows outside the forest still contribute to the diagonal.
        """
        forest_block = _find_maximum_spanning_forest(block)
        group = sort_categories(self.layout)
        [off_diagonal_entries] = _sum_group_entries(
            forest_block, self.center, [group], _FOREST_DENSITY
        )
        self._add_group(group, off_diagonal_entries, has_border=False, density=_FOREST_DENSITY)

    def _add_group(
        self, group: Group, off_diagonal_entries: Any, has_border: bool, density: float
    ) -> None:
        """Factorize the Hessian block of the categories in `group`, and append it to `groups`.

        `off_diagonal_entries` is the result of `_sum_group_entries`, and `has_border` is whether
        the block includes the numeric columns. The cost limit is proportional to `density`.
        """
        column_ranges = [self.layout.column_ranges[category_index] for category_index in group]
        column_indices = np.concatenate(
            [np.arange(column_range.start, column_range.stop) for column_range in column_ranges]
        )
        group_block = _GroupBlock(
            column_indices,
            off_diagonal_entries if len(group) > 1 else None,
            has_border,
            _MAX_FACTORIZATION_PASSES * density * self.data.pass_cost,
        )
        self.group_blocks.append(group_block)
        self.groups.append(self._factorize_group(group_block))

    def _factorize_group(self, group_block: _GroupBlock) -> GroupInverse:
        """Return the inverse of `group_block`, restricted to the levels that are not fixed."""
        column_indices = group_block.column_indices[~self.is_fixed[group_block.column_indices]]
        if (entries := group_block.off_diagonal_entries) is not None:
            entries = entries[column_indices][:, column_indices] / self.data.total_weight
            entries = entries + entries.T
        return GroupInverse(
            self.reduced_indices[column_indices],
            self.diagonal[column_indices],
            entries,
            self.border.take(column_indices, axis=1),
            group_block.has_border,
            group_block.max_factorization_cost,
        )

    @property
    def is_exact(self) -> bool:
        """Whether the exact factorization of every group was within its cost limit."""
        return all(group.sparse_factor.is_exact for group in self.groups)

    def solve(self, residual: np.ndarray) -> np.ndarray:
        """Return `M^-1 residual`, for one vector or for the columns of a matrix."""
        dense_indices = self.reduced_indices[self.dense_indices]
        dense_step = self.basis.T @ residual[dense_indices]
        solution = np.zeros(residual.shape)
        border_product = sum(
            group.add_solution(residual, dense_step, solution) for group in self.groups
        )
        solution[dense_indices] = self.basis @ (dense_step - border_product)
        return solution

    def compute_ridge_bound(self, residual: np.ndarray) -> Any:
        """Return an upper bound on `r' H^-1 r`, for the vector `residual` or each of its columns.

        After eliminating the border, the curvature of the levels is at least their `l2`.
        """
        if self.inverse_l2 is None:
            return math.inf
        dense_step = self.basis.T @ residual[self.reduced_indices[self.dense_indices]]
        level_residual = residual - self.reduced_border.T @ dense_step
        dense_term = np.sum(dense_step * (self.dense_bound @ dense_step), axis=0)
        return dense_term + self.inverse_l2 @ level_residual**2


def floor_diagonal(diagonal: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return `diagonal` with each 0 replaced by the fraction `DIAGONAL_SHIFT` of its maximum.

    Entries are compared after multiplying by `scale**2`.
    """
    squared_scale = np.where(scale > 0, scale * scale, 1)
    scaled_diagonal = diagonal * squared_scale
    return np.where(
        scaled_diagonal > _MIN_SCALED_CURVATURE,
        diagonal,
        DIAGONAL_SHIFT * (scaled_diagonal.max() or 1) / squared_scale,
    )


def _compute_whitening_basis(
    gram: np.ndarray,
    l2: np.ndarray,
    center_and_scale: np.ndarray,
    map_reduce: MapReduce,
    total_weight: float,
) -> np.ndarray:
    """Return a basis of the scaled numeric columns in which their Hessian is the identity.

    `gram` contains the columns' weighted sums of products, and only its upper triangle is read.
    `l2` contains the columns' ridge penalties, and `center_and_scale` their centers and scales.
    """
    dense_column_count = len(l2)
    upper_triangle = np.triu(gram) / total_weight
    scale = center_and_scale[_SCALE_ROW, :dense_column_count]
    ridge = np.diag(l2 * scale**2 + (scale == 0))  # A constant or fixed column has a scale of 0.

    def compute_products(directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `N V` and `V' N V` for the numeric columns' Hessian `N` and `V = directions`."""
        gram_product, quadratic_form = map_reduce(
            _compute_dense_products, center_and_scale, directions
        )
        ridge_product = ridge @ directions
        return (
            gram_product / total_weight + ridge_product,
            quadratic_form / total_weight + directions.T @ ridge_product,
        )

    cholesky_factor = Cholesky.from_matrix(
        upper_triangle + np.triu(upper_triangle, 1).T + ridge, compute_products
    )
    return cholesky_factor.solve(cholesky_factor.root.T)


def _compute_border_sums(
    block: Block, center: np.ndarray, center_and_scale: np.ndarray, has_intercept: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return three parts of the Hessian `X' W X` for the rows of `block`.

    They are the Gram matrix of the scaled numeric columns, the cross products of those columns with
    the levels, and the diagonal entries of the levels.
    """
    parameter_count = round_up_to_padding(block.X.shape[1] + 1)
    padded_column_count = center_and_scale.shape[1]
    X = _make_kernel_rows(block)._replace(intercept_entry=float(has_intercept))
    gram = allocate_aligned_zeros(padded_column_count, padded_column_count)
    border_width = (len(X.numeric_column_indices) // LANES + 1) * LANES
    border = allocate_aligned_zeros(parameter_count, border_width)
    diagonal = np.zeros(parameter_count)
    tile = allocate_tile(_TILE_ROW_COUNT, padded_column_count, ())
    add_border_sums(
        X, block.row_indices, block.weight, center, center_and_scale, tile, gram, border, diagonal
    )
    return gram, border, diagonal


def _compute_dense_products(
    block: Block, center_and_scale: np.ndarray, directions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `N V` and `V' N V`, where `V` is `directions`.

    `N` is the weighted Gram matrix of the numeric columns of `block`, after centering and scaling
    by `center_and_scale`.
    """
    dense_column_count = len(directions)
    center = center_and_scale[_CENTER_ROW]
    scale = center_and_scale[_SCALE_ROW, :dense_column_count, None]
    padded_directions = np.zeros((len(center), 1, directions.shape[1]))
    padded_directions[:dense_column_count, 0] = scale * directions
    design_matrix = DenseMatrix(
        block.X.numbers[:, : dense_column_count - 1], block.row_indices, center
    )
    gram_product, quadratic_form = compute_gram_products(
        design_matrix, block.weights[:, None], padded_directions
    )
    return scale * gram_product[:dense_column_count], quadratic_form


def sort_categories(X: CodedArray) -> Group:
    """Return the indices of the categories of `X`, in decreasing order of level count."""
    return sorted(
        range(len(X.column_ranges)),
        key=lambda category_index: -len(X.column_ranges[category_index]),
    )


def find_groups(
    map_reduce: MapReduce, sample_X: CodedArray, density: float, largest_pair_counts: dict[int, int]
) -> list[Group]:
    """Return groups of the categorical variables of `sample_X` whose Hessian blocks are sparse.

    Any two variables in a group have at most `density` level pairs per level. A level pair is two
    levels that occur in one row, and so is an off-diagonal entry of the Hessian. In decreasing
    order of level count, each variable is appended to all eligible groups, or to a new group.
    `largest_pair_counts` has any known pair counts with the largest variable, which save passes.
    """
    first_category_index, *other_category_indices = sort_categories(sample_X)
    groups = [[first_category_index]]
    for category_index in other_category_indices:
        eligible_groups = []
        candidate_groups = groups
        if category_index in largest_pair_counts:
            max_pair_count = _get_max_pair_count(sample_X, groups[0], category_index, density)
            if largest_pair_counts[category_index] > max_pair_count:
                candidate_groups = groups[1:]
            elif len(groups[0]) == 1:
                eligible_groups = groups[:1]
                candidate_groups = groups[1:]
        if candidate_groups:
            sparsity_patterns = map_reduce(
                defer_large_task,
                _estimate_pair_table_size(sample_X, density),
                _compute_group_patterns,
                candidate_groups,
                category_index,
                density,
            )
            eligible_groups += [
                group
                for group, pattern in zip(candidate_groups, sparsity_patterns, strict=True)
                if pattern.pairs is not None
            ]
        for group in eligible_groups:
            group.append(category_index)
        if not eligible_groups:
            groups.append([category_index])
    return groups


def _estimate_pair_table_size(X: CodedArray, density: float) -> float:
    """Return the `result_size` of a table of up to `density` level pairs per level of `X`."""
    return _PAIR_ELEMENT_COUNT * density * X.shape[1]


def _sum_group_entries(
    block: Block, center: np.ndarray, groups: list[Group], density: float
) -> tuple[Any, ...]:
    """Return one triangle of the between-category entries of `X' W X` for each of `groups`."""
    return tuple(
        sum(
            _sum_pair_entries(
                block,
                center,
                first_category_index,
                second_category_index,
                _get_max_pair_count(block.X, group, second_category_index, density),
            )
            for first_category_index, second_category_index in itertools.combinations(group, 2)
        )
        for group in groups
    )


def _find_maximum_spanning_forest(block: Block) -> Block:
    """Return the rows of `block` in a maximum spanning forest of its two largest categories."""
    X = block.X
    row_weights = block.weights
    first_category_index, second_category_index, *_ = sort_categories(X)
    level_count = len(X.column_ranges[first_category_index]) + len(
        X.column_ranges[second_category_index]
    )
    candidate_count = min(_FOREST_CANDIDATES_PER_LEVEL * level_count, len(row_weights))
    candidate_indices = np.argpartition(-row_weights, candidate_count - 1)[:candidate_count]
    row_indices = block.row_indices[candidate_indices[np.argsort(-row_weights[candidate_indices])]]
    is_in_forest = np.zeros(candidate_count, bool)
    parent_indices = np.arange(X.shape[1])
    select_spanning_forest(
        X.codes[row_indices, first_category_index],
        X.codes[row_indices, second_category_index],
        parent_indices,
        is_in_forest,
    )
    return block._replace(row_indices=np.sort(row_indices[is_in_forest]))


def _make_kernel_rows(block: Block) -> Any:
    """Return the uncentered design matrix of `block` in the input format of the kernels."""
    return block.make_design_matrix(np.zeros(block.X.shape[1] + 1)).make_kernel_rows()


@dataclass
class _SparsityPattern:
    """The co-occurring level pairs. `pairs` is None if their count exceeds `max_pair_count`."""

    pairs: Any
    max_pair_count: int

    def __add__(self, other: _SparsityPattern) -> _SparsityPattern:
        if self.pairs is None or other.pairs is None:
            return _SparsityPattern(None, self.max_pair_count)
        union = self.pairs + other.pairs
        is_within_limit = union.nnz <= self.max_pair_count
        return _SparsityPattern(union if is_within_limit else None, self.max_pair_count)


def _compute_group_patterns(
    block: Block, groups: list[Group], category_index: int, density: float
) -> tuple[_SparsityPattern, ...]:
    """Return the sparsity pattern between `category_index` and each of `groups` in `block`."""
    return tuple(
        _compute_sparsity_pattern(block, group, category_index, density) for group in groups
    )


def _compute_sparsity_pattern(
    block: Block, group: Group, category_index: int, density: float
) -> _SparsityPattern:
    """Return the level pairs in `block` between `category_index` and the categories in `group`."""
    max_pair_count = _get_max_pair_count(block.X, group, category_index, density)
    member_patterns = []
    for member_index in group:
        pair_entries = _sum_pair_entries(
            block, _ZERO_CENTER, member_index, category_index, max_pair_count
        )
        if pair_entries is None:
            return _SparsityPattern(None, 0)
        pair_entries.data[:] = 1
        member_patterns.append(pair_entries)
    return _SparsityPattern(sum(member_patterns), max_pair_count * len(group))


def _get_max_pair_count(X: CodedArray, group: Group, category_index: int, density: float) -> int:
    """Return the limit on level pairs between `category_index` and any category in `group`."""
    return int(density * (len(X.column_ranges[group[0]]) + len(X.column_ranges[category_index])))


def _sum_pair_entries(
    block: Block,
    center: np.ndarray,
    first_category_index: int,
    second_category_index: int,
    max_pair_count: int,
) -> Any:
    """Return the sparse submatrix of `X' W X` between two categorical variables of `block`.

    `first_category_index` and `second_category_index` select the variables. Returns None if the
    submatrix has more than `max_pair_count` entries.
    """
    pair_capacity = min(max_pair_count, len(block.row_indices)) + 1
    parameter_count = round_up_to_padding(block.X.shape[1] + 1)
    hash_table = np.zeros(2 * pair_capacity, np.uint32)
    pair_keys = np.empty(pair_capacity, np.uint64)
    pair_sums = np.empty(pair_capacity)
    X = _make_kernel_rows(block)
    pair_count = sum_level_pairs(
        X,
        block.row_indices,
        block.weight,
        center,
        first_category_index,
        second_category_index,
        hash_table,
        pair_keys,
        pair_sums,
    )
    if pair_count < 0:
        return None
    coordinates = pair_keys[1 : pair_count + 1].view(np.int32).reshape(-1, 2).T
    shape = (parameter_count, parameter_count)
    return scipy.sparse.csr_array((pair_sums[1 : pair_count + 1], coordinates), shape)
