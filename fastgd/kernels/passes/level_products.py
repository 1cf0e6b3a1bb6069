"""Sort coded rows by the levels of one category, and eliminate those levels from a product.

An operand is one vector, or a matrix whose `LANES` columns are multiplied at once. The rows are
never centered.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.memory import disable_loop_unrolling, load, store
from fastgd.kernels.passes.rows import Coded

TILE_ROW_COUNT = 512  # The scores of this many rows fit in the L1 cache.


class Levels(NamedTuple):
    """The eliminated category of rows that are sorted by its levels."""

    start_indices: np.ndarray  # The first row of each level, and then the row count.
    values: np.ndarray  # Each row's entry in its level's column, or empty for ones.
    row_weights: np.ndarray  # Empty for ones.
    inverse_diagonal: np.ndarray  # `A^-1`, with 0 for a level that is fixed.


@inline
def _load_row(array: np.ndarray, index: Any) -> Any:
    """Return `array[index]`, which is a scalar or a SIMD vector."""
    if array.ndim == 1:
        return array[np.uintp(index)]
    return load(array, (index, 0))


@inline
def _store_row(array: np.ndarray, index: Any, value: Any) -> None:
    """Write `value` to `array[index]`."""
    if array.ndim == 1:
        array[np.uintp(index)] = value
    else:
        store(array, (index, 0), value)


@inline
def _add_to_row(array: np.ndarray, index: Any, value: Any) -> None:
    """Add `value` to `array[index]`."""
    _store_row(array, index, _load_row(array, index) + value)


@inline
def _get_row_factor(values: np.ndarray, index: int) -> float:
    """Return `values[index]`, or 1 if `values` is empty."""
    return values[np.uintp(index)] if len(values) else 1.0


@inline
def _write_scores(X: Coded, start: Any, row_count: Any, v: np.ndarray, z: np.ndarray) -> None:
    """Write `X[start : start + row_count] v` to `z`. `start` and `row_count` are unsigned."""
    intercept = X.intercept_entry * _load_row(v, X.column_count)
    for t in range(row_count):
        _store_row(z, t, intercept)
    for k in range(len(X.numeric_column_indices)):
        values = X.numbers[k]
        coefficient = _load_row(v, X.numeric_column_indices[k])
        for t in range(row_count):
            x = np.float64(values[start + t])
            _add_to_row(z, t, x * coefficient)
    for category_index in range(len(X.codes)):
        codes = X.codes[category_index]
        if X.factor_indices[category_index] < 0:
            for t in range(row_count):
                j = codes[start + t]
                _add_to_row(z, t, _load_row(v, j))
            continue
        values = X.numbers[X.factor_indices[category_index]]
        for t in range(row_count):
            i = start + t
            effect = np.float64(values[i]) * _load_row(v, codes[i])
            _add_to_row(z, t, effect)


@inline
def _add_transposed_product(
    X: Coded, start: Any, row_count: Any, z: np.ndarray, out: np.ndarray
) -> None:
    """Add `X[start : start + row_count]' z` to `out`, except in the intercept's row."""
    for k in range(len(X.numeric_column_indices)):
        values = X.numbers[k]
        column_sum = _load_row(out, X.numeric_column_indices[k])
        for t in range(row_count):
            column_sum += np.float64(values[start + t]) * _load_row(z, t)
        _store_row(out, X.numeric_column_indices[k], column_sum)
    for category_index in range(len(X.codes)):
        codes = X.codes[category_index]
        if X.factor_indices[category_index] < 0:
            for t in range(row_count):
                _add_to_row(out, codes[start + t], _load_row(z, t))
            continue
        values = X.numbers[X.factor_indices[category_index]]
        for t in range(row_count):
            i = start + t
            _add_to_row(out, codes[i], np.float64(values[i]) * _load_row(z, t))


@inline
def _eliminate_level(
    z: np.ndarray,
    row_weights: np.ndarray,
    values: np.ndarray,
    start: int,
    stop: int,
    inverse_pivot: float,
    rhs: Any,
) -> tuple[Any, Any, Any]:
    """Solve for one level's coefficient, add it to its rows' scores `z`, and weight those scores.

    The level has the elements `start:stop` of `z`, `row_weights` and `values`. Return its
    coefficient, and the weighted sums of the scores and of their squares.
    """
    for t in range(start, stop):
        disable_loop_unrolling()
        rhs -= _get_row_factor(row_weights, t) * _get_row_factor(values, t) * _load_row(z, t)
    coefficient = inverse_pivot * rhs
    score_sum = 0.0 * coefficient
    squared_norm = 0.0 * coefficient
    for t in range(start, stop):
        disable_loop_unrolling()
        score = _load_row(z, t) + _get_row_factor(values, t) * coefficient
        weighted_score = _get_row_factor(row_weights, t) * score
        score_sum += weighted_score
        squared_norm += weighted_score * score
        _store_row(z, t, weighted_score)
    return coefficient, score_sum, squared_norm


@kernel
def add_schur_product(
    X: Coded,
    levels: Levels,
    v: np.ndarray,
    z: np.ndarray,
    level_solution: np.ndarray,
    out: np.ndarray,
    squared_norm: np.ndarray,
) -> None:
    """Add `X' W (X v + D u)` to `out`, for `u = A^-1 (b - D' W X v)`.

    Args:
        X: The other columns of the sorted rows.
        levels: The levels to process, whose columns are `D`.
        v: One vector, or `LANES` of them.
        z: Scratch space for the scores of `TILE_ROW_COUNT` rows, and of the largest level.
        level_solution: Contains `b`, and receives `u`.
        out: The sums, shaped like `v`.
        squared_norm: Its only row is increased by the squared norm of `X v + D u` under `W`.
    """
    start_indices = levels.start_indices
    level_count = len(start_indices) - 1
    level_stop = 0
    while level_stop < level_count:
        level_start = level_stop
        tile_start = start_indices[level_start]
        level_stop += 1
        while (
            level_stop < level_count
            and start_indices[level_stop + 1] <= tile_start + TILE_ROW_COUNT
        ):
            level_stop += 1
        row_count = np.uintp(start_indices[level_stop] - tile_start)
        _write_scores(X, np.uintp(tile_start), row_count, v, z)
        row_weights = levels.row_weights[tile_start:]
        values = levels.values[tile_start:]
        for level_index in range(level_start, level_stop):
            coefficient, score_sum, level_squared_norm = _eliminate_level(
                z,
                row_weights,
                values,
                start_indices[level_index] - tile_start,
                start_indices[level_index + 1] - tile_start,
                levels.inverse_diagonal[level_index],
                _load_row(level_solution, level_index),
            )
            _store_row(level_solution, level_index, coefficient)
            _add_to_row(out, X.column_count, X.intercept_entry * score_sum)
            _add_to_row(squared_norm, 0, level_squared_norm)
        _add_transposed_product(X, np.uintp(tile_start), row_count, z, out)


@kernel
def sort_rows_by_level(
    codes: np.ndarray, row_indices: np.ndarray, start_indices: np.ndarray, row_order: np.ndarray
) -> bool:
    """Write `row_indices` to `row_order`, stably sorted by `codes` (a counting sort).

    `start_indices` has 2 more zeros than there are codes, and `start_indices[code]` receives the
    index in `row_order` of the first row with that code. Return True, without writing
    `row_order`, if it would be `arange(len(codes))`.
    """
    is_sorted = len(row_indices) == len(codes)
    previous_code = np.uint32(0)
    for t in range(len(row_indices)):
        code = codes[np.uintp(row_indices[t])]
        start_indices[np.uintp(code + 2)] += 1
        is_sorted &= (code >= previous_code) & (row_indices[t] == t)
        previous_code = code
    for index in range(1, len(start_indices)):
        start_indices[index] += start_indices[index - 1]
    if is_sorted:
        for index in range(1, len(start_indices)):
            start_indices[index - 1] = start_indices[index]
        return True
    for i in row_indices:
        next_index = np.uintp(codes[np.uintp(i)] + 1)
        row_order[np.uintp(start_indices[next_index])] = i
        start_indices[next_index] += 1
    return False


@kernel
def count_level_pairs(
    start_indices: np.ndarray, codes: np.ndarray, last_row_indices: np.ndarray
) -> int:
    """Return the number of distinct `codes` in each range of `start_indices`, summed.

    `last_row_indices` must contain -1 for each code, and receives the index of the code's last row.
    """
    pair_count = 0
    for level_index in range(len(start_indices) - 1):
        start = start_indices[level_index]
        for i in range(start, start_indices[level_index + 1]):
            disable_loop_unrolling()
            code = codes[np.uintp(i)]
            pair_count += last_row_indices[code] < start
            last_row_indices[code] = i
    return pair_count
