"""Fits on a device agree with fits on the host."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GroupKFold

import fastgd as fg
from fastgd import reference
from fastgd.data import dataset
from fastgd.solvers.batch import lbfgs
from tests.devices import generate_data, move_to_device, to_device, to_host

pytestmark = pytest.mark.usefixtures("small_slices")

X, ROWS = generate_data()
WEIGHT_AND_OFFSET = {"sample_weight": ROWS["weight"], "offset": ROWS["offset"]}


def fit_on_device(X, y, loss, **settings):
    return fg.fit(to_device(X), to_device(y), loss, **move_to_device(settings))


@pytest.mark.parametrize(
    ("target_name", "loss", "settings"),
    [
        ("real", "squared", {}),
        ("real", "squared", {"l1": 0.05, "intercept": False}),
        ("matrix", "squared", {"l2": 0.1, **WEIGHT_AND_OFFSET}),
        ("real", "huber", {"l2": 0.01}),
        ("count", "poisson", {"l1": 0.01, **WEIGHT_AND_OFFSET}),
        ("binary", "logistic", {"bounds": (0, None), "class_weight": "balanced"}),
        ("binary", "logistic", {"l1": 0.02, "solver": "working-set"}),
        ("binary", "logistic", {"l1": 0.02, "solver": "lbfgs", "validation": 0.2}),
        ("proportion", "logistic", {"l2": 0.1, "penalty_scale": np.arange(8.0)}),
        ("multilabel", "logistic", {"l2": 0.01}),
        ("class", "logistic", {"sample_weight": ROWS["weight"]}),
        ("class", "logistic", {"l2": 0.01, "solver": "lbfgs"}),
    ],
)
def test_automatic_fit_matches_host(target_name, loss, settings):
    expected = fg.fit(X, ROWS[target_name], loss, **settings)
    result = fit_on_device(X, ROWS[target_name], loss, **settings)
    assert result.converged and type(result.coef) is np.ndarray
    assert result.objective == pytest.approx(expected.objective, rel=1e-7)
    assert_allclose(result.coef, expected.coef, atol=1e-3)
    assert_array_equal(result.coef == 0, expected.coef == 0)


@pytest.mark.parametrize(
    ("target_name", "loss"),
    [
        ("positive", "gamma"),
        ("count", "tweedie"),
        ("count", fg.losses.NegativeBinomial(3.0)),
        ("class", "squared_hinge"),
        ("binary", "modified_huber"),
    ],
)
def test_automatic_fit_matches_reference(target_name, loss):
    expected = reference.fit(X, ROWS[target_name], loss, l2=0.01)
    result = fit_on_device(X, ROWS[target_name], loss, l2=0.01)
    assert result.converged and result.objective == pytest.approx(expected.objective, rel=1e-7)


@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
@pytest.mark.parametrize("target_name", ["binary", "class"])
def test_float32_fit_with_sampled_hessian_is_certified_in_float64(solver, target_name):
    X, rows = generate_data(20_000, 60)
    X = X.astype(np.float32)
    expected = fg.fit(X.astype(float), rows[target_name], "logistic", l2=1e-4)
    result = fit_on_device(X, rows[target_name], "logistic", l2=1e-4, solver=solver)
    assert result.converged and -1e-9 < result.objective / expected.objective - 1 < 1e-7


def test_preconditioner_on_device_gives_same_iterates(monkeypatch):
    settings = {"l2": 0.01, "solver": "lbfgs"}
    expected = fit_on_device(X, ROWS["class"], "logistic", **settings)
    monkeypatch.setattr(lbfgs, "_MIN_DEVICE_SOLVE_SIZE", 1)
    result = fit_on_device(X, ROWS["class"], "logistic", **settings)
    assert_allclose(result.history, expected.history, rtol=1e-10)


def test_nearly_dependent_columns_are_resolved_on_device(transfer_sizes):
    durations = np.random.default_rng(1).normal(size=len(X))
    dependent_X = np.c_[X, X[:, 0] + 1e-9 * durations]
    y = (ROWS["real"] + durations > 0).astype(int)
    result = fit_on_device(dependent_X, y, "logistic")
    expected = fg.fit(np.c_[X, dependent_X[:, -1] - X[:, 0]], y, "logistic")
    assert result.converged and result.objective == pytest.approx(expected.objective, rel=1e-7)
    assert max(transfer_sizes) <= len(X)


def test_separation_is_reported_as_on_host():
    separated_X = np.c_[X, ROWS["binary"] * (np.arange(len(X)) < 20)]
    with pytest.warns(fg.ConvergenceWarning, match="separable by the column 8"):
        expected = fg.fit(separated_X, ROWS["binary"], "logistic")
    with pytest.warns(fg.ConvergenceWarning, match="separable by the column 8"):
        result = fit_on_device(separated_X, ROWS["binary"], "logistic")
    assert_allclose(result.coef, expected.coef, atol=1e-5)


@pytest.mark.parametrize(
    ("target_name", "loss", "optimizer", "settings"),
    [
        ("binary", "logistic", fg.Adam(), {}),
        ("class", "logistic", fg.Adam(0.01, amsgrad=True), {"l1": 0.01, **WEIGHT_AND_OFFSET}),
        ("class", "hinge", fg.SGD(1e-3), {"average": 5, "order": "replacement", "l2": 0.1}),
        ("matrix", "quantile", fg.Momentum(1e-4), {"clip_norm": 1.0, "intercept": False}),
        ("real", "epsilon_insensitive", fg.Lion(1e-3), {"l1": 0.01, "bounds": (-0.01, 1)}),
        ("count", "poisson", fg.RMSProp(), {"order": "sequential", "keep_path": "updates"}),
        ("real", "squared", fg.AdaGrad(0.001), {"batch_size": None, "validation": 0.2}),
        ("real", "huber", fg.FTRL(0.01), {"l1": 0.01, "l2": 0.1}),
        ("binary", "logistic", fg.NAdam(fg.schedules.Cosine(0.01)), {}),
        ("binary", "logistic", fg.RAdam(0.01), {"standardize": True}),
        ("binary", "logistic", fg.Adamax(0.01), {}),
        ("binary", "logistic", fg.Adadelta(1.0), {}),
        ("binary", "logistic", fg.ScheduleFree(), {"l1": 0.01}),
        ("class", "logistic", fg.Prodigy(), {"standardize": True}),
        ("binary", "logistic", fg.Polyak(), {"l2": 0.01, "standardize": True}),
    ],
)
def test_optimizer_takes_same_steps_as_reference(target_name, loss, optimizer, settings):
    settings = {"optimizer": optimizer, "epochs": 2, "batch_size": 200, **settings}
    expected = reference.fit(X, ROWS[target_name], loss, **settings)
    result = fit_on_device(X, ROWS[target_name], loss, **settings)
    for field_name in ("coef", "intercept", "history", "path", "validation_history"):
        if (expected_values := getattr(expected, field_name)) is not None:
            assert_allclose(getattr(result, field_name), expected_values, rtol=1e-7, atol=1e-10)


def test_float32_steps_are_near_float64_steps():
    settings = {"optimizer": fg.Adam(), "epochs": 2, "batch_size": 100}
    expected = reference.fit(X, ROWS["class"], "logistic", **settings)
    result = fit_on_device(X.astype(np.float32), ROWS["class"], "logistic", **settings)
    assert_allclose(result.coef, expected.coef, atol=1e-4)


def test_divergence_raises_error():
    with pytest.raises(fg.DivergenceError):
        fit_on_device(X, ROWS["real"], "squared", optimizer=fg.SGD(1.0), batch_size=200)


@pytest.mark.parametrize(
    ("target_name", "loss", "l1_ratio"),
    [("real", "squared", 1), ("binary", "logistic", 0.5), ("class", "logistic", 0)],
)
@pytest.mark.filterwarnings("ignore:the best alpha")
def test_cross_validated_path_matches_host(target_name, loss, l1_ratio):
    settings = {"alphas": 4, "l1_ratio": l1_ratio, "cv": 3, "sample_weight": ROWS["weight"]}
    expected = fg.fit_path(X, ROWS[target_name], loss, **settings)
    path = fg.fit_path(to_device(X), to_device(ROWS[target_name]), loss, **move_to_device(settings))
    assert_allclose(path.alphas, expected.alphas)
    assert_allclose(path.fold_scores, expected.fold_scores, rtol=1e-4)
    assert_allclose(path.best.coef, expected.best.coef, atol=1e-3)


@pytest.mark.parametrize("scoring", [None, "accuracy", "neg_log_loss"])
def test_search_matches_host(scoring, transfer_sizes):
    grid = {"l2": [10, 0.01]}
    settings = {"cv": GroupKFold(3), "groups": np.arange(len(X)) % 7, "scoring": scoring}
    expected = fg.search(X, ROWS["class"], grid, loss="logistic", **settings)
    search = fg.search(
        to_device(X), to_device(ROWS["class"]), grid, loss="logistic", **move_to_device(settings)
    )
    assert search.best_score == pytest.approx(expected.best_score, rel=1e-5)
    assert sum(size for size in transfer_sizes if size > 1000) < X.size


@pytest.mark.parametrize("optimizer", [fg.Adam(0.01), fg.Prodigy()], ids=repr)
def test_resumed_run_equals_uninterrupted_run(optimizer, tmp_path):
    narrow_X = X.astype(np.float32)
    settings = {"optimizer": optimizer, "batch_size": 300, "average": 7}
    expected = fit_on_device(narrow_X, ROWS["class"], "logistic", epochs=3, **settings)
    path = tmp_path / "run.fastgd"
    fit_on_device(narrow_X, ROWS["class"], "logistic", epochs=2, checkpoint=path, **settings)
    result = fit_on_device(narrow_X, ROWS["class"], "logistic", epochs=1, resume=fg.load(path))
    assert_array_equal(result.coef, expected.coef)
    with pytest.raises(ValueError, match="dense on a device"):
        fg.fit(narrow_X, ROWS["class"], "logistic", resume=fg.load(path))


def test_large_float32_fit_under_ridge_penalty_selects_lbfgs(monkeypatch):
    monkeypatch.setattr(dataset, "_MIN_LARGE_DEVICE_PASS_COST", 0)
    narrow_X = X.astype(np.float32)
    expected = fg.fit(narrow_X.astype(float), ROWS["binary"], "logistic", l2=1e-3)
    result = fit_on_device(narrow_X, ROWS["binary"], "logistic", l2=1e-3)
    assert result.solver == "lbfgs" and result.converged
    assert result.objective == pytest.approx(expected.objective, rel=1e-7)
    assert fit_on_device(narrow_X, ROWS["binary"], "logistic").solver == "newton"


def test_lbfgs_converges_with_tf32_products(monkeypatch):
    array_class = type(to_device(np.zeros(1)))
    multiply = array_class.__matmul__

    def round_to_tf32(array):
        if array.dtype != array.__array_namespace__().float32:
            return array
        bits = np.ascontiguousarray(to_host(array)).view(np.int32)
        return to_device(((bits + 2**12) & -(2**13)).view(np.float32))

    rng = np.random.default_rng(0)
    features = rng.normal(3, size=(1000, 10)) @ rng.normal(size=(10, 40))
    features = to_device((features + rng.normal(size=features.shape)).astype(np.float32))
    labels = (to_host(features)[:, :8] + 5 * rng.normal(size=(1000, 8))).argmax(axis=1)
    expected = fg.fit(features, labels, "logistic", l2=1e-3, solver="lbfgs")
    monkeypatch.setattr(
        array_class, "__matmul__", lambda *pair: multiply(*map(round_to_tf32, pair))
    )
    result = fg.fit(features, labels, "logistic", l2=1e-3, solver="lbfgs")
    assert result.converged
    assert result.objective == pytest.approx(expected.objective, 1e-6)
    assert result.passes < 1.5 * expected.passes
