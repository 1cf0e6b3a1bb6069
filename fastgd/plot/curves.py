"""Convergence curves: the objective against epochs or seconds."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
lazy from matplotlib.axes import Axes

from fastgd.plot.common import (
    Run,
    Runs,
    add_legend,
    has_diverged,
    label_runs,
    mask_overflow,
    plt,
    resolve_axes,
)
from fastgd.result import Result

_MAX_MARKED_EPOCHS = 30  # Longer curves are drawn without markers.
_MIN_LOG_SCALE_RATIO = 30  # The y-axis is logarithmic if maximum / minimum exceeds this.
_DIVERGED_GID = "diverged"  # The Matplotlib group ID of a diverged run's lines.
_METRICS_GID = "metrics"  # The group ID of the Axes for the metrics.


def convergence(
    runs: Runs,
    *,
    by: Literal["epoch", "step", "seconds"] = "epoch",
    gap: bool = False,
    optimum: float | None = None,
    metrics: str | Iterable[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each run's objective, validation loss (dashed) and metrics, and mark its best epoch.

    Args:
        runs: A result of `fit` or `minimize` or a `DivergenceError`, or a list or dict of them.
        by: The x-axis: "epoch" (alias "step", for `minimize` without data) or "seconds".
        gap: Plot the difference from the best objective of all runs instead, on a log scale.
        optimum: Plot the difference from this value, such as the `objective` of a default fit.
        metrics: The names in `metric_history` to plot, as dotted lines against a second y-axis. The
            default is all of them, or none in a plot of gaps.
        ax: The Axes to draw on. The default is a new figure.

    Returns:
        The Axes.
    """
    if by not in ("epoch", "step", "seconds"):
        raise ValueError(f"by must be 'epoch', 'step' or 'seconds', not {by!r}")
    runs_by_label = label_runs(runs)
    all_runs = runs_by_label.values()
    gap = gap or optimum is not None
    metric_names = _select_metrics(all_runs, () if gap and metrics is None else metrics)
    ax = resolve_axes(ax)
    for label, run in runs_by_label.items():
        x = _get_x_values(run, by)
        if gap:
            _draw_run(ax, run, label, x, _compute_gaps(run, all_runs, optimum), None)
        else:
            _draw_run(ax, run, label, x, _get_objectives(run), run.validation_history)
    if by == "seconds":
        ax.set_xlabel("seconds")
    else:
        ax.set_xlabel("epoch" if any(run.epochs for run in all_runs) else "step")
        ax.xaxis.set_major_locator(plt.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    y_label = "objective" if any(isinstance(run, Result) for run in all_runs) else "f"
    if gap:
        y_label += f": gap to the {'best' if optimum is None else 'optimum'}"
    ax.set_ylabel(y_label)
    _set_y_scale(ax, should_force_log_scale=gap)
    ax.grid(alpha=0.3)
    if metric_names:
        _draw_metrics(ax, runs_by_label, metric_names, by)
    else:
        add_legend(ax)
    return ax


def _get_x_values(run: Run, by: str) -> np.ndarray:
    return run.times if by == "seconds" else np.arange(1, len(run.history) + 1)


def _select_metrics(runs: Iterable[Run], metrics: str | Iterable[str] | None) -> list[str]:
    """Return the names in `metrics`, or if it is None those of all metrics of `runs`."""
    recorded_names = list(dict.fromkeys(name for run in runs for name in run.metric_history))
    if metrics is None:
        return recorded_names
    metric_names = [metrics] if isinstance(metrics, str) else list(metrics)
    if not set(metric_names) <= set(recorded_names):
        raise ValueError(f"metrics must be among the runs' {recorded_names}, not {metric_names}")
    return metric_names


def _draw_metrics(
    ax: Axes, runs_by_label: dict[str, Run], metric_names: list[str], by: str
) -> None:
    """Draw the runs' `metric_names` on a twin of `ax`, and add one legend for both Axes."""
    twins = [twin for twin in ax.get_shared_x_axes().get_siblings(ax) if _is_metric_twin(twin, ax)]
    metric_ax = twins[0] if twins else ax.twinx()
    metric_ax.set(gid=_METRICS_GID, ylabel=", ".join(metric_names))
    for label, run in runs_by_label.items():
        for name in filter(run.metric_history.__contains__, metric_names):
            metric_ax.plot(
                _get_x_values(run, by),
                mask_overflow(run.metric_history[name]),
                ":",
                label=f"{label}, {name}" if label else name,
                color=f"C{len(ax.lines) + len(metric_ax.lines)}",
                marker="o",
                markevery=[run.best_epoch - 1] if run.best_epoch else [],
            )
    ax.legend(handles=ax.get_legend_handles_labels()[0] + metric_ax.get_legend_handles_labels()[0])


def _is_metric_twin(other_ax: Axes, ax: Axes) -> bool:
    """Return whether an earlier call created `other_ax` for the metrics of `ax`."""
    return other_ax.get_gid() == _METRICS_GID and other_ax.bbox.bounds == ax.bbox.bounds


def _draw_run(
    ax: Axes,
    run: Run,
    label: str,
    x: np.ndarray,
    objectives: np.ndarray,
    validation_losses: np.ndarray | None,
) -> None:
    """Draw the `objectives` and `validation_losses` of `run` against `x`, with `label`.

    If `objectives` includes the initial objective, it is drawn at x = 0.
    """
    line_style: dict[str, Any] = {
        "marker": "." if len(x) <= _MAX_MARKED_EPOCHS else None,
        "gid": _DIVERGED_GID if has_diverged(run) else "",
    }
    label = label or ("" if validation_losses is None else "training")
    [line] = ax.plot(
        np.r_[0, x][-len(objectives) :], mask_overflow(objectives), label=label, **line_style
    )
    if validation_losses is None:
        return
    label = "validation" if label == "training" else f"{label}, validation"
    if run.best_epoch:
        best_index = run.best_epoch - 1
    else:  # The result was saved by an earlier release.
        signed_losses = _get_objective_sign(run) * validation_losses
        best_index = int(np.nan_to_num(signed_losses, nan=np.inf).argmin())
    line_style |= {"marker": "o", "markevery": [best_index], "color": line.get_color()}
    ax.plot(x, mask_overflow(validation_losses), "--", label=label, **line_style)


def _get_objectives(run: Run) -> np.ndarray:
    """Return `run.history`, preceded by the initial objective if that is known."""
    return run.history if run.start_objective is None else np.r_[run.start_objective, run.history]


def _get_objective_sign(run: Run) -> int:
    """Return -1 if `run` is a maximization, and otherwise 1."""
    return -1 if getattr(run, "maximized", False) else 1


def _compute_gaps(run: Run, all_runs: Iterable[Run], optimum: float | None) -> np.ndarray:
    """Return the distances of `run`'s objectives from `optimum`, or from the best of `all_runs`.

    A gap that is not positive becomes NaN, because a log scale cannot display it.
    """
    sign = _get_objective_sign(run)
    if optimum is None:
        objectives = np.concatenate([_get_objectives(other_run) for other_run in all_runs])
        min_signed_objective = np.nanmin(sign * mask_overflow(objectives))
    else:
        min_signed_objective = sign * optimum
    gaps = sign * _get_objectives(run) - min_signed_objective
    return np.where(gaps > 0, gaps, np.nan)


def _set_y_scale(ax: Axes, should_force_log_scale: bool) -> None:
    """Set the y-axis of `ax` to a linear or log scale, and set its limits.

    The limits cover the runs that did not diverge. If `should_force_log_scale` is True, the scale
    is logarithmic for any range of values.
    """
    stable_lines = [line for line in ax.lines if line.get_gid() != _DIVERGED_GID]
    y_values = np.concatenate([line.get_ydata() for line in stable_lines or ax.lines])
    y_values = y_values[np.isfinite(y_values)]
    if not len(y_values):
        return
    y_min = y_values.min()
    y_max = y_values.max()
    is_log_scale = should_force_log_scale or 0 < _MIN_LOG_SCALE_RATIO * y_min < y_max
    ax.set_yscale("log" if is_log_scale else "linear")
    if 0 < len(stable_lines) < len(ax.lines) and y_min < y_max:
        # The extra range above `y_max` displays the first epochs of the diverged runs.
        initial_values = [np.asarray(line.get_ydata())[0] for line in ax.lines]
        y_max = np.nanmax([y_max, min(np.nanmax(initial_values), 10 * abs(y_max))])
        margin = (y_max - y_min) / 20
        ax.set_ylim(
            (y_min / 2, y_max * 10) if is_log_scale else (y_min - margin, y_max + 10 * margin)
        )
