"""The initial point of a batch fit: the intercept-only model, `init`, or a fit to a row sample."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastgd.objective.constant_model import fit_constant_model
from fastgd.objective.problem import Problem
from fastgd.solvers.batch.newton import Newton
from fastgd.solvers.batch.sequence import SolverSequence, has_independent_outputs
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Status
lazy from fastgd.solvers.batch.costs import Costs
lazy from fastgd.solvers.batch.lbfgs import LBFGS
lazy from fastgd.solvers.batch.smoothing import Smoothing
lazy from fastgd.solvers.selection import select_solvers

_CONSTANT_MODEL_ROW_COUNT = 1024  # The sample size, which suffices for an approximate median.
_MIN_SAMPLED_PASS_COST = 2_000_000  # Data with a lower pass cost is not sampled.
_MAX_SAMPLE_FRACTION = 1 / 12
_MIN_ROWS_PER_PARAMETER = 12
_MAX_ROWS_PER_PARAMETER = 1000
# Replaces `_MAX_ROWS_PER_PARAMETER` under a quadratic loss.
_MAX_QUADRATIC_ROWS_PER_PARAMETER = 200
_MAX_SAMPLE_COST = 2e7  # The pass cost of a sample of rows in memory.
_MAX_STREAMED_SAMPLE_COST = 3.5e6  # A larger sample of chunks would cost a pass.
_SAMPLE_TOL = 1e-3
_MAX_SAMPLE_STEPS = 6
# A sample's solution is rejected if its objective on all rows exceeds this multiple of the
# intercept-only model's objective on the sample.
_MAX_OBJECTIVE_RATIO = 2


class WarmStart(NamedTuple):
    """An initial point, which the cold start replaces if its objective exceeds `max_objective`."""

    w: np.ndarray
    max_objective: float = math.inf


def compute_cold_start(problem: Problem) -> np.ndarray:
    """Return the parameters of the intercept-only model of `problem`, projected to the bounds.

    Under the softmax, return zeros instead, because Newton steps from that model are too long for
    classes with few rows.
    """
    if problem.loss.couples_outputs:
        return problem.project_to_bounds(np.zeros(problem.shape))
    return problem.project_to_bounds(fit_constant_model(problem, _CONSTANT_MODEL_ROW_COUNT))


def compute_warm_start(problem: Problem, cold_start: np.ndarray, init: Any) -> WarmStart:
    """Return a `WarmStart` from `init`, or from `_fit_sample` if `init` is None."""
    if init is None:
        return _fit_sample(problem, cold_start)
    w = problem.from_user_parameters(init)
    w[problem.scale == 0] = 0
    return WarmStart(problem.project_to_bounds(w), problem.compute_objectives(cold_start[None])[0])


def _fit_sample(problem: Problem, cold_start: np.ndarray) -> WarmStart:
    """Return an approximate fit to a row sample of `problem`, or `cold_start` if unsampled.

    Outliers that the sample excludes can make the fit's objective exceed that of `cold_start`.
    """
    data = problem.data
    if data.pass_cost < _MIN_SAMPLED_PASS_COST or has_independent_outputs(problem):
        return WarmStart(cold_start)
    if not data.is_on_host:  # Factorizing for a sample costs more than the passes that it saves.
        return WarmStart(cold_start)
    solver_class = next((stage.solver for stage in select_solvers(problem)), None)
    if solver_class not in (Newton, LBFGS, Smoothing):
        return WarmStart(cold_start)
    row_count = _choose_sample_row_count(problem)
    if row_count is None:
        return WarmStart(cold_start)
    sample_data = replace(data.sample_rows(row_count), cached_statistics=data.get_statistics())
    sample_problem = problem.with_data(sample_data)
    if not sample_problem.data.total_weight:
        return WarmStart(cold_start)

    warm_start = _fit_sample(sample_problem, cold_start)
    certificate = Certificate(sample_problem, _SAMPLE_TOL)
    solver_sequence = SolverSequence(sample_problem, warm_start.w, certificate, solver_class.name)
    for _ in range(_MAX_SAMPLE_STEPS):
        iterates = solver_sequence.step()
        min_decrease = _SAMPLE_TOL * iterates.objectives[-1]
        if iterates.status or solver_sequence.solver.expected_decrease < min_decrease:
            break
    if iterates.status is Status.UNBOUNDED:
        return WarmStart(cold_start)
    if warm_start.w is cold_start:
        return WarmStart(
            iterates.points[-1], _MAX_OBJECTIVE_RATIO * solver_sequence.initial_objective
        )
    return WarmStart(iterates.points[-1], warm_start.max_objective)


def _choose_sample_row_count(problem: Problem) -> float | None:
    """Return the number of rows to sample, or None if `problem` should not be sampled."""
    data = problem.data
    is_quadratic = problem.loss.quadratic
    parameter_count = (data.column_count + 1) * data.output_count
    max_cost = _MAX_SAMPLE_COST if data.is_in_memory else _MAX_STREAMED_SAMPLE_COST
    max_rows_per_parameter = (
        _MAX_QUADRATIC_ROWS_PER_PARAMETER if is_quadratic else _MAX_ROWS_PER_PARAMETER
    )
    sample_row_count = min(
        _MAX_SAMPLE_FRACTION * data.row_count,
        max_rows_per_parameter * parameter_count,
        max_cost / data.row_cost * data.output_count,
    )
    if sample_row_count < _MIN_ROWS_PER_PARAMETER * parameter_count:
        return None
    return None if is_quadratic and Costs(problem).prefers_exact_hessian else sample_row_count
