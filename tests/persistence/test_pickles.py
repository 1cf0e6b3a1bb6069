"""Pickles written by release 0.1.0. Never regenerate them or their expected scores."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "files"
SAVED_ARRAYS = dict(np.load(FIXTURE_DIRECTORY / "pickled-0.1.0.npz"))
TABLE_DATA = (
    pd.DataFrame({"size": SAVED_ARRAYS["size"], "city": SAVED_ARRAYS["city"]}),
    SAVED_ARRAYS["labels"],
)
DENSE_DATA = SAVED_ARRAYS["dense"], SAVED_ARRAYS["y"]
SPARSE_DATA = sp.csr_array(SAVED_ARRAYS["sparse"]), SAVED_ARRAYS["labels"]
TRAINER_DATA = {
    "trainer-default": TABLE_DATA,
    "trainer-adam": DENSE_DATA,
    "trainer-momentum": DENSE_DATA,
    "trainer-sparse": SPARSE_DATA,
    "trainer-sparse-sgd": SPARSE_DATA,
}


def load_pickle(name):
    return pickle.loads((FIXTURE_DIRECTORY / f"{name}-0.1.0.pickle").read_bytes())


def test_result_loads_with_all_fields():
    result = load_pickle("result")
    assert_allclose(result.decision_function(TABLE_DATA[0]), SAVED_ARRAYS["result"], rtol=1e-12)
    assert result.features == ["size", "city=Bern", "city=Lima", "city=Oslo"]
    assert result.converged and "city=Oslo" in repr(result)
    assert len(result.path) == len(result.validation_history) + 1 == result.epochs + 1


@pytest.mark.parametrize("name", TRAINER_DATA)
def test_trainer_loads_and_resumes(name):
    X, y = TRAINER_DATA[name]
    trainer = load_pickle(name)
    assert_allclose(trainer.result.decision_function(X), SAVED_ARRAYS[name], rtol=1e-12)
    initial_score = trainer.result.score(X, y)
    assert trainer.partial_fit(X[100:], y[100:]).rows == 200
    assert trainer.result.score(X, y) > initial_score - 0.05


@pytest.mark.parametrize("name", ["trainer-adam", "trainer-sparse-sgd"])
def test_trainer_with_explicit_learning_rate_resumes_the_same_steps(name):
    X, y = TRAINER_DATA[name]
    resumed = load_pickle(name).partial_fit(X[100:], y[100:])
    assert_allclose(
        resumed.result.decision_function(X), SAVED_ARRAYS[f"{name}-resumed"], atol=1e-10
    )


@pytest.mark.parametrize(("name", "data"), [("classifier", TABLE_DATA), ("regressor", DENSE_DATA)])
def test_estimator_loads_and_refits(name, data):
    estimator = load_pickle(name)
    assert_allclose(estimator.result_.decision_function(data[0]), SAVED_ARRAYS[name], rtol=1e-12)
    assert estimator.get_params()["alpha"] > 0 and repr(estimator).startswith("GD")
    assert estimator.partial_fit(*data).score(*data) > 0.6
    assert estimator.fit(*data).score(*data) > 0.6


def test_search_minimum_and_comparison_load():
    assert load_pickle("search").best_params == {"l2": 0.01}
    assert load_pickle("minimum").x == pytest.approx(2)
    assert load_pickle("comparison").max_difference < 1e-9
