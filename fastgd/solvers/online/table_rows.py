"""Copy a few rows of many state arrays in one kernel call."""

import numpy as np

from fastgd.jit.dispatch import CachedKernel
from fastgd.kernels.online.backup import gather_table_rows

_gather_table_rows = CachedKernel(gather_table_rows)


class TableRows:
    """Copies selected rows of `tables`, followed by all of `small_arrays`, to a flat buffer.

    All arrays must be contiguous and of dtype float64.
    """

    def __init__(self, tables: list[np.ndarray], small_arrays: list[np.ndarray]) -> None:
        self._tables = [table.reshape(len(table), -1, copy=False) for table in tables]
        self._small_arrays = small_arrays
        assert all(array.flags.c_contiguous for array in (*tables, *small_arrays))
        self._descriptors = np.array(
            [(table.ctypes.data, table.size, table.shape[1]) for table in self._tables]
            + [(array.ctypes.data, array.size, 0) for array in small_arrays],
            np.intp,
        )
        self._row_size = sum(table.shape[1] for table in self._tables)
        self._fixed_size = sum(array.size for array in small_arrays)

    def allocate_buffer(self, row_count: int) -> np.ndarray:
        """Return an uninitialized buffer for `row_count` rows."""
        return np.empty(row_count * self._row_size + self._fixed_size)

    def gather_rows(self, row_indices: np.ndarray, buffer: np.ndarray) -> None:
        """Write the rows `row_indices`, an intp array, and the small arrays to `buffer`."""
        _gather_table_rows.call(None, self._descriptors, row_indices, buffer)

    def scatter_rows(self, row_indices: np.ndarray, buffer: np.ndarray) -> None:
        """Restore the values that `gather_rows` wrote to `buffer` for `row_indices`."""
        offset = 0
        for table in self._tables:
            size = len(row_indices) * table.shape[1]
            table[row_indices] = buffer[offset : offset + size].reshape(-1, table.shape[1])
            offset += size
        for array in self._small_arrays:
            array[...] = buffer[offset : offset + array.size].reshape(array.shape)
            offset += array.size
