"""Detect the arrays of other libraries, and copy them to host memory."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
lazy import array_api_compat

from fastgd.device.namespace import Array, get_namespace, is_torch_tensor

_HOST_DLPACK_DEVICE_TYPES = (1, 3)  # CPU memory, and CPU memory that CUDA has pinned.
_HOST_COPY_CALLS = {
    "torch": "{}.detach().float().cpu().numpy()",
    "cupy": "{}.get()",
    "jax": 'numpy.asarray({}, "float32")',
}
_STANDARD_HOST_COPY_CALL = 'numpy.from_dlpack({}, device="cpu")'


def is_foreign_array(value: object) -> bool:
    """Return whether `value` is an array of an Array API library other than NumPy.

    An array that has DLPack but no namespace, such as TensorFlow's, is left to `np.asarray`.
    """
    return (
        not isinstance(value, np.ndarray)
        and hasattr(type(value), "device")
        and hasattr(value, "__dlpack_device__")
        and array_api_compat.is_array_api_obj(value)
    )


def is_device_array(value: Any) -> bool:
    """Return whether `value` is a foreign array whose memory or dtype NumPy cannot read."""
    if not is_foreign_array(value):
        return False
    try:
        if value.__dlpack_device__()[0] not in _HOST_DLPACK_DEVICE_TYPES:
            return True
        return np.asarray(detach_array(value)).dtype.kind not in "biufc"
    except BufferError, RuntimeError, TypeError, ValueError:
        return True


def detach_array(array: Array) -> Array:
    """Return a view of `array` whose operations PyTorch's autograd does not record."""
    return array.detach() if is_torch_tensor(array) else array


def get_array_library(array: Array) -> str:
    """Return the name of the package that defines `array`, such as "torch", "cupy" or "jax"."""
    if is_torch_tensor(array):
        return "torch"
    return type(array).__module__.partition(".")[0].replace("jaxlib", "jax")


def copy_to_host(value: Any) -> Any:
    """Return the foreign array `value` as a NumPy array. Any other `value` is returned unchanged.

    Memory that NumPy can read is not copied. bfloat16, which NumPy lacks, becomes float32.
    """
    if not is_foreign_array(value):
        return value
    array = detach_array(value)
    if "bfloat16" in str(array.dtype):
        xp = get_namespace(array)
        array = xp.astype(array, xp.float32)
    match get_array_library(array):
        case "torch":
            return array.numpy(force=True)
        case "cupy":
            return array.get()
        case "jax":
            return np.asarray(array)
    return np.from_dlpack(array, device="cpu")


def copy_to_device(host_array: np.ndarray, template: Array) -> Array:
    """Return `host_array` in the library and on the device of `template`, if it holds numbers.

    A 64-bit dtype that the device lacks is narrowed to 32 bits. Other arrays, and integers that
    would overflow, stay on the host.
    """
    dtype = host_array.dtype
    if dtype.kind not in "biuf":
        return host_array
    if dtype.itemsize == 8 and not supports_dtype(template, dtype.name):
        narrow_array = host_array.astype(f"{dtype.kind}4")
        if dtype.kind != "f" and not np.array_equal(narrow_array, host_array):
            return host_array
        host_array = narrow_array
    # PyTorch supports neither negative strides nor read-only memory.
    host_array = np.require(host_array, requirements=["C", "W"])
    return get_namespace(template).asarray(host_array, device=template.device)


def supports_dtype(template: Array, dtype_name: str) -> bool:
    """Return whether the device of `template` has `dtype_name`. In JAX, that is a setting."""
    namespace_info = get_namespace(template).__array_namespace_info__()
    return dtype_name in namespace_info.dtypes(device=template.device)


def copy_all_to_host(values: Sequence[Any]) -> list[Any]:
    """Return `values` with each of its float64 foreign arrays on the host, in one transfer.

    The arrays are writable, and 0-D arrays become scalars.
    """
    arrays = list(filter(is_foreign_array, values))
    if not arrays:
        return list(values)
    xp = get_namespace(arrays[0])
    flat_values = copy_to_host(xp.concat([xp.reshape(array, (-1,)) for array in arrays]))
    end_indices = np.cumsum([math.prod(array.shape) for array in arrays])
    flat_arrays = iter(np.split(np.require(flat_values, requirements="W"), end_indices[:-1]))
    return [
        next(flat_arrays).reshape(value.shape)[()] if is_foreign_array(value) else value
        for value in values
    ]


def describe_host_copy(array: Array, argument_name: str = "X") -> str:
    """Return the expression that copies `array`, named `argument_name`, to a NumPy array."""
    call = _HOST_COPY_CALLS.get(get_array_library(array), _STANDARD_HOST_COPY_CALL)
    if "bfloat16" not in str(array.dtype):
        call = call.replace(".float()", "").replace(', "float32"', "")
    return call.format(argument_name)


def describe_device(array: Array) -> str:
    """Return the device and dtype of `array`, for error messages."""
    return f"{array.device} with dtype {array.dtype}"
