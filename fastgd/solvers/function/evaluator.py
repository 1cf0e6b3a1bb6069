"""The objective of `minimize` on any rows: the signed mean of the user's function, plus L2."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastgd.derivative_check import evaluate_or_nan
from fastgd.penalties import ElasticNet, has_nonzero
from fastgd.solvers.function.differences import DifferenceSteps
from fastgd.solvers.function.objective import Arguments, FlatFunction, StepArrays
from fastgd.solvers.function.penalty import evaluate_extension
from fastgd.solvers.function.row_chunks import Rows
from fastgd.solvers.function.row_subset import RowSubset

_MAX_SAMPLED_ROWS = 1024  # The sample size for an estimate of the mean of `f`.
# The sample size for the Hessian of a per-sample function, if that saves most of a pass.
_HESSIAN_SAMPLE_SIZE = 8192
_MIN_ROWS_TO_SAMPLE = 4 * _HESSIAN_SAMPLE_SIZE
_BLOCK_SIZE = 32_768  # Temporary vectors of this length stay in the CPU cache.
_NO_STEPS = DifferenceSteps(np.empty(0), np.empty(0))


def iter_block_slices(length: int) -> Iterator[slice]:
    """Yield consecutive slices that cover `length` entries, to avoid large temporary arrays."""
    return (slice(start, start + _BLOCK_SIZE) for start in range(0, length, _BLOCK_SIZE))


@dataclass(kw_only=True)
class Evaluator:
    """Evaluates `f`, and the objective `sign * f(x) + l2 @ x**2 / 2`, which solvers minimize.

    Points are flat float64 vectors. A "loss" is the mean of `f`, without the sign and the penalty.
    A signed "value" is that of the objective. Methods evaluate all training rows by default.
    """

    flat_function: FlatFunction  # The function for calls from Python.
    compiled_function: FlatFunction | None  # The function for compiled loops, if `f` is compiled.
    sign: float  # -1 under `maximize`, and otherwise 1.
    penalty: ElasticNet
    x_buffer: np.ndarray  # A flat vector with the dtype in which `f` receives its parameters.
    args: Arguments  # The arguments of `f` after the parameters and the data.
    probe_args: Arguments  # All arguments after the parameters, with the first batch as the data.
    training_rows: Rows | None  # None without `data`.
    batch_size: int | None  # None without mini-batches.
    is_per_sample: bool  # Whether `flat_function` accepts a `RowSubset` as its only argument.
    difference_steps: DifferenceSteps = _NO_STEPS  # The steps of finite-difference gradients.

    def __post_init__(self) -> None:
        self.has_l2 = has_nonzero(self.penalty.l2)
        is_in_memory = isinstance(self.training_rows, RowSubset | None)
        # Whether `probe_args` contains all training rows.
        self.is_single_call = is_in_memory and self.batch_size is None
        self.hessian_sample: RowSubset | None = None  # Replaces all rows in a `LocalModel`.
        rows = self.training_rows
        if (
            self.is_per_sample
            and not self.batch_size
            and rows
            and rows.row_count >= _MIN_ROWS_TO_SAMPLE
        ):
            rng = np.random.default_rng(0)
            row_numbers = rng.choice(rows.row_count, _HESSIAN_SAMPLE_SIZE, replace=False)
            self.hessian_sample = rows.select_rows(np.sort(row_numbers))
            self.probe_args = (self.hessian_sample,)
            self.is_single_call = False

    @property
    def step_arrays(self) -> StepArrays:
        """The `difference_steps` argument of `FlatFunction.evaluate`."""
        if self.penalty.bounded:
            return *self.difference_steps, self.penalty.low, self.penalty.high
        return *self.difference_steps, *_NO_STEPS

    @functools.cached_property
    def sampled_rows(self) -> Rows | None:
        """A fixed sample of at most `_MAX_SAMPLED_ROWS` training rows, if batches are used."""
        if not (self.training_rows and self.batch_size):
            return None
        row_count = self.training_rows.row_count
        if row_count <= _MAX_SAMPLED_ROWS:
            return self.training_rows
        row_numbers = np.random.default_rng(0).choice(row_count, _MAX_SAMPLED_ROWS)
        return self.training_rows.select_rows(row_numbers)

    def compute_penalty(self, x: np.ndarray) -> float:
        """Return the L2 term of the objective at `x`."""
        if not self.has_l2:
            return 0.0
        l2 = self.penalty.l2
        # Unlike a BLAS dot product, `einsum` does not depend on the number of threads.
        return (
            float(np.einsum("i,i,i", l2, x, x) if np.ndim(l2) else l2 * np.einsum("i,i", x, x)) / 2
        )

    def add_penalty(
        self, x: np.ndarray, loss: float, gradient: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Return the objective's value and gradient at `x`, given those of `f`.

        The objective's gradient overwrites `gradient`.
        """
        if self.sign < 0:
            np.negative(gradient, gradient)
        if self.has_l2:
            l2 = np.broadcast_to(self.penalty.l2, x.shape)
            for block in iter_block_slices(len(x)):
                gradient[block] += l2[block] * x[block]
        return self.sign * loss + self.compute_penalty(x), gradient

    def compute_loss(self, x: np.ndarray, rows: Rows | None = None) -> float:
        """Return the mean of `f` on `rows`."""
        return sum(
            row_fraction * float(self.flat_function.compute_value(x, self.x_buffer, args))
            for row_fraction, args in self._iter_call_arguments(rows)
        )

    def compute_loss_and_gradient(
        self, x: np.ndarray, rows: Rows | None = None, should_catch_errors: bool = False
    ) -> tuple[float, np.ndarray]:
        """Return the mean of `f` on `rows`, and its gradient.

        If `should_catch_errors`, a domain error in `f` gives NaNs. Errors in chunks propagate.
        """
        evaluate_batch = self._evaluate_batch_or_nan if should_catch_errors else self.evaluate_batch
        loss = 0.0
        gradient = None
        for row_fraction, args in self._iter_call_arguments(rows):
            block_loss, block_gradient = evaluate_batch(x, args)
            loss += row_fraction * block_loss
            if row_fraction != 1:
                block_gradient *= row_fraction
            gradient = block_gradient if gradient is None else gradient + block_gradient
        assert gradient is not None
        return loss, gradient

    def compute_value(self, x: np.ndarray, rows: Rows | None = None) -> float:
        """Return the objective's value on `rows`."""
        return self.sign * self.compute_loss(x, rows) + self.compute_penalty(x)

    def compute_value_and_gradient(
        self, x: np.ndarray, rows: Rows | None = None
    ) -> tuple[float, np.ndarray]:
        """Return the objective's value and gradient on `rows`."""
        return self.add_penalty(x, *self.compute_loss_and_gradient(x, rows))

    def evaluate_batch(self, x: np.ndarray, args: Arguments) -> tuple[float, np.ndarray]:
        """Return `f(x, *args)` and its gradient."""
        gradient = np.zeros(len(x))
        loss = self.flat_function.evaluate(
            x if self.is_per_sample else x.copy(), self.x_buffer, args, self.step_arrays, gradient
        )
        return float(loss), gradient

    def evaluate_or_nan(self, x: np.ndarray, rows: Rows | None = None) -> tuple[float, np.ndarray]:
        """Return the objective's value and gradient, or NaNs if `f` raises a domain error."""
        return self.add_penalty(x, *self.compute_loss_and_gradient(x, rows, True))

    def compute_extended_gradient(self, x: np.ndarray, rows: Rows | None = None) -> np.ndarray:
        """Return the gradient of `evaluate_or_nan`, extrapolated if `x` violates the bounds."""
        return evaluate_extension(lambda x: self.evaluate_or_nan(x, rows)[1], self.penalty, x)

    def probe_value(self, x: np.ndarray) -> float:
        """Return `sign * f(x, *probe_args)`, extrapolated if `x` violates the bounds.

        The result is NaN if `f` raises a domain error.
        """
        return self.sign * evaluate_extension(self._probe_loss, self.penalty, x)

    def probe_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Return `sign * f(x, *probe_args)` and its gradient, or NaNs after a domain error."""
        loss, gradient = self._evaluate_batch_or_nan(x, self.probe_args)
        return self.sign * loss, self.sign * gradient

    def _evaluate_batch_or_nan(self, x: np.ndarray, args: Arguments) -> tuple[float, np.ndarray]:
        try:
            return self.evaluate_batch(x, args)
        except ArithmeticError, ValueError:
            return math.nan, np.full(len(x), math.nan)

    def _probe_loss(self, x: np.ndarray) -> float:
        return evaluate_or_nan(self.flat_function.compute_value, x, self.x_buffer, self.probe_args)

    def _iter_call_arguments(self, rows: Rows | None) -> Iterator[tuple[float, Arguments]]:
        """Yield the weight and the arguments of each call of `f` in a mean over `rows`."""
        if rows is None and self.is_single_call:
            yield 1.0, self.probe_args
            return
        rows = rows or self.training_rows
        assert rows
        for part in rows.iter_parts():
            if self.is_per_sample:
                yield part.row_count / rows.row_count, (part,)
                continue
            for block in part.iter_blocks(self.batch_size or part.row_count):
                yield block[0].shape[0] / rows.row_count, (*block, *self.args)
