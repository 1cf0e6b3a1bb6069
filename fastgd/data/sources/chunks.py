"""Sources that reread their rows chunk by chunk in each pass: iterables and memory maps."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.block import Block, concatenate_blocks
from fastgd.data.chunk_encoder import ChunkEncoder
from fastgd.data.inputs import CHANGED_CHUNKS_MESSAGE, ColumnNames, Inputs
from fastgd.data.sources.base import Source, copy_sample, run_task, select_sample
from fastgd.data.tables import convert_to_table, is_table
from fastgd.data.validation import check_length, convert_to_array, count_rows
from fastgd.runtime.thread_pool import (
    add_results,
    map_overlapped,
    map_reduce_ordered,
    use_thread_count,
)

TARGET_CHUNK_BYTES = 2**24  # The target size of a chunk.
MIN_MEMORY_MAPPED_BYTES = 2**30  # A memory map up to this size is not read in chunks.
SHUFFLE_BUFFER_BYTES = 4 * TARGET_CHUNK_BYTES  # The size of an optimizer's shuffle buffer.
_MAX_SAMPLE_BYTES = 2 * TARGET_CHUNK_BYTES  # The limit on the sample that the first pass caches.
_MAX_SAMPLE_FRACTION = 1 / 8
_MIN_CHUNK_ROWS = 8192  # Amortizes the overhead per column, unless the rows are very wide.
_MIN_ROW_BYTES = 64  # Smaller rows count as this size, which bounds the rows per chunk.
# Bits set in each chunk's row count, since a power-of-two stride causes cache conflict misses.
_ROW_COUNT_PADDING_MASK = 0b1001000


class Chunk(NamedTuple):
    """The inputs of some consecutive rows.

    Like `Block` it is a tuple, so that Dask can measure its size and avoid transferring it.
    """

    inputs: Inputs
    location: str  # Identifies the chunk in error messages.

    def apply_task(self, task: Callable[[Inputs], Any], thread_count: int = 1) -> Any:
        """Return `task(inputs)`, computed on `thread_count` threads, or None if there are no rows.

        `location` is appended to error messages, whose row indices are relative to the chunk.
        """
        try:
            X = convert_to_table(self.inputs.X) if is_table(self.inputs.X) else self.inputs.X
            with use_thread_count(thread_count):
                return task(self.inputs._replace(X=X)) if count_rows(X) else None
        except (ValueError, TypeError) as error:
            error_type = ValueError if isinstance(error, ValueError) else TypeError
            raise error_type(f"{error} (in {self.location})") from error


# Opens an iterator over consecutive chunks.
type Partition = Callable[[], Iterator[Chunk]]


@dataclass
class Chunks:
    """A reader of `partitions`, several of which may be read concurrently."""

    partitions: Sequence[Partition]
    threads: int
    metadata_partitions: Sequence[Partition] | None = None  # Partitions that skip numeric data.
    max_readers: int = 8  # Each reader buffers a few chunks.
    has_reused_buffers: bool = False  # Whether reading a chunk may overwrite the previous one.
    # Equivalent partitions for `iter_chunks`, each of which may read with all threads.
    sequential_partitions: Sequence[Partition] | None = None

    @property
    def reader_count(self) -> int:
        """The number of partitions that are read concurrently."""
        return max(min(self.threads, len(self.partitions), self.max_readers), 1)

    @property
    def threads_per_reader(self) -> int:
        """The number of threads that process the chunks of each concurrent reader."""
        return -(-self.threads // self.reader_count)

    def map_reduce(self, task: Callable[[Inputs], Any]) -> Any:
        """Return the ordered sum of `task(inputs)` over the chunks, or None if all are empty."""
        if not self.partitions:
            return None

        # With more than one thread per reader, one reads the next chunk while the others compute.
        should_read_ahead = self.threads_per_reader > 1 and not self.has_reused_buffers
        map_chunks: Any = map_overlapped if should_read_ahead else map
        task_thread_count = self.threads_per_reader - should_read_ahead

        def reduce_partition(partition: Partition) -> Any:
            results = map_chunks(
                lambda chunk: chunk.apply_task(task, task_thread_count), partition()
            )
            return functools.reduce(add_results, results, None)

        return map_reduce_ordered(reduce_partition, self.partitions, self.reader_count)

    def make_metadata_reader(self) -> Chunks:
        """Return a reader for the metadata scan, which may skip the numeric features."""
        partitions = self.metadata_partitions or self.partitions
        return replace(self, partitions=partitions, sequential_partitions=None)

    def iter_chunks(self, rng: np.random.Generator | None) -> Iterator[Chunk]:
        """Yield the chunks in order if `rng` is None, or else interleave shuffled partitions."""
        partitions = self.sequential_partitions or self.partitions
        if rng is None:
            for partition in partitions:
                yield from partition()
            return
        pending_readers = (partitions[i]() for i in rng.permutation(len(partitions)))
        active_readers = list(itertools.islice(pending_readers, self.max_readers))
        while active_readers:
            reader = active_readers.pop(0)
            if chunk := next(reader, None):
                active_readers.append(reader)
                yield chunk
            else:
                active_readers += itertools.islice(pending_readers, 1)


def is_chunk_iterable(X: Any) -> bool:
    """Return whether iterating over `X` yields chunks rather than rows."""
    if isinstance(X, str | bytes | Mapping) or hasattr(X.__class__, "shape"):
        return False
    if not isinstance(X, Sequence):
        return isinstance(X, Iterable)
    first_item = X[0] if X else None  # A row, a table, or a tuple (X, y).
    if isinstance(first_item, tuple | list):
        return bool(first_item) and (is_table(first_item[0]) or _is_collection(first_item[0]))
    return is_table(first_item) and not isinstance(first_item, Mapping)


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def validate_shared_arguments(inputs: Inputs, error_hint: str) -> dict[str, Any]:
    """Return the arguments that apply to every chunk of a chunked X, by name.

    Raise ValueError, ending with `error_hint`, if an argument in `inputs` has per-row values.
    """
    y = inputs.y
    if isinstance(y, list | tuple) and y and len(y) == len(set(filter(_is_text, y))):
        inputs = inputs._replace(y=ColumnNames(y))
    shared_arguments = inputs.get_shared_arguments()
    if per_row_names := inputs.get_arguments_except_X().keys() - shared_arguments.keys():
        raise ValueError(f"{min(per_row_names)} {error_hint}")
    return shared_arguments


def open_iterable(inputs: Inputs, thread_count: int) -> Chunks:
    """Return a reader for an X that yields tables or `(X, y[, sample_weight[, offset]])`."""
    error_hint = "must name a column, or be in the chunks: (X, y, sample_weight, offset)"
    chunk_items = inputs.X
    read_items = functools.partial(_read_items, validate_shared_arguments(inputs, error_hint))
    if isinstance(chunk_items, list | tuple):
        partitions = [
            functools.partial(read_items, [item], chunk_index)
            for chunk_index, item in enumerate(chunk_items)
        ]
        return Chunks(partitions, thread_count)
    return Chunks(
        [functools.partial(read_items, chunk_items, 0)], thread_count, has_reused_buffers=True
    )


def _read_items(
    shared_arguments: dict[str, Any], items: Iterable[Any], first_index: int
) -> Iterator[Chunk]:
    """Yield each of `items` as a `Chunk` with `shared_arguments`, indexed from `first_index`."""
    for chunk_index, item in enumerate(items, first_index):
        if is_table(item) and not (isinstance(item, tuple) and item):
            inputs = Inputs(item)
        elif isinstance(item, tuple | list) and 2 <= len(item) <= 4 and not _is_text(item[0]):
            inputs = Inputs(*item)
        else:
            raise TypeError(
                "X must yield chunks that are tables, (X, y) or (X, y, sample_weight, offset), "
                f"but chunk {chunk_index} is a {type(item).__name__}"
            )
        if duplicate_names := inputs.get_arguments_except_X().keys() & shared_arguments.keys():
            raise ValueError(
                f"{min(duplicate_names)} is passed both in chunk {chunk_index} and as an argument"
            )
        yield Chunk(inputs._replace(**shared_arguments), f"chunk {chunk_index}")


def is_large_memory_map(X: object) -> bool:
    """Return whether `X` is a 2-D memory map of more than `MIN_MEMORY_MAPPED_BYTES`."""
    return isinstance(X, np.memmap) and X.ndim == 2 and X.nbytes > MIN_MEMORY_MAPPED_BYTES


def open_memory_map(inputs: Inputs, thread_count: int) -> Chunks:
    """Return a reader of row slices of the memory-mapped `inputs.X`."""
    X = inputs.X
    shared_arguments = inputs.get_shared_arguments()
    per_row_arrays = {
        argument_name: convert_to_array(values, argument_name)
        for argument_name, values in inputs.get_arguments_except_X().items()
        if argument_name not in shared_arguments
    }
    for argument_name, array in per_row_arrays.items():
        check_length(array, argument_name, len(X))
    chunk_row_count = count_chunk_rows(X[0].nbytes)

    def read_chunk(start_index: int) -> Iterator[Chunk]:
        row_slice = slice(start_index, start_index + chunk_row_count)
        arrays = {
            argument_name: array[row_slice] for argument_name, array in per_row_arrays.items()
        }
        yield Chunk(
            Inputs(X[row_slice], **shared_arguments, **arrays), f"the rows from {start_index:,}"
        )

    partitions = [
        functools.partial(read_chunk, start_index)
        for start_index in range(0, len(X), chunk_row_count)
    ]
    return Chunks(partitions, thread_count)


def count_chunk_rows(row_bytes: float) -> int:
    """Return the row count of a chunk for rows of `row_bytes` bytes.

    The count is large enough to amortize the overhead per call and per column.
    """
    row_count = max(TARGET_CHUNK_BYTES / max(row_bytes, _MIN_ROW_BYTES), _MIN_CHUNK_ROWS)
    max_row_count = 4 * TARGET_CHUNK_BYTES / row_bytes
    return int(min(row_count, max_row_count)) | _ROW_COUNT_PADDING_MASK


def count_shuffle_buffer_rows(row_bytes: float, batch_size: int) -> int:
    """Return the number of rows of `row_bytes` bytes in an optimizer's shuffle buffer.

    The count is rounded up to a multiple of `batch_size`.
    """
    return (int(SHUFFLE_BUFFER_BYTES / row_bytes) // batch_size + 1) * batch_size


class StreamedSource(Source):
    """Reads `chunks` and encodes them with `encoder` in each pass."""

    def __init__(
        self, chunks: Chunks, encoder: ChunkEncoder, row_count: int, row_bytes: float
    ) -> None:
        self.chunks = chunks
        self.encoder = encoder
        self.row_count = row_count
        self.row_bytes = row_bytes
        self.cached_sample: Block | None = None  # Avoids a data pass in `sample_rows`.
        self.sample_fraction = min(
            _MAX_SAMPLE_BYTES / (row_count * row_bytes), _MAX_SAMPLE_FRACTION
        )

    def map_reduce[Sum](self, task: Callable[..., Sum], *args: Any) -> Sum:
        chunks = self.chunks
        threads_per_reader = chunks.threads_per_reader

        def process_block(block: Block) -> tuple[int, Sum]:
            task_result = run_task(task, args, self.encoder.output_count, threads_per_reader, block)
            return len(block.row_indices), task_result

        if chunks.has_reused_buffers:  # Each chunk is copied before the next is read.
            blocks = self._encode_chunks(chunks.iter_chunks(None))
            blocks = resize_blocks(blocks, count_chunk_rows(self.row_bytes))
            map_blocks: Any = map_overlapped if threads_per_reader > 1 else map
            block_results = map_blocks(process_block, blocks)
            row_count_and_sum = functools.reduce(add_results, block_results, None)
        else:
            row_count_and_sum = chunks.map_reduce(
                lambda inputs: process_block(self.encoder(inputs))
            )
        self._finish_pass(row_count_and_sum[0] if row_count_and_sum else 0)
        return row_count_and_sum[1]

    def run_first_pass[Sum](self, task: Callable[[Block], Sum]) -> Sum:
        task_sum, sample_blocks = self.map_reduce(
            lambda block: (task(block), copy_sample(block, self.sample_fraction))
        )
        self.cached_sample = concatenate_blocks(sample_blocks)
        return task_sum

    def sample_rows(self, fraction: float) -> Block:
        if self.cached_sample is None or fraction > self.sample_fraction:
            return super().sample_rows(fraction)
        return select_sample(self.cached_sample, fraction / self.sample_fraction)

    def iter_blocks(self, rng: np.random.Generator | None, batch_size: int) -> Iterator[Block]:
        block_row_count = count_shuffle_buffer_rows(self.row_bytes, batch_size)
        row_count = 0
        encoded_blocks = self._encode_chunks(self.chunks.iter_chunks(rng))
        for block in resize_blocks(encoded_blocks, block_row_count):
            row_count += len(block.row_indices)
            yield block
        self._finish_pass(row_count)

    def drop_empty_columns(self, column_indices: np.ndarray) -> StreamedSource:
        encoder = self.encoder.select_columns(column_indices)
        return StreamedSource(self.chunks, encoder, self.row_count, self.row_bytes)

    def read_all_rows(self) -> Block:
        """Return a copy of all rows as one block."""

        def encode_chunk(inputs: Inputs) -> list[Block]:
            block = self.encoder(inputs)
            # `concatenate_blocks` copies the block before its buffer is overwritten.
            return [concatenate_blocks([block]) if self.chunks.has_reused_buffers else block]

        blocks = self.chunks.map_reduce(encode_chunk) or []
        self._finish_pass(sum(len(block.row_indices) for block in blocks))
        return concatenate_blocks(blocks, self.chunks.threads)

    def _encode_chunks(self, chunks: Iterable[Chunk]) -> Iterator[Block]:
        """Return an iterator over the blocks of the non-empty `chunks`, encoded on all threads."""
        thread_count = self.chunks.threads
        return filter(None, (chunk.apply_task(self.encoder, thread_count) for chunk in chunks))

    def _finish_pass(self, actual_row_count: int) -> None:
        """Verify that `actual_row_count` equals `row_count`, and disable later value checks."""
        if actual_row_count != self.row_count:
            raise ValueError(
                f"{CHANGED_CHUNKS_MESSAGE} ({self.row_count:,}, then {actual_row_count:,}). "
                "To fit a stream in one pass, use fastgd.Trainer"
            )
        self.encoder = replace(self.encoder, should_check_values=False)


def resize_blocks(blocks: Iterable[Block], block_row_count: int) -> Iterator[Block]:
    """Yield the rows of `blocks` in blocks of `block_row_count` rows. The last may be shorter.

    Each input block is fully copied before the next is read, so the inputs may reuse a buffer.
    """
    buffered_blocks: list[Block] = []
    remaining_capacity = block_row_count
    for block in blocks:
        start_index = 0
        row_count = len(block.row_indices)
        while row_count - start_index >= remaining_capacity:
            stop_index = start_index + remaining_capacity
            full_block = concatenate_blocks(
                [*buffered_blocks, block.slice_rows(start_index, stop_index)]
            )
            start_index = stop_index
            buffered_blocks = []
            remaining_capacity = block_row_count
            yield full_block
        if start_index < row_count:
            buffered_blocks.append(concatenate_blocks([block.slice_rows(start_index, row_count)]))
            remaining_capacity -= row_count - start_index
    if buffered_blocks:
        yield concatenate_blocks(buffered_blocks)
