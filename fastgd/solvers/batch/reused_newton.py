"""Proximal Newton steps that reuse a Hessian, for a problem with few columns.

Each step minimizes a quadratic approximation of the objective exactly, by an active-set method:

    x = argmin  g'(x - v) + (x - v)' H (x - v) / 2 + penalty(x)

`H` is the Hessian of the loss at an earlier point (Lee, Sun and Saunders, 2014). It is recomputed
only when the extra steps that it has caused cost as much as a new Hessian. `g` is the gradient at
the last point `v`, corrected by the last few steps (Anderson, 1965) or, in the first step for a
penalty of a path, by the last few solutions. For least squares the approximation is exact: one step
solves the problem, and no data is read.

On a path, the final step `d` for a penalty is not evaluated. With the row curvatures `h` of `H`,
the derivatives at `v` plus `h * X d` are a dual point whose gradient is that of the approximation.
If no row's curvature differs from `h` by more than a factor `r`, its Fenchel-Young gap in the loss
is at most `r d' H d`. Self-concordance bounds `r` by the change of the scores (Bach, 2010).

The iteration is in `kernels.quadratic.reused_newton`. This module supplies its passes over the data
and its factorizations, and certifies its solutions.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastgd.jit.dispatch import CachedKernel
from fastgd.kernels.quadratic import reused_newton as kernels
from fastgd.kernels.quadratic.newton_state import (
    STATUS_DTYPE,
    NewtonState,
    PenaltySequence,
    QuadraticLoss,
)
from fastgd.linalg.active_set import ActiveSet
from fastgd.losses import Loss
from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.column_cache import NO_COLUMNS, ColumnCache
from fastgd.objective.curvature_floor import add_curvature_floor
from fastgd.objective.deferred_gram import defer_gram, sum_least_squares_terms
from fastgd.objective.problem import Point, Problem
from fastgd.penalties import ElasticNet
from fastgd.solvers.batch.solutions import Solutions, scale_penalty
from fastgd.solvers.certificate import Certificate

_EXPANSION_ERROR_ULPS = 4  # The rounding error of an expansion, in ULPs of its largest terms.
_HISTORY_LENGTH = 4  # The number of steps in the Anderson correction.
_PRODUCTS_PER_READ = 25  # Multiplications of a dense Gram matrix in the time of reading one value.
# Costs, in the units of `Dataset.pass_cost`.
_STEP_OVERHEAD = 300_000  # The interpreter's cost for a step whose pass is not in the kernel.
_KERNEL_STEP_OVERHEAD = 10_000  # The fixed cost of any other step.
_HESSIAN_OVERHEAD = 600_000  # The interpreter's cost for a new Hessian.
_LOSS_COST = 30  # The cost of one row's loss and derivative.
_MAX_KERNEL_PASS_COST = 600_000  # Up to this cost, the passes over a cache run in the kernel.
_MAX_CALL_COST = 20_000_000  # Bounds the time of a kernel call, which cannot be interrupted.

_EMPTY = np.empty(0)
_NO_INDICES = np.empty(0, np.intp)
_RUN_PHASES = CachedKernel(kernels.run_phases)


@dataclass
class Expansion:
    """The second-order Taylor expansion of the mean loss at `w`.

    The sum of two expansions at the same `w` is the expansion for the union of their rows.
    """

    center: np.ndarray  # The `Problem.center` that `w` refers to.
    w: np.ndarray
    weight: float  # The total weight of the rows.
    value: float
    gradient: np.ndarray
    hessian: np.ndarray  # The Hessian of the mean loss, without padding.
    curvature: float  # The mean second derivative of the loss with respect to the score.

    @classmethod
    def from_problem(cls, problem: Problem, w: np.ndarray) -> Expansion:
        """Compute the expansion of `problem` at `w`, in one pass."""
        weight = problem.data.total_weight
        sums = problem.map_reduce(_compute_block_expansion, problem.loss, w)
        mean_loss, gradient, curvature, hessian = (term_sum / weight for term_sum in sums)
        return cls(problem.center, w, weight, mean_loss, gradient, hessian, curvature)

    @classmethod
    def from_cache(cls, problem: Problem, cache: ColumnCache, w: np.ndarray) -> Expansion:
        """Compute the expansion at `w` of `problem`, which has the columns of `cache`.

        Its Hessian is that of `cache.curvature`, which may be from an earlier point.
        """
        assert cache.curvature is not None
        problem.cost.record_passes()
        return cls(
            problem.center,
            w,
            problem.data.total_weight,
            *cache.evaluate(w)[:2],
            cache.compute_hessian(),
            cache.curvature.sum(),
        )

    def __add__(self, other: Expansion) -> Expansion:
        total_weight = self.weight + other.weight

        def compute_weighted_mean(left_mean: Any, right_mean: Any) -> Any:
            return left_mean + other.weight / total_weight * (right_mean - left_mean)

        return Expansion(
            self.center,
            self.w,
            total_weight,
            compute_weighted_mean(self.value, other.value),
            compute_weighted_mean(self.gradient, other.gradient),
            compute_weighted_mean(self.hessian, other.hessian),
            compute_weighted_mean(self.curvature, other.curvature),
        )

    def compute_gap(self, certificate: Certificate, point: Point) -> float:
        """Return the relative duality gap of a `point` near `w`.

        Under least squares, `point.value` must have been computed from this expansion.
        """
        if certificate.problem.loss.quadratic:
            absolute_tol = certificate.get_absolute_tol(point.value)
            if not self._estimate_rounding_error(point) <= absolute_tol:
                return math.inf
        return certificate.compute_duality_gap(point, self.curvature)

    def evaluate_points(self, w_stack: np.ndarray, penalty: ElasticNet) -> Point:
        """Return the least-squares points at the rows of `w_stack`, under a stacked `penalty`."""
        displacements = w_stack - self.w
        gradients = np.tile(self.gradient, (len(w_stack), 1))
        parameter_count = len(self.hessian)
        gradients[:, :parameter_count] += displacements[:, :parameter_count] @ self.hessian
        objectives: Any = self.value + (displacements * (self.gradient + gradients)).sum(axis=1) / 2
        objectives += penalty.value(w_stack[:, : parameter_count - 1, None])
        return Point(w_stack, objectives, gradients)

    def certify_points(
        self, certificate: Certificate, points: Point, mean_curvature: float, loss_gaps: np.ndarray
    ) -> Solutions:
        """Return stacked `points` with their `compute_gap`, for rows of `mean_curvature`.

        The penalty of `certificate` has a leading axis, with an entry for each point.
        `Solutions` describes `loss_gaps`.
        """
        objectives = np.asarray(points.value).tolist()
        gaps = certificate.compute_duality_gaps(points, mean_curvature, loss_gaps)
        if certificate.problem.loss.quadratic:
            absolute_tols = certificate.get_absolute_tol(0) + certificate.tol * abs(points.value)
            is_accurate = self._estimate_rounding_error(points) <= absolute_tols
            gaps = np.where(is_accurate, gaps, math.inf).tolist()
        return Solutions(points.w, objectives, gaps, loss_gaps=loss_gaps)

    def _estimate_rounding_error(self, point: Point) -> Any:
        """Return the error that cancellation causes in the expansion's value at `point`."""
        abs_displacements = abs(point.w - self.w)[..., : len(self.hessian)]
        score_bound = abs_displacements @ np.sqrt(self.hessian.diagonal())
        return _EXPANSION_ERROR_ULPS * np.spacing(self.value + score_bound * score_bound)


class ReusedNewton:
    """Solves one problem under multiples of an L1 and L2 penalty, with the problem's bounds."""

    def __init__(
        self,
        problem: Problem,
        expansion: Expansion,
        certificate: Certificate,
        cache: ColumnCache | None = None,
    ) -> None:
        """Start at `expansion.w`. If `cache` is not None, passes over `problem` read it instead.

        `certificate` may be that of any problem with the same targets.
        """
        self.problem = problem
        self.cache = cache
        self.parameter_count = problem.data.column_count + 1
        self.certificate = certificate.copy_with_tighter_tol(problem, 1)
        self.kernel_columns = cache.columns if cache and has_low_pass_cost(problem) else NO_COLUMNS
        self.state = _allocate_state(expansion)
        self.status = self.state.status[0]
        intercept_bound = math.inf if problem.has_intercept else 0.0
        self.lower_bounds = problem.broadcast_to_parameters(problem.penalty.low, -intercept_bound)
        self.upper_bounds = problem.broadcast_to_parameters(problem.penalty.high, intercept_bound)
        column_means = problem.data.get_statistics()[0].mean
        self.mean_shifts = column_means - problem.center[: problem.data.column_count]
        self.min_curvature = math.inf  # The minimum `Expansion.curvature` so far.
        self._set_expansion(expansion)

    def mark_hessian_as_stale(self, extra_step_count: int) -> None:
        """Record that the Hessian is from an earlier point, and caused `extra_step_count` steps."""
        self.status["is_hessian_current"] = False
        self.status["extra_step_count"] = extra_step_count

    def solve(
        self, penalty: ElasticNet, tol: float, monitored_indices: np.ndarray = _NO_INDICES
    ) -> tuple[Point, float]:
        """Return the solution for `penalty` and its gap, which exceeds `tol` after a stall.

        `solve_path` describes `monitored_indices`.
        """
        self.certificate.tol = tol
        self.certificate.set_penalty(penalty)
        min_gap = math.inf
        stalled_step_count = 0
        for _ in range(kernels.MAX_STEPS):
            points: Any = self._run_iteration(penalty, np.ones(1), tol, monitored_indices)[0]
            point = Point(points.w[0], float(points.value[0]), points.gradient[0])
            gap = self.expansion.compute_gap(self.certificate, point)
            stalled_step_count = 0 if gap < min_gap else stalled_step_count + 1
            min_gap = min(min_gap, gap)
            has_stalled = self.status["has_stalled"]
            if gap <= tol or has_stalled or stalled_step_count > kernels.MAX_STALLED_STEPS:
                break
            self.status["extra_step_count"] += 1
            if self.status["extra_step_count"] > self._estimate_hessian_cost():
                self._update_hessian(point.w)
        return point, gap

    def solve_path(
        self,
        penalty: ElasticNet,
        alphas: np.ndarray,
        tol: float,
        monitored_indices: np.ndarray = _NO_INDICES,
    ) -> Solutions:
        """Return certified solutions for `alpha * penalty`, for a prefix of `alphas`.

        The prefix ends before an alpha whose gap exceeds `tol`, or once several of the parameters
        `monitored_indices` are nonzero.
        """
        solutions = Solutions(np.empty((0, *self.problem.shape)), [], [])
        # The kernel's convergence test omits unpenalized columns, which need the certificate.
        if self.problem.loss.quadratic or np.all(penalty.l1 + penalty.l2):
            points, loss_gaps = self._run_iteration(
                penalty, alphas, tol, monitored_indices, self._get_max_entries()
            )
            self.certificate.tol = tol
            stacked_alphas = alphas[: len(points.w), None, None]
            self.certificate.set_penalty(scale_penalty(penalty, stacked_alphas))
            solutions = self.expansion.certify_points(
                self.certificate, points, self.min_curvature, loss_gaps
            ).take_certified(tol)
            is_complete = self.status["has_active_monitored"] or len(points.w) == len(alphas)
            if is_complete and len(solutions.w) == len(points.w):
                return solutions
        w_rows = list(solutions.w)
        loss_gaps = _EMPTY if solutions.loss_gaps is None else solutions.loss_gaps
        for alpha in alphas[len(w_rows) :].tolist():
            point, gap = self.solve(scale_penalty(penalty, alpha), tol, monitored_indices)
            if not gap <= tol:
                break
            w_rows.append(point.w)
            solutions.objectives.append(point.value)
            solutions.gaps.append(gap)
            if self.status["has_active_monitored"]:
                break
        return solutions._replace(
            w=np.reshape(w_rows, (-1, *self.problem.shape)),
            loss_gaps=np.pad(loss_gaps, (0, len(w_rows) - len(loss_gaps))),
        )

    def _get_max_entries(self) -> np.ndarray:
        """Return `PenaltySequence.max_entries`, which is empty if no curvature bound is known."""
        problem = self.problem
        has_reference_scores = self.cache is not None and self.cache.curvature is not None
        # The check of a sparse working set computes no curvatures.
        if not (has_reference_scores and problem.loss.self_concordance) or problem.data.is_sparse:
            return _EMPTY
        center = problem.center[: problem.data.column_count]
        return np.append(problem.data.get_statistics()[0].compute_max_deviation(center), 1.0)

    def _run_iteration(
        self,
        penalty: ElasticNet,
        alphas: np.ndarray,
        tol: float,
        monitored_indices: np.ndarray,
        max_entries: np.ndarray = _EMPTY,
    ) -> tuple[Point, np.ndarray]:
        """Return stacked, uncertified points for a nonempty prefix of `alphas` times `penalty`.

        The second result is their `loss_gaps`. `PenaltySequence` describes the other arguments.
        """
        problem = self.problem
        status = self.status
        sequence = PenaltySequence(
            alphas=np.ascontiguousarray(alphas, np.float64),
            l1=problem.broadcast_to_parameters(penalty.l1),
            l2=problem.broadcast_to_parameters(penalty.l2),
            mean_shifts=self.mean_shifts,
            monitored_indices=monitored_indices,
            max_entries=max_entries,
            self_concordance=float(problem.loss.self_concordance or 0),
            tol=float(tol),
            max_gap_scale=float(self.certificate.get_gap_scale(math.inf)),
            max_extra_step_count=self._estimate_hessian_cost(),
            solutions=np.empty((len(alphas), *problem.shape)),
            gradients=np.empty((len(alphas), *problem.shape)),
            objectives=np.empty(len(alphas)),
            loss_gaps=np.zeros(len(alphas)),
        )
        status["solution_count"] = 0
        status["evaluation_count"] = 0
        status["phase"] = kernels.START_PENALTY
        max_phase_count = 1 + int(_MAX_CALL_COST / self._estimate_step_cost())
        while status["phase"] != kernels.FINISHED:
            self._call_kernel(sequence, max_phase_count)
            self._complete_request()
        problem.cost.record_passes(int(status["evaluation_count"]))
        outputs: Any = sequence.solutions, sequence.objectives, sequence.gradients
        selection = slice(status["solution_count"])
        return Point(*(output[selection] for output in outputs)), sequence.loss_gaps[selection]

    def _call_kernel(self, sequence: PenaltySequence, max_phase_count: int) -> None:
        """Run up to `max_phase_count` phases of the iteration on `sequence`."""
        expansion = self.expansion
        expansion_point = expansion.w if self.problem.loss.quadratic else _EMPTY
        quadratic_loss = QuadraticLoss(expansion_point, float(expansion.value), expansion.gradient)
        arguments = self.state, self.active_set.state, sequence, max_phase_count
        _RUN_PHASES.call(None, *arguments, quadratic_loss, self.kernel_columns)

    def _complete_request(self) -> None:
        """Complete the kernel's request, unless it has none or can complete it in its next call."""
        state = self.state
        status = self.status
        phase = int(status["phase"])
        has_kernel_loss = self.problem.loss.quadratic or self.kernel_columns is not NO_COLUMNS
        if phase == kernels.EVALUATE_TRIAL and not has_kernel_loss:
            self._evaluate_trial()
            status["phase"] = kernels.CHECK_TRIAL
        if phase == kernels.UPDATE_HESSIAN:
            self._update_hessian(state.w.copy())
        if phase in (kernels.UPDATE_HESSIAN, kernels.FACTORIZE):
            parameters = slice(self.parameter_count)
            self.active_set.factorize_active_hessian(state.l1[parameters], state.l2[parameters])
            status["active_count"] = self.active_set.active_count
            status["phase"] = kernels.START_STEP

    def _evaluate_trial(self) -> None:
        """Write the mean loss and the gradient at `state.trial_w` to `state`."""
        state = self.state
        status = self.status
        if self.cache is None:
            mean_loss, gradient = self.problem.compute_loss_and_gradient(state.trial_w.copy())
        else:
            mean_loss, gradient, max_score_change = self.cache.evaluate(state.trial_w)
            status["max_score_change"] = max_score_change
            status["evaluation_count"] += 1
        state.trial_gradient[:] = gradient
        status["trial_loss"] = mean_loss

    def _update_hessian(self, w: np.ndarray) -> None:
        """Compute the Hessian at `w`, and use it for the next steps."""
        if self.cache is None:
            self._set_expansion(Expansion.from_problem(self.problem, w))
            return
        self.cache.update_curvature(w)
        self._set_expansion(Expansion.from_cache(self.problem, self.cache, w))

    def _set_expansion(self, expansion: Expansion) -> None:
        """Use the Hessian of `expansion`, and reset the active set and the step history."""
        self.expansion = expansion
        self.min_curvature = min(self.min_curvature, expansion.curvature)
        hessian = np.ascontiguousarray(expansion.hessian)
        self.active_set = ActiveSet(hessian, expansion.w, self.lower_bounds, self.upper_bounds)
        self.status["active_count"] = -1
        self.status["extra_step_count"] = 0
        self.status["recorded_step_count"] = 0
        self.status["is_hessian_current"] = True

    def _estimate_step_cost(self) -> float:
        """Return the cost of one step, in the units of `Dataset.pass_cost`."""
        model_cost = 4 * self.parameter_count**2
        if self.problem.loss.quadratic:
            return model_cost + _KERNEL_STEP_OVERHEAD
        overhead = _STEP_OVERHEAD if self.kernel_columns is NO_COLUMNS else _KERNEL_STEP_OVERHEAD
        return model_cost + self.problem.data.pass_cost + overhead

    def _estimate_hessian_cost(self) -> float:
        """Return the cost of computing and factorizing a Hessian, in steps."""
        if self.problem.loss.quadratic:
            return math.inf
        data = self.problem.data
        parameter_count = self.parameter_count
        gram_row_cost = (
            data.row_cost**2 / 6 if data.is_sparse else parameter_count**2 / _PRODUCTS_PER_READ
        )
        gram_cost = data.row_count * min(gram_row_cost, parameter_count**2)
        factorization_cost = parameter_count**3 / _PRODUCTS_PER_READ
        hessian_cost = 2 * data.pass_cost + gram_cost + factorization_cost + _HESSIAN_OVERHEAD
        return float(hessian_cost / self._estimate_step_cost())


def _allocate_state(expansion: Expansion) -> NewtonState:
    """Return the state of an iteration that starts at `expansion.w`."""
    padded_length = len(expansion.w)
    status = np.zeros(1, STATUS_DTYPE)
    status["mean_loss"] = expansion.value
    return NewtonState(
        status=status,
        w=expansion.w.copy(),
        gradient=expansion.gradient.copy(),
        trial_w=np.zeros(padded_length),
        trial_gradient=np.zeros(padded_length),
        l1=np.zeros(padded_length),
        l2=np.zeros(padded_length),
        model_gradient=np.zeros(padded_length),
        correction=np.zeros(padded_length),
        temporary=np.zeros(padded_length),
        history=np.zeros((3, _HISTORY_LENGTH, padded_length)),
        anderson_system=np.zeros((_HISTORY_LENGTH, _HISTORY_LENGTH + 1)),
    )


def has_low_pass_cost(problem: Problem) -> bool:
    """Return whether the interpreter would dominate a pass over a dense copy of `problem`."""
    data = problem.data
    return data.row_count * (data.column_count + _LOSS_COST) <= _MAX_KERNEL_PASS_COST


def _compute_block_expansion(
    block: BlockOperations, loss: Loss, w: np.ndarray
) -> tuple[float, np.ndarray, float, Any]:
    """Return the weighted sums over `block` of the loss, gradient, curvature and Hessian at `w`."""
    scale = np.ones(len(w))
    if loss.quadratic:
        return sum_least_squares_terms(block, loss, w, scale)
    row_terms = block.compute_row_terms(loss, w)
    curvature = add_curvature_floor(loss, row_terms.curvature[:, 0], block.weights.mean())
    hessian = defer_gram(block, curvature, scale)
    return row_terms.loss_sum, row_terms.gradient, curvature.sum(), hessian
