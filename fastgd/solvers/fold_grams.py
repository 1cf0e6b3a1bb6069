"""The Gram matrices of all folds of a cross-validation, from one pass over X."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastgd.data.fold_partition import partition_rows
from fastgd.data.splits import Split
from fastgd.objective.problem import Problem
from fastgd.solvers.batch.reused_newton import Expansion

_MIN_ENTRY_BUDGET = 3e6  # The matrices may have this many entries in total, even if X has fewer.


class FoldGrams(NamedTuple):
    """The quadratic expansions on each fold's training rows and test rows, and on all rows."""

    training: list[Expansion]
    test: list[Expansion]
    total: Expansion


def compute_fold_grams(problem: Problem, folds: Sequence[Split], w: np.ndarray) -> FoldGrams | None:
    """Return the expansions of the least-squares `problem` at `w`, for `folds`.

    Return None if the Gram matrices exceed the cost limit, or if `folds` do not partition the rows.
    """
    data = problem.data
    if not data.is_in_memory or problem.transforms:
        return None
    if len(folds) * data.column_count**2 > max(data.pass_cost, _MIN_ENTRY_BUDGET):
        return None
    subsets = partition_rows(data, folds)
    if subsets is None:
        return None
    expansions = [Expansion.from_problem(problem.with_data(subset), w) for subset in subsets]
    # Subtracting a fold from the total would be faster, but one outlier would cause cancellation.
    *prefix_sums, total = itertools.accumulate(expansions)
    suffix_sums = list(itertools.accumulate(expansions[:0:-1]))[::-1]
    inner_sums = map(Expansion.__add__, prefix_sums[:-1], suffix_sums[1:], strict=True)
    return FoldGrams([suffix_sums[0], *inner_sums, prefix_sums[-1]], expansions, total)
