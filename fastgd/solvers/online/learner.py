"""The base class of online learners.

For each slice of a chunk, a learner adds the rows to its `StreamStatistics`, updates its
parameters, and validates the scores that the rows had before the update. At a checkpoint it
recomputes the center, the constant model and the scales.
"""

import functools
import math
import struct
from typing import Any, ClassVar

import numpy as np
import scipy

from fastgd.data.block import MAX_CALL_COST, Block
from fastgd.data.matrix import allocate_tile
from fastgd.data.statistics import sum_weights
from fastgd.jit.dispatch import CachedKernel, Formula, specialize_formula
from fastgd.kernels.online.interpolation import BUFFER_COUNT, ScoreInterpolation
from fastgd.kernels.online.reported_model import gather_parameters
from fastgd.kernels.online.running_sums import (
    CONSTANT_SCORE_ROW,
    RATE_TARGETS,
    REAL_TARGETS,
    add_rows,
)
from fastgd.kernels.online.stream_loss import pack_for_streams
from fastgd.kernels.online.validation import accumulate_validation_losses
from fastgd.kernels.passes.tiles import Samples
from fastgd.objective.parameter_space import ParameterSpace
from fastgd.settings import Settings
from fastgd.solvers.online import safeguard
from fastgd.solvers.online.kernel_inputs import KernelInputs
from fastgd.solvers.online.level_penalties import LevelPenalties
from fastgd.solvers.online.rollback import ColumnBackup, Journal
from fastgd.solvers.online.score_bins import ScoreBins
from fastgd.solvers.online.statistics import StreamStatistics
from fastgd.solvers.stochastic.row_order import RowOrder

# Saved trainers hold these fields in this order.
COUNTS = np.dtype(
    [
        ("chunk_count", float),
        ("row_count", float),
        ("sample_weight", float),  # The sum of the rows' weights.
        ("warm_start_rows", float),  # The row count without safeguards. 0 for a cold start.
    ]
)
_COUNTS_STRUCT = struct.Struct(f"{len(COUNTS.descr)}d")  # Writes the record faster than NumPy.
TILE_ROWS = 32

_MAX_CALL_ROWS = 16_384
_ENTRY_COST = 64  # The cost per matrix entry and output, in the units of `MAX_CALL_COST`.
# The terms of `warm_start_rows`.
_BASE_WARM_START_ROWS = 1000
_WARM_START_ROWS_PER_COLUMN = 10
_MAX_WARM_START_COLUMNS = 10_000


class Learner:
    """An online solver, whose entire state is in `state_arrays` and is updated in place.

    The keys and shapes of `state_arrays` are part of the file format.
    """

    name: str  # The value of `Result.solver`.
    extra_field_count: ClassVar[int] = 0  # Additional `column_table` fields per output.
    packed_loss: Any  # For `evaluate_loss`. The first chunk sets it, so a load compiles nothing.
    score_bins: ScoreBins | None = None
    level_penalties: LevelPenalties | None = None  # Set if a table has per-column penalties.

    def __init__(
        self,
        space: ParameterSpace,
        settings: Settings,
        is_sparse: bool,
        should_validate: bool,
        has_column_statistics: bool = True,
    ) -> None:
        """Allocate the state that is common to all learners.

        Args:
            space: The loss and the penalty, on a data set without rows.
            settings: The trainer's settings.
            is_sparse: Whether the learner reads CSR rows. Other chunks are converted.
            should_validate: Whether to accumulate the sums that the safeguards need.
            has_column_statistics: Whether to accumulate each column's moments and range.
        """
        self.space = space
        self.settings = settings
        self.is_sparse = is_sparse
        # The column count includes capacity for levels that have not occurred.
        self.column_count = space.data.column_count
        self.output_count = space.data.output_count
        self.output_shape = space.shape[1:]
        penalty = space.penalty
        self.is_penalized = not penalty.uniform or bool(penalty.l1 or penalty.l2)
        self.center = space.center
        self._counts_array = np.zeros(1, COUNTS)
        self.counts = self._counts_array[0]  # A view of the record.
        # Access to a record is slow, so code that runs for every chunk uses array views.
        self._flat_counts = self._counts_array.view(float)
        self.chunk_count_view = self._counts_array["chunk_count"]
        self.statistics = StreamStatistics(
            space, is_sparse, has_column_statistics, should_validate, self.extra_field_count
        )
        self.state_arrays = {"counts": self._flat_counts} | self.statistics.arrays
        self._sample_weight_view = self.statistics.sums.totals["sample_weight"]
        if not is_sparse:
            self.state_arrays["center"] = self.center
        tile_width = 0 if is_sparse else len(self.center)
        self.tile = allocate_tile(TILE_ROWS, tile_width, space.shape[1:])
        self.weight_scale = 1.0  # The reciprocal of the mean sample weight.
        self._interpolation = self._allocate_interpolation(TILE_ROWS)
        self._column_center = self.center[: 0 if is_sparse else self.column_count]
        self._gather_parameters = CachedKernel(gather_parameters)
        self._add_rows = CachedKernel(add_rows)
        self._accumulate_validation_losses = CachedKernel(accumulate_validation_losses)
        self._row_order = RowOrder(settings.order, settings.seed)
        self._formula_key: list[type] | None = None  # Identifies the code of the function pointers.
        self._needs_rollback = False
        self._reusable_input: tuple[Block, KernelInputs] | None = None

    # Methods that subclasses define or override.

    def process_rows(
        self, inputs: KernelInputs, row_order: np.ndarray, interpolation: ScoreInterpolation
    ) -> float:
        """Store the rows' scores in `interpolation`, and update the parameters on those rows.

        `row_order` contains indices into `inputs`. Return the `status` argument of `check_update`.
        """
        raise NotImplementedError

    def get_iterate(self) -> np.ndarray:
        """Return a copy of the parameters for columns centered at `center`, without safeguards."""
        raise NotImplementedError

    def gather_iterate(self, column_indices: np.ndarray) -> np.ndarray:
        """Return the rows of `get_iterate` for the int32 `column_indices` and for the intercepts.

        A sparse learner implements this without reading the other columns.
        """
        raise NotImplementedError

    def set_column_penalties(self, column_indices: list[int], penalty_values: np.ndarray) -> None:
        """Set `l1`, `l2` and the bounds of the unused `column_indices` to `penalty_values`."""
        penalty = self.space.penalty
        fields = penalty.l1, penalty.l2, penalty.low, penalty.high
        for field, value in zip(fields, penalty_values, strict=True):
            if isinstance(field, np.ndarray):
                field[column_indices] = value

    def shift_parameters(self, parameter_change: np.ndarray) -> None:
        """Add `parameter_change` to the intercepts, or to all parameters before the first update.

        `parameter_change` has one row for the intercepts, preceded in the second case by one row
        per column.
        """
        raise NotImplementedError

    def get_column_tables(self) -> list[np.ndarray]:
        """Return views of the state arrays with one row per column and one for the intercept."""
        table = self.statistics.sums.column_table
        return [table] if self.is_sparse else [table.T, self.center]

    def recenter_columns(self, center_shift: np.ndarray) -> np.ndarray:
        """Add `center_shift` to `center`, preserving the predictions. Return the rounded shift."""
        center = self.center[: self.column_count]
        center_shift = (center + center_shift) - center
        center += center_shift
        if self.statistics.total_weight and len(self.statistics.column_table):
            self.statistics.shift_center(center_shift)
        return center_shift

    def refresh_function_pointers(self) -> None:
        """Point to the current code of the loss and the optimizer."""
        self.packed_loss = pack_for_streams(self.space.loss)

    def refresh_scaling(self) -> None:
        """Update the values that depend on the scales, after a checkpoint."""

    def check_update(self, block: Block, status: float) -> None:
        """Raise an error if `status`, from `process_rows`, indicates overflow or divergence."""
        if math.isnan(status):
            raise _make_overflow_error()

    def compute_newton_step(
        self, gradient: np.ndarray, curvature: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Implement `safeguard.NewtonStepFunction`: a Newton step from coefficients of 0.

        `gradient` is the gradient at 0, and `curvature` contains each output's loss curvature.
        """
        return safeguard.compute_diagonal_step(self.statistics, gradient, curvature)

    def get_gram_matrix(self) -> np.ndarray | None:
        """Return the upper triangle of the rows' Gram matrix, if the learner accumulates it."""
        return None

    @property
    def is_lazy(self) -> bool:
        """Whether a chunk updates the column tables only for its nonzero columns."""
        return self.is_sparse

    @property
    def has_local_updates(self) -> bool:
        """Whether, without a penalty, a chunk changes `get_iterate` only in its nonzero columns."""
        return self.is_lazy

    @property
    def is_warm_started(self) -> bool:
        """Whether the learner was initialized from a model."""
        return bool(self._flat_counts.item(-1))

    @property
    def should_start_at_constant_model(self) -> bool:
        """Whether the first checkpoint initializes the intercepts from the intercept-only model."""
        return not self.is_warm_started

    @property
    def should_track_constant_model(self) -> bool:
        """Whether later checkpoints shift the intercepts with the intercept-only model's scores.

        If the event rate is low, gradient steps alone change the intercepts too slowly.
        """
        sums = self.statistics.sums
        return sums.should_validate and sums.target_coding != REAL_TARGETS

    @property
    def is_centered(self) -> bool:
        """Whether `center` is estimated from the rows. Otherwise `center` is 0."""
        return self.space.has_intercept and not self.is_sparse

    def get_row_order(self, block: Block) -> np.ndarray:
        """Return `block.row_indices` in processing order. Chunk k uses the order of epoch k."""
        if len(block.row_indices) == 1:
            return block.row_indices
        return self._row_order.draw_orders(block.row_indices, int(self.chunk_count_view[0]) - 1)[0]

    def get_max_call_rows(self, block: Block) -> int:
        """Return the maximum row count of one uninterruptible kernel call on `block`."""
        entries_per_row = block.X.nnz / len(block.y) if self.is_sparse else len(self.center)
        row_count = MAX_CALL_COST / _ENTRY_COST / (entries_per_row + 1) / self.output_count + 1
        return int(min(row_count, _MAX_CALL_ROWS))

    def copy_state_from(self, previous_learner: Learner) -> None:
        """Copy the state of `previous_learner`, which has the same class and storage format.

        `previous_learner.column_count` must not exceed `self.column_count`.
        """
        previous_column_count = previous_learner.column_count
        column_tables = self.get_column_tables()
        for name, array in self.state_arrays.items():
            if not _is_view_of_any_table(array, column_tables):
                source_array = previous_learner.state_arrays[name]
                array[tuple(map(slice, source_array.shape))] = source_array
        for table, previous_table in zip(
            column_tables, previous_learner.get_column_tables(), strict=True
        ):
            if len(table):
                table[:previous_column_count] = previous_table[:previous_column_count]
                table[self.column_count] = previous_table[previous_column_count]

    # The interface for `Trainer`.

    def set_initial_model(self, init: Any) -> None:
        """Warm-start from `init`, and disable the safeguards for `warm_start_rows` rows."""
        w = self.space.project_to_bounds(self.space.from_user_parameters(init))
        self.shift_parameters(w[: self.column_count + 1])
        self.counts["warm_start_rows"] = _BASE_WARM_START_ROWS + _WARM_START_ROWS_PER_COLUMN * min(
            self.column_count, _MAX_WARM_START_COLUMNS
        )

    def register_reusable_block(self, block: Block) -> None:
        """Convert the one-row `block` to kernel arguments once. Chunks overwrite it in place."""
        self._reusable_input = block, KernelInputs.from_block(block, self.space)

    def process_chunk(self, block: Block) -> float:
        """Update the state on `block`, atomically.

        Return the weighted sum of the rows' losses, each evaluated before the update on that row.
        """
        if self._needs_rollback:
            self.roll_back_failed_chunk()
        if self.is_sparse and not block.is_sparse:
            block = block._replace(X=scipy.sparse.csr_array(block.X))
        if self._formula_key != []:
            self._check_formulas()
        self._transaction.begin(block)
        try:
            loss_sum = self._apply_chunk(block)
            self._transaction.commit(block)
        except BaseException:
            self._needs_rollback = True
            self.roll_back_failed_chunk()
            raise
        statistics = self.statistics
        statistics.is_after_single_row = (
            len(block.y) == 1 and statistics.target_coding != RATE_TARGETS
        )
        return math.inf if math.isnan(loss_sum) else loss_sum

    def roll_back_failed_chunk(self) -> None:
        """Restore the state before a failed chunk, also if an earlier rollback was interrupted."""
        if self._needs_rollback:
            self._transaction.roll_back()
            self._needs_rollback = False

    def compute_model(self) -> tuple[np.ndarray, str | None]:
        """Return the safeguarded parameters for centered columns, and the fallback description.

        The description is None if no fallback model is used.
        """
        w = self.get_iterate()
        fallback_description = None
        if self.is_safeguarded:
            with np.errstate(all="ignore"):
                fallback_description = safeguard.apply_safeguards(
                    w,
                    self.statistics,
                    self.compute_newton_step,
                    self.score_bins,
                    self.get_gram_matrix() if self.score_bins else None,
                )
        return self.space.project_to_bounds(w), fallback_description

    def gather_parameters(self, w: np.ndarray, column_indices: np.ndarray) -> np.ndarray:
        """Return the rows of `w` for the int32 `column_indices`, and its uncentered intercepts."""
        parameters = np.empty((len(column_indices) + 1, *self.output_shape))
        self._gather_parameters.call(
            None, w, self.column_count, self._column_center, column_indices, parameters
        )
        return parameters

    @property
    def is_safeguarded(self) -> bool:
        """Whether `compute_model` applies the safeguards, which may select a fallback model."""
        is_in_warm_start = self.statistics.row_count <= self._flat_counts.item(-1)
        return self._supports_safeguards and not is_in_warm_start

    @functools.cached_property
    def _supports_safeguards(self) -> bool:
        """Whether the learner validates its scores, and the bounds allow the constant model."""
        penalty = self.space.penalty
        is_zero_feasible = np.all(penalty.low <= 0) and np.all(penalty.high >= 0)
        return self.statistics.sums.should_validate and bool(is_zero_feasible)

    def _check_formulas(self) -> None:
        """Refresh the function pointers at first use, and if a user's formula has new variables."""
        formula_key = [
            type(specialize_formula(formula.pack()))
            for formula in (self.space.loss, self.settings.optimizer)
            if isinstance(formula, Formula) and formula.Packed._versions
        ]
        if formula_key != self._formula_key:
            self.refresh_function_pointers()
            self._formula_key = formula_key

    def _apply_chunk(self, block: Block) -> float:
        """Update the state on `block` without a transaction, and return the weighted loss sum."""
        chunk_count, row_count, total_weight, warm_start_rows = self._flat_counts.tolist()
        row_count += len(block.row_indices)
        total_weight += sum_weights(block) if len(block.weight) else len(block.row_indices)
        _COUNTS_STRUCT.pack_into(
            self._flat_counts, 0, chunk_count + 1, row_count, total_weight, warm_start_rows
        )
        self.weight_scale = row_count / total_weight

        row_order = self.get_row_order(block)
        if self._reusable_input and block is self._reusable_input[0]:
            return self._apply_rows(block, self._reusable_input[1], row_order)
        max_call_rows = self.get_max_call_rows(block)
        needs_dense_copy = block.is_sparse and not self.is_sparse
        inputs = None if needs_dense_copy else KernelInputs.from_block(block, self.space)
        loss_sum = 0.0
        for start_index in range(0, len(row_order), max_call_rows):
            row_indices = row_order[start_index : start_index + max_call_rows]
            if inputs:
                loss_sum += self._apply_rows(block, inputs, row_indices)
                continue
            dense_block = block._replace(row_indices=row_indices).copy()
            dense_block = dense_block._replace(X=dense_block.X.toarray())
            dense_inputs = KernelInputs.from_block(dense_block, self.space)
            loss_sum += self._apply_rows(block, dense_inputs, dense_block.row_indices)
        return loss_sum

    def _apply_rows(self, block: Block, inputs: KernelInputs, row_indices: np.ndarray) -> float:
        """Update the state on `row_indices` of `inputs`, and return their weighted loss sum.

        `block` is the chunk that contains those rows.
        """
        statistics = self.statistics
        samples, targets, storage_key = inputs
        if not statistics.total_weight and self.is_centered:
            self._initialize_center(samples, row_indices)
        if len(self._interpolation.scores) < len(row_indices):
            self._interpolation = self._allocate_interpolation(len(row_indices))
        interpolation = self._interpolation
        needs_checkpoint = self._add_rows.call(
            storage_key, statistics.sums, samples.X, targets, row_indices, self.tile
        )
        if math.isnan(self._sample_weight_view[0]):
            raise _make_overflow_error()
        if needs_checkpoint and statistics.total_weight:
            self._run_checkpoint()
        self.check_update(block, self.process_rows(inputs, row_indices, interpolation))
        return self._accumulate_validation_losses.call(
            None, statistics.sums, targets, row_indices, self.packed_loss, self.tile, interpolation
        )

    def _initialize_center(self, samples: Samples, row_indices: np.ndarray) -> None:
        """Set `center` to the first row of `samples` in `row_indices` that has a positive weight.

        Centering prevents catastrophic cancellation in the running sums.
        """
        first_index = (samples.weight[row_indices] > 0).argmax() if len(samples.weight) else 0
        first_row = samples.X.values[row_indices[first_index]]
        self.recenter_columns(first_row - self.center[: self.column_count])

    @np.errstate(all="ignore")
    def _run_checkpoint(self) -> None:
        """Recompute the constant model and the scales, and update the state that uses them."""
        statistics = self.statistics
        constant_scores = statistics.target_table[CONSTANT_SCORE_ROW]
        previous_scores = constant_scores.copy()
        is_first_checkpoint = not statistics.has_checkpoint
        statistics.refresh_constant_and_scales()
        if (
            self.should_start_at_constant_model
            if is_first_checkpoint
            else self.should_track_constant_model
        ):
            intercept_change = constant_scores - previous_scores
            self.shift_parameters(intercept_change.reshape(1, *self.space.shape[1:]))
        self.refresh_scaling()

    def _allocate_interpolation(self, row_count: int) -> ScoreInterpolation:
        tile_row_count = len(self.tile.scores)
        return ScoreInterpolation(
            scores=np.zeros((row_count, self.output_count)),
            constant_scores=self.statistics.target_table[CONSTANT_SCORE_ROW],
            mixing_weights=np.ones(tile_row_count),
            buffers=np.zeros((BUFFER_COUNT, tile_row_count * self.output_count)),
        )

    @functools.cached_property
    def _transaction(self) -> Journal | ColumnBackup:
        """The rollback mechanism. It is created on first use, when `state_arrays` is complete."""
        arrays = list(self.state_arrays.values())
        if not self.is_lazy:
            return Journal(arrays, self._apply_chunk)
        tables = [table for table in self.get_column_tables() if len(table)]
        small_arrays = [
            array for array in arrays if array.size and not _is_view_of_any_table(array, tables)
        ]
        intercept_rows = [table[self.column_count :] for table in tables]
        return ColumnBackup(tables, small_arrays + intercept_rows)


def _is_view_of_any_table(array: np.ndarray, tables: list[np.ndarray]) -> bool:
    """Return whether `array` may share memory with any of `tables`."""
    return any(np.may_share_memory(array, table) for table in tables)


def _make_overflow_error() -> ValueError:
    return ValueError(
        "the chunk was not learned: sums of its X, y or sample_weight values overflow float64"
    )
