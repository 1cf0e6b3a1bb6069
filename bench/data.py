"""Benchmark data: generated, or real data sets from `make bench DATA=directory`.

The directory contains `.npz` files, each with `y` and either `X` or a CSR matrix's `data`,
`indices`, `indptr` and `shape`. An optional `cases.json` maps case names to problems:

    {"adult": {"data": "adult", "loss": "logistic", "l2": 1e-4, "optimum": 0.32495}}

A case may also have `l1`, the loss's `parameter`, the `positive` label (one-vs-rest), and `tfidf`.
A case with `digits` is an accuracy test, and is skipped. Without `cases.json`, each file is one
case: logistic if `y` has at most 20 distinct values, and least squares otherwise.
"""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

DATA_DIRECTORY = Path(os.environ["BENCH_DATA"]) if os.environ.get("BENCH_DATA") else None
_CLASSIFICATION_LOSSES = ("logistic", "hinge", "squared_hinge", "modified_huber")
_MAX_CLASS_COUNT = 20  # A `y` with more distinct values is a regression target.
_FACTOR_COUNT = 5  # The latent factors that correlate the columns.
_BLOCK_ROW_COUNT = 4096  # Factors are added in blocks, to avoid a temporary of the size of X.

type Matrix = np.ndarray | sp.csr_array


def generate_dense(
    row_count: int,
    column_count: int,
    loss: str = "squared",
    output_count: int = 1,
    dtype: DTypeLike = np.float64,
    is_raw: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a dense X, and a y for `loss` with `output_count` targets or classes (1: binary).

    If `is_raw`, the columns are correlated and uncentered, with scales from 0.1 to 100.
    Otherwise they are independent and standard normal.
    """
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, column_count), dtype)
    if is_raw:
        factors = rng.standard_normal((row_count, _FACTOR_COUNT), dtype)
        loadings = rng.standard_normal((_FACTOR_COUNT, column_count), dtype)
        for start in range(0, row_count, _BLOCK_ROW_COUNT):
            block = slice(start, start + _BLOCK_ROW_COUNT)
            X[block] += factors[block] @ loadings
    y = _sample_targets(X @ rng.standard_normal((column_count, output_count), dtype), loss, rng)
    if is_raw:
        X += rng.uniform(-5, 5, column_count).astype(dtype)
        X *= (10 ** rng.uniform(-1, 2, column_count) / X[:1000].std(axis=0)).astype(dtype)
    return X, y


def generate_sparse(
    row_count: int,
    column_count: int,
    nonzeros_per_row: int = 75,
    loss: str = "logistic",
    output_count: int = 1,
    dtype: DTypeLike = np.float64,
) -> tuple[sp.csr_array, np.ndarray]:
    """Return tf-idf CSR rows with about `nonzeros_per_row` Zipf-distributed columns, and y."""
    rng = np.random.default_rng(0)
    probabilities = np.diff(np.log(np.arange(1, column_count + 2))) / np.log(column_count + 1)
    # Duplicate draws merge, so increase `draw_count` until enough distinct columns are expected.
    draw_count = nonzeros_per_row
    while (1 - (1 - probabilities) ** draw_count).sum() < min(nonzeros_per_row, 0.7 * column_count):
        draw_count += 1
    draw_shape = (row_count, draw_count)
    ranks = ((column_count + 1.0) ** rng.random(draw_shape, np.float32)).astype(np.int32) - 1
    indices = rng.permutation(column_count).astype(np.int32).take(ranks, mode="clip")
    indices.sort(axis=1)
    indptr = np.arange(row_count + 1, dtype=np.int32) * draw_count
    shape = (row_count, column_count)
    X = sp.csr_array((np.ones(indices.size, dtype), indices.ravel(), indptr), shape)
    X.sum_duplicates()
    X = _apply_tfidf(X)
    scores = X @ rng.standard_normal((column_count, output_count), dtype)
    return X, _sample_targets(scores, loss, rng)


def generate_documents(row_count: int, word_count: int) -> tuple[sp.csr_array, np.ndarray]:
    """Return tf-idf rows of two classes, whose Zipf word frequencies differ by random factors."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=row_count)
    frequencies = rng.lognormal(0, 0.2, (2, word_count)) / np.arange(10, word_count + 10)
    lengths = rng.lognormal(4.5, 0.6, row_count).astype(int) + 1
    row_indices = np.repeat(np.arange(row_count, dtype=np.int32), lengths)
    words = np.empty_like(row_indices)
    for label, weights in enumerate(frequencies):
        in_class = y[row_indices] == label
        words[in_class] = rng.choice(word_count, in_class.sum(), p=weights / weights.sum())
    counts = sp.csr_array((np.ones(len(words)), (row_indices, words)), (row_count, word_count))
    return _apply_tfidf(counts), y


def _sample_targets(scores: np.ndarray, loss: str, rng: np.random.Generator) -> np.ndarray:
    """Standardize `scores`, and sample targets from the distribution that `loss` models."""
    z = scores.astype(float)
    z = (z - z.mean(axis=0)) / z.std(axis=0)
    if loss in _CLASSIFICATION_LOSSES:
        if z.shape[1] > 1:
            return (2 * z + rng.gumbel(size=z.shape)).argmax(axis=1)
        return (2 * z[:, 0] + rng.logistic(size=len(z)) > 0).astype(int)
    z = z[:, 0] if z.shape[1] == 1 else z
    if loss in ("poisson", "tweedie"):
        return rng.poisson(np.exp(z / 2)).astype(float)
    if loss == "gamma":
        return rng.gamma(2, np.exp(z / 2) / 2)
    return 1 + z + rng.normal(0, 0.5, z.shape)


def _apply_tfidf(X: sp.csr_array) -> sp.csr_array:
    """Multiply `X` by the inverse document frequencies and normalize its rows, in place."""
    idf = np.log((1 + X.shape[0]) / (1 + np.bincount(X.indices, minlength=X.shape[1]))) + 1
    X.data *= idf.astype(X.dtype)[X.indices]
    X.data /= np.repeat(np.sqrt(X.power(2).sum(axis=1)), np.diff(X.indptr))
    return X


def find_real_cases() -> dict[str, dict[str, Any]]:
    """Return the cases in `DATA_DIRECTORY` by name, each with an added boolean key `sparse`."""
    if DATA_DIRECTORY is None:
        return {}
    if (DATA_DIRECTORY / "cases.json").exists():
        cases = json.loads((DATA_DIRECTORY / "cases.json").read_text())
    else:
        cases = {path.stem: _infer_case(path) for path in sorted(DATA_DIRECTORY.glob("*.npz"))}
    if not cases:
        raise FileNotFoundError(f"DATA={DATA_DIRECTORY} is not a directory of .npz files")
    return {
        name: case | {"sparse": "X" not in _open_arrays(case)}
        for name, case in cases.items()
        if "digits" not in case
    }


def is_wide(case: dict[str, Any]) -> bool:
    """Return whether the real `case` has fewer than ten rows per column, as text and images do."""
    arrays = _open_arrays(case)
    row_count, column_count = arrays["shape"] if case["sparse"] else arrays["X"].shape
    return row_count < 10 * column_count


def _open_arrays(case: dict[str, Any]) -> np.lib.npyio.NpzFile:
    return np.load(f"{DATA_DIRECTORY}/{case['data']}.npz")


def _infer_case(path: Path) -> dict[str, Any]:
    is_classification = len(np.unique(np.load(path)["y"])) <= _MAX_CLASS_COUNT
    return {"data": path.stem, "loss": "logistic" if is_classification else "squared", "l2": 1e-4}


def load_case(case: dict[str, Any]) -> tuple[Matrix, np.ndarray]:
    """Return X and y of the real `case`. X is float64, so no peer's time includes a conversion."""
    arrays = _open_arrays(case)
    if case["sparse"]:
        indices = arrays["indices"].astype(np.int32)
        indptr = arrays["indptr"].astype(np.int32)
        X = sp.csr_array((arrays["data"].astype(float), indices, indptr), tuple(arrays["shape"]))
    else:
        X = arrays["X"].astype(float)
    y = arrays["y"] == case["positive"] if "positive" in case else arrays["y"]
    is_classification = case["loss"] in _CLASSIFICATION_LOSSES
    y = np.unique(y, return_inverse=True)[1] if is_classification else y.astype(float)
    return _apply_tfidf(X) if case.get("tfidf") else X, y
