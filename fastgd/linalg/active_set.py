"""Minimize a quadratic with an L1 penalty and bounds, exactly, by an active-set method:

    g'(x - v) + (x - v)' H (x - v) / 2 + l1' |x| + l2' x^2 / 2,    subject to  low <= x <= high

The iterations are in `kernels.quadratic.active_set` and `kernels.quadratic.active_set_qr`.
"""

import numpy as np
import scipy

from fastgd.jit.native import call_lapack
from fastgd.kernels.quadratic import active_set as kernels
from fastgd.kernels.quadratic import active_set_qr
from fastgd.kernels.quadratic.cholesky import MIN_WELL_CONDITIONED_PIVOT

_RELATIVE_DAMPING = 1e-11  # The fraction of the diagonal added to regularize dependent columns.
_EXTRA_CALL_COUNT = 20  # Kernel calls allowed beyond one per variable. Only cycling needs more.
# The initial tolerance for entering the active set, as a fraction of `gradient_noise`.
_ENTERING_NOISE_FRACTION = 1e-3


class ActiveSet:
    """Minimizes a sequence of quadratics with one Hessian, reusing the active set and factor."""

    def __init__(
        self,
        hessian: np.ndarray,
        initial_x: np.ndarray,
        lower_bounds: np.ndarray,
        upper_bounds: np.ndarray,
    ):
        """Allocate the solver state for `hessian`, with the iterate `initial_x`.

        Entries of `initial_x`, `lower_bounds` and `upper_bounds` beyond `len(hessian)` are ignored.
        """
        variable_count = len(hessian)
        self.state = kernels.ActiveSetState(
            H=hessian,
            ridge=np.zeros(variable_count),
            R=np.empty((variable_count, variable_count)),
            active_indices=np.zeros(variable_count, np.intp),
            signs=np.zeros(variable_count),
            x=initial_x[:variable_count].copy(),
            low=lower_bounds[:variable_count],
            high=upper_bounds[:variable_count],
            scratch=np.zeros((kernels.SCRATCH_ROW_COUNT, variable_count)),
        )
        self.active_count = 0
        self.l2 = np.empty(0)  # The ridge penalty that the factor includes.
        self.is_solved = False

    @property
    def is_well_conditioned(self) -> bool:
        """Whether `minimize` reached the minimum, with a well-conditioned active Hessian."""
        state = self.state
        curvatures = state.H.diagonal()[state.active_indices[: self.active_count]]
        pivots = state.R.diagonal()[: self.active_count] ** 2
        return self.is_solved and bool(
            ((pivots > MIN_WELL_CONDITIONED_PIVOT * curvatures) & (curvatures > 0)).all()
        )

    def minimize(
        self, expansion_point: np.ndarray, gradient: np.ndarray, l1: np.ndarray, l2: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Minimize the `l1` and `l2` penalties plus the quadratic.

        `gradient` is the quadratic's gradient at `expansion_point`. Returns the minimizer, and the
        quadratic's gradient at the minimizer.
        """
        x = self.state.x
        gradient = gradient.copy()
        if l2.tobytes() != self.l2.tobytes():
            self.factorize_active_hessian(l1, l2)
        kernels.add_hessian_product(self.state.H, x - expansion_point[: len(x)], gradient)
        gradient[: len(x)] += l2 * x
        for _ in range(len(x)):  # Only cycling caused by rounding error can reach this limit.
            self.active_count, self.is_solved = kernels.run_iterations(
                self.state, self.active_count, l1, gradient
            )
            if self.is_solved:
                break
        gradient[: len(x)] -= l2 * x
        w = np.zeros(len(expansion_point))
        w[: len(x)] = x
        return w, gradient

    def minimize_from_root(
        self,
        hessian_root: np.ndarray,
        expansion_point: np.ndarray,
        gradient: np.ndarray,
        l1: np.ndarray,
        gradient_noise: float,
        max_step_ratio: float,
    ) -> tuple[np.ndarray, float, bool]:
        """Continue minimizing from `state.x`, with no `l2`, for any condition number.

        `H` is `hessian_root' hessian_root`, and `gradient` is the gradient at `expansion_point`.
        `active_set_qr.run_iterations` describes `gradient_noise` and `max_step_ratio`.

        Returns:
            The minimizer `x`; the curvature `d' H d` for `d = x - expansion_point`; and False if
            the objective decreases further in a direction of zero curvature.
        """
        is_interior = self._find_interior_variables(l1)
        variable_count = len(expansion_point)
        column_order = np.append(np.argsort(~is_interior, kind="stable"), variable_count)
        R = np.c_[hessian_root, hessian_root @ (self.state.x - expansion_point)]
        R[:, column_order] = scipy.linalg.qr(R[:, column_order], mode="r", check_finite=False)[0]
        state = self.state._replace(R=np.ascontiguousarray(R))
        active_count = active_set_qr.initialize_active_set(state, is_interior.nonzero()[0])
        tolerances = np.full(variable_count, _ENTERING_NOISE_FRACTION * gradient_noise)
        for _ in range(variable_count + _EXTRA_CALL_COUNT):
            active_count, is_solved = active_set_qr.run_iterations(
                state, active_count, l1, gradient, tolerances, gradient_noise, max_step_ratio
            )
            if is_solved:
                break
        root_product = state.R[:, variable_count]
        is_minimum = is_solved and bool(np.isfinite(tolerances).all())
        return state.x, float(root_product @ root_product), is_minimum

    def _find_interior_variables(self, l1: np.ndarray) -> np.ndarray:
        """Return a mask of the variables that are neither at a bound nor at 0 under `l1`."""
        x = self.state.x
        return (self.state.low < x) & (x < self.state.high) & ((x != 0) | (l1 == 0))

    def factorize_active_hessian(self, l1: np.ndarray, l2: np.ndarray) -> None:
        """Activate the interior variables, and factorize their Hessian with the ridge `l2`."""
        state = self.state
        is_interior = self._find_interior_variables(l1)
        interior_indices = is_interior.nonzero()[0]
        self.active_count = len(interior_indices)
        self.l2 = l2
        state.active_indices[: self.active_count] = interior_indices
        state.signs[:] = np.copysign(is_interior, state.x)
        diagonal = state.H.diagonal()
        state.ridge[:] = l2 + _RELATIVE_DAMPING * diagonal + (diagonal + l2 == 0)
        kernels.copy_active_hessian(state, self.active_count)
        if call_lapack("dpotrf", b"L", self.active_count, state.R, len(state.R)):
            # The kernel then builds the factor from an empty set, with a lower bound on its pivots.
            self.active_count = 0
            state.signs[:] = 0
