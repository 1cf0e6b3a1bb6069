"""Mini-batch steps for many outputs on dense rows, on a team of threads.

A step has two stages, each of which ends at a barrier. The threads first divide the batch's rows,
and compute their scores and loss derivatives. They then divide the columns of X, and compute and
apply those columns' gradient. No sum is divided among threads, so the result does not depend on
their number. A batch that exceeds the shared buffers passes through both stages in blocks of rows.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.cache_lines import get_line_length, load_line
from fastgd.jit.memory import flatten, get_clamped_element, prefetch, store
from fastgd.kernels.passes.panels import (
    GROUP_SIZE,
    PackedModel,
    ScoreBuffers,
    copy_centered_rows,
    multiply_group,
    pack_rows,
    write_panel_scores,
)
from fastgd.kernels.passes.score_matrix import apply_loss
from fastgd.kernels.passes.tiles import Samples
from fastgd.kernels.stochastic.dense_update import update_range
from fastgd.kernels.stochastic.state import KernelState, count_update
from fastgd.kernels.stochastic.team import (
    TeamMember,
    get_task_range,
    should_run_step,
    wait_at_barrier,
)

TASK_COLUMN_COUNT = 24  # The columns of one gradient task: whole groups and whole SIMD vectors.
_PRODUCT_ROW_COUNT = 128  # This many rows of a task's columns and of a panel fit in the L1 cache.


class PanelInputs(NamedTuple):
    """The inputs and buffers that all threads share."""

    samples: Samples
    loss: Any
    batch_size: int
    unit_weight: float  # The reciprocal of the mean row weight.
    is_update_elementwise: bool  # If False, the leader updates all parameters.
    center: np.ndarray
    model: PackedModel  # The current parameters.
    scored_model: PackedModel  # Parameters whose loss is summed over the rows of the steps.
    is_scoring: bool
    x: np.ndarray  # A block of centered rows, padded to whole gradient tasks.
    derivatives: np.ndarray  # The panels of the block's weighted loss derivatives.
    loss_sums: np.ndarray  # The loss at `scored_model`, for each group of rows of a block.
    # Likewise, the batch's loss at `model`. It is empty unless the optimizer `uses_loss`.
    batch_losses: np.ndarray


@kernel
def run_panel_steps(
    member: TeamMember,
    state: KernelState,
    inputs: PanelInputs,
    buffers: ScoreBuffers,
    row_order: np.ndarray,
    learning_rates: np.ndarray,
) -> None:
    """Run the part of `member` in one step per batch of `row_order`, on the shared `state`."""
    block_size = len(inputs.x)
    first_task_index, task_stop = get_task_range(member, -(-len(state.w) // TASK_COLUMN_COUNT))
    column_start = min(first_task_index * TASK_COLUMN_COUNT, len(state.w))
    column_stop = min(task_stop * TASK_COLUMN_COUNT, len(state.w))
    step_index = 0
    while should_run_step(member, step_index):
        batch_start = step_index * inputs.batch_size
        batch_indices = row_order[batch_start : batch_start + inputs.batch_size]
        for block_start in range(0, len(batch_indices), block_size):
            if block_start:
                wait_at_barrier(member)
            row_indices = batch_indices[block_start : block_start + block_size]
            _write_derivatives(member, inputs, buffers, row_indices)
            wait_at_barrier(member)
            for j in range(column_start, column_stop, TASK_COLUMN_COUNT):
                _multiply_columns(inputs, j, len(row_indices), buffers.scores)
                gradient = state.gradient[j : j + TASK_COLUMN_COUNT]
                _add_task_gradient(buffers.scores, block_start == 0, gradient)
        gradient_factor = inputs.unit_weight / len(batch_indices)
        learning_rate = get_clamped_element(learning_rates, step_index)
        _update_columns(
            member, state, inputs, column_start, column_stop, gradient_factor, learning_rate
        )
        step_index += 1


@inline
def _write_derivatives(
    member: TeamMember, inputs: PanelInputs, buffers: ScoreBuffers, row_indices: np.ndarray
) -> None:
    """Fill this thread's rows of `inputs.x` and `inputs.derivatives` for `row_indices`."""
    first_group_index, group_stop = get_task_range(member, -(-len(row_indices) // GROUP_SIZE))
    stop = min(group_stop * GROUP_SIZE, len(row_indices))
    for start in range(first_group_index * GROUP_SIZE, stop, len(buffers.scores)):
        row_count = min(len(buffers.scores), stop - start)
        x = inputs.x[start:]
        copy_centered_rows(inputs.samples, row_indices[start:stop], row_count, inputs.center, x)
        for model_index in range(0 if inputs.is_scoring else 1, 2):
            is_current_model = model_index == 1
            model = inputs.model if is_current_model else inputs.scored_model
            write_panel_scores(x, row_count, model, buffers.scores)
            for t in range(0, row_count, GROUP_SIZE):
                loss_sum = apply_loss(
                    inputs.loss,
                    inputs.samples,
                    row_indices[start + t : start + t + GROUP_SIZE],
                    buffers.scores[t:],
                    buffers.tile,
                    is_current_model,
                )
                if not is_current_model:
                    inputs.loss_sums[(start + t) // GROUP_SIZE] += loss_sum
                elif len(inputs.batch_losses):
                    inputs.batch_losses[(start + t) // GROUP_SIZE] += loss_sum
        pack_rows(buffers.scores[:row_count], inputs.derivatives, start)


@inline
def _multiply_columns(
    inputs: PanelInputs, first_column_index: int, row_count: int, out: np.ndarray
) -> None:
    """Write to `out` the gradient of `TASK_COLUMN_COUNT` columns on `inputs.x[:row_count]`."""
    x = inputs.x
    for start in range(0, row_count, _PRODUCT_ROW_COUNT):
        stop = min(start + _PRODUCT_ROW_COUNT, row_count)
        for t in range(start, stop):
            prefetch(x, (t, first_column_index))
            prefetch(x, (t, first_column_index + TASK_COLUMN_COUNT - 1))
        for panel_index in range(len(inputs.derivatives)):
            panel = inputs.derivatives[panel_index]
            output_index = panel_index * get_line_length(out)
            for j in range(0, TASK_COLUMN_COUNT, GROUP_SIZE):
                sums = multiply_group(x.T, first_column_index + j, panel, start, stop)
                for row_offset in range(GROUP_SIZE):
                    index = j + row_offset, output_index
                    line = sums[row_offset]
                    store(out, index, load_line(out, index) + line if start else line)


@inline
def _add_task_gradient(task_gradient: np.ndarray, is_first_block: bool, out: np.ndarray) -> None:
    """Add the unpadded part of `task_gradient` to `out`, which is reset if `is_first_block`."""
    for j in range(len(out)):
        for output_index in range(out.shape[1]):
            previous_sum = 0.0 if is_first_block else out[j, output_index]
            out[j, output_index] = previous_sum + task_gradient[j, output_index]


@inline
def _update_columns(
    member: TeamMember,
    state: KernelState,
    inputs: PanelInputs,
    column_start: int,
    column_stop: int,
    gradient_factor: float,
    learning_rate: float,
) -> None:
    """Update `state.w[column_start:column_stop]` and its panels, and wait for the other columns."""
    is_leader = member.thread_index == 0
    if not inputs.is_update_elementwise:
        wait_at_barrier(member)
        column_start = 0
        column_stop = len(state.w) if is_leader else 0
    start = column_start * state.w.shape[1]
    stop = column_stop * state.w.shape[1]
    if start < stop:
        gradient = flatten(state.gradient)[start:]
        batch_loss = 0.0
        for group_index in range(len(inputs.batch_losses)):
            batch_loss += gradient_factor * inputs.batch_losses[group_index]
            inputs.batch_losses[group_index] = 0.0
        update_range(state, gradient, gradient_factor, learning_rate, start, stop, batch_loss)
        panels = inputs.model.panels
        pack_rows(state.w[column_start : min(column_stop, panels.shape[1])], panels, column_start)
    wait_at_barrier(member)
    if is_leader:
        count_update(state, 1.0)
