"""The steps of SAGA and SVRG in NumPy."""

from typing import Any

import numpy as np
import scipy

from fastgd.device.namespace import Array
from fastgd.formulas.steps import StepTerms, compute_next_parameters
from fastgd.formulas.updates import soft_threshold
from fastgd.optimizers import SAGA
from fastgd.reference.objective import Objective
from fastgd.solvers.stochastic.plan import Plan


class VarianceReduction:
    """Stores a loss derivative for each row, and the `mean_gradient` of those derivatives."""

    def __init__(self, objective: Objective, plan: Plan, terms: StepTerms) -> None:
        assert plan.batch_size
        self.objective = objective
        self.optimizer = plan.optimizer
        self.batch_size = plan.batch_size
        self.terms = terms
        self.row_count = len(objective.row_indices)
        self.is_saga = isinstance(plan.optimizer, SAGA)
        self.mean_gradient = np.zeros_like(objective.remove_padding(plan.initial_w))
        self.stored_derivatives = np.zeros((len(objective.y), self.mean_gradient.shape[1]))
        self.is_sparse = scipy.sparse.issparse(objective.X)
        if self.is_sparse:
            entry_columns = objective.X[objective.row_indices].indices
            entry_counts = np.bincount(entry_columns, minlength=len(self.mean_gradient))
            self.column_frequencies = entry_counts[:, None] / self.row_count

    def start_epoch(self, w: Array) -> None:
        """For SVRG, store the derivatives at the snapshot `w`."""
        objective = self.objective
        if not self.is_saga:
            self.stored_derivatives = objective.compute_derivatives(objective.X @ w, slice(None))
            self.mean_gradient = objective.compute_gradient(w, objective.row_indices)

    def update_parameters(self, w: Array, row_indices: Array, learning_rate: float) -> None:
        """Update `w` in place for the batch `row_indices`. A partial batch takes a shorter step."""
        X = self.objective.X[row_indices]
        differences = self.objective.compute_derivatives(X @ w, row_indices)
        for batch_row_index, row_index in enumerate(row_indices):  # A row may be repeated.
            derivatives = differences[batch_row_index].copy()
            differences[batch_row_index] -= self.stored_derivatives[row_index]
            if self.is_saga:
                self.stored_derivatives[row_index] = derivatives
        row_rate = learning_rate / self.batch_size
        if self.is_sparse:
            for batch_row_index, row_differences in enumerate(differences):
                entries = slice(*X.indptr[batch_row_index : batch_row_index + 2])
                gradient_change = np.outer(X.data[entries], row_differences)
                self._update_columns(w, X.indices[entries], gradient_change, row_rate)
            return
        gradient_change = X.T @ differences
        g = gradient_change / len(row_indices) + self.mean_gradient
        batch_rate = row_rate * len(row_indices)
        w[:] = compute_next_parameters(self.optimizer, self.terms, w, g, batch_rate, 1, {})
        if self.is_saga:
            self.mean_gradient += gradient_change / self.row_count

    def _update_columns(
        self, w: Array, column_indices: Array, gradient_change: Array, learning_rate: float
    ) -> None:
        """Update the `column_indices` of one sparse row, whose gradient has `gradient_change`."""
        terms: Any = StepTerms(
            *(term if term is None else term[column_indices] for term in self.terms)
        )
        step_size = learning_rate * terms.step_scale
        if terms.gradient_scale is not None:
            step_size = step_size * terms.gradient_scale
        mean_step_size = step_size / self.column_frequencies[column_indices]
        step = step_size * gradient_change + mean_step_size * self.mean_gradient[column_indices]
        new_w = soft_threshold(w[column_indices] - step, mean_step_size * terms.l1)
        new_w /= 1 + mean_step_size * terms.l2
        w[column_indices] = new_w.clip(terms.lower_bounds, terms.upper_bounds)
        if self.is_saga:
            self.mean_gradient[column_indices] += gradient_change / self.row_count
