"""Penalties on the coefficients. The intercept is never penalized.

Methods take arrays of shape (columns, outputs), on the scale of the user's data.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

_RELATIVE_PROX_STEP = 1e-8  # The default `subgradient` changes `coef` by this fraction.


class Penalty:
    """The base class of penalties: convex, non-negative functions `g(coef)`.

    A subclass defines `value`, `prox` and `conjugate`, and also `dual_scale` if the conjugate is
    not finite everywhere.
    """

    # The properties of `ElasticNet` that the faster solvers require.
    l1: Any = 0.0
    l2: Any = 0.0
    bounded: Any = False
    smooth: Any = False
    uniform: Any = False

    def value(self, coef: np.ndarray) -> float:
        """Return the penalty `g(coef)`."""
        raise NotImplementedError

    def prox(self, coef: np.ndarray, step: Any) -> np.ndarray:
        """Return the proximal operator: the `w` minimizing `step * g(w) + |w - coef|^2 / 2`."""
        raise NotImplementedError

    def conjugate(self, dual: np.ndarray) -> float:
        """Return the convex conjugate, `max(dual . w - g(w))`, for a `dual` in its domain."""
        raise NotImplementedError

    def dual_scale(self, dual: np.ndarray) -> float:
        """Return the maximum factor, up to 1, that scales `dual` into the conjugate's domain."""
        return 1.0

    def subgradient(self, coef: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return the minimum-norm subgradient of the loss plus the penalty, at `coef`.

        `gradient` is the gradient of the loss. The norm of the result is the distance from
        `-gradient` to the penalty's subdifferential, which is 0 at the optimum.
        """
        prox_step_size = _RELATIVE_PROX_STEP * (abs(coef).max() or 1) / (abs(gradient).max() or 1)
        return (coef - self.prox(coef - prox_step_size * gradient, prox_step_size)) / prox_step_size


@dataclass(frozen=True, eq=False)
class ElasticNet(Penalty):
    """The penalty `sum(l1 * |w| + l2/2 * w^2)`, with `low <= w <= high` (Zou and Hastie, 2005).

    Each argument is a float, or an array of shape (columns, 1). An additional leading axis
    represents a stack of penalties, whose `value`, `conjugate` and `dual_scale` take stacked
    arguments and return arrays.

    Args:
        l1: The strength of the L1 (lasso) term.
        l2: The strength of the L2 (ridge) term.
        low: The lower bound of the coefficients.
        high: The upper bound of the coefficients.
    """

    l1: Any = 0.0
    l2: Any = 0.0
    low: Any = -np.inf
    high: Any = np.inf

    @functools.cached_property
    def bounded(self) -> bool:
        """Whether any coefficient has a finite bound."""
        return has_nonzero(self.low > -np.inf) or has_nonzero(self.high < np.inf)

    @functools.cached_property
    def smooth(self) -> bool:
        """Whether the penalty is differentiable: it has no L1 term and no bounds."""
        return not (has_nonzero(self.l1) or self.bounded)

    @functools.cached_property
    def uniform(self) -> bool:
        """Whether `l1` and `l2` are scalars, and there are no bounds."""
        return not (self.has_column_strengths or self.bounded)

    @property
    def has_column_strengths(self) -> bool:
        """Whether `l1` or `l2` is an array."""
        return bool(getattr(self.l1, "ndim", 0) or getattr(self.l2, "ndim", 0))

    def value(self, coef: np.ndarray) -> Any:
        """Return the sum of the L1 and L2 terms. `coef` is assumed to satisfy the bounds."""
        l2_term = sum_over_coefficients(self.l2 * coef * coef) / 2 if has_nonzero(self.l2) else 0.0
        l1_term = sum_over_coefficients(self.l1 * abs(coef)) if has_nonzero(self.l1) else 0.0
        return l2_term + l1_term

    def prox(self, coef: np.ndarray, step: Any) -> np.ndarray:
        """Return `coef` soft-thresholded by `step * l1`, divided by `1 + step * l2` and clipped."""
        unconstrained_coef = soft_threshold(coef, step * self.l1) / (1 + step * self.l2)
        return unconstrained_coef.clip(self.low, self.high)

    def conjugate(self, dual: np.ndarray) -> Any:
        """Return the convex conjugate at `dual`, which must be in its domain."""
        thresholded_dual = soft_threshold(dual, self.l1)
        with np.errstate(divide="ignore", invalid="ignore"):
            maximizer = np.where(thresholded_dual == 0, 0.0, thresholded_dual / self.l2)
            maximizer = maximizer.clip(self.low, self.high)
        maximizer[np.isinf(maximizer)] = 0  # `dual` is outside the domain only by rounding error.
        return sum_over_coefficients(dual * maximizer) - self.value(maximizer)

    def dual_scale(self, dual: np.ndarray) -> Any:
        """Return the maximum factor, up to 1, that scales `dual` into the conjugate's domain."""
        is_unbounded = (self.l2 == 0) & np.isinf(np.where(dual > 0, self.high, self.low))
        is_infeasible = is_unbounded & (abs(dual) > self.l1)
        scale_factors = np.divide(self.l1, abs(dual), np.ones(dual.shape), where=is_infeasible)
        return scale_factors.min(axis=(-2, -1), initial=1.0)

    def subgradient(self, coef: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return the minimum-norm subgradient at `coef`, given the `gradient` of the loss."""
        smooth_gradient = gradient + self.l2 * coef
        if self.smooth:
            return smooth_gradient
        right_derivative = smooth_gradient + np.where(coef < 0, -self.l1, self.l1)
        left_derivative = smooth_gradient + np.where(coef > 0, self.l1, -self.l1)
        negative_component = np.minimum(right_derivative, 0) * (coef < self.high)
        positive_component = np.maximum(left_derivative, 0) * (coef > self.low)
        return negative_component + positive_component

    def compute_directional_derivative(self, coef: np.ndarray, step: np.ndarray) -> float:
        """Return the left derivative of `g(coef + t * step)` with respect to `t`, at `t = 0`."""
        if not has_nonzero(self.l1):
            return float((self.l2 * coef * step).sum()) if has_nonzero(self.l2) else 0.0
        signs = np.where(coef == 0, -np.sign(step), np.sign(coef))
        return float(((self.l2 * coef + self.l1 * signs) * step).sum())

    def take_columns(self, column_indices: np.ndarray | slice) -> ElasticNet:
        """Return the penalty restricted to `column_indices`."""
        field_values = self.l1, self.l2, self.low, self.high
        return ElasticNet(
            *(
                field_value[column_indices] if np.ndim(field_value) else field_value
                for field_value in field_values
            )
        )


def sum_over_coefficients(coefficient_terms: np.ndarray) -> Any:
    """Return `coefficient_terms` summed over columns and outputs, but not over a leading axis."""
    return (
        coefficient_terms.sum(axis=(1, 2))
        if coefficient_terms.ndim == 3
        else float(coefficient_terms.sum())
    )


def soft_threshold(values: np.ndarray, threshold: Any) -> np.ndarray:
    """Return `sign(values) * max(|values| - threshold, 0)`."""
    return values - values.clip(-threshold, threshold)


def has_nonzero(scalar_or_array: Any) -> bool:
    """Return `np.any(scalar_or_array)`, without its overhead for scalars."""
    is_array = isinstance(scalar_or_array, np.ndarray)
    return bool(np.count_nonzero(scalar_or_array) if is_array else scalar_or_array)


def has_zero(scalar_or_array: Any) -> bool:
    """Return `not np.all(scalar_or_array)`, without its overhead for scalars."""
    return not (
        scalar_or_array.all() if isinstance(scalar_or_array, np.ndarray) else scalar_or_array
    )
