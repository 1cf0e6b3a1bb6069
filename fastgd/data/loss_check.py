"""Verify the `derivative` and `curvature` of a user's loss by finite differences."""

import contextlib
import functools
import math
from collections.abc import Callable

import numpy as np

from fastgd.derivative_check import find_contradicting_slope
from fastgd.jit.captures import is_user_function
from fastgd.jit.dispatch import specialize_formula
from fastgd.losses import Loss

_SAMPLED_TARGET_COUNT = 256  # Rows of y from which the tested targets are selected.
_TESTED_TARGET_COUNT = 5
_MAX_CACHED_LOSS_COUNT = 1024  # The capacity of the `_verified_losses` cache.
# The test scores are non-integers, to avoid points where a loss is not differentiable.
_MARGIN_SCORES = (-4.3, -1.7, -0.41, 0.29, 0.83, 1.9, 4.1)
_LOG_SCORE_OFFSETS = (-2.3, -0.37, 0.23, 1.9)
_INTERPOLATION_FRACTIONS = (0.00137, 0.0291, 0.187, 0.613, 0.929)
_MIN_RELATIVE_DERIVATIVE = 1e-4  # A smaller derivative may be masked by rounding error.
_CURVATURE_TOLERANCE = 1e-3  # Relative to the maximum curvature.
_verified_losses: set[tuple[type, tuple[float, ...]]] = set()


def check_loss_derivatives(loss: Loss, y: np.ndarray) -> None:
    """Raise ValueError if the derivatives of a user's `loss` do not match finite differences.

    `loss` may have a restricted domain, so it is evaluated at targets from the encoded `y`. Success
    is cached for each combination of the settings and captured variables of `loss`.
    """
    loss_class = type(loss)
    methods = loss_class.value, loss_class.derivative, loss_class.curvature
    if not any(map(is_user_function, methods)) or loss.couples_outputs:
        return
    packed_loss = specialize_formula(loss.pack())
    cache_key = type(packed_loss), packed_loss
    if cache_key in _verified_losses:
        return
    targets = [-1.0, 1.0] if loss.classifies else _select_targets(y)
    test_points = [(z, target) for target in targets for z in _select_scores(loss, target, targets)]
    with np.errstate(all="ignore"):
        _check_derivative_method(loss, "value", "derivative", test_points)
        if is_user_function(loss_class.curvature) and not loss.kinked:
            _check_derivative_method(loss, "derivative", "curvature", test_points)
    if len(_verified_losses) >= _MAX_CACHED_LOSS_COUNT:
        _verified_losses.clear()
    if len(targets) > 1:
        _verified_losses.add(cache_key)


def _select_targets(y: np.ndarray) -> list[float]:
    """Return up to `_TESTED_TARGET_COUNT` quantiles of distinct finite values in `y`."""
    sampled_targets = y[:: len(y) // _SAMPLED_TARGET_COUNT + 1]
    distinct_targets = np.unique(sampled_targets[np.isfinite(sampled_targets)])
    quantile_indices = np.linspace(
        0, len(distinct_targets) - 1, min(len(distinct_targets), _TESTED_TARGET_COUNT)
    ).astype(int)
    return distinct_targets[quantile_indices].tolist()


def _select_scores(loss: Loss, target: float, targets: list[float]) -> list[float]:
    """Return test scores whose predictions are near `target` or within the range of `targets`."""
    if loss.classifies:
        return list(_MARGIN_SCORES)
    if loss.link == "log":
        return [math.log(target or 1.0) + offset for offset in _LOG_SCORE_OFFSETS if target >= 0]
    range_endpoints = [value for value in (targets[0], targets[-1]) if value != target]
    return [
        target + fraction * (endpoint - target)
        for endpoint in range_endpoints or [2 * target or 1.0]
        for fraction in _INTERPOLATION_FRACTIONS
    ]


def _check_derivative_method(
    loss: Loss, function_name: str, derivative_name: str, test_points: list[tuple[float, float]]
) -> None:
    """Compare the method `derivative_name` of `loss` with finite differences of `function_name`.

    `test_points` contains the `(z, target)` pairs to test. Raise ValueError on a mismatch.
    """
    mismatches = []
    max_derivative = 0.0
    for z, target in test_points:
        step_scale = abs(z - target) if loss.link == "identity" and not loss.classifies else 1.0
        function = functools.partial(_evaluate_method, getattr(loss, function_name), z, target)
        actual_derivative = _evaluate_method(getattr(loss, derivative_name), z, target, 0.0)
        if not (step_scale and math.isfinite(actual_derivative)):
            continue
        max_derivative = max(max_derivative, abs(actual_derivative))
        expected_derivative = find_contradicting_slope(function, actual_derivative, step_scale)
        function_value = function(0.0)
        is_constant = function(-step_scale / 10) == function_value == function(step_scale / 10)
        if is_constant and abs(actual_derivative) * step_scale > _MIN_RELATIVE_DERIVATIVE * max(
            abs(function_value), 1.0
        ):
            expected_derivative = 0.0
        if expected_derivative is not None:
            mismatches.append(
                (
                    abs(actual_derivative - expected_derivative),
                    z,
                    target,
                    actual_derivative,
                    expected_derivative,
                )
            )
    if not mismatches:
        return
    max_error, z, target, actual_derivative, expected_derivative = max(mismatches)
    # Newton's method needs a positive curvature: a nonconvex loss returns a positive approximation,
    # and a convex loss may clamp its curvature to a small lower bound.
    if derivative_name == "curvature" and (
        max_error < _CURVATURE_TOLERANCE * max_derivative
        or any(mismatch[-1] < 0 for mismatch in mismatches)
    ):
        return
    raise ValueError(
        f"{type(loss).__name__}.{derivative_name} does not match its {function_name}: "
        f"at z={z:.6g}, y={target:.6g} it returns {actual_derivative:.6g}, "
        f"but the finite difference is {expected_derivative:.6g}"
    )


def _evaluate_method(
    method: Callable[[float, float], float], z: float, target: float, offset: float
) -> float:
    """Return `method(z + offset, target)`, or NaN if `method` raises.

    Errors in `method` are reported later, when it is compiled.
    """
    with contextlib.suppress(Exception):
        return float(method(z + offset, target))
    return math.nan
