"""Gram matrices for the result of a `Problem.map_reduce` task, which all threads compute together.

Each function returns a value for the task to return unchanged, alone or in a tuple. `map_reduce`
returns the sum of the matrices in its place.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastgd.data.block import NO_OFFSET, NO_WEIGHT, Block
from fastgd.data.deferred_sum import DeferredSum
from fastgd.data.gram import compute_gram, compute_residual_gram
from fastgd.data.matrix import DenseMatrix
from fastgd.device.namespace import get_namespace
from fastgd.kernels.passes.matrix import Residuals
from fastgd.losses import Loss
from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.host_block import HostBlock, compute_softmax_gram
from fastgd.runtime.thread_pool import ThreadCount

_MAX_IMMEDIATE_ORDER = 128  # Each shard of a pass amortizes a matrix of up to this order.
_MIN_ROWS_PER_FUSED_COLUMN = 20  # A shard with this many rows per column amortizes a larger one.


def defer_gram(
    block: BlockOperations,
    weights: np.ndarray,
    scale: np.ndarray,
    column_indices: np.ndarray | None = None,
) -> Any:
    """Return the deferred call `block.compute_gram(weights, scale, column_indices)`."""
    order = block.column_count + 1 if column_indices is None else column_indices.shape[0]
    if order <= _MAX_IMMEDIATE_ORDER or not isinstance(block, HostBlock):
        return block.compute_gram(weights, scale, column_indices)
    return _defer_call(compute_gram, block, weights, scale, column_indices)


def sum_least_squares_terms(
    block: BlockOperations, loss: Loss, w: np.ndarray, scale: np.ndarray
) -> tuple[float, np.ndarray, float, Any]:
    """Return the sums of the quadratic `loss` at `w`, its gradient, the weights and the Hessian.

    For dense rows with one output, the loss, gradient and Hessian are blocks of the Gram matrix of
    `[X * scale, residuals]`, so X is read once. Otherwise the Hessian is from `defer_gram`.
    """
    order = block.column_count + 1
    max_order = max(_MAX_IMMEDIATE_ORDER, block.row_count / _MIN_ROWS_PER_FUSED_COLUMN)
    is_fused = w.ndim == 1 and order <= max_order
    if not (is_fused and isinstance(block, HostBlock) and isinstance(block.design, DenseMatrix)):
        loss_sum, gradient = block.sum_loss_and_gradient(loss, w)
        weights = block.weights
        weight_sum = get_namespace(weights).sum(weights)
        return loss_sum, gradient, weight_sum, defer_gram(block, weights, scale)
    weights = block.weights if block.is_weighted else NO_WEIGHT
    residuals = Residuals(w, block.storage.y, block.storage.offset)
    gram = compute_residual_gram(block.design, weights, scale, residuals)
    gradient = np.zeros(len(w))
    # A column whose scale is 0 equals its center, so its gradient is 0.
    np.divide(gram[order, :order], scale[:order], gradient[:order], where=scale[:order] > 0)
    weight_sum = weights.sum() if block.is_weighted else block.row_count
    return gram.item(-1) / 2, gradient, weight_sum, gram[:order, :order]


def defer_softmax_gram(
    block: BlockOperations, class_weights: np.ndarray, scale: np.ndarray, is_sampled: bool
) -> Any:
    """Return the deferred call `block.compute_softmax_gram(class_weights, scale, is_sampled)`."""
    order = (block.column_count + 1) * class_weights.shape[1]
    if order <= _MAX_IMMEDIATE_ORDER or not isinstance(block, HostBlock):
        return block.compute_softmax_gram(class_weights, scale, is_sampled)
    return _defer_call(compute_softmax_gram, block, class_weights, scale, is_sampled)


def _defer_call(
    function: Callable[..., np.ndarray], block: HostBlock, weights: np.ndarray, *args: Any
) -> DeferredSum:
    """Return the deferred call `function(block.design, weights, *args, threads)`."""
    center = block.design.center

    def call_function(rows: Block, row_weights: np.ndarray, threads: ThreadCount) -> np.ndarray:
        return function(rows.make_design_matrix(center), row_weights, *args, threads)

    # Without targets and weights, the shards of a transformed source can be merged too.
    rows = Block(block.storage.X, NO_OFFSET, NO_WEIGHT, NO_OFFSET, block.storage.row_indices)
    return DeferredSum.from_block(call_function, rows, weights)
