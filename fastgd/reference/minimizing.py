"""The steps of `minimize` in NumPy, one at a time.

The input checks, the row order, the stopping criteria, the automatic learning rate for mini-batches
and SciPy's L-BFGS-B (the default without mini-batches) are shared with the compiled code.
"""

from typing import Any, Unpack

import numpy as np

from fastgd.formulas.steps import StepTerms, compute_model
from fastgd.kernels.stochastic.function_steps import (
    FIRST_POINT_COLUMN,
    MAX_BACKTRACKS,
    MAX_RATE,
    RATE_BACKTRACKING,
    RATE_COLUMN,
    RATE_GROWTH,
    VALUE_COLUMN,
)
from fastgd.reference.pending_penalty import apply_skipped_penalties
from fastgd.reference.steps import apply_update, select_state
from fastgd.solvers.driver import Iterates
from fastgd.solvers.function.arguments import MinimizeKeywords
from fastgd.solvers.function.full_batch import FullBatchSolver
from fastgd.solvers.function.layout import Parameters
from fastgd.solvers.function.mini_batch import MiniBatchSolver
from fastgd.solvers.function.minimum import Minimum
from fastgd.solvers.function.objective import GradientOption, UserFunction
from fastgd.solvers.function.penalty import project_gradient
from fastgd.solvers.function.run import find_minimum
from fastgd.solvers.function.settings import MinimizeSettings
from fastgd.solvers.function.solver import FunctionSolver
lazy from fastgd.api.function_metrics import bind_prediction_metrics


def minimize(
    f: UserFunction,
    x0: Parameters,
    gradient: GradientOption = None,
    **keywords: Unpack[MinimizeKeywords],
) -> Minimum:
    """Run `fastgd.minimize` in NumPy, with the same arguments and the same iterates.

    Args:
        f: The function to minimize, as in `fastgd.minimize`.
        x0: The initial parameters.
        gradient: The gradient function; True if `f` returns `(value, gradient)`; or None for
            central differences.
        **keywords: The keywords of `fastgd.minimize`.

    Returns:
        The final parameters `x`, their value `fun` and gradient `jac`, and the run's history.
    """
    with np.errstate(all="ignore"):
        settings = _Settings.from_keywords(f, x0, gradient, keywords)
        if settings.predict:
            bind_prediction_metrics(settings)
        solver_class = _MiniBatchSolver if settings.uses_mini_batches else _FullBatchSolver
        return find_minimum(settings, solver_class)


class _Settings(MinimizeSettings):
    """The settings of the reference, which evaluate a per-sample function in NumPy."""

    is_compiled = False


class _NumPySolver(FunctionSolver):
    """Updates the solver's arrays with NumPy formulas."""

    def __init__(self, settings: MinimizeSettings) -> None:
        super().__init__(settings)
        penalty = settings.penalty
        scalar_terms = StepTerms(
            l1=0.0,
            l2=penalty.l2,
            weight_decay=self.optimizer.get_weight_decay(),
            lower_bounds=penalty.low,
            upper_bounds=penalty.high,
            gradient_scale=1.0,
            step_scale=1.0,
        )
        self.terms = StepTerms(*(np.full(len(self.x), term) for term in scalar_terms))

    def get_optimizer_state(self) -> dict[str, np.ndarray]:
        """Return views of the optimizer's state arrays, and its global variables, by name."""
        names = [*self.optimizer.initial_state, *self.optimizer.global_state]
        return dict(zip(names, [*self.slots, *self.state.global_state], strict=True))

    def compute_model(self) -> np.ndarray:
        return compute_model(self.optimizer, self.terms, self.x.copy(), self.get_optimizer_state())

    def update_point(
        self,
        x: np.ndarray,
        loss: float,
        gradient: np.ndarray,
        learning_rate: float,
        updated_indices: np.ndarray | None = None,
    ) -> None:
        """Update `x` and the optimizer's state in place, for the value `loss` of `f`.

        With `updated_indices`, only those entries are updated, with their skipped penalties.
        """
        t = self.state.update_count + 1
        skipped_update_counts = None
        if updated_indices is not None:
            skipped_update_counts = t - 1 - self.state.last_update[updated_indices]
            self.state.last_update[updated_indices] = t
        optimizer_state = self.get_optimizer_state()
        apply_update(
            self.optimizer,
            self.terms,
            x,
            self.settings.sign * gradient,
            learning_rate,
            t,
            optimizer_state,
            np.arange(len(x)) if updated_indices is None else updated_indices,
            clip_norm=self.state.settings.clip_norm,
            skipped_update_counts=skipped_update_counts,
            loss=self.settings.sign * loss,
        )
        self.state.global_state[:] = [optimizer_state[name] for name in self.optimizer.global_state]


def _evaluate_loss(
    settings: MinimizeSettings, x: np.ndarray, args: tuple[Any, ...] | None = None
) -> tuple[float, np.ndarray]:
    """Return `f(x, *args)` and its gradient, by default on all rows. An overflow is infinite."""
    try:
        if args is None:
            return settings.evaluator.compute_loss_and_gradient(x)
        return settings.evaluator.evaluate_batch(x, args)
    except OverflowError:
        return settings.sign * np.inf, np.zeros(len(x))


class _FullBatchSolver(_NumPySolver, FullBatchSolver):
    def take_steps(self, log: np.ndarray) -> int:
        """Take one accepted step, record it in `log[0]`, and return the step count, which is 1."""
        control_record = self.control_record
        trial_point, loss, trial_gradient = self._find_acceptable_trial(log[0, RATE_COLUMN])
        objective_value, gradient = self.settings.evaluator.add_penalty(
            trial_point, loss, trial_gradient.copy()
        )
        gradient_norm = np.linalg.norm(
            project_gradient(self.settings.penalty, trial_point, gradient)
        )
        if self.settings.has_automatic_rate:
            control_record["automatic_rate"] = min(
                RATE_GROWTH * control_record["automatic_rate"], MAX_RATE
            )
            if objective_value < control_record["value"]:
                control_record["backtrack_count"] = 0
            elif gradient_norm == 0:
                control_record["backtrack_count"] = MAX_BACKTRACKS
        control_record["step_norm"] = np.linalg.norm(trial_point - self.x)
        control_record["gradient_norm"] = gradient_norm
        control_record["value"] = objective_value
        control_record["loss"] = self.settings.sign * loss
        self.x[:] = trial_point
        self.gradient[:] = trial_gradient
        self.state.update_count += 1
        log[0, VALUE_COLUMN] = objective_value
        log[0, FIRST_POINT_COLUMN:] = trial_point[: log.shape[1] - FIRST_POINT_COLUMN]
        return 1

    def _find_acceptable_trial(self, learning_rate: float) -> tuple[np.ndarray, float, np.ndarray]:
        """Return the next point, with the value and the gradient of `f`, after backtracking."""
        settings = self.settings
        control_record = self.control_record
        while True:
            trial_point = self.x.copy()
            self.update_point(
                trial_point, settings.sign * control_record["loss"], self.gradient, learning_rate
            )
            loss, gradient = _evaluate_loss(settings, trial_point)
            objective_value = settings.sign * loss + settings.evaluator.compute_penalty(trial_point)
            is_acceptable = (
                objective_value <= control_record["value"] and np.isfinite(gradient).all()
            )
            can_backtrack = (
                (trial_point != self.x).any() and learning_rate > 0 and objective_value != -np.inf
            )
            if is_acceptable or not (settings.has_automatic_rate and can_backtrack):
                return trial_point, loss, gradient
            learning_rate *= RATE_BACKTRACKING
            control_record["automatic_rate"] = learning_rate
            control_record["backtrack_count"] += 1
            self.state.reset_momentum()


class _MiniBatchSolver(_NumPySolver, MiniBatchSolver):
    def __init__(self, settings: MinimizeSettings) -> None:
        super().__init__(settings)
        step_settings = self.state.settings
        # Plain SGD's sparse updates equal its dense updates.
        is_exact = (
            step_settings.is_plain_sgd(settings.penalty) and step_settings.clip_norm == np.inf
        )
        self.is_lazy = settings.has_sparse_updates and not is_exact

    def step(self) -> Iterates:
        if self.settings.uses_variance_reduction:
            self.snapshot = self.x.copy()
            self.full_gradient = _evaluate_loss(self.settings, self.snapshot)[1]
        return super().step()

    def compute_model(self) -> np.ndarray:
        model = super().compute_model()
        t = self.state.update_count
        if not (self.is_lazy and t) or self.optimizer.has_evaluation_point:
            return model
        mean_rates = self.rate_policy.compute_suffix_mean_rates(t)
        update_numbers = self.state.last_update[: len(model)]
        is_pending = (update_numbers < t) & (model != 0)
        for update_number in np.unique(update_numbers[is_pending]):
            indices = np.flatnonzero(is_pending & (update_numbers == update_number))
            model[indices] = apply_skipped_penalties(
                self.optimizer,
                StepTerms(*(np.asarray(term)[indices] for term in self.terms)),
                model[indices],
                select_state(self.optimizer, self.get_optimizer_state(), indices),
                mean_rates[int(update_number * len(mean_rates) / t)],
                t,
                t - update_number,
                1.0 if update_number else t,
            )
        return model

    def take_steps(
        self, block: tuple[Any, ...], learning_rates: np.ndarray, models: np.ndarray
    ) -> float:
        """Take one step per mini-batch of `block`, and return the row-weighted objective sum.

        `learning_rates` has one entry per step, or one for all steps. The rows of `models` receive
        the parameters after each step.
        """
        objective_sum = 0.0
        for step_index, batch_start_index in enumerate(
            range(0, block[0].shape[0], self.batch_size)
        ):
            batch = tuple(
                array[batch_start_index : batch_start_index + self.batch_size] for array in block
            )
            objective_value, gradient, updated_indices = self._evaluate_batch(batch)
            objective_sum += batch[0].shape[0] * objective_value
            if not np.isfinite(objective_sum):
                break
            learning_rate = learning_rates.take(step_index, mode="clip")
            self.update_point(self.x, objective_value, gradient, learning_rate, updated_indices)
            self.state.update_count += 1
            if step_index < len(models):
                models[step_index] = self.state.w
        return objective_sum

    def _evaluate_batch(
        self, batch: tuple[Any, ...]
    ) -> tuple[float, np.ndarray, np.ndarray | None]:
        """Return `f` on `batch`, the gradient of the step, and the indices of a sparse update."""
        settings = self.settings
        if settings.per_sample and self.is_lazy:
            loss, gradient, is_updated = settings.per_sample.evaluate_in_numpy(self.x, batch)
            return loss, gradient, np.flatnonzero(is_updated)
        args = batch + settings.args
        loss, gradient = _evaluate_loss(settings, self.x, args)
        if settings.uses_variance_reduction:
            gradient += self.full_gradient - _evaluate_loss(settings, self.snapshot, args)[1]
        return loss, gradient, None
