"""`fit`: validate the settings, load the data and run a solver."""

import functools
import numbers
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from fastgd.api.fit_monitor import FitMonitor
from fastgd.data import loading, splits
from fastgd.data.base_levels import find_reference_indices
from fastgd.data.dataset import Dataset
from fastgd.data.inputs import Inputs
from fastgd.data.tables import is_table
from fastgd.errors import DivergenceError, attach_result, check_number, ensure_result
from fastgd.losses import EstimatedNegativeBinomial
from fastgd.optimizers import Optimizer
from fastgd.result import Result, set_input_spec
from fastgd.runtime.progress import apply_progress_keyword
from fastgd.settings import Settings, expand_signature
from fastgd.solvers.setup import make_problem
from fastgd.types import Features, FitKeywords, LossLike, Targets, Validation
lazy from fastgd.api.resume import restore_settings
lazy from fastgd.api.theta import fit_with_estimated_theta
lazy from fastgd.data.sources.parquet import Parquet
lazy from fastgd.solvers.batch import fitting
lazy from fastgd.solvers.stochastic.fitting import fit_with_optimizer

# Fits the training data, given the validation data, the settings and the start time.
type Solve = Callable[[Dataset, Dataset | None, Settings, float], Result]


class _DefaultName(str):
    """A string whose identity shows that the caller omitted an argument."""


DEFAULT_LOSS: Any = _DefaultName("squared")  # With `resume`, it stands for the saved loss.


@expand_signature(FitKeywords)
@apply_progress_keyword
def fit(
    X: Features,
    y: Targets | None = None,
    loss: LossLike = DEFAULT_LOSS,
    **settings: Unpack[FitKeywords],
) -> Result:
    """Fit a linear model: minimize the weighted mean loss plus `l2/2 * |coef|^2 + l1 * |coef|_1`.

    >>> result = fit([[1.0], [2.0], [3.0]], [3.0, 5.0, 7.0])
    >>> result.coef.round(6), round(result.intercept, 6)
    (array([2.]), 1.0)

    Args:
        X: The features, of shape (rows, columns), which need no scaling: an array, sparse matrix,
            memory map, data frame or Dask collection, `from_parquet(...)`, or a re-iterable of
            tables or `(X, y)` chunks.
        y: Class labels or regression targets, with one column per target if there are several. For
            "logistic", also proportions or a 0/1 multilabel matrix. It may name columns of X.
        loss: The name of a loss, such as "squared" or "logistic", or a `fastgd.losses.Loss`.
        optimizer: "auto" selects a solver and runs it to the optimum. An optimizer such as `Adam()`
            runs for `epochs`.
        solver: For "auto", the solver to use instead of the selected one, such as "lbfgs".
        l2: The strength of the L2 (ridge) penalty. The intercept is never penalized. None means 0,
            except that separated coefficients have a small penalty, with a warning.
        l1: The strength of the L1 (lasso) penalty.
        penalty_scale: The penalties apply to `penalty_scale * coef`. It is "std" for the columns'
            standard deviations, an array, a dict by column name, or `("std", array or dict)` for
            their product. A factor of 0 leaves a column unpenalized.
        bounds: Box constraints on the coefficients: `(low, high)`, each a number, an array or None,
            or a dict of such pairs by column name.
        penalty: A custom `fastgd.penalties.Penalty`, which replaces `l1`, `l2`, `penalty_scale` and
            `bounds`.
        intercept: Whether to fit an intercept.
        sample_weight: One weight per row, or a column name. A weight of k equals k copies of a row.
        class_weight: "balanced", or a dict from labels to weights.
        offset: A term added to each row's score, or a column name. A named column is read again at
            prediction. Values must be passed again there and with validation data; 0 means none.
        categorical: The numeric or date columns to one-hot encode. Text columns always are.
        crosses: Interactions, as pairs of column names. Two categorical columns add a coefficient
            per pair of levels, and a categorical and a numeric column add a slope per level.
        missing: "indicator" encodes a table's missing values as an extra level, or for a numeric
            column as its mean and a 0/1 indicator feature. None rejects missing values.
        base: A dict from unpenalized categorical columns to their reference level, whose
            coefficient is 0. The default is the most frequent level.
        init: The initial parameters: a `Result`, or `(coef, intercept)`.
        epochs: The number of passes over the data for an optimizer (default 20), or the iteration
            limit for "auto".
        tol: For "auto", the tolerance on the objective's relative gap to the optimum. The default
            is 1e-7, or 1e-5 for a nonsmooth loss.
        batch_size: For an optimizer, the number of rows per update. None uses all rows.
        order: For an optimizer, the row order: "shuffle", "sequential" or "replacement".
        standardize: Whether an optimizer runs on centered and scaled columns. By default it does
            only if it has no `learning_rate`.
        average: For an optimizer, return the mean of all iterates (True), or of those after this
            number of updates.
        clip_norm: For an optimizer, the maximum Euclidean norm of each batch's gradient.
        stop: A stopping criterion or a list of them: callables that receive an `Epoch` and return
            True to stop. See `fastgd.stopping`.
        validation: The fraction of rows to hold out, or `(X, y[, sample_weight[, offset]])`.
        metrics: Metrics to compute on the validation rows after each epoch, for
            `result.metric_history`: names, scorers or functions as in the `scoring` of `search`,
            in a list or in a dict by name.
        callback: A function, or a list of them, that receives an `Epoch` after each epoch. Its
            return value is ignored.
        checkpoint: A file that is replaced atomically after each epoch, with a result that
            `fastgd.load` reads and `resume` accepts.
        resume: The result of an earlier run on the same data. The run continues with its settings
            to its planned end, or for `epochs` more epochs.
        keep_path: Store the parameters in `result.path`, at the start and after each epoch (True)
            or each update ("updates").
        progress: Whether to show a progress bar. By default one appears after two seconds in a
            terminal or notebook.
        seed: The random seed of the row order and of the validation split.
        threads: The number of threads, by default all cores. The result does not depend on it.
        cache_bytes: Chunks or Parquet files up to this total size are cached in memory.

    Returns:
        The fitted model, with its convergence status and history.

    Raises:
        DivergenceError: The learning rate is too large. `suggested_rate` is a stable rate.
        KeyboardInterrupt: After Ctrl-C. Its `result` is the model so far, or None.
    """
    try:
        return load_and_fit(X, y, loss, settings, _solve)
    except KeyboardInterrupt as interrupt:
        ensure_result(interrupt, settings.get("resume"))
        raise


def load_and_fit(
    X: Features, y: Targets | None, loss: LossLike, keywords: Mapping[str, Any], solve: Solve
) -> Result:
    """Run `fit(X, y, loss, **keywords)`, with `solve` as the implementation of the solvers."""
    start_time = time.perf_counter()
    if keywords.get("resume") is None:
        settings = Settings.from_keywords(loss, keywords)
    else:
        settings = restore_settings(
            keywords if loss is DEFAULT_LOSS else {**keywords, "loss": loss}
        )
    data, validation = load_data(X, y, settings)
    return fit_dataset(data, validation, settings, start_time, solve)


def _solve(
    data: Dataset, validation: Dataset | None, settings: Settings, start_time: float
) -> Result:
    """The compiled `Solve`."""
    if not isinstance(settings.optimizer, Optimizer):
        return fitting.fit_dataset(data, validation, settings, start_time)
    result = fit_with_optimizer(make_problem(data, settings), validation, settings, start_time)
    result.penalty_scale = settings.get_penalty_scale(data)
    return result


def fit_dataset(
    data: Dataset,
    validation: Dataset | None,
    settings: Settings,
    start_time: float,
    solve: Solve = _solve,
) -> Result:
    """Fit a model to the loaded `data` with `solve`, and evaluate it on any `validation` data.

    `start_time` is the `time.perf_counter()` value from which `Result.times` is measured.
    """
    if isinstance(settings.loss, EstimatedNegativeBinomial):
        fit_function = functools.partial(fit_dataset, solve=solve)
        return fit_with_estimated_theta(fit_function, data, validation, settings, start_time)
    monitor = FitMonitor(data, validation, settings)
    # Divergence and too large steps cause overflow, which the solvers detect.
    with np.errstate(all="ignore"):
        try:
            result = solve(data, validation, settings.with_monitor(monitor), start_time)
            return monitor.finish_fit(result)
        except DivergenceError as error:
            if isinstance(error.result, Result):
                set_input_spec(error.result, data.input_spec)
            raise
        except KeyboardInterrupt as interrupt:
            attach_result(interrupt, monitor.make_interrupted_result(interrupt))
            raise
        finally:
            monitor.detach_driver()


def load_data(X: Features, y: Targets | None, settings: Settings) -> tuple[Dataset, Dataset | None]:
    """Load `X` and `y` under `settings`, and return the training and validation data sets.

    The validation data set is None if `settings.validation` is None. A `Result` in `settings.init`
    is replaced by a copy that is aligned with the data's columns.
    """
    data, validation_data = _load_and_split(X, y, settings)
    if validation_data and settings.class_weight is not None:
        validation_data.load_without_class_weights = lambda: _load_and_split(
            X, y, replace(settings, class_weight=None)
        )[1]
    return data, validation_data


def _load_and_split(
    X: Features, y: Targets | None, settings: Settings
) -> tuple[Dataset, Dataset | None]:
    """Return the data sets of `load_data`, without `load_without_class_weights`."""
    inputs = Inputs(X, y, settings.sample_weight, settings.offset)
    load_arguments = settings.loss, settings.class_weight, settings.threads, settings.cache_bytes
    encoding = settings.encoding
    if settings.optimizer != "auto":
        encoding = replace(encoding, is_row_major=True)
    data = loading.load_dataset(inputs, *load_arguments, encoding)
    find_reference_indices(data.schema, settings.base)  # Rejects an unknown level before the fit.
    if isinstance(settings.init, Result):
        settings.init = _align_init(settings.init, data)
    if settings.validation is None:
        return data, None
    if isinstance(settings.validation, numbers.Real):
        check_number("validation", settings.validation, 0, 1, "()")
        return splits.split_validation(data, float(settings.validation), settings.seed)
    validation_inputs = _make_validation_inputs(settings.validation, inputs)
    validation_inputs = validation_inputs._replace(spec=data.input_spec)
    validation_data = loading.load_dataset(validation_inputs, *load_arguments, template=data)
    if (validation_data.column_count, validation_data.output_count) != (
        data.column_count,
        data.output_count,
    ):
        raise ValueError(
            f"the validation data has {validation_data.column_count} columns and "
            f"{validation_data.output_count} targets, but the training data has "
            f"{data.column_count} and {data.output_count}"
        )
    return data, validation_data


def _align_init(initial_model: Result, data: Dataset) -> Result:
    """Return `initial_model` with its features and named targets in the order of `data`."""
    if initial_model.schema and data.schema:
        coef = data.schema.align_coefficients(initial_model.coef, initial_model.schema)
        initial_model = replace(initial_model, coef=coef, schema=data.schema)
    target_names = data.input_spec.target_names
    if len(target_names) > 1 and sorted(target_names) == sorted(initial_model.target_names):
        output_indices = list(map(initial_model.target_names.index, target_names))
        initial_model = replace(
            initial_model,
            coef=initial_model.coef[:, output_indices],
            intercept=initial_model.intercept[output_indices],
            target_names=target_names,
        )
    return initial_model


def _make_validation_inputs(validation: Validation, training_inputs: Inputs) -> Inputs:
    """Convert the `validation` setting to `Inputs`.

    A table without `y` supplies its target, weights and offset from the columns that
    `training_inputs` names.
    """
    if isinstance(validation, tuple | list) and 2 <= len(validation) <= 4:
        return Inputs(*validation)
    if isinstance(validation, Parquet) and "y" in validation.roles:
        return Inputs(validation)
    if isinstance(validation, Parquet) or is_table(validation):
        shared_arguments = training_inputs.get_shared_arguments()
        if "y" in shared_arguments:
            return Inputs(validation, **shared_arguments)
    raise TypeError(
        "validation must be a fraction of the rows, such as 0.1, or a pair (X, y), "
        f"not {type(validation).__name__}"
    )
