"""Independently computed optima and ill-conditioned data, for tests of the automatic solver."""

import numpy as np
import scipy.sparse as sp
from scipy.optimize import linprog

import fastgd as fg
from fastgd.formulas.loss_terms import compute_loss_values


def generate_unscaled_data(row_count, column_count, seed=0):
    """Return correlated, uncentered columns of scales 0.01 to 1000, and a standardized score."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count)) + 3 * rng.normal(size=(row_count, 1))
    z = X @ rng.normal(size=column_count)
    return (X + 20) * 10 ** rng.uniform(-2, 3, column_count), (z - z.mean()) / z.std()


def generate_one_hot_data(row_count, level_count, seed=0):
    """Return collinear one-hot columns of three factors, two nested, and a standardized score."""
    rng = np.random.default_rng(seed)
    inner_codes = np.minimum(rng.zipf(1.1, row_count) % level_count, level_count - 1)
    outer_codes = inner_codes % 7
    crossed_codes = rng.integers(level_count, size=row_count)
    row_indices = np.tile(np.arange(row_count), 3).astype(np.int32)
    column_indices = np.concatenate(
        [inner_codes, level_count + outer_codes, level_count + 7 + crossed_codes]
    ).astype(np.int32)
    X = sp.csr_array((np.ones(3 * row_count), (row_indices, column_indices)))
    z = X @ rng.normal(size=X.shape[1])
    return X, (z - z.mean()) / z.std()


def generate_target(loss, z, output_count=1):
    """Return a noisy `loss` target for the scores `z`, with `output_count` classes or columns."""
    rng = np.random.default_rng(1)
    loss = fg.losses.resolve_loss(loss)
    z = z[:, None] * np.linspace(1, -1, output_count)
    if isinstance(loss, fg.losses.MarginLoss):
        noisy_z = z + rng.logistic(size=z.shape)
        return noisy_z.argmax(axis=1) if output_count > 1 else (noisy_z[:, 0] > 0).astype(int)
    if isinstance(loss, fg.losses.Tweedie):
        return rng.gamma(2, np.exp(z / 2)).squeeze()
    return (10 + z + rng.standard_t(3, z.shape)).squeeze()


def compute_objective(result, X, y, l1=0.0, l2=0.0):
    """Return the objective, recomputed in NumPy from the coefficients of `result`."""
    z = (X @ result.coef + result.intercept).reshape(len(y), -1)
    y = y.reshape(len(y), -1)
    loss = result.loss
    if result.classes is not None:
        y = np.where(y == result.classes[-z.shape[1] :], 1.0, -1.0)
        loss = fg.losses.Softmax() if z.shape[1] > 1 and type(loss) is fg.losses.Logistic else loss
    penalty = l2 / 2 * (result.coef**2).sum() + l1 * abs(result.coef).sum()
    return compute_loss_values(loss, z, y).sum() / len(y) + penalty


def assert_optimal(X, y, loss="squared", expected_objective=None, tol=1e-7, **penalties):
    """Assert that a default fit reaches the objective `expected_objective`, and return the fit.

    By default, `expected_objective` is the objective of the NumPy reference.
    """
    result = fg.fit(X, y, loss, **penalties)
    actual_objective = compute_objective(result, X, y, **penalties)
    if expected_objective is None:
        expected_objective = compute_objective(
            fg.reference.fit(X, y, loss, **penalties), X, y, **penalties
        )
    assert result.converged
    np.testing.assert_allclose([result.objective, result.history[-1]], actual_objective, 1e-8)
    np.testing.assert_allclose(actual_objective, expected_objective, 10 * tol)
    assert actual_objective <= expected_objective * (1 + tol)
    return result


def solve_linear_program(X, y, below, above, epsilon=0.0, l1=0.0):
    """Return the minimum mean of `below * (y - z - epsilon)+ + above * (z - y - epsilon)+` plus L1.

    The variables are the positive and negative parts of the parameters, and two slacks per row.
    """
    row_count, column_count = X.shape
    identity = sp.eye_array(row_count)
    design = sp.hstack([sp.csr_array(X), np.ones((row_count, 1))])
    constraints = sp.block_array(
        [[design, -design, -identity, None], [-design, design, None, -identity]]
    )
    penalty = np.append(np.full(column_count, l1), 0)
    row_weights = np.ones(row_count) / row_count
    costs = np.concatenate([penalty, penalty, above * row_weights, below * row_weights])
    return linprog(costs, constraints, np.concatenate([y + epsilon, epsilon - y])).fun
