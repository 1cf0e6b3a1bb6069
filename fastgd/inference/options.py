"""Validate the arguments of `Result.summary`, and that the fitted model admits standard errors."""

import math
from typing import Any, NamedTuple

from fastgd.data.targets import ClassWeight
from fastgd.errors import SEPARATED_REASON, check_count, check_number
from fastgd.runtime.thread_pool import ThreadCount, get_thread_count

MAX_COEFFICIENTS = 5_000  # The covariance matrix then takes 200 MB.
_WEIGHT_TYPES = ("variance", "frequency", "sampling")
_COVARIANCE_TYPES = ("model", "robust", "HC0", "HC1", "HC3")


class Arguments(NamedTuple):
    """The unvalidated keywords of `Result.summary`, other than the rows."""

    class_weight: ClassWeight
    weight_type: str | None
    cov: str | None
    absorb: Any
    level: float
    threads: int | None


class Options(NamedTuple):
    """The arguments of `Result.summary`, with defaults and aliases resolved."""

    covariance_type: str  # "model", "HC0", "HC1" or "HC3".
    is_clustered: bool
    weight_type: str  # The interpretation of `sample_weight`: one of `_WEIGHT_TYPES`.
    has_sampling_weights: bool  # True if `weight_type` is "sampling" or `class_weight` is set.
    confidence_level: float
    threads: ThreadCount

    @property
    def thread_count(self) -> int:
        """`threads`, or the default count."""
        return get_thread_count(self.threads)

    @property
    def is_corrected(self) -> bool:
        """Whether the covariance is a sandwich with small-sample corrections."""
        return self.covariance_type in ("HC1", "HC3")


def resolve_options(result: Any, is_clustered: bool, arguments: Arguments) -> Options:
    """Validate `arguments` for `result`, and return them with their defaults resolved."""
    class_weight, weight_type, covariance_type, _, confidence_level, threads = arguments
    if threads is not None:
        check_count("threads", threads)
    check_number("level", confidence_level, 0, 1, "()")
    _check_choice("weight_type", weight_type, _WEIGHT_TYPES)
    _check_choice("cov", covariance_type, _COVARIANCE_TYPES)
    robust_reason = _get_robust_reason(result, is_clustered, arguments)
    if covariance_type == "model" and robust_reason:
        raise ValueError(
            f"{robust_reason}, which requires robust standard errors: omit cov='model'"
        )
    if covariance_type == "robust" or (covariance_type is None and robust_reason):
        covariance_type = "HC1"
    return Options(
        covariance_type=covariance_type or "model",
        is_clustered=is_clustered,
        weight_type=weight_type or "variance",
        has_sampling_weights=weight_type == "sampling" or class_weight is not None,
        confidence_level=confidence_level,
        threads=threads,
    )


def _get_robust_reason(result: Any, is_clustered: bool, arguments: Arguments) -> str | None:
    """Return the reason that `result` needs robust standard errors under `arguments`, or None."""
    if is_clustered:
        return "cluster is set"
    if arguments.weight_type == "sampling":
        return "weight_type is 'sampling'"
    if arguments.class_weight is not None:
        return "class_weight gives sampling weights"
    return None if result.loss.family else f"{result.loss} is not a likelihood"


def _check_choice(parameter_name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value is not None and not (isinstance(value, str) and value in choices):
        raise ValueError(f"{parameter_name} must be one of {list(choices)}, not {value!r}")


def get_unsupported_reason(result: Any) -> str | None:
    """Return the reason that `result` has no valid standard errors, or None if it has them."""
    if result.classes is not None and len(result.classes) > 2:
        if not result.loss.get_multiclass_loss().couples_outputs:
            return (
                f"{result.loss} fits the {len(result.classes)} classes one-versus-rest. Use "
                "loss='logistic', or fit and summarize each class against the rest"
            )
    elif result.coef.ndim > 1:
        description = "has several targets" if result.classes is None else "is multi-label"
        return (
            f"y {description}. The outputs are independent, so fit and summarize each column of y"
        )
    if result.loss.kinked:
        return f"{result.loss} is nonsmooth, so it has no Hessian. Use a bootstrap"
    # Results of version 0.1.0 lack `l2` too, but they also lack `has_intercept`.
    if result.l2 is None and result.has_intercept is not None:
        return (
            "the model was fitted with penalty=, whose Hessian is unknown. "
            "Use l2 and penalty_scale, or a bootstrap"
        )
    if result.l1 and (result.penalty_scale is None or result.penalty_scale.any()):
        return (
            "an L1 penalty selects and shrinks coefficients, which invalidates standard errors. "
            "Refit the selected columns on held-out rows with l1=0"
        )
    if result.at_bounds is not None:
        feature_index = result.at_bounds[0]
        feature_name = result.features[feature_index] if result.schema else f"x{feature_index}"
        return (
            f"the coefficient of {feature_name!r} is at one of its bounds, where estimates are not "
            "normally distributed. Remove that bound, or move the column into the offset"
        )
    if not (result.converged or _is_optimum_of_remaining_rows(result)):
        return (
            f"the fit has not converged ({result.stop_reason}), and standard errors are valid "
            "only at the optimum. Resume with fit(..., init=result) and the default optimizer"
        )
    return None


def _is_optimum_of_remaining_rows(result: Any) -> bool:
    """Return whether the fit excluded separated rows, and converged on the other rows."""
    if result.l2 == 0 and result.separated is not None:
        return math.isfinite(result.gap)
    return bool(result.stop_reason == SEPARATED_REASON)
