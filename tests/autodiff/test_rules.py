"""Each derivative rule agrees with finite differences, and its compiled form with NumPy."""

import numpy as np
import pytest
from scipy import special

import fastgd as fg
from fastgd.autodiff.rules import RULES
from fastgd.autodiff.traced_array import apply_rule
from tests.gradients import (
    RandomExpression,
    assert_matches_differences,
    evaluate_compiled,
    evaluate_graph,
)

# These deliberately have no derivative.
CONSTANT_RULE_NAMES = "digamma", "stop_gradient"
DIFFERENTIABLE_RULE_NAMES = [name for name in RULES if name not in CONSTANT_RULE_NAMES]
OPERANDS = np.array([[0.31, 0.77, 0.52], [0.64, 0.23, 0.45], [0.18, 0.92, 0.37]])
SPECIAL_VALUES = [
    0,
    5e-324,
    1e-300,
    1e-9,
    0.019,
    0.021,
    0.5,
    1,
    2.5,
    11.5,
    36,
    700,
    800,
    1e200,
    np.inf,
]


def apply_named_rule(rule_name, operands):
    """Apply the rule to the first rows of `operands`, shifted into its domain."""
    rule = RULES[rule_name]
    arguments = list(operands[: len(rule.derivatives)])
    if rule_name == "arccosh":
        arguments[0] = arguments[0] + 1
    if rule_name in ("absolute", "where"):
        arguments[0] = arguments[0] - 0.5 if rule_name == "absolute" else arguments[0] > 0.5
    is_traced = not isinstance(operands, np.ndarray)
    return apply_rule(rule_name, *arguments) if is_traced else rule.evaluate(*arguments)


@pytest.mark.parametrize("rule_name", DIFFERENTIABLE_RULE_NAMES)
def test_derivative_matches_finite_differences(rule_name):
    def compute_loss(p, weights):
        return np.sum(weights * apply_named_rule(rule_name, p))

    assert_matches_differences(compute_loss, OPERANDS, (np.array([[1.0, -2.0, 3.0]]),))


def test_compiled_rules_match_finite_differences():
    def compute_loss(p, weight):
        terms = map(apply_named_rule, DIFFERENTIABLE_RULE_NAMES, p, strict=True)
        return weight * sum(term.sum() for term in terms)

    x = np.stack([OPERANDS[:, 0]] * len(DIFFERENTIABLE_RULE_NAMES))
    assert_matches_differences(
        lambda p, index: compute_loss(p["operands"], p["weights"][index]),
        {"operands": x, "weights": np.array([2.0, 3.0])},
        (np.array([1]),),
        evaluate_compiled,
    )


def test_approximated_functions_match_scipy_on_whole_real_line():
    def compute_functions(p, x):
        x = p * x
        return [
            np.log(x),
            np.log1p(x),
            np.tanh(x),
            special.expit(x),
            np.logaddexp(x, 1.0),
            np.logaddexp(x, x),
            special.log_ndtr(x),
            np.maximum(1.0, x),
            np.minimum(x, 1.0),
        ]

    x = np.array([np.nan, *SPECIAL_VALUES, *np.negative(SPECIAL_VALUES)])
    with np.errstate(all="ignore"):
        expected = np.transpose(compute_functions(1.0, x))
    actual = fg.per_sample(compute_functions).map(1.0, x)
    np.testing.assert_allclose(actual, expected, rtol=2e-13, atol=1e-300)


@pytest.mark.parametrize("evaluate", [evaluate_graph, evaluate_compiled])
def test_singular_points_have_finite_gradients(evaluate):
    def compute_loss(p, dose, response):
        hill_term = (dose / p[0]) ** p[1]
        error = np.where(np.isnan(response), 0.0, (p[2] * np.log(dose) - response) ** 2)
        return hill_term + error + np.linalg.norm(p[3:] * dose)

    data = np.array([0.0]), np.array([np.nan])
    value, gradient = evaluate(compute_loss, np.array([2.0, 0.5, 1.0, 1.0, 1.0]), data)
    assert value == 0
    np.testing.assert_array_equal(gradient, np.zeros(5))


def test_stable_cross_entropy_has_correct_gradient_at_zero():
    def compute_loss(z, label):
        return np.maximum(z, 0) - z * label + np.log1p(np.exp(-abs(z)))

    assert evaluate_graph(compute_loss, 0.0, (np.array([1]),))[1] == [-0.5]


@pytest.mark.parametrize("seed", range(40))
def test_random_expression_matches_finite_differences(seed):
    expression = RandomExpression(seed, depth=3)
    assert_matches_differences(expression, *expression.make_inputs(2))


@pytest.mark.parametrize(("seed", "has_ids"), [(1, True), (2, False)])
def test_compiled_random_expression_matches_finite_differences(seed, has_ids):
    expression = RandomExpression(seed, depth=2, has_ids=has_ids)
    assert_matches_differences(expression, *expression.make_inputs(), evaluate_compiled)
