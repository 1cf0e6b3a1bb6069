"""The gradient and Hessian of the weighted sum of losses, from the first data pass."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.statistics import Moments
from fastgd.inference.likelihood import compute_theta_derivatives
from fastgd.inference.reading import Model, Partition
from fastgd.inference.row_terms import RowTerms
from fastgd.jit.memory import round_up_to_padding
from fastgd.runtime.thread_pool import add_results

ALL_SEPARATED_MESSAGE = "all rows of X are perfectly separated: no coefficient is identifiable"

# Returns each row's weighted factor in a sum of `x_i x_i'`.
type RowFactors = Callable[[RowTerms], np.ndarray]


def _get_observed_curvatures(row_terms: RowTerms) -> np.ndarray:
    return row_terms.curvatures


def _get_expected_curvatures(row_terms: RowTerms) -> np.ndarray:
    return row_terms.expected_curvatures


def get_curvature_function(covariance_type: str) -> RowFactors:
    """Return the function for each row's weight in the Hessian of `covariance_type`."""
    return _get_expected_curvatures if covariance_type == "model" else _get_observed_curvatures


class Totals(NamedTuple):
    """Sums over the rows."""

    observation_count: float  # The number of rows, or the sum of their frequencies.
    weight: float
    loss: float
    pearson: float  # The weighted sum of squared residuals divided by their variances.
    rounding_scale: float  # The sum of `curvature * (1 + score**2)`: the error scale of `loss`.
    # The sum of `curvature / (weight * derivative**2)`, which bounds that ratio in every row.
    inverse_residual_sum: float = math.inf
    curvature_bound: float = math.inf  # The sum of each block's maximum weighted curvature.
    theta_information: float = 0.0  # The negative binomial's, with respect to `log(theta)`.


class RowDerivatives(NamedTuple):
    """The derivatives of each row's weighted loss with respect to its score, and their sums."""

    derivatives: np.ndarray
    curvatures: np.ndarray
    gradient: np.ndarray
    totals: Totals


@dataclass
class Derivatives:
    """Sums over the rows, for columns centered at `compute_center(column_moments)`."""

    column_moments: Moments
    gradient: np.ndarray
    grams: tuple[np.ndarray, ...]  # The Hessian, then any sandwich meat.

    def __add__(self, other: Derivatives) -> Derivatives:
        """Return the sum of `self` and `other`, after shifting both to their combined center."""
        combined_moments = self.column_moments + other.column_moments
        gradient, grams = add_results(
            self._recenter_sums(combined_moments), other._recenter_sums(combined_moments)
        )
        return Derivatives(combined_moments, gradient, grams)

    def _recenter_sums(
        self, combined_moments: Moments
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Return `gradient` and `grams` for the center of `combined_moments`."""
        center_shift = (
            self.column_moments.find_values_nearest_zero()
            - combined_moments.find_values_nearest_zero()
        )
        shifted_indices = center_shift.nonzero()[0]
        if not len(shifted_indices):
            return self.gradient, self.grams
        gradient = self.gradient.copy()
        grams = tuple(gram.copy() for gram in self.grams)
        gradient[shifted_indices] += center_shift[shifted_indices] * gradient[-1]
        for gram in grams:
            gram[shifted_indices] += np.outer(center_shift[shifted_indices], gram[-1])
            gram[:, shifted_indices] += np.outer(gram[:, -1], center_shift[shifted_indices])
        return gradient, grams


def compute_center(column_moments: Moments, model: Model) -> np.ndarray:
    """Return the zero-padded vector to subtract from each row of the design matrix.

    It contains the value nearest 0 in each column's range in `column_moments`, as in
    `with_shifted_columns`. It is all zeros if `model` has no intercept.
    """
    parameter_count = len(model.parameters)
    center = np.zeros(round_up_to_padding(parameter_count))
    if model.has_intercept:
        center[: parameter_count - 1] = column_moments.find_values_nearest_zero()
        center[parameter_count - 1] = -1
    return center


def compute_derivatives(
    partition: Partition, factor_functions: Sequence[RowFactors]
) -> tuple[Derivatives, tuple[float, ...], np.ndarray]:
    """Return the `Derivatives` of `partition`, with a Gram matrix for each of `factor_functions`.

    The second result contains the fields of `Totals`. The third has the weighted derivative of each
    row of X if `partition` has clusters, and is otherwise empty.
    """
    assert partition.data.block is not None
    column_moments = partition.data.get_statistics()[0]
    center = compute_center(column_moments, partition.model)
    row_derivatives = np.empty(len(partition.data.block.y) if partition.clusters else 0)

    def sum_block(row_terms: RowTerms) -> tuple[Any, ...]:
        if partition.clusters:
            row_derivatives[row_terms.block.row_indices] = row_terms.derivatives
        grams = [row_terms.compute_gram(function(row_terms)) for function in factor_functions]
        return row_terms.gradient, tuple(grams), _compute_block_totals(row_terms)

    gradient, grams, totals = partition.map_reduce(sum_block, center)
    return Derivatives(column_moments, gradient, grams), totals, row_derivatives


def compute_row_derivatives(
    partition: Partition, center: np.ndarray, covariance_type: str
) -> RowDerivatives:
    """Return the derivatives of the complete `partition`, with `center` subtracted from X."""
    derivatives, curvatures = np.empty((2, partition.data.row_count))
    curvature_function = get_curvature_function(covariance_type)

    def write_block(row_terms: RowTerms) -> tuple[np.ndarray, tuple[float, ...]]:
        row_indices = row_terms.block.row_indices
        row_slice = slice(row_indices[0], row_indices[-1] + 1)
        derivatives[row_slice] = row_terms.derivatives
        curvatures[row_slice] = curvature_function(row_terms)
        return row_terms.gradient, _compute_block_totals(row_terms)

    gradient, totals = partition.map_reduce(write_block, center, result_size=len(center))
    return RowDerivatives(derivatives, curvatures, gradient, Totals(*totals))


def sum_separated_rows(partition: Partition) -> tuple[float, float]:
    """Return the total weight and loss of the perfectly separated rows of `partition`."""
    separated_partition = partition.select_rows(is_separated=True)
    if separated_partition is None:
        return 0.0, 0.0
    center = compute_center(separated_partition.data.get_statistics()[0], partition.model)
    total_loss = separated_partition.map_reduce(
        lambda row_terms: Totals(*_compute_block_totals(row_terms)).loss,
        center,
        result_size=len(center),
    )
    return separated_partition.data.total_weight, total_loss


def _compute_block_totals(row_terms: RowTerms) -> tuple[float, ...]:
    """Return the `Totals` fields of `row_terms`."""
    loss: Any = row_terms.loss
    frequencies = row_terms.frequencies
    observation_count = len(row_terms.y) if isinstance(frequencies, float) else frequencies.sum()
    theta_information = 0.0
    if loss.family == "negative binomial":
        theta_information = compute_theta_derivatives(
            loss.theta, row_terms.scores, row_terms.y, row_terms.weights
        )[1]
    return float(observation_count), *row_terms.statistics, float(theta_information)
