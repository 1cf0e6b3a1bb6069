"""Draw random row orders, and gather rows in an order, several times faster than NumPy."""

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.memory import get_clamped_element, prefetch

GOLDEN_RATIO = 0.6180339887498949  # The ratio's fractional part. Multiples modulo 1 are aperiodic.
GOLDEN_RATIO_BITS = np.uint64(0x9E3779B97F4A7C15)  # `GOLDEN_RATIO` in 64-bit fixed point.
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)  # A constant of the SplitMix64 finalizer.
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)
_SIGNIFICAND_BITS = 53  # The precision of float64.
_DISCARDED_BITS = np.uint64(64 - _SIGNIFICAND_BITS)
_UNIFORM_SPACING = 2.0**-_SIGNIFICAND_BITS
_GATHER_COLUMN_COUNT = 8  # This many columns of X can stay in the CPU cache.
_GATHER_PREFETCH_DISTANCE = 16  # The distance is a number of rows.


@inline
def compute_splitmix64(seed: np.uint64, sequence_index: int) -> np.uint64:
    """Return element `sequence_index` of the SplitMix64 sequence of `seed`.

    See Steele, Lea and Flood (2014).
    """
    bits = seed + np.uint64(sequence_index + 1) * GOLDEN_RATIO_BITS
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND_MULTIPLIER
    return bits ^ (bits >> np.uint64(31))


@kernel
def draw_orders(
    row_indices: np.ndarray,
    seed: np.uint64,
    first_draw_index: int,
    should_sample_with_replacement: bool,
    out: np.ndarray,
) -> None:
    """Fill each row of `out` with a random permutation of `row_indices`.

    If `should_sample_with_replacement` is true, each row is instead a bootstrap sample.
    `out[k]` depends only on `row_indices`, `seed` and `first_draw_index + k`.
    """
    for draw_index in range(len(out)):
        draw_seed = compute_splitmix64(seed, first_draw_index + draw_index)
        for i in range(len(row_indices)):
            uniform_variate = (
                np.int64(compute_splitmix64(draw_seed, i) >> _DISCARDED_BITS) * _UNIFORM_SPACING
            )
            if should_sample_with_replacement:
                out[draw_index, i] = row_indices[np.int64(uniform_variate * len(row_indices))]
            else:  # The inside-out Fisher-Yates shuffle.
                j = np.int64(uniform_variate * (i + 1))
                out[draw_index, i] = out[draw_index, j]
                out[draw_index, j] = row_indices[i]


@kernel
def gather_rows(X: np.ndarray, row_indices: np.ndarray, out: np.ndarray) -> None:
    """Compute `out[:] = X[row_indices]` for an F-ordered `X`, in blocks of columns."""
    for start_column_index in range(0, X.shape[1], _GATHER_COLUMN_COUNT):
        for output_row_index in range(len(row_indices)):
            for j in range(
                start_column_index, min(start_column_index + _GATHER_COLUMN_COUNT, X.shape[1])
            ):
                prefetch(
                    X,
                    (
                        get_clamped_element(
                            row_indices, output_row_index + _GATHER_PREFETCH_DISTANCE
                        ),
                        j,
                    ),
                )
                out[output_row_index, np.uintp(j)] = X[row_indices[output_row_index], np.uintp(j)]
