"""The table of elementwise operations: their NumPy form, compiled form and derivatives.

A new operation is one entry. If its key is the name of a NumPy or SciPy ufunc, tracing accepts that
ufunc. Operations that are compositions of these are in `array_functions.py`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fastgd.jit.functions import exp
from fastgd.jit.wide_vectors import define_lane_function, define_operation
from fastgd.kernels.per_sample import functions
from fastgd.kernels.per_sample.functions import (
    define_arithmetic,
    define_comparison,
    define_extremum,
    define_math_call,
)

OPERAND_NAMES = ("x", "y", "z")
# The constants that derivative formulas may use.
FORMULA_CONSTANTS = {"pi": math.pi, "log_sqrt_two_pi": functions.LOG_SQRT_TWO_PI}


class Rule(NamedTuple):
    """An elementwise operation.

    Attributes:
        evaluate: The operation on NumPy arrays.
        compiled: The operation on floats and wide vectors, in generated code.
        derivatives: The partial derivative for each operand, or None if it is 0. A formula may use
            `OPERAND_NAMES`, the result `out`, `FORMULA_CONSTANTS`, arithmetic, and any rule's key
            as a function.
        result_kind: The NumPy dtype kind of the result: "f", "i" or "b"; or None for the widest
            kind among the operands.
        is_function: Whether the compiled form is a scalar function, and not a few instructions.
        is_library_call: Whether the compiled form calls the C library once per element.
        is_singular: Whether a derivative may be 0 or infinite where the operand's own derivative
            is infinite or 0. The chain rule then defines their product as 0.
    """

    evaluate: Callable[..., Any]
    compiled: Any
    derivatives: tuple[str | None, ...]
    result_kind: str | None = "f"
    is_function: bool = False
    is_library_call: bool = False
    is_singular: bool = False


def _make_simd_rule(
    evaluate: Callable[..., Any], function: Callable[..., float], *derivatives: str
) -> Rule:
    """Return the rule for a scalar `function` without calls or loops, which LLVM vectorizes."""
    compiled = define_lane_function(function, is_vectorizable=True)
    return Rule(evaluate, compiled, derivatives, is_function=True)


def _make_library_rule(
    evaluate: Callable[..., Any], function: Callable[..., float], *derivatives: str | None
) -> Rule:
    """Return the rule for a scalar `function` that is called once per element."""
    compiled = define_lane_function(function, is_vectorizable=False)
    return Rule(evaluate, compiled, derivatives, is_function=True, is_library_call=True)


def _make_comparison_rule(evaluate: np.ufunc, symbol: str) -> Rule:
    return Rule(evaluate, define_comparison(symbol), (None, None), "b")


def _make_extremum_rule(evaluate: np.ufunc, symbol: str) -> Rule:
    """Return the rule for a maximum or minimum. Equal operands share the gradient equally."""
    derivatives = f"where(x == y, 0.5, x {symbol} y)", f"where(x == y, 0.5, y {symbol} x)"
    return Rule(evaluate, define_extremum(symbol), derivatives, None)


_identity = define_operation(lambda builder, x: x)

RULES: dict[str, Rule] = {
    "add": Rule(np.add, define_arithmetic("fadd"), ("1", "1"), None),
    "subtract": Rule(np.subtract, define_arithmetic("fsub"), ("1", "-1"), None),
    "multiply": Rule(np.multiply, define_arithmetic("fmul"), ("y", "x"), None),
    "divide": Rule(np.divide, define_arithmetic("fdiv"), ("1 / y", "-out / y")),
    "negative": Rule(np.negative, define_arithmetic("fneg"), ("-1",), None),
    "square": Rule(np.square, define_operation(lambda b, x: b.fmul(x, x)), ("2 * x",), None),
    "sqrt": Rule(np.sqrt, define_math_call("sqrt"), ("0.5 / out",), is_singular=True),
    "absolute": Rule(
        np.absolute, define_math_call("fabs"), ("where(x > 0, 1, where(x < 0, -1, 0))",), None
    ),
    "floor": Rule(np.floor, define_math_call("floor"), (None,), None),
    "ceil": Rule(np.ceil, define_math_call("ceil"), (None,), None),
    "rint": Rule(np.rint, define_math_call("rint"), (None,)),
    "trunc": Rule(np.trunc, define_math_call("trunc"), (None,), None),
    "maximum": _make_extremum_rule(np.maximum, ">"),
    "minimum": _make_extremum_rule(np.minimum, "<"),
    "less": _make_comparison_rule(np.less, "<"),
    "less_equal": _make_comparison_rule(np.less_equal, "<="),
    "greater": _make_comparison_rule(np.greater, ">"),
    "greater_equal": _make_comparison_rule(np.greater_equal, ">="),
    "equal": _make_comparison_rule(np.equal, "=="),
    "not_equal": _make_comparison_rule(np.not_equal, "!="),
    "where": Rule(
        np.where,
        define_operation(functions.emit_selection),
        (None, "x != 0", "x == 0"),
        None,
        is_singular=True,
    ),
    "exp": _make_simd_rule(np.exp, exp, "out"),
    "log": _make_simd_rule(np.log, functions.compute_log, "1 / x"),
    "log1p": _make_simd_rule(np.log1p, functions.compute_log1p, "1 / (1 + x)"),
    "tanh": _make_simd_rule(np.tanh, functions.compute_tanh, "1 - out * out"),
    "expit": _make_simd_rule(special.expit, functions.compute_expit, "out * (1 - out)"),
    "logaddexp": _make_simd_rule(
        np.logaddexp, functions.compute_logaddexp, "expit(x - y)", "expit(y - x)"
    ),
    "float_power": _make_library_rule(
        np.float_power, math.pow, "guarded_product(y, x ** (y - 1))", "guarded_product(out, log(x))"
    )._replace(is_singular=True),
    "remainder": _make_library_rule(
        np.remainder, operator.mod, "1", "-floor_divide(x, y)"
    )._replace(result_kind=None),
    "floor_divide": _make_library_rule(np.floor_divide, operator.floordiv, None, None)._replace(
        result_kind=None
    ),
    "expm1": _make_library_rule(np.expm1, math.expm1, "exp(x)"),
    "sin": _make_library_rule(np.sin, math.sin, "cos(x)"),
    "cos": _make_library_rule(np.cos, math.cos, "-sin(x)"),
    "tan": _make_library_rule(np.tan, math.tan, "1 + out * out"),
    "arcsin": _make_library_rule(np.arcsin, math.asin, "1 / sqrt(1 - x * x)"),
    "arccos": _make_library_rule(np.arccos, math.acos, "-1 / sqrt(1 - x * x)"),
    "arctan": _make_library_rule(np.arctan, math.atan, "1 / (1 + x * x)"),
    "arctan2": _make_library_rule(
        np.arctan2, math.atan2, "y / (x * x + y * y)", "-x / (x * x + y * y)"
    ),
    "sinh": _make_library_rule(np.sinh, math.sinh, "cosh(x)"),
    "cosh": _make_library_rule(np.cosh, math.cosh, "sinh(x)"),
    "arcsinh": _make_library_rule(np.arcsinh, math.asinh, "1 / sqrt(x * x + 1)"),
    "arccosh": _make_library_rule(np.arccosh, math.acosh, "1 / sqrt(x * x - 1)"),
    "arctanh": _make_library_rule(np.arctanh, math.atanh, "1 / (1 - x * x)"),
    "erf": _make_library_rule(special.erf, math.erf, "2 / pi**0.5 * exp(-x * x)"),
    "erfc": _make_library_rule(special.erfc, math.erfc, "-2 / pi**0.5 * exp(-x * x)"),
    "gammaln": _make_library_rule(special.gammaln, math.lgamma, "digamma(x)"),
    "log_ndtr": _make_library_rule(
        special.log_ndtr, functions.compute_log_ndtr, "exp(-0.5 * x * x - log_sqrt_two_pi - out)"
    ),
    # No ufunc has the following names.
    "digamma": _make_library_rule(special.digamma, functions.compute_digamma, None),
    "stop_gradient": Rule(np.positive, _identity, (None,), None),
    "guarded_product": Rule(
        lambda x, y: np.where((x == 0) | (y == 0), 0.0, x * y),
        define_operation(functions.emit_guarded_product),
        ("y", "x"),
        is_singular=True,
    ),
    "to_float": Rule(np.positive, _identity, ("1",)),
    "to_integer": Rule(np.trunc, define_math_call("trunc"), (None,), "i"),
}
