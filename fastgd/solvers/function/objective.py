"""A user's function and gradient, wrapped as functions of one flat vector.

The same wrappers run in Python around Python functions, and compiled around `@njit` functions.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import is_jitted, overload

from fastgd.solvers.function.array_views import INLINE_OPTIONS
from fastgd.solvers.function.layout import Layout, make_converters

type UserFunction = Callable[..., Any]
# A function; True if `f` returns `(value, gradient)`; or None or False for central differences.
type GradientOption = UserFunction | bool | None
type Arguments = tuple[Any, ...]  # The arguments of a user's function after its parameters.
# The fields of `DifferenceSteps`, then the lower and upper bounds, which are empty if infinite.
type StepArrays = tuple[np.ndarray, ...]


class FlatFunction(NamedTuple):
    """A user's function of a flat float64 vector `x`.

    `x_buffer` is a vector like `x`, with the dtype in which the function receives its parameters.

    Attributes:
        compute_value: `compute_value(x, x_buffer, args)` returns the value.
        evaluate: `evaluate(x, x_buffer, args, difference_steps, out)` returns the value, and writes
            the gradient to `out`.
    """

    compute_value: Callable[[np.ndarray, np.ndarray, Arguments], Any]
    evaluate: Callable[[np.ndarray, np.ndarray, Arguments, StepArrays, np.ndarray], Any]


def make_flat_function(
    f: UserFunction, gradient: Any, layout: Layout, is_compiled: bool = False
) -> FlatFunction:
    """Wrap `f` and the `GradientOption` `gradient`, and compile the wrappers if `is_compiled`."""
    unpack_parameters, write_gradient = make_converters(layout, is_compiled)
    parameter_count = layout.size
    decorator = numba.njit(forceinline=True) if is_compiled else lambda function: function

    @decorator
    def call_function(x: np.ndarray, x_buffer: np.ndarray, args: Arguments) -> Any:
        return f(unpack_parameters(_copy_vector(x, x_buffer, parameter_count)), *args)

    def compute_value_only(x: np.ndarray, x_buffer: np.ndarray, args: Arguments) -> Any:
        """Return the value at `x` of an `f` that returns `(value, gradient)`."""
        return call_function(x, x_buffer, args)[0]

    def evaluate_combined_function(
        x: np.ndarray,
        x_buffer: np.ndarray,
        args: Arguments,
        difference_steps: StepArrays,
        out: np.ndarray,
    ) -> Any:
        """Call `f` for `(value, gradient)`, write the gradient to `out`, and return the value."""
        function_value, nested_gradient = call_function(x, x_buffer, args)
        write_gradient(nested_gradient, out)
        return function_value

    def evaluate_separate_functions(
        x: np.ndarray,
        x_buffer: np.ndarray,
        args: Arguments,
        difference_steps: StepArrays,
        out: np.ndarray,
    ) -> Any:
        """Write the result of `gradient` at `x` to `out`, and return the value of `f`."""
        function_value = call_function(x, x_buffer, args)
        write_gradient(
            gradient(unpack_parameters(_copy_vector(x, x_buffer, parameter_count)), *args), out
        )
        return function_value

    def evaluate_finite_differences(
        x: np.ndarray,
        x_buffer: np.ndarray,
        args: Arguments,
        difference_steps: StepArrays,
        out: np.ndarray,
    ) -> Any:
        """Write the finite-difference gradient at `x` to `out`, and return the value of `f`.

        Differences are central, or second-order one-sided where a bound is closer than the step.
        """
        relative_steps, absolute_steps, lower_bounds, upper_bounds = difference_steps
        center_value = call_function(x, x_buffer, args)
        for j in range(parameter_count):
            center_x = x[j]
            step = max(relative_steps[j] * abs(center_x), absolute_steps[j])
            first_x = center_x + step
            second_x = center_x - step
            is_central = not len(lower_bounds) or (
                lower_bounds[j] <= second_x and first_x <= upper_bounds[j]
            )
            if not is_central:
                if upper_bounds[j] - center_x >= center_x - lower_bounds[j]:
                    second_x = min(center_x + 2 * step, upper_bounds[j])
                else:
                    second_x = max(center_x - 2 * step, lower_bounds[j])
                first_x = (center_x + second_x) / 2
            x[j] = first_x
            first_value = call_function(x, x_buffer, args)
            x[j] = second_x
            second_value = call_function(x, x_buffer, args)
            x[j] = center_x
            if is_central:
                out[j] = (first_value - second_value) / (first_x - second_x)
            elif first_x in (center_x, second_x):  # The bounds are equal.
                out[j] = 0.0
            else:
                first_slope = (first_value - center_value) / (first_x - center_x)
                second_slope = (second_value - first_value) / (second_x - first_x)
                weight = (first_x - center_x) / (second_x - center_x)
                out[j] = first_slope - weight * (second_slope - first_slope)
        return center_value

    if gradient is True:
        return FlatFunction(decorator(compute_value_only), decorator(evaluate_combined_function))
    evaluate = evaluate_separate_functions if gradient else evaluate_finite_differences
    return FlatFunction(call_function, decorator(evaluate))


@functools.lru_cache(maxsize=64)
def compile_flat_function(
    f: UserFunction, gradient: GradientOption, layout: Layout
) -> FlatFunction:
    """Return the compiled wrappers of `f` and `gradient` for parameters with `layout`.

    The wrappers inline user code, so they are never cached on disk.
    """
    return make_flat_function(f, gradient, layout, is_compiled=True)


def can_compile(f: UserFunction, gradient: GradientOption) -> bool:
    """Return whether `f`, and `gradient` if it is a function, are `@njit` functions."""
    return is_jitted(f) and (gradient is None or gradient is True or is_jitted(gradient))


def unwrap_array_value(f: UserFunction, has_gradient_output: bool) -> UserFunction:
    """Wrap `f`, whose value is an array of size 1, to return a scalar value.

    An example is `x**2` for a vector `x` of length 1. `has_gradient_output` is True if `f` returns
    `(value, gradient)`.
    """

    def compute_scalar_value(*args: Any) -> Any:
        return_value = f(*args)
        return (
            (np.ravel(return_value[0])[0], return_value[1])
            if has_gradient_output
            else np.ravel(return_value)[0]
        )

    return compute_scalar_value


def _copy_vector(x: np.ndarray, x_buffer: np.ndarray, parameter_count: int) -> np.ndarray:
    """Return a copy of `x` in the dtype of `x_buffer`, which the user's function may modify.

    Python allocates a new array, which the function may also retain. Compiled code overwrites
    the first `parameter_count` entries of `x_buffer`.
    """
    return x.astype(x_buffer.dtype)


@overload(_copy_vector, jit_options=INLINE_OPTIONS, strict=False)
def _compile_copy_vector(x: Any, x_buffer: Any, parameter_count: Any) -> Any:
    def copy_to_buffer(x: np.ndarray, x_buffer: np.ndarray, parameter_count: int) -> np.ndarray:
        for j in range(parameter_count):
            x_buffer[j] = x[j]
        return x_buffer

    return copy_to_buffer
