"""Convert the distinct values of a column to levels, whose types do not depend on the library."""

import datetime
import decimal
from typing import Any

import numpy as np


def convert_to_levels(values: np.ndarray, should_convert_to_utc: bool = True) -> np.ndarray:
    """Convert `values` to JSON-serializable levels: an int64 array or an object array.

    Intervals and dates become strings. If `should_convert_to_utc` is true, a timestamp that has a
    time zone is converted to UTC first.
    """
    if values.dtype.kind in "iu" and values.max(initial=0) <= np.iinfo(np.int64).max:
        return values.astype(np.int64, copy=False)
    values = values.astype(object, copy=False)
    value_types = set(map(type, values))
    if value_types <= {str}:
        return values
    if value_types == {int} and values.min() >= -(2**63) and values.max() < 2**63:
        return values.astype(np.int64)
    return np.fromiter(
        (_convert_to_level(value, should_convert_to_utc) for value in values), object, len(values)
    )


def normalize_scalar(value: Any) -> Any:
    """Convert `value` to a built-in type if it is a decimal, a timestamp or a duration."""
    if isinstance(value, np.datetime64 | np.timedelta64) and isinstance(value.item(), int):
        return value.astype(f"{value.dtype.kind}8[us]").item()
    if isinstance(value, decimal.Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    return value.to_pytimedelta() if hasattr(value, "to_pytimedelta") else value


def convert_to_naive_utc(value: Any) -> Any:
    """Convert the timestamp `value` to UTC and remove `tzinfo`, which NumPy rejects."""
    if getattr(value, "tzinfo", None):
        return value.astimezone(datetime.UTC).replace(tzinfo=None)
    return value


def _convert_to_level(value: Any, should_convert_to_utc: bool) -> str | int | float:
    """Return `value` if it is a JSON scalar, or else its string representation.

    If `should_convert_to_utc` is true, a timezone-aware timestamp is converted to UTC first.
    """
    if should_convert_to_utc and isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.UTC)
    value = value.item() if isinstance(value, np.generic) else value
    is_json_scalar = isinstance(value, str | int | float) and value not in (np.inf, -np.inf)
    return value if is_json_scalar else str(value)
