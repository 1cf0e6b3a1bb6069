"""Generate the code that accumulates a batch's gradient, and updates the entries that it covers.

Each table has a compact gradient with one row per distinct id of the batch, so repeated ids add
their gradients. A row also receives the penalties of its missed updates, as in `lazy_steps`.
"""

import contextlib
import enum
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastgd.autodiff.differentiation import GradientTerm
from fastgd.autodiff.graph import Node, Shape
from fastgd.autodiff.loop_nests import (
    MAX_VECTOR_WIDTH,
    Address,
    Index,
    NestWriter,
    NotVectorizableError,
)
from fastgd.autodiff.row_loops import RowLoopWriter
from fastgd.autodiff.tables import Table
from fastgd.autodiff.tiling import Tiling
from fastgd.kernels.stochastic.state import L2_ROW, LOWER_BOUND_ROW, UPPER_BOUND_ROW

_NO_MISSED_UPDATES = "0.0"


class UpdateMethod(enum.Enum):
    """The way in which a step applies its gradient."""

    IN_PLACE = enum.auto()  # Plain SGD on one row adds each gradient term to the parameters.
    VECTORS = enum.auto()  # An elementwise update of each dense array and each of the table rows.
    INDEX_LIST = enum.auto()  # `update_columns` of those entries, for clipping or reductions.
    DENSE = enum.auto()  # `update_all_parameters`.


class StepOptions(NamedTuple):
    """The settings on which the code of the steps depends."""

    method: UpdateMethod
    tile_size: int
    is_single_row: bool  # Whether `batch_size` is 1.
    slot_count: int  # The number of state variables per parameter.
    has_multiplier: bool  # Whether plain SGD applies L2 by scaling `counters.multiplier`.
    has_penalties: bool  # Whether updates apply L2, weight decay or bounds.
    has_penalty_table: bool  # Whether those differ among parameters.
    has_missed_counts: bool  # Whether a table row also receives the penalties of missed updates.


class TableBuffers(NamedTuple):
    """The arrays that the kernel needs for one table. Each completed step resets them."""

    positions: np.ndarray  # Zeros of int32, one per row of the table: see `register_table_row`.
    batch_rows: np.ndarray  # Integers, with capacity for the batch's distinct rows plus one.
    gradient: np.ndarray  # Zeros, with one row per entry of `batch_rows`.


class StepBuffers(NamedTuple):
    """The kernel's `buffers`."""

    last_update: np.ndarray  # The last update number of each table row, at its first entry's index.
    parameter_indices: np.ndarray  # For `INDEX_LIST`, capacity for the entries that a step updates.
    missed_counts: np.ndarray  # Floats, with the same capacity.
    tables: tuple[TableBuffers, ...]  # In the order of the parameter arrays.


class UpdateWriter(RowLoopWriter):
    """Writes the parts of a step, in a function with the arguments `state` and `buffers`.

    Args:
        loss, columns, tiling: As in `RowLoopWriter`.
        leaves: The `Table` of each parameter array that is one, and the shape of each other.
        options: The settings of the step.
    """

    def __init__(
        self,
        loss: Node,
        columns: Sequence[Node],
        tiling: Tiling | None,
        leaves: Sequence[Shape | Table],
        options: StepOptions,
    ) -> None:
        super().__init__(loss, columns, tiling)
        self.options = options
        self.tables = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Table)}
        self.parameter_multiplier = "multiplier" if options.has_multiplier else None
        # The size of each gradient that is in a local buffer: a dense array's, or a table row's.
        self.local_sizes: dict[int, int] = {}
        self.registered_leaf_indices: list[int] = []  # The tables that use their `TableBuffers`.
        if options.method in (UpdateMethod.VECTORS, UpdateMethod.INDEX_LIST):
            for leaf_index, leaf in enumerate(leaves):
                if not isinstance(leaf, Table):
                    self.local_sizes[leaf_index] = math.prod(leaf)
                elif leaf.max_row_count == 1 and options.is_single_row:
                    self.local_sizes[leaf_index] = leaf.row_size
                elif leaf.max_row_count:
                    self.registered_leaf_indices.append(leaf_index)
        self.local_gradients = {
            leaf_index: self.allocate_buffer(size) for leaf_index, size in self.local_sizes.items()
        }

    def write_state_prefetches(self, leaf_index: int, offset: Index, element_count: int) -> None:
        if leaf_index not in self.tables or self.options.method is UpdateMethod.DENSE:
            return
        for pointer in *self._declare_slots(leaf_index), *self._declare_penalties(leaf_index):
            self.write_prefetch(Address(pointer, offset), element_count)
        if self.options.has_missed_counts:
            self.write_prefetch(Address(self._declare_last_update(leaf_index), offset), 1)
        if leaf_index in self.registered_leaf_indices:
            row_size = self.tables[leaf_index].row_size
            row_index = self.assign_expression(f"({offset}) // {row_size}")
            positions = self._declare_table_buffer("positions", leaf_index)
            self.write_prefetch(Address(positions, Index.from_variable(row_index)), 1)

    def write_gradient_reset(self) -> None:
        """Write the code that starts a batch with empty local gradients and lists of rows."""
        self.write_lines(*(f"row_count{index} = 0" for index in self.registered_leaf_indices))
        for leaf_index, size in self.local_sizes.items():
            self.write_zeros(Address(self.local_gradients[leaf_index]), size)

    def write_updates(self, mean_loss: str) -> None:
        """Write the code that applies update number `t`, for a batch with the loss `mean_loss`."""
        method = self.options.method
        if method is UpdateMethod.DENSE:
            self.write_lines(
                f"update_all_parameters(state, state.gradient, 1.0, learning_rate, {mean_loss})"
            )
            with self.open_block("for parameter_index in range(len(w))"):
                self.write_lines("state.gradient[parameter_index] = 0.0")
        if method is UpdateMethod.INDEX_LIST:
            self.write_lines("index_count = 0")
        for leaf_index, size in self.local_sizes.items():
            offset = Index()
            if leaf_index in self.tables:
                offset = Index.from_variable(f"table_row_index{leaf_index}", size)
            self._write_update(leaf_index, offset, size, Address(self.local_gradients[leaf_index]))
        for leaf_index in self.registered_leaf_indices:
            self._write_table_update(leaf_index)
        if method is UpdateMethod.INDEX_LIST:
            self.write_lines(
                "counters.update_count = t - 1",
                "update_columns(state, buffers.parameter_indices[:index_count], "
                f"buffers.missed_counts, learning_rate, t, {mean_loss})",
            )

    def write_terms(self) -> None:
        """Write the code that adds each gradient term to its destination."""
        for term in self.terms:
            leaf_index = term.parameter.attribute
            if self.options.method is UpdateMethod.IN_PLACE:
                self.write_dense_term(term, self.declare_leaf_pointer("w", "w", leaf_index))
            elif self.options.method is UpdateMethod.DENSE:
                pointer = self.declare_leaf_pointer("gradient", "state.gradient", leaf_index)
                self.write_dense_term(term, pointer)
            elif leaf_index in self.tables:
                self.write_term(term, functools.partial(self._locate_table_entry, term))
            else:
                self.write_dense_term(term, self.local_gradients[leaf_index])

    def _locate_table_entry(
        self, term: GradientTerm, writer: NestWriter, indices: Sequence[Index]
    ) -> Address:
        """Return the address in the compact gradient of the entry `indices` of a table."""
        leaf_index = term.parameter.attribute
        shape = term.parameter.shape
        row_size = self.tables[leaf_index].row_size
        row_index = indices[0]
        offset = Address("").select_element(shape[1:], indices[1:]).offset
        if row_size == 1:
            row_index = Address("").select_element(shape, indices).offset
            offset = Index()
        if row_index.lane_stride:
            raise NotVectorizableError
        if leaf_index in self.local_gradients:
            writer.write_lines(f"table_row_index{leaf_index} = {row_index}")
            return Address(self.local_gradients[leaf_index], offset)
        position = writer.make_name("position")
        positions = self._declare_table_buffer("positions", leaf_index)
        batch_rows = self._declare_table_buffer("batch_rows", leaf_index)
        writer.write_lines(
            f"{position}, row_count{leaf_index} = "
            f"register_table_row({positions}, {batch_rows}, row_count{leaf_index}, {row_index})"
        )
        gradient = self._declare_table_buffer("gradient", leaf_index)
        return Address(gradient, offset.add_products([row_size], [Index.from_variable(position)]))

    def _write_table_update(self, leaf_index: int) -> None:
        """Write the loop that updates the batch's rows of a table, and resets its buffers."""
        row_size = self.tables[leaf_index].row_size
        positions = self._declare_table_buffer("positions", leaf_index)
        batch_rows = self._declare_table_buffer("batch_rows", leaf_index)
        gradient_pointer = self._declare_table_buffer("gradient", leaf_index)
        position = self.make_name("position")
        gradient = Address(gradient_pointer, Index.from_variable(position, row_size))
        with self.open_block(f"for {position} in range(row_count{leaf_index})"):
            row_index = self.assign_expression(f"load_id({batch_rows}, {position})")
            self.write_lines(f"{positions}[{row_index}] = 0")
            self._write_update(
                leaf_index, Index.from_variable(row_index, row_size), row_size, gradient
            )
            self.write_zeros(gradient, row_size)

    def _write_update(self, leaf_index: int, offset: Index, size: int, gradient: Address) -> None:
        """Write the update of `size` entries from `offset` of the parameter array `leaf_index`."""
        missed_count = _NO_MISSED_UPDATES
        if leaf_index in self.tables and self.options.has_missed_counts:
            last_update = f"{self._declare_last_update(leaf_index)}[{offset}]"
            missed_count = self.make_name("missed_count")
            self.write_lines(f"{missed_count} = t - 1 - {last_update}", f"{last_update} = t")
        if self.options.method is UpdateMethod.INDEX_LIST:
            with self.open_block(f"for entry_index in range({size})"):
                self.write_lines(
                    "disable_loop_unrolling()",
                    f"parameter_index = leaf_starts[{leaf_index}] + {offset} + entry_index",
                    "state.gradient[parameter_index] = "
                    f"{gradient.pointer}[{gradient.offset} + entry_index]",
                    "buffers.parameter_indices[index_count] = parameter_index",
                    f"buffers.missed_counts[index_count] = {missed_count}",
                    "index_count += 1",
                )
            return
        vector_count, remainder = divmod(size, MAX_VECTOR_WIDTH)
        blocks = (vector_count, MAX_VECTOR_WIDTH, 0), (1, remainder, size - remainder)
        for block_vector_count, width, first_index in blocks:
            if not block_vector_count * width:
                continue
            with contextlib.ExitStack() as loops:
                vector_indices = self.open_loops(loops, [block_vector_count], [0])
                start = Index((), first_index).add_products([width], vector_indices)
                g = f"load_values({gradient.pointer}, {gradient.offset} + {start}, {width}, 1)"
                self._write_vector_update(leaf_index, f"{offset} + {start}", width, g, missed_count)

    def _write_vector_update(
        self, leaf_index: int, offset: str, width: int, g: str, missed_count: str
    ) -> None:
        """Write the update of `width` entries of the array `leaf_index`, for their gradient `g`."""
        w_pointer = self.declare_leaf_pointer("w", "w", leaf_index)
        slot_pointers = self._declare_slots(leaf_index)

        def format_loads(pointers: list[str]) -> list[str]:
            return [f"load_values({pointer}, {offset}, {width}, 1)" for pointer in pointers]

        function_name = "step_parameters"
        arguments = [self.declare_variable("optimizer", "state.optimizer"), "learning_rate", "t"]
        if self.options.has_penalties:
            function_name = "step_penalized_parameters"
            decay = self.declare_variable("weight_decay", "state.weight_decay")
            decay_factor = "1.0"
            if missed_count != _NO_MISSED_UPDATES:
                decay_factor = (
                    f"(1 - learning_rate * {decay}) ** {missed_count} if {decay} else 1.0"
                )
            uniform_terms = [self.declare_variable("l2", "state.l2"), "-math.inf", "math.inf"]
            arguments += [missed_count, decay, decay_factor]
            arguments += format_loads(self._declare_penalties(leaf_index)) or uniform_terms
        arguments += [*format_loads([w_pointer]), g, *format_loads(slot_pointers)]
        result = self.make_name("result")
        self.write_lines(
            f"{result} = {function_name}({', '.join(arguments)})",
            f"store_values({w_pointer}, {offset}, {width}, {result}[0])",
        )
        for result_index, pointer in enumerate(slot_pointers, 1):
            new_slots = f"flush_to_zero({result}[{result_index}])"
            self.write_lines(f"store_values({pointer}, {offset}, {width}, {new_slots})")

    def _declare_slots(self, leaf_index: int) -> list[str]:
        """Return pointers to the optimizer's state variables of the array `leaf_index`."""
        return [
            self.declare_leaf_pointer(f"slot{slot_index}_", "state.slots", leaf_index, slot_index)
            for slot_index in range(self.options.slot_count)
        ]

    def _declare_penalties(self, leaf_index: int) -> list[str]:
        """Return pointers to the L2 penalties and bounds of `leaf_index`, unless uniform."""
        return [
            self.declare_leaf_pointer(
                f"penalty{row_index}_", "state.penalties", leaf_index, row_index
            )
            for row_index in (L2_ROW, LOWER_BOUND_ROW, UPPER_BOUND_ROW)
            if self.options.has_penalty_table
        ]

    def _declare_last_update(self, leaf_index: int) -> str:
        return self.declare_leaf_pointer("last_update", "buffers.last_update", leaf_index)

    def _declare_table_buffer(self, field_name: str, leaf_index: int) -> str:
        """Return a pointer to the array `field_name` of the `TableBuffers` of `leaf_index`."""
        array = f"buffers.tables[{list(self.tables).index(leaf_index)}].{field_name}"
        return self.declare_variable(f"table_{field_name}{leaf_index}", f"get_pointer({array}, 0)")
