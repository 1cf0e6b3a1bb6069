"""Each `solver=` option must match a reference solution within a maximum number of passes."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.linear_model import Lasso, MultiTaskLasso
from sklearn.svm import SVC

import fastgd as fg
from fastgd.solvers.selection import SOLVERS
from tests.optima import (
    compute_objective,
    generate_one_hot_data,
    generate_target,
    generate_unscaled_data,
    solve_linear_program,
)


def fit_with_solver(solver, X, y, loss, max_passes, **settings):
    """Fit with `solver`, assert convergence within `max_passes`, and return the result."""
    result = fg.fit(X, y, loss, solver=solver, **settings)
    assert (result.solver, result.converged) == (solver, True)
    assert 0 <= result.gap <= (1e-5 if result.loss.kinked else 1e-7)
    assert 1 < result.passes <= max_passes
    return result


def solve_ridge(X, y, l2):
    """Return the ridge coefficients of a model with an intercept, by SVD."""
    centered_X = X - X.mean(axis=0)
    u, s, vt = np.linalg.svd(centered_X, full_matrices=False)
    return vt.T @ (s / (s * s + len(y) * l2) * (u.T @ (y - y.mean())))


@pytest.mark.parametrize(
    ("solver", "max_passes"), [("newton", 10), ("lbfgs", 30), ("proximal-gradient", 120)]
)
def test_smooth_solver_matches_reference(X, c, solver, max_passes):
    result = fit_with_solver(solver, X, c, "logistic", max_passes, l2=0.01)
    assert_allclose(result.objective, fg.reference.fit(X, c, "logistic", l2=0.01).objective, 1e-7)


@pytest.mark.parametrize(
    ("solver", "max_passes"),
    [("newton", 5), ("working-set", 8), ("lbfgs", 60), ("proximal-gradient", 200)],
)
def test_lasso_solver_matches_sklearn(solver, max_passes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(120, 30))
    y = X[:, :3] @ [3, -2, 1] + rng.normal(size=120)
    expected_coef = Lasso(0.2, tol=1e-14).fit(X, y).coef_
    result = fit_with_solver(solver, X, y, "squared", max_passes, l1=0.2)
    assert_allclose(result.coef, expected_coef, atol=1e-3)
    assert ((result.coef == 0) == (expected_coef == 0)).all()


@pytest.mark.parametrize("row_count", [30, 400])  # The larger Hessian has float32 products.
def test_dual_newton_matches_svd_ridge(row_count):
    rng = np.random.default_rng(0)
    X = rng.normal(100, 1, size=(row_count, 500))
    X[:, 0] = 3
    y = X[:, 1] + rng.normal(size=row_count)
    result = fit_with_solver("dual-newton", X, y, "squared", 8, l2=0.1)
    assert_allclose(result.coef, solve_ridge(X, y, 0.1), atol=1e-11)
    assert result.coef[0] == 0
    residuals = result.predict(X) - y
    assert_allclose(residuals.mean(), 0, atol=1e-10)
    assert_allclose(result.objective, (np.mean(residuals**2) + 0.1 * result.coef @ result.coef) / 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"bounds": (0, None)},
        {"bounds": (0.001, 0.02)},
        {"l1": 0.05},
        {"l1": 0.01, "bounds": (-1, 0)},
    ],
)
def test_dual_newton_matches_newton_under_l1_and_bounds(settings):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 90))
    y = X[:, :3].sum(axis=1) + rng.normal(size=30)
    settings = {"l2": 0.01, "sample_weight": rng.uniform(1, 3, 30), **settings}
    result = fit_with_solver("dual-newton", X, y, "squared", 100, **settings)
    expected = fg.fit(X, y, solver="newton", **settings)
    assert_allclose(result.objective, expected.objective, 1e-7)
    assert_allclose(result.predict(X), expected.predict(X), atol=1e-4)


def test_row_space_solver_replaces_dual_newton_if_one_column_dominates():
    X, y = generate_unscaled_data(30, 400)
    X[:, 0] *= 1e12
    result = fg.fit(X, y, l2=100.0)
    assert (result.solver, result.converged) == ("row-space", True)
    assert (np.diff(result.history) <= 0).all()


@pytest.mark.parametrize("first_column_scale", [1, 1e9])
def test_row_space_solver_matches_svd_ridge(first_column_scale):
    X, y = generate_unscaled_data(30, 400)
    X[:, 0] *= first_column_scale
    result = fit_with_solver("row-space", X, y, "squared", 6, l2=100.0)
    assert_allclose(result.predict(X), (X - X.mean(axis=0)) @ solve_ridge(X, y, 100), atol=1e-5)


@pytest.mark.parametrize(
    ("solver", "max_passes"), [("smoothing", 80), ("interior-point", 80), ("aggregation", 6)]
)
def test_nonsmooth_solver_matches_linear_program(solver, max_passes):
    X, z = generate_unscaled_data(1500, 4)
    y = generate_target("quantile", z)
    result = fit_with_solver(solver, X, y, "quantile", max_passes)
    assert_allclose(result.objective, solve_linear_program(X, y, 0.5, 0.5), 1e-5)


def test_aggregation_converges_from_small_working_set_on_chunks(monkeypatch):
    monkeypatch.setattr("fastgd.solvers.batch.aggregation._INITIAL_SET_COST", 12_000)
    X, z = generate_unscaled_data(1500, 4)
    y = generate_target("quantile", z)
    chunks = [(X[:700], y[:700]), (X[700:], y[700:])]
    initial_fit = fg.fit(X, y)
    result = fit_with_solver(
        "aggregation", chunks, None, "quantile", 20, cache_bytes=0, init=initial_fit
    )
    assert_allclose(result.objective, solve_linear_program(X, y, 0.5, 0.5), 1e-5)


def test_aggregation_matches_interior_point_for_rare_class():
    X, z = generate_unscaled_data(8000, 30)
    y = (z > np.sort(z)[-4]).astype(int)
    result = fit_with_solver("aggregation", X, y, "squared_hinge", 10, l2=1e-8)
    expected = fg.fit(X, y, "squared_hinge", l2=1e-8, solver="interior-point")
    assert_allclose(result.objective, expected.objective, 1e-6)


@pytest.mark.parametrize(("column_count", "class_count"), [(3, 9), (30, 3)])
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_newton_converges_in_few_passes_on_softmax(convert, column_count, class_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, column_count)) * (rng.random((600, column_count)) < 0.3)
    y = generate_target("logistic", X[:, 0] - X[:, 1], class_count)
    result = fit_with_solver("newton", convert(X), y, "logistic", 16, l2=1e-3)
    assert_allclose(result.coef, fg.reference.fit(X, y, "logistic", l2=1e-3).coef, atol=1e-5)


def test_dual_ascent_matches_sklearn_svc():
    X, z = generate_one_hot_data(400, 40)
    y = generate_target("hinge", z)
    result = fit_with_solver("dual-ascent", X, y, "hinge", 300, l2=0.01)
    actual_objective = result.objective
    sklearn_model = SVC(kernel="linear", C=1 / 4, tol=1e-9).fit(X, y)
    result.coef = sklearn_model.coef_.toarray().ravel()
    result.intercept = sklearn_model.intercept_
    assert_allclose(actual_objective, compute_objective(result, X, y, l2=0.01), 1e-5)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    ("loss", "penalty"),
    [
        ("squared", {"l1": 1e-3}),
        ("logistic", {"l1": 5e-4, "l2": 1e-4}),
        ("huber", {"l1": 1e-3, "bounds": (-0.5, 2)}),
    ],
    ids=str,
)
def test_coordinate_descent_matches_newton(loss, penalty, intercept):
    rng = np.random.default_rng(0)
    X = sp.random_array((400, 300), density=0.03, rng=rng)
    X = sp.hstack([X, rng.normal(5, 1, (400, 1))], "csr")
    y = generate_target(loss, X @ rng.normal(size=301))
    weights = rng.integers(3, size=400)
    settings = penalty | {"intercept": intercept, "sample_weight": weights}
    y = y if loss != "logistic" else rng.integers(2, size=400)
    result = fit_with_solver("coordinate-descent", X, y, loss, 120, **settings)
    assert_allclose(
        result.objective, fg.fit(X, y, loss, solver="newton", **settings).objective, 2e-7
    )


def test_coordinate_descent_adds_duplicate_entries_without_overflow():
    rng = np.random.default_rng(0)
    column_indices = rng.integers(30, size=1600)
    X = sp.csr_array(
        (np.full(1600, 100, np.int8), column_indices, np.arange(0, 1601, 8)), (200, 30)
    )
    y = rng.normal(size=200)
    result = fit_with_solver("coordinate-descent", X, y, "squared", 40, l1=0.01)
    assert_allclose(result.objective, fg.fit(X, y, l1=0.01, solver="newton").objective, 2e-7)


def test_sparse_path_switches_to_coordinate_descent(monkeypatch):
    monkeypatch.setattr("fastgd.solvers.path._MAX_SMALL_GRAM_COLUMN_COUNT", 0)
    rng = np.random.default_rng(0)
    X = sp.random_array((600, 1500), density=0.005, rng=rng, format="csr")
    y = X @ rng.normal(size=1500) + rng.normal(size=600)
    path = fg.fit_path(X, y, alphas=30)
    assert [path[0].solver, path[-1].solver] == ["working-set", "coordinate-descent"]
    expected = fg.fit(X, y, l1=path.alphas[-1], solver="working-set")
    assert_allclose(path[-1].objective, expected.objective, 2e-7)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_row_space_solver_avoids_qr_for_centered_columns(loss, monkeypatch):
    monkeypatch.setattr("fastgd.solvers.batch.row_space._compute_qr_basis", None)
    X, z = generate_unscaled_data(60, 300)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    y = generate_target(loss, z)
    result = fit_with_solver("row-space", X, y, loss, 12, l2=0.01)
    assert_allclose(result.objective, fg.reference.fit(X, y, loss, l2=0.01).objective, 1e-7)


def generate_wide_sparse_data():
    """Return sparse rows of about unit norm, and noisy scores."""
    rng = np.random.default_rng(0)
    X = sp.random_array((2500, 8000), density=0.001, format="csr", rng=rng) / 2
    return X, X @ rng.normal(size=8000) + rng.logistic(size=2500) - 3


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_dual_ascent_is_selected_for_wide_sparse_rows_of_unit_norm(loss):
    rng = np.random.default_rng(0)
    X, z = generate_wide_sparse_data()
    y = z if loss == "squared" else z > 0
    settings = {"l2": 1 / 2500, "sample_weight": rng.integers(3, size=2500), "offset": z / 5}
    result = fg.fit(X, y, loss, **settings)
    assert (result.solver, result.converged) == ("dual-ascent", True)
    expected = fg.fit(X, y, loss, solver="lbfgs", tol=1e-12, **settings)
    assert_allclose(result.objective, expected.objective, 1e-7)


def test_wide_sparse_rows_with_a_column_of_ones_need_few_passes():
    X, z = generate_wide_sparse_data()
    result = fg.fit(sp.hstack([X, np.ones((2500, 1))], format="csr"), z > -3, "logistic", l2=1e-3)
    assert result.converged and result.passes <= 10


@pytest.mark.parametrize("solver", ["dual-ascent", "dual-newton"])
def test_warm_start_from_dual_solution_converges_in_one_epoch(solver):
    X, y = generate_wide_sparse_data()
    settings = {"l2": 1 / 2500}
    if solver == "dual-newton":
        X = np.random.default_rng(0).normal(size=(30, 90))
        y = y[:30]
        settings = {"l2": 0.01, "bounds": (0, None)}
    optimum = fg.fit(X, y, tol=1e-12, **settings)
    assert optimum.solver == solver
    assert fg.fit(X, y, init=optimum, epochs=1, **settings).converged


@pytest.mark.parametrize("loss", ["squared", "hinge"])
def test_dual_ascent_result_is_no_worse_than_init(loss):
    X, z = generate_wide_sparse_data()
    y = z if loss == "squared" else z > -3
    settings = {"l2": 1 / 2500, "solver": "dual-ascent"}
    optimum = fg.fit(X, y, loss, **settings)
    with pytest.warns(fg.ConvergenceWarning):
        result = fg.fit(X, y, loss, init=optimum, epochs=1, **settings)
    assert_allclose(result.objective, optimum.objective, 1e-12)
    assert fg.fit(X, y, loss, init=optimum, **settings).converged


@pytest.mark.parametrize("loss", ["squared", "hinge"])
def test_dual_ascent_gives_constant_column_zero_coefficient(loss):
    X, z = generate_wide_sparse_data()
    y = z if loss == "squared" else z > -3
    expected = fg.fit(X, y, loss, l2=1 / 2500)
    X = sp.hstack([X, np.full((len(y), 1), 0.1)], format="csr")
    result = fit_with_solver("dual-ascent", X, y, loss, 200, l2=1 / 2500)
    assert result.coef[-1] == 0
    assert_allclose(result.objective, expected.objective, 1e-5)
    assert_allclose(result.predict(X), expected.predict(X[:, :-1]), atol=0.01)


def test_dual_ascent_rejects_logistic_subclass_of_unknown_curvature():
    class ScaledLogistic(fg.losses.Logistic):
        def value(self, z, y):
            return np.log1p(np.exp(-10 * y * z))

        def derivative(self, z, y):
            return -10 * y / (1 + np.exp(10 * y * z))

    X, z = generate_wide_sparse_data()
    with pytest.raises(ValueError, match="needs the squared or logistic loss"):
        fg.fit(X, z > 0, ScaledLogistic(), l2=1 / 2500, solver="dual-ascent")


def test_newton_cg_matches_svd_ridge():
    X, z = generate_one_hot_data(2000, 60)
    result = fit_with_solver("newton-cg", X, z, "squared", 60, l2=1e-3)
    assert_allclose(result.coef, solve_ridge(X.toarray(), z, 1e-3), atol=1e-3)


def test_module_covers_every_registered_solver():
    smooth_solver_names = {
        "newton",
        "newton-cg",
        "lbfgs",
        "working-set",
        "row-space",
        "proximal-gradient",
    }
    smooth_solver_names |= {"coordinate-descent", "dual-newton"}
    assert SOLVERS.keys() == smooth_solver_names | {
        "smoothing",
        "interior-point",
        "aggregation",
        "dual-ascent",
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"solver": "simplex"}, "solver must be one of"),
        ({"solver": "newton", "loss": "quantile"}, "it needs a smooth loss"),
        ({"solver": "dual-ascent", "loss": "quantile", "l2": 1}, "it needs a sparse X"),
        ({"solver": "newton", "optimizer": fg.Adam()}, "only one of the two"),
    ],
)
def test_unsupported_solver_raises_error_with_reason(X, y, settings, message):
    with pytest.raises(ValueError, match=message):
        fg.fit(X, y, **settings)


def test_blas_path_for_many_outputs_reaches_tolerance():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 210)).astype(np.float32)
    labels = (X[:, :25] + rng.gumbel(size=(1500, 25))).argmax(axis=1)
    result = fit_with_solver("lbfgs", X, labels, "logistic", 40, l2=0.05)
    assert_allclose(result.objective, compute_objective(result, X, labels, l2=0.05), 1e-12)
    gradient = X.T @ (result.predict_proba(X) - np.eye(25)[labels]) / 1500 + 0.05 * result.coef
    assert (gradient**2).sum() / 0.1 <= 1e-7 * result.objective


class GroupLasso(fg.penalties.Penalty):
    """Penalizes the Euclidean norm of each column's coefficients over the outputs."""

    def value(self, coef):
        return 0.3 * np.linalg.norm(coef, axis=1).sum()

    def prox(self, coef, step):
        norms = np.linalg.norm(coef, axis=1, keepdims=True)
        return coef * np.maximum(1 - 0.3 * step / norms.clip(1e-300), 0)

    def conjugate(self, dual):
        return 0.0

    def dual_scale(self, dual):
        return min(1.0, 0.3 / np.linalg.norm(dual, axis=1).max())


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_custom_penalty_matches_sklearn_and_rejects_unsupported_uses(convert):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 6)) + 2
    Y = X[:, :2] @ rng.normal(size=(2, 3)) + rng.normal(size=(100, 3))
    result = fg.fit(convert(X), Y, penalty=GroupLasso())
    expected_coef = MultiTaskLasso(0.3, tol=1e-14).fit(X, Y).coef_.T
    assert result.converged
    assert_allclose(result.coef, expected_coef, atol=1e-4)
    with pytest.raises(ValueError, match="needs a smooth loss"):
        fg.fit(X, Y[:, 0], "quantile", penalty=GroupLasso())
    with pytest.raises(TypeError, match="reference has no formula"):
        fg.reference.fit(X, Y, penalty=GroupLasso())
    with pytest.raises(ValueError, match="no l1, l2"):
        fg.fit(X, Y, penalty=GroupLasso(), l2=1)
    with pytest.raises(ValueError, match="penalty"):
        fg.fit(X, Y[:, 0], penalty=GroupLasso()).summary(X, Y[:, 0])
    with pytest.raises((TypeError, ValueError), match="penalty"):
        fg.fit_path(X, Y, penalty=GroupLasso())


def test_dense_lasso_predicts_its_objective_without_a_second_pass():
    rng = np.random.default_rng(0)
    X = rng.normal(3, 1, (20_000, 20)) + rng.normal(size=(20_000, 1))
    y = X[:, :5] @ rng.normal(size=5) + rng.normal(size=20_000)
    result = fit_with_solver("newton", X, y, "squared", 2, l1=0.05, l2=0.01)
    coef = result.coef
    penalty = 0.05 * abs(coef).sum() + 0.01 * coef @ coef / 2
    assert_allclose(result.objective, np.mean((result.predict(X) - y) ** 2) / 2 + penalty, 1e-10)
    assert_allclose(coef, fg.fit(X, y, l1=0.05, l2=0.01, solver="working-set").coef, atol=1e-7)
