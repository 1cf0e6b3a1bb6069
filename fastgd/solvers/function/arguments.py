"""The arguments of `minimize`, and the checks that need neither `x0` nor a call of `f`."""

import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Self, TypedDict

from fastgd import archive
from fastgd.autodiff import PerSample
from fastgd.errors import check_count, check_number
from fastgd.optimizers import SAGA, Adam, Optimizer
from fastgd.settings import ORDERS
from fastgd.solvers.function.layout import Parameters
from fastgd.solvers.function.minimum import Minimum
from fastgd.solvers.function.objective import GradientOption, UserFunction
from fastgd.solvers.function.penalty import ParameterBounds
from fastgd.solvers.function.resume import (
    QUASI_NEWTON_NAME,
    get_checkpoint,
    restore_keywords,
    restore_optimizer,
)
from fastgd.stopping import (
    Callback,
    normalize_callbacks,
    normalize_metrics,
    normalize_stopping_criteria,
)
from fastgd.types import Features, KeepPath, Order, Stops

_DATA_KEYWORDS = ("batch_size", "epochs", "order", "seed", "validation")  # These require `data`.
# The minimum of each integer keyword.
_MIN_COUNTS = {"steps": 1, "epochs": 1, "batch_size": 1, "seed": 0, "threads": 1}

# A function or a name, or a collection or a dict of them.
type FunctionMetrics = (
    UserFunction | str | Iterable[UserFunction | str] | Mapping[str, UserFunction | str]
)


class MinimizeKeywords(TypedDict, total=False):
    """The keywords of `minimize`, which describes each. `MinimizeArguments` has the defaults."""

    optimizer: Optimizer | None
    l2: Parameters
    bounds: ParameterBounds | None
    steps: int | None
    data: Features | None
    batch_size: int | None
    epochs: int | None
    order: Order
    seed: int | None
    validation: float | Features | None
    clip_norm: float | None
    stop: Stops | None
    metrics: FunctionMetrics | None
    predict: UserFunction | None
    callback: Callback | Iterable[Callback] | None
    checkpoint: archive.PathLike | None
    resume: Minimum | None
    maximize: bool
    args: tuple[Any, ...]
    keep_path: KeepPath
    progress: bool | None
    threads: int | None


@dataclass
class MinimizeArguments:
    """The arguments of `minimize`, which describes each field."""

    f: UserFunction
    x0: Parameters
    gradient: GradientOption = None
    _: KW_ONLY
    optimizer: Optimizer | None = None
    l2: Parameters = 0.0
    bounds: ParameterBounds | None = None
    steps: int | None = None
    data: Features | None = None
    batch_size: int | None = 32
    epochs: int | None = None
    order: Order = "shuffle"
    seed: int | None = None
    validation: float | Features | None = None
    clip_norm: float | None = None
    stop: Stops | None = None
    metrics: FunctionMetrics | None = None
    predict: UserFunction | None = None
    callback: Callback | Iterable[Callback] | None = None
    checkpoint: archive.PathLike | None = None
    resume: Minimum | None = None
    maximize: bool = False
    args: tuple[Any, ...] = ()
    keep_path: KeepPath = False
    progress: bool | None = None
    threads: int | None = None

    @classmethod
    def from_keywords(
        cls, f: UserFunction, x0: Parameters, gradient: GradientOption, keywords: Mapping[str, Any]
    ) -> Self:
        """Return the validated settings. An unknown name in `keywords` raises `TypeError`."""
        valid_names = [field.name for field in fields(cls) if field.kw_only]
        if unknown_names := [name for name in keywords if name not in valid_names]:
            raise TypeError(
                f"minimize got an unexpected keyword argument {unknown_names[0]!r}. Its keywords "
                f"are {', '.join(valid_names)}. Pass a learning rate to the optimizer, as in "
                "optimizer=fastgd.SGD(0.1), and a tolerance to a criterion in stop="
            )
        if keywords.get("resume") is not None:
            keywords = restore_keywords(keywords)
        return cls(f, x0, gradient, **keywords)

    def __post_init__(self) -> None:
        self.start_time = time.perf_counter()
        self.gradient = self.gradient or None
        self.stopping_criteria = normalize_stopping_criteria(self.stop)
        self.callbacks = normalize_callbacks(self.callback)
        self.optimizer = self._select_optimizer()
        self._check_arguments()
        self.monitors = *self.stopping_criteria, self.optimizer and self.optimizer.learning_rate
        self.metrics_by_name = normalize_metrics(self.metrics, self.monitors)

    @property
    def is_per_sample(self) -> bool:
        """Whether `f` is a `per_sample` function."""
        return isinstance(self.f, PerSample)

    @property
    def uses_mini_batches(self) -> bool:
        """Whether each step evaluates `f` on `batch_size` rows of `data`."""
        return self.data is not None and self.batch_size is not None

    @property
    def uses_finite_differences(self) -> bool:
        """Whether the gradient is neither given nor derived from a per-sample function."""
        return self.gradient is None and not self.is_per_sample

    @property
    def uses_variance_reduction(self) -> bool:
        """Whether each batch's gradient is corrected as in SVRG."""
        return bool(
            self.uses_mini_batches and self.optimizer and self.optimizer.is_variance_reduced
        )

    @property
    def has_automatic_rate(self) -> bool:
        """Whether the step size is automatic: `optimizer` or its `learning_rate` is None."""
        return self.optimizer is None or self.optimizer.learning_rate is None

    def _select_optimizer(self) -> Optimizer | None:
        """Return `self.optimizer`, the optimizer of `resume`, or the default (None: L-BFGS-B)."""
        checkpoint = None if self.resume is None else get_checkpoint(self.resume)
        if isinstance(self.optimizer, Optimizer) and self.optimizer.learning_rate is None:
            # An optimizer that adapts its own steps has a default rate, and needs no search.
            default_rate = type(self.optimizer).learning_rate
            return (
                replace(self.optimizer, learning_rate=default_rate)
                if default_rate
                else self.optimizer
            )
        if self.optimizer is not None:
            return self.optimizer
        if checkpoint is None or checkpoint.optimizer == QUASI_NEWTON_NAME:
            return Adam() if self.uses_mini_batches or self.clip_norm is not None else None
        return restore_optimizer(checkpoint)

    def _check_optimizer(self, optimizer: Optimizer) -> None:
        """Raise ValueError if `minimize` cannot run `optimizer` with these arguments."""
        if self.has_automatic_rate and optimizer.get_weight_decay():
            raise ValueError(
                f"weight_decay={optimizer.get_weight_decay()} needs a learning_rate in minimize, "
                "but learning_rate is None"
            )
        if self.has_automatic_rate and optimizer.has_evaluation_point:
            raise ValueError(
                f"{type(optimizer).__name__} has an evaluation point, so it needs a learning_rate "
                "in minimize, but learning_rate is None"
            )
        if isinstance(optimizer, SAGA) and self.uses_mini_batches:
            raise ValueError(
                "SAGA stores the last gradient of each row. That is one number for a linear model "
                "in fit, but would be a copy of all parameters in minimize: use SVRG()"
            )

    def _check_arguments(self) -> None:
        """Raise `TypeError` or `ValueError` for an invalid argument or combination of them."""
        if not callable(self.f):
            raise TypeError(f"f must be a function, not {self.f!r}")
        if not (self.gradient is None or self.gradient is True or callable(self.gradient)):
            raise TypeError(f"gradient must be a function, True or None, not {self.gradient!r}")
        if self.predict is not None and not (callable(self.predict) and self.data is not None):
            raise TypeError(f"predict must be a function, and needs data=: got {self.predict!r}")
        if self.is_per_sample and self.gradient is not None:
            raise TypeError(
                f"a per_sample f is differentiated automatically: omit gradient={self.gradient!r}"
            )
        if self.is_per_sample and self.data is None:
            raise TypeError("a per_sample f needs data=, whose rows it receives one at a time")
        if not isinstance(self.optimizer, Optimizer | None):
            raise TypeError(
                f"optimizer must be an Optimizer, such as fastgd.Adam(), not {self.optimizer!r}"
            )
        if self.optimizer:
            self._check_optimizer(self.optimizer)
        if not isinstance(self.args, tuple):
            raise TypeError(f"args must be a tuple, such as (a,), not {type(self.args).__name__}")
        for keyword, min_count in _MIN_COUNTS.items():
            if getattr(self, keyword) is not None:
                check_count(keyword, getattr(self, keyword), min_count)
        if self.clip_norm is not None:
            check_number("clip_norm", self.clip_norm, interval_ends="(]")
        if self.order not in ORDERS:
            raise ValueError(f"order must be one of {ORDERS}, not {self.order!r}")
        if self.keep_path not in (True, False, "updates"):
            raise ValueError(f"keep_path must be True, False or 'updates', not {self.keep_path!r}")
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise TypeError(f"checkpoint must be a path, not {self.checkpoint!r}")
        if self.data is not None and self.steps is not None:
            raise TypeError(f"with data=, pass epochs, not steps={self.steps!r}")
        if self.data is None:
            for keyword in _DATA_KEYWORDS:
                if getattr(self, keyword) is not getattr(MinimizeArguments, keyword):
                    raise TypeError(
                        f"{keyword} needs data=, but data is None; use steps to set the step count"
                    )
