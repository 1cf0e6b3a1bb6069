"""Preconditioned L-BFGS, for problems whose Hessian is too large (Liu and Nocedal, 1989).

    w <- w - t * B g,    B = the inverse of an approximate Hessian, corrected by the last few steps

The approximate Hessian is diagonal. If the cost permits, it has a dense block for the densest
columns, which is the same for all outputs. Under L1 or bounds only the free parameters are updated,
and each is clipped at 0 or at its bound, as in OWL-QN (Andrew and Gao, 2007).
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastgd.data.matrix import uncenter_parameters
from fastgd.device.namespace import get_namespace, take_rows
from fastgd.linalg.cholesky import Cholesky
from fastgd.losses import Loss
from fastgd.objective.blas_pass import is_within_float32_range, should_use_blas
from fastgd.objective.block_operations import MIN_DIVISOR, BlockOperations
from fastgd.objective.column_shards import split_columns, sum_column_shards
from fastgd.objective.deferred_gram import defer_gram
from fastgd.objective.hessian import MAX_SAMPLED_FRACTION, sample_rows_by_importance
from fastgd.objective.problem import Point, Problem
from fastgd.penalties import ElasticNet
from fastgd.runtime.thread_pool import map_reduce_ordered
from fastgd.solvers.batch import base
from fastgd.solvers.batch.costs import Costs
from fastgd.solvers.batch.lbfgs_history import LbfgsHistory
from fastgd.solvers.batch.line_search import run_line_search
from fastgd.solvers.batch.separation import is_fully_separated, may_be_unbounded
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates, Status

_MAX_STALLED_STEPS = 15
_SEPARATION_CHECK_FACTOR = 20  # The objective reduction factor at which separation checks start.
_SEPARATION_CHECK_INTERVAL = 4  # The number of steps between separation checks.
_GAP_CHECK_FACTOR = 1000  # The gap is computed if `expected_decrease` <= this * absolute tol.
_LARGE_DECREASE_FRACTION = 1e-3  # Above this relative decrease, the curvature is still changing.
_MIN_FLOAT32_DECREASE = 1e-11  # The minimum relative decrease that float32 products can resolve.
# A step with a larger relative increase indicates products below float32 precision, such as TF32.
_MAX_FLOAT32_INCREASE = 1e-7

# The preconditioner.
_FULL_BLOCK_SAMPLE_PASSES = 0.5  # The budget for the sample of a dense block of all columns.
_MAX_FULL_BLOCK_PASSES = 12  # The maximum cost of the full block, including its factorization.
_PARTIAL_BLOCK_SAMPLE_PASSES = 1.0  # The budget for the sample of a block of the densest columns.
_PARTIAL_BLOCK_PASSES = 8.0  # The estimated total cost of the partial block.
# The cube of the partial block's order, divided by `Dataset.pass_cost`.
_PARTIAL_BLOCK_SIZE_FACTOR = 10
_MAX_SPARSE_ROW_COST = 192  # About 48 entries. Longer rows make a dense block too expensive.
# The minimum column curvature, as a fraction of the mean row curvature.
_COLUMN_CURVATURE_FLOOR = 1e-4
_MAX_DIAGONAL_UNDERESTIMATE = 4  # Beyond this factor, the exact diagonal replaces the sampled one.
# The relative increase of the diagonal that makes the dense block positive definite.
_DIAGONAL_REGULARIZATION = 1e-10
# If BLAS or a device computes the gradient, the much slower curvature uses this row fraction.
_BLAS_CURVATURE_FRACTION = 1 / 16
# With more columns per output, inverting the block for a device costs more than the host's solves.
_MAX_DEVICE_SOLVE_COLUMNS_PER_OUTPUT = 8
# With fewer parameters, a solve on the host costs less than a transfer.
_MIN_DEVICE_SOLVE_SIZE = 2**15


class LBFGS(base.BatchSolver):
    """L-BFGS with a Hessian-based preconditioner, and OWL-QN under L1 or bounds."""

    name = "lbfgs"

    @staticmethod
    def get_unsupported_reason(problem: Problem) -> str | None:
        """Return the first requirement of this solver that `problem` fails, or None."""
        return base.find_failed_requirement(
            base.require_smooth_loss(problem), base.require_elastic_net(problem)
        )

    def __init__(self, problem: Problem, initial_w: np.ndarray, certificate: Certificate) -> None:
        self.center_shift = np.zeros(len(initial_w))
        if not problem.penalty.smooth:  # The preconditioner is diagonal, which requires centering.
            original_center = problem.center
            problem = problem.with_centered_columns()
            self.center_shift = problem.center - original_center
            certificate = certificate.copy_with_tighter_tol(problem, 1)
            initial_w = uncenter_parameters(
                initial_w, -self.center_shift, problem.data.column_count
            )
        data = problem.data
        has_fast_float32 = (
            should_use_blas(data.is_sparse, problem.shape) or data.is_narrow_on_device
        )
        if has_fast_float32 and is_within_float32_range(data):
            problem = replace(problem, precision=np.float32)
        super().__init__(problem, initial_w, certificate)
        self.history = LbfgsHistory(problem)
        self.preconditioner = Preconditioner(problem)
        self.stagnation = base.Stagnation(_MAX_STALLED_STEPS)
        self.point = self.preconditioner.evaluate_with_curvature(initial_w)
        self.subgradient = problem.compute_subgradient(self.point)
        self.initial_objective = self.point.value
        self.step_count = 0
        # The first step length of the next line search, which is below 1 after a failed search.
        self.initial_length = 1.0

    def step(self) -> Iterates:
        """Run one line search, then check for separation, convergence and stagnation."""
        if not math.isfinite(self.point.value):
            return Iterates([self.point.value], [self.point.w], Status.OVERFLOW)
        previous_objective = self.point.value
        if self.subgradient.any():
            self._search_next_point()
        if self._has_separated_rows():
            self.recession_direction = self.point.w
            return Iterates([self.point.value], [self.point.w], Status.UNBOUNDED)
        gap = math.inf
        gap_check_threshold = _GAP_CHECK_FACTOR * self.certificate.get_absolute_tol(
            self.point.value
        )
        if self.expected_decrease <= gap_check_threshold or not self.subgradient.any():
            gap = self._compute_gap()
        if self.problem.precision is np.float32 and self._needs_float64(gap, previous_objective):
            self._switch_to_float64()
            gap = self._compute_gap()
        w, objective, _ = self.point
        if not self.problem.penalty.smooth:
            w = uncenter_parameters(w, self.center_shift, self.problem.data.column_count)
        is_stalled = self.stagnation(objective, self.expected_decrease)
        return base.make_iterates(w, objective, gap, is_stalled)

    def _compute_gap(self) -> float:
        """Return the relative duality gap of `point`."""
        return self.certificate.compute_duality_gap(self.point, self.preconditioner.mean_curvature)

    def _has_separated_rows(self) -> bool:
        """Return whether `point` classifies all rows correctly, so that no finite optimum exists.

        The check runs every `_SEPARATION_CHECK_INTERVAL` steps, once the objective is below
        `initial_objective / _SEPARATION_CHECK_FACTOR`. At other steps the result is False.
        """
        return (
            self.point.value < self.initial_objective / _SEPARATION_CHECK_FACTOR
            and self.step_count % _SEPARATION_CHECK_INTERVAL == 0
            and may_be_unbounded(self.problem)
            and is_fully_separated(self.problem, self.point)
        )

    def _needs_float64(self, gap: float, previous_objective: float) -> bool:
        """Return whether `gap` is within `tol`, or float32 precision prevents further decrease."""
        return (
            gap <= self.certificate.tol
            or self.expected_decrease < _MIN_FLOAT32_DECREASE * self.point.value
            or self.initial_length < 1
            or self.point.value > (1 + _MAX_FLOAT32_INCREASE) * previous_objective
            or self.stagnation.stalled_step_count >= _MAX_STALLED_STEPS // 2
        )

    def _switch_to_float64(self) -> None:
        """Set `problem.precision` to float64, and reevaluate `point` at that precision."""
        self.problem = replace(self.problem, precision=np.float64)
        self.preconditioner.problem = self.problem
        self.stagnation = base.Stagnation(_MAX_STALLED_STEPS)
        self.point = self.problem.evaluate(self.point.w)
        self.subgradient = self.problem.compute_subgradient(self.point)
        self.initial_length = 1.0

    def _search_next_point(self) -> None:
        """Run a line search along the quasi-Newton direction. On failure, clear `history`."""
        start_point = self.point
        self.step_count += 1
        if self.problem.penalty.smooth:
            direction = -self.history.apply_inverse_hessian(
                self.subgradient, self.preconditioner.solve
            )
            project_trial = None
        else:
            direction = self._compute_orthant_direction()
            project_trial = functools.partial(self._project_to_orthant, start_point.w)
        slope = float(np.vdot(self.subgradient, direction))
        self.expected_decrease = abs(slope) / 2
        should_update_curvature = self._should_update_preconditioner()
        trial = run_line_search(
            self.problem,
            start_point,
            direction,
            slope,
            self.preconditioner.evaluate_with_curvature if should_update_curvature else None,
            project_trial,
            self.initial_length,
        )
        if should_update_curvature and (
            trial.point is start_point or trial.step_length < self.initial_length
        ):
            # The curvature at the rejected first trial may be arbitrarily large.
            self.preconditioner.evaluate_with_curvature(trial.point.w)
        if trial.point is start_point:
            self.history.clear()
            self.initial_length = trial.step_length
        else:
            self._accept_point(trial.point)

    def _should_update_preconditioner(self) -> bool:
        """Return whether to recompute the preconditioner at this step.

        This requires that `step_count` is a power of 2, and that `expected_decrease` exceeds
        `_LARGE_DECREASE_FRACTION` times the objective.
        """
        return (
            self.expected_decrease > _LARGE_DECREASE_FRACTION * self.point.value
            and not self.problem.loss.quadratic
            and self.step_count.bit_count() == 1
            and 2 * self.step_count >= self.preconditioner.update_passes
        )

    def _accept_point(self, next_point: Point) -> None:
        """Add the secant pair from `point` to `next_point` to `history`, and update `point`."""
        problem = self.problem
        next_subgradient = problem.compute_subgradient(next_point)
        step = next_point.w - self.point.w
        if problem.penalty.smooth:
            gradient_change = next_subgradient - self.subgradient
            self.history.add_pair(step, gradient_change, self.preconditioner.solve)
        else:
            gradient_change = next_point.gradient - self.point.gradient
            ridge_change = problem.penalty.l2 * problem.get_coefficients(step)
            problem.get_coefficients(gradient_change)[:] += ridge_change
            self.history.add_pair(step, gradient_change)
        self.point = next_point
        self.subgradient = next_subgradient
        self.initial_length = 1.0

    def _compute_orthant_direction(self) -> np.ndarray:
        """Return the quasi-Newton step of the free parameters, with 0 for the fixed parameters.

        A parameter is fixed if it is at a bound or at 0 under L1, and its subgradient is 0.
        """
        problem = self.problem
        penalty = problem.penalty
        coef = problem.get_coefficients(self.point.w)
        is_at_boundary = np.zeros(problem.shape, bool)
        is_coef_at_boundary = problem.get_coefficients(is_at_boundary)
        is_coef_at_boundary[:] = (coef == 0) & (penalty.l1 > 0)
        if penalty.bounded:
            is_coef_at_boundary |= (coef <= penalty.low) | (coef >= penalty.high)
        is_at_boundary = is_at_boundary.ravel()
        subgradient = self.subgradient.ravel()
        free_indices = (~is_at_boundary | (subgradient != 0)).nonzero()[0]
        free_gradient = subgradient[free_indices]
        free_diagonal = self.preconditioner.diagonal.ravel()[free_indices]
        free_step = -self.history.solve_subspace(free_indices, free_gradient, free_diagonal)
        free_step[is_at_boundary[free_indices] & (free_step * free_gradient > 0)] = 0
        direction = np.zeros(problem.shape)
        direction.ravel()[free_indices] = free_step
        return direction

    def _project_to_orthant(self, previous_w: np.ndarray, w: np.ndarray) -> np.ndarray:
        """Zero the L1 coefficients in `w` whose sign is opposite in `previous_w`; apply bounds."""
        coef = self.problem.get_coefficients(w)
        previous_coef = self.problem.get_coefficients(previous_w)

        def project_shard(column_slice: slice, penalty: ElasticNet) -> None:
            has_changed_sign = coef[column_slice] * np.sign(previous_coef[column_slice]) < 0
            coef[column_slice][has_changed_sign & (penalty.l1 > 0)] = 0

        sum_column_shards(self.problem, project_shard)
        return self.problem.project_to_bounds(w)


class Preconditioner:
    """An approximate Hessian: dense on `block_indices`, diagonal on the other centered columns."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        data = problem.data
        column_statistics = data.get_statistics()[0]
        column_count = data.column_count
        self.parameter_slices = split_columns(len(problem.center), data.output_count)
        self.block_indices, self.row_fraction, self.update_passes = _plan_dense_block(problem)
        self.solve_on_device: Callable[[np.ndarray], np.ndarray] | None = None
        self.min_row_fraction = Costs(problem, is_single_class=True).min_row_fraction
        self.column_means = np.zeros(len(problem.center))
        # Each column's variance, divided by the mean square that the kernels compute.
        self.variance_fractions = np.ones(len(problem.center))
        if problem.has_intercept:
            self.column_means[:column_count] = (
                column_statistics.mean - problem.center[:column_count]
            )
            # The kernels compute the squares of sparse rows about 0.
            column_rms = column_statistics.compute_rms(
                0 if data.is_sparse else problem.center[:column_count]
            )
            self.variance_fractions[:column_count] = column_statistics.variance / np.maximum(
                column_rms * column_rms, MIN_DIVISOR
            )
        if self.block_indices is not None:
            self.column_means[self.block_indices] = 0

    def evaluate_with_curvature(self, w: np.ndarray) -> Point:
        """Evaluate `w`, and rebuild the preconditioner from the curvature at `w`."""
        problem = self.problem
        data = problem.data
        scale = problem.scale
        curvature_problem = problem
        row_fraction = self.row_fraction
        has_fast_gradient = (
            should_use_blas(data.is_sparse, problem.shape) or data.is_large_on_device
        )
        if has_fast_gradient and self.block_indices is not None:
            sample_fraction = max(_BLAS_CURVATURE_FRACTION, self.min_row_fraction / 4)
            sample_data = data.sample_rows(data.row_count * sample_fraction)
            if sample_data.total_weight:
                curvature_problem = problem.with_data(sample_data)
                row_fraction = 1.0
        weighted_sums = curvature_problem.map_reduce_slices(
            _sum_curvature_terms,
            problem.loss,
            w,
            scale,
            self.block_indices,
            row_fraction,
        )
        mean_loss, gradient, mean_curvature, loss_diagonal, gram = (
            weighted_sum / curvature_problem.data.total_weight for weighted_sum in weighted_sums
        )
        if curvature_problem is not problem:
            mean_loss, gradient = problem.compute_loss_and_gradient(w)
        if math.isfinite(mean_loss):
            self.mean_curvature = max(mean_curvature, MIN_DIVISOR)
            self._factorize_hessian(loss_diagonal, gram)
        return Point(w, mean_loss + problem.compute_penalty(w), gradient)

    def _factorize_hessian(self, loss_diagonal: np.ndarray, gram: np.ndarray) -> None:
        """Invert `loss_diagonal` and factorize the block `gram`, after adding `l2` to both."""
        problem = self.problem
        scale = problem.scale
        unscaled_l2 = problem.broadcast_to_parameters(problem.penalty.l2)
        min_curvature = _COLUMN_CURVATURE_FLOOR * self.mean_curvature
        inverse_diagonal = np.empty(loss_diagonal.shape)

        def compute_diagonal(selector: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return the diagonal of the scaled parameters `selector`, and its `l2` term."""
            l2 = unscaled_l2[selector] * scale[selector] ** 2
            diagonal_floor = min_curvature * ((scale[selector] > 0) & (l2 < min_curvature))
            centered_diagonal = loss_diagonal[selector] * self.variance_fractions[selector, None]
            return np.maximum(centered_diagonal, diagonal_floor[:, None]) + l2[:, None], l2

        def invert_shard(parameter_slice: slice) -> None:
            diagonal, _ = compute_diagonal(parameter_slice)
            divisors = np.where(diagonal > 0, diagonal, 1)
            np.divide(
                scale[parameter_slice, None] ** 2, divisors, inverse_diagonal[parameter_slice]
            )

        map_reduce_ordered(invert_shard, self.parameter_slices, problem.data.threads)
        self.inverse_diagonal = inverse_diagonal.reshape(problem.shape)
        if self.block_indices is None:
            return
        block_diagonal, block_l2 = compute_diagonal(self.block_indices)
        mean_diagonal = np.maximum(block_diagonal.mean(axis=1), MIN_DIVISOR)
        curvature_ratios = block_diagonal / mean_diagonal[:, None]
        self.output_curvature = curvature_ratios.mean(axis=0).clip(MIN_DIVISOR)
        is_undersampled = _MAX_DIAGONAL_UNDERESTIMATE * gram.diagonal() < mean_diagonal - block_l2
        regularized_diagonal = gram.diagonal() * (1 + _DIAGONAL_REGULARIZATION) + block_l2
        np.fill_diagonal(gram, np.where(is_undersampled, mean_diagonal, regularized_diagonal))
        self.block_factor = Cholesky.from_matrix(gram, threads=problem.data.threads)
        self.solve_on_device = self._make_device_solver()

    def _make_device_solver(self) -> Callable[[np.ndarray], np.ndarray] | None:
        """Return a function that applies the inverse block on the device, if that is faster."""
        data = self.problem.data
        X = data.device_matrix
        if (
            X is None
            or data.column_count > _MAX_DEVICE_SOLVE_COLUMNS_PER_OUTPUT * data.output_count
            or data.column_count * data.output_count < _MIN_DEVICE_SOLVE_SIZE
        ):
            return None
        scale = self.problem.scale[self.block_indices]  # For dense rows, the block is complete.
        inverse = scale[:, None] * self.block_factor.solve(np.diag(scale))
        return X.make_multiplier(np.pad(inverse, (0, len(self.problem.scale) - len(scale))))

    @property
    def diagonal(self) -> np.ndarray:
        """The diagonal of the approximate Hessian, shaped like the parameters."""
        return 1 / self.inverse_diagonal

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        """Return the inverse of the approximate Hessian times `gradient`."""
        if self.solve_on_device is None:
            solution = self._solve_on_host(gradient)
        else:
            solution = self.solve_on_device(gradient)
            solution /= self.output_curvature
        if self.problem.loss.couples_outputs:  # The softmax is invariant to equal class shifts.
            class_count = solution.shape[1]
            solution -= (solution @ np.full(class_count, 1 / class_count))[:, None]
        return solution

    def _solve_on_host(self, gradient: np.ndarray) -> np.ndarray:
        """Return `solve(gradient)` from the diagonal and `block_factor`, before class centering."""
        intercept_index = self.problem.data.column_count
        solution = np.empty(gradient.shape)

        def solve_shard(parameter_slice: slice) -> np.ndarray:
            """Apply the diagonal, and return the shard's term of the intercept's correction."""
            column_means = self.column_means[parameter_slice]
            mean_terms = np.multiply.outer(column_means, gradient[intercept_index])
            shard_solution = np.subtract(
                gradient[parameter_slice], mean_terms, solution[parameter_slice]
            )
            shard_solution *= self.inverse_diagonal[parameter_slice]
            return column_means @ shard_solution  # `column_means` is 0 in the dense block.

        threads = self.problem.data.threads
        intercept_correction = map_reduce_ordered(solve_shard, self.parameter_slices, threads)
        if self.block_indices is not None:
            scale = self.problem.scale[self.block_indices, None]
            block_gradient = scale * gradient[self.block_indices].reshape(len(scale), -1)
            block_solution = scale * self.block_factor.solve(block_gradient) / self.output_curvature
            solution[self.block_indices] = block_solution.reshape(-1, *gradient.shape[1:])
        solution[intercept_index] -= intercept_correction
        return solution


class _DenseBlockPlan(NamedTuple):
    """The preconditioner's dense block. The defaults describe a diagonal preconditioner."""

    column_indices: np.ndarray | None = None  # The last index is the intercept's.
    row_fraction: float = 0.0  # The fraction of the rows that is sampled for the block.
    update_passes: float = 1.0  # The cost of one update of the preconditioner.


def _plan_dense_block(problem: Problem) -> _DenseBlockPlan:
    """Return the `_DenseBlockPlan` for `problem` whose cost is within the pass budgets.

    The dense block covers all columns, the densest columns of a sparse X, or no columns.
    """
    if not problem.penalty.smooth:
        return _DenseBlockPlan()
    data = problem.data
    column_count = data.column_count
    costs = Costs(problem, is_single_class=True)
    row_fraction = costs.choose_row_fraction(_FULL_BLOCK_SAMPLE_PASSES)
    full_block_passes = costs.estimate_hessian_cost(row_fraction)
    if full_block_passes <= _MAX_FULL_BLOCK_PASSES:
        return _DenseBlockPlan(np.arange(column_count + 1), row_fraction, full_block_passes)
    block_size = int((_PARTIAL_BLOCK_SIZE_FACTOR * data.pass_cost) ** (1 / 3))
    if not (data.is_sparse and data.row_cost <= _MAX_SPARSE_ROW_COST and block_size < column_count):
        return _DenseBlockPlan()
    column_statistics = data.get_statistics()[0]
    column_densities = np.nan_to_num(
        column_statistics.mean**2 / (column_statistics.mean**2 + column_statistics.variance)
    )
    densest_indices = np.sort(np.argpartition(-column_densities, block_size)[:block_size])
    block_costs = Costs(problem, block_size, is_single_class=True)
    row_fraction = block_costs.choose_row_fraction(_PARTIAL_BLOCK_SAMPLE_PASSES)
    return _DenseBlockPlan(
        np.append(densest_indices, column_count), row_fraction, _PARTIAL_BLOCK_PASSES
    )


def _sum_curvature_terms(
    block: BlockOperations,
    loss: Loss,
    w: np.ndarray,
    scale: np.ndarray,
    column_indices: np.ndarray | None,
    row_fraction: float,
) -> tuple[float, np.ndarray, float, np.ndarray, np.ndarray]:
    """Return the weighted sums over `block` from which `Preconditioner` is built.

    The tuple contains the sums of the losses, gradients, curvatures and Hessian diagonals, and the
    Gram matrix of `column_indices`, which is estimated from about `row_fraction` of the rows.
    """
    is_sampled = column_indices is not None and row_fraction < MAX_SAMPLED_FRACTION
    row_terms = block.compute_row_terms(
        loss, w, scale=scale, should_return_norms=is_sampled, should_return_diagonal=True
    )
    xp = get_namespace(w)
    output_count = row_terms.curvature.shape[1]
    output_weights = xp.full(output_count, 1 / output_count, dtype=w.dtype, device=w.device)
    row_curvatures = row_terms.curvature @ output_weights
    gram = output_weights[:0]
    if column_indices is not None:
        row_indices, sampling_probabilities, _ = sample_rows_by_importance(
            row_curvatures, row_terms.row_norms, row_fraction
        )
        sampled_block = block.select_rows(row_indices)
        gram = defer_gram(
            sampled_block,
            take_rows(row_curvatures, row_indices) / sampling_probabilities,
            scale,
            column_indices,
        )
    hessian_diagonal = xp.reshape(row_terms.hessian_diagonal, (w.shape[0], output_count))
    return row_terms.loss_sum, row_terms.gradient, xp.sum(row_curvatures), hessian_diagonal, gram
