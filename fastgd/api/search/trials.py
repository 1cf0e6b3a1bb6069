"""Fit and evaluate each candidate of a search on each fold."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numba.core.event import install_recorder

from fastgd.api.aggregation import Evaluation
from fastgd.api.cross_validation import CrossValidation
from fastgd.api.fit import fit_dataset
from fastgd.api.path_fitting import compute_path
from fastgd.api.search.grid import Candidate, get_path_prefix, group_into_chains
from fastgd.data import splits
from fastgd.data.dataset import Dataset
from fastgd.errors import SEPARATED_REASON, DivergenceError
from fastgd.result import Result
from fastgd.runtime.jobs import map_jobs
from fastgd.runtime.progress import Progress
from fastgd.runtime.thread_pool import check_cancelled, get_thread_count, use_thread_count
from fastgd.settings import Settings


class Trial(NamedTuple):
    """The evaluation and fit time of one candidate on one fold."""

    candidate: Candidate
    evaluation: Evaluation
    seconds: float
    has_missed_optimum: bool = False
    error: DivergenceError | None = None


def run_trials(
    validator: CrossValidation,
    datasets: dict[Candidate, Dataset],
    thread_count: int,
    should_show_progress: bool | None,
) -> dict[Candidate, list[Trial]]:
    """Return each candidate's trials in fold order.

    `datasets` maps each candidate to its data set before the split into folds.
    """
    fold_indices = range(len(validator.splits))
    jobs = [(chain, i) for chain in group_into_chains(list(datasets)) for i in fold_indices]
    progress = Progress(should_show_progress, len(datasets) * len(fold_indices), "fit")
    progress_lock = threading.Lock()
    trial_count = 0

    def run_job(job: tuple[list[Candidate], int]) -> list[Trial]:
        nonlocal trial_count
        chain, fold_index = job
        job_trials = []
        data = datasets[chain[0]]
        for trial in _fit_chain(validator, data, chain, fold_index, get_thread_count()):
            check_cancelled()
            job_trials.append(trial)
            with progress_lock:
                trial_count += 1
                progress.update(trial_count, trial.evaluation.score, validator.metric.name)
        return job_trials

    trials: dict[Candidate, list[Trial]] = {candidate: [] for candidate in datasets}
    with progress:
        if validator.data.is_in_memory:
            trials_by_job = map_jobs(run_job, jobs, thread_count)
        else:  # Each pass reads chunks on all threads, so concurrent jobs would only add buffers.
            with use_thread_count(thread_count):
                trials_by_job = list(map(run_job, jobs))
    for trial in itertools.chain.from_iterable(trials_by_job):
        trials[trial.candidate].append(trial)
    return trials


def _fit_chain(
    validator: CrossValidation,
    data: Dataset,
    chain: list[Candidate],
    fold_index: int,
    thread_count: int,
) -> Iterator[Trial]:
    """Yield a trial on fold `fold_index` of `data` for each candidate in `chain`.

    The prefix with a constant `l1_ratio` is fitted by `compute_path`. Each remaining candidate is
    warm-started from the previous result.
    """
    chain_settings = chain[0].settings
    fold = validator.make_fold(fold_index, data, chain_settings, thread_count)
    warm_start = chain_settings.init
    validation_data = validator.validation if chain_settings.observes_epochs else None
    if fold.train.output_count < data.output_count:  # The training rows lack a class.
        warm_start = None
        validation_data = validation_data and splits.select_classes(
            validation_data, fold.train.classes
        )
    # Only the refit writes a checkpoint.
    overrides: dict[str, Any] = {"threads": thread_count, "progress": False, "checkpoint": None}

    if path_candidates := get_path_prefix(chain):
        settings = replace(chain_settings, init=None, **overrides)
        alphas = np.array([candidate.alpha for candidate in path_candidates], float)
        l1_ratio = settings.l1 / alphas[0]
        path, elapsed_seconds = _measure_call_duration(
            compute_path, fold.train, settings, alphas, l1_ratio
        )
        evaluations = validator.evaluate_path(path, fold)
        for candidate, result, evaluation in zip(path_candidates, path, evaluations, strict=True):
            yield Trial(candidate, evaluation, elapsed_seconds / len(path), not result.converged)
        warm_start = path[-1]
    for candidate in chain[len(path_candidates) :]:
        settings = replace(candidate.settings, init=warm_start, **overrides)
        result, elapsed_seconds = _measure_call_duration(
            _try_fit_dataset, fold.train, validation_data, settings
        )
        if isinstance(result, DivergenceError):
            yield Trial(
                candidate, validator.evaluate_result(None, fold), elapsed_seconds, error=result
            )
            continue
        warm_start = result
        is_solved = result.converged or result.stop_reason == SEPARATED_REASON
        has_missed_optimum = candidate.runs_to_optimum and not is_solved
        yield Trial(
            candidate, validator.evaluate_result(result, fold), elapsed_seconds, has_missed_optimum
        )


def _try_fit_dataset(
    train_data: Dataset, validation_data: Dataset | None, settings: Settings
) -> Result | DivergenceError:
    try:
        return fit_dataset(train_data, validation_data, settings, time.perf_counter())
    except DivergenceError as error:
        return error.with_traceback(None)  # The traceback would retain the fit's arrays.


def _measure_call_duration(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """Return `function(*args)` and its duration in seconds, retrying if compilation delayed it."""
    for _ in range(3):
        with install_recorder("numba:compiler_lock") as recorder:
            start_time = time.perf_counter()
            result = function(*args)
            elapsed_seconds = time.perf_counter() - start_time
        if (
            not recorder.buffer
            or recorder.buffer[-1][0] - recorder.buffer[0][0] < elapsed_seconds / 10
        ):
            break
    return result, elapsed_seconds
