"""Detect data with no finite optimum: separated classes, or levels without events.

Along a recession direction no row's loss increases, and some decrease indefinitely (Albert and
Anderson, 1984; Santos Silva and Tenreyro, 2010). Such a direction proves that no optimum exists.
"""

import functools
import math
from dataclasses import replace

import numpy as np

from fastgd.losses import Loss
from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.hessian import Hessian, evaluate_with_hessian
from fastgd.objective.problem import Point, Problem
from fastgd.penalties import ElasticNet, has_nonzero
from fastgd.solvers.batch.newton_step import compute_newton_step
from fastgd.solvers.certificate import Certificate, find_curvature_decreases

_SATURATING_OFFSET = 1e30  # Represents an infinite score.
_ZERO_TOLERANCE = 1e-9  # A smaller component of a unit direction is rounding error.
_LIMIT_STEP_LENGTH = 1e5  # The multiple of a direction that approximates its limit.
_LIMIT_PARAMETER_FACTOR = 1e12  # The multiple of the parameters that approximates their limit.
_MAX_NEGLIGIBLE_LOSS = 1e-100  # A smaller mean loss counts as 0.
# A recession direction decreases the loss by at least the predicted decrease divided by this.
_DECREASE_DIVISOR = 100
_LOSS_ROUNDING = 1e-11  # A smaller relative decrease of the loss is rounding error.
# A column is involved above this fraction of a direction's largest scaled component.
_MIN_INVOLVED_FRACTION = 1e-3
# The weak penalty is a normal prior with these limits (coefficient: Gelman et al., 2008).
_MAX_COEFFICIENT_VARIANCE = 2.5**2  # The prior variance of a 0/1 column's coefficient.
_MAX_SCORE_VARIANCE = 8.0  # The prior variance of a row's score.


def may_be_unbounded(problem: Problem) -> bool:
    """Return whether `problem` may lack a finite optimum, given its loss, penalty and targets."""
    penalty = problem.penalty
    loss = problem.loss
    if loss.link == "identity" or not isinstance(penalty, ElasticNet):
        return False
    if has_nonzero(penalty.l1) or has_nonzero(penalty.l2):
        return False
    if penalty.bounded and np.isfinite(penalty.high - penalty.low).all():
        return False
    y_statistics = problem.data.get_statistics()[1]
    if loss.classifies:
        return not find_constant_labels(problem).all()
    return bool(((y_statistics.low == 0) & (y_statistics.high > 0)).any())


def find_constant_labels(problem: Problem) -> np.ndarray:
    """Return a mask of the target columns of `problem` that an intercept alone fits.

    Such a column has a single class label, or is all 0 under a log link.
    """
    loss = problem.loss
    y_statistics = problem.data.get_statistics()[1]
    if not loss.classifies:
        return (y_statistics.high == 0) & (loss.link == "log")
    return (
        (y_statistics.low == y_statistics.high)
        & (loss.couples_outputs | (abs(y_statistics.low) == 1))
        & problem.has_intercept
    )


def remove_bounded_components(problem: Problem, direction: np.ndarray) -> np.ndarray:
    """Return a copy of `direction` with 0 for each coefficient that approaches a finite bound."""
    direction = direction.copy()
    components = problem.get_coefficients(direction)
    components *= np.isinf(np.where(components > 0, problem.penalty.high, problem.penalty.low))
    return direction


def find_separating_column_direction(problem: Problem) -> np.ndarray | None:
    """Return a recession direction in the columns that separate rows individually, or None.

    Such a column has values of one sign, and the losses of all its nonzero rows decrease
    indefinitely in the same direction. This takes one pass.
    """
    data = problem.data
    x_statistics = data.get_statistics()[0]
    has_single_sign = (x_statistics.low == 0) != (x_statistics.high == 0)
    if not (may_be_unbounded(problem) and has_single_sign.any()):
        return None
    uncentered_problem = replace(problem, center=np.zeros(len(problem.center)))
    column_sums = uncentered_problem.map_reduce(
        _sum_constraining_rows, problem.loss, data.output_count
    )
    is_decrease_infeasible, is_increase_infeasible = np.hsplit(
        column_sums[: data.column_count] != 0, 2
    )
    column_signs = has_single_sign * np.sign(x_statistics.low + x_statistics.high)
    direction = np.zeros(problem.shape)
    components = column_signs[:, None] * (1.0 * is_decrease_infeasible - is_increase_infeasible)
    if problem.loss.couples_outputs:  # An increase of one class is a decrease of all others.
        components *= is_increase_infeasible
    problem.get_coefficients(direction)[:] = components * ~find_constant_labels(problem)
    direction = remove_bounded_components(problem, direction)
    return (direction.T * problem.scale).T if direction.any() else None


def _sum_constraining_rows(block: BlockOperations, loss: Loss, output_count: int) -> np.ndarray:
    """Return the column sums of `block` over the rows whose loss prevents a recession direction.

    The first `output_count` result columns sum the rows whose loss increases as a score tends to
    `-inf`. The remaining `output_count` columns do the same for `+inf`.
    """
    recession_signs = get_recession_signs(block, loss, output_count)
    is_active = find_active_scores(block, output_count)
    is_constraining = np.hstack(
        [is_active & (recession_signs > -1), is_active & (recession_signs < 1)]
    )
    if loss.couples_outputs:
        is_constraining[:, output_count:] &= recession_signs < 0
    return block.rmatvec(is_constraining.astype(float))


def get_recession_signs(block: BlockOperations, loss: Loss, output_count: int) -> np.ndarray:
    """Return the sign of the score change that decreases `loss` indefinitely, or 0 if none does.

    The result has the shape `(block.row_count, output_count)`.
    """
    y = block.targets
    if loss.couples_outputs:
        return np.where(y == np.arange(output_count), 0.0, -1.0)
    recession_signs = y * (abs(y) == 1) if loss.classifies else np.where(y == 0, -1.0, 0.0)
    return np.broadcast_to(recession_signs, (len(y), output_count))


def find_active_scores(block: BlockOperations, output_count: int) -> np.ndarray:
    """Return a (row, output) mask of the unsaturated scores of `block` with positive weight."""
    is_active = block.weights[:, None] > 0
    if (offsets := block.offsets) is not None:
        is_active = is_active & (abs(offsets) < _SATURATING_OFFSET / 2)
    return np.broadcast_to(is_active, (block.row_count, output_count))


def saturate_scores(block: BlockOperations, signs: np.ndarray) -> BlockOperations:
    """Return `block` with an effectively infinite offset wherever `signs` is 1 or -1."""
    offsets = block.offsets
    return block.with_offsets((0.0 if offsets is None else offsets) + _SATURATING_OFFSET * signs)


def is_fully_separated(problem: Problem, point: Point) -> bool:
    """Return whether `point.w` classifies every row correctly. This takes one pass."""
    limit_w = _LIMIT_PARAMETER_FACTOR * remove_bounded_components(problem, point.w)
    return (
        problem.loss.classifies
        and problem.compute_mean_losses(limit_w[None])[0] < _MAX_NEGLIGIBLE_LOSS
    )


class Saturation:
    """A Newton step on the relaxed problem of `make_relaxed_problem`, from `point`.

    No loss is negative, so the relaxed optimum is a lower bound. Newton's method can take dozens of
    steps to saturate the same rows, because each step changes their scores by only 1.
    """

    def __init__(self, problem: Problem, point: Point, direction: np.ndarray) -> None:
        self.problem = problem
        self.point = point
        self.direction = direction
        self.relaxed_problem = make_relaxed_problem(problem, point.w, direction)
        self.relaxed_point, self.evaluation = evaluate_with_hessian(self.relaxed_problem, point.w)
        self.step = compute_newton_step(self.relaxed_problem, self.relaxed_point, self.evaluation)
        problem.cost.add_subproblem_cost(self.relaxed_problem.cost)

    def compute_gap(self, certificate: Certificate) -> float:
        """Return the relative gap from `point` to the relaxed optimum.

        Return infinity if the gap exceeds the tolerance of `certificate` or is not a valid bound.
        """
        objective = self.point.value
        gap = abs(objective - self.relaxed_point.value) + 2 * self.step.decrease
        if gap <= certificate.get_absolute_tol(objective):
            is_short_step = Certificate(self.relaxed_problem).is_short_step(
                self.relaxed_point.w, self.step.direction
            )
            self.problem.cost.record_passes()
            is_valid_bound = is_short_step and self.step.is_complete
            return certificate.to_relative_gap(gap if is_valid_bound else math.inf, objective)
        return math.inf

    def find_recession_direction(self) -> np.ndarray | None:
        """Return a recession direction that changes only the saturated rows' scores, or None."""
        problem = self.problem
        hessian = self.evaluation.hessian
        if not (may_be_unbounded(problem) and hessian.cholesky_factor.is_singular):
            return None
        for candidate_direction in (self.direction, self.point.w):
            direction = _project_to_null_space(hessian, candidate_direction)
            if is_recession_direction(problem, self.point, direction, self.relaxed_point.value):
                return direction
        return None


def _project_to_null_space(hessian: Hessian, direction: np.ndarray) -> np.ndarray:
    """Return the component of `direction` in the null space of `hessian` that no bound limits."""
    null_space = hessian.cholesky_factor.null_space
    scale = hessian.scale
    scaled_direction = np.divide(
        hessian.get_unpadded_view(direction), scale, np.zeros(scale.shape), where=scale > 0
    )
    while True:
        projection = hessian.unscale_parameters(null_space @ (null_space.T @ scaled_direction))
        feasible_direction = remove_bounded_components(hessian.problem, projection)
        is_bound_limited = hessian.get_unpadded_view(feasible_direction != projection)[:, 0]
        if not is_bound_limited.any() or null_space.shape[1] == 1:
            return feasible_direction
        _, singular_values, right_vectors = np.linalg.svd(null_space[is_bound_limited])
        rank = np.count_nonzero(singular_values > _ZERO_TOLERANCE)
        null_space = null_space @ right_vectors[rank:].T
        null_space[is_bound_limited] = 0


def is_recession_direction(
    problem: Problem, point: Point, direction: np.ndarray, relaxed_objective: float
) -> bool:
    """Return whether the limit of the loss from `point` along `direction` is significantly lower.

    `point.value - relaxed_objective` is the predicted decrease. The actual decrease must exceed
    that prediction divided by `_DECREASE_DIVISOR`, and `direction` must change a coefficient.
    """
    limit_loss = problem.compute_mean_losses((point.w + _LIMIT_STEP_LENGTH * direction)[None])[0]
    predicted_decrease = point.value - relaxed_objective
    min_decrease = max(predicted_decrease / _DECREASE_DIVISOR, _LOSS_ROUNDING * limit_loss)
    has_coefficient_change = problem.get_coefficients(direction).any()
    return bool(has_coefficient_change and limit_loss < point.value - min_decrease)


def make_relaxed_problem(problem: Problem, w: np.ndarray, direction: np.ndarray) -> Problem:
    """Return `problem` with a loss of 0 for the rows whose curvature decreases along `direction`.

    These rows have a curvature ratio below `MIN_CURVATURE_RATIO` from `w` to `w + direction`.
    """
    saturate_block = functools.partial(_saturate_block, problem.loss, w, w + direction)
    return problem.with_data(problem.map_blocks(saturate_block, problem.data.output_count))


def _saturate_block(
    loss: Loss, start_w: np.ndarray, end_w: np.ndarray, block: BlockOperations
) -> BlockOperations:
    """Saturate the scores of `block` whose curvature ratio is below `MIN_CURVATURE_RATIO`.

    The ratio is the curvature at `end_w` divided by the curvature at `start_w`.
    """
    recession_signs = get_recession_signs(block, loss, start_w.size // len(start_w))
    return saturate_scores(
        block, recession_signs * find_curvature_decreases(block, loss, start_w, end_w)
    )


def find_involved_columns(problem: Problem, direction: np.ndarray) -> np.ndarray:
    """Return a mask of the columns whose coefficients a recession `direction` changes."""
    data = problem.data
    column_rms = data.get_statistics()[0].compute_rms(problem.center[: data.column_count])
    magnitudes = abs(problem.get_coefficients(direction)).max(axis=1) * column_rms
    return magnitudes > _MIN_INVOLVED_FRACTION * magnitudes.max()


def compute_weak_penalty(problem: Problem) -> tuple[float, np.ndarray]:
    """Return an `l2` and a `penalty_scale` for separated data that are invariant to rescaling X.

    A column's scale is its range times its variance, divided by the maximum variance for that range
    and mean. That is 1 for any 0/1 column, and about half a standard deviation for a normal one.
    """
    data = problem.data
    x_statistics = data.get_statistics()[0]
    max_variance = (x_statistics.high - x_statistics.mean) * (x_statistics.mean - x_statistics.low)
    is_nonconstant = (max_variance > 0) & (x_statistics.variance > 0)
    penalty_scale = np.divide(
        (x_statistics.high - x_statistics.low) * x_statistics.variance,
        max_variance,
        np.ones(data.column_count),
        where=is_nonconstant,
    )
    prior_precision = max(
        1 / _MAX_COEFFICIENT_VARIANCE,
        (x_statistics.variance / penalty_scale**2).sum() / _MAX_SCORE_VARIANCE,
    )
    return float(prior_precision / count_effective_rows(problem)), penalty_scale


def count_effective_rows(problem: Problem) -> float:
    """Return the total weight of `problem`, or its count of weighted rows if that is larger."""
    data = problem.data
    if data.total_weight >= data.row_count:
        return data.total_weight
    return max(data.total_weight, problem.map_reduce(count_weighted_rows))


def count_weighted_rows(block: BlockOperations) -> int:
    """Return the number of rows of `block` with a nonzero weight."""
    return int(np.count_nonzero(block.weights))
