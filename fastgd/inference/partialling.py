"""The inverse Hessian of the listed coefficients, with the fixed effects partialled out.

By the Frisch-Waugh-Lovell theorem, it is the inverse Hessian of the listed columns' residuals from
a weighted regression on the fixed effects. A residual column is stored as a direction `v` of the
parameters, whose scores `X v` it equals, so the memory is proportional to the number of levels.

The result is a basis `B` of those directions with `B' H B = I`. A direction that loses most of its
curvature is dominated by the solver's error, so it is partialled out again, until it is either
accurate or zero. A direction of zero curvature identifies collinear columns.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.block import NO_WEIGHT, Block
from fastgd.data.dataset import Dataset
from fastgd.inference.fixed_effects import FixedEffects
from fastgd.inference.sample import Sample
from fastgd.inference.scores import compute_padded_scores
from fastgd.kernels.passes.groups import CodedColumns
from fastgd.runtime.row_shards import split_rows

_MIN_RETAINED_FRACTION = 1e-3  # A direction that retains less curvature in a round is repeated.
_EIGENVALUE_RELATIVE_ERROR = 1e-14
_MAX_NULL_CURVATURE = 1e-18  # Relative to the curvature of the original columns.
_MAX_NULL_SPACE_COSINE = 1e-6  # The maximum for an identifiable coefficient.
_MIN_GRAM_ROWS = 256  # BLAS needs this many rows to reach its full throughput.
_NO_CODES = np.empty(0, np.uint32)


class PartialledBasis(NamedTuple):
    """The result of `Partialler.compute_basis`."""

    basis: np.ndarray  # Each column is a zero-padded vector of all parameters.
    is_aliased: np.ndarray  # Has an entry for each listed column.


class Partialler(NamedTuple):
    """Partials `fixed_effects` out of the columns of the in-memory `data`."""

    data: Dataset
    center: np.ndarray  # 0, except for the intercept's entry, so products need no conversion.
    fixed_effects: FixedEffects
    sample: Sample
    ridge_diagonal: np.ndarray  # The L2 penalty's Hessian, for all parameters.

    def compute_basis(
        self, column_indices: np.ndarray, column_shifts: np.ndarray
    ) -> PartialledBasis:
        """Return the basis for the listed columns `column_indices`, minus their `column_shifts`."""
        directions = np.zeros((len(self.center), len(column_indices)))
        directions[column_indices, np.arange(len(column_indices))] = 1
        is_level = np.zeros(len(self.center), bool)
        for factor in self.sample.factors:
            is_level[factor.feature_slice] = True
        column_shifts = np.where(is_level[column_indices], 0, column_shifts)
        directions[self.data.column_count] = -column_shifts
        basis = directions[:, :0]
        is_aliased = np.zeros(len(column_indices), bool)
        if not len(column_indices):
            return PartialledBasis(basis, is_aliased)
        listed_columns = self._read_listed_columns(column_indices, column_shifts)
        squared_norms = self.fixed_effects.subtract_projections(directions, listed_columns)
        squared_norms += self.ridge_diagonal[column_indices]
        column_norms = np.sqrt(np.where(squared_norms > 0, squared_norms, 1))
        direction_scale = 1 / column_norms
        max_curvature = 1.0
        while True:
            rank = basis.shape[1]
            columns = np.hstack([basis, directions]) if rank else directions
            curvatures, eigenvectors = _diagonalize_hessian(
                self._compute_hessian(columns), direction_scale
            )
            curvatures = curvatures.clip(min=_EIGENVALUE_RELATIVE_ERROR * max_curvature)
            is_null = curvatures <= _MAX_NULL_CURVATURE
            is_accurate = ~is_null & (curvatures > _MIN_RETAINED_FRACTION * max_curvature)
            null_components = columns[column_indices] @ eigenvectors[:, is_null]
            is_aliased |= (abs(null_components.T * column_norms) > _MAX_NULL_SPACE_COSINE).any(0)
            new_basis = columns @ (eigenvectors[:, is_accurate] / np.sqrt(curvatures[is_accurate]))
            basis = np.hstack([basis, new_basis]) if rank else new_basis
            is_pending = ~(is_null | is_accurate)
            if not is_pending.any():
                return PartialledBasis(basis, is_aliased)
            directions = columns @ eigenvectors[:, is_pending]
            direction_scale = np.ones(directions.shape[1])
            max_curvature = curvatures[is_pending].max()
            self.fixed_effects.subtract_projections(directions, self._generate_scores(directions))

    def _read_listed_columns(
        self, column_indices: np.ndarray, column_shifts: np.ndarray
    ) -> Iterator[CodedColumns]:
        """Yield the columns `column_indices` minus `column_shifts`, grouped by factor."""
        direction_indices = np.full(len(self.center), -1)
        direction_indices[column_indices] = np.arange(len(column_indices))
        for factor in self.sample.factors:
            level_indices = direction_indices[factor.feature_slice]
            if level_indices.max() >= 0:
                values = NO_WEIGHT if factor.slope_values is None else factor.slope_values
                yield CodedColumns(level_indices.copy(), factor.codes, values, 0.0)
                level_indices[:] = -1
        for index in direction_indices[direction_indices >= 0]:
            values = self.sample.columns.read_column(column_indices[index])
            yield CodedColumns(np.array([index]), _NO_CODES, values, float(column_shifts[index]))

    def _generate_scores(self, directions: np.ndarray) -> Iterator[CodedColumns]:
        """Yield each column of `X @ directions`."""
        assert self.data.block is not None
        design = self.data.block.make_design_matrix(self.center)
        for index, direction in enumerate(directions.T):
            yield CodedColumns(np.array([index]), _NO_CODES, design.matvec(direction.copy()), 0.0)

    def _compute_hessian(self, directions: np.ndarray) -> np.ndarray:
        """Return `V' H V`, where `V` is `directions`."""
        hessian = self.data.map_reduce(
            _compute_block_gram, self.center, self.fixed_effects.row_weights, directions
        )
        penalized_indices = np.flatnonzero(self.ridge_diagonal)
        penalized_rows = directions[penalized_indices]
        return (
            hessian + (penalized_rows.T * self.ridge_diagonal[penalized_indices]) @ penalized_rows
        )


def _diagonalize_hessian(
    hessian: np.ndarray, direction_scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues and eigenvectors of the last directions of `hessian`.

    They are multiplied by `direction_scale`, and made orthogonal to the other directions, which are
    orthonormal. An eigenvector has a coefficient for each direction of `hessian`.
    """
    rank = len(hessian) - len(direction_scale)
    projections = hessian[:rank, rank:]
    schur_complement = hessian[rank:, rank:] - projections.T @ projections
    eigenvalues, eigenvectors = np.linalg.eigh(
        direction_scale[:, None] * schur_complement * direction_scale
    )
    eigenvectors *= direction_scale[:, None]
    return eigenvalues, np.vstack([-projections @ eigenvectors, eigenvectors])


def _compute_block_gram(
    block: Block, center: np.ndarray, row_weights: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Return `(X V)' W (X V)` for the centered rows X of `block`, where V is `directions`."""
    design = block.make_design_matrix(center)
    direction_count = directions.shape[1]
    gram: Any = 0.0
    block_weights = row_weights[block.row_indices[0] :]  # The rows are consecutive.
    for row_slice in split_rows(len(block.row_indices), direction_count, _MIN_GRAM_ROWS):
        row_factors = np.sqrt(block_weights[row_slice])
        scores = compute_padded_scores(design, row_slice, directions, row_factors)
        gram += scores.T @ scores
    return gram[:direction_count, :direction_count]
