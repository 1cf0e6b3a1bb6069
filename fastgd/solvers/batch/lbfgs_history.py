"""The L-BFGS correction of an approximate inverse Hessian (Byrd, Nocedal and Schnabel, 1994)."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastgd.objective.problem import Problem
from fastgd.runtime.row_shards import split_rows
from fastgd.runtime.thread_pool import ThreadCount, map_reduce_ordered

# Returns an approximate inverse Hessian times its argument.
type Solve = Callable[[np.ndarray], np.ndarray]

_MIN_CAPACITY = 5  # The minimum number of stored secant pairs.
_MAX_CAPACITY = 24
_PAIR_COST = 24  # The cost of applying one pair, per parameter.


class _RingBuffers(NamedTuple):
    """The storage of the secant pairs. Pair `k` is at index `k % capacity`."""

    steps: np.ndarray
    gradient_changes: np.ndarray
    products: np.ndarray  # `steps[i] @ gradient_changes[j]` if pair `j` is not older, or else 0.
    scale_factors: np.ndarray  # Each pair's estimate of the initial inverse Hessian's scale.


class LbfgsHistory:
    """The most recent secant pairs (step, gradient change), in the compact representation."""

    def __init__(self, problem: Problem) -> None:
        self.parameter_count = math.prod(problem.shape)
        self.threads = problem.data.threads
        # Applying all pairs should cost less than a pass over the data.
        pairs_per_pass = problem.data.pass_cost / self.parameter_count / _PAIR_COST
        self.capacity = int(min(max(pairs_per_pass, _MIN_CAPACITY), _MAX_CAPACITY))
        # The number of pairs added since the last `clear`, which may exceed `capacity`.
        self.pair_count = 0

    @functools.cached_property
    def _buffers(self) -> _RingBuffers:
        """The ring buffers for `capacity` secant pairs, allocated on first use."""
        steps, gradient_changes = np.empty((2, self.capacity, self.parameter_count))
        inner_products = np.zeros((self.capacity, self.capacity))
        return _RingBuffers(steps, gradient_changes, inner_products, np.ones(self.capacity))

    def clear(self) -> None:
        """Discard all secant pairs."""
        self.pair_count = 0

    def add_pair(
        self,
        step: np.ndarray,
        gradient_change: np.ndarray,
        apply_initial_inverse: Solve | None = None,
    ) -> None:
        """Store `step` and `gradient_change`, unless their inner product is not positive.

        If `apply_initial_inverse` is not None, also estimate the scale factor of that initial
        inverse Hessian from the pair.
        """
        steps, gradient_changes, inner_products, scale_factors = self._buffers
        curvature = np.vdot(step, gradient_change)
        if not curvature > 0:
            return
        slot_index = self.pair_count % self.capacity
        self.pair_count += 1
        stored_steps = steps[: self.pair_count]

        def store_shard(parameter_slice: slice) -> np.ndarray:
            steps[slot_index, parameter_slice] = step.ravel()[parameter_slice]
            gradient_changes[slot_index, parameter_slice] = gradient_change.ravel()[parameter_slice]
            return stored_steps[:, parameter_slice] @ gradient_changes[slot_index, parameter_slice]

        inner_products[slot_index] = 0
        inner_products[: self.pair_count, slot_index] = map_reduce_ordered(
            store_shard, _split_parameters(stored_steps), self.threads
        )
        if apply_initial_inverse:
            initial_curvature = np.vdot(gradient_change, apply_initial_inverse(gradient_change))
            scale_factors[slot_index] = curvature / initial_curvature
        else:
            scale_factors[slot_index] = 1

    def apply_inverse_hessian(
        self, gradient: np.ndarray, apply_initial_inverse: Solve
    ) -> np.ndarray:
        """Return the product of the L-BFGS inverse Hessian and `gradient`.

        `apply_initial_inverse` applies the initial inverse Hessian, which the secant pairs correct.
        """
        if not self.pair_count:
            return apply_initial_inverse(gradient)
        steps, gradient_changes, inner_products, scale_factors = (
            buffer[: self.pair_count] for buffer in self._buffers
        )
        inner_products = inner_products[:, : self.pair_count]
        return _apply_inverse_hessian(
            gradient,
            apply_initial_inverse,
            scale_factors.mean(),
            steps,
            gradient_changes,
            inner_products,
            self.threads,
        )

    def solve_subspace(
        self, free_indices: np.ndarray, gradient: np.ndarray, hessian_diagonal: np.ndarray
    ) -> np.ndarray:
        """Apply the inverse Hessian, restricted to the parameters at `free_indices`, to `gradient`.

        `gradient` and the initial `hessian_diagonal` have one entry for each of `free_indices`.
        """
        oldest_pair_index = max(self.pair_count - self.capacity, 0)
        pair_indices = np.arange(oldest_pair_index, self.pair_count) % self.capacity
        steps = self._buffers.steps[: self.pair_count].take(free_indices, 1)
        gradient_changes = self._buffers.gradient_changes[: self.pair_count].take(free_indices, 1)
        pair_indices = pair_indices[
            np.einsum("ij,ij->i", steps, gradient_changes)[pair_indices] > 0
        ]
        if not len(pair_indices):
            return gradient / hessian_diagonal
        steps = steps[pair_indices]
        gradient_changes = gradient_changes[pair_indices]
        inner_products = np.triu(steps @ gradient_changes.T)
        initial_curvatures = (gradient_changes * gradient_changes).dot(1 / hessian_diagonal)
        scale_factor = (inner_products.diagonal() / initial_curvatures).mean()
        return _apply_inverse_hessian(
            gradient,
            lambda g: g / hessian_diagonal,
            scale_factor,
            steps,
            gradient_changes,
            inner_products,
            self.threads,
        )


def _apply_inverse_hessian(
    gradient: np.ndarray,
    apply_initial_inverse: Solve,
    scale_factor: float,
    steps: np.ndarray,
    gradient_changes: np.ndarray,
    inner_products: np.ndarray,
    threads: ThreadCount,
) -> np.ndarray:
    """Return the product of the L-BFGS inverse Hessian and `gradient`, by the compact formula.

    `scale_factor` multiplies the initial inverse Hessian `apply_initial_inverse`. `inner_products`
    is the upper triangle of `steps @ gradient_changes.T`, with the pairs in chronological order.
    """
    curvatures = inner_products.diagonal()
    # Equilibration is needed because step lengths differ by many orders of magnitude.
    equilibration_factors = np.outer(curvatures**-0.5, curvatures**-0.5)
    inverse_products = np.linalg.inv(inner_products * equilibration_factors) * equilibration_factors
    pair_weights = inverse_products @ _multiply_pairs(steps, gradient, threads)
    reduced_gradient = _add_pair_combination(gradient, 1, -pair_weights, gradient_changes, threads)
    initial_solution = apply_initial_inverse(reduced_gradient)
    secant_products = scale_factor * _multiply_pairs(gradient_changes, initial_solution, threads)
    step_weights = (curvatures * pair_weights - secant_products) @ inverse_products
    return _add_pair_combination(initial_solution, scale_factor, step_weights, steps, threads)


def _split_parameters(pair_vectors: np.ndarray) -> list[slice]:
    """Return the shards of the columns of `pair_vectors`, which has a row for each pair."""
    pair_count, parameter_count = pair_vectors.shape
    return split_rows(parameter_count, pair_count)


def _multiply_pairs(pair_vectors: np.ndarray, v: np.ndarray, threads: ThreadCount) -> np.ndarray:
    """Return `pair_vectors @ v.ravel()`."""
    flat_v = v.ravel()
    return map_reduce_ordered(
        lambda parameter_slice: pair_vectors[:, parameter_slice] @ flat_v[parameter_slice],
        _split_parameters(pair_vectors),
        threads,
    )


def _add_pair_combination(
    v: np.ndarray,
    v_factor: float,
    pair_weights: np.ndarray,
    pair_vectors: np.ndarray,
    threads: ThreadCount,
) -> np.ndarray:
    """Return `v_factor * v + pair_weights @ pair_vectors`, in the shape of `v`."""
    flat_v = v.ravel()
    combination = np.empty(v.size)

    def combine_shard(parameter_slice: slice) -> None:
        pair_sum = pair_weights @ pair_vectors[:, parameter_slice]
        np.add(v_factor * flat_v[parameter_slice], pair_sum, combination[parameter_slice])

    map_reduce_ordered(combine_shard, _split_parameters(pair_vectors), threads)
    return combination.reshape(v.shape)
