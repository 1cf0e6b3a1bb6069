"""The scaled coordinates of an optimizer, where columns, scores and gradients have unit scale."""

from typing import NamedTuple

import numpy as np

from fastgd.data.statistics import Moments
from fastgd.losses import Loss
from fastgd.objective.constant_model import compute_target_scale
from fastgd.objective.problem import Problem, compute_loss_terms
from fastgd.optimizers import Optimizer

# The maximum magnitude in a scaled column. At unit variance, an indicator column with few nonzeros
# would exceed it.
_MAX_SCALED_VALUE = 10
_INTERCEPT_SHIFT_FRACTION = 0.1  # An adaptive optimizer's shift, as a fraction of the score scale.


class Scaling(NamedTuple):
    """The scale factors between the problem's coordinates and the optimizer's."""

    column_scales: np.ndarray  # Padded multipliers; 0 if a column does not affect the objective.
    score_scales: np.ndarray  # The typical magnitude of a score, for each output.
    derivative_scales: np.ndarray  # The typical magnitude of the loss's derivative, per output.
    lipschitz: float  # A bound on the loss's curvature, for scaled scores and derivatives.
    step_factor: np.ndarray | float = 1.0  # Multiplies a column's step, and divides its gradient.

    @property
    def gradient_scale(self) -> np.ndarray:
        """The multiplier that converts each parameter's gradient to the scaled coordinates."""
        return np.divide.outer(self.column_scales / self.step_factor, self.derivative_scales)

    @property
    def step_scale(self) -> np.ndarray:
        """The multiplier that converts a step in the scaled coordinates to a parameter update."""
        return np.multiply.outer(self.column_scales * self.step_factor, self.score_scales)


def compute_scaling(problem: Problem, column_magnitudes: np.ndarray | None = None) -> Scaling:
    """Return the `Scaling` that normalizes the columns, scores and gradient of `problem`.

    `column_magnitudes` defaults to the root mean square of each centered column.
    """
    column_count = problem.data.column_count
    column_moments = problem.data.get_statistics()[0]
    score_scales, derivative_scales, lipschitz_constant = _compute_loss_scales(problem)
    center = problem.center[:column_count]
    column_divisors = np.maximum(
        column_moments.compute_rms(center) if column_magnitudes is None else column_magnitudes,
        column_moments.compute_max_deviation(center) / _MAX_SCALED_VALUE,
    )
    scaled_l2 = (
        np.ravel(problem.penalty.l2) * (score_scales / derivative_scales).max() / lipschitz_constant
    )
    column_divisors = np.hypot(column_divisors, np.sqrt(scaled_l2))
    column_scales = np.zeros(len(problem.center))
    np.divide(1, column_divisors, out=column_scales[:column_count], where=column_divisors > 0)
    column_scales[column_count] = problem.has_intercept
    return Scaling(column_scales, score_scales, derivative_scales, lipschitz_constant)


def compute_initial_parameters(
    problem: Problem, optimizer: Optimizer, scaling: Scaling, constant_model: np.ndarray
) -> np.ndarray:
    """Return a copy of `constant_model`, with a shifted intercept if `optimizer` is adaptive.

    The shift is proportional to `scaling.score_scales`. At the intercept-only model of `problem`,
    the intercept's gradient is rounding error, which an adaptive optimizer would normalize to a
    full-size step.
    """
    initial_w = constant_model.copy()
    target_moments = problem.data.get_statistics()[1]
    if optimizer.is_adaptive and problem.has_intercept:
        is_nonconstant = target_moments.low < target_moments.high
        intercept_shifts = _INTERCEPT_SHIFT_FRACTION * scaling.score_scales * is_nonconstant
        initial_w[problem.data.column_count] -= intercept_shifts.squeeze()
    return initial_w


def compute_scaled_rms(problem: Problem, scaling: Scaling) -> np.ndarray:
    """Return the root mean square of each column of `problem`, times `scaling.column_scales`.

    It is below 1 for a column that is penalized or has few nonzeros.
    """
    column_count = problem.data.column_count
    column_rms = problem.data.get_statistics()[0].compute_rms(problem.center[:column_count])
    return column_rms * scaling.column_scales[:column_count]


def compute_log_link_curvature(loss: Loss, z: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the maximum of the loss's curvatures at the score `z` and at the score `log(y)`."""
    fitted_z = np.log(y, z.copy(), where=y > 0)
    return np.maximum(compute_loss_terms(loss, z, y)[2], compute_loss_terms(loss, fitted_z, y)[2])


def _compute_loss_scales(problem: Problem) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the `score_scales`, `derivative_scales` and `lipschitz` fields for `problem`."""
    loss = problem.loss
    unit_scales = np.ones(problem.data.output_count)
    if loss.classifies:
        return unit_scales, unit_scales, loss.lipschitz
    _, target_moments, offset_moments = problem.data.get_statistics()
    if loss.link == "log":
        # A row's curvature is largest at its fitted score or at the initial score.
        target_means = np.where(target_moments.mean > 0, target_moments.mean, 1.0)
        curvature_at_mean = compute_loss_terms(loss, np.log(target_means), target_means)[2]
        extreme_targets = np.stack([target_moments.low, target_moments.high])
        max_curvatures = compute_log_link_curvature(
            loss, np.log([target_means, target_means]), extreme_targets
        )
        return unit_scales, curvature_at_mean, float((max_curvatures / curvature_at_mean).max())
    if loss.quadratic:
        offset_std: np.ndarray | float = 0.0
        if isinstance(offset_moments, Moments):
            offset_std = offset_moments.compute_rms(offset_moments.mean)
        target_rms = target_moments.compute_rms(target_moments.mean * problem.has_intercept)
        score_scales = np.hypot(target_rms, offset_std)
        score_scales = np.where(score_scales > 0, score_scales, 1.0)
    else:  # A robust loss requires a robust scale estimate.
        score_scales = compute_target_scale(problem)
    derivative_ranges = np.array(
        [
            loss.derivative(score_scale, 0.0) - loss.derivative(-score_scale, 0.0)
            for score_scale in score_scales
        ]
    )
    return score_scales, np.where(derivative_ranges > 0, derivative_ranges, 2.0) / 2, 1.0
