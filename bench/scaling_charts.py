"""Draw the charts of speedups by row count, and of time by thread count."""

import itertools
import math
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from bench.formatting import ReportRow, format_duration, format_ratio, group_rows

_MARKERS = "os^Dv"
_MIN_DIFFERENCE = 1e-17  # A logarithmic axis draws an exact match here.
_THREAD_PANELS_PER_ROW = 4


def draw_reference_speedups(rows: list[ReportRow]) -> Figure:
    """Draw a panel of speedups per storage and mode, and one of differences per mode."""
    rows_by_mode = _group_by_field(rows, "mode")
    storages = list(_group_by_field(rows, "storage"))
    optimizer_names = list(_group_by_field(rows, "optimizer"))
    colors = itertools.cycle(colormaps["tab10"].colors[:9])  # Coprime with the marker count.
    styles = {
        name: {"color": color, "marker": marker}
        for name, color, marker in zip(
            optimizer_names, colors, itertools.cycle(_MARKERS), strict=False
        )
    }
    figure = Figure((2 + 4 * len(rows_by_mode), 3.3 * (len(storages) + 1)), layout="constrained")
    grid = figure.subplots(len(storages) + 1, len(rows_by_mode), squeeze=False)
    for axes, (mode, mode_rows) in zip(grid.T, rows_by_mode.items(), strict=True):
        for storage, panel_rows in _group_by_field(mode_rows, "storage").items():
            _draw_speedup_panel(axes[storages.index(storage)], panel_rows, styles)
            axes[storages.index(storage)].set_title(f"{mode}, {storage}")
        _draw_difference_panel(axes[-1], mode_rows, optimizer_names)
        axes[-1].set_title(f"{mode}: largest relative difference")
    handles = [grid[0, 0].plot([], label=name, **style)[0] for name, style in styles.items()]
    figure.legend(handles=handles, loc="outside right center", frameon=False)
    figure.suptitle(
        "Speedup over the NumPy reference (hollow: its time is scaled from the first 1,000 batches)"
    )
    return figure


def _group_by_field(rows: list[ReportRow], field_name: str) -> dict[Any, list[ReportRow]]:
    """Group `rows` by the field `field_name` of their `ReferenceTiming`."""
    return group_rows(rows, lambda row: row.record["reference"][field_name])


def _draw_speedup_panel(ax: Axes, rows: list[ReportRow], styles: dict[str, dict[str, Any]]) -> None:
    """Draw one line per optimizer in `rows`, with the style `styles[optimizer]`."""
    for name, cases in _group_by_field(rows, "optimizer").items():
        timings = [row.record["reference"] for row in cases]
        points = np.array(
            [[row.record["reference"]["row_count"], row.reference_ratio] for row in cases]
        )
        is_measured = [not timing["is_extrapolated"] for timing in timings]
        style = styles[name] | {"markersize": 4, "linewidth": 1}
        ax.loglog(*points.T, markerfacecolor="white", **style)
        ax.loglog(*points[is_measured].T, linestyle="", **style)
    min_ratio, max_ratio = ax.get_ylim()
    ax.set(xlabel="rows", ylim=(min(min_ratio, max_ratio / 10), 1.2 * max_ratio))
    ax.xaxis.set(major_formatter="{x:,.0f}", minor_locator=NullLocator())
    ax.yaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=FuncFormatter(lambda ratio, _: format_ratio(ratio)),
        minor_formatter=NullFormatter(),
    )
    ax.grid(alpha=0.3)


def _draw_difference_panel(ax: Axes, rows: list[ReportRow], optimizer_names: list[str]) -> None:
    """Draw the largest difference in `rows` for each storage and each of `optimizer_names`."""
    for marker, (storage, cases) in zip(
        "ox", _group_by_field(rows, "storage").items(), strict=False
    ):
        differences = np.full(len(optimizer_names), math.nan)
        for row in cases:
            timing = row.record["reference"]
            index = optimizer_names.index(timing["optimizer"])
            differences[index] = np.nanmax(
                [differences[index], timing["difference"], _MIN_DIFFERENCE]
            )
        ax.semilogy(
            optimizer_names, differences, marker, color="black", fillstyle="none", label=storage
        )
    ax.set_ylabel(f"0 is drawn at {_MIN_DIFFERENCE:g}", fontsize=9)
    ax.set_ylim(_MIN_DIFFERENCE / 3, max(ax.get_ylim()[1], 1e-9))
    ax.tick_params("x", rotation=90, labelsize=9)
    ax.grid(alpha=0.3)
    ax.legend(ncols=2, fontsize=9)


def draw_thread_times(rows: list[ReportRow]) -> Figure:
    """Draw one panel per job: its time by thread count, linear scaling, and the bandwidth limit."""
    grid_columns = min(len(rows), _THREAD_PANELS_PER_ROW)
    grid_rows = math.ceil(len(rows) / grid_columns)
    figure = Figure((max(3.4 * grid_columns, 7), 0.8 + 2.6 * grid_rows), layout="constrained")
    for panel_number, row in enumerate(rows, 1):
        ax = figure.add_subplot(grid_rows, grid_columns, panel_number)
        _draw_thread_panel(ax, row.record["threads"])
        ax.set_title(f"{row.case}: {format_ratio(row.thread_ratio)}", fontsize=11)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.suptitle("Time by thread count, and the speedup of all cores over one")
    return figure


def _draw_thread_panel(ax: Axes, timing: dict[str, list[float]]) -> None:
    """Draw the `timing` that `Comparison.time_thread_counts` recorded."""
    thread_counts = np.array(timing["counts"])
    ax.loglog(thread_counts, timing["seconds"], "o-", color="C0", label="fastgd")
    linear_seconds = timing["seconds"][0] / thread_counts
    ax.loglog(thread_counts, linear_seconds, "--", color="gray", label="linear scaling")
    if "read_seconds" in timing:
        label = "memory bandwidth limit"
        ax.loglog(thread_counts, timing["read_seconds"], ".:", color="C3", label=label)
    ax.set_xticks(thread_counts, map(str, thread_counts))
    ax.set_xlabel("threads")
    ax.xaxis.set_minor_locator(NullLocator())
    ax.yaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=FuncFormatter(lambda seconds, _: format_duration(seconds)),
        minor_formatter=NullFormatter(),
    )
    ax.grid(alpha=0.3)
