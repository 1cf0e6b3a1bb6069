"""The interface of the solvers behind `optimizer="auto"`, and the helpers that they use."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from fastgd.device.transfer import describe_host_copy
from fastgd.objective.problem import Problem
from fastgd.penalties import ElasticNet
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates, Status

_MIN_RELATIVE_DECREASE = 1e-12  # A smaller decrease of the objective is rounding error.


class BatchSolver:
    """A `Solver` whose steps each cost a few data passes.

    It never returns `Status.CONVERGED`: it reports the gap that its `certificate` computes. It
    returns `Status.STALLED` to be replaced by the next solver. Its problem has one output, several
    outputs with the same Hessian, or the classes of a softmax.
    """

    name: ClassVar[str]  # The value of `solver=` that selects it.
    initial_objective = 0.0  # The objective at `initial_w`, if the solver evaluates it.
    expected_decrease = math.inf  # The objective decrease predicted for the next step, if known.
    recession_direction: Any = None  # Set when a step returns `Status.UNBOUNDED`.

    def __init__(self, problem: Problem, initial_w: np.ndarray, certificate: Certificate) -> None:
        self.problem = problem
        self.certificate = certificate

    @staticmethod
    def get_unsupported_reason(problem: Problem) -> str | None:
        """Return the description of a requirement that `problem` fails, or None.

        The description is a noun phrase, such as "a smooth loss".
        """
        return None

    def step(self) -> Iterates:
        """Run one iteration, and return its objective, parameters and gap."""
        raise NotImplementedError

    def find_unresolved_columns(self) -> np.ndarray:
        """Return the indices of the columns that are nearly dependent in the last Hessian."""
        return np.empty(0, np.intp)


class DelegatingSolver(BatchSolver):
    """A solver that delegates its steps to `inner`, which solves an equivalent problem."""

    inner: BatchSolver

    @property
    def name(self) -> str:  # type: ignore[override]
        """The name of the inner solver."""
        return self.inner.name

    def record_inner_passes(self) -> None:
        """Add the data passes of `inner` since the previous call to `problem.cost`."""
        self.problem.cost.add_subproblem_cost(self.inner.problem.cost)


# Creates the solver for a derived problem, such as a smoothed or a transformed one.
type SolverFactory = Callable[[Problem, np.ndarray, Certificate], BatchSolver]


def make_iterates(
    w: np.ndarray, objective: float, gap: float = math.inf, is_stalled: bool = False
) -> Iterates:
    """Return the `Iterates` of one epoch that ends at `w`, with `STALLED` if `is_stalled`."""
    return Iterates([float(objective)], [w], Status.STALLED if is_stalled else None, gap)


def is_warm_start(problem: Problem, w: np.ndarray) -> bool:
    """Return whether the coefficients in `w` differ from 0, projected to the bounds."""
    penalty = problem.penalty
    cold_coef = np.clip(0.0, penalty.low, penalty.high) if penalty.bounded else 0.0
    return bool((problem.get_coefficients(w) != cold_coef).any())


def find_failed_requirement(*requirements: tuple[object, str]) -> str | None:
    """Return the description of the first false condition in `requirements`, or None."""
    return next((description for condition, description in requirements if not condition), None)


def require_smooth_loss(problem: Problem) -> tuple[bool, str]:
    """Return whether `problem` has a differentiable loss, and the requirement's description."""
    return not problem.loss.kinked, "a smooth loss"


def require_piecewise_loss(problem: Problem) -> tuple[bool, str]:
    """Return whether `problem` has a piecewise loss, and the requirement's description."""
    is_piecewise = problem.loss.convert_to_piecewise() is not None
    return is_piecewise, "a piecewise linear or quadratic loss, such as the hinge"


def require_elastic_net(problem: Problem) -> tuple[bool, str]:
    """Return whether `problem` has an `ElasticNet` penalty, and the requirement's description."""
    return isinstance(problem.penalty, ElasticNet), "the penalties l1 and l2"


def require_in_memory(problem: Problem) -> tuple[bool, str]:
    """Return whether `problem` has its data in memory, and the requirement's description."""
    return problem.data.is_in_memory, "data in memory"


def require_host_storage(problem: Problem) -> tuple[bool, str]:
    """Return whether `problem` has its data in host memory, and the requirement's description."""
    X = problem.data.device_matrix
    hint = "" if X is None else f". Copy it with {describe_host_copy(X.values)}"
    return problem.data.is_on_host, f"data in host memory, not on a device{hint}"


class Stagnation:
    """Detects `max_stalled_steps` consecutive steps without progress.

    A step makes progress if it decreases the objective, or halves the optimality error.
    """

    def __init__(self, max_stalled_steps: int) -> None:
        self.max_stalled_steps = max_stalled_steps
        self.stalled_step_count = 0
        self.min_objective = math.inf
        self.min_optimality_error = math.inf

    def __call__(self, objective: float, optimality_error: float) -> bool:
        """Record a step's `objective` and `optimality_error`; return whether the solver stalled."""
        if (
            objective < self.min_objective * (1 - _MIN_RELATIVE_DECREASE)
            or optimality_error < self.min_optimality_error / 2
        ):
            self.stalled_step_count = 0
            self.min_objective = min(objective, self.min_objective)
            self.min_optimality_error = min(optimality_error, self.min_optimality_error)
        else:
            self.stalled_step_count += 1
        return self.stalled_step_count >= self.max_stalled_steps
