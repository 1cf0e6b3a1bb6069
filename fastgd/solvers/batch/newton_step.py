"""The (proximal) Newton step: the minimizer `d` of the objective's quadratic model,

    g' d  +  d' H d / 2  +  l1' |w + d|,    subject to  low <= w + d <= high.

Under a ridge penalty it takes one linear solve. Otherwise an active-set method computes it.
"""

import math
from typing import NamedTuple

import numpy as np

from fastgd.kernels.quadratic.cholesky import MAX_NULL_PIVOT
from fastgd.linalg.active_set import ActiveSet
from fastgd.objective.hessian import Hessian, HessianEvaluation
from fastgd.objective.problem import Point, Problem

# A gradient below this fraction of the loss's derivatives is rounding error. The threshold is
# larger for an exact Hessian, whose null space has been verified against the rows.
_EXACT_HESSIAN_NOISE = 1e-11
_SAMPLED_HESSIAN_NOISE = 1e-14
_CENTERING_NOISE = 1e-15  # Added for sparse columns, which are centered after summation.
_PROJECTION_NOISE = 1e-9  # The relative error of a gradient's projection onto a null space.
_MAX_NULL_SPACE_STEP = 1e4  # The maximum scaled step in a direction without curvature.
_MAX_QUADRATIC_NULL_SPACE_STEP = 1e10  # The maximum such step under a quadratic loss.
_MIN_LOSS_FRACTION = 1e-15  # A smaller fraction of the objective cancels against the penalty.


class NewtonStep(NamedTuple):
    """The minimizer of the quadratic model, as a step from the current parameters."""

    direction: np.ndarray
    decrease: float  # The model's decrease, which is half the squared Newton decrement.
    is_complete: bool  # False if the model decreases further in a direction without curvature.


def compute_newton_step(
    problem: Problem, point: Point, evaluation: HessianEvaluation
) -> NewtonStep:
    """Return the step from `point` under the Hessian of `evaluation`."""
    hessian = evaluation.hessian
    gradient_noise = _estimate_gradient_noise(problem, point, evaluation)
    if not problem.penalty.smooth:
        return _compute_proximal_step(hessian, point, gradient_noise)
    gradient = hessian.scale_gradient(problem.compute_subgradient(point))
    scaled_step = -hessian.cholesky_factor.solve(gradient)
    decrease = abs(-0.5 * float(np.vdot(gradient, scaled_step)))
    is_complete = not _has_null_space_gradient(hessian, gradient, decrease, gradient_noise)
    return NewtonStep(hessian.unscale_parameters(scaled_step), decrease, is_complete)


def _estimate_gradient_noise(
    problem: Problem, point: Point, evaluation: HessianEvaluation
) -> float:
    """Return the rounding error of an entry of the scaled gradient at `point`."""
    derivative_scale = evaluation.mean_abs_derivative
    if problem.loss.quadratic:  # `evaluation` is reused while the residuals decrease.
        mean_loss = max(
            point.value - problem.compute_penalty(point.w), _MIN_LOSS_FRACTION * point.value, 0.0
        )
        derivative_scale = min(derivative_scale, math.sqrt(2 * mean_loss))
    relative_noise = _EXACT_HESSIAN_NOISE if evaluation.hessian.is_exact else _SAMPLED_HESSIAN_NOISE
    gradient_noise = derivative_scale * relative_noise
    if problem.data.is_sparse:
        gradient_noise += (
            _CENTERING_NOISE * derivative_scale * abs(problem.center * problem.scale).max()
        )
    return gradient_noise


def _has_null_space_gradient(
    hessian: Hessian, gradient: np.ndarray, decrease: float, gradient_noise: float
) -> bool:
    """Return whether the component of `gradient` in the null space exceeds its rounding error.

    An error `e` in a null vector changes the component by at most `sqrt(e' H e * g' H^-1 g)`.
    """
    cholesky_factor = hessian.cholesky_factor
    if not cholesky_factor.is_singular:
        return False
    projection_error = _PROJECTION_NOISE * abs(gradient).max()
    if hessian.is_exact:
        error_bound = math.sqrt(MAX_NULL_PIVOT * 2 * decrease) * cholesky_factor.norms.max()
        projection_error = min(projection_error, error_bound)
    return bool(
        abs(cholesky_factor.null_space.T @ gradient).max() > gradient_noise + projection_error
    )


def _compute_proximal_step(hessian: Hessian, point: Point, gradient_noise: float) -> NewtonStep:
    """Return the step from `point` that minimizes the quadratic model under L1 or bounds.

    The model is a function of the scaled parameters `u`. `gradient_noise` is the rounding error of
    an entry of the scaled gradient.
    """
    penalty = hessian.problem.penalty
    scale = hessian.scale[:, 0]
    inverse_scale = np.divide(1, scale, np.zeros(len(scale)), where=scale > 0)
    initial_u = hessian.get_unpadded_view(point.w)[:, 0] * inverse_scale
    gradient = point.gradient
    if hessian.class_count > 1:  # The sum over classes is rounding error, and has no curvature.
        gradient = gradient - gradient.mean(axis=1, keepdims=True)
    gradient = hessian.scale_gradient(gradient)[:, 0] + hessian.l2 * initial_u
    l1 = hessian.broadcast_to_parameters(penalty.l1, 0.0) * scale

    def scale_bounds(bounds: np.ndarray | float, intercept_bound: float) -> np.ndarray:
        """Return the coefficient `bounds` and `intercept_bound` as bounds on `u`."""
        scaled_bounds = hessian.broadcast_to_parameters(bounds, intercept_bound) * inverse_scale
        return np.where(scale > 0, scaled_bounds, 0)

    def compute_decrease(u: np.ndarray, quadratic_term: float) -> float:
        """Return the model's decrease at `u`. `quadratic_term` is `d' H d` for the step `d`."""
        return abs(
            float(gradient @ (u - initial_u) + quadratic_term / 2 + l1 @ (abs(u) - abs(initial_u)))
        )

    lower_bounds = scale_bounds(penalty.low, -np.inf)
    upper_bounds = scale_bounds(penalty.high, np.inf)
    solver = ActiveSet(hessian.matrix, initial_u, lower_bounds, upper_bounds)
    u, _ = solver.minimize(initial_u, gradient, l1, np.zeros(len(initial_u)))
    quadratic_term = (u - initial_u) @ hessian.matrix @ (u - initial_u)
    is_complete = solver.is_well_conditioned
    if not is_complete:
        # A decrease above the objective means that only the solver's damping has bounded `u`.
        if not compute_decrease(u, quadratic_term) <= point.value:
            solver.state.x[:] = initial_u
        is_quadratic = hessian.problem.loss.quadratic
        max_step = _MAX_QUADRATIC_NULL_SPACE_STEP if is_quadratic else _MAX_NULL_SPACE_STEP
        u, quadratic_term, is_complete = solver.minimize_from_root(
            hessian.cholesky_factor.root, initial_u, gradient, l1, gradient_noise, max_step
        )

    decrease = compute_decrease(u, quadratic_term)
    class_count = hessian.class_count
    if class_count > 1:
        u_by_column = u.reshape(hessian.parameters_per_class, -1)
        for j in np.flatnonzero(hessian.is_class_mean_fixed & (l1[::class_count] > 0)):
            decrease += _apply_optimal_shift(
                u_by_column[j], l1[j * class_count], hessian.l2[j * class_count]
            )

    direction = hessian.unscale_parameters(u - initial_u)
    # A full step must produce exact zeros, despite the rounding errors of scaling.
    is_zeroed = (u == 0) & (initial_u != 0)
    hessian.get_unpadded_view(direction)[is_zeroed] = -hessian.get_unpadded_view(point.w)[is_zeroed]
    return NewtonStep(direction, decrease, is_complete)


def _apply_optimal_shift(u: np.ndarray, l1: float, l2: float) -> float:
    """Add to one column's class coefficients `u` the constant that minimizes their penalty.

    `u` is modified in place. Return the decrease of the penalty.
    """
    stationary_shifts = -u.mean() - l1 / l2 * np.linspace(-1, 1, len(u) + 1) if l2 else []
    candidate_coefficients = u + np.r_[0, -u, stationary_shifts][:, None]
    penalty_values = (l1 * abs(candidate_coefficients) + l2 / 2 * candidate_coefficients**2).sum(
        axis=1
    )
    u[:] = candidate_coefficients[penalty_values.argmin()]
    return float(penalty_values[0] - penalty_values.min())
