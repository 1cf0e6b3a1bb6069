"""`ColumnCache` agrees with the full problem while its columns change."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgd as fg
from fastgd.data.block import Block
from fastgd.data.dataset import Dataset
from fastgd.losses import LOSSES_BY_NAME
from fastgd.objective.column_cache import ColumnCache
from fastgd.objective.problem import Problem
from fastgd.objective.restriction import expand_parameters, restrict_metadata
from fastgd.objective.stacked_gradients import compute_stacked_gradients
from fastgd.penalties import ElasticNet

ROW_COUNT = 45


@pytest.mark.parametrize(("column_count", "order"), [(30, "C"), (1101, "F")])
def test_cache_matches_full_problem_after_columns_are_replaced(column_count, order):
    rng = np.random.default_rng(0)
    X = np.asarray(rng.normal(9, 1, (ROW_COUNT, column_count)), order=order)
    y = rng.poisson(2, (ROW_COUNT, 1)).astype(float)
    weights = rng.uniform(1, 2, ROW_COUNT)
    offsets = rng.normal(0, 0.1, (ROW_COUNT, 1))
    block = Block.from_arrays(X, y, weights, offsets).select_rows(slice(1, None, 2))
    data = Dataset.from_block(block, None, 2)
    problem = Problem.from_data(data, LOSSES_BY_NAME["poisson"], ElasticNet(), has_intercept=True)
    problem = problem.with_shifted_columns()
    cache = ColumnCache(problem)
    cache.select_columns(np.arange(6))
    cache.update_curvature(np.zeros(8))
    curvature = (weights * np.exp(offsets[:, 0]))[1::2] / data.total_weight

    for column_indices in [0, 1, 2, 3, 4, 5], [0, 2, 3, 4, 5, 20, 29], [7, 29], range(4, 26):
        cache.select_columns(np.array(column_indices))
        cached_indices = cache.column_indices
        assert set(column_indices) <= set(cached_indices)
        Z = np.c_[
            (X - problem.center[:column_count])[1::2, cached_indices], np.ones(len(curvature))
        ]
        assert_allclose(cache.compute_hessian(), Z.T * curvature @ Z)

        w = np.zeros(restrict_metadata(problem, cached_indices).shape)
        w[: Z.shape[1]] = rng.normal(0, 0.1, Z.shape[1]) * rng.integers(2, size=Z.shape[1])
        full_w = expand_parameters(problem, w, cached_indices)
        expected_loss, expected_gradient = problem.compute_loss_and_gradient(full_w)
        mean_loss, gradient, max_score_change = cache.evaluate(w)
        assert mean_loss == pytest.approx(expected_loss)
        assert_allclose(gradient[: Z.shape[1]], expected_gradient[[*cached_indices, column_count]])
        assert max_score_change == pytest.approx(abs(Z @ w[: Z.shape[1]]).max())
        stacked_gradients = compute_stacked_gradients(problem, cached_indices, w[None], cache)
        assert_allclose(stacked_gradients.gradients[:, 0], expected_gradient, atol=1e-12)


def test_path_is_unchanged_if_all_columns_are_too_large_to_cache(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 50))
    y = X @ rng.normal(size=50) + rng.logistic(size=1500) > 0
    expected = fg.fit_path(X, y, "logistic", alphas=30)
    monkeypatch.setattr("fastgd.solvers.batch.working_set._MAX_FULL_COPY_VALUE_COUNT", 0)
    path = fg.fit_path(X, y, "logistic", alphas=30)
    assert {result.solver for result in path} == {"working-set"}
    assert_allclose(path.coef.toarray(), expected.coef.toarray(), atol=1e-5)
