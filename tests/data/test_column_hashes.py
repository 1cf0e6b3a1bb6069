"""A value has one hash, whichever library, dtype or memory layout contains it."""

import functools

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from fastgd.data.column_hashes import hash_table_columns
from fastgd.data.tables import Table

STRINGS = ["", "a", "größe", "x" * 40, "a", "17"]
INTEGERS = [0, 7, -10, 1200, 2**63 - 1, -(2**63)]


def compute_expected_hash(value):
    """Return the 64-bit FNV-1a hash of `str(value)`, or 0 for None."""
    if value is None:
        return 0
    return functools.reduce(
        lambda state, byte: (state ^ byte) * 0x100000001B3 % 2**64,
        str(value).encode(),
        0xCBF29CE484222325,
    )


def make_tables(values):
    """Yield tables whose column "v" has `values` in each supported representation."""
    is_text = isinstance(values[0], str)
    unused_levels = [f"unused{k}" if is_text else 50 + k for k in range(20)]
    levels = [*unused_levels, *dict.fromkeys(value for value in values if value is not None)]
    for dtype in None, object, "category", pd.CategoricalDtype(levels):
        yield pd.DataFrame({"v": pd.Series(values, dtype=dtype)})
    yield {"v": values}
    yield pl.DataFrame({"v": values})
    array = pa.array([values[1], *values])[1:]
    yield pa.table({"v": pa.chunked_array([array[:2], array[:0], array[2:]])})
    yield pa.table({"v": array.dictionary_encode()})
    if is_text:
        yield pd.DataFrame({"v": pd.Series(values, dtype="string[python]")})
        yield pl.DataFrame({"v": pl.Series(values, dtype=pl.Enum(levels))})


@pytest.mark.parametrize("values", [STRINGS, [*STRINGS, None], INTEGERS], ids=str)
def test_all_representations_have_the_fnv_hash(values):
    expected = list(map(compute_expected_hash, values))
    for table in make_tables(values):
        assert hash_table_columns(Table(table), ["v"], True, True)["v"].tolist() == expected


def test_strings_may_contain_the_separator():
    values = ["a\0b", "\0", "c"]
    hashes = hash_table_columns(Table({"v": np.array(values, object)}), ["v"], False, True)["v"]
    assert hashes.tolist() == list(map(compute_expected_hash, values))


def test_missing_value_raises_unless_nullable():
    for table in make_tables([*STRINGS, None]):
        with pytest.raises(ValueError, match="missing value"):
            hash_table_columns(Table(table), ["v"], False, True)


def test_dropped_column_does_not_shift_the_others():
    table = Table(pd.DataFrame({"y": ["p", "q"], 5: ["a", "b"]})).drop_columns({"y"})
    hashes = hash_table_columns(table, ["5"], False, True)["5"]
    assert hashes.tolist() == list(map(compute_expected_hash, "ab"))
