"""Gradient sources for a linear model on a block of rows, and the choice of their kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from fastgd.data.block import MAX_CALL_COST, Block
from fastgd.data.matrix import allocate_tile
from fastgd.jit.dispatch import CachedKernel
from fastgd.jit.memory import PADDING_MULTIPLE, allocate_aligned_zeros
from fastgd.kernels.orders import gather_rows
from fastgd.kernels.passes.loss_terms import pack_for_tiles
from fastgd.kernels.passes.matrix import is_column_major
from fastgd.kernels.stochastic.batch_loop import NoObserver, StepInputs, run_orders
from fastgd.kernels.stochastic.deferred_steps import DeferredStepper
from fastgd.kernels.stochastic.dense_steps import BatchStepper, OuterProductStepper, SampleStepper
from fastgd.kernels.stochastic.dense_update import make_indirect_dense_state
from fastgd.kernels.stochastic.indirect_optimizer import MIN_INDIRECT_BATCH_SIZE
from fastgd.kernels.stochastic.lazy_steps import LazyStepper, make_indirect_lazy_state
from fastgd.kernels.stochastic.plain_sgd import run_dense_sgd, run_sparse_sgd
from fastgd.losses import Loss
from fastgd.objective.problem import Problem
from fastgd.runtime.partitioning import split_range
from fastgd.runtime.thread_pool import ThreadCount, get_thread_count, map_reduce_ordered
from fastgd.solvers.stochastic.epoch_runner import MAX_CALL_STEPS, GradientSource, ScoringSource
from fastgd.solvers.stochastic.optimizer_state import OptimizerState, StepSettings
from fastgd.solvers.stochastic.read_ahead_source import ReadAheadSource, select_segment_size
from fastgd.solvers.stochastic.team_sources import TeamModel
from fastgd.solvers.stochastic.variance_reduction import VarianceReducedSource

_STEP_COST_FACTOR = 8  # The cost of an update per row, relative to scoring the row.
_MIN_GATHERS_PER_EPOCH = 12  # Each row-major copy is then under a tenth of the matrix.
_MAX_CACHED_BYTES = 2_000_000  # A smaller matrix stays in the CPU cache, whatever its layout.


def make_stepper(
    state: OptimizerState, is_sparse: bool, batch_size: int, unit_weight: float
) -> Any:
    """Return the stepper that `batch_loop.run_orders` uses to update `state` for each batch."""
    settings = state.settings
    stepper_fields = state.make_kernel_state(), batch_size, unit_weight
    if is_sparse and settings.is_lazy(state.penalty):
        buffer_capacity = len(state.last_update) + 1
        buffers = np.empty(buffer_capacity, np.intp), np.empty(buffer_capacity)
        return LazyStepper(*stepper_fields, state.last_update, *buffers)
    is_unclipped_sgd = settings.is_plain_sgd(state.penalty) and settings.clip_norm == np.inf
    if is_sparse and settings.batch_size is not None and is_unclipped_sgd:
        return DeferredStepper(*stepper_fields, state.last_update)
    if is_sparse or settings.batch_size != 1:
        return BatchStepper(*stepper_fields)
    if state.output_count == 1:
        return SampleStepper(*stepper_fields)
    gradient = allocate_aligned_zeros(state.w.size + PADDING_MULTIPLE)
    return OuterProductStepper(*stepper_fields, gradient)


def make_indirect_stepper(stepper: Any) -> Any:
    """Return `stepper` with an indirect optimizer, so that all optimizers share its kernel."""
    if isinstance(stepper, LazyStepper):
        return stepper._replace(state=make_indirect_lazy_state(stepper.state))
    if isinstance(stepper, BatchStepper):
        return stepper._replace(state=make_indirect_dense_state(stepper.state))
    return stepper


@dataclass(frozen=True)
class LinearModel:
    """The attributes of a `Problem` that steps require. It excludes the rows, for use in Dask."""

    loss: Loss
    center: np.ndarray
    unit_weight: float  # The reciprocal of the mean row weight.
    threads: ThreadCount
    is_shuffled: bool
    team_model: TeamModel | None  # None unless the team kernels are faster than the tile kernels.

    @classmethod
    def from_problem(
        cls, problem: Problem, settings: StepSettings, is_shuffled: bool
    ) -> LinearModel:
        data = problem.data
        team_model = None
        if not settings.has_stored_gradients:
            team_model = TeamModel.make_if_faster(problem, settings.batch_size)
        return cls(
            loss=problem.loss,
            center=problem.center,
            unit_weight=data.row_count / data.total_weight,
            threads=data.threads,
            is_shuffled=is_shuffled,
            team_model=team_model,
        )

    def make_source(self, state: OptimizerState, block: Block) -> GradientSource:
        """Return the source that updates `state` with gradients on the rows of `block`."""
        row_count = len(block.row_indices)
        batch_size = min(state.settings.batch_size or row_count, row_count)
        can_gather = self.is_shuffled and not state.settings.has_stored_gradients
        if can_gather and _needs_gathering(block, batch_size):
            return _GatheringSource(self, state, block, batch_size)
        return self.make_direct_source(state, block, batch_size)

    def make_scoring_source(self, state: OptimizerState, block: Block) -> ScoringSource | None:
        """Return a source for `block` that also scores a model, or None if none is faster."""
        batch_size = state.settings.batch_size
        if self.team_model:
            return cast(ScoringSource, self.make_source(state, block))
        if not (batch_size and self.is_shuffled) or _needs_gathering(block, batch_size):
            return None
        if not (segment_size := select_segment_size(block, batch_size)):
            return None
        step_source = self.make_direct_source(state, block, batch_size)
        return ReadAheadSource(
            step_source, block, segment_size, self.loss, self.center, self.threads
        )

    def make_direct_source(
        self, state: OptimizerState, block: Block, batch_size: int
    ) -> GradientSource:
        """Return a source that reads the rows of `block` in place."""
        if state.settings.has_stored_gradients:
            return VarianceReducedSource(
                state, block, batch_size, self.loss, self.center, self.unit_weight, self.threads
            )
        if self.team_model:
            return self.team_model.make_source(state, block, batch_size)
        return _TileSource(self, state, block, batch_size)

    def compute_objectives(self, problem: Problem, models: np.ndarray) -> np.ndarray:
        """Return the objective of each of `models`, in the precision of the steps."""
        if self.team_model:
            mean_losses = self.team_model.compute_mean_losses(problem, models)
        else:
            mean_losses = problem.compute_mean_losses(models)
        coefficients = models.reshape(len(models), len(self.center), -1)
        return mean_losses + problem.penalty.value(coefficients[:, : problem.data.column_count])


class _TileSource:
    """Runs the single-threaded kernels, which process rows a tile at a time."""

    def __init__(
        self, model: LinearModel, state: OptimizerState, block: Block, batch_size: int
    ) -> None:
        self.batch_size = batch_size
        row_cost = _STEP_COST_FACTOR * block.estimate_row_cost(state.output_count)
        steps_per_call = int(min(MAX_CALL_COST / row_cost / batch_size + 1, MAX_CALL_STEPS))
        self.max_call_rows = steps_per_call * batch_size
        self.stepper = make_stepper(state, block.is_sparse, batch_size, model.unit_weight)
        if isinstance(self.stepper, LazyStepper | DeferredStepper):
            tile = allocate_tile(batch_size, 0, state.shape[1:])
        else:
            tile = block.make_design_matrix(model.center).get_tile(state.w)
        samples = block.make_samples(model.center)
        packed_loss = model.loss.pack()
        if batch_size >= MIN_INDIRECT_BATCH_SIZE:
            packed_loss = pack_for_tiles(model.loss)
            self.stepper = make_indirect_stepper(self.stepper)
        self.inputs = StepInputs(samples, packed_loss, tile, NoObserver())
        self.kernel = CachedKernel(_select_kernel(state, self.stepper))

    def run_steps(
        self, orders: np.ndarray, learning_rates: np.ndarray, models: np.ndarray
    ) -> float:
        cache_key = orders.dtype, orders.flags.c_contiguous, learning_rates.flags.c_contiguous
        self.kernel.call(cache_key, self.stepper, self.inputs, orders, learning_rates, models)
        return 0.0


def _select_kernel(state: OptimizerState, stepper: Any) -> Callable[..., None]:
    """Return a specialized kernel for per-sample SGD under L2, and `run_orders` otherwise."""
    settings = state.settings
    is_per_sample = settings.batch_size == 1 and state.output_count == 1
    is_l2_sgd = settings.is_plain_sgd(state.penalty) and not state.penalty.l1
    if not (is_per_sample and is_l2_sgd) or min(settings.average_from, settings.clip_norm) < np.inf:
        return run_orders
    return run_dense_sgd if isinstance(stepper, SampleStepper) else run_sparse_sgd


def _needs_gathering(block: Block, batch_size: int) -> bool:
    """Return whether X is large and column-major, so that each shuffled value is a cache miss."""
    if block.is_sparse or batch_size > len(block.row_indices) / _MIN_GATHERS_PER_EPOCH:
        return False
    return block.X.nbytes > _MAX_CACHED_BYTES and is_column_major(block.X)


class _GatheringSource:
    """Copies each call's rows to a row-major buffer, and runs the steps on the buffer."""

    def __init__(
        self, model: LinearModel, state: OptimizerState, block: Block, batch_size: int
    ) -> None:
        self.block = block
        self.threads = model.threads
        self.batch_size = batch_size
        self.scored_model: np.ndarray | None = None  # Applies if the steps use the team kernels.
        row_cost = _STEP_COST_FACTOR * block.estimate_row_cost(state.output_count)
        rows_per_call = min(
            len(block.row_indices) // _MIN_GATHERS_PER_EPOCH, int(MAX_CALL_COST / row_cost)
        )
        self.max_call_rows = max(rows_per_call // batch_size, 1) * batch_size
        buffers = (
            np.empty((min(len(array), self.max_call_rows), *array.shape[1:]), array.dtype)
            for array in (block.X, block.y, block.weight, block.offset)
        )
        self.buffer_block = Block.from_arrays(*buffers)
        self.step_source: Any = model.make_direct_source(state, self.buffer_block, batch_size)

    def run_steps(
        self, orders: np.ndarray, learning_rates: np.ndarray, models: np.ndarray
    ) -> float:
        self._gather_rows(orders.ravel())
        buffer_orders = self.buffer_block.row_indices[: orders.size].reshape(orders.shape)
        self.step_source.scored_model = self.scored_model
        return self.step_source.run_steps(buffer_orders, learning_rates, models)

    def _gather_rows(self, row_indices: np.ndarray) -> None:
        """Copy the rows `row_indices` of `block` to the first rows of `buffer_block`."""
        block = self.block
        buffer_block = self.buffer_block

        def gather_shard(shard: slice) -> None:
            gather_rows(block.X, row_indices[shard], buffer_block.X[shard])

        shards = split_range(len(row_indices), get_thread_count(self.threads))
        map_reduce_ordered(gather_shard, shards, self.threads)
        for array, buffer in (
            (block.y, buffer_block.y),
            (block.weight, buffer_block.weight),
            (block.offset, buffer_block.offset),
        ):
            if len(array):
                buffer[: len(row_indices)] = array.take(row_indices, axis=0)
