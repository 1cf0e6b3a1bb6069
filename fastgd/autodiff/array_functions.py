"""NumPy's functions of whole arrays on traced arrays: shapes, reductions and products.

Each is composed of gathers, scatters and elementwise rules, and so needs no derivative of its own.
"""

import functools
import itertools
import math
import operator
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from scipy import special

from fastgd.autodiff.graph import (
    IndexMap,
    Operation,
    broadcast_node,
    make_gather,
    make_scatter,
)
from fastgd.autodiff.indexing import reduce_node, reshape_node
from fastgd.autodiff.traced_array import FUNCTIONS, TracedArray, apply_rule, convert_to_traced

type Axes = int | tuple[int, ...] | None


def _register[Function: Callable[..., Any]](*keys: Any) -> Callable[[Function], Function]:
    """Return a decorator that stores a function in `FUNCTIONS` under each of `keys`.

    The stored function converts its first argument to a `TracedArray`.
    """

    def register_function(function: Function) -> Function:
        def call_function(array: Any, *args: Any, **keywords: Any) -> Any:
            return function(convert_to_traced(array), *args, **keywords)

        function.__qualname__ = getattr(keys[0], "__name__", keys[0])  # For argument errors.
        FUNCTIONS.update(dict.fromkeys(keys, call_function))
        return function

    return register_function


def _make_placeholder(array: Any) -> np.ndarray:
    """Return a NumPy array with the shape of `array` and no memory, to compute shapes with."""
    return np.broadcast_to(0.0, array.shape)


def _register_shape_function(function: Callable[..., np.ndarray]) -> None:
    """Register a NumPy `function` that changes only the shape of its first argument."""

    @_register(function)
    def change_shape(array: Any, *args: Any, **keywords: Any) -> TracedArray:
        if "order" in keywords or any(isinstance(arg, str) for arg in args):
            raise TypeError(f"{function.__name__} does not support order=")
        shape = function(_make_placeholder(array), *args, **keywords).shape
        return TracedArray(reshape_node(array.node, shape))


for _function in np.reshape, np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d:
    _register_shape_function(_function)


@_register(np.transpose)
def _transpose_axes(array: Any, axes: Sequence[int] | None = None) -> Any:
    shape = np.transpose(_make_placeholder(array), axes).shape
    permutation = (
        range(array.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, len(shape))
    )
    index_map = IndexMap.from_axes(np.argsort(permutation).tolist(), shape)
    return TracedArray(make_gather(array.node, index_map, shape))


@_register(np.swapaxes)
def _swap_axes(array: Any, axis1: int, axis2: int) -> Any:
    axes = list(range(array.ndim))
    axes[axis1] = axis2
    axes[axis2] = axis1
    return _transpose_axes(array, axes)


@_register(np.broadcast_to)
def _broadcast_array(array: Any, shape: Any) -> Any:
    return TracedArray(broadcast_node(array.node, np.broadcast_shapes(shape)))


@_register(np.take)
def _take_entries(array: Any, indices: Any, axis: int | None = None) -> Any:
    if axis is None:
        return array.reshape(-1)[indices]
    return array[*[slice(None)] * normalize_axis_index(axis, array.ndim), indices]


@_register(np.split)
def _split_array(array: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    leading_slices = [slice(None)] * normalize_axis_index(axis, array.ndim)
    sections = np.split(_make_placeholder(array), indices_or_sections, axis)
    boundaries = itertools.accumulate((section.shape[axis] for section in sections), initial=0)
    return [array[*leading_slices, start:stop] for start, stop in itertools.pairwise(boundaries)]


def _concatenate_arrays(arrays: Sequence[Any], axis: int | None = 0) -> Any:
    """Return `np.concatenate(arrays, axis)`: the sum of the arrays, each padded with zeros."""
    arrays = [convert_to_traced(array) for array in arrays]
    if axis is None:
        return _concatenate_arrays([array.reshape(-1) for array in arrays])
    shape = np.concatenate(list(map(_make_placeholder, arrays)), axis).shape
    starts = [0] * len(shape)
    padded_arrays = []
    for array in arrays:
        index_map = IndexMap.from_shape(array.shape)._replace(starts=tuple(starts))
        padded_arrays.append(TracedArray(make_scatter(array.node, index_map, shape)))
        starts[axis] += array.shape[axis]
    return functools.reduce(functools.partial(apply_rule, "add"), padded_arrays)


def _stack_arrays(arrays: Sequence[Any], axis: int = 0) -> Any:
    return _concatenate_arrays([FUNCTIONS[np.expand_dims](array, axis) for array in arrays], axis)


def _stack_horizontally(arrays: Sequence[Any]) -> Any:
    arrays = [FUNCTIONS[np.atleast_1d](array) for array in arrays]
    return _concatenate_arrays(arrays, 0 if arrays[0].ndim == 1 else 1)


def _get_axes(array: Any, axis: Axes) -> tuple[int, ...]:
    """Return the non-negative axes of `array` that a reduction over `axis` removes."""
    return tuple(range(array.ndim)) if axis is None else normalize_axis_tuple(axis, array.ndim)


def _reduce_axes(array: Any, axis: Axes, keepdims: bool, operation: Operation) -> Any:
    """Return the scatter `operation` of `array` over `axis`."""
    axes = _get_axes(array, axis)
    result = TracedArray(reduce_node(array.node, axes, operation))
    return FUNCTIONS[np.expand_dims](result, axes) if keepdims else result


@_register(np.sum)
def _compute_sum(array: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    array = array.astype(int) if array.dtype == bool else array
    return _reduce_axes(array, axis, keepdims, Operation.SCATTER_ADD)


@_register(np.max, np.amax)
def _compute_max(array: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    if not array.size:
        raise ValueError(f"the maximum or minimum of an array of shape {array.shape} is undefined")
    return _reduce_axes(array, axis, keepdims, Operation.SCATTER_MAX)


@_register(np.min, np.amin)
def _compute_min(array: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    return -_compute_max(-array, axis, keepdims=keepdims)


@_register(np.prod)
def _compute_product(array: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    axes = _get_axes(array, axis)
    for reduced_axis in sorted(axes, reverse=True):
        indices = range(array.shape[reduced_axis])
        array = math.prod(_take_entries(array, index, reduced_axis) for index in indices)
    return FUNCTIONS[np.expand_dims](array, axes) if keepdims else array


@_register(np.mean)
def _compute_mean(array: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    element_count = math.prod(array.shape[reduced_axis] for reduced_axis in _get_axes(array, axis))
    return _compute_sum(array, axis, keepdims=keepdims) / element_count


@_register(np.average)
def _compute_average(array: Any, axis: int | None = None, weights: Any = None) -> Any:
    if weights is None:
        return _compute_mean(array, axis)
    weights = convert_to_traced(weights)
    if axis is not None and weights.ndim == 1:
        weights = weights.reshape(-1, *[1] * (array.ndim - 1 - axis % array.ndim))
    weights = _broadcast_array(weights, array.shape)
    return _compute_sum(array * weights, axis) / _compute_sum(weights, axis)


@_register(np.var)
def _compute_variance(
    array: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    mean = _compute_mean(array, axis, keepdims=True)
    squared_sum = _compute_sum((array - mean) ** 2, axis, keepdims=keepdims)
    return squared_sum / (array.size // mean.size - ddof)


@_register(np.linalg.norm)
def _compute_norm(array: Any, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Any:
    if ord in (None, "fro"):
        return np.sqrt(_compute_sum(array**2, axis, keepdims=keepdims))
    if len(_get_axes(array, axis)) != 1 or isinstance(ord, str) or ord < 1:
        raise TypeError(f"norm with ord={ord!r} is supported only for vectors and ord >= 1")
    if ord == math.inf:
        return _compute_max(abs(array), axis, keepdims=keepdims)
    return _compute_sum(abs(array) ** ord, axis, keepdims=keepdims) ** (1 / ord)


def _compute_shift(array: Any, axis: Axes) -> Any:
    """Return the maximum over `axis`, or 0 if it is not finite, as a constant of the gradient."""
    shift = apply_rule("stop_gradient", _compute_max(array, axis, keepdims=True))
    return apply_rule("where", abs(shift) < math.inf, shift, 0.0)


@_register(special.logsumexp)
def _compute_logsumexp(array: Any, axis: Axes = None, b: Any = None, keepdims: bool = False) -> Any:
    if b is not None:
        b = convert_to_traced(b)
        array = _broadcast_array(array, np.broadcast_shapes(array.shape, b.shape))
    shift = _compute_shift(array, axis)
    terms = np.exp(array - shift) if b is None else b * np.exp(array - shift)
    total = _compute_sum(terms, axis, keepdims=keepdims)
    return np.log(total) + shift.reshape(total.shape)


@_register(special.softmax)
def _compute_softmax(array: Any, axis: Axes = None) -> Any:
    terms = np.exp(array - _compute_shift(array, axis))
    return terms / _compute_sum(terms, axis, keepdims=True)


def _contract_arrays(operands: Sequence[Any], subscripts: Sequence[str], output: str) -> Any:
    """Return the sum of products that `np.einsum` defines by `subscripts` and `output`."""
    lengths: dict[str, int] = {}
    for operand, labels in zip(operands, subscripts, strict=True):
        for label, length in zip(labels, operand.shape, strict=True):
            if lengths.setdefault(label, length) != length:
                shapes = " and ".join(str(operand.shape) for operand in operands)
                raise ValueError(f"the shapes {shapes} are not aligned for a product")
    all_labels = [*output, *(label for label in lengths if label not in output)]
    domain = tuple(lengths[label] for label in all_labels)
    factors = []
    for operand, labels in zip(operands, subscripts, strict=True):
        index_map = IndexMap.from_axes(list(map(all_labels.index, labels)), domain)
        factors.append(TracedArray(make_gather(operand.node, index_map, domain)))
    product = functools.reduce(operator.mul, factors)
    return _compute_sum(product, tuple(range(len(output), len(domain))))


def _compute_einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str) or "." in subscripts:
        raise TypeError("einsum is supported only with a string of subscripts without an ellipsis")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        output = "".join(sorted(label for label in inputs if inputs.count(label) == 1)).strip(",")
    return _contract_arrays(list(map(convert_to_traced, operands)), inputs.split(","), output)


@_register("matmul")
def _multiply_matrices(left: Any, right: Any) -> Any:
    if not (left.ndim and right.ndim):
        raise ValueError(f"@ needs two arrays, not the shapes {left.shape} and {right.shape}")
    stack_shape = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    stack_labels = string.ascii_uppercase[: len(stack_shape)]
    row_label = "i" * (left.ndim > 1)
    column_label = "k" * (right.ndim > 1)
    return _contract_arrays(
        [_broadcast_array(array, stack_shape + array.shape[-2:]) for array in (left, right)],
        [f"{stack_labels}{row_label}j", f"{stack_labels}j{column_label}"],
        stack_labels + row_label + column_label,
    )


@_register(np.tensordot)
def _compute_tensordot(left: Any, right: Any, axes: Any = 2) -> Any:
    right = convert_to_traced(right)
    left_axes, right_axes = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left_labels = string.ascii_lowercase[: left.ndim]
    right_labels = list(string.ascii_uppercase[: right.ndim])
    for left_axis, right_axis in zip(np.ravel(left_axes), np.ravel(right_axes), strict=True):
        right_labels[right_axis] = left_labels[left_axis]
    all_labels = left_labels + "".join(right_labels)
    output = "".join(label for label in all_labels if all_labels.count(label) == 1)
    return _contract_arrays([left, right], [left_labels, "".join(right_labels)], output)


@_register(np.dot)
def _compute_dot(left: Any, right: Any) -> Any:
    right = convert_to_traced(right)
    if not (left.ndim and right.ndim):
        return left * right
    return _compute_tensordot(left, right, (-1, max(right.ndim - 2, 0)))


@_register(np.triu)
def _select_upper_triangle(array: Any, k: int = 0) -> Any:
    return apply_rule("where", np.triu(np.ones(array.shape, bool), k), array, 0)


@_register(np.tril)
def _select_lower_triangle(array: Any, k: int = 0) -> Any:
    return apply_rule("where", np.tril(np.ones(array.shape, bool), k), array, 0)


def _flatten_array(array: Any) -> Any:
    return convert_to_traced(array).reshape(-1)


FUNCTIONS.update(
    {
        np.concatenate: _concatenate_arrays,
        np.stack: _stack_arrays,
        np.hstack: _stack_horizontally,
        np.vstack: lambda arrays: _concatenate_arrays(list(map(FUNCTIONS[np.atleast_2d], arrays))),
        np.append: lambda arr, values, axis=None: _concatenate_arrays([arr, values], axis),
        np.ravel: _flatten_array,
        np.copy: convert_to_traced,
        np.shape: lambda array: convert_to_traced(array).shape,
        np.ndim: lambda array: convert_to_traced(array).ndim,
        np.size: lambda array, axis=None: np.size(_make_placeholder(array), axis),
        np.zeros_like: lambda array, dtype=None: np.zeros(array.shape, dtype or array.dtype),
        np.ones_like: lambda array, dtype=None: np.ones(array.shape, dtype or array.dtype),
        np.einsum: _compute_einsum,
        np.inner: lambda left, right: FUNCTIONS[np.tensordot](left, right, (-1, -1)),
        np.vdot: lambda left, right: _flatten_array(left) @ _flatten_array(right),
        np.outer: lambda left, right: _flatten_array(left)[:, None] * _flatten_array(right),
        np.trace: lambda array: _compute_einsum("ii", array),
        np.std: lambda *args, **keywords: np.sqrt(FUNCTIONS[np.var](*args, **keywords)),
        np.any: lambda array, axis=None: _compute_sum(convert_to_traced(array) != 0, axis) > 0,
        np.all: lambda array, axis=None: _compute_sum(convert_to_traced(array) == 0, axis) == 0,
        special.log_softmax: lambda array, axis=None: (
            convert_to_traced(array) - FUNCTIONS[special.logsumexp](array, axis, keepdims=True)
        ),
        "vecdot": lambda left, right: _compute_sum(left * right, -1),
        "add.reduce": functools.partial(_compute_sum, axis=0),
        "multiply.reduce": functools.partial(_compute_product, axis=0),
        "maximum.reduce": functools.partial(_compute_max, axis=0),
        "minimum.reduce": functools.partial(_compute_min, axis=0),
        "logaddexp.reduce": functools.partial(_compute_logsumexp, axis=0),
    }
)
