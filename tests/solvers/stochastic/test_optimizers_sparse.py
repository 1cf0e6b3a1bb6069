"""Optimizers on sparse rows: deferred steps match dense steps, and lazy steps the reference."""

import numpy as np
import pytest
import scipy.sparse as sp

import fastgd as fg
from fastgd.schedules import InverseTime

FORMATS = ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"]
SGD_SETTINGS = {"optimizer": fg.SGD(0.05), "batch_size": 4, "epochs": 3, "l2": 0.1}


@pytest.fixture
def X():
    rng = np.random.default_rng(0)
    return rng.standard_normal((60, 25)) * (rng.random((60, 25)) < 0.12)


@pytest.fixture
def y(X):
    return X[:, :3] @ [3, -4, 2] + 1 + 0.1 * np.random.default_rng(1).standard_normal(len(X))


@pytest.mark.parametrize(
    "class_name", [f"{name}_{suffix}" for name in FORMATS for suffix in ("array", "matrix")]
)
def test_sparse_format_matches_dense_fit(assert_same, X, y, class_name):
    sparse_X = getattr(sp, class_name)(X)
    dense_result = fg.fit(X, y, **SGD_SETTINGS)
    assert_same(fg.fit(sparse_X, y, **SGD_SETTINGS), dense_result)
    np.testing.assert_allclose(dense_result.predict(sparse_X), dense_result.predict(X))
    np.testing.assert_array_equal(sparse_X.toarray(), X)


def test_int64_indices_match_dense_fit(assert_same, X, y):
    sparse_X = sp.csr_array((X[X != 0], np.nonzero(X)), X.shape)
    assert sparse_X.indices.dtype == np.int64
    assert_same(fg.fit(sparse_X, y, **SGD_SETTINGS), fg.fit(X, y, **SGD_SETTINGS))


@pytest.mark.parametrize("dtype", [np.float32, bool])
def test_float32_and_bool_entries_match_dense_fit(assert_same, X, y, dtype):
    X = X.astype(dtype)
    assert_same(
        fg.fit(sp.csr_array(X), y, **SGD_SETTINGS), fg.fit(X.astype(float), y, **SGD_SETTINGS)
    )


@pytest.mark.parametrize("optimizer", [fg.SGD(0.05), fg.SGD(), fg.Adam(0.05), fg.Adam()], ids=repr)
def test_duplicate_and_unsorted_entries_match_canonical_matrix(assert_same, X, y, optimizer):
    canonical = sp.csr_array(X[::-1])
    settings = SGD_SETTINGS | {"optimizer": optimizer, "l1": 0.01}
    data = np.repeat(canonical.data[::-1] / 2, 2)
    indices = np.repeat(canonical.indices[::-1], 2)
    noncanonical = sp.csr_array(
        (data, indices, 2 * (canonical.nnz - canonical.indptr[::-1])), X.shape
    )
    assert_same(fg.fit(noncanonical, y, **settings), fg.fit(sp.csr_array(X), y, **settings))
    assert noncanonical.nnz == 2 * canonical.nnz


@pytest.mark.parametrize("batch_size", [1, 7, None])
@pytest.mark.parametrize(
    "settings",
    [
        {"l2": 0},
        {"l2": 10},
        {"l2": 20},  # The L2 term of each step sets the coefficients to 0,
        {"l2": 30},  # or flips their signs.
        {"l1": 0.05, "l2": 0},
        {"l1": 0.01, "l2": 10},
        {"l1": 0.01, "l2": 30},
        {"average": True},
        {"clip_norm": 0.3, "l2": 0},
        {"clip_norm": 0.3, "l1": 0.01},
        {"average": 5, "l2": 10, "intercept": False},
        {"optimizer": fg.SGD(InverseTime(1, 10)), "l1": 0.01, "init": (np.ones(25), 1)},
        {"optimizer": fg.AdaGrad(0.2), "l2": 0, "average": True},
    ],
    ids=str,
)
def test_deferred_steps_match_dense_steps(assert_same, X, y, batch_size, settings):
    settings = (
        SGD_SETTINGS | settings | {"batch_size": batch_size, "sample_weight": np.arange(60) % 3}
    )
    assert_same(fg.fit(sp.csr_array(X), y, **settings), fg.fit(X, y, **settings))


@pytest.mark.parametrize("settings", [{"l1": 0.01}, {"average": 150}], ids=str)
def test_deferred_steps_survive_multiplier_underflow(assert_same, X, y, settings):
    X = np.tile(X, (10, 1))
    y = np.tile(y, 10)
    settings = SGD_SETTINGS | settings | {"batch_size": 1, "l2": 18}
    assert_same(fg.fit(sp.csr_array(X), y, **settings), fg.fit(X, y, **settings))


def test_sparse_fit_converges_with_large_target_mean(assert_same, X, y):
    settings = SGD_SETTINGS | {"epochs": 50, "l2": 0}
    result = fg.fit(sp.csr_array(X), y + 100, **settings)
    assert_same(result, fg.fit(X, y + 100, **settings))
    assert fg.fit(sp.csr_array(X), y + 100, optimizer=fg.SGD(), epochs=200).score(X, y + 100) > 0.99


@pytest.mark.parametrize("batch_size", [1, 7])
@pytest.mark.parametrize("settings", [{"l2": 0}, {"l2": 5}, {"l1": 0.02, "average": 3}], ids=str)
@pytest.mark.parametrize(
    "optimizer",
    [
        fg.SGD(),
        fg.Momentum(0.01, nesterov=True),
        fg.AdaGrad(0.1),
        fg.RMSProp(0.01),
        fg.Adam(0.02, weight_decay=0.1),
        fg.Adam(),
        fg.FTRL(0.3),
        fg.Lion(0.01),
    ],
    ids=repr,
)
def test_lazy_steps_match_reference(
    assert_matches_reference, X, y, optimizer, batch_size, settings
):
    settings = SGD_SETTINGS | settings | {"optimizer": optimizer, "batch_size": batch_size}
    assert_matches_reference(sp.csr_array(X), y, **settings)


def test_lazy_step_updates_only_columns_in_batch():
    settings = {"batch_size": 1, "epochs": 1, "order": "sequential", "intercept": False}
    result = fg.fit(sp.eye_array(3), [1, 2, 3], optimizer=fg.Momentum(0.1), **settings)
    np.testing.assert_allclose(result.coef, [0.1, 0.2, 0.3])


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("optimizer", [fg.SGD(0.5), fg.Adam(0.05)], ids=repr)
def test_l1_gives_exact_zeros(X, y, storage, optimizer):
    result = fg.fit(storage(X), y, optimizer=optimizer, l1=0.05, batch_size=60, epochs=2000)
    expected_coef = fg.reference.fit(X, y, l1=0.05).coef
    assert 0 < np.count_nonzero(expected_coef) < 5
    np.testing.assert_allclose(result.coef, expected_coef, rtol=1e-3)


@pytest.mark.parametrize(
    ("loss", "class_count"), [("hinge", 2), ("hinge", 3), ("logistic", 3), ("quantile", 0)]
)
def test_nonquadratic_losses_match_reference(assert_matches_reference, X, y, loss, class_count):
    y = np.digitize(y, [1, 1.1][: class_count - 1]) if class_count else y
    assert_matches_reference(sp.csr_array(X), y, loss=loss, **SGD_SETTINGS)


def test_empty_columns_do_not_change_coefficients(assert_same, X, y):
    wide_X = sp.hstack([sp.csr_array(X), sp.csr_array((60, 10**6))], "csr")
    result = fg.fit(wide_X, y, **SGD_SETTINGS)
    expected = fg.fit(X, y, **SGD_SETTINGS)
    np.testing.assert_allclose(result.coef, np.pad(expected.coef, (0, 10**6)))


def test_matrix_without_entries_gives_constant_model(y):
    result = fg.fit(sp.csr_array((60, 4)), y, optimizer=fg.SGD(), batch_size=None)
    assert not result.coef.any() and result.intercept == pytest.approx(y.mean())


def test_lazy_steps_on_large_batches_match_reference(X, y, assert_matches_reference):
    X = sp.csr_array(np.tile(X, (20, 1)))
    assert_matches_reference(X, np.tile(y, 20), optimizer=fg.Adam(0.05), batch_size=700, l2=0.1)
