"""The default solver of `minimize`: SciPy's L-BFGS-B (Byrd, Lu, Nocedal and Zhu, 1995).

SciPy's first step and its tolerances depend on the scales of `x` and `f`, so L-BFGS-B runs on

    phi(u) = (f(x + T u) - f(x)) / c,

where `T @ T.T` is proportional to the inverse Hessian of a `LocalModel` at `x`, and `c` makes the
gradient of `phi` a unit vector at 0. L-BFGS-B restarts with a new model until `f` stops decreasing.

SciPy supports bounds only where `T` is diagonal. With a dense `T`, points are projected onto the
bounds, and a diagonal `T` replaces it once an iterate has been projected.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
lazy from scipy import linalg, optimize

from fastgd.kernels.stochastic.function_steps import MIN_VALUE
from fastgd.solvers.driver import Iterates, Status
from fastgd.solvers.function.local_model import MAX_DENSE_PARAMETER_COUNT, LocalModel
from fastgd.solvers.function.penalty import project_gradient
from fastgd.solvers.function.settings import Checkpoint, MinimizeSettings
from fastgd.solvers.function.solver import Evaluation

_MAX_FIRST_STEP = 0.5  # The limit before line search, relative to each parameter's scale.
_RESTART_GRADIENT_TOLERANCE = 1e-8  # A restart follows once the gradient of `phi` is this small.
_MIN_DECREASE_TO_NOISE_RATIO = 0.1  # A smaller predicted decrease skips the preconditioned run.
# The run has converged if the Newton step is within these three tolerances.
_DECREASE_TOLERANCE = 1e-20  # A fraction of the total decrease since `x0`.
_RELATIVE_STEP_TOLERANCE = 1e-10
_ABSOLUTE_STEP_TOLERANCE = 1e-14
# On many rows, it has also converged within these two tolerances.
_CONVERGED_DECREASE_TO_NOISE_RATIO = 10
_RELATIVE_GRADIENT_TOLERANCE = 1e-5
_SMALL_PROBLEM_HISTORY_SIZE = 30  # L-BFGS correction pairs, for a dense `LocalModel`.
_LARGE_PROBLEM_HISTORY_SIZE = 10  # L-BFGS correction pairs, for more parameters.
_BASE_MAX_ITERATIONS = 50  # The constant term of the iteration limit between restarts.
_ITERATIONS_PER_PARAMETER = 5  # Each parameter increases the iteration limit by this count.
_MAX_ITERATIONS = 1000  # Also the maximum number of iterations that a resumed run repeats.


class _Terminated(Exception):
    """Unwinds SciPy's loop when the driver ends the run."""


class QuasiNewton:
    """Runs SciPy's L-BFGS-B, and records each iteration as one step through a callback."""

    def __init__(self, settings: MinimizeSettings) -> None:
        self.settings = settings
        self.stopping_criteria = settings.stopping_criteria
        self.point = Evaluation(
            settings.initial_x, settings.initial_value, settings.initial_gradient
        )
        self.path = [settings.initial_x[None]]
        self.step_count = settings.start_checkpoint.epochs - settings.first_epoch_index
        self.status: Status | None = None
        self.model: LocalModel | None = None  # The most recently computed model.
        self.stopped_by = None  # The driver tests every stopping criterion.
        self.divergence_threshold = math.inf

    @property
    def has_diverged(self) -> bool:
        """Whether the function is unbounded below along the iterates."""
        return self.point.value <= MIN_VALUE

    @property
    def update_count(self) -> int:
        """The number of steps, including those of the runs that this one continues."""
        return self.settings.first_update_index + self.step_count

    def get_nominal_rate(self) -> None:
        """Return None, because the line search has no learning rate."""

    def get_epoch_rate(self, epoch_number: int) -> None:
        """Return None for any `epoch_number`."""

    def get_state(self) -> dict[str, Any]:
        """Return the state at a restart. The keys are part of the file format."""
        return {"point": self.point}

    def restore_state(self, state: dict[str, Any]) -> None:
        """Restore `state`, a result of `get_state`."""
        self.point = Evaluation(*state["point"])

    def get_model(self, x: np.ndarray) -> LocalModel:
        """Return the model at `x`, reusing `self.model` if it was computed at `x`."""
        if self.model is None or self.model.x is not x:
            self.model = LocalModel(self.settings, x)
        return self.model

    def run_iterations(
        self, record_step: Callable[[Iterates], Status | None], take_snapshot: Callable[[], None]
    ) -> Status:
        """Run L-BFGS-B, pass each iterate to `record_step`, and return the final status.

        The run terminates when `record_step` returns a status, or on convergence or a stall.
        `take_snapshot` is called before each restart, where `get_state` determines all later steps.
        """
        self.record_step = record_step
        with contextlib.suppress(_Terminated):
            self.status = self._run_restarts(take_snapshot)
        assert self.status
        if not self.step_count:  # The history must have at least one entry.
            status = self.status
            with contextlib.suppress(_Terminated):
                self._accept_point(self.point)
            return status
        return self.status

    def make_checkpoint(self) -> Checkpoint:
        """Return the current point and step count. The L-BFGS history is not saved."""
        return self.settings.start_checkpoint._replace(
            x=self.point.x.copy(),
            updates=self.update_count,
            epochs=self.settings.first_epoch_index + self.step_count,
        )

    def _run_restarts(self, take_snapshot: Callable[[], None]) -> Status:
        """Restart L-BFGS-B with a new `LocalModel` until it converges or stalls.

        Return `Status.CONVERGED` or `Status.STALLED`. `take_snapshot` precedes each restart.
        """
        while True:
            take_snapshot()
            model = self.get_model(self.point.x)
            if not np.isfinite(model.gradient).all():
                return Status.STALLED
            self.point = self.point._replace(gradient=model.gradient)
            if self._is_converged(model):
                return Status.CONVERGED
            target_value = self.point.value - model.precision.noise
            if not model.is_decrease_below_noise(_MIN_DECREASE_TO_NOISE_RATIO):
                is_dense = model.rotation is not None
                is_projected = is_dense and self._run_lbfgsb(model, None)
                is_blocked = self.settings.penalty.bounded and self.point.value >= target_value
                if not is_dense or is_projected or is_blocked:
                    self._run_lbfgsb(model, model.diagonal)
            if self.point.value >= target_value:
                # Near a pole or a nondifferentiable point, the Hessian is invalid.
                self._run_lbfgsb(model, model.scales)
            if self.point.value >= target_value:
                return Status.STALLED

    def _is_converged(self, model: LocalModel) -> bool:
        """Return whether the predicted decrease and the Newton step of `model` are negligible.

        This detects a minimum value of 0, where the noise is 0 and the stall test never succeeds.
        """
        if self.settings.evaluator.hessian_sample and _is_within_noise(model):
            return True  # Each evaluation of a stall test would be a pass over many rows.
        total_decrease = self.settings.initial_value - model.value
        is_decrease_negligible = model.predicted_decrease <= _DECREASE_TOLERANCE * total_decrease
        return is_decrease_negligible and model.is_step_within_tolerance(
            _RELATIVE_STEP_TOLERANCE, _ABSOLUTE_STEP_TOLERANCE
        )

    def _run_lbfgsb(self, model: LocalModel, diagonal: np.ndarray | None) -> bool:
        """Run L-BFGS-B from `self.point`, and return whether a projected iterate ended the run.

        The preconditioner is `diagonal`, or the dense factor of `model` if that is None.
        """
        objective = _ScaledObjective(self.settings, self.point, model, diagonal, self._accept_point)
        if not 0 < objective.value_scale < math.inf:
            return False

        def accept_best_point() -> None:
            if objective.best_point.value < self.point.value:
                self._accept_point(objective.best_point)

        def end_iteration(u: np.ndarray) -> None:
            accept_best_point()
            if objective.is_best_point_projected:
                raise StopIteration

        gradient_tolerance = _RESTART_GRADIENT_TOLERANCE
        if self.settings.evaluator.hessian_sample and diagonal is None:
            # A smaller gradient predicts a decrease within the noise, where line searches fail.
            noise_gradient = math.sqrt(model.precision.noise) / objective.gradient_norm
            gradient_tolerance = max(gradient_tolerance, noise_gradient)
        parameter_count = len(self.point.x)
        optimize.minimize(
            objective.evaluate,
            np.zeros(parameter_count),
            method="L-BFGS-B",
            jac=True,
            bounds=objective.bounds,
            callback=end_iteration,
            options=_make_options(parameter_count, gradient_tolerance),
        )
        accept_best_point()  # A line search that fails may still have decreased `f`.
        return objective.is_best_point_projected

    def _accept_point(self, point: Evaluation) -> None:
        """Record `point` as the next step, and raise `_Terminated` if the run must terminate."""
        self.point = point
        self.step_count += 1
        if self.settings.keep_path:
            self.path.append(point.x[None])
        status = Status.DIVERGED if self.has_diverged else None
        self.status = self.record_step(
            Iterates([self.settings.sign * point.value], [point], status)
        )
        if self.status:
            raise _Terminated


class _ScaledObjective:
    """The function `phi` around `origin`, which records the best point that it has evaluated.

    `T` is `diagonal`, or the dense factor of `model` if that is None. `accept_point` receives a
    point at which `f` is unbounded below.
    """

    def __init__(
        self,
        settings: MinimizeSettings,
        origin: Evaluation,
        model: LocalModel,
        diagonal: np.ndarray | None,
        accept_point: Callable[[Evaluation], None],
    ) -> None:
        assert origin.gradient is not None
        penalty = settings.penalty
        self.evaluator = settings.evaluator
        self.origin = origin
        self.accept_point = accept_point
        self.best_point = origin
        self.is_best_point_projected = False
        self.multiply_factor = model.multiply_factor if diagonal is None else diagonal.__mul__
        self.multiply_transposed_factor = (
            model.multiply_transposed_factor if diagonal is None else diagonal.__mul__
        )
        gradient = project_gradient(penalty, origin.x, origin.gradient)
        scaled_gradient = self.multiply_transposed_factor(gradient)
        self.gradient_norm = float(linalg.norm(scaled_gradient, check_finite=False))
        first_step = self.multiply_factor(scaled_gradient / self.gradient_norm)
        max_relative_step = abs(first_step / np.maximum(abs(origin.x), model.scales)).max()
        self.step_scale = min(self.gradient_norm, _MAX_FIRST_STEP / max_relative_step)
        self.value_scale = self.step_scale * self.gradient_norm
        self.bounds = None  # The bounds on `u` that SciPy enforces.
        if penalty.bounded and diagonal is not None:
            unit_steps = self.step_scale * diagonal
            self.bounds = optimize.Bounds(
                (penalty.low - origin.x) / unit_steps, (penalty.high - origin.x) / unit_steps
            )

    def evaluate(self, u: np.ndarray) -> tuple[float, np.ndarray]:
        """Return `phi(u)` and its gradient, and update `best_point`."""
        x, is_projected = self._convert_to_point(u)
        signed_value, gradient = self.evaluator.evaluate_or_nan(x) if u.any() else self.origin[1:]
        assert gradient is not None
        best_point = self.best_point
        if signed_value <= MIN_VALUE:
            self.accept_point(Evaluation(x, signed_value, gradient))
        if not (math.isfinite(signed_value) and np.isfinite(gradient).all()):
            # SciPy's line search fails on NaN. Negating the gradient forces backtracking.
            assert best_point.gradient is not None
            signed_value = best_point.value + abs(best_point.gradient @ (x - best_point.x))
            gradient = -best_point.gradient
        else:
            if signed_value < best_point.value:
                self.best_point = Evaluation(x, signed_value, gradient)
                self.is_best_point_projected = is_projected is not None
            if is_projected is not None:
                gradient = np.where(is_projected, 0.0, gradient)
        return (
            (signed_value - self.origin.value) / self.value_scale,
            self.multiply_transposed_factor(gradient) / self.gradient_norm,
        )

    def _convert_to_point(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the feasible `x` for `u`, and a mask of the projected entries if there are any."""
        penalty = self.evaluator.penalty
        x = self.origin.x + self.multiply_factor(self.step_scale * u)
        if not penalty.bounded:
            return x, None
        feasible_x = x.clip(penalty.low, penalty.high)
        if self.bounds is None:
            is_projected = feasible_x != x
            return feasible_x, is_projected if is_projected.any() else None
        # Despite rounding error, an entry at SciPy's bound must be exactly at the user's bound.
        np.copyto(feasible_x, penalty.low, where=u <= self.bounds.lb)
        np.copyto(feasible_x, penalty.high, where=u >= self.bounds.ub)
        return feasible_x, None


def _is_within_noise(model: LocalModel) -> bool:
    """Return whether the dense `model` predicts a negligible decrease, and has a small gradient.

    The relative gradient (Dennis and Schnabel, 1983) is large at a nondifferentiable point.
    """
    max_change = abs(model.free_gradient * model.scales).max()
    return bool(
        model.rotation is not None
        and model.is_decrease_below_noise(_CONVERGED_DECREASE_TO_NOISE_RATIO)
        and max_change <= _RELATIVE_GRADIENT_TOLERANCE * abs(model.value)
    )


def _make_options(parameter_count: int, gradient_tolerance: float) -> dict[str, Any]:
    """Return SciPy's options for one run of L-BFGS-B on `parameter_count` parameters."""
    is_small_problem = parameter_count <= MAX_DENSE_PARAMETER_COUNT
    iteration_count = _BASE_MAX_ITERATIONS + _ITERATIONS_PER_PARAMETER * parameter_count
    return {
        "maxcor": _SMALL_PROBLEM_HISTORY_SIZE if is_small_problem else _LARGE_PROBLEM_HISTORY_SIZE,
        "maxiter": min(iteration_count, _MAX_ITERATIONS),
        "maxfun": math.inf,
        "ftol": 0.0,
        "gtol": gradient_tolerance,
    }
