"""The parts of a stream's reported model that every prediction computes.

`solvers.online.safeguard` describes the safeguards.
"""

import numpy as np

from fastgd.jit import kernel
from fastgd.jit.functions import maximum
from fastgd.jit.memory import disable_loop_unrolling, flatten
from fastgd.kernels.online.running_sums import (
    DERIVATIVE_SCALE_ROW,
    MIXING_WEIGHTS,
    RECENT_GRADIENT_ROW,
    RECENT_SQUARED_GRADIENT_ROW,
    SCORE_SCALE_ROW,
)
from fastgd.kernels.passes.rows import get_output_count

_MIN_SHIFT_Z_SCORE = 3.0  # Standard errors by which recent targets must differ from all targets.
_SINGLE_ROW_LOSS_TOLERANCE = 0.02  # Relative to the constant model's validation loss.
_MAX_NEGLIGIBLE_SHIFT = 0.125  # In score scales: half of the smallest drift with a fallback.
_VALIDATION_WEIGHT_RATIO = 0.6  # `sum(a^2) / sum(a)` for the weights `a = (i / n)^2`.


@kernel
def validate_model(
    totals_array: np.ndarray, target_table: np.ndarray, should_skip_step: bool
) -> tuple[float, bool]:
    """Return the mixing weight with the minimum validation loss, and whether the targets shifted.

    An estimate of the sampling error is first subtracted from the constant model's loss. The
    targets have shifted if that model's recent gradient has a z-score above `_MIN_SHIFT_Z_SCORE`.

    Args:
        totals_array: The `totals` of the stream's `RunningSums`.
        target_table: Their `target_table`.
        should_skip_step: Whether to ignore a small shift, whose test would read all columns.
            A weight of 0 then selects the constant model itself, so the smallest positive weight
            replaces it if their losses are nearly equal.
    """
    totals = totals_array[0]
    sampling_error = 0.0
    has_target_shift = False
    for output_index in range(target_table.shape[1]):
        gradient_sum = target_table[RECENT_GRADIENT_ROW, output_index]
        squared_gradient_sum = target_table[RECENT_SQUARED_GRADIENT_ROW, output_index]
        squared_limit = _MIN_SHIFT_Z_SCORE * _MIN_SHIFT_Z_SCORE * squared_gradient_sum
        derivative_scale = target_table[DERIVATIVE_SCALE_ROW, output_index]
        # One Newton step of the constant model, with the derivatives' variance as the curvature.
        score_shift = (
            _VALIDATION_WEIGHT_RATIO * derivative_scale * abs(gradient_sum) / squared_gradient_sum
        )
        is_negligible = should_skip_step and score_shift < _MAX_NEGLIGIBLE_SHIFT
        has_target_shift |= gradient_sum * gradient_sum > squared_limit and not is_negligible
        typical_derivative = derivative_scale * totals.sample_weight / totals.row_count
        divisor = derivative_scale * totals.decayed_weight
        dispersion = squared_gradient_sum / divisor if divisor else 0.0
        score_scale = target_table[SCORE_SCALE_ROW, output_index]
        output_error = score_scale * maximum(dispersion, typical_derivative)
        sampling_error = maximum(output_error, sampling_error)
        disable_loop_unrolling()
    losses = totals.decayed_losses
    is_nearly_equal = losses[1] <= (1 + _SINGLE_ROW_LOSS_TOLERANCE) * losses[0]
    mixing_weight = MIXING_WEIGHTS[1] if should_skip_step and is_nearly_equal else 0.0
    min_loss = losses[0] - 2 * sampling_error
    for k in range(1, len(MIXING_WEIGHTS)):
        if losses[k] < min_loss:
            min_loss = losses[k]
            mixing_weight = MIXING_WEIGHTS[k]
    return mixing_weight, has_target_shift


@kernel
def gather_parameters(
    w: np.ndarray,
    column_count: int,
    center: np.ndarray,
    column_indices: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the coefficients of `column_indices`, and then the uncentered intercepts, to `out`.

    `w` has the parameters for `column_count` columns, which are centered at `center` unless it is
    empty.
    """
    output_count = get_output_count(w)
    flat_w = flatten(w)
    for output_index in range(output_count):
        for k in range(len(column_indices)):
            coef = flat_w[np.uintp(column_indices[k] * output_count + output_index)]
            flatten(out)[k * output_count + output_index] = coef
            disable_loop_unrolling()
        intercept = flat_w[column_count * output_count + output_index]
        for j in range(len(center)):
            intercept -= center[j] * flat_w[np.uintp(j * output_count + output_index)]
        flatten(out)[len(column_indices) * output_count + output_index] = intercept
