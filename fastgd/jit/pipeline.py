"""A Numba pipeline that compiles fastgd's kernels and helpers with less work.

Numba optimizes every function that it compiles, together with all its callees, and generates
machine code for it. For nested helpers that work repeats at each level, and its result is never
called. Here helpers are only linked, and each kernel is optimized once, with all its helpers.
"""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from numba.core import codegen, compiler, typed_passes, untyped_passes
from numba.core.runtime import rtsys

from fastgd.jit.lowering import RegisterLowering

# The passes for features that fastgd's functions do not use.
_OMITTED_PASSES = (
    untyped_passes.WithLifting,
    untyped_passes.InlineClosureLikes,  # Comprehensions and nested functions.
    typed_passes.NopythonRewrites,  # Array expressions.
    typed_passes.IRLegalization,  # Inserts the `del` instructions for reference counting.
)


class _KernelLibrary(codegen.JITCodeLibrary):
    """The LLVM code of a kernel and its helpers. The method names are Numba's."""

    def add_linking_library(self, library: Any) -> None:
        if library is not rtsys.library:  # Numba's runtime is already loaded.
            super().add_linking_library(library)

    def _optimize_functions(self, module: Any) -> None:
        """Set the data layout of `module`. Only the final module is optimized."""
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass_manager, pass_builder = self._codegen._module_pass_manager()
        pass_manager.run(self._final_module, pass_builder)


class _NoEnvironment:
    """Replaces the code generator where Numba stores the address of a function's environment."""

    def set_env(self, symbol_name: str, environment: Any) -> None:
        """Do nothing: the symbol does not exist, and fastgd's helpers use no Python objects."""


class _HelperLibrary(_KernelLibrary):
    """LLVM code that is linked into its callers and never loaded. The method names are Numba's."""

    @property
    def codegen(self) -> Any:
        return _NoEnvironment() if self._finalized else self._codegen

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    def _optimize_final_module(self) -> None:
        """Do nothing: the kernel is optimized together with all its helpers."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _ShortPipelineCompiler(compiler.Compiler):
    """Uses the shorter pipeline for a `_KernelLibrary`. The method name is Numba's."""

    def define_pipelines(self) -> list[Any]:
        [pipeline] = super().define_pipelines()
        if isinstance(self.state.library, _KernelLibrary):
            replacements = {typed_passes.NativeLowering: RegisterLowering}
            pipeline.passes = [
                (replacements.get(pass_class, pass_class), description)
                for pass_class, description in pipeline.passes
                if pass_class not in _OMITTED_PASSES
            ]
            pipeline.finalize()
        return [pipeline]


class KernelCompiler(_ShortPipelineCompiler):
    """Compiles a kernel to machine code that the disk cache can store."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class HelperCompiler(_ShortPipelineCompiler):
    """Compiles fastgd's functions to code that is only linked, and users' functions as usual."""

    def compile_extra(self, function: Any) -> Any:
        if function.__module__.startswith("fastgd."):
            code_generator = self.state.targetctx.codegen()
            self.state.library = _HelperLibrary(code_generator, function.__qualname__)
        return super().compile_extra(function)


@contextlib.contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cycle collector, which would repeatedly scan the compiler's many live objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
