"""One sweep of coordinate descent on the online Newton method's quadratic model.

It minimizes the objective of `newton_solve.minimize_quadratic` over one coefficient at a time, with
the intercept eliminated. For the Hessian `H`, the Gram matrix `G`, the prior precision `r` and the
intercept's index `d`, coefficient `j` has the slope and the curvature

    g_j - H_jd g_d / H_dd + r ((G w)_j - G_jd (G w)_d / G_dd) + l2 w_j
    H_jj - H_jd^2 / H_dd + r (G_jj - G_jd^2 / G_dd) + l2

where `G w` omits the intercept. Each step reads one row of `H` and of `G`.
"""

from typing import Any

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.functions import clip, soft_threshold
from fastgd.jit.memory import disable_loop_unrolling
from fastgd.kernels.online.newton import MAX_GRAM_DIAGONAL_RATIO, QuadraticModel
from fastgd.kernels.online.newton_solve import center_square_sum
from fastgd.kernels.stochastic.state import L1_ROW, L2_ROW, LOWER_BOUND_ROW, UPPER_BOUND_ROW


@kernel
def sweep_columns(
    model: QuadraticModel,
    penalties: np.ndarray,
    square_sums: np.ndarray,
    column_indices: np.ndarray,
    prior_precisions: np.ndarray,
    damping: float,
) -> None:
    """Update `column_indices` and then the intercepts in the flat `model.w` and `model.gradient`.

    Args:
        model: The quadratic model. Its intercepts' gradient is exactly 0 afterward.
        penalties: The penalty table for a total weight of 1.
        square_sums: Each column's exact sum of squares, which corrects the sampled Gram matrix.
        column_indices: The coefficients to update, in order.
        prior_precisions: Each output's multiplier of the Gram matrix.
        damping: The relative increase of each curvature.
    """
    column_count = penalties.shape[1]
    output_count = len(model.hessian)
    total_weight = model.counters[0].decayed_weight
    gram = model.gram[0]
    gram_weight = gram[column_count, column_count]
    for output_index in range(output_count):
        hessian = model.hessian[output_index]
        total_curvature = hessian[column_count, column_count]
        if not total_curvature > 0:
            continue
        w = model.w[output_index::output_count]
        gradient = model.gradient[output_index::output_count]
        precision = prior_precisions[output_index]
        score_sum = _multiply_row(gram, column_count, w, column_count)
        for column_index in column_indices:
            j = np.intp(column_index)
            hessian_mean = hessian[j, column_count] / total_curvature
            gram_mean = gram[j, column_count] / gram_weight if gram_weight else 0.0
            is_undersampled = square_sums[j] > MAX_GRAM_DIAGONAL_RATIO * gram[j, j]
            gram_diagonal = square_sums[j] if is_undersampled else gram[j, j]
            gram_product = _multiply_row(gram, j, w, column_count)
            prior_slope = gram_product + (gram_diagonal - gram[j, j]) * w[j] - gram_mean * score_sum
            slope = gradient[j] - hessian_mean * gradient[column_count] + precision * prior_slope
            curvature = (1 + damping) * (
                center_square_sum(hessian[j, j], hessian_mean * hessian[j, column_count])
                + precision * center_square_sum(gram_diagonal, gram_mean * gram[j, column_count])
            )
            if not curvature > 0:
                continue
            coef = soft_threshold(curvature * w[j] - slope, total_weight * penalties[L1_ROW, j])
            coef /= curvature + total_weight * penalties[L2_ROW, j]
            coef = clip(coef, penalties[LOWER_BOUND_ROW, j], penalties[UPPER_BOUND_ROW, j])
            score_sum += gram[j, column_count] * (coef - w[j])
            _add_scaled_row(hessian, j, coef - w[j], gradient, column_count + 1)
            w[j] = coef
        intercept_step = -gradient[column_count] / total_curvature
        _add_scaled_row(hessian, column_count, intercept_step, gradient, column_count)
        w[column_count] += intercept_step
        gradient[column_count] = 0.0


@inline
def _multiply_row(upper_triangle: np.ndarray, row_index: Any, v: np.ndarray, length: int) -> float:
    """Return `A[row_index, :length] @ v[:length]`, for the symmetric `A` of `upper_triangle`."""
    product = 0.0
    for j in range(row_index):
        product += upper_triangle[j, np.uintp(row_index)] * v[j]
        disable_loop_unrolling()
    for j in range(np.uintp(row_index), np.uintp(length)):
        product += upper_triangle[np.uintp(row_index), j] * v[j]
    return product


@inline
def _add_scaled_row(
    upper_triangle: np.ndarray, row_index: Any, factor: float, out: np.ndarray, length: int
) -> None:
    """Add `factor * A[row_index, :length]` to `out`, for the symmetric `A` of `upper_triangle`."""
    for j in range(row_index):
        out[j] += factor * upper_triangle[j, np.uintp(row_index)]
        disable_loop_unrolling()
    for j in range(np.uintp(row_index), np.uintp(length)):
        out[j] += factor * upper_triangle[np.uintp(row_index), j]
