"""Add the results of concurrent tasks in a tree whose shape depends only on their number."""

import threading
from dataclasses import dataclass, field
from typing import Any

# The number of children of a node. A thread holds one partial sum per level of the tree, and the
# critical path has up to `FAN_IN - 1` additions per level.
FAN_IN = 4


def add_results(left: Any, right: Any) -> Any:
    """Return `left + right`, elementwise for tuples. None is the identity element."""
    if left is None or right is None:
        return right if left is None else left
    if isinstance(left, tuple):
        return tuple(map(add_results, left, right, strict=True))
    return left + right


@dataclass(slots=True)
class _Node:
    """The sum of the first `added_count` of `child_count` consecutive subtrees."""

    child_count: int
    added_count: int = 0
    partial_sum: Any = None
    pending_sums: dict[int, Any] = field(default_factory=dict)  # The keys are child indices.


class ReductionTree:
    """Adds `leaf_count` results, which any thread may supply in any order.

    Each node adds its children from left to right, so `+` need not be commutative. The lock guards
    only the bookkeeping: additions in different nodes run concurrently, and no thread waits for
    another thread's addition.
    """

    def __init__(self, leaf_count: int) -> None:
        self._total: Any = None
        self._lock = threading.Lock()
        self._levels: list[list[_Node]] = []
        child_count = leaf_count
        while child_count > 1:
            first_child_indices = range(0, child_count, FAN_IN)
            self._levels.append(
                [_Node(min(FAN_IN, child_count - index)) for index in first_child_indices]
            )
            child_count = len(first_child_indices)

    def add_leaf(self, leaf_index: int, leaf_value: Any) -> bool:
        """Store `leaf_value` at `leaf_index`, and perform every addition that it makes possible.

        Return True if this call completes the sum of all leaves.
        """
        node_index = leaf_index
        for nodes in self._levels:
            node_index, child_index = divmod(node_index, FAN_IN)
            node = nodes[node_index]
            if not self._add_child(node, child_index, leaf_value):
                return False
            leaf_value = node.partial_sum
            node.partial_sum = None
        self._total = leaf_value
        return True

    def pop_total(self) -> Any:
        """Return the completed sum, and release the tree's reference to it."""
        total = self._total
        self._total = None
        return total

    def _add_child(self, node: _Node, child_index: int, child_sum: Any) -> bool:
        """Add `child_sum` and its pending successors to `node`; return whether that completes it.

        If an earlier child has not been added, the thread that adds it will also add `child_sum`.
        """
        with self._lock:
            if child_index != node.added_count:
                node.pending_sums[child_index] = child_sum
                return False
        while True:
            node.partial_sum = add_results(node.partial_sum, child_sum)
            with self._lock:
                node.added_count += 1
                if node.added_count not in node.pending_sums:
                    return node.added_count == node.child_count
                child_sum = node.pending_sums.pop(node.added_count)
