"""Gather shuffled rows into the shared CPU cache, ahead of the thread that takes their steps.

A row order is divided into chunks. Threads claim chunks in order, and read their rows by scoring
them at a fixed model, which also yields that model's loss. The leader takes the steps, and reads
chunks only while its next ones are incomplete. Nothing is copied.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.atomics import (
    COUNTER_STRIDE,
    is_cancelled,
    read_counter,
    try_increment_counter,
    wait_until,
    write_counter,
)
from fastgd.kernels.passes.loss_terms import sum_tile_losses
from fastgd.kernels.passes.rows import (
    Tile,
)
from fastgd.kernels.passes.tiles import Samples, fill_tile
from fastgd.kernels.stochastic.team import (
    FIRST_FREE_INDEX,
    IS_STALLED_INDEX,
    TeamMember,
    record_wait_time,
)

# Indices in `TeamMember.counters`.
_CLAIMED_INDEX = FIRST_FREE_INDEX  # The number of chunks that threads have claimed.
_RELEASED_INDEX = _CLAIMED_INDEX + COUNTER_STRIDE  # The number of chunks whose slots are free.
_FIRST_SLOT_INDEX = _RELEASED_INDEX + COUNTER_STRIDE  # For each slot, 1 plus its chunk's index.
FIXED_COUNTER_COUNT = 2


class ReadWindow(NamedTuple):
    """The inputs and buffers that all threads share."""

    samples: Samples
    loss: Any
    scored_model: np.ndarray
    row_order: np.ndarray
    chunk_size: int
    slot_count: int  # The maximum number of chunks that are read but not released.
    loss_sums: np.ndarray  # The loss of each chunk at `scored_model`.


@kernel
def read_chunks(
    member: TeamMember, window: ReadWindow, tile: Tile, first_chunk_index: int, chunk_stop: int
) -> None:
    """Read chunks of `window`.

    The leader releases the chunks before `first_chunk_index`, and returns once those before
    `chunk_stop` are complete. Other threads return when no chunk remains or the team has stalled.
    """
    if member.thread_index == 0:
        write_counter(member.counters, _RELEASED_INDEX, first_chunk_index)
    while True:
        if member.thread_index == 0:
            chunk_index = _claim_leader_chunk(
                member.counters, window, first_chunk_index, chunk_stop
            )
        else:
            chunk_index = _claim_worker_chunk(member.counters, window)
        if chunk_index < 0:
            return
        _score_chunk(window, tile, chunk_index)
        write_counter(member.counters, _get_slot_counter(window, chunk_index), chunk_index + 1)


@inline
def _get_slot_counter(window: ReadWindow, chunk_index: int) -> int:
    """Return the index of the counter of the slot that holds the chunk `chunk_index`."""
    return _FIRST_SLOT_INDEX + chunk_index % window.slot_count * COUNTER_STRIDE


@inline
def _claim_leader_chunk(
    counters: np.ndarray, window: ReadWindow, first_chunk_index: int, chunk_stop: int
) -> int:
    """Return a newly claimed chunk, or -1 once `first_chunk_index:chunk_stop` are complete."""
    claim_limit = min(len(window.loss_sums), first_chunk_index + window.slot_count)
    for required_index in range(first_chunk_index, chunk_stop):
        slot_counter = _get_slot_counter(window, required_index)
        while read_counter(counters, slot_counter) <= required_index and not is_cancelled(counters):
            chunk_index = read_counter(counters, _CLAIMED_INDEX)
            if chunk_index >= claim_limit:
                record_wait_time(counters, wait_until(counters, slot_counter, required_index + 1))
            elif try_increment_counter(counters, _CLAIMED_INDEX, chunk_index):
                return chunk_index
    return -1


@inline
def _claim_worker_chunk(counters: np.ndarray, window: ReadWindow) -> int:
    """Wait for a free slot, and return its newly claimed chunk, or -1 if the thread must return."""
    chunk_index = read_counter(counters, _CLAIMED_INDEX)
    while chunk_index < len(window.loss_sums):
        wait_until(counters, _RELEASED_INDEX, chunk_index - window.slot_count + 1)
        if is_cancelled(counters) or read_counter(counters, IS_STALLED_INDEX) != 0:
            return -1
        if try_increment_counter(counters, _CLAIMED_INDEX, chunk_index):
            return chunk_index
        chunk_index = read_counter(counters, _CLAIMED_INDEX)
    return -1


@inline
def _score_chunk(window: ReadWindow, tile: Tile, chunk_index: int) -> None:
    """Write the weighted loss sum of the chunk `chunk_index` to `window.loss_sums`."""
    chunk_start = chunk_index * window.chunk_size
    row_indices = window.row_order[chunk_start : chunk_start + window.chunk_size]
    loss_sum = 0.0
    for start in range(0, len(row_indices), len(tile.scores)):
        row_count = min(len(tile.scores), len(row_indices) - start)
        score_count = fill_tile(
            window.samples,
            row_indices,
            start,
            row_count,
            window.scored_model,
            1.0,
            window.loss,
            tile,
        )
        loss_sum += sum_tile_losses(window.loss, tile, score_count)
    window.loss_sums[chunk_index] = loss_sum
