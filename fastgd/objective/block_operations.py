"""`BlockOperations`: the closed set of operations through which solvers read rows.

Solvers obtain blocks from `Problem.map_reduce`, `Problem.map_blocks`, `Problem.get_block` and
`Problem.sample_block`. They do not depend on how or where the rows are stored, so a new storage
format or device implements this protocol once. The model is `MatrixBase` in tabmat.

`fastgd.objective.host_block` has the implementation for NumPy and SciPy arrays, and the host-only
operations of the methods that are sequential or specific to a storage format. `device_block` has
the implementation for dense arrays of other Array API libraries.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from fastgd.data.block import Block
from fastgd.data.statistics import Moments
from fastgd.kernels.passes import matrix as matrix_kernels
from fastgd.losses import Loss

STACK_MULTIPLE = matrix_kernels.STACK_MULTIPLE
MIN_DIVISOR = 1e-300  # The lower limit of a nonnegative value that is used as a divisor.


class RowTerms(NamedTuple):
    """The weighted loss sum and gradient of a block, and the values recorded for its rows."""

    loss_sum: float
    gradient: np.ndarray
    abs_derivative_sum: float
    curvature: np.ndarray  # Shaped (rows, outputs), and multiplied by the row weights.
    scores: np.ndarray  # Shaped (rows, outputs); empty unless requested.
    row_norms: np.ndarray  # Shaped (rows,); empty unless requested.
    hessian_diagonal: np.ndarray  # For the scaled columns; empty unless requested.


class BlockOperations(Protocol):
    """An immutable block of rows: a design matrix X, with targets, weights and offsets.

    The columns of X are those of the data minus `Problem.center`, then the intercept's column, then
    zero padding, as in the parameters `w`. `scale` has a factor for each of them. For a Gram
    matrix, the intercept's factor must equal its column: 1, or 0 without an intercept.
    """

    # Shape and row values.

    @property
    def row_count(self) -> int:
        """The number of rows."""

    @property
    def column_count(self) -> int:
        """The number of columns, without the intercept and the padding."""

    @property
    def is_weighted(self) -> bool:
        """Whether `weights` may differ from 1."""

    @property
    def weights(self) -> np.ndarray:
        """The weight of each row."""

    @property
    def targets(self) -> np.ndarray:
        """The encoded targets, shaped (rows, targets)."""

    @property
    def offsets(self) -> np.ndarray | None:
        """The offsets of the scores, shaped (rows, 1) or (rows, outputs); None if absent."""

    def reduce_slices(self, task: Callable[..., Any], *args: Any) -> Any:
        """Return the sum of `task(block, *args)` over slices whose arrays stay where X is.

        This keeps per-row values on a device, where the NumPy arrays in `args` are copied to.
        `task` must use the Array API, and only the operations that `DeviceSlice` has.
        """

    # Losses. Sums are weighted by `weights`, and scores include `offsets`.

    def sum_losses(self, loss: Loss, stacked_parameters: np.ndarray) -> np.ndarray:
        """Return the weighted sum of `loss` for each parameter array in `stacked_parameters`."""

    def sum_loss_and_gradient(self, loss: Loss, w: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the sum of `loss` at `w` and its gradient. Products may use the dtype of `w`."""

    def compute_row_terms(
        self,
        loss: Loss,
        w: np.ndarray,
        should_return_scores: bool = ...,
        scale: np.ndarray = ...,
        should_return_norms: bool = ...,
        should_return_diagonal: bool = ...,
    ) -> RowTerms:
        """Return the sum of `loss` at `w`, its gradient, and the curvature of each row.

        `should_return_scores` adds the scores, `should_return_norms` the row norms, and
        `should_return_diagonal` the Hessian diagonal. The last two require `scale`, and for
        sparse rows are those of the uncentered columns.
        """

    def compute_curvature(self, loss: Loss, w: np.ndarray) -> np.ndarray:
        """Return `compute_row_terms(loss, w).curvature`."""

    # Linear algebra. It ignores `weights` and `offsets`.

    def matvec(self, w: np.ndarray) -> np.ndarray:
        """Return `X w`, for a vector or a matrix `w`."""

    def rmatvec(self, v: np.ndarray) -> np.ndarray:
        """Return `X' v`, for a vector or a matrix `v`."""

    def rmatvec_stacked(self, V: np.ndarray) -> np.ndarray:
        """Return `X' V`, where `V` has a multiple of `STACK_MULTIPLE` columns.

        This is faster than `rmatvec`, but applies the centering after the product.
        """

    def multiply_columns(self, column_indices: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Return `X[:, column_indices] @ coef` for uncentered X.

        `column_indices` must be sorted ascending, and `coefficients` is a matrix.
        """

    def compute_gram(
        self, weights: np.ndarray, scale: np.ndarray, column_indices: np.ndarray | None = None
    ) -> np.ndarray:
        """Return `Z' diag(weights) Z` for `Z = to_dense(scale, column_indices)`, `weights > 0`."""

    def compute_softmax_gram(
        self, class_weights: np.ndarray, scale: np.ndarray, is_sampled: bool
    ) -> np.ndarray:
        """Return the softmax Hessian for the columns multiplied by `scale`.

        Each row `q` of `class_weights` defines that row's Hessian `diag(q) - q q' / sum(q)` with
        respect to its scores. If `is_sampled` is True, the rows may be subsampled further.
        """

    def compute_hessian_products(
        self, curvature: np.ndarray, directions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `X' D X V` and `V' X' D X V`, for the vectors V in the last axis of `directions`.

        `directions` is shaped (parameters, classes, vectors). `curvature` is shaped (rows,
        classes): it is the diagonal of D, or with several classes the softmax's `class_weights`.
        """

    def compute_squared_norms(self, scale: np.ndarray) -> np.ndarray:
        """Return the squared norm of each row multiplied by `scale`. Sparse rows are not centered.

        The result is exact only after `sum_duplicate_entries`.
        """

    def to_dense(self, scale: np.ndarray, column_indices: np.ndarray | None = None) -> np.ndarray:
        """Return a float64 copy of X multiplied by `scale`, without padding.

        `column_indices` must be sorted ascending and end with the intercept's index. If it is None,
        all columns are selected.
        """

    # Statistics.

    def compute_column_moments(self) -> Moments:
        """Return the weighted moments of the uncentered columns."""

    def compute_target_moments(self) -> tuple[Moments, Moments | int]:
        """Return the weighted moments of `targets` and of `offsets` (0 if `offsets` is None)."""

    # Derived blocks.

    def select_rows(self, row_selector: slice | np.ndarray) -> Self:
        """Return a view of the rows selected by `row_selector`: a slice, index array or mask."""

    def make_row_slices(self, values_per_row: int) -> Iterator[slice]:
        """Return cache-sized slices for `select_rows`, for rows of `values_per_row` values."""

    def split_into_shards(self) -> Sequence[Self]:
        """Return views of consecutive row ranges, for parallel processing with one output."""

    def select_columns(
        self, column_indices: np.ndarray, center: np.ndarray, cached_copy: Self | None = None
    ) -> Self:
        """Return a block restricted to `column_indices` (sorted ascending), centered at `center`.

        If `cached_copy` is given, its X is reused instead of copying the columns. `cached_copy`
        must be the block of `Dataset.take_columns(column_indices)`.
        """

    def sum_duplicate_entries(self) -> Self:
        """Return an equivalent block in which duplicate sparse entries are summed."""

    def with_targets(self, targets: np.ndarray) -> Self:
        """Return a block with the same rows, whose targets are replaced by `targets`."""

    def with_weights(self, weights: np.ndarray) -> Self:
        """Return a block with the same rows, whose weights are replaced by `weights`."""

    def with_offsets(self, offsets: np.ndarray) -> Self:
        """Return a block with the same rows, whose offsets are replaced by `offsets`."""

    def copy_to_host(self) -> Block:
        """Return an uncentered copy of the rows in host memory, for `Dataset.with_block`."""
