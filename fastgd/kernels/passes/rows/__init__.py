"""Dense, CSR and coded rows, with one interface that processes a tile of rows per call."""

from fastgd.kernels.passes.rows.dense import Dense, copy_and_score_row
from fastgd.kernels.passes.rows.interface import (
    Tile,
    accumulate,
    accumulate_squares,
    compute_row_norms,
    compute_scores,
    get_entry,
    get_entry_range,
    get_output_count,
    load_tile,
    prefetch_row,
)
from fastgd.kernels.passes.rows.sparse import Coded, Csr

__all__ = [
    "Coded",
    "Csr",
    "Dense",
    "Tile",
    "accumulate",
    "accumulate_squares",
    "compute_row_norms",
    "compute_scores",
    "copy_and_score_row",
    "get_entry",
    "get_entry_range",
    "get_output_count",
    "load_tile",
    "prefetch_row",
]
