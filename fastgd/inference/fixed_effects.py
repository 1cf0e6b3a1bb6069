"""Weighted least squares on absorbed fixed effects, with the solver that fitted them.

For the one-hot columns and slopes `D`, the row weights `W` and the L2 penalty's diagonal `R`:

    G = D' W D + R,    leverage_i = w_i d_i' G^-1 d_i
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy

from fastgd.data.block import NO_WEIGHT, Block
from fastgd.data.coded import CodedArray
from fastgd.data.dataset import Dataset
from fastgd.data.matrix import DesignMatrix
from fastgd.data.statistics import Moments
from fastgd.inference.factors import Factor, compute_rank, find_singletons
from fastgd.inference.options import MAX_COEFFICIENTS
from fastgd.jit.memory import round_up_to_padding
from fastgd.jit.simd import LANES
from fastgd.kernels.passes.groups import CodedColumns, add_cross_products
from fastgd.linalg.conjugate_gradient import ImplicitHessian, InexactStep
from fastgd.losses import Squared
from fastgd.objective.problem import Problem
from fastgd.penalties import ElasticNet
from fastgd.runtime.row_shards import MIN_PARALLEL_COLUMN_LENGTH
from fastgd.runtime.thread_pool import check_cancelled, map_reduce_ordered

# A solve stops at this estimated error, as a fraction of the column's residual sum of squares.
_SOLVE_TOLERANCE = 1e-8
_MAX_SOLVE_ERROR = 1e-5  # A larger error after the solver's iteration limit is reported.
_MIN_RESIDUAL_FRACTION = 1e-9  # A smaller fraction of a sum of squares may be rounding error.
_TRACE_TOLERANCE = 1e-3  # The standard deviation of an estimated trace, relative to the row count.
_MAX_PROBE_COUNT = 64
_PROBE_SEED = 0x9E3779B97F4A  # With a common seed, probes would correlate with simulated data.
_DIAGONAL_SHIFT = 1e-11  # This fraction of its diagonal makes a singular matrix definite.
_CACHE_LINE_PADDING = 4  # In SIMD vectors.
_DIRECTION_BATCH_SIZE = 32  # The number of directions per pass, for leverages.


class FixedEffects:
    """The columns of absorbed factors, followed by the intercept.

    Attributes:
        parameter_indices: The index in the model's parameters of each of those columns.
    """

    def __init__(
        self,
        factors: Sequence[Factor],
        row_weights: np.ndarray,
        ridge_diagonal: np.ndarray,
        column_moments: Moments,
        has_intercept: bool,
        thread_count: int,
    ) -> None:
        """Store `factors`. `ridge_diagonal` and `column_moments` describe the whole model."""
        self.column_moments = column_moments
        self.factors = factors
        self.row_weights = row_weights
        self.has_intercept = has_intercept
        self.thread_count = thread_count
        intercept_slice = slice(len(ridge_diagonal) - 1, len(ridge_diagonal))
        parameter_slices = [*(factor.feature_slice for factor in factors), intercept_slice]
        self.parameter_indices = np.r_[*parameter_slices]
        boundaries = np.cumsum([0, *(factor.level_count for factor in factors), 1])
        effect_slices = itertools.starmap(slice, itertools.pairwise(boundaries))
        # The slices of each factor and the intercept, in the model's parameters and in `D`.
        self._slice_pairs = list(zip(parameter_slices, effect_slices, strict=True))
        self.ridge = ridge_diagonal[self.parameter_indices]

    @functools.cached_property
    def design(self) -> DesignMatrix:
        """The design matrix `D`."""
        center = np.zeros(round_up_to_padding(len(self.parameter_indices)))
        center[len(self.parameter_indices) - 1] = -float(self.has_intercept)
        return self._block.make_design_matrix(center)

    @functools.cached_property
    def _block(self) -> Block:
        X = _stack_factors(self.factors)
        row_weights = NO_WEIGHT if (self.row_weights == 1).all() else self.row_weights
        return Block.from_arrays(X, np.zeros((len(X), 1)), row_weights)

    @functools.cached_property
    def _hessian(self) -> ImplicitHessian:
        """The operator `G`, divided by the sum of the row weights."""
        data = Dataset.from_block(self._block, None, self.thread_count)
        # The solver reads only the moments of X, for the scale of its columns.
        column_moments = self.column_moments.take_columns(self.parameter_indices[:-1])
        data.cached_statistics = column_moments, column_moments, 0
        penalty = ElasticNet(l2=self.ridge[:-1, None] / data.total_weight)
        return ImplicitHessian(Problem.from_data(data, Squared(), penalty, self.has_intercept))

    def subtract_projections(
        self, directions: np.ndarray, scores: Iterable[CodedColumns]
    ) -> np.ndarray:
        """Make the columns of `directions` orthogonal to the effects under the Hessian, in place.

        Each is a vector of the model's parameters, and `scores` has the columns of
        `X @ directions`. Return their squared norms before the change.
        """
        direction_count = directions.shape[1]
        rhs, squared_norms = self._compute_cross_products(
            scores, math.ceil(direction_count / LANES)
        )
        for batch_index, batch_rhs in enumerate(rhs):
            batch = directions[:, batch_index * LANES :][:, :LANES]
            batch_size = batch.shape[1]
            if self.ridge.any():
                effects = batch[self.parameter_indices]
                batch_rhs[: len(effects), :batch_size] += self.ridge[:, None] * effects
                squared_norms[batch_index, :batch_size] += self.ridge @ effects**2
            solution = self._solve_systems(batch_rhs, squared_norms[batch_index])
            for parameter_slice, effect_slice in self._slice_pairs:
                batch[parameter_slice] -= solution[effect_slice, :batch_size]
        return squared_norms.ravel()[:direction_count]

    def _compute_cross_products(
        self, scores: Iterable[CodedColumns], batch_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `D' W Z` and the diagonal of `Z' W Z`, where `Z` has the columns `scores`.

        The first axis of both selects one of `batch_count` batches of `LANES` columns.
        """
        products = np.zeros((batch_count, len(self.design.center), LANES))
        # Each factor sums the squares in its own cache lines.
        squared_norms = np.zeros((len(self.factors), batch_count + _CACHE_LINE_PADDING, LANES))

        def add_factor(columns: CodedColumns, factor_index: int) -> None:
            factor = self.factors[factor_index]
            add_cross_products(
                self._block.X.codes[:, factor_index],
                NO_WEIGHT if factor.slope_values is None else factor.slope_values,
                self.row_weights,
                columns,
                products,
                squared_norms[factor_index].ravel(),
            )

        thread_count = (
            self.thread_count if len(self.row_weights) > MIN_PARALLEL_COLUMN_LENGTH else 1
        )
        for columns in scores:
            add_columns = functools.partial(add_factor, columns)
            map_reduce_ordered(add_columns, range(len(self.factors)), thread_count)
        if self.has_intercept:  # Its column is the sum of any factor's indicator columns.
            is_indicator = [factor.slope_values is None for factor in self.factors]
            level_products = products[:, self._slice_pairs[is_indicator.index(True)][1]]
            products[:, len(self.ridge) - 1] = np.ones(level_products.shape[1]) @ level_products
        return products, squared_norms[0, :batch_count]

    def find_singletons(self, frequencies: np.ndarray) -> np.ndarray:
        """Return the result of `factors.find_singletons` for the unpenalized effects."""
        X = self._block.X
        is_unpenalized = np.array(
            [not self.ridge[columns].any() for _, columns in self._slice_pairs[:-1]]
        )
        is_selected = is_unpenalized & (X.factor_indices < 0)
        level_codes = X.codes.T if is_selected.all() else X.codes.T[is_selected]
        return find_singletons(level_codes, X.shape[1], frequencies)

    def count_parameters(self) -> float:
        """Return the trace of the hat matrix, which is the rank if there is no penalty.

        Under a penalty it is Hutchinson's (1990) estimate, with a fixed seed. One probe's variance
        is at most twice the trace.
        """
        if not self.ridge.any():
            return compute_rank(self.factors)
        row_count = len(self.row_weights)
        required_probe_count = 2 * len(self.ridge) / (_TRACE_TOLERANCE * row_count) ** 2
        probe_count = min(math.ceil(required_probe_count), _MAX_PROBE_COUNT)
        rng = np.random.default_rng(_PROBE_SEED)
        sqrt_weights = np.sqrt(self.row_weights)
        trace_sum = 0.0
        for _ in range(probe_count):
            rhs = self.design.rmatvec(sqrt_weights * rng.choice([-1.0, 1.0], row_count))
            trace_sum += rhs @ self._solve_systems(rhs.copy(), row_count)
        return float(trace_sum / probe_count)

    def compute_leverages(self) -> np.ndarray:
        """Return each row's leverage in the regression on the fixed effects alone.

        The largest factor has a diagonal block of `G`, and is eliminated. The other columns' Schur
        complement is factorized as a dense matrix.
        """
        X = self.design.values
        largest_range = max(itertools.compress(X.column_ranges, X.factor_indices < 0), key=len)
        other_indices = np.setdiff1d(np.arange(X.shape[1] + self.has_intercept), largest_range)
        if len(other_indices) > MAX_COEFFICIENTS:
            raise ValueError(
                f"cov='HC3' supports {MAX_COEFFICIENTS:,} absorbed levels in addition to those of "
                f"the largest column, but there are {len(other_indices):,}: use cov='HC1'"
            )
        factor_matrices = [factor.to_csr() for factor in self.factors]
        D = scipy.sparse.hstack([*factor_matrices, np.ones((len(X), 1))], "csr")
        gram = (D.T * self.row_weights) @ D + scipy.sparse.diags_array(self.ridge)
        gram = gram.tocsr()
        diagonal = np.where(gram.diagonal() > 0, gram.diagonal(), 1)
        largest_slice = slice(largest_range.start, largest_range.stop)
        cross_products = gram[largest_slice][:, other_indices]
        multipliers = scipy.sparse.diags_array(1 / diagonal[largest_slice]) @ cross_products
        schur_complement = gram[other_indices][:, other_indices] - cross_products.T @ multipliers
        schur_complement += scipy.sparse.diags_array(_DIAGONAL_SHIFT * diagonal[other_indices])
        inverse_root = np.linalg.inv(np.linalg.cholesky(schur_complement.toarray())).T
        quadratic_forms = D[:, largest_slice] @ (1 / diagonal[largest_slice])
        for start_index in range(0, len(other_indices), _DIRECTION_BATCH_SIZE):
            root_columns = inverse_root[:, start_index : start_index + _DIRECTION_BATCH_SIZE]
            directions = np.zeros((len(self.design.center), root_columns.shape[1]))
            directions[other_indices] = root_columns
            directions[largest_slice] = -(multipliers @ root_columns)
            self._add_squared_scores(directions, quadratic_forms)
        return self.row_weights * quadratic_forms

    def _add_squared_scores(self, directions: np.ndarray, row_sums: np.ndarray) -> None:
        """Add the squared norm of each row of `D @ directions` to `row_sums`."""
        check_cancelled()
        for row_slice in self.design.make_row_slices(directions.shape[1]):
            scores = self.design.select_rows(row_slice).matvec(directions)
            row_sums[row_slice] += np.vecdot(scores, scores)

    def _solve_systems(self, rhs: np.ndarray, squared_norms: Any) -> np.ndarray:
        """Solve `G d = rhs` for 1 or `LANES` columns with `squared_norms`, and overwrite `rhs`."""
        total_weight = self._hessian.problem.data.total_weight
        mean_squares = squared_norms / total_weight
        min_residuals = _MIN_RESIDUAL_FRACTION * mean_squares

        def is_accurate(step: InexactStep) -> np.ndarray:
            residuals = np.maximum(mean_squares - 2 * step.decrease, min_residuals)
            return step.squared_residual_norm <= _SOLVE_TOLERANCE * residuals

        rhs /= total_weight
        step = self._hessian.solve(rhs, is_accurate)
        if not np.all(step.squared_residual_norm <= _MAX_SOLVE_ERROR * mean_squares):
            factor_names = [factor.name for factor in self.factors]
            raise ValueError(
                f"conjugate gradients did not converge for the fixed effects {factor_names}: "
                "remove levels with very few rows, or refit with an l2 penalty"
            )
        return step.direction


def _stack_factors(factors: Sequence[Factor]) -> CodedArray:
    """Return the matrix whose columns are those of `factors`, in order."""
    boundaries = itertools.accumulate((factor.level_count for factor in factors), initial=0)
    column_ranges = tuple(itertools.starmap(range, itertools.pairwise(boundaries)))
    row_count = len(factors[0].codes)
    codes = np.empty((len(factors), row_count), np.uint32)
    for factor, column_range, output_codes in zip(factors, column_ranges, codes, strict=True):
        np.add(factor.codes, np.uint32(column_range.start), out=output_codes)
    is_slope = np.array([factor.slope_values is not None for factor in factors])
    slope_values = [factor.slope_values for factor in itertools.compress(factors, is_slope)]
    return CodedArray(
        numbers=np.array(slope_values, float).reshape(-1, row_count).T,
        numeric_column_indices=np.empty(0, np.uint32),
        codes=codes.T,
        factor_indices=np.where(is_slope, is_slope.cumsum() - 1, -1),
        column_ranges=column_ranges,
        is_row_major=False,
    )
