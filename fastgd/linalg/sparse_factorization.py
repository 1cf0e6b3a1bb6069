"""A factorization of a sparse positive definite matrix, exact if its cost is within a budget.

Each round eliminates an independent set of low-degree columns, such as workers in a table of
workers and firms (Saad, 1996, "ILUM"):

    [D  B]  ->  C - B' D^-1 B,    D diagonal
    [B' C]

The final Schur complement is factorized if its envelope is narrow (George and Liu, 1981, chapter
4). Otherwise its graph is well connected, and it is approximated by its diagonal.
"""

from typing import NamedTuple

import numpy as np
import scipy

type SparseMatrix = scipy.sparse.csr_array

MAX_ELIMINATED_DEGREE = 32  # The maximum degree of a column that a round eliminates.
_MIN_ELIMINATED_FRACTION = 0.2  # The minimum fraction of the columns that a round must eliminate.
_MAX_DIRECT_ORDER = 200  # A matrix up to this order needs no elimination rounds.
_HIGH_DEGREE_RATIO = 10  # Columns above this multiple of the mean degree are ordered last.


class _EliminationRound(NamedTuple):
    """The block factors of one round."""

    eliminated_indices: np.ndarray
    remaining_indices: np.ndarray
    inverse_pivots: np.ndarray  # The diagonal of D^-1.
    multipliers: SparseMatrix  # D^-1 B
    transposed_multipliers: SparseMatrix


class SparseFactor:
    """An inverse of a sparse matrix, which is approximate unless `is_exact` is True."""

    def __init__(self, matrix: SparseMatrix, max_multiplications: float) -> None:
        """Factorize `matrix`, which must store its diagonal.

        The final Schur complement is approximated by its diagonal if its LU factorization would
        exceed `max_multiplications`.
        """
        self.rounds: list[_EliminationRound] = []
        while matrix.nnz > matrix.shape[0] > _MAX_DIRECT_ORDER:
            is_eliminated = _find_independent_set(matrix)
            if is_eliminated.mean() < _MIN_ELIMINATED_FRACTION:
                break
            matrix = self._eliminate_columns(matrix, is_eliminated)
        self.inverse_diagonal = 1 / abs(matrix.diagonal())
        self.lu = None
        if matrix.nnz > matrix.shape[0]:
            self.order = _find_envelope_reducing_order(matrix)
            matrix = matrix[self.order][:, self.order]
            if _estimate_factorization_cost(matrix) <= max_multiplications:
                self.lu = scipy.sparse.linalg.splu(matrix.T, "NATURAL", diag_pivot_thresh=0)
        self.is_exact = self.lu is not None or matrix.nnz <= matrix.shape[0]

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        """Return the solution `x` of `matrix @ x = rhs`, which is approximate unless `is_exact`.

        `rhs` is a vector, or a matrix with a column for each right-hand side.
        """
        eliminated_rhs_by_round = []
        for elimination_round in self.rounds:
            eliminated_rhs = rhs[elimination_round.eliminated_indices]
            eliminated_rhs_by_round.append(eliminated_rhs)
            rhs_update = elimination_round.transposed_multipliers @ eliminated_rhs
            rhs = rhs[elimination_round.remaining_indices] - rhs_update
        solution = (self.inverse_diagonal * rhs.T).T
        if self.lu:
            solution[self.order] = self.lu.solve(rhs[self.order])
        for elimination_round in reversed(self.rounds):
            eliminated_rhs = eliminated_rhs_by_round.pop()
            reduced_solution = solution
            solution = np.empty((len(reduced_solution) + len(eliminated_rhs), *rhs.shape[1:]))
            solution[elimination_round.remaining_indices] = reduced_solution
            solution[elimination_round.eliminated_indices] = (
                elimination_round.inverse_pivots * eliminated_rhs.T
            ).T - elimination_round.multipliers @ reduced_solution
        return solution

    def _eliminate_columns(self, matrix: SparseMatrix, is_eliminated: np.ndarray) -> SparseMatrix:
        """Eliminate the columns where `is_eliminated`, and return the Schur complement of `matrix`.

        The block factors are appended to `rounds`.
        """
        eliminated_indices = is_eliminated.nonzero()[0]
        remaining_indices = (~is_eliminated).nonzero()[0]
        inverse_pivots = 1 / abs(matrix.diagonal()[eliminated_indices])
        remaining_rows = matrix[remaining_indices]
        off_diagonal = remaining_rows[:, eliminated_indices]
        transposed_multipliers = off_diagonal.copy()
        transposed_multipliers.data *= inverse_pivots[transposed_multipliers.indices]
        multipliers = transposed_multipliers.T.tocsr()
        self.rounds.append(
            _EliminationRound(
                eliminated_indices,
                remaining_indices,
                inverse_pivots,
                multipliers,
                transposed_multipliers,
            )
        )
        return remaining_rows[:, remaining_indices] - off_diagonal @ multipliers


def _find_independent_set(matrix: SparseMatrix) -> np.ndarray:
    """Return a mask of the low-degree columns whose neighbors all have a higher degree or index."""
    degrees = np.diff(matrix.indptr)
    column_count = matrix.shape[0]
    sort_keys = degrees * np.int64(column_count) + np.arange(column_count)
    min_neighbor_keys = np.minimum.reduceat(sort_keys[matrix.indices], matrix.indptr[:-1])
    return (sort_keys == min_neighbor_keys) & (degrees <= MAX_ELIMINATED_DEGREE)


def _find_envelope_reducing_order(matrix: SparseMatrix) -> np.ndarray:
    """Return the reverse Cuthill-McKee order of `matrix`, with its high-degree columns last."""
    degrees = np.diff(matrix.indptr)
    is_high_degree = degrees > _HIGH_DEGREE_RATIO * degrees.mean()
    low_degree_indices = (~is_high_degree).nonzero()[0]
    submatrix = matrix[low_degree_indices][:, low_degree_indices]
    column_order = scipy.sparse.csgraph.reverse_cuthill_mckee(submatrix, True)
    return np.append(low_degree_indices[column_order], is_high_degree.nonzero()[0])


def _estimate_factorization_cost(matrix: SparseMatrix) -> float:
    """Return an upper bound on the multiplications to factorize `matrix`, from its envelope."""
    column_count = matrix.shape[0]
    first_column_indices = np.minimum.reduceat(matrix.indices, matrix.indptr[:-1])
    cumulative_row_counts = np.bincount(first_column_indices, minlength=column_count).cumsum()
    front_widths = cumulative_row_counts - np.arange(column_count, dtype=float)
    return float(front_widths @ front_widths)
