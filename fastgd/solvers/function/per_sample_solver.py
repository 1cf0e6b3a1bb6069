"""An optimizer's epochs on a `per_sample` function, whose steps are generated code."""

import functools
import math

import numpy as np

from fastgd.autodiff.program import MAX_CALL_COST, LossProgram
from fastgd.autodiff.step_loops import generate_step_kernel
from fastgd.autodiff.tables import Table
from fastgd.autodiff.updates import StepBuffers, StepOptions, TableBuffers, UpdateMethod
from fastgd.jit.memory import allocate_aligned_zeros
from fastgd.kernels.per_sample.steps import apply_pending_row_penalties
from fastgd.kernels.stochastic.state import copy_model
from fastgd.runtime.thread_pool import map_reduce_ordered
from fastgd.solvers.function.mini_batch import MiniBatchSolver
from fastgd.solvers.function.settings import MinimizeSettings

_MAX_CALL_STEPS = 65_536  # The learning rates of one call then stay in the CPU cache.
_PENALTY_SHARD_SIZE = 262_144  # The number of parameters per task of pending penalties.
_UPDATE_COST = 10  # The cost of updating one parameter, in the unit of `Program.row_cost`.


class PerSampleSolver(MiniBatchSolver):
    """Takes the steps of `MiniBatchSolver` in one generated loop, with sparse table updates."""

    def __init__(self, settings: MinimizeSettings) -> None:
        super().__init__(settings)
        assert settings.per_sample
        self.program: LossProgram = settings.per_sample
        self.options = self._select_options()
        multiplier = self.state.counters["multiplier"]
        if multiplier != 1 and not self.options.has_multiplier:  # A resumed run changed its L2.
            self.x *= multiplier
            multiplier.fill(1.0)
        tables = self.program.tables
        leaves = settings.layout.leaves
        self.step_kernel = generate_step_kernel(
            self.program.output,
            self.program.encoder.columns,
            tuple(tables.get(leaf_index, leaf.shape) for leaf_index, leaf in enumerate(leaves)),
            self.options,
        )
        self.buffers = self._allocate_buffers()
        self.kernel_state = self.state.make_kernel_state()
        step_cost = self.batch_size * self.program.row_cost + _UPDATE_COST * self._count_updates()
        step_count = min(max(MAX_CALL_COST // step_cost, 1), _MAX_CALL_STEPS)
        self.max_call_rows = self.batch_size * step_count

    def run_steps(
        self, orders: np.ndarray, learning_rates: np.ndarray, models: np.ndarray
    ) -> float:
        """Implement `GradientSource`, and return the sum of `f` over the rows in `orders`."""
        steps_per_order = -(-orders.shape[1] // self.batch_size)
        loss_sum = 0.0
        for order_index, row_indices in enumerate(orders):
            first_rate_index = min(order_index * steps_per_order, len(learning_rates) - 1)
            loss_sum += self.step_kernel.run(
                self.state.w,
                self.program.leaf_starts,
                self.training_rows.arrays,
                np.ascontiguousarray(row_indices),
                self.kernel_state,
                learning_rates[first_rate_index:],
                self.batch_size,
                self.settings.sign,
                self.buffers,
            )
            if not math.isfinite(loss_sum):  # The last batch's gradient was not applied.
                self.buffers = self._allocate_buffers()
                self.kernel_state.gradient.fill(0.0)
                break
            if len(models):
                copy_model(self.kernel_state, models[order_index])
        return loss_sum

    def compute_final_model(self) -> np.ndarray:
        has_pending_penalties = self.options.has_multiplier or self.options.has_missed_counts
        if has_pending_penalties or self.optimizer.has_evaluation_point:
            return self.compute_model()
        return self.x.view()  # `x` itself would denote a model that was not computed.

    def apply_pending_penalties(self, model: np.ndarray) -> None:
        state = self.state
        if self.options.has_multiplier:
            model *= state.counters["multiplier"]
        is_lazy = self.options.has_missed_counts and not self.optimizer.has_evaluation_point
        if not (is_lazy and state.update_count):
            return
        mean_rates = self.rate_policy.compute_suffix_mean_rates(state.update_count)
        apply_to_rows = functools.partial(
            apply_pending_row_penalties, self.kernel_state, state.last_update, mean_rates, model
        )
        shards = []
        for leaf_index, table in self.program.tables.items():
            leaf = self.settings.layout.leaves[leaf_index]
            shard_size = math.ceil(_PENALTY_SHARD_SIZE / table.row_size) * table.row_size
            for start in range(leaf.start, leaf.stop, shard_size):
                shards.append((start, min(start + shard_size, leaf.stop), table.row_size))
        threads = self.program.threads if len(model) > _PENALTY_SHARD_SIZE else 1
        map_reduce_ordered(lambda shard: apply_to_rows(*shard), shards, threads)

    def _select_options(self) -> StepOptions:
        """Return the fastest way to take the steps that the settings require."""
        optimizer = self.optimizer
        penalty = self.state.penalty
        is_sparse = self.program.has_tables and optimizer.supports_lazy_updates
        is_clipped = self.state.settings.clip_norm < math.inf
        is_plain_sgd = self.state.settings.is_plain_sgd(penalty) and not is_clipped
        has_decay = bool(np.any(penalty.l2) or optimizer.get_weight_decay())
        has_multiplier = is_sparse and is_plain_sgd and has_decay
        has_penalties = (has_decay or not penalty.uniform) and not has_multiplier
        if is_plain_sgd and self.batch_size == 1 and not has_penalties:
            method = UpdateMethod.IN_PLACE
        elif optimizer.is_elementwise and optimizer.supports_lazy_updates and not is_clipped:
            method = UpdateMethod.VECTORS
        else:
            method = UpdateMethod.INDEX_LIST if is_sparse else UpdateMethod.DENSE
        return StepOptions(
            method=method,
            tile_size=self.program.get_tile_size(self.batch_size),
            is_single_row=self.batch_size == 1,
            slot_count=len(self.state.slots),
            has_multiplier=has_multiplier,
            has_penalties=has_penalties,
            has_penalty_table=not penalty.uniform,
            has_missed_counts=is_sparse and has_decay and not has_multiplier,
        )

    def _count_batch_rows(self, leaf_index: int, table: Table) -> int:
        """Return the maximum number of distinct rows of `table` that a batch reads."""
        table_size = math.prod(self.settings.layout.leaves[leaf_index].shape)
        return min(self.batch_size * table.max_row_count, table_size // table.row_size)

    def _count_updates(self) -> int:
        """Return the maximum number of parameters that one step updates."""
        update_count = self.settings.layout.size
        if self.options.method is not UpdateMethod.DENSE:
            for leaf_index, table in self.program.tables.items():
                update_count -= math.prod(self.settings.layout.leaves[leaf_index].shape)
                update_count += self._count_batch_rows(leaf_index, table) * table.row_size
        return update_count

    def _allocate_buffers(self) -> StepBuffers:
        table_buffers = []
        for leaf_index, table in sorted(self.program.tables.items()):
            table_size = math.prod(self.settings.layout.leaves[leaf_index].shape)
            capacity = self._count_batch_rows(leaf_index, table) + 1
            table_buffers.append(
                TableBuffers(
                    positions=np.zeros(table_size // table.row_size, np.int32),
                    batch_rows=np.empty(capacity, np.intp),
                    gradient=allocate_aligned_zeros(capacity * table.row_size),
                )
            )
        has_index_list = self.options.method is UpdateMethod.INDEX_LIST
        index_capacity = self._count_updates() if has_index_list else 0
        return StepBuffers(
            last_update=self.state.last_update,
            parameter_indices=np.empty(index_capacity, np.intp),
            missed_counts=np.empty(index_capacity),
            tables=tuple(table_buffers),
        )
