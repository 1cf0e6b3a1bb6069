"""Optimizers against peers that perform the same steps."""

import functools

import numba
import numpy as np
import pytest
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from sklearn.linear_model import SGDClassifier, SGDRegressor

import fastgd as fg
from bench import data
from bench.harness import format_id, select_size

EPOCH_COUNT = 5
L2 = 1e-4
PREFETCH_DISTANCE = 16  # In rows.
CACHE_LINE_BYTES = 64


def compute_objective(X, y, loss, coef, intercept):
    coef = np.asarray(coef, float).ravel()
    z = X @ coef.astype(X.dtype) + np.asarray(intercept, float).item()
    losses = np.logaddexp(0, z) - y * z if loss == "logistic" else (z - y) ** 2 / 2
    return losses.mean() + L2 / 2 * coef @ coef


def compare_sgd(comparison, X, y, loss, learning_rate, data_bytes):
    settings = {"optimizer": fg.SGD(learning_rate), "batch_size": 1, "epochs": EPOCH_COUNT}
    fit = functools.partial(fg.fit, X, y, loss, l2=L2, **settings)
    result = comparison.time_fastgd(fit, bytes_read=EPOCH_COUNT * data_bytes)
    comparison.record_memory(fit, max_bytes=data_bytes / 10 + 32 * len(y))
    peer = SGDClassifier("log_loss") if loss == "logistic" else SGDRegressor()
    peer.set_params(alpha=L2, learning_rate="constant", eta0=learning_rate)
    peer.set_params(max_iter=EPOCH_COUNT, tol=None, random_state=0)
    comparison.time_peer("scikit-learn", lambda: peer.fit(X, y))
    peer_objective = compute_objective(X, y, loss, peer.coef_, peer.intercept_)
    assert result.objective == pytest.approx(peer_objective, rel=0.05)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32], ids=format_id)
@pytest.mark.parametrize(
    "shape",
    select_size(
        [(10_000, 20), (500_000, 10), (200_000, 100), (20_000, 1000)],
        [(10_000, 20), (2_000_000, 10), (1_000_000, 100), (100_000, 1000)],
    ),
    ids=format_id,
)
def test_per_sample_sgd(comparison, shape, dtype, loss):
    """Per-sample SGD, 5 shuffled epochs"""
    X, y = data.generate_dense(*shape, loss, dtype=dtype, is_raw=False)
    compare_sgd(comparison, X, y, loss, 0.02 / shape[1], X.nbytes)


@pytest.mark.parametrize("shape", [(select_size(100_000, 500_000), 50_000)], ids=format_id)
def test_sparse_sgd(comparison, shape):
    """Sparse per-sample SGD, 5 shuffled epochs, 75 non-zeros per row"""
    X, y = data.generate_sparse(*shape)
    data_bytes = X.data.nbytes + X.indices.nbytes
    compare_sgd(comparison, X, y, "logistic", 0.02, data_bytes)


@functools.cache
def build_jax_adam(learning_rate, batch_size):
    """Return a jitted fit that, like fastgd, steps through a permutation and scores each epoch."""
    import jax
    import optax

    adam = optax.adam(learning_rate)

    def compute_loss(w, X, y):
        losses = optax.sigmoid_binary_cross_entropy(X @ w[0] + w[1], y)
        return losses.mean() + L2 / 2 * w[0] @ w[0]

    @jax.jit
    def fit_model(X, y, permutations):
        def run_step(carry, row_indices):
            w, state = carry
            gradient = jax.grad(compute_loss)(w, X[row_indices], y[row_indices])
            updates, state = adam.update(gradient, state)
            return (optax.apply_updates(w, updates), state), None

        def run_epoch(carry, permutation):
            carry = jax.lax.scan(run_step, carry, permutation.reshape(-1, batch_size))[0]
            return carry, compute_loss(carry[0], X, y)

        w0 = (jax.numpy.zeros(X.shape[1]), jax.numpy.zeros(()))
        return jax.lax.scan(run_epoch, (w0, adam.init(w0)), permutations)[1]

    return fit_model


@pytest.mark.parametrize("batch_size", [32, 128, 1024, 16_384])
@pytest.mark.parametrize(
    "shape",
    select_size(
        [(2**19, 20), (2**18, 100), (2**16, 600)], [(2**21, 20), (2**20, 100), (2**18, 600)]
    ),
    ids=format_id,
)
def test_mini_batch_adam(comparison, shape, batch_size):
    """Mini-batch Adam, logistic loss, float32, 5 shuffled epochs"""
    X, y = data.generate_dense(*shape, "logistic", dtype=np.float32, is_raw=False)
    learning_rate = 1e-4 * batch_size**0.5
    rng = np.random.default_rng(0)
    settings = {"optimizer": fg.Adam(learning_rate), "batch_size": batch_size, "l2": L2}
    fit = functools.partial(fg.fit, X, y, "logistic", epochs=EPOCH_COUNT, **settings)
    bytes_read = EPOCH_COUNT * X.nbytes
    result = comparison.time_fastgd(fit, bytes_read=bytes_read)
    comparison.record_memory(fit, max_bytes=X.nbytes / 10 + 32 * len(y))

    @functools.cache  # The cache excludes the transfer from the peer's time.
    def copy_to_device():
        import jax

        return jax.device_put((X, y.astype(np.float32)))

    def fit_jax():
        # NumPy shuffles several times faster than JAX.
        permutations = np.stack([rng.permutation(len(y)) for _ in range(EPOCH_COUNT)])
        return float(build_jax_adam(learning_rate, batch_size)(*copy_to_device(), permutations)[-1])

    peer_objective = comparison.time_peer("JAX with optax", fit_jax)
    assert peer_objective is None or result.objective == pytest.approx(peer_objective, rel=0.02)


@intrinsic
def prefetch_element(_, matrix, i, j):
    """Prefetch `matrix[i, j]` for reading. An index out of bounds does not fault."""

    def emit_prefetch(context, builder, signature, arguments):
        array = context.make_array(matrix)(context, builder, arguments[0])
        pointer = cgutils.get_item_pointer(context, builder, matrix, array, arguments[1:])
        # The flags select a read, maximum temporal locality, and the data cache.
        operands = [builder.bitcast(pointer, cgutils.voidptr_t), *map(cgutils.int32_t, (0, 3, 1))]
        function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        prefetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(prefetch, operands)
        # A convergent no-op prevents loop unrolling, which is slower on short rows.
        no_op_type = ir.FunctionType(ir.VoidType(), [])
        no_op = cgutils.get_or_insert_function(builder.module, no_op_type, "llvm.sideeffect")
        builder.call(no_op, [], attrs=("convergent",))

    return numba.void(matrix, numba.intp, numba.intp), emit_prefetch


@numba.njit(fastmath=True, cache=True)
def sum_rows(X, permutation):
    """Sum the rows of `X` in the order `permutation`: a lower bound on a per-sample epoch."""
    total = X.dtype.type(0)
    for i in range(len(permutation)):
        prefetch_index = permutation[min(i + PREFETCH_DISTANCE, len(permutation) - 1)]
        for j in range(0, X.shape[1] + 7, CACHE_LINE_BYTES // X.itemsize):
            prefetch_element(X, prefetch_index, j)
        row = X[permutation[i]]
        for j in range(len(row)):
            total += row[j]
    return total


@pytest.mark.parametrize("dtype", [np.float64, np.float32], ids=format_id)
def test_per_sample_adam(comparison, dtype):
    """Per-sample Adam on 400k x 80, 5 shuffled epochs"""
    X, y = data.generate_dense(400_000, 80, dtype=dtype, is_raw=False)
    fit = functools.partial(fg.fit, X, y, optimizer=fg.Adam(1e-4), batch_size=1, epochs=EPOCH_COUNT)
    result = comparison.time_fastgd(fit)
    permutation = np.random.default_rng(0).permutation(len(y))
    comparison.time_peer(
        "reading the shuffled rows", lambda: [sum_rows(X, permutation) for _ in range(EPOCH_COUNT)]
    )
    assert result.objective == pytest.approx(fg.fit(X, y).objective, rel=0.05)


def fit_torch_softmax(X, y, class_count, learning_rate, batch_size, epoch_count):
    """Run Adam, with the objective after each epoch like fastgd, and return the last one."""
    import torch

    X = torch.from_numpy(X)
    y = torch.from_numpy(y)
    model = torch.nn.Linear(X.shape[1], class_count)
    adam = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    for _ in range(epoch_count):
        for row_indices in torch.randperm(len(y)).split(batch_size):
            adam.zero_grad()
            torch.nn.functional.cross_entropy(model(X[row_indices]), y[row_indices]).backward()
            adam.step()
        with torch.no_grad():
            objective = torch.nn.functional.cross_entropy(model(X), y).item()
    return objective


@pytest.mark.parametrize(
    "sizes",
    [
        (60_000, 784, 10, 128),
        (50_000, 128, 30, 512),
        (50_000, 768, 100, 256),
        (select_size(20_000, 40_000), 512, 1000, 1024),
    ],
    ids=format_id,
)
def test_softmax_adam(comparison, sizes):
    """Softmax by Adam in float32, 2 epochs: rows x columns x classes x batch size"""
    row_count, column_count, class_count, batch_size = sizes
    rng = np.random.default_rng(0)
    y = rng.integers(class_count, size=row_count)
    X = rng.standard_normal((row_count, column_count), np.float32)
    X += rng.standard_normal((class_count, column_count), np.float32)[y] / 10
    settings = {"optimizer": fg.Adam(1e-3), "batch_size": batch_size, "epochs": 2}
    result = comparison.time_fastgd(lambda: fg.fit(X, y, "logistic", **settings))
    peer_objective = comparison.time_peer(
        "PyTorch, fused", lambda: fit_torch_softmax(X, y, class_count, 1e-3, batch_size, 2)
    )
    if peer_objective is not None:
        assert result.objective == pytest.approx(peer_objective, rel=0.05)


def run_numpy_descent(X, y, loss, learning_rate, step_count):
    """Return the coefficients of full-batch descent, with two BLAS calls per step, no history."""
    coef = np.zeros(X.shape[1])
    intercept = 0.0
    for _ in range(step_count):
        z = X @ coef + intercept
        derivatives = (1 / (1 + np.exp(-z)) if loss == "logistic" else z) - y
        coef -= learning_rate * (derivatives @ X / len(y) + L2 * coef)
        intercept -= learning_rate * derivatives.mean()
    return coef


def compare_batch_descent(comparison, shape, loss, step_count):
    X, y = data.generate_dense(*shape, loss, is_raw=False)
    fit = functools.partial(
        fg.fit, X, y, loss, optimizer=fg.SGD(0.1), batch_size=None, epochs=step_count, l2=L2
    )
    result = comparison.time_fastgd(fit)
    comparison.record_memory(fit, max_bytes=X.nbytes / 10 + 32 * len(y))
    expected_coef = comparison.time_peer(
        "NumPy with BLAS", lambda: run_numpy_descent(X, y, loss, 0.1, step_count), run_once=True
    )
    np.testing.assert_allclose(result.coef, expected_coef, atol=1e-9)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize(
    "shape",
    select_size(
        [(500_000, 10), (200_000, 100)], [(2_000_000, 10), (1_000_000, 100), (100_000, 1000)]
    ),
    ids=format_id,
)
def test_batch_descent(comparison, shape, loss):
    """Batch descent, 20 steps"""
    compare_batch_descent(comparison, shape, loss, step_count=20)


@pytest.mark.parametrize(
    "shape", [(100_000, 10), (select_size(20_000, 100_000), 100)], ids=format_id
)
def test_long_least_squares(comparison, shape):
    """Batch descent on least squares, 1,000 steps"""
    compare_batch_descent(comparison, shape, "squared", step_count=1000)
