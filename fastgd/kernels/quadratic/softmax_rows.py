"""The softmax loss of a small problem, with its gradient and Hessian, for `compiled_newton`.

Parameter `j * class_count + k` is the coefficient of column `j` for class `k`. For the
probabilities `p` and row weights `s`, the Hessian's block for the classes `a` and `b` is

    X' diag(s * p_a * ((a == b) - p_b)) X
"""

from typing import NamedTuple

import numpy as np

from fastgd.jit.functions import exp, log, maximum
from fastgd.kernels.quadratic.cholesky import dot
from fastgd.kernels.quadratic.transposed import add_scores, write_gram


class SoftmaxRows(NamedTuple):
    """Implements the methods of `compiled_newton.Rows`. Arrays have the rows in their last axis."""

    columns: np.ndarray
    labels: np.ndarray  # The class indices, as floats.
    weight: np.ndarray
    offsets: np.ndarray  # It has one row for each class, or only one row.
    probabilities: np.ndarray  # Shaped (classes, rows).
    class_w: np.ndarray  # The coefficients of one class.
    row_values: np.ndarray
    weighted_column: np.ndarray
    gram: np.ndarray  # The Hessian's block for one pair of classes.

    def evaluate_loss(self, w: np.ndarray) -> float:
        """Compute `probabilities` at `w`, and return the mean loss."""
        class_count = len(self.probabilities)
        scores = self.probabilities
        for k in range(class_count):
            for i in range(len(self.labels)):
                scores[k, i] = self.offsets[k % len(self.offsets), i]
            for j in range(len(self.columns)):
                self.class_w[j] = w[j * class_count + k]
            add_scores(self.columns, self.class_w, scores[k])
        mean_loss = 0.0
        for i in range(len(self.labels)):
            max_score = scores[0, i]
            for k in range(1, class_count):
                max_score = maximum(max_score, scores[k, i])
            label_margin = max_score - scores[int(self.labels[i]), i]
            exp_sum = 0.0
            for k in range(class_count):
                self.probabilities[k, i] = exp(scores[k, i] - max_score)
                exp_sum += self.probabilities[k, i]
            for k in range(class_count):
                self.probabilities[k, i] /= exp_sum
            # `log` does not propagate the NaN of an overflowed score.
            mean_loss += self.weight[i] * (label_margin + log(exp_sum) if exp_sum > 0 else np.inf)
        return mean_loss

    def write_gradient(self, gradient: np.ndarray) -> None:
        """Write the loss's `gradient` at the last evaluated point."""
        class_count = len(self.probabilities)
        derivatives = self.row_values
        for k in range(class_count):
            for i in range(len(derivatives)):
                derivatives[i] = self.weight[i] * (self.probabilities[k, i] - (self.labels[i] == k))
            for j in range(len(self.columns)):
                gradient[j * class_count + k] = dot(self.columns[j], derivatives, len(derivatives))

    def write_hessian(self, hessian: np.ndarray) -> None:
        """Write the loss's `hessian`, plus curvature along the equal shifts of all classes.

        The loss is invariant under those shifts, and the steps must not include them.
        """
        probabilities = self.probabilities
        class_count = len(probabilities)
        for a in range(class_count):
            for b in range(a + 1):
                for i in range(len(self.labels)):
                    covariance = probabilities[a, i] * ((a == b) - probabilities[b, i])
                    self.row_values[i] = self.weight[i] * covariance
                write_gram(self.columns, self.row_values, self.weighted_column, self.gram)
                for j in range(len(self.columns)):
                    for k in range(len(self.columns)):
                        hessian[j * class_count + a, k * class_count + b] = self.gram[j, k]
                        hessian[j * class_count + b, k * class_count + a] = self.gram[j, k]
        for start in range(0, len(hessian), class_count):
            shift_curvature = 0.0
            for a in range(start, start + class_count):
                shift_curvature += hessian[a, a] / (class_count * class_count)
            for a in range(start, start + class_count):
                for b in range(start, start + class_count):
                    hessian[a, b] += shift_curvature
