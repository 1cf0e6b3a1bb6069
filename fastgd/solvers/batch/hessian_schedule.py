"""Decide when Newton's method computes a Hessian, and from how many rows."""

import math

import numpy as np

from fastgd.objective.hessian import HessianEvaluation, evaluate_with_hessian
from fastgd.objective.problem import Point, Problem
from fastgd.solvers.batch.costs import Costs
from fastgd.solvers.batch.damping import DampingSchedule
from fastgd.solvers.certificate import Certificate

# A Hessian up to this cost, in the units of `Costs.total_pass_cost`, is low-cost.
_MAX_NEGLIGIBLE_COST = 500_000
# A sample may cost this much more than its budget, since a smaller one adds steps of this cost.
_EXTRA_SAMPLE_COST = 1_000_000
_MAX_GAP_MULTIPLIER = 2  # The upper limit on `hessian_passes` as a factor of the predicted gap.
_MAX_SUPERLINEAR_RATIO = 0.05  # A larger ratio of successive decrements is linear convergence.
# Above this change in log curvature, a Hessian whose cost is amortized is replaced.
_MAX_AMORTIZED_DRIFT = 0.15
# Above this change in log curvature, a Hessian is replaced before its cost is amortized.
_MAX_UNAMORTIZED_DRIFT = 1.0
# The minimum ratio of elapsed passes to a Hessian's cost before drift replaces it.
_MIN_AMORTIZED_FRACTION = 1 / 4

# The size of the initial sample. `sample_size_factor` multiplies these three constants.
_INITIAL_SAMPLE_PASSES = 0.25  # The cost of the sample, in passes.
_MAX_ROWS_PER_PARAMETER = 400  # The maximum number of sampled rows per parameter.
_MIN_SAMPLE_FACTOR = 1 / 4  # The minimum row fraction, relative to `Costs.min_row_fraction`.

# The factors by which the sample grows.
_GROWTH_ON_SLOW_CONVERGENCE = 1.3
_GROWTH_ON_FAILURE = 2
_GROWTH_ON_MISSING_CURVATURE = 4


class HessianSchedule:
    """Computes Hessians under `damping`, and balances their cost against that of slower steps."""

    def __init__(
        self, problem: Problem, certificate: Certificate, damping: DampingSchedule
    ) -> None:
        self.problem = problem
        self.certificate = certificate
        self.damping = damping
        self.costs = Costs(problem)
        exact_hessian_cost = self.costs.estimate_hessian_cost() * self.costs.total_pass_cost
        self.is_low_cost = exact_hessian_cost <= _MAX_NEGLIGIBLE_COST
        self.sample_size_factor = 1.0
        # The typical change in the rows' log curvature since the last Hessian.
        self.curvature_drift = 0.0
        self.passes_at_last_hessian = 0.0

    def evaluate_with_hessian(self, w: np.ndarray) -> tuple[Point, HessianEvaluation]:
        """Evaluate `w`, and compute a Hessian there with the current sample size and damping."""
        point, evaluation = evaluate_with_hessian(
            self.problem, w, self._choose_row_fraction(), self.damping.current_damping
        )
        self.problem.cost.record_arithmetic(
            self.costs.estimate_hessian_cost(evaluation.row_fraction)
        )
        self.curvature_drift = 0.0
        self.passes_at_last_hessian = self.problem.cost.passes
        return point, evaluation

    def should_update_hessian(
        self,
        evaluation: HessianEvaluation,
        point: Point,
        direction: np.ndarray,
        expected_decrease: float,
        convergence_ratio: float,
    ) -> bool:
        """Return whether to replace `evaluation` after the step `direction` from `point`.

        `expected_decrease` is the step's predicted objective decrease, and `convergence_ratio` is
        the ratio of the last two Newton decrements. This call accumulates `curvature_drift`, and
        increases `sample_size_factor` if `convergence_ratio` exceeds `_MAX_SUPERLINEAR_RATIO`.
        """
        is_possibly_stale = self.may_be_stale(evaluation, point.w + direction)
        is_damped = evaluation.is_damped or self.damping.current_damping.strength
        if is_damped or (is_possibly_stale and self.is_low_cost):
            return True
        if evaluation.hessian.is_exact and not is_possibly_stale:
            return False
        next_decrease = expected_decrease * max(convergence_ratio, evaluation.sampling_error)
        hessian_passes = self.costs.estimate_hessian_cost(self._choose_row_fraction())
        # The certificate requires a current Hessian if this step converges. The predicted gap is
        # scaled by `hessian_passes`, so that a low-cost Hessian is recomputed earlier.
        next_gap = 2 * min(hessian_passes, _MAX_GAP_MULTIPLIER) * next_decrease
        if is_possibly_stale and next_gap <= self.certificate.get_absolute_tol(point.value):
            return True
        self_concordance = self.problem.loss.self_concordance
        rms_score_change = math.sqrt(2 * expected_decrease / evaluation.mean_curvature)
        if self_concordance is None:
            self.curvature_drift += _MAX_AMORTIZED_DRIFT * 2
        else:
            self.curvature_drift += self_concordance * rms_score_change
        elapsed_passes = self.problem.cost.passes - self.passes_at_last_hessian + 1
        amortized_fraction = elapsed_passes / hessian_passes
        if amortized_fraction >= 1 and convergence_ratio > _MAX_SUPERLINEAR_RATIO:
            self.sample_size_factor *= _GROWTH_ON_SLOW_CONVERGENCE
            return True
        max_drift = _MAX_AMORTIZED_DRIFT if amortized_fraction >= 1 else _MAX_UNAMORTIZED_DRIFT
        return self.curvature_drift > max_drift and amortized_fraction >= _MIN_AMORTIZED_FRACTION

    def may_be_stale(self, evaluation: HessianEvaluation, w: np.ndarray) -> bool:
        """Return whether a row's curvature may change significantly from `evaluation.w` to `w`."""
        if w is evaluation.w:
            return False
        return not self.certificate.is_provably_short_step(w - evaluation.w)

    def record_missing_curvature(self, evaluation: HessianEvaluation, objective: float) -> None:
        """Increase the damping if `evaluation.hessian` is exact, or else enlarge the sample.

        Called when the Hessian has no curvature along a descent direction. `objective` scales the
        damping strength.
        """
        if evaluation.hessian.is_exact:
            self.damping.increase_damping(objective)
        else:
            self.sample_size_factor *= _GROWTH_ON_MISSING_CURVATURE
            self.passes_at_last_hessian = -math.inf

    def enlarge_sample(self) -> None:
        """Multiply `sample_size_factor` by `_GROWTH_ON_FAILURE`, for subsequent Hessians."""
        self.sample_size_factor *= _GROWTH_ON_FAILURE

    def _choose_row_fraction(self) -> float:
        """Return the fraction of the rows to sample for the next Hessian."""
        costs = self.costs
        if self.problem.loss.quadratic and costs.prefers_exact_hessian:
            return 1.0
        size_factor = self.sample_size_factor
        extra_passes = _EXTRA_SAMPLE_COST / costs.total_pass_cost
        max_fraction = size_factor * (
            _MAX_ROWS_PER_PARAMETER * costs.hessian_order / costs.row_count
            + costs.choose_row_fraction(extra_passes)
        )
        min_fraction = min(size_factor * _MIN_SAMPLE_FACTOR * costs.min_row_fraction, 1.0)
        pass_budget = size_factor * _INITIAL_SAMPLE_PASSES + extra_passes
        return max(min(costs.choose_row_fraction(pass_budget), max_fraction), min_fraction)
