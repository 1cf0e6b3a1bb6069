"""Custom optimizers run like built-in ones, and errors in them produce short messages."""

# ruff: noqa: RUF012

import math
import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import fastgd as fg


class AdaptiveGain(fg.Optimizer):
    """An optimizer with four state values, branches, and 0 / 0 for a gradient of 0."""

    growth: float = 1.1

    state = {"m": 0.0, "v": 0.0, "gain": 1.0, "update_count": 0}

    def update(self, w, g, rate, t, m, v, gain, update_count):
        gain = min(gain * self.growth, 2) if g * m > 0 else np.clip(gain / 2, 0.1, 1)
        if g != 0:
            update_count += 1
        m = 0.9 * m + 0.1 * g
        v = v + g**2
        change = -rate * gain * np.tanh(m / math.sqrt(v / update_count)) / (1 - 0.9**t)
        return change - 1e-3 * rate * w, m, v, gain, update_count


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    "settings",
    [{"intercept": False}, {"l1": 0.05, "l2": 0.1}, {"optimizer": AdaptiveGain()}],
    ids=["unpenalized", "penalized", "automatic rate"],
)
def test_compiled_custom_optimizer_matches_python_execution(X, y, storage, settings):
    settings = {"optimizer": AdaptiveGain(0.05), "epochs": 3} | settings
    comparison = fg.compare(storage(X * (abs(X) > 0.1)), y, **settings)
    assert comparison.max_difference < 1e-9
    assert comparison.compiled.objective < 0.7 * comparison.compiled.start_objective
    assert "intercept" not in settings or comparison.compiled.intercept == 0


def test_optimizer_without_proximal_step_reaches_lasso_solution(X, y):
    optimizer = fg.Lion(fg.schedules.Linear(0.05, 2000))
    result = fg.fit(X, y, optimizer=optimizer, l1=0.7, batch_size=None, epochs=2000)
    expected_coef = fg.reference.fit(X, y, l1=0.7).coef
    assert expected_coef[2] == result.coef[2] == 0
    np.testing.assert_allclose(result.coef, expected_coef, atol=2e-3)


def test_custom_optimizer_resumes_after_save_and_pickle(X, y, tmp_path):
    trainer = fg.Trainer(optimizer=AdaptiveGain(0.05, growth=1.2)).partial_fit(X[:100], y[:100])
    trainer.save(tmp_path / "trainer")
    restored_trainers = fg.load(tmp_path / "trainer"), pickle.loads(pickle.dumps(trainer))
    expected = trainer.partial_fit(X[100:], y[100:]).result.coef
    for restored in restored_trainers:
        np.testing.assert_array_equal(restored.partial_fit(X[100:], y[100:]).result.coef, expected)


def test_invalid_update_signature_is_rejected_on_construction():
    class OmitsState(fg.Optimizer):
        state = {"m": 0.0}

        def update(self, w, g, rate, t, m):
            return -rate * g

    class Stateless(OmitsState):
        state = {}

    with pytest.raises(TypeError, match=r"OmitsState.update must return: the change in w, m"):
        OmitsState()
    with pytest.raises(TypeError, match=r"must take \(self, w, g, rate, t\)"):
        Stateless()
    with pytest.raises(TypeError, match="must define update"):
        fg.Optimizer()


def compute_direction(g):
    """Return `g`. This is a Python function, which compiled code cannot call."""
    return g


class CallsPython(fg.Optimizer):
    def update(self, w, g, rate, t):
        direction = compute_direction(g)
        return -rate * direction


class MisspelledAttribute(fg.losses.Loss):
    scale: float = 1.0

    def value(self, z, y):
        return (z - y) ** 2 / self.scael

    def derivative(self, z, y):
        return 2 * (z - y)


@pytest.mark.parametrize(
    ("settings", "method_name", "source_line"),
    [
        ({"optimizer": CallsPython(0.1)}, "CallsPython.update", "direction = compute_direction(g)"),
        (
            {"loss": MisspelledAttribute()},
            "MisspelledAttribute.value",
            "return (z - y) ** 2 / self.scael",
        ),
    ],
)
def test_compilation_error_reports_method_and_source_line(X, y, settings, method_name, source_line):
    with pytest.raises(TypeError) as exception_info:
        fg.fit(X, y, **settings)
    message = str(exception_info.value)
    assert message.startswith(method_name) and source_line in message and __file__ in message
    assert len(message.splitlines()) <= 4 and exception_info.value.__context__ is None
