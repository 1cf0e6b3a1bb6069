"""`minimize`: find a local minimum of a user's function or model."""

import inspect
from typing import Unpack

import numpy as np

from fastgd.errors import ensure_result
from fastgd.runtime.progress import apply_progress_keyword
from fastgd.solvers.function.arguments import MinimizeKeywords
from fastgd.solvers.function.full_batch import FullBatchSolver
from fastgd.solvers.function.layout import Parameters
from fastgd.solvers.function.mini_batch import MiniBatchSolver
from fastgd.solvers.function.minimum import Minimum
from fastgd.solvers.function.objective import GradientOption, UserFunction
from fastgd.solvers.function.per_sample_solver import PerSampleSolver
from fastgd.solvers.function.run import find_minimum
from fastgd.solvers.function.settings import MinimizeSettings
from fastgd.solvers.function.solver import FunctionSolver
from fastgd.solvers.function.variance_reduction import VarianceReducedSolver
lazy from fastgd.api.function_metrics import bind_prediction_metrics


@apply_progress_keyword
def minimize(
    f: UserFunction,
    x0: Parameters,
    gradient: GradientOption = None,
    **keywords: Unpack[MinimizeKeywords],
) -> Minimum:
    """Find a local minimum of `f`, starting from `x0`.

    >>> result = minimize(lambda x: x**2 + 5 * x + 10, 0.0)
    >>> round(result.x, 6), round(result.fun, 6), result.success
    (-2.5, 3.75, True)

    Args:
        f: `f(x, *args)` returns a number. With `data`, `f(x, *batch, *args)` returns the mean loss
            on the batch, which may have any number of rows. Or a `per_sample` function, which
            needs `data` and no `gradient`.
        x0: The initial parameters: a number, an array, or a tuple, list or dict of them, nested to
            any depth.
        gradient: A function with the arguments of `f` that returns the gradient in the structure of
            `x0`; or True, if `f` returns `(value, gradient)`. It is verified by finite differences.
            The default is central differences, with steps adapted to the precision of `f`.
        optimizer: The default is the optimizer of `resume`; otherwise `Adam()` with mini-batches or
            `clip_norm`; otherwise SciPy's L-BFGS-B. With a learning rate or a schedule, an
            optimizer applies its update formula exactly. Without one, it accepts only steps or
            epochs that decrease `f`: the learning rate increases after each acceptance, and is
            halved after each rejection. With `@njit` functions, the optimizer's loop is compiled.
        l2: The strength of the penalty `l2 * sum(x**2) / 2`, which is added to `f` (under
            `maximize`, subtracted). A number, or strengths in the form of `x0`, where a dict may
            omit keys. `fun`, `jac` and `history` include the penalty; validation values do not.
        bounds: `(low, high)`, each a number, None or limits in the form of `x0`; or a dict or list
            with such a tuple for each key or index, as in `{"theta": (0, None)}`. `x0` is projected
            onto the bounds, and `f` is never called outside them.
        steps: The number of steps, without `data`. The default is 1,000 for an optimizer with a
            learning rate, and otherwise a limit of 10,000.
        data: A tuple of arrays with the same number of rows, such as `(X, y)`; or a re-iterable
            of such tuples, which is read one chunk at a time in each pass.
        batch_size: The number of rows per step. With None, each epoch is one step on all rows, and
            `epochs` has the default of `steps`.
        epochs: The number of passes over `data`. The default is 20.
        order: The order of rows in an epoch: "shuffle", "sequential" or "replacement".
        seed: The seed of the row order and the validation split. The default is the seed of
            `resume`, or 0.
        validation: The fraction of the rows to hold out, or a tuple of arrays like `data`.
        clip_norm: The maximum Euclidean norm of the gradient, which is rescaled before each update.
        stop: Stopping criteria as in `fit`, evaluated after each step or epoch, with the parameters
            as one flat vector. Without `validation`, `NoImprovement` monitors `f`.
        metrics: Functions with the arguments of `f` that return a number, or a dict of them by
            name. After each epoch they are called on all validation rows, or else on `data`. Higher
            is better if the name has a word such as "accuracy" or "auc", and otherwise lower;
            `NoImprovement(mode=...)` overrides that. With `predict`, they are instead names,
            scorers or functions as in `fit`.
        predict: For `metrics` and `Epoch.predict`: `predict(x, *inputs, *args)`, or a `per_sample`
            function, where `inputs` are the arrays of `data` except the last, which is the target.
            It returns a regression's predictions, or a classifier's logits.
        callback: A function, or a list of them, that receives an `Epoch` after each step or epoch.
            `Epoch.model` has the parameters in the form of `x0`. The return value is ignored.
        checkpoint: The path of a file that is rewritten atomically after each epoch.
        resume: A previous result, whose optimizer, schedule, row order and settings continue. A
            checkpoint, or the `result` of a `KeyboardInterrupt`, finishes its planned run bit for
            bit, or runs `epochs` or `steps` more; only the structure of `x0` is used. Any other
            result starts a new run from `x0`, to which its state is matched by key.
        maximize: Find a local maximum instead. Values and gradients in the result are those of `f`,
            not of its negative.
        args: A tuple of additional arguments for `f` and `gradient`.
        keep_path: Record `x0` and the point after each step or epoch; with "updates", after each
            batch.
        progress: Whether to display a progress bar. By default, one appears after two seconds in a
            terminal or notebook.
        threads: The number of threads that evaluate a `per_sample` function on all rows. The
            default is all cores. It does not affect the result.

    Returns:
        The final parameters `x`, their value `fun` and gradient `jac`, and the run's history.

    Raises:
        ValueError: Finite differences contradict `gradient` at `x0`.
        DivergenceError: The learning rate was too large, or `f` is unbounded. In the first case,
            the message includes a stable rate. The error's `result` is the partial result.
        KeyboardInterrupt: After Ctrl-C, its `result` has the completed epochs, or is None.
    """
    try:
        with np.errstate(all="ignore"):  # Overflow is detected and reported as divergence.
            settings = MinimizeSettings.from_keywords(f, x0, gradient, keywords)
            if settings.predict:
                bind_prediction_metrics(settings)
            return find_minimum(settings, _make_solver)
    except KeyboardInterrupt as interrupt:
        ensure_result(interrupt, keywords.get("resume"))
        raise


def _make_solver(settings: MinimizeSettings) -> FunctionSolver:
    """Return the solver that takes the steps of `settings.optimizer`."""
    if not settings.uses_mini_batches:
        return FullBatchSolver(settings)
    if settings.uses_variance_reduction:
        return VarianceReducedSolver(settings)
    return PerSampleSolver(settings) if settings.per_sample else MiniBatchSolver(settings)


# `help` and notebooks then list each keyword with its default.
minimize.__signature__ = inspect.signature(MinimizeSettings).replace(return_annotation=Minimum)  # type: ignore[attr-defined]
