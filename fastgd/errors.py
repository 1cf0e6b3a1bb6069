"""The package's exception and warning classes, and checks of scalar settings."""

import importlib
import math
import numbers
from types import ModuleType
from typing import Any, Literal

type IntervalEnds = Literal["[]", "[)", "(]", "()"]

# The `stop_reason` of a fit whose estimates are exact although `converged` is False.
SEPARATED_REASON = "found no finite optimum, and fitted the rows that are not separated"

# The built-in types are first, since a test against an abstract class is slow.
_REAL_TYPES = (float, int, numbers.Real)
_INTEGER_TYPES = (int, numbers.Integral)


class DivergenceError(ArithmeticError):
    """The objective overflowed or grew without bound, usually from a too large learning rate.

    Args:
        message: The error message.
        suggested_rate: A learning rate that does not diverge, or NaN if none is known.
        result: The `Result` or `Minimum` with the history before the divergence, or None.
    """

    def __init__(self, message: str, suggested_rate: float = math.nan, result: Any = None) -> None:
        super().__init__(message)
        self.suggested_rate = suggested_rate
        self.result = result


class ConvergenceWarning(UserWarning):
    """The automatic solver stopped before it reached the optimum."""


def attach_result(interrupt: KeyboardInterrupt, partial_result: Any) -> None:
    """Set `interrupt.result` to `partial_result`, which is None if there is no model yet."""
    interrupt.result = partial_result  # type: ignore[attr-defined]
    if partial_result is not None:
        interrupt.add_note(
            "The model so far is this exception's `result`. "
            "In an interactive session, that is `sys.last_exc.result`."
        )


def ensure_result(interrupt: KeyboardInterrupt, resumed_result: Any) -> None:
    """Attach `resumed_result`, which may be None, if `interrupt` occurred outside the solver."""
    if not hasattr(interrupt, "result"):
        attach_result(interrupt, resumed_result)


def import_extra(module_name: str, extra_name: str) -> ModuleType:
    """Import `module_name`, or raise an ImportError that names the extra `extra_name`."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{module_name} is required but not installed. "
            f'In your clone of fastgd, run: pip install ".[{extra_name}]"'
        ) from error


def check_number(
    setting_name: str,
    setting_value: Any,
    lower_bound: float = 0,
    upper_bound: float = math.inf,
    interval_ends: IntervalEnds = "[)",
) -> None:
    """Raise unless `setting_value` is a number between `lower_bound` and `upper_bound`.

    `setting_name` is used in error messages. `interval_ends` specifies the interval's endpoints in
    interval notation: a bracket includes its bound, and a parenthesis excludes it.
    """
    if not isinstance(setting_value, _REAL_TYPES):
        raise TypeError(f"{setting_name} must be a number, not {setting_value!r}")
    number = float(setting_value)
    is_above_lower = number >= lower_bound if interval_ends[0] == "[" else number > lower_bound
    is_below_upper = number <= upper_bound if interval_ends[1] == "]" else number < upper_bound
    if not (is_above_lower and is_below_upper):
        interval = f"{interval_ends[0]}{lower_bound:g}, {upper_bound:g}{interval_ends[1]}"
        raise ValueError(f"{setting_name} must be in {interval}, not {setting_value!r}")


def check_count(setting_name: str, setting_value: Any, min_value: int = 1) -> None:
    """Raise TypeError or ValueError unless `setting_value` is an integer of at least `min_value`.

    `setting_name` is used in error messages.
    """
    if not isinstance(setting_value, _INTEGER_TYPES):
        raise TypeError(f"{setting_name} must be an integer, not {setting_value!r}")
    if int(setting_value) < min_value:
        raise ValueError(f"{setting_name} must be at least {min_value}, not {setting_value!r}")
