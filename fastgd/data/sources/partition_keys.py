"""Parse Hive-style `key=value` directory names into typed, constant columns."""

import contextlib
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

lazy import pyarrow as pa

_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"  # Hive's directory value for null.
_MAX_DECIMAL_PRECISION = 76  # The maximum digit count of Arrow's decimal256.
_TIMESTAMP_PATTERN = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d(:?\d\d)?)?")
# Matches the number formats of Arrow, Python and Java. "01", "1e5" and "+1" do not match.
_NUMBER_PATTERN = re.compile(r"-?(0|[1-9]\d*)(\.\d+(E-?\d+)?)?(e[+-]\d+)?|nan|NaN")


class PartitionKey(NamedTuple):
    """One directory's value, as two Arrow scalars."""

    value: Any  # `text`, cast to the column's inferred type.
    text: Any  # The unquoted string from the directory name.


def parse_directories(directories: Sequence[str]) -> dict[str, str]:
    """Return the unquoted key and value of each `key=value` name in `directories`."""
    pairs = (directory.split("=", 1) for directory in directories if "=" in directory)
    return {urllib.parse.unquote(key): urllib.parse.unquote(value) for key, value in pairs}


def read_partition_keys(
    paths: list[str], pandas_columns: dict[str, Any]
) -> list[dict[str, PartitionKey]]:
    """Return the partition keys of each file in `paths`, by column name.

    `pandas_columns` maps a column name to its pandas metadata, which determines the key's type.
    """
    keys_by_file: list[dict[str, Any]] = [
        parse_directories(PurePosixPath(path).parts[:-1]) for path in paths
    ]
    for column_name in {column_name for file_keys in keys_by_file for column_name in file_keys}:
        keys_with_name = [file_keys for file_keys in keys_by_file if column_name in file_keys]
        raw_strings = (file_keys[column_name] for file_keys in keys_with_name)
        string_array = pa.array(
            [None if text == _NULL_KEY else text for text in raw_strings], pa.string()
        )
        typed_values = _parse_values(string_array, pandas_columns.get(column_name, {}))
        for file_keys, value, text in zip(keys_with_name, typed_values, string_array, strict=True):
            file_keys[column_name] = PartitionKey(value, text)
    return keys_by_file


def _parse_values(string_array: pa.Array, pandas_metadata: dict[str, Any]) -> pa.Array:
    """Return `string_array` cast to the type that `pandas_metadata` declares.

    If that cast fails or no type is declared, use the first type that parses every element.
    """
    pandas_type = pandas_metadata.get("pandas_type", "")
    numpy_type = pandas_metadata.get("numpy_type", "")
    if pandas_type == "unicode" or numpy_type == "str":
        return string_array
    with contextlib.suppress(pa.ArrowInvalid):  # Another writer may have formatted the keys.
        if pandas_type.startswith(("bool", "int", "uint", "float")):
            return string_array.cast(pandas_type)
        if pandas_type == "decimal":
            return string_array.cast(
                pa.decimal256(_MAX_DECIMAL_PRECISION, pandas_metadata["metadata"]["scale"])
            )
        if duration_match := re.match(r"(?:timedelta64|duration)\[(\w+)\]", numpy_type):
            return string_array.cast(pa.int64()).cast(pa.duration(duration_match[1]))
    for arrow_type in pa.int64(), pa.bool_(), pa.date32():
        with contextlib.suppress(pa.ArrowInvalid):
            if string_array.cast(arrow_type).cast(pa.string()).equals(string_array):
                return string_array.cast(arrow_type)
    unique_strings = set(string_array.drop_null().to_pylist())
    if all(map(_TIMESTAMP_PATTERN.fullmatch, unique_strings)):
        for unit, time_zone in ("us", None), ("us", "UTC"), ("ns", None), ("ns", "UTC"):
            with contextlib.suppress(pa.ArrowInvalid):
                return string_array.cast(pa.timestamp(unit, time_zone))
    return string_array.cast(pa.float64()) if _are_float_literals(unique_strings) else string_array


def _are_float_literals(strings: set[str]) -> bool:
    """Return whether `strings` are distinct floats, or distinct decimals of one scale.

    Return False for version strings such as "3.9" and "3.10", and for integers that overflow int64.
    """
    if not all(map(_NUMBER_PATTERN.fullmatch, strings)) or not re.search("[.en]", "".join(strings)):
        return False
    decimal_scales = {len(string.partition(".")[2]) for string in strings}
    has_trailing_zeros = any(re.search(r"\.\d+0$", string) for string in strings)
    are_distinct = len(set(map(float, strings))) == len(strings)
    return are_distinct and (len(decimal_scales) == 1 or not has_trailing_zeros)
