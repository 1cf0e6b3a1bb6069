"""Time the sweep's fits and predictions. A peer times out once it is clearly slower."""

import math
import tempfile
import time
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier, SGDRegressor
from sklearn.multioutput import MultiOutputRegressor
from sklearn.preprocessing import OneHotEncoder

import fastgd as fg
from bench import data
from bench.harness import IS_FULL_RUN, Call, Record, measure_min_seconds, time_call, time_to_gap
from bench.peers import create_lbfgs_peer, list_peers
from bench.problem import Problem
from bench.sweep.cases import OPTIMIZERS, UNNAMED_LOSSES, Case
from fastgd.estimators import GDClassifier, GDRegressor
from fastgd.formulas.updates import compute_update, make_initial_state

EPOCH_COUNT = 2
TIMEOUT_FACTOR = 6  # A peer times out at this multiple of fastgd's time.
TIME_BUDGET = 0.1  # Seconds of repeated calls per timing.
_MIN_ROW_COUNT = 50  # The rows generated, even if a chunk or a prediction uses fewer.
_SKLEARN_LOSS_NAMES = {"logistic": "log_loss", "squared": "squared_error"}


def measure_case(case: Case) -> Record:
    """Time a `case` whose entry point is not in `FEATURE_BENCHMARKS`."""
    problem = generate_problem(case)
    match case.entry_point:
        case "fit" if case.solver in OPTIMIZERS:
            return _measure_optimizer(case, problem)
        case "fit":
            return compare_to_optimum(problem, problem.fit)
        case "estimator":
            return _measure_estimator(problem)
        case "trainer":
            return _measure_trainer(case, problem)
        case "pandas" | "polars":
            return _measure_frame(case, problem)
        case "parquet":
            return _measure_parquet(problem)
        case _:
            return _measure_prediction(case, problem)


def generate_problem(case: Case) -> Problem:
    """Return the problem of `case`. Dense columns are standardized, which favors the peers."""
    row_count, column_count = case.resolved_shape
    row_count = max(row_count, _MIN_ROW_COUNT)
    loss = UNNAMED_LOSSES.get(case.loss, case.loss)
    options = {
        "loss": "poisson" if case.loss in UNNAMED_LOSSES else loss,
        "output_count": case.output_count,
        "dtype": np.dtype(case.dtype),
    }
    if case.storage == "sparse":
        X, y = data.generate_sparse(row_count, column_count, min(30, column_count // 5), **options)
    else:
        X, y = data.generate_dense(row_count, column_count, **options)
        X = np.asarray((X - X.mean(0)) / X.std(0), order="F" if case.storage == "F" else "C")
    if y.dtype.kind == "i":
        y = np.unique(y, return_inverse=True)[1]  # Renumber, because a rare class may be absent.
    if case.solver == "l1":
        return Problem(X, y, loss, l1=1e-4 if case.storage == "sparse" else 1e-2)
    return Problem(X, y, loss, l2=0.0 if case.loss == "quantile" else 1 / row_count)


def measure_seconds(call: Call) -> float:
    """Return the minimum time of `call`, over 3 or more runs: a `Trainer` may compile in two."""
    return measure_min_seconds(call, min(time_call(call)[1] for _ in range(3)), TIME_BUDGET)


def compare_calls(fastgd_call: Call, peer_calls: dict[str, Call] | None = None) -> Record:
    """Time `fastgd_call` and the equivalent `peer_calls`."""
    record: Record = {"seconds": measure_seconds(fastgd_call), "figures": {}, "peers": {}}
    for name, call in (peer_calls or {}).items():
        try:
            with warnings.catch_warnings(action="ignore"):
                call()
                seconds = time_call(call)[1]
                if seconds < TIMEOUT_FACTOR * record["seconds"]:
                    seconds = measure_min_seconds(call, seconds, TIME_BUDGET)
            record["peers"][name] = {"seconds": seconds}
        except ModuleNotFoundError:
            record["peers"][name] = {"note": "missing"}
    return record


def compare_to_optimum(
    problem: Problem, fastgd_call: Call, preprocessing_seconds: float = 0.0
) -> Record:
    """Time `fastgd_call`, and each peer to `problem.max_gap`.

    `preprocessing_seconds`, the time to build `problem.X`, is added to the peers' times.
    """
    record = compare_calls(fastgd_call)
    model = fastgd_call()
    if isinstance(model, fg.Result):
        record["figures"]["epochs"] = model.epochs
    problem = replace(problem, optimum=problem.evaluate_model(problem.fit()))
    timeout = TIMEOUT_FACTOR * record["seconds"]
    # skglm compiles for at least 10 seconds in each process.
    peers = [peer for peer in list_peers(problem, timeout) if IS_FULL_RUN or peer.name != "skglm"]
    for peer in peers or [create_lbfgs_peer(problem)]:
        timing, _ = time_to_gap(
            peer.fit, peer.settings, problem.compute_gap, problem.max_gap, timeout, TIME_BUDGET
        )
        timeout = min(timeout, timing.get("seconds", math.inf))
        for key in timing.keys() & {"seconds", "at_least"}:
            timing[key] += preprocessing_seconds
        record["peers"][peer.name] = timing
    if problem.min_objective * (1 + problem.max_gap) < problem.optimum:
        raise AssertionError(
            f"a peer's objective {problem.min_objective} is below fastgd's {problem.optimum}"
        )
    return record


def _measure_estimator(problem: Problem) -> Record:
    model = (GDClassifier if problem.is_classification else GDRegressor)(alpha=problem.l2)
    return compare_to_optimum(problem, lambda: model.fit(problem.X, problem.y))


def _measure_frame(case: Case, problem: Problem) -> Record:
    X = problem.X
    if case.storage == "categories":
        X = np.char.add("level ", (4 * X[:, :5]).round().astype(int).astype(str))
    frame = {"pandas": pd, "polars": pl}[case.entry_point].DataFrame(name_columns(X))

    def encode_frame() -> Any:
        if case.storage == "categories":
            return OneHotEncoder().fit_transform(frame)
        return frame.to_numpy()

    fit_frame = replace(problem, X=frame).fit
    encoded_problem = replace(problem, X=encode_frame())
    return compare_to_optimum(encoded_problem, fit_frame, measure_seconds(encode_frame))


def _measure_parquet(problem: Problem) -> Record:
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/data.parquet"
        pd.DataFrame(name_columns(problem.X) | {"y": problem.y}).to_parquet(path)
        return compare_to_optimum(
            problem,
            lambda: fg.fit(fg.from_parquet(path, target="y"), loss=problem.loss, l2=problem.l2),
            measure_seconds(lambda: pd.read_parquet(path).drop(columns="y").to_numpy()),
        )


def name_columns(X: np.ndarray) -> dict[str, np.ndarray]:
    """Return the columns of `X`, keyed by the names "x0", "x1" and so on."""
    return {f"x{j}": column for j, column in enumerate(X.T)}


def _choose_learning_rate(problem: Problem) -> float:
    return 0.01 if problem.is_sparse else 0.01 / problem.column_count


def _measure_optimizer(case: Case, problem: Problem) -> Record:
    optimizer_class, default_batch_size = OPTIMIZERS[case.solver]
    batch_size = case.batch_size or default_batch_size
    optimizer = optimizer_class(_choose_learning_rate(problem))
    settings = {
        "optimizer": optimizer_class() if case.solver == "tuned" else optimizer,
        "batch_size": batch_size,
    }
    peer_calls = {}
    if optimizer_class is fg.SGD and batch_size in (1, 2):
        peer_calls["scikit-learn"] = lambda: _create_sklearn_sgd(problem).fit(problem.X, problem.y)
    record = compare_calls(lambda: problem.fit(epochs=EPOCH_COUNT, **settings), peer_calls)
    timeout = TIMEOUT_FACTOR * record["seconds"]
    arguments = (problem, optimizer, batch_size or problem.row_count, timeout)
    runs = [time_call(lambda: _run_numpy_descent(*arguments)) for _ in range(2)]
    has_finished, seconds = min(runs, key=lambda run: run[1])
    record["peers"]["NumPy"] = {"seconds" if has_finished else "at_least": seconds}
    return record


def _create_sklearn_sgd(problem: Problem) -> Any:
    """Return scikit-learn's equivalent SGD model, with squared loss if it lacks `problem.loss`."""
    model_class = SGDClassifier if problem.is_classification else SGDRegressor
    loss = _SKLEARN_LOSS_NAMES.get(problem.loss, problem.loss)
    model = model_class(
        loss if loss in model_class.loss_functions else "squared_error",
        alpha=problem.l2,
        learning_rate="constant",
        eta0=_choose_learning_rate(problem),
        max_iter=EPOCH_COUNT,
        tol=None,
    )
    return MultiOutputRegressor(model) if problem.y.ndim == 2 else model


def _run_numpy_descent(
    problem: Problem, optimizer: fg.Optimizer, batch_size: int, timeout: float
) -> bool:
    """Run `optimizer` in NumPy, scoring each epoch. Return False after `timeout` seconds."""
    deadline = time.perf_counter() + timeout
    rng = np.random.default_rng(0)
    w = np.zeros((problem.column_count + 1, problem.output_count), problem.X.dtype)
    state = make_initial_state(optimizer, w)
    t = 0
    for _ in range(EPOCH_COUNT):
        permutation = rng.permutation(problem.row_count) if batch_size < problem.row_count else None
        for start in range(0, problem.row_count, batch_size):
            if time.perf_counter() > deadline:
                return False
            row_indices = None if permutation is None else permutation[start : start + batch_size]
            t += 1
            gradient = problem.compute_gradient(w, row_indices)
            w += compute_update(optimizer, w, gradient, optimizer.learning_rate, t, state)[0]
        problem.compute_objective(w[:-1], w[-1])
    return True


def _measure_trainer(case: Case, problem: Problem) -> Record:
    class_settings = {"classes": np.unique(problem.y)} if problem.is_classification else {}
    settings = {"loss": problem.loss, "l2": problem.l2}
    if case.solver != "tuned":
        optimizer_class, batch_size = OPTIMIZERS[case.solver]
        settings["optimizer"] = optimizer_class(_choose_learning_rate(problem))
        settings["batch_size"] = batch_size
    trainer = fg.Trainer(**settings, **class_settings)
    peer = _create_sklearn_sgd(problem)
    X = problem.X[: case.resolved_shape[0]]
    y = problem.y[: case.resolved_shape[0]]
    peer_calls = {"scikit-learn": lambda: peer.partial_fit(X, y, **class_settings)}
    return compare_calls(lambda: trainer.partial_fit(X, y), peer_calls)


def _measure_prediction(case: Case, problem: Problem) -> Record:
    result = problem.fit(optimizer=fg.SGD(_choose_learning_rate(problem)), batch_size=1, epochs=1)
    model_class = LogisticRegression if problem.is_classification else Ridge
    with warnings.catch_warnings(action="ignore"):
        peer = model_class(max_iter=1).fit(problem.X, problem.y)
    X = problem.X[: case.resolved_shape[0]]
    predict_fastgd = getattr(result, case.entry_point)
    predict_peer = getattr(peer, case.entry_point)
    return compare_calls(lambda: predict_fastgd(X), {"scikit-learn": lambda: predict_peer(X)})
