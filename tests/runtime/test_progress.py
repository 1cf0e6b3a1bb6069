"""When the progress bar is displayed, and what it displays."""

import io
import os
import subprocess
import sys
import types

import pytest

import fastgd as fg
from fastgd.runtime import progress

ENTRY_POINTS = {
    "fit": lambda X, y, **options: fg.fit(X, y, optimizer=fg.SGD(0.1), **options).objective,
    "auto": lambda X, y, **options: fg.fit(X, y, **options).objective,
    "minimize": lambda X, y, **options: fg.minimize(lambda x: x * x + 3.75, 1, **options).fun,
    "search": lambda X, y, **options: fg.search(X, y, {"l2": [1]}, cv=None, **options).best_score,
}


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_bar_displays_current_metric(name, X, y, capsys):
    value = ENTRY_POINTS[name](X, y, progress=True)
    captured = capsys.readouterr()
    assert f"={value:.6g}" in captured.err.split("\r")[-1] and not captured.out


@pytest.mark.parametrize("name", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("output_type", "exceeds_delay", "progress_setting", "expects_bar"),
    [
        ("terminal", True, None, True),
        ("notebook", True, None, True),
        ("file", True, None, False),
        ("terminal", False, None, False),
        ("terminal", True, False, False),
    ],
)
def test_default_bar_appears_only_after_delay_in_interactive_session(
    name, output_type, exceeds_delay, progress_setting, expects_bar, X, y, monkeypatch
):
    stream = FakeTerminal() if output_type == "terminal" else io.StringIO()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0 if exceeds_delay else 1e9)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    if output_type == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    ENTRY_POINTS[name](X, y, progress=progress_setting)
    assert bool(stream.getvalue()) == expects_bar


def test_bar_is_closed_before_exception_propagates(X, y, capsys):
    with pytest.raises(fg.DivergenceError):
        fg.fit(X, y, optimizer=fg.SGD(50.0), progress=True)
    assert capsys.readouterr().err.endswith("\n")


def test_tqdm_disable_variable_hides_bar():
    script = "import fastgd as fg; fg.fit([[1], [2]], [2, 4], progress=True)"
    environment = os.environ | {"TQDM_DISABLE": "1"}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")
