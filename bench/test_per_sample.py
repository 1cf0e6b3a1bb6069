"""`per_sample` models against handwritten Numba loops, PyTorch, JAX and statsmodels."""

import contextlib
import functools
import os
import subprocess
import sys

import numpy as np
import pytest

import fastgd as fg
from bench import per_sample_models as models
from bench.harness import select_size

ROW_COUNT = 10 * models.ID_COUNT
EPOCH_COUNT = 3
LEARNING_RATE = 0.01
TABLE_MODEL_NAMES = ["matrix factorization", "factorization machine", "pairwise ranking"]
ORDERS = select_size(["shuffle"], ["shuffle", "sequential"])

make_handwritten_epochs = functools.cache(models.make_handwritten_epochs)


def time_epochs(comparison, model, optimizer, batch_size, order):
    """Time `minimize` on `model`, and return its result."""
    settings = {"optimizer": optimizer, "batch_size": batch_size, "order": order}
    loss = fg.per_sample(model.compute_loss)
    return comparison.time_fastgd(
        lambda: fg.minimize(loss, model.x0, data=model.data, epochs=EPOCH_COUNT, **settings)
    )


def assert_equivalent(model, result, peer_x, order):
    """Assert that the peer has the same parameters, or under shuffling a similar loss."""
    if order == "sequential":
        for key, array in result.x.items():
            np.testing.assert_allclose(array, peer_x[key], atol=1e-6)
    peer_loss = fg.per_sample(model.compute_loss).value_and_grad(peer_x, *model.data)[0]
    assert result.fun == pytest.approx(peer_loss, rel=0.2)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("optimizer_name", ["SGD", "AdaGrad"])
@pytest.mark.parametrize("model_name", TABLE_MODEL_NAMES)
def test_table_model(comparison, model_name, optimizer_name, order):
    """Per-sample steps on tables of rank 16, with ten rows per id, 3 epochs"""
    model = models.make_model(model_name, ROW_COUNT)
    is_adagrad = optimizer_name == "AdaGrad"
    optimizer = getattr(fg, optimizer_name)(LEARNING_RATE)
    result = time_epochs(comparison, model, optimizer, 1, order)
    run_settings = LEARNING_RATE, EPOCH_COUNT, order
    run_epoch = make_handwritten_epochs(is_adagrad)[model_name]
    peer_x = comparison.time_peer(
        "handwritten Numba", lambda: models.run_handwritten(run_epoch, model, *run_settings)
    )
    assert_equivalent(model, result, peer_x, order)
    with contextlib.suppress(ModuleNotFoundError):  # The first call imports much of PyTorch.
        models.run_torch(model_name, model, is_adagrad, LEARNING_RATE, 0, order)
    comparison.time_peer(
        "PyTorch, sparse batches of 1,024",
        lambda: models.run_torch(model_name, model, is_adagrad, *run_settings),
        run_once=True,
    )


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("batch_size", [1, 32])
@pytest.mark.parametrize("model_name", ["decay curve", "network"])
def test_dense_model(comparison, model_name, batch_size, order):
    """SGD on a decay curve and on a 20-32-1 network, 3 epochs"""
    model = models.make_model(model_name, ROW_COUNT)
    result = time_epochs(comparison, model, fg.SGD(LEARNING_RATE), batch_size, order)
    make_run = functools.cache(
        lambda: models.make_jax_run(model, batch_size, LEARNING_RATE, EPOCH_COUNT, order)
    )
    peer_x = comparison.time_peer("JAX scan", lambda: make_run()())
    if peer_x and order == "sequential":
        assert_equivalent(model, result, peer_x, order)


def test_zero_inflated_poisson(comparison):
    """A zero-inflated Poisson likelihood with 7 parameters, to its optimum"""
    model = models.make_model("zero-inflated Poisson", ROW_COUNT)
    loss = fg.per_sample(model.compute_loss)
    result = comparison.time_fastgd(
        lambda: fg.minimize(loss, model.x0, data=model.data, batch_size=None)
    )
    X, counts = model.data
    statsmodels = pytest.importorskip("statsmodels.api")
    peer_result = comparison.time_peer(
        "statsmodels",
        lambda: statsmodels.ZeroInflatedPoisson(counts, X).fit(
            disp=False, maxiter=200, skip_hessian=True
        ),
        run_once=True,
    )
    assert result.success
    assert result.fun <= -peer_result.llf / ROW_COUNT + 1e-9


_COMPILATION_SCRIPT = """
import sys, time
import fastgd as fg
from bench.per_sample_models import make_model

model = make_model(sys.argv[1], 1000)
settings = {"batch_size": 1, "optimizer": fg.SGD(0.01)}
if "Poisson" in sys.argv[1]:
    settings = {"batch_size": None}
loss = fg.per_sample(model.compute_loss)
minimize = fg.minimize
start_time = time.perf_counter()
minimize(loss, model.x0, data=model.data, epochs=1, **settings)
print(time.perf_counter() - start_time)
"""


@pytest.mark.parametrize(
    "model_name",
    select_size(
        ["matrix factorization"],
        [*TABLE_MODEL_NAMES, "decay curve", "network", "zero-inflated Poisson"],
    ),
)
def test_first_compilation(comparison, model_name, tmp_path):
    """A new process with an empty cache: imports, data and one epoch on 1,000 rows"""
    command = [sys.executable, "-c", _COMPILATION_SCRIPT, model_name]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    output = comparison.time_fastgd(
        lambda: subprocess.check_output(command, env=environment, text=True), run_once=True
    )
    comparison.record_metrics(first_call_seconds=float(output))
