"""Build the report's summary and its tables of reference speedups and thread counts."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bench.formatting import ReportRow, format_duration, format_ratio, group_rows

_EXTRAPOLATION_MARK = "~"
REFERENCE_LEGEND = (
    "Each cell is the reference's time divided by fastgd's, for one epoch of per-sample steps, one "
    f"epoch of batches of 32, or three full-batch steps. {_EXTRAPOLATION_MARK} and hollow markers: "
    "the reference ran, and was compared, on the first 1,000 batches only, and its time is scaled "
    "to all rows (`FULL=1` runs all). The difference is the largest of any parameter, relative to "
    "the largest parameter."
)
THREADS_LEGEND = (
    "The **bandwidth limit** is the time in which multithreaded BLAS reads as many bytes as the "
    "job's passes. Data that fits in a CPU cache can be read faster. A job fails unless its result "
    "is bit-identical on every thread count."
)


class Table(NamedTuple):
    """A table of text cells."""

    headers: Sequence[str]
    rows: list[list[str]]

    def format_markdown(self) -> list[str]:
        """Return the lines of a Markdown table whose columns are also aligned as plain text."""
        widths = [max(map(len, column)) for column in zip(self.headers, *self.rows, strict=True)]
        separators = ["-" * width for width in widths]
        return [
            f"| {' | '.join(map(str.ljust, cells, widths, strict=True))} |"
            for cells in (self.headers, separators, *self.rows)
        ]


def format_summary(rows: list[ReportRow]) -> list[str]:
    """Return the lines of a one-screen Markdown summary of `rows`."""
    valid_rows = [row for row in rows if not row.has_failed]
    peer_rows = [row for row in valid_rows if row.has_external_peer]
    lines = [*_make_peer_table(peer_rows).format_markdown(), ""] if peer_rows else []
    statements = [
        _describe_failures([row for row in rows if row.has_failed]),
        _describe_reference([row for row in valid_rows if "reference" in row.record]),
        _describe_threads([row for row in valid_rows if "threads" in row.record]),
        _describe_missing_peers(rows),
    ]
    return lines + [f"- {statement}" for statement in statements if statement]


def _make_peer_table(rows: list[ReportRow]) -> Table:
    """Return the speedups of `rows` over their fastest peers, aggregated by topic."""
    table_rows = []
    for topic, topic_rows in group_rows(rows, lambda row: row.record["topic"]).items():
        ratios = [row.ratio for row in topic_rows]
        mean_text = format_ratio(statistics.geometric_mean(ratios))
        peer_name = statistics.mode(row.fastest_peer for row in topic_rows)
        table_rows.append([topic, str(len(ratios)), mean_text, _format_range(ratios), peer_name])
    return Table(("benchmarks", "cases", "mean speedup", "range", "usual fastest peer"), table_rows)


def _format_range(ratios: Iterable[float]) -> str:
    """Return the minimum and the maximum of `ratios`, such as "2x to 30x"."""
    sorted_ratios = sorted(ratios)
    return " to ".join(dict.fromkeys(map(format_ratio, (sorted_ratios[0], sorted_ratios[-1]))))


def _describe_failures(rows: list[ReportRow]) -> str | None:
    if not rows:
        return None
    titles = "; ".join(dict.fromkeys(row.record["title"] for row in rows))
    return f"**Failed cases: {len(rows)}**, which this summary omits, in: {titles}."


def _describe_reference(rows: list[ReportRow]) -> str | None:
    if not rows:
        return None
    timings = [row.record["reference"] for row in rows]
    optimizer_count = len({timing["optimizer"] for timing in timings})
    mode_texts = [
        f"{mode} {_format_range(row.reference_ratio for row in mode_rows)}"
        for mode, mode_rows in group_rows(rows, lambda row: row.record["reference"]["mode"]).items()
    ]
    is_extrapolated = any(timing["is_extrapolated"] for timing in timings)
    return (
        f"Over the NumPy reference, with {optimizer_count} optimizers: {', '.join(mode_texts)}"
        f"{' (partly extrapolated)' if is_extrapolated else ''}. "
        f"The largest relative difference is {_format_max_difference(rows)}."
    )


def _describe_threads(rows: list[ReportRow]) -> str | None:
    core_count = rows[0].record["threads"]["counts"][-1] if rows else 1
    if core_count == 1:
        return None
    ratios = [row.thread_ratio for row in rows]
    return (
        f"{core_count} threads over one, on {len(rows)} kinds of job: {_format_range(ratios)}, "
        f"with a geometric mean of {format_ratio(statistics.geometric_mean(ratios))}."
    )


def _describe_missing_peers(rows: list[ReportRow]) -> str | None:
    names = {
        name.partition(" (")[0]
        for row in rows
        for name, timing in row.record["peers"].items()
        if timing.get("note") == "missing"
    }
    if not names:
        return None
    return (
        f"Not installed, so speedups may be overstated: {', '.join(sorted(names))}. "
        "`make bench PEER_PYTHON=3.12` adds the peers that need an older Python."
    )


def _format_max_difference(rows: list[ReportRow]) -> str:
    differences = [row.record["reference"]["difference"] for row in rows]
    return f"{np.max(differences):.1g}"  # Unlike `max`, it propagates NaN.


def make_reference_table(rows: list[ReportRow]) -> Table:
    """Return the speedups of `rows`, which share a mode and a storage, by optimizer and size."""
    row_counts = sorted({row.record["reference"]["row_count"] for row in rows})
    table_rows = []
    for name, cases in group_rows(rows, lambda row: row.record["reference"]["optimizer"]).items():
        cells = dict.fromkeys(row_counts, "")
        for row in cases:
            timing = row.record["reference"]
            text = _EXTRAPOLATION_MARK * timing["is_extrapolated"] + format_ratio(
                row.reference_ratio
            )
            cells[timing["row_count"]] = "FAILED" if row.has_failed else text
        table_rows.append([name, *cells.values(), _format_max_difference(cases)])
    size_headers = [f"{row_count:,} rows" for row_count in row_counts]
    return Table(["optimizer", *size_headers, "difference"], table_rows)


def make_threads_table(rows: list[ReportRow]) -> Table:
    """Return the time of each of `rows` by thread count, and its bandwidth limit."""
    table_rows = []
    for row in rows:
        timing = row.record["threads"]
        durations = map(format_duration, timing["seconds"])
        ratio_text = "FAILED" if row.has_failed else format_ratio(row.thread_ratio)
        limit_text = format_duration(timing["read_seconds"][-1]) if "read_seconds" in timing else ""
        table_rows.append([row.case, *durations, ratio_text, limit_text])
    count_headers = [f"threads={count}" for count in rows[0].record["threads"]["counts"]]
    return Table(["job", *count_headers, "speedup", "bandwidth limit"], table_rows)
