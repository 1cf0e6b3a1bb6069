"""Helpers that all plots use: normalization of the `runs` argument, Axes and legends."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from fastgd.errors import DivergenceError, import_extra
from fastgd.result import Result
from fastgd.solvers.function.minimum import Minimum

plt = import_extra("matplotlib.pyplot", "plot")

type Run = Result | Minimum
type RunOrError = Run | DivergenceError
type Runs = RunOrError | Sequence[RunOrError] | Mapping[Any, RunOrError]

_MAX_PLOTTED_MAGNITUDE = 1e100  # Larger values overflow in Matplotlib's transforms.


def resolve_axes(ax: Axes | None, projection: str | None = None) -> Axes:
    """Return `ax`, or if it is None the Axes of a new figure with `projection`."""
    if ax is not None:
        return ax
    return plt.subplots(layout="constrained", subplot_kw={"projection": projection})[1]


def label_runs(runs: Runs) -> dict[str, Run]:
    """Return `runs` by legend label. A single run's label is empty unless it diverged."""
    if isinstance(runs, list | tuple):
        runs = {f"run {run_number}": run for run_number, run in enumerate(runs, 1)}
    runs_by_label = {}
    for label, run in runs.items() if isinstance(runs, Mapping) else [("", runs)]:
        run = run.result if isinstance(run, DivergenceError) else run
        if not isinstance(run, Result | Minimum):
            raise TypeError(f"a run must be a result of fit or minimize, not {type(run).__name__}")
        runs_by_label[f"{label} (diverged)".strip() if has_diverged(run) else str(label)] = run
    if not runs_by_label:
        raise ValueError("runs is empty: there are no runs to draw")
    return runs_by_label


def has_diverged(run: Run) -> bool:
    """Return whether `run` ended with a `DivergenceError`."""
    return (run.stop_reason if isinstance(run, Result) else run.message) == "diverged"


def get_parameter_path(run: Run) -> np.ndarray:
    """Return `run.path` as an array of shape (iterate count, parameter count)."""
    if run.path is None:
        raise ValueError("this plot requires run.path: pass keep_path=True to fit or minimize")
    return run.path.reshape(len(run.path), -1)


def mask_overflow(plot_values: np.ndarray) -> np.ndarray:
    """Return `plot_values` with NaN for each magnitude of `_MAX_PLOTTED_MAGNITUDE` or more."""
    return np.where(abs(plot_values) < _MAX_PLOTTED_MAGNITUDE, plot_values, np.nan)


def add_legend(ax: Axes, **legend_options: Any) -> None:
    """Add a legend with `legend_options` to `ax`, if any of its artists has a label."""
    if ax.get_legend_handles_labels()[0]:
        ax.legend(**legend_options)
