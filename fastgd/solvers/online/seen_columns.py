"""The set of columns that have occurred in a sparse stream, maintained incrementally."""

import numpy as np


class SeenColumns:
    """A set of column indices, initially those where `is_seen` is true.

    Attributes:
        column_indices: The columns in the set.
        rank_by_column: 1 plus each column's index in `column_indices`, or 0 if it is absent.
        pending_indices: The arrays of column indices that `add_pending_indices` will add.
    """

    def __init__(self, is_seen: np.ndarray) -> None:
        self.column_indices = np.flatnonzero(is_seen).astype(np.int32)
        self.rank_by_column = np.zeros(len(is_seen), np.int32)
        self.rank_by_column[self.column_indices] = np.arange(1, len(self.column_indices) + 1)
        self.pending_indices: list[np.ndarray] = []

    def add_pending_indices(self) -> None:
        """Add `pending_indices`, which may contain duplicates, to the set."""
        if not self.pending_indices:
            return
        indices = np.concatenate(self.pending_indices)
        new_indices = np.unique(indices[self.rank_by_column.take(indices) == 0])
        previous_count = len(self.column_indices)
        self.column_indices = np.concatenate([self.column_indices, new_indices])
        self.rank_by_column[new_indices] = np.arange(len(new_indices)) + previous_count + 1
        self.pending_indices = []
