"""Solve a problem by one kernel call, if a step costs less than its interpreter overhead.

The kernels have no safeguards for nearly dependent columns, separation or outliers. A solution that
fails the certificate is discarded, and the selected solvers start from the same initial point.
"""

import math

import numpy as np

from fastgd.losses import Softmax
from fastgd.objective.piecewise_rows import convert_to_piecewise_linear
from fastgd.objective.problem import Problem
from fastgd.penalties import ElasticNet, has_nonzero
from fastgd.solvers.batch.compiled_newton import solve_by_newton
from fastgd.solvers.batch.small_problem import CompletedSolver
from fastgd.solvers.batch.target_shift import should_shift_targets
from fastgd.solvers.certificate import Certificate
lazy from fastgd.solvers.batch.compiled_interior_point import solve_by_interior_point

# The cost of one step of a kernel, in the units of `Dataset.pass_cost`.
_MAX_STEP_COST = 2_000_000
_MAX_QUADRATIC_COST = 1_000_000  # For all outputs: `Newton` needs only one step, and no copy of X.
_ROW_COST = 24  # The loss and its derivatives, for each row.
_TERM_COST = 150  # Replaces `_ROW_COST` in an interior-point step.
_ENTRY_COST = 4  # For each row and parameter.
_PRODUCT_COST = 1 / 6  # For each row and entry of the Hessian.
_FACTORIZATION_COST = 1 / 3  # Multiplied by the cube of the Hessian's order.
_OUTPUT_OVERHEAD_COST = 100_000  # The interpreter's overhead for each output.


def try_compiled_solver(
    problem: Problem, initial_w: np.ndarray, certificate: Certificate
) -> CompletedSolver | None:
    """Solve `problem` from `initial_w`. Return None if it is unsupported or not certified."""
    if not should_use_compiled_solver(problem):
        return None
    solve_problem = solve_by_interior_point if problem.loss.kinked else solve_by_newton
    return solve_problem(problem, initial_w, certificate)


def should_use_compiled_solver(problem: Problem) -> bool:
    """Return whether `problem` is small and supported, and its Hessian may have full rank."""
    data = problem.data
    penalty = problem.penalty
    return (
        data.row_count > data.column_count
        and data.is_in_memory
        and data.is_on_host
        and type(penalty) is ElasticNet
        and _estimate_relative_cost(problem) <= 1
        and not (data.schema and data.schema.has_levels and not has_nonzero(penalty.l2))
        and not should_shift_targets(problem)
    )


def _estimate_relative_cost(problem: Problem) -> float:
    """Return the cost of a kernel's step divided by its limit, or infinity if none applies."""
    loss = problem.loss
    is_smooth = problem.penalty.smooth
    row_count = problem.data.row_count
    output_count = problem.data.output_count
    order = problem.data.column_count + 1
    gram_cost = row_count * (_PRODUCT_COST * order + _ENTRY_COST) * order
    pass_cost = gram_cost + row_count * _ROW_COST
    factorization_cost = _FACTORIZATION_COST * order**3
    if loss.kinked:
        linear_loss = convert_to_piecewise_linear(loss)
        if not (linear_loss and is_smooth and output_count == 1):
            return math.inf
        terms_per_row = 2 if linear_loss.epsilon else 1
        step_cost = terms_per_row * (gram_cost + row_count * _TERM_COST) + factorization_cost
    elif loss.couples_outputs:
        classes = problem.data.classes
        if not (type(loss) is Softmax and is_smooth and classes is not None and len(classes) > 2):
            return math.inf
        pair_count = math.comb(output_count + 1, 2)
        step_cost = pair_count * pass_cost + output_count**3 * factorization_cost
    elif loss.quadratic and (output_count == 1 or (is_smooth and not loss.classifies)):
        total_cost = output_count * (pass_cost + factorization_cost + _OUTPUT_OVERHEAD_COST)
        return total_cost / _MAX_QUADRATIC_COST
    else:
        step_cost = pass_cost + factorization_cost if output_count == 1 else math.inf
    return step_cost / _MAX_STEP_COST
