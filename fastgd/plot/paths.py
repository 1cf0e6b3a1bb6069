"""Optimization paths, drawn on the graph, the contours or the 3-D surface of their objective."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
lazy from matplotlib.axes import Axes

from fastgd.api.fit import load_data
from fastgd.autodiff import PerSample
from fastgd.autodiff.program import LossProgram
from fastgd.objective.problem import Problem
from fastgd.plot.common import (
    Run,
    Runs,
    add_legend,
    get_parameter_path,
    has_diverged,
    label_runs,
    mask_overflow,
    resolve_axes,
)
from fastgd.result import Result
from fastgd.settings import Settings
from fastgd.solvers.function.layout import Layout, Parameters
from fastgd.solvers.function.penalty import make_penalty
from fastgd.solvers.function.row_subset import RowSubset
from fastgd.types import Features, SearchKeywords, Targets

# The function that `minimize` received, or the `(X, y)` that `fit` received.
type ObjectiveSource = Callable[..., Any] | tuple[Features, Targets]
type BatchObjective = Callable[[np.ndarray], np.ndarray]  # Returns the objective at each row.

_GRID_SIZE = 120  # Points per axis of a mesh. A curve has four times as many.
_MAX_MARKERS = 100  # Later iterates of a path have no marker.
# Matplotlib fails to render a line that exceeds the axis limits by more than this factor.
_MAX_EXTENT_RATIO = 1e3
_DIVERGED_ITERATE_COUNT = 6  # The number of diverged iterates that determine the axis limits.
_MAX_DIVERGED_MAGNITUDE = 1e30  # Larger iterates never determine the axis limits.
# Quantiles of the objective on the mesh. Squares space the contours of a quadratic evenly.
_CONTOUR_QUANTILES = np.linspace(0.07, 0.98, 13) ** 2


class ObjectiveKeywords(SearchKeywords, total=False):
    """The keywords of `fit` or `minimize` that determine the objective of a run."""

    args: tuple[Any, ...]
    data: Sequence[Any] | None


def path(
    f: ObjectiveSource,
    runs: Runs,
    *,
    ax: Axes | None = None,
    **settings: Unpack[ObjectiveKeywords],
) -> Axes:
    """Plot optimization paths on the graph (one variable) or contours (two) of their objective.

    Args:
        f: The function that `minimize` received, or the pair `(X, y)` that `fit` received. X has
            one column, or two with `intercept=False`.
        runs: A result with `keep_path=True` or its `DivergenceError`, or a list or dict of them.
        ax: The Axes to draw on. The default is a new figure.
        **settings: The runs' keywords that determine the objective, such as `data`, `args` or `l2`.

    Returns:
        The Axes.
    """
    objective_plot = _ObjectivePlot.from_runs(f, label_runs(runs), dict(settings))
    ax = resolve_axes(ax)
    if len(objective_plot.variable_names) == 1:
        x = np.linspace(objective_plot.limits[0, 0], objective_plot.limits[0, 1], 4 * _GRID_SIZE)
        ax.plot(x, objective_plot.compute_objectives(x[:, None]), color="0.35")
        ax.set(xlabel=objective_plot.variable_names[0], ylabel=objective_plot.objective_name)
        ax.set(xlim=objective_plot.limits[0], ylim=ax.get_ylim())
        paths = {
            label: objective_plot.append_objectives(points)
            for label, points in objective_plot.paths.items()
        }
    else:
        x, y, z = objective_plot.compute_mesh()
        contour_levels = _select_contour_levels(z, objective_plot.is_maximized)
        contours = ax.contour(x, y, z, contour_levels, colors="0.65", linewidths=0.8)
        ax.clabel(contours, contour_levels[::2], fmt="%g", fontsize="small", colors="0.4")
        ax.set(xlabel=objective_plot.variable_names[0], ylabel=objective_plot.variable_names[1])
        ax.set(xlim=objective_plot.limits[0], ylim=objective_plot.limits[1])
        paths = objective_plot.paths
    _draw_paths(ax, paths)
    return ax


def surface(
    f: ObjectiveSource,
    runs: Runs,
    *,
    ax: Axes | None = None,
    **settings: Unpack[ObjectiveKeywords],
) -> Axes:
    """Plot optimization paths on the 3-D surface of an objective of two variables.

    Args:
        f, runs, **settings: The objective, runs and objective keywords, as `path` accepts them.
        ax: The Axes to draw on, created with `projection="3d"`. The default is a new figure.

    Returns:
        The Axes.
    """
    objective_plot = _ObjectivePlot.from_runs(f, label_runs(runs), dict(settings))
    if len(objective_plot.variable_names) != 2:
        raise ValueError(
            "surface requires an objective of two variables, "
            f"not {len(objective_plot.variable_names)}; for one variable, use plot.path"
        )
    ax_3d: Any = resolve_axes(ax, projection="3d")  # Matplotlib has no type stubs for Axes3D.
    if ax_3d.name != "3d":
        raise ValueError(f"ax must be created with projection='3d', not {ax_3d.name!r}")
    ax_3d.computed_zorder = False  # Otherwise the surface is drawn over the paths.
    ax_3d.plot_surface(
        *objective_plot.compute_mesh(),
        cmap="Greys",
        alpha=0.3,
        edgecolor="0.45",
        lw=0.2,
        rcount=30,
        ccount=30,
    )
    # 3-D axes do not clip, so each path is truncated at its first point outside the limits.
    paths = {
        label: objective_plot.append_objectives(
            points[: _count_leading_points_in_limits(points, objective_plot.limits)]
        )
        for label, points in objective_plot.paths.items()
    }
    _draw_paths(ax_3d, paths)
    x_name, y_name = objective_plot.variable_names
    ax_3d.set(xlabel=x_name, ylabel=y_name, zlabel=objective_plot.objective_name)
    ax_3d.locator_params(nbins=4)
    ax_3d.view_init(elev=35, azim=-70)
    ax_3d.set_box_aspect(None, zoom=0.9)
    return ax_3d


@dataclass
class _ObjectivePlot:
    """An objective of one or two variables, the paths to draw on it, and the axis limits."""

    objective: BatchObjective
    variable_names: list[str]
    objective_name: str
    paths: dict[str, np.ndarray]  # Maps each legend label to an array with one row per iterate.
    limits: np.ndarray  # One row per variable: the lower and the upper limit.
    is_maximized: bool

    @classmethod
    def from_runs(
        cls, f: ObjectiveSource, runs: dict[str, Run], settings: dict[str, Any]
    ) -> _ObjectivePlot:
        """Return the plot data for `runs`, with axis limits that contain their paths.

        The objective of the first run is reconstructed from `f` and the keywords in `settings`.
        """
        paths = {label: get_parameter_path(run) for label, run in runs.items()}
        first_run = next(iter(runs.values()))
        if isinstance(first_run, Result):
            objective, variable_names = _make_fit_objective(f, first_run, paths, settings)
        else:
            objective, variable_names = _make_function_objective(f, first_run, **settings)
        paths = {label: points[:, : len(variable_names)] for label, points in paths.items()}
        stable_paths = [paths[label] for label, run in runs.items() if not has_diverged(run)]
        axis_limits = _compute_axis_limits(
            stable_paths or list(map(_truncate_diverged_path, paths.values()))
        )
        render_limits = _MAX_EXTENT_RATIO * abs(axis_limits).max() * np.array([[-1, 1]])
        paths = {
            label: points[: _count_leading_points_in_limits(points, render_limits) + 1]
            for label, points in paths.items()
        }
        objective_name = "objective" if isinstance(first_run, Result) else "f"
        is_maximized = getattr(first_run, "maximized", False)
        return cls(objective, variable_names, objective_name, paths, axis_limits, is_maximized)

    def compute_objectives(self, points: np.ndarray) -> np.ndarray:
        """Return the objective at each row of `points`, with NaN for values that overflow."""
        with np.errstate(all="ignore"):
            return mask_overflow(self.objective(points))

    def compute_mesh(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the x coordinates, y coordinates and objectives of a grid within `limits`."""
        x, y = np.meshgrid(
            *(
                np.linspace(lower_limit, upper_limit, _GRID_SIZE)
                for lower_limit, upper_limit in self.limits
            )
        )
        return (
            x,
            y,
            self.compute_objectives(np.column_stack([x.ravel(), y.ravel()])).reshape(x.shape),
        )

    def append_objectives(self, points: np.ndarray) -> np.ndarray:
        """Return `points` with the objective as an additional column."""
        return np.column_stack([points, self.compute_objectives(points)])


def _make_function_objective(
    f: Any, run: Any, args: tuple[Any, ...] = (), data: Any = None, l2: Parameters = 0.0
) -> tuple[BatchObjective, list[str]]:
    """Return the objective and the variable names of a `run` of `minimize`.

    `f`, `args`, `data` and `l2` are the arguments that were passed to `minimize`.
    """
    if not callable(f):
        raise TypeError(f"f must be the function that minimize was given, not {type(f).__name__}")
    layout = Layout.from_parameters(run.x)
    if layout.size > 2:
        raise ValueError(f"the objective f must have one or two variables, not {layout.size}")
    dtype = layout.flatten_parameters(run.x, "x").dtype
    evaluate_point = _make_point_function(f, layout, args, data)
    signed_l2 = make_penalty(l2, None, layout).l2 * (-1 if run.maximized else 1)

    def evaluate_points(points: np.ndarray) -> np.ndarray:
        penalties = (signed_l2 * points**2).sum(axis=1) / 2
        return np.fromiter(map(evaluate_point, points.astype(dtype)), float) + penalties

    if len(layout.leaves) == layout.size:
        return evaluate_points, [f"x{leaf.subscript}" for leaf in layout.leaves]
    return evaluate_points, ["x[0]", "x[1]"]


def _make_point_function(
    f: Any, layout: Layout, args: tuple[Any, ...], data: Any
) -> Callable[[np.ndarray], float]:
    """Return a function that evaluates `f` on `data` and `args`, at a flat vector of `layout`."""
    arrays: tuple[Any, ...] = ()
    if data is not None:
        row_subset = RowSubset.from_data(data, "data")
        arrays = row_subset.take_rows(row_subset.row_indices)
    if isinstance(f, PerSample):
        if data is None:
            raise TypeError("a per_sample f needs the data= of its run")
        program = LossProgram(f.__wrapped__, layout, arrays, args, None)
        columns = program.check_rows(arrays, "data")
        return lambda point: program.evaluate(point, columns, None, None)
    f = f if layout.is_numba_compatible else getattr(f, "py_func", f)

    def evaluate_point(point: np.ndarray) -> float:
        try:
            function_output = f(layout.unflatten_parameters(point), *arrays, *args)
        except ValueError, ArithmeticError:  # The axis limits may exceed the domain of `f`.
            return np.nan
        return np.asarray(
            function_output[0] if isinstance(function_output, tuple) else function_output
        ).item()

    return evaluate_point


def _make_fit_objective(
    f: ObjectiveSource, run: Result, paths: dict[str, np.ndarray], keywords: dict[str, Any]
) -> tuple[BatchObjective, list[str]]:
    """Return the objective and the parameter names of a `fit` on the pair `f = (X, y)`."""
    if not (isinstance(f, tuple | list) and len(f) == 2):
        raise TypeError(f"f must be the pair (X, y) that was passed to fit, not {type(f).__name__}")
    settings = Settings(loss=keywords.pop("loss", run.loss), **keywords)
    data = load_data(f[0], f[1], settings)[0]
    column_labels = data.schema.features if data.schema else range(data.column_count)
    parameter_names = [f"coef[{label}]" for label in column_labels]
    if any(points[:, -1].any() for points in paths.values()):
        parameter_names.append("intercept")
    parameter_count = data.output_count * len(parameter_names)
    if parameter_count > 2:
        raise ValueError(f"the model must have one or two parameters, not {parameter_count}")
    problem = Problem.from_data(
        data, settings.loss, settings.make_penalty(data), has_intercept=True
    )
    padding_length = len(problem.center) - len(parameter_names)

    def evaluate_points(points: np.ndarray) -> np.ndarray:
        return problem.compute_objectives(np.pad(points, [(0, 0), (0, padding_length)]))

    _check_objective_matches(evaluate_points, run, len(parameter_names))
    return evaluate_points, parameter_names


def _check_objective_matches(objective: BatchObjective, run: Result, parameter_count: int) -> None:
    """Raise ValueError unless `objective` equals `run.history[0]` after the first epoch.

    `objective` is evaluated at the first `parameter_count` parameters of that iterate.
    """
    points = get_parameter_path(run)[:, :parameter_count]
    points_per_epoch = (len(points) - 1) // run.epochs
    initial_objective, actual_objective = objective(points[[0, points_per_epoch]])
    if not np.isclose(
        actual_objective, run.history[0], rtol=1e-4, atol=1e-9 * initial_objective, equal_nan=True
    ):
        raise ValueError(
            f"the run minimized another objective: run.history[0] is {run.history[0]:g}, but f "
            f"evaluates to {actual_objective:g}; pass the run's data, penalties and weights"
        )


def _compute_axis_limits(paths: list[np.ndarray]) -> np.ndarray:
    """Return axis limits that contain `paths`, with a wider margin around their final points."""
    points = np.concatenate(paths)
    final_points = np.array([path[-1] for path in paths])
    axis_extents = np.ptp(points, axis=0)
    axis_extents = np.where(axis_extents > 0, axis_extents, axis_extents.max() or 1)
    margin = axis_extents / 8
    final_margin = axis_extents * (0.6 if len(axis_extents) == 1 else 0.35)
    boundary_points = np.concatenate(
        [points - margin, points + margin, final_points - final_margin, final_points + final_margin]
    )
    return np.column_stack([boundary_points.min(axis=0), boundary_points.max(axis=0)])


def _truncate_diverged_path(points: np.ndarray) -> np.ndarray:
    """Return the first `_DIVERGED_ITERATE_COUNT` bounded rows of `points` and their mean.

    The mean approximates the center of the oscillation.
    """
    is_bounded = (abs(points) < _MAX_DIVERGED_MAGNITUDE).all(axis=1)
    first_points = points[is_bounded][:_DIVERGED_ITERATE_COUNT]
    return np.vstack([first_points, first_points.mean(axis=0)])


def _count_leading_points_in_limits(points: np.ndarray, limits: np.ndarray) -> int:
    """Return the number of `points` before the first that is outside `limits`."""
    is_inside = ((limits[:, 0] <= points) & (points <= limits[:, 1])).all(axis=1)
    return len(points) if is_inside.all() else int(is_inside.argmin())


def _select_contour_levels(objectives: np.ndarray, is_maximized: bool) -> np.ndarray:
    """Return quantiles of `objectives` as contour levels, each rounded within half its spacing.

    The levels are densest near the maximum if `is_maximized`, and otherwise near the minimum.
    """
    levels = np.nanquantile(
        objectives, 1 - _CONTOUR_QUANTILES if is_maximized else _CONTOUR_QUANTILES
    )
    half_spacings = abs(np.gradient(levels)) / 2 + 1e-300  # Avoids log10(0).
    decimal_counts = -np.floor(np.log10(half_spacings)).astype(int)
    return np.unique(list(map(round, levels.tolist(), decimal_counts.tolist(), strict=True)))


def _draw_paths(ax: Axes, paths: dict[str, np.ndarray]) -> None:
    """Draw each of `paths`, with a circle at its first point and a star at its last."""
    for label, points in paths.items():
        [line] = ax.plot(
            *points.T, ".-", markevery=slice(_MAX_MARKERS), label=label, linewidth=1.3, zorder=3
        )
        ax.plot(*points[-1:].T, "*", color=line.get_color(), mec="black", ms=13, mew=0.6, zorder=4)
    start_points = np.concatenate([points[:1] for points in paths.values()])
    ax.plot(*start_points.T, "o", color="white", markeredgecolor="black", label="start", zorder=4)
    add_legend(ax)
