"""A summary is the same for the NumPy products of small data and the kernels of large data."""

import numpy as np
import pandas as pd
import pytest
import scipy
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import fastgd as fg
from fastgd.inference.robust import Leverage


def generate_rows(row_count):
    """Return three columns far from 0, and a target with heteroskedastic noise."""
    rng = np.random.default_rng(5)
    X = rng.normal(size=(row_count, 3))
    return X + 50, X @ [1, -1, 0.5] + rng.normal(size=row_count) * (1 + abs(X[:, 0]))


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("keywords", [{}, {"cov": "HC1"}, {"cov": "HC3"}, {"cluster": True}])
def test_small_problems_match_the_general_algorithms(X, c, convert, keywords, monkeypatch):
    X = convert(np.c_[X.clip(min=0), X[:, 0] ** 2 + 100])
    row_indices = np.arange(len(c))
    row_arguments = {"sample_weight": row_indices % 4, "offset": np.sin(row_indices)}
    result = fg.fit(X, c, "logistic", l2=0.01, penalty_scale=[1, 0, 2, 1], **row_arguments)
    if "cluster" in keywords:
        keywords = {"cluster": row_indices % 28}
    actual = result.summary(X, c, weight_type="frequency", **row_arguments, **keywords)
    monkeypatch.setattr("fastgd.inference.row_terms._MAX_SMALL_PRODUCT_COUNT", 0)
    expected = result.summary(X, c, weight_type="frequency", **row_arguments, **keywords)
    for name in "covariance", "df_residual", "deviance", "null_deviance":
        assert_allclose(getattr(actual, name), getattr(expected, name), 1e-8, err_msg=name)


def test_cluster_sums_of_large_data_omit_empty_clusters_and_ignore_the_thread_count():
    X, y = generate_rows(80_000)
    labels = np.random.default_rng(6).integers(500, size=len(y))
    is_included = labels % 50 > 0
    arguments = {
        "sample_weight": is_included,
        "cluster": pd.Series(pd.Categorical(labels, range(-5, 600))),
    }
    result = fg.fit(X, y, sample_weight=is_included)
    actual = result.summary(X, y, threads=1, **arguments)
    expected = sm.OLS(y[is_included], sm.add_constant(X[is_included], prepend=False)).fit(
        cov_type="cluster", cov_kwds={"groups": labels[is_included]}
    )
    assert actual.clusters == 490
    assert_allclose(actual.std_error, expected.bse, 1e-6)
    assert_array_equal(result.summary(X, y, threads=3, **arguments).covariance, actual.covariance)


def test_leverages_of_large_data_are_computed_only_if_one_may_equal_one(monkeypatch):
    X, y = generate_rows(20_000)
    extended_X = np.c_[X, np.arange(len(y)) == 7]
    summary = fg.fit(extended_X, y).summary(extended_X, y, cov="robust")
    assert summary.unit_leverage.tolist() == [False, False, False, True, False]
    monkeypatch.delattr(Leverage, "compute_unit_influence")
    assert np.isfinite(fg.fit(X, y).summary(X, y, cov="robust").std_error).all()
