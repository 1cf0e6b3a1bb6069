'''Time a public fastgd call and its peers. Every benchmark takes the `comparison` fixture:

    @pytest.mark.parametrize("shape", [select_size((10_000, 20), (10**6, 20))], ids=format_id)
    def test_sgd(comparison, shape):
        """Per-sample SGD, 5 epochs"""  # The title of its table in the report.
        X, y = data.generate_dense(*shape, "logistic")
        comparison.time_fastgd(lambda: fg.fit(X, y, ...), bytes_read=5 * X.nbytes)
        comparison.time_peer("scikit-learn", lambda: SGDClassifier(...).fit(X, y))

Import a peer other than scikit-learn inside the timed function, so that it is reported as missing
if it is not installed. A baseline whose name contains "fastgd" or starts with "reading" is not
another library, so the summary omits it. An incorrect result or an exceeded memory limit fails the
benchmark.
'''

import functools
import math
import os
import tracemalloc
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import joblib
import numpy as np
from threadpoolctl import threadpool_limits

from bench.peer_interpreter import read_clock

CORE_COUNT = joblib.cpu_count()
IS_FULL_RUN = os.environ.get("BENCH_FULL", "0") not in ("", "0")
PEER_TIMEOUT = 30.0 if IS_FULL_RUN else 4.0  # Seconds per fit in a peer's search for a setting.
_TIME_BUDGET = 1.5 if IS_FULL_RUN else 0.4  # Approximate seconds for all rounds of one timing.
_MIN_ROUND_SECONDS = 0.002  # A round repeats a short call for at least this duration.
_MAX_ROUND_COUNT = 30
_MAX_PEER_SLOWDOWN = 1.5  # A peer times out at this multiple of the fastest peer's time.

type Call = Callable[[], Any]
type Record = dict[str, Any]  # One case's JSON data: `Comparison` writes it, `ReportRow` reads it.


def select_size[T](default: T, full: T) -> T:
    """Return `full` under `make bench FULL=1`, and `default` otherwise."""
    return full if IS_FULL_RUN else default


def format_id(value: Any) -> str:
    """Return the case id of a parameter: "1Mx100" for the `value` (1_000_000, 100)."""
    if isinstance(value, tuple):
        return "x".join(map(format_id, value))
    if isinstance(value, int) and value >= 10_000 and value % 1000 == 0:
        return f"{value // 10**6}M" if value % 10**6 == 0 else f"{value // 1000}k"
    return getattr(value, "__name__", str(value))


def time_call(call: Call, repeat_count: int = 1) -> tuple[Any, float]:
    """Run `call` `repeat_count` times, and return its last result and its mean seconds."""
    start_time = read_clock()
    for _ in range(repeat_count):
        result = call()
    return result, (read_clock() - start_time) / repeat_count


def measure_min_seconds(
    call: Call, initial_seconds: float, time_budget: float = _TIME_BUDGET
) -> float:
    """Time `call` for about `time_budget` seconds; return the minimum with `initial_seconds`."""
    round_count, repeat_count = _plan_rounds(initial_seconds, time_budget)
    return min([initial_seconds] + [time_call(call, repeat_count)[1] for _ in range(round_count)])


def _plan_rounds(call_seconds: float, time_budget: float = _TIME_BUDGET) -> tuple[int, int]:
    """Return the number of rounds, and of calls per round, that fill `time_budget` seconds."""
    repeat_count = math.ceil(_MIN_ROUND_SECONDS / call_seconds)
    round_count = round(time_budget / (call_seconds * repeat_count))
    return min(round_count, _MAX_ROUND_COUNT), repeat_count


def measure_peak_bytes(call: Call) -> int:
    """Return the peak memory that Python, NumPy and Numba allocate during `call`."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@functools.cache
def measure_bandwidth(thread_count: int = CORE_COUNT) -> float:
    """Return the bytes per second that BLAS reads from a 1 GiB matrix on `thread_count` threads."""
    matrix = np.ones((2**17, 2**10))
    vector = np.ones(2**10)
    with threadpool_limits(thread_count, "blas"):
        return matrix.nbytes / min(time_call(lambda: matrix @ vector)[1] for _ in range(8))


def list_thread_counts(core_count: int = CORE_COUNT) -> list[int]:
    """Return the powers of two below `core_count`, and then `core_count`."""
    return [2**power for power in range((core_count - 1).bit_length())] + [core_count]


class ReferenceTiming(NamedTuple):
    """The time of the NumPy reference on one case, and its difference from fastgd."""

    optimizer: str
    mode: str
    storage: str
    row_count: int
    seconds: float
    is_extrapolated: bool  # Whether the reference ran on only a prefix of the rows.
    difference: float  # The largest absolute difference of a parameter, over the largest parameter.


class Comparison:
    """The timings of one case. Call `time_fastgd` once, then add peers and metrics.

    Args:
        benchmark: pytest-benchmark's fixture.
        title: The heading of the table that contains the case.
        topic: The row of the report's summary that includes the case.
    """

    def __init__(self, benchmark: Any, title: str, topic: str) -> None:
        self._benchmark = benchmark
        self._record = benchmark.extra_info
        self._record.update(title=title, topic=topic, full=IS_FULL_RUN)
        self._record.update(peers={}, figures={}, curves={})

    @property
    def seconds(self) -> float:
        """The minimum time of the fastgd call."""
        return self._record["seconds"]

    def time_fastgd(
        self,
        call: Call,
        *,
        bytes_read: float | None = None,
        run_once: bool = False,
        time_budget: float = _TIME_BUDGET,
    ) -> Any:
        """Time `call` after a warm-up, and return its result.

        Args:
            call: The fastgd call.
            bytes_read: The bytes that `call` must read, to report the fraction of memory bandwidth.
            run_once: Whether to run `call` only once, without a warm-up.
            time_budget: The approximate seconds for all timed rounds. There are at least two.
        """
        round_count = 1
        repeat_count = 1
        initial_seconds = math.inf
        if not run_once:
            call()
            initial_seconds = time_call(call)[1]
            round_count, repeat_count = _plan_rounds(initial_seconds, time_budget)
        result = self._benchmark.pedantic(call, rounds=max(round_count, 1), iterations=repeat_count)
        self._record["seconds"] = min(self._benchmark.stats.stats.min, initial_seconds)
        if bytes_read is not None:
            self.record_bandwidth(bytes_read)
        return result

    def time_peer(self, name: str, call: Call, run_once: bool = False) -> Any:
        """Time a peer's equivalent `call`. Return its result, or None if it is not installed."""
        try:
            with warnings.catch_warnings(action="ignore"):
                result, seconds = time_call(call)
                if not run_once:
                    seconds = measure_min_seconds(call, time_call(call)[1])
        except ModuleNotFoundError:
            self._record["peers"][name] = {"note": "missing"}
            return None
        self._record["peers"][name] = {"seconds": seconds}
        return result

    def time_peer_to_gap(
        self,
        name: str,
        fit: Callable[[Any], Any],
        settings: Iterable[Any],
        compute_gap: Callable[[Any], float],
        max_gap: float = 1e-6,
        timeout: float = PEER_TIMEOUT,
    ) -> None:
        """Time `fit(setting)` at the first of `settings` with `compute_gap(model) <= max_gap`.

        `settings` must tighten gradually, because a running fit is never interrupted. Integer
        settings are iteration counts and may double: the last interval is bisected. The search
        stops after a fit that exceeds `timeout` seconds or 1.5 times the fastest earlier peer,
        so time the probably fastest peer first.
        """
        peer_seconds = [peer.get("seconds", math.inf) for peer in self._record["peers"].values()]
        timeout = min(timeout, _MAX_PEER_SLOWDOWN * min(peer_seconds, default=math.inf))
        timing, trials = time_to_gap(fit, list(settings), compute_gap, max_gap, timeout)
        self._record["peers"][name] = timing
        if trials:
            self.record_curve(name, *zip(*trials, strict=True))

    def time_thread_counts(self, call: Callable[[int], Any]) -> list[Any]:
        """Time `call(thread_count)` from one thread to all cores, and return each result.

        This replaces `time_fastgd`.
        """
        *thread_counts, _ = list_thread_counts()
        all_cores_result = self.time_fastgd(functools.partial(call, CORE_COUNT))
        results = []
        durations = []
        for thread_count in thread_counts:
            call_on_threads = functools.partial(call, thread_count)
            result, seconds = time_call(call_on_threads)
            # As in `time_fastgd`, there are at least two rounds.
            time_budget = max(_TIME_BUDGET, seconds)
            results.append(result)
            durations.append(measure_min_seconds(call_on_threads, seconds, time_budget))
        self._record["threads"] = {
            "counts": [*thread_counts, CORE_COUNT],
            "seconds": [*durations, self.seconds],
        }
        return [*results, all_cores_result]

    def record_read_limits(self, bytes_read: float) -> None:
        """After `time_thread_counts`, record the time to read `bytes_read` at each thread count."""
        timing = self._record["threads"]
        timing["read_seconds"] = [bytes_read / measure_bandwidth(n) for n in timing["counts"]]

    def record_reference(self, timing: ReferenceTiming) -> None:
        """Record the `timing` of the NumPy reference on this case."""
        self._record["reference"] = timing._asdict()

    def record_bandwidth(self, bytes_read: float) -> None:
        """Record the fraction of memory bandwidth used if the fastgd call reads `bytes_read`."""
        self._record["bandwidth"] = bytes_read / self.seconds / measure_bandwidth()

    def record_memory(self, call: Call, max_bytes: float) -> None:
        """Record the peak allocation of `call`, and fail if it exceeds `max_bytes`."""
        peak_bytes = measure_peak_bytes(call)
        self._record["memory"] = {"used": peak_bytes, "allowed": max_bytes}
        assert peak_bytes <= max_bytes, f"peak_bytes={peak_bytes:,} exceeds {max_bytes=:,.0f}"

    def record_metrics(self, **metrics: float | str) -> None:
        """Record additional metrics, such as `passes=4`."""
        for name, value in metrics.items():
            self._record["figures"][name] = value if isinstance(value, str) else float(value)

    def record_curve(self, name: str, seconds: Iterable[float], gaps: Iterable[float]) -> None:
        """Add the line `name` to this case's chart of `gaps` against `seconds`."""
        self._record["curves"][name] = [list(map(float, seconds)), list(map(float, gaps))]


class Trial(NamedTuple):
    """The duration and relative gap of a peer's fit at one setting."""

    seconds: float
    gap: float


def time_to_gap(
    fit: Callable[[Any], Any],
    settings: Sequence[Any],
    compute_gap: Callable[[Any], float],
    max_gap: float,
    timeout: float,
    time_budget: float = _TIME_BUDGET,
) -> tuple[dict[str, Any], list[Trial]]:
    """Search `settings` as `Comparison.time_peer_to_gap` does; return the timing and all trials.

    The timing has the key `seconds` if a fit reached `max_gap`, and `at_least` if a fit exceeded
    `timeout`.
    """
    trials: dict[Any, Trial] = {}

    def is_sufficient(setting: Any) -> bool:
        call = functools.partial(fit, setting)
        model, seconds = time_call(call)
        if not trials and (len(settings) > 1 or seconds < timeout):  # The first call is a warm-up.
            model, seconds = time_call(call)
        if seconds > timeout:  # Repeat the timing, so that noise does not exclude a fast peer.
            seconds = measure_min_seconds(call, seconds, time_budget / 4)
        trials[setting] = Trial(seconds, compute_gap(model))
        return trials[setting].gap <= max_gap

    def search_settings() -> dict[str, Any]:
        previous_setting = None
        for setting in settings:
            if is_sufficient(setting):
                setting = _bisect_iteration_count(is_sufficient, previous_setting, setting)
                call = functools.partial(fit, setting)
                seconds = measure_min_seconds(call, trials[setting].seconds, time_budget)
                trials[setting] = Trial(seconds, trials[setting].gap)
                return {"seconds": seconds, "note": f"at {setting}"}
            seconds, gap = trials[setting]
            if seconds > timeout:
                return {"at_least": seconds, "note": f"timeout at gap {gap:.0e}"}
            if isinstance(previous_setting, int) and gap == trials[previous_setting].gap:
                break  # The peer stopped before its iteration limit.
            previous_setting = setting
        return {"note": f"did not converge (gap {gap:.0e})"}

    try:
        with warnings.catch_warnings(action="ignore"):
            return search_settings(), sorted(trials.values())
    except ModuleNotFoundError:
        return {"note": "missing"}, []


def _bisect_iteration_count(is_sufficient: Callable[[Any], bool], lower: Any, upper: Any) -> Any:
    """Return the minimum sufficient count in (`lower`, `upper`], to a relative error of 1/8.

    If `lower` is not an iteration count, return `upper`.
    """
    while isinstance(lower, int) and upper - lower > max(1, lower / 8):
        midpoint = (lower + upper) // 2
        if is_sufficient(midpoint):
            upper = midpoint
        else:
            lower = midpoint
    return upper
