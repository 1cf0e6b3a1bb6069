"""The online Newton method: the default learner for a stream with few columns.

Each row's loss is replaced by a quadratic approximation about its score `z` before the update:

    loss(x'w) ~ loss(z) + g (x'w - z) + h (x'w - z)^2 / 2

The parameters minimize the sum of those approximations, the penalty and a prior. They are
recomputed whenever the row count has grown by an eighth. This is recursive least squares with a
forgetting factor (Ljung and Soderstrom, 1983), and is exact for the squared loss. For other losses:

- `h` is an effective curvature that bounds each row's Newton step (see `kernels.online.newton`).
- The first expansion points are inaccurate, so the weight of row `i` is a power of `i`.
- The prior is Zellner's g-prior (1986): a penalty on the variance of all rows' scores. It shrinks
  toward the constant model while events are rare, bounds the scores of outliers whose curvature is
  near 0, and decays as the event count exceeds the column count.

The reported model normally needs another solve, at a cost that is cubic in the column count. For a
chunk of one sparse row, a sweep of coordinate descent over the row's nonzero columns keeps the
parameters near the minimizer instead, and those are reported. Dense rows and least squares are
always solved exactly, because coordinate descent converges slowly on correlated columns.
"""

import math
from typing import NamedTuple

import numpy as np

from fastgd.data.block import MAX_CALL_COST, Block
from fastgd.jit.dispatch import CachedKernel
from fastgd.jit.memory import allocate_aligned_zeros
from fastgd.kernels.online import newton as kernels
from fastgd.kernels.online.interpolation import ScoreInterpolation
from fastgd.kernels.online.newton import (
    ABSOLUTE_DERIVATIVE_ROW,
    BANDWIDTH_ROW,
    CURVATURE_ROW,
    LOSS_ROW,
    SQUARED_DERIVATIVE_ROW,
    QuadraticModel,
)
from fastgd.kernels.online.newton_solve import SCRATCH_VECTOR_COUNT, minimize_quadratic
from fastgd.kernels.online.newton_sweep import sweep_columns
from fastgd.kernels.online.outer_products import ProductBuffers, find_nonzero_columns
from fastgd.kernels.online.running_sums import (
    RATE_TARGETS,
    REAL_TARGETS,
    SCORE_SCALE_ROW,
    SQUARE_SUM_FIELD,
)
from fastgd.kernels.stochastic.state import LOWER_BOUND_ROW
from fastgd.losses import Loss
from fastgd.objective.parameter_space import ParameterSpace
from fastgd.settings import Settings
from fastgd.solvers.online.kernel_inputs import KernelInputs
from fastgd.solvers.online.learner import TILE_ROWS, Learner
from fastgd.solvers.online.penalty_table import make_penalty_table
from fastgd.solvers.online.safeguard import compute_outlier_bounds
from fastgd.solvers.online.score_bins import ScoreBins

# The interval between solves is at least `row_count / 8` rows, and at least `len(model.w) / 4`.
_SOLVE_INTERVAL_ROW_DIVISOR = 8
_SOLVE_INTERVAL_WIDTH_DIVISOR = 4
_OUTLIER_ROW_OFFSET = 100  # Added to the row count in the outlier threshold.
_UNIT_DAMPING_ROWS_PER_COLUMN = 4  # At this ratio of rows to columns, the damping is 1.
_MIN_DAMPING = 1e-6  # The damping while the Hessian is singular.
# The maximum of `mean(x)^2 / mean(x^2)` without centering. For an indicator it is the frequency.
_MAX_UNCENTERED_FREQUENCY = 0.2
_ROW_OVERHEAD_COST = 1024  # The cost of a row, apart from its Hessian updates.
_MAX_CALL_ROWS = 4096
# The limits on the count and the fraction of a row's nonzero values, for `sweep_columns`.
_MAX_SWEPT_COLUMNS = 64
_MAX_SWEPT_DENSITY = 0.25


class _Hyperparameters(NamedTuple):
    """The constants that depend on the kind of loss."""

    weight_exponent: float  # The weight of row `i` is proportional to `i ** weight_exponent`.
    outlier_factor: float  # The outlier threshold for scores, divided by log(row count).
    is_damped: bool  # Whether steps are shortened while there are few rows per column.


_QUADRATIC_LOSS = _Hyperparameters(weight_exponent=0.0, outlier_factor=math.inf, is_damped=True)
_SEPARABLE_LOSS = _Hyperparameters(weight_exponent=1.5, outlier_factor=0.7, is_damped=False)
# The softmax approximations omit the terms across classes, so early rows are less accurate.
_COUPLED_LOSS = _Hyperparameters(weight_exponent=2.0, outlier_factor=2.0, is_damped=True)


class NewtonLearner(Learner):
    """Accumulates a `QuadraticModel` of the objective, and minimizes it at growing intervals."""

    name = "online_newton"
    should_track_constant_model = False

    def __init__(self, space: ParameterSpace, settings: Settings) -> None:
        self.is_exact = space.loss.quadratic
        self.hyperparameters = _select_hyperparameters(space.loss)
        super().__init__(
            space,
            settings,
            is_sparse=False,
            should_validate=not self.is_exact,
            has_column_statistics=not self.is_exact,
        )
        padded_column_count = len(self.center)
        statistics = self.statistics
        self.model = QuadraticModel(
            w=allocate_aligned_zeros(*space.shape),
            gradient=allocate_aligned_zeros(*space.shape),
            hessian=allocate_aligned_zeros(
                self.output_count, padded_column_count, padded_column_count
            ),
            gram=allocate_aligned_zeros(
                0 if self.is_exact else 1, padded_column_count, padded_column_count
            ),
            residual_table=np.zeros((kernels.RESIDUAL_TABLE_ROW_COUNT, self.output_count)),
            counters=np.zeros(1, kernels.NEWTON_COUNTERS),
            loss_family=_select_loss_family(space.loss, statistics.has_exponential_curvature),
            target_coding=statistics.target_coding,
        )
        self.counters = self.model.counters[0]  # A view of the record.
        self._flat_counters = self.model.counters.view(float)  # Faster to read for every chunk.
        self.counters["next_solve_row"] = padded_column_count // _SOLVE_INTERVAL_WIDTH_DIVISOR
        self.state_arrays |= {
            "w": self.model.w,
            "gradient": self.model.gradient,
            "hessian": self.model.hessian,
            "gram": self.model.gram,
            "residuals": self.model.residual_table,
            "tally": self._flat_counters,
        }
        if statistics.target_coding == RATE_TARGETS:
            self.score_bins = ScoreBins(space)
            self.state_arrays |= self.score_bins.arrays
        self._penalties = make_penalty_table(space.penalty, self.column_count)
        row_cost = self.model.hessian.size + _ROW_OVERHEAD_COST
        self._max_call_rows = min(MAX_CALL_COST // row_cost, _MAX_CALL_ROWS)
        self._product_buffers = ProductBuffers(
            allocate_aligned_zeros(TILE_ROWS, padded_column_count),
            np.empty(padded_column_count, np.uintp),
        )
        self._add_quadratic_terms = CachedKernel(kernels.add_quadratic_terms)
        self._flat_model = _flatten_model(self.model)
        self._intercept_gradient = self.model.gradient[self.column_count, ...].reshape(-1)
        self._supports_sweeps = space.has_intercept and not (self.is_exact or self.score_bins)
        self._is_single_row = False  # Whether the current chunk has one row.
        self._has_swept_chunk = False  # Whether the current chunk has had a sweep.
        self._is_after_sweep = False  # `_has_swept_chunk` of the last successful chunk.
        self._max_swept_count = min(_MAX_SWEPT_DENSITY * self.column_count, _MAX_SWEPT_COLUMNS)
        self._write_prior_precisions = CachedKernel(kernels.write_prior_precisions)
        self._row_columns = np.empty(padded_column_count, np.uintp)
        self._square_sums = statistics.sums.column_table[SQUARE_SUM_FIELD]
        self._find_nonzero_columns = CachedKernel(find_nonzero_columns)
        self._sweep_columns = CachedKernel(sweep_columns)

    @property
    def should_start_at_constant_model(self) -> bool:
        return super().should_start_at_constant_model and not self.counters["row_count"]

    def process_chunk(self, block: Block) -> float:
        loss_sum = super().process_chunk(block)
        self._is_after_sweep = self._has_swept_chunk
        return loss_sum

    def get_row_order(self, block: Block) -> np.ndarray:
        self._is_single_row = len(block.y) == 1
        self._has_swept_chunk = False
        # The parameters change only at a solve, so a block without one needs no reordering.
        row_count, next_solve_row_count, _ = self._flat_counters.tolist()
        has_solve_in_block = row_count + len(block.row_indices) > next_solve_row_count
        row_order = super().get_row_order(block) if has_solve_in_block else block.row_indices
        return row_order[block.weight[row_order] > 0] if len(block.weight) else row_order

    def get_max_call_rows(self, block: Block) -> int:
        return self._max_call_rows

    def process_rows(
        self, inputs: KernelInputs, row_order: np.ndarray, interpolation: ScoreInterpolation
    ) -> float:
        if not (self._is_single_row and self._supports_sweeps):
            return self._add_terms(inputs, row_order, interpolation)
        row_values = inputs.samples.X.values[0]
        nonzero_count = self._find_nonzero_columns.call(None, row_values, self._row_columns)
        if nonzero_count > self._max_swept_count:
            return self._add_terms(inputs, row_order, interpolation)
        self._has_swept_chunk = True
        # Only a sweep zeroes this gradient exactly. Unlike `_is_after_sweep`, it is saved.
        if any(self._intercept_gradient.tolist()):
            with np.errstate(all="ignore"):
                self._minimize_model(self.model, self._compute_damping())
        status = self._add_terms(inputs, row_order, interpolation)
        # The damping applies to each solve, so the sweeps between two solves must share one step.
        row_count = self._flat_counters.item(0)
        self._sweep_columns.call(
            None,
            self._flat_model,
            self._penalties,
            self._square_sums,
            self._row_columns[:nonzero_count],
            self._compute_prior_precisions(),
            self._compute_damping() * self._compute_solve_interval(row_count),
        )
        return status

    def _add_terms(
        self, inputs: KernelInputs, row_order: np.ndarray, interpolation: ScoreInterpolation
    ) -> float:
        """Implement `process_rows` with only the scheduled solves."""
        row_count, next_solve_row_count, _ = self._flat_counters.tolist()
        row_indices = row_order[: int(max(next_solve_row_count - row_count, 1))]
        outlier_threshold = math.inf
        if self.model.target_coding != REAL_TARGETS:
            log_row_count = math.log(next_solve_row_count + _OUTLIER_ROW_OFFSET)
            outlier_threshold = self.hyperparameters.outlier_factor * log_row_count
        status = self._add_quadratic_terms.call(
            inputs.storage_key,
            self.model,
            inputs.samples.X,
            inputs.targets,
            row_indices,
            self.packed_loss,
            self.tile,
            interpolation,
            self._product_buffers,
            outlier_threshold,
        )
        if self.score_bins:
            self.score_bins.add_rows(inputs, row_indices, self.tile, interpolation)
        processed_row_count = len(row_indices)
        if row_count + processed_row_count >= next_solve_row_count:
            self._run_scheduled_solve()
        if processed_row_count < len(row_order):
            remaining_interpolation = interpolation._replace(
                scores=interpolation.scores[processed_row_count:]
            )
            status += self._add_terms(
                inputs, row_order[processed_row_count:], remaining_interpolation
            )
        return status

    def get_iterate(self) -> np.ndarray:
        if self.statistics.is_after_single_row and self._is_after_sweep:
            return self.model.w.copy()
        model = self.model._replace(w=self.model.w.copy(), gradient=self.model.gradient.copy())
        needs_damping = self.is_warm_started or not self.is_exact
        self._minimize_model(model, self._compute_damping() if needs_damping else 0.0)
        return model.w

    def shift_parameters(self, parameter_change: np.ndarray) -> None:
        stop_index = self.column_count + 1
        self.model.w[stop_index - len(parameter_change) : stop_index] += parameter_change

    def get_column_tables(self) -> list[np.ndarray]:
        bin_tables = [self.score_bins.row_sums.T] if self.score_bins else []
        return [*super().get_column_tables(), self.model.w, self.model.gradient, *bin_tables]

    def recenter_columns(self, center_shift: np.ndarray) -> np.ndarray:
        center_shift = super().recenter_columns(center_shift)
        if self.score_bins:
            self.score_bins.shift_center(center_shift)
        model = self.model
        coefficient_slice = slice(self.column_count)
        intercept_index = self.column_count
        model.w[intercept_index] += center_shift @ model.w[coefficient_slice]
        model.gradient[coefficient_slice] -= np.multiply.outer(
            center_shift, model.gradient[intercept_index]
        )
        for matrix in *model.hessian, *model.gram:
            total_curvature = matrix[intercept_index, intercept_index]
            matrix_correction = np.outer(
                center_shift,
                matrix[coefficient_slice, intercept_index] - center_shift * total_curvature / 2,
            )
            matrix[coefficient_slice, coefficient_slice] -= matrix_correction + matrix_correction.T
            matrix[coefficient_slice, intercept_index] -= center_shift * total_curvature
        return center_shift

    def refresh_scaling(self) -> None:
        residual_table = self.model.residual_table
        score_scales = self.statistics.target_table[SCORE_SCALE_ROW]
        residual_table[BANDWIDTH_ROW] = np.where(
            residual_table[LOSS_ROW] > 0, residual_table[BANDWIDTH_ROW], score_scales
        )

    def compute_newton_step(
        self, gradient: np.ndarray, curvature: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        hessian = np.multiply.outer(
            curvature / self.statistics.total_weight, self.get_gram_matrix()
        )
        w, padded_gradient = np.zeros((2, *self.space.shape))
        self.space.get_coefficients(padded_gradient)[:] = gradient
        model = _flatten_model(self.model._replace(w=w, gradient=padded_gradient, hessian=hessian))
        minimize_quadratic(model, self._penalties, 0 * curvature, 0.0, self._allocate_scratch())
        return self.space.get_coefficients(w), self.statistics.compute_std() ** 2

    def get_gram_matrix(self) -> np.ndarray:
        return self._compute_corrected_gram()[0]

    def copy_state_from(self, previous_learner: Learner) -> None:
        super().copy_state_from(previous_learner)
        old_intercept_index = previous_learner.column_count
        new_intercept_index = self.column_count
        if new_intercept_index > old_intercept_index:
            for matrix in *self.model.hessian, *self.model.gram:
                matrix[:old_intercept_index, new_intercept_index] = matrix[
                    :old_intercept_index, old_intercept_index
                ]
                matrix[new_intercept_index, new_intercept_index] = matrix[
                    old_intercept_index, old_intercept_index
                ]
                matrix[:, old_intercept_index] = 0
                matrix[old_intercept_index, :] = 0

    @np.errstate(all="ignore")
    def _run_scheduled_solve(self) -> None:
        """Minimize `self.model`, schedule the next solve, and apply the forgetting factor."""
        model = self.model
        self._minimize_model(model, self._compute_damping())
        row_count = self.counters["row_count"]
        next_solve_row_count = row_count + self._compute_solve_interval(row_count)
        self.counters["next_solve_row"] = next_solve_row_count
        if int(row_count).bit_length() < int(next_solve_row_count).bit_length():
            self._refresh_center()
        if not self.is_exact:
            self._refresh_bandwidth()
            self._apply_decay(
                (row_count / next_solve_row_count) ** self.hyperparameters.weight_exponent
            )

    def _compute_solve_interval(self, row_count: float) -> float:
        """Return the number of rows between a solve at `row_count` and the next one."""
        return max(
            row_count // _SOLVE_INTERVAL_ROW_DIVISOR,
            len(self.center) // _SOLVE_INTERVAL_WIDTH_DIVISOR,
        )

    def _refresh_center(self) -> None:
        """Center the columns on their curvature-weighted means, to minimize cancellation.

        A column whose center is 0 keeps it while its mean is small relative to its deviations,
        which preserves the zeros of a one-hot encoding.
        """
        column_count = self.column_count
        hessian = self.model.hessian
        total_curvature = hessian[:, column_count, column_count].sum()
        if not total_curvature:
            return
        mean_shifts = hessian[:, :column_count, column_count].sum(axis=0) / total_curvature
        mean_squares = hessian.diagonal(0, 1, 2)[:, :column_count].sum(axis=0) / total_curvature
        has_small_mean = mean_shifts**2 < _MAX_UNCENTERED_FREQUENCY * mean_squares
        mean_shifts[has_small_mean & (self.center[:column_count] == 0)] = 0.0
        self.recenter_columns(mean_shifts)

    def _refresh_bandwidth(self) -> None:
        """Set `BANDWIDTH_ROW` of `model.residual_table` to half of the mean absolute residual.

        Then halve the sums in `LOSS_ROW` and `ABSOLUTE_DERIVATIVE_ROW`, so that the bandwidth
        depends mainly on recent residuals.
        """
        residual_table = self.model.residual_table
        np.divide(
            residual_table[LOSS_ROW] / 2,
            residual_table[ABSOLUTE_DERIVATIVE_ROW],
            out=residual_table[BANDWIDTH_ROW],
            where=residual_table[LOSS_ROW] > 0,
        )
        residual_table[LOSS_ROW : ABSOLUTE_DERIVATIVE_ROW + 1] /= 2

    def _apply_decay(self, decay_factor: float) -> None:
        """Multiply the weights of all processed rows by `decay_factor`."""
        model = self.model
        prior_sums = model.residual_table[SQUARED_DERIVATIVE_ROW : CURVATURE_ROW + 1]
        for weighted_sums in model.gradient, model.hessian, prior_sums:
            weighted_sums *= decay_factor
        self.counters["decayed_weight"] *= decay_factor

    def _compute_damping(self) -> float:
        """Return the relative damping of the Hessian's diagonal.

        If damping is enabled, it is proportional to `(column_count / row_count) ** 2`.
        """
        row_count = self._flat_counters.item(0)
        if self.hyperparameters.is_damped or self.is_warm_started:
            return (_UNIT_DAMPING_ROWS_PER_COLUMN * self.column_count / max(row_count, 1)) ** 2
        return _MIN_DAMPING if row_count <= self.column_count + 1 else 0.0

    def _minimize_model(self, model: QuadraticModel, damping: float) -> None:
        """Set `model.w` to the minimizer under the penalty and the prior. Update `model.gradient`.

        The Hessian's diagonal is multiplied by `1 + damping`.
        """
        penalties = self._penalties.copy()
        penalties[:LOWER_BOUND_ROW] *= self.counters["decayed_weight"]  # Scales `l1` and `l2`.
        if self.statistics.target_coding == RATE_TARGETS and self.is_safeguarded:
            lower_bounds, upper_bounds = compute_outlier_bounds(self.statistics)
            bounds = penalties[LOWER_BOUND_ROW:]
            bounds[:] = bounds.clip(lower_bounds.T, upper_bounds.T)
        prior_precisions = (
            np.zeros(self.output_count) if self.is_exact else self._compute_prior_precisions()
        )
        model = _flatten_model(model._replace(gram=self._compute_corrected_gram()))
        minimize_quadratic(model, penalties, prior_precisions, damping, self._allocate_scratch())

    def _compute_prior_precisions(self) -> np.ndarray:
        """Return each output's prior precision, which multiplies the Gram matrix in the prior."""
        precisions = np.empty(self.output_count)
        self._write_prior_precisions.call(
            None,
            self.model.residual_table,
            self.model.counters,
            self.statistics.target_table,
            self.column_count,
            precisions,
        )
        if self.is_warm_started:
            precisions /= (1 + self._compute_damping()) ** 2
        return precisions

    def _compute_corrected_gram(self) -> np.ndarray:
        """Return `model.gram`, with the sampling error of its diagonal corrected.

        A diagonal entry below half of its column's exact sum of squares is replaced by that sum.
        """
        gram = self.model.gram
        max_exact_row_count = kernels.EXACT_GRAM_ROWS_PER_COLUMN * len(self.center)
        if self.is_exact or self.counters["row_count"] < max_exact_row_count:
            return gram
        square_sums = self.statistics.column_table[:, SQUARE_SUM_FIELD]
        (column_indices,) = (
            square_sums > kernels.MAX_GRAM_DIAGONAL_RATIO * gram[0].diagonal()[: self.column_count]
        ).nonzero()
        if len(column_indices):
            gram = gram.copy()
            gram[0, column_indices, column_indices] = square_sums[column_indices]
        return gram

    def _allocate_scratch(self) -> np.ndarray:
        return np.empty((self.column_count + SCRATCH_VECTOR_COUNT, len(self.center)))


def _flatten_model(model: QuadraticModel) -> QuadraticModel:
    """Return `model` with flat views of `w` and `gradient`."""
    return model._replace(w=model.w.ravel(), gradient=model.gradient.ravel())


def _select_hyperparameters(loss: Loss) -> _Hyperparameters:
    if loss.quadratic:
        return _QUADRATIC_LOSS
    return _COUPLED_LOSS if loss.couples_outputs else _SEPARABLE_LOSS


def _select_loss_family(loss: Loss, has_exponential_curvature: bool) -> int:
    if has_exponential_curvature:
        return kernels.SOFTMAX if loss.couples_outputs else kernels.SELF_CONCORDANT
    # The Huber loss is effectively nonsmooth if its delta is small compared with the residuals.
    is_robust = loss.convert_to_piecewise() is not None and not loss.classifies
    return kernels.NONSMOOTH if loss.kinked or is_robust else kernels.SMOOTH
