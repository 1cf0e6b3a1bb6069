"""Order-independent statistics of a stream: moments, the constant model and scales."""

import copy
import math
from dataclasses import replace

import numpy as np

from fastgd.jit.dispatch import CachedKernel
from fastgd.jit.memory import allocate_aligned_zeros
from fastgd.kernels.online.digest import CENTROID_COUNT, VALUES_ROW, find_constant_score
from fastgd.kernels.online.reported_model import validate_model
from fastgd.kernels.online.running_sums import (
    CONSTANT_SCORE_ROW,
    DERIVATIVE_SCALE_ROW,
    FIRST_CROSS_FIELD,
    LABEL_TARGETS,
    MAX_FIELD,
    MEAN_ROW,
    MIN_FIELD,
    RATE_TARGETS,
    REAL_TARGETS,
    SCATTER_ROW,
    SCORE_SCALE_ROW,
    SQUARE_SUM_FIELD,
    SUM_FIELD,
    TARGET_TABLE_ROW_COUNT,
    TOTALS,
    VARIANCE_ROW,
    WEIGHT_ROW,
    RunningSums,
)
from fastgd.kernels.online.stream_loss import pack_for_streams
from fastgd.losses import Loss
from fastgd.objective.parameter_space import ParameterSpace

_CHECKPOINT_GROWTH = 1.5  # The ratio of the row counts at consecutive checkpoints.
_NORMAL_IQR = 1.349  # The interquartile range of the standard normal distribution.
_PSEUDOCOUNT = 0.5  # The row count assumed for a class or an event that has not occurred.
# Up to this row count, validation is too noisy to reject the Newton step from the constant model.
_MAX_UNVALIDATED_ROWS = 256
_validate_model = CachedKernel(validate_model)


class StreamStatistics:
    """A `RunningSums` and the values derived from it. Columns are relative to `space.center`."""

    def __init__(
        self,
        space: ParameterSpace,
        is_sparse: bool,
        has_column_statistics: bool,
        should_validate: bool,
        extra_field_count: int = 0,
    ) -> None:
        """Allocate the running sums. `Learner.__init__` documents the boolean parameters.

        Each column has `extra_field_count` additional fields per output, so that a learner can
        store its parameters in the same cache lines as the column's statistics.
        """
        self.space = space
        self.is_sparse = is_sparse
        # Whether the last chunk had one row, without a log link. It selects faster forms of the
        # reported model, and never affects training. It is not saved: the file has that model.
        self.is_after_single_row = False
        self.target_coding = _select_target_coding(space.loss)
        self.has_exponential_curvature = self.target_coding == RATE_TARGETS or (
            self.target_coding == LABEL_TARGETS and bool(space.loss.self_concordance)
        )
        output_count = space.data.output_count
        field_count = FIRST_CROSS_FIELD + output_count * (1 + extra_field_count)
        padded_column_count = len(space.center) if has_column_statistics else 0
        column_table = allocate_aligned_zeros(
            *(
                (padded_column_count, field_count)
                if is_sparse
                else (field_count, padded_column_count)
            )
        )
        needs_quantiles = (
            self.target_coding == REAL_TARGETS
            and not space.loss.quadratic
            and has_column_statistics
        )
        self.target_table = np.zeros((TARGET_TABLE_ROW_COUNT, output_count))
        self.target_table[[SCORE_SCALE_ROW, DERIVATIVE_SCALE_ROW]] = 1.0
        self.sums = RunningSums(
            column_table=column_table,
            target_table=self.target_table,
            digests=np.zeros((output_count if needs_quantiles else 0, 2, CENTROID_COUNT)),
            totals=np.zeros(1, TOTALS),
            target_coding=self.target_coding,
            should_validate=should_validate,
        )
        self.sums.digests[:, VALUES_ROW] = np.inf
        self.totals = self.sums.totals[0]  # A view of the record.
        self.flat_totals = self.sums.totals.view(float)  # Faster to read than the record.
        # A (columns, fields) view for either storage, without the intercept and the extra fields.
        self.column_table = (column_table if is_sparse else column_table.T)[
            : space.data.column_count, : FIRST_CROSS_FIELD + output_count
        ]

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The mutable arrays, by their keys in a saved trainer."""
        return {
            "columns": self.sums.column_table,
            "targets": self.sums.target_table,
            "digest": self.sums.digests,
            "totals": self.flat_totals,
        }

    @property
    def row_count(self) -> float:
        """The number of rows accumulated in the running sums."""
        return self.flat_totals.item(0)

    @property
    def total_weight(self) -> float:
        """The sum of the rows' weights, which include their exposures under a log link."""
        return self.target_table[WEIGHT_ROW, 0]

    @property
    def has_checkpoint(self) -> bool:
        """Whether `refresh_constant_and_scales` has been called."""
        return bool(self.totals["next_checkpoint_row"])

    @property
    def should_skip_newton_step(self) -> bool:
        """Whether to avoid the Newton step fallback, which costs far more than one row's update."""
        return self.is_after_single_row and self.row_count > _MAX_UNVALIDATED_ROWS

    def validate_model(self) -> tuple[float, bool]:
        """Return the learned model's validated mixing weight, and whether the targets shifted."""
        return _validate_model.call(
            None, self.sums.totals, self.target_table, self.should_skip_newton_step
        )

    def take_columns(self, column_indices: np.ndarray) -> StreamStatistics:
        """Return a read-only copy whose `column_table` and `space` have only `column_indices`."""
        space = self.space
        statistics = copy.copy(self)
        field_count = self.column_table.shape[1]
        statistics.column_table = self.sums.column_table.take(column_indices, 0)[:, :field_count]
        statistics.space = replace(
            space,
            data=replace(space.data, column_count=len(column_indices)),
            penalty=space.penalty.take_columns(column_indices),
            center=space.center.take(np.append(column_indices, space.data.column_count)),
        )
        return statistics

    def compute_mean(self) -> np.ndarray:
        """Return each column's mean, or zeros if the model has no intercept."""
        return self.column_table[:, SUM_FIELD] * (self.space.has_intercept / self.total_weight)

    def compute_std(self) -> np.ndarray:
        """Return each dense column's root mean square deviation from `compute_mean()`."""
        mean_squares = self.column_table[:, SQUARE_SUM_FIELD] / self.total_weight
        return np.sqrt(np.maximum(mean_squares - self.compute_mean() ** 2, 0))

    def shift_center(self, center_shift: np.ndarray) -> None:
        """Update the sums of dense columns after `center_shift` has been added to the center."""
        column_table = self.column_table
        target_sums = self.target_table[MEAN_ROW] * self.target_table[WEIGHT_ROW]
        column_table[:, SQUARE_SUM_FIELD] += center_shift * (
            center_shift * self.total_weight - 2 * column_table[:, SUM_FIELD]
        )
        column_table[:, SUM_FIELD] -= center_shift * self.total_weight
        column_table[:, MIN_FIELD : MAX_FIELD + 1] -= center_shift[:, None]
        column_table[:, FIRST_CROSS_FIELD:] -= np.outer(center_shift, target_sums)

    def refresh_constant_and_scales(self) -> None:
        """Recompute the intercept-only model and the scales, and schedule the next checkpoint."""
        target_table = self.target_table
        loss = self.space.loss
        constant_scores = self.compute_constant_scores()
        target_table[CONSTANT_SCORE_ROW] = constant_scores
        target_table[VARIANCE_ROW] = target_table[SCATTER_ROW] / target_table[WEIGHT_ROW]
        self.totals["next_checkpoint_row"] = _CHECKPOINT_GROWTH * self.row_count
        target_table[SCORE_SCALE_ROW] = 1.0
        target_table[DERIVATIVE_SCALE_ROW] = 1.0
        if self.target_coding == RATE_TARGETS:
            mean_exposure = self.total_weight / self.totals["sample_weight"]
            target_table[DERIVATIVE_SCALE_ROW] = [
                mean_exposure * loss.curvature(z, np.exp(z)) for z in constant_scores
            ]
        elif self.target_coding == REAL_TARGETS:
            target_stds = self._estimate_target_stds()
            for output_index, (z, std) in enumerate(zip(constant_scores, target_stds, strict=True)):
                derivative_change = loss.derivative(z + std, z) - loss.derivative(z - std, z)
                target_table[SCORE_SCALE_ROW, output_index] = std
                target_table[DERIVATIVE_SCALE_ROW, output_index] = (
                    derivative_change / 2 if derivative_change > 0 else 1
                )

    def compute_constant_scores(self) -> np.ndarray:
        """Return the intercepts that minimize the loss when all coefficients are 0."""
        loss = self.space.loss
        target_means = self.target_table[MEAN_ROW]
        if not self.space.has_intercept:
            return np.zeros(len(target_means))
        if len(self.sums.digests):
            return np.array([self._find_constant_score(*digest) for digest in self.sums.digests])
        if self.target_coding == REAL_TARGETS:
            return target_means.copy()
        unseen_frequency = _PSEUDOCOUNT / (self.row_count + 1)
        if self.target_coding == RATE_TARGETS:
            unseen_rate = unseen_frequency * self.totals["sample_weight"] / self.total_weight
            return np.log(np.where(target_means > 0, target_means, unseen_rate))
        if loss.link != "logit":
            labels = np.array([-1.0, 1.0])
            return np.array(
                [self._find_constant_score(labels, np.array([1 - p, p])) for p in target_means]
            )
        scores = []
        for p in target_means.tolist():
            complement = 1 - p if p < 1 else unseen_frequency
            frequency = p if p > 0 else unseen_frequency
            scores.append(math.log(frequency if loss.couples_outputs else frequency / complement))
        return np.array(scores)

    def _find_constant_score(self, targets: np.ndarray, target_weights: np.ndarray) -> float:
        """Return the score that minimizes the loss on sorted `targets` with `target_weights`."""
        is_used = target_weights > 0
        buffers = np.empty((2, np.count_nonzero(is_used)))
        return find_constant_score(
            pack_for_streams(self.space.loss), targets[is_used], target_weights[is_used], buffers
        )

    def _estimate_target_stds(self) -> np.ndarray:
        """Return each target's standard deviation, from its interquartile range if nonzero.

        Without an intercept, the deviations are measured from 0. The result is 1 for a constant
        target.
        """
        bias = 0 if self.space.has_intercept else self.target_table[MEAN_ROW]
        stds = np.hypot(np.sqrt(self.target_table[VARIANCE_ROW]), bias)
        for output_index, (centroid_values, centroid_weights) in enumerate(self.sums.digests):
            cumulative_weights = centroid_weights.cumsum()
            quartile_indices = cumulative_weights.searchsorted(
                cumulative_weights[-1] * np.array([0.25, 0.75])
            )
            lower_quartile, upper_quartile = centroid_values[quartile_indices]
            if upper_quartile > lower_quartile:
                bias = 0 if self.space.has_intercept else (lower_quartile + upper_quartile) / 2
                stds[output_index] = np.hypot((upper_quartile - lower_quartile) / _NORMAL_IQR, bias)
        return np.where(stds > 0, stds, 1.0)


def _select_target_coding(loss: Loss) -> int:
    if loss.classifies:
        return LABEL_TARGETS
    return RATE_TARGETS if loss.link == "log" else REAL_TARGETS
