"""Find the columns and fixed effects that are nested in the clusters.

A nested column is nonzero in one cluster only. That cluster's residuals are orthogonal to it, so
the sandwich omits the main part of its coefficient's variance.

Fixed effects are nested if all their levels are. In the small-sample correction
`(n - 1) / (n - k)`, all nested fixed effects and the intercept then count as one parameter
(Cameron and Miller, 2015, section III.B; the default of fixest and pyfixest).
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.data.schema import Schema
from fastgd.data.statistics import Moments
from fastgd.data.terms import Categories, Cross
from fastgd.inference.clusters import sum_magnitudes
from fastgd.inference.reading import Reader


class Nesting(NamedTuple):
    """Masks over the columns of X."""

    columns: np.ndarray
    fixed_effects: np.ndarray  # The subset of `columns` that makes up nested fixed effects.


def find_nesting(
    reader: Reader, dimension_index: int, cluster_gradients: Any, column_moments: Moments
) -> Nesting:
    """Return masks of the columns and fixed effects that are nonzero in only one cluster.

    `cluster_gradients` has one uncentered row per cluster of the dimension `dimension_index`, and
    `column_moments` contains the column statistics. Verifying the candidate columns requires one
    data pass with `reader`.
    """
    cluster_count, column_count = cluster_gradients.shape
    # A gradient can also be 0 by cancellation, so the candidates are verified.
    is_candidate = (cluster_gradients != 0).sum(axis=0) <= 1
    is_nested = np.zeros(column_count, bool)
    if not np.count_nonzero(is_candidate):
        return Nesting(is_nested, is_nested)
    is_zero_column = (column_moments.low == 0) & (column_moments.high == 0)
    has_zero_in_range = (column_moments.low <= 0) & (column_moments.high >= 0)
    candidate_indices = np.flatnonzero(is_candidate & has_zero_in_range & ~is_zero_column)
    if not len(candidate_indices):
        return Nesting(is_nested, is_nested)
    magnitude_sums = reader.map_reduce(sum_magnitudes, dimension_index, candidate_indices)
    nonzero_mask = magnitude_sums.merge_partial_sums().X != 0
    is_nested[candidate_indices] = nonzero_mask.sum(axis=0) == 1

    is_fixed_effect = np.zeros(column_count, bool)
    is_categorical_column = np.zeros(column_count, bool)
    for feature_slice in _get_categorical_slices(reader.model.schema):
        is_categorical_column[feature_slice] = True
        is_fixed_effect[feature_slice] = (is_nested | is_zero_column)[feature_slice].all()
    # Precomputed one-hot columns may omit the reference level, so they can cover only
    # `cluster_count - 1` clusters.
    is_binary = (column_moments.low == 0) & np.isclose(
        column_moments.variance,
        column_moments.mean * (column_moments.high - column_moments.mean),
        rtol=1e-6,
        atol=0,
    )
    is_one_hot = is_nested & is_binary & ~is_categorical_column
    if np.count_nonzero(nonzero_mask @ is_one_hot[candidate_indices]) >= cluster_count - 1:
        is_fixed_effect |= is_one_hot
    return Nesting(is_nested, is_fixed_effect & is_nested)


def _get_categorical_slices(schema: Schema | None) -> list[slice]:
    """Return the column slice of each categorical term and categorical interaction in `schema`."""
    return [
        feature_slice
        for term, feature_slice in (schema.get_term_slices() if schema else [])
        if isinstance(term, Categories) or (isinstance(term, Cross) and term.pairs is not None)
    ]
