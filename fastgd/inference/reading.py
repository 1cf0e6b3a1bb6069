"""Passes over the training rows of a fitted model, with their clusters and frequencies.

The model already has its schema and classes, so unlike a fit this needs no metadata scan.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastgd.data import loading
from fastgd.data.block import NO_WEIGHT, concatenate_blocks
from fastgd.data.dataset import Dataset
from fastgd.data.inputs import ColumnNames, Inputs
from fastgd.data.schema import Schema
from fastgd.data.sources.chunks import Chunk, Chunks
from fastgd.data.tables import convert_to_table, is_table
from fastgd.data.targets import ClassWeight, compute_class_weights
from fastgd.data.validation import check_length, count_rows, is_dask
from fastgd.inference.cluster_labels import (
    ClusterLabels,
    concatenate_clusters,
    encode_clusters,
    read_clusters,
)
from fastgd.inference.row_terms import RowTerms, is_small_problem
from fastgd.losses import Loss
from fastgd.runtime.thread_pool import (
    ThreadCount,
    check_cancelled,
    get_thread_count,
    limit_blas_threads,
    map_reduce_ordered,
)


class Model(NamedTuple):
    """The fields of a result that a pass needs. On Dask, it is sent to the workers."""

    loss: Loss
    classes: np.ndarray | None
    schema: Schema | None
    parameters: np.ndarray  # The coefficients, then the intercept. The softmax has 2 dimensions.
    has_intercept: bool
    separating_directions: np.ndarray | None  # A copy of `Result.separating_directions`.


class Partition(NamedTuple):
    """The validated in-memory rows of a data set or of one chunk, excluding rows of weight 0."""

    data: Dataset
    model: Model
    frequencies: np.ndarray  # Empty unless `sample_weight` holds frequency weights.
    clusters: tuple[ClusterLabels, ...]  # One entry per dimension.

    def map_reduce(
        self, task: Callable[..., Any], center: np.ndarray, *args: Any, result_size: int = 0
    ) -> Any:
        """Sum `task(row_terms, *args)` over the blocks, with `center` subtracted from X.

        `result_size` is the number of elements that `task` returns, by default a Gram matrix's.
        """
        assert self.data.block is not None
        loss = self.model.loss
        parameters = self.model.parameters
        check_cancelled()
        return map_reduce_ordered(
            lambda block: task(RowTerms(block, loss, parameters, self.frequencies, center), *args),
            self.data.block.split_into_shards(1, result_size or len(center) ** 2),
            self.data.threads,
        )

    def select_rows(self, is_separated: bool) -> Partition | None:
        """Return the partition of the rows that are perfectly separated if `is_separated`, or of
        the remaining rows otherwise. Return None if no row is selected.
        """
        separating_directions = self.model.separating_directions
        if separating_directions is None:
            return None if is_separated else self
        block = self.data.block
        assert block is not None
        scores = block.X @ separating_directions[:, :-1].T + separating_directions[:, -1]
        row_mask = (abs(scores) > 1).any(axis=1)[block.row_indices] == is_separated
        return (
            self._replace(data=self.data.with_block(block.select_rows(row_mask)))
            if row_mask.any()
            else None
        )

    def compact_rows(self) -> Partition:
        """Return a complete partition: one whose arrays contain exactly its rows."""
        block = self.data.block
        assert block is not None
        is_complete = len(block.row_indices) == len(block.y)
        return self if is_complete else self.take_rows(block.row_indices)

    def take_rows(self, row_indices: np.ndarray) -> Partition:
        """Return a complete partition with a copy of the arrays' rows `row_indices`."""
        block = self.data.block
        assert block is not None
        return Partition(
            self.data.with_block(block._replace(row_indices=row_indices).copy(self.data.threads)),
            self.model,
            self.frequencies[row_indices] if len(self.frequencies) else self.frequencies,
            tuple(ClusterLabels(codes[row_indices], labels) for codes, labels in self.clusters),
        )


class Reader:
    """Runs tasks on each partition of in-memory, chunked or Dask data."""

    def __init__(
        self,
        model: Model,
        inputs: Inputs,
        class_weight: ClassWeight,
        has_frequencies: bool,
        threads: ThreadCount,
    ) -> None:
        if isinstance(inputs.X, Iterator):
            raise TypeError(
                "X is an iterator that can be read only once, but summary() requires two passes"
            )
        self.model = model
        self._class_weight = class_weight
        self._has_frequencies = has_frequencies
        self._threads = threads
        self._is_small_problem = False
        self._chunks = _open_chunks(inputs, threads, model.schema)
        if self._chunks is None:
            self._partition = _load_partition(model, class_weight, has_frequencies, threads, inputs)
            row_count = self._partition.data.row_count if self._partition else 0
            self._is_small_problem = is_small_problem(row_count, model.parameters.size)
        elif isinstance(class_weight, str) and model.classes is not None:
            # "balanced" depends on the class totals of all chunks, which require a data pass.
            self._class_weight = None
            class_totals = self.map_reduce_all(_compute_class_totals)
            class_weights = compute_class_weights(class_weight, model.classes, class_totals)
            self._class_weight = dict(zip(model.classes.tolist(), class_weights, strict=True))

    def limit_blas_threads(self) -> AbstractContextManager[None]:
        """Return a context in which BLAS uses one thread, as it always does for small problems."""
        return nullcontext() if self._is_small_problem else limit_blas_threads()

    def load_partition(self) -> Partition:
        """Return the partition of all rows. Chunks are read into memory, also for later passes."""
        if self._chunks is not None:
            partitions = self.map_reduce_all(_copy_partition)
            self._partition = _concatenate_partitions(partitions, self._threads)
            self._chunks = None
        return self.map_reduce_all(lambda partition: partition)

    def map_reduce(self, task: Callable[..., Any], *args: Any) -> Any:
        """Return the sum of `task(partition, *args)`, excluding perfectly separated rows."""
        return self.map_reduce_all(_run_task_on_unseparated_rows, task, args)

    def map_reduce_all(self, task: Callable[..., Any], *args: Any) -> Any:
        """Return the sum of `task(partition, *args)` over all partitions, in one data pass."""
        with self.limit_blas_threads():
            if self._chunks is None:
                result_sum = self._partition and task(self._partition, *args)
            else:
                result_sum = self._map_reduce_chunks(self._chunks, task, args)
        if result_sum is None:
            raise ValueError("X has no rows, or every row has a weight of zero")
        return result_sum

    def _map_reduce_chunks(
        self, chunks: Any, task: Callable[..., Any], args: tuple[Any, ...]
    ) -> Any:
        """Return the sum of `task(partition, *args)` over `chunks`, or None if they are empty."""
        thread_count = (
            get_thread_count(self._threads) // chunks.reader_count
            if isinstance(chunks, Chunks)
            else 1
        )
        load_partition = functools.partial(
            _load_partition, self.model, self._class_weight, self._has_frequencies, thread_count
        )
        return chunks.map_reduce(functools.partial(_run_chunk_task, load_partition, task, args))


def _copy_partition(partition: Partition) -> list[Partition]:
    """Return a complete copy of `partition` in a list, as a reader may reuse a chunk's buffers."""
    data, model, frequencies, clusters = partition.compact_rows()
    assert data.block is not None
    block, frequencies, clusters = copy.deepcopy((data.block, frequencies, clusters))
    return [Partition(data.with_block(block), model, frequencies, clusters)]


def _concatenate_partitions(partitions: list[Partition], threads: ThreadCount) -> Partition:
    """Return the concatenation of the complete `partitions`, whose passes use `threads`."""
    datasets, (model, *_), frequencies, clusters = zip(*partitions, strict=True)
    block = concatenate_blocks([data.block for data in datasets])
    return Partition(
        Dataset.from_block(block, model.classes, threads, model.schema),
        model,
        np.concatenate(frequencies),
        tuple(map(concatenate_clusters, zip(*clusters, strict=True))),
    )


def _run_task_on_unseparated_rows(
    partition: Partition, task: Callable[..., Any], args: tuple[Any, ...]
) -> Any:
    unseparated_partition = partition.select_rows(is_separated=False)
    return unseparated_partition and task(unseparated_partition, *args)


def _run_chunk_task(
    load_partition: Callable[[Inputs], Partition | None],
    task: Callable[..., Any],
    args: tuple[Any, ...],
    inputs: Inputs,
) -> Any:
    with np.errstate(all="ignore"):  # Worker threads do not inherit the caller's error state.
        partition = load_partition(inputs)
        return partition and task(partition, *args)


def _compute_class_totals(partition: Partition) -> np.ndarray:
    """Return the total weight of each class in `partition`."""
    block = partition.data.block
    assert block is not None
    if partition.data.output_count > 1:  # The targets are class indices.
        class_indices = block.y.take(block.row_indices).astype(np.intp)
        return np.bincount(class_indices, block.weights, partition.data.output_count)
    target_moments = partition.data.get_statistics()[1]
    return target_moments.weight * (1 + target_moments.mean * [-1, 1]) / 2


def _open_chunks(inputs: Inputs, threads: ThreadCount, schema: Schema | None) -> Any:
    """Return a chunk reader for `inputs`, or None if `inputs` is in memory."""
    cluster_labels = inputs.cluster
    if (
        cluster_labels is None
        or isinstance(cluster_labels, str | ColumnNames)
        or (is_dask(inputs.X) and is_dask(cluster_labels))
    ):
        return loading.open_chunks(inputs, threads, schema)
    if is_dask(inputs.X):
        return loading.open_chunks(
            inputs._replace(cluster=encode_clusters(cluster_labels)), threads, schema
        )
    chunks = loading.open_chunks(inputs._replace(cluster=None), threads, schema)
    if not isinstance(chunks, Chunks):
        return None
    return Chunks(
        [functools.partial(_attach_clusters, chunks, encode_clusters(cluster_labels))],
        get_thread_count(threads),
    )


def _attach_clusters(chunks: Chunks, cluster_codes: np.ndarray) -> Iterator[Chunk]:
    """Yield each of `chunks` in order, with its slice of `cluster_codes` as `inputs.cluster`."""
    end_index = 0
    for chunk in chunks.iter_chunks(None):
        start_index = end_index
        end_index += chunk.apply_task(lambda inputs: count_rows(inputs.X)) or 0
        if end_index <= len(cluster_codes):
            yield chunk._replace(
                inputs=chunk.inputs._replace(cluster=cluster_codes[start_index:end_index])
            )
    check_length(cluster_codes[:, 0], "cluster", end_index)


def _load_partition(
    model: Model,
    class_weight: ClassWeight,
    has_frequencies: bool,
    threads: ThreadCount,
    raw_inputs: Inputs,
) -> Partition | None:
    if is_table(raw_inputs.X):  # The features and the clusters then share each column's codes.
        raw_inputs = raw_inputs._replace(X=convert_to_table(raw_inputs.X))
    # Each column that `cluster` names is read separately, which preserves its type.
    has_cluster_names = isinstance(raw_inputs.cluster, ColumnNames)
    inputs = raw_inputs._replace(cluster=None) if has_cluster_names else raw_inputs
    inputs = inputs.resolve_columns(model.schema)
    sample_weight = inputs.validate_weights()
    if len(sample_weight) and not sample_weight.any():
        return None
    dataset = loading.load_dataset(
        inputs, model.loss, class_weight, threads, math.inf, template=model
    )
    column_count = len(model.parameters) - 1
    output_count = model.parameters[-1].size
    if (dataset.column_count, dataset.output_count) != (column_count, output_count):
        raise ValueError(
            f"X and y have {dataset.column_count} columns and {dataset.output_count} targets, "
            f"but the model expects {column_count} columns and {output_count}"
        )
    clusters = read_clusters(raw_inputs, dataset.row_count)
    if (block := dataset.block) and len(block.weight) and not block.weight.all():
        positive_weight_dataset = dataset.with_block(block.select_rows(block.weights > 0))
        dataset = replace(positive_weight_dataset, cached_statistics=dataset.cached_statistics)
    return Partition(dataset, model, sample_weight if has_frequencies else NO_WEIGHT, clusters)
