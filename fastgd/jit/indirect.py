"""Call a formula's compiled code through a function pointer.

A kernel that receives a loss or an optimizer directly is compiled again for each of them. A kernel
that receives the address of that formula's code is compiled once, so that compile times add and do
not multiply. The call costs a few nanoseconds, so it suits work on a batch and not on one row.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastgd.jit.dispatch import compile_current_version, specialize_formula
from fastgd.jit.tuple_models import FormulaReference

# The address of each compiled function, and the dispatcher that keeps its code loaded.
_addresses: dict[tuple[Any, ...], tuple[int, Any]] = {}


def get_function_pointer(
    function: Callable[..., float],
    packed_formula: Any,
    example_args: tuple[Any, ...],
    variant_key: Hashable = None,
) -> tuple[int, np.ndarray]:
    """Return the `address` and `settings` with which `call_indirectly` calls `function`.

    Args:
        function: Takes a `FormulaReference` and the call's arguments, and returns a float.
        packed_formula: The formula that `function` receives.
        example_args: Arguments with exactly the types of those of the call.
        variant_key: Distinguishes the types of `example_args` among the calls of `function`.
    """
    formula = specialize_formula(packed_formula)
    cache_key = function, type(formula), variant_key
    if cache_key not in _addresses:
        arguments = FormulaReference(packed_formula), *example_args
        dispatcher: Any = compile_current_version(function, arguments, no_cpython_wrapper=True)[1]
        [compile_result] = dispatcher.overloads.values()
        symbol_name = compile_result.fndesc.llvm_func_name
        address = compile_result.library.get_pointer_to_function(symbol_name)
        _addresses.setdefault(cache_key, (address, dispatcher))
    return _addresses[cache_key][0], np.array(formula, float)


@intrinsic
def call_indirectly(_: Any, address: Any, settings: Any, args: Any) -> Any:
    """Return the result of the function at `address` for `settings` and the tuple `args`."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        argument_types = types.voidptr, *args
        function_type = context.call_conv.get_function_type(types.float64, argument_types)
        function = builder.inttoptr(values[0], function_type.as_pointer())
        settings_data = context.make_array(settings)(context, builder, values[1]).data
        arguments = (
            builder.bitcast(settings_data, cgutils.voidptr_t),
            *cgutils.unpack_tuple(builder, values[2]),
        )
        status, result = context.call_conv.call_function(
            builder, function, types.float64, argument_types, arguments
        )
        with cgutils.if_unlikely(builder, status.is_error):
            context.call_conv.return_status_propagate(builder, status)
        return result

    return types.float64(types.intp, settings, args), emit_code
