"""The graph of a traced function: sources, elementwise operations, gathers and scatters.

A gather reads an array through an `IndexMap`, and a scatter sums values into an array through one,
so each is the transpose of the other. Slices, transposes, broadcasts and lookups by id are gathers.
Sums along axes and concatenations are scatters. A matrix product is a scatter of an elementwise
product of two gathers.
"""

import enum
import hashlib
import itertools
import math
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastgd.autodiff.rules import RULES

type Shape = tuple[int, ...]

KINDS = "bif"  # The NumPy dtype kinds of nodes, from narrowest to widest.
DTYPES_BY_KIND = {"b": np.dtype(bool), "i": np.dtype(int), "f": np.dtype(float)}


class Operation(enum.Enum):
    """The operation of a `Node`. Each comment describes `Node.attribute`."""

    PARAMETER = enum.auto()  # The index of the parameter array.
    DATA = enum.auto()  # The index of the data array, of which the node is one row.
    PRECOMPUTED = enum.auto()  # None. NumPy computes the input for all rows before any kernel runs.
    CONSTANT = enum.auto()  # The number or array.
    VARIABLE = enum.auto()  # The name of a variable of the generated code.
    ELEMENTWISE = enum.auto()  # The key in `RULES`. All inputs have the node's shape.
    GATHER = enum.auto()  # The `IndexMap`. The inputs are the array, then the ids.
    SCATTER_ADD = enum.auto()  # The `IndexMap`. The inputs are the values, then the ids.
    SCATTER_MAX = enum.auto()  # As `SCATTER_ADD`, without ids.


COLUMN_OPERATIONS = Operation.DATA, Operation.PRECOMPUTED
SCATTER_OPERATIONS = Operation.SCATTER_ADD, Operation.SCATTER_MAX


class IndexMap(NamedTuple):
    """An affine map from an index `i` of a domain to an index of an array.

    The index on the array's axis `a` is `starts[a] + steps[a] @ (*i, *ids[i])`, where `ids` are
    integer nodes with the shape of the domain.
    """

    starts: tuple[int, ...]
    steps: tuple[tuple[int, ...], ...]
    id_limits: tuple[int, ...] = ()  # The exclusive upper limit of each id.

    @classmethod
    def from_axes(cls, domain_axes: Sequence[int | None], domain: Shape) -> IndexMap:
        """Return the map whose index on axis `a` is `i[domain_axes[a]]`, or 0 for None."""
        steps = [
            tuple(int(axis == domain_axis and length > 1) for axis, length in enumerate(domain))
            for domain_axis in domain_axes
        ]
        return cls((0,) * len(steps), tuple(steps))

    @classmethod
    def from_shape(cls, shape: Shape) -> IndexMap:
        """Return the identity map of an array of `shape`."""
        return cls.from_axes(range(len(shape)), shape)

    def compose(self, outer: IndexMap, variable_count: int) -> IndexMap:
        """Return the map that applies `outer` and then this map, which must have no ids.

        `variable_count` is the number of domain axes and ids of `outer`.
        """
        steps = np.array(self.steps, int).reshape(len(self.starts), len(outer.starts))
        outer_steps = np.array(outer.steps, int).reshape(len(outer.starts), variable_count)
        starts = np.array(self.starts, int) + steps @ np.array(outer.starts, int)
        composed_steps = tuple(map(tuple, (steps @ outer_steps).tolist()))
        return IndexMap(tuple(starts.tolist()), composed_steps, outer.id_limits)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An array in the computation for one row. Equal computations are the same object."""

    operation: Operation
    inputs: tuple[Node, ...]
    shape: Shape
    kind: str  # One of `KINDS`.
    attribute: Any
    depends_on_parameters: bool
    depends_on_row: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


_nodes_by_key: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()


def make_node(
    operation: Operation, inputs: Sequence[Node], shape: Shape, kind: str, attribute: Any = None
) -> Node:
    """Return the node with these fields, which is shared with any equal node."""
    is_array = isinstance(attribute, np.ndarray)
    attribute_key = hashlib.sha256(attribute.data).digest() if is_array else repr(attribute)
    node = Node(
        operation,
        tuple(inputs),
        tuple(shape),
        kind,
        attribute,
        operation is Operation.PARAMETER or any(node.depends_on_parameters for node in inputs),
        operation is Operation.DATA or any(node.depends_on_row for node in inputs),
    )
    key = operation, tuple(map(id, inputs)), node.shape, kind, attribute_key
    return _nodes_by_key.setdefault(key, node)


def get_kind(dtype: np.dtype) -> str:
    """Return the member of `KINDS` for the real `dtype`."""
    return "i" if dtype.kind == "u" else dtype.kind


def make_constant(values: Any) -> Node:
    """Return a node with a copy of the number or real array `values`."""
    array = np.array(values, order="C")
    kind = get_kind(array.dtype)
    if kind not in KINDS:
        raise TypeError(f"an operand must be a real number or array, not {type(values).__name__}")
    attribute = (
        array.astype(float if kind == "f" else int, copy=False) if array.ndim else array.item()
    )
    return make_node(Operation.CONSTANT, (), array.shape, kind, attribute)


def get_scalar_constant(node: Node) -> float | None:
    """Return the value of `node` if it is a scalar constant or a broadcast of one, or else None."""
    if node.operation is Operation.GATHER:
        node = node.inputs[0]
    return node.attribute if node.operation is Operation.CONSTANT and not node.shape else None


def precompute_node(node: Node) -> Node:
    """Return a column that holds `node`, which must not depend on the parameters."""
    if node.operation is Operation.PRECOMPUTED:
        return node
    return make_node(Operation.PRECOMPUTED, (node,), node.shape, node.kind)


def make_elementwise(rule_name: str, *operands: Node) -> Node:
    """Return `RULES[rule_name]` of the `operands`, which are broadcast to a common shape."""
    rule = RULES[rule_name]
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    kind = rule.result_kind or max((operand.kind for operand in operands), key=KINDS.index)
    inputs = [broadcast_node(operand, shape) for operand in operands]
    node = make_node(Operation.ELEMENTWISE, inputs, shape, kind, rule_name)
    is_row_constant = node.depends_on_row and not node.depends_on_parameters
    # A term such as `gammaln(y + 1)` is then evaluated once, instead of once per pass.
    return precompute_node(node) if rule.is_library_call and is_row_constant and not shape else node


def broadcast_node(node: Node, shape: Shape) -> Node:
    """Return `node` broadcast to `shape`, by NumPy's rules."""
    if np.broadcast_shapes(node.shape, shape) != shape:
        raise ValueError(f"cannot broadcast the shape {node.shape} to {shape}")
    first_axis = len(shape) - len(node.shape)
    axes = [first_axis + axis if length != 1 else None for axis, length in enumerate(node.shape)]
    return make_gather(node, IndexMap.from_axes(axes, shape), shape)


def make_gather(source: Node, index_map: IndexMap, shape: Shape, ids: Sequence[Node] = ()) -> Node:
    """Return the array of `shape` whose entry `i` is `source[index_map(i, ids)]`."""
    if source.operation is Operation.GATHER and len(source.inputs) == 1:
        index_map = source.attribute.compose(index_map, len(shape) + len(ids))
        source = source.inputs[0]
    if ids and source.operation is Operation.ELEMENTWISE and source.depends_on_parameters:
        # `exp(table)[id]` becomes `exp(table[id])`, whose cost does not depend on the table's size.
        operands = [make_gather(operand, index_map, shape, ids) for operand in source.inputs]
        return make_elementwise(source.attribute, *operands)
    if not any(any(steps[len(shape) :]) for steps in index_map.steps):
        ids = ()
        index_map = IndexMap(index_map.starts, tuple(row[: len(shape)] for row in index_map.steps))
    if shape == source.shape and index_map == IndexMap.from_shape(shape):
        return source
    return make_node(Operation.GATHER, (source, *ids), shape, source.kind, index_map)


def make_scatter(
    values: Node,
    index_map: IndexMap,
    shape: Shape,
    ids: Sequence[Node] = (),
    operation: Operation = Operation.SCATTER_ADD,
) -> Node:
    """Return the array of `shape` that accumulates each `values[i]` at `index_map(i, ids)`."""
    if shape == values.shape and index_map == IndexMap.from_shape(shape):
        return values
    return make_node(operation, (values, *ids), shape, values.kind, index_map)


def get_id_column(id_node: Node) -> Node:
    """Return the column or constant that the id input of a gather or scatter reads."""
    return id_node.inputs[0] if id_node.operation is Operation.GATHER else id_node


def sort_nodes(outputs: Iterable[Node], should_expand_columns: bool = False) -> list[Node]:
    """Return `outputs` and the nodes that they depend on, each after its inputs.

    The inputs of precomputed columns are included only if `should_expand_columns`.
    """
    sorted_nodes: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            sorted_nodes[node] = None
        elif node not in sorted_nodes:
            stack.append((node, True))
            if should_expand_columns or node.operation is not Operation.PRECOMPUTED:
                stack.extend((input_node, False) for input_node in reversed(node.inputs))
    return list(sorted_nodes)


def find_varying_axes(
    index_map: IndexMap, ids: Sequence[Node], domain: Shape, array_axes: Iterable[int] | None = None
) -> list[int]:
    """Return the axes of `domain` along which `index_map` varies on `array_axes`, or on any."""
    varying_axes: set[int] = set()
    for array_axis in range(len(index_map.steps)) if array_axes is None else array_axes:
        steps = index_map.steps[array_axis]
        varying_axes.update(axis for axis in range(len(domain)) if steps[axis])
        for id_node in itertools.compress(ids, steps[len(domain) :]):
            is_gather = id_node.operation is Operation.GATHER
            id_map = id_node.attribute if is_gather else IndexMap.from_shape(domain)
            varying_axes.update(find_varying_axes(id_map, (), domain))
    return sorted(varying_axes)
