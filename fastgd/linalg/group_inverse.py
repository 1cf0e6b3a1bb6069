"""The inverse Hessian block of one group of categories, for the preconditioner of `schwarz`.

In a basis that whitens the numeric columns, the block is

    [A   C   E_A']
    [C'  G   E'  ]        A diagonal
    [E_A E   I   ]

The residual is 0 at the levels of `A`, and their solution is not needed. They are eliminated once,

    G <- G - C' A^-1 C,    E <- E - E_A A^-1 C,    K = E_A A^-1 E_A'

so the cost of a solve does not depend on their number.
"""

import numpy as np
import scipy

from fastgd.linalg.sparse_factorization import MAX_ELIMINATED_DEGREE, SparseFactor, SparseMatrix

DIAGONAL_SHIFT = 1e-10  # This fraction of the diagonal makes singular blocks positive definite.


class GroupInverse:
    """A factorization of `G`, with `F = G^-1 E'` and the numeric columns' Schur complement."""

    def __init__(
        self,
        vector_indices: np.ndarray,
        diagonal: np.ndarray,
        off_diagonal: SparseMatrix | None,
        border: np.ndarray,
        has_border: bool,
        max_factorization_cost: float,
    ) -> None:
        """Factorize the block.

        Args:
            vector_indices: Each level's index in the vectors of `add_solution`, or -1 if they omit
                it. The omitted levels come first, and belong to one category.
            diagonal: The levels' diagonal entries.
            off_diagonal: The entries between levels, or None for a single category.
            border: The entries between the numeric columns and the levels.
            has_border: Whether the inverse is that of the whole block, or of its levels alone.
            max_factorization_cost: The limit on the multiplications of an exact factorization.
        """
        is_eliminated = vector_indices < 0
        if off_diagonal is not None:  # A level with more neighbors would make `G` dense.
            is_eliminated &= np.diff(off_diagonal.indptr) <= MAX_ELIMINATED_DEGREE
        remaining_indices = np.flatnonzero(~is_eliminated)
        inverse_pivots = is_eliminated / diagonal
        scaled_border = border * inverse_pivots
        self.K = scaled_border @ border.T
        self.E = border[:, remaining_indices]
        G = scipy.sparse.diags_array(diagonal[remaining_indices], format="csr")
        if off_diagonal is not None:
            remaining_rows = off_diagonal[remaining_indices]
            G = G + remaining_rows[:, remaining_indices]
            if is_eliminated.any():
                self.E -= (remaining_rows @ scaled_border.T).T
                G = G - remaining_rows.multiply(inverse_pivots).tocsr() @ remaining_rows.T
        self.vector_indices = vector_indices[vector_indices >= 0]
        self.sparse_factor = SparseFactor(G, max_factorization_cost)
        self.F = self.sparse_factor.solve(self.E.T)
        self.inverse_root = np.zeros(self.K.shape)
        if has_border:
            # In this form the matrix is positive definite even if the factor, and `F`, is inexact.
            cross_term = self.E @ self.F
            quadratic_term = self.F.T @ (G @ self.F)
            eigenvalues, eigenvectors = np.linalg.eigh(
                np.eye(len(border)) - self.K - cross_term - cross_term.T + quadratic_term
            )
            self.inverse_root = eigenvectors / np.sqrt(np.maximum(abs(eigenvalues), DIAGONAL_SHIFT))

    def add_solution(
        self, residual: np.ndarray, dense_step: np.ndarray, solution: np.ndarray
    ) -> np.ndarray:
        """Add the levels' step for `residual`, after the numeric `dense_step`, to `solution`.

        Return the product of the border and that step, including its eliminated levels.
        """
        omitted_count = self.E.shape[1] - len(self.vector_indices)
        level_residual = self.E.T @ -dense_step
        level_residual[omitted_count:] += residual.take(self.vector_indices, axis=0)
        eliminated_term = self.K @ dense_step
        dense_residual = self.F.T @ level_residual - eliminated_term
        correction = self.inverse_root @ (self.inverse_root.T @ dense_residual)
        level_step = self.sparse_factor.solve(level_residual) + self.F @ correction
        solution[self.vector_indices] += level_step[omitted_count:]
        return self.E @ level_step + self.K @ correction - eliminated_term
