"""The reference of `optimizer="auto"`: Newton's method with a dense linear solve.

It verifies the optimum of the compiled solvers, not their iterates.
"""

import numpy as np
import scipy

from fastgd.data.dataset import Dataset
from fastgd.device.namespace import Array
from fastgd.formulas.loss_terms import compute_loss_derivatives
from fastgd.formulas.updates import soft_threshold
from fastgd.objective.constant_model import fit_constant_model
from fastgd.objective.problem import Problem
from fastgd.reference.objective import Objective
from fastgd.result import Result
from fastgd.settings import Settings
from fastgd.solvers.driver import Iterates, Status
from fastgd.solvers.setup import make_driver, make_result

MAX_PARAMETERS = 10_000  # The Hessian is dense.
_DEFAULT_MAX_STEPS = 500  # Applies if `settings.epochs` is None.
_MAX_BACKTRACKS = 60  # Each backtrack halves the step length.
# The run has converged once a step's objective decrease is below the sum of these two tolerances.
_OBJECTIVE_TOLERANCE = 1e-14  # Relative to the current objective.
_INITIAL_OBJECTIVE_TOLERANCE = 1e-30  # Relative to the initial objective.
_SINGULAR_VALUE_CUTOFF = 1e-14  # Relative to the largest singular value of the scaled Hessian.
_RELATIVE_DIFFERENCE_STEP = 1e-5  # Relative to the largest score.
_RELATIVE_DAMPING = 1e-9  # The fraction of `curvature_scale` added to each row's curvature.
_COORDINATE_CYCLE_COUNT = 200  # The cycle count per Newton step under an L1 penalty or bounds.


def fit_with_newton(
    problem: Problem, validation: Dataset | None, settings: Settings, start_time: float
) -> Result:
    """Minimize `problem` with Newton's method. `start_time` is the origin of `Result.times`.

    Raises:
        ValueError: The loss is nonsmooth, or the parameter count exceeds `MAX_PARAMETERS`.
    """
    parameter_count = (problem.data.column_count + 1) * problem.data.output_count
    if problem.loss.kinked or parameter_count > MAX_PARAMETERS:
        raise ValueError(
            f"the reference of optimizer='auto' needs a smooth loss and at most {MAX_PARAMETERS:,} "
            f"parameters, but loss={problem.loss} and there are {parameter_count:,} parameters; "
            "compare with an optimizer such as fastgd.Adam() instead"
        )
    if not problem.data.is_sparse:
        problem = problem.with_centered_columns()
    if settings.init is None:
        initial_w = fit_constant_model(problem)
    else:
        initial_w = problem.from_user_parameters(settings.init)
    solver = _NewtonSolver(Objective(problem), initial_w)
    feasible_w = solver.objective.add_padding(solver.w)
    max_steps = settings.epochs or _DEFAULT_MAX_STEPS
    driver = make_driver(
        problem, feasible_w, validation, settings, start_time, max_epochs=max_steps
    )
    status = driver.run(solver)
    result = make_result(problem, driver, status, settings, solver="newton")
    result.start_objective = solver.initial_objective
    return result


class _NewtonSolver:
    """Newton's method with backtracking, run until the objective decrease is rounding error."""

    def __init__(self, objective: Objective, initial_w: Array) -> None:
        self.objective = objective
        self.w = objective.remove_padding(initial_w).clip(
            objective.lower_bounds, objective.upper_bounds
        )
        self.initial_objective = objective.compute_value(self.w)
        self.current_objective = self.initial_objective

    def step(self) -> Iterates:
        """Take one Newton step, halved until it does not increase the objective."""
        objective = self.objective
        previous_objective = self.current_objective
        newton_step = _compute_newton_step(objective, self.w)
        for step_length in 0.5 ** np.arange(_MAX_BACKTRACKS):
            trial_w = self.w + step_length * newton_step
            if objective.compute_value(trial_w) <= previous_objective:
                self.w = trial_w
                break
        self.current_objective = objective.compute_value(self.w)
        tolerance = (
            _OBJECTIVE_TOLERANCE * self.current_objective
            + _INITIAL_OBJECTIVE_TOLERANCE * self.initial_objective
        )
        status = (
            Status.CONVERGED if previous_objective - self.current_objective <= tolerance else None
        )
        return Iterates([self.current_objective], [objective.add_padding(self.w)], status)


def _compute_newton_step(objective: Objective, w: Array) -> Array:
    """Return the step from `w` to the minimizer of the objective's quadratic approximation."""

    def flatten_parameters(parameter_array: Array) -> Array:
        return np.broadcast_to(parameter_array, w.shape).ravel("F")

    flat_w = flatten_parameters(w)
    l1 = flatten_parameters(objective.l1)
    l2 = flatten_parameters(objective.l2)
    lower_bounds = flatten_parameters(objective.lower_bounds)
    upper_bounds = flatten_parameters(objective.upper_bounds)
    loss_gradient = objective.compute_gradient(w, objective.row_indices)
    gradient = flatten_parameters(loss_gradient) + l2 * flat_w
    hessian = _compute_hessian(objective, w) + np.diag(l2)
    if l1.any() or np.isfinite([lower_bounds, upper_bounds]).any():
        step = _run_coordinate_descent(hessian, gradient, flat_w, l1, lower_bounds, upper_bounds)
    else:
        diagonal_scales = np.sqrt(np.where(hessian.diagonal() > 0, hessian.diagonal(), 1))
        scaled_hessian = hessian / np.outer(diagonal_scales, diagonal_scales)
        scaled_solution = np.linalg.lstsq(
            scaled_hessian, gradient / diagonal_scales, _SINGULAR_VALUE_CUTOFF
        )[0]
        step = -scaled_solution / diagonal_scales
    step = step.reshape(w.shape, order="F")
    if objective.loss.couples_outputs:
        # Softmax is invariant to a shift of all classes, so select the optimum that sums to 0.
        is_unbounded = np.isinf(objective.lower_bounds) & np.isinf(objective.upper_bounds)
        step -= ((objective.l1 == 0) & is_unbounded) * (w + step).mean(axis=1, keepdims=True)
    return step


def _compute_hessian(objective: Objective, w: Array) -> Array:
    """Return the mean loss's dense Hessian at `w`, from central differences of its derivatives."""
    row_indices = objective.row_indices
    X = objective.X[row_indices]
    y = objective.y[row_indices]
    row_weights = objective.weights[row_indices] / len(row_indices)
    z = X @ w + objective.offsets[row_indices]
    difference_step = _RELATIVE_DIFFERENCE_STEP * (abs(z).max() or abs(y).max() or 1)
    hessian_blocks = []
    for unit_vector in np.eye(w.shape[1]):
        upper_derivatives = compute_loss_derivatives(
            objective.loss, z + difference_step * unit_vector, y
        )
        lower_derivatives = compute_loss_derivatives(
            objective.loss, z - difference_step * unit_vector, y
        )
        curvature = row_weights * (upper_derivatives - lower_derivatives) / (2 * difference_step)
        # Damping prevents an infinite step where the loss is linear.
        curvature_scale = (
            abs(upper_derivatives).mean() / difference_step * _RELATIVE_DIFFERENCE_STEP
        )
        curvature += _RELATIVE_DAMPING * row_weights * unit_vector * curvature_scale
        hessian_blocks.append(
            [_compute_weighted_gram(X, output_curvature) for output_curvature in curvature.T]
        )
    return np.block(hessian_blocks)


def _compute_weighted_gram(X: Array, row_weights: Array) -> Array:
    """Return `X.T @ diag(row_weights) @ X` as a dense array. `X` may be sparse."""
    gram = X.T @ (scipy.sparse.diags_array(row_weights) @ X)
    return gram.toarray() if scipy.sparse.issparse(gram) else gram


def _run_coordinate_descent(
    hessian: Array, gradient: Array, w: Array, l1: Array, lower_bounds: Array, upper_bounds: Array
) -> Array:
    """Return the step that minimizes the quadratic approximation at `w` under `l1` and the bounds.

    `hessian` and `gradient` are the derivatives of the objective's smooth terms at `w`.
    """
    new_w = w.copy()
    model_gradient = gradient.copy()
    for _ in range(_COORDINATE_CYCLE_COUNT):
        for j in hessian.diagonal().nonzero()[0]:
            curvature = hessian[j, j]
            minimizer = soft_threshold(new_w[j] - model_gradient[j] / curvature, l1[j] / curvature)
            minimizer = min(max(minimizer, lower_bounds[j]), upper_bounds[j])
            model_gradient += (minimizer - new_w[j]) * hessian[j]
            new_w[j] = minimizer
    return new_w - w
