"""Conversion between a user's nested parameters and one flat vector.

Parameters may be numbers, arrays, tuples, lists and dicts. Numba cannot compile a loop over a
heterogeneous container, so the functions that unpack a vector and flatten a gradient are generated
as source code for each layout. The same source runs in Python for Python functions, and compiled
for `@njit` functions.
"""

import collections
import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload, register_jitable

from fastgd.data.validation import convert_to_numbers
from fastgd.solvers.function.array_views import INLINE_OPTIONS, view_as_shape

# A number, an array, or a tuple, list or dict of them, nested to any depth.
type Parameters = Any
# `list`, the class of a named tuple, or the keys of a dict.
type ContainerSpec = type | tuple[str | int, ...]


class Leaf(NamedTuple):
    """One number or array in the nested parameters."""

    keys: tuple[str | int, ...]  # The subscripts that select the leaf, outermost first.
    start: int  # The index of the leaf's first entry in the flat vector.
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        """The index after the leaf's last entry in the flat vector."""
        return self.start + math.prod(self.shape)

    @property
    def subscript(self) -> str:
        """The `keys` as source code, such as `['w'][0]`."""
        return "".join(f"[{key!r}]" for key in self.keys)

    def extract_values(self, parameters: Parameters, source_name: str) -> np.ndarray:
        """Return this leaf of `parameters` as a vector, after checking its shape.

        `source_name` identifies the origin of `parameters` in error messages.
        """
        try:
            raw_values = functools.reduce(operator.getitem, self.keys, parameters)
        except LookupError, TypeError:
            raise ValueError(
                f"{source_name} must return the structure of x0, but {self.subscript} is missing"
            ) from None
        leaf_values = convert_to_numbers(raw_values, f"the return value of {source_name}")
        expected_size = self.stop - self.start
        if leaf_values.shape != self.shape and not leaf_values.size == expected_size == 1:
            raise ValueError(
                f"{source_name} must return {expected_size} numbers for x0{self.subscript}, in the "
                f"shape {self.shape}, not {leaf_values.shape}"
            )
        return leaf_values.ravel()


@dataclass(frozen=True)
class Layout:
    """The structure of the nested parameters, and the index range of each leaf in a flat vector."""

    leaves: tuple[Leaf, ...]
    unpack_expression: str  # Source code that builds the parameters from the flat vector `x`.
    # The container that each of the expression's functions `make0`, `make1`, ... constructs.
    container_specs: tuple[ContainerSpec, ...]

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Layout:
        """Return the layout of `parameters`, with the leaves in depth-first order."""
        leaves: list[Leaf] = []
        container_specs: list[ContainerSpec] = []

        def generate_expression(node: Parameters, keys: tuple[str | int, ...]) -> str:
            """Return the source code that builds `node`, and record its leaves and containers."""
            if not _is_container(node):
                shape = convert_to_numbers(node, "x0").shape
                start_index = leaves[-1].stop if leaves else 0
                leaves.append(Leaf(keys, start_index, shape))
                return f"view_as_shape(x, {start_index}, {shape})" if shape else f"x[{start_index}]"
            is_mapping = isinstance(node, Mapping)
            child_keys = tuple(node if is_mapping else range(len(node)))
            if not all(type(key) in (str, int) for key in child_keys):
                raise TypeError(f"the keys of x0 must be strings or integers, not {child_keys}")
            argument_source = "".join(
                generate_expression(node[key], (*keys, key)) + ", " for key in child_keys
            )
            if type(node) is tuple:
                return f"({argument_source})"
            container_specs.append(child_keys if is_mapping else type(node))
            return f"make{len(container_specs) - 1}({argument_source})"

        expression = generate_expression(parameters, ())
        if not leaves or not leaves[-1].stop:
            raise ValueError("x0 must contain at least one number")
        return cls(tuple(leaves), expression, tuple(container_specs))

    @property
    def size(self) -> int:
        """The length of the flat vector."""
        return self.leaves[-1].stop

    @property
    def is_numba_compatible(self) -> bool:
        """Whether Python can pass the parameters to an `@njit` function: no dict or list occurs."""
        return all(hasattr(spec, "_fields") for spec in self.container_specs)

    def flatten_parameters(self, parameters: Parameters, source_name: str) -> np.ndarray:
        """Return the flat vector of `parameters`, after checking that they have this layout.

        `source_name` identifies the origin of `parameters` in error messages.
        """
        if parameters is None:
            raise TypeError(f"{source_name} returned None")
        return np.concatenate(
            [leaf.extract_values(parameters, source_name) for leaf in self.leaves]
        )

    def unflatten_parameters(self, x: np.ndarray) -> Parameters:
        """Return the nested parameters, whose arrays are views of the flat vector `x`."""
        return make_converters(self, False).unpack_parameters(x)

    def format_entry(self, flat_index: int) -> str:
        """Return the expression for the flat vector's entry `flat_index`, such as `x['w'][0]`."""
        leaf = next(leaf for leaf in self.leaves if flat_index < leaf.stop)
        array_indices = [int(i) for i in np.unravel_index(flat_index - leaf.start, leaf.shape)]
        return f"x{leaf.subscript}{array_indices or ''}"


class Converters(NamedTuple):
    """The generated functions of one `Layout`."""

    unpack_parameters: Callable[[np.ndarray], Parameters]
    # Flattens a gradient into its second argument, without the checks of `flatten_parameters`.
    write_gradient: Callable[[Parameters, np.ndarray], object]


@functools.lru_cache(maxsize=64)
def make_converters(layout: Layout, is_compiled: bool) -> Converters:
    """Generate the converters of `layout`, for compiled callers if `is_compiled`."""
    namespace = {
        f"make{container_index}": _make_constructor(spec, is_compiled)
        for container_index, spec in enumerate(layout.container_specs)
    }
    namespace |= {"view_as_shape": view_as_shape, "write_leaf": _write_leaf}
    is_flat_vector = layout.leaves == (Leaf((), 0, (layout.size,)),)
    if is_flat_vector and not is_compiled:
        return Converters(lambda x: x, lambda g, out: out.__setitem__(..., g))
    write_calls = ", ".join(
        f"write_leaf(g{leaf.subscript}, out, {leaf.start}, {leaf.stop})" for leaf in layout.leaves
    )
    unpack_parameters = eval(f"lambda x: {layout.unpack_expression}", namespace)
    write_gradient = eval(f"lambda g, out: ({write_calls})", namespace)
    return Converters(
        register_jitable(**INLINE_OPTIONS)(unpack_parameters),
        register_jitable(**INLINE_OPTIONS)(write_gradient),
    )


def _is_container(node: Parameters) -> bool:
    """Return whether `node` has children. A tuple or list of scalars is one array leaf."""
    if isinstance(node, Mapping) or hasattr(node, "_fields"):
        return True
    return isinstance(node, tuple | list) and any(
        getattr(child, "shape", ()) or _is_container(child) for child in node
    )


def _make_constructor(spec: ContainerSpec, is_compiled: bool) -> Callable[..., Any]:
    """Return a function that builds the container `spec` from its children.

    Numba's lists and dicts are homogeneous, so compiled code receives tuples instead.
    """
    if isinstance(spec, tuple):
        if is_compiled:
            return _make_subscriptable_tuple_class(spec)
        return lambda *children: dict(zip(spec, children, strict=True))
    if hasattr(spec, "_fields"):
        return spec
    if is_compiled:
        return register_jitable(lambda *children: children)
    return lambda *children: list(children)


def _make_subscriptable_tuple_class(keys: tuple[str | int, ...]) -> type:
    """Return a named tuple class that compiled code can subscript with the literal `keys`."""
    if not all(isinstance(key, str) for key in keys):
        raise TypeError(f"for an @njit function, the keys of x0 must be strings, not {keys}")
    tuple_class = collections.namedtuple("Dict", keys, rename=True)  # type: ignore[misc, arg-type]

    @overload(operator.getitem, jit_options=INLINE_OPTIONS, strict=False, prefer_literal=True)
    def compile_getitem(mapping: Any, key: Any) -> Any:
        literal_key = getattr(key, "literal_value", None)
        if getattr(mapping, "instance_class", None) is tuple_class and literal_key in keys:
            field_index = keys.index(literal_key)
            return lambda mapping, key: mapping[field_index]

    return tuple_class


def _write_leaf(leaf_values: Any, out: np.ndarray, start: int, stop: int) -> None:
    """Copy `leaf_values` (a number, an array or a tuple of numbers) to `out[start:stop]`."""
    out[start:stop] = np.asarray(leaf_values).ravel()


@overload(_write_leaf, jit_options=INLINE_OPTIONS, strict=False)
def _compile_write_leaf(leaf_values: Any, out: Any, start: Any, stop: Any) -> Any:
    """Return the Numba implementation of `_write_leaf` for the type of `leaf_values`."""

    def write_number(leaf_values: Any, out: np.ndarray, start: int, stop: int) -> None:
        out[start] = leaf_values

    def write_array(leaf_values: Any, out: np.ndarray, start: int, stop: int) -> None:
        source = np.asarray(leaf_values)
        destination = view_as_shape(out, start, (stop - start,))
        if source.size != stop - start:
            raise ValueError("the gradient must have the same size as x0")
        for j, value in enumerate(source.flat):  # Slice assignment compiles and runs much slower.
            destination[j] = value

    def write_tuple(leaf_values: Any, out: np.ndarray, start: int, stop: int) -> None:
        if len(leaf_values) != stop - start:
            raise ValueError("the gradient must have the same size as x0")
        for j, value in enumerate(leaf_values):
            out[start + j] = value

    if isinstance(leaf_values, types.UniTuple) and isinstance(leaf_values.dtype, types.Number):
        return write_tuple  # A small model can return its gradient without allocating an array.
    return write_number if isinstance(leaf_values, types.Number) else write_array
