"""The penalties of a stream's new levels, when `penalty_scale` or `bounds` name columns.

A new level has the penalty of its term, unless a key names that level. The learner therefore needs
rebuilding only for the few levels that keys name, and when its capacity is exhausted.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fastgd.data.data_shape import DataShape
from fastgd.data.level_lookup import PAIR_RADIX
from fastgd.data.levels import Levels
from fastgd.data.schema import Schema
from fastgd.data.terms import Categories, Cross, Term
from fastgd.data.vocabulary import Vocabulary
from fastgd.penalties import ElasticNet
from fastgd.settings import Settings
from fastgd.solvers.online.penalty_table import make_penalty_table

_PLACEHOLDER_LEVELS = Levels(np.array(["\0"], object))  # No key names this level.
_NO_PENALTY = (0.0, 0.0, -np.inf, np.inf)


class LevelPenalties:
    """The `l1`, `l2`, lower bound and upper bound for the new levels of each term.

    Attributes:
        values_by_term: Those four values, by the `column_names` of the term. It is empty if every
            new level requires a new learner: for arrays, and for bounds that exclude 0.
    """

    def __init__(self, settings: Settings, vocabulary: Vocabulary) -> None:
        self.values_by_term: dict[tuple[str, ...], np.ndarray] = {}
        self._named_features: set[str] = set()
        self._named_column_indices: set[int] = set()
        if not _has_only_scalars(settings):
            return
        values_by_term = _resolve_term_penalties(settings, vocabulary)
        if all(low <= 0 <= high for _, _, low, high in values_by_term.values()):
            self.values_by_term = values_by_term
            self._find_named_features(settings, vocabulary)

    def pad_penalty(self, penalty: ElasticNet, column_count: int, capacity: int) -> ElasticNet:
        """Extend `penalty` from `column_count` to `capacity` columns.

        A field remains a scalar if no new level can change it. Unused columns have the strictest
        values of all terms, so that properties such as `bounded` remain valid for new levels.
        """
        if capacity == column_count:
            return penalty
        term_values = np.array(
            [*self.values_by_term.values()] if self.values_by_term else [_NO_PENALTY]
        ).T
        padding_values = (*term_values[:-1].max(axis=1), term_values[-1].min())
        fields = []
        for field, field_term_values, padding_value in zip(
            (penalty.l1, penalty.l2, penalty.low, penalty.high),
            term_values,
            padding_values,
            strict=True,
        ):
            padded_field = field
            if np.ndim(field) or (field_term_values != field).any():
                padded_field = np.full((capacity, 1), padding_value)
                padded_field[:column_count] = field
            fields.append(padded_field)
        return ElasticNet(*fields)

    def find_new_penalties(
        self, vocabulary: Vocabulary, min_column_index: int
    ) -> list[tuple[list[int], np.ndarray]] | None:
        """Return each term's columns from `min_column_index`, with their four values.

        Return None if the settings must be resolved for all levels of `vocabulary`.
        """
        new_penalties = []
        for column_names, level_lookup in vocabulary.level_lookups.items():
            if not (additions := level_lookup.get_additions(min_column_index)):
                continue
            if column_names not in self.values_by_term or (
                self._named_features
                and any(self._is_named(column_names, level) for level, _ in additions)
            ):
                return None
            column_indices = [column_index for _, column_index in additions]
            new_penalties.append((column_indices, self.values_by_term[column_names]))
        return new_penalties

    def _is_named(self, column_names: tuple[str, ...], level: Any) -> bool:
        """Return whether a key may name `level`, a level or pair key of the term `column_names`."""
        if len(column_names) == 1:
            return f"{column_names[0]}={level}" in self._named_features
        left_column_index, right_column_index = divmod(level, PAIR_RADIX)
        # The left index is 0 if the cross has only one categorical column.
        return right_column_index in self._named_column_indices and (
            not left_column_index or left_column_index in self._named_column_indices
        )

    def _find_named_features(self, settings: Settings, vocabulary: Vocabulary) -> None:
        """Record the levels that occur in a key of `settings`, alone or in an interaction."""
        for setting in settings.penalty_scale, settings.bounds:
            for key in setting if isinstance(setting, Mapping) else ():
                if isinstance(key, str) and "=" in key:
                    self._named_features.add(key)
                    for index in (i for i, character in enumerate(key) if character == ":"):
                        self._named_features |= {key[:index], key[index + 1 :]}
        schema, column_indices = vocabulary.get_sorted_schema()
        if self._named_features and self.values_by_term and schema.crosses:
            self._named_column_indices = {
                column_index
                for name, column_index in zip(schema.features, column_indices.tolist(), strict=True)
                if name in self._named_features
            }


def _has_only_scalars(settings: Settings) -> bool:
    """Return whether `penalty_scale` and `bounds` are valid for any number of levels."""
    penalty_scale = settings.penalty_scale
    bounds = settings.bounds
    factors = penalty_scale.values() if isinstance(penalty_scale, Mapping) else [penalty_scale]
    bound_pairs = bounds.values() if isinstance(bounds, Mapping) else [bounds or ()]
    values = [*factors, *(bound for bound_pair in bound_pairs for bound in bound_pair)]
    return all(value is None or np.isscalar(value) for value in values)


def _resolve_term_penalties(
    settings: Settings, vocabulary: Vocabulary
) -> dict[tuple[str, ...], np.ndarray]:
    """Resolve `settings` for one placeholder level in each term of `vocabulary` that has levels."""
    schema = Schema(map(_replace_levels, vocabulary.initial_schema.terms))
    data_shape = DataShape(
        column_count=schema.feature_count, output_count=1, is_sparse=True, schema=schema
    )
    try:
        penalty = settings.make_penalty(data_shape)
    except ValueError:  # Keys for the existing levels override an invalid value for their term.
        return {}
    penalty_table = make_penalty_table(penalty, schema.feature_count)
    return {
        term.column_names: penalty_table[:, feature_slice.start]
        for term, feature_slice in schema.get_term_slices()
        if term.column_names in vocabulary.level_lookups
    }


def _replace_levels(term: Any) -> Term:
    """Return `term` with `_PLACEHOLDER_LEVELS` as the levels of each categorical column."""
    if isinstance(term, Cross):
        pairs = None if term.pairs is None else Levels(np.zeros(1, np.int64))
        operands: Any = map(_replace_levels, (term.left, term.right))
        return Cross(next(operands), next(operands), pairs)
    return replace(term, levels=_PLACEHOLDER_LEVELS) if isinstance(term, Categories) else term
