"""Automatic learning rates generalize on wide data, and never increase the objective."""

import copy

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.metrics import log_loss

import fastgd as fg
from bench.data import generate_documents
from tests.streams import fit_in_chunks

parametrize_adaptive_optimizers = pytest.mark.parametrize(
    "optimizer", [fg.AdaGrad(), fg.RMSProp(), fg.Adam()], ids=repr
)


def generate_images(row_count):
    """Return noisy pixels of two classes, most of which are rarely nonzero."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=row_count)
    frequencies = rng.uniform(0, 0.7, 400) ** 3 * rng.lognormal(0, 0.25, (2, 400))
    intensities = rng.integers(256, size=(row_count, 400)).astype(float)
    is_nonzero = rng.random((row_count, 400)) < frequencies[y]
    return intensities * is_nonzero, y


def generate_topics(row_count, class_count, word_count):
    """Return binary rows of up to 40 words, whose Zipf frequencies differ between the classes."""
    rng = np.random.default_rng(0)
    y = rng.integers(class_count, size=row_count)
    frequencies = rng.lognormal(0, 0.8, (class_count, word_count)) / np.arange(10, word_count + 10)
    frequencies /= frequencies.sum(axis=1, keepdims=True)
    return sp.csr_array(rng.multinomial(40, frequencies[y]) > 0, dtype=float), y


@pytest.fixture(scope="module", params=["text", "images"])
def data_split(request):
    """The training X and y, followed by the test X and y."""
    X, y = generate_documents(4000, 8000) if request.param == "text" else generate_images(3000)
    return X[2000:], y[2000:], X[:2000], y[:2000]


def compute_held_out_loss(model, data_split):
    return log_loss(data_split[3], model.predict_proba(data_split[2]))


@parametrize_adaptive_optimizers
@pytest.mark.parametrize("epochs", [1, 20])
def test_held_out_loss_is_close_to_sgd(data_split, optimizer, epochs):
    actual, expected = (
        compute_held_out_loss(
            fg.fit(*data_split[:2], "logistic", optimizer=candidate, epochs=epochs), data_split
        )
        for candidate in (optimizer, fg.SGD())
    )
    assert actual < 1.25 * expected


def test_lion_accuracy_is_close_to_sgd_on_many_sparse_classes():
    X, y = generate_topics(3000, class_count=30, word_count=1000)
    actual, expected = (
        np.mean(
            fg.fit(X[:2000], y[:2000], "logistic", optimizer=optimizer).predict(X[2000:])
            == y[2000:]
        )
        for optimizer in (fg.Lion(), fg.SGD())
    )
    assert actual > expected - 0.02


def test_trainer_held_out_loss_is_close_to_sgd(data_split):
    losses = []
    for optimizer in fg.Adam(), fg.SGD():
        trainer = fg.Trainer("logistic", [0, 1], optimizer=optimizer)
        for _ in range(4):
            fit_in_chunks(trainer, *data_split[:2], 250)
        losses.append(compute_held_out_loss(trainer, data_split))
    assert losses[0] < 1.25 * losses[1]


def test_trainer_copy_preserves_rate_factor(data_split):
    trainer = fit_in_chunks(
        fg.Trainer("logistic", [0, 1], optimizer=fg.Adam()), *data_split[:2], 250
    )
    resumed = copy.deepcopy(trainer)
    for model in trainer, resumed:
        model.partial_fit(data_split[0][:64], data_split[1][:64])
    np.testing.assert_array_equal(resumed.result.coef, trainer.result.coef)


@pytest.mark.parametrize("optimizer", [fg.SGD(), fg.Adam()], ids=repr)
@pytest.mark.parametrize(
    "settings", [{}, {"stop": lambda epoch: True}], ids=["complete", "stopped"]
)
def test_final_objective_does_not_exceed_objective_at_init(X, y, optimizer, settings):
    optimum = fg.fit(X, y, l2=0.1)
    result = fg.fit(X, y, l2=0.1, optimizer=optimizer, epochs=3, init=optimum, **settings)
    assert result.objective <= optimum.objective * (1 + 1e-12)


def test_single_overshooting_step_is_backtracked(monkeypatch, X, y):
    X = X[:, :1]
    monkeypatch.setattr(
        fg.SGD, "compute_automatic_rate", lambda self, baseline_rate, step_count: 2.2
    )
    result = fg.fit(X, y, optimizer=fg.SGD(), epochs=1, batch_size=None)
    assert result.objective < result.start_objective < result.history[0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"optimizer": fg.Adam(0.01, weight_decay=1.0)}, 0.99**40),
        ({"optimizer": fg.Adam(0.01), "l1": 0.1}, 0),
    ],
    ids=["weight_decay", "l1"],
)
def test_trainer_model_includes_penalties_of_absent_columns(X, settings, expected):
    sparse_X = sp.csr_array(np.c_[X[:, 0], np.zeros(len(X))])
    observed, unobserved = (
        fg.Trainer(init=([1.0, 1.0], 0.0), batch_size=5, **settings) for _ in range(2)
    )
    for trainer in observed, unobserved:
        trainer.partial_fit(sparse_X, X[:, 0])
    assert observed.result.coef[1] == pytest.approx(expected, rel=0.1)
    for trainer in observed, unobserved:
        trainer.partial_fit(sp.csr_array(X[:, :2]), X[:, 0])
    np.testing.assert_array_equal(observed.result.coef, unobserved.result.coef)
