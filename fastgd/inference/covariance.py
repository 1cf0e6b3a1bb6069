"""The inverse Hessian, and sandwich products with it (White, 1980; Liang and Zeger, 1986).

With weights `s`, and the derivative `g` and curvature `h` of the loss in each row's score:

    H = sum_i s_i h_i x_i x_i'  +  the L2 penalty's Hessian
    model-based:  dispersion * H^-1,  with the expected `h` (Fisher information)
    sandwich:     H^-1 M H^-1,  for a meat `M` from `robust` or `clusters`

Both are computed from a root `W` with `W W' = H^-1`. The sandwich is `W (W' M W) W'`, whose
rounding error is proportional to the condition number of `H`, and not to its square.
"""

from typing import Any

import numpy as np
import scipy

from fastgd.data.matrix import uncenter_parameters
from fastgd.inference.derivatives import Derivatives, RowFactors, compute_center
from fastgd.inference.reading import Partition, Reader
from fastgd.inference.row_terms import RowTerms
from fastgd.linalg.cholesky import Cholesky
from fastgd.objective.host_block import compute_gram_products

# If a pivot of `H` is smaller, `W' M W` is computed from the rows and not from `M`.
_MIN_DIRECT_PIVOT = 1e-7
_CLUSTERS_PER_BATCH = 4096  # Limits the size of the whitened cluster gradients.
_MAX_NULL_SPACE_COSINE = 1e-7  # The maximum for an identifiable parameter.


class Bread:
    """`H^-1`, with a row and a column for each parameter. They are 0 unless it is estimated.

    If `H` is singular, this is a generalized inverse, which is valid where `is_aliased` is false.

    Attributes:
        center: The vector that is subtracted from each row of the design matrix.
        inverse_root: `W`. Each column is a zero-padded parameter vector for the centered columns.
        basis: `W` for the uncentered columns, without the padding.
        inverse: `H^-1` for the uncentered columns.
        is_aliased: A mask of the parameters that the data does not determine.
    """

    def __init__(
        self,
        reader: Reader,
        derivatives: Derivatives,
        curvature_function: RowFactors,
        ridge_diagonal: np.ndarray,
        is_estimated: np.ndarray,
    ) -> None:
        """Factorize the submatrix of the Hessian in `derivatives` where `is_estimated` is true.

        `ridge_diagonal` is the diagonal of the L2 penalty's Hessian. `curvature_function` computes
        each row's weight in the Hessian, and `reader` provides further passes over the data.
        """
        self.center = compute_center(derivatives.column_moments, reader.model)
        self._indices = is_estimated.nonzero()[0]
        self._ridge_diagonal = ridge_diagonal
        self._reader = reader
        self._curvature_function = curvature_function
        self._hessian = derivatives.grams[0]
        self._cholesky = Cholesky.from_matrix(
            self._build_penalized_hessian(self._indices), self._compute_hessian_products
        )
        self.inverse_root = self._expand_directions(compute_inverse_root(self._cholesky))
        self._unpadded_root = self.inverse_root[: len(self._hessian)]
        self.basis = self._uncenter_directions(self.inverse_root)
        self.inverse = self.basis.dot(self.basis.T)
        self.is_aliased = ~is_estimated
        if self._cholesky.is_singular:
            unit_directions = self._expand_directions(np.diagflat(1 / self._cholesky.norms))
            self.is_aliased |= find_aliased_functionals(
                self._cholesky, self._uncenter_directions(unit_directions)
            )

    @property
    def effective_parameter_count(self) -> float:
        """The trace of the hat matrix, which equals the Hessian's rank if there is no penalty."""
        return self._cholesky.rank - float(self._ridge_diagonal.dot(self.inverse.diagonal()))

    def count_effective_parameters(self, parameter_mask: np.ndarray) -> float:
        """Return the trace of the hat matrix of the submodel selected by `parameter_mask`."""
        parameter_indices = self._indices[parameter_mask[self._indices]]
        cholesky = Cholesky.from_matrix(self._build_penalized_hessian(parameter_indices))
        ridge_diagonal = self._ridge_diagonal[parameter_indices]
        if not ridge_diagonal.any():
            return cholesky.rank
        return cholesky.rank - float(np.sum(ridge_diagonal @ compute_inverse_root(cholesky) ** 2))

    def compute_decrement(self, gradient: np.ndarray) -> float:
        """Return the squared Newton decrement, `gradient' H^-1 gradient`."""
        whitened_gradient = gradient.dot(self._unpadded_root)
        return float(whitened_gradient.dot(whitened_gradient))

    def compute_column_influence(self, column_indices: np.ndarray) -> np.ndarray:
        """Return the total contribution of the columns at `column_indices` to `inverse.diagonal()`.

        A column `c` contributes `(H^-1 X' D c)^2 / (c' D c)`, where `D` contains the curvatures.
        """
        steps = self.basis @ (self._unpadded_root.T @ self._hessian[:, column_indices])
        return np.nansum(steps**2 / self._hessian.diagonal()[column_indices], axis=1)

    def compute_row_sandwich(self, meat: np.ndarray, row_weight_function: RowFactors) -> np.ndarray:
        """Return the sandwich covariance `H^-1 meat H^-1`.

        `meat` is the Gram matrix of the rows, weighted by the result of `row_weight_function`.
        """
        if self._is_well_conditioned:
            return self._unwhiten_matrix(self._whiten_matrix(meat))
        return self._unwhiten_matrix(
            self._compute_row_products(row_weight_function, self.inverse_root)[1]
        )

    def compute_cluster_sandwich(self, cluster_gradients: Any) -> np.ndarray:
        """Return the cluster-robust covariance `H^-1 G' G H^-1` for `G = cluster_gradients`.

        `cluster_gradients` is a dense or sparse array with one row per cluster.
        """
        if self._is_well_conditioned:
            meat = cluster_gradients.T @ cluster_gradients
            return self._unwhiten_matrix(self._whiten_matrix(meat))
        whitened_batches = (
            cluster_gradients[start_index : start_index + _CLUSTERS_PER_BATCH] @ self._unpadded_root
            for start_index in range(0, cluster_gradients.shape[0], _CLUSTERS_PER_BATCH)
        )
        return self._unwhiten_matrix(sum(batch.T @ batch for batch in whitened_batches))

    @property
    def _is_well_conditioned(self) -> bool:
        return self._cholesky.count_pivots(_MIN_DIRECT_PIVOT) == self._cholesky.rank

    def _whiten_matrix(self, meat: Any) -> np.ndarray:
        """Return `W' meat W`, for a dense or sparse `meat`."""
        return self._unpadded_root.T.dot(meat.dot(self._unpadded_root))

    def _unwhiten_matrix(self, whitened_meat: Any) -> np.ndarray:
        """Return `W whitened_meat W'`, for the uncentered columns."""
        return self.basis.dot(whitened_meat).dot(self.basis.T)

    def _build_penalized_hessian(self, parameter_indices: np.ndarray) -> np.ndarray:
        """Return a copy of the rows and columns `parameter_indices` of `H`."""
        hessian = self._hessian.take(parameter_indices, 0).take(parameter_indices, 1)
        hessian.ravel()[:: len(hessian) + 1] += self._ridge_diagonal[parameter_indices]
        return hessian

    def _expand_directions(self, directions: np.ndarray) -> np.ndarray:
        """Return `directions` of the estimated parameters, with rows of 0 for all others."""
        expanded_directions = np.zeros((len(self.center), directions.shape[1]))
        expanded_directions[self._indices] = directions
        return expanded_directions

    def _uncenter_directions(self, directions: np.ndarray) -> np.ndarray:
        """Return the expanded `directions` for uncentered columns, without the padding."""
        parameter_count = len(self._hessian)
        return uncenter_parameters(directions[:parameter_count], self.center, parameter_count - 1)

    def _compute_row_products(
        self, row_weight_function: RowFactors, directions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `M @ directions` and `directions.T @ M @ directions`, for expanded `directions`.

        `M` is the Gram matrix, with row weights from `row_weight_function`. Each call reads all the
        data, so it is used only if columns are nearly collinear.
        """
        return self._reader.map_reduce(
            Partition.map_reduce,
            _compute_block_products,
            self.center,
            row_weight_function,
            directions,
        )

    def _compute_hessian_products(self, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gram_product, quadratic_form = self._compute_row_products(
            self._curvature_function, self._expand_directions(directions)
        )
        ridge_product = self._ridge_diagonal[self._indices, None] * directions
        return (
            gram_product[self._indices] + ridge_product,
            quadratic_form + directions.T @ ridge_product,
        )


def compute_inverse_root(cholesky: Cholesky) -> np.ndarray:
    """Return `W` with `W' H W = I`, for the matrix `H` of `cholesky`. It has `rank` columns."""
    if cholesky.inverse_upper is not None:
        return cholesky.inverse_upper / cholesky.norms
    inverse_root = np.zeros((len(cholesky.order), cholesky.rank))
    if cholesky.rank:
        inverse_factor = scipy.linalg.lapack.dtrtri(cholesky.upper[:, : cholesky.rank])[0]
        inverse_root[cholesky.order[: cholesky.rank]] = inverse_factor
    inverse_root /= cholesky.norms
    return inverse_root


def find_aliased_functionals(cholesky: Cholesky, functionals: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of `functionals` that change along the null space of `cholesky`.

    Each row is a linear combination of the parameters, scaled to a curvature of 1.
    """
    equilibrated_factor = Cholesky(cholesky.upper, cholesky.order, np.ones(len(cholesky.order)))
    null_space_norms = np.linalg.norm(functionals @ equilibrated_factor.null_space, axis=1)
    return null_space_norms > _MAX_NULL_SPACE_COSINE * np.linalg.norm(functionals, axis=1)


def _compute_block_products(
    row_terms: RowTerms, row_weight_function: RowFactors, directions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return compute_gram_products(
        row_terms.design, row_weight_function(row_terms)[:, None], directions[:, None]
    )
