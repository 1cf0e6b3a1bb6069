"""The rows of a piecewise loss as terms that each have one breakpoint."""

from typing import NamedTuple

import numpy as np

from fastgd.losses import Loss, Piecewise


class BreakpointTerms(NamedTuple):
    """Terms whose slope changes from `low` to `high` at the score `targets`, without offsets."""

    low: np.ndarray
    high: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


def convert_to_piecewise_linear(loss: Loss) -> Piecewise | None:
    """Return `loss` as a `Piecewise` loss without a quadratic segment, or None if it is not one."""
    piecewise_loss = loss.convert_to_piecewise()
    return piecewise_loss if piecewise_loss and not piecewise_loss.width else None


def make_breakpoint_terms(
    loss: Piecewise, y: np.ndarray, offset: np.ndarray | float, row_weights: np.ndarray
) -> BreakpointTerms:
    """Return a term for each row, followed by a second term for each if `loss` has an `epsilon`."""
    low, high = loss.get_dual_bounds(y)
    targets = y - offset
    if not loss.epsilon:
        return BreakpointTerms(low, high, targets, row_weights)
    zeros = np.zeros(len(y))
    return BreakpointTerms(
        np.concatenate([low, zeros]),
        np.concatenate([zeros, high]),
        np.concatenate([targets - loss.epsilon, targets + loss.epsilon]),
        np.concatenate([row_weights, row_weights]),
    )
