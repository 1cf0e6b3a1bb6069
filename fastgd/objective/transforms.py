"""Changes of variables that make a problem cheaper to solve and preserve its optimum.

A transform maps the coefficients of the transformed problem, shaped (columns, ...), to those of
the original problem. `Problem` applies its transforms in sequence, after undoing its centering.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np


class Transform(Protocol):
    """A linear map between the coefficients of two equivalent problems."""

    def restore(self, coef: np.ndarray) -> np.ndarray:
        """Return the original coefficients, or their gradient, for the transformed `coef`.

        Any rows after the coefficients, such as the intercept, are appended unchanged.
        """

    def apply(self, coef: np.ndarray) -> np.ndarray:
        """Return the transformed coefficients whose scores equal those of the original `coef`."""


@dataclass(frozen=True, eq=False)
class ColumnSelection:
    """Omits the columns whose coefficients remain 0, such as unused hash buckets."""

    selected_indices: np.ndarray
    original_column_count: int

    def restore(self, coef: np.ndarray) -> np.ndarray:
        """Return `coef` for all original columns, with 0 for the omitted ones."""
        selected_count = len(self.selected_indices)
        omitted_count = self.original_column_count - selected_count
        original_coef = np.zeros((len(coef) + omitted_count, *coef.shape[1:]))
        original_coef[self.selected_indices] = coef[:selected_count]
        original_coef[self.original_column_count :] = coef[selected_count:]
        return original_coef

    def apply(self, coef: np.ndarray) -> np.ndarray:
        """Return the rows of `coef` at `selected_indices`."""
        return coef[self.selected_indices]
