"""Generate the source code that evaluates a whole graph, and compile it through the disk cache."""

import collections
import contextlib
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastgd.autodiff.graph import (
    SCATTER_OPERATIONS,
    IndexMap,
    Node,
    Operation,
    broadcast_node,
    find_varying_axes,
    make_constant,
    sort_nodes,
)
from fastgd.autodiff.loop_nests import Address, Index, Nest, NestWriter
from fastgd.autodiff.rules import RULES
from fastgd.jit import kernel, wide_vectors
from fastgd.jit.memory import disable_loop_unrolling, get_clamped_element, round_up_to_padding
from fastgd.jit.simd import sum_lanes
from fastgd.kernels.per_sample import steps
from fastgd.kernels.stochastic import dense_update, lazy_steps

# These constants are literals. Others are arguments, so that changing one compiles nothing.
_LITERAL_CONSTANTS = 0.0, 0.5, 1.0, 2.0, -0.5, -1.0, -2.0
_MAX_STACK_SIZE = 16_384  # In floats. Further buffers are in the workspace.
_MAX_EXPRESSION_DEPTH = 40  # Limits the recursion of `write_value`.
_MAX_PREFETCH_SIZE = 128  # In elements. The hardware prefetches the rest of a longer row.
_DIGEST_LENGTH = 32

_NAMESPACE = {
    **{name: value for name, value in vars(wide_vectors).items() if not name.startswith("_")},
    **vars(steps),
    **{rule_name: rule.compiled for rule_name, rule in RULES.items()},
    "math": math,
    "np": np,
    "disable_loop_unrolling": disable_loop_unrolling,
    "get_clamped_element": get_clamped_element,
    "sum_lanes": sum_lanes,
    "update_all_parameters": dense_update.update_all_parameters,
    "update_columns": lazy_steps.update_columns,
}


class GeneratedKernel(NamedTuple):
    """A generated function, with the constants that it reads.

    Attributes:
        source: The definition of `run_rows`.
        constants: A vector of the scalar constants, then each constant array.
        workspace_size: The number of floats in the buffers that do not fit on the stack.
    """

    source: str
    constants: tuple[np.ndarray, ...]
    workspace_size: int

    def run(self, *args: Any) -> Any:
        """Run the function on `args`, which follow its constants and workspace."""
        return _compile_source(self.source)(self.constants, np.empty(self.workspace_size), *args)


@functools.lru_cache(maxsize=256)
def _compile_source(source: str) -> Callable[..., Any]:
    """Return the kernel that `source` defines. Its name in the disk cache has the source's hash."""
    function_name = f"run_rows_{hashlib.sha256(source.encode()).hexdigest()[:_DIGEST_LENGTH]}"
    namespace = _NAMESPACE.copy()
    # The cache is located by the function's file name, which must exist.
    exec(compile(source.replace("run_rows", function_name, 1), __file__, "exec"), namespace)
    return kernel(namespace[function_name])


class KernelWriter(NestWriter):
    """Writes a function of `constants`, `workspace`, `w`, `leaf_starts`, `columns` and others.

    The flat vector `w` holds parameter array `k` from `leaf_starts[k]`. The variable `row_index`
    selects the row of the `columns`.

    Args:
        columns: The node of each array in the generated function's `columns`.
    """

    def __init__(self, columns: Sequence[Node]) -> None:
        super().__init__()
        self.columns = columns
        self.prologue: dict[str, str] = {}  # The expression of each variable that is set first.
        self.buffered_nodes: set[Node] = set()
        self._scalar_constants: list[float] = []
        self._array_constants: list[np.ndarray] = []
        self._stack_size = 0
        self._workspace_size = 0
        self.select_row("row_index")

    def make_kernel(self, argument_names: Sequence[str]) -> GeneratedKernel:
        """Return the written function, whose last arguments are `argument_names`."""
        arguments = ", ".join(["constants, workspace, w, leaf_starts, columns", *argument_names])
        prologue = [f"    {name} = {expression}" for name, expression in self.prologue.items()]
        source = "\n".join([f"def run_rows({arguments}):", *prologue, *self.lines])
        constants = np.array(self._scalar_constants, float), *self._array_constants
        return GeneratedKernel(source, constants, self._workspace_size)

    def declare_variable(self, name: str, expression: str) -> str:
        """Assign `expression` to the variable `name` at the function's start, and return `name`."""
        self.prologue.setdefault(name, expression)
        return name

    def declare_leaf_pointer(self, prefix: str, array: str, leaf_index: int, row: int = 0) -> str:
        """Return a pointer to the entries of parameter array `leaf_index` in `row` of `array`."""
        row_offset = f"{row} * {array}.shape[1] + " if row else ""
        expression = f"get_pointer({array}, {row_offset}leaf_starts[{leaf_index}])"
        return self.declare_variable(f"{prefix}{leaf_index}", expression)

    def allocate_buffer(self, element_count: int) -> str:
        """Return a pointer to `element_count` uninitialized floats."""
        if self._stack_size + element_count <= _MAX_STACK_SIZE:
            self._stack_size += element_count
            expression = f"allocate_on_stack({element_count})"
        else:
            expression = f"get_pointer(workspace, {self._workspace_size})"
            self._workspace_size += round_up_to_padding(element_count)
        return self.declare_variable(self.make_name("buffer"), expression)

    def select_row(self, variable_name: str) -> None:
        """Make subsequent code read the columns at the row index in `variable_name`."""
        for column_index, column in enumerate(self.columns):
            expression = f"get_pointer(columns[{column_index}], 0)"
            pointer = self.declare_variable(f"column{column_index}", expression)
            self.addresses[column] = Address(
                pointer, Index.from_variable(variable_name, column.size)
            )

    def plan_buffers(self, outputs: Sequence[Node]) -> None:
        """Select the nodes to store, for code that reads each element of `outputs` once.

        An elementwise node is instead evaluated inside its consumer's loops, unless that would
        evaluate its elements more than once.
        """
        read_counts: collections.Counter[Node] = collections.Counter()
        depths: collections.Counter[Node] = collections.Counter()
        for output in outputs:
            read_counts[output] += output.size
        for node in reversed(sort_nodes(outputs)):
            if node.operation in SCATTER_OPERATIONS or (
                node.operation is Operation.ELEMENTWISE
                and (read_counts[node] > node.size or depths[node] > _MAX_EXPRESSION_DEPTH)
            ):
                self.buffered_nodes.add(node)
            is_stored = node in self.buffered_nodes or not node.shape
            for input_node in set(node.inputs):
                if node.operation in SCATTER_OPERATIONS:
                    read_counts[input_node] += input_node.size
                else:
                    read_counts[input_node] += node.size if is_stored else read_counts[node]
                depths[input_node] = max(depths[input_node], 0 if is_stored else depths[node] + 1)

    def declare_sources(self, outputs: Sequence[Node]) -> None:
        """Declare the parameters, constants and scalar variables that `outputs` depend on."""
        for node in sort_nodes(outputs):
            if node in self.addresses or node in self.scalar_names:
                continue
            if node.operation is Operation.PARAMETER:
                self.addresses[node] = Address(self.declare_leaf_pointer("w", "w", node.attribute))
            elif node.operation is Operation.CONSTANT:
                self._declare_constant(node)
            elif node.operation is Operation.VARIABLE and not node.shape:
                self.scalar_names[node] = node.attribute

    def write_nodes(self, outputs: Sequence[Node]) -> None:
        """Write the code for the scalars and buffers that `outputs` need and that do not exist."""
        self.declare_sources(outputs)
        for node in sort_nodes(outputs):
            if node in self.buffered_nodes and node not in self.addresses:
                if node.operation in SCATTER_OPERATIONS:
                    self._write_scatter(node)
                elif node.shape:
                    address = Address(self.allocate_buffer(node.size))
                    self.write_copy(node, address)
                    self.addresses[node] = address
            if not node.shape and node not in self.scalar_names:
                self.scalar_names[node] = self.write_value(node, ()).name

    def write_copy(self, node: Node, destination: Address) -> None:
        """Write the code that stores `node` in C order at `destination`."""
        self.write_nest(
            Nest(node, lambda _, indices: destination.select_element(node.shape, indices))
        )

    def write_zeros(self, destination: Address, element_count: int) -> None:
        """Write the code that sets `element_count` floats at `destination` to 0."""
        zeros = broadcast_node(make_constant(0.0), (element_count,))
        self.declare_sources([zeros])
        self.write_copy(zeros, destination)

    def write_column_prefetches(self, position: str) -> None:
        """Write the code that prefetches the row `row_indices[position]` of each column."""
        row_index = self.assign_expression(f"get_clamped_element(row_indices, {position})")
        for column in self.columns:
            if column.size:
                offset = Index.from_variable(row_index, column.size)
                self.write_prefetch(Address(self.addresses[column].pointer, offset), column.size)

    def write_table_prefetches(
        self, output: Node, position: str, prefetch_state: Callable[[int, Index, int], None]
    ) -> None:
        """Write the code that prefetches what the ids of `row_indices[position]` select.

        Args:
            output: The graph whose gathers from parameters and constants are prefetched.
            position: An integer expression.
            prefetch_state: Writes prefetches of other arrays, given the index of a parameter
                array, and the offset and count of its entries.
        """
        self.declare_sources([output])
        self.select_row(self.assign_expression(f"get_clamped_element(row_indices, {position})"))
        for node in sort_nodes([output]):
            source, *ids = node.inputs or [node]
            is_table = source.operation in (Operation.PARAMETER, Operation.CONSTANT)
            if not (node.operation is Operation.GATHER and is_table and node.depends_on_row):
                continue
            index_map: IndexMap = node.attribute
            id_axes = [
                axis for axis, row in enumerate(index_map.steps) if any(row[len(node.shape) :])
            ]
            outer_axis_count = id_axes[-1] + 1
            loop_axes = find_varying_axes(index_map, ids, node.shape, range(outer_axis_count))
            with contextlib.ExitStack() as loops:
                domain_indices = self.open_loops(loops, node.shape, loop_axes)
                indices = self.write_indices(index_map, ids, domain_indices)
                indices[outer_axis_count:] = [Index()] * (len(indices) - outer_axis_count)
                address = self.addresses[source].select_element(source.shape, indices)
                element_count = math.prod(source.shape[outer_axis_count:])
                self.write_prefetch(address, element_count)
                if source.operation is Operation.PARAMETER:
                    prefetch_state(source.attribute, address.offset, element_count)
        self.select_row("row_index")

    def write_prefetch(self, address: Address, element_count: int) -> None:
        """Write the code that prefetches the `element_count` elements at `address`."""
        element_count = min(element_count, _MAX_PREFETCH_SIZE)
        self.write_lines(f"prefetch_values({address.pointer}, {address.offset}, {element_count})")

    def _declare_constant(self, node: Node) -> None:
        if node.shape:
            self._array_constants.append(node.attribute)
            expression = f"get_pointer(constants[{len(self._array_constants)}], 0)"
            self.addresses[node] = Address(
                self.declare_variable(self.make_name("array"), expression)
            )
        elif node.attribute in _LITERAL_CONSTANTS:
            self.scalar_names[node] = repr(float(node.attribute))
        else:
            expression = f"constants[0][{len(self._scalar_constants)}]"
            self._scalar_constants.append(node.attribute)
            self.scalar_names[node] = self.declare_variable(self.make_name("constant"), expression)

    def _write_scatter(self, node: Node) -> None:
        """Write the code that computes the scatter `node` in a new buffer."""
        values, *ids = node.inputs
        destination = Address(self.allocate_buffer(node.size))
        rule_name = "add" if node.operation is Operation.SCATTER_ADD else "maximum"
        nest = make_scatter_nest(
            values,
            node.attribute,
            ids,
            lambda _, indices: destination.select_element(node.shape, indices),
        )
        kept_lengths = [n for axis, n in enumerate(values.shape) if axis not in nest.reduced_axes]
        is_each_entry_written_once = not ids and math.prod(kept_lengths) == node.size
        if not is_each_entry_written_once:
            self.write_zeros(destination, node.size)
        self.write_nest(
            nest._replace(rule_name=rule_name, should_accumulate=not is_each_entry_written_once)
        )
        self.addresses[node] = destination


def make_scatter_nest(
    values: Node,
    index_map: IndexMap,
    ids: Sequence[Node],
    locate: Callable[[NestWriter, Sequence[Index]], Address],
) -> Nest:
    """Return the nest that adds each `values[i]` at the address that `locate` returns.

    `locate` receives `index_map(i, ids)`.
    """
    varying_axes = find_varying_axes(index_map, ids, values.shape)
    return Nest(
        values,
        lambda writer, indices: locate(writer, writer.write_indices(index_map, ids, indices)),
        [axis for axis in range(len(values.shape)) if axis not in varying_axes],
        should_accumulate=True,
    )
