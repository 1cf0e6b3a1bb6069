"""Run a solver of `minimize` under the driver, with checkpoints, and explain any divergence."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fastgd import archive
from fastgd.errors import DivergenceError, attach_result
from fastgd.kernels.stochastic.function_steps import MIN_VALUE
from fastgd.solvers.driver import Iterates, Status
from fastgd.solvers.function.gradient_check import find_gradient_error
from fastgd.solvers.function.minimum import Minimum
from fastgd.solvers.function.monitoring import make_driver
from fastgd.solvers.function.quasi_newton import QuasiNewton
from fastgd.solvers.function.results import make_final_result, make_partial_result
from fastgd.solvers.function.settings import MinimizeSettings
from fastgd.solvers.function.solver import Evaluation, FunctionSolver
from fastgd.solvers.function.task import Checkpoint, RunRecord
from fastgd.solvers.stochastic.divergence import (
    find_max_learning_rate,
    make_learning_rate_error,
    round_learning_rate,
)

_MAX_RATE_RETRIES = 15  # After divergence, each retry divides the learning rate by 10.
# Without `checkpoint`, snapshots serve only to resume after Ctrl-C. These limit their cost.
_MIN_SNAPSHOT_INTERVAL_SECONDS = 2.0
_MIN_INTERVAL_TO_COPY_TIME_RATIO = 100

type SolverFactory = Callable[[MinimizeSettings], FunctionSolver]


def find_minimum(settings: MinimizeSettings, make_solver: SolverFactory) -> Minimum:
    """Run the solver from `make_solver`, or L-BFGS-B if `settings` has no optimizer.

    Raises:
        ValueError: Finite differences contradict the user's gradient at `x0`.
        DivergenceError: The run diverged.
    """
    if gradient_error := find_gradient_error(settings, settings.initial_x, should_skip_zeros=True):
        raise ValueError(f"at x0, {gradient_error}")
    if settings.checkpoint is not None:
        archive.prepare_checkpoint_path(settings.checkpoint)
    run = _Run(settings, make_solver)
    try:
        result = run.compute_result()
        if settings.checkpoint is not None and result.message != Status.DIVERGED.value:
            result.save(settings.checkpoint)
    except KeyboardInterrupt as interrupt:
        attach_result(interrupt, run.make_partial_result(Status.INTERRUPTED))
        raise
    if result.message == Status.DIVERGED.value:
        raise _make_divergence_error(settings, make_solver, result)
    return result


class _Run:
    """A solver and its driver, with the last snapshot from which both can be restored.

    A snapshot may precede the last completed epoch: SciPy's state can be saved only at a restart,
    and Ctrl-C can interrupt an epoch. A resumed run repeats the epochs since the snapshot.
    """

    def __init__(self, settings: MinimizeSettings, make_solver: SolverFactory) -> None:
        self.settings = settings
        self.solver = make_solver(settings) if settings.optimizer else QuasiNewton(settings)
        self.driver = make_driver(settings, self.solver)
        self.driver.save_checkpoint = self._end_epoch
        self.snapshot = settings.start_checkpoint._replace(run=self._make_record())
        self.next_snapshot_time = time.perf_counter() + _MIN_SNAPSHOT_INTERVAL_SECONDS
        self.is_snapshot_due = False
        if settings.resumed_run:
            self._restore_snapshot(settings.resumed_run)

    def compute_result(self) -> Minimum:
        """Run to the end, and return the result. Divergence is reported in its `message`."""
        settings = self.settings
        solver = self.solver
        driver = self.driver
        if settings.resumed_run and settings.resumed_run.is_finished and not settings.is_extended:
            return self._get_finished_result()
        if isinstance(solver, QuasiNewton):
            with driver.progress:
                status = solver.run_iterations(driver.record_iterates, self._take_snapshot)
            status = driver.restore_best_point(status)
        else:
            status = driver.run(self)
        if settings.checkpoint is None and not settings.resumed_run:
            checkpoint = solver.make_checkpoint()
        else:
            if isinstance(solver, FunctionSolver):
                self._take_snapshot()
            checkpoint = self._make_run_checkpoint(is_finished=True)
        return make_final_result(settings, solver, driver, status, checkpoint)

    def step(self) -> Iterates:
        """Implement `driver.Solver` with the optimizer's steps."""
        assert isinstance(self.solver, FunctionSolver)
        self.is_snapshot_due = (
            self.settings.checkpoint is not None or time.perf_counter() > self.next_snapshot_time
        )
        self.solver.needs_model = bool(
            self.is_snapshot_due or self.driver.needs_points or self.settings.keep_path
        )
        iterates = self.solver.step()
        if iterates.status:  # A snapshot does not record this, so the last epoch is repeated.
            self.is_snapshot_due = False
        return iterates

    def make_partial_result(self, status: Status) -> Minimum | None:
        """Return the result of the completed epochs with the message of `status`, or None."""
        if not self.driver.completed_epoch_count:
            return None
        driver = self.driver.copy_completed()
        if isinstance(self.solver, FunctionSolver) and driver.point.x is self.solver.x:
            # The model was deferred, so the result also has the current epoch's updates.
            driver.point = driver.point._replace(x=self.solver.compute_model())
        checkpoint = self._make_run_checkpoint(is_finished=False)
        return make_partial_result(self.settings, self.solver, driver, status, checkpoint)

    def _end_epoch(self) -> None:
        """Take a snapshot if one is due, and write the checkpoint file if there is one."""
        path = self.settings.checkpoint
        if self.is_snapshot_due:
            self._take_snapshot()
        if path is not None and (result := self.make_partial_result(Status.RUNNING)):
            result.save(path)

    def _take_snapshot(self) -> None:
        """Set `snapshot` to a copy of the current state."""
        if not self.driver.completed_epoch_count:
            return
        start_time = time.perf_counter()
        record = self._make_record(self.driver.get_state(), self.solver.get_state())
        self.snapshot = self.solver.make_checkpoint().copy_arrays()._replace(run=record)
        end_time = time.perf_counter()
        self.next_snapshot_time = end_time + max(
            _MIN_SNAPSHOT_INTERVAL_SECONDS,
            _MIN_INTERVAL_TO_COPY_TIME_RATIO * (end_time - start_time),
        )

    def _make_record(
        self, driver_state: dict[str, Any] | None = None, solver_state: dict[str, Any] | None = None
    ) -> RunRecord:
        """Return the record of this run with the given states, which are None at its start."""
        settings = self.settings
        return RunRecord(
            initial_x=settings.initial_x,
            first_update_index=settings.first_update_index,
            first_epoch_index=settings.first_epoch_index,
            max_epochs=settings.max_epochs,
            driver_state=driver_state,
            solver_state=solver_state,
            path_length=sum(map(len, self.solver.path)),
        )

    def _make_run_checkpoint(self, is_finished: bool) -> Checkpoint:
        """Return `snapshot`, with the count of the epochs that are completed now."""
        assert self.snapshot.run
        record = self.snapshot.run._replace(
            epoch_count=self.driver.completed_epoch_count, is_finished=is_finished
        )
        return self.snapshot._replace(run=record, first_x=None)

    def _restore_snapshot(self, record: RunRecord) -> None:
        """Restore the driver's and the solver's states from `record`, if it has them."""
        settings = self.settings
        self.driver.repeated_epoch_count = record.epoch_count
        if settings.is_extended:  # A criterion that ended the saved run must not end this one.
            self.driver.min_epochs = record.epoch_count + 1
        if record.driver_state is None or record.solver_state is None:
            return
        self.snapshot = settings.start_checkpoint._replace(
            run=record._replace(max_epochs=settings.max_epochs)
        )
        driver_state = dict(record.driver_state)
        if not settings.validation_rows:  # A new `stop` monitors the earlier values of `f`.
            driver_state["validation"] = settings.sign * driver_state["objectives"]
        self.driver.restore_state(
            driver_state, lambda fields: Evaluation(*fields), settings.is_extended
        )
        self.solver.restore_state(record.solver_state)
        if settings.resume and settings.resume.path is not None:
            saved_path = settings.resume.path[: record.path_length]
            self.solver.path = [saved_path.reshape(len(saved_path), -1)]

    def _get_finished_result(self) -> Minimum:
        """Return a copy of `resume`, whose run has ended, in the containers of `x0`."""
        settings = self.settings
        assert settings.resume
        x, jac = (
            settings.unpack_parameters(settings.layout.flatten_parameters(parameters, "resume"))
            for parameters in (settings.resume.x, settings.resume.jac)
        )
        return replace(settings.resume, x=x, jac=jac)


def _make_divergence_error(
    settings: MinimizeSettings, make_solver: SolverFactory, result: Minimum
) -> DivergenceError:
    """Return the error for the diverged `result`, with a stable learning rate if one is found."""
    sign = settings.sign
    final_value = result.fun if settings.uses_mini_batches else result.history[-1]
    message = (
        f"{settings.start_checkpoint.optimizer} diverged: f changed from "
        f"{sign * settings.initial_value:.4g} to {final_value:.4g} by step {result.nit}."
    )
    if settings.schedule is None or sign * final_value <= MIN_VALUE:
        extremum = "maximum" if settings.maximize else "minimum"
        return DivergenceError(f"{message} f has no {extremum} in this direction.", result=result)
    peak_rate = find_max_learning_rate(settings.schedule, settings.first_update_index, result.nit)
    for exponent in range(1, _MAX_RATE_RETRIES + 1):
        trial_rate = round_learning_rate(peak_rate / 10**exponent)
        trial_result = _Run(settings.make_trial_settings(trial_rate), make_solver).compute_result()
        has_diverged = trial_result.message == Status.DIVERGED.value
        if not has_diverged and sign * trial_result.fun < settings.full_initial_value:
            return make_learning_rate_error(message, peak_rate, trial_rate, result)
    data_hint = settings.format_data_hint()
    return DivergenceError(
        f"{message} No smaller learning rate improves f: check the gradient{data_hint}.",
        result=result,
    )
