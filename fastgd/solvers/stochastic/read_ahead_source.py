"""The gradient source for sequential steps on large data, whose rows other threads read ahead."""

import math

import numpy as np
import scipy

from fastgd.data.block import Block
from fastgd.data.matrix import allocate_tile
from fastgd.jit.dispatch import CachedKernel
from fastgd.kernels.passes.loss_terms import pack_for_tiles
from fastgd.kernels.stochastic.read_ahead import FIXED_COUNTER_COUNT, ReadWindow, read_chunks
from fastgd.kernels.stochastic.team import TeamMember
from fastgd.losses import Loss
from fastgd.runtime.thread_pool import ThreadCount
from fastgd.solvers.stochastic.epoch_runner import GradientSource
from fastgd.solvers.stochastic.team import select_team_size, start_team

_MIN_DATA_BYTES = 32_000_000  # Smaller data stays in the CPU cache.
_MIN_ROW_BYTES = 200  # Prefetching alone hides the latency of shorter rows.
_MAX_SEGMENT_BYTES = 2_000_000  # The leader takes the steps of one segment per kernel call.
_CHUNKS_PER_SEGMENT = 4
_SLOT_COUNT = 3 * _CHUNKS_PER_SEGMENT
_MAX_THREAD_COUNT = 6  # More threads read faster than any stepper can consume.
_CALL_FACTOR = 4  # The length of a call, relative to the limit of the stepper's own source.


def select_segment_size(block: Block, batch_size: int) -> int:
    """Return the row count of a segment of `block`, or 0 if reading ahead does not help."""
    X = block.X
    if isinstance(X, np.ndarray):
        row_bytes = X.shape[1] * X.itemsize
    elif scipy.sparse.issparse(X):
        row_bytes = (X.data.nbytes + X.indices.nbytes) / X.shape[0]
    else:
        return 0
    if row_bytes < _MIN_ROW_BYTES or row_bytes * len(block.row_indices) < _MIN_DATA_BYTES:
        return 0
    size_multiple = math.lcm(batch_size, _CHUNKS_PER_SEGMENT)
    return int(_MAX_SEGMENT_BYTES / row_bytes // size_multiple) * size_multiple


class ReadAheadSource:
    """A `ScoringSource` that runs the steps of `step_source` on cached rows. See `read_ahead`.

    Args:
        step_source: The source that takes steps on the rows of `block`.
        block: The rows to read.
        segment_size: The result of `select_segment_size`.
        loss: The loss with which rows are scored.
        center: The center of the problem's columns.
        threads: The maximum number of threads.
    """

    def __init__(
        self,
        step_source: GradientSource,
        block: Block,
        segment_size: int,
        loss: Loss,
        center: np.ndarray,
        threads: ThreadCount,
    ) -> None:
        self.step_source = step_source
        self.batch_size = step_source.batch_size
        self.segment_size = segment_size
        segment_count = math.ceil(_CALL_FACTOR * step_source.max_call_rows / segment_size)
        self.max_call_rows = segment_count * segment_size
        self.samples = block.make_samples(center)
        self.design_matrix = block.make_design_matrix(center)
        self.loss = loss
        self.threads = threads
        self.scored_model: np.ndarray | None = None
        self.read_chunks = CachedKernel(read_chunks)
        self.is_compiled = False

    def run_steps(
        self, orders: np.ndarray, learning_rates: np.ndarray, models: np.ndarray
    ) -> float:
        """Implement `ScoringSource` for one order, with a `scored_model` that is not None."""
        [row_order] = orders
        assert self.scored_model is not None
        chunk_size = self.segment_size // _CHUNKS_PER_SEGMENT
        window = ReadWindow(
            samples=self.samples,
            loss=pack_for_tiles(self.loss),
            scored_model=self.scored_model,
            row_order=row_order,
            chunk_size=chunk_size,
            slot_count=_SLOT_COUNT,
            loss_sums=np.zeros(math.ceil(len(row_order) / chunk_size)),
        )
        thread_count = select_team_size(_MAX_THREAD_COUNT, self.threads)
        tile = self.design_matrix.get_tile(self.scored_model)
        tile_shape = len(tile.scores), tile.x.shape[1], tile.scores.shape[1:]
        tiles = [allocate_tile(*tile_shape) for _ in range(thread_count)]

        def run_member(member: TeamMember, first_chunk_index: int = 0, chunk_stop: int = 0) -> None:
            member_tile = tiles[member.thread_index]
            self.read_chunks.call(0, member, window, member_tile, first_chunk_index, chunk_stop)

        counter_count = FIXED_COUNTER_COUNT + _SLOT_COUNT
        if not self.is_compiled:
            with start_team(run_member, 1, 0, counter_count) as leader:  # A call with no chunk.
                run_member(leader)
            self.is_compiled = True
        with start_team(run_member, thread_count, 0, counter_count) as leader:
            for start in range(0, len(row_order), self.segment_size):
                stop = min(start + self.segment_size, len(row_order))
                run_member(leader, start // chunk_size, math.ceil(stop / chunk_size))
                self.step_source.run_steps(
                    orders[:, start:stop],
                    learning_rates[min(start // self.batch_size, len(learning_rates) - 1) :],
                    models if stop == len(row_order) else models[:0],
                )
        return float(window.loss_sums.sum())
