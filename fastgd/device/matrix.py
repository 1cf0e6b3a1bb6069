"""`DeviceMatrix`: the features on a device, which are read in slices of bounded size."""

import contextlib
import copy
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastgd.device.errors import is_out_of_memory, make_memory_error, make_unsupported_error
from fastgd.device.namespace import Array, get_namespace, is_torch_tensor, take_rows
from fastgd.device.transfer import (
    copy_all_to_host,
    copy_to_device,
    detach_array,
    get_array_library,
    supports_dtype,
)

FLOAT64_BYTES = 8
# The temporary arrays of one slice may occupy this fraction of the size of X, within two limits.
# The rest of the documented quarter is for the targets, weights, offsets and row indices.
_SLICE_MEMORY_FRACTION = 3 / 16
_MIN_SLICE_BYTES = 2**19
_MAX_SLICE_BYTES = 2**30
_RETRY_SLICE_DIVISOR = 4  # Divides the slice size after a failed allocation.
_ROW_ALIGNMENT = 128  # Matrix products are fastest for a multiple of this many rows.

type RowSelector = slice | Array  # A range of rows, or their indices on the device.


class DeviceMatrix:
    """A read-only matrix of any Array API library, and the per-row arrays copied to its device.

    Attributes:
        values: The user's array, which is never copied whole.
        xp: The Array API namespace of `values`.
        shape: The shape after the transforms of `map_columns`.
        item_bytes: The size of one element of `values`.
        slice_bytes: The memory limit for the temporary arrays of one slice of rows.
    """

    def __init__(self, values: Array) -> None:
        """Wrap `values`, a dense matrix of real numbers. A vector is one column."""
        self.xp = get_namespace(values)
        if is_torch_tensor(values) and "strided" not in str(values.layout):
            raise TypeError(
                f"X has the layout {values.layout}, but only dense tensors are supported. Pass "
                "X.to_dense(), or a SciPy sparse array on the host"
            )
        if values.ndim not in (1, 2):
            raise ValueError(f"X must be 2-D (rows by columns), not of shape {tuple(values.shape)}")
        if self.xp.isdtype(values.dtype, "complex floating"):
            raise ValueError("Complex data not supported: X must hold real numbers")
        values = detach_array(values)
        self.values = values[:, None] if values.ndim == 1 else values
        self.shape: tuple[int, int] = tuple(self.values.shape)
        self.item_bytes = _get_item_bytes(values)
        fraction_bytes = _SLICE_MEMORY_FRACTION * math.prod(self.shape) * self.item_bytes
        self.slice_bytes = min(max(fraction_bytes, _MIN_SLICE_BYTES), _MAX_SLICE_BYTES)
        self._transforms: tuple[Callable[[Array], Array], ...] = ()
        self._transform_row_bytes = 0  # The temporary memory of `_transforms`, per row.
        # The device copies of host arrays, by `id`. The weak reference validates the key.
        self._cached_copies: dict[int, tuple[weakref.ref[np.ndarray], Any]] = {}
        self._lock = threading.RLock()  # Concurrent folds would multiply the memory use.

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def is_narrow_float(self) -> bool:
        """Whether float32 represents every value of the matrix exactly."""
        is_float = not self.xp.isdtype(self.values.dtype, ("integral", "bool"))
        return is_float and self.item_bytes < FLOAT64_BYTES and not self._transforms

    def check_float64(self) -> None:
        """Raise `UnsupportedOnDeviceError` if the device cannot accumulate sums in float64."""
        if get_array_library(self.values) != "jax" and not supports_dtype(self.values, "float64"):
            raise make_unsupported_error("fitting without float64 arithmetic", self.values)

    def map_columns(
        self, transform: Callable[[Array], Array], column_count: int, copy_count: int = 1
    ) -> DeviceMatrix:
        """Return a view whose slices are `transform(rows)`, with `column_count` columns.

        `transform` allocates at most `copy_count` float64 copies of its result at a time.
        """
        matrix = copy.copy(self)
        matrix._transform_row_bytes += copy_count * FLOAT64_BYTES * column_count
        matrix._transforms = (*self._transforms, transform)
        matrix.shape = self.shape[0], column_count
        return matrix

    def take_columns(self, column_indices: np.ndarray) -> DeviceMatrix:
        """Return a view of the columns at `column_indices`."""
        device_indices = self.run_task(lambda: self.upload(column_indices))
        return self.map_columns(
            lambda rows: self.xp.take(rows, device_indices, axis=1), len(column_indices)
        )

    def read_rows(self, row_selector: RowSelector) -> Array:
        """Return the rows at `row_selector`. The result may be a view of `values`."""
        rows = take_rows(self.values, row_selector)
        for transform in self._transforms:
            rows = transform(rows)
        return rows

    def upload(self, host_array: np.ndarray) -> Array:
        """Return `host_array` on the device."""
        return copy_to_device(host_array, self.values)

    def upload_indices(self, row_indices: np.ndarray) -> Array:
        """Return `row_indices` on the device, as signed integers of the smallest safe size."""
        return self.upload(row_indices.astype(np.int32 if len(self) < 2**31 else np.int64))

    def get_row_values(self, row_values: np.ndarray) -> Array:
        """Return the cached device copy of `row_values`, which is float32 if that is exact."""
        return self._get_cached_copy(row_values, self._upload_row_values)

    def get_row_selector(self, row_indices: np.ndarray) -> RowSelector:
        """Return `row_indices` as a slice if they are consecutive, or else as a device array."""
        return self._get_cached_copy(row_indices, self._make_row_selector)

    def count_slice_rows(self, row_bytes: float, is_gathered: bool = False) -> int:
        """Return the length of a slice whose temporary arrays occupy `row_bytes` per row.

        `is_gathered` is whether `read_rows` gets indices, in which case it copies the rows.
        """
        gathered_bytes = is_gathered * self.item_bytes * self.values.shape[1]
        row_bytes += gathered_bytes + self._transform_row_bytes
        row_count = int(self.slice_bytes / max(row_bytes, 1))
        return row_count // _ROW_ALIGNMENT * _ROW_ALIGNMENT or row_count or 1

    def make_multiplier(self, matrix: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function `v -> matrix @ v` of NumPy arrays, which computes on the device."""
        device_matrix = self.run_task(lambda: self.upload(matrix))
        return lambda v: self.run_task(
            lambda: copy_all_to_host([device_matrix @ self.upload(v)])[0]
        )

    def run_task[Output](
        self, task: Callable[[], Output], should_enable_float64: bool = True
    ) -> Output:
        """Return `task()`, which computes on the device and must have no side effects.

        After a failed allocation, `task` is repeated with a smaller `slice_bytes`.
        `should_enable_float64` overrides JAX's default of 32-bit arrays during the call.

        Raises:
            MemoryError: An allocation fails at the minimum slice size.
        """
        with self._lock, self._configure_library(should_enable_float64):
            while True:
                try:
                    return task()
                except (MemoryError, RuntimeError) as error:
                    if not is_out_of_memory(error):
                        raise
                    if self.slice_bytes <= _MIN_SLICE_BYTES:
                        raise make_memory_error(self.values) from error
                self.slice_bytes = max(self.slice_bytes / _RETRY_SLICE_DIVISOR, _MIN_SLICE_BYTES)

    @contextlib.contextmanager
    def _configure_library(self, should_enable_float64: bool) -> Iterator[None]:
        """Select the device, and disable the thread's settings that reduce precision."""
        library_name = get_array_library(self.values)
        library: Any = sys.modules.get(library_name)
        device = self.values.device
        with contextlib.ExitStack() as contexts:
            if library_name == "torch" and library.amp.is_autocast_available(device.type):
                contexts.enter_context(library.autocast(device.type, enabled=False))
            elif library_name == "cupy":
                contexts.enter_context(device)
            elif library_name == "jax":
                contexts.enter_context(library.default_matmul_precision("highest"))
                if should_enable_float64:
                    contexts.enter_context(library.enable_x64(True))
            yield

    def _get_cached_copy(self, host_array: np.ndarray, convert: Callable[[np.ndarray], Any]) -> Any:
        """Return `convert(host_array)`, cached while the immutable `host_array` exists."""
        cache = self._cached_copies
        for key in [key for key, (reference, _) in cache.items() if reference() is None]:
            del cache[key]
        if id(host_array) not in cache:
            cache[id(host_array)] = weakref.ref(host_array), convert(host_array)
        return cache[id(host_array)][1]

    def _upload_row_values(self, row_values: np.ndarray) -> Array:
        with np.errstate(over="ignore"):
            narrow_values = row_values.astype(np.float32)
        is_exact = np.array_equal(narrow_values, row_values)
        # The copy prevents a CPU tensor from keeping `row_values`, and its cache entry, alive.
        return self.upload(narrow_values if is_exact else row_values.copy())

    def _make_row_selector(self, row_indices: np.ndarray) -> RowSelector:
        if not len(row_indices):
            return slice(0, 0)
        start_index = int(row_indices[0])
        stop_index = int(row_indices[-1]) + 1
        is_range = stop_index - start_index == len(row_indices) and bool(
            (row_indices[1:] > row_indices[:-1]).all()
        )
        return slice(start_index, stop_index) if is_range else self.upload_indices(row_indices)


def _get_item_bytes(array: Array) -> int:
    """Return the size of one element of `array`."""
    xp = get_namespace(array)
    if array.dtype == xp.bool:
        return 1
    return (xp.iinfo if xp.isdtype(array.dtype, "integral") else xp.finfo)(array.dtype).bits // 8


def count_selected_rows(row_selector: RowSelector) -> int:
    """Return the number of rows in `row_selector`. A slice must have explicit ends."""
    if isinstance(row_selector, slice):
        return row_selector.stop - row_selector.start
    return row_selector.shape[0]


def split_row_selector(row_selector: RowSelector, max_row_count: int) -> Iterator[RowSelector]:
    """Yield consecutive subsets of `row_selector` of up to `max_row_count` rows, at least one."""
    row_count = count_selected_rows(row_selector)
    for start_index in range(0, row_count or 1, max_row_count):
        stop_index = min(start_index + max_row_count, row_count)
        if isinstance(row_selector, slice):
            yield slice(row_selector.start + start_index, row_selector.start + stop_index)
        elif stop_index - start_index == row_count:
            yield row_selector
        else:
            yield row_selector[start_index:stop_index]
