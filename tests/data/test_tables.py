"""Named columns, categories, crosses, missing values, dates and base levels, from any storage."""

import datetime
import pickle
import warnings
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd as fg


def split_rows(table):
    return [table[:40], table[40:41], table[41:]]


def write_parquet(table, directory):
    for index, chunk in enumerate(split_rows(table)):
        chunk.to_parquet(directory / f"{index}.parquet")
    return fg.from_parquet(directory)


STORAGE_CONVERTERS = {
    "pandas": lambda table, _: table,
    "polars": lambda table, _: pl.from_pandas(table),
    "arrow": lambda table, _: pa.Table.from_pandas(table, preserve_index=False),
    "dicts": lambda table, _: table.to_dict("records"),
    "chunks": lambda table, _: split_rows(table),
    "parquet": write_parquet,
    "dask": lambda table, _: dd.from_pandas(table, 3, sort=False),
}


@pytest.fixture(params=STORAGE_CONVERTERS)
def convert_storage(request, tmp_path, disable_chunk_cache):
    return lambda table: STORAGE_CONVERTERS[request.param](table, tmp_path)


@pytest.fixture
def table(X, y):
    rng = np.random.default_rng(0)
    plan = rng.choice(list("ABC"), 200, p=[0.2, 0.6, 0.2])
    zone = rng.choice([10, 20, 20, 30], 200)
    return pd.DataFrame(
        {"age": X[:, 0], "plan": plan, "zone": zone, "y": y + (plan == "A") * zone / 10}
    )


def solve_least_squares(columns, y):
    columns = np.column_stack([columns, np.ones(len(y))]).astype(float)
    return np.linalg.lstsq(columns, y)[0]


def test_combined_encodings_match_pandas_design_matrix(convert_storage, table, tmp_path):
    """In the first chunk, all values of `age` and `plan` are missing."""
    day = np.arange(200) % 17
    table = table.assign(w=1 + day % 3, o=np.cos(day), age=table.age.mask(table.index < 41))
    table["day"] = pd.to_datetime("2024-02-20").tz_localize("UTC") + pd.to_timedelta(day, "D")
    table["wait"] = pd.to_timedelta(day**2, "h")
    table.loc[:40, "plan"] = table.loc[150, "day"] = None
    result = fg.fit(
        convert_storage(table),
        "y",
        sample_weight="w",
        offset="o",
        categorical=["zone"],
        crosses=[("plan", "zone"), ("zone", "age")],
        missing="indicator",
        l2=0.01,
        tol=1e-12,
    )

    def impute_mean(values):
        return values.fillna(np.average(values.dropna(), weights=table.w[values.notna()]))

    plan = "plan=" + table.plan.fillna("(missing)")
    zone = "zone=" + table.zone.astype(str)
    days = pd.Series(19773.0 + day).mask(table.day.isna())
    numbers = {"age": impute_mean(table.age), "day": impute_mean(days), "wait": day**2 / 24}
    numbers |= {"age=(missing)": table.age.isna(), "day=(missing)": table.day.isna()}
    slopes = pd.get_dummies(zone + ":age").mul(numbers["age"], axis=0)
    levels = map(pd.get_dummies, (plan, zone, plan + ":" + zone))
    design = pd.concat([pd.DataFrame(numbers), *levels, slopes], axis=1).astype(float)
    assert sorted(result.features) == sorted(design)
    matrix = design[result.features].to_numpy()
    row_arguments = {"sample_weight": table.w, "offset": table.o}
    expected = fg.fit(matrix, table.y, l2=0.01, tol=1e-12, **row_arguments)
    assert_allclose(result.coef, expected.coef, atol=1e-5)
    result.save(tmp_path / ".model")
    for model in result, fg.load(tmp_path / ".model"), pickle.loads(pickle.dumps(result)):
        assert_allclose(
            model.predict(convert_storage(table)), expected.predict(matrix, table.o), atol=1e-4
        )
    score = result.score(convert_storage(table), "y", sample_weight="w")
    assert score == pytest.approx(expected.score(matrix, table.y, **row_arguments), abs=1e-5)


def test_multiple_targets_are_selected_by_column_name(convert_storage, table):
    result = fg.fit(convert_storage(table), ["y", "age"], l2=0.01)
    expected = fg.fit(table[["plan", "zone"]], table[["y", "age"]], l2=0.01)
    assert_allclose(result.coef, expected.coef, atol=1e-3)


def test_predict_reads_offset_column_unless_offset_is_passed(table):
    result = fg.fit(table, "y", offset="age", validation=table)
    assert result.validation_history[-1] == pytest.approx(result.objective)
    assert_allclose(result.predict(table) - result.predict(table, offset=0), table.age)
    with pytest.raises(ValueError, match=r"offset from the column 'age'.*offset="):
        result.predict(table.drop(columns="age"))


def test_predict_accepts_dicts_and_lists_of_dicts(table):
    result = fg.fit(table, "y", categorical="zone", missing="indicator", l2=0.01)
    rows = table[:3].to_dict("records")
    assert_allclose(result.predict(rows[1]), result.predict(table)[1:2])
    assert_allclose(result.predict(table[:3].to_dict("list")), result.predict(rows))
    incomplete_rows = [{"age": None, "plan": "A", "zone": 10}, {"plan": "A", "zone": 10.0}]
    assert_allclose(
        result.predict(incomplete_rows),
        result.predict(incomplete_rows[0] | {"age": table.age.mean()})[0],
    )
    with pytest.raises(ValueError, match=r"lacks.*'age'"):
        result.predict(incomplete_rows[1])


def test_all_date_types_are_converted_to_days():
    days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=5, unit="s")})
    result = fg.fit(days, 2.0 * np.arange(5))
    assert_allclose(result.coef, [2])
    noon = pd.Timestamp("2024-01-03 13:00", tz="Europe/Oslo")
    assert_allclose(result.predict({"day": noon}), [5])
    assert_allclose(result.predict(pl.DataFrame({"day": [datetime.date(2024, 1, 3)]})), [4])
    with pytest.raises(
        ValueError, match="column 'day' holds numbers, but the model was given dates"
    ):
        result.predict({"day": 20240103})


def test_default_base_level_is_the_most_frequent(convert_storage, table):
    result = fg.fit(convert_storage(table), "y", categorical="zone", base={"zone": 30}, tol=1e-12)
    dummies = pd.get_dummies(table.drop(columns="y"), columns=["plan", "zone"])
    expected = solve_least_squares(dummies.drop(columns=["plan_B", "zone_30"]), table.y)
    assert [result.features[j] for j in result.base] == ["plan=B", "zone=30"]
    assert not result.coef[result.base].any()
    assert_allclose([*np.delete(result.coef, result.base), result.intercept], expected, atol=1e-5)
    unseen_row, base_row = ({"age": 1, "plan": plan, "zone": 10} for plan in "ZB")
    with pytest.warns(UserWarning, match="column 'plan' has unseen levels"):
        assert result.predict(unseen_row) == result.predict(base_row)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("absent_pair", [None, ("B", 10), ("B", 20)])
def test_base_levels_make_design_with_crosses_full_rank(table, intercept, absent_pair):
    table = table[[pair != absent_pair for pair in zip(table.plan, table.zone, strict=True)]]
    crosses = [("plan", "zone"), ("age", "plan")]
    result = fg.fit(
        table, "y", categorical="zone", crosses=crosses, intercept=intercept, keep_path=True
    )
    full_design = result.schema.encode(table)
    reduced_design = np.column_stack(
        [np.delete(full_design, result.base, axis=1), np.ones((len(full_design), +intercept))]
    )
    assert (
        np.linalg.matrix_rank(reduced_design)
        == reduced_design.shape[1]
        == np.linalg.matrix_rank(full_design)
    )
    assert not result.coef[result.base].any()
    assert_allclose(
        result.predict(table),
        reduced_design @ np.linalg.lstsq(reduced_design, table.y)[0],
        atol=1e-3,
    )
    assert_array_equal(result.path[-1], [*result.coef, result.intercept])
    if absent_pair is None:
        pairs = [
            name
            for j, name in enumerate(result.features)
            if ":zone" in name and j not in result.base
        ]
        assert pairs == [f"plan={plan}:zone={zone}" for plan in "AC" for zone in (10, 30)]


def test_only_unpenalized_columns_have_a_base_level(table):
    result = fg.fit(table, "y", categorical="zone", l2=0.1, penalty_scale={"plan": 0})
    assert [result.features[j] for j in result.base] == ["plan=B"]
    assert fg.fit(table, "y", l2=0.1).base is None


def test_zero_weight_rows_add_no_levels(convert_storage, table):
    table = table.assign(w=(table.index >= 50) * 1.0, id=[f"r{n % 60}" for n in range(200)])
    table.loc[:49, "plan"] = "Z"
    result = fg.fit(convert_storage(table), "y", sample_weight="w", l2=0.01)
    expected = fg.fit(table[50:].drop(columns="w"), "y", l2=0.01)
    assert result.features == expected.features
    assert result.objective == pytest.approx(expected.objective)


EQUIVALENT_LEVEL_FACTORIES = {
    "large integers": lambda k: (pd.Categorical(2**62 + k), 2**62 + k),
    "single to double": lambda k: (np.float32((k + 1) / 3), (k + 1) / 3),
    "double to single": lambda k: (k / 10, np.float32(k / 10)),
    "floats to integers": lambda k: (k * 1.0, k.astype(np.uint8)),
    "times to dates": lambda k: (pd.to_datetime(k, unit="D"), pd.to_datetime(k, unit="D").date),
    "decimals": lambda k: ([Decimal(f"{n}.50") for n in k], k + 0.5),
    "durations": lambda k: (pd.to_timedelta(k, "h"),) * 2,
    "bins": lambda k: (pd.cut(k, 3),) * 2,
    "periods": lambda k: (pd.to_datetime(40 * k, unit="D").to_period("M"),) * 2,
}


@pytest.mark.parametrize("case_name", EQUIVALENT_LEVEL_FACTORIES)
@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table, pl.from_pandas])
def test_levels_match_by_value(case_name, convert):
    group = np.arange(30) % 3
    train_table, test_table = (
        pd.DataFrame({"k": k, "x": 0.5}) for k in EQUIVALENT_LEVEL_FACTORIES[case_name](group)
    )
    result = fg.fit(train_table, 10.0 * group, categorical="k")
    assert_allclose(result.predict(convert(test_table)), 10 * group, atol=1e-6)
    assert_allclose(result.predict(convert(test_table[2:3])), [20], atol=1e-6)
    chunks = [(train_table, 10.0 * group), (convert(test_table), 10.0 * group)]
    assert fg.fit(chunks, categorical="k").features == result.features


def test_conflicting_level_types_error_names_the_column():
    numbers, text = (pd.DataFrame({"k": pd.Categorical(k)}) for k in ([1, 2], ["1", "2"]))
    with pytest.raises(ValueError, match="column 'k' holds numbers in some chunks, and text"):
        fg.fit([(numbers, [1, 2]), (text, [1, 2])])
    with pytest.raises(ValueError, match="column 'k' contains 1 both as a number and as text"):
        fg.fit(pd.DataFrame({"k": pd.Categorical([1, "1"])}), [1, 2])
    with pytest.raises(ValueError, match="column 'k' must hold only numbers"):
        fg.fit(pd.DataFrame({"k": ["n/a", 1.5]}), [1, 2])
    result = fg.fit({"k": [2**62, 2**62 + 1]}, [1, 2], categorical="k")
    with pytest.raises(ValueError, match="column 'k' contains floats too large"):
        result.predict(pd.DataFrame({"k": [2.0**62]}))


@pytest.mark.parametrize(
    "convert_storage", ["pandas", "arrow", "chunks", "parquet", "dask"], indirect=True
)
def test_ordered_categoricals_preserve_level_order(convert_storage, table):
    table["plan"] = pd.Categorical(table.plan, list("CXAB"), ordered=True)
    assert fg.fit(convert_storage(table), "y").features[1:4] == ["plan=C", "plan=A", "plan=B"]
    result = fg.fit(convert_storage(table), "plan", "logistic", l2=0.01)
    assert result.classes.tolist() == list("CAB")
    as_text = fg.fit(table.astype({"plan": str}), "plan", "logistic", l2=0.01)
    assert_allclose(
        result.predict_proba(table), as_text.predict_proba(table)[:, [2, 0, 1]], atol=1e-3
    )


def test_null_in_arrow_dictionary_is_a_missing_value():
    column = pa.DictionaryArray.from_arrays([0, 1, 2, 0], ["a", None, "b"])
    table = pa.table({"k": pa.chunked_array([column, column[::-1]])})
    with pytest.raises(ValueError, match=r"'k' has a missing value.* row 1.*missing=.indicator"):
        fg.fit(table, np.arange(8))
    assert fg.fit(table, np.arange(8), missing="indicator").features == [
        "k=a",
        "k=b",
        "k=(missing)",
    ]


def test_predict_warns_when_all_levels_are_unseen(table):
    result = fg.fit(table, "y", l2=0.01)
    with pytest.warns(UserWarning, match="column 'plan'.*none of its values is a known level"):
        result.predict(table.assign(plan=table.plan.str.lower()))
    with warnings.catch_warnings(action="error"):
        result.predict(table[:2].assign(plan=["Y", "Z"]))
        result.predict(table.assign(plan=table.plan.replace({"A": "a", "B": "b"})))


def test_sparse_columns_are_not_densified(table):
    dummies = pd.get_dummies(table, columns=["zone"], sparse=True, dtype=float)
    result = fg.fit(dummies, "y", l2=0.01)
    assert result.schema.encode(dummies).nnz == 3 * len(table)
    expected = fg.fit(table, "y", categorical="zone", l2=0.01).objective
    assert result.objective == pytest.approx(expected)
    assert fg.fit(split_rows(dummies), "y", l2=0.01, cache_bytes=0).objective == pytest.approx(
        expected
    )


def test_frame_proxy_columns_are_matched_by_name(table):
    formulaic = pytest.importorskip("formulaic")
    result = fg.fit(formulaic.model_matrix("0 + age + zone", table), 2 * table.age + table.zone)
    reordered = formulaic.model_matrix("0 + zone + age", table)
    assert_allclose(result.predict(reordered), 2 * table.age + table.zone)


def test_misaligned_pandas_index_raises(table):
    X = table[["age"]]
    reversed_y = table.y[::-1]
    result = fg.fit(X, table.y)
    for call in (
        lambda: fg.fit(X, reversed_y),
        lambda: fg.fit(X.to_numpy(), table.y, sample_weight=reversed_y**2),
        lambda: fg.fit([(X, reversed_y)]),
        lambda: fg.Trainer().partial_fit(X, reversed_y),
        lambda: result.score(X, reversed_y),
        lambda: result.predict(X, offset=reversed_y),
    ):
        with pytest.raises(ValueError, match=r"index in another order.*\.loc.*to_numpy"):
            call()
    assert_array_equal(fg.fit(X, table.y.set_axis(range(100, 300))).coef, result.coef)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda table: fg.fit("rows.parquet", "y"), "from_parquet"),
        (lambda table: fg.fit(table, "y").predict("rows.csv"), "read_csv"),
        (lambda table: fg.fit("y ~ age", table), "no formula.*crosses="),
        (lambda table: fg.fit(table, "y ~ age"), "no formula"),
        (lambda table: fg.fit(table), "name its column"),
        (lambda table: fg.fit(table, "price"), "y names the column 'price', but X has only"),
        (lambda table: fg.fit(np.eye(2), "y"), "X is not a table"),
        (lambda table: fg.fit(table, "plan"), 'not text such as .*loss="logistic"'),
        (lambda table: fg.fit(table, "y", categorical=["y"]), "categorical names 'y'"),
        (lambda table: fg.fit(table, "y", crosses=("plan", "zone")), "crosses must list pairs"),
        (lambda table: fg.fit(table, "y", missing="drop"), "missing must be"),
        (lambda table: fg.fit(table, "y", base={"plan": "Z"}), "base gives 'Z'"),
        (lambda table: fg.fit(table, "y", base={"zone": 10}), "not a categorical column"),
        (lambda table: fg.fit(np.eye(2), [1, 2], categorical=[0]), "need X to be a table"),
    ],
)
def test_invalid_call_error_explains_correct_usage(table, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(table)


@pytest.mark.parametrize("settings", [{}, {"optimizer": fg.Adam(0.05), "epochs": 2}])
def test_coded_array_fit_matches_sparse_matrix_fit(table, settings):
    table["id"] = np.arange(200) % 70
    table_settings = {
        "categorical": ["id"],
        "crosses": [("id", "age")],
        "validation": table.assign(id=3),
    }
    result = fg.fit(table, "y", l2=0.01, **table_settings, **settings)
    expected = fg.fit(result.schema.encode(table), table.y, l2=0.01, **settings)
    assert result.objective == pytest.approx(expected.objective)
    assert_allclose(result.coef, expected.coef, atol=1e-3)
