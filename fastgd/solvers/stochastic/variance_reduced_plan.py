"""The choices that `fit` makes for SAGA and SVRG: their rows, scaling and stopping criterion."""

import math

import numpy as np

from fastgd.kernels.passes.matrix import is_column_major
from fastgd.objective.host_block import HostBlock
from fastgd.objective.problem import Problem
from fastgd.optimizers import SAGA, Optimizer
from fastgd.settings import Settings
from fastgd.solvers.stochastic.curvature import compute_norm
from fastgd.solvers.stochastic.scaling import Scaling, compute_scaling
from fastgd.solvers.stochastic.variance_reduction import count_column_entries
from fastgd.stopping import Epoch

MAX_EPOCHS = 1000  # The epoch limit of a run that `runs_to_convergence`.
# Sparse columns share one scale if their entries are within this factor of the typical magnitude.
_MAX_SHARED_SCALE_RATIO = 3
# A run has converged when an epoch changes the scaled parameters by this norm, times the square
# root of the objective's ratio to its initial value, but at least by `_MIN_CHANGE_TOLERANCE`.
_CHANGE_TOLERANCE = 1e-5
_MIN_CHANGE_TOLERANCE = 1e-12


def prepare_rows(problem: Problem, settings: Settings) -> Problem:
    """Return `problem` with rows on which SAGA or SVRG can take mini-batches under `settings`.

    The rows are copied if they are repeated, since each needs its own stored derivative, or if they
    are column-major, since shuffled reads would then miss the cache for each value.

    Raises:
        ValueError: `settings` has a `clip_norm`, or its optimizer is SAGA and X is not in memory.
    """
    data = problem.data
    if settings.batch_size is None or not data.is_on_host:
        return problem
    if settings.clip_norm is not None and settings.clip_norm < math.inf:
        raise ValueError(
            f"{type(settings.optimizer).__name__} cannot use clip_norm={settings.clip_norm!r}: its "
            "stored gradients must cancel exactly. Lower or omit its learning_rate instead"
        )
    block = data.block
    if block is None:
        if isinstance(settings.optimizer, SAGA):
            raise ValueError(
                "SAGA stores a derivative for each row, so it requires X in memory: use "
                "fastgd.SVRG() for chunks, Parquet files or Dask"
            )
        return problem
    has_repeated_rows = np.bincount(block.row_indices).max() > 1
    if has_repeated_rows or (not block.is_sparse and is_column_major(block.X)):
        return problem.with_data(data.with_block(block.copy()))
    return problem


def minimize_empty_columns(problem: Problem, w: np.ndarray) -> np.ndarray:
    """Return `w` with 0 for the penalized columns that are 0, which sparse steps never update."""
    data = problem.data
    if not (data.is_sparse and w[: data.column_count].any()):
        return w
    is_empty = data.get_statistics()[0].compute_max_deviation(0) == 0
    is_penalized = np.ravel(problem.penalty.l1 + problem.penalty.l2) > 0
    w = w.copy()
    w[: data.column_count][is_empty & is_penalized] = 0
    return w


def compute_sparse_scaling(problem: Problem) -> Scaling:
    """Return a `Scaling` of the sparse `problem` that is equal for columns of similar entries.

    Scaling each column to a unit norm would lengthen the rows that have rare columns, which limit
    the learning rate. It would also move the iterates of one-hot columns out of the row space, in
    directions from which only the penalty restores them.
    """
    data = problem.data
    entry_counts = problem.map_reduce(_count_block_entries, problem.center)[: data.column_count]
    entry_rms = data.get_statistics()[0].compute_rms(0) * np.sqrt(
        data.row_count / entry_counts.clip(1)
    )
    is_used = entry_rms > 0
    if not is_used.any():
        return compute_scaling(problem)
    typical_rms = np.exp(np.average(np.log(entry_rms[is_used]), weights=entry_counts[is_used]))
    ratio = _MAX_SHARED_SCALE_RATIO
    return compute_scaling(problem, np.clip(typical_rms, entry_rms / ratio, entry_rms * ratio))


def _count_block_entries(host_block: HostBlock, center: np.ndarray) -> np.ndarray:
    return count_column_entries(host_block.storage, center)


def runs_to_convergence(problem: Problem, settings: Settings) -> bool:
    """Return whether the fit of `problem` under `settings` stops by `NegligibleChange`."""
    optimizer = settings.optimizer
    assert isinstance(optimizer, Optimizer)
    has_automatic_rate = optimizer.is_variance_reduced and optimizer.learning_rate is None
    return has_automatic_rate and not (settings.epochs or settings.average or problem.loss.kinked)


class NegligibleChange:
    """The stopping criterion of SAGA and SVRG, whose steps vanish at the optimum."""

    def __init__(self, problem: Problem, scaling: Scaling, start_objective: float) -> None:
        self.problem = problem
        step_scale = scaling.step_scale.reshape(problem.shape)
        self.step_scale = np.where(step_scale > 0, step_scale, np.inf)
        self.start_objective = start_objective

    def __call__(self, epoch: Epoch) -> bool:
        change = epoch.parameters - epoch.previous
        scaled_change = (
            self.problem.from_user_parameters((change[:-1], change[-1])) / self.step_scale
        )
        objective_ratio = abs(epoch.objective / self.start_objective) if self.start_objective else 0
        tolerance = _CHANGE_TOLERANCE * min(objective_ratio, 1) ** 0.5
        return compute_norm(scaled_change) <= max(tolerance, _MIN_CHANGE_TOLERANCE)

    def __repr__(self) -> str:
        return "a negligible change in the parameters"
