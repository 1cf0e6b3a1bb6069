"""SVRG's gradient for a user's function (Johnson and Zhang, 2013).

With `snapshot` the parameters at the start of the epoch:

    g = batch_gradient(x) - batch_gradient(snapshot) + full_gradient(snapshot)
"""

import functools
from typing import Any

import numba
import numpy as np
from numba.extending import is_jitted

from fastgd.solvers.driver import Iterates
from fastgd.solvers.function.mini_batch import MiniBatchSolver
from fastgd.solvers.function.objective import Arguments, StepArrays
from fastgd.solvers.function.settings import MinimizeSettings


class VarianceReducedSolver(MiniBatchSolver):
    """Takes the steps of `MiniBatchSolver` with SVRG's gradient, which updates every parameter."""

    def __init__(self, settings: MinimizeSettings) -> None:
        super().__init__(settings)
        self.snapshot = np.empty(len(self.x))
        self.full_gradient = np.empty(len(self.x))  # The gradient of `f` at `snapshot`.
        self.step_arrays += self.snapshot, self.full_gradient, np.empty(len(self.x))

    def step(self) -> Iterates:
        self.snapshot[:] = self.x
        self.full_gradient[:] = self.settings.evaluator.compute_loss_and_gradient(self.snapshot)[1]
        return super().step()

    def select_evaluation_function(self) -> Any:
        evaluate = super().select_evaluation_function()
        return _compile_correction(evaluate) if is_jitted(evaluate) else _add_correction(evaluate)


@functools.lru_cache(maxsize=64)
def _compile_correction(evaluate: Any) -> Any:
    return numba.njit(_add_correction(evaluate))


def _add_correction(evaluate: Any) -> Any:
    """Return a `FlatFunction.evaluate` that writes SVRG's gradient instead of the batch's.

    Its `step_arrays` are those of `evaluate`, then the snapshot, its full gradient and a buffer.
    """

    def evaluate_with_correction(
        x: np.ndarray,
        x_buffer: np.ndarray,
        args: Arguments,
        step_arrays: StepArrays,
        out: np.ndarray,
    ) -> Any:
        snapshot, full_gradient, snapshot_gradient = step_arrays[-3:]
        evaluate(snapshot, x_buffer, args, step_arrays[:-3], snapshot_gradient)
        function_value = evaluate(x, x_buffer, args, step_arrays[:-3], out)
        np.subtract(out, snapshot_gradient, out)
        np.add(out, full_gradient, out)
        return function_value

    return evaluate_with_correction
