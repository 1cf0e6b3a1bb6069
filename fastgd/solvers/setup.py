"""Build the `Problem` and the `Driver` of a fit from validated input, and build its `Result`."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastgd.data.data_shape import DataShape
from fastgd.data.dataset import Dataset
from fastgd.data.unseen_levels import PACKAGE_PREFIXES
from fastgd.objective.problem import Problem
from fastgd.objective.transforms import ColumnSelection
from fastgd.penalties import ElasticNet
from fastgd.result import Result
from fastgd.runtime.progress import Progress
from fastgd.settings import Settings
from fastgd.solvers.driver import Driver, Status
from fastgd.stopping import GradientNorm

# Empty columns are searched for only if there are this many columns, and if the parameters, at
# `_COST_PER_PARAMETER`, cost at least as much as a pass over the data.
_MIN_COLUMNS_TO_PRUNE = 10_000
_COST_PER_PARAMETER = 16
_UNFINISHED_RUN_FIELDS: dict[str, Any] = {
    "converged": False,
    "stop_reason": Status.RUNNING.value,
    "history": np.empty(0),
    "times": np.empty(0),
}


def make_problem(data: Dataset, settings: Settings) -> Problem:
    """Return the `Problem` for `data` and `settings`.

    Empty columns are removed if they are more than half of the columns of a wide sparse matrix.
    """
    penalty = settings.make_penalty(data)
    check_reference_levels(data, settings)
    parameter_cost = _COST_PER_PARAMETER * data.column_count * data.output_count
    is_wide = parameter_cost >= data.pass_cost and data.column_count >= _MIN_COLUMNS_TO_PRUNE
    # A custom penalty may couple the columns.
    if not (data.is_sparse and is_wide and settings.penalty is None):
        return Problem.from_data(data, settings.loss, penalty, settings.intercept)
    used_indices = _find_required_columns(data, penalty, settings)
    transforms: tuple[ColumnSelection, ...] = ()
    if 0 < len(used_indices) < data.column_count / 2:
        transforms = (ColumnSelection(used_indices, data.column_count),)
        data = data.drop_empty_columns(used_indices)
        penalty = penalty.take_columns(used_indices)
    problem = Problem.from_data(data, settings.loss, penalty, settings.intercept)
    problem.cost.record_passes(not data.is_in_memory)
    return replace(problem, transforms=transforms)


def _find_required_columns(data: Dataset, penalty: ElasticNet, settings: Settings) -> np.ndarray:
    """Return the indices of the columns with an entry, a nonzero `init`, or bounds excluding 0."""
    is_required = data.find_used_columns()
    if settings.init is not None:
        problem = Problem.from_data(data, settings.loss, penalty, settings.intercept)
        initial_w = problem.from_user_parameters(settings.init)
        is_required |= problem.get_coefficients(initial_w).any(axis=1)
    if penalty.bounded:
        is_required |= np.ravel((penalty.low > 0) | (penalty.high < 0))
    return is_required.nonzero()[0]


def check_reference_levels(data: DataShape, settings: Settings) -> None:
    """Warn if `settings.base` names a column whose levels have a penalty or bounds."""
    if not (settings.base and data.schema):
        return
    is_unpenalized = find_unpenalized_features(data, settings)
    for term, column_range in data.schema.get_term_slices():
        has_reference_level = len(term.column_names) == 1 and term.column_names[0] in map(
            str, settings.base
        )
        if has_reference_level and not is_unpenalized[column_range.start : column_range.stop].all():
            column_name = term.column_names[0]
            warnings.warn(
                f"base names {column_name!r}, whose levels have a penalty, weight decay or bounds "
                f"and therefore no reference level. Remove {column_name!r} from base, or make the "
                f"column unconstrained, as with penalty_scale={{{column_name!r}: 0}}",
                skip_file_prefixes=PACKAGE_PREFIXES,
            )


def find_unpenalized_features(data: DataShape, settings: Settings) -> np.ndarray:
    """Return a mask of the features that have no penalty, weight decay or bounds."""
    if settings.penalty is not None or getattr(settings.optimizer, "weight_decay", None):
        return np.zeros(data.column_count, bool)
    penalty = settings.make_penalty(data)
    is_bounded = (penalty.low > -np.inf) | (penalty.high < np.inf)
    is_constrained = (penalty.l1 > 0) | (penalty.l2 > 0) | is_bounded
    return ~np.broadcast_to(is_constrained, (data.column_count, 1))[:, 0]


def make_driver(
    problem: Problem,
    initial_w: np.ndarray,
    validation_data: Dataset | None,
    settings: Settings,
    start_time: float,
    optimizer_solver: Any = None,
    **driver_options: Any,
) -> Driver:
    """Return a `Driver` that fits `problem` from `initial_w` under `settings`.

    `validation_data`, if any, is evaluated after each epoch. `start_time` is the `perf_counter`
    value at the start of the fit. `optimizer_solver` is the `OptimizerSolver`, if there is one,
    whose state a checkpoint includes. `driver_options` are further fields of the `Driver`.
    """
    driver_options |= {
        "coordinates": problem,
        "point": initial_w,
        "start_time": start_time,
        "progress": Progress(settings.progress, settings.epochs, "epoch"),
        "stopping_criteria": settings.stop,
        "callbacks": settings.callback,
        "keep_path": bool(settings.keep_path),
    }
    if validation_data:
        driver_options["validation"] = _make_validation_loss_function(problem, validation_data)
    if settings.monitor:
        return settings.monitor.attach_driver(problem, driver_options, optimizer_solver)
    return Driver(**driver_options)


def make_model(
    problem: Problem, w: np.ndarray, objective: float, settings: Settings, **result_fields: Any
) -> Result:
    """Return the `Result` with the parameters `w` of `problem` and their `objective`.

    Unless `result_fields` sets them, the result is that of an unfinished run, with no history.
    """
    parameters = problem.to_user_parameters(w)
    return Result(
        coef=parameters[:-1],
        intercept=parameters[-1] if parameters.ndim > 1 else float(parameters[-1]),
        loss=settings.loss,
        classes=problem.data.classes,
        schema=problem.data.schema,
        objective=objective,
        l1=None if settings.penalty else float(settings.l1),
        l2=None if settings.penalty else float(settings.l2 or 0),
        at_bounds=find_columns_at_bounds(problem, w),
        has_intercept=problem.has_intercept,
        is_theta_estimated=settings.is_theta_estimated,
        **(_UNFINISHED_RUN_FIELDS | result_fields),
    )


def make_result(
    problem: Problem, driver: Driver, status: Status, settings: Settings, **result_fields: Any
) -> Result:
    """Return the `Result` of `problem` from a `driver` whose run ended with `status`.

    `result_fields` contains the fields that only the solver knows, such as `solver` and `gap`.
    """
    return make_model(
        problem,
        driver.point,
        driver.objective,
        settings,
        converged=status is Status.CONVERGED or isinstance(driver.stopped_by, GradientNorm),
        stop_reason=driver.get_stop_reason(status),
        history=driver.history.objectives,
        times=driver.history.times,
        validation_history=np.array(driver.validation_history) if driver.validation else None,
        metric_history={name: np.array(values) for name, values in driver.metric_history.items()},
        best_epoch=driver.best_epoch,
        path=np.array(driver.path) if driver.keep_path else None,
        **result_fields,
    )


def find_columns_at_bounds(problem: Problem, w: np.ndarray) -> np.ndarray | None:
    """Return the indices of the input columns whose coefficients in `w` are at a bound, or None."""
    if not problem.penalty.bounded:
        return None
    coef = problem.get_coefficients(w)
    is_at_bound = ((coef <= problem.penalty.low) | (coef >= problem.penalty.high)).any(axis=1)
    return restore_columns(problem, is_at_bound).nonzero()[0] if is_at_bound.any() else None


def restore_columns(problem: Problem, column_values: np.ndarray) -> np.ndarray:
    """Return `column_values` expanded to all input columns, with 0 for those not in `problem`."""
    for transform in problem.transforms:
        column_values = transform.restore(column_values)
    return column_values


def _make_validation_loss_function(
    problem: Problem, validation_data: Dataset
) -> Callable[[Sequence[np.ndarray]], np.ndarray]:
    """Return a function from points of `problem` to their mean losses on `validation_data`.

    `validation_data` has all input columns, including those that `problem` omits.
    """
    if not problem.transforms:
        return lambda points: problem.with_data(validation_data).compute_mean_losses(
            np.asarray(points)
        )
    validation_problem = Problem.from_data(
        validation_data, problem.loss, ElasticNet(), has_intercept=True
    )

    def compute_losses(points: Sequence[np.ndarray]) -> np.ndarray:
        models = [
            validation_problem.from_user_parameters((parameters[:-1], parameters[-1]))
            for parameters in map(problem.to_user_parameters, points)
        ]
        return validation_problem.compute_mean_losses(np.stack(models))

    return compute_losses
