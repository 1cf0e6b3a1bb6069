"""The order and the concurrency of the additions in a `ReductionTree`."""

import threading
from dataclasses import dataclass

import numpy as np
import pytest

from fastgd.runtime.reduction_tree import FAN_IN, ReductionTree
from fastgd.runtime.thread_pool import map_reduce_ordered


@dataclass
class Expression:
    """Records the parentheses of the additions."""

    text: str

    def __add__(self, other):
        return Expression(f"({self.text}+{other.text})")


def add_leaves(leaf_indices):
    tree = ReductionTree(len(leaf_indices))
    is_complete = [tree.add_leaf(index, Expression(str(index))) for index in leaf_indices]
    assert is_complete == [False] * (len(leaf_indices) - 1) + [True]
    return tree.pop_total().text


def test_nodes_add_their_children_from_left_to_right():
    assert add_leaves([5, 2, 0, 4, 3, 1]) == "((((0+1)+2)+3)+(4+5))"


@pytest.mark.parametrize("leaf_count", [1, 2, 5, 17, 64, 100])
def test_sum_is_independent_of_arrival_order_and_thread_count(leaf_count):
    expected = add_leaves(range(leaf_count))
    assert add_leaves(np.random.default_rng(0).permutation(leaf_count).tolist()) == expected
    for thread_count in 1, 3, 16:
        total = map_reduce_ordered(lambda i: Expression(str(i)), range(leaf_count), thread_count)
        assert total.text == expected


def test_additions_in_different_nodes_run_concurrently():
    barrier = threading.Barrier(2, timeout=30)

    class BlockingTerm:
        def __add__(self, other):
            barrier.wait()  # This raises if one addition excludes the other.
            return 1

    def make_term(index):
        return BlockingTerm() if index % FAN_IN == 0 else 1

    assert map_reduce_ordered(make_term, range(2 * FAN_IN), 2) == 2 * (FAN_IN - 1)
