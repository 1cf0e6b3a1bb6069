"""Evaluate a graph in NumPy on a batch of rows, for precomputed columns and for the reference.

Every array has a leading axis for the rows, whose length is 1 if it is equal for all rows.
"""

from collections.abc import Sequence

import numpy as np

from fastgd.autodiff.graph import IndexMap, Node, Operation, Shape
from fastgd.autodiff.rules import RULES

type NodeValues = dict[Node, np.ndarray]


def evaluate_nodes(nodes: Sequence[Node], node_values: NodeValues) -> None:
    """Add the values of the sorted `nodes` to `node_values`, which holds those of the sources."""
    with np.errstate(all="ignore"):  # The unselected branch of `where` may be invalid.
        for node in nodes:
            if node not in node_values:
                inputs = [node_values[input_node] for input_node in node.inputs]
                node_values[node] = convert_to_kind(_evaluate_node(node, inputs), node.kind)


def convert_to_kind(array: np.ndarray, kind: str) -> np.ndarray:
    """Return `array` as float64 for the `kind` "f", and otherwise as 64-bit integers."""
    if kind == "f":
        return array.astype(float, copy=False)
    return array if array.dtype == np.uint64 else array.astype(np.int64, copy=False)


def compute_indices(
    index_map: IndexMap, domain: Shape, ids: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Return the index array of each axis that `index_map` indexes, with a leading row axis."""
    variables = [*np.indices((1, *domain), sparse=True)[1:], *(array.astype(int) for array in ids)]
    zeros = np.zeros((1, *domain), int)
    return [
        sum((step * index for step, index in zip(steps, variables, strict=True)), start + zeros)
        for start, steps in zip(index_map.starts, index_map.steps, strict=True)
    ]


def _evaluate_node(node: Node, inputs: list[np.ndarray]) -> np.ndarray:
    """Return the values of `node`, given those of its `inputs`."""
    if node.operation is Operation.CONSTANT:
        return np.asarray(node.attribute)[None]
    if node.operation is Operation.PRECOMPUTED:
        return inputs[0]
    if node.operation is Operation.ELEMENTWISE:
        if node.kind == "i" and any(array.dtype == np.uint64 for array in inputs):
            # NumPy would promote the operands of `hash % size` to float64.
            inputs = [array.astype(np.uint64) if array.min() >= 0 else array for array in inputs]
        return RULES[node.attribute].evaluate(*inputs)
    source, *ids = inputs
    is_gather = node.operation is Operation.GATHER
    domain = node.shape if is_gather else node.inputs[0].shape
    indices = compute_indices(node.attribute, domain, ids)
    if is_gather:
        row_indices = np.arange(len(source)).reshape(-1, *[1] * len(domain))
        values = source[row_indices, *indices]
        return np.broadcast_to(values, (len(values), *domain))
    row_count = max(map(len, inputs))
    row_indices = np.arange(row_count).reshape(-1, *[1] * len(domain))
    row_indices = np.broadcast_to(row_indices, (row_count, *domain))
    is_sum = node.operation is Operation.SCATTER_ADD
    result = np.full((row_count, *node.shape), 0 if is_sum else np.nanmin(source), source.dtype)
    (np.add if is_sum else np.maximum).at(result, (row_indices, *indices), source)
    return result
