"""The precision of a user's function, and the finite-difference steps derived from it."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

type ScalarFunction = Callable[[np.ndarray], float]  # Returns NaN outside its domain.

_FLOAT64_EPS = float(np.finfo(np.float64).eps)
_FLOAT32_EPS = float(np.finfo(np.float32).eps)
# Rounding errors at equally spaced nodes can be periodic, and thus fit a polynomial.
_NODES = np.sqrt([0, 3, 11, 23, 43, 61, 83, 113]) / 2
# Orthonormal rows that annihilate the values of any quartic polynomial at `_NODES`.
_RESIDUAL_BASIS = np.linalg.qr(np.vander(_NODES - 3, 5), "complete").Q[:, 5:].T
_INITIAL_NODE_SPACING = 1e-5  # The spacing of the nodes, relative to each parameter.
_MIN_SPACING = 1e-13  # The lower limit of the node spacing.
_MAX_SPACING = 0.05  # The upper limit of the node spacing.
_SPACING_MULTIPLIER = 10  # The factor of one increase of the spacing.
_SPACING_DIVISOR = 6  # The divisor of one decrease of the spacing.
_MAX_FLOAT64_NOISE = 1e-13  # A smaller relative residual is accepted as float64 rounding error.
_MAX_RELATIVE_NOISE = 1e-3  # A larger relative residual is attributed to the function's shape.
_MIN_RELATIVE_JUMP = 1e-5  # A larger relative residual among equal values is a discontinuity.
_NOISE_MARGIN = 30  # The tolerance of an equality test, as a multiple of the noise.
_MIN_SIGNAL_TO_NOISE = 100  # A step must change the function by this multiple of the noise.
_MAX_MINIMUM_SHIFT = 1e-7  # The tolerated shift of a minimum by truncation error, in steps.
_STEP_FACTOR = 4.0  # The ratio of consecutive candidate steps.
_MIN_RELATIVE_STEP = 1e-13  # The lower limit of a step, relative to its parameter.
_MAX_STEP_DECREASES = 30  # The maximum number of step decreases per parameter.
# The powers of `_STEP_FACTOR` by which a step is increased, in order.
_INCREASE_EXPONENTS = (0, 2, 4, 6, 8, 10, 12, 15, 18, 22, 26)


class Precision(NamedTuple):
    """The rounding error of a function near one point."""

    relative: float  # The relative error, between the float64 and float32 machine epsilons.
    noise: float  # The absolute error of one value.


class DifferenceSteps(NamedTuple):
    """The central-difference step of parameter `j` is `max(relative[j] * |x[j]|, absolute[j])`."""

    relative: np.ndarray
    absolute: np.ndarray


class _NoiseSample(NamedTuple):
    """A summary of a function's values at `_NODES`."""

    magnitude: float
    noise: float  # NaN if a value is not finite.
    is_resolved: bool  # False if rounding makes several values equal.

    @classmethod
    def from_values(cls, function_values: np.ndarray) -> _NoiseSample:
        """Estimate the noise in `function_values` as the residual of a quartic fit."""
        magnitude = float(abs(function_values).max())
        if not math.isfinite(magnitude):
            return cls(math.nan, math.nan, True)
        residual = float(abs(_RESIDUAL_BASIS @ (function_values - function_values[0])).max())
        # Equal values next to a discontinuity mean that the spacing is too large, not too small.
        duplicate_count = len(function_values) - len(set(function_values.tolist()))
        is_resolved = duplicate_count <= 2 or residual > _MIN_RELATIVE_JUMP * magnitude
        is_float32 = (function_values.astype(np.float32) == function_values).all()
        noise = (_FLOAT32_EPS / 2 if is_float32 or not is_resolved else _FLOAT64_EPS) * magnitude
        return cls(magnitude, max(noise, residual), is_resolved)


@functools.lru_cache(maxsize=1)
def draw_random_direction(parameter_count: int) -> np.ndarray:
    """Return a fixed pseudorandom vector of `parameter_count` entries of magnitude 0.5 to 1."""
    uniform_samples = np.random.default_rng(0).uniform(-0.5, 0.5, parameter_count)
    return uniform_samples + np.copysign(0.5, uniform_samples)


def get_magnitudes(x: np.ndarray) -> np.ndarray:
    """Return `|x|`, with 1 for each zero."""
    return np.where(x == 0, 1.0, abs(x))


def estimate_precision(function: ScalarFunction, x: np.ndarray) -> Precision:
    """Estimate the rounding error of `function` near `x` from the residual of a polynomial fit.

    This follows Moré and Wild, "Estimating computational noise" (2011). The dtype of the value is
    not sufficient: a function may compute in float32 and return a Python float.
    """
    direction = draw_random_direction(len(x)) * get_magnitudes(x)

    def sample_noise(spacing: float) -> _NoiseSample:
        """Return the noise estimate of `function` at `_NODES` multiplied by `spacing`."""
        function_values = [function(x + spacing * node * direction) for node in _NODES]
        return _NoiseSample.from_values(np.array(function_values))

    spacing = _INITIAL_NODE_SPACING
    noise_sample = sample_noise(spacing)
    while not noise_sample.is_resolved and spacing < _MAX_SPACING:
        spacing *= _SPACING_MULTIPLIER
        noise_sample = sample_noise(spacing)
    # Unlike rounding, the residual of a smooth function vanishes with the spacing.
    while (
        noise_sample.is_resolved
        and not noise_sample.noise <= _MAX_FLOAT64_NOISE * noise_sample.magnitude
        and spacing > _MIN_SPACING
    ):
        spacing /= _SPACING_DIVISOR
        finer_sample = sample_noise(spacing)
        max_noise = min(
            _NOISE_MARGIN * finer_sample.noise, _MAX_RELATIVE_NOISE * noise_sample.magnitude
        )
        if noise_sample.noise <= max_noise or not finer_sample.is_resolved:
            break
        noise_sample = finer_sample
    if not math.isfinite(noise_sample.noise):
        return Precision(_FLOAT64_EPS, _FLOAT64_EPS * abs(function(x)))
    relative_noise = (
        noise_sample.noise / noise_sample.magnitude if noise_sample.magnitude else _FLOAT64_EPS
    )
    return Precision(min(relative_noise, _FLOAT32_EPS), noise_sample.noise)


def select_difference_steps(
    function: ScalarFunction, x: np.ndarray, precision: Precision
) -> DifferenceSteps:
    """Return the central-difference step of `function` for each entry of `x`.

    This costs about four evaluations per parameter. A central difference with step `h` has the
    error `noise / h + h^2 |f'''| / 6`. For a well-scaled function the optimal step is
    `precision.relative^(1/3) * max(|x|, 1)`. That step is increased while rounding error dominates
    the change in `f`, and then decreased while truncation error dominates (Gill, Murray, Saunders
    and Wright, 1983).
    """
    relative_step = precision.relative ** (1 / 3)
    center_value = function(x)
    steps = relative_step * np.maximum(abs(x), 1.0)
    for parameter_index, default_step in enumerate(steps.tolist()):
        compute_changes = functools.cache(
            functools.partial(_compute_changes, function, x, center_value, parameter_index)
        )
        step = _increase_step(compute_changes, default_step, precision)
        min_step = _MIN_RELATIVE_STEP * abs(x[parameter_index])
        step = _decrease_step(compute_changes, step, min_step, precision)
        if step < default_step or any(compute_changes(step)):  # Otherwise `f` is constant.
            steps[parameter_index] = step
    relative_steps = relative_step * steps / np.maximum(relative_step * abs(x), steps)
    return DifferenceSteps(relative_steps, steps)


def _compute_changes(
    function: ScalarFunction, x: np.ndarray, center_value: float, parameter_index: int, step: float
) -> tuple[float, float]:
    """Return `function(x + h) - center_value` and `function(x - h) - center_value`.

    The vector `h` is `step` at `parameter_index`, and 0 elsewhere.
    """
    offset = np.zeros(len(x))
    offset[parameter_index] = step
    return function(x + offset) - center_value, function(x - offset) - center_value


def _increase_step(
    compute_changes: Callable[[float], tuple[float, float]], step: float, precision: Precision
) -> float:
    """Return the first multiple of `step` whose function change exceeds the noise threshold.

    The threshold is `_MIN_SIGNAL_TO_NOISE * precision.noise`. Return `step` if no candidate exceeds
    it. `compute_changes` maps a step to the forward and backward changes of `f`.
    """
    # If `f` is constant in the parameter, the step becomes so large that `f` may raise any error.
    with contextlib.suppress(Exception):
        for exponent in _INCREASE_EXPONENTS:
            candidate_step = step * _STEP_FACTOR**exponent
            total_change = sum(map(abs, compute_changes(candidate_step)))
            if not math.isfinite(total_change):
                break
            if total_change > _MIN_SIGNAL_TO_NOISE * precision.noise:
                return candidate_step
    return step


def _decrease_step(
    compute_changes: Callable[[float], tuple[float, float]],
    step: float,
    min_step: float,
    precision: Precision,
) -> float:
    """Divide `step` until its estimated truncation error is within tolerance, and return it.

    The step is not decreased below `min_step`. `compute_changes` maps a step to the forward and
    backward changes of `f`, and `precision` determines the tolerance.
    """
    for _ in range(_MAX_STEP_DECREASES):
        smaller_step = step / _STEP_FACTOR
        forward_change, backward_change = compute_changes(step)
        smaller_forward_change, smaller_backward_change = compute_changes(smaller_step)
        truncation_error = abs(
            forward_change
            - backward_change
            - _STEP_FACTOR * (smaller_forward_change - smaller_backward_change)
        )
        tolerance = (
            _NOISE_MARGIN * precision.noise
            + math.sqrt(precision.relative) * abs(forward_change - backward_change)
            + _MAX_MINIMUM_SHIFT * abs(forward_change + backward_change)
        )
        total_change = abs(forward_change) + abs(backward_change)
        smaller_total_change = abs(smaller_forward_change) + abs(smaller_backward_change)
        # The differences are also equal within tolerance where `f` is constant or rounded.
        is_in_local_range = (
            smaller_total_change <= total_change / 2 + _NOISE_MARGIN * precision.noise
            and precision.relative * total_change <= _MIN_SIGNAL_TO_NOISE * precision.noise
        )
        if (is_in_local_range and truncation_error <= tolerance) or smaller_step < min_step:
            break
        step = smaller_step
    return step
