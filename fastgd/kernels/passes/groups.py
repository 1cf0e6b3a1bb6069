"""Passes over the level codes of categorical columns, for fixed effects and clusters."""

from typing import NamedTuple

import numpy as np

from fastgd.jit import kernel
from fastgd.jit.memory import disable_loop_unrolling, load, load_clipped, store
from fastgd.jit.simd import LANES
from fastgd.kernels.passes.rows import Coded

# The entries of `level_clusters` that are not cluster codes.
NO_CLUSTER = -1
SEVERAL_CLUSTERS = -2


@kernel
def assign_level_clusters(
    level_codes: np.ndarray, cluster_codes: np.ndarray, level_clusters: np.ndarray
) -> None:
    """Write the cluster of each level's rows to `level_clusters`, or `SEVERAL_CLUSTERS`.

    `level_clusters` must be filled with `NO_CLUSTER`, which remains for a level without rows. Rows
    whose entry of `cluster_codes` is `NO_CLUSTER` are skipped.
    """
    for i in range(len(level_codes)):
        previous_cluster = level_clusters[level_codes[i]]
        if cluster_codes[i] != NO_CLUSTER and cluster_codes[i] != previous_cluster:
            is_first_row = previous_cluster == NO_CLUSTER
            level_clusters[level_codes[i]] = cluster_codes[i] if is_first_row else SEVERAL_CLUSTERS


@kernel
def mark_singletons(
    level_codes: np.ndarray,
    row_counts: np.ndarray,
    row_index_sums: np.ndarray,
    level_stack: np.ndarray,
    is_singleton: np.ndarray,
) -> None:
    """Repeatedly remove each row that is the only remaining one of a level, in linear time.

    Args:
        level_codes: The level of each row, shaped (factors, rows). Factors share no codes.
        row_counts: Zeros for each level, or 2 for a level that must not remove its row.
        row_index_sums: Zeros for each level. If a level has one row, this becomes its index.
        level_stack: Scratch space with an entry for each level.
        is_singleton: Receives True for each removed row.
    """
    factor_count, row_count = level_codes.shape
    for factor_index in range(factor_count):
        for i in range(row_count):
            row_counts[level_codes[factor_index, i]] += 1
            row_index_sums[level_codes[factor_index, i]] += i
    stack_size = 0
    for level_index in range(len(row_counts)):
        if row_counts[level_index] == 1:
            level_stack[stack_size] = level_index
            stack_size += 1
    while stack_size:
        stack_size -= 1
        if row_counts[level_stack[stack_size]] != 1:  # Another level has removed its row.
            continue
        i = row_index_sums[level_stack[stack_size]]
        is_singleton[i] = True
        for factor_index in range(factor_count):
            level_code = level_codes[factor_index, i]
            row_counts[level_code] -= 1
            row_index_sums[level_code] -= i
            if row_counts[level_code] == 1:
                level_stack[stack_size] = level_code
                stack_size += 1


class CodedColumns(NamedTuple):
    """Columns with one entry per row: `values[i] - shift`, in `column_indices[codes[i]]`."""

    column_indices: np.ndarray  # -1 omits the rows that have a code.
    codes: np.ndarray  # Empty for zeros, as for a numeric column.
    values: np.ndarray  # Empty for ones.
    shift: float


@kernel
def add_cross_products(
    level_codes: np.ndarray,
    level_values: np.ndarray,
    row_weights: np.ndarray,
    columns: CodedColumns,
    out: np.ndarray,
    squared_norms: np.ndarray,
) -> None:
    """Add the weighted products of a factor's levels and `columns` to `out`.

    Args:
        level_codes: Each row's level.
        level_values: Each row's entry in its level's column, or an empty array for ones.
        row_weights: Each row's weight.
        columns: The other operand.
        out: Has the product of a level and column `j` at `[j // LANES, level, j % LANES]`.
        squared_norms: Receives the weighted sum of squares of each of `columns`.
    """
    column_indices, codes, values, shift = columns
    for i in range(len(level_codes)):
        column_index = column_indices[codes[i] if len(codes) else np.uint32(0)]
        x = (column_index >= 0) * (values[i] - shift if len(values) else 1.0)
        j = np.uintp(max(column_index, 0))
        weighted_value = row_weights[i] * x
        squared_norms[j] += weighted_value * x
        product = weighted_value * (level_values[i] if len(level_values) else 1.0)
        out[j // np.uintp(LANES), level_codes[i], j % np.uintp(LANES)] += product


@kernel
def add_rows_by_code(codes: np.ndarray, Z: np.ndarray, out: np.ndarray) -> None:
    """Add each row of `Z` to `out[code + 1]`, whose width is padded to a multiple of `LANES`."""
    for j in range(0, out.shape[1], LANES):
        for i in range(len(codes)):
            index = codes[i] + 1, j
            store(out, index, load(out, index) + load_clipped(Z, (i, j)))


@kernel
def write_scaled_scores(
    X: Coded, row_indices: np.ndarray, V: np.ndarray, row_factors: np.ndarray, out: np.ndarray
) -> None:
    """Write `row_factors[:, None] * (X[row_indices] V)` to `out`, padded to a multiple of `LANES`.

    Three SIMD vectors of each row are summed together, which reads its codes once for all of them.
    """
    for t in range(len(row_indices)):
        i = row_indices[t]
        for j0 in range(0, out.shape[1], 3 * LANES):
            j1 = min(j0 + LANES, out.shape[1] - LANES)
            j2 = min(j1 + LANES, out.shape[1] - LANES)
            sum0 = X.intercept_entry * load_clipped(V, (X.column_count, j0))
            sum1 = X.intercept_entry * load_clipped(V, (X.column_count, j1))
            sum2 = X.intercept_entry * load_clipped(V, (X.column_count, j2))
            for k in range(len(X.numeric_column_indices)):
                disable_loop_unrolling()
                column_index = X.numeric_column_indices[k]
                x = np.float64(X.numbers[k, i])
                sum0 += x * load_clipped(V, (column_index, j0))
                sum1 += x * load_clipped(V, (column_index, j1))
                sum2 += x * load_clipped(V, (column_index, j2))
            for category_index in range(len(X.codes)):
                disable_loop_unrolling()
                column_index = X.codes[category_index, i]
                k = X.factor_indices[category_index]
                x = np.float64(1.0 if k < 0 else X.numbers[np.uintp(k), i])
                sum0 += x * load_clipped(V, (column_index, j0))
                sum1 += x * load_clipped(V, (column_index, j1))
                sum2 += x * load_clipped(V, (column_index, j2))
            store(out, (t, j0), row_factors[t] * sum0)
            store(out, (t, j1), row_factors[t] * sum1)
            store(out, (t, j2), row_factors[t] * sum2)
