"""Classification targets: class labels, proportions, and multilabel indicators."""

import uuid

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd as fg

LOGISTIC_SETTINGS = {"loss": "logistic", "l2": 0.01, "tol": 1e-12}


def make_fit_arguments(storage, X, y, weight, directory):
    """Return the keyword arguments of `fit` that pass the data in the format `storage`."""
    if storage == "chunks":
        return {"X": [(X[:50], y[:50], weight[:50]), (X[50:], y[50:], weight[50:])]}
    if storage == "parquet":
        targets = pd.DataFrame(y).add_prefix("y")
        pd.DataFrame(X).add_prefix("x").join(targets).assign(w=weight).to_parquet(
            directory / "rows"
        )
        return {"X": fg.from_parquet(directory / "rows", list(targets), weight="w")}
    X = da.from_array(X, (50, -1)) if storage == "dask" else X
    return {"X": X, "y": y, "sample_weight": weight}


@pytest.mark.parametrize("storage", ["memory", "chunks", "parquet", "dask"])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_weighted_proportions_match_expanded_binary_trials(tmp_path, X, c, storage, class_weight):
    trials = 1.0 + 3 * (np.arange(200) >= 50)  # The first chunk has only 0 and 1.
    successes = np.where(trials > 1, 2 * c + (X[:, 2] > 0), c)
    data_arguments = make_fit_arguments(storage, X, successes / trials, trials, tmp_path)
    result = fg.fit(**data_arguments, **LOGISTIC_SETTINGS, class_weight=class_weight, cache_bytes=0)
    expanded_X = np.tile(X, (2, 1))
    expanded_y = np.repeat([1, 0], 200)
    counts = np.concatenate([successes, trials - successes])
    expected = fg.fit(
        expanded_X, expanded_y, sample_weight=counts, **LOGISTIC_SETTINGS, class_weight=class_weight
    )
    assert result.objective == pytest.approx(expected.objective)
    assert_allclose(result.predict_proba(X), expected.predict_proba(X), atol=1e-5)
    assert result.score(**data_arguments) == pytest.approx(
        expected.score(expanded_X, expanded_y, counts)
    )


@pytest.mark.parametrize("storage", ["memory", "chunks", "parquet", "dask"])
def test_multilabel_fit_matches_independent_binary_fits(tmp_path, X, c, storage):
    labels = np.column_stack([c, X[:, 0] > 1, 1 - c[::-1]])
    weight = 1.0 + c
    data_arguments = make_fit_arguments(storage, X, labels, weight, tmp_path)
    fg.fit(**data_arguments, **LOGISTIC_SETTINGS, cache_bytes=0).save(tmp_path / "model")
    result = fg.load(tmp_path / "model")
    single_label_results = [
        fg.fit(X, column, sample_weight=weight, **LOGISTIC_SETTINGS) for column in labels.T
    ]
    probabilities = np.column_stack(
        [model.predict_proba(X)[:, 1] for model in single_label_results]
    )
    assert_allclose(result.predict_proba(X), probabilities, atol=1e-5)
    assert_array_equal(result.predict(X), probabilities > 0.5)
    is_correct = ((probabilities > 0.5) == labels).all(axis=1)
    assert result.score(**data_arguments) == pytest.approx(np.average(is_correct, weights=weight))


class TemperedLogistic(fg.losses.Logistic):
    def value(self, z, y):
        return np.log1p(np.exp(-2 * y * z))

    def derivative(self, z, y):
        return -2 * y / (1 + np.exp(2 * y * z))


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize(
    ("y", "loss", "message"),
    [
        ([0.5, 1.5, 0.5, 1.5], "logistic", "y is continuous"),
        ([0.5, 0.25, 1.0, 2.0], "logistic", "y is continuous"),
        ([0.5, 0.25, 1.0, 0.0], "hinge", "proportions need the loss 'logistic'"),
        (np.eye(4) * 2, "logistic", "a 0 or 1 for each of several"),
        ([0, 1, 2, 0], TemperedLogistic(), "TemperedLogistic's own formulas are for two"),
        (["a", "b", np.nan, "a"], "logistic", "missing"),
        ([0, 1, "0", "1"], "logistic", "mixed types"),
        (np.array([0, 1, "NaT", 1], "M8[D]"), "logistic", "missing"),
        (pa.array(["no", None, "yes", "no"]).dictionary_encode(), "logistic", "missing"),
        (pa.DictionaryArray.from_arrays([0, 1, 2, 0], ["a", "b", None]), "logistic", "missing"),
    ],
)
def test_invalid_classification_targets_raise(y, loss, message, is_chunked):
    X = np.arange(4.0)[:, None]
    with pytest.raises(ValueError, match=message):
        fg.fit(*([[(X[:2], y[:2]), (X[2:], y[2:])], None] if is_chunked else [X, y]), loss)


@pytest.mark.parametrize(
    "labels",
    [
        pd.interval_range(0.0, 2.0),
        pd.interval_range(pd.Timestamp("2024-01-01"), periods=2),
        pd.period_range("2024-01", periods=2, freq="M"),
        pd.Index([uuid.UUID(int=1), uuid.UUID(int=2)]),
    ],
    ids=["intervals", "intervals of dates", "periods", "uuids"],
)
def test_interval_period_and_uuid_labels_are_saved_and_scored(tmp_path, X, c, labels):
    y = pd.Series(labels[c])
    fg.fit(X, y, **LOGISTIC_SETTINGS).save(tmp_path / "model")
    result = fg.load(tmp_path / "model")
    assert result.classes.tolist() == labels.tolist()
    assert result.score(X, y) == fg.fit(X, c, **LOGISTIC_SETTINGS).score(X, c)


def test_class_weight_may_name_an_absent_class(X, c):
    expected = fg.fit(X, c, class_weight={0: 1, 1: 2}, **LOGISTIC_SETTINGS)
    assert_array_equal(
        fg.fit(X, c, class_weight={0: 1, 1: 2, 2: 5}, **LOGISTIC_SETTINGS).coef, expected.coef
    )


def test_scalar_sample_weight_applies_to_all_rows(X, c):
    expected = fg.fit(X, c, **LOGISTIC_SETTINGS)
    for data_arguments in (X, c), ([(X, c)], None), (da.from_array(X), c):
        result = fg.fit(*data_arguments, sample_weight=2, **LOGISTIC_SETTINGS)
        assert result.objective == pytest.approx(expected.objective)
        assert result.score(*data_arguments, sample_weight=2) == expected.score(X, c)
