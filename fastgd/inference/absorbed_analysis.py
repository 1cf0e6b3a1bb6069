"""The summary of a model whose large categorical terms are absorbed as fixed effects.

The encoded rows are held in memory. `partialling` computes the inverse Hessian of the listed
coefficients, `factors` counts the degrees of freedom, and `sample` computes robust covariances.
"""

import numpy as np

from fastgd.inference import likelihood
from fastgd.inference.derivatives import (
    ALL_SEPARATED_MESSAGE,
    compute_center,
    compute_row_derivatives,
    sum_separated_rows,
)
from fastgd.inference.evaluation import Estimates, FitEvaluation
from fastgd.inference.factors import Factor
from fastgd.inference.fixed_effects import FixedEffects
from fastgd.inference.listing import Listing
from fastgd.inference.options import Options
from fastgd.inference.partialling import Partialler
from fastgd.inference.reading import Partition, Reader
from fastgd.inference.sample import RobustCovariance, Sample
from fastgd.inference.sandwich import ScalarRows
from fastgd.inference.summary import Summary
from fastgd.linalg.level_elimination import find_level_order
from fastgd.linalg.schwarz import sort_categories

_MIN_SORTED_COLUMNS = 30_000  # The basis rows of fewer columns stay in the CPU cache.


class AbsorbedAnalysis:
    """Computes a `Summary`. The constructor evaluates the model on every row."""

    def __init__(self, result: object, reader: Reader, options: Options, listing: Listing) -> None:
        self.options = options
        self.listing = listing
        full_partition = reader.load_partition()
        unseparated_partition = full_partition.select_rows(is_separated=False)
        if unseparated_partition is None:
            raise ValueError(ALL_SEPARATED_MESSAGE)
        partition = _sort_partition(unseparated_partition)
        model = partition.model
        self.partition = partition
        self.column_shifts = compute_center(partition.data.get_statistics()[0], model)
        self.center = self.column_shifts.copy()
        self.center[: partition.data.column_count] = 0
        self.is_listed = np.zeros(len(model.parameters), bool)
        self.is_listed[listing.parameter_indices] = True
        self.rows = compute_row_derivatives(partition, self.center, options.covariance_type)
        self.evaluation = FitEvaluation(
            result, model, options, self.rows.totals, sum_separated_rows(full_partition)
        )
        self.sample = Sample(partition, self.evaluation)
        self.fixed_effects = self._make_fixed_effects(
            [factor for factor in self.sample.factors if factor.name in listing.absorbed_names],
            self.rows.curvatures,
        )

    def build_summary(self) -> Summary:
        """Return the summary of the listed coefficients."""
        evaluation = self.evaluation
        listed_indices = self.listing.parameter_indices
        self.sample.exclude_singletons(
            self.fixed_effects.find_singletons(self.partition.frequencies)
        )
        basis, is_aliased = self._compute_basis()
        covariance = self._estimate_covariance(basis)
        is_undetermined = covariance.is_undetermined
        is_undetermined |= self.sample.find_nested_columns(self.is_listed)[listed_indices]
        estimates = Estimates(
            names=self.listing.names,
            terms=self.listing.terms,
            coef=self.partition.model.parameters[listed_indices],
            covariance=covariance.matrix,
            base=evaluation.is_reference_level[listed_indices],
            separated=evaluation.is_separated[listed_indices],
            is_unidentified=is_aliased[listed_indices],
            nested=is_undetermined & self.options.is_clustered,
            unit_leverage=is_undetermined & (not self.options.is_clustered),
            cluster_counts=self.sample.cluster_counts,
        )
        offset_histogram = likelihood.compute_offset_histogram(self.partition)
        likelihood_settings = evaluation.get_likelihood_settings(offset_histogram)
        return evaluation.build_summary(
            estimates,
            likelihood.sum_likelihood(self.partition, likelihood_settings),
            absorbed={factor.name: factor.level_count for factor in self.fixed_effects.factors},
            singletons=int(self.sample.is_singleton.sum()),
        )

    def _make_fixed_effects(self, factors: list[Factor], curvatures: np.ndarray) -> FixedEffects:
        """Return the fixed effects of `factors`, for rows with the weighted `curvatures`."""
        return FixedEffects(
            factors,
            curvatures,
            self.evaluation.ridge_diagonal,
            self.partition.data.get_statistics()[0],
            self.partition.model.has_intercept,
            self.options.thread_count,
        )

    def _compute_basis(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the basis of `Partialler`, and a mask of the parameters that are aliased.

        This also sets the parameter count of `evaluation`, and checks that the model is optimal.
        """
        evaluation = self.evaluation
        ridge_diagonal = evaluation.ridge_diagonal
        estimated_indices = np.flatnonzero(self.is_listed & ~evaluation.is_reference_level)
        partialler = Partialler(
            self.partition.data,
            self.center,
            self.fixed_effects,
            self.sample,
            ridge_diagonal,
        )
        basis, is_aliased = partialler.compute_basis(
            estimated_indices, self.column_shifts[estimated_indices]
        )
        basis_rows = basis[: len(ridge_diagonal)]
        is_penalized = ridge_diagonal > 0
        shrinkage = float(np.sum(ridge_diagonal[is_penalized] @ basis_rows[is_penalized] ** 2))
        listed_count = basis.shape[1] - shrinkage
        evaluation.set_parameter_count(self.fixed_effects.count_parameters() + listed_count)
        gradient = self.rows.gradient + ridge_diagonal * self.partition.model.parameters
        evaluation.check_optimum(float(np.sum((gradient @ basis_rows) ** 2)))
        return basis, evaluation.build_mask(estimated_indices[is_aliased])

    def _estimate_covariance(self, basis: np.ndarray) -> RobustCovariance:
        """Return the covariance of the listed coefficients, from the `basis` of `Partialler`."""
        basis_rows = basis[self.listing.parameter_indices]
        covariance_type = self.options.covariance_type
        if covariance_type == "model":
            covariance_matrix = self._compute_model_scale() * (basis_rows @ basis_rows.T)
            return RobustCovariance(covariance_matrix, np.zeros(len(basis_rows), bool))
        absorbed_leverages = None
        if covariance_type == "HC3" and self.options.is_clustered:
            self._check_jackknife_support()
        elif covariance_type == "HC3":
            absorbed_leverages = self.fixed_effects.compute_leverages()
        assert self.partition.data.block is not None
        design = self.partition.data.block.make_design_matrix(self.center)
        rows = ScalarRows(design, basis, self.rows.derivatives, self.rows.curvatures)
        nested_count = self._count_nested_parameters()
        return self.sample.estimate_covariance(rows, basis_rows, nested_count, absorbed_leverages)

    def _compute_model_scale(self) -> float:
        """Return the factor of the inverse Hessian in a model-based covariance.

        An estimated dispersion is already corrected for the parameter count. Where the dispersion
        is fixed at 1, the factor is `(n - 1) / (n - k)`, as in fixest and pyfixest.
        """
        evaluation = self.evaluation
        has_free_dispersion = (
            self.partition.model.loss.family in likelihood.FREE_DISPERSION_FAMILIES
        )
        if has_free_dispersion or evaluation.ridge_diagonal.any() or evaluation.df_residual < 1:
            return evaluation.dispersion
        sample_size = evaluation.totals.observation_count - self.sample.singleton_count
        return (sample_size - 1) / evaluation.df_residual

    def _count_nested_parameters(self) -> float:
        """Return the parameter count of the fixed effects nested in the clusters, minus 1."""
        nested_factors = self.sample.find_nested_effects()
        if not nested_factors:
            return 0.0
        curvatures = self.rows.curvatures
        if self.sample.singleton_count:
            curvatures = curvatures[~self.sample.is_singleton]
        return max(self._make_fixed_effects(nested_factors, curvatures).count_parameters() - 1, 0)

    def _check_jackknife_support(self) -> None:
        """Raise ValueError unless deleting a cluster leaves the other clusters' effects intact."""
        for factor in self.fixed_effects.factors:
            is_penalized = self.evaluation.ridge_diagonal[factor.feature_slice].any()
            if is_penalized or not all(self.sample.find_nested_dimensions(factor)):
                raise ValueError(
                    "cov='HC3' with cluster requires absorbed columns that are unpenalized and "
                    f"nested in the clusters, but {factor.name!r} is not: use cov='HC1', or "
                    "exclude it from absorb"
                )


def _sort_partition(partition: Partition) -> Partition:
    """Return a complete `partition`, sorted by its largest category if it has many columns."""
    data = partition.data
    assert data.block is not None
    if not data.is_coded or data.column_count < _MIN_SORTED_COLUMNS:
        return partition.compact_rows()
    _, row_order = find_level_order(data.block, sort_categories(data.block.X)[0])
    return partition if row_order is None else partition.take_rows(row_order)
