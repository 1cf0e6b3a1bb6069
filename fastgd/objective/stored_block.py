"""`StoredBlock`: the block operations that do not read X, which host and device blocks share."""

from typing import Self

import numpy as np

from fastgd.data.block import Block
from fastgd.data.statistics import Moments, compute_moments


class StoredBlock:
    """Implements the `BlockOperations` on the targets, weights, offsets and row indices.

    Attributes:
        storage: The arrays, with the indices of the block's rows.
        center: `Problem.center`, which is subtracted from each row.
    """

    __slots__ = ("center", "storage")

    def __init__(self, storage: Block, center: np.ndarray) -> None:
        self.storage = storage
        self.center = center

    @property
    def row_count(self) -> int:
        return len(self.storage.row_indices)

    @property
    def column_count(self) -> int:
        return self.storage.X.shape[1]

    @property
    def is_weighted(self) -> bool:
        return len(self.storage.weight) > 0

    @property
    def weights(self) -> np.ndarray:
        return self.storage.weights

    @property
    def targets(self) -> np.ndarray:
        return self.storage.y.take(self.storage.row_indices, axis=0)

    @property
    def offsets(self) -> np.ndarray | None:
        offset = self.storage.offset
        return offset.take(self.storage.row_indices, axis=0) if len(offset) else None

    def compute_target_moments(self) -> tuple[Moments, Moments | int]:
        storage = self.storage
        offset_moments = compute_moments(storage.offset, storage) if len(storage.offset) else 0
        return compute_moments(storage.y, storage), offset_moments

    def select_rows(self, row_selector: slice | np.ndarray) -> Self:
        return self._with_storage(self.storage.select_rows(row_selector))

    def split_into_shards(self) -> list[Self]:
        return list(map(self._with_storage, self.storage.split_into_shards(1)))

    def with_targets(self, targets: np.ndarray) -> Self:
        return self._with_storage(self.storage._replace(y=self._scatter_rows(targets)))

    def with_weights(self, weights: np.ndarray) -> Self:
        return self._with_storage(self.storage._replace(weight=self._scatter_rows(weights)))

    def with_offsets(self, offsets: np.ndarray) -> Self:
        return self._with_storage(self.storage._replace(offset=self._scatter_rows(offsets)))

    def copy_to_host(self) -> Block:
        return self.storage.copy()

    def _with_storage(self, storage: Block) -> Self:
        return type(self)(storage, self.center)

    def _scatter_rows(self, row_values: np.ndarray) -> np.ndarray:
        """Return an array with `row_values` at `storage.row_indices`, and 0 in all other rows."""
        scattered_values = np.zeros((len(self.storage.y), *row_values.shape[1:]))
        scattered_values[self.storage.row_indices] = row_values
        return scattered_values
