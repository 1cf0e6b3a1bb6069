"""The result of `minimize`. Pickles store this module's path and the field names."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastgd import archive
from fastgd.solvers.function.layout import Layout
from fastgd.solvers.function.saved_fields import (
    decode_checkpoint,
    decode_parameters,
    encode_checkpoint,
    encode_parameters,
)
from fastgd.solvers.function.task import Checkpoint


@dataclass(eq=False)
class Minimum:
    """The result of `minimize`, with the field names of SciPy's `OptimizeResult`.

    Attributes:
        x: The final parameters, in the structure of `x0`.
        fun: The value of `f` at `x`, with any L2 penalty. With `data`, on all training rows. In an
            unfinished run, it is the entry of `history` for `x`.
        jac: The gradient of `fun` at `x`, in the structure of `x0`, or None in an unfinished run.
        nit: The number of updates.
        success: Whether `x` is a stationary point, or met the tolerance of a stopping criterion.
        message: The reason that the run ended.
        history: The value of `f` for each step or epoch.
        times: The elapsed seconds at each entry of `history`.
        path: With `keep_path`, `x0` followed by the point after each step or epoch.
        maximized: The `maximize` argument.
        epochs: With `data`, the number of epochs.
        start_objective: The value of `f` at `x0`. With mini-batches, on at most 1,024 rows.
        validation_history: With `validation`, the value on the validation rows for each epoch.
        checkpoint: The state from which `minimize(resume=...)` continues.
        metric_history: The value of each of `metrics` for each step or epoch, by name.
        best_epoch: The number, from 1, of the step or epoch that `NoImprovement` restores, or else
            of the one with the best validation value. None without either.
        learning_rate: The optimizer's learning rate: the last accepted one if it is automatic, the
            last one of `ReduceOnPlateau`, and otherwise a schedule's peak or initial value.
    """

    x: Any
    fun: float
    jac: Any
    nit: int
    success: bool
    message: str
    history: np.ndarray = field(repr=False)
    times: np.ndarray = field(repr=False)
    path: np.ndarray | None = field(repr=False)
    maximized: bool = field(repr=False)
    epochs: int | None = field(default=None, repr=False)
    start_objective: float | None = field(default=None, repr=False)
    validation_history: np.ndarray | None = field(default=None, repr=False)
    checkpoint: Checkpoint | None = field(default=None, repr=False)
    metric_history: Mapping[str, np.ndarray] = field(default=frozendict(), repr=False)
    best_epoch: int | None = field(default=None, repr=False)
    learning_rate: float | None = field(default=None, repr=False)

    def save(self, path: archive.PathLike) -> None:
        """Write the result to a file, from which `fastgd.load` reads it and `resume` continues.

        A file contains no code. If the optimizer has a function as its schedule, the file omits
        the optimizer, and `resume` needs it again.

        Args:
            path: The destination. An existing file is replaced atomically.
        """
        encoded_fields: dict[str, Any] = {
            "x": encode_parameters(self.x),
            "jac": encode_parameters(self.jac),
            "checkpoint": self.checkpoint and encode_checkpoint(self.checkpoint),
        }
        archive.save(path, replace(self, **encoded_fields))


def build_minimum(fields: dict[str, Any]) -> Minimum:
    """Return the `Minimum` with the `fields` that `Minimum.save` wrote, after validating them."""
    minimum = Minimum(**fields)
    minimum.x = decode_parameters(minimum.x)
    minimum.jac = decode_parameters(minimum.jac)
    parameter_count = Layout.from_parameters(minimum.x).size
    if fields["checkpoint"] is not None:
        minimum.checkpoint = decode_checkpoint(fields["checkpoint"], parameter_count)
    if minimum.history.ndim != 1 or minimum.history.shape != minimum.times.shape:
        raise ValueError(
            f"history and times must be vectors of one length, not of the shapes "
            f"{minimum.history.shape} and {minimum.times.shape}"
        )
    return minimum
