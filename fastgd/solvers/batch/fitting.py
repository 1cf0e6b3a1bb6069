"""The fit for `optimizer="auto"`: the optimum to within a relative gap, for any column scales."""

import contextlib
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.dataset import Dataset
from fastgd.data.unseen_levels import PACKAGE_PREFIXES
from fastgd.errors import ConvergenceWarning
from fastgd.objective.problem import Problem
from fastgd.objective.restriction import expand_parameters, restrict_problem
from fastgd.penalties import ElasticNet
from fastgd.result import Result
from fastgd.runtime.thread_pool import limit_blas_threads
from fastgd.settings import Settings
from fastgd.solvers.batch.compiled import should_use_compiled_solver
from fastgd.solvers.batch.initial_point import compute_cold_start, compute_warm_start
from fastgd.solvers.batch.sequence import (
    PerOutputSolver,
    Subproblem,
    has_independent_outputs,
    make_subproblem_solver,
)
from fastgd.solvers.batch.small_problem import CompletedSolver
from fastgd.solvers.driver import Status
from fastgd.solvers.setup import make_driver, make_problem, make_result, restore_columns
lazy from fastgd.solvers.batch import separation
lazy from fastgd.solvers.batch.separated_fit import SeparatedFit

MAX_EPOCHS = 10_000
_MIN_TARGET_MAGNITUDE = 1e-140  # Squared residuals must not underflow.
# Up to both of these counts, BLAS uses one thread without an explicit limit.
_MAX_SERIAL_PARAMETER_COUNT = 96
_MAX_SERIAL_ROW_COUNT = 10_000
_MAX_LISTED_VALUES = 8  # The maximum number of values that a warning lists.
_HINTS_BY_STATUS = {
    Status.LIMIT: "raise epochs, or add an l2 penalty",
    Status.STALLED: "tol may be below rounding error, or a custom loss is not smooth and convex",
    Status.UNBOUNDED: "add an l2 penalty on them, or omit l1 and l2 to get a default weak penalty",
    Status.OVERFLOW: "check offset and bounds",
}


class _StartedSolver(NamedTuple):
    """A solver that has taken no step, and its initial point."""

    solver: Any
    initial_w: np.ndarray


def fit_dataset(
    data: Dataset, validation: Dataset | None, settings: Settings, start_time: float
) -> Result:
    """Fit validated `data`. Elapsed times count from `start_time`, a `perf_counter` value."""
    if settings.loss.kinked:
        data.reject_device(f"optimizer='auto' with the nondifferentiable loss={settings.loss}")
    problem = prepare_problem(make_problem(data, settings))
    should_limit_blas_threads = (
        math.prod(problem.shape) > _MAX_SERIAL_PARAMETER_COUNT
        or data.row_count > _MAX_SERIAL_ROW_COUNT
    )
    with limit_blas_threads() if should_limit_blas_threads else contextlib.nullcontext():
        started_solver, recession_direction = _start_unless_separated(problem, settings)
        has_separating_columns = started_solver is None
        if started_solver:
            result, status, recession_direction = _run_solver(
                problem, started_solver, validation, settings, start_time
            )
        if recession_direction is not None:
            separated_fit = SeparatedFit(problem, data, settings)
            if not has_separating_columns:
                separated_fit.add_direction(recession_direction)
            result, status = _solve_separated_fit(separated_fit, validation, settings, start_time)
            unbounded_indices = separated_fit.separated_column_indices
            if settings.l2 is None and settings.should_warn:
                _emit_convergence_warning(_describe_separation(separated_fit))
        else:
            result.penalty_scale = settings.get_penalty_scale(data)
            unbounded_indices = None
            if (recession_direction := find_unpenalized_recession_direction(problem)) is not None:
                status = Status.UNBOUNDED
                is_in_direction_support = separation.find_involved_columns(
                    problem, recession_direction
                )
                unbounded_indices = restore_columns(problem, is_in_direction_support).nonzero()[0]
    if status in (Status.UNBOUNDED, Status.SEPARATED):
        result.converged = False
        result.stop_reason = status.value
    if status in _HINTS_BY_STATUS and settings.should_warn:
        hint = _HINTS_BY_STATUS[status]
        if status is Status.UNBOUNDED:
            hint = f"check {_format_column_names(data, unbounded_indices)}; {hint}"
        _emit_convergence_warning(f"the fit did not converge, because it {status.value}: {hint}")
    is_multilabel = data.output_count > 1 and not problem.loss.couples_outputs
    if is_multilabel and problem.loss.link == "logit" and not (settings.l1 or settings.l2):
        _warn_about_constant_labels(problem)
    result.passes = problem.cost.passes
    return result


def _solve_separated_fit(
    separated_fit: SeparatedFit, validation: Dataset | None, settings: Settings, start_time: float
) -> tuple[Result, Status]:
    """Solve the subproblems of `separated_fit`, and return the result and the status.

    The subproblems are solved again after each new recession direction.
    """
    while True:
        subproblems = separated_fit.get_subproblems()
        problem = separated_fit.problem if separated_fit.is_split else subproblems[0].problem
        started_solver = _start_solver(problem, settings, subproblems)
        result, status, recession_direction = _run_solver(
            problem, started_solver, validation, settings, start_time
        )
        if recession_direction is None or not separated_fit.add_direction(recession_direction):
            break
    result.penalty_scale = settings.get_penalty_scale(separated_fit.data)
    separated_fit.complete_result(result)
    # With rows excluded, the model is not the optimum of the objective that it records.
    has_excluded_rows = any(
        output.directions and not output.has_majority_separation for output in separated_fit.outputs
    )
    is_reduced_optimum = has_excluded_rows and status is Status.CONVERGED
    if settings.l2 is None:
        return result, Status.SEPARATED if is_reduced_optimum else status
    if not is_reduced_optimum or separated_fit.majority_output_indices:
        result.gap = math.inf
    return result, Status.UNBOUNDED


def _start_unless_separated(
    problem: Problem, settings: Settings
) -> tuple[_StartedSolver, None] | tuple[None, np.ndarray]:
    """Return the solver of `problem`, or else a recession direction of its separating columns."""
    # A certified solution excludes separation, and may cost less than the test for it.
    started_solver = (
        _start_solver(problem, settings) if should_use_compiled_solver(problem) else None
    )
    if started_solver and isinstance(started_solver.solver, CompletedSolver):
        return started_solver, None
    if (direction := separation.find_separating_column_direction(problem)) is not None:
        return None, direction
    return started_solver or _start_solver(problem, settings), None


def _start_solver(
    problem: Problem, settings: Settings, subproblems: Sequence[Subproblem] = ()
) -> _StartedSolver:
    """Construct the solver of `problem` or `subproblems`, at the better initial point."""
    cold_start = compute_cold_start(problem)
    initial_w, max_objective = compute_warm_start(problem, cold_start, settings.init)
    solver = make_solver(problem, initial_w, settings, subproblems)
    if initial_w is not cold_start and not solver.initial_objective <= max_objective:
        return _StartedSolver(make_solver(problem, cold_start, settings, subproblems), cold_start)
    return _StartedSolver(solver, initial_w)


def _run_solver(
    problem: Problem,
    started_solver: _StartedSolver,
    validation: Dataset | None,
    settings: Settings,
    start_time: float,
) -> tuple[Result, Status, np.ndarray | None]:
    """Run `started_solver` on `problem`; return the result, status and any recession direction."""
    solver, initial_w = started_solver
    max_epochs = settings.epochs or MAX_EPOCHS
    driver = make_driver(
        problem, initial_w, validation, settings, start_time, max_epochs=max_epochs
    )
    status = driver.run(solver)
    # One output may have a recession direction when the other outputs reach `max_epochs`.
    recession_direction = (
        solver.recession_direction if status in (Status.UNBOUNDED, Status.LIMIT) else None
    )
    gap = solver.gap if recession_direction is None else math.inf
    if driver.objective > driver.solver_objective:  # The model precedes the solver's last point.
        gap += 1 - driver.solver_objective / driver.objective
    result = make_result(problem, driver, status, settings, solver=solver.name, gap=gap)
    result.start_objective = solver.initial_objective or None
    return result, status, recession_direction


def find_unpenalized_recession_direction(problem: Problem) -> np.ndarray | None:
    """Return a recession direction in the columns with a `penalty_scale` of 0, or None.

    The penalty bounds the coefficients of the other columns.
    """
    penalty = problem.penalty
    if not isinstance(penalty, ElasticNet) or not penalty.has_column_strengths:
        return None
    column_indices = (penalty.l1 + penalty.l2 == 0).nonzero()[0]
    if not 0 < len(column_indices) < problem.data.column_count:
        return None
    unpenalized_problem = replace(problem, penalty=replace(penalty, l1=0.0, l2=0.0))
    if not separation.may_be_unbounded(unpenalized_problem):
        return None
    restricted_problem = restrict_problem(unpenalized_problem, column_indices)
    settings = Settings(progress=False)
    started_solver, direction = _start_unless_separated(restricted_problem, settings)
    if started_solver and not isinstance(started_solver.solver, CompletedSolver):
        _, _, direction = _run_solver(restricted_problem, started_solver, None, settings, 0.0)
    return None if direction is None else expand_parameters(problem, direction, column_indices)


def make_solver(
    problem: Problem,
    initial_w: np.ndarray,
    settings: Settings,
    subproblems: Sequence[Subproblem] = (),
) -> Any:
    """Return the solver for `problem`, or for the `subproblems` that replace its outputs."""
    if not has_independent_outputs(problem):
        [subproblem] = subproblems or [Subproblem(problem)]
        return make_subproblem_solver(subproblem, initial_w, settings.tol, settings.solver)
    # Sequential solving minimizes memory, but early stopping must update all outputs together.
    max_running_count = problem.data.output_count if settings.epochs or settings.stop else 1
    return PerOutputSolver(
        problem, initial_w, settings.tol, settings.solver, max_running_count, subproblems
    )


def prepare_problem(problem: Problem) -> Problem:
    """Return `problem` with shifted columns, and without in-memory rows of weight 0.

    Raises:
        ValueError: If the maximum absolute target is nonzero and below `_MIN_TARGET_MAGNITUDE`.
    """
    data = problem.data
    max_target_magnitude = data.get_statistics()[1].find_max_magnitude()
    if 0 < max_target_magnitude < _MIN_TARGET_MAGNITUDE:
        raise ValueError(
            f"the maximum absolute value of y is {max_target_magnitude:g}; "
            f"scale it to at least {_MIN_TARGET_MAGNITUDE:g}"
        )
    problem.cost.record_passes(data.setup_passes)
    if (optimized_data := data.optimize_storage()) is not data:
        problem = replace(problem, data=optimized_data)
    return problem.with_shifted_columns()


def _emit_convergence_warning(message: str) -> None:
    warnings.warn(message, ConvergenceWarning, skip_file_prefixes=PACKAGE_PREFIXES)


def _describe_separation(separated_fit: SeparatedFit) -> str:
    """Return the warning for separated data that is fitted with the weak penalty."""
    column_names = _format_column_names(separated_fit.data, separated_fit.separated_column_indices)
    penalty_text = f"a weak penalty (l2={separated_fit.l2:.3g}, on scaled columns)"
    if not separated_fit.majority_output_indices:
        effect_text = (
            "The other coefficients are the maximum-likelihood estimates of the rows that are not "
            f"separated. With those fixed, the separated ones have {penalty_text}"
        )
    else:
        outputs_text = (
            f" of the outputs {_format_truncated_list(separated_fit.majority_output_indices)}"
            if separated_fit.is_split
            else ""
        )
        effect_text = (
            f"Separation involves most columns, so all coefficients{outputs_text} are shrunken by "
            f"{penalty_text}: pass l2 to override it"
        )
    return (
        f"no finite optimum exists, because the data is separable by {column_names}. {effect_text}"
    )


def _warn_about_constant_labels(problem: Problem) -> None:
    """Emit a `ConvergenceWarning` if any label of the multilabel `problem` is constant."""
    label_indices = np.flatnonzero(separation.find_constant_labels(problem)).tolist()
    if label_indices:
        target_names = problem.data.input_spec.target_names
        labels_text = _format_truncated_list(
            [target_names[label_index] for label_index in label_indices]
            if target_names
            else label_indices
        )
        message = (
            f"no finite optimum exists for the labels {labels_text} of y, which are constant: "
            "an intercept-only model predicts them exactly"
        )
        warnings.warn(message, ConvergenceWarning, skip_file_prefixes=PACKAGE_PREFIXES)


def _format_column_names(data: Dataset, column_indices: Any) -> str:
    """Return "the columns ..." with the names of `column_indices` in `data`."""
    feature_names = data.schema.features if data.schema else range(data.column_count)
    return (
        f"the column{'s' * (len(column_indices) > 1)} "
        f"{_format_truncated_list([feature_names[j] for j in column_indices])}"
    )


def _format_truncated_list(values: Sequence[Any]) -> str:
    """Return the first `_MAX_LISTED_VALUES` of `values` and the omitted count, as text."""
    omitted_count = len(values) - _MAX_LISTED_VALUES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(map(repr, values[:_MAX_LISTED_VALUES])) + suffix
