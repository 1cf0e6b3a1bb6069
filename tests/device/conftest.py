import array_api_strict as xp
import pytest

from fastgd.device import matrix

_ARRAY_CLASS = type(xp.asarray(0))
_HOST_READ_METHOD_NAMES = ("__dlpack__", "__float__", "__int__", "__bool__", "__index__")


@pytest.fixture
def small_slices(monkeypatch):
    """Divide the test data into several slices, as a large X would be."""
    monkeypatch.setattr(matrix, "_MIN_SLICE_BYTES", 2**16)


@pytest.fixture
def transfer_sizes(monkeypatch):
    """The element count of each device array that is read on the host, in order."""
    sizes = []

    def record_calls(method):
        def call_method(array, *args, **kwargs):
            sizes.append(array.size)
            return method(array, *args, **kwargs)

        return call_method

    for method_name in _HOST_READ_METHOD_NAMES:
        method = getattr(_ARRAY_CLASS, method_name)
        monkeypatch.setattr(_ARRAY_CLASS, method_name, record_calls(method))
    return sizes
