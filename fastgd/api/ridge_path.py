"""Ridge paths of least squares, whose coefficients are computed on demand."""

import functools
import math
import operator
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from fastgd.api.aggregation import Evaluation
from fastgd.api.base_levels import apply_reference_levels
from fastgd.api.cross_validation import CrossValidation
from fastgd.api.path import Path, ResultBatch
from fastgd.data.block import MIN_PARALLEL_COST
from fastgd.data.dataset import Dataset
from fastgd.objective.problem import Problem
from fastgd.result import Result, set_input_spec
from fastgd.runtime.jobs import map_jobs
from fastgd.runtime.progress import Progress
from fastgd.runtime.row_shards import map_row_shards, split_rows
from fastgd.runtime.thread_pool import get_thread_count, limit_blas_threads
from fastgd.settings import Settings
from fastgd.solvers.driver import Status
from fastgd.solvers.ridge_path import RidgeSolutions, RidgeSolver, make_ridge_solver

_MIN_PARALLEL_ORDER = 160  # GIL contention dominates the time of smaller matrices.


class RidgePath(Path):
    """A `Path` that stores its parameters as factors, which are smaller than `coef`."""

    def __init__(
        self, alphas: np.ndarray, solutions: RidgeSolutions, common_result: Result
    ) -> None:
        """Store `solutions`, whose rows are the user's coefficients and then the intercept.

        `common_result` has the fields that are equal for all `alphas`.
        """
        self.alphas = alphas
        self.l1_ratio = 0.0
        self._factors = tuple(solutions.w)
        self._objectives = solutions.objectives
        self._gaps = solutions.gaps
        self._common_result = common_result

    @functools.cached_property
    def coef(self) -> scipy.sparse.csr_array:
        """A CSR array whose row `i` is `path[i].coef.ravel()`."""
        with limit_blas_threads():
            batches = map(ResultBatch.from_result, self)
            return Path.from_batches(self.alphas, self.l1_ratio, batches).coef

    @property
    def intercept(self) -> np.ndarray:
        """The intercept of each result."""
        return np.array([self._compute_intercept(index) for index in range(len(self))])

    @property
    def nonzeros(self) -> np.ndarray:
        """The number of non-zero coefficients of each result."""
        return np.array([np.count_nonzero(result.coef) for result in self])

    def _build_result(self, index: int) -> Result:
        objective = self._objectives[index]
        return replace(
            self._common_result,
            coef=self._compute_parameters(index, slice(-1)),
            intercept=self._compute_intercept(index),
            objective=objective,
            history=np.array([objective]),
            gap=self._gaps[index],
            l2=float(self.alphas[index]),
        )

    def _compute_intercept(self, index: int) -> np.ndarray | float:
        [intercept] = self._compute_parameters(index, slice(-1, None))
        return intercept if intercept.ndim else float(intercept)

    def _compute_parameters(self, index: int, row_slice: slice) -> np.ndarray:
        """Return the rows `row_slice` of the parameters for `alphas[index]`, 1-D for one output."""
        basis, filters, coordinates = self._factors
        basis = basis[row_slice]
        filtered_coordinates = filters[index, :, None] * coordinates
        with limit_blas_threads():
            parameters = map_row_shards(
                lambda shard: basis[shard] @ filtered_coordinates,
                split_rows(len(basis), coordinates.shape[1]),
            )
        return parameters if parameters.shape[1] > 1 else parameters[:, 0]


def is_ridge_least_squares(settings: Settings, l1_ratio: float) -> bool:
    """Return whether the path for `settings` and `l1_ratio` is unconstrained ridge regression."""
    is_unconstrained = not l1_ratio and settings.bounds is None
    return is_unconstrained and settings.loss.quadratic and settings.solver is None


def compute_ridge_path(
    solver: RidgeSolver | None, data: Dataset, settings: Settings, start_time: float
) -> RidgePath | None:
    """Return the path that `solver` fits to `data`, or None without certified solutions.

    Its times are measured from `start_time`.
    """
    if solver is None or (solutions := solver.solve()) is None:
        return None
    problem = solver.problem
    # The conversions are linear, so they apply to the basis as if its columns were outputs.
    basis = problem.to_user_parameters(solutions.w.basis)
    result = Result(
        coef=basis[:-1],
        intercept=basis[-1],
        loss=problem.loss,
        classes=data.classes,
        schema=data.schema,
        objective=math.nan,
        converged=True,
        stop_reason=Status.CONVERGED.value,
        history=np.empty(0),
        times=np.array([time.perf_counter() - start_time]),
        solver=solver.name,
        passes=problem.cost.passes,
        l1=0.0,
        penalty_scale=settings.get_penalty_scale(data),
        has_intercept=problem.has_intercept,
    )
    if data.schema:
        result = apply_reference_levels(result, data, replace(settings, l2=1.0))
        basis = np.vstack([result.coef, result.intercept])
    common_result = replace(set_input_spec(result, data.input_spec), coef=np.empty(0), intercept=0)
    with Progress(settings.progress, len(solver.alphas), "fit") as progress:
        progress.update(len(solver.alphas), solutions.objectives[-1])
    solutions = solutions._replace(w=solutions.w._replace(basis=basis))
    return RidgePath(solver.alphas, solutions, common_result)


def cross_validate_ridge_path(
    validator: CrossValidation, settings: Settings, problem: Problem, alphas: np.ndarray
) -> tuple[Path, list[list[Evaluation]]] | None:
    """Return the path on all rows and the test losses of each fold, or None if any is inaccurate.

    `problem` is that of `validator.data` under `settings`, at alpha = 1.
    """
    start_time = time.perf_counter()
    data = validator.data
    solver = make_ridge_solver(problem, alphas, settings.tol, validator.splits)
    if solver is None:
        return None
    unit_settings = replace(settings, l2=1.0)

    def evaluate_fold(fold_index: int) -> list[Evaluation] | None:
        train_data, test_data = validator.make_fold(fold_index, data, settings, get_thread_count())
        l2 = unit_settings.make_penalty(train_data).l2
        for transform in reversed(problem.transforms if np.ndim(l2) else ()):
            l2 = transform.apply(l2)
        test_losses = solver.compute_test_losses(fold_index, train_data, test_data, l2)
        if test_losses is None:
            return None
        return [Evaluation(test_data.total_weight, loss) for loss in test_losses.tolist()]

    jobs: list[Callable[[], Any]] = [
        functools.partial(compute_ridge_path, solver, data, settings, start_time),
        *(functools.partial(evaluate_fold, index) for index in range(len(validator.splits))),
    ]
    is_small = min(data.row_count, data.column_count) < _MIN_PARALLEL_ORDER
    threads = 1 if is_small and data.pass_cost < MIN_PARALLEL_COST else settings.threads
    job_results = map_jobs(operator.call, jobs, threads)
    path, *evaluations = job_results
    return None if None in job_results else (path, evaluations)
