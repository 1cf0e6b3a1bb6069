"""Offsets, weights and targets after a fit, and the alignment of row-aligned arguments."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import fastgd as fg
from fastgd.data.inputs import check_row_alignment

MISSING_OFFSET = r"pass offset= \(0 for none\)"


@pytest.fixture
def table(X, y):
    return pd.DataFrame(X, columns=[*"abc"]).assign(y=y, w=1.0 + np.arange(200) % 7)


@pytest.fixture
def targets(X):
    return pd.DataFrame({"north": X @ [1, 2, 3], "south": X @ [-4, 0, 1] + 5})


def fit_with_offset(entry_point, X, y, offset):
    match entry_point:
        case "auto":
            return fg.fit(X, y, offset=offset)
        case "optimizer":
            return fg.fit(X, y, offset=offset, optimizer=fg.SGD(0.01), validation=0.2, epochs=1)
        case "chunks":
            return fg.fit([(X, y, None, offset)], cache_bytes=0)
        case "trainer":
            return fg.Trainer().partial_fit(X, y, offset=offset).result
        case "search":
            return fg.search(X, y, {"l2": [1, 0.1]}, cv=2, scoring="r2", offset=offset).best


@pytest.mark.parametrize("entry_point", ["auto", "optimizer", "chunks", "trainer", "search"])
def test_offset_passed_by_value_is_required_for_prediction(X, y, entry_point):
    for offset in X[:, 0] ** 2, 1.5:
        model = fit_with_offset(entry_point, X, y, offset)
        for source in X, [(X, y)], da.from_array(X):
            with pytest.raises(ValueError, match=MISSING_OFFSET):
                model.predict(source)
        with pytest.raises(ValueError, match=MISSING_OFFSET):
            model.score(X, y)
        assert_allclose(model.predict(X, 0), X @ model.coef + model.intercept)
        assert model.score([(X, y, None, offset)]) == model.score(X, y, offset=offset)
    assert not fit_with_offset(entry_point, X, y, 0).requires_offset


def test_summary_and_validation_data_require_the_offset(X, y):
    offset = X[:, 0] ** 2
    with pytest.raises(ValueError, match=MISSING_OFFSET):
        fg.fit(X, y, offset=offset).summary(X, y)
    with pytest.raises(ValueError, match=MISSING_OFFSET):
        fg.fit(X, y, offset=offset, validation=(X, y))
    model = fg.fit(X, y, offset=offset, validation=(X, y, None, offset))
    assert model.validation_history[-1] == pytest.approx(model.objective)


def test_trainer_requires_the_offset_of_earlier_chunks_and_of_init(X, y, tmp_path):
    trainer = fg.Trainer().partial_fit(X, y).partial_fit(X, y, offset=X[:, 0])
    trainer.save(tmp_path / "trainer")
    for candidate in trainer, fg.load(tmp_path / "trainer"), fg.Trainer(init=trainer.result):
        row_count = candidate.rows
        with pytest.raises(ValueError, match=MISSING_OFFSET):
            candidate.partial_fit(X[:5], y[:5])
        assert candidate.partial_fit(X[:5], y[:5], offset=0).rows == row_count + 5


def test_failed_chunk_does_not_make_the_offset_required(X, y):
    trainer = fg.Trainer().partial_fit(X, y)
    with pytest.raises(ValueError, match="NaN"):
        trainer.partial_fit(X * np.nan, y, offset=1.0)
    assert not trainer.partial_fit(X, y).result.requires_offset


def test_divergence_error_result_requires_the_offset(X, y):
    with pytest.raises(fg.DivergenceError) as error_info:
        fg.fit(X, y, offset=1.0, optimizer=fg.SGD(1e3))
    assert error_info.value.result.requires_offset


def test_score_and_summary_reuse_named_columns(table, tmp_path):
    model = fg.fit(table, "y", sample_weight="w", offset="c")
    assert (model.target_names, model.weight_name, model.requires_offset) == (("y",), "w", False)
    expected_score = model.score(table[["a", "b"]], table.y, table.w, table.c)
    expected_std_errors = model.summary(table, "y", sample_weight="w").std_error
    table.to_parquet(tmp_path / "table.parquet")
    files = fg.from_parquet(tmp_path / "table.parquet")
    for source in table, [table[:70], table[70:]], files, dd.from_pandas(table, npartitions=2):
        assert model.score(source) == pytest.approx(expected_score, rel=1e-12)
        assert_allclose(model.summary(source).std_error, expected_std_errors)
    unweighted_score = model.score(table, sample_weight=1)
    assert model.score(table.drop(columns="w")) == pytest.approx(unweighted_score, rel=1e-12)
    assert unweighted_score != pytest.approx(expected_score, rel=1e-9)


def test_validation_data_reuses_named_weight_column(table):
    model = fg.fit(table, "y", sample_weight="w", validation=(table, "y"))
    assert model.validation_history[-1] == pytest.approx(model.objective)


def test_features_are_not_read_as_targets_with_the_same_labels(X, targets):
    model = fg.fit(pd.DataFrame(X), pd.DataFrame(targets.to_numpy()))
    with pytest.raises(ValueError, match="score needs y"):
        model.score(pd.DataFrame(X))


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_target_columns_are_matched_by_name(X, targets, convert):
    swapped_targets = convert(targets[["south", "north"]])
    expected = fg.fit(X, targets, validation=(X, swapped_targets))
    assert expected.validation_history[-1] == pytest.approx(0, abs=1e-12)
    assert expected.score(X, swapped_targets) == pytest.approx(1)
    assert expected.score(da.from_array(X, (64, 3)), swapped_targets) == pytest.approx(1)
    streamed_model = fg.fit([(X, targets), (X, swapped_targets)], cache_bytes=0)
    trained_model = fg.Trainer().partial_fit(X, targets).partial_fit(X, swapped_targets).result
    continued_model = fg.Trainer(init=expected).partial_fit(X, swapped_targets).result
    for model in streamed_model, trained_model, continued_model:
        assert model.target_names == ("north", "south")
        assert_allclose(model.coef, expected.coef, atol=1e-4)


def test_lists_of_target_names_and_offset_columns_are_matched_by_name(X, targets):
    table = pd.DataFrame(X, columns=[*"abc"]).join(targets)
    model = fg.fit(table, ["north", "south"])
    assert model.score(table, ["south", "north"]) == model.score(table) == pytest.approx(1)
    predictions = model.predict(table, offset=targets[["south", "north"]])
    assert_allclose(predictions, 2 * targets, atol=1e-9)
    with pytest.raises(ValueError, match=r"\['north', 'east'\].*\['north', 'south'\]"):
        model.score(table, targets.rename(columns={"south": "east"}))


def test_init_is_matched_to_the_targets_by_name(X, targets):
    initial_model = fg.fit(X, targets)
    model = fg.fit(X, targets[["south", "north"]], init=initial_model)
    assert model.start_objective in (None, pytest.approx(0, abs=1e-12))
    assert model.history[0] == pytest.approx(0, abs=1e-12)


def test_any_two_arguments_with_a_permuted_index_are_rejected(table):
    permuted_weights = table.w[::-1]
    relabeled_table = table.set_axis(table.index + 1000)
    check_row_alignment(
        {"X": relabeled_table, "y": table.y, "groups": permuted_weights.to_numpy(), "w": None}
    )
    with pytest.raises(ValueError, match="y and groups have the same pandas index"):
        check_row_alignment({"X": relabeled_table, "y": table.y, "groups": permuted_weights})
    with pytest.raises(ValueError, match=r"X\['a'\] and X\['w'\] have the same pandas index"):
        fg.fit({"a": table.a, "w": permuted_weights}, table.y.to_numpy())
    with pytest.raises(ValueError, match="y and sample_weight have the same pandas index"):
        fg.fit(da.from_array(table[["a"]].to_numpy()), table.y, sample_weight=permuted_weights)


@pytest.mark.parametrize("cache_bytes", [0, 1e9])
@pytest.mark.parametrize("level_count", [3, 40])
def test_optimizer_on_zero_weight_chunk_matches_in_memory_fit(
    table, c, cache_bytes, level_count, assert_same
):
    is_ignored = table.index < 50
    levels = np.where(is_ignored, table.index % 2 - 2, table.index % level_count)
    table = table.assign(w=table.w * ~is_ignored, y=np.where(is_ignored, 7, c), level=levels)
    settings = {"optimizer": fg.SGD(0.1), "order": "sequential", "epochs": 2}
    settings |= {"sample_weight": "w", "categorical": "level", "cache_bytes": cache_bytes}
    chunked_model = fg.fit([table[:50], table[50:120], table[120:]], "y", "logistic", **settings)
    assert_same(chunked_model, fg.fit(table, "y", "logistic", **settings))
