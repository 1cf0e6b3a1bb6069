"""The rows of `data=` in `minimize`, when it is a re-iterable of chunks."""

import numbers
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fastgd.errors import check_number
from fastgd.solvers.function.row_subset import (
    RowCheck,
    RowSubset,
    concatenate_rows,
    convert_arrays,
)
from fastgd.solvers.stochastic.row_order import RowOrder

type Rows = RowSubset | ChunkedRows

_SPLIT_STREAM = 1  # Separates the random stream of the validation split from others of its seed.


class ChunkedRows:
    """Rows that are read again, chunk by chunk, in each pass.

    The constructor makes one pass, which validates and counts the rows.

    Args:
        chunks: A re-iterable whose items are like `data`: an array or a tuple of arrays.
        argument_name: The name of `chunks` in error messages.
        check_rows: Validates and converts each chunk's arrays.
        selected_range: Selects the rows whose uniform random number is in this half-open interval.
            None selects all rows.
        seed: The seed of those random numbers.
    """

    def __init__(
        self,
        chunks: Iterable[Any],
        argument_name: str,
        check_rows: RowCheck,
        selected_range: tuple[float, float] | None = None,
        seed: int = 0,
    ) -> None:
        if isinstance(chunks, Iterator):
            raise TypeError(
                f"{argument_name} is an iterator, which can be read only once: pass a list of "
                "chunks, or an object whose __iter__ restarts"
            )
        self.chunks = chunks
        self.argument_name = argument_name
        self.check_rows = check_rows
        self.selected_range = selected_range
        self.seed = seed
        self.first_row_bytes = b""  # Detects a reordering of the rows, which would mix the split.
        self.row_count = 0
        self.part_count = 0
        for part in self._read_parts():
            self.row_count += part.row_count
            self.part_count += 1
        if not self.row_count:
            split_hint = ", after the split for validation" if selected_range else ""
            raise ValueError(f"the chunks of {argument_name} have no rows{split_hint}")

    def iter_parts(self) -> Iterator[RowSubset]:
        """Yield the selected rows of each chunk. A part is valid until the next one is read."""
        row_count = 0
        for part in self._read_parts():
            row_count += part.row_count
            if row_count > self.row_count:
                break
            yield part
        if row_count != self.row_count:
            raise ValueError(
                f"{self.argument_name} yielded {self.row_count} rows in the first pass, but "
                "another number in a later pass: it must yield the same rows each time"
            )

    def iter_epoch(
        self, row_order: RowOrder, epoch_index: int, batch_size: int
    ) -> Iterator[RowSubset]:
        """Yield the rows of an epoch, with `row_order` applied within each chunk.

        Batches span chunks, so each part but the last has a multiple of `batch_size` rows.
        """
        pending_blocks: list[tuple[Any, ...]] = []  # Copies of the rows of an incomplete batch.
        missing_row_count = 0
        for draw_index, part in enumerate(self.iter_parts(), epoch_index * self.part_count):
            order = row_order.draw_orders(part.row_indices, draw_index)[0]
            head_indices, order = np.split(order, [missing_row_count])
            if pending_blocks:
                pending_blocks.append(part.take_rows(head_indices))
                missing_row_count -= len(head_indices)
                if missing_row_count:
                    continue
                yield concatenate_rows(pending_blocks)
            order, tail_indices = np.split(order, [len(order) // batch_size * batch_size])
            pending_blocks = [part.take_rows(tail_indices)] if len(tail_indices) else []
            missing_row_count = -len(tail_indices) % batch_size
            if len(order):
                yield RowSubset(part.arrays, order)
        if pending_blocks:
            yield concatenate_rows(pending_blocks)

    def select_rows(self, row_numbers: np.ndarray) -> RowSubset:
        """Return a copy of the rows that are at `row_numbers` in a pass, in the order of a pass."""
        blocks = []
        remaining_numbers = np.sort(row_numbers)
        for part in self.iter_parts():
            part_numbers, remaining_numbers = np.split(
                remaining_numbers, [np.searchsorted(remaining_numbers, part.row_count)]
            )
            blocks.append(part.take_rows(part.row_indices[part_numbers]))
            remaining_numbers = remaining_numbers - part.row_count
            if not len(remaining_numbers):
                break
        return concatenate_rows(blocks)

    def _read_parts(self) -> Iterator[RowSubset]:
        """Yield the selected rows of each chunk that has any, after validating the chunk."""
        rng = np.random.default_rng([self.seed, _SPLIT_STREAM])
        first_row_index = 0
        for chunk_index, chunk in enumerate(self.chunks):
            chunk_name = f"chunk {chunk_index} of {self.argument_name}"
            arrays = convert_arrays(chunk, chunk_name, min_row_count=0)
            chunk_row_count = arrays[0].shape[0]
            if not chunk_row_count:
                continue
            row_indices = np.arange(chunk_row_count)
            if self.selected_range and not first_row_index:
                self._check_first_row(RowSubset(arrays, row_indices).take_rows(row_indices[:1]))
            if self.selected_range:
                low, high = self.selected_range
                random_numbers = rng.random(chunk_row_count)
                row_indices = np.flatnonzero((low <= random_numbers) & (random_numbers < high))
            arrays = self.check_rows(arrays, self.argument_name, first_row_index)
            first_row_index += chunk_row_count
            if len(row_indices):
                yield RowSubset(arrays, row_indices)

    def _check_first_row(self, first_row: tuple[Any, ...]) -> None:
        """Raise ValueError if `first_row` differs from that of the first pass."""
        first_row_bytes = pickle.dumps(first_row)
        self.first_row_bytes = self.first_row_bytes or first_row_bytes
        if first_row_bytes != self.first_row_bytes:
            raise ValueError(
                f"a fraction in validation needs {self.argument_name} to yield its rows in the "
                "same order in each pass: pass separate validation rows instead"
            )


def is_chunked(data: object) -> bool:
    """Return whether `data` is an iterable of chunks, and not an array or a tuple of arrays."""
    if isinstance(data, tuple | list):
        return bool(data) and all(map(_is_chunk, data))
    is_array = hasattr(data, "shape") or hasattr(data, "__array__")
    return isinstance(data, Iterable) and not (is_array or isinstance(data, Sequence | Mapping))


def _is_chunk(item: object) -> bool:
    """Return whether `item` is a tuple of arrays, or a list of arrays that cannot be stacked."""
    if not (isinstance(item, tuple | list) and item and getattr(item[0], "shape", ())):
        return False
    return isinstance(item, tuple) or np.shape(item[0]) != np.shape(item[-1])


def load_rows(
    data: Any, validation: Any, seed: int, check_rows: RowCheck
) -> tuple[Rows, Rows | None]:
    """Return the training rows and the validation rows.

    Args:
        data: The user's arrays or chunks.
        validation: None, separate rows like `data`, or the fraction of `data` to hold out.
        seed: The seed of the random split by a fraction.
        check_rows: Validates and converts the arrays, or each chunk's arrays.
    """
    if isinstance(validation, numbers.Real):
        check_number("validation", validation, 0, 1, "()")
        fraction = float(validation)
        if not is_chunked(data):
            return RowSubset.from_data(data, "data", check_rows).split_rows(fraction, seed)
        return (
            ChunkedRows(data, "data", check_rows, (fraction, 1.0), seed),
            ChunkedRows(data, "data", check_rows, (0.0, fraction), seed),
        )
    training_rows = _load_all_rows(data, "data", check_rows)
    if validation is None:
        return training_rows, None
    return training_rows, _load_all_rows(validation, "validation", check_rows)


def _load_all_rows(data: Any, argument_name: str, check_rows: RowCheck) -> Rows:
    if is_chunked(data):
        return ChunkedRows(data, argument_name, check_rows)
    return RowSubset.from_data(data, argument_name, check_rows)
