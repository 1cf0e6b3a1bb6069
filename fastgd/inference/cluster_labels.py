"""Convert the `cluster` argument to integer codes, with one array for each dimension."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.inputs import ColumnNames, Inputs, check_row_alignment
from fastgd.data.series import convert_to_column, get_library_name, make_missing_value_error
from fastgd.data.tables import convert_to_table, is_table
from fastgd.data.targets import convert_to_group_codes
from fastgd.data.validation import convert_to_array, is_dask

MAX_DIMENSIONS = 4  # A longer list contains the labels of rows.


class ClusterLabels(NamedTuple):
    """The clusters of one dimension."""

    codes: np.ndarray  # Each row's index in `labels`.
    labels: np.ndarray  # The distinct cluster labels, which are comparable between partitions.


def normalize_clusters(inputs: Inputs) -> Any:
    """Return `inputs.cluster`, with a list of dimensions converted to names or to codes."""
    cluster = inputs.cluster
    if not (isinstance(cluster, list | tuple) and 0 < len(cluster) <= MAX_DIMENSIONS):
        return cluster
    is_name = [isinstance(dimension, str) for dimension in cluster]
    if all(is_name) and type(inputs.X) is not np.ndarray:
        return ColumnNames(dict.fromkeys(cluster))
    if all(map(np.isscalar, cluster)):
        return cluster
    if any(is_name):
        raise TypeError("cluster must contain either column names or arrays of labels, not both")
    dimensions = {f"cluster[{index}]": dimension for index, dimension in enumerate(cluster)}
    check_row_alignment({"X": inputs.X, **dimensions})
    code_matrices = list(map(encode_clusters, cluster))
    if len(lengths := {len(codes) for codes in code_matrices}) > 1:
        raise ValueError(f"the arrays in cluster have different lengths: {sorted(lengths)}")
    return np.hstack(code_matrices)


def encode_clusters(cluster: Any) -> np.ndarray:
    """Return the integer codes of the labels `cluster`, shaped (rows, dimensions)."""
    return np.column_stack(
        [
            convert_to_group_codes(labels, "cluster", len(labels))
            for labels in _split_dimensions(cluster.compute() if is_dask(cluster) else cluster)
        ]
    )


def read_clusters(inputs: Inputs, row_count: int) -> tuple[ClusterLabels, ...]:
    """Return each dimension of `inputs.cluster`, for unresolved inputs with `row_count` rows."""
    cluster = inputs.cluster
    if cluster is None:
        return ()
    if not isinstance(cluster, str | ColumnNames):
        return tuple(_read_dimension(labels, row_count) for labels in _split_dimensions(cluster))
    column_names = [cluster] if isinstance(cluster, str) else cluster
    for name in column_names:  # This rejects absent columns and missing values.
        Inputs(inputs.X, cluster=name).resolve_columns()
    table = convert_to_table(inputs.X)
    return tuple(ClusterLabels(*table[name].categories) for name in column_names)


def concatenate_clusters(partition_clusters: Sequence[ClusterLabels]) -> ClusterLabels:
    """Return the clusters of all rows, from the `partition_clusters` of one dimension."""
    label_arrays = [clusters.labels for clusters in partition_clusters]
    labels, label_codes = np.unique(np.concatenate(label_arrays), return_inverse=True)
    code_maps = np.split(label_codes, np.cumsum(list(map(len, label_arrays)))[:-1])
    code_arrays = [
        code_map[clusters.codes]
        for code_map, clusters in zip(code_maps, partition_clusters, strict=True)
    ]
    return ClusterLabels(np.concatenate(code_arrays), labels)


def _split_dimensions(cluster: Any) -> list[Any]:
    """Return the columns of `cluster`, which is a series, a table, or an array of labels."""
    if is_table(cluster):
        table = convert_to_table(cluster)
        dimensions = [table[name].native for name in table.columns]
    elif get_library_name(cluster.__class__):
        dimensions = [cluster]
    else:
        label_array = convert_to_array(cluster, "cluster")
        if label_array.ndim not in (1, 2):
            raise ValueError(
                f"cluster must be a column name or an array of row labels, not {cluster!r}"
            )
        dimensions = list(np.atleast_2d(label_array.T))
    if not 0 < len(dimensions) <= MAX_DIMENSIONS:
        raise ValueError(
            f"cluster must have from 1 to {MAX_DIMENSIONS} columns, not {len(dimensions)}"
        )
    return dimensions


def _read_dimension(row_labels: Any, row_count: int) -> ClusterLabels:
    """Validate and encode the one-dimensional `row_labels` of `row_count` rows."""
    if len(row_labels) != row_count:
        raise ValueError(
            f"cluster must contain one label for each of {row_count} rows, not {len(row_labels)}"
        )
    cluster_codes, unique_labels = convert_to_column(row_labels, "cluster").categories
    if cluster_codes.min() < 0:
        raise make_missing_value_error("cluster", cluster_codes.argmin())
    return ClusterLabels(cluster_codes, unique_labels)
