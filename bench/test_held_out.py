"""Held-out log loss and accuracy with automatic learning rates, on text and images."""

import functools
import warnings
from typing import Any

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.metrics import accuracy_score, log_loss
from sklearn.model_selection import train_test_split

import fastgd as fg
from bench import data
from bench.harness import format_id, select_size

OPTIMIZERS = [fg.SGD, fg.Momentum, fg.AdaGrad, fg.RMSProp, fg.Adadelta, fg.Adam]
OPTIMIZERS += [fg.Adamax, fg.NAdam, fg.RAdam, fg.Lion, fg.FTRL]
# Each optimizer's `Trainer` kernels take seconds to compile.
TRAINER_OPTIMIZERS = select_size([fg.SGD, fg.Adam], OPTIMIZERS)
PEERS = {
    "LogisticRegression": LogisticRegression(),
    "SGDClassifier": SGDClassifier("log_loss", random_state=0),
}
CHUNK_ROW_COUNT = 512

DATA_SETS = {
    "text": lambda: data.generate_documents(6000, 20_000),
    "digits": lambda: load_digits(return_X_y=True),
}
DATA_SETS |= {
    name: functools.partial(data.load_case, case)
    for name, case in data.find_real_cases().items()
    if case["loss"] == "logistic" and not case.get("l1") and data.is_wide(case)
}


@functools.cache
def load_split(name: str) -> list[Any]:
    """Return `X_train, X_test, y_train, y_test`, with a quarter of the rows held out."""
    X, y = DATA_SETS[name]()
    return train_test_split(X, y, random_state=0, stratify=y)


def format_scores(model: Any, X_test: Any, y_test: np.ndarray) -> str:
    loss = log_loss(y_test, model.predict_proba(X_test))
    return f"{loss:.3f} / {accuracy_score(y_test, model.predict(X_test)):.1%}"


@functools.cache
def score_peers(name: str) -> dict[str, str]:
    X_train, X_test, y_train, y_test = load_split(name)
    with warnings.catch_warnings(action="ignore"):
        return {
            peer_name: format_scores(clone(peer).fit(X_train, y_train), X_test, y_test)
            for peer_name, peer in PEERS.items()
        }


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=format_id)
@pytest.mark.parametrize("name", DATA_SETS)
def test_held_out_scores(comparison, name, optimizer):
    """Automatic learning rates: held-out log loss / accuracy, against scikit-learn's defaults"""
    X_train, X_test, y_train, y_test = load_split(name)
    fg.fit(X_train, y_train, "logistic", optimizer=optimizer(), epochs=1)  # Compile.
    result = comparison.time_fastgd(
        lambda: fg.fit(X_train, y_train, "logistic", optimizer=optimizer()), run_once=True
    )
    comparison.record_metrics(fit=format_scores(result, X_test, y_test))
    if optimizer in TRAINER_OPTIMIZERS:
        trainer = fg.Trainer("logistic", result.classes, optimizer=optimizer())
        for start in range(0, len(y_train), CHUNK_ROW_COUNT):
            chunk = slice(start, start + CHUNK_ROW_COUNT)
            trainer.partial_fit(X_train[chunk], y_train[chunk])
        comparison.record_metrics(one_Trainer_pass=format_scores(trainer, X_test, y_test))
    comparison.record_metrics(**score_peers(name))
