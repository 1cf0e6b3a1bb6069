"""Array views that, in compiled code, skip reference counting, which would cost more than a step.

The caller must keep the underlying array alive for as long as it uses a view.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

INLINE_OPTIONS = {"forceinline": True}


def view_as_shape(array: np.ndarray, start_index: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return a view with `shape` into the contiguous vector `array`, from `start_index`.

    The view must fit in `array`. Compiled code accepts a C-contiguous `array` of any shape.
    """
    return array[start_index : start_index + math.prod(shape)].reshape(shape)


def borrow_arrays(arrays: Any) -> Any:
    """Return views without reference counting of a contiguous array, or of a tuple of them."""
    return arrays


@intrinsic
def _make_borrowed_view(typing_context: Any, array: Any, start_index: Any, shape: Any) -> Any:
    """Return a C-ordered view with `shape` into `array` at `start_index`, without a meminfo."""
    view_type = types.Array(array.dtype, len(shape), "C")

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array_value, start_value, shape_value = arguments
        source_array = context.make_array(array)(context, builder, array_value)
        view_array = context.make_array(view_type)(context, builder)
        axis_lengths = cgutils.unpack_tuple(builder, shape_value)
        strides = [source_array.itemsize]
        for axis_length in reversed(axis_lengths[1:]):
            strides.insert(0, builder.mul(strides[0], axis_length))
        context.populate_array(
            view_array,
            data=builder.gep(source_array.data, [start_value]),
            shape=axis_lengths,
            strides=strides,
            itemsize=source_array.itemsize,
            meminfo=None,
        )
        return view_array._getvalue()

    return view_type(array, types.intp, types.UniTuple(types.intp, len(shape))), generate_code


@overload(view_as_shape, jit_options=INLINE_OPTIONS, strict=False)
def _compile_view_as_shape(array: Any, start_index: Any, shape: Any) -> Any:
    return lambda array, start_index, shape: _make_borrowed_view(array, start_index, shape)


@overload(borrow_arrays, jit_options=INLINE_OPTIONS, strict=False)
def _compile_borrow_arrays(arrays: Any) -> Any:
    if isinstance(arrays, types.Array):
        return lambda arrays: _make_borrowed_view(arrays, 0, arrays.shape)
    if len(arrays):
        return lambda arrays: (borrow_arrays(arrays[0]), *borrow_arrays(arrays[1:]))
    return lambda arrays: ()
