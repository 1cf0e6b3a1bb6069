"""The checkpoint at which `minimize` starts, and the settings that `resume` restores.

A checkpoint with a `RunRecord` continues that run, with its plan and histories. Any other starts a
new run with the optimizer's state.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastgd import archive
from fastgd.data.unseen_levels import PACKAGE_PREFIXES
from fastgd.optimizers import Adam, Optimizer
from fastgd.schedules import PlateauSchedule, ReduceOnPlateau
from fastgd.solvers.function.layout import Layout
from fastgd.solvers.function.minimum import Minimum
from fastgd.solvers.function.task import Checkpoint

QUASI_NEWTON_NAME = "L-BFGS-B"  # `Checkpoint.optimizer` of a run without an optimizer.
_RESTORED_KEYWORDS = ("l2", "bounds", "clip_norm", "maximize")
_RESTORED_DATA_KEYWORDS = ("batch_size", "order", "validation")
_RESTORED_RUN_KEYWORDS = ("stop", "keep_path")  # Only a `RunRecord` restores these.
_OBJECTIVE_TOLERANCE = 1e-9  # Covers the rounding errors of another machine.
# A resumed run may change these.
_REPLACEABLE_KEYWORDS = ("stop", "has_stop_function", "is_compiled")
# These determine how sparse updates represent their pending penalties.
_UPDATE_RULE_KEYWORDS = ("l2", "bounds", "clip_norm", "weight_decay", "is_compiled")


class RecordedPlateau(PlateauSchedule):
    """A `PlateauSchedule` that retains its losses, and starts after `previous_losses`."""

    def __init__(
        self, settings: ReduceOnPlateau, steps_per_epoch: int, previous_losses: tuple[float, ...]
    ) -> None:
        super().__init__(settings, steps_per_epoch)
        self.losses: list[float] = []
        for loss in previous_losses:
            self.record_epoch(loss)

    def record_epoch(self, monitored_loss: float) -> None:
        super().record_epoch(monitored_loss)
        self.losses.append(monitored_loss)


def restore_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return `keywords`, with the saved value of each setting of `resume` that they omit."""
    resume = keywords["resume"]
    checkpoint = get_checkpoint(resume)
    saved_keywords = dict(checkpoint.keywords or {})
    layout = Layout.from_parameters(resume.x)
    if np.ndim(saved_keywords.get("l2", 0.0)):
        saved_keywords["l2"] = layout.unflatten_parameters(saved_keywords["l2"])
    if saved_keywords.get("bounds"):
        saved_keywords["bounds"] = tuple(map(layout.unflatten_parameters, saved_keywords["bounds"]))
    names = [*_RESTORED_KEYWORDS]
    if keywords.get("data") is not None:
        names += _RESTORED_DATA_KEYWORDS
    if checkpoint.run:
        names += _RESTORED_RUN_KEYWORDS
        is_stop_dropped = saved_keywords["has_stop_function"] and "stop" not in keywords
        if is_stop_dropped and not checkpoint.run.is_finished:
            warnings.warn(
                "a checkpoint stores no functions, so the run continues without those in stop=. "
                "Pass stop= again to keep them",
                skip_file_prefixes=PACKAGE_PREFIXES,
            )
    return {name: saved_keywords[name] for name in names if name in saved_keywords} | dict(keywords)


def check_resumed_settings(
    checkpoint: Checkpoint, keywords: dict[str, Any], data_description: dict[str, Any]
) -> None:
    """Raise ValueError if the new run's `keywords` or data contradict those in `checkpoint`.

    Without a `RunRecord`, only the shapes of the rows must be the same.
    """
    for name, saved_value in (checkpoint.data_description or {}).items():
        value = data_description[name]
        is_compared = checkpoint.run or (name == "row shapes" and value and saved_value)
        if is_compared and value != saved_value:
            raise ValueError(
                f"resume needs data of the same shape: its run had {name} = {saved_value}, but "
                f"this call has {value}. To start a new run from its model, pass its x as x0"
            )
    if not (checkpoint.run and checkpoint.keywords):
        return
    for name, saved_value in checkpoint.keywords.items():
        if name not in _REPLACEABLE_KEYWORDS and not archive.is_equal(keywords[name], saved_value):
            raise ValueError(
                f"resume continues a run with {name}={saved_value!r}, not {keywords[name]!r}: pass "
                "the same value, or start a new run with its x as x0"
            )


def warn_if_objective_changed(resume: Minimum, start_objective: float) -> None:
    """Warn if `start_objective`, evaluated where the run of `resume` started, has changed."""
    saved_objective = resume.start_objective or 0.0
    if not math.isclose(start_objective, saved_objective, rel_tol=_OBJECTIVE_TOLERANCE):
        warnings.warn(
            f"resume continues a run that started at f = {saved_objective:.10g}, but f is now "
            f"{start_objective:.10g} there: f, args or the values of data have changed",
            skip_file_prefixes=PACKAGE_PREFIXES,
        )


def get_checkpoint(resume: Minimum) -> Checkpoint:
    """Return the checkpoint of `resume`, or raise `TypeError` if it has none."""
    checkpoint = getattr(resume, "checkpoint", None)
    if not isinstance(checkpoint, Checkpoint):
        raise TypeError(
            "resume must be a result of minimize, from fastgd 0.2 or later, "
            f"not {type(resume).__name__} without a checkpoint"
        )
    return checkpoint


def restore_optimizer(checkpoint: Checkpoint) -> Optimizer:
    """Return the optimizer that wrote `checkpoint`, or raise `TypeError` if saving omitted it."""
    if checkpoint.optimizer_instance is not None:
        return checkpoint.optimizer_instance
    if checkpoint.optimizer == "Adam" and checkpoint.rate is not None:
        return Adam()  # The default of release 0.2.0, which stored no instance.
    raise TypeError(
        f"resume was saved without its {checkpoint.optimizer}: pass the same optimizer= again"
    )


def make_initial_checkpoint(x0: np.ndarray, optimizer: Optimizer | None, seed: int) -> Checkpoint:
    """Return the checkpoint at step 0 for the flat vector `x0`, `optimizer` and `seed`."""
    optimizer_name = QUASI_NEWTON_NAME
    optimizer_state = {}
    if optimizer:
        optimizer_name = type(optimizer).__name__
        state_arrays = np.broadcast_to(
            optimizer.allocate_state(1), (len(optimizer.initial_state), len(x0))
        )
        optimizer_state = dict(zip(optimizer.initial_state, state_arrays, strict=True))
    return Checkpoint(
        x0, optimizer_state, optimizer_name, seed, optimizer_instance=optimizer, first_x=x0
    )


def make_resumed_checkpoint(
    resume: Minimum,
    initial_checkpoint: Checkpoint,
    layout: Layout,
    dtype: np.dtype,
    seed: int | None,
) -> Checkpoint:
    """Return the checkpoint that continues the run of `resume`.

    It continues from the saved iterate if `resume` has a `RunRecord`, or if `initial_checkpoint.x`
    is the last model or the first `x0`. Otherwise it continues from `initial_checkpoint.x`.

    Args:
        resume: The result of the previous run.
        initial_checkpoint: The new run's checkpoint in the absence of `resume`.
        layout: The layout of the new `x0`, which has passed `check_parameter_shapes`.
        dtype: The dtype in which the function receives its parameters.
        seed: The user's `seed` argument. None continues with the previous seed.

    Raises:
        ValueError: The optimizer states of the two runs differ.
    """
    previous_checkpoint = _match_parameters(resume, layout)
    is_same_point = _is_same_point(previous_checkpoint, initial_checkpoint.x, dtype)
    if previous_checkpoint.optimizer == QUASI_NEWTON_NAME and not previous_checkpoint.run:
        previous_checkpoint = initial_checkpoint._replace(  # L-BFGS-B saves no optimizer state.
            x=previous_checkpoint.x,
            seed=previous_checkpoint.seed,
            first_x=previous_checkpoint.first_x,
        )
    if previous_checkpoint.optimizer != initial_checkpoint.optimizer or [
        *previous_checkpoint.moments
    ] != [*initial_checkpoint.moments]:
        raise ValueError(
            f"resume has {previous_checkpoint.optimizer}'s state {[*previous_checkpoint.moments]}, "
            f"but this run requires {initial_checkpoint.optimizer}'s "
            f"{[*initial_checkpoint.moments]}"
        )
    checkpoint = previous_checkpoint._replace(
        seed=previous_checkpoint.seed if seed is None else seed,
        optimizer_instance=initial_checkpoint.optimizer_instance,
    )
    if is_same_point:
        return checkpoint
    if _has_position_state(checkpoint):
        return initial_checkpoint._replace(seed=checkpoint.seed, epochs=checkpoint.epochs)
    return checkpoint._replace(
        x=initial_checkpoint.x, difference_steps=None, model=None, last_update=None
    )


def drop_deferred_state(
    checkpoint: Checkpoint, keywords: dict[str, Any], has_sparse_updates: bool
) -> Checkpoint:
    """Return `checkpoint`, moved to its model unless the new run can apply its pending penalties.

    That requires sparse updates, and the same `keywords` of the update rule.
    """
    saved_keywords = checkpoint.keywords or {}
    if checkpoint.last_update is None or (
        has_sparse_updates
        and all(
            archive.is_equal(keywords[name], saved_keywords.get(name))
            for name in _UPDATE_RULE_KEYWORDS
        )
    ):
        return checkpoint
    if checkpoint.optimizer_instance and checkpoint.optimizer_instance.has_evaluation_point:
        return checkpoint._replace(last_update=None)  # It has no pending penalties.
    assert checkpoint.model is not None
    return checkpoint._replace(x=checkpoint.model, model=None, last_update=None)


def _has_position_state(checkpoint: Checkpoint) -> bool:
    """Return whether the optimizer's state is valid only at the iterate that it belongs to."""
    optimizer = checkpoint.optimizer_instance
    return bool(optimizer and (optimizer.has_evaluation_point or optimizer.global_state))


def _is_same_point(checkpoint: Checkpoint, x0: np.ndarray, dtype: np.dtype) -> bool:
    """Return whether a run from `x0`, which was rounded to `dtype`, continues at `checkpoint.x`."""
    model = checkpoint.x if checkpoint.model is None else checkpoint.model
    return bool(checkpoint.run) or any(
        point is not None and np.array_equal(point.astype(dtype), x0.astype(dtype))
        for point in (model, checkpoint.first_x)
    )


def _match_parameters(resume: Minimum, layout: Layout) -> Checkpoint:
    """Return the checkpoint of `resume`, with its vectors matched to `layout` by key."""
    checkpoint = get_checkpoint(resume)
    previous_layout = Layout.from_parameters(resume.x)
    if previous_layout.leaves == layout.leaves:
        return checkpoint
    if checkpoint.run:
        raise ValueError(
            f"resume needs the keys of x0 in the saved order: "
            f"{', '.join(f'x{leaf.subscript}' for leaf in previous_layout.leaves)}"
        )
    previous_leaves = {leaf.keys: leaf for leaf in previous_layout.leaves}
    matching_leaves = [previous_leaves[leaf.keys] for leaf in layout.leaves]
    return checkpoint.reorder_parameters(
        np.concatenate([np.arange(leaf.start, leaf.stop) for leaf in matching_leaves])
    )


def check_parameter_shapes(resume: Minimum, layout: Layout) -> None:
    """Raise ValueError unless `layout` has the keys and the shapes of `resume.x`."""
    previous_shapes, shapes = (
        {f"x{leaf.subscript}": leaf.shape for leaf in leaves}
        for leaves in (Layout.from_parameters(resume.x).leaves, layout.leaves)
    )
    if previous_shapes != shapes:
        raise ValueError(
            f"resume has parameters of the shapes {previous_shapes}, but x0 has {shapes}"
        )
