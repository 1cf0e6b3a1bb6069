"""Select the solvers for a problem, as a pure function of its shape, loss and penalty."""

import math
from typing import NamedTuple

import numpy as np

from fastgd.data.block import estimate_sparse_entries
from fastgd.data.gram import estimate_gram_row_cost
from fastgd.linalg.conjugate_gradient import has_categories
from fastgd.objective.problem import Problem
from fastgd.penalties import has_nonzero
from fastgd.solvers.batch.aggregation import (
    Aggregation,
    compute_initial_row_fraction,
    has_rare_class,
)
from fastgd.solvers.batch.base import BatchSolver
from fastgd.solvers.batch.coordinate_descent import CoordinateDescent
from fastgd.solvers.batch.costs import Costs
from fastgd.solvers.batch.dual_ascent import (
    DualAscent,
    compute_column_mean_squares,
    compute_mean_squared_norm,
)
from fastgd.solvers.batch.dual_newton import DualNewton
from fastgd.solvers.batch.interior_point import InteriorPoint, uses_iterative_solver
from fastgd.solvers.batch.lbfgs import LBFGS
from fastgd.solvers.batch.newton import Newton
from fastgd.solvers.batch.newton_cg import NewtonCG
from fastgd.solvers.batch.proximal_gradient import ProximalGradient
from fastgd.solvers.batch.row_space import RowSpace
from fastgd.solvers.batch.screened_lbfgs import ScreenedLBFGS
from fastgd.solvers.batch.smoothing import Smoothing
from fastgd.solvers.batch.working_set import WorkingSet

SOLVERS: dict[str, type[BatchSolver]] = {
    solver.name: solver
    for solver in (
        Newton,
        NewtonCG,
        LBFGS,
        WorkingSet,
        CoordinateDescent,
        RowSpace,
        DualNewton,
        Smoothing,
        InteriorPoint,
        Aggregation,
        DualAscent,
        ProximalGradient,
    )
}

# All thresholds of the selection. `_PASSES` are in passes over the data, and `_COST` in the units
# of `Costs.total_pass_cost`.

# Smooth losses.
MAX_NEWTON_HESSIAN_PASSES = 12  # Newton's method runs first if its cheapest Hessian costs no more.
# Above this Hessian cost, Newton-CG is preferred for categories in memory.
MAX_IN_MEMORY_HESSIAN_PASSES = 2
# About 10 ms, subtracted from a Hessian's cost before the two limits above apply.
NEGLIGIBLE_HESSIAN_COST = 30_000_000
MAX_SQUARE_RATIO = 1.1  # Fewer rows per column are ill-conditioned, so Newton's method runs first.
BUDGET_HESSIAN_COUNT = 3  # The budget of a Hessian-free method is the cost of this many Hessians.
EXTRA_NEWTON_CG_PASSES = 100  # Passes added to the Hessian-free budget for Newton-CG.
MAX_PROJECTED_NEWTON_CG_PASSES = 1000  # The maximum budget of Newton-CG under L1 or bounds.
MIN_DEVICE_LBFGS_PASSES = 60  # The minimum budget of L-BFGS where it has float32 passes.
# Dual ascent precedes L-BFGS up to this pass cost per column, and this `curvature / (l2 * rows)`.
MAX_SMOOTH_DUAL_COST_PER_COLUMN = 100
MAX_SMOOTH_DUAL_CONDITION = 1.5
# A column with a larger fraction of the squared row norms makes the rows correlated.
MAX_SMOOTH_DUAL_COLUMN_FRACTION = 0.25
MAX_SMOOTH_DUAL_PASSES = 40  # The pass budget of dual ascent under a smooth loss.

# L1 penalties.
MIN_WORKING_SET_COLUMNS = 400  # A working set runs first from this many columns, or on wide data.
MAX_WORKING_SET_SPARSE_ROWS = 2000  # On sparse data with more rows, other solvers precede it.
MAX_L1_STAGE_PASSES = 200  # The pass budget of the stage that precedes the working set.
LBFGS_TRIAL_PASSES = 20  # Its budget before Newton-CG, which suffices if few levels are nonzero.
TYPICAL_COORDINATE_DESCENT_PASSES = 70  # The pass budget of L-BFGS before coordinate descent.

# Wide data.
ROW_SPACE_ROWS_PER_PASS = 28  # Forming X X' costs one pass for each this many rows.
ROW_SPACE_HESSIAN_COUNT = 7  # The Hessians that the square problem needs, unless it is quadratic.
MAX_ROW_SPACE_PASSES_PER_HESSIAN = 30  # Up to this cost, the row-space solver runs first.
MAX_DUAL_NEWTON_PASSES = 50  # Up to this cost of a step, `DualNewton` runs first.
# Both solvers also run first if column variances differ by more than this factor.
MAX_VARIANCE_RATIO = 4
WARM_START_PASSES = 10  # The budget of L-BFGS from a warm start, before `DualNewton` under bounds.

# Piecewise losses.
BUDGET_INTERIOR_STEP_COUNT = 15  # Other solvers' budget is the cost of this many interior steps.
INTERIOR_STEP_PASSES = 6  # The passes of one interior-point step, in addition to its Hessian.
INTERIOR_COST_PER_ROW = 600  # The cost of one step's elementwise operations.
ITERATIVE_SOLVE_PASSES = 25  # Replaces the Hessian's cost if conjugate gradients compute steps.
MIN_SMOOTHING_ROWS_PER_COLUMN = 40  # With fewer rows per column, smoothing converges slowly.
# Smoothing is no faster than interior-point steps of up to this cost.
MAX_INTERIOR_STEP_COST = 8_000_000
# With imbalanced classes, rows are aggregated if at most this fraction is active.
MAX_AGGREGATION_FRACTION = 1 / 4
STREAMED_SMOOTHING_PASSES = 80  # The budget of smoothing before rows are loaded into memory.
# The streamed smoothing budget also covers this many factorizations.
STREAMED_FACTORIZATION_COUNT = 3
MAX_DUAL_NORM_RATIO = 1000  # Dual ascent runs first up to this `mean squared norm / (l2 * rows)`.
MIN_DUAL_EXTRA_PASSES = 3  # The budget must exceed the norm ratio by this many passes.
MAX_DUAL_PASSES = 1000  # An upper limit on the budget of dual ascent.
TYPICAL_SMOOTHING_STEP_COUNT = 150  # Dual ascent may cost at most this many smoothing steps.


class Stage(NamedTuple):
    """A solver, and the number of passes after which the next stage replaces it."""

    solver: type[BatchSolver]
    pass_budget: float = math.inf


def select_solvers(problem: Problem, is_warm_start: bool = False) -> list[Stage]:
    """Return the solver stages for `problem`. Each starts from the best previous iterate.

    The last stage has an unlimited budget. The list is empty if no solver supports `problem`.
    With `is_warm_start`, L-BFGS runs first where a dual solver would iterate on a smooth loss,
    because that solver starts from dual variables of 0.
    """
    is_piecewise = problem.loss.convert_to_piecewise()
    stages = _select_piecewise_stages(problem) if is_piecewise else _select_smooth_stages(problem)
    stages = _add_l1_stages(problem, _add_wide_data_stages(problem, stages))
    first_solver = stages[0].solver
    if not is_warm_start and first_solver is LBFGS and _should_run_dual_ascent_first(problem):
        stages = [Stage(DualAscent, MAX_SMOOTH_DUAL_PASSES), *stages]
    if is_warm_start and first_solver is DualNewton and problem.penalty.bounded:
        stages = [Stage(LBFGS, WARM_START_PASSES), *stages]
    stages = [stage for stage in stages if stage.solver.get_unsupported_reason(problem) is None]
    if not stages:
        return [] if ProximalGradient.get_unsupported_reason(problem) else [Stage(ProximalGradient)]
    return [*stages[:-1], Stage(stages[-1].solver)]


def _add_l1_stages(problem: Problem, stages: list[Stage]) -> list[Stage]:
    """Return `stages` with any stages for an L1 penalty. They are the fallback of Newton-CG."""
    first_stage, *other_stages = stages
    if first_stage.solver is not NewtonCG:
        return [*_select_l1_stages(problem, first_stage), *stages]
    trial_stages = [Stage(LBFGS, LBFGS_TRIAL_PASSES)] if np.all(problem.penalty.l1) else []
    fallback_stages = _select_l1_stages(problem, other_stages[0])
    return [*trial_stages, first_stage, *fallback_stages, *other_stages]


def _select_l1_stages(problem: Problem, default_stage: Stage) -> list[Stage]:
    """Return the stages that precede `default_stage` under an L1 penalty."""
    data = problem.data
    if not has_nonzero(problem.penalty.l1) or WorkingSet.get_unsupported_reason(problem):
        return []
    if not (data.is_sparse and data.row_count > MAX_WORKING_SET_SPARSE_ROWS):
        is_wide = data.column_count >= min(MIN_WORKING_SET_COLUMNS, data.row_count)
        return [Stage(WorkingSet)] if is_wide else []

    # On sparse data with many rows, the active set may be too large to start with `WorkingSet`.
    if default_stage.solver is not LBFGS:
        return []
    pass_budget = min(default_stage.pass_budget, MAX_L1_STAGE_PASSES)
    if CoordinateDescent.get_unsupported_reason(problem) or has_categories(data):
        return [Stage(LBFGS, pass_budget), Stage(WorkingSet)]
    coordinate_descent_passes = (
        TYPICAL_COORDINATE_DESCENT_PASSES * data.pass_cost / Costs(problem).total_pass_cost
    )
    return [
        Stage(ScreenedLBFGS, min(default_stage.pass_budget, coordinate_descent_passes)),
        Stage(CoordinateDescent, pass_budget),
        Stage(WorkingSet),
    ]


def _select_smooth_stages(problem: Problem) -> list[Stage]:
    """Return the stages for a `problem` with a smooth loss.

    The last stage is Newton's method. A Hessian-free method precedes it if the Hessian cost is
    high.
    """
    data = problem.data
    costs = Costs(problem)
    hessian_passes = (
        costs.estimate_hessian_cost(costs.min_row_fraction)
        - NEGLIGIBLE_HESSIAN_COST / costs.total_pass_cost
    )
    pass_budget = BUDGET_HESSIAN_COUNT * costs.estimate_hessian_cost()
    if _prefers_float32_passes(problem):
        return [Stage(LBFGS, max(pass_budget, MIN_DEVICE_LBFGS_PASSES)), Stage(Newton)]
    max_passes = MAX_IN_MEMORY_HESSIAN_PASSES if data.is_in_memory else MAX_NEWTON_HESSIAN_PASSES
    if hessian_passes <= max_passes:
        return [Stage(Newton)]
    if NewtonCG.get_unsupported_reason(problem) is None:
        if problem.penalty.smooth:
            return [Stage(NewtonCG, EXTRA_NEWTON_CG_PASSES + pass_budget), Stage(Newton)]
        newton_cg_passes = min(EXTRA_NEWTON_CG_PASSES + pass_budget, MAX_PROJECTED_NEWTON_CG_PASSES)
        return [Stage(NewtonCG, newton_cg_passes), Stage(LBFGS, pass_budget), Stage(Newton)]
    is_square = (
        1 <= data.row_count / data.column_count < MAX_SQUARE_RATIO
        and problem.penalty.smooth
        and not data.is_sparse
    )
    if hessian_passes <= MAX_NEWTON_HESSIAN_PASSES or (is_square and math.isfinite(hessian_passes)):
        return [Stage(Newton)]
    return [Stage(LBFGS, pass_budget), Stage(Newton)]


def _should_run_dual_ascent_first(problem: Problem) -> bool:
    """Return whether dual ascent needs few epochs, and L-BFGS has costly vector operations."""
    data = problem.data
    if DualAscent.get_unsupported_reason(problem) or problem.loss.convert_to_piecewise():
        return False
    if data.pass_cost > MAX_SMOOTH_DUAL_COST_PER_COLUMN * data.column_count:
        return False
    mean_squares = compute_column_mean_squares(problem)
    if mean_squares.max() > MAX_SMOOTH_DUAL_COLUMN_FRACTION * mean_squares.sum():
        return False
    max_weight = problem.get_block().weights.max()  # Rows of this weight converge most slowly.
    curvature = max_weight * problem.loss.lipschitz * mean_squares.sum()
    return bool(curvature <= MAX_SMOOTH_DUAL_CONDITION * problem.penalty.l2 * data.total_weight)


def _prefers_float32_passes(problem: Problem) -> bool:
    """Return whether L-BFGS precedes Newton's method because X is float32 or less, on a device.

    Newton's method converts such an X to float64 in each pass, which triples the memory traffic.
    L-BFGS does so only to certify its solution, for which it needs a ridge penalty.
    """
    data = problem.data
    penalty = problem.penalty
    return bool(
        data.is_large_on_device
        and data.is_narrow_on_device
        and not problem.loss.quadratic
        and LBFGS.get_unsupported_reason(problem) is None
        and penalty.smooth
        and np.all(penalty.l2)
    )


def _select_piecewise_stages(problem: Problem) -> list[Stage]:
    """Return the stages for a `problem` with a piecewise linear-quadratic loss."""
    data = problem.data
    loss = problem.loss
    costs = Costs(problem)
    is_iterative = data.is_in_memory and uses_iterative_solver(problem)
    interior_step_passes = (
        (ITERATIVE_SOLVE_PASSES if is_iterative else costs.estimate_hessian_cost())
        + INTERIOR_COST_PER_ROW * data.row_count / costs.total_pass_cost
        + INTERIOR_STEP_PASSES
    )
    if data.is_in_memory:
        pass_budget = BUDGET_INTERIOR_STEP_COUNT * interior_step_passes
    else:
        pass_budget = (
            STREAMED_SMOOTHING_PASSES + STREAMED_FACTORIZATION_COUNT * costs.factorization_cost
        )
    has_few_active_rows = (
        has_rare_class(problem)
        and compute_initial_row_fraction(problem) <= MAX_AGGREGATION_FRACTION
        and not is_iterative
        and data.is_on_host
    )
    if has_few_active_rows:  # Aggregation reduces the final stage's cost by about this factor.
        pass_budget *= MAX_AGGREGATION_FRACTION
    final_stage = Stage(
        Aggregation if has_few_active_rows or not data.is_in_memory else InteriorPoint
    )
    if loss.classifies and not loss.kinked:
        stages = [
            Stage(stage.solver, min(stage.pass_budget, pass_budget))
            for stage in _select_smooth_stages(problem)
        ]
        return [*stages, final_stage]
    smoothing_stage = Stage(Smoothing, pass_budget)
    stages = [smoothing_stage, final_stage]
    if not loss.kinked:
        return stages
    should_prefer_interior_point = (
        data.row_count < MIN_SMOOTHING_ROWS_PER_COLUMN * data.column_count
        or interior_step_passes * costs.total_pass_cost <= MAX_INTERIOR_STEP_COST
        or is_iterative
    )
    if should_prefer_interior_point and not InteriorPoint.get_unsupported_reason(problem):
        stages = [Stage(InteriorPoint)] if is_iterative else [Stage(InteriorPoint), smoothing_stage]
    return [*_select_dual_stages(problem, costs, pass_budget), *stages]


def _select_dual_stages(problem: Problem, costs: Costs, pass_budget: float) -> list[Stage]:
    """Return a stage of dual ascent if it is expected to converge within `pass_budget` passes."""
    if DualAscent.get_unsupported_reason(problem) is not None:
        return []
    norm_ratio = compute_mean_squared_norm(problem) / (problem.penalty.l2 * problem.data.row_count)
    if not (norm_ratio < MAX_DUAL_NORM_RATIO and MIN_DUAL_EXTRA_PASSES + norm_ratio < pass_budget):
        return []
    smoothing_step_passes = 1 + costs.estimate_hessian_cost(costs.min_row_fraction)
    smoothing_passes = TYPICAL_SMOOTHING_STEP_COUNT * smoothing_step_passes
    return [Stage(DualAscent, min(pass_budget, MAX_DUAL_PASSES, smoothing_passes))]


def _add_wide_data_stages(problem: Problem, stages: list[Stage]) -> list[Stage]:
    """Return `stages` with the solvers that form `X X'`, if they support `problem`.

    `stages[0]` precedes `DualNewton` only if `DualNewton` has a high cost, and the columns are
    sparse or have similar scales.
    """
    if problem.data.row_count >= problem.data.column_count:
        return stages
    fallback_stages = _add_row_space_stage(problem, stages)
    if DualNewton.get_unsupported_reason(problem) or stages[0].solver is NewtonCG:
        return fallback_stages
    if has_nonzero(problem.penalty.l1):
        return stages
    data = problem.data
    costs = Costs(problem, data.row_count)
    entry_count: float = data.row_count  # The mean number of entries in a column.
    if data.is_sparse:
        entry_count *= estimate_sparse_entries(data.row_cost, data.output_count) / data.column_count
    gram_cost = data.column_count * estimate_gram_row_cost(entry_count, data.is_sparse)
    dual_passes = gram_cost / costs.total_pass_cost + costs.factorization_cost
    if fallback_stages[-1].solver is RowSpace:
        fallback_stages = fallback_stages[-1:]
    dual_stages = [Stage(DualNewton), *fallback_stages]
    is_low_cost = dual_passes <= MAX_DUAL_NEWTON_PASSES
    if is_low_cost or not (data.is_sparse or _has_similar_column_scales(problem)):
        return dual_stages
    return [Stage(stages[0].solver, min(stages[0].pass_budget, dual_passes)), *dual_stages]


def _add_row_space_stage(problem: Problem, stages: list[Stage]) -> list[Stage]:
    """Return a stage list that ends with `RowSpace`, or `stages` if `problem` is unsupported.

    `stages[0]` precedes `RowSpace` only if `RowSpace` has a high cost and the columns have similar
    scales.
    """
    if RowSpace.get_unsupported_reason(problem) is not None:
        return stages
    row_count = problem.data.row_count
    hessian_count = 1 if problem.loss.quadratic else ROW_SPACE_HESSIAN_COUNT
    hessian_passes = Costs(problem, row_count).estimate_hessian_cost()
    row_space_passes = row_count / ROW_SPACE_ROWS_PER_PASS + (hessian_count + 1) * hessian_passes
    is_low_cost = row_space_passes <= MAX_ROW_SPACE_PASSES_PER_HESSIAN * hessian_count
    if is_low_cost or not _has_similar_column_scales(problem):
        return [Stage(RowSpace)]
    return [Stage(stages[0].solver, min(stages[0].pass_budget, row_space_passes)), Stage(RowSpace)]


def _has_similar_column_scales(problem: Problem) -> bool:
    """Return whether `problem` has a uniform penalty and similar column variances.

    The ratio of the variances must be at most `MAX_VARIANCE_RATIO`. This is required for the L-BFGS
    iterates to remain close to the row space, which contains the optimum.
    """
    variance = problem.data.get_statistics()[0].variance
    min_variance = variance.min(where=variance > 0, initial=math.inf)
    return bool(problem.penalty.uniform and variance.max() <= MAX_VARIANCE_RATIO * min_variance)
