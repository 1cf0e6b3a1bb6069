"""The epoch runner: it passes rows and learning rates to a gradient source, in bounded calls."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from fastgd.kernels.stochastic.dense_update import apply_gradient
from fastgd.kernels.stochastic.pending_penalty import apply_pending_penalties
from fastgd.kernels.stochastic.state import copy_model
from fastgd.solvers.stochastic.optimizer_state import OptimizerState
from fastgd.solvers.stochastic.rate_policy import RatePolicy

MAX_CALL_STEPS = 16_384  # The learning rates of one call then stay in the CPU cache.


class GradientSource(Protocol):
    """Computes the gradients of batches, and applies them to the `OptimizerState` that it holds."""

    @property
    def batch_size(self) -> int: ...

    @property
    def max_call_rows(self) -> int:
        """The maximum row count of one uninterruptible `run_steps`: a multiple of `batch_size`."""

    def run_steps(
        self, orders: np.ndarray, learning_rates: np.ndarray, models: np.ndarray
    ) -> float:
        """Take a step for each batch of each row of `orders`.

        Args:
            orders: A matrix of row indices, with one order per row. A final batch may be partial.
            learning_rates: The learning rate of each step, or one for all steps.
            models: Receives the flat model after each row of `orders`, unless it is empty.

        Returns:
            The loss that the source reports for the call, or 0 if it reports none. The runner sums
            the losses, and stops early once the sum is not finite.
        """


class ScoringSource(GradientSource, Protocol):
    """A source whose `run_steps` returns the weighted loss sum of its rows at `scored_model`."""

    scored_model: np.ndarray | None


class Steps(NamedTuple):
    """The result of a run of steps."""

    models: np.ndarray  # The stacked models, each with the shape of the parameters.
    loss_sum: float  # The sum of the losses that `GradientSource.run_steps` returned.


class EpochRunner:
    """Advances one `OptimizerState`, at the learning rates of `rate_policy`."""

    def __init__(self, state: OptimizerState, rate_policy: RatePolicy) -> None:
        self.state = state
        self.rate_policy = rate_policy
        self.no_models = np.empty((0, state.table.shape[1]))

    def run_orders(self, source: GradientSource, row_orders: np.ndarray) -> Steps:
        """Run the steps of each row of `row_orders`, and return the model after each row."""
        order_count, row_count = row_orders.shape
        rows_per_call = source.max_call_rows
        # Pending penalties depend on the state at the time of each model.
        orders_per_call = (
            1 if self.state.has_pending_penalties else max(rows_per_call // row_count, 1)
        )
        models = np.empty((order_count, self.state.table.shape[1]))
        loss_sum = 0.0
        for first_order_index in range(0, order_count, orders_per_call):
            order_slice = slice(first_order_index, first_order_index + orders_per_call)
            for start in range(0, row_count, rows_per_call):
                is_last_call = start + rows_per_call >= row_count
                row_indices = row_orders[order_slice, start : start + rows_per_call]
                loss_sum += self.run_call(
                    source, row_indices, models[order_slice] if is_last_call else self.no_models
                )
                if not math.isfinite(loss_sum):
                    return Steps(models.reshape(-1, *self.state.shape), loss_sum)
            self.apply_pending_penalties(models[first_order_index])
        return Steps(models.reshape(-1, *self.state.shape), loss_sum)

    def run_recording_updates(self, source: GradientSource, row_order: np.ndarray) -> Steps:
        """Run the steps for the rows in `row_order`, and return the model after each update."""
        first_update = self.state.update_count
        batch_size = source.batch_size
        full_batches, partial_batch = np.split(
            row_order, [len(row_order) // batch_size * batch_size]
        )
        models = []
        loss_sum = 0.0
        for row_orders in full_batches.reshape(-1, batch_size), partial_batch[None]:
            if row_orders.size and math.isfinite(loss_sum):
                steps = self.run_orders(source, row_orders)
                models.append(steps.models)
                loss_sum += steps.loss_sum
        return Steps(np.concatenate(models)[: self.state.update_count - first_update], loss_sum)

    def run_call(self, source: GradientSource, row_orders: np.ndarray, models: np.ndarray) -> float:
        """Make one call of `source.run_steps`, with the next learning rates."""
        order_count, row_count = row_orders.shape
        step_count = order_count * -(-row_count // source.batch_size)
        learning_rates = self.rate_policy.get_rates(self.state.update_count, step_count)
        return source.run_steps(row_orders, learning_rates, models)

    def apply_gradient(self, gradient: np.ndarray, loss: float = 0.0) -> np.ndarray:
        """Take one step for the full-batch `loss` and its `gradient`, and return the model."""
        model = np.empty(gradient.size)
        learning_rate = float(self.rate_policy.get_rates(self.state.update_count, 1)[0])
        apply_gradient(
            self.state.make_kernel_state(), gradient.ravel(), learning_rate, float(loss), model
        )
        return model.reshape(gradient.shape)

    def compute_model(self) -> np.ndarray:
        """Return the model after the steps so far, with the shape of the parameters."""
        model = np.empty(self.state.w.size)
        copy_model(self.state.make_kernel_state(), model)
        self.apply_pending_penalties(model)
        return model.reshape(self.state.shape)

    def apply_pending_penalties(self, model: np.ndarray) -> None:
        """Apply to the current `model`, in place, the penalties that lazy steps have deferred."""
        state = self.state
        if state.has_pending_penalties and state.update_count:
            mean_rates = self.rate_policy.compute_suffix_mean_rates(state.update_count)
            apply_pending_penalties(
                state.make_kernel_state(), state.last_update, mean_rates, model.ravel()
            )
