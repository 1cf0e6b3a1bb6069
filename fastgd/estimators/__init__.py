"""`fit`, `Trainer` and `fit_path` behind scikit-learn's interface. See docs/scikit-learn.md."""

from fastgd.errors import import_extra

import_extra("sklearn", "sklearn")

from fastgd.estimators.cross_validated import GDClassifierCV, GDRegressorCV  # noqa: E402
from fastgd.estimators.fixed_penalty import GDClassifier, GDRegressor  # noqa: E402

__all__ = ["GDClassifier", "GDClassifierCV", "GDRegressor", "GDRegressorCV"]
