"""The parameters of a stochastic run, and its optimizer's state arrays."""

import math
from dataclasses import dataclass

import numpy as np

from fastgd.jit.memory import allocate_aligned_zeros, round_up_to_padding
from fastgd.kernels.stochastic.state import (
    COUNTERS,
    FIRST_SLOT_ROW,
    GRADIENT_ROW,
    L1_ROW,
    L2_ROW,
    LOWER_BOUND_ROW,
    UPPER_BOUND_ROW,
    W_ROW,
    KernelState,
)
from fastgd.optimizers import SGD, Optimizer
from fastgd.penalties import ElasticNet, has_nonzero

_SOURCE_ARRAY_NAMES = {"row_derivatives", "mean_gradient"}  # The arrays that SAGA stores.


@dataclass(kw_only=True)
class StepSettings:
    """The settings that define one update."""

    optimizer: Optimizer
    batch_size: int | None  # None selects full-batch updates.
    clip_norm: float = math.inf
    average_from: float = math.inf  # The number of initial updates that the average excludes.
    is_scaled: bool = False  # Whether the optimizer works in rescaled coordinates.

    @property
    def has_stored_gradients(self) -> bool:
        """Whether the steps are those of SAGA or SVRG. On a full batch, both equal SGD."""
        return self.optimizer.is_variance_reduced and self.batch_size is not None

    def is_plain_sgd(self, penalty: ElasticNet) -> bool:
        """Return whether the update is unscaled SGD, for which `penalty` can be applied lazily
        without approximation.
        """
        is_unscaled_sgd = type(self.optimizer) is SGD and not self.is_scaled
        is_averaged = self.average_from < math.inf
        return is_unscaled_sgd and penalty.uniform and not (penalty.l1 and is_averaged)

    def is_lazy(self, penalty: ElasticNet) -> bool:
        """Return whether a step on sparse rows under `penalty` updates only the batch's columns."""
        if self.batch_size is None or not self.optimizer.supports_lazy_updates:
            return False
        if self.has_stored_gradients:  # Those sparse steps defer no penalties.
            return False
        if not self.is_plain_sgd(penalty):
            return True
        # Clipping needs the batch's gradient, which under a penalty has an entry for every column.
        return self.clip_norm < math.inf and not (penalty.l1 or penalty.l2)


def get_averaging_start(average_option: bool | int) -> float:
    """Return the number of initial updates to exclude from the parameter average.

    This is 0 if `average_option` is True, infinity if it is False or 0, and otherwise its value.
    """
    return 0.0 if average_option is True else float(average_option or math.inf)


def _make_counters_dtype(variable_count: int) -> np.dtype:
    """Return the dtype of `KernelState.counters` for `variable_count` global variables."""
    if not variable_count:
        return COUNTERS
    return np.dtype([*COUNTERS.descr, ("global_state", float, (variable_count,))])


def _allocate_optional_array(*shape: int) -> np.ndarray:
    """Return aligned zeros of `shape`, without the cost of the alignment if they are empty."""
    return allocate_aligned_zeros(*shape) if all(shape) else np.empty(shape)


class OptimizerState:
    """Owns the arrays of a `KernelState`. See `KernelState` for a description of each array.

    Args:
        settings: The update rule.
        initial_w: The initial parameters: one row per column, then the intercept's row. `w` is
            padded with zeros.
        column_count: The number of rows of `initial_w` that are coefficients.
        has_intercept: Whether the intercept is fitted.
        penalty: The penalty and the bounds on the coefficients.
        is_sparse: Whether the steps read sparse rows.
    """

    def __init__(
        self,
        settings: StepSettings,
        initial_w: np.ndarray,
        column_count: int,
        has_intercept: bool,
        penalty: ElasticNet,
        is_sparse: bool = False,
    ) -> None:
        optimizer = settings.optimizer
        self.settings = settings
        self.penalty = penalty
        self.shape = round_up_to_padding(len(initial_w)), *initial_w.shape[1:]
        self.output_count = math.prod(initial_w.shape[1:])
        self.coefficient_count = column_count * self.output_count
        self.parameter_count = (column_count + has_intercept) * self.output_count
        self.is_lazy = is_sparse and settings.is_lazy(penalty)
        self.has_pending_penalties = (
            self.is_lazy
            and not optimizer.has_evaluation_point
            and bool(
                has_nonzero(penalty.l1) or has_nonzero(penalty.l2) or optimizer.get_weight_decay()
            )
        )

        slot_values = optimizer.initial_state.values()
        padded_size = math.prod(self.shape)
        self.table = allocate_aligned_zeros(FIRST_SLOT_ROW + len(slot_values), padded_size)
        self.table[W_ROW, : initial_w.size] = initial_w.ravel()
        for row_index, slot_value in enumerate(slot_values, FIRST_SLOT_ROW):
            if slot_value:
                self.table[row_index] = slot_value
        is_averaged = settings.average_from < math.inf
        self.sum_offset = _allocate_optional_array(self.shape[0] * is_averaged, *self.shape[1:])
        self.counters = np.zeros(1, _make_counters_dtype(len(optimizer.global_state)))
        self.counters["multiplier"] = 1
        if optimizer.global_state:
            self.global_state[:] = list(optimizer.global_state.values())
        # This array backs `LazyStepper.last_update` or `DeferredStepper.applied_l1`.
        self.last_update = np.zeros(column_count + 1)
        self.scales = _allocate_optional_array(2, padded_size * settings.is_scaled)
        self.penalties = self._make_penalty_table(column_count)
        self.source_arrays: dict[str, np.ndarray] = {}  # A gradient source's persistent arrays.

    @property
    def w(self) -> np.ndarray:
        """A view of the current parameters, shaped like the padded `initial_w`."""
        return self.table[W_ROW].reshape(self.shape)

    @property
    def slots(self) -> np.ndarray:
        """A view of the optimizer's state variables, with one row per name in `optimizer.state`."""
        return self.table[FIRST_SLOT_ROW:]

    @property
    def global_state(self) -> np.ndarray:
        """A view of the optimizer's global variables, in the order of `optimizer.global_state`."""
        return self.counters.view(float)[len(COUNTERS.descr) :]

    @property
    def update_count(self) -> int:
        return int(self.counters["update_count"].item())

    @update_count.setter
    def update_count(self, new_update_count: int) -> None:
        self.counters["update_count"] = new_update_count

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return views of all persistent arrays. The keys are part of the file format."""
        return {
            "w": self.w,
            "moments": self.slots,
            "sum_offset": self.sum_offset,
            "counters": self.counters.view(float),
            "last_update": self.last_update,
            "scales": self.scales,
        } | self.source_arrays

    def take_snapshot(self) -> dict[str, np.ndarray]:
        """Return a copy of `get_arrays()` for `restore_snapshot`."""
        return {name: array.copy() for name, array in self.get_arrays().items()}

    def restore_snapshot(self, snapshot: dict[str, np.ndarray]) -> None:
        """Overwrite the persistent arrays in place with the arrays in `snapshot`."""
        for name in snapshot.keys() & _SOURCE_ARRAY_NAMES:  # The source may not exist yet.
            self.source_arrays.setdefault(name, np.empty_like(snapshot[name]))
        for name, array in self.get_arrays().items():
            array[...] = snapshot[name]

    def reset_momentum(self) -> None:
        """Set the optimizer's momentum to 0. Do nothing if the optimizer has no momentum."""
        momentum_index = self.settings.optimizer.momentum_index
        if momentum_index >= 0:
            self.slots[momentum_index] = 0

    def make_kernel_state(self) -> KernelState:
        """Return a `KernelState` with views of this state's arrays, to pass to the kernels."""
        settings = self.settings
        is_penalty_uniform = self.penalty.uniform
        return KernelState(
            optimizer=settings.optimizer.pack(),
            w=self.w,
            gradient=self.table[GRADIENT_ROW].reshape(self.shape),
            slots=self.slots,
            sum_offset=self.sum_offset,
            counters=self.counters,
            scales=self.scales,
            penalties=self.penalties,
            l1=float(self.penalty.l1) if is_penalty_uniform else 0.0,
            l2=float(self.penalty.l2) if is_penalty_uniform else 0.0,
            weight_decay=float(settings.optimizer.get_weight_decay()),
            coefficient_count=self.coefficient_count,
            parameter_count=self.parameter_count,
            clip_norm=settings.clip_norm,
            average_from=settings.average_from,
        )

    def _make_penalty_table(self, column_count: int) -> np.ndarray:
        """Return each parameter's penalties and bounds, or an empty table if they are uniform."""
        penalty = self.penalty
        values_by_row_index = {
            L1_ROW: penalty.l1,
            L2_ROW: penalty.l2,
            LOWER_BOUND_ROW: penalty.low,
            UPPER_BOUND_ROW: penalty.high,
        }
        if penalty.uniform:
            return np.empty((len(values_by_row_index), 0))
        penalty_table = allocate_aligned_zeros(len(values_by_row_index), self.table.shape[1])
        penalty_table[LOWER_BOUND_ROW] = -np.inf
        penalty_table[UPPER_BOUND_ROW] = np.inf
        for row_index, penalty_values in values_by_row_index.items():
            penalty_table[row_index, : self.coefficient_count].reshape(
                column_count, self.output_count
            )[:] = penalty_values
        return penalty_table
