"""The column index of each level of one term of a stream, for chunks and for single rows."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgd.data.column_hashes import hash_column
from fastgd.data.level_aliases import AliasIndex, is_timestamp
from fastgd.data.levels import Levels
from fastgd.data.series import MAX_LEVELS, convert_to_column
from fastgd.kernels.hashing import EMPTY_SLOT, KEY_COLUMN, VALUE_COLUMN, insert_keys

# The key of a pair of levels is `left_column_index * PAIR_RADIX + right_column_index`.
PAIR_RADIX = 2**31
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")  # These code points cannot be hashed as UTF-8.
_INT64_RANGE = range(-(2**63), 2**63)


class LevelLookup:
    """Maps the levels of one term to their column indices.

    Chunks that add levels use `hash_table`, whose keys are 64-bit integers. Single rows and
    predictions use `index_by_level`, which is built on first use.

    Args:
        initial_levels: The levels of the initial schema, or the pair keys of a cross.
        initial_column_indices: The column index of each of `initial_levels`.
        is_cross: Whether the levels are pair keys, which need no hashing.
    """

    def __init__(
        self, initial_levels: Levels, initial_column_indices: np.ndarray, is_cross: bool
    ) -> None:
        self.initial_levels = initial_levels
        # The appended -1 maps an unknown level, whose index is -1, to the column index -1.
        self.initial_column_indices = np.append(initial_column_indices, -1)
        self.missing_column_index = (
            int(initial_column_indices[-1]) if initial_levels.missing else -1
        )
        self.is_cross = is_cross
        # One (levels, column_indices) pair for each chunk that added levels.
        self.additions: list[tuple[np.ndarray, np.ndarray]] = []
        # The (level, column_index) pairs from single rows that `additions` and `hash_table` lack.
        self.pending_additions: list[tuple[Any, int]] = []
        self.added_aliases = AliasIndex(is_strict=True)
        self.hash_table = np.empty((0, 2), np.int64)
        self.key_count = 0

    @functools.cached_property
    def index_by_level(self) -> dict[Any, int]:
        """The column index of every level except that of missing values. It is updated in place."""
        initial_values = self.initial_levels.values.tolist()
        index_by_level = dict(
            zip(initial_values, self.initial_column_indices.tolist(), strict=False)
        )
        return index_by_level | dict(self.get_additions(0))

    @property
    def known_values(self) -> np.ndarray:
        """Some levels, which determine the type of the others. Empty if there are none."""
        initial_values = self.initial_levels.values
        return (
            self.additions[0][0] if self.additions and not len(initial_values) else initial_values
        )

    def can_add_level(self, value: Any) -> bool:
        """Return whether `value`, which is not yet a level, is a valid level without aliases."""
        values = self.known_values
        if not len(values) or len(self.index_by_level) >= MAX_LEVELS:
            return False
        if type(value) is str:
            is_utf8 = value.isascii() or not _SURROGATE_PATTERN.search(value)
            return type(values[0]) is str and is_utf8 and not is_timestamp(value)
        return type(value) is int and values.dtype.kind == "i" and value in _INT64_RANGE

    def add_level(self, level: Any, column_index: int) -> None:
        """Map `level`, for which `can_add_level` is true, to `column_index`."""
        self.pending_additions.append((level, column_index))
        self.index_by_level[level] = column_index

    def add_levels(self, levels: np.ndarray, column_indices: np.ndarray) -> None:
        """Map `levels` to the ascending `column_indices`. The caller updates `hash_table`."""
        self.additions.append((levels, column_indices))
        self.added_aliases.add_levels(levels, map(int, column_indices))
        if "index_by_level" in vars(self):
            self.index_by_level.update(zip(levels.tolist(), column_indices.tolist(), strict=True))

    def get_additions(self, min_column_index: int) -> list[tuple[Any, int]]:
        """Return the added (level, column_index) pairs from `min_column_index`, in any order."""
        pairs: list[tuple[Any, int]] = []
        for pair in reversed(self.pending_additions):
            if pair[1] < min_column_index:
                return pairs
            pairs.append(pair)
        for levels, column_indices in reversed(self.additions):
            if column_indices[-1] < min_column_index:
                break
            start = column_indices.searchsorted(min_column_index)
            pairs += zip(levels[start:].tolist(), column_indices[start:].tolist(), strict=True)
        return pairs

    def flush_pending_additions(self) -> None:
        """Move `pending_additions` to `additions` and `hash_table`."""
        if not self.pending_additions:
            return
        level_tuple, index_tuple = zip(*self.pending_additions, strict=True)
        levels = np.array(level_tuple, object if type(level_tuple[0]) is str else np.int64)
        column_indices = np.array(index_tuple)
        keys = levels
        if not self.is_cross:
            keys = hash_column(convert_to_column(levels, "levels"), False).view(np.int64)
        slot_indices, _ = self._insert_keys(keys)
        self.hash_table[slot_indices, VALUE_COLUMN] = column_indices
        # After an interrupt, `additions` may already end with these levels.
        if not self.additions or self.additions[-1][1][-1] < column_indices[0]:
            self.additions.append((levels, column_indices))
        self.pending_additions = []

    def look_up_column_indices(
        self, keys: np.ndarray, resolve_new_keys: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Return the column index of each of `keys`, inserting the keys that are new.

        `resolve_new_keys` maps the index in `keys` of each new key to its column index.
        """
        self.flush_pending_additions()
        slot_indices, new_key_indices = self._insert_keys(keys)
        if len(new_key_indices):
            column_indices = resolve_new_keys(new_key_indices)
            self.hash_table[slot_indices[new_key_indices], VALUE_COLUMN] = column_indices
        return self.hash_table[:, VALUE_COLUMN][slot_indices]

    def truncate_columns(self, column_count: int) -> None:
        """Remove the levels whose column index is `column_count` or greater."""
        if "index_by_level" in vars(self):
            for level, _ in self.get_additions(column_count):
                self.index_by_level.pop(level, None)
        self.pending_additions = [pair for pair in self.pending_additions if pair[1] < column_count]
        self.additions = [
            (levels, column_indices)
            for levels, column_indices in self.additions
            if column_indices[0] < column_count
        ]
        self.added_aliases = AliasIndex(is_strict=True)
        for levels, column_indices in self.additions:
            self.added_aliases.add_levels(levels, column_indices.tolist())
        slot_values = self.hash_table[:, VALUE_COLUMN]
        self.hash_table = self.hash_table[(slot_values >= 0) & (slot_values < column_count)]
        self._resize_table(len(slot_values))

    def _resize_table(self, slot_count: int) -> None:
        """Rehash all entries into a table of `slot_count` slots, which is a power of 2."""
        entries = self.hash_table[self.hash_table[:, VALUE_COLUMN] != EMPTY_SLOT]
        self.hash_table = np.full((slot_count, 2), EMPTY_SLOT, np.int64)
        self.key_count = 0
        slot_indices, _ = self._insert_keys(entries[:, KEY_COLUMN].copy())
        self.hash_table[slot_indices, VALUE_COLUMN] = entries[:, VALUE_COLUMN]

    def _insert_keys(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Insert `keys` into the hash table, which grows to keep its load factor at most 1/2.

        Return the slot index of each key, and the index in `keys` of each new key.
        """
        min_slot_count = 2 * (self.key_count + len(keys))
        if min_slot_count > len(self.hash_table):
            self._resize_table(2 ** min_slot_count.bit_length())
        slot_indices, new_key_indices = np.empty((2, len(keys)), np.intp)
        new_key_count = insert_keys(keys, self.hash_table, slot_indices, new_key_indices)
        self.key_count += new_key_count
        return slot_indices, new_key_indices[:new_key_count]
