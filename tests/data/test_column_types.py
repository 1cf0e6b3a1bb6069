"""The column types of every library, as features, targets, weights, offsets and groups."""

import datetime
import pickle
import uuid
from decimal import Decimal

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import fastgd as fg
from fastgd.data.targets import convert_to_group_codes
from fastgd.estimators import GDClassifier

pytestmark = pytest.mark.filterwarnings("ignore:.*converting a masked element to nan")

CODES = np.array([0, 1, 2, 2, 1, 1] * 3)
ROW_COUNT = len(CODES)
NULL_ROW = 4
# In New York, the first two are both 1:30 local time, because daylight saving time ends.
INSTANTS = [datetime.datetime(2021, 11, 7, hour, 30) for hour in (5, 6, 7)]
VALUES_BY_KIND = {
    "integers": [1, 2, 5],
    "long integers": [2**62, 2**62 + 1, 2**62 + 2],
    "fractions": [0.25, 1.5, 4.0],
    "booleans": [False, True, True],
    "text": ["a", "a text of over twelve bytes", "größer"],
    "instants": INSTANTS,
    "days": [datetime.date(2024, 2, day) for day in (27, 28, 29)],
    "durations": [datetime.timedelta(hours=hours) for hours in (1, 7, 30)],
    "uuids": [uuid.UUID(int=number) for number in (1, 2, 3)],
}
NUMERIC_KINDS = ("integers", "fractions", "booleans")


def make_masked_converter(dtype):
    def convert_values(values):
        filled_values = [values[0] if value is None else value for value in values]
        return np.ma.array(np.array(filled_values, dtype), mask=[value is None for value in values])

    return convert_values


def make_string_converter(sentinel):
    dtype = np.dtypes.StringDType(na_object=sentinel)
    return lambda values: np.array(
        [sentinel if value is None else value for value in values], dtype
    )


def make_pandas_converter(dtype, container=pd.Series):
    return lambda values: container(pd.Series(values, dtype=object).astype(dtype))


def make_polars_converter(dtype):
    return lambda values: pl.Series(values).cast(dtype)


def make_arrow_converter(arrow_type):
    return lambda values: pa.array(values).cast(arrow_type)


def make_decimal_converter(arrow_type):
    return lambda values: pa.array([value and Decimal(value) for value in values], arrow_type)


def make_extension_converter(arrow_type):
    return lambda values: arrow_type.wrap_array(pa.array(values).cast(arrow_type.storage_type))


def make_dictionary_converter(convert):
    def encode_values(values):
        unique_values = [value for value in dict.fromkeys(values) if value is not None]
        indices = [None if value is None else unique_values.index(value) for value in values]
        return pa.DictionaryArray.from_arrays(pa.array(indices, pa.uint8()), convert(unique_values))

    return encode_values


def make_run_end_converter(convert):
    def encode_values(values):
        run_ends = pa.array(range(2, len(values) + 2), pa.int16())
        return pa.RunEndEncodedArray.from_arrays(run_ends, convert(values))[1:]

    return encode_values


def make_arrow_dtype_converter(convert):
    return lambda values: pd.Series(pd.arrays.ArrowExtensionArray(convert(values)))


def make_zoned_index(values):
    return pd.DatetimeIndex(values, tz="UTC").tz_convert("America/New_York")


ARROW_CONVERTERS = {
    "integers": {
        "uint8": make_arrow_converter(pa.uint8()),
        "runs": make_run_end_converter(pa.array),
        "opaque": make_extension_converter(pa.opaque(pa.int32(), "count", "vendor")),
    },
    "long integers": {"int64": pa.array, "decimal": make_decimal_converter(pa.decimal128(20))},
    "fractions": {
        "float16": make_arrow_converter(pa.float16()),
        "runs of float16": make_run_end_converter(make_arrow_converter(pa.float16())),
        "decimal32": make_decimal_converter(pa.decimal32(5, 2)),
        "decimal64": make_decimal_converter(pa.decimal64(12, 3)),
        "decimal128": make_decimal_converter(pa.decimal128(20, 2)),
        "decimal256": make_decimal_converter(pa.decimal256(50, 2)),
    },
    "booleans": {"bool": pa.array, "bool8": make_extension_converter(pa.bool8())},
    "text": {
        "view": make_arrow_converter(pa.string_view()),
        "large": make_arrow_converter(pa.large_string()),
        "json": make_extension_converter(pa.json_()),
        "dictionary of views": make_dictionary_converter(make_arrow_converter(pa.string_view())),
        "runs of views": make_run_end_converter(make_arrow_converter(pa.string_view())),
        "runs of a dictionary": make_run_end_converter(make_dictionary_converter(pa.array)),
    },
    "instants": {
        "zoned": make_arrow_converter(pa.timestamp("ns", "Asia/Kolkata")),
        "runs": make_run_end_converter(make_arrow_converter(pa.timestamp("s"))),
    },
    "days": {"date64": make_arrow_converter(pa.date64()), "runs": make_run_end_converter(pa.array)},
    "durations": {
        "ns": make_arrow_converter(pa.duration("ns")),
        "s": make_arrow_converter(pa.duration("s")),
    },
    "uuids": {"uuid": pa.array, "runs": make_run_end_converter(pa.array)},
}
OTHER_CONVERTERS = {
    "integers": {
        "numpy masked": make_masked_converter(np.int16),
        "numpy big-endian": make_masked_converter(">i8"),
        "numpy masked scalars": lambda values: list(make_masked_converter(int)(values)),
        "pandas array": make_pandas_converter("UInt8", pd.array),
        "pandas index": make_pandas_converter("Int64", pd.Index),
        "polars Int128": make_polars_converter(pl.Int128),
        "polars UInt128": make_polars_converter(pl.UInt128),
    },
    "long integers": {
        "numpy masked": make_masked_converter(np.int64),
        "pandas": make_pandas_converter("Int64"),
        "polars Int128": make_polars_converter(pl.Int128),
    },
    "fractions": {
        "numpy float16": make_masked_converter(np.float16),
        "numpy longdouble": make_masked_converter(np.longdouble),
        "pandas float16": make_pandas_converter(np.float16),
        "pandas Float32": make_pandas_converter("Float32", pd.array),
        "pandas sparse": make_pandas_converter(pd.SparseDtype(float)),
        "pandas sparse zeros": lambda values: pd.arrays.SparseArray(
            np.array(values, float), fill_value=0
        ),
        "polars Float16": make_polars_converter(pl.Float16),
        "polars Decimal": make_polars_converter(pl.Decimal(10, 2)),
    },
    "booleans": {
        "numpy masked": make_masked_converter(bool),
        "pandas": make_pandas_converter("boolean"),
        "polars": pl.Series,
    },
    "text": {
        "numpy masked": make_masked_converter(str),
        "numpy StringDType nan": make_string_converter(np.nan),
        "numpy StringDType None": make_string_converter(None),
        "numpy StringDType object": make_string_converter(object()),
        "pandas Categorical": pd.Categorical,
        "pandas CategoricalIndex": pd.CategoricalIndex,
        "pandas array": make_pandas_converter("string[python]", pd.array),
        "pandas index": pd.Index,
        "polars Categorical": make_polars_converter(pl.Categorical),
        "polars Enum": make_polars_converter(pl.Enum(VALUES_BY_KIND["text"])),
        "polars Object": lambda values: pl.Series(values, dtype=pl.Object),
        "polars extension": lambda values: pl.Series(make_extension_converter(pa.json_())(values)),
    },
    "instants": {
        "numpy masked": make_masked_converter("M8[ns]"),
        "numpy scalars": lambda values: list(np.array(values, "M8[ns]")),
        "pandas index": make_zoned_index,
        "pandas array": lambda values: make_zoned_index(values).array,
        "polars": lambda values: pl.Series(make_zoned_index(values)),
    },
    "days": {"numpy masked": make_masked_converter("M8[D]"), "polars": pl.Series},
    "durations": {
        "numpy masked": make_masked_converter("m8[ns]"),
        "pandas index": pd.TimedeltaIndex,
        "polars": pl.Series,
    },
    "uuids": {"pandas": pd.Series, "polars": lambda values: pl.Series(values, dtype=pl.Object)},
}


def list_cases(kinds=VALUES_BY_KIND, with_arrow_dtypes=False):
    """Return a (kind of values, converter) parameter for each type."""
    cases = []
    for kind in kinds:
        converters = dict(OTHER_CONVERTERS[kind])
        for name, convert in ARROW_CONVERTERS[kind].items():
            converters[f"arrow {name}"] = convert
            if with_arrow_dtypes:
                converters[f"pandas arrow {name}"] = make_arrow_dtype_converter(convert)
        for name, convert in converters.items():
            cases.append(pytest.param(kind, convert, id=f"{kind}-{name}"))
    return cases


def make_values(kind, with_null=False):
    values = [VALUES_BY_KIND[kind][code] for code in CODES]
    if with_null:
        values[NULL_ROW] = None
    return values


def make_tables(column):
    """Return `column` in a dict, and in a table of its own library."""
    if isinstance(column, pa.Array):
        return [{"c": column}, pa.table({"c": pa.chunked_array([column])})]
    if isinstance(column, pl.Series):
        return [{"c": column}, pl.DataFrame({"c": column})]
    if isinstance(column, pd.Series):
        return [{"c": column}, column.to_frame("c")]
    return [{"c": column}]


def make_target(kind):
    """Return a target that is a function of the level."""
    return np.array([3.0 * VALUES_BY_KIND[kind].index(value) for value in make_values(kind)])


@pytest.mark.parametrize(("kind", "convert"), list_cases(with_arrow_dtypes=True))
@pytest.mark.parametrize("categorical", [None, "c"])
def test_feature_matches_python_objects(kind, convert, categorical):
    y = make_target(kind)
    for with_null in False, True:
        values = make_values(kind, with_null)
        settings = {"categorical": categorical, "missing": "indicator" if with_null else None}
        reference = fg.fit({"c": values}, y, l2=0.1, **settings)
        expected = reference.schema.encode({"c": values})
        for table in make_tables(convert(values)):
            schema = fg.fit(table, y, l2=0.1, **settings).schema
            for encoded in schema.encode(table), reference.schema.encode(table):
                assert_allclose(scipy.sparse.csr_array(encoded).toarray(), expected, rtol=1e-6)
        for row in 0, NULL_ROW:
            for table in make_tables(convert(values)[row : row + 1]):
                assert_allclose(reference.predict(table), reference.predict({"c": values})[row])
    for table in make_tables(convert(values)):
        with pytest.raises(ValueError, match=f"column 'c' has a missing value.* row {NULL_ROW}"):
            fg.fit(table, y, categorical=categorical)


@pytest.mark.parametrize(("kind", "convert"), list_cases())
@pytest.mark.parametrize("hash_bits", [None, 6])
def test_trainer_matches_python_objects(kind, convert, hash_bits):
    y = make_target(kind)
    for with_null in False, True:
        values = make_values(kind, with_null)
        settings = {"categorical": "c", "missing": "indicator", "hash_bits": hash_bits}
        reference = fg.Trainer(**settings).partial_fit({"c": values[:2]}, y[:2])
        reference.partial_fit({"c": values}, y).partial_fit({"c": values}, y)
        table = make_tables(convert(values))[-1]
        trainer = fg.Trainer(**settings).partial_fit(make_tables(convert(values)[:2])[-1], y[:2])
        trainer.partial_fit(table, y).partial_fit({"c": values}, y)
        assert len(trainer.result.coef) == len(reference.result.coef)
        assert_allclose(trainer.predict(table), reference.predict({"c": values}), atol=1e-6)


@pytest.mark.parametrize(("kind", "convert"), list_cases(NUMERIC_KINDS))
@pytest.mark.parametrize("keyword", ["y", "sample_weight", "offset"])
def test_target_weight_and_offset_match_float_arrays(kind, convert, keyword):
    x = np.cos(np.arange(ROW_COUNT))
    values = make_values(kind)
    arguments = {"y": np.sin(np.arange(ROW_COUNT))}
    expected = fg.fit(x, **arguments | {keyword: np.array(values, float)}).coef
    column = convert(values)
    assert_allclose(fg.fit(x, **arguments | {keyword: column}).coef, expected)
    assert_allclose(fg.fit({"x": x, "c": column}, **arguments | {keyword: "c"}).coef, expected)
    for table in make_tables(column)[1:]:
        assert_allclose(fg.fit(x, **arguments | {keyword: table}).coef, expected)
    column = convert(make_values(kind, with_null=True))
    with pytest.raises(ValueError, match=f"^{keyword} .*row {NULL_ROW}"):
        fg.fit(x, **arguments | {keyword: column})


@pytest.mark.parametrize(("kind", "convert"), list_cases(with_arrow_dtypes=True))
def test_group_codes_and_clusters_match_integers(kind, convert):
    expected = np.unique(make_target(kind), return_inverse=True)[1]
    column = convert(make_values(kind))
    assert_array_equal(convert_to_group_codes(column, "groups", ROW_COUNT), expected)
    x = np.cos(np.arange(ROW_COUNT))
    result = fg.fit(x, CODES)
    std_error = result.summary(x, CODES, cluster=expected).std_error
    assert_allclose(result.summary(x, CODES, cluster=column).std_error, std_error)
    with pytest.raises(ValueError, match=f"^groups has a m.* row {NULL_ROW}"):
        convert_to_group_codes(convert(make_values(kind, with_null=True)), "groups", ROW_COUNT)


@pytest.mark.parametrize(("kind", "convert"), list_cases(["integers", "booleans", "text"]))
def test_labels_match_python_objects(kind, convert):
    x = np.cos(np.arange(ROW_COUNT))
    values = [
        value if value == VALUES_BY_KIND[kind][0] else VALUES_BY_KIND[kind][1]
        for value in make_values(kind)
    ]
    expected = fg.fit(x, values, "logistic", l2=0.1)
    result = fg.fit(x, convert(values), "logistic", l2=0.1)
    assert result.classes.tolist() == expected.classes.tolist()
    assert result.score(x, convert(values)) == expected.score(x, values)
    values[NULL_ROW] = None
    with pytest.raises(ValueError, match=f"^y .*row {NULL_ROW}"):
        fg.fit(x, convert(values), "logistic")


@pytest.mark.parametrize(("kind", "convert"), list_cases())
def test_chunked_parquet_and_dask_fits_match_in_memory_fit(kind, convert, tmp_path):
    y = make_target(kind)
    values = make_values(kind, with_null=True)
    settings = {"categorical": "c", "missing": "indicator", "l2": 0.1}
    expected = fg.fit({"c": values}, y, **settings)
    table = make_tables(convert(values))[-1]
    sources = [[({"c": values[:1]}, y[:1]), (make_tables(convert(values)[1:])[-1], y[1:])]]
    if isinstance(table, pa.Table) and not str(table["c"].type).startswith(("run_end", "dict")):
        pq.write_table(table.append_column("y", [y]), tmp_path / "rows.parquet")
        sources.append(fg.from_parquet(tmp_path, "y"))
    for source in sources:
        assert_allclose(fg.fit(source, **settings).coef, expected.coef, atol=1e-6)
    if isinstance(table, pd.DataFrame):
        frame = dd.from_pandas(table.assign(y=y), 2)
        assert_allclose(fg.fit(frame, "y", **settings).coef, expected.coef, atol=1e-6)


UNSUPPORTED_COLUMNS = {
    "numpy complex": np.array([1j, 2]),
    "numpy bytes": np.array([b"a", b"b"]),
    "numpy structured": np.zeros(2, "i4,i4"),
    "numpy matrix": np.ones((2, 2)),
    "pandas complex": pd.Series([1j, 2]),
    "pandas MultiIndex": pd.MultiIndex.from_tuples([(1, 2), (3, 4)]),
    "pandas arrow list": pd.Series([[1], [2]], dtype=pd.ArrowDtype(pa.list_(pa.int8()))),
    "polars array": pl.Series([[1], [2]], dtype=pl.Array(pl.Int8, 1)),
    "polars struct": pl.Series([{"a": 1}, {"a": 2}]),
    "polars binary": pl.Series([b"a", b"b"]),
    "polars time": pl.Series([datetime.time(1), datetime.time(2)]),
    "arrow list view": pa.array([[1], [2]], pa.list_view(pa.int8())),
    "arrow map": pa.array([[(1, 2)], []], pa.map_(pa.int8(), pa.int8())),
    "arrow union": pa.UnionArray.from_sparse(pa.array([0, 0], pa.int8()), [pa.array([[1], [2]])]),
    "arrow binary view": pa.array([b"a", b"b"], pa.binary_view()),
    "arrow time": pa.array([1, 2], pa.time64("ns")),
    "arrow interval": pa.array([(1, 2, 3)] * 2, pa.month_day_nano_interval()),
    "arrow tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2))),
}


@pytest.mark.parametrize("name", UNSUPPORTED_COLUMNS)
def test_unsupported_type_error_names_the_column(name):
    y = [1.0, 2.0]
    models = [fg.fit({"c": values}, y) for values in ([1, 2], ["a", "b"])]
    models.append(fg.Trainer(hash_bits=4).partial_fit({"c": ["a", "b"]}, y))
    for table in make_tables(UNSUPPORTED_COLUMNS[name]):
        for categorical in None, "c":
            with pytest.raises(ValueError, match="column 'c'"):
                fg.fit(table, y, categorical=categorical)
    for table in make_tables(UNSUPPORTED_COLUMNS[name]) + make_tables(
        UNSUPPORTED_COLUMNS[name][:1]
    ):
        for model in models:
            with pytest.raises(ValueError, match="column 'c'"):
                model.predict(table)


@pytest.mark.parametrize("name", UNSUPPORTED_COLUMNS)
def test_unused_column_of_unsupported_type_is_ignored(name):
    model = fg.fit({"x": [1.0, 2.0]}, [2.0, 4.0])
    table = make_tables(UNSUPPORTED_COLUMNS[name][:1])[-1]
    if isinstance(table, pa.Table):
        table = table.append_column("x", [[3.0]])
    elif isinstance(table, pl.DataFrame):
        table = table.with_columns(x=3.0)
    else:
        table["x"] = [3.0]
    assert_allclose(model.predict(table), [6])


def test_integers_beyond_int64_are_distinct_levels():
    table = pl.DataFrame({"id": pl.Series([2**100 + int(code) for code in CODES], dtype=pl.Int128)})
    assert_allclose(fg.fit(table, CODES, categorical="id").predict(table), CODES, atol=1e-9)


def test_masked_column_is_not_modified():
    column = np.ma.masked_equal([1.0, -9.0, 3.0], -9)
    result = fg.fit({"x": column}, [1, 7, 3], missing="indicator")
    assert_array_equal(column.data, [1, -9, 3])
    assert_allclose(result.predict({"x": np.ma.masked}), [7])


def test_single_row_of_series_is_read_by_position():
    result = fg.fit({"x": [1.0, 2.0]}, [2.0, 4.0])
    assert_allclose(result.predict({"x": pd.Series([3.0], index=[9])}), [6])


@pytest.mark.parametrize("sparse_type", [scipy.sparse.csr_array, scipy.sparse.coo_matrix])
def test_sparse_targets_match_dense(X, sparse_type):
    labels = X[:, :2] + np.random.default_rng(5).logistic(size=(len(X), 2)) > 0
    sparse_labels = sparse_type(labels)
    expected = fg.fit(X, labels, "logistic", l2=0.01)
    result = fg.fit(X, sparse_labels, "logistic", l2=0.01)
    assert_array_equal(result.coef, expected.coef)
    assert result.score(X, sparse_labels) == expected.score(X, labels)
    assert_array_equal(fg.fit(X, sparse_labels).coef, fg.fit(X, labels).coef)
    chunked = fg.fit([(X, sparse_labels)], loss="logistic", l2=0.01)
    assert_allclose(chunked.coef, expected.coef, atol=1e-4)
    trainers = [fg.Trainer("logistic").partial_fit(X, y) for y in (labels, sparse_labels)]
    assert_array_equal(*(trainer.result.coef for trainer in trainers))
    estimators = [GDClassifier().fit(X, y) for y in (labels, sparse_labels)]
    assert estimators[1].score(X, sparse_labels) == estimators[0].score(X, labels)


def test_sparse_vector_and_sparse_blocks_are_accepted_as_targets(X, c):
    expected = fg.fit(X, c).coef
    for sparse_type in scipy.sparse.csr_array, scipy.sparse.coo_array, scipy.sparse.dok_array:
        assert_array_equal(fg.fit(X, sparse_type(c)).coef, expected)
    blocks = da.from_array(c[:, None], 70).map_blocks(scipy.sparse.csr_array)
    assert_allclose(fg.fit(da.from_array(X, 100), blocks).coef, expected, atol=1e-6)


def test_self_cross_squares_numeric_column_and_skips_categorical_column(X):
    table = pd.DataFrame({"x": X[:, 0], "plan": np.where(X[:, 1] > 0, "A", "B")})
    table["y"] = 3 * table.x**2 - table.x + (table.plan == "A")
    settings = {"crosses": [("x", "x"), ("plan", "plan")]}
    trainer = fg.Trainer(**settings).partial_fit(table, "y")
    chunked = fg.fit([table[:50], table[50:]], "y", **settings)
    for result in fg.fit(table, "y", **settings), chunked, trainer.result:
        assert result.features == ["x", "plan=A", "plan=B", "x:x"]
        assert_allclose(pickle.loads(pickle.dumps(result)).predict(table), table.y, atol=1e-5)
