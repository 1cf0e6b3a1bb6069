"""The built-in optimizers: scalar update rules, independent of the data and its storage.

With a `learning_rate` (a number or a schedule), an optimizer applies its formula exactly. Without
one, it operates on centered, scaled columns, with a rate and a decay that are derived from the
data. In the formulas, `w` is the parameter, `g` its gradient, and `t` the update count.
"""

# ruff: noqa: RUF012  `state` is declared a class variable once, in `Optimizer`.

import math
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from fastgd.errors import check_number
from fastgd.jit import inline
from fastgd.jit.functions import exp, log
from fastgd.optimizer_base import Optimizer, get_base_weight, step_size
from fastgd.schedules import LearningRate

type Update = tuple[float, ...]  # The change in the parameter, then its new state.

_DEFAULT_BETA2_WINDOW_FACTOR = 100  # The `window_factor` of the default `beta2`: 1,000 updates.
_NADAM_DECAY_BASE = 0.96  # The base of the momentum schedule in Dozat (2016).
_RADAM_MIN_WINDOW_LENGTH = 5  # RAdam uses `v` only when `rho` exceeds this length.


@inline
def _compute_power(base: float, exponent: float) -> float:
    """Return `base ** exponent`, without a call to the C library."""
    return exp(exponent * log(base))


@inline
def _compute_bias_correction(beta: float, t: float) -> float:
    """Return `1 - beta^t`: the total weight in a moving average after `t` updates from 0."""
    return 1 - _compute_power(beta, t)


@inline
def _compute_adam_correction(beta1: float, beta2: float, t: float) -> float:
    """Return the factor that corrects the bias of `m / sqrt(v)` after `t` updates."""
    return math.sqrt(_compute_bias_correction(beta2, t)) / _compute_bias_correction(beta1, t)


class SGD(Optimizer):
    """Stochastic gradient descent: `w -= rate * g` (Robbins and Monro, 1951).

    >>> SGD(0.1)
    SGD(learning_rate=0.1)

    Args:
        learning_rate: A positive number, a schedule, or None to derive the rate from the data.
    """

    def update(self, w: float, g: float, rate: float, t: float) -> float:
        return -rate * g

    def step_size(self, rate: float, t: float) -> float:
        return rate


class Momentum(Optimizer):
    """Heavy-ball momentum: `m = beta*m - rate*g; w += m` (Polyak, 1964).

    Args:
        learning_rate: A positive number, a schedule, or None to derive the rate from the data.
        beta: The decay factor of the momentum `m`, in [0, 1).
        nesterov: Use Nesterov's update, `w += beta*m - rate*g` (Sutskever and others, 2013).
        ema: Use an exponential moving average, `m = beta*m + (1 - beta)*g; w -= rate*m`. It cannot
            be combined with `nesterov`.
    """

    beta: float = 0.9
    nesterov: bool = False
    ema: bool = False

    # "unit" is `unit_response`: the magnitude of `m` for a constant gradient of 1.
    state = {"m": 0.0, "unit": 0.0}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and self.ema:
            raise ValueError("Momentum accepts nesterov or ema, but both are True")

    def update(
        self, w: float, g: float, rate: float, t: float, m: float, unit_response: float
    ) -> Update:
        if self.ema:
            m = self.beta * m + (1 - self.beta) * g
            return -rate * m, m, self.beta * unit_response + (1 - self.beta)
        m = self.beta * m - rate * g
        parameter_change = self.beta * m - rate * g if self.nesterov else m
        return parameter_change, m, self.beta * unit_response + rate

    def step_size(self, rate: float, t: float, m: float, unit_response: float) -> float:
        if self.ema:
            return rate * unit_response
        return self.beta * unit_response + rate if self.nesterov else unit_response

    def compute_automatic_rate(self, baseline_rate: float, step_count: int) -> float:
        return baseline_rate if self.ema else baseline_rate * (1 - self.beta)

    @property
    def acceleration(self) -> float:
        return max(0.5 / (1 - self.beta), 1.0)


class AdaGrad(Optimizer):
    """AdaGrad: `v += g^2; w -= rate*g / (sqrt(v) + eps)` (Duchi, Hazan and Singer, 2011).

    Args:
        learning_rate: A positive number, a schedule, or None to derive the rate from the data.
        eps: A positive term in the denominator, which prevents division by 0.
    """

    eps: float = 1e-8

    state = {"v": 0.0}

    def update(self, w: float, g: float, rate: float, t: float, v: float) -> Update:
        v += g * g
        return -step_size(self, rate, t, v) * g, v

    def step_size(self, rate: float, t: float, v: float) -> float:
        return rate / (math.sqrt(v) + self.eps)

    def compute_automatic_rate(self, baseline_rate: float, step_count: int) -> float:
        return baseline_rate * step_count**0.5 / 2  # The step size decays as `1 / sqrt(t)`.


class FTRL(AdaGrad):
    """FTRL-Proximal: the dual averaging form of AdaGrad (McMahan and others, 2013).

    With `s = rate / (sqrt(v) + eps)` and `z += g - (1/s - 1/previous_s)*w`, the new `w` minimizes
    `z*w + w^2/(2s)` plus the penalties of all `t` updates. Coefficients that L1 sets to 0
    therefore stay 0 under gradient noise.

    Args:
        learning_rate: A positive number, a schedule, or None to derive the rate from the data.
        eps: The paper's beta: a positive term in the denominator, which limits the first steps.
    """

    eps: float = 1.0

    # "free" is `unpenalized_w`: the minimizer without penalties, `-s*z`.
    state = {"free": 0.0, "s": 0.0, "v": 0.0}
    dual_averaging = True

    def update(  # type: ignore[override]
        self, w: float, g: float, rate: float, t: float, unpenalized_w: float, s: float, v: float
    ) -> Update:
        v += g * g
        previous_s = s
        s = rate / (math.sqrt(v) + self.eps)
        parameter_change = (s / previous_s * (unpenalized_w - w) if previous_s > 0 else 0.0) - s * g
        return parameter_change, w + parameter_change, s, v

    def step_size(  # type: ignore[override]
        self, rate: float, t: float, unpenalized_w: float, s: float, v: float
    ) -> float:
        return t * s

    def compute_automatic_rate(self, baseline_rate: float, step_count: int) -> float:
        # The factor 2 compensates for the large `eps`, which reduces the first steps.
        return 2 * super().compute_automatic_rate(baseline_rate, step_count)


class RMSProp(Optimizer):
    """RMSProp (Tieleman and Hinton, 2012).

    The update is `v = beta*v + (1 - beta)*g^2; w -= rate*g / (sqrt(v) + eps)`.

    Args:
        learning_rate: A positive number, a schedule, or None to derive the rate from the data.
        beta: The decay factor of the moving average `v`, in [0, 1).
        eps: A positive term in the denominator, which prevents division by 0.
        centered: Subtract the squared moving average of `g` from `v` (Graves, 2013).
        momentum: A factor in [0, 1), for `m = momentum*m + g / (sqrt(v) + eps); w -= rate*m`
            (Graves, 2013).
    """

    beta: float = 0.9
    eps: float = 1e-8
    centered: bool = False
    momentum: float = 0.0

    state = {"v": 0.0}

    def update(self, w: float, g: float, rate: float, t: float, v: float) -> Update:
        v = self.beta * v + (1 - self.beta) * g * g
        return -step_size(self, rate, t, v) * g, v

    def step_size(self, rate: float, t: float, v: float) -> float:
        return rate / (math.sqrt(v) + self.eps)

    def pack(self) -> Any:
        """Return the named tuple for kernels: a `_GravesRMSProp` if `centered` or `momentum`."""
        packed_optimizer = super().pack()
        return (
            _GravesRMSProp.Packed(*packed_optimizer)
            if self.centered or self.momentum
            else packed_optimizer
        )

    def compute_automatic_rate(self, baseline_rate: float, step_count: int) -> float:
        return baseline_rate * (1 - self.momentum)

    def extend_averaging_window(self, window_factor: float) -> Optimizer:
        return replace(self, beta=self.beta ** (1 / window_factor))


class _GravesRMSProp(RMSProp):
    """RMSProp with `centered` or `momentum`, which need the state variables "m" and "mean"."""

    state = {"m": 0.0, "mean": 0.0, "v": 0.0}  # "mean" is `gradient_mean`.

    def update(  # type: ignore[override]
        self, w: float, g: float, rate: float, t: float, m: float, gradient_mean: float, v: float
    ) -> Update:
        gradient_mean = self.beta * gradient_mean + (1 - self.beta) * g if self.centered else 0.0
        v = self.beta * v + (1 - self.beta) * g * g
        m = self.momentum * m + g / (
            math.sqrt(max(v - gradient_mean * gradient_mean, 0.0)) + self.eps
        )
        return -rate * m, m, gradient_mean, v

    def step_size(  # type: ignore[override]
        self, rate: float, t: float, m: float, gradient_mean: float, v: float
    ) -> float:
        return (
            rate
            / (1 - self.momentum)
            / (math.sqrt(max(v - gradient_mean * gradient_mean, 0.0)) + self.eps)
        )


class Adadelta(Optimizer):
    """Adadelta: `d = g * sqrt(u + eps) / sqrt(v + eps); w -= rate*d` (Zeiler, 2012).

    `v` is a moving average of `g^2`, and `u` is a moving average of the previous `d^2`.

    Args:
        learning_rate: A positive number, a schedule, or None to derive the rate from the data.
            The paper uses 1.
        beta: The decay factor of `u` and `v`, in [0, 1).
        eps: A positive term that is added to `u` and `v`, and sets the size of the first steps.
    """

    beta: float = 0.9
    eps: float = 1e-6

    state = {"u": 0.0, "v": 0.0}

    def update(self, w: float, g: float, rate: float, t: float, u: float, v: float) -> Update:
        v = self.beta * v + (1 - self.beta) * g * g
        d = g * math.sqrt((u + self.eps) / (v + self.eps))
        return -rate * d, self.beta * u + (1 - self.beta) * d * d, v

    def compute_automatic_rate(self, baseline_rate: float, step_count: int) -> float:
        # With noisy gradients `u` grows by about `(1 - beta) * eps` per update, so the divisor is
        # the magnitude of `d` after half of the updates.
        return baseline_rate / math.sqrt(self.eps * (1 + (1 - self.beta) * step_count / 2))

    def extend_averaging_window(self, window_factor: float) -> Optimizer:
        return replace(self, beta=self.beta ** (1 / window_factor))


class _AdamBase(Optimizer):
    """The settings of Adam's variants: `m` estimates the mean of `g`, and `v` its magnitude."""

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    state = {"m": 0.0, "v": 0.0}

    def extend_averaging_window(self, window_factor: float) -> Optimizer:
        return replace(
            self, beta2=self.beta2 ** min(_DEFAULT_BETA2_WINDOW_FACTOR / window_factor, 1)
        )


class Adam(_AdamBase):
    """Adam: `w -= rate*m / (sqrt(v) + eps)` (Kingma and Ba, 2015).

    `m` and `v` are bias-corrected moving averages of `g` and `g^2`.

    Args:
        learning_rate: A positive number, a schedule, or None to derive the rate from the data.
        beta1: The decay factor of `m`, in [0, 1).
        beta2: The decay factor of `v`, in [0, 1).
        eps: A positive term in the denominator, which prevents division by 0.
        weight_decay: The decoupled weight decay of AdamW (Loshchilov and Hutter, 2019). Each update
            subtracts `rate * weight_decay * w` from every coefficient, but not from the intercept.
        amsgrad: Use the maximum of `v` over all updates (Reddi, Kale and Kumar, 2018).
    """

    weight_decay: float = 0.0
    amsgrad: bool = False

    def update(self, w: float, g: float, rate: float, t: float, m: float, v: float) -> Update:
        m = self.beta1 * m + (1 - self.beta1) * g
        v = self.beta2 * v + (1 - self.beta2) * g * g
        return -step_size(self, rate, t, m, v) * m / _compute_bias_correction(self.beta1, t), m, v

    def step_size(self, rate: float, t: float, m: float, v: float) -> float:
        return rate / (math.sqrt(v / _compute_bias_correction(self.beta2, t)) + self.eps)

    def get_weight_decay(self) -> float:
        return self.weight_decay

    def pack(self) -> Any:
        """Return the named tuple for kernels: an `_AMSGrad.Packed` if `amsgrad` is set."""
        return _AMSGrad.Packed(*super().pack()) if self.amsgrad else super().pack()


class _AMSGrad(Adam):
    """Adam with `amsgrad`, which needs the additional state variable "peak"."""

    state = {"m": 0.0, "v": 0.0, "peak": 0.0}  # "peak" is `max_v`.

    def update(  # type: ignore[override]
        self, w: float, g: float, rate: float, t: float, m: float, v: float, max_v: float
    ) -> Update:
        m = self.beta1 * m + (1 - self.beta1) * g
        v = self.beta2 * v + (1 - self.beta2) * g * g
        max_v = max(max_v, v)
        effective_step_size = step_size(self, rate, t, m, v, max_v)
        return -effective_step_size * m / _compute_bias_correction(self.beta1, t), m, v, max_v

    def step_size(  # type: ignore[override]
        self, rate: float, t: float, m: float, v: float, max_v: float
    ) -> float:
        return rate / (math.sqrt(max_v / _compute_bias_correction(self.beta2, t)) + self.eps)


class Adamax(_AdamBase):
    """Adam with the infinity norm: `v = max(beta2*v, |g| + eps); w -= rate*m / v`.

    `m` is a bias-corrected moving average of `g`. See Kingma and Ba (2015), section 7.1.

    Args:
        learning_rate: A positive number, a schedule, or None to derive the rate from the data.
        beta1: The decay factor of `m`, in [0, 1).
        beta2: The decay factor of `v`, in [0, 1).
        eps: A positive term that is added to `|g|`, which prevents division by 0.
    """

    def update(self, w: float, g: float, rate: float, t: float, m: float, v: float) -> Update:
        m = self.beta1 * m + (1 - self.beta1) * g
        v = max(self.beta2 * v, abs(g) + self.eps)
        return -step_size(self, rate, t, m, v) * m / _compute_bias_correction(self.beta1, t), m, v

    def step_size(self, rate: float, t: float, m: float, v: float) -> float:
        return rate / v


class NAdam(_AdamBase):
    """Adam with Nesterov momentum (Dozat, 2016).

    The momentum factor of update `t` is `mu = beta1 * (1 - 0.96^(t * momentum_decay) / 2)`. With
    `P` the product of all `mu` up to `t`, Adam's bias-corrected `m` is replaced by
    `(1 - mu)*g / (1 - P) + next_mu*m / (1 - P*next_mu)`.

    Args:
        learning_rate: A positive number, a schedule, or None to derive the rate from the data.
        beta1: The decay factor of `m`, the moving average of `g`, in [0, 1).
        beta2: The decay factor of `v`, the moving average of `g^2`, in [0, 1).
        eps: A positive term in the denominator, which prevents division by 0.
        momentum_decay: The non-negative rate at which `mu` increases from `beta1 / 2` to `beta1`.
    """

    momentum_decay: float = 0.004

    state = {"m": 0.0, "product": 1.0, "v": 0.0}  # "product" is `mu_product`, or `P` above.

    def update(
        self, w: float, g: float, rate: float, t: float, m: float, mu_product: float, v: float
    ) -> Update:
        decay_rate = self.momentum_decay
        mu = self.beta1 * (1 - _compute_power(_NADAM_DECAY_BASE, t * decay_rate) / 2)
        next_mu = self.beta1 * (1 - _compute_power(_NADAM_DECAY_BASE, (t + 1) * decay_rate) / 2)
        mu_product *= mu
        m = self.beta1 * m + (1 - self.beta1) * g
        v = self.beta2 * v + (1 - self.beta2) * g * g
        direction = (1 - mu) * g / (1 - mu_product) + next_mu * m / (1 - mu_product * next_mu)
        return -step_size(self, rate, t, m, mu_product, v) * direction, m, mu_product, v

    def step_size(self, rate: float, t: float, m: float, mu_product: float, v: float) -> float:
        return rate / (math.sqrt(v / _compute_bias_correction(self.beta2, t)) + self.eps)


class RAdam(_AdamBase):
    """Rectified Adam, which reduces Adam's steps while `v` is noisy (Liu and others, 2020).

    `v` averages about `rho = max_rho - 2*t*beta2^t / (1 - beta2^t)` gradients, where
    `max_rho = 2 / (1 - beta2) - 1`. While `rho <= 5` the step is `rate * m`. After that it is
    Adam's, times `sqrt((rho - 4)*(rho - 2)*max_rho / ((max_rho - 4)*(max_rho - 2)*rho))`.

    Args:
        learning_rate: A positive number, a schedule, or None to derive the rate from the data.
        beta1: The decay factor of `m`, the moving average of `g`, in [0, 1).
        beta2: The decay factor of `v`, the moving average of `g^2`, in [0, 1).
        eps: A positive term in the denominator, which prevents division by 0.
    """

    def update(self, w: float, g: float, rate: float, t: float, m: float, v: float) -> Update:
        m = self.beta1 * m + (1 - self.beta1) * g
        v = self.beta2 * v + (1 - self.beta2) * g * g
        return -step_size(self, rate, t, m, v) * m / _compute_bias_correction(self.beta1, t), m, v

    def step_size(self, rate: float, t: float, m: float, v: float) -> float:
        max_rho = 2 / (1 - self.beta2) - 1
        bias_correction = _compute_bias_correction(self.beta2, t)
        rho = max_rho - 2 * t * _compute_power(self.beta2, t) / bias_correction
        if rho <= _RADAM_MIN_WINDOW_LENGTH:
            return rate
        rectification_factor = (
            (rho - 4) * (rho - 2) * max_rho / ((max_rho - 4) * (max_rho - 2) * rho)
        )
        return rate * math.sqrt(rectification_factor * bias_correction) / (math.sqrt(v) + self.eps)


class Lion(Optimizer):
    """Lion, whose steps are signs (Chen and others, 2023).

    The update is `w -= rate * sign(beta1*m + (1 - beta1)*g); m = beta2*m + (1 - beta2)*g`.

    Args:
        learning_rate: A positive number, a schedule, or None to derive the rate from the data.
        beta1: The weight of `m` in the direction of the step, in [0, 1).
        beta2: The decay factor of `m`, in [0, 1).
        weight_decay: The decoupled weight decay. Each update subtracts `rate * weight_decay * w`
            from every coefficient, but not from the intercept.
    """

    beta1: float = 0.9
    beta2: float = 0.99
    weight_decay: float = 0.0

    state = {"m": 0.0}

    def update(self, w: float, g: float, rate: float, t: float, m: float) -> Update:
        direction = np.sign(self.beta1 * m + (1 - self.beta1) * g)
        return -rate * direction, self.beta2 * m + (1 - self.beta2) * g

    def get_weight_decay(self) -> float:
        return self.weight_decay

    def compute_automatic_rate(self, baseline_rate: float, step_count: int) -> float:
        # Every step has the length `rate`, whereas gradient noise reduces Adam's steps.
        return baseline_rate / 4


class ScheduleFree(Optimizer):
    """Schedule-free AdamW, which replaces learning rate decay by averaging (Defazio et al., 2024).

    With `v` the bias-corrected moving average of `g^2`, and `g` the gradient at `w`:

        z -= rate * (g / (sqrt(v) + eps) + weight_decay * w)
        x = (1 - c)*x + c*z
        w = beta1*x + (1 - beta1)*z

    A result holds the evaluation point `x`. An update has the weight `max_rate^weight_power` in
    that average, where `max_rate` is the maximum rate so far, so `c = 1/t` at a constant rate. L1
    and bounds apply to `z`. The defaults are those of `optax.contrib.schedule_free_adamw`.

    Args:
        learning_rate: A positive number, a schedule, or None to derive the rate from the data.
        beta1: The weight of `x` in `w`, in (0, 1).
        beta2: The decay factor of `v`, in [0, 1).
        eps: A positive term in the denominator, which prevents division by 0.
        weight_decay: The decoupled weight decay of the coefficients.
        weight_power: The non-negative exponent of `max_rate` in the weights of the average.
    """

    learning_rate: LearningRate | None = 0.0025
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    weight_power: float = 2.0

    # "offset" is `z - w`, and "weight" is `max_rate^weight_power`.
    state = {"offset": 0.0, "v": 0.0, "c": 1.0, "weight": 0.0}
    has_base_iterate = True

    def __post_init__(self) -> None:
        check_number("beta1", self.beta1, 0, 1, "()")
        super().__post_init__()

    def update(
        self,
        w: float,
        g: float,
        rate: float,
        t: float,
        offset: float,
        v: float,
        c: float,
        previous_weight: float,
    ) -> Update:
        v = self.beta2 * v + (1 - self.beta2) * g * g
        weight = max(previous_weight, _compute_power(rate, self.weight_power))
        # The sum of the previous weights is `previous_weight / c`.
        c = weight * c / (weight * c + previous_weight) if weight > 0 else 1.0
        z_change = -step_size(self, rate, t, offset, v, c, weight) * g
        w_change = c * offset + get_base_weight(self, offset, v, c, weight) * z_change
        return w_change, offset + z_change - w_change, v, c, weight

    def step_size(
        self, rate: float, t: float, offset: float, v: float, c: float, weight: float
    ) -> float:
        return rate / (math.sqrt(v / _compute_bias_correction(self.beta2, t)) + self.eps)

    def get_base_weight(self, offset: float, v: float, c: float, weight: float) -> float:
        return 1 - self.beta1 + self.beta1 * c

    def compute_evaluation_point(
        self, w: float, offset: float, v: float, c: float, weight: float
    ) -> float:
        return w - (1 - self.beta1) / self.beta1 * offset

    def get_weight_decay(self) -> float:
        return self.weight_decay


class Prodigy(_AdamBase):
    """Adam with a step size `d` that estimates the distance to the solution.

    With `w0` the initial parameters, `b = sqrt(beta2)`, and
    `step = rate * d * sqrt(1 - beta2^t) / (1 - beta1^t)` (Mishchenko and Defazio, 2024):

        m = beta1*m + (1 - beta1)*d*g
        v = beta2*v + (1 - beta2)*(d*g)^2
        s = b*s + step*d*g
        r = b*r + step*d*sum(g * (w0 - w))
        d = max(d, d_coef * r / sum(|s|))
        w -= step * (m / (sqrt(v) + d*eps) + weight_decay*w)

    The defaults are those of `optax.contrib.prodigy`.

    Args:
        learning_rate: A positive multiplier of `d`, or a schedule of it. None selects scaled
            columns and a linear decay.
        beta1: The decay factor of `m`, in [0, 1).
        beta2: The decay factor of `v`, in [0, 1).
        eps: A positive term in the denominator, which prevents division by 0.
        weight_decay: The decoupled weight decay of the coefficients.
        d0: The positive initial value of `d`.
        d_coef: A positive multiplier of the distance estimate.
        safeguard_warmup: Replace `step` by `d` in `s`, so that a warm-up does not inflate `d`.
    """

    learning_rate: LearningRate | None = 1.0
    weight_decay: float = 0.0
    d0: float = 1e-6
    d_coef: float = 1.0
    safeguard_warmup: bool = False

    state = {"m": 0.0, "v": 0.0, "s": 0.0, "w0": 0.0}
    reductions = {"correlation": "sum", "previous_s_norm": "sum", "s_norm": "sum"}
    # `d` is 0 until the first update. "unit_response" is `m` for a constant gradient of 1.
    global_state = {"d": 0.0, "r": 0.0, "s_norm": 0.0, "unit_response": 0.0, "rate_factor": 1.0}
    supports_lazy_updates = True
    d: ClassVar[float]
    r: ClassVar[float]
    s_norm: ClassVar[float]
    unit_response: ClassVar[float]

    def prepare_update(
        self, w: float, g: float, rate: float, t: float, m: float, v: float, s: float, w0: float
    ) -> Update:
        d = max(self.d, self.d0)
        step = rate * d * _compute_adam_correction(self.beta1, self.beta2, t)
        if v == 0 and w0 == 0:  # The parameter's first update, which is after `t = 1` if lazy.
            w0 = w
        m = self.beta1 * m + (1 - self.beta1) * d * g
        v = self.beta2 * v + (1 - self.beta2) * d * d * g * g
        new_s = math.sqrt(self.beta2) * s + (d if self.safeguard_warmup else step) * d * g
        return g * (w0 - w), abs(s), abs(new_s), m, v, new_s, w0

    def update_global_state(
        self, rate: float, t: float, correlation: float, previous_s_norm: float, s_norm: float
    ) -> Update:
        d = max(self.d, self.d0)
        rate_factor = d * _compute_adam_correction(self.beta1, self.beta2, t)
        r = math.sqrt(self.beta2) * self.r + rate * rate_factor * d * correlation
        if self.s_norm > previous_s_norm:  # Add the parameters that a lazy update omits.
            s_norm += self.s_norm - previous_s_norm
        unit_response = self.beta1 * self.unit_response + (1 - self.beta1) * d
        if s_norm > 0:
            d = max(d, self.d_coef * r / s_norm)
        return d, r, s_norm, unit_response, rate_factor

    def update(
        self, w: float, g: float, rate: float, t: float, m: float, v: float, s: float, w0: float
    ) -> Update:
        return -rate * m / (math.sqrt(v) + self.d * self.eps), m, v, s, w0

    def step_size(self, rate: float, t: float, m: float, v: float, s: float, w0: float) -> float:
        return rate * self.unit_response / (math.sqrt(v) + self.d * self.eps)

    def get_weight_decay(self) -> float:
        return self.weight_decay

    def compute_automatic_rate(self, baseline_rate: float, step_count: int) -> float:
        return 1.0


class Polyak(SGD):
    """SGD with the stochastic Polyak step (Loizou and others, 2021).

    With `loss` the batch's mean loss plus the L2 penalty, the update is
    `w -= min(max(loss - min_loss, 0) / sum(g^2), rate) * g`. It converges at a constant `rate` only
    if every batch can reach `min_loss`. The defaults are those of `optax.polyak_sgd`.

    Args:
        learning_rate: The maximum step size: a positive number, a schedule, or None to derive it
            from the data.
        min_loss: A lower bound on the loss of any batch. Every built-in loss is at least 0.
    """

    learning_rate: LearningRate | None = 1.0
    min_loss: float = 0.0

    reductions = {"squared_norm": "sum"}
    global_state = {"rate_factor": 1.0}
    supports_lazy_updates = True

    def prepare_update(self, w: float, g: float, rate: float, t: float) -> float:
        return g * g

    def update_global_state(self, rate: float, t: float, squared_norm: float, loss: float) -> float:
        gap = 0.0 if loss < 0 else loss
        return 1.0 if gap >= rate * squared_norm else gap / (rate * squared_norm)

    def get_min_loss(self) -> float:
        return self.min_loss

    @property
    def is_adaptive(self) -> bool:
        return False


class _VarianceReduced(SGD):
    """The base class of the methods whose gradient source corrects SGD's gradient."""

    is_variance_reduced = True

    def __post_init__(self) -> None:
        if type(self).update is not SGD.update:
            raise TypeError(f"{type(self).__name__} cannot override the update of SAGA or SVRG")
        super().__post_init__()

    def pack(self) -> Any:
        """Return SGD's named tuple, so that the same compiled kernels apply."""
        return SGD.Packed()


class SAGA(_VarianceReduced):
    """SGD with a variance-reduced gradient (Defazio, Bach and Lacoste-Julien, 2014).

    `a[i]` is the loss derivative of row `i` when it was last in a batch, or 0 before that. With
    `dz[i]` its current derivative:

        g = mean over the batch of (dz[i] - a[i])*X[i]  +  mean over all rows of a[i]*X[i]
        w -= rate*g

    The noise of `g` vanishes at the optimum, so a constant rate converges to it under a smooth
    loss. It stores one number per row and output, and requires `fit` on data in memory.

    Args:
        learning_rate: A positive number, a schedule, or None to derive the rate from the data.
    """


class SVRG(_VarianceReduced):
    """Stochastic variance-reduced gradient (Johnson and Zhang, 2013; Xiao and Zhang, 2014).

    With `snapshot` the parameters at the start of the epoch:

        g = batch_gradient(w) - batch_gradient(snapshot) + full_gradient(snapshot)
        w -= rate*g

    The noise of `g` vanishes at the optimum, so a constant rate converges to it under a smooth
    loss. Each epoch reads the data twice.

    Args:
        learning_rate: A positive number, a schedule, or None to derive the rate from the data.
    """
