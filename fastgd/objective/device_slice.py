"""`DeviceSlice`: the block operations on one slice of rows, with all arrays on the device."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from fastgd.device.matrix import DeviceMatrix, RowSelector, split_row_selector
from fastgd.device.namespace import Array, compute_log_softmax, subtract_one_hot, take_rows
from fastgd.formulas.loss_terms import (
    compute_loss_curvatures,
    compute_loss_derivatives,
    compute_loss_values,
)
from fastgd.losses import Loss
from fastgd.objective.block_operations import MIN_DIVISOR, RowTerms


class DeviceArrays(NamedTuple):
    """The device arrays of a block, which have an entry for every row of X."""

    X: DeviceMatrix
    y: Array
    weight: Array | None
    offset: Array | None
    center: Array | None  # Subtracted from the columns of X. None if it is 0.
    has_intercept: bool
    padded_width: int  # The length of the parameters `w`.
    dtype: object  # The dtype of the matrix products and the losses.


class DeviceSlice:
    """Has the operations of `BlockOperations` that one pass needs, which documents them.

    Arguments and results are device arrays, and no method synchronizes with the device.

    Attributes:
        rows: The centered columns of X, without the intercept's column.
        targets: The encoded targets, shaped (rows, targets).
    """

    def __init__(
        self,
        arrays: DeviceArrays,
        rows: Array,
        targets: Array,
        weights: Array | None,
        offsets: Array | None,
        max_row_count: int,
    ) -> None:
        """Store the arrays of a slice of `arrays`. The memory limit allows `max_row_count` rows."""
        self.xp = arrays.X.xp
        self.rows = rows
        self.targets = targets
        self.offsets = offsets
        self.row_count, self.column_count = rows.shape
        self._arrays = arrays
        self._weights = weights
        self._max_row_count = max_row_count

    @classmethod
    def from_selector(cls, arrays: DeviceArrays, row_selector: RowSelector) -> DeviceSlice:
        """Read the rows of `arrays` at `row_selector`, and convert them to `arrays.dtype`."""
        xp = arrays.X.xp

        def read_values(row_values: Array | None) -> Array | None:
            if row_values is None:
                return None
            return xp.astype(take_rows(row_values, row_selector), arrays.dtype, copy=False)

        rows = arrays.X.read_rows(row_selector)
        if arrays.center is not None:
            is_promotable = rows.dtype in (xp.float32, xp.float64)
            rows = (rows if is_promotable else xp.astype(rows, arrays.center.dtype)) - arrays.center
        rows = xp.astype(rows, arrays.dtype, copy=False)
        row_values = map(read_values, (arrays.y, arrays.weight, arrays.offset))
        targets, weights, offsets = row_values
        return cls(arrays, rows, targets, weights, offsets, rows.shape[0])

    @functools.cached_property
    def weights(self) -> Array:
        return self.xp.ones_like(self.targets[:, 0]) if self._weights is None else self._weights

    def select_rows(self, row_selector: RowSelector) -> DeviceSlice:
        """Return the rows at `row_selector`: a slice, or an index array on the device."""
        rows, targets, weights, offsets = (
            None if array is None else take_rows(array, row_selector)
            for array in (self.rows, self.targets, self._weights, self.offsets)
        )
        return DeviceSlice(self._arrays, rows, targets, weights, offsets, self._max_row_count)

    # Losses.

    def sum_losses(self, loss: Loss, stacked_parameters: Array) -> Array:
        xp = self.xp
        if stacked_parameters.ndim == 2:  # One product scores all models that have one output.
            z = self._compute_scores(loss, stacked_parameters.T)
            return self._sum_rows(self._apply_weights(compute_loss_values(loss, z, self.targets)))
        loss_sums = [
            self._sum_loss_values(loss, self._compute_scores(loss, stacked_parameters[i, ...]))
            for i in range(stacked_parameters.shape[0])
        ]
        return xp.stack(loss_sums)

    def sum_loss_and_gradient(self, loss: Loss, w: Array) -> tuple[Array, Array]:
        z = self._compute_scores(loss, w)
        loss_sum = self._sum_loss_values(loss, z)
        return loss_sum, self.xp.reshape(self.rmatvec(self._compute_derivatives(loss, z)), w.shape)

    def sum_gradient(self, loss: Loss, w: Array) -> Array:
        """Return the gradient of the weighted sum of `loss` at the matrix `w`."""
        return self.rmatvec(self._compute_derivatives(loss, self._compute_scores(loss, w)))

    def compute_row_terms(
        self,
        loss: Loss,
        w: Array,
        should_return_scores: bool = False,
        scale: Array = None,
        should_return_norms: bool = False,
        should_return_diagonal: bool = False,
    ) -> RowTerms:
        """Return the `RowTerms` at `w`, in which a term that is not requested is None."""
        xp = self.xp
        z = self._compute_scores(loss, w)
        derivatives = self._compute_derivatives(loss, z)
        curvature = self._compute_curvature(loss, z)
        scores: Array = z if should_return_scores else None
        row_norms: Array = None
        hessian_diagonal: Array = None
        if should_return_norms or should_return_diagonal:
            squared_block = self._square_scaled_rows(scale)
            if should_return_norms:
                row_norms = squared_block.matvec(xp.ones_like(scale))
            if should_return_diagonal:
                hessian_diagonal = xp.reshape(squared_block.rmatvec(curvature), w.shape)
        return RowTerms(
            self._sum_loss_values(loss, z),
            xp.reshape(self.rmatvec(derivatives), w.shape),
            xp.sum(abs(derivatives)),
            curvature,
            scores,
            row_norms,
            hessian_diagonal,
        )

    def compute_curvature(self, loss: Loss, w: Array) -> Array:
        return self._compute_curvature(loss, self._compute_scores(loss, w))

    # Linear algebra.

    def matvec(self, w: Array) -> Array:
        products = self.rows @ w[: self.column_count, ...]
        if self._arrays.has_intercept:
            products += w[self.column_count, ...]
        return products

    def rmatvec(self, v: Array) -> Array:
        xp = self.xp
        sums = [self.rows.T @ v]
        if self._arrays.has_intercept:
            sums.append(xp.sum(v, axis=0, keepdims=True))
        if zero_count := self._arrays.padded_width - self.column_count - self._arrays.has_intercept:
            sums.append(xp.zeros((zero_count, *v.shape[1:]), dtype=v.dtype, device=v.device))
        return xp.concat(sums)

    def compute_squared_norms(self, scale: Array) -> Array:
        return self._square_scaled_rows(scale).matvec(self.xp.ones_like(scale))

    def to_dense(self, scale: Array, column_indices: Array | None = None) -> Array:
        xp = self.xp
        intercept_column = xp.full_like(self.targets[:, :1], float(self._arrays.has_intercept))
        dense_rows = xp.concat([self.rows, intercept_column], axis=1)
        dense_rows *= scale[: self.column_count + 1]
        if column_indices is None or column_indices.shape[0] == self.column_count + 1:
            return dense_rows
        return xp.take(dense_rows, column_indices, axis=1)

    def compute_gram(
        self, weights: Array, scale: Array, column_indices: Array | None = None
    ) -> Array:
        dense_rows = self.to_dense(scale, column_indices)
        dense_rows *= self.xp.sqrt(weights)[:, None]
        return dense_rows.T @ dense_rows

    def compute_softmax_gram(self, class_weights: Array, scale: Array, is_sampled: bool) -> Array:
        """Return the softmax Hessian. All rows are used, even if `is_sampled`.

        The block of classes `a != b` is `-Z' diag(q_a q_b / sum(q)) Z`. A diagonal block is minus
        the sum of its row's other blocks, which has no cancellation.
        """
        xp = self.xp
        class_count = class_weights.shape[1]
        order = (self.column_count + 1) * class_count
        pair_factors = class_weights / xp.sqrt(self._sum_class_weights(class_weights))
        pair_gram: Array = 0.0
        for row_slice in self._split_rows(order):
            dense_rows = self.select_rows(row_slice).to_dense(scale)
            factors = dense_rows[:, :, None] * pair_factors[row_slice, None, :]
            factors = xp.reshape(factors, (factors.shape[0], order))
            pair_gram += factors.T @ factors
        identity = xp.eye(class_count, dtype=scale.dtype, device=scale.device)[:, None, :]
        gram = xp.reshape(pair_gram, (self.column_count + 1, class_count) * 2)
        gram *= identity - 1
        gram -= identity * xp.sum(gram, axis=3, keepdims=True)
        return xp.reshape(gram, (order, order))

    def compute_hessian_products(self, curvature: Array, directions: Array) -> tuple[Array, Array]:
        xp = self.xp
        padded_width, class_count, direction_count = directions.shape
        score_count = class_count * direction_count
        flat_directions = xp.reshape(directions, (padded_width, score_count))
        gram_products = xp.zeros_like(flat_directions)
        for row_slice in self._split_rows(2 * score_count):
            block = self.select_rows(row_slice)
            delta_shape = block.row_count, class_count, direction_count
            deltas = xp.reshape(block.matvec(flat_directions), delta_shape)
            if class_count > 1:
                deltas = self._center_score_deltas(deltas, curvature[row_slice, :])
            deltas *= curvature[row_slice, :, None]
            gram_products += block.rmatvec(xp.reshape(deltas, (block.row_count, score_count)))
        stacked_shape = padded_width * class_count, direction_count
        inner_products = xp.reshape(directions, stacked_shape).T @ xp.reshape(
            gram_products, stacked_shape
        )
        return gram_products, (inner_products + inner_products.T) / 2

    def _center_score_deltas(self, deltas: Array, class_weights: Array) -> Array:
        """Return `deltas`, shaped (rows, classes, vectors), minus their weighted class means."""
        xp = self.xp
        # Subtracting the score delta of the maximum-weight class avoids cancellation.
        class_indices = xp.argmax(class_weights, axis=1)[:, None, None]
        deltas = deltas - xp.take_along_axis(deltas, class_indices, axis=1)
        class_fractions = class_weights / self._sum_class_weights(class_weights)
        deltas -= class_fractions[:, None, :] @ deltas
        return deltas

    def _sum_class_weights(self, class_weights: Array) -> Array:
        """Return the row sums of `class_weights` as a column, with `MIN_DIVISOR` in place of 0."""
        return self.xp.clip(self.xp.sum(class_weights, axis=1, keepdims=True), MIN_DIVISOR)

    def _split_rows(self, values_per_row: int) -> Iterator[slice]:
        """Yield slices whose `values_per_row` values per row take no more memory than `rows`."""
        size_ratio = math.ceil(values_per_row / (self.column_count + 1))
        return split_row_selector(slice(0, self.row_count), self._max_row_count // size_ratio or 1)

    def _square_scaled_rows(self, scale: Array) -> DeviceSlice:
        """Return the slice of the squares of `rows * scale`. The intercept's scale must be 1."""
        squares = self.rows * scale[: self.column_count]
        squares *= squares
        return DeviceSlice(self._arrays, squares, self.targets, None, None, self._max_row_count)

    # The terms of each row. Under the softmax, `z` contains log-probabilities.

    def _compute_scores(self, loss: Loss, w: Array) -> Array:
        z = self.matvec(w if w.ndim == 2 else w[:, None])
        if self.offsets is not None:
            z += self.offsets
        return compute_log_softmax(z) if loss.couples_outputs else z

    def _sum_loss_values(self, loss: Loss, z: Array) -> Array:
        xp = self.xp
        if loss.couples_outputs:
            loss_values = -xp.take_along_axis(z, self._class_indices, axis=1)
        else:
            loss_values = compute_loss_values(loss, z, self._expand_targets(z))
        return xp.sum(self._apply_weights(loss_values), dtype=xp.float64)

    def _compute_derivatives(self, loss: Loss, z: Array) -> Array:
        if not loss.couples_outputs:
            return self._apply_weights(compute_loss_derivatives(loss, z, self._expand_targets(z)))
        derivatives = subtract_one_hot(self.xp.exp(z), self._class_indices)
        if self._weights is not None:  # The derivatives are finite, so no mask is needed.
            derivatives *= self._weights[:, None]
        return derivatives

    def _compute_curvature(self, loss: Loss, z: Array) -> Array:
        if not loss.couples_outputs:
            return self._apply_weights(compute_loss_curvatures(loss, z, self._expand_targets(z)))
        probabilities = self.xp.exp(z)
        return self._apply_weights(probabilities * (1 - probabilities))

    @functools.cached_property
    def _class_indices(self) -> Array:
        """The class index of each row, shaped (rows, 1)."""
        return self.xp.astype(self.targets, self.xp.int64)

    def _expand_targets(self, z: Array) -> Array:
        """Return targets shaped like `z`. Class indices become one-vs-rest labels of 1 and -1."""
        xp = self.xp
        if self.targets.shape[1] == z.shape[1]:
            return self.targets
        all_indices = xp.arange(z.shape[1], dtype=z.dtype, device=z.device)
        return 2 * xp.astype(self.targets == all_indices, z.dtype) - 1

    def _apply_weights(self, row_values: Array) -> Array:
        """Return `row_values` times the row weights, and 0 for a weight of 0 despite overflow."""
        if self._weights is None:
            return row_values
        weights = self._weights[:, None]
        return self.xp.where(weights > 0, weights * row_values, 0.0)

    def _sum_rows(self, row_values: Array) -> Array:
        return self.xp.sum(row_values, axis=0, dtype=self.xp.float64)
