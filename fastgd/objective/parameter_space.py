"""The parameter layout of a linear model, and the operations that do not read rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastgd.data.data_shape import DataShape
from fastgd.data.matrix import uncenter_parameters
from fastgd.data.validation import check_finite, convert_to_numbers
from fastgd.jit.memory import round_up_to_padding
from fastgd.losses import Loss
from fastgd.objective.transforms import Transform
from fastgd.penalties import ElasticNet

_MAX_EXTENDED_PRECISION_SIZE = 20_000  # Up to this `coef.size`, all outputs use extended precision.
_MAX_CANCELLATION_RATIO = 30  # The ratio of the norm of a sum's terms to the sum.


@dataclass(frozen=True, eq=False)
class ParameterSpace:
    """The layout, coordinates, loss and penalty of a model, without any row data.

    Parameters `w` have the layout that `fastgd.kernels` describes. Their intercept is the score of
    a row that equals `center`.
    """

    data: DataShape
    loss: Loss
    penalty: ElasticNet  # May be any `Penalty` that the solver's `get_unsupported_reason` accepts.
    center: np.ndarray  # Subtracted from each row. The intercept's entry is -1, or 0 without one.
    # Calling `restore` on each transform in order gives the user's coefficients.
    transforms: tuple[Transform, ...] = ()

    @classmethod
    def from_data(
        cls, data: DataShape, loss: Loss, penalty: ElasticNet, has_intercept: bool
    ) -> Self:
        """Return an uncentered instance, which has an intercept if `has_intercept` is True.

        If `data` has more than 2 classes, the multiclass form of `loss` is used.
        """
        center = np.zeros(round_up_to_padding(data.column_count + 1))
        center[data.column_count] = -float(has_intercept)
        if data.classes is not None and len(data.classes) > 2:
            loss = loss.get_multiclass_loss()
        return cls(data, loss, penalty, center)

    @property
    def has_intercept(self) -> bool:
        """Whether the model has an intercept."""
        return bool(self.center[self.data.column_count])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the padded parameters `w`."""
        padded_width = len(self.center)
        output_count = self.data.output_count
        return (padded_width,) if output_count == 1 else (padded_width, output_count)

    def get_coefficients(self, w: np.ndarray) -> np.ndarray:
        """Return a view of the coefficients in `w`, shaped (columns, outputs)."""
        return w[: self.data.column_count].reshape(self.data.column_count, self.data.output_count)

    def broadcast_to_parameters(
        self, column_values: ArrayLike, intercept_value: float = 0.0
    ) -> np.ndarray:
        """Return a padded vector of `column_values` followed by `intercept_value`."""
        column_count = self.data.column_count
        parameter_values = np.zeros(len(self.center))
        parameter_values[:column_count, None] = column_values
        parameter_values[column_count] = intercept_value
        return parameter_values

    def compute_penalty(self, w: np.ndarray) -> float:
        """Return the penalty of the coefficients in `w`."""
        return self.penalty.value(self.get_coefficients(w))

    def project_to_bounds(self, w: np.ndarray) -> np.ndarray:
        """Clip the coefficients in `w` to their bounds, in place, and return `w`."""
        if self.penalty.bounded:
            self.get_coefficients(w)[:] = self.penalty.prox(self.get_coefficients(w), 0.0)
        return w

    def to_user_parameters(self, w: np.ndarray) -> np.ndarray:
        """Return `w` in the user's coordinates: the coefficients, followed by the intercept."""
        column_count = self.data.column_count
        parameters = w[: column_count + 1].copy(order="K")
        [shifted_indices] = (self.center[:column_count] != 0.0).nonzero()
        if len(shifted_indices):
            parameters[column_count] = w[column_count] - _multiply_accurately(
                self.center[shifted_indices], w[shifted_indices]
            )
        return self._undo_transforms(parameters)

    def _undo_transforms(self, parameters: np.ndarray) -> np.ndarray:
        """Return `parameters` with `restore` of each transform applied to the coefficients."""
        for transform in self.transforms:
            parameters = transform.restore(parameters)
        return parameters

    def from_user_parameters(self, init: Any) -> np.ndarray:
        """Validate `init`, a result or a pair (coef, intercept), and convert it to parameters."""
        if hasattr(init, "coef"):
            if not np.array_equal(init.classes, self.data.classes):  # type: ignore[arg-type]
                raise ValueError(f"init has the classes {init.classes}, not {self.data.classes}")
            init = (init.coef, init.intercept)
        if not (isinstance(init, tuple | list) and len(init) == 2):
            raise TypeError(
                f"init must be a result, or a pair (coef, intercept), not {type(init).__name__}"
            )
        coef = convert_to_numbers(init[0], "init")
        intercept = convert_to_numbers(init[1], "init")
        for transform in reversed(self.transforms):
            coef = transform.apply(coef)
        column_count = self.data.column_count
        w = np.zeros(self.shape)
        if coef.shape != w[:column_count].shape or intercept.size not in (
            1,
            self.data.output_count,
        ):
            raise ValueError(
                f"init needs coef of shape {w[:column_count].shape} and an intercept of shape "
                f"{w[column_count].shape}, not {coef.shape} and {intercept.shape}"
            )
        w[:column_count] = coef
        w[column_count] = intercept.squeeze() if self.has_intercept else 0
        check_finite(w, "init")
        return uncenter_parameters(w, -self.center, column_count)


def _multiply_accurately(column_shifts: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """Return `column_shifts @ coef` in extended precision, since its terms may cancel.

    Columns of start and end times are an example. Extended precision is slow, so a large `coef`
    uses it only for the outputs whose terms cancel.
    """
    extended_shifts = column_shifts.astype(np.longdouble)
    if coef.ndim == 1 or coef.size <= _MAX_EXTENDED_PRECISION_SIZE:
        return extended_shifts @ coef
    products = np.einsum("j,jk->k", column_shifts, coef).astype(np.longdouble)
    term_norms = np.sqrt(np.einsum("j,jk,jk->k", column_shifts * column_shifts, coef, coef))
    has_cancellation = term_norms > _MAX_CANCELLATION_RATIO * abs(products)
    products[has_cancellation] = extended_shifts @ coef[:, has_cancellation]
    return products
