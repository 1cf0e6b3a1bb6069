"""The safeguards of an unpenalized sparse learner, from sums that each chunk updates.

Let `S`, `Q`, `C` and `M` be a column's sum, square sum, sum of products with the target, and
maximum magnitude. The test for drift needs `sum(S w)` and `sum(C w)` over the columns. Without a
penalty, the diagonal Newton step is `(a S + b C) / Q`, where `a` and `b` are equal for all columns.
Its intercept, its damping and its shrinkage then need the sums of

    S (a S + b C) / Q,  (M (a S + b C) / Q)^2,  (a S + b C)^2 / Q  and  min(M |S| / Q, 1)

which expand to seven sums that do not depend on `a` and `b`, and the count of columns with `Q > 0`.
A chunk changes only the terms of its own columns, so a prediction never reads the other columns.
"""

import math

import numpy as np

from fastgd.jit.dispatch import CachedKernel
from fastgd.kernels.online import column_sums as kernels
from fastgd.solvers.online import safeguard
from fastgd.solvers.online.statistics import StreamStatistics


class ColumnSums:
    """The ten sums of each output, initially for `statistics` and the coefficients in `w`."""

    def __init__(self, statistics: StreamStatistics, w: np.ndarray) -> None:
        column_count = len(statistics.column_table)
        self._statistics = statistics
        self._sums = np.zeros((statistics.space.data.output_count, kernels.SUM_COUNT))
        self._is_visited = np.zeros(column_count, bool)
        self._add_column_terms = CachedKernel(kernels.add_column_terms)
        self._write_newton_step = CachedKernel(kernels.write_newton_step)
        self.add_columns(np.arange(column_count, dtype=np.int32), w, 1.0)

    def add_columns(self, column_indices: np.ndarray, w: np.ndarray, sign: float) -> None:
        """Add `sign` times the terms of the int32 `column_indices`, whose coefficients are `w`."""
        column_table = self._statistics.sums.column_table
        self._add_column_terms.call(
            None, column_table, column_indices, w.ravel(), sign, self._is_visited, self._sums
        )

    def apply_safeguards(self, w: np.ndarray, column_indices: np.ndarray) -> np.ndarray:
        """Return the safeguarded `w`: the coefficients of `column_indices`, then the intercepts."""
        statistics = self._statistics
        score_sums = self._sums[:, 0], self._sums[:, 1]
        mixing_weight, has_target_shift = statistics.validate_model()
        has_drift = has_target_shift and safeguard.has_score_drift(
            score_sums, w[-1], statistics, safeguard.MAX_EXPLAINED_DRIFT
        )
        if mixing_weight and not has_drift:
            return safeguard.interpolate_model(w, mixing_weight, statistics, -1)
        column_table = statistics.sums.column_table
        step_terms = np.array(self._compute_step_terms(should_shrink=not has_drift))
        self._write_newton_step.call(None, column_table, column_indices, step_terms, w.ravel())
        return w

    def _compute_step_terms(self, should_shrink: bool) -> list[tuple[float, float, float]]:
        """Return each output's `a`, `b` and intercept, for the damped Newton step.

        If `should_shrink`, the step is multiplied by `safeguard.compute_shrinkage`.
        """
        statistics = self._statistics
        constant_scores = statistics.compute_constant_scores()
        if not safeguard.supports_newton_step(statistics):
            return [(0.0, 0.0, z) for z in constant_scores.tolist()]
        total_weight = float(statistics.total_weight)
        mean_factor = statistics.space.has_intercept / total_weight
        step_terms = []
        for k, expansion in enumerate(safeguard.expand_loss(statistics, constant_scores)):
            sums = self._sums[k].tolist()
            _, _, ss, sc, scaled_ss, scaled_sc, scaled_cc, cc, ratio_sum, active_count = sums
            inverse_curvature = 1 / expansion.curvature if expansion.curvature > 0 else 0.0
            a = -expansion.sum_factor * inverse_curvature
            b = -expansion.cross_factor * inverse_curvature
            squared_change = a * a * scaled_ss + 2 * a * b * scaled_sc + b * b * scaled_cc
            step_size = safeguard.compute_step_size(
                statistics, expansion, math.sqrt(max(squared_change, 0.0))
            )
            if should_shrink:
                step_norm = (a * a * ss + 2 * a * b * sc + b * b * cc) / total_weight
                decrement = expansion.curvature * step_norm
                degrees_of_freedom = ratio_sum - ss * mean_factor
                step_size *= safeguard.compute_shrinkage(
                    statistics, k, expansion, decrement, degrees_of_freedom, active_count
                )
            intercept = expansion.score - step_size * (a * ss + b * sc) * mean_factor
            step_terms.append((step_size * a, step_size * b, intercept))
        return step_terms
