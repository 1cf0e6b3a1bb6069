"""A lower bound on the rows' curvatures, which keeps the Newton steps of L1 solvers finite."""

import numpy as np

from fastgd.losses import Loss

_FLOOR_FRACTION = 1e-3  # The added curvature, as a fraction of the mean row curvature.


def add_curvature_floor(loss: Loss, curvature: np.ndarray, mean_weight: float = 1.0) -> np.ndarray:
    """Return `curvature`, plus a constant if `loss` may be locally linear.

    `mean_weight` is the mean of the row weights that `curvature` includes.
    """
    if loss.self_concordance is not None:
        return curvature
    return curvature + _FLOOR_FRACTION * (curvature.mean() or mean_weight)
