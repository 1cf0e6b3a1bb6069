"""Resolve `penalty_scale` and `bounds`, which specify a value per column by index or by name."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastgd.data.data_shape import DataShape
from fastgd.data.dataset import Dataset
from fastgd.data.hashing import Hashed
from fastgd.data.normalization import LabeledArray, freeze_column_values, freeze_mapping
from fastgd.data.schema import Schema
from fastgd.data.terms import Categories, Cross, Numbers, Term


def normalize_penalty_scale(penalty_scale: Any) -> Any:
    """Return an immutable copy of `penalty_scale`. A pair `("std", factors)` stays a pair."""
    if _is_standardized_pair(penalty_scale):
        return penalty_scale[0], freeze_column_values(penalty_scale[1], "penalty_scale")
    return freeze_column_values(penalty_scale, "penalty_scale")


def uses_standard_deviations(penalty_scale: Any) -> bool:
    """Return whether `penalty_scale` is "std", or a pair of "std" and factors."""
    is_std = isinstance(penalty_scale, str) and penalty_scale == "std"
    return is_std or _is_standardized_pair(penalty_scale)


def _is_standardized_pair(penalty_scale: Any) -> bool:
    """Return whether `penalty_scale` has the form `("std", factors)`."""
    is_pair = isinstance(penalty_scale, tuple | list) and len(penalty_scale) == 2
    return is_pair and isinstance(penalty_scale[0], str) and penalty_scale[0] == "std"


def resolve_penalty_scale(
    penalty_scale: Any, data: DataShape, has_intercept: bool
) -> np.ndarray | None:
    """Return each column's penalty factor from `penalty_scale`, or None if all are 1."""
    if penalty_scale is None:
        return None
    if not uses_standard_deviations(penalty_scale):
        column_scale = _resolve_penalty_factors(penalty_scale, data)
        return None if (column_scale == 1).all() else column_scale
    standard_deviations = _compute_standard_deviations(data, has_intercept)
    if isinstance(penalty_scale, str):
        return standard_deviations
    return standard_deviations * _resolve_penalty_factors(penalty_scale[1], data)


def _resolve_penalty_factors(factors: Any, data: DataShape) -> np.ndarray:
    """Return a validated factor for each column of `data`, from an array or a dict `factors`."""
    elements = factors.values() if isinstance(factors, Mapping) else [factors]
    if np.isscalar(factors) or any(map(_contains_std, elements)):
        raise ValueError(
            'penalty_scale must be "std", an array, a dict by column name, or a pair '
            f'("std", array or dict), not {factors!r}'
        )
    column_scale = _resolve_column_values("penalty_scale", factors, data, default_value=1.0)
    is_valid = np.isfinite(column_scale) & (column_scale >= 0)
    if not is_valid.all():
        column_index = int(is_valid.argmin())
        raise ValueError(
            f"penalty_scale must be finite and not negative, but is {column_scale[column_index]:g} "
            f"for {_format_column_name(column_index, data)}"
        )
    return column_scale


def _contains_std(factors: Any) -> bool:
    """Return whether `factors` is "std", or an array that has it as an element."""
    if isinstance(factors, np.ndarray) and factors.dtype.kind in "OU":
        return any(map(_contains_std, factors.flat))
    return isinstance(factors, str) and factors.lower() == "std"


def normalize_bounds(bounds: Any) -> Any:
    """Return `bounds` as a frozen pair `(low, high)`, or a frozendict of pairs by name."""
    pairs_by_name = freeze_mapping(bounds)
    if not isinstance(pairs_by_name, Mapping):
        return _freeze_bound_pair("bounds", bounds)
    return frozendict(
        {key: _freeze_bound_pair(f"bounds[{key!r}]", pair) for key, pair in pairs_by_name.items()}
    )


def resolve_bounds(bounds: Any, data: DataShape) -> tuple[Any, Any]:
    """Return the lower and upper coefficient bounds. `bounds` comes from `normalize_bounds`.

    A bound is a float if it is equal for all columns, or else an array of shape (column_count, 1).
    """
    if bounds is None:
        return -np.inf, np.inf
    if isinstance(bounds, Mapping):
        lower_setting = {name: pair[0] for name, pair in bounds.items()}
        upper_setting = {name: pair[1] for name, pair in bounds.items()}
    else:
        lower_setting, upper_setting = bounds
    lower_bounds = _resolve_column_values("bounds", lower_setting, data, default_value=-np.inf)
    upper_bounds = _resolve_column_values("bounds", upper_setting, data, default_value=np.inf)
    is_feasible = (
        (lower_bounds <= upper_bounds) & (lower_bounds < np.inf) & (upper_bounds > -np.inf)
    )
    if not is_feasible.all():
        column_index = int(is_feasible.argmin())
        raise ValueError(
            f"bounds allow no value for {_format_column_name(column_index, data)}: "
            f"low is {lower_bounds[column_index]:g} and high is {upper_bounds[column_index]:g}"
        )
    return _collapse_if_constant(lower_bounds), _collapse_if_constant(upper_bounds)


def _compute_standard_deviations(data: DataShape, has_intercept: bool) -> np.ndarray:
    """Return the column standard deviations of `data`, for `penalty_scale="std"`."""
    assert isinstance(data, Dataset)  # `Trainer` rejects "std".
    column_moments = data.get_statistics()[0]
    # A constant column is unpenalized only if it can replace a missing intercept.
    is_redundant = (column_moments.low == column_moments.high) & (
        has_intercept | (column_moments.high == 0)
    )
    return np.where(is_redundant, 1.0, column_moments.compute_rms(column_moments.mean))


def _freeze_bound_pair(setting_name: str, bound_pair: Any) -> tuple[Any, Any]:
    """Validate the structure of `bound_pair`, and return it as an immutable `(low, high)`."""
    if isinstance(bound_pair, Iterator):
        bound_pair = list(bound_pair)
    if not (isinstance(bound_pair, tuple | list) and len(bound_pair) == 2):
        raise TypeError(
            f"{setting_name} must be a pair (low, high), with None for no bound, not {bound_pair!r}"
        )
    if isinstance(bound_pair, list) and all(isinstance(bound, tuple) for bound in bound_pair):
        raise TypeError(
            f"{setting_name} must be one pair (low, high) of arrays, not a list of pairs"
        )
    return freeze_column_values(bound_pair[0], setting_name), freeze_column_values(
        bound_pair[1], setting_name
    )


def _resolve_column_values(
    setting_name: str, setting: Any, data: DataShape, default_value: float
) -> np.ndarray:
    """Return one float per column from `setting`: a scalar, a sequence or a mapping by name.

    None and omitted names resolve to `default_value`.
    """
    schema = data.schema
    if isinstance(setting, LabeledArray) and schema and _are_feature_names(setting.labels, schema):
        setting = dict(zip(setting.labels, setting.values.tolist(), strict=True))
    if not isinstance(setting, Mapping):
        return _broadcast_numbers(setting_name, setting, data.column_count, default_value)
    column_values = np.full(data.column_count, default_value)
    indices_by_key = _find_feature_indices(setting_name, setting, data)
    # Keys with fewer features are applied later, so a level's key overrides its column's key.
    for key in sorted(indices_by_key, key=lambda key: -len(indices_by_key[key])):
        feature_indices = indices_by_key[key]
        entry_name = f"{setting_name}[{key!r}]"
        column_values[feature_indices] = _broadcast_numbers(
            entry_name, setting[key], len(feature_indices), default_value
        )
    return column_values


def _are_feature_names(labels: tuple[Any, ...], schema: Schema) -> bool:
    """Return whether the index `labels` of a Series are feature names rather than integers."""
    is_text = all(isinstance(label, str) for label in labels)
    return is_text or set(map(str, labels)) == set(schema.column_names)


def _broadcast_numbers(
    setting_name: str, setting: Any, feature_count: int, default_value: float
) -> np.ndarray:
    """Broadcast `setting` to `feature_count` floats, replacing None by `default_value`."""
    setting_array = np.asarray(setting)
    if setting_array.dtype == object:
        elements = [default_value if element is None else element for element in setting_array.flat]
        setting_array = np.array(elements).reshape(setting_array.shape)
    if setting_array.dtype.kind not in "biuf":
        raise TypeError(f"{setting_name} must hold numbers, not {setting!r}")
    if setting_array.shape not in ((), (feature_count,)):
        raise ValueError(
            f"{setting_name} must have one value for each of {feature_count} features, "
            f"but has shape {setting_array.shape}"
        )
    return np.full(feature_count, setting_array, np.float64)


def _find_feature_indices(
    setting_name: str, keys: Mapping[Any, Any], data: DataShape
) -> dict[Any, list[int]]:
    """Map each of `keys` to the indices of the features that it names.

    A key names all features of a column or an interaction, or a single feature such as "plan=B".
    """
    schema = data.schema
    if schema is None:
        raise TypeError(
            f"{setting_name} names columns, but X is not a table: pass an array in column order"
        )
    indices_by_key: dict[Any, list[int]] = {}
    term_slices = {
        ":".join(term.column_names): term_slice for term, term_slice in schema.get_term_slices()
    }
    index_by_feature_name = None  # Built on demand, since it lists every level.
    for key in keys:
        term_name = ":".join(map(str, key)) if isinstance(key, tuple) else str(key)
        if term_slice := term_slices.get(term_name):
            # The name of a numeric column excludes its missing-value indicator.
            is_numeric = isinstance(schema.single_column_terms.get(term_name), Numbers)
            stop_index = term_slice.start + 1 if is_numeric else term_slice.stop
            indices_by_key[key] = list(range(term_slice.start, stop_index))
            continue
        index_by_feature_name = index_by_feature_name or {
            name: j for j, name in enumerate(schema.features)
        }
        if key in index_by_feature_name:
            indices_by_key[key] = [index_by_feature_name[key]]
        elif _is_hashed_name(term_name, schema):
            raise ValueError(
                f"{setting_name} names {key!r}, which has no separate coefficient: with "
                "hash_bits, all levels map to the same hashed features"
            )
        # A stream has no `Dataset`, and its later chunks may add levels.
        elif isinstance(data, Dataset) or not any(
            _matches_level_pattern(term_name, term) for term in schema.terms
        ):
            raise ValueError(f"{setting_name} names {key!r}, which is not among the columns of X")
    return indices_by_key


def _is_hashed_name(key: str, schema: Schema) -> bool:
    """Return whether `key` is a hashed categorical column of `schema`, or a level of one."""
    hashed_terms = (term for term in schema.terms if isinstance(term, Hashed))
    hashed_names = {name for term in hashed_terms for names, _ in term.parts for name in names}
    return any(operand.partition("=")[0] in hashed_names for operand in key.split(":"))


def _matches_level_pattern(key: str, term: Term) -> bool:
    """Return whether `key` matches the pattern of the feature names of `term`, for any level."""
    operands = (term.left, term.right) if isinstance(term, Cross) else (term,)
    return re.fullmatch(":".join(map(_get_feature_pattern, operands)), key, re.DOTALL) is not None


def _get_feature_pattern(term: Term) -> str:
    """Return a regular expression for the possible feature names of a single-column `term`."""
    name = re.escape(term.column_names[0])
    if isinstance(term, Numbers) and term.kind == "unknown":  # Later chunks may contain text.
        return f"{name}(=.*)?"
    return f"{name}=.*" if isinstance(term, Categories) else name


def _format_column_name(column_index: int, data: DataShape) -> str:
    """Format the feature name at `column_index`, or the index if `data.schema` is None."""
    return repr(data.schema.features[column_index]) if data.schema else f"column {column_index}"


def _collapse_if_constant(values: np.ndarray) -> float | np.ndarray:
    """Return a float if all `values` are equal, and otherwise `values` as a column vector."""
    return float(values[0]) if (values == values[0]).all() else values[:, None]
