"""Each storage format of `DesignMatrix` matches NumPy on a dense copy."""

from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from fastgd.data.block import NO_OFFSET, Block
from fastgd.data.matrix import DesignMatrix
from fastgd.data.schema import Encoding, Schema
from fastgd.data.statistics import compute_moments

ROW_INDICES = np.arange(3, 700, 2, dtype=np.uint32)
ROW_COUNT = len(ROW_INDICES)
CENTER = np.array([1000.0, 0, 0, 0, 0, -1, 0, 0])
SCALE = np.array([2.0, 1, 0.5, 3, 1, 1, 0, 0])


@pytest.fixture
def values():
    rng = np.random.default_rng(0)
    return rng.normal(size=(700, 5)) * (rng.random((700, 5)) < 0.4) + CENTER[:5]


@pytest.fixture(params=[np.asarray, np.asfortranarray, sp.csr_array])
def design(request, values):
    return DesignMatrix.from_values(request.param(values), ROW_INDICES, CENTER)


@pytest.fixture
def reference(values):
    """The centered and padded array that `design` represents."""
    return np.pad(values, [(0, 0), (0, 3)])[ROW_INDICES] - CENTER


@pytest.mark.parametrize("output_shape", [(), (3,)])
def test_matvec_and_rmatvec_match_numpy(design, reference, output_shape):
    rng = np.random.default_rng(1)
    w = rng.normal(size=(8, *output_shape))
    v = rng.normal(size=(ROW_COUNT, *output_shape))
    assert_allclose(design.matvec(w), reference @ w, atol=1e-9)
    assert_allclose(design.rmatvec(v), reference.T @ v, atol=1e-9)


@pytest.mark.parametrize("column_indices", [None, np.array([0, 3, 5])])
def test_gram_and_to_dense_match_numpy(design, reference, column_indices):
    weights = np.linspace(1, 2, ROW_COUNT)
    Z = (reference * SCALE)[:, slice(6) if column_indices is None else column_indices]
    assert_allclose(design.to_dense(SCALE, column_indices), Z, atol=1e-12)
    assert_allclose(design.gram(weights, SCALE, column_indices), Z.T * weights @ Z, atol=1e-9)


def test_rmatvec_stacked_and_take_columns_match_numpy(design, reference):
    V = np.random.default_rng(1).normal(size=(ROW_COUNT, 16))
    assert_allclose(design.rmatvec_stacked(V), reference.T @ V, atol=1e-9)
    submatrix = sp.csr_array(design.take_columns(np.array([1, 3]))).toarray()
    assert np.array_equal(submatrix, reference[:, [1, 3]])


def test_gram_of_wide_matrix_matches_numpy():
    X = np.random.default_rng(0).normal(size=(700, 55))
    design = DesignMatrix.from_values(X, ROW_INDICES, np.r_[np.zeros(55), -1])
    Z = np.c_[X[ROW_INDICES], np.ones(ROW_COUNT)]
    assert_allclose(design.gram(np.ones(ROW_COUNT), np.ones(56)), Z.T @ Z, atol=1e-9)


def test_squared_norms_match_numpy(design, reference):
    scale = SCALE * (CENTER <= 0)
    assert_allclose(design.compute_squared_norms(scale), ((reference * scale) ** 2).sum(axis=1))


@pytest.mark.parametrize("is_row_major", [False, True])
@pytest.mark.parametrize(
    "row_indices", [ROW_INDICES, np.arange(700, dtype=np.uint32)], ids=["subset", "all"]
)
def test_coded_matrix_matches_one_hot_dense_matrix(monkeypatch, is_row_major, row_indices):
    monkeypatch.setattr("fastgd.data.matrix._CONTINGENCY_BATCH_ROW_COUNT", 300)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"g": rng.choice(list("abc"), 700), "x": rng.normal(50, 1, 700)})
    table = table.assign(h=rng.choice(list("uv"), 700), one="same", z=rng.normal(size=700))
    schema = Schema.from_table(
        table, Encoding(crosses=(("g", "h"), ("x", "h"), ("x", "z"), ("one", "x")))
    )
    coded_X = schema.encode_codes(table, is_row_major)
    dense_X = schema.encode(table)
    assert coded_X.nbytes == 700 * (3 * 8 + 6 * 4)
    assert_allclose(coded_X.toarray(), dense_X)

    center = np.zeros(24)
    center[[3, 6, schema.feature_count]] = 50, 1, -1
    scale = np.linspace(1, 2, 24)
    scale[schema.feature_count :] = np.arange(6) == 0
    coded = DesignMatrix.from_values(coded_X, row_indices, center)
    dense = DesignMatrix.from_values(dense_X, row_indices, center)
    for w in rng.normal(size=24), rng.normal(size=(24, 3)):
        scores = coded.matvec(w)
        assert_allclose(scores, dense.matvec(w))
        assert_allclose(coded.rmatvec(scores), dense.rmatvec(scores), atol=1e-6)
        assert_allclose(coded_X @ w[: schema.feature_count], dense_X @ w[: schema.feature_count])
    V = rng.normal(size=(len(row_indices), 16))
    assert_allclose(coded.rmatvec_stacked(V), dense.rmatvec_stacked(V), atol=1e-6)
    feature_indices = np.array([1, 2, 3, 9, 15])
    assert_allclose(
        coded.take_columns(feature_indices).toarray(), dense.take_columns(feature_indices)
    )
    assert_allclose(
        coded.compute_squared_norms(scale * (center <= 0)),
        dense.compute_squared_norms(scale * (center <= 0)),
    )
    weights = np.linspace(1, 2, len(row_indices))
    for column_indices in None, np.append(feature_indices, schema.feature_count):
        expected = dense.gram(weights, scale, column_indices)
        assert_allclose(coded.gram(weights, scale, column_indices), expected, atol=1e-6)
        expected = dense.to_dense(scale, column_indices)
        assert_allclose(coded.to_dense(scale, column_indices), expected, atol=1e-9)

    block = Block(None, np.zeros((700, 1)), np.arange(700.0) % 3, NO_OFFSET, row_indices)
    actual_moments = astuple(compute_moments(coded_X, block))[1:]
    expected_moments = astuple(compute_moments(dense_X, block))[1:]
    assert_allclose(actual_moments, expected_moments, atol=1e-9)
