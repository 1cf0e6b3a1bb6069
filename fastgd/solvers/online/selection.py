"""Select and construct the learner for a stream's settings and shape."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastgd.data.data_shape import MAX_PARAMETERS, DataShape
from fastgd.data.vocabulary import Vocabulary
from fastgd.jit.memory import PADDING_MULTIPLE
from fastgd.objective.parameter_space import ParameterSpace
from fastgd.optimizers import Optimizer
from fastgd.settings import Settings
from fastgd.solvers.online.ftrl import FtrlLearner
from fastgd.solvers.online.learner import Learner
from fastgd.solvers.online.level_penalties import LevelPenalties
from fastgd.solvers.online.newton import NewtonLearner
from fastgd.solvers.online.optimizer import OptimizerLearner

# The Newton learner's limit, summed over outputs. A row costs about one multiplication per entry.
_MAX_HESSIAN_ENTRIES = 320_000
_DENSE_CAPACITY_RATIO = 1.25  # The capacity of a dense learner that grows, per required column.


class StreamShape(NamedTuple):
    """The dimensions and the storage of a learner's rows."""

    column_count: int
    output_count: int
    is_sparse: bool


def make_learner(
    settings: Settings,
    stream_shape: StreamShape,
    classes: np.ndarray | None,
    vocabulary: Vocabulary | None,
) -> Learner:
    """Return a new learner for `settings` and `stream_shape`, without compiling a kernel."""
    level_penalties = None
    if vocabulary and vocabulary.initial_schema.has_levels and _has_per_column_penalty(settings):
        level_penalties = LevelPenalties(settings, vocabulary)
    space = _make_parameter_space(settings, stream_shape, classes, vocabulary, level_penalties)
    learner = _construct_learner(settings, stream_shape, space)
    learner.level_penalties = level_penalties
    return learner


def assign_level_penalties(learner: Learner, vocabulary: Vocabulary, min_column_index: int) -> bool:
    """Set the penalties of `learner` for the levels of `vocabulary` from `min_column_index`.

    Return False if those levels require a new learner.
    """
    if learner.level_penalties is None:
        return True
    new_penalties = learner.level_penalties.find_new_penalties(vocabulary, min_column_index)
    for column_indices, penalty_values in new_penalties or ():
        learner.set_column_penalties(column_indices, penalty_values)
    return new_penalties is not None


def _construct_learner(
    settings: Settings, stream_shape: StreamShape, space: ParameterSpace
) -> Learner:
    """Return an instance on `space` of the learner class for `settings` and `stream_shape`."""
    if isinstance(settings.optimizer, Optimizer):
        return OptimizerLearner(space, settings)
    if stream_shape.column_count <= _compute_max_newton_columns(stream_shape.output_count):
        return NewtonLearner(space, settings)
    if stream_shape.is_sparse:
        return FtrlLearner(space, settings)
    return OptimizerLearner(space, settings)


def _compute_max_newton_columns(output_count: int) -> int:
    """Return the maximum column count whose padded Hessians fit in `_MAX_HESSIAN_ENTRIES`."""
    max_width = math.isqrt(_MAX_HESSIAN_ENTRIES // output_count)
    return max_width - max_width % PADDING_MULTIPLE - 1


def compute_column_capacity(vocabulary: Vocabulary, learner: Learner | None, row_count: int) -> int:
    """Return the column capacity that `vocabulary` requires, starting from that of `learner`.

    Unused columns add no time to a sparse learner's steps, so its capacity doubles to amortize
    resizing. A dense learner gets extra capacity only for a chunk whose `row_count` is 1.
    """
    required_column_count = vocabulary.column_count
    if learner is None:
        return required_column_count
    if required_column_count <= learner.column_count:
        return learner.column_count
    level_penalties = learner.level_penalties
    if not learner.is_sparse and row_count == 1 and not level_penalties:
        capacity = int(_DENSE_CAPACITY_RATIO * required_column_count)
        max_capacity = _compute_max_newton_columns(learner.output_count)
        return max(min(capacity, max_capacity), required_column_count)
    if not learner.is_sparse or (level_penalties and not level_penalties.values_by_term):
        return required_column_count
    return max(
        min(2 * required_column_count, MAX_PARAMETERS // learner.output_count),
        required_column_count,
    )


def _has_per_column_penalty(settings: Settings) -> bool:
    bounds = () if settings.bounds is None else settings.bounds
    return (
        settings.penalty_scale is not None
        or isinstance(bounds, Mapping)
        or any(map(np.ndim, bounds))
    )


def _make_parameter_space(
    settings: Settings,
    stream_shape: StreamShape,
    classes: np.ndarray | None,
    vocabulary: Vocabulary | None,
    level_penalties: LevelPenalties | None,
) -> ParameterSpace:
    """Return the `ParameterSpace` for `stream_shape`, with the loss and penalty of `settings`."""
    data_shape = DataShape(
        column_count=stream_shape.column_count,
        output_count=stream_shape.output_count,
        is_sparse=stream_shape.is_sparse,
        classes=classes,
    )
    if vocabulary and _has_per_column_penalty(settings):
        schema, column_indices = vocabulary.get_sorted_schema()
        feature_count = schema.feature_count
        penalty = settings.make_penalty(
            replace(data_shape, column_count=feature_count, schema=schema)
        )
        if level_penalties:  # Convert from the schema's order to the learner's.
            penalty = penalty.take_columns(column_indices.argsort())
            penalty = level_penalties.pad_penalty(penalty, feature_count, data_shape.column_count)
    else:
        penalty = settings.make_penalty(data_shape)
    return ParameterSpace.from_data(data_shape, settings.loss, penalty, settings.intercept)
