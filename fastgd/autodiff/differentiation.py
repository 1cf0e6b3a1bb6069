"""Reverse-mode differentiation (Griewank and Walther, 2008), from a graph to a graph.

The adjoint of a node is the derivative of the loss with respect to it. An elementwise operation
multiplies the adjoint by its partial derivatives, and gathers and scatters transpose each other.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from fastgd.autodiff.graph import (
    IndexMap,
    Node,
    Operation,
    get_scalar_constant,
    make_elementwise,
    make_gather,
    make_scatter,
    sort_nodes,
)
from fastgd.autodiff.rules import FORMULA_CONSTANTS, OPERAND_NAMES, RULES
from fastgd.autodiff.traced_array import TracedArray, apply_rule, convert_to_node

_FORMULA_NAMESPACE = FORMULA_CONSTANTS | {
    rule_name: functools.partial(apply_rule, rule_name) for rule_name in RULES
}


class GradientTerm(NamedTuple):
    """One term of the gradient: `values[i]` is added at `index_map(i, ids)` of `parameter`."""

    parameter: Node
    index_map: IndexMap
    ids: tuple[Node, ...]
    values: Node


def differentiate_graph(loss: Node, seed: Node) -> list[GradientTerm]:
    """Return the terms of the gradient of `sum(seed * loss)`, for a `seed` shaped like `loss`.

    A gather from a parameter is one term, so a table's gradient is never formed.
    """
    adjoints = {loss: seed}
    guarded_nodes = set()  # The nodes whose adjoint has passed through a singular rule.
    terms = []
    for node in reversed(sort_nodes([loss])):
        if node not in adjoints or not node.depends_on_parameters:
            continue
        adjoint = adjoints[node]
        if node.operation is Operation.PARAMETER:
            terms.append(GradientTerm(node, IndexMap.from_shape(node.shape), (), adjoint))
            continue
        source, *ids = node.inputs
        if node.operation is Operation.GATHER and source.operation is Operation.PARAMETER:
            terms.append(GradientTerm(source, node.attribute, tuple(ids), adjoint))
            continue
        is_singular = node.operation is Operation.ELEMENTWISE and RULES[node.attribute].is_singular
        is_guarded = is_singular or node in guarded_nodes
        for input_node, input_adjoint in _iter_input_adjoints(node, adjoint, is_guarded):
            if input_node in adjoints:
                input_adjoint = make_elementwise("add", adjoints[input_node], input_adjoint)
            adjoints[input_node] = input_adjoint
            if is_guarded:
                guarded_nodes.add(input_node)
    return terms


def _iter_input_adjoints(
    node: Node, adjoint: Node, is_guarded: bool
) -> Iterator[tuple[Node, Node]]:
    """Yield each differentiable input of `node`, with its term of the chain rule.

    If `is_guarded`, a product with a factor of 0 is 0. A NaN in the unselected branch of `where`
    then does not reach the gradient.
    """
    source, *ids = node.inputs
    if node.operation is Operation.GATHER:
        yield source, make_scatter(adjoint, node.attribute, source.shape, ids)
    elif node.operation is Operation.SCATTER_ADD:
        yield source, make_gather(adjoint, node.attribute, source.shape, ids)
    elif node.operation is Operation.SCATTER_MAX:  # Equal maxima share the adjoint equally.
        maximum = make_gather(node, node.attribute, source.shape)
        is_maximum = make_elementwise("to_float", make_elementwise("equal", source, maximum))
        maximum_count = make_scatter(is_maximum, node.attribute, node.shape)
        shared_adjoint = make_elementwise("divide", adjoint, maximum_count)
        shared_adjoint = make_gather(shared_adjoint, node.attribute, source.shape)
        yield source, make_elementwise("multiply", is_maximum, shared_adjoint)
    else:
        variables = dict(zip(OPERAND_NAMES, map(TracedArray, node.inputs), strict=False))
        variables["out"] = TracedArray(node)
        for operand, formula in zip(node.inputs, RULES[node.attribute].derivatives, strict=True):
            if formula and operand.depends_on_parameters:
                derivative = convert_to_node(eval(formula, _FORMULA_NAMESPACE, variables))
                yield operand, _multiply_adjoint(adjoint, derivative, is_guarded)


def _multiply_adjoint(adjoint: Node, derivative: Node, is_guarded: bool) -> Node:
    """Return `adjoint * derivative`, which is 0 for a factor of 0 if `is_guarded`."""
    constant = get_scalar_constant(derivative)
    if constant == 1:
        return adjoint
    if constant == -1:
        return make_elementwise("negative", adjoint)
    return make_elementwise("guarded_product" if is_guarded else "multiply", adjoint, derivative)
