"""Small data sets and assertion helpers for all tests. Each test receives new arrays."""

import gc

import numpy as np
import pytest

import fastgd as fg
from fastgd.settings import Settings

# With the default thresholds, garbage collection takes an eighth of the compilation time.
gc.set_threshold(200_000, 50, 100)


@pytest.fixture
def X():
    """Return a 200 x 3 standard normal matrix."""
    return np.random.default_rng(0).standard_normal((200, 3))


@pytest.fixture
def y(X):
    """Return a linear function of `X`, plus noise with a standard deviation of 0.1."""
    return X @ [1, -2, 0.5] + 0.1 * np.random.default_rng(1).standard_normal(len(X))


@pytest.fixture
def c(X):
    """Return 0/1 labels from a logistic model with the same coefficients as `y`."""
    return (X @ [1, -2, 0.5] + np.random.default_rng(2).logistic(size=len(X)) > 0).astype(int)


@pytest.fixture
def disable_chunk_cache(monkeypatch):
    """Set the default `cache_bytes` to 0, so that every pass reads every chunk again."""
    monkeypatch.setitem(Settings.__init__.__kwdefaults__, "cache_bytes", 0)


@pytest.fixture
def disable_compiled_solvers(monkeypatch):
    """Make small problems use the solvers of large problems, instead of one kernel call."""
    monkeypatch.setattr("fastgd.solvers.batch.compiled._MAX_STEP_COST", 1)
    monkeypatch.setattr("fastgd.solvers.batch.compiled._MAX_QUADRATIC_COST", 1)


@pytest.fixture(params=["compiled", "general"])
def toggle_compiled_solvers(request):
    """Run a test twice: without and with `disable_compiled_solvers`."""
    if request.param == "general":
        request.getfixturevalue("disable_compiled_solvers")


@pytest.fixture
def assert_same():
    """Return a function that asserts that two results have the same model and history."""

    def compare_results(actual, expected, tolerance=1e-9):
        for name in ("coef", "intercept", "history"):
            np.testing.assert_allclose(
                getattr(actual, name),
                getattr(expected, name),
                rtol=tolerance,
                atol=tolerance,
                equal_nan=False,
                err_msg=name,
            )

    return compare_results


@pytest.fixture
def assert_matches_reference(assert_same):
    """Return a function that runs `fit`, compares it with the reference, and returns its result."""

    def fit_and_compare(X, y, **settings):
        result = fg.fit(X, y, **settings)
        assert_same(result, fg.reference.fit(X, y, **settings))
        return result

    return fit_and_compare
