"""Convert a `Trainer` to and from the dictionary that files and pickles store.

Every string key in this module is part of the file format. `api.migrations` converts the
dictionaries of earlier format versions.
"""

import copy
from typing import Any, NamedTuple

import numpy as np

from fastgd import archive
from fastgd.api.migrations import migrate_learner_arrays, migrate_trainer_state
from fastgd.data.vocabulary import Vocabulary
from fastgd.result import Result
from fastgd.settings import Settings
from fastgd.solvers.online.learner import Learner
from fastgd.solvers.online.selection import StreamShape, make_learner
from fastgd.solvers.online.state_transfer import restore_arrays

# The fields of `Settings` that a trainer accepts and saves.
SETTING_NAMES = (
    "loss",
    "optimizer",
    "l2",
    "l1",
    "penalty_scale",
    "bounds",
    "intercept",
    "class_weight",
    "categorical",
    "crosses",
    "missing",
    "base",
    "init",
    "batch_size",
    "order",
    "standardize",
    "average",
    "clip_norm",
    "seed",
)


class StreamTotals(NamedTuple):
    """Sums over all processed chunks. The tuple is immutable, so reads need no lock."""

    row_count: int = 0
    loss_sum: float = 0.0  # The weighted sum of progressive losses.
    weight_sum: float = 0.0  # The total weight of the rows in `loss_sum`.


class FittedState(NamedTuple):
    """The state of a trainer that has processed at least one chunk."""

    result: Result
    totals: StreamTotals
    learner: Learner
    vocabulary: Vocabulary | None


def serialize_state(
    settings: Settings,
    hash_bits: int | None,
    classes: np.ndarray | None,
    fitted_state: FittedState | None,
) -> dict[str, Any]:
    """Return a trainer's `settings`, `hash_bits`, `classes` and `fitted_state` as a dictionary.

    `fitted_state` is None before the first chunk. The learner's arrays are copied.
    """
    keywords = {name: getattr(settings, name) for name in SETTING_NAMES}
    state: dict[str, Any] = {
        "settings": keywords | {"hash_bits": hash_bits},
        "version": archive.VERSION,
        "classes": classes,
        "result": None,
    }
    if fitted_state is None:
        return state
    result, totals, learner, vocabulary = fitted_state
    return state | {
        "result": result,
        "totals": (totals.row_count, totals.loss_sum, totals.weight_sum),
        "places": vocabulary.get_sorted_schema()[1] if vocabulary else None,
        "columns": learner.column_count,
        "sparse": learner.is_sparse,
        "memory": {name: array.copy() for name, array in learner.state_arrays.items()},
    }


def copy_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return a deep copy of a saved `state`, whose arrays joblib may have memory-mapped.

    The learner's arrays are not copied here, because `restore_arrays` copies them.
    """
    return copy.deepcopy(state | {"memory": None}) | {"memory": state.get("memory")}


def restore_fitted_state(state: dict[str, Any], settings: Settings) -> FittedState:
    """Rebuild the learner and the vocabulary of a saved `state` whose "result" is not None."""
    state = migrate_trainer_state(state)
    result: Result = state["result"]
    vocabulary = _restore_vocabulary(result, state["places"], state["columns"])
    stream_shape = StreamShape(state["columns"], np.size(result.intercept), bool(state["sparse"]))
    learner = make_learner(settings, stream_shape, result.classes, vocabulary)
    restore_arrays(learner, migrate_learner_arrays(state, learner))
    row_count, loss_sum, weight_sum = state["totals"]
    totals = StreamTotals(int(row_count), float(loss_sum), float(weight_sum))
    return FittedState(result, totals, learner, vocabulary)


def _restore_vocabulary(
    result: Result, column_indices: Any, column_count: int
) -> Vocabulary | None:
    """Return the vocabulary of a saved trainer's `result`, or None if `result.schema` is None.

    `column_indices` and `column_count` are validated, because kernels have no bounds checks.
    """
    feature_count = len(result.coef)
    has_levels = result.schema is not None and result.schema.has_levels
    max_column_count = 2 * feature_count if has_levels else feature_count
    if not feature_count <= column_count <= max_column_count:
        raise ValueError(
            f"saved field 'columns' must be from {feature_count} to {max_column_count}, "
            f"not {column_count}"
        )
    requires_indices = column_indices is not None or column_count > feature_count
    if requires_indices and not np.array_equal(np.sort(column_indices), np.arange(feature_count)):
        raise ValueError(f"saved field 'places' must be a permutation of range({feature_count})")
    return Vocabulary(result.schema, column_indices) if result.schema else None
