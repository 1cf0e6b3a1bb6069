"""Leverages, and the meat of heteroskedasticity-consistent covariances (MacKinnon and White, 1985).

A row with weight `s` and frequency `f` represents `f` observations of weight `s / f`:

    leverage_i = (s_i / f_i) h_i x_i' H^-1 x_i
    HC0 meat   = sum_i (s_i g_i)^2 / f_i  x_i x_i'
    HC1 meat   = HC0 meat * n / (n - k)
    HC3 meat   = HC0 meat with each term divided by (1 - leverage_i)^2

A row of leverage 1 is fitted exactly, so its residual carries no information about its variance.
The sandwich then understates the variance of each coefficient that depends on that row.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastgd.data.matrix import uncenter_parameters
from fastgd.inference.row_terms import RowTerms

_UNIT_LEVERAGE_THRESHOLD = 1 - 1e-8  # A larger leverage counts as 1.


class Leverage(NamedTuple):
    """Computes the leverages of a block's rows."""

    inverse_root: np.ndarray  # A matrix `W` with `W W' = H^-1`.
    max_squared_residual: float  # An upper bound on `s g^2 / h` for a row of leverage 1.
    is_clustered: bool  # If true, a row counts as one observation regardless of its frequency.

    def compute_leverages(self, row_terms: RowTerms) -> np.ndarray:
        """Return the leverage of each row of `row_terms`."""
        whitened_batches = self._whiten_rows(row_terms, np.arange(len(row_terms.scores)))
        return np.concatenate(
            [np.vecdot(whitened_rows, whitened_rows) for whitened_rows in whitened_batches]
        )

    def compute_unit_influence(self, row_terms: RowTerms) -> np.ndarray:
        """Return the contribution of the rows with leverage 1 in `row_terms` to the diagonal of the
        inverse Hessian.
        """
        column_count = row_terms.design.column_count
        influence = np.zeros(column_count + 1)
        has_zero_residual = (
            row_terms.derivatives**2 < self.max_squared_residual * row_terms.curvatures
        )
        for whitened_rows in self._whiten_rows(row_terms, has_zero_residual.nonzero()[0]):
            parameter_steps = (
                self.inverse_root
                @ whitened_rows[
                    np.vecdot(whitened_rows, whitened_rows) > _UNIT_LEVERAGE_THRESHOLD
                ].T
            )
            uncentered_steps = uncenter_parameters(
                parameter_steps, row_terms.design.center, column_count
            )[: column_count + 1]
            influence += np.vecdot(uncentered_steps, uncentered_steps)
        return influence

    def _whiten_rows(self, row_terms: RowTerms, row_indices: np.ndarray) -> Iterator[np.ndarray]:
        """Yield batches of the whitened rows of `row_terms` at `row_indices`.

        A whitened row is `sqrt(weight * curvature / frequency) * x @ inverse_root`, and its squared
        norm is the row's leverage.
        """
        observation_counts = 1.0 if self.is_clustered else np.maximum(row_terms.frequencies, 1)
        row_scales = np.sqrt((row_terms.curvatures / observation_counts)[row_indices, None])
        for row_slice, product in row_terms.multiply_rows(row_indices, self.inverse_root):
            yield product * row_scales[row_slice]


def compute_hc0_factors(row_terms: RowTerms) -> np.ndarray:
    return row_terms.derivatives / row_terms.frequencies * row_terms.derivatives


def compute_hc3_factors(leverage: Leverage, row_terms: RowTerms) -> np.ndarray:
    """Return the weight of each row of `row_terms` in the HC3 meat matrix.

    The weight is 0 if `leverage` computes a leverage of 1 for the row, because such a row affects
    only coefficients whose variance is undefined.
    """
    leverages = leverage.compute_leverages(row_terms)
    return np.where(
        leverages > _UNIT_LEVERAGE_THRESHOLD,
        0.0,
        compute_hc0_factors(row_terms) / (1 - leverages) ** 2,
    )
