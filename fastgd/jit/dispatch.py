"""The three kinds of compiled code: kernels, inlined helpers, and methods of named tuples.

Numba cannot cache closures, jitted arguments or jitclasses. Losses, optimizers and rows are
therefore passed to kernels as named tuples, and `dispatch_method` selects a method by the tuple's
class at compile time.
"""

import collections
import dataclasses
import functools
import inspect
import linecache
import re
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar, cast, dataclass_transform

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import NumbaError
from numba.extending import lower_builtin, overload, register_jitable, type_callable

from fastgd.jit.cache import attach_cache
from fastgd.jit.captures import Captures
from fastgd.jit.formula_digest import compute_formula_digest
from fastgd.jit.pipeline import HelperCompiler, KernelCompiler, pause_garbage_collection
from fastgd.jit.reductions import find_scalar_reduction
from fastgd.jit.tuple_models import AggregateTuple, FormulaReference, ReferenceTuple
from fastgd.runtime.progress import report_compilation

# An entry point of machine code, and the object that must stay referenced while it is in use.
type CompiledKernel = tuple[Callable[..., Any], object]

# Full fastmath would assume that no value is NaN, which would hide divergence.
JIT_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
# Without Numba's runtime (NRT), code does no reference counting and cannot allocate.
_KERNEL_OPTIONS = JIT_OPTIONS | {"_nrt": False, "no_cfunc_wrapper": True}
INLINE_OPTIONS = _KERNEL_OPTIONS | {"forceinline": True, "pipeline_class": HelperCompiler}
# Optimizer updates are limited by division latency: "arcp" inverts a common divisor only once.
RECIPROCAL_OPTIONS = INLINE_OPTIONS | {"fastmath": JIT_OPTIONS["fastmath"] | {"arcp"}}

_METHOD_NAMES: set[str] = set()  # Every name that has been passed to `dispatch_method`.
# The methods that are called once per scalar parameter.
_PER_PARAMETER_METHODS = ("update", "step_size", "prepare_update", "compute_evaluation_point")
_COMPILED_KERNELS: dict[Hashable, CompiledKernel] = {}  # Shared by all `CachedKernel` instances.
_ANSI_COLOR_PATTERN = r"\x1b\[\d*m"


@dataclass_transform(frozen_default=True)
class Formula:
    """Immutable numeric settings with compiled methods. Every subclass is a frozen dataclass.

    Attributes:
        Packed: The named tuple class that represents the subclass in kernels.
        python_only_fields: The names of the fields that are omitted from `Packed`.
        kernel_only_fields: The names of class attributes that are appended to `Packed`.
    """

    Packed: ClassVar[Any]
    python_only_fields: ClassVar[tuple[str, ...]] = ()
    kernel_only_fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        dataclass_fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))  # type: ignore[arg-type]
        field_names = [
            field.name for field in dataclass_fields if field.name not in cls.python_only_fields
        ]
        field_names += cls.kernel_only_fields
        # Compiled symbols contain this name, and two user-defined classes may have equal names.
        unique_name = cls.__name__ if _is_built_in(cls) else f"{cls.__name__}{id(cls)}"
        cls.Packed = collections.namedtuple(unique_name, field_names, module=cls.__module__)  # type: ignore[misc]
        cls.Packed.__qualname__ = f"{cls.__qualname__}.Packed"
        cls.Packed.formula_class = cls
        cls.Packed._versions = None if _is_built_in(cls) else _PackedVersions(cls.Packed)

    def pack(self) -> Any:
        """Return the named tuple of floats that represents this object in a kernel."""
        if self.Packed._versions:
            # Refresh the compiled helpers, which the methods also call when run from Python.
            self.Packed._versions.get_current_class()
        return self.Packed(
            *[float(getattr(self, field_name)) for field_name in self.Packed._fields]
        )


class _PackedVersions:
    """One subclass of a user's `Packed` class for each set of values that its methods capture.

    Numba caches code by type, so a changed global variable needs a new type to be recompiled.
    """

    def __init__(self, packed_class: Any) -> None:
        self.packed_class = packed_class
        self.versions_by_key: dict[Hashable, tuple[Captures, type]] = {}
        self.current_version: tuple[Captures, type] | None = None

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Omit the captured namespaces when cloudpickle copies a user's class by value."""
        return _PackedVersions, (self.packed_class,)

    def get_current_class(self) -> Any:
        """Return the subclass for the current values of the captured variables."""
        if self.current_version is None or not self.current_version[0].is_current:
            with global_compiler_lock:
                if self.current_version is None or not self.current_version[0].is_current:
                    self.current_version = self._select_version()
        return self.current_version[1]

    def _select_version(self) -> tuple[Captures, type]:
        """Return the captured variables and the subclass for their values, created on demand."""
        packed_class = self.packed_class
        captures = Captures(
            functools.partial(getattr, packed_class.formula_class, method_name, None)
            for method_name in sorted(_METHOD_NAMES)
        )
        captures.recompile_helpers()
        # The class name is part of the disk cache's key, and of the compiled symbols.
        digest = compute_formula_digest(packed_class, captures)
        class_name = f"{packed_class.__name__}_{len(self.versions_by_key)}"
        if digest:
            class_name = f"{packed_class.formula_class.__name__}_{digest}"
        namespace = {"__module__": packed_class.__module__, "_versions": None, "_digest": digest}
        subclass = type(class_name, (packed_class,), namespace)
        return self.versions_by_key.setdefault(captures.key, (captures, subclass))


def specialize_formula(packed_formula: Any) -> Any:
    """Return `packed_formula`, converted to the subclass for its current captured values."""
    versions = getattr(packed_formula, "_versions", None)
    return versions.get_current_class()._make(packed_formula) if versions else packed_formula


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate `function` so that it is inlined into the kernels that call it.

    The compiled code does no reference counting, so `function` must not return an array to ordinary
    `njit` code.
    """
    return cast(Function, register_jitable(**INLINE_OPTIONS)(function))


def dispatch_method(
    method_name: str, jit_options: dict[str, Any] = INLINE_OPTIONS
) -> Callable[..., Any]:
    """Return a function that compiles to the method `method_name` of its first argument."""
    _METHOD_NAMES.add(method_name)

    def call_method(named_tuple: Any, *args: Any) -> Any:
        return getattr(_get_defining_class(type(named_tuple)), method_name)(named_tuple, *args)

    @overload(call_method, jit_options=jit_options, strict=False)
    def select_implementation(named_tuple: Any, *args: Any) -> Any:
        return getattr(_get_defining_class(named_tuple.instance_class), method_name)

    return call_method


def dispatch_trait(attribute_name: str) -> Callable[[Any], Any]:
    """Return a function that compiles to its argument's class constant `attribute_name`."""

    def get_trait(named_tuple: Any) -> Any:
        return getattr(_get_defining_class(type(named_tuple)), attribute_name)

    def infer_type(named_tuple: Any) -> Any:
        return numba.typeof(get_formula_attribute(named_tuple, attribute_name))

    # A constant is emitted directly, since an overload would compile a function for it.
    @lower_builtin(get_trait, numba.types.BaseNamedTuple)
    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        attribute_value = get_formula_attribute(signature.args[0], attribute_name)
        return context.get_constant_generic(builder, signature.return_type, attribute_value)

    type_callable(get_trait)(lambda context: infer_type)
    return get_trait


def get_formula_attribute(tuple_type: Any, attribute_name: str) -> Any:
    """Return the class constant `attribute_name` of the formula in the Numba type `tuple_type`.

    `tuple_type` is that of a packed formula, or of a named tuple whose first field is one.
    """
    if not hasattr(tuple_type.instance_class, "formula_class"):
        tuple_type = tuple_type[0]
    return getattr(tuple_type.instance_class.formula_class, attribute_name)


def dispatch_by_trait(
    attribute_name: str, specialization: Callable[..., Any], fallback: Callable[..., Any]
) -> Any:
    """Return a function for compiled callers that dispatches on a formula's class constant.

    The function is `specialization` if `get_formula_attribute` of its first argument is true, and
    otherwise `fallback`. Unlike the branches of an `if`, only the selected function is compiled.
    """

    def call_implementation(instance: Any, *args: Any) -> Any:
        raise NotImplementedError

    @overload(call_implementation, jit_options=INLINE_OPTIONS, strict=False)
    def select_implementation(instance: Any, *args: Any) -> Any:
        return specialization if get_formula_attribute(instance, attribute_name) else fallback

    return call_implementation


def dispatch_by_class(
    specialized_class: type, specialization: Callable[..., Any], fallback: Callable[..., Any]
) -> Any:
    """Return a function that dispatches on the class of its first argument.

    The function calls `specialization` if that class is `specialized_class`, and otherwise calls
    `fallback`.
    """

    def call_implementation(instance: Any, *args: Any) -> Any:
        return (specialization if type(instance) is specialized_class else fallback)(
            instance, *args
        )

    @overload(call_implementation, jit_options=INLINE_OPTIONS, strict=False)
    def select_implementation(instance: Any, *args: Any) -> Any:
        return specialization if instance.instance_class is specialized_class else fallback

    return call_implementation


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate `function` to be compiled on its first call from Python, and to release the GIL."""
    compiled_kernels: dict[Hashable, CompiledKernel] = {}

    @functools.wraps(function)
    def call_kernel(*args: Any) -> Any:
        type_key = _compute_type_key(args)
        compiled_kernel = compiled_kernels.get(type_key)
        if compiled_kernel is None:
            compiled_kernel = compiled_kernels.setdefault(type_key, compile_kernel(function, args))
        return compiled_kernel[0](*args)

    return cast(Function, call_kernel)


def compile_kernel(function: Any, args: tuple[Any, ...]) -> CompiledKernel:
    """Compile `function` for the types of `args`.

    If `args` includes a user-defined formula, the entry point recompiles `function` when a captured
    variable changes.
    """
    all_versions = [
        versions
        for packed_formula in _walk_formulas(args)
        if (versions := packed_formula._versions)
    ]
    if not all_versions:
        return compile_current_version(function, args)
    compiled_kernels: dict[Hashable, CompiledKernel] = {}

    def call_current_version(*args: Any) -> Any:
        version_key = tuple([versions.get_current_class() for versions in all_versions])
        compiled_kernel = compiled_kernels.get(version_key)
        if compiled_kernel is None:
            compiled_kernel = compile_current_version(function, args)
            compiled_kernel = compiled_kernels.setdefault(version_key, compiled_kernel)
        return compiled_kernel[0](*args)

    return call_current_version, compiled_kernels


def compile_current_version(
    function: Any, args: tuple[Any, ...], **jit_options: Any
) -> CompiledKernel:
    """Compile `function` for the types of `args`, or load its code from the disk cache."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("fastgd requires Numba's JIT compiler: unset NUMBA_DISABLE_JIT")
    signature = tuple(map(_infer_numba_type, args))
    function_copy = types.FunctionType(function.__code__, function.__globals__)
    dispatcher = numba.njit(
        function_copy, nogil=True, pipeline_class=KernelCompiler, **_KERNEL_OPTIONS, **jit_options
    )
    is_cached = _is_cacheable(args) and attach_cache(dispatcher, signature)
    if is_cached:
        return dispatcher.compile(signature), dispatcher
    with report_compilation(), global_compiler_lock, pause_garbage_collection():
        check_formulas(args)
        return dispatcher.compile(signature), dispatcher


def _compute_type_key(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return a key that determines `_infer_numba_type(args)`, and is faster to compute."""
    return type(args), *[
        (arg.dtype, arg.ndim, arg.flags.c_contiguous)
        if isinstance(arg, np.ndarray)
        else _compute_type_key(arg)
        if isinstance(arg, tuple)
        else type(arg)
        for arg in args
    ]


def _infer_numba_type(arg: Any) -> Any:
    """Return `numba.typeof(arg)`, without separate types for read-only and F-ordered arrays."""
    if isinstance(arg, np.ndarray):
        layout = "C" if arg.flags.c_contiguous else "A"
        return numba.types.Array(numba.from_dtype(arg.dtype), arg.ndim, layout)
    if isinstance(arg, tuple):
        tuple_class = type(specialize_formula(arg))
        item_types = list(map(_infer_numba_type, arg))
        if tuple_class is FormulaReference:
            return ReferenceTuple(item_types, tuple_class)
        tuple_type = numba.types.BaseTuple.from_types(item_types, tuple_class)
        is_mixed = isinstance(tuple_type, numba.types.NamedTuple)
        return AggregateTuple(item_types, tuple_class) if is_mixed else tuple_type
    return numba.typeof(arg)


def _get_defining_class(tuple_class: type) -> type:
    """Return the class that defines the methods of `tuple_class`: its `Formula`, or itself."""
    return getattr(tuple_class, "formula_class", tuple_class)


def _is_built_in(definition: Any) -> bool:
    """Return whether `definition` is `tuple`, or a class or function of fastgd."""
    return definition is tuple or definition.__module__.startswith("fastgd.")


def _is_cacheable(args: tuple[Any, ...]) -> bool:
    """Return whether `args` has no user-defined class whose code the cache key omits."""
    nested_tuples = [arg for arg in args if isinstance(arg, tuple)]
    return all(
        (_is_built_in(type(nested_tuple)) or _has_digest(nested_tuple))
        and _is_cacheable(nested_tuple)
        for nested_tuple in nested_tuples
    )


def _has_digest(named_tuple: Any) -> bool:
    """Return whether `named_tuple` is a user's formula whose class name identifies its code."""
    return getattr(specialize_formula(named_tuple), "_digest", None) is not None


def check_formulas(args: tuple[Any, ...]) -> None:
    """Raise TypeError if a user-defined loss or optimizer in `args` cannot be compiled."""
    for packed_formula in _walk_formulas(args):
        _check_methods(specialize_formula(packed_formula).__class__)


def _walk_formulas(args: tuple[Any, ...]) -> Iterator[Any]:
    """Yield each packed loss or optimizer in the nested tuples of `args`."""
    for arg in args:
        if isinstance(arg, tuple):
            yield from _walk_formulas(arg)
            if issubclass(_get_defining_class(type(arg)), Formula):
                yield arg


@functools.cache
def _check_methods(packed_class: Any) -> None:
    """Compile each user-defined method of `packed_class`, and raise TypeError on failure.

    Methods are compiled separately, because the same error inside a kernel produces a much longer
    message.
    """
    formula_class = packed_class.formula_class
    packed_type = _infer_numba_type(packed_class._make(0.0 for _ in packed_class._fields))
    for method_name in sorted(_METHOD_NAMES):
        function = getattr(formula_class, method_name, None)
        if function is None or _is_built_in(function):
            continue
        base_method = next(
            vars(base_class)[method_name]
            for base_class in reversed(formula_class.__mro__)
            if method_name in vars(base_class)
        )
        is_per_parameter = method_name in _PER_PARAMETER_METHODS
        if method_error := _find_method_error(function, base_method, packed_type, is_per_parameter):
            cause, line_number = method_error
            file_name = function.__code__.co_filename
            source_line = linecache.getline(file_name, line_number).strip()
            raise TypeError(
                f"{formula_class.__name__}.{method_name} cannot be compiled: {cause}\n"
                f'  File "{file_name}", line {line_number}\n    {source_line}\n'
                "It may use its annotated settings, arithmetic, if, min, max, math and NumPy's "
                "scalar functions, and must return numbers on every branch."
            )


def _find_method_error(
    function: Any, base_method: Any, packed_type: Any, is_per_parameter: bool
) -> tuple[str, int] | None:
    """Return the cause and line number of a compilation error in `function`, or None.

    Args:
        function: The user-defined method.
        base_method: The method that `function` overrides.
        packed_type: The Numba type of the first argument of `function`.
        is_per_parameter: Whether `function` is called once per scalar parameter.
    """
    code = function.__code__
    expected_spec = inspect.getfullargspec(base_method)
    if code.co_argcount != len(expected_spec.args) and not expected_spec.varargs:
        return f"it must take ({', '.join(expected_spec.args)})", code.co_firstlineno
    signature = packed_type, *[numba.float64] * (code.co_argcount - 1)
    try:
        compile_result = numba.njit(signature, **_KERNEL_OPTIONS)(function).overloads[signature]
    except NumbaError as error:
        line_number = getattr(error.loc, "line", None) or code.co_firstlineno
        return _summarize_numba_error(error), line_number
    if is_per_parameter and (reduction := find_scalar_reduction(compile_result)):
        reduction_name, line_number = reduction
        cause = (
            f"it receives one scalar parameter per call, so {reduction_name} cannot reduce them "
            "(declare `reductions` instead)"
        )
        return cause, line_number
    return_type = compile_result.signature.return_type
    item_types = return_type if isinstance(return_type, numba.types.BaseTuple) else [return_type]
    if all(
        isinstance(item_type, numba.types.Number | numba.types.Boolean) for item_type in item_types
    ):
        return None
    return f"it returns {return_type}, but must return numbers", code.co_firstlineno


def _summarize_numba_error(error: NumbaError) -> str:
    """Return the line of the message of `error` that states its cause."""
    message_lines = re.sub(_ANSI_COLOR_PATTERN, "", str(error)).splitlines()
    message_lines = [line.strip(" >") for line in message_lines if not line.startswith("Failed in")]
    cause, *detail_lines = filter(None, message_lines)
    return f"there is no compiled {detail_lines[0]}" if cause.startswith("No impl") else cause


class CachedKernel:
    """A kernel whose entry point is looked up by a key from the caller, not by argument types.

    Inferring the argument types can take longer than the kernel runs.
    """

    def __init__(self, wrapped_kernel: Any) -> None:
        self.function = wrapped_kernel.__wrapped__
        self.entry_points: dict[Hashable, Callable[..., Any]] = {}

    def call(self, signature_key: Hashable, *args: Any) -> Any:
        """Run the kernel on `args`, whose types must be constant for each `signature_key`."""
        entry_point = self.entry_points.get(signature_key)
        if entry_point is None:
            kernel_key = self.function, _compute_type_key(args)
            if kernel_key not in _COMPILED_KERNELS:
                _COMPILED_KERNELS.setdefault(kernel_key, compile_kernel(self.function, args))
            entry_point = self.entry_points[signature_key] = _COMPILED_KERNELS[kernel_key][0]
        return entry_point(*args)
