"""`GDRegressorCV` and `GDClassifierCV`: `fit_path` with scikit-learn's interface."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from fastgd.api.fit_path import fit_paths
from fastgd.api.scoring import Scoring
from fastgd.errors import check_number
from fastgd.estimators.base import EstimatorLoss, LinearModel
from fastgd.estimators.callbacks import CallbackSupport
from fastgd.estimators.mixins import Classifier, Regressor
from fastgd.result import Result
from fastgd.types import Alphas, ClassWeights, Features, Folds, RowValues, Targets


@dataclasses.dataclass(repr=False, eq=False, kw_only=True)
class _CrossValidatedModel(CallbackSupport, LinearModel):
    """A model whose penalty is selected by cross-validation along a path."""

    alphas: Alphas = 100
    l1_ratio: float | Iterable[float] = 1.0
    cv: Folds | None = 5
    scoring: Scoring = None
    one_standard_error: bool = False

    @property
    def penalty(self) -> str:
        """The penalty's type. For "l1", `SelectFromModel` selects every non-zero coefficient."""
        l1_ratio: Any = getattr(self, "l1_ratio_", self.l1_ratio)
        if np.all(np.equal(l1_ratio, 1)):
            return "l1"
        return "l2" if np.all(np.equal(l1_ratio, 0)) else "elasticnet"

    def _get_l1_ratios(self) -> list[float]:
        """Return the validated values of `l1_ratio`, which is a number or a collection."""
        l1_ratios: list[Any] = [self.l1_ratio]
        if np.iterable(self.l1_ratio) and not isinstance(self.l1_ratio, str):
            l1_ratios = list(self.l1_ratio)
        if not l1_ratios:
            raise ValueError("l1_ratio must contain at least one number between 0 and 1")
        for l1_ratio in l1_ratios:
            check_number("l1_ratio", l1_ratio, 0, 1, "[]")
        return list(map(float, l1_ratios))

    @property
    def alphas_(self) -> np.ndarray:
        """The penalty strengths that were cross-validated, in decreasing order."""
        return self.path_.alphas

    def _fit(self, X: Any, y: Any, **row_arguments: Any) -> tuple[Result, int]:
        keywords = self._get_model_keywords() | self._get_solver_keywords() | row_arguments
        paths, regularization_path = fit_paths(
            X,
            y,
            loss=keywords.pop("loss"),
            alphas=self.alphas,
            l1_ratios=self._get_l1_ratios(),
            cv=5 if self.cv is None else self.cv,
            groups=keywords.pop("groups"),
            scoring=self.scoring,
            keywords=keywords,
        )
        selected_result = (
            regularization_path.best_1se if self.one_standard_error else regularization_path.best
        )
        selected_index = (
            regularization_path.best_1se_index
            if self.one_standard_error
            else regularization_path.best_index
        )
        self.paths_ = paths
        self.l1_ratio_ = regularization_path.l1_ratio
        self.path_ = regularization_path
        self.alpha_ = float(regularization_path.alphas[selected_index])
        return selected_result, 0  # Only `partial_fit` needs the row count.


@dataclasses.dataclass(repr=False, eq=False)
class GDRegressorCV(Regressor, _CrossValidatedModel):
    """A linear regressor whose penalty is selected by cross-validation along a path.

    Args:
        loss: "squared_error", or any regression loss that `fastgd.fit` takes.
        alphas, cv, scoring: Passed to `fastgd.fit_path`.
        l1_ratio: The fraction of the penalty that is L1, or a list of fractions to select from.
        one_standard_error: Select the strongest penalty within one standard error of the best.
        fit_intercept: Whether to fit an intercept.
        random_state: An integer or a `RandomState`. None is the seed 0.
        n_jobs: The thread count for fitting and prediction. None and -1 use all cores.
        solver, tol, penalty_scale, bounds, categorical, crosses, missing, base: Keywords of
            `fastgd.fit`.
    """

    loss: EstimatorLoss = "squared_error"

    def fit(
        self,
        X: Features,
        y: Targets,
        sample_weight: RowValues | None = None,
        offset: RowValues | None = None,
        groups: RowValues | None = None,
        **metadata: Any,
    ) -> Self:
        """Cross-validate each of `alphas`, and store the selected model fitted on all rows.

        Args:
            X, y, sample_weight, offset: The training data, in any form that `fastgd.fit` accepts.
            groups: A group label for each row. An integer `cv` assigns a group to one fold.
            **metadata: Values that metadata routing passes to the callbacks, such as `X_val`.
        """
        with self._run_root_task("fit", X, y, sample_weight, metadata):
            return self._fit_and_store_model(
                X, y, sample_weight=sample_weight, offset=offset, groups=groups
            )


@dataclasses.dataclass(repr=False, eq=False)
class GDClassifierCV(Classifier, _CrossValidatedModel):
    """A linear classifier whose penalty is selected by cross-validation along a path.

    Args:
        loss: "log_loss", or any classification loss that `fastgd.fit` takes.
        class_weight: "balanced", or a dict from labels to weights.
        alphas, cv, scoring: Passed to `fastgd.fit_path`.
        l1_ratio: The fraction of the penalty that is L1, or a list of fractions to select from.
        one_standard_error: Select the strongest penalty within one standard error of the best.
        fit_intercept: Whether to fit an intercept.
        random_state: An integer or a `RandomState`. None is the seed 0.
        n_jobs: The thread count for fitting and prediction. None and -1 use all cores.
        solver, tol, penalty_scale, bounds, categorical, crosses, missing, base: Keywords of
            `fastgd.fit`.
    """

    loss: EstimatorLoss = "log_loss"
    class_weight: ClassWeights | None = dataclasses.field(default=None, kw_only=True)

    def fit(
        self,
        X: Features,
        y: Targets,
        sample_weight: RowValues | None = None,
        groups: RowValues | None = None,
        **metadata: Any,
    ) -> Self:
        """Cross-validate each of `alphas`, and store the selected model fitted on all rows.

        Args:
            X, y, sample_weight: The training data, in any form that `fastgd.fit` accepts.
            groups: A group label for each row. An integer `cv` assigns a group to one fold.
            **metadata: Values that metadata routing passes to the callbacks, such as `X_val`.
        """
        with self._run_root_task("fit", X, y, sample_weight, metadata):
            return self._fit_and_store_model(X, y, sample_weight=sample_weight, groups=groups)
