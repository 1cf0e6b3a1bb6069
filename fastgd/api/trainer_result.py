"""Build the `Result` of a `Trainer` from its learner."""

from dataclasses import replace

from fastgd.api.base_levels import apply_reference_levels
from fastgd.data.base_levels import find_reference_indices
from fastgd.data.data_shape import DataShape
from fastgd.data.input_spec import InputSpec
from fastgd.data.schema import Schema
from fastgd.data.vocabulary import Vocabulary
from fastgd.result import Result, set_input_spec
from fastgd.solvers.history import History
from fastgd.solvers.online.learner import Learner
from fastgd.solvers.setup import check_reference_levels


def make_result(
    learner: Learner,
    vocabulary: Vocabulary | None,
    input_spec: InputSpec,
    history: History,
    row_count: int,
) -> Result:
    """Return the model of `learner` after `row_count` rows, with the features of `vocabulary`.

    `input_spec` describes the stream's arguments, and `history` contains each chunk's loss.
    """
    learner.roll_back_failed_chunk()
    settings = learner.settings
    w, fallback_description = learner.compute_model()
    stop_reason = f"learned {row_count:,} rows in {learner.counts['chunk_count']:,.0f} chunks"
    if fallback_description:
        stop_reason += f"; reports a fallback: {fallback_description}"
    parameters = learner.space.to_user_parameters(w)
    schema, column_indices = vocabulary.get_sorted_schema() if vocabulary else (None, None)
    data_shape = _make_data_shape(learner, schema)
    result = Result(
        coef=parameters[:-1] if column_indices is None else parameters[column_indices],
        intercept=parameters[-1].copy() if w.ndim > 1 else float(parameters[-1]),
        loss=settings.loss,
        classes=data_shape.classes,
        objective=history[-1] + learner.space.compute_penalty(w),
        converged=False,
        stop_reason=stop_reason,
        history=history.objectives,
        times=history.times,
        schema=schema,
        solver=learner.name,
        passes=1,
        l1=float(settings.l1),
        l2=float(settings.l2 or 0),
        penalty_scale=settings.get_penalty_scale(data_shape),
    )
    set_input_spec(result, input_spec)
    return apply_reference_levels(result, data_shape, settings) if settings.base else result


def check_feature_settings(learner: Learner, vocabulary: Vocabulary) -> None:
    """Validate `base` and `penalty_scale` for `vocabulary`, so that `make_result` cannot fail."""
    settings = learner.settings
    if settings.base or settings.penalty_scale is not None:
        data_shape = _make_data_shape(learner, vocabulary.get_sorted_schema()[0])
        find_reference_indices(data_shape.schema, settings.base, is_stream=True)
        check_reference_levels(data_shape, settings)
        settings.get_penalty_scale(data_shape)


def _make_data_shape(learner: Learner, schema: Schema | None) -> DataShape:
    """Return the data shape of `learner`, with the features of `schema`."""
    return replace(
        learner.space.data,
        column_count=schema.feature_count if schema else learner.column_count,
        schema=schema,
    )
