"""The metrics of `fit`, for a `minimize` run that has a `predict` function."""

import functools
from typing import Any

import numpy as np

from fastgd.api.predictions import Predictions, make_identity_model
from fastgd.api.scoring import PredictionMetric, make_zero_model, probe_sign, select_metric
from fastgd.autodiff import PerSample
from fastgd.losses import Logistic, Loss, Squared
from fastgd.solvers.function.layout import Parameters
from fastgd.solvers.function.monitoring import (
    LOSS_METRIC,
    SignedMetric,
    call_predict,
    copy_metric_rows,
)
from fastgd.solvers.function.settings import MinimizeSettings
from fastgd.stopping import needs_metric_sign

_BINARY_LABELS = ((0, 1), (-1, 1))


def bind_prediction_metrics(settings: MinimizeSettings) -> None:
    """Replace each name, scorer and function in `settings.metrics_by_name` by a `SignedMetric`.

    "loss" and `per_sample` functions need no predictions, and are unchanged.
    """
    scorings = {
        name: scoring
        for name, scoring in settings.metrics_by_name.items()
        if scoring != LOSS_METRIC and not isinstance(scoring, PerSample)
    }
    if not scorings:
        return
    *inputs, y = copy_metric_rows(settings)
    initial_parameters = settings.unpack_parameters(settings.initial_x)
    predictions = _make_predictions(y, call_predict(settings, initial_parameters, *inputs))
    for name, scoring in scorings.items():
        metric = select_metric(scoring, [predictions.model.loss], True, "metrics")
        assert isinstance(metric, PredictionMetric)
        sign = metric.sign
        if not sign and needs_metric_sign(settings.monitors, name):
            sign = probe_sign(metric, predictions) or -1
        compute_value = functools.partial(_compute_metric, settings, metric, predictions, inputs)
        settings.metrics_by_name[name] = SignedMetric(sign, compute_value)


def _compute_metric(
    settings: MinimizeSettings,
    metric: PredictionMetric,
    initial_predictions: Predictions,
    inputs: list[Any],
    parameters: Parameters,
) -> float:
    """Return `metric` for the predictions of `parameters` on `inputs`, or NaN if they overflow."""
    z = call_predict(settings, parameters, *inputs).reshape(initial_predictions.z.shape)
    if not np.isfinite(z).all():
        return np.nan
    model = initial_predictions.model
    return metric.compute(Predictions(model, initial_predictions.y, z.astype(float), None))


def _make_predictions(y: np.ndarray, z: np.ndarray) -> Predictions:
    """Return the targets `y` and the output `z` of `predict` as `Predictions`."""
    if z.shape[:1] != y.shape[:1] or z.ndim > 2 or (y.ndim > 1 and z.size != y.size):
        raise ValueError(
            f"predict must return one prediction for each row of the last data array, whose shape "
            f"is {y.shape}, not an array of shape {z.shape}"
        )
    z = z.reshape(len(z), -1).astype(float)
    output_count = z.shape[1]
    y = y.ravel() if output_count == 1 else y
    loss, classes = _infer_task(y, output_count)
    model = make_identity_model(make_zero_model(np.empty(0), loss, classes), output_count)
    return Predictions(model, y, z, None)


def _infer_task(y: np.ndarray, output_count: int) -> tuple[Loss, np.ndarray | None]:
    """Return a loss and the classes of a model with `output_count` outputs and the targets `y`."""
    if y.ndim == 1 and output_count > 1:
        classes = np.arange(output_count)
        if not np.isin(y, classes).all():
            raise ValueError(
                f"predict returns {output_count} class scores per row, so the last data array "
                f"must have class indices from 0 to {output_count - 1}"
            )
        if output_count == 2:
            raise ValueError("for two classes, predict must return one score per row, not two")
        return Logistic(), classes
    for labels in _BINARY_LABELS:
        if y.ndim == 1 and np.isin(y, labels).all():
            return Logistic(), np.array(labels, y.dtype)
    return Squared(), None
