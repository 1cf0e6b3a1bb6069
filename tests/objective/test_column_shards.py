"""Fits whose elementwise work is divided into column shards, against fits with a single shard."""

import numpy as np
import pytest
import scipy.sparse as sp

import fastgd as fg
from fastgd.runtime import row_shards

COLUMN_COUNT = 150
COLUMN_FACTORS = np.linspace(0.5, 2, COLUMN_COUNT)


@pytest.mark.parametrize(
    "penalty",
    [
        {"l2": 1e-2},
        {"l1": 5e-3, "penalty_scale": COLUMN_FACTORS},
        {"l2": 1e-2, "bounds": (-0.1 * COLUMN_FACTORS, None)},
    ],
    ids=["ridge", "weighted lasso", "bounds"],
)
def test_column_shards_preserve_the_iterates_and_the_gap(monkeypatch, penalty):
    rng = np.random.default_rng(0)
    X = sp.random_array((400, COLUMN_COUNT), density=0.2, format="csr", rng=rng)
    y = X @ rng.normal(size=COLUMN_COUNT) + rng.normal(size=400)

    def fit_with_threads(thread_count):
        return fg.fit(X, y, solver="lbfgs", tol=1e-4, threads=thread_count, **penalty)

    expected = fit_with_threads(1)
    monkeypatch.setattr(row_shards, "SHARD_ELEMENT_COUNT", 128)
    actual = fit_with_threads(1)
    assert actual.converged
    np.testing.assert_allclose(actual.history, expected.history, rtol=1e-9)
    np.testing.assert_allclose(actual.gap, expected.gap, rtol=1e-3)
    np.testing.assert_array_equal(fit_with_threads(5).coef, actual.coef)
