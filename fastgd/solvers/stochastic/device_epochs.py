"""The epochs of `fit` for an X on a device, where the parameters and optimizer state also stay.

An epoch copies its row order to the device, and its model to the host. The steps in between use
the array formulas, and never synchronize with the device.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from fastgd.data.dataset import Dataset
from fastgd.device.matrix import DeviceMatrix, RowSelector, count_selected_rows, split_row_selector
from fastgd.device.namespace import Array
from fastgd.device.transfer import copy_all_to_host, copy_to_host
from fastgd.formulas.steps import StepTerms, compute_model, compute_next_parameters
from fastgd.formulas.updates import has_custom_method, make_initial_state
from fastgd.objective.blas_pass import is_within_float32_range
from fastgd.objective.device_block import DeviceBlock
from fastgd.objective.device_slice import DeviceArrays, DeviceSlice
from fastgd.objective.problem import Problem
from fastgd.runtime.thread_pool import check_cancelled
from fastgd.schedules import compute_learning_rates
from fastgd.solvers.stochastic.epochs import Epochs
from fastgd.solvers.stochastic.plan import Plan, Snapshot

_STATE_PREFIX = "optimizer_"  # The prefix of the optimizer's arrays in a snapshot.
# The state has squared gradients, which are fourth powers of the data's magnitudes.
_MAX_FLOAT32_MAGNITUDE = 1e6
_FORMULA_METHOD_NAMES = (
    "update",
    "step_size",
    "prepare_update",
    "update_global_state",
    "compute_evaluation_point",
)


class _State(NamedTuple):
    """The device arrays of a run, shaped (columns + 1, outputs), after `update_count` updates."""

    w: Array
    optimizer_state: dict[str, Array]
    iterate_sum: Array | None  # The float64 sum of the averaged iterates, or None before the first.
    update_count: int


def run_device_epochs(problem: Problem, plan: Plan) -> Iterator[Epochs]:
    """Yield the initial model of `plan`, and then the model after each of its epochs."""
    run = _DeviceRun(problem, plan)
    yield run.score_model(plan.initial_w)
    state = run.X.run_task(run.make_initial_state)
    for epoch_index in range(plan.first_epoch_index, plan.epochs):
        row_order = plan.draw_orders(run.block.storage.row_indices, epoch_index, 1)[0]
        state, models = run.X.run_task(partial(run.run_epoch, state, row_order))
        problem.cost.record_passes()
        epochs = run.score_model(models[-1])
        if plan.should_take_snapshots or epoch_index + 1 == plan.epochs:
            epochs = epochs._replace(snapshot=run.X.run_task(partial(run.take_snapshot, state)))
        yield epochs._replace(updates=models) if plan.should_record_updates else epochs


class _DeviceRun:
    """The constants of a run. Its methods do not modify a `_State`, so they can be repeated."""

    def __init__(self, problem: Problem, plan: Plan) -> None:
        data = problem.data
        assert data.block is not None
        self.problem = problem
        self.plan = plan
        self.block = DeviceBlock(data.block, problem.center)
        self.X: DeviceMatrix = data.block.X
        _check_optimizer(plan, data)
        uses_float32 = (
            plan.batch_size is not None
            and plan.optimizer.is_elementwise  # Global variables span a wider range.
            and self.X.is_narrow_float
            and is_within_float32_range(data, _MAX_FLOAT32_MAGNITUDE)
        )
        self.dtype = np.dtype(np.float32 if uses_float32 else np.float64)
        self.parameters_per_output = data.column_count + 1

    def score_model(self, w: np.ndarray) -> Epochs:
        """Return `w` with its objective, whose matrix products have the precision of the steps."""
        mean_losses = self.problem.compute_mean_losses(w[None].astype(self.dtype))
        return Epochs(w[None], mean_losses + self.problem.compute_penalty(w))

    def make_initial_state(self) -> _State:
        """Return the state of `plan.snapshot`, or else the state before the first update."""
        if snapshot := self.plan.snapshot:
            return self._restore_snapshot(snapshot)
        w = self._upload_parameters(self.plan.initial_w)
        return _State(w, make_initial_state(self.plan.optimizer, w), None, 0)

    def take_snapshot(self, state: _State) -> Snapshot:
        """Return `state` on the host. The keys are part of the file format."""
        xp = self.X.xp
        arrays = {_STATE_PREFIX + name: array for name, array in state.optimizer_state.items()}
        arrays["w"] = state.w
        if state.iterate_sum is not None:
            arrays["iterate_sum"] = state.iterate_sum
        host_arrays = copy_all_to_host([xp.astype(array, xp.float64) for array in arrays.values()])
        snapshot = dict(zip(arrays, map(np.asarray, host_arrays), strict=True))
        return snapshot | {"update_count": np.asarray(state.update_count)}

    def _restore_snapshot(self, snapshot: Snapshot) -> _State:
        """Return the state that `take_snapshot` converted to `snapshot`."""
        optimizer_state = {
            name.removeprefix(_STATE_PREFIX): self.X.upload(np.asarray(array, self.dtype))
            for name, array in snapshot.items()
            if name.startswith(_STATE_PREFIX)
        }
        w = self._upload_parameters(snapshot["w"])
        iterate_sum = self.X.upload(snapshot["iterate_sum"]) if "iterate_sum" in snapshot else None
        return _State(w, optimizer_state, iterate_sum, int(snapshot["update_count"]))

    def run_epoch(self, state: _State, row_order: np.ndarray) -> tuple[_State, list[np.ndarray]]:
        """Return the state after the batches of `row_order`, and the models to record."""
        plan = self.plan
        arrays = self.block.upload_arrays(self.dtype)
        arrays = arrays._replace(padded_width=self.parameters_per_output)
        terms = self._make_step_terms()
        row_selector = self.X.get_row_selector(row_order)
        row_bytes = self.block.estimate_gradient_row_bytes(
            self.problem.loss, self.problem.data.output_count, self.dtype
        )
        slice_length = self.X.count_slice_rows(row_bytes, not isinstance(row_selector, slice))
        batch_size = plan.batch_size or len(row_order)
        step_count = math.ceil(len(row_order) / batch_size)
        learning_rates = compute_learning_rates(plan.schedule, state.update_count, step_count)
        state = state._replace(optimizer_state=dict(state.optimizer_state))
        models = []
        for batch_selector, learning_rate in zip(
            split_row_selector(row_selector, batch_size),
            np.broadcast_to(learning_rates, step_count).tolist(),
            strict=True,
        ):
            check_cancelled()
            loss, gradient = self._evaluate_batch(arrays, state.w, batch_selector, slice_length)
            state = self._take_step(state, terms, loss, gradient, learning_rate)
            if plan.should_record_updates:
                models.append(self._download_model(state, terms))
        return state, models or [self._download_model(state, terms)]

    def _evaluate_batch(
        self, arrays: DeviceArrays, w: Array, batch_selector: RowSelector, slice_length: int
    ) -> tuple[Array, Array]:
        """Return the batch's mean loss (0 if unused) and its gradient, for weights of mean 1."""
        problem = self.problem
        loss_sum: Array = 0.0
        gradient: Array = None
        for row_selector in split_row_selector(batch_selector, slice_length):
            block = DeviceSlice.from_selector(arrays, row_selector)
            if self.plan.optimizer.uses_loss:
                slice_loss, slice_gradient = block.sum_loss_and_gradient(problem.loss, w)
                loss_sum = loss_sum + slice_loss
            else:
                slice_gradient = block.sum_gradient(problem.loss, w)
            del block  # Its rows would stay allocated while the next slice is read.
            gradient = slice_gradient if gradient is None else gradient + slice_gradient
        mean_weight = problem.data.total_weight / problem.data.row_count
        mean_factor = 1 / (mean_weight * count_selected_rows(batch_selector))
        gradient *= mean_factor
        return mean_factor * loss_sum, gradient

    def _take_step(
        self, state: _State, terms: StepTerms, loss: Array, gradient: Array, learning_rate: float
    ) -> _State:
        """Return the state after one update. `state.optimizer_state` is updated and reused."""
        plan = self.plan
        xp = self.X.xp
        t = state.update_count + 1
        w = compute_next_parameters(
            plan.optimizer,
            terms,
            state.w,
            gradient,
            learning_rate,
            t,
            state.optimizer_state,
            plan.clip_norm,
            loss=loss,
        )
        iterate_sum = state.iterate_sum
        if t > plan.average_from:
            iterate_sum = xp.astype(w, xp.float64) if iterate_sum is None else iterate_sum + w
        return _State(w, state.optimizer_state, iterate_sum, t)

    def _make_step_terms(self) -> StepTerms:
        """Return the penalties, bounds and scales on the device, with None for those not in use."""
        problem = self.problem
        penalty = problem.penalty

        def upload_term(column_values: float | np.ndarray, intercept_value: float = 0.0) -> Array:
            term = problem.broadcast_to_parameters(column_values, intercept_value)
            return self._upload_parameters(term)

        weight_decay = self.plan.optimizer.get_weight_decay()
        scaling = self.plan.scaling
        if scaling:
            step_scale = self._upload_parameters(scaling.step_scale)
        else:
            step_scale = None if problem.has_intercept else upload_term(1.0)
        return StepTerms(
            l1=upload_term(penalty.l1) if np.any(penalty.l1) else None,
            l2=upload_term(penalty.l2) if np.any(penalty.l2) else None,
            weight_decay=upload_term(weight_decay) if weight_decay else None,
            lower_bounds=upload_term(penalty.low, -math.inf) if penalty.bounded else None,
            upper_bounds=upload_term(penalty.high, math.inf) if penalty.bounded else None,
            gradient_scale=scaling and self._upload_parameters(scaling.gradient_scale),
            step_scale=step_scale,
        )

    def _upload_parameters(self, padded_values: np.ndarray) -> Array:
        """Return `padded_values` as a matrix on the device, without padding."""
        matrix = padded_values.reshape(len(padded_values), -1)[: self.parameters_per_output]
        return self.X.upload(matrix.astype(self.dtype))

    def _download_model(self, state: _State, terms: StepTerms) -> np.ndarray:
        """Return the model of `state` as padded float64 parameters on the host."""
        if state.iterate_sum is None:
            model = compute_model(self.plan.optimizer, terms, state.w, state.optimizer_state)
        else:
            model = state.iterate_sum / (state.update_count - self.plan.average_from)
        w = np.zeros(self.problem.shape)
        w.reshape(len(w), -1)[: self.parameters_per_output] = copy_to_host(model)
        return w


def _check_optimizer(plan: Plan, data: Dataset) -> None:
    """Raise `UnsupportedOnDeviceError` unless the array formulas cover `plan.optimizer`."""
    optimizer = plan.optimizer
    optimizer_name = type(optimizer).__name__
    method_names = [name for name in _FORMULA_METHOD_NAMES if hasattr(optimizer, name)]
    if any(has_custom_method(optimizer, method_name) for method_name in method_names):
        data.reject_device(f"the custom optimizer {optimizer_name}")
    if optimizer.is_variance_reduced and plan.batch_size is not None:
        data.reject_device(f"{optimizer_name} with mini-batches")
