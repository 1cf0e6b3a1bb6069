"""A row working-set solver for piecewise losses, on imbalanced classes or out-of-core data.

Only rows near a breakpoint of the loss determine the optimum (Portnoy and Koenker, 1997). A pass
copies those, and replaces the other rows of each linear segment by their mean. By Jensen's
inequality the optimum of this reduced problem is a lower bound, which the true objective attains
once every row is on its assumed segment. Until then each round extends the working set: first by
the rows that changed segment, and then by those nearest to a breakpoint.
"""

import math
from typing import NamedTuple

import numpy as np

from fastgd.data.block import Block, concatenate_blocks
from fastgd.losses import Piecewise
from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.problem import Problem, compute_loss_terms
from fastgd.solvers.batch import base
from fastgd.solvers.batch.costs import MAX_HESSIAN_ORDER
from fastgd.solvers.batch.interior_point import InteriorPoint
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates

_INITIAL_SET_COST = 8_000_000  # The pass cost of the first working set: 64 MB.
_MIN_ROWS_PER_COLUMN = 10  # The minimum ratio of rows to columns in the first working set.
# If a class has at most this fraction of the rows, most rows have a large margin, so the next two
# constants select a smaller first working set.
_RARE_CLASS_FRACTION = 0.01
_RARE_CLASS_MAX_ROW_FRACTION = 1 / 32
_RARE_CLASS_MIN_ROWS_PER_COLUMN = 2
_GROWTH_FACTOR = 3  # Multiplies the size of the working set in each round.
_MAX_ROW_FRACTION = 0.5  # Above this fraction, one round on all rows is faster than several.
# A streamed working set above this cost (160 MB) is discarded if the objective has decreased.
_MAX_STREAMED_SET_COST = 20_000_000
_MAX_STALLED_STEPS = 6
_INNER_TOL_DIVISOR = 2  # The reduced problem is solved to `tol` divided by this value.


class SelectionRound(NamedTuple):
    """The rule that selects a round's rows. Streamed rows have no ids, so each pass applies it."""

    best_w: np.ndarray  # The parameters that assign each row to a segment of the loss.
    last_w: np.ndarray  # The last reduced solution, at which a row may be on another segment.
    row_fraction: float  # The fraction of all rows in the working set after this round.


def has_rare_class(problem: Problem) -> bool:
    """Return whether `problem` is a classification in which one class has at most 1% of rows."""
    mean_label = abs(problem.data.get_statistics()[1].mean).max()
    return problem.loss.classifies and bool(1 - mean_label <= 2 * _RARE_CLASS_FRACTION)


def compute_initial_row_fraction(problem: Problem) -> float:
    """Return the fraction of the rows of `problem` in the first working set. It may exceed 1."""
    data = problem.data
    row_fraction = _INITIAL_SET_COST / data.pass_cost
    min_row_count = _MIN_ROWS_PER_COLUMN * data.column_count
    if has_rare_class(problem):
        row_fraction = min(row_fraction, _RARE_CLASS_MAX_ROW_FRACTION)
        min_row_count = _RARE_CLASS_MIN_ROWS_PER_COLUMN * data.column_count
    return max(row_fraction, min_row_count / data.row_count)


class Aggregation(base.BatchSolver):
    """Each step extends the working set, and solves the reduced problem by `InteriorPoint`."""

    name = "aggregation"

    @staticmethod
    def get_unsupported_reason(problem: Problem) -> str | None:
        """Return the first requirement of this solver that `problem` fails, or None."""
        return base.find_failed_requirement(
            base.require_host_storage(problem),  # The working set is copied to the host.
            base.require_piecewise_loss(problem),
            base.require_elastic_net(problem),
            (not problem.penalty.bounded, "coefficients without bounds"),
            (
                problem.data.column_count < MAX_HESSIAN_ORDER,
                f"fewer than {MAX_HESSIAN_ORDER:,} columns",
            ),
        )

    def __init__(self, problem: Problem, initial_w: np.ndarray, certificate: Certificate) -> None:
        super().__init__(problem, initial_w, certificate)
        self.rounds: list[SelectionRound] = []
        self.best_w = initial_w
        self.last_w = initial_w
        self.best_objective = problem.compute_objectives(initial_w[None])[0]
        self.lower_bound = 0.0
        self.stagnation = base.Stagnation(_MAX_STALLED_STEPS)

    def step(self) -> Iterates:
        """Run one round, and return `best_w` with its relative gap to `lower_bound`."""
        row_fraction = self._add_round()
        self._solve_reduced_problem()
        objective = self.problem.compute_objectives(self.last_w[None])[0]
        if objective < self.best_objective:
            self.best_w = self.last_w
            self.best_objective = objective
        # A higher lower bound counts as progress, even if the objective is unchanged.
        gap = self.best_objective - self.lower_bound
        is_stalled = (
            row_fraction > _MAX_ROW_FRACTION
            or self.stagnation(gap, gap)
            or not math.isfinite(objective)
        )
        relative_gap = self.certificate.to_relative_gap(gap, self.best_objective)
        return base.make_iterates(self.best_w, self.best_objective, relative_gap, is_stalled)

    def _add_round(self) -> float:
        """Append a `SelectionRound`, and return its row fraction before rounding up to 1."""
        data = self.problem.data
        row_fraction = _GROWTH_FACTOR * self.rounds[-1].row_fraction if self.rounds else 0.0
        is_too_large = (
            not data.is_in_memory and row_fraction * data.pass_cost > _MAX_STREAMED_SET_COST
        )
        has_improved = bool(self.rounds) and self.best_w is not self.rounds[0].best_w
        if not self.rounds or (is_too_large and has_improved):
            self.rounds = []
            row_fraction = compute_initial_row_fraction(self.problem)
        selected_fraction = row_fraction if row_fraction <= _MAX_ROW_FRACTION else 1.0
        self.rounds.append(SelectionRound(self.best_w, self.last_w, selected_fraction))
        return row_fraction

    def _solve_reduced_problem(self) -> None:
        """Update `last_w` and `lower_bound` from the working set that `rounds` select."""
        problem = self.problem
        data = problem.data
        loss = problem.loss.convert_to_piecewise()
        blocks = problem.map_reduce(
            _aggregate_rows, loss, problem.center, problem.scale, self.rounds
        )
        reduced_data = data.with_block(concatenate_blocks(blocks))
        reduced_data.cached_statistics = data.get_statistics()
        reduced_data.total_weight = data.total_weight
        reduced_problem = problem.with_data(reduced_data)
        certificate = self.certificate.copy_with_tighter_tol(reduced_problem, _INNER_TOL_DIVISOR)
        solver = InteriorPoint(reduced_problem, self.best_w, certificate)
        iterates = solver.step()
        while iterates.gap > certificate.tol and not iterates.status:
            iterates = solver.step()
        self.last_w = iterates.points[-1]
        reduced_objective = iterates.objectives[-1]
        reduced_gap = certificate.to_absolute_gap(iterates.gap, reduced_objective)
        self.lower_bound = max(self.lower_bound, reduced_objective - reduced_gap)


def _aggregate_rows(
    block: BlockOperations,
    loss: Piecewise,
    center: np.ndarray,
    scale: np.ndarray,
    rounds: list[SelectionRound],
) -> list[Block]:
    """Return blocks of the rows of `block` that `rounds` select, and of the segment means.

    Each segment mean is the weighted mean of the unselected rows on one linear segment of `loss`.
    `center` and `scale` are those of the problem.
    """
    block = block.select_rows(block.weights > 0)
    if not block.row_count:
        return []
    y = block.targets[:, 0]
    row_weights = block.weights
    offsets = block.offsets
    row_offsets = np.zeros(len(y)) if offsets is None else offsets[:, 0]
    is_selected = np.zeros(len(y), bool)
    row_norms = np.sqrt(block.compute_squared_norms(scale))
    for best_w, last_w, row_fraction in rounds:
        z = np.array([block.matvec(best_w), block.matvec(last_w)]) + row_offsets
        derivatives = compute_loss_terms(loss, z[0], y)[1]
        min_residual, max_residual = _get_segment_bounds(loss, y, derivatives)
        best_distance, last_distance = (
            np.minimum(z - y - min_residual, max_residual - z + y) / row_norms
        )
        # A segment of slope 0 acts as a constraint, which is active only if `last_w` violates it.
        min_distance = np.minimum(best_distance, last_distance)
        breakpoint_distance = np.where(derivatives == 0, last_distance, min_distance)
        selected_count = math.ceil(row_fraction * len(y))
        partitioned_indices = np.where(is_selected, -np.inf, breakpoint_distance).argpartition(
            selected_count - 1
        )
        is_selected[partitioned_indices[:selected_count]] = True
    host_copy = block.select_rows(is_selected).copy_to_host()
    blocks = [
        host_copy._replace(weight=row_weights[is_selected], offset=row_offsets[is_selected, None])
    ]
    # Each combination of the derivative's sign and a class label of -1 or 1 has a distinct id.
    segment_ids = np.sign(derivatives) + 3 * y * loss.margin
    column_count = block.column_count
    # Rows with a derivative of 0 have a loss of 0, and are omitted.
    for segment_id in np.unique(segment_ids[~is_selected & (derivatives != 0)]):
        segment_weights = row_weights * (~is_selected & (segment_ids == segment_id))
        total_weight = segment_weights.sum()
        centered_mean = block.rmatvec(segment_weights / total_weight)[:column_count]
        mean_row = centered_mean + center[:column_count]
        segment_target = (
            y[segment_weights.argmax()] if loss.margin else segment_weights @ y / total_weight
        )
        mean_offset = np.array([[segment_weights @ row_offsets / total_weight]])
        blocks.append(
            Block.from_arrays(
                mean_row[None], np.array([[segment_target]]), np.array([total_weight]), mean_offset
            )
        )
    return blocks


def _get_segment_bounds(
    loss: Piecewise, y: np.ndarray, derivatives: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and maximum residual of the linear segment with each of `derivatives`.

    For a row on a quadratic segment of `loss`, the bounds exclude its residual.
    """
    min_slope, max_slope = loss.get_dual_bounds(y)
    has_min_slope = derivatives == min_slope
    has_max_slope = derivatives == max_slope
    min_residual = np.where(has_max_slope, loss.epsilon + loss.width * max_slope, -loss.epsilon)
    max_residual = np.where(has_min_slope, loss.width * min_slope - loss.epsilon, loss.epsilon)
    min_residual[has_min_slope] = -np.inf
    max_residual[has_max_slope] = np.inf
    return min_residual, max_residual
