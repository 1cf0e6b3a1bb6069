"""A summary of separated data equals the summary of the data without its separated rows."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import fastgd as fg

ROW_COUNT = 400
SEPARATED_ROW_COUNT = 40
pytestmark = pytest.mark.filterwarnings("ignore::fastgd.ConvergenceWarning")


@pytest.fixture
def table():
    """The first rows are those of the shop "closed", which has no events, and of one cluster."""
    rng = np.random.default_rng(7)
    is_closed = np.arange(ROW_COUNT) < SEPARATED_ROW_COUNT
    table = pd.DataFrame({"price": rng.normal(size=ROW_COUNT)})
    table["shop"] = np.where(is_closed, "closed", rng.choice(["a", "b", "c"], ROW_COUNT))
    table["channel"] = rng.choice(["web", "phone"], ROW_COUNT)
    table["y"] = ~is_closed & (rng.logistic(size=ROW_COUNT) < table.price)
    table["weight"] = rng.integers(1, 4, ROW_COUNT)
    table["week"] = np.arange(ROW_COUNT) // 20
    return table.astype({"y": int})


@pytest.mark.parametrize("loss", ["poisson", "logistic"])
@pytest.mark.parametrize("options", [{}, {"cov": "HC3"}, {"cluster": "week"}], ids=str)
def test_separated_level_is_nan_and_changes_nothing_else(table, loss, options):
    def fit(rows):
        return fg.fit(rows.drop(columns="week"), "y", loss, sample_weight="weight", tol=1e-12)

    remaining = table[SEPARATED_ROW_COUNT:]
    expected = fit(remaining).summary(remaining, **options)
    result = fit(table)
    chunks = [table[:30], table[30:100], table[100:]]
    for X in (table, chunks, dd.from_pandas(table, npartitions=2)):
        actual = result.summary(X, **options)
        frame = actual.to_frame()
        assert frame.index[frame.separated].tolist() == ["shop=closed"]
        assert np.isnan(frame.std_error["shop=closed"]) and not frame.aliased.any()
        pd.testing.assert_frame_equal(frame.drop("shop=closed"), expected.to_frame(), rtol=1e-4)
        for name in ("rows", "df_residual", "deviance", "null_deviance", "aic"):
            assert_allclose(getattr(actual, name), getattr(expected, name), 1e-8, err_msg=name)
        assert actual.clusters == expected.clusters
    assert "separated\n" in str(actual) and "L2" not in str(actual)


def test_separating_combination_of_columns_keeps_the_rows_where_it_is_zero(table):
    shared = np.cos(table.index)
    X = np.c_[table.price, shared, shared + (table.shop == "closed")]
    actual = fg.fit(X, table.y, "poisson", tol=1e-12).summary(X, table.y)
    design = sm.add_constant(X[SEPARATED_ROW_COUNT:, :2], prepend=False)
    expected = sm.GLM(table.y[SEPARATED_ROW_COUNT:], design, sm.families.Poisson()).fit()
    assert actual.separated.tolist() == [False, True, True, False]
    assert_allclose(actual.std_error[[0, 3]], expected.bse.iloc[[0, 2]], 1e-5)
