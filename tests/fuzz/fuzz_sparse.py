"""Corrupt sparse matrices at random: `python -m tests.fuzz.fuzz_sparse [TRIALS]`.

Each matrix must be rejected with a ValueError, or be valid and give the same fit as its dense form.
A crash or a timeout ends the run with a traceback. NUMBA_BOUNDSCHECK=1 detects out-of-bounds reads.
"""

import collections
import faulthandler
import sys
from typing import Any

import numpy as np
import scipy.sparse as sp

import fastgd as fg

ARRAY_ATTRIBUTES = {
    "csr": ["data", "indices", "indptr"],
    "csc": ["data", "indices", "indptr"],
    "bsr": ["data", "indices", "indptr"],
    "coo": ["data", "coords"],
    "lil": ["data", "rows"],
    "dia": ["data", "offsets"],
}
EDGE_INTEGERS = [0, 1, 2, 5, 7, 8, 11, 12, 13, 100, -1, -2, -100, 2**31 - 1, -(2**31), 2**32, 2**62]
EDGE_FLOATS = [np.nan, np.inf, 1e300, 0]
SETTINGS = {"optimizer": fg.SGD(1e-3), "batch_size": 3, "epochs": 1}
TRIAL_TIMEOUT_SECONDS = 60


def corrupt_array(array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a copy of `array` with a changed entry, length, order, dtype or shape."""
    array = array.copy()
    mutation = rng.integers(10)
    if mutation < 5 and array.size:
        index = rng.integers(array.size)
        if array.dtype == object:  # The lists of a LIL matrix.
            array.flat[index] = rng.choice(EDGE_INTEGERS, rng.integers(1, 3)).tolist()
        else:
            edge_values = EDGE_FLOATS if array.dtype.kind == "f" else EDGE_INTEGERS
            array.flat[index] = rng.choice(edge_values).astype(array.dtype)
        return array
    if mutation == 5:
        return array[: rng.integers(len(array) + 1)]
    if mutation == 6:
        return np.concatenate([array, array[-3:]])
    if mutation == 7:
        return rng.permutation(array)
    if mutation == 8 and array.dtype != object:
        return array.astype(rng.choice(["i1", "i4", "i8", "u4", ">i4", "f8", "?"]))
    return array[:, None]


def make_corrupted_matrix(rng: np.random.Generator) -> Any:
    """Return a 12 x 8 matrix in a random sparse format, with one or two corrupted arrays."""
    sparse_format = rng.choice(list(ARRAY_ATTRIBUTES))
    X = sp.coo_array(rng.standard_normal((12, 8)) * (rng.random((12, 8)) < 0.25))
    X = X.tobsr((2, 2)) if sparse_format == "bsr" else X.asformat(sparse_format)
    for attribute in rng.choice(ARRAY_ATTRIBUTES[sparse_format], rng.integers(1, 3)):
        if attribute == "coords":
            coords = list(X.coords)
            axis = rng.integers(2)
            coords[axis] = corrupt_array(coords[axis], rng)
            X.coords = tuple(coords)
        else:
            setattr(X, attribute, corrupt_array(getattr(X, attribute), rng))
    return X


def run_trial(seed: int) -> str:
    """Fit the corrupted matrix for `seed`, and return a description of the result."""
    rng = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        X = make_corrupted_matrix(rng)
    y = rng.standard_normal(12)
    try:
        result = fg.fit(X, y, **SETTINGS)
    except fg.DivergenceError:  # A corrupted entry has a very large magnitude.
        return "diverged"
    except ValueError as error:
        return "rejected" if str(error).startswith("X ") else f"unexpected: {X.format}, {error}"
    X_dense = X @ np.eye(8)
    np.testing.assert_allclose(result.coef, fg.fit(X_dense, y, **SETTINGS).coef, atol=1e-12)
    np.testing.assert_allclose(result.predict(X), result.predict(X_dense), atol=1e-12)
    return "valid"


def run_trials(trial_count: int = 10_000) -> bool:
    """Print a summary of `trial_count` trials, and return whether any had an unexpected error."""
    faulthandler.enable()
    status_counts: collections.Counter[str] = collections.Counter()
    for seed in range(trial_count):
        print(seed, end="\r", file=sys.stderr)  # The last seed printed reproduces a crash.
        faulthandler.dump_traceback_later(TRIAL_TIMEOUT_SECONDS, exit=True)
        try:
            status_counts[run_trial(seed)] += 1
        except Exception as error:
            status_counts[f"unexpected: {error!r}"] += 1
    for status, count in status_counts.most_common():
        print(f"{count:6}  {status}")
    return any(status.startswith("unexpected") for status in status_counts)


if __name__ == "__main__":
    sys.exit(run_trials(*map(int, sys.argv[1:])))
