"""Steps on a team of threads match the reference, independently of the thread count."""

import numpy as np
import pytest
import scipy

import fastgd as fg
from fastgd.kernels.stochastic.team import IS_STALLED_INDEX
from fastgd.solvers.stochastic import gradient_sources, read_ahead_source, team, team_sources

ROW_COUNT = 257  # The last batch has one row, so most of its shards are empty.
COLUMN_COUNT = 53
ALL_TERMS = {"l1": 0.01, "clip_norm": 0.5, "average": 3}


@pytest.fixture(autouse=True)
def force_teams(monkeypatch):
    """Lower the size thresholds, so that small data uses every shard, block and segment."""
    monkeypatch.setattr(team_sources, "_MIN_PASS_COST", 0)
    monkeypatch.setattr(team_sources, "_ROWS_PER_SQUARED_SHARD_COUNT", 2)
    monkeypatch.setattr(team_sources, "_MIN_PANEL_TASK_COST", 1)
    monkeypatch.setattr(team_sources, "_MAX_BLOCK_ROWS", 40)
    monkeypatch.setattr(team_sources, "_TILE_BYTES", 0)
    monkeypatch.setattr(read_ahead_source, "_MIN_DATA_BYTES", 0)
    monkeypatch.setattr(read_ahead_source, "_MAX_SEGMENT_BYTES", 8000)
    monkeypatch.setattr(team, "_backoff", team._Backoff())
    monkeypatch.setattr(team, "_BACKOFF_SECONDS", (0.0,))


def make_problem(loss, dtype, output_count):
    """Return `X`, `y` and settings with weights and offsets."""
    rng = np.random.default_rng(0)
    X = rng.normal(1, size=(ROW_COUNT, COLUMN_COUNT)).astype(dtype)
    offset = rng.normal(size=(ROW_COUNT, output_count))
    y = X[:, :output_count] + offset
    if loss == "logistic":
        y = y.argmax(axis=1) if output_count > 1 else y > 1
    settings = {
        "optimizer": fg.Adam(0.01, eps=1e-4),
        "batch_size": 64,
        "epochs": 3,
        "sample_weight": np.arange(ROW_COUNT) % 3,
        "offset": offset.squeeze() / 2,
    }
    return X, y.squeeze(), settings


@pytest.mark.parametrize("output_count", [1, 19])
@pytest.mark.parametrize(
    ("loss", "dtype", "tolerance"), [("logistic", np.float32, 1e-5), ("squared", np.float64, 1e-10)]
)
@pytest.mark.parametrize(
    "extra_settings",
    [
        {"l2": 0.1},
        {"optimizer": fg.Adam()},
        ALL_TERMS,
        {"order": "replacement", "intercept": False},
    ],
    ids=str,
)
def test_steps_match_reference_for_any_thread_count(
    assert_same, loss, dtype, tolerance, extra_settings, output_count
):
    X, y, settings = make_problem(loss, dtype, output_count)
    settings |= extra_settings
    result = fg.fit(X, y, loss, **settings)
    expected = fg.reference.fit(X, y, loss, **settings)
    assert_same(result, expected, tolerance)
    assert result.start_objective == pytest.approx(expected.start_objective, tolerance)
    assert (abs(result.coef - expected.coef).max() > 1e-12) == (dtype == np.float32)
    for thread_count in (1, 3, 7):
        assert_same(fg.fit(X, y, loss, threads=thread_count, **settings), result, 0)


@pytest.mark.parametrize("output_count", [1, 19])
def test_stalled_team_continues_with_same_result(assert_same, monkeypatch, output_count):
    X, y, settings = make_problem("squared", np.float64, output_count)
    settings["optimizer"] = fg.Adam(fg.schedules.Cosine(0.01, 15))
    expected = fg.fit(X, y, threads=1, **settings)
    thread_counts = []
    team_member_class = team.TeamMember

    def make_stalled_member(thread_index, thread_count, counters):
        thread_counts.append(thread_count)
        counters[IS_STALLED_INDEX] = thread_count > 1
        return team_member_class(thread_index, thread_count, counters)

    monkeypatch.setattr(team, "TeamMember", make_stalled_member)
    monkeypatch.setattr(team, "_BACKOFF_SECONDS", (0.0, 60.0))
    assert_same(fg.fit(X, y, threads=4, **settings), expected, 0)
    assert max(thread_counts) == 4
    assert thread_counts[-1] == 1


@pytest.mark.parametrize("failing_index", [0, 1])
def test_exception_in_one_thread_releases_the_others(monkeypatch, failing_index):
    X, y, settings = make_problem("squared", np.float64, 1)
    run_kernel = team_sources._ShardSource.kernel

    def run_or_interrupt(member, *args):
        if member.thread_count > 1 and member.thread_index == failing_index:
            raise KeyboardInterrupt
        run_kernel(member, *args)

    monkeypatch.setattr(team_sources._ShardSource, "kernel", staticmethod(run_or_interrupt))
    with pytest.raises(KeyboardInterrupt):
        fg.fit(X, y, threads=2, **settings)


def test_gathered_column_major_rows_give_same_steps(assert_same, monkeypatch):
    X, y, settings = make_problem("squared", np.float64, 1)
    settings["batch_size"] = 16
    monkeypatch.setattr(gradient_sources, "_MAX_CACHED_BYTES", 0)
    assert_same(fg.fit(np.asfortranarray(X), y, **settings), fg.fit(X, y, **settings), 1e-12)


@pytest.mark.parametrize("argument_name", ["y", "sample_weight"])
def test_tiny_float64_derivatives_are_not_flushed_to_zero(argument_name):
    X, y, settings = make_problem("squared", np.float64, 1)
    settings |= {"y": y, "offset": None, "optimizer": fg.SGD(0.001)}
    settings[argument_name] = 1e-40 * settings[argument_name]
    expected = fg.reference.fit(X, **settings)
    np.testing.assert_allclose(fg.fit(X, **settings).coef, expected.coef, rtol=1e-8)


def test_columns_with_large_mean_use_float64_products():
    X, y, settings = make_problem("squared", np.float32, 1)
    X += 1e6
    settings["optimizer"] = fg.Adam()
    expected = fg.reference.fit(X, y, **settings)
    np.testing.assert_allclose(fg.fit(X, y, **settings).coef, expected.coef, atol=1e-7)


def test_targets_with_large_mean_use_float64_products():
    X, y, settings = make_problem("squared", np.float32, 1)
    problem_arguments = X, y + 1e9
    settings["optimizer"] = fg.Adam()
    result = fg.fit(*problem_arguments, **settings)
    expected = fg.reference.fit(*problem_arguments, **settings)
    np.testing.assert_allclose(result.coef, expected.coef, atol=1e-4)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_read_ahead_matches_reference_for_any_thread_count(assert_same, monkeypatch, is_sparse):
    X, y, settings = make_problem("squared", np.float64, 1)
    X = scipy.sparse.csr_array(X) if is_sparse else X
    schedule = fg.schedules.Cosine(0.003, 3 * ROW_COUNT)
    settings |= {"optimizer": fg.SGD(schedule), "batch_size": 1, "l2": 0.1}
    result = fg.fit(X, y, **settings)
    assert_same(result, fg.reference.fit(X, y, **settings), 1e-10)
    for thread_count in (1, 5):
        assert_same(fg.fit(X, y, threads=thread_count, **settings), result, 0)
    monkeypatch.delattr(read_ahead_source.ReadAheadSource, "run_steps")
    with pytest.raises(AttributeError, match="run_steps"):
        fg.fit(X, y, **settings)
