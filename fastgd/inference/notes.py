"""The title and the notes of a summary."""

import numpy as np

from fastgd.inference.likelihood import FREE_DISPERSION_FAMILIES
from fastgd.inference.options import Options
from fastgd.inference.summary import Summary
from fastgd.losses import Loss

_MIN_CLUSTER_COUNT = 30
_MAX_DISPERSION_RATIO = 1.5
_NOTES_BY_MASK = {
    "aliased": (
        "An aliased column is constant, or a linear combination of other aliased columns, so the "
        "data does not determine its coefficient. Remove one column of each such set."
    ),
    "separated": (
        "A separated coefficient has no finite maximum-likelihood estimate, and its value comes "
        "from a weak penalty. Rows that it predicts exactly contribute nothing to the other "
        "standard errors."
    ),
    "nested": (
        "A nested coefficient depends on a column that is nonzero in only one cluster, so its "
        "clustered standard error is undefined."
    ),
    "unit_leverage": (
        "A coefficient marked 'leverage 1' depends on a row that is fitted exactly, such as the "
        "only row of a level, so its robust standard error is undefined."
    ),
    "negative_variance": (
        "A multiway clustered variance is a difference, and is negative for the coefficients "
        "marked 'negative'. Cluster on one column, or on columns with more clusters."
    ),
}


def build_title(loss: Loss, options: Options, is_theta_estimated: bool) -> str:
    """Return the first line of a summary. An estimated theta is printed with the statistics."""
    if options.is_clustered:
        is_default = options.covariance_type == "HC1"
        description = "clustered" if is_default else f"clustered ({options.covariance_type})"
    elif options.covariance_type == "model":
        description = "model-based"
    else:
        description = f"robust ({options.covariance_type})"
    loss_name = type(loss).__name__ if is_theta_estimated else str(loss).removesuffix("()")
    return f"{loss_name} loss, with {description} standard errors"


def build_notes(
    summary: Summary, loss: Loss, options: Options, l2: float, pearson_statistic: float
) -> list[str]:
    """Return the notes to print below `summary`.

    `l2` is the ridge penalty, or 0 if no estimated coefficient is penalized.
    """
    notes = [
        note
        for mask_name, note in _NOTES_BY_MASK.items()
        if np.count_nonzero(getattr(summary, mask_name))
    ]
    if summary.absorbed and summary.aliased.any():
        notes[0] = _describe_collinear_terms(summary)
    if summary.singletons and options.covariance_type == "HC1":
        notes.append(
            f"{summary.singletons:,} singleton rows are fitted exactly by their own fixed effect. "
            "They are excluded from the small-sample factor and from the number of clusters."
        )
    if summary.classes is not None:
        notes.append(
            "Each coefficient is a log-odds contrast with the reference class, "
            f"{summary.classes[0]}."
        )
    is_model_based = options.covariance_type == "model"
    if l2:
        interpretation = (
            "are posterior standard deviations, with the penalty as a normal prior"
            if is_model_based
            else "measure the variance of the penalized coefficients, not their bias"
        )
        notes.append(
            f"Under the L2 penalty (l2={l2:.3g}) the standard errors {interpretation}. Intervals "
            "and p-values lack their nominal coverage, and AIC counts effective parameters."
        )
    if l2 and summary.absorbed and loss.link == "logit":
        notes.append(
            "For maximum-likelihood estimates, as in fixest, refit with l2=0. That excludes the "
            "levels whose rows all have the same class."
        )
    if options.has_sampling_weights and loss.family:
        notes.append(
            "With sampling weights the log-likelihood is a pseudo-likelihood, for weights of "
            "mean 1. Likelihood-ratio tests and AIC are not valid."
        )
    if (
        summary.clusters
        and summary.clusters < _MIN_CLUSTER_COUNT
        and options.covariance_type != "HC3"
    ):
        notes.append(
            f"With only {summary.clusters} clusters, the standard errors tend to be too small."
        )
    is_count_model = loss.link == "log" and loss.family not in FREE_DISPERSION_FAMILIES
    has_fixed_dispersion = loss.family not in FREE_DISPERSION_FAMILIES
    if is_model_based and has_fixed_dispersion and summary.absorbed and not l2:
        notes.append(
            "With absorbed fixed effects, the covariance includes fixest's small-sample factor "
            "(n - 1) / (n - k), where n excludes singletons."
        )
    if is_model_based and is_count_model and summary.df_residual >= 1:
        dispersion_ratio = pearson_statistic / summary.df_residual
        if dispersion_ratio > _MAX_DISPERSION_RATIO:
            notes.append(
                f"The counts are overdispersed (Pearson chi-squared / df_residual = "
                f"{dispersion_ratio:.3g}), so the standard errors are too small: use cov='robust'."
            )
    return notes


def _describe_collinear_terms(summary: Summary) -> str:
    """Return the note that names the aliased terms of a `summary` with fixed effects."""
    assert summary.terms and summary.absorbed
    term_names = [name for name, indices in summary.terms.items() if summary.aliased[indices].any()]
    return (
        f"Collinear columns: {', '.join(term_names)}. Each is a linear combination of the fixed "
        f"effects ({', '.join(summary.absorbed)}) and the other collinear columns, so the data "
        "does not determine its coefficient."
    )
