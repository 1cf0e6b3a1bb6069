"""The iteration that Newton's method and Newton-CG have in common.

    w <- w + t * d

`d` minimizes a quadratic model of the objective, and `t` comes from a line search. The solvers
differ in how they store the model's curvature, how they minimize it, and which certificate applies.
"""

import math
from typing import ClassVar, NamedTuple

import numpy as np

from fastgd.objective.problem import Point, Problem
from fastgd.solvers.batch import base
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates, Status
lazy from fastgd.solvers.batch.damping import MIN_STEP_LENGTH, DampingSchedule
lazy from fastgd.solvers.batch.line_search import run_line_search


class SearchDirection(NamedTuple):
    """The input of one line search."""

    direction: np.ndarray
    # The objective's directional derivative; under L1, a bound on its mean over the step.
    slope: float
    updates_curvature: bool = True  # Whether the first trial calls `evaluate_with_curvature`.


class NewtonLoop(base.BatchSolver):
    """The base class of the Newton-type solvers. Subclasses do not override `step`.

    A subclass sets `point` in its constructor, and implements `evaluate_with_curvature`,
    `compute_direction`, `should_update_curvature`, and `certify_start_point` or
    `certify_end_point`. The other methods that `step` calls have defaults.
    """

    max_stalled_steps: ClassVar[int]  # The solver stalls after this many steps without progress.
    point: Point  # The current iterate.

    def __init__(self, problem: Problem, initial_w: np.ndarray, certificate: Certificate) -> None:
        super().__init__(problem, initial_w, certificate)
        self.damping = DampingSchedule(problem, certificate)
        self.stagnation = base.Stagnation(self.max_stalled_steps)
        self.step_length = 1.0  # The `t` of the last line search, or 0 if it failed.

    def step(self) -> Iterates:
        """Run one iteration: certificate, direction, line search, damping and stagnation check."""
        if not math.isfinite(self.point.value):
            return Iterates([self.point.value], [self.point.w], Status.OVERFLOW)
        if iterates := self.try_alternative_step():
            return iterates
        gap = self.certify_start_point()
        if self.recession_direction is None:
            if iterates := self.try_final_step(gap):
                return iterates
            self._search_next_point()
            gap = self.certify_end_point(gap)
        return self.report_point(gap)

    def _search_next_point(self) -> None:
        """Run the line search, adapt the damping to its result, and replace `point`."""
        start_point = self.point
        direction, slope, should_evaluate_curvature = self.compute_direction()
        evaluate_first_trial = self.evaluate_with_curvature if should_evaluate_curvature else None
        trial = run_line_search(self.problem, start_point, direction, slope, evaluate_first_trial)
        self.step_length = 0.0 if trial.point is start_point else trial.step_length
        self.record_step_length()
        if self.has_model_failed:
            self.damping.increase_damping(start_point.value, self.compute_max_initial_damping())
        elif self.step_length >= 1:
            self.damping.decrease_damping(start_point.value)
        if self.should_update_curvature(trial.point):
            self.set_point(self.evaluate_with_curvature(trial.point.w))
        else:
            self.record_secant_pair(trial.point)
            self.set_point(trial.point)

    def report_point(self, gap: float) -> Iterates:
        """Return the iterates for `point` and `gap`, with any `UNBOUNDED` or `STALLED` status."""
        point = self.point
        if self.recession_direction is not None:
            return Iterates([point.value], [point.w], Status.UNBOUNDED)
        is_stalled = self.stagnation(point.value, self.optimality_error)
        return base.make_iterates(point.w, point.value, gap, is_stalled)

    @property
    def has_model_failed(self) -> bool:
        """Whether the last line search shortened the step to under `MIN_STEP_LENGTH`."""
        return self.step_length < MIN_STEP_LENGTH

    # The methods that subclasses implement, in the order in which `step` calls them.

    def try_alternative_step(self) -> Iterates | None:
        """Return the iterates after a step of another algorithm, or None if none applies."""
        return None

    def certify_start_point(self) -> float:
        """Return the gap of `point` before the line search. May set `recession_direction`."""
        return math.inf

    def try_final_step(self, gap: float) -> Iterates | None:
        """Return the step's result if `gap` makes the line search unnecessary, or else None."""
        return None

    def compute_direction(self) -> SearchDirection:
        """Return the step from `point` that minimizes the quadratic model."""
        raise NotImplementedError

    def evaluate_with_curvature(self, w: np.ndarray) -> Point:
        """Return the point at `w`, and recompute the model's curvature at `w` in the same pass."""
        raise NotImplementedError

    def record_step_length(self) -> None:
        """Update any state that depends on the new `step_length`."""

    def compute_max_initial_damping(self) -> float:
        """Return a limit on the initial damping after a failed step, relative to the objective."""
        return math.inf

    def should_update_curvature(self, next_point: Point) -> bool:
        """Return whether the curvature must be evaluated at the line search's `next_point`."""
        raise NotImplementedError

    def record_secant_pair(self, next_point: Point) -> None:
        """Store the secant pair from `point` to `next_point`, to correct a reused Hessian."""

    def set_point(self, point: Point) -> None:
        """Make `point` the current iterate."""
        self.point = point

    def certify_end_point(self, start_gap: float) -> float:
        """Return the gap of `point` after the line search. May set `recession_direction`.

        The default is `start_gap`, which remains a bound because the objective has not increased.
        """
        return start_gap

    @property
    def optimality_error(self) -> float:
        """The optimality measure that is passed to `stagnation` with the objective."""
        return self.expected_decrease
