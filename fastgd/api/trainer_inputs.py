"""Validate the settings and chunks of a `Trainer`, and infer its classes and initial schema."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from fastgd.data import targets
from fastgd.data.column_types import get_library_name
from fastgd.data.columns import uses_standard_deviations
from fastgd.data.hashing import Hashed, make_hashed_terms
from fastgd.data.inputs import Inputs
from fastgd.data.loading import is_chunked
from fastgd.data.schema import DEFAULT_ENCODING, Schema
from fastgd.data.tables import is_table
from fastgd.data.terms import Term
from fastgd.data.validation import count_rows, is_dask
from fastgd.data.warm_start import extend_terms
from fastgd.device.errors import reject_device_array
from fastgd.losses import EstimatedNegativeBinomial, Loss, NegativeBinomial
from fastgd.schedules import requires_epochs
from fastgd.settings import Settings


def check_stream_settings(settings: Settings) -> None:
    """Raise ValueError if `settings` requires a pass over all rows before training."""
    if isinstance(settings.class_weight, str):
        raise ValueError(
            f"class_weight={settings.class_weight!r} needs the class counts of all rows, which "
            "are unknown for a stream: give class_weight a dict"
        )
    if uses_standard_deviations(settings.penalty_scale):
        raise ValueError(
            'penalty_scale="std" needs all rows before training, so Trainer does not support it: '
            "pass an array, or a dict by column name"
        )
    if getattr(settings.optimizer, "is_variance_reduced", False):
        raise ValueError(
            f"{type(settings.optimizer).__name__} corrects each gradient by the mean gradient of "
            "all rows, which a stream does not have: use fit, or an optimizer such as fastgd.SGD()"
        )
    schedule = getattr(settings.optimizer, "learning_rate", None)
    if requires_epochs(schedule):
        raise ValueError(
            f"learning_rate={schedule} depends on the epochs of a run, and a stream has none: "
            "use a schedule with explicit steps, such as Cosine(0.01, steps=10_000)"
        )


def resolve_stream_loss(settings: Settings) -> Loss:
    """Return `settings.loss`, or for "negative_binomial" the loss of the result `settings.init`."""
    if not isinstance(settings.loss, EstimatedNegativeBinomial):
        return settings.loss
    initial_loss = getattr(settings.init, "loss", None)
    if type(initial_loss) is not NegativeBinomial:
        raise ValueError(
            'loss="negative_binomial" estimates theta from all rows, which are unknown for a '
            "stream: pass fastgd.losses.NegativeBinomial(theta), or fit the first rows with "
            "fastgd.fit and pass the result as init"
        )
    return initial_loss


def check_single_chunk(X: Any) -> None:
    """Raise TypeError if `X` is a collection of chunks, other than a Dask array."""
    if type(X) is not np.ndarray and not get_library_name(X.__class__):
        reject_device_array(X, "Trainer.partial_fit")
    if is_dask(X) and hasattr(type(X), "iloc"):
        raise TypeError(
            "X is a Dask frame, but partial_fit takes one chunk in memory. Pass "
            "partition.compute() for each partition in X.partitions, or pass X to fastgd.fit"
        )
    if is_chunked(X) and not is_dask(X):
        raise TypeError(
            f"X is a {type(X).__name__} of chunks, but partial_fit takes one chunk in memory. "
            "Call it for each chunk, or pass a re-iterable X to fastgd.fit"
        )


def is_empty_chunk(inputs: Inputs) -> bool:
    """Return whether `inputs` has no rows, or only rows with a `sample_weight` of 0."""
    if not isinstance(inputs.X, Sized):
        return False
    row_count = count_rows(inputs.X)
    if inputs.sample_weight is not None and row_count:
        return not inputs.validate_weights().any()
    return not row_count and not (inputs.y is not None and len(inputs.y))


def validate_declared_classes(classes: Any, loss: Loss) -> np.ndarray | None:
    """Return the `classes` argument as an array in the order of the outputs, or None."""
    if classes is None:
        return None
    if not loss.classifies:
        raise ValueError(f"classes needs a classification loss, such as 'logistic', not {loss}")
    labels = classes if hasattr(classes, "__array__") else list(classes)
    unique_labels = targets.find_unique_labels(targets.convert_to_labels(labels, len(labels)))
    if len(unique_labels) < 2:
        raise ValueError(f"classes must contain at least two labels, not {unique_labels.tolist()}")
    declared_order = targets.get_declared_order(classes)
    ordered_classes = targets.find_classes(unique_labels, loss, order=declared_order)
    targets.check_classes(ordered_classes, loss)
    return ordered_classes


def infer_classes(inputs: Inputs, loss: Loss) -> np.ndarray:
    """Return the classes that occur in `inputs`, the first chunk of the stream."""
    inputs.check_target()
    labels = targets.convert_to_labels(inputs.y, count_rows(inputs.X))
    classes = targets.find_classes(labels, loss, order=targets.get_declared_order(inputs.y))
    if len(classes) < 2:
        raise ValueError(
            f"the first chunk has only one class, {classes.tolist()}: pass all labels in classes="
        )
    targets.check_classes(classes, loss)
    return classes


def make_initial_schema(
    inputs: Inputs,
    offset_names: tuple[str, ...],
    init_schema: Schema | None,
    settings: Settings,
    hash_bits: int | None,
) -> Schema | None:
    """Return the schema of a stream whose first chunk is `inputs`, or None for arrays.

    `init_schema` is the schema of the `init` model, or None. `settings` may add terms to it.
    """
    if init_schema:
        terms = _extend_init_terms(init_schema, inputs, settings, hash_bits)
        return Schema(terms, offset_names or init_schema.offset)
    if hash_bits and not is_table(inputs.X):
        raise ValueError("hash_bits needs X to be a table, such as pandas.DataFrame(X)")
    schema = Schema.from_table(
        inputs.X,
        settings.encoding,
        inputs.validate_weights(),
        offset_names,
        is_stream=True,
        is_hashed=bool(hash_bits),
    )
    if schema and hash_bits:
        return Schema(make_hashed_terms(schema.terms, hash_bits), offset_names)
    return schema


def get_hash_bits(schema: Schema | None) -> int | None:
    """Return the `hash_bits` of the hashed term in `schema`, or None if it has none."""
    terms = schema.terms if schema else ()
    return next((term.bits for term in terms if isinstance(term, Hashed)), None)


def _extend_init_terms(
    init_schema: Schema, inputs: Inputs, settings: Settings, hash_bits: int | None
) -> Sequence[Term]:
    """Return the terms of `init_schema`, extended by the encoding keywords of `settings`."""
    init_hash_bits = get_hash_bits(init_schema)
    hash_bits = hash_bits or init_hash_bits
    if hash_bits != init_hash_bits and (init_hash_bits or init_schema.has_levels):
        raise ValueError(
            f"hash_bits={hash_bits} requires an init that has no levels, or whose levels were "
            "hashed with the same hash_bits"
        )
    encoding = settings.encoding
    should_keep_crosses = settings.crosses is None
    if encoding == DEFAULT_ENCODING and should_keep_crosses:
        return init_schema.terms
    terms = extend_terms(
        init_schema, encoding, should_keep_crosses, inputs.X, inputs.validate_weights()
    )
    should_hash_by_value = all(
        term.by_value for term in init_schema.terms if isinstance(term, Hashed)
    )
    return make_hashed_terms(terms, hash_bits, should_hash_by_value) if hash_bits else terms
