"""Estimates from the targets alone: the intercept-only model, and a robust target scale."""

from typing import NamedTuple

import numpy as np

from fastgd.data.dataset import Dataset
from fastgd.data.statistics import Moments
from fastgd.losses import Loss
from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.piecewise_rows import (
    BreakpointTerms,
    convert_to_piecewise_linear,
    make_breakpoint_terms,
)
from fastgd.objective.problem import Problem, compute_loss_terms

_SAMPLE_SIZE = 16_384  # The default number of sampled rows.
_SAMPLE_GROWTH_FACTOR = 8  # The factor by which a sample is enlarged if all its weights are 0.
_MIN_CLASS_FREQUENCY = 1e-12  # Substituted for the frequency of a class that has no rows.
_NORMAL_MAD = 0.6745  # The median absolute deviation of the standard normal distribution.
_MAX_BRACKET_DOUBLINGS = 64
_MAX_ROOT_ITERATIONS = 100
_ROOT_TOLERANCE = 1e-13  # The tolerance, as a fraction of the initial bracket width.
_SLOPE_TOLERANCE = 1e-12  # A slope below this fraction of the total change of slope is 0.
_SCALING_ITERATION_COUNT = 30  # The iteration count of generalized iterative scaling.


class TargetSample(NamedTuple):
    """The targets, offsets and weights of rows whose weight is positive."""

    y: np.ndarray  # Shaped (rows, outputs), with class labels encoded as 1 and -1.
    offset: np.ndarray  # Shaped like `y`.
    weights: np.ndarray  # Shaped (rows,).


def fit_constant_model(problem: Problem, sample_size: int = _SAMPLE_SIZE) -> np.ndarray:
    """Return the intercept-only model: coefficients of 0, and intercepts that minimize the loss.

    The intercepts are exact if the loss has a closed form for them. Otherwise they are estimated
    from about `sample_size` rows.
    """
    w = np.zeros(problem.shape)
    if problem.has_intercept:
        intercepts = _fit_intercepts(problem, sample_size)
        w[problem.data.column_count] = intercepts.squeeze()
    return w


def compute_target_scale(problem: Problem) -> np.ndarray:
    """Return a positive scale of the targets for each output, which is robust to outliers.

    It is the median of the nonzero absolute deviations from the median (from 0 without an
    intercept), scaled to equal the standard deviation of normal data. Class labels have scale 1.
    """
    data = problem.data
    loss = problem.loss
    if loss.classifies:
        return np.ones(data.output_count)
    y, offset, weights = _sample_targets(problem, _SAMPLE_SIZE)
    residuals = y - offset if loss.link == "identity" else y
    return np.array(
        [
            _compute_robust_std(output_residuals, weights, problem.has_intercept)
            for output_residuals in residuals.T
        ]
    )


def _fit_intercepts(problem: Problem, sample_size: int) -> np.ndarray:
    """Return the intercept of each output that minimizes the loss when all coefficients are 0."""
    data = problem.data
    loss = problem.loss
    _, y_statistics, offset_statistics = data.get_statistics()
    has_offset = isinstance(offset_statistics, Moments)
    y_mean = (
        2 * _compute_class_frequencies(problem) - 1 if _is_multiclass(data) else y_statistics.mean
    )
    if loss.couples_outputs:
        initial_intercepts = _compute_centered_logs((y_mean + 1) / 2)
    else:
        initial_intercepts = loss.apply_link(y_mean)
    if isinstance(offset_statistics, Moments):
        initial_intercepts = initial_intercepts - offset_statistics.mean
    if loss.quadratic or (loss.link != "identity" and not has_offset):
        return initial_intercepts
    if loss.classifies and not has_offset:
        return _fit_binary_intercepts(loss, y_mean)

    # In-memory data is not sampled, as a sample may omit large offsets or infrequent classes.
    should_use_all_rows = data.is_in_memory and (loss.link != "identity" or loss.classifies)
    target_sample = _sample_targets(problem, data.row_count if should_use_all_rows else sample_size)
    if loss.couples_outputs:
        return _run_iterative_scaling(target_sample, (y_mean + 1) / 2, initial_intercepts)
    intercepts = np.array(
        [
            _fit_output_intercept(
                loss, target_sample, output_index, initial_intercepts[output_index]
            )
            for output_index in range(data.output_count)
        ]
    )
    if loss.link == "log" and not should_use_all_rows:
        predicted_sums, observed_sums = problem.map_reduce(_sum_log_link_terms, loss, intercepts)
        observed_to_predicted_ratios = np.divide(
            observed_sums, predicted_sums, np.ones(len(intercepts)), where=observed_sums > 0
        )
        intercepts += np.log(observed_to_predicted_ratios)
    return intercepts


def _fit_binary_intercepts(loss: Loss, label_means: np.ndarray) -> np.ndarray:
    """Return the intercept that minimizes `loss` for each of `label_means`.

    Each output is reduced to two rows, labeled 1 and -1 and weighted by class frequency.
    """
    labels = np.array([1.0, -1.0])
    class_frequencies = (1 + label_means[:, None] * labels) / 2
    return np.array(
        [
            _find_optimal_intercept(loss, labels, np.zeros(2), weights, 0.0, 1.0)
            for weights in class_frequencies
        ]
    )


def _is_multiclass(data: Dataset) -> bool:
    return data.classes is not None and len(data.classes) > 2


def _compute_class_frequencies(problem: Problem) -> np.ndarray:
    """Return each class's fraction of the total weight."""
    data = problem.data
    if data.is_in_memory:  # X is not read, so no pass is counted.
        return _sum_class_weights(problem.get_block(), data.output_count) / data.total_weight
    return problem.map_reduce(_sum_class_weights, data.output_count) / data.total_weight


def _sum_class_weights(block: BlockOperations, class_count: int) -> np.ndarray:
    """Return the sum of the row weights in `block` for each of the `class_count` classes."""
    return np.bincount(block.targets[:, 0].astype(np.intp), block.weights, class_count)


def _compute_centered_logs(frequencies: np.ndarray) -> np.ndarray:
    """Return the zero-mean scores whose softmax equals `frequencies`."""
    scores = np.log(frequencies.clip(_MIN_CLASS_FREQUENCY))
    return scores - scores.mean()


def _sample_targets(problem: Problem, sample_size: int) -> TargetSample:
    """Return the targets of about `sample_size` rows of `problem`.

    The sample is enlarged until it has a row of positive weight.
    """
    data = problem.data
    while True:
        block = problem.sample_block(min(sample_size / data.row_count, 1))
        if not block.is_weighted or block.weights.any():
            return _extract_targets(block, data.output_count)
        sample_size *= _SAMPLE_GROWTH_FACTOR


def _extract_targets(block: BlockOperations, output_count: int) -> TargetSample:
    """Return the rows of `block` of positive weight, with one column of `y` for each output."""
    weights = block.weights
    if block.is_weighted:
        block = block.select_rows(weights > 0)
        weights = block.weights
    y = block.targets
    if y.shape[1] < output_count:
        y = np.where(y == np.arange(output_count), 1.0, -1.0)
    offsets = block.offsets
    offset = np.zeros(y.shape) if offsets is None else np.broadcast_to(offsets, y.shape)
    return TargetSample(y, offset, weights)


def _compute_weighted_median(observations: np.ndarray, weights: np.ndarray) -> float:
    if not np.count_nonzero(weights != weights[0]):
        median_index = (len(observations) - 1) // 2
        return float(np.partition(observations, median_index)[median_index])
    sorted_indices = observations.argsort()
    cumulative_weights = weights[sorted_indices].cumsum()
    return float(
        observations[sorted_indices[cumulative_weights.searchsorted(cumulative_weights[-1] / 2)]]
    )


def _compute_robust_std(
    observations: np.ndarray, weights: np.ndarray, should_center: bool
) -> float:
    """Return the weighted median of the nonzero absolute deviations, divided by `_NORMAL_MAD`.

    Deviations of `observations` are from their median if `should_center`, and otherwise from 0.
    Return 1 if all deviations are 0.
    """
    deviations = abs(
        observations - _compute_weighted_median(observations, weights)
        if should_center
        else observations
    )
    is_nonzero = deviations > 0
    if not np.count_nonzero(is_nonzero):
        return 1.0
    return _compute_weighted_median(deviations[is_nonzero], weights[is_nonzero]) / _NORMAL_MAD


def _fit_output_intercept(
    loss: Loss, target_sample: TargetSample, output_index: int, initial_intercept: float
) -> float:
    """Return the intercept that minimizes `loss` on column `output_index` of `target_sample`."""
    y = target_sample.y[:, output_index].copy()
    offset = target_sample.offset[:, output_index]
    weights = target_sample.weights
    initial_step = 1.0
    if loss.link == "log":  # Start at the Poisson solution, computed without overflow.
        max_offset = offset.max()
        mean_rate = np.array([weights @ y / (weights @ np.exp(offset - max_offset))])
        initial_intercept = float(loss.apply_link(mean_rate)[0] - max_offset)
        if not y.any():
            return initial_intercept
    elif not (loss.classifies or convert_to_piecewise_linear(loss)):
        initial_intercept = _compute_weighted_median(y - offset, weights)
        initial_step = _compute_robust_std(y - offset, weights, should_center=True)
    return _find_optimal_intercept(loss, y, offset, weights, initial_intercept, initial_step)


def _minimize_linear_terms(terms: BreakpointTerms) -> float:
    """Return the score that minimizes the sum of `terms`: the midpoint, if it is not unique."""
    sorted_indices = terms.targets.argsort()
    slope_changes = (terms.weights * (terms.high - terms.low))[sorted_indices].cumsum()
    required_change = -terms.weights.dot(terms.low)
    slope_tolerance = _SLOPE_TOLERANCE * slope_changes[-1]
    end_indices = slope_changes[:-1].searchsorted(
        [required_change - slope_tolerance, required_change + slope_tolerance]
    )
    return sum(terms.targets[sorted_indices[end_indices]].tolist()) / 2


def _find_optimal_intercept(
    loss: Loss,
    y: np.ndarray,
    offset: np.ndarray,
    weights: np.ndarray,
    initial_intercept: float,
    initial_step: float,
) -> float:
    """Return the intercept at which the loss's derivative is 0, by a safeguarded Newton method.

    The root is bracketed by doubling `initial_step`. If that fails, return `initial_intercept`.
    A piecewise linear loss needs neither, since its optimum is a weighted quantile.
    """
    if linear_loss := convert_to_piecewise_linear(loss):
        return _minimize_linear_terms(make_breakpoint_terms(linear_loss, y, offset, weights))

    def sum_derivatives(intercept: float) -> list[float]:
        """Return the first and second derivatives of the weighted loss sum at `intercept`."""
        return (compute_loss_terms(loss, intercept + offset, y)[1:] * weights).sum(axis=1).tolist()

    inner_bound = initial_intercept
    descent_sign = -np.sign(sum_derivatives(initial_intercept)[0])
    for doubling_count in range(_MAX_BRACKET_DOUBLINGS if descent_sign else 0):
        outer_bound = initial_intercept + descent_sign * initial_step * 2.0**doubling_count
        if descent_sign * sum_derivatives(outer_bound)[0] >= 0:
            break
        inner_bound = outer_bound
    else:
        return initial_intercept

    lower_bound, upper_bound = sorted([inner_bound, outer_bound])
    intercept = inner_bound
    tolerance = _ROOT_TOLERANCE * (upper_bound - lower_bound)
    previous_step_size = 2 * (upper_bound - lower_bound)
    for _ in range(_MAX_ROOT_ITERATIONS):
        gradient, curvature = sum_derivatives(intercept)
        if gradient < 0:
            lower_bound = intercept
        else:
            upper_bound = intercept
        step = -gradient / curvature if curvature > 0 else np.inf if gradient else 0.0
        is_in_bracket = lower_bound <= intercept + step <= upper_bound
        if loss.kinked or not (is_in_bracket and abs(step) < previous_step_size / 2):
            step = (lower_bound + upper_bound) / 2 - intercept
        intercept = intercept + step
        previous_step_size = abs(step)
        if previous_step_size <= tolerance:
            break
    return float(intercept)


def _sum_log_link_terms(
    block: BlockOperations, loss: Loss, intercepts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the predicted and observed sums of `block` at `intercepts`, for each output.

    The derivative of `loss` is `predicted_sums - observed_sums`. Under a Tweedie loss,
    `log(observed_sums / predicted_sums)` is the step to the optimal intercept.
    """
    y, offset, weights = _extract_targets(block, len(intercepts))
    z = intercepts + offset
    predicted_sums = weights @ compute_loss_terms(loss, z, np.zeros_like(y))[1]
    return predicted_sums, predicted_sums - weights @ compute_loss_terms(loss, z, y)[1]


def _run_iterative_scaling(
    target_sample: TargetSample, class_frequencies: np.ndarray, intercepts: np.ndarray
) -> np.ndarray:
    """Return softmax intercepts that predict `class_frequencies` (Darroch and Ratcliff, 1972)."""
    for _ in range(_SCALING_ITERATION_COUNT):
        z = intercepts + target_sample.offset
        exponentials = np.exp(z - z.max(axis=1, keepdims=True))
        probabilities = exponentials / exponentials.sum(axis=1, keepdims=True)
        predicted_frequencies = np.average(probabilities, 0, target_sample.weights)
        intercepts = (
            intercepts
            + _compute_centered_logs(class_frequencies)
            - _compute_centered_logs(predicted_frequencies)
        )
    return intercepts
