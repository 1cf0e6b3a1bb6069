"""The estimators' base class: parameters, fitted attributes and input checks."""

import contextlib
import dataclasses
import functools
import numbers
import sys
from collections.abc import Iterator
from typing import Any, Literal, Self

import numpy as np
from joblib import effective_n_jobs
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, is_classifier
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted

from fastgd import losses
from fastgd.data.input_spec import get_column_labels
from fastgd.data.tables import is_table
from fastgd.data.validation import convert_to_array, is_dask
from fastgd.device.transfer import (
    copy_to_host,
    get_array_library,
    is_device_array,
    is_foreign_array,
)
from fastgd.jit import Formula
from fastgd.result import Result
from fastgd.runtime.blas_threads import limit_blas_threads
from fastgd.runtime.thread_pool import use_thread_count
from fastgd.types import (
    BaseLevels,
    Bounds,
    ColumnNames,
    Crosses,
    LossLike,
    Missing,
    PenaltyScale,
    SolverName,
)

type EstimatorLoss = LossLike | Literal["squared_error", "log_loss"]

_SKLEARN_LOSS_NAMES = {"squared_error": "squared", "log_loss": "logistic"}
ENCODING_PARAMETERS = ("categorical", "crosses", "missing")
# The parameters that fastgd takes under the same names, if an estimator has and sets them.
_FORWARDED_PARAMETERS = (
    *ENCODING_PARAMETERS,
    "base",
    "penalty_scale",
    "bounds",
    "class_weight",
    "clip_norm",
    "hash_bits",
)


@dataclasses.dataclass(repr=False, eq=False)
class LinearModel(BaseEstimator):
    """The base class of the estimators.

    A subclass implements `_fit`, and inherits from `Regressor` or `Classifier` first.
    """

    loss: EstimatorLoss
    _: dataclasses.KW_ONLY
    fit_intercept: bool = True
    penalty_scale: PenaltyScale | None = None
    bounds: Bounds | None = None
    categorical: ColumnNames | None = None
    crosses: Crosses | None = None
    missing: Missing | None = None
    base: BaseLevels | None = None
    solver: SolverName | None = None
    tol: float | None = None
    random_state: int | np.random.RandomState | None = None
    n_jobs: int | None = None

    _has_string_labels = True  # Whether the columns of the fitted table were labeled by strings.
    _fitted_location = ""  # The library and device of X in a `fit` under `array_api_dispatch`.

    def __setattr__(self, name: str, value: Any) -> None:
        """Set the attribute `name` to `value`, converting an iterator to a list.

        An iterator would be exhausted after the first fit or clone.
        """
        super().__setattr__(name, list(value) if isinstance(value, Iterator) else value)

    @property
    def result_(self) -> Result:
        """The model as a `fastgd.Result`, which can be saved and plotted."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self._fitted

    @property
    def coef_(self) -> np.ndarray:
        """The coefficients. The last axis corresponds to `result_.features`."""
        fit_result = self.result_
        # SelectFromModel prefers `coef_` to `feature_importances_`, has no hook to override that,
        # and needs a value for each input column, which one-hot encoding does not produce.
        is_expanded = fit_result.schema and len(fit_result.coef) != len(
            fit_result.schema.column_names
        )
        if is_expanded and sys._getframemodulename(1) == "sklearn.feature_selection._base":
            return self.feature_importances_
        return np.atleast_2d(fit_result.coef.T) if is_classifier(self) else fit_result.coef.T

    @property
    def feature_importances_(self) -> np.ndarray:
        """The importance of each input column.

        A feature's norm is the L1 norm of its coefficients across outputs. A column's importance is
        the maximum norm of the features that are derived from that column.
        """
        fit_result = self.result_
        feature_norms = abs(fit_result.coef).reshape(len(fit_result.coef), -1).sum(axis=1)
        if fit_result.schema is None:
            return feature_norms
        importances = dict.fromkeys(fit_result.schema.column_names, 0.0)
        for term, feature_slice in fit_result.schema.get_term_slices():
            for column_name in term.column_names:
                importances[column_name] = feature_norms[feature_slice].max(
                    initial=importances[column_name]
                )
        return np.array(list(importances.values()))

    @property
    def intercept_(self) -> np.ndarray:
        """The intercept of each output."""
        return np.atleast_1d(self.result_.intercept)

    @property
    def n_features_in_(self) -> int:
        """The number of input columns, before encoding."""
        fit_result = self.result_
        return len(fit_result.schema.column_names if fit_result.schema else fit_result.coef)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The column labels of the training table."""
        schema = self.result_.schema
        if schema is None or not self._has_string_labels:
            raise AttributeError(
                "feature_names_in_ is set only by fitting a data frame with string column labels"
            )
        return np.array(schema.column_names, dtype=object)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return a dict from the estimator's parameter names to their assigned values.

        Args:
            deep: Include the fields of an optimizer or loss, such as `optimizer__learning_rate`.
        """
        params = {
            parameter_name: vars(self).get(parameter_name, parameter_value)
            for parameter_name, parameter_value in super().get_params(False).items()
        }
        return params | {
            f"{parameter_name}__{field_name}": field_value
            for parameter_name, parameter_value in params.items()
            if deep and isinstance(parameter_value, Formula)
            for field_name, field_value in vars(parameter_value).items()
        }

    def set_params(self, **params: Any) -> Self:
        """Set parameters by name.

        Args:
            **params: The new values. Setting a field of a frozen optimizer or loss replaces that
                object with a modified copy.
        """
        super().set_params(
            **{
                parameter_name: parameter_value
                for parameter_name, parameter_value in params.items()
                if "__" not in parameter_name
            }
        )
        for parameter_name, parameter_value in params.items():
            component_name, separator, field_name = parameter_name.partition("__")
            if not separator:
                continue
            if parameter_name not in self.get_params():
                raise ValueError(f"Invalid parameter {parameter_name!r} for estimator {self}")
            updated_component = dataclasses.replace(
                getattr(self, component_name), **{field_name: parameter_value}
            )
            setattr(self, component_name, updated_component)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = True
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing is not None
        return tags

    def _fit(self, X: Any, y: Any, **row_arguments: Any) -> tuple[Result, int]:
        """Fit a model to `X` and `y`, and return it with the training row count.

        `row_arguments` contains the per-row inputs, such as `sample_weight`. The row count is
        returned because a Dask collection has no length until it has been read.
        """
        raise NotImplementedError

    def _fit_and_store_model(self, X: Any, y: Any, **row_arguments: Any) -> Self:
        """Fit a model to `X`, `y` and the per-row `row_arguments`, store it, and return `self`."""
        y = copy_to_host(y)
        row_arguments = {name: copy_to_host(value) for name, value in row_arguments.items()}
        self._check_targets(y)
        self._store_model(*self._fit(self._convert_to_matrix_or_table(X), y, **row_arguments))
        self._store_label_type(X)
        self._fitted_location = _describe_location(X) if get_config()["array_api_dispatch"] else ""
        return self

    def _check_location(self, X: Any, method_name: str) -> None:
        """Under dispatch, raise scikit-learn's ValueError unless `X` is where it was in `fit`."""
        if not (self._fitted_location and get_config()["array_api_dispatch"]):
            return
        if (location := _describe_location(X)) != self._fitted_location:
            raise ValueError(
                f"Inputs passed to {type(self).__name__}.{method_name}() must use the same "
                f"namespace and device as those passed to fit(): {self._fitted_location}, not "
                f"{location}. Without array_api_dispatch, or through result_, X may be anywhere"
            )

    def _store_model(self, fit_result: Any, row_count: int) -> None:
        """Store `fit_result`, which was fitted on `row_count` rows, as the fitted model."""
        self._fitted = fit_result

    def _store_label_type(self, X: Any) -> None:
        """Record whether all column labels of `X` are strings."""
        column_labels = (
            X.keys() if isinstance(X, dict) and is_table(X) else get_column_labels(X).values()
        )
        self._has_string_labels = all(isinstance(label, str) for label in column_labels)

    def _call_result_method(self, method: Any, X: Any, *args: Any) -> Any:
        """Return `method(self.result_, X, *args)`, computed with `n_jobs` threads."""
        fit_result = self.result_
        self._check_location(X, method.__name__ if hasattr(self, method.__name__) else "score")
        if is_foreign_array(X) and not (get_config()["array_api_dispatch"] or is_device_array(X)):
            X = copy_to_host(X)  # Without dispatch, scikit-learn's outputs are NumPy arrays.
        return self._call_with_threads(functools.partial(method, fit_result), X, *args)

    def _call_prediction_method(self, method_name: str, X: Any, *args: Any) -> Any:
        """Return the predictions for `X` and `args` of the `Result` method `method_name`."""
        return self._call_result_method(getattr(Result, method_name), X, *args)

    def _call_with_threads(self, method: Any, X: Any, *args: Any) -> Any:
        """Return `method(X, *args)`, computed with `n_jobs` threads."""
        thread_count = self._thread_count
        try:
            with (
                use_thread_count(thread_count) if thread_count else contextlib.nullcontext(),
                limit_blas_threads() if thread_count == 1 else contextlib.nullcontext(),
                np.errstate(invalid="ignore"),  # Infinity in X, times 0, is rejected afterwards.
            ):
                return method(X, *args)
        except ValueError:
            self._check_column_count(X)
            raise

    def _check_column_count(self, X: Any) -> None:
        """Raise scikit-learn's ValueError if the column count of `X` differs from the model's."""
        if self.__sklearn_is_fitted__() and not (is_table(X) or is_dask(X)):
            actual_column_count = self._convert_to_matrix_or_table(X).shape[1]
            expected_column_count = len(self.result_.coef)
            if actual_column_count != expected_column_count:
                raise ValueError(
                    f"X has {actual_column_count} features, but {type(self).__name__} is expecting "
                    f"{expected_column_count} features as input"
                ) from None

    @staticmethod
    def _convert_to_matrix_or_table(X: Any) -> Any:
        """Return `X` as a table or a 2-D array. Its values are validated later, without a copy."""
        if is_table(X):
            return X
        if is_device_array(X) and X.ndim != 2:
            raise ValueError(
                f"Expected 2D array, got {X.ndim}D array instead. Reshape your data to the shape "
                "(rows, columns)"
            )
        X = X if len(getattr(X, "shape", ())) == 2 else convert_to_array(X, "X")
        return X if len(X.shape) == 2 and X.shape[1] else check_array(X)

    def _check_targets(self, y: Any) -> None:
        """Raise ValueError if `y` violates scikit-learn's requirements. The default is a no-op."""

    @property
    def _thread_count(self) -> int | None:
        return self.n_jobs and effective_n_jobs(self.n_jobs)

    def _get_model_keywords(self) -> dict[str, Any]:
        """Return the keyword arguments common to `fit`, `fit_path` and `Trainer`."""
        loss = losses.resolve_loss(look_up_loss(self.loss))
        if loss.classifies != isinstance(self, ClassifierMixin):
            raise ValueError(f"{type(self).__name__} cannot use the loss {self.loss!r}")
        seed = self.random_state
        if not isinstance(seed, numbers.Integral | None):
            seed = check_random_state(seed).randint(2**31 - 1)
        forwarded_keywords = {
            parameter_name: parameter_value
            for parameter_name in _FORWARDED_PARAMETERS
            if (parameter_value := getattr(self, parameter_name, None)) is not None
        }
        return {
            "loss": loss,
            "intercept": self.fit_intercept,
            "seed": seed or 0,
            **forwarded_keywords,
        }

    def _get_solver_keywords(self) -> dict[str, Any]:
        """Return the solver arguments of `fit` and `fit_path`, which `Trainer` does not accept."""
        return {"solver": self.solver, "tol": self.tol, "threads": self._thread_count}


def _describe_location(X: Any) -> str:
    """Return the array library and the device of `X`."""
    return f"{get_array_library(X)} on {X.device}" if is_foreign_array(X) else "numpy on cpu"


def look_up_loss(loss: Any) -> Any:
    """Return the loss object if `loss` is a fastgd or scikit-learn loss name, else `loss`."""
    if not isinstance(loss, str):
        return loss
    return losses.LOSSES_BY_NAME.get(_SKLEARN_LOSS_NAMES.get(loss, loss), loss)
