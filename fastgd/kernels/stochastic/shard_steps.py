"""Mini-batch steps for one output on dense rows, with each batch sharded over a team of threads.

Each shard of a batch has its own gradient. After one barrier, every thread adds the shards'
gradients in order, and applies the same update to its replica of the optimizer's state. The shard
count does not depend on the thread count, so neither does the result.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.cache_lines import (
    get_last_loaded_index,
    get_line_length,
    load_clipped_line,
    load_line,
    make_zero_line,
)
from fastgd.jit.memory import get_clamped_element, prefetch, store
from fastgd.jit.simd import sum_lanes
from fastgd.kernels.passes.loss_terms import fill_derivatives, sum_tile_losses
from fastgd.kernels.passes.rows import Tile
from fastgd.kernels.passes.score_matrix import copy_values
from fastgd.kernels.passes.tiles import Samples, complete_tile
from fastgd.kernels.stochastic.batch_loop import sum_required_losses
from fastgd.kernels.stochastic.dense_update import update_all_parameters
from fastgd.kernels.stochastic.state import KernelState
from fastgd.kernels.stochastic.team import (
    TeamMember,
    get_task_range,
    should_run_step,
    wait_at_barrier,
)
from fastgd.kernels.stochastic.update import uses_loss


class ShardInputs(NamedTuple):
    """The inputs and buffers that all threads share. Rows are padded to whole cache lines."""

    samples: Samples
    loss: Any
    batch_size: int
    unit_weight: float  # The reciprocal of the mean row weight.
    min_derivative: float  # Smaller derivatives become 0, since their products could be denormal.
    center: np.ndarray
    scored_model: np.ndarray  # Parameters whose loss is summed over the rows of the steps.
    is_scoring: bool
    # The gradient of each shard, for even and for odd steps: a thread may be one step ahead.
    gradients: np.ndarray
    loss_sums: np.ndarray  # Column 0 has each shard's loss at `scored_model`.
    # Like `gradients`, with each shard's loss in column 0, if the optimizer `uses_loss`.
    batch_losses: np.ndarray


class ShardBuffers(NamedTuple):
    """The scratch buffers of one thread."""

    model: np.ndarray  # The current parameters, in the dtype of the products.
    x: np.ndarray  # The centered rows of a tile.
    scores: np.ndarray  # The scores of `x` at `model` and at `scored_model`, in two rows.
    derivatives: np.ndarray
    tile: Tile
    row_order: np.ndarray  # The rows of this thread's shards, which it prefetches across steps.


@kernel
def run_shard_steps(
    member: TeamMember,
    state: KernelState,
    inputs: ShardInputs,
    buffers: ShardBuffers,
    row_order: np.ndarray,
    learning_rates: np.ndarray,
) -> None:
    """Run the part of `member` in one step per batch of `row_order`, on its replica `state`."""
    shard_count = len(inputs.loss_sums)
    first_shard_index, shard_stop = get_task_range(member, shard_count)
    _select_thread_rows(inputs, row_order, first_shard_index, shard_stop, buffers.row_order)
    step_index = 0
    start = 0
    while should_run_step(member, step_index):
        batch_row_count = min(inputs.batch_size, len(row_order) - step_index * inputs.batch_size)
        gradients = inputs.gradients[step_index & 1]
        for j in range(0, len(buffers.model), get_line_length(buffers.model)):
            store(buffers.model, j, load_clipped_line(state.w, j, buffers.model))
        for shard_index in range(first_shard_index, shard_stop):
            shard_start = _get_shard_start(shard_index, shard_count, batch_row_count)
            row_count = (
                _get_shard_start(shard_index + 1, shard_count, batch_row_count) - shard_start
            )
            scored_loss_sum, loss_sum = _write_shard_gradient(
                state, inputs, buffers, start, row_count, gradients[shard_index]
            )
            inputs.loss_sums[shard_index, 0] += scored_loss_sum
            if uses_loss(state.optimizer):
                inputs.batch_losses[step_index & 1, shard_index, 0] = loss_sum
            start += row_count
        wait_at_barrier(member)
        _sum_gradients(gradients, state.gradient)
        learning_rate = get_clamped_element(learning_rates, step_index)
        gradient_factor = inputs.unit_weight / batch_row_count
        batch_loss = 0.0
        for shard_index in range(shard_count if uses_loss(state.optimizer) else 0):
            batch_loss += gradient_factor * inputs.batch_losses[step_index & 1, shard_index, 0]
        update_all_parameters(state, state.gradient, gradient_factor, learning_rate, batch_loss)
        step_index += 1


@inline
def _get_shard_start(shard_index: int, shard_count: int, batch_row_count: int) -> int:
    """Return the index, within its batch, of the first row of shard `shard_index`."""
    return batch_row_count * shard_index // shard_count


@inline
def _select_thread_rows(
    inputs: ShardInputs,
    row_order: np.ndarray,
    first_shard_index: int,
    shard_stop: int,
    out: np.ndarray,
) -> None:
    """Write to `out` the row indices of shards `first_shard_index:shard_stop` of each batch."""
    shard_count = len(inputs.loss_sums)
    written_count = 0
    for batch_start in range(0, len(row_order), inputs.batch_size):
        batch_indices = row_order[batch_start : batch_start + inputs.batch_size]
        start = _get_shard_start(first_shard_index, shard_count, len(batch_indices))
        stop = _get_shard_start(shard_stop, shard_count, len(batch_indices))
        copy_values(batch_indices[start:stop], out[written_count:])
        written_count += stop - start


@inline
def _write_shard_gradient(
    state: KernelState,
    inputs: ShardInputs,
    buffers: ShardBuffers,
    start: int,
    row_count: int,
    out: np.ndarray,
) -> tuple[float, float]:
    """Write the gradient sum of `buffers.row_order[start : start + row_count]` to `out`.

    Return those rows' weighted loss sum at `inputs.scored_model`, or 0 unless `inputs.is_scoring`,
    and their `sum_required_losses` at the current parameters.
    """
    x = buffers.x
    scored_loss_sum = 0.0
    loss_sum = 0.0
    for tile_start in range(0, max(row_count, 1), len(x)):
        tile_row_count = min(len(x), row_count - tile_start)
        for t in range(tile_row_count):
            _copy_and_score_row(inputs, buffers, start + tile_start + t, t)
        scored_loss_sum += _differentiate_scores(
            inputs, buffers, start + tile_start, tile_row_count
        )
        loss_sum += sum_required_losses(state, inputs.loss, buffers.tile, tile_row_count)
        for j in range(0, len(out), get_line_length(x)):
            even_sums = load_line(out, j) if tile_start else make_zero_line(x)
            odd_sums = make_zero_line(x)
            for pair_index in range((tile_row_count + 1) >> 1):
                t = 2 * pair_index
                even_sums += buffers.derivatives[t] * load_line(x, (t, j))
                odd_sums += buffers.derivatives[t + 1] * load_line(x, (t + 1, j))
            store(out, j, even_sums + odd_sums)
    return scored_loss_sum, loss_sum


@inline
def _copy_and_score_row(
    inputs: ShardInputs, buffers: ShardBuffers, order_index: int, t: int
) -> None:
    """Write row `buffers.row_order[order_index]` to `buffers.x[t]`, and its two scores."""
    X = inputs.samples.X
    x = buffers.x
    i = get_clamped_element(buffers.row_order, order_index)
    prefetch_index = get_clamped_element(buffers.row_order, order_index + X.prefetch_distance)
    prefetch_offset = order_index % get_line_length(x) * X.skew
    model_sums = make_zero_line(x)
    scored_model_sums = make_zero_line(x)
    for j in range(0, x.shape[1], get_line_length(x)):
        prefetch(X.values, (prefetch_index, j + prefetch_offset))
        line = load_clipped_line(X.values, (i, j), x) - load_line(inputs.center, j)
        store(x, (t, j), line)
        model_sums += line * load_line(buffers.model, j)
        scored_model_sums += line * load_line(inputs.scored_model, j)
    prefetch(X.values, (prefetch_index, get_last_loaded_index(X.values, x)))
    buffers.scores[0, t] = sum_lanes(model_sums)
    buffers.scores[1, t] = sum_lanes(scored_model_sums)


@inline
def _differentiate_scores(
    inputs: ShardInputs, buffers: ShardBuffers, start: int, row_count: int
) -> float:
    """Fill `buffers.derivatives` for a tile, and return its loss sum at `inputs.scored_model`."""
    tile = buffers.tile
    for t in range(row_count):
        tile.z[t] = 0.0
    complete_tile(
        inputs.samples, buffers.row_order, start, row_count, tile.z, 1.0, inputs.loss, tile
    )
    for t in range(row_count):
        tile.dz[t] = tile.z[t] + buffers.scores[0, t]  # `tile.z` contains the offsets.
        tile.z[t] += buffers.scores[1, t]
    loss_sum = sum_tile_losses(inputs.loss, tile, row_count) if inputs.is_scoring else 0.0
    copy_values(tile.dz[:row_count], tile.z)
    fill_derivatives(inputs.loss, tile, row_count)
    for t in range(row_count):
        buffers.derivatives[t] = 0.0 if abs(tile.dz[t]) < inputs.min_derivative else tile.dz[t]
    buffers.derivatives[row_count] = 0.0  # Completes an odd number of rows to pairs.
    return loss_sum


@inline
def _sum_gradients(gradients: np.ndarray, out: np.ndarray) -> None:
    """Write the sum of the rows of `gradients` to the float64 vector `out`."""
    for j in range(0, len(out), get_line_length(out)):
        sums = make_zero_line(out)
        for shard_index in range(len(gradients)):
            sums += load_clipped_line(gradients, (shard_index, j), out)
        store(out, j, sums)
