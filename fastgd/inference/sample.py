"""Robust covariances for rows in memory, with their corrections for nested columns.

A column that is nonzero in one cluster only, or in one row only, has a residual sum of 0 there. A
sandwich therefore omits the main part of its coefficient's variance. `nesting` finds such columns
in streamed data.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastgd.inference.evaluation import FitEvaluation
from fastgd.inference.factors import ColumnReader, Factor, find_level_clusters
from fastgd.inference.reading import Partition
from fastgd.inference.sandwich import WhitenedRows, compute_cluster_meat, compute_row_meat
from fastgd.kernels.passes.groups import NO_CLUSTER, SEVERAL_CLUSTERS


class RobustCovariance(NamedTuple):
    """A sandwich covariance, and a mask of the coefficients for which it is not valid."""

    matrix: np.ndarray
    is_undetermined: np.ndarray


class Sample:
    """The factors and clusters of a complete in-memory partition.

    Attributes:
        factors: Every categorical term, whether it is absorbed or listed.
    """

    def __init__(self, partition: Partition, evaluation: FitEvaluation) -> None:
        assert partition.data.block is not None
        self.partition = partition
        self.evaluation = evaluation
        self.columns = ColumnReader(partition.data.block.X, partition.model.schema)
        self.factors = self.columns.read_factors()
        self.cluster_codes = [labels.codes.astype(np.intp) for labels in partition.clusters]
        self.is_singleton = np.zeros(partition.data.row_count, bool)
        self.singleton_count = 0.0  # The sum of the singletons' frequencies.

    def exclude_singletons(self, is_singleton: np.ndarray) -> None:
        """Exclude the rows where `is_singleton` is true from the sample size and the clusters."""
        self.is_singleton = is_singleton
        self.singleton_count = float(self._frequencies[is_singleton].sum())
        for codes in self.cluster_codes:
            codes[is_singleton] = NO_CLUSTER

    @functools.cached_property
    def cluster_counts(self) -> tuple[int, ...]:
        """The number of clusters in each dimension. Read it after `exclude_singletons`."""
        return tuple(int(np.count_nonzero(np.bincount(c + 1)[1:])) for c in self.cluster_codes)

    def find_nested_dimensions(self, factor: Factor) -> list[bool]:
        """Return, for each dimension, whether every level of `factor` is within one cluster."""
        return [
            SEVERAL_CLUSTERS not in find_level_clusters(factor.codes, factor.level_count, codes)
            for codes in self.cluster_codes
        ]

    def find_nested_effects(self) -> list[Factor]:
        """Return the fixed effects that are nested in any dimension, without the singletons."""
        return [
            factor.select_rows(~self.is_singleton) if self.singleton_count else factor
            for factor in self.factors
            if factor.slope_values is None and any(self.find_nested_dimensions(factor))
        ]

    def estimate_covariance(
        self,
        rows: WhitenedRows,
        basis_rows: np.ndarray,
        nested_count: float,
        absorbed_leverages: np.ndarray | None = None,
    ) -> RobustCovariance:
        """Return the sandwich covariance of the coefficients that have `basis_rows` of the basis.

        Args:
            rows: The rows' derivatives, in the coordinates of the basis.
            basis_rows: An array of shape (coefficients, rank).
            nested_count: The number of parameters that the small-sample factor omits.
            absorbed_leverages: For HC3 without clusters, the leverages of any fixed effects.
        """
        evaluation = self.evaluation
        small_sample_factor = evaluation.compute_small_sample_factor(
            self.cluster_counts, nested_count, self.singleton_count
        )
        if not rows.rank:
            return RobustCovariance(basis_rows @ basis_rows.T, np.zeros(len(basis_rows), bool))
        is_jackknife = evaluation.options.covariance_type == "HC3"
        thread_count = evaluation.options.thread_count
        if self.cluster_codes:
            meat = compute_cluster_meat(rows, self.cluster_codes, is_jackknife, thread_count)
        else:
            meat = compute_row_meat(
                rows, self._frequencies, is_jackknife, absorbed_leverages, thread_count
            )
        return RobustCovariance(
            small_sample_factor * (basis_rows @ meat.matrix @ basis_rows.T),
            meat.find_undetermined_parameters(basis_rows),
        )

    def find_nested_columns(self, is_listed: np.ndarray) -> np.ndarray:
        """Return a mask of the parameters whose column is nonzero in only one cluster.

        Without clusters, each observation is a cluster. The mask also covers the contrasts with a
        nested reference level. Only the parameters where `is_listed` is true are examined.
        """
        evaluation = self.evaluation
        is_nested = evaluation.build_mask(None)
        if not evaluation.options.is_corrected:
            return is_nested
        code_arrays = self.cluster_codes or [self._make_observation_codes()]
        is_numeric = is_listed[:-1].copy()
        is_unpenalized_reference = evaluation.is_reference_level & (evaluation.ridge_diagonal == 0)
        for factor in self.factors:
            feature_slice = factor.feature_slice
            is_numeric[feature_slice] = False
            if is_listed[feature_slice].any():
                is_nested_level = _find_nested_levels(factor.codes, factor.level_count, code_arrays)
                is_reference_nested = is_nested_level[is_unpenalized_reference[feature_slice]].any()
                is_nested[feature_slice] = is_nested_level | is_reference_nested
        for column_index in np.flatnonzero(is_numeric).tolist():
            is_nonzero = self.columns.read_column(column_index) != 0
            if not is_nonzero.all():
                level_codes = is_nonzero.astype(np.uint32)
                is_nested[column_index] = _find_nested_levels(level_codes, 2, code_arrays)[1]
        return is_nested

    @property
    def _frequencies(self) -> np.ndarray:
        """The number of observations that each row represents."""
        frequencies = self.partition.frequencies
        return frequencies if len(frequencies) else np.broadcast_to(1.0, len(self.is_singleton))

    def _make_observation_codes(self) -> np.ndarray:
        """Return cluster codes under which each observation is a separate cluster."""
        codes = np.arange(len(self.is_singleton))
        codes[np.flatnonzero(self.partition.frequencies > 1)] = SEVERAL_CLUSTERS
        codes[self.is_singleton] = NO_CLUSTER
        return codes


def _find_nested_levels(
    level_codes: np.ndarray, level_count: int, code_arrays: Sequence[np.ndarray]
) -> np.ndarray:
    """Return a mask of the levels whose rows are in one cluster, under any of `code_arrays`."""
    return np.any(
        [find_level_clusters(level_codes, level_count, codes) >= 0 for codes in code_arrays], axis=0
    )
