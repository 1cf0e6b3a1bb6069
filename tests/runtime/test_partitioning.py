"""The shard boundaries that `compute_shard_slices` chooses."""

import pytest

from fastgd.runtime.partitioning import compute_shard_slices


@pytest.mark.parametrize(
    ("row_count", "max_shard_cost", "expected_count"),
    [
        (0, 1e9, 1),
        (199, 1e9, 1),
        (200, 1e9, 2),
        (799, 1e9, 2),
        (1601, 1e9, 8),
        (12_800, 1e9, 64),
        (100_000, 1e9, 64),
        (1000, 100, 16),
        (100_000, 1000, 128),
    ],
)
def test_shards_partition_rows_in_order(row_count, max_shard_cost, expected_count):
    shards = compute_shard_slices(
        row_count, row_cost=1, shard_overhead=100, max_shard_cost=max_shard_cost
    )
    assert len(shards) == expected_count
    assert [i for shard in shards for i in range(row_count)[shard]] == list(range(row_count))
