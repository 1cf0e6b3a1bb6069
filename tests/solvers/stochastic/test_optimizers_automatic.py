"""Optimizers with an automatic learning rate approach the optimum, at any scale of the data."""

import numpy as np
import pytest
import scipy.sparse as sp

import fastgd as fg

OPTIMIZERS = [
    fg.SGD(),
    fg.Momentum(),
    fg.Momentum(nesterov=True),
    fg.Momentum(ema=True),
    fg.AdaGrad(),
    fg.RMSProp(),
    fg.Adam(),
]
parametrize_optimizers = pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)


def compute_relative_gap(X, y, optimizer, batch_size=32, epochs=20, **settings):
    """Return the relative excess of the optimizer's objective over the reference optimum."""
    result = fg.fit(X, y, optimizer=optimizer, batch_size=batch_size, epochs=epochs, **settings)
    return result.objective / fg.reference.fit(X, y, **settings).objective - 1


@pytest.fixture(scope="module")
def house_prices():
    """House prices for a year, a skewed area, a tiny ratio, a constant and a rare indicator."""
    rng = np.random.default_rng(0)
    row_count = 20_000
    year = rng.integers(1950, 2020, row_count)
    area = rng.lognormal(7, 0.6, row_count)
    X = np.c_[
        year, area, rng.random(row_count) * 1e-4, np.ones(row_count), np.arange(row_count) < 5
    ]
    price = X @ [1000, 150, 1e8, 0, 3e5] + 40_000 * rng.exponential(size=row_count)
    return X, price


@parametrize_optimizers
@pytest.mark.parametrize("batch_size", [1, 2, 32, 1000])
def test_converges_on_unscaled_columns_with_skewed_noise(house_prices, optimizer, batch_size):
    assert compute_relative_gap(*house_prices, optimizer, batch_size) < 2e-3


@pytest.mark.parametrize("optimizer", [fg.SGD(), fg.RMSProp(), fg.Adam()], ids=repr)
def test_converges_when_rare_class_is_sorted_last(house_prices, optimizer):
    X, price = (array[house_prices[1].argsort()] for array in house_prices)
    is_expensive = np.random.default_rng(0).logistic(price, 50_000) > np.quantile(price, 0.99)
    assert (
        compute_relative_gap(
            X[is_expensive.argsort()], np.sort(is_expensive), optimizer, loss="logistic", l2=1e-4
        )
        < 5e-3
    )


@parametrize_optimizers
def test_full_batch_reaches_optimum(X, y, optimizer):
    assert compute_relative_gap(X * [1e-3, 1, 1e3] + 2020, y, optimizer, None, epochs=300) < 1e-8


@parametrize_optimizers
@pytest.mark.parametrize("batch_size", [1, 32, None])
def test_predictions_are_equivariant_to_scaling(X, y, optimizer, batch_size):
    settings = {"optimizer": optimizer, "batch_size": batch_size, "epochs": 3}
    rescaled_X = X * [1e-9, 1, 1e9] + [0, 2020, 0]
    rescaled_predictions = fg.fit(rescaled_X, 1e6 * y + 5, **settings).predict(rescaled_X)
    np.testing.assert_allclose(
        (rescaled_predictions - 5) / 1e6, fg.fit(X, y, **settings).predict(X), atol=1e-7
    )


@parametrize_optimizers
@pytest.mark.parametrize("batch_size", [1, 32, None])
def test_automatic_rate_matches_reference(assert_matches_reference, X, y, optimizer, batch_size):
    assert_matches_reference(
        X * 100 + 7, y, optimizer=optimizer, batch_size=batch_size, epochs=3, l2=5
    )


@parametrize_optimizers
@pytest.mark.parametrize("row_count", [1, 2, 3, 33])
@pytest.mark.parametrize("batch_size", [1, 32])
def test_converges_with_few_rows(X, y, optimizer, row_count, batch_size):
    result = fg.fit(
        X[:row_count], y[:row_count], optimizer=optimizer, batch_size=batch_size, epochs=200
    )
    np.testing.assert_allclose(result.predict(X[:row_count]), y[:row_count], atol=0.3)


@parametrize_optimizers
@pytest.mark.parametrize("intercept", [True, False])
def test_constant_data_gives_constant_model(X, optimizer, intercept):
    assert fg.fit(X, np.zeros(200), optimizer=optimizer, intercept=intercept).objective == 0
    result = fg.fit(0 * X, np.full(200, 0.1), optimizer=optimizer, intercept=intercept)
    assert not result.coef.any() and result.intercept == pytest.approx(0.1 * intercept)


@parametrize_optimizers
@pytest.mark.parametrize("settings", [{"sample_weight": np.arange(200)}, {"l2": 100}, {"l1": 0.7}])
def test_converges_with_weights_and_penalties(X, y, optimizer, settings):
    assert compute_relative_gap(X, y, optimizer, epochs=200, **settings) < 5e-3


def test_converges_for_targets_of_different_scales(X, y):
    targets = np.c_[y * 1e-6, y * 1e6 + 7, np.full(200, 3)]
    predicted = fg.fit(X, targets, optimizer=fg.SGD(), batch_size=None).predict(X)
    np.testing.assert_allclose(predicted, fg.reference.fit(X, targets).predict(X), rtol=1e-6)


@pytest.mark.parametrize("optimizer", [fg.SGD(), fg.Adam()], ids=repr)
def test_converges_with_three_classes(X, y, c, optimizer):
    assert (
        compute_relative_gap(
            X * 1000 + 2020, c + (X[:, 0] > y), optimizer, loss="logistic", epochs=200
        )
        < 2e-3
    )


def test_converges_with_squared_hinge_loss(X, c):
    assert compute_relative_gap(X, c, fg.SGD(), loss="squared_hinge", epochs=100) < 2e-3


@pytest.mark.parametrize("optimizer", [fg.SGD(), fg.AdaGrad(), fg.Adam()], ids=repr)
@pytest.mark.parametrize("batch_size", [2, 32, None])
def test_log_link_is_stable_with_many_correlated_columns(optimizer, batch_size):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((2000, 200)) + 3 * rng.standard_normal((2000, 1))
    counts = rng.poisson(np.exp(X[:, 0] - X[:, 1]) ** 0.5)
    result = fg.fit(X, counts, "poisson", optimizer=optimizer, batch_size=batch_size)
    assert result.objective < fg.reference.fit(X[:, :0], counts, "poisson").objective * 1.01


@pytest.mark.parametrize("optimizer", [fg.SGD(), fg.AdaGrad(), fg.Adam()], ids=repr)
@pytest.mark.parametrize("batch_size", [1, 32])
def test_l2_is_applied_to_rare_sparse_columns(optimizer, batch_size):
    rng = np.random.default_rng(0)
    X = sp.random_array((5000, 500), density=0.01, format="csr", rng=rng)
    y = X @ rng.standard_normal(500) + rng.standard_normal(5000) + 100
    assert compute_relative_gap(X, y, optimizer, batch_size, l2=3e-3) < 1e-2


def compute_remaining_gap_fraction(X, y, loss, optimizer, **settings):
    """Return the optimizer's optimality gap as a fraction of the constant model's gap."""
    constant_objective = fg.fit(np.zeros((len(y), 1)), y, loss, **settings).objective
    min_objective = fg.fit(X, y, loss, **settings).objective
    objective = fg.fit(X, y, loss, optimizer=optimizer, **settings).objective
    return (objective - min_objective) / (constant_objective - min_objective)


parametrize_sgd_and_adam = pytest.mark.parametrize("optimizer", [fg.SGD(), fg.Adam()], ids=repr)


@pytest.mark.parametrize("optimizer", [fg.AdaGrad(), fg.RMSProp(), fg.Adam()], ids=repr)
def test_converges_on_wide_sparse_data_with_l2(optimizer):
    rng = np.random.default_rng(0)
    X = sp.random_array((2000, 20_000), density=0.002, format="csr", rng=rng) * 0.3
    y = X @ rng.normal(size=20_000) + rng.normal(size=2000)
    assert compute_remaining_gap_fraction(X, y, "squared", optimizer, l2=1e-3) < 0.1


@parametrize_sgd_and_adam
def test_converges_with_high_variance_offsets(optimizer):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 5))
    offset = rng.normal(0, 3, 3000)
    counts = rng.poisson(np.exp(0.3 * X[:, 0] + offset))
    assert compute_remaining_gap_fraction(X, counts, "poisson", optimizer, offset=offset) < 0.05


@parametrize_sgd_and_adam
def test_log_link_converges_on_skewed_columns(optimizer):
    rng = np.random.default_rng(0)
    X = rng.lognormal(0, 2, (3000, 40))
    counts = rng.poisson(np.sqrt(X[:, :4].prod(axis=1)))
    assert compute_remaining_gap_fraction(X, counts, "poisson", optimizer) < 0.4


@parametrize_sgd_and_adam
def test_robust_loss_converges_with_outlier_target(X, y, optimizer):
    y[0] = 1e9
    result = fg.fit(X, y, "quantile", optimizer=optimizer, epochs=100)
    np.testing.assert_allclose([*result.coef, result.intercept], [1, -2, 0.5, 0], atol=0.05)


@pytest.mark.parametrize("fit", [fg.fit, fg.reference.fit])
@pytest.mark.parametrize("rate_factor", [100, 1e100])
def test_divergent_automatic_rate_is_rolled_back(monkeypatch, fit, X, y, rate_factor):
    monkeypatch.setattr(
        fg.SGD, "compute_automatic_rate", lambda self, rate, step_count: rate_factor * rate
    )
    result = fit(X, y, optimizer=fg.SGD())
    assert result.epochs == 20 and result.history.max() <= 2 * result.start_objective
    assert result.objective <= (0.006 if rate_factor == 100 else result.start_objective)


@parametrize_optimizers
@pytest.mark.parametrize("epochs", [1, 20])
def test_objective_on_noise_does_not_exceed_constant_model(X, optimizer, epochs):
    for seed in range(5):
        y = np.random.default_rng(seed).standard_cauchy(200)
        result = fg.fit(X, y, optimizer=optimizer, batch_size=1, epochs=epochs)
        assert np.mean((result.predict(X) - y) ** 2) <= y.var() * (1 + 1e-12)


def test_init_that_overflows_is_discarded(X, y):
    counts = np.exp(y / 3).round()
    settings = {"loss": "poisson", "optimizer": fg.SGD()}
    result = fg.fit(X, counts, init=([900, 0, 0], 0), **settings)
    assert result.objective == fg.fit(X, counts, **settings).objective
