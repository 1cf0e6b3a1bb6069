"""Elementwise operations of the method in `solvers.batch.interior_point`."""

from typing import NamedTuple

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.functions import clip, maximum

# The fraction taken of the step length at which a slack or a multiplier reaches 0.
BOUNDARY_FRACTION = 0.99


class PrimalDual(NamedTuple):
    """An iterate or a step. `u` is the scaled parameters; other fields have an entry per term."""

    u: np.ndarray
    residual: np.ndarray
    upper_slack: np.ndarray  # high - a
    lower_slack: np.ndarray  # a - low
    upper_multiplier: np.ndarray
    lower_multiplier: np.ndarray


@inline
def find_max_step_length(iterate: PrimalDual, step: PrimalDual) -> float:
    """Return the length of `step` at which a slack or a multiplier of `iterate` first reaches 0."""
    max_relative_decrease = 0.0
    for i in range(len(iterate.residual)):
        slack_decrease = maximum(
            -step.upper_slack[i] / iterate.upper_slack[i],
            -step.lower_slack[i] / iterate.lower_slack[i],
        )
        multiplier_decrease = maximum(
            -step.upper_multiplier[i] / iterate.upper_multiplier[i],
            -step.lower_multiplier[i] / iterate.lower_multiplier[i],
        )
        max_relative_decrease = maximum(
            maximum(slack_decrease, multiplier_decrease), max_relative_decrease
        )
    return 1 / max_relative_decrease


compute_max_step_length = kernel(find_max_step_length)


@inline
def write_projected_step(
    iterate: PrimalDual,
    step: PrimalDual,
    step_length: float,
    min_fraction: float,
    term_weights: np.ndarray,
    out: PrimalDual,
) -> float:
    """Write `iterate + step_length * step` to `out`, and return its complementarity.

    Each slack and multiplier is clipped to at least `min_fraction` of its value in `iterate`. The
    two multipliers of a term are increased equally, which preserves their difference. The
    complementarity is the sum of the products of slack and multiplier, weighted by `term_weights`.
    """
    for j in range(len(iterate.u)):
        out.u[j] = iterate.u[j] + step_length * step.u[j]
    complementarity = 0.0
    for i in range(len(term_weights)):
        upper_slack = iterate.upper_slack[i]
        lower_slack = iterate.lower_slack[i]
        dual_change = clip(
            step_length * step.lower_slack[i],
            (min_fraction - 1) * lower_slack,
            (1 - min_fraction) * upper_slack,
        )
        min_upper_multiplier = min_fraction * iterate.upper_multiplier[i]
        min_lower_multiplier = min_fraction * iterate.lower_multiplier[i]
        upper_multiplier = iterate.upper_multiplier[i] + step_length * step.upper_multiplier[i]
        lower_multiplier = iterate.lower_multiplier[i] + step_length * step.lower_multiplier[i]
        multiplier_shift = maximum(
            maximum(
                min_upper_multiplier - upper_multiplier, min_lower_multiplier - lower_multiplier
            ),
            0.0,
        )
        upper_multiplier = maximum(upper_multiplier + multiplier_shift, min_upper_multiplier)
        lower_multiplier = maximum(lower_multiplier + multiplier_shift, min_lower_multiplier)
        out.residual[i] = iterate.residual[i] + step_length * step.residual[i]
        out.upper_slack[i] = upper_slack - dual_change
        out.lower_slack[i] = lower_slack + dual_change
        out.upper_multiplier[i] = upper_multiplier
        out.lower_multiplier[i] = lower_multiplier
        complementarity += term_weights[i] * (
            (upper_slack - dual_change) * upper_multiplier
            + (lower_slack + dual_change) * lower_multiplier
        )
    return complementarity


project_step = kernel(write_projected_step)
