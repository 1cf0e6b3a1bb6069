"""`search` against scikit-learn's cross-validated logistic regression."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import StratifiedKFold

import fastgd as fg
from bench import data
from bench.harness import format_id, select_size

PENALTIES = np.logspace(-7, 2, 10)
FOLD_COUNT = 5
FASTEST_SOLVERS = {"raw": "newton-cholesky", "standardised": "lbfgs"}


@pytest.mark.parametrize("scaling", FASTEST_SOLVERS)
@pytest.mark.parametrize("shape", [select_size((50_000, 50), (200_000, 50))], ids=format_id)
def test_penalties(comparison, shape, scaling):
    """search over 10 penalties x 5 folds, logistic, including the refit"""
    X, y = data.generate_dense(*shape, "logistic", is_raw=scaling == "raw")
    cv = list(StratifiedKFold(FOLD_COUNT).split(X, y))
    search = comparison.time_fastgd(
        lambda: fg.search(X, y, {"l2": PENALTIES}, loss="logistic", cv=cv)
    )
    solver = FASTEST_SOLVERS[scaling]
    peer = LogisticRegressionCV(
        alphas=PENALTIES * len(cv[0][0]),
        l1_ratios=[0],
        cv=cv,
        solver=solver,
        scoring="neg_log_loss",
        use_legacy_attributes=False,
    )
    comparison.time_peer(f"LogisticRegressionCV, {solver}", lambda: peer.fit(X, y), run_once=True)
    peer.set_params(n_jobs=-1)
    comparison.time_peer(f"LogisticRegressionCV, {solver}, all cores", lambda: peer.fit(X, y))
    assert search.best_score == pytest.approx(-peer.scores_.mean(axis=0).max(), rel=1e-3)
