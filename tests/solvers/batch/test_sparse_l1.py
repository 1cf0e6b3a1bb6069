"""The L1 solvers for sparse text: stacked coordinate descent, and L-BFGS on screened columns."""

import numpy as np
import pytest
import scipy.sparse as sp

import fastgd as fg
from fastgd.solvers.batch import screened_lbfgs

pytestmark = pytest.mark.filterwarnings("error::fastgd.ConvergenceWarning")


def generate_documents(row_count, column_count):
    """Return rows of six Zipf-distributed words, and labels that depend on all words."""
    rng = np.random.default_rng(0)
    word_indices = (column_count ** rng.random(6 * row_count)).astype(np.int32)
    row_indices = np.arange(row_count, dtype=np.int32).repeat(6)
    entries = rng.uniform(0.5, 2, len(word_indices))
    X = sp.csr_array((entries, (row_indices, word_indices)), (row_count, column_count))
    return X, X @ rng.normal(size=column_count) + rng.logistic(size=row_count) > 0


@pytest.mark.parametrize("l1_ratio", [1, 0.7])
def test_stacked_path_matches_separate_fits(l1_ratio):
    X, y = generate_documents(300, 500)
    alphas = np.r_[np.geomspace(0.05, 0.003, 33), 0.003, 0.002]
    rng = np.random.default_rng(1)
    settings = {"offset": rng.normal(size=300), "sample_weight": rng.integers(3, size=300)}
    path = fg.fit_path(X, y, "logistic", alphas=alphas, l1_ratio=l1_ratio, **settings)
    for result in path[17::2]:
        expected = fg.fit(X, y, "logistic", l1=result.l1, l2=result.l2, **settings)
        assert result.solver == "coordinate-descent" and result.gap <= 1e-7
        assert result.objective == pytest.approx(expected.objective, 2e-7)
    serial = fg.fit_path(X, y, "logistic", alphas=alphas, l1_ratio=l1_ratio, threads=1, **settings)
    assert not (serial.coef != path.coef).nnz


def test_path_with_many_short_rows_allocates_no_stacks(monkeypatch):
    X, y = generate_documents(300, 500)
    alphas = np.geomspace(0.05, 0.003, 9)
    expected = [result.objective for result in fg.fit_path(X, y, "logistic", alphas=alphas)]
    monkeypatch.setattr("fastgd.solvers.sparse_path._MAX_SMALL_ROW_COUNT", 299)
    monkeypatch.delattr("fastgd.kernels.quadratic.coordinate_descent.StackedModels")
    path = fg.fit_path(X, y, "logistic", alphas=alphas)
    assert path[-1].solver == "coordinate-descent"
    assert [result.objective for result in path] == pytest.approx(expected, 1e-7)


def test_working_set_continues_path_after_coordinate_descent_stalls(monkeypatch):
    monkeypatch.setattr("fastgd.solvers.sparse_path._MAX_STEPS", 1)
    X, y = generate_documents(300, 500)
    path = fg.fit_path(X, y, "logistic", alphas=np.geomspace(0.05, 0.003, 30))
    assert all(result.converged for result in path) and path[-1].solver == "working-set"


@pytest.mark.parametrize("min_priority", [0.85, np.inf])
def test_screening_restores_the_columns_that_violate_optimality(min_priority, monkeypatch):
    monkeypatch.setattr(screened_lbfgs, "_RESTART_PASS_COUNT", 0)
    monkeypatch.setattr(screened_lbfgs, "_FIRST_CHECK_DECREASE", 0.5)
    monkeypatch.setattr(screened_lbfgs, "_MIN_SELECTED_PRIORITY", min_priority)
    monkeypatch.setattr("fastgd.solvers.selection.TYPICAL_COORDINATE_DESCENT_PASSES", np.inf)
    X, y = generate_documents(2100, 8000)
    result = fg.fit(X, y, "logistic", l1=1e-3)
    expected = fg.fit(X, y, "logistic", l1=1e-3, solver="lbfgs")
    assert result.converged and result.solver == "lbfgs"
    assert result.objective == pytest.approx(expected.objective, 2e-7)
    assert min_priority == np.inf or result.passes < expected.passes
