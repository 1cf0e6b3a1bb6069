"""A cost model of Hessians, relative to one pass over the data.

Costs depend only on shapes, not on elapsed time or thread count, so that fits are reproducible.
The unit of the `_COST` constants is the time to read one dense value, as in `Dataset.pass_cost`.
"""

import math

from fastgd.data.block import estimate_sparse_entries
from fastgd.data.gram import estimate_gram_row_cost
from fastgd.objective.hessian import MAX_SAMPLED_FRACTION
from fastgd.objective.problem import Problem

_PASS_OVERHEAD_COST = 200_000  # The interpreter's overhead per pass.
_PARAMETER_COST = 40  # The cost per parameter and pass.
_ASSEMBLY_COST = 40  # The assembly cost per entry of a Hessian.
_FACTORIZATION_COST = 1 / 30  # Multiplied by the cube of the matrix's order.
_MILLISECOND_COST = 4_000_000
_MIN_ROWS_PER_PARAMETER = 16  # The minimum number of rows per parameter in a sampled Hessian.
_SAVED_PASS_COUNT = 3  # The passes that an exact Hessian saves in least squares.
# The passes saved under L1, where L-BFGS cannot correct a sampled Hessian.
_SAVED_PASS_COUNT_WITH_L1 = 7
# The equivalent for short sparse rows, whose passes mispredict a branch in each row.
_SAVED_SPARSE_PASS_COUNT = 9
MAX_HESSIAN_ORDER = 6_300  # The maximum order of a Hessian, which then occupies 320 MB.


class Costs:
    """Estimates the cost of a problem's Hessian, in passes over the data."""

    def __init__(
        self, problem: Problem, column_count: int | None = None, is_single_class: bool = False
    ) -> None:
        """Compute the costs of a Hessian of `problem` with `column_count` columns.

        The default is all columns and the intercept. For the softmax loss, the Hessian covers all
        classes unless `is_single_class` is True.
        """
        data = problem.data
        has_all_classes = problem.loss.couples_outputs and not is_single_class
        class_count = data.output_count if has_all_classes else 1
        column_count = column_count or data.column_count + 1
        self.row_count = data.row_count
        self.hessian_order = column_count * class_count
        self.total_pass_cost = (
            data.pass_cost
            + _PASS_OVERHEAD_COST
            + _PARAMETER_COST * data.column_count * data.output_count
        )
        self._saved_pass_count = (
            _SAVED_PASS_COUNT if problem.penalty.smooth else _SAVED_PASS_COUNT_WITH_L1
        )
        if data.is_sparse and not data.is_coded:
            self._saved_pass_count = _SAVED_SPARSE_PASS_COUNT
        row_cost = _estimate_row_cost(problem, column_count, class_count)
        self._full_gram_pass_count = data.row_count * row_cost / self.total_pass_cost
        hessian_order = self.hessian_order
        self.factorization_cost = (
            (_FACTORIZATION_COST * hessian_order + _ASSEMBLY_COST)
            * hessian_order**2
            / self.total_pass_cost
        )
        if hessian_order > MAX_HESSIAN_ORDER:
            self.factorization_cost = math.inf

    @property
    def min_row_fraction(self) -> float:
        """The row fraction that samples `_MIN_ROWS_PER_PARAMETER` rows per parameter, at most 1."""
        return min(_MIN_ROWS_PER_PARAMETER * self.hessian_order / self.row_count, 1.0)

    def estimate_hessian_cost(self, row_fraction: float = 1.0) -> float:
        """Return the cost, in data passes, of building and factorizing a Hessian.

        The Hessian is computed from `row_fraction` of the rows.
        """
        return row_fraction * self._full_gram_pass_count + self.factorization_cost

    @property
    def prefers_exact_hessian(self) -> bool:
        """Whether an exact least-squares Hessian costs at most about `_saved_pass_count` passes."""
        max_pass_count = self._saved_pass_count + _MILLISECOND_COST / self.total_pass_cost
        return self.estimate_hessian_cost() < max_pass_count

    def choose_row_fraction(self, pass_budget: float) -> float:
        """Return the fraction of the rows whose Hessian costs about `pass_budget` data passes.

        It is at least `min_row_fraction`, and is rounded up to 1 from `MAX_SAMPLED_FRACTION`.
        """
        row_fraction = max(pass_budget / self._full_gram_pass_count, self.min_row_fraction)
        return row_fraction if row_fraction < MAX_SAMPLED_FRACTION else 1.0


def _estimate_row_cost(problem: Problem, column_count: int, class_count: int) -> float:
    """Return the cost per row of a Hessian for `column_count` columns and `class_count` classes."""
    data = problem.data
    entry_count: float = column_count
    if data.is_sparse:
        stored_count = estimate_sparse_entries(data.row_cost, data.output_count)
        entry_count = min(stored_count + 1, column_count)
    return estimate_gram_row_cost(entry_count, data.is_sparse, class_count)
