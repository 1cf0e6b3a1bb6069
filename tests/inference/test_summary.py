"""`Result.summary` matches statsmodels for every input type, and rejects unsupported models."""

import dataclasses
import math

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy
import statsmodels.api as sm

import fastgd as fg

ROW_COUNT = 600
FAMILIES = sm.families
LOG_LINK = sm.families.links.Log()
COVARIANCE_KINDS = ["model", "robust", "cluster"]
pytestmark = pytest.mark.filterwarnings("ignore:cov_type not fully supported")


@pytest.fixture
def table():
    """Features of very different scales, with target, weight, offset and cluster columns."""
    rng = np.random.default_rng(0)
    firm = rng.integers(40, size=ROW_COUNT)
    table = pd.DataFrame(
        rng.normal(size=(ROW_COUNT, 3)) * [1, 100, 0.01] + [0, 5000, 0], columns=[*"abc"]
    )
    table["plan"] = rng.choice(["basic", "plus", "top"], ROW_COUNT, p=[0.2, 0.5, 0.3])
    table["firm"] = firm
    table["w"] = rng.integers(0, 4, ROW_COUNT)
    table["log_years"] = np.sort(rng.normal(size=ROW_COUNT) / 2)
    score = 0.5 * table.a + 20 * table.c + table.log_years + rng.normal(size=40)[firm] / 3
    mean = np.exp(score)
    table["real"] = score + rng.normal(size=ROW_COUNT) * (1 + abs(table.a))
    table["count"] = rng.poisson(mean)
    table["amount"] = rng.gamma(2, mean / 2)
    table["cost"] = rng.gamma(2 * table["count"])
    table["label"], table["proportion"] = (rng.binomial(n, mean / (1 + mean)) / n for n in (1, 5))
    return table


def get_covariance_keywords(kind, cluster):
    """Return the keywords of `summary` and of statsmodels for the covariance `kind`."""
    return {
        "model": ({}, {}),
        "robust": ({"cov": "HC0"}, {"cov_type": "HC0"}),
        "cluster": ({"cluster": cluster}, {"cov_type": "cluster", "cov_kwds": {"groups": cluster}}),
    }[kind]


def append_constant(X):
    return np.c_[X, np.ones(len(X))]


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, tolerance, 1e-12)


def assert_same_summary(actual, expected):
    assert actual.names == expected.names
    for name in ("std_error", "deviance", "null_deviance", "dispersion", "aic", "df_residual"):
        assert_close(getattr(actual, name), getattr(expected, name), 1e-7)


@pytest.mark.parametrize("kind", COVARIANCE_KINDS)
@pytest.mark.parametrize(
    ("loss", "target", "family"),
    [
        ("squared", "real", FAMILIES.Gaussian()),
        ("logistic", "label", FAMILIES.Binomial()),
        ("logistic", "proportion", FAMILIES.Binomial()),
        ("poisson", "count", FAMILIES.Poisson()),
        ("gamma", "amount", FAMILIES.Gamma(LOG_LINK)),
        ("tweedie", "cost", FAMILIES.Tweedie(LOG_LINK, var_power=1.5)),
        (fg.losses.NegativeBinomial(2.0), "count", FAMILIES.NegativeBinomial(alpha=0.5)),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_glms_match_statsmodels_on_repeated_rows(table, loss, target, family, kind):
    X = table[[*"abc"]].to_numpy().copy()
    y = table[target]
    row_arguments = {"sample_weight": table.w, "offset": table.log_years}
    actual = fg.fit(X, y, loss, tol=1e-12, **row_arguments).summary(
        X,
        y,
        **row_arguments,
        weight_type="frequency",
        **get_covariance_keywords(kind, table.firm)[0],
    )
    repeated_rows = table.loc[table.index.repeat(table.w)]
    model = sm.GLM(
        repeated_rows[target],
        append_constant(repeated_rows[[*"abc"]]),
        family,
        offset=repeated_rows.log_years,
    )
    expected = model.fit(
        tol=1e-13,
        use_t=loss == "squared" and kind != "robust",
        **get_covariance_keywords(kind, repeated_rows.firm)[1],
    )
    assert actual.names == ["x0", "x1", "x2", "intercept"]
    assert_close(actual.coef, expected.params)
    assert_close(actual.covariance, expected.cov_params())
    assert_close(actual.p_value, expected.pvalues)
    assert_close(actual.interval, expected.conf_int())
    assert_close(
        [actual.deviance, actual.null_deviance], [expected.deviance, expected.null_deviance], 1e-8
    )
    assert_close([actual.dispersion, actual.aic], [expected.scale, expected.aic], 1e-5)


@pytest.mark.parametrize("kind", COVARIANCE_KINDS)
def test_longley_equals_statsmodels(kind):
    longley = sm.datasets.longley.load()
    X = longley.exog.to_numpy().copy()
    y = longley.endog
    pairs = np.arange(16) // 2
    actual = fg.fit(X, y).summary(X, y, level=0.9, **get_covariance_keywords(kind, pairs)[0])
    expected = sm.OLS(y, append_constant(X)).fit(
        "qr", use_t=kind != "robust", **get_covariance_keywords(kind, pairs)[1]
    )
    assert_close(actual.std_error, expected.bse)
    assert_close(actual.p_value, expected.pvalues)
    assert_close(actual.interval, expected.conf_int(0.1))
    assert_close(actual.aic, expected.aic)


@pytest.mark.parametrize("kind", COVARIANCE_KINDS)
@pytest.mark.parametrize("time_scale", [1e5, 1e8])
def test_collinear_timestamps_match_reparameterized_covariance(table, kind, time_scale):
    start = 1.7e9 + (time_scale * table.a).round()
    duration = (1000 * table.c).round()
    X = np.c_[start, start + duration]
    y = table.real
    actual = fg.fit(X, y).summary(X, y, **get_covariance_keywords(kind, table.firm)[0])
    scaled_design = append_constant(np.c_[(start - 1.7e9) / time_scale, duration])
    expected = sm.OLS(y, scaled_design).fit(**get_covariance_keywords(kind, table.firm)[1])
    transform = np.array([[1 / time_scale, -1, 0], [0, 1, 0], [-1.7e9 / time_scale, 0, 1]])
    assert not actual.aliased.any()
    assert_close(actual.covariance, transform @ expected.cov_params().to_numpy() @ transform.T)


@pytest.mark.parametrize("kind", COVARIANCE_KINDS)
@pytest.mark.parametrize("categorical", [[], ["firm"]])
def test_standard_errors_are_relative_to_reference_levels(table, kind, categorical):
    table = table[["a", "b", "plan", "real", *categorical]].assign(day=np.arange(ROW_COUNT) % 70)
    features = table.drop(columns="day")
    result = fg.fit(features, "real", categorical=categorical)
    keywords = get_covariance_keywords(kind, "day")[0]
    actual = result.summary(table, "real", **keywords).to_frame()
    assert actual.loc["plan=plus", ["coef", "std_error", "base"]].tolist() == [0, 0, True]
    assert actual.base.sum() == 1 + len(categorical) and not actual.aliased.any()
    columns = pd.get_dummies(features, prefix_sep="=", columns=["plan", *categorical], dtype=float)
    columns = columns.assign(intercept=1.0)[actual.index[~actual.base]]
    expected = sm.OLS(table.real, columns).fit(**get_covariance_keywords(kind, table.day)[1])
    assert_close(actual.std_error[~actual.base], expected.bse)


@pytest.mark.parametrize("kind", COVARIANCE_KINDS)
def test_aliased_columns_are_flagged_and_other_standard_errors_are_unchanged(table, kind):
    X = np.c_[table.a, table.b, table.c, table.a - 3 * table.c, np.full(ROW_COUNT, 7)]
    y = table.real
    actual = fg.fit(X, y).summary(X, y, **get_covariance_keywords(kind, table.firm)[0])
    expected = sm.OLS(y, append_constant(X[:, :3])).fit(
        **get_covariance_keywords(kind, table.firm)[1]
    )
    assert actual.aliased.tolist() == [True, False, True, True, True, False]
    assert np.isnan(actual.std_error[actual.aliased]).all() and str(actual).count(" aliased\n") == 4
    assert_close(actual.std_error[[1, 5]], expected.bse.iloc[[1, 3]])
    assert_close([actual.aic, actual.df_residual], [expected.aic, expected.df_resid])


def test_intercept_is_listed_only_if_fitted_even_when_zero(X, y):
    actual = fg.fit(X + 3, y, intercept=False).summary(X + 3, y)
    assert actual.names == ["x0", "x1", "x2"]
    assert_close(actual.std_error, sm.OLS(y, X + 3).fit().bse)
    X = np.array([[-1.0], [1], [-1], [1]])
    y = [-1.0, 1, -2, 2]
    assert_close(fg.fit(X, y).summary(X, y).std_error, [8**-0.5] * 2)


class PassCounter:
    def __init__(self, chunks):
        self.chunks = chunks
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(self.chunks)


@pytest.mark.parametrize("kind", COVARIANCE_KINDS)
def test_summary_is_independent_of_storage_and_reads_chunks_twice(table, kind, tmp_path):
    table = table[["a", "b", "plan", "count", "w", "log_years", "firm"]].sort_values("b")
    table = table.assign(firm="firm " + table.firm.astype(str)).reset_index(drop=True)
    table.loc[:99, "w"] = 0
    result = fg.fit(
        table.drop(columns="firm"), "count", "poisson", sample_weight="w", offset="log_years"
    )
    column_keywords = {"y": "count", "sample_weight": "w"}
    column_keywords |= {"cluster": "firm"} if kind == "cluster" else {"cov": kind}
    expected = result.summary(table, **column_keywords)
    table.to_parquet(tmp_path / "rows.parquet", row_group_size=200)
    chunks = PassCounter(
        [table[start_row : start_row + 100] for start_row in range(0, ROW_COUNT + 1, 100)]
    )
    for X in (chunks, fg.from_parquet(tmp_path), dd.from_pandas(table, npartitions=3)):
        assert_same_summary(result.summary(X, **column_keywords), expected)
        if kind == "cluster":
            array_keywords = column_keywords | {"cluster": table.firm.to_numpy()}
            assert_same_summary(result.summary(X, **array_keywords), expected)
    assert chunks.passes == (4 if kind == "cluster" else 2)


def test_summary_supports_sparse_chunks_with_balanced_class_weight(X, c):
    X = np.c_[X[:, :2] * (X[:, :2] > 0), X[:, 2] + 1e6]
    row_arguments = {"class_weight": "balanced", "cluster": np.arange(len(X)) % 33}
    result = fg.fit(X, c, "logistic", class_weight="balanced")
    expected = result.summary(X, c, **row_arguments)
    sparse = scipy.sparse.csr_array(X)
    assert_same_summary(result.summary(sparse, c, **row_arguments), expected)
    chunks = [(sparse[:50], c[:50]), (X[50:], c[50:])]
    assert_same_summary(result.summary(chunks, **row_arguments), expected)


def test_l2_penalty_is_included_in_covariance_and_noted(X, y):
    result = fg.fit(X, y, l2=0.3, penalty_scale=[1, 2, 0])
    Z = append_constant(X)
    residuals = y - result.predict(X)
    inverse = np.linalg.inv(Z.T @ Z + len(X) * 0.3 * np.diag([1, 4, 0, 0]))
    variance = residuals @ residuals / (len(X) - np.trace(inverse @ Z.T @ Z))
    model = result.summary(X, y)
    robust = result.summary(X, y, cov="HC0")
    assert_close(model.covariance, variance * inverse)
    assert_close(robust.covariance, inverse @ (Z.T * residuals**2) @ Z @ inverse)
    assert "posterior" in model.notes[0] and "not their bias" in robust.notes[0]


@pytest.mark.parametrize("kind", ["robust", "cluster"])
def test_weak_penalty_preserves_standard_errors_of_level_contrasts(table, kind):
    X = table[["a", "plan"]]
    keywords = get_covariance_keywords(kind, table.firm)[0]
    penalized, unpenalized = (
        fg.fit(X, table.real, l2=l2).summary(X, table.real, **keywords) for l2 in (1e-9, 0)
    )
    contrast = np.array([0, 1, -1, 0, 0])
    assert_close(contrast @ penalized.covariance @ contrast, unpenalized.std_error[1] ** 2)
    centering = np.eye(3) - 1 / 3  # Under L2, the levels' coefficients sum to 0.
    assert_close(
        penalized.covariance[1:4, 1:4], centering @ unpenalized.covariance[1:4, 1:4] @ centering
    )


def test_separable_data_is_summarized_under_automatic_penalty(X):
    with pytest.warns(fg.ConvergenceWarning):
        result = fg.fit(X, X[:, 0] > 0, "logistic")
    summary = result.summary(X, X[:, 0] > 0)
    assert np.isfinite(summary.std_error).all() and f"l2={result.l2:.3g}" in summary.notes[0]


def test_non_likelihood_loss_supports_only_robust_covariance(X, y):
    result = fg.fit(X, y, fg.losses.Huber(0.1))
    Z = append_constant(X)
    residuals = y - result.predict(X)
    inverse = np.linalg.inv((Z.T * (abs(residuals) <= 0.1)) @ Z)
    summary = result.summary(X, y)
    sandwich = inverse @ (Z.T * residuals.clip(-0.1, 0.1) ** 2) @ Z @ inverse
    assert_close(summary.covariance, sandwich * len(X) / (len(X) - 4))
    assert "robust" in summary.title and math.isnan(summary.aic) and "AIC" not in str(summary)
    with pytest.raises(ValueError, match="not a likelihood"):
        result.summary(X, y, cov="model")


def test_result_without_recorded_penalty_is_accepted_only_if_unpenalized(X, y, tmp_path):
    missing_fields = dict.fromkeys(["l1", "l2", "has_intercept"])
    result = fg.fit(X, y, bounds=(-9, 9))
    result.save(tmp_path / "model")
    for restored in (fg.load(tmp_path / "model"), dataclasses.replace(result, **missing_fields)):
        assert_same_summary(restored.summary(X, y), result.summary(X, y))
    with pytest.raises(ValueError, match="does not record its penalty"):
        dataclasses.replace(fg.fit(X, y, l2=0.01), **missing_fields).summary(X, y)


def test_models_without_valid_standard_errors_are_rejected(X, y, c):
    fitted = fg.fit(X, y)
    results_by_reason = {
        "L1 penalty": fg.fit(X, y, l1=0.01),
        "'x1' is at one of its bounds": fg.fit(X, y, bounds=(0, None)),
        "fitted with penalty=": dataclasses.replace(fitted, l1=None, l2=None),
        "not converged": fg.fit(X, y, optimizer=fg.Adam()),
        "nonsmooth": dataclasses.replace(fitted, loss=fg.losses.Quantile()),
        "limit is 5,000": dataclasses.replace(fitted, coef=np.zeros(5001)),
        "several targets": fg.fit(X, np.c_[y, y]),
        "multi-label": fg.fit(X, np.c_[c, 1 - c], "logistic"),
        "one-versus-rest": dataclasses.replace(
            fitted, loss=fg.losses.SquaredHinge(), classes=np.arange(3)
        ),
        "not at the optimum": dataclasses.replace(fg.fit(X, y, bounds=(0, None)), at_bounds=None),
    }
    for reason, result in results_by_reason.items():
        with pytest.raises(ValueError, match=reason):
            result.summary(X, y)


def test_mismatched_data_and_invalid_arguments_are_rejected(X, y):
    result = fg.fit(X, y)
    row_indices = np.arange(len(X))
    for reason, arguments in [
        ("not the data that was fitted", {"X": X[:150], "y": y[:150]}),
        ("not the data that was fitted", {"X": X[:, ::-1]}),
        ("not the data that was fitted", {"sample_weight": 1 + row_indices % 2}),
        ("not the data that was fitted", {"offset": np.full(len(X), 1e99)}),
        ("2 columns", {"X": X[:, :2]}),
        ("no degrees of freedom", {"sample_weight": 1 / len(X), "weight_type": "frequency"}),
        ("cov must be", {"cov": "HC4"}),
        ("weight_type must be", {"weight_type": "analytic"}),
        ("sampling.*omit cov=.model", {"weight_type": "sampling", "cov": "model"}),
        ("level", {"level": 95}),
        ("omit cov='model'", {"cov": "model", "cluster": row_indices}),
        ("only one label", {"cluster": 0 * row_indices}),
        ("cluster", {"cluster": row_indices[1:]}),
        ("cluster", {"cluster": 3}),
        ("one label for each", {"cluster": np.c_[row_indices, row_indices][1:]}),
        ("cluster.*missing", {"cluster": np.where(row_indices == 5, np.nan, row_indices)}),
        ("200 rows, but cluster has 150", {"X": [(X, y)], "y": None, "cluster": row_indices[:150]}),
    ]:
        with pytest.raises(ValueError, match=reason):
            result.summary(**{"X": X, "y": y} | arguments)
    with pytest.raises(TypeError, match="only once"):
        result.summary(iter([(X, y)]))


def test_text_and_html_show_the_table_and_its_notes(table):
    table = table[["a", "plan", "real"]].rename(columns={"a": "a<b"})
    summary = fg.fit(table, "real").summary(table, "real", cluster="plan")
    lines = [line.split() for line in str(summary).splitlines()]
    assert ["plan=plus", "0", "base"] in lines
    assert lines[3][0] == "a<b"
    printed = [summary.coef[0], summary.std_error[0], *summary.interval[0]]
    assert_close([float(lines[3][k]) for k in (1, 2, 5, 6)], printed, 1e-3)
    assert "only 3 clusters" in str(summary) and "null deviance" in str(summary)
    assert "<th>a&lt;b</th>" in summary._repr_html_() and "3 clusters" in summary._repr_html_()


def test_long_table_is_truncated_only_by_repr():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 70))
    y = rng.normal(size=200)
    summary = fg.fit(X, y).summary(X, y)
    assert "x35 " in str(summary) and "x35 " not in repr(summary)
    assert "(11 more)" in repr(summary) and "intercept" in repr(summary)
