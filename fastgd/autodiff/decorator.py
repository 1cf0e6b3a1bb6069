"""`per_sample`, and the object that it returns."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgd.autodiff.program import Columns, LossProgram, Program
from fastgd.errors import check_count
from fastgd.solvers.function.layout import Layout, Parameters
from fastgd.solvers.function.row_subset import RowSubset
from fastgd.types import Features


class PerSample:
    """A NumPy function of one row, which fastgd differentiates and compiles. See `per_sample`.

    Each method, and each call of `minimize`, traces the function again. It therefore sees the
    current values of the variables that the function reads.
    """

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"per_sample needs a function, not {function!r}")
        functools.update_wrapper(self, function, updated=())

    def __repr__(self) -> str:
        return f"per_sample({getattr(self, '__qualname__', self.__wrapped__)})"

    def __reduce__(self) -> str | tuple[type, tuple[Any, ...]]:
        """Pickle a decorated function by name, because that name refers to this object."""
        name = getattr(self, "__qualname__", "")
        is_decorated = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_decorated else (PerSample, (self.__wrapped__,))

    def __call__(self, x: Parameters, *row: Any) -> Any:
        """Call the function in plain NumPy, on the parameters `x` and one `row` of each array."""
        return self.__wrapped__(x, *row)

    def value_and_grad(
        self,
        x: Parameters,
        *data: Features,
        args: tuple[Any, ...] = (),
        threads: int | None = None,
    ) -> tuple[float, Parameters]:
        """Compute the mean of the function over the rows of `data`, and its gradient.

        Args:
            x: The parameters: a number, an array, or a tuple, list or dict of them.
            *data: Arrays with the same number of rows.
            args: Additional arguments for the function, which follow the row.
            threads: The maximum number of threads. The default is all cores.

        Returns:
            The mean, and its dense float64 gradient in the structure of `x`.
        """
        program, flat_x, columns = self._trace_call(LossProgram, x, data, args, threads)
        gradient = np.empty(len(flat_x))
        mean_value = program.evaluate(flat_x, columns, None, gradient)
        return mean_value, program.layout.unflatten_parameters(gradient)

    def map(
        self,
        x: Parameters,
        *data: Features,
        args: tuple[Any, ...] = (),
        threads: int | None = None,
    ) -> np.ndarray:
        """Compute the function for each row of `data`.

        Args:
            x: The parameters: a number, an array, or a tuple, list or dict of them.
            *data: Arrays with the same number of rows.
            args: Additional arguments for the function, which follow the row.
            threads: The maximum number of threads. The default is all cores.

        Returns:
            An array with one result per row. A result may be a number or an array.
        """
        program, flat_x, columns = self._trace_call(Program, x, data, args, threads)
        return program.map_rows(flat_x, columns)

    def _trace_call[Traced: Program](
        self,
        program_class: type[Traced],
        x: Parameters,
        data: tuple[Features, ...],
        args: tuple[Any, ...],
        threads: int | None,
    ) -> tuple[Traced, np.ndarray, Columns]:
        """Return the traced program, the flat `x`, and the checked columns of `data`."""
        if threads is not None:
            check_count("threads", threads, 1)
        layout = Layout.from_parameters(x)
        arrays = RowSubset.from_data(data, "data").arrays
        program = program_class(self.__wrapped__, layout, arrays, args, threads)
        flat_x = layout.flatten_parameters(x, "x").astype(float, copy=False)
        return program, flat_x, program.check_rows(arrays, "data")


def per_sample(function: Callable[..., Any]) -> PerSample:
    """Decorate a NumPy `function` of one row, so that fastgd differentiates and compiles it.

    `minimize` accepts the result with `data` and without a gradient. A parameter array that integer
    data indexes gets sparse updates.

    >>> @per_sample
    ... def compute_loss(p, group, y):
    ...     return (p["means"][group] - y) ** 2 / 2
    >>> compute_loss.value_and_grad({"means": np.zeros(3)}, [0, 2], [1.0, 3.0])
    (2.5, {'means': array([-0.5,  0. , -1.5])})

    Args:
        function: `function(x, *row)` receives the parameters in the structure of `x0`, then one
            row of each data array. The manual lists the operations that it may use. Any other,
            such as `if` on a parameter or on data, raises `TypeError` when it is traced.

    Returns:
        A callable with the methods `value_and_grad` and `map`.
    """
    return function if isinstance(function, PerSample) else PerSample(function)
