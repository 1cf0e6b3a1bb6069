"""Pointers and float64 vectors of any constant width, for generated code.

LLVM splits a wide vector into registers, so a row of 10 or 32 values needs no loop and no mask. A
value of width 1 is a plain float. Every operation broadcasts its scalar operands. Offsets count
elements, and are never checked.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastgd.jit.memory import CACHE_LINE_BYTES, emit_prefetch, prevent_unrolling
from fastgd.jit.simd import (
    INT32,
    LANES,
    VectorType,
    add_vectorization_hints,
    emit_llvm_call,
    format_type_suffix,
    is_built_in_type,
)

_FLOAT64 = ir.DoubleType()
_FLOAT64_BYTES = 8

_literal_intrinsic = intrinsic(prefer_literal=True)


def _get_value_type(width: int) -> types.Type:
    return types.float64 if width == 1 else VectorType(types.float64, width)


def _get_width(numba_type: types.Type) -> int:
    return numba_type.lane_count if isinstance(numba_type, VectorType) else 1


def _emit_resize(builder: ir.IRBuilder, vector: ir.Value, lane_indices: Sequence[int]) -> ir.Value:
    """Emit the vector of the lanes `lane_indices` of `vector`."""
    mask = ir.Constant(ir.VectorType(INT32, len(lane_indices)), list(lane_indices))
    return builder.shuffle_vector(vector, vector, mask)


def _emit_broadcast(builder: ir.IRBuilder, operand: ir.Value, width: int) -> ir.Value:
    """Emit `operand`, which is a float or a vector, as a value of `width` lanes."""
    if width == 1 or isinstance(operand.type, ir.VectorType):
        return operand
    vector = builder.insert_element(ir.VectorType(_FLOAT64, 1)(None), operand, INT32(0))
    return _emit_resize(builder, vector, [0] * width)


def _emit_stack_allocation(builder: ir.IRBuilder, element_count: int) -> ir.Value:
    """Emit a pointer to `element_count` uninitialized floats in the function's stack frame."""
    with builder.goto_entry_block():
        buffer = builder.alloca(ir.ArrayType(_FLOAT64, element_count))
    buffer.align = CACHE_LINE_BYTES
    return builder.bitcast(buffer, _FLOAT64.as_pointer())


def _emit_load(builder: ir.IRBuilder, pointer: ir.Value, width: int) -> ir.Value:
    """Emit a load of `width` consecutive elements."""
    element_type = pointer.type.pointee
    value_type = element_type if width == 1 else ir.VectorType(element_type, width)
    return builder.load(builder.bitcast(pointer, value_type.as_pointer()), align=1)


def _emit_store(builder: ir.IRBuilder, pointer: ir.Value, operand: ir.Value) -> None:
    builder.store(operand, builder.bitcast(pointer, operand.type.as_pointer()), _FLOAT64_BYTES)


def emit_math_call(builder: ir.IRBuilder, intrinsic_name: str, operand: ir.Value) -> ir.Value:
    """Emit `llvm.<intrinsic_name>` of the float or vector `operand`."""
    type_suffix = format_type_suffix(operand.type)
    return emit_llvm_call(builder, f"llvm.{intrinsic_name}.{type_suffix}", operand.type, operand)


@intrinsic
def get_pointer(_: Any, array: Any, offset: Any) -> Any:
    """Return a pointer to the flat element `offset` of the C-contiguous `array`."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])

    return types.CPointer(array.dtype)(array, types.intp), emit_code


@_literal_intrinsic
def allocate_on_stack(_: Any, element_count: Any) -> Any:
    """Return a pointer to the constant `element_count` of uninitialized floats."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return _emit_stack_allocation(builder, element_count.literal_value)

    return types.CPointer(types.float64)(element_count), emit_code


@_literal_intrinsic
def load_values(_: Any, pointer: Any, offset: Any, width: Any, stride: Any) -> Any:
    """Return `pointer[offset + stride * lane]` as float64, for a constant `width` and `stride`."""
    lane_count = width.literal_value
    value_type = _get_value_type(lane_count)

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        first_pointer = builder.gep(args[0], [args[1]])
        if lane_count == 1 or stride.literal_value == 1:
            values = _emit_load(builder, first_pointer, lane_count)
        else:
            values = ir.VectorType(first_pointer.type.pointee, lane_count)(None)
            for lane_index in range(lane_count):
                lane_offset = args[1].type(lane_index * stride.literal_value)
                element = _emit_load(builder, builder.gep(first_pointer, [lane_offset]), 1)
                values = builder.insert_element(values, element, INT32(lane_index))
        llvm_type = context.get_value_type(value_type)
        if isinstance(pointer.dtype, types.Integer):
            return (builder.sitofp if pointer.dtype.signed else builder.uitofp)(values, llvm_type)
        return builder.fpext(values, llvm_type)

    return value_type(pointer, types.intp, width, stride), emit_code


@intrinsic
def load_id(_: Any, pointer: Any, offset: Any) -> Any:
    """Return `pointer[offset]` as an integer.

    The enclosing loop is not unrolled, which would multiply its compilation time.
    """

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        prevent_unrolling(builder)
        element = builder.load(builder.gep(args[0], [args[1]]))
        return context.cast(builder, element, pointer.dtype, types.intp)

    return types.intp(pointer, types.intp), emit_code


@_literal_intrinsic
def store_values(_: Any, pointer: Any, offset: Any, width: Any, values: Any) -> Any:
    """Write `values` to the constant `width` of floats that start at `pointer[offset]`."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        operand = _emit_broadcast(builder, args[3], width.literal_value)
        _emit_store(builder, builder.gep(args[0], [args[1]]), operand)

    return types.void(pointer, types.intp, width, values), emit_code


@_literal_intrinsic
def fill_lanes(_: Any, fill_value: Any, width: Any) -> Any:
    """Return the float `fill_value` in each of a constant `width` of lanes."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return _emit_broadcast(builder, args[0], width.literal_value)

    return _get_value_type(width.literal_value)(types.float64, width), emit_code


@_literal_intrinsic
def prefetch_values(_: Any, pointer: Any, offset: Any, element_count: Any) -> Any:
    """Start loading into the cache a constant `element_count` of elements at `offset`."""
    last_index = element_count.literal_value - 1
    elements_per_line = CACHE_LINE_BYTES * 8 // pointer.dtype.bitwidth

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        for element_index in [*range(0, last_index, elements_per_line), last_index]:
            element_offset = builder.add(args[1], args[1].type(element_index))
            emit_prefetch(builder, builder.gep(args[0], [element_offset]))

    return types.void(pointer, types.intp, element_count), emit_code


@intrinsic
def reduce_by_maximum(_: Any, vector: Any) -> Any:
    """Return the maximum of the lanes of `vector`. Unlike `find_max_lane`, it propagates NaN."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        intrinsic_name = f"llvm.vector.reduce.fmaximum.{format_type_suffix(vector.llvm_type)}"
        return emit_llvm_call(builder, intrinsic_name, _FLOAT64, args[0])

    return types.float64(vector), emit_code


def define_operation(emit_operation: Callable[..., ir.Value]) -> Any:
    """Return an intrinsic that calls `emit_operation(builder, *operands)` at a common width.

    A boolean result is converted to 0.0 or 1.0.
    """

    @intrinsic
    def apply_operation(_: Any, *operand_types: Any) -> Any:
        width = max(map(_get_width, operand_types))

        def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            operands = [
                _emit_broadcast(builder, operand, width)
                for operand in cgutils.unpack_tuple(builder, args[0])
            ]
            result = emit_operation(builder, *operands)
            if result.type == operands[0].type:
                return result
            return builder.select(result, operands[0].type(1.0), operands[0].type(None))

        return _get_value_type(width)(types.StarArgTuple.from_types(operand_types)), emit_code

    return apply_operation


def define_lane_function(function: Callable[..., Any], is_vectorizable: bool) -> Any:
    """Return an intrinsic that applies the scalar `function` to each lane of its arguments.

    Args:
        function: A compilable function that returns a float or a tuple of floats. Arguments that
            are not vectors, such as an optimizer, are passed to each call unchanged.
        is_vectorizable: Whether `function` contains no loop or call, so that LLVM can be required
            to compile the loop over the lanes to SIMD instructions. User-defined formulas among
            the arguments are exempt.
    """

    @intrinsic
    def apply_function(typing_context: Any, *arg_types: Any) -> Any:
        width = max(map(_get_width, arg_types))
        function_type = typing_context.resolve_value_type(function)
        scalar_types = [
            types.float64 if _get_width(arg_type) > 1 else arg_type for arg_type in arg_types
        ]
        scalar_signature = function_type.get_call_type(typing_context, tuple(scalar_types), {})
        is_tuple = isinstance(scalar_signature.return_type, types.BaseTuple)
        result_count = len(scalar_signature.return_type) if is_tuple else 1
        value_type = _get_value_type(width)
        return_type = types.UniTuple(value_type, result_count) if is_tuple else value_type

        def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            def emit_call(scalars: list[ir.Value]) -> list[ir.Value]:
                last_type = scalar_signature.args[-1]
                if isinstance(last_type, types.StarArgTuple | types.StarArgUniTuple):
                    named_count = len(scalar_signature.args) - 1
                    star_args = context.make_tuple(builder, last_type, scalars[named_count:])
                    scalars = [*scalars[:named_count], star_args]
                result = context.get_function(function_type, scalar_signature)(builder, scalars)
                return cgutils.unpack_tuple(builder, result) if is_tuple else [result]

            operands = cgutils.unpack_tuple(builder, args[0])
            if width == 1:
                results = emit_call(operands)
            else:
                should_vectorize = is_vectorizable and all(map(is_built_in_type, arg_types))
                results = _emit_lane_loop(
                    builder, emit_call, operands, width, result_count, should_vectorize
                )
            return context.make_tuple(builder, return_type, results) if is_tuple else results[0]

        return return_type(types.StarArgTuple.from_types(arg_types)), emit_code

    return apply_function


def _emit_lane_loop(
    builder: ir.IRBuilder,
    emit_call: Callable[[list[ir.Value]], list[ir.Value]],
    operands: list[ir.Value],
    width: int,
    result_count: int,
    is_vectorizable: bool,
) -> list[ir.Value]:
    """Emit a loop of `emit_call` over `width` lanes of `operands`, and return the result vectors.

    If `is_vectorizable`, the last lane is repeated up to a multiple of `LANES`, so that the SIMD
    loop has no remainder.
    """
    lane_count = -(-width // LANES) * LANES if is_vectorizable else width
    lane_indices = [min(lane_index, width - 1) for lane_index in range(lane_count)]
    operand_buffers = {}
    for operand_index, operand in enumerate(operands):
        if isinstance(operand.type, ir.VectorType):
            buffer = _emit_stack_allocation(builder, lane_count)
            _emit_store(builder, buffer, _emit_resize(builder, operand, lane_indices))
            operand_buffers[operand_index] = buffer
    result_buffers = [_emit_stack_allocation(builder, lane_count) for _ in range(result_count)]
    with cgutils.for_range(builder, cgutils.intp_t(lane_count)) as loop:
        scalars = list(operands)
        for operand_index, buffer in operand_buffers.items():
            scalars[operand_index] = builder.load(builder.gep(buffer, [loop.index], inbounds=True))
        for buffer, result in zip(result_buffers, emit_call(scalars), strict=True):
            builder.store(result, builder.gep(buffer, [loop.index], inbounds=True))
        last_block = builder.block
    add_vectorization_hints(last_block.terminator, is_vectorizable)
    return [
        _emit_resize(builder, _emit_load(builder, buffer, lane_count), range(width))
        for buffer in result_buffers
    ]
