"""scikit-learn's callback protocol: a fit is the root task, and each epoch is a subtask."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.callback import CallbackSupportMixin
from sklearn.callback._callback_support import callback_management_context
from sklearn.utils.metadata_routing import process_routing

from fastgd.api.predictions import reindex_classes
from fastgd.stopping import Epoch


class CallbackSupport(CallbackSupportMixin):
    """Adds `set_callbacks` to a `LinearModel`."""

    _epoch_tasks: EpochTasks | None = None  # Set while an estimator with callbacks is fitted.

    def _run_root_task(
        self,
        method_name: str,
        X: Any,
        y: Any,
        sample_weight: Any,
        metadata: dict[str, Any],
        max_epochs: int | None = 0,
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that calls the callbacks' hooks around one fit.

        Args:
            method_name: "fit" or "partial_fit".
            X, y, sample_weight: The arguments of that method.
            metadata: Its other keyword arguments, which metadata routing passes to the callbacks.
            max_epochs: The maximum number of epochs that `_epoch_tasks` reports, or None.
        """
        if not (metadata or hasattr(self, "_skl_callbacks")):
            return contextlib.nullcontext()
        if get_config()["enable_metadata_routing"]:
            routed_metadata = process_routing(
                self, method_name, sample_weight=sample_weight, **metadata
            )["callback"]
        elif metadata:
            raise TypeError(
                f"{method_name} takes no {min(metadata)}. Metadata for callbacks requires "
                "sklearn.set_config(enable_metadata_routing=True)"
            )
        else:
            routed_metadata = self._get_manual_callback_params(sample_weight)
        hook_arguments = {
            hook_name: {"estimator": self, "X": X, "y": y, "metadata": routed_metadata[hook_name]}
            for hook_name in ("on_fit_task_begin", "on_fit_task_end")
        }
        return self._call_root_hooks(method_name, hook_arguments, max_epochs)

    @contextlib.contextmanager
    def _call_root_hooks(
        self, task_name: str, hook_arguments: dict[str, dict[str, Any]], max_epochs: int | None
    ) -> Iterator[None]:
        """Set up the callbacks and begin the root task. On exit, end it and tear them down."""
        with callback_management_context(self):
            context = self._init_callback_context(task_name, max_subtasks=max_epochs)
            context.call_on_fit_task_begin(**hook_arguments["on_fit_task_begin"])
            self._epoch_tasks = EpochTasks(context, hook_arguments)
            try:
                yield
            finally:
                del self._epoch_tasks
            context.call_on_fit_task_end(
                **hook_arguments["on_fit_task_end"], reconstruction_attributes={}
            )


class EpochTasks:
    """A stopping criterion that reports each epoch as a subtask of `root_context`.

    Both hooks run after the epoch, because only then is it known to exist. `hook_arguments` has
    their keyword arguments, by hook name.
    """

    def __init__(self, root_context: Any, hook_arguments: dict[str, dict[str, Any]]) -> None:
        self.root_context = root_context
        self.hook_arguments = hook_arguments
        self.objectives: list[float] = []
        self.previous_epoch: Epoch | None = None

    def __call__(self, epoch: Epoch) -> bool:
        """Call the hooks for `epoch`, and return whether a callback requests a stop."""
        if not math.isfinite(epoch.objective):  # The fit raises `DivergenceError` next.
            return False
        self.objectives[epoch.number - 1 :] = [epoch.objective]
        context = self.root_context.subcontext(task_name="epoch")
        context.call_on_fit_task_begin(
            **self.hook_arguments["on_fit_task_begin"],
            reconstruction_attributes=self.previous_epoch
            and functools.partial(self._make_fitted_attributes, self.previous_epoch),
        )
        self.previous_epoch = epoch
        return context.call_on_fit_task_end(
            **self.hook_arguments["on_fit_task_end"],
            reconstruction_attributes=functools.partial(self._make_fitted_attributes, epoch),
        )

    def __repr__(self) -> str:
        return "a scikit-learn callback"  # It completes the result's `stop_reason`.

    def _make_fitted_attributes(self, epoch: Epoch) -> dict[str, Any]:
        """Return the attributes of an estimator whose fit ended with `epoch`."""
        model = dataclasses.replace(epoch.model, history=np.array(self.objectives[: epoch.number]))
        if model.classes is not None:
            model = reindex_classes(model, np.sort(model.classes))
        return {"_fitted": model, "_fitted_rows": 0, "_trainer": None, "_epoch_tasks": None}
