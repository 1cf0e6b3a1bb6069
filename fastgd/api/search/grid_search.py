"""`search`: load the data, rank the candidates and refit the best."""

import math
import numbers
from dataclasses import replace
from typing import Any, Literal, Unpack

import numpy as np

from fastgd.api.aggregation import aggregate_scores
from fastgd.api.cross_validation import CrossValidation
from fastgd.api.fit import fit, load_data
from fastgd.api.scoring import Metric, Scoring
from fastgd.api.search.grid import SHARED_SETTINGS, Candidate, Grid, expand_grid
from fastgd.api.search.table import Ranking, Row, Search
from fastgd.api.search.trials import Trial, run_trials
from fastgd.data.dataset import Dataset
from fastgd.errors import DivergenceError
from fastgd.result import Result
from fastgd.runtime.progress import apply_progress_keyword
from fastgd.runtime.thread_pool import get_thread_count
from fastgd.settings import Settings, expand_signature, normalize_settings
from fastgd.types import Features, Folds, RowValues, SearchKeywords, Targets

_DATA_SETTINGS = SHARED_SETTINGS | {"class_weight", "seed"}
_LOAD_TIME_SETTINGS = ("loss", "class_weight", "init")  # `load_data` validates or applies these.


@expand_signature(SearchKeywords)
@apply_progress_keyword
def search(
    X: Features,
    y: Targets | None = None,
    grid: Grid | None = None,
    *,
    cv: Folds | Literal["auto"] | None = "auto",
    groups: RowValues | None = None,
    scoring: Scoring = None,
    **settings: Unpack[SearchKeywords],
) -> Search:
    """Fit every combination of settings in `grid`, rank them, and refit the best on all rows.

    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0]
    >>> search(X, y, {"l2": [1.0, 0.1, 0.0]}, cv=4).best_params
    {'l2': 0.0}

    Args:
        X, y: The features and targets, in any form that `fastgd.fit` accepts.
        grid: A dict from settings of `fit`, or of an optimizer such as `learning_rate`, to lists of
            values. A list of such dicts specifies the union of their candidates.
        cv: A number of folds, shuffled by `seed` and stratified for classes; a scikit-learn
            splitter; or pairs of (training, test) row indices. None scores on `validation=` if
            that is given, and otherwise on the training rows. "auto" is None with `validation=`,
            and otherwise 5.
        groups: A label for each row. An integer `cv` keeps each group in one fold; a splitter
            receives `groups` as an argument.
        scoring: "loss", "accuracy", "r2", a scikit-learn scorer or its name, or a function of y
            and a regression's predictions or a classifier's scores. A function's direction is
            inferred by scoring exact predictions. The default is the mean loss on held-out rows,
            or the objective on training rows. If the grid has several losses it is the
            log-likelihood within one family, and otherwise accuracy or R². A scorer receives
            `sample_weight` if it accepts it, and never `class_weight`. On very small test sets it
            is applied once, to the pooled predictions.
        **settings: The keywords of `fastgd.fit` that all candidates share.

    Returns:
        The best candidate's model and settings, and the ranking of all candidates.

    Raises:
        DivergenceError: Every candidate diverged.
    """
    if grid is None:
        raise TypeError("search needs a grid, such as grid={'l2': [0.1, 0.01]}")
    if settings.get("resume") is not None:
        raise TypeError("search takes no resume, which continues one run: pass it to fit")
    keywords = normalize_settings(settings)
    candidates = expand_grid(grid, keywords)
    data_keywords = {name: keywords[name] for name in _DATA_SETTINGS if name in keywords}
    losses = [candidate.settings.loss for candidate in candidates]
    shared_settings = Settings(loss=losses[0], **data_keywords)
    # If any candidate has an explicit optimizer, a table is loaded in row-major order.
    optimizers = (candidate.settings.optimizer for candidate in candidates)
    shared_settings.optimizer = next(
        (optimizer for optimizer in optimizers if optimizer != "auto"), "auto"
    )
    if isinstance(cv, str) and cv == "auto":
        cv = 5 if shared_settings.validation is None else None

    validator = CrossValidation.from_inputs(X, y, shared_settings, losses, cv, groups, scoring)
    datasets = _load_candidate_data(X, y, shared_settings, validator.data, candidates)
    thread_count = get_thread_count(shared_settings.threads)
    trials = run_trials(validator, datasets, thread_count, shared_settings.progress)
    return _rank_and_refit_candidates(X, y, trials, validator.metric)


def _load_candidate_data(
    X: Features,
    y: Targets | None,
    shared_settings: Settings,
    data: Dataset,
    candidates: list[Candidate],
) -> dict[Candidate, Dataset]:
    """Return the data set of each of `candidates`.

    It is `data`, unless the candidate's `_LOAD_TIME_SETTINGS` differ from `shared_settings`. In
    that case, `X` and `y` are loaded again.
    """

    def make_cache_key(settings: Settings) -> tuple[Any, ...]:
        return settings.loss, id(settings.class_weight), id(settings.init)

    dataset_cache = {make_cache_key(shared_settings): (data, shared_settings)}
    datasets = {}
    for candidate in candidates:
        cache_key = make_cache_key(candidate.settings)
        if cache_key not in dataset_cache:
            overrides = {name: getattr(candidate.settings, name) for name in _LOAD_TIME_SETTINGS}
            load_settings = replace(shared_settings, **overrides)
            dataset_cache[cache_key] = load_data(X, y, load_settings)[0], load_settings
        datasets[candidate], load_settings = dataset_cache[cache_key]
        # `load_data` aligns the coefficients of `init` with a table's columns.
        candidate.settings.init = load_settings.init
    return datasets


def _rank_and_refit_candidates(
    X: Features, y: Targets | None, trials: dict[Candidate, list[Trial]], metric: Metric
) -> Search:
    """Rank the candidates in `trials` by `metric`, and refit the best that does not diverge."""
    rows_by_candidate = _make_table_rows(trials, metric)
    divergence_errors = [
        trial.error for fold_trials in trials.values() for trial in fold_trials if trial.error
    ]

    def get_sort_key(candidate: Candidate) -> tuple[bool, float]:
        signed_score = metric.sign * rows_by_candidate[candidate]["score"]
        return rows_by_candidate[candidate]["status"] == "diverged", math.inf if math.isnan(
            signed_score
        ) else signed_score

    for candidate in sorted(rows_by_candidate, key=get_sort_key):
        if rows_by_candidate[candidate]["status"] == "diverged":
            break
        try:
            best_result = _refit_candidate(X, y, candidate)
        except DivergenceError as error:
            rows_by_candidate[candidate] |= {
                "score": math.nan,
                "std": math.nan,
                "status": "diverged",
            }
            divergence_errors.append(error)
        else:
            ranked_rows = [
                rows_by_candidate[candidate]
                for candidate in sorted(rows_by_candidate, key=get_sort_key)
            ]
            return Search(best_result, Ranking(ranked_rows, metric.name))
    last_error = divergence_errors[-1]
    raise DivergenceError(
        f"Every candidate diverged. {last_error}", last_error.suggested_rate, last_error.result
    )


def _make_table_rows(trials: dict[Candidate, list[Trial]], metric: Metric) -> dict[Candidate, Row]:
    trials_by_fold = zip(*trials.values(), strict=True)
    evaluations = [[trial.evaluation for trial in fold] for fold in trials_by_fold]
    scores = aggregate_scores(evaluations, metric)
    return {
        candidate: candidate.params
        | {
            "score": float(scores.overall[candidate_index]),
            "std": float(scores.std[candidate_index]),
            "seconds": float(np.mean([trial.seconds for trial in fold_trials])),
            "status": _get_status(fold_trials),
        }
        for candidate_index, (candidate, fold_trials) in enumerate(trials.items())
    }


def _get_status(trials: list[Trial]) -> str:
    if any(trial.error for trial in trials):
        return "diverged"
    return "not converged" if any(trial.has_missed_optimum for trial in trials) else "ok"


def _refit_candidate(X: Features, y: Targets | None, candidate: Candidate) -> Result:
    """Fit `candidate` on all rows, except a `validation` fraction that it reads in each epoch."""
    keywords = candidate.keywords
    settings = candidate.settings
    if isinstance(settings.validation, numbers.Real) and not settings.observes_epochs:
        keywords = keywords | {"validation": None}
    return fit(X, y, **keywords)
