"""Tables and predictions that are large enough to be split into shards."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy
from numpy.testing import assert_allclose, assert_array_equal

import fastgd as fg
from fastgd.data.block import convert_to_csr
from fastgd.data.dictionary_encoding import MIN_SHARDED_ROW_COUNT
from fastgd.data.schema import Encoding, Schema
from fastgd.runtime import thread_pool
from fastgd.runtime.thread_pool import use_thread_count

ROW_COUNT = MIN_SHARDED_ROW_COUNT + 7
CONVERTERS = {"pandas": pa.Table.to_pandas, "polars": pl.from_arrow, "arrow": pa.table}


def make_result(coef, schema=None):
    classes = np.arange(coef.shape[1] if coef.ndim == 2 else 2)
    intercept = np.linspace(0.5, 1, coef.shape[1]) if coef.ndim == 2 else 0.5
    history = np.empty(0)
    fields = coef, intercept, fg.losses.Logistic(), classes, 0.0, True, "", history, history
    return fg.Result(*fields, schema=schema)


def generate_table(level_count):
    """Return an Arrow table, and its design matrix with a missing level and a slope per level."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(ROW_COUNT)
    codes = rng.integers(1, level_count, ROW_COUNT)
    codes[-1] = 0  # This level occurs only in the last shard.
    codes[: ROW_COUNT // 4] = level_count  # The first shard has only missing values.
    text = pa.array([*(f"v{code:03}" for code in range(level_count)), None]).take(codes)
    table = pa.table({"x": x, "id": pa.chunked_array([text[:1000], text[1000:]])})
    one_hot = scipy.sparse.eye_array(level_count + 1, format="csr")[codes]
    return table, scipy.sparse.hstack([x[:, None], one_hot, one_hot * x[:, None]], "csr")


@pytest.mark.parametrize(("library", "level_count"), [("pandas", 2), ("polars", 2), ("arrow", 50)])
def test_threaded_encoding_equals_one_hot_matrix(library, level_count):
    table, expected = generate_table(level_count)
    X = CONVERTERS[library](table)
    with use_thread_count(16):
        schema = Schema.from_table(X, Encoding(crosses=(("id", "x"),), missing="indicator"))
        matrices = [schema.encode(X), schema.encode_codes(X, is_row_major=library == "pandas")]
    for matrix in matrices:
        assert not (convert_to_csr(matrix) - expected).count_nonzero()


def test_only_rows_of_positive_weight_need_a_level():
    ids = np.arange(ROW_COUNT) % 3
    ids[-2] = 3
    X = {"id": pd.Categorical(ids)}
    row_weights = (ids < 3) * 1.0
    with use_thread_count(3):
        schema = Schema.from_table(X, row_weights=row_weights)
        assert schema.features == ["id=0", "id=1", "id=2"]
        assert schema.encode_codes(X, False, row_weights=row_weights).codes[-1] == ids[-1]
        assert not schema.encode_codes(X, False)[-2].any()


@pytest.mark.parametrize("library", CONVERTERS)
def test_error_names_first_invalid_column_and_its_row(library):
    values = np.ones((3, 200_000))
    values[1, -1] = values[2, 0] = np.inf
    X = CONVERTERS[library](pa.table(dict(zip("abc", values, strict=True))))
    with use_thread_count(3), pytest.raises(ValueError, match="'b' holds inf at row 199999"):
        Schema.from_table(X).encode(X)


@pytest.mark.parametrize("output_shape", [(), (5,)])
@pytest.mark.parametrize("storage", ["C", "F", "float32", "int8", "csr"])
def test_sharded_predictions_are_exact_and_independent_of_thread_count(storage, output_shape):
    rng = np.random.default_rng(0)
    dense_X = rng.integers(-2, 3, (70_001, 20)).astype(float)
    if storage == "csr":
        X = scipy.sparse.csr_array(dense_X)
    else:
        X = np.asarray(dense_X, order=storage) if storage in "CF" else dense_X.astype(storage)
    result = make_result(rng.standard_normal((20, *output_shape)))
    offset = rng.standard_normal((len(dense_X), *output_shape))
    z = dense_X @ result.coef + result.intercept + offset
    class_scores = z if output_shape else np.c_[np.zeros(len(z)), z]
    expected_by_method = {
        result.decision_function: z,
        result.predict: class_scores.argmax(axis=1),
        result.predict_proba: scipy.special.softmax(class_scores, axis=1),
    }
    for method, expected in expected_by_method.items():
        with use_thread_count(1):
            actual = method(X, offset)
        assert_allclose(actual, expected, atol=1e-12)
        with use_thread_count(5):
            assert_array_equal(method(X, offset), actual, strict=True)


def test_prediction_rejects_nan_in_last_shard():
    X = np.ones((100_000, 10))
    X[-1, 3] = np.nan
    with use_thread_count(3), pytest.raises(ValueError, match="NaN at row 99999, column 3"):
        make_result(np.ones(10)).predict_proba(X)


def test_single_row_group_is_read_identically_on_any_thread_count(tmp_path):
    table, matrix = generate_table(2)
    pq.write_table(table, tmp_path / "rows.parquet")
    schema = Schema.from_table(table, Encoding(crosses=(("id", "x"),), missing="indicator"))
    result = make_result(np.arange(schema.feature_count) / 7, schema)
    scores = []
    for thread_count in 1, 4:
        with use_thread_count(thread_count):
            scores.append(result.decision_function(fg.from_parquet(tmp_path)))
    assert_array_equal(*scores)
    assert_allclose(scores[0], matrix @ result.coef + result.intercept, atol=1e-12)


def test_fit_on_one_thread_encodes_without_workers(monkeypatch):
    monkeypatch.setattr(thread_pool, "_get_thread_pool", None)
    rng = np.random.default_rng(0)
    X = {"x": rng.standard_normal(40_000), "id": pd.Categorical(rng.integers(3, size=40_000))}
    assert fg.fit(X, X["x"], l2=1e-3, threads=1).converged
