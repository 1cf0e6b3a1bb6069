"""Pruning the empty columns of a wide sparse matrix does not change the results."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import fastgd as fg

COLUMN_COUNT = 20_000
USED_COLUMN_INDICES = [5, 777, 19_999]


def embed_columns(X, column_indices=USED_COLUMN_INDICES):
    """Return a sparse matrix of `COLUMN_COUNT` columns that contains `X` at `column_indices`."""
    sparse_X = sp.csr_array(X)
    indices = np.take(column_indices, sparse_X.indices)
    return sp.csr_array((sparse_X.data, indices, sparse_X.indptr), (200, COLUMN_COUNT))


@pytest.mark.parametrize("optimizer", ["auto", fg.SGD(0.05)])
@pytest.mark.parametrize("class_count", [2, 3])
def test_result_path_and_epochs_include_pruned_columns(X, y, optimizer, class_count):
    labels = np.digitize(y, [-1, 1][: class_count - 1])
    recorded_epochs = []
    settings = {"loss": "logistic", "l2": 0.01, "optimizer": optimizer, "keep_path": True}
    validation = embed_columns(X) + embed_columns(X, [0, 1, 2]), labels
    result = fg.fit(
        embed_columns(X), labels, **settings, validation=validation, stop=recorded_epochs.append
    )
    expected = fg.fit(sp.csr_array(X), labels, **settings, validation=(X, labels))
    assert_allclose(result.path[:, [*USED_COLUMN_INDICES, COLUMN_COUNT]], expected.path, atol=1e-12)
    assert_allclose(result.validation_history, expected.validation_history)
    assert np.count_nonzero(result.coef) == expected.coef.size
    assert_allclose(recorded_epochs[-1].coef, result.coef)
    assert recorded_epochs[-1].gradient().shape == result.path[0].shape


def test_validation_accepts_dense_rows_when_columns_are_pruned(X, y):
    result = fg.fit(embed_columns(X), y, validation=(embed_columns(X)[:5].toarray(), y[:5]))
    residuals = result.predict(embed_columns(X)[:5]) - y[:5]
    assert result.validation_history[-1] == pytest.approx(np.mean(residuals**2) / 2)


def test_nonzero_initial_coefficient_of_empty_column_decays(X, y):
    coef = np.zeros(COLUMN_COUNT)
    coef[9] = 1
    settings = {"l2": 0.1, "batch_size": 200, "epochs": 3, "init": (coef, 0)}
    assert fg.fit(embed_columns(X), y, optimizer=fg.SGD(0.5), **settings).coef[9] == pytest.approx(
        0.95**3
    )


def test_pruned_fit_matches_reference(assert_matches_reference, X, y):
    result = assert_matches_reference(embed_columns(X), y, optimizer=fg.Momentum(), l2=0.01)
    assert result.coef.shape == (COLUMN_COUNT,)


def test_diverged_result_includes_pruned_columns(X, y):
    with pytest.raises(fg.DivergenceError) as error_info:
        fg.fit(embed_columns(X), y, optimizer=fg.SGD(50))
    assert error_info.value.result.coef.shape == (COLUMN_COUNT,)


def test_matrix_without_stored_entries_fits_only_intercept(y):
    result = fg.fit(sp.csr_array((200, COLUMN_COUNT)), y)
    assert not result.coef.any() and result.intercept == pytest.approx(y.mean())
