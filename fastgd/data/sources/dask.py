"""Dask arrays and data frames, on the local scheduler or on the user's distributed client."""

import functools
import itertools
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
lazy import dask
lazy import dask.array as da
lazy from dask.base import get_scheduler

from fastgd.data.chunk_encoder import ChunkEncoder
from fastgd.data.inputs import Inputs
from fastgd.data.sources.base import Source, run_task
from fastgd.data.sources.chunks import Chunk
from fastgd.data.validation import check_length, convert_to_array, count_rows, is_dask
from fastgd.runtime.thread_pool import add_results

_REDUCTION_FAN_IN = 16  # The number of terms that each node of a tree reduction adds.


class Engine:
    """Runs tasks as Dask delayed values. It caches nothing, so the data need not fit in memory.

    Its methods exchange handles: delayed values here, and futures in `_ClusterEngine`.
    """

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads

    def submit_delayed(self, delayed_values: Sequence[Any]) -> Sequence[Any]:
        """Return a handle for each of `delayed_values`."""
        return delayed_values

    def map(self, task: Callable[..., Any], *iterables: Iterable[Any]) -> list[Any]:
        """Return handles for `map(task, *iterables)`. Elements may be handles or lists of them."""
        delayed_task = dask.delayed(task, name="fastgd", pure=False)
        # Dask releases the futures of delayed values in a list, so a task builds the list.
        make_list = dask.delayed(lambda *values: list(values), name="pack", pure=False)
        return [
            delayed_task(*(make_list(*arg) if isinstance(arg, list) else arg for arg in args))
            for args in zip(*iterables, strict=True)
        ]

    def gather(self, handles: Sequence[Any]) -> Sequence[Any]:
        """Compute `handles` and return their values."""
        return dask.compute(*handles, optimize_graph=False, num_workers=self.threads)

    def reduce(self, handles: Sequence[Any]) -> Any:
        """Return the sum of the values of `handles`, computed by a deterministic tree reduction."""
        while len(handles) > _REDUCTION_FAN_IN:
            handle_groups = [
                list(group) for group in itertools.batched(handles, _REDUCTION_FAN_IN, strict=False)
            ]
            handles = self.map(_sum_results, handle_groups)
        return _sum_results(self.gather(handles))


class _ClusterEngine(Engine):
    """Runs tasks as futures. Workers cache the results, and recompute those of a lost worker."""

    def __init__(self, client: Any) -> None:
        self.client = client

    def submit_delayed(self, delayed_values: Sequence[Any]) -> Sequence[Any]:
        return self.client.compute(list(delayed_values), optimize_graph=False)

    def map(self, task: Callable[..., Any], *iterables: Iterable[Any]) -> list[Any]:
        argument_lists = [list(iterable) for iterable in iterables]
        # If several calls had one task name, the scheduler would ignore data locality.
        task_name = f"fastgd-{uuid.uuid4().hex}"
        keys = [(task_name, i) for i in range(len(argument_lists[0]))]
        return self.client.map(task, *argument_lists, key=keys)

    def gather(self, handles: Sequence[Any]) -> Sequence[Any]:
        return self.client.gather(list(handles))


def get_current_engine(thread_count: int) -> Engine:
    """Return an engine for the active distributed client, or else for the local scheduler."""
    client = getattr(get_scheduler(), "__self__", None)
    return _ClusterEngine(client) if client else Engine(thread_count)


def _sum_results(results: Sequence[Any]) -> Any:
    return functools.reduce(add_results, results, None)


class DaskChunks:
    """A `Chunk` for each partition of a Dask X, with the matching rows of the other arguments."""

    def __init__(self, inputs: Inputs, engine: Engine) -> None:
        self.X = inputs.X
        self.engine = engine
        shared_arguments = inputs.get_shared_arguments()
        per_row_arguments = {
            name: values
            for name, values in inputs.get_arguments_except_X().items()
            if name not in shared_arguments
        }
        collections = {
            name: values
            for name, values in {"X": self.X, **per_row_arguments}.items()
            if is_dask(values)
        }
        delayed_partitions = {
            name: _get_partitions(collection) for name, collection in collections.items()
        }
        partitions = _apply_batched(engine.submit_delayed, delayed_partitions)
        boundaries = self._find_boundaries(collections, partitions) if per_row_arguments else {}
        aligned_partitions = [
            self._repartition_rows(partitions[name], boundaries[name], boundaries["X"], name)
            if name in collections
            else _split_array(convert_to_array(values, name), boundaries["X"], name)
            for name, values in per_row_arguments.items()
        ]
        make_chunk = functools.partial(_make_chunk, shared_arguments, ["X", *per_row_arguments])
        chunk_indices = range(len(partitions["X"]))
        self.chunks = engine.map(make_chunk, chunk_indices, partitions["X"], *aligned_partitions)

    def map(self, task: Callable[[Inputs], Any]) -> list[Any]:
        """Return a handle for `chunk.apply_task(task)` for each chunk."""
        return self.engine.map(functools.partial(Chunk.apply_task, task=task), self.chunks)

    def map_reduce(self, task: Callable[[Inputs], Any]) -> Any:
        """Return the sum of `task(inputs)` over the chunks, or None if there are no rows."""
        return self.engine.reduce(self.map(task))

    def to_array(self, task: Callable[[Inputs], np.ndarray], empty_result: np.ndarray) -> Any:
        """Return `task(inputs)` of all chunks as a lazy Dask array.

        `empty_result` is the result for an empty chunk, and defines the dtype and row shape.
        """
        result_handles = self.engine.map(
            lambda result: empty_result if result is None else result, self.map(task)
        )
        row_counts = self.X.chunks[0] if _is_dask_array(self.X) else [np.nan] * len(result_handles)
        return da.concatenate(
            [
                da.from_delayed(result, (row_count, *empty_result.shape[1:]), meta=empty_result)
                for result, row_count in zip(result_handles, row_counts, strict=True)
            ]
        )

    def _find_boundaries(
        self, collections: dict[str, Any], partitions: dict[str, list[Any]]
    ) -> dict[str, np.ndarray]:
        """Return the cumulative row counts of each argument's `partitions`, starting with 0.

        `collections` maps argument names to Dask collections. The partitions of a data frame, or of
        an array of unknown length, are computed to count their rows.
        """
        row_counts = {
            name: collection.chunks[0]
            for name, collection in collections.items()
            if _is_dask_array(collection) and not np.isnan(collection.shape[0])
        }
        row_counts |= _apply_batched(
            lambda handles: self.engine.gather(self.engine.map(count_rows, handles)),
            {name: handles for name, handles in partitions.items() if name not in row_counts},
        )
        return {name: np.cumsum([0, *counts]) for name, counts in row_counts.items()}

    def _repartition_rows(
        self,
        partitions: list[Any],
        boundaries: np.ndarray,
        X_boundaries: np.ndarray,
        argument_name: str,
    ) -> list[Any]:
        """Repartition the rows of the argument `argument_name` to match the partitions of X.

        `boundaries` contains the cumulative row counts of `partitions`, and `X_boundaries` contains
        the cumulative row counts of the partitions of X.
        """
        if boundaries[-1] != X_boundaries[-1]:
            raise ValueError(
                f"X has {X_boundaries[-1]} rows, but {argument_name} has {boundaries[-1]}"
            )
        if np.array_equal(boundaries, X_boundaries):
            return partitions
        first_indices = np.searchsorted(boundaries, X_boundaries[:-1], "right") - 1
        stop_indices = np.searchsorted(boundaries, X_boundaries[1:])
        overlapping_partitions = [
            partitions[i:j] for i, j in zip(first_indices, stop_indices, strict=True)
        ]
        slice_starts = (X_boundaries[:-1] - boundaries[first_indices]).tolist()
        slice_stops = (X_boundaries[1:] - boundaries[first_indices]).tolist()
        slice_partitions = functools.partial(_slice_partitions, argument_name)
        return self.engine.map(slice_partitions, overlapping_partitions, slice_starts, slice_stops)


class DaskSource(Source):
    """Encoded blocks on Dask. Only a task's arguments and results are transferred."""

    is_remote = True

    def __init__(self, chunks: DaskChunks, encoder: ChunkEncoder) -> None:
        self.chunks = chunks
        self.encoder = encoder
        self.block_handles = chunks.map(encoder)

    def map_reduce[Sum](self, task: Callable[..., Sum], *args: Any) -> Sum:
        engine = self.chunks.engine
        process_block = functools.partial(run_task, task, args, self.encoder.output_count, 1)
        return engine.reduce(engine.map(process_block, self.block_handles))

    def drop_empty_columns(self, column_indices: np.ndarray) -> DaskSource:
        return DaskSource(self.chunks, self.encoder.select_columns(column_indices))


def _is_dask_array(collection: object) -> bool:
    return hasattr(type(collection), "rechunk")


def _get_partitions(collection: Any) -> list[Any]:
    """Return a delayed value for each row partition of a Dask `collection`.

    The graph is not optimized, since X and y from one shuffled frame would be shuffled separately.
    """
    if not _is_dask_array(collection):
        return collection.to_delayed(optimize_graph=False)
    if collection.ndim == 2 and collection.numblocks[1] > 1:
        collection = collection.rechunk({1: -1})
    return list(collection.to_delayed(optimize_graph=False).ravel())


def _apply_batched(
    function: Callable[[list[Any]], Sequence[Any]], partitions: dict[str, list[Any]]
) -> dict[str, list[Any]]:
    """Call `function` once on the `partitions` of all arguments, and group its results by name.

    Dependencies that the arguments have in common are then computed once.
    """
    results = iter(function(list(itertools.chain.from_iterable(partitions.values()))))
    return {
        name: list(itertools.islice(results, len(handles))) for name, handles in partitions.items()
    }


def _split_array(
    values: np.ndarray, boundaries: np.ndarray, argument_name: str
) -> list[np.ndarray]:
    """Check the length of the in-memory argument `values`, and split its rows at `boundaries`."""
    check_length(values, argument_name, boundaries[-1])
    return np.split(values, boundaries[1:-1])


def _slice_partitions(
    argument_name: str, partitions: list[Any], start_index: int, stop_index: int
) -> np.ndarray:
    """Return the rows `start_index:stop_index` of the concatenated `partitions`.

    `argument_name` identifies the argument in error messages.
    """
    arrays = [
        convert_to_array(partition, argument_name)
        for partition in partitions
        if count_rows(partition)
    ]
    return np.concatenate(arrays or [np.empty(0)])[start_index:stop_index]


def _make_chunk(
    shared_arguments: dict[str, Any],
    argument_names: list[str],
    chunk_index: int,
    *argument_values: Any,
) -> Chunk:
    per_row_arguments = dict(zip(argument_names, argument_values, strict=True))
    return Chunk(Inputs(**shared_arguments, **per_row_arguments), f"block {chunk_index}")
