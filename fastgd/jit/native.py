"""Direct calls to BLAS and LAPACK, which hold no GIL."""

import ctypes
import functools
from typing import Any

import numpy as np
import scipy
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from fastgd.jit.simd import INT32


def get_gemm_address(dtype: Any) -> int:
    """Return the address of SciPy's GEMM routine for `dtype`.

    Kernels take the address as an argument, since a constant address could not be cached on disk.
    """
    routine_name = "sgemm" if dtype == np.float32 else "dgemm"
    return _find_routine("scipy.linalg.cython_blas", routine_name)


@functools.cache
def _find_routine(module_name: str, routine_name: str) -> int:
    """Return the address of SciPy's `routine_name`, which must take 32-bit integers."""
    if scipy.show_config("dicts")["Build Dependencies"]["blas"]["cython blas ilp64"]:
        raise RuntimeError(
            f"{module_name}.{routine_name} takes 64-bit integers (ILP64), but fastgd passes 32-bit "
            "integers: install a standard (LP64) build of SciPy"
        )
    return get_cython_function_address(module_name, routine_name)


@intrinsic
def call_gemm(_: Any, routine_address: Any, a: Any, b: Any, out: Any) -> Any:
    """Compute `out[:] = a @ b` with the BLAS routine at `routine_address`.

    The matrices must be contiguous and have one dtype. Only `a` may be in F order.
    """

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        def emit_reference(llvm_value: ir.Value) -> ir.Value:
            return cgutils.alloca_once_value(builder, llvm_value)

        left_matrix, right_matrix, output_matrix = (
            context.make_array(array_type)(context, builder, llvm_value)
            for array_type, llvm_value in zip(signature.args[1:], args[1:], strict=True)
        )
        dimensions = (
            *cgutils.unpack_tuple(builder, left_matrix.shape),
            builder.extract_value(right_matrix.shape, 1),
        )
        m, k, n = (emit_reference(builder.trunc(dimension, INT32)) for dimension in dimensions)
        float_type = context.get_value_type(a.dtype)
        char_type = ir.IntType(8)
        no_transpose_flag = emit_reference(char_type(ord("N")))
        transpose_flag = emit_reference(char_type(ord("T")))
        alpha = emit_reference(float_type(1.0))
        beta = emit_reference(float_type(0.0))
        left_operation = no_transpose_flag if a.layout == "C" else transpose_flag
        left_stride = k if a.layout == "C" else m
        # Fortran reads a C-ordered matrix as its transpose, so this computes `b.T @ a.T`.
        argument_pointers = (
            *(no_transpose_flag, left_operation, n, m, k),
            *(alpha, right_matrix.data, n, left_matrix.data, left_stride),
            *(beta, output_matrix.data, n),
        )
        function_type = ir.FunctionType(
            ir.VoidType(), [pointer.type for pointer in argument_pointers]
        )
        builder.call(builder.inttoptr(args[0], function_type.as_pointer()), argument_pointers)

    if a.layout in "CF" and b.layout == out.layout == "C" and a.dtype == b.dtype == out.dtype:
        return types.void(types.intp, a, b, out), emit_code


def call_lapack(routine_name: str, *args: Any) -> int:
    """Call the LAPACK routine `routine_name`, and return its INFO status code.

    `args` may contain characters, integers and F-ordered arrays. SciPy's wrappers are not used
    because they hold the GIL, so cross-validation folds could not run in parallel.
    """
    routine_address = _find_routine("scipy.linalg.cython_lapack", routine_name)
    status_code = np.zeros((), np.intc)
    arrays = [np.asarray(arg, np.intc if isinstance(arg, int) else None) for arg in args]
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in [*arrays, status_code]]
    ctypes.CFUNCTYPE(None, *map(type, pointers))(routine_address)(*pointers)
    return int(status_code)
