"""Combine the evaluations of candidates on folds into one score for each candidate."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fastgd.api.predictions import Predictions
from fastgd.api.scoring import Metric, PredictionMetric

_MAX_JACKKNIFE_GROUPS = 20


class Evaluation(NamedTuple):
    """The evaluation of one candidate on one fold."""

    weight: float  # The fold's weight in the mean over folds.
    score: float = math.nan
    predictions: Predictions | None = None  # Replaces `score` if predictions are pooled.
    has_diverged: bool = False


class Scores(NamedTuple):
    """The candidates' scores. `per_fold` has the shape (informative folds, candidates)."""

    overall: np.ndarray
    std: np.ndarray  # The standard deviation of a single fold's score.
    per_fold: np.ndarray

    @property
    def std_errors(self) -> np.ndarray | None:
        """The standard errors of `overall`, or None for a single fold."""
        fold_count = len(self.per_fold)
        return self.std / math.sqrt(fold_count - 1) if fold_count > 1 else None


def aggregate_scores(evaluations: Sequence[Sequence[Evaluation]], metric: Metric) -> Scores:
    """Return each candidate's `metric` score, aggregated from `evaluations[fold][candidate]`.

    A candidate that diverged has the score NaN.

    Raises:
        ValueError: No candidate has a finite score, although none diverged.
    """
    fold_weights = np.array([fold[0].weight for fold in evaluations])
    has_diverged = np.array(
        [[evaluation.has_diverged for evaluation in fold] for fold in evaluations]
    )
    has_predictions = any(evaluation.predictions for fold in evaluations for evaluation in fold)
    with np.errstate(all="ignore"):
        if has_predictions and isinstance(metric, PredictionMetric):
            scores = _compute_pooled_scores(evaluations, fold_weights, metric)
            is_defined = np.isfinite(scores.overall).any() or has_diverged.any()
        else:
            fold_scores = np.array(
                [[evaluation.score for evaluation in fold] for fold in evaluations]
            )
            # A fold on which no candidate has a score, such as the AUC of one class, is excluded.
            is_informative = (np.isfinite(fold_scores) | has_diverged).any(axis=1)
            if is_defined := is_informative.any():
                scores = _average_fold_scores(
                    fold_scores[is_informative], fold_weights[is_informative]
                )
    if not is_defined:
        raise ValueError(f"the {metric.name} is not finite for any candidate")
    return scores


def _average_fold_scores(fold_scores: np.ndarray, fold_weights: np.ndarray) -> Scores:
    """Return the mean and standard deviation of `fold_scores`, weighted by `fold_weights`."""
    mean_scores = (
        np.average(fold_scores, 0, fold_weights) if len(fold_scores) > 1 else fold_scores[0]
    )
    return Scores(
        mean_scores,
        np.sqrt(np.average((fold_scores - mean_scores) ** 2, 0, fold_weights)),
        fold_scores,
    )


def _compute_pooled_scores(
    evaluations: Sequence[Sequence[Evaluation]], fold_weights: np.ndarray, metric: PredictionMetric
) -> Scores:
    """Compute `metric` once per candidate, on the concatenated predictions of all folds.

    `evaluations` is indexed by fold and then by candidate. `fold_weights` has one entry per fold.
    """
    fold_count = len(evaluations)
    fold_scores = np.full((fold_count, len(evaluations[0])), math.nan)
    pooled_scores = fold_scores[0].copy()
    predictions_by_candidate = {
        candidate_index: [
            evaluation.predictions for evaluation in candidate_evaluations if evaluation.predictions
        ]
        for candidate_index, candidate_evaluations in enumerate(zip(*evaluations, strict=True))
        if not any(evaluation.has_diverged for evaluation in candidate_evaluations)
    }
    for candidate_index, fold_predictions in predictions_by_candidate.items():
        pooled_scores[candidate_index] = metric.compute(Predictions.concatenate(fold_predictions))
        fold_scores[:, candidate_index] = _score_subsets(metric, fold_predictions)
    averaged_scores = _average_fold_scores(fold_scores, fold_weights)
    if np.allclose(averaged_scores.overall, pooled_scores, rtol=1e-9, atol=0, equal_nan=True):
        # `metric` is a mean over rows, so the fold scores determine its variance directly.
        return averaged_scores
    std_errors = np.full(len(pooled_scores), math.nan)
    for candidate_index, fold_predictions in predictions_by_candidate.items():
        std_errors[candidate_index] = _estimate_std_error(metric, fold_predictions)
    return Scores(pooled_scores, std_errors * math.sqrt(fold_count - 1), fold_scores)


def _estimate_std_error(metric: PredictionMetric, fold_predictions: Sequence[Predictions]) -> float:
    """Return the grouped jackknife standard error of `metric` on `fold_predictions`.

    With s_k the pooled score without the k-th of K groups of folds, the standard error is sqrt((K -
    1) * var(s_k)) (Tukey, 1958).
    """
    group_count = min(len(fold_predictions), _MAX_JACKKNIFE_GROUPS)
    group_predictions = [
        Predictions.concatenate(fold_predictions[group_index::group_count])
        for group_index in range(group_count)
    ]
    jackknife_samples = (
        Predictions.concatenate(group_predictions[:k] + group_predictions[k + 1 :])
        for k in range(group_count)
    )
    replicate_scores = _score_subsets(metric, jackknife_samples)
    replicate_scores = replicate_scores[np.isfinite(replicate_scores)]
    return math.sqrt((group_count - 1) * replicate_scores.var()) if len(replicate_scores) else 0.0


def _score_subsets(
    metric: PredictionMetric, prediction_subsets: Iterable[Predictions]
) -> np.ndarray:
    """Return `metric` for each of `prediction_subsets`, or NaN where the metric is undefined."""
    scores = []
    with warnings.catch_warnings(action="ignore"):
        for subset in prediction_subsets:
            try:
                scores.append(metric.compute(subset))
            except ValueError, ArithmeticError:  # For example, the log loss of a single class.
                scores.append(math.nan)
    return np.array(scores)
