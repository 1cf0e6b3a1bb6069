"""A line search for the Wolfe conditions (Nocedal and Wright, 2006, chapter 3).

Each trial costs one data pass, so the constants are chosen to accept most first trials.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastgd.objective.column_shards import sum_column_shards
from fastgd.objective.problem import Point, Problem

_MAX_TRIALS = 8
_WOLFE_DECREASE_FACTOR = 1e-4  # The constant c1 of the Wolfe conditions.
_WOLFE_CURVATURE_FACTOR = 0.9  # The constant c2.
_OBJECTIVE_NOISE = 1e-6  # Within this relative change of the objective, a slope test is used.
_EXPANSION_FACTOR = 4  # Multiplies the step length until the minimum is bracketed.

# The conditions under which `_interpolate_quadratic_minimum` is accurate and useful.
# The minimum ratio of the interpolated to the lower endpoint's objective. It limits cancellation.
_MIN_OBJECTIVE_FRACTION = 1e-3
_MIN_LENGTH_CHANGE = 1e-3  # The minimum relative change of `trial.step_length`.
_MAX_LENGTH_RATIO = 2  # The maximum ratio of the interpolated length to `trial.step_length`.

# The growth exponents between which `_interpolate_step_length` fits a quadratic.
_MIN_QUADRATIC_EXPONENT = 1.7
_MAX_QUADRATIC_EXPONENT = 3
# The fractions of the bracket width that `_interpolate_step_length` uses.
_FALLBACK_FRACTION = 0.3  # Used if no curve fits, and an earlier trial has decreased the objective.
_OVERFLOW_FRACTION = 1e-3  # Used if no curve fits, and no trial has decreased the objective.
_MIN_EXPONENTIAL_FRACTION = 0.1
_MIN_QUADRATIC_FRACTION = 0.02
_MAX_BRACKET_FRACTION = 1 - 1e-9


class Trial(NamedTuple):
    """The point at `step_length` along the search direction."""

    step_length: float
    point: Point
    slope: float  # The objective's directional derivative at `point`.


def run_line_search(
    problem: Problem,
    start_point: Point,
    direction: np.ndarray,
    slope: float,
    evaluate_first_trial: Callable[[np.ndarray], Point] | None = None,
    project_trial: Callable[[np.ndarray], np.ndarray] | None = None,
    initial_length: float = 1.0,
) -> Trial:
    """Search along `direction` for a point with a lower objective than `start_point`.

    Args:
        problem: The objective.
        start_point: The point at length 0.
        direction: The step of length 1.
        slope: The directional derivative at `start_point`. No trial is made unless `slope < 0`.
        evaluate_first_trial: Replaces `problem.evaluate` once, for example to compute curvature.
        project_trial: Replaces `problem.project_to_bounds`, which is applied to each trial.
        initial_length: The length of the first trial.

    Returns:
        The accepted trial. On failure, its `point` is `start_point`, and its `step_length` is the
        `initial_length` for a later search.
    """
    initial_trial = Trial(0.0, start_point, slope)
    lower_trial = initial_trial
    upper_trial = None
    step_length = initial_length
    evaluate_trial = evaluate_first_trial or problem.evaluate
    is_quadratic = problem.loss.quadratic and problem.penalty.smooth
    for _ in range(_MAX_TRIALS if slope < 0 else 0):
        w = (project_trial or problem.project_to_bounds)(start_point.w + step_length * direction)
        point = evaluate_trial(w)
        evaluate_trial = problem.evaluate
        projected_direction = (
            direction * (w == start_point.w + step_length * direction)
            if project_trial
            else direction
        )
        trial = Trial(step_length, point, _compute_slope(problem, point, projected_direction))
        if is_quadratic and (minimum_trial := _interpolate_quadratic_minimum(initial_trial, trial)):
            return minimum_trial
        if not _has_sufficient_decrease(initial_trial, trial):
            upper_trial = trial
        elif trial.slope > _WOLFE_CURVATURE_FACTOR * slope or not (
            upper_trial or problem.penalty.smooth
        ):
            return trial
        else:
            lower_trial = trial
        if upper_trial:
            step_length = _interpolate_step_length(lower_trial, upper_trial)
        else:
            step_length = _EXPANSION_FACTOR * step_length
    return (
        lower_trial if lower_trial.step_length else initial_trial._replace(step_length=step_length)
    )


def compute_mean_slope(problem: Problem, start_point: Point, direction: np.ndarray) -> float:
    """Return the objective's slope at `start_point` along `direction`.

    Under L1, return an upper bound that uses the L1 term's mean slope over the full step.
    """
    penalty = problem.penalty
    if penalty.smooth:
        return _compute_slope(problem, start_point, direction)
    coef = problem.get_coefficients(start_point.w)
    coef_step = problem.get_coefficients(direction)
    penalty_slopes = penalty.l2 * coef * coef_step
    penalty_slopes += penalty.l1 * (abs(coef + coef_step) - abs(coef))
    return float(np.vdot(start_point.gradient, direction) + penalty_slopes.sum())


def _compute_slope(problem: Problem, point: Point, direction: np.ndarray) -> float:
    """Return the objective's directional derivative at `point` along `direction`."""
    coef = problem.get_coefficients(point.w)
    coef_step = problem.get_coefficients(direction)
    penalty_slope = sum_column_shards(
        problem,
        lambda column_slice, penalty: penalty.compute_directional_derivative(
            coef[column_slice], coef_step[column_slice]
        ),
    )
    return float(np.vdot(point.gradient, direction)) + penalty_slope


def _has_sufficient_decrease(initial_trial: Trial, trial: Trial) -> bool:
    """Return whether `trial` meets the Armijo condition, or a slope test within rounding error."""
    objective_change = trial.point.value - initial_trial.point.value
    if objective_change <= _WOLFE_DECREASE_FACTOR * trial.step_length * initial_trial.slope:
        return True
    rounding_error = _OBJECTIVE_NOISE * abs(initial_trial.point.value)
    return abs(objective_change) <= rounding_error and trial.slope < -initial_trial.slope / 2


def _interpolate_quadratic_minimum(initial_trial: Trial, trial: Trial) -> Trial | None:
    """Return the minimum of a quadratic objective on the search line, without a data pass.

    With this exact line search, L-BFGS is equivalent to conjugate gradients. Return None if the
    interpolation would amplify rounding errors, or if the minimizer is within a relative
    `_MIN_LENGTH_CHANGE` of `trial.step_length`.
    """
    if not trial.slope > initial_trial.slope:
        return None
    start_point = initial_trial.point
    end_point = trial.point
    length_ratio = initial_trial.slope / (initial_trial.slope - trial.slope)
    step_length = length_ratio * trial.step_length
    best_endpoint = initial_trial if start_point.value < end_point.value else trial
    endpoint_objective = best_endpoint.point.value
    objective = (
        endpoint_objective + best_endpoint.slope * (step_length - best_endpoint.step_length) / 2
    )
    is_accurate = (
        objective > _MIN_OBJECTIVE_FRACTION * endpoint_objective
        and length_ratio < _MAX_LENGTH_RATIO
    )
    if not (is_accurate and abs(length_ratio - 1) > _MIN_LENGTH_CHANGE):
        return None
    w = start_point.w + length_ratio * (end_point.w - start_point.w)
    gradient = start_point.gradient + length_ratio * (end_point.gradient - start_point.gradient)
    return Trial(step_length, Point(w, objective, gradient), 0.0)


def _interpolate_step_length(lower_trial: Trial, upper_trial: Trial) -> float:
    """Return the next step length to evaluate, between `lower_trial` and `upper_trial`.

    It minimizes a piecewise linear, quadratic or exponential interpolant of the two trials. The
    objective may be linear until the residual of one outlier changes sign, and then increase
    steeply, so a quadratic alone is not sufficient.
    """
    bracket_width = upper_trial.step_length - lower_trial.step_length
    tangent_decrease = -lower_trial.slope * bracket_width
    excess_over_tangent = upper_trial.point.value - lower_trial.point.value + tangent_decrease
    # The slope difference times `bracket_width`.
    slope_increase = upper_trial.slope * bracket_width + tangent_decrease
    if not (
        0 < excess_over_tangent < math.inf and 0 < tangent_decrease < slope_increase < math.inf
    ):
        bracket_fraction = _FALLBACK_FRACTION if lower_trial.step_length else _OVERFLOW_FRACTION
        return lower_trial.step_length + bracket_width * bracket_fraction
    growth_exponent = slope_increase / excess_over_tangent  # Equals 2 for a quadratic.
    if 1 < growth_exponent < _MIN_QUADRATIC_EXPONENT:
        bracket_fraction = 1 - 1 / growth_exponent  # The intersection of the two tangents.
    elif growth_exponent > _MAX_QUADRATIC_EXPONENT:
        bracket_fraction = max(
            1 - math.log(slope_increase / tangent_decrease) / growth_exponent,
            _MIN_EXPONENTIAL_FRACTION,
        )
    else:
        bracket_fraction = max(
            tangent_decrease / (2 * excess_over_tangent), _MIN_QUADRATIC_FRACTION
        )
    return lower_trial.step_length + bracket_width * min(bracket_fraction, _MAX_BRACKET_FRACTION)
