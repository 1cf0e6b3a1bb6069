"""Extend the graph of one row to a tile of rows, so that SIMD lanes can span the rows."""

from fastgd.autodiff.graph import (
    COLUMN_OPERATIONS,
    IndexMap,
    Node,
    Operation,
    Shape,
    make_elementwise,
    make_gather,
    make_node,
    make_scatter,
    sort_nodes,
)


class Tiling:
    """Adds an axis of `row_count` rows to each node that depends on the row.

    Attributes:
        row_count: The number of rows in a tile.
        is_row_axis_last: Whether the new axis is the last, which suits short vectors, or the first.
        tiles_by_column: The variable that holds the tile's values of each column.
    """

    def __init__(self, row_count: int, is_row_axis_last: bool) -> None:
        self.row_count = row_count
        self.is_row_axis_last = is_row_axis_last
        self.tiles_by_column: dict[Node, Node] = {}

    def add_row_axis(self, output: Node) -> Node:
        """Return the node that holds `output` for every row of the tile."""
        tiled_nodes: dict[Node, Node] = {}

        def get_tiled_node(node: Node) -> Node:
            return tiled_nodes.get(node) or self._broadcast_over_rows(node)

        for node in sort_nodes([output]):
            if not node.depends_on_row:
                continue
            shape = self.insert_item(node.shape, self.row_count)
            if node.operation in COLUMN_OPERATIONS:
                name = f"tile{len(self.tiles_by_column)}"
                tiled_node = make_node(Operation.VARIABLE, (), shape, node.kind, name)
                self.tiles_by_column[node] = tiled_node
            elif node.operation is Operation.ELEMENTWISE:
                tiled_node = make_elementwise(node.attribute, *map(get_tiled_node, node.inputs))
            else:
                source, *ids = map(get_tiled_node, node.inputs)
                if node.operation is Operation.GATHER:
                    index_map = self._extend_map(node.attribute, node.shape)
                    tiled_node = make_gather(source, index_map, shape, ids)
                else:
                    index_map = self._extend_map(node.attribute, node.inputs[0].shape)
                    tiled_node = make_scatter(source, index_map, shape, ids, node.operation)
            tiled_nodes[node] = tiled_node
        return get_tiled_node(output)

    def insert_item[Item](self, items: tuple[Item, ...], row_item: Item) -> tuple[Item, ...]:
        """Return `items`, which has one item per axis, with `row_item` for the row axis."""
        return (*items, row_item) if self.is_row_axis_last else (row_item, *items)

    def _broadcast_over_rows(self, node: Node) -> Node:
        shape = self.insert_item(node.shape, self.row_count)
        first_axis = 0 if self.is_row_axis_last else 1
        index_map = IndexMap.from_axes(range(first_axis, first_axis + len(node.shape)), shape)
        return make_gather(node, index_map, shape)

    def _extend_map(self, index_map: IndexMap, domain: Shape) -> IndexMap:
        """Return `index_map` with a row axis in both its `domain` and its array."""
        axis_count = len(domain)
        steps = tuple(
            (*self.insert_item(axis_steps[:axis_count], 0), *axis_steps[axis_count:])
            for axis_steps in index_map.steps
        )
        row_steps = (*self.insert_item((0,) * axis_count, 1), *[0] * len(index_map.id_limits))
        starts = self.insert_item(index_map.starts, 0)
        return IndexMap(starts, self.insert_item(steps, row_steps), index_map.id_limits)
