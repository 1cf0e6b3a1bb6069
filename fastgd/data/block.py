"""`Block`: validated rows in memory, on which every kernel and task operates.

Costs in this module are measured in dense values read.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from fastgd.data.coded import CodedArray
from fastgd.data.matrix import DesignMatrix
from fastgd.jit.memory import round_up_to_padding
from fastgd.kernels.passes.tiles import Samples
from fastgd.runtime.partitioning import MAX_SHARD_COUNT, compute_shard_slices
from fastgd.runtime.row_shards import concatenate_rows
from fastgd.runtime.thread_pool import ThreadCount

NO_WEIGHT = np.empty(0)  # `Block.weight` when every row has weight 1.
NO_OFFSET = np.empty((0, 1))  # `Block.offset` when there is no offset.
MIN_PARALLEL_COST = 1_500_000  # The minimum task cost that amortizes dispatch to a thread.
MAX_CALL_COST = 100_000_000  # The maximum cost of a kernel call, which bounds Ctrl-C latency.
_SPARSE_ENTRY_COST = 4  # Reading one stored entry of a sparse row.
# The cost of the rows that amortize allocating and adding one element of a shard's result.
_RESULT_ELEMENT_COST = 8
# Added to `_RESULT_ELEMENT_COST` for a dense gradient, since its products need hundreds of rows.
_DENSE_PARAMETER_COST = 56
_MAX_PARTIAL_ELEMENT_COUNT = 2**25  # Limits the total size of the shards' results to 256 MB.
_SINGLE_OUTPUT_LOSS_COST = 24  # Evaluating the loss of a row with one output.
_PER_OUTPUT_LOSS_COST = 32  # Evaluating the loss for each of several outputs.
_MULTI_OUTPUT_SPEEDUP = 3  # An entry is read once for all outputs, which lowers the cost.


class Block(NamedTuple):
    """The rows `row_indices` of `X`, `y`, `weight` and `offset`.

    Folds, samples and shards differ only in `row_indices`, so they copy no data. A block is
    complete if `row_indices` lists every row of the arrays, in order.
    """

    X: Any  # A 2-D ndarray (dense), or a CSR array or `CodedArray` (sparse).
    y: np.ndarray  # `y`, `weight` and `offset` have the shapes that `Samples` describes.
    weight: np.ndarray
    offset: np.ndarray
    row_indices: np.ndarray

    @classmethod
    def from_arrays(
        cls, X: Any, y: np.ndarray, weight: np.ndarray = NO_WEIGHT, offset: np.ndarray = NO_OFFSET
    ) -> Block:
        """Return a block whose `row_indices` lists every row of `X` and `y`."""
        row_count = len(y)
        index_dtype = np.uint32 if row_count < 2**32 else np.intp
        return cls(X, y, weight, offset, np.arange(row_count, dtype=index_dtype))

    @property
    def is_sparse(self) -> bool:
        """Whether `X` is a CSR array or a `CodedArray`."""
        return not isinstance(self.X, np.ndarray)

    @property
    def weights(self) -> np.ndarray:
        """The weight of each row in `row_indices`, with ones if the block is unweighted."""
        if len(self.weight):
            return self.weight.take(self.row_indices)
        return np.ones(len(self.row_indices))

    def select_rows(self, row_selector: slice | np.ndarray) -> Block:
        """Return a view of the rows `row_indices[row_selector]`."""
        return Block(self.X, self.y, self.weight, self.offset, self.row_indices[row_selector])

    def copy(self, threads: ThreadCount = 1) -> Block:
        """Return a block whose arrays are copies of the rows `row_indices`.

        Up to `threads` threads copy a `CodedArray`.
        """
        row_indices = self.row_indices
        X = (
            self.X.select_rows(row_indices, threads)
            if isinstance(self.X, CodedArray)
            else self.X[row_indices]
        )
        return self._make_complete_block(X)

    def take_columns(self, column_indices: np.ndarray, threads: ThreadCount = 1) -> Block:
        """Return a copy of the block restricted to `column_indices` (sorted ascending)."""
        design_matrix = self.make_design_matrix(np.zeros(self.X.shape[1] + 1))
        return self._make_complete_block(design_matrix.take_columns(column_indices, threads))

    def _make_complete_block(self, X: Any) -> Block:
        """Return a complete block of `X`, which has a row for each of `row_indices`."""
        arrays = (
            array.take(self.row_indices, axis=0) if len(array) else array
            for array in (self.y, self.weight, self.offset)
        )
        return Block.from_arrays(X, *arrays)

    def slice_rows(self, start: int, stop: int) -> Block:
        """Return a block of rows `start:stop`. `row_indices` must list every row, in order."""
        if stop - start == len(self.y):
            return self
        arrays = self.X, self.y, self.weight, self.offset
        return Block.from_arrays(
            *(array[start:stop] if array.shape[0] else array for array in arrays)
        )

    def estimate_row_cost(self, output_count: int) -> float:
        """Return the mean cost of computing the `output_count` scores and the loss of one row."""
        return estimate_row_cost(count_stored_entries(self.X), self.is_sparse, output_count)

    def split_into_shards(self, output_count: int, result_size: float = 0) -> list[Block]:
        """Partition `row_indices` into shards, and return a view of each.

        The shards do not depend on the thread count. Each amortizes a gradient for `output_count`
        outputs, and `result_size` further elements in the result of its task.
        """
        parameter_count = self.X.shape[1] * output_count
        shard_slices = partition_rows(
            len(self.row_indices),
            self.estimate_row_cost(output_count),
            result_size=parameter_count + result_size,
            fixed_cost=0 if self.is_sparse else _DENSE_PARAMETER_COST * parameter_count,
        )
        return [self] if len(shard_slices) == 1 else list(map(self.select_rows, shard_slices))

    def make_design_matrix(self, center: np.ndarray) -> DesignMatrix:
        """Return the design matrix of `row_indices`, with `center` subtracted from each row."""
        return DesignMatrix.from_values(self.X, self.row_indices, center)

    def make_samples(self, center: np.ndarray) -> Samples:
        """Return the block as `Samples`, the kernels' input type, with `center` subtracted.

        For sparse rows, only the intercept's entry of `center` applies.
        """
        kernel_rows = self.make_design_matrix(center).make_kernel_rows()
        return Samples(kernel_rows, self.y, self.weight, self.offset)


def partition_rows(
    row_count: int, row_cost: float, result_size: float, fixed_cost: float = 0
) -> list[slice]:
    """Return the shards of `row_count` rows of `row_cost`, for a task whose results are added.

    Each shard amortizes its dispatch, a result of `result_size` elements, and `fixed_cost`.
    """
    shard_overhead = MIN_PARALLEL_COST / 2 + _RESULT_ELEMENT_COST * result_size + fixed_cost
    max_shard_count = _MAX_PARTIAL_ELEMENT_COUNT // max(int(result_size), 1)
    return compute_shard_slices(
        row_count,
        row_cost,
        shard_overhead,
        max_shard_cost=max(MAX_CALL_COST, shard_overhead),
        max_shard_count=min(max(max_shard_count, 2), MAX_SHARD_COUNT),
    )


def count_stored_entries(X: Any) -> float:
    """Return the mean number of entries in a row of `X`, or its equivalent for a `CodedArray`."""
    if isinstance(X, np.ndarray):
        return X.shape[1]
    if isinstance(X, CodedArray):
        return estimate_coded_entries(X.numbers.shape[1], X.codes.shape[1])
    return X.nnz / max(X.shape[0], 1)


def estimate_coded_entries(numeric_column_count: int, code_count: int) -> float:
    """Return the number of sparse entries that cost as much as one row of a `CodedArray`.

    Each of `code_count` codes costs one sparse entry, and each of `numeric_column_count` values
    costs one dense value.
    """
    return code_count + numeric_column_count / _SPARSE_ENTRY_COST


def estimate_row_cost(entry_count: float, is_sparse: bool, output_count: int) -> float:
    """Return the cost of the scores and the loss of a row that stores `entry_count` entries."""
    read_cost = _SPARSE_ENTRY_COST * entry_count if is_sparse else entry_count
    if output_count == 1:
        return read_cost + _SINGLE_OUTPUT_LOSS_COST
    product_cost = read_cost * round_up_to_padding(output_count) / _MULTI_OUTPUT_SPEEDUP
    return product_cost + _PER_OUTPUT_LOSS_COST * output_count


def estimate_sparse_entries(row_cost: float, output_count: int) -> float:
    """Return the entry count of a sparse row that costs `row_cost`: invert `estimate_row_cost`."""
    empty_row_cost = estimate_row_cost(0, True, output_count)
    single_entry_cost = estimate_row_cost(1, True, output_count)
    return max(row_cost - empty_row_cost, 0) / (single_entry_cost - empty_row_cost)


def convert_to_csr(X: Any) -> scipy.sparse.csr_array:
    """Convert `X` (an ndarray, a sparse matrix or a `CodedArray`) to CSR format."""
    return scipy.sparse.csr_array(X) if isinstance(X, np.ndarray) else X.tocsr()


def concatenate_blocks(blocks: Sequence[Block], threads: ThreadCount = 1) -> Block:
    """Return one block with a copy of all array rows of `blocks`. A dense X is in C order.

    The `row_indices` of each block must list every row, in order.
    """
    matrices = [block.X for block in blocks]
    X: Any
    if all(isinstance(matrix, CodedArray) for matrix in matrices):
        X = CodedArray.concatenate(matrices, threads)
    elif any(block.is_sparse for block in blocks):
        X = scipy.sparse.vstack(list(map(convert_to_csr, matrices)), "csr")
    else:
        X = concatenate_rows(matrices, "C", threads)
    return Block.from_arrays(
        X,
        np.concatenate([block.y for block in blocks]),
        np.concatenate([block.weight for block in blocks]),
        np.concatenate([block.offset for block in blocks]),
    )
