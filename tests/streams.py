"""Helpers for the tests of `Trainer`."""

import numpy as np
import scipy.sparse as sp
from scipy.special import logsumexp

import fastgd as fg


def fit_in_chunks(trainer, X, y, chunk_size, **row_values):
    """Call `partial_fit` on consecutive chunks of `chunk_size` rows, and return `trainer`."""
    for start in range(0, len(y), chunk_size):
        rows = slice(start, start + chunk_size)
        chunk_values = {name: values[rows] for name, values in row_values.items()}
        trainer.partial_fit(X[rows], y[rows], **chunk_values)
    return trainer


def get_parameters(result):
    return np.append(result.coef, result.intercept)


def make_sparse(X):
    """Return `X` as a CSR array, without its entries of small magnitude."""
    return sp.csr_array(X * (abs(X) > 0.7))


def append_empty_columns(X, column_count=1000):
    """Return `X` as a CSR array with more columns. The default count makes "auto" select FTRL."""
    return sp.hstack([sp.csr_array(X), sp.csr_array((X.shape[0], column_count))], "csr")


def make_wide_sparse(X):
    return append_empty_columns(make_sparse(X), 5000)


def compute_mean_loss(result, X, y):
    z = result.decision_function(X)
    if z.ndim == 2:
        return np.mean(logsumexp(z, axis=1) - z[np.arange(len(y)), y])
    y = y if result.classes is None else 2 * y - 1
    return np.mean(list(map(result.loss.value, z, y, strict=True)))


def compute_constant_loss(loss, y):
    """Return the minimum mean loss of a model that has only an intercept."""
    return fg.fit(np.zeros((len(y), 1)), y, loss, offset=np.zeros(len(y)), l2=1.0).objective
