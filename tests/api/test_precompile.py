"""`precompile`, and the notice that reports a long compilation."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

import fastgd as fg
from fastgd.api import precompile
from fastgd.runtime import progress


def test_precompile_fits_every_combination(monkeypatch):
    calls = set()

    def record_fit(X, y, loss, optimizer, **keywords):
        calls.add((X.dtype.name, len(set(y)), repr(optimizer), keywords.get("batch_size", 0)))
        return SimpleNamespace(score=lambda X, y: 0.0)

    monkeypatch.setattr(precompile, "fit", record_fit)
    fg.precompile(["logistic"], ["auto", fg.Adam], ["float32"])
    adam_settings = [
        (repr(fg.Adam(rate)), batch_size) for rate in (None, 1e-4) for batch_size in (1, 32, None)
    ]
    assert calls == {
        ("float32", class_count, *settings)
        for class_count in (2, 3)
        for settings in [("'auto'", 0), *adam_settings]
    }


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"losses": "logistic"}, "losses must be a list"),
        ({"losses": ["logit"]}, "loss must be"),
        ({"optimizers": ["adamw2"]}, "optimizer"),
    ],
)
def test_precompile_rejects_invalid_arguments(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fg.precompile(**keywords)


@pytest.mark.parametrize(
    ("setting", "is_interactive", "notice_count"),
    [(True, False, 1), (None, True, 1), (None, False, 0), (False, True, 0)],
)
def test_notice_appears_once_where_progress_bar_would(
    monkeypatch, capsys, setting, is_interactive, notice_count
):
    monkeypatch.setattr(progress, "_is_interactive", lambda: is_interactive)
    monkeypatch.setattr(progress, "_NOTICE_DELAY_SECONDS", 0.0)
    monkeypatch.setattr(progress, "_MAX_PAUSE_SECONDS", np.inf)
    wait = progress._CompilationWait()

    @progress.apply_progress_keyword
    def compile_twice(**keywords):
        for _ in range(2):
            with wait.report_compilation():
                for _ in range(500):
                    if notice_count and not wait.is_reported:
                        time.sleep(0.01)
                time.sleep(0.05)

    compile_twice(progress=setting)
    assert capsys.readouterr().err.count("for later runs\n") == notice_count
