"""The coefficients of a few columns of a learner's model, without computing all the others.

Most safeguards need no sums over the columns. If one does, `ColumnSums` maintains them in constant
time where they allow it, and otherwise they are recomputed over the `SeenColumns`. Both are caches:
they are created when a prediction needs them, are never saved, and do not affect training.
"""

import functools

import numpy as np

from fastgd.data.block import Block
from fastgd.kernels.online.running_sums import RATE_TARGETS, SQUARE_SUM_FIELD
from fastgd.solvers.online import safeguard
from fastgd.solvers.online.column_sums import ColumnSums
from fastgd.solvers.online.learner import Learner
from fastgd.solvers.online.seen_columns import SeenColumns

# The caches are rebuilt after this many entries per column, plus the minimum. That amortizes the
# rebuild, and limits their rounding errors and their memory.
_CACHE_ENTRIES_PER_COLUMN = 2
_MIN_CACHE_ENTRIES = 100_000


class PartialModel:
    """Computes rows of `learner.compute_model()`, for uncentered columns.

    All chunks of `learner` must go through `process_chunk`.
    """

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self._is_bounded = learner.space.penalty.bounded
        self._column_sums: ColumnSums | None = None
        self._seen_columns: SeenColumns | None = None
        self._remaining_entry_count = 0  # The entries until the two caches are discarded.
        self._parameters: np.ndarray | None = None  # Valid until the next chunk.

    def process_chunk(self, block: Block) -> float:
        """Return `learner.process_chunk(block)`, and update the caches for `block`."""
        learner = self.learner
        column_sums = self._column_sums
        self._parameters = None
        if not (column_sums or self._seen_columns):
            return learner.process_chunk(block)
        self._column_sums = None  # The sums are invalid unless the chunk succeeds.
        self._remaining_entry_count -= len(block.X.indices) if block.is_sparse else block.X.size
        if self._remaining_entry_count < 0 or not block.is_sparse:
            self._seen_columns = None
            return learner.process_chunk(block)
        column_indices = block.X.indices.astype(np.int32)
        if self._seen_columns:
            self._seen_columns.pending_indices.append(column_indices)
        if not column_sums:
            return learner.process_chunk(block)
        column_sums.add_columns(column_indices, learner.gather_iterate(column_indices), -1.0)
        loss_sum = learner.process_chunk(block)
        column_sums.add_columns(column_indices, learner.gather_iterate(column_indices), 1.0)
        self._column_sums = column_sums
        return loss_sum

    def compute_scores(self, column_indices: np.ndarray, row_values: np.ndarray) -> np.ndarray:
        """Return the scores of one row, whose `row_values` of shape (1, k) end with a 1.

        The other values are those of the int32 `column_indices`.
        """
        if self._is_bounded or self.learner.output_shape:
            return row_values.dot(self.compute_parameters(column_indices))
        w, mixing_weight = self._gather_parameters(column_indices)
        z = row_values.dot(w)
        if mixing_weight < 1:  # Interpolating a float is much faster than interpolating `w`.
            constant_score = self.learner.statistics.compute_constant_scores().item()
            z[0] = mixing_weight * z.item() + (1 - mixing_weight) * constant_score
        return z

    def compute_parameters(self, column_indices: np.ndarray) -> np.ndarray:
        """Return the coefficients of the int32 `column_indices`, followed by the intercepts."""
        w, mixing_weight = self._gather_parameters(column_indices)
        w = safeguard.interpolate_model(w, mixing_weight, self.learner.statistics, -1)
        if self._is_bounded:
            penalty = self.learner.space.penalty
            coef = w[:-1].reshape(len(column_indices), -1)
            np.maximum(coef, _take_bounds(penalty.low, column_indices), out=coef)
            np.minimum(coef, _take_bounds(penalty.high, column_indices), out=coef)
        return w

    def _gather_parameters(self, column_indices: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the rows for `column_indices` and the intercepts, and their mixing weight."""
        learner = self.learner
        learner.roll_back_failed_chunk()
        mixing_weight: float | None = 1.0
        if learner.is_safeguarded:
            mixing_weight = safeguard.find_separable_mixing_weight(learner.statistics)
        if not learner.is_sparse:
            if self._parameters is None:
                is_separable = mixing_weight is not None
                self._parameters = (
                    learner.get_iterate() if is_separable else learner.compute_model()[0]
                )
            w = learner.gather_parameters(self._parameters, column_indices)
        elif mixing_weight is not None:
            w = learner.gather_iterate(column_indices)
        elif self._supports_column_sums:
            w = self._apply_column_sums(column_indices)
        else:
            w = self._gather_from_seen_columns(column_indices)
        return w, 1.0 if mixing_weight is None else mixing_weight

    @functools.cached_property
    def _supports_column_sums(self) -> bool:
        learner = self.learner
        has_outlier_bounds = learner.statistics.target_coding == RATE_TARGETS
        return learner.has_local_updates and not (learner.is_penalized or has_outlier_bounds)

    def _apply_column_sums(self, column_indices: np.ndarray) -> np.ndarray:
        """Return the safeguarded parameters of `column_indices`, by means of `ColumnSums`."""
        learner = self.learner
        if self._column_sums is None:
            self._reset_entry_count()
            self._column_sums = ColumnSums(learner.statistics, learner.get_iterate())
        w = learner.gather_iterate(column_indices)
        return self._column_sums.apply_safeguards(w, column_indices)

    def _gather_from_seen_columns(self, column_indices: np.ndarray) -> np.ndarray:
        """Apply the safeguards to the seen columns, and gather `column_indices` and the intercepts.

        The coefficients of all other columns are 0, and add nothing to the safeguards' sums.
        """
        learner = self.learner
        if self._seen_columns is None:
            is_seen = learner.space.get_coefficients(learner.get_iterate()).any(axis=1)
            is_seen |= learner.statistics.column_table[:, SQUARE_SUM_FIELD] != 0
            is_seen[0] = True  # The safeguards need at least one column.
            self._reset_entry_count()
            self._seen_columns = SeenColumns(is_seen)
        seen_columns = self._seen_columns
        if self._parameters is None:
            self._seen_columns = None  # An interrupt must not leave a partially updated set.
            seen_columns.add_pending_indices()
            self._seen_columns = seen_columns
            statistics = learner.statistics.take_columns(seen_columns.column_indices)
            w = learner.gather_iterate(seen_columns.column_indices)
            compute_step = functools.partial(safeguard.compute_diagonal_step, statistics)
            with np.errstate(all="ignore"):
                safeguard.apply_safeguards(w, statistics, compute_step, None, None)
            self._parameters = np.concatenate([np.zeros_like(w[:1]), w])
        ranks = seen_columns.rank_by_column.take(column_indices)
        return self._parameters.take(np.append(ranks, -1), 0)

    def _reset_entry_count(self) -> None:
        self._remaining_entry_count = (
            _CACHE_ENTRIES_PER_COLUMN * self.learner.column_count + _MIN_CACHE_ENTRIES
        )


def _take_bounds(bounds: float | np.ndarray, column_indices: np.ndarray) -> float | np.ndarray:
    """Return the rows `column_indices` of `bounds`, or `bounds` if it is a scalar."""
    return bounds.take(column_indices, 0) if isinstance(bounds, np.ndarray) else bounds
