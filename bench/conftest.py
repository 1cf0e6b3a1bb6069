"""The `comparison` fixture and the terminal summary of its results."""

import inspect

import pytest

from bench.formatting import ReportRow, format_duration, format_geometric_mean, group_by_title
from bench.harness import Comparison
from bench.tables import format_summary, make_threads_table

_REPORT_ROWS: list[ReportRow] = []


@pytest.fixture
def comparison(benchmark, request):
    """Yield a `Comparison` that is named by the docstrings of the benchmark and its module."""
    yield Comparison(benchmark, _get_headline(request.function), _get_headline(request.module))
    if "seconds" in benchmark.extra_info:
        _REPORT_ROWS.append(ReportRow(benchmark.param or "", benchmark.extra_info))


def _get_headline(function_or_module):
    """Return the first line of the docstring of `function_or_module`, or else its name."""
    docstring = inspect.getdoc(function_or_module) or function_or_module.__name__
    return docstring.splitlines()[0].rstrip(".")


def pytest_runtest_makereport(item, call):
    """Mark the record of a case that raised, so that the report does not present it as a result."""
    benchmark = getattr(item, "funcargs", {}).get("benchmark")
    if benchmark and call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
        benchmark.extra_info["has_failed"] = True


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_group_stats():
    """Suppress pytest-benchmark's default table, which omits the peers' times."""
    return []


def pytest_terminal_summary(terminalreporter):
    """Print one table per benchmark, and then the summary."""
    peer_rows = [row for row in _REPORT_ROWS if not row.is_scaling_case]
    for title, rows in group_by_title(peer_rows).items():
        terminalreporter.section(title, "-")
        for row in rows:
            duration = format_duration(row.record["seconds"])
            terminalreporter.line(f"{row.case:32} {duration:>9} {row.ratio_text:>11}", bold=True)
            for details in filter(None, [row.peers_text, row.metrics_text]):
                terminalreporter.line(f"    {details}")
        terminalreporter.line(format_geometric_mean(rows))
    if thread_rows := [row for row in _REPORT_ROWS if "threads" in row.record]:
        terminalreporter.section("Time by thread count", "-")
        terminalreporter.line("\n".join(make_threads_table(thread_rows).format_markdown()))
    if _REPORT_ROWS:
        terminalreporter.section("Summary", "-")
        terminalreporter.line("\n".join(format_summary(_REPORT_ROWS)))
