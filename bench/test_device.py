"""Fits on a device, against PyTorch and scikit-learn on the same tensors.

The device is a CUDA GPU if there is one. Otherwise the same code runs on small CPU tensors, which
checks it but says nothing about GPU speed. `python -m bench.test_device` prints the figures.
"""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

import fastgd as fg
from bench.harness import Comparison, format_id, select_size, time_call
from fastgd.api.fit import load_data
from fastgd.device.matrix import DeviceMatrix
from fastgd.settings import Settings
from fastgd.solvers.setup import make_problem

peers = pytest.importorskip("bench.device_peers", exc_type=ModuleNotFoundError)

IS_GPU = peers.DEVICE == "cuda"
# Each shape is (rows, columns, classes).
SOFTMAX_SHAPE = (
    select_size((200_000, 768, 100), (1_000_000, 1024, 1000)) if IS_GPU else (8000, 256, 40)
)
BINARY_SHAPE = (1_000_000, 1024, 2) if IS_GPU else (40_000, 256, 2)
L2 = 1e-6 if IS_GPU else 1e-5
MAX_LBFGS_EVALUATIONS = 1000
SKLEARN_TOLERANCES = [1e-4, 3e-5, 1e-5, 3e-6, 1e-6, 3e-7, 1e-7, 1e-8]
ADAM_SETTINGS = {"batch_size": 1024, "epochs": 3}
ADAM_LEARNING_RATE = 0.01


@functools.lru_cache(1)
def get_probe(shape):
    return peers.Probe.generate(*shape, L2)


def get_features(probe):
    """Return `probe.X`, wrapped if it is a CPU tensor, which would use the compiled kernels."""
    return probe.X if IS_GPU else DeviceMatrix(probe.X)


@pytest.mark.parametrize("shape", [BINARY_SHAPE, SOFTMAX_SHAPE], ids=format_id)
def test_optimum(comparison, shape):
    """Logistic regression on device embeddings, to a gap of 1e-6"""
    probe = get_probe(shape)
    result = comparison.time_fastgd(lambda: fg.fit(get_features(probe), probe.y, "logistic", l2=L2))
    optimum = probe.compute_objective(result.coef, result.intercept)
    assert result.converged and result.objective == pytest.approx(optimum, rel=1e-10)
    comparison.record_metrics(device=peers.DEVICE, solver=result.solver, passes=result.passes)

    def compute_gap(parameters):
        return probe.compute_objective(*parameters) / optimum - 1

    evaluation_count = probe.count_lbfgs_evaluations(optimum, MAX_LBFGS_EVALUATIONS)
    comparison.time_peer_to_gap(
        "torch.optim.LBFGS", probe.fit_lbfgs, [evaluation_count], compute_gap
    )
    comparison.time_peer_to_gap("scikit-learn", probe.fit_sklearn, SKLEARN_TOLERANCES, compute_gap)


@pytest.mark.parametrize("shape", [SOFTMAX_SHAPE], ids=format_id)
def test_pass(comparison, shape):
    """One float32 softmax pass on a device, against its two matrix products"""
    probe = get_probe(shape)
    settings = Settings.from_keywords("logistic", {})
    problem = make_problem(load_data(get_features(probe), probe.y, settings)[0], settings)
    w = np.random.default_rng(0).standard_normal(problem.shape, np.float32)
    block = problem.get_block()
    comparison.time_fastgd(lambda: block.sum_loss_and_gradient(problem.loss, w))
    coef = probe.X.new_tensor(w[: shape[1]])
    comparison.time_peer("reading X in two products", lambda: probe.multiply_twice(coef))


@pytest.mark.parametrize("shape", [SOFTMAX_SHAPE, BINARY_SHAPE], ids=format_id)
def test_adam(comparison, shape):
    """Mini-batch Adam on a device, 3 epochs with batches of 1,024"""
    probe = get_probe(shape)._replace(l2=0.0)
    settings = {"optimizer": fg.Adam(ADAM_LEARNING_RATE), **ADAM_SETTINGS}
    result = comparison.time_fastgd(
        lambda: fg.fit(get_features(probe), probe.y, "logistic", **settings)
    )
    parameters = comparison.time_peer(
        "PyTorch", lambda: probe.train_adam(ADAM_LEARNING_RATE, **ADAM_SETTINGS)
    )
    assert result.objective == pytest.approx(probe.compute_objective(*parameters), rel=0.05)


class Stopwatch:
    """The subset of pytest-benchmark's fixture that `Comparison` uses."""

    def __init__(self):
        self.extra_info = {}

    def pedantic(self, call, rounds, iterations):
        results, durations = zip(*(time_call(call, iterations) for _ in range(rounds)), strict=True)
        self.stats = SimpleNamespace(stats=SimpleNamespace(min=min(durations)))
        return results[-1]


def print_figures():
    """Run every benchmark of this module without pytest, and print the timings."""
    for benchmark, shape in [
        (test_optimum, BINARY_SHAPE),
        (test_adam, BINARY_SHAPE),
        (test_optimum, SOFTMAX_SHAPE),
        (test_pass, SOFTMAX_SHAPE),
        (test_adam, SOFTMAX_SHAPE),
    ]:
        stopwatch = Stopwatch()
        benchmark(Comparison(stopwatch, benchmark.__doc__, ""), shape)
        record = stopwatch.extra_info
        print(f"{record['title']}, {format_id(shape)}: {record['seconds']:.4f} s", flush=True)
        for name, value in (record["figures"] | record["peers"]).items():
            print(f"    {name}: {value}", flush=True)


if __name__ == "__main__":
    print_figures()
