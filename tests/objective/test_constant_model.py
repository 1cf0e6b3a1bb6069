"""The intercept-only model is optimal, and the target scale is robust to outliers."""

import numpy as np
import pytest

import fastgd as fg
from fastgd.api.fit import load_data
from fastgd.objective import constant_model
from fastgd.settings import Settings
from fastgd.solvers.setup import make_problem

ROW_COUNT = 300


def build_problem(X, y, loss, **keywords):
    settings = Settings.from_keywords(loss, keywords)
    return make_problem(load_data(X, y, settings)[0], settings)


def make_targets(loss, rng):
    if loss in ("logistic", "hinge", "squared_hinge"):
        return rng.random(ROW_COUNT) < 0.2
    return (
        rng.choice(3, ROW_COUNT, p=[0.7, 0.2, 0.1])
        if loss == "softmax"
        else rng.gamma(1, 9, ROW_COUNT)
    )


@pytest.mark.parametrize("has_offset", [False, True])
@pytest.mark.parametrize(
    "loss", ["squared", "huber", "quantile", "poisson", "gamma", "logistic", "softmax", "hinge"]
)
def test_constant_model_intercept_minimizes_objective(loss, has_offset):
    rng = np.random.default_rng(0)
    y = make_targets(loss, rng)
    offset_shape = (ROW_COUNT, 3) if loss == "softmax" else ROW_COUNT
    problem = build_problem(
        rng.normal(size=(ROW_COUNT, 1)),
        y,
        "logistic" if loss == "softmax" else loss,
        sample_weight=np.arange(ROW_COUNT) % 4,
        offset=rng.normal(5, 1 if loss == "softmax" else 3, offset_shape) if has_offset else None,
    )
    w = constant_model.fit_constant_model(problem)
    perturbed_models = np.stack([w] * 20)
    perturbed_models[:, 1] += rng.normal(0, 1e-3, perturbed_models[:, 1].shape)
    assert not w[0].any()
    assert (
        problem.compute_objectives(w[None])[0]
        <= problem.compute_objectives(perturbed_models).min() + 1e-12
    )


@pytest.mark.parametrize("power", [1, 1.5])
def test_log_link_intercept_uses_all_offsets_of_streamed_data(monkeypatch, power):
    monkeypatch.setattr(constant_model, "_SAMPLE_SIZE", 10)
    rng = np.random.default_rng(0)
    y = rng.poisson(3, ROW_COUNT)
    offset = rng.normal(0, 3, ROW_COUNT)
    chunks = [
        (y[indices, None], y[indices], None, offset[indices])
        for indices in np.split(np.arange(ROW_COUNT), 3)
    ]
    loss = "poisson" if power == 1 else fg.losses.Tweedie(power)
    expected_intercept = np.log(
        y @ np.exp((1 - power) * offset) / np.exp((2 - power) * offset).sum()
    )
    w = constant_model.fit_constant_model(build_problem(chunks, None, loss, cache_bytes=0))
    assert w[1] == pytest.approx(expected_intercept)


def test_median_and_target_scale_are_robust_to_outliers(X):
    y = np.random.default_rng(0).normal(7, 2, len(X))
    y[:3] = 1e15
    problem = build_problem(X, np.c_[y, y > 9, 0 * y], "quantile")
    np.testing.assert_allclose(constant_model.fit_constant_model(problem)[3], [7, 0, 0], atol=0.3)
    np.testing.assert_allclose(
        constant_model.compute_target_scale(problem), [2, 1.48, 1], rtol=0.15
    )
