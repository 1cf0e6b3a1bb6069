"""Problems and parameters that are restricted to a subset of the columns."""

from dataclasses import replace

import numpy as np

from fastgd.data.block import estimate_row_cost
from fastgd.data.sources.base import Source
from fastgd.jit.memory import round_up_to_padding
from fastgd.objective.problem import Problem


def restrict_problem(problem: Problem, column_indices: np.ndarray) -> Problem:
    """Return `problem` restricted to `column_indices`, with other coefficients fixed at 0."""
    if len(column_indices) == problem.data.column_count:
        return problem
    data = problem.data.take_columns(column_indices)
    penalty = problem.penalty.take_columns(column_indices)
    center = restrict_parameters(problem, problem.center, column_indices)
    return Problem(data, problem.loss, penalty, center)


def restrict_metadata(problem: Problem, column_indices: np.ndarray) -> Problem:
    """Return `restrict_problem(problem, column_indices)` with statistics, but without any rows."""
    X_moments, y_moments, offset_moments = problem.data.get_statistics()
    max_row_cost = estimate_row_cost(
        len(column_indices), problem.data.is_sparse, problem.data.output_count
    )
    data = replace(
        problem.data,
        source=Source(),
        column_count=len(column_indices),
        row_cost=min(problem.data.row_cost, max_row_cost),
        schema=None,
        cached_statistics=(X_moments.take_columns(column_indices), y_moments, offset_moments),
    )
    center = restrict_parameters(problem, problem.center, column_indices)
    return Problem(data, problem.loss, problem.penalty.take_columns(column_indices), center)


def estimate_entry_counts(problem: Problem, sample_size: int) -> np.ndarray:
    """Return each column's mean entries per row, in about `sample_size` rows of a CSR array X."""
    sample = problem.data.source.sample_rows(sample_size / problem.data.row_count)
    column_indices = sample.X[sample.row_indices].indices
    return np.bincount(column_indices, minlength=sample.X.shape[1]) / len(sample.row_indices)


def restrict_parameters(problem: Problem, w: np.ndarray, column_indices: np.ndarray) -> np.ndarray:
    """Return `w` as parameters of `restrict_problem(problem, column_indices)`."""
    column_count = len(column_indices)
    restricted_w = np.zeros((round_up_to_padding(column_count + 1), *w.shape[1:]))
    restricted_w[:column_count] = w[column_indices]
    restricted_w[column_count] = w[problem.data.column_count]
    return restricted_w


def expand_parameters(
    problem: Problem, restricted_w: np.ndarray, column_indices: np.ndarray
) -> np.ndarray:
    """Invert `restrict_parameters`, with coefficients of 0 outside `column_indices`."""
    w = np.zeros(problem.shape)
    w[column_indices] = restricted_w[: len(column_indices)]
    w[problem.data.column_count] = restricted_w[len(column_indices)]
    return w
