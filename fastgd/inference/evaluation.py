"""The parts of a summary that do not depend on how its covariance is computed.

They are the checks that the model is the optimum for the data, the dispersion, the deviances and
the construction of the `Summary`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.schema import Schema
from fastgd.data.terms import Categories
from fastgd.inference import likelihood
from fastgd.inference.derivatives import Totals
from fastgd.inference.notes import build_notes, build_title
from fastgd.inference.options import Options
from fastgd.inference.reading import Model
from fastgd.inference.summary import Summary

ROUNDING_TOLERANCE = 1e-13
_OBJECTIVE_TOLERANCE = 1e-6
_MAX_OPTIMUM_DISTANCE = 0.1  # The maximum distance from the optimum, in standard errors.


class Estimates(NamedTuple):
    """The listed coefficients. `Summary` describes the fields with the same names."""

    names: list[str]
    terms: dict[str, np.ndarray]
    coef: np.ndarray
    covariance: np.ndarray  # Its entries for the masked coefficients are arbitrary.
    base: np.ndarray
    separated: np.ndarray
    is_unidentified: np.ndarray
    nested: np.ndarray
    unit_leverage: np.ndarray
    cluster_counts: tuple[int, ...]


class FitEvaluation:
    """A result, evaluated on the rows that are not separated.

    Call `set_parameter_count` before any other method.

    Attributes:
        ridge_diagonal: The diagonal of the L2 penalty's Hessian, for the sum of the losses.
        is_separated, is_reference_level: Masks over the features and the intercept.
    """

    parameter_count: float
    df_residual: float
    dispersion: float

    def __init__(
        self,
        result: Any,
        model: Model,
        options: Options,
        totals: Totals,
        separated_sums: tuple[float, float] = (0.0, 0.0),
    ) -> None:
        """Raise ValueError unless the objective of `result` equals the objective on the data.

        `separated_sums` contains the total weight and loss of the rows that `totals` excludes.
        """
        self.result = result
        self.model = model
        self.options = options
        self.totals = totals
        # Sampling weights have no natural scale, so they are normalized to a mean of 1.
        mean_weight = totals.weight / totals.observation_count
        self.weight_scale = mean_weight if options.has_sampling_weights else 1.0

        separated_weight, separated_loss = separated_sums
        self.total_weight = totals.weight + separated_weight
        self.is_separated = self.build_mask(result.separated)
        self.is_reference_level = self.build_mask(result.base)
        self.ridge_diagonal = np.zeros(len(model.parameters))
        penalty = 0.0
        if result.l2:
            penalty_scale = 1.0 if result.penalty_scale is None else result.penalty_scale
            self.ridge_diagonal[:-1] = self.total_weight * result.l2 * penalty_scale**2
            penalty = float(self.ridge_diagonal.dot(model.parameters**2).sum()) / 2
            # The softmax retains its separated rows and their penalty.
            if model.parameters.ndim == 1:
                self.ridge_diagonal[self.is_separated] = 0
        self._check_objective(totals.loss + separated_loss + penalty)

    def build_mask(self, parameter_indices: np.ndarray | None) -> np.ndarray:
        """Return a Boolean mask over all parameters that is true at `parameter_indices`."""
        mask = np.zeros(len(self.model.parameters), bool)
        if parameter_indices is not None:
            mask[parameter_indices] = True
        return mask

    def set_parameter_count(self, parameter_count: float) -> None:
        """Store the effective `parameter_count`, with `df_residual` and `dispersion`."""
        self.parameter_count = parameter_count
        self.df_residual = self.totals.observation_count - parameter_count
        self.dispersion = self._estimate_dispersion()

    def check_optimum(self, decrement: float) -> None:
        """Raise ValueError if the squared Newton `decrement` is large enough to affect a test."""
        if self.model.loss.family:
            variance_scale = self.dispersion * self.weight_scale
        else:
            variance_scale = self.totals.loss / self.totals.observation_count
        if (
            decrement / 2 > self._objective_tolerance
            and decrement > _MAX_OPTIMUM_DISTANCE**2 * variance_scale
        ):
            raise ValueError(
                f"the model is not at the optimum for X and y (squared Newton decrement "
                f"{decrement:.3g}), so its standard errors are invalid: refit with the "
                "default optimizer and tol, and pass the same X and y to summary()"
            )

    def compute_small_sample_factor(
        self, cluster_counts: tuple[int, ...], nested_count: float = 0, singleton_count: float = 0
    ) -> float:
        """Return the factor of an HC1 covariance, or 1 for the other sandwich estimators.

        Args:
            cluster_counts: The number of clusters in each dimension, or empty without clusters.
            nested_count: The parameters that are nested in the clusters, and are not counted.
            singleton_count: The observations that are excluded from the sample size.
        """
        if cluster_counts and min(cluster_counts) < 2:
            raise ValueError(
                "cluster has only one label, but clustered standard errors require at least 2"
            )
        if self.options.covariance_type != "HC1":
            return 1.0
        sample_size = self.totals.observation_count - singleton_count
        if not cluster_counts:
            return sample_size / self.df_residual
        cluster_factor = min(cluster_counts) / (min(cluster_counts) - 1)
        return cluster_factor * (sample_size - 1) / (self.df_residual + nested_count)

    def get_likelihood_settings(
        self, offset_histogram: likelihood.OffsetHistogram | None
    ) -> likelihood.LikelihoodSettings | None:
        """Return the settings of the likelihood's pass, or None without an `offset_histogram`."""
        if offset_histogram is None:
            return None
        options = self.options
        return likelihood.LikelihoodSettings(
            null_intercept=likelihood.fit_null_intercept(offset_histogram, self.model),
            dispersion=self._likelihood_dispersion,
            has_variance_weights=options.weight_type == "variance"
            and not options.has_sampling_weights,
        )

    def build_summary(
        self, estimates: Estimates, likelihood_sums: Sequence[float] | None, **extra_fields: Any
    ) -> Summary:
        """Return the summary of `estimates`, with the `extra_fields` of `Summary`.

        `likelihood_sums` contains the fields of `LikelihoodSums`, or is None without a likelihood.
        """
        loss: Any = self.model.loss
        options = self.options
        cluster_count = min(estimates.cluster_counts, default=None)
        t_df = None
        if loss.family == "normal" and options.covariance_type != "HC0":
            t_df = self.df_residual if cluster_count is None else cluster_count - 1
        deviance, null_deviance, log_likelihood = self._compute_fit_statistics(likelihood_sums)
        is_theta_estimated = self.result.is_theta_estimated
        if is_theta_estimated:
            information = self.totals.theta_information / self.weight_scale
            extra_fields["theta"] = loss.theta
            extra_fields["theta_std_error"] = float(loss.theta / np.sqrt(information))
        if self.result.l2 and self.model.schema and self.model.has_intercept:
            extra_fields["centered_terms"] = self._find_centered_terms(self.model.schema)
        summary = Summary(
            **_mask_undefined_estimates(estimates),
            **extra_fields,
            title=build_title(loss, options, is_theta_estimated),
            level=options.confidence_level,
            t_df=t_df,
            rows=self.totals.observation_count,
            df_residual=self.df_residual,
            clusters=cluster_count,
            deviance=deviance,
            null_deviance=null_deviance,
            dispersion=self.dispersion,
            log_likelihood=log_likelihood,
            aic=2 * (self.parameter_count + is_theta_estimated - log_likelihood),
            notes=[],
        )
        l2 = self.result.l2
        if l2 and not self.ridge_diagonal[~self.is_reference_level & ~self.is_separated].any():
            l2 = 0.0
        summary.notes.extend(build_notes(summary, loss, options, l2, self.totals.pearson))
        return summary

    def _find_centered_terms(self, schema: Schema) -> tuple[str, ...]:
        """Return the categorical columns of `schema` whose levels all have an L2 penalty."""
        is_penalized = (self.ridge_diagonal > 0) & ~self.is_reference_level
        return tuple(
            term.column_names[0]
            for term, feature_slice in schema.get_term_slices()
            if isinstance(term, Categories) and is_penalized[feature_slice].all()
        )

    def _compute_fit_statistics(self, likelihood_sums: Sequence[float] | None) -> tuple[float, ...]:
        """Return the deviance, null deviance and log-likelihood from `likelihood_sums`.

        All three are NaN if `likelihood_sums` is None.
        """
        if likelihood_sums is None:
            return math.nan, math.nan, math.nan
        normalized_sums = likelihood.LikelihoodSums(
            *[value / self.weight_scale for value in likelihood_sums]
        )
        deviance = normalized_sums.compute_deviance(self.totals.loss / self.weight_scale)
        # An exact fit has a deviance and a dispersion of 0.
        scaled_deviance = np.float64(deviance) / self._likelihood_dispersion
        log_likelihood = normalized_sums.saturated_log_likelihood - scaled_deviance / 2
        return (
            float(deviance),
            float(normalized_sums.compute_null_deviance()),
            float(log_likelihood),
        )

    def _estimate_dispersion(self) -> float:
        family = self.model.loss.family
        should_estimate_dispersion = family in likelihood.FREE_DISPERSION_FAMILIES
        observation_count = self.totals.observation_count
        should_check_df_residual = (
            should_estimate_dispersion or self.options.covariance_type != "model"
        )
        if should_check_df_residual and self.df_residual < ROUNDING_TOLERANCE * observation_count:
            frequency_hint = ". With weight_type='frequency', a weight of k counts as k rows"
            raise ValueError(
                f"standard errors require df_residual > 0, but there are no degrees of freedom "
                f"with {observation_count:,.6g} rows and {self.parameter_count:,.9g} parameters"
                + (frequency_hint if self.options.weight_type == "frequency" else "")
            )
        if should_estimate_dispersion:
            return float(self.totals.pearson / self.weight_scale / self.df_residual)
        return 1.0 if family else math.nan

    @property
    def _likelihood_dispersion(self) -> float:
        """The dispersion in the log-likelihood: the maximum-likelihood variance for the normal
        family, else `dispersion`.
        """
        if self.model.loss.family != "normal":
            return self.dispersion
        return 2 * self.totals.loss / self.weight_scale / self.totals.observation_count

    @property
    def _objective_tolerance(self) -> float:
        """The absolute tolerance for `total_weight * objective`."""
        return (
            _OBJECTIVE_TOLERANCE * abs(self.total_weight * self.result.objective)
            + ROUNDING_TOLERANCE * self.totals.rounding_scale
        )

    def _check_objective(self, summed_objective: float) -> None:
        expected_objective = self.result.objective
        objective_difference = abs(summed_objective - self.total_weight * expected_objective)
        if not objective_difference <= self._objective_tolerance < math.inf:
            weight_name = self.result.weight_name
            weight_hint = f" (the column {weight_name!r})" if weight_name else ""
            penalty_hint = ". The result does not record its penalty: refit if l2 was nonzero"
            raise ValueError(
                f"X and y are not the data that was fitted: expected an objective of "
                f"{expected_objective:.7g}, but computed "
                f"{summed_objective / self.total_weight:.7g}. Pass the same rows (without any "
                f"held out for validation), sample_weight{weight_hint}, class_weight and offset"
                + (penalty_hint if self.result.l2 is None else "")
            )


def _mask_undefined_estimates(estimates: Estimates) -> dict[str, Any]:
    """Return the `Summary` fields of `estimates`, with disjoint masks and NaN where they apply."""
    covariance = estimates.covariance + estimates.covariance.T
    covariance /= 2
    # Only multiway clusters subtract terms. Any other negative variance is rounding error.
    min_variance = 0.0 if len(estimates.cluster_counts) > 1 else -math.inf
    masks = np.array(
        [
            estimates.is_unidentified & estimates.separated,
            estimates.is_unidentified,
            estimates.nested,
            estimates.unit_leverage,
            covariance.diagonal() < min_variance,
        ]
    )
    if np.count_nonzero(masks):
        masks &= ~estimates.base
        cumulative_masks = np.logical_or.accumulate(masks)
        masks[1:] &= ~cumulative_masks[:-1]  # Only the first reason applies.
        covariance[cumulative_masks[-1]] = math.nan
        covariance[:, cumulative_masks[-1]] = math.nan
    return {
        "names": estimates.names,
        "terms": estimates.terms,
        "coef": estimates.coef,
        "covariance": covariance,
        "base": estimates.base,
        "cluster_counts": estimates.cluster_counts,
        "separated": masks[0],
        "aliased": masks[1],
        "nested": masks[2],
        "unit_leverage": masks[3],
        "negative_variance": masks[4],
    }
