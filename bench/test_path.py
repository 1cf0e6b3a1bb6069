"""Regularization paths against each peer, at its largest tolerance that reaches a gap of 1e-4."""

import functools

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.linear_model import LassoCV

import fastgd as fg
from bench import data, path_peers
from bench.harness import IS_FULL_RUN, format_id, measure_peak_bytes, select_size
from bench.path_peers import MAX_GAP, TOLERANCES, compute_alphas

WIDE_SHAPE = (500, 20_000)
SQUARE_SHAPE = (5000, 3000)
TALL_SHAPE = (100_000, 200)
TEXT_CASES = ["imdb-tfidf-l1"] if "imdb-tfidf-l1" in data.find_real_cases() else []
PATH_CASES = select_size(
    [(WIDE_SHAPE, "F"), (TALL_SHAPE, "F")],
    [(shape, order) for shape in (WIDE_SHAPE, SQUARE_SHAPE, TALL_SHAPE) for order in "CF"]
    + [((2000, 8000), "C"), ((100, 50_000), "F"), ((30_000, 500), "C")]
    + [(name, "csr") for name in TEXT_CASES],
)


def generate_data(shape, loss, order="F"):
    """Return AR(1) columns with one common factor, and a target that depends on 30 of them.

    If `shape` is a string, load the real case of that name instead.
    """
    if isinstance(shape, str):
        X, y = data.load_case(data.find_real_cases()[shape])
        return X, y.astype(float)
    rng = np.random.default_rng(0)
    X = rng.standard_normal(shape[::-1]).T
    for j in range(1, shape[1]):
        X[:, j] = 0.6 * X[:, j - 1] + 0.8 * X[:, j]
    X += 0.5 * rng.standard_normal((shape[0], 1))
    z = X[:, rng.choice(shape[1], 30, replace=False)] @ rng.standard_normal(30)
    z *= 2 / z.std()
    y = z + rng.normal(size=len(z)) if loss == "squared" else z + rng.logistic(size=len(z)) > 0
    return np.asarray(X, order=order), y.astype(float)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize(("shape", "order"), PATH_CASES, ids=format_id)
def test_path(comparison, shape, order, loss):
    """Path: 100 L1 penalties, to a gap of 1e-4"""
    if (shape, loss) == (TALL_SHAPE, "logistic") and not IS_FULL_RUN:
        pytest.skip("requires FULL=1, because the peers are slow")
    X, y = generate_data(shape, loss, order)
    alphas = compute_alphas(X, y)
    fit_path = functools.partial(fg.fit_path, X, y, loss, alphas=alphas)
    path = comparison.time_fastgd(fit_path)
    peers = {"adelie": lambda tol: path_peers.fit_adelie_path(X, y, loss, alphas, tol)}
    if loss == "squared" and not sp.issparse(X) and (IS_FULL_RUN or shape == TALL_SHAPE):
        sklearn_peer = {"scikit-learn": lambda tol: path_peers.fit_sklearn_path(X, y, alphas, tol)}
        peers = sklearn_peer | peers if shape[0] > 10 * shape[1] else peers | sklearn_peer
    if IS_FULL_RUN:
        peers["skglm"] = lambda tol: path_peers.fit_skglm_path(X, y, loss, alphas, 10 * tol)
    compute_gap = functools.partial(path_peers.compute_max_gap, X, y, loss, path)
    for name, fit in peers.items():
        comparison.time_peer_to_gap(name, fit, TOLERANCES, compute_gap, MAX_GAP)
    comparison.record_metrics(extra_MB=measure_peak_bytes(fit_path) / 1e6)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize(
    "shape", select_size([WIDE_SHAPE], [WIDE_SHAPE, SQUARE_SHAPE, *TEXT_CASES]), ids=format_id
)
def test_one_fit(comparison, shape, loss):
    """Path: one cold-started L1 fit against the path that ends at its penalty"""
    X, y = generate_data(shape, loss)
    alphas = compute_alphas(X, y)
    comparison.time_fastgd(lambda: fg.fit(X, y, loss, l1=alphas[-1]))
    comparison.time_peer("fastgd's path", lambda: fg.fit_path(X, y, loss, alphas=alphas))


@pytest.mark.filterwarnings("ignore:the best alpha")
@pytest.mark.parametrize(
    "shape", select_size([(64, 6829)], [(64, 6829), WIDE_SHAPE, TALL_SHAPE]), ids=format_id
)
def test_cross_validation(comparison, shape):
    """Path: 5-fold cross-validation of the lasso, with peers at their defaults"""
    X, y = generate_data(shape, "squared")
    alphas = compute_alphas(X, y)
    comparison.time_fastgd(lambda: fg.fit_path(X, y, alphas=alphas, cv=5))
    comparison.time_peer("adelie", lambda: path_peers.cross_validate_adelie(X, y, "squared", 5))
    comparison.time_peer(
        "scikit-learn", lambda: LassoCV(alphas=alphas, cv=5, n_jobs=-1).fit(X, y), run_once=True
    )


@pytest.mark.filterwarnings("ignore:the best alpha")
@pytest.mark.parametrize("shape", [(20_000, 1000)], ids=format_id)
def test_ridge(comparison, shape):
    """Path: 30 ridge penalties and 5 folds, against one fit"""
    X, y = generate_data(shape, "squared", "C")
    alphas = np.geomspace(10, 1e-4, 30)
    comparison.time_fastgd(lambda: fg.fit_path(X, y, alphas=alphas, l1_ratio=0, cv=5))
    comparison.time_peer("one fit by fastgd", lambda: fg.fit(X, y, l2=1e-2))
