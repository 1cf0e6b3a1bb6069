"""The NumPy reference matches the optimizers of PyTorch and optax, and the FTRL paper."""

import numpy as np
import pytest

import fastgd as fg

L2 = 0.1
CLIP_NORM = 1.5
BATCH_SIZE = 20
SETTINGS = {"l2": L2, "batch_size": BATCH_SIZE, "order": "sequential", "epochs": 2}
PYTORCH_CASES = [
    (fg.Adadelta(1.0), "Adadelta", {}),
    (fg.Adamax(0.1), "Adamax", {}),
    (fg.NAdam(0.1), "NAdam", {}),
    (fg.RAdam(0.1), "RAdam", {}),
    (fg.AdaGrad(0.1), "Adagrad", {"eps": 1e-8}),
    (fg.Adam(0.1, beta2=0.8, amsgrad=True), "Adam", {"betas": (0.9, 0.8), "amsgrad": True}),
    (fg.RMSProp(0.1, centered=True), "RMSprop", {"alpha": 0.9, "centered": True}),
    (fg.RMSProp(0.01, momentum=0.9), "RMSprop", {"alpha": 0.9, "momentum": 0.9}),
    (fg.Momentum(0.01, nesterov=True), "SGD", {"momentum": 0.9, "nesterov": True}),
]


def iter_gradients(X, y, get_parameters):
    """Yield each batch's gradient at `get_parameters()`: the coefficients, then the intercept."""
    design = np.c_[X, np.ones(len(y))]
    for start in [*range(0, len(y), BATCH_SIZE)] * SETTINGS["epochs"]:
        batch = design[start : start + BATCH_SIZE]
        w = get_parameters()
        residuals = batch @ w - y[start : start + BATCH_SIZE]
        yield residuals @ batch / BATCH_SIZE + L2 * np.append(w[:-1], 0)


def fit_reference(X, y, optimizer, **settings):
    """Return the reference's coefficients followed by its intercept."""
    result = fg.reference.fit(X, y, optimizer=optimizer, **SETTINGS | settings)
    return np.append(result.coef, result.intercept)


@pytest.mark.parametrize(
    ("optimizer", "torch_class_name", "keywords"),
    PYTORCH_CASES,
    ids=[repr(case[0]) for case in PYTORCH_CASES],
)
def test_optimizer_matches_pytorch(X, y, optimizer, torch_class_name, keywords):
    torch = pytest.importorskip("torch")
    w = torch.zeros(4, dtype=torch.float64, requires_grad=True)
    torch_optimizer = getattr(torch.optim, torch_class_name)(
        [w], optimizer.learning_rate, **keywords
    )
    for g in iter_gradients(X, y, lambda: w.detach().numpy()):
        w.grad = torch.from_numpy(g)
        torch.nn.utils.clip_grad_norm_([w], CLIP_NORM)
        torch_optimizer.step()
    np.testing.assert_allclose(
        fit_reference(X, y, optimizer, clip_norm=CLIP_NORM), w.detach(), atol=1e-5
    )


def test_lion_matches_optax(X, y):
    lion = pytest.importorskip("optax").lion(0.01, weight_decay=0)
    w = np.zeros(4)
    state = lion.init(w)
    for g in iter_gradients(X, y, w.copy):
        change, state = lion.update(g, state, w)
        w += np.asarray(change)
    np.testing.assert_allclose(fit_reference(X, y, fg.Lion(0.01)), w, atol=1e-6)


def test_ftrl_matches_algorithm_1_of_mcmahan_et_al(X, y):
    alpha = 0.5
    l1 = 0.7
    penalized_mask = np.array([1, 1, 1, 0])
    w, z, n = np.zeros((3, 4))
    for t, g in enumerate(iter_gradients(X, y, w.copy), 1):
        g = g - L2 * penalized_mask * w
        z += g - (np.sqrt(n + g**2) - np.sqrt(n)) / alpha * w
        n += g**2
        thresholded_z = np.sign(z) * np.maximum(abs(z) - t * l1 * penalized_mask, 0)
        w[:] = -thresholded_z / ((1 + np.sqrt(n)) / alpha + t * L2 * penalized_mask)
    assert w[2] == 0 != w[1]
    np.testing.assert_allclose(fit_reference(X, y, fg.FTRL(alpha), l1=l1), w, atol=1e-12)
