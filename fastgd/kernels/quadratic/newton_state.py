"""The arguments of the kernel in `reused_newton`."""

from typing import NamedTuple

import numpy as np

STATUS_DTYPE = np.dtype(
    [
        ("phase", np.int64),
        ("solution_count", np.int64),
        ("active_count", np.int64),  # It is -1 before the first factorization.
        ("step_count", np.int64),  # The steps for the current penalty.
        ("stalled_step_count", np.int64),
        ("halving_count", np.int64),
        ("model_call_count", np.int64),  # The calls of `iterate_active_set` in the current step.
        ("extra_step_count", np.int64),  # The steps that are attributed to the current Hessian.
        ("recorded_step_count", np.int64),
        ("evaluation_count", np.int64),  # The passes over `Columns`.
        ("mean_loss", np.float64),
        ("trial_loss", np.float64),
        ("min_gap", np.float64),
        ("max_score_change", np.float64),  # From the Hessian's point to the last trial.
        ("is_final_step", np.bool_),  # Whether the current step may be stored without evaluation.
        ("is_hessian_current", np.bool_),  # Whether the Hessian was computed at `w`.
        ("has_stalled", np.bool_),  # Whether the last solution failed the convergence test.
        ("has_active_monitored", np.bool_),
    ],
    align=True,
)


class NewtonState(NamedTuple):
    """The iterate. Vectors have the padded length of the parameters."""

    status: np.ndarray  # One record of `STATUS_DTYPE`.
    w: np.ndarray
    gradient: np.ndarray  # The gradient of the mean loss at `w`.
    trial_w: np.ndarray
    trial_gradient: np.ndarray
    l1: np.ndarray
    l2: np.ndarray
    model_gradient: np.ndarray  # The gradient of the quadratic model at `ActiveSetState.x`.
    correction: np.ndarray  # The predicted error of the model's gradient, which is added to it.
    temporary: np.ndarray
    # Three ring buffers, for the recent steps `s`, their gradient changes `y`, and `y - H s`.
    history: np.ndarray
    anderson_system: np.ndarray  # A row for each step. The last column is the right side.


class PenaltySequence(NamedTuple):
    """The penalties `alphas[i] * (l1, l2)`, the convergence test, and a row of output for each."""

    alphas: np.ndarray
    l1: np.ndarray
    l2: np.ndarray
    mean_shifts: np.ndarray  # The mean of each centered column, and 0 for the intercept.
    monitored_indices: np.ndarray
    max_entries: np.ndarray  # The maximum magnitude in each column. If empty, no step is final.
    self_concordance: float
    tol: float
    max_gap_scale: float
    max_extra_step_count: float  # The cost of a new Hessian, in steps.
    solutions: np.ndarray
    gradients: np.ndarray  # After a final step, this is the gradient of the quadratic model.
    objectives: np.ndarray
    loss_gaps: np.ndarray  # It is 0 except after a final step.


class QuadraticLoss(NamedTuple):
    """The value and gradient of a quadratic loss at `w`. `w` is empty for any other loss."""

    w: np.ndarray
    mean_loss: float
    gradient: np.ndarray
