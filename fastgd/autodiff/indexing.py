"""NumPy's indexing, reshaping and reduction of graph nodes, expressed as gathers and scatters."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastgd.autodiff.graph import (
    IndexMap,
    Node,
    Operation,
    Shape,
    broadcast_node,
    make_constant,
    make_gather,
    make_scatter,
    precompute_node,
)


def compute_strides(shape: Shape) -> tuple[int, ...]:
    """Return the strides, in elements, of a C-ordered array of `shape`."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def reshape_node(node: Node, shape: Shape) -> Node:
    """Return the elements of `node`, in C order, in the `shape` of equal size."""
    long_axes = [axis for axis, length in enumerate(shape) if length != 1]
    if [shape[axis] for axis in long_axes] == [length for length in node.shape if length != 1]:
        axis_iterator = iter(long_axes)
        axes = [None if length == 1 else next(axis_iterator) for length in node.shape]
        return make_gather(node, IndexMap.from_axes(axes, shape), shape)
    flat_node = make_scatter(node, IndexMap((0,), (compute_strides(node.shape),)), (node.size,))
    return make_gather(flat_node, IndexMap((0,), (compute_strides(shape),)), shape)


def reduce_node(node: Node, axes: Sequence[int], operation: Operation) -> Node:
    """Return the scatter `operation` of `node` over `axes`, which are removed from the shape."""
    kept_axes = [axis for axis in range(len(node.shape)) if axis not in axes]
    shape = tuple(node.shape[axis] for axis in kept_axes)
    return make_scatter(node, IndexMap.from_axes(kept_axes, node.shape), shape, (), operation)


def index_node(node: Node, key: tuple[Any, ...]) -> Node:
    """Return `node[key]`.

    `key` contains integers, slices, None, an ellipsis, and integer nodes or constant arrays.

    Raises:
        TypeError: An index is not an integer, or depends on the parameters.
        IndexError: A constant index is out of range.
    """
    items = _expand_key(key, len(node.shape))
    starts = [0] * len(node.shape)
    sliced_axes: list[tuple[int | None, int]] = []  # The node's axis and step, per result axis.
    lengths: list[int] = []
    ids_by_axis: dict[int, Node] = {}
    id_position = 0  # The number of result axes before those of the ids.
    axis = 0
    for item in items:
        if item is None:
            sliced_axes.append((None, 0))
            lengths.append(1)
            continue
        if isinstance(item, slice):
            indices = range(node.shape[axis])[item]
            starts[axis] = indices.start
            sliced_axes.append((axis, indices.step if len(indices) > 1 else 0))
            lengths.append(len(indices))
        else:
            id_position = len(lengths)
            if isinstance(item, int):
                starts[axis] = int(_normalize_indices(np.array(item), node.shape[axis]))
            else:
                ids_by_axis[axis] = _convert_ids(item, node.shape[axis])
        axis += 1

    id_shape = np.broadcast_shapes(*(ids.shape for ids in ids_by_axis.values()))
    if not _are_advanced_indices_adjacent(items):
        id_position = 0
    trailing_axes = (1,) * (len(lengths) - id_position)
    sliced_axes[id_position:id_position] = [(None, 0)] * len(id_shape)
    shape = (*lengths[:id_position], *id_shape, *lengths[id_position:])
    steps = tuple(
        (
            *(step if sliced_axis == axis else 0 for sliced_axis, step in sliced_axes),
            *(int(id_axis == axis) for id_axis in ids_by_axis),
        )
        for axis in range(len(node.shape))
    )
    id_nodes = [
        broadcast_node(reshape_node(ids, ids.shape + trailing_axes), shape)
        for ids in ids_by_axis.values()
    ]
    id_limits = tuple(node.shape[axis] for axis in ids_by_axis)
    return make_gather(node, IndexMap(tuple(starts), steps, id_limits), shape, id_nodes)


def _expand_key(key: tuple[Any, ...], axis_count: int) -> list[Any]:
    """Return `key` with one item per axis and per None: an int, slice, node or integer array."""
    items: list[Any] = []
    for item in key:
        if item is None or item is Ellipsis or isinstance(item, slice | Node):
            items.append(item)
        elif (array := np.asarray(item)).dtype == bool:
            items.extend(np.nonzero(array))
        else:
            items.append(array if array.ndim else operator.index(item))
    indexed_count = sum(item is not None and item is not Ellipsis for item in items)
    if indexed_count > axis_count:
        raise IndexError(f"the array has {axis_count} axes, but {indexed_count} were indexed")
    position = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    items[position : position + 1] = [slice(None)] * (axis_count - indexed_count)
    return items


def _are_advanced_indices_adjacent(items: list[Any]) -> bool:
    """Return whether no slice or None separates the integers and integer arrays in `items`."""
    positions = [i for i, item in enumerate(items) if not isinstance(item, slice | None)]
    return not positions or positions[-1] - positions[0] < len(positions)


def _normalize_indices(indices: np.ndarray, axis_length: int) -> np.ndarray:
    """Return the constant `indices` as non-negative integers below `axis_length`."""
    if indices.dtype.kind not in "iu":
        raise TypeError(f"an index must be an integer, not {indices.dtype}")
    if ((indices < -axis_length) | (indices >= axis_length)).any():
        raise IndexError(f"index {indices} is out of range for an axis of length {axis_length}")
    return indices.astype(np.intp) % axis_length


def _convert_ids(ids: Node | np.ndarray, axis_length: int) -> Node:
    """Return a constant or a precomputed column for the `ids` of an axis of `axis_length`."""
    if isinstance(ids, np.ndarray):
        return make_constant(_normalize_indices(ids, axis_length))
    if ids.depends_on_parameters:
        raise TypeError("an index must not depend on the parameters")
    if ids.kind == "b":
        raise TypeError("a traced boolean mask cannot be an index: use np.where")
    if ids.kind != "i":
        raise TypeError("an index must be integer data, not float: convert it with .astype(int)")
    return precompute_node(ids)
