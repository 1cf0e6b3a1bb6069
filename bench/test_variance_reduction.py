"""SAGA against scikit-learn's, and the step cost of the other current optimizers."""

import functools
import math
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import fastgd as fg
from bench import data
from bench.harness import format_id, select_size

MAX_GAP = 1e-6
EPOCH_COUNT = 3
ROW_COUNT = select_size(20_000, 200_000)
DATA_SETS = {
    "dense": lambda row_count: data.generate_dense(row_count, 100, "logistic", is_raw=False),
    "sparse": lambda row_count: data.generate_sparse(row_count, row_count // 4, 50),
}


def load_lamb() -> type[fg.Optimizer]:
    """Return the class `LAMB` of the manual."""
    manual = (Path(__file__).parent.parent / "docs/optimizers.md").read_text(encoding="utf-8")
    namespace = {"fg": fg, "math": math, "__name__": __name__}
    exec(re.search(r"^class LAMB.*?(?=^assert)", manual, re.DOTALL | re.MULTILINE)[0], namespace)
    return namespace["LAMB"]


@functools.cache
def generate_data(name: str, row_count: int):
    return DATA_SETS[name](row_count)


@pytest.mark.parametrize("penalty_name", ["l2", "l1"])
@pytest.mark.parametrize("name", DATA_SETS)
def test_saga(comparison, name, penalty_name):
    """SAGA without a learning rate, logistic loss, to a relative gap of 1e-6"""
    X, y = generate_data(name, ROW_COUNT)
    strength = (2 if penalty_name == "l1" else 1) / len(y)
    penalty = {"l1": 0.0, "l2": 0.0, penalty_name: strength}
    optimum = fg.fit(X, y, "logistic", tol=1e-10, **penalty).objective
    fit = functools.partial(fg.fit, X, y, "logistic", optimizer=fg.SAGA(), **penalty)
    is_within_gap = fit().history <= optimum * (1 + MAX_GAP)
    assert is_within_gap.any()
    epoch_count = int(is_within_gap.argmax()) + 1
    result = comparison.time_fastgd(lambda: fit(epochs=epoch_count))
    assert result.objective <= optimum * (1 + MAX_GAP)
    comparison.record_metrics(epochs=epoch_count)

    def fit_peer(max_iter):
        peer = LogisticRegression(C=1 / (strength * len(y)), solver="saga", tol=0, random_state=0)
        return peer.set_params(l1_ratio=float(penalty_name == "l1"), max_iter=max_iter).fit(X, y)

    def compute_gap(peer):
        coef = peer.coef_.ravel()
        z = peer.decision_function(X)
        penalty_value = penalty["l1"] * abs(coef).sum() + penalty["l2"] / 2 * coef @ coef
        return ((np.logaddexp(0, z) - y * z).mean() + penalty_value) / optimum - 1

    iteration_counts = [8 * 2**exponent for exponent in range(8)]
    comparison.time_peer_to_gap(
        "scikit-learn SAGA", fit_peer, iteration_counts, compute_gap, MAX_GAP
    )


STEP_OPTIMIZERS = {
    "ScheduleFree": fg.ScheduleFree(),
    "Prodigy": fg.Prodigy(),
    "Polyak": fg.Polyak(0.01),
    "SVRG": fg.SVRG(0.001),
    "LAMB": load_lamb()(0.001),
}


@pytest.mark.parametrize("batch_size", [1, 32])
@pytest.mark.parametrize(
    ("optimizer_name", "name"),
    # LAMB's norms require dense steps.
    [(optimizer_name, name) for optimizer_name in STEP_OPTIMIZERS for name in DATA_SETS][:-1],
    ids=format_id,
)
def test_step_cost(comparison, optimizer_name, name, batch_size):
    """Three epochs, against the same steps of Adam, or of SGD for SVRG"""
    X, y = generate_data(name, 2 * ROW_COUNT)
    settings = {"l2": 1e-4, "batch_size": batch_size, "epochs": EPOCH_COUNT}

    def fit(optimizer):
        return fg.fit(X, y, "logistic", optimizer=optimizer, **settings)

    result = comparison.time_fastgd(lambda: fit(STEP_OPTIMIZERS[optimizer_name]))
    assert result.objective < result.start_objective
    baseline = fg.SGD(0.001) if optimizer_name == "SVRG" else fg.Adam(0.001)
    comparison.time_peer(f"fastgd {type(baseline).__name__}", lambda: fit(baseline))
