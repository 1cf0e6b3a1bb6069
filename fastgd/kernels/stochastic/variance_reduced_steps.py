"""The steps of SAGA and SVRG for a linear model, whose row gradients are `dz[i] * X[i]`.

Both store a derivative `a[i]` for each row, and `mean_gradient`, the mean of `a[i] * X[i]`. A step
descends along the batch's mean of `(dz[i] - a[i]) * X[i]`, plus `mean_gradient`. SAGA then stores
`dz[i]`, whereas SVRG stores the derivatives of all rows once per epoch. A partial batch takes a
proportionally shorter step, so that no row has a larger effect than the learning rate allows.

The steppers have the interface that `batch_loop` describes, and support no observer or clipping.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.functions import clip, soft_threshold
from fastgd.jit.memory import (
    disable_loop_unrolling,
    flatten,
    get_clamped_element,
    load,
    prefetch,
    store,
)
from fastgd.jit.simd import LANES, broadcast_to_vector
from fastgd.kernels.passes.rows import (
    accumulate,
    copy_and_score_row,
    get_entry,
    get_entry_range,
    get_output_count,
)
from fastgd.kernels.passes.tiles import compute_row_derivative
from fastgd.kernels.stochastic.batch_loop import StepInputs, differentiate_tile
from fastgd.kernels.stochastic.dense_update import update_all_parameters
from fastgd.kernels.stochastic.lazy_steps import get_penalty
from fastgd.kernels.stochastic.state import KernelState, count_update
from fastgd.kernels.stochastic.update import PenaltyTerms

_NO_PENALTY = (0.0, 0.0, 0.0, -np.inf, np.inf)
_PREFETCH_DISTANCE = 32  # The number of rows by which stored derivatives are prefetched.
# Columns of `SparseStepper.step_sizes`.
ROW_STEP_COLUMN = 0
MEAN_STEP_COLUMN = 1


class StoredGradients(NamedTuple):
    """The control variates of a variance-reduced method."""

    derivatives: np.ndarray  # The weighted derivative `a` of each row and output.
    mean_gradient: np.ndarray  # Flat, like the parameters.
    # The weight of one row in `mean_gradient`, or 0 if steps do not replace `derivatives`.
    row_fraction: float


class DenseBatchStepper(NamedTuple):
    """Updates every parameter after each batch of dense rows."""

    state: KernelState
    batch_size: int
    unit_weight: float
    stored: StoredGradients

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
        tile_start = start
        while tile_start < start + row_count:
            tile_row_count = min(len(tile.scores), start + row_count - tile_start)
            _compute_differences(self, inputs, row_order, tile_start, tile_row_count)
            accumulate(
                inputs.samples.X, row_order, tile_start, tile_row_count, tile, 1.0, state.gradient
            )
            tile_start += tile_row_count
        gradient = flatten(state.gradient)
        _add_mean_gradient(self.stored, gradient, self.unit_weight, row_count)
        update_all_parameters(
            state, gradient, 1.0, learning_rate * row_count / self.batch_size, 0.0
        )
        for j in range(0, len(gradient), LANES):
            store(gradient, j, broadcast_to_vector(0.0))

    def flush(self) -> None:
        """Do nothing: this stepper defers no terms."""


class DenseSampleStepper(NamedTuple):
    """Updates every parameter after each dense row, for one output."""

    state: KernelState
    batch_size: int
    unit_weight: float
    stored: StoredGradients

    def take_step(
        self,
        inputs: StepInputs,
        row_order: np.ndarray,
        start: int,
        row_count: int,
        learning_rate: float,
    ) -> None:
        """Take one step for the row `row_order[start]`."""
        samples, loss, tile, _ = inputs
        z = copy_and_score_row(samples.X, row_order, start, tile.x, 0, self.state.w)
        derivative = compute_row_derivative(samples, row_order, start, loss, z, 1.0)
        difference = _subtract_stored_derivative(self.stored, row_order, start, 0, derivative)
        gradient = flatten(tile.x)
        _add_mean_gradient(self.stored, gradient, self.unit_weight * difference, 1)
        update_all_parameters(self.state, gradient, 1.0, learning_rate, 0.0)

    def flush(self) -> None:
        """Do nothing: this stepper defers no terms."""


class SparseStepper(NamedTuple):
    """Updates only the columns of each sparse row (Pedregosa, Leblond and Lacoste-Julien, 2017).

    `mean_gradient` and the penalties are divided by the fraction of the rows that contain the
    column, which makes the step unbiased. L2 is applied with L1, by the proximal operator. The
    rows of a batch are scored together, and then applied in sequence. The tile must hold a batch.
    """

    state: KernelState
    batch_size: int
    unit_weight: float
    stored: StoredGradients
    # For each flat parameter: the product of its scales, and that divided by its column's fraction.
    step_sizes: np.ndarray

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
        row_rate = learning_rate / self.batch_size
        _compute_differences(self, inputs, row_order, start, row_count)
        batch_indices = row_order[start : start + row_count]
        # Each call is compiled for its constant last argument.
        if state.penalties.shape[1] or state.counters[0].sum_factor:
            _apply_sparse_rows(self, inputs, batch_indices, row_rate, True)
        else:
            _apply_sparse_rows(self, inputs, batch_indices, row_rate, False)
        count_update(self.state, 1.0)

    def flush(self) -> None:
        """Do nothing: this stepper defers no terms."""


@kernel
def store_derivatives(
    inputs: StepInputs,
    row_indices: np.ndarray,
    w: np.ndarray,
    derivatives: np.ndarray,
    gradient_sum: np.ndarray,
) -> None:
    """Write the weighted `derivatives` of `row_indices` at `w`, and add up their gradients."""
    tile = inputs.tile
    output_count = get_output_count(w)
    for start in range(0, len(row_indices), len(tile.scores)):
        row_count = min(len(tile.scores), len(row_indices) - start)
        differentiate_tile(inputs, row_indices, start, row_count, w, 1.0)
        accumulate(inputs.samples.X, row_indices, start, row_count, tile, 1.0, gradient_sum)
        for tile_row_index in range(row_count):
            for output_index in range(output_count):
                derivative = tile.dz[tile_row_index * output_count + output_index]
                derivatives[row_indices[start + tile_row_index], output_index] = derivative


@kernel
def count_column_entries(X: Any, row_indices: np.ndarray, entry_counts: np.ndarray) -> None:
    """Add each column's number of entries in the sparse rows `row_indices` to `entry_counts`."""
    for row_index in row_indices:
        for entry_index in get_entry_range(X, row_index):
            entry_counts[get_entry(X, row_index, entry_index)[0]] += 1


@inline
def _compute_differences(
    stepper: Any, inputs: StepInputs, row_order: np.ndarray, start: int, row_count: int
) -> None:
    """Fill `inputs.tile.dz` with `dz - a` for the rows `row_order[start : start + row_count]`."""
    dz = inputs.tile.dz
    output_count = get_output_count(stepper.state.w)
    differentiate_tile(inputs, row_order, start, row_count, stepper.state.w, 1.0)
    for tile_row_index in range(row_count):
        for output_index in range(output_count):
            score_index = np.uintp(tile_row_index * output_count + output_index)
            dz[score_index] = _subtract_stored_derivative(
                stepper.stored, row_order, start + tile_row_index, output_index, dz[score_index]
            )


@inline
def _subtract_stored_derivative(
    stored: StoredGradients,
    row_order: np.ndarray,
    order_index: int,
    output_index: int,
    derivative: float,
) -> float:
    """Return `derivative` minus the stored one of `row_order[order_index]`, which SAGA replaces."""
    prefetched_row_index = get_clamped_element(row_order, order_index + _PREFETCH_DISTANCE)
    prefetch(stored.derivatives, (prefetched_row_index, output_index))
    index = get_clamped_element(row_order, order_index), np.uintp(output_index)
    difference = derivative - stored.derivatives[index]
    if stored.row_fraction:
        stored.derivatives[index] = derivative
    return difference


@inline
def _add_mean_gradient(
    stored: StoredGradients, gradient: np.ndarray, gradient_factor: float, row_count: int
) -> None:
    """Replace `gradient` by the variance-reduced estimate, and update `stored.mean_gradient`.

    `gradient_factor * gradient` is the sum of `(dz - a) * X` over a batch of `row_count` rows.
    """
    batch_factor = gradient_factor / row_count
    mean_factor = gradient_factor * stored.row_fraction
    for j in range(0, len(stored.mean_gradient), LANES):
        gradient_change = load(gradient, j)
        mean_gradient = load(stored.mean_gradient, j)
        store(gradient, j, mean_gradient + batch_factor * gradient_change)
        store(stored.mean_gradient, j, mean_gradient + mean_factor * gradient_change)


@inline
def _apply_sparse_rows(
    stepper: SparseStepper,
    inputs: StepInputs,
    row_indices: np.ndarray,
    row_rate: float,
    has_all_terms: bool,
) -> None:
    """Update the columns of each of `row_indices` in turn, for the differences in `inputs.tile`.

    Unless `has_all_terms`, the penalties are uniform, and there are no bounds and no averaging.
    """
    X = inputs.samples.X
    state = stepper.state
    output_count = np.uintp(get_output_count(state.w))
    for tile_row_index in range(len(row_indices)):
        row_index = row_indices[tile_row_index]
        for output_index in range(output_count):
            difference = (
                stepper.unit_weight
                * inputs.tile.dz[np.uintp(tile_row_index) * output_count + output_index]
            )
            for entry_index in get_entry_range(X, row_index):
                column_index, x = get_entry(X, row_index, entry_index)
                index = np.uintp(column_index) * output_count + output_index
                penalty = (
                    get_penalty(state, index)
                    if has_all_terms
                    else (state.l1, state.l2, 0.0, -np.inf, np.inf)
                )
                _update_parameter(stepper, index, x * difference, row_rate, penalty, has_all_terms)
                disable_loop_unrolling()
            index = np.uintp(X.column_count) * output_count + output_index
            intercept_change = X.intercept_entry * difference
            _update_parameter(
                stepper, index, intercept_change, row_rate, _NO_PENALTY, has_all_terms
            )


@inline
def _update_parameter(
    stepper: SparseStepper,
    index: Any,
    gradient_change: float,
    row_rate: float,
    penalty: PenaltyTerms,
    has_all_terms: bool,
) -> None:
    """Update the flat parameter `index` for one row, whose `(dz - a) * x` is `gradient_change`."""
    state = stepper.state
    stored = stepper.stored
    w = flatten(state.w)
    sum_offset = flatten(state.sum_offset)
    l1, l2, _, lower_bound, upper_bound = penalty
    row_step = row_rate * stepper.step_sizes[index, ROW_STEP_COLUMN]
    mean_step = row_rate * stepper.step_sizes[index, MEAN_STEP_COLUMN]
    mean_gradient = stored.mean_gradient[index]
    old_w = w[index]
    new_w = old_w - row_step * gradient_change - mean_step * mean_gradient
    if state.l1 or has_all_terms:
        new_w = soft_threshold(new_w, mean_step * l1)
    new_w /= 1 + mean_step * l2
    if has_all_terms:
        new_w = clip(new_w, lower_bound, upper_bound)
        sum_factor = state.counters[0].sum_factor
        if sum_factor:
            sum_offset[index] -= sum_factor * (new_w - old_w)
    w[index] = new_w
    if stored.row_fraction:
        stored.mean_gradient[index] = mean_gradient + stored.row_fraction * gradient_change
