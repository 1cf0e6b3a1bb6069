"""The stand-in for an array during tracing, which records NumPy's calls as graph nodes."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from fastgd.autodiff.graph import (
    DTYPES_BY_KIND,
    Node,
    Operation,
    Shape,
    make_constant,
    make_elementwise,
)
from fastgd.autodiff.indexing import index_node
from fastgd.autodiff.rules import RULES

# The implementations of NumPy's and SciPy's functions on traced arrays. The key of a ufunc is its
# name, and that of its `reduce` method has the suffix ".reduce". `array_functions.py` fills this.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}

# The methods that call the NumPy function of the same name.
_DELEGATED_METHODS = (
    *("all", "any", "max", "mean", "min", "prod", "std", "sum", "var"),
    *("clip", "copy", "dot", "ravel", "round", "squeeze", "swapaxes", "take"),
)
_CONDITION_ERROR = (
    "a traced value has no truth value, so if, while, and, or, not, min and max cannot test it: "
    "use np.where, np.minimum, np.maximum, &, | or ~"
)
_NUMBER_ERROR = (
    "a traced value cannot be converted to a Python number: use NumPy's functions instead of "
    "math's, and .astype(int) instead of int()"
)
_ARRAY_ERROR = (
    "a traced value cannot be converted to a NumPy array: the function that received it is not "
    "supported, or the array that it indexes must be a parameter, a global variable or in args"
)


class TracedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """A number or array whose shape is known, and whose values are described by `node`."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __repr__(self) -> str:
        return f"TracedArray(shape={self.shape}, dtype={self.dtype})"

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.node.size

    @property
    def dtype(self) -> np.dtype:
        return DTYPES_BY_KIND[self.node.kind]

    @property
    def T(self) -> TracedArray:
        return self.transpose()

    def transpose(self, *axes: Any) -> TracedArray:
        return FUNCTIONS[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def reshape(self, *shape: Any) -> TracedArray:
        return FUNCTIONS[np.reshape](self, shape[0] if len(shape) == 1 else shape)

    def flatten(self) -> TracedArray:
        return self.reshape(-1)

    def astype(self, dtype: Any, copy: bool = True) -> TracedArray:
        """Return the values as the kind of `dtype`. Every float has double precision."""
        kind = np.dtype(dtype).kind
        if kind == "b":
            return apply_rule("not_equal", self, 0)
        if kind not in "iuf":
            raise TypeError(f"a traced value cannot be converted to {np.dtype(dtype)}")
        return apply_rule("to_float" if kind == "f" else "to_integer", self)

    def __getattr__(self, name: str) -> Any:
        if name in _DELEGATED_METHODS:
            return lambda *args, **keywords: FUNCTIONS[getattr(np, name)](self, *args, **keywords)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        raise TypeError(f"the array attribute .{name} is not supported")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a traced scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[TracedArray]:
        return iter([self[index] for index in range(len(self))])

    def __getitem__(self, key: Any) -> TracedArray:
        items = key if isinstance(key, tuple) else (key,)
        items = tuple(convert_to_node(item) if contains_traced(item) else item for item in items)
        return TracedArray(index_node(self.node, items))

    def __setitem__(self, key: Any, values: Any) -> NoReturn:
        raise TypeError(
            "item assignment is not supported: use np.where, np.stack or np.concatenate"
        )

    def __bool__(self) -> NoReturn:
        raise TypeError(_CONDITION_ERROR)

    def __float__(self) -> NoReturn:
        raise TypeError(_NUMBER_ERROR)

    __int__ = __float__

    def __index__(self) -> NoReturn:
        raise TypeError("a traced value cannot index a list, bound a slice or be a loop count")

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError(_ARRAY_ERROR)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        function_name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        (out,) = keywords.pop("out", (None,))
        is_augmented_assignment = out is args[0] and len(args) == 2
        if out is not None and not is_augmented_assignment:
            raise TypeError(f"{function_name} does not support out=")
        if function_name in FUNCTIONS:
            result = FUNCTIONS[function_name](*map(convert_to_traced, args), **keywords)
        elif function_name in RULES and not keywords:
            result = apply_rule(function_name, *args)
        else:
            keyword_list = "".join(f" with {keyword}=" for keyword in keywords)
            raise TypeError(f"{function_name}{keyword_list} is not supported")
        if out is self and self.shape:  # As in NumPy, `+=` changes an array but not a scalar.
            if self.node.operation in (Operation.PARAMETER, Operation.DATA):
                raise TypeError("an argument must not be changed in place: write x = x + y")
            self.node = result.node
            return self
        return result

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        if function not in FUNCTIONS:
            raise TypeError(f"{function.__module__}.{function.__name__} is not supported")
        return FUNCTIONS[function](*args, **keywords)


def contains_traced(values: Any) -> bool:
    """Return whether `values` is a `TracedArray`, or a nested list or tuple that contains one."""
    if isinstance(values, list | tuple):
        return any(map(contains_traced, values))
    return isinstance(values, TracedArray)


def convert_to_node(values: Any) -> Node:
    """Return the node of a traced array, a constant, or a nested sequence of them."""
    if isinstance(values, TracedArray):
        return values.node
    return FUNCTIONS[np.stack](values).node if contains_traced(values) else make_constant(values)


def convert_to_traced(values: Any) -> Any:
    """Return a new `TracedArray` for the `values` that `convert_to_node` accepts."""
    return TracedArray(convert_to_node(values))


def apply_rule(rule_name: str, *operands: Any) -> Any:
    """Return the `TracedArray` of `RULES[rule_name]` applied to `operands`."""
    return TracedArray(make_elementwise(rule_name, *map(convert_to_node, operands)))
