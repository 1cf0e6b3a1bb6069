"""The loop that runs any solver, with history, metrics, stopping criteria and callbacks."""

import copy
import enum
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastgd.errors import SEPARATED_REASON
from fastgd.runtime.progress import Progress
from fastgd.schedules import PlateauSchedule
from fastgd.solvers.history import History
from fastgd.stopping import Callback, Epoch, Monitor, Stop, find_early_stopping

# The divergence threshold is computed only once the objective has increased by this multiple of its
# first value.
_MAX_UNCHECKED_INCREASE = 100


class Status(enum.Enum):
    """The reason why a run ended. The value is the result's `stop_reason`."""

    CONVERGED = "reached the optimum"
    LIMIT = "ran all its epochs"
    STOPPED = "was stopped"
    DIVERGED = "diverged"
    STALLED = "found no step that lowers the objective"
    UNBOUNDED = "found no finite optimum, as the data is separable"
    SEPARATED = SEPARATED_REASON
    OVERFLOW = "found the objective not finite at the start"
    RUNNING = "had not finished"
    INTERRUPTED = "was interrupted"


class Iterates(NamedTuple):
    """The result of one step of a solver, which may span several epochs."""

    objectives: list[float]  # The objective after each epoch.
    # The parameters after each epoch. Only the last epoch's are required unless
    # `Driver.needs_points`.
    points: Sequence[Any]
    status: Status | None = None  # Set by the solver's final step.
    gap: float = math.inf  # The certified relative gap of the last point.


class Solver(Protocol):
    """An iterative algorithm and its state, which its constructor initializes."""

    def step(self) -> Iterates:
        """Run one or more epochs, and return their iterates."""


class Coordinates(Protocol):
    """Converts a solver's parameters to the user's coordinates. `Problem` implements it."""

    def to_user_parameters(self, w: Any) -> np.ndarray:
        """Return `w` in the user's coordinates."""

    def compute_user_gradient(self, w: Any) -> np.ndarray:
        """Return the objective's gradient at `w`, in the user's coordinates."""


class _BestEpoch(NamedTuple):
    """The epoch with the minimum monitored loss. Checkpoints store the fields in this order."""

    number: int
    monitored_loss: float
    point: Any
    objective: float


class _LastEpoch(NamedTuple):
    """The last completed epoch. It is assigned at once, so Ctrl-C cannot leave it inconsistent."""

    number: int
    point: Any
    objective: float
    previous_point: Any  # Exact only if `Driver.needs_points`.
    best_epoch: _BestEpoch | None
    has_met_criterion: bool


def _make_epoch(*, validation_losses: Sequence[float], **epoch_fields: Any) -> Epoch:
    return Epoch(**epoch_fields, validation=validation_losses)


@dataclass(kw_only=True)
class Driver:
    """Runs a solver and records its iterates.

    `point` and `objective` are those of the last epoch. After a run under `NoImprovement`, they are
    those of `best_epoch`.
    """

    coordinates: Coordinates
    point: Any  # The current parameters, initially the starting point.
    start_time: float  # The `perf_counter` value from which elapsed times are measured.
    progress: Progress
    progress_validation_sign: float = 1  # The factor of the displayed validation loss. 0 hides it.
    stopping_criteria: Sequence[Stop] = ()
    max_epochs: float = math.inf
    keep_path: bool = False
    validation: Callable[[Sequence[Any]], Any] | None = None  # Returns the loss of each point.
    # Returns the objective above which the run has diverged. A non-finite objective also counts as
    # divergence.
    divergence_threshold: Callable[[], float] | None = None
    make_epoch: Callable[..., Epoch] = _make_epoch
    metrics: Callable[[Any], Mapping[str, float]] | None = None  # Returns the metrics of a point.
    metric_signs: Mapping[str, int] = field(default_factory=dict)  # See `Epoch.metric_signs`.
    callbacks: Sequence[Callback] = ()
    # Returns `Epoch.model` for a point and its objective.
    make_model: Callable[[Any, float], Any] = lambda point, objective: None
    # Returns `Epoch.learning_rate` for an epoch number.
    get_learning_rate: Callable[[int], float | None] = lambda epoch_number: None
    plateau: PlateauSchedule | None = None  # Receives each epoch's monitored loss.
    save_checkpoint: Callable[[], None] | None = None  # Called before the callbacks.
    # The number of initial epochs that repeat an earlier run. They cause no checkpoint or callback.
    repeated_epoch_count: int = 0
    min_epochs: int = 0  # The stopping criteria are not evaluated before this epoch.

    def __post_init__(self) -> None:
        self.history = History(time.perf_counter() - self.start_time)
        self.validation_history: list[float] = []
        self.metric_history: dict[str, list[float]] = {name: [] for name in self.metric_signs}
        self.path = [self.coordinates.to_user_parameters(self.point)] if self.keep_path else []
        self.objective = math.nan
        self.solver_objective = math.nan  # The solver's last objective, even if unrecorded.
        self.stopped_by: Stop | None = None
        self._early_stopping = find_early_stopping(self.stopping_criteria)
        self._best_epoch: _BestEpoch | None = None
        self._last_epoch = _LastEpoch(0, self.point, math.nan, self.point, None, False)

    @property
    def needs_points(self) -> bool:
        """Whether the solver must report the parameters of every epoch."""
        is_observed = self.stopping_criteria or self.callbacks or self.metrics or self.plateau
        return bool(is_observed or self.keep_path or self.validation)

    @property
    def completed_epoch_count(self) -> int:
        """The number of recorded epochs. After Ctrl-C, `history` may have more entries."""
        return self._last_epoch.number

    @property
    def best_epoch(self) -> int | None:
        """The epoch with the best metric of `NoImprovement`, or else the least validation loss."""
        return self._best_epoch.number if self._best_epoch else None

    def run(self, solver: Solver) -> Status:
        """Call `solver.step` until the run ends, and return the final status.

        The run ends if `solver` terminates or diverges, one of `stopping_criteria` is met, or
        `max_epochs` is reached. After `restore_state`, it may have ended already.
        """
        status = Status.STOPPED if self.stopped_by is not None else self._get_limit_status()
        with self.progress:
            while not status:
                status = self.record_iterates(solver.step())
        return self.restore_best_point(status)

    def restore_best_point(self, status: Status) -> Status:
        """Under `NoImprovement`, restore `point` and `objective` from the best validation epoch.

        Return `status`, with `CONVERGED` replaced by `STOPPED` if `point` has changed.
        """
        best_epoch = self._best_epoch
        if best_epoch and self._early_stopping:
            if status is Status.CONVERGED and not np.array_equal(best_epoch.point, self.point):
                status = Status.STOPPED
            self.point = best_epoch.point
            self.objective = best_epoch.objective
        return status

    def record_iterates(self, iterates: Iterates) -> Status | None:
        """Record the epochs of `iterates`. Return the status that ends the run, or None."""
        objectives, points, status, _ = iterates
        self.solver_objective = objectives[-1]
        # A callback requires the records as of its epoch. Metrics can be slow enough that Ctrl-C
        # should not discard a whole group of epochs.
        if self.callbacks or self.metrics:
            for objective, point in zip(objectives[:-1], points[:-1], strict=True):
                if early_status := self._record_epochs([objective], [point], None):
                    return early_status
            return self._record_epochs(objectives[-1:], points[-1:], status)
        return self._record_epochs(objectives, points, status)

    def get_stop_reason(self, status: Status) -> str:
        """Return the `stop_reason` of a run that ended with `status`."""
        if self.stopped_by is None:
            return status.value
        return f"stopped by {getattr(self.stopped_by, '__name__', self.stopped_by)}"

    def get_state(self, times: np.ndarray | None = None) -> dict[str, Any]:
        """Return the records of the completed epochs. The keys are part of the file format.

        `times` is `history.times`, if the caller has computed it.
        """
        last_epoch = self._last_epoch
        epoch_count = last_epoch.number
        return {
            "objectives": self.history.objectives[:epoch_count],
            "times": (self.history.times if times is None else times)[:epoch_count],
            "validation": np.array(self.validation_history[:epoch_count]),
            "metrics": {
                name: np.array(values[:epoch_count]) for name, values in self.metric_history.items()
            },
            "path": np.array(self.path[: epoch_count + 1]),
            "point": last_epoch.point,
            "previous_point": last_epoch.previous_point,
            "best_epoch": last_epoch.best_epoch and tuple(last_epoch.best_epoch),
            "has_met_criterion": last_epoch.has_met_criterion,
        }

    def restore_state(
        self,
        state: Mapping[str, Any],
        make_point: Callable[[Any], Any] = lambda point: point,
        is_extended: bool = False,
    ) -> None:
        """Continue from `state`, a result of `get_state` after at least one epoch.

        Args:
            state: The saved records.
            make_point: Converts a saved point to the solver's type.
            is_extended: Whether to continue even if a stopping criterion ended the saved run.
        """
        self._set_records(state, make_point)
        self.start_time -= self.history.seconds
        if self.plateau:
            for epoch_index, objective in enumerate(state["objectives"]):
                self._update_plateau(self.plateau, epoch_index, objective)
        if state["has_met_criterion"] and not is_extended:
            epoch = self._build_epoch(
                len(self.history),
                self.point,
                self.objective,
                self.coordinates.to_user_parameters(self._last_epoch.previous_point),
            )
            self.stopped_by = self._find_met_criterion(epoch)

    def copy_completed(self) -> Driver:
        """Return a copy that has only the completed epochs, after `restore_best_point`."""
        driver = copy.copy(self)
        driver._set_records(self.get_state(), lambda point: point)
        driver.stopped_by = None
        driver.restore_best_point(Status.RUNNING)
        return driver

    def _set_records(self, state: Mapping[str, Any], make_point: Callable[[Any], Any]) -> None:
        """Replace the histories and points with those of `state`. See `restore_state`."""
        self.history = History.from_arrays(state["objectives"], state["times"])
        self.validation_history = state["validation"].tolist()
        self.metric_history = {name: values.tolist() for name, values in state["metrics"].items()}
        self.path = list(state["path"])
        self.point = make_point(state["point"])
        self.objective = self.history[-1]
        self._best_epoch = None
        if state["best_epoch"]:
            best_epoch = _BestEpoch(*state["best_epoch"])
            self._best_epoch = best_epoch._replace(point=make_point(best_epoch.point))
        self._complete_epoch(make_point(state["previous_point"]), state["has_met_criterion"])

    def _record_epochs(
        self, objectives: list[float], points: Sequence[Any], status: Status | None
    ) -> Status | None:
        """Record the fields of an `Iterates`. Return the status that ends the run, or None."""
        previous_epoch_count = self._last_epoch.number
        epoch_count = int(min(len(objectives), self.max_epochs - previous_epoch_count))
        divergent_epoch_index = self._find_divergent_epoch(objectives[:epoch_count])
        if divergent_epoch_index is not None:
            epoch_count = divergent_epoch_index + 1
        epoch = None
        if self.needs_points:
            epoch = self._evaluate_epochs(objectives[:epoch_count], points[:epoch_count])
            epoch_count = epoch.number - previous_epoch_count

        elapsed_seconds = time.perf_counter() - self.start_time
        self.history.add_objectives(
            objectives[:epoch_count], elapsed_seconds, len(objectives) - epoch_count
        )
        point_index = min(epoch_count, len(points)) - 1
        previous_point = points[point_index - 1] if point_index else self.point
        self.point = points[point_index]
        self.objective = objectives[epoch_count - 1]
        self._complete_epoch(previous_point, self.stopped_by is not None)
        self._update_progress(epoch)

        is_last_iterate = epoch_count == len(objectives)
        if divergent_epoch_index == epoch_count - 1:
            return Status.DIVERGED
        if status is not Status.DIVERGED and self._last_epoch.number > self.repeated_epoch_count:
            self._notify_observers(epoch)
        if status is Status.CONVERGED and is_last_iterate:
            self.stopped_by = None
            return status
        if self.stopped_by is not None:
            return Status.STOPPED
        return status if status and is_last_iterate else self._get_limit_status()

    def _get_limit_status(self) -> Status | None:
        return Status.LIMIT if self._last_epoch.number >= self.max_epochs else None

    def _complete_epoch(self, previous_point: Any, has_met_criterion: bool) -> None:
        """Mark the last entry of `history` as completed."""
        self._last_epoch = _LastEpoch(
            len(self.history),
            self.point,
            self.objective,
            previous_point,
            self._best_epoch,
            has_met_criterion,
        )

    def _update_progress(self, epoch: Epoch | None) -> None:
        """Display the objective, and the validation loss and metrics of the last `epoch`."""
        displayed_metrics = {}
        if self.validation_history and self.progress_validation_sign:
            validation_loss = self.progress_validation_sign * self.validation_history[-1]
            displayed_metrics["validation"] = validation_loss
        if epoch and self.metrics:
            displayed_metrics |= epoch.metrics
        self.progress.update(
            self._last_epoch.number, self.objective, "objective", displayed_metrics
        )

    def _notify_observers(self, epoch: Epoch | None) -> None:
        """Save the checkpoint, and then pass the last `epoch` to the callbacks."""
        if self.save_checkpoint:
            self.save_checkpoint()
        for callback in self.callbacks:
            assert epoch
            callback(epoch)

    def _find_divergent_epoch(self, objectives: list[float]) -> int | None:
        """Return the index of the first of `objectives` that indicates divergence, or None."""
        if self.divergence_threshold is None:
            return None
        first_objective = self.history[0] if self.history else objectives[0]
        max_unchecked_objective = first_objective + _MAX_UNCHECKED_INCREASE * abs(first_objective)
        if math.isfinite(sum(objectives)) and max(objectives) <= max_unchecked_objective:
            return None  # Computing the threshold may take a pass over the data.
        divergence_threshold = self.divergence_threshold()
        for epoch_index, objective in enumerate(objectives):
            if not -math.inf < objective <= divergence_threshold:
                return epoch_index
        return None

    def _evaluate_epochs(self, objectives: list[float], points: Sequence[Any]) -> Epoch:
        """Record each epoch's parameters, validation loss and metrics, and test the criteria.

        Return the first epoch that meets a stopping criterion, or else the last.
        """
        previous_parameters = self.coordinates.to_user_parameters(self.point)
        validation_losses = self.validation(points) if self.validation else None
        for point_index, (point, objective) in enumerate(zip(points, objectives, strict=True)):
            epoch_number = self._last_epoch.number + point_index + 1
            if self.metrics:
                self._record_metrics(self.metrics, point, objective)
            if validation_losses is not None:
                self.validation_history.append(float(validation_losses[point_index]))
                self._update_best_epoch(epoch_number, point, objective)
            if self.plateau:
                self._update_plateau(self.plateau, epoch_number - 1, objective)
            epoch = self._build_epoch(epoch_number, point, objective, previous_parameters)
            if self.keep_path:
                self.path.append(epoch.parameters.copy())
            self.stopped_by = self._find_met_criterion(epoch)
            if self.stopped_by is not None:
                break
            previous_parameters = epoch.parameters
        return epoch

    def _record_metrics(
        self, compute_metrics: Callable[[Any], Mapping[str, float]], point: Any, objective: float
    ) -> None:
        """Append the metrics of `point` to `metric_history`, or NaN if `objective` overflowed."""
        metric_values = compute_metrics(point) if math.isfinite(objective) else {}
        for name, values in self.metric_history.items():
            values.append(float(metric_values.get(name, math.nan)))

    def _update_best_epoch(self, epoch_number: int, point: Any, objective: float) -> None:
        """Make `epoch_number` the best epoch if its monitored loss is the lowest so far."""
        loss = self._get_monitored_loss(self._early_stopping, epoch_number - 1, objective)
        if self._best_epoch is None or loss < self._best_epoch.monitored_loss:
            self._best_epoch = _BestEpoch(epoch_number, loss, point, objective)

    def _update_plateau(self, plateau: PlateauSchedule, epoch_index: int, objective: float) -> None:
        plateau.record_epoch(self._get_monitored_loss(plateau.settings, epoch_index, objective))

    def _get_monitored_loss(
        self, monitor: Monitor | None, epoch_index: int, objective: float
    ) -> float:
        """Return the signed metric of `monitor`, or else the validation loss, or `objective`."""
        if monitor and monitor.metric is not None:
            metric_value = self.metric_history[monitor.metric][epoch_index]
            return monitor.convert_to_loss(metric_value, self.metric_signs)
        return self.validation_history[epoch_index] if self.validation else objective

    def _build_epoch(
        self, epoch_number: int, point: Any, objective: float, previous_parameters: np.ndarray
    ) -> Epoch:
        return self.make_epoch(
            number=epoch_number,
            objective=objective,
            parameters=self.coordinates.to_user_parameters(point),
            previous=previous_parameters,
            validation_losses=self.validation_history,
            gradient=functools.partial(self.coordinates.compute_user_gradient, point),
            metric_history=self.metric_history,
            metric_signs=self.metric_signs,
            make_model=functools.partial(self.make_model, point, objective),
            get_learning_rate=functools.partial(self.get_learning_rate, epoch_number),
        )

    def _find_met_criterion(self, epoch: Epoch) -> Stop | None:
        """Return the first of `stopping_criteria` that `epoch` meets, or None."""
        if epoch.number >= self.min_epochs:
            for criterion in self.stopping_criteria:
                if criterion(epoch):
                    return criterion
        return None
