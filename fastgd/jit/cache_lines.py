"""SIMD vectors of one cache line: 16 float32 or 8 float64 values.

A line has the dtype of the array from which it is loaded, so a kernel that is written with lines
computes in the precision of its buffers. `memory.store` writes a line.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from fastgd.jit.dispatch import inline
from fastgd.jit.memory import CACHE_LINE_BYTES, ElementAddress, emit_masked_load
from fastgd.jit.simd import INT32, VectorType, emit_lane_mask


def count_line_elements(dtype: DTypeLike) -> int:
    """Return the number of elements of `dtype` in a cache line."""
    return CACHE_LINE_BYTES // np.dtype(dtype).itemsize


def round_up_to_lines(element_count: int, dtype: DTypeLike) -> int:
    """Return `element_count` rounded up to whole cache lines of `dtype`."""
    line_length = count_line_elements(dtype)
    return -(-element_count // line_length) * line_length


def _get_line_type(array: types.Array) -> VectorType:
    return VectorType(array.dtype, 8 * CACHE_LINE_BYTES // array.dtype.bitwidth)


@intrinsic
def get_line_length(_: Any, array: Any) -> Any:
    """Return the number of elements of `array` in a cache line, as a compile-time constant."""
    line_length = _get_line_type(array).lane_count
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, line_length)


@intrinsic
def make_zero_line(_: Any, array: Any) -> Any:
    """Return a line of zeros in the dtype of `array`."""
    line_type = _get_line_type(array)
    return line_type(array), lambda *_: line_type.llvm_type(None)


@intrinsic
def load_line(_: Any, array: Any, index: Any) -> Any:
    """Return the line that starts at `array[index]`. `array` must be padded to whole lines."""
    line_type = _get_line_type(array)

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        address = ElementAddress(context, builder, signature, args, line_type.lane_count)
        return builder.load(address.check_bounds(is_clipped=False).vector_pointer, align=1)

    return line_type(array, index), emit_code


@intrinsic
def load_clipped_line(_: Any, array: Any, index: Any, dtype_array: Any) -> Any:
    """Return the line at `array[index]` in the dtype of `dtype_array`, padded with zeros.

    `array` may have any real dtype and strides. Only the last line of a row needs a mask.
    """
    line_type = _get_line_type(dtype_array)

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        address = ElementAddress(context, builder, signature, args, line_type.lane_count)
        address.check_bounds(is_clipped=True)
        if array.layout != "C":
            return address.emit_conversion(address.emit_clipped_load(), line_type)
        line_pointer = cgutils.alloca_once(builder, address.llvm_vector_type)
        lane_count = address.intp(line_type.lane_count)
        is_complete = builder.icmp_signed(">=", address.emit_remaining_count(), lane_count)
        with builder.if_else(is_complete, likely=True) as (complete_branch, clipped_branch):
            with complete_branch:
                builder.store(builder.load(address.vector_pointer, align=1), line_pointer)
            with clipped_branch:
                builder.store(_emit_partial_line(builder, address), line_pointer)
        return address.emit_conversion(builder.load(line_pointer), line_type)

    return line_type(array, index, dtype_array), emit_code


def _emit_partial_line(builder: ir.IRBuilder, address: ElementAddress) -> ir.Value:
    """Emit masked loads of the two halves of the line at `address`, and concatenate them.

    A masked load waits for memory even in disabled lanes. A half that lies past the end of the row
    is therefore loaded from the start of the row, which is already cached.
    """
    half_count = address.lane_count // 2
    half_type = ir.VectorType(address.llvm_vector_type.element, half_count)
    row_pointer = builder.gep(address.pointer, [builder.neg(address.indices[-1])])
    halves = []
    for offset in map(address.intp, (0, half_count)):
        element_count = builder.trunc(builder.sub(address.emit_remaining_count(), offset), INT32)
        has_elements = builder.icmp_signed(">", element_count, INT32(0))
        pointer = builder.select(has_elements, builder.gep(address.pointer, [offset]), row_pointer)
        mask = emit_lane_mask(builder, element_count, half_count)
        halves.append(emit_masked_load(builder, half_type, pointer, mask))
    lane_indices = ir.VectorType(INT32, address.lane_count)(list(range(address.lane_count)))
    return builder.shuffle_vector(*halves, lane_indices)


@inline
def get_last_loaded_index(array: np.ndarray, dtype_array: np.ndarray) -> int:
    """Return the last column index that `load_clipped_line` accesses in a row of `array`."""
    return (array.shape[1] - 1) | (get_line_length(dtype_array) // 2 - 1)
