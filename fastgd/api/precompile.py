"""`precompile`: fill the disk cache by fitting generated data."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import scipy
from numpy.typing import DTypeLike

from fastgd.api.fit import fit
from fastgd.losses import Loss, resolve_loss
from fastgd.optimizers import Optimizer
from fastgd.settings import Settings
from fastgd.types import LossLike

# Small, medium and large data use different kernels.
_SMALL_SHAPE = (200, 5)
_MEDIUM_SHAPE = (40_000, 10)
_LARGE_SHAPE = (100_000, 100)
_CLASS_COUNT = 3
_PENALTY = 1e-3
_LEARNING_RATE = 1e-4  # Stable on the generated data.


def precompile(
    losses: Iterable[LossLike] = ("squared", "logistic"),
    optimizers: Iterable[Literal["auto"] | Optimizer | type[Optimizer]] = ("auto",),
    dtypes: Iterable[DTypeLike] = ("float64",),
    sparse: bool = False,
) -> None:
    """Compile the kernels of `fit` into the disk cache, for example while building an image.

    Each combination of the arguments is fitted on generated data of three sizes, with and
    without L1, and for a classification loss with two and with several classes. An optimizer runs
    per sample, on mini-batches and on full batches. Other uses compile when they first occur.

    Args:
        losses: Loss names or instances.
        optimizers: "auto", optimizer classes or instances.
        dtypes: The dtypes of X.
        sparse: Whether X is a CSR matrix instead of a row-major array.
    """
    named_lists = {"losses": losses, "optimizers": optimizers, "dtypes": dtypes}
    for name, values in named_lists.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"{name} must be a list, such as [{values!r}]")
    resolved_losses = list(map(resolve_loss, losses))
    instances = [instance for item in optimizers for instance in _iter_instances(item)]
    for optimizer in instances:
        Settings.from_keywords("squared", {"optimizer": optimizer})  # Rejects an invalid one.
    resolved_dtypes = [np.dtype(dtype) for dtype in dtypes]
    for dtype, shape in itertools.product(
        resolved_dtypes, (_SMALL_SHAPE, _MEDIUM_SHAPE, _LARGE_SHAPE)
    ):
        X = np.random.default_rng(0).uniform(0, 2, shape).astype(dtype)
        X = scipy.sparse.csr_array(X) if sparse else X
        for loss, optimizer in itertools.product(resolved_losses, instances):
            for y, keywords in itertools.product(_iter_targets(X, loss), _iter_keywords(optimizer)):
                with warnings.catch_warnings(action="ignore"):
                    fit(X, y, loss, optimizer=optimizer, **keywords).score(X, y)


def _iter_instances(optimizer: Any) -> Iterator[Any]:
    """Yield `optimizer` with an automatic and with an explicit learning rate, or yield "auto"."""
    optimizer = optimizer() if isinstance(optimizer, type) else optimizer
    if not isinstance(optimizer, Optimizer):
        yield optimizer
        return
    yield replace(optimizer, learning_rate=type(optimizer).learning_rate)
    yield replace(optimizer, learning_rate=_LEARNING_RATE)


def _iter_targets(X: Any, loss: Loss) -> Iterator[np.ndarray]:
    """Yield targets for `X` that are valid under `loss`, one for each kind of output."""
    rng = np.random.default_rng(1)
    signal = X @ rng.uniform(size=X.shape[1])
    y = signal + signal.std() * rng.uniform(0, 4, len(signal))
    if not loss.classifies:
        yield y / y.mean()
        return
    ranks = y.argsort().argsort()
    for class_count in 2, _CLASS_COUNT:
        yield ranks * class_count // len(y)


def _iter_keywords(optimizer: Any) -> Iterator[dict[str, Any]]:
    """Yield the keywords of `fit` that select different kernels under `optimizer`."""
    for penalty in {"l2": _PENALTY}, {"l1": _PENALTY}:
        if not isinstance(optimizer, Optimizer):
            yield penalty
            continue
        for batch_size in 1, Settings.batch_size, None:
            yield {**penalty, "batch_size": batch_size, "epochs": 1}
