"""Safeguards that keep a stream's loss at or below the constant model's loss, in any row order.

An online learner is biased toward recent rows. There are four failure modes, each with a safeguard.

1. Overfitting. Progressive validation (Blum, Kalai and Langford, 1999) scores each row before its
   update, at several interpolations between the constant model and the learned one. The mixing
   weight with the minimum loss is used. If that is 0, the Newton step of case 2 is used, shrunk
   by `compute_shrinkage`, unless `StreamStatistics.should_skip_newton_step`.
2. Distribution shift, as in a stream sorted by its target: the scores of earlier rows change
   under the current model. One damped Newton step from the constant model replaces it. That step
   needs only moments, which do not depend on the row order.
3. An outlier in a column, which has an exponentially large loss under a log link. Coefficients are
   bounded so that no such value alone yields a score that is implausible for any target.
4. An outlier in a linear combination of columns, which Newton's method can fit. The mixing weight
   with the minimum loss bound in `ScoreBins` is used. The bins are inaccurate for the first rows,
   so the weight is at most 1/2 if the targets have shifted and moments predict extreme scores.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastgd.kernels.online.running_sums import (
    FIRST_CROSS_FIELD,
    LABEL_TARGETS,
    MAX_FIELD,
    MAX_TARGET_ROW,
    MEAN_ROW,
    MIN_FIELD,
    MIXING_WEIGHTS,
    RATE_TARGETS,
    SCATTER_ROW,
    SCORE_SCALE_ROW,
    SCORE_SUM_ROW,
    SQUARE_SUM_FIELD,
    SUM_FIELD,
)
from fastgd.losses import Loss
from fastgd.solvers.online.score_bins import ScoreBins
from fastgd.solvers.online.statistics import StreamStatistics

_MAX_SCORE_DRIFT = 0.25  # The maximum change of the mean score, in units of the score scale.
MAX_EXPLAINED_DRIFT = 2.0  # The `tolerance` beyond which the learned model is discarded.
# The mixing weight for a smaller drift under a log link, where `exp` amplifies early rows' errors.
_DRIFTED_LOG_LINK_WEIGHT = 0.5
_MIN_OUTLIER_Z_SCORE = 6.0  # A column with a larger absolute z-score is heavy-tailed.
# A loss is exponential on one side if its derivative at this score exceeds this magnitude.
_PROBE_SCORE = 20
_MIN_EXPONENTIAL_DERIVATIVE = 1e3
_SHIFT_REASON = "the targets have shifted, as in a sorted stream"

# Returns the coefficients that minimize the penalty plus `g'w + h w'Cw / 2`, given `g` and each
# output's `h`, where `C` is the columns' covariance matrix or a bound on it. Also returns the
# diagonal of `C`.
type NewtonStepFunction = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class LossExpansion(NamedTuple):
    """The quadratic approximation of one output's loss about the constant model.

    The gradient of the loss sum in a centered column is `sum_factor * sum(x) + cross_factor *
    sum(x y)`, because the loss's derivative is affine in the encoded target `y`.
    """

    score: float
    sum_factor: float
    cross_factor: float
    curvature: float


def apply_safeguards(
    w: np.ndarray,
    statistics: StreamStatistics,
    compute_newton_step: NewtonStepFunction,
    score_bins: ScoreBins | None,
    gram: np.ndarray | None,
) -> str | None:
    """Overwrite a learner's parameters `w` with the safeguarded parameters.

    `score_bins` provides loss bounds, and `gram` is the upper triangle of the rows' Gram matrix.
    Either may be None. Return a description of the fallback model, or None if there is no fallback.
    """
    space = statistics.space
    coef = space.get_coefficients(w)
    intercept = w[space.data.column_count, ...]
    if statistics.target_coding == RATE_TARGETS:
        clipped_coef = coef.clip(*compute_outlier_bounds(statistics))
        intercept += (statistics.compute_mean() @ (coef - clipped_coef)).squeeze()
        coef[:] = clipped_coef
    mixing_weight, fallback_reason = _select_mixing_weight(coef, intercept, statistics, gram)
    is_newton_step = not mixing_weight and find_separable_mixing_weight(statistics) is None
    if is_newton_step:
        should_shrink = fallback_reason != _SHIFT_REASON
        coef[:] = _compute_step_from_constant_model(statistics, compute_newton_step, should_shrink)
        constant_scores = statistics.compute_constant_scores()
        intercept[...] = (constant_scores - statistics.compute_mean() @ coef).squeeze()
        mixing_weight = 1.0
    # In a trainer loaded from an older file format, the bins omit the rows before the load.
    if score_bins and 2 * score_bins.total_exposure > statistics.total_weight:
        loss_bounds = {
            candidate_weight: score_bins.compute_loss_bound(
                interpolate_model(w, candidate_weight, statistics, space.data.column_count)
            )
            for candidate_weight in reversed(MIXING_WEIGHTS)
            if candidate_weight <= mixing_weight
        }
        mixing_weight = min(loss_bounds, key=loss_bounds.__getitem__)
    if mixing_weight < 1:
        w[:] = interpolate_model(w, mixing_weight, statistics, space.data.column_count)
        fallback_reason = (
            fallback_reason or "the learned model has a larger loss on rows with extreme scores"
        )
    if fallback_reason is None:
        return None
    if not coef.any():
        return f"the constant model, because {fallback_reason}"
    if is_newton_step:
        return f"one damped Newton step from the constant model, because {fallback_reason}"
    return (
        f"{mixing_weight:.0%} of the step from the constant model to the learned one, "
        f"because {fallback_reason}"
    )


def find_separable_mixing_weight(statistics: StreamStatistics) -> float | None:
    """Return the mixing weight if `apply_safeguards` would only call `interpolate_model`.

    Return None if the safeguards need sums over all columns of `statistics`.
    """
    mixing_weight, has_target_shift = statistics.validate_model()
    if statistics.target_coding == RATE_TARGETS or has_target_shift:
        return None
    return mixing_weight if mixing_weight or statistics.should_skip_newton_step else None


def compute_outlier_bounds(statistics: StreamStatistics) -> tuple[np.ndarray, np.ndarray]:
    """Return lower and upper bounds on the coefficients of heavy-tailed columns.

    The bounds restrict the score of each column's extreme values to `_compute_score_limits`.
    """
    column_table = statistics.column_table
    mean = statistics.compute_mean()
    extreme_deviations = np.stack(
        [column_table[:, MAX_FIELD] - mean, mean - column_table[:, MIN_FIELD]]
    )
    if not statistics.is_sparse:
        extreme_deviations *= extreme_deviations > _MIN_OUTLIER_Z_SCORE * statistics.compute_std()
    max_increase, max_decrease = _compute_score_limits(statistics)
    with np.errstate(divide="ignore"):
        max_positive_coef, max_negative_coef = np.minimum(
            max_increase / extreme_deviations, max_decrease / extreme_deviations[::-1]
        )
    return -max_negative_coef[:, None], max_positive_coef[:, None]


def compute_diagonal_step(
    statistics: StreamStatistics, gradient: np.ndarray, curvature: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a proximal Newton step from 0, and its diagonal bound on the covariance matrix.

    For a row of k entries, the bound is `(x'w)^2 <= k sum((x_j w_j)^2)`. `gradient` is the gradient
    at 0, and `curvature` contains each output's loss curvature.
    """
    if statistics.is_sparse:
        variance_bounds = statistics.column_table[:, SQUARE_SUM_FIELD] / statistics.total_weight
    else:
        column_stds = statistics.compute_std()
        variance_bounds = np.count_nonzero(column_stds) * column_stds**2
    hessian_diagonal = np.outer(variance_bounds, curvature)
    step_sizes = np.divide(
        1, hessian_diagonal, out=np.zeros(hessian_diagonal.shape), where=hessian_diagonal > 0
    )
    return statistics.space.penalty.prox(-step_sizes * gradient, step_sizes), variance_bounds


def _select_mixing_weight(
    coef: np.ndarray, intercept: np.ndarray, statistics: StreamStatistics, gram: np.ndarray | None
) -> tuple[float, str | None]:
    """Return the mixing weight of the learned `coef` and `intercept`, and any fallback reason.

    The reason is None if the weight is 1. `gram` is the upper triangle of the Gram matrix, or None.
    """
    mixing_weight, has_target_shift = statistics.validate_model()
    score_sums = _compute_score_sums(coef, statistics) if has_target_shift else None
    if score_sums and has_score_drift(score_sums, intercept, statistics, MAX_EXPLAINED_DRIFT):
        return 0.0, _SHIFT_REASON
    if mixing_weight < 1:
        return mixing_weight, "the learned model predicted recent rows no better"
    if statistics.target_coding == RATE_TARGETS and score_sums:
        is_extrapolating = gram is not None and _has_extreme_scores(coef, statistics, gram)
        if is_extrapolating or has_score_drift(score_sums, intercept, statistics, 0.0):
            return _DRIFTED_LOG_LINK_WEIGHT, _SHIFT_REASON
    return 1.0, None


def interpolate_model(
    w: np.ndarray, mixing_weight: float, statistics: StreamStatistics, intercept_index: int
) -> np.ndarray:
    """Return `mixing_weight * w + (1 - mixing_weight) * constant_model`.

    Row `intercept_index` of `w` contains the intercepts.
    """
    if mixing_weight == 1:
        return w
    constant_scores = statistics.compute_constant_scores().squeeze()
    model = mixing_weight * w
    model[intercept_index] += (1 - mixing_weight) * constant_scores
    return model


def _compute_score_limits(statistics: StreamStatistics) -> tuple[float, float]:
    """Return the maximum increase and decrease of a score from the mean, for `statistics`.

    A limit is infinite in a direction in which the loss does not grow exponentially.
    """
    loss = statistics.space.loss
    target_table = statistics.target_table
    # One row with this score error adds 1 / sqrt(row_count) to the mean loss.
    max_score_error = math.log(statistics.row_count + 1) / 2
    max_target_ratios = target_table[MAX_TARGET_ROW] / (target_table[MEAN_ROW] + math.ulp(0))
    max_increase = math.inf
    max_decrease = math.inf
    if loss.derivative(_PROBE_SCORE, 1) > _MIN_EXPONENTIAL_DERIVATIVE:
        max_increase = max(max_score_error, math.log(max_target_ratios.max() + 1))
    if loss.derivative(-_PROBE_SCORE, 1) < -_MIN_EXPONENTIAL_DERIVATIVE:
        max_decrease = max_score_error
    return max_increase, max_decrease


def _has_extreme_scores(coef: np.ndarray, statistics: StreamStatistics, gram: np.ndarray) -> bool:
    """Return whether an expected score exceeds twice the limits of `_compute_score_limits`.

    The expected score under `coef` is `cov(z, x) / var(x) * (x - mean(x))`, evaluated at each
    column's minimum and maximum `x`. The covariances are computed from `gram`.
    """
    column_count = len(coef)
    mean = statistics.compute_mean()
    upper_triangle = np.triu(gram[:column_count, :column_count])
    covariance = (upper_triangle + np.triu(upper_triangle, 1).T) / statistics.total_weight
    gram_weight = gram[column_count, column_count]
    if gram_weight:  # `gram` may cover only a sample of the rows, whose mean differs.
        covariance *= statistics.total_weight / gram_weight
        gram_mean = gram[:column_count, column_count] / gram_weight
        covariance -= np.outer(gram_mean, gram_mean)
    variance = covariance.diagonal()[:, None]
    slopes = np.divide(covariance @ coef, variance, out=np.zeros(coef.shape), where=variance > 0)
    scores = (statistics.column_table[:, MIN_FIELD : MAX_FIELD + 1].T - mean)[..., None] * slopes
    max_increase, max_decrease = _compute_score_limits(statistics)
    return bool((scores > 2 * max_increase).any() or (scores < -2 * max_decrease).any())


def _compute_score_sums(
    coef: np.ndarray, statistics: StreamStatistics
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums of `x'coef` and of `y x'coef` over the rows in `statistics`."""
    column_table = statistics.column_table
    cross_sums = np.einsum("jc,jc->c", column_table[:, FIRST_CROSS_FIELD:], coef)
    return column_table[:, SUM_FIELD] @ coef, cross_sums


def has_score_drift(
    score_sums: tuple[np.ndarray, np.ndarray],
    intercept: np.ndarray,
    statistics: StreamStatistics,
    tolerance: float,
) -> bool:
    """Return whether the drift of the mean score exceeds its limit.

    `score_sums` is the result of `_compute_score_sums`. The drift is the mean score with
    `intercept`, minus the mean of the scores before each row's update. The limit is
    `_MAX_SCORE_DRIFT` score scales plus `tolerance` standard deviations of the linear projection of
    the scores onto the targets.
    """
    target_table = statistics.target_table
    total_weight = float(statistics.total_weight)
    drifts = (score_sums[0] - target_table[SCORE_SUM_ROW]) / total_weight + intercept
    if statistics.space.loss.couples_outputs:  # Weight the classes by their frequencies.
        frequencies = target_table[MEAN_ROW]
        drifts = (drifts - drifts @ frequencies) * np.sqrt(len(drifts) * frequencies)
    for output_index, drift in enumerate(drifts.tolist()):
        targets = target_table[:, output_index].tolist()
        score_sum, cross_sum = (sums.item(output_index) for sums in score_sums)
        covariance = (cross_sum - score_sum * targets[MEAN_ROW]) / total_weight
        target_std = math.sqrt(targets[SCATTER_ROW] / total_weight)
        explained_std = covariance / target_std if covariance > 0 and target_std else 0.0
        if not abs(drift) < _MAX_SCORE_DRIFT * targets[SCORE_SCALE_ROW] + tolerance * explained_std:
            return True
    return False


def supports_newton_step(statistics: StreamStatistics) -> bool:
    """Return whether moments determine the loss's gradient, and its curvature is bounded."""
    return not (statistics.space.loss.kinked or len(statistics.sums.digests))


def expand_loss(statistics: StreamStatistics, constant_scores: np.ndarray) -> list[LossExpansion]:
    """Return the `LossExpansion` of each output of `statistics` at `constant_scores`."""
    space = statistics.space
    loss = space.loss
    if loss.couples_outputs:
        constant_scores = constant_scores - np.logaddexp.reduce(constant_scores)
    zero_target = -1.0 if statistics.target_coding == LABEL_TARGETS else 0.0  # Encoded as 0.
    predictions = loss.predict(constant_scores)
    expansions = []
    for output_index, z in enumerate(constant_scores.tolist()):
        sum_factor = float(loss.derivative(z, zero_target))
        slope = float(loss.derivative(z, 1.0)) - sum_factor
        if space.has_intercept:  # Centering subtracts the mean derivative.
            sum_factor = -slope * statistics.target_table.item(MEAN_ROW, output_index)
        curvature = loss.lipschitz
        if statistics.has_exponential_curvature:
            curvature = float(loss.curvature(z, predictions.item(output_index)))
        expansions.append(LossExpansion(z, sum_factor, slope, curvature))
    return expansions


def compute_step_size(
    statistics: StreamStatistics, expansion: LossExpansion, score_change: float
) -> float:
    """Return the factor for a Newton step on `expansion`, given its maximum `score_change`.

    A step that changes scores by at most `r` is scaled by `log(1 + r) / r` (Sun and Tran-Dinh,
    2019). If the curvature has a bound, the step for that bound may be larger (Boehning, 1992).
    """
    if not statistics.has_exponential_curvature:
        return 1.0
    loss = statistics.space.loss
    step_size = math.log1p(score_change) / (score_change + math.ulp(0))
    if not loss.classifies:
        return step_size
    curvature_bound = _compute_logit_curvature_bound(loss, expansion.score)
    return max(step_size, expansion.curvature / curvature_bound)


def compute_shrinkage(
    statistics: StreamStatistics,
    output_index: int,
    expansion: LossExpansion,
    decrement: float,
    degrees_of_freedom: float,
    active_count: float,
) -> float:
    """Return the positive-part James-Stein factor (Baranchik, 1964) for a step on `expansion`.

    `decrement` is `-gradient @ step`. If the target `output_index` is independent of the columns,
    its expectation is `degrees_of_freedom * var(derivative) / (row_count * curvature)`. A
    diagonal bound or L2 has already shrunk the step by `degrees_of_freedom / active_count`, where
    `active_count` is the number of its columns, so the factor is divided by that ratio.
    """
    if not (decrement > 0 and degrees_of_freedom > 0):
        return 1.0
    scatter = statistics.target_table.item(SCATTER_ROW, output_index)
    derivative_variance = expansion.cross_factor**2 * scatter / float(statistics.total_weight)
    null_decrement = degrees_of_freedom * derivative_variance / statistics.row_count
    shrinkage_factor = max(1 - null_decrement / expansion.curvature / decrement, 0.0)
    return min(shrinkage_factor * active_count / degrees_of_freedom, 1.0)


def _estimate_degrees_of_freedom(
    statistics: StreamStatistics,
    step: np.ndarray,
    variance_bounds: np.ndarray,
    curvature: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each output's effective and actual number of coefficients in the Newton `step`.

    With `h = curvature`, a column contributes `h var(x) / (h variance_bound + l2)`, or 0 if L1
    excludes it (Zou, Hastie and Tibshirani, 2007).
    """
    if statistics.is_sparse:
        # The table lacks `sum(x^2)`, for which `max(|x|) |sum(x)|` is exact in an indicator column.
        table = statistics.column_table
        max_magnitudes = np.maximum(table[:, MAX_FIELD], -table[:, MIN_FIELD])
        mean_squares = max_magnitudes * abs(table[:, SUM_FIELD]) / statistics.total_weight
        variances = np.minimum(mean_squares, variance_bounds) - statistics.compute_mean() ** 2
    else:
        variances = statistics.compute_std() ** 2
    penalty = statistics.space.penalty
    hessian_diagonal = np.outer(variance_bounds, curvature)
    is_active = (hessian_diagonal > 0) & ((step != 0) | (penalty.l1 == 0))
    contributions = np.outer(variances, curvature) / (hessian_diagonal + penalty.l2)
    return contributions.sum(axis=0, where=is_active), is_active.sum(axis=0)


def _compute_step_from_constant_model(
    statistics: StreamStatistics, compute_newton_step: NewtonStepFunction, should_shrink: bool
) -> np.ndarray | float:
    """Return the coefficients after one damped Newton step from the constant model.

    If `should_shrink`, the step is multiplied by `compute_shrinkage`.
    """
    if not supports_newton_step(statistics):
        return 0.0
    expansions = expand_loss(statistics, statistics.compute_constant_scores())
    _, sum_factors, cross_factors, curvature = np.array(expansions).T
    column_table = statistics.column_table
    gradient = (
        np.outer(column_table[:, SUM_FIELD], sum_factors)
        + column_table[:, FIRST_CROSS_FIELD:] * cross_factors
    ) / statistics.total_weight
    step, variance_bounds = compute_newton_step(gradient, curvature)
    step_sizes = np.ones(len(expansions))
    if statistics.has_exponential_curvature:
        score_changes = _estimate_max_score_change(statistics, step, gradient, curvature)
        for k, expansion in enumerate(expansions):
            step_sizes[k] = compute_step_size(statistics, expansion, score_changes.item(k))
    if should_shrink:
        decrements = -(gradient * step).sum(axis=0)
        degrees_of_freedom, active_counts = _estimate_degrees_of_freedom(
            statistics, step, variance_bounds, curvature
        )
        for k, expansion in enumerate(expansions):
            step_sizes[k] *= compute_shrinkage(
                statistics, k, expansion, decrements[k], degrees_of_freedom[k], active_counts[k]
            )
    return step * step_sizes


def _estimate_max_score_change(
    statistics: StreamStatistics, step: np.ndarray, gradient: np.ndarray, curvature: np.ndarray
) -> np.ndarray:
    """Estimate, for each output, the maximum change of a row's score under the Newton `step`."""
    column_table = statistics.column_table
    # Sparse rows are not centered.
    mean = 0.0 if statistics.is_sparse else statistics.compute_mean()
    max_deviations = np.maximum(
        column_table[:, MAX_FIELD] - mean, mean - column_table[:, MIN_FIELD]
    )
    score_change = np.linalg.norm(max_deviations[:, None] * step, axis=0)
    if statistics.is_sparse:
        return score_change
    # The effects of collinear columns cancel, so `score_change` can be an overestimate.
    max_z_score = np.divide(
        max_deviations, statistics.compute_std(), where=max_deviations > 0, out=0 * max_deviations
    ).max()
    score_change_std = np.sqrt(abs((gradient * step).sum(axis=0)) / curvature)
    return np.minimum(score_change, max_z_score * score_change_std)


def _compute_logit_curvature_bound(loss: Loss, z: float) -> float:
    """Return the curvature of the quadratic majorizer at `z` (Jaakkola and Jordan, 2000)."""
    if loss.couples_outputs:
        return loss.lipschitz
    return math.tanh(abs(z) / 2 + 1e-9) / (2 * abs(z) + 4e-9)  # The offsets give 1/4 at z = 0.
