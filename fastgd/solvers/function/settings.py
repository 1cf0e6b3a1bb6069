"""The problem that `minimize` solves, shared by the compiled solvers and the NumPy reference."""

import functools
import math
import numbers
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from fastgd.autodiff import PerSample
from fastgd.autodiff.program import LossProgram
from fastgd.data.validation import check_finite
from fastgd.kernels.stochastic.function_steps import MAX_RATE
from fastgd.schedules import LearningRate, ReduceOnPlateau, resolve_schedule
from fastgd.solvers.function.arguments import MinimizeArguments
from fastgd.solvers.function.differences import (
    DifferenceSteps,
    estimate_precision,
    select_difference_steps,
)
from fastgd.solvers.function.evaluator import Evaluator, iter_block_slices
from fastgd.solvers.function.function_setup import (
    call_and_validate,
    wrap_function,
    wrap_per_sample,
)
from fastgd.solvers.function.layout import Layout, Parameters
from fastgd.solvers.function.objective import Arguments
from fastgd.solvers.function.penalty import make_penalty, project_gradient
from fastgd.solvers.function.resume import (
    RecordedPlateau,
    check_parameter_shapes,
    check_resumed_settings,
    drop_deferred_state,
    make_initial_checkpoint,
    make_resumed_checkpoint,
    warn_if_objective_changed,
)
from fastgd.solvers.function.row_chunks import Rows, load_rows
from fastgd.solvers.function.row_subset import RowSubset
from fastgd.solvers.function.task import Checkpoint
from fastgd.solvers.stochastic.divergence import DIVERGENCE_RATIO
from fastgd.stopping import (
    Criterion,
)

_DEFAULT_EPOCHS = 20  # The default epoch count with mini-batches.
_DEFAULT_STEPS = 1_000  # The default step count at an explicit learning rate.
_DEFAULT_MAX_STEPS = 10_000  # The default step limit of solvers that terminate on convergence.
_RELATIVE_FIRST_STEP = 0.01  # The first step at an automatic rate, as a fraction of `x0`.


@dataclass
class MinimizeSettings(MinimizeArguments):
    """The arguments of `minimize`, with the objective, the rows and the run that they define.

    Points are flat float64 vectors. A signed value or gradient is that of the objective that
    solvers minimize: `sign * f`, plus the L2 penalty.

    Attributes:
        sign: -1 under `maximize`, and otherwise 1.
        layout: The structure of `x0`.
        penalty: The flat `l2` and `bounds`.
        x_buffer: A flat vector with the dtype in which `f` receives its parameters.
        start_checkpoint: The state at which the solver starts.
        resumed_run: The record of the run that `resume` finishes or extends, if any.
        initial_x: The flat parameters at the start of the run, or of `resumed_run`.
        first_update_index: The number of updates before `initial_x`, in earlier runs.
        first_epoch_index: The number of epochs before `initial_x`.
        schedule: The optimizer's explicit learning rate for this run, or None.
        training_rows: The rows of `data` that are not held out, or None without `data`.
        validation_rows: The held-out rows, or None without `validation`.
        per_sample: The traced `f`, if it is a `per_sample` function.
        evaluator: Evaluates the objective.
        initial_loss: The value of `f` at `x0`, on a row sample with mini-batches.
        initial_loss_gradient: Its gradient.
        initial_value: The signed value at `x0`, on the same rows.
    """

    is_compiled: ClassVar[bool] = True  # False evaluates a per-sample function in NumPy.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sign = -1.0 if self.maximize else 1.0

        self.layout = Layout.from_parameters(self.x0)
        if self.resume is not None:
            check_parameter_shapes(self.resume, self.layout)
        x0 = self.layout.flatten_parameters(self.x0, "x0")
        check_finite(x0, "x0")
        self.penalty = make_penalty(self.l2, self.bounds, self.layout)
        # A float32 model is not promoted, because Numba cannot multiply matrices of mixed dtypes.
        is_float32 = (
            x0.dtype == np.float32 and self.data is not None and not self.uses_finite_differences
        )
        self.x_buffer = np.empty(len(x0), np.float32 if is_float32 else float)
        self.start_checkpoint = self._make_start_checkpoint(x0.astype(float, copy=False))
        self._initialize_rows()
        self._initialize_run()

        self.initial_loss, self.initial_loss_gradient = self._initialize_evaluator()
        initial_penalty = self.evaluator.compute_penalty(self.initial_x)
        self.initial_value = self.sign * self.initial_loss + initial_penalty
        self._check_initial_values()

    @functools.cached_property
    def initial_gradient(self) -> np.ndarray:
        """The signed gradient at `x0`, on the rows of `initial_loss`."""
        return self.evaluator.add_penalty(self.initial_x, 0.0, self.initial_loss_gradient.copy())[1]

    @property
    def max_epochs(self) -> int:
        """The maximum number of epochs. Without mini-batches, each epoch is one step."""
        completed_count = self.resumed_run.epoch_count if self.resumed_run else 0
        if requested_count := self.steps or self.epochs:
            return completed_count + int(requested_count)
        if self.resumed_run:
            return self.resumed_run.max_epochs
        if self.uses_mini_batches:
            return _DEFAULT_EPOCHS
        return _DEFAULT_MAX_STEPS if self.has_automatic_rate else _DEFAULT_STEPS

    @property
    def is_extended(self) -> bool:
        """Whether `steps` or `epochs` replaces the plan of `resumed_run`."""
        return bool(self.steps or self.epochs)

    @property
    def steps_per_epoch(self) -> int:
        """The number of updates in an epoch."""
        if self.training_rows and self.batch_size:
            return -(-self.training_rows.row_count // int(self.batch_size))
        return 1

    @property
    def has_sparse_updates(self) -> bool:
        """Whether a step updates only the rows of tables that its batch indexes."""
        has_tables = self.per_sample and self.per_sample.has_tables
        supports_lazy_updates = self.optimizer and self.optimizer.supports_lazy_updates
        return bool(
            has_tables
            and supports_lazy_updates
            and self.uses_mini_batches
            and not self.uses_variance_reduction
        )

    @property
    def is_each_epoch_observed(self) -> bool:
        """Whether a setting other than `stop` needs the parameters after each step or epoch."""
        is_plateau = isinstance(self.schedule, RecordedPlateau)
        has_evaluation_point = self.optimizer and self.optimizer.has_evaluation_point
        has_observer = self.validation_rows or self.metrics_by_name or self.callbacks
        return bool(has_observer or is_plateau or has_evaluation_point)

    @property
    def initial_rate(self) -> float:
        """The automatic learning rate whose first step is `_RELATIVE_FIRST_STEP` times `x0`."""
        assert self.optimizer
        gradient = project_gradient(self.penalty, self.initial_x, self.initial_gradient)
        step_per_rate = 1 if self.optimizer.is_adaptive else abs(gradient).max() or 1
        max_magnitude = abs(self.initial_x).max(initial=1)
        return min(_RELATIVE_FIRST_STEP * max_magnitude / step_per_rate, MAX_RATE)

    @property
    def divergence_threshold(self) -> float:
        """The signed value above which a run has diverged."""
        first_order_increase = sum(
            abs(self.initial_loss_gradient[block]) @ (1 + abs(self.initial_x[block]))
            for block in iter_block_slices(self.layout.size)
        )
        return self.initial_value + DIVERGENCE_RATIO * (
            1 + abs(self.initial_value) + first_order_increase
        )

    @functools.cached_property
    def full_initial_value(self) -> float:
        """The signed value of `f` at `x0` on all training rows, computed on first access."""
        if self.uses_mini_batches:
            return self.evaluator.compute_value(self.initial_x)
        return self.initial_value

    def unpack_parameters(self, flat_vector: np.ndarray, should_copy: bool = True) -> Parameters:
        """Return `flat_vector` in the structure and dtype of `x0`. A scalar is a Python float."""
        converted_vector = flat_vector.astype(self.x_buffer.dtype, copy=should_copy)
        parameters = self.layout.unflatten_parameters(converted_vector)
        return float(parameters) if isinstance(parameters, np.generic) else parameters

    def load_user_rows(self) -> tuple[Rows, Rows | None]:
        """Return the training and validation rows, without the conversions of `per_sample`."""
        if self.training_rows and not self.per_sample:
            return self.training_rows, self.validation_rows
        seed = self.start_checkpoint.seed
        return load_rows(self.data, self.validation, seed, lambda arrays, *_: arrays)

    def format_data_hint(self) -> str:
        """Return an error message's suffix that locates any NaN or infinity in `data`."""
        if not isinstance(self.training_rows, RowSubset):
            return "" if self.data is None else "; check the chunks of data for NaN"
        location = RowSubset.from_data(self.data, "data").describe_nonfinite_value()
        return location and f"; {location}"

    def check_initial_loss(self, loss: float) -> None:
        """Raise ValueError unless `loss`, a value of `f` at `x0`, is finite."""
        if not math.isfinite(loss):
            raise ValueError(f"f must be finite at x0, not {loss}{self.format_data_hint()}")

    def make_trial_settings(self, learning_rate: float) -> MinimizeSettings:
        """Return the settings of this run at `learning_rate`, without any observers."""
        assert self.optimizer
        changes: dict[str, Any] = dict.fromkeys(("stop", "metrics", "callback", "checkpoint"))
        if self.resumed_run:
            changes["resume"] = None
            changes["x0"] = self.unpack_parameters(self.initial_x)
            changes["steps" if self.data is None else "epochs"] = self.max_epochs
        optimizer = replace(self.optimizer, learning_rate=learning_rate)
        return replace(self, optimizer=optimizer, progress=False, **changes)

    def _check_initial_values(self) -> None:
        """Raise ValueError if the run cannot start from the value and the gradient at `x0`."""
        self.check_initial_loss(self.initial_loss)
        if not np.isfinite(self.initial_loss_gradient).all():
            raise ValueError(f"the gradient must be finite at x0, not {self.initial_loss_gradient}")
        if self.resume and self.resumed_run:
            warn_if_objective_changed(self.resume, self.sign * self.initial_value)
        optimizer = self.optimizer
        if optimizer and optimizer.uses_loss and self.initial_value < optimizer.get_min_loss():
            raise ValueError(
                f"{type(optimizer).__name__} needs a lower bound of the minimized value, but "
                f"min_loss={optimizer.get_min_loss():g} exceeds {self.initial_value:g} at x0"
            )

    def _make_start_checkpoint(self, x0: np.ndarray) -> Checkpoint:
        """Return the checkpoint at the flat vector `x0`, with the state of `resume`, if any."""
        checkpoint = make_initial_checkpoint(self._project(x0), self.optimizer, self.seed or 0)
        if self.resume is None:
            return checkpoint
        dtype = self.x_buffer.dtype
        return make_resumed_checkpoint(self.resume, checkpoint, self.layout, dtype, self.seed)

    def _project(self, x: np.ndarray) -> np.ndarray:
        """Return the point within the bounds that is nearest to the flat vector `x`."""
        return x.clip(self.penalty.low, self.penalty.high) if self.penalty.bounded else x

    def _initialize_run(self) -> None:
        """Check the run against `resume`, and set the attributes that depend on its position."""
        checkpoint = self.start_checkpoint
        keywords = self._get_saved_keywords()
        data_description = {
            "row shapes": self.row_shapes,
            "training rows": self.training_rows.row_count if self.training_rows else 0,
            "validation rows": self.validation_rows.row_count if self.validation_rows else 0,
            "chunks": getattr(self.training_rows, "part_count", 0),
        }
        check_resumed_settings(checkpoint, keywords, data_description)
        checkpoint = drop_deferred_state(checkpoint, keywords, self.has_sparse_updates)
        checkpoint = checkpoint._replace(keywords=keywords, data_description=data_description)
        self.resumed_run = checkpoint.run
        if checkpoint.run:
            self.initial_x = checkpoint.run.initial_x
            self.first_update_index = checkpoint.run.first_update_index
            self.first_epoch_index = checkpoint.run.first_epoch_index
        else:
            checkpoint = checkpoint._replace(x=self._project(checkpoint.x))
            self.initial_x = (
                checkpoint.x if checkpoint.model is None else self._project(checkpoint.model)
            )
            self.first_update_index = checkpoint.updates
            self.first_epoch_index = checkpoint.epochs
        self.start_checkpoint = checkpoint._replace(run=None)
        self.schedule = self._resolve_schedule()

    def _get_saved_keywords(self) -> dict[str, Any]:
        """Return `Checkpoint.keywords`. The keys are part of the file format."""
        penalty = self.penalty
        criteria = tuple(stop for stop in self.stopping_criteria if isinstance(stop, Criterion))
        keywords = {
            "l2": penalty.l2,
            "bounds": (penalty.low, penalty.high) if penalty.bounded else None,
            "clip_norm": self.clip_norm,
            "maximize": bool(self.maximize),
            "weight_decay": self.optimizer.get_weight_decay() if self.optimizer else 0.0,
            "is_compiled": self.is_compiled,
            "keep_path": self.keep_path,
            "seed": self.start_checkpoint.seed,
            "metrics": tuple(self.metrics_by_name),
            "stop": criteria,
            "has_stop_function": len(criteria) < len(self.stopping_criteria),
        }
        if self.data is not None:
            keywords["batch_size"] = self.batch_size
            keywords["order"] = self.order
            keywords["validation"] = (
                self.validation if isinstance(self.validation, numbers.Real) else None
            )
        return keywords

    def _resolve_schedule(self) -> LearningRate | None:
        """Return the optimizer's `learning_rate`, with this run's length or previous losses."""
        learning_rate = self.optimizer.learning_rate if self.optimizer else None
        if isinstance(learning_rate, ReduceOnPlateau):
            # The driver repeats the losses of a resumed run's own epochs.
            losses = self.start_checkpoint.plateau_losses
            own_epoch_count = self.start_checkpoint.epochs - self.first_epoch_index
            previous_losses = losses[: max(len(losses) - own_epoch_count, 0)]
            return RecordedPlateau(learning_rate, self.steps_per_epoch, previous_losses)
        update_count = self.first_update_index + self.steps_per_epoch * self.max_epochs
        return learning_rate and resolve_schedule(learning_rate, 1, update_count)

    def _initialize_rows(self) -> None:
        """Set `training_rows`, `validation_rows`, `row_shapes` and `per_sample`."""
        self.training_rows: Rows | None = None
        self.validation_rows: Rows | None = None
        self.row_shapes: tuple[tuple[int, ...], ...] = ()  # Of each array in `data`.
        self.per_sample: LossProgram | None = None
        if self.data is not None:
            self.training_rows, self.validation_rows = load_rows(
                self.data, self.validation, self.start_checkpoint.seed, self._check_rows
            )

    def _check_rows(
        self, arrays: tuple[Any, ...], argument_name: str, first_row_index: int
    ) -> tuple[Any, ...]:
        """Implement `RowCheck`. The first call traces a per-sample `f`, for the shapes of a row."""
        row_shapes = tuple(array.shape[1:] for array in arrays)
        self.row_shapes = self.row_shapes or row_shapes
        if row_shapes != self.row_shapes:
            raise ValueError(
                f"data has rows of shapes {self.row_shapes}, but {argument_name} has {row_shapes} "
                f"from row {first_row_index}"
            )
        if not isinstance(self.f, PerSample):
            return arrays
        if self.per_sample is None:
            self.per_sample = LossProgram(
                self.f.__wrapped__, self.layout, arrays, self.args, self.threads
            )
        return self.per_sample.check_rows(arrays, argument_name, first_row_index)

    def _make_probe_args(self) -> Arguments:
        """Return the arguments of `f` after the parameters, with the first batch as the data."""
        if self.training_rows is None:
            return self.args
        first_part = next(self.training_rows.iter_parts())
        row_indices = first_part.row_indices[: self.batch_size]
        if self.per_sample and first_part is self.training_rows:
            return (first_part._replace(row_indices=row_indices),)
        return *first_part.take_rows(row_indices), *self.args

    def _initialize_evaluator(self) -> tuple[float, np.ndarray]:
        """Set `evaluator`, and return `f` and its gradient at `x0`, on `evaluator.sampled_rows`."""
        x0 = self.initial_x
        probe_args = self._make_probe_args()
        gradient = None
        if self.per_sample:
            assert self.training_rows
            array_count = len(next(self.training_rows.iter_parts()).arrays)
            flat_function = wrap_per_sample(self.per_sample, array_count, self.is_compiled)
            compiled_function = None
        else:
            value_array, gradient = call_and_validate(
                self.f, self.gradient, self.layout, x0.astype(self.x_buffer.dtype), probe_args
            )
            flat_function, compiled_function = wrap_function(
                self.f, self.gradient, self.layout, is_value_array=bool(value_array.ndim)
            )
        self.evaluator = Evaluator(
            flat_function=flat_function,
            compiled_function=compiled_function,
            sign=self.sign,
            penalty=self.penalty,
            x_buffer=self.x_buffer,
            args=self.args,
            probe_args=probe_args,
            training_rows=self.training_rows,
            batch_size=int(self.batch_size or 0) if self.uses_mini_batches else None,
            is_per_sample=bool(self.per_sample),
        )
        if self.uses_finite_differences:
            self._initialize_difference_steps()
        if gradient is not None and self.evaluator.is_single_call:
            return float(value_array.item()), gradient
        return self.evaluator.compute_loss_and_gradient(x0, self.evaluator.sampled_rows)

    def _initialize_difference_steps(self) -> None:
        """Set the evaluator's steps, from the checkpoint of a resumed run for reproducibility."""
        checkpoint = self.start_checkpoint
        evaluator = self.evaluator
        if checkpoint.difference_steps is not None:
            evaluator.difference_steps = DifferenceSteps(*checkpoint.difference_steps)
            return
        precision = estimate_precision(evaluator.probe_value, checkpoint.x)
        difference_steps = select_difference_steps(evaluator.probe_value, checkpoint.x, precision)
        evaluator.difference_steps = difference_steps
        self.start_checkpoint = checkpoint._replace(difference_steps=tuple(difference_steps))
