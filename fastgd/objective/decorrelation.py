"""A change of basis that replaces nearly dependent columns by their differences.

A direction in which columns nearly cancel, such as that between start and end times, has a gradient
and a curvature near the rounding error of those columns. Skewed row weights or a small L1 term then
make it unresolvable. With `w = T u`, solvers read `X T` instead, whose cancellation is computed row
by row in extended precision. `T` preserves the penalty, because it only

- subtracts unpenalized columns from others, which changes only unpenalized coefficients;
- rotates the columns that have a pure ridge penalty, in the metric of that penalty.

`T` comes from modified Gram-Schmidt with column pivoting (Björck, 1996, section 2.4) on a QR factor
of the unweighted columns, which is accumulated by blocks (Demmel and others, 2012).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy

from fastgd.data.block import Block, convert_to_csr
from fastgd.data.coded import CodedArray
from fastgd.device.matrix import DeviceMatrix
from fastgd.device.namespace import Array, get_namespace
from fastgd.kernels.quadratic.cholesky import MAX_NULL_PIVOT, MIN_WELL_CONDITIONED_PIVOT
from fastgd.linalg.cholesky import Cholesky
from fastgd.objective.block_operations import MIN_DIVISOR, BlockOperations
from fastgd.objective.device_block import DeviceBlock
from fastgd.objective.problem import Problem
from fastgd.penalties import ElasticNet

_QR_PRODUCTS_PER_ELEMENT = 16  # Products that cost as much as one element of a shard's result.
_MAX_COLUMN_COUNT = 1000  # The column limit for a change of basis, whose matrix is dense.
# The limit on the product of the unpenalized and numeric column counts.
_MAX_CROSS_PRODUCT_COUNT = 10_000_000
# The maximum ratio of a term to the score. The rounding error is then 1e-7 of the score.
_MAX_CANCELLATION_RATIO = 1e9
# A smaller L1 weight on a scaled column, relative to the derivatives, is near gradient noise.
_MAX_UNRESOLVED_L1 = 1e-9
_MIN_NULL_COMPONENT = 1e-13  # A smaller entry of a null vector of unit columns is rounding error.
_MANTISSA_BITS = 53  # The precision of float64.
_TRANSFORM_COPY_COUNT = 6  # The temporary copies of a slice that a device's change of basis makes.


@dataclass(frozen=True, eq=False)
class Basis:
    """The change of basis `w[indices] = matrix @ u[indices]`. Other parameters are unchanged."""

    indices: np.ndarray  # Ascending column indices, then the intercept's.
    matrix: np.ndarray
    is_replaced: np.ndarray  # For each of `indices`, whether its column is recomputed.
    center: np.ndarray  # `Problem.center` of the original problem.
    scale: np.ndarray  # `Problem.scale` of the original problem at `indices`, as powers of 2.

    def transform_problem(self, problem: Problem) -> Problem:
        """Return `problem` in this basis. Data in host memory is copied."""
        data = problem.data
        if data.block is not None and data.device_matrix is not None:
            data = data.with_block(
                data.block._replace(X=self._transform_matrix(data.device_matrix))
            )
        elif not data.is_in_memory:
            data = replace(
                data.map_blocks(self._transform_block, data.output_count), is_coded=False
            )
            data.cached_statistics = None
        else:
            data = data.with_block(self._transform_block(problem.get_host_block().storage))
        center = problem.center.copy()
        center[self.indices[self.is_replaced]] = 0
        transformed_problem = Problem(data, problem.loss, problem.penalty, center)
        transformed_problem.cost.record_passes()  # Every solver computes the new statistics.
        return transformed_problem

    def transform_parameters(self, w: np.ndarray) -> np.ndarray:
        """Return the coordinates `u` in this basis of the original parameters `w`."""
        is_transformed = (self.matrix != np.eye(len(self.matrix))).any(axis=1)
        transformed_rows = self.matrix[is_transformed]
        rhs = (
            w[self.indices[is_transformed]]
            - transformed_rows[:, ~is_transformed] @ w[self.indices[~is_transformed]]
        )
        u = w.copy()
        u[self.indices[is_transformed]] = np.linalg.solve(transformed_rows[:, is_transformed], rhs)
        return u

    def restore_parameters(self, u: np.ndarray) -> np.ndarray:
        """Return the original parameters `w` for the parameters `u` in this basis."""
        w = u.copy()
        w[self.indices] = self.matrix @ u[self.indices]
        return w

    def _transform_matrix(self, X: DeviceMatrix) -> DeviceMatrix:
        """Return a view of `X` in this basis, which recomputes the columns whenever it is read."""
        xp = X.xp
        column_count = X.shape[1]
        replaced_indices = self.indices[self.is_replaced]
        source_indices = np.arange(column_count)
        source_indices[replaced_indices] = column_count + 1 + np.arange(len(replaced_indices))
        host_arrays = (
            self.indices,
            self.center[self.indices],
            self.scale,
            self.matrix[:, self.is_replaced] / self.scale[:, None],
            source_indices,
        )
        indices, center, scale, coefficients, device_source_indices = X.run_task(
            lambda: list(map(X.upload, host_arrays))
        )

        def transform_rows(rows: Array) -> Array:
            # Subtracting `center` turns the appended zeros into the intercept's column.
            rows = xp.astype(
                xp.concat([rows, xp.zeros_like(rows[:, :1])], axis=1), xp.float64, copy=False
            )
            dense_rows = (xp.take(rows, indices, axis=1) - center) * scale
            rows = xp.concat([rows, _compute_accurate_product(dense_rows, coefficients)], axis=1)
            return xp.take(rows, device_source_indices, axis=1)

        return X.map_columns(transform_rows, column_count, _TRANSFORM_COPY_COUNT)

    def _transform_block(self, block: Block) -> Block:
        """Return a copy of `block` in this basis. Columns where `is_replaced` are recomputed."""
        block = block.copy()
        column_coefficients = self.matrix[:, self.is_replaced] / self.scale[:, None]
        design_matrix = block.make_design_matrix(self.center)
        scale = np.zeros(len(self.center))
        scale[self.indices] = self.scale
        replacement_columns = np.empty((len(block.row_indices), column_coefficients.shape[1]))
        for row_slice in design_matrix.make_row_slices(len(self.indices)):
            dense_rows = design_matrix.select_rows(row_slice).to_dense(scale, self.indices)
            replacement_columns[row_slice] = _compute_accurate_product(
                dense_rows, column_coefficients
            )
        return block._replace(
            X=_replace_columns(block.X, self.indices[self.is_replaced], replacement_columns)
        )


def find_basis_for_unpenalized_columns(problem: Problem) -> Basis | None:
    """Return a `Basis` that removes near collinearity with the unpenalized columns of `problem`.

    Return None if there is no such collinearity, or if no column is penalized. This costs one data
    pass, but only if `penalty_scale` makes a numeric column unpenalized.
    """
    penalty = problem.penalty
    if not isinstance(penalty, ElasticNet) or not penalty.has_column_strengths:
        return None
    numeric_indices = _find_numeric_columns(problem)
    is_unpenalized = _classify_parameters(problem)[0]
    unpenalized_count = np.count_nonzero(is_unpenalized[numeric_indices])
    if (
        not 0 < unpenalized_count < _MAX_COLUMN_COUNT
        or is_unpenalized[: problem.data.column_count].all()
    ):
        return None
    if problem.data.is_sparse:  # A column that is mostly 0 is too costly to densify.
        is_mostly_zero = problem.data.get_statistics()[0].find_mostly_zero_columns()
        numeric_indices = numeric_indices[
            is_unpenalized[numeric_indices] | ~is_mostly_zero[numeric_indices]
        ]
    if not 1 < len(numeric_indices) <= _MAX_CROSS_PRODUCT_COUNT / unpenalized_count:
        return None
    parameter_indices = np.append(numeric_indices, problem.data.column_count)
    is_unpenalized = is_unpenalized[parameter_indices]
    cross_products, squared_norms = problem.map_reduce_large(
        len(parameter_indices) * int(unpenalized_count),
        _sum_cross_products,
        problem.scale,
        parameter_indices,
        is_unpenalized,
    )
    cholesky_factor = Cholesky.from_matrix(cross_products[:, is_unpenalized])
    explained_square_sums = (cross_products * cholesky_factor.solve(cross_products)).sum(axis=0)
    is_dependent = ~is_unpenalized & (
        squared_norms - explained_square_sums < MIN_WELL_CONDITIONED_PIVOT * squared_norms
    )
    full_rank = unpenalized_count + problem.has_intercept
    if (
        not is_dependent.any()
        and cholesky_factor.count_pivots(MIN_WELL_CONDITIONED_PIVOT) == full_rank
    ):
        return None
    return find_basis(problem, parameter_indices[is_unpenalized | is_dependent][:-1])


def find_basis(problem: Problem, column_indices: np.ndarray) -> Basis | None:
    """Return a `Basis` that decorrelates `column_indices`, or None if none preserves the penalty.

    A column that depends on the others to within its rounding error is not changed, since a
    change of basis would magnify that error.
    """
    numeric_indices = np.intersect1d(column_indices, _find_numeric_columns(problem))
    parameter_indices = np.append(numeric_indices, problem.data.column_count)
    is_unpenalized, is_ridge = (mask[parameter_indices] for mask in _classify_parameters(problem))
    if not (
        1 < len(numeric_indices) < _MAX_COLUMN_COUNT and (is_unpenalized | is_ridge)[:-1].any()
    ):
        return None
    scale = 2.0 ** np.frexp(problem.scale)[1]
    orthogonalization, unit_norm_scale = _factorize_columns(problem, scale, parameter_indices)
    is_intercept = parameter_indices == problem.data.column_count
    orthogonalization.eliminate_columns(is_intercept)
    orthogonalization.eliminate_columns(is_unpenalized & ~is_intercept)
    residuals = orthogonalization.residuals.copy()
    combinations = orthogonalization.combinations * unit_norm_scale[:, None] / unit_norm_scale
    orthogonalization.eliminate_columns(is_ridge)
    orthogonalization.eliminate_columns(~(is_unpenalized | is_ridge))

    is_independent = orthogonalization.pivots > 0
    is_nearly_dependent = is_independent & ((residuals**2).sum(axis=0) < MIN_WELL_CONDITIONED_PIVOT)
    basis_matrix = np.where(is_nearly_dependent, combinations, np.eye(len(parameter_indices)))
    is_rotated = is_ridge & is_independent
    if (
        orthogonalization.pivots[is_rotated & ~is_nearly_dependent] < MIN_WELL_CONDITIONED_PIVOT
    ).any():
        ridge_metric = np.sqrt(
            problem.broadcast_to_parameters(problem.penalty.l2)[parameter_indices[is_rotated]]
        )
        rotation = _find_rotation(
            residuals[:, is_rotated] / unit_norm_scale[is_rotated] / ridge_metric
        )
        basis_matrix[:, is_rotated] = combinations[:, is_rotated] @ (
            rotation / ridge_metric[:, None] * ridge_metric
        )
    elif not is_nearly_dependent.any():
        return None
    is_replaced = (basis_matrix != np.eye(len(parameter_indices))).any(axis=0)
    return Basis(
        parameter_indices, basis_matrix, is_replaced, problem.center, scale[parameter_indices]
    )


def find_centering_basis(problem: Problem, w: np.ndarray) -> Basis | None:
    """Return a `Basis` that centers the sparse columns that cause cancellation at `w`, or None.

    Kernels center sparse rows after computing their scores, so the terms `center * w` cancel in
    each score.
    """
    if not (problem.data.is_sparse and problem.center[: problem.data.column_count].any()):
        return None
    centered_column_indices = np.flatnonzero(problem.center[: problem.data.column_count])
    max_centering_terms = abs(
        problem.center[centered_column_indices, None]
        * problem.get_coefficients(w)[centered_column_indices]
    ).max(axis=1)
    score_magnitude = (
        problem.data.get_statistics()[1].compute_max_deviation(0).max()
        if problem.loss.link == "identity"
        else 1
    )
    parameter_indices = np.append(
        centered_column_indices[max_centering_terms > _MAX_CANCELLATION_RATIO * score_magnitude],
        problem.data.column_count,
    )
    if not 1 < len(parameter_indices) < _MAX_COLUMN_COUNT:
        return None
    is_replaced = parameter_indices < problem.data.column_count
    return Basis(
        parameter_indices,
        np.eye(len(parameter_indices)),
        is_replaced,
        problem.center,
        np.ones(len(parameter_indices)),
    )


def find_unresolved_l1_weights(problem: Problem, objective_value: float) -> np.ndarray:
    """Return a mask of the parameters whose nonzero `l1` is near the gradient's rounding error.

    Under a quadratic loss, that error is estimated from the current `objective_value`.
    """
    penalty = problem.penalty
    if not isinstance(penalty, ElasticNet) or penalty.smooth:
        return np.zeros(len(problem.center), bool)
    derivative_scale = np.sqrt(2 * abs(objective_value)) if problem.loss.quadratic else 1.0
    if problem.loss.link == "log":
        derivative_scale += problem.data.get_statistics()[1].compute_rms(0).max()
    scaled_l1 = problem.broadcast_to_parameters(penalty.l1) * problem.scale
    return (scaled_l1 > 0) & (scaled_l1 < _MAX_UNRESOLVED_L1 * derivative_scale)


def find_lower_penalty_point(
    problem: Problem, w: np.ndarray, objective_value: float, absolute_tol: float
) -> np.ndarray | None:
    """Return parameters with the scores of `w` and a penalty lower by `absolute_tol / 2`, or None.

    If `duration = end - start`, a step along these columns' null vector changes only the
    penalty, with a slope that can be below the rounding error of the gradient. This minimizes the
    penalty along each such null vector. It costs one data pass if `find_unresolved_l1_weights`
    selects any parameter.
    """
    if problem.penalty.smooth:
        return None
    is_unresolved = find_unresolved_l1_weights(problem, objective_value)
    if not is_unresolved.any() or problem.compute_penalty(w) <= absolute_tol / 2:
        return None
    penalty = problem.penalty
    l1 = problem.broadcast_to_parameters(penalty.l1)
    column_indices = _find_numeric_columns(problem)
    is_active = problem.get_coefficients(w).any(axis=1)
    column_indices = column_indices[
        is_unresolved[column_indices] | is_active[column_indices] | (l1[column_indices] == 0)
    ]
    if not (2 < len(column_indices) < _MAX_COLUMN_COUNT and is_unresolved[column_indices].any()):
        return None
    column_indices = np.append(column_indices, problem.data.column_count)
    orthogonalization, unit_norm_scale = _factorize_columns(problem, problem.scale, column_indices)
    if _has_full_column_rank(orthogonalization.residuals[:, unit_norm_scale != 0]):
        return None
    orthogonalization.eliminate_columns(np.ones(len(column_indices), bool))
    null_vectors = orthogonalization.combinations.T[orthogonalization.pivots == 0]
    null_vectors[abs(null_vectors) < _MIN_NULL_COMPONENT] = 0
    penalty_parameters = np.stack(
        [
            l1,
            problem.broadcast_to_parameters(penalty.l2),
            problem.broadcast_to_parameters(penalty.low, -np.inf),
            problem.broadcast_to_parameters(penalty.high, np.inf),
        ]
    )
    candidate_w = w.copy()
    for direction in null_vectors * unit_norm_scale:
        support_indices = column_indices[direction != 0]
        if not is_unresolved[support_indices].any():
            continue
        for output_parameters in candidate_w.reshape(len(w), -1).T:
            output_parameters[support_indices] = _minimize_penalty_on_line(
                output_parameters[support_indices],
                direction[direction != 0],
                *penalty_parameters[:, support_indices],
            )
    penalty_decrease = problem.compute_penalty(w) - problem.compute_penalty(candidate_w)
    return candidate_w if penalty_decrease > absolute_tol / 2 else None


def _has_full_column_rank(unit_norm_matrix: np.ndarray) -> bool:
    """Return whether `_GramSchmidt`, which is much slower, would find no dependent column."""
    rank = np.linalg.matrix_rank(unit_norm_matrix, tol=MAX_NULL_PIVOT**0.5)
    return bool(rank == unit_norm_matrix.shape[1])


def _minimize_penalty_on_line(
    w: np.ndarray,
    direction: np.ndarray,
    l1: np.ndarray,
    l2: np.ndarray,
    lower_bounds: np.ndarray,
    upper_bounds: np.ndarray,
) -> np.ndarray:
    """Return the `v = w + t * direction` within the bounds that minimizes `l1'|v| + l2'v^2 / 2`.

    The minimizer `t` is a breakpoint, or the stationary point of a segment between breakpoints.
    """
    breakpoints = -w / direction
    step_lengths = np.append(0.0, breakpoints)
    if curvature := l2 @ direction**2:
        l1_slopes = np.append(0.0, (l1 * abs(direction))[breakpoints.argsort()].cumsum())
        slopes = 2 * l1_slopes - l1_slopes[-1] + l2 @ (w * direction)
        step_lengths = np.append(step_lengths, -slopes / curvature)
    step_bounds = np.sort([(lower_bounds - w) / direction, (upper_bounds - w) / direction], axis=0)
    step_lengths = step_lengths.clip(step_bounds[0].max(), step_bounds[1].min())[:, None]
    candidate_points = np.where(step_lengths == breakpoints, 0, w + step_lengths * direction).clip(
        lower_bounds, upper_bounds
    )
    return candidate_points[(abs(candidate_points) @ l1 + candidate_points**2 @ l2 / 2).argmin()]


def _factorize_columns(
    problem: Problem, scale: np.ndarray, column_indices: np.ndarray
) -> tuple[_GramSchmidt, np.ndarray]:
    """Return a `_GramSchmidt` for `column_indices`, and the factors that normalize those columns.

    The columns are multiplied by `scale` before the QR factorization.
    """
    # Adding two factors is a QR factorization, which costs much more per element than a sum.
    result_size = len(column_indices) ** 3 / _QR_PRODUCTS_PER_ELEMENT
    qr_factor = problem.map_reduce_large(
        result_size, _compute_qr_factor, scale, column_indices
    ).upper
    column_norms = np.linalg.norm(qr_factor, axis=0)
    column_norms[column_norms == 0] = 1
    return _GramSchmidt(qr_factor / column_norms), scale[column_indices] / column_norms


class _GramSchmidt:
    """Orthogonalizes the unit-norm columns of a matrix `A`, with `residuals = A @ combinations`."""

    def __init__(self, unit_norm_matrix: np.ndarray) -> None:
        column_count = unit_norm_matrix.shape[1]
        self.residuals = unit_norm_matrix
        self.combinations = np.eye(column_count)
        self.pivots = np.zeros(column_count)  # Squared residual norms; 0 for dependent columns.
        self.is_pending = np.ones(column_count, bool)

    def eliminate_columns(self, is_selected: np.ndarray) -> None:
        """Orthogonalize all pending columns against the columns where `is_selected`.

        The pivot is always the selected column with the largest residual norm.
        """
        for _ in range(np.count_nonzero(is_selected)):
            squared_norms = (self.residuals**2).sum(axis=0)
            pivot_index = np.where(is_selected & self.is_pending, squared_norms, -1).argmax()
            self.is_pending[pivot_index] = False
            combination = self.combinations[:, pivot_index]
            if squared_norms[pivot_index] > MAX_NULL_PIVOT * (combination @ combination):
                self.pivots[pivot_index] = squared_norms[pivot_index]
                residual = self.residuals[:, pivot_index]
                projections = (
                    self.is_pending * (residual @ self.residuals) / squared_norms[pivot_index]
                )
                self.residuals -= np.outer(residual, projections)
                self.combinations -= np.outer(combination, projections)


def _find_rotation(matrix: np.ndarray) -> np.ndarray:
    """Return an orthogonal `Q` for which `matrix @ Q` is triangular up to a row permutation.

    Sorting by norm preserves the accuracy of small columns (Cox and Higham, 1998).
    """
    column_order = np.argsort(-np.linalg.norm(matrix, axis=0))
    rotation = np.empty((len(column_order), len(column_order)))
    rotation[column_order] = scipy.linalg.qr(matrix.T[column_order], pivoting=True)[0]
    return rotation


def _find_numeric_columns(problem: Problem) -> np.ndarray:
    """Return the indices of the columns that are neither constant nor indicators."""
    is_varying = problem.scale[: problem.data.column_count] > 0
    return np.flatnonzero(is_varying & ~problem.data.get_statistics()[0].find_indicator_columns())


def _classify_parameters(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each parameter is unpenalized, and whether it has only a ridge penalty."""
    penalty = problem.penalty
    is_bounded = np.isfinite(penalty.low) | np.isfinite(penalty.high)
    is_smooth = problem.broadcast_to_parameters(is_bounded | (penalty.l1 > 0)) == 0
    has_l2 = problem.broadcast_to_parameters(penalty.l2) > 0
    return is_smooth & ~has_l2, is_smooth & has_l2


@dataclass
class _TriangularFactor:
    """The QR factor R of a set of rows. The sum of two instances is R of the stacked rows."""

    upper: np.ndarray

    def __add__(self, other: _TriangularFactor) -> _TriangularFactor:
        return _TriangularFactor(np.linalg.qr(np.vstack([self.upper, other.upper]), "r"))


def _iterate_dense_slices(
    block: BlockOperations, scale: np.ndarray, column_indices: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield dense slices of the positive-weight rows at `column_indices`, multiplied by `scale`."""
    weighted_block = block.select_rows(block.weights > 0)
    for row_slice in weighted_block.make_row_slices(len(column_indices)):
        yield weighted_block.select_rows(row_slice).to_dense(scale, column_indices)


def _compute_qr_factor(
    block: BlockOperations, scale: np.ndarray, column_indices: np.ndarray
) -> _TriangularFactor:
    """Return the R factor of `block` at `column_indices`, multiplied by `scale`.

    Rows of zero weight are excluded.
    """
    if isinstance(block, DeviceBlock):
        return _TriangularFactor(block.compute_qr_factor(scale, column_indices))
    empty_factor = _TriangularFactor(np.empty((0, len(column_indices))))
    return sum(
        map(_TriangularFactor, _iterate_dense_slices(block, scale, column_indices)), empty_factor
    )


def _sum_cross_products(
    block: BlockOperations, scale: np.ndarray, column_indices: np.ndarray, is_selected: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `Z[:, is_selected]' Z` and the diagonal of `Z' Z`.

    `Z` is the positive-weight rows of `block` at `column_indices`, multiplied by `scale`.
    """
    if isinstance(block, DeviceBlock):  # Dense slices would be copied to the host.
        gram = block.compute_gram(np.sign(block.weights), scale, column_indices)
        return gram[is_selected], gram.diagonal()
    cross_products = np.zeros((np.count_nonzero(is_selected), len(column_indices)))
    squared_norms = np.zeros(len(column_indices))
    for Z in _iterate_dense_slices(block, scale, column_indices):
        cross_products += Z[:, is_selected].T @ Z
        squared_norms += np.einsum("ij,ij->j", Z, Z)
    return cross_products, squared_norms


def _compute_accurate_product(left_matrix: np.ndarray, right_matrix: np.ndarray) -> np.ndarray:
    """Return `left_matrix @ right_matrix`, with about 20 extra bits under cancellation.

    The leading bits of both factors have an exact product (Ozaki and others, 2012).
    """
    bit_count = (_MANTISSA_BITS - right_matrix.shape[0].bit_length()) // 2
    left_high_bits = _round_to_leading_bits(left_matrix, bit_count, axis=1)
    right_high_bits = _round_to_leading_bits(right_matrix, bit_count, axis=0)
    return left_high_bits @ right_high_bits + (
        left_high_bits @ (right_matrix - right_high_bits)
        + (left_matrix - left_high_bits) @ right_matrix
    )


def _round_to_leading_bits(matrix: np.ndarray, bit_count: int, axis: int) -> np.ndarray:
    """Round `matrix` to `bit_count` bits, relative to its maximum magnitude along `axis`."""
    if not isinstance(matrix, np.ndarray):  # The Array API has no `frexp`.
        xp = get_namespace(matrix)
        max_magnitudes = xp.clip(xp.max(abs(matrix), axis=axis, keepdims=True), MIN_DIVISOR**0.5)
        units = 2.0 ** (xp.floor(xp.log2(max_magnitudes)) + 1 - bit_count)
        return xp.round(matrix / units) * units
    exponents = np.frexp(abs(matrix).max(axis=axis, keepdims=True))[1] - bit_count
    return np.ldexp(np.ldexp(matrix, -exponents).round(), exponents)


def _replace_columns(X: Any, column_indices: np.ndarray, replacement_columns: np.ndarray) -> Any:
    """Return `X` in float64 with `replacement_columns` at `column_indices`. May overwrite `X`."""
    if isinstance(X, np.ndarray):
        X = X.astype(np.float64, copy=False)
        X[:, column_indices] = replacement_columns
        return X
    if isinstance(X, CodedArray):
        is_replaced = np.isin(X.numeric_column_indices, column_indices)
        is_slope_factor = np.isin(np.arange(len(is_replaced)), X.factor_indices)
        if np.count_nonzero(is_replaced & ~is_slope_factor) == len(column_indices):
            return replace(X, numbers=_replace_columns(X.numbers, is_replaced, replacement_columns))
    X = convert_to_csr(X).astype(np.float64)
    X.data[np.isin(X.indices, column_indices)] = 0
    new_columns = scipy.sparse.csr_array(replacement_columns)
    entry_column_indices = column_indices[new_columns.indices].astype(X.indices.dtype)
    return X + scipy.sparse.csr_array(
        (new_columns.data, entry_column_indices, new_columns.indptr), X.shape
    )
