"""Expand a grid into candidates, and group them into chains that share warm starts."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from fastgd.optimizers import Optimizer
from fastgd.settings import Settings, normalize_settings

# Values are iterables, but type checkers infer `dict[str, object]` for a grid of mixed lists.
type Grid = Mapping[str, Any] | Iterable[Mapping[str, Any]]

# The settings that cannot vary within a grid.
SHARED_SETTINGS = {"sample_weight", "offset", "validation", "threads", "progress", "cache_bytes"}
SHARED_SETTINGS |= {"categorical", "crosses", "missing", "base", "checkpoint", "resume"}
_FIT_SETTINGS = {field.name for field in fields(Settings) if field.init}
_PENALTY_SETTINGS = ("l1", "l2")


@dataclass(eq=False)
class Candidate:
    params: dict[str, Any]  # The grid point, as the user passed it.
    keywords: dict[str, Any]  # All keywords for `fit`, normalized.
    settings: Settings  # The validated form of `keywords`.

    @property
    def alpha(self) -> float:
        """The total penalty `l1 + l2`, which `fit_path` calls alpha."""
        return self.settings.l1 + (self.settings.l2 or 0)

    @property
    def runs_to_optimum(self) -> bool:
        """Whether a warm start affects only the speed of the fit."""
        settings = self.settings
        return (
            settings.optimizer == "auto"
            and not settings.observes_epochs
            and settings.epochs is None
        )


def expand_grid(grid: Grid, shared_keywords: dict[str, Any]) -> list[Candidate]:
    """Return a validated candidate for each point of `grid`, merged with `shared_keywords`."""
    candidates = []
    for params, grid_keywords in _iterate_grid_points(grid):
        for name in params.keys() & shared_keywords:
            raise ValueError(f"{name} is both a key of grid and a keyword argument of search")
        keywords = _merge_optimizer_fields(shared_keywords | grid_keywords)
        fit_keywords = dict(keywords)
        settings = Settings.from_keywords(fit_keywords.pop("loss", Settings.loss), fit_keywords)
        candidates.append(Candidate(params, keywords, settings))
    if not candidates:
        raise ValueError("the grid is empty")
    return candidates


def group_into_chains(candidates: list[Candidate]) -> list[list[Candidate]]:
    """Group `candidates` into warm-start sequences, each sorted by decreasing penalty.

    The candidates of a sequence differ only in `l1` and `l2`.
    """
    chains: dict[Any, list[Candidate]] = {}
    for candidate in candidates:
        other_params = tuple(
            (name, id(value))
            for name, value in candidate.params.items()
            if name not in _PENALTY_SETTINGS
        )
        chain_key = other_params if candidate.runs_to_optimum else candidate
        chains.setdefault(chain_key, []).append(candidate)
    return [
        sorted(chain, key=lambda candidate: (-candidate.settings.l1, -(candidate.settings.l2 or 0)))
        for chain in chains.values()
    ]


def get_path_prefix(chain: list[Candidate]) -> list[Candidate]:
    """Return the longest prefix of `chain` with a constant `l1_ratio`.

    Return an empty list if that prefix has fewer than two candidates.
    """
    first_candidate = chain[0]

    def has_same_l1_ratio(candidate: Candidate) -> bool:
        cross_products = (
            candidate.settings.l1 * first_candidate.alpha,
            first_candidate.settings.l1 * candidate.alpha,
        )
        return candidate.alpha > 0 and math.isclose(*cross_products, rel_tol=1e-12)

    path_candidates = list(itertools.takewhile(has_same_l1_ratio, chain))
    return path_candidates if len(path_candidates) > 1 else []


def _iterate_grid_points(grid: Grid) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield `(params, normalized params)` for each point of `grid`, normalizing each value once."""
    for subgrid in grid if isinstance(grid, list | tuple) else [grid]:
        if not isinstance(subgrid, Mapping):
            raise TypeError("grid must be a dict such as {'l2': [0.1, 0.01]}, or a list of them")
        axes = [_make_grid_axis(name, values) for name, values in subgrid.items()]
        for grid_point in itertools.product(*axes):
            params = {name: value for name, value, _ in grid_point}
            yield params, {name: normalized_value for name, _, normalized_value in grid_point}


def _make_grid_axis(name: str, values: Any) -> list[tuple[str, Any, Any]]:
    """Return `(name, value, normalized_value)` for each of the grid's `values` for `name`."""
    if name in SHARED_SETTINGS:
        raise ValueError(f"all candidates share {name}: pass it to search, not in the grid")
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"grid[{name!r}] must be a list of values, not {values!r}")
    axis = []
    for value in values.tolist() if hasattr(values, "tolist") else values:
        normalized_value = normalize_settings({name: value})[name]
        axis.append(
            (name, normalized_value if isinstance(value, Iterator) else value, normalized_value)
        )
    return axis


def _merge_optimizer_fields(keywords: dict[str, Any]) -> dict[str, Any]:
    """Move an optimizer's fields, such as `learning_rate`, from `keywords` into the optimizer."""
    fit_keywords = {name: value for name, value in keywords.items() if name in _FIT_SETTINGS}
    for name in keywords.keys() - _FIT_SETTINGS:
        optimizer = fit_keywords.get("optimizer", "auto")
        if not (isinstance(optimizer, Optimizer) and name in vars(optimizer)):
            raise TypeError(f"{name} is not a setting of fit, nor of optimizer={optimizer!r}")
        fit_keywords["optimizer"] = replace(optimizer, **{name: keywords[name]})
    return fit_keywords
