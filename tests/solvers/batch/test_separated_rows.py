"""Separated rows change no coefficient that the other rows determine."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import fastgd as fg
from fastgd.errors import SEPARATED_REASON
from fastgd.solvers.batch import unidentified

ROW_COUNT = 400


def fit_separated(*args, match="maximum-likelihood", **settings):
    with pytest.warns(fg.ConvergenceWarning, match=match):
        return fg.fit(*args, **settings)


def make_table(loss, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.normal(size=ROW_COUNT)})
    table["shop"] = rng.choice(list("abc"), ROW_COUNT, p=[0.2, 0.5, 0.3])
    table["day"] = rng.choice(["mon", "tue"], ROW_COUNT, p=[0.6, 0.4])
    score = 0.5 * table.x + 0.4 * (table.shop == "a")
    table["y"] = rng.poisson(np.exp(score))
    if loss in ("logistic", "softmax"):
        table["y"] = table.y.clip(upper=1 if loss == "logistic" else 2)
    return table.assign(w=rng.integers(1, 4, ROW_COUNT), o=rng.normal(0, 0.2, ROW_COUNT))


def append_rows(table, row_count, **values):
    return pd.concat([table, table[:row_count].assign(**values)], ignore_index=True)


def assert_same_estimates(actual, expected):
    indices = [actual.features.index(name) for name in expected.features]
    assert (actual.converged, actual.stop_reason) == (False, SEPARATED_REASON)
    assert_allclose(actual.coef[indices], expected.coef, atol=1e-6)
    assert_allclose(actual.intercept, expected.intercept, atol=1e-6)


def get_names(result, indices):
    return [result.features[j] for j in indices]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("row_count", [3, ROW_COUNT], ids=["rare", "most common"])
@pytest.mark.parametrize("loss", ["poisson", "logistic", "softmax"])
def test_separated_level_preserves_estimates_and_base_levels(loss, row_count, is_streamed):
    table = make_table(loss)
    extended = append_rows(table, row_count, shop="z", day="tue", y=0)
    settings = {"loss": loss.replace("softmax", "logistic"), "sample_weight": "w", "offset": "o"}
    data = [extended[:150], extended[150:400], extended[400:]] if is_streamed else extended
    result = fit_separated(data, "y", cache_bytes=0, **settings)
    assert_same_estimates(result, fg.fit(table, "y", **settings))
    assert get_names(result, result.separated) == ["shop=z"]
    assert get_names(result, result.base) == ["shop=b", "day=mon"]
    assert_array_equal(np.flatnonzero(result.penalty_scale), result.separated)


def test_separated_coefficient_minimizes_recorded_objective_given_other_coefficients():
    table = append_rows(make_table("poisson").drop(columns=["w", "o"]), 4, shop="z", y=0)
    result = fit_separated(table, "y", "poisson", keep_path=True)
    [index] = result.separated
    mean = result.predict(table)
    assert_allclose(mean[-4:].sum() / len(table), -result.l2 * result.coef[index], 1e-6)
    deviance = mean - table.y + table.y * np.log(table.y.clip(1) / mean)
    assert_allclose(result.objective, deviance.mean() + result.l2 / 2 * result.coef[index] ** 2)
    assert_array_equal(result.path[-1, :-1], result.coef)


def test_zero_l2_gives_exact_estimates_without_convergence():
    table = make_table("poisson")
    result = fit_separated(append_rows(table, 5, shop="z", y=0), "y", "poisson", l2=0, match="l2")
    assert (result.converged, result.l2) == (False, 0)
    assert_allclose(result.coef[0], fg.fit(table, "y", "poisson").coef[0], 1e-6)


@pytest.mark.parametrize("outlier", [-1e6, 100, 1e6])
def test_outlier_in_separated_row_does_not_overflow(outlier):
    table = make_table("poisson")
    extended = append_rows(append_rows(table, 1, shop="y", y=0, x=outlier), 2, shop="z", y=0)
    result = fit_separated(extended, "y", "poisson")
    assert_same_estimates(result, fg.fit(table, "y", "poisson"))
    assert (result.predict(extended)[-3:] < 1e6).all()
    assert 0 < result.predict(extended)[-1] < 1


def test_separation_is_iterated_over_two_fixed_effects():
    """Without the rows of shop z, those of day wed have one label, and then those of shop y."""
    table = make_table("logistic")
    extended = append_rows(table, 2, shop="z", day="wed", y=1)
    extended = append_rows(extended, 2, shop="y", day="wed", y=0)
    extended = append_rows(extended, 2, shop="y", day="mon", y=1)
    result = fit_separated(extended, "y", "logistic")
    assert_same_estimates(result, fg.fit(table, "y", "logistic"))
    assert get_names(result, result.separated) == ["shop=y", "shop=z", "day=wed"]


def test_separated_interaction_cell_preserves_estimates():
    table = make_table("poisson")
    is_in_cell = (table.shop == "c") & (table.day == "tue")
    table.loc[is_in_cell, "y"] = 0
    settings = {"loss": "poisson", "crosses": [("shop", "day")]}
    result = fit_separated(table, "y", **settings)
    assert_same_estimates(result, fg.fit(table[~is_in_cell], "y", **settings))


def test_class_missing_from_one_level_preserves_other_contrasts():
    table = make_table("softmax")
    table.loc[(table.shop == "b") & (table.y == 2), "y"] = 1
    result = fit_separated(table, "y", "logistic")
    weak_ridge_fit = fg.fit(table, "y", "logistic", l2=1e-11, tol=1e-12)
    assert_allclose(result.coef[0], weak_ridge_fit.coef[0], atol=1e-5)
    assert get_names(result, result.separated) == ["shop=b"]
    actual, expected = (
        np.diff(model.decision_function(table)[:, :2]) for model in (result, weak_ridge_fit)
    )
    assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("max_dense_parameters", [0, 2000])
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("loss", ["poisson", "logistic"])
@pytest.mark.parametrize("kind", ["difference", "omitted level"])
def test_separation_by_combination_of_columns_preserves_estimates(
    kind, loss, convert, max_dense_parameters, monkeypatch
):
    monkeypatch.setattr(unidentified, "MAX_DENSE_PARAMETERS", max_dense_parameters)
    table = make_table(loss)
    is_unseparated = np.arange(ROW_COUNT) >= 7
    columns = [table.o, table.o + ~is_unseparated * table.w]
    if kind == "omitted level":
        columns = [is_unseparated & (table.day == "mon"), is_unseparated & (table.day == "tue")]
    X = np.column_stack([table.x, *columns])
    y = table.y.to_numpy() * is_unseparated
    result = fit_separated(convert(X), y, loss)
    expected = fg.fit(X[is_unseparated], y[is_unseparated], loss)
    assert_allclose(result.predict(X)[is_unseparated], expected.predict(X)[is_unseparated], 1e-6)
    assert_allclose(result.coef[0], expected.coef[0], 1e-6)
    assert_array_equal(result.separated, [1, 2])
    changes = np.c_[X, np.ones(ROW_COUNT)] @ result.separating_directions.T
    assert_array_equal((abs(changes) > 1).any(axis=1), ~is_unseparated)
    assert -12 < result.decision_function(X)[~is_unseparated].min() < 0


def test_bound_on_separated_combination_is_respected():
    table = make_table("poisson")
    is_unseparated = np.arange(ROW_COUNT) >= 7
    X = np.column_stack([table.x, table.o, table.o + ~is_unseparated])
    y = table.y.to_numpy() * is_unseparated
    result = fit_separated(X, y, "poisson", bounds=([-np.inf, 9, -np.inf], None))
    assert_allclose(
        result.coef[:2], [fg.fit(X[is_unseparated], y[is_unseparated], "poisson").coef[0], 9], 1e-6
    )


@pytest.mark.parametrize("solver", [None, "newton-cg"])
def test_fixed_effects_slope_ignores_groups_without_events(solver):
    rng = np.random.default_rng(1)
    effect = rng.normal(-2, 1, 300).repeat(3)
    table = pd.DataFrame({"x": effect + rng.normal(size=900), "id": np.arange(300).repeat(3)})
    table["y"] = rng.poisson(np.exp(effect))
    has_events = table.groupby("id").y.transform("any")
    settings = {"loss": "poisson", "categorical": ["id"], "solver": solver}
    result = fit_separated(table, "y", **settings)
    assert has_events.mean() < 0.5
    assert_allclose(result.coef[0], fg.fit(table[has_events], "y", **settings).coef[0], 1e-4)


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("is_balanced", [False, True])
def test_rare_event_logit_of_a_panel_has_maximum_likelihood_slope(is_balanced, is_binary):
    rng = np.random.default_rng(2)
    worker = np.arange(300).repeat(8 if is_balanced else rng.geometric(1 / 8, 300))
    x = rng.normal(size=len(worker))
    table = pd.DataFrame({"x": (x > 0) * 1.0 if is_binary else x, "worker": worker})
    table["y"] = table.x + rng.logistic(size=len(worker)) > 3.3
    has_both_classes = table.groupby("worker").y.transform("nunique") == 2
    assert table.worker[has_both_classes].nunique() < 150
    settings = {"loss": "logistic", "categorical": ["worker"]}
    expected = fg.fit(table[has_both_classes], "y", **settings)
    assert_allclose(fit_separated(table, "y", **settings).coef[0], expected.coef[0], 1e-4)


@pytest.mark.parametrize("id_column_count", [1, 3])
def test_logit_on_zipf_ids_is_penalized_and_predicts_better_than_a_constant(id_column_count):
    rng = np.random.default_rng(3)
    ids = rng.zipf(1.2, (id_column_count, 6000)) % 1500
    table = pd.DataFrame({f"id{index}": codes for index, codes in enumerate(ids)})
    table = table.astype("category").assign(x=rng.normal(size=6000))
    y = table.x / 2 + rng.normal(0, 0.5, 1500)[ids].sum(axis=0) + rng.logistic(size=6000) > 1.5
    result = fit_separated(table[:3000], y[:3000], "logistic", match="are shrunken")
    scores = result.decision_function(table[3000:])
    constant_loss = scipy.stats.entropy(np.bincount(y[3000:]))
    assert np.mean(np.logaddexp(0, scores) - y[3000:] * scores) < constant_loss


@pytest.mark.parametrize("loss", ["logistic", "poisson"])
def test_independent_outputs_match_single_output_fits(loss):
    table = make_table(loss)
    X = table[["x", "o"]].assign(rare=np.arange(ROW_COUNT) < 9).to_numpy(float)
    y = table.y.to_numpy()
    Y = np.column_stack([y, y * (X[:, 2] == 0), 0 * y, X[:, 0] > 0])
    with pytest.warns(fg.ConvergenceWarning):
        result = fg.fit(X, Y, loss)
        for index in (0, 1, 3):
            assert_allclose(result.coef[:, index], fg.fit(X, Y[:, index], loss).coef, atol=1e-5)
    assert result.stop_reason == SEPARATED_REASON
    assert_allclose(result.coef[:, 2], 0, atol=1e-6)


def test_constant_label_is_named_and_causes_no_penalty():
    table = make_table("logistic")[["x", "y"]].assign(never=0)
    result = fit_separated(table, ["y", "never"], "logistic", match="labels 'never'")
    assert (result.converged, result.l2) == (True, 0)


def test_penalty_on_all_columns_warns_and_uses_requested_base():
    table = make_table("logistic").assign(y=lambda t: t.x > 0)
    result = fit_separated(table, "y", "logistic", base={"shop": "c"}, match="are shrunken")
    assert result.converged and result.separated is None
    assert get_names(result, result.base) == ["shop=c"] and result.coef[result.base] == 0


@pytest.mark.parametrize("crosses", [[], [("shop", "day")], [("shop", "x")]])
@pytest.mark.parametrize("loss", ["poisson", "logistic", "softmax"])
def test_separated_base_level_is_zero_and_preserves_predictions(loss, crosses):
    table = append_rows(append_rows(make_table(loss), 6, shop="z", y=0), 5, shop="q", y=0)
    settings = {"loss": loss.replace("softmax", "logistic"), "crosses": crosses}
    result = fit_separated(table, "y", base={"shop": "z"}, **settings)
    expected = fit_separated(table, "y", **settings)
    assert "shop=z" in get_names(result, result.base)
    assert not result.coef[result.base].any()
    assert {"shop=a", "shop=b", "shop=c", "shop=q"} <= set(get_names(result, result.separated))
    assert_allclose(result.decision_function(table), expected.decision_function(table), atol=1e-6)


def test_contrasts_with_separated_base_level_have_nan_standard_errors():
    table = append_rows(make_table("poisson"), 3, shop="z", y=0)
    summary = fit_separated(table, "y", "poisson", base={"shop": "z"}).summary(table, "y")
    expected = fit_separated(table, "y", "poisson").summary(table, "y")
    is_contrast = np.isin(summary.names, ["shop=a", "shop=b", "shop=c"])
    assert_array_equal(summary.separated, is_contrast)
    assert np.isnan(summary.std_error[is_contrast]).all()
    is_identified = np.isin(summary.names, ["x", "day=tue"])
    assert_allclose(summary.std_error[is_identified], expected.std_error[is_identified], 1e-6)


@pytest.mark.parametrize(
    "settings",
    [{"l2": 0.1}, {"l1": 0.1}, {"bounds": (0, None)}, {"l2": 0.1, "optimizer": fg.Adam()}],
    ids=str,
)
def test_base_on_penalized_column_warns(settings):
    with pytest.warns(UserWarning, match="base names 'shop', whose levels have a penalty"):
        fg.fit(make_table("poisson"), "y", base={"shop": "a"}, **settings)


def test_trainer_accepts_base_for_column_with_only_missing_values_in_first_chunk():
    table = make_table("poisson")[["x", "shop", "y"]]
    trainer = fg.Trainer(missing="indicator", base={"shop": "a"})
    trainer.partial_fit(table[:50].assign(shop=None), "y")
    result = trainer.partial_fit(table[50:], "y").result
    assert get_names(result, result.base) == ["shop=a"]


def test_compare_ignores_separated_features():
    table = append_rows(make_table("poisson"), 3, shop="z", y=0)
    with pytest.warns(fg.ConvergenceWarning):
        assert fg.compare(table, "y", "poisson").max_difference < 1e-5
