"""The Cholesky factorization `U' U = A` and its triangular solves, on several threads.

For each block row `k` of square tiles (Buttari, Langou, Kurzak and Dongarra, 2009):

    U_kk' U_kk = A_kk,    U_kj = U_kk'^-1 A_kj,    A_ij <- A_ij - U_ki' U_kj    for k < i <= j

Each tile is one task, and the tiles depend only on the order of `A`, so the result does not depend
on the thread count. Ctrl-C takes effect between tasks.
"""

import itertools
import math

import numpy as np
import scipy

from fastgd.jit.native import call_lapack
from fastgd.runtime.partitioning import compute_shard_slices, split_range
from fastgd.runtime.thread_pool import ThreadCount, map_reduce_ordered

_MAX_UNTILED_ORDER = 800  # A smaller factorization takes only a few milliseconds.
_MAX_TILE_ORDER = 256
_MIN_SOLVE_COLUMN_COUNT = 12  # The number of right-hand sides that amortizes reading the factor.
_MIN_SOLVE_PRODUCT_COUNT = 2_000_000  # The number of products that amortizes a thread's dispatch.


def equilibrate_matrix(
    matrix: np.ndarray, row_norms: np.ndarray, column_norms: np.ndarray
) -> np.ndarray:
    """Return a copy of `matrix` whose element `(i, j)` is divided by both norms."""
    equilibrated_matrix = matrix / column_norms
    equilibrated_matrix /= row_norms[:, None]
    return equilibrated_matrix


def factorize_upper(
    matrix: np.ndarray, column_norms: np.ndarray, threads: ThreadCount
) -> np.ndarray | None:
    """Return the F-ordered `U` for the symmetric `matrix` equilibrated by `column_norms`.

    Return None if `matrix` is not positive definite. Only its lower triangle is used.
    """
    order = len(matrix)
    if order <= _MAX_UNTILED_ORDER:
        equilibrated_matrix = equilibrate_matrix(matrix, column_norms, column_norms)
        upper, error_code = scipy.linalg.lapack.dpotrf(equilibrated_matrix.T, overwrite_a=True)
        return None if error_code else upper
    upper = np.zeros((order, order), order="F")
    block_slices = split_range(order, -(-order // _MAX_TILE_ORDER))

    def copy_block_column(block_slice: slice) -> None:
        leading_slice = slice(block_slice.stop)
        upper.T[block_slice, leading_slice] = equilibrate_matrix(
            matrix[block_slice, leading_slice],
            column_norms[block_slice],
            column_norms[leading_slice],
        )

    map_reduce_ordered(copy_block_column, block_slices[::-1], threads)
    for block_index, pivot_slice in enumerate(block_slices):
        if not _eliminate_block_row(upper, pivot_slice, block_slices[block_index + 1 :], threads):
            return None
    return upper


def _eliminate_block_row(
    upper: np.ndarray, pivot_slice: slice, trailing_slices: list[slice], threads: ThreadCount
) -> bool:
    """Replace the rows `pivot_slice` of `upper` by those of `U`, and update the trailing tiles.

    Return False if the diagonal tile is not positive definite.
    """
    order = len(upper)
    diagonal_tile = upper[pivot_slice, pivot_slice]
    tile_order = len(diagonal_tile)
    if call_lapack("dpotrf", b"U", tile_order, diagonal_tile, order):
        return False
    diagonal_tile[:] = np.triu(diagonal_tile)

    def solve_tile(column_slice: slice) -> None:
        tile = upper[pivot_slice, column_slice]
        arguments = tile_order, tile.shape[1], diagonal_tile, order, tile, order
        call_lapack("dtrtrs", b"U", b"T", b"N", *arguments)

    def update_tile(tile_slices: tuple[slice, ...]) -> None:
        row_slice, column_slice = tile_slices
        product = upper[pivot_slice, column_slice].T @ upper[pivot_slice, row_slice]
        upper.T[column_slice, row_slice] -= product

    if trailing_slices:
        map_reduce_ordered(solve_tile, trailing_slices, threads)
        tiles = list(itertools.combinations_with_replacement(trailing_slices, 2))
        map_reduce_ordered(update_tile, tiles, threads)
    return True


def solve_factorized(upper: np.ndarray, rhs: np.ndarray, threads: ThreadCount) -> np.ndarray:
    """Return `(U' U)^-1 rhs` for the F-ordered `upper`, with one task per group of columns."""
    order, column_count = rhs.shape
    if column_count == 1:  # LAPACK's matrix routine would first copy the factor.
        partial_solution = scipy.linalg.blas.dtrsv(upper, rhs[:, 0], trans=True)
        return scipy.linalg.blas.dtrsv(upper, partial_solution, overwrite_x=True)[:, None]
    shard_overhead = max(_MIN_SOLVE_COLUMN_COUNT * upper.size, _MIN_SOLVE_PRODUCT_COUNT)
    column_slices = compute_shard_slices(column_count, upper.size, shard_overhead, math.inf)
    if len(column_slices) == 1:
        return scipy.linalg.lapack.dpotrs(upper, rhs)[0]
    solution = np.array(rhs, np.float64, order="F")

    def solve_columns(column_slice: slice) -> None:
        columns = solution[:, column_slice]
        call_lapack("dpotrs", b"U", order, columns.shape[1], upper, order, columns, order)

    map_reduce_ordered(solve_columns, column_slices, threads)
    return solution
