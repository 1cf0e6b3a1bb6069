"""The order in which an epoch, or a chunk of a stream, visits its rows."""

import numpy as np

from fastgd.jit.dispatch import CachedKernel
from fastgd.kernels.orders import draw_orders

_draw_orders = CachedKernel(draw_orders)


class RowOrder:
    """A reproducible sequence of row orders. Order `k` depends on `order_mode`, `seed` and `k`."""

    def __init__(self, order_mode: str, seed: int) -> None:
        self.is_sequential = order_mode == "sequential"
        self.with_replacement = order_mode == "replacement"
        self.seed = np.uint64(seed % 2**64)

    def draw_orders(
        self, row_indices: np.ndarray, first_draw_index: int, draw_count: int = 1
    ) -> np.ndarray:
        """Return `draw_count` permutations or resamples of `row_indices`, one per matrix row.

        `first_draw_index` is the index of the first one in the seeded random sequence. In
        sequential mode, each matrix row equals `row_indices`.
        """
        if self.is_sequential:
            return row_indices[None] if draw_count == 1 else np.tile(row_indices, (draw_count, 1))
        row_orders = np.empty((draw_count, len(row_indices)), row_indices.dtype)
        cache_key = row_indices.dtype, row_indices.flags.c_contiguous
        _draw_orders.call(
            cache_key, row_indices, self.seed, first_draw_index, self.with_replacement, row_orders
        )
        return row_orders
