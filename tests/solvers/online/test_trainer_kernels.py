"""A `Trainer`'s kernels are shared by losses, optimizers and storages, and skip one-hot zeros."""

import numpy as np
import pytest

import fastgd as fg
from fastgd.jit import dispatch
from tests.streams import fit_in_chunks, make_wide_sparse


@pytest.mark.parametrize("storage", [np.array, make_wide_sparse])
@pytest.mark.parametrize("optimizers", [("auto", "auto"), (fg.Adam(), fg.RMSProp())], ids=str)
def test_new_loss_optimizer_and_dtype_add_no_kernel(X, c, storage, optimizers):
    fg.Trainer("logistic", optimizer=optimizers[0]).partial_fit(storage(X), c)
    kernel_count = len(dispatch._COMPILED_KERNELS)
    trainer = fg.Trainer("squared_hinge", optimizer=optimizers[1])
    trainer.partial_fit(storage(X).astype(np.float32), c)
    assert len(dispatch._COMPILED_KERNELS) == kernel_count


def test_least_squares_is_exact_on_one_hot_rows_and_dense_rows():
    rng = np.random.default_rng(0)
    X = np.c_[np.eye(80)[rng.integers(0, 80, 1000)], rng.normal(1e4, 1, 1000)]
    X[500::50, :80] = rng.normal(size=(10, 80))
    y = X @ rng.normal(size=81) + rng.normal(size=1000)
    weights = rng.random(1000)
    result = fit_in_chunks(fg.Trainer(l2=1e-3), X, y, 70, sample_weight=weights).result
    expected = fg.fit(X, y, l2=1e-3, sample_weight=weights)
    np.testing.assert_allclose(result.coef, expected.coef, atol=1e-6)
