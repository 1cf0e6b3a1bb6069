"""The regression line of a one-feature model at each of its first iterates, over the data."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.axes import Axes
lazy from matplotlib.cm import ScalarMappable

from fastgd.api.fit import fit
from fastgd.data.validation import convert_to_floats, convert_to_matrix, convert_to_numbers
from fastgd.errors import DivergenceError, check_count
from fastgd.optimizers import SGD
from fastgd.plot.common import RunOrError, Runs, get_parameter_path, label_runs, plt
from fastgd.result import Result
from fastgd.types import SearchKeywords

type Panels = Axes | Sequence[Axes] | np.ndarray

_MAX_SCATTER_ROWS = 2_000  # Larger data is subsampled with a constant stride.
_MIN_DEFAULT_EPOCHS = 50  # The minimum epoch count of `rates`, which lets it detect divergence.


def rates(
    X: ArrayLike,
    y: ArrayLike,
    rates: Iterable[float],
    *,
    steps: int = 10,
    ax: Panels | None = None,
    **settings: Unpack[SearchKeywords],
) -> Any:
    """Run full-batch gradient descent at each learning rate, and plot `lines` side by side.

    Args:
        X, y: Regression data with one feature.
        rates: The learning rates, one per panel.
        steps: The number of iterates to draw after the initial one.
        ax: One Axes per learning rate. The default is a new figure.
        **settings: Keywords of `fastgd.fit`. The default `optimizer` is `SGD`.

    Returns:
        The Axes, as `lines` returns them.
    """
    default_keywords = {
        "batch_size": None,
        "epochs": max(steps, _MIN_DEFAULT_EPOCHS),
        "keep_path": True,
    }
    fit_keywords: dict[str, Any] = {**default_keywords, **settings}
    optimizer = fit_keywords.pop("optimizer", SGD())
    runs: dict[str, RunOrError] = {}
    for learning_rate in rates:
        label = f"rate {learning_rate:g}"
        try:
            runs[label] = fit(
                X, y, optimizer=replace(optimizer, learning_rate=learning_rate), **fit_keywords
            )
        except DivergenceError as error:
            runs[label] = error
    return lines(X, y, runs, steps=steps, ax=ax)


def lines(
    X: ArrayLike, y: ArrayLike, runs: Runs, *, steps: int = 10, ax: Panels | None = None
) -> Any:
    """Plot the data, and the regression line at the start and at the first iterates of each run.

    Args:
        X, y: Regression data with one feature.
        runs: A `fit` result with `keep_path=True` or its `DivergenceError`, or a list or dict of
            them. Each run is drawn in a separate panel.
        steps: The number of iterates to draw after the initial one.
        ax: One Axes per run. The default is a new figure.

    Returns:
        `ax` if it was passed. Otherwise the Axes of a single run, or an array of Axes for several.
    """
    check_count("steps", steps)
    results_by_label = _label_regressions(runs)
    x = convert_to_matrix(X)[:, 0] if np.ndim(X) > 1 else convert_to_numbers(X, "X")
    targets = convert_to_floats(y, "y", len(x))[:, 0]
    if ax is None:
        figure_size = (1 + 3.3 * len(results_by_label), 3.6)
        ax = plt.subplots(
            1, len(results_by_label), figsize=figure_size, sharey=True, layout="constrained"
        )[1]
    panels = np.asarray(ax).ravel()
    if len(panels) != len(results_by_label):
        raise ValueError(
            f"ax must contain one Axes per run: expected {len(results_by_label)}, got {len(panels)}"
        )
    row_stride = len(x) // _MAX_SCATTER_ROWS + 1
    color_mapper = plt.cm.ScalarMappable(plt.Normalize(0, steps), "plasma_r")
    for panel, (label, result) in zip(panels, results_by_label.items(), strict=True):
        panel.scatter(x[::row_stride], targets[::row_stride], s=10, color="0.55", linewidths=0)
        _draw_iterates(panel, result, np.linspace(x.min(), x.max()), steps, color_mapper)
        panel.set(title=label, xlabel="x")
    # The y-limits cover only the targets and the initial lines, so diverging lines are clipped.
    visible_values = np.concatenate([targets, *(panel.lines[-1].get_ydata() for panel in panels)])
    margin = np.ptp(visible_values) / 4 or 1
    plt.setp(panels, ylim=(visible_values.min() - margin, visible_values.max() + margin))
    panels[0].legend(loc="upper left")
    panels[0].set_ylabel("y")
    colorbar_label = "epoch" if len(get_parameter_path(result)) == result.epochs + 1 else "update"
    tick_locator = plt.MaxNLocator(5, integer=True)
    panels[0].figure.colorbar(
        color_mapper, ax=list(panels), label=colorbar_label, ticks=tick_locator, pad=0.02
    )
    return ax


def _label_regressions(runs: Runs) -> dict[str, Result]:
    """Return `runs` by label, after checking that each has one coefficient and an intercept."""
    results_by_label = {}
    for label, run in label_runs(runs).items():
        if (
            not isinstance(run, Result)
            or run.classes is not None
            or get_parameter_path(run).shape[1] != 2
        ):
            raise ValueError("lines requires each run to be a regression on one column")
        results_by_label[label] = run
    return results_by_label


def _draw_iterates(
    ax: Axes, result: Result, x: np.ndarray, step_count: int, color_mapper: ScalarMappable
) -> None:
    """Draw the predictions at `x` of the first `step_count` iterates of `result` on `ax`.

    `color_mapper` maps each step index to a color. The initial model is drawn last, as a dashed
    line.
    """
    iterates = get_parameter_path(result)[: step_count + 1]
    with np.errstate(all="ignore"):
        predictions = [result.loss.predict(slope * x + intercept) for slope, intercept in iterates]
    colors = color_mapper.to_rgba(np.arange(len(predictions)))
    for step_index in range(1, len(predictions)):
        ax.plot(x, predictions[step_index], color=colors[step_index])
    ax.plot(x, predictions[0], "k--", label="start")
