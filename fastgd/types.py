"""Type aliases and keyword dictionaries of the public API, for annotations.

Aliases are evaluated lazily, and optional libraries are matched structurally, so this module
imports neither pandas nor SciPy.
"""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict

import numpy as np
lazy from numpy.typing import ArrayLike, NDArray

from fastgd.losses import Loss
from fastgd.optimizers import Optimizer
from fastgd.penalties import Penalty
from fastgd.stopping import Callback, Stop
lazy from fastgd.data.sources.parquet import Parquet


class SparseMatrix(Protocol):
    """A SciPy sparse array or matrix."""

    def tocsr(self) -> Any:
        """Return the matrix in CSR format."""


class DataFrame(Protocol):
    """A table with named columns, from a library such as pandas, Polars, PyArrow or Dask."""

    @property
    def columns(self) -> Any: ...


class Series(Protocol):
    """A pandas Series, whose index labels are matched to column names."""

    @property
    def iloc(self) -> Any: ...


class FittedModel(Protocol):
    """A `fastgd.Result`, matched structurally because `fastgd.result` imports this module."""

    @property
    def coef(self) -> np.ndarray: ...

    @property
    def stop_reason(self) -> str: ...


class Splitter(Protocol):
    """A scikit-learn cross-validation splitter."""

    def split(self, X: Any, y: Any, groups: Any, /) -> Iterable[tuple[Any, Any]]:
        """Yield the training and test row indices of each fold."""


# Data. `Iterable[Any]` covers lists of rows, dicts of columns and iterables of chunks.
type FloatArray = NDArray[np.float64]
type Features = ArrayLike | SparseMatrix | DataFrame | Parquet | Iterable[Any]
# Values, or the names of the columns of X that hold them.
type Targets = ArrayLike | SparseMatrix | DataFrame | Sequence[Any]
# One value for each row, one for all rows, or the name of a column of X.
type RowValues = ArrayLike | DataFrame | Sequence[Any]
# A fraction of the rows, `(X, y[, sample_weight[, offset]])`, or a table that includes the target.
type Validation = float | Sequence[Any] | DataFrame | Parquet

# Options.
type LossName = Literal[
    "squared",
    "huber",
    "quantile",
    "epsilon_insensitive",
    "poisson",
    "negative_binomial",
    "gamma",
    "tweedie",
    "logistic",
    "hinge",
    "squared_hinge",
    "modified_huber",
]
type LossLike = LossName | Loss
type OptimizerLike = Literal["auto"] | Optimizer
type SolverName = Literal[
    "newton",
    "newton-cg",
    "lbfgs",
    "working-set",
    "coordinate-descent",
    "row-space",
    "dual-newton",
    "smoothing",
    "interior-point",
    "aggregation",
    "dual-ascent",
    "proximal-gradient",
]
type Order = Literal["shuffle", "sequential", "replacement"]
type Missing = Literal["indicator"]
type KeepPath = bool | Literal["updates"]
type Stops = Stop | Iterable[Stop]
type Callbacks = Callback | Iterable[Callback]
type MetricLike = str | Callable[..., float]  # A name, a scikit-learn scorer or a function.
type Metrics = MetricLike | Iterable[MetricLike] | Mapping[str, MetricLike]
type ClassWeights = Literal["balanced"] | Mapping[Any, float]
type WeightType = Literal["variance", "frequency", "sampling"]
type CovarianceType = Literal["model", "robust", "HC0", "HC1", "HC3"]
# Row labels or a column name, or several of either for multiway clustering.
type Clusters = RowValues | Sequence[RowValues]
type Alphas = int | Iterable[float]  # The penalty strengths of a path, or their count.
# A fold count, a splitter, or pairs of (training, test) row indices.
type Folds = int | Splitter | Iterable[Sequence[ArrayLike]]

# Settings that refer to columns. None in a bound means no limit.
type ColumnNames = Hashable | Iterable[Hashable]
type Crosses = Iterable[Iterable[Hashable]]
type BaseLevels = Mapping[Any, Any] | Series
type PenaltyFactors = Sequence[float] | np.ndarray | Mapping[Any, Any] | Series
type PenaltyScale = Literal["std"] | PenaltyFactors | tuple[Literal["std"], PenaltyFactors]
type Bound = float | Sequence[float | None] | np.ndarray | Mapping[Any, Any] | Series | None
type Bounds = Sequence[Bound] | Mapping[Any, Sequence[Bound]]
# A result, `(coef, intercept)`, or a column of coefficients.
type Init = FittedModel | Sequence[ArrayLike] | np.ndarray


class ModelKeywords(TypedDict, total=False):
    """The keywords that `fit`, `fit_path` and `Trainer` share. `fit` describes each."""

    penalty_scale: PenaltyScale | None
    bounds: Bounds | None
    intercept: bool
    class_weight: ClassWeights | Series | None
    categorical: ColumnNames | None
    crosses: Crosses | None
    missing: Missing | None
    base: BaseLevels | None
    seed: int


class TrainerKeywords(ModelKeywords, total=False):
    """The keywords of `fit` that `Trainer` accepts."""

    optimizer: OptimizerLike
    l2: float | None
    l1: float
    init: Init | None
    batch_size: int | None
    order: Order
    standardize: bool | None
    average: bool | int
    clip_norm: float | None


class PathKeywords(ModelKeywords, total=False):
    """The keywords of `fit` that `fit_path` accepts."""

    solver: SolverName | None
    sample_weight: RowValues | None
    offset: RowValues | None
    tol: float | None
    validation: Validation | None
    progress: bool | None
    threads: int | None
    cache_bytes: float


class FitKeywords(TrainerKeywords, PathKeywords, total=False):
    """All keywords of `fit` after `loss`. `fastgd.settings.Settings` holds their defaults."""

    penalty: Penalty | None
    epochs: int | None
    stop: Stops | None
    metrics: Metrics | None
    callback: Callbacks | None
    checkpoint: str | os.PathLike[str] | None
    resume: FittedModel | None
    keep_path: KeepPath


class SearchKeywords(FitKeywords, total=False):
    """All keywords of `fit`, for functions such as `search` that take `loss` as one of them."""

    loss: LossLike
