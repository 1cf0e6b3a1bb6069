"""Trace a user's function: call it once on `TracedArray` arguments, and return its graph."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

# Importing these two modules registers their functions.
from fastgd.autodiff import array_functions, composite_functions  # noqa: F401
from fastgd.autodiff.captures import is_library_module, substitute_value
from fastgd.autodiff.graph import Node, Operation, get_kind, make_node
from fastgd.autodiff.traced_array import TracedArray, convert_to_node
from fastgd.solvers.function.layout import Layout, Parameters


def trace_function(
    function: Callable[..., Any],
    layout: Layout,
    arrays: Sequence[np.ndarray],
    args: Sequence[Any] = (),
) -> Node:
    """Return the graph of `function(parameters, *rows, *args)`.

    Args:
        function: A NumPy function of one row.
        layout: The structure of the parameters.
        arrays: The data arrays, of which only the dtypes and the shapes of the rows are read.
        args: Additional arguments, which are constants of the graph.

    Raises:
        TypeError: `function` uses an unsupported operation. The message shows its line.
    """
    leaves = [
        TracedArray(make_node(Operation.PARAMETER, (), leaf.shape, "f", leaf_index))
        for leaf_index, leaf in enumerate(layout.leaves)
    ]
    rows = [
        TracedArray(make_node(Operation.DATA, (), array.shape[1:], get_kind(array.dtype), index))
        for index, array in enumerate(arrays)
    ]
    placeholders = layout.unflatten_parameters(np.broadcast_to(0.0, layout.size))
    parameters = _replace_leaves(placeholders, iter(leaves))
    function_name = getattr(function, "__name__", repr(function))
    try:
        result = substitute_value(function)(parameters, *rows, *map(substitute_value, args))
    except (TypeError, ValueError, IndexError) as error:
        # NumPy replaces a failed conversion's TypeError by a less specific error.
        cause = error.__cause__ if isinstance(error.__cause__, TypeError) else error
        if not isinstance(cause, TypeError):
            raise
        location = _format_user_line(error)
        raise TypeError(f"per_sample cannot trace {function_name}: {cause}{location}") from error
    if result is None:
        raise TypeError(f"{function_name} must return a number, but returned None")
    return convert_to_node(result)


def _replace_leaves(parameters: Parameters, leaves: Iterator[TracedArray]) -> Any:
    """Return the containers of `parameters` with the next of `leaves` in place of each array."""
    if isinstance(parameters, dict):
        return {key: _replace_leaves(child, leaves) for key, child in parameters.items()}
    if isinstance(parameters, tuple | list):
        children = [_replace_leaves(child, leaves) for child in parameters]
        return getattr(parameters, "_make", type(parameters))(children)
    return next(leaves)


def _format_user_line(error: Exception) -> str:
    """Return the innermost line of the traceback of `error` that is outside the libraries."""
    frames = [
        (frame, line_number)
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if not is_library_module(frame.f_globals)
    ]
    return "".join(
        "\n" + line.rstrip() for line in traceback.StackSummary.extract(frames[-1:]).format()
    )
