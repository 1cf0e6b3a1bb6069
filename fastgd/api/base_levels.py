"""Express a fitted model's categorical coefficients relative to their reference levels."""

from dataclasses import replace

import numpy as np

from fastgd.data.base_levels import (
    BaseLevelTransform,
    find_features_with_reference,
    find_reference_indices,
)
from fastgd.data.data_shape import DataShape
from fastgd.data.dataset import Dataset
from fastgd.result import Result
from fastgd.settings import Settings
from fastgd.solvers.setup import find_unpenalized_features


def apply_reference_levels(result: Result, data: DataShape, settings: Settings) -> Result:
    """Return `result` reparameterized so that unpenalized reference levels have coefficient 0.

    Args:
        result: The fitted model. Its linear scores are preserved, also for the iterates in `path`.
        data: The training `Dataset`, or the shape of a stream. The most frequent level of a stream
            changes, so only the columns in `settings.base` then have a reference level.
        settings: The settings of the fit.
    """
    schema = data.schema
    if not (schema and schema.has_levels):
        return result
    if result.separated is not None or (result.l2 and settings.l2 is None):
        return result  # The solver for separated data has already set the reference levels.
    is_unpenalized = find_unpenalized_features(data, settings)
    if not is_unpenalized.any():
        return result
    iterates = np.concatenate([result.coef, [result.intercept]])[None]
    if result.path is not None:
        iterates = np.concatenate([result.path, iterates])
    requested_level_indices = find_reference_indices(
        schema, settings.base, not isinstance(data, Dataset)
    )
    if isinstance(data, Dataset):
        level_frequencies = data.get_statistics()[0].mean
    else:
        level_frequencies = np.ones(data.column_count)
        is_unpenalized &= find_features_with_reference(schema, requested_level_indices)
    is_unpenalized = np.append(is_unpenalized, settings.intercept)
    # The transform modifies `iterates` in place.
    reference_feature_indices = BaseLevelTransform(
        schema, iterates.swapaxes(0, 1), is_unpenalized, level_frequencies, requested_level_indices
    ).apply_reference_levels()
    coef = iterates[-1, :-1].copy()
    intercept = iterates[-1, -1]
    return replace(
        result,
        coef=coef,
        intercept=float(intercept) if coef.ndim == 1 else intercept.copy(),
        path=None if result.path is None else iterates[:-1],
        base=reference_feature_indices if len(reference_feature_indices) else None,
    )
