"""ScheduleFree, Prodigy, Polyak, and custom optimizers with reductions or an evaluation point."""

# ruff: noqa: RUF012

import math
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import fastgd as fg
from fastgd.solvers.stochastic import team_sources

# The parameters after 60 steps of optax, in float64, on the problem of `test_steps_match_optax`.
OPTAX_CASES = [
    (fg.ScheduleFree(), [0.068961439953, -0.066229643406, -0.025109027409]),
    (fg.ScheduleFree(0.1, beta1=0.8), [1.180982573321, -1.529099646896, -0.086978031115]),
    (fg.Prodigy(), [1.014625335654, -1.849230512293, 0.196071441208]),
    (
        fg.Prodigy(0.5, d0=1e-3, d_coef=2, safeguard_warmup=True),
        [0.0601163658, -0.057922667604, -0.024154882401],
    ),
    (fg.Polyak(), [1.33604888377, -1.906792908861, -0.087513617724]),
    (fg.Polyak(0.5, min_loss=0.1), [1.253951733979, -1.821477954813, -0.200569679147]),
    (fg.ScheduleFree(0.1, weight_decay=0.2), [1.141761249766, -1.34257835383, 0.0]),
    (fg.Prodigy(weight_decay=0.2), [1.308155888142, -1.739217247379, 0.0]),
]


class Tracking(fg.Optimizer):
    """An optimizer with both reductions, the loss, a counter and an evaluation point."""

    beta: float = 0.9

    state = {"m": 0.0}
    reductions = {"w_squares": "sum", "negated_min_g": "max"}
    global_state = {"rate_factor": 1.0, "step_count": 0}

    def prepare_update(self, w, g, rate, t, m):
        return w * w, -abs(g), self.beta * m + (1 - self.beta) * g

    def update_global_state(self, rate, t, w_squares, negated_min_g, loss):
        return min(loss, 1) / math.sqrt(1 + w_squares - negated_min_g), self.step_count + 1

    def update(self, w, g, rate, t, m):
        return -rate * m * self.step_count / (t + 1), m

    def compute_evaluation_point(self, w, m):
        return w - 0.1 * self.rate_factor * m


OPTIMIZERS = [
    fg.ScheduleFree(0.1, weight_decay=0.01),
    fg.Prodigy(weight_decay=0.01),
    fg.Polyak(min_loss=0.001),
    Tracking(0.2),
]
ALL_OPTIMIZERS = pytest.mark.parametrize(
    "optimizer", OPTIMIZERS, ids=lambda optimizer: type(optimizer).__name__
)


@pytest.mark.parametrize(("optimizer", "expected"), OPTAX_CASES, ids=repr)
def test_steps_match_optax(optimizer, expected):
    X = np.sin(np.arange(24.0).reshape(12, 2) ** 2)
    y = X @ [1, -2] + np.cos(np.arange(12))
    # optax would also decay the intercept.
    settings = {"intercept": not optimizer.get_weight_decay(), "l2": 0.1, "order": "sequential"}
    result = fg.fit(X, y, optimizer=optimizer, batch_size=4, **settings)
    assert_allclose(np.append(result.coef, result.intercept), expected, atol=1e-8)


@ALL_OPTIMIZERS
@pytest.mark.parametrize(
    "settings",
    [
        {"sample_weight": np.arange(200) % 3},
        {"l1": 0.05, "l2": 0.1, "standardize": True, "bounds": (-1, None), "clip_norm": 3},
        {"l2": 0.1, "average": 30},
        {"batch_size": None, "epochs": 30},
    ],
    ids=["weighted", "penalized", "averaged", "full batch"],
)
def test_dense_steps_match_reference(X, y, optimizer, settings, assert_matches_reference):
    settings = {"epochs": 3, "batch_size": 8} | settings
    result = assert_matches_reference(X, y, optimizer=optimizer, **settings)
    assert result.objective < 0.9 * result.start_objective


@pytest.mark.parametrize("optimizer", OPTIMIZERS[:2], ids=["ScheduleFree", "Prodigy"])
def test_lazy_steps_match_reference(X, y, optimizer, assert_matches_reference):
    X = sp.csr_array(X * (abs(X) > 1.5))
    assert_matches_reference(X, y, optimizer=optimizer, l1=0.01, l2=0.1, batch_size=4, epochs=3)


def test_custom_reductions_on_sparse_rows_equal_dense_result(X, y, assert_same):
    X = X * (abs(X) > 1.5)
    settings = {"optimizer": Tracking(0.2), "l2": 0.1, "batch_size": 4, "epochs": 2}
    assert_same(fg.fit(sp.csr_array(X), y, **settings), fg.fit(X, y, **settings))


def test_clipping_does_not_lengthen_polyak_steps(X, y):
    X = X * [1000, 100, 10]
    settings = {"optimizer": fg.Polyak(), "batch_size": 8, "epochs": 3, "keep_path": "updates"}
    unclipped = fg.fit(X, y, **settings)
    assert np.linalg.norm(np.diff(unclipped.path, axis=0), axis=1).max() < 5
    assert_allclose(fg.fit(X, y, clip_norm=5, **settings).path[:10], unclipped.path[:10])
    clipped = fg.fit(X, y, clip_norm=1e-3, **settings)
    assert_allclose(np.linalg.norm(np.diff(clipped.path, axis=0), axis=1).max(), 1e-3)


def test_threads_pass_batch_loss(X, y, monkeypatch, assert_matches_reference):
    monkeypatch.setattr(team_sources, "_MIN_PASS_COST", 0)
    assert_matches_reference(X, y, optimizer=fg.Polyak(), batch_size=64, epochs=3)


@pytest.mark.parametrize("optimizer", [fg.ScheduleFree(0.1), fg.Prodigy()], ids=repr)
def test_penalized_full_batch_run_reaches_optimum(X, y, optimizer):
    settings = {"l1": 0.7, "bounds": (-1, None)}
    result = fg.fit(X, y, optimizer=optimizer, batch_size=None, epochs=500, **settings)
    assert_allclose(result.coef, fg.reference.fit(X, y, **settings).coef, atol=0.03)


@pytest.mark.parametrize("optimizer_class", [fg.ScheduleFree, fg.Prodigy, fg.Polyak])
def test_automatic_rate_fits_columns_of_any_scale(X, y, optimizer_class):
    X = X * [1e6, 1, 1e-6] + 100
    result = fg.fit(X, 1000 * y, optimizer=optimizer_class(None), batch_size=8)
    assert result.score(X, 1000 * y) > 0.99


@pytest.mark.parametrize("optimizer", OPTIMIZERS[:2], ids=["ScheduleFree", "Prodigy"])
def test_trainer_equals_fit_after_save_and_pickle(X, y, optimizer, tmp_path):
    settings = {"optimizer": optimizer, "batch_size": 4, "order": "sequential"}
    trainer = fg.Trainer(**settings).partial_fit(X[:100], y[:100])
    trainer.save(tmp_path / "trainer")
    restored_trainers = fg.load(tmp_path / "trainer"), pickle.loads(pickle.dumps(trainer))
    expected = trainer.partial_fit(X[100:], y[100:]).result.coef
    assert_allclose(expected, fg.fit(X, y, epochs=1, **settings).coef, rtol=1e-9)
    for restored in restored_trainers:
        assert_array_equal(restored.partial_fit(X[100:], y[100:]).result.coef, expected)


def test_automatic_prodigy_on_stream_is_invariant_to_target_shift(X, y):
    coefs = []
    for shift in 0, 1e4:
        trainer = fg.Trainer(optimizer=fg.Prodigy(None), batch_size=4)
        for _ in range(5):
            trainer.partial_fit(X, y + shift)
        coefs.append(trainer.result.coef)
    assert_allclose(coefs[0], [1, -2, 0.5], atol=0.1)
    assert_allclose(coefs[1], coefs[0], atol=0.01)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"reductions": {"w_squares": "mean"}}, 'must map each name to "sum" or "max"'),
        ({"global_state": {"beta": 0.0}}, r"has the names \['beta'\]"),
        ({"global_state": {}}, "must declare global_state"),
        ({"global_state": {"step_count": 0}}, "update_global_state must return: step_count"),
        ({"reductions": {"w_squares": "sum"}}, r"must take \(self, rate, t, w_squares, loss\)"),
        (
            {"prepare_update": lambda self, w, g, rate, t, m: (w, m)},
            "prepare_update must return: w_squares, negated_min_g, m",
        ),
    ],
)
def test_inconsistent_declaration_raises(attributes, message):
    with pytest.raises(TypeError, match=message):
        type("Invalid", (Tracking,), attributes)()


def test_schedule_free_rejects_zero_beta1():
    with pytest.raises(ValueError, match="beta1"):
        fg.ScheduleFree(beta1=0)
