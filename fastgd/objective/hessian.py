"""The objective's Hessian, accumulated in the same pass as its value and gradient.

    H = sum_i s_i * loss''(z_i) * x_i x_i' / sum_i s_i  +  diag(l2)

It is stored for scaled columns (`Problem.scale`). It may be estimated from rows that are sampled in
proportion to their curvature and norm (Xu and others, 2016, "Sub-sampled Newton methods with
non-uniform sampling").
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastgd.device.namespace import get_namespace, take_rows
from fastgd.kernels.passes.loss_sums import draw_by_importance
from fastgd.linalg.cholesky import Cholesky, Products
from fastgd.losses import Loss
from fastgd.objective.block_operations import MIN_DIVISOR, BlockOperations, RowTerms
from fastgd.objective.deferred_gram import defer_gram, defer_softmax_gram, sum_least_squares_terms
from fastgd.objective.device_sampling import draw_device_rows
from fastgd.objective.problem import Point, Problem

MAX_SAMPLED_FRACTION = 0.5  # If `row_fraction` is at least this value, all rows are used.
_EMPTY = np.empty(0)
_MAX_NEGLIGIBLE_L1 = 1e-14  # A smaller `l1` of a scaled column is below the rounding error.


class Damping(NamedTuple):
    """Adds `strength / (scale^2 + r^2)` to the curvature of a row whose residual or score is `r`.

    Like a trust region, it bounds the step where the loss is linear. The bound on the score change
    of an outlier is proportional to `r`.
    """

    strength: float = 0.0
    scale: float = 1.0


_NO_DAMPING = Damping()


class Hessian:
    """The objective's Hessian for scaled columns, with a lazily computed Cholesky factor.

    `matrix` has a row for each column and for the intercept. Under the softmax it has one for each
    class of each of those; otherwise the same matrix applies to all outputs.
    """

    def __init__(
        self,
        problem: Problem,
        gram: np.ndarray,
        compute_loss_products: Products | None,
        ridge: np.ndarray | float = 0.0,
    ) -> None:
        """Add the penalty's curvature to `gram`, in place.

        Args:
            problem: Provides the column scales and the penalty.
            gram: The loss's Hessian for scaled columns.
            compute_loss_products: Computes products with the loss's Hessian directly from the rows.
                It is None if `gram` is estimated from a sample.
            ridge: Added to the diagonal in addition to the penalty's `l2`, for scaled columns.
        """
        self.problem = problem
        self.parameters_per_class = problem.data.column_count + 1
        self.class_count = len(gram) // self.parameters_per_class
        scale = problem.scale[: self.parameters_per_class].repeat(self.class_count)
        self.scale = scale[:, None]
        self.is_exact = compute_loss_products is not None
        self._compute_loss_products = compute_loss_products
        self.l2 = self.broadcast_to_parameters(problem.penalty.l2, 0.0) * scale * scale
        # The curvature of a constant column is set to 1, so that its step is 0.
        self._ridge = self.l2 + ridge + (scale == 0)
        self.matrix = gram
        self._shift_curvature = self._add_shift_curvature() if self.class_count > 1 else _EMPTY
        gram.ravel()[:: len(gram) + 1] += self._ridge

    @functools.cached_property
    def cholesky_factor(self) -> Cholesky:
        """The Cholesky factorization of `matrix`."""
        compute_products = self._compute_products if self.is_exact else None
        return Cholesky.from_matrix(self.matrix, compute_products, self.problem.data.threads)

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        """Return the inverse Hessian times `gradient`, which is shaped like the parameters."""
        return self.unscale_parameters(self.cholesky_factor.solve(self.scale_gradient(gradient)))

    def get_unpadded_view(self, w: np.ndarray) -> np.ndarray:
        """Return a view of `w` without its padding, with one row for each row of `matrix`."""
        return w[: self.parameters_per_class].reshape(len(self.matrix), -1)

    def scale_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Return `gradient` with respect to the parameters of the scaled columns."""
        return self.scale * self.get_unpadded_view(gradient)

    def unscale_parameters(self, scaled_parameters: np.ndarray) -> np.ndarray:
        """Convert `scaled_parameters` to the problem's padded, unscaled parameters."""
        w = np.zeros(self.problem.shape)
        self.get_unpadded_view(w)[:] = self.scale * scaled_parameters.reshape(len(self.matrix), -1)
        return w

    def broadcast_to_parameters(
        self, column_values: ArrayLike, intercept_value: float
    ) -> np.ndarray:
        """Return `column_values` followed by `intercept_value`, with one entry per `matrix` row."""
        parameter_values = self.problem.broadcast_to_parameters(column_values, intercept_value)
        return parameter_values[: self.parameters_per_class].repeat(self.class_count)

    @functools.cached_property
    def is_class_mean_fixed(self) -> np.ndarray:
        """For each column and the intercept, whether steps preserve its mean over the classes."""
        problem = self.problem
        scaled_l1 = problem.broadcast_to_parameters(problem.penalty.l1) * problem.scale
        has_negligible_l1 = scaled_l1[: self.parameters_per_class] < _MAX_NEGLIGIBLE_L1
        is_fixed = has_negligible_l1 & (not problem.penalty.bounded)
        is_fixed[-1] = True
        return is_fixed

    def _add_shift_curvature(self) -> np.ndarray:
        """Add curvature along equal shifts of all classes, under which the softmax is invariant.

        Under a ridge penalty the optimal shift is 0. Under L1 it may be nonzero, so curvature is
        added only where `is_class_mean_fixed` is True.
        Return the curvature that was added for each column.
        """
        parameters_per_class = self.parameters_per_class
        class_blocks = self.matrix.reshape(
            parameters_per_class, self.class_count, parameters_per_class, self.class_count
        )
        curvature = (
            self.matrix.diagonal().reshape(parameters_per_class, -1).mean(axis=1) / self.class_count
        )
        curvature *= self.is_class_mean_fixed
        class_blocks[np.arange(parameters_per_class), :, np.arange(parameters_per_class), :] += (
            curvature[:, None, None]
        )
        return curvature[:, None]

    def _compute_products(self, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `H V` and `V' H V` for the scaled `directions` V, computed from the rows."""
        assert self._compute_loss_products is not None
        unscaled_directions = np.zeros(
            (len(self.problem.center), self.class_count, directions.shape[1])
        )
        self.get_unpadded_view(unscaled_directions)[:] = self.scale * directions
        products, inner_products = self._compute_loss_products(unscaled_directions)
        ridge_products = self._ridge[:, None] * directions
        products = self.scale_gradient(products) + ridge_products
        inner_products = inner_products + directions.T @ ridge_products
        if self.class_count > 1:
            class_shifts = directions.reshape(self.parameters_per_class, self.class_count, -1).sum(
                axis=1
            )
            products += (self._shift_curvature * class_shifts).repeat(self.class_count, axis=0)
            inner_products += class_shifts.T @ (self._shift_curvature * class_shifts)
        return products, inner_products


class HessianEvaluation(NamedTuple):
    """A Hessian, with the parameters `w` at which it was evaluated and statistics of that pass."""

    hessian: Hessian
    w: np.ndarray
    is_damped: bool
    mean_abs_derivative: float  # The weighted mean of the loss's absolute derivative over the rows.
    mean_curvature: float
    sampling_error: float  # The ratio of parameters to sampled rows; 0 for an exact Hessian.
    row_fraction: float  # The fraction of the rows that contributed to the Hessian.


def evaluate_with_hessian(
    problem: Problem,
    w: np.ndarray,
    row_fraction: float = 1.0,
    damping: Damping = _NO_DAMPING,
) -> tuple[Point, HessianEvaluation]:
    """Return the objective and gradient of `problem` at `w`, and its Hessian, in one data pass.

    The Hessian is computed from about `row_fraction` of the rows, and includes `damping`.
    """
    data = problem.data
    *weighted_sums, sampled_count, omitted_count = problem.map_reduce_slices(
        _sum_hessian_terms, problem.loss, w, problem.scale, row_fraction, damping
    )
    mean_loss, gradient, mean_abs_derivative, mean_curvature, gram = (
        weighted_sum / data.total_weight for weighted_sum in weighted_sums
    )

    def compute_loss_products(directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `H V` and `V' H V` for the Hessian `H` of the mean loss and `V = directions`."""
        products, inner_products = problem.map_reduce_slices(
            _sum_hessian_products, problem.loss, w, damping, directions
        )
        return products / data.total_weight, inner_products / data.total_weight

    evaluation = HessianEvaluation(
        hessian=Hessian(problem, gram, None if omitted_count else compute_loss_products),
        w=w,
        is_damped=damping.strength > 0,
        mean_abs_derivative=mean_abs_derivative,
        mean_curvature=max(mean_curvature, MIN_DIVISOR),
        sampling_error=len(gram) / (row_fraction * data.row_count) if omitted_count else 0.0,
        row_fraction=sampled_count / data.row_count,
    )
    return Point(w, mean_loss + problem.compute_penalty(w), gradient), evaluation


def sample_rows_by_importance(
    curvature: np.ndarray, row_norms: np.ndarray, row_fraction: float
) -> tuple[Any, Any, int]:
    """Sample about `row_fraction` of the rows, in proportion to `curvature` and `row_norms`.

    Returns:
        The indices of the sampled rows (a slice if all are), their inclusion probabilities (1.0 if
        all rows of nonzero curvature are sampled), and the number of such rows that are omitted.
    """
    if not isinstance(curvature, np.ndarray):  # A count of nonzeros would synchronize the device.
        if row_fraction >= MAX_SAMPLED_FRACTION:
            return slice(None), 1.0, 0
        row_indices, expected_counts = draw_device_rows(curvature, row_norms, row_fraction)
        return row_indices, expected_counts, max(curvature.shape[0] - row_indices.shape[0], 1)
    nonzero_count = int(np.count_nonzero(curvature))
    if nonzero_count <= 2 * row_fraction * len(curvature):
        return slice(None) if nonzero_count == len(curvature) else curvature.nonzero()[0], 1.0, 0
    row_count = len(row_norms)
    row_indices = np.empty(row_count, np.intp)
    probabilities = np.empty(row_count)
    sampled_count = draw_by_importance(
        curvature, row_norms, row_fraction * row_count, row_indices, probabilities
    )
    return row_indices[:sampled_count], probabilities[:sampled_count], nonzero_count - sampled_count


def _sum_hessian_terms(
    block: BlockOperations,
    loss: Loss,
    w: np.ndarray,
    scale: np.ndarray,
    row_fraction: float,
    damping: Damping,
) -> tuple[Any, ...]:
    """Return the sums over `block` at `w` for `evaluate_with_hessian`.

    They are the weighted sums of the losses, gradients, absolute derivatives, curvatures and outer
    products, followed by the numbers of sampled and omitted rows. The outer products are summed
    over about `row_fraction` of the rows.
    """
    xp = get_namespace(w)
    if loss.quadratic and row_fraction == 1:  # The curvature of each row equals its weight.
        loss_sum, gradient, weight_sum, gram = sum_least_squares_terms(block, loss, w, scale)
        abs_derivative_bound = xp.sqrt(2 * loss_sum * weight_sum)
        return loss_sum, gradient, abs_derivative_bound, weight_sum, gram, block.row_count, 0
    should_record_scores = loss.couples_outputs or damping.strength > 0
    is_sampled = row_fraction < MAX_SAMPLED_FRACTION
    row_terms = block.compute_row_terms(
        loss, w, should_record_scores, scale, should_return_norms=is_sampled
    )
    curvature = compute_damped_curvature(block, loss, row_terms, damping)
    row_indices, probabilities, omitted_count = sample_rows_by_importance(
        _compute_row_importance(curvature), row_terms.row_norms, row_fraction
    )
    sampled_block = block.select_rows(row_indices)
    if loss.couples_outputs:
        weights = _compute_class_weights(
            sampled_block, take_rows(row_terms.scores, row_indices), damping
        )
        gram = defer_softmax_gram(
            sampled_block, (weights.T / probabilities).T, scale, omitted_count > 0
        )
    else:
        gram = defer_gram(
            sampled_block, take_rows(curvature[:, 0], row_indices) / probabilities, scale
        )
    weighted_sums = (
        row_terms.loss_sum,
        row_terms.gradient,
        row_terms.abs_derivative_sum,
        xp.sum(curvature),
        gram,
    )
    return *weighted_sums, sampled_block.row_count, omitted_count


def _sum_hessian_products(
    block: BlockOperations,
    loss: Loss,
    w: np.ndarray,
    damping: Damping,
    directions: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return `H V` and `V' H V` for `V = directions` and the damped Hessian of `block` at `w`."""
    row_terms = block.compute_row_terms(loss, w, should_return_scores=True)
    if loss.couples_outputs:
        curvature = _compute_class_weights(block, row_terms.scores, damping)
    else:
        curvature = compute_damped_curvature(block, loss, row_terms, damping)[:, :1]
    return block.compute_hessian_products(curvature, directions)


def _compute_row_importance(curvature: np.ndarray) -> np.ndarray:
    """Return each row's sampling weight: the sum of its `curvature` over the classes.

    With several classes, each column of `curvature` is first normalized to sum to 1.
    """
    if curvature.shape[1] == 1:
        return curvature[:, 0]
    xp = get_namespace(curvature)
    return curvature @ (1 / xp.clip(xp.ones_like(curvature[:, 0]) @ curvature, min=MIN_DIVISOR))


def compute_damped_curvature(
    block: BlockOperations, loss: Loss, row_terms: RowTerms, damping: Damping
) -> np.ndarray:
    """Return `row_terms.curvature` plus the term of `damping`, computed from `row_terms.scores`."""
    if not damping.strength:
        return row_terms.curvature
    residuals = row_terms.scores - block.targets if loss.link == "identity" else row_terms.scores
    return row_terms.curvature + block.weights[:, None] * _compute_damping_term(damping, residuals)


def _compute_damping_term(damping: Damping, residuals: np.ndarray) -> np.ndarray:
    return damping.strength / (damping.scale**2 + residuals * residuals)


def _compute_class_weights(
    block: BlockOperations, log_probabilities: np.ndarray, damping: Damping
) -> np.ndarray:
    """Return the class weights `q`: `exp(log_probabilities)` plus damping, times the row weight.

    Each row's Hessian with respect to its scores is `diag(q) - q q' / sum(q)`.
    """
    probabilities = get_namespace(log_probabilities).exp(log_probabilities)
    if damping.strength:
        probabilities += _compute_damping_term(damping, log_probabilities)
    return block.weights[:, None] * probabilities
