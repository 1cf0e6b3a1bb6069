"""The gradient source of SAGA and SVRG."""

import numpy as np

from fastgd.data.block import MAX_CALL_COST, Block
from fastgd.data.matrix import allocate_tile
from fastgd.jit.memory import allocate_aligned_zeros
from fastgd.kernels.stochastic import variance_reduced_steps as kernels
from fastgd.kernels.stochastic.batch_loop import NoObserver, StepInputs, run_orders
from fastgd.losses import Loss
from fastgd.objective.problem import Problem
from fastgd.optimizers import SAGA
from fastgd.runtime.thread_pool import ThreadCount, map_reduce_ordered
from fastgd.solvers.stochastic.epoch_runner import MAX_CALL_STEPS
from fastgd.solvers.stochastic.optimizer_state import OptimizerState

_STEP_COST_FACTOR = 8  # The cost of an update per row, relative to scoring the row.


def count_column_entries(block: Block, center: np.ndarray) -> np.ndarray:
    """Return the entry count of each column of the sparse `block`, padded like `center`."""
    entry_counts = np.zeros(len(center))
    kernels.count_column_entries(block.make_samples(center).X, block.row_indices, entry_counts)
    return entry_counts


def store_full_gradient(problem: Problem, state: OptimizerState) -> None:
    """Store SVRG's snapshot and its full gradient in `state`, for an epoch over several blocks."""
    state.source_arrays["snapshot"] = state.w.copy()
    state.source_arrays["mean_gradient"] = problem.compute_loss_and_gradient(state.w)[1].flatten()


class VarianceReducedSource:
    """Takes the steps of SAGA or SVRG on the rows of `block`. Its calls must form whole epochs."""

    def __init__(
        self,
        state: OptimizerState,
        block: Block,
        batch_size: int,
        loss: Loss,
        center: np.ndarray,
        unit_weight: float,
        threads: ThreadCount,
    ) -> None:
        self.loss = loss
        self.center = center
        self.unit_weight = unit_weight
        self.threads = threads
        self.state = state
        self.block = block
        self.batch_size = batch_size
        row_cost = _STEP_COST_FACTOR * block.estimate_row_cost(state.output_count)
        steps_per_call = int(min(MAX_CALL_COST / row_cost / batch_size + 1, MAX_CALL_STEPS))
        self.max_call_rows = steps_per_call * batch_size
        self.is_saga = isinstance(state.settings.optimizer, SAGA)
        self.remaining_row_count = 0  # The rows of SVRG's current epoch that have not been used.
        self.stored = self._make_stored_gradients()
        self.inputs = self._make_inputs()
        stepper_fields = state.make_kernel_state(), batch_size, unit_weight, self.stored
        self.stepper: tuple[object, ...]
        if block.is_sparse:
            self.inputs = self.inputs._replace(tile=allocate_tile(batch_size, 0, state.shape[1:]))
            self.stepper = kernels.SparseStepper(*stepper_fields, self._compute_step_sizes())
        elif batch_size == 1 and state.output_count == 1:
            self.stepper = kernels.DenseSampleStepper(*stepper_fields)
        else:
            self.stepper = kernels.DenseBatchStepper(*stepper_fields)

    def run_steps(
        self, orders: np.ndarray, learning_rates: np.ndarray, models: np.ndarray
    ) -> float:
        if self.is_saga:
            run_orders(self.stepper, self.inputs, orders, learning_rates, models)
            return 0.0
        steps_per_order = -(-orders.shape[1] // self.batch_size)
        for order_index in range(len(orders)):
            if not self.remaining_row_count:
                self._start_epoch()
            self.remaining_row_count -= orders.shape[1]
            order_slice = slice(order_index, order_index + 1)
            order_rates = learning_rates[
                min(order_index * steps_per_order, len(learning_rates) - 1) :
            ]
            run_orders(
                self.stepper, self.inputs, orders[order_slice], order_rates, models[order_slice]
            )
        return 0.0

    def _make_inputs(self) -> StepInputs:
        """Return the kernels' inputs, with the current thread's tile."""
        tile = self.block.make_design_matrix(self.center).get_tile(self.state.w)
        return StepInputs(
            self.block.make_samples(self.center), self.loss.pack(), tile, NoObserver()
        )

    def _make_stored_gradients(self) -> kernels.StoredGradients:
        """Return the stored gradients. SAGA keeps them in `state`, as they outlast an epoch."""
        state = self.state
        arrays = state.source_arrays if self.is_saga else dict(state.source_arrays)
        return kernels.StoredGradients(
            arrays.setdefault("row_derivatives", np.zeros((len(self.block.y), state.output_count))),
            arrays.setdefault("mean_gradient", allocate_aligned_zeros(state.w.size)),
            self.is_saga / len(self.block.row_indices),
        )

    def _compute_step_sizes(self) -> np.ndarray:
        """Return `SparseStepper.step_sizes`."""
        state = self.state
        row_indices = self.block.row_indices
        entry_counts = count_column_entries(self.block, self.center)
        entry_counts[self.block.X.shape[1]] = len(row_indices)
        inverse_fractions = len(row_indices) / entry_counts.clip(1).repeat(state.output_count)
        scale_products = state.scales.prod(axis=0)
        if not state.settings.is_scaled:
            scale_products = np.arange(state.w.size) < state.parameter_count
        step_sizes = np.empty((state.w.size, 2))
        step_sizes[:, kernels.ROW_STEP_COLUMN] = scale_products
        step_sizes[:, kernels.MEAN_STEP_COLUMN] = scale_products * inverse_fractions
        return step_sizes

    def _start_epoch(self) -> None:
        """Store SVRG's derivatives at the snapshot, and their mean gradient."""
        state = self.state
        row_count = len(self.block.row_indices)
        snapshot = state.source_arrays.get("snapshot", state.w)

        def store_shard(shard: Block) -> np.ndarray:
            gradient_sum = allocate_aligned_zeros(*state.shape)
            kernels.store_derivatives(
                self._make_inputs(),
                shard.row_indices,
                snapshot,
                self.stored.derivatives,
                gradient_sum,
            )
            return gradient_sum

        shards = self.block.split_into_shards(state.output_count)
        gradient_sum = map_reduce_ordered(store_shard, shards, self.threads)
        if (
            "snapshot" not in state.source_arrays
        ):  # Otherwise `store_full_gradient` has set the mean.
            self.stored.mean_gradient[:] = self.unit_weight / row_count * gradient_sum.ravel()
        self.remaining_row_count = row_count
