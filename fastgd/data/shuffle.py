"""An external shuffle, for sorted rows that are not in memory.

Each row is assigned to a random bucket. A bucket is then a uniform sample of all rows, so shuffling
within buckets shuffles the dataset (Rao, 1961). The buckets are stored in a temporary file, or as
new blocks on the workers of a Dask cluster.
"""

import contextlib
import copy
import functools
import itertools
import math
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import IO

import numpy as np

from fastgd.data.block import Block, concatenate_blocks
from fastgd.data.dataset import Dataset
from fastgd.data.order_detection import has_ordered_rows
from fastgd.data.sources import chunks
from fastgd.data.sources.base import Source
from fastgd.data.sources.dask import DaskSource, Engine

_BLOCKS_PER_EXCHANGE_GROUP = 32  # Blocks on a cluster that exchange rows with each other.
# Averaging the models of blocks with fewer batches than this converges slower than serial steps.
_MIN_BATCHES_PER_BLOCK = 256


def open_shuffled(dataset: Dataset, batch_size: int, seed: int) -> AbstractContextManager[Source]:
    """Return a context manager for a source whose blocks are random samples of `dataset`.

    `batch_size` bounds the number of Dask blocks, and `seed` determines the permutation.
    """
    source = dataset.source
    if isinstance(source, DaskSource):
        max_block_count = max(dataset.row_count // (_MIN_BATCHES_PER_BLOCK * batch_size), 1)
        block_count = len(source.block_handles)
        if block_count == 1 or (block_count <= max_block_count and not has_ordered_rows(dataset)):
            return contextlib.nullcontext(source)
        if type(source.chunks.engine) is Engine:
            return _shuffle_to_file(_compute_blocks(source), dataset.row_count, seed)
        return contextlib.nullcontext(_exchange_rows(source, max_block_count, seed))
    assert isinstance(source, chunks.StreamedSource)
    if dataset.row_count * source.row_bytes <= chunks.SHUFFLE_BUFFER_BYTES or not has_ordered_rows(
        dataset
    ):
        return contextlib.nullcontext(source)
    return _shuffle_to_file(source.iter_blocks(None, 1), dataset.row_count, seed)


class ShuffledFile(Source):
    """Buckets of rows in a temporary file, for an optimizer's epochs."""

    def __init__(self, file: IO[bytes], row_count: int, row_bytes: float) -> None:
        self.file = file
        self.row_bytes = row_bytes
        bucket_count = math.ceil(row_count * row_bytes / chunks.SHUFFLE_BUFFER_BYTES)
        # `bucket_offsets[i]` lists the file offsets of the blocks in bucket `i`.
        self.bucket_offsets: list[list[int]] = [[] for _ in range(bucket_count)]

    def append_block(self, block: Block, rng: np.random.Generator) -> None:
        """Write the rows of `block` to the file, assigning them to random buckets using `rng`."""
        index_subsets = np.array_split(
            rng.permutation(len(block.row_indices)), len(self.bucket_offsets)
        )
        bucket_indices = rng.permutation(len(index_subsets))
        try:
            for bucket_index, row_indices in zip(bucket_indices, index_subsets, strict=True):
                if len(row_indices):
                    self.bucket_offsets[bucket_index].append(self.file.tell())
                    pickle.dump(
                        block.select_rows(row_indices).copy(), self.file, pickle.HIGHEST_PROTOCOL
                    )
            self.file.flush()
        except OSError as error:
            raise OSError(
                error.errno,
                f"{error.strerror}: order='shuffle' writes a shuffled copy of the rows to "
                f"{tempfile.gettempdir()}. Set TMPDIR to a larger disk",
            ) from error

    def iter_blocks(self, rng: np.random.Generator | None, batch_size: int) -> Iterator[Block]:
        assert rng is not None
        bucket_indices = rng.permutation(len(self.bucket_offsets))
        file_offsets = (
            file_offset
            for bucket_index in bucket_indices
            for file_offset in self.bucket_offsets[bucket_index]
        )
        buffer_row_count = chunks.count_shuffle_buffer_rows(self.row_bytes, batch_size)
        return chunks.resize_blocks(map(self._read_block, file_offsets), buffer_row_count)

    def _read_block(self, file_offset: int) -> Block:
        self.file.seek(file_offset)
        return pickle.load(self.file)


@contextlib.contextmanager
def _shuffle_to_file(blocks: Iterator[Block], row_count: int, seed: int) -> Iterator[ShuffledFile]:
    """Yield a `ShuffledFile` with the `row_count` rows of `blocks`, shuffled using `seed`.

    Its temporary file is deleted on exit.
    """
    rng = np.random.default_rng(seed)
    blocks, lookahead_iterator = itertools.tee(blocks)
    row_bytes = _compute_pickled_row_bytes(next(lookahead_iterator))
    del lookahead_iterator  # Otherwise `tee` buffers every block for `lookahead_iterator`.
    with tempfile.TemporaryFile() as file:
        source = ShuffledFile(file, row_count, row_bytes)
        for block in blocks:
            source.append_block(block, rng)
        yield source


def _compute_pickled_row_bytes(block: Block) -> float:
    """Return the mean pickled size of a row of `block`."""
    return len(pickle.dumps(block)) / len(block.row_indices)


def _compute_blocks(source: DaskSource) -> Iterator[Block]:
    """Yield the blocks of `source`, computing `engine.threads` blocks at a time locally."""
    engine = source.chunks.engine
    for handle_group in itertools.batched(source.block_handles, engine.threads or 1, strict=False):
        yield from filter(None, engine.gather(handle_group))


def _exchange_rows(source: DaskSource, max_block_count: int, seed: int) -> DaskSource:
    """Return a source whose blocks each contain rows from evenly spaced blocks of `source`.

    It has at most `max_block_count` blocks. `seed` determines the random assignment of rows.
    """
    engine = source.chunks.engine
    group_count = min(
        math.ceil(len(source.block_handles) / _BLOCKS_PER_EXCHANGE_GROUP), max_block_count
    )
    subset_handles = []
    for group_index in range(group_count):
        handle_group = source.block_handles[group_index::group_count]
        subset_count = min(len(handle_group), max_block_count // group_count)
        for subset_index in range(subset_count):
            take_subset = functools.partial(_take_subset, subset_index, subset_count, seed)
            subset_handles.append(engine.map(take_subset, handle_group))
    shuffled_source = copy.copy(source)
    shuffled_source.block_handles = engine.map(_concatenate_subsets, subset_handles)
    return shuffled_source


def _take_subset(
    subset_index: int, subset_count: int, seed: int, block: Block | None
) -> Block | None:
    """Return subset `subset_index` of a random partition of `block` into `subset_count` subsets.

    Return None if `block` is None or the subset is empty.
    """
    if block is None or subset_index >= len(block.row_indices):
        return None
    permutation = np.random.default_rng(seed).permutation(len(block.row_indices))
    return block.select_rows(permutation[subset_index::subset_count]).copy()


def _concatenate_subsets(subsets: list[Block | None]) -> Block | None:
    """Concatenate the non-None `subsets`. Return None if every subset is None."""
    blocks = list(filter(None, subsets))
    return concatenate_blocks(blocks) if blocks else None
