"""What `minimize` reports after each epoch: the `Epoch`, validation values and metrics."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fastgd.autodiff import PerSample
from fastgd.runtime.progress import Progress
from fastgd.schedules import PlateauSchedule
from fastgd.solvers.driver import Driver
from fastgd.solvers.function.function_setup import get_python_callable
from fastgd.solvers.function.layout import Parameters
from fastgd.solvers.function.penalty import project_gradient
from fastgd.solvers.function.quasi_newton import QuasiNewton
from fastgd.solvers.function.row_subset import RowSubset
from fastgd.solvers.function.settings import MinimizeSettings
from fastgd.solvers.function.solver import Evaluation, FunctionSolver, evaluate_all_rows
from fastgd.stopping import Epoch

LOSS_METRIC = "loss"  # The name of the mean of `f`, which is the only metric without a function.
# A metric is maximized if its name contains one of these words, and otherwise minimized.
_MAXIMIZED_METRIC_WORDS = frozenset(
    {"acc", "accuracy", "auc", "auroc", "f1", "hit", "hits", "map", "mrr", "ndcg", "precision"}
    | {"r2", "recall", "reward", "correlation"}
)


class SignedMetric(NamedTuple):
    """A metric of the predictions of `predict`, which is bound to its rows."""

    sign: int  # See `Epoch.metric_signs`.
    compute_value: Callable[[Parameters], float]


@dataclass(frozen=True)
class FunctionEpoch(Epoch):
    """An epoch of `minimize`, whose parameters include no intercept."""

    signed_losses: Sequence[float] = field(repr=False)
    call_predict: Callable[..., np.ndarray] = field(repr=False)

    @property
    def coef(self) -> np.ndarray:
        """All parameters, as one flat vector."""
        return self.parameters

    @property
    def intercept(self) -> float:
        """The intercept, which is 0 because `minimize` has no intercept."""
        return 0.0

    @property
    def monitored_losses(self) -> Sequence[float]:
        """The signed validation values, or the signed values of `f` without validation rows."""
        return self.signed_losses

    def predict(self, *inputs: Any) -> np.ndarray:
        """Return the output of the run's `predict` function for this epoch's parameters.

        Args:
            *inputs: Arrays like those of `data`, without the last one.
        """
        return self.call_predict(self.model, *inputs)

    def predict_proba(self, *args: Any, **keywords: Any) -> NoReturn:
        """Raise TypeError, because only a linear model has this method."""
        raise TypeError("an Epoch of minimize has only predict, which calls the predict= function")

    decision_function = predict_proba
    score = predict_proba


@dataclass
class _FlatCoordinates:
    """Provides stopping criteria with the flat parameters and the unsigned gradient of `f`."""

    settings: MinimizeSettings

    def to_user_parameters(self, w: Evaluation) -> np.ndarray:
        """Return a copy of the flat parameter vector `w.x`."""
        return w.x.copy()

    def compute_user_gradient(self, w: Evaluation) -> np.ndarray:
        """Return the projected gradient at `w`, on all training rows."""
        gradient = evaluate_all_rows(self.settings, w)[1]
        return self.settings.sign * project_gradient(self.settings.penalty, w.x, gradient)


def make_driver(settings: MinimizeSettings, solver: FunctionSolver | QuasiNewton) -> Driver:
    """Return a `Driver` for `solver` that starts at `x0`."""
    progress_unit = "step" if settings.data is None else "epoch"
    plateau = settings.schedule if isinstance(settings.schedule, PlateauSchedule) else None
    needs_validation = settings.validation_rows or solver.stopping_criteria or plateau
    return Driver(
        coordinates=_FlatCoordinates(settings),
        point=Evaluation(settings.initial_x, settings.initial_value, None),
        start_time=settings.start_time,
        progress=Progress(settings.progress, settings.max_epochs, progress_unit),
        progress_validation_sign=settings.sign if settings.validation_rows else 0,
        stopping_criteria=solver.stopping_criteria,
        max_epochs=settings.max_epochs,
        validation=_make_validation_function(settings) if needs_validation else None,
        make_epoch=_make_epoch_factory(settings),
        metrics=_make_metrics_function(settings) if settings.metrics_by_name else None,
        metric_signs={name: _get_metric_sign(settings, name) for name in settings.metrics_by_name},
        callbacks=settings.callbacks,
        make_model=lambda point, objective: settings.unpack_parameters(point.x),
        get_learning_rate=solver.get_epoch_rate,
        plateau=plateau,
    )


def call_predict(settings: MinimizeSettings, parameters: Parameters, *inputs: Any) -> np.ndarray:
    """Return the output of `settings.predict` for `parameters` and all rows of `inputs`."""
    predict = settings.predict
    if predict is None:
        raise TypeError("minimize has no prediction function: pass one as predict=")
    if isinstance(predict, PerSample):
        return predict.map(parameters, *inputs, args=settings.args, threads=settings.threads)
    python_predict = get_python_callable(predict, settings.layout)
    return np.asarray(python_predict(parameters, *inputs, *settings.args))


def _make_epoch_factory(settings: MinimizeSettings) -> Callable[..., Epoch]:
    """Return the driver's `make_epoch`, which fills `Epoch.validation` with unsigned values.

    The driver's `validation_losses` are negated under `maximize`. Without validation rows they are
    values of `f`, which `Epoch.validation` must not contain.
    """
    validation_values: list[float] = []

    def make_epoch(*, validation_losses: Sequence[float], **epoch_fields: Any) -> Epoch:
        if settings.validation_rows:
            new_losses = validation_losses[len(validation_values) :]
            validation_values.extend(settings.sign * loss for loss in new_losses)
        return FunctionEpoch(
            **epoch_fields,
            validation=validation_values,
            signed_losses=validation_losses,
            call_predict=functools.partial(call_predict, settings),
        )

    return make_epoch


def _make_validation_function(
    settings: MinimizeSettings,
) -> Callable[[Sequence[Evaluation]], list[float]]:
    """Return a function that maps points to the signed values that `NoImprovement` monitors.

    The values are those of `f` on `settings.validation_rows` if there are any, and otherwise the
    training values.
    """
    if settings.validation_rows:
        return lambda points: [
            settings.sign * settings.evaluator.compute_loss(point.x, settings.validation_rows)
            for point in points
        ]
    return lambda points: [point.value for point in points]


def _get_metric_sign(settings: MinimizeSettings, metric_name: str) -> int:
    """Return 1 if lower values of the metric `metric_name` are better, and otherwise -1."""
    metric = settings.metrics_by_name[metric_name]
    if isinstance(metric, SignedMetric):
        return metric.sign
    if metric == LOSS_METRIC:
        return int(settings.sign)
    return -1 if _MAXIMIZED_METRIC_WORDS & set(re.findall("[a-z0-9]+", metric_name.lower())) else 1


def _make_metrics_function(settings: MinimizeSettings) -> Callable[[Evaluation], dict[str, float]]:
    """Return a function that evaluates the metrics on the validation rows, or else on `data`."""
    for metric in settings.metrics_by_name.values():
        if (isinstance(metric, str) and metric != LOSS_METRIC) or hasattr(metric, "_score_func"):
            raise TypeError(
                f"the metric {metric!r} needs predictions, but minimize has only the loss f: pass "
                "predict=, or metrics={'name': function} where function has the arguments of f"
            )
    metric_arrays = copy_metric_rows(settings)

    def compute_metric(name: str, metric: Any, x: np.ndarray) -> float:
        if metric == LOSS_METRIC:
            return settings.evaluator.compute_loss(x, settings.validation_rows)
        parameters = settings.unpack_parameters(x)
        if isinstance(metric, SignedMetric):
            return metric.compute_value(parameters)
        if isinstance(metric, PerSample):
            return float(metric.map(parameters, *metric_arrays, args=settings.args).mean())
        metric_value = get_python_callable(metric, settings.layout)(
            parameters, *metric_arrays, *settings.args
        )
        if metric_value is None or np.size(metric_value) != 1:
            raise TypeError(f"the metric {name!r} must return one number, not {metric_value!r}")
        return float(np.asarray(metric_value).item())

    return lambda point: {
        name: compute_metric(name, metric, point.x)
        for name, metric in settings.metrics_by_name.items()
    }


def copy_metric_rows(settings: MinimizeSettings) -> tuple[Any, ...]:
    """Return the arrays on which metrics are evaluated. A metric such as AUC needs all at once."""
    if settings.data is None:
        return ()
    training_rows, validation_rows = settings.load_user_rows()
    rows = validation_rows or training_rows
    if not (validation_rows or isinstance(rows, RowSubset)):
        raise TypeError("with chunks in data=, metrics need validation=, whose rows fit in memory")
    selected_rows = rows.select_rows(np.arange(rows.row_count))
    return selected_rows.take_rows(selected_rows.row_indices)
