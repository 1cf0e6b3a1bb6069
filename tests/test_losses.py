"""Each loss agrees with the NumPy reference, and its derivatives with finite differences."""

import math

import numpy as np
import pytest

import fastgd as fg
from fastgd import losses
from fastgd.formulas.loss_terms import compute_loss_derivatives, compute_loss_values
from fastgd.objective.problem import compute_loss_terms

LOSSES = [
    *losses.LOSSES_BY_NAME.values(),
    losses.Huber(0.3),
    losses.Quantile(0.8),
    losses.Tweedie(3),
    losses.NegativeBinomial(0.3),
    losses.NegativeBinomial(20),
]
SCORES = np.linspace(-3.03, 3.11, 40)


def evaluate_scores(method, y):
    """Return `method(z, y)` for every `z` in `SCORES`."""
    return np.array([method(z, y) for z in SCORES])


def get_targets(loss):
    """Return two targets in the domain of `loss`."""
    return [-1.0, 1.0] if loss.classifies else [0.4, 2.5]


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_value_and_derivative_match_reference(loss):
    for y in get_targets(loss):
        arguments = SCORES, np.full(len(SCORES), y)
        np.testing.assert_allclose(
            evaluate_scores(loss.value, y), compute_loss_values(loss, *arguments), 1e-10
        )
        np.testing.assert_allclose(
            evaluate_scores(loss.derivative, y), compute_loss_derivatives(loss, *arguments), 1e-10
        )


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_derivatives_match_finite_differences(loss):
    pairs = [(loss.value, loss.derivative), (loss.derivative, loss.curvature)]
    for function, derivative in pairs[: 1 if getattr(loss, "power", 0) > 2 else 2]:
        for y in get_targets(loss):
            differences = [function(z + 1e-6, y) - function(z - 1e-6, y) for z in SCORES]
            np.testing.assert_allclose(
                evaluate_scores(derivative, y), np.divide(differences, 2e-6), 1e-6, 1e-7
            )


@pytest.mark.parametrize("loss", [loss for loss in LOSSES if loss.convert_to_piecewise()], ids=str)
def test_piecewise_form_has_same_values(loss):
    for y in get_targets(loss):
        np.testing.assert_allclose(
            evaluate_scores(loss.convert_to_piecewise().value, y),
            evaluate_scores(loss.value, y),
            1e-12,
        )


@pytest.mark.parametrize("shape", [(5,), (5, 3)])
@pytest.mark.parametrize("loss", [losses.Logistic(), losses.ModifiedHuber()], ids=str)
def test_probabilities_sum_to_one_at_extreme_scores(loss, shape):
    z = np.resize([-1e300, -800, 0, 0.3, 1e300], shape)
    probability = loss.compute_probabilities(z)
    assert probability.min() >= 0
    np.testing.assert_allclose(probability.sum(axis=1), 1)


def test_negative_binomial_is_accurate_at_extreme_arguments():
    y = np.resize([0.0, 1.0, 7.0], len(SCORES))
    large_y = np.full(len(SCORES), 1e14)
    poisson = compute_loss_terms(losses.Poisson(), SCORES, y)
    np.testing.assert_allclose(
        compute_loss_terms(losses.NegativeBinomial(1e14), SCORES, y), poisson, 1e-10
    )
    gamma = [1 / np.exp(SCORES) + SCORES - 1, 1 - 1 / np.exp(SCORES), 1 / np.exp(SCORES)]
    terms = compute_loss_terms(losses.NegativeBinomial(1), SCORES + np.log(large_y), large_y)
    np.testing.assert_allclose(terms, gamma, 1e-10)
    extreme_terms = compute_loss_terms(
        losses.NegativeBinomial(2), np.array([1e9, -1e9, -1e9]), np.array([3.0, 3, 0])
    )
    np.testing.assert_allclose(extreme_terms, [[2e9, 3e9, 0], [2, -3, 0], [0, 0, 0]], 1e-7, 1e-100)


def generate_counts(baseline_mean):
    """Return X, negative binomial counts with a mean of about `baseline_mean`, and offsets."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 3))
    offset = rng.normal(size=2000)
    mean = baseline_mean * np.exp(X @ [0.5, -0.3, 0] + offset)
    return X * [1, 100, 0.01], rng.negative_binomial(2, 2 / (2 + mean)), offset


@pytest.mark.parametrize("baseline_mean", [0.05, 3, 1e6])
def test_negative_binomial_fit_reaches_optimum(baseline_mean):
    X, y, offset = generate_counts(baseline_mean)
    loss = losses.NegativeBinomial(theta=2.0)
    result = fg.fit(X, y, loss, offset=offset)
    z = result.decision_function(X, offset)
    assert result.objective == pytest.approx(compute_loss_values(loss, z, y).mean())
    np.testing.assert_allclose(
        compute_loss_derivatives(loss, z, y) @ (X / X.std(axis=0)) / len(X), 0, atol=1e-6
    )
    assert (
        fg.fit(X, y, loss, offset=offset, optimizer=fg.Adam()).objective < 1.01 * result.objective
    )


class CustomPoisson(losses.Loss):
    link = "log"

    def value(self, z, y):
        return math.exp(z) - y + (y * (math.log(y) - z) if y > 0 else 0.0)

    def derivative(self, z, y):
        return math.exp(z) - y


@pytest.mark.parametrize("baseline_mean", [0.05, 1e6])
def test_custom_loss_with_log_link_matches_built_in_poisson(baseline_mean):
    X, y, offset = generate_counts(baseline_mean)
    custom_result, built_in_result = (
        fg.fit(X, y, loss, offset=offset) for loss in (CustomPoisson(), "poisson")
    )
    np.testing.assert_allclose(custom_result.predict(X, 0), built_in_result.predict(X, 0), 1e-3)
    with pytest.raises(ValueError, match="needs y >= 0, but row 0"):
        fg.fit(X, -1 - y, CustomPoisson())


def test_invalid_link_or_theta_is_rejected():
    class UnknownLink(CustomPoisson):
        link = "exp"

    class AnnotatedLink(CustomPoisson):
        link: str = "log"

    with pytest.raises(ValueError, match=r"link of .* must be one of .*'log'.* not 'exp'"):
        fg.fit([[1.0]], [1.0], UnknownLink())
    with pytest.raises(TypeError, match="without an annotation"):
        fg.fit([[1.0]], [1.0], AnnotatedLink())
    with pytest.raises(ValueError, match="theta"):
        losses.NegativeBinomial(0)
