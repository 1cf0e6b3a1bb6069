"""The summary of a model that lists every coefficient, from two passes over the training data.

The first pass computes the Hessian and the meat of a sandwich, and verifies that the model is the
optimum for this data. The second computes the deviances, and any sums that depend on leverages.
Separated rows determine no coefficient, so only that verification uses them. Multiway clusters and
the cluster jackknife need the rows of each cluster together, so they read the data into memory.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.inputs import CHANGED_CHUNKS_MESSAGE
from fastgd.inference import clusters, likelihood, robust
from fastgd.inference.covariance import Bread
from fastgd.inference.derivatives import (
    ALL_SEPARATED_MESSAGE,
    Derivatives,
    RowFactors,
    Totals,
    compute_derivatives,
    compute_row_derivatives,
    get_curvature_function,
    sum_separated_rows,
)
from fastgd.inference.evaluation import ROUNDING_TOLERANCE, Estimates, FitEvaluation
from fastgd.inference.listing import Listing
from fastgd.inference.nesting import find_nesting
from fastgd.inference.options import Options
from fastgd.inference.reading import Partition, Reader
from fastgd.inference.row_terms import RowTerms
from fastgd.inference.sample import RobustCovariance, Sample
from fastgd.inference.sandwich import MIN_INFLUENCE_FRACTION, ScalarRows
from fastgd.inference.summary import Summary

# The maximum squared residual of a row of leverage 1, as a fraction of the mean squared residual.
_MAX_EXACT_RESIDUAL_FRACTION = 1e-6
_MAX_SAFE_LEVERAGE = 0.99  # Rounding errors cannot lower a leverage of 1 to this value.


class _FirstPassSums(NamedTuple):
    """The sums of the first pass over the rows that are not separated."""

    derivatives: Derivatives
    totals: tuple[float, ...]  # The fields of `Totals`.
    cluster_sums: tuple[clusters.ClusterSums, ...]  # The gradients, for each dimension.
    offset_histogram: likelihood.OffsetHistogram | None
    row_count: int


def _run_first_pass(
    partition: Partition, factor_functions: list[RowFactors]
) -> tuple[tuple[float, float], _FirstPassSums | None]:
    """Return the total weight and loss of the separated rows of `partition`, and the sums of the
    other rows, or None if there are none. `factor_functions` weight the rows in the Gram matrices.
    """
    separated_sums = sum_separated_rows(partition)
    if not (unseparated_partition := partition.select_rows(is_separated=False)):
        return separated_sums, None
    derivatives, totals, row_derivatives = compute_derivatives(
        unseparated_partition, factor_functions
    )
    cluster_sums = [
        clusters.sum_gradients(unseparated_partition, dimension, row_derivatives)
        for dimension in partition.clusters
    ]
    return separated_sums, _FirstPassSums(
        derivatives,
        totals,
        tuple(cluster_sums),
        likelihood.compute_offset_histogram(unseparated_partition),
        unseparated_partition.data.row_count,
    )


class _SecondPass(NamedTuple):
    """The configuration of the second pass. A field that is None disables the corresponding sum."""

    center: np.ndarray
    leverage: robust.Leverage | None
    meat_factor_function: RowFactors | None  # It requires `leverage`.
    likelihood_settings: likelihood.LikelihoodSettings | None

    def process_partition(self, partition: Partition) -> tuple[Any, ...]:
        """Return the sandwich meat, the influence of rows with leverage 1, the likelihood sums and
        the row count of `partition`.
        """
        meat = None
        influence = None
        if self.leverage:
            meat, influence = partition.map_reduce(self._sum_block, self.center)
        likelihood_sums = likelihood.sum_likelihood(partition, self.likelihood_settings)
        return meat, influence, likelihood_sums, partition.data.row_count

    def _sum_block(self, row_terms: RowTerms) -> tuple[np.ndarray | None, np.ndarray]:
        assert self.leverage is not None
        meat = None
        if self.meat_factor_function:
            meat = row_terms.compute_gram(self.meat_factor_function(row_terms))
        return meat, self.leverage.compute_unit_influence(row_terms)


class _Covariance(NamedTuple):
    matrix: np.ndarray
    is_nested: np.ndarray  # A mask of the parameters that are nested in a cluster.
    cluster_counts: tuple[int, ...] = ()


class DirectAnalysis:
    """Computes a `Summary`. The constructor runs the first pass, and `build_summary` the second."""

    def __init__(self, result: Any, reader: Reader, options: Options, listing: Listing) -> None:
        self.reader = reader
        self.options = options
        self.listing = listing
        self.model = reader.model
        curvature_function = get_curvature_function(options.covariance_type)
        factor_functions = [curvature_function]
        if options.covariance_type in ("HC0", "HC1") and not options.is_clustered:
            factor_functions.append(robust.compute_hc0_factors)
        separated_sums, unseparated_sums = reader.map_reduce_all(_run_first_pass, factor_functions)
        if unseparated_sums is None:
            raise ValueError(ALL_SEPARATED_MESSAGE)
        self.sums = _FirstPassSums(*unseparated_sums)
        derivatives = self.sums.derivatives
        self.column_moments = derivatives.column_moments
        evaluation = FitEvaluation(
            result, self.model, options, Totals(*self.sums.totals), separated_sums
        )
        self.evaluation = evaluation
        is_estimated = self._find_nonzero_columns() & ~evaluation.is_reference_level
        if not np.count_nonzero(is_estimated):
            raise ValueError("the model has no estimable parameters: all columns of X are 0")
        ridge_diagonal = evaluation.ridge_diagonal
        self.bread = Bread(reader, derivatives, curvature_function, ridge_diagonal, is_estimated)
        evaluation.set_parameter_count(self.bread.effective_parameter_count)
        gradient = derivatives.gradient + ridge_diagonal * self.model.parameters
        self.decrement = self.bread.compute_decrement(gradient)
        evaluation.check_optimum(self.decrement)

    def build_summary(self) -> Summary:
        """Run the second pass, and return the summary."""
        evaluation = self.evaluation
        second_pass = self._configure_second_pass()
        meat, influence, likelihood_sums, row_count = self.reader.map_reduce(
            second_pass.process_partition
        )
        if row_count != self.sums.row_count:
            raise ValueError(CHANGED_CHUNKS_MESSAGE)
        if self.options.is_clustered:
            gradient_sums = [sums.merge_partial_sums() for sums in self.sums.cluster_sums]
            covariance = self._estimate_cluster_covariance(gradient_sums)
        else:
            covariance = self._estimate_row_covariance(meat, second_pass.meat_factor_function)
        has_unit_leverage = evaluation.build_mask(None)
        if influence is not None:
            has_unit_leverage = self._find_influenced_parameters(influence)
        listed_slice = slice(len(self.listing.names))
        estimates = Estimates(
            names=self.listing.names,
            terms=self.listing.terms,
            coef=self.model.parameters[listed_slice],
            covariance=covariance.matrix[listed_slice, listed_slice],
            base=evaluation.is_reference_level[listed_slice],
            separated=evaluation.is_separated[listed_slice],
            is_unidentified=self.bread.is_aliased[listed_slice],
            nested=covariance.is_nested[listed_slice],
            unit_leverage=has_unit_leverage[listed_slice],
            cluster_counts=covariance.cluster_counts,
        )
        return evaluation.build_summary(estimates, likelihood_sums)

    def _configure_second_pass(self) -> _SecondPass:
        options = self.options
        totals = self.evaluation.totals
        # A row with leverage 1 is fitted independently of the other rows, so the Newton decrement
        # bounds its `weight * derivative**2 / curvature`.
        max_squared_residual = (
            4 * self.decrement
            + (
                _MAX_EXACT_RESIDUAL_FRACTION * totals.pearson
                + ROUNDING_TOLERANCE * totals.rounding_scale
            )
            / self.sums.row_count
        )
        has_hc3_meat = options.covariance_type == "HC3" and not options.is_clustered
        leverage = None
        meat_factor_function = None
        if has_hc3_meat or (
            options.is_corrected and self._may_have_unit_leverage(max_squared_residual)
        ):
            leverage = robust.Leverage(
                self.bread.inverse_root, max_squared_residual, options.is_clustered
            )
            if has_hc3_meat:
                meat_factor_function = functools.partial(robust.compute_hc3_factors, leverage)
        likelihood_settings = self.evaluation.get_likelihood_settings(self.sums.offset_histogram)
        return _SecondPass(self.bread.center, leverage, meat_factor_function, likelihood_settings)

    def _may_have_unit_leverage(self, max_squared_residual: float) -> bool:
        """Return False if the first pass's sums prove that no row has a leverage of 1.

        Such a row's `weight * derivative**2 / curvature` is below `max_squared_residual`.
        """
        totals = self.evaluation.totals
        if max_squared_residual * totals.inverse_residual_sum <= 1:
            return False
        # A row `x` has the leverage `curvature * |x W|^2`, and `|x W| <= sum_j |x_j| |W_j|`.
        center = self.bread.center[: len(self.model.parameters) - 1]
        max_magnitudes = np.append(self.column_moments.compute_max_deviation(center), 1)
        root_norms = np.linalg.norm(self.bread.inverse_root[: len(max_magnitudes)], axis=1)
        return totals.curvature_bound * (max_magnitudes @ root_norms) ** 2 > _MAX_SAFE_LEVERAGE

    def _estimate_row_covariance(
        self, hc3_meat: Any, hc3_factor_function: RowFactors | None
    ) -> _Covariance:
        """Return the covariance for independent rows. Both arguments are None except for HC3."""
        evaluation = self.evaluation
        bread = self.bread
        if self.options.covariance_type == "model":
            covariance_matrix = evaluation.dispersion * bread.inverse
        elif hc3_factor_function:
            covariance_matrix = bread.compute_row_sandwich(hc3_meat, hc3_factor_function)
        else:
            meat = self.sums.derivatives.grams[1]
            covariance_matrix = bread.compute_row_sandwich(meat, robust.compute_hc0_factors)
            covariance_matrix *= evaluation.compute_small_sample_factor(())
        return _Covariance(covariance_matrix, evaluation.build_mask(None))

    def _estimate_cluster_covariance(
        self, gradient_sums: list[clusters.LabeledRows]
    ) -> _Covariance:
        """Return the covariance from each dimension's `gradient_sums` by cluster."""
        bread = self.bread
        cluster_counts = tuple(len(cluster_sums.labels) for cluster_sums in gradient_sums)
        is_nested, nested_count = self._find_nested_parameters(gradient_sums)
        if len(gradient_sums) > 1 or self.options.covariance_type == "HC3":
            with self.reader.limit_blas_threads():
                covariance = self._estimate_covariance_in_memory(nested_count)
            is_nested |= covariance.is_undetermined
            return _Covariance(covariance.matrix, is_nested, cluster_counts)
        factor = self.evaluation.compute_small_sample_factor(cluster_counts, nested_count)
        sandwich = bread.compute_cluster_sandwich(gradient_sums[0].build_design(bread.center))
        return _Covariance(factor * sandwich, is_nested, cluster_counts)

    def _estimate_covariance_in_memory(self, nested_count: float) -> RobustCovariance:
        """Return `Sample.estimate_covariance` for all parameters and `nested_count`."""
        bread = self.bread
        unseparated_partition = self.reader.load_partition().select_rows(is_separated=False)
        assert unseparated_partition is not None
        partition = unseparated_partition.compact_rows()
        assert partition.data.block is not None
        design = partition.data.block.make_design_matrix(bread.center)
        row_values = compute_row_derivatives(partition, bread.center, self.options.covariance_type)
        rows = ScalarRows(design, bread.inverse_root, row_values.derivatives, row_values.curvatures)
        sample = Sample(partition, self.evaluation)
        return sample.estimate_covariance(rows, bread.basis, nested_count)

    def _find_nested_parameters(
        self, gradient_sums: list[clusters.LabeledRows]
    ) -> tuple[np.ndarray, float]:
        """Return a mask of the parameters that are nested in any dimension of `gradient_sums`.

        The second result is the parameter count of the nested fixed effects, minus 1.
        """
        evaluation = self.evaluation
        is_nested = evaluation.build_mask(None)
        if not self.options.is_corrected:
            return is_nested, 0.0
        is_fixed_effect = evaluation.build_mask(None)
        for dimension_index, cluster_sums in enumerate(gradient_sums):
            nesting = find_nesting(
                self.reader, dimension_index, cluster_sums.X, self.column_moments
            )
            is_nested[:-1] |= nesting.columns
            is_fixed_effect[:-1] |= nesting.fixed_effects
        if not np.count_nonzero(is_nested):
            return is_nested, 0.0
        # Without a penalty, a reference level's column is a combination of the estimated columns.
        is_unpenalized_reference = evaluation.is_reference_level & (evaluation.ridge_diagonal == 0)
        if (reference_indices := np.flatnonzero(is_nested & is_unpenalized_reference)).size:
            is_nested |= self._find_influenced_parameters(
                self.bread.compute_column_influence(reference_indices)
            )
        if not is_fixed_effect.any():
            return is_nested, 0.0
        is_nested[-1] = True
        is_fixed_effect[-1] = True
        return is_nested, max(self.bread.count_effective_parameters(is_fixed_effect) - 1, 0)

    def _find_influenced_parameters(self, influence: np.ndarray) -> np.ndarray:
        """Return a mask of the parameters whose `influence` exceeds `MIN_INFLUENCE_FRACTION` of
        their entry in `diag(H^-1)`.
        """
        return influence > MIN_INFLUENCE_FRACTION * self.bread.inverse.diagonal()

    def _find_nonzero_columns(self) -> np.ndarray:
        """Return a mask of the parameters whose column is nonzero after centering."""
        low = self.column_moments.low
        high = self.column_moments.high
        has_intercept = self.model.has_intercept
        is_nonzero = low < high if has_intercept else (low != 0) | (high != 0)
        return np.concatenate([is_nonzero, [has_intercept]])
