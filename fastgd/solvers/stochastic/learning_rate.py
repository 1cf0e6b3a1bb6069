"""The automatic learning rate of an optimizer, estimated from the data.

SGD's rate is `1 / (L + L_row / batch_size)`, where `L` and `L_row` are the Lipschitz constants of
the mean gradient and of one row's gradient (after Gower et al., 2019). An adaptive optimizer's rate
is `2 / sqrt(step_count)`, unless a simultaneous step of that length in all parameters would change
the scores too much. With `T` the trace and `L` the maximum eigenvalue of the scaled columns' second
moments, the scores change by about

    rate * sqrt(T * (L + T / batch_size))

With few rows per parameter, this is limited to the change under SGD, because longer steps overfit.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastgd.objective.problem import Problem
from fastgd.optimizers import SAGA, Adadelta, Adamax, Lion, Optimizer
from fastgd.schedules import Linear
from fastgd.solvers.stochastic.curvature import (
    CurvatureBound,
    compute_norm,
    estimate_max_eigenvalue,
    estimate_row_eigenvalue,
)
from fastgd.solvers.stochastic.scaling import (
    Scaling,
    compute_scaled_rms,
    compute_scaling,
)

# An adaptive optimizer's averaging window is multiplied by the minimum of
# `_WINDOW_EXTENSION_ROW_COUNT / batch_size` and `step_count / _WINDOW_EXTENSION_DIVISOR`.
_WINDOW_EXTENSION_ROW_COUNT = 5000
_WINDOW_EXTENSION_DIVISOR = 80
_WARMUP_DIVISOR = 10  # The warm-up length is `step_count / _WARMUP_DIVISOR`.
_ADAPTIVE_RATE_NUMERATOR = 2  # An adaptive learning rate is this value / `sqrt(step_count)`.
_MAX_ADAPTIVE_RATE = 0.3  # The upper limit of an adaptive learning rate.
_STEPS_PER_SCORE_CHANGE = 50  # The maximum score change per step is `step_count` / this value.
# Under a log link, smaller batches limit the score change to below 1.
_LOG_LINK_REFERENCE_BATCH_SIZE = 128
_MAX_WIDE_ROWS_PER_PARAMETER = 2  # Data with at most this many rows per parameter is wide.
# The maximum score change per step on wide data. It is multiplied by
# `sqrt(_REFERENCE_EPOCH_COUNT / epoch_count)`.
_MAX_WIDE_SCORE_CHANGE = 0.4
_REFERENCE_EPOCH_COUNT = 20
_MIN_EPOCH_COUNT = 2  # The lower limit of `epoch_count` in that multiplier.
# The multiple of Adam's limit, for dense and for sparse rows. Adamax divides by the maximum
# gradient, Adadelta's first steps are short, and Lion's steps have a constant length.
_WIDE_RATE_FACTORS = {Adamax: (2.5, 2.5), Adadelta: (1.5, 1.5), Lion: (0.25, 0.5)}
# The next three constants are raised to the power `_compute_sparse_softmax_weight(...)`.
_LION_BETA_EXPONENT = 10  # Lion's `beta1` and `beta2` are raised to this power.
_LION_RATE_FACTOR = 1.25  # Lion's rate increases, because fewer consecutive steps share a sign.
# Other optimizers' rates decrease, because columns with few nonzeros have larger steps.
_SPARSE_SOFTMAX_RATE_FACTOR = 0.75
_MAX_OVERSHOOT_RATIO = 8  # The maximum ratio of any row's step to the optimal step for that row.
_SVRG_OVERSHOOT_RATIO = 2  # SVRG's value of that ratio, before the next factor. SAGA's is 1.
_VARIANCE_REDUCED_SAFETY_FACTOR = 2  # Multiplies `L_row` for SAGA and SVRG.
# A suggested rate has no decay, so it is divided by a safety factor.
_MINI_BATCH_SAFETY_FACTOR = 10  # Applies to a nonadaptive optimizer on mini-batches.
_ADAPTIVE_SAFETY_FACTOR = 20  # Applies to an adaptive optimizer.


class Horizon(NamedTuple):
    """The training run for which a learning rate is selected."""

    batch_size: int
    step_count: int
    initial_intercepts: np.ndarray | None  # None selects a rate that is stable at any intercept.


def tune_optimizer(
    problem: Problem, optimizer: Optimizer, scaling: Scaling, horizon: Horizon
) -> tuple[Optimizer, Linear]:
    """Return `optimizer` with tuned hyperparameters, and its learning rate schedule.

    Both are selected for `problem` in the coordinates of `scaling`, and for the batch size and step
    count in `horizon`. This applies if `optimizer.learning_rate` is None.
    """
    learning_rate = _compute_peak_learning_rate(problem, optimizer, scaling, horizon)
    step_count = horizon.step_count
    sparse_softmax_weight = _compute_sparse_softmax_weight(problem, optimizer, scaling)
    if isinstance(optimizer, Lion):
        beta1 = optimizer.beta1 ** (_LION_BETA_EXPONENT**sparse_softmax_weight)
        beta2 = optimizer.beta2 ** (_LION_BETA_EXPONENT**sparse_softmax_weight)
        optimizer = replace(optimizer, beta1=beta1, beta2=beta2)
        learning_rate *= _LION_RATE_FACTOR**sparse_softmax_weight
    else:
        learning_rate *= _SPARSE_SOFTMAX_RATE_FACTOR**sparse_softmax_weight
    if optimizer.is_variance_reduced and not problem.loss.kinked:
        return optimizer, Linear(learning_rate, step_count, final=learning_rate)
    if optimizer.is_adaptive:
        window_factor = min(
            _WINDOW_EXTENSION_ROW_COUNT / horizon.batch_size, step_count / _WINDOW_EXTENSION_DIVISOR
        )
        # The first estimates of the gradient's magnitude are noisy, so use a warm-up phase.
        schedule = Linear(learning_rate, step_count, step_count // _WARMUP_DIVISOR)
        if optimizer.has_evaluation_point:  # Its averaging replaces the decay.
            schedule = replace(schedule, final=learning_rate)
        return optimizer.extend_averaging_window(max(window_factor, 1)), schedule
    # Full-batch descent on a loss with bounded curvature requires no learning rate decay.
    loss = problem.loss
    has_bounded_curvature = (loss.quadratic or loss.classifies) and not loss.kinked
    is_full_batch = horizon.batch_size == problem.data.row_count
    final_learning_rate = learning_rate if has_bounded_curvature and is_full_batch else 0.0
    return optimizer, Linear(learning_rate, step_count, final=final_learning_rate)


def suggest_learning_rate(
    problem: Problem, optimizer: Optimizer, batch_size: int, step_count: int, is_scaled: bool
) -> float:
    """Return a constant learning rate at which `optimizer` is stable on `problem`.

    The learning rate is for `step_count` steps of `batch_size` rows. It applies to the scaled
    coordinates if `is_scaled`, and otherwise to the unscaled coordinates.
    """
    scaling = compute_scaling(problem)
    horizon = Horizon(batch_size, step_count, None)
    if optimizer.is_adaptive:
        step_scales = scaling.step_scale[scaling.step_scale > 0]
        min_step_scale = 1 if is_scaled else float(step_scales.min(initial=np.inf))
        learning_rate = _compute_peak_learning_rate(problem, optimizer, scaling, horizon)
        return min_step_scale * learning_rate / _ADAPTIVE_SAFETY_FACTOR
    if not is_scaled:
        max_scale_ratio = float((scaling.derivative_scales / scaling.score_scales).max())
        lipschitz_constant = scaling.lipschitz * max_scale_ratio
        if problem.loss.link == "log":  # Scores start at 0, where the gradients are largest.
            max_target = float(problem.data.get_statistics()[1].high.max())
            lipschitz_constant = max(lipschitz_constant, 1.0, max_target)
        unit_scales = np.ones(problem.data.output_count)
        scaling = Scaling(
            np.sign(scaling.column_scales), unit_scales, unit_scales, lipschitz_constant
        )
    safety_factor = _MINI_BATCH_SAFETY_FACTOR if batch_size < problem.data.row_count else 1
    return _compute_peak_learning_rate(problem, optimizer, scaling, horizon) / safety_factor


def compute_max_step_ratio(
    row_count: float, column_magnitudes: np.ndarray, output_count: int
) -> float:
    """Return the maximum ratio of an adaptive optimizer's step size to SGD's, at least 1.

    The ratio is proportional to `row_count` divided by the parameter count, which is `output_count`
    for the intercept and for each nonzero entry of `column_magnitudes`. Larger steps converge
    faster along directions of low curvature, but overfit them if there are few rows per parameter.
    """
    parameter_count = (np.count_nonzero(column_magnitudes) + 1) * output_count
    return max(row_count / parameter_count / _MAX_WIDE_ROWS_PER_PARAMETER, 1.0)


def get_wide_rate_factor(optimizer: Optimizer, is_sparse: bool) -> float:
    """Return the ratio of `optimizer`'s maximum learning rate to Adam's.

    The ratio applies to data with few rows per parameter. `is_sparse` selects the value for sparse
    input.
    """
    for optimizer_class, (dense_factor, sparse_factor) in _WIDE_RATE_FACTORS.items():
        if isinstance(optimizer, optimizer_class):
            return sparse_factor if is_sparse else dense_factor
    return 1.0


def limit_sparse_column_steps(problem: Problem, optimizer: Optimizer, scaling: Scaling) -> Scaling:
    """Return `scaling` with a `step_factor` that limits the steps of columns with few nonzeros.

    The adaptive `optimizer` divides by the gradient's root mean square (RMS), which is proportional
    to the column's RMS in `problem`. This division cancels the upper limit on
    `scaling.column_scales`, and `step_factor` restores that limit.
    """
    data = problem.data
    column_rms = compute_scaled_rms(problem, scaling)
    max_step_ratio = compute_max_step_ratio(data.row_count, column_rms, data.output_count)
    # A `rate_factor` below 1 compensates for momentum. Columns with few nonzeros have too few
    # updates to accumulate momentum, so their step factors are divided by `rate_factor`.
    rate_factor = min(get_wide_rate_factor(optimizer, data.is_sparse), 1)
    column_factors = np.minimum(column_rms * max_step_ratio / rate_factor, 1)
    column_factors **= 1 - _compute_sparse_softmax_weight(problem, optimizer, scaling)
    step_factor = np.ones(len(scaling.column_scales))
    step_factor[: len(column_rms)] = np.where(column_rms > 0, column_factors, 1)
    return scaling._replace(step_factor=step_factor)


def _compute_sparse_softmax_weight(
    problem: Problem, optimizer: Optimizer, scaling: Scaling
) -> float:
    """Return the weight in [0, 1] of the hyperparameter adjustments for sparse softmax.

    The weight is 0 unless `problem` is a sparse softmax problem and `optimizer` is Lion, Adamax or
    Adadelta. A column's optimizer state is updated only in batches where the column is nonzero, and
    a row's gradient is much larger for its true class than for the other classes. That gradient
    determines the sign of Lion's momentum for many updates, so Lion requires smaller `beta1` and
    `beta2`. Adamax and Adadelta store that gradient in their denominators, which reduces their
    subsequent steps. These optimizers therefore do not require `limit_sparse_column_steps`.

    Small betas bias the signs, so the weight decreases to 0 as `compute_max_step_ratio` reaches 2.
    """
    data = problem.data
    is_sparse_softmax = data.is_sparse and problem.loss.couples_outputs
    if not (is_sparse_softmax and isinstance(optimizer, Lion | Adamax | Adadelta)):
        return 0.0
    column_rms = compute_scaled_rms(problem, scaling)
    return max(2 - compute_max_step_ratio(data.row_count, column_rms, data.output_count), 0.0)


def _compute_peak_learning_rate(
    problem: Problem, optimizer: Optimizer, scaling: Scaling, horizon: Horizon
) -> float:
    """Return a peak learning rate for `optimizer` on `problem`, in the coordinates of `scaling`.

    It is stable at `horizon.batch_size`, and converges within `horizon.step_count` steps.
    """
    if optimizer.is_adaptive:
        base_learning_rate = _compute_adaptive_learning_rate(problem, optimizer, scaling, horizon)
    else:
        base_learning_rate = _compute_lipschitz_learning_rate(problem, optimizer, scaling, horizon)
    return optimizer.compute_automatic_rate(base_learning_rate, horizon.step_count)


def _compute_lipschitz_learning_rate(
    problem: Problem, optimizer: Optimizer, scaling: Scaling, horizon: Horizon
) -> float:
    """Return the learning rate `1 / (L / optimizer.acceleration + L_row / horizon.batch_size)`.

    `L` and `L_row` are the Lipschitz constants of the mean gradient and of a single row's gradient
    of `problem`, in the coordinates of `scaling`.
    """
    batch_size = horizon.batch_size
    curvature_scales = problem.get_coefficients(scaling.gradient_scale * scaling.step_scale)
    max_scaled_l2 = (problem.penalty.l2 * curvature_scales).max(initial=0)
    curvature_bound = CurvatureBound(problem.loss, scaling, horizon.initial_intercepts)
    mean_lipschitz = estimate_max_eigenvalue(problem, curvature_bound, batch_size) + max_scaled_l2
    sampling_term = 0.0
    if batch_size < problem.data.row_count:
        sampling_term = (
            _estimate_sampling_eigenvalue(problem, optimizer, curvature_bound) / batch_size
        )
    return float(1 / (mean_lipschitz / optimizer.acceleration + sampling_term))


def _estimate_sampling_eigenvalue(
    problem: Problem, optimizer: Optimizer, curvature_bound: CurvatureBound
) -> float:
    """Return the `L_row` of the module's formula for `optimizer`.

    A constant rate must be stable for every row. For a row that alone determines a direction,
    SAGA is stable below 2/3 of the row's optimal step, and SVRG below about twice that.
    """
    if not optimizer.is_variance_reduced or problem.loss.kinked:
        return estimate_row_eigenvalue(problem, curvature_bound, _MAX_OVERSHOOT_RATIO)
    max_overshoot_ratio = 1 if isinstance(optimizer, SAGA) else _SVRG_OVERSHOOT_RATIO
    row_eigenvalue = estimate_row_eigenvalue(problem, curvature_bound, max_overshoot_ratio)
    return _VARIANCE_REDUCED_SAFETY_FACTOR * row_eigenvalue


def _compute_adaptive_learning_rate(
    problem: Problem, optimizer: Optimizer, scaling: Scaling, horizon: Horizon
) -> float:
    """Return the learning rate of the adaptive `optimizer` on `problem`, for `horizon`.

    It bounds the change in the linear predictor when every parameter, in the coordinates of
    `scaling`, changes by the learning rate in one step.
    """
    data = problem.data
    batch_size = horizon.batch_size
    step_count = horizon.step_count
    max_learning_rate = min(_ADAPTIVE_RATE_NUMERATOR / step_count**0.5, _MAX_ADAPTIVE_RATE)
    column_rms = compute_scaled_rms(problem, scaling)
    trace = 1 + compute_norm(column_rms) ** 2
    max_score_change = max(step_count / _STEPS_PER_SCORE_CHANGE, 1)
    if problem.loss.link == "log":  # `exp` amplifies an overshoot in the next gradient.
        max_score_change = min(batch_size / _LOG_LINK_REFERENCE_BATCH_SIZE, 1) ** 0.5
    max_step_ratio = compute_max_step_ratio(data.row_count, column_rms, data.output_count)
    rate_factor = get_wide_rate_factor(optimizer, data.is_sparse)
    epoch_count = step_count * batch_size / data.row_count
    max_wide_score_change = _MAX_WIDE_SCORE_CHANGE * rate_factor * max_step_ratio
    max_wide_score_change *= (_REFERENCE_EPOCH_COUNT / max(epoch_count, _MIN_EPOCH_COUNT)) ** 0.5

    def compute_bounded_learning_rate(max_eigenvalue: float) -> float:
        batch_eigenvalue = max_eigenvalue + trace / batch_size
        return min(
            max_learning_rate,
            max_score_change / (trace * max_eigenvalue) ** 0.5,
            max_wide_score_change / (trace * batch_eigenvalue) ** 0.5,
        )

    # No eigenvalue exceeds the trace.
    if compute_bounded_learning_rate(trace) == max_learning_rate:
        return max_learning_rate
    unit_curvature_bound = CurvatureBound(problem.loss, scaling._replace(lipschitz=1.0), None)
    return compute_bounded_learning_rate(
        estimate_max_eigenvalue(problem, unit_curvature_bound, batch_size)
    )
