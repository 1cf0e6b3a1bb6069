"""`History`: the objectives and elapsed times of a run."""

import array
import sys
from collections.abc import Sequence

import numpy as np


class History:
    """The objective after each epoch or chunk, and the elapsed seconds at that time."""

    def __init__(self, elapsed_seconds: float = 0.0, max_length: int = sys.maxsize) -> None:
        """Start at `elapsed_seconds`, and retain at most the last `max_length` entries.

        If `max_length` is given, entries must be added one at a time.
        """
        self.max_length = max_length
        self._objectives = array.array("d")
        self._times = array.array("d")
        self.seconds = elapsed_seconds  # The elapsed time at the last call of `add_objectives`.

    @classmethod
    def from_arrays(cls, objectives: np.ndarray, times: np.ndarray) -> History:
        """Return the history with the given `objectives` and `times`."""
        history = cls(float(times[-1]) if len(times) else 0.0)
        history._objectives.extend(objectives.tolist())
        history._times.extend(times.tolist())
        return history

    def __len__(self) -> int:
        return len(self._objectives)

    def __getitem__(self, index: int) -> float:
        return self._objectives[index]

    @property
    def objectives(self) -> np.ndarray:
        """A copy of the last `max_length` objectives."""
        return np.array(self._objectives[-self.max_length :])

    @property
    def times(self) -> np.ndarray:
        """The elapsed time at each entry, interpolated among entries that were added together."""
        # Ctrl-C in `add_objectives` can leave `_times` longer than `_objectives`.
        return np.array(self._times[: len(self._objectives)][-self.max_length :])

    def add_objectives(
        self, objectives: Sequence[float], elapsed_seconds: float, unrecorded_epoch_count: int = 0
    ) -> None:
        """Append `objectives`, with one entry per epoch, and record `elapsed_seconds`.

        `elapsed_seconds` includes the time of `unrecorded_epoch_count` subsequent epochs.
        """
        del self._times[len(self._objectives) :]  # Entries of an interrupted call.
        epoch_count = len(objectives) + unrecorded_epoch_count
        if epoch_count == len(objectives) == 1:
            self._times.append(elapsed_seconds)
        else:
            epoch_seconds = (elapsed_seconds - self.seconds) / epoch_count
            epoch_lags = range(epoch_count - 1, unrecorded_epoch_count - 1, -1)
            self._times.fromlist([elapsed_seconds - lag * epoch_seconds for lag in epoch_lags])
        self._objectives.extend(objectives)
        self.seconds = elapsed_seconds
        if len(self._objectives) == 2 * self.max_length:
            del self._objectives[: self.max_length]
            del self._times[: self.max_length]
