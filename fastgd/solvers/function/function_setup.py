"""Validate a user's function with one call at `x0`, and wrap it as a `FlatFunction`."""

from typing import Any

import numpy as np
from numba.extending import is_jitted

from fastgd.autodiff.program import LossProgram
from fastgd.data.validation import convert_to_numbers
from fastgd.solvers.function.layout import Layout
from fastgd.solvers.function.objective import (
    Arguments,
    FlatFunction,
    GradientOption,
    StepArrays,
    UserFunction,
    can_compile,
    compile_flat_function,
    make_flat_function,
    unwrap_array_value,
)
from fastgd.solvers.function.row_subset import RowSubset


def call_and_validate(
    f: UserFunction, gradient: GradientOption, layout: Layout, x: np.ndarray, args: Arguments
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the validated `f(x, *args)`, and the flat gradient (None without `gradient`).

    The functions are called from Python, so that an error in them has a readable traceback.
    """

    def call_function(function: Any) -> Any:
        return get_python_callable(function, layout)(layout.unflatten_parameters(x.copy()), *args)

    return_value = call_function(f)
    if gradient is None:
        return _validate_function_value(return_value), None
    if gradient is not True:
        function_value = return_value
        nested_gradient = call_function(gradient)
        source_name = "gradient"
    elif isinstance(return_value, tuple | list) and len(return_value) == 2:
        function_value, nested_gradient = return_value
        source_name = "f, as its gradient,"
    else:
        raise TypeError(
            "with gradient=True, f must return a pair (value, gradient), "
            f"not {type(return_value).__name__}"
        )
    value_array = _validate_function_value(function_value)
    return value_array, layout.flatten_parameters(nested_gradient, source_name).astype(float)


def wrap_function(
    f: UserFunction, gradient: GradientOption, layout: Layout, is_value_array: bool
) -> tuple[FlatFunction, FlatFunction | None]:
    """Return the function for calls from Python, and the one for compiled loops if there is one.

    `is_value_array` is True if `f` returns an array of size 1 instead of a scalar.
    """
    python_f = get_python_callable(f, layout)
    compiled_function = None
    if is_value_array:
        python_f = unwrap_array_value(python_f, gradient is True)
    elif can_compile(f, gradient):
        compiled_function = compile_flat_function(f, gradient, layout)
        if not layout.is_numba_compatible:
            return compiled_function, compiled_function
    python_gradient = get_python_callable(gradient, layout)
    return make_flat_function(python_f, python_gradient, layout), compiled_function


def wrap_per_sample(function: LossProgram, array_count: int, is_compiled: bool) -> FlatFunction:
    """Return the `FlatFunction` of a per-sample `function`, which runs in NumPy if not compiled.

    Its `args` are one `RowSubset`, or start with the `array_count` arrays of a batch.
    """

    def evaluate(
        x: np.ndarray,
        x_buffer: np.ndarray,
        args: Arguments,
        difference_steps: StepArrays,
        out: np.ndarray | None,
    ) -> float:
        """Return the mean value at `x`, and write the gradient to `out` unless it is None."""
        arrays, row_indices = (
            args[0] if isinstance(args[0], RowSubset) else (args[:array_count], None)
        )
        if is_compiled:
            return function.evaluate(x, arrays, row_indices, out)
        batch = arrays if row_indices is None else args[0].take_rows(row_indices)
        loss, gradient, _ = function.evaluate_in_numpy(x, batch)
        if out is not None:
            out[:] = gradient
        return loss

    return FlatFunction(lambda x, x_buffer, args: evaluate(x, x_buffer, args, (), None), evaluate)


def get_python_callable(function: Any, layout: Layout) -> Any:
    """Return `function`, or its `py_func` if Numba cannot receive `layout` from Python."""
    return function.py_func if is_jitted(function) and not layout.is_numba_compatible else function


def _validate_function_value(function_value: object) -> np.ndarray:
    """Return `function_value` as an array of size 1, or raise an error if it is not a scalar."""
    if function_value is None:
        raise TypeError("f returned None")
    if isinstance(function_value, tuple) and len(function_value) == 2:
        raise TypeError("f must return one number; for (value, gradient), pass gradient=True")
    value_array = convert_to_numbers(function_value, "the return value of f")
    if value_array.size != 1:
        raise ValueError(f"f must return one number, not an array of shape {value_array.shape}")
    return value_array
