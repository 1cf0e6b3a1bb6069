"""Matplotlib plots of fits. Each function draws on `ax=` or a new figure, and returns the Axes.

A `runs` argument is a result of `fit` or `minimize`, a `DivergenceError`, a list of those, or a
dict of them by label. No function calls `show`.
"""

from fastgd.plot.curves import convergence
from fastgd.plot.model_selection import coefficients, scores
from fastgd.plot.paths import path, surface
from fastgd.plot.regression_lines import lines, rates

__all__ = ["coefficients", "convergence", "lines", "path", "rates", "scores", "surface"]
