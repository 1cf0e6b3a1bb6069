"""`Result`: a fitted linear model and its training history. Prediction needs no compiled kernel."""

import copy
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastgd import archive
from fastgd.data.input_spec import InputSpec, select_columns
from fastgd.data.inputs import Inputs
from fastgd.data.loading import is_chunked, open_chunks
from fastgd.data.schema import Schema, convert_to_features
from fastgd.data.targets import compute_row_accuracies, convert_to_regression_targets
from fastgd.data.unseen_levels import report_unseen_levels
from fastgd.data.validation import check_finite, convert_to_array, convert_to_offsets, is_dask
from fastgd.device.errors import reject_device_array
from fastgd.device.matrix import DeviceMatrix
from fastgd.device.transfer import copy_to_device, copy_to_host, is_device_array, is_foreign_array
from fastgd.losses import Loss, MarginLoss
from fastgd.types import (
    ClassWeights,
    Clusters,
    ColumnNames,
    CovarianceType,
    Features,
    RowValues,
    Targets,
    WeightType,
)
lazy from fastgd.data.row_products import map_row_products
lazy from fastgd.data.sources.dask import DaskChunks, Engine
lazy from fastgd.inference import summarize
lazy from fastgd.inference.options import Arguments
lazy from fastgd.inference.summary import Summary
lazy from fastgd.objective.device_predictions import DeviceModel, OutputKind

# The layout of `repr`.
_FIELD_NAME_WIDTH = 12
_MAX_DISPLAYED_FEATURES = 24  # A longer list shows only its leading and trailing features.
_LEADING_FEATURE_COUNT = 12
_TRAILING_FEATURE_COUNT = 6
_MAX_DISPLAYED_OUTPUTS = 6


@dataclass(repr=False, eq=False)
class Result:
    """A fitted linear model, whose scores are `X @ coef + intercept`.

    Attributes:
        coef: The coefficients, of shape (columns,) or (columns, outputs).
        intercept: A float, or an array of shape (outputs,) if `coef` has two dimensions.
        loss: The loss that was minimized.
        classes: The class labels in order, or None for a regression.
        objective: The final value of the mean loss plus the penalty.
        converged: Whether an optimality test on all rows passed.
        stop_reason: Why the solver stopped.
        history: The objective after each epoch.
        times: The elapsed seconds after each epoch.
        validation_history: The mean loss on the validation data after each epoch.
        path: With `keep_path`, the coefficients followed by the intercept, at the start and after
            each epoch or update.
        schema: The encoding of the training table's columns, or None if X was not a table.
        solver: The name of the solver that finished the fit.
        gap: A bound on the objective's relative distance from its minimum.
        start_objective: The objective before the first epoch.
        passes: The number of passes over the data.
        l1, l2: The penalty strengths, as passed or as selected.
        penalty_scale: Each column's factor in the penalties, or None if all are 1.
        base: The indices of the reference levels, whose coefficients are 0.
        at_bounds: The indices of the features whose coefficient equals one of its bounds.
        has_intercept: Whether an intercept was fitted.
        separated: The indices of the features that only the automatic weak penalty keeps finite.
        separating_directions: An array of shape (directions, columns + 1). A row is separated if
            the absolute value of its score along any direction exceeds 1.
        requires_offset: Whether the fit had an offset that is not a column of X.
        target_names: The column labels of the target, in X or in a table `y`.
        weight_name: The column of X that `sample_weight` named.
        metric_history: The value of each of the fit's `metrics` after each epoch, by name.
        best_epoch: With validation data, the number (from 1) of the epoch with the best metric of
            `NoImprovement`, or else with the lowest validation loss.
        learning_rate: An optimizer's learning rate, as passed or as selected. For a schedule it is
            the peak or initial rate, and for `ReduceOnPlateau` the rate of the last epoch.
        checkpoint: The settings and state from which `fit(resume=...)` continues. Files and
            pickles include it only if the fit had `checkpoint=`.
        is_theta_estimated: Whether `loss.theta` is a maximum-likelihood estimate.
    """

    coef: np.ndarray
    intercept: Any  # Its type depends on the data, and a union would force callers to cast.
    loss: Loss
    classes: np.ndarray | None
    objective: float
    converged: bool
    stop_reason: str
    history: np.ndarray
    times: np.ndarray
    validation_history: np.ndarray | None = None
    path: np.ndarray | None = None
    schema: Schema | None = None
    solver: str | None = None
    gap: float | None = None
    start_objective: float | None = None
    passes: int | None = None
    l1: float | None = None
    l2: float | None = None
    penalty_scale: np.ndarray | None = None
    base: np.ndarray | None = None
    at_bounds: np.ndarray | None = None
    has_intercept: bool | None = None
    separated: np.ndarray | None = None
    separating_directions: np.ndarray | None = None
    requires_offset: bool = False
    target_names: tuple[str, ...] = ()
    weight_name: str | None = None
    metric_history: dict[str, np.ndarray] = field(default_factory=dict)
    best_epoch: int | None = None
    learning_rate: float | None = None
    checkpoint: dict[str, Any] | None = None
    is_theta_estimated: bool = False

    @property
    def epochs(self) -> int:
        """The number of epochs in `history`."""
        return len(self.history)

    @property
    def features(self) -> list[str] | None:
        """The name of each row of `coef`, or None if the model was not fitted on a table."""
        return self.schema.features if self.schema else None

    def decision_function(self, X: Features, offset: RowValues | None = None) -> np.ndarray:
        """Return the scores `X @ coef + intercept + offset`.

        Args:
            X: The features, as in `fit`, or a dict from column names to values, or a list of dicts.
            offset: The values added to the scores, or 0 for no offset. Required if `fit` had offset
                values. If `fit` named an offset column, the default is that column of X.

        Returns:
            An array of shape (rows,) or (rows, outputs). For Dask input, a lazy Dask array. For an
            array of another Array API library, such as a tensor, an array on the same device.
        """
        if is_chunked(X):
            return self._predict_chunks(self.decision_function, X, offset)
        return self._transform_scores(X, offset, "scores")

    def predict(self, X: Features, offset: RowValues | None = None) -> np.ndarray:
        """Return a classifier's labels, or a regression's targets (means, under a log link).

        Args:
            X: The features, in any format that `decision_function` accepts. For Dask input, the
                result is a lazy Dask array.
            offset: The values added to the scores. See `decision_function` for the default.
        """
        if is_chunked(X):
            return self._predict_chunks(self.predict, X, offset)
        return self._transform_scores(X, offset, "predictions")

    def predict_proba(self, X: Features, offset: RowValues | None = None) -> np.ndarray:
        """Return probabilities, with one column per class or, for a multilabel model, per label.

        Args:
            X: The features, in any format that `decision_function` accepts. For Dask input, the
                result is a lazy Dask array.
            offset: The values added to the scores. See `decision_function` for the default.

        Raises:
            ValueError: The loss does not define probabilities.
        """
        if not isinstance(self.loss, MarginLoss):
            raise ValueError(f"{self.loss} is a regression loss, so it defines no probabilities")
        if is_chunked(X):
            return self._predict_chunks(self.predict_proba, X, offset)
        return self._transform_scores(X, offset, "probabilities")

    def score(
        self,
        X: Features,
        y: Targets | None = None,
        sample_weight: RowValues | None = None,
        offset: RowValues | None = None,
    ) -> float:
        """Return a classifier's accuracy, or a regression's R² averaged over its targets.

        A multilabel row counts as correct only if all of its labels are correct.

        Args:
            X: The features, in any format that `decision_function` accepts.
            y: The true labels or targets. The default is the column of X that `fit` named.
            sample_weight: One weight per row. The default is the column that `fit` named, if X has
                it, and otherwise equal weights.
            offset: The values added to the scores. See `decision_function` for the default.
        """
        inputs = Inputs(X, y, sample_weight, offset)
        predictions, raw_targets, weights = self._predict_with_targets(inputs)
        if self.classes is not None:
            accuracies = compute_row_accuracies(predictions, raw_targets, self.classes)
            return float(np.average(accuracies, weights=weights))
        targets = convert_to_regression_targets(raw_targets, len(predictions), self.loss)
        return _compute_mean_r2(targets, predictions.reshape(len(predictions), -1), weights)

    def summary(
        self,
        X: Features,
        y: Targets | None = None,
        *,
        sample_weight: RowValues | None = None,
        class_weight: ClassWeights | None = None,
        offset: RowValues | None = None,
        weight_type: WeightType | None = None,
        cov: CovarianceType | None = None,
        cluster: Clusters | None = None,
        absorb: bool | ColumnNames | None = None,
        level: float = 0.95,
        threads: int | None = None,
    ) -> Summary:
        """Compute standard errors, confidence intervals, p-values, deviances and AIC.

        Args:
            X, y, sample_weight, class_weight, offset: The training data, as in `fit`. Arguments
                that named columns in `fit` may be omitted.
            weight_type: "variance" (the default), "frequency", or "sampling", which implies
                robust standard errors. Class weights are sampling weights.
            cov: The covariance estimator: "model", "HC0", "HC1" (alias "robust") or "HC3". The
                default is "model", or "HC1" with `cluster`, sampling weights, or a loss that is not
                a likelihood.
            cluster: For cluster-robust standard errors, one label per row or a column name. A
                list of either, or a table of labels, gives two-way or multiway clusters.
            absorb: The categorical columns to absorb as fixed effects, which are not listed. The
                default is every term with at least 200 levels, if one has 400. False absorbs none.
            level: The confidence level of the intervals.
            threads: The number of threads, by default all cores.

        Raises:
            ValueError: Standard errors are invalid for this model, for example under an L1 penalty.
        """
        reject_device_array(X, "summary")
        inputs = Inputs(X, y, sample_weight, offset, cluster, get_input_spec(self))
        return summarize(
            self, inputs, Arguments(class_weight, weight_type, cov, absorb, level, threads)
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file that `fastgd.load` reads.

        Args:
            path: The file to write. If saving fails, an existing file is left unchanged.
        """
        archive.save(path, self)

    @property
    def _is_multilabel(self) -> bool:
        return self.coef.ndim == 2 and self.classes is not None and len(self.classes) == 2

    def _transform_scores(
        self, X: Features, offset: RowValues | None, output_kind: OutputKind
    ) -> np.ndarray:
        """Return the outputs of `output_kind` for the in-memory `X` and `offset`, where X is."""
        if type(X) is not np.ndarray and is_foreign_array(X):
            if not is_device_array(X):
                return copy_to_device(
                    self._transform_scores(copy_to_host(X), offset, output_kind), X
                )
            X = DeviceMatrix(X)  # type: ignore[assignment]
        if offset is not None or self.requires_offset or (self.schema and self.schema.offset):
            inputs = Inputs(X, offset=select_columns(copy_to_host(offset), self.target_names))
            inputs = inputs.resolve_columns(self.schema)
            X = inputs.X
            offset = inputs.offset
            get_input_spec(self).check_offset(offset)
        matrix = self._encode_features(X)
        offsets = None if offset is None else convert_to_offsets(offset, matrix.shape[0])
        if isinstance(matrix, DeviceMatrix):
            device_model = DeviceModel(self.coef, self.intercept, self.loss, self.classes)
            return device_model.compute_outputs(matrix, offsets, output_kind)
        has_checked_values = False

        def transform_products(z: np.ndarray, row_slice: slice) -> np.ndarray:
            nonlocal has_checked_values
            # A NaN or infinity in X propagates to `z`, so X is scanned only in that case.
            is_finite = math.isfinite(z.item()) if z.size == 1 else np.isfinite(z).all()
            if not (is_finite or has_checked_values):
                check_finite(convert_to_features(X, self.schema), "X")
                has_checked_values = True
            z += self.intercept
            if offsets is not None:
                z += offsets[row_slice].reshape(len(z)) if z.ndim == 1 else offsets[row_slice]
            if output_kind == "predictions":
                return self._convert_to_predictions(z)
            return z if output_kind == "scores" else self._convert_to_probabilities(z)

        return map_row_products(matrix, self.coef, transform_products)

    def _encode_features(self, X: Features) -> Any:
        """Return the design matrix of `X`, whose shape is validated but whose values are not."""
        matrix = convert_to_features(
            X, self.schema, should_check_finite=False, on_unseen=self._report_unseen_levels
        )
        if matrix.shape[1] != len(self.coef):
            hint = ". For one row, pass [row]" if matrix.shape == (len(self.coef), 1) else ""
            raise ValueError(
                f"X has {matrix.shape[1]} columns, but the model has {len(self.coef)}{hint}"
            )
        return matrix

    def _convert_to_predictions(self, z: np.ndarray) -> np.ndarray:
        """Return the labels or the regression targets for the scores `z`."""
        if self.classes is None:
            return self.loss.predict(z)
        return self.classes.take(z > 0 if len(self.classes) == 2 else z.argmax(axis=1))

    def _convert_to_probabilities(self, z: np.ndarray) -> np.ndarray:
        """Return the class or label probabilities for the scores `z`."""
        assert isinstance(self.loss, MarginLoss)
        if self._is_multilabel:
            return self.loss.compute_probabilities(z.ravel())[:, 1].reshape(z.shape)
        return self.loss.compute_probabilities(z)

    def _report_unseen_levels(
        self, term: Any, feature_slice: slice, column: Any, codes: np.ndarray
    ) -> None:
        """Call `report_unseen_levels` for `column`, with this result as its `model`."""
        report_unseen_levels(term, feature_slice, column, codes, model=self)

    def _predict_with_targets(self, inputs: Inputs) -> tuple[Any, ...]:
        """Return the predictions, targets and weights (or None) of `inputs`, in one pass."""

        def evaluate_chunk(chunk: Inputs) -> tuple[Any, ...]:
            chunk = chunk.copy_row_arguments_to_host().resolve_columns(self.schema)
            if chunk.y is None:
                raise ValueError("score needs y: pass the target values or a column name, not None")
            predictions = copy_to_host(self.predict(chunk.X, chunk.offset))
            weights = chunk.validate_weights()
            return predictions, convert_to_array(chunk.y, "y"), weights if len(weights) else None

        inputs = inputs._replace(spec=get_input_spec(self))
        if is_chunked(inputs.X):
            return self._map_chunks(inputs, evaluate_chunk)
        return evaluate_chunk(inputs)

    def _predict_chunks(
        self, predict_method: Callable[..., np.ndarray], X: Features, offset: RowValues | None
    ) -> Any:
        """Apply `predict_method` to each chunk of `X` and `offset`, lazily if `X` is Dask data."""
        inputs = Inputs(X, offset=select_columns(offset, self.target_names))
        if is_dask(X):
            get_input_spec(self).check_offset(offset)
            empty_output = predict_method(np.empty((0, len(self.coef))), 0)
            return DaskChunks(inputs, Engine()).to_array(
                lambda chunk: predict_method(chunk.X, chunk.offset), empty_output
            )
        return self._map_chunks(
            inputs, lambda chunk: (copy_to_host(predict_method(chunk.X, chunk.offset)),)
        )[0]

    def _map_chunks(
        self, inputs: Inputs, task: Callable[[Inputs], tuple[Any, ...]]
    ) -> tuple[Any, ...]:
        """Return each output of `task(chunk)`, concatenated over the chunks of `inputs`."""
        reader: Any = open_chunks(inputs, None, self.schema)
        # Outputs are copied because the reader may reuse its buffers.
        outputs_by_chunk = reader.map_reduce(lambda chunk: [list(map(copy.copy, task(chunk)))])
        if outputs_by_chunk is None:
            raise ValueError("X has no rows")
        return tuple(
            None if arrays[0] is None else np.concatenate(arrays)
            for arrays in zip(*outputs_by_chunk, strict=True)
        )

    def __getstate__(self) -> dict[str, Any]:
        """Omit a `checkpoint` that the user did not request: it is larger than the model."""
        is_saved = self.checkpoint is not None and self.checkpoint["is_saved"]
        return vars(self) | {"checkpoint": self.checkpoint if is_saved else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore `state`. Pickles of earlier releases lack `metric_history`."""
        vars(self).update({"metric_history": {}} | state)

    def __repr__(self) -> str:
        field_values = {
            "loss": self.loss,
            "objective": f"{self.objective:.8g}",
            "converged": self.converged,
            "epochs": self.epochs,
            "best_epoch": self.best_epoch,
            "stop_reason": self.stop_reason,
            "classes": self.classes,
            "intercept": np.asarray(self.intercept),
        } | self._format_coefficient_fields()
        with np.printoptions(precision=5, threshold=24, edgeitems=3, linewidth=80):
            formatted_fields = {
                name: str(value) for name, value in field_values.items() if value is not None
            }
        line_break = "\n  " + " " * _FIELD_NAME_WIDTH
        lines = [
            f"  {name:{_FIELD_NAME_WIDTH}}" + text.replace("\n", line_break)
            for name, text in formatted_fields.items()
        ]
        return "\n".join(["Result", *lines])

    def _format_coefficient_fields(self) -> dict[str, str | np.ndarray | None]:
        """Return the coefficient fields of `repr`. A sparse model lists only nonzero features."""
        nonzero_indices = np.flatnonzero(self.coef.reshape(len(self.coef), -1).any(axis=1))
        feature_names = self.features
        if not self.l1 and 2 * len(nonzero_indices) >= len(self.coef):
            return {
                "coef": _format_coefficients(feature_names, self.coef)
                if feature_names
                else self.coef
            }
        labels = [feature_names[j] if feature_names else f"column {j}" for j in nonzero_indices]
        return {
            "non-zero": f"{np.count_nonzero(self.coef):,} of {self.coef.size:,} coefficients",
            "coef": _format_coefficients(labels, self.coef[nonzero_indices]) if labels else None,
        }


def get_input_spec(result: Result) -> InputSpec:
    """Return the target names, weight name and offset requirement that `result` stores."""
    return InputSpec(result.requires_offset, result.target_names, result.weight_name)


def set_input_spec(result: Result, input_spec: InputSpec) -> Result:
    """Store `input_spec`, usually a `Dataset.input_spec`, on `result`, and return `result`."""
    result.requires_offset = input_spec.requires_offset and not (
        result.schema and result.schema.offset
    )
    result.target_names = input_spec.target_names
    result.weight_name = input_spec.weight_name
    return result


def _compute_mean_r2(y: np.ndarray, predictions: np.ndarray, weights: np.ndarray | None) -> float:
    """Return the R² of `predictions` under the row `weights`, averaged over the columns of `y`.

    A constant column of `y` scores 1 if its predictions are exact, and otherwise 0.
    """
    if y.shape != predictions.shape:
        raise ValueError(f"y has {y.shape[1]} targets, but the model has {predictions.shape[1]}")
    squared_error = np.average((y - predictions) ** 2, 0, weights)
    variance = np.average((y - np.average(y, 0, weights)) ** 2, 0, weights)
    unexplained_fraction = np.divide(
        squared_error, variance, out=np.sign(squared_error), where=variance > 0
    )
    return float(1 - unexplained_fraction.mean())


def _format_coefficients(feature_names: list[str], coef: np.ndarray) -> str:
    """Return one line for each of `feature_names`, with its row of `coef`.

    If there are more than `_MAX_DISPLAYED_FEATURES` names, the middle lines are omitted.
    """
    is_truncated = len(feature_names) > _MAX_DISPLAYED_FEATURES
    if is_truncated:
        displayed_indices = [*range(_LEADING_FEATURE_COUNT), *range(-_TRAILING_FEATURE_COUNT, 0)]
    else:
        displayed_indices = list(range(len(feature_names)))
    name_width = max(len(feature_names[j]) for j in displayed_indices)
    lines = [
        f"{feature_names[j]:{name_width}} "
        + "".join(
            f"{coefficient:13.5g}" for coefficient in coef[j].ravel()[:_MAX_DISPLAYED_OUTPUTS]
        )
        + (" ..." if coef[j].size > _MAX_DISPLAYED_OUTPUTS else "")
        for j in displayed_indices
    ]
    if is_truncated:
        lines.insert(_LEADING_FEATURE_COUNT, f"... ({len(feature_names):,} features)")
    return "\n".join(lines)
