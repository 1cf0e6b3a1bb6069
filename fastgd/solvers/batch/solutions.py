"""The solutions of a problem for consecutive multiples of its penalty."""

from typing import NamedTuple

import numpy as np

from fastgd.penalties import ElasticNet


class Solutions(NamedTuple):
    """The solutions for consecutive penalties: rows of `w`, their objectives and relative gaps."""

    w: np.ndarray
    objectives: list[float]
    gaps: list[float]
    solver: str = "working-set"
    # The part of each absolute gap that is due to a dual point other than the loss's derivatives.
    loss_gaps: np.ndarray | None = None

    def select(self, selection: slice) -> Solutions:
        """Return the solutions whose indices are in `selection`."""
        return Solutions(
            self.w[selection],
            self.objectives[selection],
            self.gaps[selection],
            self.solver,
            None if self.loss_gaps is None else self.loss_gaps[selection],
        )

    def take_certified(self, tol: float) -> Solutions:
        """Return the solutions before the first whose gap exceeds `tol`."""
        failed_indices = (index for index, gap in enumerate(self.gaps) if not gap <= tol)
        return self.select(slice(next(failed_indices, None)))


def scale_penalty(penalty: ElasticNet, alpha: float | np.ndarray) -> ElasticNet:
    """Return `penalty` with `l1` and `l2` multiplied by `alpha`."""
    return ElasticNet(alpha * penalty.l1, alpha * penalty.l2, penalty.low, penalty.high)
