"""Generate the loop over rows, and the kernels that evaluate a graph without updating anything."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from fastgd.autodiff.differentiation import GradientTerm, differentiate_graph
from fastgd.autodiff.graph import Node, Operation, make_elementwise, make_node, sort_nodes
from fastgd.autodiff.kernel_writer import GeneratedKernel, KernelWriter, make_scatter_nest
from fastgd.autodiff.loop_nests import Address, Index, Nest, NestWriter
from fastgd.autodiff.tiling import Tiling

MAX_TILE_SIZE = 32  # In rows.
_MIN_TILE_SIZE = 8
_MAX_TILE_VALUES = 16_384  # A larger tile of one intermediate array would not stay in the cache.
_MIN_TILE_UTILIZATION = 0.7  # The minimum fraction of a batch's tiles that is not padding.
# Prefetch distances, in rows. A row's ids must be in the cache before its table rows are requested.
_COLUMN_PREFETCH_DISTANCE = 32
_TABLE_PREFETCH_DISTANCE = 8
CACHED_KERNEL_COUNT = 32  # The number of graphs for which each kind of generated source is kept.

SEED = make_node(Operation.VARIABLE, (), (), "f", "seed")  # The factor of every gradient term.


def select_tile_size(loss: Node, batch_size: int) -> int:
    """Return the number of rows per tile for `loss` and `batch_size`, or 1 to use no tiles."""
    max_size = max(
        (
            node.size
            for node in sort_nodes([loss])
            if node.depends_on_row
            and node.operation not in (Operation.GATHER, Operation.ELEMENTWISE)
        ),
        default=1,
    )
    for tile_size in MAX_TILE_SIZE, _MIN_TILE_SIZE:
        padded_size = -(-batch_size // tile_size) * tile_size
        if batch_size >= _MIN_TILE_UTILIZATION * padded_size and (
            tile_size * max_size <= _MAX_TILE_VALUES
        ):
            return tile_size
    return 1


class RowLoopWriter(KernelWriter):
    """Writes a loop over the function's argument `row_indices`, by single rows or by tiles.

    Attributes:
        output: The graph's result for the loop's current row or tile.
        terms: The terms of the gradient of `seed * output`, summed over a tile's rows.
        row_weights: 1 for each row of a tile, and 0 for its padding. None without tiles.
    """

    def __init__(self, output: Node, columns: Sequence[Node], tiling: Tiling | None = None) -> None:
        super().__init__(columns)
        self.tiling = tiling
        self.output = output
        self.row_weights = None
        if tiling:
            self.output = tiling.add_row_axis(output)
            self.row_weights = make_node(
                Operation.VARIABLE, (), (tiling.row_count,), "f", "weights"
            )
            for tile in self.row_weights, *tiling.tiles_by_column.values():
                self.addresses[tile] = Address(self.allocate_buffer(tile.size))

    @functools.cached_property
    def terms(self) -> list[GradientTerm]:
        return differentiate_graph(self.output, self.mask_padding(SEED))

    def mask_padding(self, node: Node) -> Node:
        """Return `node`, with 0 for the rows that pad a tile."""
        return make_elementwise("multiply", self.row_weights, node) if self.row_weights else node

    @contextlib.contextmanager
    def open_row_loop(self, start: str, stop: str) -> Iterator[None]:
        """Open the loop of `position` from `start` to `stop`, and select its row or tile."""
        step = self.tiling.row_count if self.tiling else 1
        with self.open_block(f"for position in range({start}, {stop}, {step})"):
            if self.tiling:
                self._write_tile_loads(self.tiling, stop)
            else:
                self.write_row_selection("position")
            yield

    def write_row_selection(self, position: str) -> None:
        """Write the code that selects `row_indices[position]`, and prefetches later rows."""
        self.write_column_prefetches(f"{position} + {_COLUMN_PREFETCH_DISTANCE}")
        table_position = f"{position} + {_TABLE_PREFETCH_DISTANCE}"
        self.write_table_prefetches(self.output, table_position, self.write_state_prefetches)
        self.write_lines(f"row_index = get_clamped_element(row_indices, {position})")

    def write_state_prefetches(self, leaf_index: int, offset: Index, element_count: int) -> None:
        """Write prefetches of the arrays that accompany the given entries of a parameter array."""

    def write_term(
        self, term: GradientTerm, locate: Callable[[NestWriter, Sequence[Index]], Address]
    ) -> None:
        """Write the code that adds `term` at the addresses that `locate` gives its indices."""
        self.write_nest(make_scatter_nest(term.values, term.index_map, term.ids, locate))

    def write_dense_term(self, term: GradientTerm, pointer: str) -> None:
        """Write the code that adds `term` to the array at `pointer`, shaped like its parameter."""
        shape = term.parameter.shape
        self.write_term(term, lambda _, indices: Address(pointer).select_element(shape, indices))

    def _write_tile_loads(self, tiling: Tiling, stop: str) -> None:
        """Write the code that copies a tile's rows. The last row before `stop` is the padding."""
        assert self.row_weights
        with self.open_block(f"for tile_index in range({tiling.row_count})", tiling.row_count):
            self.write_column_prefetches(f"position + tile_index + {_COLUMN_PREFETCH_DISTANCE}")
            self.write_lines(
                f"row_position = min(position + tile_index, {stop} - 1)",
                "row_index = get_clamped_element(row_indices, row_position)",
                f"{self.addresses[self.row_weights].pointer}[tile_index] = "
                f"np.float64(position + tile_index < {stop})",
            )
            for column, tile in tiling.tiles_by_column.items():

                def locate(_: NestWriter, indices: Sequence[Index], tile: Node = tile) -> Address:
                    tile_indices = tiling.insert_item(
                        tuple(indices), Index.from_variable("tile_index")
                    )
                    return self.addresses[tile].select_element(tile.shape, tile_indices)

                self.write_nest(Nest(column, locate))


def generate_with_best_tiling(
    write_kernel: Callable[[Tiling | None], tuple[GeneratedKernel, int]], tile_size: int
) -> GeneratedKernel:
    """Return the kernel of lowest cost that `write_kernel` returns, among layouts of a tile."""
    if tile_size == 1:
        return write_kernel(None)[0]
    candidates = [write_kernel(Tiling(tile_size, is_last)) for is_last in (True, False)]
    return min(candidates, key=lambda candidate: candidate[1])[0]


@functools.lru_cache(maxsize=CACHED_KERNEL_COUNT)
def generate_map_kernel(output: Node, columns: tuple[Node, ...]) -> GeneratedKernel:
    """Return the kernel that writes `output` for `row_indices[i]` to `out[i]`."""
    writer = RowLoopWriter(output, columns)
    destination = writer.declare_variable("out_pointer", "get_pointer(out, 0)")
    with writer.open_row_loop("0", "len(row_indices)"):
        writer.plan_buffers([output])
        writer.write_nodes([output])
        writer.write_copy(
            output, Address(destination, Index.from_variable("position", output.size))
        )
    return writer.make_kernel(["row_indices", "out"])


class _GradientWriter(RowLoopWriter):
    """Writes the kernel of `generate_gradient_kernel`."""

    def write_state_prefetches(self, leaf_index: int, offset: Index, element_count: int) -> None:
        pointer = self.declare_leaf_pointer("gradient", "gradient", leaf_index)
        with self.open_block("if len(gradient)"):
            self.write_prefetch(Address(pointer, offset), element_count)

    def write_kernel(self) -> tuple[GeneratedKernel, int]:
        """Return the kernel and its estimated cost."""
        losses = self.declare_variable("loss_pointer", "get_pointer(losses, 0)")
        term_values = [term.values for term in self.terms]
        with self.open_row_loop("0", "len(row_indices)"):
            self.plan_buffers([self.output, *term_values])
            self.write_nodes([self.output])
            self.write_copy(self.output, Address(losses, Index.from_variable("position")))
            with self.open_block("if len(gradient)"):
                self.write_nodes(term_values)
                for term in self.terms:
                    leaf_index = term.parameter.attribute
                    pointer = self.declare_leaf_pointer("gradient", "gradient", leaf_index)
                    self.write_dense_term(term, pointer)
        return self.make_kernel(["row_indices", "losses", "gradient", "seed"]), self.cost


@functools.lru_cache(maxsize=CACHED_KERNEL_COUNT)
def generate_gradient_kernel(
    loss: Node, columns: tuple[Node, ...], tile_size: int
) -> GeneratedKernel:
    """Return the kernel that writes the `loss` of `row_indices[i]` to `losses[i]`.

    It also adds `seed` times each row's gradient to `gradient`, unless that is empty. `losses` must
    have capacity for a multiple of `tile_size` rows.
    """
    return generate_with_best_tiling(
        lambda tiling: _GradientWriter(loss, columns, tiling).write_kernel(), tile_size
    )
