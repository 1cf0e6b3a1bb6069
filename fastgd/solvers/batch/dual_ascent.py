"""Dual coordinate ascent, for sparse rows under a ridge penalty.

    w = -sum_i s_i a_i x_i / l2,    and each step maximizes the dual over one row's `a_i`

The iterates stay in the span of the rows, so neither dependent one-hot columns nor a
nondifferentiable loss slow convergence (Hsieh and others, 2008; Shalev-Shwartz and Zhang, 2013).
The intercept is the multiplier of the constraint `sum(s * a) = 0`, by the augmented Lagrangian
method. Steps are over-relaxed (Mangasarian and Musicant, 1999). Under a loss that is not
piecewise, a step maximizes a quadratic minorant instead.
"""

import math
from typing import Any

import numpy as np

from fastgd.data.matrix import uncenter_parameters
from fastgd.jit.memory import allocate_aligned_zeros
from fastgd.kernels.orders import draw_orders
from fastgd.kernels.quadratic.dual import (
    DIAGONAL_COLUMN,
    DUAL_COLUMN,
    MARGIN_COLUMN,
    OFFSET_COLUMN,
    ROW_STATE_WIDTH,
    STEP_COLUMN,
    TARGET_COLUMN,
    ascend_dual,
    update_margins,
)
from fastgd.losses import Loss
from fastgd.objective.block_operations import MIN_DIVISOR, BlockOperations
from fastgd.objective.host_block import HostBlock
from fastgd.objective.problem import Point, Problem
from fastgd.solvers.batch import base
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates

_INTERCEPT_NORM_FRACTION = 0.2  # The value of the intercept's column, relative to the RMS row norm.
_RELAXATION_FACTOR = 1.5  # The multiple of each maximizing step. Any value below 2 converges.
_PASSES_PER_EPOCH = 2
_GAP_CHECK_FACTOR = 10  # The gap is computed if `ridge_gap` is within this many tolerances.
_MAX_SWEEPS_PER_EPOCH = 200  # Limits the sweeps over a small active set.
_MIN_DIAGONAL_ENTRY = 1e-300  # Avoids a division by 0 for a row of zeros.
# A row remains active up to this multiple of the RMS margin of the rows that are not optimal.
_MAX_ACTIVE_MARGIN_RATIO = 0.8


def compute_column_mean_squares(problem: Problem) -> np.ndarray:
    """Return the weighted mean of the squares of each uncentered column of X."""
    return problem.data.get_statistics()[0].compute_rms(0) ** 2


def compute_mean_squared_norm(problem: Problem) -> float:
    """Return the weighted mean of the squared norms of the uncentered rows of X."""
    return float(compute_column_mean_squares(problem).sum())


class DualAscent(base.BatchSolver):
    """Dual coordinate ascent over the active rows, with a cost of two passes per epoch."""

    name = "dual-ascent"

    @staticmethod
    def get_unsupported_reason(problem: Problem) -> str | None:
        """Return the first requirement of this solver that `problem` fails, or None."""
        penalty = problem.penalty
        has_uniform_ridge = penalty.uniform and penalty.smooth and penalty.l2
        loss = problem.loss
        has_bounded_curvature = loss.quadratic or loss.family == "binomial"
        return base.find_failed_requirement(
            (
                has_bounded_curvature or loss.convert_to_piecewise(),
                "the squared or logistic loss, or a piecewise loss such as the hinge",
            ),
            (problem.data.output_count == 1, "outputs that are fitted one at a time"),
            base.require_in_memory(problem),
            base.require_host_storage(problem),
            (problem.data.is_sparse, "a sparse X with a density of at most 0.5"),
            (has_uniform_ridge, "the same l2 > 0 for all columns, and no l1 or bounds"),
        )

    def __init__(self, problem: Problem, initial_w: np.ndarray, certificate: Certificate) -> None:
        super().__init__(problem, initial_w, certificate)
        block = problem.get_host_block().storage
        piecewise_loss = problem.loss.convert_to_piecewise()
        self.is_piecewise = piecewise_loss is not None
        self.loss: Any = piecewise_loss or problem.loss
        self.block = block
        self.active_indices = block.row_indices
        self.epoch_count = 0
        intercept_column_value = (
            _INTERCEPT_NORM_FRACTION * compute_mean_squared_norm(problem) ** 0.5 or 1.0
        )
        # This center does not shift X, and sets the intercept's column to
        # `intercept_column_value`.
        self.center = np.zeros(len(initial_w))
        self.center[problem.data.column_count] = -intercept_column_value * problem.has_intercept
        self.w = np.zeros(len(initial_w))
        self.warm_start: Iterates | None = None  # Reported until an iterate is better.
        if base.is_warm_start(problem, initial_w):
            self.initial_objective = float(problem.compute_objectives(initial_w[None])[0])
            self.warm_start = base.make_iterates(initial_w, self.initial_objective)
        elif not self.is_piecewise:
            intercept_index = problem.data.column_count
            self.w[intercept_index] = initial_w[intercept_index] / intercept_column_value
        self.constraint_violation = np.zeros(1)

        self.row_state = allocate_aligned_zeros(len(block.y), ROW_STATE_WIDTH)
        self.row_state[:, TARGET_COLUMN] = block.y[:, 0]
        self.row_state[:, OFFSET_COLUMN] = block.offset[:, 0] if len(block.offset) else 0
        step_sizes = block.weights / problem.data.total_weight / problem.penalty.l2
        self.row_state[block.row_indices, STEP_COLUMN] = step_sizes
        design_matrix = block.make_design_matrix(self.center)
        diagonal = step_sizes * design_matrix.compute_squared_norms(np.ones(len(initial_w)))
        if not self.is_piecewise:
            diagonal *= problem.loss.lipschitz
        self.row_state[block.row_indices, DIAGONAL_COLUMN] = np.maximum(
            diagonal / _RELAXATION_FACTOR, _MIN_DIAGONAL_ENTRY
        )

    def step(self) -> Iterates:
        """Run one epoch, and compute the duality gap once it may be within the tolerance."""
        problem = self.problem
        column_count = problem.data.column_count
        self._sweep_active_rows()
        w = self.w.copy()
        w[column_count] *= -self.center[column_count]
        w = uncenter_parameters(w, -problem.center, column_count)
        w[problem.scale == 0] = 0  # A centered constant column changes only the penalty.
        evaluate_loss = (
            self._evaluate_piecewise_loss if self.is_piecewise else self._evaluate_smooth_loss
        )
        objective, gap = evaluate_loss(w)
        is_uncertified = not gap <= self.certificate.tol
        if self.warm_start and is_uncertified and self.initial_objective < objective < math.inf:
            return self.warm_start
        return base.make_iterates(w, objective, gap, not math.isfinite(objective))

    def _evaluate_piecewise_loss(self, w: np.ndarray) -> tuple[float, float]:
        """Return the objective and the gap of `w`, and select the next active rows."""
        problem = self.problem
        loss_sum, gap_sum = problem.map_reduce(
            _update_block_margins, self.center, self.loss.pack(), self.row_state, self.w
        )
        objective = problem.penalty.l2 * loss_sum + problem.compute_penalty(w)
        self._select_active_rows()
        if not problem.penalty.l2 * gap_sum <= self.certificate.get_absolute_tol(objective):
            return objective, math.inf
        dual_variables = self._compute_feasible_dual()
        return objective, self.certificate.compute_dual_point_gap(w, objective, dual_variables)

    def _evaluate_smooth_loss(self, w: np.ndarray) -> tuple[float, float]:
        """Return the objective of `w`, and its gap from the gradient. All rows remain active."""
        problem = self.problem
        weighted_sums = problem.map_reduce(_sum_loss_terms, self.loss, w)
        mean_loss, gradient, mean_curvature = (
            weighted_sum / problem.data.total_weight for weighted_sum in weighted_sums
        )
        point = Point(w, mean_loss + problem.compute_penalty(w), gradient)
        coef_gradient = problem.get_coefficients(gradient + problem.penalty.l2 * w)
        ridge_gap = np.vdot(coef_gradient, coef_gradient) / (2 * problem.penalty.l2)
        if not ridge_gap <= _GAP_CHECK_FACTOR * self.certificate.get_absolute_tol(point.value):
            return point.value, math.inf
        gap = self.certificate.compute_duality_gap(point, max(mean_curvature, MIN_DIVISOR))
        return point.value, gap

    def _sweep_active_rows(self) -> None:
        """Update the dual variables of the rows at `active_indices`, in several random orders."""
        row_indices = self.block.row_indices
        active_count = len(self.active_indices)
        sweep_count = min(
            _PASSES_PER_EPOCH * len(row_indices) // active_count, _MAX_SWEEPS_PER_EPOCH
        )
        row_permutations = np.empty((sweep_count, active_count), row_indices.dtype)
        self.epoch_count += 1
        draw_orders(self.active_indices, np.uint64(self.epoch_count), 0, False, row_permutations)
        design_matrix = self.block.make_design_matrix(self.center)
        X = design_matrix.make_kernel_rows()
        tile = design_matrix.get_tile(self.w)
        ascend_dual(
            X,
            row_permutations,
            self.loss.pack(),
            self.row_state,
            self.w,
            tile,
            self.constraint_violation,
        )
        self.problem.cost.record_passes(_PASSES_PER_EPOCH)

    def _select_active_rows(self) -> None:
        """Set `active_indices` to the rows whose margin is at most `max_margin`.

        If every margin is positive, all rows are active.
        """
        row_indices = self.block.row_indices
        margins = self.row_state[row_indices, MARGIN_COLUMN]
        nonpositive_margins = margins[margins <= 0]
        self.active_indices = row_indices
        if len(nonpositive_margins):
            max_margin = _MAX_ACTIVE_MARGIN_RATIO * np.sqrt(np.mean(nonpositive_margins**2))
            self.active_indices = row_indices[margins <= max_margin]

    def _compute_feasible_dual(self) -> np.ndarray:
        """Return the dual variables, adjusted within their bounds to a weighted sum of 0."""
        dual_variables = self.row_state[self.block.row_indices, DUAL_COLUMN]
        if not self.problem.has_intercept:
            return dual_variables
        y = self.row_state[self.block.row_indices, TARGET_COLUMN]
        lower_bounds, upper_bounds = self.loss.get_dual_bounds(y)
        row_weights = self.block.weights
        dual_sum = row_weights @ dual_variables
        bound_distance = np.minimum(dual_variables - lower_bounds, upper_bounds - dual_variables)
        slack = np.minimum(
            bound_distance, abs(dual_variables) if self.loss.epsilon else abs(dual_variables).max()
        )
        if row_weights @ slack <= abs(dual_sum):
            slack = np.minimum(
                dual_variables - lower_bounds if dual_sum > 0 else upper_bounds - dual_variables,
                abs(dual_variables).max(),
            )
        return (
            dual_variables - dual_sum * slack / (row_weights @ slack)
            if dual_sum
            else dual_variables
        )


def _sum_loss_terms(block: BlockOperations, loss: Loss, w: np.ndarray) -> tuple[Any, ...]:
    """Return the weighted sums of the losses, gradients and curvatures of `block` at `w`."""
    row_terms = block.compute_row_terms(loss, w)
    return row_terms.loss_sum, row_terms.gradient, row_terms.curvature.sum()


def _update_block_margins(
    host_block: HostBlock,
    center: np.ndarray,
    packed_loss: Any,
    row_state: np.ndarray,
    w: np.ndarray,
) -> tuple[float, float]:
    """Update the margins of `host_block` in `row_state`; return its loss and Fenchel gap sums."""
    block = host_block.storage
    design_matrix = block.make_design_matrix(center)
    X = design_matrix.make_kernel_rows()
    return update_margins(
        X, block.row_indices, packed_loss, row_state, w, design_matrix.get_tile(w)
    )
