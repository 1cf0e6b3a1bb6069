"""`DataShape`: the metadata of a dataset or a stream that is available without a data pass."""

from dataclasses import dataclass

import numpy as np

from fastgd.data.schema import Schema

MAX_PARAMETERS = 100_000_000  # The limit on `column_count * output_count`.


@dataclass(kw_only=True)
class DataShape:
    """The column count, output count and storage format of a dataset or a stream."""

    column_count: int
    output_count: int
    is_sparse: bool
    classes: np.ndarray | None = None
    schema: Schema | None = None

    def __post_init__(self) -> None:
        if self.column_count * self.output_count > MAX_PARAMETERS:
            raise ValueError(
                f"{self.column_count:,} columns and {self.output_count:,} outputs are too many: "
                f"the limit is {MAX_PARAMETERS:,} coefficients"
            )
