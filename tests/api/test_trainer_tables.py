"""`Trainer` on tables: new levels in later chunks, crosses, missing values and hashing."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fastgd as fg
from fastgd.data.hashing import Hashed
from fastgd.data.tables import Table
from tests.streams import fit_in_chunks, get_parameters


@pytest.fixture
def table(X):
    """Return a frame whose later rows contain new levels, and its target."""
    city = np.array(list("mzab"))[np.arange(200) % np.repeat([2, 3, 4, 4], 50)]
    target = X[:, 0] + 3.0 * (city == "a") - 2.0 * (city == "b")
    return pd.DataFrame({"city": city, "size": X[:, 0]}), target


def test_columns_are_matched_by_name_and_new_levels_are_added(table):
    frame, y = table
    trainer = fg.Trainer().partial_fit(frame[:50], y[:50])
    with pytest.raises(ValueError, match="'size'"):
        trainer.partial_fit(frame[50:].assign(size=np.nan), y[50:])
    assert trainer.result.features == ["city=m", "city=z", "size"]
    trainer.partial_fit(frame[50:100][["size", "city"]], y[50:100])
    trainer = pickle.loads(pickle.dumps(trainer))
    result = trainer.partial_fit(pl.from_pandas(frame[100:]), y[100:]).result
    assert result.features == ["city=a", "city=b", "city=m", "city=z", "size"]
    np.testing.assert_allclose(result.predict(frame), y, atol=1e-6)


def test_optimizer_result_is_equal_for_discovered_and_declared_levels(table):
    frame, y = table
    settings = {"optimizer": fg.Adam(0.1), "average": True, "batch_size": 5}
    discovered = fit_in_chunks(fg.Trainer(**settings), frame, y, 50).result
    declared = fit_in_chunks(
        fg.Trainer(**settings), frame.astype({"city": "category"}), y, 50
    ).result
    np.testing.assert_allclose(get_parameters(discovered), get_parameters(declared), atol=1e-12)


def test_training_continues_when_levels_exceed_newton_column_limit():
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 1000, 20_000)
    size = rng.normal(size=20_000)
    frame = pd.DataFrame({"id": ids.astype(str), "size": size})
    y = size + np.sin(ids)
    result = fit_in_chunks(fg.Trainer(), frame, y, 400).result
    assert len(result.coef) == 1001
    assert result.score(frame, y) > 0.95
    assert abs(result.coef).max() < 2  # Collinear levels do not inflate the coefficients.


@pytest.fixture
def orders():
    """Return a table with new ids in later rows, missing values, a target, weights and offsets."""
    rng = np.random.default_rng(0)
    row_count = 600
    shop = rng.integers(0, np.arange(row_count) // 100 + 2)
    plan = rng.integers(0, np.arange(row_count) // 300 + 2)
    size = rng.normal(size=row_count)
    table = pd.DataFrame({"shop": shop * 7 % 10, "plan": np.array(list("cab"))[plan], "size": size})
    table["exposure"] = rng.normal(size=row_count)
    table["w"] = rng.integers(1, 4, row_count)
    noise = rng.normal(0, 0.1, row_count)
    table["y"] = np.sin(shop * plan) + plan * size + table["exposure"] + noise
    table.loc[450::20, "plan"] = None
    return table


ENCODING = {
    "categorical": ["shop"],
    "crosses": [("shop", "plan"), ("size", "plan")],
    "missing": "indicator",
}
COLUMN_ROLES = {"y": "y", "sample_weight": "w", "offset": "exposure"}


def fit_table_in_chunks(trainer, table, after_chunk=lambda trainer: trainer):
    for start in range(0, len(table), 50):
        trainer = after_chunk(trainer.partial_fit(table[start : start + 50], **COLUMN_ROLES))
    return trainer


@pytest.mark.parametrize(
    "penalty", [{}, {"penalty_scale": {"shop": 5}, "bounds": {"plan": (0, 1)}}]
)
def test_least_squares_with_new_levels_matches_fit(orders, penalty):
    settings = {"l2": 0.01} | penalty | ENCODING
    trainer = fit_table_in_chunks(fg.Trainer(**settings), orders)
    optimum = fg.fit(orders, **COLUMN_ROLES, **settings)
    coef = dict(zip(trainer.result.features, trainer.result.coef, strict=True))
    assert [name for name in coef if name in optimum.features] == optimum.features
    np.testing.assert_allclose([coef[name] for name in optimum.features], optimum.coef, atol=2e-3)
    np.testing.assert_allclose(trainer.predict(orders), optimum.predict(orders), atol=2e-3)


@pytest.mark.parametrize("settings", [{}, {"hash_bits": 12}, {"optimizer": fg.SGD(0.05)}], ids=str)
def test_saving_between_chunks_preserves_results(orders, settings, tmp_path):
    def save_and_load(trainer):
        trainer.save(tmp_path / "model")
        return fg.load(tmp_path / "model")

    uninterrupted = fit_table_in_chunks(fg.Trainer(**settings, **ENCODING), orders)
    resumed = fit_table_in_chunks(fg.Trainer(**settings, **ENCODING), orders, save_and_load)
    assert resumed.result.schema == uninterrupted.result.schema
    assert resumed.progressive_loss == uninterrupted.progressive_loss
    np.testing.assert_array_equal(resumed.predict(orders), uninterrupted.predict(orders))
    assert uninterrupted.result.score(orders, "y") > 0.7


def test_failed_chunk_or_zero_weight_row_adds_no_level(table):
    frame, y = table
    trainer = fg.Trainer().partial_fit(frame[:50], y[:50])
    with pytest.raises(ValueError, match="y holds NaN"):
        trainer.partial_fit(frame[100:], np.nan * y[100:])
    with pytest.raises(ValueError, match="values such as 7, but the model's levels are like 'm'"):
        trainer.partial_fit(frame[100:].assign(city=7), y[100:])
    trainer.partial_fit(frame[100:], y[100:], sample_weight=frame["city"][100:] != "a")
    assert trainer.result.features == ["city=b", "city=m", "city=z", "size"]
    features = trainer.result.schema.encode(frame[frame["city"] != "a"])
    trainer.partial_fit(
        features, y[frame["city"] != "a"]
    )  # An array's columns are matched by index.
    np.testing.assert_allclose(trainer.predict(features), y[frame["city"] != "a"], atol=1e-6)


def test_column_capacity_grows_geometrically():
    trainer = fg.Trainer()
    capacities = set()
    for start in range(0, 64_000, 1000):
        ids = {"id": np.arange(start, start + 1000).astype(str)}
        capacities.add(trainer.partial_fit(ids, np.ones(1000)).__getstate__()["columns"])
    assert len(trainer.result.coef) == 64_000 and len(capacities) <= 7


def compute_hash_codes(table, *names):
    [entries] = Hashed(20, ((names, None),), nullable=True).compute_entries(Table(table))
    return entries.codes.tolist()


def test_hash_codes_match_released_values():
    table = {
        "a": ["", "Oslo", "größer", None],
        "b": [0, -7, 2**63 - 1, 12],
        "c": [0.1, 2.0, 1e30, 3],
    }
    assert compute_hash_codes(table, "a") == [888112, 95470, 359477, 389788]
    assert compute_hash_codes(table, "b") == [981828, 746913, 450949, 527695]
    assert compute_hash_codes(table, "c") == [976019, 329564, 688477, 855500]
    assert compute_hash_codes(table, "a", "b") == [367011, 1038120, 565915, 314555]


@pytest.mark.parametrize(
    ("values", "dtypes"),
    [
        (["a", "", "größer", "a"], [object, "string", "category", pd.ArrowDtype(pa.string())]),
        (["a", None, "b", "b"], [object, "string", "category"]),
        ([5, -(2**31), 0, 10], [np.int32, float, "Int64", "category", str]),
        ([0.1, 2.5, 3.0, None], [np.float32]),
        ([datetime.date(2020, 1, day) for day in (1, 2, 3, 1)], ["datetime64[ns]"]),
    ],
    ids=["text", "missing", "integers", "floats", "dates"],
)
def test_equal_values_have_equal_hashes_across_dtypes(values, dtypes):
    table = {"v": values}
    chunked_column = pa.chunked_array([pa.array(values[:1] * 3 + values[:2])[3:], values[2:]])
    equivalent_tables = [pd.DataFrame(table), pl.DataFrame(table), pa.table({"v": chunked_column})]
    equivalent_tables += [pd.DataFrame(table).astype(dtype) for dtype in dtypes]
    for equivalent_table in [*equivalent_tables, [{"v": value} for value in values]]:
        assert compute_hash_codes(equivalent_table, "v") == compute_hash_codes(table, "v")
    assert len(set(compute_hash_codes(table, "v"))) == len(set(values))


def test_hashed_ids_match_exact_loss_with_fixed_coefficient_count():
    rng = np.random.default_rng(0)
    user = rng.integers(0, 700, 20_000)
    item = rng.integers(0, 5, 20_000)
    table = pd.DataFrame({"user": user.astype(str), "item": item.astype(str)})
    clicks = 2 * np.sin(user) + np.cos(item) + rng.logistic(size=len(user)) > 0
    exact, hashed = (
        fit_in_chunks(fg.Trainer("logistic", [False, True], hash_bits=bits), table, clicks, 1000)
        for bits in (None, 16)
    )
    assert len(hashed.result.coef) == 2**16
    assert hashed.progressive_loss == pytest.approx(exact.progressive_loss, rel=0.01)
    assert hashed.progressive_loss < 0.62
    row_probabilities = pickle.loads(pickle.dumps(hashed.result)).predict_proba(
        table.iloc[3].to_dict()
    )
    np.testing.assert_allclose(row_probabilities, hashed.predict_proba(table)[3:4])
    with pytest.raises(ValueError, match="hash_bits needs X to be a table"):
        fg.Trainer(hash_bits=8).partial_fit(np.ones((2, 2)), [1, 2])


@pytest.mark.parametrize("optimizer", ["auto", fg.SGD(0.01)], ids=str)
def test_base_levels_preserve_scores_of_known_levels(table, optimizer):
    frame, y = table
    default_trainer = fg.Trainer(optimizer=optimizer)
    trainer_with_base = fg.Trainer(optimizer=optimizer, base={"city": "b"})
    for row_slice, base_features in [(slice(0, 60), []), (slice(60, None), ["city=b"])]:
        expected = default_trainer.partial_fit(frame[row_slice], y[row_slice]).result
        result = trainer_with_base.partial_fit(frame[row_slice], y[row_slice]).result
        base_indices = [] if result.base is None else result.base
        assert [result.features[j] for j in base_indices] == base_features
        assert not result.coef[base_indices].any()
        np.testing.assert_allclose(
            result.predict(frame[row_slice]), expected.predict(frame[row_slice])
        )
        trainer_with_base = pickle.loads(pickle.dumps(trainer_with_base))
    with pytest.raises(ValueError, match="'size', which is not a categorical"):
        fg.Trainer(base={"size": 1}).partial_fit(frame, y)
