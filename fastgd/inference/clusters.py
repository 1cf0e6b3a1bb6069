"""Sums over the rows of each cluster, for clustered covariances (Liang and Zeger, 1986).

meat = sum_c u_c u_c',  for the gradient u_c = sum of s_i g_i x_i over the cluster c
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy

from fastgd.data.block import MAX_CALL_COST, MIN_PARALLEL_COST, Block, convert_to_csr
from fastgd.data.dataset import Dataset
from fastgd.inference.cluster_labels import ClusterLabels
from fastgd.inference.reading import Partition
from fastgd.kernels.passes.inference import add_cluster_sums
from fastgd.runtime.partitioning import split_range
from fastgd.runtime.thread_pool import get_thread_count, map_reduce_ordered

_MAX_BATCH_COST = 2_000_000  # Limits the number of values of X that are copied at a time.


class LabeledRows(NamedTuple):
    labels: np.ndarray
    X: Any  # An array or a CSR array, not centered.
    intercept_column: np.ndarray

    def sum_by_label(self, row_weights: np.ndarray) -> LabeledRows:
        """Return one row per distinct label: the sum of its rows, weighted by `row_weights`."""
        unique_labels, label_indices = np.unique(self.labels, return_inverse=True)
        summation_matrix = scipy.sparse.csc_array(
            (row_weights, label_indices, np.arange(len(label_indices) + 1))
        )
        return LabeledRows(
            unique_labels, summation_matrix @ self.X, summation_matrix @ self.intercept_column
        )

    def build_design(self, center: np.ndarray) -> Any:
        """Return the design matrix: `X` minus `center`, with the intercept as the last column."""
        intercept_column = self.intercept_column[:, None]
        center_row = center[None, : self.X.shape[1] + 1]
        if isinstance(self.X, np.ndarray):
            design = intercept_column * -center_row
            design[:, :-1] += self.X
            return design
        zero_column = scipy.sparse.csr_array(intercept_column.shape)
        padded_matrix = scipy.sparse.hstack([self.X, zero_column], "csr")
        return padded_matrix - convert_to_csr(intercept_column) @ convert_to_csr(center_row)


@dataclass
class ClusterSums:
    """Sums by cluster that can be added over blocks and chunks."""

    partial_sums: list[LabeledRows]  # A cluster may have a row in several partial sums.

    def __add__(self, other: ClusterSums) -> ClusterSums:
        combined_sums = ClusterSums(self.partial_sums + other.partial_sums)
        merged_count, *pending_counts = (len(sums.labels) for sums in combined_sums.partial_sums)
        # Merging takes time linear in the cluster count, so it is deferred until
        # `sum(pending_counts)` reaches `merged_count`.
        return (
            ClusterSums([combined_sums.merge_partial_sums()])
            if sum(pending_counts) >= merged_count
            else combined_sums
        )

    def merge_partial_sums(self) -> LabeledRows:
        """Return the total of `partial_sums`, with one row per cluster."""
        if len(self.partial_sums) == 1:
            return self.partial_sums[0]
        labels, matrices, intercept_columns = zip(*self.partial_sums, strict=True)
        if all(isinstance(X, np.ndarray) for X in matrices):
            X = np.concatenate(matrices)
        else:
            X = scipy.sparse.vstack(list(map(convert_to_csr, matrices)), "csr")
        stacked_rows = LabeledRows(np.concatenate(labels), X, np.concatenate(intercept_columns))
        return stacked_rows.sum_by_label(np.ones(X.shape[0]))

    def relabel_clusters(self, cluster_labels: np.ndarray) -> ClusterSums:
        """Return the merged sums, with each cluster code `i` replaced by `cluster_labels[i]`."""
        merged_rows = self.merge_partial_sums()
        return ClusterSums([merged_rows._replace(labels=cluster_labels[merged_rows.labels])])


def sum_gradients(
    partition: Partition, dimension: ClusterLabels, row_derivatives: np.ndarray
) -> ClusterSums:
    """Return the sum of `row_derivatives[i] * X[i]` over each cluster of `dimension`."""
    if not partition.data.is_sparse:
        return ClusterSums([_sum_dense_rows(partition.data, dimension, row_derivatives)])
    return partition.data.map_reduce(
        lambda block: _sum_rows_by_cluster(
            block, dimension.codes, row_derivatives.take(block.row_indices), lambda X: X
        )
    ).relabel_clusters(dimension.labels)


def _sum_dense_rows(
    data: Dataset, dimension: ClusterLabels, row_factors: np.ndarray
) -> LabeledRows:
    """Return the sum of the rows of `data` times their `row_factors`, by cluster of `dimension`.

    Each task sums a range of clusters in row order, so the result is independent of the task count.
    """
    block = data.block
    assert block is not None
    cluster_codes = dimension.codes.astype(np.intp)
    cluster_count = len(dimension.labels)
    sums = np.zeros((cluster_count, data.column_count + 1))
    has_rows = np.zeros(cluster_count, bool)

    def add_clusters(code_slice: slice) -> None:
        for row_slice in split_range(data.row_count, math.ceil(data.pass_cost / MAX_CALL_COST)):
            add_cluster_sums(
                block.X,
                block.row_indices[row_slice],
                row_factors,
                cluster_codes,
                code_slice.start,
                sums[code_slice],
                has_rows[code_slice],
            )

    task_count = math.ceil(data.pass_cost / MIN_PARALLEL_COST)
    if task_count > 1:  # Each task reads all the codes, so there is at most one per thread.
        task_count = min(task_count, get_thread_count(data.threads))
    map_reduce_ordered(add_clusters, split_range(cluster_count, task_count), data.threads)
    cluster_selection = slice(None) if np.count_nonzero(has_rows) == cluster_count else has_rows
    return LabeledRows(
        dimension.labels[cluster_selection],
        sums[cluster_selection, :-1],
        sums[cluster_selection, -1],
    )


def sum_magnitudes(
    partition: Partition, dimension_index: int, column_indices: np.ndarray
) -> ClusterSums:
    """Return the sum of `abs(X[:, column_indices])` over each cluster of `dimension_index`."""

    def sum_block(block: Block) -> ClusterSums:
        row_weights = np.ones(len(block.row_indices))
        return _sum_rows_by_cluster(
            block, cluster_codes, row_weights, lambda X: abs(X[:, column_indices])
        )

    cluster_codes, cluster_labels = partition.clusters[dimension_index]
    return partition.data.map_reduce(sum_block).relabel_clusters(cluster_labels)


def _sum_rows_by_cluster(
    block: Block,
    cluster_codes: np.ndarray,
    row_weights: np.ndarray,
    transform_rows: Callable[[Any], Any],
) -> ClusterSums:
    cluster_sums = ClusterSums([])
    batch_size = int(_MAX_BATCH_COST / block.estimate_row_cost(1)) + 1
    # Sorting by cluster code minimizes the number of clusters that span two batches.
    sort_indices = cluster_codes.take(block.row_indices).argsort(kind="stable")
    for start_index in range(0, len(sort_indices), batch_size):
        batch_indices = sort_indices[start_index : start_index + batch_size]
        row_indices = block.row_indices[batch_indices]
        X = convert_to_csr(block.X[row_indices]) if block.is_sparse else block.X[row_indices]
        transformed_rows = transform_rows(X.astype(float, copy=False))
        batch = LabeledRows(cluster_codes[row_indices], transformed_rows, np.ones(len(row_indices)))
        cluster_sums += ClusterSums([batch.sum_by_label(row_weights[batch_indices])])
    return cluster_sums
