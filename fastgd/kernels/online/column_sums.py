"""Sums over the columns of a sparse stream. `solvers.online.column_sums` has the equations."""

import numpy as np

from fastgd.jit import kernel
from fastgd.jit.functions import maximum, minimum
from fastgd.kernels.online.running_sums import (
    FIRST_CROSS_FIELD,
    MAX_FIELD,
    MIN_FIELD,
    SQUARE_SUM_FIELD,
    SUM_FIELD,
)

SUM_COUNT = 10  # The number of sums for each output.


@kernel
def add_column_terms(
    column_table: np.ndarray,
    column_indices: np.ndarray,
    flat_coef: np.ndarray,
    sign: float,
    is_visited: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add `sign` times the terms of the distinct `column_indices` to the (outputs, 10) `sums`.

    `flat_coef` contains the coefficients of each of `column_indices`. `is_visited` has one flag
    for each column, and is all false before and after the call.
    """
    output_count = len(sums)
    for k, j in enumerate(column_indices):
        square_sum = column_table[j, SQUARE_SUM_FIELD]
        if is_visited[j] or not square_sum:
            continue
        is_visited[j] = True
        column_sum = column_table[j, SUM_FIELD]
        scale = maximum(column_table[j, MAX_FIELD], -column_table[j, MIN_FIELD]) / square_sum
        for output_index in range(output_count):
            cross_sum = column_table[j, FIRST_CROSS_FIELD + output_index]
            w = flat_coef[k * output_count + output_index]
            terms = (
                column_sum * w,
                cross_sum * w,
                column_sum / square_sum * column_sum,
                column_sum / square_sum * cross_sum,
                (scale * column_sum) ** 2,
                (scale * column_sum) * (scale * cross_sum),
                (scale * cross_sum) ** 2,
                cross_sum / square_sum * cross_sum,
                minimum(scale * abs(column_sum), 1.0),
                1.0,
            )
            for sum_index in range(SUM_COUNT):
                sums[output_index, sum_index] += sign * terms[sum_index]
    for j in column_indices:
        is_visited[j] = False


@kernel
def write_newton_step(
    column_table: np.ndarray,
    column_indices: np.ndarray,
    step_terms: np.ndarray,
    flat_w: np.ndarray,
) -> None:
    """Write the coefficients of `column_indices`, and then the intercepts, to `flat_w`.

    Each output's row of `step_terms` contains its factors `a` and `b`, and its intercept.
    """
    output_count = len(step_terms)
    for output_index in range(output_count):
        for k, j in enumerate(column_indices):
            square_sum = column_table[j, SQUARE_SUM_FIELD]
            numerator = (
                step_terms[output_index, 0] * column_table[j, SUM_FIELD]
                + step_terms[output_index, 1] * column_table[j, FIRST_CROSS_FIELD + output_index]
            )
            flat_w[k * output_count + output_index] = numerator / square_sum if square_sum else 0.0
        flat_w[len(column_indices) * output_count + output_index] = step_terms[output_index, 2]
