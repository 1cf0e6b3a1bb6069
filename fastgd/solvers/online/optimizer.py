"""The learner that runs an optimizer on a stream, through the stochastic engine.

Without a learning rate, the columns are centered and scaled by their running statistics. A stream
has no known length, so the learning rate decays as `1 / sqrt(t)` (Zinkevich, 2003).
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastgd import schedules
from fastgd.data.block import Block
from fastgd.data.dataset import Dataset
from fastgd.data.matrix import allocate_tile
from fastgd.jit.dispatch import CachedKernel
from fastgd.kernels.online import optimizer_steps as kernels
from fastgd.kernels.online.interpolation import ScoreInterpolation
from fastgd.kernels.online.running_sums import (
    CONSTANT_SCORE_ROW,
    DERIVATIVE_SCALE_ROW,
    MAX_FIELD,
    MAX_TARGET_ROW,
    MEAN_ROW,
    MIN_FIELD,
    RATE_TARGETS,
    SCORE_SCALE_ROW,
)
from fastgd.kernels.passes.loss_terms import pack_for_tiles
from fastgd.kernels.passes.rows import Tile
from fastgd.kernels.stochastic.indirect_optimizer import MIN_INDIRECT_BATCH_SIZE
from fastgd.kernels.stochastic.state import COUNTERS, GRADIENT_SCALE_ROW, STEP_SCALE_ROW
from fastgd.objective.parameter_space import ParameterSpace
from fastgd.objective.problem import Problem
from fastgd.optimizers import AdaGrad, Optimizer, Prodigy
from fastgd.settings import Settings
from fastgd.solvers.online.kernel_inputs import KernelInputs
from fastgd.solvers.online.learner import TILE_ROWS, Learner
from fastgd.solvers.online.model_reader import ModelReader
from fastgd.solvers.stochastic.divergence import (
    find_max_learning_rate,
    make_learning_rate_error,
    round_learning_rate,
)
from fastgd.solvers.stochastic.gradient_sources import make_indirect_stepper, make_stepper
from fastgd.solvers.stochastic.learning_rate import (
    compute_max_step_ratio,
    get_wide_rate_factor,
    suggest_learning_rate,
)
from fastgd.solvers.stochastic.optimizer_state import (
    OptimizerState,
    StepSettings,
    get_averaging_start,
)
from fastgd.solvers.stochastic.rate_policy import RatePolicy

# The loss of a few rows is noisy, so divergence needs this multiple of the constant model's loss.
_DIVERGENCE_LOSS_RATIO = 1e4
_TYPICAL_UPDATE_COUNT = 1000  # The assumed run length, if the learning rate depends on it.
_LONG_RUN_UPDATE_COUNT = 10**6
_DEFAULT_OPTIMIZER = AdaGrad(eps=0.5)  # Its large `eps` shortens steps on small gradients.
_DEFAULT_BATCH_SIZE = 8
_MULTIPLIER_INDEX = list(COUNTERS.fields or ()).index("multiplier")
_REFERENCE_BATCH_SIZE = 32  # Smaller batches average the squared gradient over more updates.

# Automatic learning rates for rows of norm 1. AdaGrad needs no schedule, since its steps decay.
_ADAGRAD_RATE = 0.6
_ADAPTIVE_RATE = 0.2
_WIDE_RATE_FACTOR = 0.35  # Multiplies both learning rates while there are few rows per parameter.
# Updates after which an automatic rate starts to decay.
_ADAPTIVE_DECAY_STEPS = 16
_PRODIGY_DECAY_STEPS = 16
_SGD_DECAY_STEPS = 3000


class _StepArguments(NamedTuple):
    """The arguments of `run_stream_steps` that persist between chunks."""

    stepper: Any
    loss: Any
    tile: Tile
    observer: kernels.StreamObserver


class OptimizerLearner(Learner):
    """Takes an optimizer's steps on each chunk, and scores each batch before its step."""

    def __init__(self, space: ParameterSpace, settings: Settings) -> None:
        self.optimizer, self.batch_size = _select_optimizer_and_batch_size(settings)
        learning_rate = self.optimizer.learning_rate
        self.has_automatic_rate = learning_rate is None
        self.is_scaled = self.has_automatic_rate or bool(settings.standardize)
        super().__init__(
            space, settings, space.data.is_sparse, self.has_automatic_rate, self.is_scaled
        )
        self.name = type(self.optimizer).__name__
        self.schedule = learning_rate or _make_automatic_schedule(self.optimizer)
        self.state = self._make_optimizer_state()
        self.rate_policy = RatePolicy(self.schedule, should_prefetch=True)
        # Row 0 contains the score scales, and row 1 contains the derivative scales.
        self.output_scales = np.ones((2, self.output_count))
        self.scaling = self._make_scaling()
        self.divergence_threshold = np.zeros(1)  # A lower mean loss skips the divergence test.

        # The keys are part of the file format.
        self.state_arrays |= self.state.get_arrays() | {
            "ceiling": self.divergence_threshold,
            "scale": self.scaling.column_scales,
            "spread": self.scaling.min_divisors,
            "units": self.output_scales,
            "norms": self.scaling.trace_sums.view(float),
        }
        # `_DEFAULT_OPTIMIZER` and FTRL need no rate factor: a large `eps` limits their first steps.
        is_damped = self.optimizer is _DEFAULT_OPTIMIZER or self.optimizer.dual_averaging
        self._should_limit_learning_rate = (
            self.scaling.rate_rule == kernels.ADAPTIVE and not is_damped
        )
        if self._should_limit_learning_rate:
            self.state_arrays["rate_factor"] = self.rate_policy.rate_factor

        # Whether kernels call the loss and the update through pointers, as in `fit`.
        self._is_indirect = (self.batch_size or math.inf) >= MIN_INDIRECT_BATCH_SIZE
        self._kernel = CachedKernel(kernels.run_stream_steps)
        self._model_reader = ModelReader(
            self.state, self.rate_policy, self.is_sparse, self._is_indirect
        )
        self._w = self.state.w
        self._flat_counters = self.state.counters.view(float)  # Faster to read than the record.
        # Whether the model is `multiplier * w`, without any deferred terms or averaging.
        self._is_model_stored = not (
            self.state.has_pending_penalties
            or self.optimizer.has_evaluation_point
            or settings.average
            or np.any(space.penalty.l1)
        )
        self._step_arguments: _StepArguments | None = None
        self._chunk_batch_size = 1

    @property
    def is_lazy(self) -> bool:
        return self.state.is_lazy

    @property
    def has_local_updates(self) -> bool:
        return self.is_lazy and self._is_model_stored

    @property
    def should_start_at_constant_model(self) -> bool:
        return self.is_scaled and super().should_start_at_constant_model

    @property
    def is_centered(self) -> bool:
        return self.is_scaled and super().is_centered

    def get_row_order(self, block: Block) -> np.ndarray:
        row_count = len(block.row_indices)
        self._chunk_batch_size = min(self.batch_size or row_count, row_count)
        if not self.is_scaled and self.chunk_count_view[0] == 1:
            initial_loss = self._compute_mean_loss(block, self.state.w)
            self.divergence_threshold[0] = _DIVERGENCE_LOSS_RATIO * initial_loss
        is_resampled = self.batch_size and self.settings.order == "replacement"
        if self._chunk_batch_size == row_count and not is_resampled:
            return block.row_indices  # A single batch is invariant to the row order.
        return super().get_row_order(block)

    def get_max_call_rows(self, block: Block) -> int:
        batch_size = self._chunk_batch_size
        if batch_size == len(block.row_indices):
            return batch_size
        return batch_size * (super().get_max_call_rows(block) // batch_size + 1)

    def process_rows(
        self, inputs: KernelInputs, row_order: np.ndarray, interpolation: ScoreInterpolation
    ) -> float:
        arguments = self._step_arguments
        batch_size = self._chunk_batch_size
        if (
            arguments is None
            or arguments.stepper.batch_size != batch_size
            or arguments.observer.interpolation is not interpolation
        ):
            arguments = self._make_step_arguments(interpolation)
        elif arguments.stepper.unit_weight != self.weight_scale:
            stepper = arguments.stepper._replace(unit_weight=self.weight_scale)
            arguments = arguments._replace(stepper=stepper)
        self._step_arguments = arguments
        step_count = -(-len(row_order) // batch_size)
        learning_rates = self.rate_policy.get_rates(int(self._flat_counters.item(0)), step_count)
        return self._kernel.call(
            inputs.storage_key, *arguments, inputs.samples, row_order, learning_rates
        )

    def check_update(self, block: Block, mean_loss: float) -> None:
        if self.has_automatic_rate:
            # An automatic learning rate is stable, so a large `mean_loss` indicates an outlier.
            super().check_update(block, mean_loss)
        elif not mean_loss <= self.divergence_threshold[0]:
            self._check_divergence(block, mean_loss)

    def get_iterate(self) -> np.ndarray:
        if self._is_model_stored and (self.is_lazy or not self.is_sparse):
            return self._w.copy()
        state = self.state
        if self.is_sparse and not self.is_lazy:  # Flushing `self.state` would change later steps.
            state = self._make_optimizer_state()
            state.restore_snapshot(self.state.get_arrays())
        return self._model_reader.compute_model(state, self._should_round_update_count)

    def gather_iterate(self, column_indices: np.ndarray) -> np.ndarray:
        if not self._is_model_stored:
            return self._model_reader.gather_model(column_indices, self._should_round_update_count)
        w = self.gather_parameters(self._w, column_indices)
        return w if self.is_lazy else w * self._flat_counters.item(_MULTIPLIER_INDEX)

    def set_column_penalties(self, column_indices: list[int], penalty_values: np.ndarray) -> None:
        super().set_column_penalties(column_indices, penalty_values)
        if self.state.penalties.size:
            penalties = self.state.penalties.reshape(len(penalty_values), -1, self.output_count)
            penalties[:, column_indices] = penalty_values[:, None, None]

    def shift_parameters(self, parameter_change: np.ndarray) -> None:
        stop_index = self.column_count + 1
        self.state.w[stop_index - len(parameter_change) : stop_index] += parameter_change

    def get_column_tables(self) -> list[np.ndarray]:
        state = self.state
        tables = [
            *super().get_column_tables(),
            state.w,
            state.sum_offset,
            state.last_update,
            self.scaling.column_scales,
            *(
                state_row.reshape(-1, *state.shape[1:])
                for state_row in (*state.slots, *state.scales)
            ),
        ]
        return tables if self.is_sparse else [*tables, self.scaling.min_divisors]

    def recenter_columns(self, center_shift: np.ndarray) -> np.ndarray:
        center_shift = super().recenter_columns(center_shift)
        for w in self.state.w, self.state.sum_offset:
            if len(w):
                w[self.column_count] += center_shift @ w[: self.column_count]
        return center_shift

    def refresh_function_pointers(self) -> None:
        super().refresh_function_pointers()
        self._step_arguments = None

    def refresh_scaling(self) -> None:
        if not self.is_scaled:
            return
        if not (isinstance(self.optimizer, Prodigy) and self.state.update_count):
            self._refresh_scales()
            return
        # Prodigy would count the intercepts' change of coordinates as distance from "w0".
        state = self.state
        intercepts = slice(state.coefficient_count, state.parameter_count)
        step_scales = state.scales[STEP_SCALE_ROW, intercepts]
        initial_intercepts = state.slots[list(Prodigy.state).index("w0"), intercepts]
        initial_intercepts -= state.w.ravel()[intercepts] / step_scales
        self._refresh_scales()
        initial_intercepts += state.w.ravel()[intercepts] / step_scales

    @property
    def _should_round_update_count(self) -> bool:
        """Whether rows may share their mean learning rates: an automatic rate changes slowly."""
        return self.has_automatic_rate and self.statistics.is_after_single_row

    def _refresh_scales(self) -> None:
        """Update the center, the scales and the rate factor from the running statistics."""
        scaling = self.scaling
        column_count = self.column_count
        if self.is_centered:
            # Rescale first, so that coefficients shrink before an outlier shifts the center.
            if self.state.update_count:
                kernel_state = self._make_stepper(1).state
                kernels.refresh_dense_scales(scaling, kernel_state, column_count)
            self.recenter_columns(self.statistics.compute_mean())
        if self._should_limit_learning_rate:
            self.rate_policy.rate_factor[0] = self._compute_learning_rate_factor()

        target_table = self.statistics.target_table
        lipschitz = self._get_lipschitz_constant()
        step_divisor = min(lipschitz, 2) ** 0.5 if self.optimizer.is_adaptive else lipschitz
        scaling.score_scales[:] = target_table[SCORE_SCALE_ROW] / step_divisor
        scaling.derivative_scales[:] = target_table[DERIVATIVE_SCALE_ROW]
        # If a column's standard deviation is below `ridge_std`, L2 dominates its curvature.
        scale_ratio = (target_table[SCORE_SCALE_ROW] / scaling.derivative_scales).max()
        ridge_std = np.sqrt(self.space.penalty.l2 * scale_ratio / lipschitz)
        if self.is_sparse:
            scaling.min_divisors[0] = np.max(ridge_std)
        else:
            column_stds = self.statistics.compute_std()
            scaling.min_divisors[:column_count] = np.hypot(column_stds, np.ravel(ridge_std))
        scaling.column_scales[column_count] = 1
        intercept_slice = slice(
            column_count * self.output_count, (column_count + 1) * self.output_count
        )
        self.state.scales[GRADIENT_SCALE_ROW, intercept_slice] = 1 / scaling.derivative_scales
        self.state.scales[STEP_SCALE_ROW, intercept_slice] = scaling.score_scales

    def _compute_learning_rate_factor(self) -> float:
        """Return the multiplier (at most 1) of an adaptive optimizer's learning rate."""
        statistics = self.statistics
        column_ranges = (
            statistics.column_table[:, MAX_FIELD] - statistics.column_table[:, MIN_FIELD]
        )
        step_multiple = compute_max_step_ratio(
            statistics.row_count, column_ranges, self.output_count
        )
        optimizer_factor = max(get_wide_rate_factor(self.optimizer, self.is_sparse), 1.0)
        return min(_WIDE_RATE_FACTOR * optimizer_factor * step_multiple, 1.0)

    def _get_lipschitz_constant(self) -> float:
        """Return a bound on the loss's curvature, in the scales of its scores and derivatives."""
        target_table = self.statistics.target_table
        if (
            self.statistics.target_coding == RATE_TARGETS
            and self.scaling.rate_rule != kernels.LOCAL_CURVATURE
        ):
            return max(
                (target_table[MAX_TARGET_ROW] / (target_table[MEAN_ROW] + math.ulp(0))).max(), 1.0
            )
        return self.space.loss.lipschitz

    def _select_learning_rate_rule(self) -> int:
        # Prodigy's distance estimate already accounts for the norms of the rows.
        if not self.has_automatic_rate or isinstance(self.optimizer, Prodigy):
            return kernels.EXPLICIT_RATE
        if self.optimizer.is_adaptive:
            return kernels.ADAPTIVE
        if self.statistics.has_exponential_curvature:
            return kernels.LOCAL_CURVATURE
        return kernels.BOUNDED_CURVATURE

    def _make_optimizer_state(self) -> OptimizerState:
        space = self.space
        step_settings = StepSettings(
            optimizer=self.optimizer,
            batch_size=self.batch_size,
            clip_norm=float(self.settings.clip_norm or math.inf),
            average_from=get_averaging_start(self.settings.average),
            is_scaled=self.is_scaled,
        )
        return OptimizerState(
            step_settings,
            space.project_to_bounds(np.zeros(space.shape)),
            self.column_count,
            space.has_intercept,
            space.penalty,
            self.is_sparse,
        )

    def _make_stepper(self, batch_size: int) -> Any:
        stepper = make_stepper(self.state, self.is_sparse, batch_size, self.weight_scale)
        return make_indirect_stepper(stepper) if self._is_indirect else stepper

    def _make_step_arguments(self, interpolation: ScoreInterpolation) -> _StepArguments:
        batch_size = self._chunk_batch_size
        # For sparse rows, the tile must contain the entire batch.
        tile_row_count = max(batch_size, TILE_ROWS) if self.is_sparse else TILE_ROWS
        stepper = self._make_stepper(batch_size)
        loss = self.space.loss
        step_loss = pack_for_tiles(loss) if self._is_indirect else loss.pack()
        observer_loss = self.packed_loss if self._is_indirect else step_loss
        return _StepArguments(
            stepper,
            step_loss,
            allocate_tile(tile_row_count, self.tile.x.shape[1], self.state.shape[1:]),
            kernels.StreamObserver(self.scaling, interpolation, self.tile, observer_loss),
        )

    def _make_scaling(self) -> kernels.StreamScaling:
        scale_count = len(self.center) * self.is_scaled
        return kernels.StreamScaling(
            column_scales=np.zeros(scale_count),
            min_divisors=np.zeros(1 if self.is_sparse else scale_count),
            score_scales=self.output_scales[0],
            derivative_scales=self.output_scales[1],
            trace_sums=np.zeros(1, kernels.TRACE_SUMS),
            column_table=self.statistics.sums.column_table,
            target_coding=self.statistics.target_coding,
            rate_rule=self._select_learning_rate_rule(),
            initial_rate=find_max_learning_rate(self.schedule, 0, 1)
            if self.has_automatic_rate
            else 0.0,
            momentum_row=self.optimizer.momentum_index,
        )

    def _make_chunk_problem(self, block: Block) -> Problem:
        space = self.space
        data = Dataset.from_block(block, space.data.classes, threads=1)
        return Problem(data, space.loss, space.penalty, space.center)

    def _compute_mean_loss(self, block: Block, w: np.ndarray) -> float:
        return float(self._make_chunk_problem(block).compute_mean_losses(w[None])[0])

    @np.errstate(all="ignore")
    def _check_divergence(self, block: Block, mean_loss: float) -> None:
        """Raise `DivergenceError` if `mean_loss` is not finite or exceeds the updated threshold.

        `divergence_threshold` is first increased to at least `_DIVERGENCE_LOSS_RATIO` times the
        constant model's loss on `block`.
        """
        constant_model = np.zeros(self.space.shape)
        constant_model[self.column_count] = self.statistics.target_table[
            CONSTANT_SCORE_ROW
        ].squeeze()
        constant_loss = self._compute_mean_loss(block, constant_model)
        loss_threshold = max(self.divergence_threshold[0], _DIVERGENCE_LOSS_RATIO * constant_loss)
        self.divergence_threshold[0] = loss_threshold
        if math.isfinite(mean_loss) and not mean_loss > loss_threshold > 0:
            return
        peak_learning_rate = find_max_learning_rate(self.schedule, 0, _TYPICAL_UPDATE_COUNT)
        stable_learning_rate = suggest_learning_rate(
            self._make_chunk_problem(block),
            self.optimizer,
            self._chunk_batch_size,
            _TYPICAL_UPDATE_COUNT,
            self.is_scaled,
        )
        raise make_learning_rate_error(
            f"{self.name} diverged on this chunk: its loss is {mean_loss:.4g}, compared with "
            f"{constant_loss:.4g} for a constant model. The chunk was not learned.",
            peak_learning_rate,
            round_learning_rate(min(stable_learning_rate, peak_learning_rate / 10)),
            cause=", unless the chunk has an incorrect value",
        )


def _select_optimizer_and_batch_size(settings: Settings) -> tuple[Optimizer, int | None]:
    optimizer = settings.optimizer
    batch_size = settings.batch_size
    if not isinstance(optimizer, Optimizer):
        return _DEFAULT_OPTIMIZER, _DEFAULT_BATCH_SIZE
    if optimizer.learning_rate is None and batch_size:
        optimizer = optimizer.extend_averaging_window(max(_REFERENCE_BATCH_SIZE / batch_size, 1))
    return optimizer, batch_size and int(batch_size)


def _make_automatic_schedule(optimizer: Optimizer) -> schedules.LearningRate:
    """Return the learning rate of `optimizer` for rows of norm 1."""
    if isinstance(optimizer, AdaGrad):
        return _ADAGRAD_RATE
    if isinstance(optimizer, Prodigy):
        return schedules.InversePower(1.0, steps=_PRODIGY_DECAY_STEPS)
    if optimizer.is_adaptive:
        initial_rate = optimizer.compute_automatic_rate(_ADAPTIVE_RATE, _TYPICAL_UPDATE_COUNT)
        return schedules.InversePower(initial_rate, steps=_ADAPTIVE_DECAY_STEPS)
    initial_rate = optimizer.compute_automatic_rate(1.0, _LONG_RUN_UPDATE_COUNT)
    return schedules.InversePower(initial_rate, steps=_SGD_DECAY_STEPS)
