"""A design matrix stored as dense numeric columns and one integer code per categorical term."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import scipy

from fastgd.runtime.row_shards import MIN_PARALLEL_COLUMN_LENGTH, concatenate_rows, split_rows
from fastgd.runtime.thread_pool import ThreadCount, map_reduce_ordered

_GATHER_COST = 4  # The cost of reading an element at a random index, in sequential reads.


def get_memory_order(is_row_major: bool) -> Literal["C", "F"]:
    """Return NumPy's `order` argument for a row-major or column-major array."""
    return "C" if is_row_major else "F"


@dataclass(frozen=True, eq=False)
class CodedArray:
    """A sparse matrix of dense numeric columns and one-hot encoded terms.

    Row `i` has the value `numbers[i, k]` in column `numeric_column_indices[k]`, and for each
    categorical term `j`, one entry in column `codes[i, j]`. That entry is 1, or
    `numbers[i, factor_indices[j]]` if the term has a slope for each level.

    `numbers` and `codes` are column-major, or row-major for an optimizer, which reads rows in
    random order.
    """

    numbers: np.ndarray  # float32 or float64.
    numeric_column_indices: np.ndarray  # uint32, in increasing order.
    codes: np.ndarray  # uint32.
    factor_indices: np.ndarray  # Each term's column index in `numbers`, or -1 if its entries are 1.
    # The column range of each categorical term, in increasing order.
    column_ranges: tuple[range, ...]
    is_row_major: bool

    ndim: ClassVar = 2
    has_canonical_format: ClassVar = True  # SciPy's flag: no row has duplicate column indices.

    @property
    def shape(self) -> tuple[int, int]:
        """The row count and column count of the represented matrix."""
        return len(self.codes), len(self.numeric_column_indices) + sum(map(len, self.column_ranges))

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the matrix's values."""
        return self.numbers.dtype

    @property
    def nnz(self) -> int:
        """The number of stored entries, including zeros in `numbers`."""
        return self.numbers.size + self.codes.size

    @property
    def nbytes(self) -> int:
        """The size of `numbers` and `codes` in bytes."""
        return self.numbers.nbytes + self.codes.nbytes

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, row_selection: slice | np.ndarray) -> CodedArray:
        """Return the rows selected by `row_selection`, a slice or an index array."""
        return self.select_rows(row_selection, threads=1)

    def select_rows(self, row_selection: slice | np.ndarray, threads: ThreadCount) -> CodedArray:
        """Return `self[row_selection]`, copied by up to `threads` threads."""
        numbers = _select_rows(self.numbers, row_selection, self.is_row_major, threads)
        codes = _select_rows(self.codes, row_selection, self.is_row_major, threads)
        return replace(self, numbers=numbers, codes=codes)

    def drop_category(self, category_index: int) -> CodedArray:
        """Return a column-major matrix without the columns of `column_ranges[category_index]`."""
        dropped_range = self.column_ranges[category_index]
        remaining_indices = np.delete(np.arange(len(self.column_ranges)), category_index)
        codes = self.codes.T[remaining_indices]
        codes[category_index:] -= len(dropped_range)
        numeric_column_indices = self.numeric_column_indices.copy()
        numeric_column_indices[numeric_column_indices >= dropped_range.stop] -= len(dropped_range)
        shifted_ranges = [
            range(column_range.start - len(dropped_range), column_range.stop - len(dropped_range))
            for column_range in self.column_ranges[category_index + 1 :]
        ]
        return CodedArray(
            numbers=np.asfortranarray(self.numbers),
            numeric_column_indices=numeric_column_indices,
            codes=np.asfortranarray(codes.T),
            factor_indices=self.factor_indices[remaining_indices],
            column_ranges=(*self.column_ranges[:category_index], *shifted_ranges),
            is_row_major=False,
        )

    def __matmul__(self, coef: np.ndarray) -> np.ndarray:
        scores = self.numbers @ coef[self.numeric_column_indices]
        for codes, factor_index in zip(self.codes.T, self.factor_indices, strict=True):
            level_coef = coef.take(codes, axis=0)
            if factor_index < 0:
                scores += level_coef
            else:
                scores += (level_coef.T * self.numbers[:, factor_index]).T
        return scores

    def tocsr(self) -> scipy.sparse.csr_array:
        """Return the matrix as a CSR array with sorted indices."""
        row_count = len(self)
        ones = np.ones(row_count, self.dtype)
        term_values = [ones if k < 0 else self.numbers[:, k] for k in self.factor_indices]
        data = np.column_stack([self.numbers, *term_values]).ravel()
        index_dtype = np.int32 if data.size < 2**31 else np.int64
        numeric_indices = np.broadcast_to(self.numeric_column_indices, self.numbers.shape)
        indices = np.column_stack([numeric_indices, self.codes]).astype(index_dtype).ravel()
        entries_per_row = numeric_indices.shape[1] + len(self.column_ranges)
        indptr = np.arange(row_count + 1, dtype=index_dtype) * entries_per_row
        X = scipy.sparse.csr_array((data, indices, indptr), self.shape)
        X.sort_indices()
        return X

    def toarray(self) -> np.ndarray:
        """Return the matrix as a dense array."""
        X = np.zeros(self.shape, self.dtype)
        X[:, self.numeric_column_indices] = self.numbers
        row_indices = np.arange(len(self))
        for codes, factor_index in zip(self.codes.T, self.factor_indices.tolist(), strict=True):
            X[row_indices, codes] = 1 if factor_index < 0 else self.numbers[:, factor_index]
        return X

    @staticmethod
    def concatenate(arrays: Sequence[CodedArray], threads: ThreadCount = 1) -> CodedArray:
        """Copy the rows of `arrays`, which must have the same columns, into one array."""
        memory_order = get_memory_order(arrays[0].is_row_major)
        numbers = concatenate_rows([array.numbers for array in arrays], memory_order, threads)
        codes = concatenate_rows([array.codes for array in arrays], memory_order, threads)
        return replace(arrays[0], numbers=numbers, codes=codes)


def _select_rows(
    array: np.ndarray, row_selection: slice | np.ndarray, is_row_major: bool, threads: ThreadCount
) -> np.ndarray:
    """Return `array[row_selection]` in the memory order that `is_row_major` selects."""
    row_indices = np.asarray(row_selection)
    is_gather = row_indices.dtype.kind in "iu" and row_indices.size >= MIN_PARALLEL_COLUMN_LENGTH
    if is_row_major or not is_gather:
        return np.asarray(array[row_selection], order=get_memory_order(is_row_major))
    output = np.empty((len(row_indices), array.shape[1]), array.dtype, "F")

    def copy_shard(row_slice: slice) -> None:
        shard_indices = row_indices[row_slice].astype(np.intp, copy=False)
        for column, output_column in zip(array.T, output.T, strict=True):
            output_column[row_slice] = column.take(shard_indices)

    map_reduce_ordered(copy_shard, split_rows(len(row_indices), _GATHER_COST), threads)
    return output
