"""The dual form of ridge regression, which has an unknown for each row (Saunders et al., 1998).

For row weights `s` with a sum of 1, `q = sqrt(s)` and `K = X diag(1 / l2) X'`, the optimum is

    coef = X' (q * a) / l2,    (P diag(q) K diag(q) P + I) a = P (q * y)

`a` is the weighted residual. With an intercept, `P = I - q q'` centers the rows, and otherwise
`P = I`.
"""

import numpy as np

from fastgd.linalg.ridge_path import RELATIVE_MATRIX_ERROR


class RowProjection:
    """Converts between values of the rows and the variables of the dual system."""

    def __init__(self, row_weights: np.ndarray, has_intercept: bool) -> None:
        self.weights = row_weights / row_weights.sum()
        self.sqrt_weights = np.sqrt(self.weights)[:, None]
        self.has_intercept = has_intercept

    def compute_means(self, row_values: np.ndarray) -> np.ndarray:
        """Return the weighted mean of each column of `row_values`, or 0 without an intercept."""
        return self.has_intercept * (self.weights @ row_values)

    def to_dual(self, row_values: np.ndarray) -> np.ndarray:
        """Return `P (q * row_values)`."""
        centered_values = row_values - self.compute_means(row_values)
        centered_values *= self.sqrt_weights
        return centered_values

    def to_row_coefficients(self, dual_variables: np.ndarray) -> np.ndarray:
        """Return `q * (P dual_variables)`: the multiples of the rows whose sum is `l2 * coef`."""
        return self.sqrt_weights * self.to_dual(dual_variables / self.sqrt_weights)

    def project_gram(self, row_gram: np.ndarray) -> tuple[np.ndarray, float]:
        """Return `P diag(q) row_gram diag(q) P`, and the norm of its rounding error.

        The null vector `q` receives the mean eigenvalue, which changes no solution.
        """
        q = self.sqrt_weights
        matrix = row_gram * q
        matrix *= q.T
        trace = float(matrix.trace())
        if self.has_intercept:
            product = matrix @ q
            product -= (q.T @ product + trace / len(q)) / 2 * q
            matrix -= np.hstack([q, product]) @ np.hstack([product, q]).T
        return matrix, RELATIVE_MATRIX_ERROR * trace
