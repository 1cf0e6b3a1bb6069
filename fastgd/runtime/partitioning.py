"""Partition rows into shards, the units that threads process."""

import math

MAX_SHARD_COUNT = 64  # There are more shards only if `max_shard_cost` requires them.


def compute_shard_slices(
    row_count: int,
    row_cost: float,
    shard_overhead: float,
    max_shard_cost: float,
    max_shard_count: int = MAX_SHARD_COUNT,
) -> list[slice]:
    """Return consecutive slices that partition `range(row_count)`.

    The slices do not depend on the number of threads, so sums over shards are reproducible. Their
    number is a power of two, which balances the load for the usual thread counts.

    Args:
        row_count: The number of rows.
        row_cost: The cost of processing one row.
        shard_overhead: The cost, in the unit of `row_cost`, that amortizes the fixed cost of a
            shard. There are two shards from a total cost of `2 * shard_overhead`, and more only
            if each costs at least that much.
        max_shard_cost: The approximate maximum cost of a shard, when there are several.
        max_shard_count: The maximum number of shards, unless `max_shard_cost` requires more.
    """
    total_cost = row_count * row_cost
    if total_cost < 2 * shard_overhead:
        return [slice(0, row_count)]
    amortized_count = min(max(total_cost / (2 * shard_overhead), 2), max_shard_count)
    exponent = math.floor(math.log2(amortized_count))
    if total_cost > 2**exponent * max_shard_cost:
        exponent = math.ceil(math.log2(total_cost / max_shard_cost))
    return split_range(row_count, min(2**exponent, row_count))


def split_range(length: int, slice_count: int) -> list[slice]:
    """Return `slice_count` consecutive slices of `range(length)`, of nearly equal lengths."""
    return [
        slice(slice_index * length // slice_count, (slice_index + 1) * length // slice_count)
        for slice_index in range(slice_count)
    ]
