"""Resolve a `scoring` argument to a metric that ranks fitted models, and infer its sign."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastgd.api.predictions import Predictions
from fastgd.data import splits
from fastgd.data.dataset import Dataset
from fastgd.errors import import_extra
from fastgd.losses import EstimatedNegativeBinomial, Loss
from fastgd.objective.problem import Problem
from fastgd.penalties import ElasticNet
from fastgd.result import Result
lazy from fastgd.api import log_likelihood

type Scoring = str | Callable[..., float] | None

_SATURATED_LOGIT = 10.0  # The linear score of a classifier whose probability is nearly 1.


@dataclass(frozen=True)
class ModelMetric:
    """A metric that is computed from a model and its training and test rows."""

    name: str
    sign: int  # 1 if lower is better, and -1 if higher is.
    compute: Callable[[Result, Dataset, Dataset], float]


@dataclass(frozen=True)
class PredictionMetric:
    """A metric of predictions and targets alone. Class weights do not apply to it."""

    name: str
    sign: int  # 1 if lower is better, -1 if higher is better, and 0 before `infer_sign` runs.
    compute: Callable[[Predictions], float]
    accepts_weights: bool = True
    is_row_mean: bool = False  # Whether it is known to be a mean over rows, as accuracy is.


type Metric = ModelMetric | PredictionMetric


def select_metric(
    scoring: Scoring, losses: Sequence[Loss], is_held_out: bool, argument_name: str = "scoring"
) -> Metric:
    """Resolve `scoring` to a metric for candidates with the loss functions `losses`.

    Args:
        scoring: The `scoring` argument of `search` or `fit_path`.
        losses: The loss of each candidate.
        is_held_out: Whether the test rows differ from the training rows.
        argument_name: The name of `scoring` in error messages.
    """
    if len({loss.classifies for loss in losses}) > 1:
        raise ValueError("the grid mixes classification and regression losses")
    default_scoring = "accuracy" if losses[0].classifies else "r2"
    name_prefix = "held-out" if is_held_out else "training"
    has_estimated_theta = isinstance(losses[0], EstimatedNegativeBinomial)  # It differs by fit.
    if has_estimated_theta or any(loss != losses[0] for loss in losses):
        if scoring == "loss":
            raise ValueError(
                "the values of different losses cannot be compared: omit scoring, or pass a "
                f"metric that all candidates share, such as scoring={default_scoring!r}"
            )
        if scoring is None and log_likelihood.have_same_family(losses):
            compute_score = functools.partial(
                log_likelihood.compute_mean_log_likelihood,
                uses_tweedie_density=log_likelihood.includes_tweedie(losses),
            )
            return ModelMetric(f"{name_prefix} log-likelihood", -1, compute_score)
        scoring = scoring or default_scoring
    if scoring is None and not is_held_out:
        return ModelMetric("objective", 1, lambda result, train_data, test_data: result.objective)
    if scoring in (None, "loss"):
        return ModelMetric(f"{name_prefix} loss", 1, compute_test_loss)
    if scoring == default_scoring == "accuracy":
        return PredictionMetric(f"{name_prefix} accuracy", -1, Predictions.score, is_row_mean=True)
    if scoring == default_scoring:
        return PredictionMetric(f"{name_prefix} R²", -1, _compute_r2)
    if scoring in ("accuracy", "r2") or not (isinstance(scoring, str) or callable(scoring)):
        raise ValueError(
            f"{argument_name} must be 'loss', {default_scoring!r}, a scikit-learn scorer or its "
            f"name, or a function, not {scoring!r}"
        )
    return _make_prediction_metric(scoring, name_prefix)


def compute_test_loss(result: Result, train_data: Dataset, test_data: Dataset) -> float:
    """Return the mean loss of `result` on `test_data`.

    `train_data` is unused, but is part of the signature of `ModelMetric.compute`.
    """
    return compute_mean_loss(result, test_data)


def compute_mean_loss(result: Result, data: Dataset) -> float:
    """Return the mean loss of `result` on `data`.

    Rows whose class is not in `result.classes` are excluded. If none remain, return NaN.
    """
    filtered_data = splits.select_classes(data, result.classes)
    if filtered_data is None:
        return math.nan
    problem = Problem.from_data(filtered_data, result.loss, ElasticNet(), has_intercept=True)
    return float(
        problem.compute_mean_losses(
            problem.from_user_parameters((result.coef, result.intercept))[None]
        )[0]
    )


def infer_sign(metric: PredictionMetric, loss: Loss, test_sets: Iterable[Dataset]) -> int:
    """Return 1 if `metric` is lower for exact predictions than for incorrect ones, else -1.

    The predictions are constructed from the targets of `test_sets`, for a model of `loss`.
    """
    for test_data in test_sets:
        coef = np.zeros(
            (test_data.column_count, test_data.output_count)
            if test_data.output_count > 1
            else test_data.column_count
        )
        zero_model = make_zero_model(coef, loss, test_data.classes)
        if sign := probe_sign(metric, Predictions.from_result(zero_model, test_data)):
            return sign
    return -1


def make_zero_model(coef: np.ndarray, loss: Loss, classes: np.ndarray | None) -> Result:
    """Return an unfitted model with `coef`, `loss`, `classes` and an intercept of 0."""
    return Result(coef, 0.0, loss, classes, 0.0, False, "", np.empty(0), np.empty(0))


def probe_sign(metric: PredictionMetric, predictions: Predictions) -> int:
    """Return the result of `infer_sign` for `predictions.y`, or 0 if the test is inconclusive."""
    for exact_z, incorrect_z in _generate_probe_scores(predictions):
        with np.errstate(all="ignore"):
            exact_score = metric.compute(replace(predictions, z=exact_z))
            incorrect_score = metric.compute(replace(predictions, z=incorrect_z))
        if not (
            math.isnan(exact_score - incorrect_score)
            or math.isclose(exact_score, incorrect_score, rel_tol=1e-3)
        ):
            return 1 if exact_score < incorrect_score else -1
    return 0


def _compute_r2(predictions: Predictions) -> float:
    """Return R², or NaN for a single row, as scikit-learn does."""
    return predictions.score() if len(predictions.y) > 1 else math.nan


def _make_prediction_metric(scoring: Any, name_prefix: str) -> PredictionMetric:
    """Return the metric for `scoring`, with `name_prefix` prepended to its name.

    `scoring` is a scorer `(estimator, X, y)`, a scorer's name, or a function `(y, predictions)`.
    """
    is_scorer_name = isinstance(scoring, str)
    scoring_function = (
        import_extra("sklearn.metrics", "sklearn").get_scorer(scoring)
        if is_scorer_name
        else scoring
    )
    metric_function = getattr(scoring_function, "_score_func", scoring_function)
    metric_name = scoring if is_scorer_name else getattr(metric_function, "__name__", "score")
    accepts_weights = any(
        parameter.name == "sample_weight" or parameter.kind is parameter.VAR_KEYWORD
        for parameter in inspect.signature(metric_function).parameters.values()
    )
    compute_score = functools.partial(
        _call_scoring_function, scoring_function, _is_scorer(scoring_function), accepts_weights
    )
    return PredictionMetric(
        f"{name_prefix} {metric_name}", -1 if is_scorer_name else 0, compute_score, accepts_weights
    )


def _call_scoring_function(
    scoring_function: Callable[..., float],
    is_scorer: bool,
    accepts_weights: bool,
    predictions: Predictions,
) -> float:
    is_weighted = accepts_weights and predictions.weight is not None
    keywords = {"sample_weight": predictions.weight} if is_weighted else {}
    if is_scorer:
        return float(scoring_function(predictions, None, predictions.y, **keywords))
    if predictions.classes_ is None:
        return float(scoring_function(predictions.y, predictions.predict(), **keywords))
    try:
        return float(scoring_function(predictions.y, predictions.decision_function(), **keywords))
    except ValueError as error:
        error.add_note(
            "A scoring function receives a classifier's decision_function values. For labels or "
            "probabilities use a scorer, such as scoring='f1' or 'neg_log_loss'."
        )
        raise


def _is_scorer(function: Callable[..., float]) -> bool:
    """Return whether `function` requires three positional arguments, excluding `sample_weight`."""
    required_names = {
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    }
    return len(required_names - {"sample_weight"}) == 3


def _generate_probe_scores(predictions: Predictions) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield pairs `(exact_z, incorrect_z)` of linear scores for the targets `predictions.y`.

    `exact_z` predicts the targets, and `incorrect_z` does not.
    """
    y = predictions.y.reshape(len(predictions.y), -1)
    classes = predictions.model.classes
    if classes is not None:
        is_positive = y == (classes if len(classes) > 2 else classes[1])
        z = np.where(is_positive, _SATURATED_LOGIT, -_SATURATED_LOGIT)
        if len(classes) == 2 and y.dtype.kind == "f" and classes.tolist() == [0, 1]:  # Proportions.
            z = (np.log(y + 1e-6) - np.log(1 - y + 1e-6)).clip(-_SATURATED_LOGIT, _SATURATED_LOGIT)
        yield z, -z
        return
    upper_bound = y.max() if np.ptp(y) else y + abs(y) + 1
    apply_link = predictions.model.loss.apply_link
    exact_z = apply_link(y + 1e-6 * (upper_bound - y))  # A mean of 0 has no score under a log link.
    yield exact_z, np.random.default_rng(0).permutation(exact_z)
    yield (
        exact_z,
        apply_link((y + upper_bound) / 2),
    )  # For a permutation-invariant metric, such as bias.
