"""High-cardinality fixed effects: worker-firm panels, nested ids, and slopes per group."""

import functools
import warnings

import numpy as np
import pandas as pd
import pytest

import fastgd as fg
from bench.harness import format_id, measure_min_seconds, select_size, time_call
from bench.test_frames import flights  # noqa: F401

ROW_COUNT = 1_000_000
YEAR_COUNT = 10
ROWS_PER_FIRM = 230
# pyfixest's demeaning methods by panel difficulty. Alternating projections take minutes on "hard".
DEMEANING_METHODS = {"easy": ["projections", "LSMR"], "hard": ["LSMR"]}


def sample_targets(rng, scores, loss):
    if loss == "poisson":
        return rng.poisson(np.exp(scores))
    if loss == "logistic":
        return (scores + rng.logistic(size=len(scores)) > 0) * 1
    return scores + rng.normal(size=len(scores))


def generate_table(rng, ids, loss):
    """Return a table of two numeric columns and `ids`, and a target with an effect for each id."""
    x = rng.normal(size=len(next(iter(ids.values()))))
    scores = 0.3 * x + sum(rng.normal(0, 0.35, codes.max() + 1)[codes] for codes in ids.values())
    categories = {name: pd.Categorical(codes) for name, codes in ids.items()}
    return pd.DataFrame({"x": x, "x2": x * x} | categories), sample_targets(rng, scores, loss)


def generate_panel(row_count, difficulty, loss):
    """Return a worker-firm-year panel and its target.

    If `difficulty` is "easy", each row has a random firm. If it is "hard", only 3% of the rows
    differ from the worker's firm, by at most 5 ids, so the worker-firm graph is weakly connected.
    """
    rng = np.random.default_rng(0)
    firm_count = row_count // ROWS_PER_FIRM
    worker, year = np.divmod(np.arange(row_count), YEAR_COUNT)
    firm = rng.integers(0, firm_count, row_count)
    if difficulty == "hard":
        shifts = (rng.random(row_count) < 0.03) * rng.integers(1, 6, row_count)
        firm = (firm[worker] + shifts) % firm_count
    return generate_table(rng, {"worker": worker, "firm": firm, "year": year}, loss)


def time_fit_and_summary(comparison, X, y, loss="squared", cluster=None):
    """Time `fit` and `summary` together, and return the summary and the call."""

    def fit_and_summarize():
        return fg.fit(X, y, loss).summary(X, y, cluster=cluster)

    with warnings.catch_warnings(action="ignore", category=fg.ConvergenceWarning):
        return comparison.time_fastgd(fit_and_summarize), fit_and_summarize


def time_pyfixest(comparison, X, y, loss, methods, cluster=None, run_once=False):
    """Time pyfixest with all `methods`. Return its first model, or None if it is missing."""
    id_columns = list(X.select_dtypes("category"))
    formula = f"y ~ {' + '.join(X.columns.drop(id_columns))} | {' + '.join(id_columns)}"
    table = X.assign(y=y, **{name: X[name].cat.codes for name in id_columns})

    def fit_pyfixest(method):
        import pyfixest as pf

        settings = {"vcov": {"CRV1": cluster} if cluster else "iid"}
        if method == "LSMR":
            settings["demeaner"] = pf.LsmrDemeaner()
        if loss == "logistic":
            return pf.feglm(formula, table, "logit", **settings)
        return (pf.fepois if loss == "poisson" else pf.feols)(formula, table, **settings)

    models = []
    for method in methods:
        call = functools.partial(fit_pyfixest, method)
        models.append(comparison.time_peer(f"pyfixest {method}", call, run_once))
    return models[0]


def assert_same_estimates(summary, peer_model):
    """Compare the two numeric coefficients of `summary` and their standard errors."""
    if peer_model is not None:
        peer_std_errors = peer_model.se().to_numpy()
        assert (abs(summary.coef[:2] - peer_model.coef().to_numpy()) < 1e-2 * peer_std_errors).all()
        assert summary.std_error[:2] == pytest.approx(peer_std_errors, rel=1e-2)


@pytest.mark.parametrize("difficulty", DEMEANING_METHODS)
@pytest.mark.parametrize("cluster", select_size(["firm"], [None, "firm"]))
def test_panel(comparison, cluster, difficulty):
    """Least squares and standard errors on 1M rows with worker, firm and year fixed effects"""
    X, y = generate_panel(ROW_COUNT, difficulty, "squared")
    summary, fit_and_summarize = time_fit_and_summary(comparison, X, y, cluster=cluster)
    comparison.record_memory(fit_and_summarize, max_bytes=300 * ROW_COUNT)
    methods = DEMEANING_METHODS[difficulty]
    assert_same_estimates(summary, time_pyfixest(comparison, X, y, "squared", methods, cluster))


def test_panel_coefficients(comparison):
    """The least-squares fit of the easy panel, against pyfixest's with its default variance"""
    X, y = generate_panel(ROW_COUNT, "easy", "squared")
    result = comparison.time_fastgd(lambda: fg.fit(X, y))
    peer_model = time_pyfixest(comparison, X, y, "squared", DEMEANING_METHODS["easy"])
    if peer_model is not None:
        assert result.coef[:2] == pytest.approx(peer_model.coef().to_numpy(), abs=1e-6)


def test_shuffled_panel(comparison):
    """Least squares and standard errors on the easy panel, with its rows in random order"""
    X, y = generate_panel(ROW_COUNT, "easy", "squared")
    row_order = np.random.default_rng(1).permutation(ROW_COUNT)
    X = X.iloc[row_order]
    y = y[row_order]
    summary, _ = time_fit_and_summary(comparison, X, y, cluster="worker")
    peer_model = time_pyfixest(comparison, X, y, "squared", ["projections"], "worker")
    assert_same_estimates(summary, peer_model)


@pytest.mark.parametrize("difficulty", select_size(["easy"], list(DEMEANING_METHODS)))
@pytest.mark.parametrize("loss", ["poisson", "logistic"])
@pytest.mark.parametrize("row_count", [select_size(200_000, ROW_COUNT)], ids=format_id)
def test_panel_of_events(comparison, row_count, loss, difficulty):
    """Poisson and logistic panels with separated levels, and clustered standard errors"""
    X, y = generate_panel(row_count, difficulty, loss)
    summary, _ = time_fit_and_summary(comparison, X, y, loss, "firm")
    methods = DEMEANING_METHODS[difficulty]
    peer_model = time_pyfixest(comparison, X, y, loss, methods, "firm", run_once=True)
    assert_same_estimates(summary, peer_model)


def test_flights_with_ids(comparison, flights):  # noqa: F811
    """Least squares and standard errors on nycflights13 with aircraft, route and day effects"""
    table, y = flights
    ids = {"tailnum": table.tailnum, "route": table.route, "day": 31 * table.month + table.day}
    X = table[["dep_delay", "sched_dep_time"]].assign(**ids).astype(dict.fromkeys(ids, "category"))
    summary, _ = time_fit_and_summary(comparison, X, y)
    peer_model = time_pyfixest(comparison, X, y, "squared", DEMEANING_METHODS["easy"])
    assert_same_estimates(summary, peer_model)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("design", ["nested", "slopes"])
def test_passes(comparison, design, loss):
    """Nested ids, and a year slope per group: the maximum passes for `l2` from 0 to 1e-4"""
    rng = np.random.default_rng(0)
    row_count = select_size(200_000, ROW_COUNT)
    city = rng.integers(0, row_count // 150, row_count)
    ids = {"city": city, "region": city // 10, "state": city // 100}
    X, y = generate_table(rng, ids if design == "nested" else {"city": city}, loss)
    crosses = []
    if design == "slopes":
        X["year"] = rng.integers(2000, 2025, row_count)
        crosses = [("city", "year")]
    comparison.time_fastgd(lambda: fg.fit(X, y, loss, l2=0, crosses=crosses))
    results = [fg.fit(X, y, loss, l2=l2, crosses=crosses) for l2 in (0, 1e-10, 1e-7, 1e-4)]
    assert all(result.converged for result in results)
    comparison.record_metrics(passes=max(result.passes for result in results))


@pytest.mark.parametrize("difficulty", DEMEANING_METHODS)
@pytest.mark.parametrize("loss", ["squared", fg.losses.Quantile(0.75)], ids=["squared", "quantile"])
def test_growth(comparison, loss, difficulty):
    """The time for 10x the rows and levels of a panel"""
    row_count = select_size(10_000, 100_000) * (10 if loss == "squared" else 1)
    fit_small = functools.partial(fg.fit, *generate_panel(row_count, difficulty, "squared"), loss)
    X, y = generate_panel(10 * row_count, difficulty, "squared")
    fit_small()  # Compile.
    small_seconds = measure_min_seconds(fit_small, time_call(fit_small)[1])
    result = comparison.time_fastgd(lambda: fg.fit(X, y, loss), run_once=loss != "squared")
    assert result.converged
    growth = comparison.seconds / small_seconds
    comparison.record_metrics(rows=10 * row_count, growth=growth, passes=result.passes)
