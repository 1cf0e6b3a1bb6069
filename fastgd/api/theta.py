"""Estimate the negative binomial's `theta` by maximum likelihood (Lawless, 1987).

The fit alternates between the coefficients for a fixed `theta`, and the `theta` that maximizes the
likelihood of the fitted means, as `glm.nb` does (Venables and Ripley, 2002, section 7.4). The two
are orthogonal in expectation, so a few rounds are sufficient.
"""

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fastgd.data.dataset import Dataset
from fastgd.data.unseen_levels import PACKAGE_PREFIXES
from fastgd.errors import ConvergenceWarning
from fastgd.losses import EstimatedNegativeBinomial, NegativeBinomial
from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.problem import Problem
from fastgd.penalties import ElasticNet
from fastgd.result import Result
from fastgd.settings import Settings
lazy from fastgd.inference.likelihood import compute_theta_derivatives

# Takes the training data, the validation data, the settings and the start time.
type FitFunction = Callable[[Dataset, Dataset | None, Settings, float], Result]

_MAX_ROUNDS = 50
_MAX_NEWTON_STEPS = 100
_MAX_LOG_STEP = 2.0  # The maximum change in `log(theta)` per Newton step.
_LOG_TOLERANCE = 1e-4  # The change in `log(theta)` at which both iterations stop.
_OPTIMIZER_LOG_TOLERANCE = 1e-2  # An optimizer's coefficients are approximate.
_MIN_THETA = 1e-8
# At this multiple of the mean count, the variance exceeds Poisson's by a negligible fraction.
_MAX_THETA_PER_COUNT = 1e5
# The settings that determine the coefficients. The others only report on a fit or stop it early.
_MODEL_SETTING_NAMES = (
    *("optimizer", "solver", "l2", "l1", "penalty_scale", "bounds", "penalty", "intercept", "base"),
    *("init", "epochs", "tol", "batch_size", "order", "standardize", "average", "clip_norm"),
    *("validation", "seed", "threads"),
)


def fit_with_estimated_theta(
    fit_function: FitFunction,
    data: Dataset,
    validation: Dataset | None,
    settings: Settings,
    start_time: float,
) -> Result:
    """Return the result of `fit_function` for the `theta` that `estimate_theta` returns.

    The last fit starts from `settings.init`, so its history and stopping criteria are the same as
    for an explicit `NegativeBinomial(theta)`.
    """
    theta = estimate_theta(fit_function, data, validation, settings)
    if theta == _compute_max_theta(data):
        warnings.warn(
            "y is not overdispersed, so the likelihood has no maximum at a finite theta. The fit "
            f"uses theta={theta:.3g}, which is equivalent to loss='poisson'",
            ConvergenceWarning,
            skip_file_prefixes=PACKAGE_PREFIXES,
        )
    fixed_settings = replace(settings, loss=NegativeBinomial(theta))
    fixed_settings.is_theta_estimated = True
    result = fit_function(data, validation, fixed_settings, start_time)
    result.is_theta_estimated = True
    return result


def estimate_theta(
    fit_function: FitFunction, data: Dataset, validation: Dataset | None, settings: Settings
) -> float:
    """Return the `theta` that maximizes the penalized likelihood of `data` under `settings`.

    `fit_function` fits the coefficients, and `settings.loss.theta` is the initial value.
    """
    assert isinstance(settings.loss, EstimatedNegativeBinomial)
    model_keywords = {name: getattr(settings, name) for name in _MODEL_SETTING_NAMES}
    is_automatic = settings.optimizer == "auto"
    log_tolerance = _LOG_TOLERANCE if is_automatic else _OPTIMIZER_LOG_TOLERANCE
    theta = settings.loss.theta
    if not data.get_statistics()[1].high.any():  # Every theta fits counts that are all 0.
        return theta
    for _ in range(_MAX_ROUNDS):
        round_settings = Settings(loss=NegativeBinomial(theta), progress=False, **model_keywords)
        round_settings.should_warn = False
        result = fit_function(data, validation, round_settings, time.perf_counter())
        if is_automatic:
            model_keywords["init"] = result
        previous_theta = theta
        theta = _maximize_likelihood(data, result, theta)
        if abs(math.log(theta / previous_theta)) <= log_tolerance:
            return theta
    warnings.warn(
        f"theta did not converge in {_MAX_ROUNDS} rounds: its last two values are "
        f"{previous_theta:.4g} and {theta:.4g}. Add a penalty, or pass NegativeBinomial(theta)",
        ConvergenceWarning,
        skip_file_prefixes=PACKAGE_PREFIXES,
    )
    return theta


def _maximize_likelihood(data: Dataset, result: Result, initial_theta: float) -> float:
    """Return the `theta` of maximum likelihood for the means that `result` predicts on `data`.

    This is Newton's method on `log(theta)`. A step that leaves the bracket of the root is replaced
    by bisection.
    """
    problem = Problem.from_data(data, result.loss, ElasticNet(), has_intercept=True)
    w = problem.from_user_parameters(result)
    max_theta = _compute_max_theta(data)
    lower_bound = 0.0
    upper_bound = math.inf
    theta = initial_theta
    for _ in range(_MAX_NEWTON_STEPS):
        slope, curvature = problem.map_reduce(_sum_theta_derivatives, w, theta)
        if slope > 0:
            lower_bound = theta
        else:
            upper_bound = theta
        log_step = slope / curvature if curvature > 0 else math.copysign(_MAX_LOG_STEP, slope)
        next_theta = theta * math.exp(np.clip(log_step, -_MAX_LOG_STEP, _MAX_LOG_STEP))
        if not lower_bound <= next_theta <= upper_bound:
            next_theta = math.sqrt(lower_bound * upper_bound)
        previous_theta = theta
        theta = min(max(next_theta, _MIN_THETA), max_theta)
        if abs(math.log(theta / previous_theta)) <= _LOG_TOLERANCE:
            break
    return theta


def _sum_theta_derivatives(block: BlockOperations, w: np.ndarray, theta: float) -> np.ndarray:
    """Return `compute_theta_derivatives` for the rows of `block` and the parameters `w`."""
    scores = block.compute_row_terms(NegativeBinomial(theta), w, should_return_scores=True).scores
    weights = block.weights.repeat(scores.shape[1])
    return compute_theta_derivatives(theta, scores.ravel(), block.targets.ravel(), weights)


def _compute_max_theta(data: Dataset) -> float:
    """Return the upper limit of `theta` for the targets of `data`."""
    return _MAX_THETA_PER_COUNT * max(float(data.get_statistics()[1].mean.max()), 1.0)
