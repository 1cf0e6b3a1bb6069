"""Calls of glum, Snap ML, adelie and Vowpal Wabbit, which may run in a second interpreter.

This module must be valid in Python 3.12, and must not import fastgd. Its functions return only
NumPy, SciPy and built-in objects, because the calling interpreter lacks the peers' classes.
"""

import pkgutil
from types import SimpleNamespace

import numpy as np
import scipy.sparse as sp

from bench.peer_interpreter import run_in_peer_interpreter

GLUM_CLASS_NAME = "glum:GeneralizedLinearRegressor"


@run_in_peer_interpreter
def fit_estimator(class_name, options, *fit_arguments):
    """Fit the estimator "module:Class" with `options`; return its `coef_` and `intercept_`."""
    model = pkgutil.resolve_name(class_name)(**options).fit(*fit_arguments)
    return SimpleNamespace(coef_=model.coef_, intercept_=model.intercept_)


@run_in_peer_interpreter
def compute_glum_std_errors(X, y, is_robust):
    """Return the standard errors of glum's logistic regression, with the intercept's last."""
    model = pkgutil.resolve_name(GLUM_CLASS_NAME)(family="binomial", alpha=0).fit(X, y)
    return np.roll(model.std_errors(X, y, robust=is_robust, dispersion=1), -1)


def _build_adelie_arguments(X, y, loss, thread_count):
    import adelie

    glm = adelie.glm.gaussian if loss == "squared" else adelie.glm.binomial
    if sp.issparse(X):
        X = adelie.matrix.sparse(sp.csc_matrix(X), n_threads=thread_count)
    options = {"early_exit": False, "progress_bar": False, "n_threads": thread_count}
    return {"X": X, "glm": glm(y), **options}


@run_in_peer_interpreter
def fit_adelie_path(X, y, loss, thread_count, alphas, tol):
    """Return the coefficients and the intercepts of adelie's path over `alphas`."""
    import adelie

    arguments = _build_adelie_arguments(X, y, loss, thread_count)
    state = adelie.grpnet(**arguments, lmda_path=alphas, tol=tol / 100, irls_tol=tol / 100)
    return state.betas, state.intercepts


@run_in_peer_interpreter
def cross_validate_adelie(X, y, loss, thread_count, fold_count):
    """Return adelie's mean test losses, from the largest useful penalty to 1% of it."""
    import adelie

    arguments = _build_adelie_arguments(X, y, loss, thread_count)
    return adelie.cv_grpnet(**arguments, n_folds=fold_count, min_ratio=1e-2).avg_losses


@run_in_peer_interpreter
def run_vowpal_wabbit(command_line):
    """Run Vowpal Wabbit with the options `command_line`, and return its total progressive loss."""
    from vowpalwabbit import Workspace

    return Workspace(command_line).get_sum_loss()
