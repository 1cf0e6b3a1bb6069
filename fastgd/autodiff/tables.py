"""Find the tables: the parameter arrays that ids index, of which a step updates only some rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastgd.autodiff.differentiation import GradientTerm
from fastgd.autodiff.graph import Shape, find_varying_axes


class Table(NamedTuple):
    """A parameter array whose update is sparse.

    Attributes:
        row_size: The number of entries that are updated together: a row of the first axis, or 1
            if ids index any other axis.
        max_row_count: The maximum number of rows that the loss of one sample reads.
    """

    row_size: int
    max_row_count: int


def find_tables(terms: Sequence[GradientTerm], shapes: Sequence[Shape]) -> dict[int, Table]:
    """Return the table for each index of `shapes` whose parameter array is one.

    An array is not a table if one of the gradient's `terms` covers it entirely. If there are
    tables, an array without any gradient is also one, so that steps skip it.
    """
    tables = {}
    unused_indices = []
    for leaf_index, shape in enumerate(shapes):
        leaf_terms = [term for term in terms if term.parameter.attribute == leaf_index]
        fixed_terms = [term for term in leaf_terms if not _has_row_ids(term)]
        if not leaf_terms:
            unused_indices.append(leaf_index)
        elif len(fixed_terms) < len(leaf_terms) and all(
            _count_entries(term, None) < math.prod(shape) for term in fixed_terms
        ):
            tables[leaf_index] = _make_table(leaf_terms, shape)
    if tables:
        tables |= dict.fromkeys(unused_indices, Table(1, 0))
    return tables


def _has_row_ids(term: GradientTerm) -> bool:
    return any(id_node.depends_on_row for id_node in term.ids)


def _count_entries(term: GradientTerm, array_axes: list[int] | None) -> int:
    """Return the maximum number of distinct indices that `term` has on `array_axes`, or on all."""
    domain = term.values.shape
    varying_axes = find_varying_axes(term.index_map, term.ids, domain, array_axes)
    return math.prod(domain[axis] for axis in varying_axes)


def _make_table(terms: Sequence[GradientTerm], shape: Shape) -> Table:
    """Return the `Table` for the array of `shape` with the gradient `terms`."""
    has_other_id_axes = any(
        any(steps[len(term.values.shape) :])
        for term in terms
        if _has_row_ids(term)
        for steps in term.index_map.steps[1:]
    )
    if has_other_id_axes or math.prod(shape[1:]) <= 1:
        return Table(1, sum(_count_entries(term, None) for term in terms))
    return Table(math.prod(shape[1:]), sum(_count_entries(term, [0]) for term in terms))
