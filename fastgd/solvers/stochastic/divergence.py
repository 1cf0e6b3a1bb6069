"""Divergence thresholds and errors, shared by `fit`, `Trainer` and `minimize`."""

from typing import Any

import numpy as np

from fastgd.errors import DivergenceError
from fastgd.schedules import LearningRate, compute_learning_rates

# A run terminates immediately if its objective exceeds this multiple of the baseline objective.
DIVERGENCE_RATIO = 1e12
# An objective that increases for this many consecutive epochs is diverging.
DIVERGENCE_EPOCH_COUNT = 10
_MAX_INSPECTED_UPDATE_COUNT = 100_000


def find_max_learning_rate(
    schedule: LearningRate, first_update_index: int, update_count: int
) -> float:
    """Return the maximum learning rate of `schedule` over `update_count` updates, starting at
    `first_update_index`.
    """
    update_count = int(np.clip(update_count, 1, _MAX_INSPECTED_UPDATE_COUNT))
    return float(compute_learning_rates(schedule, first_update_index, update_count).max())


def round_learning_rate(learning_rate: float) -> float:
    """Return `learning_rate` rounded to two significant digits, for an error message."""
    return float(f"{learning_rate:.1e}")


def make_learning_rate_error(
    message_prefix: str,
    max_learning_rate: float,
    suggested_learning_rate: float,
    result: Any = None,
    cause: str = "",
) -> DivergenceError:
    """Return the error for a learning rate that is too large.

    Args:
        message_prefix: A sentence that names the diverged run and its objective values.
        max_learning_rate: The maximum learning rate of the run.
        suggested_learning_rate: A learning rate that is expected to be stable.
        result: The result of the diverged run, or None.
        cause: A phrase that completes "is too large", with a leading space.
    """
    return DivergenceError(
        f"{message_prefix} A learning rate of {max_learning_rate:g} is too large{cause}. Use "
        f"learning_rate={suggested_learning_rate:g}, or learning_rate=None to select it "
        "automatically.",
        suggested_learning_rate,
        result,
    )
