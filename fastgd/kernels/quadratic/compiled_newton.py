"""All iterations of (proximal) Newton's method for a small dense problem, in one kernel call.

    w <- w + t * d,    d = argmin  g' d + d' H d / 2 + l1' |w + d|,    low <= w + d <= high

`H` is exact, and `t` is halved from 1 until the objective does not increase. The loops are scalar
and read a transposed float64 copy of X, so one short compilation serves every loss and storage.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import dispatch_method, kernel
from fastgd.kernels.passes.loss_terms import fill_derivatives, sum_tile_losses, write_curvatures
from fastgd.kernels.quadratic.active_set import ActiveSetState, iterate_active_set
from fastgd.kernels.quadratic.cholesky import dot, solve_newton_system
from fastgd.kernels.quadratic.transposed import add_scores, factorize_hessian, write_gram

MAX_PASS_COUNT = 24  # The limit on loss evaluations, including those of halved steps.
MAX_RELATIVE_INCREASE = 1e-9  # The relative increase of the objective that a step may cause.
# Below this fraction of the objective, each step must divide the decrease by the factor below.
_SMALL_DECREASE_FRACTION = 1e-4
MIN_CONTRACTION_FACTOR = 4

evaluate_loss = dispatch_method("evaluate_loss")
write_gradient = dispatch_method("write_gradient")
write_hessian = dispatch_method("write_hessian")
minimize_model = dispatch_method("minimize_model")


class Rows(NamedTuple):
    """A loss with one output, and its rows. Fields of `Tile` have the same meaning."""

    loss: Any  # The result of `pack_for_tiles`.
    columns: np.ndarray  # The transposed design matrix.
    y: np.ndarray
    weight: np.ndarray  # The row weights, which sum to 1.
    offset: np.ndarray
    z: np.ndarray
    dz: np.ndarray
    curvature: np.ndarray

    def evaluate_loss(self, w: np.ndarray) -> float:
        """Compute the scores `z` at `w`, and return the mean loss."""
        for i in range(len(self.z)):
            self.z[i] = self.offset[i]
        add_scores(self.columns, w, self.z)
        return sum_tile_losses(self.loss, self, len(self.z))

    def write_gradient(self, gradient: np.ndarray) -> None:
        """Write the loss's `gradient` at the last evaluated point."""
        fill_derivatives(self.loss, self, len(self.z))
        for j in range(len(gradient)):
            gradient[j] = dot(self.columns[j], self.dz, len(self.z))

    def write_hessian(self, hessian: np.ndarray) -> None:
        """Write the loss's `hessian` at the last evaluated point. This overwrites `dz`."""
        write_curvatures(self.loss, self, len(self.z), self.curvature)
        write_gram(self.columns, self.curvature, self.dz, hessian)


class Model(NamedTuple):
    """The quadratic model of the objective, whose L1 term is excluded from `gradient`."""

    l1: np.ndarray
    l2: np.ndarray
    gradient: np.ndarray
    step: np.ndarray  # The step to the model's minimum.
    hessian: np.ndarray
    factor: np.ndarray  # The result of `factorize_cholesky`.


class LinearSolver(NamedTuple):
    """Minimizes a `Model` without L1 or bounds."""

    def minimize_model(self, model: Model, w: np.ndarray, next_w: np.ndarray) -> float:
        """Write `model.step` and the minimizer `next_w`, and return the decrease from `w`."""
        solve_newton_system(model.factor, len(model.step), model.gradient, model.step)
        decrease = 0.0
        for j in range(len(model.step)):
            next_w[j] = w[j] + model.step[j]
            decrease -= model.gradient[j] * model.step[j] / 2
        return decrease


class ActiveSetSolver(NamedTuple):
    """Minimizes a `Model` under L1 or bounds. `state.H` is the model's `hessian`."""

    state: ActiveSetState
    end_gradient: np.ndarray  # The model's gradient at `state.x`.

    def minimize_model(self, model: Model, w: np.ndarray, next_w: np.ndarray) -> float:
        """Implement `LinearSolver.minimize_model`. Return NaN if the active set cycles."""
        state = self.state
        for j in range(len(model.step)):
            state.x[j] = w[j]
            state.signs[j] = 0.0
            self.end_gradient[j] = model.gradient[j]
        active_count = 0
        decrease = np.nan
        for _ in range(len(model.step)):
            active_count, is_solved = iterate_active_set(
                state, active_count, model.l1, self.end_gradient
            )
            if is_solved:
                decrease = 0.0
                break
        for j in range(len(model.step)):
            next_w[j] = min(max(state.x[j], state.low[j]), state.high[j])
            model.step[j] = next_w[j] - w[j]
            mean_slope = (model.gradient[j] + self.end_gradient[j]) / 2
            decrease -= mean_slope * model.step[j] + model.l1[j] * (abs(next_w[j]) - abs(w[j]))
        return decrease


class StoppingThresholds(NamedTuple):
    """The thresholds that end the iteration."""

    min_pivot: float  # A Hessian with a smaller pivot is rejected.
    min_relative_decrease: float
    negligible_objective: float


class Trajectory(NamedTuple):
    """The iterates. `points[0]` is the input, and each array has `MAX_PASS_COUNT + 1` rows."""

    points: np.ndarray
    objectives: np.ndarray
    decreases: np.ndarray  # The decrease of the quadratic model at each point.


@kernel
def run_newton_iterations(
    rows: Any,
    is_quadratic: bool,
    model: Model,
    model_solver: Any,
    thresholds: StoppingThresholds,
    trajectory: Trajectory,
) -> tuple[int, int]:
    """Iterate until the decrease is negligible or stagnates, and return the point and pass counts.

    `rows` is a `Rows` or a `SoftmaxRows`. `model.step` ends as the full step from the last point,
    whose end is in the next row of `trajectory.points`. The point count is 0 after an
    ill-conditioned Hessian, or after `MAX_PASS_COUNT` passes.
    """
    points = trajectory.points
    point_count = 0
    max_objective = np.inf
    previous_decrease = np.inf
    for pass_count in range(1, MAX_PASS_COUNT + 1):
        w = points[point_count]
        objective = evaluate_loss(rows, w)
        for j in range(len(model.gradient)):
            objective += model.l1[j] * abs(w[j]) + model.l2[j] * w[j] * w[j] / 2
        if not objective < max_objective:
            if not point_count:
                break
            for j in range(len(w)):
                w[j] = (w[j] + points[point_count - 1, j]) / 2
            continue
        write_gradient(rows, model.gradient)
        for j in range(len(model.gradient)):
            model.gradient[j] += model.l2[j] * w[j]
        if not (is_quadratic and point_count > 0):
            write_hessian(rows, model.hessian)
            if not factorize_hessian(model.hessian, model.l2, model.factor) > thresholds.min_pivot:
                break
        decrease = abs(minimize_model(model_solver, model, w, points[point_count + 1]))
        trajectory.objectives[point_count] = objective
        trajectory.decreases[point_count] = decrease
        point_count += 1
        is_small_decrease = (
            decrease < _SMALL_DECREASE_FRACTION * objective + thresholds.negligible_objective
        )
        is_stagnant = is_small_decrease and MIN_CONTRACTION_FACTOR * decrease >= previous_decrease
        if is_stagnant or not decrease > thresholds.min_relative_decrease * objective:
            return point_count, pass_count
        previous_decrease = decrease
        max_objective = (1 + MAX_RELATIVE_INCREASE) * objective + thresholds.negligible_objective
    return 0, pass_count
