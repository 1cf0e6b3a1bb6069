"""Learning-rate schedules: functions of the update index `t`, which starts at 0.

Any Python callable from `t` to a learning rate is a schedule too. The classes here are faster,
because they are vectorized over an array of update indices.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastgd.errors import check_count, check_number
from fastgd.stopping import Mode, Monitor

type LearningRate = float | Callable[[int], float]

_NONNEGATIVE_FIELDS = ("warmup", "final", "power")  # All other fields must be positive.


class Schedule:
    """Base class of the schedules, whose `__call__` is a NumPy expression of `t`."""

    def __call__(self, t: Any) -> Any:
        """Return the learning rate at the update index `t`, which is a number or an array."""
        raise NotImplementedError

    def __post_init__(self) -> None:
        for field_name, field_value in vars(self).items():
            if field_value is None and field_name == "steps" and isinstance(self, Linear):
                continue
            check_number(
                field_name,
                field_value,
                interval_ends="[)" if field_name in _NONNEGATIVE_FIELDS else "()",
            )


@dataclass(frozen=True)
class InverseTime(Schedule):
    """Inverse-time decay: the learning rate is `t0 / (t + t1)`.

    Args:
        t0: The numerator. The initial learning rate is `t0 / t1`.
        t1: The number of updates after which the learning rate has halved.
    """

    t0: float
    t1: float

    def __call__(self, t: Any) -> Any:
        return self.t0 / (t + self.t1)


@dataclass(frozen=True)
class InversePower(Schedule):
    """Power-law decay: the learning rate is `rate / (1 + t / steps)^power`.

    Args:
        rate: The initial learning rate.
        power: The exponent of the decay.
        steps: The time scale of the decay, in updates.
    """

    rate: float
    power: float = 0.5
    steps: float = 1

    def __call__(self, t: Any) -> Any:
        return self.rate / (1 + t / self.steps) ** self.power


@dataclass(frozen=True)
class Exponential(Schedule):
    """Exponential decay: the learning rate is `rate * decay^(t / steps)`.

    Args:
        rate: The initial learning rate.
        decay: The factor by which the learning rate changes over `steps` updates.
        steps: The time scale of the decay, in updates.
    """

    rate: float
    decay: float
    steps: float = 1

    def __call__(self, t: Any) -> Any:
        return self.rate * self.decay ** (t / self.steps)


@dataclass(frozen=True)
class Step(Exponential):
    """Piecewise constant decay: the learning rate is `rate * decay^floor(t / steps)`.

    Args:
        rate: The initial learning rate.
        decay: The factor that multiplies the learning rate after every `steps` updates.
        steps: The number of updates between two changes.
    """

    def __call__(self, t: Any) -> Any:
        return super().__call__(t - t % self.steps)


@dataclass(frozen=True)
class Linear(Schedule):
    """Linear warmup to `rate`, then linear decay to `final`.

    Args:
        rate: The peak learning rate.
        steps: The update index at which the decay ends. It includes the warmup. The default is the
            number of updates in the run.
        warmup: The number of warmup updates or, if it is below 1, their fraction of `steps`.
        final: The learning rate from update `steps` on.
    """

    rate: float
    steps: int | None = None
    warmup: float = 0
    final: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is not None:
            check_count("steps", self.steps, int(self.warmup) + 1)

    def __call__(self, t: Any) -> Any:
        if self.steps is None:
            raise ValueError(f"{self} has no learning rates outside a run: pass steps")
        warmup = int(self.warmup * self.steps) if self.warmup < 1 else self.warmup
        remaining_fraction = np.clip((self.steps - t) / (self.steps - warmup), 0, 1)
        decay_factor = self._compute_decay_factor(remaining_fraction)
        learning_rate = self.final + (self.rate - self.final) * decay_factor
        return learning_rate * np.minimum((t + 1) / warmup, 1) if warmup else learning_rate

    def _compute_decay_factor(self, remaining_fraction: np.ndarray) -> np.ndarray:
        """Return the interpolation weight of `rate`: 1 after the warmup, and 0 at `steps`."""
        return remaining_fraction


@dataclass(frozen=True)
class Cosine(Linear):
    """Linear warmup to `rate`, then cosine annealing (half a period) to `final`.

    Args:
        rate: The peak learning rate.
        steps: The update index at which the decay ends. It includes the warmup. The default is the
            number of updates in the run.
        warmup: The number of warmup updates or, if it is below 1, their fraction of `steps`.
        final: The learning rate from update `steps` on.
    """

    def _compute_decay_factor(self, remaining_fraction: np.ndarray) -> np.ndarray:
        return np.sin(np.pi / 2 * remaining_fraction) ** 2


@dataclass(frozen=True)
class ReduceOnPlateau(Schedule, Monitor):
    """Multiply the learning rate by `factor` whenever a loss or a metric stops improving.

    It tests `metric`, or else the validation loss, or else the objective, after each epoch.

    Args:
        rate: The initial learning rate.
        factor: The factor of each reduction, between 0 and 1.
        patience: The number of consecutive epochs without improvement that causes a reduction.
            The count restarts after each reduction.
        min_delta: The threshold that a change for the better must exceed to be an improvement.
        min_rate: The lower bound of the learning rate.
        metric: The name of the metric to test. It is added to `metrics` if it is not there.
        mode: "min" or "max", whichever is better for `metric`. By default it is inferred.
    """

    rate: float
    factor: float = 0.5
    patience: int = 2
    min_delta: float = 0.0
    min_rate: float = 0.0
    metric: str | None = None
    mode: Mode | None = None

    def __post_init__(self) -> None:
        Monitor.__post_init__(self)
        check_number("rate", self.rate, interval_ends="()")
        check_number("factor", self.factor, 0, 1, "()")
        check_number("min_rate", self.min_rate, 0, self.rate, "[]")

    def __call__(self, t: Any) -> Any:
        raise ValueError(f"{self} has no learning rates outside a run, whose losses determine them")


class PlateauSchedule(Schedule):
    """The learning rates of a `ReduceOnPlateau` in one run, which grow by one entry per epoch.

    Args:
        settings: The rule for the reductions.
        steps_per_epoch: The number of updates in an epoch.
    """

    def __init__(self, settings: ReduceOnPlateau, steps_per_epoch: int) -> None:
        self.settings = settings
        self.steps_per_epoch = steps_per_epoch
        self.epoch_rates = np.array([float(settings.rate)])  # The last is that of the next epoch.
        self._min_loss = math.inf
        self._stalled_epoch_count = 0

    def __call__(self, t: Any) -> Any:
        epoch_indices = np.asarray(t // self.steps_per_epoch, dtype=np.intp)
        return self.epoch_rates.take(epoch_indices, mode="clip")

    def record_epoch(self, monitored_loss: float) -> None:
        """Append the learning rate of the next epoch.

        Args:
            monitored_loss: The loss or signed metric after the epoch that has ended.
        """
        settings = self.settings
        learning_rate = self.epoch_rates[-1]
        self._stalled_epoch_count += 1
        if monitored_loss < self._min_loss - settings.min_delta:
            self._min_loss = monitored_loss
            self._stalled_epoch_count = 0
        elif self._stalled_epoch_count == settings.patience:
            learning_rate = max(settings.factor * learning_rate, settings.min_rate)
            self._stalled_epoch_count = 0
        self.epoch_rates = np.append(self.epoch_rates, learning_rate)


def requires_epochs(schedule: LearningRate | None) -> bool:
    """Return whether `schedule` is defined only for a run with a known number of epochs."""
    is_spanning = isinstance(schedule, Linear) and schedule.steps is None
    return is_spanning or isinstance(schedule, ReduceOnPlateau)


def resolve_schedule(
    schedule: LearningRate, steps_per_epoch: int, epoch_count: int
) -> LearningRate:
    """Return the form of `schedule` for `epoch_count` epochs of `steps_per_epoch` updates."""
    if isinstance(schedule, ReduceOnPlateau):
        return PlateauSchedule(schedule, steps_per_epoch)
    if not isinstance(schedule, Linear) or schedule.steps is not None:
        return schedule
    step_count = steps_per_epoch * epoch_count
    if schedule.warmup >= step_count:
        raise ValueError(
            f"warmup={schedule.warmup} must be less than the run's {step_count} updates: increase "
            "epochs, or pass a fraction such as warmup=0.1"
        )
    return replace(schedule, steps=step_count)


def get_nominal_rate(schedule: LearningRate) -> float:
    """Return the one learning rate that a result reports for the resolved `schedule`.

    It is the peak of a `Linear` schedule, the rate of the last recorded epoch of a
    `PlateauSchedule`, and otherwise the rate of the first update.
    """
    if isinstance(schedule, Linear):
        return float(schedule.rate)
    if isinstance(schedule, PlateauSchedule):
        return float(schedule.epoch_rates[-2:][0])
    return float(compute_learning_rates(schedule, 0, 1)[0])


def compute_learning_rates(
    schedule: LearningRate, first_update_index: int, update_count: int
) -> np.ndarray:
    """Return the learning rates of `update_count` updates from `first_update_index` on.

    If `schedule` is a constant learning rate, the array has a single element.
    """
    if not callable(schedule):
        return np.array([float(schedule)])
    end_update_index = first_update_index + update_count
    if isinstance(schedule, Schedule):
        return schedule(np.arange(first_update_index, end_update_index, dtype=float))
    learning_rates = np.fromiter(
        map(schedule, range(first_update_index, end_update_index)), float, update_count
    )
    invalid_indices = np.flatnonzero(~((learning_rates >= 0) & (learning_rates < np.inf)))
    if len(invalid_indices):
        invalid_index = invalid_indices[0]
        raise ValueError(
            f"learning_rate gave {learning_rates[invalid_index]} at update "
            f"{first_update_index + invalid_index}; a learning rate must be finite and nonnegative"
        )
    return learning_rates
