"""Without a learning rate or feature scaling, one pass over a stream ends near the optimum."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp

import fastgd as fg
from tests.streams import (
    append_empty_columns,
    compute_constant_loss,
    compute_mean_loss,
    fit_in_chunks,
    get_parameters,
)

ROW_COUNT = 12_000


@pytest.fixture(scope="module")
def unscaled_data():
    """Return X and its scores. X has mixed scales, a timestamp, a heavy tail and rare dummies."""
    rng = np.random.default_rng(0)
    normal = rng.normal(size=(ROW_COUNT, 6)) + rng.normal(size=(ROW_COUNT, 1))
    heavy_tailed = rng.lognormal(0, 1.5, ROW_COUNT)
    dummies = rng.random((ROW_COUNT, 3)) < [0.3, 0.01, 0.002]
    score = normal @ [0.5, -0.5, 0.3, -0.3, 0.2, 0] + dummies @ [0.5, -1, 1] + 0.01 * heavy_tailed
    column_scales = np.array([1e-3, 1, 1e3, 1e5, 10, 86_400])
    return np.c_[normal * column_scales + [0, 2020, 0, 0, 0, 1.7e9], heavy_tailed, dummies], score


def generate_targets(loss, score):
    rng = np.random.default_rng(1)
    if loss in ("logistic", "hinge"):
        return (2 * score + rng.logistic(size=ROW_COUNT) > 0).astype(float)
    if loss == "tweedie":  # Insurance claims: mostly 0.
        return rng.gamma(2, 1e3 * np.exp(score.clip(max=3))) * (rng.random(ROW_COUNT) < 0.1)
    return 1e6 + 1e4 * (score + rng.standard_t(4, ROW_COUNT))


@pytest.mark.parametrize("chunk_size", [1, 32, ROW_COUNT])
@pytest.mark.parametrize("penalty", [{}, {"l2": 0.1}, {"l1": 50.0}], ids=str)
def test_least_squares_is_exact(unscaled_data, chunk_size, penalty):
    X, score = unscaled_data
    X = X[:2000]
    y = generate_targets("squared", score)[:2000]
    result = fit_in_chunks(fg.Trainer(**penalty), X, y, chunk_size).result
    optimum = fg.fit(X, y, **penalty)
    np.testing.assert_allclose(
        result.predict(X), optimum.predict(X), atol=1 if "l1" in penalty else 1e-3
    )
    np.testing.assert_array_equal(result.coef == 0, optimum.coef == 0)


@pytest.mark.parametrize("loss", ["logistic", "hinge", "quantile", "tweedie"])
def test_other_losses_are_within_one_percent_of_optimum(unscaled_data, loss):
    X, score = unscaled_data
    y = generate_targets(loss, score)
    optimum = fg.fit(X, y, loss)
    classes = [0, 1] if loss in ("logistic", "hinge") else None
    for chunk_size in (3, 1000):
        result = fit_in_chunks(fg.Trainer(loss, classes), X, y, chunk_size).result
        assert compute_mean_loss(result, X, y) < 1.01 * optimum.objective


def test_softmax_is_within_one_percent_of_optimum(unscaled_data):
    X, score = unscaled_data
    scores = np.c_[score, -score, 0 * score - 3, X[:, 4] / 10]
    y = (scores + np.random.default_rng(1).gumbel(size=scores.shape)).argmax(axis=1)
    result = fit_in_chunks(fg.Trainer("logistic", range(4)), X, y, 100).result
    assert compute_mean_loss(result, X, y) < 1.01 * fg.fit(X, y, "logistic").objective


def test_a_chunk_sorted_by_label_is_shuffled(unscaled_data):
    X, score = unscaled_data
    y = generate_targets("logistic", score)
    X = X[y.argsort()]
    y = np.sort(y)
    result = fg.Trainer("logistic").partial_fit(X, y).result
    assert compute_mean_loss(result, X, y) < 1.01 * fg.fit(X, y, "logistic").objective


def test_constant_column_replaces_intercept_with_duplicate_columns(X, y):
    X = np.c_[X, X[:, 0], np.full(len(X), 7.0)]
    with_intercept = fit_in_chunks(fg.Trainer(), X, y + 14, 9).result
    without_intercept = fit_in_chunks(fg.Trainer(intercept=False), X, y + 14, 9).result
    assert with_intercept.coef[-1] == 0 == without_intercept.intercept
    np.testing.assert_allclose(with_intercept.predict(X), without_intercept.predict(X), atol=1e-8)


def test_small_first_chunk_stays_near_initial_model(X, y):
    initial_model = fg.fit(X, y)
    result = fg.Trainer(init=initial_model).partial_fit(X[:3], y[:3] + np.array([0, 1, -1])).result
    np.testing.assert_allclose(get_parameters(result), get_parameters(initial_model), atol=0.3)


@pytest.mark.parametrize("optimizer", [fg.SGD(), fg.Adam()], ids=repr)
@pytest.mark.parametrize("chunk_size", [8, 2000])
def test_automatic_rate_converges_on_unscaled_columns(unscaled_data, optimizer, chunk_size):
    X, score = unscaled_data
    y = generate_targets("squared", score)
    result = fit_in_chunks(fg.Trainer(optimizer=optimizer), X, y, chunk_size).result
    assert compute_mean_loss(result, X, y) < 1.05 * fg.fit(X, y).objective


def test_automatic_rate_converges_when_column_scale_increases(X, y):
    X = X * np.where(np.arange(200) < 30, 1e-6, 1)[:, None]
    y = X @ [1, -2, 0.5]
    trainer = fg.Trainer(optimizer=fg.SGD(), batch_size=1)
    assert fit_in_chunks(trainer, np.tile(X, (5, 1)), np.tile(y, 5), 10).result.score(X, y) > 0.95


@pytest.mark.parametrize("penalty", [{"l2": 2e-4}, {"l1": 2e-4}], ids=str)
def test_ftrl_objective_and_sparsity_are_near_optimum(penalty):
    rng = np.random.default_rng(0)
    column_count = 20_000
    column_indices = (column_count ** rng.random((ROW_COUNT, 20))).astype(np.int32).ravel()
    indptr = np.arange(0, column_indices.size + 1, 20, dtype=np.int32)
    X = sp.csr_array(
        (np.full(column_indices.size, 0.25), column_indices, indptr), (ROW_COUNT, column_count)
    )
    y = X @ rng.normal(size=column_count) + rng.normal(size=ROW_COUNT)
    result = fit_in_chunks(fg.Trainer(**penalty), X, y, 500).result
    optimum = fg.fit(X, y, **penalty)
    l2 = penalty.get("l2", 0)
    l1 = penalty.get("l1", 0)
    coef = result.coef
    assert (
        compute_mean_loss(result, X, y) + l2 / 2 * coef @ coef + l1 * abs(coef).sum()
        < 1.05 * optimum.objective
    )
    assert np.count_nonzero(coef) < 2 * np.count_nonzero(optimum.coef)


@pytest.mark.parametrize("empty_column_count", [0, 1000], ids=["newton", "ftrl"])
def test_poisson_loss_is_bounded_with_heavy_tailed_columns(empty_column_count):
    rng = np.random.default_rng(0)
    normal = rng.normal(size=(ROW_COUNT, 10))
    X = np.exp(2 * normal)
    y = rng.poisson(np.exp(normal @ rng.normal(0, 0.2, 10)))
    X = append_empty_columns(X, empty_column_count)
    result = fit_in_chunks(fg.Trainer("poisson"), X, y, 100).result
    baseline_loss = np.mean([result.loss.value(np.log(y.mean()), count) for count in y])
    assert compute_mean_loss(result, X, y) < 1.1 * baseline_loss


parametrize_learners = pytest.mark.parametrize(
    ("storage", "optimizer"),
    [(np.array, "auto"), (append_empty_columns, "auto"), (np.array, fg.Adam())],
    ids=["newton", "ftrl", "adam"],
)


@parametrize_learners
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("shift", [0, -4])
def test_stream_sorted_by_label_has_lower_loss_than_constant_model(
    storage, optimizer, direction, shift
):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, 5)) + 1
    y = (X[:, 0] - X[:, 1] + shift + rng.logistic(size=ROW_COUNT) > 0).astype(float)
    order = np.argsort(direction * y, kind="stable")
    X = storage(X[order])
    y = y[order]
    result = fit_in_chunks(fg.Trainer("logistic", [0, 1], optimizer=optimizer), X, y, 250).result
    assert compute_mean_loss(result, X, y) < 0.995 * compute_constant_loss("logistic", y)


def test_first_class_of_sorted_stream_is_predicted_accurately():
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(4), 1000)
    X = 3 * np.eye(4)[y] + rng.normal(size=(len(y), 4))
    result = fit_in_chunks(fg.Trainer("logistic", range(4)), X, y, 100).result
    assert result.score(X[:1000], y[:1000]) > 0.9
    assert compute_mean_loss(result, X, y) < 0.5 * np.log(4)


@pytest.mark.parametrize("loss", ["poisson", "quantile"])
def test_stream_sorted_by_target_does_not_exceed_constant_model_loss(loss):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, 5))
    y = rng.poisson(np.exp(3 + X[:, 0] / 4 + rng.normal(size=ROW_COUNT))).astype(float)
    X = X[y.argsort()]
    y = np.sort(y)
    result = fit_in_chunks(fg.Trainer(loss), X, y, 250).result
    assert compute_mean_loss(result, X, y) < 1.001 * compute_constant_loss(loss, y)


def test_stream_sorted_by_column_is_near_optimum(unscaled_data):
    X, score = unscaled_data
    y = generate_targets("logistic", score)
    order = X[:, 0].argsort()
    X = X[order]
    y = y[order]
    result = fit_in_chunks(fg.Trainer("logistic", [0, 1]), X, y, 250).result
    assert compute_mean_loss(result, X, y) < 1.02 * fg.fit(X, y, "logistic").objective


@parametrize_learners
def test_rare_positives_do_not_exceed_constant_model_loss(storage, optimizer):
    rng = np.random.default_rng(0)
    X = storage(rng.normal(size=(ROW_COUNT, 30)))
    y = np.zeros(ROW_COUNT)
    y[rng.choice(ROW_COUNT, 4)] = 1
    result = fit_in_chunks(fg.Trainer("logistic", [0, 1], optimizer=optimizer), X, y, 250).result
    assert compute_mean_loss(result, X, y) < 1.001 * compute_constant_loss("logistic", y)


def test_poisson_loss_is_near_optimum_with_large_sentinel_values():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, 6))
    y = rng.poisson(np.exp(X[:, :4].sum(axis=1) / 2)).astype(float)
    X[:, 3:][rng.random((ROW_COUNT, 3)) < 0.01] = 99_999_999
    result = fit_in_chunks(fg.Trainer("poisson"), X, y, 250).result
    assert compute_mean_loss(result, X, y) < 1.02 * fg.fit(X, y, "poisson").objective


def test_poisson_recovers_parameters_with_widely_varying_exposures():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, 3))
    offset = rng.normal(0, 3, ROW_COUNT)
    y = rng.poisson(np.exp(0.3 * X[:, 0] - 1 + offset)).astype(float)
    result = fit_in_chunks(fg.Trainer("poisson"), X, y, 250, offset=offset).result
    np.testing.assert_allclose(get_parameters(result), [0.3, 0, 0, -1], atol=0.02)


@pytest.mark.parametrize("optimizer", ["auto", fg.Adam()], ids=repr)
@pytest.mark.parametrize("outlier_row", [0, 3000])
def test_quantile_regression_is_robust_to_target_outlier(optimizer, outlier_row):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 1))
    y = 3 * X[:, 0] + 1 + 0.1 * rng.normal(size=4000)
    y[outlier_row] = 1e9
    result = fit_in_chunks(fg.Trainer("quantile", optimizer=optimizer), X, y, 100).result
    np.testing.assert_allclose(get_parameters(result), [3, 1], atol=0.15)


def test_logistic_loss_recovers_parameters_from_proportions(X):
    proportions = 1 / (1 + np.exp(-(X @ [1, -2, 0.5] + 0.3)))
    result = fit_in_chunks(
        fg.Trainer("logistic"), np.tile(X, (10, 1)), np.tile(proportions, 10), 50
    ).result
    np.testing.assert_allclose(get_parameters(result), [1, -2, 0.5, 0.3], atol=0.03)


def test_penalty_scales_and_bounds_give_the_optimum_of_least_squares(X, y):
    settings = {"l2": 0.5, "penalty_scale": [0, 1, 3], "bounds": ([None, -1, 0.4], [0.8, 0, None])}
    result = fit_in_chunks(fg.Trainer(**settings), X, y, 7).result
    optimum = fg.fit(X, y, **settings)
    np.testing.assert_allclose(get_parameters(result), get_parameters(optimum), atol=1e-6)
    np.testing.assert_array_equal(result.penalty_scale, [0, 1, 3])


@parametrize_learners
def test_coefficients_satisfy_bounds(X, y, storage, optimizer):
    result = fit_in_chunks(
        fg.Trainer(optimizer=optimizer, bounds=(0, 0.7)), storage(X), y, 10
    ).result
    assert result.coef.min() == result.coef[1] == 0 and 0.2 < result.coef.max() <= 0.7


def test_peak_memory_is_below_80_bytes_per_empty_column(X, y):
    X = append_empty_columns(X, 200_000)
    fit_in_chunks(fg.Trainer(), X, y, 50)  # Compile first, to exclude the compiler's allocations.
    tracemalloc.start()
    fit_in_chunks(fg.Trainer(), X, y, 50)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 80 * X.shape[1]
