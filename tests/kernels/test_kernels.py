"""Each kernel, on shapes that are not multiples of the vector width, tile size or batch size.

CI runs this file again with Numba's bounds checks enabled.
"""

import numpy as np
import pytest
import scipy.sparse as sp

import fastgd as fg
from fastgd.kernels.orders import draw_orders, gather_rows

SHAPES = [(1, 1), (2, 7), (5, 8), (31, 9), (67, 33), (35, 257)]


def make_problem(row_count, column_count, target_count=1, is_sparse=False):
    """Return `X`, `y`, and keywords of `fit` that include sample weights and offsets."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, column_count)) / column_count**0.5
    if is_sparse:  # The last row is empty, and every other row has an entry in the last column.
        X[:, :-1] *= rng.random((row_count, column_count - 1)) < 0.3
        X[1:][-1:] = 0
    y = rng.standard_normal((row_count, target_count))
    fit_options = {
        "sample_weight": rng.integers(1, 4, row_count),
        "offset": y / 3,
        "l2": 0.1,
        "epochs": 3,
    }
    return sp.csr_array(X) if is_sparse else X, y, fit_options


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("batch_size", [1, 3, 65, None])
@pytest.mark.parametrize("target_count", [1, 3, 9])
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("settings", [{}, {"average": 2}, {"l1": 0.01}, {"standardize": True}])
def test_sgd_steps_match_reference(
    assert_matches_reference, shape, batch_size, target_count, is_sparse, settings
):
    X, y, fit_options = make_problem(*shape, target_count, is_sparse)
    assert_matches_reference(
        X, y, optimizer=fg.SGD(0.005), batch_size=batch_size, **fit_options, **settings
    )


@pytest.mark.parametrize("shape", SHAPES[3:])
@pytest.mark.parametrize("class_count", [3, 9])
def test_softmax_steps_match_reference(assert_matches_reference, shape, class_count):
    X, y, _ = make_problem(*shape)
    labels = np.arange(len(y)) % class_count
    assert_matches_reference(
        X, labels, loss="logistic", optimizer=fg.SGD(0.1), batch_size=5, epochs=3
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize(
    "convert_storage",
    [
        np.asfortranarray,
        lambda X: np.repeat(X, 2, axis=1)[:, ::2],
        lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
        lambda X: np.broadcast_to(X, X.shape),
        lambda X: X.astype(np.float32),
        lambda X: X.astype(np.int8),
    ],
    ids=["F order", "strided", "reversed", "read-only", "float32", "int8"],
)
def test_model_is_independent_of_layout_and_dtype(assert_same, shape, batch_size, convert_storage):
    X, y, fit_options = make_problem(*shape)
    X = np.round(3 * X / abs(X).max())
    settings = {"optimizer": fg.SGD(1e-3), "batch_size": batch_size, **fit_options}
    assert_same(fg.fit(convert_storage(X), y, **settings), fg.fit(X, y, **settings), 1e-12)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_automatic_rate_matches_reference(assert_matches_reference, shape, is_sparse):
    X, y, fit_options = make_problem(*shape, is_sparse=is_sparse)
    assert_matches_reference(X, y, optimizer=fg.SGD(), batch_size=3, **fit_options)


def test_full_batch_steps_match_reference(assert_matches_reference):
    X, y, fit_options = make_problem(10_001, 130)
    assert_matches_reference(
        X, y, optimizer=fg.SGD(0.5), batch_size=None, average=1, l1=1e-4, **fit_options
    )


@pytest.mark.parametrize("shape", SHAPES[1:])
def test_gather_rows_matches_numpy_indexing(shape):
    X = np.asfortranarray(make_problem(*shape)[0])
    row_indices = np.arange(len(X), dtype=np.uint32)[::-2].copy()
    out = np.empty((len(row_indices), shape[1]))
    gather_rows(X, row_indices, out)
    np.testing.assert_array_equal(out, X[row_indices])


def sample_orders(row_indices, draw_count, first_draw_index=0, with_replacement=False):
    out = np.empty((draw_count, len(row_indices)), np.uint32)
    draw_orders(
        np.array(row_indices, np.uint32), np.uint64(7), first_draw_index, with_replacement, out
    )
    return out


@pytest.mark.parametrize(("with_replacement", "distinct_count"), [(False, 6), (True, 27)])
def test_orders_are_uniformly_distributed(with_replacement, distinct_count):
    distinct_orders, counts = np.unique(
        sample_orders([2, 5, 9], 54_000, with_replacement=with_replacement),
        axis=0,
        return_counts=True,
    )
    assert set(distinct_orders.ravel()) == {2, 5, 9}
    np.testing.assert_allclose(counts, np.full(distinct_count, 54_000 / distinct_count), rtol=0.1)


def test_order_depends_only_on_seed_and_draw_index():
    np.testing.assert_array_equal(
        sample_orders(range(50), 2, first_draw_index=3), sample_orders(range(50), 5)[3:]
    )
