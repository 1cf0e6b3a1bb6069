"""Prediction runs no compiled kernel, and its fast paths match the general path."""

import collections
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import fastgd as fg
from fastgd.jit import dispatch


def test_loading_and_predicting_run_no_kernel(tmp_path, X, c):
    table = pd.DataFrame({"a": X[:, 0], "sign": np.where(X[:, 1] > 0, "+", "-")})
    fitted_model = fg.fit(table, c, "logistic", l2=0.01)
    fitted_model.save(tmp_path / "model")
    executed_files = set()
    sys.setprofile(lambda frame, *event: executed_files.add(frame.f_code.co_filename))
    try:
        model = fg.load(tmp_path / "model")
        probabilities = [
            model.predict_proba(data) for data in (table, table[:1], X, sp.csr_array(X))
        ]
    finally:
        sys.setprofile(None)
    assert fg.result.__file__ in executed_files
    assert dispatch.__file__ not in executed_files
    assert_allclose(probabilities[0], fitted_model.predict_proba(table))


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_large_low_precision_input_is_scored_in_float64(X, y, dtype):
    result = fg.fit(X, y)
    large_X = (1000 * np.tile(X, (1001, 1))).astype(dtype)
    assert_allclose(result.predict(large_X), result.predict(large_X.astype(float)), rtol=1e-11)


@pytest.mark.parametrize("container", [np.array, sp.csr_array, pd.DataFrame])
@pytest.mark.parametrize("row_count", [1, 5])
def test_predict_raises_for_nan(X, y, container, row_count):
    result = fg.fit(X, y)
    X[row_count - 1, 2] = np.nan
    with pytest.raises(ValueError, match=f"NaN.* at row {row_count - 1}"):
        result.predict(container(X[:row_count]))


def test_predict_raises_for_out_of_range_sparse_index(X, y):
    row = sp.csr_array(X[:1])
    row.indices[1] = 3
    with pytest.raises(ValueError, match="damaged CSR"):
        fg.fit(X, y).predict(row)


def test_sequence_of_rows_is_not_interpreted_as_chunks(X, y):
    result = fg.fit(X, y)
    np.testing.assert_array_equal(result.predict(collections.deque(X)), result.predict(X))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("row_count", [1, 200_000])
def test_predict_raises_for_infinity_without_a_warning(row_count):
    result = fg.fit([[0.0, 1], [1, 0], [0, 0]], [1, 1, 0])
    with pytest.raises(ValueError, match="infinity at row 0"):
        result.predict(np.tile(np.float32([np.inf, -np.inf]), (row_count, 1)))
