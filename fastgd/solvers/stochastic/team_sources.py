"""Gradient sources for large dense data, which divide each mini-batch step among threads.

Float32 rows are multiplied in float32. The parameters, the optimizer's state and the sums of losses
stay in float64.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.block import MAX_CALL_COST, Block
from fastgd.data.dataset import Dataset
from fastgd.data.matrix import allocate_tile
from fastgd.data.statistics import Moments
from fastgd.jit.atomics import COUNTER_STRIDE
from fastgd.jit.cache_lines import count_line_elements, round_up_to_lines
from fastgd.jit.memory import allocate_aligned_zeros
from fastgd.kernels.passes.loss_terms import pack_for_tiles
from fastgd.kernels.passes.panels import (
    GROUP_SIZE,
    PackedModel,
    ScoreBuffers,
    sum_panel_losses,
    write_panels,
)
from fastgd.kernels.stochastic.dense_update import make_indirect_dense_state
from fastgd.kernels.stochastic.panel_steps import TASK_COLUMN_COUNT, PanelInputs, run_panel_steps
from fastgd.kernels.stochastic.shard_steps import ShardBuffers, ShardInputs, run_shard_steps
from fastgd.kernels.stochastic.state import KernelState, copy_model
from fastgd.kernels.stochastic.team import STEP_LIMIT_INDEX, TeamMember
from fastgd.losses import Loss
from fastgd.objective.blas_pass import is_within_float32_range
from fastgd.objective.host_block import HostBlock
from fastgd.objective.problem import Problem
from fastgd.runtime.partitioning import MAX_SHARD_COUNT
from fastgd.runtime.thread_pool import ThreadCount
from fastgd.solvers.stochastic.epoch_runner import MAX_CALL_STEPS
from fastgd.solvers.stochastic.optimizer_state import OptimizerState
from fastgd.solvers.stochastic.team import select_team_size, start_team

_MIN_BATCH_SIZE = 8
_MIN_PASS_COST = 2_000_000  # On less data, an epoch takes about as long as starting the threads.
_CALL_COST = 4 * MAX_CALL_COST  # These kernels are several times faster than the cost model.
# Float32 cannot resolve values whose mean exceeds this multiple of their standard deviation.
_MAX_FLOAT32_MEAN_RATIO = 100

_MIN_SHARD_COST = 600  # Less work than this does not amortize a barrier.
_ROWS_PER_SQUARED_SHARD_COUNT = 8  # Balances the work of a shard with the sum over all shards.
_DENORMAL_MARGIN = 1e8  # The ratio of the smallest nonzero derivative to the largest denormal.
_TILE_BYTES = 8192
_MIN_TILE_ROWS = 8
_MAX_TILE_ROWS = 64

_MIN_PANEL_TASK_COST = 10_000  # Less work per thread does not amortize a step's barriers.
_SCORED_ROW_COUNT = 2 * TASK_COLUMN_COUNT  # The score buffer also holds a task's gradient.
_MAX_BLOCK_ROWS = 1024
_MAX_BLOCK_VALUES = 2_000_000


class TeamModel(NamedTuple):
    """The attributes of a `Problem` that the team kernels require."""

    loss: Loss
    center: np.ndarray
    unit_weight: float  # The reciprocal of the mean row weight.
    threads: ThreadCount
    allows_float32: bool

    @classmethod
    def make_if_faster(cls, problem: Problem, batch_size: int | None) -> TeamModel | None:
        """Return the model of `problem`, or None if tile kernels are as fast at `batch_size`."""
        data = problem.data
        if data.is_sparse or (batch_size or 0) < _MIN_BATCH_SIZE or data.pass_cost < _MIN_PASS_COST:
            return None
        unit_weight = data.row_count / data.total_weight
        allows_float32 = (
            is_within_float32_range(data)
            and _has_float32_scores(data, problem.loss)
            and _has_float32_center(data, problem.center)
        )
        return cls(problem.loss, problem.center, unit_weight, data.threads, allows_float32)

    def make_source(self, state: OptimizerState, block: Block, batch_size: int) -> _TeamSource:
        """Return the source that updates `state` with gradients on the rows of `block`."""
        source_class = _ShardSource if state.w.ndim == 1 else _PanelSource
        return source_class(self, state, block, batch_size)

    def compute_mean_losses(self, problem: Problem, models: np.ndarray) -> np.ndarray:
        """Return the mean loss of `problem` at each of `models`."""
        if models[0].ndim == 1:
            return problem.compute_mean_losses(models)
        loss_sums = [problem.map_reduce(_sum_block_losses, self, _ModelPacker(w)) for w in models]
        return np.divide(loss_sums, problem.data.total_weight)

    def select_dtype(self, block: Block) -> Any:
        """Return the dtype of the products on `block`."""
        return np.float32 if self.allows_float32 and block.X.dtype == np.float32 else np.float64


def _has_float32_scores(data: Dataset, loss: Loss) -> bool:
    """Return whether the rounding error of float32 scores is negligible for the targets."""
    _, target_moments, offset_moments = data.get_statistics()
    target_std: np.ndarray | float = 1.0
    max_score: np.ndarray | float = 0.0
    if not (loss.classifies or loss.link == "log"):
        target_std = np.sqrt(target_moments.variance)
        max_score = abs(target_moments.mean)
    if isinstance(offset_moments, Moments):
        max_score = max_score + abs(offset_moments.mean)
    return bool(np.all(max_score <= _MAX_FLOAT32_MEAN_RATIO * target_std))


def _has_float32_center(data: Dataset, center: np.ndarray) -> bool:
    """Return whether rounding `center` to float32 shifts each column by a negligible amount."""
    column_center = center[: data.column_count]
    column_std = np.sqrt(data.get_statistics()[0].variance)
    rounding_errors = abs(column_center - column_center.astype(np.float32))
    max_errors = _MAX_FLOAT32_MEAN_RATIO * np.finfo(np.float32).eps * column_std
    return bool(np.all(rounding_errors <= max_errors))


def _pad_to_cache_lines(parameters: np.ndarray, column_count: int, dtype: Any) -> np.ndarray:
    """Return the entries of the columns and the intercept, in `dtype` and in whole cache lines."""
    padded = allocate_aligned_zeros(round_up_to_lines(column_count + 1, dtype), dtype=dtype)
    padded[: column_count + 1] = parameters[: column_count + 1]
    return padded


def _make_replica(state: KernelState) -> KernelState:
    """Return a copy of `state` whose arrays share no cache line with another thread's."""
    arrays: dict[str, Any] = {}
    for name, field in state._asdict().items():
        if isinstance(field, np.ndarray):
            arrays[name] = allocate_aligned_zeros(*field.shape, dtype=field.dtype)
            arrays[name][...] = field
    return state._replace(**arrays)


class _TeamSource:
    """Runs a team's kernel. A subclass sets `kernel`, `task_count` and `loss_sums`."""

    kernel: Callable[..., None]
    task_count: int  # The maximum useful thread count.
    loss_sums: np.ndarray

    def __init__(
        self, model: TeamModel, state: OptimizerState, block: Block, batch_size: int
    ) -> None:
        self.model = model
        self.state = state
        self.batch_size = batch_size
        self.scored_model: np.ndarray | None = None
        self.is_compiled = False
        self.samples = block.make_samples(model.center)
        self.dtype = model.select_dtype(block)
        self.column_count = block.X.shape[1]
        self.center = _pad_to_cache_lines(model.center, self.column_count, self.dtype)
        self.step_cost = batch_size * block.estimate_row_cost(state.output_count)
        self.max_call_rows = batch_size * int(min(_CALL_COST / self.step_cost + 1, MAX_CALL_STEPS))

    def run_steps(
        self, orders: np.ndarray, learning_rates: np.ndarray, models: np.ndarray
    ) -> float:
        """Implement `ScoringSource`: return the loss sum of the rows at `scored_model`."""
        self.loss_sums[:] = 0
        step_index = 0
        for order_index, row_order in enumerate(orders):
            while len(row_order):
                remaining_rates = learning_rates[min(step_index, len(learning_rates) - 1) :]
                step_count = self._run_team(row_order, remaining_rates)
                step_index += step_count
                row_order = row_order[step_count * self.batch_size :]
            if order_index < len(models):
                copy_model(self.state.make_kernel_state(), models[order_index])
        return float(self.loss_sums.sum())

    def make_arguments(self, thread_count: int, row_order: np.ndarray) -> list[tuple[Any, ...]]:
        """Return the kernel's `state`, `inputs` and `buffers` for each thread."""
        raise NotImplementedError

    def _run_team(self, row_order: np.ndarray, learning_rates: np.ndarray) -> int:
        """Take the steps of `row_order` until the team stalls, and return their number."""
        thread_count = select_team_size(self.task_count, self.model.threads)
        arguments = self.make_arguments(thread_count, row_order)

        def run_member(member: TeamMember) -> None:
            self.kernel(member, *arguments[member.thread_index], row_order, learning_rates)

        if not self.is_compiled:
            with start_team(run_member, 1, 0, 1) as leader:  # A call with no step.
                self.kernel(leader, *arguments[0], row_order[:0], learning_rates)
            self.is_compiled = True
        step_count = math.ceil(len(row_order) / self.batch_size)
        with start_team(run_member, thread_count, step_count, thread_count) as leader:
            run_member(leader)
        return int(leader.counters[STEP_LIMIT_INDEX])


class _ShardSource(_TeamSource):
    """The source for one output. See `shard_steps`."""

    kernel = staticmethod(run_shard_steps)

    def __init__(
        self, model: TeamModel, state: OptimizerState, block: Block, batch_size: int
    ) -> None:
        super().__init__(model, state, block, batch_size)
        max_shard_count = min(
            max(math.sqrt(batch_size / _ROWS_PER_SQUARED_SHARD_COUNT), 2),
            self.step_cost / _MIN_SHARD_COST,
            MAX_SHARD_COUNT,
        )
        self.task_count = 2 ** max(int(math.log2(max_shard_count)), 0)
        self.loss_sums = allocate_aligned_zeros(self.task_count, COUNTER_STRIDE)

    def make_arguments(self, thread_count: int, row_order: np.ndarray) -> list[tuple[Any, ...]]:
        scored_model = self.state.w if self.scored_model is None else self.scored_model
        inputs = ShardInputs(
            samples=self.samples,
            loss=pack_for_tiles(self.model.loss),
            batch_size=self.batch_size,
            unit_weight=self.model.unit_weight,
            min_derivative=_DENORMAL_MARGIN * float(np.finfo(self.dtype).smallest_normal),
            center=self.center,
            scored_model=_pad_to_cache_lines(scored_model, self.column_count, self.dtype),
            is_scoring=self.scored_model is not None,
            gradients=self._allocate_rows(2, self.task_count),
            loss_sums=self.loss_sums,
            batch_losses=allocate_aligned_zeros(2, *self.loss_sums.shape),
        )
        state = make_indirect_dense_state(self.state.make_kernel_state())
        states = [state, *(_make_replica(state) for _ in range(thread_count - 1))]
        step_count = math.ceil(len(row_order) / self.batch_size)
        max_shard_count = math.ceil(self.task_count / thread_count)
        max_row_count = step_count * math.ceil(self.batch_size * max_shard_count / self.task_count)
        return [
            (replica, inputs, self._allocate_buffers(np.empty_like(row_order, shape=max_row_count)))
            for replica in states
        ]

    def _allocate_rows(self, *shape: int) -> np.ndarray:
        return allocate_aligned_zeros(*shape, len(self.center), dtype=self.dtype)

    def _allocate_buffers(self, thread_row_order: np.ndarray) -> ShardBuffers:
        tile_row_count = min(max(_TILE_BYTES // self.center.nbytes, _MIN_TILE_ROWS), _MAX_TILE_ROWS)
        tile_row_count = 2 ** int(math.log2(tile_row_count))
        return ShardBuffers(
            model=self._allocate_rows(),
            x=self._allocate_rows(tile_row_count),
            scores=allocate_aligned_zeros(2, tile_row_count, dtype=self.dtype),
            derivatives=allocate_aligned_zeros(tile_row_count + 1, dtype=self.dtype),
            tile=allocate_tile(tile_row_count, 0, ()),
            row_order=thread_row_order,
        )


class _PanelSource(_TeamSource):
    """The source for several outputs. See `panel_steps`."""

    kernel = staticmethod(run_panel_steps)

    def __init__(
        self, model: TeamModel, state: OptimizerState, block: Block, batch_size: int
    ) -> None:
        super().__init__(model, state, block, batch_size)
        block_size = min(batch_size, _MAX_BLOCK_ROWS, _MAX_BLOCK_VALUES / len(self.center))
        group_count = math.ceil(block_size / GROUP_SIZE)
        self.task_count = int(min(group_count, self.step_cost / _MIN_PANEL_TASK_COST + 1))
        self.loss_sums = np.zeros(group_count)
        self.x = _allocate_centered_rows(group_count * GROUP_SIZE, len(state.w), self.dtype)
        self.derivatives = _allocate_panels(len(self.x), state.output_count, self.dtype)
        self.scored_packer: _ModelPacker | None = None  # Serves all calls of an epoch.

    def make_arguments(self, thread_count: int, row_order: np.ndarray) -> list[tuple[Any, ...]]:
        state = self.state
        optimizer = state.settings.optimizer
        model = _ModelPacker(state.w).pack(self.column_count, self.dtype)
        scored_model = model
        if self.scored_model is not None:
            if self.scored_packer is None or self.scored_packer.w is not self.scored_model:
                self.scored_packer = _ModelPacker(self.scored_model)
            scored_model = self.scored_packer.pack(self.column_count, self.dtype)
        inputs = PanelInputs(
            samples=self.samples,
            loss=pack_for_tiles(self.model.loss),
            batch_size=self.batch_size,
            unit_weight=self.model.unit_weight,
            is_update_elementwise=optimizer.is_elementwise and state.settings.clip_norm == math.inf,
            center=self.center,
            model=model._replace(first_column_index=0),
            scored_model=scored_model,
            is_scoring=self.scored_model is not None,
            x=self.x,
            derivatives=self.derivatives,
            loss_sums=self.loss_sums,
            batch_losses=np.zeros(len(self.loss_sums) * optimizer.uses_loss),
        )
        kernel_state = make_indirect_dense_state(state.make_kernel_state())
        return [
            (kernel_state, inputs, _allocate_score_buffers(state.output_count, self.dtype))
            for _ in range(thread_count)
        ]


class _ModelPacker:
    """Packs the parameters `w` once for each dtype."""

    def __init__(self, w: np.ndarray) -> None:
        self.w = w
        self.models_by_dtype: dict[Any, PackedModel] = {}

    def pack(self, column_count: int, dtype: Any) -> PackedModel:
        """Return the panels, in `dtype`, of `column_count` coefficient rows and the intercepts."""
        if dtype not in self.models_by_dtype:
            panels = _allocate_panels(column_count + 1, self.w.shape[1], dtype)
            write_panels(self.w[: column_count + 1], panels, 0)
            first_column_index = 0 if self.w[:column_count].any() else column_count
            self.models_by_dtype[dtype] = PackedModel(panels, first_column_index)
        return self.models_by_dtype[dtype]


def _allocate_panels(row_count: int, output_count: int, dtype: Any) -> np.ndarray:
    line_length = count_line_elements(dtype)
    panel_count = math.ceil(output_count / line_length)
    return allocate_aligned_zeros(panel_count, row_count, line_length, dtype=dtype)


def _allocate_centered_rows(row_count: int, parameter_row_count: int, dtype: Any) -> np.ndarray:
    """Return a buffer whose width is an odd number of lines, which avoids cache set conflicts."""
    line_length = count_line_elements(dtype)
    min_width = math.ceil(parameter_row_count / TASK_COLUMN_COUNT) * TASK_COLUMN_COUNT
    line_count = math.ceil(min_width / line_length) | 1
    return allocate_aligned_zeros(row_count, line_count * line_length, dtype=dtype)


def _allocate_score_buffers(output_count: int, dtype: Any) -> ScoreBuffers:
    width = round_up_to_lines(output_count, dtype)
    scores = allocate_aligned_zeros(_SCORED_ROW_COUNT, width, dtype=dtype)
    return ScoreBuffers(scores, allocate_tile(GROUP_SIZE, 0, (output_count,)))


def _sum_block_losses(host_block: HostBlock, model: TeamModel, packer: _ModelPacker) -> float:
    """Return the weighted loss sum of `host_block` at `packer.w`."""
    block = host_block.storage
    dtype = model.select_dtype(block)
    column_count = block.X.shape[1]
    parameter_row_count, output_count = packer.w.shape
    return sum_panel_losses(
        block.make_samples(model.center),
        block.row_indices,
        pack_for_tiles(model.loss),
        _pad_to_cache_lines(model.center, column_count, dtype),
        packer.pack(column_count, dtype),
        _allocate_centered_rows(_SCORED_ROW_COUNT, parameter_row_count, dtype),
        _allocate_score_buffers(output_count, dtype),
    )
