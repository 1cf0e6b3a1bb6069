"""Losses: scalar formulas of a score `z` and a target `y`.

A custom loss is a subclass of `Loss`. Its annotated attributes are its numeric settings. Its
methods are compiled, so they may use arithmetic and `math`, but may not call each other:

>>> import math
>>> class LogCosh(Loss):
...     scale: float = 1.0
...     def value(self, z, y):
...         r = abs(z - y) / self.scale
...         return r + math.log1p(math.exp(-2 * r)) - math.log(2)
...     def derivative(self, z, y):
...         return math.tanh((z - y) / self.scale) / self.scale
"""

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fastgd.errors import check_number
from fastgd.jit import Formula, dispatch_method, inline
from fastgd.jit.functions import clip, exp, log, log1p, maximum, minimum, soft_threshold

# Compiled code calls the methods of a packed loss through these dispatchers: `value(loss, z, y)`.
value = dispatch_method("value")
derivative = dispatch_method("derivative")
curvature = dispatch_method("curvature")

# The attributes that revert to the `Loss` defaults if a subclass overrides `value` or `derivative`.
_FORMULA_TRAITS = (
    "quadratic",
    "self_concordance",
    "family",
    "curvature",
    "convert_to_piecewise",
    "get_multiclass_loss",
)
# The step of the central differences in `Loss.curvature` is the sum of three terms.
_DIFFERENCE_STEP = 1e-4  # The step relative to `|z - y|`. With a log link, the absolute step.
_SCORE_DIFFERENCE_STEP = 1e-10  # The step relative to `|z|`.
_MIN_DIFFERENCE_STEP = 1e-100
# Beyond this score the negative binomial loss is linear, and its products would overflow.
_MAX_NEGATIVE_BINOMIAL_SCORE = 300.0
_MIN_COUNT_DIVISOR = 1e-200  # Replaces a count of 0 in a denominator.
_MIN_SMOOTHING_WIDTH = 1e-300  # Replaces a smoothing width of 0 in a denominator.
_MAX_LOGIT = 700  # `exp` overflows above about 709.
_MAX_LABEL_MEAN = 1 - 1e-12  # The logit of a label mean of 1 or -1 would be infinite.
_UNBOUNDED_SLOPE = 1e6  # Exceeds the derivative of any row's squared hinge at an optimum.


class Loss(Formula):
    """The base class of losses, which are convex and non-negative.

    A subclass defines `value` and `derivative`, and optionally `curvature` and the traits below.
    Solvers depend on the traits, never on the class.

    Attributes:
        kinked: Whether the loss is nondifferentiable at some score.
        link: The function from a mean to its score: "identity", "log", or "logit" for a classifier.
        classifies: Whether the targets are class labels, encoded as 1 and -1.
        couples_outputs: Whether the loss is a joint function of all the scores of a row.
        lipschitz: The maximum curvature, if the curvature is bounded.
        quadratic: Whether the loss is `(z - y)^2 / 2`.
        self_concordance: A bound on the derivative of the log of the curvature, or None.
        family: The distribution whose negative log-likelihood is an affine function of the loss,
            or None.
    """

    kinked: ClassVar[bool] = False
    link: ClassVar[str] = "identity"
    classifies: ClassVar[bool] = False
    couples_outputs: ClassVar[bool] = False
    lipschitz: ClassVar[float] = 1.0
    quadratic: ClassVar[bool] = False
    self_concordance: ClassVar[float | None] = None
    family: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if {"value", "derivative"} & vars(cls).keys():
            for trait_name in set(_FORMULA_TRAITS) - vars(cls).keys():
                setattr(cls, trait_name, vars(Loss)[trait_name])
        if cls.link == "log" and cls.curvature is Loss.curvature:
            cls.curvature = Loss._estimate_log_link_curvature  # type: ignore[method-assign]

    def value(self, z: float, y: float) -> float:
        """Return the loss of the score `z` for the target `y`."""
        raise NotImplementedError

    def derivative(self, z: float, y: float) -> float:
        """Return the derivative of `value` with respect to `z`."""
        raise NotImplementedError

    def curvature(self, z: float, y: float) -> float:
        """Return the second derivative with respect to `z`: by default, by central differences."""
        step = (
            _DIFFERENCE_STEP * abs(z - y) + _SCORE_DIFFERENCE_STEP * abs(z) + _MIN_DIFFERENCE_STEP
        )
        return maximum(derivative(self, z + step, y) - derivative(self, z - step, y), 0) / step / 2

    def _estimate_log_link_curvature(self, z: float, y: float) -> float:
        """Return `curvature` by central differences with a fixed step, as `z` is dimensionless."""
        step = _DIFFERENCE_STEP
        return maximum(derivative(self, z + step, y) - derivative(self, z - step, y), 0) / step / 2

    def convert_to_piecewise(self) -> Piecewise | None:
        """Return the equivalent `Piecewise` loss, or None if there is none."""
        return None

    def get_multiclass_loss(self) -> Loss:
        """Return the loss for more than two classes: by default this loss, applied one-vs-rest."""
        return self

    def apply_link(self, mean: np.ndarray) -> np.ndarray:
        """Return the link function of the target mean `mean`, which is the initial intercept."""
        return np.log(np.where(mean > 0, mean, 1.0)) if self.link == "log" else mean

    def predict(self, z: np.ndarray) -> np.ndarray:
        """Return the predicted targets for the scores `z`: the inverse of the link."""
        return np.exp(z) if self.link == "log" else z

    def check_targets(self, y: np.ndarray) -> None:
        """Raise ValueError if `y` has a target outside the loss's domain."""
        if self.link == "log":
            self._reject_invalid_targets(y, y < 0, "y >= 0")

    def _reject_invalid_targets(
        self, y: np.ndarray, is_invalid: np.ndarray, requirement: str
    ) -> None:
        """Raise ValueError for the first target in `y` where `is_invalid` is true, if there is one.

        `requirement` states the valid domain in the error message, such as "y >= 0".
        """
        if is_invalid.any():
            row_index = is_invalid.nonzero()[0][0]
            raise ValueError(
                f"{self} needs {requirement}, but row {row_index} has y = {y[is_invalid][0]}"
            )


class MarginLoss(Loss):
    """The base class of classification losses: `y` is 1 or -1. Multiclass fits are one-vs-rest."""

    classifies = True

    def apply_link(self, mean: np.ndarray) -> np.ndarray:
        """Return scores of 0, for any `mean`."""
        return np.zeros_like(mean)

    def compute_probabilities(self, z: np.ndarray) -> np.ndarray:
        """Return the (n, classes) probabilities for scores `z` of shape (n,) or (n, classes).

        Raises:
            ValueError: If the loss does not define probabilities.
        """
        raise ValueError(
            f"loss={self} defines no probabilities: use loss='logistic' or loss='modified_huber'"
        )


class Squared(Loss):
    """The least squares loss, `(y - z)^2 / 2`."""

    quadratic = True
    self_concordance = 0.0
    family = "normal"

    def value(self, z: float, y: float) -> float:
        return 0.5 * (z - y) * (z - y)

    def derivative(self, z: float, y: float) -> float:
        return z - y

    def curvature(self, z: float, y: float) -> float:
        return 1.0


class Huber(Loss):
    """The Huber loss, for regression that is robust to outliers (Huber, 1964).

    With `r = |y - z|`, it is `r^2 / 2` if `r <= delta`, and `delta * (r - delta/2)` otherwise.

    Args:
        delta: The absolute residual at which the loss becomes linear. It must be positive.
    """

    delta: float = 1.0

    def __post_init__(self) -> None:
        check_number("delta", self.delta, interval_ends="()")

    def value(self, z: float, y: float) -> float:
        loss_derivative = derivative(self, z, y)
        return loss_derivative * (z - y - 0.5 * loss_derivative)

    def derivative(self, z: float, y: float) -> float:
        return clip(z - y, -self.delta, self.delta)

    def curvature(self, z: float, y: float) -> float:
        return 1.0 if abs(z - y) <= self.delta else 0.0

    def convert_to_piecewise(self) -> Piecewise:
        return Piecewise(self.delta, self.delta, width=1)


class Quantile(Loss):
    """The pinball loss, `max(q * (y - z), (q - 1) * (y - z))` (Koenker and Bassett, 1978).

    Args:
        q: The quantile that minimizes the loss, strictly between 0 and 1.
    """

    q: float = 0.5

    kinked = True

    def __post_init__(self) -> None:
        check_number("q", self.q, 0, 1, "()")

    def value(self, z: float, y: float) -> float:
        return maximum(self.q * (y - z), (self.q - 1) * (y - z))

    def derivative(self, z: float, y: float) -> float:
        return -self.q if z < y else 1 - self.q if z > y else 0.0

    def convert_to_piecewise(self) -> Piecewise:
        return Piecewise(self.q, 1 - self.q)


class EpsilonInsensitive(Loss):
    """The loss of support vector regression, `max(0, |y - z| - epsilon)` (Vapnik, 1995).

    Args:
        epsilon: The maximum absolute residual whose loss is 0. It must be non-negative.
    """

    epsilon: float = 0.1

    kinked = True

    def __post_init__(self) -> None:
        check_number("epsilon", self.epsilon)

    def value(self, z: float, y: float) -> float:
        return maximum(abs(z - y) - self.epsilon, 0.0)

    def derivative(self, z: float, y: float) -> float:
        return 1.0 if z - y > self.epsilon else -1.0 if y - z > self.epsilon else 0.0

    def convert_to_piecewise(self) -> Piecewise:
        return Piecewise(1, 1, epsilon=self.epsilon)


@inline
def _compute_power_difference(power: float, z: float, y: float) -> float:
    """Return `(y^power - exp(z)^power) / power`, or its limit if `power` is 0."""
    # Each term is computed unconditionally, so that loops vectorize.
    log_y = log(y)
    target_power = exp(power * log_y * (y > 0)) * (y > 0)
    difference = (target_power - exp(power * z)) / (power + (power == 0))
    return log_y - z if power == 0 else difference


@inline
def _multiply_target(y: float, multiplier: float) -> float:
    """Return `y * multiplier`, or 0 if `y` is 0, even if `multiplier` has overflowed."""
    return y * multiplier if y > 0 else 0.0


class Tweedie(Loss):
    """Half the Tweedie deviance with a log link, for a variance of `mu^power` (Jorgensen, 1987).

    With `mu = exp(z)` and `p = power`, it is
    `y * (y^(1-p) - mu^(1-p)) / (1-p) - (y^(2-p) - mu^(2-p)) / (2-p)`.

    Args:
        power: The variance power, at least 1: 1 is Poisson, and 2 is Gamma. Targets must be
            non-negative, and positive if `power >= 2`.
    """

    power: float = 1.5

    link = "log"
    self_concordance = 1.0
    family = "Tweedie"

    def __post_init__(self) -> None:
        check_number("power", self.power, 1)

    def value(self, z: float, y: float) -> float:
        target_term = _multiply_target(y, _compute_power_difference(1 - self.power, z, y))
        return target_term - _compute_power_difference(2 - self.power, z, y)

    def derivative(self, z: float, y: float) -> float:
        return exp((2 - self.power) * z) - _multiply_target(y, exp((1 - self.power) * z))

    def curvature(self, z: float, y: float) -> float:
        p = self.power
        if p > 2:  # The loss is not convex, so use the expected curvature, which is positive.
            return exp((2 - p) * z)
        return (2 - p) * exp((2 - p) * z) + (p - 1) * _multiply_target(y, exp((1 - p) * z))

    def check_targets(self, y: np.ndarray) -> None:
        if self.power < 2:
            self._reject_invalid_targets(y, y < 0, "y >= 0")
        else:
            self._reject_invalid_targets(y, y <= 0, "y > 0")


class Poisson(Tweedie):
    """Half the Poisson deviance with a log link, for counts (Nelder and Wedderburn, 1972).

    With `mu = exp(z)`, it is `mu - y + y * log(y / mu)`.
    """

    power: ClassVar[float] = 1.0  # type: ignore[misc]
    self_concordance = 1.0
    family = "Poisson"

    if TYPE_CHECKING:  # Type checkers would otherwise accept the inherited `power` argument.

        def __init__(self) -> None: ...

    def value(self, z: float, y: float) -> float:
        return exp(z) - y + y * (log(y) - z)

    def derivative(self, z: float, y: float) -> float:
        return exp(z) - y

    def curvature(self, z: float, y: float) -> float:
        return exp(z)


class NegativeBinomial(Loss):
    """Half the negative binomial deviance with a log link, for overdispersed counts.

    With `mu = exp(z)`, it is `y * log(y / mu) - (y + theta) * log((y + theta) / (mu + theta))`
    (Lawless, 1987).

    Args:
        theta: The inverse dispersion: the variance is `mu + mu^2 / theta`. It must be positive.
            It stays fixed, whereas `loss="negative_binomial"` estimates it.
    """

    theta: float = 1.0

    link = "log"
    self_concordance = 1.0
    family = "negative binomial"

    def __post_init__(self) -> None:
        check_number("theta", self.theta, interval_ends="()")

    def value(self, z: float, y: float) -> float:
        # Grouping the logarithms by `y` and by `theta` avoids cancellation when either is large.
        theta = self.theta
        clipped_z = clip(z, -_MAX_NEGATIVE_BINOMIAL_SCORE, _MAX_NEGATIVE_BINOMIAL_SCORE)
        mu = exp(clipped_z)
        min_count = minimum(y, mu)
        max_count = maximum(y, mu)
        y_term = y * log1p(
            theta
            * (max_count - min_count)
            / ((max_count + theta) * maximum(min_count, _MIN_COUNT_DIVISOR))
        )
        theta_term = theta * log1p((max_count - min_count) / (min_count + theta))
        return abs(y_term - theta_term) + (z - clipped_z) * (theta if z > clipped_z else -y)

    def derivative(self, z: float, y: float) -> float:
        mu = exp(minimum(z, _MAX_NEGATIVE_BINOMIAL_SCORE))
        return self.theta * (mu - y) / (mu + self.theta)

    def curvature(self, z: float, y: float) -> float:
        mu = exp(minimum(z, _MAX_NEGATIVE_BINOMIAL_SCORE))
        denominator = mu + self.theta
        return self.theta * mu * (y + self.theta) / (denominator * denominator)


class EstimatedNegativeBinomial(NegativeBinomial):
    """The loss "negative_binomial", whose `theta` a fit estimates by maximum likelihood.

    The `loss` of the result is a `NegativeBinomial` with the estimate.

    Args:
        theta: The initial value of the estimate.
    """

    def pack(self) -> Any:
        """Return the packed `NegativeBinomial`, so that both classes share compiled kernels."""
        return NegativeBinomial(self.theta).pack()


class Logistic(MarginLoss):
    """The logistic loss, `log(1 + exp(-y * z))` (Cox, 1958).

    With more than two classes it is the softmax cross-entropy. A `y` between -1 and 1 represents
    the proportion `(1 + y) / 2` of positive labels.
    """

    link = "logit"
    lipschitz = 0.25
    self_concordance = 1.0
    family = "binomial"

    def value(self, z: float, y: float) -> float:
        return 0.5 * (abs(z) - y * z) + log1p(exp(-abs(z)))

    def derivative(self, z: float, y: float) -> float:
        exp_term = exp(-abs(z))
        sign = 1.0 if z > 0 else -1.0
        return (0.5 * (sign - y) - 0.5 * (sign + y) * exp_term) / (1 + exp_term)

    def curvature(self, z: float, y: float) -> float:
        exp_term = exp(-abs(z))
        return exp_term / ((1 + exp_term) * (1 + exp_term))

    def get_multiclass_loss(self) -> Loss:
        return Softmax()

    def apply_link(self, mean: np.ndarray) -> np.ndarray:
        """Return the log-odds for `mean`, the mean of labels that are encoded as 1 and -1."""
        return 2 * np.arctanh(mean * _MAX_LABEL_MEAN)

    def compute_probabilities(self, z: np.ndarray) -> np.ndarray:
        """Return the class probabilities: the sigmoid of (n,) scores `z`, or else their softmax."""
        if z.ndim == 1:
            exp_scores = np.exp(z.clip(-_MAX_LOGIT, _MAX_LOGIT))
            probabilities = np.empty((2, len(z)))
            negative_probabilities = np.reciprocal(exp_scores + 1, out=probabilities[0])
            np.multiply(exp_scores, negative_probabilities, out=probabilities[1])
            return probabilities.T
        probabilities = z - z.max(axis=1, keepdims=True)
        probabilities /= np.exp(probabilities, out=probabilities).dot(np.ones((z.shape[1], 1)))
        return probabilities


class Softmax(MarginLoss):
    """The multiclass form of `Logistic`: minus the log-probability of the true class.

    Kernels apply the log-softmax first, so `z` is a log-probability.
    """

    link = "logit"
    couples_outputs = True
    lipschitz = 0.5
    self_concordance = 2.0

    def value(self, z: float, y: float) -> float:
        return -z if y > 0 else 0.0

    def derivative(self, z: float, y: float) -> float:
        return exp(z) - (1.0 if y > 0 else 0.0)

    def curvature(self, z: float, y: float) -> float:
        return exp(z) * maximum(1 - exp(z), 0.0)


class Hinge(MarginLoss):
    """The loss of the support vector machine, `max(0, 1 - y * z)` (Cortes and Vapnik, 1995)."""

    kinked = True

    def value(self, z: float, y: float) -> float:
        return maximum(1 - y * z, 0.0)

    def derivative(self, z: float, y: float) -> float:
        return -y if y * z < 1 else 0.0

    def convert_to_piecewise(self) -> Piecewise:
        return Piecewise(1, 1, margin=True)


class SquaredHinge(MarginLoss):
    """The squared hinge loss, `max(0, 1 - y * z)^2` (Cortes and Vapnik, 1995)."""

    lipschitz = 2.0

    def value(self, z: float, y: float) -> float:
        slack = maximum(1 - y * z, 0.0)
        return slack * slack

    def derivative(self, z: float, y: float) -> float:
        return -2 * y * maximum(1 - y * z, 0.0)

    def curvature(self, z: float, y: float) -> float:
        return 2.0 if y * z < 1 else 0.0

    def convert_to_piecewise(self) -> Piecewise:
        return Piecewise(_UNBOUNDED_SLOPE, _UNBOUNDED_SLOPE, width=0.5, margin=True)


class ModifiedHuber(MarginLoss):
    """The loss `max(0, 1 - y * z)^2` if `y * z >= -1`, and `-4 * y * z` otherwise (Zhang, 2004)."""

    lipschitz = 2.0

    def value(self, z: float, y: float) -> float:
        slack = maximum(1 - y * z, 0.0)
        return -4 * y * z if slack > 2 else slack * slack

    def derivative(self, z: float, y: float) -> float:
        return -2 * y * clip(1 - y * z, 0.0, 2.0)

    def curvature(self, z: float, y: float) -> float:
        return 2.0 if -1 <= y * z < 1 else 0.0

    def convert_to_piecewise(self) -> Piecewise:
        return Piecewise(4, 4, width=0.5, margin=True)

    def compute_probabilities(self, z: np.ndarray) -> np.ndarray:
        """Return probabilities proportional to `clip(z, -1, 1) + 1`, or uniform if all are 0."""
        class_scores = np.multiply.outer(z, [-1.0, 1.0]) if z.ndim == 1 else z
        unnormalized_scores = class_scores.clip(-1, 1) + 1
        unnormalized_scores += ~unnormalized_scores.any(axis=1, keepdims=True)
        return unnormalized_scores / unnormalized_scores.sum(axis=1, keepdims=True)


class Piecewise(Loss):
    """A piecewise linear loss of the residual `z - y`, smoothed by its Moreau envelope.

    It is the maximum of `a * (z - y) - epsilon * |a| - width * a^2 / 2` over
    `-below <= a <= above`.

    Args:
        below: The magnitude of the slope for large negative residuals.
        above: The slope for large positive residuals.
        width: The inverse curvature of the quadratic segment. With 0 the loss is nonsmooth.
        epsilon: The maximum absolute residual whose loss is 0.
        margin: Whether `y` is a label, and the loss is 0 where `y * z > 1`.
    """

    below: float
    above: float
    width: float = 0.0
    epsilon: float = 0.0
    margin: bool = False

    def value(self, z: float, y: float) -> float:
        loss_derivative = derivative(self, z, y)
        return loss_derivative * (
            soft_threshold(z - y, self.epsilon) - 0.5 * self.width * loss_derivative
        )

    def derivative(self, z: float, y: float) -> float:
        return compute_smoothed_derivative(self, z, y, self.width)

    def curvature(self, z: float, y: float) -> float:
        loss_derivative = derivative(self, z, y)
        is_quadratic = -self.below < loss_derivative < self.above and (
            loss_derivative != 0 or z == y
        )
        return 1 / self.width if is_quadratic else 0.0

    def convert_to_piecewise(self) -> Piecewise:
        return self

    def get_dual_bounds(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the minimum and the maximum derivative of the loss for each target in `y`."""
        lower_bounds = np.where(self.margin and y < 0, 0.0, np.full(len(y), -self.below))
        upper_bounds = np.where(self.margin and y > 0, 0.0, np.full(len(y), self.above))
        return lower_bounds, upper_bounds


@inline
def compute_smoothed_derivative(
    loss: Piecewise, z: float, y: float, smoothing_width: float
) -> float:
    """Return the derivative of `loss` at `z`, using `smoothing_width` instead of `loss.width`."""
    unclipped_derivative = soft_threshold(z - y, loss.epsilon) * (
        1 / maximum(smoothing_width, _MIN_SMOOTHING_WIDTH)
    )
    return (
        0.0
        if loss.margin and unclipped_derivative * y > 0
        else clip(unclipped_derivative, -loss.below, loss.above)
    )


LOSSES_BY_NAME: dict[str, Loss] = {
    "squared": Squared(),
    "huber": Huber(),
    "quantile": Quantile(),
    "epsilon_insensitive": EpsilonInsensitive(),
    "poisson": Poisson(),
    "negative_binomial": EstimatedNegativeBinomial(),
    "gamma": Tweedie(2.0),
    "tweedie": Tweedie(),
    "logistic": Logistic(),
    "hinge": Hinge(),
    "squared_hinge": SquaredHinge(),
    "modified_huber": ModifiedHuber(),
}


def resolve_loss(loss: str | Loss) -> Loss:
    """Return the loss whose key in `LOSSES_BY_NAME` is `loss`, or validate and return an instance.

    Raises:
        ValueError: If `loss` is neither a known name nor a `Loss`, or its `link` is unsupported.
        TypeError: If the class of `loss` lacks `value` or `derivative`, or annotates `link` as a
            setting.
    """
    if isinstance(loss, str) and loss in LOSSES_BY_NAME:
        return LOSSES_BY_NAME[loss]
    if not isinstance(loss, Loss):
        raise ValueError(
            f"loss must be a Loss instance or one of {list(LOSSES_BY_NAME)}, not {loss!r}"
        )
    for method_name in ("value", "derivative"):
        if getattr(type(loss), method_name) is getattr(Loss, method_name):
            raise TypeError(f"the loss {type(loss).__name__} must define {method_name}(self, z, y)")
    valid_links = ("identity", "logit" if loss.classifies else "log")
    if loss.link not in valid_links:
        raise ValueError(f"the link of {loss} must be one of {valid_links}, not {loss.link!r}")
    if "link" in loss.Packed._fields:
        raise TypeError(f'{loss} must assign its link without an annotation, as in link = "log"')
    return loss
