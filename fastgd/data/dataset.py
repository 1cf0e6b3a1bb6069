"""`Dataset`: a source of blocks, with the shape, costs and statistics that solvers need."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastgd.data.block import Block
from fastgd.data.coded import CodedArray
from fastgd.data.data_shape import DataShape
from fastgd.data.input_spec import InputSpec
from fastgd.data.schema import Schema
from fastgd.data.sources.base import InMemorySource, Source
from fastgd.data.sources.device import DeviceStorage, compute_device_statistics
from fastgd.data.statistics import Moments, compute_column_statistics, sum_weights
from fastgd.device.errors import make_unsupported_error
from fastgd.device.matrix import DeviceMatrix
from fastgd.runtime.thread_pool import ThreadCount

type BlockTransform = Callable[[Block], Block]

_MIN_LARGE_DEVICE_PASS_COST = 10_000_000


def count_outputs(classes: np.ndarray | None, target_count: int) -> int:
    """Return the number of scores per row.

    It is `target_count` if `classes` is None or has two labels, and otherwise `len(classes)`.
    """
    return target_count if classes is None or len(classes) == 2 else len(classes)


@dataclass
class Dataset(DataShape):
    """Validated rows in any `Source`, with their metadata."""

    source: Source
    row_count: int
    total_weight: float  # The sum of the row weights.
    row_cost: float  # See `Block.estimate_row_cost`.
    threads: ThreadCount
    cached_statistics: tuple[Moments, Moments, Moments | int] | None = field(
        default=None, repr=False
    )
    loading_passes: int = 0  # The number of passes over the input during loading.
    is_on_host: bool = True  # Whether the blocks support the host-only operations.
    is_coded: bool = False  # Whether each block's X is a `CodedArray`.
    input_spec: InputSpec = field(default_factory=InputSpec)  # Copied to each fitted `Result`.
    # For validation rows with class weights, which metrics must not apply: loads the rows again.
    load_without_class_weights: Callable[[], Dataset | None] | None = None

    @classmethod
    def from_block(
        cls,
        block: Block,
        classes: np.ndarray | None,
        threads: ThreadCount,
        schema: Schema | None = None,
    ) -> Dataset:
        """Return the in-memory dataset of `block`."""
        output_count = count_outputs(classes, block.y.shape[1])
        return cls(
            InMemorySource(block, output_count, threads),
            row_count=len(block.row_indices),
            column_count=block.X.shape[1],
            output_count=output_count,
            total_weight=sum_weights(block),
            row_cost=block.estimate_row_cost(output_count),
            is_sparse=block.is_sparse,
            threads=threads,
            classes=classes,
            schema=schema,
            is_on_host=not isinstance(block, DeviceStorage),
            is_coded=isinstance(block.X, CodedArray),
        )

    @property
    def block(self) -> Block | None:
        """The block of all rows if they are in memory, and otherwise None."""
        return self.source.block if isinstance(self.source, InMemorySource) else None

    @property
    def device_matrix(self) -> DeviceMatrix | None:
        """X if it is on a device, and otherwise None."""
        return self.block.X if isinstance(self.block, DeviceStorage) else None

    @property
    def is_large_on_device(self) -> bool:
        """Whether X is on a device, and large enough for the cost of a pass to matter there."""
        return not self.is_on_host and self.pass_cost >= _MIN_LARGE_DEVICE_PASS_COST

    @property
    def is_narrow_on_device(self) -> bool:
        """Whether X is on a device, in a float dtype of at most 32 bits."""
        return self.device_matrix is not None and self.device_matrix.is_narrow_float

    @property
    def pass_cost(self) -> float:
        """The cost of one pass over the rows, in dense values read."""
        return self.row_count * self.row_cost

    @property
    def is_in_memory(self) -> bool:
        """Whether all rows are in one `block`, rather than streamed or distributed."""
        return isinstance(self.source, InMemorySource)

    @property
    def setup_passes(self) -> int:
        """`loading_passes`, plus one if `cached_statistics` has been computed."""
        return self.loading_passes + (self.cached_statistics is not None)

    def reject_device(self, feature_name: str) -> None:
        """Raise `UnsupportedOnDeviceError` for `feature_name` if X is on a device."""
        if self.device_matrix is not None:
            raise make_unsupported_error(feature_name, self.device_matrix.values)

    def map_reduce(self, task: Callable[..., Any], *args: Any) -> Any:
        """Return the sum of `task(block, *args)` over the source's blocks."""
        return self.source.map_reduce(task, *args)

    def map_blocks(self, transform: BlockTransform, output_count: int) -> Dataset:
        """Return a dataset with `output_count` outputs whose blocks are `transform(block)`.

        `transform` must be picklable, since it may run on a Dask worker.
        """
        if self.block is None:
            source: Source = _TransformedSource(self.source, transform)
        else:
            source = InMemorySource(transform(self.block), output_count, self.threads)
        return replace(self, source=source, output_count=output_count, loading_passes=0)

    def get_statistics(self) -> tuple[Moments, Moments, Moments | int]:
        """Return the moments of X, y and the offset (0 if absent), cached after one data pass."""
        if self.cached_statistics is None:
            task = compute_column_statistics if self.is_on_host else compute_device_statistics
            self.cached_statistics = self.source.run_first_pass(task)
        return self.cached_statistics

    def with_block(self, block: Block) -> Dataset:
        """Return a dataset of `block`, such as a fold, with the same classes, schema and spec."""
        data = Dataset.from_block(block, self.classes, self.threads, self.schema)
        data.input_spec = self.input_spec
        return data

    def drop_zero_weight_rows(self) -> Dataset:
        """Return a new dataset of the rows of positive weight. The rows must be in memory."""
        assert self.block is not None
        return self.with_block(self.block.select_rows(self.block.weights > 0))

    def optimize_storage(self) -> Dataset:
        """Return a dataset with the same objective and statistics, whose passes may be faster.

        If the data is in memory, rows of weight 0 are dropped, and a CSR array with a density
        above 0.5 is converted to a dense array, for which centering has a smaller rounding error.
        """
        block = self.block
        if block is None:
            return self
        if len(block.weight) and not block.weights.all():
            block = block.select_rows(block.weights > 0)
        if getattr(block.X, "format", None) == "csr" and 2 * block.X.nnz > math.prod(block.X.shape):
            block = block._replace(X=block.X.toarray())
        if block is self.block:
            return self
        data = self.with_block(block)
        data.cached_statistics = self.cached_statistics
        return data

    def find_used_columns(self) -> np.ndarray:
        """Return a mask of the columns of a sparse X that store at least one entry."""
        if self.block is None:
            return self.map_reduce(_find_used_columns)
        return _find_used_columns(self.block)

    def drop_empty_columns(self, column_indices: np.ndarray) -> Dataset:
        """Restrict a sparse dataset to `column_indices`, which must cover all stored entries."""
        if self.block is not None:
            return self.with_block(_drop_empty_columns(self.block, column_indices))
        return replace(
            self,
            source=self.source.drop_empty_columns(column_indices),
            column_count=len(column_indices),
            cached_statistics=None,
        )

    @property
    def has_strided_rows(self) -> bool:
        """Whether X is a dense array in host memory that is not contiguous and row-major."""
        X = None if self.block is None else self.block.X
        return isinstance(X, np.ndarray) and not X.flags.c_contiguous

    def take_columns(self, column_indices: np.ndarray) -> Dataset:
        """Return the dataset restricted to `column_indices`, which must be increasing.

        Rows in memory are copied once. Other sources copy the columns in each pass.
        """
        if self.block is None:
            transform = functools.partial(Block.take_columns, column_indices=column_indices)
            restricted_data = self.map_blocks(transform, self.output_count)
        else:
            complete_block = self.block.from_arrays(self.block.X, self.block.y)
            X = complete_block.take_columns(column_indices, self.threads).X
            restricted_data = self.with_block(self.block._replace(X=X))
        X_moments, y_moments, offset_moments = self.get_statistics()
        return replace(
            restricted_data,
            column_count=len(column_indices),
            schema=None,
            cached_statistics=(X_moments.take_columns(column_indices), y_moments, offset_moments),
        )

    def with_threads(self, thread_count: int) -> Dataset:
        """Return a dataset that uses `thread_count` threads, or `self` if it is not in memory."""
        if self.block is None:
            return self
        source = InMemorySource(self.block, self.output_count, thread_count)
        return replace(self, source=source, threads=thread_count)

    def sample_rows(self, sample_size: float) -> Dataset:
        """Return an in-memory dataset of about `sample_size` rows."""
        return self.with_block(self.source.sample_rows(sample_size / self.row_count))


def _find_used_columns(block: Block) -> np.ndarray:
    """Return a mask of the columns of the sparse `block.X` that store at least one entry."""
    if isinstance(block.X, CodedArray):  # Every column corresponds to an observed level.
        return np.ones(block.X.shape[1], bool)
    is_used = np.zeros(block.X.shape[1], bool)
    is_used[block.X.indices.astype(np.intp)] = True  # Twice as fast as int32 indices.
    return is_used


def _drop_empty_columns(block: Block, column_indices: np.ndarray) -> Block:
    """Return `block` with `X[:, column_indices]`, which shares the values of the CSR `block.X`."""
    X = block.X
    column_map = np.empty(X.shape[1], X.indices.dtype)
    column_map[column_indices] = np.arange(len(column_indices))
    arrays = X.data, column_map.take(X.indices), X.indptr
    return block._replace(X=type(X)(arrays, (X.shape[0], len(column_indices))))


@dataclass
class _TransformedSource(Source):
    """Applies `transform` to each block of `source` when the block is read."""

    source: Source
    transform: BlockTransform

    def map_reduce(self, task: Callable[..., Any], *args: Any) -> Any:
        return self.source.map_reduce(_run_transformed_task, self.transform, task, *args)

    def sample_rows(self, fraction: float) -> Block:
        return self.transform(self.source.sample_rows(fraction))


def _run_transformed_task(
    block: Block, transform: BlockTransform, task: Callable[..., Any], *args: Any
) -> Any:
    return task(transform(block), *args)
