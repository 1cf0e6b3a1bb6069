"""The row interface for CSR matrices, and for numeric columns combined with category codes."""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import inline
from fastgd.jit.memory import (
    disable_loop_unrolling,
    flatten,
    get_clamped_element,
    load,
    load_clipped,
    prefetch,
    store,
    store_clipped,
)
from fastgd.jit.simd import LANES, broadcast_to_vector
from fastgd.kernels.passes.rows.interface import Tile, get_entry, get_entry_range, prefetch_row

_PREFETCH_DISTANCE = 14  # The distance is a number of rows.
_INDPTR_PREFETCH_DISTANCE = 32  # `indptr` is prefetched earlier, since `prefetch_row` reads it.
_VALUES_PER_CACHE_LINE = 8  # float64
_INDICES_PER_CACHE_LINE = 16  # uint32
_OUTPUT_BLOCK_SIZE = 3 * LANES  # The number of outputs that `_score_output_block` computes.
_HAS_MASK_REGISTERS = LANES == 8  # A masked store is slow without AVX-512's mask registers.
MAX_CACHED_ROW_COUNT = 512  # More rows are evicted from the CPU cache before their next read.


class Csr(NamedTuple):
    """Compressed sparse rows, which are never centered. The caller validates their structure."""

    data: np.ndarray
    indices: np.ndarray  # Unsigned, like `indptr`, so Numba emits no test for negative indices.
    indptr: np.ndarray
    column_count: int
    intercept_entry: float  # The value in the intercept's column: 1, or 0 without an intercept.

    def get_entry_range(self, i: int) -> range:
        """Return the entry indices of row `i`."""
        return range(np.uint64(self.indptr[i]), np.uint64(self.indptr[np.intp(i) + 1]))

    def get_entry(self, i: int, entry_index: int) -> tuple[int, float]:
        """Return the column index and the value of an entry of row `i`."""
        return self.indices[entry_index], self.data[entry_index]

    def prefetch_row(self, row_order: np.ndarray, order_index: int) -> None:
        """Prefetch the entries of the row `row_order[order_index + _PREFETCH_DISTANCE]`."""
        i = np.intp(get_clamped_element(row_order, order_index + _PREFETCH_DISTANCE))
        if i == get_clamped_element(row_order, order_index) + _PREFETCH_DISTANCE:
            return  # The hardware prefetcher handles sequential access.
        prefetch(
            self.indptr, get_clamped_element(row_order, order_index + _INDPTR_PREFETCH_DISTANCE)
        )
        entry_start = np.intp(self.indptr[i])
        entry_stop = np.intp(self.indptr[i + 1]) + (_INDICES_PER_CACHE_LINE - 1)
        for entry_index in range(entry_start, entry_stop, _INDICES_PER_CACHE_LINE):
            prefetch(self.data, entry_index)
            prefetch(self.data, entry_index + _VALUES_PER_CACHE_LINE)
            prefetch(self.indices, entry_index)

    def compute_scores(
        self, row_order: np.ndarray, start: int, row_count: int, w: np.ndarray, tile: Tile
    ) -> None:
        """Write `X @ w` to `tile.scores`."""
        _score_entries(self, row_order, start, row_count, w, tile)

    def load_tile(self, row_order: np.ndarray, start: int, row_count: int, tile: Tile) -> None:
        """Do nothing, since sparse rows are never copied to the tile."""

    def accumulate(
        self,
        row_order: np.ndarray,
        start: int,
        row_count: int,
        tile: Tile,
        multiplier: float,
        out: np.ndarray,
    ) -> None:
        """Add `multiplier * X.T @ tile.derivatives` to `out`."""
        _accumulate_entries(self, row_order, start, row_count, tile, multiplier, out)

    def accumulate_squares(
        self,
        row_order: np.ndarray,
        start: int,
        row_count: int,
        tile: Tile,
        scale: np.ndarray,
        out: np.ndarray,
    ) -> None:
        """Add `((X * scale)**2).T @ tile.derivatives` to `out`."""
        for t in range(row_count):
            i = get_clamped_element(row_order, start + t)
            _add_scaled_derivatives(
                out, self.column_count, self.intercept_entry, tile.derivatives, t
            )
            for entry_index in get_entry_range(self, i):
                j, x = get_entry(self, i, entry_index)
                _add_scaled_derivatives(out, j, (x * scale[j]) ** 2, tile.derivatives, t)

    def compute_row_norms(
        self,
        row_order: np.ndarray,
        start: int,
        row_count: int,
        tile: Tile,
        scale: np.ndarray,
        out: np.ndarray,
    ) -> None:
        """Write the squared norm of each row of `X * scale` to `out`."""
        for t in range(row_count):
            i = get_clamped_element(row_order, start + t)
            squared_norm = (self.intercept_entry * scale[self.column_count]) ** 2
            for entry_index in get_entry_range(self, i):
                j, x = get_entry(self, i, entry_index)
                squared_norm += (x * scale[j]) ** 2
            out[t] = squared_norm


class Coded(NamedTuple):
    """A transposed `CodedArray`. A row has an entry for each numeric column, then each category."""

    numbers: np.ndarray  # (numeric variables, rows)
    numeric_column_indices: np.ndarray  # The column index of each leading row of `numbers`.
    codes: np.ndarray  # (categories, rows): the column index of each row's level.
    factor_indices: (
        np.ndarray
    )  # For each category, the row of `numbers` with its values, or -1 for ones.
    is_row_major: bool  # Whether the data's rows are contiguous, rather than its columns.
    column_count: int
    intercept_entry: float  # The value in the intercept's column: 1, or 0 without an intercept.

    def get_entry_range(self, i: int) -> range:
        """Return the entry indices of row `i`, which are the same for every row."""
        return range(np.uint64(len(self.numeric_column_indices) + len(self.codes)))

    def get_entry(self, i: int, entry_index: int) -> tuple[int, float]:
        """Return the column index and the value of an entry of row `i`."""
        numeric_count = np.uint64(len(self.numeric_column_indices))
        if entry_index < numeric_count:
            return self.numeric_column_indices[entry_index], np.float64(
                self.numbers[entry_index, i]
            )
        factor_index = self.factor_indices[entry_index - numeric_count]
        x = 1.0 if factor_index < 0 else np.float64(self.numbers[np.uintp(factor_index), i])
        return self.codes[entry_index - numeric_count, i], x

    def prefetch_row(self, row_order: np.ndarray, order_index: int) -> None:
        """Prefetch the entries of the row `row_order[order_index + _PREFETCH_DISTANCE]`."""
        i = get_clamped_element(row_order, order_index + _PREFETCH_DISTANCE)
        stride = LANES if self.is_row_major else 1
        for numeric_index in range(0, len(self.numbers) + stride - 1, stride):
            prefetch(self.numbers, (numeric_index, i))
        for category_index in range(0, len(self.codes) + stride - 1, stride):
            prefetch(self.codes, (category_index, i))

    def compute_scores(
        self, row_order: np.ndarray, start: int, row_count: int, w: np.ndarray, tile: Tile
    ) -> None:
        """Write `X @ w` to `tile.scores`."""
        if w.ndim == 1 and _has_contiguous_columns(self, row_order, start, row_count):
            _score_columns(
                self, np.uintp(row_order[start]), np.uintp(row_count), flatten(w), tile.z
            )
        else:
            _score_entries(self, row_order, start, row_count, w, tile)

    def accumulate(
        self,
        row_order: np.ndarray,
        start: int,
        row_count: int,
        tile: Tile,
        multiplier: float,
        out: np.ndarray,
    ) -> None:
        """Add `multiplier * X.T @ tile.derivatives` to `out`."""
        if out.ndim == 1 and _has_contiguous_columns(self, row_order, start, row_count):
            i = np.uintp(row_order[start])
            _accumulate_columns(self, i, np.uintp(row_count), tile.dz, multiplier, flatten(out))
        else:
            _accumulate_entries(self, row_order, start, row_count, tile, multiplier, out)


# These methods of `Csr` apply to any sparse storage, but a named tuple cannot inherit them.
for _method_name in "load_tile", "accumulate_squares", "compute_row_norms":
    setattr(Coded, _method_name, getattr(Csr, _method_name))


@inline
def _has_contiguous_columns(X: Coded, row_order: np.ndarray, start: int, row_count: int) -> bool:
    """Return whether the rows are consecutive in column-major storage, and fill a vector."""
    if X.is_row_major or row_count < LANES:
        return False
    mismatch_count = 0
    for t in range(row_count):
        mismatch_count += (
            get_clamped_element(row_order, start + t) - get_clamped_element(row_order, start) != t
        )
    return mismatch_count == 0


@inline
def _score_columns(X: Coded, i: Any, row_count: Any, w: np.ndarray, z: np.ndarray) -> None:
    """Write `X[i : i + row_count] @ w` to `z`, one column at a time."""
    for t in range(row_count):
        z[t] = X.intercept_entry * w[X.column_count]
    for k in range(len(X.numeric_column_indices)):
        coefficient = w[X.numeric_column_indices[k]]
        for t in range(row_count):
            z[t] += coefficient * X.numbers[k, i + t]
    for category_index in range(len(X.codes)):
        k = X.factor_indices[category_index]
        for t in range(row_count):
            z[t] += w[X.codes[category_index, i + t]] * (1.0 if k < 0 else X.numbers[k, i + t])


@inline
def _accumulate_columns(
    X: Coded, i: Any, row_count: Any, dz: np.ndarray, multiplier: float, out: np.ndarray
) -> None:
    """Add `multiplier * X[i : i + row_count].T @ dz` to `out`, one column at a time."""
    derivative_sum = 0.0
    for t in range(row_count):
        derivative_sum += dz[t]
    out[X.column_count] += multiplier * X.intercept_entry * derivative_sum
    for k in range(len(X.numeric_column_indices)):
        product = 0.0
        for t in range(row_count):
            product += dz[t] * X.numbers[k, i + t]
        out[X.numeric_column_indices[k]] += multiplier * product
    for category_index in range(len(X.codes)):
        k = X.factor_indices[category_index]
        for t in range(row_count):
            out[X.codes[category_index, i + t]] += (
                multiplier * dz[t] * (1.0 if k < 0 else X.numbers[k, i + t])
            )


@inline
def _score_entries(
    X: Csr | Coded, row_order: np.ndarray, start: int, row_count: int, w: np.ndarray, tile: Tile
) -> None:
    """Write `X @ w` to `tile.scores`, one row at a time."""
    for t in range(row_count):
        i = get_clamped_element(row_order, start + t)
        if w.ndim == 1:
            z = X.intercept_entry * w[X.column_count]
            for entry_index in get_entry_range(X, i):
                j, x = get_entry(X, i, entry_index)
                z += x * w[j]
            tile.scores[t] = z
        else:
            for output_start in range(0, w.shape[1], _OUTPUT_BLOCK_SIZE):
                _score_output_block(X, i, w, output_start, tile.scores, t)
        prefetch_row(X, row_order, start + t)  # An earlier prefetch would delay the score.


@inline
def _accumulate_entries(
    X: Csr | Coded,
    row_order: np.ndarray,
    start: int,
    row_count: int,
    tile: Tile,
    multiplier: float,
    out: np.ndarray,
) -> None:
    """Add `multiplier * X.T @ tile.derivatives` to `out`, one row at a time."""
    for t in range(row_count):
        i = get_clamped_element(row_order, start + t)
        if row_count > MAX_CACHED_ROW_COUNT:
            prefetch_row(X, row_order, start + t)
        if out.ndim == 1:
            dz = multiplier * tile.derivatives[t]
            if dz != 0:
                out[X.column_count] += X.intercept_entry * dz
                for entry_index in get_entry_range(X, i):
                    j, x = get_entry(X, i, entry_index)
                    out[j] += x * dz
        else:
            _add_scaled_row(
                out, X.column_count, multiplier * X.intercept_entry, tile.derivatives, t
            )
            for entry_index in get_entry_range(X, i):
                j, x = get_entry(X, i, entry_index)
                _add_scaled_row(out, j, multiplier * x, tile.derivatives, t)


@inline
def _score_output_block(
    X: Csr | Coded, i: int, w: np.ndarray, output_start0: int, scores: np.ndarray, t: int
) -> None:
    """Write three vectors of the scores of row `i` to `scores[t, output_start0:]`.

    Computing the three vectors together loads each row of `w` only once.
    """
    output_start1 = output_start0 + LANES
    output_start2 = output_start0 + 2 * LANES
    sum0 = sum1 = sum2 = broadcast_to_vector(0.0)
    for entry_index in get_entry_range(X, i):
        j, x = get_entry(X, i, entry_index)
        sum0 += x * load_clipped(w, (j, output_start0))
        if output_start1 < w.shape[1]:
            sum1 += x * load_clipped(w, (j, output_start1))
            sum2 += x * load_clipped(w, (j, output_start2))
    for output_start, sums in ((output_start0, sum0), (output_start1, sum1), (output_start2, sum2)):
        intercepts = X.intercept_entry * load_clipped(w, (X.column_count, output_start))
        store_clipped(scores, (t, output_start), sums + intercepts)


@inline
def _add_scaled_derivatives(
    out: np.ndarray, j: int, x: float, derivatives: np.ndarray, t: int
) -> None:
    """Compute `out[j] += x * derivatives[t]`, for one output or several."""
    if out.ndim == 1:
        out[j] += x * derivatives[t]
    else:
        _add_scaled_row(out, j, x, derivatives, t)


@inline
def _add_scaled_row(out: np.ndarray, j: int, x: float, derivatives: np.ndarray, t: int) -> None:
    """Compute `out[j] += x * derivatives[t]`, for matrices with a column for each output."""
    vector_stop = out.shape[1] - out.shape[1] % LANES
    for k in range(0, vector_stop, LANES):
        store(out, (j, k), load(out, (j, k)) + x * load(derivatives, (t, k)))
    if _HAS_MASK_REGISTERS:
        tail_products = x * load_clipped(derivatives, (t, vector_stop))
        store_clipped(out, (j, vector_stop), load_clipped(out, (j, vector_stop)) + tail_products)
    else:
        for output_index in range(np.uintp(vector_stop), np.uintp(out.shape[1])):
            out[j, output_index] += x * derivatives[np.uintp(t), output_index]
            disable_loop_unrolling()
