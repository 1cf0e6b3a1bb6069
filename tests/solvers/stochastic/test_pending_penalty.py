"""Lazy steps on sparse rows: pending penalties are applied before a model is returned."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import fastgd as fg


def make_rows_with_absent_column():
    X = np.random.default_rng(3).normal(size=(320, 3))
    X[:, 2] = 0
    return X, X @ [1, -1, 0]


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": fg.Adam(0.02, weight_decay=0.5)},
        {"optimizer": fg.Adam(fg.schedules.Linear(0.04, 100), weight_decay=0.5)},
        {"optimizer": fg.Adam(0.02, weight_decay=0.5), "average": True},
        {"optimizer": fg.Adam(0.02), "l1": 0.01},
        {"optimizer": fg.SGD(0.05), "l1": 0.1, "bounds": (-5, 5)},
        {"optimizer": fg.SGD(0.05), "l2": 0.2, "bounds": (-5, 5)},
        {"optimizer": fg.Lion(0.01), "l1": 0.01},
    ],
    ids=repr,
)
def test_absent_column_matches_dense_fit(settings):
    X, y = make_rows_with_absent_column()
    settings |= {"init": (np.full(3, 2.0), 0.0), "epochs": 10}
    expected = fg.fit(X, y, **settings).coef[2]
    result = fg.fit(sp.csr_array(X), y, **settings)
    assert expected < 1.6
    assert_allclose(result.coef[2], expected, rtol=0.02)
    assert_allclose(result.coef, fg.reference.fit(sp.csr_array(X), y, **settings).coef, atol=1e-9)


def test_weight_decay_is_the_same_whether_or_not_the_column_reappears():
    X, y = make_rows_with_absent_column()
    X[-1, 2] = 1e-300
    optimizer = fg.Adam(0.1, weight_decay=1.0)
    settings = {"init": (np.ones(3), 0.0), "epochs": 1, "order": "sequential"}
    result = fg.fit(sp.csr_array(X), y, optimizer=optimizer, **settings)
    assert_allclose(result.coef[2], 0.9**10)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("fit", [fg.fit, fg.reference.fit])
def test_clip_norm_survives_overflow_of_the_squared_norm(fit, storage):
    X = storage(np.array([[3e100, 4e100]] * 4))
    settings = {"clip_norm": 1.0, "batch_size": 2, "epochs": 1, "intercept": False}
    result = fit(X, np.full(4, 1e120), optimizer=fg.SGD(0.5), **settings)
    assert_allclose(result.coef, [0.6, 0.8])
