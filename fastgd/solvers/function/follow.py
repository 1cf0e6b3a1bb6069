"""Compatibility module: pickles from release 0.1.0 store this import path for `Minimum`."""

from fastgd.solvers.function.minimum import Minimum

__all__ = ["Minimum"]
