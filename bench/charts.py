"""Draw the charts of the report."""

import math
import textwrap

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from bench.formatting import ReportRow, format_ratio, group_by_title
from bench.scaling_charts import draw_reference_speedups, draw_thread_times

_BLUE = "#1f6fb4"
_RED = "#d1495b"
_MIN_GAP = 1e-9  # The approximate relative accuracy of the optimum.
_MAX_HEADING_LENGTH = 72
_RATIO_FORMATTER = FuncFormatter(lambda ratio, _: format_ratio(ratio))


def draw_charts(rows: list[ReportRow]) -> dict[str, Figure]:
    """Return the charts for which `rows` has data, keyed by file name."""
    charts = [
        (
            "speedup-over-the-reference",
            draw_reference_speedups,
            lambda row: "reference" in row.record,
        ),
        ("time-by-thread-count", draw_thread_times, lambda row: "threads" in row.record),
        ("peers", draw_peer_ratios, lambda row: row.has_external_peer),
        ("gap-against-time", draw_gap_curves, lambda row: "fastgd" in row.record["curves"]),
        ("memory-bandwidth", draw_bandwidths, lambda row: "bandwidth" in row.record),
    ]
    return {
        name: draw_chart(selected_rows)
        for name, draw_chart, has_data in charts
        if (selected_rows := list(filter(has_data, rows)))
    }


def draw_peer_ratios(rows: list[ReportRow]) -> Figure:
    """Draw one bar per row for the speedup over the fastest peer, red if it is below 1."""
    ax, indexed_rows = _create_bar_axes(rows, "Speedup over the fastest peer")
    for y, row in indexed_rows:
        color = _RED if row.ratio < 1 else _BLUE
        ax.barh(y, row.ratio - 1, left=1, color=color)
        label_x = max(row.ratio, 1)
        _annotate_bar(ax, f"{row.ratio_text}  {row.fastest_peer}", label_x, y)
    ax.set_xscale("log")
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set_xlim(right=ax.get_xlim()[1] * 30)
    ax.xaxis.set(major_formatter=_RATIO_FORMATTER, minor_formatter=NullFormatter())
    return ax.figure


def draw_bandwidths(rows: list[ReportRow]) -> Figure:
    """Draw one bar per row for the fraction of memory bandwidth."""
    title = "Fraction of memory bandwidth, at one read of X per epoch"
    ax, indexed_rows = _create_bar_axes(rows, title)
    for y, row in indexed_rows:
        fraction = row.record["bandwidth"]
        ax.barh(y, fraction, color=_BLUE)
        _annotate_bar(ax, f"{fraction:.0%}", fraction, y)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set_xlim(0, 1.1 * max(ax.get_xlim()[1], 1))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return ax.figure


def _create_bar_axes(rows: list[ReportRow], title: str) -> tuple[Axes, list[tuple[int, ReportRow]]]:
    """Return axes with a tick per row, grouped by benchmark, and the (tick index, row) pairs."""
    labels = []
    heading_indices = []
    indexed_rows = []
    for heading, table in group_by_title(rows).items():
        if len(heading) > _MAX_HEADING_LENGTH:
            heading = heading[: _MAX_HEADING_LENGTH - 1] + "…"
        heading_indices.append(len(labels))
        labels.append(heading)
        indexed_rows += enumerate(table, len(labels))
        labels += [row.case for row in table]
    ax = Figure((12, 1.2 + 0.21 * len(labels)), layout="constrained").subplots()
    ax.set_yticks(range(len(labels)), labels, fontsize=8)
    for index in heading_indices:
        ax.get_yticklabels()[index].set_fontweight("bold")
    ax.set(title=title, ylim=(len(labels) - 0.3, -0.7), axisbelow=True)
    ax.tick_params(left=False, labeltop=True)
    ax.grid(axis="x", alpha=0.3)
    return ax, indexed_rows


def _annotate_bar(ax: Axes, text: str, x: float, y: float) -> None:
    ax.annotate(text, (x, y), (5, 0), textcoords="offset points", va="center", fontsize=8)


def draw_gap_curves(rows: list[ReportRow]) -> Figure:
    """Draw the minimum gap against time, one panel per case. A peer's points are separate fits."""
    grid_columns = min(len(rows), 3)
    grid_rows = math.ceil(len(rows) / grid_columns)
    figure = Figure((4.6 * grid_columns, 4.4 * grid_rows), layout="constrained")
    names = list(dict.fromkeys(name for row in rows for name in row.record["curves"]))
    palette = colormaps["tab10"].colors + colormaps["tab20b"].colors[::2]
    for panel_number, row in enumerate(rows, 1):
        ax = figure.add_subplot(grid_rows, grid_columns, panel_number)
        for name, (seconds, gaps) in row.record["curves"].items():
            color = palette[names.index(name) % len(palette)]
            min_gaps = np.minimum.accumulate(np.maximum(gaps, _MIN_GAP))
            style = {"color": color, "linewidth": 3 if name == "fastgd" else 1.2, "markersize": 3}
            ax.loglog(seconds, min_gaps, "o-", label=name, **style)
        ax.set_title(textwrap.fill(f"{row.record['title']} ({row.case})", 52), fontsize=9)
        ax.set(xlabel="seconds", ylabel="relative gap", ylim=(_MIN_GAP / 2, 30))
        ax.xaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter=NullFormatter())
        ax.xaxis.set_major_formatter("{x:g}")
        ax.grid(alpha=0.3)
        ax.legend(
            fontsize=7, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.2), frameon=False
        )
    return figure
