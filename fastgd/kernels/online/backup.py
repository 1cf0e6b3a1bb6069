"""Copy the state of the columns that occur in a sparse chunk."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastgd.jit import kernel
from fastgd.jit.memory import disable_loop_unrolling, get_clamped_element, load, prefetch, store
from fastgd.jit.simd import LANES

# The fields that describe a contiguous float64 array to `gather_table_rows`.
_ADDRESS_FIELD = 0
_SIZE_FIELD = 1
_WIDTH_FIELD = 2  # The size of a table's row, or 0 for an array that is copied entirely.
_PREFETCH_DISTANCE = 32  # The number of table rows to prefetch ahead.


@kernel
def find_distinct_indices(indices: np.ndarray, bitmap: np.ndarray, out: np.ndarray) -> int:
    """Write the distinct `indices` to `out`, in order of first occurrence, and return their count.

    `bitmap` is a uint8 array with one bit for each possible index. It must be all 0.
    """
    distinct_count = 0
    for index in indices:
        byte_index = np.uintp(index >> 3)
        bit = 1 << (index & 7)
        out[np.uintp(distinct_count)] = index  # A duplicate is overwritten, which avoids a branch.
        distinct_count += (bitmap[byte_index] & bit) == 0
        bitmap[byte_index] |= bit
    return distinct_count


@kernel
def gather_table_rows(descriptors: np.ndarray, row_indices: np.ndarray, out: np.ndarray) -> None:
    """Concatenate the rows `row_indices` of each array in `descriptors`, and write them to `out`.

    The arrays are passed by address, because converting many array arguments would take longer
    than copying a few rows.
    """
    output_offset = 0
    for array_index in range(len(descriptors)):
        array_size = descriptors[array_index, _SIZE_FIELD]
        values = _view_memory(descriptors[array_index, _ADDRESS_FIELD], array_size)
        stride = descriptors[array_index, _WIDTH_FIELD]
        row_width = stride if stride else array_size
        vector_width = row_width - row_width % LANES
        for i in range(len(row_indices) if stride else 1):
            start = row_indices[i] * stride if stride else 0
            if stride:
                prefetch(values, get_clamped_element(row_indices, i + _PREFETCH_DISTANCE) * stride)
            for j in range(0, vector_width, LANES):
                store(out, output_offset + j, load(values, start + j))
            for j in range(vector_width, row_width):
                out[np.uintp(output_offset + j)] = values[np.uintp(start + j)]
                disable_loop_unrolling()
            output_offset += row_width


@intrinsic
def _view_memory(_: Any, address: Any, size: Any) -> Any:
    """Return the float64 vector of `size` elements at `address`."""
    vector_type = types.float64[::1]

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        view = context.make_array(vector_type)(context, builder)
        itemsize = context.get_constant(types.intp, np.dtype(float).itemsize)
        context.populate_array(
            view,
            data=builder.inttoptr(args[0], view.data.type),
            meminfo=None,
            shape=[args[1]],
            strides=[itemsize],
            itemsize=itemsize,
        )
        return view._getvalue()

    return vector_type(types.intp, types.intp), emit_code
