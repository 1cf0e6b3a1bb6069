"""The keywords of `fit`: their defaults, normalization and validation."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from fastgd import losses, stopping
from fastgd.data import columns
from fastgd.data.data_shape import DataShape
from fastgd.data.normalization import (
    freeze_array,
    freeze_mapping,
    freeze_names,
)
from fastgd.data.schema import DEFAULT_ENCODING, Encoding
from fastgd.data.targets import ClassWeight
from fastgd.data.validation import convert_to_numbers
from fastgd.errors import check_count, check_number
from fastgd.optimizers import Optimizer
from fastgd.penalties import ElasticNet, Penalty

ORDERS = ("shuffle", "sequential", "replacement")  # The valid values of `order`.
# With optimizer="auto", these settings must have their default values.
_OPTIMIZER_SETTING_NAMES = ("batch_size", "order", "standardize", "average", "clip_norm")


@dataclass(kw_only=True)
class Settings:
    """The validated keywords of `fit`, whose docstring describes each field.

    `fastgd.types.FitKeywords` states the types that callers may pass. Construction converts `loss`
    to a `Loss`, `stop` to a tuple and containers to immutable copies, so those fields are `Any`.
    """

    loss: Any = "squared"
    optimizer: Optimizer | str = "auto"
    solver: str | None = None
    l2: float | None = None  # None means 0, unless the data has no finite optimum.
    l1: float = 0.0
    penalty_scale: Any = None
    bounds: Any = None
    penalty: Penalty | None = None
    intercept: bool = True
    sample_weight: Any = None
    class_weight: ClassWeight = None
    offset: Any = None
    categorical: Any = None
    crosses: Any = None
    missing: str | None = None
    base: Any = None
    init: Any = None
    epochs: int | None = None
    tol: float | None = None
    batch_size: int | None = 32
    order: str = "shuffle"
    standardize: bool | None = None
    average: bool | int = False
    clip_norm: float | None = None
    stop: Any = None
    validation: Any = None
    metrics: Any = None
    callback: Any = None
    checkpoint: Any = None
    resume: Any = None
    keep_path: bool | str = False
    progress: bool | None = None
    seed: int = 0
    threads: int | None = None
    cache_bytes: float = 200_000_000
    # The remaining fields are not keywords.
    is_extended: bool = field(default=False, init=False)  # Whether `resume` came with `epochs`.
    monitor: Any = field(default=None, init=False)  # The `FitMonitor`, while a fit runs.
    should_warn: bool = field(default=True, init=False)  # False for an intermediate fit.
    is_theta_estimated: bool = field(default=False, init=False)  # Copied to the result.

    @classmethod
    def from_keywords(cls, loss: str | losses.Loss, keywords: Mapping[str, Any]) -> Settings:
        """Construct the settings from `loss` and `keywords`. Unknown keywords raise TypeError."""
        if not keywords.keys() <= _DEFAULTS.keys():
            unknown_names = keywords.keys() - _DEFAULTS.keys()
            raise TypeError(
                f"fit takes no {min(unknown_names)}. Its settings are {', '.join(_DEFAULTS)}; "
                "a learning rate is an argument of the optimizer, as in optimizer=fastgd.SGD(0.1)"
            )
        optimizer = keywords.get("optimizer")
        is_variance_reduced = isinstance(optimizer, Optimizer) and optimizer.is_variance_reduced
        if is_variance_reduced and getattr(optimizer, "learning_rate", None) is None:
            keywords = {"batch_size": 1, **keywords}  # Larger batches need more epochs to converge.
        return cls(loss=loss, **keywords)

    def __post_init__(self) -> None:
        self.loss = losses.resolve_loss(self.loss)
        _apply_normalizers(vars(self))
        self.stop = stopping.normalize_stopping_criteria(self.stop)
        self.callback = stopping.normalize_callbacks(self.callback)
        self.metrics = stopping.normalize_metrics(self.metrics, (*self.stop, self.learning_rate))
        check_number("l2", 0 if self.l2 is None else self.l2)
        check_number("l1", self.l1)
        check_number("cache_bytes", self.cache_bytes, interval_ends="[]")
        check_count("seed", self.seed, 0)
        check_count("threads", 1 if self.threads is None else self.threads)
        if self.intercept not in (True, False):
            raise TypeError(f"intercept must be True or False, not {self.intercept!r}")
        if self.keep_path not in (True, False, None, "updates"):
            raise ValueError(f"keep_path must be True, False or 'updates', not {self.keep_path!r}")
        if self.epochs is not None:
            check_count("epochs", self.epochs)
        if self.stop and self.validation is None and self.has_early_stopping:
            raise ValueError("NoImprovement needs validation=: a fraction such as 0.1, or (X, y)")
        if self.metrics and self.validation is None:
            raise ValueError(
                f"the metrics {list(self.metrics)} need validation=: a fraction such as 0.1, "
                "or (X, y)"
            )
        if self.checkpoint is not None and not isinstance(self.checkpoint, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, not {self.checkpoint!r}")
        if self.penalty is not None:
            self._check_custom_penalty()
        if isinstance(self.optimizer, Optimizer):
            self._check_optimizer_settings(self.optimizer)
        else:
            self._check_auto_settings()

    @property
    def encoding(self) -> Encoding:
        """The settings that convert a table's columns to features."""
        if self.categorical is None and self.crosses is None and self.missing is None:
            return DEFAULT_ENCODING
        return Encoding.from_settings(self.categorical, self.crosses, self.missing)

    @property
    def has_early_stopping(self) -> bool:
        """Whether `stop` includes a `NoImprovement` criterion."""
        return any(isinstance(criterion, stopping.NoImprovement) for criterion in self.stop)

    @property
    def learning_rate(self) -> Any:
        """The optimizer's `learning_rate`, or None for `optimizer="auto"`."""
        return getattr(self.optimizer, "learning_rate", None)

    @property
    def observes_epochs(self) -> bool:
        """Whether a setting may read the validation rows after each epoch."""
        is_adaptive_schedule = isinstance(self.learning_rate, stopping.Monitor)
        return bool(self.stop or self.metrics or self.callback or is_adaptive_schedule)

    def with_monitor(self, monitor: Any) -> Settings:
        """Return a shallow copy with `monitor`. Unlike `replace`, this repeats no validation."""
        settings = object.__new__(Settings)
        settings.__dict__ = vars(self).copy()
        settings.monitor = monitor
        return settings

    def make_penalty(self, data: DataShape) -> Any:
        """Return the custom `penalty` if there is one, else the `ElasticNet` for `data`."""
        if self.penalty is not None:
            return self.penalty
        l1: float | np.ndarray = float(self.l1)
        l2: float | np.ndarray = float(self.l2 or 0)
        if (penalty_scale := self.get_penalty_scale(data)) is not None:
            # An `l1` or `l2` of 0 remains a scalar.
            l1 = l1 and l1 * penalty_scale[:, None]
            l2 = l2 and l2 * penalty_scale[:, None] ** 2
        return ElasticNet(l1, l2, *columns.resolve_bounds(self.bounds, data))

    def get_penalty_scale(self, data: DataShape) -> np.ndarray | None:
        """Return `penalty_scale` with one value per column of `data`, or None if all are 1."""
        return columns.resolve_penalty_scale(self.penalty_scale, data, self.intercept)

    def _check_custom_penalty(self) -> None:
        """Raise unless `penalty` is a `Penalty` that is compatible with the other settings."""
        if not isinstance(self.penalty, Penalty):
            raise TypeError(
                f"penalty must be a fastgd.penalties.Penalty, not {self.penalty!r}: "
                "for a lasso or ridge penalty, pass l1 or l2"
            )
        has_elastic_net = (
            self.l1 or self.l2 or self.penalty_scale is not None or self.bounds is not None
        )
        if has_elastic_net or self.optimizer != "auto":
            raise ValueError(
                "penalty requires optimizer='auto', and no l1, l2, penalty_scale or bounds"
            )

    def _check_optimizer_settings(self, optimizer: Optimizer) -> None:
        """Raise ValueError or TypeError if a setting is invalid with `optimizer`."""
        if self.tol is not None:
            raise ValueError(
                f"tol={self.tol!r} requires optimizer='auto'; an optimizer runs its epochs "
                "unless a stop= criterion is met"
            )
        if self.solver is not None:
            raise ValueError(
                f"solver={self.solver!r} requires optimizer='auto': pass only one of the two"
            )
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)
        if self.order not in ORDERS:
            raise ValueError(f"order must be one of {ORDERS}, not {self.order!r}")
        check_count("average", self.average, 0)
        if self.clip_norm is not None:
            check_number("clip_norm", self.clip_norm, interval_ends="(]")
        if self.standardize not in (None, True, False):
            raise TypeError(f"standardize must be True or False, not {self.standardize!r}")
        if self.standardize is False and optimizer.learning_rate is None:
            raise ValueError("standardize=False needs an optimizer with a learning_rate")

    def _check_auto_settings(self) -> None:
        """Raise ValueError if a setting is invalid with `optimizer="auto"`."""
        if self.optimizer != "auto":
            raise ValueError(
                "optimizer must be 'auto' or an optimizer such as fastgd.Adam(), "
                f"not {self.optimizer!r}"
            )
        if self.tol is not None:
            check_number("tol", self.tol, 0, 1, "()")
        for setting_name in _OPTIMIZER_SETTING_NAMES:
            if getattr(self, setting_name) != _DEFAULTS[setting_name]:
                raise ValueError(
                    f"{setting_name} is for an optimizer, such as optimizer=fastgd.Adam(), "
                    f"not 'auto': expected the default {_DEFAULTS[setting_name]!r}, "
                    f"got {getattr(self, setting_name)!r}"
                )


_DEFAULTS = {setting.name: setting.default for setting in fields(Settings) if setting.init}


def expand_signature[F: Callable[..., Any]](keywords_type: type) -> Callable[[F], F]:
    """Return a decorator that makes `inspect.signature` and `help` list a function's `**settings`.

    Args:
        keywords_type: The TypedDict that annotates `**settings`. Defaults come from `Settings`.
    """
    annotations = keywords_type.__annotations__

    def set_signature(function: F) -> F:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        parameters += [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotations[name]
            )
            for name, default in _DEFAULTS.items()
            if name in annotations
        ]
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return set_signature


def normalize_settings(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return `keywords` with an immutable copy of each setting that is a container or an iterator.

    Data, such as `sample_weight` and `validation`, is not copied.
    """
    normalized_keywords = dict(keywords)
    _apply_normalizers(normalized_keywords)
    return normalized_keywords


def _apply_normalizers(keywords: dict[str, Any]) -> None:
    """Apply `_NORMALIZERS` to the values of `keywords` that are not None."""
    for setting_name, normalize_value in _NORMALIZERS.items():
        if (setting_value := keywords.get(setting_name)) is not None:
            keywords[setting_name] = normalize_value(setting_value)


def _normalize_init(init: Any) -> Any:
    """Return `(coef, intercept)` with read-only arrays, and any other `init` unchanged.

    `coef` may be a column vector or a scalar. A column vector alone implies an intercept of 0.
    """
    if isinstance(init, np.ndarray) and init.shape[1:] == (1,):
        init = (init, 0.0)
    if not (isinstance(init, tuple | list) and len(init) == 2):
        return init
    coef = convert_to_numbers(init[0], "init")
    if coef.ndim != 1 and coef.shape[1:] in ((), (1,)):
        coef = coef.ravel()
    coef = freeze_array(coef, "init")
    intercept = (
        freeze_array(convert_to_numbers(init[1], "init"), "init") if np.ndim(init[1]) else init[1]
    )
    is_frozen = type(init) is tuple and coef is init[0] and intercept is init[1]
    return init if is_frozen else (coef, intercept)


def _freeze_callables(setting_value: Any) -> Any:
    """Return a collection of criteria, callbacks or metrics as a tuple, and others unchanged."""
    is_collection = isinstance(setting_value, Iterable) and not (
        callable(setting_value) or isinstance(setting_value, str | Mapping)
    )
    return tuple(setting_value) if is_collection else setting_value


_NORMALIZERS: dict[str, Callable[[Any], Any]] = {
    "penalty_scale": columns.normalize_penalty_scale,
    "bounds": columns.normalize_bounds,
    "class_weight": freeze_mapping,
    "categorical": freeze_names,
    "crosses": freeze_names,
    "base": freeze_mapping,
    "init": _normalize_init,
    "stop": _freeze_callables,
    "metrics": _freeze_callables,
    "callback": _freeze_callables,
}
