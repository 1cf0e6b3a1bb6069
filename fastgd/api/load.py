"""`load`: read a saved result, minimum or trainer, and validate its fields."""

from typing import Any

import numpy as np

from fastgd import archive
from fastgd.api.resume import CHECKPOINT_KEYS
from fastgd.api.trainer import Trainer
from fastgd.errors import check_count, check_number
from fastgd.losses import resolve_loss
from fastgd.result import Result
from fastgd.solvers.function.minimum import Minimum, build_minimum


def load(path: archive.PathLike) -> Result | Minimum | Trainer:
    """Read a model from a file. Loading runs no code from the file.

    Args:
        path: A file that a `save` method or `checkpoint=` wrote, in this or an earlier release.

    Returns:
        The `Result`, `Minimum` or `Trainer` that was saved.

    Raises:
        OSError: The file cannot be read.
        ValueError: The file is damaged, has a newer format version, or is not a fastgd file.
    """
    builders: archive.ModelBuilders = {
        "Result": _build_result,
        "Minimum": build_minimum,
        "Trainer": _build_trainer,
    }
    model = archive.load(path, builders)
    if not isinstance(model, Result | Minimum | Trainer):
        raise ValueError(
            f"{path} contains no valid model: its content has the type {type(model).__name__}"
        )
    return model


def _build_result(fields: dict[str, Any]) -> Result:
    result = Result(**fields)
    result.loss = resolve_loss(result.loss)
    _check_dtypes(result)
    _check_shapes(result)
    _check_version_3_fields(result)
    _check_version_4_fields(result)
    return result


def _build_trainer(state: dict[str, Any]) -> Trainer:
    trainer = Trainer.__new__(Trainer)
    trainer.__setstate__(state)
    return trainer


def _check_dtypes(result: Result) -> None:
    arrays = {
        "coef": result.coef,
        "intercept": np.asarray(result.intercept),
        "history": result.history,
        "times": result.times,
    }
    for name, array in arrays.items():
        if array.dtype != np.float64:
            raise ValueError(f"{name} must have the dtype float64, not {array.dtype}")
    if not isinstance(result.objective, float):
        raise ValueError(f"objective must be a float, not {result.objective!r}")


def _check_shapes(result: Result) -> None:
    coef = result.coef
    classes = result.classes
    if result.history.ndim != 1:
        raise ValueError(f"history must be 1-D, not of shape {result.history.shape}")
    if coef.ndim not in (1, 2) or np.shape(result.intercept) != coef.shape[1:]:
        raise ValueError(
            f"coef of shape {coef.shape} does not match intercept of shape "
            f"{np.shape(result.intercept)}"
        )
    output_count = np.size(result.intercept)
    if not output_count:
        raise ValueError(f"coef must have at least one output, not the shape {coef.shape}")
    if (classes is not None) != result.loss.classifies:
        raise ValueError(f"classes={classes!r} is invalid for the loss {result.loss}")
    if classes is not None and classes.shape not in ((2,), (max(output_count, 2),)):
        raise ValueError(f"classes of shape {classes.shape} does not match {output_count} outputs")
    if result.schema is not None and result.schema.feature_count != len(coef):
        raise ValueError(
            f"schema has {result.schema.feature_count} features, but coef has length {len(coef)}"
        )


def _check_version_3_fields(result: Result) -> None:
    """Raise ValueError if a field of `result` that format version 3 added is invalid."""
    if not isinstance(result.requires_offset, bool):
        raise ValueError(f"requires_offset must be a boolean, not {result.requires_offset!r}")
    if not isinstance(result.weight_name, str | None):
        raise ValueError(f"weight_name must be a string or null, not {result.weight_name!r}")
    target_names = result.target_names
    if not (
        isinstance(target_names, tuple) and all(isinstance(name, str) for name in target_names)
    ):
        raise ValueError(f"target_names must be a list of strings, not {target_names!r}")
    if len(target_names) > 1 and len(target_names) != np.size(result.intercept):
        raise ValueError(f"target_names must have one name for each output, not {target_names!r}")
    if (separated_indices := result.separated) is not None:
        is_index_array = (
            isinstance(separated_indices, np.ndarray) and separated_indices.dtype.kind in "iu"
        )
        valid_indices = np.arange(len(result.coef))
        if not (
            is_index_array
            and np.array_equal(separated_indices, np.intersect1d(separated_indices, valid_indices))
        ):
            raise ValueError(f"separated must be increasing indices below {len(result.coef)}")
    if (directions := result.separating_directions) is not None:
        column_count = len(result.coef) + 1
        if directions.dtype != np.float64 or directions.shape[1:2] != (column_count,):
            raise ValueError(f"separating_directions must be float64 with {column_count} columns")


def _check_version_4_fields(result: Result) -> None:
    """Raise ValueError if a field of `result` that format version 4 added is invalid."""
    for name, metric_values in result.metric_history.items():
        if metric_values.dtype != np.float64 or metric_values.shape != result.history.shape:
            raise ValueError(f"metric_history[{name!r}] must have a float64 for each epoch")
    if not isinstance(result.is_theta_estimated, bool):
        raise ValueError(f"is_theta_estimated must be a boolean, not {result.is_theta_estimated!r}")
    if result.best_epoch is not None:
        check_count("best_epoch", result.best_epoch)
    if result.learning_rate is not None:
        check_number("learning_rate", result.learning_rate)
    if result.checkpoint is not None and result.checkpoint.keys() != CHECKPOINT_KEYS:
        raise ValueError(f"checkpoint must have the keys {sorted(CHECKPOINT_KEYS)}")
