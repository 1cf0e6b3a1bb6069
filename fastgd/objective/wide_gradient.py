"""The gradient of wide sparse data on more threads than it has row shards.

Each row shard needs a gradient of its own, so wide data has few shards. Spare threads divide a
shard's derivatives by rows and its gradient by columns, which reads the rows twice. The result has
the same bits as without them.
"""

import itertools
import math

import numpy as np
import scipy

from fastgd.data.block import MIN_PARALLEL_COST
from fastgd.data.dataset import Dataset
from fastgd.jit.memory import allocate_aligned_zeros
from fastgd.kernels.passes.column_ranges import add_column_range, write_row_derivatives
from fastgd.kernels.passes.loss_terms import pack_for_tiles
from fastgd.losses import Loss
from fastgd.objective.host_block import HostBlock
from fastgd.runtime.partitioning import split_range
from fastgd.runtime.thread_pool import get_thread_count, map_reduce_ordered

_MIN_THREADS_PER_SHARD = 4  # Fewer threads do not amortize the second read.
_MAX_DERIVATIVE_FRACTION = 0.1  # The memory of the derivatives, relative to that of X.
_SAMPLED_ENTRY_COUNT = 4096  # The sample from which column ranges of equal cost are estimated.


def count_column_shards(data: Dataset) -> int:
    """Return the number of threads for each row shard of `data`, or 1 to use only row shards."""
    block = data.block
    if not (data.is_sparse and block):
        return 1
    max_thread_count = int(data.pass_cost / MIN_PARALLEL_COST)
    if max_thread_count < _MIN_THREADS_PER_SHARD:
        return 1
    thread_count = min(get_thread_count(data.threads), max_thread_count)
    if thread_count < _MIN_THREADS_PER_SHARD or not scipy.sparse.issparse(block.X):
        return 1
    threads_per_shard = thread_count // len(block.split_into_shards(data.output_count))
    # The first output is within the limit on memory per row.
    derivative_bytes = np.float64().itemsize * data.row_count * (data.output_count - 1)
    max_bytes = _MAX_DERIVATIVE_FRACTION * (block.X.data.nbytes + block.X.indices.nbytes)
    if threads_per_shard < _MIN_THREADS_PER_SHARD or derivative_bytes > max_bytes:
        return 1
    return threads_per_shard if block.X.has_sorted_indices else 1


def sum_gradient_by_columns(
    block: HostBlock, loss: Loss, w: np.ndarray, thread_count: int
) -> tuple[float, np.ndarray]:
    """Return `block.sum_loss_and_gradient(loss, w)`, computed on `thread_count` threads."""
    design_matrix = block.design
    row_indices = design_matrix.row_indices
    samples = block.storage.make_samples(design_matrix.center)
    kernel_parameters = design_matrix.to_kernel_parameters(w)
    tile_size = len(design_matrix.get_tile(w).scores)
    derivatives = np.empty((len(row_indices), w.size // len(w)))
    tile_losses = np.empty(math.ceil(len(row_indices) / tile_size))
    gradient = allocate_aligned_zeros(*w.shape)

    def differentiate_tiles(tile_slice: slice) -> None:
        row_slice = slice(tile_slice.start * tile_size, tile_slice.stop * tile_size)
        write_row_derivatives(
            samples,
            row_indices[row_slice],
            pack_for_tiles(loss),
            kernel_parameters,
            design_matrix.get_tile(w),
            derivatives[row_slice],
            tile_losses[tile_slice],
        )

    def accumulate_columns(bounds: tuple[int, int]) -> None:
        add_column_range(samples.X, row_indices, derivatives, *bounds, gradient.reshape(len(w), -1))

    column_bounds = _split_columns(block.storage.X, thread_count)
    map_reduce_ordered(
        differentiate_tiles, split_range(len(tile_losses), thread_count), thread_count
    )
    map_reduce_ordered(accumulate_columns, list(itertools.pairwise(column_bounds)), thread_count)
    return float(tile_losses.cumsum()[-1]), design_matrix.center_sums(gradient)


def _split_columns(X: scipy.sparse.csr_array, range_count: int) -> list[int]:
    """Return the bounds of `range_count` column ranges of `X` and its intercept, of equal cost."""
    sampled_indices = X.indices[:: X.nnz // _SAMPLED_ENTRY_COUNT | 1]
    inner_bounds = np.quantile(
        np.append(sampled_indices, 0), np.arange(1, range_count) / range_count
    )
    return [0, *inner_bounds.astype(int).tolist(), X.shape[1] + 1]
