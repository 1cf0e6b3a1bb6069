"""The plots draw the data of their runs, and reject arguments that they cannot draw."""

import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import fastgd as fg
from fastgd import plot


@pytest.fixture(autouse=True)
def use_headless_backend(monkeypatch):
    plt.switch_backend("agg")
    monkeypatch.delattr(plt, "show")
    yield
    plt.close("all")


def evaluate_quadratic(x):
    return x**2 + 5 * x + 10


def evaluate_quadratic_2d(p, shift=0):
    return (p[0] - shift) ** 2 + 3 * p[1] ** 2


def fit_with_sgd(X, y, rate=0.1, **settings):
    try:
        return fg.fit(X, y, optimizer=fg.SGD(rate), keep_path=True, **settings)
    except fg.DivergenceError as error:
        return error


def get_objectives(run):
    return np.r_[run.start_objective, run.history]


def render_lines(ax):
    """Render the figure, assert that `ax` has axis labels, and return its lines by label."""
    ax.figure.canvas.draw()
    assert ax.get_xlabel() and (ax.get_ylabel() or ax.get_yticklabels())
    return {line.get_label(): line for line in ax.lines}


def test_convergence_draws_training_and_validation(X, y):
    run = fit_with_sgd(X, y, validation=0.2)
    ax = plt.gca()
    assert plot.convergence({"sgd": run}, ax=ax) is ax
    lines = render_lines(ax)
    np.testing.assert_array_equal(lines["sgd"].get_data(), [range(21), get_objectives(run)])
    np.testing.assert_array_equal(lines["sgd, validation"].get_ydata(), run.validation_history)
    assert [text.get_text() for text in ax.get_legend().texts] == ["sgd", "sgd, validation"]


def test_convergence_draws_gap_against_seconds(X, y):
    run = fit_with_sgd(X, y, 0.01)
    ax = plot.convergence([run], by="seconds", optimum=0.001)
    np.testing.assert_allclose(
        render_lines(ax)["run 1"].get_data(), [[0, *run.times], get_objectives(run) - 0.001]
    )
    assert run.start_objective == pytest.approx(np.mean(y**2) / 2)
    assert ax.get_yscale() == "log"


def test_gap_of_maximization_is_relative_to_maximum():
    run = fg.minimize(
        lambda x: -evaluate_quadratic(x), 0, optimizer=fg.SGD(0.1), maximize=True, steps=9
    )
    gaps = render_lines(plot.convergence({"up": run}, gap=True))["up"].get_ydata()
    np.testing.assert_allclose(gaps[:-1], run.fun - get_objectives(run)[:-1])


@pytest.mark.parametrize("rate", [1.9, 1e30])
def test_diverged_run_is_labeled_and_does_not_set_axis_limits(X, y, rate):
    X = X[:, :1]
    runs = {"stable": fit_with_sgd(X, y), "unstable": fit_with_sgd(X, y, 2 * rate)}
    ax = plot.convergence(runs)
    assert "unstable (diverged)" in render_lines(ax) and ax.get_ylim()[1] < 1e3
    ax = plot.path((X, y), runs)
    assert "unstable (diverged)" in render_lines(ax) and np.ptp(ax.get_xlim()) < 10
    for plot_function in (plot.path, plot.surface):
        assert "(diverged)" in render_lines(plot_function((X, y), runs["unstable"]))


def test_path_lies_on_curve_when_limits_exceed_domain():
    def f(x):
        return x - np.log(x)

    run = fg.minimize(f, 9, keep_path=True)
    ax = plot.path(f, {"adam": run})
    np.testing.assert_allclose(render_lines(ax)["adam"].get_data(), [run.path, f(run.path)])
    assert ax.get_xlim()[0] < 0


@pytest.mark.parametrize("is_per_sample", [False, True])
def test_path_includes_l2_of_minimize(y, is_per_sample):
    def compute_loss(p, y):
        return np.mean((p - y) ** 2)

    f = fg.per_sample(compute_loss) if is_per_sample else compute_loss
    settings = {"data": (y,), "l2": 3.0}
    run = fg.minimize(f, 4.0, batch_size=None, keep_path=True, **settings)
    line = render_lines(plot.path(f, {"run": run}, **settings))["run"]
    np.testing.assert_allclose(line.get_ydata(), get_objectives(run))


def test_path_and_surface_draw_iterates_of_each_run():
    runs = {
        name: fg.minimize(
            evaluate_quadratic_2d, [4, 2], optimizer=optimizer, steps=50, keep_path=True, args=(1,)
        )
        for name, optimizer in {"sgd": fg.SGD(0.1), "adam": fg.Adam(0.3)}.items()
    }
    contour_lines, surface_lines = (
        render_lines(plot_function(evaluate_quadratic_2d, runs, args=(1,)))
        for plot_function in (plot.path, plot.surface)
    )
    for name, run in runs.items():
        np.testing.assert_array_equal(contour_lines[name].get_xydata(), run.path)
        np.testing.assert_allclose(surface_lines[name].get_data_3d()[2][1:], run.history)


@pytest.mark.parametrize(("column_count", "intercept"), [(1, True), (2, False)])
def test_surface_reconstructs_objective_of_fit(X, y, column_count, intercept):
    X = X[:, :column_count]
    run = fit_with_sgd(X, y, l2=0.5, intercept=intercept)
    z_values = render_lines(plot.surface((X, y), {"sgd": run}, l2=0.5))["sgd"].get_data_3d()[2]
    np.testing.assert_allclose(z_values[1:], run.history)
    with pytest.raises(ValueError, match="another objective"):
        plot.path((X, y), run)


def test_path_draws_one_point_per_update(X, y):
    x = X[:, 0]
    run = fg.fit(X[:, :1], y, optimizer=fg.SGD(0.1), epochs=2, keep_path="updates")
    assert len(render_lines(plot.path((X[:, :1], y), {"sgd": run}))["sgd"].get_xdata()) == 15
    assert plot.lines(x, y, run).figure.axes[-1].get_ylabel() == "update"


def test_convergence_and_surface_support_minimize_with_data(X, y):
    def f(p, x, y):
        error = p["a"] * x + p["b"] - y
        return np.mean(error**2) / 2, {"a": np.mean(error * x), "b": error.mean()}

    data = (X[:, 0], y)
    x0 = {"a": 3.0, "b": 2.0}
    run = fg.minimize(f, x0, True, data=data, validation=data, epochs=3, keep_path=True)
    ax = plot.convergence(run)
    assert ax.get_xlabel() == "epoch" and render_lines(ax).keys() == {"training", "validation"}
    ax = plot.surface(f, {"adam": run}, data=data)
    np.testing.assert_allclose(render_lines(ax)["adam"].get_data_3d()[2], get_objectives(run))
    assert ax.get_ylabel() == "x['b']"


def test_rates_draws_one_panel_per_learning_rate(X, y):
    X = X[:, :1]
    panels = plot.rates(X, y, [0.01, 0.3, 3], steps=4)
    assert [ax.get_title() for ax in panels] == ["rate 0.01", "rate 0.3", "rate 3 (diverged)"]
    x, first_step = panels[1].lines[0].get_data()
    np.testing.assert_allclose(first_step, 0.3 * (np.mean(X[:, 0] * y) * x + y.mean()))
    assert len(panels[0].lines) == 5 and render_lines(panels[0])
    assert plot.lines(X, y, fit_with_sgd(X, y), ax=panels[0]) is panels[0]


def test_scores_are_plotted_against_numeric_setting(X, y):
    search = fg.search(X, y, {"l2": [1, 0, 0.01], "intercept": [True, False]}, cv=2)
    lines = render_lines(plot.scores(search))
    scores_by_l2 = {row["l2"]: row["score"] for row in search.table if row["intercept"]}
    np.testing.assert_array_equal(
        lines["intercept=True"].get_xydata(), sorted(scores_by_l2.items())
    )
    assert lines["best"].get_ydata() == search.best_score


@pytest.mark.filterwarnings("ignore:.*edge of the grid")
def test_regularization_path_plots_coefficients_and_standard_errors(X, y):
    table = pd.DataFrame(np.c_[X, np.zeros(200), X[::-1] ** 2], columns=list("abcdefg"))
    path = fg.fit_path(table, y, alphas=8, cv=3)
    lines = render_lines(plot.coefficients(path))
    assert list(lines)[:3] == ["b", "a", "c"] and "d" not in lines
    np.testing.assert_array_equal(lines["b"].get_data(), [path.alphas, [r.coef[1] for r in path]])
    ax = plot.scores(path)
    bars = np.array(ax.containers[0][2][0].get_segments())[:, :, 1]
    np.testing.assert_allclose(bars, path.scores[:, None] + np.outer(path.std_errors, [-1, 1]))
    assert (
        render_lines(ax)["best_1se"].get_xdata()[0] == path.best_1se.l1 and ax.get_xscale() == "log"
    )
    assert "coef[1], 0" in render_lines(plot.coefficients(fg.fit_path(X, np.c_[y, -y], alphas=3)))


def test_scores_without_numeric_setting_are_plotted_as_ranking(X, y):
    ax = plot.scores(fg.search(X, y, {"optimizer": [fg.SGD(9), fg.SGD(0.1)]}, cv=None))
    assert [label.get_text() for label in ax.get_yticklabels()] == ["SGD(0.1)", "SGD(9)"]
    assert [text.get_text() for text in ax.texts] == ["diverged"] and render_lines(ax)


def test_invalid_arguments_raise_descriptive_errors(X, y):
    multivariate_run = fit_with_sgd(X, y)
    scalar_run = fg.minimize(evaluate_quadratic, 0, keep_path=True)
    for call, message in [
        (lambda: plot.convergence({}), "no runs"),
        (lambda: plot.convergence([1.0]), "a result of fit or minimize"),
        (lambda: plot.convergence(multivariate_run, by="hours"), "by must be"),
        (
            lambda: plot.path(evaluate_quadratic, fg.minimize(evaluate_quadratic, 0)),
            "keep_path=True",
        ),
        (lambda: plot.path((X, y), multivariate_run), "one or two parameters, not 4"),
        (lambda: plot.path(evaluate_quadratic, multivariate_run), r"the pair \(X, y\)"),
        (lambda: plot.path((X, y), scalar_run), "the function that minimize was given"),
        (lambda: plot.surface(evaluate_quadratic, scalar_run), "two variables"),
        (lambda: plot.lines(X, y, multivariate_run), "one column"),
        (lambda: plot.coefficients(multivariate_run), "the result of fit_path"),
        (lambda: plot.scores(fg.fit_path(X, y, alphas=2)), "has no scores"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_matplotlib_is_required_only_by_plot_module():
    script = "import sys; sys.modules['matplotlib'] = None; import fastgd; import fastgd.plot"
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "plot/common.py" in errors.replace("\\", "/") and 'pip install ".[plot]"' in errors
