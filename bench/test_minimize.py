"""`minimize` against NumPy loops on a test function, and against JAX and PyTorch on models."""

import functools

import numpy as np
import pytest
from numba import njit

import fastgd as fg
from bench.harness import select_size

X0 = np.array([-1.2, 1.0])
LEARNING_RATE = 1e-3
EPOCH_COUNT = 5


def compute_rosenbrock(x):
    return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


def compute_rosenbrock_gradient(x):
    return np.array([-2 * (1 - x[0]) - 400 * x[0] * (x[1] - x[0] ** 2), 200 * (x[1] - x[0] ** 2)])


PYTHON_FUNCTIONS = (compute_rosenbrock, compute_rosenbrock_gradient)
JITTED_FUNCTIONS = tuple(map(njit, PYTHON_FUNCTIONS))


def run_numpy_sgd(step_count):
    x = X0
    history = []
    for _ in range(step_count):
        x = x - LEARNING_RATE * compute_rosenbrock_gradient(x)
        history.append(compute_rosenbrock(x))
    return x


def run_numpy_adam(step_count):
    x = X0
    m = 0
    v = 0
    history = []
    for t in range(1, step_count + 1):
        g = compute_rosenbrock_gradient(x)
        m = 0.9 * m + 0.1 * g
        v = 0.999 * v + 0.001 * g * g
        x = x - LEARNING_RATE * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        history.append(compute_rosenbrock(x))
    return x


NUMPY_LOOPS = {"SGD": run_numpy_sgd, "Adam": run_numpy_adam}


def compare_with_numpy(comparison, functions, optimizer_name, step_count):
    objective, gradient = functions
    optimizer = getattr(fg, optimizer_name)(LEARNING_RATE)
    settings = {"gradient": gradient, "optimizer": optimizer, "steps": step_count}
    result = comparison.time_fastgd(lambda: fg.minimize(objective, X0, **settings))
    expected = comparison.time_peer("NumPy loop", lambda: NUMPY_LOOPS[optimizer_name](step_count))
    np.testing.assert_allclose(result.x, expected, atol=1e-3)


@pytest.mark.parametrize("step_count", [10_000])
@pytest.mark.parametrize("optimizer_name", NUMPY_LOOPS)
def test_jitted(comparison, optimizer_name, step_count):
    """minimize with @njit functions of two variables, by step count"""
    compare_with_numpy(comparison, JITTED_FUNCTIONS, optimizer_name, step_count)


@pytest.mark.parametrize("step_count", [1_000, 10_000])
@pytest.mark.parametrize("optimizer_name", NUMPY_LOOPS)
def test_python(comparison, optimizer_name, step_count):
    """minimize with Python functions of two variables, by step count"""
    compare_with_numpy(comparison, PYTHON_FUNCTIONS, optimizer_name, step_count)


@njit(fastmath=True)
def evaluate_network(parameters, X, y):
    """Return the squared loss and its gradient for a network with one hidden ReLU layer."""
    weights, biases, output_weights = parameters
    hidden = np.maximum(X @ weights + biases, 0.0)
    error = (hidden @ output_weights - y) / len(y)
    hidden_gradient = np.outer(error, output_weights) * (hidden > 0)
    loss = len(y) * error @ error / 2
    return loss, (X.T @ hidden_gradient, hidden_gradient.sum(0), hidden.T @ error)


@njit(fastmath=True)
def evaluate_decay(parameters, X, y):
    """Return the squared loss and its gradient for `amplitude * exp(-rate * x) + baseline`."""
    amplitude, rate, baseline = parameters
    loss = 0.0
    amplitude_gradient = 0.0
    rate_gradient = 0.0
    baseline_gradient = 0.0
    for i in range(len(y)):
        decay = np.exp(-rate * X[i, 0])
        error = amplitude * decay + baseline - y[i]
        loss += error * error / 2
        amplitude_gradient += error * decay
        rate_gradient -= error * amplitude * decay * X[i, 0]
        baseline_gradient += error
    gradient = (amplitude_gradient / len(y), rate_gradient / len(y), baseline_gradient / len(y))
    return loss / len(y), gradient


def compute_predictions(model, array_module, parameters, X):
    """Return the forward pass of `model` in `array_module` (JAX or PyTorch), for autodiff."""
    if model is evaluate_network:
        return (X @ parameters[0] + parameters[1]).clip(0) @ parameters[2]
    (w,) = parameters
    return w[0] * array_module.exp(-w[1] * X[:, 0]) + w[2]


def generate_problem(model, row_count):
    """Return the initial parameters, X and y for `model`."""
    rng = np.random.default_rng(0)
    if model is evaluate_network:
        X = rng.normal(size=(row_count, 20))
        x0 = tuple(rng.normal(0, 0.1, shape) for shape in [(20, 32), 32, 32])
        return x0, X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2]
    X = rng.uniform(0, 3, (row_count, 1))
    return np.full(3, 0.5), X, 2 * np.exp(-X[:, 0]) + 1 + rng.normal(0, 0.1, row_count)


@functools.cache
def build_jax_epoch(model):
    """Return optax's Adam and a jitted function that runs one epoch of it on `model`."""
    import jax
    import optax

    adam = optax.adam(LEARNING_RATE)

    @jax.jit
    def run_epoch(carry, X, y, batches):
        def compute_loss(parameters, row_indices):
            predictions = compute_predictions(model, jax.numpy, parameters, X[row_indices])
            return ((predictions - y[row_indices]) ** 2).mean() / 2

        def run_step(carry, row_indices):
            parameters, state = carry
            updates, state = adam.update(jax.grad(compute_loss)(parameters, row_indices), state)
            return (optax.apply_updates(parameters, updates), state), None

        return jax.lax.scan(run_step, carry, batches)[0]

    return adam, run_epoch


def train_with_jax(model, x0, X, y, batch_size):
    import jax

    with jax.enable_x64():
        adam, run_epoch = build_jax_epoch(model)
        rng = np.random.default_rng(0)
        parameters, X, y = jax.device_put((x0 if model is evaluate_network else (x0,), X, y))
        carry = (parameters, adam.init(parameters))
        for _ in range(EPOCH_COUNT):
            carry = run_epoch(carry, X, y, rng.permutation(len(y)).reshape(-1, batch_size))
        return jax.device_get(carry[0] if model is evaluate_network else carry[0][0])


def train_with_torch(model, x0, X, y, batch_size):
    import torch

    initial_arrays = x0 if model is evaluate_network else [x0]
    parameters = [torch.tensor(array, requires_grad=True) for array in initial_arrays]
    adam = torch.optim.Adam(parameters, LEARNING_RATE, fused=True)
    X = torch.from_numpy(X)
    y = torch.from_numpy(y)
    for _ in range(EPOCH_COUNT):
        for row_indices in torch.randperm(len(y)).split(batch_size):
            adam.zero_grad()
            predictions = compute_predictions(model, torch, parameters, X[row_indices])
            (((predictions - y[row_indices]) ** 2).mean() / 2).backward()
            adam.step()
    arrays = tuple(parameter.detach().numpy() for parameter in parameters)
    return arrays if model is evaluate_network else arrays[0]


def compare_training(comparison, model, batch_size, row_count, peer_name, train_peer):
    x0, X, y = generate_problem(model, row_count)
    settings = {"data": (X, y), "batch_size": batch_size, "epochs": EPOCH_COUNT}
    result = comparison.time_fastgd(
        lambda: fg.minimize(model, x0, True, optimizer=fg.Adam(LEARNING_RATE), **settings)
    )
    peer_x = comparison.time_peer(peer_name, lambda: train_peer(model, x0, X, y, batch_size))
    assert peer_x is None or result.fun < 1.5 * model(peer_x, X, y)[0]


@pytest.mark.parametrize("batch_size", [1, 32])
@pytest.mark.parametrize("model", [evaluate_network, evaluate_decay], ids=["network", "decay"])
def test_against_jax(comparison, model, batch_size):
    """5 epochs of Adam on an @njit model against a JAX scan, by model and batch size"""
    row_count = select_size(25_600, 204_800)
    compare_training(comparison, model, batch_size, row_count, "JAX", train_with_jax)


@pytest.mark.parametrize("batch_size", [1, 32])
@pytest.mark.parametrize("model", [evaluate_network, evaluate_decay], ids=["network", "decay"])
def test_against_pytorch(comparison, model, batch_size):
    """5 epochs of Adam on an @njit model against PyTorch, by model and batch size"""
    row_count = select_size(200, 4_000) * batch_size
    compare_training(comparison, model, batch_size, row_count, "PyTorch", train_with_torch)
