"""A traced function, and its evaluation on many rows: compiled and threaded, or in NumPy."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastgd.autodiff.columns import ColumnEncoder, convert_data_array
from fastgd.autodiff.differentiation import GradientTerm, differentiate_graph
from fastgd.autodiff.graph import DTYPES_BY_KIND, Node, Operation, sort_nodes
from fastgd.autodiff.indexing import reshape_node
from fastgd.autodiff.kernel_writer import GeneratedKernel
from fastgd.autodiff.numpy_evaluation import compute_indices, convert_to_kind, evaluate_nodes
from fastgd.autodiff.row_loops import (
    MAX_TILE_SIZE,
    SEED,
    generate_gradient_kernel,
    generate_map_kernel,
    select_tile_size,
)
from fastgd.autodiff.tables import Table, find_tables
from fastgd.autodiff.tracing import trace_function
from fastgd.runtime.partitioning import compute_shard_slices
from fastgd.runtime.thread_pool import ThreadCount, check_cancelled, map_reduce_ordered
from fastgd.solvers.function.layout import Layout

type Columns = tuple[np.ndarray, ...]

# Costs are in units of one element of an elementwise operation.
_SHARD_OVERHEAD = 400_000  # The cost of starting a task, without its gradient.
_GRADIENT_ENTRY_COST = 8  # The cost of allocating and adding one entry of a shard's gradient.
_MIN_NODE_COST = 4
MAX_CALL_COST = 200_000_000  # Ctrl-C waits for the end of a kernel call.
_MAX_NUMPY_VALUES = 1_000_000  # The maximum size of the intermediate arrays for a block of rows.
_NO_GRADIENT = np.empty(0)


class Program:
    """The graph of `function(parameters, *row, *args)`, traced when the program is constructed.

    Points are flat float64 vectors. Methods take the columns that `check_rows` returns.

    Args:
        function: A NumPy function of one row.
        layout: The structure of the parameters.
        arrays: The data arrays, whose rows determine the shapes and dtypes.
        args: Additional constant arguments of `function`.
        threads: The maximum number of threads. It does not affect any result.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        layout: Layout,
        arrays: Sequence[Any],
        args: Sequence[Any] = (),
        threads: ThreadCount = None,
    ) -> None:
        arrays = [convert_data_array(array, f"data[{i}]") for i, array in enumerate(arrays)]
        self.layout = layout
        self.threads = threads
        self.output = self._check_output(trace_function(function, layout, arrays, args))
        self.encoder = ColumnEncoder(self.output, arrays)
        self.leaf_starts = np.array([leaf.start for leaf in layout.leaves])
        self.row_cost = (
            sum(
                max(node.size, _MIN_NODE_COST)
                for node in sort_nodes([self.output])
                if node.operation not in (Operation.PARAMETER, Operation.CONSTANT)
            )
            or _MIN_NODE_COST
        )

    def check_rows(
        self, arrays: Sequence[Any], argument_name: str, first_row_index: int = 0
    ) -> Columns:
        """Return the columns for `arrays`, after checking their ids: see `encode_rows`."""
        return self.encoder.encode_rows(arrays, argument_name, first_row_index)

    def map_rows(self, x: np.ndarray, columns: Columns) -> np.ndarray:
        """Return the function's result at `x` for each row of `columns`."""
        run_kernel = generate_map_kernel(self.output, self.encoder.columns).run
        row_indices = np.arange(len(columns[0]))
        out = np.empty((len(row_indices), *self.output.shape))

        def map_shard(shard: slice) -> None:
            run_kernel(x, self.leaf_starts, columns, row_indices[shard], out[shard])

        shards = compute_shard_slices(len(out), self.row_cost, _SHARD_OVERHEAD, MAX_CALL_COST)
        map_reduce_ordered(map_shard, shards, self.threads)
        return out.astype(DTYPES_BY_KIND[self.output.kind], copy=False)

    def _check_output(self, output: Node) -> Node:
        """Return the graph to evaluate, given the function's `output`."""
        return output


class LossProgram(Program):
    """A `Program` whose function returns one number, which can be differentiated."""

    @functools.cached_property
    def terms(self) -> list[GradientTerm]:
        """The terms of the gradient of one row's loss."""
        return differentiate_graph(self.output, SEED)

    @functools.cached_property
    def tables(self) -> dict[int, Table]:
        """The `Table` of each index of `layout.leaves` that has sparse updates."""
        return find_tables(self.terms, [leaf.shape for leaf in self.layout.leaves])

    @property
    def has_tables(self) -> bool:
        return bool(self.tables)

    def get_tile_size(self, batch_size: int) -> int:
        """Return the number of rows that generated code processes together in a batch."""
        return 1 if self.has_tables else select_tile_size(self.output, batch_size)

    @functools.cached_property
    def _gradient_kernel(self) -> GeneratedKernel:
        tile_size = self.get_tile_size(MAX_TILE_SIZE)
        return generate_gradient_kernel(self.output, self.encoder.columns, tile_size)

    def evaluate(
        self,
        x: np.ndarray,
        columns: Columns,
        row_indices: np.ndarray | None,
        gradient: np.ndarray | None,
    ) -> float:
        """Return the mean loss at `x`, and overwrite `gradient` with its gradient unless None.

        The rows are `row_indices` of `columns`, or all of them for None. The shards depend only on
        shapes, and are added in order.
        """
        run_kernel = functools.partial(
            self._gradient_kernel.run, np.ascontiguousarray(x, float), self.leaf_starts, columns
        )
        if row_indices is None:
            row_indices = np.arange(len(columns[0]))
        row_count = len(row_indices)
        rows_per_call = max(MAX_CALL_COST // self.row_cost, 1)

        def evaluate_shard(shard: slice) -> tuple[float, _GradientSum]:
            shard_gradient = _NO_GRADIENT
            if gradient is not None:
                shard_gradient = np.empty(len(x)) if shard.start else gradient
                shard_gradient.fill(0.0)
            loss_sum = 0.0
            shard_indices = np.ascontiguousarray(row_indices[shard])
            for start_index in range(0, len(shard_indices), rows_per_call):
                check_cancelled()
                call_indices = shard_indices[start_index : start_index + rows_per_call]
                losses = np.empty(len(call_indices) + MAX_TILE_SIZE)
                run_kernel(call_indices, losses, shard_gradient, 1 / row_count)
                loss_sum += losses[: len(call_indices)].sum()
            return loss_sum, _GradientSum(shard_gradient)

        # The overhead is the same without `gradient`, so that the value's bits are also the same.
        shard_overhead = _SHARD_OVERHEAD + _GRADIENT_ENTRY_COST * len(x)
        shards = compute_shard_slices(row_count, self.row_cost, shard_overhead, math.inf)
        return float(map_reduce_ordered(evaluate_shard, shards, self.threads)[0] / row_count)

    def evaluate_in_numpy(
        self, x: np.ndarray, columns: Columns
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the mean loss on `columns`, its gradient, and a mask of the entries to update.

        The mask selects the dense parameter arrays, and the table rows that the ids select.
        """
        row_count = len(columns[0])
        gradient = np.zeros(len(x))
        is_updated = np.ones(len(x), bool)
        for leaf_index in self.tables:
            leaf = self.layout.leaves[leaf_index]
            is_updated[leaf.start : leaf.stop] = False
        loss_sum = 0.0
        block_size = max(_MAX_NUMPY_VALUES // self.row_cost, 1)
        for start_index in range(0, row_count, block_size):
            block = [column[start_index : start_index + block_size] for column in columns]
            loss_sum += self._accumulate_block(x, block, gradient, is_updated)
        return float(loss_sum / row_count), gradient / row_count, is_updated

    @functools.cached_property
    def _sorted_nodes(self) -> list[Node]:
        """The nodes of the loss and of its gradient's terms."""
        return sort_nodes([self.output, *(term.values for term in self.terms)])

    def _accumulate_block(
        self, x: np.ndarray, block: list[np.ndarray], gradient: np.ndarray, is_updated: np.ndarray
    ) -> float:
        """Add the rows of `block` to `gradient` and `is_updated`, and return their total loss."""
        row_count = len(block[0])
        node_values = {SEED: np.ones(row_count)}
        for node, column in zip(self.encoder.columns, block, strict=False):
            node_values[node] = convert_to_kind(column, "f" if column.dtype.kind == "f" else "i")
        for node in self._sorted_nodes:
            if node.operation is Operation.PARAMETER:
                leaf = self.layout.leaves[node.attribute]
                node_values[node] = x[leaf.start : leaf.stop].reshape(1, *leaf.shape)
        evaluate_nodes(self._sorted_nodes, node_values)
        for term in self.terms:
            leaf = self.layout.leaves[term.parameter.attribute]
            values = node_values[term.values]
            ids = [node_values[id_node] for id_node in term.ids]
            indices = compute_indices(term.index_map, term.values.shape, ids)
            offsets = np.ravel_multi_index(indices, leaf.shape) if leaf.shape else 0
            offsets = np.broadcast_to(offsets, values.shape)
            np.add.at(gradient, leaf.start + offsets, values)
            if table := self.tables.get(term.parameter.attribute):
                table_mask = is_updated[leaf.start : leaf.stop].reshape(-1, table.row_size)
                table_mask[offsets // table.row_size] = True
        return np.broadcast_to(node_values[self.output], row_count).sum()

    def _check_output(self, output: Node) -> Node:
        if output.size != 1:
            raise ValueError(
                "a per_sample loss must return one number for one row, not an array of shape "
                f"{output.shape}: sum or average it"
            )
        return reshape_node(output, ())


class _GradientSum:
    """A shard's gradient, to which `+` adds another in place."""

    def __init__(self, gradient: np.ndarray) -> None:
        self.gradient = gradient

    def __add__(self, other: _GradientSum) -> _GradientSum:
        self.gradient += other.gradient
        return self
