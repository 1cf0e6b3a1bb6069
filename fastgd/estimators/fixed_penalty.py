"""`GDRegressor` and `GDClassifier`: `fit` and `Trainer` with scikit-learn's interface."""

import contextlib
import dataclasses
import numbers
import time
from collections.abc import Iterable
from typing import Any, Literal, Self

import numpy as np

from fastgd.api.fit import fit_dataset, load_data
from fastgd.api.predictions import reindex_classes
from fastgd.api.trainer import Trainer
from fastgd.data.normalization import freeze_array
from fastgd.data.tables import is_table
from fastgd.data.validation import is_sparse
from fastgd.errors import check_number
from fastgd.estimators.base import EstimatorLoss, LinearModel
from fastgd.estimators.callbacks import CallbackSupport
from fastgd.estimators.mixins import Classifier, Regressor
from fastgd.result import Result
from fastgd.runtime.thread_pool import use_thread_count
from fastgd.settings import Settings
from fastgd.stopping import Monitor, NoImprovement, normalize_metrics, normalize_stopping_criteria
from fastgd.types import (
    Callbacks,
    ClassWeights,
    Features,
    MetricLike,
    Metrics,
    OptimizerLike,
    RowValues,
    Stops,
    Targets,
)
lazy from fastgd.solvers.stochastic.plan import DEFAULT_EPOCHS

type PenaltyName = Literal["auto", "l2", "l1", "elasticnet"] | None

_DEFAULT_L1_RATIOS = {"auto": 0.0, "elasticnet": 0.15, "l1": 1.0, "l2": 0.0, None: 0.0}
_PENALTIES_WITH_L1_RATIO = ("auto", "elasticnet")


class _PenaltyParameter:
    """The `penalty` attribute, which reads "l1" if `l1_ratio=1` makes the penalty a lasso.

    `SelectFromModel` tests it to select its threshold. `get_params` returns the value as set.
    """

    def __get__(self, estimator: Any, owner: type) -> PenaltyName:
        if estimator is None:
            return "auto"  # The dataclass field's default.
        penalty = vars(estimator)["penalty"]
        # The parameters may hold any object until `fit` validates them.
        uses_l1_ratio = isinstance(penalty, str) and penalty in _PENALTIES_WITH_L1_RATIO
        is_lasso = isinstance(estimator.l1_ratio, numbers.Real) and estimator.l1_ratio == 1
        return "l1" if uses_l1_ratio and is_lasso else penalty

    def __set__(self, estimator: Any, penalty: PenaltyName) -> None:
        vars(estimator)["penalty"] = penalty


@dataclasses.dataclass(repr=False, eq=False, kw_only=True)
class _FixedPenaltyModel(CallbackSupport, LinearModel):
    """A model with one penalty, fitted on all rows or chunk by chunk."""

    optimizer: OptimizerLike = "auto"
    penalty: _PenaltyParameter = _PenaltyParameter()
    alpha: float | None = 1e-4
    l1_ratio: float | None = None
    max_iter: int | None = None
    batch_size: int | None = 32
    shuffle: bool = True
    standardize: bool | None = None
    average: bool | int = False
    clip_norm: float | None = None
    early_stopping: bool = False
    validation_fraction: float = 0.1
    n_iter_no_change: int = 5
    scoring: MetricLike | None = None
    metrics: Metrics | None = None
    stop: Stops | None = None
    callback: Callbacks | None = None
    warm_start: bool = False
    hash_bits: int | None = None

    @property
    def result_(self) -> Result:
        """The model as a `fastgd.Result`, which can be saved and plotted."""
        initial_result = super().result_
        if not (self._trainer and self._trainer.rows):
            return initial_result
        if not self._is_interpolated:
            return self._trainer.result
        trainer_fraction = self._trainer.rows / (self._trainer.rows + self._fitted_rows)
        return _interpolate_results(initial_result, self._trainer.result, trainer_fraction)

    @property
    def n_iter_(self) -> int:
        """The number of epochs that were run."""
        return self.result_.epochs

    @property
    def loss_curve_(self) -> list[float]:
        """The objective after each epoch."""
        return self.result_.history.tolist()

    @property
    def metric_history_(self) -> dict[str, np.ndarray]:
        """The value of each of `metrics` on the held-out rows after each epoch, by name."""
        return self.result_.metric_history

    @property
    def best_epoch_(self) -> int | None:
        """The number of the best epoch on the held-out rows, from 1, or None without such rows."""
        return self.result_.best_epoch

    @property
    def learning_rate_(self) -> float | None:
        """The optimizer's learning rate in `fit`, as passed or as selected."""
        return self.result_.learning_rate

    def set_params(self, **params: Any) -> Self:
        """Set parameters by name.

        Args:
            **params: The new values. After a change, `partial_fit` starts a new `Trainer` from the
                current model.
        """
        previous_params = self.get_params(deep=False)
        super().set_params(**params)
        has_changed = any(
            parameter_value is not previous_params[parameter_name]
            for parameter_name, parameter_value in self.get_params(False).items()
        )
        if has_changed and self.__sklearn_is_fitted__() and self._trainer:
            self._store_model(self.result_, self._fitted_rows + self._trainer.rows)
        return self

    def _fit(self, X: Any, y: Any, **row_arguments: Any) -> tuple[Result, int]:
        if self.hash_bits is not None:
            raise ValueError(
                "hash_bits is for partial_fit: fit estimates one coefficient per level, "
                f"so hash_bits must be None, not {self.hash_bits!r}"
            )
        start_time = time.perf_counter()
        fit_keywords = self._get_model_keywords() | self._get_solver_keywords()
        fit_keywords |= self._get_monitoring_keywords()
        if self.warm_start and self.__sklearn_is_fitted__():
            fit_keywords["init"] = self.result_
        settings = Settings(epochs=self.max_iter, **fit_keywords, **row_arguments)
        training_data, validation_data = load_data(X, y, settings)
        settings.init = settings.init and reindex_classes(settings.init, training_data.classes)
        return fit_dataset(
            training_data, validation_data, settings, start_time
        ), training_data.row_count

    def _fit_with_callbacks(
        self, X: Any, y: Any, metadata: dict[str, Any], **row_arguments: Any
    ) -> Self:
        """Call `_fit_and_store_model` as the root task of the callbacks, which get `metadata`."""
        # The solvers of "auto" restart on separable data, so `max_iter` does not bound the tasks.
        max_epochs = None if self.optimizer == "auto" else self.max_iter or DEFAULT_EPOCHS
        with self._run_root_task("fit", X, y, row_arguments["sample_weight"], metadata, max_epochs):
            return self._fit_and_store_model(X, y, **row_arguments)

    def _get_monitoring_keywords(self) -> dict[str, Any]:
        """Return the `metrics`, `callback`, `stop` and `validation` keywords of `fit`."""
        metrics = normalize_metrics(self.metrics)
        criteria = list(normalize_stopping_criteria(self.stop))
        if self.early_stopping:
            scoring_metric = normalize_metrics(None if self.scoring == "loss" else self.scoring)
            metrics |= scoring_metric
            metric_name = next(iter(scoring_metric), None)
            criteria.append(NoImprovement(self.n_iter_no_change, metric=metric_name))
        elif self.scoring is not None:
            raise ValueError(f"scoring={self.scoring!r} requires early_stopping=True")
        schedule = getattr(self.optimizer, "learning_rate", None)
        needs_validation = (
            metrics
            or any(isinstance(criterion, NoImprovement) for criterion in criteria)
            or (isinstance(schedule, Monitor) and schedule.metric)
        )
        return {
            "metrics": metrics,
            "callback": self.callback,
            "stop": [self._epoch_tasks, *criteria] if self._epoch_tasks else criteria,
            "validation": self.validation_fraction if needs_validation else None,
        }

    @property
    def _is_interpolated(self) -> bool:
        """Whether, after `partial_fit`, the model is a mean of the trainer's and that of `fit`."""
        return self._fitted is not None and self.optimizer == "auto"

    def _call_prediction_method(self, method_name: str, X: Any, *args: Any) -> Any:
        # `Trainer` predicts tables and sparse rows without building `result_`.
        trainer = getattr(self, "_trainer", None)
        if trainer and trainer.rows and not self._is_interpolated:
            if type(X) is dict and self.n_jobs is None:  # A dict needs no context managers.
                return getattr(trainer, method_name)(X, *args)
            if is_table(X) or is_sparse(X):
                return self._call_with_threads(getattr(trainer, method_name), X, *args)
        return super()._call_prediction_method(method_name, X, *args)

    def _store_model(self, fit_result: Any, row_count: int, trainer: Trainer | None = None) -> None:
        """Store `fit_result`, fitted on `row_count` rows, and the `trainer` initialized from it."""
        self._fitted = fit_result
        self._fitted_rows = row_count
        self._trainer = trainer

    def _partial_fit(self, X: Any, y: Any, *row_arguments: Any, classes: Any = None) -> Self:
        is_fitted = self.__sklearn_is_fitted__()
        initial_result = self._fitted if is_fitted else None
        initial_row_count = self._fitted_rows if is_fitted else 0
        trainer = (is_fitted and self._trainer) or Trainer(
            init=initial_result, classes=classes, **self._get_model_keywords()
        )
        self._check_targets(y)
        X = self._convert_to_matrix_or_table(X)
        thread_count = self._thread_count
        try:
            with use_thread_count(thread_count) if thread_count else contextlib.nullcontext():
                trainer.partial_fit(X, y, *row_arguments)
        except ValueError:
            self._check_column_count(X)
            raise
        if trainer.rows:
            self._store_model(initial_result, initial_row_count, trainer)
            if not is_fitted:
                self._store_label_type(X)
        return self

    def _get_model_keywords(self) -> dict[str, Any]:
        # The optimum does not depend on the row order, and "auto" requires order="shuffle".
        is_shuffled = self.shuffle or self.optimizer == "auto"
        return super()._get_model_keywords() | {
            **self._get_penalty_keywords(),
            "optimizer": self.optimizer,
            "batch_size": self.batch_size,
            "order": "shuffle" if is_shuffled else "sequential",
            "standardize": self.standardize,
            "average": self.average,
        }

    def _get_penalty_keywords(self) -> dict[str, float]:
        l1_ratio = self._resolve_l1_ratio()
        alpha = 0.0 if self.penalty is None else self.alpha
        if alpha is None:
            return {}
        check_number("alpha", alpha)
        return {"l1": alpha * l1_ratio, "l2": alpha * (1 - l1_ratio)}

    def _resolve_l1_ratio(self) -> float:
        penalty_names = list(_DEFAULT_L1_RATIOS)
        if self.penalty not in penalty_names:
            raise ValueError(f"penalty must be one of {penalty_names}, not {self.penalty!r}")
        if self.l1_ratio is None or self.penalty not in _PENALTIES_WITH_L1_RATIO:
            return _DEFAULT_L1_RATIOS[self.penalty]
        check_number("l1_ratio", self.l1_ratio, 0, 1, "[]")
        return self.l1_ratio


@dataclasses.dataclass(repr=False, eq=False)
class GDRegressor(Regressor, _FixedPenaltyModel):
    """A linear regressor with the parameters of `SGDRegressor`, which finds the optimum.

    >>> GDRegressor(alpha=0).fit([[1.0], [2.0], [3.0]], [3.0, 5.0, 7.0]).coef_.round(6)
    array([2.])

    Args:
        loss: "squared_error", or any regression loss that `fastgd.fit` takes.
        alpha: The strength of the penalty. None omits `l1` and `l2`, as `fastgd.fit` does.
        l1_ratio: The fraction of the penalty that is L1.
        penalty: "auto" is L2 unless `l1_ratio` is set. Also "l2", "l1", "elasticnet" or None.
        fit_intercept: Whether to fit an intercept.
        max_iter: The maximum number of epochs, passed to `fastgd.fit` as `epochs`.
        shuffle: Whether an optimizer shuffles the rows in each epoch.
        early_stopping: Whether to stop when the loss on held-out rows no longer improves.
        validation_fraction: The fraction of rows that is held out for early stopping or `metrics`.
        n_iter_no_change: The number of epochs without improvement that triggers `early_stopping`.
        scoring: The metric that `early_stopping` tests instead of the loss, as in `metrics`.
        warm_start: Start `fit` from the previous model.
        hash_bits: Makes `partial_fit` hash categorical levels to `2**hash_bits` coefficients.
        random_state: An integer or a `RandomState`. None is the seed 0.
        n_jobs: The thread count for fitting and prediction. None and -1 use all cores.
        optimizer, solver, tol, penalty_scale, bounds, categorical, crosses, missing, base,
            batch_size, standardize, average, clip_norm, metrics, stop, callback: Passed to
            `fastgd.fit`.
    """

    loss: EstimatorLoss = "squared_error"

    def fit(
        self,
        X: Features,
        y: Targets,
        sample_weight: RowValues | None = None,
        offset: RowValues | None = None,
        **metadata: Any,
    ) -> Self:
        """Fit a new model, starting from the previous model if `warm_start` is true.

        Args:
            X, y, sample_weight, offset: The training data, in any form that `fastgd.fit` accepts.
            **metadata: Values that metadata routing passes to the callbacks, such as `X_val`.
        """
        return self._fit_with_callbacks(X, y, metadata, sample_weight=sample_weight, offset=offset)

    def partial_fit(
        self,
        X: Features,
        y: Targets,
        sample_weight: RowValues | None = None,
        offset: RowValues | None = None,
        **metadata: Any,
    ) -> Self:
        """Update the model with one chunk.

        Args:
            X, y, sample_weight, offset: The chunk, passed to `fastgd.Trainer.partial_fit`.
            **metadata: Values that metadata routing passes to the callbacks, such as `X_val`.
        """
        with self._run_root_task("partial_fit", X, y, sample_weight, metadata):
            return self._partial_fit(X, y, sample_weight, offset)


@dataclasses.dataclass(repr=False, eq=False)
class GDClassifier(Classifier, _FixedPenaltyModel):
    """A linear classifier with the parameters of `SGDClassifier`, which finds the optimum.

    >>> GDClassifier().fit([[1.0], [2.0], [3.0], [4.0]], ["a", "a", "b", "b"]).predict([[0.0]])
    array(['a'], dtype='<U1')

    Args:
        loss: "log_loss", or any classification loss that `fastgd.fit` takes.
        class_weight: "balanced", or a dict from labels to weights.
        alpha: The strength of the penalty. None omits `l1` and `l2`, as `fastgd.fit` does.
        l1_ratio: The fraction of the penalty that is L1.
        penalty: "auto" is L2 unless `l1_ratio` is set. Also "l2", "l1", "elasticnet" or None.
        fit_intercept: Whether to fit an intercept.
        max_iter: The maximum number of epochs, passed to `fastgd.fit` as `epochs`.
        shuffle: Whether an optimizer shuffles the rows in each epoch.
        early_stopping: Whether to stop when the loss on held-out rows no longer improves.
        validation_fraction: The fraction of rows that is held out for early stopping or `metrics`.
        n_iter_no_change: The number of epochs without improvement that triggers `early_stopping`.
        scoring: The metric that `early_stopping` tests instead of the loss, as in `metrics`.
        warm_start: Start `fit` from the previous model.
        hash_bits: Makes `partial_fit` hash categorical levels to `2**hash_bits` coefficients.
        random_state: An integer or a `RandomState`. None is the seed 0.
        n_jobs: The thread count for fitting and prediction. None and -1 use all cores.
        optimizer, solver, tol, penalty_scale, bounds, categorical, crosses, missing, base,
            batch_size, standardize, average, clip_norm, metrics, stop, callback: Passed to
            `fastgd.fit`.
    """

    loss: EstimatorLoss = "log_loss"
    class_weight: ClassWeights | None = dataclasses.field(default=None, kw_only=True)

    def fit(
        self, X: Features, y: Targets, sample_weight: RowValues | None = None, **metadata: Any
    ) -> Self:
        """Fit a new model, starting from the previous model if `warm_start` is true.

        Args:
            X, y, sample_weight: The training data, in any form that `fastgd.fit` accepts.
            **metadata: Values that metadata routing passes to the callbacks, such as `X_val`.
        """
        return self._fit_with_callbacks(X, y, metadata, sample_weight=sample_weight)

    def partial_fit(
        self,
        X: Features,
        y: Targets,
        classes: Iterable[Any] | None = None,
        sample_weight: RowValues | None = None,
        **metadata: Any,
    ) -> Self:
        """Update the model with one chunk.

        Args:
            X, y, sample_weight: The chunk, passed to `fastgd.Trainer.partial_fit`.
            classes: All labels. The first call requires it, unless y is a multilabel matrix.
            **metadata: Values that metadata routing passes to the callbacks, such as `X_val`.
        """
        target_shape: tuple[int, ...] = getattr(y, "shape", ())
        is_multilabel = len(target_shape) == 2 and target_shape[1] > 1
        trainer = getattr(self, "_trainer", None)
        if trainer and type(classes) is list and classes == np.asarray(trainer.classes).tolist():
            classes = None  # Sorting the classes takes longer than a small chunk's update.
        classes = None if is_multilabel or classes is None else _sort_classes(classes)
        if not self.__sklearn_is_fitted__():
            if classes is None and not is_multilabel:
                raise ValueError("classes must be passed on the first call to partial_fit.")
        elif classes is not None:
            expected_classes = self._trainer.classes if self._trainer else self._fitted.classes
            if set(expected_classes.tolist()) != set(classes.tolist()):
                raise ValueError(
                    f"classes={classes!r} is not the same as before: {expected_classes!r}"
                )
        with self._run_root_task("partial_fit", X, y, sample_weight, metadata):
            return self._partial_fit(X, y, sample_weight, classes=classes)


def _sort_classes(classes: Iterable[Any]) -> np.ndarray:
    """Return the distinct labels in `classes`, sorted like `classes_`."""
    return np.unique(freeze_array(classes, "classes"))


def _interpolate_results(old_result: Result, new_result: Result, new_fraction: float) -> Result:
    """Return the mean of `old_result` and `new_result`, with weight `new_fraction` on `new_result`.

    The default `Trainer` quickly reduces the weight of its initial model, `old_result`. This
    weighted mean restores that weight.
    """
    old_coef = (
        new_result.schema.align_coefficients(old_result.coef, old_result.schema)
        if new_result.schema and old_result.schema
        else old_result.coef
    )
    return dataclasses.replace(
        new_result,
        coef=old_coef + new_fraction * (new_result.coef - old_coef),
        intercept=old_result.intercept
        + new_fraction * (new_result.intercept - old_result.intercept),
    )
