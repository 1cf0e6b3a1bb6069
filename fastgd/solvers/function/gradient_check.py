"""Verify a user's gradient by finite differences, at a cost logarithmic in the size of `x`."""

import functools

import numpy as np

from fastgd.derivative_check import find_contradicting_slope
from fastgd.solvers.function.differences import (
    draw_random_direction,
    estimate_precision,
    get_magnitudes,
)
from fastgd.solvers.function.settings import MinimizeSettings

_FLOAT64_RELATIVE_STEP = 1e-6  # The relative step of the initial test, which assumes float64.
# The initial test's tolerance is the sum of three terms.
_FIRST_DIFFERENCE_TOLERANCE = 1e-6  # The multiplier of the central difference.
_SECOND_DIFFERENCE_TOLERANCE = 1e-3  # The multiplier of the second difference.
_VALUE_TOLERANCE = 1e-15  # The multiplier of the function's value.
_STEP_DIVISOR = 5  # The bisection's relative step is `precision ** (1 / 3) / _STEP_DIVISOR`.
_NOISE_MARGIN = 4  # The bisection ignores a discrepancy of this multiple of the noise.
_CONFIRMATION_OFFSET = 1e-4  # The relative distance to a second point that must confirm an error.
_REPEAT_COUNT = 2  # The number of repeated evaluations that detect a stochastic function.


def find_gradient_error(
    settings: MinimizeSettings, x: np.ndarray, should_skip_zeros: bool = False
) -> str | None:
    """Return an error message if finite differences contradict the user's gradient, or else None.

    One directional derivative tests all entries, and bisection locates the largest error.

    Args:
        settings: Provides `f` and its gradient, evaluated on the first mini-batch if there is one.
        x: The flat parameters.
        should_skip_zeros: Whether to ignore entries whose gradient is 0, as for fixed parameters.
    """
    if settings.gradient is None:
        return None
    center_value, gradient = settings.evaluator.probe_gradient(x)
    direction = draw_random_direction(len(x)) * ((gradient != 0) if should_skip_zeros else 1)
    direction = direction * (settings.penalty.low < settings.penalty.high)
    get_precision = functools.cache(lambda: estimate_precision(settings.evaluator.probe_value, x))

    def compare_differences(step: np.ndarray) -> tuple[float, float, float]:
        """Return three absolute values for the displacement `step`.

        They are the central difference, its discrepancy from `gradient @ step`, and the second
        difference.
        """
        forward_change = settings.evaluator.probe_value(x + step) - center_value
        backward_change = center_value - settings.evaluator.probe_value(x - step)
        central_difference = (forward_change + backward_change) / 2
        return (
            abs(central_difference),
            abs(central_difference - float(gradient @ step)),
            abs(forward_change - backward_change),
        )

    def compute_excess_error(step: np.ndarray) -> float:
        """Return the discrepancy along `step`, minus the second difference and a noise margin."""
        _, discrepancy, second_difference = compare_differences(step)
        return discrepancy - second_difference - _NOISE_MARGIN * get_precision().noise

    # The characteristic scale of a parameter below 1 may be either its magnitude or 1.
    candidate_scales = [np.maximum(abs(x), 1.0)]
    if not np.array_equal(candidate_scales[0], get_magnitudes(x)):
        candidate_scales.append(get_magnitudes(x))
    for parameter_scales in candidate_scales:
        first_difference, discrepancy, second_difference = compare_differences(
            _FLOAT64_RELATIVE_STEP * parameter_scales * direction
        )
        tolerance = (
            _FIRST_DIFFERENCE_TOLERANCE * first_difference
            + _SECOND_DIFFERENCE_TOLERANCE * second_difference
            + _VALUE_TOLERANCE * abs(center_value)
        )
        if discrepancy <= tolerance and (first_difference or second_difference):
            continue
        relative_precision, noise = get_precision()
        step = relative_precision ** (1 / 3) * parameter_scales * direction / _STEP_DIVISOR
        if not compute_excess_error(step) > 0:
            continue
        while len(candidate_indices := np.flatnonzero(step)) > 1:
            first_half_step = np.where(
                np.arange(len(x)) < candidate_indices[len(candidate_indices) // 2], step, 0.0
            )
            step = max(first_half_step, step - first_half_step, key=compute_excess_error)
        if len(candidate_indices) and (
            error_message := _confirm_gradient_error(settings, x, int(candidate_indices[0]), noise)
        ):
            return error_message
    return None


def _confirm_gradient_error(
    settings: MinimizeSettings, x: np.ndarray, parameter_index: int, noise: float
) -> str | None:
    """Return an error message if gradient entry `parameter_index` is incorrect at and near `x`.

    Otherwise return None. `noise` is the absolute rounding error of `f`. Two points are tested
    because, at a nondifferentiable point, automatic differentiation of `abs` or `where` may return
    any value.
    """
    unit_vector = np.zeros(len(x))
    unit_vector[parameter_index] = 1.0
    parameter_scale = max(abs(x[parameter_index]), 1.0)
    nearby_point = x + _CONFIRMATION_OFFSET * get_magnitudes(x) * draw_random_direction(len(x))
    for point in (nearby_point.clip(settings.penalty.low, settings.penalty.high), x):
        center_value, gradient = settings.evaluator.probe_gradient(point)
        numerical_derivative = find_contradicting_slope(
            lambda offset, point=point: settings.evaluator.probe_value(
                point + offset * unit_vector
            ),  # type: ignore[misc]
            gradient[parameter_index],
            parameter_scale,
            noise,
        )
        if numerical_derivative is None:
            return None
        for _ in range(_REPEAT_COUNT):  # A stochastic function or gradient cannot be verified.
            repeated_value, repeated_gradient = settings.evaluator.probe_gradient(point)
            if repeated_value != center_value or not np.array_equal(repeated_gradient, gradient):
                return None
    assert numerical_derivative is not None
    return (
        "the gradient does not match f: its entry for "
        f"{settings.layout.format_entry(parameter_index)} is "
        f"{settings.sign * gradient[parameter_index]:.6g}, but the finite difference is "
        f"{settings.sign * numerical_derivative:.6g}"
    )
