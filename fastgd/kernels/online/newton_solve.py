"""Minimize the online Newton method's quadratic model, under an elastic net and bounds.

This module does not use `kernels.quadratic.active_set`, for two reasons. First, the results would
differ by more than rounding error: coordinate descent here stops at a relative tolerance, and each
solution is the expansion point of later rows. Second, `active_set` needs a positive definite
matrix, and a stream's Hessian is singular while a column is constant or a level has not occurred.
"""

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.functions import clip, soft_threshold
from fastgd.kernels.online.newton import QuadraticModel
from fastgd.kernels.quadratic.cholesky import dot, factorize_cholesky, solve_newton_system
from fastgd.kernels.stochastic.state import L1_ROW, L2_ROW, LOWER_BOUND_ROW, UPPER_BOUND_ROW

SCRATCH_VECTOR_COUNT = 6  # The rows that `minimize_quadratic` needs in addition to its matrix.

_MAX_SWEEP_COUNT = 1000
_SWEEP_TOLERANCE = 1e-6  # The tolerance on a sweep's decrease, relative to the total decrease.
_DIAGONAL_JITTER = 1e-13  # Relative to the Hessian's diagonal before centering.
_MIN_RELATIVE_VARIANCE = 1e-11  # A smaller centered sum of squares is rounding error.


@kernel
def minimize_quadratic(
    model: QuadraticModel,
    penalties: np.ndarray,
    prior_precisions: np.ndarray,
    damping: float,
    scratch: np.ndarray,
) -> None:
    """Set `model.w` to the minimizer of the penalized quadratic, and update `model.gradient`.

    Each output has the additional penalty `prior_precisions[output_index] / 2` times the centered
    sum of squares of all scores. The Hessian's diagonal is multiplied by `1 + damping`, which
    reduces steps in ill-conditioned directions. `scratch` has `column_count + SCRATCH_VECTOR_COUNT`
    rows. `model.w` and `model.gradient` must be flat, so that all output counts share the kernel.
    """
    column_count = penalties.shape[1]
    output_count = len(model.hessian)
    w = model.w
    gradient = model.gradient
    system_matrix = scratch[:column_count]
    work_gradient = scratch[column_count]
    step = scratch[-2]
    coef = scratch[-1]
    for output_index in range(output_count):
        hessian = model.hessian[output_index]
        intercept_index = column_count * output_count + output_index
        for i in range(column_count):
            for j in range(i + 1):
                system_matrix[i, j] = 0.0
            work_gradient[i] = 0.0
            coef[i] = w[i * output_count + output_index]
        if prior_precisions[output_index]:
            _add_centered_hessian(system_matrix, model.gram[0], prior_precisions[output_index])
            _add_symmetric_product(system_matrix, coef, work_gradient, column_count)
        inverse_curvature = _add_centered_hessian(system_matrix, hessian, 1.0)
        for i in range(column_count):
            column_mean = hessian[i, column_count] * inverse_curvature
            l2 = penalties[L2_ROW, i]
            system_matrix[i, i] += (
                damping * system_matrix[i, i] + _DIAGONAL_JITTER * hessian[i, i] + l2
            )
            work_gradient[i] += (
                gradient[i * output_count + output_index]
                - column_mean * gradient[intercept_index]
                + l2 * coef[i]
            )

        _compute_step(
            system_matrix, work_gradient, coef, penalties, step, scratch[column_count + 1 :]
        )
        intercept_gradient = gradient[intercept_index]
        for i in range(column_count):
            intercept_gradient += hessian[i, column_count] * step[i]
        step[column_count] = -intercept_gradient * inverse_curvature
        for i in range(column_count + 1):  # Multiply by the upper triangle and by its transpose.
            work_gradient[i] = dot(hessian[i][i:], step[i:], column_count + 1 - i)
        for i in range(column_count):
            for j in range(i + 1, column_count + 1):
                work_gradient[np.uintp(j)] += hessian[i, np.uintp(j)] * step[i]
        for i in range(column_count + 1):
            parameter_index = i * output_count + output_index
            new_coef = w[parameter_index] + step[i]
            if i < column_count:
                new_coef = clip(
                    new_coef, penalties[LOWER_BOUND_ROW, i], penalties[UPPER_BOUND_ROW, i]
                )
            w[parameter_index] = new_coef
            gradient[parameter_index] += work_gradient[i]


@inline
def _add_centered_hessian(
    system_matrix: np.ndarray, hessian: np.ndarray, multiplier: float
) -> float:
    """Add `multiplier` times the intercept's Schur complement in `hessian` to `system_matrix`.

    Eliminating the intercept centers the columns. Only the upper triangle of `hessian` is read, and
    only the lower triangle of `system_matrix` is written. Return the reciprocal of the intercept's
    curvature, or 0 without an intercept.
    """
    column_count = len(system_matrix)
    intercept_column = hessian[:, column_count]
    intercept_curvature = intercept_column[column_count]
    inverse_curvature = 1 / intercept_curvature if intercept_curvature > 0 else 0.0
    for i in range(column_count):
        column_mean = intercept_column[i] * inverse_curvature
        for j in range(i):
            system_matrix[i, j] += multiplier * (hessian[j, i] - column_mean * intercept_column[j])
        system_matrix[i, i] += multiplier * center_square_sum(
            hessian[i, i], column_mean * intercept_column[i]
        )
    return inverse_curvature


@inline
def center_square_sum(square_sum: float, mean_term: float) -> float:
    """Return `square_sum - mean_term`, or `square_sum` if that is a constant column's rounding."""
    centered_square_sum = square_sum - mean_term
    has_variance = centered_square_sum > _MIN_RELATIVE_VARIANCE * square_sum
    return centered_square_sum if has_variance else square_sum


@inline
def _add_symmetric_product(
    lower_triangle: np.ndarray, v: np.ndarray, out: np.ndarray, dimension: int
) -> None:
    """Add `A @ v` to `out`, where `A` is the symmetric matrix defined by `lower_triangle`.

    Only the first `dimension` rows and columns are used.
    """
    for i in range(dimension):
        out[i] += dot(lower_triangle[i], v, i + 1)
        for j in range(i):
            out[j] += lower_triangle[i, j] * v[i]


@inline
def _compute_step(
    system_matrix: np.ndarray,
    gradient: np.ndarray,
    coef: np.ndarray,
    penalties: np.ndarray,
    step: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Write to `step` the change of `coef` that minimizes the quadratic under `penalties`.

    The quadratic has the Hessian `system_matrix` (lower triangle) and `gradient` at `coef`. Without
    an L1 penalty, take Newton steps and fix each coefficient that reaches a bound. With an L1
    penalty, or once a coefficient has been fixed, finish by coordinate descent.
    """
    column_count = len(system_matrix)
    saved_diagonal = scratch[0]
    is_free = scratch[1]
    direction = scratch[2]
    has_fixed_coefficients = False
    is_smooth = True
    # The Cholesky factor overwrites the lower triangle, so save a copy in the upper triangle and in
    # `saved_diagonal`.
    for i in range(column_count):
        saved_diagonal[i] = system_matrix[i, i]
        is_free[i] = 1.0
        step[i] = 0.0
        is_smooth &= not penalties[L1_ROW, i]
        for j in range(i):
            system_matrix[j, i] = system_matrix[i, j]
    needs_newton_step = is_smooth
    while needs_newton_step:
        for i in range(column_count):
            system_matrix[i, i] = saved_diagonal[i] if is_free[i] else np.inf
        factorize_cholesky(system_matrix, column_count)
        solve_newton_system(system_matrix, column_count, gradient, direction)
        needs_newton_step = False
        for i in range(column_count):
            new_coef = coef[i] + step[i] + direction[i]
            lower_bound = penalties[LOWER_BOUND_ROW, i]
            upper_bound = penalties[UPPER_BOUND_ROW, i]
            if is_free[i] and (new_coef < lower_bound or new_coef > upper_bound):
                direction[i] = clip(new_coef, lower_bound, upper_bound) - coef[i] - step[i]
                is_free[i] = 0.0
                needs_newton_step = True
                has_fixed_coefficients = True
            step[i] += direction[i]
        if not has_fixed_coefficients:
            return
        for i in range(column_count):
            system_matrix[i, i] = saved_diagonal[i]
            for j in range(i):
                system_matrix[i, j] = system_matrix[j, i]
        _add_symmetric_product(system_matrix, direction, gradient, column_count)
    _run_coordinate_descent(system_matrix, gradient, coef, penalties, step)


@inline
def _run_coordinate_descent(
    system_matrix: np.ndarray,
    gradient: np.ndarray,
    coef: np.ndarray,
    penalties: np.ndarray,
    step: np.ndarray,
) -> None:
    """Update `step` and `gradient` by cyclic coordinate descent on the penalized quadratic.

    Stop when the objective decrease of a sweep is at most `_SWEEP_TOLERANCE` times the total
    decrease. The total excludes the first sweep, which may only project `coef` onto its bounds.
    """
    total_decrease = 0.0
    for sweep_index in range(_MAX_SWEEP_COUNT):
        sweep_decrease = 0.0
        for i in range(len(system_matrix)):
            old_coef = coef[i] + step[i]
            diagonal = system_matrix[i, i]
            new_coef = (
                soft_threshold(diagonal * old_coef - gradient[i], penalties[L1_ROW, i]) / diagonal
                if diagonal
                else 0.0
            )
            new_coef = clip(new_coef, penalties[LOWER_BOUND_ROW, i], penalties[UPPER_BOUND_ROW, i])
            for j in range(len(system_matrix) if new_coef != old_coef else 0):
                gradient[j] += system_matrix[i, j] * (new_coef - old_coef)
            step[i] = new_coef - coef[i]
            sweep_decrease += diagonal * (new_coef - old_coef) ** 2
        total_decrease += sweep_decrease if sweep_index else 0.0
        if sweep_decrease <= _SWEEP_TOLERANCE * total_decrease:
            break
