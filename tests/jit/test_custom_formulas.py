"""A user's loss or optimizer: captured variables, reductions, and the derivative check."""

import math
import pickle
import types

import cloudpickle
import numpy as np
import pytest
from numba import njit
from numba.core.event import install_recorder
from numba.extending import register_jitable
from numpy.testing import assert_allclose

import fastgd as fg
from fastgd.data.loss_check import check_loss_derivatives
from fastgd.jit.dispatch import specialize_formula

CONFIG = types.ModuleType("config")
CONFIG.factor = 1.0
FACTORS = np.ones(1)
INNER_FACTOR = 1.0


@register_jitable
def scale_inner(g):
    return INNER_FACTOR * g


@njit
def scale_outer(g):
    return FACTORS[0] * scale_inner(g)


def test_update_reads_current_globals_and_closures(monkeypatch):
    closure_factor = 1.0

    class Scaled(fg.Optimizer):
        def update(self, w, g, rate, t):
            return -rate * closure_factor * CONFIG.factor * scale_outer(g)

    def assert_step_equals(expected):
        for minimize in fg.reference.minimize, fg.minimize:
            result = minimize(lambda x: (-x, -1.0), 0.0, True, optimizer=optimizer, steps=1)
            assert result.x == expected

    optimizer = Scaled(1.0)
    assert_step_equals(1)
    closure_factor = 2.0
    assert_step_equals(2)
    monkeypatch.setattr(CONFIG, "factor", 3.0)
    assert_step_equals(6)
    monkeypatch.setitem(globals(), "INNER_FACTOR", 5.0)
    assert_step_equals(30)
    FACTORS[0] = 7.0
    assert_step_equals(210)
    with install_recorder("numba:compile") as recorder:
        assert_step_equals(210)
    assert not recorder.buffer


def test_cache_key_includes_attribute_of_module_in_local_variable(monkeypatch):
    class Scaled(fg.Optimizer):
        def update(self, w, g, rate, t):
            config = CONFIG
            return -rate * config.factor * g

    original_digest = specialize_formula(Scaled(1.0).pack())._digest
    monkeypatch.setattr(CONFIG, "factor", 3.0)
    assert specialize_formula(Scaled(1.0).pack())._digest not in (original_digest, None)


def test_trainer_reads_variable_that_changes_between_chunks(X, y):
    factor = 1.0

    class Scaled(fg.Optimizer):
        def update(self, w, g, rate, t):
            return -rate * factor * g

    trainer = fg.Trainer(optimizer=Scaled(0.01))
    expected = trainer.partial_fit(X, y).result.coef.copy()
    factor = 0.0
    assert_allclose(trainer.partial_fit(X, y).result.coef, expected)


def test_local_class_is_serialized_without_its_module_namespace():
    class Local(fg.Optimizer):
        def update(self, w, g, rate, t):
            return -rate * math.tanh(g)

    serialized = cloudpickle.dumps(Local(0.1))
    assert b"scale_outer" not in serialized
    assert pickle.loads(serialized).pack() == ()


def test_loss_reads_current_variable(X, y):
    class Shifted(fg.losses.Loss):
        def value(self, z, y):
            return (z - y - shift) ** 2 / 2

        def derivative(self, z, y):
            return z - y - shift

    for shift in 0.0, 4.0:
        assert fg.fit(X, y, Shifted()).intercept == pytest.approx(fg.fit(X, y + shift).intercept)


@njit
def compute_mean_square(g):
    return np.mean(g * g)


class SumReduction(fg.Optimizer):
    def update(self, w, g, rate, t):
        total = np.sum(g * g)
        return -rate * g / (1 + total)


class NormReduction(fg.Optimizer):
    def update(self, w, g, rate, t):
        total = np.linalg.norm(g)
        return -rate * g / (1 + total)


class MethodReduction(fg.Optimizer):
    def update(self, w, g, rate, t):
        total = np.abs(g).max()
        return -rate * g / (1 + total)


class HelperReduction(fg.Optimizer):
    def update(self, w, g, rate, t):
        total = compute_mean_square(g)
        return -rate * g / (1 + total)


@pytest.mark.parametrize("cls", [SumReduction, NormReduction, MethodReduction, HelperReduction])
def test_reduction_in_update_is_rejected_with_its_line(X, y, cls):
    pattern = rf"(?s){cls.__name__}\.update.*total = "
    with pytest.raises(TypeError, match=pattern):
        fg.fit(X, y, optimizer=cls(0.1))
    with pytest.raises(TypeError, match=pattern):
        fg.minimize(np.cosh, 1.0, optimizer=cls(0.1))


def make_loss(base=fg.losses.Loss, **members):
    return type("Custom", (base,), members)()


def compute_huber(self, z, y):
    return (z - y) ** 2 / 2 if abs(z - y) < 1 else abs(z - y) - 0.5


def compute_huber_slope(self, z, y):
    return min(max(z - y, -1.0), 1.0)


INCORRECT_LOSSES = {
    "factor": make_loss(value=lambda _, z, y: (z - y) ** 2, derivative=lambda _, z, y: z - y),
    "one branch": make_loss(value=compute_huber, derivative=lambda _, z, y: min(z - y, 1.0)),
    "log link": make_loss(fg.losses.Poisson, derivative=lambda _, z, y: math.exp(z) - 1),
    "constant region": make_loss(fg.losses.Hinge, derivative=lambda _, z, y: -y),
    "curvature": make_loss(
        value=compute_huber, derivative=compute_huber_slope, curvature=lambda _, z, y: 1.0
    ),
}


@pytest.mark.parametrize("name", INCORRECT_LOSSES)
@pytest.mark.parametrize(
    "fit",
    [
        fg.fit,
        fg.fit_path,
        fg.reference.fit,
        lambda X, y, loss: fg.fit(X, y, loss, optimizer=fg.SGD()),
        lambda X, y, loss: fg.Trainer(loss).partial_fit(X, y),
    ],
)
def test_error_names_incorrect_method(X, y, fit, name):
    loss = INCORRECT_LOSSES[name]
    method = "curvature" if name == "curvature" else "derivative"
    with pytest.raises(ValueError, match=rf"Custom\.{method} does not match"):
        fit(X, y > y.mean() if loss.classifies else abs(y), loss)


@pytest.mark.parametrize("scale", [1e-12, 1e-5, 1, 1e4, 1e12])
@pytest.mark.parametrize(
    "builtin",
    [*fg.losses.LOSSES_BY_NAME.values(), fg.losses.NegativeBinomial(3), fg.losses.Tweedie(3)],
    ids=str,
)
def test_correct_methods_are_accepted(builtin, scale):
    loss = make_loss(
        value=lambda _, z, y: builtin.value(z, y),
        derivative=lambda _, z, y: builtin.derivative(z, y),
        curvature=lambda _, z, y: builtin.curvature(z, y),
        **{trait: getattr(builtin, trait) for trait in ("link", "kinked", "classifies")},
    )
    check_loss_derivatives(loss, scale * np.arange(1.0, 30)[:, None])


@pytest.mark.parametrize("scale", [1e-9, 1e-7, 1e-4, 1, 1e6])
def test_rounding_and_overflow_in_value_are_accepted(scale):
    for convert in float, np.float32:
        loss = make_loss(
            value=lambda _, z, y, convert=convert: np.log(np.cosh(convert(z - y))),
            derivative=lambda _, z, y: math.tanh(z - y),
        )
        check_loss_derivatives(loss, scale * np.random.default_rng(0).normal(size=(50, 1)))


def test_loss_is_verified_only_at_observed_targets():
    loss = make_loss(
        value=lambda _, z, y: math.log1p(math.exp(-z if y == 1 else z)),
        derivative=lambda _, z, y: 1 / (1 + math.exp(-z)) - y,
    )
    check_loss_derivatives(loss, np.array([[0.0], [1.0]]))
