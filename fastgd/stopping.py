"""Stopping criteria, and the `Epoch` that they and callbacks receive.

Any callable from an `Epoch` to a bool is a valid criterion for `stop=`.

>>> stop = [ParameterChange(1e-6), lambda epoch: epoch.objective < 0.1]
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np

from fastgd.errors import check_count, check_number

type Mode = Literal["min", "max"]  # Whether lower or higher values of a metric are better.

_SIGNS_BY_MODE = {"min": 1, "max": -1}


@dataclass(frozen=True)
class Epoch:
    """The state that a stopping criterion or a callback receives, in the data's original scale.

    Attributes:
        number: The count of completed epochs, starting at 1.
        objective: The objective at `parameters`.
        parameters: The coefficients, then the intercept. In `minimize`, the flattened `x`.
        previous: The parameters before this epoch.
        validation: The validation loss after each completed epoch.
        gradient: A function that computes the gradient on all rows, in one pass over the data.
        metric_history: The values of each metric after each completed epoch, by name.
        metric_signs: For each metric, 1 if lower values are better, -1 if higher ones are, and 0
            if that has not been determined.
        make_model: The function that computes `model`.
        get_learning_rate: The function that computes `learning_rate`.
    """

    number: int
    objective: float
    parameters: np.ndarray
    previous: np.ndarray
    validation: Sequence[float] = field(repr=False)
    gradient: Callable[[], np.ndarray] = field(repr=False)
    _: KW_ONLY
    metric_history: Mapping[str, Sequence[float]] = field(default_factory=dict, repr=False)
    metric_signs: Mapping[str, int] = field(default_factory=dict, repr=False)
    make_model: Callable[[], Any] | None = field(default=None, repr=False)
    get_learning_rate: Callable[[], float | None] | None = field(default=None, repr=False)

    @property
    def coef(self) -> np.ndarray:
        """The coefficients of a linear model."""
        return self.parameters[:-1]

    @property
    def intercept(self) -> Any:
        """The intercept of a linear model: a float, or an array with one value per output."""
        return self.parameters[-1]

    @property
    def monitored_losses(self) -> Sequence[float]:
        """The values that `NoImprovement` tests. Lower is better."""
        return self.validation

    @property
    def metrics(self) -> dict[str, float]:
        """The value of each metric after this epoch, by name."""
        return {name: values[self.number - 1] for name, values in self.metric_history.items()}

    @property
    def learning_rate(self) -> float | None:
        """The learning rate of this epoch's last update, or None without an optimizer."""
        return self.get_learning_rate() if self.get_learning_rate else None

    @functools.cached_property
    def model(self) -> Any:
        """This epoch's model: a `Result`, or in `minimize` the parameters in the form of `x0`."""
        return self.make_model() if self.make_model else None

    def predict(self, X: object, offset: object = None) -> np.ndarray:
        """Return the labels or targets that `model` predicts.

        Args:
            X, offset: As in `Result.predict`.
        """
        return self.model.predict(X, offset)

    def predict_proba(self, X: object, offset: object = None) -> np.ndarray:
        """Return the class probabilities of `model`.

        Args:
            X, offset: As in `Result.predict_proba`.
        """
        return self.model.predict_proba(X, offset)

    def decision_function(self, X: object, offset: object = None) -> np.ndarray:
        """Return the linear scores of `model`.

        Args:
            X, offset: As in `Result.decision_function`.
        """
        return self.model.decision_function(X, offset)

    def score(
        self, X: object, y: object = None, sample_weight: object = None, offset: object = None
    ) -> float:
        """Return the accuracy or R² of `model`.

        Args:
            X, y, sample_weight, offset: As in `Result.score`.
        """
        return self.model.score(X, y, sample_weight, offset)


type Stop = Callable[[Epoch], object]  # A truthy return value stops the fit.
type Callback = Callable[[Epoch], object]  # The return value is ignored.


class Criterion:
    """The base class of the stopping criteria that a checkpoint stores, as dataclass fields."""


class Monitor:
    """The base class of the settings that test whether a loss or a metric still improves."""

    patience: int
    min_delta: float
    metric: str | None
    mode: Mode | None

    def __post_init__(self) -> None:
        check_count("patience", self.patience)
        check_number("min_delta", self.min_delta)
        if not isinstance(self.metric, str | None):
            raise TypeError(
                f"metric must be a name, not {self.metric!r}: pass a function or a scorer as "
                "metrics={'name': function}, and use metric='name'"
            )
        if self.mode is not None and (self.metric is None or self.mode not in ("min", "max")):
            raise ValueError(
                f"mode must be 'min' or 'max', and requires a metric: got mode={self.mode!r} "
                f"and metric={self.metric!r}"
            )

    def convert_to_loss(self, metric_value: float, metric_signs: Mapping[str, int]) -> float:
        """Return `metric_value` with the sign that makes lower better. NaN becomes infinity.

        Args:
            metric_value: A value of `metric`.
            metric_signs: `Epoch.metric_signs`, which applies unless `mode` is set.
        """
        assert self.metric is not None
        sign = _SIGNS_BY_MODE[self.mode] if self.mode else metric_signs[self.metric]
        return math.inf if math.isnan(metric_value) else sign * metric_value


@dataclass(frozen=True)
class ParameterChange(Criterion):
    """Stop when the parameters change by no more than `tol` in one epoch.

    Args:
        tol: The threshold for the Euclidean norm of the change.
    """

    tol: float = 1e-6

    def __post_init__(self) -> None:
        check_number("tol", self.tol)

    def __call__(self, epoch: Epoch) -> bool:
        return bool(np.linalg.norm(epoch.parameters - epoch.previous) <= self.tol)


@dataclass(frozen=True)
class GradientNorm(Criterion):
    """Stop when the norm of the gradient on all rows is at most `tol`, and report `converged`.

    Args:
        tol: The threshold for the Euclidean norm of the gradient.
    """

    tol: float = 1e-6

    def __post_init__(self) -> None:
        check_number("tol", self.tol)

    def __call__(self, epoch: Epoch) -> bool:
        return bool(np.linalg.norm(epoch.gradient()) <= self.tol)


@dataclass(frozen=True, repr=False)
class NoImprovement(Criterion, Monitor):
    """Early stopping: stop when the validation loss, or a metric, no longer improves.

    This criterion requires `validation=` in `fit`. The result contains the parameters of the best
    epoch, whichever criterion ends the fit.

    Args:
        patience: The number of consecutive epochs without improvement that stops the fit.
        min_delta: The threshold that a change for the better must exceed to be an improvement.
        metric: The name of the metric to test instead of the validation loss, such as "roc_auc".
            It is added to `metrics` if it is not there.
        mode: "min" or "max", whichever is better for `metric`. By default it is inferred.
    """

    patience: int = 5
    min_delta: float = 0.0
    metric: str | None = None
    mode: Mode | None = None

    def __call__(self, epoch: Epoch) -> bool:
        losses = epoch.monitored_losses
        if self.metric is not None:
            metric_values = epoch.metric_history[self.metric]
            losses = [self.convert_to_loss(value, epoch.metric_signs) for value in metric_values]
        earlier_losses = losses[: -self.patience]
        recent_losses = losses[-self.patience :]
        if not len(earlier_losses):
            return False
        return min(recent_losses) >= min(earlier_losses) - self.min_delta

    def __repr__(self) -> str:
        arguments = [f"{name}={value!r}" for name, value in vars(self).items() if value is not None]
        return f"{type(self).__name__}({', '.join(arguments)})"


def find_early_stopping(criteria: Iterable[Stop]) -> NoImprovement | None:
    """Return the first `NoImprovement` in `criteria`, which determines the best epoch, or None."""
    for criterion in criteria:
        if isinstance(criterion, NoImprovement):
            return criterion
    return None


def normalize_stopping_criteria(stop: Stop | Iterable[Stop] | None) -> tuple[Stop, ...]:
    """Validate the `stop` setting, and return it as a tuple of stopping criteria."""
    return _normalize_callables(stop, "stop must be a callable such as GradientNorm(1e-6)")


def normalize_callbacks(callback: Callback | Iterable[Callback] | None) -> tuple[Callback, ...]:
    """Validate the `callback` setting, and return it as a tuple of callbacks."""
    return _normalize_callables(callback, "callback must be a function of an Epoch")


def normalize_metrics(metrics: Any, monitors: Iterable[object] = ()) -> dict[str, Any]:
    """Validate the `metrics` setting, and return it as a dict by name.

    Args:
        metrics: None, or a name or a callable, or a collection or a dict of them. Callables that
            share a name get the suffixes "_2", "_3" and so on.
        monitors: Settings of any type. The `metric` of each `Monitor` is added if it is missing.
    """
    metrics_by_name: dict[str, Any] = {}
    if metrics is not None and isinstance(metrics, Mapping):
        metrics_by_name = dict(metrics)
    elif metrics is not None:
        is_collection = isinstance(metrics, Iterable) and not isinstance(metrics, str)
        for metric in metrics if is_collection else (metrics,):
            metrics_by_name[_make_metric_name(metric, metrics_by_name)] = metric
    for monitor in monitors:
        if isinstance(monitor, Monitor) and monitor.metric is not None:
            metrics_by_name.setdefault(monitor.metric, monitor.metric)
    for name, metric in metrics_by_name.items():
        if not (isinstance(name, str) and (isinstance(metric, str) or callable(metric))):
            raise TypeError(
                "metrics must be names, scorers or functions, or a dict of them by name: "
                f"got {metric!r} with the name {name!r}"
            )
    return metrics_by_name


def needs_metric_sign(monitors: Iterable[object], metric_name: str) -> bool:
    """Return whether a `Monitor` among `monitors` tests `metric_name` and has no `mode`."""
    return any(
        isinstance(monitor, Monitor) and monitor.metric == metric_name and monitor.mode is None
        for monitor in monitors
    )


def _make_metric_name(metric: Any, metrics_by_name: Mapping[str, Any]) -> str:
    """Return the name of `metric`, with a suffix if another of `metrics_by_name` has that name."""
    function = getattr(metric, "_score_func", metric)  # The function of a scikit-learn scorer.
    function = function.func if isinstance(function, functools.partial) else function
    name = metric if isinstance(metric, str) else getattr(function, "__name__", "score")
    candidate_names = itertools.chain([name], (f"{name}_{i}" for i in itertools.count(2)))
    return next(name for name in candidate_names if metrics_by_name.get(name, metric) == metric)


def _normalize_callables(setting_value: Any, requirement: str) -> tuple[Any, ...]:
    """Return `setting_value` as a tuple of callables, or raise a TypeError with `requirement`."""
    if setting_value is None:
        return ()
    is_collection = isinstance(setting_value, list | tuple | Iterator)
    functions = tuple(setting_value) if is_collection else (setting_value,)
    for function in functions:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"{requirement}, not {function!r}")
    return functions
