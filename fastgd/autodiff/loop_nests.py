"""Generate the source code of one loop nest, which evaluates an expression and stores or sums it.

One axis of a nest is processed in wide vectors. It is the axis with the lowest estimated cost.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fastgd.autodiff.graph import IndexMap, Node, Operation, Shape
from fastgd.autodiff.indexing import compute_strides
from fastgd.autodiff.rules import RULES
from fastgd.jit.simd import LANES

MAX_VECTOR_WIDTH = 8 * LANES  # An accumulator of this width fits in the registers.
LANE = "lane"  # The variable of an `Index` that stands for the position within a vector.

# Estimated costs, in units of one arithmetic instruction.
_FUNCTION_COST = 20  # A rule's function, such as `exp`.
_LANE_REDUCTION_COST = 6
_INITIAL_VALUES = {"add": "-0.0", "maximum": "-math.inf"}
_LANE_REDUCTIONS = {"add": "sum_lanes", "maximum": "reduce_by_maximum"}


class Index(NamedTuple):
    """An integer expression: `constant` plus each variable in `terms` times its coefficient."""

    terms: tuple[tuple[str, int], ...] = ()
    constant: int = 0

    @classmethod
    def from_variable(cls, name: str, coefficient: int = 1) -> Index:
        return cls(((name, coefficient),))

    def add_products(self, factors: Sequence[int], indices: Sequence[Index]) -> Index:
        """Return this index plus the dot product of `factors` and `indices`."""
        coefficients = dict(self.terms)
        constant = self.constant
        for factor, index in zip(factors, indices, strict=True):
            constant += factor * index.constant
            for name, coefficient in index.terms:
                coefficients[name] = coefficients.get(name, 0) + factor * coefficient
        return Index(tuple(term for term in coefficients.items() if term[1]), constant)

    @property
    def lane_stride(self) -> int:
        """The difference between the indices of adjacent lanes."""
        return dict(self.terms).get(LANE, 0)

    def __str__(self) -> str:
        """Return the source code of the index of the first lane."""
        summands = [
            name if coefficient == 1 else f"{coefficient} * {name}"
            for name, coefficient in self.terms
            if name != LANE
        ]
        if self.constant or not summands:
            summands.append(str(self.constant))
        return " + ".join(summands)


class Address(NamedTuple):
    """The element at `offset` from the generated code's variable `pointer`."""

    pointer: str
    offset: Index = Index()

    def select_element(self, shape: Shape, indices: Sequence[Index]) -> Address:
        """Return the address of the element `indices` of the array of `shape` at this address."""
        return Address(self.pointer, self.offset.add_products(compute_strides(shape), indices))


class Value(NamedTuple):
    """A variable or literal of the generated code."""

    name: str
    is_vector: bool = False


class Nest(NamedTuple):
    """Loops over the shape of `values`, which are written to memory.

    Attributes:
        values: The expression to evaluate.
        locate: Returns the destination of the element at the given indices. It may write code.
        reduced_axes: The axes along which the destination is constant.
        rule_name: "add" or "maximum", which combines the values along `reduced_axes`.
        should_accumulate: Whether to combine the result with the destination's contents.
    """

    values: Node
    locate: Callable[[NestWriter, Sequence[Index]], Address]
    reduced_axes: Sequence[int] = ()
    rule_name: str = "add"
    should_accumulate: bool = False


class NotVectorizableError(Exception):
    """An id or a non-contiguous destination varies along the axis chosen for vectors."""


class NestWriter:
    """Accumulates lines of source code.

    Attributes:
        lines: The indented lines.
        cost: The estimated number of instructions that the lines execute.
        scalar_names: The variable or literal of each scalar node that has been computed.
        addresses: The address of each array node that is in memory.
        parameter_multiplier: The variable by which stored parameters are multiplied, if any.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.cost = 0
        self.scalar_names: dict[Node, str] = {}
        self.addresses: dict[Node, Address] = {}
        self.parameter_multiplier: str | None = None
        self._indentation_level = 1
        self._iteration_count = 1
        self._variable_count = 0
        self._width = 1
        self._names_by_expression: dict[str, str] = {}  # For the current basic block only.

    def write_lines(self, *lines: str) -> None:
        self.lines += ["    " * self._indentation_level + line for line in lines]

    @contextlib.contextmanager
    def open_block(self, header: str, iteration_count: int = 1) -> Iterator[None]:
        """Write the statement `header`, such as a loop's, and indent the context's lines."""
        self.write_lines(f"{header}:")
        line_count = len(self.lines)
        self._indentation_level += 1
        self._iteration_count *= iteration_count
        self._names_by_expression = {}
        yield
        if len(self.lines) == line_count:
            self.write_lines("pass")
        self._names_by_expression = {}
        self._iteration_count //= iteration_count
        self._indentation_level -= 1

    def make_name(self, prefix: str) -> str:
        """Return a new variable name that starts with `prefix`."""
        self._variable_count += 1
        return f"{prefix}{self._variable_count}"

    def assign_expression(self, expression: str, cost: int = 1) -> str:
        """Return a variable with the value of `expression`, which is assigned once per block."""
        if expression not in self._names_by_expression:
            name = self._names_by_expression[expression] = self.make_name("v")
            self.write_lines(f"{name} = {expression}")
            self.cost += cost * self._iteration_count
        return self._names_by_expression[expression]

    def write_value(self, node: Node, indices: Sequence[Index]) -> Value:
        """Write the code that evaluates the element `indices` of `node`."""
        if node in self.scalar_names:
            return Value(self.scalar_names[node])
        if node in self.addresses:
            value = self._write_load(self.addresses[node].select_element(node.shape, indices))
            if node.operation is Operation.PARAMETER and self.parameter_multiplier:
                return self._write_call("multiply", [value, Value(self.parameter_multiplier)])
            return value
        if node.operation is Operation.GATHER:
            source, *ids = node.inputs
            return self.write_value(source, self.write_indices(node.attribute, ids, indices))
        operands = [self.write_value(operand, indices) for operand in node.inputs]
        return self._write_call(node.attribute, operands)

    def write_indices(
        self, index_map: IndexMap, ids: Sequence[Node], indices: Sequence[Index]
    ) -> list[Index]:
        """Write the code that loads `ids`, and return `index_map` of the domain's `indices`."""
        variables = [*indices, *(self._write_id(id_node, indices) for id_node in ids)]
        return [
            Index((), start).add_products(steps, variables)
            for start, steps in zip(index_map.starts, index_map.steps, strict=True)
        ]

    def write_nest(self, nest: Nest) -> None:
        """Write `nest`, with vectors along the axis for which the estimated cost is lowest."""
        shape = nest.values.shape
        costs: dict[int | None, int] = {}
        for vector_axis in [*(axis for axis in range(len(shape))[::-1] if shape[axis] > 1), None]:
            trial_writer = copy.copy(self)
            trial_writer.lines = []
            with contextlib.suppress(NotVectorizableError):
                trial_writer._write_blocks(nest, vector_axis)
                costs[vector_axis] = trial_writer.cost
        self._write_blocks(nest, min(costs, key=costs.__getitem__))

    def open_loops(
        self, stack: contextlib.ExitStack, counts: Sequence[int], axes: Sequence[int]
    ) -> list[Index]:
        """Open on `stack` a loop of `counts[axis]` iterations for each of `axes`.

        Return the index on every axis of `counts`, which is 0 for those without a loop.
        """
        indices = [Index()] * len(counts)
        for axis in axes:
            if counts[axis] != 1:
                name = self.make_name("i")
                header = f"for {name} in range({counts[axis]})"
                stack.enter_context(self.open_block(header, max(counts[axis], 1)))
                indices[axis] = Index.from_variable(name)
        return indices

    def _write_blocks(self, nest: Nest, vector_axis: int | None) -> None:
        """Write `nest` for the full vectors along `vector_axis`, and again for a remainder."""
        counts = list(nest.values.shape)
        if vector_axis is None:
            self._write_loops(nest, counts, None, 0)
            return
        length = counts[vector_axis]
        self._width = min(length, MAX_VECTOR_WIDTH)
        counts[vector_axis], remainder = divmod(length, self._width)
        self._write_loops(nest, counts, vector_axis, 0)
        if remainder:
            counts[vector_axis] = 1
            self._width = remainder
            should_accumulate = nest.should_accumulate or vector_axis in nest.reduced_axes
            remainder_nest = nest._replace(should_accumulate=should_accumulate)
            self._write_loops(remainder_nest, counts, vector_axis, length - remainder)
        self._width = 1

    def _write_loops(
        self, nest: Nest, counts: list[int], vector_axis: int | None, first_index: int
    ) -> None:
        """Write loops of `counts` iterations. Those of the reduced axes are innermost.

        On `vector_axis`, an iteration processes one vector, and the first starts at `first_index`.
        """
        self._names_by_expression = {}

        def expand_lanes(indices: list[Index]) -> list[Index]:
            if vector_axis is not None:
                first_vector = Index(((LANE, 1),) if self._width > 1 else (), first_index)
                indices = indices.copy()
                indices[vector_axis] = first_vector.add_products(
                    [self._width], [indices[vector_axis]]
                )
            return indices

        kept_axes = [axis for axis in range(len(counts)) if axis not in nest.reduced_axes]
        is_lane_reduction = vector_axis in nest.reduced_axes and self._width > 1
        with contextlib.ExitStack() as outer_loops:
            kept_indices = self.open_loops(outer_loops, counts, kept_axes)
            total = self.make_name("total")
            has_inner_loops = any(counts[axis] != 1 for axis in nest.reduced_axes)
            if has_inner_loops:
                initial_value = _INITIAL_VALUES[nest.rule_name]
                self.write_lines(f"{total} = fill_lanes({initial_value}, {self._width})")
            with contextlib.ExitStack() as inner_loops:
                reduced_indices = self.open_loops(inner_loops, counts, nest.reduced_axes)
                indices = list(map(max, kept_indices, reduced_indices, strict=True))
                value = self.write_value(nest.values, expand_lanes(indices))
                if has_inner_loops:
                    self.write_lines(f"{total} = {nest.rule_name}({total}, {value.name})")
                    self.cost += self._get_register_count() * self._iteration_count
                    value = Value(total, self._width > 1)
            if is_lane_reduction:
                value = self._write_lane_reduction(nest.rule_name, value)
            destination_indices = kept_indices if is_lane_reduction else expand_lanes(kept_indices)
            self._write_store(nest, nest.locate(self, destination_indices), value)
        self._names_by_expression = {}

    def _write_lane_reduction(self, rule_name: str, value: Value) -> Value:
        """Write the code that combines the lanes of `value` by `rule_name`."""
        vector = value.name if value.is_vector else f"fill_lanes({value.name}, {self._width})"
        cost = _LANE_REDUCTION_COST + self._get_register_count()
        return Value(self.assign_expression(f"{_LANE_REDUCTIONS[rule_name]}({vector})", cost))

    def _write_store(self, nest: Nest, address: Address, value: Value) -> None:
        """Write the code that stores `value` at `address`, or accumulates it as `nest` requires."""
        if address.offset.lane_stride not in (0, 1):
            raise NotVectorizableError
        width = self._width if address.offset.lane_stride else 1
        if nest.should_accumulate:
            value = self._write_call(nest.rule_name, [self._write_load(address), value])
        self.write_lines(
            f"store_values({address.pointer}, {address.offset}, {width}, {value.name})"
        )
        self.cost += math.ceil(width / LANES) * self._iteration_count

    def _write_load(self, address: Address) -> Value:
        stride = address.offset.lane_stride
        width = self._width if stride else 1
        expression = f"load_values({address.pointer}, {address.offset}, {width}, {stride or 1})"
        cost = math.ceil(width / LANES) if stride in (0, 1) else 2 * width
        return Value(self.assign_expression(expression, cost), width > 1)

    def _write_call(self, rule_name: str, operands: Sequence[Value]) -> Value:
        rule = RULES[rule_name]
        is_vector = any(operand.is_vector for operand in operands)
        cost = _FUNCTION_COST if rule.is_function else 1
        if is_vector:
            cost *= self._width if rule.is_library_call else self._get_register_count()
        expression = f"{rule_name}({', '.join(operand.name for operand in operands)})"
        return Value(self.assign_expression(expression, cost), is_vector)

    def _write_id(self, id_node: Node, indices: Sequence[Index]) -> Index:
        """Write the code that loads the element `indices` of the integer array `id_node`."""
        if id_node not in self.addresses:
            source_indices = self.write_indices(id_node.attribute, (), indices)
            return self._write_id(id_node.inputs[0], source_indices)
        address = self.addresses[id_node].select_element(id_node.shape, indices)
        if address.offset.lane_stride:
            raise NotVectorizableError
        expression = f"load_id({address.pointer}, {address.offset})"
        return Index.from_variable(self.assign_expression(expression))

    def _get_register_count(self) -> int:
        return math.ceil(self._width / LANES)
