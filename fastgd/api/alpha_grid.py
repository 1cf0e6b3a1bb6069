"""The `alphas` of a path: validation of explicit values, and the automatic grid."""

import numbers
from collections.abc import Iterator, Set
from typing import Any

import numpy as np

from fastgd.data.validation import convert_to_numbers
from fastgd.errors import check_count
from fastgd.objective.problem import Problem, compute_loss_terms
from fastgd.solvers.path import compute_max_alpha

_TALL_DATA_MIN_ALPHA_RATIO = 1e-4  # `min_alpha / max_alpha`, as in glmnet.
_WIDE_DATA_MIN_ALPHA_RATIO = 1e-2
_MAX_ALPHA_EXCESS_RATIO = 30  # The maximum of `min_alpha / low_shrinkage_alpha`.


def validate_alphas(alphas: Any) -> np.ndarray | int:
    """Return `alphas` as a count, or as an array in decreasing order."""
    if isinstance(alphas, numbers.Integral):
        check_count("alphas", alphas)
        return int(alphas)
    if isinstance(alphas, Iterator | Set):
        alphas = list(alphas)
    alpha_array = convert_to_numbers(alphas, "alphas").astype(np.float64)
    if (
        alpha_array.ndim != 1
        or not len(alpha_array)
        or not (np.isfinite(alpha_array) & (alpha_array >= 0)).all()
    ):
        raise ValueError(
            f"alphas must be a count, or a list of finite numbers from 0 up, not {alphas!r}"
        )
    return np.sort(alpha_array)[::-1].copy()


def make_alpha_grid(problem: Problem, alpha_count: int) -> np.ndarray:
    """Return `alpha_count` multiples of the penalty of `problem`, in a geometric sequence.

    The sequence ranges from a constant model to a nearly unpenalized model. For a column of scale s
    (in the units that the penalty acts on) and a loss of curvature h, the relative shrinkage is of
    the order

        alpha / max_alpha * max(s) / s    under L1
        alpha / (h * s²)                  under L2

    The L1 term is invariant to the units of y. The L2 term is not, since `max_alpha` has the units
    of y. The default `min_alpha` is reduced if either term is still large at that value.
    """
    if problem.loss.kinked:
        raise ValueError(f"{problem.loss} is not smooth, so alphas must be an array, not a count")
    data = problem.data
    is_wide = data.row_count < data.column_count
    min_alpha_ratio = _WIDE_DATA_MIN_ALPHA_RATIO if is_wide else _TALL_DATA_MIN_ALPHA_RATIO
    column_moments = data.get_statistics()[0]
    standard_deviations = column_moments.compute_rms(column_moments.mean * problem.has_intercept)
    l1 = problem.broadcast_to_parameters(problem.penalty.l1)[: data.column_count].ravel()
    l2 = problem.broadcast_to_parameters(problem.penalty.l2)[: data.column_count].ravel()
    is_penalized = (standard_deviations > 0) & (l1 + l2 > 0)
    if not is_penalized.any():
        return np.geomspace(1.0, min_alpha_ratio, alpha_count)
    # The standard deviation underestimates the scale of a column that is mostly 0.
    column_scales = np.where(
        column_moments.low == 0,
        np.maximum(standard_deviations, column_moments.high / 4),
        standard_deviations,
    )[is_penalized]
    standard_deviations = standard_deviations[is_penalized]
    l1 = l1[is_penalized]
    l2 = l2[is_penalized]
    # Wide data has no unique unpenalized fit, so the median column scale determines the last alpha.
    select_scale: Any = np.median if is_wide else np.min
    max_curvature, null_curvature = _estimate_curvatures(problem)

    low_shrinkage_alpha = np.inf
    if l1.all():
        max_alpha = compute_max_alpha(problem)
        min_alpha = min_alpha_ratio * max_alpha
        low_shrinkage_alpha = (
            min_alpha * select_scale(column_scales / l1) / (standard_deviations / l1).max()
        )
    else:
        # The Hessian's trace is an upper bound on its largest eigenvalue. The trace divided by
        # the row count is the optimal ridge penalty at a signal-to-noise ratio of 1.
        variances = standard_deviations**2 / l2
        max_alpha = 10 * max_curvature * variances.sum()
        min_alpha = null_curvature * len(variances) * np.median(variances) / data.row_count / 1000
    if l2.all():
        low_shrinkage_alpha = min(
            low_shrinkage_alpha,
            min_alpha_ratio * null_curvature * select_scale(column_scales**2 / l2),
        )
    if min_alpha > _MAX_ALPHA_EXCESS_RATIO * low_shrinkage_alpha > 0:
        min_alpha = low_shrinkage_alpha
    return np.geomspace(max_alpha, min_alpha, alpha_count)


def _estimate_curvatures(problem: Problem) -> tuple[float, float]:
    """Return `(max_curvature, null_curvature)`, two second derivatives of `problem.loss`.

    `max_curvature` estimates the maximum, and `null_curvature` the value near the constant model.
    """
    loss = problem.loss
    target_moments = problem.data.get_statistics()[1]
    if loss.link == "log":
        curvature = float(
            compute_loss_terms(loss, loss.apply_link(target_moments.mean), target_moments.mean)[
                2
            ].mean()
        )
        return curvature, curvature
    standard_deviations = np.sqrt(target_moments.variance[target_moments.variance > 0])
    if loss.classifies or loss.quadratic or not len(standard_deviations):
        return loss.lipschitz, loss.lipschitz
    # A robust loss is linear for large residuals, so its secant curvature decreases with y's scale.
    secant_curvature = float(
        (
            compute_loss_terms(loss, standard_deviations, np.zeros_like(standard_deviations))[1]
            / standard_deviations
        ).min()
    )
    return loss.lipschitz, secant_curvature if secant_curvature > 0 else loss.lipschitz
