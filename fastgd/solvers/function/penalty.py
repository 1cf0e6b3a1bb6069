"""The `l2` and `bounds` of `minimize`, as an `ElasticNet` on the flat parameter vector."""

import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fastgd.errors import check_number
from fastgd.penalties import ElasticNet
from fastgd.solvers.function.layout import Layout, Parameters

# `(low, high)`, or a dict or list with bounds for each key or index of `x0`.
type ParameterBounds = tuple[Parameters, Parameters] | Mapping[Any, Any] | list[Any]
# The flat index of each parameter, in the structure of `x0` or of one of its children.
type NestedIndices = Any


def make_penalty(
    l2: Parameters | None, bounds: ParameterBounds | None, layout: Layout
) -> ElasticNet:
    """Return the penalty whose fields are floats, or flat vectors of `layout.size` entries."""
    return ElasticNet(0.0, _resolve_l2(l2, layout), *_resolve_bounds(bounds, layout))


def project_gradient(penalty: ElasticNet, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Return `gradient`, with 0 where a bound of `penalty` prevents a descent step from `x`."""
    if not penalty.bounded:
        return gradient
    return np.where(np.where(gradient > 0, x <= penalty.low, x >= penalty.high), 0.0, gradient)


def evaluate_extension(
    function: Callable[[np.ndarray], Any], penalty: ElasticNet, x: np.ndarray
) -> Any:
    """Return `function(x)`, extrapolated if `x` violates the bounds of `penalty`.

    `function` is called only within the bounds. For the projection `c` of `x` and `d = x - c`, the
    result is the parabola through the values at `c`, `c - d` and `c - 2 d`:

        3 f(c) - 3 f(c - d) + f(c - 2 d)

    A central difference of this extension at a bound is the second-order one-sided difference
    (Fornberg, 1988). The nodes are closer together if the bounds are less than `2 d` apart.
    """
    if not penalty.bounded:
        return function(x)
    projection = x.clip(penalty.low, penalty.high)
    interval_widths = penalty.high - penalty.low
    offset = np.where(interval_widths > 0, x - projection, 0.0)
    boundary_value = function(projection)
    if not offset.any():
        return boundary_value
    # The distance from `projection` to `x`, in multiples of the node spacing.
    t = (2 * abs(offset) / interval_widths).max(initial=1.0, where=offset != 0)
    near_change, far_change = (
        function((projection - node * offset / t).clip(penalty.low, penalty.high)) - boundary_value
        for node in (1, 2)
    )
    return boundary_value - t * (t + 2) * near_change + t * (t + 1) / 2 * far_change


def _resolve_l2(l2: Parameters | None, layout: Layout) -> float | np.ndarray:
    """Return `l2` as a float, or as a flat vector with 0 for each key that it omits."""
    if l2 is None:
        return 0.0
    if isinstance(l2, numbers.Real):
        check_number("l2", l2)
        return float(l2)
    strengths = np.zeros(layout.size)
    _assign_values(strengths, _make_nested_indices(layout), l2, "l2")
    is_valid = (strengths >= 0) & (strengths < np.inf)
    if not is_valid.all():
        flat_index = int(is_valid.argmin())
        raise ValueError(
            f"l2 must be finite and nonnegative, not {strengths[flat_index]:g} for "
            f"{layout.format_entry(flat_index)}"
        )
    return strengths


def _resolve_bounds(bounds: ParameterBounds | None, layout: Layout) -> tuple[Any, Any]:
    """Return the flat lower and upper bounds, which are infinite floats if `bounds` is None."""
    if bounds is None:
        return -np.inf, np.inf
    lower_bounds = np.full(layout.size, -np.inf)
    upper_bounds = np.full(layout.size, np.inf)
    for indices, (low, high), name in _iter_pairs(bounds, _make_nested_indices(layout), "bounds"):
        _assign_values(lower_bounds, indices, low, f"{name}[0]")
        _assign_values(upper_bounds, indices, high, f"{name}[1]")
    is_feasible = (
        (lower_bounds <= upper_bounds) & (lower_bounds < np.inf) & (upper_bounds > -np.inf)
    )
    if not is_feasible.all():
        flat_index = int(is_feasible.argmin())
        raise ValueError(
            f"bounds allow no value for {layout.format_entry(flat_index)}: low is "
            f"{lower_bounds[flat_index]:g} and high is {upper_bounds[flat_index]:g}"
        )
    return lower_bounds, upper_bounds


def _make_nested_indices(layout: Layout) -> NestedIndices:
    return layout.unflatten_parameters(np.arange(layout.size))


def _iter_pairs(
    bounds: Any, indices: NestedIndices, name: str
) -> Iterator[tuple[NestedIndices, Any, str]]:
    """Yield the indices, the pair `(low, high)` and the name of each pair in `bounds`."""
    is_pair_list = isinstance(bounds, list) and all(
        isinstance(entry, tuple | None) for entry in bounds
    )
    if isinstance(bounds, Mapping) or is_pair_list:
        for child in _iter_children(bounds, indices, name):
            yield from _iter_pairs(*child)
    elif bounds is not None:
        _check_pair(bounds, name)
        yield indices, bounds, name


def _check_pair(pair: Any, name: str) -> None:
    """Raise an error unless `pair` is `(low, high)`, and not SciPy's one pair per parameter."""
    syntax_hint = "(low, high), or a dict or list with one such tuple for each key or index of x0"
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise TypeError(f"{name} must be {syntax_hint}, not {pair!r}")
    is_two_pairs = all(
        type(entry) in (tuple, list)
        and len(entry) == 2
        and all(isinstance(limit, numbers.Real | None) for limit in entry)
        for entry in pair
    )
    if is_two_pairs and any(low is not None and low == high for low, high in zip(*pair)):  # noqa: B905
        raise ValueError(
            f"{name}={pair!r} is ambiguous: as (low, high), it fixes a parameter. Pass a list of "
            "tuples for one pair per parameter, or two NumPy arrays for (low, high)"
        )


def _iter_children(
    values: Any, indices: NestedIndices, name: str
) -> Iterator[tuple[Any, NestedIndices, str]]:
    """Yield each item of the container `values`, the matching child of `indices`, and a name."""
    if isinstance(indices, Mapping):
        valid_keys: Any = list(indices)
        key_description = f"the keys {valid_keys}"
    else:
        valid_keys = range(0 if isinstance(indices, np.generic) else len(indices))
        key_description = f"{len(valid_keys)} entries"
    if not isinstance(values, Mapping):
        if valid_keys != range(len(values)):
            raise ValueError(
                f"{name} has {len(values)} entries, but that part of x0 has {key_description}"
            )
        values = dict(enumerate(values))
    field_names = getattr(indices, "_fields", ())
    for key, value in values.items():
        child_key = field_names.index(key) if key in field_names else key
        if child_key not in valid_keys:
            raise ValueError(
                f"{name} has the key {key!r}, but that part of x0 has {key_description}"
            )
        yield value, indices[child_key], f"{name}[{key!r}]"


def _assign_values(flat_vector: np.ndarray, indices: NestedIndices, values: Any, name: str) -> None:
    """Broadcast `values` to `flat_vector[indices]`. None leaves the entries unchanged."""
    if values is None:
        return
    is_leaf = isinstance(indices, np.ndarray | np.generic)
    if isinstance(values, Mapping) or (isinstance(values, tuple | list) and not is_leaf):
        for child_values, child_indices, child_name in _iter_children(values, indices, name):
            _assign_values(flat_vector, child_indices, child_values, child_name)
    elif is_leaf:
        flat_vector[indices] = _broadcast_values(values, flat_vector[indices], name)
    else:
        for child_indices in indices.values() if isinstance(indices, Mapping) else indices:
            _assign_values(flat_vector, child_indices, values, name)


def _broadcast_values(values: Any, default_values: np.ndarray, name: str) -> np.ndarray:
    """Return `values` as floats in the shape of `default_values`, which replace each None."""
    try:
        array = np.broadcast_to(values, default_values.shape)
        if array.dtype == object:
            array = np.where(np.equal(array, None), default_values, array)  # type: ignore[call-overload]
        return array.astype(float)
    except TypeError, ValueError:
        raise ValueError(
            f"{name} must be a number or numbers that broadcast to the shape "
            f"{default_values.shape} of that part of x0, not {values!r}"
        ) from None
