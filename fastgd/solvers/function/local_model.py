"""A quadratic model of a user's function at one point, from finite differences of its gradient.

It preconditions the quasi-Newton method, and tests stationarity independently of scaling.
"""

import sys
from collections.abc import Callable

import numpy as np

from fastgd.solvers.function.differences import estimate_precision, select_difference_steps
from fastgd.solvers.function.settings import MinimizeSettings

MAX_DENSE_PARAMETER_COUNT = 100  # With more parameters, only the Hessian's row norms are estimated.
_MIN_HESSIAN_STEP = 1e-4  # About the fourth root of the float64 epsilon.
_MAX_RELIABLE_RELATIVE_NOISE = 1e-9  # Above this, second differences may be unreliable.
_MIN_EIGENVALUE_EXPONENT = 2.5  # Eigenvalues are at least this power of the Hessian's step.
_PROBE_COUNT = 6  # The number of random Hessian products per estimate of the row norms.
_EQUILIBRATION_ITERATIONS = 8  # For a dense Hessian. The diagonal estimate uses half as many.
_MIN_SAMPLED_EIGENVALUE = 1e-6  # A smaller one may be an artifact of a sample of the rows.
_MAX_BOUND_DISTANCE = 1e-10  # A parameter this close to a bound, relative to its scale, is on it.
_MAX_RELATIVE_NOISE = 1e-6  # Larger noise is stochastic, and is no evidence of convergence.


class LocalModel:
    """The model `value + gradient @ p + p @ H @ p / 2`, with `H` made positive definite.

    `H` is stored as a factor `T` of `inv(H) = T @ T.T`. The constructor also updates
    the evaluator's `difference_steps` for `x`. With mini-batches or many rows, `H` comes from a row
    sample. Under bounds, the model is restricted to the free parameters, as in the projected Newton
    method (Bertsekas, 1982): `T` is 0 for a parameter whose descent a bound prevents.

    Attributes:
        scales: The distance over which the function is nearly quadratic, for each parameter.
        diagonal: Parameter scales that equilibrate `H`, including those of bound parameters.
        is_free: False for each parameter whose descent a bound prevents.
        free_gradient: `gradient`, with 0 for the parameters that are not free.
        newton_step: `-inv(H) @ gradient`.
        predicted_decrease: `gradient @ inv(H) @ gradient / 2`.
        is_reliable: False if rounding error exceeds the curvature in some direction.
    """

    def __init__(self, settings: MinimizeSettings, x: np.ndarray) -> None:
        evaluator = settings.evaluator
        self.x = x
        self.evaluator = evaluator
        precision = estimate_precision(evaluator.probe_value, x)
        penalty_noise = sys.float_info.epsilon * evaluator.compute_penalty(x)
        self.precision = precision._replace(noise=precision.noise + penalty_noise)
        is_dense = len(x) <= MAX_DENSE_PARAMETER_COUNT
        self.scales = np.maximum(abs(x), 1.0)
        if is_dense or settings.uses_finite_differences:
            evaluator.difference_steps = select_difference_steps(
                evaluator.probe_value, x, precision
            )
            self.scales = evaluator.difference_steps.absolute / precision.relative ** (1 / 3)
        self.value, self.gradient = evaluator.evaluate_or_nan(x)
        self.is_free = self._find_free_parameters()
        self.free_gradient = self.gradient * self.is_free
        self.hessian_step = max(precision.relative ** (1 / 3), _MIN_HESSIAN_STEP)

        self.rotation: np.ndarray | None = None
        self.is_reliable = True
        self.hessian_rows = evaluator.sampled_rows
        if is_dense:
            diagonal = self._factorize_sampled_hessian(settings.uses_finite_differences)
        else:
            diagonal = _estimate_inverse_root_diagonal(self._multiply_hessian, len(x))
        self.diagonal = self.scales * diagonal
        self.free_diagonal = self.diagonal * self.is_free
        self.newton_step = -self.multiply_factor(self.multiply_transposed_factor(self.gradient))
        self.predicted_decrease = -float(self.gradient @ self.newton_step) / 2

    def multiply_factor(self, vector: np.ndarray) -> np.ndarray:
        """Return `T @ vector`, where `T @ T.T` is the inverse Hessian."""
        return self.free_diagonal * (vector if self.rotation is None else self.rotation @ vector)

    def multiply_transposed_factor(self, vector: np.ndarray) -> np.ndarray:
        """Return `T.T @ vector`, where `T @ T.T` is the inverse Hessian."""
        vector = self.free_diagonal * vector
        return vector if self.rotation is None else vector @ self.rotation

    def is_decrease_below_noise(self, noise_factor: float) -> bool:
        """Return whether `predicted_decrease` is at most `noise_factor` times the noise of `f`."""
        noise = min(self.precision.noise, _MAX_RELATIVE_NOISE * abs(self.value))
        return self.predicted_decrease <= noise_factor * noise

    def is_step_within_tolerance(
        self, relative_tolerance: float, absolute_tolerance: float = 0.0
    ) -> bool:
        """Return whether each entry of `newton_step` is at most its tolerance in magnitude.

        The tolerance is `relative_tolerance * max(|x|, scales) + absolute_tolerance`.
        """
        tolerance = relative_tolerance * np.maximum(abs(self.x), self.scales) + absolute_tolerance
        return bool((abs(self.newton_step) <= tolerance).all())

    def _find_free_parameters(self) -> np.ndarray:
        """Return False where the bound in the descent direction is negligibly far from `x`."""
        penalty = self.evaluator.penalty
        if not penalty.bounded:
            return np.ones(len(self.x), bool)
        distances = np.where(self.gradient > 0, self.x - penalty.low, penalty.high - self.x)
        is_near_bound = distances <= _MAX_BOUND_DISTANCE * self.scales
        return ~(is_near_bound & (distances * abs(self.gradient) <= self.precision.noise))

    def _multiply_hessian(self, vector: np.ndarray) -> np.ndarray:
        """Return `H @ vector` in the coordinates `x / scales`, or 0 outside the domain."""
        step = self.hessian_step * self.scales * vector
        forward_gradient = self.evaluator.compute_extended_gradient(
            self.x + step, self.hessian_rows
        )
        backward_gradient = self.evaluator.compute_extended_gradient(
            self.x - step, self.hessian_rows
        )
        product = self.scales * (forward_gradient - backward_gradient) / (2 * self.hessian_step)
        return np.where(np.isfinite(product), product, 0.0)

    def _factorize_sampled_hessian(self, uses_finite_differences: bool) -> np.ndarray:
        """Call `_factorize_hessian` on any `hessian_sample`, unless its Hessian is singular."""
        if self.evaluator.hessian_sample:
            self.hessian_rows = self.evaluator.hessian_sample
            diagonal = self._factorize_hessian(uses_finite_differences)
            assert self.rotation is not None
            inverse_eigenvalues = (self.rotation**2).sum(axis=0)
            if inverse_eigenvalues.max() < 1 / _MIN_SAMPLED_EIGENVALUE:
                return diagonal
            self.hessian_rows = None
        return self._factorize_hessian(uses_finite_differences)

    def _factorize_hessian(self, uses_finite_differences: bool) -> np.ndarray:
        """Set `rotation` and `is_reliable`, and return the diagonal factor for `x / scales`."""
        identity = np.eye(len(self.x))
        hessian = np.array([self._multiply_hessian(unit_vector) for unit_vector in identity])
        hessian *= np.maximum(np.outer(self.is_free, self.is_free), identity)
        diagonal, self.rotation = _factorize_inverse(
            hessian, self.hessian_step**_MIN_EIGENVALUE_EXPONENT
        )
        if uses_finite_differences and self.precision.relative > _MAX_RELIABLE_RELATIVE_NOISE:
            hessian_noise = self.precision.noise / self.hessian_step**2
            inverse_factor = (diagonal[:, None] * self.rotation)[hessian.any(axis=1) & self.is_free]
            self.is_reliable = bool(hessian_noise * (inverse_factor**2).sum() < 1)
        return diagonal


def _factorize_inverse(hessian: np.ndarray, min_eigenvalue: float) -> tuple[np.ndarray, np.ndarray]:
    """Return `d` and `R` such that `diag(d) @ R` is a factor of the inverse of `|hessian|`.

    Rows are first scaled to a maximum of 1 (Ruiz, 2001). Then each eigenvalue is replaced by the
    maximum of its magnitude and `min_eigenvalue` (Nocedal and Wright, 2006, section 3.4).
    """
    hessian = hessian / 2 + hessian.T / 2
    diagonal = np.ones(len(hessian))
    for _ in range(_EQUILIBRATION_ITERATIONS):
        row_scales = _compute_inverse_roots(abs(hessian).max(axis=1))
        hessian = row_scales[:, None] * hessian * row_scales
        diagonal *= row_scales
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    return diagonal, eigenvectors / np.sqrt(np.maximum(abs(eigenvalues), min_eigenvalue))


def _estimate_inverse_root_diagonal(
    multiply_hessian: Callable[[np.ndarray], np.ndarray], parameter_count: int
) -> np.ndarray:
    """Return `d` such that the rows of `diag(d) @ H @ diag(d)` have norms near 1.

    `multiply_hessian` computes products with `H`, which has `parameter_count` rows. A row's norm is
    the root mean square of its products with Rademacher vectors (Bradley and Murray, "Matrix-free
    approximate equilibration", 2011).
    """
    rng = np.random.default_rng(0)
    diagonal = np.ones(parameter_count)
    for _ in range(_EQUILIBRATION_ITERATIONS // 2):
        max_entry = diagonal.max()
        row_norms = np.zeros(parameter_count)
        for _ in range(_PROBE_COUNT):
            hessian_product = multiply_hessian(
                diagonal / max_entry * rng.choice([-1.0, 1.0], parameter_count)
            )
            row_norms = np.hypot(row_norms, diagonal * hessian_product * max_entry)
        diagonal *= _compute_inverse_roots(row_norms / np.sqrt(_PROBE_COUNT))
    return diagonal


def _compute_inverse_roots(row_norms: np.ndarray) -> np.ndarray:
    """Return `1 / sqrt(row_norms)`. A zero norm is replaced by the maximum norm."""
    return np.where(row_norms > 0, row_norms, row_norms.max() or 1.0) ** -0.5
