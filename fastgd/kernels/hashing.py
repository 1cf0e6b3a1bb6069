"""Hash functions for levels, and a hash table. Saved models depend on the exact hash values.

The hash is 64-bit FNV-1a (Fowler, Noll and Vo) of the UTF-8 bytes. An integer has the hash of its
decimal string.
"""

from typing import Any

import numpy as np

from fastgd.jit import inline, kernel
from fastgd.jit.memory import get_clamped_element, prefetch
from fastgd.kernels.orders import compute_splitmix64

_FNV_OFFSET_BASIS = np.uint64(0xCBF29CE484222325)
_FNV_PRIME = np.uint64(0x100000001B3)
_DECIMAL_BASE = np.uint64(10)
_ZERO_DIGIT = np.uint64(ord("0"))
_MAX_MEAN_PADDING = 5  # More padding bytes per string cost more than a mispredicted branch.
_PREFETCH_DISTANCE = 16  # The distance is a number of keys.

# These bytes never occur in UTF-8.
TERMINATOR_BYTE = 0xFF  # Ends each value of a row.
MISSING_BYTE = 0xFE  # Represents a missing value.
MISSING_VALUE_HASH = np.uint64(0)

# A hash table is an int64 array with one row for each slot, and these two columns.
KEY_COLUMN = 0
VALUE_COLUMN = 1
EMPTY_SLOT = -2  # The value of an unused slot.
_UNASSIGNED = -1  # The value of a newly inserted key.


@inline
def _hash_byte(hash_state: np.uint64, byte: Any) -> np.uint64:
    """Return the FNV-1a `hash_state` updated with one `byte`."""
    return (hash_state ^ np.uint64(byte)) * _FNV_PRIME


@kernel
def hash_strings(
    offsets: np.ndarray, utf8_bytes: np.ndarray, separator_length: int, out: np.ndarray
) -> None:
    """Set `out[i]` to the hash of `utf8_bytes[offsets[i] + separator_length : offsets[i + 1]]`."""
    # Shorter strings are padded to a common iteration count, which avoids a mispredicted loop exit
    # for each string. The padding bytes do not change the hash.
    string_count = len(out)
    max_length = 0
    for i in range(string_count):
        max_length = max(max_length, offsets[np.uintp(i + 1)] - offsets[i])
    mean_length = (offsets[string_count] - offsets[0]) // max(string_count, 1)
    padded_length = min(max_length, mean_length + _MAX_MEAN_PADDING) - separator_length
    for i in range(string_count):
        start = offsets[i] + separator_length
        length = offsets[np.uintp(i + 1)] - start
        hash_state = _FNV_OFFSET_BASIS
        has_padding = start + padded_length <= len(utf8_bytes)
        for k in range(max(length, padded_length) if has_padding else length):
            next_state = _hash_byte(hash_state, utf8_bytes[np.uintp(start + k)])
            mask = np.uint64((k - length) >> 63)  # All ones within the string, and 0 after it.
            hash_state = (next_state & mask) | (hash_state & ~mask)
        out[i] = hash_state


@kernel
def hash_integers(integers: np.ndarray, out: np.ndarray) -> None:
    """Set `out[i]` to the hash of `str(integers[i])`."""
    for i in range(len(out)):
        hash_state = (
            _hash_byte(_FNV_OFFSET_BASIS, ord("-")) if integers[i] < 0 else _FNV_OFFSET_BASIS
        )
        remainder = np.uint64(abs(integers[i]))
        # The digits are reversed first, so that every division is by a constant.
        reversed_digits = np.uint64(0)
        digit_count = 0
        while remainder or not digit_count:
            reversed_digits = reversed_digits * _DECIMAL_BASE + remainder % _DECIMAL_BASE
            remainder //= _DECIMAL_BASE
            digit_count += 1
        for _ in range(digit_count):
            hash_state = _hash_byte(hash_state, _ZERO_DIGIT + reversed_digits % _DECIMAL_BASE)
            reversed_digits //= _DECIMAL_BASE
        out[i] = hash_state


@kernel
def compute_buckets(
    seed: np.uint64,
    left_hashes: np.ndarray,
    right_hashes: np.ndarray,
    bit_count: int,
    out: np.ndarray,
) -> None:
    """Mix `seed` with the hashes of each row, and write the top `bit_count` bits to `out`.

    `right_hashes` is empty unless the term crosses two categorical columns.
    """
    for i in range(len(out)):
        mixed_hash = _mix_hash(seed, left_hashes[i])
        if len(right_hashes):
            mixed_hash = _mix_hash(mixed_hash, right_hashes[i])
        out[i] = _get_bucket(mixed_hash, bit_count)


@kernel
def compute_row_buckets(
    utf8_bytes: np.ndarray,
    seeds: np.ndarray,
    operand_counts: np.ndarray,
    bit_count: int,
    start_column_index: int,
    out: np.ndarray,
) -> None:
    """Write `start_column_index` plus the bucket of each hashed term of one row to `out`.

    Term `k` mixes `seeds[k]` with the next `operand_counts[k]` values in `utf8_bytes`, each of
    which ends with `TERMINATOR_BYTE`. Buckets have `bit_count` bits.
    """
    byte_index = 0
    for k in range(len(out)):
        mixed_hash = seeds[k]
        for _ in range(operand_counts[k]):
            hash_state = _FNV_OFFSET_BASIS
            is_missing = utf8_bytes[byte_index] == MISSING_BYTE
            while utf8_bytes[byte_index] != TERMINATOR_BYTE:
                hash_state = _hash_byte(hash_state, utf8_bytes[byte_index])
                byte_index += 1
            byte_index += 1
            mixed_hash = _mix_hash(mixed_hash, MISSING_VALUE_HASH if is_missing else hash_state)
        out[k] = start_column_index + np.int64(_get_bucket(mixed_hash, bit_count))


@inline
def _mix_hash(mixed_hash: np.uint64, value_hash: np.uint64) -> np.uint64:
    """Return `mixed_hash`, a seed or an earlier result, combined with `value_hash`."""
    return compute_splitmix64(mixed_hash ^ value_hash, 0)


@inline
def _get_bucket(mixed_hash: np.uint64, bit_count: int) -> np.uint64:
    """Return the top `bit_count` bits of `mixed_hash`."""
    return mixed_hash >> np.uint64(64 - bit_count)


@kernel
def insert_keys(
    keys: np.ndarray, hash_table: np.ndarray, slot_indices: np.ndarray, new_key_indices: np.ndarray
) -> int:
    """Find or insert each of `keys` by linear probing, and return the number of new keys.

    Args:
        keys: The int64 keys.
        hash_table: The table, whose length is a power of 2. A new key's value is `_UNASSIGNED`.
        slot_indices: Receives the slot index of each key.
        new_key_indices: Receives the index in `keys` of the first occurrence of each new key.
    """
    slot_mask = np.uint64(len(hash_table) - 1)
    new_key_count = 0
    for i, key in enumerate(keys):
        prefetch_key = np.uint64(get_clamped_element(keys, i + _PREFETCH_DISTANCE))
        prefetch(hash_table, (compute_splitmix64(prefetch_key, 0) & slot_mask, KEY_COLUMN))
        slot_index = compute_splitmix64(np.uint64(key), 0) & slot_mask
        while (
            hash_table[slot_index, VALUE_COLUMN] != EMPTY_SLOT
            and hash_table[slot_index, KEY_COLUMN] != key
        ):
            slot_index = (slot_index + np.uint64(1)) & slot_mask
        if hash_table[slot_index, VALUE_COLUMN] == EMPTY_SLOT:
            hash_table[slot_index, KEY_COLUMN] = key
            hash_table[slot_index, VALUE_COLUMN] = _UNASSIGNED
            new_key_indices[new_key_count] = i
            new_key_count += 1
        slot_indices[i] = slot_index
    return new_key_count
