"""The model of an optimizer on sparse rows for a few columns, from a copy of their state."""

import copy

import numpy as np

from fastgd.jit.memory import round_up_to_padding
from fastgd.solvers.online.table_rows import TableRows
from fastgd.solvers.stochastic.optimizer_state import OptimizerState


class StateSubset:
    """A reusable `OptimizerState` for `column_count` columns of `state`, and for the intercept.

    Attributes:
        state: The subset, whose arrays are views of the buffer that `load_columns` fills.
    """

    def __init__(self, state: OptimizerState, column_count: int) -> None:
        self.column_count = column_count
        row_count = round_up_to_padding(column_count + 1)
        self._row_indices = np.full(row_count, len(state.last_update) - 1, np.intp)
        self._column_indices = self._row_indices[:column_count]
        subset = copy.copy(state)
        subset.shape = (row_count, *state.shape[1:])
        subset.coefficient_count = column_count * state.output_count
        subset.parameter_count += subset.coefficient_count - state.coefficient_count
        # Each row of these matrices has a value for each parameter, unless it is empty.
        matrices = state.table, state.scales, state.penalties, state.sum_offset.reshape(1, -1)
        tables = [
            matrix_row.reshape(-1, state.output_count)
            for matrix in matrices
            for matrix_row in matrix
            if matrix.size
        ]
        self._table_rows = TableRows([*tables, state.last_update], [state.counters.view(float)])
        self._buffer = self._table_rows.allocate_buffer(row_count)
        matrix_sizes = [
            len(matrix) * row_count * state.output_count * bool(matrix.size) for matrix in matrices
        ]
        *views, last_update, counters = np.split(
            self._buffer, np.cumsum([*matrix_sizes, row_count])
        )
        subset.table, subset.scales, subset.penalties, flat_sum_offset = (
            view.reshape(len(matrix), -1) for view, matrix in zip(views, matrices, strict=True)
        )
        subset.sum_offset = flat_sum_offset.reshape(-1, *state.shape[1:])
        subset.last_update = last_update[: column_count + 1]
        subset.counters = counters.view(state.counters.dtype)
        self.state = subset

    def load_columns(self, column_indices: np.ndarray) -> None:
        """Copy the current state of `column_indices` and of the intercept to `state`."""
        self._column_indices[:] = column_indices
        self._table_rows.gather_rows(self._row_indices, self._buffer)
