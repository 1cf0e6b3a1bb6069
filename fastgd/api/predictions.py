"""A model's predictions for test rows, in the form that scikit-learn's scorers expect."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
lazy from sklearn.utils import Tags, TargetTags

from fastgd.data.block import MAX_CALL_COST, Block
from fastgd.data.dataset import Dataset
from fastgd.data.input_spec import InputSpec
from fastgd.result import Result, set_input_spec
lazy from fastgd.objective.device_block import DeviceBlock

# The score margin at which a class's softmax probability is below float64's machine epsilon.
_ABSENT_CLASS_MARGIN = 40.0
_MAX_SLICE_COST = MAX_CALL_COST / 1000  # Limits the rows of X that are copied at a time.


@dataclass
class Predictions:
    """The targets, linear scores and weights of the rows of a data set.

    It implements scikit-learn's fitted-estimator interface for scorers. The methods ignore `X`.
    """

    model: Result  # The return value of `make_identity_model`.
    y: np.ndarray  # The targets in the user's encoding.
    z: np.ndarray  # (rows, outputs), including the offset.
    weight: np.ndarray | None

    @classmethod
    def from_result(cls, result: Result, data: Dataset) -> Predictions:
        """Return the predictions of `result` for every row of `data`."""
        if data.classes is not None:  # scikit-learn's metrics assume sorted classes.
            result = reindex_classes(result, np.sort(data.classes))
        task = _predict_slices if data.is_on_host else _predict_on_device
        slice_predictions = data.source.map_reduce(task, result.coef, result.intercept)
        y, z, row_weights = map(np.concatenate, zip(*slice_predictions, strict=True))
        y = decode_labels(y, data.classes)
        z = z.reshape(len(z), -1)
        return cls(
            make_identity_model(result, z.shape[1]), y, z, row_weights if len(row_weights) else None
        )

    @classmethod
    def concatenate(cls, folds: Sequence[Predictions]) -> Predictions:
        """Pool the predictions of one candidate over several `folds`."""
        fold_weights = [fold.weight for fold in folds if fold.weight is not None]
        y = np.concatenate([fold.y for fold in folds])
        z = np.concatenate([fold.z for fold in folds])
        return cls(folds[0].model, y, z, np.concatenate(fold_weights) if fold_weights else None)

    @property
    def classes_(self) -> Any:
        return get_sklearn_classes(self.model)

    def score(self, X: Any = None, y: Any = None, sample_weight: Any = None) -> float:
        return self.model.score(self.z, self.y, self.weight)

    def decision_function(self, X: Any = None) -> np.ndarray:
        return self.z[:, 0] if self.z.shape[1] == 1 else self.z

    def predict(self, X: Any = None) -> np.ndarray:
        return self.model.predict(self.z)

    def predict_proba(self, X: Any = None) -> np.ndarray:
        return self.model.predict_proba(self.z)

    def __sklearn_tags__(self) -> Any:
        return Tags("regressor" if self.classes_ is None else "classifier", TargetTags(True))


def reindex_classes(result: Result, classes: Any) -> Result:
    """Return `result` with its outputs reindexed to `classes`.

    An added class is never predicted.
    """
    if result.classes is None or np.array_equal(classes, result.classes):
        return result
    fitted_parameters = np.vstack([result.coef.reshape(len(result.coef), -1), result.intercept])
    if len(result.classes) == 2:  # The binary score is the difference of two softmax scores.
        divisor = 2 if result.loss.get_multiclass_loss().couples_outputs else 1
        fitted_parameters = fitted_parameters * [-1, 1] / divisor
    parameters = np.repeat(fitted_parameters.mean(axis=1, keepdims=True), len(classes), axis=1)
    parameters[-1] -= _ABSENT_CLASS_MARGIN
    parameters_by_label = dict(zip(result.classes.tolist(), fitted_parameters.T, strict=True))
    for class_index, label in enumerate(classes.tolist()):
        parameters[:, class_index] = parameters_by_label.get(label, parameters[:, class_index])
    if len(classes) == 2:
        parameters = parameters[:, 1] - parameters[:, 0]
    return replace(
        result, coef=parameters[:-1], intercept=parameters[-1], classes=classes, path=None
    )


def make_identity_model(result: Result, output_count: int) -> Result:
    """Return a copy of `result` whose `coef` is the identity matrix of size `output_count`.

    Given the linear scores of `result` as X, the copy returns the same predictions as `result`.
    """
    identity_coef = np.ones(1) if output_count == 1 else np.eye(output_count)
    return set_input_spec(
        replace(result, coef=identity_coef, intercept=0.0, schema=None), InputSpec()
    )


def get_sklearn_classes(result: Result) -> Any:
    """Return `result.classes`, or the label indices of a multilabel model, as scikit-learn does."""
    return np.arange(result.coef.shape[1]) if result._is_multilabel else result.classes


def decode_labels(coded_y: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
    """Convert `coded_y`, a block's encoded targets, to the user's labels, proportions or values."""
    y = coded_y[:, 0] if coded_y.shape[1] == 1 else coded_y
    if classes is None:
        return y
    if len(classes) == 2 and (y.ndim > 1 or (abs(y) < 1).any()):  # Multilabel, or proportions.
        return (y + 1) / 2
    return classes[y.clip(0).astype(np.intp)]


def _predict_slices(block: Block, coef: np.ndarray, intercept: Any) -> list[Any]:
    """Return `(y, z, row_weights)` for consecutive row slices of `block`.

    The linear scores `z` are `X @ coef + intercept`, plus the offset.
    """
    slice_predictions = []
    slice_length = int(_MAX_SLICE_COST / block.estimate_row_cost(1)) + 1
    for start_index in range(0, len(block.row_indices), slice_length):
        X, y, row_weights, offset, _ = block.select_rows(
            slice(start_index, start_index + slice_length)
        ).copy()
        z = X @ coef + intercept
        if len(offset):
            z += offset[:, 0] if z.ndim == 1 else offset
        slice_predictions.append((y, z, row_weights))
    return slice_predictions


def _predict_on_device(storage: Block, coef: np.ndarray, intercept: Any) -> list[Any]:
    """Return the result of `_predict_slices` for a `DeviceStorage`, as one slice."""
    block = DeviceBlock(storage, np.zeros(len(coef) + 1))
    z = block.matvec(coef) + intercept
    if (offsets := block.offsets) is not None:
        z += offsets[:, 0] if z.ndim == 1 else offsets
    return [(block.targets, z, block.weights if block.is_weighted else storage.weight)]
