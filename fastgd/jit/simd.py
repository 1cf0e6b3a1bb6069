"""SIMD vectors of floats, with arithmetic that broadcasts scalar operands.

A vector has `LANES` float64 values, except for the types in `cache_lines.py`.

LLVM's auto-vectorizer adds alias checks and a scalar remainder loop to every short row. With
explicit vectors, a row of ten values takes two instructions. `memory.py` loads and stores them.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_model,
    type_callable,
)

LANES = 8 if binding.get_host_cpu_features().get("avx512f") else 4
VECTOR = ir.VectorType(ir.DoubleType(), LANES)
INT32 = ir.IntType(32)


class VectorType(types.Type):
    """The Numba type of a SIMD vector of `lane_count` floats of `element_type`."""

    def __init__(self, element_type: types.Float, lane_count: int) -> None:
        super().__init__(f"Vector({element_type} x {lane_count})")
        self.element_type = element_type
        self.lane_count = lane_count

    @property
    def llvm_type(self) -> ir.VectorType:
        is_float32 = self.element_type == types.float32
        return ir.VectorType(ir.FloatType() if is_float32 else ir.DoubleType(), self.lane_count)


vector_type = VectorType(types.float64, LANES)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    """Represents a `VectorType` value as its `llvm_type`."""

    def __init__(self, model_manager: Any, numba_type: VectorType) -> None:
        super().__init__(model_manager, numba_type, numba_type.llvm_type)


def emit_llvm_call(
    builder: ir.IRBuilder,
    function_name: str,
    return_type: ir.Type,
    *args: ir.Value,
    **call_options: Any,
) -> ir.Value:
    """Emit a call to the LLVM intrinsic or C function `function_name`."""
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, function_type, function_name)
    return builder.call(function, args, **call_options)


def format_type_suffix(llvm_type: ir.Type) -> str:
    """Return the suffix that selects `llvm_type` in the name of an LLVM intrinsic."""
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    return llvm_type.intrinsic_name


def _emit_broadcast(builder: ir.IRBuilder, scalar: ir.Value, lane_count: int = LANES) -> ir.Value:
    """Emit a vector with `scalar` in each of `lane_count` lanes."""
    zeros = ir.Constant(ir.VectorType(scalar.type, lane_count), None)
    vector = builder.insert_element(zeros, scalar, INT32(0))
    return builder.shuffle_vector(vector, zeros, ir.VectorType(INT32, lane_count)(None))


def emit_lane_mask(
    builder: ir.IRBuilder, true_count: ir.Value, lane_count: int = LANES
) -> ir.Value:
    """Emit a mask of `lane_count` lanes, of which the first `true_count` are true."""
    true_counts = _emit_broadcast(builder, true_count, lane_count)
    return builder.icmp_signed("<", true_counts.type(list(range(lane_count))), true_counts)


@intrinsic
def broadcast_to_vector(_: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return _emit_broadcast(builder, args[0])

    return vector_type(types.float64), emit_code


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        intrinsic_name = f"llvm.vector.reduce.fadd.{format_type_suffix(vector.llvm_type)}"
        zero = vector.llvm_type.element(-0.0)
        return emit_llvm_call(
            builder, intrinsic_name, zero.type, zero, args[0], fastmath=("reassoc",)
        )

    return vector.element_type(vector), emit_code


@intrinsic
def find_max_lane(_: Any, vector: Any) -> Any:
    """Return the maximum of the lanes of `vector`."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        intrinsic_name = f"llvm.vector.reduce.fmax.{format_type_suffix(vector.llvm_type)}"
        element_type = vector.llvm_type.element
        return emit_llvm_call(builder, intrinsic_name, element_type, args[0])

    return vector.element_type(vector), emit_code


@intrinsic
def fill_first_lanes(_: Any, lane_count: Any, fill_value: Any) -> Any:
    """Return a vector with `fill_value` in the first `lane_count` lanes, and 0 in the others."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        mask = emit_lane_mask(builder, args[0])
        return builder.select(mask, _emit_broadcast(builder, args[1]), VECTOR(None))

    return vector_type(types.intp, types.float64), emit_code


def vectorize_over_lanes(function: Callable[..., Any]) -> Any:
    """Return an intrinsic that applies the scalar `function` to vectors, or to tuples of them.

    The intrinsic emits a loop of `LANES` iterations over stack memory. The loop has no alias check
    or remainder, so LLVM compiles it to one iteration in registers, with selects for branches.
    """

    @intrinsic
    def apply_lane_function(typing_context: Any, *arg_types: Any) -> Any:
        function_type = typing_context.resolve_value_type(function)
        scalar_types = tuple(map(_convert_to_scalar_type, arg_types))
        scalar_signature = function_type.get_call_type(typing_context, scalar_types, {})
        return_type = _convert_to_vector_type(scalar_signature.return_type)

        def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            typed_args = zip(cgutils.unpack_tuple(builder, args[0]), arg_types, strict=True)
            lane_readers = [
                _create_lane_reader(context, builder, *typed_arg) for typed_arg in typed_args
            ]
            write_lane, load_result = _create_lane_writer(
                context, builder, scalar_signature.return_type
            )
            with cgutils.for_range(builder, INT32(LANES)) as loop:
                scalars = [read_lane(loop.index) for read_lane in lane_readers]
                emit_call = context.get_function(function_type, scalar_signature)
                write_lane(loop.index, emit_call(builder, scalars))
                last_block = builder.block
            add_vectorization_hints(last_block.terminator, all(map(is_built_in_type, arg_types)))
            return load_result()

        return return_type(types.StarArgTuple.from_types(arg_types)), emit_code

    return apply_lane_function


def _has_vectors(numba_type: types.Type) -> bool:
    return numba_type == vector_type or (
        isinstance(numba_type, types.BaseTuple) and any(map(_has_vectors, numba_type))
    )


def _convert_to_scalar_type(numba_type: types.Type) -> types.Type:
    """Return `numba_type` with float64 substituted for each vector."""
    if not _has_vectors(numba_type):
        return numba_type
    if numba_type == vector_type:
        return types.float64
    return types.Tuple(list(map(_convert_to_scalar_type, numba_type)))


def _convert_to_vector_type(numba_type: types.Type) -> types.Type:
    """Return `numba_type` with a vector substituted for each scalar."""
    if isinstance(numba_type, types.BaseTuple):
        return types.Tuple(list(map(_convert_to_vector_type, numba_type)))
    return vector_type


def _emit_lane_pointer(
    builder: ir.IRBuilder, vector_pointer: ir.Value, lane_index: ir.Value
) -> ir.Value:
    scalar_pointer = builder.bitcast(vector_pointer, VECTOR.element.as_pointer())
    return builder.gep(scalar_pointer, [lane_index], inbounds=True)


def _create_lane_reader(
    context: Any, builder: ir.IRBuilder, llvm_value: ir.Value, numba_type: types.Type
) -> Callable[[ir.Value], ir.Value]:
    """Spill the vectors in `llvm_value` to the stack, and return a function that reads one lane."""
    if not _has_vectors(numba_type):
        return lambda lane_index: llvm_value
    if numba_type == vector_type:
        vector_pointer = cgutils.alloca_once_value(builder, llvm_value)
        return lambda lane_index: builder.load(
            _emit_lane_pointer(builder, vector_pointer, lane_index)
        )
    typed_items = zip(cgutils.unpack_tuple(builder, llvm_value), numba_type, strict=True)
    lane_readers = [
        _create_lane_reader(context, builder, *typed_item) for typed_item in typed_items
    ]
    scalar_type = _convert_to_scalar_type(numba_type)
    return lambda lane_index: context.make_tuple(
        builder, scalar_type, [read_lane(lane_index) for read_lane in lane_readers]
    )


def _create_lane_writer(
    context: Any, builder: ir.IRBuilder, scalar_type: types.Type
) -> tuple[Callable[..., None], Callable[[], ir.Value]]:
    """Allocate stack memory for one value of `scalar_type` per lane.

    Return a function that writes one lane, and a function that loads all lanes.
    """
    if not isinstance(scalar_type, types.BaseTuple):
        vector_pointer = cgutils.alloca_once(builder, VECTOR)

        def write_scalar(lane_index: ir.Value, lane_value: ir.Value) -> None:
            float_value = context.cast(builder, lane_value, scalar_type, types.float64)
            builder.store(float_value, _emit_lane_pointer(builder, vector_pointer, lane_index))

        return write_scalar, lambda: builder.load(vector_pointer)
    item_writers = [_create_lane_writer(context, builder, item_type) for item_type in scalar_type]

    def write_tuple(lane_index: ir.Value, lane_value: ir.Value) -> None:
        for item_index, (write_lane, _) in enumerate(item_writers):
            write_lane(lane_index, builder.extract_value(lane_value, item_index))

    return write_tuple, lambda: context.make_tuple(
        builder,
        _convert_to_vector_type(scalar_type),
        [load_item() for _, load_item in item_writers],
    )


def is_built_in_type(numba_type: types.Type) -> bool:
    """Return False if `numba_type` represents a user-defined named tuple."""
    return getattr(numba_type, "instance_class", VectorType).__module__.startswith("fastgd.")


def add_vectorization_hints(latch_branch: ir.Instruction, should_force_width: bool) -> None:
    """Annotate the loop that ends in `latch_branch`, which LLVM would unroll into scalar code.

    `should_force_width` sets the vector width to `LANES`. LLVM prints a warning if it cannot use
    that width, which happens if user-defined code contains a call.
    """
    module = latch_branch.module
    loop_hints = [["llvm.loop.unroll.disable"]]
    if should_force_width:
        loop_hints.append(["llvm.loop.vectorize.width", INT32(LANES)])
    metadata_node = ir.MDValue(module, [], str(len(module.metadata)))
    # The first operand of loop metadata must be a reference to itself.
    metadata_node.operands = (metadata_node, *map(module.add_metadata, loop_hints))
    latch_branch.set_metadata("llvm.loop", metadata_node)


def maximum(a: float, b: float) -> float:
    """Return the larger of `a` and `b`. Unlike compiled `max`, it propagates a NaN in `a`."""
    return b if a < b else a


def minimum(a: float, b: float) -> float:
    """Return the smaller of `a` and `b`. Unlike compiled `min`, it propagates a NaN in `a`."""
    return b if a > b else a


def sqrt(a: float) -> float:
    """Return the square root of `a`, which may be a vector in compiled code."""
    return math.sqrt(a)


def _register_operation(
    function: Any, emit_operation: Callable[..., ir.Value], *overloads: tuple[type, ...]
) -> None:
    """Compile `function` with `emit_operation` for each tuple of operand classes in `overloads`.

    If one operand is a vector, scalar operands are broadcast.
    """

    def infer_return_type(*operand_types: types.Type) -> Any:
        overload_matches = (
            len(operand_classes) == len(operand_types)
            and all(map(isinstance, operand_types, operand_classes, strict=True))
            for operand_classes in overloads
        )
        if any(overload_matches):
            vector_types = (item for item in operand_types if isinstance(item, VectorType))
            return next(vector_types, types.float64)

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        def promote_operand(operand: ir.Value, operand_type: types.Type) -> ir.Value:
            return_type = signature.return_type
            if operand_type == return_type:
                return operand
            if not isinstance(return_type, VectorType):
                return context.cast(builder, operand, operand_type, return_type)
            scalar = context.cast(builder, operand, operand_type, return_type.element_type)
            return _emit_broadcast(builder, scalar, return_type.lane_count)

        return emit_operation(builder, *map(promote_operand, args, signature.args, strict=True))

    is_unary = len(overloads[0]) == 1
    # Numba requires a typer with a fixed number of parameters.
    typer = (lambda a: infer_return_type(a)) if is_unary else (lambda a, b: infer_return_type(a, b))
    type_callable(function)(lambda context: typer)
    for operand_classes in overloads:
        lower_builtin(function, *operand_classes)(emit_code)


def _emit_sqrt(builder: ir.IRBuilder, a: ir.Value) -> ir.Value:
    return emit_llvm_call(builder, f"llvm.sqrt.{format_type_suffix(a.type)}", a.type, a)


def _emit_maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


def _emit_minimum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), b, a)


def _register_vector_arithmetic() -> None:
    """Register the arithmetic operators, `sqrt`, `maximum` and `minimum` with Numba."""
    overloads = (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)
    for operator_name, emit_operation in [
        ("add", ir.IRBuilder.fadd),
        ("sub", ir.IRBuilder.fsub),
        ("mul", ir.IRBuilder.fmul),
        ("truediv", ir.IRBuilder.fdiv),
    ]:
        _register_operation(getattr(operator, operator_name), emit_operation, *overloads)
        _register_operation(getattr(operator, f"i{operator_name}"), emit_operation, *overloads)
    _register_operation(operator.neg, ir.IRBuilder.fneg, (VectorType,))
    _register_operation(sqrt, _emit_sqrt, (VectorType,), (types.Number,))
    _register_operation(maximum, _emit_maximum, *overloads, (types.Number, types.Number))
    _register_operation(minimum, _emit_minimum, *overloads, (types.Number, types.Number))


_register_vector_arithmetic()
