"""`DualProblem`: the rows of a wide least-squares problem, as its dual solvers read them."""

from dataclasses import replace

import numpy as np

from fastgd.data.dataset import Dataset
from fastgd.data.wide_matrix import WideMatrix
from fastgd.objective.problem import Problem


class DualProblem:
    """The rows of `problem`, which must be in host memory.

    Attributes:
        matrix: X. Dense columns are centered at their means, so that no product cancels.
        row_weights: The weight of each row.
        targets: The targets minus the offsets, with a column for each output.
    """

    def __init__(self, problem: Problem) -> None:
        data = problem.data
        self.problem = problem
        center = problem.center.copy()
        center[: data.column_count] = 0 if data.is_sparse else self._get_column_means()
        block = replace(problem, center=center).get_host_block()
        self.matrix = WideMatrix(block.design, data.threads)
        self._array_indices = block.storage.row_indices
        self.row_weights = block.weights
        offsets = block.offsets
        self.targets = block.targets if offsets is None else block.targets - offsets

    def find_row_indices(self, subset: Dataset) -> np.ndarray:
        """Return the index in `matrix` of each row of `subset`, a fold of the loaded data.

        The rows of the loaded data are in increasing order.
        """
        assert subset.block is not None
        return self._array_indices.searchsorted(subset.block.row_indices)

    def invert_l2(self, l2: np.ndarray | float) -> np.ndarray:
        """Return `1 / l2` for each parameter, with 0 for constant columns and the intercept."""
        inverse_l2 = self.problem.broadcast_to_parameters(1 / l2)
        inverse_l2[self.problem.scale == 0] = 0
        return inverse_l2

    def set_intercepts(self, w: np.ndarray, mean_scores: np.ndarray | float) -> None:
        """Set the intercepts in the matrix `w` so that its mean scores are `mean_scores`."""
        column_count = self.problem.data.column_count
        mean_shifts = self._get_column_means() - self.problem.center[:column_count]
        w[column_count] = mean_scores - mean_shifts @ w[:column_count]

    def _get_column_means(self) -> np.ndarray:
        """Return the weighted mean of each column, or zeros without an intercept."""
        return self.problem.data.get_statistics()[0].mean * self.problem.has_intercept
