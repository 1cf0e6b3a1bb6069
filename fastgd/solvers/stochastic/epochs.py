"""The epochs of `fit`: strategies for passing rows to the epoch runner and scoring the models."""

import copy
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.block import MIN_PARALLEL_COST, Block
from fastgd.data.sources.base import Source
from fastgd.data.statistics import sum_weights
from fastgd.objective.problem import Problem
from fastgd.runtime.thread_pool import (
    get_thread_count,
    map_overlapped,
    map_reduce_ordered,
    run_in_background,
)
from fastgd.solvers.stochastic.epoch_runner import EpochRunner, ScoringSource
from fastgd.solvers.stochastic.gradient_sources import LinearModel
from fastgd.solvers.stochastic.optimizer_state import OptimizerState
from fastgd.solvers.stochastic.plan import Plan, Snapshot
from fastgd.solvers.stochastic.rate_policy import CompressedSchedule, RatePolicy
from fastgd.solvers.stochastic.sufficient_statistics import compress_rows, should_compress_rows
from fastgd.solvers.stochastic.variance_reduction import store_full_gradient
lazy from fastgd.data.shuffle import open_shuffled

# The cost of a group of short epochs: about a millisecond, which amortizes the Python overhead.
_EPOCH_GROUP_COST = 4_000_000
_MODEL_COST_FACTOR = 16  # The cost of recording and scoring one parameter of an epoch's model.
_MAX_PARALLEL_ORDERS = 4  # Each row order takes 4 bytes per row.


class Epochs(NamedTuple):
    """The results of consecutive epochs."""

    points: np.ndarray  # The model after each epoch.
    objectives: np.ndarray  # The objective of each model.
    updates: Sequence[
        np.ndarray
    ] = ()  # The model after each update, if `plan.should_record_updates`.
    snapshot: Snapshot | None = None  # The state after the last of these epochs.


def run_epochs(problem: Problem, plan: Plan) -> Iterator[Epochs]:
    """Yield the scored initial model of `plan`, and then its epochs, singly or in groups.

    After any step, a `KeyboardInterrupt` gets the attribute `unscored_model`: `problem` and the
    current parameters.
    """
    should_compress = plan.batch_size is None and should_compress_rows(problem, plan.epochs)
    run = _Run(problem.with_data(compress_rows(problem)) if should_compress else problem, plan)
    try:
        yield from _select_strategy(run)
    except KeyboardInterrupt as interrupt:
        if run.state.update_count:
            vars(interrupt)["unscored_model"] = problem, run.runner.compute_model()
        raise


def _select_strategy(run: _Run) -> Iterator[Epochs]:
    """Return the epochs of `run`, under the strategy that suits its data and plan."""
    plan = run.plan
    data = run.problem.data
    block = data.block
    if plan.batch_size is None and (not data.is_in_memory or data.pass_cost > MIN_PARALLEL_COST):
        return run.iter_full_batch_epochs()
    if block is None:
        if plan.should_record_updates:
            raise ValueError("keep_path='updates' needs the data in memory: use keep_path=True")
        return run.iter_out_of_core_epochs()
    if plan.should_record_updates or plan.needs_immediate_scores:
        return run.iter_serial_epochs(block)
    visits_each_row = plan.order != "replacement"
    if visits_each_row and (source := run.model.make_scoring_source(run.state, block)):
        return run.iter_fused_epochs(block, source)
    has_idle_threads = (
        2 * data.pass_cost > _EPOCH_GROUP_COST
        and not run.model.team_model
        and get_thread_count(data.threads) > 1
    )
    return run.iter_overlapped_epochs(block) if has_idle_threads else run.iter_serial_epochs(block)


class _Run:
    """One optimizer state on one problem. Each `iter_` method is a strategy of `run_epochs`."""

    def __init__(self, problem: Problem, plan: Plan) -> None:
        data = problem.data
        self.problem = problem
        self.plan = plan
        self.model = LinearModel.from_problem(problem, plan, plan.order != "sequential")
        self.state = OptimizerState(
            plan,
            plan.initial_w,
            data.column_count,
            problem.has_intercept,
            problem.penalty,
            data.is_sparse,
        )
        if plan.scaling:
            scaling = plan.scaling
            self.state.scales[:] = scaling.gradient_scale.ravel(), scaling.step_scale.ravel()
        if plan.snapshot:
            self.state.restore_snapshot(plan.snapshot)
        self.runner = EpochRunner(self.state, RatePolicy(plan.schedule))
        self.epoch_indices = range(plan.first_epoch_index, plan.epochs)

    def iter_serial_epochs(self, block: Block) -> Iterator[Epochs]:
        """Alternate between steps and scoring. Short epochs run in groups.

        The pass that scores the first group also scores the initial model.
        """
        plan = self.plan
        data = self.problem.data
        source = self.model.make_source(self.state, block)
        epoch_cost = data.pass_cost + _MODEL_COST_FACTOR * plan.initial_w.size
        group_size = max(int(_EPOCH_GROUP_COST / epoch_cost), 1)
        if plan.should_record_updates or plan.should_take_snapshots or plan.needs_immediate_scores:
            group_size = 1
        is_initial_model_scored = group_size == 1 or not self.epoch_indices
        if is_initial_model_scored:
            yield self._score_models(plan.initial_w[None])
        for epoch in self.epoch_indices[::group_size]:
            row_orders = plan.draw_orders(
                block.row_indices, epoch, min(group_size, plan.epochs - epoch)
            )
            self.problem.cost.record_passes(len(row_orders))
            if plan.should_record_updates:
                update_models = self.runner.run_recording_updates(source, row_orders[0]).models
                epochs = self._score_models(update_models[-1:])._replace(
                    updates=list(update_models)
                )
            elif is_initial_model_scored:
                epochs = self._score_models(self.runner.run_orders(source, row_orders).models)
            else:
                models = self.runner.run_orders(source, row_orders).models
                scored_epochs = self._score_models(np.concatenate([plan.initial_w[None], models]))
                yield Epochs(plan.initial_w[None], scored_epochs.objectives[:1])
                epochs = Epochs(models, scored_epochs.objectives[1:])
                is_initial_model_scored = True
            yield epochs._replace(snapshot=self._take_snapshot(epoch + len(row_orders)))

    def iter_fused_epochs(self, block: Block, source: ScoringSource) -> Iterator[Epochs]:
        """Read the rows once per epoch, both to step and to score the previous epoch's model."""
        problem = self.problem
        models = self.plan.initial_w[None]
        for epoch, row_orders in zip(self.epoch_indices, self._iter_row_orders(block), strict=True):
            snapshot = self._take_snapshot(epoch)
            source.scored_model = models[0]
            next_models, loss_sum = self.runner.run_orders(source, row_orders)
            problem.cost.record_passes(1)
            objective = loss_sum / problem.data.total_weight + problem.compute_penalty(models[0])
            yield Epochs(models, np.array([objective]), snapshot=snapshot)
            # The runner abandons an epoch at a non-finite loss.
            models = next_models if math.isfinite(loss_sum) else np.full_like(models, np.nan)
        yield self._score_models(models)._replace(snapshot=self._take_snapshot(self.plan.epochs))

    def _iter_row_orders(self, block: Block) -> Iterator[np.ndarray]:
        """Yield each epoch's row order as a matrix of one row. Several are drawn in parallel."""
        plan = self.plan
        threads = self.problem.data.threads
        group_size = min(get_thread_count(threads), _MAX_PARALLEL_ORDERS)
        for epoch_group in itertools.batched(self.epoch_indices, group_size, strict=False):
            yield from map_reduce_ordered(
                lambda epoch: [plan.draw_orders(block.row_indices, epoch, 1)], epoch_group, threads
            )

    def iter_overlapped_epochs(self, block: Block) -> Iterator[Epochs]:
        """Run steps on this thread, while workers score the last model and draw the next order."""
        plan = self.plan
        data = self.problem.data
        source = self.model.make_source(self.state, block)
        idle_thread_count = get_thread_count(data.threads) - 1
        background_problem = self.problem.with_data(data.with_threads(idle_thread_count))

        def prepare_epoch(epoch: int, models: np.ndarray) -> tuple[np.ndarray, Epochs]:
            with np.errstate(all="ignore"):
                scored_epochs = self._score_models(models, background_problem)
            return plan.draw_orders(
                block.row_indices, epoch, int(epoch < plan.epochs)
            ), scored_epochs

        row_orders = plan.draw_orders(block.row_indices, plan.first_epoch_index, 1)
        models = plan.initial_w[None]
        for epoch in self.epoch_indices:
            snapshot = self._take_snapshot(epoch)
            future = run_in_background(prepare_epoch, epoch + 1, models)
            models = self.runner.run_orders(source, row_orders).models
            row_orders, scored_epochs = future.result()
            self.problem.cost.record_passes(2)
            yield scored_epochs._replace(snapshot=snapshot)
        yield self._score_models(models)._replace(snapshot=self._take_snapshot(plan.epochs))

    def iter_full_batch_epochs(self) -> Iterator[Epochs]:
        """Compute the gradient and the previous step's objective in one data pass per step."""
        problem = self.problem
        model = self.plan.initial_w
        for epoch in self.epoch_indices:
            loss, gradient = problem.compute_loss_and_gradient(self.state.w)
            if epoch > self.plan.average_from or self.plan.optimizer.has_evaluation_point:
                # `model` differs from `state.w`.
                epochs = self._score_models(model[None])
            else:
                epochs = Epochs(model[None], np.array([loss + problem.compute_penalty(model)]))
            yield epochs._replace(snapshot=self._take_snapshot(epoch))
            model = self.runner.apply_gradient(gradient, loss)
        epochs = self._score_models(model[None])
        yield epochs._replace(snapshot=self._take_snapshot(self.plan.epochs))

    def iter_out_of_core_epochs(self) -> Iterator[Epochs]:
        """Run epochs on out-of-core blocks, shuffled unless `plan.order` is sequential."""
        data = self.problem.data
        source_context: AbstractContextManager[Source] = nullcontext(data.source)
        if self.plan.order != "sequential":
            source_context = open_shuffled(data, self.plan.batch_size or 1, self.plan.seed)
        with source_context as source:
            self.problem.cost.record_passes(source is not data.source)
            if source.is_remote:
                yield from self._iter_averaged_epochs(source)
            else:
                yield from self._iter_streamed_epochs(source)

    def _iter_streamed_epochs(self, source: Source) -> Iterator[Epochs]:
        """Read the blocks once per epoch, both to step and to score the previous epoch's model.

        If `plan.needs_immediate_scores`, each model is scored in a separate pass instead.
        """
        plan = self.plan
        data = self.problem.data
        draw_count = 0
        rng = np.random.default_rng(plan.seed)
        if plan.snapshot:
            draw_count = plan.snapshot["draw_count"]
            rng.bit_generator.state = plan.snapshot["random_state"]

        def take_snapshot(epoch_count: int) -> Snapshot | None:
            return self._take_snapshot(
                epoch_count, draw_count=draw_count, random_state=rng.bit_generator.state
            )

        def process_block(previous_models: np.ndarray, block: Block) -> tuple[np.ndarray, Any]:
            nonlocal draw_count
            row_orders = plan.draw_orders(block.row_indices, draw_count, 1)
            draw_count += 1
            models = self.runner.run_orders(
                self.model.make_source(self.state, block), row_orders
            ).models
            block_data = data.with_block(block)
            if plan.needs_immediate_scores or not block_data.total_weight:
                return models, 0.0
            with np.errstate(all="ignore"):
                scored_epochs = self._score_models(
                    previous_models, self.problem.with_data(block_data)
                )
                return models, scored_epochs.objectives * (
                    block_data.total_weight / data.total_weight
                )

        models = plan.initial_w[None]
        for epoch in self.epoch_indices:
            previous_models = models
            snapshot = take_snapshot(epoch)
            if plan.needs_immediate_scores:
                yield self._score_models(models)._replace(snapshot=snapshot)
            if plan.has_stored_gradients:
                store_full_gradient(self.problem, self.state)
            block_rng = None if plan.order == "sequential" else rng
            blocks = source.iter_blocks(block_rng, plan.batch_size or 1)
            objectives = np.zeros(1)
            block_task = functools.partial(process_block, previous_models)
            for block_models, weighted_objectives in map_overlapped(block_task, blocks):
                models = block_models
                objectives += weighted_objectives
            self.problem.cost.record_passes(1)
            if not plan.needs_immediate_scores:
                yield Epochs(previous_models, objectives, snapshot=snapshot)
        yield self._score_models(models)._replace(snapshot=take_snapshot(plan.epochs))

    def _iter_averaged_epochs(self, source: Source) -> Iterator[Epochs]:
        """Run an epoch on each remote block independently, then average the states.

        See Zinkevich and others (2010), "Parallelized stochastic gradient descent".
        """
        plan = self.plan
        data = self.problem.data
        state = self.state
        yield self._score_models(plan.initial_w[None])
        steps_per_epoch = plan.steps_per_epoch
        mean_model = plan.initial_w
        averaged_count = plan.snapshot["averaged_count"] if plan.snapshot else 0
        for epoch in self.epoch_indices:
            if plan.has_stored_gradients:
                store_full_gradient(self.problem, state)
            weighted_sums = source.map_reduce(
                _run_block_epoch, self.model, plan, state, epoch, steps_per_epoch
            )
            self.problem.cost.record_passes(1)
            model, table, global_state, last_update, update_count = (
                weighted_sum / data.total_weight for weighted_sum in weighted_sums
            )
            state.table[:] = table
            state.global_state[:] = global_state
            state.last_update[:] = last_update
            state.update_count = math.ceil(update_count - 1e-6)
            averaged_count += (epoch + 1) * steps_per_epoch > plan.average_from
            if averaged_count > 1:
                mean_model = mean_model + (model - mean_model) / averaged_count
            else:
                mean_model = model
            snapshot = self._take_snapshot(epoch + 1, averaged_count=averaged_count)
            yield self._score_models(mean_model[None])._replace(snapshot=snapshot)

    def _take_snapshot(self, epoch_count: int, **strategy_state: Any) -> Snapshot | None:
        """Return the state after `epoch_count` epochs with `strategy_state`, if it is needed.

        The final state is not copied, because no further step changes it.
        """
        if epoch_count == self.plan.epochs:
            return self.state.get_arrays() | strategy_state
        if self.plan.should_take_snapshots:
            return self.state.take_snapshot() | strategy_state
        return None

    def _score_models(self, models: np.ndarray, problem: Problem | None = None) -> Epochs:
        return Epochs(models, self.model.compute_objectives(problem or self.problem, models))


def _run_block_epoch(
    block: Block,
    model: LinearModel,
    plan: Plan,
    shared_state: OptimizerState,
    epoch: int,
    steps_per_epoch: int,
) -> tuple[Any, ...]:
    """Return the model and the state after an epoch on `block`, times the block's total weight.

    The schedule is compressed, so that the block's steps span `steps_per_epoch` updates.
    """
    state = copy.deepcopy(shared_state)
    state.settings = replace(plan, average_from=math.inf)
    schedule = plan.schedule
    if callable(schedule):
        stride = steps_per_epoch / math.ceil(len(block.row_indices) / (plan.batch_size or 1))
        schedule = CompressedSchedule(schedule, state.update_count, epoch * steps_per_epoch, stride)
    runner = EpochRunner(state, RatePolicy(schedule))
    row_orders = plan.draw_orders(block.row_indices, epoch, 1)
    block_model = runner.run_orders(model.make_source(state, block), row_orders).models[0]
    block_weight = sum_weights(block)
    epoch_outputs = (
        block_model,
        state.table,
        state.global_state,
        state.last_update,
        state.update_count,
    )
    return tuple(block_weight * epoch_output for epoch_output in epoch_outputs)
