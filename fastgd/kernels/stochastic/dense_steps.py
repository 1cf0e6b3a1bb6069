"""Steppers that update every parameter at each step. `batch_loop` describes their interface."""

from typing import NamedTuple

import numpy as np

from fastgd.jit import inline
from fastgd.jit.dispatch import dispatch_by_trait
from fastgd.jit.memory import flatten, load, load_clipped, store
from fastgd.jit.simd import LANES, broadcast_to_vector
from fastgd.kernels.passes.loss_terms import fill_derivatives
from fastgd.kernels.passes.rows import accumulate, copy_and_score_row
from fastgd.kernels.passes.tiles import complete_tile, compute_row_derivative
from fastgd.kernels.stochastic.batch_loop import (
    StepInputs,
    adjust_learning_rate,
    differentiate_tile,
    observe_scores,
    sum_required_losses,
)
from fastgd.kernels.stochastic.dense_update import update_all_parameters
from fastgd.kernels.stochastic.state import KernelState

_UNROLL_COUNT = 4  # The number of independent sums in `_write_row_scores`.


class BatchStepper(NamedTuple):
    """Accumulates a batch's gradient one tile at a time, then updates every parameter."""

    state: KernelState
    batch_size: int
    unit_weight: float

    def take_step(
        self,
        inputs: StepInputs,
        row_order: np.ndarray,
        start: int,
        row_count: int,
        learning_rate: float,
    ) -> None:
        """Take one step for the rows `row_order[start : start + row_count]`."""
        state = self.state
        tile = inputs.tile
        score_statistic = 0.0
        loss_sum = 0.0
        tile_start = start
        while tile_start < start + row_count:
            tile_row_count = min(len(tile.scores), start + row_count - tile_start)
            score_statistic += differentiate_tile(
                inputs, row_order, tile_start, tile_row_count, state.w, 1.0
            )
            loss_sum += sum_required_losses(state, inputs.loss, inputs.tile, tile_row_count)
            accumulate(
                inputs.samples.X, row_order, tile_start, tile_row_count, tile, 1.0, state.gradient
            )
            tile_start += tile_row_count
        gradient = flatten(state.gradient)
        learning_rate, should_step = adjust_learning_rate(
            inputs.observer, learning_rate, self.unit_weight * score_statistic, row_count
        )
        if should_step:
            mean_factor = self.unit_weight / row_count
            update_all_parameters(
                state, gradient, mean_factor, learning_rate, mean_factor * loss_sum
            )
        for j in range(0, len(gradient), LANES):
            store(gradient, j, broadcast_to_vector(0.0))

    def flush(self) -> None:
        """Do nothing: this stepper defers no terms."""


class SampleStepper(NamedTuple):
    """Steps on one dense row with one output, whose gradient is a multiple of the row."""

    state: KernelState
    batch_size: int
    unit_weight: float

    def take_step(
        self,
        inputs: StepInputs,
        row_order: np.ndarray,
        start: int,
        row_count: int,
        learning_rate: float,
    ) -> None:
        """Take one step for the row `row_order[start]`."""
        samples, loss, tile, observer = inputs
        z = copy_and_score_row(samples.X, row_order, start, tile.x, 0, self.state.w)
        tile.z[0] = z
        score_statistic = observe_scores(observer, inputs, row_order, start, 1, 1.0)
        derivative = compute_row_derivative(samples, row_order, start, loss, z, self.unit_weight)
        learning_rate, should_step = adjust_learning_rate(
            observer, learning_rate, self.unit_weight * score_statistic, 1
        )
        if should_step:
            row_loss = self.unit_weight * _compute_required_loss(
                self.state, inputs, row_order, start
            )
            update_all_parameters(self.state, flatten(tile.x), derivative, learning_rate, row_loss)

    def flush(self) -> None:
        """Do nothing: this stepper defers no terms."""


class OuterProductStepper(NamedTuple):
    """Steps on one dense row with several outputs, whose gradient is an outer product."""

    state: KernelState
    batch_size: int
    unit_weight: float
    gradient: np.ndarray  # A flat buffer of at least `state.w.size + LANES` elements.

    def take_step(
        self,
        inputs: StepInputs,
        row_order: np.ndarray,
        start: int,
        row_count: int,
        learning_rate: float,
    ) -> None:
        """Take one step for the row `row_order[start]`."""
        samples, loss, tile, observer = inputs
        w = self.state.w
        copy_and_score_row(samples.X, row_order, start, tile.x, 0, None)
        _write_row_scores(flatten(tile.x), w, tile.z)
        score_statistic = observe_scores(observer, inputs, row_order, start, 1, 1.0)
        fill_derivatives(
            loss, tile, complete_tile(samples, row_order, start, 1, w, 1.0, loss, tile)
        )
        learning_rate, should_step = adjust_learning_rate(
            observer, learning_rate, self.unit_weight * score_statistic, 1
        )
        if should_step:
            row_loss = self.unit_weight * sum_required_losses(self.state, loss, tile, 1)
            _write_outer_product(flatten(tile.x), tile.dz, w.shape, self.gradient)
            update_all_parameters(
                self.state, self.gradient, self.unit_weight, learning_rate, row_loss
            )

    def flush(self) -> None:
        """Do nothing: this stepper defers no terms."""


@inline
def _write_row_scores(x: np.ndarray, w: np.ndarray, out: np.ndarray) -> None:
    """Write `x[: len(w)] @ w` to `out`, padded to whole vectors. `len(w)` is a multiple of 4."""
    for output_index in range(0, w.shape[1], LANES):
        sum0 = broadcast_to_vector(0.0)
        sum1 = broadcast_to_vector(0.0)
        sum2 = broadcast_to_vector(0.0)
        sum3 = broadcast_to_vector(0.0)
        for j in range(0, len(w), _UNROLL_COUNT):
            sum0 += x[np.uintp(j)] * load_clipped(w, (j, output_index))
            sum1 += x[np.uintp(j + 1)] * load_clipped(w, (j + 1, output_index))
            sum2 += x[np.uintp(j + 2)] * load_clipped(w, (j + 2, output_index))
            sum3 += x[np.uintp(j + 3)] * load_clipped(w, (j + 3, output_index))
        store(out, output_index, (sum0 + sum1) + (sum2 + sum3))


@inline
def _write_outer_product(
    x: np.ndarray, dz: np.ndarray, shape: tuple[int, ...], out: np.ndarray
) -> None:
    """Write `outer(x[: shape[0]], dz[: shape[1]])` to the flat `out`.

    The last vector of each row extends into the next row, which overwrites it. This is faster than
    a masked store.
    """
    for j in range(shape[0]):
        for output_index in range(0, shape[1], LANES):
            store(out, j * shape[1] + output_index, x[j] * load(dz, output_index))


def _compute_row_loss(
    state: KernelState, inputs: StepInputs, row_order: np.ndarray, start: int
) -> float:
    """Return the weighted loss of the row `row_order[start]`, whose score is `inputs.tile.z[0]`."""
    complete_tile(inputs.samples, row_order, start, 1, state.w, 1.0, inputs.loss, inputs.tile)
    return sum_required_losses(state, inputs.loss, inputs.tile, 1)


_compute_required_loss = dispatch_by_trait(
    "uses_loss", _compute_row_loss, lambda state, inputs, row_order, start: 0.0
)
