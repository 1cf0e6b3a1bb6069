"""Matching levels by value, warnings for unseen levels, and initially null stream columns."""

import pickle
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd as fg
from fastgd.data.hashing import Hashed
from fastgd.data.schema import Schema
from fastgd.data.tables import Table

CODES = np.arange(30) % 3
INSTANTS = pd.DatetimeIndex(
    ["2022-03-01 23:00", "2022-07-01 00:00", "2022-07-01 00:00:00.5"], tz="UTC"
)


def make_zoned_table(zone):
    return pd.DataFrame({"t": INSTANTS[CODES].tz_convert(zone)})


def save_and_load(model, directory):
    model.save(directory / "model")
    return fg.load(directory / "model")


@pytest.mark.parametrize("dtype", [None, "category"])
def test_equal_instants_are_one_level(dtype):
    tables = [make_zoned_table(zone) for zone in ("Europe/Oslo", "Asia/Kathmandu", None)]
    tables = [table.astype(dtype) if dtype else table for table in tables]
    chunks = [
        (tables[0][:1], CODES[:1]),
        (tables[1][1:2], CODES[1:2]),
        (tables[2][1:2], CODES[1:2]),
    ]
    chunks.append((tables[0][2:3], CODES[2:3]))
    models = [fg.fit(chunks, categorical="t")]
    for hash_bits in None, 8:
        models.append(fg.Trainer(categorical="t", hash_bits=hash_bits))
        for chunk in chunks * 3:
            models[-1].partial_fit(*chunk)
    assert len(models[0].coef) == len(models[1].result.coef) == 3
    for model in models:
        for table in tables:
            assert_allclose(model.predict(table), CODES, atol=1e-3)


def test_legacy_levels_in_local_time_zone_match_any_zone():
    levels = [str(instant) for instant in INSTANTS.tz_convert("Europe/Oslo")]
    schema = Schema.from_json([{"name": "t", "levels": levels}])
    for zone in "Europe/Oslo", "UTC":
        assert_array_equal(schema.encode(make_zoned_table(zone)), np.eye(3)[CODES])


def test_legacy_integer_levels_match_nanosecond_durations():
    table = {"t": CODES.astype("m8[ns]")}
    schema = Schema.from_json([{"name": "t", "levels": [0, 1, 2]}])
    assert_array_equal(schema.encode(table), np.eye(3)[CODES])
    hashed = Schema([Hashed(4, ((("t",), None),))])
    assert_array_equal(hashed.encode(table), hashed.encode({"t": CODES}))


def test_legacy_hashed_term_preserves_its_hash_values():
    term = Hashed.from_json({"bits": 20, "parts": [[["t"], None]], "nullable": False}, {})

    def compute_codes(term, values):
        return term.compute_entries(Table({"t": values}))[0].codes.tolist()

    local_instants = INSTANTS.tz_convert("Europe/Oslo")
    assert compute_codes(term, local_instants) == compute_codes(
        term, list(map(str, local_instants))
    )
    assert compute_codes(term, [1 / 3]) == compute_codes(term, np.float32([1 / 3]))
    for values in ["a", "b"], [7, -1], [0.1, 2.5, 1e30], np.float32([1 / 3]), INSTANTS.date:
        assert compute_codes(replace(term, by_value=True), values) == compute_codes(term, values)


@pytest.mark.parametrize("first_level", [0.5, 48.858370, 1.0, 1e17, 1e300])
def test_close_floats_are_distinct_levels(first_level, tmp_path):
    table = pd.DataFrame({"id": first_level * (1 + 1e-10 * CODES), "y": CODES})
    chunks = [table[:1], table[1:2], table[2:]]
    assert len(fg.fit(chunks, "y", categorical="id").coef) == 3
    for hash_bits in None, 8:
        trainer = fg.Trainer(categorical="id", hash_bits=hash_bits)
        for chunk in chunks:
            trainer.partial_fit(chunk, "y")
        assert_allclose(save_and_load(trainer, tmp_path).predict(table), CODES, atol=1e-3)


@pytest.mark.parametrize("dtypes", [("f4", "f8"), ("f8", "f4")])
def test_trainer_matches_float32_to_a_later_level(dtypes):
    trainer = fg.Trainer(categorical="id").partial_fit({"id": [7]}, [0])
    for dtype in dtypes:
        trainer.partial_fit({"id": ((CODES + 1) / 7).astype(dtype)}, CODES)
    assert len(trainer.result.coef) == 4


def test_unseen_level_warns_only_for_an_unpenalized_column():
    table = pd.DataFrame({"plan": list("ABB") * 10, "shop": list("uv") * 15, "y": CODES})
    result = fg.fit(table, "y", l2=0.1, penalty_scale={"plan": 0}, missing="indicator")
    with warnings.catch_warnings(action="error"):
        expected = result.predict({"plan": "B", "shop": "new"})
    message = r"column 'plan' has unseen levels \(\(missing\), 'Z'\).*base level 'B'"
    with pytest.warns(UserWarning, match=message) as records:
        actual = result.predict({"plan": ["Z", "B", None], "shop": ["new"] * 3})
    assert_allclose(actual, expected.repeat(3))
    assert [record.filename for record in records] == [__file__]
    with pytest.warns(UserWarning, match="'plan'.*'Z'"):
        result.predict({"plan": "Z", "shop": "u"})
    with pytest.warns(UserWarning, match="'plan'.*and 25 more"):
        result.score([table.assign(plan=list(map(str, range(30))))], "y")
    with pytest.warns(UserWarning, match="'plan'.*'Z'.*coefficient of 0"):
        fg.fit(table[["plan"]], CODES, intercept=False).predict({"plan": "Z"})


NULL_CHUNKS = {
    "objects": pd.DataFrame({"c": [None] * 4}),
    "floats": pd.DataFrame({"c": [np.nan] * 4}),
    "arrow": pa.table({"c": pa.nulls(4)}),
    "polars": pl.DataFrame({"c": [None] * 4}),
}
LATER_VALUES = {
    "text": np.array(["u", "v", "w"])[CODES],
    "numbers": 2.0 * CODES,
    "dates": np.datetime64("1970-01-01") + CODES,
}


@pytest.mark.parametrize("null_type", NULL_CHUNKS)
@pytest.mark.parametrize("value_kind", LATER_VALUES)
@pytest.mark.parametrize("hash_bits", [None, 6])
def test_trainer_infers_type_of_initially_null_column(null_type, value_kind, hash_bits, tmp_path):
    trainer = fg.Trainer(missing="indicator", hash_bits=hash_bits)
    trainer.partial_fit(NULL_CHUNKS[null_type], [9.0] * 4)
    table = {"c": LATER_VALUES[value_kind]}
    assert np.isfinite(trainer.predict(table)).all()
    pickled_schema = pickle.dumps(trainer.result.schema)
    with pytest.raises(ValueError, match="y holds NaN"):
        trainer.partial_fit(table, np.nan * CODES)
    assert pickle.dumps(trainer.result.schema) == pickled_schema
    for model in trainer, save_and_load(trainer, tmp_path):
        model = save_and_load(model.partial_fit(table, CODES), tmp_path)
        assert_allclose(model.predict(table), CODES, atol=1e-4)
        assert_allclose(model.predict(NULL_CHUNKS[null_type]), 9, atol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"hash_bits": 8}, {"bounds": {"x": (0, None)}}], ids=str)
def test_initially_null_columns_add_levels_to_crosses(X, settings, tmp_path):
    table = pd.DataFrame({"x": X[:, 0], "z": X[:, 1], "shop": np.where(X[:, 2] > 0, "p", "q")})
    table["plan"] = np.array(list("ABC"))[np.arange(len(X)) % 3]
    table["y"] = (table.plan == "B") * (table.x + table.z + (table.shop == "p"))
    crosses = [("plan", "x"), ("z", "plan"), ("shop", "plan"), ("z", "shop")]
    trainer = fg.Trainer(missing="indicator", crosses=crosses, **settings)
    trainer.partial_fit(table[:4].assign(plan=None, z=None, y=0), "y")
    trainer.partial_fit(table[:4].assign(z=None, plan="A", y=0), "y")
    trainer = save_and_load(trainer, tmp_path).partial_fit(table, "y")
    assert_allclose(save_and_load(trainer, tmp_path).predict(table), table.y, atol=1e-3)


def test_levels_after_a_null_chunk_are_sorted():
    trainer = fg.Trainer(categorical="c", missing="indicator").partial_fit({"c": [None]}, [1])
    trainer.partial_fit({"c": list("CBA")}, [1, 2, 3])
    assert trainer.result.features == ["c=A", "c=B", "c=C", "c=(missing)"]
    assert_allclose(trainer.predict({"c": list("CBA")}), [1, 2, 3], atol=1e-6)
