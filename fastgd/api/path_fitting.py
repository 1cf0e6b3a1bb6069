"""Compute the `Path` of a loaded data set."""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fastgd.api.base_levels import apply_reference_levels
from fastgd.api.fit import fit_dataset
from fastgd.api.path import Path, ResultBatch
from fastgd.api.ridge_path import compute_ridge_path, is_ridge_least_squares
from fastgd.data.dataset import Dataset
from fastgd.losses import EstimatedNegativeBinomial
from fastgd.objective.constant_model import fit_constant_model
from fastgd.objective.problem import Problem
from fastgd.result import Result, set_input_spec
from fastgd.runtime.progress import Progress
from fastgd.runtime.thread_pool import limit_blas_threads
from fastgd.settings import Settings
from fastgd.solvers import path as solvers
from fastgd.solvers.batch.fitting import find_unpenalized_recession_direction, prepare_problem
from fastgd.solvers.batch.reused_newton import Expansion
from fastgd.solvers.batch.solutions import Solutions
from fastgd.solvers.batch.working_set import WorkingSet
from fastgd.solvers.driver import Status
from fastgd.solvers.ridge_path import make_ridge_solver
from fastgd.solvers.setup import find_columns_at_bounds, make_problem

_MAX_FALLBACK_COUNT = 3  # After this many fallbacks, `fit_dataset` solves all remaining alphas.


def compute_path(
    data: Dataset,
    settings: Settings,
    alphas: np.ndarray,
    l1_ratio: float,
    gram: Expansion | None = None,
) -> Path:
    """Fit `data` under `settings` for each of `alphas` (descending), and return the `Path`.

    `l1_ratio` is the L1 fraction of each penalty. `gram` is the precomputed Gram expansion of
    `data`, or None.
    """
    if is_ridge_least_squares(settings, l1_ratio):
        start_time = time.perf_counter()
        with limit_blas_threads(), np.errstate(all="ignore"):
            problem = make_unit_problem(data, settings, l1_ratio)
            problem = replace(problem, center=gram.center) if gram else problem
            solver = make_ridge_solver(problem, alphas, settings.tol, expansion=gram)
            if path := compute_ridge_path(solver, data, settings, start_time):
                return path
    progress = Progress(settings.progress, len(alphas), "fit")

    def generate_batches_with_progress() -> Iterator[ResultBatch]:
        result_count = 0
        for batch in _solve_alphas(data, settings, alphas, l1_ratio, gram):
            result_count += len(batch.coef)
            objective = batch.overrides[-1].get("objective", batch.template.objective)
            progress.update(result_count, objective)
            yield batch

    with progress, limit_blas_threads(), np.errstate(all="ignore"):
        return Path.from_batches(alphas, l1_ratio, generate_batches_with_progress())


def make_unit_problem(data: Dataset, settings: Settings, l1_ratio: float) -> Problem:
    """Return the problem of `data` and `settings` at alpha = 1, where `l1` equals `l1_ratio`."""
    return prepare_problem(make_problem(data, replace(settings, l1=l1_ratio, l2=1 - l1_ratio)))


def _solve_alphas(
    data: Dataset, settings: Settings, alphas: np.ndarray, l1_ratio: float, gram: Expansion | None
) -> Iterator[ResultBatch]:
    """Yield the results on `data` for `alphas`, each warm-started from the previous result.

    If `solve_path` returns no solution for an alpha, `fit_dataset` is the fallback.
    """
    start_time = time.perf_counter()
    problem = make_unit_problem(data, settings, l1_ratio)
    if gram is not None:
        problem = replace(problem, center=gram.center)
    penalty_scale = settings.get_penalty_scale(data)
    initial_w = problem.project_to_bounds(fit_constant_model(problem))
    uses_path_solvers = (
        settings.solver in (None, WorkingSet.name)
        and not isinstance(settings.loss, EstimatedNegativeBinomial)  # Each alpha has its theta.
        and find_unpenalized_recession_direction(problem) is None
    )
    fallback_count = 0 if uses_path_solvers else _MAX_FALLBACK_COUNT
    if gram is None and uses_path_solvers and solvers.should_use_gram(problem):
        gram = Expansion.from_problem(problem, initial_w)
    initial_parameters = problem.to_user_parameters(initial_w)
    warm_start = initial_parameters[:-1], initial_parameters[-1]
    while len(alphas):
        if fallback_count < _MAX_FALLBACK_COUNT:
            batch = None
            for solutions in solvers.solve_path(problem, alphas, initial_w, settings.tol, gram):
                batch = _make_batch(problem, solutions, alphas, l1_ratio, start_time)
                set_input_spec(batch.template, data.input_spec).penalty_scale = penalty_scale
                yield from _apply_reference_levels_to_batch(batch, data, settings)
                alphas = alphas[len(batch.coef) :]
            if not len(alphas):
                return
            if batch is not None:
                warm_start = batch.coef[-1], batch.overrides[-1]["intercept"]
        alpha = float(alphas[0])
        fit_settings = replace(
            settings,
            l1=alpha * l1_ratio,
            l2=alpha * (1 - l1_ratio),
            init=warm_start,
            progress=False,
        )
        result = fit_dataset(data, None, fit_settings, start_time)
        result.penalty_scale = penalty_scale
        assert result.passes is not None
        problem.cost.record_passes(result.passes - data.setup_passes)
        result.passes = problem.cost.passes
        fallback_count += 1
        if isinstance(settings.loss, EstimatedNegativeBinomial):
            settings = replace(settings, loss=EstimatedNegativeBinomial(**vars(result.loss)))
        initial_w = problem.from_user_parameters(result)
        warm_start = result.coef, result.intercept
        alphas = alphas[1:]
        yield ResultBatch.from_result(result)


def _make_batch(
    problem: Problem, solutions: Solutions, alphas: np.ndarray, l1_ratio: float, start_time: float
) -> ResultBatch:
    """Return the results for `solutions` of the leading `alphas`, which have `l1_ratio`.

    Their times are measured from `start_time`.
    """
    parameters = problem.to_user_parameters(solutions.w.T).T
    intercepts = parameters[:, -1].tolist()
    histories = np.array(solutions.objectives)[:, None]
    template = Result(
        coef=np.empty(0),
        intercept=intercepts[0],
        loss=problem.loss,
        classes=problem.data.classes,
        schema=problem.data.schema,
        objective=solutions.objectives[0],
        converged=True,
        stop_reason=Status.CONVERGED.value,
        history=histories[0],
        times=np.array([time.perf_counter() - start_time]),
        solver=solutions.solver,
        passes=problem.cost.passes,
        has_intercept=problem.has_intercept,
    )
    overrides = [
        {
            "l1": alpha * l1_ratio,
            "l2": alpha * (1 - l1_ratio),
            "intercept": intercepts[index],
            "objective": solutions.objectives[index],
            "history": histories[index],
            "gap": solutions.gaps[index],
        }
        for index, alpha in enumerate(alphas[: len(intercepts)].tolist())
    ]
    if problem.penalty.bounded:
        for result_overrides, w in zip(overrides, solutions.w, strict=True):
            result_overrides["at_bounds"] = find_columns_at_bounds(problem, w)
    return ResultBatch(template, parameters[:, :-1], overrides)


def _apply_reference_levels_to_batch(
    batch: ResultBatch, data: Dataset, settings: Settings
) -> Iterator[ResultBatch]:
    """Yield the results of `batch` after `apply_reference_levels` for `data` and `settings`."""
    if not (data.schema and data.schema.has_levels):
        yield batch
        return
    for index, result_overrides in enumerate(batch.overrides):
        result = batch.build_result(index)
        result_settings = replace(settings, l1=result_overrides["l1"], l2=result_overrides["l2"])
        yield ResultBatch.from_result(apply_reference_levels(result, data, result_settings))
