"""The default fit against each peer, at the peer's cheapest setting that reaches the same gap."""

from dataclasses import fields

import pytest

from bench import data
from bench.harness import format_id, measure_peak_bytes, select_size
from bench.peers import list_peers
from bench.problem import Problem

TEXT_SHAPE = select_size((50_000, 20_000), (500_000, 50_000))
SMALL_TEXT_SHAPE = select_size((20_000, 10_000), (100_000, 50_000))
REAL_CASES = data.find_real_cases()
# The Hessian and its factor, their replacements, and the partial sums of two threads.
SOFTMAX_HESSIAN_COUNT = 8


def parametrize_shape(default_shape, full_shape=None):
    shape = select_size(default_shape, full_shape or default_shape)
    return pytest.mark.parametrize("shape", [shape], ids=format_id)


def parametrize_real_cases(predicate):
    names = [name for name, case in REAL_CASES.items() if predicate(case)]
    return pytest.mark.parametrize("name", names)


def is_smooth(case):
    return not case.get("l1") and case["loss"] not in ("hinge", "quantile", "epsilon_insensitive")


def load_real_problem(name):
    case = REAL_CASES[name]
    settings = {field.name: case[field.name] for field in fields(Problem) if field.name in case}
    return Problem(*data.load_case(case), **settings)


def compare_solvers(comparison, problem):
    """Time all solvers to `problem.max_gap`, and check fastgd against the minimum objective."""
    problem = problem.with_optimum()
    result = comparison.time_fastgd(problem.fit)
    comparison.record_metrics(epochs=result.epochs, gap=problem.compute_gap(result))
    comparison.record_curve("fastgd", result.times, result.history / problem.optimum - 1)
    for peer in list_peers(problem):
        comparison.time_peer_to_gap(
            peer.name, peer.fit, peer.settings, problem.compute_gap, problem.max_gap
        )
    min_objective = min(problem.optimum, problem.min_objective)
    assert problem.evaluate_model(result) <= min_objective * (1 + problem.max_gap)
    return result


def compare_dense_solvers(comparison, problem):
    """Run `compare_solvers`, and also record fastgd's bandwidth and peak memory."""
    result = compare_solvers(comparison, problem)
    comparison.record_bandwidth(result.epochs * problem.nbytes)
    hessian_bytes = 8 * ((problem.column_count + 1) * problem.output_count) ** 2
    max_bytes = problem.nbytes / 10 + 32 * problem.row_count + hessian_bytes
    if problem.output_count > 1:
        score_bytes = 8 * problem.row_count * problem.output_count
        max_bytes += score_bytes + (SOFTMAX_HESSIAN_COUNT - 1) * hessian_bytes
    comparison.record_memory(problem.fit, max_bytes)


@parametrize_shape((300_000, 100), (1_000_000, 100))
def test_least_squares(comparison, shape):
    """Auto: least squares on raw correlated columns, to a gap of 1e-6"""
    problem = Problem(*data.generate_dense(*shape), l2=1 / shape[0])
    compare_dense_solvers(comparison, problem)


@parametrize_shape((200_000, 100), (1_000_000, 100))
def test_logistic(comparison, shape):
    """Auto: logistic on raw correlated columns, to a gap of 1e-6"""
    problem = Problem(*data.generate_dense(*shape, "logistic"), "logistic", l2=1 / shape[0])
    compare_dense_solvers(comparison, problem)


@parametrize_shape((30_000, 50), (200_000, 50))
def test_softmax(comparison, shape):
    """Auto: softmax over 8 classes on raw correlated columns, to a gap of 1e-6"""
    problem = Problem(*data.generate_dense(*shape, "logistic", 8), "logistic", l2=1 / shape[0])
    compare_dense_solvers(comparison, problem)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_small(comparison, loss):
    """Auto: call latency on 1,000 x 10"""
    problem = Problem(*data.generate_dense(1000, 10, loss), loss, l2=1e-3)
    compare_solvers(comparison, problem)


@pytest.mark.parametrize(
    ("loss", "output_count"),
    [("squared", 1), ("logistic", 1), ("logistic", 3), ("poisson", 1), ("hinge", 1)],
)
def test_hundred_rows(comparison, loss, output_count):
    """Auto: call latency on 100 x 5"""
    X, y = data.generate_dense(100, 5, loss, output_count, is_raw=False)
    compare_solvers(comparison, Problem(X, y, loss, l2=1e-2))


@parametrize_shape((1_000_000, 20), (1_000_000, 100))
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_scaling(comparison, loss, shape):
    """Auto: the time for 10x the rows"""
    X, y = data.generate_dense(*shape, loss)
    comparison.time_fastgd(Problem(X, y, loss).fit)
    subset = Problem(X[: len(X) // 10], y[: len(y) // 10], loss)
    comparison.time_peer("fastgd on 10% of the rows", subset.fit)


@parametrize_shape(TEXT_SHAPE)
def test_sparse(comparison, shape):
    """Auto: logistic on sparse tf-idf rows, to a gap of 1e-6"""
    problem = Problem(*data.generate_sparse(*shape), "logistic", l2=1 / shape[0])
    compare_solvers(comparison, problem)
    peak_bytes = measure_peak_bytes(problem.fit)
    comparison.record_metrics(extra_MB=peak_bytes / 1e6, data_MB=problem.nbytes / 1e6)


@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_l1(comparison, loss, storage):
    """Auto: lasso and L1 logistic, to a gap of 1e-4"""
    if storage == "dense":
        X, y = data.generate_dense(select_size(20_000, 200_000), 100, loss)
    else:
        X, y = data.generate_sparse(*SMALL_TEXT_SHAPE, loss=loss)
    max_l1 = abs(X.T @ (y - y.mean())).max() / len(y)  # Above this, all coefficients are 0.
    compare_solvers(comparison, Problem(X, y, loss, l1=max_l1 / 100))
    comparison.record_metrics(shape=format_id(X.shape))


@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_hinge(comparison, storage):
    """Auto: hinge, to a gap of 1e-4"""
    if storage == "dense":  # LinearSVC does not converge on raw columns.
        X, y = data.generate_dense(select_size(20_000, 200_000), 50, "hinge", is_raw=False)
    else:
        X, y = data.generate_sparse(*SMALL_TEXT_SHAPE, loss="hinge")
    compare_solvers(comparison, Problem(X, y, "hinge", l2=1 / len(y)))
    comparison.record_metrics(shape=format_id(X.shape))


@parametrize_shape((4000, 20), (20_000, 20))
def test_quantile(comparison, shape):
    """Auto: the 0.9 quantile, to a gap of 1e-4"""
    problem = Problem(*data.generate_dense(*shape), "quantile", parameter=0.9)
    compare_solvers(comparison, problem)


@parametrize_real_cases(lambda case: is_smooth(case) and not case["sparse"])
def test_real_dense(comparison, name):
    """Auto: real dense data, to a gap of 1e-6"""
    compare_solvers(comparison, load_real_problem(name))


@parametrize_real_cases(lambda case: is_smooth(case) and case["sparse"])
def test_real_sparse(comparison, name):
    """Auto: real sparse data, to a gap of 1e-6"""
    compare_solvers(comparison, load_real_problem(name))


@parametrize_real_cases(lambda case: not is_smooth(case))
def test_real_nonsmooth(comparison, name):
    """Auto: real data with L1 or a nonsmooth loss, to a gap of 1e-4"""
    compare_solvers(comparison, load_real_problem(name))
