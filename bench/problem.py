"""A problem for fastgd and its peers, with a NumPy objective that evaluates all their models."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

import fastgd as fg
from fastgd.formulas.loss_terms import compute_loss_derivatives, compute_loss_values
from fastgd.losses import LOSSES_BY_NAME


@dataclass
class Problem:
    """The data, loss and penalties of a linear model."""

    X: Any
    y: np.ndarray  # Classes are numbered from 0.
    loss: str | fg.losses.Loss = "squared"
    l2: float = 0.0
    l1: float = 0.0
    parameter: float | None = None  # The parameter of the loss, such as Huber's delta.
    optimum: float | None = None  # The minimum of the objective, if known.

    def __post_init__(self) -> None:
        self.row_count, self.column_count = self.X.shape
        self.is_sparse = sp.issparse(self.X)
        self.loss_function = LOSSES_BY_NAME[self.loss] if isinstance(self.loss, str) else self.loss
        if self.parameter is not None:
            self.loss_function = type(self.loss_function)(self.parameter)
        self.is_classification = isinstance(self.loss_function, fg.losses.MarginLoss)
        self.is_nonsmooth = self.loss_function.kinked
        self.targets = self.y.reshape(self.row_count, -1)
        if self.is_classification:
            classes = np.arange(self.y.max() + 1)
            self.targets = np.where(self.targets == (classes if len(classes) > 2 else 1), 1.0, -1.0)
        self.output_count = self.targets.shape[1]
        is_softmax = self.loss == "logistic" and self.output_count > 1
        self._row_loss = fg.losses.Softmax() if is_softmax else self.loss_function
        self.min_objective = math.inf  # Over all models passed to `compute_gap`.

    @property
    def max_gap(self) -> float:
        """The relative gap at which a model counts as converged."""
        return 1e-4 if self.l1 or self.is_nonsmooth else 1e-6

    @property
    def nbytes(self) -> int:
        """The size of `X` in bytes."""
        return self.X.data.nbytes + self.X.indices.nbytes if self.is_sparse else self.X.nbytes

    def fit(self, **settings: Any) -> fg.Result:
        """Fit the problem with fastgd, passing `settings` to `fg.fit`."""
        return fg.fit(self.X, self.y, loss=self.loss_function, l2=self.l2, l1=self.l1, **settings)

    def with_optimum(self) -> Problem:
        """Return this problem with `optimum` set, by a high-precision fit if it is unknown."""
        if self.optimum is not None:
            return self
        tol = 1e-6 if self.is_nonsmooth else 1e-8
        with warnings.catch_warnings(action="ignore", category=fg.ConvergenceWarning):
            return replace(self, optimum=self.evaluate_model(self.fit(tol=tol)))

    def evaluate_model(self, model: Any) -> float:
        """Return the objective of `model`: a `Result`, or an object with `coef_`, `intercept_`."""
        if isinstance(model, fg.Result):
            coef = model.coef.reshape(self.column_count, -1)
            return self.compute_objective(coef, model.intercept)
        coef = np.asarray(model.coef_, float).reshape(-1, self.column_count).T
        return self.compute_objective(coef, np.ravel(model.intercept_))

    def compute_gap(self, model: Any) -> float:
        """Return the relative gap of `model` to `optimum`, and update `min_objective`."""
        objective = self.evaluate_model(model)
        self.min_objective = min(self.min_objective, objective)
        return objective / self.optimum - 1

    def compute_objective(self, coef: np.ndarray, intercept: np.ndarray | float) -> float:
        """Return the mean loss plus the penalty, for `coef` of shape (columns, outputs)."""
        return self._evaluate_scores(coef, self.X @ coef + intercept)

    def compute_gradient(self, w: np.ndarray, row_indices: np.ndarray | None = None) -> np.ndarray:
        """Return the gradient on `row_indices` (None: all). The last row of `w` is intercepts."""
        X = self.X if row_indices is None else self.X[row_indices]
        targets = self.targets if row_indices is None else self.targets[row_indices]
        return self._backpropagate_scores(w[:-1], X @ w[:-1] + w[-1], X, targets)

    def compute_objective_and_gradient(self, flat_w: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the objective and the flattened gradient, as `scipy.optimize.minimize` expects."""
        coef, intercept = np.split(flat_w.reshape(self.column_count + 1, -1), [-1])
        z = self.X @ coef + intercept
        objective = self._evaluate_scores(coef, z)
        return objective, self._backpropagate_scores(coef, z, self.X, self.targets).ravel()

    def _backpropagate_scores(
        self, coef: np.ndarray, z: np.ndarray, X: Any, targets: np.ndarray
    ) -> np.ndarray:
        """Return the gradient of the mean loss and the L2 penalty, given the scores `z` of `X`."""
        derivatives = compute_loss_derivatives(self._row_loss, z, targets) / len(z)
        derivatives = derivatives.astype(z.dtype, copy=False)
        return np.vstack([X.T @ derivatives + self.l2 * coef, derivatives.sum(axis=0)])

    def _evaluate_scores(self, coef: np.ndarray, z: np.ndarray) -> float:
        """Return the objective, given the scores `z` of all rows."""
        penalty = self.l2 / 2 * (coef**2).sum() + self.l1 * abs(coef).sum()
        total_loss = compute_loss_values(self._row_loss, z, self.targets).sum()
        return float(total_loss / self.row_count + penalty)
