"""Deviances and the log-likelihood of a loss with a `family` (McCullagh and Nelder, 1989).

Such a loss is half the deviance plus a function of the target, and

    log-likelihood = saturated log-likelihood  -  deviance / (2 * dispersion)

A variance weight `s` divides the row's dispersion by `s`, and is the number of trials of a
proportion. Any other weight multiplies the row's log-likelihood.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy

from fastgd.data.block import Block
from fastgd.data.dataset import Dataset
from fastgd.data.statistics import Moments
from fastgd.inference.reading import Model, Partition
from fastgd.kernels.passes.inference import sum_loss_terms
from fastgd.kernels.passes.loss_terms import pack_for_tiles
from fastgd.losses import Loss
from fastgd.objective.constant_model import fit_constant_model
from fastgd.objective.problem import Problem
from fastgd.penalties import ElasticNet

FREE_DISPERSION_FAMILIES = ("normal", "Tweedie")  # The other families have a dispersion of 1.
# The histogram of offsets, which under a log or logit link are logarithms.
_BIN_COUNT = 2048
_BIN_WIDTH = 1 / 16

# The three sums of the rows that need only one bin, and the (3, bins) sums of the other rows.
type OffsetHistogram = tuple[tuple[float, float, float] | None, np.ndarray | None]


class LikelihoodSettings(NamedTuple):
    """The values from the first pass that the likelihood's pass needs."""

    null_intercept: float
    dispersion: float
    has_variance_weights: bool


class LikelihoodSums(NamedTuple):
    """Weighted sums over the rows."""

    saturated_loss: float  # The saturated model predicts each target exactly.
    saturated_log_likelihood: float
    # The three `null_` fields are evaluated at an approximation of the null model's intercept.
    null_loss: float
    null_derivative: float
    null_curvature: float

    def compute_deviance(self, total_loss: float) -> float:
        return 2 * max(total_loss - self.saturated_loss, 0.0)

    def compute_null_deviance(self) -> float:
        """Return the null deviance, with a Newton step to correct for the approximate intercept."""
        newton_step = self.null_curvature and -self.null_derivative / self.null_curvature
        return self.compute_deviance(self.null_loss + newton_step * self.null_derivative / 2)


def compute_offset_histogram(partition: Partition) -> OffsetHistogram | None:
    """Return the sums of the weights, targets and offsets of `partition`, binned by offset.

    The loss's derivative is linear in the target, so these sums are sufficient to fit the null
    model. Return None if the loss is not a likelihood.
    """
    if not partition.model.loss.family:
        return None
    _, target_moments, offset_moments = partition.data.get_statistics()
    if isinstance(offset_moments, Moments) and partition.model.loss.link != "identity":
        return None, partition.data.map_reduce(_compute_block_histogram)
    mean_offset = offset_moments.mean.item() if isinstance(offset_moments, Moments) else 0.0
    weight = target_moments.weight
    return (weight, weight * target_moments.mean.item(), weight * mean_offset), None


def _compute_block_histogram(block: Block) -> np.ndarray:
    offsets = block.offset.take(block.row_indices)
    weights = block.weights
    bin_indices = (offsets / _BIN_WIDTH + _BIN_COUNT // 2).clip(0, _BIN_COUNT - 1).astype(np.intp)
    summands = 1, block.y.take(block.row_indices), offsets
    return np.stack(
        [np.bincount(bin_indices, weights * summand, _BIN_COUNT) for summand in summands]
    )


def fit_null_intercept(offset_histogram: OffsetHistogram, model: Model) -> float:
    """Return the intercept of the null model, for the rows that `offset_histogram` summarizes."""
    single_bin, bins = offset_histogram
    if bins is None:
        assert single_bin is not None
        weight, target_sum, offset_sum = single_bin
        return float(model.loss.apply_link(np.array(target_sum / weight))) - offset_sum / weight
    bins = np.column_stack([bins, single_bin or np.zeros(3)])
    weights, target_sums, offset_sums = bins[:, bins[0] > 0]
    targets = target_sums / weights
    offsets = offset_sums / weights
    if len(weights) == 1:
        return (model.loss.apply_link(targets) - offsets).item()
    X = np.zeros((len(targets), 1))
    block = Block.from_arrays(X, targets[:, None], weights.copy(), offsets[:, None])
    dataset = Dataset.from_block(block, model.classes, threads=1)
    return float(
        fit_constant_model(
            Problem.from_data(dataset, model.loss, ElasticNet(), has_intercept=True)
        )[1]
    )


def sum_likelihood(
    partition: Partition, settings: LikelihoodSettings | None
) -> tuple[float, ...] | None:
    """Return the `LikelihoodSums` fields of `partition`, or None if `settings` is None."""
    if settings is None:
        return None
    return partition.data.map_reduce(_compute_block_likelihood, partition.model.loss, *settings)


def _compute_block_likelihood(
    block: Block, loss: Loss, null_intercept: float, dispersion: float, has_variance_weights: bool
) -> tuple[float, ...]:
    """Return the `LikelihoodSums` fields of `block`, with the null model at `null_intercept`."""
    y = block.y.take(block.row_indices)
    weights = block.weights
    null_scores = np.empty((2, len(y)))
    null_scores[0] = null_intercept
    if len(block.offset):
        null_scores[0] += block.offset.take(block.row_indices)
    null_sums = sum_loss_terms(pack_for_tiles(loss), null_scores, y, weights)
    precisions = weights if has_variance_weights and len(block.weight) else 1.0
    if loss.family == "binomial":
        return *_sum_saturated_binomial_terms(y, weights, precisions), *null_sums
    log_densities = compute_saturated_log_density(loss, y, dispersion, precisions)
    return 0.0, float(log_densities.dot(weights / precisions)), *null_sums


def _sum_saturated_binomial_terms(
    y: np.ndarray, weights: np.ndarray, precisions: np.ndarray | float
) -> tuple[float, float]:
    """Return the saturated loss and log-likelihood of `y`, whose trial counts are `precisions`."""
    is_proportion = abs(y) < 1  # A label of -1 or 1 adds 0 to both sums.
    if not np.count_nonzero(is_proportion):
        return 0.0, 0.0
    proportions = (1 + y[is_proportion]) / 2
    trial_counts = np.broadcast_to(precisions, len(y))[is_proportion]
    entropies = scipy.special.entr(proportions) + scipy.special.entr(1 - proportions)
    log_binomial_coefficients = -np.log1p(trial_counts) - scipy.special.betaln(
        1 + trial_counts * proportions, 1 + trial_counts * (1 - proportions)
    )
    saturated_loss = float(weights[is_proportion] @ entropies)
    multiplicities = weights[is_proportion] / trial_counts
    return saturated_loss, float(multiplicities @ log_binomial_coefficients) - saturated_loss


def compute_saturated_log_density(
    loss: Any, y: np.ndarray, dispersion: float, precisions: np.ndarray | float = 1.0
) -> np.ndarray:
    """Return the log density of each element of `y` under the saturated model, whose mean is `y`.

    The result is NaN if no formula is implemented for `loss.family`. The Poisson and negative
    binomial families ignore `dispersion`; as in R and statsmodels, their log densities are
    multiplied by `precisions`.
    """
    special = scipy.special
    dispersions = np.divide(dispersion, precisions)
    match loss.family:
        case "normal":
            return np.full(len(y), -np.log(2 * np.pi * dispersions) / 2)
        case "Poisson":
            return precisions * (special.xlogy(y, y) - y - special.gammaln(y + 1))
        case "negative binomial":
            theta = loss.theta
            log_coefficients = -np.log(y + theta) - special.betaln(y + 1, theta)
            log_powers = special.xlogy(y, y / (y + theta)) - theta * np.log1p(y / theta)
            return precisions * (log_coefficients + log_powers)
        case "Tweedie" if loss.power == 2:
            gamma_shapes = 1 / dispersions
            return (
                gamma_shapes * np.log(gamma_shapes)
                - gamma_shapes
                - special.gammaln(gamma_shapes)
                - np.log(y)
            )
        case "Tweedie" if loss.power == 3:
            return -np.log(2 * np.pi * dispersions * y**3) / 2
        case "Tweedie" if 1 < loss.power < 2:
            log_densities = np.zeros(len(y))  # At a mean of 0, y is 0 with probability 1.
            is_positive = y > 0
            log_densities[is_positive] = _compute_tweedie_log_densities(
                y[is_positive], loss.power, np.broadcast_to(dispersions, len(y))[is_positive]
            )
            return log_densities
    return np.full(len(y), math.nan)


def compute_theta_derivatives(
    theta: float, scores: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the slope and minus the curvature of the negative binomial log-likelihood.

    Both are with respect to `log(theta)`, summed over the counts `y` with `weights`. With
    `mu = exp(scores)`, a row's derivative with respect to `theta` is (Lawless, 1987)

        digamma(y + theta) - digamma(theta) - log(1 + mu / theta) + (mu - y) / (mu + theta)
    """
    special = scipy.special
    means = np.exp(scores)
    reciprocals = 1 / (means + theta)
    residual_ratios = (means - y) * reciprocals
    first_derivative = weights @ (residual_ratios - np.log1p(means / theta))
    second_derivative = weights @ ((means / theta - residual_ratios) * reciprocals)
    # The special functions are slow, so they are evaluated once per distinct count.
    unique_counts = np.sort(np.unique_values(y))
    count_weights = np.bincount(unique_counts.searchsorted(y), weights)
    shifted_counts = unique_counts + theta
    first_derivative += count_weights @ (special.digamma(shifted_counts) - special.digamma(theta))
    second_derivative += count_weights @ (special.zeta(2, shifted_counts) - special.zeta(2, theta))
    slope = theta * first_derivative
    return np.array([slope, -slope - theta**2 * second_derivative])


def _compute_tweedie_log_densities(
    y: np.ndarray, power: float, dispersions: np.ndarray
) -> np.ndarray:
    """Return the saturated Tweedie log density of each positive `y`, for `power` in (1, 2).

    The series of Dunn and Smyth (2005) is evaluated as Wright's generalized Bessel function.
    """
    gamma_shape = (2 - power) / (power - 1)
    bessel_argument = (y / ((power - 1) * dispersions)) ** gamma_shape / ((2 - power) * dispersions)
    exponent = y ** (2 - power) / ((1 - power) * (2 - power) * dispersions)
    return exponent - np.log(y) + scipy.special.log_wright_bessel(gamma_shape, 0, bessel_argument)
