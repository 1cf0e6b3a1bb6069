"""The cross-validation that `search` and `fit_path` share: folds and test scores."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastgd.api.aggregation import Evaluation
from fastgd.api.fit import load_data
from fastgd.api.path import Path
from fastgd.api.predictions import Predictions, decode_labels
from fastgd.api.scoring import (
    Metric,
    ModelMetric,
    PredictionMetric,
    Scoring,
    compute_test_loss,
    infer_sign,
    select_metric,
)
from fastgd.data import splits
from fastgd.data.dataset import Dataset
from fastgd.data.inputs import check_row_alignment
from fastgd.data.targets import encode_classes
from fastgd.data.unseen_levels import PACKAGE_PREFIXES
from fastgd.losses import Loss
from fastgd.result import Result
from fastgd.runtime.thread_pool import limit_blas_threads
from fastgd.settings import Settings
from fastgd.solvers.path import compute_path_losses

# R² divides by a test set's variance, so on fewer rows its sampling distribution has heavy tails.
_MIN_TEST_ROWS = 10


class Fold(NamedTuple):
    train: Dataset
    test: Dataset


@dataclass
class CrossValidation:
    """The folds and the metric. The same test rows and weights score every candidate."""

    data: Dataset  # All training rows, with the class weights that the candidates share.
    validation: Dataset | None
    splits: list[splits.Split]
    metric: Metric
    pools_predictions: bool

    @classmethod
    def from_inputs(
        cls,
        X: Any,
        y: Any,
        settings: Settings,
        losses: Sequence[Loss],
        cv: Any,
        groups: Any,
        scoring: Scoring,
    ) -> CrossValidation:
        """Load `X` and `y`, split the rows into folds by `cv`, and select the metric.

        Args:
            X, y, cv, groups, scoring: As in `search`, except that `cv` is never "auto".
            settings: The settings that all candidates share.
            losses: The loss of each candidate.
        """
        check_groups(cv, groups)
        row_arguments = {"sample_weight": settings.sample_weight, "offset": settings.offset}
        check_row_alignment({"X": X, "y": y, **row_arguments, "groups": groups})
        metric = select_metric(scoring, losses, cv is not None or settings.validation is not None)
        data, validation_data = load_data(X, y, settings)
        scored_data = data
        scored_validation_data = validation_data
        if isinstance(metric, PredictionMetric) and settings.class_weight is not None:
            scored_data, scored_validation_data = load_data(
                X, y, replace(settings, class_weight=None)
            )
        test_data = scored_data if cv is not None else scored_validation_data or scored_data
        fold_splits: list[splits.Split] = [lambda: (scored_data, test_data)]
        if cv is not None:
            fold_splits = splits.make_folds(scored_data, cv, groups, settings.seed)
        if isinstance(metric, ModelMetric):
            return cls(data, validation_data, fold_splits, metric, pools_predictions=False)

        if not metric.accepts_weights and test_data.total_weight != test_data.row_count:
            warnings.warn(
                f"scoring does not accept sample_weight, so the {metric.name} is unweighted",
                skip_file_prefixes=PACKAGE_PREFIXES,
            )
        should_pool_predictions = not metric.is_row_mean and _should_pool_predictions(fold_splits)
        if not metric.sign:
            test_sets = (
                [test_data] if should_pool_predictions else (split()[1] for split in fold_splits)
            )
            metric = replace(metric, sign=infer_sign(metric, losses[0], test_sets))
        return cls(data, validation_data, fold_splits, metric, should_pool_predictions)

    def make_fold(
        self, fold_index: int, data: Dataset, settings: Settings, thread_count: int
    ) -> Fold:
        """Return fold `fold_index`, with training rows from `data` as loaded under `settings`.

        Its data sets use `thread_count` threads.
        """
        train_data, test_data = self.splits[fold_index]()
        if (
            data.block is None
            or train_data.block is None
            or train_data.block.row_indices is data.block.row_indices
        ):
            train_data = data
        else:
            train_data = data.with_block(
                data.block._replace(row_indices=train_data.block.row_indices)
            )
            if settings.class_weight == "balanced" and train_data.row_count < data.row_count:
                train_data = _rebalance_classes(train_data, settings.loss)
        train_data = train_data.with_threads(thread_count)
        present_classes = splits.find_present_classes(train_data)
        if present_classes is not None and len(present_classes) > 1:
            # A class without training rows has no finite optimum, so it is excluded from the fit.
            train_data = splits.select_classes(train_data, present_classes) or train_data
        return Fold(train_data, test_data.with_threads(thread_count))

    def evaluate_result(self, result: Result | None, fold: Fold) -> Evaluation:
        """Evaluate `result` on `fold.test`. `result` is None if the fit diverged."""
        metric = self.metric
        is_weighted = isinstance(metric, ModelMetric) or metric.accepts_weights
        fold_weight = fold.test.total_weight if is_weighted else fold.test.row_count
        if result is None:
            return Evaluation(fold_weight, has_diverged=True)
        with np.errstate(all="ignore"):
            if isinstance(metric, ModelMetric):
                return Evaluation(fold_weight, metric.compute(result, *fold))
            predictions = Predictions.from_result(result, fold.test)
            if self.pools_predictions:
                return Evaluation(fold_weight, predictions=predictions)
            return Evaluation(fold_weight, metric.compute(predictions))

    def evaluate_path(self, path: Path, fold: Fold) -> list[Evaluation]:
        """Evaluate each result of `path` on `fold.test`.

        If the metric is the mean loss of a single output, all results are evaluated in one pass.
        """
        with limit_blas_threads(), np.errstate(all="ignore"):
            if self.metric.compute is not compute_test_loss or fold.test.output_count > 1:
                return [self.evaluate_result(result, fold) for result in path]
            losses = compute_path_losses(fold.test, path[0].loss, path.coef, path.intercept)
        return [Evaluation(fold.test.total_weight, loss) for loss in losses.tolist()]


def check_groups(cv: Any, groups: Any) -> None:
    """Raise ValueError if `groups` is passed without `cv`."""
    if cv is None and groups is not None:
        raise ValueError(
            "groups needs folds, but cv is None: pass a fold count or a splitter as cv"
        )


def _should_pool_predictions(fold_splits: Sequence[splits.Split]) -> bool:
    """Return whether to pool the test predictions of `fold_splits`, for a metric such as R².

    Pooling is required if a test set has fewer than `_MIN_TEST_ROWS` rows or a constant target.
    For a classifier, constant targets require pooling only in more than half of the folds.
    """
    if len(fold_splits) == 1:
        return False
    constant_fold_count = 0
    for split in fold_splits:
        test_data = split()[1]
        assert test_data.block is not None
        if test_data.row_count < _MIN_TEST_ROWS:
            return True
        constant_fold_count += not np.ptp(
            test_data.block.y[test_data.block.row_indices], axis=0
        ).all()
    # On a single-class fold, most classification metrics are either defined or return NaN.
    return constant_fold_count > (0 if test_data.classes is None else len(fold_splits) / 2)


def _rebalance_classes(train_data: Dataset, loss: Loss) -> Dataset:
    """Return `train_data` with `class_weight="balanced"` recomputed from only its rows."""
    block = train_data.block
    assert block is not None and train_data.classes is not None
    multiplicities = np.bincount(block.row_indices, minlength=len(block.y))  # `cv` may repeat rows.
    labels = decode_labels(block.y, train_data.classes)
    y, row_weights = encode_classes(
        labels, block.weight * multiplicities, train_data.classes, "balanced", loss
    )
    return train_data.with_block(block._replace(y=y, weight=row_weights / multiplicities.clip(1)))
