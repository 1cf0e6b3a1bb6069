"""Solve `H d = b` for a table with many levels, without forming `H = X' W X + diag(l2)`.

Preconditioned conjugate gradients (Nocedal and Wright, 2006, algorithm 5.3) need only products
with `H`, which cost one pass each. If convergence is slow, a denser preconditioner is built. For
rows in memory, they iterate on the Schur complement of `level_elimination`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.block import Block
from fastgd.data.dataset import Dataset
from fastgd.data.matrix import CodedMatrix
from fastgd.data.one_hot import convert_to_coded_array, find_exclusive_column_ranges
from fastgd.jit.memory import allocate_aligned_zeros
from fastgd.kernels.passes.levels import add_gram_product
from fastgd.linalg.level_elimination import SchurComplement, sort_rows
from fastgd.linalg.schwarz import Group, SchwarzPreconditioner, find_groups
from fastgd.objective.problem import Problem


class InexactStep(NamedTuple):
    """A step `d` with the residual `r = -g - H d`, from a solve with a preconditioner `M`.

    For several right-hand sides, each field has a last axis with an entry for each.
    """

    direction: np.ndarray
    decrease: Any  # The decrease of the quadratic approximation.
    squared_residual_norm: Any  # r' M^-1 r
    residual_bound: Any  # An upper bound on r' H^-1 r, which is finite only under a ridge penalty.


class PreconditionerSettings(NamedTuple):
    """One entry of a schedule of increasingly expensive preconditioners."""

    density: float  # The maximum number of level pairs per level, for `find_groups`.
    should_add_forest: bool  # Whether to call `SchwarzPreconditioner.add_forest`.
    # The next entry is used if an iteration multiplies the squared residual by more than this.
    max_residual_ratio: float


_DEFAULT_SCHEDULE = (
    PreconditionerSettings(density=1.5, should_add_forest=False, max_residual_ratio=0.3),
    PreconditionerSettings(density=6, should_add_forest=False, max_residual_ratio=0.6),
    PreconditionerSettings(density=24, should_add_forest=False, max_residual_ratio=1),
)
_SKEWED_WEIGHT_SCHEDULE = (
    PreconditionerSettings(density=1.5, should_add_forest=False, max_residual_ratio=0.3),
    PreconditionerSettings(density=4, should_add_forest=True, max_residual_ratio=0.85),
    PreconditionerSettings(density=24, should_add_forest=True, max_residual_ratio=1),
)
_MIN_TRIAL_ITERATIONS = 6  # The number of iterations before the convergence rate is tested.
_SCHUR_SPEEDUP = 2  # An iteration on the Schur complement counts as this many in that test.
_MAX_ITERATIONS = 500
_MAX_STALENESS = 3.0  # The preconditioner is rebuilt above this `ImplicitHessian.staleness`.
_MAX_STEP_LENGTH = 1e7  # The curvature of a direction with a longer step is rounding error.


def has_categories(data: Dataset) -> bool:
    """Return whether `data` has category codes, or in-memory CSR rows with one-hot columns."""
    if not data.is_on_host:
        return False
    block = data.block
    if data.is_coded or not data.is_sparse or block is None:
        return data.is_coded
    column_ranges = find_exclusive_column_ranges(block)
    return column_ranges is not None and len(column_ranges) < data.column_count


class ImplicitHessian:
    """The operator `H = X' W X + diag(l2)`, where `W` contains the weights of `weighted_data`.

    The weights are initially the sample weights of `problem`. Call `mark_stale` after changing
    `weighted_data`, `curvature` or `l2`.
    """

    def __init__(self, problem: Problem, has_skewed_weights: bool = False) -> None:
        """Create the Hessian operator of `problem`, and select its preconditioner settings.

        `has_skewed_weights` is whether a few in-memory rows may have most of the total weight.
        """
        self.problem = problem
        self.l2 = problem.broadcast_to_parameters(problem.penalty.l2)
        self.is_fixed = np.zeros(len(self.l2), bool)  # The parameters that `solve` excludes.
        data = problem.data
        if data.is_in_memory and not data.is_coded:
            storage = problem.get_host_block().storage
            data = data.with_block(storage._replace(X=convert_to_coded_array(storage)))
        self.weighted_data = data
        self.schedule = list(_SKEWED_WEIGHT_SCHEDULE if has_skewed_weights else _DEFAULT_SCHEDULE)
        self.layout = (data.block or data.source.sample_rows(1 / data.row_count)).X
        # Centers vectors once per product, instead of once per shard. It has no rows.
        self._centered_layout = CodedMatrix(self.layout, np.empty(0, np.intp), problem.center)
        self.sorted_rows = data.block and sort_rows(data.block, problem.center, data.threads)
        self.level_slice = self.sorted_rows.level_slice if self.sorted_rows else slice(0, 0)
        self._schur_complement: SchurComplement | None = None
        self.preconditioner: SchwarzPreconditioner | None = None
        # A bound on the change in the log of any weight since the preconditioner was built.
        self.staleness = 0.0
        self.settings = PreconditionerSettings(0, False, 0)
        self.groups: list[Group] = []
        self._advance_schedule()

    @functools.cached_property
    def curvature(self) -> np.ndarray:
        """A writable array that replaces the weights of `weighted_data`, which is in memory."""
        block = self.weighted_data.block
        assert block is not None
        row_weights = np.zeros(len(block.y))
        self.weighted_data = self.weighted_data.map_blocks(
            lambda block: block._replace(weight=row_weights), 1
        )
        return row_weights

    def set_row_weights(self, row_weights: np.ndarray) -> None:
        """Replace `W` by `row_weights`, which has an entry for each in-memory row of `problem`."""
        self.curvature[self.problem.get_host_block().storage.row_indices] = row_weights
        self._schur_complement = None

    def mark_stale(self, max_log_weight_change: float = math.inf) -> None:
        """Add `max_log_weight_change`, a bound on any log weight's change, to `staleness`.

        The preconditioner is invalidated if `staleness` exceeds `_MAX_STALENESS`.
        """
        self._schur_complement = None
        self.staleness += max_log_weight_change
        if not self.staleness <= _MAX_STALENESS:
            self.preconditioner = None

    def restrict_parameters(self, is_fixed: np.ndarray, l2: np.ndarray) -> None:
        """Exclude the parameters in the mask `is_fixed` from `solve`, and set the ridge to `l2`."""
        if np.array_equal(is_fixed, self.is_fixed) and np.array_equal(l2, self.l2):
            return
        self.is_fixed = is_fixed
        self.l2 = l2
        self._schur_complement = None
        if self.preconditioner:
            self.preconditioner.factorize_blocks(l2, is_fixed)

    def multiply_vector(self, v: np.ndarray) -> tuple[np.ndarray, float]:
        """Return `H v` and `v' H v`."""
        design_matrix = self._centered_layout
        gram_product, quadratic_form = self._map_reduce(
            _compute_gram_product, self.problem.has_intercept, design_matrix.to_kernel_parameters(v)
        )
        design_matrix.center_sums(gram_product)
        total_weight = self.problem.data.total_weight
        ridge_product = self.l2 * v
        return (
            gram_product / total_weight + ridge_product,
            quadratic_form / total_weight + v @ ridge_product,
        )

    def multiply_reduced_vectors(
        self, v: np.ndarray, level_rhs: np.ndarray | None = None
    ) -> tuple[np.ndarray, Any, np.ndarray]:
        """Return `SchurComplement.multiply_vectors`, for a `v` that omits `level_slice`."""
        if self.sorted_rows is None:
            return *self.multiply_vector(v), v[:0]
        if self._schur_complement is None:
            block = self.weighted_data.block
            assert block is not None
            self._schur_complement = SchurComplement(
                self.problem, self.sorted_rows, block.weight, self.l2, self.is_fixed
            )
        return self._schur_complement.multiply_vectors(v, level_rhs)

    def solve(self, rhs: np.ndarray, is_accurate: Callable[[InexactStep], Any]) -> InexactStep:
        """Return the first iterate for `H d = rhs` that satisfies `is_accurate`, or else the last.

        If there are `sorted_rows`, `rhs` may have `LANES` columns. `is_accurate` then returns a
        mask of them.
        """
        solver_state = _ConjugateGradients(self, rhs)
        iteration_multiplier = _SCHUR_SPEEDUP if self.sorted_rows else 1
        while True:
            step = solver_state.restart(self.preconditioner or self._build_preconditioner())
            initial_decrease = step.decrease
            for iteration_count in range(_MAX_ITERATIONS):
                is_active = np.logical_not(is_accurate(step))
                if not is_active.any():
                    return step
                if (
                    self.schedule
                    and iteration_multiplier * iteration_count >= _MIN_TRIAL_ITERATIONS
                ):
                    max_ratio = self.settings.max_residual_ratio ** (
                        iteration_multiplier * iteration_count
                    )
                    max_squared_norm = (step.decrease - initial_decrease) * max_ratio
                    is_slow = is_active & (step.squared_residual_norm > max_squared_norm)
                    if is_slow.any() and self._advance_schedule():
                        break
                if not solver_state.take_step(is_active):
                    return solver_state.finish_after_breakdown(is_active)
                step = solver_state.get_step()
            else:
                return step

    def _build_preconditioner(self) -> SchwarzPreconditioner:
        """Build, cache and return the preconditioner for the current `settings` and `groups`."""
        preconditioner = SchwarzPreconditioner(
            self.problem, self.l2, self.is_fixed, self.layout, self.level_slice, self._map_reduce
        )
        preconditioner.add_groups(self.groups, self.settings.density)
        block = self.weighted_data.block
        if self.settings.should_add_forest and len(self.groups) > 1 and block is not None:
            self.problem.cost.record_passes()
            preconditioner.add_forest(block)
        self.preconditioner = preconditioner
        self.staleness = 0.0
        return preconditioner

    def _advance_schedule(self) -> bool:
        """Use the next settings of `schedule`. Return whether the preconditioner is invalidated."""
        previous_settings = self.settings
        previous_groups = self.groups
        self.settings = self.schedule.pop(0)
        if self.settings.density > previous_settings.density:
            pair_counts = self.sorted_rows.pair_counts if self.sorted_rows else {}
            self.groups = find_groups(
                self._map_reduce, self.layout, self.settings.density, pair_counts
            )
        is_unchanged = (
            self.groups == previous_groups
            and self.settings.should_add_forest == previous_settings.should_add_forest
        )
        if not (is_unchanged and self.preconditioner and self.preconditioner.is_exact):
            self.preconditioner = None
        return self.preconditioner is None

    def _map_reduce(self, task: Callable[..., Any], *args: Any) -> Any:
        """Return the sum of `task(block, *args)` over `weighted_data`, and record one data pass."""
        self.problem.cost.record_passes()
        return self.weighted_data.source.map_reduce(task, *args)


class _ConjugateGradients:
    """The state of one solve. `solution` is the only vector that has the eliminated levels."""

    def __init__(self, hessian: ImplicitHessian, rhs: np.ndarray) -> None:
        """Start from the solution of `hessian` for `rhs` in the eliminated levels alone."""
        self.hessian = hessian
        level_slice = hessian.level_slice
        self.solution = np.zeros(rhs.shape)
        self.residual = np.delete(rhs, level_slice, axis=0)
        self.decrease: Any = np.zeros(rhs.shape[1:])[()]
        self.has_taken_step = False
        if (level_rhs := rhs[level_slice]).any():
            product, _, level_solution = hessian.multiply_reduced_vectors(
                np.zeros(self.residual.shape), level_rhs
            )
            self.solution[level_slice] = level_solution
            self.residual -= product
            self.decrease = _compute_inner_products(level_rhs, level_solution) / 2

    def restart(self, preconditioner: SchwarzPreconditioner) -> InexactStep:
        """Discard the search direction, continue with `preconditioner`, and return the iterate."""
        self.preconditioner = preconditioner
        self.direction = preconditioner.solve(self.residual)
        self.squared_norm = abs(_compute_inner_products(self.residual, self.direction))
        return self.get_step()

    def get_step(self) -> InexactStep:
        """Return the current iterate. The next step overwrites its `direction`."""
        ridge_bound = self.preconditioner.compute_ridge_bound(self.residual)
        residual_bound = math.exp(self.hessian.staleness) * ridge_bound
        return InexactStep(self.solution, self.decrease, self.squared_norm, residual_bound)

    def take_step(self, is_active: Any) -> bool:
        """Advance the right-hand sides where `is_active`, unless the step length is too large.

        Return whether any has advanced.
        """
        product, curvature, self.level_direction = self.hessian.multiply_reduced_vectors(
            self.direction
        )
        is_active = is_active & (curvature * _MAX_STEP_LENGTH > self.squared_norm)
        if not is_active.any():
            return False
        self.has_taken_step = True
        step_length = is_active * self.squared_norm / np.where(is_active, curvature, 1)
        self._update_solution(step_length)
        self.residual -= step_length * product
        preconditioned_residual = self.preconditioner.solve(self.residual)
        previous_squared_norm = np.where(is_active, self.squared_norm, math.inf)
        self.squared_norm = abs(_compute_inner_products(self.residual, preconditioned_residual))
        self.direction *= self.squared_norm / previous_squared_norm
        self.direction += preconditioned_residual
        return True

    def finish_after_breakdown(self, is_active: Any) -> InexactStep:
        """Return the last iterate. If no step was taken, it includes the search direction.

        A line search may still find a step length for that direction.
        """
        if not self.has_taken_step:
            self._update_solution(1.0 * is_active)
        return self.get_step()

    def _update_solution(self, step_length: Any) -> None:
        """Add `step_length` times the search direction to `solution`, and update `decrease`."""
        level_slice = self.hessian.level_slice
        self.solution[level_slice] += _scale_columns(self.level_direction, step_length)
        self.solution[: level_slice.start] += step_length * self.direction[: level_slice.start]
        self.solution[level_slice.stop :] += step_length * self.direction[level_slice.start :]
        self.decrease = self.decrease + step_length * self.squared_norm / 2


def _scale_columns(array: np.ndarray, factors: Any) -> np.ndarray:
    """Return `array * factors`. For a few columns, BLAS is faster than broadcasting."""
    return array @ np.diag(factors) if array.ndim > 1 else array * factors


def _compute_inner_products(left: np.ndarray, right: np.ndarray) -> Any:
    """Return the inner product of two vectors, or of each pair of columns of two matrices."""
    return (left.T @ right).diagonal() if left.ndim > 1 else left @ right


def _compute_gram_product(
    block: Block, has_intercept: bool, v: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return `X' W X v` and `v' X' W X v` for the uncentered rows of `block`."""
    center = np.broadcast_to(-float(has_intercept), len(v))  # Only the intercept's entry is read.
    design_matrix = block.make_design_matrix(center)
    gram_product = allocate_aligned_zeros(len(v))
    X = design_matrix.make_kernel_rows()
    tile = design_matrix.get_tile(v)
    quadratic_form = add_gram_product(X, block.row_indices, block.weight, v, tile, gram_product)
    return gram_product, quadratic_form
