"""The input and the result of the solvers in `compiled`."""

from typing import NamedTuple

import numpy as np

from fastgd.objective.problem import Problem
from fastgd.solvers.driver import Iterates


class SmallRows(NamedTuple):
    """A float64 copy of the rows of a problem. Each array has the rows in its last axis."""

    columns: np.ndarray  # The centered columns, followed by any intercept's.
    targets: np.ndarray  # Shaped (outputs, rows).
    offsets: np.ndarray  # Shaped (outputs, rows), or (1, rows) if it is the same for all outputs.
    weights: np.ndarray  # They sum to 1.


def copy_rows(problem: Problem) -> SmallRows:
    """Return the rows of `problem`, which must be in host memory."""
    data = problem.data
    block = problem.get_host_block()
    offsets = block.offsets
    if block.is_weighted:
        weights = block.weights / data.total_weight
    else:
        weights = np.empty(data.row_count)
        weights.fill(1 / data.row_count)
    return SmallRows(
        block.design.copy_transposed()[: data.column_count + problem.has_intercept],
        np.ascontiguousarray(block.targets.T),
        np.zeros((1, data.row_count)) if offsets is None else np.ascontiguousarray(offsets.T),
        weights,
    )


class CompletedSolver:
    """A `Solver` whose only step returns `iterates`, which end at a certified optimum."""

    recession_direction = None

    def __init__(self, name: str, iterates: Iterates, initial_objective: float) -> None:
        self.name = name
        self.iterates = iterates
        self.initial_objective = initial_objective
        self.gap = iterates.gap

    def step(self) -> Iterates:
        """Return `iterates`."""
        return self.iterates
