"""The prediction and scoring methods of the regressors and of the classifiers."""

import dataclasses
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import column_or_1d
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from fastgd.api.fit import fit, load_data
from fastgd.api.predictions import get_sklearn_classes, make_identity_model, reindex_classes
from fastgd.api.scoring import compute_mean_loss
from fastgd.data.inputs import Inputs, check_row_alignment
from fastgd.data.targets import convert_to_labels, find_unique_labels
from fastgd.data.validation import convert_to_array, convert_to_floats, convert_to_weights, is_dask
from fastgd.device.namespace import get_namespace
from fastgd.estimators.base import ENCODING_PARAMETERS, LinearModel, look_up_loss
from fastgd.losses import MarginLoss
from fastgd.result import Result
from fastgd.settings import Settings
from fastgd.types import Features, RowValues, Targets


class Regressor(RegressorMixin):
    """The prediction and scoring methods of a regression `LinearModel`."""

    def predict(self, X: Features, offset: RowValues | None = None) -> np.ndarray:
        """Return the predicted targets. Under a log link, these are the predicted means.

        Args:
            X: The features, with the columns of the training data.
            offset: A value to add to each row's score, which may be 0. It is required if `fit`
                received offset values. If `fit` received a column name, it is read from `X`.
        """
        return self._call_prediction_method("predict", X, offset)

    def score(
        self,
        X: Features,
        y: Targets,
        sample_weight: RowValues | None = None,
        offset: RowValues | None = None,
    ) -> float:
        """Return R², or D² (the fraction of deviance explained) for a loss with a log link.

        Args:
            X, y, sample_weight: The features, targets and row weights, as `fit` accepts them.
            offset: A value to add to each row's score, required if `fit` received offset values.
        """
        method = _compute_d2 if self.result_.loss.link == "log" else Result.score
        return self._call_result_method(method, X, y, sample_weight, offset)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = getattr(look_up_loss(self.loss), "link", None) == "log"
        return tags


def _compute_d2(fit_result: Result, *inputs: Any) -> float:
    """Return D², the fraction of deviance that `fit_result` explains on `inputs`.

    `inputs` contains `X`, `y`, `sample_weight` and `offset`. The null model predicts the mean
    target. A log-link loss is half the deviance.
    """
    predictions, y, row_weights = fit_result._predict_with_targets(Inputs(*inputs))
    y = convert_to_floats(y, "y", len(predictions))

    def compute_half_deviance(predicted_means: np.ndarray) -> float:
        z = np.log(np.broadcast_to(predicted_means, y.shape).clip(np.finfo(float).tiny))
        score_dataset, _ = load_data(
            z, y, Settings(loss=fit_result.loss, sample_weight=row_weights)
        )
        return compute_mean_loss(make_identity_model(fit_result, y.shape[1]), score_dataset)

    null_loss = compute_half_deviance(np.average(y, 0, row_weights))
    if not null_loss > 0:
        return 0.0
    return 1 - compute_half_deviance(predictions.reshape(len(y), -1)) / null_loss


def _has_probabilities(estimator: LinearModel) -> bool:
    """Return whether the loss of `estimator` defines class probabilities."""
    probability_method = getattr(type(look_up_loss(estimator.loss)), "compute_probabilities", None)
    return probability_method not in (None, MarginLoss.compute_probabilities)


class Classifier(ClassifierMixin):
    """The prediction and scoring methods of a classification `LinearModel`."""

    @property
    def classes_(self) -> np.ndarray:
        """The sorted class labels, or the label indices of a multilabel model."""
        return get_sklearn_classes(self.result_)

    def predict(self, X: Features) -> np.ndarray:
        """Return the predicted label of each row.

        Args:
            X: The features, with the columns of the training data.
        """
        return self._call_prediction_method("predict", X)

    def decision_function(self, X: Features) -> np.ndarray:
        """Return the linear scores of each row: one for two classes, else one per class.

        Args:
            X: The features, with the columns of the training data.
        """
        return self._call_prediction_method("decision_function", X)

    @available_if(_has_probabilities)
    def predict_proba(self, X: Features) -> np.ndarray:
        """Return the probability of each of `classes_` for each row.

        Args:
            X: The features, with the columns of the training data.
        """
        return self._call_prediction_method("predict_proba", X)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Features) -> np.ndarray:
        """Return the logarithm of `predict_proba(X)`.

        Args:
            X: The features, with the columns of the training data.
        """
        self._check_location(X, "predict_log_proba")
        probabilities = self.predict_proba(X)
        with np.errstate(divide="ignore"):
            return get_namespace(probabilities).log(probabilities)

    def score(self, X: Features, y: Targets, sample_weight: RowValues | None = None) -> float:
        """Return the accuracy. A multilabel row is correct only if all of its labels match.

        Args:
            X, y, sample_weight: The features, targets and row weights, as `fit` accepts them.
        """
        return self._call_result_method(Result.score, X, y, sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _fit(self, X: Any, y: Any, **row_arguments: Any) -> tuple[Result, int]:
        """Fit a model to `X` and `y`, and return it with the training row count.

        The classes are sorted, and include those with a total `sample_weight` of 0.
        """
        row_weights = row_arguments["sample_weight"]
        classes, positive_weight_classes = _find_classes(y, row_weights)
        # This occurs in a bootstrap sample that excludes the minority class.
        if len(classes) > len(positive_weight_classes) == 1:
            check_row_alignment({"X": X, "y": y, **row_arguments})
            model_keywords = self._get_model_keywords()
            encoding_keywords = {
                parameter_name: model_keywords.get(parameter_name)
                for parameter_name in ENCODING_PARAMETERS
            }
            zero_model = fit(X, np.zeros(len(y)), sample_weight=row_weights, **encoding_keywords)
            fit_result = dataclasses.replace(
                zero_model, loss=model_keywords["loss"], classes=positive_weight_classes
            )
            return reindex_classes(fit_result, classes), len(y)
        fit_result, row_count = super()._fit(X, y, **row_arguments)
        sorted_classes = classes if len(classes) else np.sort(fit_result.classes)
        return reindex_classes(fit_result, sorted_classes), row_count

    def _check_targets(self, y: Any) -> None:
        is_single_label = type(y) is list and len(y) == 1 and type(y[0]) in (int, bool, str)
        if is_single_label or not _is_in_memory(y):
            return
        y = convert_to_array(y, "y")
        y = y if y.ndim == 1 or (y.ndim == 2 and y.shape[1] > 1) else column_or_1d(y, warn=True)
        if y.dtype.kind == "f" and np.count_nonzero(np.floor(y) < y):
            check_classification_targets(y)


def _find_classes(y: Any, row_weights: Any) -> tuple[Any, Any]:
    """Return the distinct labels of `y`, and the subset with positive `row_weights`.

    Both are empty unless `y` and `row_weights` are in-memory vectors of equal length.
    """
    if not (_is_in_memory(y) and _is_in_memory(row_weights)):
        return (), ()
    labels = convert_to_labels(y, len(convert_to_array(y, "y")))
    if labels.ndim > 1 or len(convert_to_array(row_weights, "sample_weight")) != len(labels):
        return (), ()
    return find_unique_labels(labels), find_unique_labels(
        labels[convert_to_weights(row_weights, len(labels)) > 0]
    )


def _is_in_memory(row_argument: Any) -> bool:
    """Return whether `row_argument` is an in-memory array.

    None, a column name, a scalar and a Dask collection are not.
    """
    return not (row_argument is None or np.isscalar(row_argument) or is_dask(row_argument))
