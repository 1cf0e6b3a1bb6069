"""Identify the compiled code of a user's loss or optimizer across processes, for the disk cache."""

import hashlib
import types
from typing import Any

import numpy as np

from fastgd.jit.captures import Captures, is_user_function

_DIGEST_LENGTH = 24
_LIBRARY_MODULE_NAMES = ("builtins", "math", "operator", "_operator", "numpy", "fastgd")


class _UnidentifiableError(Exception):
    """A value has no description that determines the code that Numba generates for it."""


def compute_formula_digest(packed_class: Any, captures: Captures) -> str | None:
    """Return a hash of the formula's methods, class constants and `captures`.

    Return None if a method reads anything but scalars, tuples, modules and library functions.
    """
    user_classes = [
        base for base in packed_class.formula_class.__mro__ if not _is_library_object(base)
    ]
    # Sorted, because the order in which traits are assigned depends on the process's hash seed.
    attributes = [item for base in user_classes for item in sorted(vars(base).items())]
    methods = {attribute for _, attribute in attributes if is_user_function(attribute)}
    constants = [
        (name, attribute)
        for name, attribute in attributes
        if not (name.startswith("__") or callable(attribute) or hasattr(attribute, "__get__"))
    ]
    base_names = [base.__qualname__ for base in packed_class.formula_class.__mro__]
    try:
        description = _describe_value([base_names, packed_class._fields, constants], methods)
        description += _describe_value(captures.values, methods)
    except _UnidentifiableError:
        return None
    return hashlib.sha256(description.encode()).hexdigest()[:_DIGEST_LENGTH]


def _describe_value(value: Any, methods: set[Any]) -> str:
    """Return text that identifies `value`. Of a user's functions, only `methods` are accepted."""
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number):
        return repr(value)
    if type(value) in (tuple, list, dict):
        items = value.items() if isinstance(value, dict) else value
        return f"({', '.join(_describe_value(item, methods) for item in items)})"
    if isinstance(value, types.ModuleType):  # `Captures` lists the attributes that are read.
        return f"module {value.__name__}"
    if isinstance(value, types.CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars, value.co_argcount
        return value.co_code.hex() + _describe_value((names, value.co_consts), methods)
    if is_user_function(value) and value in methods:
        return _describe_value((value.__code__, value.__defaults__), methods)
    if _is_library_object(value) and hasattr(value, "__qualname__"):
        # The closures of fastgd's dispatchers contain the names of their methods.
        cells = getattr(value, "__closure__", None) or ()
        closure_values = [cell.cell_contents for cell in cells]
        return f"{value.__module__}.{value.__qualname__}{_describe_value(closure_values, methods)}"
    raise _UnidentifiableError


def _is_library_object(definition: Any) -> bool:
    """Return whether `definition` is from a package whose version is in the cache key."""
    return str(getattr(definition, "__module__", None)).partition(".")[0] in _LIBRARY_MODULE_NAMES
