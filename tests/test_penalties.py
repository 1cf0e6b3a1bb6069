"""Per-column penalty scales and bounds."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear

import fastgd as fg
from fastgd.api.fit import load_data
from fastgd.settings import Settings

TABLE = pd.DataFrame({"age": [20.0, 30, 40, 70], "plan": list("ABCA"), "one": 1.0})
TARGET = [1.0, 2, 3, 5]


def make_penalty(X=TABLE, **keywords):
    settings = Settings(**keywords)
    return settings.make_penalty(load_data(X, TARGET, settings)[0])


def test_level_setting_overrides_setting_of_its_categorical_column():
    penalty = make_penalty(l1=1, l2=1, penalty_scale={"plan=B": 3, "plan": 2, "age": 0})
    assert penalty.l1.ravel().tolist() == [0, 2, 3, 2, 1]
    assert penalty.l2.ravel().tolist() == [0, 4, 9, 4, 1]
    penalty = make_penalty(bounds={"plan": (0, None), "age": (-1, 1)})
    assert penalty.low.ravel().tolist() == [-1, 0, 0, 0, -np.inf]
    assert penalty.high.ravel().tolist() == [1] + [np.inf] * 4


def test_series_is_matched_to_columns_by_label():
    penalty = make_penalty(l1=1, penalty_scale=pd.Series({"one": 5, "age": 2}))
    assert penalty.l1.ravel().tolist() == [2, 1, 1, 1, 5]


def test_std_scale_is_weighted_and_is_one_for_constant_column():
    penalty = make_penalty(l1=1, penalty_scale="std", sample_weight=[2, 1, 1, 0])
    assert penalty.l1[[0, -1], 0] == pytest.approx([np.std([20, 20, 30, 40]), 1])


@pytest.mark.parametrize(
    ("keywords", "message_pattern"),
    [
        ({"penalty_scale": "var"}, 'must be "std"'),
        ({"penalty_scale": [1, 2]}, "each of 5 features"),
        ({"penalty_scale": {"age": -1}}, "-1 for 'age'"),
        ({"penalty_scale": {"age": np.nan}}, "nan for 'age'"),
        ({"penalty_scale": {"agee": 1}}, "names 'agee'"),
        ({"penalty_scale": {"age": "1"}}, "must hold numbers"),
        ({"penalty_scale": {"age": "std"}}, "or a pair"),
        ({"penalty_scale": ({"age": 0}, "std")}, "or a pair"),
        ({"penalty_scale": {"age": 1}, "X": np.eye(4)}, "not a table"),
        ({"bounds": 0}, "must be a pair"),
        ({"bounds": {"age": 0}}, r"bounds\['age'\] must be a pair"),
        ({"bounds": [(0, 1), (0, 2)]}, "not a list of pairs"),
        ({"bounds": {"plan": (1, 0)}}, "no value for 'plan=A'"),
        ({"bounds": (np.nan, None)}, "no value for 'age'"),
    ],
)
def test_invalid_setting_raises_descriptive_error(keywords, message_pattern):
    with pytest.raises((TypeError, ValueError), match=message_pattern):
        make_penalty(**keywords)


@pytest.fixture
def unscaled_data():
    """X with columns of different scales, and a linear target."""
    rng = np.random.default_rng(0)
    X = rng.normal(1, 1, (200, 6)) * [1, 10, 0.1, 1, 100, 1]
    return X, X @ [1, -0.1, 5, -0.5, 0, 0] + rng.normal(size=200)


@pytest.mark.parametrize("solver", [None, "working-set"])
@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_std_scale_matches_fit_to_standardized_columns(unscaled_data, storage, solver):
    X, y = unscaled_data
    penalties = {"l1": 0.1, "l2": 0.3, "tol": 1e-12}
    result = fg.fit(storage(X), y, penalty_scale="std", solver=solver, **penalties)
    assert_allclose(result.coef * X.std(0), fg.fit(X / X.std(0), y, **penalties).coef, atol=1e-5)
    assert_allclose(result.penalty_scale, X.std(0))


@pytest.mark.parametrize("solver", [None, "working-set"])
def test_bounded_least_squares_matches_scipy(unscaled_data, solver):
    X, y = unscaled_data
    lower_bounds = [0, 0, -1, -np.inf, 0.01, -1]
    upper_bounds = [0.5, np.inf, 1, -1, 1, 1]
    result = fg.fit(X, y, bounds=(lower_bounds, upper_bounds), intercept=False, solver=solver)
    assert result.converged
    assert_allclose(
        result.coef, lsq_linear(X, y, (lower_bounds, upper_bounds), "bvls").x, atol=1e-6
    )


def test_repr_of_sparse_model_lists_only_nonzero_coefficients(unscaled_data):
    X, y = unscaled_data
    table = pd.DataFrame(X, columns=["one", "two", "three", "four", "five", "six"])
    text = repr(fg.fit(table, y, l1=0.3, penalty_scale="std"))
    assert "4 of 6 coefficients" in text and "three" in text and "five" not in text
    assert "column 1 " in repr(fg.fit(X, y, l1=5)) and "0 of 6" in repr(fg.fit(X, y, l1=1e6))


@pytest.mark.parametrize("factors", [{"b": 0, "c": 2}, [1, 0, 2]], ids=["dict", "array"])
def test_std_with_factors_equals_the_factors_on_standardized_columns(X, y, factors):
    table = pd.DataFrame(X * [100, 1, 0.01], columns=[*"abc"])
    standard_deviations = table.std(ddof=0).to_numpy()
    penalties = {"l1": 0.3, "l2": 0.1}
    result = fg.fit(table, y, penalty_scale=("std", factors), **penalties)
    expected = fg.fit(table / standard_deviations, y, penalty_scale=[1, 0, 2], **penalties)
    np.testing.assert_allclose(result.coef * standard_deviations, expected.coef, atol=1e-4)
    with pytest.raises(ValueError, match="needs all rows"):
        fg.Trainer(penalty_scale=("std", factors))
    with pytest.raises(ValueError, match="must be finite and not negative"):
        fg.fit(table, y, penalty_scale=("std", {"a": -1}))
