"""Compute an optimizer's model from its state, for all columns or for a few."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from fastgd.jit.dispatch import CachedKernel
from fastgd.kernels.stochastic.batch_loop import write_flushed_model
from fastgd.kernels.stochastic.pending_penalty import apply_pending_penalties
from fastgd.solvers.online.state_subset import StateSubset
from fastgd.solvers.stochastic.gradient_sources import make_indirect_stepper, make_stepper
from fastgd.solvers.stochastic.optimizer_state import OptimizerState
from fastgd.solvers.stochastic.rate_policy import RatePolicy

_MAX_CACHED_COLUMNS = 4096  # A larger `StateSubset` is released after use.
_UPDATE_COUNT_BITS = 7  # The significant bits of a rounded update count.


class ModelReader:
    """Applies averaging, deferred terms and pending penalties to the parameters of `state`.

    If a method's `should_round_count` is true, pending penalties use the mean learning rates of a
    slightly smaller update count, which consecutive updates share.

    Args:
        state: The optimizer's state.
        rate_policy: Supplies the learning rates of the updates that columns have missed.
        is_sparse: Whether the steps read sparse rows.
        is_indirect: Whether the steps call the update through a function pointer.
    """

    def __init__(
        self, state: OptimizerState, rate_policy: RatePolicy, is_sparse: bool, is_indirect: bool
    ) -> None:
        self._state = state
        self._flat_counters = state.counters.view(float)  # Faster to read than the record.
        self._rate_policy = rate_policy
        self._is_sparse = is_sparse
        # Pending penalties need the optimizer's formulas, which a pointer does not supply.
        self._is_indirect = is_indirect and not state.has_pending_penalties
        self._subset: tuple[StateSubset, Any] | None = None  # A subset and its stepper.
        self._mean_rates = np.empty(0)
        self._mean_rates_key: Hashable = None
        self._write_model = CachedKernel(write_flushed_model)
        self._apply_pending_penalties = CachedKernel(apply_pending_penalties)

    def compute_model(self, state: OptimizerState, should_round_count: bool) -> np.ndarray:
        """Flush `state`, which is the optimizer's state or a copy of it, and return its model."""
        return self._flush_stepper(self._make_stepper(state), should_round_count)

    def gather_model(self, column_indices: np.ndarray, should_round_count: bool) -> np.ndarray:
        """Return the coefficients of the sparse `column_indices`, followed by the intercepts."""
        if self._subset is None or self._subset[0].column_count != len(column_indices):
            subset = StateSubset(self._state, len(column_indices))
            self._subset = subset, self._make_stepper(subset.state)
        subset, stepper = self._subset
        if subset.column_count > _MAX_CACHED_COLUMNS:
            self._subset = None
        subset.load_columns(column_indices)
        return self._flush_stepper(stepper, should_round_count)[: subset.column_count + 1]

    def _make_stepper(self, state: OptimizerState) -> Any:
        stepper = make_stepper(state, self._is_sparse, 1, 1.0)
        return make_indirect_stepper(stepper) if self._is_indirect else stepper

    def _flush_stepper(self, stepper: Any, should_round_count: bool) -> np.ndarray:
        """Flush `stepper`, and return its model with all pending penalties."""
        model = np.empty(stepper.state.w.shape)
        flat_model = model.ravel()
        self._write_model.call(None, stepper, flat_model)
        if self._state.has_pending_penalties and (update_count := int(self._flat_counters.item(0))):
            dropped_bit_count = (
                max(update_count.bit_length() - _UPDATE_COUNT_BITS, 0) * should_round_count
            )
            mean_rates = self._get_mean_rates(
                update_count >> dropped_bit_count << dropped_bit_count
            )
            self._apply_pending_penalties.call(
                None, stepper.state, stepper.last_update, mean_rates, flat_model
            )
        return model

    def _get_mean_rates(self, update_count: int) -> np.ndarray:
        """Return `compute_suffix_mean_rates(update_count)`, with a cache of the last result."""
        cache_key = update_count, self._rate_policy.rate_factor.item()
        if cache_key != self._mean_rates_key:
            self._mean_rates_key = None  # An interrupt must not leave a key for other rates.
            self._mean_rates = self._rate_policy.compute_suffix_mean_rates(update_count)
            self._mean_rates_key = cache_key
        return self._mean_rates
