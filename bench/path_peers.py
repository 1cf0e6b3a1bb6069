"""Peers for L1 regularization paths. A peer's path is a pair (coefficients, intercepts)."""

import numpy as np
import scipy.sparse as sp
from sklearn.linear_model import lasso_path

from bench import external_peers
from bench.harness import CORE_COUNT
from bench.problem import Problem

MAX_GAP = 1e-4
TOLERANCES = [1e-2, 1e-3, 1e-4, 1e-5, 1e-6]


def compute_alphas(X, y):
    """Return 100 penalties, from the minimum at which all coefficients are 0 to 1% of that."""
    return abs(X.T @ (y - y.mean())).max() / len(y) * np.geomspace(1, 1e-2, 100)


def compute_max_gap(X, y, loss, fastgd_path, peer_path):
    """Return the maximum relative gap of `peer_path` to `fastgd_path` over every tenth alpha."""
    coef = sp.csr_array(peer_path[0])
    intercepts = peer_path[1]
    if coef.shape[0] < len(fastgd_path):
        return np.inf
    ratios = []
    for i in range(9, len(fastgd_path), 10):
        problem = Problem(X, y, loss, l1=fastgd_path.alphas[i])
        objective = problem.compute_objective(coef[[i]].toarray().T, intercepts[i])
        ratios.append(objective / fastgd_path[i].objective)
    assert min(ratios) > 1 - 1e-6
    return max(ratios) - 1


def fit_adelie_path(X, y, loss, alphas, tol):
    """Return adelie's path over `alphas`."""
    return external_peers.fit_adelie_path(X, y, loss, CORE_COUNT, alphas, tol)


def cross_validate_adelie(X, y, loss, fold_count):
    """Cross-validate adelie's path over the range of `compute_alphas`."""
    return external_peers.cross_validate_adelie(X, y, loss, CORE_COUNT, fold_count)


def fit_sklearn_path(X, y, alphas, tol):
    """Return scikit-learn's path. `X` is centered because `lasso_path` fits no intercept."""
    mean = X.mean(axis=0)
    coef = lasso_path(X - mean, y - y.mean(), alphas=alphas, tol=tol, copy_X=False)[1]
    return coef.T, y.mean() - mean @ coef


def fit_skglm_path(X, y, loss, alphas, tol):
    """Return skglm's path over `alphas`, by warm-started fits."""
    import skglm

    model_class = skglm.Lasso if loss == "squared" else skglm.SparseLogisticRegression
    model = model_class(warm_start=True)
    coefficients = []
    intercepts = []
    X = sp.csc_matrix(X) if sp.issparse(X) else np.asfortranarray(X)
    for alpha in alphas:
        model.set_params(alpha=alpha, tol=tol * alpha).fit(X, y)
        coefficients.append(model.coef_.ravel().copy())
        intercepts.append(model.intercept_)
    return np.array(coefficients), np.ravel(intercepts)
