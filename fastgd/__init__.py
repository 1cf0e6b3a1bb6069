"""Fit linear models by compiled gradient descent: the optimum by default, on raw data."""

from fastgd import losses, penalties, schedules, stopping
from fastgd.api.fit import fit
from fastgd.errors import ConvergenceWarning, DivergenceError
from fastgd.optimizers import (
    FTRL,
    SAGA,
    SGD,
    SVRG,
    Adadelta,
    AdaGrad,
    Adam,
    Adamax,
    Lion,
    Momentum,
    NAdam,
    Optimizer,
    Polyak,
    Prodigy,
    RAdam,
    RMSProp,
    ScheduleFree,
)
from fastgd.result import Result

# Imported on first use, to reduce the import time of programs that only call `fit`.
lazy from fastgd import reference
lazy from fastgd.api.compare import compare
lazy from fastgd.api.fit_path import fit_path
lazy from fastgd.api.load import load
lazy from fastgd.api.minimize import minimize
lazy from fastgd.api.path import Path
lazy from fastgd.api.precompile import precompile
lazy from fastgd.api.search import search
lazy from fastgd.api.trainer import Trainer
lazy from fastgd.autodiff import per_sample
lazy from fastgd.data.sources.parquet import from_parquet

__version__ = "0.5.0"

__all__ = [
    "FTRL",
    "SAGA",
    "SGD",
    "SVRG",
    "AdaGrad",
    "Adadelta",
    "Adam",
    "Adamax",
    "ConvergenceWarning",
    "DivergenceError",
    "Lion",
    "Momentum",
    "NAdam",
    "Optimizer",
    "Path",
    "Polyak",
    "Prodigy",
    "RAdam",
    "RMSProp",
    "Result",
    "ScheduleFree",
    "Trainer",
    "compare",
    "fit",
    "fit_path",
    "from_parquet",
    "load",
    "losses",
    "minimize",
    "penalties",
    "per_sample",
    "precompile",
    "reference",
    "schedules",
    "search",
    "stopping",
]
