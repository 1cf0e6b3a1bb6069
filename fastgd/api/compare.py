"""`compare`: run the compiled `fit` or `minimize` and its NumPy reference on the same problem."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Unpack, overload

import numpy as np

from fastgd import reference
from fastgd.api.fit import fit
from fastgd.api.minimize import minimize
from fastgd.result import Result
from fastgd.settings import expand_signature, normalize_settings
from fastgd.solvers.function.arguments import MinimizeKeywords
from fastgd.solvers.function.layout import Layout, Parameters
from fastgd.solvers.function.minimum import Minimum
from fastgd.solvers.function.objective import GradientOption, UserFunction
from fastgd.types import Features, FitKeywords, LossLike, Targets

_DEFAULT_LOSS: LossLike = "squared"
_OBSERVER_KEYWORDS = ("callback", "checkpoint")


@dataclass(frozen=True, repr=False)
class Comparison[Model: (Result, Minimum)]:
    """The results and run times of `compare`.

    Attributes:
        compiled: The result of `fastgd.fit` or `fastgd.minimize`.
        reference: The result of the same function in `fastgd.reference`.
        compiled_seconds: The run time of the compiled function, without compilation.
        reference_seconds: The run time of the reference.
    """

    compiled: Model
    reference: Model
    compiled_seconds: float
    reference_seconds: float

    @property
    def max_difference(self) -> float:
        """The maximum absolute difference in the parameters, other than separated coefficients."""
        if isinstance(self.compiled, Minimum):
            layout = Layout.from_parameters(self.compiled.x)
            compiled_x = layout.flatten_parameters(self.compiled.x, "compiled")
            reference_x = layout.flatten_parameters(self.reference.x, "reference")
            return float(abs(compiled_x - reference_x).max())
        coef_differences = np.abs(self.compiled.coef - self.reference.coef)
        if self.compiled.separated is not None:
            coef_differences = np.delete(coef_differences, self.compiled.separated, axis=0)
        intercept_differences = np.abs(self.compiled.intercept - self.reference.intercept)
        return float(max(coef_differences.max(initial=0), intercept_differences.max()))

    @property
    def speedup(self) -> float:
        """The ratio of `reference_seconds` to `compiled_seconds`."""
        return self.reference_seconds / self.compiled_seconds

    def __repr__(self) -> str:
        return (
            f"compiled            {self.compiled_seconds:.3g} s\n"
            f"NumPy reference     {self.reference_seconds:.3g} s\n"
            f"speedup             {self.speedup:,.1f}x\n"
            f"largest difference  {self.max_difference:.2g}"
        )


@overload
def compare(
    X: UserFunction,
    y: Parameters,
    loss: GradientOption = None,
    /,
    **settings: Unpack[MinimizeKeywords],
) -> Comparison[Minimum]: ...


@overload
def compare(
    X: Features,
    y: Targets | None = None,
    loss: LossLike = "squared",
    **settings: Unpack[FitKeywords],
) -> Comparison[Result]: ...


@expand_signature(FitKeywords)
def compare(
    X: Features | UserFunction,
    y: Targets | Parameters | None = None,
    loss: LossLike | GradientOption = _DEFAULT_LOSS,
    **settings: Any,
) -> Comparison[Any]:
    """Solve one problem with the compiled code and with the NumPy reference, and time both.

    `compare(X, y, loss, ...)` runs `fit`, and `compare(f, x0, gradient, ...)` runs `minimize`.

    Args:
        X, y, loss: As in `fastgd.fit`, with the data in memory. If `X` is a function, they are the
            `f`, `x0` and `gradient` of `fastgd.minimize`.
        **settings: The keywords of that function, which both runs receive. Only the compiled run
            uses `callback` and `checkpoint`.

    Returns:
        Both results, their run times without compilation, and their maximum difference.
    """
    if not callable(X):
        return _compare_fits((X, y, loss), normalize_settings(settings))
    x0 = settings.pop("x0", y)
    gradient = settings.pop("gradient", None if loss is _DEFAULT_LOSS else loss)
    return _compare_minima((X, x0, gradient), settings)


def _compare_fits(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Comparison[Result]:
    """Compare `fit` with its reference, for the positional `arguments` and the `keywords`."""
    reference_keywords = _remove_observers(keywords)
    fit(*arguments, **reference_keywords)  # Compiles the kernels.
    compiled_result, compiled_seconds = _time_call(fit, arguments, keywords)
    if compiled_result.l2 and keywords.get("l2") is None and compiled_result.separated is None:
        # The data is separable, so `fit` applied a small L2 penalty to all columns.
        reference_keywords |= {
            "l2": compiled_result.l2,
            "penalty_scale": compiled_result.penalty_scale,
            "base": None,
        }
    reference_result, reference_seconds = _time_call(reference.fit, arguments, reference_keywords)
    return Comparison(compiled_result, reference_result, compiled_seconds, reference_seconds)


def _compare_minima(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Comparison[Minimum]:
    """Compare `minimize` with its reference, for the positional `arguments` and the `keywords`."""
    reference_keywords = _remove_observers(keywords)
    minimize(*arguments, **reference_keywords)  # Compiles the kernels.
    compiled_result, compiled_seconds = _time_call(minimize, arguments, keywords)
    reference_result, reference_seconds = _time_call(
        reference.minimize, arguments, reference_keywords
    )
    return Comparison(compiled_result, reference_result, compiled_seconds, reference_seconds)


def _remove_observers(keywords: dict[str, Any]) -> dict[str, Any]:
    """Return `keywords` without those that have side effects."""
    return {name: value for name, value in keywords.items() if name not in _OBSERVER_KEYWORDS}


def _time_call[Model](
    function: Callable[..., Model], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[Model, float]:
    """Return `function(*arguments, **keywords)`, and its run time in seconds."""
    start_time = time.perf_counter()
    result = function(*arguments, **keywords)
    return result, time.perf_counter() - start_time
