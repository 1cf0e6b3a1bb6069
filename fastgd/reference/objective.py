"""The objective of a linear model in NumPy: the mean loss plus the elastic-net penalty."""

import numpy as np
import scipy

from fastgd.device.namespace import Array
from fastgd.formulas.loss_terms import compute_loss_derivatives, compute_loss_values
from fastgd.objective.problem import Problem
from fastgd.penalties import ElasticNet

type Selection = Array | slice  # Indices into the first axis of an array.


class Objective:
    """The objective of `problem`, as a function of an unpadded parameter matrix `w`.

    `w` has one column per output. Its rows are the coefficients, followed by the intercepts.

    Attributes:
        X: The design matrix, whose last column is 1 with an intercept and otherwise 0.
        y: The targets. For a classifier, 1 for the true class and -1 for the others.
        row_indices: The indices of the rows of `X` that belong to the problem.
        penalized_mask: 1 for each row of `w` that contains coefficients, and 0 for the intercepts.
        fitted_mask: 1 for each row of `w`, except for the intercepts of a model without them.
    """

    def __init__(self, problem: Problem) -> None:
        data = problem.data
        block = data.block
        penalty = problem.penalty
        data.reject_device("the NumPy reference")
        if block is None:
            raise TypeError("the NumPy reference requires data in memory, but X is chunked")
        if not isinstance(penalty, ElasticNet):
            raise TypeError(
                f"the NumPy reference has no formula for a penalty of type {type(penalty).__name__}"
            )
        row_count = len(block.y)
        column_count = data.column_count
        self.padded_shape = problem.shape
        self.loss = problem.loss
        self.row_indices = block.row_indices

        intercept_column = np.full((row_count, 1), float(problem.has_intercept))
        if block.is_sparse:
            column_blocks = [block.X.tocsr(), scipy.sparse.csr_array(intercept_column)]
            self.X = scipy.sparse.hstack(column_blocks, "csr", float)
        else:
            self.X = np.hstack([block.X - problem.center[:column_count], intercept_column])
        self.y = block.y
        if data.output_count > block.y.shape[1]:
            self.y = np.where(block.y == np.arange(data.output_count), 1.0, -1.0)
        row_weights = (block.weight if len(block.weight) else np.ones(row_count))[:, None]
        self.weights = row_weights / row_weights[block.row_indices].mean()
        self.offsets = block.offset if len(block.offset) else np.zeros((row_count, 1))

        self.penalized_mask = np.append(np.ones(column_count), 0)[:, None]
        self.fitted_mask = np.append(np.ones(column_count), problem.has_intercept)[:, None]
        self.l1 = _expand_penalty_field(penalty.l1, column_count, 0)
        self.l2 = _expand_penalty_field(penalty.l2, column_count, 0)
        self.lower_bounds = _expand_penalty_field(penalty.low, column_count, -np.inf)
        self.upper_bounds = _expand_penalty_field(penalty.high, column_count, np.inf)

    def compute_value(self, w: Array) -> float:
        """Return the weighted mean loss plus the penalty at the parameters `w`."""
        penalty = (self.l2 / 2 * w * w + self.l1 * abs(w))[:-1].sum()
        scores = (self.X @ w + self.offsets)[self.row_indices]
        return float(self._average_losses(scores, self.row_indices) + penalty)

    def compute_mean_loss(self, w: Array, row_indices: Selection) -> float:
        """Return the weighted mean loss over `row_indices`, without the penalty."""
        scores = self.X[row_indices] @ w + self.offsets[row_indices]
        return self._average_losses(scores, row_indices)

    def compute_derivatives(self, products: Array, row_indices: Selection) -> Array:
        """Return the weighted loss derivatives of `row_indices`, whose `X @ w` is `products`."""
        scores = products + self.offsets[row_indices]
        derivatives = compute_loss_derivatives(self.loss, scores, self.y[row_indices])
        return self.weights[row_indices] * derivatives

    def compute_gradient(self, w: Array, row_indices: Selection) -> Array:
        """Return the gradient of the mean loss over `row_indices`, without the penalty."""
        X = self.X[row_indices]
        return X.T @ self.compute_derivatives(X @ w, row_indices) / X.shape[0]

    def _average_losses(self, scores: Array, row_indices: Selection) -> float:
        """Return the weighted mean loss of the rows `row_indices`, which have these `scores`."""
        weights = self.weights[row_indices]
        weighted_losses = weights * compute_loss_values(self.loss, scores, self.y[row_indices])
        return float(weighted_losses.sum(where=weights > 0) / len(scores))

    def remove_padding(self, padded_w: Array) -> Array:
        """Return a copy of the compiled solvers' `padded_w` as an unpadded matrix."""
        return padded_w.reshape(len(padded_w), -1)[: len(self.penalized_mask)].copy()

    def add_padding(self, w: Array) -> Array:
        """Return `w` in the zero-padded shape of the compiled solvers."""
        padding_row_count = self.padded_shape[0] - len(w)
        return np.pad(w, [(0, padding_row_count), (0, 0)]).reshape(self.padded_shape)


def _expand_penalty_field(
    field_values: float | Array, column_count: int, intercept_value: float
) -> Array:
    """Broadcast `field_values` to the shape (`column_count`, 1), and append `intercept_value`."""
    return np.append(np.broadcast_to(field_values, (column_count, 1)), intercept_value)[:, None]
