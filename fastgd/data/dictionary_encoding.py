"""Dictionary-encode a long Arrow column on several threads."""

import math
import sys
from typing import Any

from fastgd.runtime.thread_pool import get_thread_count, map_reduce_ordered

MIN_SHARDED_ROW_COUNT = 500_000
_SAMPLE_ROW_COUNT = 32_768
_MAX_UNIQUE_FRACTION = 0.8  # Above this fraction, a sample gives no upper bound on the levels.


def encode_dictionaries(column: Any) -> Any:
    """Return `column.dictionary_encode()`, except that its chunks may differ in dictionary.

    Unifying those dictionaries gives the values in order of first occurrence, whatever the shards.
    """
    shard_count = _count_shards(column)
    if shard_count == 1:
        return column.dictionary_encode()
    shard_length = -(-len(column) // shard_count)

    def encode_shard(start_index: int) -> list[Any]:
        # Each chunk's dictionary is unified separately, so a shard must be a single chunk.
        shard = column.slice(start_index, shard_length).dictionary_encode()
        pyarrow = sys.modules["pyarrow"]
        indices = pyarrow.concat_arrays([chunk.indices for chunk in shard.chunks])
        dictionary = shard.chunks[0].dictionary
        return [pyarrow.DictionaryArray.from_arrays(indices, dictionary, safe=False)]

    chunks = map_reduce_ordered(encode_shard, range(0, len(column), shard_length), shard_count)
    return sys.modules["pyarrow"].chunked_array(chunks)


def _count_shards(column: Any) -> int:
    """Return the number of shards of `column` that minimizes the time to encode it.

    With `s` shards, encoding costs `rows / s` and the serial unification `levels * s`, so the
    optimum is `sqrt(rows / levels)`. The levels are estimated from the first rows.
    """
    if len(column) < MIN_SHARDED_ROW_COUNT or str(column.type) not in ("string", "large_string"):
        return 1
    thread_count = get_thread_count()
    if thread_count == 1:
        return 1
    level_count = len(column.slice(0, _SAMPLE_ROW_COUNT).unique())
    if level_count > _MAX_UNIQUE_FRACTION * _SAMPLE_ROW_COUNT:
        return 1
    return min(thread_count, math.isqrt(len(column) // level_count))
