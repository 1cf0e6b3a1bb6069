"""Write the Markdown report of a run: `python -m bench.report bench/results/<run>`.

A run's directory contains pytest-benchmark's `run.json`. Each time is compared with that of the
most recent earlier run that has the same case at the same size.
"""

import json
import sys
from pathlib import Path
from typing import Any

from bench import charts, tables
from bench.formatting import (
    ReportRow,
    format_duration,
    format_geometric_mean,
    group_by_title,
    group_rows,
)

HEADERS = ("case", "fastgd", "change", "speedup", "peers", "other metrics")
SUMMARY_LEGEND = (
    "A speedup is the fastest peer's time divided by fastgd's, so below 1x fastgd is slower. Means "
    "are geometric."
)
LEGEND = (
    "**change** is the relative change "
    'of fastgd\'s time since the previous run of the case. "at 12" is the iteration count or '
    'tolerance with which a peer reached the gap; "over" marks a lower bound after a timeout. '
    "**Bandwidth** assumes one read of X per epoch, and is relative to BLAS reading a large "
    "matrix: it can exceed 100% for data that fits in a CPU cache."
)

type CaseKey = tuple[str, str, bool]  # The title, the case id, and whether the run was full-size.


def write_report(run_directory: Path) -> Path:
    """Write `report.md` and its charts to `run_directory`, and return the report's path."""
    run = json.loads((run_directory / "run.json").read_text())
    rows = _extract_rows(run)
    lines = [f"# fastgd benchmarks, {run_directory.name}", ""]
    lines += [f"{_describe_environment(run)} {SUMMARY_LEGEND}", "", *tables.format_summary(rows)]
    lines += ["", "## Charts", ""]
    for name, figure in charts.draw_charts([row for row in rows if not row.has_failed]).items():
        figure.savefig(run_directory / f"{name}.png", dpi=110)
        lines += [f"![{name.replace('-', ' ')}]({name}.png)", ""]
    lines += _format_peer_section(rows, _load_previous_seconds(run_directory))
    lines += _format_threads_section([row for row in rows if "threads" in row.record])
    lines += _format_reference_section([row for row in rows if "reference" in row.record])
    report_path = run_directory / "report.md"
    report_path.write_text("\n".join(lines), encoding="utf-8")
    return report_path


def _format_peer_section(
    rows: list[ReportRow], previous_seconds: dict[CaseKey, float]
) -> list[str]:
    """Return a table per benchmark in `rows`, except those that have their own section."""
    lines = []
    for title, cases in group_by_title([row for row in rows if not row.is_scaling_case]).items():
        cells = [_format_cells(row, previous_seconds.get(_get_case_key(row))) for row in cases]
        lines += [f"### {title}", "", *tables.Table(HEADERS, cells).format_markdown(), ""]
        lines += [mean_text, ""] if (mean_text := format_geometric_mean(cases)) else []
    return lines and ["## Peers and limits", "", LEGEND, "", *lines]


def _format_threads_section(rows: list[ReportRow]) -> list[str]:
    if not rows:
        return []
    table_lines = tables.make_threads_table(rows).format_markdown()
    return ["## Time by thread count", "", tables.THREADS_LEGEND, "", *table_lines, ""]


def _format_reference_section(rows: list[ReportRow]) -> list[str]:
    if not rows:
        return []
    lines = ["## Speedup over the NumPy reference", ""]
    lines += [f"{rows[0].record['title']}. {tables.REFERENCE_LEGEND}", ""]
    groups = group_rows(rows, lambda row: "{mode}, {storage}".format_map(row.record["reference"]))
    for heading, cases in groups.items():
        lines += [f"### {heading}", "", *tables.make_reference_table(cases).format_markdown(), ""]
    return lines


def _extract_rows(run: dict[str, Any]) -> list[ReportRow]:
    return [
        ReportRow(benchmark["param"] or "", benchmark["extra_info"])
        for benchmark in run["benchmarks"]
        if "seconds" in benchmark["extra_info"]
    ]


def _get_case_key(row: ReportRow) -> CaseKey:
    return row.record["title"], row.case, row.record["full"]


def _load_previous_seconds(run_directory: Path) -> dict[CaseKey, float]:
    """Return the most recent time of each case among the runs before `run_directory`."""
    seconds = {}
    for path in sorted(run_directory.parent.glob("*/run.json")):
        # An aborted run leaves an empty file.
        if path.parent.name < run_directory.name and path.stat().st_size:
            rows = _extract_rows(json.loads(path.read_text()))
            seconds |= {_get_case_key(row): row.record["seconds"] for row in rows}
    return seconds


def _describe_environment(run: dict[str, Any]) -> str:
    machine = run["machine_info"]
    commit = run["commit_info"]
    return (
        f"Commit {commit['id'][:7]}{' with uncommitted changes' if commit['dirty'] else ''}, "
        f"Python {machine['python_version']}, "
        f"{machine['cpu'].get('count')} cores of {machine['cpu'].get('brand_raw')}."
    )


def _format_cells(row: ReportRow, previous_seconds: float | None) -> list[str]:
    seconds = row.record["seconds"]
    change = "new" if previous_seconds is None else f"{seconds / previous_seconds - 1:+.0%}"
    details = [text.replace("; ", "<br>") for text in (row.peers_text, row.metrics_text)]
    ratio_text = "FAILED" if row.has_failed else row.ratio_text
    return [row.case, format_duration(seconds), change, ratio_text, *details]


if __name__ == "__main__":
    print("Report:", write_report(Path(sys.argv[1])))
