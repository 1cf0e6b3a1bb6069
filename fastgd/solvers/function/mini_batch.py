"""An optimizer's epochs on a user's function of mini-batches."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numba.extending import overload

from fastgd.kernels.stochastic.function_steps import (
    MAX_RATE,
    RATE_BACKTRACKING,
    RATE_GROWTH,
    apply_batch_gradient,
)
from fastgd.kernels.stochastic.state import GRADIENT_ROW, W_ROW
from fastgd.solvers.driver import Iterates, Status
from fastgd.solvers.function.array_views import INLINE_OPTIONS, borrow_arrays, view_as_shape
from fastgd.solvers.function.row_chunks import Rows
from fastgd.solvers.function.row_subset import RowSubset
from fastgd.solvers.function.settings import MinimizeSettings
from fastgd.solvers.function.solver import Evaluation, FunctionSolver
from fastgd.solvers.stochastic.row_order import RowOrder

_STEPS_PER_TRIAL = 100  # The step count of one trial in the search for an initial learning rate.
_TRIAL_RATE_RATIO = 3.0  # The ratio of the rates of consecutive trials.
_MAX_TRIALS = 40  # The maximum trial count in either direction from the first learning rate.
_MAX_EPOCH_ATTEMPTS = 20  # The run stalls after this many rejected attempts at one epoch.


class MiniBatchSolver(FunctionSolver):
    """Runs one epoch per `step`, and implements `GradientSource` for `self.runner`.

    An epoch's value is the mean over its batches. With an automatic rate, it is instead the value
    on all rows after the epoch, which determines whether the epoch is accepted.

    Attributes:
        training_rows: The rows that `run_steps` indexes: all training rows, or part of a chunk.
    """

    def __init__(self, settings: MinimizeSettings) -> None:
        super().__init__(settings)
        assert settings.training_rows and settings.batch_size
        self.all_rows = settings.training_rows
        self.training_rows = next(self.all_rows.iter_parts())
        self.row_order = RowOrder(settings.order, settings.start_checkpoint.seed)
        self.batch_size = min(int(settings.batch_size), self.all_rows.row_count)
        self.max_call_rows = self.training_rows.get_block_size(self.batch_size)
        self.step_arrays = settings.evaluator.step_arrays
        self.accepted_value = math.inf  # With an automatic rate, the value on all rows.
        if settings.has_automatic_rate:
            self.accepted_value = settings.full_initial_value
            settings.check_initial_loss(settings.sign * self.accepted_value)
            self.divergence_threshold = max(self.divergence_threshold, self.accepted_value)

    def step(self) -> Iterates:
        """Run one epoch, and return its function value and final point as `Iterates`."""
        status = None
        if self.settings.has_automatic_rate:
            signed_value, path, status = self._run_monotone_epoch()
        else:
            signed_value, path = self._run_parts(self._iter_epoch())
            multiplier = self.state.counters["multiplier"].item()
            signed_value += multiplier**2 * self.settings.evaluator.compute_penalty(self.x)
        self.epoch_count += 1
        if status or not self.remaining_epoch_count:
            model = self.compute_final_model()
        elif self.settings.has_sparse_updates and not self.needs_model:
            model = self.x  # The model costs a pass over all parameters, but an epoch may not.
        else:
            model = self.compute_model()
        if self.settings.keep_path:
            self.path += path if self.settings.keep_path == "updates" else [model[None]]
        point = Evaluation(model, signed_value, None)
        return self.make_iterates(np.array([signed_value]), point, status)

    def compute_final_model(self) -> np.ndarray:
        """Return the result of `compute_model` after the last step. It may be a view of `x`."""
        return self.compute_model()

    def run_steps(
        self, orders: np.ndarray, learning_rates: np.ndarray, models: np.ndarray
    ) -> float:
        """Take steps on the row indices in `orders`, and return the sum of `f` over those rows.

        This implements `GradientSource`. `learning_rates` contains the scheduled learning rates,
        and `models` receives the parameters after each order. The sum is not multiplied by `sign`.
        """
        block = self.training_rows.take_rows(orders.ravel())
        batch_count, partial_row_count = divmod(orders.size, self.batch_size)
        if partial_row_count and self.settings.uses_variance_reduction:
            # As in `fit`, a partial batch takes a shorter step, which bounds its variance.
            learning_rates = np.resize(learning_rates, batch_count + 1)
            learning_rates[-1] *= partial_row_count / self.batch_size
        is_single_order = len(orders) == 1  # Otherwise each order is one batch.
        value_sum = self.take_steps(
            block, learning_rates, self.runner.no_models if is_single_order else models
        )
        if is_single_order:
            models[:] = self.state.w
        return value_sum

    def take_steps(
        self, block: tuple[Any, ...], learning_rates: np.ndarray, models: np.ndarray
    ) -> float:
        """Take one step per batch of `block`, and return the sum of `f` over the processed rows.

        The loop terminates early if `f` is not finite. `learning_rates` contains the scheduled
        learning rates, and `models` receives the parameters after each step unless it is empty.
        """
        settings = self.settings
        run_loop = self.build_loop(_make_loop, apply_batch_gradient, learning_rates, models, 0, 0.0)
        return run_loop(
            *self.get_kernel_arguments(),
            learning_rates,
            models,
            settings.x_buffer,
            settings.args,
            self.step_arrays,
            block,
            self.batch_size,
        )

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"accepted_value": self.accepted_value}

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        self.accepted_value = state["accepted_value"]

    def _iter_epoch(self) -> Iterable[RowSubset]:
        """Return the consecutive parts of the current epoch, each with its rows in order."""
        return self.all_rows.iter_epoch(self.row_order, self.epoch_count, self.batch_size)

    def _run_parts(self, parts: Iterable[RowSubset]) -> tuple[float, list[np.ndarray]]:
        """Take the steps for `parts`. Return the mean of `sign * f` and the recorded points."""
        value_sum = 0.0
        row_count = 0
        path: list[np.ndarray] = []
        for part in parts:
            self.training_rows = part
            row_count += part.row_count
            if self.settings.keep_path == "updates":
                value_sum += self._run_recording_updates(part.row_indices, path)
            else:
                value_sum += self._run_order(part.row_indices)
            if not math.isfinite(value_sum):
                break
        return self.settings.sign * value_sum / row_count, path

    def _run_order(self, row_order: np.ndarray) -> float:
        """Take the steps for the row indices in `row_order`, and return the sum of `f`."""
        value_sum = 0.0
        for start_index in range(0, len(row_order), self.max_call_rows):
            row_indices = row_order[None, start_index : start_index + self.max_call_rows]
            value_sum += self.runner.run_call(self, row_indices, self.runner.no_models)
            if not math.isfinite(value_sum):
                break
        return value_sum

    def _run_recording_updates(self, row_order: np.ndarray, path: list[np.ndarray]) -> float:
        """Implement `_run_order`, and append the model after each update to `path`."""
        if not self.is_model_derived:
            models, value_sum = self.runner.run_recording_updates(self, row_order)
            path.append(models[:, : len(self.x)])
            return value_sum
        value_sum = 0.0
        for start_index in range(0, len(row_order), self.batch_size):
            value_sum += self._run_order(row_order[start_index : start_index + self.batch_size])
            if not math.isfinite(value_sum):
                break
            path.append(self.compute_model()[None])
        return value_sum

    def _run_monotone_epoch(self) -> tuple[float, list[np.ndarray], Status | None]:
        """Run the current epoch, reducing the learning rate until `f <= accepted_value`.

        Return the signed value, the recorded points, and `Status.STALLED` if every attempt is
        rejected or else None.
        """
        checkpoint = self.settings.start_checkpoint
        if self.epoch_count == checkpoint.epochs and checkpoint.rate is None:
            self.automatic_rate = self._search_initial_learning_rate(self._select_trial_rows())
        snapshot = self.state.take_snapshot()
        for _ in range(_MAX_EPOCH_ATTEMPTS):
            mean_value, path = self._run_parts(self._iter_epoch())
            signed_value = self._evaluate_after_epoch(mean_value)
            if signed_value <= self.accepted_value:
                self.record_accepted_rate(self.epoch_count + 1, self.automatic_rate)
                self.automatic_rate = min(RATE_GROWTH * self.automatic_rate, MAX_RATE)
                self.accepted_value = signed_value
                return signed_value, path, None
            self.state.restore_snapshot(snapshot)
            self.state.reset_momentum()
            self.automatic_rate *= RATE_BACKTRACKING
        return self.accepted_value, [], Status.STALLED

    def _select_trial_rows(self) -> RowSubset:
        """Return the rows of `_STEPS_PER_TRIAL` batches, in the order of the current epoch.

        Chunks are sampled, because the first chunk may differ systematically from the others.
        """
        trial_row_count = _STEPS_PER_TRIAL * self.batch_size
        rows = self.all_rows
        if not isinstance(rows, RowSubset):
            sample_size = min(trial_row_count, rows.row_count)
            rng = np.random.default_rng(0)
            rows = rows.select_rows(rng.choice(rows.row_count, sample_size, replace=False))
        ordered_rows = next(rows.iter_epoch(self.row_order, self.epoch_count, self.batch_size))
        return ordered_rows._replace(row_indices=ordered_rows.row_indices[:trial_row_count])

    def _search_initial_learning_rate(self, trial_rows: RowSubset) -> float:
        """Return the learning rate on a geometric grid that minimizes `f` after a trial run.

        Each trial takes steps on `trial_rows`.
        """
        snapshot = self.state.take_snapshot()
        center_rate = self.automatic_rate
        initial_value = self.settings.initial_value
        sampled_rows = self.settings.evaluator.sampled_rows

        @functools.cache
        def run_trial(grid_exponent: int) -> float:
            """Return the signed value after a trial at the learning rate for `grid_exponent`."""
            self.automatic_rate = center_rate * _TRIAL_RATE_RATIO**grid_exponent
            mean_value = self._run_parts([trial_rows])[0]
            signed_value = self._evaluate_after_epoch(mean_value, sampled_rows)
            self.state.restore_snapshot(snapshot)
            return signed_value

        grid_exponent = 0
        direction = 1 if run_trial(1) < run_trial(0) < initial_value else -1
        while abs(grid_exponent) < _MAX_TRIALS and (
            run_trial(grid_exponent + direction) < run_trial(grid_exponent)
            or run_trial(grid_exponent) > initial_value
        ):
            grid_exponent += direction
        return center_rate * _TRIAL_RATE_RATIO**grid_exponent

    def _evaluate_after_epoch(self, mean_value: float, rows: Rows | None = None) -> float:
        """Return the signed value of `f` on `rows` at the current parameters.

        Return infinity if `f` overflows, or if the result or the epoch's `mean_value` is NaN. An
        infinite `mean_value` is returned unchanged.
        """
        signed_value = mean_value
        if math.isfinite(mean_value):
            try:
                signed_value = self.settings.evaluator.compute_value(self.compute_model(), rows)
            except OverflowError:
                return math.inf
        return math.inf if math.isnan(signed_value) else signed_value


def _make_loop(evaluate: Any, apply_gradient: Any) -> Callable[..., float]:
    """Return the mini-batch loop, which calls `evaluate` and `apply_gradient` for each batch.

    The caller compiles the loop if `evaluate` is compiled.
    """

    def run_loop(
        optimizer: Any,
        state_table: Any,
        counters: Any,
        penalties: Any,
        control: Any,
        learning_rates: Any,
        models: Any,
        x_buffer: Any,
        args: Any,
        difference_steps: Any,
        block: Any,
        batch_size: int,
    ) -> float:
        """Take one step per `batch_size` rows of `block`. Return the sum of `f` over the rows."""
        state_table = borrow_arrays(state_table)
        penalties = borrow_arrays(penalties)
        x_buffer = borrow_arrays(x_buffer)
        difference_steps = borrow_arrays(difference_steps)
        block = borrow_arrays(block)
        x = state_table[W_ROW, : len(x_buffer)]
        gradient = state_table[GRADIENT_ROW, : len(x_buffer)]
        block_row_count = block[0].shape[0]
        value_sum = 0.0
        for step_index in range(-(-block_row_count // batch_size)):
            start_index = step_index * batch_size
            row_count = min(batch_size, block_row_count - start_index)
            batch = _slice_rows(block, start_index, row_count)
            batch_value = float(evaluate(x, x_buffer, batch + args, difference_steps, gradient))
            value_sum += row_count * batch_value
            if not math.isfinite(value_sum):
                break
            apply_gradient(
                optimizer,
                state_table,
                counters,
                penalties,
                control,
                learning_rates,
                models,
                step_index,
                batch_value,
            )
        return value_sum

    return run_loop


def _slice_rows(block: tuple[Any, ...], start_index: int, row_count: int) -> tuple[Any, ...]:
    """Return a view of `row_count` rows from `start_index` for each array in `block`."""
    return tuple([array[start_index : start_index + row_count] for array in block])


@overload(_slice_rows, jit_options=INLINE_OPTIONS, strict=False)
def _compile_slice_rows(block: Any, start_index: Any, row_count: Any) -> Any:
    """Return the Numba implementation of `_slice_rows`, which recurses over `block`."""

    def slice_arrays(block: Any, start_index: Any, row_count: Any) -> Any:
        array = block[0]
        flat_offset = start_index * (array.size // len(array))
        row_view = view_as_shape(array, flat_offset, (row_count, *array.shape[1:]))
        return (row_view, *_slice_rows(block[1:], start_index, row_count))

    return slice_arrays if len(block) else lambda block, start_index, row_count: ()
