"""The `Minimum` of a finished or unfinished run of `minimize`."""

from dataclasses import replace

import numpy as np

from fastgd.solvers.driver import Driver, Status
from fastgd.solvers.function.convergence import is_diverging, is_successful
from fastgd.solvers.function.gradient_check import find_gradient_error
from fastgd.solvers.function.minimum import Minimum
from fastgd.solvers.function.quasi_newton import QuasiNewton
from fastgd.solvers.function.settings import MinimizeSettings
from fastgd.solvers.function.solver import Evaluation, FunctionSolver, evaluate_all_rows
from fastgd.solvers.function.task import Checkpoint
from fastgd.stopping import NoImprovement, Stop

type Solver = FunctionSolver | QuasiNewton


def make_partial_result(
    settings: MinimizeSettings,
    solver: Solver,
    driver: Driver,
    status: Status,
    checkpoint: Checkpoint,
) -> Minimum:
    """Return the `Minimum` of the epochs in `driver`, without evaluating `f`.

    `status` provides the message. `jac` is None, and `fun` is the history's entry for `x`.
    """
    sign = settings.sign
    history = driver.history.objectives
    validation_history = sign * np.array(driver.validation_history)
    has_best_epoch = settings.validation_rows or any(
        isinstance(criterion, NoImprovement) for criterion in settings.stopping_criteria
    )
    return Minimum(
        x=settings.unpack_parameters(driver.point.x),
        fun=float(driver.objective),
        jac=None,
        nit=len(history) * settings.steps_per_epoch,
        success=False,
        message=status.value,
        history=history,
        times=driver.history.times,
        path=_concatenate_path(settings, solver.path, len(history)) if settings.keep_path else None,
        maximized=bool(settings.maximize),
        epochs=None if settings.data is None else len(history),
        start_objective=sign * settings.initial_value,
        validation_history=validation_history if settings.validation_rows else None,
        checkpoint=checkpoint,
        metric_history={name: np.array(values) for name, values in driver.metric_history.items()},
        best_epoch=driver.best_epoch if has_best_epoch else None,
        learning_rate=solver.get_nominal_rate(),
    )


def make_final_result(
    settings: MinimizeSettings,
    solver: Solver,
    driver: Driver,
    status: Status,
    checkpoint: Checkpoint,
) -> Minimum:
    """Return the `Minimum` at `driver.point`, for a run of `solver` that ended with `status`."""
    result = make_partial_result(settings, solver, driver, status, checkpoint)
    point = Evaluation(driver.point.x, *evaluate_all_rows(settings, driver.point))
    assert point.gradient is not None
    is_success, message = _assess_final_point(settings, solver, driver, status, point)
    gradient = -point.gradient if settings.maximize else point.gradient
    return replace(
        result,
        fun=settings.sign * float(point.value),
        jac=settings.unpack_parameters(gradient, should_copy=gradient is driver.point.gradient),
        nit=solver.update_count - settings.first_update_index,
        success=is_success,
        message=message,
    )


def _assess_final_point(
    settings: MinimizeSettings, solver: Solver, driver: Driver, status: Status, point: Evaluation
) -> tuple[bool, str]:
    """Return `success` and `message`.

    This tests for divergence, an incorrect gradient and convergence, in that order.
    """
    signed_values = settings.sign * driver.history.objectives
    if solver.has_diverged or is_diverging(
        settings, signed_values, point.value, solver.divergence_threshold
    ):
        return False, Status.DIVERGED.value
    if gradient_error := find_gradient_error(settings, point.x):
        return False, gradient_error
    stopping_criterion = driver.stopped_by or solver.stopped_by
    is_success = is_successful(settings, point, stopping_criterion, solver, signed_values)
    is_explained = stopping_criterion or is_success or status is Status.LIMIT
    if not (is_explained or np.array_equal(point.x, driver.get_state()["point"].x)):
        return False, "restored the point with the best validation value"
    message = _describe_termination(settings, status, stopping_criterion, is_success, point.value)
    return is_success, message


def _concatenate_path(
    settings: MinimizeSettings, path_segments: list[np.ndarray], epoch_count: int
) -> np.ndarray:
    """Return the points in `path_segments`, up to the end of epoch number `epoch_count`.

    A point has the shape of `x0` if `x0` is one array, and is otherwise a flat vector.
    """
    points_per_epoch = settings.steps_per_epoch if settings.keep_path == "updates" else 1
    path = np.concatenate(path_segments)[: 1 + epoch_count * points_per_epoch]
    first_leaf = settings.layout.leaves[0]
    return path if first_leaf.keys else path.reshape(len(path), *first_leaf.shape)


def _describe_termination(
    settings: MinimizeSettings,
    status: Status,
    stopping_criterion: Stop | None,
    is_success: bool,
    final_value: float,
) -> str:
    """Return `Minimum.message` for a run that did not diverge. `final_value` is signed."""
    if stopping_criterion is not None:
        return f"stopped by {getattr(stopping_criterion, '__name__', stopping_criterion)}"
    if is_success:
        return "converged to a stationary point"
    if status is Status.STALLED:
        if settings.uses_mini_batches and final_value < settings.full_initial_value:
            return "stalled: the improvement per epoch is below the mini-batch noise"
        return "stalled: no step improves f, which is nondifferentiable, noisy or imprecise at x"
    # `full_initial_value` may cost a pass over the data, so it is tested second.
    if final_value > settings.initial_value and final_value > settings.full_initial_value:
        return "f is worse at x than at x0: learning_rate is too large, or gradient is incorrect"
    if settings.uses_mini_batches:
        return status.value
    limit_name = "steps" if settings.data is None else "epochs"
    rate_hint = ", or change learning_rate" if settings.optimizer else ""
    return f"reached the step limit before a stationary point: increase {limit_name}{rate_hint}"
