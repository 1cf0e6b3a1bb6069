"""The training and validation rows of the arrays that `minimize` receives in `data=`."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse

from fastgd.data.inputs import check_row_alignment
from fastgd.data.validation import check_finite, convert_to_array, is_sparse
from fastgd.solvers.stochastic.row_order import RowOrder

# `check_rows(arrays, argument_name, first_row_index)` validates and converts `arrays`.
type RowCheck = Callable[[tuple[Any, ...], str, int], tuple[Any, ...]]

# Rows are copied in blocks that fit in the CPU cache. Outside training, `f` is called per block.
_MAX_BLOCK_VALUES = 65_536
_MAX_BLOCK_ROWS = 2048


class RowSubset(NamedTuple):
    """The rows `row_indices` of the user's `arrays`, which are NumPy arrays or CSR matrices."""

    arrays: tuple[Any, ...]
    row_indices: np.ndarray

    @classmethod
    def from_data(
        cls, data: object, argument_name: str, check_rows: RowCheck | None = None
    ) -> RowSubset:
        """Return all rows of `data`: one array, or a tuple or list of arrays of equal length."""
        arrays = convert_arrays(data, argument_name)
        if check_rows:
            arrays = check_rows(arrays, argument_name, 0)
        return cls(arrays, np.arange(arrays[0].shape[0]))

    @property
    def row_count(self) -> int:
        """The number of selected rows."""
        return len(self.row_indices)

    @property
    def row_shapes(self) -> list[tuple[int, ...]]:
        """The shape of one row of each array."""
        return [array.shape[1:] for array in self.arrays]

    def describe_nonfinite_value(self) -> str:
        """Return the location of the first NaN or infinity in `arrays`, or "" if there is none."""
        try:
            for array_index, array in enumerate(self.arrays):
                if array.dtype.kind == "f":
                    check_finite(array, f"data[{array_index}]")
        except ValueError as error:
            return str(error)
        return ""

    def take_rows(self, row_indices: np.ndarray) -> tuple[Any, ...]:
        """Return a C-ordered copy of the rows `row_indices` of each array."""
        return tuple(_copy_rows(array, row_indices) for array in self.arrays)

    def get_block_size(self, batch_size: int) -> int:
        """Return the number of rows to copy at a time, which is a multiple of `batch_size`."""
        values_per_row = sum(map(math.prod, self.row_shapes))
        max_row_count = min(_MAX_BLOCK_VALUES // (values_per_row or 1), _MAX_BLOCK_ROWS)
        return batch_size * max(max_row_count // batch_size, 1)

    def iter_blocks(self, batch_size: int) -> Iterator[tuple[Any, ...]]:
        """Yield copies of the rows in order, in blocks of `get_block_size(batch_size)` rows."""
        block_size = self.get_block_size(batch_size)
        for start_index in range(0, len(self.row_indices), block_size):
            yield self.take_rows(self.row_indices[start_index : start_index + block_size])

    def iter_parts(self) -> Iterator[RowSubset]:
        """Yield this subset, which is the only part of rows that are in memory."""
        yield self

    def iter_epoch(
        self, row_order: RowOrder, epoch_index: int, batch_size: int
    ) -> Iterator[RowSubset]:
        """Yield the rows in the order of epoch `epoch_index`, as one part for any `batch_size`."""
        yield RowSubset(self.arrays, row_order.draw_orders(self.row_indices, epoch_index)[0])

    def select_rows(self, row_numbers: np.ndarray) -> RowSubset:
        """Return the rows `row_indices[row_numbers]`, without a copy of the arrays."""
        return RowSubset(self.arrays, self.row_indices[row_numbers])

    def split_rows(self, validation_fraction: float, seed: int) -> tuple[RowSubset, RowSubset]:
        """Return the training rows, and a random `validation_fraction` of the rows for `seed`."""
        validation_row_count = max(round(validation_fraction * self.row_count), 1)
        if validation_row_count >= self.row_count:
            raise ValueError(
                f"data has {self.row_count} rows, which are too few to split for "
                f"validation={validation_fraction}"
            )
        shuffled_indices = np.random.default_rng(seed).permutation(self.row_indices)
        validation_indices, training_indices = np.split(shuffled_indices, [validation_row_count])
        return (
            RowSubset(self.arrays, np.sort(training_indices)),
            RowSubset(self.arrays, np.sort(validation_indices)),
        )


def convert_arrays(data: object, argument_name: str, min_row_count: int = 1) -> tuple[Any, ...]:
    """Return `data` as a tuple of arrays with equally many rows, and at least `min_row_count`."""
    raw_arrays = data if isinstance(data, tuple | list) else (data,)
    check_row_alignment(
        {f"{argument_name}[{array_index}]": array for array_index, array in enumerate(raw_arrays)}
    )
    arrays = tuple(_convert_array(array, argument_name) for array in raw_arrays)
    row_counts = [array.shape[0] if array.ndim else None for array in arrays]
    if len(set(row_counts)) != 1 or row_counts[0] is None or row_counts[0] < min_row_count:
        raise ValueError(
            f"{argument_name} must be a tuple of arrays with the same rows, such as (X, y), "
            f"but their row counts are {row_counts}"
        )
    return arrays


def concatenate_rows(blocks: list[tuple[Any, ...]]) -> RowSubset:
    """Return all rows of `blocks`, each of which is a tuple of arrays like `data`."""
    arrays = tuple(
        sparse.vstack(parts, format="csr") if is_sparse(parts[0]) else np.concatenate(parts)
        for parts in zip(*blocks, strict=True)
    )
    return RowSubset(arrays, np.arange(arrays[0].shape[0]))


def _convert_array(array: Any, argument_name: str) -> Any:
    """Return `array` as a CSR matrix if it is sparse, and otherwise as a NumPy array."""
    return array.tocsr() if is_sparse(array) else convert_to_array(array, argument_name)


def _copy_rows(array: Any, row_indices: np.ndarray) -> Any:
    """Return a copy of the rows `row_indices` of `array`, in C order if `array` is dense."""
    if is_sparse(array):
        return array[row_indices]
    # `take` is faster than indexing, but first copies the entire array unless it is C-contiguous.
    selected_rows = array.take(row_indices, 0) if array.flags.c_contiguous else array[row_indices]
    return np.ascontiguousarray(selected_rows)
