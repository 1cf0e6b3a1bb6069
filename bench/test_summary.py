"""Fits with standard errors, and negative binomial against Poisson regression."""

import functools

import numpy as np
import pandas as pd
import pytest

import fastgd as fg
from bench import data
from bench.external_peers import (
    GLUM_CLASS_NAME,
    compute_glum_std_errors,
    fit_estimator,
)
from bench.harness import format_id, measure_min_seconds, select_size, time_call

SHAPES = select_size([(100_000, 100)], [(1_000_000, 100), (1_000_000, 10)])


@pytest.mark.parametrize("shape", SHAPES, ids=format_id)
@pytest.mark.parametrize("cov", select_size(["model"], ["model", "robust"]))
def test_summary(comparison, cov, shape):
    """Logistic fit and standard errors, with peers at their defaults"""
    X, y = data.generate_dense(*shape, "logistic")

    def run_statsmodels():
        from statsmodels.discrete.discrete_model import Logit  # Faster than statsmodels' GLM.

        model = Logit(y, np.c_[X, np.ones(len(X))], check_rank=False)
        if cov == "model":
            return model.fit(disp=False).bse
        # `cov="robust"` is HC1. Logit ignores the n / (n - k) factor of "HC1", so apply it here.
        result = model.fit(disp=False, cov_type="HC0")
        return result.bse * np.sqrt(len(y) / (len(y) - len(result.params)))

    def run_glum():
        return compute_glum_std_errors(X, y, cov == "robust")

    std_errors = comparison.time_fastgd(
        lambda: fg.fit(X, y, "logistic").summary(X, y, cov=cov).std_error
    )
    for name, run_peer in ("statsmodels", run_statsmodels), ("glum", run_glum):
        expected = comparison.time_peer(name, run_peer, run_once=shape[0] >= 1_000_000)
        if expected is not None:
            np.testing.assert_allclose(std_errors, expected, rtol=1e-2)


@pytest.mark.parametrize("output", ["std_error", "table"])
@pytest.mark.parametrize("cov", ["model", "cluster"])
@pytest.mark.parametrize("storage", select_size(["array"], ["array", "frame"]))
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_small_summary(comparison, loss, storage, cov, output):
    """Fit of 100 x 5, with its standard errors or its printed table"""
    statsmodels = pytest.importorskip("statsmodels.api")
    X, y = data.generate_dense(100, 5, loss)
    if storage == "frame":
        X = pd.DataFrame(X).add_prefix("x")
    cluster = np.arange(len(y)) // 4 if cov == "cluster" else None
    peer_settings = {} if cluster is None else {"cov_type": cov, "cov_kwds": {"groups": cluster}}
    design = statsmodels.add_constant(X, prepend=False)

    def run_fastgd():
        summary = fg.fit(X, y, loss).summary(X, y, cluster=cluster)
        return str(summary) if output == "table" else summary.std_error

    def run_statsmodels():
        if loss == "squared":
            result = statsmodels.OLS(y, design).fit(**peer_settings)
        else:
            result = statsmodels.Logit(y, design, check_rank=False).fit(disp=False, **peer_settings)
        return str(result.summary()) if output == "table" else result.bse

    actual = comparison.time_fastgd(run_fastgd)
    expected = comparison.time_peer("statsmodels", run_statsmodels)
    if output == "std_error":
        np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize(
    "shape", [(200_000, 5), select_size((50_000, 50), (1_000_000, 100))], ids=format_id
)
def test_negative_binomial(comparison, shape):
    """Negative binomial fit, and its time relative to a Poisson fit of the same counts"""
    X, counts = data.generate_dense(*shape, "poisson")
    y = np.random.default_rng(0).negative_binomial(2, 2 / (2.1 + counts))
    result = comparison.time_fastgd(lambda: fg.fit(X, y, fg.losses.NegativeBinomial(2.0)))
    assert result.converged

    glum_options = {"family": "negative.binomial (0.5)", "alpha": 0}
    comparison.time_peer("glum", lambda: fit_estimator(GLUM_CLASS_NAME, glum_options, X, y))
    fit_poisson = functools.partial(fg.fit, X, y, "poisson")
    fit_poisson()  # Compile.
    poisson_seconds = measure_min_seconds(fit_poisson, time_call(fit_poisson)[1])
    comparison.record_metrics(ratio_to_poisson=comparison.seconds / poisson_seconds)
