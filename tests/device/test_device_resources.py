"""The transfers and the memory of fits on a device."""

import tracemalloc

import numpy as np
import pytest

import fastgd as fg
from fastgd.device.matrix import DeviceMatrix
from fastgd.objective.device_slice import DeviceSlice
from tests.devices import generate_data, to_device

_SETUP_TRANSFER_COUNT = 8  # The labels, and the passes over samples, which `passes` omits.


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
@pytest.mark.parametrize("target_name", ["binary", "class"])
def test_pass_makes_one_transfer_of_model_size(target_name, solver, transfer_sizes):
    X, rows = generate_data(6000)
    result = fg.fit(to_device(X), rows[target_name], "logistic", l2=1e-3, solver=solver)
    assert len(transfer_sizes) <= result.passes + _SETUP_TRANSFER_COUNT
    assert max(transfer_sizes) < 1000


@pytest.mark.parametrize("optimizer", [fg.Adam(0.01), fg.Polyak(0.001)], ids=repr)
def test_mini_batch_steps_make_no_transfer(optimizer, transfer_sizes):
    X, rows = generate_data()
    transfer_counts = []
    for batch_size in (50, 500):
        transfer_sizes.clear()
        settings = {"batch_size": batch_size, "epochs": 2, "l1": 1e-3, "clip_norm": 1.0}
        fg.fit(to_device(X), rows["class"], "logistic", optimizer=optimizer, **settings)
        transfer_counts.append(len(transfer_sizes))
    assert transfer_counts[0] == transfer_counts[1] < 12


@pytest.mark.parametrize(
    "settings",
    [
        {"solver": "newton"},
        {"solver": "lbfgs"},
        {"optimizer": fg.Adam(1e-5), "batch_size": 20_000, "epochs": 1},
    ],
    ids=["newton", "lbfgs", "adam"],
)
def test_extra_memory_is_below_quarter_of_X(settings):
    X, rows = generate_data(40_000, 120)
    X = to_device(X.astype(np.float32))

    def fit_model():
        fg.fit(X, rows["binary"], "logistic", l2=1e-3, **settings)

    fit_model()  # Compilation and imports also allocate.
    tracemalloc.start()
    try:
        fit_model()
        peak_bytes = tracemalloc.get_traced_memory()[1]  # It includes the host's arrays.
    finally:
        tracemalloc.stop()
    assert peak_bytes < X.size * np.dtype(np.float32).itemsize / 4


def limit_slice_rows(monkeypatch, max_row_count):
    """Make the allocation for a slice of more than `max_row_count` rows fail."""
    initialize_slice = DeviceSlice.__init__

    def check_allocation(self, arrays, rows, *args):
        if rows.shape[0] > max_row_count:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        initialize_slice(self, arrays, rows, *args)

    monkeypatch.setattr(DeviceSlice, "__init__", check_allocation)


def test_failed_allocation_is_retried_with_smaller_slices(monkeypatch):
    X, rows = generate_data(6000)
    matrix = DeviceMatrix(to_device(X))
    matrix.slice_bytes = 2**30
    limit_slice_rows(monkeypatch, 5000)
    result = fg.fit(matrix, rows["real"])
    assert result.objective == pytest.approx(fg.fit(X, rows["real"]).objective)


def test_exhausted_memory_raises_memory_error(monkeypatch):
    X, rows = generate_data()
    limit_slice_rows(monkeypatch, 0)
    with pytest.raises(MemoryError, match=r"out of memory on the device of X.*from_dlpack"):
        fg.fit(to_device(X), rows["real"])
