"""Elementwise functions that are compositions of `RULES`, and so need no derivative formula."""

import functools
import math
from typing import Any

import numpy as np
from scipy import special

from fastgd.autodiff.graph import get_scalar_constant
from fastgd.autodiff.traced_array import FUNCTIONS, apply_rule, convert_to_traced
from fastgd.kernels.per_sample.functions import LOG_SQRT_TWO_PI

_MAX_EXPANDED_EXPONENT = 8  # Integer powers up to this are multiplications.

_select = functools.partial(apply_rule, "where")


def _compute_power(base: Any, exponent: Any) -> Any:
    """Return `base ** exponent`, without a library call for small constant exponents."""
    constant = get_scalar_constant(exponent.node)
    if constant is None or exponent.shape:
        return apply_rule("float_power", base, exponent)
    if abs(constant) == 0.5:
        return np.sqrt(base) if constant > 0 else 1 / np.sqrt(base)
    if not 0 < abs(constant) <= _MAX_EXPANDED_EXPONENT or constant % 1:
        return apply_rule("float_power", base, exponent)
    if constant < 0:
        return 1 / base ** int(-constant)
    if constant == 1:
        return base
    return (
        base * base ** int(constant - 1) if constant % 2 else np.square(base ** int(constant / 2))
    )


def _add_arrays(x: Any, y: Any) -> Any:
    """Return `x + y`. As in NumPy, the sum of two booleans is their disjunction."""
    return apply_rule("maximum" if x.dtype == y.dtype == bool else "add", x, y)


def _divide_arrays(x: Any, y: Any) -> Any:
    """Return `x / y`. Halving is a multiplication, which is exact and has less latency."""
    if get_scalar_constant(y.node) == 2 and not y.shape:
        return x * 0.5
    return apply_rule("divide", x, y)


def _clip_array(array: Any, a_min: Any = None, a_max: Any = None, **limits: Any) -> Any:
    if limits.keys() - {"min", "max"}:
        raise TypeError(f"clip does not support the keywords {list(limits)}")
    lower_limit = limits.get("min", a_min)
    upper_limit = limits.get("max", a_max)
    if lower_limit is not None:
        array = apply_rule("maximum", array, lower_limit)
    return array if upper_limit is None else apply_rule("minimum", array, upper_limit)


def _select_entries(condition: Any, *branches: Any) -> Any:
    if len(branches) != 2:
        raise TypeError("np.where is supported only with three arguments")
    condition = convert_to_traced(condition)
    return _select(condition if condition.dtype == bool else condition != 0, *branches)


def _evaluate_polynomial(coefficients: Any, x: Any) -> Any:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients, 0.0)


def _compute_huber(delta: Any, residual: Any) -> Any:
    magnitude = abs(residual)
    return _select(magnitude <= delta, residual**2 / 2, delta * (magnitude - delta / 2))


def _make_bitwise_function(logical_function: np.ufunc) -> Any:
    """Return a function that applies `logical_function`, and rejects non-boolean operands."""

    def apply_to_booleans(*operands: Any) -> Any:
        if any(operand.dtype != bool for operand in operands):
            raise TypeError("&, |, ^ and ~ are supported only for booleans, such as (x > 0)")
        return logical_function(*operands)

    return apply_to_booleans


class NormalDistribution:
    """The density and distribution functions of `scipy.stats.norm`, for traced arguments."""

    @staticmethod
    def logpdf(x: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
        return -(((x - loc) / scale) ** 2) / 2 - np.log(scale) - LOG_SQRT_TWO_PI

    @staticmethod
    def pdf(x: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
        return np.exp(NormalDistribution.logpdf(x, loc, scale))

    @staticmethod
    def logcdf(x: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
        return special.log_ndtr((x - loc) / scale)

    @staticmethod
    def cdf(x: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
        return special.ndtr((x - loc) / scale)

    @staticmethod
    def logsf(x: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
        return special.log_ndtr((loc - x) / scale)

    @staticmethod
    def sf(x: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
        return special.ndtr((loc - x) / scale)


FUNCTIONS.update(
    {
        np.where: _select_entries,
        np.clip: _clip_array,
        np.polyval: _evaluate_polynomial,
        np.round: lambda x, decimals=0: np.rint(x * 10.0**decimals) / 10.0**decimals,
        special.softplus: lambda x: np.logaddexp(0.0, convert_to_traced(x)),
        "add": _add_arrays,
        "divide": _divide_arrays,
        "power": _compute_power,
        "positive": lambda x: x,
        "reciprocal": lambda x: 1 / x,
        "fabs": abs,
        "sign": lambda x: _select(x > 0, 1, _select(x < 0, -1, apply_rule("stop_gradient", x))),
        "heaviside": lambda x, y: _select(x == 0, y, x > 0),
        "fmax": lambda x, y: _select(x != x, y, _select(y != y, x, np.maximum(x, y))),
        "fmin": lambda x, y: _select(x != x, y, _select(y != y, x, np.minimum(x, y))),
        "cbrt": lambda x: np.sign(x) * abs(x) ** (1 / 3),
        "hypot": lambda x, y: np.sqrt(x**2 + y**2),
        "exp2": lambda x: np.exp(x * math.log(2)),
        "log2": lambda x: np.log(x) / math.log(2),
        "log10": lambda x: np.log(x) / math.log(10),
        "logaddexp2": lambda x, y: np.logaddexp(x * math.log(2), y * math.log(2)) / math.log(2),
        **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
        **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
        "isnan": lambda x: x != x,
        "isinf": lambda x: abs(x) == math.inf,
        "isfinite": lambda x: abs(x) < math.inf,
        "logical_not": lambda x: x == 0,
        "logical_and": lambda x, y: (x != 0) * (y != 0),
        "logical_or": lambda x, y: (x != 0) + (y != 0),
        "logical_xor": lambda x, y: (x != 0) != (y != 0),
        "invert": _make_bitwise_function(np.logical_not),
        "bitwise_and": _make_bitwise_function(np.logical_and),
        "bitwise_or": _make_bitwise_function(np.logical_or),
        "bitwise_xor": _make_bitwise_function(np.logical_xor),
        "logit": lambda x: np.log(x) - np.log1p(-x),
        "log_expit": lambda x: -np.logaddexp(0.0, -x),
        "ndtr": lambda x: special.erfc(-math.sqrt(0.5) * x) / 2,
        "betaln": lambda x, y: special.gammaln(x) + special.gammaln(y) - special.gammaln(x + y),
        "xlogy": lambda x, y: apply_rule("guarded_product", x, np.log(y)),
        "xlog1py": lambda x, y: apply_rule("guarded_product", x, np.log1p(y)),
        "huber": _compute_huber,
    }
)
