"""Two mechanisms that restore a learner's arrays after a chunk fails or is interrupted."""

from collections.abc import Callable

import numpy as np

from fastgd.data.assembly import replace_csr_arrays
from fastgd.data.block import Block
from fastgd.kernels.online.backup import find_distinct_indices
from fastgd.solvers.online.table_rows import TableRows

_CHUNK_COPY_OVERHEAD = 4096  # The fixed cost of copying a chunk, in array entries.
_MAX_SMALL_CHUNK_ENTRIES = 1024  # Up to this size, backups retain duplicate columns.
_NO_INDICES = np.empty(0, np.intp)


class Journal:
    """A snapshot of the arrays, and a log of the chunks since then, which a rollback replays.

    A new snapshot is taken once the log would cost more to copy than the arrays. The journal
    contains rows, so it is never saved.
    """

    def __init__(self, arrays: list[np.ndarray], apply_chunk: Callable[[Block], float]) -> None:
        self._table_rows = TableRows([], [array for array in arrays if array.size])
        self.apply_chunk = apply_chunk
        self.snapshot = self._table_rows.allocate_buffer(0)
        self.logged_blocks: list[Block] = []
        self.remaining_capacity = 0  # Remaining log capacity, in array entries.

    def begin(self, block: Block) -> None:
        """Take a new snapshot and clear `logged_blocks` if `remaining_capacity` is exhausted."""
        if self.remaining_capacity <= 0:
            self._table_rows.gather_rows(_NO_INDICES, self.snapshot)
            self.logged_blocks = []
            self.remaining_capacity = len(self.snapshot)

    def commit(self, block: Block) -> None:
        """Append a copy of `block` to `logged_blocks`, unless `remaining_capacity` is exhausted."""
        self.remaining_capacity -= block.X.size + _CHUNK_COPY_OVERHEAD
        if self.remaining_capacity > 0:
            self.logged_blocks.append(_copy_block(block))

    def roll_back(self) -> None:
        """Restore the arrays from `snapshot`, and replay `logged_blocks`."""
        self._table_rows.scatter_rows(_NO_INDICES, self.snapshot)
        for block in self.logged_blocks:
            self.apply_chunk(block)
        self.remaining_capacity = 0


class ColumnBackup:
    """A copy of the state that one sparse chunk can change.

    The copy contains the rows of `column_tables` for the chunk's columns, and all `small_arrays`.
    """

    def __init__(self, column_tables: list[np.ndarray], small_arrays: list[np.ndarray]) -> None:
        self._table_rows = TableRows(column_tables, small_arrays)
        self._backup: tuple[np.ndarray, np.ndarray] | None = None

    def begin(self, block: Block) -> None:
        """Back up `small_arrays`, and the rows of `column_tables` for the columns of `block`."""
        indices = block.X.indices
        if len(indices) <= _MAX_SMALL_CHUNK_ENTRIES:
            column_indices = indices.astype(np.intp)
        else:
            column_indices = _find_distinct_columns(indices, block.X.shape[1])
        buffer = self._table_rows.allocate_buffer(len(column_indices))
        self._table_rows.gather_rows(column_indices, buffer)
        self._backup = column_indices, buffer

    def commit(self, block: Block) -> None:
        """Release the backup. `block` is unused."""
        self._backup = None

    def roll_back(self) -> None:
        """Restore `column_tables` and `small_arrays` from the backup that `begin` made."""
        if self._backup:
            self._table_rows.scatter_rows(*self._backup)


def _find_distinct_columns(indices: np.ndarray, column_count: int) -> np.ndarray:
    """Return the distinct `indices`, which are below `column_count`."""
    bitmap = np.zeros(column_count // 8 + 1, np.uint8)
    distinct_indices = np.empty(min(len(indices), column_count + 1), np.intp)
    return distinct_indices[: find_distinct_indices(indices, bitmap, distinct_indices)]


def _copy_block(block: Block) -> Block:
    """Return a copy of `block`, because the caller may overwrite a chunk's arrays."""
    X, y, weight, offset, row_indices = block
    if block.is_sparse:
        X = replace_csr_arrays(X, X.data.copy(), X.indices.copy(), X.indptr.copy())
    else:
        X = X.copy("K")
    weight = weight.copy() if len(weight) else weight
    return Block(X, y.copy(), weight, offset.copy() if len(offset) else offset, row_indices)
