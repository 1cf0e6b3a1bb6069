"""The generated steps agree with the reference, with `fit` on sparse rows, and with dense SGD."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import fastgd as fg
from fastgd.autodiff import program

RNG = np.random.default_rng(0)
ROW_COUNT = 75
FEATURE_COUNT = 40
IDS = RNG.integers(FEATURE_COUNT - 3, size=(ROW_COUNT, 3))  # Some rows repeat an id.
VALUES = RNG.normal(size=IDS.shape)
TARGETS = RNG.normal(size=ROW_COUNT)
LINEAR_DATA = IDS, VALUES, TARGETS
BAG_X0 = {"words": RNG.normal(size=(FEATURE_COUNT, 37)), "output": RNG.normal(size=37) / 9}
NETWORK_X0 = RNG.normal(size=(3, 5)), np.zeros(5), RNG.normal(size=(5, 3))
NETWORK_DATA = VALUES.astype(np.float32), IDS[:, 0] % 3


class Signum(fg.Optimizer):
    state = {"m": 0.0}  # noqa: RUF012

    def update(self, w, g, rate, t, m):
        m = 0.9 * m + 0.1 * g
        return -rate * np.sign(m), m


@fg.per_sample
def compute_linear_loss(w, ids, values, target):
    return (w[ids] @ values - target) ** 2 / 2


@fg.per_sample
def compute_bag_loss(p, ids, values, target):
    return (np.tanh(values @ p["words"][ids]) @ p["output"] - target) ** 2 / 2


@fg.per_sample
def compute_network_loss(p, x, label):
    scores = np.tanh(x @ p[0] + p[1]) @ p[2]
    return logsumexp(scores) - scores[label]


def assert_matches_reference(loss, x0, **settings):
    comparison = fg.compare(loss, x0, epochs=2, **settings)
    assert comparison.max_difference < 1e-9
    assert_allclose(comparison.compiled.history, comparison.reference.history, rtol=1e-9)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": fg.SGD(0.02), "batch_size": 1, "l2": 0.1},
        {"optimizer": Signum(0.02), "batch_size": 7, "l2": 0.1, "bounds": {"words": (-1, 1)}},
    ],
    ids=["in place", "custom optimizer"],
)
def test_embedding_bag_matches_reference(settings):
    assert_matches_reference(compute_bag_loss, BAG_X0, data=LINEAR_DATA, **settings)


def test_tiled_network_matches_reference():
    settings = {"optimizer": fg.SGD(0.1), "batch_size": 29, "order": "replacement"}
    assert_matches_reference(compute_network_loss, NETWORK_X0, data=NETWORK_DATA, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": fg.Adam(fg.schedules.Linear(0.1, steps=60), weight_decay=0.1)},
        {"optimizer": fg.Adam(0.1), "clip_norm": 0.3},
    ],
    ids=["vectors", "index list"],
)
def test_linear_model_matches_fit_on_sparse_rows(settings):
    rows = np.repeat(np.arange(ROW_COUNT), IDS.shape[1])
    X = scipy.sparse.csr_array((VALUES.ravel(), (rows, IDS.ravel())), (ROW_COUNT, FEATURE_COUNT))
    settings = settings | {"batch_size": 4, "epochs": 3, "l2": 0.05}
    result = fg.minimize(compute_linear_loss, np.zeros(FEATURE_COUNT), data=LINEAR_DATA, **settings)
    expected = fg.reference.fit(X, TARGETS, intercept=False, **settings)
    assert_allclose(result.x, expected.coef, atol=1e-10)


@pytest.mark.parametrize("l2", [0.1, 9.99, 10.0])  # The last two make the multiplier underflow.
def test_sgd_with_l2_takes_dense_steps(l2):
    expected = np.ones(FEATURE_COUNT)
    for ids, values, target in zip(*LINEAR_DATA, strict=True):
        residual = expected[ids] @ values - target
        expected *= 1 - 0.1 * l2
        np.add.at(expected, ids, -0.1 * residual * values)
    settings = {"optimizer": fg.SGD(0.1), "batch_size": 1, "order": "sequential", "epochs": 1}
    x0 = np.ones(FEATURE_COUNT)
    result = fg.minimize(compute_linear_loss, x0, data=LINEAR_DATA, l2=l2, **settings)
    assert_allclose(result.x, expected, atol=1e-12)


def test_automatic_rate_recovers_from_overflow():
    data = IDS, 1e3 * VALUES, TARGETS
    settings = {"optimizer": fg.SGD(), "batch_size": 4}
    assert_matches_reference(compute_linear_loss, np.zeros(FEATURE_COUNT), data=data, **settings)


def test_epoch_allocates_nothing_of_table_size():
    x0 = np.zeros(1_000_000)
    peak_bytes = []

    def record_rate(step_index):
        peak_bytes.append(tracemalloc.get_traced_memory()[1] - tracemalloc.get_traced_memory()[0])
        tracemalloc.reset_peak()
        return 0.1

    settings = {"data": LINEAR_DATA, "batch_size": 1, "epochs": 4, "l2": 0.1}
    fg.minimize(compute_linear_loss, x0, optimizer=fg.SGD(0.1), **settings)
    tracemalloc.start()
    try:
        fg.minimize(compute_linear_loss, x0, optimizer=fg.SGD(record_rate), **settings)
    finally:
        tracemalloc.stop()
    assert max(peak_bytes[-2 * ROW_COUNT :]) < x0.nbytes / 10


def test_invalid_validation_id_raises_before_any_step():
    validation = np.array([[0, 1, 2], [0, FEATURE_COUNT, 2]]), VALUES[:2], TARGETS[:2]
    with pytest.raises(ValueError, match=r"id 40 in row 1 of validation\[0\]"):
        fg.minimize(
            compute_linear_loss,
            np.zeros(FEATURE_COUNT),
            data=LINEAR_DATA,
            validation=validation,
            callback=pytest.fail,
        )


def test_full_batch_reaches_optimum_on_any_thread_count(monkeypatch):
    monkeypatch.setattr(program, "_SHARD_OVERHEAD", 1)
    monkeypatch.setattr(program, "_GRADIENT_ENTRY_COST", 0)
    settings = {"data": LINEAR_DATA, "batch_size": None, "l2": 0.01}
    serial, threaded = (
        fg.minimize(compute_linear_loss, np.zeros(FEATURE_COUNT), threads=threads, **settings)
        for threads in (1, 3)
    )
    assert_array_equal(serial.history, threaded.history)
    X = np.zeros((ROW_COUNT, FEATURE_COUNT))
    np.add.at(X, (np.arange(ROW_COUNT)[:, None], IDS), VALUES)
    hessian = X.T @ X / ROW_COUNT + 0.01 * np.eye(FEATURE_COUNT)
    assert_allclose(threaded.x, np.linalg.solve(hessian, X.T @ TARGETS / ROW_COUNT), atol=1e-6)


@pytest.mark.slow
def test_second_process_loads_code_for_other_table_size(tmp_path):
    script = """
import sys, numpy as np, fastgd as fg
from numba.core import event
with event.install_recorder("numba:compile") as recorder:
    values = fg.per_sample(lambda p, i: 3 * p[i]).map(np.arange(float(sys.argv[1])), [2])
print(values[0], bool(recorder.buffer))
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    outputs = [
        subprocess.check_output([sys.executable, "-c", script, size], env=environment, text=True)
        for size in ("5", "900")
    ]
    assert outputs == ["6.0 True\n", "6.0 False\n"]
