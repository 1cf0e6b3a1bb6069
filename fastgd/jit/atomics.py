"""Atomic counters, with which kernels on several threads synchronize without the GIL."""

import os
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastgd.jit.dispatch import inline
from fastgd.jit.simd import INT32, emit_llvm_call

CANCELLED_INDEX = 0  # The index of the cancellation flag in every array of counters.
COUNTER_STRIDE = 16  # Counters this far apart share neither a cache line nor a prefetched pair.
_COUNTER_BYTES = 8
_INT64 = ir.IntType(64)
_YIELD_FUNCTION = "SwitchToThread" if os.name == "nt" else "sched_yield"
_UNTIMED_SPIN_COUNT = 400  # A wait of a few cache misses does not read the clock.
_MAX_SPIN_NANOSECONDS = 20_000  # A longer wait yields the core to other threads.


def _emit_counter_pointer(
    context: Any, builder: ir.IRBuilder, signature: Any, args: Any
) -> ir.Value:
    """Emit the address of `counters[counter_index]`, which are the first two of `args`."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return cgutils.get_item_pointer(context, builder, signature.args[0], array, [args[1]])


@intrinsic
def try_increment_counter(_: Any, counters: Any, counter_index: Any, expected_count: Any) -> Any:
    """Add 1 to `counters[counter_index]` if it equals `expected_count`; return whether it did."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        pointer = _emit_counter_pointer(context, builder, signature, args)
        new_count = builder.add(args[2], _INT64(1))
        exchange_result = builder.cmpxchg(pointer, args[2], new_count, "acq_rel", "acquire")
        return builder.extract_value(exchange_result, 1)

    return types.boolean(counters, types.intp, types.int64), emit_code


@intrinsic
def read_counter(_: Any, counters: Any, counter_index: Any) -> Any:
    """Atomically read `counters[counter_index]`, with acquire ordering."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        pointer = _emit_counter_pointer(context, builder, signature, args)
        return builder.load_atomic(pointer, "acquire", _COUNTER_BYTES)

    return types.int64(counters, types.intp), emit_code


@intrinsic
def write_counter(_: Any, counters: Any, counter_index: Any, new_count: Any) -> Any:
    """Atomically set `counters[counter_index]` to `new_count`, with release ordering."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        pointer = _emit_counter_pointer(context, builder, signature, args)
        builder.store_atomic(args[2], pointer, "release", _COUNTER_BYTES)

    return types.void(counters, types.intp, types.int64), emit_code


@intrinsic
def read_clock(_: Any) -> Any:
    """Return `time.monotonic_ns()`."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        result_pointer = cgutils.alloca_once(builder, _INT64)
        emit_llvm_call(builder, "PyTime_MonotonicRaw", INT32, result_pointer)
        return builder.load(result_pointer)

    return types.int64(), emit_code


@intrinsic
def _yield_cpu(_: Any) -> Any:
    """Let the operating system schedule another thread."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return emit_llvm_call(builder, _YIELD_FUNCTION, INT32)

    return types.int32(), emit_code


@inline
def wait_until(counters: np.ndarray, counter_index: int, min_count: int) -> int:
    """Busy-wait until `counters[counter_index] >= min_count`, and return the nanoseconds waited.

    The wait also ends if `counters[CANCELLED_INDEX]` is nonzero.
    """
    for _ in range(_UNTIMED_SPIN_COUNT):
        if read_counter(counters, counter_index) >= min_count:
            return 0
    start_time = read_clock()
    while read_counter(counters, counter_index) < min_count and not is_cancelled(counters):
        if read_clock() - start_time > _MAX_SPIN_NANOSECONDS:
            _yield_cpu()
    return read_clock() - start_time


@inline
def is_cancelled(counters: np.ndarray) -> bool:
    """Return whether the threads that share `counters` must return."""
    return read_counter(counters, CANCELLED_INDEX) != 0
