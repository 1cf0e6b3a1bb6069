"""Models for `per_sample`, each with its data and with handwritten Numba and PyTorch epochs."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from scipy.special import expit, gammaln

from bench.harness import select_size

ID_COUNT = select_size(12_800, 100_000)
RANK = 16
FIELD_COUNT = 8  # The number of ids in a row of the factorization machine.
TORCH_BATCH_SIZE = 1024


class Model(NamedTuple):
    """A loss of one row, with initial parameters and data."""

    compute_loss: Callable[..., Any]
    x0: dict[str, np.ndarray]
    data: tuple[np.ndarray, ...]


def compute_rating_loss(p, user, item, rating):
    return (p["users"][user] @ p["items"][item] + p["bias"][item] - rating) ** 2 / 2


def compute_machine_loss(p, ids, sign):
    factors = p["factors"][ids]
    score = p["weights"][ids].sum() + (factors.sum(0) ** 2 - (factors**2).sum(0)).sum() / 2
    return np.logaddexp(0, -sign * score)


def compute_ranking_loss(p, user, preferred, other):
    return np.logaddexp(0, -(p["users"][user] @ (p["items"][preferred] - p["items"][other])))


def compute_decay_loss(p, hours, level, xp=np):
    return (p["curve"][0] * xp.exp(-p["curve"][1] * hours) + p["curve"][2] - level) ** 2 / 2


def compute_network_loss(p, x, y, xp=np):
    return (xp.tanh(x @ p["hidden"] + p["bias"]) @ p["output"] - y) ** 2 / 2


def compute_zero_inflated_loss(p, x, count):
    zero_probability = expit(p["inflation"])
    log_rate = x @ p["coef"]
    log_poisson = count * log_rate - np.exp(log_rate) - gammaln(count + 1)
    return -np.log((1 - zero_probability) * np.exp(log_poisson) + zero_probability * (count == 0))


def make_model(name: str, row_count: int) -> Model:
    """Return the model `name`, with `row_count` random rows."""
    rng = np.random.default_rng(0)
    tables = {key: rng.normal(0, 0.1, (ID_COUNT, RANK)) for key in ("users", "items")}
    ids = [rng.integers(0, ID_COUNT, row_count) for _ in range(3)]
    match name:
        case "matrix factorization":
            x0 = tables | {"bias": np.zeros(ID_COUNT)}
            return Model(compute_rating_loss, x0, (*ids[:2], rng.normal(size=row_count)))
        case "factorization machine":
            field_size = ID_COUNT // FIELD_COUNT
            field_ids = rng.integers(0, field_size, (row_count, FIELD_COUNT))
            field_ids += field_size * np.arange(FIELD_COUNT)
            x0 = {"factors": tables["users"], "weights": np.zeros(ID_COUNT)}
            return Model(compute_machine_loss, x0, (field_ids, rng.choice([-1.0, 1.0], row_count)))
        case "pairwise ranking":
            other = (ids[1] + rng.integers(1, ID_COUNT, row_count)) % ID_COUNT
            return Model(compute_ranking_loss, tables, (*ids[:2], other))
        case "decay curve":
            hours = rng.uniform(0, 3, row_count)
            level = 2 * np.exp(-1.5 * hours) + rng.normal(0, 0.05, row_count)
            return Model(compute_decay_loss, {"curve": np.ones(3)}, (hours, level))
        case "network":
            X = rng.normal(size=(row_count, 20))
            x0 = {
                "hidden": rng.normal(0, 0.2, (20, 32)),
                "bias": np.zeros(32),
                "output": rng.normal(0, 0.2, 32),
            }
            return Model(compute_network_loss, x0, (X, np.sin(X[:, 0]) * X[:, 1]))
    X = np.column_stack([np.ones(row_count), rng.normal(size=(row_count, 5))])
    counts = rng.poisson(np.exp(X @ rng.normal(0, 0.3, 6))) * (rng.random(row_count) > 0.3)
    return Model(compute_zero_inflated_loss, {"inflation": 0.0, "coef": np.zeros(6)}, (X, counts))


def make_handwritten_epochs(is_adagrad: bool) -> dict[str, Callable[..., None]]:
    """Return each table model's epoch of per-sample SGD, or of AdaGrad, as a plain Numba loop."""
    compile_loop = njit(fastmath=True, error_model="numpy")

    @njit(inline="always")
    def update_entry(w, squared_sums, index, g, rate):
        if is_adagrad:
            squared_sums[index] += g * g
            g /= math.sqrt(squared_sums[index]) + 1e-8
        w[index] -= rate * g

    @compile_loop
    def run_rating_epoch(parameters, sums, data, order, rate):
        users, items, bias = parameters
        for i in order:
            user = data[0][i]
            item = data[1][i]
            error = bias[item] - data[2][i]
            for j in range(users.shape[1]):
                error += users[user, j] * items[item, j]
            update_entry(bias, sums[2], item, error, rate)
            for j in range(users.shape[1]):
                user_value = users[user, j]
                update_entry(users, sums[0], (user, j), error * items[item, j], rate)
                update_entry(items, sums[1], (item, j), error * user_value, rate)

    @compile_loop
    def run_machine_epoch(parameters, sums, data, order, rate):
        factors, weights = parameters
        ids, signs = data
        factor_sum = np.empty(factors.shape[1])
        for i in order:
            score = 0.0
            factor_sum[:] = 0.0
            for feature in ids[i]:
                score += weights[feature]
                for j in range(len(factor_sum)):
                    factor_sum[j] += factors[feature, j]
                    score -= factors[feature, j] ** 2 / 2
            for j in range(len(factor_sum)):
                score += factor_sum[j] ** 2 / 2
            slope = -signs[i] / (1 + math.exp(signs[i] * score))
            for feature in ids[i]:
                update_entry(weights, sums[1], feature, slope, rate)
                for j in range(len(factor_sum)):
                    g = slope * (factor_sum[j] - factors[feature, j])
                    update_entry(factors, sums[0], (feature, j), g, rate)

    @compile_loop
    def run_ranking_epoch(parameters, sums, data, order, rate):
        users, items = parameters
        for i in order:
            user = data[0][i]
            preferred = data[1][i]
            other = data[2][i]
            margin = 0.0
            for j in range(users.shape[1]):
                margin += users[user, j] * (items[preferred, j] - items[other, j])
            slope = -1 / (1 + math.exp(margin))
            for j in range(users.shape[1]):
                item_gradient = slope * users[user, j]
                g = slope * (items[preferred, j] - items[other, j])
                update_entry(users, sums[0], (user, j), g, rate)
                update_entry(items, sums[1], (preferred, j), item_gradient, rate)
                update_entry(items, sums[1], (other, j), -item_gradient, rate)

    return {
        "matrix factorization": run_rating_epoch,
        "factorization machine": run_machine_epoch,
        "pairwise ranking": run_ranking_epoch,
    }


def iter_orders(row_count: int, epoch_count: int, order: str):
    """Yield the row indices of each epoch."""
    rng = np.random.default_rng(0)
    for _ in range(epoch_count):
        yield rng.permutation(row_count) if order == "shuffle" else np.arange(row_count)


def run_handwritten(run_epoch, model: Model, learning_rate: float, epoch_count: int, order: str):
    """Return the parameters after `epoch_count` calls of the Numba loop `run_epoch`."""
    parameters = tuple(array.copy() for array in model.x0.values())
    squared_sums = tuple(np.zeros(array.shape) for array in parameters)
    for row_indices in iter_orders(len(model.data[0]), epoch_count, order):
        run_epoch(parameters, squared_sums, model.data, row_indices, learning_rate)
    return dict(zip(model.x0, parameters, strict=True))


def run_torch(name, model: Model, is_adagrad: bool, learning_rate, epoch_count: int, order: str):
    """Train the table model `name` with PyTorch's sparse embeddings."""
    import torch
    from torch.nn.functional import embedding, softplus

    tables = [torch.tensor(array.reshape(ID_COUNT, -1)) for array in model.x0.values()]
    optimizer_class = torch.optim.Adagrad if is_adagrad else torch.optim.SGD
    optimizer = optimizer_class([table.requires_grad_() for table in tables], learning_rate)

    def look_up(table_index, ids):
        return embedding(ids, tables[table_index], sparse=True)

    def compute_losses(first, second, third=None):
        if name == "matrix factorization":
            score = (look_up(0, first) * look_up(1, second)).sum(1) + look_up(2, second)[:, 0]
            return (score - third) ** 2 / 2
        if name == "pairwise ranking":
            return softplus(-(look_up(0, first) * (look_up(1, second) - look_up(1, third))).sum(1))
        factors = look_up(0, first)
        interaction = (factors.sum(1) ** 2 - (factors**2).sum(1)).sum(1) / 2
        return softplus(-second * (look_up(1, first).sum((1, 2)) + interaction))

    for row_indices in iter_orders(len(model.data[0]), epoch_count, order):
        columns = [torch.from_numpy(array[row_indices]) for array in model.data]
        for batch in zip(*(column.split(TORCH_BATCH_SIZE) for column in columns), strict=True):
            optimizer.zero_grad()
            compute_losses(*batch).sum().backward()
            optimizer.step()


def make_jax_run(model: Model, batch_size: int, learning_rate, epoch_count: int, order: str):
    """Return a function that runs SGD with one compiled `lax.scan` per epoch, in float64."""
    import jax

    jax.config.update("jax_enable_x64", True)

    def compute_mean_loss(p, batch):
        return jax.vmap(lambda *row: model.compute_loss(p, *row, xp=jax.numpy))(*batch).mean()

    def take_step(p, batch):
        gradient = jax.grad(compute_mean_loss)(p, batch)
        return jax.tree.map(lambda w, g: w - learning_rate * g, p, gradient), None

    @jax.jit
    def run_epoch(p, data, row_indices):
        data = [array[row_indices] for array in data] if order == "shuffle" else data
        batches = [array.reshape(-1, batch_size, *array.shape[1:]) for array in data]
        return jax.lax.scan(take_step, p, batches)[0]

    data = jax.device_put(model.data)

    def run_epochs():
        p = model.x0
        for row_indices in iter_orders(len(data[0]), epoch_count, order):
            p = run_epoch(p, data, row_indices)
        return jax.device_get(p)

    return run_epochs
