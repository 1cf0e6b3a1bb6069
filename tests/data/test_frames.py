"""pandas, Polars and Arrow tables in `fit` and `predict`."""

import datetime
import decimal
import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd as fg
from fastgd.data import series
from fastgd.data.schema import Schema

CONVERTERS = {
    "pandas": lambda frame: frame,
    "pandas-objects": lambda frame: frame.astype(object),
    "pandas-nullable": lambda frame: frame.convert_dtypes(),
    "pandas-arrow": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "arrow-batch": lambda frame: pa.RecordBatch.from_pandas(frame, preserve_index=False),
    "arrow-chunked": lambda frame: split_arrow_chunks(
        pa.Table.from_pandas(frame, preserve_index=False)
    ),
}


def split_arrow_chunks(table):
    return pa.concat_tables([table[:70], table[70:]])


@pytest.fixture(params=CONVERTERS)
def convert(request):
    return CONVERTERS[request.param]


@pytest.fixture
def frame(X):
    rng = np.random.default_rng(3)
    return pd.DataFrame(
        {
            "size": 100 * X[:, 0],
            "city": rng.choice(["Oslo", "Bern", "Lima"], len(X)),
            "rooms": (3 * X[:, 1]).astype(int),
            "grade": pd.Categorical(rng.choice(["b", "a"], len(X)), ["b", "unused", "a"]),
            "garden": X[:, 2] > 0,
        }
    )


def encode_one_hot(frame, result):
    """Return the one-hot encoding of `frame` by pandas, in the order of `result.features`."""
    dummies = pd.get_dummies(frame, prefix_sep="=", dtype=float)
    return dummies.reindex(columns=result.features, fill_value=0).to_numpy(float)


def test_table_fit_matches_one_hot_matrix_fit(convert, frame, y):
    result = fg.fit(convert(frame), y, l2=0.01)
    cities = ["city=Bern", "city=Lima", "city=Oslo"]
    assert result.features == ["size", *cities, "rooms", "grade=a", "grade=b", "garden"]
    expected = fg.fit(encode_one_hot(frame, result), y, l2=0.01)
    assert_allclose(result.coef, expected.coef, atol=1e-6)
    assert_allclose(
        result.predict(convert(frame)), expected.predict(encode_one_hot(frame, result)), atol=1e-5
    )
    assert_allclose(result.predict(convert(frame[3:4])), result.predict(frame)[3:4])
    assert result.predict(convert(frame[:0])).shape == (0,)


def test_high_cardinality_column_is_encoded_as_sparse(frame, y):
    frame["street"] = [f"s{row % 90}" for row in range(len(frame))]
    result = fg.fit(frame, y, l2=0.01)
    assert result.schema.encode(frame).nnz == frame.size
    assert result.objective == pytest.approx(
        fg.fit(encode_one_hot(frame, result), y, l2=0.01).objective
    )
    frame.loc[:9, "street"] = "new"
    assert_allclose(
        result.predict(frame), encode_one_hot(frame, result) @ result.coef + result.intercept
    )


def test_columns_are_matched_by_name(convert, frame, y):
    for table in frame, frame[["size", "rooms"]].astype(float):
        result = fg.fit(table, y, l2=0.01)
        reordered_table = table[table.columns[::-1]].assign(extra=datetime.date(2020, 1, 1))
        assert_allclose(result.predict(convert(reordered_table)), result.predict(table))
        assert_allclose(result.predict(convert(table[table.columns[::-1]])), result.predict(table))
        with pytest.raises(ValueError, match=r"lacks.*'rooms'"):
            result.predict(convert(table.drop(columns="rooms")))


def test_unseen_level_has_zero_coefficient(convert, frame, y):
    result = fg.fit(frame, y, l2=0.01)
    known_scores, unseen_scores = (
        result.predict(convert(frame.assign(city=name))) for name in ("Bern", "Kyiv")
    )
    assert_allclose(known_scores - unseen_scores, result.coef[result.features.index("city=Bern")])


def test_validation_and_init_match_columns_by_name(frame, y):
    reversed_frame = frame[frame.columns[::-1]]
    initial_result = fg.fit(frame, y, l2=0.01)
    no_update_settings = {"optimizer": fg.SGD(1e-300), "epochs": 1}
    warm_started_result = fg.fit(
        reversed_frame, y, init=initial_result, validation=(frame, y), **no_update_settings
    )
    assert_allclose(warm_started_result.predict(frame), initial_result.predict(frame))
    assert warm_started_result.validation_history[0] == pytest.approx(warm_started_result.objective)


@pytest.mark.parametrize("column", ["size", "city", "rooms", "grade", "garden"])
@pytest.mark.parametrize("row_count", [200, 8])
def test_missing_value_error_names_column_and_row(convert, frame, y, column, row_count):
    result = fg.fit(frame, y, l2=0.01)
    frame = frame.astype({"rooms": "Int64", "garden": "boolean"})[:row_count]
    frame.loc[7, column] = None
    for function in (lambda X: fg.fit(X, y[:row_count])), result.predict:
        with pytest.raises(ValueError, match=f"column '{column}' has a missing value.* row 7"):
            function(convert(frame))


@pytest.mark.parametrize("value", [datetime.time(9), [1, 2], np.inf])
@pytest.mark.parametrize("library", ["pandas", "pandas-objects", "polars", "arrow"])
def test_invalid_column_error_names_the_column(frame, y, library, value):
    with pytest.raises(ValueError, match="column 'invalid'"):
        fg.fit(CONVERTERS[library](frame.assign(invalid=[value] * len(y))), y)


def test_type_mismatch_in_predict_names_the_column(convert, frame, y):
    result = fg.fit(frame, y, l2=0.01)
    with pytest.raises(ValueError, match="column 'size' holds text"):
        result.predict(convert(frame.assign(size="large")))
    with pytest.raises(ValueError, match="column 'city' holds values such as 3"):
        result.predict(convert(frame.assign(city=3)))


def test_categoricals_accept_integer_and_interval_levels(X, y):
    table = pd.DataFrame({"hour": pd.Categorical(np.arange(200) % 3), "bin": pd.cut(X[:, 0], 2)})
    result = fg.fit(table, y, l2=0.01)
    assert result.features[:3] == ["hour=0", "hour=1", "hour=2"]
    assert_allclose(result.predict(table.astype({"hour": float})), result.predict(table))
    assert Schema.from_json(json.loads(json.dumps(result.schema.to_json()))) == result.schema


def test_decimal_column_is_numeric():
    table = pd.DataFrame({"price": [decimal.Decimal("1.5"), decimal.Decimal("2.25")]})
    for X in table, pa.table(table), pl.from_pandas(table):
        assert_array_equal(Schema.from_table(X).encode(X), [[1.5], [2.25]])


def test_homogeneous_frame_is_not_copied(X):
    table = pd.DataFrame(X.astype(np.float32))
    assert np.shares_memory(Schema.from_table(table).encode(table), table[0].to_numpy())


def test_array_and_table_columns_are_matched_by_position(X, y):
    table = pl.DataFrame(X, schema=list("abc"))
    assert_allclose(fg.fit(table, y).predict(X), fg.fit(X, y).predict(table))


def test_repr_lists_feature_names_after_pickling(frame, y):
    result = pickle.loads(pickle.dumps(fg.fit(frame, y, l2=0.01)))
    line = next(line for line in repr(result).splitlines() if "city=Lima" in line)
    assert float(line.split()[-1]) == pytest.approx(result.coef[2], rel=1e-4)


def test_level_count_above_limit_raises(monkeypatch, convert, frame, y):
    monkeypatch.setattr(series, "MAX_LEVELS", 2)
    with pytest.raises(ValueError, match="column 'city' has more than 2 levels"):
        fg.fit(convert(frame), y)


def test_lazy_frame_raises_type_error(frame, y):
    with pytest.raises(TypeError, match="collect"):
        fg.fit(pl.from_pandas(frame).lazy(), y)


@pytest.mark.parametrize("levels", [[], ["a", "a"], [["a"]], "a"])
def test_schema_with_invalid_levels_raises(levels):
    with pytest.raises(ValueError, match="schema"):
        Schema.from_json([{"name": "x", "levels": levels}])


def test_float_features_around_target_column_match_array_fit(convert, X, y):
    frame = pd.DataFrame({"^a$": X[:, 0], "y": y, "b": X[:, 1], "c": X[:, 2]})
    result = fg.fit(convert(frame), "y")
    assert result.features == ["^a$", "b", "c"]
    assert_allclose(result.coef, fg.fit(X, y).coef)
    frame.loc[3, "b"] = np.nan
    with pytest.raises(ValueError, match=r"'b'.* row 3"):
        fg.fit(convert(frame), "y")
