"""A resumed fit has the same bits as an uninterrupted one, wherever the first run ended."""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import warnings
from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal, assert_equal

import fastgd as fg
from fastgd.schedules import Cosine, ReduceOnPlateau
from fastgd.solvers.stochastic import epochs, plan, read_ahead_source, team_sources
from fastgd.solvers.stochastic.epoch_runner import EpochRunner
from fastgd.stopping import NoImprovement

EPOCH_COUNT = 6
# The other fields, such as `times`, differ between two runs.
REPRODUCIBLE_FIELDS = """
    coef intercept objective history validation_history metric_history best_epoch learning_rate path
    stop_reason converged start_objective base solver
"""


def assert_identical(actual, expected):
    for name in REPRODUCIBLE_FIELDS.split():
        assert_equal(getattr(actual, name), getattr(expected, name), err_msg=name)


def make_interrupt(epoch_number):
    def interrupt(epoch):
        if epoch.number == epoch_number:
            raise KeyboardInterrupt

    return interrupt


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.fastgd"


@pytest.fixture
def check_every_checkpoint(path, monkeypatch):
    """Return a function that resumes a fit from the checkpoint of each of its epochs."""

    def run_and_resume(X, y, **settings):
        settings = {"optimizer": fg.Adam(0.05), "epochs": EPOCH_COUNT} | settings
        expected = fg.fit(X, y, **settings)
        checkpoints = []
        actual = fg.fit(
            X, y, checkpoint=path, callback=lambda _: checkpoints.append(fg.load(path)), **settings
        )
        assert_identical(actual, expected)
        assert_identical(fg.load(path), expected)
        assert [result.epochs for result in checkpoints] == list(range(1, expected.epochs + 1))
        for checkpoint in [*checkpoints, fg.load(path)]:
            assert settings["optimizer"] == "auto" or checkpoint.checkpoint["state"]
            resumed_epochs = []
            with warnings.catch_warnings(action="error"):
                resumed = fg.fit(X, y, resume=checkpoint, callback=resumed_epochs.append)
            assert_identical(resumed, expected)
            assert len(resumed_epochs) == expected.epochs - checkpoint.epochs
            assert (np.diff(resumed.times) >= 0).all()
        return expected

    return run_and_resume


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": fg.Adam()},
        {"optimizer": fg.Adam(Cosine(0.1, warmup=0.2)), "order": "replacement", "seed": 3},
        {"optimizer": fg.SGD(0.01), "batch_size": 1, "l2": 0.01},
        {"optimizer": fg.Adam(ReduceOnPlateau(1.0, patience=1))},
        {"optimizer": fg.SAGA(), "l2": 0.01},
        {"batch_size": None},
        {"average": 10, "bounds": (-1, 1), "l1": 0.01, "clip_norm": 1},
        {"keep_path": True, "init": ([1, 1, 1], 2)},
        {"keep_path": "updates"},
        {"validation": 0.2, "metrics": ["r2"]},
        {"optimizer": "auto", "epochs": None, "validation": 0.2},
    ],
    ids=repr,
)
def test_dense_fit_resumes_from_every_epoch(X, y, check_every_checkpoint, settings):
    check_every_checkpoint(X, y, **settings)


@pytest.mark.parametrize(
    "settings",
    [{"l2": 0.01}, {"optimizer": fg.SGD(0.05), "l1": 0.01, "l2": 0.01}, {"optimizer": fg.Adam()}],
    ids=repr,
)
def test_sparse_fit_resumes_with_deferred_penalties(y, check_every_checkpoint, settings):
    X = sp.random_array((len(y), 40), density=0.05, rng=0, format="csr")
    check_every_checkpoint(X, y, **settings)


def test_table_fit_resumes_with_named_columns(X, y, check_every_checkpoint):
    table = pd.DataFrame({"a": X[:, 0], "city": ["Oslo", "Bern"] * 100, "w": 1 + X[:, 1] ** 2})
    result = check_every_checkpoint(table.assign(y=y), "y", sample_weight="w", validation=0.2)
    assert result.base is not None


@pytest.mark.parametrize("schedule", [0.05, ReduceOnPlateau(1.0, patience=1)], ids=repr)
@pytest.mark.parametrize("strategy", ["overlapped", "full batch", "streamed", "sequential stream"])
def test_strategy_that_scores_one_epoch_late_resumes(
    X, y, check_every_checkpoint, monkeypatch, strategy, schedule
):
    settings = {"optimizer": fg.Adam(schedule), "average": 3, "cache_bytes": 0}
    if strategy == "overlapped":
        monkeypatch.setattr(epochs, "_EPOCH_GROUP_COST", 1)
        check_every_checkpoint(X, y, threads=2, **settings)
        return
    chunks = [(X[start : start + 50], y[start : start + 50]) for start in range(0, len(y), 50)]
    settings["batch_size"] = None if strategy == "full batch" else 32
    settings["order"] = "sequential" if strategy == "sequential stream" else "shuffle"
    check_every_checkpoint(chunks, None, **settings)


@pytest.mark.parametrize("strategy", ["team", "read ahead"])
def test_fused_strategy_resumes(X, y, check_every_checkpoint, monkeypatch, strategy):
    if strategy == "team":
        monkeypatch.setattr(team_sources, "_MIN_PASS_COST", 0)
        check_every_checkpoint(X, y, batch_size=64)
    else:
        monkeypatch.setattr(read_ahead_source, "_MIN_DATA_BYTES", 0)
        check_every_checkpoint(X, y, optimizer=fg.SGD(Cosine(0.01)), batch_size=1, l2=0.1)


def test_dask_fit_resumes_with_average_of_epochs(X, y, check_every_checkpoint):
    X_chunked = da.from_array(X, chunks=(100, 3))
    y_chunked = da.from_array(y, chunks=100)
    check_every_checkpoint(X_chunked, y_chunked, order="sequential", average=10, epochs=4)


@pytest.mark.parametrize("rate_factor", [30, 1e30], ids=["some restarts", "all restarts"])
def test_automatic_rate_resumes_after_restarts(
    X, y, check_every_checkpoint, monkeypatch, rate_factor
):
    tune_optimizer = plan.tune_optimizer
    initial_rates = []

    def overestimate_rate(*arguments):
        optimizer, schedule = tune_optimizer(*arguments)
        initial_rates.append(rate_factor * schedule.rate)
        return optimizer, replace(schedule, rate=initial_rates[-1], warmup=schedule.steps // 2)

    monkeypatch.setattr(plan, "tune_optimizer", overestimate_rate)
    result = check_every_checkpoint(X, y, optimizer=fg.SGD())
    assert result.learning_rate < initial_rates[0]


def test_estimated_theta_is_resumed(X, path):
    counts = np.random.default_rng(0).negative_binomial(2, 1 / (1 + np.exp(X[:, 0])))
    with pytest.raises(KeyboardInterrupt):
        fg.fit(X, counts, "negative_binomial", checkpoint=path, callback=make_interrupt(1))
    result = fg.fit(X, counts, "negative_binomial", resume=fg.load(path))
    assert result.is_theta_estimated
    assert_identical(result, fg.fit(X, counts, "negative_binomial"))


def test_early_stopping_state_is_resumed(X, y, check_every_checkpoint):
    stop = NoImprovement(2, metric="r2")
    result = check_every_checkpoint(
        X, y, optimizer=fg.Adam(0.7), validation=0.2, stop=stop, epochs=50
    )
    assert result.best_epoch + 2 == result.epochs < 50


KILLED_RUN = """
import os, signal, sys
import numpy as np
import fastgd as fg

path, moment = sys.argv[1:]
call_count = 0

def kill_on_third_call(argument):
    global call_count
    call_count += 1
    if call_count == 3:
        if moment == "write":  # Leave a partly written temporary file.
            os.ftruncate(argument, 100)
        os.kill(os.getpid(), signal.SIGKILL)

callback = kill_on_third_call if moment == "epoch" else None
if moment == "write":
    os.fsync = kill_on_third_call
with np.load("data.npz") as data:
    fg.fit(data["X"], data["y"], optimizer=fg.Adam(), checkpoint=path, callback=callback)
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="requires SIGKILL")
@pytest.mark.parametrize(("moment", "saved_epoch_count"), [("epoch", 3), ("write", 2)])
def test_killed_process_resumes(X, y, path, moment, saved_epoch_count):
    expected = fg.fit(X, y, optimizer=fg.Adam())
    np.savez(path.parent / "data.npz", X=X, y=y)
    import_paths = [os.path.abspath(entry) for entry in sys.path]
    process = subprocess.run(
        [sys.executable, "-c", KILLED_RUN, path, moment],
        cwd=path.parent,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)},
        timeout=300,
    )
    assert process.returncode == -signal.SIGKILL
    assert len(list(path.parent.glob(".*.tmp"))) == (moment == "write")
    assert fg.load(path).epochs == saved_epoch_count
    assert_identical(fg.fit(X, y, resume=fg.load(path), checkpoint=path), expected)
    assert not list(path.parent.glob(".*.tmp"))


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_interrupt_propagates_with_resumable_result(X, y, path, has_checkpoint):
    settings = {"optimizer": fg.Adam(0.05), "keep_path": "updates"}
    with pytest.raises(KeyboardInterrupt) as interrupt:
        fg.fit(
            X,
            y,
            callback=make_interrupt(3),
            checkpoint=path if has_checkpoint else None,
            **settings,
        )
    partial_result = interrupt.value.result
    expected = fg.fit(X, y, epochs=3, **settings)
    assert_identical(partial_result, replace(expected, stop_reason="was interrupted"))
    assert_identical(fg.fit(X, y, resume=partial_result), fg.fit(X, y, **settings))


def test_interrupt_within_epoch_discards_that_epoch(X, y):
    call_numbers = itertools.count(1)

    def interrupt_fourth_call(y_true, predictions):
        if next(call_numbers) == 4:
            raise KeyboardInterrupt
        return 0.0

    with pytest.raises(KeyboardInterrupt) as interrupt:
        fg.fit(
            X,
            y,
            optimizer=fg.Adam(0.05),
            validation=0.2,
            metrics={"r2": "r2", "other": interrupt_fourth_call},
            callback=lambda _: None,
        )
    result = interrupt.value.result
    assert result.epochs == len(result.validation_history) == len(result.metric_history["r2"]) == 3


def test_interrupt_of_automatic_solver_has_result(X, c):
    with pytest.raises(KeyboardInterrupt) as interrupt:
        fg.fit(X, c, "logistic", callback=make_interrupt(1))
    assert interrupt.value.result.score(X, c) > 0.7
    assert_identical(fg.fit(X, c, resume=interrupt.value.result), fg.fit(X, c, "logistic"))


def test_interrupt_within_first_epoch_has_model_of_its_steps(X, y, monkeypatch):
    settings = {"optimizer": fg.Adam(0.05), "order": "sequential", "epochs": 2}
    run_call = EpochRunner.run_call

    def run_three_steps(runner, source, row_orders, models):
        run_call(runner, source, row_orders[:1, :96].copy(), runner.no_models)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as interrupt:
        patch.setattr(EpochRunner, "run_call", run_three_steps)
        fg.fit(X, y, **settings)
    result = interrupt.value.result
    assert (result.epochs, result.stop_reason) == (0, "was interrupted")
    assert_array_equal(result.coef, fg.fit(X[:96], y[:96], **settings | {"epochs": 1}).coef)
    assert_identical(fg.fit(X, y, resume=result), fg.fit(X, y, **settings))


def test_interrupt_while_reading_data_has_result_of_none():
    class InterruptedChunks:
        def __iter__(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as fit_interrupt:
        fg.fit(InterruptedChunks())
    with pytest.raises(KeyboardInterrupt) as minimize_interrupt:
        fg.minimize(lambda x, y: 0.0, 0.0, data=InterruptedChunks())
    assert fit_interrupt.value.result is minimize_interrupt.value.result is None


def test_interrupt_before_first_epoch_has_no_result(X, y):
    with pytest.raises(KeyboardInterrupt) as interrupt:
        fg.fit(X, y, optimizer=fg.Adam(0.05), stop=make_interrupt(1))
    assert interrupt.value.result is None


@pytest.mark.parametrize("fit", [fg.fit, fg.reference.fit])
def test_epochs_extends_finished_run_and_leaves_it_unchanged(X, y, fit):
    first_result = fit(X, y, optimizer=fg.Adam(0.05), epochs=3)
    expected = fit(X, y, optimizer=fg.Adam(0.05), epochs=5)
    assert_identical(fit(X, y, resume=first_result, epochs=2), expected)
    assert_identical(fit(X, y, resume=first_result, epochs=2), expected)
    assert_identical(fit(X, y, resume=first_result), first_result)


@pytest.mark.parametrize("schedule", [None, Cosine(0.02)], ids=repr)
def test_extended_run_spans_schedule_over_new_total(X, y, schedule):
    first_result = fg.fit(X, y, optimizer=fg.Adam(schedule), epochs=2)
    result = fg.fit(X, y, resume=first_result, epochs=20)
    assert_array_equal(result.history[:2], first_result.history)
    assert result.objective < first_result.objective / 2


def test_epochs_continues_after_early_stopping(X, y):
    stop = fg.stopping.ParameterChange(1e9)
    first_result = fg.fit(X, y, optimizer=fg.Adam(0.05), stop=stop)
    assert fg.fit(X, y, resume=first_result).epochs == 1
    assert fg.fit(X, y, resume=first_result, epochs=3).epochs == 2
    assert fg.fit(X, y, resume=first_result, epochs=3, stop=[]).epochs == 4


def test_explicit_learning_rate_can_change(X, y):
    first_result = fg.fit(X, y, optimizer=fg.Adam(0.05), epochs=2)
    result = fg.fit(X, y, resume=first_result, optimizer=fg.Adam(0.01), epochs=2)
    expected = fg.fit(X, y, optimizer=fg.Adam(lambda t: 0.05 if t < 14 else 0.01), epochs=4)
    assert_array_equal(result.coef, expected.coef)


@pytest.mark.parametrize("name", ["optimizer", "metrics", "validation", "sample_weight"])
def test_setting_that_file_cannot_store_must_be_passed_again(X, y, path, name):
    unsaved_setting = {
        name: {
            "optimizer": fg.Adam(lambda t: 0.1 / (1 + t)),
            "metrics": lambda y_true, predictions: abs(y_true - predictions).mean(),
            "validation": (X[:20], y[:20]),
            "sample_weight": 1 + X[:, 0] ** 2,
        }[name]
    }
    settings = {"optimizer": fg.Adam(0.05), "validation": 0.2, "epochs": 4} | unsaved_setting
    with pytest.raises(KeyboardInterrupt):
        fg.fit(X, y, checkpoint=path, callback=make_interrupt(2), **settings)
    with pytest.raises(TypeError, match=f"needs the same {name}= again"):
        fg.fit(X, y, resume=fg.load(path))
    resumed = fg.fit(X, y, resume=fg.load(path), **unsaved_setting)
    assert_identical(resumed, fg.fit(X, y, **settings))


def test_stop_function_is_not_restored(X, y, path):
    def stop_at_third_epoch(epoch):
        return epoch.number == 3

    settings = {"optimizer": fg.Adam(0.05), "stop": stop_at_third_epoch, "checkpoint": path}
    with pytest.raises(KeyboardInterrupt):
        fg.fit(X, y, callback=make_interrupt(2), **settings)
    with pytest.warns(UserWarning, match="Pass stop= again"):
        assert fg.fit(X, y, resume=fg.load(path)).epochs == 20
    assert fg.fit(X, y, resume=fg.load(path), **settings).epochs == 3
    assert fg.fit(X, y, resume=fg.load(path), **settings).epochs == 3
    with warnings.catch_warnings(action="error"):
        assert fg.fit(X, y, resume=fg.load(path)).epochs == 20


def test_resume_restores_loss_and_rejects_other_data_or_settings(X, c, path):
    table = pd.DataFrame(X, columns=list("abc"))
    fg.fit(table, c, "logistic", optimizer=fg.Adam(0.05), epochs=2, checkpoint=path)
    saved_bytes = path.read_bytes()
    for X_other, c_other, settings, message in [
        (table[:150], c[:150], {}, "row_count=200, not 150"),
        (table[["a", "b"]], c, {}, "column_count=3, not 2"),
        (table[["b", "a", "c"]], c, {}, "X has 'b' instead of 'a'"),
        (table, c + 1, {}, "has the classes"),
        (table, np.arange(200) % 3, {}, "output_count=1, not 3"),
        (table, c, {"loss": "squared"}, "with loss=Logistic"),
        (table, c, {"l2": 0.1}, "with l2=None, not 0.1"),
        (table, c, {"optimizer": fg.SGD(0.05)}, "with optimizer=Adam"),
        (table, c, {"optimizer": fg.Adam()}, "with optimizer=Adam"),
        (table, c, {"init": ([0, 0, 0], 0)}, "had no init"),
        (table, c, {"seed": 1}, "with seed=0, not 1"),
        (table, c, {"epochs": 0}, "epochs must be at least 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            fg.fit(X_other, c_other, resume=fg.load(path), checkpoint=path, **settings)
    assert path.read_bytes() == saved_bytes
    assert fg.fit(table, c, resume=fg.load(path), epochs=1).loss == fg.losses.Logistic()
    with pytest.warns(UserWarning, match="the data differs"):
        fg.fit(table, 1 - c, resume=fg.load(path), epochs=1)


def test_optimizer_state_is_saved_only_on_request(X, y, path):
    result = fg.fit(X, y, optimizer=fg.Adam(lambda t: 0.05), epochs=2)
    result.save(path)
    assert pickle.loads(pickle.dumps(result)).checkpoint is None
    with pytest.raises(ValueError, match="only if fit had checkpoint="):
        fg.fit(X, y, resume=fg.load(path))
    with pytest.raises(TypeError, match=r"such as fastgd.load\(path\)"):
        fg.fit(X, y, resume=path)


def test_unwritable_checkpoint_fails_before_first_epoch(X, y, tmp_path):
    for invalid_path in tmp_path, tmp_path / "missing" / "run.fastgd":
        with pytest.raises(OSError, match=invalid_path.name):
            fg.fit(X, y, checkpoint=invalid_path, stop=lambda _: pytest.fail("ran an epoch"))


def test_divergent_epoch_is_not_checkpointed(X, y, path):
    optimizer = fg.SGD(lambda t: 0.01 if t < 14 else 1e6)
    with pytest.raises(fg.DivergenceError):
        fg.fit(X, y, optimizer=optimizer, checkpoint=path)
    assert fg.load(path).epochs == 2
    result = fg.fit(X, y, resume=fg.load(path), optimizer=fg.SGD(0.01))
    assert_identical(result, fg.fit(X, y, optimizer=fg.SGD(0.01)))
