"""Regularization paths for sparse X, by coordinate descent on several penalties at a time."""

from collections.abc import Iterator

import numpy as np

from fastgd.kernels.quadratic.coordinate_descent import STACK_SIZE
from fastgd.objective.problem import Problem
from fastgd.runtime.thread_pool import check_cancelled, map_reduce_ordered
from fastgd.solvers.batch.coordinate_descent import CoordinateDescent, SparseColumns, StackedIterate
from fastgd.solvers.batch.solutions import Solutions
from fastgd.solvers.certificate import Certificate

_STACKS_PER_ROUND = 2  # The stacks that start from the same solutions, and can run concurrently.
_MAX_STEPS = 30  # The step limit per stack.
# A round of full stacks stores about 1.5 kB per row, as much as two copies of this many entries.
_STACK_ENTRIES_PER_ROW = 60
_MAX_SMALL_ROW_COUNT = 250_000  # Up to this many rows, stacks may take more memory than X.


def solve_sparse_path(
    problem: Problem, alphas: np.ndarray, initial_w: np.ndarray, tol: float
) -> Iterator[Solutions]:
    """Yield solutions of `problem` for `alphas` from `initial_w`, until a gap exceeds `tol`."""
    columns = SparseColumns(problem)
    certificate = Certificate(problem, tol)
    stack_size = _select_stack_size(columns)
    last_w = initial_w
    last_alpha = alphas[0]
    path_slope = np.zeros(problem.shape)

    def solve_stack(stack_alphas: np.ndarray) -> list[tuple[Solutions, int]]:
        padded_alphas = np.pad(stack_alphas, (0, stack_size - len(stack_alphas)), "edge")
        points = _extrapolate_solution(problem, last_w, path_slope, padded_alphas - last_alpha)
        iterate = StackedIterate(columns, certificate, padded_alphas, points, threads=1)
        step_count = 0
        while step_count < _MAX_STEPS and not max(iterate.gaps) <= tol:
            check_cancelled()
            iterate.step()
            step_count += 1
        solutions = Solutions(
            iterate.get_points(), iterate.objectives.tolist(), iterate.gaps, CoordinateDescent.name
        )
        return [(solutions.select(slice(len(stack_alphas))), step_count + 1)]

    for round_alphas in _split_from_end(alphas, _STACKS_PER_ROUND * stack_size):
        stacks = _split_from_end(round_alphas, stack_size)
        for solutions, pass_count in map_reduce_ordered(solve_stack, stacks, problem.data.threads):
            problem.cost.record_passes(pass_count)
            certified_solutions = solutions.take_certified(tol)
            if certified_solutions.gaps:
                yield certified_solutions
            if len(certified_solutions.w) < len(solutions.w):
                return
        last_w = solutions.w[-1]
        last_alpha = round_alphas[-1]
        if len(solutions.w) > 1 and round_alphas[-2] > last_alpha:
            path_slope = (solutions.w[-2] - last_w) / (round_alphas[-2] - last_alpha)


def _select_stack_size(columns: SparseColumns) -> int:
    """Return `STACK_SIZE`, or 1 if X is large and stacks would take more memory than X."""
    row_count = len(columns.weights)
    has_long_rows = columns.nonzero_counts.sum() >= _STACK_ENTRIES_PER_ROW * row_count
    return STACK_SIZE if has_long_rows or row_count <= _MAX_SMALL_ROW_COUNT else 1


def _split_from_end(alphas: np.ndarray, length: int) -> list[np.ndarray]:
    """Split `alphas` into arrays of `length`. Only the first, which costs least, may be shorter."""
    return np.split(alphas, range(len(alphas) % length or length, len(alphas), length))


def _extrapolate_solution(
    problem: Problem, w: np.ndarray, path_slope: np.ndarray, alpha_changes: np.ndarray
) -> np.ndarray:
    """Return the column `w + alpha_change * path_slope` for each of `alpha_changes`.

    A coefficient that is 0 in `w`, or whose sign would change, is 0.
    """
    points = w[:, None] + np.multiply.outer(path_slope, alpha_changes)
    coef = points[: problem.data.column_count]
    coef *= coef * problem.get_coefficients(w) > 0
    coef.clip(problem.penalty.low, problem.penalty.high, out=coef)
    return points
