"""The first pass over the data: it computes each column's moments and rejects non-finite values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastgd.data.block import Block
from fastgd.data.coded import CodedArray
from fastgd.data.deferred_sum import DeferredSum
from fastgd.data.matrix import DenseMatrix, copy_dense_rows
from fastgd.data.validation import MAX_MAGNITUDE, check_finite
from fastgd.jit.memory import allocate_aligned_zeros, round_up_to_padding
from fastgd.kernels.passes import moments as kernels
from fastgd.kernels.passes.moments import MAX_FIELD, MIN_FIELD, SQUARE_SUM_FIELD, SUM_FIELD
from fastgd.runtime.thread_pool import ThreadCount, count_concurrent_threads, map_reduce_ordered

# The size of a shard's moments, in gradient elements of equal cost for each column.
_RESULT_SIZE_PER_COLUMN = 16
_MIN_COLUMN_SHARD_WIDTH = 2048
_MIN_COLUMN_SHARD_ENTRY_COUNT = 100_000
_ENTRY_BATCH_SIZE = (
    512  # The number of sparse entries that are buffered, to prefetch their columns.
)
# NumPy computes the moments of up to this many values, which is as fast as calling the kernel and
# compiles nothing. Each column counts as `_COLUMN_OVERHEAD_COUNT` more values.
_MAX_SMALL_VALUE_COUNT = 40_000
_COLUMN_OVERHEAD_COUNT = 64
# The limits on the shape of X for `_compute_grouped_moments`.
_MAX_GROUPED_COLUMN_COUNT = 4
_MIN_GROUPED_ROW_COUNT = 20_000
_GROUPED_ROW_LENGTH = 63  # With the intercept's entry, this is a multiple of the padding.
_MIN_SAFE_RMS = 1e-150  # The square of a smaller value may underflow.
_INDICATOR_TOLERANCE = 1e-9  # Relative rounding error in the variance of a 0/1 column.
_MIN_MOSTLY_ZERO_VARIANCE_RATIO = 10  # The minimum variance / mean**2 of a mostly zero column.


@dataclass
class Moments:
    """Weighted statistics of each column, over the rows of positive weight."""

    weight: float  # The sum of the row weights.
    mean: np.ndarray
    variance: np.ndarray
    low: np.ndarray  # Each column's minimum.
    high: np.ndarray  # Each column's maximum.

    def __add__(self, other: Moments) -> Moments:
        """Return the moments of the union of two row sets (Chan, Golub and LeVeque, 1983)."""
        if not (self.weight and other.weight):
            return self if self.weight else other
        total_weight = self.weight + other.weight
        left_fraction = self.weight / total_weight
        right_fraction = other.weight / total_weight
        mean_difference = other.mean - self.mean
        variance = left_fraction * self.variance + right_fraction * (
            other.variance + left_fraction * mean_difference * mean_difference
        )
        return Moments(
            total_weight,
            self.mean + right_fraction * mean_difference,
            variance,
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
        )

    def take_columns(self, column_indices: np.ndarray | slice) -> Moments:
        """Return the moments restricted to `column_indices`."""
        return Moments(
            self.weight,
            self.mean[column_indices],
            self.variance[column_indices],
            self.low[column_indices],
            self.high[column_indices],
        )

    def find_values_nearest_zero(self) -> np.ndarray:
        """Return the value in [`low`, `high`] that is nearest to 0, for each column.

        It is used as a center that is robust to outliers.
        """
        return np.minimum(np.maximum(self.low, 0.0), self.high)

    def find_indicator_columns(self) -> np.ndarray:
        """Return a mask of the columns that contain both 0 and 1, and no other value."""
        is_two_valued = self.variance >= (1 - _INDICATOR_TOLERANCE) * self.mean * (1 - self.mean)
        return (self.low == 0) & (self.high == 1) & is_two_valued

    def find_mostly_zero_columns(self) -> np.ndarray:
        """Return a boolean mask of the columns whose values are mostly zero.

        The criterion is `variance / mean**2 > _MIN_MOSTLY_ZERO_VARIANCE_RATIO`.
        """
        return _MIN_MOSTLY_ZERO_VARIANCE_RATIO * self.mean**2 < self.variance

    def compute_max_deviation(self, center: float | np.ndarray) -> np.ndarray:
        """Return each column's maximum absolute difference from `center`."""
        return np.maximum(self.high - center, center - self.low)

    def find_max_magnitude(self) -> float:
        """Return the maximum absolute value in any column, by a Python loop over the columns."""
        return max(-min(self.low.tolist()), max(self.high.tolist()))

    def compute_rms(self, center: float | np.ndarray) -> np.ndarray:
        """Return each column's root mean square deviation from `center`.

        If the result underflows to 0, the column's maximum absolute deviation is returned instead.
        """
        mean_deviation = self.mean - center
        rms = np.sqrt(self.variance + mean_deviation * mean_deviation)
        if rms.min(initial=np.inf) > _MIN_SAFE_RMS:
            return rms
        # `np.hypot` avoids underflow, but is several times slower.
        small_indices = np.flatnonzero(
            (rms <= _MIN_SAFE_RMS) & ((self.high != center) | (self.low != center))
        )
        small_moments = self.take_columns(small_indices)
        small_center = np.broadcast_to(center, rms.shape)[small_indices]
        small_rms = np.hypot(np.sqrt(small_moments.variance), mean_deviation[small_indices])
        max_deviation = small_moments.compute_max_deviation(small_center)
        rms[small_indices] = np.where(small_rms > 0, small_rms, max_deviation)
        return rms


def compute_column_statistics(block: Block) -> Any:
    """A task for the moments of `block.X`, `block.y` and `block.offset` (0 without an offset)."""
    return DeferredSum.from_block(_compute_all_moments, block)


def _compute_all_moments(
    block: Block, _: np.ndarray, threads: ThreadCount
) -> tuple[Moments, Moments, Moments | int]:
    """Return the value of `compute_column_statistics` for `block`, computed by `threads`."""
    offset_moments = compute_moments(block.offset, block, threads) if len(block.offset) else 0
    if _is_small_array(block.X, block) and _is_small_array(block.y, block):
        moments = _compute_small_moments((block.X, block.y), block)
        column_count = block.X.shape[1]
        y_moments = moments.take_columns(slice(column_count, None))
        return moments.take_columns(slice(column_count)), y_moments, offset_moments
    x_moments = compute_moments(block.X, block, threads)
    return x_moments, compute_moments(block.y, block, threads), offset_moments


def sum_weights(block: Block) -> float:
    """Return the total weight of the rows of `block`."""
    return float(block.weights.sum()) if len(block.weight) else float(len(block.row_indices))


def compute_moments(X: Any, block: Block, threads: ThreadCount = 1) -> Moments:
    """Return the moments of the columns of `X`, for the row indices and weights of `block`.

    Each shard's sums are centered on its row of maximum weight, to avoid catastrophic cancellation.
    The result does not depend on `threads`.
    """
    if _is_small_array(X, block):
        return _compute_small_moments((X,), block)
    block = block._replace(X=X)
    if isinstance(X, np.ndarray) and _has_groupable_rows(block):
        return _compute_grouped_moments(block, threads)
    shards = block.split_into_shards(1, _RESULT_SIZE_PER_COLUMN * X.shape[1])
    if isinstance(X, np.ndarray):
        return map_reduce_ordered(_compute_dense_moments, shards, threads)
    if isinstance(X, CodedArray):
        return map_reduce_ordered(_compute_coded_moments, shards, threads)
    try:
        return _compute_sparse_moments(shards, threads)
    except _DuplicateEntryError:
        block = block.copy()
        canonical_X = block.X.astype(np.float64)
        canonical_X.sum_duplicates()
        return compute_moments(canonical_X, block, threads)


def _is_small_array(X: Any, block: Block) -> bool:
    """Return whether `X` is dense, and its rows in `block` are within `_MAX_SMALL_VALUE_COUNT`."""
    value_count = (len(block.row_indices) + _COLUMN_OVERHEAD_COUNT) * X.shape[1]
    return isinstance(X, np.ndarray) and 0 < value_count <= _MAX_SMALL_VALUE_COUNT


def _compute_small_moments(arrays: tuple[np.ndarray, ...], block: Block) -> Moments:
    """Return the moments of the concatenated columns of `arrays`, for the rows of `block`.

    Raises:
        ValueError: `arrays[0]` has a non-finite value. The other arrays must be valid.
    """
    row_indices = block.row_indices
    columns = np.empty((sum([array.shape[1] for array in arrays]), len(row_indices)))
    np.concatenate([copy_dense_rows(array, row_indices).T for array in arrays], out=columns)
    is_weighted = len(block.weight) > 0
    row_weights = block.weights if is_weighted else block.weight
    center = columns[:, [int(row_weights.argmax()) if is_weighted else 0]]
    if np.count_nonzero(row_weights) < len(row_weights):
        # As in the kernels, the values in a row of weight 0 only need to be finite.
        columns = np.where((row_weights == 0) & np.isfinite(columns), center, columns)
    low = np.minimum.reduce(columns, 1)
    high = np.maximum.reduce(columns, 1)
    if not (low[low.argmin()] >= -MAX_MAGNITUDE and high[high.argmax()] <= MAX_MAGNITUDE):
        check_finite(arrays[0], "X")
    total_weight = sum_weights(block)
    deviations = np.subtract(columns, center, out=columns)
    if is_weighted:
        # Normalized weights cause no overflow.
        weighted_deviations = deviations * (row_weights / (total_weight or 1))
        divisor = 1.0
    else:
        weighted_deviations = deviations
        divisor = total_weight
    centered_mean = np.add.reduce(weighted_deviations, 1) / divisor
    mean_square = np.einsum("ij,ij->i", weighted_deviations, deviations) / divisor
    variance = np.maximum(mean_square - centered_mean * centered_mean, 0.0)
    return Moments(total_weight, center[:, 0] + centered_mean, variance, low, high)


def _find_center_row_index(block: Block) -> int:
    """Return the index in `block.X` of the first row of `block` that has the maximum weight."""
    return block.row_indices[block.weights.argmax() if len(block.weight) else 0]


def _make_moments(total_weight: float, center: np.ndarray, accumulators: np.ndarray) -> Moments:
    """Return the moments from `accumulators`, whose rows are fields of values minus `center`."""
    centered_mean, mean_square = accumulators[SUM_FIELD : SQUARE_SUM_FIELD + 1] / (
        total_weight or 1
    )
    return Moments(
        total_weight,
        center + centered_mean,
        np.maximum(mean_square - centered_mean * centered_mean, 0),
        center + accumulators[MIN_FIELD],
        center + accumulators[MAX_FIELD],
    )


def _compute_dense_moments(block: Block) -> Moments:
    """Return the moments of the dense `block.X`, and raise ValueError for a non-finite value."""
    X = block.X
    column_count = X.shape[1]
    center = np.zeros(round_up_to_padding(column_count + 1))
    center[:column_count] = X[_find_center_row_index(block)]
    accumulators = allocate_aligned_zeros(kernels.DENSE_FIELD_COUNT, len(center))
    design_matrix = DenseMatrix(X, block.row_indices, center)
    kernels.add_dense_moments(
        design_matrix.make_kernel_rows(),
        block.row_indices,
        block.weight,
        design_matrix.has_consecutive_rows(),
        accumulators,
    )
    # A NaN or an excessive value propagates to the sums, so X is scanned only in that case.
    if not abs(accumulators).max() + abs(center).max() < MAX_MAGNITUDE:
        check_finite(X, "X")
    return _make_moments(sum_weights(block), center[:column_count], accumulators[:, :column_count])


def _has_groupable_rows(block: Block) -> bool:
    """Return whether the rows of `block` are many, narrow, unweighted and adjacent in memory."""
    row_indices = block.row_indices
    return bool(
        0 < block.X.shape[1] <= _MAX_GROUPED_COLUMN_COUNT
        and len(row_indices) >= _MIN_GROUPED_ROW_COUNT
        and block.X.flags.c_contiguous
        and not len(block.weight)
        and int(row_indices[-1]) - int(row_indices[0]) == len(row_indices) - 1
        and (row_indices[1:] > row_indices[:-1]).all()
    )


def _compute_grouped_moments(block: Block, threads: ThreadCount) -> Moments:
    """Return the moments of `block.X`, by reading each group of adjacent rows as one long row.

    The kernel pads each row to whole vectors, so most of its work on a narrow row is wasted.
    """
    X = block.X
    group_size = _GROUPED_ROW_LENGTH // X.shape[1]
    group_count = (len(block.row_indices) - 1) // group_size
    grouped_rows = X[block.row_indices[0] :][: group_count * group_size].reshape(group_count, -1)
    try:
        grouped_moments = compute_moments(
            grouped_rows, Block.from_arrays(grouped_rows, grouped_rows), threads
        )
    except ValueError:
        check_finite(X, "X")  # This reports the location in `X`.
        raise
    means, variances, minima, maxima = (
        array.reshape(group_size, -1)
        for array in (
            grouped_moments.mean,
            grouped_moments.variance,
            grouped_moments.low,
            grouped_moments.high,
        )
    )
    mean_deviations = means - means[0]
    moments = Moments(
        float(group_count * group_size),
        means[0] + mean_deviations.mean(axis=0),
        variances.mean(axis=0) + mean_deviations.var(axis=0),
        minima.min(axis=0),
        maxima.max(axis=0),
    )
    return moments + compute_moments(X, block.select_rows(slice(group_count * group_size, None)))


def _compute_coded_moments(block: Block) -> Moments:
    """Return the moments of `block.X`, which is a `CodedArray`.

    A level's moments are derived from the weight, sum and sum of squares of the rows that have
    the level, since its column is 0 in all other rows.
    """
    X = block.X
    column_count = X.shape[1]
    total_weight = sum_weights(block)
    weight_divisor = total_weight or 1
    level_weights = np.zeros(column_count)
    factor_accumulators = np.zeros((column_count, kernels.DENSE_FIELD_COUNT))
    factor_accumulators[:, MIN_FIELD] = np.inf
    factor_accumulators[:, MAX_FIELD] = -np.inf
    kernel_rows = _make_kernel_rows(block)
    kernels.add_level_moments(
        kernel_rows, block.row_indices, block.weight, level_weights, factor_accumulators
    )
    mean = level_weights / weight_divisor
    variance = mean * (1 - mean)
    column_minima = np.zeros(column_count)
    column_maxima = np.sign(level_weights)
    for column_range, factor_index in zip(X.column_ranges, X.factor_indices, strict=True):
        level_slice = slice(column_range.start, column_range.stop)
        # A level that occurs in every row has no implicit zeros.
        is_only_level = (level_weights[level_slice] > 0) & (
            np.count_nonzero(level_weights[level_slice]) == 1
        )
        if factor_index < 0:  # One-hot columns, with no numeric factor.
            column_minima[level_slice] = is_only_level
            variance[level_slice] = np.where(is_only_level, 0, variance[level_slice])
            mean[level_slice][is_only_level] = 1
        else:
            value_sums, square_sums, stored_min, stored_max = factor_accumulators[level_slice].T
            mean[level_slice] = value_sums / weight_divisor
            variance[level_slice] = square_sums / weight_divisor - mean[level_slice] ** 2
            column_minima[level_slice] = np.where(is_only_level, stored_min, stored_min.clip(max=0))
            column_maxima[level_slice] = np.where(is_only_level, stored_max, stored_max.clip(min=0))
    if len(X.numeric_column_indices):
        numeric_moments = _compute_dense_moments(block._replace(X=X.numbers))
        mean[X.numeric_column_indices] = numeric_moments.mean
        variance[X.numeric_column_indices] = numeric_moments.variance
        column_minima[X.numeric_column_indices] = numeric_moments.low
        column_maxima[X.numeric_column_indices] = numeric_moments.high
    return Moments(total_weight, mean, variance.clip(min=0), column_minima, column_maxima)


def _make_kernel_rows(block: Block) -> Any:
    """Return the uncentered `block.X` in kernel format."""
    return block.make_design_matrix(np.broadcast_to(0.0, block.X.shape[1] + 1)).make_kernel_rows()


class _DuplicateEntryError(Exception):
    """A row of a CSR array stores a column twice."""


def _compute_sparse_moments(row_shards: list[Block], threads: ThreadCount) -> Moments:
    """Return the moments of the CSR array of `row_shards`.

    A row shard needs 64 bytes per column, so wide data has few of them. The remaining threads
    divide the columns, which changes neither the memory nor any bit of a column's sums. The columns
    are interleaved, to balance the load if they are sorted by frequency.
    """
    X = row_shards[0].X
    column_count = X.shape[1]
    max_shard_count = min(
        column_count // _MIN_COLUMN_SHARD_WIDTH, X.nnz // _MIN_COLUMN_SHARD_ENTRY_COUNT
    )
    stride_log2 = 0
    if max_shard_count > 1:
        threads = count_concurrent_threads(threads)  # Each column shard scans all indices.
        stride_log2 = max(min(threads // len(row_shards), max_shard_count), 1).bit_length() - 1
    stride = 1 << stride_log2
    row_threads = threads and -(-threads // stride)
    statistics = np.empty((kernels.DENSE_FIELD_COUNT, column_count))

    def compute_column_shard(first_index: int) -> list[float]:
        moments = map_reduce_ordered(
            lambda block: _compute_shard_moments(block, first_index, stride_log2),
            row_shards,
            row_threads,
        )
        arrays = moments.mean, moments.variance, moments.low, moments.high
        for destination, array in zip(statistics, arrays, strict=True):
            destination[first_index::stride] = array
        return [moments.weight]

    total_weight, *_ = map_reduce_ordered(compute_column_shard, range(stride), threads)
    return Moments(total_weight, *statistics)


def _compute_shard_moments(block: Block, first_index: int, stride_log2: int) -> Moments:
    """Return the moments of the columns `first_index + (k << stride_log2)` of the CSR `block.X`.

    Raises:
        _DuplicateEntryError: If a row stores one of those columns twice.
    """
    X = block.X
    stride = 1 << stride_log2
    shard_width = len(range(first_index, X.shape[1], stride))
    accumulators = allocate_aligned_zeros(shard_width, kernels.SPARSE_FIELD_COUNT)
    center_row_index = _find_center_row_index(block)
    entry_slice = slice(X.indptr[center_row_index], X.indptr[center_row_index + 1])
    is_in_shard = X.indices[entry_slice] % stride == first_index
    centered_indices = X.indices[entry_slice][is_in_shard] >> stride_log2
    accumulators[centered_indices, kernels.CENTER_FIELD] = X.data[entry_slice][is_in_shard]
    entry_indices, order_indices = np.empty((2, _ENTRY_BATCH_SIZE), np.uintp)
    column_shard = kernels.ColumnShard(first_index, stride_log2, entry_indices, order_indices)
    if not kernels.add_sparse_moments(
        _make_kernel_rows(block), block.row_indices, block.weight, column_shard, accumulators
    ):
        raise _DuplicateEntryError
    fields = accumulators.T
    _add_implicit_zeros(block, centered_indices, fields)
    return _make_moments(sum_weights(block), fields[kernels.CENTER_FIELD], fields)


def _add_implicit_zeros(block: Block, centered_indices: np.ndarray, fields: np.ndarray) -> None:
    """Add the zeros that `block.X` does not store to the accumulators in the rows of `fields`.

    Only the columns `centered_indices` change, since the center of all others is 0.
    """
    row_count = np.count_nonzero(block.weights)
    column_indices = centered_indices[
        fields[kernels.ENTRY_COUNT_FIELD, centered_indices] < row_count
    ]
    centered_zeros = -fields[kernels.CENTER_FIELD, column_indices]
    zero_weights = np.maximum(
        sum_weights(block) - fields[kernels.WEIGHT_SUM_FIELD, column_indices], 0
    )
    fields[SUM_FIELD, column_indices] += zero_weights * centered_zeros
    fields[SQUARE_SUM_FIELD, column_indices] += zero_weights * centered_zeros * centered_zeros
    fields[MIN_FIELD, column_indices] = np.minimum(
        fields[MIN_FIELD, column_indices], centered_zeros
    )
    fields[MAX_FIELD, column_indices] = np.maximum(
        fields[MAX_FIELD, column_indices], centered_zeros
    )
