"""`DeviceStorage`: a `Block` whose X is on a device, and the first pass over its rows."""

from typing import Any

import numpy as np
import scipy

from fastgd.data.block import Block, estimate_row_cost
from fastgd.data.statistics import Moments, compute_moments, sum_weights
from fastgd.data.validation import MAX_MAGNITUDE, check_finite
from fastgd.device.errors import make_unsupported_error
from fastgd.device.matrix import FLOAT64_BYTES, DeviceMatrix, RowSelector, split_row_selector
from fastgd.device.namespace import Array, take_rows
from fastgd.device.transfer import copy_all_to_host, copy_to_host
from fastgd.losses import Loss
from fastgd.runtime.thread_pool import ThreadCount, check_cancelled
lazy from fastgd.formulas.loss_terms import has_loss_formulas

_MOMENT_COPY_COUNT = 2.5  # The float64 copies of a slice that exist during the first pass.


class DeviceStorage(Block):
    """A `Block` whose `X` is a `DeviceMatrix`.

    The other arrays are on the host, so that validation, splits and folds are the same as for a
    host X. `X` caches their device copies.
    """

    __slots__ = ()

    @property
    def is_sparse(self) -> bool:
        return False

    def select_rows(self, row_selector: slice | np.ndarray) -> DeviceStorage:
        return self._replace(row_indices=self.row_indices[row_selector])

    def copy(self, threads: ThreadCount = 1) -> Block:
        """Return a copy of the rows `row_indices` in host memory, with a float64 X."""
        X = self.X

        def read_rows() -> np.ndarray:
            selectors = split_storage_rows(self, 2 * FLOAT64_BYTES * X.shape[1])
            return np.concatenate(
                [copy_to_host(X.read_rows(rows)) for rows in selectors], dtype=float
            )

        row_arrays = (
            array[self.row_indices] if len(array) else array
            for array in (self.y, self.weight, self.offset)
        )
        return Block.from_arrays(X.run_task(read_rows), *row_arrays)

    def take_columns(self, column_indices: np.ndarray, threads: ThreadCount = 1) -> DeviceStorage:
        """Return a view of the columns at `column_indices`."""
        return self._replace(X=self.X.take_columns(column_indices))

    def estimate_row_cost(self, output_count: int) -> float:
        return estimate_row_cost(self.X.shape[1], False, output_count)

    def split_into_shards(self, *args: Any, **kwargs: Any) -> list[Block]:
        """Return the block as one shard: the device runs each operation in parallel."""
        return [self]


def make_fittable_matrix(values: Array, loss: Loss) -> DeviceMatrix:
    """Return the device array `values` as a matrix, if its device can fit a model under `loss`."""
    X = DeviceMatrix(values)
    X.check_float64()
    if not has_loss_formulas(loss):
        raise make_unsupported_error(f"the custom loss {loss}", values)
    return X


def split_storage_rows(storage: Block, row_bytes: float) -> list[RowSelector]:
    """Return the slices of `storage` for a task that allocates `row_bytes` per row."""
    X: DeviceMatrix = storage.X
    row_selector = X.get_row_selector(storage.row_indices)
    slice_length = X.count_slice_rows(row_bytes, not isinstance(row_selector, slice))
    return list(split_row_selector(row_selector, slice_length))


def compute_device_statistics(storage: Block) -> tuple[Moments, Moments, Moments | int]:
    """Return the moments of X, y and the offset (0 if absent), and reject non-finite values."""
    x_moments = storage.X.run_task(lambda: _compute_column_moments(storage))
    offset_moments = compute_moments(storage.offset, storage) if len(storage.offset) else 0
    return x_moments, compute_moments(storage.y, storage), offset_moments


def _compute_column_moments(storage: Block) -> Moments:
    """Return the weighted moments of the columns of `storage.X`, with one transfer to the host.

    The sums are centered on the row of maximum weight, to avoid catastrophic cancellation.
    """
    X: DeviceMatrix = storage.X
    xp = X.xp
    center_index = int(storage.row_indices[storage.weights.argmax() if len(storage.weight) else 0])
    center = xp.astype(X.read_rows(slice(center_index, center_index + 1))[0, :], xp.float64)
    weights = X.get_row_values(storage.weight) if len(storage.weight) else None
    sums = xp.zeros_like(center)
    square_sums = xp.zeros_like(center)
    low = center
    high = center
    for row_selector in split_storage_rows(
        storage, _MOMENT_COPY_COUNT * FLOAT64_BYTES * X.shape[1]
    ):
        check_cancelled()
        rows = X.read_rows(row_selector)
        rows = rows if X.is_narrow_float else xp.astype(rows, xp.float64, copy=False)
        row_weights = None if weights is None else take_rows(weights, row_selector)
        slice_sums, slice_square_sums = _sum_deviations(X, rows, center, row_weights)
        sums = sums + slice_sums
        square_sums = square_sums + slice_square_sums
        if row_weights is not None:
            rows = xp.where(row_weights[:, None] > 0, rows, xp.astype(center, rows.dtype))
        low = xp.minimum(low, xp.astype(xp.min(rows, axis=0), xp.float64))
        high = xp.maximum(high, xp.astype(xp.max(rows, axis=0), xp.float64))
    center, sums, square_sums, low, high = copy_all_to_host([center, sums, square_sums, low, high])
    if not (np.isfinite(sums).all() and (np.maximum(-low, high) <= MAX_MAGNITUDE).all()):
        check_finite_matrix(X)
    total_weight = sum_weights(storage)
    centered_mean = sums / (total_weight or 1)
    variance = np.maximum(square_sums / (total_weight or 1) - centered_mean * centered_mean, 0)
    return Moments(total_weight, center + centered_mean, variance, low, high)


def _sum_deviations(
    X: DeviceMatrix, rows: Array, center: Array, row_weights: Array | None
) -> tuple[Array, Array]:
    """Return the column sums of `rows - center` and of its squares, under any `row_weights`."""
    xp = X.xp
    deviations = rows - center
    if row_weights is None:
        row_weights = xp.ones_like(deviations[:, 0])
    row_weights = xp.astype(row_weights, xp.float64, copy=False)
    sums = row_weights @ deviations
    deviations *= deviations
    return sums, row_weights @ deviations


def check_finite_matrix(X: DeviceMatrix) -> None:
    """Raise the ValueError of `check_finite` for the first invalid value in `X`, if any."""
    xp = X.xp
    slice_length = X.count_slice_rows(2 * FLOAT64_BYTES * X.shape[1])
    for row_slice in split_row_selector(slice(0, len(X)), slice_length):
        rows = X.read_rows(row_slice)
        is_valid = xp.isfinite(rows) if rows.dtype != xp.float64 else abs(rows) <= MAX_MAGNITUDE
        invalid_indices = np.flatnonzero(~copy_to_host(xp.all(is_valid, axis=1)))
        if len(invalid_indices):
            row_index = int(invalid_indices[0])
            row_values = copy_to_host(rows[row_index, :]).astype(float)
            # A sparse matrix with this row alone has the same error location as X.
            row_indices = np.full(len(row_values), row_slice.start + row_index)
            coordinates = row_indices, np.arange(len(row_values))
            check_finite(scipy.sparse.csr_array((row_values, coordinates)), "X")
