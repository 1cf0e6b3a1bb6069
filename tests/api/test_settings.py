"""Settings are normalized on entry, and a `Trainer` applies them from its first chunk on."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd as fg
from fastgd.estimators import GDClassifier
from fastgd.settings import Settings, normalize_settings


@pytest.fixture
def table(X):
    row_indices = np.arange(200)
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "plan": np.array([*"pqr"])[row_indices % 3]})
    return table.assign(
        shop=row_indices % 4,
        y=X[:, 0] * X[:, 1] + (row_indices % 3 == 1) * 4 + (row_indices % 4 == 2),
    )


def test_iterators_and_sets_become_reusable_values():
    stop = fg.stopping.GradientNorm(1e-3)
    keywords = {
        "categorical": {"z", "k", "m"},
        "crosses": (iter(pair) for pair in ["ab", "cd"]),
        "penalty_scale": iter([1.0, 2.0]),
        "bounds": iter([None, (high for high in (3, None))]),
        "stop": iter([stop]),
    }
    settings = Settings(**keywords)
    assert settings.categorical == ("k", "m", "z")
    assert settings.crosses == (("a", "b"), ("c", "d"))
    assert settings.penalty_scale.tolist() == [1, 2]
    assert settings.bounds[0] is None and settings.bounds[1].tolist() == [3, None]
    assert settings.stop == (stop,)


def test_normalization_is_idempotent_without_copying():
    keywords = {"class_weight": {0: 2}, "init": ([[1.0], [2.0]], [0]), "penalty_scale": [1, 2]}
    normalized = normalize_settings(keywords)
    renormalized = normalize_settings(normalized)
    assert all(renormalized[name] is normalized[name] for name in keywords)


def test_compare_passes_iterator_setting_to_both_fits(table):
    comparison = fg.compare(table[["a", "b", "y"]], "y", crosses=iter([("a", "b")]))
    assert comparison.compiled.features == comparison.reference.features == ["a", "b", "a:b"]


def test_a_set_of_numbers_is_rejected():
    with pytest.raises(TypeError, match="penalty_scale cannot be a set"):
        Settings(penalty_scale={1.0, 2.0})


def test_later_changes_to_the_arguments_have_no_effect(table):
    def make_keywords():
        return {
            "categorical": ["shop"],
            "crosses": [["a", "b"]],
            "bounds": {"a:b": [0, 0.5]},
            "penalty_scale": {"b": np.array([3.0])},
            "l2": 0.1,
        }

    keywords = make_keywords()
    trainer = fg.Trainer(**keywords)
    keywords["categorical"].clear()
    keywords["crosses"][0][1] = "plan"
    keywords["bounds"]["a:b"][1] = 0.1
    keywords["penalty_scale"]["b"][0] = 0
    expected = fg.Trainer(**make_keywords()).partial_fit(table, "y")
    assert_array_equal(trainer.partial_fit(table, "y").result.coef, expected.result.coef)


@pytest.mark.parametrize("first_chunk_size", [0, 100])
@pytest.mark.parametrize("labels", [["a", "b", "c"], [0, 1, 2], None])
def test_series_setting_is_matched_identically_after_trainer_is_saved(
    X, y, tmp_path, labels, first_chunk_size
):
    features = X if labels is None else pd.DataFrame(X, columns=labels)
    scale = pd.Series([0.0, 1.0, 9.0], (labels or [*"abc"])[::-1])
    high = pd.Series([0.2, np.inf, np.inf], scale.index)
    trainer = fg.Trainer(l2=0.5, penalty_scale=scale, bounds=(None, high))
    trainer.partial_fit(features[:first_chunk_size], y[:first_chunk_size]).save(
        tmp_path / "trainer"
    )
    order = slice(None, None, 1 if labels is None else -1)
    expected = fg.Trainer(
        l2=0.5, penalty_scale=scale.values[order], bounds=(None, high.values[order])
    )
    expected.partial_fit(X[:first_chunk_size], y[:first_chunk_size]).partial_fit(X[100:], y[100:])
    for restored in fg.load(tmp_path / "trainer"), pickle.loads(pickle.dumps(trainer)):
        assert_allclose(
            restored.partial_fit(features[100:], y[100:]).result.coef, expected.result.coef
        )


@pytest.mark.parametrize(
    "encoding",
    [
        {"crosses": [("a", "b"), ("plan", "a")]},
        {"crosses": [("plan", "shop")], "categorical": "shop"},
        {"missing": "indicator"},
    ],
)
@pytest.mark.parametrize("hash_bits", [None, 6])
def test_a_trainer_with_init_applies_its_encoding(table, encoding, hash_bits, tmp_path):
    initial = fg.Trainer(hash_bits=hash_bits).partial_fit(table, "y").result
    if "missing" in encoding:
        table = table.assign(a=table.a.where(table.a < 1), plan=table.plan.where(table.b < 1))
    trainer = fg.Trainer(init=initial, **encoding).partial_fit(table, "y")
    expected = fg.Trainer(hash_bits=hash_bits, **encoding).partial_fit(table, "y")
    assert trainer.result.features == expected.result.features
    trainer.save(tmp_path / "trainer")
    assert_array_equal(fg.load(tmp_path / "trainer").predict(table), trainer.predict(table))


def test_a_trainer_with_init_keeps_the_levels_and_coefficients_of_init(table):
    encoding = {"categorical": "shop", "crosses": [("plan", "shop")]}
    initial = fg.fit(table, "y", l2=1e-3, **encoding)
    chunk = table[:1].assign(y=initial.predict(table[:1]), extra=0.0)
    crosses = [("shop", "plan"), ("a", "extra")]
    trainer = fg.Trainer(init=initial, crosses=crosses, missing="indicator").partial_fit(chunk, "y")
    assert {"a:extra", "plan=(missing)", *initial.features} <= set(trainer.result.features)
    assert_allclose(trainer.predict(table.assign(extra=0.0)), initial.predict(table), atol=1e-9)
    without_crosses = fg.Trainer(init=initial, crosses=[]).partial_fit(table, "y")
    assert not without_crosses.result.schema.crosses


@pytest.mark.parametrize("optimizer", ["auto", fg.SGD(0.05)])
def test_settings_may_name_a_level_of_a_later_chunk(table, tmp_path, optimizer):
    trainer = fg.Trainer(
        optimizer=optimizer,
        crosses=[("plan", "a")],
        bounds={"plan=q": (0.25, 0.5), "plan=q:a": (-2, -1)},
        l2=1e-3,
        penalty_scale={"plan=r": 0},
    )
    trainer.partial_fit(table[table.plan == "p"], "y").save(tmp_path / "trainer")
    result = fg.load(tmp_path / "trainer").partial_fit(table, "y").result
    coef = dict(zip(result.features, result.coef, strict=True))
    assert 0.25 <= coef["plan=q"] <= 0.5 and -2 <= coef["plan=q:a"] <= -1
    assert result.penalty_scale[result.features.index("plan=r")] == 0


def test_settings_may_name_a_level_of_a_column_that_starts_with_nulls(table):
    settings = {"bounds": {"plan=q": (0.25, 0.5)}, "penalty_scale": {"plan=r": 0}, "l2": 1e-3}
    trainer = fg.Trainer(missing="indicator", **settings)
    trainer.partial_fit(table[:5].assign(plan=None), "y")
    with pytest.raises(ValueError, match="not among the columns"):
        trainer.partial_fit(table.assign(plan=1.5), "y")
    result = trainer.partial_fit(table, "y").result
    assert trainer.rows == 205
    assert 0.25 <= result.coef[result.features.index("plan=q")] <= 0.5


@pytest.mark.parametrize("first_plan", ["p", None])
def test_base_may_name_a_level_of_a_later_chunk(table, first_plan):
    trainer = fg.Trainer(missing="indicator", base={"plan": "r"})
    assert trainer.partial_fit(table[:5].assign(plan=first_plan), "y").result.base is None
    result = trainer.partial_fit(table, "y").result
    assert [result.features[index] for index in result.base] == ["plan=r"]


@pytest.mark.parametrize("name", ["plna=q", "a=q", "plan:b"])
def test_a_name_that_no_chunk_can_add_is_rejected(table, name):
    with pytest.raises(ValueError, match="not among the columns"):
        fg.Trainer(bounds={name: (0, 1)}).partial_fit(table, "y")


def test_base_on_a_penalized_column_warns_at_the_first_chunk(table):
    trainer = fg.Trainer(l2=0.1, base={"plan": "p"})
    with pytest.warns(UserWarning, match="base names 'plan'"):
        trainer.partial_fit(table, "y")
    assert trainer.rows == len(table)


def test_a_version_2_trainer_with_an_ignored_base_continues(table):
    state = fg.Trainer(l2=0.1).partial_fit(table, "y").__getstate__() | {"version": 2}
    state["settings"]["base"] = {"plan": "p"}
    trainer = fg.Trainer()
    trainer.__setstate__(state)
    assert trainer.partial_fit(table, "y").result.base is None


def test_errors_name_hash_bits_as_the_cause(table):
    with pytest.raises(ValueError, match="base cannot be combined with hash_bits"):
        fg.Trainer(hash_bits=8, base={"plan": "p"})
    with pytest.raises(ValueError, match=r"bounds names 'plan=p'.*hash_bits"):
        fg.Trainer(hash_bits=8, bounds={"plan=p": (0, 1)}).partial_fit(table, "y")
    initial = fg.Trainer(hash_bits=6).partial_fit(table, "y").result
    with pytest.raises(ValueError, match="hash_bits=8"):
        fg.Trainer(hash_bits=8, init=initial).partial_fit(table, "y")


def test_partial_fit_rejects_a_collection_of_chunks(table):
    with pytest.raises(TypeError, match="Dask frame, but partial_fit takes one chunk"):
        fg.Trainer().partial_fit(dd.from_pandas(table, npartitions=2), "y")
    with pytest.raises(TypeError, match="list of chunks, but partial_fit takes one chunk"):
        fg.Trainer().partial_fit([table, table], "y")


@pytest.mark.parametrize("container", [iter, set])
def test_the_classifier_accepts_an_iterator_or_a_set_of_classes(table, container):
    model = GDClassifier()
    for _ in range(2):
        model.partial_fit(table[["a", "b"]], table["plan"], classes=container("rqps"))
    assert model.classes_.tolist() == ["p", "q", "r", "s"]
