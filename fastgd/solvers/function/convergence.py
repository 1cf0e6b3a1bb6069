"""The tests of the final point of `minimize`: divergence, and the result's `success`."""

import math

import numpy as np

from fastgd.kernels.stochastic.function_steps import MIN_VALUE
from fastgd.solvers.function.differences import Precision, estimate_precision
from fastgd.solvers.function.local_model import LocalModel
from fastgd.solvers.function.penalty import project_gradient
from fastgd.solvers.function.quasi_newton import QuasiNewton
from fastgd.solvers.function.settings import MinimizeSettings
from fastgd.solvers.function.solver import Evaluation, FunctionSolver
from fastgd.solvers.stochastic.divergence import DIVERGENCE_EPOCH_COUNT
from fastgd.stopping import GradientNorm, ParameterChange, Stop

_MIN_TOLERANCE = 1e-5  # The relative tolerance of stationarity, for a function in float64.
# The maximum ratios of the final gradient to the initial gradient.
_MAX_STATIONARY_GRADIENT_RATIO = 1e-3  # Applies to the stationarity test.
_MAX_SMALL_STEP_GRADIENT_RATIO = 0.1  # Applies to a run that `ParameterChange` ended.
_STEP_TOLERANCE_FACTOR = 10  # A remaining Newton step may exceed a tolerance by this factor.
_ABSOLUTE_STEP_TOLERANCE = 1e-9  # The Newton step's tolerance for parameters near 0.
_MAX_DECREASE_TO_NOISE_RATIO = 30  # A smaller predicted decrease counts as rounding error.
_RELATIVE_ROUNDING_ERROR = 1e-12  # The tolerated increase, as a fraction of the initial value.


def is_diverging(
    settings: MinimizeSettings,
    signed_values: np.ndarray,
    final_value: float,
    divergence_threshold: float,
) -> bool:
    """Return whether `final_value` is out of range, or the run ended in accelerating growth.

    Args:
        settings: The settings of the run.
        signed_values: The signed value after each step or epoch.
        final_value: The signed value at the final point. Growth counts only if this exceeds the
            initial value.
        divergence_threshold: The upper limit of `final_value`. The lower limit is `MIN_VALUE`.
    """
    if not MIN_VALUE < final_value <= divergence_threshold:
        return True
    # L-BFGS-B is monotone, and the steps of an adaptive optimizer are bounded.
    if (
        not settings.optimizer
        or settings.optimizer.is_adaptive
        or len(signed_values) < DIVERGENCE_EPOCH_COUNT
    ):
        return False
    value_increases = np.diff(signed_values[-DIVERGENCE_EPOCH_COUNT:])
    is_accelerating = value_increases[0] > 0 and (np.diff(value_increases) > 0).all()
    return bool(is_accelerating and final_value > settings.initial_value)


def is_successful(
    settings: MinimizeSettings,
    point: Evaluation,
    stopping_criterion: Stop | None,
    solver: FunctionSolver | QuasiNewton,
    signed_values: np.ndarray,
) -> bool:
    """Return whether `point` has not increased the value, and is stationary or meets a tolerance.

    The tolerance is that of `stopping_criterion`, the criterion that ended the run, if any.
    `signed_values` has the signed value after each step or epoch.
    """
    x, signed_value, gradient = point
    assert gradient is not None
    gradient = project_gradient(settings.penalty, x, gradient)
    is_tolerance_met = isinstance(stopping_criterion, GradientNorm)
    if isinstance(stopping_criterion, ParameterChange):
        # A tiny learning rate or a failed line search also causes a small parameter change.
        max_gradient = _MAX_SMALL_STEP_GRADIENT_RATIO * abs(settings.initial_gradient).max()
        is_tolerance_met = abs(gradient).max() <= max_gradient
    if isinstance(solver, QuasiNewton):
        local_model = solver.get_model(x)
        if isinstance(stopping_criterion, ParameterChange):
            is_tolerance_met = local_model.is_step_within_tolerance(
                0.0, _STEP_TOLERANCE_FACTOR * stopping_criterion.tol
            )
        return is_tolerance_met or _is_stationary(settings, local_model)
    if settings.has_sparse_updates and not (is_tolerance_met or _has_plateaued(signed_values)):
        return False
    # The three tests are in order of increasing cost in function evaluations.
    if not is_tolerance_met and not (
        _is_gradient_reduced(settings, gradient, _MAX_STATIONARY_GRADIENT_RATIO)
        and _is_gradient_reduced(
            settings,
            gradient,
            _compute_tolerance(estimate_precision(settings.evaluator.probe_value, x)),
        )
        and _is_stationary(settings, LocalModel(settings, x))
    ):
        return False
    # Near `x0`, allow an increase of `first_order_change`, plus rounding error.
    initial_value = settings.full_initial_value
    first_order_change = abs(gradient) @ abs(x - settings.initial_x)
    max_increase = first_order_change + _RELATIVE_ROUNDING_ERROR * abs(initial_value)
    return bool(signed_value <= initial_value + max_increase)


def _has_plateaued(signed_values: np.ndarray) -> bool:
    """Return whether the last epoch changed `signed_values` by a negligible part of their range.

    The mean gradient of a large table is small at any point, so it would pass the cheap tests.
    """
    return len(signed_values) > 1 and np.ptp(signed_values[-2:]) <= _MIN_TOLERANCE * np.ptp(
        signed_values
    )


def _compute_tolerance(precision: Precision) -> float:
    """Return the relative tolerance: `sqrt(precision.relative)`, at least `_MIN_TOLERANCE`."""
    return max(_MIN_TOLERANCE, math.sqrt(precision.relative))


def _is_gradient_reduced(
    settings: MinimizeSettings, gradient: np.ndarray, max_ratio: float
) -> bool:
    """Return whether `|gradient| <= max_ratio * max(|initial_gradient|, 1)` in every entry."""
    return bool((abs(gradient) <= max_ratio * np.maximum(abs(settings.initial_gradient), 1)).all())


def _is_stationary(settings: MinimizeSettings, model: LocalModel) -> bool:
    """Return whether `model.predicted_decrease` or `model.newton_step` is within tolerance.

    The step is also short at a nondifferentiable point, but the gradient is not small there.
    """
    if not model.is_reliable:
        return False
    tolerance = _compute_tolerance(model.precision)
    return model.is_decrease_below_noise(_MAX_DECREASE_TO_NOISE_RATIO) or (
        _is_gradient_reduced(settings, model.free_gradient, tolerance)
        and model.is_step_within_tolerance(
            _STEP_TOLERANCE_FACTOR * tolerance, _ABSOLUTE_STEP_TOLERANCE
        )
    )
