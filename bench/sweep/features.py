"""Time the sweep's feature cases: tables, paths, bounds, summaries and `minimize`.

Peers use their default settings, unless the report shows a setting after their time.
"""

import functools
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
import pandas as pd
import polars as pl
import scipy
import statsmodels.api as sm
from sklearn import linear_model
from sklearn.feature_extraction import FeatureHasher
from sklearn.impute import SimpleImputer
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import OneHotEncoder

import fastgd as fg
from bench import path_peers
from bench.external_peers import GLUM_CLASS_NAME, fit_estimator
from bench.harness import Record, time_to_gap
from bench.peers import ITERATION_COUNTS
from bench.problem import Problem
from bench.sweep.cases import Case
from bench.sweep.measure import (
    EPOCH_COUNT,
    TIME_BUDGET,
    TIMEOUT_FACTOR,
    compare_calls,
    compare_to_optimum,
    generate_problem,
    measure_seconds,
    name_columns,
)

ALPHA_COUNT = 100
FOLD_COUNT = 5


def _add_peers(
    record: Record,
    fits: dict[str, Callable[[Any], Any]],
    settings: Sequence[Any],
    compute_gap: Callable[[Any], float],
    max_gap: float,
) -> None:
    """Add to `record` the time of each of `fits` at the first setting that reaches `max_gap`."""
    timeout = TIMEOUT_FACTOR * record["seconds"]
    for name, fit in fits.items():
        timing, _ = time_to_gap(fit, settings, compute_gap, max_gap, timeout, TIME_BUDGET)
        record["peers"][name] = timing


def _measure_proportions(case: Case) -> Record:
    X = generate_problem(case).X
    rng = np.random.default_rng(0)
    trial_counts = rng.integers(1, 30, len(X))
    y = rng.binomial(trial_counts, scipy.special.expit(X[:, 0] - X[:, 1])) / trial_counts

    def fit_glum() -> Any:
        options = {"family": "binomial", "alpha": 0, "l1_ratio": 0}
        return fit_estimator(GLUM_CLASS_NAME, options, X, y, trial_counts)

    def fit_statsmodels() -> Any:
        return sm.GLM(y, sm.add_constant(X), sm.families.Binomial(), var_weights=trial_counts).fit()

    peer_calls = {"glum": fit_glum, "statsmodels": fit_statsmodels}
    return compare_calls(lambda: fg.fit(X, y, "logistic", sample_weight=trial_counts), peer_calls)


def _measure_multilabel(case: Case) -> Record:
    problem = generate_problem(replace(case, loss="squared"))
    X = problem.X
    Y = (problem.y > 1.5).astype(int)

    def fit_sklearn(solver: str) -> Any:
        return OneVsRestClassifier(linear_model.LogisticRegression(solver=solver)).fit(X, Y)

    solvers = ["lbfgs", "liblinear" if problem.is_sparse else "newton-cholesky"]
    peer_calls = {f"scikit-learn {name}": functools.partial(fit_sklearn, name) for name in solvers}
    return compare_calls(lambda: fg.fit(X, Y, "logistic", l2=problem.l2), peer_calls)


def _generate_table(case: Case) -> pd.DataFrame:
    """Return two numeric columns, the text columns "user" and "item", and the target "y".

    `case.shape` is the row count and the level count of "user"; "item" has a tenth of the levels.
    """
    row_count, user_count = case.resolved_shape
    rng = np.random.default_rng(0)
    table = pd.DataFrame(name_columns(rng.normal(size=(row_count, 2))))
    z = (table.x0 - table.x1).to_numpy() / 3
    for name, level_count in ("user", user_count), ("item", user_count // 10 + 2):
        codes = rng.integers(level_count, size=row_count)
        table[name] = np.char.add(name, codes.astype(str))
        z = z + rng.normal(0, 0.3, level_count)[codes]
    targets = {
        "squared": z + rng.normal(size=row_count),
        "logistic": (z + rng.logistic(size=row_count) > 0).astype(int),
        "poisson": rng.poisson(np.exp(z + 3)),
    }
    return table.assign(y=targets[case.loss])


def _measure_table(case: Case) -> Record:
    """Time interactions, or missing values and a date, against scikit-learn's encoders."""
    table = _generate_table(case)
    if case.solver == "crosses":
        settings: dict[str, Any] = {"crosses": [("user", "item")]}
    else:
        settings = {"missing": "indicator"}
        table["day"] = pd.Timestamp("2020") + pd.to_timedelta(table.index % 5, "D")
        table.loc[::7, "x0"] = np.nan
        table.loc[::11, "user"] = None

    def encode_table() -> Any:
        text = table[["user", "item"]]
        numeric = table[["x0", "x1"]]
        if case.solver == "crosses":
            text = text.assign(pair=text.user + text.item)
        else:
            numeric = numeric.assign(day=(table.day - table.day.min()).dt.days)
            numeric = SimpleImputer(add_indicator=True).fit_transform(numeric)
        return scipy.sparse.hstack([numeric, OneHotEncoder().fit_transform(text)], "csr")

    problem = Problem(encode_table(), table.y.to_numpy(), case.loss, l2=1 / len(table))
    with tempfile.TemporaryDirectory() as directory:
        X: Any = pl.from_pandas(table) if case.storage == "polars" else table
        preprocessing_seconds = measure_seconds(encode_table)
        if case.storage == "parquet":
            table.to_parquet(f"{directory}/rows.parquet")
            X = fg.from_parquet(directory)
            preprocessing_seconds += measure_seconds(lambda: pd.read_parquet(directory))
        fit = functools.partial(fg.fit, X, "y", problem.loss, l2=problem.l2, **settings)
        return compare_to_optimum(problem, fit, preprocessing_seconds)


def _measure_fixed_effects(case: Case) -> Record:
    """Time unpenalized two-way fixed effects."""
    table = _generate_table(case)

    def fit_pyfixest() -> Any:
        import pyfixest

        fit = pyfixest.feols if case.loss == "squared" else pyfixest.fepois
        return fit("y ~ x0 + x1 | user + item", table, vcov="iid", lean=True)

    return compare_calls(lambda: fg.fit(table, "y", case.loss), {"pyfixest": fit_pyfixest})


def _measure_hashing(case: Case) -> Record:
    """Time `partial_fit` on one chunk of hashed ids and their interaction."""
    table = _generate_table(case)[["user", "item", "y"]]
    chunk = pl.from_pandas(table) if case.storage == "polars" else table
    trainer = fg.Trainer("logistic", classes=[0, 1], hash_bits=18, crosses=[("user", "item")])
    hasher = FeatureHasher(2**18, input_type="string")
    peer = linear_model.SGDClassifier("log_loss")

    def update_peer() -> Any:
        pairs = zip(chunk["user"], chunk["item"], strict=True)
        tokens = ((user, item, user + item) for user, item in pairs)
        return peer.partial_fit(hasher.transform(tokens), chunk["y"], classes=[0, 1])

    return compare_calls(lambda: trainer.partial_fit(chunk, "y"), {"scikit-learn": update_peer})


def _measure_path(case: Case) -> Record:
    """Time a cross-validated ridge path, a cross-validated lasso path, or a lasso path."""
    problem = generate_problem(case)
    X = problem.X
    y = problem.y.astype(float)
    loss = case.loss
    if case.solver == "ridge":
        alphas = np.geomspace(100, 1e-4, ALPHA_COUNT)
        ridge = linear_model.RidgeCV(alphas * problem.row_count)  # Uses leave-one-out scores.
        return compare_calls(
            lambda: fg.fit_path(X, y, alphas=alphas, l1_ratio=0, cv=FOLD_COUNT),
            {"scikit-learn": lambda: ridge.fit(X, y)},
        )
    alphas = path_peers.compute_alphas(X, y)
    X_adelie = X if problem.is_sparse else np.asfortranarray(X)
    fit_path = functools.partial(fg.fit_path, X, y, loss, alphas=alphas)
    if case.solver == "cv":
        peer_calls = {
            "adelie": lambda: path_peers.cross_validate_adelie(X_adelie, y, loss, FOLD_COUNT)
        }
        if loss == "squared":
            lasso = linear_model.LassoCV(alphas=alphas, cv=FOLD_COUNT)
            peer_calls["scikit-learn"] = lambda: lasso.fit(X, y)
        return compare_calls(lambda: fit_path(cv=FOLD_COUNT), peer_calls)

    record = compare_calls(fit_path)
    compute_gap = functools.partial(path_peers.compute_max_gap, X, y, loss, fit_path())
    fits = {"adelie": lambda tol: path_peers.fit_adelie_path(X_adelie, y, loss, alphas, tol)}
    if loss == "squared" and not problem.is_sparse:
        fits["scikit-learn"] = lambda tol: path_peers.fit_sklearn_path(X, y, alphas, tol)
    _add_peers(record, fits, path_peers.TOLERANCES, compute_gap, path_peers.MAX_GAP)
    return record


def _measure_bounds(case: Case) -> Record:
    """Time a fit with non-negative coefficients."""
    problem = generate_problem(case)
    record = compare_calls(lambda: problem.fit(bounds=(0, None)))
    problem = replace(problem, optimum=problem.evaluate_model(problem.fit(bounds=(0, None))))

    def fit_lbfgsb(max_iter: int) -> SimpleNamespace:
        w = scipy.optimize.minimize(
            problem.compute_objective_and_gradient,
            np.zeros(problem.column_count + 1),
            jac=True,
            bounds=scipy.optimize.Bounds(np.append(np.zeros(problem.column_count), -math.inf)),
            options={"maxiter": max_iter, "ftol": 0, "gtol": 0},
        ).x
        return SimpleNamespace(coef_=w[:-1], intercept_=w[-1])

    def fit_coordinate_descent(max_iter: int) -> Any:
        options = {"l1_ratio": 0, "positive": True, "tol": 0, "max_iter": max_iter}
        use_gram = not problem.is_sparse and problem.row_count > problem.column_count
        model = linear_model.ElasticNet(problem.l2, precompute=use_gram, **options)
        return model.fit(problem.X, problem.y)

    fits = {"SciPy L-BFGS-B": fit_lbfgsb}
    if problem.loss == "squared":
        fits["scikit-learn"] = fit_coordinate_descent
    _add_peers(record, fits, ITERATION_COUNTS, problem.compute_gap, problem.max_gap)
    return record


def _measure_penalty_scale(case: Case) -> Record:
    """Time a lasso with `penalty_scale="std"`. The peers' times include standardizing X."""
    problem = generate_problem(case)
    X_raw = problem.X * np.geomspace(0.01, 100, problem.column_count) + 1
    scaling_seconds = measure_seconds(lambda: (X_raw - X_raw.mean(axis=0)) / X_raw.std(axis=0))
    return compare_to_optimum(
        problem, lambda: replace(problem, X=X_raw).fit(penalty_scale="std"), scaling_seconds
    )


def _measure_summary(case: Case) -> Record:
    """Time a fit and its standard errors."""
    if case.storage == "categories":
        table = _generate_table(case)
    else:
        problem = generate_problem(case)
        table = pd.DataFrame(name_columns(problem.X) | {"y": problem.y})
    features = table.drop(columns="y")
    y = table.y.to_numpy()
    cluster = np.arange(len(y)) // 10
    settings, peer_settings = {
        "model": ({}, {}),
        "robust": ({"cov": "robust"}, {"cov_type": "HC1"}),
        "cluster": ({"cluster": cluster}, {"cov_type": "cluster", "cov_kwds": {"groups": cluster}}),
    }[case.solver]

    def run_statsmodels(frame: pd.DataFrame) -> np.ndarray:
        frame = pd.get_dummies(frame, drop_first=True, dtype=float) if "user" in frame else frame
        X = np.c_[frame, np.ones(len(y))]
        if case.loss == "squared":
            return sm.OLS(y, X).fit(**peer_settings).bse
        model_class = sm.Logit if case.loss == "logistic" else sm.Poisson
        return model_class(y, X, check_rank=False).fit(disp=False, **peer_settings).bse

    def run_fastgd(X: Any, target: np.ndarray | str) -> np.ndarray:
        return fg.fit(X, target, case.loss).summary(X, target, **settings).std_error

    if case.storage != "parquet":
        X = problem.X if case.storage == "dense" else features
        peer_calls = {"statsmodels": lambda: run_statsmodels(features)}
        return compare_calls(lambda: run_fastgd(X, y), peer_calls)
    with tempfile.TemporaryDirectory() as directory:
        table.to_parquet(f"{directory}/rows.parquet")
        return compare_calls(
            lambda: run_fastgd(fg.from_parquet(directory), "y"),
            {"statsmodels": lambda: run_statsmodels(pd.read_parquet(directory).drop(columns="y"))},
        )


def _evaluate_tanh_model(w: np.ndarray, X: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the squared loss of `tanh(X @ w)` and its gradient."""
    predictions = np.tanh(X @ w)
    error = predictions - y
    return error @ error / (2 * len(y)), (error * (1 - predictions**2)) @ X / len(y)


_evaluate_jitted_tanh_model = numba.njit(_evaluate_tanh_model)


def _measure_minimize(case: Case) -> Record:
    """Time mini-batch Adam against a NumPy loop that calls the same objective.

    Both also evaluate the objective and its gradient on all rows, at the final parameters.
    """
    problem = generate_problem(case)
    batch_size = case.batch_size or 32
    learning_rate = 1e-3
    objective = _evaluate_jitted_tanh_model if case.solver == "njit" else _evaluate_tanh_model
    X = problem.X
    y = problem.y
    x0 = np.zeros(problem.column_count)

    def run_numpy_adam() -> tuple[float, np.ndarray]:
        w = x0.copy()
        m = 0.0
        v = 0.0
        t = 0
        rng = np.random.default_rng(0)
        for _ in range(EPOCH_COUNT):
            permutation = rng.permutation(len(y))
            for start in range(0, len(y), batch_size):
                row_indices = permutation[start : start + batch_size]
                t += 1
                g = objective(w, X[row_indices], y[row_indices])[1]
                m = 0.9 * m + 0.1 * g
                v = 0.999 * v + 0.001 * g * g
                w -= learning_rate / (1 - 0.9**t) * m / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        return objective(w, X, y)

    settings = {"data": (X, y), "batch_size": batch_size, "epochs": EPOCH_COUNT}
    settings["optimizer"] = fg.Adam(learning_rate)
    return compare_calls(
        lambda: fg.minimize(objective, x0, gradient=True, **settings), {"NumPy": run_numpy_adam}
    )


FEATURE_BENCHMARKS: dict[str, Callable[[Case], Record]] = {
    "proportions": _measure_proportions,
    "multilabel": _measure_multilabel,
    "table": _measure_table,
    "ids": _measure_fixed_effects,
    "hashed": _measure_hashing,
    "path": _measure_path,
    "bounds": _measure_bounds,
    "penalty_scale": _measure_penalty_scale,
    "summary": _measure_summary,
    "minimize": _measure_minimize,
}
