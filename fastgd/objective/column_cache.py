"""`ColumnCache`: a column-major copy of a changing subset of the columns, with their Hessian.

A column keeps its slot while it remains in the subset. A change of the subset therefore copies only
the new columns, and computes only their rows of the Hessian.
"""

import math
from typing import NamedTuple

import numpy as np

from fastgd.data.block import partition_rows
from fastgd.data.matrix import DenseMatrix
from fastgd.jit.dispatch import CachedKernel
from fastgd.jit.memory import PADDING_MULTIPLE, allocate_aligned_zeros, round_up_to_padding
from fastgd.kernels.passes import columns as kernels
from fastgd.objective.curvature_floor import add_curvature_floor
from fastgd.objective.problem import Problem, compute_loss_terms
from fastgd.runtime.partitioning import split_range
from fastgd.runtime.thread_pool import map_reduce_ordered

# Costs, in the units of `Dataset.pass_cost`.
_LOSS_COST = 40  # The loss and the derivative of one row.
_PRODUCT_COST = 1 / 8  # One multiplication in a matrix product.
_COPY_COST = 10  # Copying one value.
_SHARD_COST_FACTOR = 2  # Increases the number of shards of a pass, whose dispatch has a low cost.

_GROWTH_FACTOR = 3  # The ratio of a new capacity to the number of slots that it must have.
_MIN_SLICE_ROW_COUNT = 512  # BLAS needs this many rows to reach its full throughput.
_SLICE_VALUE_COUNT = 32_768  # The size of a temporary array that remains in the CPU cache.
_MIN_SHARD_COLUMN_COUNT = 512  # `X' V` is partitioned by columns if X has twice this many.
_MAX_SHARD_VALUE_COUNT = 2_000_000  # The target size of a shard of columns of X.

_EMPTY = np.empty(0)
NO_COLUMNS = kernels.Columns(np.empty((0, 0)), _EMPTY, _EMPTY, _EMPTY, _EMPTY, _EMPTY, 0, _EMPTY)
_COMPUTE_LOSS_AND_GRADIENT = CachedKernel(kernels.compute_loss_and_gradient)


class StackedGradients(NamedTuple):
    """The mean losses of several points, and their gradients as the columns of an array."""

    mean_losses: np.ndarray
    gradients: np.ndarray
    max_curvature: float = math.nan  # The maximum over the rows and points, if it is computed.


def is_in_host_memory(problem: Problem) -> bool:
    """Return whether all rows of `problem` are in host memory, as `ColumnCache` requires."""
    return problem.data.is_in_memory and problem.data.is_on_host


class ColumnCache:
    """A copy of some columns of a `problem` with one output, whose rows are in host memory.

    Parameters have an entry for each of `column_indices`, followed by the intercept and padding.

    Attributes:
        column_indices: The index in `problem` of the column in each slot.
        columns: The cached columns, in the format of the kernels.
        curvature: The weighted curvatures of the rows for `compute_hessian`, or None.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.column_indices = np.empty(0, np.intp)
        self.curvature: np.ndarray | None = None
        self._block = problem.get_host_block()
        self._row_count = self._block.row_count
        padded_row_count = round_up_to_padding(self._row_count)
        y, weights, offsets, reference_scores, scores = allocate_aligned_zeros(5, padded_row_count)
        y[: self._row_count] = self._block.targets[:, 0]
        weights[: self._row_count] = self._block.weights / problem.data.total_weight
        if (block_offsets := self._block.offsets) is not None:
            offsets[: self._row_count] = block_offsets[:, 0]
        self._slots = np.empty((0, padded_row_count))
        loss_pointer = kernels.get_loss_pointer(problem.loss)
        self.columns = kernels.Columns(
            self._slots, y, weights, offsets, reference_scores, scores, *loss_pointer
        )
        self._hessian = np.empty((0, 0))
        self._is_in_hessian = np.empty(0, bool)  # Whether each slot's row of `_hessian` is valid.

    def select_columns(self, column_indices: np.ndarray) -> None:
        """Cache the sorted `column_indices`, and keep other columns in any remaining slots."""
        cached_count = len(self.column_indices)
        is_new = np.zeros(self.problem.data.column_count, bool)
        is_new[column_indices] = True
        free_slot_indices = np.flatnonzero(~is_new[self.column_indices])
        is_new[self.column_indices] = False
        new_indices = is_new.nonzero()[0]
        added_count = max(len(new_indices) - len(free_slot_indices), 0)
        slot_count = cached_count + added_count
        slot_indices = np.append(free_slot_indices, np.arange(cached_count, slot_count))
        slot_indices = slot_indices[: len(new_indices)]
        self._resize_slots(slot_count)
        self.column_indices[slot_indices] = new_indices
        self._is_in_hessian[slot_indices] = False
        self._copy_columns(new_indices, slot_indices)

    def _resize_slots(self, slot_count: int) -> None:
        """Increase the number of slots to `slot_count`, and write the intercept's column."""
        cached_count = len(self.column_indices)
        if slot_count >= len(self._slots):
            capacity = min(_GROWTH_FACTOR * slot_count, self.problem.data.column_count) + 1
            self._slots = allocate_aligned_zeros(capacity, self._slots.shape[1])
            self._slots[:cached_count] = self.columns.XT[:cached_count]
        self._slots[slot_count, : self._row_count] = self.problem.has_intercept
        self.columns = self.columns._replace(XT=self._slots[: slot_count + 1])
        self.column_indices = np.resize(self.column_indices, slot_count)
        self._is_in_hessian = np.resize(self._is_in_hessian, slot_count)

    def _copy_columns(self, column_indices: np.ndarray, slot_indices: np.ndarray) -> None:
        """Copy the centered columns `column_indices` to `slot_indices`."""
        problem = self.problem
        design = self._block.design
        if problem.data.is_sparse:
            parameter_indices = np.append(column_indices, problem.data.column_count)
            rows = design.to_dense(np.ones(problem.shape), parameter_indices)
            self._slots[slot_indices, : self._row_count] = rows[:, :-1].T
            return
        arguments = design.values, design.row_indices, column_indices, design.center, slot_indices
        map_reduce_ordered(
            lambda shard: kernels.copy_transposed(*arguments, shard.start, shard.stop, self._slots),
            partition_rows(self._row_count, _COPY_COST * len(column_indices), 0),
            problem.data.threads,
        )

    def evaluate(self, w: np.ndarray) -> tuple[float, np.ndarray, float]:
        """Return the mean loss at `w`, its gradient, and the maximum change of any score.

        The change is measured from the last call of `update_curvature`.
        """

        def sum_shard(shard: slice) -> tuple[float, np.ndarray, list[float]]:
            gradient = np.zeros(len(w))
            start = PADDING_MULTIPLE * shard.start
            stop = PADDING_MULTIPLE * shard.stop
            arguments = self.columns, start, stop, w, gradient
            loss_sum, max_change = _COMPUTE_LOSS_AND_GRADIENT.call(None, *arguments)
            return loss_sum, gradient, [max_change]

        line_count = len(self.columns.y) // PADDING_MULTIPLE
        line_cost = _SHARD_COST_FACTOR * PADDING_MULTIPLE * (len(w) + _LOSS_COST)
        shards = partition_rows(line_count, line_cost, len(w))
        threads = self.problem.data.threads
        mean_loss, gradient, max_changes = map_reduce_ordered(sum_shard, shards, threads)
        return mean_loss, gradient, max(max_changes)

    def update_curvature(self, w: np.ndarray) -> None:
        """Set `curvature` to its value at `w`, which invalidates the whole Hessian."""
        row_slice = slice(self._row_count)
        z = self._compute_scores(w[:, None], row_slice)
        self.columns.reference_scores[row_slice] = z[:, 0]
        curvature = self._compute_loss_terms(z, row_slice)[2, :, 0]
        curvature = add_curvature_floor(self.problem.loss, curvature)
        self.curvature = curvature * self.columns.weights[row_slice]
        self._is_in_hessian[:] = False

    def compute_hessian(self) -> np.ndarray:
        """Return the Hessian for `curvature`, with the intercept last and without padding."""
        slot_count = len(self.column_indices)
        new_indices = np.flatnonzero(~self._is_in_hessian)
        if 2 * len(new_indices) > slot_count:
            self._hessian = self._multiply_columns(None)
        elif len(new_indices):
            previous_hessian = self._hessian[:-1, :-1]
            self._hessian = np.empty((slot_count + 1, slot_count + 1))
            self._hessian[: len(previous_hessian), : len(previous_hessian)] = previous_hessian
            new_indices = np.append(new_indices, slot_count)
            new_rows = self._multiply_columns(new_indices)
            self._hessian[new_indices] = new_rows
            self._hessian[:, new_indices] = new_rows.T
        self._is_in_hessian[:] = True
        return self._hessian

    def _multiply_columns(self, slot_indices: np.ndarray | None) -> np.ndarray:
        """Return the rows `slot_indices` of the Hessian, or all rows if it is None."""
        XT = self.columns.XT
        assert self.curvature is not None
        row_factors = np.sqrt(self.curvature) if slot_indices is None else self.curvature
        result_row_count = len(XT) if slot_indices is None else len(slot_indices)

        def multiply_slice(row_slice: slice) -> np.ndarray:
            if slot_indices is None:  # NumPy computes half of this symmetric product.
                weighted_columns = XT[:, row_slice] * row_factors[row_slice]
                return weighted_columns @ weighted_columns.T
            return XT[slot_indices, row_slice] * row_factors[row_slice] @ XT[:, row_slice].T

        def multiply_shard(shard: slice) -> np.ndarray:
            first_slice, *other_slices = _split_rows(shard, result_row_count)
            product = multiply_slice(first_slice)
            for row_slice in other_slices:
                product += multiply_slice(row_slice)
            return product

        result_size = result_row_count * len(XT)
        row_cost = _PRODUCT_COST * result_size / (1 + (slot_indices is None)) + len(XT)
        shards = partition_rows(self._row_count, row_cost, result_size)
        return map_reduce_ordered(multiply_shard, shards, self.problem.data.threads)

    def compute_full_gradients(self, w_stack: np.ndarray) -> StackedGradients:
        """Return the gradient in `problem` for each column of `w_stack`.

        X must be dense, and `w_stack` must have a width that `rmatvec_stacked` accepts.
        """
        problem = self.problem
        stack_size = w_stack.shape[1]
        derivatives = allocate_aligned_zeros(self._row_count, stack_size)

        def differentiate_shard(shard: slice) -> tuple[np.ndarray, list[float]]:
            mean_losses = np.zeros(stack_size)
            max_curvatures = []
            for row_slice in _split_rows(shard, stack_size):
                weights = self.columns.weights[row_slice]
                z = self._compute_scores(w_stack, row_slice)
                loss_terms = self._compute_loss_terms(z, row_slice)
                mean_losses += weights @ loss_terms[0]
                np.multiply(loss_terms[1], weights[:, None], out=derivatives[row_slice])
                max_curvatures.append(loss_terms[2].max())
            return mean_losses, max_curvatures

        row_cost = stack_size * (_PRODUCT_COST * len(w_stack) + _LOSS_COST)
        shards = partition_rows(self._row_count, row_cost, 0)
        threads = problem.data.threads
        mean_losses, max_curvatures = map_reduce_ordered(differentiate_shard, shards, threads)
        problem.cost.record_passes()
        gradients = self._multiply_full_matrix(derivatives)
        return StackedGradients(mean_losses, gradients, max(max_curvatures))

    def _multiply_full_matrix(self, V: np.ndarray) -> np.ndarray:
        """Return `rmatvec_stacked(V)` for all columns of `problem`, computed by its threads."""
        design = self._block.design
        threads = self.problem.data.threads
        column_count = design.column_count
        if column_count < 2 * _MIN_SHARD_COLUMN_COUNT:
            row_cost = _PRODUCT_COST * V.shape[1] * column_count
            return map_reduce_ordered(
                lambda shard: design.select_rows(shard).rmatvec_stacked(V[shard]),
                partition_rows(self._row_count, row_cost, column_count * V.shape[1]),
                threads,
            )
        product = np.zeros((len(design.center), V.shape[1]))
        product[column_count] = self.problem.has_intercept * V.sum(axis=0)

        def multiply_shard(shard: slice) -> None:
            center = np.append(design.center[shard], np.zeros(PADDING_MULTIPLE))
            matrix = DenseMatrix(design.values[:, shard], design.row_indices, center)
            product[shard] = matrix.rmatvec_stacked(V)[:-PADDING_MULTIPLE]

        pair_count = min(
            math.ceil(self._row_count * column_count / (2 * _MAX_SHARD_VALUE_COUNT)),
            column_count // (2 * _MIN_SHARD_COLUMN_COUNT),
        )
        map_reduce_ordered(multiply_shard, split_range(column_count, 2 * pair_count), threads)
        return product

    def _compute_scores(self, w_stack: np.ndarray, row_slice: slice) -> np.ndarray:
        """Return the scores of the rows `row_slice`, for each column of `w_stack`."""
        columns = self.columns
        z = columns.XT[:, row_slice].T @ w_stack[: len(columns.XT)]
        z += columns.offsets[row_slice, None]
        return z

    def _compute_loss_terms(self, z: np.ndarray, row_slice: slice) -> np.ndarray:
        """Return `compute_loss_terms` for the stacked scores `z` of the rows `row_slice`."""
        columns = self.columns
        y = columns.y[row_slice, None].repeat(z.shape[1], axis=1)
        loss_terms = compute_loss_terms(self.problem.loss, z, y)
        loss_terms[:, columns.weights[row_slice] == 0] = 0  # The loss of such a row may overflow.
        return loss_terms


def _split_rows(shard: slice, values_per_row: int) -> list[slice]:
    """Partition `shard` into slices for matrix products, with `values_per_row` temporary values."""
    slice_length = max(_SLICE_VALUE_COUNT // values_per_row, _MIN_SLICE_ROW_COUNT, values_per_row)
    return [
        slice(start, min(start + slice_length, shard.stop))
        for start in range(shard.start, shard.stop, slice_length)
    ]
