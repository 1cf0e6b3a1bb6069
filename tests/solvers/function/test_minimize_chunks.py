"""`minimize` with a re-iterable of chunks as `data`."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import fastgd as fg

SPLIT_INDICES = [3, 3, 10, 75, 139]  # Includes an empty chunk, and chunks smaller than a batch.


class BufferedChunks:
    """Yields each chunk in the same buffer, as a reader of a file may."""

    def __init__(self, *arrays):
        self.arrays = arrays

    def __iter__(self):
        buffers = [np.empty_like(array) for array in self.arrays]
        for row_indices in np.split(np.arange(len(buffers[0])), SPLIT_INDICES):
            for buffer, array in zip(buffers, self.arrays, strict=True):
                buffer[: len(row_indices)] = array[row_indices]
            yield [buffer[: len(row_indices)] for buffer in buffers]


def evaluate_least_squares(w, X, y):
    residuals = X @ w - y
    return np.mean(residuals**2) / 2, X.T @ residuals / len(y)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": fg.Adam(fg.schedules.Cosine(0.1)), "keep_path": "updates"},
        {"optimizer": fg.Adam(), "batch_size": None},
        {"batch_size": None, "l2": 0.1, "bounds": (0, None)},
    ],
)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_sequential_chunks_match_arrays(X, y, settings, is_sparse):
    chunks = BufferedChunks(X, y)
    if is_sparse:
        chunks = [[sp.csr_array(X_chunk), y_chunk.copy()] for X_chunk, y_chunk in chunks]
    actual, expected = (
        fg.minimize(
            evaluate_least_squares,
            np.zeros(3),
            True,
            data=data,
            validation=data,
            epochs=5,
            order="sequential",
            **settings,
        )
        for data in (chunks, (X, y))
    )
    assert_allclose(actual.x, expected.x, atol=1e-7)
    assert actual.fun == pytest.approx(expected.fun)
    assert actual.validation_history[-1] == pytest.approx(expected.validation_history[-1])
    if "keep_path" in settings:
        assert_allclose(actual.path, expected.path, atol=1e-12)


def test_shuffled_epoch_visits_each_training_row_once():
    settings = {"optimizer": fg.SGD(1), "batch_size": 1, "epochs": 2, "validation": 0.25}
    result = fg.minimize(
        lambda x, rows: (-x @ rows.mean(0), -rows.mean(0)),
        np.zeros(200),
        True,
        data=BufferedChunks(np.eye(200)),
        **settings,
    )
    assert set(result.x) == {0, 2} and 30 < (result.x == 0).sum() < 70
    assert (result.validation_history == 0).all()


def test_automatic_rate_fits_chunks(X, y):
    result = fg.minimize(evaluate_least_squares, np.zeros(3), True, data=BufferedChunks(X, y))
    assert result.fun < 1.05 * np.linalg.lstsq(X, y)[1][0] / 400


@pytest.mark.parametrize("batch_size", [8, None])
def test_inconsistent_chunks_are_rejected(X, y, batch_size):
    class ShrinkingChunks:
        row_count = 200

        def __iter__(self):
            self.row_count -= 1
            yield X[: self.row_count], y[: self.row_count]

    class ShuffledChunks:
        rng = np.random.default_rng(0)

        def __iter__(self):
            yield self.rng.permutation(X), y

    for settings, error_type, message_pattern in [
        ({"data": iter([(X, y)])}, TypeError, "only once"),
        ({"data": [(X, y), (X[:, :2], y)]}, ValueError, "rows of shapes.*from row 200"),
        ({"data": [(X, y), (X, y[1:])]}, ValueError, "chunk 1 of data"),
        ({"data": [(X[:0], y[:0])]}, ValueError, "no rows"),
        ({"data": ShrinkingChunks()}, ValueError, "same rows each time"),
        ({"data": ShuffledChunks(), "validation": 0.2}, ValueError, "same order"),
    ]:
        with pytest.raises(error_type, match=message_pattern):
            fg.minimize(
                evaluate_least_squares, np.zeros(3), True, batch_size=batch_size, **settings
            )
