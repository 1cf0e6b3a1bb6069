"""The global and closure variables that a user's method reads.

Numba compiles them as constants, so the machine code is valid only until they change.
"""

import dis
import functools
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
from numba.core.registry import cpu_target
from numba.extending import is_jitted

# Packages whose functions read no variable of the user.
_LIBRARY_PACKAGE_NAMES = ("fastgd", "numba", "numpy", "scipy")


class Captures:
    """The variables that some functions read, directly or through the helpers that they call."""

    def __init__(self, function_getters: Iterable[Callable[[], Any]]) -> None:
        self._value_getters: list[Callable[[], Any]] = []
        # Prevents garbage collection of the values whose ids are in `key`.
        self._captured_values: list[Any] = []
        self._visited_functions: set[Any] = set()
        self._helper_functions: list[Any] = []  # Callees precede callers.
        for get_function in function_getters:
            self._add_variable(get_function)
        self.key = self._compute_key()

    @property
    def is_current(self) -> bool:
        """Whether every variable still has the value that it had at construction."""
        return self._compute_key() == self.key

    @property
    def values(self) -> list[Any]:
        """The value of each variable at construction, including the scanned functions."""
        return self._captured_values

    def recompile_helpers(self) -> None:
        """Recompile the helper functions, whose code contains captured values as constants."""
        for helper_function in self._helper_functions:
            for dispatcher in find_dispatchers(helper_function):
                dispatcher.recompile()

    def _compute_key(self) -> Hashable:
        return tuple([_freeze_value(get_value()) for get_value in self._value_getters])

    def _add_variable(self, get_value: Callable[[], Any]) -> Any:
        """Track the variable that `get_value` reads, and return its value."""
        variable_value = get_value()
        self._value_getters.append(get_value)
        self._captured_values.append(variable_value)
        function = variable_value.py_func if is_jitted(variable_value) else variable_value
        if is_user_function(function) and variable_value not in self._visited_functions:
            self._visited_functions.add(variable_value)
            self._scan_code(function.__code__, function)
            self._helper_functions.append(variable_value)
        return variable_value

    def _scan_code(self, code: types.CodeType, function: types.FunctionType) -> None:
        """Track the variables and module attributes that `code` loads.

        `code` is the code object of `function`, or of a function nested in it.
        """
        closure_cells = dict(
            zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        )
        referenced_names = _collect_names(code)
        loaded_value = None
        for instruction in dis.get_instructions(code):
            opcode_name = instruction.opname
            variable_name = instruction.argval
            if opcode_name not in ("LOAD_ATTR", "EXTENDED_ARG"):
                # A module that is assigned to a local variable may have any attribute read later.
                self._add_attributes(loaded_value, referenced_names)
            if opcode_name == "LOAD_GLOBAL":
                loaded_value = self._add_variable(
                    functools.partial(function.__globals__.get, variable_name)
                )
            elif opcode_name == "LOAD_ATTR" and isinstance(loaded_value, types.ModuleType):
                loaded_value = self._add_variable(
                    functools.partial(getattr, loaded_value, variable_name, None)
                )
            elif opcode_name == "LOAD_DEREF" and variable_name in closure_cells:
                loaded_value = self._add_variable(
                    functools.partial(_read_cell, closure_cells[variable_name])
                )
            elif opcode_name != "EXTENDED_ARG":
                loaded_value = None
        for code_constant in code.co_consts:
            if isinstance(code_constant, types.CodeType):
                self._scan_code(code_constant, function)

    def _add_attributes(self, candidate: Any, names: list[str]) -> None:
        """If `candidate` is a module, track the attributes in `names`, and those of submodules."""
        if isinstance(candidate, types.ModuleType):
            for name in filter(vars(candidate).__contains__, names):
                attribute = self._add_variable(functools.partial(getattr, candidate, name, None))
                self._add_attributes(attribute, [other for other in names if other != name])


def _collect_names(code: types.CodeType) -> list[str]:
    """Return the global and attribute names in `code` and in the functions nested in it."""
    nested_codes = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for nested in nested_codes for name in _collect_names(nested))]


def is_user_function(candidate: Any) -> bool:
    """Return whether `candidate` is a Python function from outside fastgd and its dependencies."""
    is_function = isinstance(candidate, types.FunctionType)
    return is_function and str(candidate.__module__).partition(".")[0] not in _LIBRARY_PACKAGE_NAMES


def find_dispatchers(helper_function: Any) -> list[Any]:
    """Return the dispatchers of `helper_function`, an `njit` or `register_jitable` function."""
    if is_jitted(helper_function):
        return [helper_function]
    function_type = cpu_target.typing_context._get_global_type(helper_function)
    return [
        dispatcher
        for template in getattr(function_type, "templates", ())
        for dispatcher, _ in getattr(template, "_impl_cache", {}).values()
        if dispatcher is not None
    ]


def _read_cell(cell: types.CellType) -> Any:
    """Return the value of the closure `cell`, or None if it is empty."""
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not assigned yet.
        return None


def _freeze_value(captured_value: Any) -> Any:
    """Return a key for `captured_value` that changes if its compiled constant would change."""
    if isinstance(captured_value, int | float | complex | str):
        return type(captured_value), repr(captured_value)
    if isinstance(captured_value, np.ndarray | np.generic):
        return captured_value.dtype, captured_value.shape, captured_value.tobytes()
    if isinstance(captured_value, tuple):
        return type(captured_value), *map(_freeze_value, captured_value)
    return id(captured_value)
