"""The checkpoint of a `minimize` run.

Pickles store this module's path and the order of the fields, and files store the field names.
"""

import pickle
from typing import Any, NamedTuple

import numpy as np

from fastgd.optimizers import Optimizer


class RunRecord(NamedTuple):
    """The plan and the progress of a run that had `checkpoint=`, or that Ctrl-C interrupted."""

    initial_x: np.ndarray  # The flat parameters at the start of the run.
    first_update_index: int  # The update count of the runs that this run continued.
    first_epoch_index: int  # Their epoch count.
    max_epochs: int  # The planned epoch count.
    driver_state: dict[str, Any] | None  # None if the checkpoint is at the start of the run.
    solver_state: dict[str, Any] | None
    path_length: int  # The number of entries of `Minimum.path` that precede the checkpoint.
    epoch_count: int = 0  # The completed epochs, including any after the checkpoint.
    is_finished: bool = False


class Checkpoint(NamedTuple):
    """The state from which `minimize(resume=...)` continues a run."""

    x: np.ndarray  # The optimizer's flat iterate, in float64.
    moments: dict[str, np.ndarray]  # The optimizer's state arrays, by name.
    optimizer: str  # The optimizer's class name.
    seed: int
    updates: int = 0  # The number of completed updates.
    epochs: int = 0  # The number of completed epochs.
    rate: float | None = None  # The automatic learning rate, if `learning_rate` is None.
    optimizer_instance: Optimizer | None = None  # Holds the hyperparameters and the schedule.
    difference_steps: tuple[np.ndarray, ...] | None = None  # The fields of `DifferenceSteps`.
    model: np.ndarray | None = None  # The reported parameters, if they can differ from `x`.
    first_x: np.ndarray | None = None  # The flat `x0` of the first run in a sequence of resumes.
    last_update: np.ndarray | None = None  # With sparse updates, each parameter's last update.
    counters: np.ndarray | None = None  # `OptimizerState.counters`, with any global variables.
    plateau_losses: tuple[float, ...] = ()  # The losses that `ReduceOnPlateau` has received.
    keywords: dict[str, Any] | None = None  # The settings that `resume` restores.
    data_description: dict[str, Any] | None = None  # The shape of the data.
    run: RunRecord | None = None

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Omit an optimizer that cannot be pickled, such as one whose schedule is a lambda."""
        try:
            pickle.dumps(self.optimizer_instance)
        except pickle.PicklingError, AttributeError, TypeError:
            return Checkpoint, tuple(self._replace(optimizer_instance=None))
        return Checkpoint, tuple(self)

    def copy_arrays(self) -> Checkpoint:
        """Return the checkpoint with copies of the arrays that may be views of a solver's state."""
        return self._replace(
            x=self.x.copy(),
            moments={name: array.copy() for name, array in self.moments.items()},
            last_update=None if self.last_update is None else self.last_update.copy(),
        )

    def reorder_parameters(self, parameter_indices: np.ndarray) -> Checkpoint:
        """Return the checkpoint with each per-parameter array permuted by `parameter_indices`."""
        vectors = {
            name: getattr(self, name)[parameter_indices]
            for name in VECTOR_FIELDS
            if getattr(self, name) is not None
        }
        difference_steps = self.difference_steps
        return self._replace(
            **vectors,
            moments={name: array[parameter_indices] for name, array in self.moments.items()},
            difference_steps=difference_steps
            and tuple(array[parameter_indices] for array in difference_steps),
        )


# The fields of `Checkpoint` that have one entry per parameter, unless they are None.
VECTOR_FIELDS = ("x", "model", "first_x", "last_update")
