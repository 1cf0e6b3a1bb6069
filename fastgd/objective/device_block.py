"""`DeviceBlock`: the block operations for dense rows of any Array API library.

An operation reads X in slices that fit a memory limit, and adds their results in float64 on the
device. A sum over the rows therefore takes one transfer to the host, for any number of rows.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastgd.data.sources.device import compute_device_statistics, split_storage_rows
from fastgd.data.statistics import Moments
from fastgd.device.matrix import FLOAT64_BYTES, DeviceMatrix, count_selected_rows
from fastgd.device.namespace import Array
from fastgd.device.transfer import copy_all_to_host, is_foreign_array
from fastgd.losses import Loss
from fastgd.objective.block_operations import RowTerms
from fastgd.objective.device_slice import DeviceArrays, DeviceSlice
from fastgd.objective.stored_block import StoredBlock
from fastgd.runtime.thread_pool import check_cancelled

_EMPTY = np.empty(0)
# Upper bounds on the number of temporary arrays that exist at a time.
_ROW_COPY_COUNT = 2.5  # Arrays shaped like the slice of X, if a task scales the rows.
_SCORE_COPY_COUNT = 8  # Arrays shaped like the scores.
_SOFTMAX_SCORE_COPY_COUNT = 4.5  # Replaces `_SCORE_COPY_COUNT` for the loss and gradient.
_VECTOR_COUNT = 8  # Arrays with one value per row.
_BUFFERED_FRACTION = 1 / 8  # The fraction of `slice_bytes` for per-row results before a transfer.
_HOST_SLICE_VALUES = 2**22  # The values per slice of `make_row_slices`.
_MIN_HOST_SLICE_COUNT = 4


class DeviceBlock(StoredBlock):
    """Implements `BlockOperations`, which documents the methods, for a `DeviceStorage`."""

    __slots__ = ()

    def reduce_slices(self, task: Callable[..., Any], *args: Any) -> Any:
        # The parameters are the widest argument of a task that computes scores.
        matrices = (arg for arg in args if isinstance(arg, np.ndarray) and arg.ndim > 1)
        score_count = max((matrix.shape[1] for matrix in matrices), default=1)
        return self._sum_slices(task, args, self._estimate_row_bytes(score_count))

    def sum_losses(self, loss: Loss, stacked_parameters: np.ndarray) -> np.ndarray:
        score_count = stacked_parameters.shape[0 if stacked_parameters.ndim == 2 else 2]
        dtype = stacked_parameters.dtype
        row_bytes = self.estimate_gradient_row_bytes(loss, score_count, dtype)
        return self._sum_slices(
            DeviceSlice.sum_losses, (loss, stacked_parameters), row_bytes, dtype=dtype
        )

    def sum_loss_and_gradient(self, loss: Loss, w: np.ndarray) -> tuple[float, np.ndarray]:
        row_bytes = self.estimate_gradient_row_bytes(loss, w.size // len(w), w.dtype)
        return self._sum_slices(
            DeviceSlice.sum_loss_and_gradient, (loss, w), row_bytes, dtype=w.dtype
        )

    def compute_row_terms(
        self,
        loss: Loss,
        w: np.ndarray,
        should_return_scores: bool = False,
        scale: np.ndarray = _EMPTY,
        should_return_norms: bool = False,
        should_return_diagonal: bool = False,
    ) -> RowTerms:
        def compute_terms(block: DeviceSlice, *args: Any) -> tuple[list[Any], list[Any]]:
            terms = block.compute_row_terms(*args)
            sums = [
                terms.loss_sum,
                terms.gradient,
                terms.abs_derivative_sum,
                terms.hessian_diagonal,
            ]
            return sums, [terms.curvature, terms.scores, terms.row_norms]

        args = loss, w, should_return_scores, scale, should_return_norms, should_return_diagonal
        row_bytes = self._estimate_row_bytes(w.size // len(w))
        sums, row_arrays = self._run_pass(compute_terms, args, row_bytes)
        terms = *sums[:-1], *row_arrays, sums[-1]
        return RowTerms._make(_EMPTY if term is None else term for term in terms)

    def compute_curvature(self, loss: Loss, w: np.ndarray) -> np.ndarray:
        return self._map_rows(DeviceSlice.compute_curvature, (loss, w), w.size // len(w))

    def matvec(self, w: np.ndarray) -> np.ndarray:
        return self._map_rows(DeviceSlice.matvec, (w,), w.size // len(w))

    def rmatvec(self, v: np.ndarray) -> np.ndarray:
        row_bytes = self._estimate_row_bytes(math.prod(v.shape[1:]))
        return self._sum_slices(DeviceSlice.rmatvec, (), row_bytes, row_values=v)

    def rmatvec_stacked(self, V: np.ndarray) -> np.ndarray:
        return self.rmatvec(V)

    def multiply_columns(self, column_indices: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        w = np.zeros((len(self.center), coefficients.shape[1]))
        w[column_indices] = coefficients
        return DeviceBlock(self.storage, np.zeros(len(self.center))).matvec(w)

    def compute_gram(
        self, weights: np.ndarray, scale: np.ndarray, column_indices: np.ndarray | None = None
    ) -> np.ndarray:
        args = scale, column_indices
        return self._sum_slices(
            DeviceSlice.compute_gram, args, self._estimate_row_bytes(1), weights
        )

    def compute_softmax_gram(
        self, class_weights: np.ndarray, scale: np.ndarray, is_sampled: bool
    ) -> np.ndarray:
        row_bytes = self._estimate_row_bytes(class_weights.shape[1])
        task = DeviceSlice.compute_softmax_gram
        return self._sum_slices(task, (scale, is_sampled), row_bytes, class_weights)

    def compute_hessian_products(
        self, curvature: np.ndarray, directions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        row_bytes = self._estimate_row_bytes(curvature.shape[1])
        task = DeviceSlice.compute_hessian_products
        return self._sum_slices(task, (directions,), row_bytes, curvature)

    def compute_squared_norms(self, scale: np.ndarray) -> np.ndarray:
        return self._map_rows(DeviceSlice.compute_squared_norms, (scale,), 1)

    def to_dense(self, scale: np.ndarray, column_indices: np.ndarray | None = None) -> np.ndarray:
        return self._map_rows(DeviceSlice.to_dense, (scale, column_indices), 1)

    def compute_qr_factor(self, scale: np.ndarray, column_indices: np.ndarray) -> np.ndarray:
        """Return the QR factor R of `to_dense(scale, column_indices)`, for weights > 0."""
        X: DeviceMatrix = self.storage.X
        storage = self.storage.select_rows(self.weights > 0)

        def factorize_slices() -> np.ndarray:
            arrays = self.upload_arrays(np.dtype(np.float64))
            device_args = X.upload(scale), X.upload(column_indices)
            upper_factor = X.upload(np.empty((0, len(column_indices))))
            for row_selector in split_storage_rows(storage, 2 * self._estimate_row_bytes(1)):
                rows = DeviceSlice.from_selector(arrays, row_selector).to_dense(*device_args)
                upper_factor = X.xp.linalg.qr(X.xp.concat([upper_factor, rows]))[1]
            return copy_all_to_host([upper_factor])[0]

        return X.run_task(factorize_slices)

    def compute_column_moments(self) -> Moments:
        return compute_device_statistics(self.storage)[0]

    def make_row_slices(self, values_per_row: int) -> Iterator[slice]:
        # Each slice costs a transfer, so the slices are larger than a cache.
        slice_length = min(
            _HOST_SLICE_VALUES // values_per_row, self.row_count // _MIN_HOST_SLICE_COUNT
        )
        slice_length = max(slice_length, 1)
        return (slice(i, i + slice_length) for i in range(0, self.row_count, slice_length))

    def select_columns(
        self, column_indices: np.ndarray, center: np.ndarray, cached_copy: DeviceBlock | None = None
    ) -> DeviceBlock:
        return DeviceBlock(self.storage.take_columns(column_indices), center)

    def sum_duplicate_entries(self) -> DeviceBlock:
        return self

    def upload_arrays(self, dtype: np.dtype[Any]) -> DeviceArrays:
        """Return the block's arrays on the device, for matrix products in `dtype`.

        This must be called within `DeviceMatrix.run_task`.
        """
        storage = self.storage
        X: DeviceMatrix = storage.X
        center = self.center[: self.column_count]
        # Wider rows are centered before they are rounded to `dtype`.
        center = center.astype(dtype if X.is_narrow_float else np.float64)
        return DeviceArrays(
            X=X,
            y=X.get_row_values(storage.y),
            weight=X.get_row_values(storage.weight) if len(storage.weight) else None,
            offset=X.get_row_values(storage.offset) if len(storage.offset) else None,
            center=X.upload(center) if center.any() else None,
            has_intercept=bool(self.center[self.column_count]),
            padded_width=len(self.center),
            dtype=getattr(X.xp, dtype.name),
        )

    def estimate_gradient_row_bytes(
        self, loss: Loss, score_count: int, dtype: np.dtype[Any]
    ) -> float:
        """Return the temporary memory per row for a loss and gradient in `dtype`."""
        X: DeviceMatrix = self.storage.X
        is_converted = X.values.dtype != getattr(X.xp, dtype.name)
        entry_bytes = is_converted * dtype.itemsize
        if self.center[: self.column_count].any():
            entry_bytes += dtype.itemsize if X.is_narrow_float else 2 * FLOAT64_BYTES
        copy_count = _SOFTMAX_SCORE_COPY_COUNT if loss.couples_outputs else _SCORE_COPY_COUNT
        return (
            entry_bytes * self.column_count
            + dtype.itemsize * copy_count * score_count
            + FLOAT64_BYTES * _VECTOR_COUNT
        )

    def _estimate_row_bytes(self, score_count: int) -> float:
        """Return the temporary memory per row of any float64 task with `score_count` scores."""
        return FLOAT64_BYTES * (
            _ROW_COPY_COUNT * self.column_count + _SCORE_COPY_COUNT * score_count + _VECTOR_COUNT
        )

    def _sum_slices(
        self,
        task: Callable[..., Any],
        args: tuple[Any, ...],
        row_bytes: float,
        row_values: np.ndarray | None = None,
        dtype: Any = np.float64,
    ) -> Any:
        """Return the sum of the value or tuple `task(slice, *args)`. See `_run_pass`."""

        def compute_sums(*task_args: Any) -> tuple[list[Any], list[Any]]:
            output = task(*task_args)
            return list(output) if isinstance(output, tuple) else [output], []

        sums, _ = self._run_pass(compute_sums, args, row_bytes, row_values, dtype)
        return sums[0] if len(sums) == 1 else tuple(sums)

    def _map_rows(self, task: Callable[..., Any], args: tuple[Any, ...], score_count: int) -> Any:
        """Return the concatenation of `task(slice, *args)`, for `score_count` scores per row."""
        row_bytes = self._estimate_row_bytes(score_count)
        return self._run_pass(lambda *task_args: ([], [task(*task_args)]), args, row_bytes)[1][0]

    def _run_pass(
        self,
        task: Callable[..., tuple[list[Any], list[Any]]],
        args: tuple[Any, ...],
        row_bytes: float,
        row_values: np.ndarray | None = None,
        dtype: Any = np.float64,
    ) -> tuple[list[Any], list[Any]]:
        """Call `task(slice, *args)` for each `DeviceSlice`, and return its results on the host.

        Args:
            task: Returns a list of values to sum, and a list of per-row arrays to concatenate.
            args: The arguments of `task`. Those that are NumPy arrays are copied to the device.
            row_bytes: The temporary memory that `task` needs per row.
            row_values: An array whose rows for the slice are passed before `args`, or None.
            dtype: The dtype of the slices.
        """
        X: DeviceMatrix = self.storage.X

        def run_slices() -> tuple[list[Any], list[Any]]:
            arrays = self.upload_arrays(np.dtype(dtype))
            device_args = [X.upload(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
            results = _PassResults(X)
            stop_index = 0
            for row_selector in split_storage_rows(self.storage, row_bytes):
                check_cancelled()
                start_index = stop_index
                stop_index += count_selected_rows(row_selector)
                row_args = (
                    [] if row_values is None else [X.upload(row_values[start_index:stop_index])]
                )
                results.add(
                    *task(DeviceSlice.from_selector(arrays, row_selector), *row_args, *device_args)
                )
            return results.copy_to_host()

        return X.run_task(run_slices)


class _PassResults:
    """Accumulates the results of a pass's slices on the device."""

    def __init__(self, X: DeviceMatrix) -> None:
        self.X = X
        self.sums: list[Any] = []
        self.row_array_count = 0  # The number of per-row arrays of each slice.
        self.host_arrays: list[Any] = []  # The per-row arrays of all slices, in order.
        self.buffered_arrays: list[Array] = []  # Those that follow, and are still on the device.
        self.buffered_bytes = 0

    def add(self, summands: list[Any], row_arrays: list[Array | None]) -> None:
        """Add `summands` to `sums` in float64, and append `row_arrays`. None stays None."""
        xp = self.X.xp
        if self.sums:
            self.sums = [
                None if total is None else total + self._make_addable(summand)
                for total, summand in zip(self.sums, summands, strict=True)
            ]
        else:
            self.sums = [
                xp.astype(summand, xp.float64, copy=False) if is_foreign_array(summand) else summand
                for summand in summands
            ]
        self.row_array_count = len(row_arrays)
        self.buffered_arrays += row_arrays
        self.buffered_bytes += FLOAT64_BYTES * sum(
            math.prod(array.shape) for array in row_arrays if array is not None
        )
        if self.buffered_bytes > _BUFFERED_FRACTION * self.X.slice_bytes:
            self.host_arrays += copy_all_to_host(self.buffered_arrays)
            self.buffered_arrays = []
            self.buffered_bytes = 0

    def copy_to_host(self) -> tuple[list[Any], list[Any]]:
        """Return the sums and the concatenated per-row arrays as NumPy arrays."""
        host_values = copy_all_to_host([*self.sums, *self.buffered_arrays])
        arrays = self.host_arrays + host_values[len(self.sums) :]
        count = self.row_array_count
        return host_values[: len(self.sums)], [
            None if arrays[i] is None else np.concatenate(arrays[i::count]) for i in range(count)
        ]

    def _make_addable(self, summand: Any) -> Any:
        """Return `summand`, as float64 if it is an integer array, which does not promote."""
        xp = self.X.xp
        is_count = is_foreign_array(summand) and xp.isdtype(summand.dtype, "integral")
        return xp.astype(summand, xp.float64) if is_count else summand
