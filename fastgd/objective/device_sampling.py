"""Importance sampling of the rows of a slice on a device, with a fixed sample size."""

import math

from fastgd.device.namespace import Array, get_namespace, take_rows
from fastgd.kernels.orders import GOLDEN_RATIO
from fastgd.objective.block_operations import MIN_DIVISOR

# This fraction of the draws is uniform, so that an outlier cannot take the whole sample.
_UNIFORM_FRACTION = 1 / 4


def draw_device_rows(
    curvature: Array, row_norms: Array, row_fraction: float
) -> tuple[Array, Array]:
    """Draw `row_fraction` of the rows with replacement, in proportion to `curvature * row_norms`.

    Each draw is from one equal-probability interval of the cumulative distribution, which is
    stratified resampling (Kitagawa, 1996). Its offset in the interval is quasi-random.

    Returns:
        The row index of each draw, and that row's expected number of draws.
    """
    xp = get_namespace(curvature)
    row_count = curvature.shape[0]
    draw_count = math.ceil(row_fraction * row_count)

    def normalize_sum(row_values: Array) -> Array:
        return row_values / (xp.sum(row_values) + MIN_DIVISOR)

    is_curved = xp.astype(curvature > 0, curvature.dtype)
    expected_counts = draw_count * (1 - _UNIFORM_FRACTION) * normalize_sum(curvature * row_norms)
    expected_counts += draw_count * _UNIFORM_FRACTION * normalize_sum(is_curved)
    draw_indices = xp.arange(draw_count, dtype=curvature.dtype, device=curvature.device)
    positions = draw_indices + (draw_indices + 1) ** 2 * GOLDEN_RATIO % 1
    row_indices = xp.searchsorted(xp.cumulative_sum(expected_counts)[:-1], positions, side="right")
    sampled_counts = take_rows(expected_counts, row_indices)
    return row_indices, xp.where(sampled_counts > 0, sampled_counts, 1.0)
