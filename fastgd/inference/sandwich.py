"""Sandwich covariances of in-memory rows, in coordinates where the Hessian is the identity.

With a basis `B` for which `B' H B = I`, the covariance is `B M B'`. For the gradient `u` and the
Hessian `F' F` of each row or cluster, in those coordinates:

    HC0, HC1:  M = sum of u u'
    HC3:       M = sum of d d',  d = (I - F' F)^-1 u

`d` is the Newton step that deleting the row or cluster causes, so HC3 is the jackknife. For `G`
clusters its factor is `(G - 1) / G` (MacKinnon, Nielsen and Webb, 2023). Multiway clusters add and
subtract the covariances of their intersections (Cameron, Gelbach and Miller, 2011):

    M = M_a + M_b - M_ab
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy

from fastgd.data.block import partition_rows
from fastgd.data.matrix import DesignMatrix
from fastgd.inference.scores import compute_padded_scores
from fastgd.jit.simd import LANES
from fastgd.kernels.passes.groups import add_rows_by_code
from fastgd.runtime.thread_pool import map_reduce_ordered

# A larger leverage counts as 1. The margin allows for the error of iterative solves.
_UNIT_LEVERAGE_THRESHOLD = 1 - 1e-6
_VALUES_PER_BATCH = 131_072
_MIN_BATCH_ROWS = 256
_MAX_SUMS_PER_ROW = 2  # With more cluster sums than this, the rows are sorted by cluster.
_COST_PER_VALUE = 8  # The cost of one element of a row's gradient, for `partition_rows`.
MIN_INFLUENCE_FRACTION = 1e-8  # A smaller fraction of a variance is treated as rounding error.


class WhitenedRows(Protocol):
    """The derivatives of each row's weighted loss, in the coordinates of the basis."""

    @property
    def rank(self) -> int:
        """The number of columns of the basis."""

    def compute_gradients(self, row_indices: np.ndarray) -> np.ndarray:
        """Return `u` for each of `row_indices`, shaped (rows, rank)."""

    def compute_hessian_roots(self, row_indices: np.ndarray) -> np.ndarray:
        """Return `F` for each of `row_indices`, shaped (rows, scores per row, rank)."""


class ScalarRows(NamedTuple):
    """The `WhitenedRows` of a model with one score per row."""

    design: DesignMatrix  # Its `row_indices` must list every row, in order.
    basis: np.ndarray
    derivatives: np.ndarray  # `derivatives` and `curvatures` include the row weights.
    curvatures: np.ndarray

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    def compute_gradients(self, row_indices: np.ndarray) -> np.ndarray:
        return self._scale_rows(row_indices, self.derivatives.take(row_indices))

    def compute_hessian_roots(self, row_indices: np.ndarray) -> np.ndarray:
        return self._scale_rows(row_indices, np.sqrt(self.curvatures.take(row_indices)))[:, None]

    def _scale_rows(self, row_indices: np.ndarray, row_factors: np.ndarray) -> np.ndarray:
        """Return `X[row_indices] @ basis`, with each row multiplied by its `row_factors`."""
        return compute_padded_scores(self.design, row_indices, self.basis, row_factors)[
            :, : self.rank
        ]


class Meat(NamedTuple):
    """The matrix `M`, and the directions in which HC3 has no estimate of the variance."""

    matrix: np.ndarray
    # The sum of `v v'` over the unit vectors `v` that only one row or cluster determines.
    undetermined_projector: np.ndarray

    def find_undetermined_parameters(self, basis_rows: np.ndarray) -> np.ndarray:
        """Return a mask of the `basis_rows` of `B` whose parameters depend on such a vector."""
        influence = np.vecdot(basis_rows @ self.undetermined_projector, basis_rows)
        return influence > MIN_INFLUENCE_FRACTION * np.vecdot(basis_rows, basis_rows)


def compute_row_meat(
    rows: WhitenedRows,
    frequencies: np.ndarray,
    is_jackknife: bool,
    absorbed_leverages: np.ndarray | None,
    thread_count: int,
) -> Meat:
    """Return the meat for independent `rows`, each of which represents its `frequencies`.

    `absorbed_leverages` contains the leverages of any fixed effects, which `is_jackknife` requires.
    """

    def sum_batch(row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        row_frequencies = frequencies[row_indices]
        gradients = rows.compute_gradients(row_indices)
        gradients /= np.sqrt(row_frequencies)[:, None]
        if not is_jackknife:
            return _sum_outer_products(gradients, gradients[:0])
        observation_counts = row_frequencies.clip(min=1)
        roots = rows.compute_hessian_roots(row_indices) / np.sqrt(observation_counts)[:, None, None]
        if absorbed_leverages is None:
            return _sum_outer_products(*_compute_deletion_steps(gradients, roots))
        return _sum_outer_products(
            *_divide_by_leverages(
                gradients, roots[:, 0], absorbed_leverages[row_indices] / observation_counts
            )
        )

    return Meat(*_sum_batches(sum_batch, _batch_rows(rows, len(frequencies)), thread_count))


def compute_cluster_meat(
    rows: WhitenedRows, code_arrays: Sequence[np.ndarray], is_jackknife: bool, thread_count: int
) -> Meat:
    """Return the meat for the clusters of `rows`, which has one of `code_arrays` per dimension.

    Rows whose codes are negative are excluded. Only the jackknife's factor is applied.
    """

    def sum_batch(cluster_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cluster_count, cluster_size = cluster_rows.shape
        gradients = rows.compute_gradients(cluster_rows.ravel())
        cluster_gradients = np.ones(cluster_size) @ gradients.reshape(*cluster_rows.shape, -1)
        if not is_jackknife:
            return _sum_outer_products(cluster_gradients, cluster_gradients[:0])
        roots = rows.compute_hessian_roots(cluster_rows.ravel())
        return _sum_outer_products(
            *_compute_deletion_steps(cluster_gradients, roots.reshape(cluster_count, -1, rows.rank))
        )

    max_sum_count = max(_VALUES_PER_BATCH, _MAX_SUMS_PER_ROW * len(code_arrays[0]))
    meat = Meat(*np.zeros((2, rows.rank, rows.rank)))
    for sign, cluster_codes in _generate_intersections(code_arrays):
        if not is_jackknife and cluster_codes.max() * rows.rank < max_sum_count:
            cluster_gradients = _sum_gradients_by_cluster(rows, cluster_codes, thread_count)
            meat = meat._replace(
                matrix=meat.matrix + sign * cluster_gradients.T @ cluster_gradients
            )
            continue
        batches = _batch_clusters(cluster_codes, _get_batch_row_count(rows))
        matrix, projector = _sum_batches(sum_batch, batches, thread_count)
        jackknife_factor = 1 - 1 / sum(map(len, batches)) if is_jackknife else 1
        meat = Meat(
            meat.matrix + sign * jackknife_factor * matrix, meat.undetermined_projector + projector
        )
    return meat


def _sum_gradients_by_cluster(
    rows: WhitenedRows, cluster_codes: np.ndarray, thread_count: int
) -> np.ndarray:
    """Return `u` for each cluster. This reads `rows` in order, which is faster than sorting."""
    # Index 0 receives the excluded rows.
    sums_shape = cluster_codes.max() + 2, rows.rank + -rows.rank % LANES
    batch_row_count = _get_batch_row_count(rows)

    def sum_shard(shard: slice) -> np.ndarray:
        sums = np.zeros(sums_shape)
        for start_index in range(shard.start, shard.stop, batch_row_count):
            stop_index = min(start_index + batch_row_count, shard.stop)
            gradients = rows.compute_gradients(np.arange(start_index, stop_index))
            add_rows_by_code(cluster_codes[start_index:stop_index], gradients, sums)
        return sums

    shards = partition_rows(len(cluster_codes), _COST_PER_VALUE * rows.rank, math.prod(sums_shape))
    return _sum_batches(sum_shard, shards, thread_count)[1:, : rows.rank]


def _batch_rows(rows: WhitenedRows, row_count: int) -> list[np.ndarray]:
    """Return the indices of all `row_count` of `rows`, in consecutive batches."""
    return np.split(np.arange(row_count), range(0, row_count, _get_batch_row_count(rows))[1:])


def _generate_intersections(code_arrays: Sequence[np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the sign and the cluster codes of each nonempty subset of `code_arrays`."""
    for subset_size in range(1, len(code_arrays) + 1):
        for codes, *other_code_arrays in itertools.combinations(code_arrays, subset_size):
            for other_codes in other_code_arrays:
                codes = _intersect_clusters(codes, other_codes)
            yield (1 if subset_size % 2 else -1), codes


def _intersect_clusters(codes: np.ndarray, other_codes: np.ndarray) -> np.ndarray:
    """Return a code below the row count for each pair of `codes` and `other_codes`, or -1."""
    pair_keys = codes * (other_codes.max() + 1) + other_codes
    if pair_keys.max() >= len(codes):
        pair_keys = np.unique_inverse(pair_keys).inverse_indices
    return np.where(codes < 0, -1, pair_keys)


def _batch_clusters(cluster_codes: np.ndarray, batch_row_count: int) -> list[np.ndarray]:
    """Return arrays of about `batch_row_count` row indices, shaped (clusters, rows per cluster).

    Each cluster with a non-negative entry of `cluster_codes` is a row of one array.
    """
    row_count = len(cluster_codes)
    # Transposing a sparse matrix is a counting sort. Column 0 has the excluded rows.
    memberships = scipy.sparse.csr_array(
        (np.ones(row_count, bool), cluster_codes + 1, np.arange(row_count + 1))
    ).tocsc()
    start_indices = memberships.indptr[1:-1]
    cluster_sizes = memberships.indptr[2:] - start_indices
    batches = []
    for cluster_size in np.flatnonzero(np.bincount(cluster_sizes)[1:]) + 1:
        entry_indices = start_indices[cluster_sizes == cluster_size, None] + np.arange(cluster_size)
        batch_count = min(entry_indices.size // batch_row_count + 1, len(entry_indices))
        batches += np.array_split(memberships.indices[entry_indices], batch_count)
    return batches


def _get_batch_row_count(rows: WhitenedRows) -> int:
    """Return the number of `rows` whose gradients fit in the CPU cache."""
    return max(_VALUES_PER_BATCH // rows.rank, _MIN_BATCH_ROWS)


def _sum_batches(function: Callable[[Any], Any], batches: Sequence[Any], thread_count: int) -> Any:
    """Return the sum of `function(batch)` over `batches`, computed by `thread_count` threads."""
    return map_reduce_ordered(np.errstate(all="ignore")(function), batches, thread_count)


def _sum_outer_products(*matrices: np.ndarray) -> tuple[Any, ...]:
    """Return `A' A` for each `A` in `matrices`."""
    return tuple(matrix.T @ matrix for matrix in matrices)


def _compute_deletion_steps(
    gradients: np.ndarray, hessian_roots: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `(I - F' F)^+ u` for each `u` in `gradients` and `F` in `hessian_roots`.

    The rows of the second result are the null vectors of the matrices `I - F' F`.
    """
    _, singular_values, singular_vectors = np.linalg.svd(hessian_roots, full_matrices=False)
    leverages = singular_values**2
    is_null = leverages > _UNIT_LEVERAGE_THRESHOLD
    inflation_factors = np.where(is_null, -1, leverages / (1 - leverages))
    components = inflation_factors * np.matvec(singular_vectors, gradients)
    return gradients + np.vecmat(components, singular_vectors), singular_vectors[is_null]


def _divide_by_leverages(
    gradients: np.ndarray, hessian_roots: np.ndarray, absorbed_leverages: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `_compute_deletion_steps` for one score per row, with `absorbed_leverages` added."""
    leverages = absorbed_leverages + np.vecdot(hessian_roots, hessian_roots)
    is_exact = leverages > _UNIT_LEVERAGE_THRESHOLD
    is_null = is_exact & (absorbed_leverages <= _UNIT_LEVERAGE_THRESHOLD)
    return gradients * np.where(is_exact, 0, 1 / (1 - leverages))[:, None], hessian_roots[is_null]
