"""Evaluate a loss on vectors of scores through a function pointer, so losses share all kernels."""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import dispatch_by_class, inline
from fastgd.jit.indirect import call_indirectly, get_function_pointer
from fastgd.losses import Loss, Softmax, curvature, derivative, value

# The terms that `evaluate_loss` computes.
VALUE_TERM = 0
DERIVATIVE_TERM = 1
CURVATURE_TERM = 2
_EXAMPLE_ARGUMENTS = (VALUE_TERM, *[np.empty(0)] * 3)


class StreamLoss(NamedTuple):
    """Any loss but the softmax, as a pointer to its `_apply_formula`. See `jit/indirect.py`."""

    address: int
    settings: np.ndarray


def pack_for_streams(loss: Loss) -> Any:
    """Return `loss` as the first argument of `evaluate_loss`."""
    if isinstance(loss, Softmax):  # `complete_tile` normalizes the scores for this class.
        return loss.pack()
    return StreamLoss(*get_function_pointer(_apply_formula, loss.pack(), _EXAMPLE_ARGUMENTS))


@inline
def _write_terms(loss: Any, term: int, z: np.ndarray, y: np.ndarray, out: np.ndarray) -> None:
    if term == VALUE_TERM:
        for k in range(len(z)):
            out[k] = value(loss, z[k], y[k])
    elif term == DERIVATIVE_TERM:
        for k in range(len(z)):
            out[k] = derivative(loss, z[k], y[k])
    else:
        for k in range(len(z)):
            out[k] = curvature(loss, z[k], y[k])


def _apply_formula(
    reference: Any, term: int, z: np.ndarray, y: np.ndarray, out: np.ndarray
) -> float:
    """Call `_write_terms` for the loss `reference.formula`."""
    _write_terms(reference.formula, term, z, y, out)
    return 0.0


def _call_formula(
    loss: StreamLoss, term: int, z: np.ndarray, y: np.ndarray, out: np.ndarray
) -> None:
    call_indirectly(loss.address, loss.settings, (np.intp(term), z, y, out))


# `evaluate_loss(loss, term, z, y, out)` writes the unweighted `term` of each score in `z` to `out`.
# The targets `y` and `out` may be longer than `z`. All three arrays must be contiguous.
evaluate_loss = dispatch_by_class(StreamLoss, _call_formula, _write_terms)
