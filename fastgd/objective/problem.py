"""The objective on a data set, as a function of padded parameters in centered coordinates."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.block import Block
from fastgd.data.dataset import Dataset
from fastgd.data.deferred_sum import defer_large_task
from fastgd.data.sources.device import DeviceStorage
from fastgd.kernels.passes.loss_sums import (
    write_loss_terms,
)
from fastgd.losses import Loss
from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.column_shards import sum_column_shards
from fastgd.objective.cost_counter import CostCounter
from fastgd.objective.host_block import HostBlock
from fastgd.objective.parameter_space import ParameterSpace
from fastgd.penalties import has_nonzero
lazy from fastgd.objective.device_block import DeviceBlock
lazy from fastgd.objective.wide_gradient import count_column_shards, sum_gradient_by_columns


class Point(NamedTuple):
    """Parameters `w`, with the objective and the loss's gradient at `w`."""

    w: np.ndarray
    value: float  # The mean loss plus the penalty.
    gradient: np.ndarray  # The gradient of the mean loss, without the penalty.


@dataclass(frozen=True, eq=False)
class Problem(ParameterSpace):
    """The objective that a data set, a loss and a penalty define."""

    data: Dataset
    precision: Any = np.float64  # The dtype of the gradient's matrix products, if BLAS is used.
    # Variants from `replace` have the same rows and counter. `with_data` creates a new counter.
    cost: CostCounter = field(default_factory=CostCounter)

    def map_reduce(self, task: Callable[..., Any], *args: Any) -> Any:
        """Return the sum of `task(block, *args)` over all `BlockOperations`, and count one pass.

        See `Source.map_reduce` for the requirements on `task`.
        """
        self.cost.record_passes()
        return self.data.source.map_reduce(_run_block_task, self.center, task, *args)

    def map_reduce_slices(self, task: Callable[..., Any], *args: Any) -> Any:
        """Return `map_reduce(task, *args)` for a `task` that `reduce_slices` of a block accepts."""
        return self.map_reduce(methodcaller("reduce_slices", task, *args))

    def map_reduce_large(self, result_size: float, task: Callable[..., Any], *args: Any) -> Any:
        """Return `map_reduce(task, *args)`, on shards that amortize `result_size` elements."""
        self.cost.record_passes()
        return self.data.source.map_reduce(
            defer_large_task, result_size, _run_block_task, self.center, task, *args
        )

    def map_blocks(
        self, transform: Callable[[BlockOperations], BlockOperations], output_count: int
    ) -> Dataset:
        """Return a dataset of `transform(block)` for each block. `transform` must be picklable."""
        storage_transform = functools.partial(_run_block_transform, self.center, transform)
        return self.data.map_blocks(storage_transform, output_count)

    def get_block(self) -> BlockOperations:
        """Return the block of all rows, which must be in memory.

        This method does not update `cost`: the caller must record its passes over the block.
        """
        storage = self.data.block
        assert storage is not None
        return make_block(storage, self.center)

    def get_host_block(self) -> HostBlock:
        """Return all rows as a `HostBlock`. `data.is_on_host` must be True."""
        storage = self.data.block
        assert storage is not None and self.data.is_on_host
        return HostBlock(storage, self.center)

    def sample_block(self, row_fraction: float) -> BlockOperations:
        """Return a block of about `row_fraction` of the rows, evenly spaced."""
        return make_block(self.data.source.sample_rows(row_fraction), self.center)

    def with_centered_columns(self) -> Problem:
        """Return the equivalent problem centered at the column means, if there is an intercept."""
        if not self.has_intercept:
            return self
        return self._center_columns_at(self.data.get_statistics()[0].mean)

    def with_shifted_columns(self) -> Problem:
        """Return the equivalent problem in which each column is shifted until its range contains 0.

        Unlike subtracting the mean, this minimal shift is robust to outliers and preserves zeros.
        """
        if not self.has_intercept:
            return self
        return self._center_columns_at(self.data.get_statistics()[0].find_values_nearest_zero())

    def _center_columns_at(self, column_centers: np.ndarray) -> Problem:
        """Return the equivalent problem whose columns are centered at `column_centers`."""
        center = self.center.copy()
        center[: len(column_centers)] = column_centers
        return Problem(
            self.data, self.loss, self.penalty, center, self.transforms, self.precision, self.cost
        )

    @functools.cached_property
    def scale(self) -> np.ndarray:
        """`1 / sqrt(rms^2 + l2)` for each column, padded. It is 0 for a constant column."""
        scale = np.zeros(len(self.center))
        column_moments = self.data.get_statistics()[0]

        def write_shard(column_slice: slice, penalty: Any) -> None:
            rms = column_moments.take_columns(column_slice).compute_rms(self.center[column_slice])
            regularized_rms = np.hypot(rms, np.ravel(penalty.l2) ** 0.5)
            np.divide(1, regularized_rms, scale[column_slice], where=rms > 0)

        sum_column_shards(self, write_shard)
        scale[self.data.column_count] = self.has_intercept
        return scale

    def with_data(self, data: Dataset) -> Problem:
        """Return the problem with the same loss, penalty and coordinates on `data`.

        Its `cost` starts at 0. See `CostCounter.add_subproblem_cost`.
        """
        return replace(self, data=data, cost=CostCounter())

    def compute_mean_losses(self, models: np.ndarray) -> np.ndarray:
        """Return the mean loss of each of the stacked parameters `models`, in one pass."""
        loss_sums = self.map_reduce(methodcaller("sum_losses", self.loss, models))
        return loss_sums / self.data.total_weight

    def compute_objectives(self, models: np.ndarray) -> np.ndarray:
        """Return the objective of each of the stacked parameters `models`, in one pass."""
        return self.compute_mean_losses(models) + [self.compute_penalty(w) for w in models]

    def compute_loss_and_gradient(self, w: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the mean loss at `w` and its gradient, without the penalty."""
        w = w.astype(self.precision, copy=False)
        loss_sum, gradient_sum = self.sum_loss_and_gradient(w)
        return loss_sum / self.data.total_weight, gradient_sum / self.data.total_weight

    def sum_loss_and_gradient(self, w: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the weighted loss sum at `w` and its gradient, in one pass."""
        column_shard_count = count_column_shards(self.data)
        if column_shard_count > 1:
            return self.map_reduce(sum_gradient_by_columns, self.loss, w, column_shard_count)
        return self.map_reduce(methodcaller("sum_loss_and_gradient", self.loss, w))

    def evaluate(self, w: np.ndarray) -> Point:
        """Return the objective and the loss's gradient at `w`, in one pass."""
        mean_loss, gradient = self.compute_loss_and_gradient(w)
        return Point(w, mean_loss + self.compute_penalty(w), gradient)

    def compute_subgradient(self, point: Point) -> np.ndarray:
        """Return the objective's minimum-norm subgradient at `point`.

        If the penalty is smooth, this is the objective's gradient.
        """
        gradient = point.gradient.copy()
        if self.penalty.smooth and not has_nonzero(self.penalty.l2):
            return gradient
        coef_gradient = self.get_coefficients(gradient)
        coef = self.get_coefficients(point.w)

        def write_shard(column_slice: slice, penalty: Any) -> None:
            shard_gradient = coef_gradient[column_slice]
            shard_gradient[:] = penalty.subgradient(coef[column_slice], shard_gradient)

        sum_column_shards(self, write_shard)
        return gradient

    def compute_user_gradient(self, w: np.ndarray) -> np.ndarray:
        """Return the objective's minimum-norm subgradient at `w`, in the user's coordinates."""
        column_count = self.data.column_count
        gradient = self.compute_loss_and_gradient(w)[1][: column_count + 1]
        gradient[:column_count] += np.multiply.outer(
            self.center[:column_count], gradient[column_count]
        )
        return self._undo_transforms(self.compute_subgradient(Point(w, np.nan, gradient)))


def make_block(storage: Block, center: np.ndarray) -> HostBlock | DeviceBlock:
    """Return the `BlockOperations` for `storage`, with `center` subtracted from each row."""
    return (DeviceBlock if isinstance(storage, DeviceStorage) else HostBlock)(storage, center)


def _run_block_task(
    storage: Block, center: np.ndarray, task: Callable[..., Any], *args: Any
) -> Any:
    """Return `task(block, *args)` for the block of `storage`, in any thread or process."""
    return task(make_block(storage, center), *args)


def _run_block_transform(
    center: np.ndarray, transform: Callable[..., Any], storage: Block
) -> Block:
    """Return the storage of `transform(block)`, for the block of `storage`."""
    return transform(make_block(storage, center)).storage


def compute_loss_terms(loss: Loss, z: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the stacked values, derivatives and curvatures of `loss` at scores `z`.

    `y` contains encoded targets, shaped like `z`.
    """
    loss_terms = np.empty((3, *z.shape))
    write_loss_terms(loss.pack(), z.ravel(), y.ravel(), loss_terms.reshape(3, -1))
    return loss_terms
