"""Load and store SIMD vectors along the last axis of an array, and prefetch.

An index is an integer or a tuple. `load` and `store` require a padded float64 array; their
`_clipped` variants mask the lanes past the end of the axis. All four respect `NUMBA_BOUNDSCHECK`.
"""

import ctypes
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from fastgd.jit.simd import (
    INT32,
    LANES,
    VECTOR,
    VectorType,
    emit_lane_mask,
    emit_llvm_call,
    format_type_suffix,
    vector_type,
)

PADDING_MULTIPLE = 8  # The number of float64 values in a cache line: a multiple of `LANES`.
CACHE_LINE_BYTES = 64
_FLOAT64_BYTES = 8
_FLUSH_TO_ZERO_THRESHOLD = 1e-300  # Products of smaller values may be denormal, which is slow.
_UNALIGNED = INT32(1)  # The alignment argument of LLVM's masked loads and stores.
# The arguments of `llvm.prefetch` after the address.
_PREFETCH_FOR_READING = INT32(0)
_PREFETCH_MAX_LOCALITY = INT32(3)
_PREFETCH_DATA_CACHE = INT32(1)


def round_up_to_padding(element_count: int) -> int:
    """Return the smallest multiple of `PADDING_MULTIPLE` that is at least `element_count`."""
    return -(-element_count // PADDING_MULTIPLE) * PADDING_MULTIPLE


def allocate_aligned_zeros(*shape: int, dtype: DTypeLike = np.float64) -> np.ndarray:
    """Return an array of zeros with `shape` and `dtype`, aligned to a cache line.

    The alignment prevents a SIMD vector from spanning two cache lines. No other array shares a
    line, which would slow threads that write to both.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + 2 * CACHE_LINE_BYTES, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))  # Faster than `buffer.ctypes`.
    return np.ndarray(shape, dtype, buffer, -address % CACHE_LINE_BYTES)


def emit_masked_load(
    builder: ir.IRBuilder, llvm_type: ir.VectorType, pointer: ir.Value, mask: ir.Value
) -> ir.Value:
    """Emit a load of an `llvm_type` from `pointer`, with 0 in the lanes that `mask` disables."""
    intrinsic_name = f"llvm.masked.load.{format_type_suffix(llvm_type)}.p0"
    vector_pointer = builder.bitcast(pointer, llvm_type.as_pointer())
    return emit_llvm_call(
        builder, intrinsic_name, llvm_type, vector_pointer, _UNALIGNED, mask, llvm_type(None)
    )


class ElementAddress:
    """The address of `lane_count` elements from `array[index]`, in generated code.

    `args[:2]` is `(array, index)`.
    """

    def __init__(
        self,
        context: Any,
        builder: ir.IRBuilder,
        signature: Any,
        args: Any,
        lane_count: int = LANES,
    ) -> None:
        self.lane_count = lane_count
        self.context = context
        self.builder = builder
        self.array_type = signature.args[0]
        array = context.make_array(self.array_type)(context, builder, args[0])
        index_type = signature.args[1]
        typed_indices = [(args[1], index_type)]
        if isinstance(index_type, types.BaseTuple):
            indices = cgutils.unpack_tuple(builder, args[1])
            typed_indices = list(zip(indices, index_type, strict=True))
        self.indices = [
            context.cast(builder, *typed_index, types.intp) for typed_index in typed_indices
        ]
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.stride = cgutils.unpack_tuple(builder, array.strides)[-1]
        self.itemsize = array.itemsize
        self.pointer = cgutils.get_item_pointer(
            context, builder, self.array_type, array, self.indices
        )
        self.llvm_vector_type = ir.VectorType(self.pointer.type.pointee, lane_count)
        self.vector_pointer = builder.bitcast(self.pointer, self.llvm_vector_type.as_pointer())
        self.intp = self.stride.type

    def check_bounds(self, is_clipped: bool) -> ElementAddress:
        """Emit bounds checks if they are enabled. The last axis is not checked if `is_clipped`."""
        if self.context.enable_boundscheck:
            bounds_checks = list(zip(self.indices[:-1], self.shape, strict=False))
            if not is_clipped:
                last_index = self.builder.add(self.indices[-1], self.intp(self.lane_count - 1))
                bounds_checks += [(self.indices[-1], self.shape[-1]), (last_index, self.shape[-1])]
            for index, axis_length in bounds_checks:
                cgutils.do_boundscheck(self.context, self.builder, index, axis_length)
        return self

    def emit_bounds_mask(self) -> ir.Value:
        """Emit a mask of the lanes that precede the end of the last axis."""
        return emit_lane_mask(self.builder, self.emit_remaining_count(), self.lane_count)

    def emit_remaining_count(self) -> ir.Value:
        """Emit the number of elements from this address to the end of the last axis."""
        return self.builder.sub(self.shape[-1], self.indices[-1])

    def emit_contiguous_load(self) -> ir.Value:
        """Emit a masked load of consecutive elements."""
        mask = self.emit_bounds_mask()
        return emit_masked_load(self.builder, self.llvm_vector_type, self.pointer, mask)

    def emit_strided_load(self) -> ir.Value:
        """Emit a masked load of elements that are `stride` bytes apart."""
        builder = self.builder
        zeros = ir.Constant(self.llvm_vector_type, None)
        vector = zeros
        last_lane_index = builder.sub(self.emit_remaining_count(), self.intp(1))
        for lane_index in map(self.intp, range(self.lane_count)):
            element_offset = builder.select(
                builder.icmp_signed("<", lane_index, last_lane_index), lane_index, last_lane_index
            )
            pointer = cgutils.pointer_add(
                builder, self.pointer, builder.mul(element_offset, self.stride)
            )
            vector = builder.insert_element(vector, builder.load(pointer), lane_index)
        return builder.select(self.emit_bounds_mask(), vector, zeros)

    def emit_clipped_load(self) -> ir.Value:
        """Emit a masked load for any stride. Lanes past the end of the axis are 0."""
        if self.array_type.layout == "C":
            return self.emit_contiguous_load()
        builder = self.builder
        result_pointer = cgutils.alloca_once(builder, self.llvm_vector_type)
        is_contiguous = builder.icmp_signed("==", self.stride, self.itemsize)
        with builder.if_else(is_contiguous) as (contiguous_branch, strided_branch):
            with contiguous_branch:
                builder.store(self.emit_contiguous_load(), result_pointer)
            with strided_branch:
                builder.store(self.emit_strided_load(), result_pointer)
        return builder.load(result_pointer)

    def emit_conversion(self, loaded_vector: ir.Value, target_type: VectorType) -> ir.Value:
        """Emit `loaded_vector`, which has the array's dtype, converted to `target_type`."""
        builder = self.builder
        dtype = self.array_type.dtype
        if isinstance(dtype, types.Integer):
            emit_cast = builder.sitofp if dtype.signed else builder.uitofp
        else:
            is_narrowing = dtype.bitwidth > target_type.element_type.bitwidth
            emit_cast = builder.fptrunc if is_narrowing else builder.fpext
        return emit_cast(loaded_vector, target_type.llvm_type)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Return the vector that starts at `array[index]`."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        address = ElementAddress(context, builder, signature, args).check_bounds(is_clipped=False)
        return builder.load(address.vector_pointer, align=_FLOAT64_BYTES)

    return vector_type(array, index), emit_code


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` to the elements that start at `array[index]`."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        address = ElementAddress(context, builder, signature, args, vector.lane_count)
        address.check_bounds(is_clipped=False)
        builder.store(args[2], address.vector_pointer, align=array.dtype.bitwidth // 8)
        prevent_unrolling(builder)

    if vector.element_type == array.dtype:
        return types.void(array, index, vector), emit_code


@intrinsic
def load_clipped(_: Any, array: Any, index: Any) -> Any:
    """Return the vector at `array[index]`, for any real dtype and strides, padded with zeros."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        address = ElementAddress(context, builder, signature, args).check_bounds(is_clipped=True)
        return address.emit_conversion(address.emit_clipped_load(), vector_type)

    return vector_type(array, index), emit_code


@intrinsic
def store_clipped(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` at `array[index]`, except the lanes past the end of the last axis."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        address = ElementAddress(context, builder, signature, args).check_bounds(is_clipped=True)
        intrinsic_name = f"llvm.masked.store.v{LANES}f64.p0"
        mask = address.emit_bounds_mask()
        emit_llvm_call(
            builder,
            intrinsic_name,
            ir.VoidType(),
            args[2],
            address.vector_pointer,
            _UNALIGNED,
            mask,
        )

    return types.void(array, index, vector_type), emit_code


def _define_row_accessors(item_type: Any) -> tuple[Any, Any]:
    """Return intrinsics that read and write a tuple of `item_type`, with one item per table row."""

    def emit_pointers(
        context: Any, builder: ir.IRBuilder, signature: Any, args: Any
    ) -> Iterator[ir.Value]:
        index_type = types.UniTuple(types.intp, 2)
        address_signature = types.void(signature.args[0], index_type)
        for row_index in range(len(signature.args[2])):
            index = context.make_tuple(builder, index_type, [args[1].type(row_index), args[1]])
            address = ElementAddress(context, builder, address_signature, (args[0], index))
            if item_type == vector_type:
                yield address.check_bounds(is_clipped=False).vector_pointer
            else:
                yield address.pointer

    @intrinsic
    def read_items(_: Any, table: Any, column_index: Any, template: Any) -> Any:
        """Return the items at `column_index` in the first `len(template)` rows of `table`."""

        def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            pointers = emit_pointers(context, builder, signature, args)
            items = [builder.load(pointer, align=_FLOAT64_BYTES) for pointer in pointers]
            return context.make_tuple(builder, signature.return_type, items)

        return types.Tuple([item_type] * len(template))(table, types.intp, template), emit_code

    @intrinsic
    def write_items(_: Any, table: Any, column_index: Any, items: Any) -> Any:
        """Write `items` at `column_index` in the first `len(items)` rows of `table`."""

        def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
            for row_index, pointer in enumerate(emit_pointers(context, builder, signature, args)):
                item = emit_flush_to_zero(builder, builder.extract_value(args[2], row_index))
                builder.store(item, pointer, align=_FLOAT64_BYTES)

        return types.void(table, types.intp, types.Tuple([item_type] * len(items))), emit_code

    return read_items, write_items


def emit_flush_to_zero(builder: ir.IRBuilder, operand: ir.Value) -> ir.Value:
    """Emit `operand`, with 0 wherever its magnitude is below `_FLUSH_TO_ZERO_THRESHOLD`."""
    type_suffix = format_type_suffix(operand.type)
    magnitude = emit_llvm_call(builder, f"llvm.fabs.{type_suffix}", operand.type, operand)
    is_negligible = builder.fcmp_ordered("<", magnitude, operand.type(_FLUSH_TO_ZERO_THRESHOLD))
    return builder.select(is_negligible, operand.type(None), operand)


load_rows, store_rows = _define_row_accessors(vector_type)  # The items are vectors.
read_rows, write_rows = _define_row_accessors(types.float64)  # The items are scalars.


@intrinsic
def transpose_square(_: Any, array: Any, index: Any) -> Any:
    """Transpose, in place, the `LANES` by `LANES` block of the padded matrix `array` at `index`."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        address = ElementAddress(context, builder, signature, args).check_bounds(is_clipped=False)
        row_offsets = [builder.mul(address.shape[1], address.intp(i)) for i in range(LANES)]
        pointers = [builder.gep(address.pointer, [row_offset]) for row_offset in row_offsets]
        pointers = [builder.bitcast(pointer, VECTOR.as_pointer()) for pointer in pointers]
        vectors = [builder.load(pointer, align=_FLOAT64_BYTES) for pointer in pointers]
        half_width = LANES // 2
        shuffle_patterns = [
            [
                start_lane_index + lane_index // 2 + lane_index % 2 * LANES
                for lane_index in range(LANES)
            ]
            for start_lane_index in (0, half_width)
        ]
        shuffle_masks = [
            ir.Constant(ir.VectorType(INT32, LANES), lane_indices)
            for lane_indices in shuffle_patterns
        ]
        for _ in range(half_width.bit_length()):  # A transpose is log2(LANES) perfect shuffles.
            vector_pairs = zip(vectors[:half_width], vectors[half_width:], strict=True)
            vectors = [
                builder.shuffle_vector(a, b, shuffle_mask)
                for a, b in vector_pairs
                for shuffle_mask in shuffle_masks
            ]
        for vector, pointer in zip(vectors, pointers, strict=True):
            builder.store(vector, pointer, align=_FLOAT64_BYTES)

    return types.void(array, index), emit_code


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """Emit a prefetch of the cache line at `pointer`."""
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    prefetch_hints = _PREFETCH_FOR_READING, _PREFETCH_MAX_LOCALITY, _PREFETCH_DATA_CACHE
    emit_llvm_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *prefetch_hints)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading `array[index]` into the CPU cache. `index` may be out of bounds."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        address = ElementAddress(context, builder, signature, args)
        emit_prefetch(builder, address.pointer)
        prevent_unrolling(builder)

    return types.void(array, index), emit_code


@intrinsic
def flatten(_: Any, array: Any) -> Any:
    """Return a 1-D view of a C-contiguous `array`. Unlike `ravel`, it needs no Numba runtime."""
    view_type = array.copy(ndim=1)

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        source_array = context.make_array(array)(context, builder, args[0])
        view = context.make_array(view_type)(context, builder)
        context.populate_array(
            view,
            data=source_array.data,
            meminfo=None,
            shape=[source_array.nitems],
            strides=[source_array.itemsize],
            itemsize=source_array.itemsize,
        )
        return view._getvalue()

    return (view_type(array), emit_code) if array.layout == "C" else None


@intrinsic
def get_clamped_element(_: Any, array: Any, index: Any) -> Any:
    """Return `array[min(index, len(array) - 1)]`, for a non-empty 1-D `array`."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        source_array = context.make_array(array)(context, builder, args[0])
        last_index = builder.sub(source_array.nitems, source_array.nitems.type(1))
        is_before_last = builder.icmp_unsigned("<", args[1], last_index)
        clamped_index = builder.select(is_before_last, args[1], last_index)
        pointer = cgutils.get_item_pointer(context, builder, array, source_array, [clamped_index])
        return builder.load(pointer)

    return array.dtype(array, types.intp), emit_code


@intrinsic
def disable_loop_unrolling(_: Any) -> Any:
    """Prevent LLVM from unrolling or vectorizing the enclosing loop."""
    return types.void(), lambda context, builder, signature, args: prevent_unrolling(builder)


def prevent_unrolling(builder: ir.IRBuilder) -> None:
    """Emit to `builder` a no-op that LLVM may not duplicate, which prevents loop unrolling.

    Unrolling slows down loops that have few iterations.
    """
    emit_llvm_call(builder, "llvm.sideeffect", ir.VoidType(), attrs=("convergent",))
