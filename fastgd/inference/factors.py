"""Factors: the categorical terms of a table as level codes, with their rank and singletons."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from fastgd.data.coded import CodedArray
from fastgd.data.schema import Schema
from fastgd.data.table_encoding import has_codes
from fastgd.data.terms import Categories, Cross, Numbers, Term
from fastgd.kernels.passes.groups import NO_CLUSTER, assign_level_clusters, mark_singletons
from fastgd.kernels.passes.levels import select_spanning_forest

# A slope is redundant in a level if it keeps at most this fraction of its sum of squares there.
_MAX_REDUNDANT_FRACTION = 1e-22


class Factor(NamedTuple):
    """A term with one entry per row: an effect or a slope for each level."""

    name: str
    feature_slice: slice
    codes: np.ndarray  # Each row's level index, as uint32.
    slope_values: np.ndarray | None = None  # The numeric operand of a slope.
    group_name: str | None = None  # The categorical operand of a slope.

    @property
    def level_count(self) -> int:
        """The number of levels, including any without rows."""
        return self.feature_slice.stop - self.feature_slice.start

    def select_rows(self, row_mask: np.ndarray) -> Factor:
        """Return the factor of the rows where `row_mask` is true."""
        slope_values = None if self.slope_values is None else self.slope_values[row_mask]
        return self._replace(codes=self.codes[row_mask], slope_values=slope_values)

    def to_csr(self) -> scipy.sparse.csr_array:
        """Return the factor's columns of the design matrix."""
        row_count = len(self.codes)
        values = np.ones(row_count) if self.slope_values is None else self.slope_values
        csr_arrays = values.astype(float), self.codes, np.arange(row_count + 1)
        return scipy.sparse.csr_array(csr_arrays, (row_count, self.level_count))


def get_term_name(term: Term) -> str:
    """Return the column name of `term`, or "a:b" for an interaction."""
    return ":".join(term.column_names)


class ColumnReader:
    """Reads the numeric columns and the factors of a design matrix in any storage."""

    def __init__(self, X: Any, schema: Schema | None) -> None:
        self._X = X if isinstance(X, np.ndarray | CodedArray) else X.tocsc()
        self._term_slices = schema.get_term_slices() if schema else []
        self._slices_by_name = {
            term.name: feature_slice
            for term, feature_slice in self._term_slices
            if isinstance(term, Numbers | Categories)
        }

    def read_column(self, column_index: int, row_slice: slice = slice(None)) -> np.ndarray:
        """Return `X[row_slice, column_index]` as a vector."""
        X = self._X
        if isinstance(X, np.ndarray):
            return X[row_slice, column_index]
        if not isinstance(X, CodedArray):
            return X[:, [column_index]].toarray().ravel()[row_slice]
        for term_index, column_range in enumerate(X.column_ranges):
            if column_range.start <= column_index < column_range.stop:
                has_level = X.codes[row_slice, term_index] == int(column_index)
                factor_index = X.factor_indices[term_index]
                return has_level * (1.0 if factor_index < 0 else X.numbers[row_slice, factor_index])
        return X.numbers[row_slice, X.numeric_column_indices.searchsorted(column_index)]

    def read_factors(self) -> list[Factor]:
        """Return the factor of each term that has a categorical operand."""
        return [self._read_factor(*pair) for pair in self._term_slices if has_codes(pair[0])]

    def _read_factor(self, term: Term, feature_slice: slice) -> Factor:
        """Return the factor of `term`, whose features are at `feature_slice`."""
        if not isinstance(term, Cross) or term.pairs is not None:
            return Factor(get_term_name(term), feature_slice, self._read_codes(feature_slice))
        [group_term] = term.categorical_terms
        numeric_term = term.right if term.left is group_term else term.left
        return Factor(
            name=get_term_name(term),
            feature_slice=feature_slice,
            codes=self._read_codes(self._slices_by_name[group_term.name]),
            slope_values=self.read_column(self._slices_by_name[numeric_term.name].start),
            group_name=group_term.name,
        )

    def _read_codes(self, feature_slice: slice) -> np.ndarray:
        """Return each row's level index among the one-hot columns `feature_slice`."""
        X = self._X
        if isinstance(X, CodedArray):
            term_index = X.column_ranges.index(range(feature_slice.start, feature_slice.stop))
            return X.codes[:, term_index] - np.uint32(feature_slice.start)
        level_indices = np.arange(feature_slice.stop - feature_slice.start, dtype=float)
        return (X[:, feature_slice] @ level_indices).astype(np.uint32)


def find_level_clusters(
    level_codes: np.ndarray, level_count: int, cluster_codes: np.ndarray
) -> np.ndarray:
    """Return the output of `assign_level_clusters` for each of `level_count` levels."""
    level_clusters = np.full(level_count, NO_CLUSTER)
    assign_level_clusters(level_codes, cluster_codes, level_clusters)
    return level_clusters


def find_singletons(
    level_codes: np.ndarray, level_count: int, frequencies: np.ndarray
) -> np.ndarray:
    """Return a mask of the rows that their own level fits exactly (Correia, 2015).

    `level_codes` is shaped (factors, rows), and its factors share none of the `level_count` codes.
    Removing a singleton can create another. A row whose entry of `frequencies` exceeds 1 is not a
    singleton; `frequencies` is empty if each row is one observation.
    """
    row_counts, row_index_sums, level_stack = np.zeros((3, level_count), np.int64)
    row_counts[level_codes[:, np.flatnonzero(frequencies > 1)]] = 2
    is_singleton = np.zeros(level_codes.shape[1], bool)
    mark_singletons(level_codes, row_counts, row_index_sums, level_stack, is_singleton)
    return is_singleton


def compute_rank(factors: Sequence[Factor]) -> int:
    """Return the number of linearly independent columns of `factors`, or an upper bound.

    The result is exact for two factors, for nested factors, and for slopes within one factor.
    """
    indicator_factors = [factor for factor in factors if factor.slope_values is None]
    indicator_factors.sort(key=lambda factor: -factor.level_count)
    group_names = {factor.group_name for factor in factors} - {None}
    return _count_independent_levels([factor.codes for factor in indicator_factors]) + sum(
        _count_independent_slopes([factor for factor in factors if factor.group_name == name])
        for name in group_names
    )


def _count_independent_levels(code_arrays: Sequence[np.ndarray]) -> int:
    """Return an upper bound on the rank of the one-hot encodings of `code_arrays`.

    Two factors share one dimension per connected component of their levels (Abowd, Creecy and
    Kramarz, 2002). The components that a factor shares with each earlier factor are coarser factors
    of its levels, and their rank is the number of its levels that are known to be redundant.
    """
    rank = 0
    for factor_index, codes in enumerate(code_arrays):
        level_count = int(codes.max(initial=0)) + 1
        has_rows = find_level_clusters(codes, level_count, codes) != NO_CLUSTER
        component_code_arrays = [
            _find_components(codes, earlier_codes)[has_rows]
            for earlier_codes in code_arrays[:factor_index]
        ]
        rank += int(has_rows.sum()) - _count_independent_levels(component_code_arrays)
    return rank


def _find_components(codes: np.ndarray, other_codes: np.ndarray) -> np.ndarray:
    """Return a component code for each level of `codes`, where rows link it to `other_codes`."""
    level_count = codes.max(initial=0) + 1
    parent_indices = np.arange(int(level_count) + int(other_codes.max(initial=0)) + 1)
    is_in_forest = np.empty(len(codes), bool)
    select_spanning_forest(other_codes + level_count, codes, parent_indices, is_in_forest)
    # A level of `other_codes` never becomes a parent, so the first `level_count` nodes are closed.
    parent_indices = parent_indices[:level_count]
    while not np.array_equal(grandparent_indices := parent_indices[parent_indices], parent_indices):
        parent_indices = grandparent_indices
    return parent_indices.astype(np.uint32)


def _count_independent_slopes(slopes: Sequence[Factor]) -> int:
    """Return the rank that `slopes`, which have the same codes, add to their levels' effects.

    This is the Gram-Schmidt process, within every level at once.
    """
    codes = slopes[0].codes.astype(np.intp)
    level_count = slopes[0].level_count
    basis_columns = [1 / np.sqrt(np.bincount(codes, minlength=level_count))[codes]]
    rank = 0
    for slope in slopes:
        residuals = np.array(slope.slope_values, float)
        squared_norms = np.bincount(codes, residuals**2, level_count)
        for basis_column in basis_columns:
            residuals -= basis_column * np.bincount(codes, basis_column * residuals)[codes]
        squared_residual_norms = np.bincount(codes, residuals**2, level_count)
        is_independent = squared_residual_norms > _MAX_REDUNDANT_FRACTION * squared_norms
        rank += int(is_independent.sum())
        residual_norms = np.where(is_independent, np.sqrt(squared_residual_norms), np.inf)
        basis_columns.append(residuals / residual_norms[codes])
    return rank
