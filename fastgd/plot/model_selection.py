"""Plots of `fit_path` and `search` results: coefficients and scores against a hyperparameter."""

import numbers

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.axes import Axes

from fastgd.api.path import Path
from fastgd.api.search.table import Search, format_params
from fastgd.plot.common import add_legend, resolve_axes
from fastgd.result import Result

_MAX_LABELED_LINES = 10  # The length of Matplotlib's default color cycle.
_MIN_CURVE_POINTS = 3  # A setting with fewer distinct values is not used as the x-axis.
_MIN_LOG_SCALE_RATIO = 20  # The x-axis is logarithmic if maximum / minimum reaches this.


def coefficients(path: Path, *, ax: Axes | None = None) -> Axes:
    """Plot a regularization path: each coefficient against alpha, with the ten largest labeled.

    Args:
        path: A result of `fit_path`. Coefficients that are 0 for every alpha are omitted.
        ax: The Axes to draw on. The default is a new figure.

    Returns:
        The Axes.
    """
    if not isinstance(path, Path):
        raise TypeError(f"path must be the result of fit_path, not {type(path).__name__}")
    ax = resolve_axes(ax)
    nonzero_indices = np.unique(path.coef.indices)
    coefficient_values = path.coef[:, nonzero_indices].toarray()
    indices_by_magnitude = np.argsort(-abs(coefficient_values).max(axis=0), kind="stable")
    unlabeled_values = coefficient_values[:, indices_by_magnitude[_MAX_LABELED_LINES:]]
    ax.plot(path.alphas, unlabeled_values, color="0.75", linewidth=0.6)
    for j in indices_by_magnitude[:_MAX_LABELED_LINES]:
        ax.plot(
            path.alphas,
            coefficient_values[:, j],
            label=_get_coefficient_name(path[0], nonzero_indices[j]),
        )
    _mark_selected_alphas(ax, path)
    _set_x_scale(ax, path.alphas)
    ax.set(xlabel="alpha", ylabel="coefficient")
    ax.grid(alpha=0.3)
    add_legend(ax, fontsize="small", loc="upper right")
    return ax


def scores(search: Search | Path, *, ax: Axes | None = None) -> Axes:
    """Plot the scores of a grid search or of a path with error bars, and mark the best.

    A path's error bars are standard errors, and a search's are standard deviations over the folds.
    A search is plotted against the numeric setting with the most values, or else as a ranking.

    Args:
        search: A result of `search`, or of `fit_path` with `cv` or `validation`.
        ax: The Axes to draw on. The default is a new figure.

    Returns:
        The Axes.
    """
    if not isinstance(search, Search | Path):
        raise TypeError(
            f"search must be the result of search or fit_path, not {type(search).__name__}"
        )
    if isinstance(search, Path):
        if search.scores is None:
            raise ValueError("the path has no scores: pass cv= or validation= to fit_path")
        ax = resolve_axes(ax)
        ax.errorbar(search.alphas, search.scores, search.std_errors, fmt=".-", ecolor="0.7")
        _mark_selected_alphas(ax, search)
        _set_x_scale(ax, search.alphas)
        ax.set(xlabel="alpha", ylabel=search.metric)
    else:
        ax = resolve_axes(ax)
        if x_setting_name := _select_x_setting_name(search):
            _draw_score_curves(ax, search, x_setting_name)
        else:
            _draw_ranking(ax, search)
    ax.grid(alpha=0.3)
    add_legend(ax)
    return ax


def _get_coefficient_name(result: Result, flat_index: int) -> str:
    """Return the legend label of `result.coef.flat[flat_index]`."""
    column_index, *output_indices = np.unravel_index(flat_index, result.coef.shape)
    feature_name = result.features[column_index] if result.features else f"coef[{column_index}]"
    if not output_indices:
        return feature_name
    if result.classes is not None and len(result.classes) > 2:
        return f"{feature_name}, {result.classes[output_indices[0]]}"
    return f"{feature_name}, {output_indices[0]}"


def _mark_selected_alphas(ax: Axes, path: Path) -> None:
    """Draw vertical lines at the alphas of `path.best` and `path.best_1se`, if they exist."""
    for label, alpha_index, line_style in [
        ("best", path.best_index, "--"),
        ("best_1se", path.best_1se_index, ":"),
    ]:
        if alpha_index is not None:
            ax.axvline(
                path.alphas[alpha_index],
                color="black",
                linestyle=line_style,
                linewidth=1,
                label=label,
            )


def _select_x_setting_name(search: Search) -> str | None:
    """Return the name of the numeric setting of `search` with the most distinct values.

    Return None if it has fewer than `_MIN_CURVE_POINTS` distinct values.
    """
    distinct_value_counts = {}
    for setting_name in search.best_params:
        setting_values = [row.get(setting_name) for row in search.table]
        if all(isinstance(value, numbers.Real) for value in setting_values):
            distinct_value_counts[setting_name] = len(set(setting_values))
    if max(distinct_value_counts.values(), default=0) < _MIN_CURVE_POINTS:
        return None
    return max(distinct_value_counts, key=distinct_value_counts.__getitem__)


def _draw_score_curves(ax: Axes, search: Search, x_setting_name: str) -> None:
    """Draw the scores of `search` against the setting `x_setting_name` on `ax`.

    Each combination of the other settings has one curve.
    """
    points_by_label: dict[str, list[tuple[float, float, float]]] = {}
    for row in sorted(search.table, key=lambda row: row[x_setting_name]):
        other_params = {
            name: value for name, value in search.params(row).items() if name != x_setting_name
        }
        point = (row[x_setting_name], row["score"], row["std"])
        points_by_label.setdefault(format_params(other_params), []).append(point)
    for label, points in sorted(points_by_label.items()):
        x, mean_scores, score_stds = np.transpose(points)
        [line] = ax.plot(x, mean_scores, "o-", label=label)
        color = line.get_color()
        ax.errorbar(x, mean_scores, score_stds, fmt="none", ecolor=color, alpha=0.5, capsize=3)
        # A diverged candidate has no score, so it is marked at the top edge, in axes coordinates.
        diverged_x = x[np.isnan(mean_scores)]
        top_y = np.full(len(diverged_x), 0.97)
        x_axis_transform = ax.get_xaxis_transform()
        ax.plot(diverged_x, top_y, "x", markersize=9, color=color, transform=x_axis_transform)
    if any(row["status"] == "diverged" for row in search.table):
        ax.plot([], [], "kx", label="diverged")
    _mark_best_candidate(ax, search.best_params[x_setting_name], search.best_score)
    _set_x_scale(ax, [row[x_setting_name] for row in search.table])
    ax.set(xlabel=x_setting_name, ylabel=search.metric)


def _set_x_scale(ax: Axes, x_values: ArrayLike) -> None:
    """Use a log x-axis if `x_values` span a wide range, or a symlog axis if they also include 0."""
    sorted_values = np.unique(x_values)
    min_positive_value = sorted_values[sorted_values > 0].min(initial=np.inf)
    if sorted_values[-1] >= _MIN_LOG_SCALE_RATIO * min_positive_value:
        if sorted_values[0]:
            ax.set_xscale("log")
        else:
            ax.set_xscale("symlog", linthresh=min_positive_value)


def _draw_ranking(ax: Axes, search: Search) -> None:
    """Draw one horizontal error bar per candidate of `search` on `ax`, in rank order."""
    table = search.table
    ranks = range(len(table))
    mean_scores = [row["score"] for row in table]
    ax.errorbar(mean_scores, ranks, xerr=[row["std"] for row in table], fmt="o", capsize=3)
    for rank, row in enumerate(table):
        if row["status"] == "diverged":
            ax.text(0.98, rank, "diverged", transform=ax.get_yaxis_transform(), ha="right")
    _mark_best_candidate(ax, search.best_score, 0)
    ax.set_yticks(ranks, [format_params(search.params(row)) for row in table])
    ax.set(xlabel=search.metric, ylim=(len(table) - 0.5, -0.5))


def _mark_best_candidate(ax: Axes, x: float, y: float) -> None:
    """Draw a star marker labeled "best" at (`x`, `y`) on `ax`."""
    ax.plot(x, y, "*", color="gold", markeredgecolor="black", markersize=16, zorder=3, label="best")
