"""The optimality check, which determines `converged` and `gap` for every batch solver.

A solver supplies a Newton step, a gradient or dual variables. The certificate converts them into a
relative gap: a bound on the objective's excess over its minimum, divided by the objective. Each
input defines a point of the dual problem, whose value is a lower bound on the optimum (Boyd and
Vandenberghe, 2004, chapter 5).
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastgd.device.namespace import get_namespace
from fastgd.kernels.quadratic.dual import sum_fenchel_gaps
from fastgd.losses import Huber, Loss, Piecewise
from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.column_shards import ColumnShard, make_column_shards
from fastgd.objective.constant_model import compute_target_scale, fit_constant_model
from fastgd.objective.problem import Point, Problem, compute_loss_terms
from fastgd.penalties import ElasticNet, sum_over_coefficients
from fastgd.runtime.thread_pool import map_reduce_ordered
lazy from fastgd.linalg.conjugate_gradient import InexactStep
lazy from fastgd.objective.hessian import HessianEvaluation
lazy from fastgd.solvers.batch.newton_step import NewtonStep

SMOOTH_TOL = 1e-7  # The default `tol` for a differentiable loss.
NONSMOOTH_TOL = 1e-5  # The default `tol` for a nondifferentiable loss.
MIN_CURVATURE_RATIO = 0.6  # A step is short if every row retains this fraction of its curvature.
_SAMPLED_HESSIAN_MARGIN = 1.5  # The factor by which a sampled Hessian may overestimate curvature.
_RELATIVE_ROUNDING_ERROR = 1e-15
_GRADIENT_NOISE = 1e-13  # A gradient's rounding error, relative to the terms that it sums.
_EXACT_FIT_TOL = 1e-12  # This fraction of the intercept-only model's loss is treated as 0.
_EXACT_QUADRATIC_FIT_TOL = _EXACT_FIT_TOL / 100  # Replaces `_EXACT_FIT_TOL` for least squares.
_TARGET_ROUNDING_ERROR = _EXACT_FIT_TOL / 1000  # A smaller residual, relative to y, is noise.
# The label variance assumed under the softmax, and if an output has only one label.
_DEFAULT_LABEL_VARIANCE = 0.1
# A multiple of the target scale. Larger residuals do not increase the gap's scale.
_OUTLIER_THRESHOLD = 4
# The minimum curvature that is assumed in a direction that the penalty does not bound, as a
# fraction of the curvature of a single column.
_INTERCEPT_CURVATURE_FLOOR = 0.1
_SPARSE_CURVATURE_FLOOR = 1e-7  # Applies to sparse and indicator columns.
_DENSE_CURVATURE_FLOOR = 1e-20  # Applies to other columns, which can be nearly collinear.
_MIN_QUADRATIC_ROW_COUNT = 10  # Fewer rows on Huber's quadratic segment give no reliable curvature.


class _ShardTerms(NamedTuple):
    """A `ColumnShard`, with its coefficients and the loss's gradient with respect to them."""

    column_slice: slice
    penalty: Any
    coef: np.ndarray
    gradient: np.ndarray

    def project_gradient(self) -> np.ndarray:
        """Project `gradient` onto the loss gradients that satisfy the KKT conditions at `coef`."""
        penalty = self.penalty
        ridge_term = -penalty.l2 * self.coef
        min_gradient = np.where(self.coef >= penalty.high, -np.inf, ridge_term - penalty.l1)
        max_gradient = np.where(self.coef <= penalty.low, np.inf, ridge_term + penalty.l1)
        return self.gradient.clip(min_gradient, max_gradient)


class _ColumnScales:
    """Lazily computed column vectors for the columns `column_slice` of `problem`."""

    def __init__(self, problem: Problem, column_slice: slice) -> None:
        self._moments = problem.data.get_statistics()[0].take_columns(column_slice)
        self._center = problem.center[column_slice]
        self._is_sparse = problem.data.is_sparse
        self._has_intercept = problem.has_intercept

    @functools.cached_property
    def curvature_floor(self) -> np.ndarray:
        """The minimum curvature assumed for each column, per unit of the rows' mean curvature."""
        moments = self._moments
        is_sparse = moments.find_indicator_columns() | (
            self._is_sparse & moments.find_mostly_zero_columns()
        )
        floor_fractions = np.where(is_sparse, _SPARSE_CURVATURE_FLOOR, _DENSE_CURVATURE_FLOOR)
        column_rms = moments.compute_rms(moments.mean * self._has_intercept)
        return (floor_fractions * column_rms**2)[:, None]

    @functools.cached_property
    def magnitudes(self) -> np.ndarray:
        """The magnitude of each column, which scales the rounding error of its gradient entry.

        It includes a term for `center` if X is sparse, because sparse rows are centered after
        summation.
        """
        column_rms = self._moments.compute_rms(self._center)
        return (column_rms + self._is_sparse * abs(self._center) / 100)[:, None]


class Certificate:
    """Computes relative optimality gaps of `problem`. A gap of at most `tol` is convergence."""

    def __init__(self, problem: Problem, tol: float | None = None) -> None:
        self.problem = problem
        self.has_default_tol = tol is None
        self.tol = tol or (NONSMOOTH_TOL if problem.loss.kinked else SMOOTH_TOL)
        self._scales_by_slice: dict[slice, _ColumnScales] = {}

    def copy_with_tighter_tol(self, problem: Problem, tol_divisor: float) -> Certificate:
        """Return a certificate with `tol / tol_divisor`. `problem` must have the same targets."""
        certificate = Certificate(problem, self.tol / tol_divisor)
        vars(certificate).update(
            _max_gap_scale=self._max_gap_scale,
            _negligible_objective=self._negligible_objective / tol_divisor,
        )
        return certificate

    def copy_for_problem(self, problem: Problem) -> Certificate:
        """Return a certificate with the same `tol` for an equivalent `problem`."""
        return Certificate(problem, None if self.has_default_tol else self.tol)

    def set_penalty(self, penalty: ElasticNet) -> Problem:
        """Set the penalty of `problem` to `penalty`, and return the new problem.

        The cached properties remain valid.
        """
        self.problem = replace(self.problem, penalty=penalty)
        return self.problem

    def get_gap_scale(self, objective: float) -> float:
        """Return the denominator of the relative gap at `objective`."""
        return min(abs(objective), self._max_gap_scale)

    def get_absolute_tol(self, objective: float) -> float:
        """Return the maximum absolute gap that is accepted at `objective`."""
        return self.tol * self.get_gap_scale(objective) + self._negligible_objective

    def to_relative_gap(self, gap: float, objective: float) -> float:
        """Convert an absolute `gap`, which is capped at `objective` since objectives are >= 0."""
        gap = max(min(math.inf if math.isnan(gap) else gap, objective), 0.0)
        return gap and self.tol * gap / self.get_absolute_tol(objective)

    def to_absolute_gap(self, gap: float, objective: float) -> float:
        """Convert a relative `gap` to an absolute one: the inverse of `to_relative_gap`."""
        return gap / self.tol * self.get_absolute_tol(objective)

    def is_negligible(self, objective: float) -> bool:
        """Return whether `objective` is within the tolerance of 0, which bounds every objective."""
        return objective <= self.get_absolute_tol(objective)

    def is_decrement_within_tol(
        self, point: Point, evaluation: HessianEvaluation, step: NewtonStep
    ) -> bool:
        """Return whether the Newton decrement meets `tol`, without checking that it is a bound."""
        return _estimate_decrement_gap(evaluation, step) <= self.get_absolute_tol(point.value)

    def compute_newton_gap(
        self, point: Point, evaluation: HessianEvaluation, step: NewtonStep
    ) -> float:
        """Return the relative gap at `point` from the Newton decrement of `step`.

        The derivatives that the quadratic model predicts after the step are a dual point if the
        Hessian is undamped, the step is complete, and no row's curvature ratio over the step is
        below `MIN_CURVATURE_RATIO` (compare Bach, 2010, on generalized self-concordance).
        """
        gap = _estimate_decrement_gap(evaluation, step)
        displacement = point.w - evaluation.w + step.direction
        is_invalid = evaluation.is_damped or not step.is_complete
        if is_invalid or (
            gap <= self.get_absolute_tol(point.value)
            and not self.is_short_step(evaluation.w, displacement)
        ):
            gap = math.inf
        return self.to_relative_gap(gap, point.value)

    def compute_least_squares_gap(
        self, objective: float, evaluation: HessianEvaluation, step: NewtonStep
    ) -> float:
        """Return the relative gap after `step`, for a quadratic objective and its exact Hessian.

        `objective` is the predicted objective after `step`. Only rounding error remains, which the
        condition number of `evaluation.hessian` amplifies.
        """
        condition_number = evaluation.hessian.cholesky_factor.estimate_condition_number()
        gap = _RELATIVE_ROUNDING_ERROR * condition_number * step.decrease
        return self.to_relative_gap(gap, objective)

    def compute_inexact_newton_gap(self, point: Point, step: InexactStep) -> float:
        """Return the relative gap at `point` from an undamped conjugate-gradient `step`.

        The conditions of `compute_newton_gap` apply.
        """
        gap = 2 * step.decrease + self.estimate_remaining_decrement(step)
        return self.compute_decrement_gap(point.w, point.value, step.direction, gap)

    def compute_decrement_gap(
        self, w: np.ndarray, objective: float, step: np.ndarray, squared_decrement: float
    ) -> float:
        """Return the relative gap at `w`, from an undamped Newton `step` for the Hessian at `w`."""
        is_within_tol = squared_decrement <= self.get_absolute_tol(objective)
        is_invalid = is_within_tol and not self.is_short_step(w, step)
        return self.to_relative_gap(math.inf if is_invalid else squared_decrement, objective)

    @staticmethod
    def estimate_remaining_decrement(step: InexactStep) -> float:
        """Return the amount of the squared Newton decrement that the inexact `step` omits.

        Without `step.residual_bound`, each direction is assumed to have a minimum fraction of its
        curvature under the preconditioner, which is exact for numeric columns, slopes and nested
        levels.
        """
        return min(step.residual_bound, step.squared_residual_norm / _SPARSE_CURVATURE_FLOOR)

    def is_short_step(self, start_w: np.ndarray, step: np.ndarray) -> bool:
        """Return whether every row retains `MIN_CURVATURE_RATIO` of its curvature over `step`.

        `start_w` contains the parameters before `step`. The check may take one pass over the data.
        """
        problem = self.problem
        if self.is_provably_short_step(step):
            return True
        piecewise_loss = problem.loss.convert_to_piecewise()
        if piecewise_loss is None:
            return not problem.map_reduce_slices(
                _count_curvature_decreases, problem.loss, start_w, step
            )
        return not problem.map_reduce(_count_infeasible_derivatives, piecewise_loss, start_w, step)

    def is_provably_short_step(self, step: np.ndarray) -> bool:
        """Return whether the column ranges imply `is_short_step`, without a data pass."""
        return self.bound_curvature_change(step) <= -math.log(MIN_CURVATURE_RATIO)

    def bound_curvature_change(
        self, step: np.ndarray, one_hot_ranges: Sequence[range] = ()
    ) -> float:
        """Return an upper bound on the change in any row's log curvature over `step`.

        A row has at most one nonzero entry in each column range of `one_hot_ranges`.
        """
        self_concordance = self.problem.loss.self_concordance
        if not self_concordance:
            return math.inf if self_concordance is None else 0.0
        if not one_hot_ranges:
            output_changes = self._max_abs_entries.dot(abs(step))
            return self_concordance * float(
                output_changes.max() if step.ndim > 1 else output_changes
            )
        score_changes = self._max_abs_entries * abs(step).T
        for column_range in one_hot_ranges:
            range_changes = score_changes[..., column_range.start : column_range.stop]
            range_changes[..., 0] = range_changes.max(axis=-1)
            range_changes[..., 1:] = 0
        return self_concordance * float(score_changes.sum(axis=-1).max())

    def compute_duality_gap(self, point: Point, mean_curvature: float) -> float:
        """Return the relative gap at `point` from its gradient alone.

        The loss's derivatives are scaled until they are dual feasible. The result is a bound for
        penalized columns, and an estimate for the others. The estimate needs the `mean_curvature`
        of the rows' losses: overestimating it underestimates the gap.
        """
        coef = self.problem.get_coefficients(point.w)
        gradient = point.gradient.reshape(len(point.w), -1)
        shards = make_column_shards(self.problem)
        gap = self._compute_absolute_duality_gap(
            shards, coef, gradient, point.value, mean_curvature
        )
        return self.to_relative_gap(float(gap), point.value)

    def compute_duality_gaps(
        self, points: Point, mean_curvature: float, loss_gaps: np.ndarray | float = 0.0
    ) -> list[float]:
        """Return `compute_duality_gap` for stacked one-output `points`, under stacked penalties.

        If `points.gradient` is not that of the loss's derivatives but of other dual variables,
        `loss_gaps` bounds their Fenchel-Young gaps in the mean loss.
        """
        coef = points.w[:, : self.problem.data.column_count, None]
        objectives = np.asarray(points.value)
        gaps = self._compute_absolute_duality_gap(
            [self._make_full_shard()], coef, points.gradient[..., None], objectives, mean_curvature
        )
        gaps = np.maximum(np.fmin(gaps + loss_gaps, objectives), 0)
        gap_scales = np.minimum(abs(objectives), self._max_gap_scale)
        absolute_tols = self.tol * gap_scales + self._negligible_objective
        return np.divide(self.tol * gaps, absolute_tols, gaps, where=gaps != 0).tolist()

    def _make_full_shard(self) -> ColumnShard:
        """Return the shard of all columns of `problem`."""
        return ColumnShard(slice(self.problem.data.column_count), self.problem.penalty)

    def _compute_absolute_duality_gap(
        self,
        shards: list[ColumnShard],
        coef: np.ndarray,
        full_gradient: np.ndarray,
        objective: Any,
        mean_curvature: float,
    ) -> Any:
        """Return the absolute gap, for a `full_gradient` shaped (..., parameters, outputs).

        `shards` partition the columns among the threads.
        """
        problem = self.problem
        column_count = problem.data.column_count
        intercept_gradient = full_gradient[..., column_count : column_count + 1, :]
        column_means = problem.data.get_statistics()[0].mean
        derivative_scale = np.sqrt(2 * abs(objective) * mean_curvature)[..., None, None]

        def prepare_shard(shard: ColumnShard) -> tuple[list[_ShardTerms], Any]:
            column_slice, penalty = shard
            # Shifting all derivatives until they sum to 0 is equivalent to centering the columns.
            mean_shift = (column_means[column_slice] - problem.center[column_slice])[:, None]
            gradient = full_gradient[..., column_slice, :] - mean_shift * intercept_gradient
            terms = _ShardTerms(*shard, coef[..., column_slice, :], gradient)
            if not isinstance(penalty, ElasticNet):
                return [terms], 0.0
            terms = self._remove_gradient_noise(terms, derivative_scale)
            terms, unpenalized_gap = self._estimate_unpenalized_gap(terms, mean_curvature)
            return [terms], unpenalized_gap

        shard_terms, gap = map_reduce_ordered(prepare_shard, shards, problem.data.threads)
        gap += self._estimate_intercept_gap(intercept_gradient, objective, mean_curvature)
        return gap + self._compute_penalty_gap(shard_terms, objective)

    def _estimate_intercept_gap(
        self, gradient: np.ndarray, objective: Any, mean_curvature: Any
    ) -> Any:
        """Return the part of the absolute gap that is due to the intercept's `gradient`.

        Under the Huber loss with a mean absolute residual `r > delta`, the expected fraction of
        rows on the quadratic segment is at most about `delta / r`. If that is only a few rows, the
        objective is locally linear. The intercept is then assumed to be `2 r` from its optimum.
        """
        loss = self.problem.loss
        linear_gap: Any = 0.0
        if isinstance(loss, Huber):
            residual_scale = np.minimum(abs(objective), self._max_gap_scale) / loss.delta
            max_curvature = loss.delta / np.maximum(residual_scale, loss.delta)
            mean_curvature = np.minimum(mean_curvature, max_curvature)
            quadratic_row_count = mean_curvature * self.problem.data.row_count
            is_linear = (max_curvature < 1) & (quadratic_row_count < _MIN_QUADRATIC_ROW_COUNT)
            linear_gap = is_linear * 2 * residual_scale * sum_over_coefficients(abs(gradient))
        min_curvature = _INTERCEPT_CURVATURE_FLOOR * mean_curvature
        return linear_gap + sum_over_coefficients(gradient * gradient) / (2 * min_curvature)

    def compute_dual_point_gap(
        self, w: np.ndarray, objective: float, dual_variables: np.ndarray
    ) -> float:
        """Return a bound on the relative gap at `w`, from `dual_variables`, with one per row.

        `objective` is the objective at `w`. The loss must be piecewise, and the data in memory.
        """
        problem = self.problem
        loss = problem.loss.convert_to_piecewise()
        block = problem.get_block()
        total_weight = problem.data.total_weight
        assert loss is not None
        dual_variables = dual_variables.clip(*loss.get_dual_bounds(block.targets[:, 0]))
        gradient = block.rmatvec(block.weights * dual_variables) / total_weight
        mean_abs_dual = float(block.weights @ abs(dual_variables)) / total_weight
        if abs(gradient[problem.data.column_count]) > _GRADIENT_NOISE * mean_abs_dual:
            return self.to_relative_gap(math.inf, objective)
        terms = _ShardTerms(
            *self._make_full_shard(),
            problem.get_coefficients(w),
            problem.get_coefficients(gradient),
        )
        terms = self._remove_gradient_noise(terms, mean_abs_dual)
        loss_gap = compute_fenchel_gaps(block, loss, w, dual_variables)[1] / total_weight
        penalty_gap = float(self._compute_penalty_gap([terms], objective))
        return self.to_relative_gap(loss_gap + penalty_gap, objective)

    def compute_smoothed_gap(
        self, objective: float, smoothing_gap: float, subproblem_gap: float
    ) -> float:
        """Return the relative gap at `objective`, with a smoothed loss's derivatives as dual point.

        `smoothing_gap` is the Fenchel-Young gap of those derivatives, and `subproblem_gap` is the
        absolute gap of the smoothed problem.
        """
        gap = smoothing_gap + 4 * math.sqrt(smoothing_gap * subproblem_gap) + subproblem_gap
        return self.to_relative_gap(gap, objective)

    def _compute_penalty_gap(self, shard_terms: list[_ShardTerms], objective: Any) -> Any:
        """Return the penalty's Fenchel-Young gap, plus the cost of scaling to dual feasibility."""
        threads = self.problem.data.threads
        shard_scales = map_reduce_ordered(
            lambda terms: [terms.penalty.dual_scale(-terms.gradient)], shard_terms, threads
        )
        dual_scale = np.asarray(functools.reduce(np.minimum, shard_scales))

        def sum_gap_terms(terms: _ShardTerms) -> tuple[Any, Any, Any]:
            dual_point = -dual_scale[..., None, None] * terms.gradient
            return (
                terms.penalty.value(terms.coef),
                terms.penalty.conjugate(dual_point),
                sum_over_coefficients(dual_point * terms.coef),
            )

        penalty_value, conjugate, product = map_reduce_ordered(sum_gap_terms, shard_terms, threads)
        return penalty_value + conjugate - product + (1 - dual_scale) * (objective - penalty_value)

    def _remove_gradient_noise(
        self, terms: _ShardTerms, derivative_scale: np.ndarray | float
    ) -> _ShardTerms:
        """Project the entries of `terms.gradient` whose optimality violation is rounding error.

        `derivative_scale` is the typical magnitude of the loss's derivatives.
        """
        projection = terms.project_gradient()
        column_magnitudes = self._get_column_scales(terms.column_slice).magnitudes
        rounding_error = _GRADIENT_NOISE * derivative_scale * column_magnitudes
        is_noise = abs(terms.gradient - projection) <= rounding_error
        return terms._replace(gradient=np.where(is_noise, projection, terms.gradient))

    def _estimate_unpenalized_gap(
        self, terms: _ShardTerms, mean_curvature: float
    ) -> tuple[_ShardTerms, Any]:
        """Return `terms` projected in columns of negligible penalty, and their estimated gap."""
        penalty = terms.penalty
        if np.all(penalty.l1):
            return terms, 0.0
        min_curvature = self._get_column_scales(terms.column_slice).curvature_floor * mean_curvature
        is_unpenalized = (penalty.l1 == 0) & (penalty.l2 <= min_curvature)
        if not is_unpenalized.any():
            return terms, 0.0
        projection = np.where(is_unpenalized, terms.project_gradient(), terms.gradient)
        violation = terms.gradient - projection
        max_step = np.where(min_curvature > 0, violation / min_curvature, 0)
        return terms._replace(gradient=projection), sum_over_coefficients(violation * max_step) / 2

    def _get_column_scales(self, column_slice: slice) -> _ColumnScales:
        """Return the cached `_ColumnScales` of the columns `column_slice`."""
        if column_slice not in self._scales_by_slice:
            self._scales_by_slice[column_slice] = _ColumnScales(self.problem, column_slice)
        return self._scales_by_slice[column_slice]

    @functools.cached_property
    def _max_abs_entries(self) -> np.ndarray:
        """The maximum change in any row's score per unit change of each parameter."""
        center = self.problem.center
        column_count = self.problem.data.column_count
        max_entries = abs(center)
        max_entries[:column_count] = self.problem.data.get_statistics()[0].compute_max_deviation(
            center[:column_count]
        )
        return max_entries

    @functools.cached_property
    def _max_gap_scale(self) -> float:
        """The upper limit on `get_gap_scale`, so that outliers do not increase the tolerance.

        It is infinite unless the loss is a robust regression loss.
        """
        loss = self.problem.loss
        if loss.classifies or loss.quadratic or loss.link != "identity":
            return math.inf
        outlier_thresholds = _OUTLIER_THRESHOLD * compute_target_scale(self.problem)
        threshold_losses = (
            loss.value(residual, 0.0) + loss.value(-residual, 0.0)
            for residual in outlier_thresholds.tolist()
        )
        return sum(threshold_losses) or math.inf

    @functools.cached_property
    def _negligible_objective(self) -> float:
        """The objective that equals 0 up to rounding error. It does not depend on the penalty."""
        problem = self.problem
        loss = problem.loss
        y_statistics = problem.data.get_statistics()[1]
        if loss.classifies:
            max_label_mean = max(map(abs, y_statistics.mean.tolist()))
            label_variance = 0.0 if loss.couples_outputs else 1 - max_label_mean**2
            return _EXACT_FIT_TOL * (
                label_variance if label_variance > 0 else _DEFAULT_LABEL_VARIANCE
            )
        if loss.quadratic and not y_statistics.find_max_magnitude():
            # All targets are 0, so the model fits only the offset.
            zero_model = np.zeros((1, *problem.shape))
            return _EXACT_QUADRATIC_FIT_TOL * float(problem.compute_mean_losses(zero_model)[0])
        if loss.quadratic:
            rounding_error = _TARGET_ROUNDING_ERROR * math.hypot(*y_statistics.mean.tolist())
            total_variance = sum(y_statistics.variance.tolist())
            return _EXACT_QUADRATIC_FIT_TOL * total_variance + rounding_error**2
        if loss.link == "log":
            target_means = [mean or 1.0 for mean in y_statistics.mean.tolist()]
            return _EXACT_FIT_TOL * sum(
                loss.value(math.log(mean) + 1, mean) for mean in target_means
            )
        min_magnitudes = abs(y_statistics.find_values_nearest_zero()).tolist()
        rounding_loss = sum(
            loss.value(_TARGET_ROUNDING_ERROR * magnitude, 0.0) for magnitude in min_magnitudes
        )
        loss_scale = self._max_gap_scale / _OUTLIER_THRESHOLD
        if loss_scale == math.inf:  # The loss is 0 at the outlier threshold.
            loss_scale = problem.compute_mean_losses(fit_constant_model(problem)[None])[0]
        return _EXACT_FIT_TOL * loss_scale + rounding_loss or np.finfo(float).tiny


def _estimate_decrement_gap(evaluation: HessianEvaluation, step: NewtonStep) -> float:
    """Return the squared Newton decrement, with a safety margin if the Hessian is sampled."""
    return 2 * step.decrease * (1 if evaluation.hessian.is_exact else _SAMPLED_HESSIAN_MARGIN)


def find_curvature_decreases(
    block: BlockOperations, loss: Loss, start_w: np.ndarray, end_w: np.ndarray
) -> np.ndarray:
    """Return a mask of the rows and outputs whose curvature decreases from `start_w` to `end_w`.

    A decrease counts if less than `MIN_CURVATURE_RATIO` of the curvature remains.
    """
    start_curvature = block.compute_curvature(loss, start_w)
    end_curvature = block.compute_curvature(loss, end_w)
    return ~(end_curvature >= MIN_CURVATURE_RATIO * start_curvature)


def _count_curvature_decreases(
    block: BlockOperations, loss: Loss, start_w: np.ndarray, step: np.ndarray
) -> int:
    """Count the scores of `block` whose curvature ratio over `step` is < `MIN_CURVATURE_RATIO`."""
    has_decreased = find_curvature_decreases(block, loss, start_w, start_w + step)
    return get_namespace(has_decreased).count_nonzero(has_decreased)


def _count_infeasible_derivatives(
    block: BlockOperations, loss: Piecewise, start_w: np.ndarray, step: np.ndarray
) -> int:
    """Count the rows whose predicted derivative after `step` is outside the dual bounds.

    Only rows on the quadratic segment of `loss` are counted. The scores at `start_w + step` cannot
    be used, because `step` may be smaller than their rounding error.
    """
    y = block.targets[:, 0]
    z = _compute_scores(block, start_w)
    _, derivatives, curvatures = compute_loss_terms(loss, z, y)
    row_weights = block.weights
    rounding_error = _GRADIENT_NOISE * (row_weights @ abs(derivatives)) / (row_weights.sum() or 1)
    quadratic_indices = np.flatnonzero(curvatures * row_weights > 0)
    score_changes = block.select_rows(quadratic_indices).matvec(step)
    predicted_derivatives = (
        derivatives[quadratic_indices] + curvatures[quadratic_indices] * score_changes
    )
    lower_bounds, upper_bounds = loss.get_dual_bounds(y[quadratic_indices])
    if loss.epsilon:
        is_above_target = z[quadratic_indices] > y[quadratic_indices]
        lower_bounds = np.where(is_above_target, 0, lower_bounds)
        upper_bounds = np.where(is_above_target, upper_bounds, 0)
    violations = abs(predicted_derivatives - predicted_derivatives.clip(lower_bounds, upper_bounds))
    return int(np.count_nonzero(violations > rounding_error))


def _compute_scores(block: BlockOperations, w: np.ndarray) -> np.ndarray:
    z = block.matvec(w)
    offsets = block.offsets
    return z if offsets is None else z + offsets[:, 0]


def compute_fenchel_gaps(
    block: BlockOperations, loss: Piecewise, w: np.ndarray, dual: np.ndarray | Piecewise
) -> tuple[float, float]:
    """Return the weighted sums of the rows' losses and of their Fenchel-Young gaps at `w`.

    `dual` contains a dual variable for each row, or is a smoothed loss whose derivatives are used.
    """
    y = block.targets[:, 0]
    z = _compute_scores(block, w)
    if isinstance(dual, Piecewise):
        return sum_fenchel_gaps(loss.pack(), z, y, block.weights, np.empty(0), float(dual.width))
    return sum_fenchel_gaps(loss.pack(), z, y, block.weights, dual, 0.0)
