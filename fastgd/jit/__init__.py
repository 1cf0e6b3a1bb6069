"""Compilation: Numba options, dispatch, the disk cache, and SIMD arithmetic."""

from fastgd.jit.dispatch import (
    JIT_OPTIONS,
    Formula,
    dispatch_by_class,
    dispatch_method,
    inline,
    kernel,
)

__all__ = ["JIT_OPTIONS", "Formula", "dispatch_by_class", "dispatch_method", "inline", "kernel"]
