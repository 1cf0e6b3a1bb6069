"""Sums that are partitioned among threads: column moments, Gram matrices and large task results."""

from dataclasses import astuple

import numpy as np
import pytest
import scipy.sparse as sp

from fastgd.data import block as block_module
from fastgd.data import gram, statistics
from fastgd.data.block import Block
from fastgd.data.deferred_sum import DeferredSum, defer_large_task
from fastgd.data.sources.base import InMemorySource
from fastgd.jit.memory import round_up_to_padding
from fastgd.runtime import thread_pool


@pytest.fixture
def small_shards(monkeypatch):
    """Make small inputs use as many shards as large ones, on a simulated 64-core machine."""
    monkeypatch.setattr(block_module, "MIN_PARALLEL_COST", 100)
    monkeypatch.setattr(block_module, "_RESULT_ELEMENT_COST", 0.02)
    monkeypatch.setattr(block_module, "_DENSE_PARAMETER_COST", 0)
    monkeypatch.setattr(gram, "MIN_PARALLEL_COST", 100)
    monkeypatch.setattr(gram, "_ROWS_PER_PRODUCT", 16)
    monkeypatch.setattr(statistics, "_MIN_COLUMN_SHARD_WIDTH", 4)
    monkeypatch.setattr(statistics, "_MIN_COLUMN_SHARD_ENTRY_COUNT", 10)
    monkeypatch.setattr(thread_pool, "_count_cpus", lambda process_id: 64)


def make_block(X, is_weighted=False):
    rng = np.random.default_rng(1)
    row_count = X.shape[0]
    block = Block.from_arrays(X, rng.normal(size=(row_count, 1)))
    return block._replace(weight=rng.integers(0, 3, row_count) / 2) if is_weighted else block


def assert_moments_match_numpy(moments, dense_X, weights):
    mean = np.average(dense_X, 0, weights)
    np.testing.assert_allclose(moments.weight, weights.sum())
    np.testing.assert_allclose(moments.mean, mean, atol=1e-13)
    np.testing.assert_allclose(
        moments.variance, np.average((dense_X - mean) ** 2, 0, weights), atol=1e-13
    )
    np.testing.assert_allclose(moments.low, dense_X[weights > 0].min(axis=0), atol=1e-13)
    np.testing.assert_allclose(moments.high, dense_X[weights > 0].max(axis=0), atol=1e-13)


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_sharded_moments_match_numpy_for_every_thread_count(is_sparse, is_weighted):
    rng = np.random.default_rng(0)
    dense_X = rng.normal(size=(403, 203)) * (rng.random((403, 203)) < 0.2)
    dense_X[:, 5] = 3 + rng.random(403)  # This column has no implicit zeros.
    block = make_block(sp.csr_array(dense_X) if is_sparse else dense_X, is_weighted)
    expected = statistics.compute_moments(block.X, block, 1)
    assert_moments_match_numpy(expected, dense_X, block.weights)
    for thread_count in 3, 64:
        actual = statistics.compute_moments(block.X, block, thread_count)
        np.testing.assert_equal(astuple(actual), astuple(expected))


def test_wide_sparse_moments_use_column_shards_without_more_memory(monkeypatch):
    monkeypatch.setattr(thread_pool, "_count_cpus", lambda process_id: 64)
    compute_shard_moments = statistics._compute_shard_moments
    shard_widths = []

    def record_shard_width(*args):
        moments = compute_shard_moments(*args)
        shard_widths.append(len(moments.mean))
        return moments

    X = sp.random_array((5000, 100_003), density=0.001, format="csr", rng=0)
    expected = statistics.compute_moments(X, make_block(X), 1)
    monkeypatch.setattr(statistics, "_compute_shard_moments", record_shard_width)
    actual = statistics.compute_moments(X, make_block(X), 4)
    assert len(shard_widths) == 4
    assert sum(shard_widths) == X.shape[1]
    np.testing.assert_equal(astuple(actual), astuple(expected))
    np.testing.assert_allclose(actual.mean, X.mean(axis=0), atol=1e-15)


@pytest.mark.usefixtures("small_shards")
def test_duplicate_entry_in_one_column_shard_is_summed():
    X = sp.random_array((100, 64), density=0.3, format="csr", rng=0)
    X.indices[-1] = X.indices[-2]
    block = make_block(X, is_weighted=True)
    block.weight[-1] = 1
    assert_moments_match_numpy(statistics.compute_moments(X, block, 64), X.toarray(), block.weights)


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize("column_indices", [None, np.r_[0:20, 21:41:3, 41]], ids=["all", "subset"])
@pytest.mark.parametrize("method", ["row shards", "tiles", "sparse"])
def test_parallel_gram_matches_numpy_for_every_thread_count(monkeypatch, method, column_indices):
    if method == "tiles":
        monkeypatch.setattr(gram, "_MAX_UNTILED_ORDER", 0)
        monkeypatch.setattr(gram, "_MAX_TILE_ORDER", 10)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 41))
    center, scale = np.zeros((2, round_up_to_padding(42)))
    center[:42] = *rng.normal(size=41), -1
    scale[:42] = *rng.random(41), 1
    block = make_block(sp.csr_array(X) if method == "sparse" else X)
    design_matrix = block.select_rows(slice(1, None, 2)).make_design_matrix(center)
    weights = rng.random(250)
    Z = (np.pad(X[1::2], [(0, 0), (0, 1)]) - center[:42]) * scale[:42]
    Z = Z if column_indices is None else Z[:, column_indices]
    expected = gram.compute_gram(design_matrix, weights, scale, column_indices, 1)
    np.testing.assert_allclose(expected, Z.T * weights @ Z, atol=1e-11)
    actual = gram.compute_gram(design_matrix, weights, scale, column_indices, 7)
    np.testing.assert_array_equal(actual, expected)


def test_large_task_runs_on_fewer_shards_that_cover_all_rows():
    def list_row_indices(block):
        return [block.row_indices]

    source = InMemorySource(make_block(np.broadcast_to(0.0, (1_000_000, 100))), 1, threads=3)
    assert len(source.map_reduce(list_row_indices)) == 64
    shard_indices = source.map_reduce(defer_large_task, 1_000_000, list_row_indices)
    assert len(shard_indices) == 4
    np.testing.assert_array_equal(np.concatenate(shard_indices), source.block.row_indices)


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize("should_copy_shards", [False, True])
def test_deferred_sum_keeps_rows_aligned_with_their_values(should_copy_shards):
    def sum_products(block, row_values, threads):
        return row_values @ block.X[block.row_indices]

    def defer_products(block):
        block = block.copy() if should_copy_shards else block
        return 1, DeferredSum.from_block(sum_products, block, block.y[block.row_indices, 0])

    block = make_block(np.random.default_rng(0).normal(size=(300, 3)))
    shard_count, actual = InMemorySource(block, 1, threads=2).map_reduce(defer_products)
    assert shard_count > 4
    np.testing.assert_allclose(actual, block.y[:, 0] @ block.X)


def test_gram_threads_are_limited_by_the_memory_of_their_buffers():
    def limit_thread_count(row_count, order):
        block = make_block(np.broadcast_to(0.0, (row_count, order)))
        return gram._limit_thread_count(block.make_design_matrix(np.zeros(1)), order**2, 64)

    assert limit_thread_count(10_000, 100) == 64
    assert limit_thread_count(10_000, 500) == 5
    assert limit_thread_count(2_000_000, 500) == 64
    assert limit_thread_count(10_000, 5000) == 2


@pytest.mark.parametrize("is_weighted", [False, True])
def test_small_moments_match_numpy_on_a_row_subset(is_weighted):
    X = np.random.default_rng(0).normal(size=(60, 4)) * [1, 0, 1, 9] + [0, 0.1, 5, 0]
    block = make_block(X, is_weighted).select_rows(slice(1, None, 2))
    moments = statistics.compute_moments(X, block)
    assert_moments_match_numpy(moments, X[1::2], block.weights)
    assert moments.mean[1] == 0.1 and moments.variance[1] == 0


@pytest.mark.parametrize("column_count", [1, 3])
@pytest.mark.parametrize("row_indices", [np.arange(7, 45_000), np.r_[0, 0, 2:45_000]])
def test_moments_of_narrow_rows_match_numpy(column_count, row_indices):
    X = np.random.default_rng(0).normal(5, 2, size=(45_100, column_count))
    X[[1, 44_999]] = [[-99], [99]]
    block = make_block(X).select_rows(row_indices)
    moments = statistics.compute_moments(X, block)
    assert_moments_match_numpy(moments, X[row_indices], np.ones(len(row_indices)))


def test_error_locates_nan_among_many_narrow_rows():
    X = np.zeros((45_000, 2))
    X[1000, 1] = np.nan
    with pytest.raises(ValueError, match="NaN at row 1000, column 1"):
        statistics.compute_moments(X, make_block(X))
