"""Solvers of other libraries, configured to minimize the objective of a `Problem`."""

import pkgutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import scipy
from sklearn import linear_model, svm

from bench import external_peers
from bench.harness import CORE_COUNT, PEER_TIMEOUT
from bench.problem import Problem

ITERATION_COUNTS = tuple(2**power for power in range(18))
# On wide data, Newton-CG iterations after convergence are expensive, so these increase by 1.
_FINE_ITERATION_COUNTS = (*range(1, 12), *ITERATION_COUNTS[4:])
_TOLERANCES = tuple(float(f"{10 ** (-exponent / 2):.0e}") for exponent in range(1, 25))
_DIRECT_SOLVER_SETTINGS = ("its defaults",)
_EXTERNAL_MODULE_PREFIXES = ("glum:", "snapml:")  # These may run in a second interpreter.
_MIN_TOLERANCE = 1e-12  # With this tolerance, only the iteration limit stops a solver.
_MAX_NEWTON_PARAMETERS = 2500  # Above this, one Hessian costs more than another solver's fit.


@dataclass(frozen=True)
class Peer:
    """A solver, and its settings in order of increasing accuracy."""

    name: str
    fit: Callable[[Any], Any]  # Maps a setting to a model with `coef_` and `intercept_`.
    settings: Sequence[Any] = ITERATION_COUNTS


def list_peers(problem: Problem, timeout: float = PEER_TIMEOUT) -> list[Peer]:
    """Return the solvers that support `problem`, the probably fastest first."""
    if problem.loss in ("quantile", "epsilon_insensitive", "hinge"):
        return list(_list_nonsmooth_peers(problem, timeout))
    return list(_list_l1_peers(problem) if problem.l1 else _list_smooth_peers(problem))


def _list_smooth_peers(problem: Problem) -> Iterator[Peer]:
    is_hessian_small = problem.column_count * problem.output_count <= _MAX_NEWTON_PARAMETERS
    newton_solvers = ["newton-cholesky"] if is_hessian_small else []
    coordinate_peers = []
    if problem.l2:
        coordinate_peers = [*_list_snap_ml_peers(problem), *_list_liblinear_peers(problem)]
    if problem.is_sparse:
        yield from coordinate_peers
    if problem.loss == "squared":
        yield from _list_ridge_peers(problem)
    elif problem.loss == "logistic":
        if problem.is_sparse:
            solvers = ["newton-cg", *newton_solvers, "saga", "lbfgs"]
        else:
            solvers = [*newton_solvers, "newton-cg", "lbfgs"]
        yield from (_create_logistic_peer(problem, solver) for solver in solvers)
    elif hasattr(problem.loss_function, "power") and problem.output_count == 1:
        options = {"power": problem.loss_function.power, "link": "log", "alpha": problem.l2}
        model_class = linear_model.TweedieRegressor
        for solver in [*newton_solvers, "lbfgs"]:
            name = f"scikit-learn {solver}"
            yield _create_iterative_peer(name, model_class, problem, solver=solver, **options)
    if is_hessian_small:
        yield from _list_glum_peers(problem)
    if not problem.is_sparse:
        yield from coordinate_peers


def _list_l1_peers(problem: Problem) -> Iterator[Peer]:
    penalty = _convert_penalty(problem)
    if problem.loss == "squared":
        use_gram = not problem.is_sparse and problem.row_count > problem.column_count
        options = penalty | {"precompute": use_gram, "max_iter": 100_000}
        yield Peer(
            "scikit-learn coordinate descent",
            lambda tol: linear_model.ElasticNet(tol=tol, **options).fit(problem.X, problem.y),
            _TOLERANCES,
        )
    is_hessian_small = problem.column_count <= _MAX_NEWTON_PARAMETERS
    if problem.loss == "logistic":
        if is_hessian_small:
            yield _create_logistic_peer(problem, "newton-cd-gram")
        yield _create_logistic_peer(problem, "newton-cd")
    if is_hessian_small:
        yield from _list_glum_peers(problem)
    if not problem.l2:
        yield from _list_liblinear_peers(problem)
    if problem.loss == "logistic":
        yield _create_logistic_peer(problem, "saga")
    if problem.loss in ("squared", "logistic") and problem.output_count == 1:
        class_name = "ElasticNet" if problem.loss == "squared" else "SparseLogisticRegression"
        # With skglm's default `max_epochs`, one iteration on raw dense columns takes minutes.
        max_epochs = 100 if problem.loss == "squared" else 5
        yield _create_iterative_peer(
            "skglm", f"skglm:{class_name}", problem, max_epochs=max_epochs, **penalty
        )


def _list_nonsmooth_peers(problem: Problem, timeout: float) -> Iterator[Peer]:
    if problem.loss != "quantile" and problem.l2 and not problem.l1:
        yield from _list_liblinear_peers(problem)
    if problem.loss == "quantile" and problem.output_count == 1 and not problem.l2:
        if not (problem.l1 or problem.is_sparse):
            yield _create_frisch_newton_peer(problem)
            yield _create_irls_peer(problem)
        for solver in "highs-ipm", "highs":
            yield _create_highs_peer(problem, solver, timeout)


def _create_iterative_peer(
    name: str,
    model_class: type | str,
    problem: Problem,
    tolerance_keyword: str = "tol",
    **options: Any,
) -> Peer:
    """Return a peer whose setting is `max_iter`.

    For an optional dependency, `model_class` is a "module:Class" string, resolved at fit time.
    """

    def fit_model(max_iter: int) -> Any:
        all_options = {"max_iter": max_iter, tolerance_keyword: _MIN_TOLERANCE, **options}
        is_lazy = isinstance(model_class, str)
        if is_lazy and model_class.startswith(_EXTERNAL_MODULE_PREFIXES):
            return external_peers.fit_estimator(model_class, all_options, problem.X, problem.y)
        constructor = pkgutil.resolve_name(model_class) if is_lazy else model_class
        return constructor(**all_options).fit(problem.X, problem.y)

    return Peer(name, fit_model)


def _convert_penalty(problem: Problem) -> dict[str, float]:
    """Return `problem.l1` and `problem.l2` as scikit-learn's `alpha` and `l1_ratio`."""
    alpha = problem.l1 + problem.l2
    return {"alpha": alpha, "l1_ratio": problem.l1 / alpha if alpha else 0.0}


def _compute_inverse_penalty(problem: Problem) -> float:
    """Return LIBLINEAR's parameter C."""
    alpha = problem.l1 + problem.l2
    return 1 / (alpha * problem.row_count) if alpha else np.inf


def _list_ridge_peers(problem: Problem) -> Iterator[Peer]:
    alpha = problem.l2 * problem.row_count
    if not problem.is_sparse and min(problem.X.shape) <= 2 * _MAX_NEWTON_PARAMETERS:
        ridge = linear_model.Ridge(alpha, solver="cholesky")
        name = "scikit-learn cholesky"
        yield Peer(name, lambda _: ridge.fit(problem.X, problem.y), _DIRECT_SOLVER_SETTINGS)
    for solver in "lsqr", "sparse_cg":
        name = f"scikit-learn {solver}"
        yield _create_iterative_peer(name, linear_model.Ridge, problem, alpha=alpha, solver=solver)


def _create_logistic_peer(problem: Problem, solver: str) -> Peer:
    options = _convert_penalty(problem) | {"solver": solver, "random_state": 0}
    options["alpha"] *= problem.row_count
    name = f"scikit-learn {solver}"
    peer = _create_iterative_peer(name, linear_model.LogisticRegression, problem, **options)
    if solver == "newton-cg" and problem.is_sparse:
        return replace(peer, settings=_FINE_ITERATION_COUNTS)
    return peer


def _list_glum_peers(problem: Problem) -> Iterator[Peer]:
    family = {"squared": "normal", "logistic": "binomial"}.get(problem.loss)
    options = _convert_penalty(problem)
    if hasattr(problem.loss_function, "power"):
        family = f"tweedie ({problem.loss_function.power})"
        options["link"] = "log"
    if family and problem.output_count == 1:
        model_class = external_peers.GLUM_CLASS_NAME
        yield _create_iterative_peer(
            "glum", model_class, problem, "gradient_tol", family=family, **options
        )


def _list_liblinear_peers(problem: Problem) -> Iterator[Peer]:
    options: dict[str, Any] = {"C": _compute_inverse_penalty(problem), "random_state": 0}
    if problem.loss == "logistic" and problem.output_count == 1:
        model_class = linear_model.LogisticRegression
        options |= {"solver": "liblinear", "l1_ratio": float(problem.l1 > 0)}
    elif problem.loss in ("hinge", "squared_hinge"):
        model_class = svm.LinearSVC
        options |= {"loss": problem.loss, "penalty": "l1" if problem.l1 else "l2"}
    elif problem.loss == "epsilon_insensitive" and problem.output_count == 1:
        model_class = svm.LinearSVR
        options["epsilon"] = problem.loss_function.epsilon
    else:
        return
    if not problem.is_nonsmooth:
        yield _create_iterative_peer(
            "liblinear primal", model_class, problem, dual=False, intercept_scaling=10, **options
        )
    if problem.is_nonsmooth or (problem.is_sparse and not problem.l1):
        yield from _list_dual_peers("liblinear dual", model_class, problem, dual=True, **options)


def _list_intercept_scales(problem: Problem) -> tuple[float, ...]:
    """Return the values of `intercept_scaling` to try for `problem`.

    Dual solvers penalize the intercept. A larger scaling reduces that bias but slows convergence.
    """
    return (1.0, 3.0, 10.0) if problem.is_sparse or problem.is_nonsmooth else (3.0,)


def _list_dual_peers(
    name: str, model_class: type | str, problem: Problem, **options: Any
) -> Iterator[Peer]:
    """Yield one peer per `intercept_scaling`."""
    for scale in _list_intercept_scales(problem):
        full_name = f"{name} (intercept x{scale:g})"
        yield _create_iterative_peer(
            full_name, model_class, problem, intercept_scaling=scale, **options
        )


def _list_snap_ml_peers(problem: Problem) -> Iterator[Peer]:
    class_name = {"squared": "LinearRegression", "logistic": "LogisticRegression"}.get(problem.loss)
    if class_name and problem.output_count == 1:
        if problem.is_sparse:
            problem = replace(problem, X=scipy.sparse.csr_matrix(problem.X))
        options = {"regularizer": problem.l2 * problem.row_count, "n_jobs": CORE_COUNT}
        options |= {"fit_intercept": True, "random_state": 0}
        peers = _list_dual_peers("Snap ML", f"snapml:{class_name}", problem, **options)
        yield from map(_scale_intercept, peers, _list_intercept_scales(problem), strict=True)


def _scale_intercept(peer: Peer, scale: float) -> Peer:
    """Return `peer` with Snap ML's `intercept_`, the coefficient of a column of `scale`, scaled."""

    def fit_model(max_iter: int) -> SimpleNamespace:
        model = peer.fit(max_iter)
        return SimpleNamespace(coef_=model.coef_, intercept_=model.intercept_ * scale)

    return replace(peer, fit=fit_model)


def _create_frisch_newton_peer(problem: Problem) -> Peer:
    names = [f"x{j}" for j in range(problem.column_count)]
    table = pd.DataFrame(problem.X, columns=names).assign(y=problem.y)
    options = {"quantile": problem.loss_function.q, "vcov": "iid", "copy_data": False}

    def fit_model(tol: float) -> SimpleNamespace:
        import pyfixest

        coef = pyfixest.quantreg(f"y ~ {' + '.join(names)}", table, tol=tol, **options).coef()
        slopes = coef.reindex(names, fill_value=0).to_numpy()  # pyfixest drops collinear columns.
        return SimpleNamespace(coef_=slopes, intercept_=coef["Intercept"])

    return Peer("pyfixest Frisch-Newton", fit_model, _TOLERANCES)


def _create_irls_peer(problem: Problem) -> Peer:
    """Return quantile regression by iteratively reweighted least squares."""
    X = np.c_[problem.X, np.ones(problem.row_count)]

    def fit_model(max_iter: int) -> SimpleNamespace:
        from statsmodels.regression.quantile_regression import QuantReg

        with warnings.catch_warnings(action="ignore"):  # The import re-enables warnings.
            w = QuantReg(problem.y, X).fit(problem.loss_function.q, "iid", max_iter=max_iter).params
        return SimpleNamespace(coef_=w[:-1], intercept_=w[-1])

    return Peer("statsmodels QuantReg", fit_model)


def _create_highs_peer(problem: Problem, solver: str, timeout: float) -> Peer:
    """Return quantile regression by linear programming, limited to `timeout` seconds."""

    def fit_model(_: str) -> Any:
        options = {"alpha": problem.l1, "solver": solver, "solver_options": {"time_limit": timeout}}
        try:
            model = linear_model.QuantileRegressor(quantile=problem.loss_function.q, **options)
            return model.fit(problem.X, problem.y)
        except TypeError:  # Raised if HiGHS times out without a solution.
            return SimpleNamespace(coef_=np.zeros(problem.column_count), intercept_=0.0)

    return Peer(f"QuantileRegressor {solver}", fit_model, _DIRECT_SOLVER_SETTINGS)


def create_lbfgs_peer(problem: Problem) -> Peer:
    """Return SciPy's L-BFGS on the NumPy objective, for losses that no library implements."""

    def fit_model(max_iter: int) -> SimpleNamespace:
        x0 = np.zeros((problem.column_count + 1) * problem.output_count)
        options = {"maxiter": max_iter, "ftol": 0, "gtol": 0}
        w = scipy.optimize.minimize(
            problem.compute_objective_and_gradient, x0, jac=True, method="L-BFGS-B", options=options
        ).x.reshape(problem.column_count + 1, -1)
        return SimpleNamespace(coef_=w[:-1].T, intercept_=w[-1])

    return Peer("SciPy L-BFGS", fit_model)
