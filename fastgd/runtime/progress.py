"""A progress bar and a compilation notice, which by default appear only in interactive runs."""

import contextlib
import contextvars
import functools
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

lazy from tqdm.auto import tqdm

DISPLAY_DELAY_SECONDS = 2.0  # The run time after which the bar appears by default.
_NOTICE_DELAY_SECONDS = 1.0
_MAX_PAUSE_SECONDS = 2.0  # After a longer pause, a compilation starts a new wait.
_COMPILATION_NOTICE = "fastgd: compiling for these settings; the code is cached for later runs"

_progress_setting: contextvars.ContextVar[Any] = contextvars.ContextVar(
    "progress_setting", default=None
)


class Progress:
    """A context manager that displays a tqdm bar, created on the first visible update.

    Args:
        is_enabled: Whether to display the bar. None displays it after `DISPLAY_DELAY_SECONDS`, in a
            terminal or a notebook.
        iteration_count: The expected number of iterations, or None if it is unknown.
        unit_name: The name of one iteration, such as "epoch".
    """

    def __init__(
        self, is_enabled: bool | None, iteration_count: int | None, unit_name: str
    ) -> None:
        self.is_enabled = is_enabled
        self.iteration_count = iteration_count
        self.unit_name = unit_name
        self.display_time = time.perf_counter() + (0 if is_enabled else DISPLAY_DELAY_SECONDS)
        self.bar: Any = None

    def update(
        self,
        completed_count: int,
        metric_value: float,
        metric_name: str = "objective",
        other_metrics: Mapping[str, float] | None = None,
    ) -> None:
        """Set the bar to `completed_count`, and display `metric_value` and `other_metrics`."""
        if self.is_enabled is False or time.perf_counter() < self.display_time:
            return
        if self.bar is None:
            self.is_enabled = _should_display(self.is_enabled)
            if not self.is_enabled:
                return
            self.bar = tqdm(
                total=self.iteration_count, initial=completed_count, unit=self.unit_name
            )
        labels = [f"{name}={value:.4g}" for name, value in (other_metrics or {}).items()]
        self.bar.set_postfix_str(
            ", ".join([f"{metric_name}={metric_value:.6g}", *labels]), refresh=False
        )
        self.bar.update(completed_count - self.bar.n)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self.bar is not None:
            self.bar.close()


def apply_progress_keyword[**Parameters, Value](
    function: Callable[Parameters, Value],
) -> Callable[Parameters, Value]:
    """Decorate `function`, so that its `progress` keyword also governs the compilation notice."""

    @functools.wraps(function)
    def call_function(*args: Parameters.args, **keywords: Parameters.kwargs) -> Value:
        with _progress_setting.set(keywords.get("progress", _progress_setting.get())):
            return function(*args, **keywords)

    return call_function


class _CompilationWait:
    """Consecutive compilations, which form one wait and so get at most one notice."""

    def __init__(self) -> None:
        self.elapsed_seconds = 0.0
        self.end_time = -math.inf
        self.is_reported = False

    @contextlib.contextmanager
    def report_compilation(self) -> Iterator[None]:
        """Print a notice if the wait that includes the enclosed compilation exceeds the delay."""
        if not _should_display(_progress_setting.get()):
            yield
            return
        start_time = time.perf_counter()
        if start_time - self.end_time > _MAX_PAUSE_SECONDS:
            self.elapsed_seconds = 0.0
            self.is_reported = False
        timer = threading.Timer(_NOTICE_DELAY_SECONDS - self.elapsed_seconds, self._print_notice)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            self.end_time = time.perf_counter()
            self.elapsed_seconds += self.end_time - start_time

    def _print_notice(self) -> None:
        if not self.is_reported:
            self.is_reported = True
            # Unlike `print`, a bar without a meter respects TQDM_DISABLE and other active bars.
            tqdm(bar_format=_COMPILATION_NOTICE).close()


report_compilation = _CompilationWait().report_compilation


def _should_display(is_enabled: bool | None) -> bool:
    """Return whether to write to stderr, for the `progress` keyword `is_enabled`."""
    return sys.stderr is not None and (_is_interactive() if is_enabled is None else is_enabled)


def _is_interactive() -> bool:
    """Return whether this process is a notebook kernel, or its stderr is a terminal."""
    return "ipykernel" in sys.modules or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())
