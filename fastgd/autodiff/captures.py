"""A copy of a user's function whose global and enclosing variables accept traced arrays.

NumPy's dispatch protocols do not reach `scipy.special.logsumexp(x)`, `np.array([x, y])` or
`constant_array[x]` for a traced `x`. The copy therefore sees substitutes for those functions and
arrays, and for the modules and helper functions through which it reaches them. The originals are
not changed, so other threads are not affected.
"""

import builtins
import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import is_jitted

from fastgd.autodiff.composite_functions import NormalDistribution
from fastgd.autodiff.traced_array import FUNCTIONS, contains_traced, convert_to_traced

# Functions of these packages are called unchanged.
_LIBRARY_NAMES = frozenset({"fastgd", "numba", "numpy", "scipy", *sys.stdlib_module_names})
_ARRAY_CONSTRUCTORS = np.array, np.asarray, np.asanyarray, np.eye, np.arange, np.linspace


class _CapturedArray(np.ndarray):
    """A constant array that traced ids can index."""

    def __getitem__(self, key: Any) -> Any:
        return convert_to_traced(self)[key] if contains_traced(key) else super().__getitem__(key)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array.view(_CapturedArray) if array.ndim else array[()]


class _Proxy:
    """Provides the attributes of `overrides`, and the substitutes of the others of `target`."""

    def __init__(self, target: Any, overrides: type = object) -> None:
        self._target = target
        self._overrides = overrides

    def __getattr__(self, name: str) -> Any:
        if name in vars(self._overrides):
            return getattr(self._overrides, name)
        return substitute_value(getattr(self._target, name))


class _Globals(dict[str, Any]):
    """Provides the substitute of each entry of `namespace`, on first access."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__({name: namespace[name] for name in namespace if name.startswith("__")})
        self["__builtins__"] = vars(builtins) | {"__import__": _import_proxy}
        self.namespace = namespace

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, substitute_value(self.namespace[name]))


def _import_proxy(*args: Any) -> Any:
    """Implement an import statement inside a traced function."""
    return _Proxy(builtins.__import__(*args))


def substitute_value(value: Any) -> Any:
    """Return the object that a traced function sees instead of the variable or argument `value`."""
    if type(value) is np.ndarray and value.ndim:
        return value.view(_CapturedArray)
    if isinstance(value, types.ModuleType):
        return _Proxy(value)
    if type(value).__name__ == "norm_gen":  # Importing `scipy.stats` to compare would be slow.
        return _Proxy(value, NormalDistribution)
    if not callable(value):
        return value
    if any(value is function for function in FUNCTIONS):
        return functools.partial(_call_array_function, value)
    if any(value is constructor for constructor in _ARRAY_CONSTRUCTORS):
        return functools.partial(_construct_array, value)
    if isinstance(value, functools.partial):
        keywords = {name: substitute_value(keyword) for name, keyword in value.keywords.items()}
        args = map(substitute_value, value.args)
        return functools.partial(substitute_value(value.func), *args, **keywords)
    if isinstance(value, types.MethodType):
        return types.MethodType(substitute_value(value.__func__), value.__self__)
    if is_jitted(value) or type(value).__module__.startswith("fastgd.autodiff."):
        return substitute_value(value.__wrapped__)  # The function under `njit` or `per_sample`.
    if isinstance(value, types.FunctionType) and not is_library_module(value.__globals__):
        return functools.partial(_call_user_function, value)
    return value


def is_library_module(namespace: dict[str, Any]) -> bool:
    """Return whether `namespace` holds the globals of a module of `_LIBRARY_NAMES`."""
    return namespace.get("__name__", "").partition(".")[0] in _LIBRARY_NAMES


def _call_array_function(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Call the traced implementation of `function` if an argument contains a traced array."""
    is_traced = contains_traced([*args, *keywords.values()])
    return (FUNCTIONS[function] if is_traced else function)(*args, **keywords)


def _construct_array(constructor: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Call `constructor`, such as `np.array`, whose first argument may contain traced arrays."""
    is_conversion = constructor in (np.array, np.asarray, np.asanyarray)
    if not (is_conversion and contains_traced(args[:1]) and keywords.keys() <= {"dtype", "copy"}):
        return substitute_value(constructor(*args, **keywords))
    dtype = args[1] if len(args) > 1 else keywords.get("dtype")
    array = convert_to_traced(args[0])
    return array if dtype is None else array.astype(dtype)


def _call_user_function(function: types.FunctionType, /, *args: Any, **keywords: Any) -> Any:
    """Call a copy of `function` that sees the substitutes of its variables and defaults."""
    function_copy = types.FunctionType(
        function.__code__,
        _Globals(function.__globals__),
        function.__name__,
        tuple(map(substitute_value, function.__defaults__ or ())),
        tuple(map(_substitute_cell, function.__closure__ or ())),
    )
    function_copy.__kwdefaults__ = function.__kwdefaults__
    return function_copy(*args, **keywords)


def _substitute_cell(cell: types.CellType) -> types.CellType:
    """Return a cell with the substitute of the contents of `cell`, or `cell` if it needs none."""
    with contextlib.suppress(ValueError):  # The cell is empty.
        substitute = substitute_value(cell.cell_contents)
        if substitute is not cell.cell_contents:
            return types.CellType(substitute)
    return cell
