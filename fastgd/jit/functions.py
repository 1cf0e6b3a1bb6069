"""Scalar functions whose compiled code has no calls or branches, so that loops can vectorize.

Compiled, `exp` and `log` are accurate to a few ULPs. Called from Python, they use `math`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload

from fastgd.jit.dispatch import INLINE_OPTIONS, inline
from fastgd.jit.simd import maximum, minimum, sqrt

__all__ = [
    "clip",
    "exp",
    "exp_nonpositive",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "soft_threshold",
    "sqrt",
]

_LN2 = math.log(2)
_LN2_HIGH = math.floor(_LN2 * 2**32) / 2**32  # `n * _LN2_HIGH` is exact for an exponent `n`.
_LN2_LOW = 1.9082149292705877e-10  # log(2) - _LN2_HIGH
_FLOAT64_MANTISSA_BITS = 52
_FLOAT64_EXPONENT_BIAS = 1023
_FLOAT32_MANTISSA_BITS = 23
_FLOAT32_EXPONENT_BIAS = 127
# Adding a rounding offset to a float puts the nearest integer in the low bits of the mantissa.
_FLOAT64_ROUNDING_OFFSET = 1.5 * 2**_FLOAT64_MANTISSA_BITS
_FLOAT32_ROUNDING_OFFSET = 1.5 * 2**_FLOAT32_MANTISSA_BITS
_MIN_EXP_ARGUMENT = -708.0  # For smaller arguments, `exp` returns 0 instead of a denormal.
_MAX_EXP_ARGUMENT = 710.0  # For this or a larger argument, `exp` returns infinity.
_MIN_FLOAT32_EXP_ARGUMENT = -46  # About log(1e-20).
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
# The approximations depend on their order of operations, so they must not be reassociated.
_ORDERED_OPTIONS = INLINE_OPTIONS | {"fastmath": {"contract"}}


@intrinsic
def _cast_bits(_: Any, number: Any) -> Any:
    """Bitcast `number` from an integer to a float of the same width, or the reverse."""
    type_prefix = "int" if isinstance(number, types.Float) else "float"
    result_type = getattr(types, f"{type_prefix}{number.bitwidth}")

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result_type))

    return result_type(number), emit_code


def _use_approximation(approximation: Callable[[float], float]) -> Callable[[Any], Any]:
    """Return a decorator that replaces a function by `approximation` in compiled code."""

    def register_overload(function: Any) -> Any:
        overload(function, jit_options=_ORDERED_OPTIONS, strict=False)(lambda x: approximation)
        return function

    return register_overload


def _approximate_exp(x: float) -> float:
    """Return `exp(x)` as `2**n * exp(r)`, with the integer `n` that minimizes `|r|`.

    The Taylor series of `exp(r)` is evaluated as three independent sums, to reduce its latency.
    """
    clipped_x = minimum(maximum(x, _MIN_EXP_ARGUMENT), _MAX_EXP_ARGUMENT)
    offset_exponent = clipped_x * (1 / _LN2) + _FLOAT64_ROUNDING_OFFSET
    n = offset_exponent - _FLOAT64_ROUNDING_OFFSET
    r = clipped_x - n * _LN2_HIGH - n * _LN2_LOW
    r2 = r * r
    r4 = r2 * r2
    low_terms = r + r2 * (1 / 2 + r * (1 / 6))
    middle_terms = 1 / 24 + r * (1 / 120) + r2 * (1 / 720 + r * (1 / 5040))
    high_terms = (
        1 / 40320
        + r * (1 / 362880)
        + r2 * (1 / 3628800 + r * (1 / 39916800) + r2 * (1 / 479001600))
    )
    biased_exponent = _cast_bits(offset_exponent) + _FLOAT64_EXPONENT_BIAS
    power_of_two = _cast_bits(biased_exponent << _FLOAT64_MANTISSA_BITS)
    return (
        0.0
        if x < _MIN_EXP_ARGUMENT
        else (1 + (low_terms + r4 * (middle_terms + r4 * high_terms))) * power_of_two
    )


def _approximate_log(x: float) -> float:
    """Return `log(x)` as `n * log(2) + log(m)`, with `m` near 1, by the series of atanh."""
    bits = _cast_bits(np.float64(x))
    n = (bits - _SQRT_HALF_BITS) >> _FLOAT64_MANTISSA_BITS
    m = _cast_bits(bits - (n << _FLOAT64_MANTISSA_BITS))
    s = (m - 1) / (m + 1)
    s2 = s * s
    high_terms = 1 / 11 + s2 * (1 / 13 + s2 * (1 / 15 + s2 * (1 / 17 + s2 * (1 / 19))))
    return np.int32(n) * _LN2 + 2 * s * (
        1 + s2 * (1 / 3 + s2 * (1 / 5 + s2 * (1 / 7 + s2 * (1 / 9 + s2 * high_terms))))
    )


def _approximate_log1p(x: float) -> float:
    """Return `log(1 + x)`, corrected for the rounding error of `1 + x`."""
    rounded_sum = 1 + x
    return log(rounded_sum) + (x - (rounded_sum - 1) if x < 1 else 0.0)


@_use_approximation(_approximate_exp)
def exp(x: float) -> float:
    """Return the exponential of `x`."""
    return math.exp(x)


@_use_approximation(_approximate_log)
def log(x: float) -> float:
    """Return the natural logarithm of `x`, or about -709 if `x` is 0."""
    return math.log(x or 2.0**-_FLOAT64_EXPONENT_BIAS)


@_use_approximation(_approximate_log1p)
def log1p(x: float) -> float:
    """Return `log(1 + x)`, for `x >= 0`."""
    return math.log1p(x)


def exp_nonpositive(x: Any) -> Any:
    """Return `exp(x)` for `x <= 0`, in the precision of `x`."""
    return np.exp(x)


def _approximate_float32_exp(x: Any) -> Any:
    """Return `exp(x)` in float32, or 0 below 1e-20, so that its products are never denormal."""
    n = np.rint(x * np.float32(1 / _LN2))
    r = x - n * np.float32(_LN2)
    high_terms = np.float32(1 / 24) + r * (np.float32(1 / 120) + r * np.float32(1 / 720))
    middle_terms = np.float32(1 / 2) + r * (np.float32(1 / 6) + r * high_terms)
    taylor_sum = np.float32(1) + r * (np.float32(1) + r * middle_terms)
    offset_exponent = np.float32(n + np.float32(_FLOAT32_ROUNDING_OFFSET + _FLOAT32_EXPONENT_BIAS))
    power_of_two = _cast_bits(np.int32(_cast_bits(offset_exponent) << _FLOAT32_MANTISSA_BITS))
    return np.float32(0) if x < np.float32(_MIN_FLOAT32_EXP_ARGUMENT) else taylor_sum * power_of_two


@overload(exp_nonpositive, jit_options=_ORDERED_OPTIONS, strict=False)
def _select_exp_approximation(x: Any) -> Any:
    return _approximate_float32_exp if x.bitwidth == 32 else _approximate_exp


@inline
def clip(x: float, lower_bound: float, upper_bound: float) -> float:
    """Return `x` limited to the interval from `lower_bound` to `upper_bound`."""
    return minimum(maximum(x, lower_bound), upper_bound)


@overload(np.clip, jit_options=INLINE_OPTIONS, strict=False)
def _overload_scalar_clip(a: Any, a_min: Any, a_max: Any) -> Any:
    """Compile `np.clip` of scalars, for user-defined formulas. Numba supports only arrays."""
    if all(isinstance(argument_type, types.Number) for argument_type in (a, a_min, a_max)):
        return lambda a, a_min, a_max: clip(a, a_min, a_max)


@inline
def soft_threshold(x: float, threshold: float) -> float:
    """Return `sign(x) * max(|x| - threshold, 0)`: the proximal operator of the L1 norm."""
    return maximum(x - threshold, 0.0) + minimum(x + threshold, 0.0)
