"""SAGA and SVRG follow their equations, match the reference, and reach the optimum."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import fastgd as fg

METHODS = pytest.mark.parametrize("method", [fg.SAGA, fg.SVRG])
STORAGES = pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])


@pytest.fixture
def X():
    """Return a 203 x 6 matrix, mostly of zeros, whose columns have different scales."""
    rng = np.random.default_rng(0)
    return rng.normal(size=(203, 6)) * (rng.random((203, 6)) < 0.3) * [1, 1, 1, 2, 0.5, 1]


@pytest.fixture
def y(X):
    return 1 + X @ [1, -2, 0.5, 0, 0, 0] + np.random.default_rng(1).normal(size=len(X))


@METHODS
def test_per_sample_steps_match_stored_gradient_equations(X, y, method):
    design = np.c_[X, np.ones(len(y))]
    w = np.zeros(design.shape[1])
    stored_gradients = np.zeros_like(design)
    for _ in range(3):
        if method is fg.SVRG:
            stored_gradients = (design @ w - y)[:, None] * design
        for row_index, x in enumerate(design):
            gradient = (x @ w - y[row_index]) * x
            w = w - 0.01 * (gradient - stored_gradients[row_index] + stored_gradients.mean(axis=0))
            if method is fg.SAGA:
                stored_gradients[row_index] = gradient
    result = fg.fit(X, y, optimizer=method(0.01), batch_size=1, epochs=3, order="sequential")
    assert_allclose(np.append(result.coef, result.intercept), w, atol=1e-12)


@METHODS
@STORAGES
@pytest.mark.parametrize(
    ("learning_rate", "settings"),
    [
        (0.02, {"order": "replacement", "intercept": False, "batch_size": 8}),
        (None, {"l1": 0.05, "l2": 0.1, "bounds": (-1, None), "sample_weight": np.arange(203) % 3}),
        (None, {"average": 5, "keep_path": "updates", "batch_size": 8}),
        (fg.schedules.Cosine(0.05), {"l1": 0.05, "penalty_scale": range(6), "batch_size": 50}),
    ],
    ids=["replacement", "penalized", "averaged", "scheduled"],
)
def test_steps_match_reference(
    X, y, method, storage, learning_rate, settings, assert_matches_reference
):
    assert_matches_reference(storage(X), y, optimizer=method(learning_rate), epochs=3, **settings)


@METHODS
@STORAGES
@pytest.mark.parametrize("settings", [{}, {"l1": 0.05, "l2": 0.01, "batch_size": 16}])
def test_automatic_rate_reaches_optimum(X, y, method, storage, settings):
    X = storage(X * [1, 1, 1, 1000, 0.001, 1])
    penalties = {name: settings[name] for name in settings.keys() - {"batch_size"}}
    penalties["sample_weight"] = 1 + np.arange(len(y)) % 3
    result = fg.fit(X, y, optimizer=method(), **settings | penalties)
    optimum = fg.fit(X, y, **penalties)
    assert result.converged
    assert result.objective == pytest.approx(optimum.objective, rel=1e-7)
    assert_array_equal(result.coef == 0, optimum.coef == 0)


@METHODS
def test_sparse_steps_reach_optimum_of_several_outputs(X, y, method):
    targets = np.c_[y, 10 * y[::-1]]
    result = fg.fit(sp.csr_array(X), targets, optimizer=method(), l2=0.1, batch_size=4)
    expected = fg.reference.fit(X, targets, l2=0.1)
    assert result.objective == pytest.approx(expected.objective, rel=1e-7)


def test_empty_sparse_column_is_penalized_to_zero(X, y):
    X[:, 4] = 0
    result = fg.fit(sp.csr_array(X), y, optimizer=fg.SAGA(), l2=0.1, init=(np.ones(6), 0))
    assert result.coef[4] == 0


def test_repeated_rows_of_fold_count_repeatedly(X, y):
    train_indices = np.r_[:150, [0, 1, 2] * 30]
    test_indices = np.arange(150, len(y))
    scores = [
        fg.search(X, y, {"l2": [0.1]}, cv=[(train_indices, test_indices)], **settings).best_score
        for settings in ({"optimizer": fg.SAGA()}, {})
    ]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


@METHODS
@STORAGES
def test_resumed_run_equals_uninterrupted_run(X, y, method, storage, tmp_path):
    def interrupt_run(epoch):
        if epoch.number == 3:
            raise InterruptedError

    path = tmp_path / "run.fastgd"
    with pytest.raises(InterruptedError):
        fg.fit(storage(X), y, optimizer=method(), checkpoint=path, callback=interrupt_run)
    resumed = fg.fit(storage(X), y, resume=fg.load(path))
    expected = fg.fit(storage(X), y, optimizer=method())
    assert_array_equal(resumed.history, expected.history)
    assert_array_equal(resumed.coef, expected.coef)
    assert resumed.converged


@pytest.mark.usefixtures("disable_chunk_cache")
@STORAGES
def test_chunks_reach_optimum_by_svrg_and_reject_saga(X, y, storage):
    chunks = [(storage(X[rows]), y[rows]) for rows in np.array_split(np.argsort(y), 3)]
    result = fg.fit(chunks, optimizer=fg.SVRG(), l2=0.1, order="sequential")
    assert result.objective == pytest.approx(fg.fit(X, y, l2=0.1).objective, rel=1e-7)
    with pytest.raises(ValueError, match=r"requires X in memory: use fastgd.SVRG\(\)"):
        fg.fit(chunks, optimizer=fg.SAGA())


@METHODS
def test_unsupported_use_raises_with_reason(X, y, method):
    with pytest.raises(ValueError, match="a stream"):
        fg.Trainer(optimizer=method())
    with pytest.raises(ValueError, match="cannot use clip_norm=1"):
        fg.fit(X, y, optimizer=method(), clip_norm=1)

    class CustomUpdate(method):
        def update(self, w, g, rate, t):
            return -rate * np.sign(g)

    with pytest.raises(TypeError, match="cannot override the update"):
        CustomUpdate()
