"""Nearly dependent columns, outliers and large targets, compared with well-conditioned forms."""

import numpy as np
import pandas as pd
import pytest
import scipy
from numpy.testing import assert_allclose

import fastgd as fg

STORAGES = ["dense", "csr", "stream"]


def fit_from_storage(storage, X, y, *args, **settings):
    """Fit `X` and `y` after converting them to `storage`, one of `STORAGES`."""
    if storage == "stream":
        chunks = [(X[:70], y[:70]), (X[70:], y[70:])]
        return fg.fit(chunks, None, *args, cache_bytes=0, **settings)
    if storage == "csr":  # Columns of zeros prevent conversion to a dense matrix.
        X = scipy.sparse.csr_array(np.pad(X, [(0, 0), (0, 2 * X.shape[1])]))
        if "penalty_scale" in settings:
            settings["penalty_scale"] = np.tile(settings["penalty_scale"], 3)
    return fg.fit(X, y, *args, **settings)


def make_intervals(seed, row_count=300):
    """Return a random generator, large start times and short durations."""
    rng = np.random.default_rng(seed)
    start = 1.6e9 + rng.integers(0, 200_000_000, row_count)
    duration = rng.integers(1, 20, row_count).astype(float)
    return rng, start, duration


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("loss", ["squared", "poisson"])
@pytest.mark.parametrize("penalty", [{"l1": 1e-5}, {"l2": 1e-4}])
def test_penalized_difference_of_unpenalized_columns_is_zero(storage, loss, penalty):
    rng, start, duration = make_intervals(1)
    y = rng.poisson(np.exp(duration / 5)).astype(float)
    X = np.c_[start, start + duration, duration]
    result = fit_from_storage(storage, X, y, loss, penalty_scale=[0, 0, 1], **penalty)
    expected = fg.fit(np.c_[start, duration], y, loss)
    assert result.converged
    assert_allclose(result.objective, expected.objective, rtol=1e-9)
    assert_allclose(result.coef[1:3], [expected.coef[1], 0], atol=1e-7)


def test_decorrelation_preserves_categorical_columns():
    rng, start, duration = make_intervals(2)
    table = pd.DataFrame({"start": start, "end": start + duration, "duration": duration})
    table["group"] = rng.choice(list("abcdefghijkl"), len(table))
    y = duration + (table["group"] == "a") + 0.01 * rng.normal(size=len(table))
    result = fg.fit(table, y, l1=1e-6, penalty_scale={"start": 0, "end": 0})
    reduced = table.drop(columns="end")
    expected = fg.fit(reduced, y, l1=1e-6, penalty_scale={"start": 0, "duration": 0})
    assert_allclose(result.objective, expected.objective, rtol=1e-7)
    assert_allclose(result.predict(table), expected.predict(reduced), atol=1e-5)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_path_resolves_nearly_equal_unpenalized_and_penalized_columns(loss):
    rng, start, duration = make_intervals(3)
    covariate = rng.normal(size=len(start))
    y = rng.poisson(np.exp(duration / 10 + covariate / 4)).astype(float)
    settings = {"loss": loss, "penalty_scale": [0, 1, 1]}
    path = fg.fit_path(np.c_[start, start + duration, covariate], y, alphas=4, **settings)
    expected = fg.fit_path(np.c_[start, duration, covariate], y, alphas=path.alphas, **settings)
    assert not path[0].coef[1:].any()
    assert path[1].coef[1:].any()
    assert_allclose([fit.objective for fit in path], [fit.objective for fit in expected], rtol=1e-6)


@pytest.mark.parametrize("storage", STORAGES)
def test_poisson_fit_converges_with_nearly_equal_columns_and_few_events(storage):
    rng, start, duration = make_intervals(4, row_count=150)
    covariates = rng.normal(size=(len(start), 25))
    y = np.zeros(len(start))
    y[:3] = 2000, 5000, 1000
    result = fit_from_storage(
        storage, np.c_[start, start + duration, covariates], y, "poisson", l2=1e-10
    )
    # A rotation of two columns preserves the ridge penalty.
    rotated = np.c_[(2 * start + duration) / 2**0.5, duration / 2**0.5, covariates]
    expected = fg.fit(rotated, y, "poisson", l2=1e-10)
    assert result.converged
    assert_allclose(result.objective, expected.objective, rtol=1e-2)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("penalty", [{"l2": 1e-5}, {"l1": 1e-4}])
def test_softmax_with_sentinel_values_converges_in_few_epochs(storage, penalty):
    rng = np.random.default_rng(5)
    X = rng.normal(size=(400, 30))
    y = (X[:, :4] + rng.gumbel(size=(400, 4))).argmax(axis=1)
    X[rng.random(X.shape) < 0.005] = 999_999_999
    result = fit_from_storage(storage, X, y, "logistic", **penalty)
    assert result.converged
    assert result.epochs < 50


@pytest.mark.parametrize("storage", STORAGES)
def test_nearly_exact_quantile_fit_converges_for_large_targets(storage):
    rng = np.random.default_rng(6)
    X = rng.random((90, 40))
    y = 3e6 + 1e-3 * X @ rng.normal(size=40) + 1e-6 * rng.normal(size=90)
    result = fit_from_storage(storage, X, y, "quantile")
    expected = fg.fit(X, y - 3e6, "quantile")
    residuals = X @ result.coef[:40] + (result.intercept - 3e6) - (y - 3e6)
    assert result.converged
    assert_allclose(result.objective, abs(residuals).mean() / 2, rtol=1e-7)
    assert_allclose(result.objective, expected.objective, rtol=2e-5)


def test_path_whose_only_penalized_column_is_redundant_starts_at_zero():
    rng, start, duration = make_intervals(7)
    X = np.c_[start, start + duration, duration]
    y = duration + rng.normal(size=len(start))
    path = fg.fit_path(X, y, alphas=2, penalty_scale=[0, 0, 1])
    assert path[0].coef[2] == 0


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("l2", [0, 1e-8])
@pytest.mark.parametrize(("scale", "duration_unit"), [(0.1, 1), (1, 64)])
def test_l1_prefers_endpoints_with_lower_penalty_to_duration(storage, l2, scale, duration_unit):
    rng, start, duration = make_intervals(8)
    y = duration + 0.01 * rng.normal(size=len(start))
    X = np.c_[start, start + duration, duration / duration_unit]
    result = fit_from_storage(storage, X, y, l1=1e-8, l2=l2, penalty_scale=[scale, scale, 1])
    expected = fg.fit(np.c_[start, duration], y, l1=2e-8 * scale, l2=2 * l2 * scale**2)
    assert result.converged
    assert_allclose(result.coef[1:3], [expected.coef[1], 0], atol=1e-6)
    # The terms of a score cancel, which limits the accuracy of the objective.
    assert_allclose(result.objective, expected.objective, rtol=1e-5)


def test_path_prefers_endpoints_with_lower_penalty_to_duration():
    rng, start, duration = make_intervals(9)
    y = rng.poisson(np.exp(duration / 5)).astype(float)
    X = np.c_[start, start + duration, duration]
    alphas = np.array([1e-5, 1e-6])
    path = fg.fit_path(X, y, "poisson", alphas=alphas, penalty_scale=[0.1, 0.1, 1])
    expected = fg.fit_path(np.c_[start, duration], y, "poisson", alphas=0.2 * alphas)
    assert_allclose([fit.objective for fit in path], [fit.objective for fit in expected], atol=1e-7)


@pytest.mark.parametrize("intercept", [True, False])
def test_tiny_l1_on_independent_columns_skips_gram_schmidt(intercept, monkeypatch):
    monkeypatch.delattr("fastgd.objective.decorrelation._GramSchmidt.eliminate_columns")
    rng = np.random.default_rng(10)
    X = rng.normal(size=(50, 5))
    y = X.sum(axis=1) + rng.normal(size=50)
    path = fg.fit_path(X, y, alphas=[1e-10], intercept=intercept, tol=1e-12)
    assert path[0].converged


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="needs extended precision")
def test_polynomial_fit_with_large_residuals_has_accurate_coefficients():
    X = np.arange(21.0)[:, None] ** np.arange(1, 6)
    # A sixth difference is orthogonal to all polynomials of degree 5, so the optimum is exactly 1.
    noise = np.random.default_rng(0).integers(-(10**6), 10**6, 15)
    residuals = np.convolve(noise, [1, -6, 15, -20, 15, -6, 1])
    result = fg.fit(X, 1 + X.sum(axis=1) + residuals)
    assert result.coef == pytest.approx(1, abs=1e-8)
