"""`fit_path`: the models for a range of penalties, and their scores on held-out rows."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from fastgd.api.aggregation import Evaluation, aggregate_scores
from fastgd.api.alpha_grid import make_alpha_grid, validate_alphas
from fastgd.api.cross_validation import CrossValidation, check_groups
from fastgd.api.fit import fit_dataset, load_data
from fastgd.api.path import Path
from fastgd.api.path_fitting import compute_path, make_unit_problem
from fastgd.api.ridge_path import cross_validate_ridge_path, is_ridge_least_squares
from fastgd.api.scoring import Metric, Scoring, compute_test_loss
from fastgd.api.theta import estimate_theta
from fastgd.data.dataset import Dataset
from fastgd.data.unseen_levels import PACKAGE_PREFIXES
from fastgd.errors import check_number
from fastgd.losses import EstimatedNegativeBinomial, NegativeBinomial
from fastgd.objective.constant_model import fit_constant_model
from fastgd.runtime.jobs import map_jobs
from fastgd.runtime.progress import apply_progress_keyword
from fastgd.runtime.thread_pool import get_thread_count, limit_blas_threads
from fastgd.settings import Settings, expand_signature
from fastgd.solvers.fold_grams import compute_fold_grams
from fastgd.solvers.path import should_use_gram
from fastgd.types import Alphas, Features, Folds, LossLike, PathKeywords, RowValues, Targets

_UNSUPPORTED_SETTINGS = (
    "penalty",
    "l1",
    "l2",
    "optimizer",
    "init",
    "epochs",
    "stop",
    "keep_path",
    "metrics",
    "callback",
    "checkpoint",
    "resume",
)
_MIN_PARALLEL_PASS_COST = 30_000  # GIL contention dominates the time of smaller folds.
_NULL_MODEL_L1 = 1e30  # An L1 penalty that makes every penalized coefficient 0.


@expand_signature(PathKeywords)
@apply_progress_keyword
def fit_path(
    X: Features,
    y: Targets | None = None,
    loss: LossLike = "squared",
    *,
    alphas: Alphas = 100,
    l1_ratio: float = 1.0,
    cv: Folds | None = None,
    groups: RowValues | None = None,
    scoring: Scoring = None,
    **settings: Unpack[PathKeywords],
) -> Path:
    """Fit `l1 = alpha * l1_ratio` and `l2 = alpha * (1 - l1_ratio)` for each of `alphas`.

    >>> X, y = [[0.0, 1.0], [1.0, 0.0], [2.0, 1.0], [3.0, 0.0]], [1.0, 3.0, 5.0, 7.0]
    >>> path = fit_path(X, y, alphas=3)
    >>> path.alphas, path[1].coef
    (array([2.5e+00, 2.5e-02, 2.5e-04]), array([1.98, 0.  ]))

    Args:
        X, y, loss: As in `fastgd.fit`.
        alphas: The penalties, or their count. A count selects a geometric grid from the smallest
            penalty that zeroes every coefficient down to 1e-4 of it (1e-2 if X has more columns
            than rows), or lower if the units of X or y require it for a nearly unpenalized fit.
            A ridge grid is derived from the columns' variances.
        l1_ratio: 1 is the lasso, 0 is ridge, and a value between them is the elastic net.
        cv, groups, scoring: As in `fastgd.search`. The path has scores with `cv` or `validation`.
        **settings: The keywords of `fastgd.fit` for `optimizer="auto"`, such as `penalty_scale`.

    Returns:
        A sequence with one `Result` per alpha, and with their scores if there are any.
    """
    check_number("l1_ratio", l1_ratio, 0, 1, "[]")
    _, path = fit_paths(X, y, loss, alphas, [l1_ratio], cv, groups, scoring, settings)
    return path


def fit_paths(
    X: Features,
    y: Targets | None,
    loss: LossLike,
    alphas: Alphas,
    l1_ratios: Sequence[float],
    cv: Folds | None,
    groups: RowValues | None,
    scoring: Scoring,
    keywords: Mapping[str, Any],
) -> tuple[list[Path], Path]:
    """Run `fit_path` with its `keywords` for each of `l1_ratios`, on the same folds.

    Return the paths, and the one with the best score, or the first one if there are no scores.
    """
    for name in keywords.keys() & _UNSUPPORTED_SETTINGS:
        raise TypeError(f"fit_path takes no {name}: each fit is determined by alphas and l1_ratio")
    settings = Settings.from_keywords(loss, keywords)
    requested_alphas = validate_alphas(alphas)
    if cv is not None and settings.validation is not None:
        raise ValueError("cv and validation are mutually exclusive: pass only one of the two")
    paths = []
    if cv is None and settings.validation is None:
        check_groups(cv, groups)
        if scoring is not None:
            raise ValueError("scoring needs rows that are held out: pass cv or validation")
        data = load_data(X, y, settings)[0]
        for l1_ratio in l1_ratios:
            path_alphas = _resolve_alphas(requested_alphas, data, settings, l1_ratio)
            paths.append(compute_path(data, settings, path_alphas, l1_ratio))
        return paths, paths[0]

    validator = CrossValidation.from_inputs(X, y, settings, [settings.loss], cv, groups, scoring)
    score_path = _validate_path if cv is None else _cross_validate_path
    best_scores = []
    for l1_ratio in l1_ratios:
        path_alphas = _resolve_alphas(requested_alphas, validator.data, settings, l1_ratio)
        path, evaluations = score_path(validator, settings, path_alphas, l1_ratio)
        best_scores.append(_set_scores(path, evaluations, validator.metric))
        paths.append(path)
    best_path = paths[np.argmin(best_scores)]
    _warn_about_boundary_alpha(best_path)
    return paths, best_path


def _resolve_alphas(
    alphas: np.ndarray | int, data: Dataset, settings: Settings, l1_ratio: float
) -> np.ndarray:
    """Return `alphas` if it is an array, and otherwise an automatic grid of that length."""
    if not isinstance(alphas, int):
        return alphas
    if isinstance(settings.loss, EstimatedNegativeBinomial):
        # The largest alpha depends on the theta of the model without penalized coefficients.
        null_settings = replace(settings, l1=_NULL_MODEL_L1)
        theta = estimate_theta(fit_dataset, data, None, null_settings)
        settings = replace(settings, loss=NegativeBinomial(theta))
    with limit_blas_threads(), np.errstate(all="ignore"):
        return make_alpha_grid(make_unit_problem(data, settings, l1_ratio), alphas)


def _validate_path(
    validator: CrossValidation, settings: Settings, alphas: np.ndarray, l1_ratio: float
) -> tuple[Path, list[list[Evaluation]]]:
    """Return the path for `alphas`, and its evaluation on the validation rows of `validator`."""
    fold = validator.make_fold(0, validator.data, settings, get_thread_count(settings.threads))
    path = compute_path(fold.train, settings, alphas, l1_ratio)
    return path, [validator.evaluate_path(path, fold)]


def _cross_validate_path(
    validator: CrossValidation, settings: Settings, alphas: np.ndarray, l1_ratio: float
) -> tuple[Path, list[list[Evaluation]]]:
    """Return the path for `alphas` fitted to all rows, and the evaluations of each fold's path.

    `validator` supplies the data, the folds and the metric.
    """
    data = validator.data
    job_count = len(validator.splits) + 1
    with limit_blas_threads(), np.errstate(all="ignore"):
        problem = make_unit_problem(data, settings, l1_ratio)
        has_loss_metric = validator.metric.compute is compute_test_loss
        is_closed_form = has_loss_metric and is_ridge_least_squares(settings, l1_ratio)
        if is_closed_form and (
            outputs := cross_validate_ridge_path(validator, settings, problem, alphas)
        ):
            return outputs
        fold_grams = None
        if should_use_gram(problem, len(validator.splits)):
            initial_w = problem.project_to_bounds(fit_constant_model(problem))
            fold_grams = compute_fold_grams(problem, validator.splits, initial_w)

    def run_job(job_index: int) -> Any:
        thread_count = get_thread_count()
        job_settings = replace(settings, threads=thread_count)
        if job_index == 0:  # This job fits all rows.
            gram_expansion = fold_grams.total if fold_grams else None
            full_data = data.with_threads(thread_count)
            return compute_path(full_data, job_settings, alphas, l1_ratio, gram_expansion)
        job_settings.progress = False
        fold_index = job_index - 1
        gram_expansion = fold_grams.training[fold_index] if fold_grams else None
        fold = validator.make_fold(fold_index, data, settings, thread_count)
        path = compute_path(fold.train, job_settings, alphas, l1_ratio, gram_expansion)
        return validator.evaluate_path(path, fold)

    is_small = data.pass_cost < _MIN_PARALLEL_PASS_COST
    path, *evaluations = map_jobs(run_job, range(job_count), 1 if is_small else settings.threads)
    return path, evaluations


def _set_scores(path: Path, evaluations: list[list[Evaluation]], metric: Metric) -> float:
    """Aggregate `evaluations` into the scores of `path`, and set its best alpha indices.

    Return the best score, with the sign for which lower is better.
    """
    scores = aggregate_scores(evaluations, metric)
    path.metric = metric.name
    path.scores = scores.overall
    path.fold_scores = scores.per_fold
    path.std_errors = scores.std_errors
    signed_scores = np.nan_to_num(metric.sign * scores.overall, nan=math.inf)
    path.best_index = int(signed_scores.argmin())
    if path.std_errors is not None:
        max_1se_score = signed_scores[path.best_index] + path.std_errors[path.best_index]
        path.best_1se_index = int((signed_scores <= max_1se_score).argmax())
    return float(signed_scores[path.best_index])


def _warn_about_boundary_alpha(path: Path) -> None:
    """Warn if `path.best_index` is the first or last index of `path.alphas`."""
    best_index = path.best_index
    if len(path) == 1 or best_index not in (0, len(path) - 1) or not path.alphas[best_index]:
        return
    if best_index:
        hint = "try smaller alphas"
    else:
        hint = "try larger alphas" if path[0].coef.any() else "no column improves on a constant"
    message = f"the best alpha, {path.alphas[best_index]:.3g}, is at the edge of the grid: {hint}"
    warnings.warn(message, skip_file_prefixes=PACKAGE_PREFIXES)
