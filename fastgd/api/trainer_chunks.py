"""Encode a chunk of a `Trainer`, and select the vocabulary and the learner that it needs."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastgd.api import trainer_inputs
from fastgd.data.base_levels import find_reference_indices
from fastgd.data.block import Block
from fastgd.data.dataset import count_outputs
from fastgd.data.inputs import Inputs, make_block
from fastgd.data.schema import Schema
from fastgd.data.unknown_types import resolve_unknown_types
from fastgd.data.validation import check_finite, count_rows
from fastgd.data.vocabulary import Vocabulary
from fastgd.result import Result
from fastgd.settings import Settings
from fastgd.solvers.online.learner import Learner
from fastgd.solvers.online.selection import (
    StreamShape,
    assign_level_penalties,
    compute_column_capacity,
    make_learner,
)
from fastgd.solvers.online.state_transfer import pad_coefficients, resume_from_learner


class ChunkPreparer(NamedTuple):
    """A trainer's state before a chunk. `learner` and `vocabulary` are None before the first."""

    settings: Settings
    classes: np.ndarray | None  # Includes the classes that the first chunk determines.
    learner: Learner | None
    vocabulary: Vocabulary | None  # None unless the chunks are tables.

    def select_vocabulary(
        self,
        inputs: Inputs,
        offset_names: tuple[str, ...],
        schema: Schema | None,
        hash_bits: int | None,
    ) -> Vocabulary | None:
        """Return the vocabulary for the chunk `inputs`, whose offsets were in `offset_names`.

        A new one is created for the first chunk, from `hash_bits` and any `schema` of `init`, and
        when `inputs` determines an unknown column type.
        """
        vocabulary = self.vocabulary
        if not self.learner:
            schema = trainer_inputs.make_initial_schema(
                inputs, offset_names, schema, self.settings, hash_bits
            )
            find_reference_indices(schema, self.settings.base, is_stream=True)  # Validates `base`.
            vocabulary = Vocabulary(schema) if schema else None
        if vocabulary and vocabulary.initial_schema.unknown_terms:
            hash_bits = hash_bits or trainer_inputs.get_hash_bits(vocabulary.initial_schema)
            vocabulary = resolve_unknown_types(
                vocabulary, inputs.X, inputs.validate_weights(), hash_bits
            )
            if not self.learner:  # The coefficients of `init` are in the schema's order.
                vocabulary = Vocabulary(vocabulary.initial_schema)
        return vocabulary

    def encode_chunk(self, inputs: Inputs, vocabulary: Vocabulary | None) -> Block:
        """Return `inputs` as a validated block, and add any new levels to `vocabulary`."""
        if vocabulary and vocabulary.initial_schema.has_levels:
            get_capacity = functools.partial(
                compute_column_capacity, vocabulary, self.learner, count_rows(inputs.X)
            )
            X = vocabulary.encode(inputs.X, inputs.validate_weights(), get_capacity)
            inputs = inputs._replace(X=X)
        schema = vocabulary.initial_schema if vocabulary else None
        settings = self.settings
        block, _ = make_block(inputs, settings.loss, self.classes, settings.class_weight, schema)
        if not block.is_sparse:
            check_finite(block.X, "X")
        return block

    def select_learner(
        self, block: Block, vocabulary: Vocabulary | None, previous_column_count: int
    ) -> Learner:
        """Return the learner for `block`, creating one for the first chunk or for new columns.

        `previous_column_count` is the column count of `vocabulary` before the levels of `block`.
        """
        current_learner = self.learner
        column_count = block.X.shape[1]
        output_count = count_outputs(self.classes, block.y.shape[1])
        expected_column_count = current_learner.column_count if current_learner else column_count
        expected_output_count = current_learner.output_count if current_learner else output_count
        if vocabulary:
            expected_column_count = compute_column_capacity(
                vocabulary, current_learner, len(block.y)
            )
        if column_count != expected_column_count or output_count != expected_output_count:
            raise ValueError(
                f"the chunk has {column_count} columns and {output_count} outputs, "
                f"but the model has {expected_column_count} and {expected_output_count}"
            )
        if (
            current_learner
            and current_learner.column_count == column_count
            and vocabulary is self.vocabulary
            and (
                not vocabulary
                or assign_level_penalties(current_learner, vocabulary, previous_column_count)
            )
        ):
            return current_learner
        is_sparse = block.is_sparse or bool(current_learner and current_learner.is_sparse)
        stream_shape = StreamShape(column_count, output_count, is_sparse)
        learner = make_learner(self.settings, stream_shape, self.classes, vocabulary)
        if current_learner:
            resume_from_learner(learner, current_learner)
        elif self.settings.init is not None:
            learner.set_initial_model(_align_init(self.settings.init, vocabulary, column_count))
        return learner


def _align_init(init: Any, vocabulary: Vocabulary | None, column_count: int) -> Any:
    """Return `init` with its coefficients aligned to `vocabulary`, zero-padded to `column_count`.

    An `init` that is not a `Result` with a schema is returned unchanged.
    """
    if not (isinstance(init, Result) and vocabulary and init.schema):
        return init
    coef = init.coef
    if vocabulary.initial_schema.terms != init.schema.terms:
        coef = vocabulary.initial_schema.align_coefficients(coef, init.schema)
    return replace(init, coef=pad_coefficients(coef, column_count))
