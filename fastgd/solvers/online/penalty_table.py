"""An elastic net in the layout that the online kernels read."""

import numpy as np

from fastgd.penalties import ElasticNet


def make_penalty_table(penalty: ElasticNet, column_count: int) -> np.ndarray:
    """Return a (4, `column_count`) array of `l1`, `l2`, the lower bounds and the upper bounds."""
    penalty_fields = (penalty.l1, penalty.l2, penalty.low, penalty.high)
    penalty_table = np.empty((len(penalty_fields), column_count))
    for table_row, field_values in zip(penalty_table, penalty_fields, strict=True):
        table_row[:, None] = field_values
    return penalty_table
