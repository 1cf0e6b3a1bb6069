"""Tests of the benchmark harness, whose ratios the documentation publishes."""

import json
import math
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from bench import data, external_peers, peer_interpreter
from bench.harness import Comparison, list_thread_counts, time_to_gap
from bench.peers import create_lbfgs_peer, list_peers
from bench.problem import Problem
from bench.report import write_report


def time_peer(fit, settings, compute_gap=float, timeout=math.inf):
    return time_to_gap(fit, settings, compute_gap, max_gap=1e-6, timeout=timeout, time_budget=0)[0]


def test_peer_is_timed_at_minimum_iteration_count_that_reaches_gap():
    timing = time_peer(lambda max_iter: 9e-6 / max_iter**1.01, [1, 2, 4, 8, 16, 32])
    assert timing["note"] == "at 9"


def test_missing_unconverged_or_timed_out_peer_has_no_time():
    def raise_import_error(_):
        raise ModuleNotFoundError

    assert time_peer(raise_import_error, [1]) == {"note": "missing"}
    assert time_peer(lambda _: 0.1, [1, 2, 4]) == {"note": "did not converge (gap 1e-01)"}
    timing = time_peer(lambda max_iter: time.sleep(0.002) or max_iter == 1, [1, 2], timeout=0.001)
    assert timing.keys() == {"at_least", "note"}


@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson"])
def test_peers_minimize_same_objective(loss):
    X, y = data.generate_dense(200, 4, loss, is_raw=False)
    problem = Problem(X, y, loss, l2=0.01).with_optimum()
    for peer in [*list_peers(problem), create_lbfgs_peer(problem)]:
        if peer.name.startswith(("scikit-learn", "SciPy")):
            assert "seconds" in time_peer(peer.fit, peer.settings, problem.compute_gap), peer.name
    assert problem.min_objective == pytest.approx(problem.optimum, rel=1e-7)


def write_run(run_directory, *records):
    """Write a `run.json` with one case for each of `records`, and return its report's text."""
    defaults = {"title": "Title", "topic": "Topic", "full": False, "seconds": 1.0}
    defaults |= {"peers": {}, "figures": {}, "curves": {}}
    run = {
        "machine_info": {"python_version": "3", "cpu": {}},
        "commit_info": {"id": "0", "dirty": False},
        "benchmarks": [{"param": "case", "extra_info": defaults | record} for record in records],
    }
    run_directory.mkdir()
    (run_directory / "run.json").write_text(json.dumps(run))
    return " ".join(write_report(run_directory).read_text().split())


def test_report_contains_ratio_and_change_from_previous_run(tmp_path):
    peers = {"slow": {"seconds": 9.0}, "fast": {"seconds": 3.0}, "other": {"note": "missing"}}
    write_run(tmp_path / "0", {"seconds": 5.0})
    write_run(tmp_path / "1", {"seconds": 2.0})
    text = write_run(tmp_path / "2", {"peers": peers})
    assert "| case | 1 s | -50% | 3x | slow 9 s<br>fast 3 s<br>other: missing" in text
    assert "may be overstated: other." in text
    assert (tmp_path / "2" / "peers.png").exists()


def test_summary_omits_failed_cases_and_baselines_that_are_not_peers(tmp_path):
    reference = {"optimizer": "SGD", "mode": "per-sample", "storage": "dense", "row_count": 1000}
    reference |= {"seconds": 50.0, "is_extrapolated": True, "difference": 1e-15}
    text = write_run(
        tmp_path / "0",
        {"peers": {"peer": {"seconds": 2.0}}},
        {"peers": {"peer": {"seconds": 8.0}}},
        {"peers": {"peer": {"seconds": 90.0}}, "has_failed": True},
        {"peers": {"reading the rows": {"seconds": 0.5}}},
        {"reference": reference},
        {"threads": {"counts": [1, 2], "seconds": [1.5, 1.0], "read_seconds": [0.5, 0.25]}},
    )
    summary, details = text.split("## Charts")
    for expected in "| Topic | 2 | 4x | 2x to 8x | peer |", "Failed cases: 1", "per-sample 50x":
        assert expected in summary
    assert "| SGD | ~50x | 1e-15 |" in details
    assert "| case | 1.5 s | 1 s | 1.5x | 250 ms |" in details


def test_exceeded_memory_limit_fails():
    comparison = Comparison(SimpleNamespace(extra_info={}), "Title", "Topic")
    with pytest.raises(AssertionError, match="exceeds max_bytes=1,000"):
        comparison.record_memory(lambda: np.ones(1000), max_bytes=1000)


def test_thread_counts_end_at_core_count():
    assert list(map(list_thread_counts, [1, 2, 6])) == [[1], [1, 2], [1, 2, 4, 6]]


def test_peer_interpreter_returns_results_and_errors_and_its_startup_is_not_timed(monkeypatch):
    monkeypatch.setenv("BENCH_PEER_PYTHON", sys.executable)
    X = np.arange(4.0)[:, None]
    start_time = time.perf_counter()
    start_clock = peer_interpreter.read_clock()
    with pytest.raises(ModuleNotFoundError):
        external_peers.fit_estimator("absent_library:Model", {}, X)
    assert peer_interpreter.read_clock() - start_clock < (time.perf_counter() - start_time) / 2
    class_name = "sklearn.linear_model:LinearRegression"
    for slope in 2, 3:  # The second call reuses the worker's copy of X.
        model = external_peers.fit_estimator(class_name, {}, X, slope * X[:, 0])
        assert model.coef_ == pytest.approx([slope])
    with pytest.raises(RuntimeError, match="raised TypeError"):
        external_peers.fit_estimator(class_name, {}, X)
