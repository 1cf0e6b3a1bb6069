"""Call functions in a second Python interpreter, for peers that have no wheels for this one.

`BENCH_PEER_PYTHON` is the path of that interpreter. It runs this module as a worker process, which
reads pickled requests from stdin. This module must therefore also be valid in Python 3.12.
"""

import atexit
import functools
import os
import pickle
import pkgutil
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

_PYTHON_VARIABLE_NAME = "BENCH_PEER_PYTHON"
_DISCONNECTION_ERRORS = (EOFError, BrokenPipeError)
_transfer_seconds = 0.0


def read_clock() -> float:
    """Return the seconds of a clock that stops while data moves to or from the worker."""
    return time.perf_counter() - _transfer_seconds


def run_in_peer_interpreter(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `function` to run in the worker, or in this process if there is no second Python.

    `function` must be defined at module level, and take only positional, picklable arguments.
    """

    @functools.wraps(function)
    def call_function(*args: Any) -> Any:
        global _transfer_seconds
        python_path = os.environ.get(_PYTHON_VARIABLE_NAME)
        if not python_path:
            return function(*args)
        start_time = time.perf_counter()
        function_name = f"{function.__module__}:{function.__name__}"
        result, seconds = _get_worker(python_path).call_function(function_name, args)
        _transfer_seconds += time.perf_counter() - start_time - seconds
        if isinstance(result, Exception):
            raise result
        return result

    return call_function


class _Worker:
    """A process of the interpreter at `python_path`."""

    def __init__(self, python_path: str) -> None:
        self.previous_arguments: dict[int, Any] = {}
        self.process = subprocess.Popen(
            [os.path.abspath(python_path), "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parent.parent,
            env=os.environ | {_PYTHON_VARIABLE_NAME: ""},
        )
        atexit.register(self.process.communicate)

    def call_function(self, function_name: str, args: tuple[Any, ...]) -> tuple[Any, float]:
        """Return the result or the exception of `function_name` on `args`, and its seconds.

        An argument that is identical to that of the previous call is not sent again.
        """
        changed_arguments = {
            index: argument
            for index, argument in enumerate(args)
            if index not in self.previous_arguments
            or argument is not self.previous_arguments[index]
        }
        self.previous_arguments = dict(enumerate(args))
        try:
            _send_message(self.process.stdin, (function_name, len(args), changed_arguments))
            return pickle.load(self.process.stdout)
        except _DISCONNECTION_ERRORS:
            _get_worker.cache_clear()  # The next call starts a new process.
            message = f"the peer interpreter exited with {self.process.wait()} in {function_name}"
            raise RuntimeError(message) from None


_get_worker = functools.cache(_Worker)


def _send_message(stream: Any, message: Any) -> None:
    pickle.dump(message, stream, protocol=5)
    stream.flush()


def _serve_requests() -> None:
    """Run the calls that arrive on stdin until it closes, and reply on stdout."""
    reply_stream = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A peer's output would corrupt the replies.
    warnings.simplefilter("ignore")
    arguments: dict[int, Any] = {}
    while sys.stdin.buffer.peek(1):
        function_name, argument_count, changed_arguments = pickle.load(sys.stdin.buffer)
        arguments |= changed_arguments
        function = pkgutil.resolve_name(function_name)
        start_time = time.perf_counter()
        try:
            result = function(*(arguments[index] for index in range(argument_count)))
        except ModuleNotFoundError as error:
            result = error
        except Exception as error:  # Its class may not be importable in the other interpreter.
            result = RuntimeError(f"{function_name} raised {error!r}")
        _send_message(reply_stream, (result, time.perf_counter() - start_time))


if __name__ == "__main__":
    _serve_requests()
