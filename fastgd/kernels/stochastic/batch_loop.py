"""The compiled loop over a linear model's mini-batches, for `fit` and `Trainer`.

Kernels select the methods of two named tuples by their class, at compile time:

- A stepper has the fields `state`, `batch_size` and `unit_weight` (the reciprocal of the mean row
  weight). `take_step` computes one batch's update, and `flush` applies deferred terms.
- An observer receives each batch's scores before the update, and may adjust its learning rate.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import dispatch_method, inline, kernel
from fastgd.jit.dispatch import dispatch_by_trait
from fastgd.jit.memory import get_clamped_element
from fastgd.kernels.passes.loss_terms import fill_derivatives, sum_tile_losses
from fastgd.kernels.passes.rows import Tile, compute_scores, get_output_count
from fastgd.kernels.passes.tiles import Samples, complete_tile
from fastgd.kernels.stochastic.state import KernelState, write_model

take_step = dispatch_method("take_step")
flush = dispatch_method("flush")
observe_scores = dispatch_method("observe_scores")
adjust_learning_rate = dispatch_method("adjust_learning_rate")


class StepInputs(NamedTuple):
    """The read-only inputs of a linear model's steps, and their scratch tile."""

    samples: Samples
    loss: Any
    tile: Tile
    observer: Any


class NoObserver(NamedTuple):
    """The observer that records nothing and keeps the scheduled learning rate."""

    def observe_scores(
        self,
        inputs: StepInputs,
        row_order: np.ndarray,
        start: int,
        row_count: int,
        multiplier: float,
    ) -> float:
        """Return a statistic of the rows whose scores are `multiplier * inputs.tile.z`."""
        return 0.0

    def adjust_learning_rate(
        self, learning_rate: float, score_statistic: float, row_count: int
    ) -> tuple[float, bool]:
        """Return the batch's learning rate, and whether to take its step.

        `score_statistic` is the sum of `observe_scores` over the batch, times `unit_weight`.
        """
        return learning_rate, True


@kernel
def run_orders(
    stepper: Any,
    inputs: StepInputs,
    row_orders: np.ndarray,
    learning_rates: np.ndarray,
    models: np.ndarray,
) -> None:
    """Take the mini-batch steps for each row permutation in `row_orders`.

    After `row_orders[i]`, write the model to `models[i]` if `models` has that row.
    """
    step_index = 0
    for order_index in range(len(row_orders)):
        step_index = run_batches(
            stepper, inputs, row_orders[order_index], learning_rates, step_index
        )
        if order_index < len(models):
            flush(stepper)
            write_model(stepper.state, models[order_index])


@kernel
def write_flushed_model(stepper: Any, out: np.ndarray) -> None:
    """Apply the stepper's deferred terms, and write its model to `out`."""
    flush(stepper)
    write_model(stepper.state, out)


@inline
def run_batches(
    stepper: Any,
    inputs: StepInputs,
    row_order: np.ndarray,
    learning_rates: np.ndarray,
    step_index: int,
) -> int:
    """Take one step for each batch of `row_order`, and return the next step index.

    The first step uses `learning_rates[step_index]`.
    """
    for start in range(0, len(row_order), stepper.batch_size):
        row_count = min(stepper.batch_size, len(row_order) - start)
        take_step(
            stepper,
            inputs,
            row_order,
            start,
            row_count,
            get_clamped_element(learning_rates, step_index),
        )
        step_index += 1
    return step_index


@inline
def differentiate_tile(
    inputs: StepInputs,
    row_order: np.ndarray,
    start: int,
    row_count: int,
    w: np.ndarray,
    multiplier: float,
) -> float:
    """Fill `inputs.tile` with the loss derivatives at the parameters `multiplier * w`.

    The rows are `row_order[start : start + row_count]`. Return the result of `observe_scores`.
    """
    samples, loss, tile, observer = inputs
    compute_scores(samples.X, row_order, start, row_count, w, tile)
    score_statistic = observe_scores(observer, inputs, row_order, start, row_count, multiplier)
    score_count = complete_tile(samples, row_order, start, row_count, w, multiplier, loss, tile)
    fill_derivatives(loss, tile, score_count)
    return score_statistic


def _sum_tile_losses(state: KernelState, loss: Any, tile: Tile, row_count: int) -> float:
    return sum_tile_losses(loss, tile, row_count * get_output_count(state.w))


# `sum_required_losses(state, loss, tile, row_count)` returns the weighted loss sum of a completed
# tile, or 0 unless the optimizer `uses_loss`.
sum_required_losses = dispatch_by_trait(
    "uses_loss", _sum_tile_losses, lambda state, loss, tile, row_count: 0.0
)
