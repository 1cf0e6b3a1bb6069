"""The errors for features and allocations that a device does not support."""

from fastgd.device.namespace import Array
from fastgd.device.transfer import describe_device, describe_host_copy, is_device_array


class UnsupportedOnDeviceError(TypeError, ValueError):
    """A feature needs an array in host memory. Either the array or the setting can be changed."""


def make_unsupported_error(
    feature_name: str, array: Array, argument_name: str = "X"
) -> UnsupportedOnDeviceError:
    """Return the error for using `feature_name` with `array`, the argument `argument_name`."""
    return UnsupportedOnDeviceError(
        f"{feature_name} is not supported on a device, and {argument_name} is on "
        f"{describe_device(array)}. Copy it to the host with "
        f"{describe_host_copy(array, argument_name)}"
    )


def reject_device_array(value: object, feature_name: str, argument_name: str = "X") -> None:
    """Raise the error of `make_unsupported_error` if `value` is an array on a device."""
    if is_device_array(value):
        raise make_unsupported_error(feature_name, value, argument_name)


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` reports a failed allocation. The libraries have no common class."""
    message = str(error).lower()
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError)
        and any(text in message for text in ("out of memory", "allocate memory", "alloc_failed"))
    )


def make_memory_error(X: Array) -> MemoryError:
    """Return the error for running out of memory on the device of `X`."""
    return MemoryError(
        f"out of memory on the device of X, {describe_device(X)}. fastgd needs up to a quarter of "
        "the size of X, in addition to the model's state and any predictions. Free device memory, "
        f"or copy X to the host with {describe_host_copy(X)}"
    )
