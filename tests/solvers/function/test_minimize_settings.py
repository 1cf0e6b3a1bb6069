"""`minimize`: resuming, clipping, the fields of `Epoch`, and the gradient check."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd as fg


def compute_quadratic(p):
    return ((p["w"] - [1, 2]) ** 2).sum() + 50 * (p["b"] + 3) ** 2


@pytest.mark.parametrize("optimizer", [fg.Adam(fg.schedules.Cosine(0.1, 30), 0.5), fg.Adam()])
def test_resume_keeps_optimizer_and_matches_state_by_key(optimizer):
    x0 = {"w": np.zeros(2), "b": 0.0}
    expected = fg.minimize(compute_quadratic, x0, optimizer=optimizer, steps=30).x
    result = fg.minimize(compute_quadratic, x0, optimizer=optimizer, steps=10)
    for _ in range(2):
        result = pickle.loads(pickle.dumps(result))
        reordered = dict(reversed(result.x.items()))
        result = fg.minimize(compute_quadratic, reordered, resume=result, steps=10)
    assert_allclose([*result.x["w"], result.x["b"]], [*expected["w"], expected["b"]], rtol=1e-13)


@pytest.mark.parametrize("x0", [{"w": np.zeros(2), "c": 0.0}, {"w": 0.0, "b": np.zeros(2)}])
def test_resume_rejects_other_keys_or_shapes(x0):
    first_run = fg.minimize(compute_quadratic, {"w": np.zeros(2), "b": 0.0}, optimizer=fg.Adam())
    with pytest.raises(ValueError, match="resume has parameters of the shapes"):
        fg.minimize(compute_quadratic, x0, resume=first_run)


def test_resume_requires_optimizer_that_pickle_omitted():
    first_run = fg.minimize(np.cosh, 1.0, optimizer=fg.Adam(lambda t: 0.1), steps=2)
    assert fg.minimize(np.cosh, first_run.x, resume=first_run, steps=2).nit == 2
    released_pickle = (Path(__file__).parents[2] / "files" / "minimum-0.2.0.pickle").read_bytes()
    for restored in map(pickle.loads, [pickle.dumps(first_run), released_pickle]):
        with pytest.raises(TypeError, match="pass the same optimizer="):
            fg.minimize(np.cosh, restored.x, resume=restored)


@pytest.mark.parametrize("minimize", [fg.minimize, fg.reference.minimize])
@pytest.mark.parametrize("settings", [{"steps": 1}, {"data": np.zeros(3), "epochs": 1}])
def test_clip_norm_survives_overflow_of_squared_norm(minimize, settings):
    slope = np.array([3e200, -4e200])
    settings = settings | {"optimizer": fg.SGD(1e-60), "clip_norm": 5.0}
    result = minimize(lambda x, *_: (1e200 + slope @ x, slope), [0, 0], True, **settings)
    assert_allclose(result.x, [-3e-60, 4e-60])


@pytest.mark.parametrize("optimizer", [None, fg.SGD(0.1)])
@pytest.mark.parametrize("validation", [None, np.ones((4, 2))])
def test_epoch_has_all_parameters_and_validation_values(optimizer, validation):
    epochs = []
    result = fg.minimize(
        lambda x, rows: -np.mean(np.cosh(x - rows)),
        [3, 4],
        data=np.zeros((4, 2)),
        batch_size=None,
        epochs=3,
        optimizer=optimizer,
        validation=validation,
        maximize=True,
        stop=epochs.append,
    )
    assert_array_equal(epochs[-1].coef, result.x)
    expected = [] if validation is None else result.validation_history
    assert_array_equal(epochs[-1].validation, expected)


def test_unknown_keyword_raises_type_error():
    for minimize in fg.minimize, fg.reference.minimize:
        with pytest.raises(TypeError, match="minimize got an unexpected keyword argument 'lr'"):
            minimize(np.cosh, 1.0, lr=0.1)


def test_data_with_permuted_index_is_rejected():
    column = pd.Series([1.0, 2.0, 3.0])
    with pytest.raises(ValueError, match=r"data\[2\]"):
        fg.minimize(lambda x, *_: x**2, 1.0, data=(np.ones(3), column, column[::-1]))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("factor", [-1, 0.5, 1.2])
@pytest.mark.parametrize("settings", [{}, {"data": np.ones(40)}, {"maximize": True}])
def test_incorrect_gradient_entry_is_reported_at_x0(dtype, factor, settings):
    def compute_value_and_gradient(p, *_):
        gradient = np.cos(p["w"])
        gradient[2, 1] *= factor
        return np.sin(p["w"].astype(dtype)).sum(), {"w": gradient}

    with pytest.raises(ValueError, match=r"gradient does not match f.*x\['w'\]\[2, 1\]"):
        fg.minimize(
            compute_value_and_gradient, {"w": np.linspace(0, 1, 12).reshape(4, 3)}, True, **settings
        )


@pytest.mark.parametrize("optimizer", [None, fg.SGD(0.2)])
@pytest.mark.parametrize("gradient", [lambda x: [2 * (x[0] - 1), 0], lambda x: [0, 0]])
def test_zero_gradient_entry_is_reported_at_final_point(optimizer, gradient):
    result = fg.minimize(lambda x: ((x - 1) ** 2).sum(), [0, 0], gradient, optimizer=optimizer)
    assert not result.success and "the gradient does not match f" in result.message


RNG = np.random.default_rng(0)
CORRECT_GRADIENTS = {
    "stationary": (lambda x: (x**2).sum(), lambda x: 2 * x),
    "absolute": (lambda x: abs(x).sum() + x[0] / 2, lambda x: np.sign(x) + np.eye(3)[0] / 2),
    "maximum": (np.max, lambda x: np.eye(3)[x.argmax()]),
    "two rectifiers": (
        lambda x: (x.clip(0) - (-x).clip(0) + x**2).sum(),
        lambda x: 2 * x + (x != 0),
    ),
    "noisy value": (lambda x: ((x - 1) ** 2).sum() + RNG.normal(0, 1e-3), lambda x: 2 * (x - 1)),
    "noisy gradient": (lambda x: ((x - 1) ** 2).sum(), lambda x: 2 * (x - 1) + RNG.normal(size=3)),
    "rounded": (lambda x: round(((x - 1) ** 2).sum(), 3), lambda x: 2 * (x - 1)),
    "large offset": (lambda x: 1e13 + np.exp(x).sum(), np.exp),
    "small units": (lambda x: np.tanh(1e9 * x).sum(), lambda x: 1e9 / np.cosh(1e9 * x) ** 2),
    "mixed precision": (
        lambda x: float(np.cosh(x.astype("f") - 2).sum()) + 1e-6 * x @ x,
        lambda x: np.sinh(x - 2) + 2e-6 * x,
    ),
}


@pytest.mark.parametrize("name", CORRECT_GRADIENTS)
@pytest.mark.parametrize("x0", [[0, 0, 0], [1, 1, 1], [1e-9, -0.3, 2]])
def test_correct_gradient_is_accepted(name, x0):
    f, gradient = CORRECT_GRADIENTS[name]
    result = fg.minimize(f, x0, gradient, optimizer=fg.Adam(0.1), steps=300)
    assert "does not match" not in result.message
