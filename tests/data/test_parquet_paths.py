"""The paths and URIs of Parquet files, and the types of their partition keys."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import fastgd as fg
from fastgd.data.sources.parquet_paths import _expand_pattern

CODES = np.arange(12) % 3
MILLISECONDS = pa.array([0, 86_400_000, 200_000_123])
KEYS = {
    "milliseconds": MILLISECONDS.cast(pa.timestamp("ms")),
    "zoned": MILLISECONDS.cast(pa.timestamp("ms", "America/Denver")),
    "nanoseconds": pa.array([0, 10**14, 3 * 10**14], pa.timestamp("ns", "UTC")),
    "decimal": pa.array([Decimal("-1.50"), Decimal("2.00"), Decimal("10.25")]),
    "float64": pa.array([2.5e-7, 1, 3.75]),
    "float32": pa.array([0.1, 1, 3.75], pa.float32()),
    "duration": MILLISECONDS.cast(pa.duration("ms")),
}


@pytest.mark.parametrize("categorical", [None, "key"])
@pytest.mark.parametrize("key_type", KEYS)
def test_partition_key_is_parsed_to_its_original_value(key_type, categorical, tmp_path):
    table = pa.table({"key": KEYS[key_type].take(CODES), "y": 1.0 * CODES})
    expected = fg.fit(table, "y", categorical=categorical)
    table.to_pandas().to_parquet(tmp_path / "pandas", partition_cols=["key"])
    if key_type != "duration":  # Without pandas' metadata, the keys are parsed as integers.
        pq.write_to_dataset(table, tmp_path / "arrow", ["key"])
    for directory in tmp_path.iterdir():
        files = fg.from_parquet(directory, "y")
        result = fg.fit(files, categorical=categorical)
        assert_allclose(result.predict(table), expected.predict(table), atol=1e-5)
        assert expected.score(files) == pytest.approx(expected.score(table, "y"))


@pytest.mark.parametrize(
    "keys", [["3.9", "3.10"], ["1.0", "1"], ["01.5", "2.5"], ["1e5", "2e3"], ["1" * 25, "2"]]
)
def test_partition_key_that_only_resembles_numbers_is_text(keys, tmp_path):
    pq.write_to_dataset(pa.table({"key": keys, "y": [0, 1]}), tmp_path, ["key"])
    assert fg.fit(fg.from_parquet(tmp_path, "y")).features == [f"key={key}" for key in sorted(keys)]


@pytest.mark.parametrize(
    "keys", [["1.50", "2.00"], ["2020-01-01 00:00:00.000", "2020-01-01 07:00:00.000"]]
)
def test_partition_key_is_text_for_a_model_with_text_levels(keys, tmp_path):
    table = pa.table({"key": keys, "y": [0, 1]})
    pq.write_to_dataset(table, tmp_path, ["key"])
    assert_allclose(fg.fit(table, "y").predict(fg.from_parquet(tmp_path)), [0, 1], atol=1e-9)


def test_uris_resolve_to_the_same_files_as_paths(tmp_path):
    root = tmp_path / "sales 100% ü"
    table = pd.DataFrame({"key": np.array(["a b", "c", "d"])[CODES], "y": 1.0 * CODES})
    table.to_parquet(root, partition_cols=["key"])
    paths = sorted(root.glob("*/*"))
    uris = [path.as_uri() for path in paths]
    patterns = [root.as_uri() + suffix for suffix in ("", "/**/*.parquet", "/ke?=[a-d]*/*")]
    for source in uris, [paths[0], *uris[1:]], *patterns:
        result = fg.fit(fg.from_parquet(source, "y"))
        assert_allclose(result.predict(table), CODES, atol=1e-9)
    with pytest.raises(ValueError, match="no Parquet files"):
        fg.from_parquet(root.as_uri() + "/*.csv")
    subtree = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    matches = _expand_pattern(subtree, f"{root.name}/key=[cd]/*.parquet", root.name)
    assert sorted(tmp_path / match for match in matches) == paths[1:]
