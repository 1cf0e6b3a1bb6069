"""The predictions of a fitted model for an X on a device, computed in slices of rows."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from fastgd.data.sources.device import check_finite_matrix
from fastgd.device.errors import make_unsupported_error
from fastgd.device.matrix import FLOAT64_BYTES, DeviceMatrix, split_row_selector
from fastgd.device.namespace import Array
from fastgd.device.transfer import copy_to_device, copy_to_host, get_array_library
from fastgd.formulas.loss_terms import compute_probabilities, has_probability_formula
from fastgd.losses import Loss

type OutputKind = Literal["scores", "predictions", "probabilities"]

_SCORE_COPY_COUNT = 6  # The temporary arrays that are shaped like a slice's scores.


class DeviceModel(NamedTuple):
    """The fields of a `Result` that determine its predictions."""

    coef: np.ndarray
    intercept: Any
    loss: Loss
    classes: np.ndarray | None

    def compute_outputs(
        self, X: DeviceMatrix, offsets: np.ndarray | None, output_kind: OutputKind
    ) -> Array:
        """Return the outputs of `output_kind` for `X` and `offsets`, on the device of `X`.

        They are float64 if the device has that dtype. Labels that are not numbers are on the host.
        """
        transform = self._select_transform(X, output_kind)
        outputs = X.run_task(
            lambda: self._map_scores(X, offsets, transform), should_enable_float64=False
        )
        if output_kind != "predictions" or self.classes is None:
            return outputs
        labels = copy_to_device(self.classes, X.values)
        if isinstance(labels, np.ndarray):
            return labels.take(copy_to_host(outputs))
        return X.xp.reshape(X.xp.take(labels, X.xp.reshape(outputs, (-1,))), outputs.shape)

    def _select_transform(
        self, X: DeviceMatrix, output_kind: OutputKind
    ) -> Callable[[Array], Array]:
        """Return the map from a slice's scores to its outputs. Labels are class indices."""
        xp = X.xp
        loss = self.loss
        class_count = 0 if self.classes is None else len(self.classes)
        if output_kind == "probabilities":
            if not has_probability_formula(loss):
                loss.compute_probabilities(np.zeros(1))  # type: ignore[attr-defined]
                raise make_unsupported_error(f"predict_proba of the custom loss {loss}", X.values)
            if class_count == 2 and self.coef.ndim == 2:  # Each label has its own probability.
                return lambda z: xp.reshape(
                    compute_probabilities(loss, xp.reshape(z, (-1,)))[:, 1], z.shape
                )
            return lambda z: compute_probabilities(loss, z)
        if output_kind == "predictions" and class_count:
            return lambda z: (
                xp.astype(z > 0, xp.int32) if class_count == 2 else xp.argmax(z, axis=1)
            )
        if output_kind == "predictions" and type(loss).predict is not Loss.predict:
            raise make_unsupported_error(f"predict of the custom loss {loss}", X.values)
        return xp.exp if output_kind == "predictions" and loss.link == "log" else lambda z: z

    def _map_scores(
        self, X: DeviceMatrix, offsets: np.ndarray | None, transform: Callable[[Array], Array]
    ) -> Array:
        """Return `transform(z)` for the scores `z` of `X`. Raise ValueError if X is not finite."""
        xp = X.xp
        coef = copy_to_device(self.coef, X.values)
        intercept = copy_to_device(np.atleast_1d(np.asarray(self.intercept, float)), X.values)
        if offsets is not None and self.coef.ndim == 1:
            offsets = offsets.reshape(len(X))
        output_count = math.prod(self.coef.shape[1:])
        row_bytes = FLOAT64_BYTES * (X.shape[1] + _SCORE_COPY_COUNT * output_count)
        collector = _RowCollector(X)
        score_sum: Array = 0.0
        for row_slice in split_row_selector(slice(0, len(X)), X.count_slice_rows(row_bytes)):
            z = xp.astype(X.read_rows(row_slice), coef.dtype, copy=False) @ coef
            score_sum += xp.sum(z)
            z += intercept
            if offsets is not None:
                z += copy_to_device(offsets[row_slice], X.values)
            collector.append_rows(row_slice, transform(z))
        # A NaN or infinity in X propagates to `score_sum`, so X is scanned only in that case.
        if not np.isfinite(copy_to_host(score_sum)):
            check_finite_matrix(X)
        return collector.get_array()


class _RowCollector:
    """Concatenates the outputs of the slices of `X`, in place if arrays are mutable."""

    def __init__(self, X: DeviceMatrix) -> None:
        self.X = X
        self.arrays: list[Array] = []

    def append_rows(self, row_slice: slice, rows: Array) -> None:
        """Store `rows`, the output for `row_slice`."""
        X = self.X
        if get_array_library(rows) == "jax" or rows.shape[0] == len(X):
            self.arrays.append(rows)
            return
        if not self.arrays:
            shape = len(X), *rows.shape[1:]
            self.arrays.append(X.xp.empty(shape, dtype=rows.dtype, device=rows.device))
        self.arrays[0][row_slice, ...] = rows

    def get_array(self) -> Array:
        """Return the output for all rows."""
        return self.arrays[0] if len(self.arrays) == 1 else self.X.xp.concat(self.arrays)
