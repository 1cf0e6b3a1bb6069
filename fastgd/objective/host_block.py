"""`HostBlock`: the block operations for dense, CSR and coded rows in host memory."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastgd.data.block import Block
from fastgd.data.matrix import DesignMatrix
from fastgd.data.statistics import Moments, compute_moments
from fastgd.jit.memory import allocate_aligned_zeros
from fastgd.kernels.passes.loss_sums import RowRecord, add_losses, compute_loss_and_gradient
from fastgd.kernels.passes.loss_terms import pack_for_tiles
from fastgd.kernels.passes.matrix import add_softmax_gram
from fastgd.kernels.passes.tiles import Samples
from fastgd.losses import Loss
from fastgd.objective.block_operations import MIN_DIVISOR, RowTerms
from fastgd.objective.stored_block import StoredBlock
from fastgd.runtime.thread_pool import ThreadCount
lazy from fastgd.data.gram import compute_pair_grams
lazy from fastgd.objective.blas_pass import should_use_blas, sum_loss_and_gradient_with_blas

_EMPTY = np.empty(0)


class HostBlock(StoredBlock):
    """Implements `BlockOperations`, which documents the methods.

    The two attributes are the host-only operations. A solver that uses them must include
    `require_host_storage` in its `get_unsupported_reason`.

    Attributes:
        storage: The NumPy and SciPy arrays, with the indices of the block's rows.
        design: The centered design matrix, which also provides X in kernel format.
    """

    __slots__ = ("design",)

    def __init__(self, storage: Block, center: np.ndarray) -> None:
        super().__init__(storage, center)
        self.design = DesignMatrix.from_values(storage.X, storage.row_indices, center)

    def reduce_slices(self, task: Callable[..., Any], *args: Any) -> Any:
        return task(self, *args)

    def sum_losses(self, loss: Loss, stacked_parameters: np.ndarray) -> np.ndarray:
        design_matrix = self.design
        loss_sums = np.zeros(len(stacked_parameters))
        if self.storage.is_sparse and design_matrix.center[: design_matrix.column_count].any():
            stacked_parameters = np.stack(
                [design_matrix.to_kernel_parameters(w) for w in stacked_parameters]
            )
        tile = design_matrix.get_tile(stacked_parameters[0])
        add_losses(
            self._make_samples(stacked_parameters[0], stage_count=1),
            design_matrix.row_indices,
            pack_for_tiles(loss),
            stacked_parameters,
            tile,
            loss_sums,
        )
        return loss_sums

    def sum_loss_and_gradient(self, loss: Loss, w: np.ndarray) -> tuple[float, np.ndarray]:
        if should_use_blas(self.storage.is_sparse, w.shape):
            return sum_loss_and_gradient_with_blas(self.storage, loss, self.design.center, w)
        return self._run_gradient_kernel(loss, w, None)

    def compute_row_terms(
        self,
        loss: Loss,
        w: np.ndarray,
        should_return_scores: bool = False,
        scale: np.ndarray = _EMPTY,
        should_return_norms: bool = False,
        should_return_diagonal: bool = False,
    ) -> RowTerms:
        row_count = len(self.storage.row_indices)
        output_count = w.size // len(w)
        abs_derivative_sum = np.zeros(1)
        curvature = np.empty((row_count, output_count))
        z = np.empty((row_count * should_return_scores, output_count))
        row_norms = np.empty(row_count * should_return_norms)
        hessian_diagonal = allocate_aligned_zeros(*w.shape) if should_return_diagonal else w[:0]
        row_record = RowRecord(
            curvature.reshape(-1),
            z.reshape(-1),
            row_norms,
            hessian_diagonal,
            scale,
            abs_derivative_sum,
        )
        loss_sum, gradient = self._run_gradient_kernel(loss, w, row_record)
        return RowTerms(
            loss_sum, gradient, abs_derivative_sum[0], curvature, z, row_norms, hessian_diagonal
        )

    def compute_curvature(self, loss: Loss, w: np.ndarray) -> np.ndarray:
        return self.compute_row_terms(loss, w).curvature

    def matvec(self, w: np.ndarray) -> np.ndarray:
        return self.design.matvec(w)

    def rmatvec(self, v: np.ndarray) -> np.ndarray:
        return self.design.rmatvec(v)

    def rmatvec_stacked(self, V: np.ndarray) -> np.ndarray:
        return self.design.rmatvec_stacked(V)

    def multiply_columns(self, column_indices: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        return self.design.take_columns(column_indices) @ coefficients

    def compute_gram(
        self, weights: np.ndarray, scale: np.ndarray, column_indices: np.ndarray | None = None
    ) -> np.ndarray:
        return self.design.gram(weights, scale, column_indices)

    def compute_softmax_gram(
        self, class_weights: np.ndarray, scale: np.ndarray, is_sampled: bool
    ) -> np.ndarray:
        return compute_softmax_gram(self.design, class_weights, scale, is_sampled)

    def compute_hessian_products(
        self, curvature: np.ndarray, directions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return compute_gram_products(self.design, curvature, directions)

    def compute_squared_norms(self, scale: np.ndarray) -> np.ndarray:
        return self.design.compute_squared_norms(scale)

    def to_dense(self, scale: np.ndarray, column_indices: np.ndarray | None = None) -> np.ndarray:
        return self.design.to_dense(scale, column_indices)

    def compute_column_moments(self) -> Moments:
        return compute_moments(self.storage.X, self.storage)

    def make_row_slices(self, values_per_row: int) -> Iterator[slice]:
        return self.design.make_row_slices(values_per_row)

    def select_columns(
        self, column_indices: np.ndarray, center: np.ndarray, cached_copy: HostBlock | None = None
    ) -> HostBlock:
        if cached_copy is None:
            return HostBlock(self.storage.take_columns(column_indices), center)
        return HostBlock(self.storage._replace(X=cached_copy.storage.X), center)

    def sum_duplicate_entries(self) -> HostBlock:
        if not self.storage.is_sparse or self.storage.X.has_canonical_format:
            return self
        storage = self.storage.copy()
        X = storage.X.astype(np.float64)
        X.sum_duplicates()
        return HostBlock(storage._replace(X=X), self.design.center)

    def _make_samples(self, w: np.ndarray, stage_count: int) -> Samples:
        """Return the block in kernel format, with X from `make_pass_rows(w, stage_count)`."""
        storage = self.storage
        kernel_rows = self.design.make_pass_rows(w, stage_count)
        return Samples(kernel_rows, storage.y, storage.weight, storage.offset)

    def _run_gradient_kernel(
        self, loss: Loss, w: np.ndarray, row_record: RowRecord | None
    ) -> tuple[float, np.ndarray]:
        """Return the weighted sum of `loss` at `w` and its gradient.

        If `row_record` is not None, its arrays are filled with the per-row terms.
        """
        design_matrix = self.design
        gradient = allocate_aligned_zeros(*w.shape)
        w = design_matrix.to_kernel_parameters(w)
        row_record = row_record or RowRecord(_EMPTY, _EMPTY, _EMPTY, gradient[:0], _EMPTY, _EMPTY)
        tile = design_matrix.get_tile(w)
        loss_sum = compute_loss_and_gradient(
            self._make_samples(w, stage_count=2),
            design_matrix.row_indices,
            pack_for_tiles(loss),
            w,
            tile,
            gradient,
            row_record,
        )
        return loss_sum, design_matrix.center_sums(gradient)


def compute_gram_products(
    design_matrix: DesignMatrix, curvature: np.ndarray, directions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `X' D X V` and `(X V)' D (X V)`, for the vectors V in the last axis of `directions`.

    `curvature` is the diagonal of D, or under the softmax the class weights of each row.
    """
    _, class_count, direction_count = directions.shape
    flat_directions = directions.reshape(len(directions), -1)
    gram_products = np.zeros(flat_directions.shape)
    for row_slice in design_matrix.make_row_slices(class_count * direction_count):
        design_slice = design_matrix.select_rows(row_slice)
        slice_curvature = curvature[row_slice, :, None]
        score_deltas = design_slice.matvec(flat_directions).reshape(
            -1, class_count, direction_count
        )
        if class_count > 1:
            # Subtracting the score delta of the maximum-weight class avoids cancellation.
            score_deltas -= score_deltas[
                np.arange(len(score_deltas)), slice_curvature[:, :, 0].argmax(axis=1), None
            ]
            weight_sums = slice_curvature.sum(axis=1, keepdims=True)
            score_deltas -= (slice_curvature / np.maximum(weight_sums, MIN_DIVISOR)).swapaxes(
                1, 2
            ) @ score_deltas
        score_deltas *= slice_curvature
        gram_products += design_slice.rmatvec(score_deltas.reshape(len(score_deltas), -1))
    inner_products = directions.reshape(-1, direction_count).T @ gram_products.reshape(
        -1, direction_count
    )
    return gram_products, (inner_products + inner_products.T) / 2


def compute_softmax_gram(
    design_matrix: DesignMatrix,
    class_weights: np.ndarray,
    scale: np.ndarray,
    is_sampled: bool,
    threads: ThreadCount = 1,
) -> np.ndarray:
    """Return the softmax Hessian for `design_matrix`, with its columns multiplied by `scale`.

    With `class_weights` q, a row's Hessian with respect to its scores is the sum over pairs of
    classes (a, b) of `q_a q_b / sum(q) * (e_a - e_b) (e_a - e_b)'`. If `is_sampled`, the rows may
    be subsampled.
    """
    parameters_per_class = design_matrix.column_count + 1
    class_count = class_weights.shape[1]
    weight_sums = class_weights @ np.ones(class_count)
    pair_factors = class_weights / np.sqrt(np.maximum(weight_sums, MIN_DIVISOR))[:, None]
    gram = np.zeros((parameters_per_class, class_count, parameters_per_class, class_count))
    add_softmax_gram(
        compute_pair_grams(design_matrix, pair_factors, scale, is_sampled, threads), gram
    )
    return gram.reshape(parameters_per_class * class_count, -1)
