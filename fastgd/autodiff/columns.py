"""Convert a user's data arrays to the columns that generated code reads, and check the ids.

Kernels check no bounds. Every id that they use is therefore a precomputed column, which is checked
here against the shortest axis that it indexes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastgd.autodiff.graph import (
    COLUMN_OPERATIONS,
    KINDS,
    Node,
    Operation,
    get_id_column,
    get_kind,
    sort_nodes,
)
from fastgd.autodiff.numpy_evaluation import NodeValues, convert_to_kind, evaluate_nodes
from fastgd.data.validation import is_sparse


def convert_data_array(array: Any, name: str) -> np.ndarray:
    """Return the NumPy array `array` with a real dtype that kernels can load.

    Raises:
        TypeError: `array`, which `name` identifies in the message, is sparse or not numeric.
    """
    if is_sparse(array):
        raise TypeError(
            f"{name} is a sparse matrix, but a per_sample function needs dense arrays: pass each "
            "row's column indices and values as two arrays, and index the parameters by the indices"
        )
    if array.dtype == object:
        array = np.array(array.tolist())
    if get_kind(array.dtype) not in KINDS:
        raise TypeError(
            f"{name} must contain real numbers, not {array.dtype}: encode labels as integer ids, "
            "for example with np.unique(labels, return_inverse=True)"
        )
    if array.dtype.kind == "f" and array.dtype not in (np.float32, np.float64):
        return array.astype(float)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


class ColumnEncoder:
    """Computes the columns of the graph `output`, which was traced on rows of `arrays`.

    Attributes:
        columns: The data and precomputed nodes that generated code reads.
    """

    def __init__(self, output: Node, arrays: Sequence[np.ndarray]) -> None:
        self.row_shapes = [array.shape[1:] for array in arrays]
        self.columns = tuple(
            node for node in sort_nodes([output]) if node.operation in COLUMN_OPERATIONS
        )
        self._id_limits: dict[Node, int] = {}
        all_nodes = sort_nodes([output], should_expand_columns=True)
        for node in all_nodes:
            if node.operation is Operation.GATHER:
                for id_node, limit in zip(node.inputs[1:], node.attribute.id_limits, strict=True):
                    column = get_id_column(id_node)
                    self._id_limits[column] = min(limit, self._id_limits.get(column, limit))
        self._precomputed_nodes = [
            node for node in all_nodes if node.operation is Operation.PRECOMPUTED
        ]

    def encode_rows(
        self, arrays: Sequence[Any], argument_name: str, first_row_index: int
    ) -> tuple[np.ndarray, ...]:
        """Return a C-ordered array for each of `columns`, or one placeholder if there are none.

        Raises:
            ValueError: The rows of `arrays` differ in shape from the traced rows, or an id is out
                of range. The message counts the rows of `argument_name` from `first_row_index`.
        """
        row_shapes = [array.shape[1:] for array in arrays]
        if row_shapes != self.row_shapes:
            raise ValueError(
                f"the function was traced for rows of shapes {self.row_shapes}, but "
                f"{argument_name} has {row_shapes}"
            )
        names = [f"{argument_name}[{array_index}]" for array_index in range(len(arrays))]
        arrays = list(map(convert_data_array, arrays, names, strict=True))
        row_count = len(arrays[0])
        node_values: NodeValues = {}
        for column in self._precomputed_nodes:
            nodes = sort_nodes([column], should_expand_columns=True)
            data_nodes = [node for node in nodes if node.operation is Operation.DATA]
            for node in data_nodes:
                array = arrays[node.attribute]
                if node.kind != "f" and array.dtype.kind == "f":
                    raise TypeError(f"{names[node.attribute]} must be integers, not {array.dtype}")
                if node not in node_values:
                    node_values[node] = convert_to_kind(array, node.kind)
            evaluate_nodes(nodes, node_values)
            if column in self._id_limits:
                source_name = " and ".join(names[node.attribute] for node in data_nodes)
                _check_ids(
                    node_values[column], self._id_limits[column], source_name, first_row_index
                )
        encoded_columns = [
            arrays[column.attribute]
            if column.operation is Operation.DATA
            else np.broadcast_to(node_values[column], (row_count, *column.shape))
            for column in self.columns
        ]
        return tuple(map(_make_loadable, encoded_columns or [np.zeros(row_count, bool)]))


def _make_loadable(array: np.ndarray) -> np.ndarray:
    """Return `array` in C order, with booleans as bytes."""
    return np.ascontiguousarray(array, np.uint8 if array.dtype == bool else None)


def _check_ids(ids: np.ndarray, limit: int, source_name: str, first_row_index: int) -> None:
    """Raise ValueError unless all `ids`, which derive from `source_name`, are in `range(limit)`."""
    # As an unsigned integer, a negative id exceeds every limit.
    if not ids.size or ids.view(np.uint64).max() < limit:
        return
    first_index = tuple(np.argwhere((ids < 0) | (ids >= limit))[0])
    raise ValueError(
        f"the id {ids[first_index]} in row {first_row_index + first_index[0]} of {source_name} is "
        f"out of range: it indexes an axis of length {limit}, so it must be from 0 to {limit - 1}"
    )
