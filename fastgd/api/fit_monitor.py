"""`FitMonitor`: connects the driver of a fit to its metrics, callbacks and checkpoint."""

import functools
import math
from typing import Any

import numpy as np

from fastgd import archive
from fastgd.api.base_levels import apply_reference_levels
from fastgd.data.dataset import Dataset
from fastgd.objective.problem import Problem
from fastgd.result import Result, set_input_spec
from fastgd.settings import Settings
from fastgd.solvers.driver import Driver, Status
from fastgd.solvers.setup import make_model, make_result
lazy from fastgd.api.resume import check_resumed_data, make_checkpoint, make_run_description
lazy from fastgd.api.validation_metrics import ValidationMetrics
lazy from fastgd.solvers.stochastic.fitting import OptimizerSolver


class FitMonitor:
    """Observes one fit of `data` and `validation` under `settings`.

    `solvers.setup.make_driver` calls `attach_driver`, through `Settings.monitor`.
    """

    def __init__(self, data: Dataset, validation: Dataset | None, settings: Settings) -> None:
        self.data = data
        self.validation = validation
        self.settings = settings
        self.problem: Problem | None = None
        self.driver: Driver | None = None
        self.solver: OptimizerSolver | None = None  # None for optimizer="auto".
        if settings.resume is not None:
            check_resumed_data(settings.resume, data, validation)
        self.metrics = ValidationMetrics(data, validation, settings) if settings.metrics else None
        if settings.checkpoint is not None:
            archive.prepare_checkpoint_path(settings.checkpoint)

    def attach_driver(
        self, problem: Problem, driver_options: dict[str, Any], solver: OptimizerSolver | None
    ) -> Driver:
        """Return the `Driver` of `problem` with `driver_options`, extended by this monitor's."""
        settings = self.settings
        if self.metrics:
            driver_options["metrics"] = functools.partial(self._compute_metrics, problem)
            driver_options["metric_signs"] = self.metrics.signs
        if settings.callback or settings.stop:
            driver_options["make_model"] = functools.partial(self._make_epoch_model, problem)
        if settings.checkpoint is not None:
            driver_options["save_checkpoint"] = self._save_checkpoint
        driver = Driver(**driver_options)
        if solver and solver.resumed_driver_state:
            driver.restore_state(solver.resumed_driver_state, is_extended=settings.is_extended)
        elif settings.resume is not None:
            driver.repeated_epoch_count = settings.resume.epochs
            driver.min_epochs = settings.resume.epochs + 1 if settings.is_extended else 0
        self.problem = problem
        self.solver = solver
        self.driver = driver
        return driver

    def detach_driver(self) -> None:
        """Break the reference cycle with the driver, so that the data is freed immediately."""
        self.driver = None
        self.solver = None

    def finish_fit(self, result: Result) -> Result:
        """Return the solver's final `result` in the user's form, and write the last checkpoint."""
        result = self._attach_checkpoint(self._convert_result(result))
        if self.settings.checkpoint is not None:
            result.save(self.settings.checkpoint)
        return result

    def make_partial_result(self, status: Status) -> Result | None:
        """Return the result of the completed epochs with `status`, or None if there are none."""
        if not (self.driver and self.problem and self.driver.completed_epoch_count):
            return None
        driver = self.driver.copy_completed()
        if self.solver:
            result = self.solver.make_result(driver, status, self.settings)
        else:
            result = make_result(self.problem, driver, status, self.settings)
        result.penalty_scale = self.settings.get_penalty_scale(self.data)
        return self._attach_checkpoint(self._convert_result(result), is_unfinished=True)

    def make_interrupted_result(self, interrupt: KeyboardInterrupt) -> Result | None:
        """Return the result of the recorded epochs, or else the `unscored_model` of `interrupt`."""
        problem, w = vars(interrupt).pop("unscored_model", (None, None))
        settings = self.settings
        result = self.make_partial_result(Status.INTERRUPTED) or settings.resume
        if result or problem is None or not np.isfinite(w).all():
            return result
        result = make_model(
            problem,
            problem.project_to_bounds(w),
            math.nan,
            settings,
            stop_reason=Status.INTERRUPTED.value,
            solver=type(settings.optimizer).__name__,
            checkpoint=make_checkpoint(self._run_description, False, None),
        )
        result.penalty_scale = settings.get_penalty_scale(self.data)
        return self._convert_result(result)

    @functools.cached_property
    def _run_description(self) -> dict[str, Any]:
        return make_run_description(self.data, self.validation, self.settings)

    def _save_checkpoint(self) -> None:
        result = self.make_partial_result(Status.RUNNING)
        assert result
        result.save(self.settings.checkpoint)

    def _attach_checkpoint(self, result: Result, is_unfinished: bool = False) -> Result:
        """Set `result.checkpoint`, and return `result`.

        A finished run of "auto" without `checkpoint=` gets none.
        """
        driver = self.driver
        if driver and (self.solver or is_unfinished or self.settings.checkpoint is not None):
            solver_state = self.solver and self.solver.get_state(driver.completed_epoch_count)
            state = (
                {"driver": driver.get_state(result.times), "solver": solver_state}
                if solver_state
                else None
            )
            has_met_criterion = driver.stopped_by is not None
            result.checkpoint = make_checkpoint(self._run_description, has_met_criterion, state)
        return result

    def _convert_result(self, result: Result) -> Result:
        """Return `result` with the input's column roles and its reference levels."""
        set_input_spec(result, self.data.input_spec)
        return apply_reference_levels(result, self.data, self.settings)

    def _make_epoch_model(self, problem: Problem, w: np.ndarray, objective: float) -> Result:
        return self._convert_result(make_model(problem, w, objective, self.settings))

    def _compute_metrics(self, problem: Problem, w: np.ndarray) -> dict[str, float]:
        assert self.metrics
        return self.metrics.compute_values(make_model(problem, w, math.nan, self.settings))
