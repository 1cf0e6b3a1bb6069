"""The settings that determine an optimizer's iterates in `fit`. The NumPy reference shares them."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastgd.objective.constant_model import fit_constant_model
from fastgd.objective.problem import Problem
from fastgd.optimizers import Optimizer
from fastgd.schedules import LearningRate, Linear, PlateauSchedule, resolve_schedule
from fastgd.settings import Settings
from fastgd.solvers.stochastic import variance_reduced_plan
from fastgd.solvers.stochastic.learning_rate import (
    Horizon,
    limit_sparse_column_steps,
    tune_optimizer,
)
from fastgd.solvers.stochastic.optimizer_state import StepSettings, get_averaging_start
from fastgd.solvers.stochastic.row_order import RowOrder
from fastgd.solvers.stochastic.scaling import Scaling, compute_initial_parameters, compute_scaling

DEFAULT_EPOCHS = 20
_RESTART_RATE_DIVISOR = 4

# `OptimizerState.get_arrays()` after an epoch, and any state of the strategy that runs the epochs.
type Snapshot = dict[str, Any]


@dataclass(kw_only=True)
class Plan(StepSettings):
    """The update rule, with the initial parameters, schedule and epoch count of a run."""

    schedule: LearningRate
    scaling: Scaling | None  # None for steps in the unscaled coordinates.
    initial_w: np.ndarray
    epochs: int
    order: str
    seed: int
    should_record_updates: bool  # Whether the path has a point for each update.
    constant_model: np.ndarray | None  # The intercept-only parameters, or None if not computed.
    completed_epochs: int = 0  # The number of epochs that the fit completed before this restart.
    steps_per_epoch: int
    should_take_snapshots: bool  # Whether every epoch needs a `Snapshot`, and not only the last.
    # A resumed run starts at `first_epoch_index` from `snapshot`. `initial_w` is then its model.
    first_epoch_index: int = 0
    snapshot: Snapshot | None = None

    @property
    def needs_immediate_scores(self) -> bool:
        """Whether each epoch must be yielded before the next requests its learning rates."""
        return isinstance(self.schedule, PlateauSchedule)

    @property
    def has_automatic_rate(self) -> bool:
        return self.optimizer.learning_rate is None

    def draw_orders(
        self, row_indices: np.ndarray, first_epoch_index: int, epoch_count: int
    ) -> np.ndarray:
        """Return the order of `row_indices` in each of `epoch_count` epochs, one per matrix row.

        `first_epoch_index` is the index of the first epoch, relative to the last restart.
        """
        row_order = RowOrder("sequential" if self.batch_size is None else self.order, self.seed)
        return row_order.draw_orders(
            row_indices, self.completed_epochs + first_epoch_index, epoch_count
        )

    def make_restart_plan(self, initial_w: np.ndarray, completed_epoch_count: int) -> Plan:
        """Return a plan that restarts from `initial_w` with a lower learning rate.

        The plan covers the epochs that remain after `completed_epoch_count` epochs.
        """
        schedule = self.schedule
        assert isinstance(schedule, Linear) and schedule.steps
        remaining_epoch_count = self.epochs + self.completed_epochs - completed_epoch_count
        step_count = schedule.steps * remaining_epoch_count // self.epochs
        reduced_schedule = Linear(
            rate=schedule.rate / _RESTART_RATE_DIVISOR,
            steps=step_count,
            warmup=schedule.warmup * remaining_epoch_count // self.epochs,
            final=schedule.final / _RESTART_RATE_DIVISOR,
        )
        return replace(
            self,
            schedule=reduced_schedule,
            initial_w=initial_w,
            epochs=remaining_epoch_count,
            completed_epochs=completed_epoch_count,
            average_from=max(self.average_from - (schedule.steps - step_count), 0.0),
        )


def make_plan(problem: Problem, settings: Settings) -> tuple[Problem, Plan]:
    """Return `problem` in the optimizer's coordinates, and the `Plan` for `settings`."""
    optimizer = settings.optimizer
    assert isinstance(optimizer, Optimizer)
    if optimizer.is_variance_reduced:
        problem = variance_reduced_plan.prepare_rows(problem, settings)
    data = problem.data
    schedule = optimizer.learning_rate
    stops_at_convergence = variance_reduced_plan.runs_to_convergence(problem, settings)
    default_epoch_count = (
        variance_reduced_plan.MAX_EPOCHS if stops_at_convergence else DEFAULT_EPOCHS
    )
    epoch_count = int(settings.epochs or default_epoch_count)
    batch_size = min(int(settings.batch_size or data.row_count), data.row_count)
    steps_per_epoch = math.ceil(data.row_count / batch_size)
    scaling = None
    constant_model = None
    initial_w = np.zeros(problem.shape)
    if schedule is None or settings.standardize:
        if not data.is_sparse:  # Centering would make sparse rows dense.
            problem = problem.with_centered_columns()
        if optimizer.is_variance_reduced and data.is_sparse:
            scaling = variance_reduced_plan.compute_sparse_scaling(problem)
        else:
            scaling = compute_scaling(problem)
        constant_model = problem.project_to_bounds(fit_constant_model(problem))
        initial_w = compute_initial_parameters(problem, optimizer, scaling, constant_model)
        if schedule is None:
            step_count = epoch_count * steps_per_epoch
            horizon = Horizon(batch_size, step_count, constant_model[data.column_count])
            optimizer, schedule = tune_optimizer(problem, optimizer, scaling, horizon)
            if optimizer.is_adaptive:
                scaling = limit_sparse_column_steps(problem, optimizer, scaling)
    if settings.init is not None:
        initial_w = problem.from_user_parameters(settings.init)
        if optimizer.is_variance_reduced:
            initial_w = variance_reduced_plan.minimize_empty_columns(problem, initial_w)
    # A full batch of dense rows requires no shuffling, so its gradient can use all threads.
    is_full_batch = settings.batch_size is None or (
        1 < batch_size == data.row_count and settings.order != "replacement" and not data.is_sparse
    )
    return problem, Plan(
        optimizer=optimizer,
        batch_size=None if is_full_batch else batch_size,
        clip_norm=float(settings.clip_norm or math.inf),
        average_from=get_averaging_start(settings.average),
        is_scaled=scaling is not None,
        schedule=resolve_schedule(schedule, steps_per_epoch, epoch_count),
        scaling=scaling,
        initial_w=problem.project_to_bounds(initial_w),
        epochs=epoch_count,
        order=settings.order,
        seed=int(settings.seed),
        should_record_updates=settings.keep_path == "updates" and not is_full_batch,
        constant_model=constant_model,
        steps_per_epoch=steps_per_epoch,
        should_take_snapshots=settings.checkpoint is not None or settings.resume is not None,
    )
