"""`RowTerms`: a fitted model with one score per row, evaluated on a block."""

from collections.abc import Iterator

import numpy as np

from fastgd.data.block import Block
from fastgd.kernels.passes import inference as kernels
from fastgd.kernels.passes.loss_terms import pack_for_tiles
from fastgd.losses import Loss
from fastgd.objective.host_block import HostBlock

_MAX_SMALL_PRODUCT_COUNT = 200_000  # Multiplications to compute or to invert the Hessian.


def is_small_problem(row_count: int, parameter_count: int) -> bool:
    """Return whether computing and inverting the Hessian costs less than the call overhead.

    BLAS multiplies such matrices on one thread.
    """
    return max(row_count, parameter_count) * parameter_count**2 <= _MAX_SMALL_PRODUCT_COUNT


class RowTerms:
    """The model's terms for each row of a block, and their sums.

    Attributes:
        design: The centered design matrix.
        y, weights, scores: Each row's encoded target, weight and score.
        frequencies: The number of observations that each row represents.
        derivatives, curvatures: The derivatives of each row's weighted loss in its score.
        expected_curvatures: The weighted Fisher information. It differs from `curvatures` only
            under a log link.
        gradient: The gradient of the weighted sum of losses, for the centered columns.
        statistics: The fields of `Totals` from `weight` to `curvature_bound`.
    """

    def __init__(
        self,
        block: Block,
        loss: Loss,
        parameters: np.ndarray,
        frequencies: np.ndarray,
        center: np.ndarray,
    ) -> None:
        """Evaluate `loss` at `parameters` on `block`, with `center` subtracted from X.

        `frequencies` has an element for each row of `block.X`, or is empty if they are all 1.
        """
        row_indices = block.row_indices
        parameter_count = len(parameters)
        self.block = block
        self.loss = loss
        self.design = block.make_design_matrix(center)
        self.y = block.y.take(row_indices)
        self.weights = block.weights
        self.frequencies = frequencies.take(row_indices) if len(frequencies) else 1.0
        w = np.zeros(len(center))
        w[:parameter_count] = parameters
        w[parameter_count - 1] += center[: parameter_count - 1].dot(parameters[:-1])
        self._columns = None
        if is_small_problem(len(row_indices), parameter_count):
            # A NumPy product with a copy costs less than the kernels' call and compile overhead.
            self._columns = self.design.copy_transposed()
            self.scores = w[:parameter_count].dot(self._columns)
            if len(block.offset):
                self.scores += block.offset.take(row_indices)
            self._compute_loss_terms()
            self.gradient = self._columns.dot(self.derivatives)
        else:
            evaluation = HostBlock(block, center).compute_row_terms(
                loss, w, should_return_scores=True
            )
            self.scores = evaluation.scores[:, 0]
            self._compute_loss_terms()
            self.gradient = evaluation.gradient[:parameter_count]

    def compute_gram(self, row_weights: np.ndarray) -> np.ndarray:
        """Return the Gram matrix of the centered design matrix, weighted by `row_weights`."""
        if self._columns is None:
            return self.design.gram(row_weights, np.ones(len(self.design.center)))
        return (self._columns * row_weights).dot(self._columns.T)

    def multiply_rows(
        self, row_indices: np.ndarray, directions: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of `row_indices`, each with the product of its rows and `directions`."""
        design = self.design.select_rows(row_indices)
        for row_slice in design.make_row_slices(len(directions)):
            if self._columns is None:
                yield row_slice, design.select_rows(row_slice).matvec(directions)
            else:
                rows = self._columns.take(row_indices[row_slice], 1).T
                yield row_slice, rows.dot(directions[: len(self._columns)])

    def _compute_loss_terms(self) -> None:
        """Set the derivatives, the curvatures and `statistics` from `scores`."""
        loss_terms = np.empty((3, len(self.y)))
        self.statistics = kernels.write_row_terms(
            pack_for_tiles(self.loss),
            self.loss.link == "log",
            self.scores,
            self.y,
            self.weights,
            loss_terms,
        )
        self.derivatives = loss_terms[kernels.DERIVATIVE_ROW]
        self.curvatures = loss_terms[kernels.CURVATURE_ROW]
        self.expected_curvatures = loss_terms[kernels.EXPECTED_CURVATURE_ROW]
