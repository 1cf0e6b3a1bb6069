"""The held-out log-likelihood, which compares losses of one family with different parameters.

Such a loss is half the unit deviance d, so for a dispersion φ (McCullagh and Nelder, 1989)

    log f(y; μ, φ) = log f(y; y, φ) - d(y, μ) / (2 φ)
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from fastgd.api.predictions import Predictions
from fastgd.data.dataset import Dataset
from fastgd.inference.likelihood import compute_saturated_log_density
from fastgd.losses import Loss, Poisson
from fastgd.objective.problem import compute_loss_terms
from fastgd.result import Result

# Poisson is the limit of the negative binomial at large `theta`, and the Tweedie of `power` 1.
_COUNT_FAMILIES = {"Poisson", "negative binomial"}
_TWEEDIE_FAMILIES = {"Poisson", "Tweedie"}
_LOG_RATE_GRID = np.linspace(-16, 12, 561)  # Values of log λ at which the integral is tabulated.
_QUADRATURE_NODES = np.linspace(-25, 25, 1001)  # Values of logit(u / π).


def have_same_family(losses: Sequence[Loss]) -> bool:
    """Return whether the log-likelihoods of `losses` are comparable."""
    families = {loss.family for loss in losses}
    return families <= _COUNT_FAMILIES or families <= _TWEEDIE_FAMILIES


def includes_tweedie(losses: Sequence[Loss]) -> bool:
    """Return whether `losses`, which share a family, are compared as Tweedie distributions."""
    return any(loss.family == "Tweedie" for loss in losses)


def compute_mean_log_likelihood(
    result: Result, train_data: Dataset, test_data: Dataset, uses_tweedie_density: bool
) -> float:
    """Return the weighted mean log-likelihood of `result` over the rows of `test_data`.

    If `uses_tweedie_density`, φ is Pearson's estimate from `train_data`, for each output. A `power`
    of 1 is then evaluated as the Poisson distribution, whose log-likelihood is -inf for a
    non-integer y.
    """
    loss: Any = result.loss
    predictions = Predictions.from_result(result, test_data)
    y = predictions.y.reshape(predictions.z.shape)
    half_deviances = compute_loss_terms(loss, predictions.z, y)[0]
    if uses_tweedie_density and loss.power > 1:
        dispersions = _estimate_dispersions(result, train_data)
        target_dispersion_pairs = zip(y.T, dispersions, strict=True)
        saturated_log_density = np.column_stack(
            [
                _compute_tweedie_saturated_log_density(loss, *pair)
                for pair in target_dispersion_pairs
            ]
        )
        half_deviances /= dispersions
    else:
        count_loss = Poisson() if uses_tweedie_density else loss
        saturated_log_density = compute_saturated_log_density(count_loss, y.ravel(), 1.0).reshape(
            y.shape
        )
        if uses_tweedie_density:
            saturated_log_density[y != y.round()] = -np.inf
    return _average_rows(
        (saturated_log_density - half_deviances).sum(axis=1), predictions.weight
    ).item()


def _average_rows(row_values: np.ndarray, row_weights: np.ndarray | None) -> Any:
    """Return the mean of `row_values` over axis 0, for the rows with positive `row_weights`."""
    if row_weights is None:
        return row_values.mean(axis=0)
    return np.average(row_values[row_weights > 0], axis=0, weights=row_weights[row_weights > 0])


def _estimate_dispersions(result: Any, train_data: Dataset) -> np.ndarray:
    """Return the mean of (y - μ)² / μ^power over `train_data` for each output of `result`."""
    predictions = Predictions.from_result(result, train_data)
    predicted_means = np.exp(predictions.z)
    squared_residuals = (predictions.y.reshape(predicted_means.shape) - predicted_means) ** 2
    return _average_rows(squared_residuals / predicted_means**result.loss.power, predictions.weight)


def _compute_tweedie_saturated_log_density(
    loss: Any, y: np.ndarray, dispersion: float
) -> np.ndarray:
    """Return the saturated log density log f(y; y, φ) for φ = `dispersion`, or 0 where `y` is 0.

    Where the exact formulas overflow, return the saddlepoint approximation
    -log(2π φ y^power) / 2 (Nelder and Pregibon, 1987), which is exact in the limit of small φ.
    """
    if loss.power > 2:
        exact_log_density = _compute_stable_saturated_log_density(y, loss.power, dispersion)
    else:
        exact_log_density = compute_saturated_log_density(loss, y, dispersion)
    saddlepoint_log_density = -(np.log(2 * np.pi * dispersion) + loss.power * np.log(y)) / 2
    return np.where(
        y > 0,
        np.where(np.isfinite(exact_log_density), exact_log_density, saddlepoint_log_density),
        0.0,
    )


def _compute_stable_saturated_log_density(
    y: np.ndarray, power: float, dispersion: float
) -> np.ndarray:
    """Return log f(y; y, φ) for p = `power` > 2, or NaN outside the tabulated range.

    The distribution is an exponentially tilted positive stable law of index a = (p - 2) / (p - 1),
    so Zolotarev's integral (Kanter, 1975) gives, with λ = y^(2-p) / ((p - 1) (p - 2) φ),

        y f(y; y, φ) = (p - 2) λ / π ∫ B(u) exp(-λ (B(u) - 1)) du,  for u from 0 to π
        B(u)^(1-a) = sinc(a u)^a sinc((1 - a) u)^(1-a) / sinc(u)
    """
    stability_index = (power - 2) / (power - 1)
    angle_fractions = scipy.special.expit(_QUADRATURE_NODES)  # u / π, the argument of `np.sinc`.
    log_kernel = (
        stability_index * np.log(np.sinc(stability_index * angle_fractions))
        + (1 - stability_index) * np.log(np.sinc((1 - stability_index) * angle_fractions))
        - np.log(np.sinc(angle_fractions))
    ) / (1 - stability_index)
    node_weights = (
        angle_fractions * (1 - angle_fractions) * (_QUADRATURE_NODES[1] - _QUADRATURE_NODES[0])
    )
    exponents = log_kernel - np.exp(_LOG_RATE_GRID)[:, None] * np.expm1(log_kernel)
    log_integral_table = np.log((power - 2) * (np.exp(exponents) @ node_weights)) + _LOG_RATE_GRID
    log_rates = (2 - power) * np.log(y) - np.log((power - 1) * (power - 2) * dispersion)
    return np.interp(log_rates, _LOG_RATE_GRID, log_integral_table, np.nan, np.nan) - np.log(y)
