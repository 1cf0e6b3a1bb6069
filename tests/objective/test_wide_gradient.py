"""Column shards of a wide sparse gradient give the bits of row shards."""

import numpy as np
import pytest
import scipy

import fastgd as fg
from fastgd.objective import problem, wide_gradient


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("has_intercept", [True, False])
def test_column_shards_change_no_bit(assert_same, monkeypatch, class_count, has_intercept):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((301, 900), density=0.05, format="csr", rng=rng)
    y = rng.integers(class_count, size=301)
    settings = {"l2": 0.01, "solver": "lbfgs", "intercept": has_intercept, "validation": 0.1}
    settings["sample_weight"] = np.arange(301) % 3
    thread_counts = set()

    def record_thread_count(block, loss, w, thread_count):
        thread_counts.add(thread_count)
        return wide_gradient.sum_gradient_by_columns(block, loss, w, thread_count)

    monkeypatch.setattr(wide_gradient, "MIN_PARALLEL_COST", 1)
    monkeypatch.setattr(problem, "sum_gradient_by_columns", record_thread_count)
    expected = fg.fit(X, y, "logistic", threads=1, **settings)
    for thread_count in 4, 7:
        assert_same(fg.fit(X, y, "logistic", threads=thread_count, **settings), expected, 0)
    assert thread_counts == {4, 7}
