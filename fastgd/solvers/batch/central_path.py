"""A primal-dual interior-point method that starts Newton's method on a softmax with outliers.

A row with an extreme feature value acts as a constraint on the coefficients: its curvature is 0
until a step violates it, so Newton's method needs a line search for each such row. Here each row's
probabilities `p` are separate variables, with multipliers `s` for `p >= 0`:

    X' diag(a) (p - Y) + penalty'(w) = 0,    log p - s = z - constant,    a p s = mu

for row weights `a` and scores `z`. Newton steps on these equations take `mu` to 0 (Mehrotra, 1992;
Wright, 1997, chapter 8). Their Hessian is the softmax's, with `p / (1 + s)` in place of `p`.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.hessian import Hessian, HessianEvaluation
from fastgd.objective.problem import Point, Problem
from fastgd.solvers.batch.newton_step import compute_newton_step

_MAX_STEP_COUNT = 80
# The fraction taken of the step length at which a positive variable reaches 0.
_BOUNDARY_FRACTION = 0.99
_EXTENSION_FACTOR = 10  # Multiplies a short step length, up to `_MAX_EXTENDED_STEP_LENGTH`.
_MAX_EXTENDED_STEP_LENGTH = 0.7
_MIN_RETAINED_FRACTION = 0.3  # An extended step retains this fraction of each positive variable.
_PASSES_PER_STEP = 6  # A Hessian, and five products with X.
# The maximum ratio of the predicted complementarity to the current complementarity.
_MAX_PREDICTED_RATIO = 0.8
_INITIAL_COMPLEMENTARITY = 0.05  # The initial complementarity, divided by the outlier ratio.
_FINAL_COMPLEMENTARITY = 1e-9
# Newton's method runs first for this many steps, which suffice without outliers. Under moderate
# outliers it is also faster, until this many of its line searches have backtracked.
_MIN_NEWTON_STEP_COUNT = 8
_MIN_BACKTRACK_COUNT = 5
_MIN_OUTLIER_RATIO = 1000
_EXTREME_OUTLIER_RATIO = 1e7
_SAMPLE_ROW_COUNT = 256
# A deviation below this fraction of the median row's maximum magnitude is rounding error.
_RELATIVE_ROUNDING_ERROR = 1e-14
# The maximum pass cost of a stream that is copied into memory (160 MB).
_MAX_COPIED_PASS_COST = 20_000_000


class _Direction(NamedTuple):
    w: np.ndarray
    probabilities: np.ndarray
    multipliers: np.ndarray


class CentralPathTrigger:
    """Starts `PrimalDualMethod` at most once, based on step counts and the outlier ratio."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.step_count = 0
        self.backtrack_count = 0
        can_fit_in_memory = (
            problem.data.is_in_memory or problem.data.pass_cost <= _MAX_COPIED_PASS_COST
        )
        self.is_enabled = problem.loss.couples_outputs and can_fit_in_memory

    def record_step(self, step_length: float) -> None:
        """Count a Newton step whose line search returned `step_length`."""
        self.step_count += 1
        self.backtrack_count += step_length < 1

    def start_method_if_triggered(self) -> PrimalDualMethod | None:
        """Return a `PrimalDualMethod` the first time the trigger conditions hold, or else None."""
        if not self.is_enabled or self.step_count < _MIN_NEWTON_STEP_COUNT:
            return None
        has_backtracked = self.backtrack_count >= _MIN_BACKTRACK_COUNT
        min_ratio = _MIN_OUTLIER_RATIO if has_backtracked else _EXTREME_OUTLIER_RATIO
        if self._outlier_ratio < min_ratio:
            return None
        self.is_enabled = False
        block = self.problem.sample_block(1)
        return PrimalDualMethod(
            self.problem, block.select_rows(block.weights > 0), self._outlier_ratio
        )

    @functools.cached_property
    def _outlier_ratio(self) -> float:
        """The largest ratio of a column's range to its median nonzero absolute deviation."""
        data = self.problem.data
        center = self.problem.center
        sampled_block = self.problem.sample_block(min(_SAMPLE_ROW_COUNT / data.row_count, 1))
        sample_rows = sampled_block.to_dense(np.ones(len(center)))[:, :-1]
        rounding_error = _RELATIVE_ROUNDING_ERROR * np.median(abs(sample_rows).max(axis=1))
        deviations = np.ma.masked_less_equal(
            abs(sample_rows - np.median(sample_rows, axis=0)), rounding_error
        )
        column_statistics = data.get_statistics()[0]
        range_to_deviation_ratios = (column_statistics.high - column_statistics.low) / np.ma.median(
            deviations, axis=0
        )
        return float(range_to_deviation_ratios.filled(1).max())


class PrimalDualMethod:
    """The interior-point iterate, which starts at `w = 0`. Its objective need not decrease."""

    def __init__(self, problem: Problem, block: BlockOperations, outlier_ratio: float) -> None:
        self.problem = problem
        self.block = block
        self.weights = block.weights[:, None] / problem.data.total_weight
        offsets = block.offsets
        self.offset = 0.0 if offsets is None else offsets
        self.is_label = block.targets == np.arange(problem.data.output_count)
        self.step_count = 0
        self.w = problem.project_to_bounds(np.zeros(problem.shape))
        self.probabilities = np.full(self.is_label.shape, 1 / problem.data.output_count)
        # An outlier's multiplier converges to about its score. A smaller `mu` gives short steps.
        mu = _INITIAL_COMPLEMENTARITY * outlier_ratio / self.is_label.size
        self.multipliers = mu / (self.weights * self.probabilities)

    def take_step(self) -> bool:
        """Update the iterate and return True, or return False if the method has terminated."""
        complementarity = self._compute_complementarity(self.probabilities, self.multipliers)
        is_running = _FINAL_COMPLEMENTARITY < complementarity < math.inf
        if not is_running or self.step_count == _MAX_STEP_COUNT:
            return False
        self.step_count += 1
        self.problem.cost.record_passes(_PASSES_PER_STEP)
        direction = self._compute_corrected_direction(complementarity)
        primal_step_length, self.multipliers = _take_positive_step(
            self.multipliers, direction.multipliers
        )
        self.w = self.problem.project_to_bounds(self.w + primal_step_length * direction.w)
        _, self.probabilities = _take_positive_step(self.probabilities, direction.probabilities)
        self.probabilities /= self.probabilities.sum(axis=1, keepdims=True)
        return True

    def _compute_corrected_direction(self, complementarity: float) -> _Direction:
        """Compute the affine-scaling predictor, and return the centering corrector direction."""
        scores = self.block.matvec(self.w) + self.offset
        scores -= scores.max(axis=1, keepdims=True)
        curvature = self.probabilities / (1 + self.multipliers)
        hessian_evaluation = self._compute_hessian(self.weights * curvature)
        affine_direction = self._solve_newton_system(hessian_evaluation, curvature, scores, 0.0)
        primal_step_length = _find_step_length(self.multipliers, affine_direction.multipliers, 1.0)
        dual_step_length = _find_step_length(
            self.probabilities, affine_direction.probabilities, 1.0
        )
        probability_step = dual_step_length * affine_direction.probabilities
        multiplier_step = primal_step_length * affine_direction.multipliers
        predicted_complementarity = self._compute_complementarity(
            self.probabilities + probability_step, self.multipliers + multiplier_step
        )
        centering_parameter = (
            min(predicted_complementarity / complementarity, _MAX_PREDICTED_RATIO) ** 3
        )
        mu = centering_parameter * complementarity / self.is_label.size
        target_products = mu / self.weights - probability_step * multiplier_step
        return self._solve_newton_system(hessian_evaluation, curvature, scores, target_products)

    def _compute_complementarity(self, probabilities: np.ndarray, multipliers: np.ndarray) -> float:
        """Return the row-weighted sum of `probabilities * multipliers`."""
        return float(np.vdot(self.weights * probabilities, multipliers))

    def _compute_hessian(self, class_weights: np.ndarray) -> HessianEvaluation:
        """Return the softmax Hessian at `w`, for the row and class weights `class_weights`."""

        def compute_products(directions: np.ndarray) -> Any:
            return self.block.compute_hessian_products(class_weights, directions)

        gram = self.block.compute_softmax_gram(class_weights, self.problem.scale, False)
        hessian = Hessian(self.problem, gram, compute_products)
        return HessianEvaluation(hessian, self.w, True, 1.0, float(class_weights.sum()), 0.0, 1.0)

    def _solve_newton_system(
        self,
        hessian_evaluation: HessianEvaluation,
        curvature: np.ndarray,
        scores: np.ndarray,
        target_products: Any,
    ) -> _Direction:
        """Return the Newton direction toward `probabilities * multipliers = target_products`.

        `hessian_evaluation` contains the Hessian for the per-class row curvatures `curvature`.
        """
        probabilities = self.probabilities

        def apply_curvature(score_deltas: np.ndarray) -> np.ndarray:
            mean_deltas = (curvature * score_deltas).sum(axis=1) / curvature.sum(axis=1)
            return curvature * (score_deltas - mean_deltas[:, None])

        residual = scores - np.log(probabilities) + target_products / probabilities
        derivatives = probabilities + apply_curvature(residual)
        derivatives[self.is_label] = 0
        derivatives[self.is_label] = -derivatives.sum(axis=1)
        gradient = self.block.rmatvec(self.weights * derivatives)
        point = Point(self.w, math.inf, gradient)
        w_step = compute_newton_step(self.problem, point, hessian_evaluation).direction
        probability_step = apply_curvature(residual + self.block.matvec(w_step))
        multiplier_step = (target_products - self.multipliers * probability_step) / probabilities
        return _Direction(w_step, probability_step, multiplier_step - self.multipliers)


def _find_step_length(
    variables: np.ndarray, steps: np.ndarray, max_relative_decrease: float
) -> float:
    """Return the maximum step length along `steps`, capped at 1.

    No entry of `variables` decreases by more than `max_relative_decrease` times its value.
    """
    return max_relative_decrease / max(float((-steps / variables).max()), max_relative_decrease)


def _take_positive_step(variables: np.ndarray, steps: np.ndarray) -> tuple[float, np.ndarray]:
    """Return a step length along `steps`, and the updated `variables`, which remain positive.

    A step length below `_MAX_EXTENDED_STEP_LENGTH` is extended, and each variable is then clipped
    at `_MIN_RETAINED_FRACTION` times its previous value.
    """
    step_length = _find_step_length(variables, steps, _BOUNDARY_FRACTION)
    if step_length >= _MAX_EXTENDED_STEP_LENGTH:
        return step_length, variables + step_length * steps
    step_length = min(_EXTENSION_FACTOR * step_length, _MAX_EXTENDED_STEP_LENGTH)
    return step_length, np.maximum(
        variables + step_length * steps, _MIN_RETAINED_FRACTION * variables
    )
