"""The tiled Cholesky factorization and its solves, against NumPy."""

import numpy as np
import pytest

from fastgd.linalg import tiled_cholesky
from fastgd.linalg.cholesky import Cholesky

ORDER = 103


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiled_cholesky, "_MAX_UNTILED_ORDER", 0)
    monkeypatch.setattr(tiled_cholesky, "_MAX_TILE_ORDER", 16)
    monkeypatch.setattr(tiled_cholesky, "_MIN_SOLVE_PRODUCT_COUNT", 1)


def make_gram(row_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, ORDER)) * rng.uniform(0.1, 10, ORDER)
    return X.T @ X


def test_factor_and_solution_match_numpy_for_every_thread_count():
    matrix = make_gram(300)
    rhs = np.random.default_rng(1).normal(size=(ORDER, 101))
    expected = Cholesky.from_matrix(matrix, threads=1)
    np.testing.assert_allclose(expected.root, np.linalg.cholesky(matrix).T, atol=1e-10)
    np.testing.assert_allclose(expected.solve(rhs), np.linalg.solve(matrix, rhs), atol=1e-12)
    actual = Cholesky.from_matrix(matrix, threads=5)
    np.testing.assert_array_equal(actual.upper, expected.upper)
    np.testing.assert_array_equal(actual.solve(rhs), expected.solve(rhs))


def test_singular_matrix_falls_back_to_pivoting():
    matrix = make_gram(70)
    factor = Cholesky.from_matrix(matrix, threads=3)
    assert factor.rank == 70
    np.testing.assert_allclose(factor.root.T @ factor.root, matrix, atol=1e-8)
