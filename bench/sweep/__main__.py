"""Run the sweep: `python -m bench.sweep [WORD ...]`."""

import sys
import warnings

import fastgd as fg
from bench.formatting import ReportRow, format_duration, format_peer_timing
from bench.sweep.cases import Case, list_cases
from bench.sweep.features import FEATURE_BENCHMARKS
from bench.sweep.measure import measure_case

MIN_RATIO = 1.5  # The summary counts the cases whose speedup is below this.
MIN_SECONDS = 1e-3  # The summary also counts the losses in which fastgd takes longer than this.


def format_row(row: ReportRow) -> str:
    """Return the ratio, name, time, fastest peer and metrics of `row` on one line."""
    peer = row.fastest_peer
    peer_text = format_peer_timing(peer, row.record["peers"][peer]) if peer else "no peer converged"
    duration = format_duration(row.record["seconds"])
    return f"{row.ratio_text:>11}  {row.case:66} {duration:>9}  {peer_text}  {row.metrics_text}"


def format_summary(cases: list[Case], report_rows: list[ReportRow]) -> str:
    """Return the counts of slow cases and losses. Each of `cases` without a row has failed."""
    blas_case_names = {case.name for case in cases if case.has_blas_peer}
    low_speedup_count = sum(row.ratio < MIN_RATIO for row in report_rows)
    slower_rows = [row for row in report_rows if row.ratio < 1]
    long_slower_count = sum(
        row.record["seconds"] > MIN_SECONDS and row.case not in blas_case_names
        for row in slower_rows
    )
    return (
        f"{len(cases)} cases, {len(cases) - len(report_rows)} failed, "
        f"{low_speedup_count} under {MIN_RATIO}x. Losses: {len(slower_rows)}. "
        f"Losses on work of over {format_duration(MIN_SECONDS)} whose peer "
        f"is not one BLAS call: {long_slower_count}."
    )


def run_sweep(filter_words: list[str]) -> bool:
    """Time the cases that match all `filter_words`. Return False if one fails or none matches."""
    cases = [case for case in list_cases() if set(filter_words) <= set(case.name.split())]
    rows = []
    failures = []
    warnings.simplefilter("error", fg.ConvergenceWarning)
    warnings.filterwarnings("ignore", "the best alpha")
    for case_number, case in enumerate(cases, 1):
        run_benchmark = FEATURE_BENCHMARKS.get(case.entry_point, measure_case)
        try:
            rows.append(ReportRow(case.name, run_benchmark(case)))
            line = format_row(rows[-1])
        except Exception as error:  # A failure must not prevent the remaining cases from running.
            line = f"{'FAILED':>11}  {case.name}: {error!r}"
            failures.append(line)
        print(f"{case_number:3}/{len(cases)} {line}", file=sys.stderr)
    ranked_rows = sorted((row for row in rows if row.fastest_peer), key=lambda row: row.ratio)
    unranked_rows = [row for row in rows if not row.fastest_peer]
    lines = map(format_row, ranked_rows + unranked_rows)
    print("\nLowest speedup first:", *failures, *lines, sep="\n")
    print(f"\n{format_summary(cases, rows)}")
    return bool(cases) and not failures


if __name__ == "__main__":
    sys.exit(not run_sweep(sys.argv[1:]))
