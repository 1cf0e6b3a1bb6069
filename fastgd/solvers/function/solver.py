"""The base class of the solvers that run an optimizer on a user's function.

An optimizer without a learning rate follows the "bold driver" (Battiti, 1989): the rate increases
after each step or epoch that decreases `f`. Any other step or epoch is repeated at half the rate.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import is_jitted

from fastgd.jit.dispatch import check_formulas, compile_kernel, specialize_formula
from fastgd.kernels.stochastic.function_steps import CONTROL, MIN_VALUE
from fastgd.kernels.stochastic.state import copy_model
from fastgd.penalties import ElasticNet
from fastgd.schedules import compute_learning_rates, get_nominal_rate
from fastgd.solvers.driver import Iterates, Status
from fastgd.solvers.function.resume import RecordedPlateau
from fastgd.solvers.function.settings import MinimizeSettings
from fastgd.solvers.function.task import Checkpoint
from fastgd.solvers.stochastic.epoch_runner import EpochRunner
from fastgd.solvers.stochastic.optimizer_state import OptimizerState, StepSettings
from fastgd.solvers.stochastic.rate_policy import RatePolicy
from fastgd.stopping import Stop

# Builds a loop from the flat function's `evaluate` and a kernel of `function_steps`.
type LoopFactory = Callable[[Any, Any], Callable[..., Any]]

# Compiled kernels by optimizer class. Dispatch on argument types would cost more than a step.
_entry_points: dict[tuple[Any, type], tuple[Any, Any]] = {}


class Evaluation(NamedTuple):
    """A flat point, with the function's signed value and gradient there."""

    x: np.ndarray
    value: float
    gradient: np.ndarray | None  # None where it would cost a pass over the data.


def evaluate_all_rows(settings: MinimizeSettings, point: Evaluation) -> tuple[float, np.ndarray]:
    """Return the signed value and gradient at `point` on all training rows.

    They are computed only if `point.gradient` is None.
    """
    if point.gradient is not None:
        return point.value, point.gradient
    try:
        return settings.evaluator.compute_value_and_gradient(point.x)
    except OverflowError:
        return math.inf, np.full(len(point.x), math.nan)


class FunctionSolver:
    """Holds the optimizer state of `minimize`, and converts it from and to a `Checkpoint`."""

    def __init__(self, settings: MinimizeSettings) -> None:
        optimizer = settings.optimizer
        assert optimizer
        checkpoint = settings.start_checkpoint
        parameter_count = settings.layout.size
        clip_norm = float(settings.clip_norm or math.inf)
        self.settings = settings
        self.optimizer = optimizer
        self.packed_optimizer = specialize_formula(optimizer.pack())
        self.epoch_count = checkpoint.epochs

        step_settings = StepSettings(
            optimizer=optimizer, batch_size=settings.batch_size, clip_norm=clip_norm
        )
        penalty = _convert_to_columns(settings.penalty)
        self.state = OptimizerState(step_settings, checkpoint.x, parameter_count, False, penalty)
        self.x = self.state.w[:parameter_count]
        self.slots = self.state.slots[:, :parameter_count]
        self._load_checkpoint(checkpoint)
        schedule = settings.schedule or checkpoint.rate or settings.initial_rate
        self.accepted_rates: dict[int, float] = {}  # The automatic rate, by epoch number.
        self.rate_policy = RatePolicy(schedule)
        self.runner = EpochRunner(self.state, self.rate_policy)

        self.control = np.zeros(1, CONTROL)
        self.control["size"] = parameter_count
        self.control["sign"] = settings.sign
        self.control["weight_decay"] = optimizer.get_weight_decay()
        self.control["l2"] = penalty.l2 if penalty.uniform else 0.0
        self.control["clip_norm"] = clip_norm
        self.divergence_threshold = settings.divergence_threshold
        self.model = checkpoint.model  # The last reported parameters.
        self.needs_model = True  # If False, the next step may report `x` instead of the model.
        self.path = [settings.initial_x[None]]
        # The criteria that the driver evaluates.
        self.stopping_criteria: tuple[Stop, ...] = settings.stopping_criteria
        self.stopped_by: Stop | None = None  # The kernel-evaluated criterion that was met.
        self.has_diverged = False

    @property
    def update_count(self) -> int:
        """The number of updates, including those of the runs that this one continues."""
        return self.state.update_count

    @property
    def remaining_epoch_count(self) -> int:
        """The number of epochs before `settings.max_epochs`."""
        return self.settings.first_epoch_index + self.settings.max_epochs - self.epoch_count

    @property
    def automatic_rate(self) -> float:
        """The current learning rate of an optimizer whose `learning_rate` is None."""
        assert not callable(self.rate_policy.schedule)
        return self.rate_policy.schedule

    @automatic_rate.setter
    def automatic_rate(self, learning_rate: float) -> None:
        self.rate_policy.schedule = float(learning_rate)

    def step(self) -> Iterates:
        """Run one epoch or several full-batch steps, and return the resulting `Iterates`."""
        raise NotImplementedError

    @property
    def is_model_derived(self) -> bool:
        """Whether the parameters to report can differ from `x`, the optimizer's iterate."""
        return self.settings.has_sparse_updates or self.optimizer.has_evaluation_point

    def compute_model(self) -> np.ndarray:
        """Return the flat parameters to report, as a new array."""
        if not self.is_model_derived:
            return self.x.copy()
        model = np.empty(self.state.w.size)
        copy_model(self.state.make_kernel_state(), model)
        self.apply_pending_penalties(model)
        return model[: len(self.x)]

    def apply_pending_penalties(self, model: np.ndarray) -> None:
        """Apply in place to the padded `model` the penalties that sparse updates have deferred."""

    def get_kernel_arguments(self) -> tuple[Any, ...]:
        """Return the first arguments of the kernels of `function_steps`."""
        state = self.state
        return self.packed_optimizer, state.table, state.counters, state.penalties, self.control

    def get_nominal_rate(self) -> float | None:
        """Return `Minimum.learning_rate`."""
        if self.settings.schedule is None:
            return next(reversed(self.accepted_rates.values()), None)
        return get_nominal_rate(self.settings.schedule)

    def get_epoch_rate(self, epoch_number: int) -> float | None:
        """Return the learning rate of the last update in this run's epoch `epoch_number`."""
        settings = self.settings
        if settings.schedule is None:
            return self.accepted_rates.get(epoch_number)
        update_index = settings.first_update_index + epoch_number * settings.steps_per_epoch - 1
        return float(compute_learning_rates(settings.schedule, update_index, 1)[0])

    def record_accepted_rate(self, epoch_count: int, learning_rate: float) -> None:
        """Record the automatic `learning_rate` of the epoch that completes `epoch_count` epochs."""
        self.accepted_rates[epoch_count - self.settings.first_epoch_index] = float(learning_rate)

    def get_state(self) -> dict[str, Any]:
        """Return the state that a `RunRecord` holds. The keys are part of the file format."""
        return {"accepted_rate": self.get_nominal_rate()}

    def restore_state(self, state: dict[str, Any]) -> None:
        """Restore `state`, a result of `get_state`."""
        if state["accepted_rate"] is not None:
            self.record_accepted_rate(self.epoch_count, state["accepted_rate"])

    def make_checkpoint(self) -> Checkpoint:
        """Return the state from which `resume=` continues. Later steps modify its arrays."""
        settings = self.settings
        previous_checkpoint = settings.start_checkpoint
        schedule = settings.schedule
        last_update = self.state.last_update[: len(self.x)]
        return previous_checkpoint._replace(
            x=self.x,
            moments=dict(zip(previous_checkpoint.moments, self.slots, strict=True)),
            updates=self.state.update_count,
            epochs=self.epoch_count,
            rate=float(self.automatic_rate) if settings.has_automatic_rate else None,
            model=self.model if self.is_model_derived else None,
            last_update=last_update if settings.has_sparse_updates else None,
            counters=self.state.counters.view(float).copy(),
            plateau_losses=tuple(schedule.losses) if isinstance(schedule, RecordedPlateau) else (),
        )

    def _load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Copy the optimizer's state, except `x`, from `checkpoint`, unless it is at update 0."""
        if not checkpoint.updates:
            return
        if checkpoint.counters is not None:
            self.state.counters.view(float)[:] = checkpoint.counters
        self.state.update_count = checkpoint.updates
        for slot_values, saved_values in zip(self.slots, checkpoint.moments.values(), strict=True):
            slot_values[:] = saved_values
        if checkpoint.last_update is not None:
            self.state.last_update[: len(self.x)] = checkpoint.last_update
        else:  # No penalties are pending.
            self.state.counters["multiplier"] = 1
            if self.settings.has_sparse_updates:
                self.state.last_update[:] = checkpoint.updates

    def make_iterates(
        self, signed_values: np.ndarray, point: Evaluation, status: Status | None
    ) -> Iterates:
        """Return the `Iterates` with `signed_values`, the final `point` and `status`.

        If `point` has diverged, set `has_diverged` and use `Status.DIVERGED` instead of `status`.
        """
        self.model = point.x
        checked_vector = point.x if point.gradient is None else point.gradient
        is_finite = checked_vector is self.x or math.isfinite(checked_vector.sum())
        self.has_diverged = not (MIN_VALUE < point.value <= self.divergence_threshold and is_finite)
        status = Status.DIVERGED if self.has_diverged else status
        return Iterates((self.settings.sign * signed_values).tolist(), [point], status)

    def select_evaluation_function(self) -> Any:
        """Return the `FlatFunction.evaluate` that the loop calls, compiled if possible."""
        evaluator = self.settings.evaluator
        return (evaluator.compiled_function or evaluator.flat_function).evaluate

    def build_loop(self, make_loop: LoopFactory, kernel: Any, *example_arguments: Any) -> Any:
        """Return the loop from `make_loop` that calls `f` and `kernel`, compiled if `f` is.

        `example_arguments` have the types of the kernel's arguments that follow `control`.
        """
        evaluate = self.select_evaluation_function()
        if is_jitted(evaluate):
            check_formulas((self.packed_optimizer,))
            return _compile_loop(make_loop, evaluate, kernel)
        cache_key = kernel, type(self.packed_optimizer)
        if cache_key not in _entry_points:
            arguments = *self.get_kernel_arguments(), *example_arguments
            _entry_points[cache_key] = compile_kernel(kernel, arguments)
        evaluate = _catch_overflow(evaluate, self.settings.sign)
        return make_loop(evaluate, _entry_points[cache_key][0])


def _convert_to_columns(penalty: ElasticNet) -> ElasticNet:
    """Return `penalty` with each flat vector as a column, as `OptimizerState` requires."""
    field_values = penalty.l1, penalty.l2, penalty.low, penalty.high
    return ElasticNet(*(value[:, None] if np.ndim(value) else value for value in field_values))


@functools.lru_cache(maxsize=64)
def _compile_loop(make_loop: LoopFactory, evaluate: Any, kernel: Any) -> Any:
    """Return `make_loop(evaluate, kernel)`, compiled with Numba."""
    return numba.njit(make_loop(evaluate, kernel), nogil=True, error_model="numpy")


def _catch_overflow(evaluate: Any, sign: float) -> Callable[..., Any]:
    """Wrap `evaluate` to return `sign * inf` if it raises `OverflowError`."""

    def evaluate_or_infinity(
        x: np.ndarray, x_buffer: np.ndarray, args: Any, difference_steps: Any, out: np.ndarray
    ) -> Any:
        try:
            return evaluate(x, x_buffer, args, difference_steps, out)
        except OverflowError:
            return sign * math.inf

    return evaluate_or_infinity
