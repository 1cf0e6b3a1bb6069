"""Embeddings as PyTorch tensors, and the peers that fit linear models to them on their device."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple, Self
from unittest import mock

import torch
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MAX_GAP = 1e-6
_SLICE_ROW_COUNT = 32_768
_SPECTRUM_DECAY = 0.6  # The standard deviations of the principal components decay at this power.
_CLASS_SEPARATION = 4.0  # The norm of a class mean, in standard deviations of the noise.
_GAP_CHECK_FACTOR = 10  # The float64 gap is computed once the float32 gap is below this multiple.


def synchronize() -> None:
    """Wait for the device's queued kernels."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()


class Probe(NamedTuple):
    """An L2-penalized logistic regression of the labels `y` on the embeddings `X`."""

    X: torch.Tensor
    y: torch.Tensor
    class_count: int
    l2: float

    @classmethod
    def generate(cls, row_count: int, column_count: int, class_count: int, l2: float) -> Self:
        """Return unit-norm float32 embeddings with a power-law spectrum and a common direction."""
        generator = torch.Generator(DEVICE).manual_seed(0)

        def draw_normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, device=DEVICE)

        y = torch.randint(class_count, (row_count,), generator=generator, device=DEVICE)
        class_means = draw_normal(class_count, column_count) / column_count**0.5
        class_means *= _CLASS_SEPARATION if class_count > 2 else _CLASS_SEPARATION / 2
        spectrum = (torch.arange(column_count, device=DEVICE) + 3.0) ** -_SPECTRUM_DECAY
        rotation = torch.linalg.qr(draw_normal(column_count, column_count))[0]
        X = torch.empty(row_count, column_count, device=DEVICE)
        for rows, labels in zip(X.split(_SLICE_ROW_COUNT), y.split(_SLICE_ROW_COUNT), strict=True):
            components = (class_means[labels] + draw_normal(*rows.shape)) * spectrum + 0.02
            rows.copy_(functional.normalize(components @ rotation))
        return cls(X, y, class_count, l2)

    def make_parameters(self) -> list[torch.Tensor]:
        """Return zero coefficients and intercepts that require gradients."""
        output_shape = () if self.class_count == 2 else (self.class_count,)
        shapes = (self.X.shape[1], *output_shape), output_shape
        return [torch.zeros(shape, device=DEVICE, requires_grad=True) for shape in shapes]

    def compute_loss(self, X: Any, y: Any, coef: Any, intercept: Any) -> torch.Tensor:
        """Return the mean loss on `X` and `y` plus the penalty, in the dtype of `X`."""
        if self.class_count == 2:
            loss = functional.binary_cross_entropy_with_logits(X @ coef + intercept, y.to(X.dtype))
        else:
            loss = functional.cross_entropy(torch.addmm(intercept, X, coef), y)
        return loss + self.l2 / 2 * coef.square().sum() if self.l2 else loss

    @torch.no_grad()
    def compute_objective(self, coef: Any, intercept: Any) -> float:
        """Return the objective in float64."""
        coef = torch.as_tensor(coef, dtype=torch.float64, device=DEVICE)
        intercept = torch.as_tensor(intercept, dtype=torch.float64, device=DEVICE)
        slices = zip(self.X.split(_SLICE_ROW_COUNT), self.y.split(_SLICE_ROW_COUNT), strict=True)
        loss_sum = sum(
            len(y) * self.compute_loss(X.double(), y, coef, intercept) for X, y in slices
        )
        return float(loss_sum) / len(self.y)

    def fit_lbfgs(
        self, evaluation_count: int, callback: Callable[..., None] | None = None
    ) -> list[torch.Tensor]:
        """Run `torch.optim.LBFGS`, and call `callback(loss, parameters)` at each evaluation."""
        parameters = self.make_parameters()
        optimizer = torch.optim.LBFGS(
            parameters,
            max_iter=evaluation_count,
            max_eval=evaluation_count,
            tolerance_grad=0,
            tolerance_change=0,
            history_size=20,
            line_search_fn="strong_wolfe",
        )

        def evaluate_loss() -> torch.Tensor:
            optimizer.zero_grad()
            loss = self.compute_loss(self.X, self.y, *parameters)
            loss.backward()
            if callback:
                callback(loss.item(), parameters)
            return loss

        optimizer.step(evaluate_loss)
        synchronize()
        return parameters

    def count_lbfgs_evaluations(self, optimum: float, max_count: int) -> int:
        """Return the evaluations that `fit_lbfgs` needs to reach `MAX_GAP`, up to `max_count`."""
        losses = []

        def check_gap(loss: float, parameters: list[torch.Tensor]) -> None:
            losses.append(loss)
            is_near_optimum = loss <= optimum * (1 + _GAP_CHECK_FACTOR * MAX_GAP)
            if is_near_optimum and self.compute_objective(*parameters) <= optimum * (1 + MAX_GAP):
                raise StopIteration

        try:
            self.fit_lbfgs(max_count, check_gap)
        except StopIteration:
            return len(losses)
        return max_count

    def fit_sklearn(self, tol: float, max_iter: int = 1000) -> tuple[Any, Any]:
        """Return the coefficients and intercepts of scikit-learn's fit on the device."""
        import sklearn
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(C=1 / (self.l2 * len(self.y)), tol=tol, max_iter=max_iter)
        with (
            mock.patch.dict(os.environ, SCIPY_ARRAY_API="1"),
            sklearn.config_context(array_api_dispatch=True),
        ):
            model.fit(self.X, self.y)
        synchronize()
        return model.coef_.T.squeeze(-1), model.intercept_.squeeze(-1)

    def train_adam(self, learning_rate: float, batch_size: int, epochs: int) -> list[torch.Tensor]:
        """Return the parameters from a PyTorch loop over shuffled batches, with no data loader."""
        parameters = self.make_parameters()
        optimizer = torch.optim.Adam(parameters, learning_rate)
        for _ in range(epochs):
            for row_indices in torch.randperm(len(self.y), device=DEVICE).split(batch_size):
                optimizer.zero_grad()
                self.compute_loss(self.X[row_indices], self.y[row_indices], *parameters).backward()
                optimizer.step()
        synchronize()
        return parameters

    def multiply_twice(self, coef: torch.Tensor) -> None:
        """Compute only the two matrix products of a loss and gradient."""
        self.X.T @ (self.X @ coef)
        synchronize()
