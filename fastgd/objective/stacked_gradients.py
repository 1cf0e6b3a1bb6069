"""The losses and full gradients of several points with few nonzero coefficients, in one pass."""

import numpy as np

from fastgd.jit.memory import allocate_aligned_zeros
from fastgd.losses import Loss
from fastgd.objective.block_operations import STACK_MULTIPLE, BlockOperations
from fastgd.objective.column_cache import ColumnCache, StackedGradients
from fastgd.objective.problem import Point, Problem, compute_loss_terms
from fastgd.objective.restriction import expand_parameters, restrict_parameters

_SLICE_ROW_COUNT = 1024  # Rows whose stacked scores are computed at a time.
_MIN_WIDE_COLUMN_COUNT = 400  # From this column count, copying a tile of strided rows is slow.


def evaluate_sparse_point(
    problem: Problem, w: np.ndarray, cache: ColumnCache | None = None
) -> Point:
    """Return `problem.evaluate(w)`. If X is wide and column-major, its rows are not copied.

    `cache` is None, or contains the active columns.
    """
    data = problem.data
    if (
        not data.has_strided_rows
        or data.output_count > 1
        or data.column_count < _MIN_WIDE_COLUMN_COUNT
    ):
        return problem.evaluate(w)
    if cache is None:
        active_indices = np.union1d([0], w[: data.column_count].nonzero()[0])
        if 2 * len(active_indices) > data.column_count:
            return problem.evaluate(w)
        cache = ColumnCache(problem)
        cache.select_columns(active_indices)
    column_indices = cache.column_indices
    points = restrict_parameters(problem, w, column_indices)[None]
    mean_losses, gradients, _ = compute_stacked_gradients(problem, column_indices, points, cache)
    return Point(w, mean_losses[0] + problem.compute_penalty(w), gradients[:, 0].copy())


def compute_stacked_gradients(
    problem: Problem,
    column_indices: np.ndarray,
    points: np.ndarray,
    cache: ColumnCache | None,
    restricted_problem: Problem | None = None,
) -> StackedGradients:
    """Return the mean loss and the gradient of each of `points`, possibly followed by padding.

    Args:
        problem: The problem with all columns.
        column_indices: The columns whose coefficients may be nonzero.
        points: A row of `restrict_parameters` for each point.
        cache: A cache of exactly `column_indices` of a dense X, or None.
        restricted_problem: `restrict_problem(problem, column_indices)`, if it is available.
    """
    data = problem.data
    if not data.is_on_host:  # A pass for each point keeps the rows' scores on the device.
        full_points = (expand_parameters(problem, w, column_indices) for w in points)
        losses, gradients = zip(*map(problem.compute_loss_and_gradient, full_points), strict=True)
        return StackedGradients(np.array(losses), np.transpose(gradients))
    padding_count = -len(points) % STACK_MULTIPLE
    w_stack = np.vstack([points, *[points[-1]] * padding_count]).T.copy()
    if cache is not None:
        return cache.compute_full_gradients(w_stack)
    loss_sums, gradient_sums = problem.map_reduce_large(
        w_stack.shape[1] * data.column_count,
        _sum_stacked_losses_and_gradients,
        problem.loss,
        column_indices,
        restricted_problem.get_block() if restricted_problem and data.is_in_memory else None,
        restrict_parameters(problem, problem.center, column_indices),
        w_stack,
    )
    return StackedGradients(loss_sums / data.total_weight, gradient_sums / data.total_weight)


def _sum_stacked_losses_and_gradients(
    block: BlockOperations,
    loss: Loss,
    column_indices: np.ndarray,
    cached_block: BlockOperations | None,
    restricted_center: np.ndarray,
    w_stack: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted loss and full gradient of `block` for each column of `w_stack`.

    `w_stack` and `restricted_center` cover only `column_indices` and the intercept. `cached_block`
    is an in-memory block of `column_indices`, or None.
    """
    stack_size = w_stack.shape[1]
    restricted_block = block.select_columns(column_indices, restricted_center, cached_block)
    loss_sums = np.zeros(stack_size)
    derivatives = allocate_aligned_zeros(block.row_count, stack_size)
    for start_row_index in range(0, block.row_count, _SLICE_ROW_COUNT):
        row_slice = slice(start_row_index, start_row_index + _SLICE_ROW_COUNT)
        batch = restricted_block.select_rows(row_slice)
        z = batch.matvec(w_stack)
        row_weights = batch.weights
        if (offsets := batch.offsets) is not None:
            z += offsets
        loss_terms = compute_loss_terms(loss, z, batch.targets.repeat(stack_size, axis=1))
        loss_terms[:, row_weights == 0] = 0  # The loss of a row of weight 0 may overflow.
        loss_sums += row_weights @ loss_terms[0]
        np.multiply(loss_terms[1], row_weights[:, None], out=derivatives[row_slice])
    return loss_sums, block.rmatvec_stacked(derivatives)
