"""The names that `Summary.test_terms` accepts, and its tests under an L2 penalty."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastgd as fg


@pytest.fixture
def table(X):
    """A numeric and a categorical feature, with a numeric and a three-class target."""
    rng = np.random.default_rng(3)
    table = pd.DataFrame({"x": X[:, 0], "plan": rng.choice([*"ABCD"], len(X))})
    table["y"] = X[:, 0] + 0.4 * (table.plan == "B") + X[:, 1]
    table["label"] = pd.qcut(table.y + rng.normal(size=len(X)), 3, labels=False)
    return table


@pytest.mark.parametrize("cov", ["model", "robust"])
@pytest.mark.parametrize(("target", "loss"), [("y", "squared"), ("label", "logistic")])
def test_weak_penalty_preserves_the_test_of_a_categorical_column(table, target, loss, cov):
    features = table[["x", "plan", target]]
    actual, expected = (
        fg.fit(features, target, loss, l2=l2).summary(table, cov=cov).test_terms()
        for l2 in (1e-8, 0)
    )
    assert_allclose(actual.to_frame(), expected.to_frame(), 1e-3)


def test_dict_tests_one_hot_columns_jointly(table):
    expected = fg.fit(table[["x", "plan"]], table.y).summary(table, table.y).test_terms("plan")
    X = np.c_[table.x, pd.get_dummies(table.plan, drop_first=True)]
    summary = fg.fit(X, table.y).summary(X, table.y)
    actual = summary.test_terms({"plan": ["x1", "x2", "x3", "x1"], "slope": "x0"})
    assert_allclose(actual["plan"], expected["plan"])
    assert_allclose(actual["slope"].p_value, summary.p_value[0])


def test_terms_are_named_by_integer_labels_and_by_pairs_in_any_order(table):
    X = pd.DataFrame({0: table.x, "plan:2027": table.plan})
    summary = fg.fit(X, table.y, crosses=[("plan:2027", 0)]).summary(X, table.y)
    assert summary.test_terms(0)[0].df == 1
    tests = summary.test_terms([("plan:2027", 0), (0, "plan:2027")])
    assert tests["plan:2027", 0] == tests[0, "plan:2027"]
    assert tests.df.tolist() == [3, 3]


def test_softmax_feature_is_tested_in_all_classes(table):
    result = fg.fit(table[["x", "plan", "label"]], "label", "logistic", base={"plan": "A"})
    summary = result.summary(table)
    expected = summary.test_terms({"plan=B": ["1: plan=B", "2: plan=B"]})["plan=B"]
    assert summary.test_terms("plan=B")["plan=B"] == expected
    assert expected.df == 2
