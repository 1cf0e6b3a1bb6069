"""Convert trainer state from earlier format versions, in files or pickles, to the current version.

Results need no conversion: their new fields have defaults, and `Schema` reads its older forms.
"""

import math
from typing import Any

import numpy as np

from fastgd.kernels.online.ftrl import N_FIELD, SIGMA_FIELD, Z_FIELD
from fastgd.kernels.online.newton import ABSOLUTE_DERIVATIVE_ROW, BANDWIDTH_ROW, LOSS_ROW
from fastgd.kernels.online.running_sums import (
    MAX_FIELD,
    MAX_TARGET_ROW,
    MEAN_ROW,
    MIN_FIELD,
    SCATTER_ROW,
    SQUARE_SUM_FIELD,
    SUM_FIELD,
    TOTALS,
    WEIGHT_ROW,
)
from fastgd.solvers.online.ftrl import FtrlLearner
from fastgd.solvers.online.learner import COUNTS, Learner
from fastgd.solvers.online.newton import NewtonLearner
from fastgd.solvers.online.optimizer import OptimizerLearner

type StateArrays = dict[str, np.ndarray]

# Rows of the version 1 array "slots", which had the same layout for every optimizer.
_V1_W_ROW = 0
_V1_FIRST_STATE_ROW = 1
_V1_SECOND_STATE_ROW = 2
_V1_THIRD_STATE_ROW = 3  # FTRL's sigma, or the offset of the sum of averaged iterates.
_V1_GRADIENT_SCALE_ROW = 5
_V1_STEP_SCALE_ROW = 6
# The row for each name in an optimizer's `state`.
_V1_STATE_ROWS = {"m": _V1_FIRST_STATE_ROW, "v": _V1_SECOND_STATE_ROW, "unit": _V1_SECOND_STATE_ROW}
_V1_ROW_COUNT_INDEX = 1  # The index of the row count in the array "counts".
_V1_WARM_START_INDEX = 3  # An index into "tally". Earlier entries are the `NEWTON_COUNTERS` fields.
_V1_CONSTANT_COLUMN_SCALE = 1e150  # The entry of "scale" for a column that had not varied.


def migrate_trainer_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return a fitted trainer's saved `state` with the top-level keys of the current version.

    Version 1 has no "version" key and no progressive loss.
    """
    if "version" in state:
        return state
    row_count = state["memory"]["counts"][_V1_ROW_COUNT_INDEX]
    column_count = len(state["result"].coef)
    return state | {"totals": (row_count, 0.0, 0.0), "places": None, "columns": column_count}


def migrate_learner_arrays(state: dict[str, Any], learner: Learner) -> StateArrays:
    """Return the arrays of `state` in the layout of `learner`, which is in its initial state.

    Arrays that version 1 lacks are set to their initial values.
    """
    v1_arrays: StateArrays = state["memory"]
    if "version" in state:
        return v1_arrays
    arrays = {name: array.copy() for name, array in learner.state_arrays.items()}
    # Version 1 lacks the sums that the safeguards require. `warm_start_rows` = inf disables them.
    arrays |= {"center": v1_arrays["center"], "counts": np.append(v1_arrays["counts"], math.inf)}
    if isinstance(learner, NewtonLearner):
        if learner.is_exact and not v1_arrays["tally"][_V1_WARM_START_INDEX]:
            arrays["counts"].view(COUNTS)["warm_start_rows"] = 0
        _migrate_newton_arrays(v1_arrays, arrays)
        return arrays
    if "y_pool" in v1_arrays:
        _migrate_target_statistics(v1_arrays, arrays, learner)
        _migrate_column_statistics(v1_arrays, arrays, learner)
    if isinstance(learner, FtrlLearner):
        _migrate_ftrl_arrays(v1_arrays, arrays, learner)
    else:
        assert isinstance(learner, OptimizerLearner)
        _migrate_optimizer_arrays(v1_arrays, arrays, learner)
    return arrays


def _migrate_newton_arrays(v1_arrays: StateArrays, arrays: StateArrays) -> None:
    """Copy the state of a `NewtonLearner` from `v1_arrays` to `arrays`."""
    residual_row_indices = [LOSS_ROW, ABSOLUTE_DERIVATIVE_ROW, BANDWIDTH_ROW]
    arrays["residuals"][residual_row_indices] = v1_arrays["notes"][:, : len(residual_row_indices)].T
    for name in "w", "gradient", "hessian":
        arrays[name] = v1_arrays[name]
    arrays["tally"] = v1_arrays["tally"][:_V1_WARM_START_INDEX]


def _migrate_ftrl_arrays(v1_arrays: StateArrays, arrays: StateArrays, learner: FtrlLearner) -> None:
    """Write the FTRL state in `v1_arrays` to `arrays`, in the layout of `learner`."""
    parameters = learner.get_parameter_view(arrays["columns"])
    v1_state_table = v1_arrays["slots"]
    v1_state_table = v1_state_table.reshape(len(v1_state_table), -1, learner.output_count)[
        :, : len(parameters)
    ]
    column_scales = v1_arrays["scale"]
    max_magnitudes = np.where(column_scales < _V1_CONSTANT_COLUMN_SCALE, 1 / column_scales, 1.0)
    is_updated = v1_state_table[_V1_THIRD_STATE_ROW] > 0
    parameters[..., Z_FIELD] = np.where(
        is_updated, v1_state_table[_V1_FIRST_STATE_ROW], v1_state_table[_V1_W_ROW]
    )
    np.divide(
        v1_state_table[_V1_SECOND_STATE_ROW],
        v1_state_table[_V1_GRADIENT_SCALE_ROW] ** 2,
        out=parameters[..., N_FIELD],
        where=is_updated,
    )
    parameters[..., SIGMA_FIELD] = (
        v1_state_table[_V1_THIRD_STATE_ROW] / max_magnitudes[: len(parameters), None]
    )
    step_count = v1_arrays["clock"][0]
    squared_norm_sum = v1_arrays["norms"][1]  # It also substitutes for `entry_count_sum`.
    arrays["counters"] = np.array([step_count, squared_norm_sum, squared_norm_sum])


def _migrate_optimizer_arrays(
    v1_arrays: StateArrays, arrays: StateArrays, learner: OptimizerLearner
) -> None:
    """Write the optimizer state in `v1_arrays` to `arrays`, in the layout of `learner`."""
    v1_state_table = v1_arrays["slots"]
    parameter_shape = arrays["w"].shape
    scale_row_slice = slice(_V1_GRADIENT_SCALE_ROW, _V1_STEP_SCALE_ROW + 1)
    arrays |= {
        "w": v1_state_table[_V1_W_ROW].reshape(parameter_shape),
        "moments": v1_state_table[
            [_V1_STATE_ROWS[name] for name in learner.optimizer.initial_state]
        ],
        "sum_offset": v1_state_table[_V1_THIRD_STATE_ROW].reshape(parameter_shape)[
            : len(arrays["sum_offset"])
        ],
        "scales": v1_state_table[scale_row_slice, : arrays["scales"].shape[1]],
        "counters": v1_arrays["clock"],
        "last_update": v1_arrays["stamps"],
        "ceiling": v1_arrays["ceiling"],
    }
    if learner.is_scaled:
        column_scales = v1_arrays["scale"]
        arrays["scale"] = np.where(column_scales < _V1_CONSTANT_COLUMN_SCALE, column_scales, 0.0)
        arrays["units"] = v1_arrays["units"]
        arrays["norms"] = v1_arrays["norms"][: len(arrays["norms"])]


def _migrate_target_statistics(
    v1_arrays: StateArrays, arrays: StateArrays, learner: Learner
) -> None:
    """Write the target statistics in `v1_arrays["y_pool"]` to `arrays`.

    "y_pool" contains the weight, mean, variance, minimum and maximum over a subset of the chunks.
    """
    total_weight, mean, variance, _, max_target = v1_arrays["y_pool"]
    if learner.space.loss.classifies:  # Assume balanced classes.
        mean = np.full(1, 1 / max(learner.output_count, 2))
        variance = np.full(1, 0.25)
    target_table = arrays["targets"]
    target_table[WEIGHT_ROW] = total_weight
    target_table[MEAN_ROW] = mean
    target_table[SCATTER_ROW] = total_weight * variance
    target_table[MAX_TARGET_ROW] = max_target
    totals = arrays["totals"].view(TOTALS)
    totals["row_count"] = v1_arrays["counts"][_V1_ROW_COUNT_INDEX]
    totals["sample_weight"] = total_weight[0]


def _migrate_column_statistics(
    v1_arrays: StateArrays, arrays: StateArrays, learner: Learner
) -> None:
    """Write the column statistics in `v1_arrays` to `arrays["columns"]`.

    The source is the array "scale" for sparse columns. For dense columns it is "x_pool", which
    contains the weight, mean, variance, minimum and maximum.
    """
    column_count = learner.column_count
    if learner.is_sparse:
        scales = v1_arrays["scale"][:column_count]
        max_magnitudes = np.where(scales < _V1_CONSTANT_COLUMN_SCALE, 1 / scales, 0.0)
        arrays["columns"][:column_count, MAX_FIELD] = max_magnitudes
        return
    total_weight, mean, variance, minima, maxima = v1_arrays["x_pool"]
    center = v1_arrays["center"][:column_count]
    column_table = arrays["columns"][:, :column_count]
    column_table[SUM_FIELD] = total_weight * (mean - center)
    column_table[SQUARE_SUM_FIELD] = total_weight * (variance + (mean - center) ** 2)
    column_table[MIN_FIELD] = minima - center
    column_table[MAX_FIELD] = maxima - center
