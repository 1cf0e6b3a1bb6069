"""Immutable copies of the containers that are passed as settings.

A frozen value can be read any number of times, is unaffected by later changes to the original, and
can be saved. Freezing it again copies no data.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastgd.data.validation import convert_to_array


@dataclass(frozen=True, eq=False)
class LabeledArray:
    """The index and values of a pandas Series: matched by label to a table, else by order."""

    labels: tuple[Any, ...]
    values: np.ndarray

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)


def freeze_array(values: Any, setting_name: str) -> np.ndarray:
    """Return a read-only array that shares no writable memory with `values`."""
    if type(values) is np.ndarray and values.flags.owndata and not values.flags.writeable:
        return values
    array = convert_to_array(
        values if hasattr(values, "__array__") else list(values), setting_name
    ).copy()
    array.flags.writeable = False
    return array


def freeze_mapping(setting: Any) -> Any:
    """Convert `setting` to a frozendict if it is a mapping or a pandas Series."""
    is_mapping = isinstance(setting, Mapping) or _is_series(setting)
    return (
        frozendict(setting.items()) if is_mapping and type(setting) is not frozendict else setting
    )


def freeze_names(names: Any) -> Any:
    """Convert the nested collections in `names` to tuples, sorting sets for determinism."""
    if not _is_collection(names):
        return names
    elements = tuple(map(freeze_names, names))
    return tuple(sorted(elements, key=str)) if isinstance(names, Set) else elements


def freeze_column_values(values: Any, name: str) -> Any:
    """Return an immutable copy of `values`, a per-column setting keyed by index or by name.

    Raise TypeError, naming the setting `name`, if `values` is a set.
    """
    if isinstance(values, Mapping):
        return frozendict({key: freeze_column_values(item, name) for key, item in values.items()})
    if _is_series(values):
        return LabeledArray(tuple(values.index.tolist()), freeze_array(values, name))
    if isinstance(values, Set):
        raise TypeError(f"{name} cannot be a set, which is unordered: pass a list or a dict")
    return freeze_array(values, name) if _is_collection(values) else values


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _is_series(value: Any) -> bool:
    return hasattr(value.__class__, "iloc") and value.ndim == 1
