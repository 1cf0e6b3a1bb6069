"""Multiway clusters, the cluster jackknife, and joint Wald tests."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf

import fastgd as fg

ROW_COUNT = 500


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    firm, year = rng.integers([[30], [12]], size=(2, ROW_COUNT))
    x = rng.normal(size=ROW_COUNT) + rng.normal(size=30)[firm] + rng.normal(size=12)[year]
    noise = rng.normal(size=ROW_COUNT) + rng.normal(size=30)[firm] + rng.normal(size=12)[year]
    plan = rng.choice([*"ABCD"], ROW_COUNT, p=[0.4, 0.2, 0.2, 0.2])
    y = x + noise + (plan == "C") / 2
    counts = rng.poisson(np.exp(y / 4))
    return pd.DataFrame({"x": x, "plan": plan, "firm": firm, "year": year, "y": y, "count": counts})


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-12)


def test_two_way_clusters_match_statsmodels_for_every_input_type(table):
    result = fg.fit(table[["x", "y"]], "y")
    groups = table[["firm", "year"]].to_numpy()
    expected = smf.ols("y ~ x", table).fit(
        cov_type="cluster", cov_kwds={"groups": groups, "use_correction": False}
    )
    expected_std_errors = expected.bse[["x", "Intercept"]]
    table["firm"] = "firm " + table.firm.astype(str)
    chunks = [table[:200], table[200:]]
    for X, cluster in [
        (table, ["firm", "year"]),
        (table, table[["firm", "year"]]),
        (table, (table.firm, groups[:, 1])),
        (pl.from_pandas(table), groups),
        (chunks, ["firm", "year"]),
        (chunks, table[["firm", "year"]]),
        (dd.from_pandas(table, npartitions=2), ["firm", "year"]),
        (dd.from_pandas(table, npartitions=2), groups),
    ]:
        assert_close(result.summary(X, cov="HC0", cluster=cluster).std_error, expected_std_errors)
    summary = result.summary(table, cluster=["firm", "year"])
    small_sample_factor = 12 / 11 * (ROW_COUNT - 1) / (ROW_COUNT - 2)
    assert_close(summary.std_error, expected_std_errors * np.sqrt(small_sample_factor))
    assert (summary.cluster_counts, summary.clusters, summary.t_df) == ((30, 12), 12, 11)


def test_clusters_nested_in_another_dimension_change_nothing(table):
    result = fg.fit(table[["x", "plan", "y"]], "y")
    summary = result.summary(table, cluster=[table.firm, table.firm // 3])
    assert_close(summary.covariance, result.summary(table, cluster=table.firm // 3).covariance)


def test_many_clusters_of_one_row_give_hc0():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 30))
    y = X[:, 0] * rng.normal(size=5000)
    result = fg.fit(X, y)
    summary = result.summary(X, y, cov="HC0", cluster=[rng.permutation(5000), np.arange(5000)])
    assert_close(summary.std_error, result.summary(X, y, cov="HC0").std_error)


def test_negative_two_way_variance_is_nan():
    # The residuals cancel within each firm and each year, but not within their intersections.
    firm, year, _ = np.indices((4, 4, 2)).reshape(3, -1)
    X = np.ones((32, 1))
    y = 5 + (-1.0) ** (firm + year)
    summary = fg.fit(X, y, intercept=False).summary(X, y, cluster=[firm, year])
    assert summary.negative_variance.all() and np.isnan(summary.std_error).all()
    assert "negative" in summary.notes[0]


@pytest.mark.parametrize("features", [["x", "plan"], ["x", "firm"]], ids=["crossed", "nested"])
def test_clustered_hc3_equals_refitting_without_each_cluster(table, features):
    table = table.astype({"firm": "category"})
    result = fg.fit(table[features], table.y)
    deviations = [
        fg.fit(subset[features], subset.y).coef[0] - result.coef[0]
        for subset in (table[table.firm != firm] for firm in range(30))
    ]
    summary = result.summary(table, table.y, cov="HC3", cluster="firm")
    assert_close(summary.covariance[0, 0], 29 / 30 * np.sum(np.square(deviations)))
    assert summary.nested.sum() == (30 if "firm" in features else 0)


def test_invalid_cluster_lists_are_rejected(table):
    result = fg.fit(table[["x", "y"]], "y")
    for cluster, error_type, message in [
        (["firm", "month"], ValueError, "cluster names the column 'month'"),
        (["firm", table.year], TypeError, "not both"),
        ([table.firm, table.year[1:]], ValueError, "different lengths"),
        ([table.firm, table.year[::-1]], ValueError, "another order"),
        ([table.firm, 0 * table.year], ValueError, "only one label"),
        (table, ValueError, "from 1 to 4 columns"),
    ]:
        with pytest.raises(error_type, match=message):
            result.summary(table, cluster=cluster)


@pytest.mark.parametrize("target", ["y", "count"])
def test_term_tests_match_statsmodels(table, target):
    loss, make_model = ("squared", smf.ols) if target == "y" else ("poisson", smf.poisson)
    result = fg.fit(table[["x", "plan", target]], target, loss, crosses=[("plan", "x")])
    fit_keywords = {} if target == "y" else {"disp": False}
    model = make_model(f"{target} ~ plan * x", table).fit(**fit_keywords)
    expected = model.wald_test_terms(scalar=True).table.loc[["plan", "x", "plan:x"]]
    tests = result.summary(table).test_terms(["plan", "x", ("plan", "x")])
    assert_close(tests.statistic, expected.statistic)
    np.testing.assert_allclose(tests.p_value, expected.pvalue.astype(float), 1e-2)
    assert tests.df.tolist() == [3, 1, 3]
    assert tests.to_frame().loc["plan"].tolist() == list(tests["plan"])
    assert ("F" if target == "y" else "chi-squared") in repr(tests)


def test_term_tests_use_the_covariance_and_ignore_the_reference_level(table):
    summaries = [
        fg.fit(table[["x", "plan", "y"]], "y", base={"plan": level}).summary(table, cluster="firm")
        for level in "AC"
    ]
    tests = summaries[0].test_terms()
    assert list(tests) == ["x", "plan"] and tests.df_denominator == 29
    assert_close(tests["plan"], summaries[1].test_terms("plan")["plan"])
    assert_close(summaries[0].test_terms("plan=B").p_value, summaries[0].p_value[2])
    with pytest.raises(ValueError, match="'age' is not a term"):
        summaries[0].test_terms(["age"])


def test_term_test_is_nan_with_too_few_clusters(table):
    summary = fg.fit(table[["x", "plan", "y"]], "y").summary(table, cluster=table.year % 3)
    assert np.isnan(summary.test_terms().p_value).tolist() == [False, True]
