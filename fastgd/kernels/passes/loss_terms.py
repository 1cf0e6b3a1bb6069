"""The weighted value, derivative and curvature of a loss, on the scores of a tile.

Each function takes a packed loss, whose code it inlines, or an `IndirectLoss`.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import dispatch_by_class, inline
from fastgd.jit.indirect import call_indirectly, get_function_pointer
from fastgd.kernels.passes.rows import Tile
from fastgd.losses import Loss, Softmax, curvature, derivative, value

# The terms that `_evaluate_term` computes.
_VALUE_TERM = 0
_DERIVATIVE_TERM = 1
_CURVATURE_TERM = 2
_EMPTY_VECTOR = np.empty(0)
_EXAMPLE_ARGUMENTS = (_VALUE_TERM, *[_EMPTY_VECTOR] * 4)


class IndirectLoss(NamedTuple):
    """Any loss but the softmax, as a pointer to its `_evaluate_term`. See `jit/indirect.py`."""

    address: int
    settings: np.ndarray


def pack_for_tiles(loss: Loss) -> Any:
    """Return `loss` for kernels that evaluate it only on tiles, and are shared by all losses."""
    if isinstance(loss, Softmax):  # The softmax also normalizes each row's scores.
        return loss.pack()
    return IndirectLoss(*get_function_pointer(_evaluate_term, loss.pack(), _EXAMPLE_ARGUMENTS))


@inline
def apply_weight(row_weight: float, loss_term: float) -> float:
    """Return `row_weight * loss_term`, or 0 if `row_weight` is 0, even for an infinite term."""
    return row_weight * loss_term if row_weight > 0 else 0.0


@inline
def _sum_values(loss: Any, z: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    loss_sum = 0.0
    for k in range(len(z)):
        loss_sum += apply_weight(weights[k], value(loss, z[k], y[k]))
    return loss_sum


@inline
def _write_derivatives(
    loss: Any, z: np.ndarray, y: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    for k in range(len(z)):
        out[k] = apply_weight(weights[k], derivative(loss, z[k], y[k]))


@inline
def _write_curvatures(
    loss: Any, z: np.ndarray, y: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    for k in range(len(z)):
        out[k] = apply_weight(weights[k], curvature(loss, z[k], y[k]))


def _evaluate_term(
    reference: Any, term: int, z: np.ndarray, y: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> float:
    """Return the loss sum for `_VALUE_TERM`. For another `term`, write it to `out` and return 0."""
    if term == _VALUE_TERM:
        return _sum_values(reference.formula, z, y, weights)
    if term == _DERIVATIVE_TERM:
        _write_derivatives(reference.formula, z, y, weights, out)
    else:
        _write_curvatures(reference.formula, z, y, weights, out)
    return 0.0


@inline
def _call_loss(loss: IndirectLoss, term: int, tile: Tile, count: int, out: np.ndarray) -> float:
    """Call `_evaluate_term` on the first `count` scores of `tile`."""
    arguments = np.intp(term), tile.z[:count], tile.y, tile.weight, out
    return call_indirectly(loss.address, loss.settings, arguments)


# Each function applies to the first `count` scores of `tile`.
sum_tile_losses = dispatch_by_class(
    IndirectLoss,
    lambda loss, tile, count: _call_loss(loss, _VALUE_TERM, tile, count, tile.dz),
    lambda loss, tile, count: _sum_values(loss, tile.z[:count], tile.y, tile.weight),
)
fill_derivatives = dispatch_by_class(
    IndirectLoss,
    lambda loss, tile, count: _call_loss(loss, _DERIVATIVE_TERM, tile, count, tile.dz),
    lambda loss, tile, count: _write_derivatives(
        loss, tile.z[:count], tile.y, tile.weight, tile.dz
    ),
)
write_curvatures = dispatch_by_class(
    IndirectLoss,
    lambda loss, tile, count, out: _call_loss(loss, _CURVATURE_TERM, tile, count, out),
    lambda loss, tile, count, out: _write_curvatures(
        loss, tile.z[:count], tile.y, tile.weight, out
    ),
)
