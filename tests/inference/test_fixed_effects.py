"""Absorbed fixed effects give the standard errors of the regression on their dummy variables."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import fastgd as fg
from bench.harness import measure_peak_bytes
from fastgd.inference.factors import Factor, compute_rank, find_singletons

ROW_COUNT = 1500
EFFECTS = ["worker", "firm"]
FEATURES = ["x", "z", "shift", *EFFECTS]
FAMILIES = {
    "squared": sm.families.Gaussian(),
    "poisson": sm.families.Poisson(),
    "logistic": sm.families.Binomial(),
}
pytestmark = pytest.mark.filterwarnings("ignore:cov_type not fully supported")


@pytest.fixture
def panel():
    """210 workers and 24 firms in two labor markets, so the effects have two components."""
    rng = np.random.default_rng(0)
    worker = np.arange(ROW_COUNT) % 210
    firm = rng.integers(12, size=ROW_COUNT) + 12 * (worker % 2)
    effects = rng.normal(size=210)[worker] / 4 + rng.normal(size=24)[firm] / 4
    x = rng.normal(size=ROW_COUNT) + effects
    score = x / 3 + effects
    return pd.DataFrame(
        {
            "x": x,
            "z": 1e4 + 100 * rng.normal(size=ROW_COUNT),
            "shift": rng.choice(["day", "late", "night"], ROW_COUNT, p=[0.6, 0.2, 0.2]),
            "worker": pd.Categorical(worker),
            "firm": pd.Categorical(firm),
            "week": rng.integers(40, size=ROW_COUNT),
            "weight": rng.integers(1, 4, ROW_COUNT),
            "squared": score + rng.normal(size=ROW_COUNT) * (1 + abs(x)),
            "poisson": rng.poisson(np.exp(1 + score)),
            "logistic": rng.binomial(8, 1 / (1 + np.exp(-score))) / 8,
        }
    )


def build_dummy_design(panel, effects=EFFECTS):
    """Return the listed columns of `panel`, followed by an orthonormal basis of `effects`."""
    dummies = pd.get_dummies(panel[effects].astype("category")).to_numpy(float)
    vectors, singular_values, _ = np.linalg.svd(dummies, full_matrices=False)
    shifts = [panel["shift"] == level for level in ("late", "night")]
    return np.column_stack([panel.x, panel.z - 1e4, *shifts, vectors[:, singular_values > 1e-8]])


def get_std_errors(summary):
    return summary.std_error[~summary.base]


def assert_close(actual, expected, tolerance=3e-4):
    np.testing.assert_allclose(actual, expected, tolerance, 1e-12)


@pytest.mark.parametrize("loss", FAMILIES)
def test_weighted_standard_errors_match_the_dummy_regression(panel, loss):
    X = panel[FEATURES]
    row_arguments = {"y": panel[loss], "sample_weight": panel.weight}
    result = fg.fit(X, loss=loss, **row_arguments)
    model = sm.GLM(panel[loss], build_dummy_design(panel), FAMILIES[loss], var_weights=panel.weight)
    for keywords, expected_keywords in [
        ({}, {}),
        ({"cov": "HC0"}, {"cov_type": "HC0"}),
        ({"cluster": panel.week}, {"cov_type": "cluster", "cov_kwds": {"groups": panel.week}}),
    ]:
        summary = result.summary(X, absorb=EFFECTS, **row_arguments, **keywords)
        expected = model.fit(**expected_keywords)
        has_fixest_factor = not keywords and loss != "squared"
        variance_factor = (ROW_COUNT - 1) / expected.df_resid if has_fixest_factor else 1
        assert_close(get_std_errors(summary), expected.bse[:4] * np.sqrt(variance_factor))
    assert summary.names == ["x", "z", "shift=day", "shift=late", "shift=night"]
    assert summary.df_residual == expected.df_resid == ROW_COUNT - 4 - (210 + 24 - 2)
    assert_close(summary.coef[~summary.base], expected.params[:4], 3e-3)
    assert_close(summary.deviance, expected.deviance)


@pytest.mark.parametrize(
    "keywords",
    [
        {"cov": "HC1"},
        {"cov": "HC3"},
        {"cov": "HC3", "weight_type": "frequency"},
        {"weight_type": "sampling"},
        {"cluster": "worker"},
        {"cluster": ["firm", "week"]},
    ],
    ids=str,
)
def test_absorbing_does_not_change_the_listed_coefficients(panel, keywords):
    table = panel[[*FEATURES, "weight", "squared"]]
    result = fg.fit(table, "squared", sample_weight="weight", crosses=[("firm", "x")])
    actual = result.summary(panel, absorb=EFFECTS, **keywords)
    expected = result.summary(panel, absorb=False, **keywords)
    assert list(actual.absorbed) == [*EFFECTS, "firm:x"]
    assert actual.aliased.tolist() == [True, False, False, False, False]  # The slopes sum to x.
    error_products = np.outer(expected.std_error[1:5], expected.std_error[1:5])
    covariance_errors = actual.covariance[1:, 1:] - expected.covariance[1:5, 1:5]
    assert (abs(covariance_errors) <= 3e-4 * error_products).all()
    for name in ("df_residual", "t_df", "null_deviance", "aic", "cluster_counts"):
        assert_close(getattr(actual, name), getattr(expected, name))


@pytest.fixture
def absorb_workers(monkeypatch):
    """Lower the level count that starts the default absorption to that of the panel's workers."""
    monkeypatch.setattr("fastgd.inference.listing._MAX_LISTED_LEVELS", 209)


def test_fewer_than_400_levels_are_listed_by_default(panel):
    summary = fg.fit(panel[FEATURES], panel.squared).summary(panel, panel.squared)
    assert not summary.absorbed and len(summary.terms["worker"]) == 210


def test_large_columns_are_absorbed_by_default(panel, absorb_workers):
    summary = fg.fit(panel[FEATURES], panel.squared).summary(panel, panel.squared)
    assert summary.absorbed == {"worker": 210}
    assert list(summary.terms) == ["x", "z", "shift", "firm"]
    assert "Fixed effects: worker (210 levels)" in str(pickle.loads(pickle.dumps(summary)))
    # Firms in the other labor market have no contrast with the reference level.
    assert summary.aliased.sum() == 12


@pytest.mark.parametrize("l2", [None, 0])
def test_logit_excludes_a_majority_of_levels_without_events(panel, absorb_workers, l2):
    X = panel[["x", "worker"]]
    y = (panel.squared > 0) & (panel.worker.astype(int) < 70)
    assert "refit with l2=0" in " ".join(fg.fit(X, y, "logistic", l2=1e-3).summary(X, y).notes)
    with pytest.warns(fg.ConvergenceWarning, match="no finite optimum"):
        summary = fg.fit(X, y, "logistic", l2=l2).summary(X, y, cov="HC0")
    has_both_classes = y.groupby(panel.worker).transform("nunique") == 2
    design = pd.get_dummies(X.astype({"worker": str})[has_both_classes], dtype=float)
    expected = sm.GLM(y[has_both_classes], design, FAMILIES["logistic"]).fit(cov_type="HC0")
    assert_close(summary.coef, expected.params["x"])
    assert_close(summary.std_error, expected.bse["x"])


def test_collinear_covariates_are_named(panel):
    rng = np.random.default_rng(1)
    worker_values = rng.normal(size=210)[panel.worker]
    X = panel[FEATURES].assign(
        experience=1000 + worker_values,
        total=panel.z / 7 + rng.normal(size=24)[panel.firm],
        nearly_constant=worker_values + 1e-5 * rng.normal(size=ROW_COUNT),
    )
    summary = fg.fit(X, panel.squared).summary(X, panel.squared, absorb=EFFECTS)
    assert np.array(summary.names)[summary.aliased].tolist() == ["z", "experience", "total"]
    assert "Collinear columns: z, experience, total." in summary.notes[0]
    design = np.c_[1e5 * (X.nearly_constant - worker_values), build_dummy_design(panel)]
    expected = sm.OLS(panel.squared, design).fit()
    assert summary.df_residual == expected.df_resid
    assert_close(summary.std_error[[-1, 0]], expected.bse.iloc[:2] * [1e5, 1])


@pytest.mark.parametrize("keywords", [{}, {"cov": "HC1"}, {"cov": "HC3"}, {"cluster": "worker"}])
def test_singletons_and_separated_levels_do_not_change_standard_errors(panel, keywords):
    extra_rows = panel[:90].assign(
        worker=np.r_[300:360, np.arange(30) % 10 + 400],
        poisson=np.r_[np.full(60, 2), np.zeros(30)],
    )
    extended_panel = pd.concat([extra_rows, panel]).astype({"worker": "category"})
    with pytest.warns(fg.ConvergenceWarning):
        result = fg.fit(extended_panel[[*FEATURES, "poisson"]], "poisson", "poisson")
    actual = result.summary(extended_panel, absorb=EFFECTS, **keywords)
    result = fg.fit(panel[[*FEATURES, "poisson"]], "poisson", "poisson")
    expected = result.summary(panel, absorb=EFFECTS, **keywords)
    assert (actual.singletons, actual.rows) == (60, ROW_COUNT + 60)
    assert (actual.df_residual, actual.clusters) == (expected.df_residual, expected.clusters)
    assert_close(actual.std_error, expected.std_error, 1e-3)


def test_penalized_effects_match_the_dense_posterior(panel):
    result = fg.fit(panel[FEATURES], panel.squared, l2=1e-3)
    actual, expected = (result.summary(panel, panel.squared, absorb=a) for a in (EFFECTS, False))
    assert_close(actual.df_residual, expected.df_residual, 5e-3)
    assert_close(actual.std_error, expected.std_error[:5], 3e-3)


def test_cluster_jackknife_requires_nested_effects(panel):
    result = fg.fit(panel[["x", "z", "shift", "firm"]], panel.squared)
    actual, expected = (
        result.summary(panel, panel.squared, cov="HC3", cluster="firm", absorb=absorb)
        for absorb in ("firm", False)
    )
    assert_close(actual.std_error, expected.std_error[:5])
    with pytest.raises(ValueError, match="nested in the clusters, but 'firm' is not"):
        result.summary(panel, panel.squared, cov="HC3", cluster="week", absorb="firm")


def test_listed_columns_in_one_cluster_or_one_row_are_nan(panel):
    X = panel[FEATURES].assign(treated=(panel.week == 3) * 1.0, outlier=(panel.index == 7) * 1.0)
    result = fg.fit(X, panel.squared)
    clustered = result.summary(X, panel.squared, absorb=EFFECTS, cluster=panel.week)
    robust = result.summary(X, panel.squared, absorb=EFFECTS, cov="robust")
    assert np.flatnonzero(clustered.nested).tolist() == [5, 6]
    assert np.flatnonzero(robust.unit_leverage).tolist() == [6]
    assert np.isnan(robust.std_error).tolist() == robust.unit_leverage.tolist()


def test_summary_is_independent_of_storage_and_threads(panel, tmp_path):
    panel = panel.astype(dict.fromkeys(EFFECTS, str))
    panel.loc[::9, "weight"] = 0
    result = fg.fit(panel[[*FEATURES, "weight", "squared"]], "squared", sample_weight="weight")
    keywords = {"absorb": EFFECTS, "cluster": ["firm", "week"]}
    expected = result.summary(panel, threads=1, **keywords).covariance
    assert np.array_equal(result.summary(panel, threads=3, **keywords).covariance, expected)
    panel.to_parquet(tmp_path / "panel.parquet", row_group_size=400)
    sparse_panel = panel.assign(x=panel.x.astype("Sparse[float]"))
    for X in ([panel[:700], panel[700:]], fg.from_parquet(tmp_path), sparse_panel):
        assert_close(result.summary(X, **keywords).covariance, expected)


def test_sorting_the_rows_by_level_changes_no_standard_error(panel, monkeypatch):
    panel.loc[::9, "weight"] = 0
    result = fg.fit(panel[[*FEATURES, "weight", "squared"]], "squared", sample_weight="weight")
    keywords = {"absorb": "worker", "cluster": ["firm", "week"], "weight_type": "frequency"}
    expected = result.summary(panel, **keywords)
    monkeypatch.setattr("fastgd.inference.absorbed_analysis._MIN_SORTED_COLUMNS", 1)
    assert_close(result.summary(panel, **keywords).std_error, expected.std_error, 1e-7)


def test_memory_is_linear_in_the_level_count():
    rng = np.random.default_rng(0)
    worker = np.arange(24_000) // 3
    X = pd.DataFrame({"x": rng.normal(size=len(worker)), "worker": pd.Categorical(worker)})
    y = X.x + rng.normal(size=len(worker))
    result = fg.fit(X, y)
    demeaned = X.x - X.x.groupby(worker).transform("mean")
    variance = np.sum((y - result.predict(X)) ** 2) / (24_000 - 8000 - 1)
    assert_close(result.summary(X, y).std_error, np.sqrt(variance / np.sum(demeaned**2)))
    assert measure_peak_bytes(lambda: result.summary(X, y)) < 300 * len(worker)
    with pytest.raises(ValueError, match="8,001 coefficients, but the limit is 5,000"):
        result.summary(X, y, absorb=False)


def test_weakly_connected_effects_match_the_dummy_regression(panel):
    # Each worker occurs in two adjacent firms, so the firms form a chain.
    first_firms = panel.worker.astype(int) // 9
    panel["firm"] = pd.Categorical(first_firms + (np.arange(ROW_COUNT) < 210))
    panel["x"] += first_firms**2 / 50
    summary = fg.fit(panel[FEATURES], panel.squared).summary(
        panel, panel.squared, absorb=EFFECTS, cov="HC1"
    )
    expected = sm.OLS(panel.squared, build_dummy_design(panel)).fit(cov_type="HC1")
    assert_close(get_std_errors(summary), expected.bse[:4])


def test_model_with_only_fixed_effects_has_an_empty_table(panel, absorb_workers):
    summary = fg.fit(panel[["worker"]], panel.squared).summary(panel, panel.squared, cluster="week")
    assert summary.names == [] and summary.df_residual == ROW_COUNT - 210
    assert "worker (210 levels)" in str(summary) and summary.to_frame().empty


def test_invalid_absorb_and_mismatched_data_are_rejected(panel, absorb_workers):
    result = fg.fit(panel[FEATURES], panel.squared)
    with pytest.raises(ValueError, match="absorb names 'x', but the model's categorical columns"):
        result.summary(panel, panel.squared, absorb=["x"])
    with pytest.raises(ValueError, match="not the data that was fitted"):
        result.summary(panel, panel.poisson)
    with pytest.raises(ValueError, match="'worker' is absorbed"):
        result.summary(panel, panel.squared).test_terms("worker")


def make_factors(*code_arrays):
    return [
        Factor(f"factor{index}", slice(0, codes.max() + 1), codes.astype(np.uint32))
        for index, codes in enumerate(code_arrays)
    ]


@pytest.mark.parametrize("design", ["disconnected", "nested", "gravity"])
def test_rank_equals_the_rank_of_the_dummy_variables(design):
    rng = np.random.default_rng(0)
    exporter, importer, year = np.indices((5, 6, 4)).reshape(3, -1)
    city = rng.integers(60, size=200)
    code_arrays = {
        "disconnected": rng.integers(90, size=(2, 100)),
        "nested": [city // 20, city, rng.integers(5, size=200), city // 4],
        "gravity": [6 * exporter + importer, 4 * exporter + year, 4 * importer + year],
    }[design]
    dummies = np.hstack([codes[:, None] == np.arange(90) for codes in code_arrays])
    assert compute_rank(make_factors(*code_arrays)) == np.linalg.matrix_rank(dummies * 1.0)


def test_singletons_are_removed_repeatedly_unless_their_frequency_exceeds_one():
    level_codes = np.array([[0, 0, 1, 1, 2, 2], [3, 4, 4, 5, 5, 5]], np.uint32)
    assert find_singletons(level_codes, 6, np.empty(0)).tolist() == [True] * 4 + [False] * 2
    frequencies = np.array([1, 1, 2, 1, 1, 1])
    assert find_singletons(level_codes, 6, frequencies).tolist() == [True] * 2 + [False] * 4
