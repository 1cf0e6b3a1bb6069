"""The terms of the objective in `interior_point`, and the linear algebra of its Newton steps."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastgd.data.deferred_sum import evaluate_deferred_sums
from fastgd.kernels.quadratic.interior_point import PrimalDual
from fastgd.linalg.cholesky import Cholesky
from fastgd.linalg.conjugate_gradient import ImplicitHessian
from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.deferred_gram import defer_gram
from fastgd.objective.hessian import Hessian
from fastgd.objective.piecewise_rows import make_breakpoint_terms
from fastgd.objective.problem import Problem, compute_loss_terms
from fastgd.runtime.thread_pool import map_reduce_ordered
from fastgd.solvers.batch.costs import Costs

type LinearSolver = Callable[[np.ndarray], np.ndarray]

# Conjugate gradients stop once the squared residual norm is this fraction of the step's decrease.
PRIMAL_FORCING = 1e-7
DUAL_FORCING = 1e-12  # Replaces `PRIMAL_FORCING` when the dual variables must be feasible.
# The fraction of the mean curvature that is added to the Hessian's diagonal at one-hot columns.
_LEVEL_REGULARIZATION = 1e-12
# Up to this size, dense rows are copied, because a kernel call costs more than BLAS's product.
_MAX_COPIED_VALUE_COUNT = 200_000
_REFINEMENT_COUNT = 2  # Iterative refinement steps when restoring dual feasibility.


class PiecewiseTerms:
    """The objective as a sum of terms, each with a bounded dual variable.

    Each row has one term, or two if the loss has an `epsilon`. A term for each coefficient with an
    L1 penalty follows. Parameters are scaled: `u = w / problem.scale`.
    """

    def __init__(self, problem: Problem, uses_conjugate_gradients: bool) -> None:
        data = problem.data
        block = problem.get_block()
        loss = problem.loss.convert_to_piecewise()
        assert loss is not None
        self.problem = problem
        self.loss = loss
        self.row_count = block.row_count
        self.y = block.targets[:, 0]
        self.row_weight = block.weights / data.total_weight
        offsets = block.offsets
        self.offset = 0.0 if offsets is None else offsets[:, 0]
        self.shards = _make_shards(block)
        self.passes_at_step_start = problem.cost.passes
        self.implicit_hessian = (
            ImplicitHessian(problem, has_skewed_weights=True) if uses_conjugate_gradients else None
        )

        scale = problem.scale
        is_small = data.row_count * len(scale) <= _MAX_COPIED_VALUE_COUNT
        # The scaled columns, or None if products with them are passes over `shards`.
        self.copied_columns = None
        if is_small and data.is_on_host and not data.is_sparse:
            self.copied_columns = np.zeros((len(scale), self.row_count))
            self.copied_columns[: data.column_count + 1] = block.to_dense(scale).T
        self.l1 = problem.broadcast_to_parameters(problem.penalty.l1) * scale
        self.l2 = problem.broadcast_to_parameters(problem.penalty.l2) * scale * scale
        self.l1_indices = self.l1.nonzero()[0]

        row_terms = make_breakpoint_terms(loss, self.y, self.offset, self.row_weight)
        self.row_term_count = len(row_terms.targets)
        # An L1 term is weighted like a row, so that both converge at the same rate.
        l1 = self.l1[self.l1_indices] * self.row_count
        l1_terms = -l1, l1, 0 * l1, np.full(len(l1), 1 / self.row_count)
        self.lower_dual_bounds, self.upper_dual_bounds, self.term_targets, self.term_weights = map(
            np.concatenate, zip(row_terms, l1_terms, strict=True)
        )
        self.smoothing_widths = np.where(
            np.arange(len(self.term_weights)) < self.row_term_count, loss.width, 0.0
        )

    def update_linear_solver(self) -> None:
        """Clear `implicit_hessian` if the last step cost more data passes than a full Hessian."""
        step_passes = self.problem.cost.passes - self.passes_at_step_start
        self.passes_at_step_start = self.problem.cost.passes
        if self.implicit_hessian and step_passes > Costs(self.problem).estimate_hessian_cost():
            self.implicit_hessian = None

    def make_centered_iterate(self, u: np.ndarray) -> PrimalDual:
        """Return an iterate at `u` whose weighted products of slack and multiplier are equal."""
        residual = self.compute_scores(u) - self.term_targets
        dual_range = self.upper_dual_bounds - self.lower_dual_bounds
        max_range = 4 * max(abs(residual).mean(), 1) / (self.smoothing_widths[0] or 1e-300)
        typical_range = min(dual_range[0], max_range)
        min_slack = np.minimum(dual_range / 2, typical_range / 4)
        dual_variables = np.clip(
            0, self.lower_dual_bounds + min_slack, self.upper_dual_bounds - min_slack
        )
        upper_slack = self.upper_dual_bounds - dual_variables
        lower_slack = dual_variables - self.lower_dual_bounds
        row_term_slice = slice(self.row_term_count)
        mean_residual = (
            self.term_weights[row_term_slice]
            @ abs(residual - self.smoothing_widths * dual_variables)[row_term_slice]
            or 1.0
        )
        complementarity = mean_residual * typical_range / (2 * self.row_count * self.term_weights)
        return PrimalDual(
            u,
            residual,
            upper_slack,
            lower_slack,
            complementarity / upper_slack,
            complementarity / lower_slack,
        )

    def compute_dual(self, iterate: PrimalDual) -> np.ndarray:
        """Return the dual variables of `iterate`, from the smaller slack to preserve precision."""
        return np.where(
            iterate.lower_slack < iterate.upper_slack,
            self.lower_dual_bounds + iterate.lower_slack,
            self.upper_dual_bounds - iterate.upper_slack,
        )

    def compute_scores(self, u: np.ndarray) -> np.ndarray:
        """Return the score of each term at `u`. An L1 term's score is its scaled coefficient."""
        if len(self.term_weights) == self.row_count:
            return self._compute_row_scores(u)
        terms_per_row = self.row_term_count // self.row_count
        return np.concatenate([self._compute_row_scores(u)] * terms_per_row + [u[self.l1_indices]])

    def sum_by_row(self, term_values: np.ndarray) -> np.ndarray:
        """Return for each row the sum of its entries of `term_values`."""
        if self.row_term_count == self.row_count:
            return term_values[: self.row_count]
        return term_values[: self.row_term_count].reshape(-1, self.row_count).sum(axis=0)

    def compute_objective(self, u: np.ndarray) -> float:
        """Return the mean loss plus the penalty at `u`."""
        losses = compute_loss_terms(self.loss, self._compute_row_scores(u) + self.offset, self.y)[0]
        return float(self.row_weight @ losses + (self.l2 * u) @ u / 2 + self.l1 @ abs(u))

    def make_linear_solver(self, curvature: np.ndarray, forcing_tol: float) -> LinearSolver:
        """Return a function that applies the inverse Hessian to an unpadded, scaled gradient.

        `curvature` has an entry for each term. `forcing_tol` is the conjugate-gradient tolerance.
        """
        hessian = self.implicit_hessian
        if hessian is None:
            return self._compute_hessian(curvature).cholesky_factor.solve
        scale = self.problem.scale
        row_curvatures = self.row_weight * self.sum_by_row(curvature)
        ridge_diagonal = self.l2 + self._scatter_l1_terms(curvature)
        for column_range in hessian.layout.column_ranges:
            ridge_diagonal[column_range.start : column_range.stop] += (
                _LEVEL_REGULARIZATION * row_curvatures.sum()
            )
        inverse_scale = np.divide(1, scale, np.zeros(len(scale)), where=scale > 0)
        hessian.set_row_weights(self.problem.data.total_weight * row_curvatures)
        hessian.l2 = ridge_diagonal * inverse_scale * inverse_scale
        hessian.mark_stale()

        def solve_newton_system(gradient: np.ndarray) -> np.ndarray:
            rhs = np.pad(gradient, (0, len(inverse_scale) - len(gradient))) * inverse_scale
            step = hessian.solve(
                rhs, lambda step: step.squared_residual_norm <= forcing_tol * step.decrease
            )
            return (step.direction * inverse_scale)[: len(gradient)]

        return solve_newton_system

    def generate_correction_solvers(
        self, curvature: np.ndarray
    ) -> Iterator[tuple[LinearSolver, np.ndarray]]:
        """Yield the linear solver and the curvature of each step that restores dual feasibility.

        `curvature` has an entry for each term, and makes the first system ill-conditioned. The
        later systems remove the first system's error. They are better conditioned, because they
        clip `curvature` (with `implicit_hessian`) or omit the directions between nearly equal
        columns.
        """
        if self.implicit_hessian:
            yield self.make_linear_solver(curvature, DUAL_FORCING), curvature
            curvature = curvature.clip(max=np.median(curvature))
            solve_system = self.make_linear_solver(curvature, DUAL_FORCING)
        else:
            hessian = self._compute_hessian(curvature)
            yield hessian.cholesky_factor.solve, curvature
            solve_system = Cholesky.from_matrix(
                hessian.matrix, threads=self.problem.data.threads
            ).solve
        for _ in range(_REFINEMENT_COUNT):
            yield solve_system, curvature

    def _compute_hessian(self, curvature: np.ndarray) -> Hessian:
        """Return the Hessian in the scaled parameters, for each term's `curvature`."""
        row_curvatures = self.row_weight * self.sum_by_row(curvature)
        scale = self.problem.scale
        gram = self._map_reduce(
            lambda block, row_slice: defer_gram(block, row_curvatures[row_slice], scale)
        )

        def multiply_by_hessian(directions: np.ndarray) -> Any:
            return self._map_reduce(
                lambda block, row_slice: block.compute_hessian_products(
                    row_curvatures[row_slice, None], directions
                )
            )

        l1_curvature = self._scatter_l1_terms(curvature)[: len(gram)]
        return Hessian(self.problem, gram, multiply_by_hessian, l1_curvature)

    def compute_parameter_step(
        self, solve_system: LinearSolver, u: np.ndarray, dual_variables: np.ndarray
    ) -> np.ndarray:
        """Return the Newton step for the gradient of the Lagrangian at `u` and `dual_variables`.

        `solve_system` applies the inverse Hessian.
        """
        gradient = self._sum_scaled_rows(self.row_weight * self.sum_by_row(dual_variables))
        gradient += self._scatter_l1_terms(dual_variables) + self.l2 * u
        parameter_count = self.problem.data.column_count + 1
        gradient[:parameter_count] = -solve_system(gradient[:parameter_count])
        return gradient

    def _scatter_l1_terms(self, term_values: np.ndarray) -> np.ndarray:
        """Return for each parameter the weighted entry of its L1 term in `term_values`, or 0."""
        parameter_values = np.zeros(len(self.l1))
        parameter_values[self.l1_indices] = term_values[self.row_term_count :] / self.row_count
        return parameter_values

    def _compute_row_scores(self, u: np.ndarray) -> np.ndarray:
        """Return the score of each row, without its offset, at the scaled parameters `u`."""
        if self.copied_columns is not None:
            self.problem.cost.record_passes()
            return u @ self.copied_columns
        w = self.problem.scale * u
        return np.concatenate(self._map_reduce(lambda block, _: [block.matvec(w)]))

    def _sum_scaled_rows(self, row_factors: np.ndarray) -> np.ndarray:
        """Return the sum of the scaled rows, multiplied by `row_factors`."""
        if self.copied_columns is not None:
            self.problem.cost.record_passes()
            return self.copied_columns @ row_factors
        return self.problem.scale * self._map_reduce(
            lambda block, row_slice: block.rmatvec(row_factors[row_slice])
        )

    def _map_reduce(self, task: Callable[[BlockOperations, slice], Any]) -> Any:
        """Return the sum of `task(block, row_slice)` over `shards`, and count one pass."""
        self.problem.cost.record_passes()
        threads = self.problem.data.threads
        task_sum = map_reduce_ordered(lambda shard: task(*shard), self.shards, threads)
        return evaluate_deferred_sums(task_sum, threads)


def _make_shards(block: BlockOperations) -> list[tuple[BlockOperations, slice]]:
    """Split `block` into shards, and return each shard with its row slice."""
    shards = []
    start_row_index = 0
    for shard in block.split_into_shards():
        stop_row_index = start_row_index + shard.row_count
        shards.append((shard, slice(start_row_index, stop_row_index)))
        start_row_index = stop_row_index
    return shards
