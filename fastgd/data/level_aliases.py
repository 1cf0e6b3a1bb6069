"""Equivalent forms of one level: a timestamp in any time zone, and a float in single precision."""

import datetime
import math
import re
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from fastgd.data.series import look_up_indices

MIDNIGHT_SUFFIX = " 00:00:00"
_TIMESTAMP_PATTERN = re.compile(r"(\d{4}-\d\d-\d\d(?: \d\d:\d\d:\d\d)?)(\.\d+)?([+-][\d:]{5,8})?")
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


class AliasIndex:
    """Maps the aliases (equivalent representations) of levels to the levels' indices.

    Two non-integers are equivalent if one is the other rounded to float32. If `is_strict`, that
    value must differ from its shortest decimal form: 0.1 then matches 0.10000000149, but
    0.500000001 does not match 0.5. Strict matching decides which levels a model has, so it must not
    merge close float64 values.
    """

    def __init__(self, is_strict: bool) -> None:
        self.is_strict = is_strict
        self.index_by_alias_key: dict[Hashable, int] = {}

    def add_levels(self, levels: np.ndarray, level_indices: Iterable[int]) -> None:
        """Map the alias key of each `levels[i]` to `level_indices[i]`."""
        if not may_have_aliases(levels):
            return
        for level, level_index in zip(levels.tolist(), level_indices, strict=True):
            if (alias_key := self._make_key(level, is_query=False)) is not None:
                self.index_by_alias_key[alias_key] = level_index

    def fill_unknown_indices(self, values: np.ndarray, level_indices: np.ndarray) -> None:
        """Replace each -1 in `level_indices` by an alias lookup of the same element of `values`."""
        if self.index_by_alias_key and (is_unknown := level_indices < 0).any():
            alias_keys = [
                self._make_key(value, is_query=True) for value in values[is_unknown].tolist()
            ]
            level_indices[is_unknown] = look_up_indices(self.index_by_alias_key, alias_keys)

    def _make_key(self, value: Any, is_query: bool) -> Hashable:
        """Return the alias key of `value`, or None if `value` has no aliases.

        `is_query` is true for a lookup and false for a stored level. The key of a query equals the
        keys of its equivalent levels.
        """
        if isinstance(value, str):
            return normalize_timestamp(value)
        if not value % 1:
            return None
        rounded_value = round_to_float32(value)
        if self.is_strict and find_shortest_decimal(rounded_value) == rounded_value:
            return None
        return rounded_value, (rounded_value == value) == is_query


def may_have_aliases(levels: np.ndarray) -> bool:
    """Return whether `levels` may contain floats or timestamps, based on `levels[0]`."""
    if levels.dtype != object or not len(levels):
        return False
    return not isinstance(levels[0], str) or is_timestamp(levels[0])


def is_timestamp(text: str) -> bool:
    """Return whether `text` has the format of a date or timestamp level."""
    return _TIMESTAMP_PATTERN.fullmatch(text) is not None


def normalize_timestamp(text: str) -> str:
    """Convert the timestamp `text` to UTC, without an offset or `MIDNIGHT_SUFFIX`.

    Any other `text` is returned unchanged.
    """
    if not (match := _TIMESTAMP_PATTERN.fullmatch(text)):
        return text
    datetime_text, fractional_seconds, utc_offset = match.groups("")
    if utc_offset:
        try:
            utc_datetime = datetime.datetime.fromisoformat(datetime_text + utc_offset).astimezone(
                datetime.UTC
            )
        except ValueError, OverflowError:
            return text
        datetime_text = str(utc_datetime.replace(tzinfo=None))
    return (datetime_text + fractional_seconds).removesuffix(MIDNIGHT_SUFFIX)


def round_to_float32(value: float) -> float:
    """Return the float32 nearest to `value`, or infinity beyond its range."""
    if abs(value) > _MAX_FLOAT32:
        return math.copysign(math.inf, value)
    return float(np.float32(value))


def find_shortest_decimal(value: float) -> float:
    """Return the decimal with the fewest digits that rounds to the float32 `value`."""
    return float(np.format_float_scientific(np.float32(value)))
