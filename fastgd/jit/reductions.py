"""Find NumPy reductions of a scalar in compiled code, where Numba returns the scalar itself."""

from typing import Any

import numpy as np
from numba import types

from fastgd.jit.captures import find_dispatchers, is_user_function

_REDUCTIONS = (
    *(np.sum, np.prod, np.mean, np.average, np.median, np.std, np.var, np.ptp, np.linalg.norm),
    *(np.min, np.max, np.amin, np.amax, np.argmin, np.argmax, np.percentile, np.quantile),
    *(np.nansum, np.nanprod, np.nanmean, np.nanmedian, np.nanstd, np.nanvar, np.nanmin, np.nanmax),
    *(np.any, np.all, np.count_nonzero, np.cumsum, np.cumprod, np.size),
)


def find_scalar_reduction(compile_result: Any) -> tuple[str, int] | None:
    """Return the first NumPy reduction of a scalar in `compile_result`, or None.

    The result contains the reduction's name, and the number of the line that calls either the
    reduction or a helper function that contains it.
    """
    type_annotation = compile_result.type_annotation
    # Code that was loaded from Numba's disk cache has no types.
    for call_expression, signature in getattr(type_annotation, "calltypes", {}).items():
        if getattr(call_expression, "op", None) != "call" or not signature.args:
            continue
        callee_type = type_annotation.typemap[call_expression.func.name]
        callee = getattr(callee_type, "dispatcher", getattr(callee_type, "typing_key", None))
        if any(callee is reduction for reduction in _REDUCTIONS):
            if isinstance(signature.args[0], types.Number | types.Boolean):
                return f"np.{callee.__name__}", call_expression.loc.line  # type: ignore[union-attr]
        elif is_user_function(getattr(callee, "py_func", callee)):
            for dispatcher in find_dispatchers(callee):
                callee_compile_result = dispatcher.overloads.get(signature.args)
                if callee_compile_result and (
                    reduction := find_scalar_reduction(callee_compile_result)
                ):
                    return reduction[0], call_expression.loc.line
    return None
