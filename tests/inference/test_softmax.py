"""The summary of a softmax model matches statsmodels' multinomial logit."""

import numpy as np
import pandas as pd
import pytest
import scipy
import statsmodels.api as sm

import fastgd as fg

ROW_COUNT = 400


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROW_COUNT)
    utilities = np.outer(x, [0, 0.5, -1]) + rng.gumbel(size=(ROW_COUNT, 3))
    return pd.DataFrame(
        {
            "x": 100 + x,
            "plan": rng.choice([*"ABC"], ROW_COUNT, p=[0.5, 0.25, 0.25]),
            "mode": np.array(["bus", "car", "train"])[utilities.argmax(axis=1)],
        }
    )


def build_design(table):
    return np.column_stack([table.x, table.plan == "B", table.plan == "C", np.ones(len(table))])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, 2e-3, 1e-6)


def test_summary_matches_statsmodels(table):
    result = fg.fit(table, "mode", "logistic", tol=1e-12)
    model = sm.MNLogit(table["mode"].factorize(sort=True)[0], build_design(table))
    groups = np.arange(ROW_COUNT) % 37
    for keywords, expected_keywords in [
        ({"cov": "HC0"}, {"cov_type": "HC0"}),
        ({"cluster": groups}, {"cov_type": "cluster", "cov_kwds": {"groups": groups}}),
        ({}, {}),
    ]:
        summary = result.summary(table, **keywords)
        expected = model.fit(disp=False, **expected_keywords)
        assert_close(summary.std_error[~summary.base], expected.bse.T.ravel())
    assert summary.names[:2] == ["car: x", "car: plan=A"] and "reference class, bus" in str(summary)
    assert_close(summary.coef[~summary.base], expected.params.T.ravel())
    assert_close(
        [summary.log_likelihood, summary.aic, summary.null_deviance, summary.df_residual],
        [expected.llf, expected.aic, -2 * expected.llnull, expected.df_resid],
    )
    expected_test = expected.wald_test(np.eye(8)[[1, 2, 5, 6]], scalar=True)
    assert_close(summary.test_terms()["plan"], [expected_test.statistic, 4, expected_test.pvalue])


def test_hc3_sums_the_newton_steps_of_deleting_each_row(table):
    result = fg.fit(table, "mode", "logistic")
    design = build_design(table)
    probabilities = result.predict_proba(table)[:, 1:]
    residuals = probabilities - (table["mode"].to_numpy()[:, None] == result.classes[1:])
    gradients = np.array(list(map(np.kron, residuals, design, strict=True)))
    hessians = np.array(
        [
            np.kron(np.diag(p) - np.outer(p, p), np.outer(x, x))
            for p, x in zip(probabilities, design, strict=True)
        ]
    )
    steps = np.linalg.solve(hessians.sum(axis=0) - hessians, gradients[:, :, None])[:, :, 0]
    summary = result.summary(table, cov="HC3")
    assert_close(summary.std_error[~summary.base], np.linalg.norm(steps, axis=0))


@pytest.mark.parametrize("cov", ["HC1", "HC3"])
def test_frequency_weights_equal_repeated_rows_in_chunks(table, cov):
    frequencies = np.arange(ROW_COUNT) % 3
    repeated_rows = table.loc[table.index.repeat(frequencies)]
    result = fg.fit(repeated_rows, "mode", "logistic", class_weight="balanced")
    keywords = {"cov": cov, "class_weight": "balanced"}
    actual = result.summary(table, sample_weight=frequencies, weight_type="frequency", **keywords)
    expected = result.summary([repeated_rows[:150], repeated_rows[150:]], **keywords)
    assert_close(actual.covariance, expected.covariance)


def test_l2_penalty_gives_the_posterior_covariance_of_the_contrasts(table):
    X = build_design(table)[:, :3] - [100, 0, 0]
    offset = np.outer(X[:, 1], [0, 1, 2])
    result = fg.fit(X, table["mode"], "logistic", l2=0.05, offset=offset)
    hessian = np.kron(np.eye(3), ROW_COUNT * 0.05 * np.diag([1, 1, 1, 0]))
    for p, x in zip(result.predict_proba(X, offset), np.c_[X, np.ones(ROW_COUNT)], strict=True):
        hessian += np.kron(np.diag(p) - np.outer(p, p), np.outer(x, x))
    contrasts = np.kron([[-1, 1, 0], [-1, 0, 1]], np.eye(4))
    expected = contrasts @ scipy.linalg.pinvh(hessian, rtol=1e-12) @ contrasts.T
    assert_close(result.summary(X, table["mode"], offset=offset).covariance, expected)


def test_aliased_and_separated_contrasts_are_nan(table):
    expected = fg.fit(table, "mode", "logistic").summary(table)
    collinear_table = table.assign(x2=2 * table.x)
    summary = fg.fit(collinear_table, "mode", "logistic").summary(collinear_table)
    assert summary.aliased.tolist() == [True, False, False, False, True, False] * 2
    assert_close(summary.std_error[2:4], expected.std_error[2:4])
    separated_table = pd.concat([table, table[:5].assign(plan="D", mode="car")])
    with pytest.warns(fg.ConvergenceWarning):
        summary = fg.fit(separated_table, "mode", "logistic").summary(separated_table)
    assert summary.separated.tolist() == [False, False, False, False, True, False] * 2
    np.testing.assert_allclose(summary.std_error[:4], expected.std_error[:4], 1e-2)
