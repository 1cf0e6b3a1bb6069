"""An optimizer's full-batch steps on a user's function."""

import math
import time
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from fastgd.jit.memory import allocate_aligned_zeros
from fastgd.kernels.stochastic.function_steps import (
    FIRST_POINT_COLUMN,
    MAX_BACKTRACKS,
    RATE_COLUMN,
    RATE_GROWTH,
    VALUE_COLUMN,
    advance_full_batch,
)
from fastgd.kernels.stochastic.state import GRADIENT_ROW, W_ROW
from fastgd.solvers.driver import Iterates, Status
from fastgd.solvers.function.array_views import borrow_arrays
from fastgd.solvers.function.settings import MinimizeSettings
from fastgd.solvers.function.solver import Evaluation, FunctionSolver, evaluate_all_rows
from fastgd.solvers.stochastic.epoch_runner import MAX_CALL_STEPS
from fastgd.stopping import GradientNorm, ParameterChange

type KernelCriterion = GradientNorm | ParameterChange

_TARGET_CALL_SECONDS = 0.05  # Ctrl-C and the progress bar wait for the end of a compiled call.
_SAVED_CONTROL_FIELDS = ("value", "loss", "backtrack_count")
# The stopping criteria that the kernel evaluates: the `CONTROL` fields of each norm and tolerance.
_KERNEL_CRITERIA: dict[type, tuple[str, str]] = {
    GradientNorm: ("gradient_norm", "gradient_tol"),
    ParameterChange: ("step_norm", "step_tol"),
}


class FullBatchSolver(FunctionSolver):
    """Takes many steps per call of its loop, unless the driver must evaluate every step."""

    def __init__(self, settings: MinimizeSettings) -> None:
        super().__init__(settings)
        self.accepted_table = allocate_aligned_zeros(2, self.state.table.shape[1])
        self.accepted_table[W_ROW] = self.state.w
        self.gradient = self.accepted_table[GRADIENT_ROW, : len(self.x)]  # Of `f`, at `x`.
        loss, self.gradient[:] = (
            settings.evaluator.compute_loss_and_gradient(self.x)
            if settings.start_checkpoint.model is not None
            else (settings.initial_loss, settings.initial_loss_gradient)
        )

        self.control_record = self.control[0]
        control_record = self.control_record
        control_record["value"] = settings.initial_value
        control_record["loss"] = settings.sign * loss
        control_record["automatic_rate"] = (
            self.automatic_rate if settings.has_automatic_rate else math.nan
        )
        control_record["momentum_row"] = self.optimizer.momentum_index
        control_record["divergence_threshold"] = self.divergence_threshold
        control_record["step_tol"] = -1
        control_record["gradient_tol"] = -1
        self.kernel_criteria: tuple[KernelCriterion, ...] = ()
        has_other_criteria = any(
            type(stopping_criterion) not in _KERNEL_CRITERIA
            for stopping_criterion in settings.stopping_criteria
        )
        if not (settings.is_each_epoch_observed or has_other_criteria):
            self.kernel_criteria = cast(tuple[KernelCriterion, ...], settings.stopping_criteria)
            self.stopping_criteria = ()
        for criterion in self.kernel_criteria:
            _, tol_field = _KERNEL_CRITERIA[type(criterion)]
            control_record[tol_field] = max(control_record[tol_field], criterion.tol)
        self.steps_per_call = 1
        self.max_call_steps = (
            1 if self.stopping_criteria or settings.is_each_epoch_observed else MAX_CALL_STEPS
        )

    def step(self) -> Iterates:
        """Take at most `max_call_steps` steps, for about `_TARGET_CALL_SECONDS` seconds."""
        settings = self.settings
        start_time = time.perf_counter()
        step_log = self._allocate_step_log(min(self.steps_per_call, self.remaining_epoch_count))
        step_log = step_log[: self.take_steps(step_log)]
        steps_per_call = (
            len(step_log) * _TARGET_CALL_SECONDS / (time.perf_counter() - start_time + 1e-9)
        )
        self.steps_per_call = min(int(steps_per_call) + 1, self.max_call_steps)
        self.epoch_count += len(step_log)
        point = self._make_last_point(step_log[-1])
        if settings.keep_path:
            self.path.append(step_log[:, FIRST_POINT_COLUMN:].copy())
        if settings.has_automatic_rate:
            self.automatic_rate = self.control_record["automatic_rate"]
            self.record_accepted_rate(self.epoch_count, self.automatic_rate / RATE_GROWTH)

        self.stopped_by = next(filter(self._is_criterion_met, self.kernel_criteria), None)
        status = None
        if self.stopped_by:
            status = Status.STOPPED
        elif self.control_record["backtrack_count"] >= MAX_BACKTRACKS:
            status = Status.STALLED
        return self.make_iterates(step_log[:, VALUE_COLUMN], point, status)

    def take_steps(self, step_log: np.ndarray) -> int:
        """Log steps in `step_log` until it is full or the run terminates. Return the step count."""
        evaluator = self.settings.evaluator
        self.control_record["step_count"] = 0
        run_loop = self.build_loop(
            _make_loop, advance_full_batch, self.accepted_table, step_log, 0.0
        )
        run_loop(
            *self.get_kernel_arguments(),
            self.accepted_table,
            step_log,
            evaluator.x_buffer,
            evaluator.probe_args,
            evaluator.step_arrays,
        )
        return int(self.control_record["step_count"])

    def select_evaluation_function(self) -> Any:
        if self.settings.evaluator.is_single_call:
            return super().select_evaluation_function()
        return self._evaluate_chunks

    def get_state(self) -> dict[str, Any]:
        control_values = {name: self.control_record[name] for name in _SAVED_CONTROL_FIELDS}
        return super().get_state() | control_values | {"gradient": self.gradient.copy()}

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        self.gradient[:] = state["gradient"]
        for name in _SAVED_CONTROL_FIELDS:
            self.control_record[name] = state[name]

    def _evaluate_chunks(
        self, x: np.ndarray, x_buffer: np.ndarray, args: Any, difference_steps: Any, out: np.ndarray
    ) -> float:
        """Implement `FlatFunction.evaluate` on all training rows, of which `args` has only some."""
        loss, out[:] = self.settings.evaluator.compute_loss_and_gradient(x)
        return loss

    def _make_last_point(self, log_entry: np.ndarray) -> Evaluation:
        """Return the point to report for the last step, and make its `log_entry` consistent."""
        settings = self.settings
        model = self.compute_model()
        if not self.is_model_derived:
            gradient = settings.evaluator.add_penalty(model, 0.0, self.gradient.copy())[1]
            return Evaluation(model, log_entry[VALUE_COLUMN], gradient)
        point = Evaluation(model, *evaluate_all_rows(settings, Evaluation(model, math.nan, None)))
        log_entry[VALUE_COLUMN] = point.value
        log_entry[FIRST_POINT_COLUMN:] = model[: len(log_entry) - FIRST_POINT_COLUMN]
        return point

    def _allocate_step_log(self, step_count: int) -> np.ndarray:
        """Return a log array with `step_count` rows, whose learning rate column is initialized."""
        path_column_count = len(self.x) if self.settings.keep_path else 0
        step_log = np.empty((step_count, FIRST_POINT_COLUMN + path_column_count))
        step_log[:, RATE_COLUMN] = self.rate_policy.get_rates(self.state.update_count, step_count)
        return step_log

    def _is_criterion_met(self, criterion: KernelCriterion) -> bool:
        """Return whether the norm that the kernel recorded last is at most `criterion.tol`."""
        norm_field, _ = _KERNEL_CRITERIA[type(criterion)]
        return self.control_record[norm_field] <= criterion.tol


def _make_loop(evaluate: Any, advance_state: Any) -> Callable[..., None]:
    """Return the full-batch loop, which alternates calls of `advance_state` and `evaluate`.

    The caller compiles the loop if `evaluate` is compiled.
    """

    def run_loop(
        optimizer: Any,
        state_table: Any,
        counters: Any,
        penalties: Any,
        control: Any,
        accepted_table: Any,
        step_log: Any,
        x_buffer: Any,
        args: Any,
        difference_steps: Any,
    ) -> None:
        """Evaluate the function and its gradient until `advance_state` returns False."""
        state_table = borrow_arrays(state_table)
        penalties = borrow_arrays(penalties)
        x_buffer = borrow_arrays(x_buffer)
        difference_steps = borrow_arrays(difference_steps)
        x = state_table[W_ROW, : len(x_buffer)]
        gradient = state_table[GRADIENT_ROW, : len(x_buffer)]
        function_value = math.nan
        while advance_state(
            optimizer,
            state_table,
            counters,
            penalties,
            control,
            accepted_table,
            step_log,
            function_value,
        ):
            function_value = float(evaluate(x, x_buffer, args, difference_steps, gradient))

    return run_loop
