"""Fit a linear model with an optimizer, for a fixed number of epochs.

Update `t` takes a batch `B` and, with `g = mean over B of the loss's gradient + l2 * w`, sets

    w = prox(w + optimizer.update(w, g, rate(t)))

where `prox` applies L1 and the bounds (Bottou, Curtis and Nocedal, 2018). Only SAGA and SVRG
have a test of convergence.
"""

import copy
import functools
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.dataset import Dataset
from fastgd.data.unseen_levels import PACKAGE_PREFIXES
from fastgd.errors import DivergenceError
from fastgd.objective.constant_model import fit_constant_model
from fastgd.objective.problem import Problem
from fastgd.result import Result
from fastgd.schedules import PlateauSchedule, compute_learning_rates, get_nominal_rate
from fastgd.settings import Settings
from fastgd.solvers.driver import Driver, Iterates, Status
from fastgd.solvers.setup import make_driver, make_result
from fastgd.solvers.stochastic.divergence import (
    DIVERGENCE_EPOCH_COUNT,
    DIVERGENCE_RATIO,
    find_max_learning_rate,
    make_learning_rate_error,
    round_learning_rate,
)
from fastgd.solvers.stochastic.epochs import Epochs, run_epochs
from fastgd.solvers.stochastic.learning_rate import suggest_learning_rate
from fastgd.solvers.stochastic.plan import Plan, Snapshot, make_plan
from fastgd.solvers.stochastic.variance_reduced_plan import NegligibleChange, runs_to_convergence
lazy from fastgd.solvers.stochastic.device_epochs import run_device_epochs

# With an explicit rate, a run that ends above this multiple of the baseline has diverged.
_MAX_FINAL_OBJECTIVE_RATIO = 10.0
_MIN_INCREASE_RATIO = 1.001  # An objective above this multiple of the previous one is increasing.
# With an automatic rate, an epoch that ends above this multiple of the baseline is rejected.
_MAX_EPOCH_OBJECTIVE_RATIO = 2.0
_MAX_RESTART_COUNT = 12
# The step fractions tried after a run overshoots. A partial step may decrease a convex objective.
_BACKTRACKING_FRACTIONS = (1 / 2, 1 / 4, 1 / 16)
# An intercept-only model is exact if its objective is below this fraction of the objective at 0.
_MAX_EXACT_FIT_RATIO = 1e-24
_COLUMN_MAGNITUDE_THRESHOLD = 10  # Above this value, the error message cites unscaled columns.
# The relative tolerance between two evaluations of one objective, which may use float32.
_OBJECTIVE_TOLERANCE = 1e-4

type RunEpochs = Callable[[Problem, Plan], Iterator[Epochs]]

_get_objective = attrgetter("objective")


class _ScoredModel(NamedTuple):
    objective: float
    w: np.ndarray


def fit_with_optimizer(
    problem: Problem,
    validation_data: Dataset | None,
    settings: Settings,
    start_time: float,
    epoch_generator: RunEpochs = run_epochs,
) -> Result:
    """Fit `problem` with `settings.optimizer`, and return the `Result`.

    `epoch_generator(problem, plan)` runs the epochs and yields their parameters and objectives.
    """
    problem, plan = make_plan(problem, settings)
    # The reference does not start from a snapshot, and repeats the epochs of `resume` instead.
    is_resumed = settings.resume is not None and epoch_generator is run_epochs
    saved_state = settings.resume.checkpoint["state"] if is_resumed else None
    if epoch_generator is run_epochs and not problem.data.is_on_host:
        epoch_generator = run_device_epochs
    solver = OptimizerSolver(problem, plan, epoch_generator, saved_state)
    driver = make_driver(
        problem,
        solver.initial_model.w,
        validation_data,
        _add_convergence_criterion(settings, solver),
        start_time,
        solver,
        max_epochs=plan.epochs,
        divergence_threshold=None if plan.has_automatic_rate else solver.get_divergence_threshold,
        get_learning_rate=solver.get_learning_rate,
        plateau=plan.schedule if isinstance(plan.schedule, PlateauSchedule) else None,
    )
    status = driver.run(solver)
    if plan.has_automatic_rate:
        solver.apply_fallback(driver, status)
    elif _has_diverged(solver, driver):
        status = Status.DIVERGED
    if status is Status.DIVERGED:
        driver.stopped_by = None
    result = solver.make_result(driver, status, settings)
    result.converged |= isinstance(driver.stopped_by, NegligibleChange)
    if status is Status.DIVERGED:
        raise _make_divergence_error(problem, plan, result, solver.baseline_objective)
    return result


class OptimizerSolver:
    """Runs an optimizer's epochs. Restarts the run if an automatic learning rate diverges.

    Args:
        problem: The problem, in the coordinates of `plan`.
        plan: The plan of the whole run.
        epoch_generator: See `fit_with_optimizer`.
        saved_state: The states of the "driver" and the "solver" from which to continue, or None.
    """

    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        epoch_generator: RunEpochs,
        saved_state: dict[str, Any] | None = None,
    ) -> None:
        self.problem = problem
        self.epoch_generator = epoch_generator
        self.epoch_iterator: Iterator[Epochs]
        self.completed_epochs = 0
        self.plans = [plan]  # The initial plan, followed by that of each restart.
        self.update_models: list[np.ndarray] = []  # Filled if `plan.should_record_updates`.
        self.resumed_driver_state = saved_state and saved_state["driver"]
        # The states after the last two steps, by epoch count. Ctrl-C may discard the later step.
        self._states: dict[int, dict[str, Any]] = {}
        if saved_state:
            self._restore_state(saved_state["solver"], saved_state["driver"])
            return
        self._start_plan(plan)
        if plan.has_automatic_rate:
            self.constant_model = self._evaluate_constant_model()
            # Under a log link, a large `start_objective` can cause overflow in every step.
            if not self.start_objective <= DIVERGENCE_RATIO * self.constant_model.objective:
                self._start_plan(replace(plan, initial_w=self.constant_model.w))
        self.best_model = self.initial_model  # Updated only under an automatic learning rate.

    @property
    def plan(self) -> Plan:
        """The plan since the last restart."""
        return self.plans[-1]

    @property
    def start_objective(self) -> float:
        return self.initial_model.objective

    def step(self) -> Iterates:
        """Run the next epoch or group of epochs, and return their objectives and parameters."""
        epoch_results = next(self.epoch_iterator)
        if self.plan.has_automatic_rate:
            while not (
                epoch_results := self._reject_divergent_epochs(epoch_results)
            ).objectives.size:
                epoch_results = next(self.epoch_iterator)
        self.completed_epochs += len(epoch_results.objectives)
        self.update_models.extend(epoch_results.updates)
        if epoch_results.snapshot is not None:
            self._record_state(epoch_results.snapshot)
        return Iterates(epoch_results.objectives.tolist(), list(epoch_results.points))

    def get_state(self, epoch_count: int) -> dict[str, Any] | None:
        """Return the state after `epoch_count` epochs, or None if there is no snapshot of it."""
        state = self._states.get(epoch_count)
        return state and state | {"updates": np.array(self._get_update_models(epoch_count))}

    def get_learning_rate(self, epoch_number: int) -> float:
        """Return the learning rate of the last update in the epoch `epoch_number`."""
        plan = self._get_plan(epoch_number)
        update_count = (epoch_number - plan.completed_epochs) * plan.steps_per_epoch
        return float(compute_learning_rates(plan.schedule, update_count - 1, 1)[0])

    def make_result(self, driver: Driver, status: Status, settings: Settings) -> Result:
        """Return the `Result` of the epochs in `driver`, whose run has `status`."""
        problem = self.problem
        epoch_count = len(driver.history)
        # Rounding in the average can violate a bound.
        driver.point = problem.project_to_bounds(driver.point.copy())
        result = make_result(
            problem,
            driver,
            status,
            settings,
            solver=type(settings.optimizer).__name__,
            passes=problem.data.setup_passes + problem.cost.passes,
            start_objective=self.start_objective,
            learning_rate=get_nominal_rate(self._get_plan(epoch_count).schedule),
        )
        if self.plan.should_record_updates:
            points = [self.initial_model.w, *self._get_update_models(epoch_count)]
            result.path = np.array([problem.to_user_parameters(w) for w in points])
        return result

    def apply_fallback(self, driver: Driver, status: Status) -> None:
        """Replace `driver.point` with the best model if `driver.objective` exceeds a threshold.

        The threshold for `driver.objective` is the mean of the best objective and the baseline
        objective, which is the minimum over `initial_model` and `constant_model`. `status` is the
        run's final status.
        """
        baseline_model = min(self.constant_model, self.initial_model, key=_get_objective)
        best_model = min(self.best_model, baseline_model, key=_get_objective)
        if status is not Status.LIMIT or driver.validation:
            # `self.best_model` may be from a later epoch than a stopping criterion selected.
            best_model = baseline_model
        elif best_model.objective == baseline_model.objective < driver.objective:
            best_model = self._run_backtracking_search(baseline_model, driver.point)
        if driver.objective > (baseline_model.objective + best_model.objective) / 2:
            driver.objective, driver.point = best_model

    def get_divergence_threshold(self) -> float:
        """Return the objective above which a run at an explicit learning rate terminates."""
        return min(DIVERGENCE_RATIO * self.baseline_objective, sys.float_info.max)

    @functools.cached_property
    def baseline_objective(self) -> float:
        """The maximum of `start_objective` and the objective of the intercept-only model.

        If the intercept-only model fits exactly, the objective at `w = 0` is used instead. A
        maximum of 0 is replaced by the maximum float, which disables the divergence test.
        """
        if not self.plan.initial_w.any():
            return self.start_objective or sys.float_info.max
        constant_objective = self._evaluate_constant_model().objective
        zero_objective = float(
            self.problem.compute_objectives(np.zeros((1, *self.problem.shape)))[0]
        )
        is_exact_fit = constant_objective <= _MAX_EXACT_FIT_RATIO * zero_objective
        reference_objective = zero_objective if is_exact_fit else constant_objective
        return max(self.start_objective, reference_objective) or sys.float_info.max

    def _start_plan(self, plan: Plan) -> None:
        self.plans = [plan]
        self.initial_model = _ScoredModel(self._start_epochs(plan), plan.initial_w)

    def _start_epochs(self, plan: Plan) -> float:
        """Set `epoch_iterator` to the epochs of `plan`, and return the objective at their start.

        After `_MAX_RESTART_COUNT` restarts, all remaining epochs return `best_model` unchanged.
        """
        if len(self.plans) > _MAX_RESTART_COUNT:
            objective, w = self.best_model
            self.epoch_iterator = itertools.repeat(
                Epochs(w[None], np.array([objective]), snapshot={})
            )
        else:
            self.epoch_iterator = self.epoch_generator(self.problem, plan)
        return float(next(self.epoch_iterator).objectives[0])

    def _get_plan(self, epoch_number: int) -> Plan:
        """Return the plan under which the epoch `epoch_number` ran."""
        return next(plan for plan in reversed(self.plans) if plan.completed_epochs < epoch_number)

    def _get_update_models(self, epoch_count: int) -> list[np.ndarray]:
        return self.update_models[: epoch_count * self.plan.steps_per_epoch]

    def _record_state(self, snapshot: Snapshot) -> None:
        """Store the state after `completed_epochs`. The keys are part of the file format."""
        state = {
            "snapshot": snapshot,
            "initial_model": tuple(self.initial_model),
            "best_model": tuple(self.best_model),
            "restart_epochs": [plan.completed_epochs for plan in self.plans[1:]],
            "passes": self.problem.cost.passes,
        }
        self._states = dict([*self._states.items()][-1:]) | {self.completed_epochs: state}

    def _restore_state(self, state: dict[str, Any], driver_state: dict[str, Any]) -> None:
        """Continue from `state`, a result of `get_state`, at the last epoch of `driver_state`."""
        saved_w = driver_state["point"]
        if saved_w.shape != self.problem.shape:
            raise ValueError(
                "resume needs data of the same shape: X has entries in a different number of "
                "columns than the data of its run"
            )
        self.completed_epochs = len(driver_state["objectives"])
        self.initial_model = _ScoredModel(*state["initial_model"])
        self.best_model = _ScoredModel(*state["best_model"])
        self.update_models = list(state["updates"])
        self.plans = [replace(self.plan, initial_w=self.initial_model.w)]
        if self.plan.has_automatic_rate:
            self.constant_model = self._evaluate_constant_model()
        for restart_epoch_count in state["restart_epochs"]:
            self.plans.append(self.plan.make_restart_plan(saved_w, restart_epoch_count))
        self.problem.cost.record_passes(state["passes"] - self.problem.cost.passes)
        self._record_state(state["snapshot"])
        resumed_plan = replace(
            self.plan,
            initial_w=saved_w,
            first_epoch_index=self.completed_epochs - self.plan.completed_epochs,
            snapshot=state["snapshot"],
        )
        objective = self._start_epochs(resumed_plan)
        _warn_if_data_differs(driver_state["objectives"][-1], objective, self.start_objective)

    def _evaluate_constant_model(self) -> _ScoredModel:
        w = self.plan.constant_model
        if w is None:
            w = self.problem.project_to_bounds(fit_constant_model(self.problem))
        if np.array_equal(w, self.plan.initial_w):
            return _ScoredModel(self.start_objective, w)
        return _ScoredModel(float(self.problem.compute_objectives(w[None])[0]), w)

    def _run_backtracking_search(
        self, baseline_model: _ScoredModel, final_w: np.ndarray
    ) -> _ScoredModel:
        """Return the model with the lowest objective among `baseline_model` and the points at
        `_BACKTRACKING_FRACTIONS` of the step from `baseline_model.w` to `final_w`.
        """
        candidate_points = baseline_model.w + np.multiply.outer(
            _BACKTRACKING_FRACTIONS, final_w - baseline_model.w
        )
        objectives = self.problem.compute_objectives(candidate_points).tolist()
        candidates = map(_ScoredModel, objectives, candidate_points, strict=True)
        return min(baseline_model, *candidates, key=_get_objective)

    def _reject_divergent_epochs(self, epoch_results: Epochs) -> Epochs:
        """Return `epoch_results` up to the first divergent epoch. Restart the run if one exists."""
        points = epoch_results.points
        objectives = epoch_results.objectives
        max_objective = _MAX_EPOCH_OBJECTIVE_RATIO * max(
            self.start_objective, self.constant_model.objective
        )
        is_accepted = objectives <= max_objective
        accepted_count = len(is_accepted) if is_accepted.all() else int(is_accepted.argmin())
        if accepted_count and objectives[:accepted_count].min() < self.best_model.objective:
            best_index = objectives[:accepted_count].argmin()
            self.best_model = _ScoredModel(float(objectives[best_index]), points[best_index])
        if accepted_count == len(is_accepted):
            return epoch_results
        self._restart_from_best_model(self.completed_epochs + accepted_count)
        return Epochs(points[:accepted_count], objectives[:accepted_count])

    def _restart_from_best_model(self, completed_epoch_count: int) -> None:
        """Restart from `best_model` at epoch `completed_epoch_count`, with a lower rate."""
        self.plans.append(self.plan.make_restart_plan(self.best_model.w, completed_epoch_count))
        self._start_epochs(self.plan)


def _add_convergence_criterion(settings: Settings, solver: OptimizerSolver) -> Settings:
    """Return `settings`, or a copy with `NegligibleChange` in `stop` if the run requires it."""
    if not runs_to_convergence(solver.problem, settings):
        return settings
    assert solver.plan.scaling
    criterion = NegligibleChange(solver.problem, solver.plan.scaling, solver.start_objective)
    driver_settings = copy.copy(settings)
    driver_settings.stop = (*settings.stop, criterion)
    return driver_settings


def _warn_if_data_differs(saved_objective: float, objective: float, start_objective: float) -> None:
    """Warn unless the resumed model's `objective` on the current data equals `saved_objective`.

    Near an exact fit, the rounding error is relative to `start_objective`.
    """
    absolute_tolerance = _OBJECTIVE_TOLERANCE**2 * abs(start_objective)
    if not math.isclose(
        saved_objective, objective, rel_tol=_OBJECTIVE_TOLERANCE, abs_tol=absolute_tolerance
    ):
        warnings.warn(
            f"the data differs from that of resume: its objective was {saved_objective:.6g}, and "
            f"is now {objective:.6g}. For new data, pass the result as init= instead",
            skip_file_prefixes=PACKAGE_PREFIXES,
        )


def _has_diverged(solver: OptimizerSolver, driver: Driver) -> bool:
    """Return whether `driver.objective` exceeds a multiple of `solver.baseline_objective`.

    The multiple is `_MAX_FINAL_OBJECTIVE_RATIO`, or 1 if the objective increased in each of the
    last `DIVERGENCE_EPOCH_COUNT` epochs.
    """
    if 0 <= driver.objective <= solver.start_objective:
        return False
    recent_objectives = driver.history.objectives[-DIVERGENCE_EPOCH_COUNT - 1 :]
    is_increasing = (
        len(recent_objectives) > DIVERGENCE_EPOCH_COUNT
        and (recent_objectives[1:] > _MIN_INCREASE_RATIO * recent_objectives[:-1]).all()
    )
    scaled_objective = driver.objective / (1 if is_increasing else _MAX_FINAL_OBJECTIVE_RATIO)
    return not (
        scaled_objective <= solver.start_objective or scaled_objective <= solver.baseline_objective
    )


def _make_divergence_error(
    problem: Problem, plan: Plan, result: Result, baseline_objective: float
) -> DivergenceError:
    batch_size = plan.batch_size or problem.data.row_count
    steps_per_epoch = plan.steps_per_epoch
    max_learning_rate = find_max_learning_rate(plan.schedule, 0, result.epochs * steps_per_epoch)
    stable_learning_rate = suggest_learning_rate(
        problem, plan.optimizer, batch_size, plan.epochs * steps_per_epoch, plan.is_scaled
    )
    return make_learning_rate_error(
        f"{result.solver} diverged: the objective went from {baseline_objective:.4g} to "
        f"{result.history[-1]:.4g} by epoch {result.epochs}.",
        max_learning_rate,
        round_learning_rate(min(stable_learning_rate, max_learning_rate / 2)),
        result,
        _describe_divergence_cause(problem, plan, max_learning_rate),
    )


def _describe_divergence_cause(problem: Problem, plan: Plan, learning_rate: float) -> str:
    """Return the `cause` for `make_learning_rate_error`: unscaled columns, a large `l2`, or ''."""
    if plan.is_scaled:
        return ""
    max_magnitude = problem.data.get_statistics()[0].compute_max_deviation(0).max(initial=0)
    if max_magnitude > _COLUMN_MAGNITUDE_THRESHOLD:
        return f" for unscaled columns that reach {max_magnitude:.3g}"
    l2 = np.max(problem.penalty.l2)
    return f" for l2={l2:g}" if learning_rate * l2 > 1 and not plan.optimizer.is_adaptive else ""
