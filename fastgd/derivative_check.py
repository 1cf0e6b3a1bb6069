"""Compare a derivative that a user wrote with finite differences of its function."""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

# Step sizes, as multiples of `argument_scale`. A correct derivative usually matches at the first.
_RELATIVE_STEPS = [10.0**-exponent for exponent in (5, 3, 2, 4, 1, 6, 7, 8, 9, 10, 11, 12)]
# The ratio of the two step sizes of one estimate. An integer ratio would correlate rounding errors.
_STEP_RATIO = 2.7
_RELATIVE_TOLERANCE = 0.01


class _SlopeEstimate(NamedTuple):
    """Finite differences at the offsets `±step` and `±_STEP_RATIO * step`."""

    step: float
    slope: float  # The central difference.
    central_error: float  # The distance of `slope` from the longer step's central difference.
    # The range of the four one-sided differences. Nondifferentiability and noise increase it.
    one_sided_range: float


def evaluate_or_nan(function: Callable[..., float], *args: object) -> float:
    """Return `function(*args)`, or NaN where `math` or `np.linalg` raises a domain error."""
    try:
        return float(function(*args))
    except ArithmeticError, ValueError:
        return math.nan


def find_contradicting_slope(
    function: Callable[[float], float],
    derivative: float,
    argument_scale: float,
    noise_level: float = 0.0,
) -> float | None:
    """Return the finite-difference slope of `function` at 0 if it contradicts `derivative`.

    A slope is returned only if its four one-sided differences are equal within tolerance, and no
    step size yields a slope within `_RELATIVE_TOLERANCE` of `derivative`. The result is therefore
    None at nondifferentiable points, under rounding error, and for an inaccurate `argument_scale`.

    Args:
        function: Maps an offset to a value, which is NaN outside its domain.
        derivative: The derivative to verify.
        argument_scale: The order of magnitude of the argument of `function`.
        noise_level: The absolute error of the values of `function`, if it exceeds float64 rounding.
    """
    center_value = function(0.0)
    noise_level = max(noise_level, sys.float_info.epsilon * abs(center_value))
    estimates = []
    for relative_step in _RELATIVE_STEPS:
        step = argument_scale * relative_step
        offsets = step, -step, _STEP_RATIO * step, -_STEP_RATIO * step
        slopes = [(function(offset) - center_value) / offset for offset in offsets]
        if not (any(slopes) and math.isfinite(sum(slopes))):
            continue
        slope = (slopes[0] + slopes[1]) / 2
        if abs(slope - derivative) <= _RELATIVE_TOLERANCE * abs(derivative):
            return None
        central_error = abs((slopes[2] + slopes[3]) / 2 - slope)
        estimates.append(_SlopeEstimate(step, slope, central_error, max(slopes) - min(slopes)))
    for estimate in estimates:
        discrepancy = abs(estimate.slope - derivative)
        uncertainty = estimate.one_sided_range + 3 * noise_level / estimate.step
        if 10 * uncertainty < min(discrepancy, abs(estimate.slope)) and all(
            abs(other_estimate.slope - derivative) + other_estimate.central_error > discrepancy / 4
            for other_estimate in estimates
        ):
            return estimate.slope
    return None
