"""The cross-validated estimators select `l1_ratio` from a list."""

import numpy as np
import pytest
from sklearn.linear_model import ElasticNetCV
from sklearn.model_selection import KFold

from fastgd.estimators import GDRegressorCV

pytestmark = pytest.mark.filterwarnings("ignore:the best alpha")


@pytest.mark.parametrize("nonzero_count", [2, 30])
@pytest.mark.parametrize("scoring", [None, "neg_mean_squared_error"])
def test_selection_matches_scikit_learn(nonzero_count, scoring):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 30))
    y = X[:, :nonzero_count].sum(axis=1) / np.sqrt(nonzero_count) + rng.normal(size=60)
    keywords = {"alphas": np.geomspace(3, 0.01, 8), "l1_ratio": [0.5, 0.05, 1], "cv": KFold(3)}
    model = GDRegressorCV(scoring=scoring, **keywords).fit(X, y)
    expected = ElasticNetCV(tol=1e-8, **keywords).fit(X, y)
    assert (model.l1_ratio_, model.alpha_) == (expected.l1_ratio_, expected.alpha_)
    assert [path.l1_ratio for path in model.paths_] == keywords["l1_ratio"]
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-3)


def test_ratios_share_the_folds_of_an_unseeded_splitter(X, y):
    model = GDRegressorCV(alphas=4, l1_ratio=np.ones(2), cv=KFold(3, shuffle=True)).fit(X, y)
    assert np.array_equal(model.paths_[0].fold_scores, model.paths_[1].fold_scores)
    assert model.penalty == "l1"


@pytest.mark.parametrize("l1_ratio", [[], [0.5, 2], "0.5", [[0.5]]], ids=str)
def test_invalid_ratios_are_rejected(X, y, l1_ratio):
    with pytest.raises((TypeError, ValueError), match="l1_ratio"):
        GDRegressorCV(l1_ratio=l1_ratio).fit(X, y)
