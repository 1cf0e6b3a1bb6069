"""The compiled forms of elementwise operations: LLVM instructions, and scalar functions.

Unlike those of `jit/functions.py`, these functions follow NumPy on the whole real line, because a
line search may evaluate a user's model outside its domain.
"""

import math
import sys
from typing import Any

from llvmlite import ir
from numba.extending import register_jitable

from fastgd.jit import inline
from fastgd.jit.dispatch import INLINE_OPTIONS
from fastgd.jit.functions import exp, log
from fastgd.jit.wide_vectors import define_operation, emit_math_call

_CONTRACT = ("contract",)  # Allows fused multiply-adds, but not the reassociation of a user's sums.
_MIN_NORMAL = sys.float_info.min
_DENORMAL_SCALE = 2.0**54  # The product with any denormal number is normal.
_LOG_DENORMAL_SCALE = math.log(_DENORMAL_SCALE)
_MAX_TANH_SERIES_ARGUMENT = 0.02  # Below this, the series is more accurate than the quotient.
_MIN_DIGAMMA_SERIES_ARGUMENT = 10.0
_MAX_LOG_NDTR_SERIES_ARGUMENT = -35.0  # `erfc` underflows soon below this.
_SQRT_HALF = math.sqrt(0.5)
LOG_SQRT_TWO_PI = math.log(2 * math.pi) / 2

# These functions correct for rounding errors, which reassociation would cancel.
_inline_ordered = register_jitable(**INLINE_OPTIONS | {"fastmath": set(_CONTRACT)})


def define_arithmetic(instruction_name: str) -> Any:
    """Return an intrinsic for the LLVM instruction `instruction_name`, such as "fadd"."""
    return define_operation(
        lambda builder, *operands: getattr(builder, instruction_name)(*operands, flags=_CONTRACT)
    )


def define_comparison(symbol: str) -> Any:
    """Return an intrinsic for the comparison `symbol`. Only "!=" is true for a NaN operand."""
    method_name = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
    return define_operation(
        lambda builder, x, y: getattr(builder, method_name)(symbol, x, y, flags=_CONTRACT)
    )


def define_math_call(intrinsic_name: str) -> Any:
    """Return an intrinsic for `llvm.<intrinsic_name>`, such as "sqrt"."""
    return define_operation(lambda builder, x: emit_math_call(builder, intrinsic_name, x))


def define_extremum(symbol: str) -> Any:
    """Return an intrinsic for the maximum (`symbol` ">") or minimum ("<") that propagates NaN."""

    def emit_extremum(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
        extremum = builder.select(builder.fcmp_ordered(symbol, x, y), x, y)
        return builder.select(builder.fcmp_unordered("uno", x, x), x, extremum)

    return define_operation(emit_extremum)


def emit_selection(builder: ir.IRBuilder, mask: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """Emit `x` where `mask` is nonzero, and `y` elsewhere."""
    return builder.select(builder.fcmp_unordered("!=", mask, mask.type(None)), x, y)


def emit_guarded_product(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """Emit `x * y`, or 0 if either is 0, even if the other is infinite or NaN."""
    zero = x.type(None)
    return emit_selection(builder, x, emit_selection(builder, y, builder.fmul(x, y), zero), zero)


@_inline_ordered
def compute_log(x: float) -> float:
    """Return `log(x)`: -inf at 0, and NaN for a negative `x`."""
    is_denormal = x < _MIN_NORMAL
    logarithm = log(x * (_DENORMAL_SCALE if is_denormal else 1.0))
    logarithm -= _LOG_DENORMAL_SCALE if is_denormal else 0.0
    special_value = -math.inf if x == 0 else x if x > 0 else math.nan
    return logarithm if (x > 0) & (x < math.inf) else special_value


@_inline_ordered
def compute_log1p(x: float) -> float:
    """Return `log(1 + x)`, corrected for the rounding error of `1 + x`."""
    rounded_sum = 1 + x
    correction = (x - (rounded_sum - 1)) / rounded_sum
    return compute_log(rounded_sum) + (correction if abs(x) < 1 else 0.0)


@_inline_ordered
def compute_logaddexp(x: float, y: float) -> float:
    """Return `log(exp(x) + exp(y))` without overflow."""
    ratio = 1.0 if x == y else exp(-abs(x - y))
    rounded_sum = 1 + ratio
    return (x if x > y else y) + (log(rounded_sum) + (ratio - (rounded_sum - 1)))


@inline
def compute_tanh(x: float) -> float:
    """Return `tanh(x)`, with a relative error below 1e-14."""
    ratio = exp(-2 * abs(x))
    x2 = x * x
    series = x * (1 + x2 * (-1 / 3 + x2 * (2 / 15 + x2 * (-17 / 315))))
    quotient = math.copysign((1 - ratio) / (1 + ratio), x)
    return series if abs(x) < _MAX_TANH_SERIES_ARGUMENT else quotient


@inline
def compute_digamma(x: float) -> float:
    """Return the derivative of `gammaln` (Abramowitz and Stegun, 1964, 6.3.5, 6.3.7 and 6.3.18)."""
    correction = 0.0
    if x <= 0:
        correction = math.nan if x % 1 == 0 else -math.pi / math.tan(math.pi * x)
        x = 1 - x
    while x < _MIN_DIGAMMA_SERIES_ARGUMENT:
        correction -= 1 / x
        x += 1
    r = 1 / (x * x)
    high_terms = 1 / 240 - r * (1 / 132 - r * (691 / 32760 - r / 12))
    series = r * (1 / 12 - r * (1 / 120 - r * (1 / 252 - r * high_terms)))
    return correction + math.log(x) - 0.5 / x - series


@inline
def compute_log_ndtr(x: float) -> float:
    """Return the log of the standard normal CDF (Abramowitz and Stegun, 1964, 26.2.12)."""
    if x < _MAX_LOG_NDTR_SERIES_ARGUMENT:
        r = 1 / (x * x)
        series = r * (-1 + r * (3 + r * (-15 + r * (105 - r * 945))))
        return -x * x / 2 - math.log(-x) - LOG_SQRT_TWO_PI + math.log1p(series)
    tail_probability = math.erfc(abs(x) * _SQRT_HALF) / 2
    return math.log1p(-tail_probability) if x > 0 else math.log(tail_probability)


@inline
def compute_expit(x: float) -> float:
    """Return the logistic function of `x`."""
    return 1 / (1 + exp(-x))
