"""Operations on tuples whose length is a compile-time constant."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from fastgd.jit.dispatch import INLINE_OPTIONS


def map_over_tuples(function: Callable[..., Any]) -> Any:
    """Return an intrinsic that computes `tuple(map(function, *tuples))` in compiled code."""

    @intrinsic
    def apply_function(typing_context: Any, *tuple_types: Any) -> Any:
        function_type = typing_context.resolve_value_type(function)
        item_signatures = [
            function_type.get_call_type(typing_context, item_types, {})
            for item_types in zip(*tuple_types, strict=True)
        ]
        return_type = types.Tuple([signature.return_type for signature in item_signatures])

        def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            tuples = cgutils.unpack_tuple(builder, args[0])
            results = []
            for index, item_signature in enumerate(item_signatures):
                items = [builder.extract_value(llvm_tuple, index) for llvm_tuple in tuples]
                results.append(context.get_function(function_type, item_signature)(builder, items))
            return context.make_tuple(builder, return_type, results)

        return return_type(types.StarArgTuple.from_types(tuple_types)), emit_code

    return apply_function


_map_float = map_over_tuples(float)


def convert_to_floats(numbers: Any) -> tuple[float, ...]:
    """Return a number, or a tuple of numbers, as a tuple of floats. Requires a compiled caller."""
    raise NotImplementedError


@overload(convert_to_floats, jit_options=INLINE_OPTIONS, strict=False)
def _select_conversion(numbers: Any) -> Any:
    if isinstance(numbers, types.BaseTuple):
        return lambda numbers: _map_float(numbers)
    return lambda numbers: (float(numbers),)
