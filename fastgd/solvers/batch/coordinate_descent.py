"""Proximal Newton steps by coordinate descent, for sparse X under L1 or bounds.

With the row curvatures `h`, each step minimizes the loss's quadratic model one column at a time:

    x_j <- soft_threshold(H_jj x_j - g_j - X_j' (h * X (x - w)), l1_j) / (H_jj + l2_j)

That reads only the nonzeros of the active columns (Friedman, Hastie and Tibshirani, 2010; Yuan, Ho
and Lin, 2012). The columns are centered implicitly, which keeps the intercept optimal, and every
few cycles are extrapolated (Bertrand and Massias, 2021). It stores a column-major copy of X.

A path solves consecutive penalties together, in the lanes of a SIMD vector. They share the cost of
reading X, and of the branches and latencies that dominate short columns.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.matrix import uncenter_parameters
from fastgd.jit.memory import allocate_aligned_zeros, round_up_to_padding
from fastgd.kernels.quadratic import coordinate_descent as kernels
from fastgd.kernels.quadratic.reused_newton import OBJECTIVE_ROUNDING
from fastgd.objective.curvature_floor import add_curvature_floor
from fastgd.objective.problem import Point, Problem, compute_loss_terms
from fastgd.objective.restriction import restrict_metadata
from fastgd.runtime.thread_pool import ThreadCount, map_reduce_ordered
from fastgd.solvers.batch import base
from fastgd.solvers.batch.separation import may_be_unbounded
from fastgd.solvers.batch.solutions import scale_penalty
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates

# A zero coefficient is a candidate if its ratio of gradient to l1 exceeds this value.
_MIN_CANDIDATE_PRIORITY = 0.9
# The candidate limit per step, raised to the active column count if that is larger.
_MAX_CANDIDATE_COUNT = 200
_FORCING_TERM = 1e-2  # Cycles end at this fraction of the first cycle's decrease, times the gap.
_MIN_TOL_FRACTION = 0.1  # A step need not reduce the gap below this fraction of `tol`.
_MAX_PASSES_PER_STEP = 60
_MAX_STALLED_STEPS = 8
_MAX_HALVINGS = 60  # The limit on the trials of one backtracking line search.
_EXTRAPOLATION_RIDGE = 1e-12  # Regularizes the extrapolation for nearly parallel steps.
_SHARD_ENTRY_COUNT = 300_000  # The entries of X whose gradient one task computes.


class SparseColumns:
    """The rows of `problem` and a column-major copy of its X, which is not centered."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.rows = problem.get_block()
        self.XT = problem.get_host_block().design.transpose()
        self.nonzero_counts = np.diff(self.XT.indptr)  # The stored entries of each column.
        self.weights = (self.rows.weights / problem.data.total_weight)[:, None]
        self.means = problem.data.get_statistics()[0].mean
        penalty = problem.penalty
        self.penalty_arrays = [
            problem.broadcast_to_parameters(column_values)
            for column_values in (penalty.l1, penalty.l2, penalty.low, penalty.high)
        ]
        shard_entry_indices = np.arange(0, self.XT.indptr[-1] + 1, _SHARD_ENTRY_COUNT)
        self.shard_boundaries = [
            *self.XT.indptr.searchsorted(shard_entry_indices).tolist(),
            problem.data.column_count,
        ]


class _RowTerms(NamedTuple):
    """The rows' scores and weighted loss terms, with a column for each penalty."""

    scores: np.ndarray
    mean_losses: np.ndarray
    derivatives: np.ndarray
    curvatures: np.ndarray


class StackedIterate:
    """The iterates for `alphas * problem.penalty`, where `alphas` has 1 or `STACK_SIZE` entries.

    Attributes:
        column_indices: The columns whose coefficients may be nonzero.
        coef: A row for each of `column_indices`, and a column for each penalty.
        intercepts: The intercept for uncentered columns, for each penalty.
        objectives: The objective for each penalty.
        gaps: The relative duality gaps. In a stack, they are estimates until all are at most `tol`.
        arithmetic_passes: The cost of all cycles so far, in passes over the data.
    """

    def __init__(
        self,
        columns: SparseColumns,
        certificate: Certificate,
        alphas: np.ndarray,
        initial_points: np.ndarray,
        threads: ThreadCount,
    ) -> None:
        """Start at the columns of `initial_points`. Gradients are computed by `threads`."""
        problem = columns.problem
        column_count = problem.data.column_count
        self.columns = columns
        self.problem = problem
        self.certificate = certificate
        self.threads = threads
        self.layout = kernels.OneModel() if len(alphas) == 1 else kernels.StackedModels()
        self.penalties = kernels.ColumnPenalties(alphas.copy(), *columns.penalty_arrays)
        self.y = columns.rows.targets.repeat(len(alphas), axis=1)
        self.column_indices = np.flatnonzero(initial_points[:column_count].any(axis=1))
        self.coef = initial_points[self.column_indices]
        self.intercepts = uncenter_parameters(initial_points, problem.center, column_count)[
            column_count
        ]
        self.arithmetic_passes = 0.0
        scores = self._allocate_items(len(self.y))
        scores += self.intercepts
        if (offsets := columns.rows.offsets) is not None:
            scores += offsets
        kernels.add_scores(
            self.layout, columns.XT, self.column_indices, self.coef.ravel(), scores.ravel()
        )
        self.row_terms = self._evaluate_rows(scores)
        self.objectives = self.row_terms.mean_losses + self._compute_penalties(self.coef)
        self._update_model()

    def step(self) -> None:
        """Minimize the quadratic models, search along the steps, and update `gaps`."""
        model = self.model
        model_count = self.layout.model_count
        self._minimize_models()
        intercept_steps = -model.mean_score_change
        intercept_steps -= self.row_terms.derivatives.sum(axis=0) * model.centering_factor
        score_steps = model.score_changes.reshape(-1, model_count) + intercept_steps
        end_coef = model.x.reshape(-1, model_count)
        step_lengths = np.ones(model_count)
        for _ in range(_MAX_HALVINGS):
            coef = np.where(
                step_lengths == 1, end_coef, self.coef + step_lengths * (end_coef - self.coef)
            )
            row_terms = self._evaluate_rows(self.row_terms.scores + step_lengths * score_steps)
            objectives = row_terms.mean_losses + self._compute_penalties(coef)
            is_accepted = objectives <= self.objectives * (1 + OBJECTIVE_ROUNDING)
            if is_accepted.all():
                self.coef = coef
                self.intercepts = self.intercepts + step_lengths * intercept_steps
                self.row_terms = row_terms
                self.objectives = objectives
                break
            step_lengths[~is_accepted] /= 2
        self._update_model()

    def get_points(self) -> np.ndarray:
        """Return the parameters of `problem`, in a row for each penalty."""
        problem = self.problem
        points = np.zeros((self.layout.model_count, *problem.shape))
        points[:, self.column_indices] = self.coef.T
        centered_intercepts = self.intercepts + problem.center[self.column_indices] @ self.coef
        points[:, problem.data.column_count] = centered_intercepts
        return points

    def _allocate_items(self, item_count: int) -> np.ndarray:
        """Return zeros with `item_count` aligned rows, and a column for each penalty."""
        return allocate_aligned_zeros(item_count, self.layout.model_count)

    def _evaluate_rows(self, scores: np.ndarray) -> _RowTerms:
        """Return the loss terms at `scores`."""
        weights = self.columns.weights
        losses, derivatives, curvatures = compute_loss_terms(self.problem.loss, scores, self.y)
        weighted_terms = self._allocate_items(2 * len(scores)).reshape(2, *scores.shape)
        np.multiply(derivatives, weights, out=weighted_terms[0])
        curvatures = add_curvature_floor(self.problem.loss, curvatures)
        np.multiply(curvatures, weights, out=weighted_terms[1])
        return _RowTerms(scores, weights[:, 0] @ losses, *weighted_terms)

    def _compute_penalties(self, coef: np.ndarray) -> np.ndarray:
        """Return the penalty of each column of `coef`, which is shaped like `self.coef`."""
        alphas, l1, l2, *_ = self.penalties
        column_indices = self.column_indices
        return alphas * (l1[column_indices] @ abs(coef) + l2[column_indices] @ (coef * coef) / 2)

    def _update_model(self) -> None:
        """Select the columns for the next step, and compute `model` and `gaps` on them."""
        _, _, derivatives, curvatures = self.row_terms
        row_ones = np.ones(len(derivatives))
        intercept_gradients = self.problem.has_intercept * (row_ones @ derivatives)
        mean_curvatures = row_ones @ curvatures
        has_all_violations = self._select_columns(self._compute_priorities(intercept_gradients))
        x, gradient, column_sums, diagonal = (
            self._allocate_items(len(self.coef)) for _ in range(4)
        )
        x[:] = self.coef
        centering_factors = self.problem.has_intercept / mean_curvatures
        self.model = kernels.QuadraticModel(
            column_indices=self.column_indices,
            x=x.ravel(),
            gradient=gradient.ravel(),
            column_sums=column_sums.ravel(),
            diagonal=diagonal.ravel(),
            curvature=curvatures.ravel(),
            score_changes=self._allocate_items(len(derivatives)).ravel(),
            centering_factor=centering_factors,
            mean_score_change=np.zeros(self.layout.model_count),
        )
        kernels.fill_model(self.layout, self.columns.XT, derivatives.ravel(), self.model)
        uncentered_gradient = gradient.copy()
        gradient -= column_sums * (centering_factors * intercept_gradients)
        self.gaps = [math.inf] * self.layout.model_count
        if not has_all_violations:
            return
        if self.layout.model_count > 1:
            gap_estimates = np.empty(self.layout.model_count)
            kernels.estimate_gaps(self.layout, self.penalties, self.model, gap_estimates)
            if not gap_estimates.max() <= self.certificate.tol:
                self.gaps = np.maximum(gap_estimates, 2 * self.certificate.tol).tolist()
                return
        self.gaps = self._compute_gaps(
            uncentered_gradient, intercept_gradients, mean_curvatures.min()
        )

    def _compute_priorities(self, intercept_gradients: np.ndarray) -> np.ndarray:
        """Return the result of `kernels.write_priorities` for all columns."""
        columns = self.columns
        priorities = np.empty(self.problem.data.column_count)
        derivatives = self.row_terms.derivatives.ravel()
        arguments = columns.XT, self.penalties, derivatives, intercept_gradients, columns.means

        def write_shard(shard_index: int) -> None:
            start, stop = columns.shard_boundaries[shard_index : shard_index + 2]
            kernels.write_priorities(self.layout, *arguments, start, stop, priorities)

        map_reduce_ordered(write_shard, range(len(columns.shard_boundaries) - 1), self.threads)
        return priorities

    def _select_columns(self, priorities: np.ndarray) -> bool:
        """Set `column_indices` to the active columns and the candidates of highest `priorities`.

        Return whether all other columns satisfy the optimality condition.
        """
        is_active = self.coef.any(axis=1)
        active_indices = self.column_indices[is_active]
        priorities[active_indices] = 0
        candidate_indices = np.flatnonzero(~(priorities <= _MIN_CANDIDATE_PRIORITY))
        max_count = max(len(active_indices), _MAX_CANDIDATE_COUNT)
        has_all_violations = True
        if len(candidate_indices) > max_count:
            ranked_indices = np.argpartition(-priorities[candidate_indices], max_count)
            has_all_violations = bool(priorities[candidate_indices[ranked_indices[max_count]]] <= 1)
            candidate_indices = candidate_indices[ranked_indices[:max_count]]
        is_selected = np.zeros(len(priorities), bool)
        is_selected[0] = True  # The certificate needs at least one column.
        is_selected[active_indices] = True
        is_selected[candidate_indices] = True
        self.column_indices = is_selected.nonzero()[0]
        coef = np.zeros((len(self.column_indices), self.layout.model_count))
        coef[self.column_indices.searchsorted(active_indices)] = self.coef[is_active]
        self.coef = coef
        return has_all_violations

    def _compute_gaps(
        self, gradient: np.ndarray, intercept_gradients: np.ndarray, mean_curvature: float
    ) -> list[float]:
        """Return the gaps on `column_indices`, from their `gradient` for uncentered columns."""
        problem = restrict_metadata(self.problem, self.column_indices)
        certificate = self.certificate.copy_with_tighter_tol(problem, 1)
        certificate.set_penalty(
            scale_penalty(problem.penalty, self.penalties.alphas[:, None, None])
        )
        column_count = len(self.coef)
        w, gradients = np.zeros((2, self.layout.model_count, round_up_to_padding(column_count + 1)))
        w[:, :column_count] = self.coef.T
        gradients[:, :column_count] = gradient.T
        gradients -= np.multiply.outer(intercept_gradients, problem.center)
        objectives: Any = self.objectives
        return certificate.compute_duality_gaps(Point(w, objectives, gradients), mean_curvature)

    def _minimize_models(self) -> None:
        """Run cycles on `model`, to a tolerance that depends on `gaps`."""
        columns = self.columns
        tol = self.certificate.tol
        gaps = np.clip(self.gaps, _MIN_TOL_FRACTION * tol, 1)
        decrease_ratios = np.maximum(_FORCING_TERM * gaps, (_MIN_TOL_FRACTION * tol / gaps) ** 2)
        min_decreases = np.where(gaps <= tol, math.inf, 0.0)
        step_items = self._allocate_items(kernels.CYCLES_PER_CALL * len(self.coef))
        cycle_steps = step_items.reshape(kernels.CYCLES_PER_CALL, -1)
        row_count = len(self.y)
        cycle_passes = (columns.nonzero_counts[self.column_indices].sum() + row_count / 2) / (
            columns.XT.indptr[-1] + row_count
        )
        arguments = self.layout, columns.XT, self.penalties, self.model
        cycle_count = 0
        while True:
            call_cycle_count = kernels.run_cycles(
                *arguments, cycle_steps, min_decreases, decrease_ratios
            )
            cycle_count += call_cycle_count
            is_over_budget = cycle_count * cycle_passes >= _MAX_PASSES_PER_STEP
            if call_cycle_count <= kernels.CYCLES_PER_CALL or is_over_budget:
                break
            # The first cycle is excluded, since it also updates zeros.
            step_weights = self._compute_step_weights(cycle_steps[1:])
            score_steps = self._allocate_items(row_count).ravel()
            kernels.extrapolate_iterate(*arguments, cycle_steps[2:], step_weights, score_steps)
        self.arithmetic_passes += cycle_count * cycle_passes

    def _compute_step_weights(self, cycle_steps: np.ndarray) -> np.ndarray:
        """Return the stacked weights of `cycle_steps[1:]` in the Anderson extrapolation.

        That is the affine combination of the cycles' iterates whose combined step has least norm.
        """
        step_count = len(cycle_steps)
        products = np.empty((step_count, step_count, self.layout.model_count))
        kernels.multiply_cycle_steps(self.layout, self.model, cycle_steps, products.ravel())
        systems = products.T / products.max(axis=(0, 1))[:, None, None]
        systems = np.nan_to_num(systems) + _EXTRAPOLATION_RIDGE * np.eye(step_count)
        cumulative_weights = np.linalg.solve(systems, np.ones(step_count)).cumsum(axis=1).T
        return (-cumulative_weights[:-1] / cumulative_weights[-1]).ravel()


class CoordinateDescent(base.BatchSolver):
    """Computes each direction by cyclic coordinate descent on the active and candidate columns."""

    name = "coordinate-descent"

    @staticmethod
    def get_unsupported_reason(problem: Problem) -> str | None:
        """Return the first requirement of this solver that `problem` fails, or None."""
        return base.find_failed_requirement(
            base.require_smooth_loss(problem),
            base.require_elastic_net(problem),
            base.require_in_memory(problem),
            base.require_host_storage(problem),
            (problem.data.is_sparse, "a sparse X with a density of at most 0.5"),
            (problem.data.output_count == 1, "outputs that are fitted one at a time"),
            (not may_be_unbounded(problem), "a penalty under this loss"),
        )

    def __init__(self, problem: Problem, initial_w: np.ndarray, certificate: Certificate) -> None:
        super().__init__(problem, initial_w, certificate)
        self.iterate = StackedIterate(
            SparseColumns(problem),
            certificate,
            np.ones(1),
            initial_w[:, None],
            problem.data.threads,
        )
        problem.cost.record_passes()
        self.initial_objective = float(self.iterate.objectives[0])
        self.stagnation = base.Stagnation(_MAX_STALLED_STEPS)

    def step(self) -> Iterates:
        """Take one proximal Newton step, and return its objective, parameters and gap."""
        iterate = self.iterate
        previous_passes = iterate.arithmetic_passes
        iterate.step()
        self.problem.cost.record_passes()
        self.problem.cost.record_arithmetic(iterate.arithmetic_passes - previous_passes)
        [objective] = iterate.objectives.tolist()
        [gap] = iterate.gaps
        return base.make_iterates(
            iterate.get_points()[0], objective, gap, self.stagnation(objective, gap)
        )
