"""The value, derivative and curvature of every built-in loss, for arrays of scores `z`.

For a classifier, the targets `y` are 1 for the true class and -1 for the others. The methods of a
custom loss are called once per element, which requires NumPy arrays.
"""

import math

import numpy as np

from fastgd import losses
from fastgd.device.namespace import Array, compute_log_softmax, compute_sigmoid, get_namespace

_MIN_SMOOTHING_WIDTH = 1e-300  # Replaces a smoothing width of 0 in a denominator.


def compute_loss_values(loss: losses.Loss, z: Array, y: Array) -> Array:
    """Return the loss of each row and output, for the scores `z` and the targets `y`."""
    xp = get_namespace(z)
    match loss:
        case losses.Squared():
            return (y - z) ** 2 / 2
        case losses.Huber(delta):
            r = abs(y - z)
            return xp.where(r <= delta, r**2 / 2, delta * (r - delta / 2))
        case losses.Quantile(q):
            return xp.maximum(q * (y - z), (q - 1) * (y - z))
        case losses.EpsilonInsensitive(epsilon):
            return _clip_negative(abs(y - z) - epsilon)
        case losses.Tweedie(power=1):
            return xp.exp(z) - y + y * (_log_counts(y) - z)
        case losses.Tweedie(power=2):
            return z - xp.log(y) + y * xp.exp(-z) - 1
        case losses.Tweedie(p):
            a = 1 - p
            b = 2 - p
            return y**b / (a * b) - _multiply_counts(y, xp.exp(a * z)) / a + xp.exp(b * z) / b
        case losses.NegativeBinomial(theta):
            log_ratio = _compute_softplus(z - math.log(theta)) - xp.log1p(y / theta)
            return y * (_log_counts(y) - z) + (y + theta) * log_ratio
        case losses.Logistic():
            # A `y` between -1 and 1 is a proportion.
            return (abs(z) - y * z) / 2 + xp.log1p(xp.exp(-abs(z)))
        case losses.Softmax():
            return xp.where(y > 0, -compute_log_softmax(z), 0.0)
        case losses.Hinge():
            return _clip_negative(1 - y * z)
        case losses.SquaredHinge():
            return _clip_negative(1 - y * z) ** 2
        case losses.ModifiedHuber():
            m = y * z
            return xp.where(m >= -1, _clip_negative(1 - m) ** 2, -4 * m)
        case losses.Piecewise(width=width, epsilon=epsilon):
            derivatives = compute_loss_derivatives(loss, z, y)
            return derivatives * (_shrink_residuals(z - y, epsilon) - width / 2 * derivatives)
    return np.vectorize(loss.value, [float])(z, y)


def compute_loss_derivatives(loss: losses.Loss, z: Array, y: Array) -> Array:
    """Return the derivative of each row's loss with respect to each of its scores `z`."""
    xp = get_namespace(z)
    match loss:
        case losses.Squared():
            return z - y
        case losses.Huber(delta):
            return xp.clip(z - y, -delta, delta)
        case losses.Quantile(q):
            return (1 - q) * _cast_mask(z > y, z) - q * _cast_mask(z < y, z)
        case losses.EpsilonInsensitive(epsilon):
            return xp.sign(z - y) * _cast_mask(abs(z - y) > epsilon, z)
        case losses.Tweedie(power=1):
            return xp.exp(z) - y
        case losses.Tweedie(p):
            return xp.exp((2 - p) * z) - _multiply_counts(y, xp.exp((1 - p) * z))
        case losses.NegativeBinomial(theta):
            log_odds = z - math.log(theta)
            return theta * compute_sigmoid(log_odds) - y * compute_sigmoid(-log_odds)
        case losses.Logistic():
            return ((1 - y) * compute_sigmoid(z) - (1 + y) * compute_sigmoid(-z)) / 2
        case losses.Softmax():
            return xp.exp(compute_log_softmax(z)) - _cast_mask(y > 0, z)
        case losses.Hinge():
            return -y * _cast_mask(y * z < 1, z)
        case losses.SquaredHinge():
            return -2 * y * _clip_negative(1 - y * z)
        case losses.ModifiedHuber():
            return -2 * y * xp.clip(1 - y * z, 0.0, 2.0)
        case losses.Piecewise(below, above, width, epsilon, is_margin):
            slopes = _shrink_residuals(z - y, epsilon) / max(width, _MIN_SMOOTHING_WIDTH)
            derivatives = xp.clip(slopes, -float(below), float(above))
            return xp.where(slopes * y > 0, 0.0, derivatives) if is_margin else derivatives
    return np.vectorize(loss.derivative, [float])(z, y)


def compute_loss_curvatures(loss: losses.Loss, z: Array, y: Array) -> Array:
    """Return the second derivative of a built-in loss with respect to each of the scores `z`."""
    xp = get_namespace(z)
    match loss:
        case losses.Squared():
            return xp.ones_like(z)
        case losses.Huber(delta):
            return _cast_mask(abs(z - y) <= delta, z)
        case losses.Quantile() | losses.EpsilonInsensitive() | losses.Hinge():
            return xp.zeros_like(z)
        case losses.Tweedie(p) if p == 1 or p > 2:  # Above 2, this is the expected curvature.
            return xp.exp((2 - p) * z)
        case losses.Tweedie(p):
            target_term = _multiply_counts(y, xp.exp((1 - p) * z))
            return (2 - p) * xp.exp((2 - p) * z) + (p - 1) * target_term
        case losses.NegativeBinomial(theta):
            return (y + theta) * _compute_sigmoid_slope(z - math.log(theta))
        case losses.Logistic():
            return _compute_sigmoid_slope(z)
        case losses.Softmax():
            probabilities = xp.exp(compute_log_softmax(z))
            return probabilities * (1 - probabilities)
        case losses.SquaredHinge():
            return 2 * _cast_mask(y * z < 1, z)
        case losses.ModifiedHuber():
            return 2 * _cast_mask((y * z >= -1) & (y * z < 1), z)
        case losses.Piecewise(below, above, width):
            derivatives = compute_loss_derivatives(loss, z, y)
            is_inside = (derivatives > -below) & (derivatives < above)
            is_quadratic = is_inside & ((derivatives != 0) | (z == y))
            return _cast_mask(is_quadratic, z) / max(width, _MIN_SMOOTHING_WIDTH)
    raise TypeError(f"loss={loss} has no array formula for its curvature")


def has_loss_formulas(loss: losses.Loss) -> bool:
    """Return whether the built-in formulas apply to `loss`, which then overrides none of them."""
    return all(
        getattr(type(loss), method_name).__module__ == losses.__name__
        for method_name in ("value", "derivative", "curvature")
    )


def has_probability_formula(loss: losses.Loss) -> bool:
    """Return whether `compute_probabilities` applies to `loss`."""
    return getattr(type(loss), "compute_probabilities", None) in (
        losses.Logistic.compute_probabilities,
        losses.ModifiedHuber.compute_probabilities,
    )


def compute_probabilities(loss: losses.Loss, z: Array) -> Array:
    """Return the (rows, classes) probabilities for scores `z`, shaped (rows,) for two classes."""
    xp = get_namespace(z)
    class_scores = xp.stack([-z, z], axis=1) if z.ndim == 1 else z
    if isinstance(loss, losses.Logistic):
        return compute_sigmoid(class_scores) if z.ndim == 1 else xp.exp(compute_log_softmax(z))
    class_weights = xp.clip(class_scores, -1.0, 1.0) + 1
    class_weights += _cast_mask(xp.all(class_weights == 0, axis=1, keepdims=True), z)
    return class_weights / xp.sum(class_weights, axis=1, keepdims=True)


def _cast_mask(mask: Array, template: Array) -> Array:
    """Return the boolean `mask` as 0 and 1, in the dtype of `template`."""
    xp = get_namespace(template)
    return xp.astype(mask, xp.result_type(template))


def _clip_negative(values: Array) -> Array:
    """Return `max(values, 0)`, elementwise."""
    return get_namespace(values).where(values < 0, 0.0, values)


def _shrink_residuals(residuals: Array, epsilon: float) -> Array:
    """Return `residuals` with their magnitudes reduced by `epsilon`, to no less than 0."""
    if not epsilon:
        return residuals
    return residuals - get_namespace(residuals).clip(residuals, -float(epsilon), float(epsilon))


def _log_counts(y: Array) -> Array:
    """Return `log(y)`, or 0 where `y` is 0."""
    xp = get_namespace(y)
    return xp.log(xp.where(y > 0, y, 1.0))


def _multiply_counts(y: Array, multipliers: Array) -> Array:
    """Return `y * multipliers`, or 0 where `y` is 0, even if `multipliers` has overflowed."""
    return y * get_namespace(multipliers).where(y > 0, multipliers, 0.0)


def _compute_softplus(z: Array) -> Array:
    """Return `log(1 + exp(z))`, without overflow."""
    xp = get_namespace(z)
    return _clip_negative(z) + xp.log1p(xp.exp(-abs(z)))


def _compute_sigmoid_slope(z: Array) -> Array:
    """Return the derivative of the sigmoid at `z`."""
    return compute_sigmoid(z) * compute_sigmoid(-z)
