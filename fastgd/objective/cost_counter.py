"""`CostCounter`: the cost of a fit, which solvers use to decide when to switch methods."""


class CostCounter:
    """Accumulates the cost of solving one `Problem`, in units of passes over its rows.

    Attributes:
        passes: The number of passes over the rows. Read-only outside this class.
        arithmetic_passes: The cost of other work, such as factorizations, in data passes.
            Read-only outside this class.
    """

    __slots__ = ("_reported_pass_count", "arithmetic_passes", "passes")

    def __init__(self) -> None:
        self.passes = 0
        self.arithmetic_passes = 0.0
        self._reported_pass_count = 0  # The passes already added to a parent counter.

    @property
    def total(self) -> float:
        """The sum of `passes` and `arithmetic_passes`."""
        return self.passes + self.arithmetic_passes

    def record_passes(self, pass_count: int = 1) -> None:
        """Add `pass_count` passes over the rows."""
        self.passes += pass_count

    def record_arithmetic(self, equivalent_passes: float) -> None:
        """Add `equivalent_passes`, a computation's cost in data passes, to `arithmetic_passes`."""
        self.arithmetic_passes += equivalent_passes

    def add_subproblem_cost(self, subproblem_cost: CostCounter, relative_cost: float = 1) -> None:
        """Add the passes of `subproblem_cost` that no earlier call has added.

        `relative_cost` is the cost of a subproblem pass divided by the cost of a pass of this
        problem. `subproblem_cost.arithmetic_passes` is not added. The call has no effect if
        `subproblem_cost` is `self`.
        """
        if subproblem_cost is not self:
            pass_count = subproblem_cost.passes - subproblem_cost._reported_pass_count
            subproblem_cost._reported_pass_count = subproblem_cost.passes
            self.passes += round(pass_count * relative_cost)
