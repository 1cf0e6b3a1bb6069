"""The operations that every row storage implements, and the tile on which they operate.

Each function calls the method of the same name on its first argument, `X`. Five functions
process the rows `row_order[start : start + row_count]`:

- `compute_scores` writes `X @ w` to `tile.scores`, and loads the rows as `load_tile` does;
- `load_tile` prepares the rows for the three operations below;
- `accumulate` adds `multiplier * X.T @ tile.derivatives` to `out`;
- `accumulate_squares` adds `((X * scale)**2).T @ tile.derivatives` to `out`, and overwrites
  `tile.x`;
- `compute_row_norms` writes the squared norm of each scaled row to `out`.

Sparse storages also implement `prefetch_row`, and access to the entries of row `i`:

    for entry_index in get_entry_range(X, i):
        column_index, value = get_entry(X, i, entry_index)

The index of a row in a tile is called `t`, and its index in `X` is called `i`.
"""

from typing import NamedTuple

import numpy as np

from fastgd.jit import dispatch_method, inline

compute_scores = dispatch_method("compute_scores")
load_tile = dispatch_method("load_tile")
accumulate = dispatch_method("accumulate")
accumulate_squares = dispatch_method("accumulate_squares")
compute_row_norms = dispatch_method("compute_row_norms")
get_entry_range = dispatch_method("get_entry_range")
get_entry = dispatch_method("get_entry")
prefetch_row = dispatch_method("prefetch_row")


class Tile(NamedTuple):
    """Scratch arrays for a few rows, small enough to stay in the L1 cache."""

    x: np.ndarray  # Dense rows: centered, float64 and padded.
    scores: np.ndarray  # (rows,) or (rows, outputs)
    derivatives: np.ndarray  # The weighted loss derivatives, with the shape of `scores`.
    z: np.ndarray  # A flat view of `scores`.
    dz: np.ndarray  # A flat view of `derivatives`.
    y: np.ndarray  # The target of each element of `z`.
    weight: np.ndarray  # The sample weight of each element of `z`.


@inline
def get_output_count(w: np.ndarray) -> int:
    """Return the number of outputs of `w`, which is an array of parameters or of scores."""
    return 1 if w.ndim == 1 else w.shape[1]
