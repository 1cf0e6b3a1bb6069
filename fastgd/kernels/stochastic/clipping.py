"""Gradient clipping: `g * min(clip_norm / |g|, 1)` (Pascanu, Mikolov and Bengio, 2013)."""

import math
from collections.abc import Callable
from typing import Any

from fastgd.jit import inline

# Any finite value divided by this has a finite square. It is not a power of two, which LLVM would
# turn into a factor and move outside the square.
_OVERFLOW_DIVISOR = 1e180


def make_clip_factor(sum_squares: Callable[..., float]) -> Callable[..., float]:
    """Return a compiled `compute_clip_factor(clip_norm, *args)` that is safe from overflow.

    Args:
        sum_squares: A compiled `sum_squares(divisor, *args)` that returns the sum of
            `(g / divisor) ** 2` over the gradient's entries.
    """

    @inline
    def compute_clip_factor(clip_norm: float, *args: Any) -> float:
        squared_norm = sum_squares(1.0, *args)
        if squared_norm == math.inf:
            reduced_norm = math.sqrt(sum_squares(_OVERFLOW_DIVISOR, *args))
            return min(clip_norm / reduced_norm / _OVERFLOW_DIVISOR, 1.0)
        return min(clip_norm / math.sqrt(squared_norm), 1.0)

    return compute_clip_factor
