"""Weight types, small-sample corrections and undefined standard errors in `Result.summary`."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy
import statsmodels.api as sm
from numpy.testing import assert_allclose

import fastgd as fg

ROW_COUNT = 360
FIRM_COUNT = 30
LOG_LINK = sm.families.links.Log()
pytestmark = pytest.mark.filterwarnings("ignore:cov_type not fully supported")


@pytest.fixture
def panel():
    """30 firms in 6 regions, for 12 months, with targets for several losses."""
    rng = np.random.default_rng(11)
    firm, month = np.divmod(np.arange(ROW_COUNT), 12)
    panel = pd.DataFrame({"firm": firm, "month": month, "region": firm // 5})
    panel["price"] = rng.normal(size=ROW_COUNT) + 20
    panel["weight"] = rng.integers(1, 9, ROW_COUNT)
    mean = np.exp(0.4 * (panel.price - 20) + rng.normal(size=FIRM_COUNT)[firm] / 4)
    panel["real"] = np.log(mean) + rng.normal(size=ROW_COUNT) / np.sqrt(panel.weight)
    panel["rate"] = rng.poisson(mean * panel.weight) / panel.weight
    panel["amount"] = rng.gamma(2 * panel.weight, mean / (2 * panel.weight))
    panel["proportion"] = rng.binomial(panel.weight, mean / (1 + mean)) / panel.weight
    panel["label"] = rng.binomial(1, mean / (4 + mean))
    return panel


def build_design(table, numeric=("price",), categorical=()):
    """Return the numeric columns, an intercept, and one-hot columns without a reference level."""
    one_hot = [pd.get_dummies(table[name], drop_first=True) for name in categorical]
    return np.column_stack([table[list(numeric)], np.ones(len(table)), *one_hot]).astype(float)


def fit_and_summarize(table, columns, target, loss="squared", fit_options=None, **options):
    """Fit `columns`, of which those with integers are categorical, and summarize on `table`."""
    fit_options = fit_options or {}
    categorical = [name for name in columns if table[name].dtype.kind == "i"]
    result = fg.fit(
        table[[*columns, target]], target, loss, categorical=categorical, tol=1e-12, **fit_options
    )
    weights = {name: value for name, value in fit_options.items() if name.endswith("weight")}
    return result.summary(table, target, **weights, **options)


def assert_equal_summaries(actual, expected):
    for name in ("std_error", "p_value", "rows", "deviance", "log_likelihood", "dispersion"):
        assert_allclose(getattr(actual, name), getattr(expected, name), 1e-6, err_msg=name)


def get_undefined_names(summary):
    return np.array(summary.names)[np.isnan(summary.std_error)].tolist()


@pytest.mark.parametrize(
    ("loss", "target", "family"),
    [
        ("squared", "real", sm.families.Gaussian()),
        ("poisson", "rate", sm.families.Poisson()),
        ("gamma", "amount", sm.families.Gamma(LOG_LINK)),
        ("tweedie", "rate", sm.families.Tweedie(LOG_LINK, var_power=1.5)),
        (fg.losses.NegativeBinomial(2.0), "rate", sm.families.NegativeBinomial(alpha=0.5)),
    ],
    ids=["squared", "poisson", "gamma", "tweedie", "negative_binomial"],
)
def test_default_weights_match_statsmodels_variance_weights(panel, loss, target, family):
    weight = panel.weight * (panel.month > 0) / 3
    actual = fit_and_summarize(panel, ["price"], target, loss, {"sample_weight": weight})
    rows = panel[weight > 0]
    model = sm.GLM(rows[target], build_design(rows), family, var_weights=weight[weight > 0])
    expected = model.fit(tol=1e-13)
    assert (actual.rows, actual.df_residual) == (len(rows), len(rows) - 2)
    assert_allclose(actual.covariance, expected.cov_params(), 1e-5)
    assert_allclose([actual.deviance, actual.dispersion], [expected.deviance, expected.scale], 1e-5)
    assert_allclose(actual.null_deviance, expected.null_deviance, 1e-7)
    assert_allclose(actual.log_likelihood, expected.llf, 1e-6)


def test_proportions_with_trials_have_the_binomial_likelihood(panel):
    actual = fit_and_summarize(
        panel, ["price"], "proportion", "logistic", {"sample_weight": panel.weight}
    )
    successes = (panel.proportion * panel.weight).round()
    counts = np.c_[successes, panel.weight - successes]
    expected = sm.GLM(counts, build_design(panel), sm.families.Binomial()).fit()
    assert_allclose(actual.std_error, expected.bse, 1e-5)
    assert_allclose([actual.log_likelihood, actual.aic], [expected.llf, expected.aic], 1e-8)
    assert_allclose(actual.deviance, expected.deviance, 1e-8)


@pytest.mark.parametrize("cov", ["model", "HC0", "HC1", "robust", "HC3"])
def test_weighted_least_squares_matches_statsmodels_at_any_weight_scale(panel, cov):
    cov_type = {"model": "nonrobust", "robust": "HC1"}.get(cov, cov)
    model = sm.WLS(panel.real, build_design(panel, categorical=["month"]), panel.weight)
    expected = model.fit(cov_type=cov_type, use_t=cov != "HC0")
    for scale in (1e-9, 1e6):
        fit_options = {"sample_weight": scale * panel.weight}
        actual = fit_and_summarize(
            panel, ["price", "month"], "real", "squared", fit_options, cov=cov
        )
        assert_allclose(actual.std_error[0], expected.bse.iloc[0], 1e-7)
        assert_allclose(actual.interval[0], expected.conf_int().iloc[0], 1e-7)
        assert_allclose(actual.log_likelihood, expected.llf, 1e-8)


def test_sampling_weights_give_hc1_and_their_scale_changes_nothing(panel):
    small, large = (
        fit_and_summarize(
            panel, ["price"], "rate", "poisson", {"sample_weight": weight}, weight_type="sampling"
        )
        for weight in (panel.weight / panel.weight.sum(), 1e5 * panel.weight)
    )
    model = sm.GLM(panel.rate, build_design(panel), sm.families.Poisson(), var_weights=panel.weight)
    expected = model.fit(cov_type="HC0").cov_params() * ROW_COUNT / (ROW_COUNT - 2)
    assert_allclose(small.covariance, expected, 1e-5)
    assert_equal_summaries(small, large)
    assert "HC1" in small.title


def test_class_weights_are_sampling_weights(panel):
    class_counts = np.bincount(panel.label)
    fit_options = {"sample_weight": 1 / class_counts[panel.label]}
    arguments = panel, ["price"], "label", "logistic"
    actual = fit_and_summarize(*arguments, {"class_weight": "balanced"})
    assert_equal_summaries(
        actual, fit_and_summarize(*arguments, fit_options, weight_type="sampling")
    )
    with pytest.raises(ValueError, match="class_weight gives sampling weights"):
        fit_and_summarize(*arguments, {"class_weight": "balanced"}, cov="model")


@pytest.mark.parametrize("options", [{}, {"cov": "HC3"}, {"cluster": "firm"}], ids=str)
def test_frequency_weights_equal_repeated_rows_under_class_weights(panel, options):
    arguments = ["price"], "label", "logistic"
    fit_options = {"class_weight": {0: 1, 1: 6}}
    expected = fit_and_summarize(
        panel.loc[panel.index.repeat(panel.weight)], *arguments, fit_options, **options
    )
    fit_options["sample_weight"] = panel.weight
    actual = fit_and_summarize(panel, *arguments, fit_options, weight_type="frequency", **options)
    assert_equal_summaries(actual, expected)


@pytest.mark.parametrize("cov", ["HC1", "HC3"])
def test_coefficients_that_depend_on_a_row_of_leverage_one_are_nan(panel, cov):
    panel.loc[7, "month"] = 99
    actual = fit_and_summarize(panel, ["price", "month"], "real", cov=cov)
    assert get_undefined_names(actual) == ["month=99"]
    assert actual.unit_leverage.sum() == 1 and "leverage 1\n" in str(actual)
    rows = panel.drop(index=7)
    expected = sm.OLS(rows.real, build_design(rows, categorical=["month"])).fit(cov_type=cov)
    correction = (ROW_COUNT / len(rows)) ** 0.5 if cov == "HC1" else 1
    assert_allclose(actual.std_error[0], expected.bse.iloc[0] * correction, 1e-7)

    options = {"fit_options": {"base": {"month": 99}}, "cov": cov}
    rebased = fit_and_summarize(panel, ["price", "month"], "real", **options)
    assert get_undefined_names(rebased) == [*(f"month={m}" for m in range(12)), "intercept"]


@pytest.mark.parametrize("options", [{"cov": "robust"}, {"cluster": "firm"}], ids=str)
def test_leverage_one_is_detected_in_a_combination_of_columns(panel, options):
    panel["start"] = np.sin(panel.index)
    panel["end"] = panel.start + (panel.index == 40)
    summary = fit_and_summarize(panel, ["price", "start", "end"], "amount", "gamma", **options)
    assert get_undefined_names(summary) == ["start", "end"]


@pytest.mark.parametrize(
    ("fixed_effects", "cluster", "parameter_count"),
    [
        (["firm"], "firm", 2),
        (["firm"], "region", 2),
        (["firm", "region"], "region", 2),
        (["firm", "month"], "firm", 13),
        (["region"], "firm", 7),
    ],
)
@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
def test_nested_fixed_effects_count_as_one_parameter(
    panel, fixed_effects, cluster, parameter_count
):
    actual = fit_and_summarize(panel, ["price", *fixed_effects], "real", cluster=cluster)
    cluster_count = panel[cluster].nunique()
    model = sm.OLS(panel.real, build_design(panel, categorical=fixed_effects))
    keywords = {"groups": panel[cluster], "use_correction": False}
    variance = model.fit(cov_type="cluster", cov_kwds=keywords).cov_params().iloc[0, 0]
    variance *= cluster_count / (cluster_count - 1)
    variance *= (ROW_COUNT - 1) / (ROW_COUNT - parameter_count)
    assert_allclose(actual.covariance[0, 0], variance, 1e-7)
    assert actual.t_df == cluster_count - 1
    nested_prefixes = ("firm", "intercept", "region") if "firm" in fixed_effects else ()
    names = np.array(actual.names)[~actual.base].tolist()
    assert get_undefined_names(actual) == [n for n in names if n.startswith(nested_prefixes)]


def test_partly_nested_fixed_effects_are_counted_in_full(panel):
    panel.loc[:5, "region"] = 3  # Firm 0 moves.
    fit_options = {"base": {"firm": 0}}
    actual = fit_and_summarize(
        panel, ["price", "firm"], "real", "squared", fit_options, cluster="region"
    )
    model = sm.OLS(panel.real, build_design(panel, categorical=["firm"]))
    expected = model.fit(cov_type="cluster", cov_kwds={"groups": panel.region})
    assert_allclose(actual.std_error[[0, -1]], expected.bse.iloc[:2], 1e-7)
    assert actual.nested.sum() == FIRM_COUNT - 1


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_nested_one_hot_columns_of_an_array_are_fixed_effects(panel, convert):
    X = convert(np.delete(build_design(panel, categorical=["firm"]), 1, axis=1))
    actual = fg.fit(X, panel.real).summary(X, panel.real, cluster=panel.firm)
    expected = fit_and_summarize(panel, ["price", "firm"], "real", cluster="firm")
    assert_allclose(actual.std_error[0], expected.std_error[0], 1e-7)
    assert np.isnan(actual.std_error[1:]).all()


@pytest.mark.parametrize(
    "convert",
    [
        pd.Categorical,
        pd.Index,
        lambda codes: pd.array(codes, "Int64"),
        lambda codes: pd.to_datetime(codes, unit="D", utc=True).tz_convert("Asia/Tokyo"),
        lambda codes: pd.PeriodIndex.from_ordinals(codes, freq="M"),
        lambda codes: pd.cut(codes, FIRM_COUNT),
        lambda codes: pl.Series(codes.astype(str), dtype=pl.Categorical),
        lambda codes: pa.array(codes).dictionary_encode(),
        lambda codes: codes.astype(str).tolist(),
    ],
)
def test_cluster_accepts_any_label_column(panel, convert):
    table = panel[["price", "real"]]
    result = fg.fit(table, "real")
    expected = result.summary(table, cluster=panel.firm)
    for X in (table, [table[:100], table[100:]]):
        actual = result.summary(X, cluster=convert(panel.firm.to_numpy()))
        assert_equal_summaries(actual, expected)


@pytest.mark.parametrize("options", [{"cov": "HC3"}, {"cluster": "region"}], ids=str)
def test_corrections_agree_across_data_sources(panel, options, tmp_path):
    panel.loc[7, "month"] = 99
    panel.loc[7, "weight"] = 1
    table = panel.sample(frac=1, random_state=0, ignore_index=True)
    features = table[["price", "firm", "month", "real", "weight"]]
    result = fg.fit(features, "real", sample_weight="weight", categorical=["firm", "month"])
    options = options | {"weight_type": "frequency"}
    expected = result.summary(table, **options)
    assert "month=99" in get_undefined_names(expected)
    table.to_parquet(tmp_path / "panel.parquet", row_group_size=100)
    chunks = [table[start : start + 50] for start in range(0, ROW_COUNT, 50)]
    for X in (chunks, fg.from_parquet(tmp_path), dd.from_pandas(table, npartitions=3)):
        assert_equal_summaries(result.summary(X, **options), expected)
