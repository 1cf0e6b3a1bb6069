"""The settings and the data description in a `Result.checkpoint`, and their checks on `resume`.

A checkpoint is a dict, whose keys are part of the file format.
"""

import numbers
import warnings
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from fastgd import archive
from fastgd.data.dataset import Dataset
from fastgd.data.unseen_levels import PACKAGE_PREFIXES
from fastgd.errors import check_count
from fastgd.losses import EstimatedNegativeBinomial, resolve_loss
from fastgd.optimizers import Optimizer
from fastgd.result import Result
from fastgd.settings import Settings
from fastgd.stopping import Criterion, find_early_stopping

CHECKPOINT_KEYS = frozenset(
    {
        "settings",  # The keywords of `fit`.
        "unsaved",  # The names of the keywords that "settings" omits, and that `resume` requires.
        "has_stop_function",  # Whether "settings" omits a function in `stop`.
        "monitored",  # The metrics, and the one that determines the best epoch.
        "data",  # The shape and storage of the data.
        "is_saved",  # Whether files and pickles include the checkpoint.
        "has_met_criterion",
        "state",  # See `make_checkpoint`.
    }
)
# These settings do not affect the model, so each call supplies its own.
_PER_CALL_SETTINGS = ("callback", "checkpoint", "resume", "progress", "threads")
_ROW_SETTINGS = ("sample_weight", "offset", "validation")  # Their values may be rows of data.
_EXCLUDED_FIELDS = (
    *_PER_CALL_SETTINGS,
    *(field.name for field in fields(Settings) if not field.init),
)
_REPLACEABLE_SETTINGS = ("epochs", "stop", "metrics", "init")  # `resume` does not compare these.


def make_run_description(
    data: Dataset, validation: Dataset | None, settings: Settings
) -> dict[str, Any]:
    """Return the entries of a checkpoint that are the same for every epoch of a run."""
    keywords = vars(settings).copy()
    for name in _EXCLUDED_FIELDS:
        keywords.pop(name, None)
    keywords["stop"] = tuple([stop for stop in settings.stop if isinstance(stop, Criterion)])
    if isinstance(settings.init, Result):
        keywords["init"] = replace(settings.init, checkpoint=None, path=None)
    unsaved_names = [name for name in _ROW_SETTINGS if _contains_rows(keywords[name])]
    if settings.checkpoint is not None:
        unsaved_names += [
            name
            for name, value in keywords.items()
            if name not in unsaved_names and not archive.can_store(value)
        ]
    for name in unsaved_names:
        del keywords[name]
    return {
        "settings": keywords,
        "unsaved": tuple(unsaved_names),
        "has_stop_function": len(keywords.get("stop", ())) < len(settings.stop),
        "monitored": _describe_monitoring(settings),
        "data": _describe_data(data, validation),
        "is_saved": settings.checkpoint is not None,
    }


def make_checkpoint(
    run_description: dict[str, Any], has_met_criterion: bool, state: dict[str, Any] | None
) -> dict[str, Any]:
    """Return a `Result.checkpoint`.

    Args:
        run_description: The result of `make_run_description`.
        has_met_criterion: Whether a stopping criterion ended the run.
        state: The states of the "driver" and the "solver". None makes `resume` repeat the epochs.
    """
    return run_description | {"has_met_criterion": has_met_criterion, "state": state}


def restore_settings(keywords: Mapping[str, Any]) -> Settings:
    """Return the settings of the run `keywords["resume"]`, updated with the caller's `keywords`.

    Raises:
        TypeError: `resume` is not a result, or a setting that it could not store is missing.
        ValueError: `resume` has no checkpoint, or one of `keywords` contradicts it.
    """
    resume = keywords["resume"]
    checkpoint = _get_checkpoint(resume)
    saved_keywords = checkpoint["settings"]
    if missing_names := [name for name in checkpoint["unsaved"] if keywords.get(name) is None]:
        raise TypeError(
            f"a checkpoint stores no functions or rows of data, so resume needs the same "
            f"{', '.join(f'{name}=' for name in missing_names)} again"
        )
    passed_loss = resolve_loss(keywords.get("loss", resume.loss))
    if resume.is_theta_estimated and isinstance(passed_loss, EstimatedNegativeBinomial):
        keywords = {**keywords, "loss": resume.loss}  # The run continues with its estimate.
    merged_keywords = {**saved_keywords, **keywords, "epochs": saved_keywords["epochs"]}
    if keywords.get("init") is not None and saved_keywords.get("init", True) is None:
        raise ValueError("resume continues a run that had no init: pass only one of the two")
    merged_keywords["init"] = saved_keywords.get("init", keywords.get("init"))
    if keywords.get("epochs") is not None:
        check_count("epochs", keywords["epochs"])
        merged_keywords["epochs"] = resume.epochs + keywords["epochs"]
    settings = Settings.from_keywords(merged_keywords.pop("loss"), merged_keywords)
    settings.is_extended = keywords.get("epochs") is not None
    settings.is_theta_estimated = resume.is_theta_estimated
    for name in sorted(keywords.keys() & saved_keywords.keys() - set(_REPLACEABLE_SETTINGS)):
        _check_setting(name, getattr(settings, name), checkpoint)
    if checkpoint["state"] and type(settings.optimizer).__name__ != resume.solver:
        raise ValueError(
            f"resume has the state of {resume.solver}, not of optimizer={settings.optimizer!r}"
        )
    if (monitored := _describe_monitoring(settings)) != checkpoint["monitored"]:
        raise ValueError(
            f"resume needs the saved run's metrics and early stopping, {checkpoint['monitored']}, "
            f"not {monitored}"
        )
    is_stop_dropped = checkpoint["has_stop_function"] and "stop" not in keywords
    if is_stop_dropped and not checkpoint["has_met_criterion"]:
        warnings.warn(
            "a checkpoint stores no functions, so the run continues without those in stop=. "
            "Pass stop= again to keep them",
            skip_file_prefixes=PACKAGE_PREFIXES,
        )
    return settings


def check_resumed_data(resume: Result, data: Dataset, validation: Dataset | None) -> None:
    """Raise ValueError unless `data` and `validation` have the shape on which `resume` ran."""
    saved_description = _get_checkpoint(resume)["data"]
    for name, value in _describe_data(data, validation).items():
        if value != saved_description[name]:
            raise ValueError(
                f"resume needs data of the same shape: its training data had "
                f"{name}={saved_description[name]!r}, not {value!r}. To start a new run from its "
                "model, pass it as init="
            )
    if not np.array_equal(resume.classes, data.classes):  # type: ignore[arg-type]
        raise ValueError(f"resume has the classes {resume.classes}, but y has {data.classes}")
    if resume.schema and data.schema and resume.features != data.schema.features:
        saved_name, name = next(
            names
            for names in zip(resume.schema.features, data.schema.features, strict=True)
            if names[0] != names[1]
        )
        raise ValueError(
            f"resume needs the same features in the same order: X has {name!r} instead of "
            f"{saved_name!r}"
        )


def _get_checkpoint(resume: Result) -> dict[str, Any]:
    """Return `resume.checkpoint`, or raise an error that names the reason for its absence."""
    if not isinstance(resume, Result):
        raise TypeError(
            "resume must be a result of fit, such as fastgd.load(path), "
            f"not {type(resume).__name__}"
        )
    if resume.checkpoint is None:
        raise ValueError(
            "resume has no checkpoint: a saved result, or one of optimizer='auto', has one only "
            "if fit had checkpoint=. To start a new run from its model, pass it as init="
        )
    return resume.checkpoint


def _check_setting(name: str, value: Any, checkpoint: dict[str, Any]) -> None:
    """Raise ValueError if `value` differs from the setting `name` in `checkpoint`.

    An explicit learning rate may replace another, unless the earlier epochs must be repeated.
    """
    saved_value = checkpoint["settings"][name]
    compared_value = value
    has_explicit_rates = all(
        isinstance(optimizer, Optimizer) and optimizer.learning_rate is not None
        for optimizer in (value, saved_value)
    )
    if has_explicit_rates and checkpoint["state"] is not None:
        compared_value = replace(value, learning_rate=saved_value.learning_rate)
    is_equal_optimizer = isinstance(value, Optimizer) and compared_value == saved_value
    if not (is_equal_optimizer or archive.is_equal(compared_value, saved_value)):
        raise ValueError(
            f"resume continues a run with {name}={saved_value!r}, not {value!r}: omit {name}, or "
            "start a new run from the model with init="
        )


def _contains_rows(setting_value: Any) -> bool:
    """Return whether `setting_value` is neither None, a number, nor names of columns."""
    if setting_value is None or isinstance(setting_value, str | numbers.Real):
        return False
    is_sequence = isinstance(setting_value, list | tuple)
    return not (is_sequence and all(isinstance(item, str) for item in setting_value))


def _describe_monitoring(settings: Settings) -> dict[str, Any]:
    """Return the names of the metrics, and the one that determines `best_epoch` with its mode."""
    criterion = find_early_stopping(settings.stop)
    return {
        "metrics": tuple(sorted(settings.metrics)),
        "metric": criterion and criterion.metric,
        "mode": criterion and criterion.mode,
    }


def _describe_data(data: Dataset, validation: Dataset | None) -> dict[str, Any]:
    """Return the shape of `data` and `validation`, and the storage, which determines the state."""
    location = "in memory" if data.is_on_host else "on a device"
    if not data.is_in_memory:
        location = "in Dask" if data.source.is_remote else "in chunks"
    return {
        "row_count": data.row_count,
        "column_count": data.column_count,
        "output_count": data.output_count,
        "validation_row_count": validation.row_count if validation else 0,
        "storage": f"{'sparse' if data.is_sparse else 'dense'} {location}",
    }
