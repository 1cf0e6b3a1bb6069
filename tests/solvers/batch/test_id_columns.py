"""Fits to high-cardinality id columns, compared with dense solvers on the same rows."""

import numpy as np
import pandas as pd
import pytest
import scipy

import fastgd as fg
from fastgd.linalg.sparse_factorization import SparseFactor

ROW_COUNT = 3000
NEWTON_CG = {"solver": "newton-cg"}


def make_panel_ids(rng, mover_fraction, row_count=ROW_COUNT, firm_count=60):
    """Return ids for ten years per worker, with `mover_fraction` of the rows at the next firm.

    A small fraction leaves the graph of firms weakly connected. With 1, firms are random.
    """
    worker, year = np.divmod(np.arange(row_count), 10)
    firm = (
        rng.integers(0, firm_count, row_count)[worker] + (rng.random(row_count) < mover_fraction)
    ) % firm_count
    return {
        "worker": worker,
        "firm": rng.integers(0, firm_count, row_count) if mover_fraction == 1 else firm,
        "year": year,
    }


def make_nested_ids(rng):
    """Return nested city, region and state ids with many singletons, and a crossed user id."""
    city = rng.zipf(1.3, ROW_COUNT) % 200
    return {
        "user": np.arange(ROW_COUNT) % 211,
        "city": city,
        "region": city // 5,
        "state": city // 30,
    }


ID_GENERATORS = {
    "random": lambda rng: make_panel_ids(rng, 1),
    "few movers": lambda rng: make_panel_ids(rng, 0.02),
    "nested": make_nested_ids,
    "one level": lambda rng: {
        "group": np.arange(ROW_COUNT) % 100,
        "same": np.zeros(ROW_COUNT, int),
    },
}


def make_table(ids, rng, loss="squared"):
    """Return a table of a numeric column and the categorical `ids`, and targets for `loss`."""
    row_count = len(next(iter(ids.values())))
    X = pd.DataFrame(
        {"x": rng.normal(size=row_count)}
        | {name: pd.Categorical(codes) for name, codes in ids.items()}
    )
    z = 0.3 * X.x.to_numpy() + sum(
        rng.normal(0, 0.3, codes.max() + 1)[codes] for codes in ids.values()
    )
    return X, rng.poisson(np.exp(z)) if loss == "poisson" else z + rng.normal(size=row_count)


def assert_same_optimum(result, X, y, loss, solver="newton", **settings):
    """Assert that the reported and the recomputed objective of `result` match `solver`'s."""
    expected = fg.fit(X, y, loss, solver=solver, tol=1e-10, **settings)
    restarted = fg.fit(X, y, loss, init=result, epochs=1, solver=solver, **settings)
    assert result.converged and expected.converged
    assert result.objective == pytest.approx(expected.objective, rel=1e-7)
    assert restarted.start_objective == pytest.approx(expected.objective, rel=1e-7)


@pytest.mark.parametrize("structure", ID_GENERATORS)
@pytest.mark.parametrize(("loss", "l2"), [("squared", 0), ("squared", 1e-7), ("poisson", 1e-5)])
def test_newton_cg_matches_newton_with_weights_and_offsets(structure, loss, l2):
    rng = np.random.default_rng(0)
    X, y = make_table(ID_GENERATORS[structure](rng), rng, loss)
    weights = rng.exponential(size=ROW_COUNT) * (rng.random(ROW_COUNT) < 0.95)
    settings = {"l2": l2, "sample_weight": weights, "offset": rng.normal(0, 0.2, ROW_COUNT)}
    result = fg.fit(X, y, loss, **settings, **NEWTON_CG)
    assert_same_optimum(result, X, y, loss, **settings)
    assert result.passes < 100


@pytest.mark.parametrize("l2", [0, 1e-8, 1e-4])
@pytest.mark.parametrize("intercept", [True, False])
def test_newton_cg_matches_newton_with_group_specific_slopes(l2, intercept):
    rng = np.random.default_rng(1)
    X, y = make_table({"group": rng.integers(0, 150, ROW_COUNT)}, rng)
    X["year"] = rng.integers(2000, 2025, ROW_COUNT) * 1.0
    y += (X.year - 2012) * rng.normal(0, 0.05, 150)[X.group]
    settings = {"l2": l2, "intercept": intercept, "crosses": [("group", "year")]}
    result = fg.fit(X, y, **settings, **NEWTON_CG)
    assert_same_optimum(result, X, y, "squared", **settings)
    assert result.passes < 25


def test_newton_cg_resolves_nearly_equal_numeric_columns():
    rng = np.random.default_rng(2)
    X, y = make_table(make_panel_ids(rng, 0.02), rng)
    start = 1.7e9 + rng.integers(0, 3e8, ROW_COUNT)
    duration = rng.integers(1, 20, ROW_COUNT)
    y += duration / 10
    result = fg.fit(X.assign(start=start, end=start + duration), y, **NEWTON_CG)
    expected = fg.fit(X.assign(start=start - 1.7e9, duration=duration), y, solver="newton")
    assert result.converged
    assert result.objective == pytest.approx(expected.objective, rel=1e-7)


@pytest.mark.parametrize("numeric_column_count", [1, 14])
def test_newton_cg_matches_newton_on_shuffled_rows_with_one_large_level(numeric_column_count):
    rng = np.random.default_rng(13)
    ids = make_panel_ids(rng, 0.02)
    ids["worker"][:700] = 100  # The level has more rows than a tile.
    X, y = make_table(ids, rng)
    X = X[["firm", "worker", "x", "year"]]
    for column_index in range(1, numeric_column_count):
        X[f"x{column_index}"] = rng.normal(size=ROW_COUNT)
    row_order = rng.permutation(ROW_COUNT)
    result = fg.fit(X.iloc[row_order], y[row_order], **NEWTON_CG)
    assert_same_optimum(result, X, y, "squared")
    assert result.passes < 40


def test_multi_output_newton_cg_matches_single_output_fits():
    rng = np.random.default_rng(3)
    X, y = make_table(make_panel_ids(rng, 0.02), rng)
    result = fg.fit(X, np.c_[y, y[::-1]], l2=1e-6, **NEWTON_CG)
    for coef, target in zip(result.coef.T, [y, y[::-1]], strict=True):
        assert coef == pytest.approx(fg.fit(X, target, l2=1e-6, solver="newton").coef, abs=1e-4)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_newton_cg_matches_newton_on_uncached_chunks(loss):
    rng = np.random.default_rng(4)
    X, y = make_table(make_panel_ids(rng, 0.02), rng, loss)
    chunks = [(X[i : i + 1000], y[i : i + 1000]) for i in range(0, ROW_COUNT, 1000)]
    result = fg.fit(chunks, loss=loss, l2=1e-6, cache_bytes=0, **NEWTON_CG)
    assert_same_optimum(result, X, y, loss, l2=1e-6)
    assert result.passes < 70


def test_newton_cg_detects_one_hot_columns_in_sparse_matrix():
    rng = np.random.default_rng(5)
    X, y = make_table(make_panel_ids(rng, 0.02), rng)
    X["x"] *= rng.random(ROW_COUNT) < 0.9  # These zeros are not stored, nor are the first levels.
    matrix = scipy.sparse.csr_array(pd.get_dummies(X, drop_first=True).to_numpy(float))
    result = fg.fit(matrix, y, **NEWTON_CG)
    assert result.converged and result.passes < 40
    assert result.objective == pytest.approx(fg.fit(X, y, solver="newton").objective, rel=1e-7)
    with pytest.raises(ValueError, match="categorical or one-hot columns"):
        fg.fit(
            scipy.sparse.random_array((ROW_COUNT, 300), density=0.05, rng=rng).tocsr(),
            y,
            **NEWTON_CG,
        )


def test_newton_cg_applies_weak_penalty_to_levels_without_events():
    rng = np.random.default_rng(6)
    X, y = make_table(make_panel_ids(rng, 0.02), rng, "poisson")
    y[:10] = 0
    with pytest.warns(fg.ConvergenceWarning, match="worker=0"):
        result = fg.fit(X, y, "poisson", **NEWTON_CG)
    with pytest.warns(fg.ConvergenceWarning, match="worker=0"):
        expected = fg.fit(X, y, "poisson", solver="newton")
    assert result.gap <= 1e-7 and list(result.separated) == list(expected.separated)
    has_event = y > 0
    assert result.predict(X)[has_event] == pytest.approx(expected.predict(X)[has_event], 1e-3)


@pytest.mark.parametrize("bounds", [None, {"x": (0, None)}, {"worker": (0, None)}])
def test_newton_cg_detects_separation_by_combination_of_levels(bounds):
    """A single worker connects two firms, and has no events at the second."""
    rng = np.random.default_rng(7)
    worker = np.arange(ROW_COUNT) // 10
    firm = worker // 10
    firm[:3] = 1
    X, y = make_table({"worker": worker, "firm": firm}, rng, "poisson")
    y += 1
    y[:3] = 0
    with pytest.warns(fg.ConvergenceWarning, match="no finite optimum"):
        result = fg.fit(X, y, "poisson", l2=0, bounds=bounds, **NEWTON_CG)
    assert not result.converged and result.passes < 150


def test_default_solver_needs_few_passes_for_many_levels():
    rng = np.random.default_rng(8)
    X, y = make_table(make_panel_ids(rng, 0.03, row_count=70_000, firm_count=300), rng)
    result = fg.fit(X, y)
    assert result.solver == "newton-cg" and result.converged and result.passes < 30
    residuals = pd.Series(y - result.predict(X))
    for name in "worker", "firm", "year":
        assert abs(residuals.groupby(X[name], observed=True).mean()).max() < 1e-6


def test_large_shuffled_panel_has_the_same_bits_for_any_thread_count():
    rng = np.random.default_rng(14)
    X, y = make_table(make_panel_ids(rng, 1, row_count=70_000, firm_count=300), rng)
    row_order = rng.permutation(len(y))
    serial, parallel = (fg.fit(X.iloc[row_order], y[row_order], threads=count) for count in (1, 3))
    assert np.array_equal(serial.coef, parallel.coef)
    assert serial.objective == pytest.approx(fg.fit(X, y).objective, rel=1e-9)


NONSMOOTH_PENALTIES = {
    "inactive bound": {"bounds": {"x": (0, None)}},
    "active bound": {"bounds": {"x": (None, 0.1)}},
    "bounded levels": {"bounds": (-0.2, 0.3)},
    "weak l1": {"l1": 1e-5},
    "strong l1": {"l1": 1e-3},
    "l1 that zeroes all levels": {"l1": 0.1},
    "l1 and bounds": {"l1": 1e-4, "bounds": {"worker": (0, None)}},
}


@pytest.mark.parametrize("penalty", NONSMOOTH_PENALTIES)
@pytest.mark.parametrize(("loss", "l2"), [("squared", 0), ("poisson", 1e-5)])
def test_newton_cg_matches_newton_under_l1_and_bounds(penalty, loss, l2):
    rng = np.random.default_rng(12)
    X, y = make_table(make_panel_ids(rng, 0.02, row_count=1500, firm_count=30), rng, loss)
    settings = {"l2": l2} | NONSMOOTH_PENALTIES[penalty]
    result = fg.fit(X, y, loss, **settings, **NEWTON_CG)
    assert_same_optimum(result, X, y, loss, **settings)
    assert result.passes < 250


@pytest.mark.parametrize(
    ("penalty", "max_passes"),
    [("inactive bound", 30), ("active bound", 40), ("bounded levels", 60), ("weak l1", 150)],
)
def test_default_solver_needs_few_passes_for_many_levels_under_l1_and_bounds(penalty, max_passes):
    rng = np.random.default_rng(8)
    X, y = make_table(make_panel_ids(rng, 0.03, row_count=70_000, firm_count=300), rng)
    result = fg.fit(X, y, **NONSMOOTH_PENALTIES[penalty])
    assert result.solver == "newton-cg" and result.converged and result.passes < max_passes
    if penalty == "active bound":
        assert result.coef[0] == 0.1 and list(result.at_bounds) == [0]


@pytest.mark.parametrize("mover_fraction", [0.02, 1])
@pytest.mark.parametrize("l1", [0, 1e-4])
def test_quantile_fit_with_ids_matches_linear_program(mover_fraction, l1):
    rng = np.random.default_rng(9)
    X, y = make_table(make_panel_ids(rng, mover_fraction, row_count=6000), rng)
    result = fg.fit(X, y, fg.losses.Quantile(0.75), l1=l1)
    assert result.converged and result.passes < 800
    # The dual problem maximizes mean(a * y) for -0.25 <= a <= 0.75, |X' a| <= n l1 and sum(a) = 0.
    X_transposed = scipy.sparse.csr_array(pd.get_dummies(X).to_numpy(float).T)
    max_correlations = np.full(X_transposed.shape[0], l1 * len(y))
    constraints = [(X_transposed, -max_correlations, max_correlations), (np.ones(len(y)), 0, 0)]
    program = scipy.optimize.milp(-y, constraints=constraints, bounds=(-0.25, 0.75))
    assert result.objective == pytest.approx(-program.fun / len(y), rel=1e-5)


def test_smoothing_needs_few_passes_with_newton_cg_rounds():
    rng = np.random.default_rng(11)
    X, y = make_table(make_panel_ids(rng, 0.02, row_count=6000), rng)
    result = fg.fit(X, y, "huber", solver="smoothing")
    assert result.converged and result.passes < 300
    assert result.objective == pytest.approx(fg.fit(X, y, "huber", solver="newton").objective)


def test_sparse_factor_is_exact_only_within_budget():
    rng = np.random.default_rng(10)
    adjacency = scipy.sparse.random_array((1500, 1500), density=0.002, rng=rng)
    matrix = (
        scipy.sparse.csgraph.laplacian(adjacency + adjacency.T) + scipy.sparse.eye_array(1500)
    ).tocsr()
    rhs = rng.normal(size=1500)
    exact_factor = SparseFactor(matrix, 1e10)
    approximate_factor = SparseFactor(matrix, 0)
    assert exact_factor.is_exact and not approximate_factor.is_exact
    assert matrix @ exact_factor.solve(rhs) == pytest.approx(rhs)
    assert rhs @ approximate_factor.solve(rhs) == pytest.approx(
        rhs @ exact_factor.solve(rhs), rel=0.3
    )
