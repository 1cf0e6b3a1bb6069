"""The loss "negative_binomial" estimates theta by maximum likelihood, on every interface."""

import numpy as np
import pytest
import statsmodels.api as sm

import fastgd as fg
from fastgd.estimators import GDRegressor
from fastgd.losses import NegativeBinomial

LOSS = "negative_binomial"
ROW_COUNT = 600


def generate_counts(theta=2.0, mean=4.0):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, 3))
    means = mean * np.exp(X @ [0.5, -0.3, 0])
    return X, rng.negative_binomial(theta, theta / (theta + means))


@pytest.mark.parametrize(("theta", "mean"), [(2, 4), (0.1, 2), (200, 1000)])
def test_fit_and_summary_match_statsmodels(theta, mean, tmp_path):
    X, y = generate_counts(theta, mean)
    offset = X[:, 2] / 20
    model = sm.NegativeBinomial(y, np.c_[X, np.ones(ROW_COUNT)], offset=offset)
    expected = model.fit([0.5, -0.3, 0, np.log(mean), 1 / theta], method="newton", disp=False)
    fg.fit(X, y, LOSS, offset=offset).save(tmp_path / "model")
    result = fg.load(tmp_path / "model")
    summary = result.summary(X, y, offset=offset)
    assert result.converged and result.loss == NegativeBinomial(summary.theta)
    np.testing.assert_allclose([*summary.coef, 1 / summary.theta], expected.params, 1e-3, 1e-5)
    assert summary.aic == pytest.approx(expected.aic, abs=1e-3)
    assert summary.theta_std_error / summary.theta**2 == pytest.approx(expected.bse[-1], 1e-2)


def test_explicit_theta_stays_fixed():
    X, y = generate_counts()
    estimated_result = fg.fit(X, y, LOSS)
    fixed_result = fg.fit(X, y, estimated_result.loss)
    assert np.array_equal(fixed_result.coef, estimated_result.coef)
    assert fixed_result.summary(X, y).theta is None
    assert fixed_result.summary(X, y).aic == pytest.approx(estimated_result.summary(X, y).aic - 2)
    assert fg.fit(X, y, NegativeBinomial()).loss.theta == 1


def test_theta_is_the_same_on_every_interface():
    X, y = generate_counts()
    unique_indices = np.arange(ROW_COUNT // 2)
    X = np.r_[X[unique_indices], X]
    y = np.r_[y[unique_indices], y]
    weights = 1 + (np.arange(ROW_COUNT) < len(unique_indices))
    expected_theta = fg.fit(X, y, LOSS).loss.theta
    for result in [
        fg.fit(X[-ROW_COUNT:], y[-ROW_COUNT:], LOSS, sample_weight=weights),
        fg.fit([(X[:100], y[:100]), (X[100:], y[100:])], loss=LOSS, cache_bytes=0),
        fg.reference.fit(X, y, LOSS),
        fg.reference.fit(X, y, LOSS, optimizer=fg.Adam()),
        fg.reference.fit(X, y, LOSS),
        fg.reference.fit(X, y, LOSS, optimizer=fg.Adam()),
        GDRegressor(LOSS, alpha=0).fit(X, y).result_,
    ]:
        assert result.loss.theta == pytest.approx(expected_theta, 2e-3)


def test_counts_without_overdispersion_give_the_poisson_fit_and_a_warning():
    X, _ = generate_counts()
    y = np.random.default_rng(1).binomial(8, 1 / (1 + np.exp(-X[:, 0] / 2)))
    with pytest.warns(fg.ConvergenceWarning, match="not overdispersed"):
        result = fg.fit(X, y, LOSS)
    np.testing.assert_allclose(result.coef, fg.fit(X, y, "poisson").coef, atol=1e-5)


def test_path_estimates_theta_for_each_alpha_and_scores_the_likelihood():
    X, y = generate_counts()
    path = fg.fit_path(X, y, LOSS, alphas=5)
    assert path.nonzeros[0] == 0 and path[0].loss.theta < path[-1].loss.theta
    assert fg.fit(X, y, LOSS, l1=0.98 * path.alphas[0]).coef.any()
    expected = fg.fit(X, y, LOSS, l1=path.alphas[1])
    assert path[1].loss.theta == pytest.approx(expected.loss.theta, 1e-3)
    scored_path = fg.fit_path(X, y, LOSS, alphas=[10, 0.01, 0], cv=3)
    assert scored_path.metric == "held-out log-likelihood" and scored_path.best_index > 0


def test_search_compares_estimated_and_fixed_thetas():
    X, y = generate_counts()
    search = fg.search(X, y, {"loss": ["poisson", NegativeBinomial(0.2), LOSS]}, cv=3)
    assert search.best_params == {"loss": LOSS} and search.best.is_theta_estimated


def test_trainer_takes_theta_from_its_initial_model():
    X, y = generate_counts()
    with pytest.raises(ValueError, match="NegativeBinomial\\(theta\\), or fit the first rows"):
        fg.Trainer(LOSS)
    result = fg.fit(X, y, LOSS)
    assert fg.Trainer(LOSS, init=result).partial_fit(X, y).result.loss == result.loss


def test_counts_that_are_all_zero_converge_at_the_initial_theta(X):
    result = fg.fit(X, np.zeros(len(X)), "negative_binomial")
    assert result.converged and result.loss.theta == 1
