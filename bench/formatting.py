"""Format the records of `Comparison` as rows of the report's tables."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bench.harness import Record


def format_duration(seconds: float) -> str:
    """Return `seconds` in s, ms or µs."""
    for unit, unit_seconds in ("s", 1), ("ms", 1e-3):
        if seconds >= unit_seconds:
            return f"{format_number(seconds / unit_seconds)} {unit}"
    return f"{format_number(seconds * 1e6)} µs"


def format_number(value: float | str) -> str:
    """Return `value` with at least three significant digits. A string is returned unchanged."""
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def format_ratio(ratio: float) -> str:
    """Return `ratio` as a speedup, such as "2.5x"."""
    return f"{format_number(ratio)}x"


def format_peer_timing(name: str, timing: dict[str, Any]) -> str:
    """Return one peer's `timing` as text, such as "glum 1.2 s (at 4)" or "Snap ML: missing"."""
    if "seconds" in timing:
        text = f"{name} {format_duration(timing['seconds'])}"
    elif "at_least" in timing:
        text = f"{name} over {format_duration(timing['at_least'])}"
    else:
        return f"{name}: {timing['note']}"
    return f"{text} ({timing['note']})" if "note" in timing else text


@dataclass(frozen=True)
class ReportRow:
    """The id and the record of one case."""

    case: str
    record: Record

    @property
    def peer_seconds(self) -> dict[str, float]:
        """The time of each peer; a lower bound for a peer that timed out."""
        timings = self.record["peers"].items()
        times = {name: timing.get("seconds", timing.get("at_least")) for name, timing in timings}
        return {name: seconds for name, seconds in times.items() if seconds is not None}

    @property
    def fastest_peer(self) -> str | None:
        """The name of the peer with the minimum time, or None if no peer has a time."""
        return min(self.peer_seconds, key=self.peer_seconds.__getitem__, default=None)

    @property
    def ratio(self) -> float:
        """The fastest peer's time divided by fastgd's, or NaN if no peer has a time."""
        return min(self.peer_seconds.values(), default=math.nan) / self.record["seconds"]

    @property
    def ratio_text(self) -> str:
        """The formatted `ratio`, prefixed by "over" if the fastest peer timed out."""
        if self.fastest_peer is None:
            return ""
        has_finished = "seconds" in self.record["peers"][self.fastest_peer]
        return f"{'' if has_finished else 'over '}{format_ratio(self.ratio)}"

    @property
    def has_failed(self) -> bool:
        """Whether the case raised, such as for an incorrect result or an exceeded memory limit."""
        return self.record.get("has_failed", False)

    @property
    def has_external_peer(self) -> bool:
        """Whether `fastest_peer` is another library, rather than fastgd or a read of the data."""
        name = self.fastest_peer
        return name is not None and "fastgd" not in name and not name.startswith("reading")

    @property
    def is_scaling_case(self) -> bool:
        """Whether the case belongs in the table of reference speedups or of thread counts."""
        return "reference" in self.record or "threads" in self.record

    @property
    def reference_ratio(self) -> float:
        """The NumPy reference's time divided by fastgd's."""
        return self.record["reference"]["seconds"] / self.record["seconds"]

    @property
    def thread_ratio(self) -> float:
        """The time on one thread divided by the time on all cores."""
        return self.record["threads"]["seconds"][0] / self.record["seconds"]

    @property
    def peers_text(self) -> str:
        """The timings of all peers, separated by semicolons."""
        return "; ".join(format_peer_timing(*peer) for peer in self.record["peers"].items())

    @property
    def metrics_text(self) -> str:
        """The additional metrics, bandwidth and memory, separated by semicolons."""
        metrics = self.record["figures"].items()
        texts = [f"{name.replace('_', ' ')} {format_number(value)}" for name, value in metrics]
        if "bandwidth" in self.record:
            texts.append(f"{self.record['bandwidth']:.0%} of bandwidth")
        if memory := self.record.get("memory"):
            peak_megabytes = format_number(memory["used"] / 1e6)
            max_megabytes = format_number(memory["allowed"] / 1e6)
            suffix = " EXCEEDED" if memory["used"] > memory["allowed"] else ""
            texts.append(f"extra memory {peak_megabytes} MB, limit {max_megabytes} MB{suffix}")
        return "; ".join(texts)


def format_geometric_mean(rows: list[ReportRow]) -> str:
    """Return the geometric mean of the ratios of `rows`, or "" if fewer than two have a ratio."""
    ratios = [row.ratio for row in rows if row.fastest_peer]
    if len(ratios) < 2:
        return ""
    return f"Geometric mean {format_ratio(statistics.geometric_mean(ratios))}."


def group_rows[Key](
    rows: list[ReportRow], get_key: Callable[[ReportRow], Key]
) -> dict[Key, list[ReportRow]]:
    """Group `rows` by `get_key(row)`, preserving their order."""
    groups: dict[Key, list[ReportRow]] = {}
    for row in rows:
        groups.setdefault(get_key(row), []).append(row)
    return groups


def group_by_title(rows: list[ReportRow]) -> dict[str, list[ReportRow]]:
    """Group `rows` by benchmark title, preserving their order."""
    return group_rows(rows, lambda row: row.record["title"])
