"""The learning rate of each update, as the epoch runner requests it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastgd.schedules import LearningRate, Schedule, compute_learning_rates

_CACHE_WINDOW_SIZE = 1024  # The number of updates per cached evaluation of a `Schedule`.
_MAX_SAMPLE_COUNT = 1024  # The maximum schedule evaluations in `compute_suffix_mean_rates`.


class RatePolicy:
    """A `schedule` times `rate_factor`. Automatic tuning may change both between kernel calls."""

    def __init__(self, schedule: LearningRate, should_prefetch: bool = False) -> None:
        """Wrap `schedule`. If `should_prefetch`, cache the learning rates of future updates.

        The cache reduces the overhead of `get_rates` calls with a small `update_count`.
        """
        self.schedule = schedule
        self.should_prefetch = should_prefetch
        self.rate_factor = np.ones(1)  # An array, so that a `Trainer` can save and restore it.
        self._window_start = -1
        self._window = np.empty(0)

    def get_rates(self, first_update_index: int, update_count: int) -> np.ndarray:
        """Return the learning rates of `update_count` updates, starting at `first_update_index`.

        The result has length 1 if the schedule is constant.
        """
        if (
            self.should_prefetch
            and update_count <= _CACHE_WINDOW_SIZE
            and isinstance(self.schedule, Schedule)
        ):
            window_offset = first_update_index % _CACHE_WINDOW_SIZE
            if self._window_start != first_update_index - window_offset:
                self._window = compute_learning_rates(
                    self.schedule, first_update_index - window_offset, 2 * _CACHE_WINDOW_SIZE
                )
                self._window_start = first_update_index - window_offset
            learning_rates = self._window[window_offset : window_offset + update_count]
        else:
            learning_rates = compute_learning_rates(self.schedule, first_update_index, update_count)
        rate_factor = self.rate_factor.item()
        return learning_rates if rate_factor == 1 else rate_factor * learning_rates

    def compute_suffix_mean_rates(self, update_count: int) -> np.ndarray:
        """Return the mean learning rate over `[t, update_count)`, for evenly spaced updates `t`."""
        if not callable(self.schedule):
            return self.rate_factor * self.schedule
        sample_count = min(update_count, _MAX_SAMPLE_COUNT)
        learning_rates = _evaluate_schedule(
            self.schedule, np.arange(sample_count) * update_count // sample_count
        )
        return (
            self.rate_factor * learning_rates[::-1].cumsum()[::-1] / np.arange(sample_count, 0, -1)
        )


@dataclass(frozen=True)
class CompressedSchedule(Schedule):
    """Maps step `t` to update `start + stride * (t - local_start)` of `schedule`."""

    schedule: LearningRate
    local_start: int  # The step that corresponds to `start`.
    start: int
    stride: float

    def __post_init__(self) -> None:
        """Disable the validation in `Schedule`, which requires all fields to be positive."""

    def __call__(self, t: Any) -> Any:
        update_offsets = (np.maximum(t - self.local_start, 0) * self.stride).astype(int)
        return _evaluate_schedule(self.schedule, self.start + update_offsets)


def _evaluate_schedule(schedule: LearningRate, update_indices: np.ndarray) -> np.ndarray:
    """Return the learning rate of `schedule` at each of the integer `update_indices`."""
    if isinstance(schedule, Schedule):
        return schedule(update_indices.astype(float))
    return np.concatenate(
        [
            compute_learning_rates(schedule, update_index, 1)
            for update_index in update_indices.tolist()
        ]
    )
