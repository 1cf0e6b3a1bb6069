"""The reference implementation of `fit`: an optimizer's epochs in NumPy, one batch at a time."""

from collections.abc import Iterator
from typing import Unpack

import numpy as np

from fastgd.api.fit import DEFAULT_LOSS, load_and_fit
from fastgd.data.dataset import Dataset
from fastgd.device.namespace import Array
from fastgd.formulas.steps import StepTerms, compute_model
from fastgd.formulas.updates import make_initial_state
from fastgd.objective.problem import Problem
from fastgd.optimizers import Optimizer
from fastgd.reference.newton import fit_with_newton
from fastgd.reference.objective import Objective, Selection
from fastgd.reference.pending_penalty import compute_pending_change
from fastgd.reference.steps import apply_update
from fastgd.reference.variance_reduction import VarianceReduction
from fastgd.result import Result
from fastgd.settings import Settings, expand_signature
from fastgd.solvers.setup import make_problem
from fastgd.solvers.stochastic.epochs import Epochs
from fastgd.solvers.stochastic.fitting import fit_with_optimizer
from fastgd.solvers.stochastic.plan import Plan
from fastgd.types import Features, FitKeywords, LossLike, Targets


@expand_signature(FitKeywords)
def fit(
    X: Features, y: Targets, loss: LossLike = DEFAULT_LOSS, **settings: Unpack[FitKeywords]
) -> Result:
    """Run `fastgd.fit` in NumPy. An optimizer produces the same iterates for the same seed.

    Args:
        X: The features, as in `fastgd.fit`. They must be in memory.
        y: The targets, as in `fastgd.fit`.
        loss: The name of a loss, or a `Loss`.
        **settings: The keywords of `fastgd.fit`.

    Returns:
        The fitted model. With `optimizer="auto"`, it is computed by Newton's method.

    Raises:
        TypeError: The data is not in memory, or the penalty is not an elastic net.
        ValueError: With `optimizer="auto"`, the loss is nondifferentiable or the model has more
            than 10,000 parameters.
    """
    return load_and_fit(X, y, loss, settings, _solve)


def _solve(
    data: Dataset, validation: Dataset | None, settings: Settings, start_time: float
) -> Result:
    """The `api.fit.Solve` of the reference."""
    problem = make_problem(data, settings)
    if isinstance(settings.optimizer, Optimizer):
        result = fit_with_optimizer(problem, validation, settings, start_time, run_epochs)
    else:
        result = fit_with_newton(problem, validation, settings, start_time)
    result.penalty_scale = settings.get_penalty_scale(data)
    return result


def run_epochs(problem: Problem, plan: Plan) -> Iterator[Epochs]:
    """Yield the initial model, and then the model after each epoch of `plan`."""
    run = _Run(problem, plan)
    objective = run.objective
    batch_size = plan.batch_size or problem.data.row_count
    yield Epochs(plan.initial_w[None], np.array([objective.compute_value(run.w)]))
    for epoch_index in range(plan.epochs):
        update_models = []
        row_order = plan.draw_orders(objective.row_indices, epoch_index, 1)[0].astype(int)
        if run.variance_reduction:
            run.variance_reduction.start_epoch(run.w)
        for batch_start_index in range(0, len(row_order), batch_size):
            run.take_step(row_order[batch_start_index : batch_start_index + batch_size])
            if plan.should_record_updates:
                update_models.append(objective.add_padding(run.compute_model()))
        problem.cost.record_passes(2)  # One pass for the updates, and one for the objective.
        model = run.compute_model()
        objectives = np.array([objective.compute_value(model)])
        yield Epochs(objective.add_padding(model)[None], objectives, update_models)


class _Run:
    """The parameters `w` and the optimizer's state after `t` updates of `plan`."""

    def __init__(self, problem: Problem, plan: Plan) -> None:
        self.plan = plan
        self.objective = Objective(problem)
        self.terms = _make_step_terms(self.objective, plan)
        self.w = self.objective.remove_padding(plan.initial_w)
        self.optimizer_state = make_initial_state(plan.optimizer, self.w)
        self.iterate_sum = np.zeros(self.w.shape)
        self.last_update_numbers = np.zeros(self.w.shape)
        self.is_lazy = problem.data.is_sparse and plan.is_lazy(problem.penalty)
        self.t = 0
        self.variance_reduction = None
        if plan.has_stored_gradients:
            self.variance_reduction = VarianceReduction(self.objective, plan, self.terms)

    def take_step(self, batch_indices: Array) -> None:
        """Apply the next update, for the rows `batch_indices`."""
        plan = self.plan
        learning_rate = plan.schedule(self.t) if callable(plan.schedule) else plan.schedule
        self.t += 1
        if self.variance_reduction:
            self.variance_reduction.update_parameters(self.w, batch_indices, learning_rate)
        else:
            is_full_batch = plan.batch_size is None and len(batch_indices) == len(self.objective.y)
            self._update_parameters(slice(None) if is_full_batch else batch_indices, learning_rate)
        if self.t > plan.average_from:
            self.iterate_sum += self.w

    def compute_model(self) -> Array:
        """Return the evaluation point or the average of the iterates, with pending penalties."""
        plan = self.plan
        if self.t > plan.average_from:
            model = self.iterate_sum / (self.t - plan.average_from)
        else:
            model = compute_model(plan.optimizer, self.terms, self.w, self.optimizer_state)
        if not self.is_lazy or plan.optimizer.has_evaluation_point:
            return model
        return model + compute_pending_change(
            self.objective, plan, self.w, self.optimizer_state, self.last_update_numbers, self.t
        )

    def _update_parameters(self, row_indices: Selection, learning_rate: float) -> None:
        """Apply update `t` to `w` and `optimizer_state`, for the rows `row_indices`."""
        objective = self.objective
        optimizer = self.plan.optimizer
        w = self.w
        column_indices: Selection = slice(None)
        skipped_update_counts = None
        if self.is_lazy:  # Update only the columns in the batch, and apply their pending penalties.
            column_indices = np.union1d(objective.X[row_indices].indices, len(w) - 1)
            skipped_update_counts = self.t - 1 - self.last_update_numbers[column_indices]
            self.last_update_numbers[column_indices] = self.t
        apply_update(
            optimizer,
            self.terms,
            w,
            objective.compute_gradient(w, row_indices),
            learning_rate,
            self.t,
            self.optimizer_state,
            column_indices,
            clip_norm=self.plan.clip_norm,
            skipped_update_counts=skipped_update_counts,
            loss=objective.compute_mean_loss(w, row_indices) if optimizer.uses_loss else 0.0,
        )


def _make_step_terms(objective: Objective, plan: Plan) -> StepTerms:
    """Return the penalties and bounds of `objective`, with the scales of `plan`."""
    gradient_scale = None
    step_scale = objective.fitted_mask
    if plan.scaling:
        gradient_scale = objective.remove_padding(plan.scaling.gradient_scale)
        step_scale = objective.remove_padding(plan.scaling.step_scale)
    return StepTerms(
        l1=objective.l1,
        l2=objective.l2,
        weight_decay=plan.optimizer.get_weight_decay() * objective.penalized_mask,
        lower_bounds=objective.lower_bounds,
        upper_bounds=objective.upper_bounds,
        gradient_scale=gradient_scale,
        step_scale=step_scale,
    )
